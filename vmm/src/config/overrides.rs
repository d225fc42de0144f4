//! Adapts the configuration of a migrated or restored VM to the host where it arrives.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vm_types::MacAddress;

use super::{ConfigError, Nat, VmConfig};

/// Changes to the configuration that comes with a migration, a snapshot or a checkpoint.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Overrides {
    /// The size of the cache.
    pub cache_mib: Option<usize>,
    /// The disks that have another path on this host.
    pub drives: Vec<DriveOverride>,
    /// The NICs that use another tap on this host.
    pub networks: Vec<NetworkOverride>,
    /// New MAC addresses, by the ids of their NICs. A clone's other NICs get random ones.
    pub macs: Vec<(String, MacAddress)>,
    /// New translations of IPv4 addresses, by the ids of their NICs.
    pub nats: Vec<(String, Nat)>,
    /// The path of the vsock socket on this host.
    pub vsock: Option<PathBuf>,
    /// The path of the file of UEFI variables on this host.
    pub variables: Option<PathBuf>,
    /// Whether the VM is refused if it would use a drive, a tap or a socket that no override has chosen.
    pub strict: bool,
    /// Whether a migrated VM stays paused even if it was running.
    pub paused: bool,
    /// Whether a snapshot's guest finds its clocks as they were saved, and not at the present time.
    pub stale_clocks: bool,
    /// Whether a snapshot's VM is to [track dirty pages](VmConfig::track_dirty_pages).
    pub track_dirty_pages: bool,
    /// The number of vCPUs and the MiB of RAM that the VM must have. Any other VM is refused.
    pub expected: Option<(u32, usize)>,
}

/// The path of a drive's disk on this host, where it differs from the saved one.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DriveOverride {
    /// The id of the drive.
    pub drive_id: String,
    /// The path of the same disk on this host.
    #[schema(value_type = String)]
    pub path_on_host: PathBuf,
}

/// The tap of a network interface on this host, where it differs from the saved one.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct NetworkOverride {
    /// The id of the network interface.
    pub iface_id: String,
    /// The name of the tap on this host.
    pub host_dev_name: String,
}

impl Overrides {
    /// Returns a device of `config` whose place on the host these overrides leave as it was saved.
    fn untouched_device(&self, config: &VmConfig) -> Option<String> {
        let drive =
            config.drives.iter().find(|drive| self.drives.iter().all(|it| it.drive_id != drive.id));
        let nic =
            config.networks.iter().find(|nic| self.networks.iter().all(|it| it.iface_id != nic.id));
        let has_socket =
            config.vsock.is_some() && self.vsock.is_none() || !config.file_systems.is_empty();
        let named = drive.map(|drive| &drive.id).or(nic.map(|nic| &nic.id));
        named
            .map(|id| format!("the device {id:?}"))
            .or(has_socket.then(|| "a device with a socket".into()))
    }

    /// Applies the overrides to `config`, which came from elsewhere, and validates the result.
    pub(crate) fn apply(&self, config: &mut VmConfig) -> Result<(), ConfigError> {
        if let Some(device) = self.untouched_device(config).filter(|_| self.strict) {
            return Err(ConfigError::NotOverridden(device));
        }
        if let Some(cache_mib) = self.cache_mib {
            config.remote_memory.as_mut().ok_or(ConfigError::NoCache)?.cache_mib = cache_mib;
        }
        for DriveOverride { drive_id: id, path_on_host } in &self.drives {
            let ids = config.drives.iter().map(|drive| drive.id.clone()).collect();
            let drive = config.drives.iter_mut().find(|drive| drive.id == *id);
            drive.ok_or(ConfigError::Override("drive", id.clone(), ids))?.path =
                path_on_host.clone();
        }
        for NetworkOverride { iface_id: id, host_dev_name } in &self.networks {
            let ids = config.networks.iter().map(|nic| nic.id.clone()).collect();
            let nic = config.networks.iter_mut().find(|nic| nic.id == *id);
            let missing = ConfigError::Override("network interface", id.clone(), ids);
            nic.ok_or(missing)?.tap = host_dev_name.clone();
        }
        for nic in &mut config.networks {
            if let Some((_, mac)) = self.macs.iter().find(|(id, _)| *id == nic.id) {
                nic.mac = *mac;
            }
            if let Some((_, nat)) = self.nats.iter().find(|(id, _)| *id == nic.id) {
                nic.nat = Some(Nat { guest: nic.nat.unwrap_or(*nat).guest, ..*nat });
            }
        }
        if let Some(path) = &self.vsock {
            config.vsock.as_mut().ok_or(ConfigError::NoVsock)?.path = path.clone();
        }
        if let Some((firmware, path)) = config.firmware.as_mut().zip(self.variables.clone()) {
            firmware.variables = Some(path);
        }
        let found = (config.vcpus, config.memory_mib);
        if let Some(expected) = self.expected.filter(|expected| *expected != found) {
            let [found, expected] =
                [found, expected].map(|(vcpus, mib)| format!("{vcpus} vCPUs and {mib} MiB"));
            return Err(ConfigError::Unexpected(found, expected));
        }
        config.check_migratable().and(config.validate())
    }
}
