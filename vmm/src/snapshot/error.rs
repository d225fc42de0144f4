//! The errors of making and of loading a snapshot.

use std::io;
use std::path::{Path, PathBuf};

use crate::stored_format::FrameError;

/// Why a snapshot cannot be made or used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum SnapshotError {
    #[error("cannot write the snapshot file {path:?}: {cause}")]
    Write { path: PathBuf, cause: io::Error },
    #[error("cannot read the snapshot file {path:?}: {cause}")]
    Read { path: PathBuf, cause: io::Error },
    #[error(
        "{0:?} is not the state file of a brickvm snapshot; those of other VMMs cannot be loaded"
    )]
    Foreign(PathBuf),
    #[error("the snapshot has format version {0}, and this program knows 1; use a later brickvm")]
    Version(u32),
    #[error("the snapshot file {path:?} is damaged or truncated: {cause}")]
    Damaged { path: PathBuf, cause: String },
    #[error("a diff snapshot is not possible: {0}")]
    NoDiff(&'static str),
    #[error(
        "the snapshot is a diff, and {0:?} lacks the pages of those before it; merge them first"
    )]
    Unmerged(PathBuf),
}

pub(super) fn damaged(path: &Path, cause: impl ToString) -> SnapshotError {
    SnapshotError::Damaged { path: path.to_owned(), cause: cause.to_string() }
}

pub(super) fn write_error(path: &Path) -> impl Fn(io::Error) -> SnapshotError {
    |cause| SnapshotError::Write { path: path.to_owned(), cause }
}

pub(super) fn read_error(path: &Path) -> impl Fn(io::Error) -> SnapshotError {
    |cause| SnapshotError::Read { path: path.to_owned(), cause }
}

pub(super) fn frame_error(path: &Path) -> impl Fn(FrameError) -> SnapshotError {
    |error| match error {
        FrameError::Foreign => SnapshotError::Foreign(path.to_owned()),
        FrameError::Checksum => damaged(path, "its checksum is wrong"),
        FrameError::Version(version) => SnapshotError::Version(version),
    }
}
