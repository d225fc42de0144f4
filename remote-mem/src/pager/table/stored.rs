//! What the bricks hold of each page, and invalidating what the cache holds.
//!
//! Invalidating a part of a whole extent *splits* the extent into single pages.

use std::collections::BTreeMap;
use std::mem;

use super::{CacheTable, NOT_EVICTED, Origin, Phase, Unit};
use crate::extent::{Extent, PageMask};
use crate::pager::digest::{Digest, SubpageDigest};
use crate::{Page, PageSet};

/// What is known of a cached page's copy on its bricks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::pager) enum StoredCopy {
    Zeros,
    Known(Digest),
    /// The bricks may hold anything, so the page counts as dirty.
    Unknown,
}

impl StoredCopy {
    /// Returns whether the stored copy is known to have this `digest`, where `None` means zeros.
    pub(in crate::pager) fn matches(self, digest: Option<Digest>) -> bool {
        self == digest.map_or(Self::Zeros, Self::Known)
    }
}

impl CacheTable {
    /// Returns where the contents of `page` come from while it is absent.
    pub(in crate::pager) fn origin(&self, page: Page) -> Origin {
        if self.counts.pending > 0 && self.pending.contains(page) {
            Origin::Source
        } else if self.stored.contains(page) {
            Origin::Brick
        } else {
            Origin::Zeros
        }
    }

    /// Returns whether `page` is absent, and its current contents are on its bricks.
    pub(in crate::pager) fn is_only_on_brick(&self, page: Page) -> bool {
        self.lookup(page).is_none() && self.origin(page) == Origin::Brick
    }

    /// Returns what is known of the copy of `page` on its bricks.
    pub(in crate::pager) fn stored_copy(&self, page: Page) -> StoredCopy {
        if !self.stored.contains(page) {
            return StoredCopy::Zeros;
        }
        let digest = match self.slot(Unit::Page(page)) {
            Some(slot) => slot.digest,
            None => {
                self.whole(page.extent()).and_then(|whole| whole.digests.as_ref()?[page.subpage()])
            }
        };
        digest.map_or(StoredCopy::Unknown, StoredCopy::Known)
    }

    /// Records the `digest` of the stored copy of `page`. Does nothing unless the page is cached.
    pub(in crate::pager) fn set_digest(&mut self, page: Page, digest: Option<Digest>) {
        if self.slot_index(Unit::Page(page)).is_some() {
            self.slot_mut(Unit::Page(page)).digest = digest;
        } else if let Some(entry) = &mut self.entries[page.extent().index()]
            && let Some(digests) = entry.whole.as_mut().and_then(|whole| whole.digests.as_mut())
        {
            digests[page.subpage()] = digest;
        }
    }

    /// Adds the pages in `mask` to the set of stored pages, or removes them.
    fn update_stored(&mut self, extent: Extent, mask: PageMask, is_stored: bool) {
        let before = self.stored.mask(extent);
        let after = if is_stored { before | mask } else { before & !mask };
        self.stored.set_mask(extent, after);
        self.counts.stored = self.counts.stored + after.count() - before.count();
    }

    /// Records that the stored copies of the pages in `mask` change, if changes are being tracked.
    fn record_changes(&mut self, extent: Extent, mask: PageMask) {
        if let Some(changed) = &mut self.changed
            && !mask.is_empty()
        {
            let recorded = changed.entry(extent).or_default();
            *recorded = *recorded | mask;
        }
    }

    /// Compares the current `digests` of some pages in `extent` with their stored copies, and
    /// returns the pages that differ, which the caller must send to the bricks.
    ///
    /// Nothing is known of those pages' stored copies until [`Self::finish_store`]. A write that is
    /// not acknowledged may or may not have taken effect, and a page that then returns to its
    /// earlier value must not pass for unchanged.
    pub(in crate::pager) fn begin_store(
        &mut self,
        extent: Extent,
        digests: &[SubpageDigest],
    ) -> PageMask {
        let mut dirty = PageMask::EMPTY;
        for &(subpage, digest) in digests {
            if !self.stored_copy(extent.page(subpage)).matches(digest) {
                dirty.insert(subpage);
            }
        }
        for page in extent.pages_at(dirty) {
            self.set_digest(page, None);
        }
        self.update_stored(extent, dirty, true);
        self.record_changes(extent, dirty);
        dirty
    }

    /// Records that every replica has acknowledged the contents with these `digests`.
    pub(in crate::pager) fn finish_store(&mut self, extent: Extent, digests: &[SubpageDigest]) {
        let mut zeros = PageMask::EMPTY;
        for &(subpage, digest) in digests {
            self.set_digest(extent.page(subpage), digest);
            if digest.is_none() {
                zeros.insert(subpage);
            }
        }
        self.update_stored(extent, zeros, false);
    }

