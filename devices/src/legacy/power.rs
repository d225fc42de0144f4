//! ACPI's power registers with the power button, and the keyboard controller's reset line.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::bus::{read_bytes, write_bytes};
use crate::{BusDevice, Chipset, Device, PowerRequest, State, StateError};

const VERSION: u32 = 1;
const POWER_BUTTON: u16 = 1 << 8;
const SCI_ENABLED: u16 = 1;
const SLEEP_TYPE: u16 = 7 << 10;
const SLEEP: u16 = 1 << 13;

#[derive(Default, Serialize, Deserialize)]
struct Events {
    status: u16,
    enable: u16,
}

/// ACPI's PM1 registers: four bytes of events, then two of control. Sleep type 0 is power-off.
pub struct Power {
    chipset: Arc<dyn Chipset>,
    events: Mutex<Events>,
}

impl Power {
    /// Its ports.
    pub const PORTS: Range<u64> = 0x600..0x606;
    /// The system control interrupt, which is level-triggered.
    pub const IRQ: u32 = 9;

    /// Registers with no event pending.
    pub fn new(chipset: Arc<dyn Chipset>) -> Self {
        Self { chipset, events: Mutex::default() }
    }

    /// Presses the power button. What follows is up to the guest.
    pub fn press_button(&self) {
        self.update(|events| events.status |= POWER_BUTTON);
    }

    fn update(&self, change: impl FnOnce(&mut Events)) {
        let mut events = self.events.lock();
        change(&mut events);
        self.chipset.set_irq(Self::IRQ, events.status & events.enable != 0);
    }
}

impl BusDevice for Power {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let Events { status, enable } = *self.events.lock();
        read_bytes(
            [status, enable, SCI_ENABLED].map(u16::to_le_bytes).as_flattened(),
            offset,
            data,
        );
    }

    fn write(&self, offset: u64, data: &[u8]) {
        self.update(|events| {
            let mut registers = [0, events.enable, 0].map(u16::to_le_bytes);
            write_bytes(registers.as_flattened_mut(), offset, data);
            let [acknowledged, enable, control] = registers.map(u16::from_le_bytes);
            *events = Events { status: events.status & !acknowledged, enable };
            if control & (SLEEP | SLEEP_TYPE) == SLEEP {
                self.chipset.request(PowerRequest::Off);
            }
        });
    }
}

impl Device for Power {
    fn save(&self) -> State {
        State::new(VERSION, &*self.events.lock())
    }

    fn restore(&self, state: &State) -> Result<(), StateError> {
        state.open(VERSION).map(|saved| self.update(|events| *events = saved))
    }
}

/// As much of a keyboard controller as it takes to reset the machine.
pub struct ResetPort(pub Arc<dyn Chipset>);

impl ResetPort {
    /// Its port.
    pub const PORTS: Range<u64> = 0x64..0x65;
    /// What to write there.
    pub const COMMAND: u8 = 0xfe;
}

impl BusDevice for ResetPort {
    fn read(&self, _: u64, data: &mut [u8]) {
        // Ready for a command.
        data.fill(0);
    }

    fn write(&self, _: u64, data: &[u8]) {
        if data == [Self::COMMAND] {
            self.0.request(PowerRequest::Reset);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rig::Recorder;

    #[test]
    fn a_press_interrupts_until_it_is_acknowledged_also_after_a_restore() {
        let (before, chipset) = (Power::new(Recorder::new()), Recorder::new());
        before.write(2, &POWER_BUTTON.to_le_bytes());
        before.press_button();
        let power = Power::new(chipset.clone());
        power.restore(&before.save()).unwrap();
        assert_eq!(chipset.irqs.lock().last(), Some(&(9, true)));
        power.write(0, &POWER_BUTTON.to_le_bytes());
        assert_eq!(chipset.irqs.lock().last(), Some(&(9, false)));
    }
}
