//! Runs a test in namespaces of its own, which end with it and take every process along.

use std::env;
use std::process::Command;

use harness::Site;

use crate::{Outcome, site};

const MARKER: &str = "BRICKVM_IN_SANDBOX";

/// Runs `test` as root of a network that has only loopback, by running the current test again.
pub fn in_sandbox(test: impl FnOnce(Site) -> Outcome) -> Outcome {
    if env::var_os(MARKER).is_some() {
        return test(site()?);
    }
    let thread = std::thread::current();
    let prepare = r#"mount -t tmpfs tmpfs /run; ip link set lo up; "$@""#;
    let mut command = Command::new("setpriv");
    command.args("--pdeathsig KILL unshare --map-root-user --net --mount --pid --fork --kill-child --mount-proc sh -ec".split(' '));
    command.args([prepare, "sh"]).arg(env::current_exe()?);
    let output = command
        .args(["--exact", thread.name().unwrap_or_default(), "--nocapture"])
        .env(MARKER, "1")
        .output()?;
    let [out, error] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    println!("{error}{out}");
    (output.status.success() && out.contains(" 1 passed"))
        .then_some(())
        .ok_or("it has failed in its sandbox".into())
}
