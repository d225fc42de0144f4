//! What devices stand on in the host.

mod disk;
mod tap;

use std::io;
use std::path::PathBuf;

pub use disk::Disk;
pub use tap::Tap;

/// Why a disk or a tap cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum HostError {
    #[error("cannot use the disk {path:?}: {cause}; it must be a raw image or a block device")]
    Disk { path: PathBuf, cause: io::Error },
    #[error("the disk {0:?} is in use by another process; stop that, or use a copy")]
    Locked(PathBuf),
    #[error("there is no tap called {0:?}; make it with `ip tuntap add NAME mode tap`")]
    NoTap(String),
    #[error(
        "cannot use the tap {name:?}: {cause}; it must be a tap that this user owns and that \
         no other process has open"
    )]
    Tap { name: String, cause: io::Error },
}
