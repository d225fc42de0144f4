//! The table's side of the scans that the sampler, the cleaner and a migration make over the cache,
//! to find what is idle, dirty or hot.

use std::mem;
use std::ops::Bound;

use super::{CacheTable, List, Phase, Tick, Unit, extent_pages_if};
use crate::Page;
use crate::extent::{EXTENT_PAGES, Extent, PageMask};

/// The number of slots that [`CacheTable::random_page`] tries before it gives up.
const RANDOM_PAGE_ATTEMPTS: usize = 8;

impl CacheTable {
    /// Iterates in ascending order over the extents of which anything is cached. It starts behind
    /// `after`, or at the beginning if that is `None`.
    pub(in crate::pager) fn cached_extents(
        &self,
        after: Option<Extent>,
    ) -> impl Iterator<Item = Extent> {
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        self.cached.range((start, Bound::Unbounded)).copied()
    }

    /// Returns how long `extent` has been in `phase`, or `None` unless it is one unit in that
    /// phase.
    pub(in crate::pager) fn time_in_phase(&self, extent: Extent, phase: Phase) -> Option<Tick> {
        if self.phase(Unit::Extent(extent)) != Some(phase) {
            return None;
        }
        Some(self.now.wrapping_sub(self.whole(extent)?.phase_since))
    }

    /// Marks a parked `extent` as not in use, so that it is evicted without a second chance.
    /// Returns false if it was marked already.
    pub(in crate::pager) fn mark_idle(&mut self, extent: Extent) -> bool {
        let was_idle = mem::replace(&mut self.whole_mut(extent).is_idle, true);
        if was_idle {
            return false;
        }
        self.counts.idle += EXTENT_PAGES;
        if self.slot_mut(Unit::Extent(extent)).list != List::Inactive {
            self.deactivate(extent);
        }
        true
    }

    /// Returns whether `extent` is one unit that is not known to be a huge page, and that no thread
    /// has tried to collapse into one.
    pub(in crate::pager) fn needs_collapse(&self, extent: Extent) -> bool {
        self.whole(extent).is_some_and(|whole| whole.is_huge.is_none())
    }

    /// Records whether `extent` is a huge page, where `None` leaves it to be collapsed. Does
    /// nothing unless the extent is still one filled unit.
    pub(in crate::pager) fn set_huge(&mut self, extent: Extent, is_huge: Option<bool>) {
        if self.is_filled_whole(extent) {
            self.entry_mut(extent).has_page_table = is_huge != Some(true);
            let was_huge = mem::replace(&mut self.whole_mut(extent).is_huge, is_huge);
            self.counts.huge += extent_pages_if(is_huge == Some(true));
            self.counts.huge -= extent_pages_if(was_huge == Some(true));
        }
    }

    /// Returns whether `extent` is one unit whose fill has finished.
    pub(in crate::pager) fn is_filled_whole(&self, extent: Extent) -> bool {
        self.whole(extent).is_some_and(|whole| whole.digests.is_some())
    }

    /// Picks a resident single page uniformly at random. May return `None` if few slots hold one.
    pub(in crate::pager) fn random_page(&self, rng: &mut fastrand::Rng) -> Option<Page> {
        (0..RANDOM_PAGE_ATTEMPTS).find_map(|_| {
            let slot = rng.choice(&self.slots).filter(|slot| slot.phase == Phase::Resident)?;
            if let Unit::Page(page) = slot.unit { Some(page) } else { None }
        })
    }

    /// Returns the pages in `mask` whose contents are in local RAM, mapped or not.
    fn in_ram(&self, extent: Extent, mask: PageMask) -> PageMask {
        let has_contents = |phase| !matches!(phase, Phase::Filling | Phase::Cancelled);
        self.filter_by_phase(extent, mask, has_contents)
    }

    /// Returns the pages in `mask` that are in local RAM, and could differ from their stored
    /// copies.
    pub(in crate::pager) fn maybe_dirty(&self, extent: Extent, mask: PageMask) -> PageMask {
        if self.whole(extent).is_some_and(|whole| whole.is_clean) {
            return PageMask::EMPTY;
        }
        self.in_ram(extent, mask)
    }

