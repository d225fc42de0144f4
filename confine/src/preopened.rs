//! Files that are opened before the process is confined, because it may be unable to open them
//! later.

use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use crate::Error;

struct PreopenedFile {
    path: PathBuf,
    file: File,
    /// The file's device and inode numbers.
    id: (u64, u64),
    is_writable: bool,
}

static PREOPENED: Mutex<Vec<PreopenedFile>> = Mutex::new(Vec::new());

fn open_by_path(path: &Path, write: bool) -> io::Result<File> {
    // Opening a FIFO would wait for ever without the flag, which files and disks ignore.
    File::options().read(true).write(write).custom_flags(libc::O_NONBLOCK).open(path)
}

/// Opens a regular file or a block device. Fails if `others` has the same file, unless both are
/// read-only.
fn open_checked(
    path: &Path,
    is_writable: bool,
    others: &[PreopenedFile],
) -> io::Result<PreopenedFile> {
    let metadata = path.metadata()?;
    // The descriptor of a folder would lead out of the jail.
    let check_type = |metadata: std::fs::Metadata| {
        let is_supported = metadata.is_file() || metadata.file_type().is_block_device();
        if !is_supported {
            return Err(io::Error::other("it is neither a file nor a block device"));
        }
        Ok(())
    };
    let id = (metadata.dev(), metadata.ino());
    // Two uses of one descriptor would not see each other's locks.
    if others.iter().any(|other| other.id == id && (other.is_writable || is_writable)) {
        return Err(io::Error::other("it is used twice, and is not read-only"));
    }
    check_type(metadata)?;
    let file = open_by_path(path, is_writable)?;
    // The path may have been replaced since the first check.
    check_type(file.metadata()?)?;
    Ok(PreopenedFile { path: path.to_owned(), file, id, is_writable })
}

/// Opens the file at `path` now, for [`open`] to fall back on.
pub(crate) fn preopen(path: &Path, is_writable: bool) -> Result<(), Error> {
    let mut entries = PREOPENED.lock().unwrap_or_else(PoisonError::into_inner);
    let entry = open_checked(path, is_writable, &entries);
    entries.push(entry.map_err(|cause| Error::Path { path: path.to_owned(), cause })?);
    Ok(())
}

/// Opens a kernel or a disk image for reading, and for writing too if `write` is set. Never blocks,
/// even on a FIFO. `path` may also be the name of a [passed](crate::register_passed) descriptor.
///
/// If `path` was allowed but cannot be opened now, as in a [jail](crate::jail()) or after the file
/// has been replaced, returns the file that was there when the process was confined.
pub fn open(path: &Path, write: bool) -> io::Result<File> {
    if let Some(result) = crate::passed::open(path, write) {
        return result;
    }
    open_by_path(path, write).or_else(|error| {
        let entries = PREOPENED.lock().unwrap_or_else(PoisonError::into_inner);
        let entry =
            entries.iter().find(|entry| entry.path == path && (entry.is_writable || !write));
        let mut file = entry.ok_or(error)?.file.try_clone()?;
        file.rewind().map(|()| file)
    })
}
