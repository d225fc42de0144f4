//! The routes for the kernel, the vCPUs and the size of RAM.

use std::path::PathBuf;

use axum::Json;
use rest::Fault;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vmm::{CpuFeatures, OnReboot, VmConfig};

use crate::handler::{
    CommandResponses, CommandResult, JsonBody, SharedVmm, reject_unsupported, run_command,
};

#[derive(Serialize, Deserialize, ToSchema)]
pub(super) struct BootSource {
    /// A bzImage, or an ELF with or without a PVH entry. Give either this or `firmware_path`.
    #[schema(value_type = Option<String>)]
    #[serde(skip_serializing_if = "Option::is_none")]
    kernel_image_path: Option<PathBuf>,
    #[schema(value_type = Option<String>)]
    initrd_path: Option<PathBuf>,
    /// `console=ttyS0 reboot=k panic=1` if it is left out.
    boot_args: Option<String>,
    /// OVMF or SeaBIOS, which boots from a drive.
    #[schema(value_type = Option<String>)]
    #[serde(skip_serializing_if = "Option::is_none")]
    firmware_path: Option<PathBuf>,
    /// The VM's own copy of the `OVMF_VARS` file that belongs to the firmware. It keeps the UEFI variables.
    #[schema(value_type = Option<String>)]
    #[serde(skip_serializing_if = "Option::is_none")]
    nvram_path: Option<PathBuf>,
}

impl BootSource {
    pub(super) fn from_config(config: &VmConfig) -> Self {
        let (boot, firmware) = (config.boot.clone().unwrap_or_default(), config.firmware.clone());
        Self {
            kernel_image_path: firmware.is_none().then_some(boot.kernel),
            initrd_path: boot.initrd,
            boot_args: boot.command_line,
            firmware_path: firmware.as_ref().map(|firmware| firmware.code.clone()),
            nvram_path: firmware
                .filter(|firmware| !firmware.variables_read_only)
                .and_then(|firmware| firmware.variables),
        }
    }
}

/// Sets the kernel with its initrd and command line, or the firmware, before the VM starts.
#[utoipa::path(put, path = "/boot-source", request_body = BootSource, responses(CommandResponses))]
pub(super) async fn put_boot_source(
    vmm: SharedVmm,
    JsonBody(body): JsonBody<BootSource>,
) -> CommandResult {
    let has_kernel_options = body.initrd_path.is_some() || body.boot_args.is_some();
    let source = match (body.kernel_image_path, body.firmware_path) {
        (Some(kernel), None) if body.nvram_path.is_none() => {
            let mut boot = vmm::BootSource::default();
            (boot.kernel, boot.initrd, boot.command_line) =
                (kernel, body.initrd_path, body.boot_args);
            (Some(boot), None)
        }
        (None, Some(code)) if !has_kernel_options => {
            let mut firmware = vmm::Firmware::default();
            (firmware.code, firmware.variables) = (code, body.nvram_path);
            (None, Some(firmware))
        }
        _ => {
            return Err(Fault::new(
                "give either `kernel_image_path`, with any `initrd_path` and `boot_args`, or \
                 `firmware_path`, with any `nvram_path`",
            ));
        }
    };
    run_command(vmm, |vmm| vmm.configure(|config| (config.boot, config.firmware) = source)).await
}

#[derive(Deserialize, ToSchema)]
pub(super) struct CloudInit {
    /// The user data, which starts with `#cloud-config` or another of cloud-init's markers.
    user_data: String,
    hostname: Option<String>,
}

