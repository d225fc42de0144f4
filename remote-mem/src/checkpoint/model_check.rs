//! Explores every interleaving of a VM's checkpoints with two attempts to take it over.
//!
//! An owner may stop or fail between any two steps, and any brick may be silent to a new VMM. One
//! brick is faulty besides: it may die, and an owner may drop it while it lives. The decisions are
//! made by the real functions of `choice.rs` and of [`Lineage`].

use std::collections::{BTreeMap, BTreeSet};

use stateright::{Checker, Model, Property};

use super::BrickAddress;
use super::choice::{Answer, Answers, choose, could_evade_fence};
use super::record::{Part, Record};
use crate::identity::{BrickId, Generation, Key, Lineage};
use crate::{Epoch, PageRuns};

const NOTHING_LOST: &str = "no output is released from a state that a take-over has left behind";
const ONE_PER_TERM: &str = "no two VMMs run in the same term";
const ALWAYS_WHOLE: &str = "the bricks always have a whole generation";
const FAULTY_BRICK: usize = 0;

/// A set of bricks, with one bit for each.
type Bricks = u8;

/// A generation, with the bricks to which it was to be published.
type Attempt = (Generation, Bricks);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct BrickState {
    is_dead: bool,
    term: Epoch,
    generations: BTreeSet<Attempt>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Step {
    Idle,
    /// Has yet to fence these bricks.
    Fencing(Bricks),
    Running,
    /// Has yet to publish to these bricks.
    Publishing(Attempt, Bricks),
    Pruning(Bricks),
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Vmm {
    step: Step,
    term: Epoch,
    /// The generation that it has started from.
    base: Option<Generation>,
    /// The bricks that it runs on, or until then those that it fences.
    bricks: Bricks,
    attempted: u64,
    /// The sequence number of the last generation after which it has released packets.
    released: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct State {
    bricks: Vec<BrickState>,
    /// The first owner, and then the two that try to take over.
    vmms: [Vmm; 3],
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    KillBrick,
    DropBrick(usize),
    /// The VMM takes its next step, with one brick silent or none.
    Advance(usize, Option<usize>),
    /// The VMM gives up its attempt at a generation.
    Abandon(usize),
}

struct TakeOver {
    /// The segments on each brick.
    placement: &'static [&'static [usize]],
    /// How many generations each VMM may attempt. The first owner's first is complete at the start.
    attempts: [u64; 3],
    /// Whether a VMM asks [`could_evade_fence`], as it does unless it is forced.
    checks_fence: bool,
}

fn members(bricks: Bricks) -> impl Iterator<Item = usize> {
    (0..8).filter(move |brick| bricks >> brick & 1 != 0)
}

fn lineage(term: Epoch) -> Lineage {
    Lineage { token: Key([0; 16]), term }
}

impl TakeOver {
    fn all(&self) -> Bricks {
        (1 << self.placement.len()) - 1
    }

    fn segments(&self, bricks: Bricks) -> BTreeSet<usize> {
        members(bricks).flat_map(|brick| self.placement[brick]).copied().collect()
    }

    /// Returns the records that the bricks have, in ascending order, and their answers.
    fn survey(&self, state: &State, silent: Option<usize>) -> (Vec<Record>, Answers) {
        let (mut answers, mut attempts) = (Answers::new(), BTreeSet::<Attempt>::new());
        for (index, brick) in state.bricks.iter().enumerate() {
            let held = |(generation, _): &Attempt| (*generation, self.placement[index].to_vec());
            let answer = match brick {
                _ if silent == Some(index) => Answer::Silent,
                BrickState { is_dead: true, .. } => Answer::Gone,
                BrickState { generations, .. } => {
                    attempts.extend(generations);
                    Answer::Holds(BTreeMap::from_iter(generations.iter().map(held)))
                }
            };
            answers.insert(BrickId(index as u64), answer);
        }
        let part = |index: usize| Part {
            brick: BrickAddress { url: net::Endpoint::Unix("b".into()), id: BrickId(index as u64) },
            segments: self.placement[index].to_vec(),
        };
        let record = |(generation, bricks)| Record {
            generation,
            lineage: lineage(state.bricks[0].term),
            name: String::new(),
            replicas: self.placement.iter().filter(|segments| segments.contains(&0)).count(),
            region_pages: 0,
            parts: members(bricks).map(part).collect(),
            hot: PageRuns::default(),
            payload: Vec::new().into(),
        };
        (attempts.into_iter().map(record).collect(), answers)
    }

    /// Returns the generation that a take-over would use, the bricks that have answered, and those
    /// that have the generation.
    fn find(&self, state: &State, silent: Option<usize>) -> Option<(Generation, Bricks, Bricks)> {
        let (records, answers) = self.survey(state, silent);
        let record = choose(&records, &answers).ok()?;
        let select = |is_selected: &dyn Fn(&BTreeMap<Generation, _>) -> bool| {
            let selected = answers
                .iter()
                .filter(|(_, answer)| matches!(answer, Answer::Holds(held) if is_selected(held)));
            selected.map(|(id, _)| 1 << id.0).sum()
        };
        let found = (
            record.generation,
            select(&|_| true),
            select(&|held| held.contains_key(&record.generation)),
        );
        (!self.checks_fence || !could_evade_fence(record, &answers, || false)).then_some(found)
    }

    fn advance(&self, state: &mut State, index: usize, silent: Option<usize>) -> Option<()> {
        let mut vmm = state.vmms[index].clone();
        let refuses = |brick: &BrickState| {
            brick.is_dead || lineage(brick.term).supersedes(&lineage(vmm.term))
        };
        let take_first = |bricks: Bricks| (bricks.trailing_zeros() as usize, bricks & (bricks - 1));
        let generation = |sequence| Generation { term: vmm.term.counter, sequence };
        vmm.step = match vmm.step {
            Step::Idle => {
                let (_, answering, _) = self.find(state, silent)?;
                let latest =
                    members(answering).map(|brick| state.bricks[brick].term.counter).max()?;
                vmm.term = Epoch { counter: latest + 1, nonce: index as u64 };
                vmm.bricks = answering;
                Step::Fencing(answering)
            }
            Step::Fencing(0) => match self.find(state, silent)? {
                (_, answering, _) if answering & !vmm.bricks != 0 => {
                    vmm.bricks |= answering;
                    Step::Fencing(answering)
                }
                (base, _, holders) => {
                    members(holders).all(|brick| !refuses(&state.bricks[brick])).then_some(())?;
                    (vmm.base, vmm.bricks) = (Some(base), holders);
                    Step::Running
                }
            },
            _ if silent.is_some() => return None,
            Step::Fencing(bricks) => match take_first(bricks) {
                (first, _) if refuses(&state.bricks[first]) => Step::Failed,
                (first, rest) => {
                    state.bricks[first].term = vmm.term;
                    Step::Fencing(rest)
                }
            },
            Step::Running if vmm.attempted < self.attempts[index] => {
                vmm.attempted += 1;
                Step::Publishing((generation(vmm.attempted), vmm.bricks), vmm.bricks)
            }
            Step::Publishing((_, bricks), 0) => {
                vmm.released = vmm.attempted;
                Step::Pruning(bricks)
            }
            Step::Publishing(attempt, bricks) => {
                let (first, rest) = take_first(bricks);
                let brick = Some(&mut state.bricks[first]).filter(|brick| !refuses(brick))?;
                let last_complete = generation(vmm.released);
                brick
                    .generations
                    .retain(|(other, _)| *other <= last_complete || *other > attempt.0);
                brick.generations.insert(attempt);
                Step::Publishing(attempt, rest)
            }
            Step::Pruning(0) => Step::Running,
            // A VMM that has been fenced can still prune.
            Step::Pruning(bricks) => {
                let (first, rest) = take_first(bricks);
                state.bricks[first]
                    .generations
                    .retain(|(other, _)| *other >= generation(vmm.released));
                Step::Pruning(rest)
            }
            Step::Running | Step::Failed => return None,
        };
        state.vmms[index] = vmm;
        Some(())
    }
}

impl Model for TakeOver {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        let (term, bricks) = (Epoch { counter: 1, nonce: 0 }, self.all());
        let generations = BTreeSet::from([(Generation { term: 1, sequence: 1 }, bricks)]);
        let idle = Vmm { step: Step::Idle, term, base: None, bricks: 0, attempted: 0, released: 0 };
        let owner = Vmm { step: Step::Running, bricks, attempted: 1, released: 1, ..idle };
        let bricks = vec![BrickState { is_dead: false, term, generations }; self.placement.len()];
        vec![State { bricks, vmms: [owner, idle.clone(), idle] }]
    }

    fn actions(&self, _: &State, actions: &mut Vec<Action>) {
        actions.push(Action::KillBrick);
        for vmm in 0..3 {
            actions.extend([
                Action::DropBrick(vmm),
                Action::Abandon(vmm),
                Action::Advance(vmm, None),
            ]);
            actions.extend(members(self.all()).map(|silent| Action::Advance(vmm, Some(silent))));
        }
    }

    fn next_state(&self, state: &State, action: Action) -> Option<State> {
        let mut state = state.clone();
        let can_do_without = |bricks: Bricks| {
            self.segments(bricks & !(1 << FAULTY_BRICK)) == self.segments(self.all())
        };
        match action {
            Action::KillBrick if can_do_without(self.all()) => {
                let term = Epoch { counter: 1, nonce: 0 };
                state.bricks[FAULTY_BRICK] =
                    BrickState { is_dead: true, term, generations: BTreeSet::new() };
            }
            Action::DropBrick(vmm) if can_do_without(state.vmms[vmm].bricks) => {
                state.vmms[vmm].bricks &= !(1 << FAULTY_BRICK);
            }
            Action::Abandon(vmm)
                if matches!(state.vmms[vmm].step, Step::Publishing(..) | Step::Pruning(_)) =>
            {
                state.vmms[vmm].step = Step::Running;
            }
            Action::Advance(vmm, silent) => self.advance(&mut state, vmm, silent)?,
            _ => return None,
        }
        Some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(NOTHING_LOST, |_, state: &State| {
                let released = state.vmms.iter().filter(|vmm| vmm.released > 0);
                released
                    .map(|vmm| Generation { term: vmm.term.counter, sequence: vmm.released })
                    .all(|released| {
                        let mut later =
                            state.vmms.iter().filter(|vmm| vmm.term.counter > released.term);
                        later.all(|vmm| vmm.base.is_none_or(|base| base >= released))
                    })
            }),
            Property::always(ONE_PER_TERM, |_, state: &State| {
                let [_, a, b] = &state.vmms;
                a.base.is_none() || b.base.is_none() || a.term.counter != b.term.counter
            }),
            Property::always(ALWAYS_WHOLE, |model: &Self, state| model.find(state, None).is_some()),
            Property::sometimes("a VMM that has taken over is taken over", |_, state: &State| {
                state.vmms[1..].iter().all(|vmm| vmm.base.is_some())
            }),
        ]
    }
}

const SPLIT: &[&[usize]] = &[&[0], &[1]];
const MIRRORED: &[&[usize]] = &[&[0], &[0]];
const STAGGERED: &[&[usize]] = &[&[0, 1], &[1, 2], &[0, 2]];

/// The cases differ in their attempts, because exploring all of them at once takes many minutes.
#[test]
fn a_take_over_loses_nothing_that_was_released_whatever_the_placement() {
    let cases =
        [(SPLIT, [3, 1, 0]), (MIRRORED, [3, 0, 0]), (MIRRORED, [2, 1, 0]), (STAGGERED, [2, 0, 0])];
    for (placement, attempts) in cases {
        let model = TakeOver { placement, attempts, checks_fence: true };
        model.checker().spawn_bfs().join().assert_properties();
    }
}

#[test]
fn a_forced_take_over_can_leave_the_owner_running_on_a_brick_that_is_silent() {
    let model = TakeOver { placement: MIRRORED, attempts: [2, 0, 0], checks_fence: false };
    assert!(model.checker().spawn_bfs().join().discovery(NOTHING_LOST).is_some());
}
