//! Builds a machine from a checkpoint: a clone, or the same VM in a take-over.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use devices::Clusters;
use remote_mem::{Checkpoint, Fork, HeldCheckpoint, LeaseSettings, Term, UserfaultSupport};

use super::load_disks::{Created, SavedDisk};
use super::{
    CheckpointError, CheckpointHandover, SavedVm, check_supported, disk_folder, file,
    with_absolute_paths,
};
use crate::host::Host;
use crate::machine::Machine;
use crate::{Drive, MacAddress, Overrides, Result, VmConfig};

/// How often loading starts again with a newer generation, if a schedule has removed the disks of
/// the one that it found.
const MAX_ATTEMPTS: usize = 8;

/// What a VM that is loaded from a checkpoint is to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoadAs {
    /// A new VM, with its own MAC addresses, vsock path and disks. The original is not disturbed.
    Clone,
    /// The same VM, whose present owner is fenced and stops.
    TakeOver {
        /// Whether to go on where that owner cannot be fenced for sure, because it is known to be dead.
        force: bool,
    },
}

/// A paused machine, and what [`CheckpointHandover::apply`] must be called on before it runs.
pub(crate) struct Loaded {
    pub(crate) machine: Machine,
    pub(crate) config: VmConfig,
    pub(crate) handover: CheckpointHandover,
}

/// Loads the checkpoint at `path`, and locks the VM's disks.
pub(crate) fn load(
    path: &Path,
    role: LoadAs,
    overrides: &Overrides,
    host: &Host,
) -> Result<Loaded> {
    let path = file::resolve(path)?;
    let loader = Loader { path, overrides, host, settings: host.settings.lease_settings() };
    match role {
        LoadAs::Clone => loader.clone_vm(),
        LoadAs::TakeOver { force } => loader.take_over(force),
    }
}

struct Loader<'a> {
    path: PathBuf,
    overrides: &'a Overrides,
    host: &'a Host,
    settings: LeaseSettings,
}

/// One generation of a checkpoint, with the overrides applied to its configuration.
struct Found {
    checkpoint: Checkpoint,
    held: HeldCheckpoint,
    saved: SavedVm,
    folder: PathBuf,
}

/// Writes a file that only its owner can read.
fn write_private(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    std::fs::File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(path)?
        .write_all(bytes)
}

impl Found {
    fn disk<'a>(&'a self, id: &'a str) -> SavedDisk<'a> {
        let layers = self.saved.disks.get(id).map_or(&[][..], Vec::as_slice);
        SavedDisk { id, folder: &self.folder, layers }
    }

    /// Returns the folder of a clone's temporary disks, if `drive` is one of those.
    fn clone_folder_of(&self, drive: &Drive) -> Option<&Path> {
        self.saved.clone_folder.as_deref().filter(|folder| drive.path.starts_with(folder))
    }

    fn config(&self) -> &VmConfig {
        &self.saved.manifest.config
    }
}

