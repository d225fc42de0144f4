//! Bulk reads and writes of a region's pages. A read uses one complete replica, and a write all
//! replicas.

use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::Lease;
use crate::extent::Extent;
use crate::link::{BrickConnection, BulkLink, LinkError};
use crate::protocol::{Address, MAX_DISCARD_PAGES, MAX_TRANSFER_PAGES, Run};
use crate::{Epoch, Error, Health, Page, PageBuf, Result};

/// The pause before a failed transfer is tried again.
const RETRY_INTERVAL: Duration = Duration::from_millis(2);

/// Packs runs of pages into requests that stay within the protocol's limits.
struct Batches<T> {
    requests: Vec<Vec<T>>,
    /// The number of pages in the last request.
    last_pages: usize,
}

impl<T> Batches<T> {
    fn new() -> Self {
        Self { requests: Vec::new(), last_pages: 0 }
    }

    /// Adds a `run` that has the given number of `pages`. It starts a new request if the last one
    /// would get more than `max_pages`, or too many runs.
    fn push(&mut self, run: T, pages: usize, max_pages: usize) {
        match self.requests.last_mut() {
            Some(last)
                if self.last_pages + pages <= max_pages && last.len() < MAX_TRANSFER_PAGES =>
            {
                last.push(run);
                self.last_pages += pages;
            }
            _ => {
                self.requests.push(vec![run]);
                self.last_pages = pages;
            }
        }
    }
}

/// The requests that one [`Lease::write`] sends to one brick: first the writes, and then the
/// discards.
struct WriteRequests<'a> {
    writes: Batches<(Address, &'a [PageBuf])>,
    discards: Batches<Run>,
    /// Whether the brick must learn of writes that its NIC performs.
    marks_writes: bool,
}

impl WriteRequests<'_> {
    fn count(&self) -> usize {
        self.writes.requests.len() + self.discards.requests.len()
    }

    /// Sends the request at `index`, if there is one, and returns the number of bytes transferred.
    fn start(
        &self,
        index: usize,
        link: &mut BulkLink,
        epoch: Epoch,
    ) -> std::result::Result<usize, LinkError> {
        if let Some(buffers) = self.writes.requests.get(index) {
            let bytes = link.start_write(epoch, buffers)?;
            if self.marks_writes {
                link.start_mark(epoch, buffers)?;
            }
            Ok(bytes)
        } else if let Some(runs) = self.discards.requests.get(index - self.writes.requests.len()) {
            link.start_discard(epoch, runs)
        } else {
            Ok(0)
        }
    }
}

impl Lease {
    /// Returns the connection on which to read `page`, and the page's address on that brick.
    /// Returns `None` if the page's segment is vacant.
    pub(crate) fn locate(&self, page: Page) -> Option<(Arc<BrickConnection>, Address)> {
        self.state
            .view
            .read()
            .locate(page)
            .map(|(connection, address)| (connection.clone(), address))
    }

