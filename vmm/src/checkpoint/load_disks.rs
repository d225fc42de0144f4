//! Gives a VM that starts from a checkpoint its writable disks: new ones for a clone, and for a
//! take-over the VM's own, put back as they were.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use devices::{Disk, HostError};
use disk_path::DiskFormat;

use super::disks::DiskHistory;
use super::{CheckpointError, disk_folder};
use crate::{Drive, Error, Result};

/// How long a fenced VMM gets to notice that, and to close a disk.
const UNLOCK_TIMEOUT: Duration = Duration::from_millis(500);
const UNLOCK_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A disk as a checkpoint has it.
pub(super) struct SavedDisk<'a> {
    pub(super) id: &'a str,
    pub(super) folder: &'a Path,
    /// The names of its layers, from the base up.
    pub(super) layers: &'a [String],
}

/// The files and folders that have been made for a clone. They are removed unless they are kept.
#[derive(Default)]
pub(super) struct Created {
    files: Vec<PathBuf>,
    folders: Vec<PathBuf>,
}

impl Created {
    pub(super) fn keep(mut self) {
        self.files.clear();
        self.folders.clear();
    }
}

impl Drop for Created {
    fn drop(&mut self) {
        self.files.iter().for_each(|path| _ = fs::remove_file(path));
        self.folders.iter().for_each(|folder| _ = disk_folder::remove(folder));
    }
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

impl SavedDisk<'_> {
    fn error(&self) -> impl Fn(HostError) -> Error {
        Error::device("drive", self.id)
    }

    fn top(&self) -> Result<&str> {
        let top = self.layers.last().map(String::as_str);
        Ok(top.ok_or_else(|| CheckpointError::drive(self.id, "the checkpoint has no copy of it"))?)
    }

    pub(super) fn path(&self) -> Result<PathBuf> {
        self.top().map(|top| self.folder.join(top))
    }

    /// Opens and locks the disk, for reading.
    pub(super) fn open(&self) -> Result<Disk> {
        if !self.folder.exists() {
            let cause = format!(
                "its folder {:?} is missing; keep that beside the checkpoint's file",
                self.folder
            );
            return Err(CheckpointError::drive(self.id, cause).into());
        }
        let disk = Disk::open(&self.path()?, Some(DiskFormat::Qcow2), true, Duration::ZERO);
        disk.and_then(|disk| disk.lock().map(|()| disk)).map_err(self.error())
    }

    /// Creates a file at `path` that has the disk's contents, and needs no other file.
    pub(super) fn copy_to(&self, path: &Path, format: DiskFormat) -> Result<()> {
        let source = self.open()?;
        let target = Disk::create(path, source.size(), format, None).map_err(self.error())?;
        target
            .restore_from(&source)
            .map_err(self.error())
            .inspect_err(|_| _ = fs::remove_file(path))
    }

    /// Creates a clone's disk, as an overlay on links to the layers, and points `drive` to it. It is
    /// put in the `temporary` folder, or with `None` at the drive's path, where it outlasts the clone.
    pub(super) fn create_overlay(
        &self,
        drive: &mut Drive,
        temporary: Option<&Path>,
        created: &mut Created,
    ) -> Result<Option<DiskHistory>> {
        let (path, folder) = match temporary {
            Some(folder) => (folder.join(disk_folder::new_layer_name()), folder.to_owned()),
            None => (drive.path.clone(), with_suffix(&drive.path, ".layers")),
        };
        if disk_path::is_url(&path) || (temporary.is_none() && (path.exists() || folder.exists())) {
            let cause = format!("a clone gets a disk of its own, so {path:?} must name a new file");
            return Err(CheckpointError::drive(self.id, cause).into());
        }
        disk_folder::create(&folder).map_err(CheckpointError::folder(&folder))?;
        created.folders.push(folder.clone());
        (drive.path, drive.format) = (path.clone(), Some(DiskFormat::Qcow2));
        if disk_folder::link(self.layers, self.folder, &folder).is_err() {
            // Hard links cannot cross file systems.
            self.copy_to(&path, DiskFormat::Qcow2)?;
            created.files.push(path);
            let _ = fs::remove_dir(&folder);
            return Ok(None);
        }
        let linked = SavedDisk { folder: &folder, ..*self };
        let top = linked.path()?;
        let backing = top.strip_prefix(path.parent().unwrap_or(&path)).ok().and_then(Path::to_str);
        let backing =
            backing.ok_or_else(|| CheckpointError::drive(self.id, "its path is not UTF-8"))?;
        Disk::create(
            &path,
            linked.open()?.size(),
            DiskFormat::Qcow2,
            Some((backing, DiskFormat::Qcow2)),
        )
        .map_err(self.error())?;
        created.files.push(path);
        Ok(Some(DiskHistory::inherited(&folder, self.layers)))
    }

