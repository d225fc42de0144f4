//! The bodies of API requests, and their validation.
//!
//! These types are stored too, so their serialized names are a stable format.

mod access;
mod group;
mod name;
mod network;
mod shared;
mod vm;

pub use access::{Project, Role, TokenSpec};
pub use group::{GroupChange, GroupSpec};
pub use name::Name;
pub use network::Network;
pub use shared::{AttachmentSpec, SharedSpec};
pub use vm::{DiskSpec, NetworkSpec, Resize, Restart, VmSpec};
pub(crate) use vm::{SHARED_FOLDER, check_path};

/// Fails with the message `rule` unless the condition `holds`.
fn require(holds: bool, rule: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(rule.to_owned()) }
}
