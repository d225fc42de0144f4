//! The fetcher threads, which bring in whole extents and warm the cache after a migration.
//!
//! An extent is received straight into a frame, which then moves into place as one huge page. Any
//! pages of the extent that are resident already are merged into the frame first.

use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::cache::{Cache, State, Unparked};
use super::digest::ExtentDigests;
use super::table::{ExtentFill, FillStart, Phase};
use crate::extent::{EXTENT_PAGES, Extent, PageMask};
use crate::sys::{Frame, Staging};
use crate::{PAGE_SIZE, PageBuf, Result};

/// How long a queued extent may wait for its fill to begin. Afterwards it is left to be fetched
/// page by page.
const FILL_START_TIMEOUT: Duration = Duration::from_millis(100);
/// The number of single pages that are warmed at a time. A fault on one of them waits for all.
const WARM_BATCH: usize = 64;

/// The state of one fetcher thread.
pub(super) struct Fetcher<'a> {
    cache: &'a Cache,
    staging: Staging,
    /// Receives the single pages that are warmed.
    buffer: Vec<PageBuf>,
}

impl<'a> Fetcher<'a> {
    pub(super) fn new(cache: &'a Cache, staging: Staging) -> Self {
        Self { cache, staging, buffer: vec![[0; PAGE_SIZE]; WARM_BATCH] }
    }

    /// Works through the fetchers' queues until the pager stops.
    pub(super) fn run(mut self) {
        let cache = self.cache;
        let is_idle = |state: &mut State| {
            let has_work = state.table.has_queued_fills()
                || !state.map_queue.is_empty()
                || !state.warm_queue.is_empty();
            !has_work && !cache.is_stopping()
        };
        loop {
            let mut state = cache.state.lock();
            cache.fetcher_wakeup.wait_while(&mut state, is_idle);
            // A frame in the map queue holds the only copy of its pages, so it must be mapped.
            if cache.is_stopping() && state.map_queue.is_empty() {
                return;
            }
            drop(state);
            self.step();
        }
    }

    /// Does the most urgent job, if there is one.
    fn step(&mut self) {
        let mut state = self.cache.state.lock();
        if let Some((extent, frame)) = state.map_queue.pop_front() {
            self.cache.unlock_and_wake_workers(state);
            self.cache.map_parked(Unparked::Extent(extent, frame));
        } else if let Some(extent) = state.table.pop_queued_fill() {
            self.cache.unlock_and_wake_workers(state);
            // After a failure, faults ask for the pages that they need, and wait for those.
            let _ = self.fill(extent);
        } else if let Some(pages) = state.warm_queue.pop_front() {
            drop(state);
            // Warming ends at the first error, or when the cache is full.
            if !matches!(self.warm(&[pages]), Ok(Some(_))) {
                self.cache.state.lock().warm_queue.clear();
            }
        }
    }

    /// Fetches the pages in `masks` ahead of need, and returns the number of bytes transferred.
    /// Returns `None`, and fetches nothing, if they would not fit without an eviction.
    ///
    /// One full mask is fetched as a whole extent, if possible.
    pub(super) fn warm(&mut self, masks: &[(Extent, PageMask)]) -> Result<Option<usize>> {
        let mut state = self.cache.state.lock();
        if !state.table.budget.has_space_for(masks.iter().map(|(_, mask)| mask.count()).sum()) {
            return Ok(None);
        }
        if let [(extent, PageMask::FULL)] = *masks
            && state.table.queue_fill_for_caller(extent)
        {
            drop(state);
            return self.fill(extent).map(Some);
        }
        let mut pages = Vec::new();
        for &(extent, mask) in masks {
            let stored = extent.pages_at(mask & state.table.stored().mask(extent));
            pages.extend(stored.filter(|page| state.table.is_only_on_brick(*page)));
        }
        drop(state);
        let mut bytes = 0;
        for batch in pages.chunks(WARM_BATCH) {
            bytes += self.cache.prefetch(batch, &mut self.buffer)?;
        }
        Ok(Some(bytes))
    }

    /// Waits until the fill of a queued `extent` can begin, and returns it with a frame, unless the
    /// pool is exhausted. Aborts the fill and returns `None` if it cannot begin in time.
    fn begin_fill(&self, extent: Extent) -> Option<(ExtentFill, Option<Frame>)> {
        let mut state = self.cache.state.lock();
        let deadline = Instant::now() + FILL_START_TIMEOUT;
        loop {
            match state.table.begin_extent_fill(extent) {
                FillStart::Ready(fill) => {
                    let spare = if fill.uses_spare { state.spare_frames.pop() } else { None };
                    self.cache.unlock_and_wake_workers(state);
                    return Some((fill, spare.or_else(|| self.cache.frames.allocate())));
                }
                FillStart::Busy => {
                    if self.cache.unpark_pages(&mut state, extent, PageMask::FULL) {
                        continue;
                    }
                }
                FillStart::NoSpace if state.may_evict() && state.table.budget.can_evict() => {
                    self.cache.evictor_wakeup.notify_one();
                }
                FillStart::NoSpace | FillStart::Cancelled => break,
            }
            if self.cache.progress.wait_until(&mut state, deadline).timed_out() {
                break;
            }
        }
        state.table.abort_extent_fill(extent, false);
        self.cache.unlock_and_notify(state);
        None
    }

