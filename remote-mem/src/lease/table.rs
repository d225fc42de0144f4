//! The segment table, which says on which bricks each segment's replicas are. It does no I/O.
//!
//! The names of the serialised fields are part of the migration protocol.

use std::collections::BTreeSet;

use net::Endpoint;
use serde::{Deserialize, Serialize};

use crate::identity::{BrickId, Key, Lineage, SegmentId};
use crate::page::SEGMENT_PAGES;
use crate::protocol::Address;
use crate::{Epoch, Error, LeaseId, Page, Result};

/// The most bricks that one table can list.
pub(crate) const MAX_BRICKS: usize = 256;
/// The most replicas that a lease can ask for.
pub const MAX_REPLICAS: usize = 8;
/// The most replicas that a segment has at any moment: while they move, both the old and the new
/// ones.
const MAX_REPLICAS_WHILE_MOVING: usize = 2 * MAX_REPLICAS;

/// The location of every segment of a lease, with the keys that give access to them.
///
/// The table is all that a process needs to [join](crate::Lease::join) the lease, so it must be
/// kept secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SegmentTable {
    pub(super) id: LeaseId,
    pub(super) epoch: Epoch,
    /// Increases before a replica is dropped. The surviving bricks refuse a bid with a lower
    /// version than they have seen, and so one with a table that still lists the stale replica.
    pub(super) version: u64,
    /// The number of replicas that each segment should have.
    pub(super) replicas: usize,
    /// The bricks that the replicas should be on.
    pub(super) wanted: Vec<Endpoint>,
    /// The bricks on which the lease exists. The first one decides between competing bids, and the
    /// dropped ones come last.
    pub(super) bricks: Vec<BrickEntry>,
    /// The replicas of each segment, in the order of the region's pages.
    pub(super) segments: Vec<Vec<Replica>>,
    /// The indices of the segments that are not reserved, and so have no replica.
    #[serde(default)]
    pub(super) vacant: BTreeSet<usize>,
    #[serde(default = "Lineage::new")]
    pub(super) lineage: Lineage,
    /// Whether each RDMA write is followed by a `MARK`. That must start before the lease is first
    /// sealed, because a brick then copies only the marked pages.
    #[serde(default)]
    pub(super) marks_rdma_writes: bool,
}

/// One brick in a [`SegmentTable`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct BrickEntry {
    pub(super) url: Endpoint,
    pub(super) id: BrickId,
    pub(super) key: Key,
    /// The brick has no replicas any more, and is listed only until it has released the lease.
    pub(super) dropped: bool,
    /// The brick has announced that it wants to exit, so its replicas are moved off it.
    pub(super) stopping: bool,
    /// Unused segments whose return the brick has yet to confirm. They are never used again,
    /// because a request to free them may be in flight.
    #[serde(default)]
    pub(super) returning: BTreeSet<SegmentId>,
}

/// One copy of a segment. Every replica gets every write, but only complete ones are read.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Replica {
    pub(super) brick: BrickId,
    pub(super) segment: SegmentId,
    /// Whether the replica also has the pages that were written before it was added.
    #[serde(rename = "whole")]
    pub(super) is_complete: bool,
}

impl Replica {
    /// Returns the address on the replica's brick of a `page` of the region.
    pub(super) fn address(&self, page: Page) -> Address {
        Address::new(self.segment, page.index() % SEGMENT_PAGES)
    }
}

/// Checks that the numbers of `bricks` and `replicas` are in range, and that each replica can have
/// its own brick.
pub(super) fn validate_replication(bricks: &[Endpoint], replicas: usize) -> Result<()> {
    if !(1..=MAX_BRICKS).contains(&bricks.len()) || !(1..=MAX_REPLICAS).contains(&replicas) {
        return Err(Error::Invalid("it takes from 1 to 256 bricks, and from 1 to 8 replicas"));
    }
    if replicas > bricks.len() {
        return Err(Error::TooFewBricks { replicas, bricks: bricks.len() });
    }
    Ok(())
}

impl SegmentTable {
    /// Returns a table with the given number of `segments`, none of which has a replica yet.
    pub(super) fn new(id: LeaseId, wanted: &[Endpoint], replicas: usize, segments: usize) -> Self {
        Self {
            id,
            epoch: Epoch::first(),
            version: 0,
            replicas,
            wanted: wanted.to_vec(),
            bricks: Vec::new(),
            segments: vec![Vec::new(); segments],
            vacant: BTreeSet::new(),
            lineage: Lineage::new(),
            marks_rdma_writes: false,
        }
    }

    /// Returns a table with no bricks and no segments.
    pub(super) fn empty(id: LeaseId) -> Self {
        Self::new(id, &[], 1, 0)
    }

    /// Checks the invariants of a table that came from another process.
    pub(crate) fn validate(&self) -> Result<()> {
        validate_replication(&self.wanted, self.replicas)?;
        let is_on_live_brick =
            |replica: &Replica| self.brick(replica.brick).is_some_and(|entry| !entry.dropped);
        let is_valid_segment = |(_, replicas): (_, &Vec<Replica>)| {
            replicas.len() <= MAX_REPLICAS_WHILE_MOVING
                && replicas.iter().any(|replica| replica.is_complete)
                && replicas.iter().all(is_on_live_brick)
        };
        let has_no_replica = |index: &usize| self.segments.get(*index).is_some_and(Vec::is_empty);
        let is_valid = self.bricks.len() <= MAX_BRICKS
            && self.reserved().all(is_valid_segment)
            && self.vacant.iter().all(has_no_replica);
        if !is_valid {
            return Err(Error::Invalid("the segment table does not match its bricks"));
        }
        Ok(())
    }

