//! Descriptors that another process has passed to this one, by inheritance or over a socket.
//!
//! A launcher such as libvirt opens taps and files for a VMM that could not open them itself. Each
//! is registered under a name that looks like a path, by which a VM's configuration refers to it.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, IoSliceMut, Seek};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};

/// The most descriptors that one message can carry: Linux's `SCM_MAX_FD`.
const MAX_PER_MESSAGE: usize = 253;

static PASSED: Mutex<Vec<(PathBuf, File)>> = Mutex::new(Vec::new());

fn registry() -> MutexGuard<'static, Vec<(PathBuf, File)>> {
    PASSED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Takes ownership of the descriptor `number`, which the process has inherited. Fails for one that
/// it has opened itself or taken before, and for standard input, output and error.
pub fn take_inherited(number: RawFd) -> io::Result<OwnedFd> {
    let _no_other_taker = registry();
    // SAFETY: reads a descriptor's flags, and touches no memory.
    let flags = unsafe { libc::fcntl(number, libc::F_GETFD) };
    if number <= libc::STDERR_FILENO || flags != 0 {
        return Err(io::Error::other(format!("descriptor {number} was not passed, or is in use")));
    }
    // SAFETY: all that this process opens has `FD_CLOEXEC`, so nothing owns a descriptor without
    // that flag. Setting it keeps the descriptor from being taken twice.
    unsafe {
        libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC);
        Ok(OwnedFd::from_raw_fd(number))
    }
}

/// Reads from `socket` into `buffer`. Returns the number of bytes, and the descriptors that came with them.
pub fn receive_with_descriptors(
    socket: &File,
    buffer: &mut [u8],
) -> io::Result<(usize, Vec<OwnedFd>)> {
    let (mut parts, mut space) =
        ([IoSliceMut::new(buffer)], nix::cmsg_space!([RawFd; MAX_PER_MESSAGE]));
    let message = recvmsg::<()>(
        socket.as_raw_fd(),
        &mut parts,
        Some(&mut space),
        MsgFlags::MSG_CMSG_CLOEXEC,
    )?;
    let numbers = message.cmsgs()?.flat_map(|control| match control {
        ControlMessageOwned::ScmRights(numbers) => numbers,
        _ => Vec::new(),
    });
    // SAFETY: the kernel has just made these descriptors, so nothing else owns them.
    Ok((message.bytes, numbers.map(|number| unsafe { OwnedFd::from_raw_fd(number) }).collect()))
}

/// Registers `descriptor` under `name`, after any others that have that name.
pub fn register_passed(name: &Path, descriptor: OwnedFd) {
    registry().push((name.to_owned(), descriptor.into()));
}

/// Returns a duplicate of each descriptor that is registered under `name`.
pub fn passed(name: &Path) -> io::Result<Vec<File>> {
    registry().iter().filter(|(known, _)| known == name).map(|(_, file)| file.try_clone()).collect()
}

/// Removes the descriptors that are registered under `name`, and returns them.
pub fn take_passed(name: &Path) -> Vec<File> {
    registry().extract_if(.., |(known, _)| known == name).map(|(_, file)| file).collect()
}

/// Returns a descriptor that is registered under `name`, and is open for writing if `write` is set.
/// Returns `None` if none at all has that name.
pub(crate) fn open(name: &Path, write: bool) -> Option<io::Result<File>> {
    let registry = registry();
    let mut files =
        registry.iter().filter(|(known, _)| known == name).map(|(_, file)| file).peekable();
    files.peek()?;
    // SAFETY: reads a descriptor's flags, and touches no memory.
    let mode =
        |file: &File| unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETFL) } & libc::O_ACCMODE;
    let found =
        files.find(|file| mode(file) == libc::O_RDWR || (mode(file) == libc::O_RDONLY && !write));
    let found = found.ok_or(io::Error::other("its descriptor is not open for reading and writing"));
    Some(found.and_then(File::try_clone).and_then(|mut file| file.rewind().map(|()| file)))
}
