//! Firecracker's snapshot routes. The files that they write and read are in brickvm's own format.

use std::path::PathBuf;

use rest::Fault;
use serde::Deserialize;
use utoipa::ToSchema;
use vmm::{DriveOverride, Nat, NetworkOverride, Overrides};

use crate::handler::{
    CommandResponses, CommandResult, JsonBody, SharedVmm, reject_unsupported, run_command,
};

#[derive(Deserialize, ToSchema)]
pub(super) struct SnapshotCreateParams {
    #[schema(value_type = String)]
    snapshot_path: PathBuf,
    #[schema(value_type = String)]
    mem_file_path: PathBuf,
    /// `Full` if it is left out.
    snapshot_type: Option<SnapshotType>,
}

#[derive(PartialEq, Deserialize, ToSchema)]
enum SnapshotType {
    Full,
    /// Only the pages that have changed since the last snapshot. It needs `track_dirty_pages`.
    Diff,
}

/// Saves the paused VM in two files.
#[utoipa::path(put, path = "/snapshot/create", request_body = SnapshotCreateParams, responses(CommandResponses))]
pub(super) async fn create_snapshot(
    vmm: SharedVmm,
    JsonBody(body): JsonBody<SnapshotCreateParams>,
) -> CommandResult {
    let is_diff = body.snapshot_type == Some(SnapshotType::Diff);
    run_command(vmm, move |vmm| {
        vmm.create_snapshot(&body.snapshot_path, &body.mem_file_path, is_diff)
    })
    .await
}

#[derive(Deserialize, ToSchema)]
pub(super) struct VsockOverride {
    #[schema(value_type = String)]
    pub(super) uds_path: PathBuf,
}

/// What differs in a NIC of a VM that is loaded from a snapshot or a checkpoint.
#[derive(Deserialize, ToSchema)]
pub(super) struct NicOverride {
    /// The id of the network interface.
    iface_id: String,
    /// The name of the tap on this host.
    host_dev_name: String,
    /// A new MAC address. If it is left out, that of a checkpoint's clone is random.
    guest_mac: Option<String>,
    /// Gives the VM another IPv4 address on the network, without its guest's help.
    nat: Option<Nat>,
}

impl NicOverride {
    pub(super) fn apply_all(
        all: Option<Vec<Self>>,
        overrides: &mut Overrides,
    ) -> Result<(), Fault> {
        for Self { iface_id, host_dev_name, guest_mac, nat } in all.unwrap_or_default() {
            if let Some(mac) = guest_mac {
                overrides.macs.push((iface_id.clone(), mac.parse()?));
            }
            overrides.nats.extend(nat.map(|nat| (iface_id.clone(), nat)));
            overrides.networks.push(NetworkOverride { iface_id, host_dev_name });
        }
        Ok(())
    }
}

#[derive(Deserialize, ToSchema)]
struct MemoryBackend {
    /// Only `File`.
    backend_type: String,
    #[schema(value_type = String)]
    backend_path: PathBuf,
}

#[derive(Deserialize, ToSchema)]
pub(super) struct SnapshotLoadParams {
    #[schema(value_type = String)]
    snapshot_path: PathBuf,
    /// The snapshot's memory file. Give either this or `mem_backend`.
    #[schema(value_type = Option<String>)]
    mem_file_path: Option<PathBuf>,
    mem_backend: Option<MemoryBackend>,
    resume_vm: Option<bool>,
    network_overrides: Option<Vec<NicOverride>>,
    drive_overrides: Option<Vec<DriveOverride>>,
    vsock_override: Option<VsockOverride>,
    /// The file of UEFI variables on this host. It is made if it is missing.
    #[schema(value_type = Option<String>)]
    nvram_override: Option<PathBuf>,
    /// Whether to refuse a VM that has a drive, a NIC or a socket which no override names, as for a snapshot
    /// from someone else.
    strict_overrides: Option<bool>,
    /// Whether diff snapshots are possible from now on.
    track_dirty_pages: Option<bool>,
    /// Firecracker's older name for `track_dirty_pages`.
    enable_diff_snapshots: Option<bool>,
    /// Whether the guest's clocks advance by the time since the snapshot was made. `true` if it is left out.
    clock_realtime: Option<bool>,
}

/// Restores a VM from a snapshot. After `PUT /remote-memory`, its RAM is loaded onto the bricks
/// named there.
#[utoipa::path(put, path = "/snapshot/load", request_body = SnapshotLoadParams, responses(CommandResponses))]
pub(super) async fn load_snapshot(
    vmm: SharedVmm,
    JsonBody(body): JsonBody<SnapshotLoadParams>,
) -> CommandResult {
    reject_unsupported([(
        "a backend_type other than File",
        body.mem_backend.as_ref().is_some_and(|backend| backend.backend_type != "File"),
    )])?;
    let memory = body.mem_file_path.xor(body.mem_backend.map(|backend| backend.backend_path));
    let memory =
        memory.ok_or_else(|| Fault::new("give one of `mem_backend` and `mem_file_path`"))?;
    let mut overrides = Overrides::default();
    overrides.drives = body.drive_overrides.unwrap_or_default();
    NicOverride::apply_all(body.network_overrides, &mut overrides)?;
    overrides.vsock = body.vsock_override.map(|vsock| vsock.uds_path);
    overrides.variables = body.nvram_override;
    overrides.strict = body.strict_overrides == Some(true);
    overrides.stale_clocks = body.clock_realtime == Some(false);
    overrides.track_dirty_pages =
        [body.track_dirty_pages, body.enable_diff_snapshots].contains(&Some(true));
    let resume = body.resume_vm == Some(true);
    run_command(vmm, move |vmm| vmm.load_snapshot(&body.snapshot_path, &memory, &overrides, resume))
        .await
}
