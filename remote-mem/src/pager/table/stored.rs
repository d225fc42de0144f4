//! What the bricks hold, and dropping what the cache holds. Dropping part of an extent splits it.

use std::collections::BTreeMap;

use super::{Origin, Phase, Table, Unit};
use crate::extent::{Extent, Mask};
use crate::pager::digest::Digest;
use crate::{Page, PageSet};

/// What is known of a cached page's copy on its bricks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::pager) enum StoredCopy {
    Zeros,
    Known(Digest),
    Unknown,
}

impl StoredCopy {
    /// Whether it equals the contents with this `digest`, where `None` is zeros.
    pub(in crate::pager) fn equals(self, digest: Option<Digest>) -> bool {
        self == digest.map_or(Self::Zeros, Self::Known)
    }
}

impl Table {
    /// Where `page` is while it is absent.
    pub(in crate::pager) fn origin(&self, page: Page) -> Origin {
        if self.counts.pending > 0 && self.pending.contains(page) {
            Origin::Source
        } else if self.stored.contains(page) {
            Origin::Brick
        } else {
            Origin::Zeros
        }
    }

    /// Whether `page` is absent, and its current contents are on its bricks.
    pub(in crate::pager) fn is_on_brick(&self, page: Page) -> bool {
        self.holder(page).is_none() && self.origin(page) == Origin::Brick
    }

    pub(in crate::pager) fn stored_copy(&self, page: Page) -> StoredCopy {
        if !self.stored.contains(page) {
            return StoredCopy::Zeros;
        }
        let of_extent = || self.whole(page.extent())?.digests.as_ref()?[page.place()];
        let digest = self.slot(Unit::Page(page)).map_or_else(of_extent, |slot| slot.digest);
        digest.map_or(StoredCopy::Unknown, StoredCopy::Known)
    }

    /// Records what the bricks hold of `page`, if the page is cached.
    pub(in crate::pager) fn set_digest(&mut self, page: Page, digest: Option<Digest>) {
        if self.index(Unit::Page(page)).is_some() {
            self.slot_mut(Unit::Page(page)).digest = digest;
        } else if let Some(entry) = &mut self.entries[page.extent().index()]
            && let Some(digests) = entry.whole.as_mut().and_then(|whole| whole.digests.as_mut())
        {
            digests[page.place()] = digest;
        }
    }

    fn set_stored_places(&mut self, extent: Extent, places: Mask, is_stored: bool) {
        let before = self.stored.mask(extent);
        let after = if is_stored { before | places } else { before & !places };
        self.stored.set_mask(extent, after);
        self.counts.stored = self.counts.stored + after.count() - before.count();
    }

    fn note_changes(&mut self, extent: Extent, places: Mask) {
        if let Some(changed) = self.changed.as_mut().filter(|_| !places.is_empty()) {
            let noted = changed.entry(extent).or_default();
            *noted = *noted | places;
        }
    }

    /// Takes the `digests` of some places in `extent`, where `None` is zeros. Returns the places
    /// that the bricks must be sent.
    ///
    /// Nothing is known of their stored copies until [`Self::finish_write`]. A write that is not
    /// acknowledged may have landed or not, and a page that then returns to its earlier value must
    /// not pass for unchanged.
    pub(in crate::pager) fn begin_write(
        &mut self,
        extent: Extent,
        digests: &[(usize, Option<Digest>)],
    ) -> Mask {
        let differs = |(place, digest): &&_| !self.stored_copy(extent.page(*place)).equals(*digest);
        let places = Mask::from_iter(digests.iter().filter(differs).map(|(place, _)| *place));
        places.places().for_each(|place| self.set_digest(extent.page(place), None));
        self.set_stored_places(extent, places, true);
        self.note_changes(extent, places);
        places
    }

