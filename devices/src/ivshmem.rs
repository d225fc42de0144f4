//! A PCI device that shows a guest shared memory, as QEMU's `ivshmem-plain` does.
//!
//! BAR 2 is the memory, and BAR 0 starts with the registers of QEMU's `docs/specs/ivshmem-spec.rst`.
//! The rest of BAR 0 is brickvm's own: *channels*, through which the guest's programs run commands such
//! as taking a lock. `guest/brickvm-shared.c` is their driver. This module only passes the commands on.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::bus::{read_bytes, write_bytes};
use crate::pci::{ConfigSpace, Identity};
use crate::{BusDevice, Device, DeviceState, IntxPin, PciFunction, StateError, VirtioPci};

const STATE_VERSION: u32 = 1;
const IDENTITY: Identity =
    Identity { vendor: 0x1af4, device: 0x1110, class: 0x05_0000, revision: 1 };

/// The offset of [`MAGIC`], which the size, the flags and the device's name follow.
const DESCRIPTION: u64 = 0x100;
const MAGIC: &[u8; 8] = b"brickSH1";
const CHANNELS_START: u64 = 0x1000;
const CHANNEL_SIZE: u64 = 0x40;
const CHANNELS: usize = 32;

// The registers of a channel. Each takes only accesses of 64 bits.
/// Writing starts a command: its code is in the lowest byte, and the number of its lock or doorbell from
/// bit 16 on. Reading gives the status of the last command.
const COMMAND: u64 = 0x00;
/// Reads as `COMMAND` does. If the command is still running, its end raises an interrupt.
const STATUS_OR_INTERRUPT: u64 = 0x08;
/// Takes the next command's operand, and gives the last one's value.
const VALUE: u64 = 0x10;
/// Appends to the next command's input, and gives the next bytes of the last one's output.
const DATA: u64 = 0x18;
const OUTPUT_SIZE: u64 = 0x20;

const STATUS_RUNNING: u64 = 1;
/// How long a read of `COMMAND` waits. Most commands end sooner, and then need no interrupt.
const STATUS_WAIT: Duration = Duration::from_micros(300);
/// The most bytes of input that all channels have together. More is dropped.
const MAX_INPUT_SIZE: usize = 4 << 20;

/// A command, as a guest has written it.
#[derive(Debug, PartialEq)]
#[allow(missing_docs, reason = "the registers say it")]
pub struct ChannelRequest {
    pub code: u8,
    pub id: u64,
    pub operand: u64,
    pub input: Vec<u8>,
}

/// The end of a command, as a guest reads it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the registers say it")]
pub struct ChannelReply {
    pub status: u64,
    pub value: u64,
    pub output: ByteBuf,
}

/// The host's side of an [`Ivshmem`].
pub trait IvshmemBackend: Send + Sync {
    /// Returns the size of the memory in bytes, and the flags that the guest is shown.
    fn describe(&self) -> (u64, u64);

    /// Makes the memory appear at a guest `address`, or nowhere.
    fn map(&self, address: Option<u64>);

    /// Starts a command, without waiting for it. Call [`Ivshmem::on_completion`] when it has ended.
    fn start(&self, channel: u8, request: ChannelRequest);

    /// Returns the reply to the channel's command, or `None` if that still runs after `timeout`.
    fn reply(&self, channel: u8, timeout: Duration) -> Option<ChannelReply>;
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Channel {
    operand: u64,
    input: ByteBuf,
    /// Whether the guest has yet to read the end of its last command.
    is_running: bool,
    wants_interrupt: bool,
    reply: ChannelReply,
    /// The bytes of the output that have been read.
    cursor: u64,
}

/// The registers, which are saved as they are.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Registers {
    /// QEMU's Interrupt Mask and Interrupt Status, which keep what is written, and do nothing.
    qemu: [u8; 8],
    channels: [Channel; CHANNELS],
    is_interrupt_pending: bool,
}

/// What is under the device's lock. The back end calls in with its own lock held, so it is never called
/// under this one, except to map.
struct State {
    config: ConfigSpace,
    registers: Registers,
    pin: IntxPin,
    is_paused: bool,
}

impl State {
    fn update_pin(&mut self) {
        let is_pending = self.registers.is_interrupt_pending;
        self.config.set_interrupt_status(is_pending);
        self.pin.set(is_pending && !self.config.is_intx_disabled());
    }
}

/// The device.
pub struct Ivshmem {
    description: Vec<u8>,
    backend: Arc<dyn IvshmemBackend>,
    state: Mutex<State>,
}

impl Ivshmem {
    /// The size of BAR 0, in bytes. It takes the place of a virtio device's.
    pub const SIZE: u32 = VirtioPci::SIZE;

    /// Returns the size of BAR 2 for `size` bytes of memory.
    pub fn bar_size(size: u64) -> u64 {
        size.next_power_of_two()
    }

