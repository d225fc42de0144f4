//! A shared segment's file: a [`SharedSegment`] in CBOR, in the frame of `stored_format.rs`. Only its
//! owner can read it, and it is replaced atomically.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use remote_mem::SharedSegment;

use crate::pending_file::{PendingFile, require_regular_file};
use crate::stored_format::{FrameError, StoredFormat};

pub(crate) const FORMAT: StoredFormat = StoredFormat { magic: *b"brickSHM", version: 1 };
/// The most bytes that are read of a file.
const MAX_SIZE: u64 = 64 << 10;

/// Why a shared segment's file cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum SharedFileError {
    #[error("cannot read the shared segment's file {0:?}: {1}")]
    Read(PathBuf, io::Error),
    #[error("cannot write the shared segment's file {0:?}: {1}")]
    Write(PathBuf, io::Error),
    #[error("{0:?} is not the file of a shared segment; `brickvm shared create` makes one")]
    Foreign(PathBuf),
    #[error("the shared segment's file {0:?} is damaged: {1}")]
    Damaged(PathBuf, String),
    #[error("the shared segment's file {0:?} has version {1}; use a later brickvm")]
    Version(PathBuf, u32),
}

type Result<T> = std::result::Result<T, SharedFileError>;

/// Decodes the `bytes` of a file. `path` is only for error messages.
pub(crate) fn parse(bytes: &[u8], path: &Path) -> Result<SharedSegment> {
    let damaged = |cause: String| SharedFileError::Damaged(path.into(), cause);
    let body = FORMAT.body(bytes).map_err(|error| match error {
        FrameError::Foreign => SharedFileError::Foreign(path.into()),
        FrameError::Checksum => damaged("its checksum is wrong".into()),
        FrameError::Version(version) => SharedFileError::Version(path.into(), version),
    })?;
    let segment: SharedSegment = net::decode(body).map_err(|cause| damaged(cause.to_string()))?;
    segment.validate().map_err(|cause| damaged(cause.to_string()))?;
    Ok(segment)
}

/// A shared segment's file that is about to be written. Making it first shows whether it can be.
pub struct SharedFile(PendingFile);

impl SharedFile {
    /// Reads the file at `path`.
    pub fn read(path: &Path) -> Result<SharedSegment> {
        let mut bytes = Vec::new();
        let read = require_regular_file(path)
            .and_then(File::open)
            .and_then(|file| file.take(MAX_SIZE).read_to_end(&mut bytes));
        read.map_err(|cause| SharedFileError::Read(path.into(), cause))?;
        parse(&bytes, path)
    }

    /// Prepares a file at `path`. Fails if there is one that is not empty, whose key would be lost.
    pub fn create(path: &Path) -> Result<Self> {
        if path.metadata().is_ok_and(|file| file.len() > 0) {
            return Err(SharedFileError::Write(
                path.into(),
                io::Error::other("it exists; name another"),
            ));
        }
        Self::replace(path)
    }

    /// Prepares a file that is to replace the one at `path`.
    pub fn replace(path: &Path) -> Result<Self> {
        PendingFile::new(path, 0)
            .map(Self)
            .map_err(|cause| SharedFileError::Write(path.into(), cause))
    }

    /// Writes `segment`, and gives the file its name.
    pub fn write(mut self, segment: &SharedSegment) -> Result<()> {
        let path = self.0.target.clone();
        let written = self.0.file.write_all(&FORMAT.frame(&net::encode(segment)));
        written.and_then(|()| self.0.publish()).map_err(|cause| SharedFileError::Write(path, cause))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The fixtures are a writer's file and its reader's. They never change.
    #[test]
    fn a_file_of_format_1_is_read_whole_and_any_damage_to_it_is_noticed() {
        let path = Path::new("fixtures/v1.shared");
        let (bytes, segment) = (std::fs::read(path).unwrap(), SharedFile::read(path).unwrap());
        assert_eq!(
            (segment.size(), segment.bricks().count(), segment.is_writable()),
            (3 << 20, 2, true)
        );
        assert_eq!(FORMAT.frame(&net::encode(&segment)), bytes);
        assert_eq!(
            SharedFile::read(Path::new("fixtures/v1-reader.shared")).unwrap(),
            segment.for_reading()
        );

        for index in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[index] ^= 1;
            assert!(parse(&damaged, path).is_err() && parse(&bytes[..index], path).is_err());
        }
        let later = StoredFormat { version: 2, ..FORMAT }.frame(&net::encode(&segment));
        assert!(matches!(parse(&later, path), Err(SharedFileError::Version(_, 2))));
    }
}
