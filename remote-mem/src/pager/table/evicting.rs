//! From resident to absent, and back from parked.
//!
//! A page that the policy gives up leaves at once. An extent gets a second chance, because losing
//! one that is in use costs far more, and parking it costs next to nothing: it waits on the inactive
//! list, and any access brings it back.

use super::{IN_SLOT, List, Phase, Table, Unit};
use crate::Page;
use crate::extent::{EXTENT_PAGES, Extent};
use crate::pager::read_ahead::is_near_edge;

/// The most extents that are parked for a second chance.
const MAX_INACTIVE: usize = 16;

impl Table {
    /// The extents that the inactive list should keep.
    fn inactive_target(&self) -> usize {
        let share = self.room.capacity() / EXTENT_PAGES / 16;
        if self.is_crowded() { 1 } else { share.clamp(1, MAX_INACTIVE) }
    }

    pub(super) fn deactivate(&mut self, extent: Extent) {
        self.unlist(Unit::Extent(extent));
        self.slot_mut(Unit::Extent(extent)).list = List::Inactive;
        self.whole_mut(extent).inactive_since = self.admissions;
        self.inactive.push(0, extent.0, 0);
    }

    /// Asks the policy for a unit. Returns it, and whether the caller must unmap it, which it must
    /// unless the unit is an extent that is not mapped anyway.
    pub(in crate::pager) fn next_victim(&mut self) -> Option<(Unit, bool)> {
        loop {
            let slot = &mut self.slots[self.replacement.victim()? as usize];
            assert_eq!(slot.list, List::Policy, "the policy chose a slot that it does not have");
            slot.list = List::None;
            let (unit, phase) = (slot.unit, slot.phase);
            match unit {
                // It is being merged, and the extent will take its place.
                Unit::Page(page) if self.whole(page.extent()).is_some() => continue,
                // It has just been touched, and goes back to the policy once it is mapped.
                Unit::Extent(_) if phase == Phase::Mapping => continue,
                Unit::Page(_) => self.room.leaving += 1,
                Unit::Extent(extent) => self.deactivate(extent),
            }
            if phase == Phase::Resident {
                self.slot_mut(unit).phase = Phase::Unmapping;
            }
            return Some((unit, phase == Phase::Resident));
        }
    }

    /// Lets the caller unmap `unit` to see whether it is in use, if it is resident.
    pub(in crate::pager) fn begin_probe(&mut self, unit: Unit) -> bool {
        if self.phase(unit) != Some(Phase::Resident) {
            return false;
        }
        if let Unit::Page(page) = unit {
            if self.whole(page.extent()).is_some() {
                return false;
            }
            self.unlist(unit);
            self.room.leaving += 1;
        }
        self.slot_mut(unit).phase = Phase::Unmapping;
        true
    }

    /// Takes note that `unit` has been unmapped, and that its contents are kept.
    pub(in crate::pager) fn finish_unmap(&mut self, unit: Unit) {
        self.slot_mut(unit).phase = Phase::Parked;
        if let Unit::Extent(extent) = unit {
            self.whole_mut(extent).since = self.now;
        }
    }

    /// Takes note that `unit` stays mapped after all.
    pub(in crate::pager) fn abort_unmap(&mut self, unit: Unit) {
        self.unlist(unit);
        self.room.leaving -= usize::from(matches!(unit, Unit::Page(_)));
        self.finish_unpark(unit);
    }

