//! Runs [`devices::fuzzing::firmware_devices`] under libFuzzer.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| devices::fuzzing::firmware_devices(data));
