//! virtio-rng: random bytes from the host.

use std::io::{self, Write};

use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::{Description, Reader, VirtioDevice, Writer};

/// A source of entropy.
pub struct Entropy;

impl VirtioDevice for Entropy {
    fn describe(&self) -> Description {
        let (name, id) = ("virtio-rng", VIRTIO_ID_RNG);
        Description { name, id, pci_class: 0xff_0000, features: 0, queues: 1, config: Vec::new() }
    }

    fn serve(&mut self, _: usize, _: Reader, mut output: Writer) -> io::Result<usize> {
        // The driver must be content with less than it asked for.
        let mut bytes = vec![0; output.available_bytes().min(4096)];
        getrandom::fill(&mut bytes)?;
        output.write(&bytes)
    }
}
