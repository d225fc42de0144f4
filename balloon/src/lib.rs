//! Resizes a running guest's memory, with Linux's own virtio drivers and no guest agent.
//!
//! This crate knows nothing of KVM or of bricks: memory comes from a [`Pool`], and goes back to it.
//!
//! | Module | Job |
//! |---|---|
//! | `settings`, `status` | What users configure, and what they are told |
//! | `virtio_balloon`, `statistics` | The balloon device, and the guest's memory statistics |
//! | `virtio_mem`, `block_bitmap` | The hot-plug device, and which of its blocks are plugged |
//! | `policy` | How large the VM should be, and how to get it there: a pure state machine |
//! | `governor`, `wakeup` | The thread that applies the settings or the policy to the devices |
//! | `simulation` | A model of a guest, to replay traces through the policy |

#![forbid(unsafe_code)]

mod block_bitmap;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod governor;
mod policy;
mod settings;
mod simulation;
mod statistics;
mod status;
mod virtio_balloon;
mod virtio_mem;
mod wakeup;

use std::ops::Range;

pub use governor::{Governor, NamedDevice};
pub use settings::{Balloon, Elastic, ElasticChange, Hotplug, Resizing, SizeError};
pub use simulation::{Simulation, StepResult};
pub use statistics::Statistics;
pub use status::{BalloonStatus, HotplugStatus};

/// The balloon counts pages of 4 KiB, whatever the guest's own page size.
const PAGES_PER_MIB: usize = 256;

/// Why a [`Pool`] has not carried out a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PoolError {
    /// The pool cannot change now, as during a migration. The request should be retried.
    Busy,
    /// The pool has no memory to give, for the reason in the string.
    Empty(String),
}

/// Where a guest's memory comes from. Segments are numbered from the start of the hot-plug area.
pub trait Pool: Send + Sync {
    /// Frees the pages at the given guest-physical addresses, whose contents no longer matter.
    /// Addresses that are not RAM are ignored.
    fn discard(&self, addresses: &[Range<u64>]) -> Result<(), PoolError>;

    /// Reserves `segment` and maps it into the guest. Does nothing if it is held already.
    fn reserve_segment(&self, segment: usize) -> Result<(), PoolError>;

    /// Releases every segment that is not in `segments`, which must be in ascending order.
    fn retain_segments(&self, segments: &[usize]) -> Result<(), PoolError>;
}
