//! Runs the worker as a brick does.

#![allow(clippy::unwrap_used, reason = "these are tests")]

use std::io::Write;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Duration;

use compute::worker::{Job, Limits, MAX_FRAME_SIZE, Report};
use compute::{Builtin, Call, Function, Output};

const SUM: &str = include_str!("../../guest/functions/sum.wat");
const SEARCH: &str = include_str!("../../guest/functions/search.wat");

/// Returns the function's output, or the text of its error or of the signal that has ended it.
fn run(
    function: Function,
    segment: &[u8],
    range: Range<usize>,
    argument: &[u8],
) -> Result<Output, String> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(segment).unwrap();
    let (socket, theirs) = UnixStream::pair().unwrap();
    let program = env!("CARGO_BIN_EXE_brickvm-compute");
    let mut child =
        Command::new(program).stdin(file).stdout(OwnedFd::from(theirs)).spawn().unwrap();
    let limits = Limits { time: Duration::from_secs(2), memory: 1 << 20 };
    net::send(&socket, &Job { call: Call { function, range, argument: argument.into() }, limits })
        .unwrap();
    let report = net::receive(&socket, MAX_FRAME_SIZE);
    drop(socket);
    let status = child.wait().unwrap();
    match report {
        Ok(Report::Done(result)) => result.map_err(|error| error.to_string()),
        Ok(Report::Write(offset, bytes)) => Err(format!("wrote {bytes:?} at {offset}")),
        Err(_) => Err(format!("signal {}", status.signal().unwrap())),
    }
}

#[test]
fn the_example_modules_agree_with_the_built_in_functions_as_text_and_as_binaries() {
    let mut segment = vec![0; 600_000];
    fastrand::Rng::with_seed(1).fill(&mut segment);
    let sum = run(Function::Builtin(Builtin::Sum), &segment, 3..599_998, &[]).unwrap();
    let saved_on_windows = format!("\u{feff}{}", SUM.replace('\n', "\r\n"));
    for module in [saved_on_windows.into(), wat::parse_str(SUM).unwrap()] {
        assert_eq!(run(Function::Module(module), &segment, 3..599_998, &[]).unwrap(), sum);
    }
    for (at, expected) in [(262_144, 262_141), (599_989, 599_986), (599_990, u64::MAX)] {
        let found = run(Function::Module(SEARCH.into()), &segment, 3..599_998, &segment[at..][..9]);
        assert_eq!(found.unwrap().value, expected);
    }
}

#[test]
fn a_module_gets_no_further_than_its_range_and_its_limits() {
    let imports = r#"
        (import "brickvm" "read" (func $read (param i64 i32 i32)))
        (import "brickvm" "write" (func $write (param i64 i32 i32)))
        (import "brickvm" "output" (func $output (param i32 i32)))"#;
    for (body, cause) in [
        ("(call $read (i64.const 1) (i32.const 0) (i32.const 8))", "8 bytes of the range"),
        ("(call $read (i64.const -1) (i32.const 0) (i32.const 1))", "8 bytes of the range"),
        ("(call $write (i64.const 8) (i32.const 0) (i32.const 1))", "8 bytes of the range"),
        ("(call $write (i64.const 7) (i32.const 0) (i32.const 1))", "wrote [0] at 7"),
        ("(call $read (i64.const 0) (i32.const -1) (i32.const 2))", "of the module's memory"),
        ("(loop (call $output (i32.const 0) (i32.const 99)) (br 0))", "output has more than"),
        ("(drop (i32.load (i32.const 65536)))", "wasm trap: out of bounds"),
        ("(drop (call $run))", "trapped: wasm trap: call stack exhausted"),
        ("(drop (memory.grow (i32.const 16)))", "used up its 1 MiB of memory"),
        ("(loop (br 0))", "signal 24"),
        ("(call $missing)", "the module is invalid"),
    ] {
        let module = format!(
            r#"(module {imports} (memory (export "memory") 1)
                 (func $run (export "run") (result i64) {body} (i64.const 0)))"#
        );
        let error = run(Function::Module(module.into()), &[7; 32], 8..16, &[]).unwrap_err();
        assert!(error.contains(cause), "{body}: {error}");
    }
    let wasi = r#"(module (import "wasi_snapshot_preview1" "sched_yield" (func (result i32))))"#;
    for (module, cause) in [(wasi, "unknown import"), ("(module)", "must export `run`")] {
        assert!(run(Function::Module(module.into()), &[], 0..0, &[]).unwrap_err().contains(cause));
    }
}
