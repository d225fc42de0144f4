//! [`Cache`], which all of a pager's threads share, and the operations that keep the region and the
//! table in step.
//!
//! # Lock order
//!
//! 1. [`Cache::writeback_lock`]
//! 2. The lease's `LeaseState::table_access`
//! 3. The links of a `BrickConnection`
//! 4. [`Cache::owed`]
//! 5. [`Cache::state`], the *state lock*
//! 6. The lease's `LeaseState::view`
//!
//! The state lock is held only to decide, and never across a copy, a digest, a system call on
//! memory or a wait for a peer. The exceptions are the registration of the region when pages
//! become pending, and two short steps in `freeze.rs`. Fault threads and fetchers never wait for the
//! write-back lock.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{mem, slice};

use parking_lot::{Condvar, Mutex, MutexGuard, RwLock};

use super::digest::Digester;
use super::freeze::Owed;
use super::read_ahead::ReadAhead;
use super::settings::PagerSettings;
use super::statistics::{Counters, Usage};
use super::table::{CacheTable, Limits, Origin, Phase, SLOT_OVERHEAD, Unit};
use crate::extent::{EXTENT_PAGES, EXTENT_SIZE, Extent, PageMask};
use crate::link::BrickConnection;
use crate::protocol::{Address, MAX_TRANSFER_PAGES};
use crate::sys::{Frame, FramePool};
use crate::{Lease, PAGE_SIZE, Page, PageBuf, Region, Result, page};

/// A cache of fewer bytes holds only single pages.
const MIN_CACHE_FOR_EXTENTS: usize = 8 * EXTENT_SIZE;
/// The pages that a cache may hold beyond its whole region. An extent is in RAM twice while its
/// single pages are merged into a frame.
const MERGE_HEADROOM: usize = 8 * EXTENT_PAGES;

/// A region, the lease that backs it, and the state of the cache between them.
pub(super) struct Cache {
    pub(super) region: Arc<Region>,
    pub(super) lease: Lease,
    /// The connection to the source of a migration, which serves the pending pages.
    pub(super) source: Arc<BrickConnection>,
    pub(super) frames: Arc<FramePool>,
    pub(super) digester: Digester,
    pub(super) state: Mutex<State>,
    /// Held shared by every thread that unmaps or writes back victims. A thread that holds it
    /// exclusively knows that no write is in flight and that resident pages stay resident. It may
    /// use the buffer inside, which is as large as an extent.
    pub(super) writeback_lock: RwLock<Vec<PageBuf>>,
    pub(super) owed: Mutex<Owed>,
    /// Signalled when the evictors may have work.
    pub(super) evictor_wakeup: Condvar,
    /// Signalled when the fetchers may have work.
    pub(super) fetcher_wakeup: Condvar,
    /// Signalled when space has been freed, or a unit has changed its phase.
    pub(super) progress: Condvar,
    /// Signalled when the pager stops, to end a [`Self::sleep`].
    pub(super) stop_wakeup: Condvar,
    pub(super) counters: Counters,
    pub(super) stopping: AtomicBool,
}

/// What a pager may do to its cache and its bricks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// The pager only fetches, because another process owns the lease or is about to.
    Reader,
    /// The pager owns the lease, and evicts, cleans and samples.
    Owner,
    /// The pager owns the lease and evicts, but a migration does the cleaning and the sampling.
    MigrationSource,
}

/// All that the state lock guards.
pub(super) struct State {
    pub(super) table: CacheTable,
    pub(super) read_ahead: ReadAhead,
    pub(super) settings: PagerSettings,
    /// The cache's current size limit in bytes. `max_stall` may hold it below that of the settings.
    pub(super) size: usize,
    pub(super) usage: Usage,
    pub(super) role: Role,
    /// Whether pages are owed to a checkpoint. Merging them would end their write protection.
    pub(super) is_frozen: bool,
    /// The contents of the extents in [`Phase::Parked`].
    pub(super) parked_extents: HashMap<Extent, Frame>,
    /// The contents of the single pages in [`Phase::Parked`].
    pub(super) parked_pages: BTreeMap<Page, Box<PageBuf>>,
    /// The frames of evicted extents, for the next fills to reuse.
    pub(super) spare_frames: Vec<Frame>,
    /// Discarded pages that may still take space on a brick, because it could not be told.
    pub(super) failed_discards: BTreeMap<Extent, PageMask>,
    /// Unparked extents for a fetcher to map. Without `UFFDIO_MOVE`, that takes a copy that is too
    /// long for a fault thread.
    pub(super) map_queue: VecDeque<(Extent, Frame)>,
    /// Pages for a fetcher to prefetch when it has nothing else to do, as far as there is space.
    pub(super) warm_queue: VecDeque<(Extent, PageMask)>,
    /// One bit for each fault thread that waits for another thread's work.
    pub(super) waiting_fault_threads: u32,
}

