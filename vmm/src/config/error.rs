//! The errors of an invalid configuration.

use balloon::SizeError;

use super::limits::{MAX_ID_LEN, MAX_QUEUES, MAX_VCPUS, MIN_CACHE_MIB, MIN_MEMORY_MIB};

/// What is wrong with a configuration.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum ConfigError {
    #[error("a VM cannot have {0} vCPUs; give it from 1 to {MAX_VCPUS}")]
    Vcpus(u32),
    #[error("a VM cannot have {0} MiB of memory; give it from {MIN_MEMORY_MIB} MiB to 4 TiB")]
    Memory(usize),
    #[error("a VM can have {0} drives, network interfaces and other devices in all")]
    TooManyDevices(usize),
    #[error("a device cannot have {0} queues; give it from 1 to {MAX_QUEUES}")]
    Queues(u16),
    #[error("{0}")]
    Invalid(&'static str),
    #[error(
        "{0:?} is no id; use up to {MAX_ID_LEN} letters, digits, dots, hyphens and underscores"
    )]
    Id(String),
    #[error("two devices have the {0} {1:?}; each needs its own")]
    Duplicate(&'static str, String),
    #[error("two drives are the root device; only one can be")]
    TwoRoots,
    #[error("no kernel or firmware has been named; set the boot source first")]
    NoKernel,
    #[error("{0} is no address for a guest's vsock; use one from 3 to 4294967294")]
    Cid(u32),
    #[error("an MTU of {0} is too small; the least is 68")]
    Mtu(u16),
    #[error("{0:?} is no tag for a file system; use from 1 to 36 bytes")]
    Tag(String),
    #[error("{0}")]
    VhostUser(&'static str),
    #[error("the VM has no {0} called {1:?}")]
    NoSuch(&'static str, String),
    #[error("the VM has {0}, and this VMM was started for {1}; give both the same arguments")]
    Unexpected(String, String),
    #[error("the saved VM has {0}, which no override names")]
    NotOverridden(String),
    #[error("a cache of {0} MiB is too small to run in; give it at least {MIN_CACHE_MIB} MiB")]
    Cache(usize),
    #[error(
        "shared memory would take {shared_mib} MiB of the VM's cache of {cache_mib} MiB, and leave its RAM too \
         little; give the VM a larger cache"
    )]
    SharedCache { shared_mib: usize, cache_mib: usize },
    #[error(
        "a VM with the shared memory {0:?} cannot have a snapshot or a checkpoint: the segment and its locks \
         would go on changing without it; detach that first"
    )]
    SharedState(String),
    #[error("max_stall_percent is {0}; it must be from 0 to 100, where 0 keeps the whole cache")]
    MaxStall(f64),
    #[error("no brick has been named; start one with `brickvm brick`, and give its URL")]
    NoBricks,
    #[error(
        "{replicas} replicas cannot be kept on {bricks} bricks; ask for 1 to 8, and name at least as many bricks"
    )]
    Replicas { replicas: usize, bricks: usize },
    #[error("{0}")]
    Direct(&'static str),
    #[error("the VM has no {0} called {1:?} to override; it has {2:?}")]
    Override(&'static str, String, Vec<String>),
    #[error("the VM has no vsock to override")]
    NoVsock,
    #[error("the VM's RAM is local, so it has no cache to resize")]
    NoCache,
    #[error(transparent)]
    Size(#[from] SizeError),
}

/// Fails with `error` unless `condition` holds.
pub(super) fn ensure(condition: bool, error: ConfigError) -> Result<(), ConfigError> {
    if condition { Ok(()) } else { Err(error) }
}