impl Loader<'_> {
    fn find(
        &self,
        open: fn(
            &Checkpoint,
            &LeaseSettings,
        ) -> std::result::Result<HeldCheckpoint, remote_mem::Error>,
    ) -> Result<Found> {
        let checkpoint = file::read(&self.path)?;
        let held = open(&checkpoint, &self.settings)?;
        let mut saved = SavedVm::decode(&held, &self.path)?;
        let config = &mut saved.manifest.config;
        if let Some(remote) = &mut config.remote_memory {
            remote.bricks = checkpoint.wanted().to_vec();
        }
        config.check_savable().and(self.overrides.apply(config))?;
        check_supported(config)?;
        *config = with_absolute_paths(config.clone())?;
        let folder = disk_folder::of_checkpoint(&self.path, &checkpoint);
        Ok(Found { checkpoint, held, saved, folder })
    }

    fn clone_vm(&self) -> Result<Loaded> {
        let mut attempts = 1..;
        let (mut found, mut config, handover, created) = loop {
            let found = self.find(HeldCheckpoint::open)?;
            match self.create_disks(&found) {
                Ok((config, handover, created)) => break (found, config, handover, created),
                Err(_)
                    if found.saved.schedule.is_some() && attempts.next() < Some(MAX_ATTEMPTS) => {}
                Err(error) => return Err(error),
            }
        };
        if self.overrides.variables.is_none() {
            config.detach_variables();
        }
        for nic in &mut config.networks {
            if self.overrides.macs.iter().all(|(id, _)| *id != nic.id) {
                nic.mac = MacAddress::default();
            }
        }
        if let Some(vsock) = config.vsock.as_mut().filter(|_| self.overrides.vsock.is_none()) {
            let number = getrandom::u32().expect("the kernel has a random source");
            vsock.path.set_file_name(format!("{number:08x}.vsock"));
        }
        config.validate()?;
        found.saved.manifest.config = config;
        let loaded = self.build(found, None, handover)?;
        created.keep();
        Ok(loaded)
    }

    /// Creates a clone's writable disks, and returns its configuration with their paths.
    fn create_disks(&self, found: &Found) -> Result<(VmConfig, CheckpointHandover, Created)> {
        let (mut config, mut created) = (found.config().clone(), Created::default());
        let (folder, mut handover) =
            (disk_folder::for_new_clone(&self.path), CheckpointHandover::default());
        for drive in config.drives.iter_mut().filter(|drive| !drive.read_only) {
            let id = drive.id.clone();
            let is_named = self.overrides.drives.iter().any(|named| named.drive_id == id);
            let temporary =
                (!is_named).then(|| handover.clone_folder.insert(folder.clone()).as_path());
            if let Some(history) = found.disk(&id).create_overlay(drive, temporary, &mut created)? {
                handover.disks.insert(id, (history, Clusters::default()));
            }
        }
        Ok((config, handover, created))
    }

    fn take_over(&self, force: bool) -> Result<Loaded> {
        let mut term = self.rehearse(force)?.held.fence()?;
        // The owner may have completed another generation before the fence.
        let found = loop {
            let found = self.find_fenceable(force)?;
            if !found.held.extend_fence(&mut term)? {
                break found;
            }
        };
        let (owner, timeout) = (found.checkpoint.lineage_id(), self.settings.timeout);
        let age = found.saved.taken.elapsed().unwrap_or_default();
        log::info!("taking the VM over as it was {:.1} s ago", age.as_secs_f64());
        let schedule = found.saved.schedule.clone();
        let mut handover = CheckpointHandover {
            files: vec![self.path.clone()],
            schedule: schedule
                .map(|settings| vm_types::ScheduleSettings { path: self.path.clone(), ..settings }),
            clone_folder: found.saved.clone_folder.clone(),
            is_taken_over: true,
            ..CheckpointHandover::default()
        };
        for drive in found.config().drives.iter().filter(|drive| !drive.read_only) {
            if let Some(folder) = found.clone_folder_of(drive) {
                disk_folder::create(folder).map_err(CheckpointError::folder(folder))?;
            }
            log::info!("drive {} goes back to its contents at the checkpoint", drive.id);
            let history = found
                .disk(&drive.id)
                .restore(drive, owner, timeout, || Ok(found.held.confirm(&term)?))?;
            handover.disks.insert(drive.id.clone(), (history, Clusters::default()));
        }
        // A frozen owner may have the file locked, so a copy takes its place.
        let firmware =
            found.config().firmware.as_ref().filter(|firmware| !firmware.variables_read_only);
        if let Some(path) = firmware.and_then(|firmware| firmware.variables.as_ref()) {
            let copy = path.with_extension("partial");
            let _ = std::fs::read(path)
                .and_then(|bytes| write_private(&copy, &bytes))
                .and_then(|()| std::fs::rename(&copy, path));
        }
        let loaded = self.build(found, Some(term), handover)?;
        loaded.machine.backends.announce();
        Ok(loaded)
    }

    /// Like [`Self::find`], but unless it is forced, fails if the VM may run on bricks that are silent.
    fn find_fenceable(&self, force: bool) -> Result<Found> {
        let found = self.find(HeldCheckpoint::open)?;
        if force || found.held.check_fenceable().is_ok() {
            return Ok(found);
        }
        let found = self.find(HeldCheckpoint::open_patiently)?;
        Ok(found.held.check_fenceable().map(|()| found)?)
    }

    /// Fails if the VM could not run here, while its present owner has not been disturbed yet. It
    /// builds the machine once, with local RAM that is never touched.
    fn rehearse(&self, force: bool) -> Result<Found> {
        let mut attempts = 1..;
        let found = loop {
            let found = self.find_fenceable(force)?;
            match self.check_disks(&found, force) {
                Ok(()) => break found,
                Err(_)
                    if found.saved.schedule.is_some() && attempts.next() < Some(MAX_ATTEMPTS) => {}
                Err(error) => return Err(error),
            }
        };
        found.held.check_forkable()?;
        UserfaultSupport::detect()?;
        let machine =
            Machine::rebuild(&found.saved.manifest.for_rehearsal(), None, true, self.host)?;
        machine.backends.lock_disks().map(|()| found)
    }

    fn check_disks(&self, found: &Found, force: bool) -> Result<()> {
        let (owner, timeout) = (found.checkpoint.lineage_id(), self.settings.timeout);
        found.config().drives.iter().filter(|drive| !drive.read_only).try_for_each(|drive| {
            let saved = found.disk(&drive.id);
            saved.open()?;
            let is_overridden = self.overrides.drives.iter().any(|new| new.drive_id == drive.id);
            if is_overridden && !force {
                saved.check_same_file(&drive.path, found.saved.inodes.get(&drive.id).copied())?;
            }
            if let Some(folder) = found.clone_folder_of(drive).filter(|folder| !folder.exists()) {
                return saved.check_replaceable(folder);
            }
            saved.check_restorable(drive, owner, force, timeout)
        })
    }

    /// Forks the checkpoint's memory, and builds the machine on it.
    fn build(
        &self,
        found: Found,
        term: Option<Term>,
        handover: CheckpointHandover,
    ) -> Result<Loaded> {
        let Found { held, saved: SavedVm { manifest, state, .. }, .. } = found;
        let is_take_over = term.is_some();
        let Fork { table, stored, .. } = held.fork(term)?;
        let machine = Machine::rebuild(&manifest, Some(table.clone()), is_take_over, self.host)
            .inspect_err(|_| table.release_best_effort(&self.settings))?;
        machine.ram.arm_release();
        let pager = machine.ram.pager().expect("the RAM is paged");
        pager.set_stored(stored)?;
        pager.start_evicting();
        machine.restore(&state, Duration::MAX)?;
        machine.begin_generation()?;
        machine.acquire_and_run(false)?;
        pager.warm_in_background(held.hot_pages())?;
        Ok(Loaded { machine, config: manifest.config, handover })
    }
}
