//! One connection between a guest's port and a Unix socket, with its credit in both directions.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::num::Wrapping;
use std::os::unix::net::UnixStream;

use super::packet::{Header, NO_RECEIVING, NO_SENDING, op};

/// What the guest may send before the host has read any.
const BUFFER: u32 = 64 << 10;

#[derive(PartialEq)]
enum Phase {
    /// The guest has yet to be sent this op, a request or a response.
    Owes(u16),
    /// The guest has yet to accept.
    Requested,
    Open,
}

pub(super) struct Stream {
    pub(super) socket: UnixStream,
    phase: Phase,
    /// Whether the socket may have anything to read.
    pub(super) is_readable: bool,
    /// From the guest, until the socket takes it.
    backlog: Vec<u8>,
    forwarded: Wrapping<u32>,
    /// How much of that the guest has been told of, unless it has asked.
    announced: Option<Wrapping<u32>>,
    sent: Wrapping<u32>,
    /// How far `sent` may go.
    limit: Wrapping<u32>,
    /// The flags of each side's shutdowns.
    guest_ends: u32,
    host_ends: u32,
    /// Whether the host has closed its socket, and not just ended its sending.
    pub(super) has_hung_up: bool,
}

fn count(bytes: usize) -> Wrapping<u32> {
    Wrapping(bytes.try_into().expect("a packet is small"))
}

fn reset() -> io::Error {
    io::ErrorKind::ConnectionReset.into()
}

impl Stream {
    /// `op` is a request if the host has connected, and a response if the guest has.
    pub(super) fn new(socket: UnixStream, op: u16) -> Self {
        let zero = Wrapping(0);
        Self {
            socket,
            phase: Phase::Owes(op),
            is_readable: true,
            backlog: Vec::new(),
            forwarded: zero,
            announced: Some(zero),
            sent: zero,
            limit: zero,
            guest_ends: 0,
            host_ends: 0,
            has_hung_up: false,
        }
    }

    /// Takes a packet of the guest. After any error the stream is to be reset.
    pub(super) fn receive(&mut self, header: &Header, mut data: impl Read) -> io::Result<()> {
        self.limit = Wrapping(header.forwarded.get()) + Wrapping(header.buffer_size.get());
        match (header.op.get(), &self.phase) {
            (op::REQUEST, Phase::Owes(op::RESPONSE)) | (op::CREDIT_UPDATE, _) => {}
            (op::RESPONSE, Phase::Requested) => {
                self.phase = Phase::Open;
                // The socket's buffer is empty, so this fits.
                self.socket.write_all(format!("OK {}\n", header.destination_port).as_bytes())?;
            }
            (op::DATA, Phase::Open) if self.guest_ends & NO_SENDING == 0 => {
                let (start, size) = (self.backlog.len(), header.size.get() as usize);
                if start + size > BUFFER as usize {
                    return Err(reset());
                }
                self.backlog.resize(start + size, 0);
                data.read_exact(&mut self.backlog[start..])?;
            }
            (op::SHUTDOWN, Phase::Open) => {
                self.guest_ends |= header.flags.get() & (NO_RECEIVING | NO_SENDING)
            }
            (op::CREDIT_REQUEST, _) => self.announced = None,
            _ => return Err(reset()),
        }
        self.flush()
    }

    /// Writes to the socket what that takes. It fails too once the stream has come to its end.
    pub(super) fn flush(&mut self) -> io::Result<()> {
        while !self.backlog.is_empty() {
            match self.socket.write(&self.backlog) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                written => self.forwarded += count(self.backlog.drain(..written?).len()),
            }
        }
        match self.guest_ends {
            NO_SENDING => self.socket.shutdown(Shutdown::Write),
            NO_RECEIVING => self.socket.shutdown(Shutdown::Read),
            0 => Ok(()),
            _ => Err(reset()),
        }
    }

    /// The next packet for the guest, if there is one. Its data is put in `buffer`.
    pub(super) fn send(&mut self, buffer: &mut [u8]) -> io::Result<Option<Header>> {
        let is_news =
            self.announced.is_none_or(|announced| (self.forwarded - announced).0 >= BUFFER / 4);
        let header = match self.phase {
            Phase::Owes(op) => {
                self.phase = if op == op::REQUEST { Phase::Requested } else { Phase::Open };
                Some(Header::new(op))
            }
            Phase::Requested => None,
            Phase::Open => self.read(buffer)?.or(is_news.then(|| Header::new(op::CREDIT_UPDATE))),
        };
        Ok(header.map(|header| {
            self.announced = Some(self.forwarded);
            Header { buffer_size: BUFFER.into(), forwarded: self.forwarded.0.into(), ..header }
        }))
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<Option<Header>> {
        // A guest may have shrunk its buffer below what it holds.
        let credit = usize::try_from((self.limit - self.sent).0.cast_signed()).unwrap_or(0);
        let room = credit.min(buffer.len());
        if !self.is_readable || room == 0 {
            return Ok(None);
        }
        let size = match self.socket.read(&mut buffer[..room]) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            size => Some(size?),
        };
        self.is_readable = size > Some(0);
        Ok(match size {
            None => None,
            Some(0) => {
                let ends = if self.has_hung_up { NO_SENDING | NO_RECEIVING } else { NO_SENDING };
                let is_new = std::mem::replace(&mut self.host_ends, ends) != ends;
                is_new.then(|| Header { flags: ends.into(), ..Header::new(op::SHUTDOWN) })
            }
            Some(size) => {
                self.sent += count(size);
                Some(Header { size: count(size).0.into(), ..Header::new(op::DATA) })
            }
        })
    }
}
