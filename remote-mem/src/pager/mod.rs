//! Backs a region with a lease, keeping a bounded cache of it.
//!
//! | Module | Job |
//! |---|---|
//! | `table` | The state of every page; it decides, and does no I/O |
//! | `policy`, `prefetch`, `wear` | What to evict, to fetch ahead, and to clean; pure as well |
//! | `cache` | The region and the table, kept in step |
//! | `faults`, `lane` | The fault thread |
//! | `writer`, `evictor` | All writes to bricks, and the thread that makes most of them |
//! | `mender` | The thread that sheds bricks and builds replicas |
//! | `departure`, `arrival` | Handing the memory to another process |

mod arrival;
mod cache;
mod departure;
mod evictor;
mod faults;
mod lane;
mod mender;
mod policy;
mod prefetch;
mod statistics;
mod table;
#[cfg(test)]
pub(crate) mod tests;
mod wear;
mod writer;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::SyncSender;
use std::thread::JoinHandle;

use parking_lot::Mutex;

use cache::Cache;
pub use departure::{Changes, Departure, HotPages, serve_pages};
use evictor::Evictor;
use faults::FaultHandler;
use mender::Mender;
pub use policy::{Admission, Policy, Replacement};
pub use statistics::{Fault, Statistics};
use writer::Writer;

use crate::lease::Charge;
use crate::page::SEGMENT_PAGES;
use crate::sys::Uffd;
use crate::{Error, Health, Lease, Page, PageBuf, PageSet, Region, Result};

const MIN_CACHE: usize = 1 << 20;

/// How a [`Pager`] runs its cache. All of it can be changed at any time.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PagerSettings {
    /// Bytes of local RAM for cached pages and their bookkeeping.
    pub cache: usize,
    /// Cleaning starts above so many dirty bytes. It needs a [`WriteLog`].
    pub max_dirty: usize,
    /// What to evict.
    pub policy: Policy,
    /// Whether to fetch ahead of scans.
    pub prefetch: bool,
}

impl PagerSettings {
    /// A cache of `cache` bytes, with prefetching and without cleaning.
    pub fn new(cache: usize) -> Self {
        Self { cache, max_dirty: usize::MAX, policy: Policy::default(), prefetch: true }
    }

    fn validate(&self) -> Result<()> {
        if self.cache < MIN_CACHE { Err(Error::CacheTooSmall(self.cache)) } else { Ok(()) }
    }
}

/// Tells a pager which pages have been written, so that it need not read them all to find out.
pub trait WriteLog: Send {
    /// Adds to `written` every page that has been written since it was last added. It may add a
    /// page again and again until that page is rearmed.
    fn collect(&self, written: &mut PageSet) -> io::Result<()>;

    /// Forgets the writes to `pages` that came before this call.
    fn rearm(&self, pages: &PageSet) -> io::Result<()>;
}

/// Serves the faults of a [`Region`] from a [`Lease`].
///
/// An access to a page that cannot be had waits until it can, and never sees other bytes. That
/// holds after the pager is dropped too.
pub struct Pager {
    cache: Arc<Cache>,
    writer: Arc<Mutex<Writer>>,
    fault_thread: Option<JoinHandle<()>>,
}

impl Pager {
    /// Backs `region`, which must be unused, with a new `lease`. If that fails, it is released.
    pub fn start(region: Arc<Region>, lease: Lease, settings: PagerSettings) -> Result<Self> {
        let ticket = lease.ticket();
        let lease_settings = lease.settings().clone();
        let pager = Self::join(region, lease, settings);
        pager.inspect(Self::start_evicting).inspect_err(|_| ticket.abandon(&lease_settings))
    }

    fn over_bricks(
        region: Arc<Region>,
        lease: Lease,
        settings: PagerSettings,
        uffd: Uffd,
    ) -> Result<Self> {
        if lease.span() != region.pages().div_ceil(SEGMENT_PAGES)
            || region.private_pages() < region.pages()
        {
            return Err(Error::Invalid("the lease is not the size of the region"));
        }
        region.keep_pages_apart();
        region.adopt(uffd)?;
        region.watch()?;
        Self::launch(region, lease, settings)
    }

    fn launch(region: Arc<Region>, lease: Lease, settings: PagerSettings) -> Result<Self> {
        let mut pager = Self::without_threads(region, lease, settings)?;
        let cache = pager.cache.clone();
        pager.fault_thread = Some(crate::spawn("faults", move || FaultHandler::new(&cache).run())?);
        // Not joined: they may be waiting for a silent brick, and touch nothing that they do not own.
        let (cache, writer) = (pager.cache.clone(), pager.writer.clone());
        crate::spawn("evictor", move || Evictor::new(&cache, &writer).run())?;
        let (cache, writer) = (pager.cache.clone(), pager.writer.clone());
        crate::spawn("mender", move || Mender::new(&cache, &writer).run())?;
        Ok(pager)
    }

    fn without_threads(region: Arc<Region>, lease: Lease, settings: PagerSettings) -> Result<Self> {
        settings.validate()?;
        let cache = Arc::new(Cache::new(region, lease, settings));
        Ok(Self { writer: Arc::new(Writer::new(cache.clone())?.into()), cache, fault_thread: None })
    }

