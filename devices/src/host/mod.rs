//! What devices stand on in the host.

mod disk;
mod tap;
mod vsock_listener;

use std::io;
use std::path::{Path, PathBuf};

pub use disk::{Disk, DiskFormat};
pub use tap::Tap;
pub use vsock_listener::VsockListener;

/// Why a disk, a tap or a socket cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum HostError {
    #[error("cannot use the disk {path:?}: {cause}")]
    Disk { path: PathBuf, cause: io::Error },
    #[error(
        "the disk {0:?} looks like a qcow2 image, but a guest could have written that; name its \
         format as raw or qcow2, or give it the extension .qcow2"
    )]
    UnnamedFormat(PathBuf),
    #[error("cannot listen for vsock connections at {path:?}: {cause}")]
    Vsock { path: PathBuf, cause: io::Error },
    #[error("cannot use the vhost-user back end at {path:?}: {cause}")]
    VhostUser { path: PathBuf, cause: io::Error },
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

impl HostError {
    fn disk(path: &Path) -> impl Fn(io::Error) -> Self {
        |cause| Self::Disk { path: path.to_owned(), cause }
    }
}
