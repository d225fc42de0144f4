//! The transitions from resident to absent, and back from parked.
//!
//! A single page that the policy gives up is evicted at once if it is clean, and otherwise parked
//! until its space is needed. An extent gets a second chance, because losing one that is in use
//! costs far more, and parking it costs next to nothing: it waits parked on the inactive list, and
//! any access reactivates it.

use std::mem;

use super::{CacheTable, EVICTION_CLOCK_MODULUS, INACTIVE_QUEUE, List, Phase, Slot, Unit};
use crate::Page;
use crate::extent::{EXTENT_PAGES, Extent};
use crate::pager::window::is_near_edge;

/// The inactive list's target length is the cache's capacity divided by this, up to
/// [`MAX_INACTIVE`] extents.
const INACTIVE_DIVISOR: usize = 16;
const MAX_INACTIVE: usize = 16;
/// To the policy, a reactivation is a refault at a distance of the capacity divided by this.
const REACTIVATION_DISTANCE_DIVISOR: usize = 16;

impl CacheTable {
    /// Returns the number of extents that the inactive list should keep.
    fn inactive_target(&self) -> usize {
        let share = self.budget.capacity() / EXTENT_PAGES / INACTIVE_DIVISOR;
        if self.is_oversubscribed() { 1 } else { share.clamp(1, MAX_INACTIVE) }
    }

    /// Moves `extent` to the end of the inactive list.
    pub(super) fn deactivate(&mut self, extent: Extent) {
        self.remove_from_list(Unit::Extent(extent));
        self.slot_mut(Unit::Extent(extent)).list = List::Inactive;
        self.whole_mut(extent).inactive_since = self.admission_clock;
        self.inactive.push(INACTIVE_QUEUE, extent.0, 0);
    }

    /// Takes the next victim from the policy, and returns it with whether it is mapped. A mapped
    /// victim is now in [`Phase::Unmapping`], and the caller must unmap it. Only an extent can be a
    /// victim without being mapped.
    pub(in crate::pager) fn next_victim(&mut self) -> Option<(Unit, bool)> {
        loop {
            let slot = &mut self.slots[self.replacement.victim()? as usize];
            assert_eq!(slot.list, List::Policy, "the policy chose a slot that it does not have");
            slot.list = List::None;
            let Slot { unit, phase, .. } = *slot;
            match unit {
                // The page is being merged, and its extent will take its place.
                Unit::Page(page) if self.whole(page.extent()).is_some() => continue,
                // The extent has just been touched, and goes back to the policy once it is mapped.
                Unit::Extent(_) if phase == Phase::Mapping => continue,
                Unit::Page(_) => self.budget.reclaiming += 1,
                Unit::Extent(extent) => self.deactivate(extent),
            }
            let is_mapped = phase == Phase::Resident;
            if is_mapped {
                self.slot_mut(unit).phase = Phase::Unmapping;
            }
            return Some((unit, is_mapped));
        }
    }

    /// Lets the caller unmap and park a `unit` that is no victim, to learn whether it is in use.
    /// Returns false if the unit is not resident, or is being merged.
    pub(in crate::pager) fn begin_park(&mut self, unit: Unit) -> bool {
        if self.phase(unit) != Some(Phase::Resident) {
            return false;
        }
        if let Unit::Page(page) = unit {
            if self.whole(page.extent()).is_some() {
                return false;
            }
            // Any parked page may be written back and freed, so it counts as being reclaimed.
            self.remove_from_list(unit);
            self.budget.reclaiming += 1;
        }
        self.slot_mut(unit).phase = Phase::Unmapping;
        true
    }

    /// Parks a `unit` that has been unmapped. The caller keeps its contents.
    pub(in crate::pager) fn finish_unmap(&mut self, unit: Unit) {
        self.slot_mut(unit).phase = Phase::Parked;
        if let Unit::Extent(extent) = unit {
            self.whole_mut(extent).phase_since = self.now;
        }
    }

    /// Makes a `unit` that could not be unmapped resident again, and returns it to the policy.
    pub(in crate::pager) fn abort_unmap(&mut self, unit: Unit) {
        // A part of the unit may have been moved out and back.
        self.mark_unit_writable(unit);
        self.remove_from_list(unit);
        if let Unit::Page(_) = unit {
            self.budget.reclaiming -= 1;
        }
        self.finish_unpark(unit);
    }

    /// Lets the caller map a parked `unit` again. `touched` is the page whose fault asks for that,
    /// if there is one.
    pub(in crate::pager) fn begin_unpark(&mut self, unit: Unit, touched: Option<Page>) {
        self.mark_unit_writable(unit);
        let slot = self.slot_mut(unit);
        let was_inactive = slot.list == List::Inactive;
        slot.phase = Phase::Mapping;
        slot.is_hot = touched.is_some();
        let Unit::Extent(extent) = unit else {
            self.budget.reclaiming -= 1;
            return;
        };
        let whole = self.whole_mut(extent);
        let was_idle = mem::take(&mut whole.is_idle);
        whole.is_clean = false;
        whole.marker = None;
        if was_idle {
            self.counts.idle -= EXTENT_PAGES;
        } else if was_inactive && touched.is_some_and(|page| !is_near_edge(page)) {
            self.density.record_reactivation();
        }
        if was_inactive {
            self.remove_from_list(unit);
        }
        // Where extents must make way for single pages, one touched page does not speak for its 511
        // neighbours.
        let is_dense =
            !self.is_oversubscribed() || self.entry_mut(extent).history.is_proved_dense();
        self.slot_mut(unit).is_hot &= is_dense && !was_idle;
    }

