//! virtio-vsock, whose host side is Unix sockets, by Firecracker's convention.
//!
//! The host connects to the listener, writes `CONNECT port\n`, and reads `OK port\n`. A guest that
//! connects to the host's port N reaches the socket whose path is the listener's with `_N` added.

mod packet;
mod stream;

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use confine::Role;
use socket2::{Domain, Socket, Type};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use zerocopy::IntoBytes;

use packet::{HOST_CID, Header, TYPE_STREAM, op};
use stream::Stream;

use super::device::{Description, VirtioDevice};
use super::request::{Request, Served};
use crate::host::socket_path;
use crate::{DeviceState, StateError, VsockListener};

const STATE_VERSION: u32 = 1;

const RX_QUEUE: usize = 0;
const TX_QUEUE: usize = 1;
/// The receive queue, the transmit queue and the event queue.
const NUM_QUEUES: u16 = 3;

const MAX_EPOLL_EVENTS: usize = 64;
const MAX_STREAMS: usize = 1024;
/// The most resets that are queued for the guest. Beyond that, its packets wait in their queue.
const MAX_QUEUED_RESETS: usize = 256;
/// The most data in one packet to the guest.
const MAX_PACKET_DATA: usize = 64 << 10;
/// The most bytes in a `CONNECT` line.
const MAX_CONNECT_LINE: usize = 32;
/// A connection that has not sent its `CONNECT` line by then is dropped when another arrives.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Connections from the host get their ports from here up to twice this number.
const FIRST_HOST_PORT: u32 = 1 << 30;
/// The epoll token of the listener and of pending connections. A stream's token is its
/// [`PortPair`].
const ACCEPT_TOKEN: u64 = u64::MAX;

/// The key of a stream: the host's port in the upper half, and the guest's in the lower. It is also
/// what saved state stores.
type PortPair = u64;

fn port_pair(host: u32, guest: u32) -> PortPair {
    u64::from(host) << 32 | u64::from(guest)
}

/// A connection from the host that has yet to send its whole `CONNECT` line.
struct PendingConnection {
    socket: UnixStream,
    line: Vec<u8>,
    accepted_at: Instant,
}

impl PendingConnection {
    /// Reads the `CONNECT` line, and returns its port. Fails with `WouldBlock` if the line is not
    /// complete. It reads byte by byte, because what follows the line is data for the guest.
    fn read_port(&mut self) -> io::Result<u32> {
        while self.line.last() != Some(&b'\n') && self.line.len() < MAX_CONNECT_LINE {
            let mut byte = [0];
            self.socket.read_exact(&mut byte)?;
            self.line.extend(byte);
        }
        match Vec::from_iter(String::from_utf8_lossy(&self.line).split_whitespace())[..] {
            [verb, port] if verb.eq_ignore_ascii_case("connect") => {
                port.parse().map_err(io::Error::other)
            }
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}

/// A virtio-vsock device.
pub struct Vsock {
    cid: u64,
    listener: Arc<VsockListener>,
    events: Epoll,
    pending: Vec<PendingConnection>,
    streams: BTreeMap<PortPair, Stream>,
    /// The streams for which the guest has yet to be sent a reset.
    resets: VecDeque<PortPair>,
    /// The stream that sent to the guest last, for round-robin scheduling.
    last_served: PortPair,
    /// The host port that was allocated last.
    last_port: u32,
    /// Whether the guest's packets in this round may have left replies for the next.
    has_more: bool,
    buffer: Vec<u8>,
}

impl Vsock {
    /// Creates the device of the guest whose context ID is `cid`.
    pub fn new(cid: u32, listener: Arc<VsockListener>) -> io::Result<Self> {
        let vsock = Self {
            cid: cid.into(),
            listener,
            events: Epoll::new()?,
            pending: Vec::new(),
            streams: BTreeMap::new(),
            resets: VecDeque::new(),
            last_served: 0,
            last_port: FIRST_HOST_PORT,
            has_more: false,
            buffer: vec![0; MAX_PACKET_DATA],
        };
        vsock.watch(ControlOperation::Add, &vsock.listener.socket, ACCEPT_TOKEN)?;
        Ok(vsock)
    }

    /// Adds `socket` to the epoll set, or changes its `token`.
    fn watch(
        &self,
        operation: ControlOperation,
        socket: &impl AsRawFd,
        token: u64,
    ) -> io::Result<()> {
        let wanted =
            EventSet::IN | EventSet::OUT | EventSet::READ_HANG_UP | EventSet::EDGE_TRIGGERED;
        self.events.ctl(operation, socket.as_raw_fd(), EpollEvent::new(wanted, token))
    }

    /// Closes a stream if it exists, and queues a reset for the guest.
    fn reset(&mut self, ports: PortPair) {
        self.streams.remove(&ports);
        self.resets.push_back(ports);
    }

    /// Accepts connections from the host, and makes a stream of each that has sent its `CONNECT`
    /// line.
    fn accept_connections(&mut self) {
        while let Ok((socket, _)) = self.listener.socket.accept() {
            self.pending.retain(|connection| connection.accepted_at.elapsed() < CONNECT_TIMEOUT);
            let has_room = self.pending.len() + self.streams.len() < MAX_STREAMS;
            if has_room
                && socket
                    .set_nonblocking(true)
                    .and(self.watch(ControlOperation::Add, &socket, ACCEPT_TOKEN))
                    .is_ok()
            {
                self.pending.push(PendingConnection {
                    socket,
                    line: Vec::new(),
                    accepted_at: Instant::now(),
                });
            }
        }
        for mut connection in std::mem::take(&mut self.pending) {
            match connection.read_port() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.pending.push(connection)
                }
                Err(_) => {}
                Ok(port) => {
                    let ports = self.allocate_ports(port);
                    if self.watch(ControlOperation::Modify, &connection.socket, ports).is_ok() {
                        self.streams.insert(ports, Stream::new(connection.socket, op::REQUEST));
                    }
                }
            }
        }
    }

