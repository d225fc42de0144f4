//! The messages about shared segments. Each is a CBOR frame.
//!
//! A connection starts with a [`SharedRequest`], which the brick answers with its [`ReplicaView`].
//! The request's [`Purpose`] says what follows.

use std::ops::Range;

use net::Endpoint;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::extent::EXTENT_SIZE;
use crate::identity::{BrickId, Key};
use crate::shared::Patch;
use crate::{MAX_REPLICAS, Shaping, SharedId};

/// The number of a segment's locks, and also of its doorbells.
pub const SHARED_IDS: u16 = 1024;
/// The number of a session's channels. Each runs one command at a time, and holds its own locks.
pub const SHARED_CHANNELS: u8 = 32;
/// The most locks that the channels of one session hold or wait for.
pub(crate) const MAX_CLAIMS: usize = 256;
/// The most bytes in one read.
pub(crate) const MAX_READ_SIZE: usize = EXTENT_SIZE;
/// The largest frame from a client, in bytes.
pub(crate) const MAX_REQUEST_SIZE: usize = 2 * EXTENT_SIZE;
/// The largest frame from a brick, in bytes.
pub(crate) const MAX_REPLY_SIZE: usize = 16 << 20;

/// The first message on a connection about a shared segment.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SharedRequest {
    pub(crate) brick: BrickId,
    pub(crate) id: SharedId,
    pub(crate) key: Key,
    pub(crate) purpose: Purpose,
}

/// What a connection is for. From `Read` on, the connection ends unless the replica is the primary.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// Only asks for the view.
    Describe,
    /// Creates a replica. The first has a `membership`. Any other waits to be filled by a primary.
    Create { name: String, size: usize, membership: Option<Membership> },
    /// Frees the replica. Without `force`, that is refused while clients are attached.
    Delete { force: bool },
    /// Begins a new term with these replicas. Only the first replica that stays acts on it.
    Configure(Membership),
    /// Says that this brick will refuse connections for a moment, and keeps its memory.
    Restarting(BrickId),
    /// The primary of this membership follows with [`Replication`]s. The reply to each is `()`.
    Replicate(Membership),
    /// Byte ranges follow. The reply to each is those bytes, with no frame.
    Read,
    /// One byte follows from the brick, which carries the descriptor of the segment's file.
    Map(MappingId),
    /// [`Request`]s follow from the client, and [`Event`]s from the brick.
    Session(Login),
    /// A [`compute::Call`] follows, and then [`ComputeReply`]s. With a login, the function writes only
    /// for as long as that session lasts.
    Compute(Option<Login>),
}

/// One replica of a shared segment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) brick: BrickId,
    pub(crate) url: Endpoint,
    /// The term in which the replica has joined. What its brick had before is stale.
    pub(crate) since: u64,
}

/// The replicas of a shared segment. The first is the *primary*, and the others are its *backups*,
/// in the order in which they get each change, and take over.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Membership {
    /// Counts the changes that an operator or a rack's controller has made.
    pub(crate) term: u64,
    /// Counts the replicas that have been found dead within the term.
    pub(crate) losses: u64,
    pub(crate) members: Vec<Member>,
}

impl Membership {
    pub(crate) fn is_newer_than(&self, other: &Self) -> bool {
        (self.term, self.losses) > (other.term, other.losses)
    }

    pub(crate) fn position(&self, brick: BrickId) -> Option<usize> {
        self.members.iter().position(|member| member.brick == brick)
    }

    /// Returns whether the members are distinct, and no more than a move of all replicas needs.
    pub(crate) fn is_valid(&self) -> bool {
        let mut members = self.members.iter().enumerate();
        (1..=2 * MAX_REPLICAS).contains(&self.members.len())
            && members.all(|(index, member)| self.position(member.brick) == Some(index))
    }
}

