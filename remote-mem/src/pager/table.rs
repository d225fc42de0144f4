//! The state of every page, shared by fault, prefetch, eviction, cleaning and discard.
//!
//! ```text
//!            begin_fill           finish_fill            next_victim
//!   absent ─────────────> Filling ───────────> Resident ─────────────> Evicting
//!     ^                      │ discard            │ discard               │ finish_eviction
//!     │     abort_fill       v                    v                       v
//!     └───────────────── Cancelled             absent                  absent
//! ```
//!
//! An absent page is zeros, stored on its brick, or owed by the source of a migration. This module
//! only decides; it does no I/O.

use std::ops::Range;

use super::policy::{Admission, Replacement};
use super::wear::{Tick, Wear};
use super::writer::BATCH;
use crate::{Page, PageSet, Policy};

/// What a slot costs beside its page. It is charged to the cache.
pub(super) const SLOT_OVERHEAD: usize = 64;
/// In `Table::words`, marks the index of a slot. Any other word but 0 is the time of an eviction.
const IN_SLOT: u32 = 1 << 31;

/// A keyed hash of a page. The key never leaves the process, so collisions cannot be sought.
pub(super) type Digest = [u64; 2];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Not mapped yet.
    Filling,
    /// Discarded while filling, so what is on its way must be thrown away. Also a free slot's.
    Cancelled,
    Resident,
    /// On its way to the staging area, or in it.
    Evicting,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    Zeros,
    Brick,
    Source,
}

struct Slot {
    page: Page,
    phase: Phase,
    /// While it fills, the page's word before it got the slot. Then, the count of admissions.
    time: u32,
    /// Whether it was wanted back almost as soon as it was evicted.
    hot: bool,
    /// Of the very bytes that the brick holds, if that is known.
    stored_digest: Option<Digest>,
    wear: Wear,
}

pub(super) struct Table {
    words: Vec<u32>,
    slots: Vec<Slot>,
    free: Vec<u32>,
    capacity: usize,
    /// The slots that may be in use. After the capacity has been cut, it follows that down at half
    /// the pace of eviction, so that faults are served meanwhile.
    ceiling: usize,
    policy: Policy,
    replacement: Box<dyn Replacement>,
    admissions: u32,
    evictions: u32,
    /// Pages for which the brick may hold anything but zeros.
    stored: PageSet,
    owed: PageSet,
    /// During a departure, the pages whose stored copy has been touched.
    changed: Option<PageSet>,
}

impl Table {
    pub(super) fn new(pages: usize) -> Self {
        Self {
            words: vec![0; pages],
            slots: Vec::new(),
            free: Vec::new(),
            capacity: 0,
            ceiling: 0,
            policy: Policy::default(),
            replacement: Policy::default().replacement(),
            admissions: 0,
            evictions: 0,
            stored: PageSet::new(pages),
            owed: PageSet::new(pages),
            changed: None,
        }
    }

    /// Allocates all that `capacity` slots need, so that no fill has to.
    pub(super) fn configure(&mut self, policy: Policy, capacity: usize) {
        self.capacity = capacity.min(self.words.len());
        self.ceiling = self.capacity.max(self.used());
        self.slots.reserve_exact(self.capacity.saturating_sub(self.slots.len()));
        self.free.reserve_exact(self.capacity.saturating_sub(self.free.len()));
        self.replacement.resize(self.capacity);
        if std::mem::replace(&mut self.policy, policy) != policy {
            self.set_replacement(policy.replacement());
        }
    }

    /// Hands the resident pages to `replacement`, in the order in which they came.
    pub(super) fn set_replacement(&mut self, mut replacement: Box<dyn Replacement>) {
        replacement.resize(self.capacity.max(self.slots.len()));
        replacement.resize(self.capacity);
        let mut resident: Vec<_> = self.resident_slots().collect();
        resident.sort_unstable_by_key(|(_, slot)| std::cmp::Reverse(self.age(slot)));
        resident
            .into_iter()
            .for_each(|(index, slot)| replacement.admit(index, Admission::unasked(slot.page)));
        self.replacement = replacement;
    }

