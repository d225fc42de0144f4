//! An i8042 with a keyboard that has three keys: Ctrl, Alt and Del.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{BusDevice, Chipset, Device, ResetPort, State, StateError};

const VERSION: u32 = 1;
const MAX_OUTPUT: usize = 32;
const DATA: u64 = 0;
const COMMAND: u64 = 4;

// The controller's commands, and the bits of its control byte and of its status.
const READ_CONTROL: u8 = 0x20;
const WRITE_CONTROL: u8 = 0x60;
const SELF_TEST: u8 = 0xaa;
const INTERRUPTS: u8 = 1;
const TRANSLATES: u8 = 0x40;
const HAS_OUTPUT: u8 = 1;
const UNLOCKED: u8 = 0x10;

const ACK: u8 = 0xfa;

#[derive(Serialize, Deserialize)]
struct Registers {
    control: u8,
    /// The command that the next byte of data belongs to.
    pending: Option<u8>,
    output: VecDeque<u8>,
}

/// The keyboard controller, its reset line included.
pub struct Keyboard {
    reset: ResetPort,
    registers: Mutex<Registers>,
}

impl Keyboard {
    /// Its ports, of which it uses the first and the last.
    pub const PORTS: Range<u64> = 0x60..0x65;
    /// Its interrupt line.
    pub const IRQ: u32 = 1;

    /// One whose interrupts are off.
    pub fn new(chipset: Arc<dyn Chipset>) -> Self {
        let registers = Registers { control: TRANSLATES, pending: None, output: VecDeque::new() };
        Self { reset: ResetPort(chipset), registers: registers.into() }
    }

    /// Presses and releases the three keys. Returns whether the guest has a driver to notice.
    pub fn send_ctrl_alt_del(&self) -> bool {
        let mut registers = self.registers.lock();
        let codes: &[u8] = match registers.control {
            control if control & INTERRUPTS == 0 => return false,
            control if control & TRANSLATES != 0 => {
                &[0x1d, 0x38, 0xe0, 0x53, 0xe0, 0xd3, 0xb8, 0x9d]
            }
            _ => &[0x14, 0x11, 0xe0, 0x71, 0xe0, 0xf0, 0x71, 0xf0, 0x11, 0xf0, 0x14],
        };
        self.put(&mut registers, codes);
        true
    }

    fn put(&self, registers: &mut Registers, bytes: &[u8]) {
        if registers.output.len() + bytes.len() <= MAX_OUTPUT {
            registers.output.extend(bytes);
        }
        if registers.control & INTERRUPTS != 0 && !registers.output.is_empty() {
            self.reset.0.pulse_irq(Self::IRQ);
        }
    }
}

impl BusDevice for Keyboard {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let mut registers = self.registers.lock();
        match offset {
            DATA => {
                data.fill(registers.output.pop_front().unwrap_or(0));
                self.put(&mut registers, &[]);
            }
            COMMAND => {
                data.fill(UNLOCKED | if registers.output.is_empty() { 0 } else { HAS_OUTPUT })
            }
            _ => {}
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        let (&[byte], mut registers) = (data, self.registers.lock()) else { return };
        let answer = match (offset, registers.pending.take(), byte) {
            (COMMAND, _, READ_CONTROL) => vec![registers.control],
            (COMMAND, _, SELF_TEST) => vec![0x55],
            (COMMAND, _, WRITE_CONTROL | 0xd1..=0xd4) => return registers.pending = Some(byte),
            (COMMAND, ..) => return self.reset.write(0, data),
            (DATA, Some(WRITE_CONTROL), _) => return registers.control = byte,
            // The keyboard is asked for its id, or to reset itself. It agrees to all else.
            (DATA, None, 0xf2) => {
                vec![ACK, 0xab, if registers.control & TRANSLATES != 0 { 0x41 } else { 0x83 }]
            }
            (DATA, None, 0xff) => vec![ACK, 0xaa],
            (DATA, None, _) => vec![ACK],
            _ => return,
        };
        self.put(&mut registers, &answer);
    }
}

impl Device for Keyboard {
    fn save(&self) -> State {
        State::new(VERSION, &*self.registers.lock())
    }

    fn restore(&self, state: &State) -> Result<(), StateError> {
        state.open(VERSION).map(|saved| *self.registers.lock() = saved)
    }
}
