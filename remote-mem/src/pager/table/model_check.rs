//! An exhaustive model check of the pager's steps on one extent. It explores every interleaving of
//! fetch, merge, split, evict, discard, a write by a vCPU or a device, and a migration's
//! write-back.
//!
//! The table is the real one. Each of the pager's threads is a small state model that calls it as
//! the real thread does, one hold of the lock or one system call at a time. The memory, the brick
//! and a migration's destination are plain numbers. Two pages stand for the extent: the first is
//! written and discarded, and the second is its neighbour.
//!
//! Where a step can go several ways, a number called `choice` picks one. A function returns `None`
//! for a choice that does not exist or is not enabled.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use super::*;
use crate::pager::digest::SubpageDigest;

const EXTENT: Extent = Extent(0);
const WHOLE: Unit = Unit::Extent(EXTENT);
const UNITS: [Unit; 3] = [Unit::Page(Page(0)), Unit::Page(Page(1)), WHOLE];
/// The index of [`WHOLE`] in [`UNITS`]. A single page's index is its number.
const WHOLE_INDEX: usize = 2;

/// A value for each of the two pages, or `None` where the page is not included. 0 is zeros.
type Contents = [Option<u8>; 2];

/// A policy whose only victim is the slot that the test has chosen.
struct ScriptedPolicy(Option<u32>);

impl Replacement for ScriptedPolicy {
    fn resize(&mut self, _: usize) {}
    fn admit(&mut self, _: u32, _: Admission) {}
    fn remove(&mut self, _: u32) {}
    fn victim(&mut self) -> Option<u32> {
        self.0.take()
    }
}

impl Clone for CacheTable {
    fn clone(&self) -> Self {
        Self {
            entries: self.entries.clone(),
            cached: self.cached.clone(),
            slots: self.slots.clone(),
            free_slots: self.free_slots.clone(),
            budget: self.budget.clone(),
            fill_queue: self.fill_queue.clone(),
            replacement: Box::new(ScriptedPolicy(None)),
            inactive: self.inactive.clone(),
            density: self.density.clone(),
            miss_curve: self.miss_curve.clone(),
            stored: self.stored.clone(),
            pending: self.pending.clone(),
            changed: self.changed.clone(),
            writable: self.writable.clone(),
            ..*self
        }
    }
}

/// The next step of a write-back, as in `write_dirty`.
#[derive(Clone, Copy, Debug, Hash, PartialEq)]
enum WriteStep {
    Compare(Contents),
    Send(Contents),
    Acknowledge(Contents),
    Ended { is_ok: bool },
}

/// What a thread does next. A `usize` is an index into [`UNITS`].
#[derive(Clone, Copy, Debug, Hash, PartialEq)]
enum Step {
    Idle,
    ReadPage(usize, Origin),
    BeginMap(usize, u8),
    MapPage(usize, u8, Origin),
    FinishPage(usize, Option<Digest>),
    Remap(usize, Contents),
    FinishRemap(usize),

    StartExtent,
    ReadExtent(ExtentFill),
    BeginExtentMap(ExtentFill, Contents),
    Merge(ExtentFill, Contents, bool),
    Install(ExtentFill, Contents, bool),
    FinishExtent(ExtentFill, Contents),

    Unmap(usize, StoredCopy),
    FinishUnmap(usize, Contents, bool),
    Evict(usize, Contents, WriteStep),

    Free { all: bool, units: [bool; 3] },
    FinishFree { all: bool, units: [bool; 3] },
    DiscardOnBrick { all: bool },
    Clean(Option<Contents>, WriteStep),
}

const FAULT_THREAD: usize = 0;
const FETCHER: usize = 1;
const EVICTOR: usize = 2;
/// The thread that holds the write-back lock exclusively, and so never runs beside the evictor.
const EXCLUSIVE: usize = 3;
/// The guest, which writes the value of its choice to the first page. It has no [`Step`].
const GUEST: usize = 4;
/// No step has more ways to go than this.
const CHOICES: usize = 4;
/// The number of variants of [`Step`].
const STEP_KINDS: usize = 20;

