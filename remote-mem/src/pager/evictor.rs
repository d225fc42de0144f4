//! Makes room ahead of need.
//!
//! A victim is unmapped, digested, written if it has changed, and freed once its bricks have
//! answered. Several evictors do that at once, so the steps overlap from one victim to the next.

use std::thread;
use std::time::Duration;

use parking_lot::MutexGuard;

use super::cache::{Cache, State};
use super::table::{StoredCopy, Unit};
use super::writeback::store;
use crate::extent::{EXTENT_PAGES, Extent};
use crate::sys::Staging;
use crate::{Page, Result, page};

/// The pause after a brick has failed. Its keeper reports the failure and mends it.
const RETRY: Duration = Duration::from_millis(20);
/// The pause when every page is pinned or in another thread's hands.
const NO_VICTIM: Duration = Duration::from_micros(500);
/// The most pages that are unmapped in one step.
const BATCH: usize = 64;
/// The most pages that are written in one step. On a busy host, a fault may wait for all of them.
const FLUSH_BATCH: usize = 128;

pub(super) struct Evictor<'a> {
    cache: &'a Cache,
    staging: Staging,
}

impl<'a> Evictor<'a> {
    pub(super) fn new(cache: &'a Cache, staging: Staging) -> Self {
        Self { cache, staging }
    }

    pub(super) fn run(mut self) {
        let cache = self.cache;
        while !cache.is_stopping() {
            let is_idle = |state: &mut State| !state.needs_evictor() && !cache.is_stopping();
            cache.pressure.wait_while(&mut cache.state.lock(), is_idle);
            match self.step() {
                Ok(true) => {}
                Ok(false) => _ = cache.progress.wait_for(&mut cache.state.lock(), NO_VICTIM),
                Err(_) => thread::sleep(RETRY),
            }
        }
    }

    /// Does the most urgent piece of work, and returns whether there was any that it could do.
    pub(super) fn step(&mut self) -> Result<bool> {
        let _shared = self.cache.gate.read();
        let mut state = self.cache.state.lock();
        let room = &mut state.table.room;
        let shortage = room.page_shortage().max(room.extent_shortage());
        if room.has_needless_spare() {
            room.drop_spare();
            let spare = state.spares.pop();
            MutexGuard::unlocked(&mut state, || drop(spare));
            state.table.room.finish_leaving(EXTENT_PAGES);
            self.cache.announce(state);
        } else if !state.may_evict() {
            return Ok(false);
        } else if state.should_flush() && (shortage == 0 || state.parked_pages.len() >= FLUSH_BATCH)
        {
            self.flush_pages(state)?;
        } else if shortage == 0 {
            return Ok(!state.needs_evictor());
        } else if let Some(extent) = state.table.eviction_candidate(false) {
            self.evict_extent(state, extent)?;
        } else if !self.unmap_victims(state, shortage.min(BATCH)) {
            let state = self.cache.state.lock();
            match state.table.eviction_candidate(true) {
                Some(extent) => self.evict_extent(state, extent)?,
                None if state.should_flush() => self.flush_pages(state)?,
                None => return Ok(false),
            }
        }
        Ok(true)
    }

    /// Unmaps one victim, if pages are short and that means no waiting. A fault thread does this
    /// while a brick works on its request, when it delays nobody. Returns whether there was one.
    pub(super) fn help(&mut self) -> bool {
        let Some(_shared) = self.cache.gate.try_read() else { return false };
        let state = self.cache.state.lock();
        let is_short = state.may_evict() && state.table.room.page_shortage() > 0;
        is_short && state.table.eviction_candidate(false).is_none() && self.unmap_victims(state, 1)
    }

    /// Unmaps up to so many `pages` of the policy's choice, and stops at the first extent. Returns
    /// whether anything has changed.
    fn unmap_victims(&mut self, mut state: MutexGuard<State>, pages: usize) -> bool {
        let (mut victims, mut extent) = (Vec::with_capacity(pages), None);
        while victims.len() < pages && extent.is_none() {
            match state.table.next_victim() {
                Some((Unit::Page(page), _)) => victims.push((page, state.table.stored_copy(page))),
                Some((Unit::Extent(victim), is_mapped)) => extent = Some((victim, is_mapped)),
                None => break,
            }
        }
        drop(state);
        let any = !victims.is_empty() && self.unmap_pages(victims);
        any | extent
            .is_some_and(|(extent, is_mapped)| !is_mapped || park_extent(self.cache, extent))
    }

