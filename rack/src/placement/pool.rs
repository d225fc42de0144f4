//! An index of the free segments on memory bricks.

use std::collections::BTreeSet;

use vm_types::SEGMENT_MIB;

use super::criteria::{Position, Shortage, Strategy};

/// The maximum number of bricks that one request is split over. A lease can use 256, and needs
/// spare ones to move its segments.
const MAX_SHARES: usize = 64;

/// An allocation of memory, as pairs of a brick's index and a number of segments.
pub(crate) type Shares = Vec<(usize, usize)>;

/// A request for memory, with the constraints on where it may come from.
#[derive(Clone, Copy)]
pub(crate) struct MemoryRequest<'a> {
    /// The total number of segments, over all replicas.
    pub(crate) segments: usize,
    /// The maximum number of segments on one brick, which is one replica of the VM.
    pub(crate) max_per_brick: usize,
    /// Whether each brick must be in a different tray. A VMM never puts two replicas of a segment
    /// on one brick, so this keeps the replicas in different trays.
    pub(crate) separate_trays: bool,
    /// The position of the VM's host.
    pub(crate) near: Position,
    /// Whether that host's tray is used only if there is no other way.
    pub(crate) prefers_apart: bool,
    pub(crate) excluded_trays: &'a [usize],
    pub(crate) excluded_bricks: &'a [usize],
}

impl MemoryRequest<'_> {
    /// Returns an unconstrained request for one segment, as a base for struct update syntax.
    pub(crate) fn at(near: Position) -> Self {
        Self {
            segments: 1,
            max_per_brick: 1,
            separate_trays: false,
            near,
            prefers_apart: false,
            excluded_trays: &[],
            excluded_bricks: &[],
        }
    }
}

/// A set of bricks to search: one tray, one rack, or all.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    Tray(usize),
    Rack(usize),
    All,
}

/// The bricks that one pass of a search accepts.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    /// Those that lend already, and have room for a whole replica.
    InUse,
    /// Those that have room for a whole replica.
    Unsplit,
    Any,
}

/// Returns the scopes that contain `position`, from the smallest to the largest.
fn scopes(position: Position) -> [Scope; 3] {
    [Scope::Tray(position.tray), Scope::Rack(position.rack), Scope::All]
}

/// The memory bricks that accept VMs.
#[derive(Clone, Default)]
pub(crate) struct MemoryPool {
    /// The position and the free segments of each brick.
    all: Vec<(Position, usize)>,
    /// The segments that each brick has in all.
    capacities: Vec<usize>,
    /// Every brick once for each of its scopes, as `(scope, free segments, brick)`.
    index: BTreeSet<(Scope, usize, usize)>,
    /// The free segments of all bricks together.
    free: usize,
}

impl MemoryPool {
    /// Adds a brick of which `free` out of `capacity` segments are free, and returns its index.
    pub(crate) fn add(&mut self, position: Position, free: usize, capacity: usize) -> usize {
        self.capacities.push(capacity);
        self.all.push((position, 0));
        self.set(self.all.len() - 1, free);
        self.all.len() - 1
    }

    pub(crate) fn position(&self, brick: usize) -> Position {
        self.all[brick].0
    }

    pub(crate) fn free(&self, brick: usize) -> usize {
        self.all[brick].1
    }

    pub(crate) fn capacity(&self, brick: usize) -> usize {
        self.capacities[brick]
    }

    /// Sets the number of free segments on `brick`.
    pub(crate) fn set(&mut self, brick: usize, free: usize) {
        let before = std::mem::replace(&mut self.all[brick].1, free);
        self.free = self.free - before + free;
        for scope in scopes(self.position(brick)) {
            self.index.remove(&(scope, before, brick));
            self.index.insert((scope, free, brick));
        }
    }

    /// Allocates `shares`.
    pub(crate) fn take(&mut self, shares: &Shares) {
        for &(brick, count) in shares {
            self.set(brick, self.free(brick).saturating_sub(count));
        }
    }

