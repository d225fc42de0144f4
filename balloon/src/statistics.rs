//! What a guest reports through its balloon.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The guest's own figures, as far as its kernel has them. Amounts of memory are in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names are Firecracker's, after Linux's")]
pub struct Statistics {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub swap_in: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub swap_out: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub major_faults: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub minor_faults: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub free_memory: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_memory: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub available_memory: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk_caches: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hugetlb_allocations: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hugetlb_failures: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub oom_kill: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alloc_stall: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub async_scan: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub direct_scan: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub async_reclaim: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub direct_reclaim: Option<u64>,
}

impl Statistics {
    /// Reads entries of a 16-bit tag and a 64-bit value. Unknown tags are passed over.
    pub(crate) fn parse(bytes: &[u8]) -> Self {
        let mut all = Self::default();
        for &[low, high, ref value @ ..] in bytes.as_chunks::<10>().0 {
            let by_tag = [
                &mut all.swap_in,
                &mut all.swap_out,
                &mut all.major_faults,
                &mut all.minor_faults,
                &mut all.free_memory,
                &mut all.total_memory,
                &mut all.available_memory,
                &mut all.disk_caches,
                &mut all.hugetlb_allocations,
                &mut all.hugetlb_failures,
                &mut all.oom_kill,
                &mut all.alloc_stall,
                &mut all.async_scan,
                &mut all.direct_scan,
                &mut all.async_reclaim,
                &mut all.direct_reclaim,
            ];
            if let Some(field) = by_tag.into_iter().nth(u16::from_le_bytes([low, high]).into()) {
                *field = Some(u64::from_le_bytes(*value));
            }
        }
        all
    }
}