    /// Picks a host port that has no stream to `guest_port`, and returns the pair.
    fn allocate_ports(&mut self, guest_port: u32) -> PortPair {
        loop {
            self.last_port = FIRST_HOST_PORT + (self.last_port + 1) % FIRST_HOST_PORT;
            let ports = port_pair(self.last_port, guest_port);
            if !self.streams.contains_key(&ports) {
                return ports;
            }
        }
    }

    /// Handles the events on the host's sockets without blocking. Returns whether there were any.
    fn poll(&mut self) -> bool {
        let mut events = [EpollEvent::default(); MAX_EPOLL_EVENTS];
        let count = self.events.wait(0, &mut events).unwrap_or(0);
        for event in &events[..count] {
            if event.data() == ACCEPT_TOKEN {
                self.accept_connections();
            } else if let Some(stream) = self.streams.get_mut(&event.data()) {
                stream.is_readable = true;
                stream.has_hung_up |= event.event_set().contains(EventSet::HANG_UP);
                if stream.flush().is_err() {
                    self.reset(event.data());
                }
            }
        }
        count > 0
    }

    /// Connects to the host's socket for `port`, on the guest's behalf.
    fn connect(&self, port: u32, ports: PortPair) -> io::Result<Stream> {
        let mut path = self.listener.path.clone().into_os_string();
        path.push(format!("_{port}"));
        // A listener whose backlog is full refuses, and so holds up no other stream.
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        socket_path::with_address(path.as_ref(), |address| socket.connect(address))?;
        self.watch(ControlOperation::Add, &socket, ports)?;
        Ok(Stream::new(socket.into(), op::RESPONSE))
    }

