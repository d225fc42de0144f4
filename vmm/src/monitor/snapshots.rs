//! The commands that save a VM to a snapshot or a stream, and load it from there.

use std::fs::File;
use std::path::Path;

use super::{Vmm, stalls};
use crate::migration::streaming;
use crate::snapshot::Snapshot;
use crate::{Error, Overrides, Result};

impl Vmm {
    /// Saves the VM to the files `state` and `memory`. Fails unless it is paused. With `is_diff`, only the
    /// pages that have changed since the last snapshot was made or loaded are written.
    pub fn create_snapshot(&self, state: &Path, memory: &Path, is_diff: bool) -> Result<()> {
        let _operation = self.shared.lock_operation("a snapshot")?;
        let machine = self.shared.machine()?;
        if machine.is_running() {
            return Err(Error::NotPaused);
        }
        self.config().check_savable().and(self.config().check_migratable())?;
        Snapshot::create(&machine, self.config(), state, memory, is_diff)
    }

    /// Loads the VM from a snapshot, and resumes it if `run` is set. Its RAM goes onto bricks if
    /// remote memory has been configured.
    pub fn load_snapshot(
        &self,
        state: &Path,
        memory: &Path,
        overrides: &Overrides,
        run: bool,
    ) -> Result<()> {
        let operation = self.shared.lock_idle("the loading of a snapshot")?;
        let mut snapshot = Snapshot::open(state, memory)?;
        let config = &mut snapshot.manifest.config;
        config.remote_memory = self.config().remote_memory;
        config.track_dirty_pages = overrides.track_dirty_pages;
        self.settings().apply_defaults(config);
        config.check_savable().and(overrides.apply(config))?;
        // With other disks, this is a copy of the VM.
        match &mut config.firmware {
            Some(firmware) if overrides.variables.is_some() => firmware.variables_read_only = false,
            _ if !overrides.drives.is_empty() => config.detach_variables(),
            _ => {}
        }
        let machine = snapshot.restore(memory, overrides.stale_clocks, &self.shared.host)?;
        machine.acquire_and_run(run)?;
        operation.install(machine.into(), snapshot.manifest.config);
        let mut state = self.shared.state.lock();
        (state.listener, state.was_loaded) = (None, true);
        Ok(())
    }

    /// Starts to save the VM to `output`, which may be a pipe. [`Self::migration`] reports the progress.
    /// The VM stays paused afterwards, with its disks unlocked.
    pub fn save_stream(&self, output: File) -> Result<()> {
        self.config().check_savable().and(self.config().check_migratable())?;
        let operation = self.shared.lock_operation("a migration")?;
        stalls::check_before_migration(&*self.shared.machine()?, &self.shared.host.observers)?;
        streaming::save(operation, self.config(), output)
    }

    /// Starts to load a VM that [`Self::save_stream`] has saved. [`Self::migration`] reports the progress.
    pub fn load_stream(&self, input: File, overrides: Overrides) -> Result<()> {
        streaming::restore(self.shared.lock_idle("a migration")?, input, overrides)
    }
}
