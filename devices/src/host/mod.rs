//! The host's resources behind devices: disks, taps and Unix sockets.

mod disk;
mod error;
pub(crate) mod socket_path;
mod tap;
mod vsock_listener;

#[cfg(test)]
pub(crate) use disk::fake::Call;
#[cfg(any(test, feature = "fuzzing"))]
pub use disk::nbd_client;
pub use disk::{Backup, Clusters, Disk};
pub(crate) use disk::{SECTOR_SIZE, is_transient};
pub use error::HostError;
pub use tap::Tap;
pub use vsock_listener::VsockListener;
