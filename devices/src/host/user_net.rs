//! A stream socket to `passt`, which turns the guest's packets into the host's own connections. Each
//! frame follows its length, in four big-endian bytes.
//!
//! Those connections come from the host itself. So frames for addresses that trust the host, such as
//! its loopback or a cloud's metadata service, are dropped here.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{MsgFlags, recv, send};
use parking_lot::Mutex;

const LENGTH_SIZE: usize = 4;
/// How long a frame waits for room in the socket, in milliseconds, before it is dropped.
const SEND_TIMEOUT_MS: u8 = 100;

// The offsets of the EtherType, and of an IPv4 packet's destination, in a frame.
const ETHER_TYPE: usize = 12;
const IPV4_DESTINATION: usize = 30;
const ETH_P_IP: [u8; 2] = [0x08, 0x00];
const ETH_P_ARP: [u8; 2] = [0x08, 0x06];
const ETH_HLEN: usize = 14;
/// The largest MTU that Debian's `passt` offers.
const MAX_MTU: usize = 65520;

pub(super) struct UserNet {
    socket: UnixStream,
    /// As much of the next frame as has arrived, with its length.
    partial: Mutex<Vec<u8>>,
    /// Keeps the bytes of two frames from being mixed.
    send_lock: Mutex<()>,
}

/// Returns whether `frame` is ARP, or IPv4 for an address that is neither the host's loopback nor
/// link-local. Linux takes 0.0.0.0 for loopback too.
fn is_allowed(frame: &[u8]) -> bool {
    let destination = frame.get(IPV4_DESTINATION..).and_then(<[u8]>::first_chunk::<4>);
    let is_remote = |address: Ipv4Addr| {
        !address.is_loopback() && !address.is_link_local() && address.octets()[0] != 0
    };
    frame.len() <= ETH_HLEN + MAX_MTU
        && match (frame.get(ETHER_TYPE..).and_then(<[u8]>::first_chunk), destination) {
            (Some(&ETH_P_ARP), _) => true,
            (Some(&ETH_P_IP), Some(address)) => is_remote((*address).into()),
            _ => false,
        }
}

impl UserNet {
    pub(super) fn new(socket: UnixStream) -> Self {
        Self { socket, partial: Mutex::default(), send_lock: Mutex::default() }
    }

    /// Reads one frame, and returns its size. Fails if no whole one is waiting.
    pub(super) fn receive(&self, frame: &mut [u8]) -> io::Result<usize> {
        let mut partial = self.partial.lock();
        loop {
            let size = partial.first_chunk().map(|length| u32::from_be_bytes(*length) as usize);
            let missing = LENGTH_SIZE + size.unwrap_or(0) - partial.len();
            if size > Some(frame.len()) {
                return Err(io::ErrorKind::InvalidData.into());
            }
            if let Some(size) = size.filter(|_| missing == 0) {
                frame[..size].copy_from_slice(&partial[LENGTH_SIZE..]);
                partial.clear();
                return Ok(size);
            }
            match recv(self.as_raw_fd(), &mut frame[..missing], MsgFlags::MSG_DONTWAIT)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                received => partial.extend(&frame[..received]),
            }
        }
    }

    pub(super) fn send(&self, frame: &[u8]) {
        let Some(length) = u32::try_from(frame.len()).ok().filter(|_| is_allowed(frame)) else {
            return;
        };
        let _guard = self.send_lock.lock();
        // A Unix socket is writable only with three quarters of its buffer free, so the frame fits.
        let mut socket = [PollFd::new(self.socket.as_fd(), PollFlags::POLLOUT)];
        if poll(&mut socket, SEND_TIMEOUT_MS) == Ok(1) {
            let bytes = [&length.to_be_bytes(), frame].concat();
            let _ = send(self.as_raw_fd(), &bytes, MsgFlags::MSG_NOSIGNAL);
        }
    }
}

impl AsRawFd for UserNet {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn frame_to(address: [u8; 4]) -> Vec<u8> {
        [&[0; ETHER_TYPE][..], &ETH_P_IP, &[0; 16], &address].concat()
    }

    #[test]
    fn only_frames_for_remote_ipv4_addresses_leave() {
        let [near, far] = <[_; 2]>::from(UnixStream::pair().unwrap()).map(UserNet::new);
        for address in [[127, 0, 0, 53], [0; 4], [169, 254, 169, 254]] {
            near.send(&frame_to(address));
        }
        let (allowed, mut ipv6) = (frame_to([192, 0, 2, 1]), frame_to([192, 0, 2, 1]));
        ipv6[ETHER_TYPE] = 0x86;
        [&ipv6, &allowed[..33], &allowed].into_iter().for_each(|frame| near.send(frame));
        let mut received = [0; 100];
        let size = far.receive(&mut received).unwrap();
        assert!(received[..size] == allowed && far.receive(&mut received).is_err());
    }

    #[test]
    fn a_frame_that_arrives_byte_by_byte_is_received_whole() {
        let (socket, mut peer) = UnixStream::pair().unwrap();
        let (link, mut frame) = (UserNet::new(socket), [0; 10]);
        for byte in [0, 0, 0, 2, 7, 8] {
            assert!(link.receive(&mut frame).is_err());
            peer.write_all(&[byte]).unwrap();
        }
        assert_eq!((link.receive(&mut frame).unwrap(), &frame[..2]), (2, &[7, 8][..]));
    }
}
