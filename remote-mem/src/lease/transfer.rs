//! Bulk reads and writes, to whichever replicas the table names.

use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::{Health, Lease};
use crate::extent::Extent;
use crate::link::{BulkLink, LinkError, Port};
use crate::protocol::{Address, MAX_DISCARD, MAX_TRANSFER, Run};
use crate::{Epoch, Error, Page, PageBuf, Result};

/// Gathers items into requests, each with a limit on its pages.
struct Requests<T> {
    requests: Vec<Vec<T>>,
    /// The pages of the last request.
    pages: usize,
}

impl<T> Requests<T> {
    fn new() -> Self {
        Self { requests: Vec::new(), pages: 0 }
    }

    fn push(&mut self, item: T, pages: usize, limit: usize) {
        match self.requests.last_mut() {
            Some(last) if self.pages + pages <= limit && last.len() < MAX_TRANSFER => {
                last.push(item);
                self.pages += pages;
            }
            _ => {
                self.requests.push(vec![item]);
                self.pages = pages;
            }
        }
    }
}

/// What one brick is to be sent.
struct Delivery<'a> {
    writes: Requests<(Address, &'a [PageBuf])>,
    discards: Requests<Run>,
}

impl Delivery<'_> {
    fn requests(&self) -> usize {
        self.writes.requests.len() + self.discards.requests.len()
    }

    /// Sends its request with this `index`, if it has so many.
    fn start(
        &self,
        index: usize,
        link: &mut BulkLink,
        epoch: Epoch,
    ) -> std::result::Result<usize, LinkError> {
        let (writes, discards) = (&self.writes.requests, &self.discards.requests);
        match writes.get(index) {
            Some(pieces) => link.start_write(epoch, pieces),
            None => {
                discards.get(index - writes.len()).map_or(Ok(0), |it| link.start_discard(epoch, it))
            }
        }
    }
}

impl Lease {
    /// The port from which to read `page`, and its address there.
    pub(crate) fn locate(&self, page: Page) -> Option<(Arc<Port>, Address)> {
        self.roster.view.read().locate(page).map(|(port, address)| (port.clone(), address))
    }

    /// Repeats `attempt` through a fail-over, but not through a stall.
    fn persist<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        let deadline = Instant::now() + 4 * self.settings().failover();
        loop {
            let outcome = attempt();
            let hopeless = || matches!(self.health(), Health::Stalled(_) | Health::Lost(_));
            if outcome.is_ok()
                || hopeless()
                || Instant::now() > deadline
                || self.roster.is_disconnected()
            {
                return outcome;
            }
            thread::sleep(Duration::from_millis(2));
        }
    }

    /// Fills `pieces`, each from its page on. Returns the bytes that crossed the links.
    pub(crate) fn read(&self, pieces: &mut [(Page, &mut [PageBuf])]) -> Result<usize> {
        self.persist(|| self.read_once(pieces))
    }

    pub(super) fn read_once(&self, pieces: &mut [(Page, &mut [PageBuf])]) -> Result<usize> {
        let view = self.roster.view();
        let mut reads = Vec::<(&Arc<Port>, Requests<_>)>::new();
        for (first, pages) in pieces {
            let mut pages = &mut **pages;
            for (extent, places) in Extent::split(first.index()..first.index() + pages.len()) {
                let place = view.locate(extent.page(places.start));
                let (port, address) =
                    place.ok_or(Error::Invalid("a stored page in a vacant segment"))?;
                let known = reads.iter().position(|(known, _)| Arc::ptr_eq(known, port));
                let index = known.unwrap_or_else(|| {
                    reads.push((port, Requests::new()));
                    reads.len() - 1
                });
                let part = pages.split_off_mut(..places.len()).expect("the piece has these pages");
                reads[index].1.push((address, part), places.len(), MAX_TRANSFER);
            }
        }
        let read = |(port, reads): (&Arc<Port>, Requests<_>)| {
            port.bulk()?.request::<usize>(|link| {
                reads.requests.into_iter().map(|mut it| link.read(self.epoch(), &mut it)).sum()
            })
        };
        reads.into_iter().map(read).sum::<Result<usize>>()
    }

    /// Writes `pieces`, each from its page on, and makes the runs of `zeros` zeros. Returns the
    /// bytes that crossed the links, once every replica in the table has acknowledged them.
    pub(crate) fn write(
        &self,
        pieces: &[(Page, &[PageBuf])],
        zeros: &[Range<usize>],
    ) -> Result<usize> {
        self.persist(|| {
            let view = self.roster.view();
            let empty = |_| Delivery { writes: Requests::new(), discards: Requests::new() };
            let mut deliveries = Vec::from_iter(view.ports.iter().map(empty));
            for &(first, mut pages) in pieces {
                for (extent, places) in Extent::split(first.index()..first.index() + pages.len()) {
                    let (first, count) = (extent.page(places.start), places.len());
                    let part = pages.split_off(..count).expect("the piece has these pages");
                    for replica in view.ticket.replicas_of(first) {
                        let writes = &mut deliveries[view.index(replica.brick)].writes;
                        writes.push((replica.address(first), part), count, MAX_TRANSFER);
                    }
                }
            }
            for mut run in zeros.iter().cloned() {
                while !run.is_empty() {
                    // A segment is a multiple of the longest run.
                    let pages = run.len().min(MAX_DISCARD - run.start % MAX_DISCARD);
                    let first = Page::new(run.start);
                    for replica in view.ticket.replicas_of(first) {
                        let discards = &mut deliveries[view.index(replica.brick)].discards;
                        discards.push(
                            Run { first: replica.address(first), pages },
                            pages,
                            MAX_DISCARD,
                        );
                    }
                    run.start += pages;
                }
            }
            let ports = view.ports.iter().map(|port| &**port).zip(deliveries);
            self.deliver(ports.filter(|(_, delivery)| delivery.requests() > 0).collect())
        })
    }

    /// Sends every brick its requests before it waits for any, so that all replicas work at once.
    fn deliver(&self, mut deliveries: Vec<(&Port, Delivery)>) -> Result<usize> {
        // All threads take links in one order, so that no two wait for each other's.
        deliveries.sort_by_key(|(port, _)| std::ptr::from_ref(*port));
        let mut links =
            deliveries.iter().map(|(port, _)| port.bulk()).collect::<Result<Vec<_>>>()?;
        let rounds = deliveries.iter().map(|(_, delivery)| delivery.requests()).max().unwrap_or(0);
        let mut outcome = Ok(0);
        for index in 0..rounds {
            for (link, (_, delivery)) in links.iter_mut().zip(&deliveries) {
                outcome = outcome.and_then(|bytes| {
                    Ok(bytes + link.request(|link| delivery.start(index, link, self.epoch()))?)
                });
            }
        }
        // Also after a failure, because a link must not go back with a reply still to come.
        for link in &mut links {
            let acknowledged = link.request(BulkLink::await_acknowledgements);
            outcome = outcome.and_then(|bytes| acknowledged.map(|()| bytes));
        }
        outcome
    }
}
