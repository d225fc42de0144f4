//! What can be done with a checkpoint without a VM: showing, deleting, repairing and exporting it.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{self, Path, PathBuf};
use std::time::SystemTime;

use disk_path::DiskFormat;
use net::Endpoint;
use remote_mem::{
    Checkpoint, CheckpointId, CheckpointPlacement, HeldCheckpoint, LeaseSettings, PAGE_SIZE, Page,
    SEGMENT_SIZE,
};
use vm_types::ScheduleSettings;

use super::load_disks::SavedDisk;
use super::{CheckpointError, SavedVm, disk_folder, file};
use crate::snapshot::Snapshot;
use crate::{Error, Result, Settings, VmConfig};

/// A checkpoint, found by its file.
pub struct CheckpointFile {
    path: PathBuf,
    checkpoint: Checkpoint,
    settings: LeaseSettings,
}

/// A description of a checkpoint's newest state.
#[non_exhaustive]
pub struct CheckpointSummary {
    /// The id under which bricks list the checkpoint.
    pub id: CheckpointId,
    /// When the state was frozen.
    pub taken: SystemTime,
    /// The VM's configuration.
    pub config: VmConfig,
    /// The RAM that the guest had, in MiB.
    pub memory_mib: usize,
    /// How much of that was not zeros, in bytes.
    pub stored_bytes: u64,
    /// The number of copies that each segment should have.
    pub replicas: usize,
    /// The number of copies that the segment with the fewest has.
    pub fewest_replicas: usize,
    /// What each brick has.
    pub placement: Vec<CheckpointPlacement>,
    /// The id of each writable drive, and the qcow2 file that has its contents.
    pub disks: Vec<(String, PathBuf)>,
    /// The schedule that took the checkpoint, if one did.
    pub schedule: Option<ScheduleSettings>,
}

impl CheckpointFile {
    /// Reads the file at `path`. Its bricks are reached with the credentials in `settings`.
    pub fn open(path: &Path, settings: &Settings) -> Result<Self> {
        let path = file::resolve(path)?;
        Ok(Self { checkpoint: file::read(&path)?, path, settings: settings.lease_settings() })
    }

    fn folder(&self) -> PathBuf {
        disk_folder::of_checkpoint(&self.path, &self.checkpoint)
    }

    fn hold(&self) -> Result<(HeldCheckpoint, SavedVm)> {
        let held = HeldCheckpoint::open(&self.checkpoint, &self.settings)?;
        let saved = SavedVm::decode(&held, &self.path)?;
        Ok((held, saved))
    }

    /// Asks the bricks for the checkpoint's newest state. Fails if a clone could not find all of it.
    pub fn summary(&self) -> Result<CheckpointSummary> {
        let ((held, saved), folder) = (self.hold()?, self.folder());
        let top = |(id, layers): (String, Vec<String>)| Some((id, folder.join(layers.last()?)));
        let manifest = saved.manifest;
        Ok(CheckpointSummary {
            id: self.checkpoint.id(),
            taken: saved.taken,
            memory_mib: manifest.config.memory_mib + manifest.plugged.len() * (SEGMENT_SIZE >> 20),
            config: manifest.config,
            stored_bytes: (held.stored()?.count() * PAGE_SIZE) as u64,
            replicas: held.replicas(),
            fewest_replicas: held.fewest_replicas(),
            placement: held.placement(),
            disks: saved.disks.into_iter().filter_map(top).collect(),
            schedule: saved.schedule,
        })
    }

    /// Frees the checkpoint on its bricks, and removes its disks and its file. Its clones are not
    /// disturbed. If a brick is silent, this fails and keeps the file, and can be called again.
    pub fn delete(self) -> Result<()> {
        self.checkpoint.delete(&self.settings)?;
        disk_folder::remove(&self.folder()).map_err(CheckpointError::folder(&self.folder()))?;
        Ok(file::remove(&self.path)?)
    }

    /// Gives each segment its replicas on `bricks`, or on the checkpoint's own if none are given, and
    /// takes the checkpoint off all others.
    pub fn repair(&self, bricks: &[Endpoint]) -> Result<()> {
        let wanted = if bricks.is_empty() { self.checkpoint.wanted() } else { bricks };
        let held = HeldCheckpoint::open_patiently(&self.checkpoint, &self.settings)?;
        held.repair(wanted, |repaired| Ok::<_, Error>(file::write(&self.path, repaired)?))
    }

    /// Creates `folder`, and writes the checkpoint into it as a snapshot that needs no brick: the
    /// files `state` and `memory`, and a qcow2 image for each writable drive.
    pub fn export(&self, folder: &Path) -> Result<()> {
        let folder = path::absolute(folder).map_err(CheckpointError::folder(folder))?;
        let (held, saved) = self.hold()?;
        let created = DirBuilder::new().mode(0o700).create(&folder);
        created.map_err(|cause| CheckpointError::Export { path: folder.clone(), cause })?;
        self.export_into(&folder, &held, saved).inspect_err(|_| _ = fs::remove_dir_all(&folder))
    }

    fn export_into(&self, folder: &Path, held: &HeldCheckpoint, saved: SavedVm) -> Result<()> {
        let SavedVm { mut manifest, state, disks, .. } = saved;
        manifest.config.detach_variables();
        let own_folder = self.folder();
        // All are opened at once, because a schedule may soon remove their files.
        let open = |(id, layers): (&'_ String, &Vec<String>)| {
            Ok((id.clone(), SavedDisk { id, folder: &own_folder, layers }.open()?))
        };
        for (id, source) in disks.iter().map(open).collect::<Result<Vec<_>>>()? {
            let path = folder.join(format!("{id}.qcow2"));
            devices::Disk::create(&path, source.size(), DiskFormat::Qcow2, None)
                .and_then(|target| target.restore_from(&source))
                .map_err(Error::device("drive", &id))?;
            for drive in manifest.config.drives.iter_mut().filter(|drive| drive.id == id) {
                (drive.path, drive.format) = (path.clone(), Some(DiskFormat::Qcow2));
            }
        }
        let read = |first, pages: &mut _| Ok(held.read(Page::new(first), pages)?);
        Snapshot::export(manifest, state, read, &folder.join("state"), &folder.join("memory"))
    }
}
