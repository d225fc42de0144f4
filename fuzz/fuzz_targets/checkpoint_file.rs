//! Runs [`vmm::fuzzing::checkpoint_file`] under libFuzzer.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| vmm::fuzzing::checkpoint_file(data));
