//! Runs [`rack::fuzzing::rack_guest`] under libFuzzer.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| rack::fuzzing::rack_guest(data));
