//! [`CacheTable`], the state of every page. It makes the pager's decisions, and does no I/O.
//!
//! The cache holds *units*: single pages, and whole extents. Each unit has a *slot*, and both kinds
//! go through the same phases.
//!
//! ```text
//! absent     -> Filling (a page) | Queued (an extent)
//! Queued     -> Filling | Cancelled
//! Filling    -> Mapping | Cancelled
//! Mapping    -> Resident | Parked (the marker of a read-ahead window)
//! Resident   -> Unmapping
//! Unmapping  -> absent (a clean page) | Parked | Resident (it is pinned)
//! Parked     -> Mapping (it is touched) | Writing
//! Writing    -> absent | Parked
//! Cancelled  -> absent
//! ```
//!
//! A thread that moves a unit into `Mapping`, `Unmapping` or `Writing` owns it until it moves the
//! unit on. That is what lets it copy, digest and make system calls without the table's lock. The
//! pairs are `begin_map` and `finish_fill`; `next_victim` or `begin_park`, and `finish_unmap`;
//! `begin_unpark` and `finish_unpark`; `begin_writeback`, and `finish_writeback` or
//! `finish_eviction`. An `abort_` method ends a step that has failed.
//!
//! | Module | Job |
//! |---|---|
//! | `budget` | Accounts for the cache's RAM, and says how much must be evicted |
//! | `fill` | From absent to resident, and merging single pages into an extent |
//! | `evict` | From resident to absent, and back from parked |
//! | `stored` | What the bricks hold, and invalidating what the cache holds |
//! | `scan` | Queries for the sampler, the cleaner and migration: what is idle, dirty or hot |
//! | `writable` | The pages that may have changed since the last checkpoint |
//! | `model_check` | A test of every interleaving of these steps on one extent |

mod budget;
mod evict;
mod fill;
#[cfg(test)]
mod model_check;
mod scan;
mod stored;
#[cfg(test)]
mod tests;
mod writable;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;

pub(super) use budget::{Budget, Limits};
pub(super) use fill::{ExtentFill, FillStart};
pub(super) use stored::StoredCopy;

use super::backoff::WritebackBackoff;
use super::density::{Density, MissHistory};
use super::digest::{Digest, ExtentDigests};
use super::miss_curve::MissCurve;
use super::policy::{Admission, Policy, Queues, Replacement};
use super::window::Window;
use crate::extent::{EXTENT_PAGES, Extent, PageMask};
use crate::{Page, PageSet};

/// An upper bound on the bytes of bookkeeping for one cached page. They are charged to the cache.
pub(super) const SLOT_OVERHEAD: usize = 64;
/// Marks a word of [`ExtentEntry::page_words`] as the index of a slot.
const SLOT_FLAG: u32 = 1 << 31;
/// The eviction clock wraps around here, so that an eviction time never has [`SLOT_FLAG`] set.
const EVICTION_CLOCK_MODULUS: u32 = SLOT_FLAG;
/// The eviction time of a unit that has never been evicted, or that left the cache in another way.
const NOT_EVICTED: u32 = 0;
/// The only queue of [`CacheTable::inactive`].
const INACTIVE_QUEUE: u8 = 0;

/// A time or a duration, counted in the sampler's periods.
pub(super) type Tick = u32;

/// What a slot holds, and what is mapped, parked and evicted as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unit {
    Page(Page),
    Extent(Extent),
}

impl Unit {
    fn first_page(self) -> Page {
        match self {
            Self::Page(page) => page,
            Self::Extent(extent) => extent.page(0),
        }
    }

    fn page_count(self) -> usize {
        match self {
            Self::Page(_) => 1,
            Self::Extent(_) => EXTENT_PAGES,
        }
    }
}

/// Where a unit is in its life. The module's documentation has the diagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Phase {
    /// An extent that waits for a fetcher and for space. It takes no RAM yet.
    Queued,
    /// The unit's contents are being fetched.
    Filling,
    /// The unit was invalidated while queued or filling, so what arrives for it must be thrown
    /// away. Free slots have this phase too.
    Cancelled,
    /// A thread is putting the unit into the region.
    Mapping,
    /// The unit is mapped, and accesses to it do not fault.
    Resident,
    /// A thread is taking the unit out of the region.
    Unmapping,
    /// The unit is in local RAM but not mapped, so that the next access to it faults.
    Parked,
    /// The unit is parked, and a thread is reading it for a write-back.
    Writing,
}

