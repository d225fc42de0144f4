//! The host's resources behind devices: disks, taps and Unix sockets.

mod disk;
mod error;
mod net_link;
pub(crate) mod socket_path;
mod tap;
mod user_net;
mod vsock_listener;

#[cfg(test)]
pub(crate) use disk::fake::Call;
#[cfg(any(test, feature = "fuzzing"))]
pub use disk::nbd_client;
pub use disk::{Backup, Clusters, Disk};
pub(crate) use disk::{SECTOR_SIZE, is_transient};
pub use error::HostError;
pub use net_link::NetLink;
pub(crate) use net_link::VNET_HEADER_SIZE;
pub use vsock_listener::VsockListener;