    /// Sets where the pages in `mask` come from while they are absent. Cached copies stay as they
    /// are.
    pub(in crate::pager) fn set_origin(&mut self, extent: Extent, mask: PageMask, origin: Origin) {
        // A pending page counts as stored, because its bricks may hold something older.
        self.update_stored(extent, mask, origin != Origin::Zeros);
        let before = self.pending.mask(extent);
        let after = if origin == Origin::Source { before | mask } else { before & !mask };
        self.pending.set_mask(extent, after);
        self.counts.pending = self.counts.pending + after.count() - before.count();
        self.record_changes(extent, mask);
    }

    /// Turns a resident `extent` into 512 single pages, which stay mapped.
    fn split(&mut self, extent: Extent) {
        let digests = self.whole_mut(extent).digests.clone().expect("the extent has been filled");
        self.remove_slot(Unit::Extent(extent), NOT_EVICTED);
        self.entry_mut(extent).history.record_split();
        // Some kernels drop the write protection of zero pages when they split a huge page.
        self.mark_writable(extent, PageMask::FULL);
        let now = self.admission_clock;
        for (subpage, digest) in digests.into_iter().enumerate() {
            let unit = Unit::Page(extent.page(subpage));
            self.add_slot(unit, Phase::Resident);
            let slot = self.slot_mut(unit);
            slot.digest = digest;
            slot.timestamp = now;
            self.admit(unit, false, None);
        }
    }

    /// Starts to drop the pages in `mask` from the cache: gives them a new `origin`, and cancels
    /// their fills. Returns the units that hold them in RAM, which are now in [`Phase::Unmapping`].
    /// The caller must free each of those, and pass it to [`Self::finish_invalidate`].
    ///
    /// No other thread may own a unit that holds any of the pages, and `extent` may be parked only
    /// if `mask` is full.
    pub(in crate::pager) fn begin_invalidate(
        &mut self,
        extent: Extent,
        mask: PageMask,
        origin: Origin,
    ) -> Vec<Unit> {
        self.set_origin(extent, mask, origin);
        let whole = Unit::Extent(extent);
        if mask != PageMask::FULL && self.phase(whole) == Some(Phase::Resident) {
            self.split(extent);
        }
        let singles =
            self.singles(extent, mask).map(|(subpage, _)| Unit::Page(extent.page(subpage)));
        let mut units = Vec::from_iter(singles.chain(self.phase(whole).map(|_| whole)));
        units.retain(|&unit| {
            let phase = self.slot_mut(unit).phase;
            if !matches!(phase, Phase::Resident | Phase::Parked) {
                self.slot_mut(unit).phase = Phase::Cancelled;
                return false;
            }
            self.remove_from_list(unit);
            // A parked single page counts as being reclaimed already.
            if phase == Phase::Resident || unit == whole {
                self.budget.reclaiming += unit.page_count();
            }
            self.slot_mut(unit).phase = Phase::Unmapping;
            true
        });
        units
    }

    /// Makes a `unit` from [`Self::begin_invalidate`] absent, now that its RAM has been freed.
    pub(in crate::pager) fn finish_invalidate(&mut self, unit: Unit) {
        self.remove_slot(unit, NOT_EVICTED);
        self.budget.finish_reclaim(unit.page_count());
    }

    /// Returns whether any page of `extent` is cached or stored. If none is, it is all zeros.
    pub(in crate::pager) fn has_data(&self, extent: Extent) -> bool {
        self.cached.contains(&extent) || !self.stored.mask(extent).is_empty()
    }

    /// Returns the pages for which the bricks may hold anything but zeros.
    pub(in crate::pager) fn stored(&self) -> &PageSet {
        &self.stored
    }

    pub(in crate::pager) fn set_stored(&mut self, stored: PageSet) {
        self.counts.stored = stored.count();
        self.stored = stored;
    }

    /// Returns the pages that the source of a migration has yet to deliver.
    pub(in crate::pager) fn pending(&self) -> &PageSet {
        &self.pending
    }

    /// Returns the pages whose stored copies may have changed since the last call. Changes are
    /// tracked from now on if `track` is set, and otherwise not.
    pub(in crate::pager) fn take_changes(&mut self, track: bool) -> BTreeMap<Extent, PageMask> {
        mem::replace(&mut self.changed, track.then(BTreeMap::new)).unwrap_or_default()
    }
}