/// The contents of a parked unit, on their way back into the region.
pub(super) enum Unparked {
    Page(Page, Box<PageBuf>),
    Extent(Extent, Frame),
}

impl State {
    pub(super) fn may_evict(&self) -> bool {
        self.role != Role::Reader
    }

    /// Returns whether parked pages should be written back now. They accumulate until their space
    /// is needed.
    pub(super) fn should_evict_parked_pages(&self) -> bool {
        !self.parked_pages.is_empty() && self.table.budget.is_low()
    }

    /// Returns whether the evictors have work. They leave a small shortage of pages to the fault
    /// threads.
    pub(super) fn needs_evictor(&self) -> bool {
        let budget = &self.table.budget;
        let is_short =
            budget.page_shortage() > budget.free_target() / 4 || budget.extent_shortage() > 0;
        budget.has_excess_spare()
            || (self.may_evict() && (is_short || self.should_evict_parked_pages()))
    }

    /// Takes the contents of a parked `unit`, which the caller must pass to [`Cache::map_parked`].
    /// `touched` is the page whose fault asks for the unit, if there is one.
    pub(super) fn unpark(&mut self, unit: Unit, touched: Option<Page>) -> Unparked {
        self.table.begin_unpark(unit, touched);
        match unit {
            Unit::Page(page) => {
                let contents = self.parked_pages.remove(&page);
                Unparked::Page(page, contents.expect("a parked page has its contents"))
            }
            Unit::Extent(extent) => Unparked::Extent(extent, self.take_parked_frame(extent)),
        }
    }

    /// Takes the frame of an `extent` that the caller has just moved out of [`Phase::Parked`].
    pub(super) fn take_parked_frame(&mut self, extent: Extent) -> Frame {
        self.parked_extents.remove(&extent).expect("a parked extent has its frame")
    }
}

impl Cache {
    /// Creates an empty cache in the role of a reader.
    pub(super) fn new(region: Arc<Region>, lease: Lease, settings: PagerSettings) -> Result<Self> {
        let state = State {
            table: CacheTable::new(region.pages()),
            read_ahead: ReadAhead::default(),
            settings,
            size: settings.cache,
            usage: Usage::default(),
            role: Role::Reader,
            is_frozen: false,
            parked_extents: HashMap::new(),
            parked_pages: BTreeMap::new(),
            spare_frames: Vec::new(),
            failed_discards: BTreeMap::new(),
            map_queue: VecDeque::new(),
            warm_queue: VecDeque::new(),
            waiting_fault_threads: 0,
        };
        let source =
            BrickConnection::new("the source of the migration".into(), lease.doorbell().clone());
        let cache = Self {
            source: source.into(),
            frames: FramePool::new(region.clone())?,
            region,
            lease,
            digester: Digester::new(),
            state: state.into(),
            writeback_lock: vec![[0; PAGE_SIZE]; EXTENT_PAGES].into(),
            owed: Mutex::default(),
            evictor_wakeup: Condvar::new(),
            fetcher_wakeup: Condvar::new(),
            progress: Condvar::new(),
            stop_wakeup: Condvar::new(),
            counters: Counters::new(),
            stopping: AtomicBool::new(false),
        };
        cache.resize(cache.state.lock(), settings.cache);
        Ok(cache)
    }

