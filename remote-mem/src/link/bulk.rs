//! The blocking link, for reads, writes and discards of many pages, and for bids.

use std::sync::Arc;
use std::time::Instant;

use net::Stream;
use parking_lot::Mutex;
use zerocopy::IntoBytes;

use super::{LinkError, Pacer, RdmaBulk, SharedMemory, check_reply};
use crate::protocol::{
    Address, Header, HeartbeatStatus, Run, code, read_exact_vectored, write_all_vectored,
};
use crate::{Epoch, PAGE_SIZE, PageBuf, Shaping};

/// The most writes and discards whose replies may be unread. Those must fit in the socket's buffer.
const PIPELINE_DEPTH: usize = 16;

/// How a bulk link moves pages. Bids and discards always use its socket.
pub(crate) enum Transport {
    Socket,
    /// Pages are read from the brick's memory, and written through the socket.
    Shared(SharedMemory),
    Rdma(Box<RdmaBulk>),
}

/// A link whose requests block. Writes and discards are pipelined.
pub(crate) struct BulkLink {
    stream: Stream,
    transport: Transport,
    /// All bulk links to one brick share one pacer, and so its emulated bandwidth.
    pacer: Arc<Mutex<Pacer>>,
    /// The number of writes and discards whose replies have not been read.
    unacknowledged: usize,
    /// Whether a write has been refused for lack of memory since the last [`Self::flush`].
    was_out_of_memory: bool,
    /// The time at which the pacer lets the latest transfer end.
    paced_until: Instant,
}

/// Returns the runs that `buffers` cover. Neighbours are merged, unless they are in different
/// segments.
fn merge_runs<P: AsRef<[PageBuf]>>(buffers: &[(Address, P)]) -> Vec<Run> {
    let mut runs = Vec::<Run>::new();
    for (first, pages) in buffers.iter().map(|(first, pages)| (*first, pages.as_ref().len())) {
        match runs.last_mut() {
            Some(last) if last.first.0 + last.pages == first.0 && first.offset_in_segment() > 0 => {
                last.pages += pages;
            }
            _ => runs.push(Run { first, pages }),
        }
    }
    runs
}

/// Returns the address of every page in `runs`.
fn page_addresses(runs: &[Run]) -> Vec<Address> {
    runs.iter().flat_map(|run| run.first.0..run.first.0 + run.pages).map(Address).collect()
}

/// Returns the size of a request for `runs` and of its reply, without their pages.
fn overhead(runs: &[Run]) -> usize {
    size_of_val(runs) + 2 * size_of::<Header>()
}

impl BulkLink {
    pub(crate) fn new(stream: Stream, transport: Transport, pacer: Arc<Mutex<Pacer>>) -> Self {
        Self {
            stream,
            transport,
            pacer,
            unacknowledged: 0,
            was_out_of_memory: false,
            paced_until: Instant::now(),
        }
    }

    /// Returns a link that uses only its socket, with no shaping.
    pub(crate) fn plain(stream: Stream) -> Self {
        Self::new(stream, Transport::Socket, Arc::new(Pacer::new(Shaping::default()).into()))
    }

    fn read_reply(&mut self) -> Result<Header, LinkError> {
        check_reply(Header::read(&mut &self.stream)?)
    }

    /// Bids for the lease with `epoch` and a segment table of this `version`. Returns the epoch
    /// that owns the lease afterwards, which is `epoch` if the bid has won.
    pub(crate) fn bid(&mut self, epoch: Epoch, version: u64) -> Result<Epoch, LinkError> {
        self.heartbeat(epoch, version).map(|(owner, _)| owner)
    }

    /// Like [`Self::bid`], but also returns the brick's status.
    pub(crate) fn heartbeat(
        &mut self,
        epoch: Epoch,
        version: u64,
    ) -> Result<(Epoch, HeartbeatStatus), LinkError> {
        write_all_vectored(&self.stream, [Header::bid(epoch, version).as_bytes()])?;
        self.read_reply().map(|reply| (reply.epoch, reply.heartbeat_status()))
    }