/// Where the contents of an absent page come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Origin {
    /// The page is all zeros, and nothing has to be fetched.
    Zeros,
    /// The page is stored on its bricks.
    Brick,
    /// The page is *pending*: only the source of a migration has it.
    Source,
}

/// The list from which a unit can be chosen for eviction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum List {
    None,
    /// The replacement policy has the unit.
    Policy,
    /// The unit is a parked extent, which is evicted in its turn unless it is touched first.
    Inactive,
}

/// The state of one cached unit.
#[derive(Clone)]
struct Slot {
    unit: Unit,
    phase: Phase,
    list: List,
    /// Until the unit has been filled, the time of its last eviction. Afterwards, the admission
    /// clock at its arrival. Sharing one field keeps a slot within [`SLOT_OVERHEAD`].
    timestamp: u32,
    /// Whether the unit faulted again almost as soon as it was evicted or parked.
    is_hot: bool,
    /// How many of the unit's pages were left dirty when the cleaner last examined it.
    dirty_pages: u16,
    backoff: WritebackBackoff,
    /// For a single page, the digest of the very bytes that its bricks hold, if that is known.
    digest: Option<Digest>,
}

/// The state of one extent of the region. It is allocated at the extent's first use, and kept.
#[derive(Clone, Default)]
struct ExtentEntry {
    /// Set while the extent is one unit. Until that is filled, there may be single pages too.
    whole: Option<WholeExtent>,
    /// One word for each page: the index of its slot with [`SLOT_FLAG`] set, or else the time of
    /// its last eviction, like a shadow entry in Linux's page cache. It is allocated with the
    /// extent's first single page, and freed when the extent becomes one unit.
    page_words: Option<Box<[u32; EXTENT_PAGES]>>,
    /// The pages that have a slot of their own.
    singles: PageMask,
    /// Whether the extent has held small pages since it was last known to be a huge page, so that
    /// the kernel may have a page table for it.
    has_page_table: bool,
    /// The time of the last eviction of the extent or any of its pages, or [`NOT_EVICTED`].
    evicted_at: u32,
    /// Whether the last eviction was of the whole extent, and had nothing to write.
    was_read_only: bool,
    history: MissHistory,
}

impl ExtentEntry {
    fn is_cached(&self) -> bool {
        self.whole.is_some() || !self.singles.is_empty()
    }
}

/// The state that an extent has, beside its [`Slot`], while it is one unit.
#[derive(Clone, Default)]
struct WholeExtent {
    slot: u32,
    /// Like [`Slot::digest`], for each page. `None` until the extent has been filled.
    digests: Option<Box<ExtentDigests>>,
    /// Set if the extent is a read-ahead marker: the window to fetch when a stream reaches it.
    marker: Option<Window>,
    /// Whether the extent was queued for its own misses, and not by read-ahead or warming.
    on_demand: bool,
    /// Whether a fault is waiting for the extent.
    is_awaited: bool,
    /// Whether the extent is parked, and known to equal its stored copy.
    is_clean: bool,
    /// Whether the extent has stayed parked for so long that it is not in the working set.
    is_idle: bool,
    /// Whether the extent is one huge page. `None` until it is seen to be one, or a collapse has
    /// been tried.
    is_huge: Option<bool>,
    /// When the extent was last mapped or parked.
    phase_since: Tick,
    /// The admission clock when the extent joined the inactive list.
    inactive_since: u32,
}

