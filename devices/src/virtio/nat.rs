//! One-to-one NAT of IPv4 in a NIC, which gives a clone an address of its own without its help.
//!
//! The guest goes on using its parent's address. The NIC swaps that with the clone's in every frame,
//! in both directions. So the guest reaches its parent at the clone's address.

use std::net::Ipv4Addr;

use super::mac_translation::{ETH_P_ARP, ETHER_TYPE, NEEDS_CHECKSUM, update_checksum};
use crate::host::VNET_HEADER_SIZE;

const ETH_P_IP: [u8; 2] = [0x08, 0x00];
/// The offsets of the sender's and the target's protocol address in an ARP packet (RFC 826).
const ARP_ADDRESSES: [usize; 2] = [14, 24];

// The offsets of an IPv4 header's fields (RFC 791).
const FRAGMENT: usize = 6;
const PROTOCOL: usize = 9;
const HEADER_CHECKSUM: usize = 10;
const IP_ADDRESSES: [usize; 2] = [12, 16];
const MIN_HEADER_SIZE: usize = 20;
const FRAGMENT_OFFSET_MASK: u16 = 0x1fff;

const IPPROTO_ICMP: u8 = 1;
const IPPROTO_TCP: u8 = 6;
const IPPROTO_UDP: u8 = 17;
const TCP_CHECKSUM: usize = 16;
const UDP_CHECKSUM: usize = 6;
/// The ICMP messages that quote a packet: destination unreachable, time exceeded and parameter problem.
const ICMP_ERRORS: [u8; 3] = [3, 11, 12];
const ICMP_HEADER_SIZE: usize = 8;

/// The translation of one NIC's address.
pub(super) struct Nat {
    /// The address of the guest that the clones descend from.
    original: Ipv4Addr,
    /// The address that the network sees.
    network: Ipv4Addr,
    /// The address that the guest uses now.
    pub(super) current: Ipv4Addr,
}

fn field<const N: usize>(bytes: &mut [u8], offset: usize) -> Option<&mut [u8; N]> {
    bytes.get_mut(offset..)?.first_chunk_mut()
}

impl Nat {
    pub(super) fn new(original: Ipv4Addr, network: Ipv4Addr) -> Self {
        Self { original, network, current: original }
    }

    pub(super) fn is_active(&self) -> bool {
        self.current != self.network
    }

    /// Learns from a `frame` of the guest whether it has changed its address. After a reboot, it may
    /// configure the original one again, or get its own from DHCP.
    pub(super) fn follow_guest(&mut self, frame: &mut [u8]) -> Option<()> {
        let (ether_type, packet) =
            frame.get_mut(VNET_HEADER_SIZE + ETHER_TYPE..)?.split_first_chunk_mut()?;
        let (offset, is_udp) = match *ether_type {
            ETH_P_ARP => (ARP_ADDRESSES[0], false),
            ETH_P_IP => (IP_ADDRESSES[0], *packet.get(PROTOCOL)? == IPPROTO_UDP),
            _ => return None,
        };
        self.current = match Ipv4Addr::from(*field::<4>(packet, offset)?) {
            Ipv4Addr::UNSPECIFIED if is_udp => self.network,
            source if source == self.original || source == self.network => source,
            _ => self.current,
        };
        Some(())
    }

    /// Swaps the two addresses in `frame`, which starts with a virtio-net header. What is not ARP or
    /// IPv4 is left alone, and so is a frame with a VLAN tag, which is for another network.
    pub(super) fn translate(&self, frame: &mut [u8]) -> Option<()> {
        let is_checksum_partial = frame.first()? & NEEDS_CHECKSUM != 0;
        let (ether_type, packet) =
            frame.get_mut(VNET_HEADER_SIZE + ETHER_TYPE..)?.split_first_chunk_mut()?;
        match *ether_type {
            ETH_P_ARP => ARP_ADDRESSES.iter().try_for_each(|at| self.swap(packet, *at).map(drop)),
            ETH_P_IP => self.translate_packet(packet, is_checksum_partial),
            _ => None,
        }
    }

    /// Swaps the address at `offset`, and returns its old and new bytes, which may be the same.
    fn swap(&self, bytes: &mut [u8], offset: usize) -> Option<[[u8; 4]; 2]> {
        let address = field(bytes, offset)?;
        let old = *address;
        if old == self.current.octets() {
            *address = self.network.octets();
        } else if old == self.network.octets() {
            *address = self.current.octets();
        }
        Some([old, *address])
    }

    /// Swaps the addresses in an IPv4 header. Returns a function that mends another checksum over them.
    fn translate_header(&self, packet: &mut [u8]) -> Option<impl Fn([u8; 2]) -> [u8; 2] + use<>> {
        packet.get(..MIN_HEADER_SIZE)?;
        let changes = [self.swap(packet, IP_ADDRESSES[0])?, self.swap(packet, IP_ADDRESSES[1])?];
        let mend = move |checksum| {
            let changed = changes.iter().filter(|[old, new]| old != new);
            changed.fold(checksum, |checksum, [old, new]| update_checksum(checksum, *old, *new))
        };
        let checksum = field(packet, HEADER_CHECKSUM)?;
        *checksum = mend(*checksum);
        Some(mend)
    }

