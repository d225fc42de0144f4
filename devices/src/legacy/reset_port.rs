//! The ports that reset a machine: the i8042's reset line, which a machine without firmware has even
//! if it has no keyboard, and the PIIX's Reset Control register.

use std::ops::Range;
use std::sync::Arc;

use crate::{BusDevice, Chipset, PowerRequest};

/// An i8042 command port that knows only the command to reset the machine.
pub struct ResetPort(pub Arc<dyn Chipset>);

impl ResetPort {
    /// The i8042's command and status port.
    pub const PORTS: Range<u64> = 0x64..0x65;
    /// The command that pulses the CPU's reset line.
    pub const COMMAND: u8 = 0xfe;
}

impl BusDevice for ResetPort {
    fn read(&self, _: u64, data: &mut [u8]) {
        // A status of 0 says that the controller is ready for a command.
        data.fill(0);
    }

    fn write(&self, _: u64, data: &[u8]) {
        if data == [Self::COMMAND] {
            self.0.request_power(PowerRequest::Reset);
        }
    }
}

/// The PIIX's Reset Control register, which firmware uses.
pub struct ResetControl(pub Arc<dyn Chipset>);

impl ResetControl {
    /// The register's port, which lies within those of PCI's `CONFIG_ADDRESS`.
    pub const PORTS: Range<u64> = 0xcf9..0xcfa;
    /// The bit `RCPU`, which resets the machine.
    pub const COMMAND: u8 = 4;
}

impl BusDevice for ResetControl {
    fn read(&self, _: u64, data: &mut [u8]) {
        data.fill(0);
    }

    fn write(&self, _: u64, data: &[u8]) {
        if matches!(data, [value] if value & Self::COMMAND != 0) {
            self.0.request_power(PowerRequest::Reset);
        }
    }
}
