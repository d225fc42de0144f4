//! Writes the generations of a lease's checkpoints to its bricks.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use net::Endpoint;
use serde::{Deserialize, Serialize};

use super::record::{Part, Record};
use super::session::Session;
use super::{BrickAddress, Checkpoint};
use crate::identity::Generation;
use crate::protocol::checkpoint::{CheckpointRequest, OwnedSegments, Publication};
use crate::{CheckpointId, Error, Lease, PageRuns, Pager, Result};

/// How long one list of the pages in use is good for. Making it takes time in proportion to the
/// cache.
const HOT_LIST_LIFETIME: Duration = Duration::from_secs(1);
/// Connections that have been idle for this long are replaced, well before a brick closes them.
const MAX_IDLE_TIME: Duration = Duration::from_secs(60);

/// Takes the checkpoints of one lease, one at a time. The [module](super) lists the steps.
///
/// It numbers the generations, so it must be serialised and passed on if the lease migrates.
#[derive(Default, Serialize, Deserialize)]
pub struct CheckpointWriter {
    /// The sequence number of the last attempt.
    attempted: u64,
    /// The sequence number of the last generation that was complete.
    completed: u64,
    /// The connections for the last checkpoint, which its next generation uses again.
    #[serde(skip)]
    sessions: Option<(CheckpointId, Vec<Session>)>,
    #[serde(skip)]
    connected_at: Option<Instant>,
    /// What the bricks seal for the current attempt.
    #[serde(skip)]
    parts: Vec<Part>,
    #[serde(skip)]
    hot: Option<(Instant, PageRuns)>,
}

impl CheckpointWriter {
    /// Returns a writer that numbers its generations after this one's, and has no connections.
    pub fn successor(&self) -> Self {
        Self { attempted: self.attempted, completed: self.completed, ..Self::default() }
    }

    /// Closes the connections, with which the bricks free what has been sealed but not published.
    /// Call this after any error.
    pub fn abort(&mut self) {
        self.sessions = None;
        self.parts.clear();
    }

    /// Connects to the bricks of `pager`, so that sealing need not.
    pub fn connect(&mut self, checkpoint: &Checkpoint, pager: &Pager) -> Result<()> {
        // This comes first, because an RDMA brick starts to seal as soon as it is connected.
        pager.track_writes()?;
        if self
            .connected_at
            .replace(Instant::now())
            .is_some_and(|last| last.elapsed() > MAX_IDLE_TIME)
        {
            self.sessions = None;
        }
        let lease = pager.lease();
        self.connect_to(checkpoint, lease, &lease.complete_replicas(&lease.reserved_segments()))
    }

    /// Keeps the connections to the bricks of `replicas` in their order, and makes those that are
    /// missing.
    fn connect_to(
        &mut self,
        checkpoint: &Checkpoint,
        lease: &Lease,
        replicas: &[(BrickAddress, OwnedSegments)],
    ) -> Result<()> {
        let known = self.sessions.take().filter(|(id, _)| *id == checkpoint.id);
        let mut known = known.map(|(_, sessions)| sessions).unwrap_or_default();
        let mut sessions = Vec::new();
        for (brick, owned) in replicas {
            sessions.push(match known.iter().position(|session| session.brick == *brick) {
                Some(index) => known.swap_remove(index),
                None => Self::open_session(checkpoint, lease, brick, owned)?,
            });
        }
        self.sessions = Some((checkpoint.id, sessions));
        let part = |(brick, owned): &(BrickAddress, OwnedSegments)| Part {
            brick: brick.clone(),
            segments: owned.segments.iter().map(|(index, _)| *index).collect(),
        };
        self.parts = replicas.iter().map(part).collect();
        Ok(())
    }

