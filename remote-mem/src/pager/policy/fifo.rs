//! First in, first out.

use super::queues::Queues;
use super::{Admission, Replacement};

#[derive(Default)]
pub(super) struct Fifo(Queues<1>);

impl Replacement for Fifo {
    fn resize(&mut self, slots: usize) {
        self.0.reserve(slots);
    }

    fn admit(&mut self, slot: u32, _: Admission) {
        self.0.push(0, slot, 0);
    }

    fn remove(&mut self, slot: u32) {
        self.0.remove(slot);
    }

    fn victim(&mut self) -> Option<u32> {
        self.0.pop(0).map(|(slot, _)| slot)
    }
}
