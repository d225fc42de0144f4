//! Which page leaves the cache next.
//!
//! A pager sees misses but no hits, so it learns from what comes back: a page that is wanted again
//! within a cacheful of evictions would have stayed in a better-run cache, and is protected from
//! pages that are seen once. Linux's `mm/workingset.c` calls that count the refault distance.

use serde::{Deserialize, Serialize};

/// How a pager chooses what to evict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Policy {
    /// Protects pages that come back soon after their eviction, so that a scan cannot flush them.
    #[default]
    Adaptive,
    /// Evicts the page that came in first.
    Fifo,
}

const NONE: u32 = u32::MAX;
const PROBATION: u8 = 0;
const PROTECTED: u8 = 1;

#[derive(Clone, Copy)]
struct Node {
    older: u32,
    newer: u32,
    queue: u8,
    hot: bool,
}

#[derive(Clone, Copy)]
struct Queue {
    oldest: u32,
    newest: u32,
    length: usize,
}

/// The resident slots, in two queues that are linked through one array.
pub(super) struct Replacement {
    policy: Policy,
    capacity: usize,
    nodes: Vec<Node>,
    queues: [Queue; 2],
}

impl Replacement {
    pub(super) fn new() -> Self {
        let queues = [Queue { oldest: NONE, newest: NONE, length: 0 }; 2];
        Self { policy: Policy::default(), capacity: 0, nodes: Vec::new(), queues }
    }

    /// After this, slots below `capacity` are admitted without allocating.
    pub(super) fn configure(&mut self, policy: Policy, capacity: usize) {
        (self.policy, self.capacity) = (policy, capacity);
        self.nodes.reserve_exact(capacity.saturating_sub(self.nodes.len()));
    }

    /// `distance` is the number of evictions since the page's own, if it is wanted back.
    pub(super) fn admit(&mut self, slot: u32, distance: Option<usize>) {
        if self.nodes.len() <= slot as usize {
            let unlinked = Node { older: NONE, newer: NONE, queue: PROBATION, hot: false };
            self.nodes.resize(slot as usize + 1, unlinked);
        }
        let within =
            |share: usize| distance.is_some_and(|distance| distance <= self.capacity / share);
        let (hot, protect) = (within(32), within(1) && self.policy == Policy::Adaptive);
        self.nodes[slot as usize].hot = hot;
        self.push(if protect { PROTECTED } else { PROBATION }, slot);

        let protected = self.queues[usize::from(PROTECTED)];
        if protected.length > self.capacity / 4 * 3 {
            self.remove(protected.oldest);
            self.push(PROBATION, protected.oldest);
        }
    }

    fn push(&mut self, index: u8, slot: u32) {
        let queue = &mut self.queues[usize::from(index)];
        let node = &mut self.nodes[slot as usize];
        (node.older, node.newer, node.queue) = (queue.newest, NONE, index);
        match self.nodes.get_mut(queue.newest as usize) {
            Some(previous) => previous.newer = slot,
            None => queue.oldest = slot,
        }
        (queue.newest, queue.length) = (slot, queue.length + 1);
    }

    pub(super) fn remove(&mut self, slot: u32) {
        let Node { older, newer, queue, .. } = self.nodes[slot as usize];
        let queue = &mut self.queues[usize::from(queue)];
        *self.nodes.get_mut(older as usize).map_or(&mut queue.oldest, |node| &mut node.newer) =
            newer;
        *self.nodes.get_mut(newer as usize).map_or(&mut queue.newest, |node| &mut node.older) =
            older;
        queue.length -= 1;
    }

    /// Removes the slot that should leave next.
    pub(super) fn victim(&mut self) -> Option<u32> {
        let slot = self.queues.iter().find(|queue| queue.length > 0)?.oldest;
        self.remove(slot);
        Some(slot)
    }

    /// Whether the slot's page was wanted back almost as soon as it was evicted.
    pub(super) fn is_hot(&self, slot: u32) -> bool {
        self.nodes[slot as usize].hot
    }

    /// The slots on probation, newest first.
    pub(super) fn recent(&self) -> impl Iterator<Item = u32> {
        let linked = |slot: u32| (slot != NONE).then_some(slot);
        let newest = linked(self.queues[usize::from(PROBATION)].newest);
        std::iter::successors(newest, move |slot| linked(self.nodes[*slot as usize].older))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(policy: Policy, distances: &[Option<usize>]) -> Vec<u32> {
        let mut replacement = Replacement::new();
        replacement.configure(policy, 4);
        (0..).zip(distances).for_each(|(slot, distance)| replacement.admit(slot, *distance));
        std::iter::from_fn(|| replacement.victim()).collect()
    }

    #[test]
    fn a_page_that_came_back_soon_outlasts_later_ones() {
        let distances = [Some(2), None, Some(99), None];
        assert_eq!(order(Policy::Adaptive, &distances), [1, 2, 3, 0]);
        assert_eq!(order(Policy::Fifo, &distances), [0, 1, 2, 3]);
    }

    #[test]
    fn protected_pages_leave_room_for_new_ones() {
        let distances = [Some(1), Some(1), Some(1), Some(1), None];
        assert_eq!(order(Policy::Adaptive, &distances), [0, 4, 1, 2, 3]);
    }
}
