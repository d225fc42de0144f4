//! The board: creates a machine's devices, attaches them to the buses, and pauses, saves and
//! restores them together.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use balloon::{Governor, NamedDevice};
use devices::{
    AcpiPm, AcpiTimer, Device, DeviceState, Flash, FwCfg, I8042, IntxLines, Ivshmem, PciBus,
    PciFunction, PciHotplug, PciWindow, ResetControl, ResetPort, Rtc, Serial, VirtioMmio,
    VirtioPci,
};
use parking_lot::{Mutex, RwLock};

use crate::backends::Backends;
use crate::host::Host;
use crate::kvm::{Buses, Vm};
use crate::ram::{Layout, RamPool};
use crate::shared_memory::{Attachment, DeviceBackend};
use crate::x86::firmware::{self, VariablesWindow};
use crate::x86::{self, PCI_WINDOW};
use crate::{ConfigError, DeviceId, Error, Firmware, Result, VmConfig};

/// The saved state of every device, by name.
pub(crate) type BoardState = BTreeMap<String, DeviceState>;

/// The name of the metadata in saved state. A snapshot leaves it out.
pub(crate) const METADATA: &str = "metadata";
/// The name of the hot-plug controller in saved state. Released snapshots lack it.
const HOTPLUG: &str = "pci hot-plug";
/// Where OVMF takes ACPI's power registers to be when it shuts an i440FX down.
const PIIX4_PM_PORTS: Range<u64> = 0xb000..0xb006;

/// A device in a PCI slot.
pub(crate) trait PciDevice: Device + PciFunction {}

impl<T: Device + PciFunction> PciDevice for T {}

/// One device of the board.
struct Entry {
    /// The device's name in saved state.
    name: String,
    device: Arc<dyn Device>,
    /// The state that a reset restores, or `None` if a reset leaves the device's state alone.
    power_on: Option<DeviceState>,
    /// The slot of a device on PCI.
    pci: Option<(u8, Arc<dyn PciDevice>)>,
}

/// All of a machine's devices.
pub(crate) struct Board {
    /// The devices, in the order in which they are paused and restored.
    entries: RwLock<Vec<Entry>>,
    vm: Arc<Vm>,
    pci: Arc<PciBus>,
    intx: Arc<IntxLines>,
    /// The addresses above RAM that no shared memory has been given.
    high_window: Mutex<Range<u64>>,
    pub(crate) hotplug: Arc<PciHotplug>,
    pub(crate) power: Arc<AcpiPm>,
    rtc: Arc<Rtc>,
    /// With firmware, fw_cfg and any flash for UEFI's variables.
    firmware: Option<(Arc<FwCfg>, Option<Arc<Flash>>)>,
    pub(crate) keyboard: Option<Arc<I8042>>,
    pub(crate) governor: Option<Arc<Governor>>,
}

fn creation_error(cause: std::io::Error) -> Error {
    Error::system("create a device")(cause)
}

impl Board {
    /// Creates the devices that `config` calls for, paused, and the buses on which vCPUs reach
    /// them.
    pub(crate) fn new(
        config: &VmConfig,
        backends: &Backends,
        vm: &Arc<Vm>,
        ram_pool: Arc<RamPool>,
        host: &Host,
    ) -> Result<(Self, Buses)> {
        let power = Arc::new(AcpiPm::new(vm.clone()));
        let mut board = Self {
            entries: RwLock::default(),
            vm: vm.clone(),
            pci: PciBus::new(config.host_bridge()).into(),
            intx: IntxLines::new(vm.clone()),
            high_window: x86::high_pci_window(config).into(),
            hotplug: PciHotplug::new(power.clone(), host.on_stop()).into(),
            power,
            rtc: Rtc::new(vm.clone()).map_err(creation_error)?.into(),
            firmware: None,
            keyboard: None,
            governor: None,
        };
        let mut virtio = backends.virtio_devices(config, vm, host)?;
        let hotplug_address = Layout::of(config).hotplug_area().address;
        let governor =
            Governor::new(config.memory_mib, &config.resizing, hotplug_address, ram_pool);
        if let Some((governor, devices)) = governor.map_err(creation_error)? {
            board.governor = Some(board.add("governor", governor));
            virtio.extend(devices);
        }
        assert_eq!(virtio.len(), config.virtio_device_count(), "a virtio device is not counted");
        let mut buses = Buses::default();
        let mut mmio_resources = config.mmio_slots().into_iter();
        for (name, device) in virtio {
            let Some((address, line)) = mmio_resources.next() else {
                board.add_virtio(config, (name, device))?;
                continue;
            };
            let device = VirtioMmio::new(device, address, line, vm.memory.clone(), vm.clone());
            let registers = address.into()..(address + VirtioMmio::SIZE).into();
            buses.mmio.attach(registers, board.add(&name, device.map_err(creation_error)?));
        }
        for attachment in backends.attachments() {
            board.add_ivshmem(config, attachment)?;
        }
        if config.mmds.is_some() {
            board.add_without_reset(METADATA, host.metadata.clone());
        }
        board.keyboard = config.keyboard.then(|| board.add("keyboard", I8042::new(vm.clone())));
        if let Some(keyboard) = &board.keyboard {
            buses.ports.attach(I8042::PORTS, keyboard.clone());
        }
        match &config.firmware {
            Some(firmware) => board.add_firmware_devices(config, firmware, backends, &mut buses)?,
            None => buses.ports.attach(ResetPort::PORTS, Arc::new(ResetPort(vm.clone()))),
        }
        let Buses { ports, mmio } = &mut buses;
        let serial = Serial::new(vm.clone(), backends.console.clone()).map_err(creation_error)?;
        ports.attach(Serial::PORTS, board.add("serial", serial));
        ports.attach(Rtc::PORTS, board.add::<Rtc>("rtc", board.rtc.clone()));
        ports.attach(AcpiPm::PORTS, board.add::<AcpiPm>("power", board.power.clone()));
        ports.attach(PciBus::PORTS, board.add::<PciBus>("pci", board.pci.clone()));
        ports.attach(PciHotplug::PORTS, board.add::<PciHotplug>(HOTPLUG, board.hotplug.clone()));
        let window = x86::pci_window(config);
        let (start, end) = (window.start.into(), window.end.into());
        mmio.attach(start..end, Arc::new(PciWindow { bus: board.pci.clone(), start }));
        Ok((board, buses))
    }

