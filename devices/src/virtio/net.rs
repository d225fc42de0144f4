//! virtio-net. Frames go through vhost-net where the host has it and the link is a tap, unless the
//! device must see them: for a rate limit, a checkpoint, a clone's addresses or the metadata service.

use std::io::{self, Read, Write};
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use confine::Role;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_CTRL_MQ, VIRTIO_NET_CTRL_MQ_VQ_PAIRS_SET, VIRTIO_NET_ERR, VIRTIO_NET_F_CSUM,
    VIRTIO_NET_F_CTRL_VQ, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_TSO4,
    VIRTIO_NET_F_GUEST_TSO6, VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6, VIRTIO_NET_F_MAC,
    VIRTIO_NET_F_MQ, VIRTIO_NET_F_MTU, VIRTIO_NET_OK,
};

use super::device::{Description, VirtioDevice};
use super::features::{feature_mask, has_feature};
use super::mac_translation;
use super::nat::Nat;
use super::request::{Reader, Request, Served, Writer};
use super::vhost::Vhost;
use super::vhost_net::VhostNet;
use crate::host::VNET_HEADER_SIZE;
use crate::{DeviceState, Memory, Mmds, NetLink, PacketBuffer, RateLimiter, StateError};

const STATE_VERSION: u32 = 1;

/// The index of the receive queue within each pair of queues. The transmit queue follows it.
const RX_QUEUE: usize = 0;
/// The size of an Ethernet header with a VLAN tag.
const VLAN_ETH_HLEN: usize = 18;
const MAX_IP_PACKET_SIZE: usize = 65535;
const MAX_FRAME_SIZE: usize = VNET_HEADER_SIZE + VLAN_ETH_HLEN + MAX_IP_PACKET_SIZE;

/// The receive offloads: each one's virtio feature, and the tap's flag for it.
const OFFLOADS: [(u32, u32); 3] = [
    (VIRTIO_NET_F_GUEST_CSUM, libc::TUN_F_CSUM),
    (VIRTIO_NET_F_GUEST_TSO4, libc::TUN_F_TSO4),
    (VIRTIO_NET_F_GUEST_TSO6, libc::TUN_F_TSO6),
];

/// A virtio-net device.
pub struct Net {
    vhost: Option<Vhost>,
    link: Arc<NetLink>,
    /// The number of pairs of queues, which is the link's number of queues.
    pairs: u16,
    /// How many of them the driver uses.
    active_pairs: u16,
    /// The index of the control queue, if the driver has one.
    control_queue: Option<usize>,
    mmds: Option<Mmds>,
    output: Arc<PacketBuffer>,
    mac: [u8; 6],
    /// The address that the driver has read. In a clone it is that of the original's NIC.
    driver_mac: [u8; 6],
    nat: Option<Nat>,
    mtu: Option<u16>,
    /// The rate limiters of the receive queue and the transmit queue.
    limiters: Arc<[RateLimiter; 2]>,
    /// The bounce buffer for one frame.
    buffer: Vec<u8>,
}

impl Net {
    /// Creates a NIC with the address `mac`, on the link of `output`. `limiters` are for receiving and
    /// for transmitting, in that order.
    pub fn new(
        output: Arc<PacketBuffer>,
        mac: [u8; 6],
        mtu: Option<u16>,
        limiters: Arc<[RateLimiter; 2]>,
    ) -> Self {
        let link = output.link.clone();
        Self {
            vhost: None,
            pairs: link.descriptors().len().try_into().expect("a link has few queues"),
            link,
            active_pairs: 1,
            control_queue: None,
            mmds: None,
            output,
            mac,
            driver_mac: mac,
            nat: None,
            mtu,
            limiters,
            buffer: vec![0; MAX_FRAME_SIZE],
        }
    }

    /// Makes the NIC answer the guest's frames for `mmds` itself.
    pub fn serve_metadata(&mut self, mmds: Mmds) {
        self.mmds = Some(mmds);
    }

    /// Makes the network see the IPv4 address `network` wherever the guest uses `guest`.
    pub fn translate_address(&mut self, guest: Ipv4Addr, network: Ipv4Addr) {
        self.nat = Some(Nat::new(guest, network));
    }