    /// Creates the device that the guest knows as `name`. Its registers and its memory are at the two
    /// addresses until the guest moves them.
    pub fn new(
        name: &str,
        backend: Arc<dyn IvshmemBackend>,
        registers: u32,
        memory: u64,
        pin: IntxPin,
    ) -> Self {
        let (size, flags) = backend.describe();
        let mut config = ConfigSpace::new(&IDENTITY);
        config.add_bar(registers, Self::SIZE);
        config.add_memory_bar(memory, Self::bar_size(size));
        config.add_interrupt_pin(pin.line());
        let description =
            [MAGIC, &size.to_le_bytes()[..], &flags.to_le_bytes(), name.as_bytes()].concat();
        let state = State { config, registers: Registers::default(), pin, is_paused: true }.into();
        Self { description, backend, state }
    }

    /// Raises the interrupt if the guest waits for any of `channels`, which has a bit for each.
    pub fn on_completion(&self, channels: u32) {
        let mut state = self.state.lock();
        let mut all = state.registers.channels.iter().enumerate();
        if all.any(|(index, channel)| channel.wants_interrupt && channels >> index & 1 != 0)
            && !state.is_paused
        {
            state.registers.is_interrupt_pending = true;
            state.update_pin();
        }
    }

    /// Returns the channel and the register that an access of `size` bytes at `offset` is for.
    fn locate(offset: u64, size: usize) -> Option<(u8, u64)> {
        let offset = offset.checked_sub(CHANNELS_START).filter(|_| size == size_of::<u64>())?;
        let channel = u8::try_from(offset / CHANNEL_SIZE)
            .ok()
            .filter(|index| usize::from(*index) < CHANNELS)?;
        Some((channel, offset % CHANNEL_SIZE))
    }

    fn with_channel<T>(&self, index: u8, access: impl FnOnce(&mut Channel) -> T) -> T {
        access(&mut self.state.lock().registers.channels[usize::from(index)])
    }

    fn read_status(&self, index: u8, wants_interrupt: bool) -> u64 {
        let is_running = self.with_channel(index, |channel| {
            channel.wants_interrupt = wants_interrupt && channel.is_running;
            channel.is_running
        });
        let timeout = if wants_interrupt { Duration::ZERO } else { STATUS_WAIT };
        let reply = is_running.then(|| self.backend.reply(index, timeout));
        self.with_channel(index, |channel| match reply {
            None => channel.reply.status,
            Some(None) => STATUS_RUNNING,
            Some(Some(reply)) => {
                *channel = Channel { reply, ..Channel::default() };
                channel.reply.status
            }
        })
    }

    fn read_register(&self, index: u8, register: u64) -> u64 {
        if matches!(register, COMMAND | STATUS_OR_INTERRUPT) {
            return self.read_status(index, register == STATUS_OR_INTERRUPT);
        }
        self.with_channel(index, |Channel { reply, cursor, .. }| match register {
            VALUE => reply.value,
            OUTPUT_SIZE => reply.output.len() as u64,
            DATA => {
                let mut word = [0; size_of::<u64>()];
                read_bytes(&reply.output, *cursor, &mut word);
                *cursor = cursor.saturating_add(word.len() as u64);
                u64::from_le_bytes(word)
            }
            _ => 0,
        })
    }

    fn write_register(&self, index: u8, register: u64, word: [u8; 8]) {
        let mut state = self.state.lock();
        let channels = &mut state.registers.channels;
        let has_room =
            channels.iter().map(|channel| channel.input.len()).sum::<usize>() < MAX_INPUT_SIZE;
        let channel = &mut channels[usize::from(index)];
        match register {
            VALUE => channel.operand = u64::from_le_bytes(word),
            DATA if has_room => channel.input.extend(word),
            COMMAND => {
                let Channel { operand, input, .. } =
                    std::mem::replace(channel, Channel { is_running: true, ..Channel::default() });
                drop(state);
                let (code, id) = (word[0], u64::from_le_bytes(word) >> 16);
                self.backend
                    .start(index, ChannelRequest { code, id, operand, input: input.into_vec() });
            }
            _ => {}
        }
    }
}

impl BusDevice for Ivshmem {
    fn read(&self, offset: u64, data: &mut [u8]) {
        data.fill(0);
        match (Self::locate(offset, data.len()), offset.checked_sub(DESCRIPTION)) {
            (Some((index, register)), _) => {
                data.copy_from_slice(&self.read_register(index, register).to_le_bytes())
            }
            (None, Some(offset)) => read_bytes(&self.description, offset, data),
            (None, None) => read_bytes(&self.state.lock().registers.qemu, offset, data),
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        match Self::locate(offset, data.len()).zip(data.try_into().ok()) {
            Some(((index, register), word)) => self.write_register(index, register, word),
            None => write_bytes(&mut self.state.lock().registers.qemu, offset, data),
        }
    }
}

impl PciFunction for Ivshmem {
    fn read_config(&self, offset: u64, data: &mut [u8]) {
        self.state.lock().config.read(offset, data);
    }

