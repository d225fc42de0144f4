//! Runs a test in network, mount and PID namespaces of its own. They end with the test, and so do
//! all of its processes.

use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::{env, fs};

use harness::Testbed;
use images::Lab;

use crate::{TestResult, in_default_lab, testbed};

/// The environment variable that tells a test that it is in its sandbox.
const MARKER: &str = "BRICKVM_IN_SANDBOX";

/// Runs `test` as root of a user namespace, with an empty `/run` and no network but loopback. The
/// current test is run again in there by its name.
pub fn in_sandbox(test: impl FnOnce(Testbed) -> TestResult) -> TestResult {
    if env::var_os(MARKER).is_some() {
        return test(testbed()?);
    }
    rerun_in_namespaces("--map-root-user", "")
}

/// Like [`in_sandbox`], but as an ordinary user, who owns the taps `tap0` to `tap3`.
pub fn in_sandbox_as_user(test: impl FnOnce(Testbed) -> TestResult) -> TestResult {
    if env::var_os(MARKER).is_some() {
        return test(testbed()?);
    }
    let prepare = "mkdir /run/lock; for n in 0 1 2 3; do ip tuntap add tap$n mode tap user 0; done";
    rerun_in_namespaces(
        "--map-root-user",
        &format!("{prepare}; unshare --map-user=65534 --map-group=65534"),
    )
}

/// Like [`in_sandbox`], but as a root who can switch to any user. If this process is no such root,
/// the test runs in the lab.
pub fn in_sandbox_as_root(test: impl FnOnce(Testbed) -> TestResult) -> TestResult {
    let has_all_users = fs::read_to_string("/proc/self/uid_map")?.contains(&u32::MAX.to_string());
    if Lab::is_inside() || !has_all_users || fs::metadata("/proc/self")?.uid() != 0 {
        return in_default_lab(test);
    }
    if env::var_os(MARKER).is_some() {
        test(testbed()?)
    } else {
        rerun_in_namespaces("--propagation=private", "")
    }
}

/// Runs the current test again in new namespaces, after the shell words `prefix`, and fails unless it passes.
fn rerun_in_namespaces(unshare_option: &str, prefix: &str) -> TestResult {
    let thread = std::thread::current();
    let prepare = format!(r#"mount -t tmpfs tmpfs /run; ip link set lo up; {prefix} "$@""#);
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL", "unshare", unshare_option]);
    command.args("--net --mount --pid --fork --kill-child --mount-proc sh -ec".split(' '));
    command.args([&prepare, "sh"]).arg(env::current_exe()?);
    let output = command
        .args(["--exact", thread.name().unwrap_or_default(), "--nocapture"])
        .env(MARKER, "1")
        .output()?;
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    println!("{stderr}{stdout}");
    // A name that matches no test would succeed too.
    if output.status.success() && stdout.contains(" 1 passed") {
        Ok(())
    } else {
        Err("the test has failed in its sandbox".into())
    }
}