    /// Fails if [`Self::restore`] could not keep the VM's former owner, or any other process, away
    /// from `drive`. `owner` is the lineage's id.
    pub(super) fn check_restorable(
        &self,
        drive: &Drive,
        owner: u32,
        force: bool,
        timeout: Duration,
    ) -> Result<()> {
        let refuse = |cause: String| Err(CheckpointError::drive(self.id, cause).into());
        let path = &drive.path;
        if !disk_path::is_url(path) && !path.exists() {
            return match path.starts_with("/dev") {
                true => refuse(format!("the device {path:?} is missing")),
                false => self.check_replaceable(path),
            };
        }
        if !path.is_file() && !force {
            return refuse(format!(
                "{path:?} is not a file, so the old VMM cannot be kept from writing to it; if you are \
                 sure that it is dead, force the take-over"
            ));
        }
        let disk = drive.open(timeout)?;
        let size = self.open()?.size();
        if disk.size() != size {
            let cause = format!(
                "the guest's disk has {size} bytes, and {:?} has {}",
                drive.path,
                disk.size()
            );
            return refuse(cause);
        }
        if path.is_file() && disk.is_marked_by(owner) {
            self.check_replaceable(path)
        } else {
            disk.lock().map_err(self.error())
        }
    }

    /// Fails if there is a file at `path` that is not the VM's disk, whose `inode` is known. NFS
    /// shows the same inode numbers on all hosts.
    pub(super) fn check_same_file(&self, path: &Path, inode: Option<u64>) -> Result<()> {
        if !path.metadata().is_ok_and(|file| file.is_file() && Some(file.ino()) != inode) {
            return Ok(());
        }
        let cause = format!(
            "{path:?} is another file than the VM's disk, and would be overwritten; name a new file, \
             or force the take-over"
        );
        Err(CheckpointError::drive(self.id, cause).into())
    }

    /// Fails unless a file can be made beside `path`.
    pub(super) fn check_replaceable(&self, path: &Path) -> Result<()> {
        let staging = disk_folder::staging_file(&path.canonicalize().unwrap_or(path.to_owned()));
        let created = fs::File::create_new(&staging).and_then(|_| fs::remove_file(&staging));
        Ok(created.map_err(|cause| {
            CheckpointError::drive(self.id, format!("cannot create {path:?}: {cause}"))
        })?)
    }

    /// Gives the disk of `drive` the checkpoint's contents, once the VM's former owner is fenced.
    ///
    /// If that owner is frozen or cut off, it still has the disk open, and could write to it later.
    /// Then a new file takes the disk's name. `confirm` is called just before the disk is changed, and
    /// must fail if a later take-over has begun.
    pub(super) fn restore(
        &self,
        drive: &Drive,
        owner: u32,
        timeout: Duration,
        confirm: impl Fn() -> Result<()>,
    ) -> Result<DiskHistory> {
        let history = DiskHistory::inherited(self.folder, self.layers);
        if !disk_path::is_url(&drive.path) && !drive.path.exists() {
            let format = drive.format.or(DiskFormat::from_extension(&drive.path));
            return self
                .replace(&drive.path, format.unwrap_or(DiskFormat::Raw), confirm)
                .map(|()| history);
        }
        let (disk, start) = (drive.open(timeout)?, Instant::now());
        let is_file = drive.path.is_file();
        disk.invalidate_cache();
        loop {
            // This is asked first, because the owner may exit at any moment.
            let is_owner_s = disk.is_marked_by(owner);
            match disk.lock() {
                Err(HostError::Locked(_))
                    if start.elapsed() < if is_file { UNLOCK_TIMEOUT } else { timeout } =>
                {
                    thread::sleep(UNLOCK_POLL_INTERVAL);
                }
                Err(HostError::Locked(_)) if is_file && is_owner_s => {
                    return self.replace(&drive.path, disk.format(), confirm).map(|()| history);
                }
                result => break result.map_err(self.error())?,
            }
        }
        disk.mark_owner(owner);
        confirm()?;
        disk.restore_from(&self.open()?).map_err(self.error()).map(|()| history)
    }

    /// Puts a copy of the disk in the place of the file at `path`, if there is one.
    fn replace(
        &self,
        path: &Path,
        format: DiskFormat,
        confirm: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let path = path.canonicalize().unwrap_or(path.to_owned());
        let staging = disk_folder::staging_file(&path);
        self.copy_to(&staging, format)?;
        confirm().inspect_err(|_| _ = fs::remove_file(&staging))?;
        let rename = || -> io::Result<()> {
            if let Ok(old) = path.metadata() {
                fs::File::open(&staging)?.set_permissions(old.permissions())?;
            }
            fs::rename(&staging, &path)?;
            path.parent().map_or(Ok(()), disk_folder::sync)
        };
        Ok(rename().map_err(|cause| {
            CheckpointError::drive(self.id, format!("cannot replace {path:?}: {cause}"))
        })?)
    }
}
