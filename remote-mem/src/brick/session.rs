//! Serves the I/O requests on a connection that is attached to a lease.
//!
//! Without TLS, the pages of reads and writes go straight between the socket and the lease's
//! memory. Each step of such a transfer is one non-blocking system call under the lease's read
//! lock. So it is fenced like any other access, and a slow peer cannot delay a bid.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use net::{Stream, WireError};
use nix::poll::{PollFd, PollFlags, ppoll};
use vm_memory::VolatileSlice;
use zerocopy::IntoBytes;

use super::lease::BrickLease;
use super::ledger::Ledger;
use super::memory::LeaseMemory;
use super::segment::Segment;
use crate::protocol::{
    Header, HeartbeatStatus, MAX_FETCH_PAGES, MAX_TRANSFER_PAGES, Run, code, send_pages,
    write_all_vectored,
};
use crate::sys::{try_receive, try_send};
use crate::{Epoch, PAGE_SIZE, PageBuf};

/// The size of the buffer for requests. It is less than a page, so that most of a write bypasses
/// it.
const INPUT_BUFFER_SIZE: usize = 1024;

/// The result of a request. An error is the status from [`code`] that the client is sent, after
/// which the connection stays usable. A [`WireError`], in contrast, ends the connection.
type RequestResult<T> = Result<T, u32>;

/// An attached connection, and the request that is being served on it.
pub(super) struct Session<'a> {
    ledger: &'a Ledger,
    lease: &'a BrickLease,
    stream: &'a Arc<Stream>,
    input: BufReader<&'a Stream>,
    /// The current request's epoch, which is also that of its reply.
    epoch: Epoch,
    /// The current request's runs.
    runs: Vec<Run>,
    /// The total size of those runs, in bytes.
    size: usize,
    /// If the current request is a write, the lease's [`LeaseMemory::layer_changes`] when it began.
    write_began_at: Option<u64>,
}

impl<'a> Session<'a> {
    pub(super) fn new(ledger: &'a Ledger, lease: &'a BrickLease, stream: &'a Arc<Stream>) -> Self {
        let input = BufReader::with_capacity(INPUT_BUFFER_SIZE, &**stream);
        let (epoch, runs) = (Epoch::first(), Vec::new());
        Self { ledger, lease, stream, input, epoch, runs, size: 0, write_began_at: None }
    }

    /// Serves requests until the connection ends, and returns the error that has ended it.
    pub(super) fn run(mut self) -> Result<(), WireError> {
        let mut buffer = vec![[0; PAGE_SIZE]; MAX_FETCH_PAGES];
        loop {
            let request = Header::read(&mut self.input)?;
            let pages = request.read_runs(&mut self.input, &mut self.runs)?;
            self.epoch = request.epoch;
            self.size = pages * PAGE_SIZE;
            self.write_began_at = None;
            let result = match request.code {
                code::FETCH => self.fetch(&request, &mut buffer[..pages])?,
                code::READ => self.read(&mut buffer)?,
                code::WRITE => self.write(&mut buffer)?,
                code::DISCARD => self.discard(),
                code::MARK => self.mark(),
                code::BID if request.epoch.nonce != 0 && pages == 0 => self.bid(request.version),
                _ => Err(code::INVALID),
            };
            let is_read = matches!(request.code, code::FETCH | code::READ);
            if result.is_ok() && request.code != code::MARK {
                let counter =
                    if is_read { &self.lease.pages_read } else { &self.lease.pages_written };
                counter.fetch_add(pages as u64, Ordering::Relaxed);
            }
            // A successful read has sent its reply already, together with the pages.
            if result.is_err() || !is_read {
                let mut reply = Header::new(result.err().unwrap_or(code::OK), 0, self.epoch);
                if request.code == code::BID {
                    reply.set_heartbeat_status(self.heartbeat_status());
                }
                (&**self.stream).write_all(reply.as_bytes())?;
            }
        }
    }

