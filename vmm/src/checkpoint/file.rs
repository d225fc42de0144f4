//! A checkpoint's file: a [`Checkpoint`] in CBOR, in the frame of `stored_format.rs`. Only its owner
//! can read it, and it is replaced atomically.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{self, Path, PathBuf};

use remote_mem::{Checkpoint, Lease};

use super::CheckpointError;
use crate::pending_file::{PendingFile, require_regular_file};
use crate::stored_format::{FrameError, StoredFormat};

pub(crate) const FORMAT: StoredFormat = StoredFormat { magic: *b"brickCKP", version: 1 };
/// The most bytes that are read of a file.
const MAX_SIZE: u64 = 1 << 20;

type Result<T> = std::result::Result<T, CheckpointError>;

fn write_error(path: &Path) -> impl Fn(io::Error) -> CheckpointError {
    |cause| CheckpointError::Write { path: path.to_owned(), cause }
}

fn read_error(path: &Path) -> impl Fn(io::Error) -> CheckpointError {
    |cause| CheckpointError::Read { path: path.to_owned(), cause }
}

/// Returns `path`, which need not exist, with no relative part and no symbolic link. The checkpoint's
/// disks are beside the result.
pub(super) fn resolve(path: &Path) -> Result<PathBuf> {
    let in_folder = |_| {
        let path = path::absolute(path)?;
        let (folder, name) =
            path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidFilename)?;
        Ok(folder.canonicalize()?.join(name))
    };
    require_text(
        path.canonicalize()
            .or_else(in_folder)
            .map_err(|cause| CheckpointError::NoFolder { path: path.to_owned(), cause })?,
    )
}

/// Fails unless `path` is UTF-8, as all that is stored with a checkpoint must be.
pub(super) fn require_text(path: PathBuf) -> Result<PathBuf> {
    if path.to_str().is_some() { Ok(path) } else { Err(CheckpointError::NotText(path)) }
}

/// Decodes the `bytes` of a file. `path` is only for error messages.
pub(crate) fn parse(bytes: &[u8], path: &Path) -> Result<Checkpoint> {
    let body = FORMAT.body(bytes).map_err(|error| match error {
        FrameError::Foreign => CheckpointError::Foreign(path.to_owned()),
        FrameError::Checksum => CheckpointError::damaged(path, "its checksum is wrong"),
        FrameError::Version(version) => CheckpointError::Version(version),
    })?;
    let checkpoint: Checkpoint =
        net::decode(body).map_err(|cause| CheckpointError::damaged(path, cause))?;
    if !checkpoint.is_valid() {
        return Err(CheckpointError::damaged(path, "it lists too many bricks"));
    }
    Ok(checkpoint)
}

fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(require_regular_file(path)?)?.take(MAX_SIZE).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub(super) fn read(path: &Path) -> Result<Checkpoint> {
    parse(&read_bytes(path).map_err(read_error(path))?, path)
}

/// Reads the checkpoint that `lease` has at `path`. Returns `None` if there is no file or an empty
/// one, and fails if the file is anything else, which must not be overwritten.
pub(super) fn read_own(path: &Path, lease: &Lease) -> Result<Option<Checkpoint>> {
    let checkpoint = match read_bytes(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        Ok(bytes) if bytes.is_empty() => return Ok(None),
        bytes => parse(&bytes.map_err(read_error(path))?, path)?,
    };
    if checkpoint.lineage_id() != lease.lineage_id() {
        return Err(CheckpointError::OtherVm(path.to_owned()));
    }
    Ok(Some(checkpoint))
}

/// Fails unless a migration's destination finds the checkpoint of `lease` at `path`.
pub(crate) fn check_shared(path: &Path, lease: &Lease) -> Result<()> {
    let not_shared = |cause| CheckpointError::NotShared { path: path.to_owned(), cause };
    let found = read_own(path, lease).map_err(|error| not_shared(error.to_string()))?;
    found.map(drop).ok_or_else(|| not_shared("there is none".into()))
}

pub(super) fn write(path: &Path, checkpoint: &Checkpoint) -> Result<()> {
    let write = || {
        let mut pending = PendingFile::new(path, 0)?;
        pending.file.write_all(&FORMAT.frame(&net::encode(checkpoint)))?;
        pending.publish()
    };
    write().map_err(write_error(path))
}

pub(super) fn remove(path: &Path) -> Result<()> {
    std::fs::remove_file(path)
        .or_else(|error| if path.exists() { Err(error) } else { Ok(()) })
        .map_err(write_error(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The fixture has two bricks, a spare, and a former brick. It never changes.
    #[test]
    fn a_file_of_format_1_is_read_whole_and_any_damage_to_it_is_noticed() {
        let path = Path::new("fixtures/v1.checkpoint");
        let (bytes, checkpoint) = (read_bytes(path).unwrap(), read(path).unwrap());
        assert_eq!(checkpoint.id().to_string(), "0123456789abcdef");
        let urls =
            |urls: &mut dyn Iterator<Item = _>| Vec::from_iter(urls.map(net::Endpoint::to_string));
        assert_eq!(urls(&mut checkpoint.bricks()), ["tcp://192.0.2.1:7000", "unix:/run/brick"]);
        assert_eq!(checkpoint.wanted().len(), 3);
        assert!(checkpoint.has_former_bricks());
        assert_eq!(FORMAT.frame(&net::encode(&checkpoint)), bytes);

        for index in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[index] ^= 1;
            assert!(parse(&damaged, path).is_err() && parse(&bytes[..index], path).is_err());
        }
        let later = StoredFormat { version: 2, ..FORMAT }.frame(&net::encode(&checkpoint));
        assert!(matches!(parse(&later, path), Err(CheckpointError::Version(2))));
    }
}
