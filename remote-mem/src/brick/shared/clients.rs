//! The clients that are connected to a primary, and what each must be told.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Shutdown;
use std::ops::Range;
use std::sync::Arc;

use net::Stream;

use super::memory::SegmentMemory;
use crate::PAGE_SIZE;
use crate::protocol::shared::{Changes, Event, Membership, Notice, SessionId};

/// The most ranges that are remembered for one client. Beyond that, it drops its whole cache.
const MAX_STALE_RANGES: usize = 4096;
/// The most changed pages that an event carries, to save the next holder of a lock its faults.
const MAX_CARRIED_PAGES: usize = 8;

/// The connection of one session.
pub(super) struct Client {
    pub(super) stream: Arc<Stream>,
    is_direct: bool,
    /// The starts and ends of the pages that others have changed, or `None` if there are too many.
    stale: Option<BTreeSet<(usize, usize)>>,
    /// The doorbells whose next ring the client wants to hear of.
    pub(super) watched: BTreeSet<u16>,
    /// The replicas, if the client has yet to hear that they have changed.
    pub(super) new_membership: Option<Membership>,
}

pub(super) type Clients = BTreeMap<SessionId, Client>;

impl Client {
    pub(super) fn new(stream: Arc<Stream>, is_direct: bool) -> Self {
        let stale = Some(BTreeSet::new());
        Self { stream, is_direct, stale, watched: BTreeSet::new(), new_membership: None }
    }

    /// Records that somebody else has changed `pages`.
    pub(super) fn mark_stale(&mut self, mut pages: Range<usize>) {
        let Some(stale) = self.stale.as_mut().filter(|_| !self.is_direct) else { return };
        let before = stale.range(..=(pages.start, usize::MAX)).next_back().copied();
        if let Some(before @ (start, end)) = before.filter(|(_, end)| *end >= pages.start) {
            stale.remove(&before);
            pages = start..pages.end.max(end);
        }
        stale.insert((pages.start, pages.end));
        if stale.len() > MAX_STALE_RANGES {
            self.mark_all_stale();
        }
    }

    pub(super) fn mark_all_stale(&mut self) {
        self.stale = None;
    }

    fn take_changes(&mut self, memory: &SegmentMemory) -> Changes {
        let Some(stale) = self.stale.replace(BTreeSet::new()) else { return Changes::All };
        let ranges = Vec::from_iter(stale.into_iter().map(|(start, end)| start..end));
        if ranges.iter().map(|pages| pages.len()).sum::<usize>() > MAX_CARRIED_PAGES {
            return Changes::Ranges(ranges);
        }
        let with_contents =
            |page| (page, memory.read(page * PAGE_SIZE..(page + 1) * PAGE_SIZE).into());
        Changes::Pages(ranges.into_iter().flatten().map(with_contents).collect())
    }

    /// Sends an event with all changes so far. A client that does not take it is disconnected.
    pub(super) fn send(
        &mut self,
        acknowledged: u64,
        notice: Option<Notice>,
        memory: &SegmentMemory,
    ) {
        let (changes, membership) = (self.take_changes(memory), self.new_membership.take());
        if net::send(&*self.stream, &Event { acknowledged, changes, notice, membership }).is_err() {
            self.stream.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.stream.shutdown(Shutdown::Both);
    }
}
