//! Migrates the probe under the installed QEMU, with all of its RAM local.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use harness::Testbed;
use images::{Console, Probe};
use serde_json::{Value, json};

use super::runner::Contender;
use crate::qemu::{POLL_INTERVAL, QemuProcess};

/// A pre-copy migration that takes longer is cancelled, and reported as not converging.
pub(super) const CONVERGENCE_TIMEOUT: Duration = Duration::from_secs(25);

/// QEMU's modes of migration.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum QemuMode {
    PreCopy,
    PostCopy,
}

impl QemuProcess {
    /// Sets the capabilities for `mode`, and lifts the bandwidth limit. Both sides need this.
    fn configure(&mut self, mode: QemuMode) -> Result<()> {
        let capabilities = ["postcopy-ram", "postcopy-preempt"]
            .map(|name| json!({ "capability": name, "state": mode == QemuMode::PostCopy }));
        self.execute("migrate-set-capabilities", json!({ "capabilities": capabilities }))?;
        self.lift_bandwidth_limit()
    }

    fn query_migrate(&mut self) -> Result<Value> {
        self.execute("query-migrate", json!({}))
    }
}

/// A probe guest under QEMU.
pub(super) struct Qemu<'a> {
    testbed: &'a Testbed,
    memory_mib: usize,
    /// The process that has the guest.
    vm: QemuProcess,
    /// The next migration's destination, or the last one's source.
    peer: Option<QemuProcess>,
}

impl<'a> Qemu<'a> {
    pub(super) fn boot(testbed: &'a Testbed, memory_mib: usize) -> Result<Self> {
        let mut vm = QemuProcess::spawn(testbed, memory_mib, &[])?;
        Probe(&mut vm.console).wait_until_ready()?;
        Ok(Self { testbed, memory_mib, vm, peer: None })
    }
}

impl Contender for Qemu<'_> {
    type Mode = QemuMode;

    /// QEMU's guest has all of its RAM when the migration completes. A lower throughput that lasts is
    /// more likely the host's doing, and to count it for long would flatter brickvm.
    const MAX_RECOVERY: Duration = Duration::from_secs(2);

    fn console(&mut self) -> &mut Console {
        &mut self.vm.console
    }

    fn prepare(&mut self, mode: QemuMode) -> Result<()> {
        // The last source's RAM is freed before the next destination takes its own.
        self.peer = None;
        let mut destination =
            QemuProcess::spawn(self.testbed, self.memory_mib, &["-incoming", "defer"])?;
        destination.configure(mode)?;
        destination.execute("migrate-incoming", json!({ "uri": "tcp:127.0.0.1:0" }))?;
        self.peer = Some(destination);
        self.vm.configure(mode)
    }

    fn migrate(&mut self, mode: QemuMode) -> Result<bool> {
        let incoming = self.peer.as_mut().context("there is no destination")?.query_migrate()?;
        let port =
            incoming["socket-address"][0]["port"].as_str().context("QEMU does not listen")?;
        let start = Instant::now();
        self.vm.execute("migrate", json!({ "uri": format!("tcp:127.0.0.1:{port}") }))?;
        if mode == QemuMode::PostCopy {
            self.vm.execute("migrate-start-postcopy", json!({}))?;
        }
        loop {
            let migration = self.vm.query_migrate()?;
            match migration["status"].as_str() {
                Some("completed") => return Ok(true),
                Some("cancelled") => return Ok(false),
                Some("failed" | "postcopy-paused") => bail!("QEMU's migration failed: {migration}"),
                Some("active") if start.elapsed() > CONVERGENCE_TIMEOUT => {
                    self.vm.execute("migrate_cancel", json!({}))?;
                }
                _ => thread::sleep(POLL_INTERVAL),
            }
        }
    }

    fn switch_over(&mut self) -> Result<&mut Console> {
        let peer = self.peer.as_mut().context("there is no destination")?;
        std::mem::swap(&mut self.vm, peer);
        Ok(&mut peer.console)
    }
}
