//! virtio-rng: random bytes from the host.

use std::io::{self, Write};
use std::os::fd::{AsRawFd, RawFd};

use confine::Role;
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::device::{Description, VirtioDevice};
use super::request::{Request, Served};
use crate::{DeviceState, RateLimiter};

/// The most bytes that one request gets. Virtio lets the device fill less than the whole buffer.
const MAX_REQUEST_SIZE: usize = 4096;

/// A virtio-rng device, which supplies random bytes as fast as its rate limiter allows.
pub struct Entropy(pub RateLimiter);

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

    fn event_sources(&self) -> Vec<RawFd> {
        vec![self.0.as_raw_fd()]
    }

    fn serve(&mut self, _: usize, request: Request) -> io::Result<Served> {
        self.0.admit()?;
        let mut output = request.writer()?;

        let mut bytes = vec![0; output.available_bytes().min(MAX_REQUEST_SIZE)];
        getrandom::fill(&mut bytes)?;
        self.0.charge(bytes.len());
        output.write(&bytes).map(Served::Complete)
    }

    fn save(&self) -> Option<DeviceState> {
        None
    }
}
