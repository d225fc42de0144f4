//! The VMM itself, and the life of its VM.

use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vmm::{ElasticChange, RemoteMemory, RunState, Vmm};

use super::devices::{Drive, EntropyDevice, NetworkInterface};
use super::machine::{BootSource, MachineConfiguration};
use super::resizing::{Balloon, MemoryHotplugConfig};
use crate::exchange::{Body, Fault, Monitor, Outcome, Outcomes, command};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize, ToSchema)]
pub(super) struct InstanceInfo {
    app_name: &'static str,
    id: String,
    /// `Not started` (also once the VM has moved away), `Running` or `Paused`.
    state: &'static str,
    vmm_version: &'static str,
}

/// Tells whether there is a VM, and whether it runs.
#[utoipa::path(get, path = "/", responses((status = 200, body = InstanceInfo)))]
pub(super) async fn describe(vmm: Monitor) -> Json<InstanceInfo> {
    let state = match vmm.state() {
        RunState::Running => "Running",
        RunState::Paused => "Paused",
        _ => "Not started",
    };
    Json(InstanceInfo {
        app_name: "brickvm",
        id: vmm.settings().id.clone(),
        state,
        vmm_version: VERSION,
    })
}

#[derive(Serialize, ToSchema)]
pub(super) struct Version {
    /// brickvm's own version.
    firecracker_version: &'static str,
}

/// Tells the VMM's version.
#[utoipa::path(get, path = "/version", responses((status = 200, body = Version)))]
pub(super) async fn version() -> Json<Version> {
    Json(Version { firecracker_version: VERSION })
}

#[derive(Deserialize, ToSchema)]
pub(super) struct InstanceAction {
    action_type: ActionType,
}

#[derive(Deserialize, ToSchema)]
enum ActionType {
    InstanceStart,
    /// Asks the guest to shut down, by the power button: it has no keyboard.
    SendCtrlAltDel,
    PressPowerButton,
    Reset,
    Quit,
    FlushMetrics,
}

/// Starts the VM, asks it to shut down, resets it, or ends the VMM.
#[utoipa::path(put, path = "/actions", request_body = InstanceAction, responses(Outcomes))]
pub(super) async fn act(vmm: Monitor, Body(action): Body<InstanceAction>) -> Outcome {
    let run: fn(&Vmm) -> _ = match action.action_type {
        ActionType::InstanceStart => Vmm::start,
        ActionType::SendCtrlAltDel | ActionType::PressPowerButton => Vmm::press_power_button,
        ActionType::Reset => Vmm::reset,
        ActionType::Quit => |vmm| {
            vmm.quit();
            Ok(())
        },
        ActionType::FlushMetrics => {
            return Err(Fault::new("FlushMetrics is not supported by brickvm"));
        }
    };
    command(vmm, run).await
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
#[utoipa::path(patch, path = "/vm", request_body = Vm, responses(Outcomes))]
pub(super) async fn set_state(vmm: Monitor, Body(vm): Body<Vm>) -> Outcome {
    match vm.state {
        VmState::Paused => command(vmm, Vmm::pause).await,
        VmState::Resumed => command(vmm, Vmm::resume).await,
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub(super) struct FullVmConfiguration {
    boot_source: BootSource,
    machine_config: MachineConfiguration,
    drives: Vec<Drive>,
    network_interfaces: Vec<NetworkInterface>,
    entropy: Option<EntropyDevice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    remote_memory: Option<RemoteMemory>,
    balloon: Option<Balloon>,
    memory_hotplug: Option<MemoryHotplugConfig>,
    #[serde(skip_serializing_if = "Option::is_none")]
    elastic_memory: Option<ElasticChange>,
}

/// Tells the whole configuration.
#[utoipa::path(get, path = "/vm/config", responses((status = 200, body = FullVmConfiguration)))]
pub(super) async fn export_config(vmm: Monitor) -> Json<FullVmConfiguration> {
    let config = vmm.config();
    Json(FullVmConfiguration {
        machine_config: MachineConfiguration::of(&config),
        boot_source: config.boot.unwrap_or_default().into(),
        drives: config.drives.into_iter().map(Drive::from).collect(),
        network_interfaces: config.networks.into_iter().map(NetworkInterface::from).collect(),
        entropy: config.entropy.then(EntropyDevice::default),
        remote_memory: config.remote_memory,
        balloon: config.resizing.balloon.map(Balloon::from),
        memory_hotplug: config.resizing.hotplug.map(MemoryHotplugConfig::from),
        elastic_memory: config.resizing.elastic.map(|it| it.as_change(config.memory_mib)),
    })
}
