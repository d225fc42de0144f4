//! One PCI bus, whose devices interrupt by MSI-X alone.

mod config;
mod msix;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

pub(crate) use config::{ConfigSpace, Identity};
pub(crate) use msix::Msix;

use crate::bus::read_bytes;
use crate::{BusDevice, Device, State, StateError};

const VERSION: u32 = 1;
/// Red Hat's generic host bridge. Linux trusts a bus only if it finds one.
const HOST_BRIDGE: Identity = Identity { vendor: 0x1b36, device: 8, class: 0x06_0000, revision: 0 };

/// A device on the bus. Its [`BusDevice`] registers are those of its one memory range.
pub trait PciFunction: BusDevice {
    /// Reads its configuration space.
    fn read_config(&self, offset: u64, data: &mut [u8]);

    /// Writes its configuration space.
    fn write_config(&self, offset: u64, data: &[u8]);

    /// Where the guest has put its registers, unless they are switched off.
    fn range(&self) -> Option<Range<u64>>;
}

/// The bus, as its configuration ports show it.
pub struct PciBus {
    address: AtomicU32,
    bridge: ConfigSpace,
    /// From slot 1 on.
    functions: Vec<Arc<dyn PciFunction>>,
}

impl PciBus {
    /// Its ports: address and data.
    pub const PORTS: Range<u64> = 0xcf8..0xd00;
    /// How many devices fit beside the host bridge.
    pub const SLOTS: usize = 31;

    /// A bus with `functions` in its slots.
    pub fn new(functions: Vec<Arc<dyn PciFunction>>) -> Self {
        Self { address: AtomicU32::new(0), bridge: ConfigSpace::new(&HOST_BRIDGE), functions }
    }

    /// The slot and offset that an access to the data port means.
    fn selected(&self, port: u64) -> Option<(usize, u64)> {
        let [register, slot, bus, enabled] = self.address.load(Ordering::Relaxed).to_le_bytes();
        let offset = u64::from(register & !3) + port.checked_sub(4)?;
        (enabled & 0x80 != 0 && bus == 0 && slot & 7 == 0)
            .then_some((usize::from(slot >> 3), offset))
    }
}

impl BusDevice for PciBus {
    fn read(&self, port: u64, data: &mut [u8]) {
        match self.selected(port) {
            None => read_bytes(&self.address.load(Ordering::Relaxed).to_le_bytes(), port, data),
            Some((0, offset)) => self.bridge.read(offset, data),
            Some((slot, offset)) => {
                if let Some(function) = self.functions.get(slot - 1) {
                    function.read_config(offset, data);
                }
            }
        }
    }

    fn write(&self, port: u64, data: &[u8]) {
        if let (0, Ok(address)) = (port, data.try_into()) {
            self.address.store(u32::from_le_bytes(address), Ordering::Relaxed);
        } else if let Some((slot @ 1.., offset)) = self.selected(port)
            && let Some(function) = self.functions.get(slot - 1)
        {
            function.write_config(offset, data);
        }
    }
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Saved {
    address: u32,
}

impl Device for PciBus {
    fn save(&self) -> State {
        State::new(VERSION, &Saved { address: self.address.load(Ordering::Relaxed) })
    }

    fn restore(&self, state: &State) -> Result<(), StateError> {
        state.open(VERSION).map(|Saved { address }| self.address.store(address, Ordering::Relaxed))
    }
}

/// The addresses at which the guest may put its devices' registers.
pub struct PciWindow {
    /// The devices' bus.
    pub bus: Arc<PciBus>,
    /// The window's first address.
    pub start: u64,
}

impl PciWindow {
    fn access(&self, offset: u64, access: impl FnOnce(&dyn PciFunction, u64)) {
        let address = self.start + offset;
        let found = self.bus.functions.iter().find_map(|function| {
            Some((function, function.range().filter(|range| range.contains(&address))?.start))
        });
        if let Some((function, start)) = found {
            access(&**function, address - start);
        }
    }
}

impl BusDevice for PciWindow {
    fn read(&self, offset: u64, data: &mut [u8]) {
        self.access(offset, |function, offset| function.read(offset, data));
    }

    fn write(&self, offset: u64, data: &[u8]) {
        self.access(offset, |function, offset| function.write(offset, data));
    }
}
