//! Decides, from what the bricks have answered, which generation of a checkpoint to use, and
//! whether a take-over can fence the VM's owner. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use super::record::{Part, Record};
use crate::identity::{BrickId, Generation};

/// What has been learned of one brick.
#[derive(Clone, Debug)]
pub(super) enum Answer {
    /// The brick has these segments of each of these generations.
    Holds(BTreeMap<Generation, Vec<usize>>),
    /// The brick's process has ended, and its memory with it.
    Gone,
    /// The brick cannot be reached from here, but may be serving others.
    Silent,
}

pub(super) type Answers = BTreeMap<BrickId, Answer>;

/// Why no generation can be used.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Unusable {
    /// No generation has ever been complete, or the checkpoint has been deleted.
    Missing,
    /// This many segments of the newest generation are on no brick that answers.
    Incomplete(usize),
}

/// Returns the number of the generation's segments that no brick has offered.
fn missing_segments(record: &Record, answers: &Answers) -> usize {
    let mut missing = record.segments();
    for answer in answers.values() {
        if let Answer::Holds(generations) = answer {
            for index in generations.get(&record.generation).into_iter().flatten() {
                missing.remove(index);
            }
        }
    }
    missing.len()
}

/// Returns whether one of the bricks to which the generation was to be published lacks it. Unless it
/// has been moved, it was then never complete, and its writer has not relied on it.
fn is_unfinished(record: &Record, answers: &Answers) -> bool {
    record.parts.iter().any(|part| match answers.get(&part.brick.id) {
        Some(Answer::Holds(generations)) => !generations.contains_key(&record.generation),
        _ => false,
    })
}

/// Returns `records` without those `abandoned` generations that the bricks lack a part of.
pub(super) fn without_abandoned(
    records: &[Record],
    abandoned: &[Generation],
    answers: &Answers,
) -> Vec<Record> {
    let is_kept = |record: &&Record| {
        !abandoned.contains(&record.generation) || missing_segments(record, answers) == 0
    };
    records.iter().filter(is_kept).cloned().collect()
}

/// Returns the generation to use among `records`, which are in ascending order. It is never older
/// than the newest that its writer knew to be complete.
pub(super) fn choose<'a>(records: &'a [Record], answers: &Answers) -> Result<&'a Record, Unusable> {
    let is_whole = |record: &&Record| missing_segments(record, answers) == 0;
    match records.iter().rfind(|record| !is_unfinished(record, answers)) {
        Some(finished) if is_whole(&finished) => Ok(finished),
        // A later one does as well, if the bricks that answer happen to have all of it.
        Some(finished) => records
            .iter()
            .rfind(|record| record.generation > finished.generation && is_whole(record))
            .ok_or(Unusable::Incomplete(missing_segments(finished, answers))),
        None => records.iter().rfind(is_whole).ok_or_else(|| {
            let are_all_heard = answers.values().all(|answer| matches!(answer, Answer::Holds(_)));
            match records.last() {
                Some(newest) if !are_all_heard => {
                    Unusable::Incomplete(missing_segments(newest, answers))
                }
                _ => Unusable::Missing,
            }
        }),
    }
}

/// Returns whether the owner of the lease could go on without the bricks that have answered. It
/// could if the silent ones have a replica of every segment, because it would drop the others.
///
/// `has_silent_spare` asks the bricks that the owner may use, and that `answers` does not cover.
pub(super) fn could_evade_fence(
    record: &Record,
    answers: &Answers,
    has_silent_spare: impl FnOnce() -> bool,
) -> bool {
    let is_silent = |brick: &BrickId| matches!(answers.get(brick), Some(Answer::Silent));
    let is_listed = |brick: &BrickId| record.parts.iter().any(|part| part.brick.id == *brick);
    let is_alive = |part: &Part| !matches!(answers.get(&part.brick.id), None | Some(Answer::Gone));
    let (segments, parts) = (record.segments(), &record.parts);
    let copies: usize = parts.iter().map(|part| part.segments.len()).sum();
    // Where replicas were missing or have been lost, the owner may have built others on any brick.
    let is_as_published = copies >= record.replicas * segments.len()
        && parts.iter().all(is_alive)
        && answers.keys().all(is_listed);
    if !is_as_published {
        return answers.keys().any(is_silent) || has_silent_spare();
    }
    let silent = parts.iter().filter(|part| is_silent(&part.brick.id));
    BTreeSet::from_iter(silent.flat_map(|part| &part.segments).copied()) == segments
}
