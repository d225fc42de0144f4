//! virtio-rng: random bytes from the host.

use std::io::{self, Write};

use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::{Description, Request, VirtioDevice};
use crate::State;

/// A source of entropy.
pub struct Entropy;

impl VirtioDevice for Entropy {
    fn describe(&self) -> Description {
        Description { name: "virtio-rng", id: VIRTIO_ID_RNG, features: 0, queues: 1 }
    }

    fn save(&self) -> Option<State> {
        None
    }

    fn serve(&mut self, _: usize, Request { mut output, .. }: Request) -> io::Result<usize> {
        // The driver must be content with less than it asked for.
        let mut bytes = vec![0; output.available_bytes().min(4096)];
        getrandom::fill(&mut bytes)?;
        output.write(&bytes)
    }
}
