//! The settings of a VM's remote memory: which bricks hold its RAM, and how much its host caches.

use net::Endpoint;
use remote_mem::Policy;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The settings of guest RAM that lives on memory bricks.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RemoteMemory {
    /// The bricks' URLs. Segments are placed on them round-robin, and a brick that is not needed is
    /// a spare.
    #[schema(value_type = Vec<String>)]
    pub bricks: Vec<Endpoint>,
    /// The size of the local cache: the most guest RAM that stays resident on this host. With
    /// `direct` access there is no cache.
    #[serde(default)]
    pub cache_mib: usize,
    /// If above 0, the cache shrinks below `cache_mib` for as long as the guest stalls on page
    /// faults for less than this percentage of the time.
    #[serde(default)]
    pub max_stall_percent: f64,
    /// The number of replicas of each segment, each on a different brick, from 1 to 8. The default
    /// is 2 with two bricks or more, and 1 with one brick or with `direct` access.
    #[serde(default)]
    pub replicas: Option<u32>,
    /// Whether the guest's RAM is paged through a local cache, or mapped directly.
    #[serde(default)]
    pub access: Access,
    /// With `direct` access, the guest RAM that is local, which must be an even number. If it is
    /// above 0, the guest sees the rest as a NUMA node without CPUs.
    #[serde(default)]
    pub local_mib: usize,
    /// The NUMA distance of the node without CPUs, from 11 to 254. Local RAM has 10.
    #[serde(default = "default_distance")]
    pub distance: u8,
    /// The cache's eviction policy: `adaptive`, `fifo` or `random`.
    #[serde(default)]
    #[schema(value_type = String)]
    pub policy: Policy,
    /// Whether to read ahead of scans, and to cache densely used memory in huge pages.
    #[serde(default = "default_prefetch")]
    pub prefetch: bool,
    /// The amount of dirty memory above which pages are written back in the background. A value of
    /// at least the cache's size turns background write-back off.
    #[serde(default = "default_max_dirty_mib")]
    pub max_dirty_mib: usize,
}

/// How a guest reaches its segments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    /// Pages are fetched on demand into a cache in local RAM.
    #[default]
    Paged,
    /// The memory of `unix:` bricks is mapped into the guest, which accesses it by loads and
    /// stores.
    Direct,
}

fn default_prefetch() -> bool {
    true
}

fn default_distance() -> u8 {
    20
}

fn default_max_dirty_mib() -> usize {
    32
}

impl RemoteMemory {
    /// Returns the default settings for `bricks` and a cache of `cache_mib`.
    pub fn new(bricks: Vec<Endpoint>, cache_mib: usize) -> Self {
        Self {
            bricks,
            cache_mib,
            max_stall_percent: 0.0,
            replicas: None,
            access: Access::default(),
            local_mib: 0,
            distance: default_distance(),
            policy: Policy::default(),
            prefetch: default_prefetch(),
            max_dirty_mib: default_max_dirty_mib(),
        }
    }

    /// Returns the number of replicas of each segment, with the default applied.
    pub fn replicas(&self) -> u32 {
        let can_replicate = self.bricks.len() > 1 && self.access == Access::Paged;
        self.replicas.unwrap_or(if can_replicate { 2 } else { 1 })
    }
}

/// A change to a running VM's [`RemoteMemory`] settings. A field that is left out keeps its value.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[allow(missing_docs, reason = "they are those of `RemoteMemory`")]
pub struct RemoteMemoryChange {
    #[schema(value_type = Option<Vec<String>>)]
    pub bricks: Option<Vec<Endpoint>>,
    pub replicas: Option<u32>,
    pub cache_mib: Option<usize>,
    pub max_stall_percent: Option<f64>,
    #[schema(value_type = Option<String>)]
    pub policy: Option<Policy>,
    pub prefetch: Option<bool>,
    pub max_dirty_mib: Option<usize>,
}
