//! [`VmConfig`], the one description of a VM, which every front end fills.
//!
//! It is serialized in migrations and snapshots, so the names of its fields must stay as they are,
//! and a new field needs a default.

mod devices;
mod error;
mod firmware;
mod limits;
mod overrides;
pub(crate) mod remote_memory;
mod shared_memory;

use std::collections::BTreeMap;
use std::path::PathBuf;

use ::devices::{HostBridge, MmdsSettings, PciBus, RateLimit};
use balloon::Resizing;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use utoipa::ToSchema;
use vm_types::{Access, CpuFeatures, RemoteMemory};

pub use devices::{DeviceId, Drive, FileSystem, Nat, NetworkInterface, Vsock};
pub use error::ConfigError;
use error::ensure;
pub use firmware::{Firmware, SystemInfo};
pub use limits::MAX_VCPUS;
pub(crate) use limits::MIN_CACHE_MIB;
use limits::{
    GUEST_CIDS, MAX_FS_TAG_LEN, MAX_ID_LEN, MAX_MEMORY_MIB, MAX_QUEUES, MAX_SMBIOS_STRING_LEN,
    MIN_MEMORY_MIB, MIN_MTU,
};
pub use overrides::{DriveOverride, NetworkOverride, Overrides};
pub use shared_memory::SharedMemory;

use crate::x86;

const DEFAULT_COMMAND_LINE: &str = "console=ttyS0 reboot=k panic=1";

/// The configuration of a VM.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct VmConfig {
    /// The kernel to boot.
    pub boot: Option<BootSource>,
    /// The firmware that boots a disk, in the place of a kernel. A VM with firmware has a PC's chipset.
    pub firmware: Option<Firmware>,
    /// What SMBIOS says of the VM. Without this or firmware, there are no SMBIOS tables.
    pub system: Option<SystemInfo>,
    /// The image of a small read-only disk that is part of the VM, such as [`crate::cloud_init_seed`].
    pub seed: Option<ByteBuf>,
    /// The number of vCPUs, which are cores of one socket.
    pub vcpus: u32,
    /// Whether each two vCPUs are the threads of one core.
    pub smt: bool,
    /// The only CPU features that the guest may have, so that it can migrate to any host with them.
    pub cpu_baseline: Option<CpuFeatures>,
    /// The RAM that the guest boots with.
    pub memory_mib: usize,
    /// Whether RAM is from the host's reserved pool of 2 MiB pages. It is no longer after a migration.
    pub huge_pages: bool,
    /// Whether the VMM remembers RAM as it was at the last snapshot, for diff snapshots.
    pub track_dirty_pages: bool,
    /// The balloon, hot-plug and elastic settings, by which the size of RAM changes.
    pub resizing: Resizing,
    /// The bricks and the cache for the guest's RAM, or `None` for local RAM.
    pub remote_memory: Option<RemoteMemory>,
    /// The disks. The root device comes first on the bus, and the others in this order.
    pub drives: Vec<Drive>,
    /// The NICs.
    pub networks: Vec<NetworkInterface>,
    /// Whether the VM has a virtio-rng device.
    pub entropy: bool,
    /// The rate limit of the virtio-rng device.
    pub entropy_limit: RateLimit,
    /// The virtio-vsock device.
    pub vsock: Option<Vsock>,
    /// The virtio-fs devices.
    pub file_systems: Vec<FileSystem>,
    /// The ivshmem devices.
    pub shared_memory: Vec<SharedMemory>,
    /// Whether the VM has an i8042 keyboard, for Ctrl-Alt-Del.
    pub keyboard: bool,
    /// Whether virtio devices use MMIO instead of PCI. `pci=off` on the command line does the same.
    pub mmio: bool,
    /// The PCI slots of devices, by their names in saved state. The others take the free slots in turn.
    pub(crate) slots: BTreeMap<String, u8>,
    /// The metadata service.
    pub mmds: Option<MmdsSettings>,
    /// What the VMM does when the guest reboots.
    pub on_reboot: OnReboot,
}