    /// Handles one packet from the guest. A packet with the wrong addresses is dropped, and one
    /// that no stream accepts is answered with a reset.
    fn transmit(&mut self, request: &Request) -> io::Result<()> {
        self.has_more = self.resets.len() < MAX_QUEUED_RESETS;
        if !self.has_more {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let (mut input, mut header) = (request.reader()?, Header::default());
        input.read_exact(header.as_mut_bytes())?;
        if (header.src_cid.get(), header.dst_cid.get()) != (self.cid, HOST_CID) {
            return Ok(());
        }
        let (port, op) = (header.dst_port.get(), header.op.get());
        let ports = port_pair(port, header.src_port.get());
        let is_new = op == op::REQUEST
            && header.kind == TYPE_STREAM
            && ports != ACCEPT_TOKEN
            && !self.streams.contains_key(&ports);
        if is_new
            && self.streams.len() < MAX_STREAMS
            && let Ok(stream) = self.connect(port, ports)
        {
            self.streams.insert(ports, stream);
        }
        if op == op::RST {
            self.streams.remove(&ports);
        } else if self
            .streams
            .get_mut(&ports)
            .is_none_or(|stream| stream.handle_packet(&header, input).is_err())
        {
            self.reset(ports);
        }
        Ok(())
    }

    /// Returns the next packet for the guest: a queued reset, or else a packet from the next stream
    /// that has one. Its data, at most `room` bytes, is left in `self.buffer`.
    fn next_packet(&mut self, room: usize) -> Option<(PortPair, Header)> {
        if let Some(ports) = self.resets.pop_front() {
            return Some((ports, Header::new(op::RST)));
        }
        let (last, buffer) = (self.last_served, &mut self.buffer[..room.min(MAX_PACKET_DATA)]);
        let mut send = |(ports, stream): (&PortPair, &mut Stream)| {
            Some((*ports, stream.next_packet(buffer).transpose()?))
        };
        let later = self.streams.range_mut(last.saturating_add(1)..).find_map(&mut send);
        let (ports, result) = later.or_else(|| self.streams.range_mut(..=last).find_map(send))?;
        self.last_served = ports;
        let header = result.unwrap_or_else(|_| {
            self.streams.remove(&ports);
            Header::new(op::RST)
        });
        Some((ports, header))
    }

    /// Fills a buffer of the receive queue with the next packet, and returns its size. Fails with
    /// `WouldBlock` if there is no packet.
    fn receive(&mut self, request: &Request) -> io::Result<usize> {
        let mut output = request.writer()?;
        let room = output
            .available_bytes()
            .checked_sub(size_of::<Header>())
            .ok_or(io::ErrorKind::InvalidInput)?;
        let (ports, header) = self.next_packet(room).ok_or(io::ErrorKind::WouldBlock)?;
        let [guest, host]: [u32; 2] = zerocopy::transmute!(ports);
        let header = Header {
            src_cid: HOST_CID.into(),
            dst_cid: self.cid.into(),
            src_port: host.into(),
            dst_port: guest.into(),
            kind: TYPE_STREAM.into(),
            ..header
        };
        output.write_all(header.as_bytes())?;
        output.write_all(&self.buffer[..header.len.get() as usize])?;
        Ok(output.bytes_written())
    }
}

impl VirtioDevice for Vsock {
    fn describe(&self) -> Description {
        Description {
            name: "virtio-vsock",
            id: VIRTIO_ID_VSOCK,
            features: 0,
            queues: NUM_QUEUES,
            role: Role::Client,
        }
    }

    fn config(&self) -> Vec<u8> {
        self.cid.to_le_bytes().into()
    }

    fn deactivate(&mut self) {
        self.streams.clear();
        self.resets.clear();
    }

    fn event_sources(&self) -> Vec<RawFd> {
        vec![self.events.as_raw_fd()]
    }

    fn serve(&mut self, queue: usize, request: Request) -> io::Result<Served> {
        match queue {
            RX_QUEUE => self.receive(&request),
            TX_QUEUE => self.transmit(&request).map(|()| 0),
            // The event queue is never used: a transport reset could hit newer streams too.
            _ => Err(io::ErrorKind::WouldBlock.into()),
        }
        .map(Served::Complete)
    }

    fn has_more(&mut self) -> bool {
        std::mem::take(&mut self.has_more) | self.poll()
    }

    /// Saves only the ports of each stream, because the host's sockets cannot be saved. After a
    /// restore, the guest is sent a reset for each.
    fn save(&self) -> Option<DeviceState> {
        Some(DeviceState::new(
            STATE_VERSION,
            &Vec::from_iter(self.resets.iter().chain(self.streams.keys())),
        ))
    }

    fn restore(&mut self, state: &DeviceState) -> Result<(), StateError> {
        self.resets = state.decode(STATE_VERSION)?;
        self.streams.clear();
        Ok(())
    }
}
