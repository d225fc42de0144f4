//! What the benchmarks that compare brickvm with the installed QEMU need to run it.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use harness::{Process, Testbed};
use images::Console;
use serde_json::{Value, json};

pub(crate) const PROGRAM: &str = "qemu-system-x86_64";
/// How often QEMU is asked whether its migration has ended.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A bandwidth limit that is never reached, in bytes per second.
const UNLIMITED_BANDWIDTH: u64 = 1 << 40;
const MACHINE_ARGUMENTS: &str =
    "-accel kvm -M pc -cpu host -nodefaults -display none -serial stdio";

/// Returns the first line of QEMU's `--version`. Fails if QEMU is not installed.
pub(crate) fn version() -> Result<String> {
    let output = Command::new(PROGRAM).arg("--version").output();
    let output = output.context("cannot run QEMU; install qemu-system-x86")?;
    Ok(String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or_default().to_owned())
}

/// Returns the arguments that make a VMM serve QMP at `socket`, without waiting for a client.
pub(crate) fn qmp_arguments(socket: &Path) -> [String; 2] {
    // QEMU's option syntax escapes a comma by doubling it.
    let path = socket.to_string_lossy().replace(',', ",,");
    ["-qmp".into(), format!("unix:{path},server=on,wait=off")]
}

/// A QEMU process, with its guest's console and a connection to its QMP socket.
pub(crate) struct QemuProcess {
    _process: Process,
    pub(crate) console: Console,
    qmp: BufReader<UnixStream>,
}

impl QemuProcess {
    /// Spawns QEMU with the probe as its kernel and with extra `arguments`, and connects to it.
    pub(crate) fn spawn(testbed: &Testbed, memory_mib: usize, arguments: &[&str]) -> Result<Self> {
        let socket = testbed.unique_path("qmp");
        let mut command = Command::new(PROGRAM);
        command.args(MACHINE_ARGUMENTS.split(' '));
        command.args(["-m", &memory_mib.to_string(), "-kernel"]).arg(testbed.probe_kernel());
        command.args(arguments).args(qmp_arguments(&socket));
        let (mut process, console) = Process::spawn(testbed, "qemu", &mut command)?;
        let qmp = BufReader::new(process.wait_until_ready(|| UnixStream::connect(&socket).ok())?);
        let mut qemu = Self { _process: process, console, qmp };
        qemu.execute("qmp_capabilities", json!({}))?;
        Ok(qemu)
    }

    /// Runs a QMP command, and returns its result. The greeting and events are skipped.
    pub(crate) fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let request = json!({ "execute": command, "arguments": arguments });
        self.qmp.get_mut().write_all(format!("{request}\n").as_bytes())?;
        for line in (&mut self.qmp).lines() {
            let reply: Value = serde_json::from_str(&line?)?;
            ensure!(reply["error"].is_null(), "QEMU refused {command}: {}", reply["error"]["desc"]);
            if let Some(result) = reply.get("return") {
                return Ok(result.clone());
            }
        }
        bail!("QEMU exited during {command}")
    }

    pub(crate) fn lift_bandwidth_limit(&mut self) -> Result<()> {
        self.execute("migrate-set-parameters", json!({ "max-bandwidth": UNLIMITED_BANDWIDTH }))
            .map(drop)
    }

    /// Waits until a migration in either direction has completed.
    pub(crate) fn wait_for_migration(&mut self) -> Result<()> {
        loop {
            let migration = self.execute("query-migrate", json!({}))?;
            match migration["status"].as_str() {
                Some("completed") => return Ok(()),
                Some("failed") => bail!("QEMU's migration failed: {migration}"),
                _ => std::thread::sleep(POLL_INTERVAL),
            }
        }
    }
}
