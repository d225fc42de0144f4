//! The routes that describe the VMM, and that start, pause, reset and stop its VM.

use axum::Json;
use rest::Fault;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vmm::{RunState, Vmm};

use crate::handler::{CommandResponses, CommandResult, JsonBody, SharedVmm, run_command};
use crate::metrics_file;

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize, ToSchema)]
pub(super) struct InstanceInfo {
    app_name: &'static str,
    id: String,
    /// `Not started` (also once the VM has moved away), `Running` or `Paused`.
    state: &'static str,
    vmm_version: &'static str,
    /// The drives that are out of space or have lost their server, for which the VM is paused. Left
    /// out if there are none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    stalled_drives: Vec<StalledDrive>,
    /// Why the guest is unlikely to work on this host. Left out if no problem is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    warning: Option<&'static str>,
}

#[derive(Serialize, ToSchema)]
struct StalledDrive {
    drive_id: String,
    cause: String,
}

/// Returns the VMM's id, and whether its VM is not started, running or paused.
#[utoipa::path(get, path = "/", responses((status = 200, body = InstanceInfo)))]
pub(super) async fn describe(vmm: SharedVmm) -> Json<InstanceInfo> {
    let state = match vmm.state() {
        RunState::Running => "Running",
        RunState::Paused => "Paused",
        _ => "Not started",
    };
    let stalled = vmm.stalled_drives().into_iter();
    Json(InstanceInfo {
        app_name: "brickvm",
        id: vmm.settings().id.clone(),
        state,
        vmm_version: VERSION,
        stalled_drives: stalled
            .map(|(drive_id, stall)| StalledDrive { drive_id, cause: stall.cause })
            .collect(),
        warning: vmm.boot_warning(),
    })
}

#[derive(Serialize, ToSchema)]
pub(super) struct Version {
    /// brickvm's own version.
    firecracker_version: &'static str,
}

/// Returns the VMM's version.
#[utoipa::path(get, path = "/version", responses((status = 200, body = Version)))]
pub(super) async fn version() -> Json<Version> {
    Json(Version { firecracker_version: VERSION })
}

#[derive(Serialize, ToSchema)]
pub(super) struct PowerButton {
    /// Whether the guest has enabled the button's ACPI event. If not, a press has no effect.
    enabled: bool,
}

/// Returns whether the guest would notice a press of the power button.
#[utoipa::path(get, path = "/power-button", responses((status = 200, body = PowerButton), (status = 400, body = Fault)))]
pub(super) async fn power_button(vmm: SharedVmm) -> Result<Json<PowerButton>, Fault> {
    Ok(Json(PowerButton { enabled: vmm.is_power_button_enabled()? }))
}

#[derive(Deserialize, ToSchema)]
pub(super) struct InstanceAction {
    action_type: ActionType,
}

#[derive(Deserialize, ToSchema)]
enum ActionType {
    InstanceStart,
    /// Presses Ctrl-Alt-Del, or the power button if the guest uses no keyboard.
    SendCtrlAltDel,
    PressPowerButton,
    Reset,
    Quit,
    FlushMetrics,
}

/// Starts the VM, asks it to shut down, resets it, or ends the VMM.
#[utoipa::path(put, path = "/actions", request_body = InstanceAction, responses(CommandResponses))]
pub(super) async fn act(
    vmm: SharedVmm,
    JsonBody(action): JsonBody<InstanceAction>,
) -> CommandResult {
    let run: fn(&Vmm) -> _ = match action.action_type {
        ActionType::InstanceStart => Vmm::start,
        ActionType::SendCtrlAltDel => Vmm::send_ctrl_alt_del,
        ActionType::PressPowerButton => Vmm::press_power_button,
        ActionType::Reset => Vmm::reset,
        ActionType::Quit => |vmm| {
            vmm.quit();
            Ok(())
        },
        ActionType::FlushMetrics if vmm.state() == RunState::Idle => {
            |_| Err(vmm::Error::NotStarted)
        }
        ActionType::FlushMetrics => {
            metrics_file::flush(&vmm)?;
            |_| Ok(())
        }
    };
    run_command(vmm, run).await
}

#[derive(Deserialize, ToSchema)]
pub(super) struct Vm {
    state: VmState,
}

#[derive(Deserialize, ToSchema)]
enum VmState {
    Paused,
    Resumed,
}

/// Pauses or resumes the VM.
#[utoipa::path(patch, path = "/vm", request_body = Vm, responses(CommandResponses))]
pub(super) async fn set_state(vmm: SharedVmm, JsonBody(vm): JsonBody<Vm>) -> CommandResult {
    match vm.state {
        VmState::Paused => run_command(vmm, Vmm::pause).await,
        VmState::Resumed => run_command(vmm, Vmm::resume).await,
    }
}
