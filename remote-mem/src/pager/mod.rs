//! The pager: demand paging of a [`Region`] to a [`Lease`], with a bounded cache in local RAM.
//!
//! [`Pager`] is the handle. Its threads share one [`Cache`], in which one lock guards the
//! [`table::CacheTable`]. The table only decides. A thread locks it to move a page into a phase
//! that the thread then owns, does the I/O without the lock, and locks it again to record the
//! result.
//!
//! # Terms
//!
//! | Term | Meaning |
//! |---|---|
//! | unit | What is cached and evicted as one: a *single* 4 KiB page, or a *whole* 2 MiB extent |
//! | absent, resident | Not in local RAM; mapped in the region. [`Statistics::resident`] counts all of the cache's RAM, mapped or not |
//! | parked | In local RAM but unmapped, so that the next access faults |
//! | miss, fill | A fault on an absent page; bringing a unit into the cache |
//! | stored copy | What a page's bricks hold. A cached page that differs from it is *dirty* |
//! | frame | A 2 MiB buffer that holds an extent while it is fetched or parked |
//! | pending | A page that only the source of a migration has |
//!
//! # The life of a fault
//!
//! 1. A thread touches an absent page, and blocks in userfaultfd. A [`FaultHandler`] (`faults.rs`)
//!    reads the fault, and looks the page up in the table.
//! 2. `ReadAhead::on_miss` (`read_ahead.rs`) decides whether to fetch the page alone, with some
//!    others, or with its whole extent.
//! 3. For a single page, `CacheTable::begin_fill` (`table/fill.rs`) charges the cache and gives the
//!    page a slot. The `FetchQueue` (`fetch_queue.rs`) for the page's brick sends the request, and
//!    the handler serves other faults meanwhile. A page of zeros needs no request.
//!    `Lease::locate` (`lease/transfer.rs`) picks the replica, and a `DemandLink` (`link/`) carries
//!    the request. Over TCP that is a `FETCH` (`protocol.rs`), which `Session::fetch`
//!    (`brick/session.rs`) serves once it has checked the epoch. Over RDMA and `unix:`, the client
//!    reads the brick's memory itself.
//! 4. When the reply is in, `Cache::map_fetched` (`cache.rs`) maps the page with `UFFDIO_COPY`,
//!    which wakes the thread. Then it digests the page (`digest.rs`), and `CacheTable::finish_fill`
//!    makes it resident and hands it to the [`Replacement`] policy (`policy/`).
//! 5. An extent is queued for a [`Fetcher`] (`fetcher.rs`) instead, which receives it into a
//!    `Frame` (`sys/frames.rs`), digests it, and moves the frame into place with `UFFDIO_MOVE`.
//!
//! A fault on a parked unit needs no fetch: `Cache::map_parked` maps the unit again. If the cache is
//! full, `begin_fill` fails, and the fault waits until an eviction rings its thread's `Doorbell`.
//!
//! # The life of an eviction
//!
//! 1. The `Budget` (`table/budget.rs`) reports a shortage, which wakes an [`Evictor`]
//!    (`evictor.rs`). `CacheTable::next_victim` (`table/evict.rs`) takes a unit from the policy.
//!    With `UFFDIO_MOVE`, an idle fault thread also unmaps one victim for each fill that it starts.
//! 2. The evictor unmaps the victim in a way that loses no concurrent write: a page through its
//!    [`Staging`] area (`sys/staging.rs`), and an extent into a `Frame`.
//! 3. A page whose digest matches its stored copy is evicted at once, and a dirty one is parked
//!    until its space is needed. An extent waits parked on the inactive list. In both cases a fault
//!    brings the unit back.
//! 4. `write_dirty` (`writeback.rs`) sends the pages that differ from their stored copies, and
//!    waits until every replica has acknowledged them. If that fails, the unit stays parked.
//! 5. `CacheTable::finish_eviction` makes the unit absent. A page's RAM is freed, and an extent's
//!    frame is kept as a spare for the next fill.
//!
//! # The other modules
//!
//! | Module | Job |
//! |---|---|
//! | `settings`, `statistics` | What a program sets, and what it reads back |
//! | `window`, `density` | Which extents to fetch ahead of a stream, and for random misses |
//! | `exclusive` | Operations that hold off eviction: discarding, cleaning and reading |
//! | `cleaner`, `backoff` | The thread that writes dirty pages back early, and how often it looks |
//! | `sampler`, `miss_curve`, `sizing` | The thread that finds the working set, and sizes the cache |
//! | `repair` | The thread that drops failed bricks, and builds new replicas |
//! | `freeze` | Freezing the cache for a checkpoint, by write protection |
//! | `migration_source`, `migration_destination` | The two sides of handing memory to another process |