    /// Returns the index and the replicas of each segment that is not vacant.
    pub(super) fn reserved(&self) -> impl Iterator<Item = (usize, &Vec<Replica>)> {
        self.segments.iter().enumerate().filter(|(index, _)| !self.vacant.contains(index))
    }

    /// Marks the replicas of a newly reserved segment as complete, which they are, being all zeros.
    pub(super) fn init_segment(&mut self, index: usize) {
        let replicas = &mut self.segments[index];
        for replica in replicas.iter_mut() {
            replica.is_complete = true;
        }
        // Reads go to the first replica, so rotating spreads them over the bricks.
        replicas.rotate_left(index % self.replicas);
    }

    /// Makes a segment vacant, and queues its replicas for return to their bricks.
    pub(super) fn vacate(&mut self, index: usize) {
        self.vacant.insert(index);
        for replica in std::mem::take(&mut self.segments[index]) {
            if let Some(entry) = self.brick_mut(replica.brick) {
                entry.returning.insert(replica.segment);
            }
        }
    }

    pub(super) fn brick(&self, id: BrickId) -> Option<&BrickEntry> {
        self.bricks.iter().find(|entry| entry.id == id)
    }

    pub(super) fn brick_mut(&mut self, id: BrickId) -> Option<&mut BrickEntry> {
        self.bricks.iter_mut().find(|entry| entry.id == id)
    }

    /// Returns the replicas of the segment that contains `page`.
    pub(super) fn replicas_of(&self, page: Page) -> &[Replica] {
        &self.segments[page.index() / SEGMENT_PAGES]
    }

    pub(super) fn replicas_on(&self, brick: BrickId) -> impl Iterator<Item = &Replica> {
        self.segments.iter().flatten().filter(move |replica| replica.brick == brick)
    }

    pub(super) fn has_replicas_on(&self, brick: BrickId) -> bool {
        self.replicas_on(brick).next().is_some()
    }

    /// Returns whether replicas may stay on `brick`: it is listed as wanted, and is not stopping.
    pub(super) fn is_wanted(&self, brick: BrickId) -> bool {
        self.brick(brick).is_some_and(|entry| self.wanted.contains(&entry.url) && !entry.stopping)
    }

    /// Returns whether every segment on `brick` has at least `copies` complete replicas on other
    /// bricks. Only the bricks for which `is_eligible` holds are counted.
    pub(super) fn is_redundant(
        &self,
        brick: BrickId,
        copies: usize,
        is_eligible: impl Fn(BrickId) -> bool,
    ) -> bool {
        let counts = |replica: &&Replica| {
            replica.is_complete && replica.brick != brick && is_eligible(replica.brick)
        };
        self.segments.iter().all(|replicas| {
            replicas.iter().all(|replica| replica.brick != brick)
                || replicas.iter().filter(counts).count() >= copies
        })
    }

    /// Returns whether `brick` holds no replica, or is not wanted and has been replaced in full.
    pub(super) fn is_drained(&self, brick: BrickId) -> bool {
        !self.has_replicas_on(brick)
            || (!self.is_wanted(brick)
                && self.is_redundant(brick, self.replicas, |other| self.is_wanted(other)))
    }

    /// Removes all replicas on `brick`, and marks the brick as dropped.
    pub(super) fn drop_brick(&mut self, brick: BrickId) {
        for replicas in &mut self.segments {
            replicas.retain(|replica| replica.brick != brick);
        }
        for entry in &mut self.bricks {
            entry.dropped |= entry.id == brick;
        }
        self.sort_dropped_bricks_last();
    }

    /// Moves the dropped bricks behind all others, so that none of them decides between bids.
    pub(super) fn sort_dropped_bricks_last(&mut self) {
        self.bricks.sort_by_key(|entry| entry.dropped);
    }

    /// Returns a segment's index once for each replica that it lacks on the wanted bricks, in
    /// ascending order.
    pub(super) fn missing_replicas(&self) -> Vec<usize> {
        self.reserved()
            .flat_map(|(index, replicas)| {
                let placed =
                    replicas.iter().filter(|replica| self.is_wanted(replica.brick)).count();
                let room = MAX_REPLICAS_WHILE_MOVING.saturating_sub(replicas.len());
                std::iter::repeat_n(index, self.replicas.saturating_sub(placed).min(room))
            })
            .collect()
    }

    /// Returns each replica that is not complete, with the index of its segment.
    pub(super) fn incomplete_replicas(&self) -> impl Iterator<Item = (usize, Replica)> {
        self.segments.iter().enumerate().flat_map(|(index, replicas)| {
            replicas
                .iter()
                .filter(|replica| !replica.is_complete)
                .map(move |replica| (index, *replica))
        })
    }
}
