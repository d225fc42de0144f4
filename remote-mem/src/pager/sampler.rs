//! The thread that finds the working set, and sizes the cache.
//!
//! A pager sees no hits, so it unmaps what it wants to know about, and waits for a fault. An extent
//! stays parked until one comes: an idle extent costs nothing more, and one that is in use costs one
//! cheap fault in each lap. Single pages are too many for that, so a few stand for all.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::cache::{Cache, Role, State};
use super::evictor::{Evictor, park_extent};
use super::sizing::{Period, Sizer};
use super::statistics::Usage;
use super::table::{Phase, StoredCopy, Tick, Unit};
use super::writeback::Exclusive;
use crate::extent::{Extent, Mask};
use crate::sys::Staging;
use crate::{PAGE_SIZE, Page};

const PERIOD: Duration = Duration::from_millis(250);
/// The working set is what has been touched within so many periods.
const WINDOW_TICKS: Tick = 20;
pub(super) const WINDOW: Duration = PERIOD.saturating_mul(WINDOW_TICKS);
/// The extents that are parked in a period, besides two for each that has proved to be idle. Without
/// `UFFDIO_MOVE` parking takes two copies, and one extent is parked in each second.
const EXTENT_PROBES: usize = 4;
const PAGE_PROBES: usize = 4;
/// The weight of the latest sample in the share of single pages that are in use.
const SAMPLE_WEIGHT: f64 = 1.0 / 64.0;
/// An extent that has been mapped for so many periods is worth making a huge page.
const SETTLED: Tick = 4;
const MAX_COLLAPSES: usize = 16;
/// The most extents that are looked at in a period.
const MAX_VISITS: usize = 1024;
/// A cache sizes itself no smaller, so that any instruction of any thread finds its pages at once.
const MIN_SIZE: usize = 8 << 20;

pub(super) struct Sampler<'a> {
    cache: &'a Cache,
    evictor: Evictor<'a>,
    random: fastrand::Rng,
    /// The extents that were last visited, and last parked.
    hand: Option<Extent>,
    probed: Option<Extent>,
    /// The extents that may still be parked.
    probes: usize,
    /// The pages that have been parked, and when.
    samples: VecDeque<(Page, Tick)>,
    share_in_use: f64,
    /// For each period of the last window: when it ended, and the totals of stalls and fetches then.
    totals: VecDeque<(Instant, Duration, usize)>,
    sizer: Option<Sizer>,
}

impl<'a> Sampler<'a> {
    pub(super) fn new(cache: &'a Cache, staging: Staging) -> Self {
        Self {
            cache,
            evictor: Evictor::new(cache, staging),
            random: fastrand::Rng::new(),
            hand: None,
            probed: None,
            probes: 0,
            samples: VecDeque::new(),
            share_in_use: 1.0,
            totals: [(Instant::now(), Duration::ZERO, 0)].into(),
            sizer: None,
        }
    }

    pub(super) fn run(mut self) {
        while self.cache.sleep(PERIOD) {
            self.step();
        }
    }

    /// Does the work of one period.
    pub(super) fn step(&mut self) {
        let mut state = self.cache.state.lock();
        state.table.now = state.table.now.wrapping_add(1);
        let collapsible = self.visit(&mut state);
        self.judge_samples(&mut state);
        drop(state);

        if let Some(_shared) = self.cache.gate.try_read() {
            self.probe();
        }
        for extent in collapsible {
            let Some(_nobody_evicts_it) = Exclusive::within(self.cache, PERIOD / 16) else { break };
            if self.cache.state.lock().table.time_in(extent, Phase::Resident).is_some() {
                let is_huge = self.cache.frames.collapse(extent);
                self.cache.state.lock().table.set_huge(extent, Some(is_huge));
            }
        }
        self.report();
    }

    /// Marks the extents that have stayed parked as idle, and returns some that could be huge pages.
    fn visit(&mut self, state: &mut State) -> Vec<Extent> {
        let (table, mut collapsible) = (&mut state.table, Vec::new());
        let extents = Vec::from_iter(table.cached(self.hand).take(MAX_VISITS));
        self.hand = extents.last().copied().filter(|_| extents.len() == MAX_VISITS);
        for extent in extents {
            if table.time_in(extent, Phase::Parked) >= Some(WINDOW_TICKS) && table.mark_idle(extent)
            {
                self.probes += 2;
            } else if table.time_in(extent, Phase::Resident) >= Some(SETTLED)
                && table.may_collapse(extent)
                && collapsible.len() < MAX_COLLAPSES
            {
                collapsible.push(extent);
            }
        }
        collapsible
    }

