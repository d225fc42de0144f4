//! Gives a VMM the shared segments that its VM is to have, and takes the others away.

use rest::Client;
use serde_json::json;
use vm_types::SharedMemoryReport;

use super::reconciler::Result;
use crate::messages::DesiredVmm;

/// Returns what the VMM at `api` has attached. A VMM of an earlier release has no such route, and nothing.
pub(super) fn attached(api: &Client) -> Vec<SharedMemoryReport> {
    api.get("/shared-memory").unwrap_or_default()
}

/// Attaches what is missing, and tells the VMM of replicas that have moved. Fails while the guest has a
/// segment that it is to give up.
pub(super) fn update(api: &Client, desired: &DesiredVmm) -> Result<()> {
    let (attached, mut result) = (attached(api), Ok(()));
    for (name, segment) in &desired.shared {
        let found = attached.iter().find(|report| report.id == **name);
        if found.is_none_or(|report| {
            report.read_only != segment.is_writable() && !report.bricks.iter().eq(segment.bricks())
        }) {
            let put = api.put(&format!("/shared-memory/{name}"), json!({ "segment": segment }));
            result = result.and(put.map_err(Into::into));
        }
    }
    for SharedMemoryReport { id, read_only, .. } in &attached {
        if !desired
            .shared
            .iter()
            .any(|(name, segment)| **name == *id && segment.is_writable() != *read_only)
        {
            api.delete(&format!("/shared-memory/{id}?wait=false"))?;
            result = Err(format!("the guest has yet to give up the shared segment {id}").into());
        }
    }
    result
}
