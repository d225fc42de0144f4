//! Shared segments: their commands, probes and Linux guests that attach them, and functions beside them.

mod commands;
mod functions;
mod linux;
mod probes;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use harness::{BrickProcess, Testbed, Transport, VmmProcess};
use images::SharedCode;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tests::{TestResult, assert_empty, assert_refused, brickvm, eventually, stdout_of, testbed};
use vmm::Mode;

/// Creates a segment of `size` with a replica on each of `bricks`, and returns its file.
fn create(testbed: &Testbed, bricks: &[&BrickProcess], size: &str) -> TestResult<PathBuf> {
    let file = testbed.unique_path("data.shared");
    let urls = String::from_iter(bricks.iter().map(|brick| format!(" --brick {}", brick.url)));
    shared(testbed, "create", &file, &format!("--size {size}{urls}"))?;
    Ok(file)
}

/// Runs `brickvm shared COMMAND FILE OPTIONS`.
fn shared(testbed: &Testbed, command: &str, file: &Path, options: &str) -> Result<String, String> {
    brickvm(testbed, format!("shared {command} {} {options}", file.display()).trim_end())
}

fn write(
    testbed: &Testbed,
    file: &Path,
    offset: usize,
    bytes: &[u8],
) -> TestResult<Result<String, String>> {
    let mut command = testbed.command();
    command.args(["shared", "write", "--offset", &offset.to_string()]).arg(file);
    let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    // The command may have refused already.
    let _ = child.stdin.take().ok_or("it has no input")?.write_all(bytes);
    Ok(stdout_of(child.wait_with_output()?))
}

fn read(testbed: &Testbed, file: &Path, offset: usize, length: usize) -> TestResult<Vec<u8>> {
    let range = [format!("--offset={offset}"), format!("--length={length}")];
    let output = testbed.command().args(["shared", "read"]).arg(file).args(range).output()?;
    assert!(output.status.success(), "{output:?}");
    Ok(output.stdout)
}

/// Returns the segment's first 64-bit word.
fn counter(testbed: &Testbed, file: &Path) -> TestResult<u64> {
    Ok(u64::from_le_bytes(read(testbed, file, 0, 8)?[..].try_into()?))
}

fn reader_of(testbed: &Testbed, file: &Path) -> TestResult<PathBuf> {
    let reader = testbed.unique_path("reader.shared");
    shared(testbed, "reader", file, &reader.display().to_string())?;
    Ok(reader)
}

/// Boots a probe with local RAM, which attaches a segment with this `request`.
fn boot_probe(testbed: &Testbed, request: Value) -> TestResult<VmmProcess> {
    let mut vm = testbed.spawn_vmm()?;
    vm.api.put("/shared-memory/data", request)?;
    vm.boot_probe(testbed, 32, &[], 0)?;
    Ok(vm)
}

/// Moves the VM to a new VMM, and returns that.
fn migrate(testbed: &Testbed, source: &VmmProcess) -> TestResult<VmmProcess> {
    let destination = testbed.spawn_vmm()?;
    source.migrate(&destination.listen()?, Mode::Auto)?;
    Ok(destination)
}

fn report(vm: &VmmProcess) -> TestResult<Value> {
    Ok(vm.api.get::<Value>("/shared-memory")?[0].clone())
}