    /// Takes note that every replica holds the contents with these `digests`.
    pub(in crate::pager) fn finish_write(
        &mut self,
        extent: Extent,
        digests: &[(usize, Option<Digest>)],
    ) {
        digests.iter().for_each(|&(place, digest)| self.set_digest(extent.page(place), digest));
        let zeros = digests.iter().filter(|(_, digest)| digest.is_none()).map(|(place, _)| *place);
        self.set_stored_places(extent, zeros.collect(), false);
    }

    /// Says where `places` of `extent` are while absent. It leaves what is cached of them as it is.
    pub(in crate::pager) fn set_origin(&mut self, extent: Extent, places: Mask, origin: Origin) {
        // For a pending page the brick holds something older.
        self.set_stored_places(extent, places, origin != Origin::Zeros);
        let before = self.pending.mask(extent);
        let after = if origin == Origin::Source { before | places } else { before & !places };
        self.pending.set_mask(extent, after);
        self.counts.pending = self.counts.pending + after.count() - before.count();
        self.note_changes(extent, places);
    }

    /// Turns a resident extent into 512 single pages, which stay mapped.
    fn split(&mut self, extent: Extent) {
        let digests = self.whole_mut(extent).digests.clone().expect("it has been filled");
        self.remove_slot(Unit::Extent(extent), 0);
        self.entry_mut(extent).history.split();
        for (place, digest) in digests.into_iter().enumerate() {
            let (unit, now) = (Unit::Page(extent.page(place)), self.admissions);
            self.add_slot(unit, Phase::Resident);
            let slot = self.slot_mut(unit);
            (slot.digest, slot.time) = (digest, now);
            self.admit(unit, false, None);
        }
    }

    /// Gives `places` of `extent` a new `origin`, and cancels their fills. Returns the units that
    /// hold them, which are in [`Phase::Unmapping`] now, and which the caller must free and pass to
    /// [`Self::finish_forget`].
    ///
    /// No other thread may own a unit that holds any of them, and the extent may be parked only if
    /// all of it is meant.
    pub(in crate::pager) fn forget(
        &mut self,
        extent: Extent,
        places: Mask,
        origin: Origin,
    ) -> Vec<Unit> {
        self.set_origin(extent, places, origin);
        let whole = Unit::Extent(extent);
        if places != Mask::FULL && self.phase(whole) == Some(Phase::Resident) {
            self.split(extent);
        }
        let singles = self.singles(extent, places).map(|(place, _)| Unit::Page(extent.page(place)));
        let mut units = Vec::from_iter(singles.chain(self.phase(whole).map(|_| whole)));
        units.retain(|&unit| {
            let phase = self.slot_mut(unit).phase;
            let is_held = matches!(phase, Phase::Resident | Phase::Parked);
            if is_held {
                self.unlist(unit);
                let is_leaving = phase == Phase::Parked && unit != whole;
                self.room.leaving += if is_leaving { 0 } else { unit.pages() };
            }
            self.slot_mut(unit).phase = if is_held { Phase::Unmapping } else { Phase::Cancelled };
            is_held
        });
        units
    }

    pub(in crate::pager) fn finish_forget(&mut self, unit: Unit) {
        self.remove_slot(unit, 0);
        self.room.finish_leaving(unit.pages());
    }

    /// Whether a discard of `extent` would change anything.
    pub(in crate::pager) fn is_in_use(&self, extent: Extent) -> bool {
        self.cached.contains(&extent) || !self.stored.mask(extent).is_empty()
    }

    pub(in crate::pager) fn stored(&self) -> &PageSet {
        &self.stored
    }

    pub(in crate::pager) fn set_stored(&mut self, stored: PageSet) {
        self.counts.stored = stored.count();
        self.stored = stored;
    }

    pub(in crate::pager) fn pending(&self) -> &PageSet {
        &self.pending
    }

    /// Returns the changes noted so far, and goes on noting them if it is told to `keep_noting`.
    pub(in crate::pager) fn take_changes(&mut self, keep_noting: bool) -> BTreeMap<Extent, Mask> {
        std::mem::replace(&mut self.changed, keep_noting.then(BTreeMap::new)).unwrap_or_default()
    }
}
