//! One vsock connection between a port in the guest and a Unix socket on the host, with
//! credit-based flow control in both directions.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::num::Wrapping;
use std::os::unix::net::UnixStream;

use super::packet::{Header, SHUTDOWN_RCV, SHUTDOWN_SEND, op};

/// How many bytes the guest may send before the host has read any.
const BUF_ALLOC: u32 = 64 << 10;

/// How far a stream's handshake has come.
#[derive(PartialEq)]
enum Phase {
    /// The guest has yet to be sent a packet with this operation: a request or a response.
    MustSend(u16),
    /// The guest has been sent a request, and has yet to accept it.
    Requested,
    Open,
}

/// A vsock connection, and the host's socket at its other end.
pub(super) struct Stream {
    socket: UnixStream,
    phase: Phase,
    /// Whether the socket may have anything to read.
    pub(super) is_readable: bool,
    /// Data from the guest that the socket has not yet accepted.
    backlog: Vec<u8>,
    /// How many bytes have been written to the socket.
    fwd_cnt: Wrapping<u32>,
    /// The value of `fwd_cnt` that the guest was last sent. `None` if it has asked for an update.
    last_fwd_cnt: Option<Wrapping<u32>>,
    /// How many bytes have been sent to the guest.
    tx_cnt: Wrapping<u32>,
    /// The value that `tx_cnt` may reach before the guest's buffer is full.
    tx_limit: Wrapping<u32>,
    /// The shutdown flags that the guest has sent.
    guest_shutdown: u32,
    /// The shutdown flags that the guest has been sent.
    host_shutdown: u32,
    /// Whether the host has closed its socket, and not just shut down its sending.
    pub(super) has_hung_up: bool,
}

fn wrapping_count(bytes: usize) -> Wrapping<u32> {
    Wrapping(bytes.try_into().expect("a packet is small"))
}

fn reset_error() -> io::Error {
    io::ErrorKind::ConnectionReset.into()
}

impl Stream {
    /// Creates a stream whose first packet to the guest has the operation `op`: a request if the
    /// host has connected, and a response if the guest has.
    pub(super) fn new(socket: UnixStream, op: u16) -> Self {
        let zero = Wrapping(0);
        Self {
            socket,
            phase: Phase::MustSend(op),
            is_readable: true,
            backlog: Vec::new(),
            fwd_cnt: zero,
            last_fwd_cnt: Some(zero),
            tx_cnt: zero,
            tx_limit: zero,
            guest_shutdown: 0,
            host_shutdown: 0,
            has_hung_up: false,
        }
    }

    /// Handles a packet from the guest. After an error, the caller must reset the stream.
    pub(super) fn handle_packet(&mut self, header: &Header, mut data: impl Read) -> io::Result<()> {
        self.tx_limit = Wrapping(header.fwd_cnt.get()) + Wrapping(header.buf_alloc.get());
        match (header.op.get(), &self.phase) {
            (op::REQUEST, Phase::MustSend(op::RESPONSE)) | (op::CREDIT_UPDATE, _) => {}
            (op::RESPONSE, Phase::Requested) => {
                self.phase = Phase::Open;
                // The socket's buffer is empty, so this fits.
                self.socket.write_all(format!("OK {}\n", header.dst_port).as_bytes())?;
            }
            (op::RW, Phase::Open) if self.guest_shutdown & SHUTDOWN_SEND == 0 => {
                let (start, size) = (self.backlog.len(), header.len.get() as usize);
                if start + size > BUF_ALLOC as usize {
                    return Err(reset_error());
                }
                self.backlog.resize(start + size, 0);
                data.read_exact(&mut self.backlog[start..])?;
            }
            (op::SHUTDOWN, Phase::Open) => {
                self.guest_shutdown |= header.flags.get() & (SHUTDOWN_RCV | SHUTDOWN_SEND)
            }
            (op::CREDIT_REQUEST, _) => self.last_fwd_cnt = None,
            _ => return Err(reset_error()),
        }
        self.flush()
    }