    /// Runs `access` on the segment and the bytes of each of the request's runs, under the lease's
    /// read lock. Fails if the request's epoch does not own the lease, or a run is not within it.
    fn with_runs<T>(
        &self,
        access: impl FnOnce(&LeaseMemory, Vec<(&Segment, Range<usize>)>) -> T,
    ) -> RequestResult<T> {
        let guard = self.lease.lock_for_io(self.stream, self.epoch).ok_or(code::STALE_EPOCH)?;
        // The start of the write has been sealed, so the rest would leave a torn page in the top.
        if self.write_began_at.is_some_and(|changes| changes != guard.memory.layer_changes) {
            return Err(code::INVALID);
        }
        let runs: Option<_> = self.runs.iter().map(|run| guard.memory.locate(*run)).collect();
        Ok(access(&guard.memory, runs.ok_or(code::INVALID)?))
    }

    /// Like [`Self::with_runs`], but gives `access` the memory that the request reads or writes,
    /// without its first `skip` bytes.
    fn with_pages<T>(
        &self,
        mut skip: usize,
        access: impl FnOnce(&[VolatileSlice]) -> T,
    ) -> RequestResult<T> {
        self.with_runs(|_, runs| {
            let mut pieces = Vec::with_capacity(runs.len());
            for (segment, bytes) in runs {
                match self.write_began_at {
                    Some(_) => pieces.push(segment.piece_for_write(bytes)),
                    None => segment.pieces_for_read(bytes, &mut pieces),
                }
            }
            let mut slices = Vec::with_capacity(pieces.len());
            for pages in pieces.iter().map(|piece| piece.slice()) {
                slices.extend(pages.offset(skip).ok().filter(|rest| !rest.is_empty()));
                skip = skip.saturating_sub(pages.len());
            }
            access(&slices)
        })
    }

    /// Fills `bytes` from the request's pages, starting `offset` bytes into them.
    fn copy_out(&self, offset: usize, bytes: &mut [u8]) -> RequestResult<()> {
        self.with_pages(offset, |slices| {
            let mut filled = 0;
            for slice in slices {
                filled += slice.copy_to(&mut bytes[filled..]);
            }
        })
    }

    /// Copies `bytes` to the request's pages, starting `offset` bytes into them.
    fn copy_in(&self, offset: usize, mut bytes: &[u8]) -> RequestResult<()> {
        self.with_pages(offset, |slices| {
            for slice in slices {
                slice.copy_from(bytes);
                bytes = bytes.get(slice.len()..).unwrap_or_default();
            }
        })
    }

