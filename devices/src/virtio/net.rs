//! virtio-net on a tap. Frames go through vhost-net where the host has it, unless there is a rate
//! limit, they are held for a checkpoint, or their MAC address must be translated.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use confine::Role;
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_TSO4, VIRTIO_NET_F_GUEST_TSO6,
    VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6, VIRTIO_NET_F_MAC, VIRTIO_NET_F_MTU,
};

use super::device::{Description, VirtioDevice};
use super::features::{feature_mask, has_feature};
use super::mac_translation;
use super::request::{Reader, Request, Served, Writer};
use super::vhost::Vhost;
use super::vhost_net::VhostNet;
use crate::{DeviceState, Memory, PacketBuffer, RateLimiter, StateError, Tap};

const STATE_VERSION: u32 = 1;

/// The index of the receive queue. The transmit queue follows it.
const RX_QUEUE: usize = 0;
/// The size of an Ethernet header with a VLAN tag.
const VLAN_ETH_HLEN: usize = 18;
const MAX_IP_PACKET_SIZE: usize = 65535;
const MAX_FRAME_SIZE: usize = Tap::VNET_HEADER_SIZE + VLAN_ETH_HLEN + MAX_IP_PACKET_SIZE;

/// The receive offloads: each one's virtio feature, and the tap's flag for it.
const OFFLOADS: [(u32, u32); 3] = [
    (VIRTIO_NET_F_GUEST_CSUM, libc::TUN_F_CSUM),
    (VIRTIO_NET_F_GUEST_TSO4, libc::TUN_F_TSO4),
    (VIRTIO_NET_F_GUEST_TSO6, libc::TUN_F_TSO6),
];

/// A virtio-net device.
pub struct Net {
    vhost: Option<Vhost>,
    tap: Arc<Tap>,
    output: Arc<PacketBuffer>,
    mac: [u8; 6],
    /// The address that the driver has read. In a clone it is that of the original's NIC.
    driver_mac: [u8; 6],
    mtu: Option<u16>,
    /// The rate limiters of the receive queue and the transmit queue.
    limiters: Arc<[RateLimiter; 2]>,
    /// The bounce buffer for one frame.
    buffer: Vec<u8>,
}

impl Net {
    /// Creates a NIC with the address `mac`, on the tap of `output`. `limiters` are for receiving and
    /// for transmitting, in that order.
    pub fn new(
        output: Arc<PacketBuffer>,
        mac: [u8; 6],
        mtu: Option<u16>,
        limiters: Arc<[RateLimiter; 2]>,
    ) -> Self {
        let (tap, buffer) = (output.tap.clone(), vec![0; MAX_FRAME_SIZE]);
        Self { vhost: None, tap, output, mac, driver_mac: mac, mtu, limiters, buffer }
    }

    /// Opens vhost-net, so that the kernel moves the frames. The guest sees the same device either
    /// way. If this fails, the device still works without vhost-net.
    pub fn use_vhost(&mut self, memory: &Memory) -> io::Result<()> {
        self.vhost = Some(VhostNet::open(self.tap.clone(), memory)?);
        Ok(())
    }

    /// Copies the tap's next frame to the guest, and returns its size. Fails with `WouldBlock` if
    /// there is none.
    fn receive(&mut self, mut output: Writer) -> io::Result<usize> {
        let size = self.tap.receive(&mut self.buffer).map_err(|_| io::ErrorKind::WouldBlock)?;
        // Sets `num_buffers`, the header's last field, which the tap leaves alone.
        self.buffer[Tap::VNET_HEADER_SIZE - 2..Tap::VNET_HEADER_SIZE]
            .copy_from_slice(&1_u16.to_le_bytes());
        let frame = &mut self.buffer[..size.min(MAX_FRAME_SIZE)];
        if self.driver_mac != self.mac
            && !mac_translation::translate_received(frame, self.mac, self.driver_mac)
        {
            return Ok(0);
        }
        // A frame that does not fit is dropped, and the buffer goes back empty.
        let frame = self.buffer.get(..size).filter(|_| size <= output.available_bytes());
        output.write(frame.unwrap_or_default())
    }

    /// Sends the guest's frame to the tap, and returns its size. A frame that is too large is
    /// dropped. Fails with `WouldBlock` if too many are held.
    fn transmit(&mut self, mut input: Reader) -> io::Result<usize> {
        if self.output.is_full() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let Some(frame) = self.buffer.get_mut(..input.available_bytes()) else { return Ok(0) };
        input.read_exact(frame)?;
        if self.driver_mac != self.mac {
            if mac_translation::source(frame) == Some(&self.mac) {
                self.driver_mac = self.mac;
            }
            mac_translation::translate(frame, self.driver_mac, self.mac);
        }
        self.output.send(frame);
        Ok(frame.len())
    }
}

impl VirtioDevice for Net {
    fn describe(&self) -> Description {
        let tx_offloads = [VIRTIO_NET_F_CSUM, VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6];
        let rx_offloads = OFFLOADS.map(|(feature, _)| feature);
        let mtu = u64::from(self.mtu.is_some()) << VIRTIO_NET_F_MTU;
        let features = feature_mask(&tx_offloads)
            | feature_mask(&rx_offloads)
            | feature_mask(&[VIRTIO_NET_F_MAC])
            | mtu;
        Description {
            name: "virtio-net",
            id: VIRTIO_ID_NET,
            features,
            queues: 2,
            role: Role::Device,
        }
    }

    fn config(&self) -> Vec<u8> {
        // `struct virtio_net_config`: mac, then status and max_virtqueue_pairs (not offered), then mtu.
        [&self.mac[..], &[0; 4], &self.mtu.unwrap_or(0).to_le_bytes()].concat()
    }

    fn activate(&mut self, features: u64) {
        let accepted = OFFLOADS.iter().filter(|(feature, _)| has_feature(features, *feature));
        if let Err(error) = self.tap.set_offloads(accepted.map(|(_, flag)| flag).sum()) {
            log::warn!("the tap refuses the offloads that the guest chose: {error}");
        }
    }

    fn deactivate(&mut self) {
        self.driver_mac = self.mac;
    }

    fn event_sources(&self) -> Vec<RawFd> {
        let timers = self.limiters.iter().map(AsRawFd::as_raw_fd);
        timers
            .chain(self.vhost.iter().flat_map(Vhost::event_sources))
            .chain([self.tap.as_raw_fd(), self.output.kick.as_raw_fd()])
            .collect()
    }

    fn vhost(&mut self) -> Option<&mut Vhost> {
        self.vhost.as_mut()
    }

    fn active_vhost(&mut self) -> Option<&mut Vhost> {
        let needs_frames = self.limiters.iter().any(RateLimiter::is_active)
            || self.output.is_holding()
            || self.driver_mac != self.mac;
        self.vhost.as_mut().filter(|_| !needs_frames)
    }

    fn serve(&mut self, queue: usize, request: Request) -> io::Result<Served> {
        self.limiters[queue].admit()?;
        let size = if queue == RX_QUEUE {
            self.receive(request.writer()?)
        } else {
            self.transmit(request.reader()?)
        }?;
        self.limiters[queue].charge(size.saturating_sub(Tap::VNET_HEADER_SIZE));
        Ok(Served::Complete(if queue == RX_QUEUE { size } else { 0 }))
    }

    fn save(&self) -> Option<DeviceState> {
        Some(DeviceState::new(STATE_VERSION, &self.driver_mac))
    }

    fn restore(&mut self, state: &DeviceState) -> Result<(), StateError> {
        self.driver_mac = state.decode(STATE_VERSION)?;
        Ok(())
    }
}