    fn open_session(
        checkpoint: &Checkpoint,
        lease: &Lease,
        brick: &BrickAddress,
        owned: &OwnedSegments,
    ) -> Result<Session> {
        let mut settings = lease.settings().clone();
        if !matches!(brick.url, Endpoint::Rdma(_)) {
            settings.timeout = lease.link_timeout();
            return Session::open(checkpoint, brick, &settings);
        }
        // An RDMA brick seals by copying, so it does most of that now, while nothing waits for it.
        let session = Session::open(checkpoint, brick, &settings)?;
        for segment in &owned.segments {
            let one = OwnedSegments { segments: vec![*segment], ..*owned };
            session.command(&CheckpointRequest::Seal(one))?;
        }
        Ok(session)
    }

    /// Sends each brick its request before it waits for any.
    fn send_to_all(&self, requests: impl IntoIterator<Item = CheckpointRequest>) -> Result<()> {
        let (_, sessions) = self.sessions.as_ref().ok_or(Error::Invalid("nothing is sealed"))?;
        sessions.iter().zip(requests).try_for_each(|(session, request)| session.send(&request))?;
        sessions.iter().try_for_each(Session::receive_done)
    }

    /// Has every complete replica of `segments` sealed. No write may be in flight.
    pub(crate) fn seal(
        &mut self,
        checkpoint: &Checkpoint,
        lease: &Lease,
        segments: &BTreeSet<usize>,
    ) -> Result<()> {
        let replicas = lease.complete_replicas(segments);
        self.connect_to(checkpoint, lease, &replicas)?;
        let sealed =
            self.send_to_all(replicas.into_iter().map(|(_, owned)| CheckpointRequest::Seal(owned)));
        lease.stop_reading_shared_memory();
        sealed
    }

    fn bricks(&self) -> Vec<BrickAddress> {
        self.parts.iter().map(|part| part.brick.clone()).collect()
    }

    /// Adds the bricks that have been connected or have sealed to `checkpoint`. If that changes it,
    /// it must be stored before [`Self::publish`], or they could be left with memory that nothing names.
    pub fn add_bricks(&self, checkpoint: &mut Checkpoint, lease: &Lease) {
        checkpoint.add_bricks(&self.bricks());
        checkpoint.set_wanted(lease.wanted_bricks());
    }

    /// Makes what has been sealed the newest generation of `checkpoint`, with `payload` in its
    /// record. After an error, that generation may or may not be the one that is used.
    ///
    /// This removes the bricks that are no longer needed from `checkpoint`. If that changes it, the
    /// generation can be relied on only once it is stored.
    pub fn publish(
        &mut self,
        checkpoint: &mut Checkpoint,
        pager: &Pager,
        payload: Vec<u8>,
    ) -> Result<()> {
        let hot = self.hot.take().filter(|(since, _)| since.elapsed() < HOT_LIST_LIFETIME);
        let (_, hot) =
            self.hot.insert(hot.unwrap_or_else(|| (Instant::now(), pager.pages_in_use())));
        let lease = pager.lease();
        let lineage = lease.lineage();
        self.attempted += 1;
        let [generation, last_complete] = [self.attempted, self.completed]
            .map(|sequence| Generation { term: lineage.term.counter, sequence });
        let record = Record {
            generation,
            lineage,
            name: lease.settings().name.clone(),
            replicas: lease.replicas(),
            region_pages: pager.region_pages(),
            parts: self.parts.clone(),
            hot: hot.clone(),
            payload: payload.into(),
        };
        let record = record.sign(checkpoint);
        let publication = |Part { segments, .. }: &Part| {
            let (segments, record) = (segments.clone(), record.clone());
            Publication { generation, last_complete, lineage, segments, record }
        };
        self.send_to_all(self.parts.iter().map(publication).map(CheckpointRequest::Publish))?;
        checkpoint.keep_only(&self.bricks(), generation, generation);
        Ok(())
    }

    /// Counts the generation that has just been published as complete, and frees those before it. A
    /// brick that misses this frees them with the next.
    pub fn prune(&mut self, lease: &Lease) {
        self.completed = self.attempted;
        let before = Generation { term: lease.lineage().term.counter, sequence: self.completed };
        if self.send_to_all(std::iter::repeat_with(|| CheckpointRequest::Prune { before })).is_err()
        {
            self.abort();
        }
    }
}
