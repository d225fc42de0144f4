//! The sampler thread, which estimates the working set, sizes the cache, and collapses extents into
//! huge pages.
//!
//! A pager sees no hits, so the sampler parks what it wants to know about, and waits for a fault.
//! An extent stays parked until one comes: an idle extent costs nothing more, and one that is in
//! use costs one cheap fault in each sweep. Single pages are too many for that, so a random sample
//! stands for all of them.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::cache::{Cache, Role, State};
use super::evictor::{Evictor, park_extent};
use super::sizing::{Period, Sizer};
use super::statistics::Usage;
use super::table::{Phase, StoredCopy, Tick, Unit};
use crate::extent::{Extent, PageMask};
use crate::sys::Staging;
use crate::{PAGE_SIZE, Page};

/// The length of one [`Tick`].
const PERIOD: Duration = Duration::from_millis(250);
/// The working set is what has been touched within this many periods.
const WORKING_SET_TICKS: Tick = 20;
const WORKING_SET_TIME: Duration = PERIOD.saturating_mul(WORKING_SET_TICKS);

/// The number of extents that are parked in each period, at least.
const EXTENT_SAMPLES: usize = 4;
/// The number of further extents that are parked for each one that proves to be idle.
const EXTRA_SAMPLES_PER_IDLE_EXTENT: usize = 2;
/// Without `UFFDIO_MOVE` parking takes two copies, so only one extent is parked in this many
/// periods.
const TICKS_PER_COPIED_SAMPLE: Tick = 4;
/// The most single pages that are parked in each period.
const MAX_PAGE_SAMPLES: usize = 4;
/// Each period parks at most one in this many of the cached single pages.
const SINGLES_PER_SAMPLE: usize = 1024;
/// The weight of the latest sample in the moving average of the share of single pages in use.
const SAMPLE_WEIGHT: f64 = 1.0 / 64.0;

/// An extent that has been mapped for this many periods is worth collapsing, and can be sampled.
const SETTLE_TICKS: Tick = 4;
/// The most extents that are collapsed in each period.
const MAX_COLLAPSES: usize = 16;
/// The most extents that one scan looks at.
const MAX_SCANNED_EXTENTS: usize = 1024;
/// The smallest size in bytes to which `max_stall` shrinks a cache, so that any instruction of any
/// thread can have all of its pages at once.
const MIN_AUTOMATIC_SIZE: usize = 8 << 20;

/// The pager's running totals at the end of a period.
#[derive(Clone, Copy)]
struct Totals {
    time: Instant,
    stalled: Duration,
    fetched: usize,
}

/// The state of the sampler thread.
pub(super) struct Sampler<'a> {
    cache: &'a Cache,
    evictor: Evictor<'a>,
    rng: fastrand::Rng,
    /// The last extent that [`Self::scan_extents`] has looked at.
    scan_cursor: Option<Extent>,
    /// The last extent that [`Self::park_samples`] has looked at.
    sample_cursor: Option<Extent>,
    /// The number of extents to park next time, beyond [`EXTENT_SAMPLES`].
    extra_samples: usize,
    /// The single pages that have been parked as samples, and when. Oldest first.
    page_samples: VecDeque<(Page, Tick)>,
    /// The estimated share of the cached single pages that are in use.
    share_in_use: f64,
    /// The totals of the last [`WORKING_SET_TICKS`] periods, oldest first. It is never empty.
    history: VecDeque<Totals>,
    /// Set while `max_stall` sizes the cache.
    sizer: Option<Sizer>,
}

impl<'a> Sampler<'a> {
    pub(super) fn new(cache: &'a Cache, staging: Staging) -> Self {
        Self {
            cache,
            evictor: Evictor::new(cache, staging),
            rng: fastrand::Rng::new(),
            scan_cursor: None,
            sample_cursor: None,
            extra_samples: 0,
            page_samples: VecDeque::new(),
            share_in_use: 1.0,
            history: [Totals { time: Instant::now(), stalled: Duration::ZERO, fetched: 0 }].into(),
            sizer: None,
        }
    }

    /// Takes one step in each period, until the pager stops.
    pub(super) fn run(mut self) {
        while self.cache.sleep(PERIOD) {
            self.step();
        }
    }

    /// Does the work of one period.
    fn step(&mut self) {
        let mut state = self.cache.state.lock();
        state.table.now = state.table.now.wrapping_add(1);
        let to_collapse = self.scan_extents(&mut state);
        self.evaluate_page_samples(&mut state);
        drop(state);
        self.cache.owed.lock().free_unused_buffers();

        if let Some(_shared) = self.cache.writeback_lock.try_read() {
            self.park_samples();
        }
        for extent in to_collapse {
            let Some(_no_eviction) = self.cache.try_lock_exclusive_for(PERIOD / 16) else { break };
            if self.cache.state.lock().table.time_in_phase(extent, Phase::Resident).is_some() {
                self.cache.unprotect(extent);
                let is_huge = self.cache.frames.collapse(extent);
                self.cache.state.lock().table.set_huge(extent, Some(is_huge));
            }
        }
        self.publish_and_resize();
    }