    /// Writes as much of the backlog as the socket accepts, and then passes on the guest's
    /// shutdown. Fails if the write does, or if the guest has shut down both directions. The caller
    /// must then reset the stream.
    pub(super) fn flush(&mut self) -> io::Result<()> {
        while !self.backlog.is_empty() {
            match self.socket.write(&self.backlog) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                written => self.fwd_cnt += wrapping_count(self.backlog.drain(..written?).len()),
            }
        }
        match self.guest_shutdown {
            SHUTDOWN_SEND => self.socket.shutdown(Shutdown::Write),
            SHUTDOWN_RCV => self.socket.shutdown(Shutdown::Read),
            0 => Ok(()),
            _ => Err(reset_error()),
        }
    }

    /// Returns the header of the next packet for the guest, if there is one, and puts its data in
    /// `buffer`.
    pub(super) fn next_packet(&mut self, buffer: &mut [u8]) -> io::Result<Option<Header>> {
        let needs_credit_update = self
            .last_fwd_cnt
            .is_none_or(|last_fwd_cnt| (self.fwd_cnt - last_fwd_cnt).0 >= BUF_ALLOC / 4);
        let header = match self.phase {
            Phase::MustSend(op) => {
                self.phase = if op == op::REQUEST { Phase::Requested } else { Phase::Open };
                Some(Header::new(op))
            }
            Phase::Requested => None,
            Phase::Open => self
                .read_socket(buffer)?
                .or(needs_credit_update.then(|| Header::new(op::CREDIT_UPDATE))),
        };
        Ok(header.map(|header| {
            self.last_fwd_cnt = Some(self.fwd_cnt);
            Header { buf_alloc: BUF_ALLOC.into(), fwd_cnt: self.fwd_cnt.0.into(), ..header }
        }))
    }

    /// Reads from the socket as much as the guest has credit for. Returns the header of a data
    /// packet, or of a shutdown at the end of the stream, or `None` if there is nothing to send.
    fn read_socket(&mut self, buffer: &mut [u8]) -> io::Result<Option<Header>> {
        // A guest may have shrunk its buffer below what it holds.
        let credit = usize::try_from((self.tx_limit - self.tx_cnt).0.cast_signed()).unwrap_or(0);
        let room = credit.min(buffer.len());
        if !self.is_readable || room == 0 {
            return Ok(None);
        }
        let size = match self.socket.read(&mut buffer[..room]) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            size => Some(size?),
        };
        self.is_readable = size.is_some_and(|size| size > 0);
        Ok(match size {
            None => None,
            Some(0) => {
                let flags =
                    if self.has_hung_up { SHUTDOWN_SEND | SHUTDOWN_RCV } else { SHUTDOWN_SEND };
                let is_new = std::mem::replace(&mut self.host_shutdown, flags) != flags;
                is_new.then(|| Header { flags: flags.into(), ..Header::new(op::SHUTDOWN) })
            }
            Some(size) => {
                self.tx_cnt += wrapping_count(size);
                Some(Header { len: wrapping_count(size).0.into(), ..Header::new(op::RW) })
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns an open stream for which the guest has given no credit yet, and the host's socket.
    fn open() -> (Stream, UnixStream) {
        let (ours, host) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        let mut stream = Stream::new(ours, op::RESPONSE);
        stream.next_packet(&mut []).unwrap();
        (stream, host)
    }

    /// Returns a stream whose socket is full, so that `BUF_ALLOC` bytes of ones are in its backlog.
    fn with_full_backlog() -> (Stream, UnixStream) {
        let (mut stream, host) = open();
        while stream.socket.write(&[0; 4096]).is_ok() {}
        let data = Header { len: BUF_ALLOC.into(), ..Header::new(op::RW) };
        stream.handle_packet(&data, io::repeat(1)).unwrap();
        (stream, host)
    }

    #[test]
    fn a_guest_that_shrinks_its_buffer_below_what_it_holds_is_sent_no_more() {
        let (mut stream, mut host) = open();
        host.write_all(&[1; 100]).unwrap();
        for (buf_alloc, sent) in [(60, Some(60)), (10, None), (70, Some(10))] {
            let credit = Header { buf_alloc: buf_alloc.into(), ..Header::new(op::CREDIT_UPDATE) };
            stream.handle_packet(&credit, io::empty()).unwrap();
            let packet = stream.next_packet(&mut [0; 100]).unwrap();
            assert_eq!(packet.map(|header| header.len.get()), sent);
        }
    }

    #[test]
    fn a_guest_that_sends_beyond_its_credit_is_reset() {
        let (mut stream, _host) = with_full_backlog();
        let data = Header { len: 1.into(), ..Header::new(op::RW) };
        assert!(stream.handle_packet(&data, io::repeat(1)).is_err());
    }

    #[test]
    fn a_slow_host_gets_all_that_the_guest_sent_before_it_closed() {
        let (mut stream, mut host) = with_full_backlog();
        let flags = (SHUTDOWN_SEND | SHUTDOWN_RCV).into();
        let mut result =
            stream.handle_packet(&Header { flags, ..Header::new(op::SHUTDOWN) }, io::empty());
        let mut received = Vec::new();
        host.set_nonblocking(true).unwrap();
        while result.is_ok() {
            host.read_to_end(&mut received).unwrap_err();
            result = stream.flush();
        }
        drop(stream);
        host.read_to_end(&mut received).unwrap();
        assert!(received.ends_with(&[1; BUF_ALLOC as usize]));
    }
}