    /// Returns the units that hold the pages in `mask`, each with its part of the mask.
    fn units(&self, extent: Extent, mask: PageMask) -> Vec<(Unit, PageMask)> {
        if self.is_filled_whole(extent) {
            return Vec::from_iter((!mask.is_empty()).then_some((Unit::Extent(extent), mask)));
        }
        self.singles(extent, mask)
            .map(|(subpage, _)| (Unit::Page(extent.page(subpage)), PageMask::from_iter([subpage])))
            .collect()
    }

    /// Counts one sweep of the cleaner for the units of `extent`, and returns the pages that the
    /// cleaner should examine in this sweep.
    pub(in crate::pager) fn due_for_cleaning(&mut self, extent: Extent) -> PageMask {
        // Parked single pages are skipped: they are about to be written anyway, or are samples.
        let is_parked_whole = self.phase(Unit::Extent(extent)) == Some(Phase::Parked);
        let is_eligible = |phase| is_parked_whole || phase == Phase::Resident;
        let eligible = self.filter_by_phase(extent, PageMask::FULL, is_eligible);
        let mut due = PageMask::EMPTY;
        for (unit, mask) in self.units(extent, self.maybe_dirty(extent, eligible)) {
            if self.slot_mut(unit).backoff.count_sweep() {
                due = due | mask;
            }
        }
        due
    }

    /// Records that of the `examined` pages, those in `dirty` differ from their stored copies.
    /// Returns the pages to write back, with the aim that at most `max_dirty` pages stay dirty.
    pub(in crate::pager) fn plan_cleaning(
        &mut self,
        extent: Extent,
        examined: PageMask,
        dirty: PageMask,
        max_dirty: usize,
    ) -> PageMask {
        let mut to_write = PageMask::EMPTY;
        for (unit, mask) in self.units(extent, examined) {
            let dirty_elsewhere = self.counts.dirty - usize::from(self.slot_mut(unit).dirty_pages);
            let mut dirty_here = (mask & dirty).count();
            let is_over_limit = dirty_elsewhere + dirty_here > max_dirty;
            let slot = self.slot_mut(unit);
            if slot.backoff.should_clean(dirty_here > 0, is_over_limit) {
                to_write = to_write | (mask & dirty);
                dirty_here = 0;
            }
            slot.dirty_pages = dirty_here.try_into().expect("an extent has few pages");
            self.counts.dirty = dirty_elsewhere + dirty_here;
        }
        to_write
    }

    /// Returns whether `extent` is one unit that may be dirty, and that the cleaner has not seen
    /// being dirtied again and again.
    pub(in crate::pager) fn is_worth_cleaning(&self, extent: Extent) -> bool {
        self.whole(extent).is_some_and(|whole| {
            let is_redirtied = self.slots[whole.slot as usize].backoff.is_redirtied();
            whole.digests.is_some() && !whole.is_clean && !is_redirtied
        })
    }

    /// Returns the single pages of `extent` that are known to be in use: those that refaulted at
    /// once, that keep being dirtied, or that are among the last `recent` pages admitted.
    pub(in crate::pager) fn hot_pages(&self, extent: Extent, recent: usize) -> PageMask {
        let is_hot = |subpage: &usize| {
            self.slot(Unit::Page(extent.page(*subpage))).is_some_and(|slot| {
                slot.is_hot
                    || slot.backoff.is_redirtied()
                    || self.admitted_since(slot.timestamp) < recent
            })
        };
        self.singles(extent, PageMask::FULL).map(|(subpage, _)| subpage).filter(is_hot).collect()
    }

    /// Returns the pages of `extent` that are in local RAM, or none if the extent is idle.
    pub(in crate::pager) fn active_pages(&self, extent: Extent) -> PageMask {
        if self.whole(extent).is_some_and(|whole| whole.is_idle) {
            return PageMask::EMPTY;
        }
        self.in_ram(extent, PageMask::FULL)
    }
}
