//! The registers through which the guest's ACPI methods learn of plugged devices, and give up those
//! that are to be unplugged. Each has one bit for each slot.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::bus::read_bytes;
use crate::{AcpiPm, BusDevice, Device, DeviceState, StateError};

const STATE_VERSION: u32 = 1;

// The offsets of the registers. Between them is that of the requested slots.
const ADDED: u64 = 0;
const EJECT: u64 = 8;

#[derive(Default, Serialize, Deserialize)]
struct Slots {
    /// Plugged since the guest has last read this.
    added: u32,
    /// To be unplugged.
    requested: u32,
    /// Requested, and given up by the guest.
    ejected: u32,
}

/// The hot-plug controller of the PCI bus.
pub struct PciHotplug {
    slots: Mutex<Slots>,
    power: Arc<AcpiPm>,
    on_eject: Box<dyn Fn() + Send + Sync>,
}

impl PciHotplug {
    /// The I/O ports of three 32-bit registers: the added slots, the requested slots, and one to which
    /// the guest writes the slots that it ejects.
    pub const PORTS: Range<u64> = 0xae00..0xae0c;

    /// Creates a controller that interrupts through `power`. `on_eject` is called when there is a device
    /// to remove, and must not block.
    pub fn new(power: Arc<AcpiPm>, on_eject: impl Fn() + Send + Sync + 'static) -> Self {
        Self { slots: Mutex::default(), power, on_eject: Box::new(on_eject) }
    }

    /// Tells the guest of a new device in `slot`.
    pub fn announce(&self, slot: u8) {
        self.slots.lock().added |= 1 << slot;
        self.power.signal_event(AcpiPm::HOTPLUG_GPE);
    }

    /// Asks the guest to give up the device in `slot`.
    pub fn request_eject(&self, slot: u8) {
        self.slots.lock().requested |= 1 << slot;
        self.power.signal_event(AcpiPm::HOTPLUG_GPE);
    }

    /// Counts every requested device as given up, as it is when the guest is reset.
    pub fn eject_requested(&self) {
        let mut slots = self.slots.lock();
        slots.ejected = slots.requested;
    }

    /// Returns whether the guest has given up the device in `slot`, as it was asked to.
    pub fn is_ejected(&self, slot: u8) -> bool {
        self.slots.lock().ejected >> slot & 1 != 0
    }

    /// Forgets all that is pending for `slot`, whose device has been removed.
    pub fn clear(&self, slot: u8) {
        let Slots { added, requested, ejected } = &mut *self.slots.lock();
        [added, requested, ejected].into_iter().for_each(|mask| *mask &= !(1 << slot));
    }
}

impl BusDevice for PciHotplug {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let mut slots = self.slots.lock();
        let registers = [slots.added, slots.requested & !slots.ejected, 0];
        read_bytes(registers.map(u32::to_le_bytes).as_flattened(), offset, data);
        if offset == ADDED {
            slots.added = 0;
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        let (EJECT, Ok(mask)) = (offset, data.try_into()) else { return };
        let mut slots = self.slots.lock();
        // A device that the guest ejects by itself stays, and is found again by its next scan.
        let new = u32::from_le_bytes(mask) & slots.requested & !slots.ejected;
        slots.ejected |= new;
        if new != 0 {
            (self.on_eject)();
        }
    }
}

impl Device for PciHotplug {
    fn resume(&self) {
        // The guest may have ejected a device just before it was saved.
        if self.slots.lock().ejected != 0 {
            (self.on_eject)();
        }
    }

    fn save(&self) -> DeviceState {
        DeviceState::new(STATE_VERSION, &*self.slots.lock())
    }

    fn restore(&self, state: &DeviceState) -> Result<(), StateError> {
        *self.slots.lock() = state.decode(STATE_VERSION)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{FakeChipset, read};

    #[test]
    fn the_guest_can_eject_only_what_it_has_been_asked_to() {
        let hotplug = PciHotplug::new(AcpiPm::new(FakeChipset::new()).into(), || {});
        hotplug.announce(3);
        hotplug.request_eject(4);
        let register = |offset| u32::from_le_bytes(read(&hotplug, offset));
        assert_eq!([register(0), register(0), register(4)], [1 << 3, 0, 1 << 4]);
        hotplug.write(EJECT, &[0xff; 4]);
        assert_eq!([3, 4].map(|slot| hotplug.is_ejected(slot)), [false, true]);
        assert_eq!(register(4), 0);
    }
}
