//! [`HeldCheckpoint`]: finds a checkpoint's newest generation, and reads it, forks it, or fences the
//! lease that it was taken of.

use std::collections::{BTreeMap, BTreeSet};

use net::Endpoint;
use serde_bytes::ByteBuf;

use super::choice::{Answer, Answers, Unusable, choose, could_evade_fence, without_abandoned};
use super::record::{Part, Record};
use super::session::Session;
use super::{BrickAddress, Checkpoint, in_parallel};
use crate::extent::{Extent, PageMask};
use crate::identity::{BrickId, Generation, Lineage};
use crate::page::{MAX_PAGES, SEGMENT_PAGES, ZEROS};
use crate::protocol::AdminRequest;
use crate::protocol::checkpoint::{
    CheckpointReply, CheckpointRequest, Holding, MAX_STORED_SEGMENTS, OwnedSegments,
};
use crate::{
    BrickError, Epoch, Error, LeaseSettings, PAGE_SIZE, Page, PageBuf, PageRuns, PageSet, Result,
    SegmentTable,
};

/// How often the bricks are asked, if their answers do not fit together. A new generation may
/// replace the last between one brick's answer and the next's.
const OPEN_ATTEMPTS: usize = 4;

/// A brick that has a part of the held generation.
pub(super) struct Holder {
    pub(super) session: Session,
    pub(super) segments: Vec<usize>,
    pub(super) is_stopping: bool,
}

/// What one brick has of a checkpoint.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CheckpointPlacement {
    /// The brick's URL.
    pub url: Endpoint,
    /// The number of segments that the brick has.
    pub segments: usize,
    /// Why the brick is of no use, if it is not.
    pub error: Option<String>,
}

/// The right to run a VM from its checkpoint, which [`HeldCheckpoint::fence`] has won.
#[derive(Clone, Debug)]
pub struct Term {
    lineage: Lineage,
    fenced: BTreeSet<BrickId>,
}

/// A new lease that starts with the contents of a checkpoint.
#[non_exhaustive]
pub struct Fork {
    /// The lease's table, for [`crate::Lease::join`]. The caller owns the lease.
    pub table: SegmentTable,
    /// The pages that are not zeros, for [`crate::Pager::set_stored`].
    pub stored: PageSet,
}

/// The newest usable generation of a checkpoint. Its bricks keep it for as long as this lives.
pub struct HeldCheckpoint {
    pub(super) checkpoint: Checkpoint,
    pub(super) settings: LeaseSettings,
    pub(super) record: Record,
    /// The record as the bricks keep it.
    pub(super) signed_record: ByteBuf,
    pub(super) holders: Vec<Holder>,
    answers: Answers,
    /// The bricks that have answered, with or without the generation.
    pub(super) answering: BTreeMap<BrickId, Endpoint>,
    /// The bricks that have not answered, each with the reason.
    pub(super) failures: Vec<(BrickAddress, Error)>,
    /// The latest term that any brick knows.
    pub(super) term: Epoch,
    /// The later generations that some bricks have a part of, in ascending order.
    pub(super) later: Vec<Generation>,
}

/// The answers of all bricks that a checkpoint or its records name.
#[derive(Default)]
struct Survey {
    replies: Vec<(Session, Holding)>,
    failures: Vec<(BrickAddress, Error)>,
    answers: Answers,
    /// The genuine records, in ascending order.
    records: Vec<Record>,
}

impl Survey {
    fn of(checkpoint: &Checkpoint, settings: &LeaseSettings) -> Self {
        let hold = |brick: &BrickAddress| {
            let session = Session::open(checkpoint, brick, settings)?;
            match session.request(&CheckpointRequest::Hold)? {
                CheckpointReply::Held(holding) => Ok((session, holding)),
                _ => Err(session.unexpected_reply()),
            }
        };
        let (mut survey, mut unasked) = (Self::default(), checkpoint.bricks.clone());
        while !unasked.is_empty() {
            for (result, brick) in in_parallel(&unasked, hold).into_iter().zip(unasked) {
                survey.add(checkpoint, brick, result);
            }
            // A copy of the checkpoint's file may be older than its last move.
            let newer =
                survey.records.iter().filter(|record| record.generation > checkpoint.oldest);
            let named =
                newer.flat_map(|record| &record.parts).map(|part| (part.brick.id, &part.brick));
            let named =
                BTreeMap::from_iter(named.filter(|(id, _)| !survey.answers.contains_key(id)));
            unasked = named.into_values().cloned().collect();
        }
        survey.records.sort_by_key(|record| record.generation);
        survey
    }

