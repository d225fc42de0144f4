//! Virtio 1 devices, with split virtqueues.
//!
//! A transport decodes the guest's register accesses, and owns a `VirtioCore`. The core negotiates
//! features, pops requests off the queues, and hands them to a [`VirtioDevice`].
//!
//! | Module | Job |
//! |---|---|
//! | `pci`, `mmio` | The transports |
//! | `core` | The status, features and queues that every device has |
//! | `device`, `request`, `features` | The trait that each type of device implements, and its vocabulary |
//! | `block`, `net`, `entropy`, `vsock`, `vhost_user` | The types of device |
//! | `block_backend`, `block_counters`, `in_flight`, `io_pool`, `background_call` | A block device's disk, and its I/O on other threads |
//! | `vhost`, `vhost_net` | Handing the queues to the kernel or to another process |

mod background_call;
mod block;
mod block_backend;
mod block_counters;
mod core;
mod device;
mod entropy;
mod features;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzzing;
mod in_flight;
mod io_pool;
mod mac_translation;
mod mmio;
mod nat;
mod net;
mod packet_buffer;
mod pci;
mod request;
#[cfg(test)]
mod tests;
mod vhost;
mod vhost_net;
mod vhost_user;
mod vsock;

pub use background_call::BackgroundCall;
pub use block::Block;
pub use block_backend::BlockBackend;
pub use block_counters::{BlockCounters, RequestCounters};
pub use confine::Role;
pub use device::{Description, VirtioDevice};
pub use entropy::Entropy;
pub use in_flight::{InFlight, Stall};
pub use mmio::VirtioMmio;
pub use net::Net;
pub use packet_buffer::{PacketBuffer, PacketMark};
pub use pci::VirtioPci;
pub use request::{Request, Served};
pub use vhost_user::{SharedRange, VhostUser};
pub use vsock::Vsock;
