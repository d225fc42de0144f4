//! Output that never waits for its reader.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// Opened for reading too, a pipe needs no reader yet. What it has no room for is dropped.
pub(crate) fn open(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).append(true).create(true).custom_flags(nix::libc::O_NONBLOCK);
    options
        .open(path)
        .map_err(|cause| io::Error::other(format!("cannot write to {path:?}: {cause}")))
}

/// Other programs share this descriptor, so its flags must stay. What it has no room for is dropped.
pub(crate) fn to_stderr(line: &str) {
    let mut stderr = io::stderr().lock();
    // A pipe that is ready has room for so much.
    for part in line.as_bytes().chunks(nix::libc::PIPE_BUF) {
        let is_ready =
            poll(&mut [PollFd::new(stderr.as_fd(), PollFlags::POLLOUT)], PollTimeout::ZERO)
                == Ok(1);
        if !is_ready || stderr.write_all(part).is_err() {
            return;
        }
    }
}
