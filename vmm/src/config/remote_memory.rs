//! Checks and applies a VM's [`RemoteMemory`] settings.

use net::Endpoint;
use remote_mem::{MAX_REPLICAS, PagerSettings};
use vm_types::{Access, RemoteMemory, RemoteMemoryChange};

use super::error::{ConfigError, ensure};
use super::limits::{MIN_CACHE_MIB, NUMA_DISTANCES};

/// Checks that the settings are within bounds, and suit their kind of access.
pub(crate) fn validate(remote: &RemoteMemory) -> Result<(), ConfigError> {
    let (replicas, bricks) = (remote.replicas() as usize, remote.bricks.len());
    ensure(bricks > 0, ConfigError::NoBricks)?;
    ensure(
        (1..=MAX_REPLICAS.min(bricks)).contains(&replicas),
        ConfigError::Replicas { replicas, bricks },
    )?;
    let stall = remote.max_stall_percent;
    ensure((0.0..=100.0).contains(&stall), ConfigError::MaxStall(stall))?;
    if remote.access == Access::Paged {
        ensure(remote.local_mib == 0, ConfigError::Direct("local_mib needs direct access"))?;
        return ensure(remote.cache_mib >= MIN_CACHE_MIB, ConfigError::Cache(remote.cache_mib));
    }
    let require = |condition, rule| ensure(condition, ConfigError::Direct(rule));
    let all_unix = remote.bricks.iter().all(|url| matches!(url, Endpoint::Unix(_)));
    require(all_unix, "direct access needs unix: bricks")?;
    require(stall <= 0.0, "max_stall_percent sizes a cache, and direct access has none")?;
    require(replicas == 1, "direct access keeps only one replica")?;
    require(remote.local_mib.is_multiple_of(2), "local_mib must be an even number")?;
    require(NUMA_DISTANCES.contains(&remote.distance), "a distance must be from 11 to 254")
}

/// Converts the user's settings into the pager's.
pub(super) fn pager_settings(remote: &RemoteMemory) -> PagerSettings {
    let mut settings = PagerSettings::new(remote.cache_mib.saturating_mul(1 << 20));
    settings.max_dirty = remote.max_dirty_mib.saturating_mul(1 << 20);
    settings.max_stall = Some(remote.max_stall_percent / 100.0).filter(|share| *share > 0.0);
    settings.policy = remote.policy;
    settings.prefetch = remote.prefetch;
    settings
}

/// Returns `remote` with `change` applied, or fails if the result is invalid.
pub(crate) fn with_change(
    remote: &RemoteMemory,
    change: RemoteMemoryChange,
) -> Result<RemoteMemory, ConfigError> {
    let changed = RemoteMemory {
        bricks: change.bricks.unwrap_or_else(|| remote.bricks.clone()),
        replicas: change.replicas.or(remote.replicas),
        cache_mib: change.cache_mib.unwrap_or(remote.cache_mib),
        max_stall_percent: change.max_stall_percent.unwrap_or(remote.max_stall_percent),
        policy: change.policy.unwrap_or(remote.policy),
        prefetch: change.prefetch.unwrap_or(remote.prefetch),
        max_dirty_mib: change.max_dirty_mib.unwrap_or(remote.max_dirty_mib),
        ..remote.clone()
    };
    validate(&changed).map(|()| changed)
}
