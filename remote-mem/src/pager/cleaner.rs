//! The thread that keeps the dirty part of the cache small, so that a migration has little to send.
//!
//! No log of writes is kept, because KVM maps no huge page while it keeps one. Instead this thread
//! goes round the cache and compares digests, within a small share of one core.

use std::time::{Duration, Instant};

use super::cache::{Cache, Role};
use super::writeback::batches;
use crate::extent::{Extent, Mask};
use crate::{PAGE_SIZE, Result};

/// It looks at about so many pages at a time. On a busy host, a fault may wait for all of them.
const BATCH: usize = 128;
/// It rests so many times as long as it works: while it finds pages to write, and while it does not.
const REST: u32 = 8;
const IDLE_REST: u32 = 200;
/// Work that took longer than this has waited for something, and earns no longer rest.
const MAX_WORK: Duration = Duration::from_millis(4);
/// The least time from one lap to the next.
const LAP_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct Cleaner<'a> {
    cache: &'a Cache,
    /// The last extent that it has looked at in this lap.
    hand: Option<Extent>,
    /// Whether it has written anything in this lap, and in the one before.
    has_written: [bool; 2],
}

impl<'a> Cleaner<'a> {
    pub(super) fn new(cache: &'a Cache) -> Self {
        Self { cache, hand: None, has_written: [false; 2] }
    }

    pub(super) fn run(mut self) {
        let mut pause = LAP_PAUSE;
        while self.cache.sleep(pause) {
            let start = Instant::now();
            // A brick that has failed is reported by its keeper.
            let goes_on = self.step().unwrap_or(false);
            let rest = if self.has_written.contains(&true) { REST } else { IDLE_REST };
            pause = (start.elapsed().min(MAX_WORK) * rest).max(LAP_PAUSE * u32::from(!goes_on));
        }
    }

    /// Looks at one batch of pages, or at one whole extent. Returns false at the end of a lap.
    pub(super) fn step(&mut self) -> Result<bool> {
        let (mut due, mut pages) = (Vec::new(), 0);
        for _ in 0..64 {
            let mut state = self.cache.state.lock();
            let bound = state.settings.max_dirty / PAGE_SIZE;
            let cleans =
                state.role == Role::Owner && state.settings.max_dirty < state.settings.cache;
            let next = state.table.cached(self.hand).next().filter(|_| cleans);
            self.hand = next;
            let Some(extent) = next else {
                self.has_written = [false, self.has_written[0]];
                break;
            };
            let places = state.table.due_for_cleaning(extent);
            due.extend((!places.is_empty()).then_some((extent, places, bound)));
            pages += places.count();
            if pages >= BATCH {
                break;
            }
        }
        if due.is_empty() {
            return Ok(self.hand.is_some());
        }

        let (mut exclusive, mut chosen) = (self.cache.exclusive(), Vec::<(Extent, Mask)>::new());
        if self.cache.state.lock().role != Role::Owner {
            return Ok(false);
        }
        for (extent, places, bound) in due {
            let dirty = exclusive.dirty(extent, places);
            let places = self.cache.state.lock().table.plan_cleaning(extent, places, dirty, bound);
            chosen.extend((!places.is_empty()).then_some((extent, places)));
        }
        self.has_written[0] |= !chosen.is_empty();
        batches(&chosen).try_for_each(|batch| exclusive.clean(batch).map(drop))?;
        exclusive.release_fairly();
        Ok(self.hand.is_some())
    }
}
