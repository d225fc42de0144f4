//! The commands that add and remove devices and their back ends. They take what the options of the same
//! names do.

use std::os::fd::OwnedFd;

use serde_json::Value;
use vmm::DeviceId;

use super::arguments::Arguments;
use super::descriptors;
use super::error::QmpError;
use super::monitor::Monitor;
use crate::qemu::{
    MEMORY_FILE, Netdev, Peripheral, Pluggable, Properties, device_user, passed_name,
};

fn properties(option: &'static str, arguments: Arguments) -> Properties {
    Properties::from_json(option, Value::Object(arguments.0))
}

pub(super) fn add_node(monitor: &Monitor, arguments: Arguments) -> Result<(), QmpError> {
    Ok(monitor.inventory.lock().nodes.add_blockdev(properties("blockdev", arguments))?)
}

pub(super) fn delete_node(monitor: &Monitor, mut arguments: Arguments) -> Result<(), QmpError> {
    let (name, nodes) =
        (arguments.required::<String>("node-name")?, &mut monitor.inventory.lock().nodes);
    Ok(nodes.remove(&name).map(|()| nodes.release(&name))?)
}

pub(super) fn add_netdev(monitor: &Monitor, arguments: Arguments) -> Result<(), QmpError> {
    let (mut properties, netdevs) =
        (properties("netdev", arguments), &mut monitor.inventory.lock().netdevs);
    let id = properties.take_required("id")?;
    let netdev = Netdev::parse(id.clone(), &mut properties, None)?;
    properties.finish().and(netdevs.check_vacant(&id))?;
    let take = |names: &[String]| {
        names
            .iter()
            .map(|name| descriptors::take(monitor, name))
            .collect::<Result<Vec<OwnedFd>, _>>()
    };
    take(&netdev.spare_descriptors)?;
    for queue in take(&netdev.descriptors)? {
        confine::register_passed(netdev.nic.tap.as_ref(), queue);
    }
    Ok(netdevs.add(id, netdev)?)
}

pub(super) fn delete_netdev(monitor: &Monitor, mut arguments: Arguments) -> Result<(), QmpError> {
    let id: String = arguments.required("id")?;
    monitor.inventory.lock().netdevs.remove(&id)?;
    confine::take_passed(&passed_name("netdev", &id));
    Ok(())
}

pub(super) fn add_object(monitor: &Monitor, arguments: Arguments) -> Result<(), QmpError> {
    let mut object = properties("object", arguments);
    if object.take_required("qom-type")? != MEMORY_FILE {
        return Err(QmpError::generic(format!("only a {MEMORY_FILE} can be added")));
    }
    Ok(monitor.inventory.lock().add_memory_file(object.take_required("id")?, object)?)
}

pub(super) fn delete_object(monitor: &Monitor, mut arguments: Arguments) -> Result<(), QmpError> {
    Ok(monitor.inventory.lock().memory_files.remove(&arguments.required::<String>("id")?)?)
}

/// Handles `device_add`. The inventory is not locked meanwhile, because the VMM's events need it.
pub(super) fn add_device(monitor: &Monitor, arguments: Arguments) -> Result<(), QmpError> {
    let Monitor { vmm, inventory, .. } = monitor;
    let nics = vmm.config().networks;
    let (id, device) = inventory.lock().add_pluggable(properties("device", arguments), &nics)?;
    let plugged = device.id();
    let result = match device {
        _ if vmm.state() == vmm::RunState::Idle => Err(vmm::Error::NotStarted.into()),
        Pluggable::Drive(drive) => {
            let node = inventory
                .lock()
                .nodes
                .used_by(&device_user(&id))
                .next()
                .map(|(_, node)| node.clone());
            let checked = node.map_or(Ok(()), |node| node.check_backing_files());
            checked.map_err(QmpError::from).and_then(|()| Ok(vmm.plug_drive(drive)?))
        }
        Pluggable::Network(nic) => vmm.plug_network(nic).map_err(QmpError::from),
        Pluggable::SharedMemory(memory) => vmm.plug_shared_memory(memory).map_err(QmpError::from),
    };
    let mut inventory = inventory.lock();
    match inventory.peripherals.get_mut(&id).filter(|_| result.is_ok()) {
        Some(peripheral) => peripheral.device = Some(plugged),
        None => inventory.remove_peripheral(&id),
    }
    result
}

/// Handles `device_del`, after which `DEVICE_DELETED` tells when the guest has given the device up. A
/// device that QMP has not named goes by its id in the VM's configuration.
pub(super) fn delete_device(monitor: &Monitor, mut arguments: Arguments) -> Result<(), QmpError> {
    let id: String = arguments.required("id")?;
    let mut inventory = monitor.inventory.lock();
    let config = monitor.vmm.config();
    for (device, driver) in [
        (DeviceId::Drive(id.clone()), "virtio-blk-pci"),
        (DeviceId::Network(id.clone()), "virtio-net-pci"),
        (DeviceId::SharedMemory(id.clone()), "ivshmem-plain"),
    ] {
        if config.pluggable_devices().any(|other| other == device)
            && inventory.id_of(&device).is_none()
        {
            inventory
                .peripherals
                .entry(id.clone())
                .or_insert(Peripheral { driver: driver.into(), device: Some(device) });
        }
    }
    let unknown = || QmpError::new("DeviceNotFound", format!("Device '{id}' not found"));
    let device = inventory.peripherals.get(&id).ok_or_else(unknown)?.device.clone();
    drop(inventory);
    Ok(monitor.vmm.request_unplug(
        &device.ok_or(QmpError::generic("only a disk, a NIC or shared memory can be unplugged"))?,
    )?)
}
