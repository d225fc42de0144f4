//! The threads that bring in whole extents.
//!
//! An extent is received straight into a frame, which then moves into place as one huge page.

use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::cache::{Cache, Parked, State};
use super::digest::ExtentDigests;
use super::table::{ExtentFill, FillStart, Phase};
use crate::extent::{EXTENT_PAGES, Extent, Mask};
use crate::sys::{Frame, Staging};
use crate::{PAGE_SIZE, Page, PageBuf, Result};

/// After waiting so long for room, an extent is left to be fetched page by page.
const MAX_WAIT: Duration = Duration::from_millis(100);
/// Single pages that are warmed at a time. A fault on one of them waits for all.
const WARM_BATCH: usize = 64;

pub(super) struct Fetcher<'a> {
    cache: &'a Cache,
    staging: Staging,
    buffer: Vec<PageBuf>,
}

impl<'a> Fetcher<'a> {
    pub(super) fn new(cache: &'a Cache, staging: Staging) -> Self {
        Self { cache, staging, buffer: vec![[0; PAGE_SIZE]; WARM_BATCH] }
    }

    pub(super) fn run(mut self) {
        let has_work = |state: &State| {
            state.table.has_fills() || !state.to_map.is_empty() || !state.to_warm.is_empty()
        };
        loop {
            let mut state = self.cache.state.lock();
            self.cache
                .orders
                .wait_while(&mut state, |it| !has_work(it) && !self.cache.is_stopping());
            // An extent that is half mapped holds the only copy of its pages.
            if self.cache.is_stopping() && state.to_map.is_empty() {
                return;
            }
            drop(state);
            self.step();
        }
    }

    /// Does the most urgent job, and returns whether there was one.
    pub(super) fn step(&mut self) -> bool {
        let mut state = self.cache.state.lock();
        if let Some((extent, frame)) = state.to_map.pop_front() {
            self.cache.wake_workers(state);
            self.cache.map_parked(Parked::Extent(extent, frame));
        } else if let Some(extent) = state.table.next_fill() {
            self.cache.wake_workers(state);
            // After a failure, faults ask for the pages that they need, and wait for those.
            let _ = self.fill(extent);
        } else if let Some(piece) = state.to_warm.pop_front() {
            drop(state);
            if !matches!(self.warm(&[piece]), Ok(Some(_))) {
                self.cache.state.lock().to_warm.clear();
            }
        } else {
            return false;
        }
        true
    }

    /// Fetches `pieces` ahead of need, and returns the bytes that crossed the links. Returns `None`
    /// if that would take an eviction.
    pub(super) fn warm(&mut self, pieces: &[(Extent, Mask)]) -> Result<Option<usize>> {
        let (mut state, mut pages) = (self.cache.state.lock(), Vec::new());
        if !state.table.room.has_unused(pieces.iter().map(|(_, places)| places.count()).sum()) {
            return Ok(None);
        }
        if let [(extent, Mask::FULL)] = *pieces
            && state.table.claim_fill(extent)
        {
            drop(state);
            return self.fill(extent).map(Some);
        }
        for &(extent, places) in pieces {
            let stored = (places & state.table.stored().mask(extent)).places();
            let absent = stored.map(|it| extent.page(it)).filter(|it| state.table.is_on_brick(*it));
            pages.extend(absent);
        }
        drop(state);
        let fetch = |batch| self.cache.fetch(batch, &mut self.buffer);
        pages.chunks(WARM_BATCH).map(fetch).sum::<Result<_>>().map(Some)
    }

    /// Waits until the fill of a queued `extent` can start. Gives it up if that takes too long.
    fn start(&self, extent: Extent) -> Option<(ExtentFill, Option<Frame>)> {
        let (mut state, deadline) = (self.cache.state.lock(), Instant::now() + MAX_WAIT);
        loop {
            match state.table.start_extent_fill(extent) {
                FillStart::Ready(fill) => {
                    let spare = fill.has_spare.then(|| state.spares.pop()).flatten();
                    self.cache.wake_workers(state);
                    return Some((fill, spare.or_else(|| self.cache.frames.empty())));
                }
                FillStart::Busy if self.cache.unpark_pages(&mut state, extent, Mask::FULL) => {
                    continue;
                }
                FillStart::Busy => {}
                FillStart::NoRoom if state.may_evict() && state.table.room.can_evict() => {
                    self.cache.pressure.notify_one();
                }
                FillStart::NoRoom | FillStart::Cancelled => break,
            }
            if self.cache.progress.wait_until(&mut state, deadline).timed_out() {
                break;
            }
        }
        state.table.abort_extent_fill(extent, false);
        self.cache.announce(state);
        None
    }

