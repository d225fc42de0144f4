//! The fuzz target for QMP.

#![allow(clippy::unwrap_used, reason = "a panic is how a fuzz target fails")]

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use super::monitor::Monitor;
use super::session;
use crate::fuzzing::{idle_vmm, null};
use crate::qemu::Inventory;

/// Serves a session whose client sends `data`. No URI in it is used: `migrate` fails for lack of a
/// VM, and `migrate-incoming` for lack of `-incoming defer`.
pub fn qmp(data: &[u8]) {
    let (input, client) = UnixStream::pair().unwrap();
    fuzz_support::send_and_finish(&client, data);
    session::run(
        &Monitor::new(idle_vmm(), None, Inventory::default()).unwrap(),
        OwnedFd::from(input).into(),
        null(),
    );
}
