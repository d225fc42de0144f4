//! A DHCP server (RFC 2131) for the addresses that the controller has given out.
//!
//! Each agent answers only its own guests. An address is a VM's for life, so leases never end, and no
//! guest has to find its server again after a migration.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};

use socket2::{Domain, Socket, Type};

use crate::Network;

const SERVER_PORT: u16 = 67;
const CLIENT_PORT: u16 = 68;

// The offsets of a message's fields.
const CLIENT_ADDRESS: usize = 12;
const YOUR_ADDRESS: usize = 16;
const HARDWARE_ADDRESS: usize = 28;
const SERVER_NAME: usize = 44;
const MAGIC_COOKIE: usize = 236;
const COOKIE: [u8; 4] = [99, 130, 83, 99];
/// `op`, `htype` and `hlen` of a request from Ethernet.
const ETHERNET_REQUEST: [u8; 3] = [1, 1, 6];
const BOOTREPLY: u8 = 2;
/// Some clients ignore a reply that is shorter than BOOTP's.
const MIN_SIZE: usize = 300;

// Options (RFC 2132).
const PAD: u8 = 0;
const SUBNET_MASK: u8 = 1;
const ROUTER: u8 = 3;
const DNS_SERVER: u8 = 6;
const REQUESTED_ADDRESS: u8 = 50;
const LEASE_TIME: u8 = 51;
const MESSAGE_TYPE: u8 = 53;
const SERVER_ID: u8 = 54;
const END: u8 = 255;

// The values of `MESSAGE_TYPE`.
const DISCOVER: u8 = 1;
const OFFER: u8 = 2;
const REQUEST: u8 = 3;
const ACK: u8 = 5;
const NAK: u8 = 6;

/// One guest's address, and its network.
#[derive(Clone, Copy)]
pub(crate) struct Binding {
    pub(crate) address: Ipv4Addr,
    pub(crate) network: Network,
}

/// Returns the value of the option `wanted` among `options`.
fn option(mut options: &[u8], wanted: u8) -> Option<&[u8]> {
    loop {
        options = match options {
            [PAD, rest @ ..] => rest,
            [code, length, rest @ ..] if *code != END => {
                let (value, rest) = rest.split_at_checked((*length).into())?;
                if *code == wanted {
                    return Some(value);
                }
                rest
            }
            _ => return None,
        };
    }
}

/// Returns the reply to `request`, if it is for this server, and `find` knows its sender's MAC address.
pub(crate) fn reply(request: &[u8], find: impl Fn([u8; 6]) -> Option<Binding>) -> Option<Vec<u8>> {
    let options = request
        .get(MAGIC_COOKIE..)?
        .strip_prefix(&COOKIE)
        .filter(|_| request.starts_with(&ETHERNET_REQUEST))?;
    let Binding { address, network } = find(*request[HARDWARE_ADDRESS..].first_chunk()?)?;
    // The host may have no address of its own on the bridge, and no client ever needs to reach this one.
    let server = network.gateway.unwrap_or(network.first & network.mask() | Ipv4Addr::from(1));
    let requested =
        option(options, REQUESTED_ADDRESS).unwrap_or(&request[CLIENT_ADDRESS..YOUR_ADDRESS]);
    let kind = match option(options, MESSAGE_TYPE)? {
        [DISCOVER] => OFFER,
        [REQUEST] if option(options, SERVER_ID).is_some_and(|chosen| chosen != server.octets()) => {
            return None;
        }
        [REQUEST] if requested == address.octets() => ACK,
        [REQUEST] => NAK,
        _ => return None,
    };
    let mut reply =
        [&[BOOTREPLY], &request[1..SERVER_NAME], &[0; MAGIC_COOKIE - SERVER_NAME], &COOKIE]
            .concat();
    let mut add = |code, value: Option<Ipv4Addr>| {
        reply
            .extend(value.iter().flat_map(|value| [[code, 4].as_slice(), &value.octets()].concat()))
    };
    add(SERVER_ID, Some(server));
    if kind != NAK {
        let for_ever = u32::MAX.into();
        add(LEASE_TIME, Some(for_ever));
        add(SUBNET_MASK, Some(network.mask()));
        add(ROUTER, network.gateway);
        add(DNS_SERVER, network.dns);
        reply[YOUR_ADDRESS..][..4].copy_from_slice(&address.octets());
    }
    reply.extend([MESSAGE_TYPE, 1, kind, END]);
    reply.resize(MIN_SIZE, PAD);
    Some(reply)
}

/// Starts a thread that serves the guests on `bridge` whose addresses `find` knows.
pub(super) fn serve(
    bridge: &str,
    find: impl Fn([u8; 6]) -> Option<Binding> + Send + 'static,
) -> io::Result<()> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    // Other agents of this machine serve the same bridge.
    socket.set_reuse_address(true)?;
    socket.set_broadcast(true)?;
    socket.bind_device(Some(bridge.as_bytes()))?;
    socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, SERVER_PORT)).into())?;
    let (socket, mut request) = (UdpSocket::from(socket), [0; 1500]);
    let serve = move || {
        while let Ok(size) = socket.recv(&mut request) {
            if let Some(reply) = reply(&request[..size], &find) {
                let _ = socket.send_to(&reply, (Ipv4Addr::BROADCAST, CLIENT_PORT));
            }
        }
    };
    crate::os::spawn("dhcp", serve).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_known_guest_gets_its_own_address_and_no_other() {
        let address = Ipv4Addr::new(10, 0, 0, 7);
        let find = |mac| {
            (mac == [2; 6])
                .then_some(Binding { address, network: Network::new(address, address, 24) })
        };
        let answer = |mac: u8, options: &[u8]| {
            let mut request =
                [&ETHERNET_REQUEST[..], &[0; MAGIC_COOKIE - 3], &COOKIE, options].concat();
            request[HARDWARE_ADDRESS..][..6].fill(mac);
            let reply = reply(&request, find)?;
            Some((option(&reply[MAGIC_COOKIE + 4..], MESSAGE_TYPE)?[0], reply[YOUR_ADDRESS + 3]))
        };
        let request = |host, server| {
            [
                PAD,
                MESSAGE_TYPE,
                1,
                REQUEST,
                REQUESTED_ADDRESS,
                4,
                10,
                0,
                0,
                host,
                SERVER_ID,
                4,
                10,
                0,
                0,
                server,
            ]
        };
        assert_eq!(answer(2, &[MESSAGE_TYPE, 1, DISCOVER]), Some((OFFER, 7)));
        assert_eq!(
            [answer(2, &request(7, 1)), answer(2, &request(8, 1))],
            [Some((ACK, 7)), Some((NAK, 0))]
        );
        assert_eq!(
            [answer(3, &request(7, 1)), answer(2, &request(7, 9)), answer(2, &[MESSAGE_TYPE, 9])],
            [None; 3]
        );
    }
}
