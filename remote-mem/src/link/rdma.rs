//! One-sided reads and writes, which the brick's CPU never sees.
//!
//! Pages pass through a small registered buffer: guest RAM is never pinned.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use vm_memory::{MmapRegion, VolatileMemory, VolatileSlice};

use super::{DemandLink, LinkError, MAX_IN_FLIGHT};
use crate::identity::SegmentId;
use crate::net::{Stream, WireError};
use crate::patience::Patience;
use crate::protocol::{Address, MAX_BATCH, Window};
use crate::sys::verbs::{Direction, Domain, Queue, QueueAddress, Registration, Remote, Transfer};
use crate::{Epoch, PAGE_SIZE, PageBuf, RdmaError, RdmaPort};

/// The client's end of a queue pair.
pub(crate) struct RdmaEnd {
    /// Dropped first, so that no read lands in a buffer that is gone.
    queue: Queue,
    buffer: Registration,
    /// `None` if the brick has granted nothing, because another process owns the lease.
    segments: Option<BTreeMap<SegmentId, Remote>>,
    timeout: Duration,
}

impl RdmaEnd {
    pub(crate) fn new(port: RdmaPort, timeout: Duration) -> Result<Self, RdmaError> {
        let (domain, failed) = (Domain::open(port)?, RdmaError::of("make a queue pair"));
        let buffer = MmapRegion::new(MAX_IN_FLIGHT * PAGE_SIZE)
            .map_err(|error| failed(io::Error::other(error)))?;
        let queue = Queue::new(&domain, MAX_IN_FLIGHT.try_into().expect("it is small"), false)
            .map_err(&failed)?;
        Ok(Self {
            queue,
            buffer: domain.register(Arc::new(buffer), false)?,
            segments: None,
            timeout,
        })
    }

    pub(crate) fn address(&self) -> QueueAddress {
        self.queue.address
    }

    pub(crate) fn connect(mut self, window: Option<Window>) -> Result<Self, RdmaError> {
        if let Some(Window { queue, segments }) = window {
            self.queue
                .connect(&queue, self.timeout)
                .map_err(RdmaError::of("connect to the brick"))?;
            self.segments = Some(segments);
        }
        Ok(self)
    }

    fn remote(&self, address: Address) -> Result<Remote, LinkError> {
        let segments = self.segments.as_ref().ok_or(LinkError::Stale)?;
        let start =
            address.segment().and_then(|id| segments.get(&id)).ok_or(LinkError::Outdated)?;
        Ok(Remote {
            address: start.address.wrapping_add(address.offset_in_segment() as u64),
            ..*start
        })
    }

    /// Posts a transfer of so many pages for each slot of the buffer and address on the brick.
    fn post(
        &self,
        transfers: impl Iterator<Item = (Direction, usize, Address, usize)> + Clone,
    ) -> Result<usize, LinkError> {
        transfers.clone().try_for_each(|(_, _, address, _)| self.remote(address).map(drop))?;
        let transfers = transfers.filter_map(|(direction, slot, address, bytes)| {
            let local = slot * PAGE_SIZE..slot * PAGE_SIZE + bytes;
            Some(Transfer { direction, local, remote: self.remote(address).ok()? })
        });
        Ok(self.queue.post(&self.buffer, transfers)?)
    }

    fn slot(&self, slot: usize) -> VolatileSlice<'_> {
        self.buffer
            .memory
            .get_slice(slot * PAGE_SIZE, PAGE_SIZE)
            .expect("the slot is in the buffer")
    }
}

pub(crate) struct RdmaDemand {
    end: RdmaEnd,
    /// The brick keeps its end for as long as this is open.
    _stream: Stream,
    /// Reads since the start. Each has the slot of its number, round the buffer.
    posted: usize,
    completed: usize,
    taken: usize,
    failure: Option<io::Error>,
    page: Box<PageBuf>,
}

impl RdmaDemand {
    pub(crate) fn new(end: RdmaEnd, stream: Stream) -> Self {
        Self {
            end,
            _stream: stream,
            posted: 0,
            completed: 0,
            taken: 0,
            failure: None,
            page: Box::new([0; PAGE_SIZE]),
        }
    }
}