    /// Unmaps `victims`. Those that equal the stored copy given with them are gone at once, and the
    /// others are parked. Returns whether any was not pinned.
    pub(super) fn unmap_pages(&mut self, mut victims: Vec<(Page, StoredCopy)>) -> bool {
        victims.sort_unstable_by_key(|(page, _)| *page);
        let (pages, copies): (Vec<_>, Vec<_>) = victims.into_iter().unzip();
        let (mut copies, mut outcomes) = (copies.into_iter(), Vec::with_capacity(pages.len()));
        for run in page::runs(&pages) {
            self.staging.take(run, |_, contents| {
                let copy = copies.next().expect("each page has one");
                let is_changed = |contents: &&_| !copy.equals(self.cache.digester.digest(contents));
                outcomes
                    .push(contents.map(|it| Some(it).filter(is_changed).map(|it| Box::new(*it))));
            });
        }
        let any = outcomes.iter().any(Option::is_some);
        let mut state = self.cache.state.lock();
        for (page, outcome) in pages.into_iter().zip(outcomes) {
            match outcome {
                None => state.table.abort_unmap(Unit::Page(page)),
                Some(None) => {
                    state.table.finish_eviction(Unit::Page(page));
                    self.cache.counters.evicted.add(1);
                }
                Some(Some(contents)) => {
                    state.table.finish_unmap(Unit::Page(page));
                    state.parked_pages.insert(page, contents);
                }
            }
        }
        self.cache.announce(state);
        any
    }

    /// Writes a batch of parked pages back, and frees them. After a failure they stay parked.
    fn flush_pages(&self, mut state: MutexGuard<State>) -> Result<()> {
        let batch = Vec::from_iter((0..FLUSH_BATCH).map_while(|_| state.parked_pages.pop_first()));
        batch.iter().for_each(|(page, _)| state.table.begin_writeback(Unit::Page(*page)));
        self.cache.wake_workers(state);

        let pieces =
            batch.iter().map(|(page, contents)| (*page, std::slice::from_ref(&**contents)));
        let outcome = store(self.cache, &Vec::from_iter(pieces));
        let (pages, mut contents): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        if outcome.is_ok() {
            contents.clear();
            self.cache.counters.evicted.add(pages.len());
        }
        let mut state = self.cache.state.lock();
        for unit in pages.iter().copied().map(Unit::Page) {
            match outcome {
                Ok(_) => state.table.finish_eviction(unit),
                Err(_) => state.table.finish_writeback(unit, false),
            }
        }
        state.parked_pages.extend(pages.into_iter().zip(contents));
        self.cache.announce(state);
        outcome.map(drop)
    }

    /// Writes a parked `extent` back, and keeps its frame as a spare. It stays parked after a
    /// failure, or if a thread has touched it meanwhile.
    fn evict_extent(&self, mut state: MutexGuard<State>, extent: Extent) -> Result<()> {
        let is_clean = state.table.begin_eviction(extent);
        let frame = state.parked_extents.remove(&extent).expect("a parked extent has its frame");
        self.cache.wake_workers(state);

        let whole = [(extent.page(0), &frame.pages()[..])];
        let outcome = if is_clean { Ok(0) } else { store(self.cache, &whole) };
        let mut state = self.cache.state.lock();
        // A cache that has been cut must shrink even if all of it is in use.
        let stays = state.table.is_awaited(extent) && !state.table.room.is_overfull();
        if outcome.is_ok() && !stays {
            state.table.set_read_only(extent, matches!(outcome, Ok(0)));
            state.table.finish_eviction(Unit::Extent(extent));
            state.spares.push(frame);
            self.cache.counters.evicted.add(EXTENT_PAGES);
        } else {
            state.table.abort_eviction(extent, outcome.is_ok());
            state.parked_extents.insert(extent, frame);
        }
        self.cache.announce(state);
        outcome.map(drop)
    }
}

/// Unmaps an `extent` that the table has handed over for that. Returns false if it is pinned.
pub(super) fn park_extent(cache: &Cache, extent: Extent) -> bool {
    let frame = cache.frames.take(extent);
    let (mut state, is_parked) = (cache.state.lock(), frame.is_some());
    match frame {
        Some(frame) => {
            state.table.finish_unmap(Unit::Extent(extent));
            state.parked_extents.insert(extent, frame);
        }
        None => state.table.abort_unmap(Unit::Extent(extent)),
    }
    cache.announce(state);
    is_parked
}
