//! ACPI's fixed power-management registers, for the power button, power-off and general-purpose
//! events (GPEs). Bits are named as in the chapter "ACPI Hardware Specification".

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::bus::{read_bytes, write_bytes};
use crate::{BusDevice, Chipset, Device, DeviceState, PowerRequest, StateError};

const STATE_VERSION: u32 = 1;

/// The power button's bit: `PWRBTN_STS` in `PM1_STS`, and `PWRBTN_EN` in `PM1_EN`.
const PWRBTN: u16 = 1 << 8;

// The fields of `PM1_CNT`.
const SCI_EN: u16 = 1;
const SLP_TYP: u16 = 7 << 10;
const SLP_EN: u16 = 1 << 13;

/// The saved state: `PM1_STS`, `PM1_EN`, `GPE0_STS` and `GPE0_EN`.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct EventRegisters {
    status: u16,
    enable: u16,
    #[serde(default)]
    gpe_status: u8,
    #[serde(default)]
    gpe_enable: u8,
}

/// The PM1 event block (4 bytes), the PM1 control block (2 bytes) and a block of eight GPEs (2
/// bytes). Sleep type 0 powers the machine off, and the others are ignored.
pub struct AcpiPm {
    chipset: Arc<dyn Chipset>,
    events: Mutex<EventRegisters>,
}

impl AcpiPm {
    /// The I/O ports of all three blocks.
    pub const PORTS: Range<u64> = 0x600..0x608;
    /// The I/O ports of the GPE block: a byte of status bits, and a byte of enable bits.
    pub const GPE_PORTS: Range<u64> = 0x606..0x608;
    /// The GPE that announces a new VM generation ID.
    pub const GENERATION_GPE: u8 = 0;
    /// The GPE that announces a change in [`PciHotplug`](crate::PciHotplug)'s registers.
    pub const HOTPLUG_GPE: u8 = 1;
    /// The system control interrupt, which is level-triggered.
    pub const IRQ: u32 = 9;

    /// Creates the registers, with no event enabled or pending.
    pub fn new(chipset: Arc<dyn Chipset>) -> Self {
        Self { chipset, events: Mutex::default() }
    }

    /// Presses the power button. The guest decides whether to shut down.
    pub fn press_button(&self) {
        self.update(|events| events.status |= PWRBTN);
    }

    /// Returns whether the guest has enabled the power button's event, without which a press is lost.
    pub fn is_button_enabled(&self) -> bool {
        self.events.lock().enable & PWRBTN != 0
    }

    /// Raises the general-purpose event `gpe`, which is below 8.
    pub fn signal_event(&self, gpe: u8) {
        self.update(|events| events.gpe_status |= 1 << gpe);
    }

    /// Applies `change`, and then raises the SCI if an enabled event is pending, or else lowers it.
    fn update(&self, change: impl FnOnce(&mut EventRegisters)) {
        let mut events = self.events.lock();
        change(&mut events);
        let EventRegisters { status, enable, gpe_status, gpe_enable } = *events;
        self.chipset.set_irq(Self::IRQ, status & enable != 0 || gpe_status & gpe_enable != 0);
    }
}

impl BusDevice for AcpiPm {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let EventRegisters { status, enable, gpe_status, gpe_enable } = *self.events.lock();
        let gpe = u16::from_le_bytes([gpe_status, gpe_enable]);
        read_bytes(
            [status, enable, SCI_EN, gpe].map(u16::to_le_bytes).as_flattened(),
            offset,
            data,
        );
    }

    fn write(&self, offset: u64, data: &[u8]) {
        self.update(|events| {
            // A status bit is cleared by writing 1, so status bytes that are not written count as 0.
            let gpe = u16::from_le_bytes([0, events.gpe_enable]);
            let mut registers = [0, events.enable, 0, gpe].map(u16::to_le_bytes);
            write_bytes(registers.as_flattened_mut(), offset, data);
            let [acknowledged, enable, control, gpe] = registers.map(u16::from_le_bytes);
            let [gpe_acknowledged, gpe_enable] = gpe.to_le_bytes();
            *events = EventRegisters {
                status: events.status & !acknowledged,
                enable,
                gpe_status: events.gpe_status & !gpe_acknowledged,
                gpe_enable,
            };
            if control & (SLP_EN | SLP_TYP) == SLP_EN {
                self.chipset.request_power(PowerRequest::Off);
            }
        });
    }
}

impl Device for AcpiPm {
    fn save(&self) -> DeviceState {
        DeviceState::new(STATE_VERSION, &*self.events.lock())
    }

    fn restore(&self, state: &DeviceState) -> Result<(), StateError> {
        let saved = state.decode(STATE_VERSION)?;
        self.update(|events| *events = saved);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::FakeChipset;

    #[test]
    fn a_press_interrupts_until_it_is_acknowledged_also_after_a_restore() {
        let (before, chipset) = (AcpiPm::new(FakeChipset::new()), FakeChipset::new());
        before.write(2, &PWRBTN.to_le_bytes());
        before.press_button();
        let power = AcpiPm::new(chipset.clone());
        power.restore(&before.save()).unwrap();
        assert_eq!(chipset.irqs.lock().last(), Some(&(9, true)));
        power.write(0, &PWRBTN.to_le_bytes());
        assert_eq!(chipset.irqs.lock().last(), Some(&(9, false)));
    }

    #[test]
    fn a_new_generation_interrupts_while_it_is_enabled_and_not_acknowledged() {
        let chipset = FakeChipset::new();
        let (power, last_irq) = (AcpiPm::new(chipset.clone()), || chipset.irqs.lock().pop());
        power.signal_event(AcpiPm::GENERATION_GPE);
        assert_eq!(last_irq(), Some((9, false)));
        power.write(7, &[1]);
        assert_eq!(last_irq(), Some((9, true)));
        power.write(6, &[1]);
        assert_eq!(last_irq(), Some((9, false)));
        power.signal_event(AcpiPm::GENERATION_GPE);
        assert_eq!(last_irq(), Some((9, true)));
    }
}