    /// Adds what only a VM with `firmware` has.
    fn add_firmware_devices(
        &mut self,
        config: &VmConfig,
        firmware: &Firmware,
        backends: &Backends,
        Buses { ports, mmio }: &mut Buses,
    ) -> Result<()> {
        let fw_cfg = self.add("fw_cfg", FwCfg::default());
        ports.attach(FwCfg::PORTS, fw_cfg.clone());
        ports.attach(AcpiTimer::PORTS, self.add("acpi timer", AcpiTimer::default()));
        ports.attach(ResetControl::PORTS, Arc::new(ResetControl(self.vm.clone())));
        ports.attach(PIIX4_PM_PORTS, self.power.clone());
        let [code, variables] = firmware::roms(config, firmware);
        self.vm.set_rom(&code, true)?;
        let mut flash = None;
        if variables.size > 0 {
            self.vm.set_rom(&variables, true)?;
            let window = Box::new(VariablesWindow(self.vm.clone(), variables));
            let chip = flash.insert(Arc::new(Flash::new(
                variables.size,
                backends.variables.clone(),
                window,
            )));
            mmio.attach(variables.address..code.address, chip.clone());
            self.add_without_reset("flash", chip.clone());
        }
        self.firmware = Some((fw_cfg, flash));
        Ok(())
    }

