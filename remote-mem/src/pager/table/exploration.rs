//! Explores every order of the pager's steps on one extent: fetch, merge, split, evict, discard, a
//! write by a vCPU or a device, and a migration's write-back.
//!
//! The table is the real one. Each of the pager's threads is a small state machine that calls it as
//! the real thread does, one hold of the lock or one system call at a time, around a memory, a brick
//! and a migration's destination that are plain numbers. Two pages stand for the extent: the first
//! is written and discarded, and the second is its neighbour.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use super::*;

const EXTENT: Extent = Extent(0);
const WHOLE: Unit = Unit::Extent(EXTENT);
const UNITS: [Unit; 3] = [Unit::Page(Page(0)), Unit::Page(Page(1)), WHOLE];

/// What a unit holds of each of the two pages. 0 is zeros.
type Contents = [Option<u8>; 2];

/// A policy that gives up the slot that the test has chosen.
struct Chosen(Option<u32>);

impl Replacement for Chosen {
    fn resize(&mut self, _: usize) {}
    fn admit(&mut self, _: u32, _: Admission) {}
    fn remove(&mut self, _: u32) {}
    fn victim(&mut self) -> Option<u32> {
        self.0.take()
    }
}

impl Clone for Table {
    fn clone(&self) -> Self {
        Self {
            entries: self.entries.clone(),
            cached: self.cached.clone(),
            slots: self.slots.clone(),
            free: self.free.clone(),
            room: self.room.clone(),
            fills: self.fills.clone(),
            replacement: Box::new(Chosen(None)),
            inactive: self.inactive.clone(),
            density: self.density.clone(),
            miss_curve: self.miss_curve.clone(),
            stored: self.stored.clone(),
            pending: self.pending.clone(),
            changed: self.changed.clone(),
            ..*self
        }
    }
}

/// The steps of a write to the brick.
#[derive(Clone, Copy, Debug, Hash, PartialEq)]
enum Write {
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
    Gather(ExtentFill, Contents, bool),
    Install(ExtentFill, Contents, bool),
    FinishExtent(ExtentFill, Contents),

    Unmap(usize, StoredCopy),
    FinishUnmap(usize, Contents, bool),
    Evict(usize, Contents, Write),

    Free { all: bool, units: [bool; 3] },
    FinishFree { all: bool, units: [bool; 3] },
    DiscardOnBrick { all: bool },
    Clean(Option<Contents>, Write),
}

const FAULTS: usize = 0;
const FETCHER: usize = 1;
const EVICTOR: usize = 2;
/// The thread that holds the gate alone, and so never runs beside the evictor.
const EXCLUSIVE: usize = 3;

#[derive(Clone, Copy, Debug, Hash)]
struct Machine {
    /// What was last written.
    truth: [u8; 2],
    mapped: Contents,
    parked: [Option<Contents>; 3],
    brick: [u8; 2],
    /// Whether the first page's copy on the brick has been written since a migration was last told.
    is_destination_stale: bool,
    threads: [Step; 4],
}

#[derive(Clone)]
struct World {
    table: Table,
    machine: Machine,
}

fn digest(value: u8) -> Option<Digest> {
    (value > 0).then(|| Digest::new([0, value.into()]))
}

fn digests(contents: Contents) -> Vec<(usize, Option<Digest>)> {
    (0..2).filter_map(|page| Some((page, digest(contents[page]?)))).collect()
}

fn covers(unit: usize, page: usize) -> bool {
    UNITS[unit] == WHOLE || unit == page
}

impl World {
    fn new() -> Self {
        let mut table = Table::new(EXTENT_PAGES);
        let limits =
            Limits { capacity: 8 * EXTENT_PAGES, holds_everything: false, has_extents: true };
        table.configure(Policy::default(), limits);
        table.set_origin(EXTENT, Mask::from_iter(0..2), Origin::Brick);
        table.take_changes(true);
        let machine = Machine {
            truth: [1; 2],
            mapped: [None; 2],
            parked: [None; 3],
            brick: [1; 2],
            is_destination_stale: false,
            threads: [Step::Idle; 4],
        };
        Self { table: table.clone(), machine }
    }

    /// All that can make a difference to what happens next.
    fn key(&self) -> impl std::hash::Hash {
        let table = &self.table;
        let units = UNITS.map(|unit| table.slot(unit).map(|it| (it.phase, it.list as u8)));
        let whole = table.whole(EXTENT).map(|it| (it.marker.is_some(), it.is_awaited, it.is_clean));
        let copies = [0, 1].map(|page| table.stored_copy(Page(page)));
        let room = (table.room.used(), table.room.leaving, table.room.queued, table.fills.len());
        (self.machine, units, whole, copies, room, table.counts.singles, self.is_change_noted())
    }

