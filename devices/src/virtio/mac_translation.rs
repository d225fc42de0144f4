//! Swaps two MAC addresses in an Ethernet frame.
//!
//! A clone's NIC has a new address, but a driver reads that only when it is loaded. Until then the
//! device translates, so that the network sees the new address and the guest its old one. The
//! address is also in the messages by which neighbours learn it. Whoever has the old address now, such
//! as the parent, appears to the guest under the new one.

use crate::host::VNET_HEADER_SIZE;

type Mac = [u8; 6];

// The offsets of an Ethernet header's fields.
const DESTINATION: usize = 0;
const SOURCE: usize = 6;
pub(super) const ETHER_TYPE: usize = 12;
const VLAN_TAG_SIZE: usize = 4;

const ETH_P_8021Q: [u8; 2] = [0x81, 0x00];
pub(super) const ETH_P_ARP: [u8; 2] = [0x08, 0x06];
const ETH_P_IPV6: [u8; 2] = [0x86, 0xdd];

/// The offsets of the sender's and the target's hardware address in an ARP packet (RFC 826).
const ARP_ADDRESSES: [usize; 2] = [8, 18];

const IPV6_NEXT_HEADER: usize = 6;
const IPV6_HEADER_SIZE: usize = 40;
const IPPROTO_ICMPV6: u8 = 58;
const ICMPV6_CHECKSUM: usize = 2;
/// Each type of neighbour discovery message, with the offset of its options (RFC 4861, section 4).
const DISCOVERY_OPTIONS: [(u8, usize); 4] = [(133, 8), (134, 16), (135, 24), (136, 24)];
/// The types of the options that hold the source's or the target's link-layer address.
const ADDRESS_OPTIONS: [u8; 2] = [1, 2];
const OPTION_UNIT: usize = 8;

/// `VIRTIO_NET_HDR_F_NEEDS_CSUM`, in the first byte of the virtio-net header.
pub(super) const NEEDS_CHECKSUM: u8 = 1;

/// Returns the source address of `frame`, which starts with a virtio-net header.
pub(super) fn source(frame: &[u8]) -> Option<&Mac> {
    frame.get(VNET_HEADER_SIZE + SOURCE..)?.first_chunk()
}

/// If one of `pair` is at `offset`, puts the other there, and returns the old and the new one.
fn swap(bytes: &mut [u8], offset: usize, [first, second]: [Mac; 2]) -> Option<[Mac; 2]> {
    let found = bytes.get_mut(offset..)?.first_chunk_mut()?;
    let change = [[first, second], [second, first]].into_iter().find(|[old, _]| old == found)?;
    *found = change[1];
    Some(change)
}

/// Returns the Internet `checksum` of data in which `old` has become `new` (RFC 1624).
pub(super) fn update_checksum<const N: usize>(
    checksum: [u8; 2],
    old: [u8; N],
    new: [u8; N],
) -> [u8; 2] {
    let words = |bytes: [u8; N]| {
        (0..N / 2).map(move |word| u16::from_be_bytes([bytes[2 * word], bytes[2 * word + 1]]))
    };
    let add = |sum: u16, word: u16| {
        let (sum, has_carry) = sum.overflowing_add(word);
        sum + u16::from(has_carry)
    };
    let changes = words(old).map(|word| !word).chain(words(new));
    (!changes.fold(!u16::from_be_bytes(checksum), add)).to_be_bytes()
}

fn translate_discovery(packet: &mut [u8], has_checksum: bool, pair: [Mac; 2]) -> Option<()> {
    packet.get(IPV6_NEXT_HEADER).filter(|protocol| **protocol == IPPROTO_ICMPV6)?;
    let message = packet.get_mut(IPV6_HEADER_SIZE..)?;
    let (_, mut offset) =
        *DISCOVERY_OPTIONS.iter().find(|(kind, _)| message.first() == Some(kind))?;
    while let Some(&[kind, units @ 1..=u8::MAX]) = message.get(offset..offset + 2) {
        if ADDRESS_OPTIONS.contains(&kind)
            && let Some([old, new]) = swap(message, offset + 2, pair)
            && has_checksum
        {
            let checksum = message[ICMPV6_CHECKSUM..].first_chunk_mut()?;
            *checksum = update_checksum(*checksum, old, new);
        }
        offset += usize::from(units) * OPTION_UNIT;
    }
    Some(())
}

