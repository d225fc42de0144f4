//! The evictor threads, which free space in the cache ahead of need.
//!
//! A victim is unmapped, digested, written back if it is dirty, and freed once its bricks have
//! acknowledged the write. Several evictors run at once, so the steps of different victims overlap.

use std::time::Duration;
use std::{slice, thread};

use parking_lot::MutexGuard;

use super::cache::{Cache, State};
use super::table::{StoredCopy, Unit};
use super::writeback::write_dirty;
use crate::extent::{EXTENT_PAGES, Extent, PageMask};
use crate::sys::Staging;
use crate::{Page, PageBuf, Result, page};

/// The pause after a brick has failed. Its keepalive thread reports the failure, and reconnects.
const RETRY_DELAY: Duration = Duration::from_millis(20);
/// The longest pause when every candidate is pinned, or owned by another thread.
const NO_VICTIM_DELAY: Duration = Duration::from_micros(500);
/// The most pages that are unmapped in one step.
const UNMAP_BATCH: usize = 64;
/// The most pages that are written in one step. On a busy host, a fault may wait for all of them.
const FLUSH_BATCH: usize = 128;

/// What became of a single page that was to be unmapped.
enum UnmappedPage {
    /// The kernel has pinned the page, so it is still mapped.
    Pinned,
    /// The page equals its stored copy, so its contents were not kept.
    Clean,
    /// The page differs from its stored copy, and these are its contents.
    Dirty(Box<PageBuf>),
}

/// The state of one evictor thread. Fault threads and the sampler have one too, to unmap pages.
pub(super) struct Evictor<'a> {
    cache: &'a Cache,
    staging: Staging,
}

impl<'a> Evictor<'a> {
    pub(super) fn new(cache: &'a Cache, staging: Staging) -> Self {
        Self { cache, staging }
    }

    /// Evicts whenever space is short, until the pager stops.
    pub(super) fn run(mut self) {
        let cache = self.cache;
        while !cache.is_stopping() {
            let is_idle = |state: &mut State| !state.needs_evictor() && !cache.is_stopping();
            cache.evictor_wakeup.wait_while(&mut cache.state.lock(), is_idle);
            match self.step() {
                Ok(true) => {}
                Ok(false) => {
                    cache.progress.wait_for(&mut cache.state.lock(), NO_VICTIM_DELAY);
                }
                Err(_) => thread::sleep(RETRY_DELAY),
            }
        }
    }

    /// Does the most urgent piece of work. Returns false if there is none that can be done now, and
    /// fails if a write-back does.
    pub(super) fn step(&mut self) -> Result<bool> {
        let _shared = self.cache.writeback_lock.read();
        let mut state = self.cache.state.lock();
        let budget = &mut state.table.budget;
        let shortage = budget.page_shortage().max(budget.extent_shortage());
        if budget.has_excess_spare() {
            budget.begin_reclaim_spare();
            let spare = state.spare_frames.pop();
            MutexGuard::unlocked(&mut state, || drop(spare));
            state.table.budget.finish_reclaim(EXTENT_PAGES);
            self.cache.unlock_and_notify(state);
        } else if !state.may_evict() {
            return Ok(false);
        } else if state.should_evict_parked_pages()
            && (shortage == 0 || state.parked_pages.len() >= FLUSH_BATCH)
        {
            self.evict_parked_pages(state)?;
        } else if shortage == 0 {
            return Ok(!state.needs_evictor());
        } else if let Some(extent) = state.table.eviction_candidate(false) {
            self.evict_extent(state, extent)?;
        } else if !self.unmap_victims(state, shortage.min(UNMAP_BATCH)) {
            // Nothing more can be unmapped, so what is parked must go early.
            let state = self.cache.state.lock();
            match state.table.eviction_candidate(true) {
                Some(extent) => self.evict_extent(state, extent)?,
                None if state.should_evict_parked_pages() => self.evict_parked_pages(state)?,
                None => return Ok(false),
            }
        }
        Ok(true)
    }

    /// Unmaps one victim if pages are short, and returns whether it did. It never waits for the
    /// write-back lock or for a brick, so a fault thread can call it while a fetch is in flight.
    pub(super) fn try_unmap_one(&mut self) -> bool {
        let Some(_shared) = self.cache.writeback_lock.try_read() else { return false };
        let state = self.cache.state.lock();
        let is_short = state.may_evict() && state.table.budget.page_shortage() > 0;
        is_short && state.table.eviction_candidate(false).is_none() && self.unmap_victims(state, 1)
    }

    /// Unmaps up to `max_pages` single pages of the policy's choice. If the policy chooses an
    /// extent, that is parked as the last victim. Returns whether any progress was made.
    fn unmap_victims(&mut self, mut state: MutexGuard<State>, max_pages: usize) -> bool {
        let mut pages = Vec::with_capacity(max_pages);
        let mut last_extent = None;
        while pages.len() < max_pages && last_extent.is_none() {
            match state.table.next_victim() {
                Some((Unit::Page(page), _)) => pages.push((page, state.table.stored_copy(page))),
                Some((Unit::Extent(extent), is_mapped)) => last_extent = Some((extent, is_mapped)),
                None => break,
            }
        }
        drop(state);
        let mut made_progress = !pages.is_empty() && self.unmap_pages(pages);
        if let Some((extent, is_mapped)) = last_extent {
            made_progress |= !is_mapped || park_extent(self.cache, extent);
        }
        made_progress
    }

