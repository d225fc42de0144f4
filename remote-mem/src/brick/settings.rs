//! The settings of a brick.

use std::path::PathBuf;
use std::time::Duration;

use super::budget::MemoryBudget;
use crate::host::HostMemory;
use crate::{ComputeSettings, Error, RdmaSettings, Result, SEGMENT_SIZE, Shaping};

/// What a [`crate::Brick`] lends, and how.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BrickSettings {
    /// The number of bytes to lend, which is rounded down to whole segments.
    pub capacity: usize,
    /// Whether the capacity may exceed the host's RAM. Writes then wait while the host has none
    /// free.
    pub overcommit: bool,
    /// The latency and bandwidth to emulate.
    pub shaping: Shaping,
    /// How long an owner may be silent before its connections are closed, which makes its lease an
    /// orphan: 10 s by default.
    pub timeout: Duration,
    /// A file or DAX device to lend in place of ordinary RAM. Its contents are overwritten.
    pub memory_file: Option<PathBuf>,
    /// The RDMA port to use for `rdma://` listeners.
    pub rdma: RdmaSettings,
    /// Whether the brick refuses to lend until the first call of [`crate::Brick::grant`].
    pub needs_grants: bool,
    /// How the brick runs functions over its shared segments. By default it runs none.
    pub compute: Option<ComputeSettings>,
}

impl BrickSettings {
    /// Returns the settings of a brick that lends `capacity` bytes of ordinary RAM, with no
    /// shaping.
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            overcommit: false,
            shaping: Shaping::default(),
            timeout: Duration::from_secs(10),
            memory_file: None,
            rdma: RdmaSettings::default(),
            needs_grants: false,
            compute: None,
        }
    }

    /// Fails if this host has too little RAM for the capacity, as [`crate::Brick::start`] would.
    pub fn check_capacity(&self) -> Result<()> {
        self.memory_budget(HostMemory::new()).map(drop)
    }

    /// Returns a brick's budget on `host`. Fails if the capacity would overcommit the host, unless
    /// that is allowed.
    pub(super) fn memory_budget(&self, host: HostMemory) -> Result<MemoryBudget> {
        let budget = MemoryBudget::new(host);
        let limit = budget.max_capacity() / SEGMENT_SIZE;
        // A memory file's blocks are allocated when they are lent, and need not be in RAM.
        if self.capacity / SEGMENT_SIZE > limit && !self.overcommit && self.memory_file.is_none() {
            return Err(Error::Overcommitted { max_mib: limit * (SEGMENT_SIZE >> 20) });
        }
        Ok(budget)
    }
}
