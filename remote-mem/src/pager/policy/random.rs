//! Any resident page, each as likely as another.

use super::{Admission, Replacement};

pub(super) struct Random {
    slots: Vec<u32>,
    /// Where each slot is in `slots`.
    places: Vec<u32>,
    dice: fastrand::Rng,
}

impl Default for Random {
    fn default() -> Self {
        // Seeded, so that an experiment can be repeated.
        Self { slots: Vec::new(), places: Vec::new(), dice: fastrand::Rng::with_seed(0) }
    }
}

impl Replacement for Random {
    fn resize(&mut self, slots: usize) {
        self.slots.reserve_exact(slots.saturating_sub(self.slots.len()));
        self.places.resize(slots.max(self.places.len()), 0);
    }

    fn admit(&mut self, slot: u32, _: Admission) {
        self.places[slot as usize] = self.slots.len().try_into().expect("slots have 32 bits");
        self.slots.push(slot);
    }

    fn remove(&mut self, slot: u32) {
        let place = self.places[slot as usize];
        self.slots.swap_remove(place as usize);
        if let Some(moved) = self.slots.get(place as usize) {
            self.places[*moved as usize] = place;
        }
    }

    fn victim(&mut self) -> Option<u32> {
        self.dice.choice(&self.slots).copied().inspect(|slot| self.remove(*slot))
    }
}