/// What one brick knows about a shared segment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ReplicaView {
    pub(crate) name: String,
    pub(crate) size: usize,
    pub(crate) membership: Membership,
    /// The number of [`Entry`]s that the replica has applied.
    pub(crate) applied: u64,
    /// Whether the replica has all of the data.
    pub(crate) is_complete: bool,
    /// Whether the replica is the primary, and its backups have accepted that.
    pub(crate) is_primary: bool,
    /// Whether the replica is the primary, and all backups are complete and answer.
    pub(crate) is_healthy: bool,
    /// The number of clients whose sessions are connected.
    pub(crate) attached: usize,
    /// What keeps the segment from being changed.
    pub(crate) trouble: Option<String>,
    pub(crate) shaping: Shaping,
}

/// The random id of a session, which only its client and the bricks know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct SessionId(pub(crate) u64);

/// The random id of a client's mapping of a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MappingId(pub(crate) u64);

/// How a client opens or resumes its session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Login {
    pub(crate) session: SessionId,
    /// Rises when the session moves to another process. The brick refuses lower ones.
    pub(crate) generation: u64,
    /// Whether the session must exist.
    pub(crate) is_resumed: bool,
    /// Present if the client maps the segment, and so has no cache, and cannot be fenced.
    pub(crate) mapping: Option<MappingId>,
}

/// How a lock is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LockMode {
    /// Together with any number of other shared holders.
    Shared,
    /// Alone.
    Exclusive,
}

/// What a [`Submission`] does after its patches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Action {
    None,
    /// Queues for a lock. A channel that has it already is told so again.
    Lock {
        channel: u8,
        lock: u16,
        mode: LockMode,
    },
    Unlock {
        channel: u8,
        lock: u16,
    },
    /// Undoes a `Lock`, whether that has been granted or not.
    Cancel {
        channel: u8,
        lock: u16,
    },
    /// Gives up all locks of a channel whose process has died.
    Abandon {
        channel: u8,
    },
    Ring {
        doorbell: u16,
    },
}

/// A change that a session makes. It takes effect once, however often it is sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Submission {
    /// Rises with each submission of a generation.
    pub(crate) sequence: u64,
    pub(crate) patches: Vec<Patch>,
    pub(crate) action: Action,
}

/// What a client sends in its session.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    Submit(Submission),
    /// Asks for a [`Notice::Rung`] once `doorbell` has rung more than `seen` times.
    Watch {
        doorbell: u16,
        seen: u64,
    },
    /// Keeps the session alive, and asks for an event.
    Heartbeat,
    /// Ends the session.
    Close,
}

/// The pages that others have changed since a session's last event.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Changes {
    /// A few pages, with their contents.
    Pages(Vec<(usize, ByteBuf)>),
    Ranges(Vec<Range<usize>>),
    All,
}

/// Something that a channel may be waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Notice {
    /// `was_abandoned` says that an exclusive holder has died, and none has unlocked since.
    Granted {
        channel: u8,
        lock: u16,
        was_abandoned: bool,
    },
    Rung {
        doorbell: u16,
        count: u64,
    },
}

/// What a primary sends in a session. All that it reports is on every replica.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Event {
    /// The sequence number of the session's last submission that has taken effect.
    pub(crate) acknowledged: u64,
    pub(crate) changes: Changes,
    pub(crate) notice: Option<Notice>,
    /// Present if the replicas have changed.
    pub(crate) membership: Option<Membership>,
}

/// One step of a segment's history. All replicas apply the same entries, in the same order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Entry {
    Open {
        login: Login,
        can_write: bool,
    },
    Close(SessionId),
    Submit(SessionId, Submission),
    /// A function's write.
    Write(Patch),
}

/// What a primary sends to a backup.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Replication {
    Heartbeat,
    Apply(Entry),
    /// Empties a new replica, and gives it the encoded sessions, locks and doorbells after `applied`
    /// entries. The data follows in `Fill`s, between later entries.
    BeginFill {
        applied: u64,
        coordination: ByteBuf,
    },
    Fill(Vec<Patch>),
    EndFill,
}

/// What a brick sends about a call.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ComputeReply {
    /// The function is still running, or waits for its turn.
    Running,
    Done(Result<compute::Output, compute::Error>),
}