    /// Sets the cache's size limit to `size` bytes, applies the settings in `state`, and unlocks
    /// it.
    pub(super) fn resize(&self, mut state: MutexGuard<State>, size: usize) {
        let fits_extents = size >= MIN_CACHE_FOR_EXTENTS;
        // Without `UFFDIO_MOVE`, one extent at a time is in RAM twice while it is copied.
        let copy_space = if fits_extents && !self.frames.can_move() { EXTENT_SIZE } else { 0 };
        let usable = size - copy_space;
        let holds_everything = usable / PAGE_SIZE >= self.region.pages();
        let capacity = if holds_everything {
            (usable / PAGE_SIZE).min(self.region.pages() + MERGE_HEADROOM)
        } else {
            usable / (PAGE_SIZE + SLOT_OVERHEAD)
        };
        let PagerSettings { policy, prefetch, .. } = state.settings;
        let allows_extents = fits_extents && prefetch;
        state.table.configure(policy, Limits { capacity, holds_everything, allows_extents });
        state.size = size;
        self.unlock_and_notify(state);
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    /// Sleeps for `duration` and returns true, or returns false as soon as the pager stops.
    pub(super) fn sleep(&self, duration: Duration) -> bool {
        self.stop_wakeup.wait_while_for(&mut self.state.lock(), |_| !self.is_stopping(), duration);
        !self.is_stopping()
    }

    /// Unlocks `state`, and wakes every thread that may now be able to make progress: the workers,
    /// those that wait on [`Self::progress`], and the waiting fault threads.
    pub(super) fn unlock_and_notify(&self, mut state: MutexGuard<State>) {
        let fault_threads = mem::take(&mut state.waiting_fault_threads);
        self.unlock_and_wake_workers(state);
        self.progress.notify_all();
        self.lease.doorbell().ring(fault_threads);
    }

    /// Unlocks `state`, and wakes an evictor and a fetcher if they have work. This is enough after
    /// a change that frees no space and ends no thread's wait.
    pub(super) fn unlock_and_wake_workers(&self, state: MutexGuard<State>) {
        let needs_evictor = state.needs_evictor();
        let needs_fetcher = state.table.has_queued_fills() || !state.map_queue.is_empty();
        drop(state);
        if needs_evictor {
            self.evictor_wakeup.notify_one();
        }
        if needs_fetcher {
            self.fetcher_wakeup.notify_one();
        }
    }

    /// Returns the connection and the address from which to fetch an absent `page`, or `None` if
    /// the page is zeros.
    pub(super) fn locate(
        &self,
        table: &CacheTable,
        page: Page,
    ) -> Option<(Arc<BrickConnection>, Address)> {
        match table.origin(page) {
            Origin::Zeros => None,
            Origin::Brick => self.lease.locate(page),
            Origin::Source => Some((self.source.clone(), Address(page.index()))),
        }
    }

    /// Reads up to [`MAX_TRANSFER_PAGES`] ascending `pages` from their `origin` into the start of
    /// `buffer`. Returns the number of bytes transferred.
    pub(super) fn read_from(
        &self,
        origin: Origin,
        pages: &[Page],
        buffer: &mut [PageBuf],
    ) -> Result<usize> {
        assert!(pages.len() <= MAX_TRANSFER_PAGES);
        match origin {
            Origin::Zeros => {
                buffer[..pages.len()].fill(page::ZEROS);
                Ok(0)
            }
            Origin::Brick => self.lease.read(&mut page::split_by_runs(pages, buffer)),
            Origin::Source => {
                let mut chunks: Vec<_> = page::split_by_runs(pages, buffer)
                    .into_iter()
                    .map(|(first, chunk)| (Address(first.index()), chunk))
                    .collect();
                self.source
                    .take_bulk_link()?
                    .request(|link| link.read(self.lease.epoch(), &mut chunks))
            }
        }
    }

    /// Maps `contents` as the filling pages from `first` on, except for those that have been
    /// invalidated meanwhile, and makes them resident. Returns the locked state, which the caller
    /// must pass to [`Self::unlock_and_notify`].
    pub(super) fn map_fetched(
        &self,
        first: Page,
        contents: &[PageBuf],
        on_demand: bool,
    ) -> MutexGuard<'_, State> {
        let pages = (first.index()..).map(Page::new).zip(contents);
        let mut state = self.state.lock();
        let begin_map = |(page, contents)| Some((page, contents, state.table.begin_map(page)?));
        let mapping = Vec::from_iter(pages.filter_map(begin_map));
        drop(state);

        for run in mapping.chunk_by(|(a, ..), (b, ..)| a.index() + 1 == b.index()) {
            let (run_start, ..) = run[0];
            let offset = run_start.index() - first.index();
            self.region.install(run_start, &contents[offset..offset + run.len()]);
        }
        // Digests come second, when the threads that waited for the pages are running again.
        let digests = Vec::from_iter(mapping.into_iter().map(|(page, contents, origin)| {
            // Only contents that came from a brick say what the stored copy is.
            (page, if origin == Origin::Brick { self.digester.digest(contents) } else { None })
        }));
        let mut state = self.state.lock();
        for (page, digest) in digests {
            state.table.finish_fill(page, digest, on_demand);
            if state.may_evict() && state.table.has_all_singles(page.extent()) {
                state.table.queue_fill(page.extent(), true, None);
            }
        }
        state
    }

