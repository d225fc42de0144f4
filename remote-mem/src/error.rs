//! The crate's errors. Where an operator can do something about one, its message says what.

use std::io;

use net::{Endpoint, WireError};
use serde::{Deserialize, Serialize};

use crate::sys::verbs::RdmaError;

/// An error of a brick, a lease or a pager.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("cannot reach the brick at {url}: {cause}; check that `brickvm brick` listens there")]
    Unreachable { url: Endpoint, cause: io::Error },
    #[error("the brick at {url}: {cause}")]
    Wire { url: Endpoint, cause: WireError },
    #[error("the brick at {url} refused: {cause}")]
    Refused { url: Endpoint, cause: BrickError },
    #[error("the brick at {0} has restarted, and the memory that it held is gone")]
    Restarted(Endpoint),
    #[error("{0} and {1} are the same brick; name each brick once")]
    SameBrick(Endpoint, Endpoint),
    #[error(
        "the bricks are full: {needed_mib} MiB are needed in segments of 128 MiB, and {free}; \
         add a brick, ask for less memory, or free orphans with `brickvm brick reclaim`{}",
        replicas_hint(*replicas)
    )]
    Full { needed_mib: usize, replicas: usize, free: String },
    #[error(
        "this host and the brick's cgroup can back a capacity of {max_mib} MiB at most; lend less, \
         or pass --overcommit, with which guests wait whenever the host is out of memory"
    )]
    Overcommitted { max_mib: usize },
    #[error("cannot take over the memory that the last process has left: {0}")]
    Handover(io::Error),
    #[error("{replicas} replicas need as many bricks, and {bricks} are named; add bricks")]
    TooFewBricks { replicas: usize, bricks: usize },
    #[error(transparent)]
    Rdma(#[from] RdmaError),
    #[error("cannot use {path:?} as the brick's memory: {cause}")]
    MemoryFile { path: std::path::PathBuf, cause: io::Error },
    #[error("the checkpoint cannot be used: {0}")]
    Checkpoint(String),
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Shared(String),
    #[error(transparent)]
    Compute(#[from] compute::Error),
    #[error("a cache of {0} bytes is too small to run in; give it at least 1 MiB")]
    CacheTooSmall(usize),
    #[error("{0} bytes are no size for memory; it takes whole 4 KiB pages, up to 4 TiB")]
    BadSize(usize),
    #[error("invalid description of memory: {0}")]
    Invalid(&'static str),
    #[error(
        "cannot use userfaultfd: {0}; give this user read and write access to /dev/userfaultfd \
         (Linux 6.1 or later), or set the sysctl vm.unprivileged_userfaultfd to 1"
    )]
    NoUserfaultfd(io::Error),
    #[error("cannot {action}: {cause}")]
    System { action: &'static str, cause: io::Error },
}

/// Returns the end of the message of [`Error::Full`], which suggests fewer replicas.
fn replicas_hint(replicas: usize) -> String {
    if replicas > 1 {
        format!(". Each segment has {replicas} replicas, and --replicas 1 asks for one")
    } else {
        String::new()
    }
}

impl Error {
    /// Returns whether the error shows that a brick's process has ended, and its memory with it.
    pub(crate) fn is_gone(&self) -> bool {
        use io::ErrorKind::{ConnectionRefused, NotFound};
        match self {
            Self::Unreachable { url: Endpoint::Unix(_), cause } if cause.kind() == NotFound => true,
            Self::Unreachable { cause, .. } => cause.kind() == ConnectionRefused,
            other => matches!(other, Self::Restarted(_)),
        }
    }

    /// Like [`Self::is_gone`], for a replica of a shared segment, which may also have been freed.
    pub(crate) fn is_replica_gone(&self) -> bool {
        self.is_gone() || matches!(self, Self::Refused { cause: BrickError::UnknownShared, .. })
    }

    /// Returns a function for `map_err` that reports a system call's error as "cannot `action`".
    pub(crate) fn system<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Self {
        move |cause| Self::System { action, cause: cause.into() }
    }
}

/// The reason for which a brick refuses a request. In the messages, "it" is the brick.
// The variants' names are part of the brick protocol.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum BrickError {
    #[error("it is full; add a brick, or free orphans with `brickvm brick reclaim`")]
    Full,
    #[error("it is not the brick that lent the memory")]
    OtherBrick,
    #[error("it holds no such lease; the memory has been released or reclaimed")]
    UnknownLease,
    #[error("it belongs to a rack, whose controller has not granted this VM any memory on it")]
    NoGrant,
    #[error("it is stopping, and lends no more")]
    Stopping,
    #[error("it is restarting")]
    Restarting,
    #[error("the key is wrong")]
    WrongKey,
    #[error("another process owns the memory now")]
    #[serde(rename = "Stale")]
    StaleEpoch,
    #[error("the lease's owner is connected; stop its VMM first")]
    InUse,
    #[error("another VMM has taken the VM over from a checkpoint")]
    TakenOver,
    #[error(
        "it has no room for the checkpoint's pages, which take capacity besides the VM's segments; \
         delete checkpoints, or move the VM to larger bricks"
    )]
    NoRoomForCheckpoint,
    #[error("the VM has {0} checkpoints and ancestors there, which is the most; delete some")]
    TooDeep(usize),
    #[error("the checkpoint has been deleted; remove its file with `brickvm checkpoint delete`")]
    Deleted,
    #[error("it holds no such shared segment; that has been deleted, or has moved")]
    UnknownShared,
    #[error("the key is only for reading")]
    ReadOnly,
    #[error("the session has been silent for too long, and has lost its locks")]
    SessionLost,
    #[error("the shared segment has {0} clients, which is the most")]
    TooManySessions(usize),
    #[error("the shared segment is in use by {0} of its clients; detach those, or pass --force")]
    Attached(usize),
    #[error("{0}")]
    Unavailable(String),
    #[error("the request is invalid")]
    Invalid,
    #[error("{0}")]
    Other(String),
}

impl BrickError {
    /// Returns the refusal for a brick that cannot create or map a file.
    pub(crate) fn mapping(cause: io::Error) -> Self {
        Self::Other(format!("it cannot map memory: {cause}"))
    }
}
