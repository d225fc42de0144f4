//! Checkpoints, clones and take-overs. This file has the helpers that the tests share.

mod bricks;
mod clones;
mod disks;
mod linux;
mod take_over;

use std::fs;
use std::path::Path;

use harness::{BrickProcess, Testbed, VmmProcess};
use serde_json::{Value, json};
use tests::{TestResult, brickvm, churn, eventually};
use vmm::ScheduleReport;

fn create(vm: &VmmProcess, path: &Path) -> TestResult {
    Ok(vm.api.put("/checkpoint/create", json!({ "path": path }))?)
}

/// Loads the checkpoint at `path` into the idle `vm` and resumes it, with any further fields in `body`.
fn load(vm: &VmmProcess, path: &Path, mut body: Value) -> TestResult {
    body["path"] = json!(path);
    body["resume_vm"] = true.into();
    Ok(vm.api.put("/checkpoint/load", body)?)
}

fn spawn_clone(testbed: &Testbed, path: &Path) -> TestResult<VmmProcess> {
    let vm = testbed.spawn_vmm()?;
    load(&vm, path, json!({})).map(|()| vm)
}

fn take_over(testbed: &Testbed, path: &Path) -> TestResult<VmmProcess> {
    let vm = testbed.spawn_vmm()?;
    load(&vm, path, json!({ "take_over": true })).map(|()| vm)
}

fn put_schedule(vm: &VmmProcess, path: &Path, interval_ms: u32) -> TestResult {
    Ok(vm.api.put("/checkpoint/schedule", json!({ "path": path, "interval_ms": interval_ms }))?)
}

fn schedule(vm: &VmmProcess) -> TestResult<ScheduleReport> {
    Ok(vm.api.get("/checkpoint/schedule")?)
}

/// Waits until a scheduled checkpoint has been begun and completed since the call.
fn wait_for_checkpoint(vm: &VmmProcess) -> TestResult {
    let before = schedule(vm)?.checkpoints;
    eventually("a checkpoint is complete", || Ok(schedule(vm)?.checkpoints > before + 1))
}

/// Runs `brickvm checkpoint COMMAND` on the file at `path`, with further `arguments`.
fn tool(testbed: &Testbed, command: &str, path: &Path, arguments: &str) -> Result<String, String> {
    brickvm(testbed, format!("checkpoint {command} {} {arguments}", path.display()).trim())
}

/// Boots a probe of 40 MiB on a cache of 16, fills its RAM and makes it churn.
fn busy_guest(testbed: &Testbed, bricks: &[&net::Endpoint]) -> TestResult<VmmProcess> {
    let mut vm = testbed.spawn_probe_vm(40, bricks, 16)?;
    vm.probe().fill()?;
    churn(&mut vm).map(|()| vm)
}

fn end(mut vm: VmmProcess) -> TestResult {
    assert!(vm.process.terminate()?.success());
    Ok(())
}

/// Waits until a VMM whose VM has been taken over has exited, and has said why.
fn wait_until_fenced(mut vm: VmmProcess) -> TestResult {
    assert!(!vm.process.wait()?.success());
    assert!(vm.process.log().contains("has taken the VM over"), "{}", vm.process.log());
    Ok(())
}

fn wait_until_empty<'a>(bricks: impl IntoIterator<Item = &'a BrickProcess>) -> TestResult {
    bricks.into_iter().try_for_each(|brick| {
        eventually("the brick is empty", || {
            let status = brick.status()?;
            Ok(status.is_empty() && status.free_segments == status.capacity_segments)
        })
    })
}

/// Returns a new folder.
fn new_folder(testbed: &Testbed) -> TestResult<std::path::PathBuf> {
    let folder = testbed.unique_path("folder");
    Ok(fs::create_dir(&folder).map(|()| folder)?)
}