/// Gives the guest a small disk with user data for cloud-init, before the VM starts.
#[utoipa::path(put, path = "/cloud-init", request_body = CloudInit, responses(CommandResponses))]
pub(super) async fn put_cloud_init(
    vmm: SharedVmm,
    JsonBody(body): JsonBody<CloudInit>,
) -> CommandResult {
    let seed = vmm::cloud_init_seed(body.user_data.as_bytes(), body.hostname.as_deref())
        .map_err(|cause| Fault::new(format!("cannot use the user data: {cause}")))?;
    run_command(vmm, |vmm| vmm.configure(|config| config.seed = Some(seed))).await
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
enum HugePages {
    /// Transparent huge pages, where the host has them.
    None,
    /// The host's reserved pool of 2 MiB pages.
    #[serde(rename = "2M")]
    Reserved,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(super) struct MachineConfiguration {
    /// The number of vCPUs, from 1 to 32. Required by PUT.
    vcpu_count: Option<u32>,
    /// The size of the guest's RAM. Required by PUT.
    mem_size_mib: Option<usize>,
    /// Whether each two vCPUs are the threads of one core.
    smt: Option<bool>,
    /// Whether diff snapshots are possible. Migration does not need this.
    track_dirty_pages: Option<bool>,
    huge_pages: Option<HugePages>,
    /// Only `None`.
    #[serde(skip_serializing_if = "Option::is_none")]
    cpu_template: Option<String>,
    /// The only CPU features that the guest may have, as `brickvm cpu-baseline` prints them.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    cpu_baseline: Option<CpuFeatures>,
    /// What happens when the guest reboots: `exit` if it is left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    on_reboot: Option<OnReboot>,
}

impl MachineConfiguration {
    pub(super) fn from_config(config: &VmConfig) -> Self {
        Self {
            vcpu_count: Some(config.vcpus),
            mem_size_mib: Some(config.memory_mib),
            smt: Some(config.smt),
            track_dirty_pages: Some(config.track_dirty_pages),
            huge_pages: Some(if config.huge_pages { HugePages::Reserved } else { HugePages::None }),
            cpu_template: None,
            cpu_baseline: config.cpu_baseline.clone(),
            on_reboot: Some(config.on_reboot).filter(|action| *action != OnReboot::Exit),
        }
    }
}

/// Returns the number of vCPUs and the size of RAM.
#[utoipa::path(get, path = "/machine-config", responses((status = 200, body = MachineConfiguration)))]
pub(super) async fn get_machine(vmm: SharedVmm) -> Json<MachineConfiguration> {
    Json(MachineConfiguration::from_config(&vmm.config()))
}

/// Sets the number of vCPUs and the size of RAM, before the VM starts.
#[utoipa::path(put, path = "/machine-config", request_body = MachineConfiguration, responses(CommandResponses))]
pub(super) async fn put_machine(
    vmm: SharedVmm,
    JsonBody(mut body): JsonBody<MachineConfiguration>,
) -> CommandResult {
    if body.vcpu_count.is_none() || body.mem_size_mib.is_none() {
        return Err(Fault::new(
            "PUT needs both `vcpu_count` and `mem_size_mib`; PATCH takes either",
        ));
    }
    body.on_reboot.get_or_insert(OnReboot::Exit);
    body.smt.get_or_insert(false);
    body.track_dirty_pages.get_or_insert(false);
    body.huge_pages.get_or_insert(HugePages::None);
    change_machine(vmm, body, None).await
}

/// Changes only the given fields of the machine's configuration, before the VM starts.
#[utoipa::path(patch, path = "/machine-config", request_body = MachineConfiguration, responses(CommandResponses))]
pub(super) async fn patch_machine(
    vmm: SharedVmm,
    JsonBody(body): JsonBody<MachineConfiguration>,
) -> CommandResult {
    let cpu_baseline = vmm.config().cpu_baseline;
    change_machine(vmm, body, cpu_baseline).await
}

/// Applies the fields that `body` has. The VM gets `default_baseline` if `body` has no CPU
/// baseline.
async fn change_machine(
    vmm: SharedVmm,
    body: MachineConfiguration,
    default_baseline: Option<CpuFeatures>,
) -> CommandResult {
    reject_unsupported([("cpu_template", body.cpu_template.is_some_and(|name| name != "None"))])?;
    let change = move |config: &mut VmConfig| {
        config.vcpus = body.vcpu_count.unwrap_or(config.vcpus);
        config.memory_mib = body.mem_size_mib.unwrap_or(config.memory_mib);
        config.smt = body.smt.unwrap_or(config.smt);
        config.track_dirty_pages = body.track_dirty_pages.unwrap_or(config.track_dirty_pages);
        config.huge_pages =
            body.huge_pages.map_or(config.huge_pages, |kind| kind == HugePages::Reserved);
        config.cpu_baseline = body.cpu_baseline.or(default_baseline);
        config.on_reboot = body.on_reboot.unwrap_or(config.on_reboot);
    };
    run_command(vmm, move |vmm| vmm.configure(change)).await
}