    fn add(
        &mut self,
        checkpoint: &Checkpoint,
        brick: BrickAddress,
        result: Result<(Session, Holding)>,
    ) {
        let (session, holding) = match result {
            Ok(reply) => reply,
            Err(error) => {
                self.answers
                    .insert(brick.id, if error.is_gone() { Answer::Gone } else { Answer::Silent });
                return self.failures.push((brick, error));
            }
        };
        let mut generations = BTreeMap::new();
        for held in holding.generations.iter().filter(|held| held.generation >= checkpoint.oldest) {
            let is_genuine = |record: &Record| {
                record.generation == held.generation && record.region_pages <= MAX_PAGES
            };
            let Some(record) = Record::verify(&held.record, checkpoint).filter(is_genuine) else {
                continue;
            };
            let own = record.segments();
            let segments = held.segments.iter().copied().filter(|index| own.contains(index));
            let segments = BTreeSet::from_iter(segments);
            generations.insert(held.generation, Vec::from_iter(segments));
            if self.records.iter().all(|known| known.generation != held.generation) {
                self.records.push(record);
            }
        }
        self.answers.insert(brick.id, Answer::Holds(generations));
        self.replies.push((session, holding));
    }

    fn explain(&self, unusable: &Unusable) -> Error {
        let causes = self.failures.iter().map(|(_, error)| error.to_string());
        let causes = Vec::from_iter(causes).join("; ");
        Error::Checkpoint(match unusable {
            Unusable::Missing if causes.is_empty() => {
                "its bricks do not have it; it has been deleted, or was never finished".into()
            }
            Unusable::Missing => format!("no brick that answers has it: {causes}"),
            Unusable::Incomplete(segments) => {
                format!("no brick that answers has {segments} of its segments: {causes}")
            }
        })
    }
}

impl HeldCheckpoint {
    /// Finds and holds the newest usable generation of `checkpoint`. It waits for a silent brick only
    /// briefly, unless that brick is needed.
    pub fn open(checkpoint: &Checkpoint, settings: &LeaseSettings) -> Result<Self> {
        Self::open_within(checkpoint, settings, &settings.with_short_timeout())
            .or_else(|_| Self::open_patiently(checkpoint, settings))
    }

    /// Like [`Self::open`], but gives every brick the whole timeout.
    pub fn open_patiently(checkpoint: &Checkpoint, settings: &LeaseSettings) -> Result<Self> {
        Self::open_within(checkpoint, settings, settings)
    }

    /// Like [`Self::open`], with the timeout of `for_survey` for the bricks' first answers.
    fn open_within(
        checkpoint: &Checkpoint,
        settings: &LeaseSettings,
        for_survey: &LeaseSettings,
    ) -> Result<Self> {
        let mut attempts = 1..;
        let (survey, record) = loop {
            let survey = Survey::of(checkpoint, for_survey);
            let records =
                without_abandoned(&survey.records, &checkpoint.abandoned, &survey.answers);
            match choose(&records, &survey.answers).cloned() {
                Ok(record) => break (survey, record),
                Err(unusable)
                    if attempts.next() == Some(OPEN_ATTEMPTS)
                        || survey
                            .answers
                            .values()
                            .any(|answer| matches!(answer, Answer::Silent)) =>
                {
                    return Err(survey.explain(&unusable));
                }
                Err(_) => {}
            }
        };
        let Survey { replies, failures, answers, records } = survey;
        let later = records
            .iter()
            .map(|other| other.generation)
            .filter(|other| *other > record.generation)
            .collect();
        let terms = replies.iter().filter_map(|(_, holding)| holding.term);
        let term = terms.fold(record.lineage.term, Epoch::after_bid);
        let answering = replies.iter().map(|(session, _)| session.brick.clone());
        let answering = answering.map(|brick| (brick.id, brick.url)).collect();
        let (mut holders, mut signed_record) = (Vec::new(), ByteBuf::new());
        for (session, Holding { generations, is_stopping, .. }) in replies {
            let Some(Answer::Holds(genuine)) = answers.get(&session.brick.id) else { continue };
            let Some(segments) = genuine.get(&record.generation).cloned() else { continue };
            let held = generations.into_iter().find(|held| held.generation == record.generation);
            signed_record = held.map(|held| held.record).unwrap_or_default();
            session.set_timeout(settings.timeout)?;
            holders.push(Holder { session, segments, is_stopping });
        }
        let (checkpoint, settings) = (checkpoint.clone(), settings.clone());
        Ok(Self {
            checkpoint,
            settings,
            record,
            signed_record,
            holders,
            answers,
            answering,
            failures,
            term,
            later,
        })
    }

    /// Returns what the writer has stored with the generation.
    pub fn payload(&self) -> &[u8] {
        &self.record.payload
    }

    /// Returns the pages that were in use, for [`crate::Pager::warm_in_background`].
    pub fn hot_pages(&self) -> &PageRuns {
        &self.record.hot
    }

