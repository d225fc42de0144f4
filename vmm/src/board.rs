//! Which devices a machine has, and where.

use std::collections::BTreeMap;
use std::sync::Arc;

use balloon::Governor;
use devices::{
    Block, Console, Device, Disk, Entropy, Net, PciBus, PciFunction, PciWindow, Power, ResetPort,
    Rtc, Serial, State, Tap, VirtioDevice, VirtioPci,
};

use crate::kvm::{Buses, Vm};
use crate::ram::{Layout, Supply};
use crate::x86::PCI_WINDOW;
use crate::{Error, MacAddress, Result, VmConfig};

pub(crate) type BoardState = BTreeMap<String, State>;

/// What the devices stand on in the host. It is opened first, because it fails most often.
pub(crate) struct Backends {
    /// In the order of the bus, as are the taps.
    pub(crate) disks: Vec<Arc<Disk>>,
    pub(crate) taps: Vec<(Arc<Tap>, MacAddress)>,
    console: Console,
}

impl Backends {
    pub(crate) fn open(config: &VmConfig, console: &Console) -> Result<Self> {
        let disks = config
            .ordered_drives()
            .map(|drive| Ok(Disk::open(&drive.path, drive.read_only)?.into()));
        let taps = config.networks.iter().map(|card| Ok((Tap::open(&card.tap)?.into(), card.mac)));
        Ok(Self {
            disks: disks.collect::<Result<_>>()?,
            taps: taps.collect::<Result<_>>()?,
            console: console.clone(),
        })
    }

    fn virtio_devices(&self, config: &VmConfig) -> Vec<(String, Box<dyn VirtioDevice>)> {
        let mut devices = Vec::<(_, Box<dyn VirtioDevice>)>::new();
        for (drive, disk) in config.ordered_drives().zip(&self.disks) {
            let block = Block::new(disk.clone(), &drive.id, !drive.no_flush);
            devices.push((format!("drive {}", drive.id), Box::new(block)));
        }
        for (card, (tap, mac)) in config.networks.iter().zip(&self.taps) {
            devices.push((format!("network {}", card.id), Box::new(Net::new(tap.clone(), mac.0))));
        }
        if config.entropy {
            devices.push(("entropy".into(), Box::new(Entropy)));
        }
        devices
    }
}

pub(crate) struct Board {
    /// The names are those in saved state.
    devices: Vec<(String, Arc<dyn Device>)>,
    pub(crate) power: Arc<Power>,
    pub(crate) governor: Option<Arc<Governor>>,
}

impl Board {
    pub(crate) fn new(
        config: &VmConfig,
        backends: &Backends,
        vm: &Arc<Vm>,
        supply: Arc<Supply>,
    ) -> Result<(Self, Buses)> {
        let failed = Error::system::<std::io::Error>("create a device");
        let mut board =
            Self { devices: Vec::new(), power: Arc::new(Power::new(vm.clone())), governor: None };
        let (mut virtio, area) =
            (backends.virtio_devices(config), Layout::of(config).area().address);
        let governor = Governor::new(config.memory_mib, &config.resizing, area, supply);
        if let Some((governor, devices)) = governor.map_err(&failed)? {
            board.governor = Some(board.add("governor", governor));
            virtio.extend(devices);
        }
        let mut functions = Vec::<Arc<dyn PciFunction>>::new();
        let addresses = PCI_WINDOW.step_by(VirtioPci::SIZE as usize);
        for ((name, device), address) in virtio.into_iter().zip(addresses) {
            let device = VirtioPci::new(device, address, vm.memory.clone(), vm.clone());
            functions.push(board.add(&name, device.map_err(&failed)?));
        }
        let pci = board.add("pci", PciBus::new(functions));
        let serial = Serial::new(vm.clone(), backends.console.clone()).map_err(&failed)?;

        let Buses { mut ports, mut mmio } = Buses::default();
        ports.attach(Serial::PORTS, board.add("serial", serial));
        ports.attach(Rtc::PORTS, board.add("rtc", Rtc::new(vm.clone()).map_err(&failed)?));
        ports.attach(Power::PORTS, board.add::<Power>("power", board.power.clone()));
        ports.attach(ResetPort::PORTS, Arc::new(ResetPort(vm.clone())));
        ports.attach(PciBus::PORTS, pci.clone());
        let window = PCI_WINDOW.start.into()..PCI_WINDOW.end.into();
        mmio.attach(window.clone(), Arc::new(PciWindow { bus: pci, start: window.start }));
        Ok((board, Buses { ports, mmio }))
    }

    fn add<T: Device + 'static>(&mut self, name: &str, device: impl Into<Arc<T>>) -> Arc<T> {
        let device = device.into();
        self.devices.push((name.to_owned(), device.clone()));
        device
    }

    pub(crate) fn resume(&self) {
        self.devices.iter().for_each(|(_, device)| device.resume());
    }

    pub(crate) fn pause(&self) {
        self.devices.iter().for_each(|(_, device)| device.pause());
    }

    pub(crate) fn save(&self) -> BoardState {
        self.devices.iter().map(|(name, device)| (name.clone(), device.save())).collect()
    }

    pub(crate) fn restore(&self, state: &BoardState) -> Result<()> {
        if !self.devices.iter().all(|(name, _)| state.contains_key(name))
            || state.len() != self.devices.len()
        {
            return Err(Error::restore(
                "the devices",
                "the state is of other devices than this VM has",
            ));
        }
        self.devices.iter().try_for_each(|(name, device)| {
            device.restore(&state[name]).map_err(|cause| Error::restore(name, cause))
        })
    }
}