/// Everything but the table: the memory, the brick, and the state of each thread.
#[derive(Clone, Copy, Debug, Hash)]
struct Model {
    /// What the guest last wrote, and so must read.
    expected: [u8; 2],
    /// What is mapped in the region.
    mapped: Contents,
    /// The contents of each of [`UNITS`] that is parked.
    parked: [Option<Contents>; 3],
    brick: [u8; 2],
    /// Whether the first page's copy on the brick has been written since a migration was last told.
    is_destination_stale: bool,
    threads: [Step; 4],
}

/// One state of the search.
#[derive(Clone)]
struct World {
    table: CacheTable,
    model: Model,
}

fn digest(value: u8) -> Option<Digest> {
    (value > 0).then(|| Digest::new([0, value.into()]))
}

fn digests(contents: Contents) -> Vec<SubpageDigest> {
    (0..2).filter_map(|page| Some((page, digest(contents[page]?)))).collect()
}

/// Returns whether the unit with this index in [`UNITS`] includes `page`.
fn covers(unit: usize, page: usize) -> bool {
    UNITS[unit] == WHOLE || unit == page
}

impl World {
    fn new() -> Self {
        let mut table = CacheTable::new(EXTENT_PAGES);
        let limits =
            Limits { capacity: 8 * EXTENT_PAGES, holds_everything: false, allows_extents: true };
        table.configure(Policy::default(), limits);
        table.set_origin(EXTENT, PageMask::from_iter(0..2), Origin::Brick);
        table.take_changes(true);
        let model = Model {
            expected: [1; 2],
            mapped: [None; 2],
            parked: [None; 3],
            brick: [1; 2],
            is_destination_stale: false,
            threads: [Step::Idle; 4],
        };
        Self { table: table.clone(), model }
    }

    /// Returns all that can make a difference to what happens next. States with equal keys are
    /// explored once.
    fn key(&self) -> impl std::hash::Hash {
        let table = &self.table;
        let units = UNITS.map(|unit| table.slot(unit).map(|slot| (slot.phase, slot.list as u8)));
        let whole = table
            .whole(EXTENT)
            .map(|whole| (whole.marker.is_some(), whole.is_awaited, whole.is_clean));
        let copies = [0, 1].map(|page| table.stored_copy(Page(page)));
        let budget = (
            table.budget.used(),
            table.budget.reclaiming,
            table.budget.queued_extents,
            table.fill_queue.len(),
        );
        (self.model, units, whole, copies, budget, table.counts.singles, self.is_change_recorded())
    }

    /// Returns whether the table would tell a migration that the first page's stored copy has
    /// changed.
    fn is_change_recorded(&self) -> bool {
        let changed = self.table.changed.as_ref().and_then(|changed| changed.get(&EXTENT));
        changed.is_some_and(|mask| mask.contains(0))
    }

    fn map(&mut self, contents: Contents) {
        for (mapped, value) in self.model.mapped.iter_mut().zip(contents) {
            assert!(mapped.and(value).is_none(), "a page was mapped twice");
            *mapped = mapped.or(value);
        }
    }

    fn unmap(&mut self, is_selected: impl Fn(usize) -> bool) -> Contents {
        let mut take = |page: usize| self.model.mapped[page].take().expect("the page is mapped");
        [0, 1].map(|page| is_selected(page).then(|| take(page)))
    }

    /// Takes one step of a write-back. Sending fails with choice 1 after the brick has stored the
    /// data, and with choice 2 before.
    fn write(&mut self, write: WriteStep, choice: usize) -> Option<WriteStep> {
        Some(match (write, choice) {
            (WriteStep::Compare(contents), 0) => {
                let changed = self.table.begin_store(EXTENT, &digests(contents));
                let sent = [0, 1].map(|page| contents[page].filter(|_| changed.contains(page)));
                if changed.is_empty() {
                    WriteStep::Ended { is_ok: true }
                } else {
                    WriteStep::Send(sent)
                }
            }
            (WriteStep::Send(contents), 0 | 1) => {
                let Model { brick, is_destination_stale, .. } = &mut self.model;
                *brick = [0, 1].map(|page| contents[page].unwrap_or(brick[page]));
                *is_destination_stale |= contents[0].is_some();
                if choice == 0 {
                    WriteStep::Acknowledge(contents)
                } else {
                    WriteStep::Ended { is_ok: false }
                }
            }
            (WriteStep::Send(_), 2) => WriteStep::Ended { is_ok: false },
            (WriteStep::Acknowledge(contents), 0) => {
                self.table.finish_store(EXTENT, &digests(contents));
                WriteStep::Ended { is_ok: true }
            }
            _ => return None,
        })
    }