    /// Returns the bricks in `scope` that have at least `min_free` segments free, the fullest
    /// first.
    fn bricks_with_free(
        &self,
        scope: Scope,
        min_free: usize,
    ) -> impl DoubleEndedIterator<Item = usize> {
        let bricks = self.index.range((scope, min_free, 0)..=(scope, usize::MAX, usize::MAX));
        bricks.map(|(.., brick)| *brick)
    }

    /// Chooses bricks for `request`, without allocating anything.
    pub(crate) fn find(
        &self,
        request: &MemoryRequest,
        strategy: Strategy,
    ) -> Result<Shares, Shortage> {
        let shortage = |found: usize| Shortage::Memory {
            needed_mib: request.segments * SEGMENT_MIB,
            free_mib: found * SEGMENT_MIB,
        };
        if request.segments > self.free {
            return Err(shortage(self.free));
        }
        if request.prefers_apart {
            let excluded_trays = &[request.excluded_trays, &[request.near.tray]].concat();
            let apart = MemoryRequest { excluded_trays, prefers_apart: false, ..*request };
            if let Ok(shares) = self.find(&apart, strategy) {
                return Ok(shares);
            }
        }
        // Prefer near bricks. If that fails, ignore distance, because a small, near brick may have
        // used up a tray that also has a larger one.
        let mut found = self.gather(request, strategy, &scopes(request.near));
        if found.1 > 0 {
            found = self.gather(request, strategy, &[Scope::All]);
        }
        match found {
            (shares, 0) => Ok(shares),
            (shares, _) if shares.len() == MAX_SHARES => Err(Shortage::Scattered),
            _ if request.separate_trays => Err(Shortage::Trays),
            (_, missing) => Err(shortage(request.segments - missing)),
        }
    }

    /// Picks bricks from each of `scopes` in turn. Returns the shares, and the number of segments
    /// that are still missing.
    fn gather(
        &self,
        request: &MemoryRequest,
        strategy: Strategy,
        scopes: &[Scope],
    ) -> (Shares, usize) {
        let (mut shares, mut missing) = (Shares::new(), request.segments);
        // A replica that is on a single brick is rebuilt more easily, which matters more than
        // distance.
        let passes = |kind, is_made: bool| {
            scopes.iter().filter(move |_| is_made).map(move |scope| (*scope, kind))
        };
        // Packing fills the bricks of the rack that are in use, before it starts on an idle one.
        let in_use = passes(Pass::InUse, strategy == Strategy::Pack)
            .filter(|(scope, _)| *scope != Scope::All);
        let unsplit = passes(Pass::Unsplit, request.separate_trays);
        for (scope, pass) in in_use.chain(unsplit).chain(passes(Pass::Any, true)) {
            while missing > 0 && shares.len() < MAX_SHARES {
                let is_eligible = |brick: &usize| {
                    let tray = self.position(*brick).tray;
                    let clashes = |(other, _): &(usize, usize)| {
                        other == brick
                            || request.separate_trays && self.position(*other).tray == tray
                    };
                    !request.excluded_bricks.contains(brick)
                        && !request.excluded_trays.contains(&tray)
                        && !shares.iter().any(clashes)
                };
                let max_per_brick = missing.min(request.max_per_brick);
                let unsplit =
                    strategy.order(self.bricks_with_free(scope, max_per_brick)).find(is_eligible);
                let is_in_use = |brick: &usize| self.free(*brick) < self.capacity(*brick);
                let unsplit = unsplit.filter(|brick| pass != Pass::InUse || is_in_use(brick));
                let largest = || {
                    self.bricks_with_free(scope, 1).rfind(is_eligible).filter(|_| pass == Pass::Any)
                };
                let Some(brick) = unsplit.or_else(largest) else { break };
                shares.push((brick, max_per_brick.min(self.free(brick))));
                missing -= max_per_brick.min(self.free(brick));
            }
        }
        (shares, missing)
    }
}
