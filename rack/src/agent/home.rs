//! The folder of a VM or a checkpoint, on the storage that the hosts share.
//!
//! | In a VM's folder | Holds |
//! |---|---|
//! | `diskN.qcow2`, `nvram` | Its private disks, and its UEFI variables |
//! | `protection` | The checkpoint that its schedule keeps up to date |
//! | `taken-ID` | The disks of its last other checkpoint, of which the next copies only the changes |
//! | `origin` | The checkpoint that it is being cloned from |
//!
//! A VMM sees only its own folder. So the agent passes a checkpoint from one folder to another, with hard
//! links to the layers of its disks. A VMM can make no symbolic link that would lead the agent elsewhere.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, lchown};
use std::path::{Path, PathBuf};

use super::{AgentSettings, sandbox};
use crate::messages::Home;

/// The name of a checkpoint's file within its folder.
const CHECKPOINT_FILE: &str = "checkpoint";
/// The most bytes that are copied of a checkpoint's file or of UEFI variables.
const MAX_SMALL_FILE: u64 = 4 << 20;

/// A folder that belongs to a family's user.
pub(super) struct HomeFolder {
    pub(super) path: PathBuf,
    pub(super) user: Option<u32>,
}

/// Returns a function for `map_err` that names the `path` in an error.
pub(super) fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |cause| io::Error::new(cause.kind(), format!("cannot use {path:?}: {cause}"))
}

impl HomeFolder {
    pub(super) fn new(home: &Home, settings: &AgentSettings) -> Self {
        Self {
            path: settings.homes().join(&*home.folder),
            user: sandbox::user_for(home.family, settings),
        }
    }

    pub(super) fn subfolder(&self, name: impl AsRef<Path>) -> Self {
        Self { path: self.path.join(name), user: self.user }
    }

    pub(super) fn disk(&self, index: usize) -> PathBuf {
        self.path.join(format!("disk{index}.qcow2"))
    }

    pub(super) fn checkpoint(&self) -> PathBuf {
        self.path.join(CHECKPOINT_FILE)
    }

    /// Creates the folder and its parents, unless they exist.
    pub(super) fn create(&self) -> io::Result<()> {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&self.path);
        created.and_then(|()| lchown(&self.path, self.user, self.user)).map_err(at(&self.path))
    }

    /// Fails, and says what is likely wrong, if the folder is missing.
    pub(super) fn require(&self) -> io::Result<()> {
        let cause = format!("{:?} is missing; all hosts must share their images folder", self.path);
        if self.path.is_dir() { Ok(()) } else { Err(io::Error::other(cause)) }
    }

    /// Removes the folder with all that it holds, if it exists.
    pub(super) fn remove(&self) -> io::Result<()> {
        match fs::remove_dir_all(&self.path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(at(&self.path)(error)),
            _ => Ok(()),
        }
    }

    /// Removes the files and folders whose names are `unwanted`, as far as that works.
    pub(super) fn remove_entries(&self, unwanted: impl Fn(&str) -> bool) {
        for entry in fs::read_dir(&self.path).into_iter().flatten().flatten() {
            if entry.file_name().to_str().is_some_and(&unwanted) {
                let _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
            }
        }
    }

    /// Makes the small file `name` a durable copy of `source`.
    pub(super) fn copy_in(&self, source: &Path, name: &str) -> io::Result<()> {
        let (path, staging) = (self.path.join(name), self.path.join(format!("{name}.copy")));
        let mut contents = File::open(source).map_err(at(source))?.take(MAX_SMALL_FILE);
        let mut copy = || {
            let _ = fs::remove_file(&staging);
            let mut file =
                File::options().write(true).create_new(true).mode(0o600).open(&staging)?;
            io::copy(&mut contents, &mut file).and_then(|_| file.sync_all())?;
            lchown(&staging, self.user, self.user).and_then(|()| fs::rename(&staging, &path))?;
            File::open(&self.path)?.sync_all()
        };
        copy().map_err(at(&path))
    }

    /// Makes this folder hold the same checkpoint as `source`, and nothing else.
    pub(super) fn link_checkpoint(&self, source: &Self) -> io::Result<()> {
        source.require().and_then(|()| self.remove()).and_then(|()| self.create())?;
        for disks in fs::read_dir(&source.path)?.flatten() {
            if disks.file_type()?.is_dir()
                && disks.path().extension().is_some_and(|found| found == "disks")
            {
                let target = self.subfolder(disks.file_name());
                target.create()?;
                for layer in fs::read_dir(disks.path())?.flatten() {
                    fs::hard_link(layer.path(), target.path.join(layer.file_name()))
                        .map_err(at(&layer.path()))?;
                }
                File::open(&target.path)?.sync_all()?;
            }
        }
        self.copy_in(&source.checkpoint(), CHECKPOINT_FILE)
    }
}