    fn translate_packet(&self, packet: &mut [u8], is_checksum_partial: bool) -> Option<()> {
        let mend = self.translate_header(packet)?;
        if u16::from_be_bytes(*field(packet, FRAGMENT)?) & FRAGMENT_OFFSET_MASK != 0 {
            return None;
        }
        let (protocol, header_size) = (packet[PROTOCOL], 4 * usize::from(packet[0] & 0xf));
        let payload = packet.get_mut(header_size..)?;
        let checksum = match protocol {
            IPPROTO_TCP => field(payload, TCP_CHECKSUM)?,
            // In UDP, 0 means that there is no checksum.
            IPPROTO_UDP => field(payload, UDP_CHECKSUM).filter(|checksum| **checksum != [0; 2])?,
            // The quoted header's sum stays the same, and so does that of the message.
            IPPROTO_ICMP if ICMP_ERRORS.contains(payload.first()?) => {
                return self.translate_header(payload.get_mut(ICMP_HEADER_SIZE..)?).map(drop);
            }
            _ => return None,
        };
        let invert = |bytes: [u8; 2]| bytes.map(|byte| !byte);
        *checksum = match mend(*checksum) {
            // A partial checksum is the sum of the pseudo-header, not yet inverted.
            _ if is_checksum_partial => invert(mend(invert(*checksum))),
            [0, 0] if protocol == IPPROTO_UDP => [0xff; 2],
            mended => mended,
        };
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use smoltcp::wire::{IpProtocol, Ipv4Packet, TcpPacket, UdpPacket};

    use super::*;

    const PARENT: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 2);
    const CLONE: Ipv4Addr = Ipv4Addr::new(192, 168, 200, 251);
    const PEER: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);

    fn frame(flags: u8, ether_type: [u8; 2], packet: &[u8]) -> Vec<u8> {
        [&[flags][..], &[0; VNET_HEADER_SIZE + ETHER_TYPE - 1], &ether_type, packet].concat()
    }

    /// Returns an IPv4 packet, whose checksums `smoltcp` has computed.
    fn packet(source: Ipv4Addr, target: Ipv4Addr, protocol: u8, payload: &[u8]) -> Vec<u8> {
        let mut packet = Ipv4Packet::new_unchecked([&[0x45; 1][..], &[0; 19], payload].concat());
        packet.set_total_len(u16::try_from(MIN_HEADER_SIZE + payload.len()).unwrap());
        packet.set_next_header(protocol.into());
        packet.set_src_addr(source);
        packet.set_dst_addr(target);
        packet.fill_checksum();
        let (source, target) = (source.into(), target.into());
        match packet.next_header() {
            IpProtocol::Tcp => {
                TcpPacket::new_unchecked(packet.payload_mut()).fill_checksum(&source, &target)
            }
            IpProtocol::Udp => {
                UdpPacket::new_unchecked(packet.payload_mut()).fill_checksum(&source, &target)
            }
            _ => {}
        }
        packet.into_inner()
    }

    /// Bytes that pass for a TCP segment, and for a UDP datagram of this length.
    const SEGMENT: [u8; 24] = *b"port\0\x18..window\0\0..data..";

    fn with_partial_checksum(source: Ipv4Addr) -> Vec<u8> {
        let mut packet = packet(source, PEER, IPPROTO_TCP, &SEGMENT);
        let words =
            packet[12..20].chunks(2).map(|word| u32::from(word[0]) << 8 | u32::from(word[1]));
        let sum = u16::try_from((words.sum::<u32>() + 6 + 24) % 0xffff).unwrap();
        *field(&mut packet, MIN_HEADER_SIZE + TCP_CHECKSUM).unwrap() = sum.to_be_bytes();
        frame(NEEDS_CHECKSUM, ETH_P_IP, &packet)
    }

    fn arp(sender: Ipv4Addr) -> Vec<u8> {
        frame(0, ETH_P_ARP, &[&[0; 14][..], &sender.octets(), &[0; 6], &PEER.octets()].concat())
    }

    #[test]
    fn a_translated_frame_is_the_one_that_the_other_address_would_have_had() {
        let builders: [fn(Ipv4Addr) -> Vec<u8>; _] = [
            arp,
            with_partial_checksum,
            |own| frame(0, ETH_P_IP, &packet(own, PEER, IPPROTO_TCP, &SEGMENT)),
            |own| frame(0, ETH_P_IP, &packet(PEER, own, IPPROTO_UDP, &SEGMENT)),
            |own| {
                let error = [&[3; ICMP_HEADER_SIZE][..], &packet(own, PEER, 99, &[])].concat();
                frame(0, ETH_P_IP, &packet(PEER, own, IPPROTO_ICMP, &error))
            },
        ];
        let nat = Nat::new(PARENT, CLONE);
        for (index, build) in builders.into_iter().enumerate() {
            for (before, after) in [(PARENT, CLONE), (CLONE, PARENT), (PEER, PEER)] {
                let mut frame = build(before);
                nat.translate(&mut frame);
                assert_eq!(frame, build(after), "{index}");
                (0..frame.len()).for_each(|length| _ = nat.translate(&mut frame[..length]));
            }
        }
    }

    #[test]
    fn translation_stops_when_the_guest_asks_dhcp_and_resumes_with_its_old_address() {
        let mut nat = Nat::new(PARENT, CLONE);
        let discover = packet(Ipv4Addr::UNSPECIFIED, Ipv4Addr::BROADCAST, IPPROTO_UDP, &SEGMENT);
        for (mut frame, is_active) in [
            (arp(Ipv4Addr::UNSPECIFIED), true),
            (frame(0, ETH_P_IP, &discover), false),
            (arp(PARENT), true),
            (arp(PEER), true),
            (arp(CLONE), false),
        ] {
            nat.follow_guest(&mut frame);
            assert_eq!(nat.is_active(), is_active);
        }
    }
}
