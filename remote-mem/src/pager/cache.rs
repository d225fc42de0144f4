//! The region and its table, kept in step, and what the pager's threads share besides.
//!
//! Locks are taken in the order writer, the lease's charge, a port's bulk link, table, the lease's view.
//! The fault thread takes only the last two, and nobody touches the region's pages or waits for a peer
//! under those.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use highway::{HighwayHash, HighwayHasher};
use parking_lot::{Condvar, Mutex};

use super::statistics::Counters;
use super::table::{Digest, Origin, Phase, SLOT_OVERHEAD, Table};
use super::{PagerSettings, writer};
use crate::identity::random;
use crate::link::Port;
use crate::protocol::{Address, MAX_BATCH};
use crate::{Lease, PAGE_SIZE, Page, PageBuf, Region, Result, page};

pub(super) struct Cache {
    pub(super) region: Arc<Region>,
    pub(super) lease: Lease,
    /// The source of a migration, while it owes pages.
    pub(super) source: Arc<Port>,
    pub(super) state: Mutex<State>,
    /// Signalled when slots run short, or the evictor's orders change.
    pub(super) pressure: Condvar,
    /// Signalled when slots have been freed.
    pub(super) relief: Condvar,
    pub(super) counters: Counters,
    pub(super) stopping: AtomicBool,
    digest_key: highway::Key,
}

pub(super) struct State {
    pub(super) table: Table,
    pub(super) settings: PagerSettings,
    /// Whether pages may be evicted, which only the lease's owner may do.
    pub(super) evicting: bool,
    /// A departure does its own cleaning.
    pub(super) departing: bool,
    /// Whether a fault is waiting for another thread's work.
    pub(super) fault_waits: bool,
}

impl State {
    pub(super) fn apply(&mut self, settings: PagerSettings) {
        self.table.configure(settings.policy, settings.cache / (PAGE_SIZE + SLOT_OVERHEAD));
        self.settings = settings;
    }

    /// Pages to evict at a time.
    pub(super) fn batch(&self) -> usize {
        (self.table.capacity() / 16).clamp(1, writer::BATCH)
    }

    /// Eviction starts while two batches are still free, so that faults do not wait for it.
    pub(super) fn wants_eviction(&self) -> bool {
        self.evicting && self.table.is_short_of(2 * self.batch())
    }
}

impl Cache {
    pub(super) fn new(region: Arc<Region>, lease: Lease, settings: PagerSettings) -> Self {
        let table = Table::new(region.pages());
        let mut state =
            State { table, settings, evicting: false, departing: false, fault_waits: false };
        state.apply(settings);
        Self {
            source: Port::new("the source of the migration".into(), lease.doorbell().clone())
                .into(),
            region,
            lease,
            state: state.into(),
            pressure: Condvar::new(),
            relief: Condvar::new(),
            counters: Counters::new(),
            stopping: AtomicBool::new(false),
            digest_key: highway::Key(random()),
        }
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    /// `None` for a page of zeros.
    pub(super) fn digest(&self, contents: &PageBuf) -> Option<Digest> {
        (!page::is_zero(contents)).then(|| HighwayHasher::new(self.digest_key).hash128(contents))
    }

    /// The port and address of an absent page, unless it is zeros.
    pub(super) fn locate(&self, table: &Table, page: Page) -> Option<(Arc<Port>, Address)> {
        match table.origin(page) {
            Origin::Zeros => None,
            Origin::Brick => self.lease.locate(page),
            Origin::Source => Some((self.source.clone(), Address(page.index()))),
        }
    }

    /// Reads up to [`MAX_BATCH`] pages from their `origin`. Returns the bytes that crossed the links.
    pub(super) fn read(
        &self,
        origin: Origin,
        pages: &[Page],
        buffer: &mut [PageBuf],
    ) -> Result<usize> {
        match origin {
            Origin::Zeros => {
                buffer.fill(page::ZEROS);
                Ok(0)
            }
            Origin::Brick => self.lease.read(pages, buffer),
            Origin::Source => {
                let addresses: Vec<_> = pages.iter().map(|page| Address(page.index())).collect();
                self.source.request(|link| link.read(self.lease.epoch(), &addresses, buffer))
            }
        }
    }

    /// Maps filling pages from `first` on, and makes them resident.
    ///
    /// Both happen under one lock, so a page that is not resident cannot have been written. The
    /// digests come second, when whoever waited for the pages is running again.
    pub(super) fn land(&self, state: &mut State, first: Page, contents: &[PageBuf], wanted: bool) {
        let pages = (first.index()..).map(Page::new).zip(contents);
        let filling = |page| state.table.phase(page) == Some(Phase::Filling);
        if pages.clone().all(|(page, _)| filling(page)) {
            self.region.fill(first, contents);
        } else {
            let wanted = pages.clone().filter(|(page, _)| filling(*page));
            wanted.for_each(|(page, one)| self.region.fill(page, std::slice::from_ref(one)));
        }
        for (page, contents) in pages {
            if state.table.phase(page) == Some(Phase::Cancelled) {
                state.table.abort_fill(page);
                continue;
            }
            let from_brick = state.table.origin(page) == Origin::Brick;
            let digest = from_brick.then(|| self.digest(contents)).flatten();
            state.table.finish_fill(page, digest, wanted);
        }
        if state.wants_eviction() {
            self.pressure.notify_one();
        }
    }

    /// Tells those who wait that slots have been freed or pages have landed.
    pub(super) fn announce(&self, state: &mut State) {
        self.relief.notify_all();
        if std::mem::take(&mut state.fault_waits) {
            let _ = self.lease.doorbell().write(1);
        }
    }

    /// Drops what is cached of `pages`, none of which may be evicting, and gives them `origin`.
    pub(super) fn redirect(&self, state: &mut State, pages: Range<usize>, origin: Origin) {
        if state.table.used() > 0 {
            let cached = pages.clone().map(Page::new).filter(|page| state.table.forget(*page));
            page::runs(&cached.collect::<Vec<_>>()).for_each(|run| self.region.drop_pages(run));
        }
        state.table.set_origin(pages, origin);
        self.announce(state);
    }

    /// Fetches those of up to [`MAX_BATCH`] ascending `pages` that are absent and not zeros, as far
    /// as there are slots. Returns the bytes that crossed the links.
    pub(super) fn fetch(&self, pages: &[Page], buffer: &mut [PageBuf]) -> Result<usize> {
        let mut wanted = Vec::with_capacity(MAX_BATCH);
        let mut state = self.state.lock();
        for &page in pages {
            let origin = state.table.origin(page);
            if origin != Origin::Zeros && state.table.begin_fill(page) {
                wanted.push((page, origin));
            }
        }
        drop(state);

        let mut outcome = Ok(0);
        for group in wanted.chunk_by(|(_, a), (_, b)| a == b) {
            let pages: Vec<_> = group.iter().map(|(page, _)| *page).collect();
            let buffer = &mut buffer[..pages.len()];
            outcome = outcome.and_then(|bytes| Ok(bytes + self.read(group[0].1, &pages, buffer)?));
            let mut contents = &*buffer;
            for run in page::runs(&pages) {
                let mut state = self.state.lock();
                let these = contents.split_off(..run.len()).expect("one buffer for each page");
                if outcome.is_ok() {
                    self.land(&mut state, Page::new(run.start), these, false);
                } else {
                    run.for_each(|page| state.table.abort_fill(Page::new(page)));
                }
                self.announce(&mut state);
            }
        }
        outcome
    }
}
