//! The network stack behind the metadata service's address.
//!
//! It has no timers, and runs only when the guest sends it a frame. That is enough, because frames to
//! the guest wait for its buffers and so are not lost. Connections do not survive a migration.

use std::collections::VecDeque;
use std::sync::Arc;

use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpCidr};

use super::http::{self, MAX_REQUEST_SIZE};
use super::{MmdsSettings, MmdsStore};

/// The address with which the service answers ARP, as in Firecracker.
const MAC: [u8; 6] = [0x06, 0x01, 0x23, 0x45, 0x67, 0x01];
const HTTP_PORT: u16 = 80;
/// With this many connections, a new one takes the place of the oldest.
const MAX_CONNECTIONS: usize = 32;
const SEND_BUFFER_SIZE: usize = 16 << 10;
/// The most frames that wait for the guest. Further ones are dropped.
const MAX_QUEUED_FRAMES: usize = 512;
const MTU: usize = 1500;

const ETH_P_IP: [u8; 2] = [0x08, 0x00];
const ETH_P_ARP: [u8; 2] = [0x08, 0x06];
/// The start of an ARP packet for IPv4 on Ethernet, up to the low byte of its operation.
const ARP_PREFIX: [u8; 7] = [0, 1, 8, 0, 6, 4, 0];
const ARP_REQUEST: u8 = 1;
const ARP_REPLY: u8 = 2;
// Where an ARP packet has its sender's two addresses, and its target's IP address.
const ARP_SENDER: std::ops::Range<usize> = 8..18;
const ARP_TARGET_IP: std::ops::Range<usize> = 24..28;
const IPV4_DESTINATION: std::ops::Range<usize> = 16..20;

/// What `smoltcp` takes for a network device: one IP packet from the guest, and those for it.
struct Wire<'a> {
    input: Option<&'a [u8]>,
    output: Vec<Vec<u8>>,
}

struct Received<'a>(&'a [u8]);
struct Transmitter<'a>(&'a mut Vec<Vec<u8>>);

impl phy::RxToken for Received<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for Transmitter<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, size: usize, write: F) -> R {
        let mut packet = vec![0; size];
        let result = write(&mut packet);
        self.0.push(packet);
        result
    }
}

impl phy::Device for Wire<'_> {
    type RxToken<'a>
        = Received<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = Transmitter<'a>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Received<'_>, Transmitter<'_>)> {
        Some((Received(self.input.take()?), Transmitter(&mut self.output)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Transmitter<'_>> {
        Some(Transmitter(&mut self.output))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        (capabilities.medium, capabilities.max_transmission_unit) = (Medium::Ip, MTU);
        // The guest may have left its checksums to the NIC.
        capabilities.checksum.tcp = Checksum::Tx;
        capabilities
    }
}

struct Connection {
    socket: SocketHandle,
    request: Vec<u8>,
    /// What is left to send of the response, once the request is complete.
    response: Option<VecDeque<u8>>,
}

/// The metadata service on one NIC.
pub struct Mmds {
    settings: MmdsSettings,
    store: Arc<MmdsStore>,
    interface: Interface,
    sockets: SocketSet<'static>,
    /// From the oldest to the newest, which may still be listening.
    connections: VecDeque<Connection>,
    frames: VecDeque<Vec<u8>>,
    has_replied: bool,
}

impl Mmds {
    /// Creates a service for the document in `store`. The address in `settings` must be link-local.
    pub fn new(settings: MmdsSettings, store: Arc<MmdsStore>) -> Self {
        let mut wire = Wire { input: None, output: Vec::new() };
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = getrandom::u64().expect("the kernel has a random source");
        let mut interface = Interface::new(config, &mut wire, Instant::now());
        // With no prefix, whatever address the guest has is on this link.
        let address = IpCidr::new(settings.address.into(), 0);
        interface.update_ip_addrs(|addresses| addresses.extend([address]));
        let (sockets, connections, frames) = (SocketSet::new(Vec::new()), [].into(), [].into());
        Self { settings, store, interface, sockets, connections, frames, has_replied: false }
    }