/// Tracks where every page of a region is: in the cache, on its bricks, at the source of a
/// migration, or nowhere because it is zeros.
pub(super) struct CacheTable {
    region_pages: usize,
    /// Indexed by extent number.
    entries: Vec<Option<Box<ExtentEntry>>>,
    /// The extents that have a slot, as a whole or for any of their pages.
    cached: BTreeSet<Extent>,
    slots: Vec<Slot>,
    free_slots: Vec<u32>,
    pub(super) budget: Budget,
    /// The extents in [`Phase::Queued`] that no fetcher has taken, most urgent first.
    fill_queue: VecDeque<Extent>,
    /// The built-in policy that was last configured. `replacement` may have been replaced since.
    policy: Policy,
    replacement: Box<dyn Replacement>,
    /// The inactive list, oldest first. It holds extent numbers, not slot indices.
    inactive: Queues<1>,
    density: Density,
    pub(super) miss_curve: MissCurve,
    /// The number of pages admitted so far. It wraps around.
    admission_clock: u32,
    /// The number of pages evicted so far, modulo [`EVICTION_CLOCK_MODULUS`].
    eviction_clock: u32,
    /// The current time, which the sampler advances.
    pub(super) now: Tick,
    /// The pages for which the bricks may hold anything but zeros.
    stored: PageSet,
    /// The pages that the source of a migration has yet to deliver.
    pending: PageSet,
    /// At the source of a migration, the pages whose stored copies may have changed since
    /// [`Self::take_changes`] was last called.
    changed: Option<BTreeMap<Extent, PageMask>>,
    /// From the first checkpoint on, the pages that are not known to be clean and write-protected.
    writable: Option<BTreeMap<Extent, PageMask>>,
    counts: Counts,
}

/// Running totals in pages, so that no report has to walk the table.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Counts {
    /// Pages that have a slot of their own.
    pub(super) singles: usize,
    /// Pages in whole extents that have been filled.
    pub(super) whole: usize,
    /// Pages in idle extents.
    pub(super) idle: usize,
    /// Pages in extents that are huge pages.
    pub(super) huge: usize,
    /// Pages that the cleaner has found dirty, and has left so.
    pub(super) dirty: usize,
    pub(super) stored: usize,
    pub(super) pending: usize,
}

/// Returns what an extent adds to a total in [`Counts`].
fn extent_pages_if(is_counted: bool) -> usize {
    if is_counted { EXTENT_PAGES } else { 0 }
}

impl CacheTable {
    /// Creates the table of a region that is all zeros. It has no capacity until it is configured.
    pub(super) fn new(region_pages: usize) -> Self {
        Self {
            region_pages,
            entries: (0..region_pages.div_ceil(EXTENT_PAGES)).map(|_| None).collect(),
            cached: BTreeSet::new(),
            slots: Vec::new(),
            free_slots: Vec::new(),
            budget: Budget::default(),
            fill_queue: VecDeque::new(),
            policy: Policy::default(),
            replacement: Policy::default().replacement(),
            inactive: Queues::default(),
            density: Density::default(),
            miss_curve: MissCurve::default(),
            admission_clock: 0,
            eviction_clock: 0,
            now: 0,
            stored: PageSet::new(region_pages),
            pending: PageSet::new(region_pages),
            changed: None,
            writable: None,
            counts: Counts::default(),
        }
    }

    /// Applies a `policy` and `limits`. It reserves all the slots that the limits allow, so that no
    /// fill has to reallocate them.
    pub(super) fn configure(&mut self, policy: Policy, limits: Limits) {
        self.budget.set_limits(limits);
        let slots = self.budget.max_slots();
        self.slots.reserve_exact(slots.saturating_sub(self.slots.len()));
        self.free_slots.reserve_exact(slots.saturating_sub(self.free_slots.len()));
        self.replacement.resize(slots);
        self.density.resize(limits.capacity);
        if self.policy != policy {
            self.policy = policy;
            self.set_replacement(policy.replacement());
        }
    }

