//! The `/checkpoint` routes, which freeze a running VM on its bricks, and start VMs from that.

use std::path::PathBuf;

use axum::Json;
use rest::Fault;
use serde::Deserialize;
use utoipa::ToSchema;
use vmm::{DriveOverride, LoadAs, Overrides, ScheduleReport, ScheduleSettings, Vmm};

use super::snapshot::{NicOverride, VsockOverride};
use crate::handler::{CommandResponses, CommandResult, JsonBody, SharedVmm, run_command};

#[derive(Deserialize, ToSchema)]
pub(super) struct CheckpointCreateParams {
    /// The file that names the checkpoint's bricks, and holds its secret.
    #[schema(value_type = String)]
    path: PathBuf,
    /// The id for a new checkpoint, as in a schedule.
    id: Option<String>,
}

/// Takes a checkpoint of the VM, which may be running. The response comes once it is complete.
#[utoipa::path(put, path = "/checkpoint/create", request_body = CheckpointCreateParams, responses(CommandResponses))]
pub(super) async fn create_checkpoint(
    vmm: SharedVmm,
    JsonBody(body): JsonBody<CheckpointCreateParams>,
) -> CommandResult {
    run_command(vmm, move |vmm| vmm.create_checkpoint(&body.path, body.id.as_deref())).await
}

#[derive(Deserialize, ToSchema)]
pub(super) struct CheckpointLoadParams {
    #[schema(value_type = String)]
    path: PathBuf,
    resume_vm: Option<bool>,
    /// Whether this is to be the same VM, and not a clone. Its present owner is fenced, and stops.
    take_over: Option<bool>,
    /// Takes the VM over even if its owner cannot be fenced for sure. Be sure that it is dead.
    force: Option<bool>,
    /// The size of the cache on this host. If it is left out, the checkpoint's is kept.
    cache_mib: Option<usize>,
    network_overrides: Option<Vec<NicOverride>>,
    /// For a clone's writable drive, the path is that of a new file, which outlasts the clone.
    drive_overrides: Option<Vec<DriveOverride>>,
    vsock_override: Option<VsockOverride>,
    /// The file of UEFI variables on this host. It is made if it is missing.
    #[schema(value_type = Option<String>)]
    nvram_override: Option<PathBuf>,
}

/// Starts a clone from a checkpoint in an idle VMM, or takes the checkpoint's VM over.
#[utoipa::path(put, path = "/checkpoint/load", request_body = CheckpointLoadParams, responses(CommandResponses))]
pub(super) async fn load_checkpoint(
    vmm: SharedVmm,
    JsonBody(body): JsonBody<CheckpointLoadParams>,
) -> CommandResult {
    let role = match (body.take_over == Some(true), body.force == Some(true)) {
        (true, force) => LoadAs::TakeOver { force },
        (false, false) => LoadAs::Clone,
        (false, true) => return Err(Fault::new("`force` needs `take_over`")),
    };
    let mut overrides = Overrides::default();
    overrides.cache_mib = body.cache_mib;
    overrides.drives = body.drive_overrides.unwrap_or_default();
    overrides.vsock = body.vsock_override.map(|vsock| vsock.uds_path);
    overrides.variables = body.nvram_override;
    NicOverride::apply_all(body.network_overrides, &mut overrides)?;
    if role != LoadAs::Clone && overrides.macs.len() + overrides.nats.len() > 0 {
        return Err(Fault::new("a VM that is taken over keeps its MAC address and its IP address"));
    }
    let resume = body.resume_vm == Some(true);
    run_command(vmm, move |vmm| vmm.load_checkpoint(&body.path, role, &overrides, resume)).await
}

/// Takes one checkpoint after another. The response comes once the first is complete.
#[utoipa::path(put, path = "/checkpoint/schedule", request_body = ScheduleSettings, responses(CommandResponses))]
pub(super) async fn put_schedule(
    vmm: SharedVmm,
    JsonBody(settings): JsonBody<ScheduleSettings>,
) -> CommandResult {
    run_command(vmm, |vmm| vmm.start_schedule(settings)).await
}

/// Returns the schedule, and what its newest checkpoint has cost.
#[utoipa::path(get, path = "/checkpoint/schedule", responses((status = 200, body = ScheduleReport), (status = 400, body = Fault)))]
pub(super) async fn get_schedule(vmm: SharedVmm) -> Result<Json<ScheduleReport>, Fault> {
    Ok(Json(vmm.schedule()?))
}

/// Ends the schedule, and sends the packets that it holds. Its last checkpoint stays.
#[utoipa::path(delete, path = "/checkpoint/schedule", responses(CommandResponses))]
pub(super) async fn delete_schedule(vmm: SharedVmm) -> CommandResult {
    run_command(vmm, Vmm::stop_schedule).await
}
