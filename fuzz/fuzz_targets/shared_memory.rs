//! Runs [`vmm::fuzzing::shared_memory`] under libFuzzer.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| vmm::fuzzing::shared_memory(data));
