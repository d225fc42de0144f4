//! The whole configuration in one document: `GET /vm/config`, and the file of `--config-file`.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use rest::{Fault, parse_json};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;
use vmm::{ElasticChange, RemoteMemory, Vmm};

use super::devices::{self, Drive, EntropyDevice, NetworkInterface, SerialDevice, Vsock};
use super::log_and_metrics::{self, Metrics};
use super::machine::{self, BootSource, MachineConfiguration};
use super::memory;
use super::mmds::{self, MmdsConfig};
use super::rate_limiter::RateLimiter;
use super::resizing::{self, Balloon, MemoryHotplugConfig};
use super::shared_memory::{self, SharedMemory};
use crate::handler::{JsonBody, PathId, SharedVmm, reject_unsupported};
use crate::logging::Logger;
use crate::metrics_file;

/// The maximum size of a configuration file, in bytes.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// A VM's whole configuration. Each field holds the body of the route that sets that part.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub(super) struct FullVmConfiguration {
    boot_source: BootSource,
    machine_config: Option<MachineConfiguration>,
    drives: Option<Vec<Drive>>,
    network_interfaces: Option<Vec<NetworkInterface>>,
    entropy: Option<EntropyDevice>,
    vsock: Option<Vsock>,
    balloon: Option<Balloon>,
    memory_hotplug: Option<MemoryHotplugConfig>,
    logger: Option<Logger>,
    metrics: Option<Metrics>,
    #[serde(skip_serializing)]
    serial_config: Option<SerialDevice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    remote_memory: Option<RemoteMemory>,
    #[serde(skip_serializing_if = "Option::is_none")]
    elastic_memory: Option<ElasticChange>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    shared_memory: Vec<SharedMemory>,
    /// Not supported.
    cpu_config: Option<Value>,
    mmds_config: Option<MmdsConfig>,
    /// Not supported.
    pmem: Option<Vec<Value>>,
}

/// Returns the whole configuration, in the form that `--config-file` takes.
#[utoipa::path(get, path = "/vm/config", responses((status = 200, body = FullVmConfiguration)))]
pub(super) async fn export_config(vmm: SharedVmm) -> Json<FullVmConfiguration> {
    let config = vmm.config();
    Json(FullVmConfiguration {
        machine_config: Some(MachineConfiguration::from_config(&config)),
        boot_source: BootSource::from_config(&config),
        drives: Some(config.drives.into_iter().map(Drive::from).collect()),
        network_interfaces: Some(config.networks.into_iter().map(NetworkInterface::from).collect()),
        entropy: config.entropy.then(|| EntropyDevice {
            rate_limiter: RateLimiter::from_config(config.entropy_limit),
        }),
        vsock: config.vsock.map(Vsock::from),
        balloon: config.resizing.balloon.map(Balloon::from),
        memory_hotplug: config.resizing.hotplug.map(MemoryHotplugConfig::from),
        logger: Logger::current(),
        metrics: metrics_file::path().map(|metrics_path| Metrics { metrics_path }),
        serial_config: None,
        remote_memory: config.remote_memory,
        elastic_memory: config.resizing.elastic.map(|elastic| elastic.as_change(config.memory_mib)),
        shared_memory: config.shared_memory.into_iter().map(SharedMemory::from).collect(),
        cpu_config: None,
        mmds_config: config.mmds.map(MmdsConfig::from),
        pmem: Some(Vec::new()),
    })
}

impl FullVmConfiguration {
    /// Passes each part to the handler of its `PUT` route, so that a file is checked exactly as
    /// requests are. Stops at the first error.
    async fn apply(self, vmm: SharedVmm) -> Result<(), Fault> {
        reject_unsupported([
            ("cpu-config", self.cpu_config.is_some()),
            ("pmem", self.pmem.is_some_and(|devices| !devices.is_empty())),
        ])?;
        macro_rules! put {
            ($($part:expr => $route:path),* $(,)?) => {
                $(if let Some(body) = $part {
                    $route(vmm.clone(), JsonBody(body)).await?;
                })*
            };
        }
        put! {
            self.logger => log_and_metrics::put_logger,
            self.metrics => log_and_metrics::put_metrics,
            self.machine_config => machine::put_machine,
            Some(self.boot_source) => machine::put_boot_source,
            self.remote_memory => memory::put_memory,
            self.elastic_memory => resizing::put_elastic,
            self.memory_hotplug => resizing::put_hotplug,
            self.balloon => resizing::put_balloon,
            self.entropy => devices::put_entropy,
            self.vsock => devices::put_vsock,
            self.serial_config => devices::put_serial,
        }
        let drives = self.drives.unwrap_or_default();
        let nics = self.network_interfaces.unwrap_or_default();
        let counts = (drives.len(), nics.len(), self.shared_memory.len());
        for drive in drives {
            devices::put_drive(vmm.clone(), PathId(drive.drive_id.clone()), JsonBody(drive))
                .await?;
        }
        for nic in nics {
            devices::put_network_interface(
                vmm.clone(),
                PathId(nic.iface_id.clone()),
                JsonBody(nic),
            )
            .await?;
        }
        for memory in self.shared_memory {
            let id =
                memory.id.clone().ok_or(Fault::new("each of `shared-memory` needs an `id`"))?;
            shared_memory::put_shared_memory(vmm.clone(), PathId(id), JsonBody(memory)).await?;
        }
        let config = vmm.config();
        // A PUT replaces a device with the same id, so a duplicate shows as a missing device.
        if (config.drives.len(), config.networks.len(), config.shared_memory.len()) != counts {
            return Err(Fault::new(
                "two drives, network interfaces or shared memories have the same id",
            ));
        }
        put! { self.mmds_config => mmds::put_mmds_config }
        Ok(())
    }
}

/// Configures `vmm` from the JSON file at `path`, without starting the VM. Fails if the file is
/// unreadable, too large or invalid.
pub fn configure_from_file(vmm: &Arc<Vmm>, path: &Path) -> io::Result<()> {
    let configure = || {
        let mut bytes = Vec::new();
        if File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64
            > MAX_FILE_BYTES
        {
            return Err(Fault::new(format!("it has more than {MAX_FILE_BYTES} bytes")));
        }
        let config: FullVmConfiguration = parse_json(&bytes).map_err(Fault::new)?;
        tokio::runtime::Builder::new_current_thread()
            .build()?
            .block_on(config.apply(State(vmm.clone())))
    };
    configure().map_err(|fault: Fault| {
        io::Error::other(format!(
            "cannot use the configuration file {path:?}: {}",
            fault.fault_message
        ))
    })
}
