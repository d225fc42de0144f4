//! `-device` and `-nic`, and the `-netdev` and `-object` back ends that devices attach to.

use std::collections::BTreeMap;

use net::Endpoint;
use vmm::{Balloon, DeviceId, Drive, FileSystem, Hotplug, TokenBucket, VmConfig};

use super::chardev::{Chardev, Chardevs};
use super::drivers::Driver;
use super::error::{ArgumentError, Result};
use super::inventory::{Inventory, device_user};
use super::machine::{MachineOptions, RamOptions, brick_memory};
use super::network::Netdev;
use super::options::Options;
use super::properties::{Properties, take_backend};
use super::{firmware, storage};
use crate::PortForward;

pub(crate) const MEMORY_BACKENDS: [&str; 3] =
    ["memory-backend-ram", "memory-backend-memfd", "memory-backend-brick"];
/// The type of an ivshmem device's back end. QMP does not list it, because it cannot back RAM.
pub(crate) const MEMORY_FILE: &str = "memory-backend-file";
/// The balloon's interval while statistics are off. They cannot be turned on later from 0.
pub(crate) const STATISTICS_OFF: u16 = u16::MAX;
/// The default of virtio-rng's `period` in QEMU.
const DEFAULT_RNG_PERIOD_MS: u64 = 1 << 16;

/// Indexes `lists` by their `id` property. Fails if an id is missing or repeated.
fn by_id(take_lists: Vec<Properties>) -> Result<BTreeMap<String, Properties>> {
    let mut all = BTreeMap::new();
    for mut properties in take_lists {
        let id = properties.take_required("id")?;
        if let Some(duplicate) = all.insert(id.clone(), properties) {
            return Err(duplicate.error(format!("two have the id {id:?}")));
        }
    }
    Ok(all)
}

/// Parses the properties that all memory back ends share. Returns the size in MiB, and the type.
fn parse_memory_backend(object: &mut Properties) -> Result<(Option<usize>, String)> {
    let kind = object.take_required("qom-type")?;
    if !MEMORY_BACKENDS.contains(&kind.as_str()) {
        return Err(object.unsupported("qom-type", &kind, "memory-backend-ram, -memfd or -brick"));
    }
    // RAM is shared whenever a vhost-user device needs that.
    object.take_bool("share")?;
    object.expect_bools(&["prealloc"], false)?;
    Ok((object.take_mib("size", 1)?, kind))
}

/// What the devices' options give, beyond the VM's configuration.
#[derive(Default)]
pub(super) struct Devices {
    pub(super) inventory: Inventory,
    /// The chardev of `-device isa-serial`.
    pub(super) serial: Option<Chardev>,
    /// The forwarded ports of each user network.
    pub(super) user_networks: Vec<Vec<PortForward>>,
}

/// Adds devices to a VM's configuration, and holds the back ends that no device has taken yet.
struct DeviceBuilder<'a> {
    config: &'a mut VmConfig,
    chardevs: &'a mut Chardevs,
    objects: BTreeMap<String, Properties>,
    devices: Devices,
    /// The ids of the drives that stand for CD-ROMs.
    cdroms: Vec<String>,
    /// For each virtio device that names its transport, whether that is MMIO.
    transports: Vec<bool>,
}