    /// Registers `device` for pausing, saving and resetting under `name`, and returns it.
    fn add<T: Device + 'static>(&self, name: &str, device: impl Into<Arc<T>>) -> Arc<T> {
        let device = device.into();
        let (name, power_on) = (name.to_owned(), Some(device.save()));
        self.entries.write().push(Entry { name, device: device.clone(), power_on, pci: None });
        device
    }

    /// Like [`Self::add`], for a device whose state outlasts a reset.
    fn add_without_reset(&self, name: &str, device: Arc<dyn Device>) {
        self.entries.write().push(Entry {
            name: name.to_owned(),
            device,
            power_on: None,
            pci: None,
        });
    }

    /// Like [`Self::add_to_pci`], for a virtio device.
    pub(crate) fn add_virtio(
        &self,
        config: &VmConfig,
        (name, device): NamedDevice,
    ) -> Result<(u8, Arc<dyn PciDevice>)> {
        self.add_to_pci(config, name, |slot, address| {
            let (vm, pin) = (&self.vm, self.intx.pin(slot));
            let device = VirtioPci::new(device, address, pin, vm.memory.clone(), vm.clone());
            Ok(Arc::new(device.map_err(creation_error)?))
        })
    }

    /// Like [`Self::add_to_pci`], for the device of shared memory.
    pub(crate) fn add_ivshmem(
        &self,
        config: &VmConfig,
        attachment: Arc<Attachment>,
    ) -> Result<(u8, Arc<dyn PciDevice>)> {
        let (window, size) = (&mut *self.high_window.lock(), Ivshmem::bar_size(attachment.size()));
        let start = window.start.next_multiple_of(size);
        // Once the window has been used up, the guest must find the place that an unplugged device has left.
        let memory = if start + size <= window.end { start } else { 0 };
        window.start = window.start.max(memory + size).min(window.end);
        self.add_to_pci(
            config,
            DeviceId::SharedMemory(attachment.id.clone()).name(),
            |slot, registers| {
                let backend =
                    Arc::new(DeviceBackend::new(attachment.clone(), self.vm.clone(), slot, config));
                let device = Arc::new(Ivshmem::new(
                    &attachment.id,
                    backend,
                    registers,
                    memory,
                    self.intx.pin(slot),
                ));
                let weak_device = Arc::downgrade(&device);
                if let Some(session) = &attachment.session {
                    session.on_completion(move |channels| {
                        _ = weak_device.upgrade().map(|device| device.on_completion(channels))
                    });
                }
                Ok(device)
            },
        )
    }

    /// Puts a device in the PCI slot that `config` has for its `name`, or else in the first free one. `create`
    /// is given the slot and the address for the registers. Returns the slot, and the device, which is paused.
    fn add_to_pci(
        &self,
        config: &VmConfig,
        name: String,
        create: impl FnOnce(u8, u32) -> Result<Arc<dyn PciDevice>>,
    ) -> Result<(u8, Arc<dyn PciDevice>)> {
        let (taken, mut all) = (self.slots(), config.host_bridge().first_slot()..PciBus::SLOTS);
        let too_many = ConfigError::TooManyDevices(all.len());
        let is_free =
            |slot: &u8| !config.slots.values().chain(taken.values()).any(|other| other == slot);
        let slot =
            config.slots.get(&name).copied().or_else(|| all.find(is_free)).ok_or(too_many)?;
        let device = create(slot, PCI_WINDOW.start + u32::from(slot - 1) * VirtioPci::SIZE)?;
        let (power_on, pci) = (Some(device.save()), Some((slot, device.clone())));
        self.entries.write().push(Entry { name, device: device.clone(), power_on, pci });
        self.pci.insert(slot, device.clone());
        Ok((slot, device))
    }

    /// Takes the device in `slot` off the bus, and stops it.
    pub(crate) fn remove_from_pci(&self, slot: u8) {
        self.pci.remove(slot);
        self.hotplug.clear(slot);
        let is_in_slot =
            |entry: &mut Entry| entry.pci.as_ref().is_some_and(|(other, _)| *other == slot);
        let removed = self.entries.write().extract_if(.., is_in_slot).next();
        if let Some((_, device)) = removed.and_then(|entry| entry.pci) {
            device.pause();
            device.disable();
        }
    }

    /// Returns the slot of each device on PCI, by its name.
    pub(crate) fn slots(&self) -> BTreeMap<String, u8> {
        let entries = self.entries.read();
        entries
            .iter()
            .filter_map(|entry| Some((entry.name.clone(), entry.pci.as_ref()?.0)))
            .collect()
    }

    /// Gives firmware all that it reads from devices. With `variables`, the flash gets those contents.
    pub(crate) fn prepare_firmware(&self, config: &VmConfig, variables: Option<&[u8]>) {
        let Some((fw_cfg, flash)) = &self.firmware else { return };
        let mut order =
            Vec::from_iter(config.drives.iter().filter(|drive| drive.boot_index.is_some()));
        order.sort_by_key(|drive| drive.boot_index);
        let slots = self.slots();
        let order = order.iter().map(|drive| slots[&DeviceId::Drive(drive.id.clone()).name()]);
        firmware::describe(config, &Vec::from_iter(order), fw_cfg, &self.rtc);
        flash.iter().for_each(|flash| flash.reset(variables));
    }

    pub(crate) fn resume(&self) {
        self.entries.read().iter().for_each(|entry| entry.device.resume());
    }

    pub(crate) fn pause(&self) {
        self.entries.read().iter().for_each(|entry| entry.device.pause());
    }

    pub(crate) fn save(&self) -> BoardState {
        self.entries.read().iter().map(|entry| (entry.name.clone(), entry.device.save())).collect()
    }

    /// Returns the devices to the state that they had when they were new.
    pub(crate) fn reset(&self) -> Result<()> {
        self.restore_each(|entry| entry.power_on.clone())
    }

    /// Restores every device. Fails if `state` is not of exactly this board's devices.
    pub(crate) fn restore(&self, state: &BoardState) -> Result<()> {
        let names = Vec::from_iter(self.entries.read().iter().map(|entry| entry.name.clone()));
        let is_known =
            |name: &String| state.contains_key(name) || [METADATA, HOTPLUG].contains(&&**name);
        if !names.iter().all(is_known) || !state.keys().all(|name| names.contains(name)) {
            return Err(Error::restore(
                "the devices",
                "the state is of other devices than this VM has",
            ));
        }
        self.restore_each(|entry| state.get(&entry.name).cloned())
    }

    fn restore_each(&self, state_of: impl Fn(&Entry) -> Option<DeviceState>) -> Result<()> {
        self.entries.read().iter().try_for_each(|entry| {
            let restored = state_of(entry).map_or(Ok(()), |state| entry.device.restore(&state));
            restored.map_err(|cause| Error::restore(&entry.name, cause))
        })
    }
}