    /// Returns the number of bytes in the `result` of a call on the socket. If the call would have
    /// blocked, it waits for `event`, up to the brick's timeout, and returns 0.
    fn count_or_wait(
        &self,
        result: io::Result<usize>,
        event: PollFlags,
    ) -> Result<usize, WireError> {
        match result {
            Ok(0) => Err(WireError::Closed),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let mut fds = [PollFd::new(self.stream.socket().as_fd(), event)];
                match ppoll(&mut fds, Some(self.ledger.settings.timeout.into()), None) {
                    Ok(0) => Err(WireError::TimedOut),
                    _ => Ok(0),
                }
            }
            result => Ok(result?),
        }
    }

    /// Serves a `FETCH` by way of `pages`, which has the request's size.
    fn fetch(
        &self,
        request: &Header,
        pages: &mut [PageBuf],
    ) -> Result<RequestResult<()>, WireError> {
        let result = self.copy_out(0, pages.as_flattened_mut());
        if result.is_ok() {
            send_pages(&**self.stream, request, pages)?;
        }
        Ok(result)
    }

    /// Serves a `READ`. The pages pass through `buffer` only with TLS.
    fn read(&self, buffer: &mut [PageBuf]) -> Result<RequestResult<()>, WireError> {
        let header = Header::new(code::OK, 0, self.epoch);
        let header = header.as_bytes();
        let buffer = buffer.as_flattened_mut();
        let socket = self.stream.socket().as_fd();
        let mut sent = 0;
        while sent < header.len() + self.size {
            let unsent_header = header.get(sent..).unwrap_or_default();
            let offset = sent.saturating_sub(header.len());
            let step = if self.stream.is_plaintext() {
                self.with_pages(offset, |slices| try_send(socket, unsent_header, slices))
            } else {
                let bytes = &mut buffer[..(self.size - offset).min(MAX_FETCH_PAGES * PAGE_SIZE)];
                self.copy_out(offset, bytes)
                    .map(|()| write_all_vectored(&**self.stream, [unsent_header, bytes]))
            };
            match step {
                Ok(result) => sent += self.count_or_wait(result, PollFlags::POLLOUT)?,
                Err(status) if sent == 0 => return Ok(Err(status)),
                // The header has promised pages that the client may no longer read.
                Err(_) => return Err(WireError::Closed),
            }
        }
        Ok(Ok(()))
    }

    /// Checks that the host has RAM for the request's pages, marks them as written, and gives huge
    /// pages to its whole extents.
    fn begin_write(&mut self) -> RequestResult<()> {
        let layer_changes = self.with_runs(|memory, runs| {
            if !self.ledger.has_ram_for(self.size) {
                if !self.lease.is_out_of_memory.swap(true, Ordering::Relaxed) {
                    log::warn!("the host is out of memory, so {:?} waits", self.lease.name);
                }
                return Err(code::OUT_OF_MEMORY);
            }
            for (segment, bytes) in runs {
                if memory.can_remap(segment) {
                    segment.collapse_if_extent(&bytes);
                }
                segment.mark_written(&bytes);
            }
            Ok(memory.layer_changes)
        })??;
        self.write_began_at = Some(layer_changes);
        Ok(())
    }

    /// Serves a `WRITE`. The pages pass through `buffer` only with TLS. If the client is fenced in
    /// the middle of the request, the rest of the pages is dropped.
    fn write(&mut self, buffer: &mut [PageBuf]) -> Result<RequestResult<()>, WireError> {
        let mut result = self.begin_write();
        let mut offset = 0;
        while offset < self.size {
            let remaining = self.size - offset;
            if result.is_err() {
                // The pages must be skipped, to reach the next request.
                let skipped =
                    io::copy(&mut (&mut self.input).take(remaining as u64), &mut io::sink())?;
                return if skipped == remaining as u64 {
                    Ok(result)
                } else {
                    Err(WireError::Closed)
                };
            }
            let buffered = self.input.buffer().len().min(remaining);
            if buffered > 0 {
                result = self.copy_in(offset, &self.input.buffer()[..buffered]);
                self.input.consume(buffered);
                offset += buffered;
            } else if self.stream.is_plaintext() {
                let socket = self.stream.socket().as_fd();
                match self.with_pages(offset, |slices| try_receive(socket, slices)) {
                    Ok(received) => offset += self.count_or_wait(received, PollFlags::POLLIN)?,
                    Err(status) => result = Err(status),
                }
            } else {
                let bytes =
                    &mut buffer.as_flattened_mut()[..remaining.min(MAX_FETCH_PAGES * PAGE_SIZE)];
                self.input.get_mut().read_exact(bytes)?;
                result = self.copy_in(offset, bytes);
                offset += bytes.len();
            }
        }
        Ok(result)
    }

    /// Serves a `DISCARD`.
    fn discard(&self) -> RequestResult<()> {
        self.with_runs(|memory, runs| {
            for (segment, bytes) in runs {
                segment.discard(bytes, memory.can_remap(segment));
            }
        })
    }

    /// Serves a `MARK`.
    fn mark(&self) -> RequestResult<()> {
        self.with_runs(|_, runs| {
            for (segment, bytes) in runs.iter().filter(|(segment, _)| segment.is_flat) {
                segment.mark_written(bytes);
            }
        })
    }

    /// Serves a `BID`, and makes the owner's epoch that of the reply.
    fn bid(&mut self, table_version: u64) -> RequestResult<()> {
        self.epoch =
            self.lease.bid(self.stream, self.epoch, table_version).ok_or(code::STALE_EPOCH)?;
        Ok(())
    }

    /// Returns the status for the reply to a `BID`. The lease stops being out of memory here, once
    /// the host has room for the largest write.
    fn heartbeat_status(&self) -> HeartbeatStatus {
        let Self { ledger, lease, .. } = self;
        let is_out_of_memory = lease.is_out_of_memory.load(Ordering::Relaxed)
            && !ledger.has_ram_for(MAX_TRANSFER_PAGES * PAGE_SIZE);
        lease.is_out_of_memory.fetch_and(is_out_of_memory, Ordering::Relaxed);
        HeartbeatStatus {
            segments: lease.reserved.load(Ordering::Relaxed),
            is_stopping: ledger.is_stopping.load(Ordering::Relaxed),
            is_restarting: ledger.is_restarting.load(Ordering::Relaxed),
            is_out_of_memory,
        }
    }
}