mod backoff;
mod cache;
mod cleaner;
mod density;
mod digest;
mod evictor;
mod exclusive;
mod faults;
mod fetch_queue;
mod fetcher;
mod freeze;
mod migration_destination;
mod migration_source;
mod miss_curve;
mod policy;
mod read_ahead;
mod repair;
mod sampler;
mod settings;
mod sizing;
mod statistics;
mod table;
#[cfg(test)]
pub(crate) mod tests;
mod window;
mod writeback;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::SyncSender;
use std::thread::JoinHandle;

use cache::{Cache, Role};
use cleaner::Cleaner;
use evictor::Evictor;
use faults::FaultHandler;
use fetcher::Fetcher;
pub use freeze::Frozen;
pub use migration_source::{MigrationSource, PageChanges, WriteLog, serve_pages};
pub use policy::{Admission, Policy, Replacement};
use repair::ReplicaRepair;
use sampler::Sampler;
pub use settings::PagerSettings;
pub use statistics::{FaultRecord, Statistics};

use crate::extent::Extent;
use crate::lease::TableAccess;
use crate::page::SEGMENT_PAGES;
use crate::sys::{Staging, Uffd};
use crate::{Error, Health, Lease, PAGE_SIZE, Page, PageBuf, Region, Result};

/// Serves the page faults of a [`Region`] from a [`Lease`].
///
/// An access to a page that is unavailable blocks until the page is available, and never sees other
/// bytes. That holds after the pager is dropped too.
pub struct Pager {
    cache: Arc<Cache>,
    fault_threads: Vec<JoinHandle<()>>,
}

impl Pager {
    /// Starts to page `region`, which must be unused, to a new `lease` of the same size.
    ///
    /// Fails if the settings are invalid or userfaultfd is unavailable. The lease is then released.
    pub fn start(region: Arc<Region>, lease: Lease, settings: PagerSettings) -> Result<Self> {
        let segment_table = lease.export_table();
        let lease_settings = lease.settings().clone();
        let pager = Self::join(region, lease, settings)
            .inspect_err(|_| segment_table.release_best_effort(&lease_settings))?;
        pager.start_evicting();
        Ok(pager)
    }

    /// Registers `region` with `uffd`, and starts a pager that only reads from `lease`.
    fn with_uffd(
        region: Arc<Region>,
        lease: Lease,
        settings: PagerSettings,
        uffd: Uffd,
    ) -> Result<Self> {
        if lease.max_segments() != region.pages().div_ceil(SEGMENT_PAGES)
            || region.private_pages() < region.pages()
        {
            return Err(Error::Invalid("the lease is not the size of the region"));
        }
        region.set_uffd(uffd)?;
        region.prepare_for_paging();
        region.register_uffd()?;
        let mut pager = Self::without_threads(region, lease, settings)?;
        pager.spawn_fault_threads(pager.lease().workers().fault_threads)?;
        pager.spawn_background_threads()?;
        Ok(pager)
    }

    fn without_threads(region: Arc<Region>, lease: Lease, settings: PagerSettings) -> Result<Self> {
        settings.validate()?;
        Ok(Self { cache: Cache::new(region, lease, settings)?.into(), fault_threads: Vec::new() })
    }

    fn spawn_fault_threads(&mut self, count: usize) -> Result<()> {
        for index in 0..count {
            let run = move |cache: &Cache, staging| FaultHandler::new(cache, index, staging).run();
            let handle = self.spawn_worker("faults", run)?;
            self.fault_threads.push(handle);
        }
        Ok(())
    }

