//! The requests of rtnetlink(7) that taps, load balancers and a local rack's bridge need.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use netlink_packet_core::{
    DefaultMessage, DefaultNla, Emitable, NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REQUEST,
    NetlinkHeader, NetlinkMessage, NetlinkPayload,
};
use netlink_sys::protocols::NETLINK_ROUTE;
use netlink_sys::{Socket, SocketAddr};
use nix::libc::{
    IFA_LOCAL, IFF_UP, IFLA_ADDRESS, IFLA_IFNAME, IFLA_INFO_DATA, IFLA_INFO_KIND, IFLA_LINKINFO,
    IFLA_MASTER, IFLA_NET_NS_FD, RT_SCOPE_UNIVERSE, RT_TABLE_MAIN, RTA_GATEWAY, RTM_DELLINK,
    RTM_NEWADDR, RTM_NEWLINK, RTM_NEWROUTE, RTM_SETLINK, RTN_UNICAST, RTPROT_STATIC,
};

/// `AF_INET`, as the one byte that these messages have for it.
const IPV4_FAMILY: u8 = 2;
/// The attribute that describes the other end of a veth pair, from `linux/veth.h`.
const VETH_INFO_PEER: u16 = 1;
const CREATE: u16 = NLM_F_CREATE | NLM_F_EXCL;

/// Returns `head` followed by `attributes`, each of which is a type and a value.
fn encode<const N: usize>(
    mut head: Vec<u8>,
    attributes: [(u16, Vec<u8>); N],
) -> io::Result<Vec<u8>> {
    attributes
        .map(|(kind, value)| DefaultNla::new(kind, value))
        .emit(&mut head)
        .map_err(io::Error::other)?;
    Ok(head)
}

fn name_attribute(name: &str) -> (u16, Vec<u8>) {
    (IFLA_IFNAME, [name.as_bytes(), &[0]].concat())
}

/// Gives the link with the index `link` the MAC `address`, adds it to `bridge`, and brings it up.
pub(super) fn join_bridge(link: u32, address: [u8; 6], bridge: u32) -> io::Result<()> {
    let attributes = [(IFLA_ADDRESS, address.into()), (IFLA_MASTER, bridge.to_ne_bytes().into())];
    request(RTM_SETLINK, 0, encode(ifinfomsg(link, IFF_UP.cast_unsigned()), attributes)?)
}

pub(super) fn bring_up(link: u32) -> io::Result<()> {
    request(RTM_SETLINK, 0, ifinfomsg(link, IFF_UP.cast_unsigned()))
}

/// Deletes the link with the index `link`, even if a process has it open.
pub(super) fn delete_link(link: u32) -> io::Result<()> {
    request(RTM_DELLINK, 0, ifinfomsg(link, 0))
}

/// Creates a bridge that is up. It keeps its MAC `address`, whatever ports it gets.
pub(super) fn create_bridge(name: &str, address: [u8; 6]) -> io::Result<()> {
    let kind = encode(Vec::new(), [(IFLA_INFO_KIND, b"bridge".into())])?;
    let attributes = [name_attribute(name), (IFLA_ADDRESS, address.into()), (IFLA_LINKINFO, kind)];
    request(RTM_NEWLINK, CREATE, encode(ifinfomsg(0, IFF_UP.cast_unsigned()), attributes)?)
}

/// Creates the link `name` with the MAC `address`, and its `peer` in the network `namespace`.
pub(super) fn create_veth(
    name: &str,
    address: [u8; 6],
    peer: &str,
    namespace: &File,
) -> io::Result<()> {
    let peer = encode(
        ifinfomsg(0, 0),
        [name_attribute(peer), (IFLA_NET_NS_FD, namespace.as_raw_fd().to_ne_bytes().into())],
    )?;
    let data = encode(Vec::new(), [(VETH_INFO_PEER, peer)])?;
    let kind = encode(Vec::new(), [(IFLA_INFO_KIND, b"veth".into()), (IFLA_INFO_DATA, data)])?;
    let attributes = [name_attribute(name), (IFLA_ADDRESS, address.into()), (IFLA_LINKINFO, kind)];
    request(RTM_NEWLINK, CREATE, encode(ifinfomsg(0, 0), attributes)?)
}

pub(super) fn add_address(link: u32, address: Ipv4Addr, prefix_length: u8) -> io::Result<()> {
    let ifaddrmsg =
        [[IPV4_FAMILY, prefix_length, 0, RT_SCOPE_UNIVERSE], link.to_ne_bytes()].concat();
    request(RTM_NEWADDR, CREATE, encode(ifaddrmsg, [(IFA_LOCAL, address.octets().into())])?)
}

pub(super) fn add_default_route(gateway: Ipv4Addr) -> io::Result<()> {
    // The destination's prefix has the length 0, and there are no flags.
    let rtmsg = [
        [IPV4_FAMILY, 0, 0, 0],
        [RT_TABLE_MAIN, RTPROT_STATIC, RT_SCOPE_UNIVERSE, RTN_UNICAST],
        [0; 4],
    ]
    .concat();
    request(RTM_NEWROUTE, CREATE, encode(rtmsg, [(RTA_GATEWAY, gateway.octets().into())])?)
}

/// Encodes a `struct ifinfomsg` that sets `flags` on `link`, and leaves its other flags alone.
fn ifinfomsg(link: u32, flags: u32) -> Vec<u8> {
    // `ifi_family` is `AF_UNSPEC`, and neither the padding nor `ifi_type` matters.
    let family_and_type = 0;
    let change_mask = flags;
    [family_and_type, link, flags, change_mask].map(u32::to_ne_bytes).concat()
}

/// Sends a message of this `kind` to the kernel, and waits for the acknowledgement. An error includes the
/// kernel's own explanation, if there is one.
fn request(kind: u16, flags: u16, payload: Vec<u8>) -> io::Result<()> {
    let (mut header, message) = (NetlinkHeader::default(), DefaultMessage::new(kind, payload));
    header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
    let mut bytes = Vec::new();
    NetlinkMessage::new(header, message.into()).emit(&mut bytes).map_err(io::Error::other)?;

    let socket = Socket::new(NETLINK_ROUTE)?;
    socket.set_ext_ack(true)?;
    let kernel = SocketAddr::new(0, 0);
    socket.connect(&kernel)?;
    socket.send(&bytes, 0)?;
    let (reply, _) = socket.recv_from_full()?;
    let reply = NetlinkMessage::<DefaultMessage>::deserialize(reply).map_err(io::Error::other)?;
    // An acknowledgement is an `NLMSG_ERROR` whose code is 0.
    let NetlinkPayload::Error(status) = reply.payload else {
        return Err(io::Error::other("the kernel's reply is not an acknowledgement"));
    };
    if status.is_ack() {
        return Ok(());
    }
    let error = status.to_io();
    Err(match status.extended_ack_message() {
        Some(detail) => io::Error::new(error.kind(), format!("{detail}: {error}")),
        None => error,
    })
}
