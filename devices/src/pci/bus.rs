//! Routes the guest's configuration accesses (mechanism #1, at ports 0xcf8 and 0xcfc) and its MMIO
//! accesses to PCI functions.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::{Mutex, RwLock};
use serde_bytes::ByteBuf;

use super::bridges::HostBridge;
use super::config::{ConfigSpace, PCI_COMMAND};
use crate::bus::read_bytes;
use crate::{BusDevice, Device, DeviceState, StateError};

const STATE_VERSION: u32 = 1;

// The offsets of the two registers in `PciBus::PORTS`.
const CONFIG_ADDRESS: u64 = 0;
const CONFIG_DATA: u64 = 4;
/// The enable bit, in the top byte of `CONFIG_ADDRESS`.
const CONFIG_ENABLE: u8 = 0x80;

/// A device on the PCI bus. Its [`BusDevice`] methods handle accesses to its BAR.
pub trait PciFunction: BusDevice {
    /// Handles a read of the function's configuration space.
    fn read_config(&self, offset: u64, data: &mut [u8]);

    /// Handles a write to the function's configuration space.
    fn write_config(&self, offset: u64, data: &[u8]);

    /// Returns the guest addresses of the BAR, or `None` while memory decoding is disabled.
    fn bar_range(&self) -> Option<Range<u64>>;

    /// Turns the BARs off, so that KVM no longer has the function's doorbell or its memory.
    fn disable(&self) {
        self.write_config(PCI_COMMAND as u64, &[0]);
    }
}

/// The PCI bus. As a [`BusDevice`], it is the pair of configuration ports.
pub struct PciBus {
    /// The value of `CONFIG_ADDRESS`.
    address: AtomicU32,
    /// The chipset's functions, by device and function number.
    bridges: Mutex<BTreeMap<u8, ConfigSpace>>,
    /// The devices, by slot.
    functions: RwLock<BTreeMap<u8, Arc<dyn PciFunction>>>,
}

impl PciBus {
    /// The I/O ports of the `CONFIG_ADDRESS` and `CONFIG_DATA` registers.
    pub const PORTS: Range<u64> = 0xcf8..0xd00;
    /// The number of slots, including the chipset's.
    pub const SLOTS: u8 = 32;

    /// Creates a bus that has no devices yet.
    pub fn new(bridge: HostBridge) -> Self {
        let bridges = bridge.functions().into();
        Self { address: AtomicU32::new(0), bridges, functions: RwLock::default() }
    }

    /// Puts `function` in `slot`.
    pub fn insert(&self, slot: u8, function: Arc<dyn PciFunction>) {
        self.functions.write().insert(slot, function);
    }

    /// Empties `slot`.
    pub fn remove(&self, slot: u8) {
        self.functions.write().remove(&slot);
    }

    /// Returns the device and function number, and the offset in its configuration space, that an
    /// access to `port` reaches. Returns `None` unless `port` is in `CONFIG_DATA`, and bus 0 is selected.
    fn selected(&self, port: u64) -> Option<(u8, u64)> {
        let [register, devfn, bus, flags] = self.address.load(Ordering::Relaxed).to_le_bytes();
        if port < CONFIG_DATA || flags & CONFIG_ENABLE == 0 || bus != 0 {
            return None;
        }
        Some((devfn, u64::from(register & !3) + (port - CONFIG_DATA)))
    }

    fn device(&self, devfn: u8) -> Option<Arc<dyn PciFunction>> {
        self.functions.read().get(&(devfn >> 3)).filter(|_| devfn & 7 == 0).cloned()
    }
}

impl BusDevice for PciBus {
    fn read(&self, port: u64, data: &mut [u8]) {
        let Some((devfn, offset)) = self.selected(port) else {
            return read_bytes(&self.address.load(Ordering::Relaxed).to_le_bytes(), port, data);
        };
        if let Some(function) = self.device(devfn) {
            function.read_config(offset, data);
        } else if let Some(bridge) = self.bridges.lock().get(&devfn) {
            bridge.read(offset, data);
        }
    }

    fn write(&self, port: u64, data: &[u8]) {
        if let (CONFIG_ADDRESS, Ok(address)) = (port, data.try_into()) {
            return self.address.store(u32::from_le_bytes(address), Ordering::Relaxed);
        }
        let Some((devfn, offset)) = self.selected(port) else { return };
        if let Some(function) = self.device(devfn) {
            function.write_config(offset, data);
        } else if let Some(bridge) = self.bridges.lock().get_mut(&devfn) {
            bridge.write(offset, data);
        }
    }
}

#[derive(serde::Serialize, serde::Deserialize)]
struct SavedState {
    address: u32,
    #[serde(default)]
    bridges: Vec<ByteBuf>,
}

impl Device for PciBus {
    fn save(&self) -> DeviceState {
        let bridges = self.bridges.lock().values().map(|bridge| bridge.bytes().into()).collect();
        let address = self.address.load(Ordering::Relaxed);
        DeviceState::new(STATE_VERSION, &SavedState { address, bridges })
    }

    fn restore(&self, state: &DeviceState) -> Result<(), StateError> {
        let SavedState { address, bridges } = state.decode(STATE_VERSION)?;
        self.address.store(address, Ordering::Relaxed);
        for (bridge, saved) in self.bridges.lock().values_mut().zip(bridges) {
            bridge.write(0, &saved);
        }
        Ok(())
    }
}

/// The MMIO window in which the guest may place BARs. It routes each access to the BAR's function.
pub struct PciWindow {
    /// The bus whose functions the window reaches.
    pub bus: Arc<PciBus>,
    /// The guest address at which the window starts.
    pub start: u64,
}

impl PciWindow {
    /// Returns the function whose BAR contains `offset` into the window, and the offset into the BAR.
    fn find(&self, offset: u64) -> Option<(Arc<dyn PciFunction>, u64)> {
        let address = self.start + offset;
        self.bus.functions.read().values().find_map(|function| {
            let bar = function.bar_range()?;
            bar.contains(&address).then(|| (function.clone(), address - bar.start))
        })
    }
}

impl BusDevice for PciWindow {
    fn read(&self, offset: u64, data: &mut [u8]) {
        if let Some((function, offset)) = self.find(offset) {
            function.read(offset, data);
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        if let Some((function, offset)) = self.find(offset) {
            function.write(offset, data);
        }
    }
}