    fn write_config(&self, offset: u64, data: &[u8]) {
        let mut state = self.state.lock();
        let (address, was_disabled) = (state.config.memory_bar(), state.config.is_intx_disabled());
        state.config.write(offset, data);
        // Linux's `uio_pci_generic` disables the pin, and then wakes every process that waits. So that
        // acknowledges the interrupt, and no process can lose or hold up another's.
        state.registers.is_interrupt_pending &= was_disabled || !state.config.is_intx_disabled();
        state.update_pin();
        if state.config.memory_bar() != address {
            self.backend.map(state.config.memory_bar());
        }
    }

    fn bar_range(&self) -> Option<Range<u64>> {
        self.state.lock().config.bar_range()
    }
}

#[derive(Serialize, Deserialize)]
struct SavedState {
    config: ByteBuf,
    registers: Registers,
}

impl Device for Ivshmem {
    fn resume(&self) {
        self.state.lock().is_paused = false;
        // Any command may have ended during the pause.
        self.on_completion(u32::MAX);
    }

    fn pause(&self) {
        self.state.lock().is_paused = true;
    }

    fn save(&self) -> DeviceState {
        let state = self.state.lock();
        DeviceState::new(
            STATE_VERSION,
            &SavedState { config: state.config.bytes().into(), registers: state.registers.clone() },
        )
    }

    fn restore(&self, saved: &DeviceState) -> Result<(), StateError> {
        let SavedState { config, registers } = saved.decode(STATE_VERSION)?;
        let mut state = self.state.lock();
        state.config.write(0, &config);
        state.registers = registers;
        state.update_pin();
        self.backend.map(state.config.memory_bar());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::IntxLines;
    use crate::testing::{FakeChipset, read};

    #[derive(Default)]
    struct FakeBackend {
        mapped: Mutex<Vec<Option<u64>>>,
        requests: Mutex<Vec<(u8, ChannelRequest)>>,
        reply: Mutex<Option<ChannelReply>>,
    }

    impl IvshmemBackend for FakeBackend {
        fn describe(&self) -> (u64, u64) {
            (3 << 20, 0)
        }

        fn map(&self, address: Option<u64>) {
            self.mapped.lock().push(address);
        }

        fn start(&self, channel: u8, request: ChannelRequest) {
            self.requests.lock().push((channel, request));
        }

        fn reply(&self, _: u8, _: Duration) -> Option<ChannelReply> {
            self.reply.lock().clone()
        }
    }

    fn device() -> (Ivshmem, Arc<FakeBackend>, Arc<FakeChipset>) {
        let (backend, chipset) = (Arc::new(FakeBackend::default()), FakeChipset::new());
        let device = Ivshmem::new(
            "a",
            backend.clone(),
            0xc000_0000,
            1 << 32,
            IntxLines::new(chipset.clone()).pin(1),
        );
        device.resume();
        (device, backend, chipset)
    }

    #[test]
    fn the_memory_follows_a_64_bit_bar_whose_size_is_a_power_of_two() {
        let (device, backend, _) = device();
        device.write_config(0x18, &[0xff; 8]);
        let mut bar = [0; 8];
        device.read_config(0x18, &mut bar);
        assert_eq!(u64::from_le_bytes(bar), (4_u64 << 20).wrapping_neg() | 0xc);
        device.write_config(0x18, &(5_u64 << 32).to_le_bytes());
        device.write_config(4, &[2]);
        device.write_config(4, &[0]);
        assert_eq!(*backend.mapped.lock(), [Some(5 << 32), None]);
    }

    #[test]
    fn a_command_that_ends_while_the_pin_is_disabled_or_the_vm_is_paused_still_interrupts() {
        let (device, backend, chipset) = device();
        let (channel, is_raised) =
            (CHANNELS_START + CHANNEL_SIZE, || chipset.irqs.lock().last() == Some(&(10, true)));
        device.write(channel + DATA, b"12345678");
        device.write(channel + COMMAND, &0x7_0002_u64.to_le_bytes());
        let request = ChannelRequest { code: 2, id: 7, operand: 0, input: b"12345678".into() };
        assert_eq!(*backend.requests.lock(), [(1, request)]);
        device.on_completion(2);
        assert!(!is_raised());

        assert_eq!(read(&device, channel + STATUS_OR_INTERRUPT), STATUS_RUNNING.to_le_bytes());
        device.write_config(5, &[4]);
        device.on_completion(2);
        assert!(!is_raised());
        device.write_config(5, &[0]);
        assert!(is_raised());
        [4, 0].into_iter().for_each(|bits| device.write_config(5, &[bits]));
        device.pause();
        device.on_completion(2);
        assert!(!is_raised());
        device.resume();
        assert!(is_raised());

        *backend.reply.lock() =
            Some(ChannelReply { status: 0, value: 9, output: b"abc".to_vec().into() });
        let words = [COMMAND, VALUE, OUTPUT_SIZE, DATA]
            .map(|register| u64::from_le_bytes(read(&device, channel + register)));
        assert_eq!(words, [0, 9, 3, 0x63_6261]);
    }
}
