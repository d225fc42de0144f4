//! Functions that bricks run over their segments.

use std::fs;
use std::thread;

use super::*;

/// Adds 1 to the first byte of the range, and outputs its argument.
const INCREMENT: &str = r#"(module
  (import "brickvm" "read" (func $read (param i64 i32 i32)))
  (import "brickvm" "write" (func $write (param i64 i32 i32)))
  (import "brickvm" "argument" (func $argument (param i32 i32) (result i32)))
  (import "brickvm" "output" (func $output (param i32 i32)))
  (memory (export "memory") 1)
  (func (export "run") (result i64)
    (call $read (i64.const 0) (i32.const 0) (i32.const 1))
    (i32.store8 (i32.const 0) (i32.add (i32.load8_u (i32.const 0)) (i32.const 1)))
    (call $write (i64.const 0) (i32.const 0) (i32.const 1))
    (call $output (i32.const 8) (call $argument (i32.const 8) (i32.const 100)))
    (i64.const 0)))"#;
const LOOP: &str = r#"(module (func (export "run") (result i64) (loop (br 0)) (i64.const 0)))"#;
const TRAP: &str = r#"(module (func (export "run") (result i64) unreachable))"#;

fn spawn_brick(testbed: &Testbed) -> TestResult<BrickProcess> {
    Ok(testbed.spawn_brick_with(
        &testbed.listen_url(Transport::Tcp),
        256,
        &["--compute", "--compute-time", "1s"],
    )?)
}

fn module(testbed: &Testbed, text: &str) -> TestResult<String> {
    let path = testbed.unique_path("module.wat");
    fs::write(&path, text)?;
    Ok(format!("--function {}", path.display()))
}

#[test]
fn functions_read_and_write_all_replicas_and_a_guest_sees_what_they_have_written() -> TestResult {
    let testbed = testbed()?;
    let (mut first, second) = (spawn_brick(&testbed)?, spawn_brick(&testbed)?);
    let file = create(&testbed, &[&first, &second], "4M")?;
    let compute = |options: &str| shared(&testbed, "compute", &file, options);
    write(&testbed, &file, 1 << 20, b"123456789")??;
    assert_eq!(compute("--function checksum --offset 1M --length 9")?, "3421780262\n");
    assert_eq!(compute("--function search --argument 456 --offset 4K")?, "1048579\n");
    assert_refused(compute("--function search --argument 654"), &["there is no match"]);
    compute("--function copy --offset 1M --length 9 --to 1048580")?;
    compute("--function fill --argument ab --offset 1M --length 3")?;
    assert_eq!(
        compute(&format!("{} --offset 1M --argument hello", module(&testbed, INCREMENT)?))?,
        "hello"
    );
    let reader = reader_of(&testbed, &file)?;
    for options in ["--function fill", &module(&testbed, INCREMENT)?] {
        assert_refused(shared(&testbed, "compute", &reader, options), &["only for reading"]);
    }
    first.process.signal(Signal::SIGKILL);
    assert_eq!(read(&testbed, &file, 1 << 20, 14)?, b"bba4123456789\0");

    // The guest's own write has not been published when it calls.
    let mut vm = boot_probe(&testbed, json!({ "path": file }))?;
    let (address, _) = vm.probe().shared_memory()?;
    vm.probe().stamp(address, 2, 7)?;
    let sum = vm.probe().call("sum", "")?;
    assert_eq!((vm.probe().sum_shared()?, format!("{sum}\n")), (sum, compute("--function sum")?));
    vm.probe().call("fill", "")?;
    assert_eq!(vm.probe().sum_shared()?, 0);
    Ok(())
}

#[test]
fn a_function_that_loops_or_traps_harms_no_lease() -> TestResult {
    let testbed = testbed()?;
    let brick = spawn_brick(&testbed)?;
    let file = create(&testbed, &[&brick], "4K")?;
    let mut vm = testbed.spawn_probe_vm(32, &[&brick.url], 8)?;
    let [looping, trapping] = [module(&testbed, LOOP)?, module(&testbed, TRAP)?];
    let children = format!("/proc/{}/task/*/children", brick.process.id());
    thread::scope(|scope| {
        let call = scope.spawn(|| shared(&testbed, "compute", &file, &looping));
        let policy = format!("ps -o cls= -p \"$(cat {children} | xargs)\"");
        eventually("the worker gets only idle time", || {
            Ok(tests::sh(&policy).is_ok_and(|class| class.contains("IDL")))
        })?;
        vm.probe().fill()?;
        vm.probe().verify()?;
        vm.set_paused(true)?;
        assert_refused(
            call.join().map_err(|_| "it has panicked")?,
            &["used up its 1s of CPU time"],
        );
        TestResult::Ok(())
    })?;
    assert_refused(shared(&testbed, "compute", &file, &trapping), &["trapped", "unreachable"]);
    assert_eq!(shared(&testbed, "compute", &file, "--function sum")?, "0\n");
    vm.set_paused(false)?;
    Ok(vm.probe().verify()?)
}
