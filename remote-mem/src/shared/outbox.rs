//! A session's requests, from when they are made until the bricks have acknowledged them.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use super::Patch;
use crate::protocol::shared::{Action, Request, Submission};

/// Patches are sent once they cover this many pages.
const BATCH_PAGES: usize = 128;

/// A request, encoded as a frame.
pub(super) type Frame = Arc<Vec<u8>>;

fn frame(request: &Request) -> Frame {
    let mut frame = Vec::new();
    net::send(&mut frame, request).expect("a request is small");
    frame.into()
}

/// A submission that has not been acknowledged.
struct Pending {
    sequence: u64,
    frame: Frame,
    /// The pages of its patches.
    pages: Vec<Range<usize>>,
    has_been_sent: bool,
}

#[derive(Default)]
pub(super) struct Outbox {
    /// The patches for the next submission.
    draft: Vec<Patch>,
    pending: VecDeque<Pending>,
    /// How many of `pending` have been sent on the present connection.
    sent: usize,
    /// Requests that are not repeated if they are lost.
    unsequenced: VecDeque<Frame>,
    /// The doorbells that are to be watched, each with the fewest rings that a waiter has seen.
    watches: BTreeMap<u16, u64>,
    last_sequence: u64,
    /// The number of pages in all patches, and in those of `draft`.
    pages: usize,
    draft_pages: usize,
}

impl Outbox {
    pub(super) fn add_patch(&mut self, patch: Patch) {
        self.pages += patch.pages().len();
        self.draft_pages += patch.pages().len();
        self.draft.push(patch);
        if self.draft_pages >= BATCH_PAGES {
            self.submit(Action::None);
        }
    }

    /// Submits `action` after all patches so far, and returns its sequence number.
    pub(super) fn submit(&mut self, action: Action) -> u64 {
        self.last_sequence += 1;
        self.draft_pages = 0;
        let (sequence, patches) = (self.last_sequence, std::mem::take(&mut self.draft));
        let pages = patches.iter().map(Patch::pages).collect();
        let frame = frame(&Request::Submit(Submission { sequence, patches, action }));
        self.pending.push_back(Pending { sequence, frame, pages, has_been_sent: false });
        sequence
    }

    /// Submits the patches so far, if there are any.
    pub(super) fn submit_patches(&mut self) {
        if !self.draft.is_empty() {
            self.submit(Action::None);
        }
    }

    pub(super) fn send_once(&mut self, request: &Request) {
        self.unsequenced.push_back(frame(request));
    }

    /// Asks to be told once `doorbell` has rung more than `seen` times.
    pub(super) fn watch(&mut self, doorbell: u16, seen: u64) {
        self.watches.entry(doorbell).and_modify(|least| *least = seen.min(*least)).or_insert(seen);
    }

    pub(super) fn has_unsent(&self) -> bool {
        self.sent < self.pending.len() || !self.unsequenced.is_empty() || !self.watches.is_empty()
    }

    pub(super) fn next_unsent(&mut self) -> Option<Frame> {
        let Some(pending) = self.pending.get_mut(self.sent) else {
            return self.unsequenced.pop_front().or_else(|| {
                let (doorbell, seen) = self.watches.pop_first()?;
                Some(frame(&Request::Watch { doorbell, seen }))
            });
        };
        self.sent += 1;
        pending.has_been_sent = true;
        Some(pending.frame.clone())
    }

    /// Returns whether the bricks may have patches that they have not acknowledged.
    pub(super) fn may_have_landed(&self) -> bool {
        self.pending.iter().any(|pending| pending.has_been_sent && !pending.pages.is_empty())
    }

    /// Forgets the submissions up to `sequence`.
    pub(super) fn acknowledge(&mut self, sequence: u64) {
        let count = self.pending.partition_point(|pending| pending.sequence <= sequence);
        let pages = self.pending.drain(..count).flat_map(|pending| pending.pages);
        self.pages -= pages.map(|pages| pages.len()).sum::<usize>();
        self.sent = self.sent.saturating_sub(count);
    }

    /// Prepares for a new connection, on which all submissions are sent again.
    pub(super) fn rewind(&mut self) {
        self.sent = 0;
        self.unsequenced.clear();
    }

    /// Drops the patches and the submissions that have not been acknowledged.
    pub(super) fn clear(&mut self) {
        let unsequenced = std::mem::take(&mut self.unsequenced);
        *self = Self { last_sequence: self.last_sequence, unsequenced, ..Self::default() };
    }

    pub(super) fn is_empty(&self) -> bool {
        self.pending.is_empty() && self.draft.is_empty()
    }

    /// Returns the number of pages that the outbox has patches for, which bounds its RAM.
    pub(super) fn pages(&self) -> usize {
        self.pages
    }

    /// Returns whether the bricks may lack a write to `pages`.
    pub(super) fn has_patch_for(&self, pages: &Range<usize>) -> bool {
        let pending = self.pending.iter().flat_map(|pending| pending.pages.iter().cloned());
        let mut all = pending.chain(self.draft.iter().map(Patch::pages));
        all.any(|other| other.start < pages.end && pages.start < other.end)
    }
}
