//! The state of a VM's shared memory.

use net::Endpoint;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Access, MemoryState};

/// One shared segment that a VM has attached.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SharedMemoryReport {
    /// The name by which the guest and the API know the segment.
    pub id: String,
    /// The segment's size.
    pub size_bytes: u64,
    /// Whether the guest can only read.
    pub read_only: bool,
    /// Whether the segment is cached, or mapped directly.
    pub access: Access,
    /// Whether the segment can be reached. It is `degraded` while the guest has lost locks that it has yet
    /// to unlock.
    pub state: MemoryState,
    /// Why the state is not `healthy`.
    pub cause: Option<String>,
    /// The bricks with a replica, the primary first.
    #[schema(value_type = Vec<String>)]
    pub bricks: Vec<Endpoint>,
    /// The number of locks that the guest holds.
    pub locks_held: usize,
    /// The host's RAM that the segment's cache takes.
    pub cached_bytes: usize,
    /// All that this VMM has read from the bricks.
    pub fetched_bytes: u64,
}
