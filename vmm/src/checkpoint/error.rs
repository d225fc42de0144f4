//! The errors of checkpoints.

use std::io;
use std::path::{Path, PathBuf};

/// Why a checkpoint cannot be taken or used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum CheckpointError {
    #[error("cannot write the checkpoint's file {path:?}: {cause}")]
    Write { path: PathBuf, cause: io::Error },
    #[error("cannot read the checkpoint's file {path:?}: {cause}")]
    Read { path: PathBuf, cause: io::Error },
    #[error("{0:?} is not the file of a brickvm checkpoint")]
    Foreign(PathBuf),
    #[error(
        "the checkpoint has format version {0}, which this program does not know; use a later brickvm"
    )]
    Version(u32),
    #[error("the checkpoint {path:?} is damaged or truncated: {cause}")]
    Damaged { path: PathBuf, cause: String },
    #[error(
        "{0:?} is the checkpoint of another VM; name another file, or delete that one with \
         `brickvm checkpoint delete`"
    )]
    OtherVm(PathBuf),
    #[error(
        "a checkpoint needs RAM that is paged from bricks, and this VM's is {0}; use a snapshot"
    )]
    NotPaged(&'static str),
    #[error("{0} cannot be frozen for a checkpoint, because a vhost-user back end serves it")]
    Unfreezable(String),
    #[error("cannot use the folder {path:?} for disks: {cause}")]
    Folder { path: PathBuf, cause: io::Error },
    #[error("cannot create the folder {path:?}: {cause}; an export needs a new one")]
    Export { path: PathBuf, cause: io::Error },
    #[error("cannot find the folder of the checkpoint's file {path:?}: {cause}")]
    NoFolder { path: PathBuf, cause: io::Error },
    #[error("drive {id}: {cause}")]
    Drive { id: String, cause: String },
    #[error("the path {0:?} is not UTF-8, which a checkpoint needs")]
    NotText(PathBuf),
    #[error("the checkpoint's file {0:?} is gone; put it back, or end the schedule")]
    Removed(PathBuf),
    #[error("the VM has no schedule of checkpoints")]
    NoSchedule,
    #[error("interval_ms must be from 1 to 86400000, which is a day")]
    Interval,
    #[error("a checkpoint's id is up to 16 hexadecimal digits")]
    Id,
    #[error("the VM's checkpoints go to {path:?}, which must be the same file here: {cause}")]
    NotShared { path: PathBuf, cause: String },
}

impl CheckpointError {
    pub(super) fn damaged(path: &Path, cause: impl ToString) -> Self {
        Self::Damaged { path: path.to_owned(), cause: cause.to_string() }
    }

    /// Returns a function for `map_err` that names the `folder` of disks.
    pub(super) fn folder(folder: &Path) -> impl Fn(io::Error) -> Self {
        |cause| Self::Folder { path: folder.to_owned(), cause }
    }

    pub(super) fn drive(id: &str, cause: impl ToString) -> Self {
        Self::Drive { id: id.to_owned(), cause: cause.to_string() }
    }
}