    /// Starts to serve a fault on `page`.
    fn fault(&mut self, page: usize) -> Option<Step> {
        let Some((unit, phase)) = self.table.lookup(Page::new(page)) else {
            let origin = self.table.origin(Page::new(page));
            return self.table.begin_fill(Page::new(page)).then_some(Step::ReadPage(page, origin));
        };
        if unit == WHOLE && phase != Phase::Resident {
            self.table.mark_awaited(EXTENT);
        }
        if phase != Phase::Parked {
            return Some(Step::Idle);
        }
        let index = if unit == WHOLE { WHOLE_INDEX } else { page };
        self.table.begin_unpark(unit, Some(Page::new(page)));
        Some(Step::Remap(index, self.model.parked[index].take().expect("the unit is parked")))
    }

    /// Starts the evictor's next job on the unit with this `index`: unmapping it, or writing it
    /// back.
    fn begin_eviction(&mut self, index: usize) -> Option<Step> {
        let (unit, table) = (UNITS[index], &mut self.table);
        let slot = table.slot(unit)?;
        if slot.list == List::Policy {
            table.replacement = Box::new(ScriptedPolicy(table.slot_index(unit)));
            let is_mapped = table.next_victim().is_some_and(|(_, is_mapped)| is_mapped);
            let copy = table.stored_copy(unit.first_page());
            return Some(if is_mapped { Step::Unmap(index, copy) } else { Step::Idle });
        }
        let is_clean = if unit == WHOLE {
            table.eviction_candidate(true).map(|extent| table.begin_eviction(extent))?
        } else if slot.phase == Phase::Parked {
            table.begin_writeback(unit);
            false
        } else {
            return None;
        };
        let contents = self.model.parked[index].take().expect("the unit is parked");
        let write =
            if is_clean { WriteStep::Ended { is_ok: true } } else { WriteStep::Compare(contents) };
        Some(Step::Evict(index, contents, write))
    }

    /// Returns whether any page in `mask` is in `phase`.
    fn has_page_in(&self, mask: PageMask, phase: Phase) -> bool {
        !self.table.filter_by_phase(EXTENT, mask, |other| other == phase).is_empty()
    }

    /// Starts to discard `all` of the extent, or else only its first page.
    fn begin_discard(&mut self, all: bool) -> Option<Step> {
        let mask = if all { PageMask::FULL } else { PageMask::from_iter([0]) };
        if self.has_page_in(mask, Phase::Mapping)
            || !all && self.table.phase(WHOLE) == Some(Phase::Parked)
        {
            return None;
        }
        let units = self.table.begin_invalidate(EXTENT, mask, Origin::Zeros);
        // The 510 other pages take no part in what follows.
        for unit in units.iter().filter(|unit| !UNITS.contains(unit)) {
            self.table.finish_invalidate(*unit);
        }
        Some(Step::Free { all, units: UNITS.map(|unit| units.contains(&unit)) })
    }

    /// Starts a migration's write-back of both pages.
    fn begin_cleaning(&mut self) -> Option<Step> {
        let both = PageMask::from_iter(0..2);
        if self.has_page_in(both, Phase::Mapping) {
            return None;
        }
        if let Some(contents) = self.model.parked[WHOLE_INDEX].take() {
            self.table.begin_writeback(WHOLE);
            return Some(Step::Clean(Some(contents), WriteStep::Compare(contents)));
        }
        let resident = self.table.filter_by_phase(EXTENT, both, |phase| phase == Phase::Resident);
        let copy = |page| resident.contains(page).then(|| self.model.mapped[page].unwrap());
        Some(Step::Clean(None, WriteStep::Compare([0, 1].map(copy))))
    }