    /// Opens vhost-net, so that the kernel moves the frames. The guest sees the same device either
    /// way. If this fails, the device still works without vhost-net.
    pub fn use_vhost(&mut self, memory: &Memory) -> io::Result<()> {
        let tap = self.link.tap().ok_or(io::Error::other("the NIC is not on a tap"))?;
        self.vhost = Some(VhostNet::open(&tap.0, memory)?);
        Ok(())
    }

    fn set_active_pairs(&mut self, pairs: u16) {
        self.active_pairs = pairs;
        if let Some(tap) = self.link.tap() {
            tap.set_active_queues(pairs.into());
        }
    }

    /// Serves a command from the control queue. The only one sets the number of pairs in use.
    fn control(&mut self, request: &Request) -> io::Result<Served> {
        let mut command = [0; 4];
        let is_whole = request.reader()?.read_exact(&mut command).is_ok();
        let (kind, pairs) =
            ([command[0], command[1]].map(u32::from), u16::from_le_bytes([command[2], command[3]]));
        let is_valid = is_whole
            && kind == [VIRTIO_NET_CTRL_MQ, VIRTIO_NET_CTRL_MQ_VQ_PAIRS_SET]
            && (1..=self.pairs).contains(&pairs);
        if is_valid {
            self.set_active_pairs(pairs);
        }
        let status = if is_valid { VIRTIO_NET_OK } else { VIRTIO_NET_ERR };
        request.writer()?.write(&status.to_le_bytes()[..1]).map(Served::Complete)
    }

    /// Copies the next frame for `pair` to the guest, and returns its size. Fails with `WouldBlock` if
    /// there is none.
    fn receive(&mut self, pair: usize, mut output: Writer) -> io::Result<usize> {
        let size = match self.mmds.as_mut().filter(|_| pair == 0).and_then(Mmds::next_frame) {
            Some(frame) => {
                self.buffer[..VNET_HEADER_SIZE].fill(0);
                self.buffer[VNET_HEADER_SIZE..][..frame.len()].copy_from_slice(&frame);
                VNET_HEADER_SIZE + frame.len()
            }
            None => {
                self.link.receive(pair, &mut self.buffer).map_err(|_| io::ErrorKind::WouldBlock)?
            }
        };
        // Sets `num_buffers`, the header's last field, which the tap leaves alone.
        self.buffer[VNET_HEADER_SIZE - 2..VNET_HEADER_SIZE].copy_from_slice(&1_u16.to_le_bytes());
        let frame = &mut self.buffer[..size.min(MAX_FRAME_SIZE)];
        if self.driver_mac != self.mac {
            mac_translation::translate(frame, [self.driver_mac, self.mac]);
        }
        if let Some(nat) = &self.nat {
            nat.translate(frame);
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
            mac_translation::translate(frame, [self.driver_mac, self.mac]);
        }
        let ethernet = frame.get(VNET_HEADER_SIZE..).unwrap_or_default();
        if !self.mmds.as_mut().is_some_and(|mmds| mmds.intercept(ethernet)) {
            if let Some(nat) = &mut self.nat {
                nat.follow_guest(frame);
                nat.translate(frame);
            }
            self.output.send(frame);
        }
        Ok(frame.len())
    }
}

impl VirtioDevice for Net {
    fn describe(&self) -> Description {
        let tx_offloads = [VIRTIO_NET_F_CSUM, VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6];
        let rx_offloads = OFFLOADS.map(|(feature, _)| feature);
        let mtu = u64::from(self.mtu.is_some()) << VIRTIO_NET_F_MTU;
        let mut features = feature_mask(&[VIRTIO_NET_F_MAC]) | mtu;
        if self.link.tap().is_some() {
            features |= feature_mask(&tx_offloads) | feature_mask(&rx_offloads);
        }
        if self.pairs > 1 {
            features |= feature_mask(&[VIRTIO_NET_F_CTRL_VQ, VIRTIO_NET_F_MQ]);
        }
        Description {
            name: "virtio-net",
            id: VIRTIO_ID_NET,
            features,
            queues: 2 * self.pairs + u16::from(self.pairs > 1),
            role: Role::Device,
        }
    }