    /// Switches to `replacement`, and hands it the old policy's units in their order of arrival.
    pub(super) fn set_replacement(&mut self, mut replacement: Box<dyn Replacement>) {
        // A policy must first hear of the highest slot index that it could ever see. Any extent may
        // yet be split, and a cache whose capacity has been lowered may still hold many.
        replacement.resize(self.slots.len().max(self.budget.used()) + self.budget.max_slots());
        replacement.resize(self.budget.max_slots());
        let mut listed = Vec::from_iter((0..).zip(&self.slots));
        listed.retain(|(_, slot)| slot.list == List::Policy);
        listed.sort_unstable_by_key(|(_, slot)| Reverse(self.admitted_since(slot.timestamp)));
        for (index, Slot { unit, .. }) in listed {
            let admission = Admission::without_history(unit.first_page(), unit.page_count());
            replacement.admit(index, admission);
        }
        self.replacement = replacement;
    }

    pub(super) fn counts(&self) -> Counts {
        self.counts
    }

    /// Returns the number of pages admitted so far, as a timestamp for [`Self::admitted_since`].
    pub(super) fn admission_clock(&self) -> u32 {
        self.admission_clock
    }

    /// Returns the number of pages admitted since the admission clock read `timestamp`.
    pub(super) fn admitted_since(&self, timestamp: u32) -> usize {
        self.admission_clock.wrapping_sub(timestamp) as usize
    }

    fn entry(&self, extent: Extent) -> Option<&ExtentEntry> {
        self.entries.get(extent.index())?.as_deref()
    }

    /// Returns the entry of `extent`, and allocates it if there is none.
    fn entry_mut(&mut self, extent: Extent) -> &mut ExtentEntry {
        self.entries[extent.index()].get_or_insert_default()
    }

    fn whole(&self, extent: Extent) -> Option<&WholeExtent> {
        self.entry(extent)?.whole.as_ref()
    }

    fn whole_mut(&mut self, extent: Extent) -> &mut WholeExtent {
        self.entry_mut(extent).whole.as_mut().expect("the extent is one unit")
    }

    fn slot_index(&self, unit: Unit) -> Option<u32> {
        match unit {
            Unit::Page(page) => {
                let words = self.entry(page.extent())?.page_words.as_ref()?;
                words[page.subpage()].checked_sub(SLOT_FLAG)
            }
            Unit::Extent(extent) => self.whole(extent).map(|whole| whole.slot),
        }
    }

    fn slot(&self, unit: Unit) -> Option<&Slot> {
        self.slot_index(unit).map(|index| &self.slots[index as usize])
    }

    fn slot_mut(&mut self, unit: Unit) -> &mut Slot {
        let index = self.slot_index(unit).expect("the unit has a slot");
        &mut self.slots[index as usize]
    }

    /// Returns the phase of `unit`, or `None` if it has no slot.
    pub(super) fn phase(&self, unit: Unit) -> Option<Phase> {
        self.slot(unit).map(|slot| slot.phase)
    }

    /// Returns the unit that holds `page` or is about to, with its phase. Returns `None` if the
    /// page is absent.
    ///
    /// While single pages are merged into an extent, both have slots. The page's own slot counts
    /// until the extent is being mapped, which may unmap the page.
    pub(super) fn lookup(&self, page: Page) -> Option<(Unit, Phase)> {
        let with_phase = |unit| self.phase(unit).map(|phase| (unit, phase));
        let single = with_phase(Unit::Page(page));
        let whole = with_phase(Unit::Extent(page.extent()));
        match whole {
            Some((_, Phase::Mapping)) => whole,
            _ => single.or(whole),
        }
    }

    /// Iterates over the subpages in `mask` that have a slot of their own, with their phases.
    fn singles(&self, extent: Extent, mask: PageMask) -> impl Iterator<Item = (usize, Phase)> {
        let singles = self.entry(extent).map_or(PageMask::EMPTY, |entry| entry.singles & mask);
        singles.iter().filter_map(move |subpage| {
            let phase = self.phase(Unit::Page(extent.page(subpage)))?;
            Some((subpage, phase))
        })
    }

    /// Returns the pages in `mask` whose units are in a phase that satisfies `predicate`. Until an
    /// extent is being mapped, only its single pages count.
    pub(super) fn filter_by_phase(
        &self,
        extent: Extent,
        mask: PageMask,
        predicate: impl Fn(Phase) -> bool,
    ) -> PageMask {
        match self.phase(Unit::Extent(extent)) {
            None | Some(Phase::Queued | Phase::Filling | Phase::Cancelled) => self
                .singles(extent, mask)
                .filter(|&(_, phase)| predicate(phase))
                .map(|(subpage, _)| subpage)
                .collect(),
            Some(phase) if predicate(phase) => mask,
            Some(_) => PageMask::EMPTY,
        }
    }