    /// Spawns all threads but the fault threads. These are never joined: they may be waiting for a
    /// silent brick, and they touch nothing that they do not own.
    fn spawn_background_threads(&self) -> Result<()> {
        for _ in 0..self.lease().workers().fetchers {
            self.spawn_worker("fetcher", |cache, staging| Fetcher::new(cache, staging).run())?;
        }
        for _ in 0..self.lease().workers().evictors {
            self.spawn_worker("evictor", |cache, staging| Evictor::new(cache, staging).run())?;
        }
        self.spawn_worker("sampler", |cache, staging| Sampler::new(cache, staging).run())?;
        let cache = self.cache.clone();
        crate::spawn("cleaner", move || Cleaner::new(&cache).run())?;
        let cache = self.cache.clone();
        crate::spawn("replica-repair", move || ReplicaRepair::new(&cache).run())?;
        Ok(())
    }

    fn new_staging(&self) -> Result<Staging> {
        Staging::new(self.cache.region.clone())
    }

    /// Spawns a thread that has a staging area of its own.
    fn spawn_worker(
        &self,
        name: &str,
        run: impl FnOnce(&Cache, Staging) + Send + 'static,
    ) -> Result<JoinHandle<()>> {
        let cache = self.cache.clone();
        let staging = self.new_staging()?;
        crate::spawn(name, move || run(&cache, staging))
    }

    /// Lets a pager from [`Self::join`] evict pages and repair replicas. Call this once the process
    /// owns the lease.
    pub fn start_evicting(&self) {
        self.cache.lease.set_table_access(TableAccess::ReadWrite);
        self.set_role(Role::Owner);
    }

    /// Changes the pager's role. A pager that is stopping stays a reader.
    fn set_role(&self, role: Role) {
        let mut state = self.cache.state.lock();
        state.role = if self.cache.is_stopping() { Role::Reader } else { role };
        self.cache.unlock_and_notify(state);
    }

    /// Returns the lease that backs the region.
    pub fn lease(&self) -> &Lease {
        &self.cache.lease
    }

    /// Returns the current settings.
    pub fn settings(&self) -> PagerSettings {
        self.cache.state.lock().settings
    }

    /// Replaces the settings, or fails if they are invalid. A cache that is now too large shrinks
    /// in the background.
    pub fn configure(&self, settings: PagerSettings) -> Result<()> {
        settings.validate()?;
        let mut state = self.cache.state.lock();
        state.settings = settings;
        // With a limit on stalls, it is for the sampler to grow the cache.
        let size = match settings.max_stall {
            Some(_) => state.size.min(settings.cache),
            None => settings.cache,
        };
        self.cache.resize(state, size);
        Ok(())
    }

    /// Lets `replacement` choose the victims from now on, until [`PagerSettings::policy`] changes.
    pub fn set_replacement(&self, replacement: Box<dyn Replacement>) {
        self.cache.state.lock().table.set_replacement(replacement);
    }

    /// Sends a record of every fault to `trace` from now on, or stops tracing if that is `None`. A
    /// fault never waits for the channel: if it is full, the record is dropped.
    pub fn set_trace(&self, trace: Option<SyncSender<FaultRecord>>) {
        self.cache.counters.set_trace(trace);
    }

    /// Returns whether every page is available, from its bricks or from the source of a migration.
    pub fn health(&self) -> Health {
        self.cache.lease.health().max(self.source_health())
    }

    /// Returns a snapshot of the pager's statistics.
    pub fn statistics(&self) -> Statistics {
        let counters = self.cache.counters.snapshot();
        let state = self.cache.state.lock();
        let counts = state.table.counts();
        let miss_curve = state.table.miss_curve.clone();
        let resident = state.table.budget.used();
        let usage = state.usage;
        let cache = state.size / PAGE_SIZE;
        drop(state);
        Statistics {
            resident,
            huge: counts.huge,
            cache,
            working_set: usage.working_set,
            stall: usage.stall,
            miss_curve: miss_curve.points(cache, self.cache.region.pages()),
            dirty: counts.dirty,
            stored: counts.stored,
            pending: counts.pending,
            ..counters
        }
    }

