//! ACPI's power management timer, by which firmware measures its delays (ACPI 6.5, section 4.8.3.3).

use std::ops::Range;
use std::time::Instant;

use parking_lot::Mutex;

use crate::bus::read_bytes;
use crate::{BusDevice, Device, DeviceState, StateError};

const STATE_VERSION: u32 = 1;
const TICKS_PER_SECOND: u128 = 3_579_545;
/// The counter has 24 bits.
const PERIOD: u128 = 1 << 24;

/// A counter that runs even while the VM is paused, as the guest's other clocks do. It holds a time,
/// and its value at that time.
pub struct AcpiTimer(Mutex<(Instant, u32)>);

impl AcpiTimer {
    /// The counter's I/O ports, which on a PIIX4 are 8 above those of [`AcpiPm`](crate::AcpiPm).
    pub const PORTS: Range<u64> = 0x608..0x60c;

    fn count(&self) -> u32 {
        let (since, start) = *self.0.lock();
        let ticks = since.elapsed().as_nanos() * TICKS_PER_SECOND / 1_000_000_000;
        ((u128::from(start) + ticks) % PERIOD) as u32
    }
}

impl Default for AcpiTimer {
    fn default() -> Self {
        Self((Instant::now(), 0).into())
    }
}

impl BusDevice for AcpiTimer {
    fn read(&self, offset: u64, data: &mut [u8]) {
        read_bytes(&self.count().to_le_bytes(), offset, data);
    }

    fn write(&self, _: u64, _: &[u8]) {}
}

impl Device for AcpiTimer {
    fn save(&self) -> DeviceState {
        DeviceState::new(STATE_VERSION, &self.count())
    }

    fn restore(&self, state: &DeviceState) -> Result<(), StateError> {
        *self.0.lock() = (Instant::now(), state.decode(STATE_VERSION)?);
        Ok(())
    }
}