    /// Reads the reply to the oldest unacknowledged write or discard.
    fn read_acknowledgement(&mut self) -> Result<(), LinkError> {
        self.unacknowledged -= 1;
        match self.read_reply() {
            Ok(_) => {}
            Err(LinkError::OutOfMemory) => self.was_out_of_memory = true,
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Schedules a transfer of `runs` with the pacer, and returns its size on the wire.
    fn schedule(&mut self, runs: &[Run]) -> usize {
        let pages: usize = runs.iter().map(|run| run.pages).sum();
        let bytes = pages * PAGE_SIZE + overhead(runs);
        self.paced_until = self.pacer.lock().schedule(Instant::now(), bytes);
        bytes
    }

    /// Fills each of `buffers` from the pages that start at its address, and returns the number of
    /// bytes transferred. The buffers may hold [`crate::protocol::MAX_TRANSFER_PAGES`] in all.
    pub(crate) fn read(
        &mut self,
        epoch: Epoch,
        buffers: &mut [(Address, &mut [PageBuf])],
    ) -> Result<usize, LinkError> {
        let runs = merge_runs(buffers);
        let bytes = self.schedule(&runs);
        match &mut self.transport {
            Transport::Socket => {
                let request = Header::new(code::READ, runs.len(), epoch);
                write_all_vectored(&self.stream, [request.as_bytes(), runs.as_bytes()])?;
                self.read_reply()?;
                let parts = buffers.iter_mut().map(|(_, pages)| pages.as_flattened_mut());
                read_exact_vectored(&self.stream, parts)?;
            }
            Transport::Shared(memory) => {
                for (first, pages) in buffers {
                    memory.read(epoch, *first, pages)?;
                }
            }
            Transport::Rdma(rdma) => {
                let pages = buffers.iter_mut().flat_map(|(_, pages)| &mut **pages);
                rdma.read(&page_addresses(&runs), pages)?;
            }
        }
        Pacer::wait_until(self.paced_until);
        Ok(bytes)
    }

    /// Starts to write `buffers`, which are as for [`Self::read`], and returns the number of bytes
    /// transferred. The brick may not have the pages until [`Self::flush`] returns.
    pub(crate) fn start_write(
        &mut self,
        epoch: Epoch,
        buffers: &[(Address, &[PageBuf])],
    ) -> Result<usize, LinkError> {
        let runs = merge_runs(buffers);
        let bytes = self.schedule(&runs);
        if let Transport::Rdma(rdma) = &mut self.transport {
            rdma.write(&page_addresses(&runs), buffers.iter().flat_map(|(_, pages)| *pages))?;
        } else {
            let payload = buffers.iter().map(|(_, pages)| pages.as_flattened());
            self.send_pipelined(Header::new(code::WRITE, runs.len(), epoch), &runs, payload)?;
        }
        Ok(bytes)
    }

    /// Tells the brick of a [`Self::start_write`] of `buffers`, if that went by RDMA.
    pub(crate) fn start_mark(
        &mut self,
        epoch: Epoch,
        buffers: &[(Address, &[PageBuf])],
    ) -> Result<(), LinkError> {
        let Transport::Rdma(rdma) = &mut self.transport else { return Ok(()) };
        // The brick may copy the pages as soon as it is told.
        rdma.flush()?;
        let runs = merge_runs(buffers);
        self.send_pipelined(Header::new(code::MARK, runs.len(), epoch), &runs, std::iter::empty())
    }

    /// Returns whether the link reads the brick's memory through a descriptor.
    pub(super) fn uses_shared_memory(&self) -> bool {
        matches!(self.transport, Transport::Shared(_))
    }

    /// Like [`Self::start_write`], but makes the brick zero and free the pages of `runs`.
    pub(crate) fn start_discard(&mut self, epoch: Epoch, runs: &[Run]) -> Result<usize, LinkError> {
        self.send_pipelined(
            Header::new(code::DISCARD, runs.len(), epoch),
            runs,
            std::iter::empty(),
        )?;
        Ok(overhead(runs))
    }

    /// Sends a request without waiting for its reply. If the pipeline is full, it first reads the
    /// oldest reply.
    fn send_pipelined<'a>(
        &mut self,
        header: Header,
        runs: &[Run],
        payload: impl Iterator<Item = &'a [u8]>,
    ) -> Result<(), LinkError> {
        if self.unacknowledged == PIPELINE_DEPTH {
            self.read_acknowledgement()?;
        }
        let mut parts = vec![header.as_bytes(), runs.as_bytes()];
        for pages in payload {
            parts.push(pages);
        }
        write_all_vectored(&self.stream, parts)?;
        self.unacknowledged += 1;
        Ok(())
    }

    /// Waits until the brick has performed every write and discard that has been started.
    ///
    /// Fails with [`LinkError::OutOfMemory`] if the brick has refused a write for that reason. All
    /// replies have been read then, so the link stays usable.
    pub(crate) fn flush(&mut self) -> Result<(), LinkError> {
        if let Transport::Rdma(rdma) = &mut self.transport {
            rdma.flush()?;
        }
        while self.unacknowledged > 0 {
            self.read_acknowledgement()?;
        }
        Pacer::wait_until(self.paced_until);
        if std::mem::take(&mut self.was_out_of_memory) {
            Err(LinkError::OutOfMemory)
        } else {
            Ok(())
        }
    }
}