    /// Makes a `unit` that has been mapped again resident, and gives it to the policy if it is on
    /// no list.
    pub(in crate::pager) fn finish_unpark(&mut self, unit: Unit) {
        let slot = self.slot_mut(unit);
        slot.phase = Phase::Resident;
        if slot.list == List::None {
            let is_hot = slot.is_hot;
            let distance = self.budget.capacity() / REACTIVATION_DISTANCE_DIVISOR;
            self.admit(unit, is_hot, is_hot.then_some(distance));
        }
        if let Unit::Extent(extent) = unit {
            let now = self.now;
            let whole = self.whole_mut(extent);
            whole.phase_since = now;
            whole.is_awaited = false;
        }
    }

    /// Returns the oldest parked extent on the inactive list for which no fault is waiting. Unless
    /// `force` is set, returns `None` while that extent's second chance lasts.
    pub(in crate::pager) fn eviction_candidate(&self, force: bool) -> Option<Extent> {
        let is_evictable = |extent: &Extent| {
            self.phase(Unit::Extent(*extent)) == Some(Phase::Parked) && !self.is_awaited(*extent)
        };
        let extent = self.inactive.iter(INACTIVE_QUEUE).map(Extent).find(is_evictable)?;
        let whole = self.whole(extent)?;
        let is_due = whole.is_idle
            || self.inactive.len(INACTIVE_QUEUE) > self.inactive_target()
            || self.admitted_since(whole.inactive_since) > self.inactive_target() * EXTENT_PAGES;
        (is_due || force).then_some(extent)
    }

    /// Lets the caller read a parked `unit`, to write it back.
    pub(in crate::pager) fn begin_writeback(&mut self, unit: Unit) {
        self.slot_mut(unit).phase = Phase::Writing;
    }

    /// Leaves `unit` parked after [`Self::begin_writeback`]. `is_clean` says that all of an extent
    /// has been found or made equal to its stored copy.
    pub(in crate::pager) fn finish_writeback(&mut self, unit: Unit, is_clean: bool) {
        self.slot_mut(unit).phase = Phase::Parked;
        if let Unit::Extent(extent) = unit {
            self.whole_mut(extent).is_clean |= is_clean;
        }
    }

    /// Like [`Self::begin_writeback`], for an `extent` that is to be evicted. Returns whether the
    /// extent is known to be clean, and so needs no write-back.
    pub(in crate::pager) fn begin_eviction(&mut self, extent: Extent) -> bool {
        self.begin_writeback(Unit::Extent(extent));
        self.remove_from_list(Unit::Extent(extent));
        self.budget.reclaiming += EXTENT_PAGES;
        self.whole_mut(extent).is_clean
    }

    /// Undoes [`Self::begin_eviction`]: `extent` is parked and inactive again.
    pub(in crate::pager) fn abort_eviction(&mut self, extent: Extent, is_clean: bool) {
        self.finish_writeback(Unit::Extent(extent), is_clean);
        self.budget.reclaiming -= EXTENT_PAGES;
        self.deactivate(extent);
    }

    /// Records whether the eviction of `extent` had nothing to write, for the policy to hear at the
    /// extent's next admission.
    pub(in crate::pager) fn set_was_read_only(&mut self, extent: Extent, was_read_only: bool) {
        self.entry_mut(extent).was_read_only = was_read_only;
    }

    /// Returns whether `extent` is one unit for which a fault is waiting.
    pub(in crate::pager) fn is_awaited(&self, extent: Extent) -> bool {
        self.whole(extent).is_some_and(|whole| whole.is_awaited)
    }

    /// Makes `unit` absent. Its stored copy must be current. The caller has freed a page's RAM, and
    /// keeps an extent's frame as a spare.
    pub(in crate::pager) fn finish_eviction(&mut self, unit: Unit) {
        if let Unit::Extent(extent) = unit {
            // An extent that was inactive only for a moment had no chance to be touched.
            let inactive_since = self.whole_mut(extent).inactive_since;
            if self.admitted_since(inactive_since) >= EXTENT_PAGES / 2 {
                self.density.record_untouched_victim();
            }
        }
        let pages = u32::try_from(unit.page_count()).expect("a unit has few pages");
        self.eviction_clock = (self.eviction_clock + pages) % EVICTION_CLOCK_MODULUS;
        // A clock that has just wrapped around must not pass for `NOT_EVICTED`.
        self.remove_slot(unit, self.eviction_clock.max(1));
        match unit {
            Unit::Page(_) => self.budget.finish_reclaim(1),
            Unit::Extent(_) => self.budget.add_spare(),
        }
    }
}
