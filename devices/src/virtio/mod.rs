//! Virtio 1: what each kind of device does, apart from the queues and the transport that all share.

mod block;
mod entropy;
mod net;
mod pci;
mod queues;
#[cfg(test)]
mod tests;

use std::io;
use std::ops::Range;
use std::os::fd::RawFd;

use virtio_queue::DescriptorChain;
use vm_memory::bitmap::BS;

pub use block::Block;
pub use entropy::Entropy;
pub use net::Net;
pub use pci::VirtioPci;

use crate::{Memory, State, StateError, WriteMarks};

type Reader<'a> = virtio_queue::Reader<'a, BS<'a, WriteMarks>>;
type Writer<'a> = virtio_queue::Writer<'a, BS<'a, WriteMarks>>;

/// What a kind of device adds to the queues.
pub trait VirtioDevice: Send + 'static {
    /// How it presents itself.
    fn describe(&self) -> Description;

    /// Its configuration space as it is now.
    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Takes the driver's write to that.
    fn write_config(&mut self, _offset: u64, _data: &[u8]) {}

    /// Takes the features that the driver has accepted. It is called again after a restore.
    fn activate(&mut self, _features: u64) {}

    /// Notes that the driver has let go of it.
    fn deactivate(&mut self) {}

    /// Becomes readable when a request that had to wait may succeed.
    fn source(&self) -> Option<RawFd> {
        None
    }

    /// Serves one request of `queue`, and returns the bytes that it wrote. `WouldBlock` leaves the
    /// request in the queue. Any other error means a broken driver, and stops the device.
    fn serve(&mut self, queue: usize, request: Request) -> io::Result<usize>;

    /// Follows each round of all queues. Returns whether the driver must read [`Self::config`] again.
    fn end_round(&mut self) -> bool {
        false
    }

    /// Whatever it has that does not follow from [`Self::activate`].
    fn save(&self) -> Option<State>;

    /// Takes on what [`Self::save`] returned.
    fn restore(&mut self, _state: &State) -> Result<(), StateError> {
        Ok(())
    }
}

/// What never changes about a [`VirtioDevice`].
pub struct Description {
    /// What its thread and the log call it.
    pub name: &'static str,
    /// Its kind, as virtio numbers them.
    pub id: u32,
    /// The features of that kind that it offers.
    pub features: u64,
    /// How many queues it has.
    pub queues: u16,
}

/// The buffers of one request.
pub struct Request<'a> {
    /// Those that the device reads.
    pub input: Reader<'a>,
    /// Those that it writes.
    pub output: Writer<'a>,
    chain: DescriptorChain<&'a Memory>,
}

impl<'a> Request<'a> {
    fn new(
        memory: &'a Memory,
        chain: DescriptorChain<&'a Memory>,
    ) -> Result<Self, virtio_queue::Error> {
        let (input, output) =
            (Reader::new(memory, chain.clone())?, Writer::new(memory, chain.clone())?);
        Ok(Self { input, output, chain })
    }

    /// The guest's addresses of all of them.
    pub fn addresses(&self) -> impl Iterator<Item = Range<u64>> {
        self.chain.clone().map(|it| it.addr().0..it.addr().0.saturating_add(it.len().into()))
    }
}

fn bits(features: &[u32]) -> u64 {
    features.iter().fold(0, |bits, feature| bits | 1 << feature)
}