    /// Lets the caller map a parked `unit` again. `touched` is the page of the access that wants
    /// it, if one does.
    pub(in crate::pager) fn begin_unpark(&mut self, unit: Unit, touched: Option<Page>) {
        let slot = self.slot_mut(unit);
        let was_victim = slot.list == List::Inactive;
        (slot.phase, slot.is_hot) = (Phase::Mapping, touched.is_some());
        let Unit::Extent(extent) = unit else { return self.room.leaving -= 1 };
        let whole = self.whole_mut(extent);
        let was_idle = std::mem::take(&mut whole.is_idle);
        (whole.is_clean, whole.marker) = (false, None);
        if was_idle {
            self.counts.idle -= EXTENT_PAGES;
        } else if was_victim && touched.is_some_and(|page| !is_near_edge(page)) {
            self.density.rescue();
        }
        if was_victim {
            self.unlist(unit);
        }
        // Where extents must make room for pages, one touched page does not speak for its 511
        // neighbours.
        let is_dense = !self.is_crowded() || self.entry_mut(extent).history.is_proved_dense();
        self.slot_mut(unit).is_hot &= is_dense && !was_idle;
    }

    pub(in crate::pager) fn finish_unpark(&mut self, unit: Unit) {
        let slot = self.slot_mut(unit);
        slot.phase = Phase::Resident;
        if let (List::None, is_hot) = (slot.list, slot.is_hot) {
            // To the policy, a second chance that is taken is a very quick refault.
            self.admit(unit, is_hot, is_hot.then_some(self.room.capacity() / 16));
        }
        if let Unit::Extent(extent) = unit {
            let now = self.now;
            let whole = self.whole_mut(extent);
            (whole.since, whole.is_awaited) = (now, false);
        }
    }

    /// The extent that has been inactive for longest, if that has been long enough or it `must` go.
    pub(in crate::pager) fn eviction_candidate(&self, must: bool) -> Option<Extent> {
        let is_parked = |extent: &Extent| {
            self.phase(Unit::Extent(*extent)) == Some(Phase::Parked)
                && self.whole(*extent).is_some_and(|whole| !whole.is_awaited)
        };
        let extent = self.inactive.iter(0).map(Extent).find(is_parked)?;
        let whole = self.whole(extent)?;
        let is_due = whole.is_idle
            || self.inactive.length(0) > self.inactive_target()
            || self.age(whole.inactive_since) > self.inactive_target() * EXTENT_PAGES;
        (is_due || must).then_some(extent)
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

    /// Like [`Self::begin_writeback`], for an extent that is to leave. Returns whether it is clean.
    pub(in crate::pager) fn begin_eviction(&mut self, extent: Extent) -> bool {
        self.begin_writeback(Unit::Extent(extent));
        self.unlist(Unit::Extent(extent));
        self.room.leaving += EXTENT_PAGES;
        self.whole_mut(extent).is_clean
    }

    /// Leaves an extent parked after [`Self::begin_eviction`].
    pub(in crate::pager) fn abort_eviction(&mut self, extent: Extent, is_clean: bool) {
        self.finish_writeback(Unit::Extent(extent), is_clean);
        self.room.leaving -= EXTENT_PAGES;
        self.deactivate(extent);
    }

    /// Notes for the policy whether the eviction of `extent` has found it unchanged.
    pub(in crate::pager) fn set_read_only(&mut self, extent: Extent, is_unchanged: bool) {
        self.entry_mut(extent).was_read_only = is_unchanged;
    }

    pub(in crate::pager) fn is_awaited(&self, extent: Extent) -> bool {
        self.whole(extent).is_some_and(|whole| whole.is_awaited)
    }

    /// Makes `unit` absent, now that its stored copy is current. A page's RAM has been freed, and an
    /// extent's frame is a spare from now on.
    pub(in crate::pager) fn finish_eviction(&mut self, unit: Unit) {
        if let Unit::Extent(extent) = unit {
            let since = self.whole_mut(extent).inactive_since;
            if self.age(since) >= EXTENT_PAGES / 2 {
                self.density.unused_victim();
            }
        }
        self.evictions = (self.evictions + Page::new(unit.pages()).0) % IN_SLOT;
        self.remove_slot(unit, self.evictions.max(1));
        match unit {
            Unit::Page(_) => self.room.finish_leaving(1),
            Unit::Extent(_) => self.room.add_spare(),
        }
    }
}