    fn config(&self) -> Vec<u8> {
        // `struct virtio_net_config`: mac, status (not offered), max_virtqueue_pairs and mtu.
        let [pairs, mtu] = [self.pairs, self.mtu.unwrap_or(0)].map(u16::to_le_bytes);
        [&self.mac[..], &[0; 2], &pairs, &mtu].concat()
    }

    fn activate(&mut self, features: u64) {
        // The control queue follows the last pair that the driver knows of.
        let known_pairs = if has_feature(features, VIRTIO_NET_F_MQ) { self.pairs } else { 1 };
        self.control_queue =
            has_feature(features, VIRTIO_NET_F_CTRL_VQ).then_some(2 * usize::from(known_pairs));
        let accepted = OFFLOADS.iter().filter(|(feature, _)| has_feature(features, *feature));
        let flags = accepted.map(|(_, flag)| flag).sum();
        if let Some(Err(error)) = self.link.tap().map(|tap| tap.set_offloads(flags)) {
            log::warn!("the tap refuses the offloads that the guest chose: {error}");
        }
    }

    fn deactivate(&mut self) {
        self.driver_mac = self.mac;
        self.set_active_pairs(1);
    }

    fn event_sources(&self) -> Vec<RawFd> {
        let timers = self.limiters.iter().map(AsRawFd::as_raw_fd);
        timers
            .chain(self.vhost.iter().flat_map(Vhost::event_sources))
            .chain(self.link.descriptors())
            .chain([self.output.kick.as_raw_fd()])
            .collect()
    }

    fn vhost(&mut self) -> Option<&mut Vhost> {
        self.vhost.as_mut()
    }

    fn active_vhost(&mut self) -> Option<&mut Vhost> {
        let needs_frames = self.limiters.iter().any(RateLimiter::is_active)
            || self.output.is_holding()
            || self.driver_mac != self.mac
            || self.nat.as_ref().is_some_and(Nat::is_active)
            || self.mmds.is_some()
            || self.control_queue.is_some_and(|queue| queue < 2 * usize::from(self.pairs));
        self.vhost.as_mut().filter(|_| !needs_frames)
    }

    fn serve(&mut self, queue: usize, request: Request) -> io::Result<Served> {
        let (pair, direction) = (queue / 2, queue % 2);
        if Some(queue) == self.control_queue || pair >= self.pairs.into() {
            return self.control(&request);
        }
        self.limiters[direction].admit()?;
        let size = if direction == RX_QUEUE {
            self.receive(pair, request.writer()?)
        } else {
            self.transmit(request.reader()?)
        }?;
        self.limiters[direction].charge(size.saturating_sub(VNET_HEADER_SIZE));
        Ok(Served::Complete(if direction == RX_QUEUE { size } else { 0 }))
    }

    fn has_more(&mut self) -> bool {
        self.mmds.as_mut().is_some_and(Mmds::take_has_replied)
    }

    fn save(&self) -> Option<DeviceState> {
        let Self { driver_mac, active_pairs, .. } = *self;
        let guest_address = self.nat.as_ref().map(|nat| nat.current);
        Some(DeviceState::new(
            STATE_VERSION,
            &SavedState { driver_mac, active_pairs, guest_address },
        ))
    }

    fn restore(&mut self, state: &DeviceState) -> Result<(), StateError> {
        let SavedState { driver_mac, active_pairs, guest_address } = state.decode(STATE_VERSION)?;
        if let Some((nat, address)) = self.nat.as_mut().zip(guest_address) {
            nat.current = address;
        }
        self.driver_mac = driver_mac;
        self.set_active_pairs(active_pairs);
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
struct SavedState {
    driver_mac: [u8; 6],
    active_pairs: u16,
    /// The IPv4 address that the guest uses, if the NIC translates it.
    #[serde(default)]
    guest_address: Option<Ipv4Addr>,
}
