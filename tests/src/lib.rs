//! Support for the end-to-end tests in `tests/e2e`, on top of the `harness` crate.
//!
//! A test gets a [`testbed`] for the built binary, directly, [in a lab](in_lab) or [in namespaces
//! of its own](in_sandbox). A [`Relay`] injects network failures at an exact message, and a
//! [`TestRack`] runs a whole rack.

#![forbid(unsafe_code)]

mod relay;
mod sandbox;
mod test_rack;

use std::env;
use std::fmt::Debug;
use std::process::{Command, Output};

use harness::{BrickProcess, Testbed, VmmProcess};
use images::{Lab, LabKernel, SmallGuest};
pub use relay::{Relay, Trap};
pub use sandbox::{in_sandbox, in_sandbox_as_root, in_sandbox_as_user};
pub use test_rack::{TestRack, running_vm_id};

/// The result of a test, or of one of its steps.
pub type TestResult<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The environment variable that `scripts/acceptance` sets.
const FULL_SIZE: &str = "BRICKVM_FULL_SIZE";

/// Chooses a scenario's size: `full` under `scripts/acceptance`, and otherwise `quick`.
pub fn size<T>(quick: T, full: T) -> T {
    if env::var_os(FULL_SIZE).is_some() { full } else { quick }
}

/// Returns a testbed for the `brickvm` binary that cargo has built with these tests.
pub fn testbed() -> TestResult<Testbed> {
    let test_binary = env::current_exe()?;
    let binary = test_binary
        .ancestors()
        .nth(2)
        .ok_or("the tests are not in a target folder")?
        .join("brickvm");
    assert!(binary.exists(), "{binary:?} is missing; test with --workspace");
    let mut testbed = Testbed::new(binary)?;
    testbed.print_logs = true;
    // A system call that the seccomp filter does not list must not go unnoticed.
    testbed.env.push(("BRICKVM_SECCOMP", "kill".into()));
    Ok(testbed)
}

/// Runs `test` in the lab that `lab` returns. The current test is run again in there by its name,
/// so any code before this call runs twice.
pub fn in_lab(
    lab: impl FnOnce() -> TestResult<Lab>,
    test: impl FnOnce(Testbed) -> TestResult,
) -> TestResult {
    if Lab::is_inside() {
        return test(testbed()?);
    }
    // The lab cannot write to the image cache, so the guest is built beforehand.
    SmallGuest::get()?;
    let full_size = format!("{FULL_SIZE}=1");
    Ok(lab()?.rerun_current_test(size(&[][..], &[full_size.as_str()]))?)
}

/// Like [`in_lab`], in a lab with the current kernel and no extra devices.
pub fn in_default_lab(test: impl FnOnce(Testbed) -> TestResult) -> TestResult {
    in_lab(|| Ok(Lab::get(LabKernel::Current)?), test)
}

/// Polls `condition` until it is true. Fails at its first error, or after the harness's timeout
/// with a message that quotes `what`.
pub fn eventually(what: &str, mut condition: impl FnMut() -> TestResult<bool>) -> TestResult {
    harness::wait_until(what, || match condition() {
        Ok(false) => Ok(None),
        Ok(true) => Ok(Some(Ok(()))),
        Err(error) => Ok(Some(Err(error))),
    })?
}

/// Asserts that `result` is an error whose text has all of `words`.
#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T, impl ToString>, words: &[&str]) {
    let error = result.map_err(|error| error.to_string()).expect_err("it should have been refused");
    assert!(words.iter().all(|word| error.contains(word)), "{error:?} lacks one of {words:?}");
}

/// Returns a command's standard output. If the command has failed, the error has its exit status
/// and standard error.
pub fn stdout_of(output: Output) -> Result<String, String> {
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    if output.status.success() { Ok(stdout) } else { Err(format!("{}: {stderr}", output.status)) }
}

/// Runs a shell script up to its first failure, and returns its output as [`stdout_of`] does.
pub fn sh(script: &str) -> TestResult<String> {
    Ok(stdout_of(Command::new("sh").args(["-ec", script]).output()?)?)
}

/// Runs the binary with `arguments`, which are split at spaces, and returns its output as
/// [`stdout_of`] does.
pub fn brickvm(testbed: &Testbed, arguments: &str) -> Result<String, String> {
    stdout_of(
        testbed.command().args(arguments.split(' ')).output().map_err(|error| error.to_string())?,
    )
}

/// Asserts that `brick` has no leases, and that all of its segments are free.
#[track_caller]
pub fn assert_empty(brick: &BrickProcess) {
    let status = brick.status().expect("the brick answers");
    assert!(
        status.leases.is_empty() && status.free_segments == status.capacity_segments,
        "{status:?}"
    );
}

/// Makes the probe rewrite its memory, mostly the first MiB, and waits until it has begun.
pub fn churn(vm: &mut VmmProcess) -> TestResult {
    vm.probe().churn(256, 2_000_000, u64::MAX)?;
    wait_for_beats(vm)
}

/// Waits for three more *beats* in `vm`: the dots that a churning probe prints while it runs.
pub fn wait_for_beats(vm: &mut VmmProcess) -> TestResult {
    let before = vm.console.unread().0.len();
    eventually("the guest runs", || Ok(vm.console.unread().0.len() > before + 2))
}

/// Waits until the churning probe runs in `vm`, stops it, and has it check all of its pages.
pub fn assert_intact(vm: &mut VmmProcess) -> TestResult {
    wait_for_beats(vm)?;
    vm.probe().stop()?;
    Ok(vm.probe().verify()?)
}

/// Returns the number in `field` of the VMM's `/proc/PID/status`. Sizes there are in KiB.
pub fn process_status(vm: &VmmProcess, field: &str) -> TestResult<usize> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", vm.process.id()))?;
    let line = status.lines().find_map(|line| line.strip_prefix(field)).ok_or("no such field")?;
    Ok(line.trim_matches(|character: char| !character.is_ascii_digit()).parse()?)
}