    /// Returns the number of copies that each segment should have.
    pub fn replicas(&self) -> usize {
        self.record.replicas
    }

    /// Returns the number of copies that the segment with the fewest has.
    pub fn fewest_replicas(&self) -> usize {
        let copies = |index| self.holders_of(index).count();
        self.record.segments().into_iter().map(copies).min().unwrap_or(0)
    }

    /// Returns what each of the checkpoint's bricks has of the generation.
    pub fn placement(&self) -> Vec<CheckpointPlacement> {
        let up = self.holders.iter().map(|holder| CheckpointPlacement {
            url: holder.session.brick.url.clone(),
            segments: holder.segments.len(),
            error: holder.is_stopping.then(|| BrickError::Stopping.to_string()),
        });
        let down = self.failures.iter().map(|(brick, error)| CheckpointPlacement {
            url: brick.url.clone(),
            segments: 0,
            error: Some(error.to_string()),
        });
        up.chain(down).collect()
    }

    pub(super) fn holders(&self) -> impl Iterator<Item = &BrickAddress> {
        self.holders.iter().map(|holder| &holder.session.brick)
    }

    pub(super) fn holders_of(&self, index: usize) -> impl Iterator<Item = &Holder> {
        self.holders.iter().filter(move |holder| holder.segments.binary_search(&index).is_ok())
    }

    /// Returns the pages that are not zeros.
    pub fn stored(&self) -> Result<PageSet> {
        let mut stored = PageSet::new(self.record.region_pages);
        let extents = self.record.region_pages.div_ceil(crate::extent::EXTENT_PAGES);
        let mut unknown = self.record.segments();
        for Holder { session, segments, .. } in &self.holders {
            let segments =
                Vec::from_iter(segments.iter().copied().filter(|index| unknown.remove(index)));
            for batch in segments.chunks(MAX_STORED_SEGMENTS) {
                let generation = self.record.generation;
                let request = CheckpointRequest::Stored { generation, segments: batch.to_vec() };
                let CheckpointReply::Stored(masks) = session.request(&request)? else {
                    return Err(session.unexpected_reply());
                };
                for (extent, mask) in masks {
                    let index = extent.pages().start / SEGMENT_PAGES;
                    if extent.index() >= extents || batch.binary_search(&index).is_err() {
                        return Err(session.unexpected_reply());
                    }
                    stored.set_mask(extent, mask);
                }
            }
        }
        Ok(stored)
    }

    /// Returns the pages of `extent` that are not zeros, and their contents.
    pub(super) fn read_extent(&self, extent: Extent) -> Result<(PageMask, ByteBuf)> {
        let Some(Holder { session, .. }) =
            self.holders_of(extent.pages().start / SEGMENT_PAGES).next()
        else {
            return Ok(Default::default());
        };
        let request = CheckpointRequest::Read { generation: self.record.generation, extent };
        match session.request(&request)? {
            CheckpointReply::Pages { mask, pages } if pages.len() == mask.count() * PAGE_SIZE => {
                Ok((mask, pages))
            }
            _ => Err(session.unexpected_reply()),
        }
    }

    /// Copies the pages from `first` on into `contents`. It is quickest for aligned ranges of 2 MiB.
    pub fn read(&self, first: Page, mut contents: &mut [PageBuf]) -> Result<()> {
        for (extent, subpages) in Extent::split_range(first.index()..first.index() + contents.len())
        {
            let output = contents.split_off_mut(..subpages.len()).expect("the ranges cover it");
            let (mask, pages) = self.read_extent(extent)?;
            output.fill(ZEROS);
            for (subpage, page) in mask.iter().zip(pages.as_chunks().0) {
                if subpages.contains(&subpage) {
                    output[subpage - subpages.start] = *page;
                }
            }
        }
        Ok(())
    }

    /// Fails, and names the silent bricks, if the owner of the checkpoint's lease could go on with
    /// those alone, and so would never learn of a fence.
    pub fn check_fenceable(&self) -> Result<()> {
        let silent = self.failures.iter().filter(|(_, error)| !error.is_gone());
        let mut causes = Vec::from_iter(silent.map(|(_, error)| error.to_string()));
        let has_silent_spare = || {
            let errors = in_parallel(&self.spares(), |url| {
                let error = self.settings.client(url).status().err()?;
                Some(self.checkpoint.qualify(url, error))
            });
            let is_silent =
                |error: &Error| !error.is_gone() && !matches!(error, Error::Refused { .. });
            causes.extend(
                errors.into_iter().flatten().filter(is_silent).map(|error| error.to_string()),
            );
            !causes.is_empty()
        };
        if !could_evade_fence(&self.record, &self.answers, has_silent_spare) {
            return Ok(());
        }
        let causes = causes.join("; ");
        Err(Error::Checkpoint(format!(
            "its VM may still be running on bricks that do not answer here ({causes}); if you are \
             sure that its VMM is dead, force the take-over"
        )))
    }

