//! Where a VM's RAM lives, and how much of it its host keeps.

use remote_mem::net::Endpoint;
use remote_mem::{PagerSettings, Policy};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{ConfigError, check};

/// One instruction of each of 32 vCPUs may need a few dozen pages at once, with its page tables.
pub(super) const MIN_CACHE_MIB: usize = 8;

/// Guest RAM on memory bricks.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct RemoteMemory {
    /// The bricks' URLs. Segments go to each in turn.
    #[schema(value_type = Vec<String>)]
    pub bricks: Vec<Endpoint>,
    /// The most guest RAM that this host keeps.
    pub cache_mib: usize,
    /// Copies of each segment. This version keeps 1.
    #[serde(default = "one")]
    pub replicas: u32,
    /// How the guest reaches its segments.
    #[serde(default)]
    pub access: Access,
    /// What to evict: `adaptive` or `fifo`.
    #[serde(default)]
    #[schema(value_type = String)]
    pub policy: Policy,
    /// Whether to fetch ahead of scans.
    #[serde(default = "yes")]
    pub prefetch: bool,
    /// Changed pages are written back in the background once there are more than this. The size of
    /// the cache or more turns that off.
    #[serde(default = "default_max_dirty_mib")]
    pub max_dirty_mib: usize,
}

/// How a guest reaches its segments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Access {
    /// Through a cache in local RAM.
    #[default]
    Paged,
}

fn one() -> u32 {
    1
}

fn yes() -> bool {
    true
}

fn default_max_dirty_mib() -> usize {
    32
}

impl RemoteMemory {
    /// The default settings for these bricks and this cache.
    pub fn new(bricks: Vec<Endpoint>, cache_mib: usize) -> Self {
        let (access, policy, max_dirty_mib) =
            (Access::default(), Policy::default(), default_max_dirty_mib());
        Self { bricks, cache_mib, replicas: one(), access, policy, prefetch: yes(), max_dirty_mib }
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        check(self.cache_mib >= MIN_CACHE_MIB, ConfigError::Cache(self.cache_mib))?;
        check(!self.bricks.is_empty(), ConfigError::NoBricks)?;
        check(self.replicas == 1, ConfigError::Unsupported("any number of replicas but 1"))
    }

    pub(crate) fn pager_settings(&self) -> PagerSettings {
        let mut settings = PagerSettings::new(self.cache_mib.saturating_mul(1 << 20));
        settings.max_dirty = self.max_dirty_mib.saturating_mul(1 << 20);
        (settings.policy, settings.prefetch) = (self.policy, self.prefetch);
        settings
    }

    pub(crate) fn changed(&self, change: RemoteMemoryChange) -> Result<Self, ConfigError> {
        let same_bricks = change.bricks.is_none_or(|bricks| bricks == self.bricks);
        check(same_bricks, ConfigError::Unsupported("changing the bricks of a running VM"))?;
        let changed = Self {
            cache_mib: change.cache_mib.unwrap_or(self.cache_mib),
            policy: change.policy.unwrap_or(self.policy),
            prefetch: change.prefetch.unwrap_or(self.prefetch),
            max_dirty_mib: change.max_dirty_mib.unwrap_or(self.max_dirty_mib),
            ..self.clone()
        };
        changed.validate().map(|()| changed)
    }
}

/// New values for some of a running VM's [`RemoteMemory`] settings.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
#[allow(missing_docs, reason = "they are those of `RemoteMemory`")]
pub struct RemoteMemoryChange {
    #[schema(value_type = Option<Vec<String>>)]
    pub bricks: Option<Vec<Endpoint>>,
    pub cache_mib: Option<usize>,
    #[schema(value_type = Option<String>)]
    pub policy: Option<Policy>,
    pub prefetch: Option<bool>,
    pub max_dirty_mib: Option<usize>,
}