    /// Fills a queued `extent`, or aborts its fill. Returns the number of bytes transferred, and
    /// fails only if a brick does.
    fn fill(&mut self, extent: Extent) -> Result<usize> {
        let Some((fill, frame)) = self.begin_fill(extent) else { return Ok(0) };
        let mut result = Ok(0);
        if let Some(mut frame) = frame {
            frame.prepare(!(fill.fetch | fill.resident));
            result = self.receive(extent, fill.fetch, &mut frame);
            if result.is_ok() && self.map_or_park(extent, &fill, frame) {
                return result;
            }
        }
        let mut state = self.cache.state.lock();
        state.table.abort_extent_fill(extent, true);
        self.cache.unlock_and_notify(state);
        result
    }

    /// Reads the pages in `mask` from their bricks into `frame`. Returns the number of bytes
    /// transferred.
    fn receive(&self, extent: Extent, mask: PageMask, frame: &mut Frame) -> Result<usize> {
        // `rest` is the part of the frame from the subpage `rest_start` on.
        let mut rest = &mut frame.pages_mut()[..];
        let mut rest_start = 0;
        let mut chunks = Vec::from_iter(mask.runs().map(|run| {
            let gap_and_run =
                rest.split_off_mut(..run.end - rest_start).expect("the run is in the extent");
            let chunk = &mut gap_and_run[run.start - rest_start..];
            rest_start = run.end;
            (extent.page(run.start), chunk)
        }));
        let bytes = self.cache.lease.read(&mut chunks)?;
        self.cache.counters.fetched.add(mask.count());
        Ok(bytes)
    }

    /// Finishes the `fill` of `extent` by mapping its `frame`, or by parking it if the extent is a
    /// read-ahead marker. Returns false if the fill must be aborted instead.
    fn map_or_park(&mut self, extent: Extent, fill: &ExtentFill, mut frame: Frame) -> bool {
        let cache = self.cache;
        let mut digests = Box::<ExtentDigests>::new([None; EXTENT_PAGES]);
        for subpage in fill.fetch.iter() {
            digests[subpage] = cache.digester.digest(&frame.pages()[subpage]);
        }

        let mut state = cache.state.lock();
        // Resident pages must stay mapped once a migration has stopped eviction, and while frozen.
        if (!state.may_evict() || state.is_frozen) && !fill.resident.is_empty() {
            return false;
        }
        let Some(should_park) = state.table.begin_extent_map(extent) else { return false };
        let still_mapped = MutexGuard::unlocked(&mut state, || {
            // Without `UFFDIO_MOVE`, copying the missing pages in around the others is cheaper.
            let still_mapped = if should_park || cache.frames.can_move() {
                self.merge_into_frame(extent, fill.resident, &mut frame)
            } else {
                fill.resident
            };
            if still_mapped.is_empty() && fill.has_page_table {
                // An empty page table would split the huge page. Since Linux 6.14 this frees it.
                cache.region.drop_pages(extent.pages());
            }
            still_mapped
        });
        if should_park && still_mapped.is_empty() {
            state.parked_extents.insert(extent, frame);
            state.table.finish_extent_fill(extent, fill, digests, Phase::Parked);
        } else {
            let is_huge = MutexGuard::unlocked(&mut state, || {
                frame.install(extent, still_mapped);
                cache.frames.is_huge(extent)
            });
            state.table.finish_extent_fill(extent, fill, digests, Phase::Resident);
            state.table.set_huge(extent, is_huge.then_some(true));
        }
        cache.unlock_and_notify(state);
        true
    }

    /// Unmaps the resident pages in `mask`, and copies them into `frame`. Returns those that the
    /// kernel has pinned, which stay mapped.
    fn merge_into_frame(&mut self, extent: Extent, mask: PageMask, frame: &mut Frame) -> PageMask {
        let first = extent.pages().start;
        let mut pinned = PageMask::EMPTY;
        for run in mask.runs() {
            self.staging.unmap(
                first + run.start..first + run.end,
                |page, contents| match contents {
                    Some(contents) => frame.pages_mut()[page.subpage()] = *contents,
                    None => pinned.insert(page.subpage()),
                },
            );
        }
        pinned
    }
}
