//! Virtio 1: what each kind of device does, apart from the queues and the transport that all share.

mod block;
mod entropy;
mod net;
mod pci;
mod queues;
#[cfg(test)]
mod tests;

use std::io;
use std::os::fd::RawFd;

use vm_memory::bitmap::BS;

pub use block::Block;
pub use entropy::Entropy;
pub use net::Net;
pub use pci::VirtioPci;

use crate::WriteMarks;

type Reader<'a> = virtio_queue::Reader<'a, BS<'a, WriteMarks>>;
type Writer<'a> = virtio_queue::Writer<'a, BS<'a, WriteMarks>>;

/// What a kind of device adds to the queues. All the state that it has follows from `activate`.
pub trait VirtioDevice: Send + 'static {
    /// How it presents itself.
    fn describe(&self) -> Description;

    /// Takes the features that the driver has accepted.
    fn activate(&mut self, _features: u64) {}

    /// Becomes readable when a request that had to wait may succeed.
    fn source(&self) -> Option<RawFd> {
        None
    }

    /// Serves one request of `queue`, and returns the bytes that it wrote. `WouldBlock` leaves the
    /// request in the queue. Any other error means a broken driver, and stops the device.
    fn serve(&mut self, queue: usize, input: Reader, output: Writer) -> io::Result<usize>;
}

/// What never changes about a [`VirtioDevice`].
pub struct Description {
    name: &'static str,
    id: u32,
    pci_class: u32,
    features: u64,
    queues: u16,
    config: Vec<u8>,
}

fn bits(features: &[u32]) -> u64 {
    features.iter().fold(0, |bits, feature| bits | 1 << feature)
}
