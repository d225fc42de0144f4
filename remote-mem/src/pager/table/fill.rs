//! The transitions from absent to resident.
//!
//! A single page goes through `begin_fill`, `begin_map` and `finish_fill`. An extent goes through
//! `queue_fill`, `begin_extent_fill`, `begin_extent_map` and `finish_extent_fill`, which also
//! *merges* the extent's resident single pages into it.

use std::mem;

use super::{
    CacheTable, EVICTION_CLOCK_MODULUS, ExtentEntry, List, NOT_EVICTED, Origin, Phase, Unit,
};
use crate::Page;
use crate::extent::{EXTENT_PAGES, Extent, PageMask};
use crate::pager::digest::{Digest, ExtentDigests};
use crate::pager::window::Window;

/// A unit is hot if its refault distance is at most the cache's capacity divided by this.
const HOT_DISTANCE_DIVISOR: usize = 32;

/// What a fetcher must do to fill an extent. Pages in neither mask are zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::pager) struct ExtentFill {
    /// The pages to read from their bricks.
    pub(in crate::pager) fetch: PageMask,
    /// The pages that are resident as single pages, and are to be merged.
    pub(in crate::pager) resident: PageMask,
    /// Whether the fill was charged to a spare frame, which the fetcher must then use.
    pub(in crate::pager) uses_spare: bool,
    /// Whether small pages may have left a kernel page table at the extent's address.
    pub(in crate::pager) has_page_table: bool,
}

/// The result of [`CacheTable::begin_extent_fill`].
pub(in crate::pager) enum FillStart {
    /// The fill has begun.
    Ready(ExtentFill),
    /// Some of the extent's single pages are parked, or on their way in or out.
    Busy,
    /// The cache has no space for a frame.
    NoSpace,
    /// Some of the extent has been invalidated since it was queued.
    Cancelled,
}

impl CacheTable {
    /// Returns the number of pages evicted since `evicted_at`, or `None` for [`NOT_EVICTED`].
    fn refault_distance(&self, evicted_at: u32) -> Option<usize> {
        let distance = self.eviction_clock.wrapping_sub(evicted_at) % EVICTION_CLOCK_MODULUS;
        (evicted_at != NOT_EVICTED).then_some(distance as usize)
    }

    /// Accounts for a `unit` that has just been filled, of which `fetched` pages came from bricks,
    /// and hands it to the policy.
    fn record_arrival(&mut self, unit: Unit, on_demand: bool, fetched: usize) {
        let evicted_at = self.slot_mut(unit).timestamp;
        let distance = self.refault_distance(evicted_at);
        if let Some(distance) = distance {
            self.miss_curve.record(distance, fetched);
        }
        let pages = u32::try_from(unit.page_count()).expect("a unit has few pages");
        self.admission_clock = self.admission_clock.wrapping_add(pages);
        self.density.record_admission(unit.page_count());
        let hot_distance = self.budget.capacity() / HOT_DISTANCE_DIVISOR;
        let now = self.admission_clock;
        let slot = self.slot_mut(unit);
        slot.timestamp = now;
        slot.is_hot = on_demand && distance.is_some_and(|distance| distance <= hot_distance);
        self.admit(unit, on_demand, distance);
    }

    /// Starts to fill a single `page`. Returns false if it is not absent, or if there is no space.
    pub(in crate::pager) fn begin_fill(&mut self, page: Page) -> bool {
        if self.lookup(page).is_some() || !self.budget.try_charge_page() {
            return false;
        }
        self.add_slot(Unit::Page(page), Phase::Filling);
        true
    }

    /// Lets the caller map a `page` whose contents have arrived, and returns where they came from.
    /// Returns `None`, and ends the fill, if the page has been invalidated meanwhile.
    pub(in crate::pager) fn begin_map(&mut self, page: Page) -> Option<Origin> {
        if self.phase(Unit::Page(page)) == Some(Phase::Cancelled) {
            self.abort_fill(page);
            return None;
        }
        self.slot_mut(Unit::Page(page)).phase = Phase::Mapping;
        self.mark_unit_writable(Unit::Page(page));
        Some(self.origin(page))
    }