    /// Fills a queued `extent`, or gives it up. Returns the bytes that crossed the links.
    fn fill(&mut self, extent: Extent) -> Result<usize> {
        let Some((fill, frame)) = self.start(extent) else { return Ok(0) };
        let mut outcome = Ok(0);
        if let Some(mut frame) = frame {
            frame.prepare(!(fill.fetch | fill.present));
            outcome = self.receive(extent, fill.fetch, &mut frame);
            if outcome.is_ok() && self.map(extent, &fill, frame) {
                return outcome;
            }
        }
        let mut state = self.cache.state.lock();
        state.table.abort_extent_fill(extent, true);
        self.cache.announce(state);
        outcome
    }

    fn receive(&self, extent: Extent, places: Mask, frame: &mut Frame) -> Result<usize> {
        let (mut rest, mut next) = (&mut frame.pages_mut()[..], 0);
        let mut pieces = Vec::from_iter(places.runs().map(|run| {
            let with_gap = rest.split_off_mut(..run.end - next).expect("the run is in the extent");
            let piece = &mut with_gap[run.start - next..];
            next = run.end;
            (extent.page(run.start), piece)
        }));
        let bytes = self.cache.lease.read(&mut pieces)?;
        self.cache.counters.fetched.add(places.count());
        Ok(bytes)
    }

    /// Maps or parks a filled `frame`. Returns false if the extent is not wanted any more.
    fn map(&mut self, extent: Extent, fill: &ExtentFill, mut frame: Frame) -> bool {
        let (cache, mut digests) = (self.cache, Box::<ExtentDigests>::new([None; EXTENT_PAGES]));
        fill.fetch.places().for_each(|at| digests[at] = cache.digester.digest(&frame.pages()[at]));

        let mut state = cache.state.lock();
        // Once a migration has stopped eviction, resident pages must stay mapped.
        let may_merge = state.may_evict() || fill.present.is_empty();
        let Some(parks) = may_merge.then(|| state.table.begin_extent_map(extent)).flatten() else {
            return false;
        };
        let mapped = MutexGuard::unlocked(&mut state, || {
            // Without `UFFDIO_MOVE`, copying the missing pages in around the others is cheaper.
            let gathers = parks || cache.frames.moves();
            let mapped =
                if gathers { self.gather(extent, fill.present, &mut frame) } else { fill.present };
            if mapped.is_empty() && fill.has_page_table {
                // An empty page table would split the huge page. Since Linux 6.14 this frees it.
                cache.region.drop_pages(extent.pages());
            }
            mapped
        });
        if parks && mapped.is_empty() {
            state.parked_extents.insert(extent, frame);
            state.table.finish_extent_fill(extent, fill, digests, Phase::Parked);
        } else {
            let is_huge = MutexGuard::unlocked(&mut state, || {
                frame.install(extent, mapped);
                cache.frames.is_huge(extent)
            });
            state.table.finish_extent_fill(extent, fill, digests, Phase::Resident);
            state.table.set_huge(extent, is_huge.then_some(true));
        }
        cache.announce(state);
        true
    }

    /// Takes the resident pages at `places` out of the region and into `frame`. Returns those that
    /// the kernel has pinned, which stay mapped.
    fn gather(&mut self, extent: Extent, places: Mask, frame: &mut Frame) -> Mask {
        let (mut pinned, first) = (Mask::EMPTY, extent.pages().start);
        for run in places.runs() {
            self.staging.take(first + run.start..first + run.end, |page: Page, contents| {
                match contents {
                    Some(contents) => frame.pages_mut()[page.place()] = *contents,
                    None => pinned.insert(page.place()),
                }
            });
        }
        pinned
    }
}
