//! The host's end of a NIC. Each frame that passes through it starts with a virtio-net header.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::FileTypeExt;

use super::error::HostError;
use super::tap::Tap;
use super::user_net::UserNet;

/// The size of the `virtio_net_hdr_v1` before each frame.
pub(crate) const VNET_HEADER_SIZE: usize = 12;

/// The fixed fields of a reverse ARP request (RFC 903), from the EtherType on.
const RARP_REQUEST: [u8; 10] = [
    0x80, 0x35, // EtherType: RARP
    0x00, 0x01, // Hardware type: Ethernet
    0x08, 0x00, // Protocol type: IPv4
    6, 4, // The lengths of their addresses
    0x00, 0x03, // Operation: request reverse
];

enum Kind {
    Tap(Tap),
    User(UserNet),
}

/// What a NIC is wired to: a tap, or a socket to a user-mode network stack.
pub struct NetLink(Kind);

impl NetLink {
    /// Opens a link with this many `queues`. `name` is that of a tap, or else, if it starts with a
    /// slash, that of [passed](confine::register_passed) descriptors.
    pub fn open(name: &str, queues: usize) -> Result<Self, HostError> {
        if !name.starts_with('/') {
            return Tap::open(name, queues).map(|tap| Self(Kind::Tap(tap)));
        }
        let failed = |cause| HostError::Tap { name: name.to_owned(), cause };
        let mut files = confine::passed(name.as_ref()).map_err(failed)?;
        if files.len() != queues {
            return Err(HostError::NotPassed(name.to_owned()));
        }
        if queues == 1 && files[0].metadata().map_err(failed)?.file_type().is_socket() {
            return Ok(Self(Kind::User(UserNet::new(OwnedFd::from(files.remove(0)).into()))));
        }
        Tap::from_queues(files).map(|tap| Self(Kind::Tap(tap))).map_err(failed)
    }

    /// Returns a stand-in for a tap, with a queue for each of `sockets` and their datagrams as frames.
    #[cfg(any(test, feature = "fuzzing"))]
    pub(crate) fn fake(sockets: Vec<std::os::unix::net::UnixDatagram>) -> Self {
        Self(Kind::Tap(Tap(sockets
            .into_iter()
            .map(|socket| OwnedFd::from(socket).into())
            .collect())))
    }

    /// Returns the tap, if the link is one. Only a tap has offloads, several queues and vhost-net.
    pub(crate) fn tap(&self) -> Option<&Tap> {
        match &self.0 {
            Kind::Tap(tap) => Some(tap),
            Kind::User(_) => None,
        }
    }

    /// Returns the descriptor of each queue, which is readable when a frame may be waiting.
    pub(crate) fn descriptors(&self) -> Vec<RawFd> {
        match &self.0 {
            Kind::Tap(tap) => tap.0.iter().map(AsRawFd::as_raw_fd).collect(),
            Kind::User(user) => vec![user.as_raw_fd()],
        }
    }

    /// Reads one frame from `queue`, and returns its size. Fails if none is waiting.
    pub(crate) fn receive(&self, queue: usize, frame: &mut [u8]) -> io::Result<usize> {
        match &self.0 {
            Kind::Tap(tap) => tap.receive(queue, frame),
            Kind::User(user) => {
                let (header, rest) = frame.split_at_mut(VNET_HEADER_SIZE);
                header.fill(0);
                Ok(VNET_HEADER_SIZE + user.receive(rest)?)
            }
        }
    }

    /// Sends one frame. If it is malformed or the link is down, it is dropped, as on any network.
    pub(crate) fn send(&self, frame: &[u8]) {
        match &self.0 {
            Kind::Tap(tap) => tap.send(frame),
            Kind::User(user) => user.send(frame.get(VNET_HEADER_SIZE..).unwrap_or_default()),
        }
    }

    /// Broadcasts a reverse ARP request from `mac`, so that switches learn its port after a
    /// migration.
    pub fn announce(&self, mac: [u8; 6]) {
        let frame: [&[u8]; _] = [
            &[0; VNET_HEADER_SIZE],
            &[0xff; 6], // Destination: broadcast
            &mac,
            &RARP_REQUEST,
            &mac, // Sender, with no IP address
            &[0; 4],
            &mac, // Target, likewise
            &[0; 4],
            &[0; 18], // Padding to Ethernet's minimum of 60 bytes
        ];
        self.send(&frame.concat());
    }
}