    fn is_change_noted(&self) -> bool {
        let changed = self.table.changed.as_ref().and_then(|changed| changed.get(&EXTENT));
        changed.is_some_and(|places| places.contains(0))
    }

    fn map(&mut self, contents: Contents) {
        for (mapped, value) in self.machine.mapped.iter_mut().zip(contents) {
            assert!(mapped.and(value).is_none(), "a page was mapped twice");
            *mapped = mapped.or(value);
        }
    }

    fn unmap(&mut self, is_meant: impl Fn(usize) -> bool) -> Contents {
        let mut take = |page: usize| self.machine.mapped[page].take().expect("it was mapped");
        [0, 1].map(|page| is_meant(page).then(|| take(page)))
    }

    /// Takes one step of `write`. With a `choice` above 0 it fails: 1 after landing, and 2 before.
    fn write(&mut self, write: Write, choice: usize) -> Option<Write> {
        Some(match (write, choice) {
            (Write::Compare(contents), 0) => {
                let changed = self.table.begin_write(EXTENT, &digests(contents));
                let sent = [0, 1].map(|page| contents[page].filter(|_| changed.contains(page)));
                if changed.is_empty() { Write::Ended { is_ok: true } } else { Write::Send(sent) }
            }
            (Write::Send(contents), 0 | 1) => {
                let Machine { brick, is_destination_stale, .. } = &mut self.machine;
                *brick = [0, 1].map(|page| contents[page].unwrap_or(brick[page]));
                *is_destination_stale |= contents[0].is_some();
                if choice == 0 {
                    Write::Acknowledge(contents)
                } else {
                    Write::Ended { is_ok: false }
                }
            }
            (Write::Send(_), 2) => Write::Ended { is_ok: false },
            (Write::Acknowledge(contents), 0) => {
                self.table.finish_write(EXTENT, &digests(contents));
                Write::Ended { is_ok: true }
            }
            _ => return None,
        })
    }

    /// Starts to serve a fault on `page`.
    fn fault(&mut self, page: usize) -> Option<Step> {
        let Some((unit, phase)) = self.table.holder(Page::new(page)) else {
            let origin = self.table.origin(Page::new(page));
            return self.table.begin_fill(Page::new(page)).then_some(Step::ReadPage(page, origin));
        };
        if unit == WHOLE && phase != Phase::Resident {
            self.table.await_extent(EXTENT);
        }
        if phase != Phase::Parked {
            return Some(Step::Idle);
        }
        let index = if unit == WHOLE { 2 } else { page };
        self.table.begin_unpark(unit, Some(Page::new(page)));
        Some(Step::Remap(index, self.machine.parked[index].take().expect("it is parked")))
    }

    fn begin_eviction(&mut self, index: usize) -> Option<Step> {
        let (unit, table) = (UNITS[index], &mut self.table);
        let slot = table.slot(unit)?;
        if slot.list == List::Policy {
            table.replacement = Box::new(Chosen(table.index(unit)));
            let is_mapped = table.next_victim().is_some_and(|(_, is_mapped)| is_mapped);
            let copy = table.stored_copy(unit.first());
            return Some(if is_mapped { Step::Unmap(index, copy) } else { Step::Idle });
        }
        let is_clean = if unit == WHOLE {
            table.eviction_candidate(true).map(|extent| table.begin_eviction(extent))?
        } else {
            (slot.phase == Phase::Parked).then(|| table.begin_writeback(unit)).map(|()| false)?
        };
        let contents = self.machine.parked[index].take().expect("it is parked");
        let write = if is_clean { Write::Ended { is_ok: true } } else { Write::Compare(contents) };
        Some(Step::Evict(index, contents, write))
    }

    fn is_in(&self, places: Mask, phase: Phase) -> bool {
        !self.table.places(EXTENT, places, |other| other == phase).is_empty()
    }

    fn begin_discard(&mut self, all: bool) -> Option<Step> {
        let places = if all { Mask::FULL } else { Mask::from_iter([0]) };
        if self.is_in(places, Phase::Mapping)
            || !all && self.table.phase(WHOLE) == Some(Phase::Parked)
        {
            return None;
        }
        let units = self.table.forget(EXTENT, places, Origin::Zeros);
        // The 510 other pages take no part in what follows.
        let others = units.iter().filter(|unit| !UNITS.contains(unit));
        others.for_each(|unit| self.table.finish_forget(*unit));
        Some(Step::Free { all, units: UNITS.map(|unit| units.contains(&unit)) })
    }