    /// Repeats a failed `attempt` for long enough that a failed brick can be dropped. It gives up
    /// at once if the lease is stalled, lost or disconnected, because failing over cannot help
    /// then.
    fn retry_during_failover<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        let deadline = Instant::now() + 4 * self.settings().failover_timeout();
        loop {
            let result = attempt();
            if result.is_ok()
                || matches!(self.health(), Health::Stalled(_) | Health::Lost(_))
                || Instant::now() > deadline
                || self.state.is_disconnected()
            {
                return result;
            }
            thread::sleep(RETRY_INTERVAL);
        }
    }

    /// Fills each of `buffers` with the stored pages that start at its page, and returns the number
    /// of bytes transferred. Fails if a page is in a vacant segment, or on no reachable brick.
    pub(crate) fn read(&self, buffers: &mut [(Page, &mut [PageBuf])]) -> Result<usize> {
        self.retry_during_failover(|| self.read_once(buffers))
    }

    /// Like [`Self::read`], but does not retry.
    pub(super) fn read_once(&self, buffers: &mut [(Page, &mut [PageBuf])]) -> Result<usize> {
        let view = self.state.view();
        let mut by_brick = Vec::<(&Arc<BrickConnection>, Batches<_>)>::new();
        for (first, pages) in buffers {
            let mut pages = &mut **pages;
            // An extent fits in one request, and never crosses the end of a segment.
            for (extent, offsets) in Extent::split_range(first.index()..first.index() + pages.len())
            {
                let location = view.locate(extent.page(offsets.start));
                let (connection, address) =
                    location.ok_or(Error::Invalid("a stored page in a vacant segment"))?;
                let known = by_brick.iter().position(|(known, _)| Arc::ptr_eq(known, connection));
                let index = known.unwrap_or_else(|| {
                    by_brick.push((connection, Batches::new()));
                    by_brick.len() - 1
                });
                let part =
                    pages.split_off_mut(..offsets.len()).expect("the buffer has these pages");
                by_brick[index].1.push((address, part), offsets.len(), MAX_TRANSFER_PAGES);
            }
        }
        let mut bytes = 0;
        for (connection, batches) in by_brick {
            bytes += connection.take_bulk_link()?.request::<usize>(|link| {
                batches
                    .requests
                    .into_iter()
                    .map(|mut request| link.read(self.epoch(), &mut request))
                    .sum()
            })?;
        }
        Ok(bytes)
    }

    /// Writes each of `buffers` to the pages that start at its page, and discards the ranges of
    /// pages in `zeros`. Pages of vacant segments are skipped.
    ///
    /// Returns the number of bytes transferred, once every replica in the table has acknowledged
    /// the changes. After an error, any replica may have any part of them.
    pub(crate) fn write(
        &self,
        buffers: &[(Page, &[PageBuf])],
        zeros: &[Range<usize>],
    ) -> Result<usize> {
        self.retry_during_failover(|| self.write_once(buffers, zeros))
    }

    /// Like [`Self::write`], but does not retry.
    fn write_once(&self, buffers: &[(Page, &[PageBuf])], zeros: &[Range<usize>]) -> Result<usize> {
        let view = self.state.view();
        let empty = |_| WriteRequests {
            writes: Batches::new(),
            discards: Batches::new(),
            marks_writes: view.table.marks_rdma_writes,
        };
        let mut by_brick = Vec::from_iter(view.connections.iter().map(empty));
        for &(first, mut pages) in buffers {
            for (extent, offsets) in Extent::split_range(first.index()..first.index() + pages.len())
            {
                let first = extent.page(offsets.start);
                let part = pages.split_off(..offsets.len()).expect("the buffer has these pages");
                for replica in view.table.replicas_of(first) {
                    let writes = &mut by_brick[view.brick_index(replica.brick)].writes;
                    writes.push((replica.address(first), part), part.len(), MAX_TRANSFER_PAGES);
                }
            }
        }
        for mut range in zeros.iter().cloned() {
            while !range.is_empty() {
                // A segment's size is a multiple of the limit, so no aligned run crosses its end.
                let pages = range.len().min(MAX_DISCARD_PAGES - range.start % MAX_DISCARD_PAGES);
                let first = Page::new(range.start);
                for replica in view.table.replicas_of(first) {
                    let run = Run { first: replica.address(first), pages };
                    let discards = &mut by_brick[view.brick_index(replica.brick)].discards;
                    discards.push(run, pages, MAX_DISCARD_PAGES);
                }
                range.start += pages;
            }
        }
        let by_brick = view.connections.iter().map(|connection| &**connection).zip(by_brick);
        self.send_to_bricks(by_brick.filter(|(_, requests)| requests.count() > 0).collect())
    }

    /// Sends every brick its requests before it waits for any, so that all replicas work in
    /// parallel. Returns the number of bytes transferred, or the first error.
    fn send_to_bricks(
        &self,
        mut by_brick: Vec<(&BrickConnection, WriteRequests)>,
    ) -> Result<usize> {
        // All threads take links in the same order, so that no two of them deadlock.
        by_brick.sort_by_key(|(connection, _)| std::ptr::from_ref(*connection));
        let mut links = by_brick
            .iter()
            .map(|(connection, _)| connection.take_bulk_link())
            .collect::<Result<Vec<_>>>()?;
        let rounds = by_brick.iter().map(|(_, requests)| requests.count()).max().unwrap_or(0);
        let mut result = Ok(0);
        for index in 0..rounds {
            for (link, (_, requests)) in links.iter_mut().zip(&by_brick) {
                result = result.and_then(|bytes| {
                    Ok(bytes + link.request(|link| requests.start(index, link, self.epoch()))?)
                });
            }
        }
        // Every link is flushed even after an error, because none may become idle with a reply
        // unread.
        for link in &mut links {
            let flushed = link.request(BulkLink::flush);
            result = result.and_then(|bytes| flushed.map(|()| bytes));
        }
        result
    }
}