    /// Makes a `page` that has been mapped resident. `digest` is that of its stored copy, if known.
    /// `on_demand` is true for a page that a fault asked for, and false for a prefetched one.
    pub(in crate::pager) fn finish_fill(
        &mut self,
        page: Page,
        digest: Option<Digest>,
        on_demand: bool,
    ) {
        let slot = self.slot_mut(Unit::Page(page));
        slot.phase = Phase::Resident;
        slot.digest = digest;
        self.record_arrival(Unit::Page(page), on_demand, usize::from(digest.is_some()));
        if self.pending.contains(page) {
            self.pending.set(page, false);
            self.counts.pending -= 1;
        }
    }

    /// Ends the fill of a `page` that will not be mapped. The page is absent again.
    pub(in crate::pager) fn abort_fill(&mut self, page: Page) {
        self.remove_slot(Unit::Page(page), NOT_EVICTED);
        self.budget.uncharge(1);
    }

    /// Returns whether `extent` could become one unit, and is not one yet.
    fn can_queue(&self, extent: Extent) -> bool {
        self.budget.can_queue()
            && extent.pages().end <= self.region_pages
            && self.whole(extent).is_none()
            && (self.counts.pending == 0 || self.pending.mask(extent).is_empty())
    }

    /// Queues all of `extent` for a fetcher, and returns whether [`Self::can_queue`] allowed that.
    /// From now on none of its pages is fetched singly.
    ///
    /// An extent that is queued `on_demand` goes to the front of the queue. One with a `marker`
    /// arrives parked, unless a fault is waiting for it by then.
    pub(in crate::pager) fn queue_fill(
        &mut self,
        extent: Extent,
        on_demand: bool,
        marker: Option<Window>,
    ) -> bool {
        if !self.can_queue(extent) {
            return false;
        }
        self.add_slot(Unit::Extent(extent), Phase::Queued);
        let whole = self.whole_mut(extent);
        whole.on_demand = on_demand;
        whole.marker = marker;
        self.budget.queued_extents += 1;
        self.budget.expects_extents = true;
        if on_demand {
            self.fill_queue.push_front(extent);
        } else {
            self.fill_queue.push_back(extent);
        }
        true
    }

    /// Like [`Self::queue_fill`], but the caller is the fetcher, and no further extent is expected.
    pub(in crate::pager) fn queue_fill_for_caller(&mut self, extent: Extent) -> bool {
        let expected_extents = self.budget.expects_extents;
        let is_queued = self.queue_fill(extent, false, None);
        if is_queued {
            self.fill_queue.pop_back();
        }
        self.budget.expects_extents = expected_extents;
        is_queued
    }

    /// Records that a fault is waiting for `extent`, which must be one unit, and moves the extent
    /// to the front of the fill queue if it is there. Takes and returns its read-ahead marker.
    pub(in crate::pager) fn mark_awaited(&mut self, extent: Extent) -> Option<Window> {
        let whole = self.whole_mut(extent);
        let marker = whole.marker.take();
        let was_awaited = mem::replace(&mut whole.is_awaited, true);
        if !was_awaited
            && let Some(position) = self.fill_queue.iter().position(|queued| *queued == extent)
        {
            self.fill_queue.remove(position);
            self.fill_queue.push_front(extent);
        }
        marker
    }

    pub(in crate::pager) fn has_queued_fills(&self) -> bool {
        !self.fill_queue.is_empty()
    }

    /// Takes the next extent to fetch. The caller must begin its fill, or abort it.
    pub(in crate::pager) fn pop_queued_fill(&mut self) -> Option<Extent> {
        self.fill_queue.pop_front()
    }

    /// Tries to move a queued `extent` to [`Phase::Filling`], and to charge a frame for it. Nothing
    /// changes unless the result is [`FillStart::Ready`].
    pub(in crate::pager) fn begin_extent_fill(&mut self, extent: Extent) -> FillStart {
        if self.phase(Unit::Extent(extent)) == Some(Phase::Cancelled) {
            return FillStart::Cancelled;
        }
        if self.singles(extent, PageMask::FULL).any(|(_, phase)| phase != Phase::Resident) {
            return FillStart::Busy;
        }
        let Some(uses_spare) = self.budget.try_charge_frame() else { return FillStart::NoSpace };
        self.slot_mut(Unit::Extent(extent)).phase = Phase::Filling;
        let resident: PageMask =
            self.singles(extent, PageMask::FULL).map(|(subpage, _)| subpage).collect();
        FillStart::Ready(ExtentFill {
            fetch: self.stored.mask(extent) & !resident,
            resident,
            uses_spare,
            has_page_table: self.entry_mut(extent).has_page_table,
        })
    }

