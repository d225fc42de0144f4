//! Guest RAM on memory bricks.

use axum::Json;
use vmm::{MemoryReport, RemoteMemory, RemoteMemoryChange};

use crate::exchange::{Body, Fault, Monitor, Outcome, Outcomes, command};

/// Tells the settings, whether every page can be had, and what faults have cost.
#[utoipa::path(get, path = "/remote-memory", responses((status = 200, body = MemoryReport), (status = 400, body = Fault)))]
pub(super) async fn get_memory(vmm: Monitor) -> Result<Json<MemoryReport>, Fault> {
    Ok(Json(vmm.remote_memory()?))
}

/// Puts the guest's RAM on bricks, before the VM starts or a snapshot is loaded.
#[utoipa::path(put, path = "/remote-memory", request_body = RemoteMemory, responses(Outcomes))]
pub(super) async fn put_memory(vmm: Monitor, Body(remote): Body<RemoteMemory>) -> Outcome {
    command(vmm, |vmm| vmm.configure(|config| config.remote_memory = Some(remote))).await
}

/// Changes how a running VM's memory is cached.
#[utoipa::path(patch, path = "/remote-memory", request_body = RemoteMemoryChange, responses(Outcomes))]
pub(super) async fn patch_memory(vmm: Monitor, Body(change): Body<RemoteMemoryChange>) -> Outcome {
    command(vmm, |vmm| vmm.change_remote_memory(change)).await
}