    /// How many pages have come in since a resident one.
    fn age(&self, slot: &Slot) -> usize {
        self.admissions.wrapping_sub(slot.time) as usize
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    /// Slots in use, which bounds the pages that are resident.
    pub(super) fn used(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// Whether fewer than `reserve` slots are free while pages could want them.
    pub(super) fn is_short_of(&self, reserve: usize) -> bool {
        self.capacity < self.words.len() && self.used() + reserve > self.capacity
    }

    fn index(&self, page: Page) -> Option<u32> {
        self.words[page.index()].checked_sub(IN_SLOT)
    }

    fn slot(&mut self, page: Page) -> Option<&mut Slot> {
        self.index(page).map(|index| &mut self.slots[index as usize])
    }

    /// `None` if the page is absent.
    pub(super) fn phase(&self, page: Page) -> Option<Phase> {
        self.index(page).map(|index| self.slots[index as usize].phase)
    }

    /// Where the page is while it is absent.
    pub(super) fn origin(&self, page: Page) -> Origin {
        match (self.owed.contains(page), self.stored.contains(page)) {
            (true, _) => Origin::Source,
            (false, true) => Origin::Brick,
            (false, false) => Origin::Zeros,
        }
    }

    /// Gives an absent page a slot, if there is one.
    pub(super) fn begin_fill(&mut self, page: Page) -> bool {
        if self.index(page).is_some() || self.used() >= self.ceiling {
            return false;
        }
        let (phase, time) = (Phase::Filling, self.words[page.index()]);
        let slot =
            Slot { page, phase, time, hot: false, stored_digest: None, wear: Wear::default() };
        let index = self.free.pop().unwrap_or(Page::new(self.slots.len()).0);
        match self.slots.get_mut(index as usize) {
            Some(reused) => *reused = slot,
            None => self.slots.push(slot),
        }
        self.words[page.index()] = IN_SLOT | index;
        true
    }

    /// `wanted` tells a fault from a guess.
    pub(super) fn finish_fill(&mut self, page: Page, stored_digest: Option<Digest>, wanted: bool) {
        let index = self.index(page).expect("a filling page has a slot");
        let slot = &mut self.slots[index as usize];
        (slot.phase, slot.stored_digest) = (Phase::Resident, stored_digest);
        let distance = (self.evictions.wrapping_sub(slot.time) % IN_SLOT) as usize;
        let distance = (slot.time != 0).then_some(distance);
        self.admissions = self.admissions.wrapping_add(1);
        slot.time = self.admissions;
        slot.hot = wanted && distance.is_some_and(|distance| distance <= self.capacity / 32);
        self.replacement.admit(index, Admission { page, wanted, distance });
        self.owed.set(page, false);
    }

    pub(super) fn abort_fill(&mut self, page: Page) {
        self.vacate(page, 0);
    }

    fn vacate(&mut self, page: Page, word: u32) {
        let index = self.index(page).expect("the page has a slot");
        self.slots[index as usize].phase = Phase::Cancelled;
        self.free.push(index);
        self.words[page.index()] = word;
    }

    pub(super) fn next_victim(&mut self) -> Option<Page> {
        let slot = &mut self.slots[self.replacement.victim()? as usize];
        assert_eq!(slot.phase, Phase::Resident, "the policy chose a slot that it does not have");
        slot.phase = Phase::Evicting;
        Some(slot.page)
    }

    pub(super) fn abort_eviction(&mut self, page: Page) {
        let index = self.index(page).expect("an evicting page has a slot");
        self.slots[index as usize].phase = Phase::Resident;
        self.replacement.admit(index, Admission::unasked(page));
    }

    pub(super) fn finish_eviction(&mut self, page: Page) {
        self.evictions = self.evictions % (IN_SLOT - 1) + 1;
        self.vacate(page, self.evictions);
        let lowered =
            self.ceiling.saturating_sub(self.evictions as usize % 2).min(self.used() + BATCH);
        self.ceiling = self.capacity.max(lowered);
    }

    /// Whether the brick must be sent the contents with this digest, where `None` is zeros.
    ///
    /// If so, nothing is known of the brick's copy until [`Self::finish_write`]: a write that is
    /// not acknowledged may have landed or not, and a page that then returns to its earlier value
    /// must not pass for unchanged.
    pub(super) fn begin_write(&mut self, page: Page, digest: Option<Digest>) -> bool {
        let stored = self.stored.contains(page);
        let known = self.slot(page).and_then(|slot| slot.stored_digest);
        if if digest.is_some() { known == digest } else { !stored } {
            return false;
        }
        if let Some(slot) = self.slot(page) {
            slot.stored_digest = None;
        }
        self.stored.set(page, true);
        self.note_change(page);
        true
    }

    pub(super) fn finish_write(&mut self, page: Page, digest: Option<Digest>) {
        if let Some(slot) = self.slot(page) {
            slot.stored_digest = digest;
        }
        self.stored.set(page, digest.is_some());
    }

    fn note_change(&mut self, page: Page) {
        if let Some(changed) = &mut self.changed {
            changed.set(page, true);
        }
    }

    /// Forgets the cached copy of a page that is not evicting. Returns whether it must be unmapped.
    pub(super) fn forget(&mut self, page: Page) -> bool {
        let Some(index) = self.index(page) else { return false };
        let resident = self.slots[index as usize].phase == Phase::Resident;
        if resident {
            self.replacement.remove(index);
            self.vacate(page, 0);
        } else {
            self.slots[index as usize].phase = Phase::Cancelled;
        }
        resident
    }

    /// Says where `pages` are while absent.
    pub(super) fn set_origin(&mut self, pages: Range<usize>, origin: Origin) {
        // For an owed page the brick holds something older.
        self.stored.set_range(pages.clone(), origin != Origin::Zeros);
        self.owed.set_range(pages.clone(), origin == Origin::Source);
        if let Some(changed) = &mut self.changed {
            changed.set_range(pages, true);
        }
    }

    pub(super) fn stored(&self) -> &PageSet {
        &self.stored
    }

    pub(super) fn set_stored(&mut self, stored: PageSet) {
        self.stored = stored;
    }

    pub(super) fn owed(&self) -> &PageSet {
        &self.owed
    }

    /// Returns the changes noted so far, and notes further ones in `next`, if any.
    pub(super) fn swap_changes(&mut self, next: Option<PageSet>) -> Option<PageSet> {
        std::mem::replace(&mut self.changed, next)
    }

    /// The cleaning history of a resident page.
    pub(super) fn wear(&mut self, page: Page) -> Option<&mut Wear> {
        self.slot(page).filter(|slot| slot.phase == Phase::Resident).map(|slot| &mut slot.wear)
    }

    pub(super) fn note_cleaned(&mut self, page: Page, now: Tick) {
        self.wear(page).into_iter().for_each(|wear| wear.cleaned(now));
    }

    fn resident_slots(&self) -> impl Iterator<Item = (u32, &Slot)> {
        (0..).zip(&self.slots).filter(|(_, slot)| slot.phase == Phase::Resident)
    }

    pub(super) fn resident(&self) -> impl Iterator<Item = Page> {
        self.resident_slots().map(|(_, slot)| slot.page)
    }

    /// Resident pages that have proved to be in use, and whether each is written again and again.
    pub(super) fn hot(&self) -> impl Iterator<Item = (Page, bool)> {
        self.resident_slots()
            .filter(|(_, slot)| slot.wear.is_rewritten() || slot.hot)
            .map(|(_, slot)| (slot.page, slot.wear.is_rewritten()))
    }

    /// The resident ones among the last `count` pages that came in.
    pub(super) fn recent(&self, count: usize) -> impl Iterator<Item = Page> {
        self.resident_slots()
            .filter(move |(_, slot)| self.age(slot) < count)
            .map(|(_, slot)| slot.page)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: Page = Page(3);
    const A: Option<Digest> = Some([1, 1]);
    const B: Option<Digest> = Some([2, 2]);

    fn holding(digest: Option<Digest>) -> Table {
        let mut table = Table::new(8);
        table.configure(Policy::Fifo, 2);
        table.set_origin(3..4, if digest.is_some() { Origin::Brick } else { Origin::Zeros });
        assert!(table.begin_fill(PAGE));
        table.finish_fill(PAGE, digest, true);
        table
    }

    #[test]
    fn unchanged_and_zero_pages_need_no_write() {
        assert!(!holding(A).begin_write(PAGE, A));
        assert!(!holding(None).begin_write(PAGE, None));
        assert!(holding(A).begin_write(PAGE, B));
        assert!(holding(A).begin_write(PAGE, None));
    }

    #[test]
    fn after_an_unacknowledged_write_no_value_passes_for_unchanged() {
        for (before, attempted) in [(A, B), (A, None), (None, A)] {
            let mut table = holding(before);
            assert!(table.begin_write(PAGE, attempted));
            assert!(table.begin_write(PAGE, before));
            assert!(table.begin_write(PAGE, attempted));
        }
    }

    #[test]
    fn a_page_that_is_discarded_while_filling_keeps_its_slot_until_the_fetch_ends() {
        let mut table = holding(A);
        assert!(table.begin_fill(Page(4)));
        assert!(!table.forget(Page(4)));
        assert_eq!(table.phase(Page(4)), Some(Phase::Cancelled));
        assert!(!table.begin_fill(Page(4)) && !table.begin_fill(Page(5)));
        table.abort_fill(Page(4));
        assert!(table.begin_fill(Page(4)));
    }

    #[test]
    fn a_cache_that_has_been_cut_takes_pages_while_it_shrinks() {
        let mut table = Table::new(1000);
        let mut absent = (0..).map(Page);
        let mut fill = |table: &mut Table| {
            let fits = |page: &Page| {
                table.begin_fill(*page).then(|| table.finish_fill(*page, None, true)).is_some()
            };
            absent.by_ref().take_while(fits).count()
        };
        table.configure(Policy::Fifo, 100);
        assert_eq!(fill(&mut table), 100);
        table.configure(Policy::Fifo, 20);
        for used in [90, 80, 70, 60, 50, 40, 30, 20, 20] {
            for _ in 0..20 {
                let victim = table.next_victim().unwrap();
                table.finish_eviction(victim);
            }
            assert!(fill(&mut table) >= 10 && table.used() == used);
        }
    }

    #[test]
    fn a_slot_costs_no_more_than_the_cache_is_charged() {
        let (node, free_list) = (12, 4);
        assert!(size_of::<Slot>() + node + free_list <= SLOT_OVERHEAD);
    }
}
