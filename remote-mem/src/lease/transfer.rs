//! Bulk reads and writes, to whichever replicas the table names.

use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::{Health, Lease};
use crate::link::Port;
use crate::protocol::{Address, MAX_BATCH, MAX_RUN};
use crate::{Error, Page, PageBuf, Result};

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

    /// Reads `pages`. Returns the bytes that crossed the links.
    pub(crate) fn read(&self, pages: &[Page], buffer: &mut [PageBuf]) -> Result<usize> {
        self.persist(|| self.read_once(pages, buffer))
    }

    pub(super) fn read_once(&self, pages: &[Page], mut buffer: &mut [PageBuf]) -> Result<usize> {
        let view = self.roster.view();
        let places: Option<Vec<_>> = pages.iter().map(|page| view.locate(*page)).collect();
        let places = places.ok_or(Error::Invalid("a stored page in a vacant segment"))?;
        let groups = places.chunk_by(|(a, _), (b, _)| Arc::ptr_eq(a, b));
        let read = |batch: &[(&Arc<Port>, Address)]| {
            let addresses: Vec<_> = batch.iter().map(|(_, address)| *address).collect();
            let contents = buffer.split_off_mut(..batch.len()).expect("one buffer for each page");
            batch[0].0.request(|link| link.read(self.epoch(), &addresses, contents))
        };
        groups.flat_map(|group| group.chunks(MAX_BATCH)).map(read).sum()
    }

    /// Makes `runs` of pages zeros on every replica.
    pub(crate) fn discard(&self, runs: &[Range<usize>]) -> Result<()> {
        self.persist(|| {
            let view = self.roster.view();
            let mut batches = vec![Vec::new(); view.ports.len()];
            for mut run in runs.iter().cloned() {
                while !run.is_empty() {
                    // A segment is a multiple of the longest run.
                    let (first, count) =
                        (Page::new(run.start), run.len().min(MAX_RUN - run.start % MAX_RUN));
                    for replica in view.ticket.replicas_of(first) {
                        batches[view.index(replica.brick)].push((count, replica.address(first)));
                    }
                    run.start += count;
                }
            }
            let mut batches = view.ports.iter().zip(batches).filter(|(_, batch)| !batch.is_empty());
            batches.try_for_each(|(port, mut batch)| {
                port.request(|link| link.discard(self.epoch(), &mut batch))
            })
        })
    }

    /// Writes pages, or with `None` discards them. Returns the bytes that crossed the links, once
    /// every replica in the table has acknowledged them.
    pub(crate) fn write<'a>(
        &self,
        writes: impl Iterator<Item = (Page, Option<&'a PageBuf>)> + Clone,
    ) -> Result<usize> {
        self.persist(|| {
            let view = self.roster.view();
            let mut batches = vec![Vec::new(); view.ports.len()];
            for (page, contents) in writes.clone() {
                for replica in view.ticket.replicas_of(page) {
                    batches[view.index(replica.brick)].push((replica.address(page), contents));
                }
            }
            let mut batches: Vec<_> =
                view.ports.iter().zip(batches).filter(|(_, batch)| !batch.is_empty()).collect();
            // An attempt that is bound to fail sends nothing.
            batches.sort_by_cached_key(|(port, _)| port.is_sound());
            batches
                .iter()
                .map(|(port, batch)| port.request(|link| link.write(self.epoch(), batch)))
                .sum()
        })
    }
}
