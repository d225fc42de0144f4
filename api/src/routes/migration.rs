//! The `/migration` routes, which move a running VM from one VMM to another.

use axum::Json;
use net::Endpoint;
use serde::Deserialize;
use utoipa::ToSchema;
use vmm::{DriveOverride, MigrationReport, MigrationRequest, NetworkOverride, Overrides, Vmm};

use super::snapshot::VsockOverride;
use crate::handler::{CommandResponses, CommandResult, JsonBody, SharedVmm, run_command};

#[derive(Deserialize, ToSchema)]
pub(super) struct Reception {
    /// `tcp://HOST:PORT` or `unix:PATH`. With port 0, `GET /migration` shows the port chosen.
    #[schema(value_type = String)]
    listen: Endpoint,
    /// The size of the cache on this host. If it is left out, the source's size is kept.
    cache_mib: Option<usize>,
    network_overrides: Option<Vec<NetworkOverride>>,
    drive_overrides: Option<Vec<DriveOverride>>,
    vsock_override: Option<VsockOverride>,
    /// The file of UEFI variables on this host. It is made if it is missing.
    #[schema(value_type = Option<String>)]
    nvram_override: Option<std::path::PathBuf>,
}

/// Makes an idle VMM listen for an incoming migration, until a VM has arrived.
#[utoipa::path(put, path = "/migration/receive", request_body = Reception, responses(CommandResponses))]
pub(super) async fn receive(vmm: SharedVmm, JsonBody(body): JsonBody<Reception>) -> CommandResult {
    let mut overrides = Overrides::default();
    overrides.cache_mib = body.cache_mib;
    overrides.drives = body.drive_overrides.unwrap_or_default();
    overrides.networks = body.network_overrides.unwrap_or_default();
    overrides.vsock = body.vsock_override.map(|vsock| vsock.uds_path);
    overrides.variables = body.nvram_override;
    run_command(vmm, move |vmm| vmm.receive_migration(&body.listen, overrides)).await
}

/// Starts to migrate the VM. The response comes as soon as the migration is active.
#[utoipa::path(put, path = "/migration/send", request_body = MigrationRequest, responses(CommandResponses))]
pub(super) async fn send(
    vmm: SharedVmm,
    JsonBody(request): JsonBody<MigrationRequest>,
) -> CommandResult {
    run_command(vmm, |vmm| vmm.send_migration(request)).await
}

/// Returns the status of the current or last migration.
#[utoipa::path(get, path = "/migration", responses((status = 200, body = MigrationReport)))]
pub(super) async fn get_migration(vmm: SharedVmm) -> Json<MigrationReport> {
    Json(vmm.migration())
}

/// Cancels a migration that has not committed yet, from either side, or stops listening for one.
#[utoipa::path(delete, path = "/migration", responses(CommandResponses))]
pub(super) async fn cancel(vmm: SharedVmm) -> CommandResult {
    run_command(vmm, Vmm::cancel_migration).await
}

#[derive(Deserialize, ToSchema)]
pub(super) struct Resolution {
    /// True resumes the VM here, and false gives it up.
    run_here: bool,
}

/// Ends a migration that is `in_doubt`. Be sure of what the other side does, or the VM may run twice.
#[utoipa::path(put, path = "/migration/resolve", request_body = Resolution, responses(CommandResponses))]
pub(super) async fn resolve(vmm: SharedVmm, JsonBody(body): JsonBody<Resolution>) -> CommandResult {
    run_command(vmm, move |vmm| vmm.resolve_migration(body.run_here)).await
}