    /// Ends every lease of the checkpoint's lineage on the bricks that answer, and frees it. Of
    /// several callers at once, only one succeeds.
    ///
    /// The lease's owner may have published one more generation first. So open the checkpoint again,
    /// until [`Self::extend_fence`] finds nothing to do, before it is forked.
    pub fn fence(&self) -> Result<Term> {
        let lineage = Lineage { term: self.term.successor(), ..self.record.lineage };
        let mut term = Term { lineage, fenced: BTreeSet::new() };
        self.extend_fence(&mut term).map(|_| term)
    }

    /// Fences the bricks that have answered here but were silent to the fence of `term`, and returns
    /// whether there are any. Their answers may be out of date, because they still accepted the
    /// owner's generations when they gave them.
    pub fn extend_fence(&self, term: &mut Term) -> Result<bool> {
        if self.answering.keys().all(|id| term.fenced.contains(id)) {
            return Ok(false);
        }
        self.confirm(term)?;
        term.fenced.extend(self.answering.keys());
        Ok(true)
    }

    /// Repeats the fence of a take-over. Fails if another has begun since.
    pub fn confirm(&self, term: &Term) -> Result<()> {
        let fence = |url: &Endpoint, settings: &LeaseSettings| {
            settings.client(url).request(&AdminRequest::Fence(term.lineage)).map(drop)
        };
        // All callers go in the same order, so the loser stops before it has fenced the winner.
        self.answering.values().try_for_each(|url| fence(url, &self.settings))?;
        // The owner may have begun to use a spare since.
        in_parallel(&self.spares(), |url| drop(fence(url, &self.settings.with_short_timeout())));
        Ok(())
    }

    /// Returns the URLs at which the owner may use bricks that the checkpoint does not name. At that of
    /// a brick that is gone, a new one may have been started.
    fn spares(&self) -> Vec<&Endpoint> {
        let silent = self.failures.iter().filter(|(_, error)| !error.is_gone());
        let known =
            Vec::from_iter(self.answering.values().chain(silent.map(|(brick, _)| &brick.url)));
        self.checkpoint.wanted.iter().filter(|url| !known.contains(url)).collect()
    }

    /// Returns the holders on which a fork must be. One that is stopping is left out if it can be.
    fn needed_holders(&self) -> impl Iterator<Item = &Holder> {
        let is_elsewhere = |index: &usize| self.holders_of(*index).any(|other| !other.is_stopping);
        self.holders
            .iter()
            .filter(move |holder| !holder.is_stopping || !holder.segments.iter().all(is_elsewhere))
    }

    /// Fails if [`Self::fork`] would need a brick that lends no more.
    pub fn check_forkable(&self) -> Result<()> {
        let Some(stopping) = self.needed_holders().find(|holder| holder.is_stopping) else {
            return Ok(());
        };
        Err(Error::Checkpoint(format!(
            "a part of it is only on {}, which is stopping; move it with `brickvm checkpoint repair`",
            stopping.session.brick.url
        )))
    }

    /// Reserves a new lease with the generation's contents, on the bricks that have it. With the
    /// `term` of a take-over, the lease continues the lineage. Otherwise it starts one.
    pub fn fork(&self, term: Option<Term>) -> Result<Fork> {
        self.check_forkable()?;
        let holders = Vec::from_iter(self.needed_holders());
        let part = |holder: &&Holder| Part {
            brick: holder.session.brick.clone(),
            segments: holder.segments.clone(),
        };
        let table = SegmentTable::reserve_at(
            &Vec::from_iter(holders.iter().map(part)),
            self.record.region_pages.div_ceil(SEGMENT_PAGES),
            &self.checkpoint.wanted,
            self.record.replicas,
            term.map_or_else(Lineage::new, |term| term.lineage),
            &self.settings,
        )?;
        let fill = || {
            for (brick, owned) in table.complete_replicas(&self.record.segments()) {
                let holder = holders.iter().find(|holder| holder.session.brick == brick);
                let session = &holder.expect("the table has only these bricks").session;
                // An RDMA brick copies the pages, which must not take longer than the timeout.
                let batch = if matches!(brick.url, Endpoint::Rdma(_)) { 1 } else { usize::MAX };
                for segments in owned.segments.chunks(batch) {
                    let target = OwnedSegments { segments: segments.to_vec(), ..owned };
                    let generation = self.record.generation;
                    session.command(&CheckpointRequest::Fork { generation, target })?;
                }
            }
            self.stored()
        };
        let stored = fill().inspect_err(|_| table.release_best_effort(&self.settings))?;
        Ok(Fork { table, stored })
    }
}
