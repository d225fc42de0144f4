//! A pager sees misses but no hits, so this policy learns from what comes back.
//!
//! A page that is wanted again within a cacheful of evictions would have stayed in a better-run
//! cache, and is protected from pages that are seen once. Linux's `mm/workingset.c` calls that count
//! the refault distance. The shorter it was, the more often the page is likely to be used, and the
//! more laps of the protected queue it gets before it is put on probation again.

use super::queues::Queues;
use super::{Admission, Replacement};

const PROBATION: u8 = 0;
const PROTECTED: u8 = 1;
/// One page in so many is on probation.
const PROBATION_SHARE: usize = 12;
const MAX_LAPS: u8 = 16;
/// Bounds the work for one victim.
const MAX_STEPS: usize = 32;

#[derive(Default)]
pub(super) struct Adaptive {
    slots: usize,
    queues: Queues<2>,
}

impl Replacement for Adaptive {
    fn resize(&mut self, slots: usize) {
        self.slots = slots;
        self.queues.reserve(slots);
    }

    fn admit(&mut self, slot: u32, Admission { wanted, distance, .. }: Admission) {
        let laps = distance.filter(|_| wanted).map_or(0, |distance| self.slots / distance.max(1));
        let laps = laps.try_into().map_or(MAX_LAPS, |laps| MAX_LAPS.min(laps));
        self.queues.push(if laps > 0 { PROTECTED } else { PROBATION }, slot, laps);
    }

    fn remove(&mut self, slot: u32) {
        self.queues.remove(slot);
    }

    fn victim(&mut self) -> Option<u32> {
        let queues = &mut self.queues;
        let enough = (queues.length(PROBATION) + queues.length(PROTECTED)) / PROBATION_SHARE;
        for _ in 0..MAX_STEPS {
            if queues.length(PROBATION) <= enough
                && let Some((slot, laps)) = queues.pop(PROTECTED)
            {
                queues.push(if laps > 1 { PROTECTED } else { PROBATION }, slot, laps - 1);
            }
        }
        queues.pop(PROBATION).or_else(|| queues.pop(PROTECTED)).map(|(slot, _)| slot)
    }
}