    /// Starts one of the jobs of an idle `thread`.
    fn begin(&mut self, thread: usize, choice: usize) -> Option<Step> {
        let is_idle = |thread| self.model.threads[thread] == Step::Idle;
        let is_lock_free = is_idle(EVICTOR) && is_idle(EXCLUSIVE);
        match (thread, choice) {
            (FAULT_THREAD, page @ 0..2) => self.fault(page),
            (FETCHER, 0 | 1) => {
                let marker = (choice == 1).then(|| Window::start(EXTENT, 1, 0));
                if !self.table.queue_fill(EXTENT, false, marker) {
                    return None;
                }
                self.table.pop_queued_fill();
                Some(Step::StartExtent)
            }
            (EVICTOR, unit @ 0..3) if is_lock_free => self.begin_eviction(unit),
            (EVICTOR, 3) if is_lock_free => self
                .table
                .begin_park(WHOLE)
                .then_some(Step::Unmap(WHOLE_INDEX, StoredCopy::Unknown)),
            (EXCLUSIVE, 0 | 1) if is_lock_free => self.begin_discard(choice == 1),
            (EXCLUSIVE, 2) if is_lock_free => self.begin_cleaning(),
            (EXCLUSIVE, 3) if is_lock_free => {
                self.table.take_changes(true);
                self.model.is_destination_stale = false;
                Some(Step::Idle)
            }
            _ => None,
        }
    }

    /// Takes a step of a fault thread. Choice 1 is a link that fails.
    fn fault_step(&mut self, step: Step, choice: usize) -> Option<Step> {
        let table = &mut self.table;
        Some(match (step, choice) {
            (Step::ReadPage(page, Origin::Zeros), 0) => Step::BeginMap(page, 0),
            (Step::ReadPage(page, _), 0) => Step::BeginMap(page, self.model.brick[page]),
            (Step::ReadPage(page, _), 1) => {
                table.abort_fill(Page::new(page));
                Step::Idle
            }
            (Step::BeginMap(page, value), 0) => {
                let origin = table.begin_map(Page::new(page));
                origin.map_or(Step::Idle, |origin| Step::MapPage(page, value, origin))
            }
            (Step::MapPage(page, value, origin), 0) => {
                self.map([0, 1].map(|other| (other == page).then_some(value)));
                Step::FinishPage(page, digest(value).filter(|_| origin == Origin::Brick))
            }
            (Step::FinishPage(page, digest), 0) => {
                table.finish_fill(Page::new(page), digest, true);
                Step::Idle
            }
            (Step::Remap(unit, contents), 0) => {
                self.map(contents);
                Step::FinishRemap(unit)
            }
            (Step::FinishRemap(unit), 0) => {
                table.finish_unpark(UNITS[unit]);
                Step::Idle
            }
            _ => return None,
        })
    }

