//! The commands that take checkpoints of a VM, and that start a VM from one.

use std::path::Path;
use std::sync::Arc;

use vm_types::{ScheduleReport, ScheduleSettings};

use super::Vmm;
use crate::checkpoint::{self, CheckpointError, LoadAs};
use crate::{Overrides, Result};

impl Vmm {
    /// Takes a checkpoint of the VM, which may be running, and returns once that is complete. It
    /// replaces the VM's last checkpoint at `path`, which stays whole until then. A new one gets
    /// the hexadecimal `id`, or else a random one.
    pub fn create_checkpoint(&self, path: &Path, id: Option<&str>) -> Result<()> {
        let _operation = self.shared.lock_operation("a checkpoint")?;
        self.config().check_savable()?;
        checkpoint::create(&*self.shared.machine()?, &self.config(), self.settings(), path, id)
    }

    /// Loads a VM from the checkpoint at `path`, and resumes it if `run` is set.
    pub fn load_checkpoint(
        &self,
        path: &Path,
        role: LoadAs,
        overrides: &Overrides,
        run: bool,
    ) -> Result<()> {
        let operation = self.shared.lock_idle("the loading of a checkpoint")?;
        let loaded = checkpoint::load(path, role, overrides, &self.shared.host)?;
        let machine = Arc::new(loaded.machine);
        loaded.handover.apply(&machine, &self.shared)?;
        machine.acquire_and_run(run)?;
        operation.install(machine, loaded.config);
        self.shared.state.lock().listener = None;
        Ok(())
    }

    /// Takes one checkpoint after another from now on, and returns once the first is complete.
    pub fn start_schedule(&self, settings: ScheduleSettings) -> Result<()> {
        let _operation = self.shared.lock_operation("a checkpoint")?;
        self.config().check_savable()?;
        checkpoint::start_schedule(&self.shared.machine()?, &self.config(), &self.shared, settings)
    }

    /// Ends the schedule, and sends the packets that it holds. Its last checkpoint stays.
    pub fn stop_schedule(&self) -> Result<()> {
        let _operation = self.shared.lock_operation("a change of schedule")?;
        checkpoint::stop_schedule(&*self.shared.machine()?)
    }

    /// Reports the schedule of checkpoints. Fails if there is none.
    pub fn schedule(&self) -> Result<ScheduleReport> {
        let machine = self.shared.machine()?;
        Ok(machine.checkpoints.schedule_report(&machine).ok_or(CheckpointError::NoSchedule)?)
    }
}
