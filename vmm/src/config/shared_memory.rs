//! The configuration of a VM's shared memory, and its part of the VM's cache.

use std::io;
use std::path::PathBuf;

use remote_mem::{MAX_SHARED_SIZE, PagerSettings, SharedSegment};
use serde::{Deserialize, Serialize};
use vm_types::Access;

use super::error::ensure;
use super::{ConfigError, VmConfig, remote_memory};
use crate::{Error, SharedFile, SharedFileError};

const MIB: usize = 1 << 20;
/// Shared memory with no size for its cache gets an equal part of a quarter of the VM's.
const DEFAULT_CACHE_DIVISOR: usize = 4;

/// An ivshmem device, and the shared segment behind it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct SharedMemory {
    /// The name by which the guest and the API know the device.
    pub id: String,
    /// The segment's file. It is read once, and the segment then travels with the VM.
    pub path: PathBuf,
    /// The segment, if it is known already.
    pub segment: Option<SharedSegment>,
    /// Whether the guest only reads, even with the key for writing.
    pub read_only: bool,
    /// The default is direct if the segment allows that, and the VM's RAM is direct or there is a `size_mib`.
    pub access: Option<Access>,
    /// The part of the VM's cache that paged access gets.
    pub cache_mib: Option<usize>,
    /// The size that QEMU's `memory-backend-file` gives. With one, `path` may also be a plain file.
    pub size_mib: Option<usize>,
}

impl SharedMemory {
    /// Reads the segment's file, unless the segment is known.
    pub(crate) fn load(&mut self) -> Result<(), Error> {
        let failed = |cause: String| Error::SharedMemory { id: self.id.clone(), cause };
        let segment = match self.segment.clone().map_or_else(|| SharedFile::read(&self.path), Ok) {
            Ok(segment) => segment,
            Err(SharedFileError::Foreign(_)) if self.size_mib.is_some() => return Ok(()),
            Err(SharedFileError::Read(_, cause))
                if self.size_mib.is_some() && cause.kind() == io::ErrorKind::NotFound =>
            {
                return Ok(());
            }
            Err(error) => return Err(failed(error.to_string())),
        };
        segment.validate().map_err(|error| failed(error.to_string()))?;
        if self.size_mib.is_some_and(|mib| mib.saturating_mul(MIB) != segment.size()) {
            return Err(failed(format!(
                "size must be that of the segment, {} bytes",
                segment.size()
            )));
        }
        self.segment = Some(if self.read_only { segment.for_reading() } else { segment });
        Ok(())
    }
}

impl VmConfig {
    /// Fixes the access of all shared memory, so that it stays the same after a migration.
    pub(crate) fn choose_shared_access(&mut self) {
        let is_direct =
            self.remote_memory.as_ref().is_some_and(|remote| remote.access == Access::Direct);
        for memory in &mut self.shared_memory {
            let can_be_mapped = memory.segment.as_ref().is_none_or(SharedSegment::can_be_mapped);
            let wants_mapping =
                (is_direct || memory.size_mib.is_some()) && memory.cache_mib.is_none();
            memory.access.get_or_insert(if can_be_mapped && wants_mapping {
                Access::Direct
            } else {
                Access::Paged
            });
        }
    }

    fn paged_shared_memory(&self) -> impl Iterator<Item = &SharedMemory> {
        self.shared_memory.iter().filter(|memory| memory.access == Some(Access::Paged))
    }

    /// Returns the VM's bound on its cache in bytes, if its RAM is paged.
    fn cache_size(&self) -> Option<usize> {
        let remote = self.remote_memory.as_ref().filter(|remote| remote.access == Access::Paged)?;
        Some(remote.cache_mib.saturating_mul(MIB))
    }

    /// Returns the bytes of cache for `memory`. It never gets more than it can use, with its twins.
    pub(crate) fn shared_cache_size(&self, memory: &SharedMemory) -> usize {
        let sharers = self.paged_shared_memory().filter(|other| other.cache_mib.is_none()).count();
        let default = self.cache_size().unwrap_or(self.memory_size())
            / DEFAULT_CACHE_DIVISOR
            / sharers.max(1);
        let useful = memory.segment.as_ref().map_or(0, |segment| segment.size().saturating_mul(2));
        memory.cache_mib.map_or(default, |mib| mib.saturating_mul(MIB)).min(useful).max(MIB)
    }

    fn shared_caches_size(&self) -> usize {
        self.paged_shared_memory()
            .map(|memory| self.shared_cache_size(memory))
            .fold(0, usize::saturating_add)
    }

    /// Returns the settings for the pager of the VM's RAM, which gets the cache that shared memory leaves.
    pub(crate) fn pager_settings(&self) -> Option<PagerSettings> {
        let mut settings = remote_memory::pager_settings(self.remote_memory.as_ref()?);
        settings.cache = settings.cache.saturating_sub(self.shared_caches_size());
        Some(settings)
    }

    pub(super) fn check_shared_memory(&self) -> Result<(), ConfigError> {
        let require = |condition, rule| ensure(condition, ConfigError::Invalid(rule));
        for memory in &self.shared_memory {
            require(
                !self.is_mmio(),
                "shared memory is a PCI device, and this VM has its devices on MMIO",
            )?;
            require(
                memory.cache_mib != Some(0),
                "the cache of shared memory takes at least 1 MiB",
            )?;
            let sizes = 1..=MAX_SHARED_SIZE / MIB;
            require(
                memory.size_mib.is_none_or(|mib| sizes.contains(&mib)),
                "shared memory has from 1 MiB to 256 GiB",
            )?;
            require(
                memory.access != Some(Access::Direct) || memory.cache_mib.is_none(),
                "direct access has no cache",
            )?;
        }
        let (shared, whole) = (self.shared_caches_size(), self.cache_size().unwrap_or(usize::MAX));
        let error = ConfigError::SharedCache { shared_mib: shared / MIB, cache_mib: whole / MIB };
        ensure(shared == 0 || whole.saturating_sub(shared) >= super::MIN_CACHE_MIB * MIB / 2, error)
    }

    /// Fails if the VM cannot be saved in a snapshot or a checkpoint.
    pub(crate) fn check_savable(&self) -> Result<(), ConfigError> {
        self.shared_memory
            .first()
            .map_or(Ok(()), |memory| Err(ConfigError::SharedState(memory.id.clone())))
    }
}
