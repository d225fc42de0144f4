//! The commands that plug drives, NICs and shared memory into a VM that has started, and unplug them.
//!
//! Unplugging needs the guest's consent. The VMM asks for it, the guest's ACPI method ejects the
//! device, and then the main loop removes it. All that is pending travels in a migration.

use std::sync::Arc;

use vm_types::SharedMemoryReport;

use super::Vmm;
use crate::board::PciDevice;
use crate::machine::Machine;
use crate::{
    ConfigError, DeviceId, Drive, Error, Event, NetworkInterface, Result, SharedMemory, VmConfig,
};

const NO_PCI: ConfigError =
    ConfigError::Invalid("devices can be plugged only on PCI, and this VM has them on MMIO");

impl Vmm {
    /// Plugs `drive` into the VM.
    pub fn plug_drive(&self, mut drive: Drive) -> Result<()> {
        if drive.root || drive.vhost_user {
            return Err(ConfigError::Invalid(
                "a root device or a vhost-user drive cannot be plugged",
            )
            .into());
        }
        self.shared.machine()?;
        drive.probe(self.settings().timeout)?;
        let open = |machine: &Machine, config: &VmConfig| {
            machine.board.add_virtio(config, machine.backends.add_drive(&drive, &self.shared.host)?)
        };
        self.plug(
            &DeviceId::Drive(drive.id.clone()),
            |config| config.drives.push(drive.clone()),
            open,
        )
    }

    /// Plugs `nic` into the VM.
    pub fn plug_network(&self, nic: NetworkInterface) -> Result<()> {
        let open = |machine: &Machine, config: &VmConfig| {
            machine.board.add_virtio(config, machine.backends.add_nic(&nic, &machine.vm)?)
        };
        self.plug(
            &DeviceId::Network(nic.id.clone()),
            |config| config.networks.push(nic.clone()),
            open,
        )
    }

    /// Attaches `memory` to the VM. If that has it already, the VM only learns of the segment's bricks.
    pub fn plug_shared_memory(&self, mut memory: SharedMemory) -> Result<()> {
        memory.load()?;
        let attached = self.shared.machine()?.backends.attachments();
        let session =
            attached.iter().find(|old| old.id == memory.id).and_then(|old| old.session.as_ref());
        if let Some((session, new)) = session.zip(memory.segment.as_ref())
            && (session.segment().id(), session.segment().is_writable())
                == (new.id(), new.is_writable())
        {
            session.update_segment(new);
            return Ok(());
        }
        let id = DeviceId::SharedMemory(memory.id.clone());
        let add = |config: &mut VmConfig| {
            config.shared_memory.push(memory);
            config.choose_shared_access();
        };
        let plugged = self.plug(&id, add, |machine, config| {
            if machine.checkpoints.schedule_settings().is_some() {
                config.check_savable()?;
            }
            let attachment = machine.backends.attach_last(config, self.settings())?;
            machine.divide_cache(config)?;
            machine.board.add_ivshmem(config, attachment)
        });
        // The RAM gets back the cache that it has given up.
        plugged.inspect_err(|_| {
            drop(self.shared.machine().map(|machine| machine.divide_cache(&self.config())))
        })
    }

    /// Reports the shared memory that the VM has attached.
    pub fn shared_memory(&self) -> Vec<SharedMemoryReport> {
        let attached = self.shared.machine().map(|machine| machine.backends.attachments());
        attached.iter().flatten().map(|attachment| attachment.report()).collect()
    }

    /// Plugs the device `id`, which `add` puts in the configuration, and `open` on the bus.
    fn plug(
        &self,
        id: &DeviceId,
        add: impl FnOnce(&mut VmConfig),
        open: impl FnOnce(&Machine, &VmConfig) -> Result<(u8, Arc<dyn PciDevice>)>,
    ) -> Result<()> {
        let _operation = self.shared.lock_operation("the plugging of a device")?;
        let (machine, mut config) = (self.shared.machine()?, self.config());
        if config.is_mmio() {
            return Err(NO_PCI.into());
        }
        add(&mut config);
        config.validate()?;
        let (slot, device) =
            open(&machine, &config).inspect_err(|_| machine.backends.remove(id))?;
        machine.checkpoints.mark_disks(&machine);
        machine.checkpoints.hold_packets(&machine);
        if machine.is_running() {
            device.resume();
        }
        machine.board.hotplug.announce(slot);
        config.slots = machine.board.slots();
        self.shared.state.lock().config = config;
        Ok(())
    }

    /// Asks the guest to give up the device `id`. [`Event::Unplugged`] follows when it has.
    pub fn request_unplug(&self, id: &DeviceId) -> Result<()> {
        let _operation = self.shared.lock_operation("the unplugging of a device")?;
        let machine = self.shared.machine()?;
        if self.config().is_mmio() {
            return Err(NO_PCI.into());
        }
        let slot = machine.board.slots().remove(&id.name()).ok_or_else(|| match id {
            DeviceId::Drive(id) => ConfigError::NoSuch("drive", id.clone()),
            DeviceId::Network(id) => ConfigError::NoSuch("network interface", id.clone()),
            DeviceId::SharedMemory(id) => ConfigError::NoSuch("shared memory", id.clone()),
        })?;
        machine.board.hotplug.request_eject(slot);
        Ok(())
    }

    /// Like [`Self::request_unplug`], but waits for the device to go. Fails after the timeout.
    pub fn unplug(&self, id: &DeviceId) -> Result<()> {
        self.request_unplug(id)?;
        let is_gone = |config: &VmConfig| config.pluggable_devices().all(|other| other != *id);
        match self.shared.wait_for(self.settings().timeout, |state| is_gone(&state.config)) {
            true => Ok(()),
            false => Err(Error::NotEjected(id.name())),
        }
    }

    /// Removes the devices that the guest has given up. The caller holds the operation lock.
    pub(super) fn remove_ejected(&self, machine: &Machine) {
        let (devices, slots) =
            (Vec::from_iter(self.config().pluggable_devices()), machine.board.slots());
        for id in devices {
            let Some(&slot) =
                slots.get(&id.name()).filter(|slot| machine.board.hotplug.is_ejected(**slot))
            else {
                continue;
            };
            machine.board.remove_from_pci(slot);
            machine.backends.remove(&id);
            let mut state = self.shared.state.lock();
            remove_from(&mut state.config, &id);
            state.config.slots = machine.board.slots();
            drop(state);
            // The cache of the RAM only grows, which cannot fail.
            let _ = machine.divide_cache(&self.config());
            self.shared.host.observers.notify(Event::Unplugged);
        }
    }
}

fn remove_from(config: &mut VmConfig, device: &DeviceId) {
    match device {
        DeviceId::Drive(id) => config.drives.retain(|drive| drive.id != *id),
        DeviceId::SharedMemory(id) => config.shared_memory.retain(|memory| memory.id != *id),
        DeviceId::Network(id) => {
            config.networks.retain(|nic| nic.id != *id);
            config.mmds.iter_mut().for_each(|mmds| mmds.interfaces.retain(|other| other != id));
        }
    }
}
