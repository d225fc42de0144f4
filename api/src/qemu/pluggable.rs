//! The `-device`s that can also be plugged while the VM runs: disks, NICs and shared memory.

use vmm::{DeviceId, Drive, NetworkInterface, SharedMemory};

use super::drivers::Driver;
use super::error::Result;
use super::inventory::{Inventory, device_user};
use super::machine::absolute;
use super::properties::Properties;

/// A device that QMP's `device_add` has described.
pub(crate) enum Pluggable {
    Drive(Drive),
    Network(NetworkInterface),
    SharedMemory(SharedMemory),
}

impl Pluggable {
    pub(crate) fn id(&self) -> DeviceId {
        match self {
            Self::Drive(drive) => DeviceId::Drive(drive.id.clone()),
            Self::Network(nic) => DeviceId::Network(nic.id.clone()),
            Self::SharedMemory(memory) => DeviceId::SharedMemory(memory.id.clone()),
        }
    }
}

impl Inventory {
    /// Parses the disk `id`, and claims its node.
    pub(super) fn disk(&mut self, device: &mut Properties, id: Option<&str>) -> Result<Drive> {
        let name = device.take_required("drive")?;
        let node = self.nodes.claim(&name, &device_user(id.unwrap_or_default()));
        let node = node.map_err(|cause| device.error(format!("drive={cause}")))?;
        let mut drive = node.drive;
        // libvirt numbers its nodes anew at each start, and keeps the device's id.
        drive.id = id.filter(|_| node.is_blockdev).map_or(name, str::to_owned);
        drive.serial = device.take("serial");
        drive.queues = device.take_parsed("num-queues")?;
        drive.boot_index = device.take_parsed("bootindex")?;
        device.expect_one_of("write-cache", &["on", "auto"])?;
        Ok(drive)
    }

    /// Parses the NIC `id`, for a VM that has the `others`, and claims its back end.
    pub(super) fn nic(
        &mut self,
        device: &mut Properties,
        id: Option<&str>,
        others: &[NetworkInterface],
    ) -> Result<NetworkInterface> {
        let netdev = self
            .netdevs
            .claim(&device.take_required("netdev")?, &device_user(id.unwrap_or_default()));
        let mut nic = netdev
            .map_err(|cause| device.error(format!("netdev={cause}")))?
            .into_nic(device, others)?;
        nic.mtu = device.take_parsed("host_mtu")?;
        // The back end decides the number of queues, and each has a vector.
        device.expect_bools(&["mq"], nic.queues > Some(1))?;
        device.take_parsed::<u16>("vectors")?;
        Ok(nic)
    }

    /// Adds the `memory-backend-file` called `id`, whose type has been taken from `object`.
    pub(crate) fn add_memory_file(&mut self, id: String, mut object: Properties) -> Result<()> {
        let mut memory = SharedMemory::default();
        memory.id.clone_from(&id);
        memory.path = absolute(&object.take_required("mem-path")?)?;
        memory.size_mib =
            Some(object.take_mib("size", 1)?.ok_or_else(|| object.error("size is missing"))?);
        memory.read_only = object.take_bool("readonly")? == Some(true);
        if object.take_bool("share")? != Some(true) {
            return Err(
                object.error("memory-backend-file is only for ivshmem-plain, and needs share=on")
            );
        }
        object.expect_bools(&["prealloc"], false)?;
        object.finish()?;
        self.memory_files.add(id, memory)
    }

    /// Parses the ivshmem device `id`, and claims its back end.
    pub(super) fn ivshmem(
        &mut self,
        device: &mut Properties,
        id: Option<&str>,
    ) -> Result<SharedMemory> {
        let memory = self
            .memory_files
            .claim(&device.take_required("memdev")?, &device_user(id.unwrap_or_default()));
        let mut memory = memory.map_err(|cause| {
            device.error(format!("memdev={cause}; it must be a memory-backend-file"))
        })?;
        id.inspect(|id| memory.id = (*id).into());
        // A segment stays on its bricks, so no VM needs to take it along.
        device.expect_one_of("master", &["on", "off", "auto"])?;
        Ok(memory)
    }

    /// Parses a `device` for a VM that has `nics` already, and records it as being plugged. Returns its id too.
    pub(crate) fn add_pluggable(
        &mut self,
        mut device: Properties,
        nics: &[NetworkInterface],
    ) -> Result<(String, Pluggable)> {
        let driver = Driver::take(&mut device)?;
        let id = self
            .add_peripheral(&mut device, &driver.name)?
            .ok_or_else(|| device.error("id is missing"))?;
        let parsed = match (driver.kind, driver.is_mmio) {
            ("virtio-blk", None | Some(false)) => {
                self.disk(&mut device, Some(&id)).map(Pluggable::Drive)
            }
            ("virtio-net", None | Some(false)) => {
                self.nic(&mut device, Some(&id), nics).map(Pluggable::Network)
            }
            ("ivshmem-plain", _) => {
                self.ivshmem(&mut device, Some(&id)).map(Pluggable::SharedMemory)
            }
            _ => Err(device
                .error("only virtio-blk-pci, virtio-net-pci and ivshmem-plain can be plugged")),
        };
        let parsed = parsed.and_then(|parsed| device.finish().map(|()| parsed));
        Ok((id.clone(), parsed.inspect_err(|_| self.remove_peripheral(&id))?))
    }
}
