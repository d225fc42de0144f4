//! The reset line of the i8042, which a machine has even if it has no keyboard.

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
