//! Chooses the compute brick and the memory bricks for a VM.
//!
//! Placement does no I/O. It works on an [`Inventory`] of free resources, which is indexed so that
//! no decision looks at more than a few bricks. A brick is identified by its index among the bricks
//! of its kind, in the order in which they were added.

mod criteria;
mod hosts;
mod pool;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use crate::Name;
use crate::messages::Location;
pub use criteria::Strategy;
pub(crate) use criteria::{HostResources, Position, Shortage};
use hosts::Hosts;
use pool::MemoryPool;
pub(crate) use pool::{MemoryRequest, Shares};

/// The maximum number of compute bricks that are compared for one VM.
const MAX_CANDIDATES: usize = 16;

/// The resources that a new VM needs.
#[derive(Clone, Debug)]
pub(crate) struct PlacementRequest {
    pub(crate) host_needs: HostResources,
    /// The number of segments in one replica.
    pub(crate) segments: usize,
    pub(crate) replicas: usize,
    /// Whether the memory should be outside its host's tray, so that they do not fail together.
    pub(crate) prefers_apart: bool,
}

/// The compute brick and the memory bricks that have been chosen for a VM.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Placement {
    pub(crate) host: usize,
    pub(crate) shares: Shares,
}

/// The free resources of all bricks that accept VMs.
#[derive(Clone, Default)]
pub(crate) struct Inventory {
    racks: BTreeMap<Name, usize>,
    trays: BTreeMap<Location, usize>,
    pub(crate) hosts: Hosts,
    pub(crate) pool: MemoryPool,
}

impl Inventory {
    /// Returns the position of `location`, and numbers its rack and tray if they are new.
    pub(crate) fn position(&mut self, location: &Location) -> Position {
        let (racks, trays) = (self.racks.len(), self.trays.len());
        Position {
            rack: *self.racks.entry(location.rack.clone()).or_insert(racks),
            tray: *self.trays.entry(location.clone()).or_insert(trays),
        }
    }

    /// Chooses bricks for a new VM, with its memory as near to its host as possible. Nothing is
    /// allocated until [`Self::take`].
    pub(crate) fn place(
        &self,
        request: &PlacementRequest,
        strategy: Strategy,
    ) -> Result<Placement, Shortage> {
        let (mut best, segments) = (None::<(usize, Placement)>, request.segments);
        let mut hosts =
            self.hosts.candidates(&request.host_needs, strategy).take(MAX_CANDIDATES).peekable();
        if hosts.peek().is_none() {
            return Err(self.hosts.shortage(&request.host_needs));
        }
        // No placement can cost less, because every replica but the first must be in another tray.
        let min_cost = segments * (request.replicas - usize::from(!request.prefers_apart));
        for host in hosts {
            let near = self.hosts.position(host);
            let memory = MemoryRequest {
                segments: segments * request.replicas,
                max_per_brick: segments,
                separate_trays: request.replicas > 1,
                prefers_apart: request.prefers_apart,
                ..MemoryRequest::at(near)
            };
            let shares = self.pool.find(&memory, strategy)?;
            let cost =
                |(brick, count): &(usize, usize)| match near.distance(self.pool.position(*brick)) {
                    0 if request.prefers_apart => 3 * count,
                    distance => distance * count,
                };
            let cost = shares.iter().map(cost).sum();
            if best.as_ref().is_none_or(|(lowest, _)| cost < *lowest) {
                best = Some((cost, Placement { host, shares }));
            }
            if cost <= min_cost {
                break;
            }
        }
        Ok(best.expect("there has been a candidate").1)
    }

    /// Chooses, among the `allowed` hosts, a migration's destination for a VM whose memory is at
    /// `positions`.
    pub(crate) fn choose_destination(
        &self,
        host_needs: &HostResources,
        positions: &[Position],
        strategy: Strategy,
        allowed: impl Fn(usize) -> bool,
    ) -> Result<usize, Shortage> {
        let elsewhere = self.hosts.candidates(host_needs, strategy).filter(|host| allowed(*host));
        let beside =
            positions.iter().flat_map(|position| self.hosts.in_tray(*position, host_needs));
        let distance = |host: &usize| {
            positions.iter().map(|memory| memory.distance(self.hosts.position(*host))).min()
        };
        let all = elsewhere.take(MAX_CANDIDATES).chain(beside.filter(|host| allowed(*host)));
        all.min_by_key(distance).ok_or_else(|| self.hosts.shortage(host_needs))
    }

    /// Allocates the resources of `placement`.
    pub(crate) fn take(&mut self, host_needs: &HostResources, placement: &Placement) {
        self.hosts.take(placement.host, host_needs);
        self.pool.take(&placement.shares);
    }
}