    /// Sees which of the pages that were parked a window ago have been touched.
    fn judge_samples(&mut self, state: &mut MutexGuard<State>) {
        while let Some(&(page, since)) = self.samples.front()
            && state.table.now.wrapping_sub(since) >= WINDOW_TICKS
        {
            self.samples.pop_front();
            let is_used = matches!(state.table.holder(page), Some((_, Phase::Resident)));
            self.share_in_use += SAMPLE_WEIGHT * (f64::from(u8::from(is_used)) - self.share_in_use);
            self.cache.unpark_pages(state, page.extent(), Mask::from_iter([page.place()]));
        }
    }

    fn probe(&mut self) {
        let mut state = self.cache.state.lock();
        if state.role != Role::Owner {
            return;
        }
        let table = &mut state.table;
        let count = PAGE_PROBES.min(table.counts().singles / 1024);
        let mut pages =
            Vec::from_iter((0..count).filter_map(|_| table.random_page(&mut self.random)));
        pages.retain(|page| table.begin_probe(Unit::Page(*page)));
        self.samples.extend(pages.iter().map(|page| (*page, table.now)));

        let allowed = if self.cache.frames.moves() {
            std::mem::take(&mut self.probes) + EXTENT_PROBES
        } else {
            usize::from(table.now.is_multiple_of(4))
        };
        let is_due = |extent: &Extent| {
            table.time_in(*extent, Phase::Resident) >= Some(SETTLED) && !table.may_collapse(*extent)
        };
        let lap = table.cached(self.probed).chain(table.cached(None));
        let visits = lap.take(table.cached(None).take(MAX_VISITS).count());
        let visits = visits.inspect(|extent| self.probed = Some(*extent));
        let extents = Vec::from_iter(visits.filter(is_due).take(allowed));
        drop(state);

        if !pages.is_empty() {
            // A page whose stored copy is unknown is kept.
            self.evictor.unmap_pages(pages.iter().map(|it| (*it, StoredCopy::Unknown)).collect());
        }
        for extent in extents {
            if self.cache.state.lock().table.begin_probe(Unit::Extent(extent)) {
                park_extent(self.cache, extent);
            }
        }
    }

    /// Publishes the figures of the last window, and resizes the cache by those of the last period.
    fn report(&mut self) {
        let (cache, now) = (self.cache, Instant::now());
        let totals = (now, cache.counters.stall.lock().total(now), cache.counters.fetched.get());
        let (first, last) = (self.totals[0], self.totals[self.totals.len() - 1]);
        self.totals.push_back(totals);
        self.totals.drain(..self.totals.len().saturating_sub(WINDOW_TICKS as usize));

        let mut state = cache.state.lock();
        let (counts, length) = (state.table.counts(), now - last.0);
        state.table.miss_curve.age(length, WINDOW);
        #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "an estimate")]
        let in_use =
            counts.whole - counts.idle + (counts.singles as f64 * self.share_in_use) as usize;
        let working_set = in_use + state.table.miss_curve.overflow(WINDOW);
        state.usage = Usage {
            working_set: working_set.min(cache.region.pages()),
            stall: totals.1.saturating_sub(first.1).div_duration_f64(now - first.0).min(1.0),
        };
        state.table.room.expects_extents &= totals.2 > last.2 || totals.1 > last.1;

        let Some(limit) = state.settings.max_stall.filter(|_| state.role == Role::Owner) else {
            self.sizer = None;
            return cache.wake_workers(state);
        };
        let (stalled, fetched) = (totals.1.saturating_sub(last.1), totals.2 - last.2);
        let most = (state.settings.cache / PAGE_SIZE).min(cache.region.pages() * 9 / 8);
        let sizer = self.sizer.get_or_insert_with(|| Sizer::new(state.size / PAGE_SIZE));
        let period = Period { length, stalled, fetched, in_use };
        let size = sizer.step(period, limit, MIN_SIZE / PAGE_SIZE, most);
        cache.resize(state, size * PAGE_SIZE);
    }
}