    /// Takes a step of a fetcher. Choice 1 aborts the fill.
    fn fetcher_step(&mut self, step: Step, choice: usize) -> Option<Step> {
        let table = &mut self.table;
        let finish = |table: &mut CacheTable, fill: ExtentFill, frame: Contents, phase| {
            let mut all = Box::new([None; EXTENT_PAGES]);
            let fetched = digests(frame).into_iter().filter(|(page, _)| fill.fetch.contains(*page));
            for (page, digest) in fetched {
                all[page] = digest;
            }
            table.finish_extent_fill(EXTENT, &fill, all, phase);
            Step::Idle
        };
        Some(match (step, choice) {
            (Step::StartExtent, 0) => match table.begin_extent_fill(EXTENT) {
                FillStart::Ready(fill) => Step::ReadExtent(fill),
                _ => return None,
            },
            (Step::StartExtent | Step::ReadExtent(_) | Step::BeginExtentMap(..), 1) => {
                table.abort_extent_fill(EXTENT, step != Step::StartExtent);
                Step::Idle
            }
            (Step::ReadExtent(fill), 0) => {
                let read =
                    |page| if fill.fetch.contains(page) { self.model.brick[page] } else { 0 };
                Step::BeginExtentMap(fill, [0, 1].map(|page| Some(read(page))))
            }
            (Step::BeginExtentMap(fill, frame), 0) => {
                Step::Merge(fill, frame, table.begin_extent_map(EXTENT)?)
            }
            (Step::Merge(fill, frame, should_park), 0) => {
                let taken = self.unmap(|page| fill.resident.contains(page));
                Step::Install(fill, [0, 1].map(|page| taken[page].or(frame[page])), should_park)
            }
            (Step::Install(fill, frame, true), 0) => {
                self.model.parked[WHOLE_INDEX] = Some(frame);
                finish(table, fill, frame, Phase::Parked)
            }
            (Step::Install(fill, frame, false), 0) => {
                self.map(frame);
                Step::FinishExtent(fill, frame)
            }
            (Step::FinishExtent(fill, frame), 0) => finish(table, fill, frame, Phase::Resident),
            _ => return None,
        })
    }

    /// Takes a step of an evictor. In unmapping, choice 1 is a page that a device has pinned.
    fn evictor_step(&mut self, step: Step, choice: usize) -> Option<Step> {
        let table = &mut self.table;
        match (step, choice) {
            (Step::Unmap(unit, copy), 0) => {
                let contents = self.unmap(|page| covers(unit, page));
                let is_clean = unit != WHOLE_INDEX && copy.matches(digests(contents)[0].1);
                return Some(Step::FinishUnmap(unit, contents, is_clean));
            }
            (Step::Unmap(unit, _), 1) => table.abort_unmap(UNITS[unit]),
            (Step::FinishUnmap(unit, _, true), 0) => table.finish_eviction(UNITS[unit]),
            (Step::FinishUnmap(unit, contents, false), 0) => {
                table.finish_unmap(UNITS[unit]);
                self.model.parked[unit] = Some(contents);
            }
            (Step::Evict(unit, contents, WriteStep::Ended { is_ok }), 0) => {
                if is_ok && !(UNITS[unit] == WHOLE && table.is_awaited(EXTENT)) {
                    table.finish_eviction(UNITS[unit]);
                    if UNITS[unit] == WHOLE {
                        table.budget.begin_reclaim_spare();
                        table.budget.finish_reclaim(EXTENT_PAGES);
                    }
                    return Some(Step::Idle);
                }
                match UNITS[unit] {
                    WHOLE => table.abort_eviction(EXTENT, is_ok),
                    page => table.finish_writeback(page, false),
                }
                self.model.parked[unit] = Some(contents);
            }
            (Step::Evict(unit, contents, write), _) => {
                return Some(Step::Evict(unit, contents, self.write(write, choice)?));
            }
            _ => return None,
        }
        Some(Step::Idle)
    }

    /// Takes a step of a discard or of a migration's write-back.
    fn exclusive_step(&mut self, step: Step, choice: usize) -> Option<Step> {
        let Self { table, model } = self;
        Some(match (step, choice) {
            (Step::Free { all, units }, 0) => {
                for unit in (0..3).filter(|unit| units[*unit]) {
                    model.parked[unit] = None;
                    for page in (0..2).filter(|page| covers(unit, *page)) {
                        model.mapped[page] = None;
                    }
                }
                Step::FinishFree { all, units }
            }
            (Step::FinishFree { all, units }, 0) => {
                for unit in (0..3).filter(|unit| units[*unit]) {
                    table.finish_invalidate(UNITS[unit]);
                }
                Step::DiscardOnBrick { all }
            }
            // If this fails, the brick keeps its old bytes, which nobody may read.
            (Step::DiscardOnBrick { .. }, 1) => Step::Idle,
            (Step::DiscardOnBrick { all }, 0) => {
                model.brick[..=usize::from(all)].fill(0);
                model.is_destination_stale = true;
                Step::Idle
            }
            (Step::Clean(frame, WriteStep::Ended { is_ok }), 0) => {
                if frame.is_some() {
                    table.finish_writeback(WHOLE, is_ok);
                    model.parked[WHOLE_INDEX] = frame;
                }
                Step::Idle
            }
            (Step::Clean(frame, write), _) => Step::Clean(frame, self.write(write, choice)?),
            _ => return None,
        })
    }