    /// Unmaps `victims`, which the caller has moved to `Phase::Unmapping`. Those that equal the
    /// stored copy given with them are evicted at once, and the others are parked. Returns false if
    /// all of them are pinned.
    pub(super) fn unmap_pages(&mut self, mut victims: Vec<(Page, StoredCopy)>) -> bool {
        victims.sort_unstable_by_key(|(page, _)| *page);
        let (pages, stored_copies): (Vec<_>, Vec<_>) = victims.into_iter().unzip();
        let mut stored_copies = stored_copies.into_iter();
        let mut results = Vec::with_capacity(pages.len());
        for run in page::runs(&pages) {
            self.staging.unmap(run, |_, contents| {
                let stored = stored_copies.next().expect("each page has a stored copy");
                results.push(match contents {
                    None => UnmappedPage::Pinned,
                    Some(contents) if stored.matches(self.cache.digester.digest(contents)) => {
                        UnmappedPage::Clean
                    }
                    Some(contents) => UnmappedPage::Dirty(Box::new(*contents)),
                });
            });
        }
        let any_unmapped = results.iter().any(|result| !matches!(result, UnmappedPage::Pinned));
        let mut state = self.cache.state.lock();
        for (page, result) in pages.into_iter().zip(results) {
            match result {
                UnmappedPage::Pinned => state.table.abort_unmap(Unit::Page(page)),
                UnmappedPage::Clean => {
                    state.table.finish_eviction(Unit::Page(page));
                    self.cache.counters.evicted.add(1);
                }
                UnmappedPage::Dirty(contents) => {
                    state.table.finish_unmap(Unit::Page(page));
                    state.parked_pages.insert(page, contents);
                }
            }
        }
        self.cache.unlock_and_notify(state);
        any_unmapped
    }

    /// Writes a batch of parked single pages back, and evicts them. After a failure they stay
    /// parked.
    fn evict_parked_pages(&self, mut state: MutexGuard<State>) -> Result<()> {
        let batch = Vec::from_iter((0..FLUSH_BATCH).map_while(|_| state.parked_pages.pop_first()));
        for (page, _) in &batch {
            state.table.begin_writeback(Unit::Page(*page));
        }
        self.cache.unlock_and_wake_workers(state);

        let chunks = batch.iter().map(|(page, contents)| (*page, slice::from_ref(&**contents)));
        let result = write_dirty(self.cache, &Vec::from_iter(chunks));
        let (pages, mut contents): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        if result.is_ok() {
            // The RAM is freed before it is uncharged, and without the state lock.
            contents.clear();
            self.cache.counters.evicted.add(pages.len());
        }
        let mut state = self.cache.state.lock();
        for unit in pages.iter().copied().map(Unit::Page) {
            match result {
                Ok(_) => state.table.finish_eviction(unit),
                Err(_) => state.table.finish_writeback(unit, false),
            }
        }
        // `contents` is empty unless the write failed.
        state.parked_pages.extend(pages.into_iter().zip(contents));
        self.cache.unlock_and_notify(state);
        result.map(drop)
    }

    /// Writes a parked `extent` back, evicts it, and keeps its frame as a spare. The extent stays
    /// parked after a failure, or if a thread has touched it meanwhile.
    fn evict_extent(&self, mut state: MutexGuard<State>, extent: Extent) -> Result<()> {
        let is_clean = state.table.begin_eviction(extent);
        let frame = state.take_parked_frame(extent);
        self.cache.unlock_and_wake_workers(state);

        let chunks = [(extent.page(0), &frame.pages()[..])];
        let result = if is_clean { Ok(0) } else { write_dirty(self.cache, &chunks) };
        let mut state = self.cache.state.lock();
        // A cache that is over its capacity must shrink even if all of it is in use.
        let should_stay = state.table.is_awaited(extent) && !state.table.budget.is_over_capacity();
        if result.is_ok() && !should_stay {
            state.table.set_was_read_only(extent, matches!(result, Ok(0)));
            state.table.finish_eviction(Unit::Extent(extent));
            state.spare_frames.push(frame);
            self.cache.counters.evicted.add(EXTENT_PAGES);
        } else {
            state.table.abort_eviction(extent, result.is_ok());
            state.parked_extents.insert(extent, frame);
        }
        self.cache.unlock_and_notify(state);
        result.map(drop)
    }
}

/// Unmaps and parks an `extent` that the caller has moved to `Phase::Unmapping`. Returns false, and
/// makes the extent resident again, if it cannot be unmapped.
pub(super) fn park_extent(cache: &Cache, extent: Extent) -> bool {
    let frame = cache.frames.unmap(extent);
    let is_parked = frame.is_some();
    let mut state = cache.state.lock();
    if cache.frames.can_lose_protection() {
        // Whether it has been written without a fault can no longer be asked.
        state.table.mark_writable(extent, PageMask::FULL);
    }
    match frame {
        Some(frame) => {
            state.table.finish_unmap(Unit::Extent(extent));
            state.parked_extents.insert(extent, frame);
        }
        None => state.table.abort_unmap(Unit::Extent(extent)),
    }
    cache.unlock_and_notify(state);
    is_parked
}