    fn begin_cleaning(&mut self) -> Option<Step> {
        let both = Mask::from_iter(0..2);
        if self.is_in(both, Phase::Mapping) {
            return None;
        }
        if let Some(contents) = self.machine.parked[2].take() {
            self.table.begin_writeback(WHOLE);
            return Some(Step::Clean(Some(contents), Write::Compare(contents)));
        }
        let resident = self.table.places(EXTENT, both, |phase| phase == Phase::Resident);
        let copy = |page| resident.contains(page).then(|| self.machine.mapped[page].unwrap());
        Some(Step::Clean(None, Write::Compare([0, 1].map(copy))))
    }

    /// Starts one of the jobs of an idle `thread`.
    fn begin(&mut self, thread: usize, choice: usize) -> Option<Step> {
        let is_idle = |thread| self.machine.threads[thread] == Step::Idle;
        let has_gate = is_idle(EVICTOR) && is_idle(EXCLUSIVE);
        match (thread, choice) {
            (FAULTS, page @ 0..2) => self.fault(page),
            (FETCHER, 0 | 1) => {
                let marker = (choice == 1).then(|| Window::after(EXTENT, 1, 0));
                self.table.queue_fill(EXTENT, false, marker).then(|| self.table.next_fill())?;
                Some(Step::StartExtent)
            }
            (EVICTOR, unit @ 0..3) if has_gate => self.begin_eviction(unit),
            (EVICTOR, 3) if has_gate => {
                self.table.begin_probe(WHOLE).then_some(Step::Unmap(2, StoredCopy::Unknown))
            }
            (EXCLUSIVE, 0 | 1) if has_gate => self.begin_discard(choice == 1),
            (EXCLUSIVE, 2) if has_gate => self.begin_cleaning(),
            (EXCLUSIVE, 3) if has_gate => {
                self.table.take_changes(true);
                self.machine.is_destination_stale = false;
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
            (Step::ReadPage(page, _), 0) => Step::BeginMap(page, self.machine.brick[page]),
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

    /// Takes a step of a fetcher. Choice 1 gives the extent up.
    fn fetcher_step(&mut self, step: Step, choice: usize) -> Option<Step> {
        let table = &mut self.table;
        let finish = |table: &mut Table, fill: ExtentFill, frame: Contents, phase| {
            let mut all = Box::new([None; EXTENT_PAGES]);
            let fetched = digests(frame).into_iter().filter(|(page, _)| fill.fetch.contains(*page));
            fetched.for_each(|(page, digest)| all[page] = digest);
            table.finish_extent_fill(EXTENT, &fill, all, phase);
            Step::Idle
        };
        Some(match (step, choice) {
            (Step::StartExtent, 0) => match table.start_extent_fill(EXTENT) {
                FillStart::Ready(fill) => Step::ReadExtent(fill),
                _ => return None,
            },
            (Step::StartExtent | Step::ReadExtent(_) | Step::BeginExtentMap(..), 1) => {
                table.abort_extent_fill(EXTENT, step != Step::StartExtent);
                Step::Idle
            }
            (Step::ReadExtent(fill), 0) => {
                let read =
                    |page| if fill.fetch.contains(page) { self.machine.brick[page] } else { 0 };
                Step::BeginExtentMap(fill, [0, 1].map(|page| Some(read(page))))
            }
            (Step::BeginExtentMap(fill, frame), 0) => {
                Step::Gather(fill, frame, table.begin_extent_map(EXTENT)?)
            }
            (Step::Gather(fill, frame, parks), 0) => {
                let taken = self.unmap(|page| fill.present.contains(page));
                Step::Install(fill, [0, 1].map(|page| taken[page].or(frame[page])), parks)
            }
            (Step::Install(fill, frame, true), 0) => {
                self.machine.parked[2] = Some(frame);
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
                let is_clean = unit < 2 && copy.equals(digests(contents)[0].1);
                return Some(Step::FinishUnmap(unit, contents, is_clean));
            }
            (Step::Unmap(unit, _), 1) => table.abort_unmap(UNITS[unit]),
            (Step::FinishUnmap(unit, _, true), 0) => table.finish_eviction(UNITS[unit]),
            (Step::FinishUnmap(unit, contents, false), 0) => {
                table.finish_unmap(UNITS[unit]);
                self.machine.parked[unit] = Some(contents);
            }
            (Step::Evict(unit, contents, Write::Ended { is_ok }), 0) => {
                if is_ok && !(UNITS[unit] == WHOLE && table.is_awaited(EXTENT)) {
                    table.finish_eviction(UNITS[unit]);
                    if UNITS[unit] == WHOLE {
                        table.room.drop_spare();
                        table.room.finish_leaving(EXTENT_PAGES);
                    }
                    return Some(Step::Idle);
                }
                match UNITS[unit] {
                    WHOLE => table.abort_eviction(EXTENT, is_ok),
                    page => table.finish_writeback(page, false),
                }
                self.machine.parked[unit] = Some(contents);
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
        let Self { table, machine } = self;
        Some(match (step, choice) {
            (Step::Free { all, units }, 0) => {
                for unit in (0..3).filter(|unit| units[*unit]) {
                    machine.parked[unit] = None;
                    (0..2).filter(|it| covers(unit, *it)).for_each(|it| machine.mapped[it] = None);
                }
                Step::FinishFree { all, units }
            }
            (Step::FinishFree { all, units }, 0) => {
                (0..3)
                    .filter(|unit| units[*unit])
                    .for_each(|unit| table.finish_forget(UNITS[unit]));
                Step::DiscardOnBrick { all }
            }
            // If this fails, the brick keeps its old bytes, which nobody may read.
            (Step::DiscardOnBrick { .. }, 1) => Step::Idle,
            (Step::DiscardOnBrick { all }, 0) => {
                machine.brick[..=usize::from(all)].fill(0);
                machine.is_destination_stale = true;
                Step::Idle
            }
            (Step::Clean(frame, Write::Ended { is_ok }), 0) => {
                if frame.is_some() {
                    table.finish_writeback(WHOLE, is_ok);
                    machine.parked[2] = frame;
                }
                Step::Idle
            }
            (Step::Clean(frame, write), _) => Step::Clean(frame, self.write(write, choice)?),
            _ => return None,
        })
    }

    /// The world after `thread` has made `choice`, if it can. One thread more is the guest.
    fn after(&self, thread: usize, choice: usize) -> Option<Self> {
        let (mut next, threads) = (self.clone(), self.machine.threads);
        let Some(&step) = threads.get(thread) else {
            // What is written to a page while it is being discarded may or may not survive.
            let may_write = !matches!(threads[EXCLUSIVE], Step::Free { .. }) && choice < 3;
            next.machine.truth[0] = choice.try_into().unwrap();
            *next.machine.mapped[0].as_mut().filter(|_| may_write)? = next.machine.truth[0];
            return Some(next);
        };
        next.machine.threads[thread] = match thread {
            _ if step == Step::Idle => next.begin(thread, choice),
            FAULTS => next.fault_step(step, choice),
            FETCHER => next.fetcher_step(step, choice),
            EVICTOR => next.evictor_step(step, choice),
            _ => next.exclusive_step(step, choice),
        }?;
        if let (Step::Idle, Step::Free { all, .. }) = (step, next.machine.threads[thread]) {
            next.machine.truth[..=usize::from(all)].fill(0);
        }
        Some(next)
    }

    fn check(&self) {
        let Self { table, machine } = self;
        for (index, page) in [Page(0), Page(1)].into_iter().enumerate() {
            let is_leaving = matches!(machine.threads[EXCLUSIVE], Step::Free { .. });
            let is_right = machine.mapped[index].is_none_or(|it| it == machine.truth[index]);
            assert!(is_right || is_leaving, "a wrong byte is mapped: {machine:?}");
            let on_brick = machine.brick[index];
            match table.holder(page) {
                None => {
                    let stored = if table.origin(page) == Origin::Brick { on_brick } else { 0 };
                    assert_eq!((machine.mapped[index], stored), (None, machine.truth[index]));
                }
                Some((_, Phase::Resident)) => assert!(machine.mapped[index].is_some()),
                Some(_) => {}
            }
            if let StoredCopy::Known(known) = table.stored_copy(page) {
                assert_eq!(Some(known), digest(on_brick), "{machine:?}");
            }
        }
        assert!(!machine.is_destination_stale || self.is_change_noted(), "{machine:?}");
        if machine.threads == [Step::Idle; 4] {
            let Counts { singles, whole, .. } = table.counts;
            let parked_pages = machine.parked[..2].iter().flatten().count();
            assert_eq!((table.room.used(), table.room.leaving), (singles + whole, parked_pages));
            for slot in UNITS.iter().filter_map(|unit| table.slot(*unit)) {
                let is_queued = slot.phase == Phase::Parked && slot.unit != WHOLE;
                assert!(is_queued || slot.list != List::None, "it could never be evicted");
            }
        }
    }
}

#[test]
fn no_order_of_steps_on_an_extent_shows_a_wrong_byte_or_loses_room() {
    let (hasher, mut seen, mut stack) = (RandomState::new(), HashSet::new(), vec![World::new()]);
    let mut kinds = HashSet::new();
    while let Some(world) = stack.pop() {
        world.check();
        kinds.extend(world.machine.threads.iter().map(std::mem::discriminant));
        let moves = (0..5).flat_map(|thread| (0..4).map(move |choice| (thread, choice)));
        let next = moves.filter_map(|(thread, choice)| world.after(thread, choice));
        stack.extend(next.filter(|next| seen.insert(hasher.hash_one(next.key()))));
    }
    assert_eq!(kinds.len(), 20, "some step was never taken in {} states", seen.len());
}
