//! A pager sees misses but no hits, so this policy learns from what comes back.
//!
//! A page that is wanted again within a cacheful of evictions would have stayed in a better-run
//! cache, and is protected from pages that are seen once. Linux's `mm/workingset.c` calls that count
//! the refault distance. The shorter it was, the more often the page is likely to be used, and the
//! more laps of the protected queue it gets before it is put on probation again.
//!
//! A loop that reads more than the cache holds would evict each extent just before it is read again.
//! So what such a loop fetches leaves first, and the part that is cached already stays.

use super::queues::Queues;
use super::{Admission, Replacement};
use crate::extent::EXTENT_PAGES;

const PROBATION: u8 = 0;
const PROTECTED: u8 = 1;
const LOOPING: u8 = 2;
/// The pages of loops that stay at least, which covers what is read ahead of them.
const MIN_LOOPING: usize = 16 * EXTENT_PAGES;
/// One page in so many is on probation.
const PROBATION_SHARE: usize = 12;
const MAX_LAPS: u8 = 16;
/// Bounds the work for one victim.
const MAX_STEPS: usize = 32;

/// In a slot's tag, beside its laps, marks an extent.
const EXTENT: u8 = 1 << 7;

#[derive(Default)]
pub(super) struct Adaptive {
    slots: usize,
    queues: Queues<3>,
    /// The pages in each queue.
    pages: [usize; 3],
    /// The pages admitted since the last of a loop. After many, the loop has ended.
    since_loop: usize,
}

fn pages(tag: u8) -> usize {
    if tag & EXTENT == 0 { 1 } else { EXTENT_PAGES }
}

impl Adaptive {
    /// Protects `slot` if its `tag` has laps left.
    fn push(&mut self, slot: u32, tag: u8) {
        self.push_to(if tag & !EXTENT > 0 { PROTECTED } else { PROBATION }, slot, tag);
    }

    fn push_to(&mut self, queue: u8, slot: u32, tag: u8) {
        self.pages[usize::from(queue)] += pages(tag);
        self.queues.push(queue, slot, tag);
    }

    fn pop(&mut self, queue: u8) -> Option<(u32, u8)> {
        self.queues.pop(queue).inspect(|(_, tag)| self.pages[usize::from(queue)] -= pages(*tag))
    }
}

impl Replacement for Adaptive {
    fn resize(&mut self, slots: usize) {
        self.slots = slots;
        self.queues.reserve(slots);
    }

    fn admit(&mut self, slot: u32, admission: Admission) {
        let Admission { pages, wanted, distance, was_read_only, .. } = admission;
        // A loop that comes round sooner might fit, once stale contents have made way for it.
        if pages > 1 && was_read_only && !wanted && distance >= Some(self.slots / 4 * 3) {
            self.since_loop = 0;
            return self.push_to(LOOPING, slot, EXTENT);
        }
        self.since_loop += pages;
        let laps = distance.filter(|_| wanted).map_or(0, |distance| self.slots / distance.max(1));
        let laps = laps.try_into().map_or(MAX_LAPS, |laps| MAX_LAPS.min(laps));
        self.push(slot, if pages > 1 { laps | EXTENT } else { laps });
    }

    fn remove(&mut self, slot: u32) {
        let (queue, tag) = self.queues.find(slot);
        self.pages[usize::from(queue)] -= pages(tag);
        self.queues.remove(slot);
    }

    fn victim(&mut self) -> Option<u32> {
        let kept = MIN_LOOPING.max(self.slots / 8).saturating_sub(self.since_loop / 4);
        if self.pages[usize::from(LOOPING)] > kept {
            return self.pop(LOOPING).map(|(slot, _)| slot);
        }
        let enough = self.pages.iter().sum::<usize>() / PROBATION_SHARE;
        for _ in 0..MAX_STEPS {
            if self.pages[usize::from(PROBATION)] <= enough
                && let Some((slot, tag)) = self.pop(PROTECTED)
            {
                self.push(slot, tag - 1);
            }
        }
        [PROBATION, LOOPING, PROTECTED]
            .into_iter()
            .find_map(|it| self.pop(it))
            .map(|(slot, _)| slot)
    }
}