    /// Gives `unit`, which must have no slot, a slot in `phase`. The caller charges the budget.
    fn add_slot(&mut self, unit: Unit, phase: Phase) {
        let next_unused = u32::try_from(self.slots.len()).expect("slot indices have 32 bits");
        let index = self.free_slots.pop().unwrap_or(next_unused);
        let extent = unit.first_page().extent();
        let entry = self.entry_mut(extent);
        let was_cached = entry.is_cached();
        let mut evicted_at = entry.evicted_at;
        if let Unit::Page(page) = unit {
            // Each page inherits the eviction time of the extent that it was last a part of.
            let words =
                entry.page_words.get_or_insert_with(|| Box::new([evicted_at; EXTENT_PAGES]));
            evicted_at = mem::replace(&mut words[page.subpage()], SLOT_FLAG | index);
            entry.singles.insert(page.subpage());
            entry.has_page_table = true;
            self.counts.singles += 1;
        } else {
            entry.whole = Some(WholeExtent { slot: index, ..WholeExtent::default() });
        }
        if !was_cached {
            self.cached.insert(extent);
        }
        let slot = Slot {
            unit,
            phase,
            list: List::None,
            timestamp: evicted_at,
            is_hot: false,
            dirty_pages: 0,
            backoff: WritebackBackoff::default(),
            digest: None,
        };
        match self.slots.get_mut(index as usize) {
            Some(reused) => *reused = slot,
            None => self.slots.push(slot),
        }
    }

    /// Frees the slot of `unit`, and remembers `evicted_at`, which may be [`NOT_EVICTED`]. The
    /// caller uncharges the budget.
    fn remove_slot(&mut self, unit: Unit, evicted_at: u32) {
        self.remove_from_list(unit);
        let index = self.slot_index(unit).expect("the unit has a slot");
        let slot = &mut self.slots[index as usize];
        slot.phase = Phase::Cancelled;
        self.counts.dirty -= usize::from(slot.dirty_pages);
        self.free_slots.push(index);

        let extent = unit.first_page().extent();
        let entry = self.entries[extent.index()].as_mut().expect("a cached extent has an entry");
        if evicted_at != NOT_EVICTED {
            entry.evicted_at = evicted_at;
        }
        if let (Unit::Page(page), Some(words)) = (unit, &mut entry.page_words) {
            words[page.subpage()] = evicted_at;
            entry.singles.remove(page.subpage());
            self.counts.singles -= 1;
        } else if let Some(whole) = entry.whole.take() {
            self.counts.whole -= extent_pages_if(whole.digests.is_some());
            self.counts.idle -= extent_pages_if(whole.is_idle);
            self.counts.huge -= extent_pages_if(whole.is_huge == Some(true));
        }
        if !entry.is_cached() {
            self.cached.remove(&extent);
        }
    }

    /// Hands `unit`, which must be on no list, to the replacement policy.
    fn admit(&mut self, unit: Unit, on_demand: bool, refault_distance: Option<usize>) {
        let index = self.slot_index(unit).expect("the unit has a slot");
        self.slots[index as usize].list = List::Policy;
        let page = unit.first_page();
        let was_read_only = mem::take(&mut self.entry_mut(page.extent()).was_read_only);
        let admission = Admission {
            page,
            pages: unit.page_count(),
            on_demand,
            refault_distance,
            was_read_only,
        };
        self.replacement.admit(index, admission);
    }

    /// Takes `unit` off whichever list it is on.
    fn remove_from_list(&mut self, unit: Unit) {
        let index = self.slot_index(unit).expect("the unit has a slot");
        match mem::replace(&mut self.slots[index as usize].list, List::None) {
            List::None => {}
            List::Policy => self.replacement.remove(index),
            List::Inactive => self.inactive.remove(unit.first_page().extent().0),
        }
    }
}