    /// Turns `pages` into zeros, and frees them here and on their bricks, without fetching or
    /// writing any.
    ///
    /// Fails if the pages are beyond the region, or if a brick cannot be told. In the latter case,
    /// call this again.
    pub fn discard(&self, pages: Range<usize>) -> Result<()> {
        self.discard_all(&[pages])
    }

    /// Like [`Self::discard`], for many `ranges`, which share their requests to the bricks.
    pub fn discard_all(&self, ranges: &[Range<usize>]) -> Result<()> {
        for pages in ranges {
            self.check_bounds(pages.end)?;
        }
        self.cache.lock_exclusive().discard(ranges)
    }

    /// Returns the region's pages in the segment with this `index`.
    fn segment_pages(&self, index: usize) -> Range<usize> {
        let first_page =
            |index: usize| index.saturating_mul(SEGMENT_PAGES).min(self.cache.region.pages());
        first_page(index)..first_page(index.saturating_add(1))
    }

    /// Reserves the vacant segment with this `index`, whose pages are then zeros. Does nothing if
    /// the segment is reserved already, and fails if the bricks cannot lend it.
    pub fn grow(&self, index: usize) -> Result<()> {
        if self.cache.lease.has_segment(index) {
            return Ok(());
        }
        self.cache.lease.reserve_segment(index)?;
        // The pages may have been used while the segment was vacant.
        let result = self.cache.lock_exclusive().discard(&[self.segment_pages(index)]);
        if result.is_err() {
            let _ = self.shrink(index);
        }
        result
    }

    /// Gives the segment with this `index` back. Its pages can still be used, but take no memory on
    /// any brick: they turn to zeros whenever they are evicted.
    pub fn shrink(&self, index: usize) -> Result<()> {
        let mut exclusive = self.cache.lock_exclusive();
        exclusive.discard_locally(&[self.segment_pages(index)]);
        self.cache.lease.release_segment(index)
    }

    /// Copies the pages from `first` on into `contents`, wherever they are, without bringing any
    /// into the cache. Fails if they are beyond the region, or cannot be fetched.
    pub fn read(&self, first: Page, contents: &mut [PageBuf]) -> Result<()> {
        self.check_bounds(first.index() + contents.len())?;
        self.cache.lock_exclusive().read(first, contents)
    }

    /// Writes `contents` straight to the bricks, as the pages from `first` on, which must be
    /// unused. Fails if they are beyond the region, or if a brick fails.
    pub fn preload(&self, first: Page, mut contents: &[PageBuf]) -> Result<()> {
        self.check_bounds(first.index() + contents.len())?;
        let ranges = Extent::split_range(first.index()..first.index() + contents.len());
        let chunks = Vec::from_iter(ranges.map(|(extent, subpages)| {
            let chunk = contents.split_off(..subpages.len()).expect("the ranges cover `contents`");
            (extent.page(subpages.start), chunk)
        }));
        let _no_other_write = self.cache.lock_exclusive();
        writeback::write_dirty(&self.cache, &chunks).map(drop)
    }

    /// Fails if a range of pages that ends at `end` would reach beyond the region.
    fn check_bounds(&self, end: usize) -> Result<()> {
        if end > self.cache.region.pages() {
            return Err(Error::Invalid("pages beyond the end"));
        }
        Ok(())
    }

    /// Stops the pager, and detaches it from the region. From now on missing pages read as zeros,
    /// also for threads that are blocked on them. So call this only if those pages are zeros, or if
    /// nothing that is read from the region will ever be used.
    pub fn detach(&self) {
        self.stop();
        self.cache.region.unregister_uffd();
    }

    /// Tells all threads to exit. The region stays registered, so faults block from now on.
    fn stop(&self) {
        self.cache.stopping.store(true, Ordering::Relaxed);
        self.set_role(Role::Reader);
        self.cache.evictor_wakeup.notify_all();
        self.cache.fetcher_wakeup.notify_all();
        self.cache.stop_wakeup.notify_all();
        self.cache.lease.doorbell().ring_all();
        self.cache.lease.request_repair();
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        self.stop();
        for thread in self.fault_threads.drain(..) {
            let _ = thread.join();
        }
    }
}
