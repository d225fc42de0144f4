//! Descriptors that a client passes over its socket, and names with `getfd`.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;

use super::arguments::Arguments;
use super::error::QmpError;
use super::monitor::Monitor;
use crate::qemu::MAX_BACKENDS;

/// A client's input, which keeps the last descriptor that came with it.
pub(super) struct Input {
    file: File,
    is_socket: bool,
    pub(super) received: Option<OwnedFd>,
}

impl Input {
    pub(super) fn new(file: File) -> Self {
        let is_socket = file.metadata().is_ok_and(|metadata| metadata.file_type().is_socket());
        Self { file, is_socket, received: None }
    }
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.is_socket {
            return self.file.read(buffer);
        }
        let (size, descriptors) = confine::receive_with_descriptors(&self.file, buffer)?;
        self.received = descriptors.into_iter().next().or(self.received.take());
        Ok(size)
    }
}

/// Handles `getfd`, which names the descriptor that has been `received`.
pub(super) fn name(
    monitor: &Monitor,
    mut arguments: Arguments,
    received: Option<OwnedFd>,
) -> Result<(), QmpError> {
    let (name, mut named) = (arguments.required::<String>("fdname")?, monitor.descriptors.lock());
    arguments.finish()?;
    if name.starts_with(|first: char| first.is_ascii_digit()) {
        return Err(QmpError::generic(
            "Parameter 'fdname' expects a name not starting with a digit",
        ));
    } else if named.len() >= MAX_BACKENDS {
        return Err(QmpError::generic(format!(
            "{MAX_BACKENDS} descriptors are unused; close some"
        )));
    }
    named.insert(
        name,
        received.ok_or(QmpError::generic("No file descriptor supplied via SCM_RIGHTS"))?,
    );
    Ok(())
}

/// Handles `closefd`.
pub(super) fn close(monitor: &Monitor, mut arguments: Arguments) -> Result<(), QmpError> {
    take(monitor, &arguments.required::<String>("fdname")?).map(drop)
}

/// Takes the descriptor that `getfd` has called `name`.
pub(super) fn take(monitor: &Monitor, name: &str) -> Result<OwnedFd, QmpError> {
    let missing =
        || QmpError::generic(format!("File descriptor named '{name}' has not been found"));
    monitor.descriptors.lock().remove(name).ok_or_else(missing)
}