impl Default for VmConfig {
    fn default() -> Self {
        Self {
            boot: None,
            firmware: None,
            system: None,
            seed: None,
            vcpus: 1,
            smt: false,
            huge_pages: false,
            track_dirty_pages: false,
            cpu_baseline: None,
            memory_mib: 128,
            resizing: Resizing::default(),
            remote_memory: None,
            drives: Vec::new(),
            networks: Vec::new(),
            entropy: false,
            entropy_limit: RateLimit::default(),
            vsock: None,
            file_systems: Vec::new(),
            shared_memory: Vec::new(),
            keyboard: false,
            mmio: false,
            slots: BTreeMap::new(),
            mmds: None,
            on_reboot: OnReboot::Exit,
        }
    }
}

/// What the VMM does when the guest reboots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum OnReboot {
    /// The VMM exits, as Firecracker's clients expect.
    Exit,
    /// The kernel or the firmware is loaded and started again.
    Restart,
}

/// A kernel, with its initrd and command line.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BootSource {
    /// A bzImage, or an ELF with or without a PVH entry.
    pub kernel: PathBuf,
    /// The initial RAM disk.
    pub initrd: Option<PathBuf>,
    /// The kernel's command line, or `None` for the default.
    pub command_line: Option<String>,
}

/// Fails if any of `values` occurs twice. `what` names them in the error.
fn ensure_distinct(
    what: &'static str,
    values: impl Iterator<Item = impl ToString>,
) -> Result<(), ConfigError> {
    let mut seen = std::collections::HashSet::new();
    let duplicate = values.map(|value| value.to_string()).find(|value| !seen.insert(value.clone()));
    duplicate.map_or(Ok(()), |value| Err(ConfigError::Duplicate(what, value)))
}

impl VmConfig {
    pub(crate) fn virtio_device_count(&self) -> usize {
        let (balloon, area) =
            (self.resizing.effective_balloon(), self.resizing.effective_hotplug(self.memory_mib));
        let others = [
            self.entropy,
            self.vsock.is_some(),
            self.seed.is_some(),
            balloon.is_some(),
            area.is_some(),
        ]
        .map(usize::from);
        self.drives.len()
            + self.networks.len()
            + self.file_systems.len()
            + others.iter().sum::<usize>()
    }

    /// Checks all that can be checked without the host.
    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        ensure((1..=MAX_VCPUS).contains(&self.vcpus), ConfigError::Vcpus(self.vcpus))?;
        let sizes = MIN_MEMORY_MIB..=MAX_MEMORY_MIB;
        ensure(sizes.contains(&self.memory_mib), ConfigError::Memory(self.memory_mib))?;
        self.resizing.validate(self.memory_mib)?;
        let has_whole_cores = !self.smt || self.vcpus == 1 || self.vcpus.is_multiple_of(2);
        ensure(
            has_whole_cores,
            ConfigError::Invalid("with SMT, the number of vCPUs must be 1 or even"),
        )?;
        let is_plain = self.remote_memory.is_none()
            && self.resizing.effective_balloon().is_none()
            && self.resizing.area_mib(self.memory_mib) == 0;
        let cause =
            "huge_pages needs local RAM of an even number of MiB, with no balloon or hot-plug";
        ensure(
            !self.huge_pages || (is_plain && self.memory_mib.is_multiple_of(2)),
            ConfigError::Invalid(cause),
        )?;
        let slots = self.host_bridge().first_slot()..PciBus::SLOTS;
        ensure(
            self.virtio_device_count() + self.shared_memory.len() <= slots.len(),
            ConfigError::TooManyDevices(slots.len()),
        )?;
        let has_valid_slots = self.slots.values().all(|slot| slots.contains(slot));
        ensure(
            has_valid_slots,
            ConfigError::Invalid("a device is in a PCI slot that does not exist"),
        )?;
        ensure_distinct("PCI slot", self.slots.values())?;
        self.check_firmware()?;
        self.check_mmds()?;
        self.check_shared_memory()?;
        let queues = self.drives.iter().map(|drive| drive.queues);
        for count in queues.chain(self.networks.iter().map(|network| network.queues)).flatten() {
            ensure((1..=MAX_QUEUES).contains(&count), ConfigError::Queues(count))?;
        }
        ensure(self.drives.iter().filter(|drive| drive.root).count() < 2, ConfigError::TwoRoots)?;

