//! The error of opening or locking a resource on the host.

use std::io;
use std::path::{Path, PathBuf};

/// Why a disk, a tap or a socket cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum HostError {
    #[error("cannot use the disk {path:?}: {cause}")]
    Disk { path: PathBuf, cause: io::Error },
    #[error("cannot listen for vsock connections at {path:?}: {cause}")]
    Vsock { path: PathBuf, cause: io::Error },
    #[error("cannot use the vhost-user back end at {path:?}: {cause}")]
    VhostUser { path: PathBuf, cause: io::Error },
    #[error("the disk {0:?} is in use by another process; stop that, or use a copy")]
    Locked(PathBuf),
    #[error("there is no tap called {0:?}; make it with `ip tuntap add NAME mode tap`")]
    NoTap(String),
    #[error(
        "the tap {0:?} is busy, because another VM has it open; each VM needs its own, and one that \
         moves within a host gets another with --override-net ID=TAP, or `network_overrides`"
    )]
    BusyTap(String),
    #[error(
        "{0:?} is not the kind of tap that is needed; make one with `ip tuntap add NAME mode tap`, \
         and add `multi_queue` only for a NIC with several queues"
    )]
    WrongKindOfTap(String),
    #[error(
        "the NIC was on {0:?}, which this VMM has not been given; for user networking, start the \
         VMM with `--net user`, or else name a tap with --override-net ID=TAP"
    )]
    NotPassed(String),
    #[error("cannot use the tap {name:?}: {cause}; it must be a tap that this user owns")]
    Tap { name: String, cause: io::Error },
}

impl HostError {
    /// Returns a function that wraps an I/O error of the disk at `path`.
    pub(super) fn disk(path: &Path) -> impl Fn(io::Error) -> Self {
        |cause| Self::Disk { path: path.to_owned(), cause }
    }
}
