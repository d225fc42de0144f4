//! virtio-rng: random bytes from the host.

use std::io::{self, Write};
use std::os::fd::{AsRawFd, RawFd};

use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::{Description, Request, Role, Served, VirtioDevice};
use crate::{Limiter, State};

/// A source of entropy, as fast as its limiter allows.
pub struct Entropy(pub Limiter);

impl VirtioDevice for Entropy {
    fn describe(&self) -> Description {
        Description {
            name: "virtio-rng",
            id: VIRTIO_ID_RNG,
            features: 0,
            queues: 1,
            role: Role::Device,
        }
    }

    fn sources(&self) -> Vec<RawFd> {
        vec![self.0.as_raw_fd()]
    }

    fn serve(&mut self, _: usize, request: Request) -> io::Result<Served> {
        self.0.admit()?;
        let mut output = request.output()?;
        // The driver must be content with less than it asked for.
        let mut bytes = vec![0; output.available_bytes().min(4096)];
        getrandom::fill(&mut bytes)?;
        self.0.charge(bytes.len());
        output.write(&bytes).map(Served::Wrote)
    }

    fn save(&self) -> Option<State> {
        None
    }
}