        let drives = self.drives.iter().map(|drive| &drive.id);
        let networks = self.networks.iter().map(|network| &network.id);
        let partitions = self.drives.iter().filter_map(|drive| drive.partuuid.as_ref());
        let shared = self.shared_memory.iter().map(|memory| &memory.id);
        for id in drives.clone().chain(networks.clone()).chain(shared.clone()).chain(partitions) {
            let is_plain =
                id.chars().all(|letter| letter.is_alphanumeric() || "-_.".contains(letter));
            ensure(is_plain && (1..=MAX_ID_LEN).contains(&id.len()), ConfigError::Id(id.clone()))?;
        }
        ensure_distinct("id", drives).and(ensure_distinct("id", networks))?;
        ensure_distinct("id", shared)?;
        ensure_distinct("tap", self.networks.iter().map(|network| &network.tap))?;
        ensure_distinct("MAC address", self.networks.iter().map(|network| network.mac))?;
        for mtu in self.networks.iter().filter_map(|network| network.mtu) {
            ensure(mtu >= MIN_MTU, ConfigError::Mtu(mtu))?;
        }
        if let Some(Vsock { cid, .. }) = &self.vsock {
            ensure(GUEST_CIDS.contains(cid), ConfigError::Cid(*cid))?;
        }
        for FileSystem { tag, .. } in &self.file_systems {
            ensure((1..=MAX_FS_TAG_LEN).contains(&tag.len()), ConfigError::Tag(tag.clone()))?;
        }
        ensure_distinct("tag", self.file_systems.iter().map(|file_system| &file_system.tag))?;
        if let Some(remote) = &self.remote_memory {
            remote_memory::validate(remote)?;
            self.check_vhost_user(remote)?;
        }
        Ok(())
    }

    fn check_firmware(&self) -> Result<(), ConfigError> {
        for text in self.system.iter().flat_map(SystemInfo::strings).flatten() {
            let is_valid =
                (1..=MAX_SMBIOS_STRING_LEN).contains(&text.len()) && !text.contains('\0');
            ensure(
                is_valid,
                ConfigError::Invalid("an SMBIOS string must have 1 to 255 bytes, and no NUL"),
            )?;
        }
        let Some(firmware) = &self.firmware else { return Ok(()) };
        ensure(
            self.boot.is_none(),
            ConfigError::Invalid("a VM boots a kernel or firmware, not both"),
        )?;
        ensure(
            !self.mmio,
            ConfigError::Invalid("firmware finds devices only on PCI, not on MMIO"),
        )?;
        x86::firmware::check(firmware, self.memory_mib).map_err(ConfigError::Invalid)
    }

    fn check_mmds(&self) -> Result<(), ConfigError> {
        let Some(MmdsSettings { interfaces, address, .. }) = &self.mmds else { return Ok(()) };
        let cause = "the metadata service needs an address in 169.254.0.0/16";
        ensure(address.is_link_local(), ConfigError::Invalid(cause))?;
        let missing = interfaces.iter().find(|id| self.networks.iter().all(|nic| nic.id != **id));
        missing.map_or(Ok(()), |id| Err(ConfigError::NoSuch("network interface", id.clone())))
    }

    /// The VM's drives, NICs and shared memory.
    pub fn pluggable_devices(&self) -> impl Iterator<Item = DeviceId> {
        let drives = self.drives.iter().map(|drive| DeviceId::Drive(drive.id.clone()));
        let nics = self.networks.iter().map(|nic| DeviceId::Network(nic.id.clone()));
        drives.chain(nics).chain(
            self.shared_memory.iter().map(|memory| DeviceId::SharedMemory(memory.id.clone())),
        )
    }

    pub(crate) fn host_bridge(&self) -> HostBridge {
        if self.firmware.is_some() { HostBridge::I440fx } else { HostBridge::Generic }
    }

    /// The files from which the VM boots, which it only reads.
    pub fn boot_files(&self) -> impl Iterator<Item = &PathBuf> {
        let kernel = self.boot.iter().flat_map(|boot| boot.initrd.iter().chain([&boot.kernel]));
        kernel.chain(self.firmware.iter().map(|firmware| &firmware.code))
    }

    /// Keeps a copy of a VM from writing to the original's file of UEFI variables.
    pub(crate) fn detach_variables(&mut self) {
        self.firmware.iter_mut().for_each(|firmware| firmware.variables_read_only = true);
    }

    /// Whether the VM has a vhost-user device, whose back end maps guest RAM.
    pub(crate) fn has_vhost_user(&self) -> bool {
        !self.file_systems.is_empty() || self.drives.iter().any(|drive| drive.vhost_user)
    }

    /// Fails if the VM has a vhost-user device that cannot work with `remote`.
    fn check_vhost_user(&self, remote: &RemoteMemory) -> Result<(), ConfigError> {
        let cause = match remote.access {
            _ if !self.has_vhost_user() => return Ok(()),
            Access::Paged => {
                "vhost-user cannot be used with paged RAM: its back end would read evicted pages as \
                zeros, and its writes would race eviction; use local RAM or direct access"
            }
            _ if self.resizing.area_mib(self.memory_mib) == 0 => return Ok(()),
            _ => "a vhost-user back end cannot follow direct memory that is plugged and unplugged",
        };
        Err(ConfigError::VhostUser(cause))
    }

    /// Fails if the VM cannot be migrated or saved in a snapshot.
    pub(crate) fn check_migratable(&self) -> Result<(), ConfigError> {
        let cause = "a VM with a vhost-user device cannot be migrated or saved: that device's state is in another process";
        ensure(!self.has_vhost_user(), ConfigError::VhostUser(cause))?;
        let cause = "a VM whose ivshmem device maps a plain file cannot be migrated or saved; put it on a shared segment";
        ensure(
            self.shared_memory.iter().all(|memory| memory.segment.is_some()),
            ConfigError::Invalid(cause),
        )
    }

    fn user_command_line(&self) -> &str {
        let given = self.boot.as_ref().and_then(|boot| boot.command_line.as_deref());
        given.unwrap_or(DEFAULT_COMMAND_LINE).trim()
    }

    /// Whether the kernel's command line has `argument`.
    pub(crate) fn has_kernel_argument(&self, argument: &str) -> bool {
        self.user_command_line().split_whitespace().any(|word| word == argument)
    }

    /// Whether the virtio devices are on MMIO, and not on PCI.
    pub(crate) fn is_mmio(&self) -> bool {
        self.mmio || self.has_kernel_argument("pci=off")
    }

    /// The address and the IRQ of each virtio-mmio device. Empty if the devices are on PCI.
    pub(crate) fn mmio_slots(&self) -> Vec<(u32, u32)> {
        x86::virtio_mmio_resources()
            .take(if self.is_mmio() { self.virtio_device_count() } else { 0 })
            .collect()
    }

    /// The RAM that the guest boots with, in bytes.
    pub(crate) fn memory_size(&self) -> usize {
        self.memory_mib << 20
    }

    /// The drives in the order in which the guest finds them.
    pub(crate) fn ordered_drives(&self) -> impl Iterator<Item = &Drive> {
        let with_root = |root| self.drives.iter().filter(move |drive| drive.root == root);
        with_root(true).chain(with_root(false))
    }

    /// The kernel's whole command line. The VMM's arguments come first, so that the user's win.
    pub(crate) fn command_line(&self) -> String {
        let root = self.drives.iter().find(|drive| drive.root).map(|root| {
            let device =
                root.partuuid.as_ref().map_or("/dev/vda".into(), |id| format!("PARTUUID={id}"));
            format!("root={device} {}", if root.read_only { "ro" } else { "rw" })
        });
        // For kernels that do not look for virtio-mmio devices in ACPI.
        let places = self.mmio_slots().into_iter();
        let places =
            places.map(|(address, irq)| format!("virtio_mmio.device=4K@{address:#x}:{irq}"));
        let rest = self.resizing.kernel_arguments().into_iter().chain([self.user_command_line()]);
        Vec::from_iter(root.into_iter().chain(places).chain(rest.map(str::to_owned))).join(" ")
    }
}
