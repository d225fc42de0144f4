//! The `-device`s that can also be plugged while the VM runs: disks and NICs.

use vmm::{DeviceId, Drive, NetworkInterface};

use super::drivers::Driver;
use super::error::Result;
use super::inventory::{Inventory, device_user};
use super::properties::Properties;

/// A device that QMP's `device_add` has described.
pub(crate) enum Pluggable {
    Drive(Drive),
    Network(NetworkInterface),
}

impl Pluggable {
    pub(crate) fn id(&self) -> DeviceId {
        match self {
            Self::Drive(drive) => DeviceId::Drive(drive.id.clone()),
            Self::Network(nic) => DeviceId::Network(nic.id.clone()),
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
            _ => Err(device.error("only virtio-blk-pci and virtio-net-pci can be plugged")),
        };
        let parsed = parsed.and_then(|parsed| device.finish().map(|()| parsed));
        Ok((id.clone(), parsed.inspect_err(|_| self.remove_peripheral(&id))?))
    }
}