    /// Ends the fill of an `extent` that will not be mapped. Its single pages stay as they are. If
    /// the fill `had_begun`, the caller must have freed its frame.
    pub(in crate::pager) fn abort_extent_fill(&mut self, extent: Extent, had_begun: bool) {
        self.remove_slot(Unit::Extent(extent), NOT_EVICTED);
        if had_begun {
            self.budget.uncharge(EXTENT_PAGES);
        } else {
            self.budget.queued_extents -= 1;
        }
        // The policy may have given up some of the single pages while they could not be evicted.
        let resident =
            self.filter_by_phase(extent, PageMask::FULL, |phase| phase == Phase::Resident);
        for unit in extent.pages_at(resident).map(Unit::Page) {
            if self.slot_mut(unit).list == List::None {
                self.admit(unit, false, None);
            }
        }
    }

    /// Lets the caller map or park an `extent` whose contents have arrived, and returns whether to
    /// park it. Returns `None` if any of the extent has been invalidated meanwhile.
    pub(in crate::pager) fn begin_extent_map(&mut self, extent: Extent) -> Option<bool> {
        let slot = self.slot_mut(Unit::Extent(extent));
        if slot.phase != Phase::Filling {
            return None;
        }
        slot.phase = Phase::Mapping;
        self.mark_unit_writable(Unit::Extent(extent));
        Some(self.whole_mut(extent).marker.is_some())
    }

    /// Completes the `fill` of `extent`, which absorbs its single pages and enters `phase`: either
    /// resident or parked. `digests` are those of the fetched pages.
    pub(in crate::pager) fn finish_extent_fill(
        &mut self,
        extent: Extent,
        fill: &ExtentFill,
        mut digests: Box<ExtentDigests>,
        phase: Phase,
    ) {
        for subpage in fill.resident.iter() {
            let unit = Unit::Page(extent.page(subpage));
            digests[subpage] = self.slot_mut(unit).digest;
            self.remove_slot(unit, NOT_EVICTED);
        }
        self.budget.uncharge(fill.resident.count());
        let entry = self.entry_mut(extent);
        entry.page_words = None;
        entry.history.record_merge(fill.resident == PageMask::FULL);
        let now = self.now;
        let whole = self.whole_mut(extent);
        whole.digests = Some(digests);
        whole.phase_since = now;
        whole.is_clean = phase == Phase::Parked && fill.resident.is_empty();
        whole.is_awaited &= phase == Phase::Parked;
        let on_demand = whole.on_demand;
        self.counts.whole += EXTENT_PAGES;
        self.slot_mut(Unit::Extent(extent)).phase = phase;
        self.record_arrival(Unit::Extent(extent), on_demand, fill.fetch.count());
    }

    /// Records a miss of `page` that is part of no stream. Returns whether the page's extent is
    /// used densely enough to be fetched whole.
    pub(in crate::pager) fn record_random_miss(&mut self, page: Page) -> bool {
        let entry = self.entries[page.extent().index()].get_or_insert_default();
        self.density.record_miss(&mut entry.history)
    }

    /// Returns whether more extents are in use than the cache could hold whole.
    pub(in crate::pager) fn is_oversubscribed(&self) -> bool {
        self.density.is_oversubscribed()
    }

    /// Returns whether nothing speaks against fetching all of `extent` at its first miss.
    ///
    /// An extent that is missed soon after its eviction does not qualify. Otherwise the few pages
    /// that one instruction needs could keep evicting each other, by bringing in their extents.
    pub(in crate::pager) fn is_presumed_dense(&self, extent: Extent) -> bool {
        let is_dense = |entry: &ExtentEntry| {
            let distance = self.refault_distance(entry.evicted_at);
            let is_recent = distance.is_some_and(|distance| distance < self.budget.capacity());
            !entry.history.is_sparse() && !is_recent
        };
        !self.is_oversubscribed() && self.entry(extent).is_none_or(is_dense)
    }

    /// Returns whether every page of `extent` has a slot of its own.
    pub(in crate::pager) fn has_all_singles(&self, extent: Extent) -> bool {
        self.entry(extent).is_some_and(|entry| entry.singles == PageMask::FULL)
    }
}