    /// Maps the contents that [`State::unpark`] has taken, and makes their unit resident. The
    /// caller must not hold the state lock.
    pub(super) fn map_parked(&self, unparked: Unparked) {
        let (unit, is_huge) = match unparked {
            Unparked::Page(page, contents) => {
                self.region.install(page, slice::from_ref(&contents));
                (Unit::Page(page), false)
            }
            Unparked::Extent(extent, frame) => {
                frame.install(extent, PageMask::EMPTY);
                (Unit::Extent(extent), self.frames.is_huge(extent))
            }
        };
        let mut state = self.state.lock();
        state.table.finish_unpark(unit);
        if let Unit::Extent(extent) = unit {
            state.table.set_huge(extent, is_huge.then_some(true));
        }
        self.unlock_and_notify(state);
    }

    /// Maps the parked single pages in `mask`, and returns whether there were any. If there were,
    /// `state` has been unlocked meanwhile.
    pub(super) fn unpark_pages(
        &self,
        state: &mut MutexGuard<State>,
        extent: Extent,
        mask: PageMask,
    ) -> bool {
        let pages: Vec<_> = state
            .parked_pages
            .range(extent.page(0)..=extent.page(EXTENT_PAGES - 1))
            .map(|(page, _)| *page)
            .filter(|page| mask.contains(page.subpage()))
            .collect();
        if pages.is_empty() {
            return false;
        }
        let unparked =
            Vec::from_iter(pages.iter().map(|page| state.unpark(Unit::Page(*page), None)));
        MutexGuard::unlocked(state, || {
            for page in unparked {
                self.map_parked(page);
            }
        });
        true
    }

    /// Waits until none of the pages in `mask` is in [`Phase::Mapping`], which takes only moments.
    pub(super) fn wait_for_mapping(
        &self,
        state: &mut MutexGuard<State>,
        extent: Extent,
        mask: PageMask,
    ) {
        self.progress.wait_while(state, |state| {
            !state.table.filter_by_phase(extent, mask, |phase| phase == Phase::Mapping).is_empty()
        });
    }

    /// Fetches and maps up to [`MAX_TRANSFER_PAGES`] ascending `pages` ahead of need. It skips those that
    /// are cached or zeros, and those for which there is no space. Returns the number of bytes
    /// transferred. After an error, the pages that were not mapped are absent again.
    pub(super) fn prefetch(&self, pages: &[Page], buffer: &mut [PageBuf]) -> Result<usize> {
        let mut state = self.state.lock();
        let mut filling = Vec::new();
        for &page in pages {
            let origin = state.table.origin(page);
            if origin != Origin::Zeros && state.table.begin_fill(page) {
                filling.push((page, origin));
            }
        }
        self.unlock_and_wake_workers(state);

        let mut result = Ok(0);
        for group in filling.chunk_by(|(_, a), (_, b)| a == b) {
            let (_, origin) = group[0];
            let pages = Vec::from_iter(group.iter().map(|(page, _)| *page));
            // After an error nothing more is read, but every remaining fill must be aborted.
            result = result.and_then(|bytes| Ok(bytes + self.read_from(origin, &pages, buffer)?));
            if result.is_ok() {
                for (first, contents) in page::split_by_runs(&pages, buffer) {
                    self.unlock_and_notify(self.map_fetched(first, contents, false));
                }
            } else {
                let mut state = self.state.lock();
                for &page in &pages {
                    state.table.abort_fill(page);
                }
                self.unlock_and_notify(state);
            }
        }
        result
    }
}