/// Swaps the addresses of `pair` in `frame`, which starts with a virtio-net header.
pub(super) fn translate(frame: &mut [u8], pair: [Mac; 2]) {
    let Some((header, frame)) = frame.split_at_mut_checked(VNET_HEADER_SIZE) else { return };
    swap(frame, DESTINATION, pair);
    swap(frame, SOURCE, pair);
    let is_tagged = frame.get(ETHER_TYPE..).is_some_and(|rest| rest.starts_with(&ETH_P_8021Q));
    let rest = frame.get_mut(ETHER_TYPE + if is_tagged { VLAN_TAG_SIZE } else { 0 }..);
    match rest.and_then(<[u8]>::split_first_chunk_mut) {
        Some((&mut ETH_P_ARP, packet)) => {
            for offset in ARP_ADDRESSES {
                swap(packet, offset, pair);
            }
        }
        Some((&mut ETH_P_IPV6, packet)) => {
            translate_discovery(packet, header[0] & NEEDS_CHECKSUM == 0, pair);
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: Mac = [6, 0xf1, 2, 0xff, 4, 5];
    const NEW: Mac = [6, 9, 0xee, 7, 0xab, 0xcd];
    const PEER: Mac = [2; 6];

    fn frame(source: Mac, tag: &[u8], ether_type: [u8; 2], packet: &[u8]) -> Vec<u8> {
        [&[0; VNET_HEADER_SIZE][..], &PEER, &source, tag, &ether_type, packet].concat()
    }

    fn arp_reply(sender: Mac, tag: &[u8]) -> Vec<u8> {
        let packet =
            [&[0, 1, 8, 0, 6, 4, 0, 2][..], &sender, &[10, 0, 0, 2], &PEER, &[10, 0, 0, 1]];
        frame(sender, tag, ETH_P_ARP, &packet.concat())
    }

    /// Returns a neighbour advertisement, whose checksum leaves the pseudo-header out.
    fn advertisement(target: Mac) -> Vec<u8> {
        let mut message = [&[136, 0, 0, 0][..], &[0x60; 20], &[2, 1], &target].concat();
        let sum: u32 =
            message.as_chunks().0.iter().map(|word| u32::from(u16::from_be_bytes(*word))).sum();
        message[2..4].copy_from_slice(&(!u16::try_from(sum % 0xffff).unwrap()).to_be_bytes());
        let mut header = [0; IPV6_HEADER_SIZE];
        header[IPV6_NEXT_HEADER] = IPPROTO_ICMPV6;
        frame(target, &[], ETH_P_IPV6, &[&header[..], &message].concat())
    }

    #[test]
    fn a_translated_frame_is_the_one_that_the_new_address_would_have_sent() {
        let builders: [fn(Mac) -> Vec<u8>; _] =
            [|mac| arp_reply(mac, &[]), |mac| arp_reply(mac, &[0x81, 0, 0, 7]), advertisement];
        for build in builders {
            let mut frame = build(OLD);
            translate(&mut frame, [OLD, NEW]);
            assert_eq!(frame, build(NEW));
            translate(&mut frame, [OLD, NEW]);
            assert_eq!(frame, build(OLD));
            for length in 0..frame.len() {
                translate(&mut build(OLD)[..length], [OLD, NEW]);
            }
        }
    }

    #[test]
    fn a_clone_talks_with_its_parent_and_does_not_take_the_parent_s_frames_for_its_own() {
        let between =
            |to: Mac, from: Mac| [&[0; VNET_HEADER_SIZE][..], &to, &from, &[8, 0]].concat();
        for (mut frame, seen) in
            [(between(NEW, OLD), between(OLD, NEW)), (between(OLD, PEER), between(NEW, PEER))]
        {
            translate(&mut frame, [OLD, NEW]);
            assert_eq!(frame, seen);
        }
    }

    #[test]
    fn the_payload_of_other_frames_is_left_alone() {
        let mut ipv4 = frame(OLD, &[], [8, 0], &OLD.repeat(10));
        translate(&mut ipv4, [OLD, NEW]);
        assert_eq!(ipv4, frame(NEW, &[], [8, 0], &OLD.repeat(10)));
    }
}