impl DeviceBuilder<'_> {
    /// Takes the chardev that a vhost-user device names, and returns the path of its socket.
    fn vhost_user_socket(&mut self, device: &mut Properties) -> Result<std::path::PathBuf> {
        match take_backend(self.chardevs, device, "chardev")? {
            Chardev::Client(Endpoint::Unix(path)) => Ok(path),
            _ => Err(device
                .error("vhost-user needs a -chardev socket with a path, and without server=on")),
        }
    }

    /// Parses a virtio-mem device, and takes its memory back end.
    fn hotplug(&mut self, device: &mut Properties) -> Result<Hotplug> {
        let mut object = take_backend(&mut self.objects, device, "memdev")?;
        let total =
            parse_memory_backend(&mut object)?.0.ok_or_else(|| object.error("size is missing"))?;
        let mut hotplug = Hotplug::new(total, device.take_mib("block-size", 1)?.unwrap_or(2));
        hotplug.requested_mib = device.take_mib("requested-size", 1)?.unwrap_or(0);
        object.finish()?;
        device.expect_one_of("node", &["0"])?;
        Ok(hotplug)
    }

    /// Checks a virtio-rng device's back end, and applies its rate limit.
    fn entropy(&mut self, device: &mut Properties) -> Result<()> {
        if let Some(id) = device.take("rng") {
            let mut object = self
                .objects
                .remove(&id)
                .ok_or_else(|| device.error(format!("rng={id:?} has not been declared")))?;
            object.expect_one_of("qom-type", &["rng-random", "rng-builtin"])?;
            object.expect_one_of("filename", &["/dev/urandom", "/dev/random"])?;
            object.finish()?;
        }
        let size = device.take_parsed("max-bytes")?.unwrap_or(0);
        let refill_ms = device.take_parsed("period")?.unwrap_or(DEFAULT_RNG_PERIOD_MS);
        self.config.entropy_limit.bandwidth = TokenBucket { size, refill_ms, burst: 0 };
        Ok(())
    }

    /// Adds one `-device`. Fails if it is unsupported, or is the second of a kind that a VM has
    /// only once.
    fn add_device(&mut self, mut device: Properties) -> Result<()> {
        let (driver, inventory) = (Driver::take(&mut device)?, &mut self.devices.inventory);
        let id = inventory.add_peripheral(&mut device, &driver.name)?;
        self.transports.extend(driver.is_mmio);
        let mut pluggable = None;
        let is_duplicate = match driver.kind {
            "virtio-blk" => {
                let drive = inventory.disk(&mut device, id.as_deref())?;
                pluggable = Some(DeviceId::Drive(drive.id.clone()));
                self.config.drives.push(drive);
                false
            }
            // The guest finds a medium as a read-only virtio disk, and nothing of an empty drive.
            "ide-cd" => {
                device.take("unit");
                if device.has("drive") {
                    let mut drive = inventory.disk(&mut device, id.as_deref())?;
                    drive.read_only = true;
                    pluggable = Some(DeviceId::Drive(drive.id.clone()));
                    self.cdroms.push(drive.id.clone());
                    self.config.drives.push(drive);
                }
                false
            }
            "pcie-root-port" => {
                ["port", "chassis"].into_iter().for_each(|key| _ = device.take(key));
                false
            }
            "vhost-user-blk" => {
                let mut drive = Drive::default();
                drive.id = id.clone().unwrap_or(format!("vhost-user{}", self.config.drives.len()));
                drive.path = self.vhost_user_socket(&mut device)?;
                drive.vhost_user = true;
                self.config.drives.push(drive);
                device.expect_one_of("num-queues", &["1"])?;
                false
            }
            "vhost-user-fs" => {
                let mut file_system = FileSystem::default();
                file_system.socket = self.vhost_user_socket(&mut device)?;
                file_system.tag = device.take_required("tag")?;
                self.config.file_systems.push(file_system);
                false
            }
            "virtio-net" => {
                let nic = inventory.nic(&mut device, id.as_deref(), &self.config.networks)?;
                pluggable = Some(DeviceId::Network(nic.id.clone()));
                self.config.networks.push(nic);
                false
            }
            "ivshmem-plain" => {
                let memory = inventory.ivshmem(&mut device, id.as_deref())?;
                pluggable = Some(DeviceId::SharedMemory(memory.id.clone()));
                self.config.shared_memory.push(memory);
                false
            }
            "virtio-rng" => {
                self.entropy(&mut device)?;
                std::mem::replace(&mut self.config.entropy, true)
            }
            "virtio-balloon" => {
                let mut balloon = Balloon::default();
                balloon.deflate_on_oom = device.take_bool("deflate-on-oom")? == Some(true);
                balloon.free_page_reporting =
                    device.take_bool("free-page-reporting")? == Some(true);
                let interval = device.take_parsed("guest-stats-polling-interval")?;
                balloon.statistics_interval_s =
                    interval.filter(|seconds| *seconds > 0).unwrap_or(STATISTICS_OFF);
                self.config.resizing.balloon.replace(balloon).is_some()
            }
            "virtio-mem" => {
                let hotplug = self.hotplug(&mut device)?;
                self.config.resizing.hotplug.replace(hotplug).is_some()
            }
            "isa-serial" => {
                device.expect_one_of("index", &["0"])?;
                let label = inventory.console_id.insert(device.take_required("chardev")?);
                let missing = || {
                    device.error(format!("chardev={label:?} has not been declared, or is in use"))
                };
                self.devices
                    .serial
                    .replace(self.chardevs.remove(label).ok_or_else(missing)?)
                    .is_some()
            }
            other => unreachable!("{other} is in the table of drivers"),
        };
        if is_duplicate {
            return Err(device.error(format!("a VM can have only one {}", driver.name)));
        }
        if let Some(peripheral) = id.and_then(|id| self.devices.inventory.peripherals.get_mut(&id))
        {
            peripheral.device = pluggable;
        }
        // Only disks are booted from.
        device.take_parsed::<u32>("bootindex")?;
        device.finish()
    }

    /// Adds one `-netdev`, or that part of a `-nic`, which has a `default_id`. Returns its id.
    fn add_netdev(
        &mut self,
        properties: &mut Properties,
        default_id: Option<String>,
    ) -> Result<String> {
        let id = properties
            .take("id")
            .or(default_id)
            .ok_or_else(|| properties.error("id is missing"))?;
        let netdev = Netdev::parse(id.clone(), properties, Some(&mut self.devices.user_networks))?;
        self.devices.inventory.netdevs.add(id.clone(), netdev).map(|()| id)
    }

    /// Adds one `-nic`, which declares a back end and its device together.
    fn add_nic(&mut self, mut nic: Properties) -> Result<()> {
        if nic.take_if("type", "none") {
            return nic.finish();
        }
        nic.expect_one_of("model", &["virtio", "virtio-net-pci"])?;
        let index = self.config.networks.len();
        let id = self.add_netdev(&mut nic, Some(format!("nic{index}")))?;
        let netdev = self.devices.inventory.netdevs.claim(&id, &device_user(&id))?;
        let interface = netdev.into_nic(&mut nic, &self.config.networks)?;
        self.config.networks.push(interface);
        nic.finish()
    }

    /// Sets the size and the back end of RAM. If the machine names no back end, an `-object` that
    /// no device has taken is used.
    fn add_ram(&mut self, ram: &RamOptions) -> Result<()> {
        let object = match &ram.backend {
            Some(id) => Some(
                self.objects
                    .remove(id)
                    .ok_or_else(|| ArgumentError(format!("there is no -object called {id:?}")))?,
            ),
            None => self.objects.pop_first().map(|(_, object)| object),
        };
        let Some(mut object) = object else {
            self.config.memory_mib = ram.size_mib.unwrap_or(self.config.memory_mib);
            return ram.apply_maximum(self.config);
        };
        let (size, kind) = parse_memory_backend(&mut object)?;
        self.config.memory_mib = ram.size_mib.or(size).unwrap_or(self.config.memory_mib);
        if size.is_some_and(|size| size != self.config.memory_mib) {
            return Err(ArgumentError(
                "-object: the size of the RAM's back end must be that of -m".into(),
            ));
        }
        if kind == "memory-backend-brick" {
            let max_mib = ram.max_mib.unwrap_or(self.config.memory_mib);
            self.config.remote_memory = Some(brick_memory(&mut object, max_mib)?);
        }
        object.finish()?;
        ram.apply_maximum(self.config)
    }
}