impl DemandLink for RdmaDemand {
    fn request(&mut self, _: Epoch, addresses: &[Address]) -> Result<(), LinkError> {
        let reads = (self.posted..).zip(addresses);
        self.posted += self.end.post(
            reads.map(|(number, at)| (Direction::Read, number % MAX_IN_FLIGHT, *at, PAGE_SIZE)),
        )?;
        Ok(())
    }

    fn receive(&mut self, _: Epoch, _: Address) -> Result<Option<&PageBuf>, LinkError> {
        self.failure.take().map_or(Ok(()), Err)?;
        if self.completed == self.taken {
            self.completed += self.end.queue.poll()?;
        }
        Ok((self.completed > self.taken).then(|| {
            self.end.slot(self.taken % MAX_IN_FLIGHT).copy_to(&mut self.page[..]);
            self.taken += 1;
            &*self.page
        }))
    }

    fn signal(&mut self) -> Option<BorrowedFd<'_>> {
        match self.end.queue.arm().and_then(|()| self.end.queue.poll()) {
            Ok(count) => self.completed += count,
            Err(error) => self.failure = Some(error),
        }
        (self.completed == self.taken && self.failure.is_none()).then(|| self.end.queue.signal())
    }
}

pub(crate) struct RdmaBulk {
    end: RdmaEnd,
    patience: Patience,
}

/// One transfer for each run of `addresses` that is in one piece on the brick.
fn runs(
    direction: Direction,
    addresses: &[Address],
) -> impl Iterator<Item = (Direction, usize, Address, usize)> + Clone {
    let runs = addresses.chunk_by(|a, b| b.follows(*a));
    runs.scan(0, move |slot, run| {
        *slot += run.len();
        Some((direction, *slot - run.len(), run[0], run.len() * PAGE_SIZE))
    })
}

impl RdmaBulk {
    pub(crate) fn new(end: RdmaEnd) -> Self {
        Self { end, patience: Patience::new() }
    }

    /// Reads one batch.
    pub(super) fn read(
        &mut self,
        addresses: &[Address],
        pages: &mut [PageBuf],
    ) -> Result<(), LinkError> {
        let posted = self.end.post(runs(Direction::Read, addresses))?;
        self.wait(posted)?;
        (0..).zip(pages).for_each(|(slot, page)| _ = self.end.slot(slot).copy_to(page));
        Ok(())
    }

    /// Writes one batch, which is not empty.
    pub(super) fn write(&mut self, writes: &[(Address, &PageBuf)]) -> Result<(), LinkError> {
        let addresses: Vec<_> = writes.iter().map(|(address, _)| *address).collect();
        (0..).zip(writes).for_each(|(slot, (_, page))| self.end.slot(slot).copy_from(*page));
        // A write completes once the brick's NIC has it. A read behind it completes only once it is
        // in the brick's memory, where a read on another queue pair finds it.
        let flush = (Direction::Read, MAX_BATCH, addresses[0], 8);
        let posted = self.end.post(runs(Direction::Write, &addresses).chain([flush]))?;
        self.wait(posted)
    }

    fn wait(&mut self, mut outstanding: usize) -> Result<(), LinkError> {
        let (queue, deadline) = (&self.end.queue, Instant::now() + self.end.timeout);
        self.patience.worked();
        let mut armed = false;
        loop {
            while let completed @ 1.. = queue.poll()? {
                outstanding = outstanding.saturating_sub(completed);
            }
            if outstanding == 0 {
                return Ok(());
            }
            let left = deadline.checked_duration_since(Instant::now()).ok_or(WireError::Silent)?;
            if std::mem::take(&mut armed) {
                let _ = ppoll(
                    &mut [PollFd::new(queue.signal(), PollFlags::POLLIN)],
                    Some(left.into()),
                    None,
                );
            } else if !self.patience.spin() {
                queue.arm()?;
                armed = true;
            }
        }
    }
}
