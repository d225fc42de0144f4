//! Copies a VM's writable disks for a checkpoint: all of a disk the first time, and afterwards the
//! clusters that have changed, as a new layer.
//!
//! The guest goes on writing to the user's own file, so the checkpoint does not depend on that. A new
//! layer also takes the place of those below it that are not much larger, as in a log-structured
//! merge tree. So a chain stays short, and is never much larger than the disk's data.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use devices::{Backup, Clusters, Disk};
use disk_path::DiskFormat;
use remote_mem::Lease;
use serde::{Deserialize, Serialize};

use super::{CheckpointError, disk_folder};
use crate::machine::Machine;
use crate::{Error, Result, VmConfig};

/// A layer stays below a new one only if it has this many times more clusters.
const SIZE_RATIO: u64 = 4;
/// The most layers in a chain, which must be fewer than the backing files that a disk may have.
const MAX_LAYERS: usize = 24;

#[derive(Clone, Serialize, Deserialize)]
struct Layer {
    name: String,
    /// The clusters that the layer has, if this process wrote it.
    #[serde(skip)]
    clusters: Option<Clusters>,
}

/// The last copy of a disk, to which the disk's dirty bitmap refers.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct DiskHistory {
    folder: PathBuf,
    /// From the base up.
    layers: Vec<Layer>,
}

impl DiskHistory {
    /// Returns the history of a disk that equals the `layers` in `folder`.
    pub(super) fn inherited(folder: &Path, layers: &[String]) -> Self {
        let layers = layers.iter().map(|name| Layer { name: name.clone(), clusters: None });
        Self { folder: folder.to_owned(), layers: layers.collect() }
    }

    fn names(&self) -> impl Iterator<Item = &String> {
        self.layers.iter().map(|layer| &layer.name)
    }

    /// Removes the layers that a new one with the `changed` clusters should replace, and returns the
    /// clusters that it must have for that.
    fn make_room(&mut self, mut changed: Clusters) -> Clusters {
        while let Some(Layer { clusters: Some(top), .. }) = self.layers.last()
            && top.count() <= SIZE_RATIO * changed.count().max(SIZE_RATIO)
        {
            changed.add(top);
            self.layers.pop();
        }
        if self.layers.len() >= MAX_LAYERS {
            self.layers.clear();
        }
        changed
    }
}

/// Lets a take-over tell that the process which has a disk locked is the one that it fences.
pub(super) fn mark_owner(machine: &Machine, lease: &Lease) {
    machine.backends.disks().for_each(|disk| disk.mark_owner(lease.lineage_id()));
}

/// The copying of one disk for one checkpoint.
pub(super) struct DiskCopy {
    id: String,
    disk: Arc<Disk>,
    /// The layers that stay, in the checkpoint's folder.
    below: DiskHistory,
    has_linked: bool,
    /// The contents of the new layer, once the disk is frozen and if it has changed.
    backup: Option<Backup>,
}

impl DiskCopy {
    /// Prepares a copy of each writable disk in `folder`, while the guest runs.
    pub(super) fn prepare_all(
        machine: &Machine,
        config: &VmConfig,
        histories: &BTreeMap<String, DiskHistory>,
        folder: &Path,
    ) -> Result<Vec<Self>> {
        let mut copies = Vec::new();
        for drive in config.drives.iter().filter(|drive| !drive.read_only) {
            disk_folder::create(folder).map_err(CheckpointError::folder(folder))?;
            let disk = machine.backends.drive(&drive.id).expect("it is not vhost-user").disk();
            let known = histories.get(&drive.id).filter(|_| disk.changes().is_some());
            let mut below = known.cloned().unwrap_or_default();
            // The last checkpoint may have been deleted, or be on another file system.
            let linked = disk_folder::link(below.names(), &below.folder, folder);
            if linked.is_err() {
                below.layers.clear();
            }
            below.folder = folder.to_owned();
            let has_linked = linked.unwrap_or(false);
            copies.push(Self { id: drive.id.clone(), disk, below, has_linked, backup: None });
        }
        Ok(copies)
    }

    /// Fixes the contents that the copy will have. No request may be in flight. This does no I/O.
    pub(super) fn freeze(&mut self) {
        let changed = self.disk.changes().unwrap_or_default();
        if changed.count() > 0 || self.below.layers.is_empty() {
            let replaced = self.below.make_room(changed);
            let differing = Some(&replaced).filter(|_| !self.below.layers.is_empty());
            self.backup = Some(self.disk.start_backup(differing));
        }
    }

    /// Writes the new layer to `path`, and returns its clusters.
    fn write_layer(&self, backup: Backup, path: &Path) -> Result<Clusters> {
        let (folder, error) = (&self.below.folder, Error::device("drive", &self.id));
        let backing = self.below.names().last().map(|name| (name.as_str(), DiskFormat::Qcow2));
        let target =
            Disk::create(path, self.disk.size(), DiskFormat::Qcow2, backing).map_err(&error)?;
        // This comes first: once the backup has finished, the dirty bitmap refers to the new layer.
        disk_folder::sync(folder).map_err(CheckpointError::folder(folder))?;
        backup.finish(&target).map_err(error)
    }

    /// Completes the copy, and returns the drive's id with its new history.
    fn finish(mut self) -> Result<(String, DiskHistory)> {
        let folder = &self.below.folder;
        if let Some(backup) = self.backup.take() {
            let name = disk_folder::new_layer_name();
            let path = folder.join(&name);
            let clusters =
                self.write_layer(backup, &path).inspect_err(|_| _ = fs::remove_file(&path))?;
            self.below.layers.push(Layer { name, clusters: Some(clusters) });
        } else if self.has_linked {
            disk_folder::sync(folder).map_err(CheckpointError::folder(folder))?;
        }
        Ok((self.id, self.below))
    }

    /// Completes all `copies` at once while the guest runs on, and records them in `histories`.
    /// Returns the names of each drive's layers.
    pub(super) fn finish_all(
        copies: Vec<Self>,
        histories: &mut BTreeMap<String, DiskHistory>,
    ) -> Result<BTreeMap<String, Vec<String>>> {
        let record = |thread: thread::ScopedJoinHandle<Result<(String, DiskHistory)>>| {
            let (id, history) = thread.join().expect("it does not panic")?;
            let names = history.names().cloned().collect();
            histories.insert(id.clone(), history);
            Ok((id, names))
        };
        thread::scope(|scope| {
            let threads =
                Vec::from_iter(copies.into_iter().map(|copy| scope.spawn(|| copy.finish())));
            // Every copy that has succeeded is recorded, even after one that has failed.
            Vec::from_iter(threads.into_iter().map(record)).into_iter().collect()
        })
    }
}