    /// Returns the state after `thread` has taken a step with this `choice`, if it can.
    fn after(&self, thread: usize, choice: usize) -> Option<Self> {
        let (mut next, threads) = (self.clone(), self.model.threads);
        if thread == GUEST {
            // What is written to a page while it is being discarded may or may not survive.
            if matches!(threads[EXCLUSIVE], Step::Free { .. }) || choice >= 3 {
                return None;
            }
            let value = choice.try_into().unwrap();
            next.model.expected[0] = value;
            *next.model.mapped[0].as_mut()? = value;
            return Some(next);
        }
        let step = threads[thread];
        next.model.threads[thread] = match thread {
            _ if step == Step::Idle => next.begin(thread, choice),
            FAULT_THREAD => next.fault_step(step, choice),
            FETCHER => next.fetcher_step(step, choice),
            EVICTOR => next.evictor_step(step, choice),
            _ => next.exclusive_step(step, choice),
        }?;
        if let (Step::Idle, Step::Free { all, .. }) = (step, next.model.threads[thread]) {
            next.model.expected[..=usize::from(all)].fill(0);
        }
        Some(next)
    }

    /// Asserts the invariants: the guest would read what it wrote, known digests are right, a
    /// migration hears of every change, and at rest no space is leaked.
    fn check(&self) {
        let Self { table, model } = self;
        for (index, page) in [Page(0), Page(1)].into_iter().enumerate() {
            let is_being_freed = matches!(model.threads[EXCLUSIVE], Step::Free { .. });
            let is_right = model.mapped[index].is_none_or(|value| value == model.expected[index]);
            assert!(is_right || is_being_freed, "a wrong byte is mapped: {model:?}");
            let on_brick = model.brick[index];
            match table.lookup(page) {
                None => {
                    let stored = if table.origin(page) == Origin::Brick { on_brick } else { 0 };
                    assert_eq!((model.mapped[index], stored), (None, model.expected[index]));
                }
                Some((_, Phase::Resident)) => assert!(model.mapped[index].is_some()),
                Some(_) => {}
            }
            if let StoredCopy::Known(known) = table.stored_copy(page) {
                assert_eq!(Some(known), digest(on_brick), "{model:?}");
            }
        }
        assert!(!model.is_destination_stale || self.is_change_recorded(), "{model:?}");
        if model.threads == [Step::Idle; 4] {
            let Counts { singles, whole, .. } = table.counts;
            let parked_pages = model.parked[..WHOLE_INDEX].iter().flatten().count();
            assert_eq!(
                (table.budget.used(), table.budget.reclaiming),
                (singles + whole, parked_pages)
            );
            for slot in UNITS.iter().filter_map(|unit| table.slot(*unit)) {
                let awaits_flush = slot.phase == Phase::Parked && slot.unit != WHOLE;
                assert!(awaits_flush || slot.list != List::None, "the unit could never be evicted");
            }
        }
    }
}

#[test]
fn no_interleaving_on_an_extent_shows_a_wrong_byte_or_leaks_space() {
    let (hasher, mut seen, mut stack) = (RandomState::new(), HashSet::new(), vec![World::new()]);
    let mut steps_taken = HashSet::new();
    while let Some(world) = stack.pop() {
        world.check();
        steps_taken.extend(world.model.threads.iter().map(std::mem::discriminant));
        let moves = (0..=GUEST).flat_map(|thread| (0..CHOICES).map(move |choice| (thread, choice)));
        let next = moves.filter_map(|(thread, choice)| world.after(thread, choice));
        stack.extend(next.filter(|next| seen.insert(hasher.hash_one(next.key()))));
    }
    assert_eq!(steps_taken.len(), STEP_KINDS, "some step was never taken in {} states", seen.len());
}
