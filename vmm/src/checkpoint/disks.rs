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

/// The file of a layer that is being written. It is removed unless it is kept.
struct NewLayer {
    name: String,
    path: Option<PathBuf>,
    /// The clusters of the layers that this one replaces.
    replaced: Clusters,
    /// The open file, until the backup has it.
    target: Option<Disk>,
    backup: Option<Backup>,
}

impl Drop for NewLayer {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            let _ = fs::remove_file(path);
        }
    }
}

/// The copying of one disk for one checkpoint.
pub(super) struct DiskCopy {
    id: String,
    disk: Arc<Disk>,
    /// The layers that stay, in the checkpoint's folder.
    below: DiskHistory,
    has_linked: bool,
    new: Option<NewLayer>,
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
            let mut copy = Self { id: drive.id.clone(), disk, below, has_linked, new: None };
            copy.create_layer_if_needed()?;
            copies.push(copy);
        }
        Ok(copies)
    }

    fn create_layer_if_needed(&mut self) -> Result<()> {
        let changed = self.disk.changes().unwrap_or_default();
        if self.new.is_some() || (changed.count() == 0 && !self.below.layers.is_empty()) {
            return Ok(());
        }
        let replaced = self.below.make_room(changed);
        let name = disk_folder::new_layer_name();
        let path = self.below.folder.join(&name);
        let backing = self.below.names().last().map(String::as_str);
        let new = self.new.insert(NewLayer {
            name,
            path: Some(path.clone()),
            replaced,
            target: None,
            backup: None,
        });
        let target = Disk::create(&path, self.disk.size(), DiskFormat::Qcow2, backing);
        new.target = Some(target.map_err(Error::device("drive", &self.id))?);
        Ok(())
    }

    /// Fixes the contents that the copy will have. No request may be in flight.
    pub(super) fn freeze(&mut self) -> Result<()> {
        self.create_layer_if_needed()?;
        if let Some(new) = &mut self.new {
            let differing = Some(&new.replaced).filter(|_| !self.below.layers.is_empty());
            new.backup = new.target.take().map(|target| self.disk.start_backup(target, differing));
        }
        Ok(())
    }

    /// Completes the copy while the guest runs on, and records it in `histories`. Returns the drive's
    /// id, and the names of its layers.
    pub(super) fn finish(
        mut self,
        histories: &mut BTreeMap<String, DiskHistory>,
    ) -> Result<(String, Vec<String>)> {
        let folder = &self.below.folder;
        // This comes first: once the backup has finished, the dirty bitmap refers to the new layer.
        if self.has_linked || self.new.is_some() {
            disk_folder::sync(folder).map_err(CheckpointError::folder(folder))?;
        }
        if let Some(new) = &mut self.new {
            let backup = new.backup.take().expect("the disk has been frozen");
            let clusters = backup.finish().map_err(Error::device("drive", &self.id))?;
            new.path = None;
            self.below.layers.push(Layer { name: new.name.clone(), clusters: Some(clusters) });
        }
        let names = self.below.names().cloned().collect();
        histories.insert(self.id.clone(), self.below);
        Ok((self.id, names))
    }
}
