//! The files and named pipes that clients name for output.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Opened for reading too, a pipe needs no reader yet. What it has no room for is dropped.
pub(crate) fn open(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).append(true).create(true).custom_flags(nix::libc::O_NONBLOCK);
    options
        .open(path)
        .map_err(|cause| io::Error::other(format!("cannot write to {path:?}: {cause}")))
}