    /// Lets a pager that has joined a lease evict and mend, now that it owns it.
    pub fn start_evicting(&self) {
        self.cache.lease.set_charge(Charge::Everything);
        self.cache.state.lock().evicting = true;
        self.cache.pressure.notify_one();
    }

    /// Sets the log that cleaning and departures rely on. It must cover all writes to the region.
    pub fn set_write_log(&self, log: Box<dyn WriteLog>) {
        self.writer.lock().log = Some(log);
        self.cache.pressure.notify_one();
    }

    /// The lease that it pages to.
    pub fn lease(&self) -> &Lease {
        &self.cache.lease
    }

    /// Its current settings.
    pub fn settings(&self) -> PagerSettings {
        self.cache.state.lock().settings
    }

    /// Changes its settings. A cache that is now too large shrinks in the background.
    pub fn configure(&self, settings: PagerSettings) -> Result<()> {
        settings.validate()?;
        let mut state = self.cache.state.lock();
        state.apply(settings);
        self.cache.announce(&mut state);
        self.cache.pressure.notify_one();
        Ok(())
    }

    /// Evicts by `replacement` from now on, until [`PagerSettings::policy`] changes.
    pub fn set_replacement(&self, replacement: Box<dyn Replacement>) {
        self.cache.state.lock().table.set_replacement(replacement);
    }

    /// Tells `trace` of every fault from now on, in place of any earlier one. A fault never waits
    /// for it: if the channel is full, the record is left out.
    pub fn set_trace(&self, trace: Option<SyncSender<Fault>>) {
        self.cache.counters.set_trace(trace);
    }

    /// Whether every page can be had.
    pub fn health(&self) -> Health {
        self.cache.lease.health().max(self.source_health())
    }

    /// What it has done.
    pub fn statistics(&self) -> Statistics {
        let counted = self.cache.counters.read();
        let table = &self.cache.state.lock().table;
        Statistics {
            resident: table.used(),
            stored: table.stored().count(),
            owed: table.owed().count(),
            ..counted
        }
    }

    /// Makes `pages` zeros, and frees them here and on their bricks without fetching or writing
    /// any. After an error, call it again.
    pub fn discard(&self, pages: Range<usize>) -> Result<()> {
        self.discard_all(&[pages])
    }

    /// The same for many `ranges`, which share their requests to the bricks.
    pub fn discard_all(&self, ranges: &[Range<usize>]) -> Result<()> {
        ranges.iter().try_for_each(|pages| self.check(pages.end))?;
        self.writer.lock().discard(ranges)
    }

    fn pages_of(&self, index: usize) -> Range<usize> {
        let page =
            |index: usize| index.saturating_mul(SEGMENT_PAGES).min(self.cache.region.pages());
        page(index)..page(index.saturating_add(1))
    }

    /// Reserves the vacant segment with this `index`. Its pages are zeros.
    pub fn grow(&self, index: usize) -> Result<()> {
        if self.cache.lease.has(index) {
            return Ok(());
        }
        self.cache.lease.occupy(index)?;
        let forgotten = self.writer.lock().discard(&[self.pages_of(index)]);
        forgotten.inspect_err(|_| drop(self.shrink(index)))
    }

    /// Gives the segment with this `index` back. Its pages can still be used, but take no memory on
    /// any brick: they turn to zeros whenever they are evicted.
    pub fn shrink(&self, index: usize) -> Result<()> {
        let mut writer = self.writer.lock();
        writer.forget(&[self.pages_of(index)])?;
        self.cache.lease.vacate(index)
    }

    /// Copies the pages from `first` on, wherever they are, without bringing any into the cache.
    pub fn read(&self, first: Page, contents: &mut [PageBuf]) -> Result<()> {
        self.check(first.index() + contents.len())?;
        self.writer.lock().read(first, contents)
    }

    /// Sets the pages from `first` on, which must be unused, straight on their bricks.
    pub fn preload(&self, first: Page, contents: &[PageBuf]) -> Result<()> {
        self.check(first.index() + contents.len())?;
        let pages: Vec<_> = (first.index()..).take(contents.len()).map(Page::new).collect();
        let _one_writer = self.writer.lock();
        writer::store(&self.cache, &pages, contents).map(drop)
    }

    fn check(&self, end: usize) -> Result<()> {
        (end <= self.cache.region.pages())
            .then_some(())
            .ok_or(Error::Invalid("pages beyond the end"))
    }

    /// Stops serving faults. From now on, missing pages read as zeros, also for those who are
    /// waiting: call it only when they are zeros, or when nothing that is read will ever count.
    pub fn let_go(&self) {
        self.stop();
        self.cache.region.unwatch();
    }

    fn stop(&self) {
        self.cache.stopping.store(true, Ordering::Relaxed);
        self.cache.state.lock().evicting = false;
        self.cache.pressure.notify_one();
        let _ = self.cache.lease.doorbell().write(1);
        self.cache.lease.raise_alarm();
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        self.stop();
        self.fault_thread.take().map(JoinHandle::join);
    }
}
