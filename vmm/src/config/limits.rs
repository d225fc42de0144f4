//! The bounds of a valid configuration.

use std::ops::{Range, RangeInclusive};

/// The most vCPUs that a VM can have.
pub const MAX_VCPUS: u32 = 32;
pub(super) const MIN_MEMORY_MIB: usize = 2;
pub(super) const MAX_MEMORY_MIB: usize = 4 << 20;
pub(super) const MAX_ID_LEN: usize = 64;
/// One instruction of each of 32 vCPUs may need a few dozen pages at once, with its page tables.
pub(crate) const MIN_CACHE_MIB: usize = 8;
/// The smallest MTU that IPv4 allows; Linux's `ETH_MIN_MTU`.
pub(super) const MIN_MTU: u16 = 68;
/// The size of the `tag` field of `virtio_fs_config`.
pub(super) const MAX_FS_TAG_LEN: usize = 36;
/// vsock(7) reserves 0 to 2 for the hypervisor, loopback and the host, and `u32::MAX` for "any".
pub(super) const GUEST_CIDS: Range<u32> = 3..u32::MAX;
/// The distances of a remote NUMA node. In ACPI's SLIT, 10 means local and 255 unreachable.
pub(super) const NUMA_DISTANCES: RangeInclusive<u8> = 11..=254;
/// The most queues of a drive, or pairs of queues of a NIC.
pub(super) const MAX_QUEUES: u16 = 16;
pub(super) const MAX_SMBIOS_STRING_LEN: usize = 255;
