//! virtio-net on a tap.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_TSO4, VIRTIO_NET_F_GUEST_TSO6,
    VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6, VIRTIO_NET_F_MAC,
};

use super::{Description, Reader, Request, VirtioDevice, Writer, bits};
use crate::{State, Tap};

const RECEIVE: usize = 0;
/// The header, an Ethernet header with a VLAN tag, and the largest IP packet.
const MAX_FRAME: usize = Tap::HEADER + 18 + 65535;

/// What the guest can take, and what the tap calls it.
const OFFLOADS: [(u32, u32); 3] = [
    (VIRTIO_NET_F_GUEST_CSUM, libc::TUN_F_CSUM),
    (VIRTIO_NET_F_GUEST_TSO4, libc::TUN_F_TSO4),
    (VIRTIO_NET_F_GUEST_TSO6, libc::TUN_F_TSO6),
];

/// A network card.
pub struct Net {
    tap: Arc<Tap>,
    mac: [u8; 6],
    buffer: Vec<u8>,
}

impl Net {
    /// A card with the address `mac`.
    pub fn new(tap: Arc<Tap>, mac: [u8; 6]) -> Self {
        Self { tap, mac, buffer: vec![0; MAX_FRAME] }
    }

    fn receive(&mut self, mut output: Writer) -> io::Result<usize> {
        let size = self.tap.receive(&mut self.buffer).map_err(|_| io::ErrorKind::WouldBlock)?;
        // `num_buffers`, which the tap leaves alone.
        self.buffer[Tap::HEADER - 2..Tap::HEADER].copy_from_slice(&1_u16.to_le_bytes());
        // A buffer that comes back empty is a dropped frame.
        let frame = self.buffer.get(..size).filter(|_| size <= output.available_bytes());
        output.write(frame.unwrap_or_default())
    }

    fn transmit(&mut self, mut input: Reader) -> io::Result<usize> {
        if let Some(frame) = self.buffer.get_mut(..input.available_bytes()) {
            input.read_exact(frame)?;
            self.tap.send(frame);
        }
        Ok(0)
    }
}

impl VirtioDevice for Net {
    fn describe(&self) -> Description {
        let sending = [VIRTIO_NET_F_CSUM, VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6];
        let receiving = OFFLOADS.map(|(feature, _)| feature);
        let features = bits(&sending) | bits(&receiving) | bits(&[VIRTIO_NET_F_MAC]);
        Description { name: "virtio-net", id: VIRTIO_ID_NET, features, queues: 2 }
    }

    fn config(&self) -> Vec<u8> {
        self.mac.into()
    }

    fn activate(&mut self, features: u64) {
        let accepted = OFFLOADS.iter().filter(|(feature, _)| features >> feature & 1 != 0);
        if let Err(error) = self.tap.set_offloads(accepted.map(|(_, flag)| flag).sum()) {
            log::warn!("the tap refuses the offloads that the guest chose: {error}");
        }
    }

    fn source(&self) -> Option<RawFd> {
        Some(self.tap.as_raw_fd())
    }

    fn save(&self) -> Option<State> {
        None
    }

    fn serve(&mut self, queue: usize, Request { input, output, .. }: Request) -> io::Result<usize> {
        if queue == RECEIVE { self.receive(output) } else { self.transmit(input) }
    }
}