/// Adds all devices, the firmware and the RAM to `config`. Fails if an object is left unused.
pub(super) fn add(
    options: &mut Options,
    chardevs: &mut Chardevs,
    config: &mut VmConfig,
    machine: &MachineOptions,
) -> Result<Devices> {
    let mut devices = Devices::default();
    let mut implied = storage::parse_drives(options, &mut devices.inventory.nodes)?;
    for (flash, node) in implied.flashes.iter_mut().zip(&machine.flashes) {
        if let Some(name) = node {
            *flash = Some(devices.inventory.nodes.claim(name, "the machine")?.drive);
        }
    }
    config.firmware = firmware::parse(options, implied.flashes)?;
    config.system = firmware::system_info(options)?;
    let mut objects = by_id(options.take_lists("object", "qom-type")?)?;
    // libvirt gives every VM a key for secrets, and nothing in brickvm takes a secret.
    objects.retain(|_, object| !object.take_if("qom-type", "secret"));
    let ids = Vec::from_iter(
        objects.keys().filter(|id| machine.ram.backend.as_ref() != Some(id)).cloned(),
    );
    for id in ids {
        if objects.get_mut(&id).is_some_and(|object| object.take_if("qom-type", MEMORY_FILE)) {
            let object = objects.remove(&id).expect("it has just been found");
            devices.inventory.add_memory_file(id, object)?;
        }
    }
    let mut builder = DeviceBuilder {
        config,
        chardevs,
        objects,
        devices,
        cdroms: implied.cdroms,
        transports: Vec::new(),
    };
    for mut netdev in options.take_lists("netdev", "type")? {
        builder.add_netdev(&mut netdev, None)?;
        netdev.finish()?;
    }
    // Devices get QEMU's order on the bus: `-nic`, then `-device`, then `-drive if=virtio`.
    for nic in options.take_lists("nic", "type")? {
        builder.add_nic(nic)?;
    }
    for device in options.take_lists("device", "driver")? {
        builder.add_device(device)?;
    }
    builder.config.drives.extend(implied.disks);
    builder.add_ram(&machine.ram)?;

    let DeviceBuilder { config, objects, devices, cdroms, transports, .. } = builder;
    // A CD-ROM must not take a disk's name in the guest.
    config.drives.sort_by_key(|drive| cdroms.contains(&drive.id));
    firmware::apply_boot_order(options, &mut config.drives, &cdroms)?;
    config.mmio = transports.contains(&true);
    if config.mmio && transports.contains(&false) {
        return Err(ArgumentError("-device: all virtio devices must be on PCI, or none".into()));
    }
    match objects.keys().next() {
        Some(id) => Err(ArgumentError(format!("-object {id:?} is not used by anything"))),
        None => Ok(devices),
    }
}