    /// Handles an Ethernet `frame` from the guest if it is for the service, and returns whether it was.
    pub(crate) fn intercept(&mut self, frame: &[u8]) -> bool {
        let Some((&[_, _, _, _, _, _, ref guest @ .., high, low], packet)) =
            frame.split_first_chunk::<14>()
        else {
            return false;
        };
        let (kind, address) = ([high, low], self.settings.address.octets());
        let replies = match kind {
            ETH_P_ARP if packet.get(ARP_TARGET_IP) == Some(&address) => {
                let reply = [&ARP_PREFIX[..], &[ARP_REPLY], &MAC, &address, &packet[ARP_SENDER]];
                Vec::from_iter((packet[ARP_PREFIX.len()] == ARP_REQUEST).then(|| reply.concat()))
            }
            ETH_P_IP if packet.get(IPV4_DESTINATION) == Some(&address) => self.process(packet),
            _ => return false,
        };
        for reply in replies.into_iter().take(MAX_QUEUED_FRAMES - self.frames.len()) {
            self.frames.push_back([&guest[..], &MAC, &kind, &reply].concat());
            self.has_replied = true;
        }
        true
    }

    /// Takes the next frame for the guest.
    pub(crate) fn next_frame(&mut self) -> Option<Vec<u8>> {
        self.frames.pop_front()
    }

    /// Returns whether a frame for the guest has been queued since the last call.
    pub(crate) fn take_has_replied(&mut self) -> bool {
        std::mem::take(&mut self.has_replied)
    }

    /// Passes an IP `packet` to the stack, and returns the packets that it sends.
    fn process(&mut self, packet: &[u8]) -> Vec<Vec<u8>> {
        self.listen();
        let mut wire = Wire { input: Some(packet), output: Vec::new() };
        self.interface.poll(Instant::now(), &mut wire, &mut self.sockets);
        for Connection { socket, request, response } in &mut self.connections {
            let socket: &mut Socket = self.sockets.get_mut(*socket);
            if response.is_none() && socket.can_recv() {
                let _ = socket.recv(|bytes| (bytes.len(), request.extend_from_slice(bytes)));
                *response = http::respond(request, &self.store, &self.settings).map(Into::into);
            }
            if let Some(rest) = response {
                let sent = socket.send_slice(rest.make_contiguous()).unwrap_or(0);
                rest.drain(..sent);
                if rest.is_empty() {
                    socket.close();
                }
            }
        }
        self.interface.poll(Instant::now(), &mut wire, &mut self.sockets);
        wire.output
    }

    /// Frees the connections that have ended, and makes sure that one socket listens.
    fn listen(&mut self) {
        let mut excess = self.connections.len().saturating_sub(MAX_CONNECTIONS);
        self.connections.retain(|connection| {
            let is_kept = excess == 0 && self.sockets.get::<Socket>(connection.socket).is_open();
            excess = excess.saturating_sub(1);
            if !is_kept {
                self.sockets.remove(connection.socket);
            }
            is_kept
        });
        let listens =
            |connection: &Connection| self.sockets.get::<Socket>(connection.socket).is_listening();
        if !self.connections.iter().any(listens) {
            let [input, output] =
                [MAX_REQUEST_SIZE, SEND_BUFFER_SIZE].map(|size| SocketBuffer::new(vec![0; size]));
            let mut socket = Socket::new(input, output);
            // Both would need a timer.
            socket.set_ack_delay(None);
            socket.set_nagle_enabled(false);
            socket.set_hop_limit(Some(1));
            socket.listen(HTTP_PORT).expect("the socket is new");
            let socket = self.sockets.add(socket);
            self.connections.push_back(Connection { socket, request: Vec::new(), response: None });
        }
    }
}
