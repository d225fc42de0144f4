//! The commands that query and change a running VM's drives and NICs.

use std::path::PathBuf;
use std::sync::Arc;

use devices::{BlockCounters, RateLimit, Stall};
use disk_path::DiskFormat;

use super::Vmm;
use crate::machine::Machine;
use crate::{ConfigError, Result};

impl Vmm {
    /// The ids of the drives whose requests are being retried, each with the reason.
    pub fn stalled_drives(&self) -> Vec<(String, Stall)> {
        let Ok(machine) = self.shared.machine() else { return Vec::new() };
        machine.backends.stalled_drives().collect()
    }

    /// The size in bytes of drive `id`, or `None` if there is no such drive or it uses vhost-user.
    pub fn drive_size(&self, id: &str) -> Option<u64> {
        Some(self.shared.machine().ok()?.backends.drive(id)?.disk().size())
    }

    /// What drive `id` has done, or zeros if there is no such drive.
    pub fn drive_counters(&self, id: &str) -> BlockCounters {
        let backend = self.shared.machine().ok().and_then(|machine| machine.backends.drive(id));
        backend.map(|backend| *backend.counters.lock()).unwrap_or_default()
    }

    /// The format that a running VM's drive has been opened with.
    pub fn drive_format(&self, id: &str) -> Option<DiskFormat> {
        Some(self.shared.machine().ok()?.backends.drive(id)?.disk().format())
    }

    /// The length of the chain of backing files of drive `id`, or 0 if there is no such drive.
    pub fn backing_depth(&self, id: &str) -> usize {
        let count =
            |machine: Arc<Machine>| Some(machine.backends.drive(id)?.disk().backing_depth());
        self.shared.machine().ok().and_then(count).unwrap_or(0)
    }

    /// Changes the rate limit of drive `id`. With a `path`, also replaces its disk, and tells the
    /// guest the new size.
    pub fn change_drive(
        &self,
        id: &str,
        path: Option<PathBuf>,
        change_limit: impl FnOnce(&mut RateLimit),
    ) -> Result<()> {
        let _operation = self.shared.lock_operation("a change of drive")?;
        let machine = self.shared.machine()?;
        let mut config = self.config();
        let drive = config.drives.iter_mut().find(|drive| drive.id == id);
        let drive = drive.ok_or_else(|| ConfigError::NoSuch("drive", id.into()))?;
        let backend = machine
            .backends
            .drive(id)
            .ok_or(ConfigError::VhostUser("a vhost-user drive is changed at its back end"))?;
        if let Some(path) = path {
            drive.format = drive.format.filter(|_| path == drive.path);
            drive.path = path;
            machine.while_paused(|| {
                machine.backends.wait_for_requests()?;
                // The same image may be opened again, to find its new size.
                machine.backends.sync_drive(id, &backend)?;
                drive.probe(self.settings().timeout)?;
                let disk = drive.open(self.settings().timeout)?;
                backend.disk().unlock();
                Ok(disk.lock().map(|()| backend.replace_disk(disk))?)
            })?;
        }
        change_limit(&mut drive.limit);
        backend.limiter.set_limit(drive.limit);
        self.shared.state.lock().config = config;
        Ok(())
    }

    /// Changes the rate limits of NIC `id`: first for receiving, then for sending.
    pub fn change_network_limits(
        &self,
        id: &str,
        change: impl FnOnce(&mut [RateLimit; 2]),
    ) -> Result<()> {
        let _operation = self.shared.lock_operation("a change of limits")?;
        let machine = self.shared.machine()?;
        let networks = &mut self.shared.state.lock().config.networks;
        let mut nics = networks.iter_mut().zip(machine.backends.nics());
        let (settings, nic) = nics
            .find(|(settings, _)| settings.id == id)
            .ok_or_else(|| ConfigError::NoSuch("network interface", id.into()))?;
        change(&mut settings.limits);
        for (limiter, limit) in nic.limiters.iter().zip(settings.limits) {
            limiter.set_limit(limit);
        }
        Ok(())
    }
}
