//! The crate's error type. Where the user can do something about an error, its message says what.

use std::io;

use crate::ConfigError;
use crate::checkpoint::CheckpointError;
use crate::migration::MigrationError;
use crate::snapshot::SnapshotError;
use crate::x86::{BootError, CpuError};

/// Why a command of a [`crate::Vmm`] has failed. The message includes the cause, so there is no
/// chain of sources to print.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Boot(#[from] BootError),
    #[error(transparent)]
    Cpu(#[from] CpuError),
    #[error(transparent)]
    Host(#[from] devices::HostError),
    #[error("{kind} {id}: {cause}")]
    Device { kind: &'static str, id: String, cause: devices::HostError },
    #[error("shared memory {id}: {cause}")]
    SharedMemory { id: String, cause: String },
    #[error("drive {id} has requests that cannot finish: {cause}; try again when that is mended")]
    DriveBusy { id: String, cause: String },
    #[error(transparent)]
    Memory(#[from] remote_mem::Error),
    #[error(transparent)]
    Listen(#[from] net::ListenError),
    #[error(transparent)]
    Migration(#[from] MigrationError),
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
    #[error("another VMM has taken the VM over from a checkpoint, so it has stopped here")]
    TakenOver,
    #[error(
        "cannot open /dev/kvm: {0}; turn on virtualisation in the firmware, load the kvm module, \
         and add this user to the group that owns the device"
    )]
    NoKvm(io::Error),
    #[error("cannot {action}: {cause}")]
    System { action: &'static str, cause: io::Error },
    #[error("cannot restore {part}: {cause}")]
    Restore { part: String, cause: String },
    #[error("{0}")]
    Load(String),
    #[error("the guest has crashed: {0}")]
    Crashed(String),
    #[error("there is no VM yet; start one, or load or receive one")]
    NotStarted,
    #[error("that is not supported after the VM has started")]
    Started,
    #[error("the host has fewer than {0} free huge pages of 2 MiB; raise vm.nr_hugepages")]
    NoHugePages(usize),
    #[error("the guest has shut down; reset it first")]
    ShutDown,
    #[error(
        "the guest has not given up the {0} yet; it needs ACPI and PCI hot-plug for that, and the \
         request stays until it does or is reset"
    )]
    NotEjected(String),
    #[error("the VM is running; pause it first")]
    NotPaused,
    #[error("the VM's RAM is local; remote memory is set up before it starts")]
    LocalRam,
    #[error(
        "the VM's RAM is mapped directly, so it has no cache and no faults, and stays on its bricks"
    )]
    NotPaged,
    #[error("the VM cannot restart: {0}")]
    CannotRestart(String),
    #[error("cannot write the trace {path:?}: {cause}")]
    Trace { path: std::path::PathBuf, cause: io::Error },
    #[error("{0} is in progress; try again when it has ended")]
    Busy(&'static str),
}

impl Error {
    /// Returns a function for `map_err` that reports a failure to do `action`.
    pub(crate) fn system<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Self {
        move |cause| Self::System { action, cause: cause.into() }
    }

    /// Returns a function for `map_err` that names the device whose back end has failed.
    pub(crate) fn device(kind: &'static str, id: &str) -> impl Fn(devices::HostError) -> Self {
        move |cause| Self::Device { kind, id: id.to_owned(), cause }
    }

    /// The error for a `part` of saved state that cannot be restored.
    pub(crate) fn restore(part: &str, cause: impl ToString) -> Self {
        Self::Restore { part: part.to_owned(), cause: cause.to_string() }
    }
}