    /// Looks at the next cached extents. Marks those that have stayed parked as idle, and returns
    /// some that should be collapsed into huge pages.
    fn scan_extents(&mut self, state: &mut State) -> Vec<Extent> {
        let table = &mut state.table;
        let extents =
            Vec::from_iter(table.cached_extents(self.scan_cursor).take(MAX_SCANNED_EXTENTS));
        let has_reached_end = extents.len() < MAX_SCANNED_EXTENTS;
        self.scan_cursor = if has_reached_end { None } else { extents.last().copied() };
        let mut to_collapse = Vec::new();
        for extent in extents {
            // `None`, for an extent in another phase, is less than any time.
            if table.time_in_phase(extent, Phase::Parked) >= Some(WORKING_SET_TICKS)
                && table.mark_idle(extent)
            {
                self.extra_samples += EXTRA_SAMPLES_PER_IDLE_EXTENT;
            } else if table.time_in_phase(extent, Phase::Resident) >= Some(SETTLE_TICKS)
                && table.needs_collapse(extent)
                && to_collapse.len() < MAX_COLLAPSES
            {
                to_collapse.push(extent);
            }
        }
        to_collapse
    }

    /// Updates the share of single pages in use from the samples that are old enough: one that is
    /// resident again has been touched. Maps those that are still parked.
    fn evaluate_page_samples(&mut self, state: &mut MutexGuard<State>) {
        while let Some(&(page, parked_at)) = self.page_samples.front()
            && state.table.now.wrapping_sub(parked_at) >= WORKING_SET_TICKS
        {
            self.page_samples.pop_front();
            let is_in_use = matches!(state.table.lookup(page), Some((_, Phase::Resident)));
            let sample = if is_in_use { 1.0 } else { 0.0 };
            self.share_in_use += SAMPLE_WEIGHT * (sample - self.share_in_use);
            self.cache.unpark_pages(state, page.extent(), PageMask::from_iter([page.subpage()]));
        }
    }

    /// Parks a few random single pages, and the next few extents. The caller must hold the
    /// write-back lock shared.
    fn park_samples(&mut self) {
        let mut state = self.cache.state.lock();
        if state.role != Role::Owner {
            return;
        }
        let table = &mut state.table;
        let count = MAX_PAGE_SAMPLES.min(table.counts().singles / SINGLES_PER_SAMPLE);
        let mut pages = Vec::from_iter((0..count).filter_map(|_| table.random_page(&mut self.rng)));
        pages.retain(|page| table.begin_park(Unit::Page(*page)));
        self.page_samples.extend(pages.iter().map(|page| (*page, table.now)));

        let max_extents = if self.cache.frames.can_move() {
            mem::take(&mut self.extra_samples) + EXTENT_SAMPLES
        } else {
            usize::from(table.now.is_multiple_of(TICKS_PER_COPIED_SAMPLE))
        };
        let is_settled = |extent: &Extent| {
            table.time_in_phase(*extent, Phase::Resident) >= Some(SETTLE_TICKS)
                && !table.needs_collapse(*extent)
        };
        // The scan continues from the cursor and wraps around, but sees no extent twice.
        let max_scanned = table.cached_extents(None).take(MAX_SCANNED_EXTENTS).count();
        let extents: Vec<_> = table
            .cached_extents(self.sample_cursor)
            .chain(table.cached_extents(None))
            .take(max_scanned)
            .inspect(|extent| self.sample_cursor = Some(*extent))
            .filter(is_settled)
            .take(max_extents)
            .collect();
        drop(state);

        if !pages.is_empty() {
            // With an unknown stored copy, even a clean page is parked and not evicted.
            let samples = pages.iter().map(|page| (*page, StoredCopy::Unknown));
            self.evictor.unmap_pages(samples.collect());
        }
        for extent in extents {
            if self.cache.state.lock().table.begin_park(Unit::Extent(extent)) {
                park_extent(self.cache, extent);
            }
        }
    }

    /// Publishes the working set and the share of stalls. With `max_stall`, it also resizes the
    /// cache by the measurements of the last period.
    fn publish_and_resize(&mut self) {
        let cache = self.cache;
        let now = Instant::now();
        let latest = Totals {
            time: now,
            stalled: cache.counters.stall.lock().total(now),
            fetched: cache.counters.fetched.get(),
        };
        let oldest = self.history[0];
        let previous = self.history[self.history.len() - 1];
        self.history.push_back(latest);
        self.history.drain(..self.history.len().saturating_sub(WORKING_SET_TICKS as usize));
        let length = now - previous.time;
        let stalled = latest.stalled.saturating_sub(previous.stalled);
        let fetched = latest.fetched - previous.fetched;

        let mut state = cache.state.lock();
        let counts = state.table.counts();
        state.table.miss_curve.decay(length, WORKING_SET_TIME);
        #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "an estimate")]
        let singles_in_use = (counts.singles as f64 * self.share_in_use) as usize;
        let in_use = counts.whole - counts.idle + singles_in_use;
        let working_set = in_use + state.table.miss_curve.uncached_working_set(WORKING_SET_TIME);
        let recent_stalls = latest.stalled.saturating_sub(oldest.stalled);
        state.usage = Usage {
            working_set: working_set.min(cache.region.pages()),
            stall: recent_stalls.div_duration_f64(now - oldest.time).min(1.0),
        };
        // After a quiet period, no spare frame is kept.
        state.table.budget.expects_extents &= fetched > 0 || !stalled.is_zero();

        let Some(limit) = state.settings.max_stall.filter(|_| state.role == Role::Owner) else {
            self.sizer = None;
            cache.unlock_and_wake_workers(state);
            return;
        };
        let max_size = (state.settings.cache / PAGE_SIZE).min(cache.region.pages() * 9 / 8);
        let sizer = self.sizer.get_or_insert_with(|| Sizer::new(state.size / PAGE_SIZE));
        let period = Period { length, stalled, fetched, in_use };
        let size = sizer.step(period, limit, MIN_AUTOMATIC_SIZE / PAGE_SIZE, max_size);
        cache.resize(state, size * PAGE_SIZE);
    }
}
