//! Queues of slots, linked through one array.

const NONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Node {
    older: u32,
    newer: u32,
    queue: u8,
    tag: u8,
}

#[derive(Clone, Copy)]
struct Ends {
    oldest: u32,
    newest: u32,
    length: usize,
}

/// A slot is in one of the `N` at most.
#[derive(Clone)]
pub(in crate::pager) struct Queues<const N: usize> {
    nodes: Vec<Node>,
    ends: [Ends; N],
}

impl<const N: usize> Default for Queues<N> {
    fn default() -> Self {
        Self { nodes: Vec::new(), ends: [Ends { oldest: NONE, newest: NONE, length: 0 }; N] }
    }
}

impl<const N: usize> Queues<N> {
    /// After this, slots below `slots` are pushed without allocating.
    pub(in crate::pager) fn reserve(&mut self, slots: usize) {
        self.nodes.reserve_exact(slots.saturating_sub(self.nodes.len()));
    }

    pub(in crate::pager) fn length(&self, queue: u8) -> usize {
        self.ends[usize::from(queue)].length
    }

    /// The `tag` means whatever the caller likes.
    pub(in crate::pager) fn push(&mut self, queue: u8, slot: u32, tag: u8) {
        let ends = &mut self.ends[usize::from(queue)];
        let node = Node { older: ends.newest, newer: NONE, queue, tag };
        self.nodes.resize(self.nodes.len().max(slot as usize + 1), node);
        self.nodes[slot as usize] = node;
        *self.nodes.get_mut(ends.newest as usize).map_or(&mut ends.oldest, |it| &mut it.newer) =
            slot;
        (ends.newest, ends.length) = (slot, ends.length + 1);
    }

    pub(in crate::pager) fn remove(&mut self, slot: u32) {
        let Node { older, newer, queue, .. } = self.nodes[slot as usize];
        let ends = &mut self.ends[usize::from(queue)];
        *self.nodes.get_mut(older as usize).map_or(&mut ends.oldest, |it| &mut it.newer) = newer;
        *self.nodes.get_mut(newer as usize).map_or(&mut ends.newest, |it| &mut it.older) = older;
        ends.length -= 1;
    }

    /// The slots in `queue`, oldest first.
    pub(in crate::pager) fn iter(&self, queue: u8) -> impl Iterator<Item = u32> {
        let real = |slot: u32| (slot != NONE).then_some(slot);
        let newer = move |slot: &u32| real(self.nodes[*slot as usize].newer);
        std::iter::successors(real(self.ends[usize::from(queue)].oldest), newer)
    }

    /// The queue that `slot` is in, and its tag.
    pub(in crate::pager) fn find(&self, slot: u32) -> (u8, u8) {
        (self.nodes[slot as usize].queue, self.nodes[slot as usize].tag)
    }

    /// Removes the oldest, and returns it with its tag.
    pub(in crate::pager) fn pop(&mut self, queue: u8) -> Option<(u32, u8)> {
        let slot = self.ends[usize::from(queue)].oldest;
        let tag = self.nodes.get(slot as usize)?.tag;
        self.remove(slot);
        Some((slot, tag))
    }
}
