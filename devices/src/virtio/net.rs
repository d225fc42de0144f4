//! virtio-net on a tap: through vhost-net where the host has it, unless there is a rate limit.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_TSO4, VIRTIO_NET_F_GUEST_TSO6,
    VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6, VIRTIO_NET_F_MAC, VIRTIO_NET_F_MTU,
};

use super::vhost::{KernelNet, Vhost};
use super::{Description, Reader, Request, Role, Served, VirtioDevice, Writer, bits};
use crate::{Limiter, Memory, State, Tap};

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
    vhost: Option<Vhost>,
    tap: Arc<Tap>,
    mac: [u8; 6],
    mtu: Option<u16>,
    /// For receiving, and for sending.
    limiters: Arc<[Limiter; 2]>,
    buffer: Vec<u8>,
}

impl Net {
    /// A card with the address `mac`, and `limiters` for receiving and for sending.
    pub fn new(tap: Arc<Tap>, mac: [u8; 6], mtu: Option<u16>, limiters: Arc<[Limiter; 2]>) -> Self {
        Self { vhost: None, tap, mac, mtu, limiters, buffer: vec![0; MAX_FRAME] }
    }

    /// Has the kernel move the frames from now on. The guest cannot tell.
    pub fn use_vhost(&mut self, memory: &Memory) -> io::Result<()> {
        self.vhost = Some(KernelNet::open(self.tap.clone(), memory)?);
        Ok(())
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
        let Some(frame) = self.buffer.get_mut(..input.available_bytes()) else { return Ok(0) };
        input.read_exact(frame)?;
        self.tap.send(frame);
        Ok(frame.len())
    }
}

impl VirtioDevice for Net {
    fn describe(&self) -> Description {
        let sending = [VIRTIO_NET_F_CSUM, VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6];
        let receiving = OFFLOADS.map(|(feature, _)| feature);
        let mtu = u64::from(self.mtu.is_some()) << VIRTIO_NET_F_MTU;
        let features = bits(&sending) | bits(&receiving) | bits(&[VIRTIO_NET_F_MAC]) | mtu;
        Description {
            name: "virtio-net",
            id: VIRTIO_ID_NET,
            features,
            queues: 2,
            role: Role::Device,
        }
    }

    fn config(&self) -> Vec<u8> {
        [&self.mac[..], &[0; 4], &self.mtu.unwrap_or(0).to_le_bytes()].concat()
    }

    fn activate(&mut self, features: u64) {
        let accepted = OFFLOADS.iter().filter(|(feature, _)| features >> feature & 1 != 0);
        if let Err(error) = self.tap.set_offloads(accepted.map(|(_, flag)| flag).sum()) {
            log::warn!("the tap refuses the offloads that the guest chose: {error}");
        }
    }

    fn sources(&self) -> Vec<RawFd> {
        let timers = self.limiters.iter().map(AsRawFd::as_raw_fd);
        timers
            .chain(self.vhost.iter().flat_map(Vhost::sources))
            .chain([self.tap.as_raw_fd()])
            .collect()
    }

    fn vhost(&mut self) -> Option<&mut Vhost> {
        self.vhost.as_mut()
    }

    fn delegate(&mut self) -> Option<&mut Vhost> {
        self.vhost.as_mut().filter(|_| !self.limiters.iter().any(Limiter::is_active))
    }

    fn serve(&mut self, queue: usize, request: Request) -> io::Result<Served> {
        self.limiters[queue].admit()?;
        let size = if queue == RECEIVE {
            self.receive(request.output()?)
        } else {
            self.transmit(request.input()?)
        }?;
        self.limiters[queue].charge(size.saturating_sub(Tap::HEADER));
        Ok(Served::Wrote(if queue == RECEIVE { size } else { 0 }))
    }

    fn save(&self) -> Option<State> {
        None
    }
}
