//! Runs [`devices::fuzzing::ivshmem`] under libFuzzer.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| devices::fuzzing::ivshmem(data));
