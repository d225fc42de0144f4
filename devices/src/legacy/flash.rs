//! The flash chip that holds UEFI's variables. It has those of Intel's CFI commands that OVMF uses
//! (`OvmfPkg/QemuFlashFvbServicesRuntimeDxe/QemuFlash.c`).
//!
//! The chip's contents are part of its saved state, so they travel with the VM. Each change is also
//! written to a file, from which the VM's next start takes them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::bus::{read_bytes, write_bytes};
use crate::{BusDevice, Device, DeviceState, Disk, StateError};

const STATE_VERSION: u32 = 1;

/// The unit of erasing.
const BLOCK_SIZE: usize = 4096;
const ERASED: u8 = 0xff;

const CMD_PROGRAM: u8 = 0x10;
const CMD_PROGRAM_ALTERNATE: u8 = 0x40;
const CMD_ERASE: u8 = 0x20;
const CMD_ERASE_CONFIRM: u8 = 0xd0;
const CMD_CLEAR_STATUS: u8 = 0x50;
const CMD_READ_STATUS: u8 = 0x70;

const STATUS_READY: u8 = 0x80;

/// The read-only memory through which the guest reads the chip without exits.
pub trait FlashWindow: Send + Sync {
    /// Puts `bytes` at `offset` into the memory.
    fn store(&self, offset: usize, bytes: &[u8]);

    /// Maps or unmaps the memory. While it is unmapped, the guest's reads reach the bus.
    fn set_mapped(&self, is_mapped: bool);
}

/// What the chip does with the next access. In all modes but the first, a read returns the status.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Mode {
    ReadArray,
    ReadStatus,
    Program,
    Erase,
}

struct State {
    contents: Vec<u8>,
    mode: Mode,
    status: u8,
    /// Whether the file may differ from `contents`.
    is_file_stale: bool,
}

#[derive(Serialize, Deserialize)]
struct SavedState {
    /// The blocks that are not erased, by number.
    blocks: BTreeMap<usize, ByteBuf>,
    mode: Mode,
    status: u8,
}

/// A flash chip.
pub struct Flash {
    state: Mutex<State>,
    file: Option<Arc<Disk>>,
    window: Box<dyn FlashWindow>,
}

impl Flash {
    /// Creates an erased chip, whose `size` is whole blocks of 4 KiB. `file` gets all changes, and must
    /// be locked whenever the machine runs.
    pub fn new(size: usize, file: Option<Arc<Disk>>, window: Box<dyn FlashWindow>) -> Self {
        let contents = vec![ERASED; size];
        let state =
            State { contents, mode: Mode::ReadArray, status: STATUS_READY, is_file_stale: false };
        Self { state: state.into(), file, window }
    }

    /// Ends any command, and fills the window anew. Unlike other devices, the chip keeps its contents
    /// when the machine is reset, unless it is given new `contents`.
    pub fn reset(&self, contents: Option<&[u8]>) {
        let mut state = self.state.lock();
        write_bytes(&mut state.contents, 0, contents.unwrap_or_default());
        self.window.store(0, &state.contents);
        self.set_mode(&mut state, Mode::ReadArray);
    }

    fn set_mode(&self, state: &mut State, mode: Mode) {
        if (state.mode == Mode::ReadArray) != (mode == Mode::ReadArray) {
            self.window.set_mapped(mode == Mode::ReadArray);
        }
        state.mode = mode;
    }

    fn write_file(&self, state: &mut State, bytes: Range<usize>) {
        let Some(file) = &self.file else { return };
        if let Err(error) = file.write(bytes.start as u64, &state.contents[bytes])
            && !std::mem::replace(&mut state.is_file_stale, true)
        {
            log::warn!("cannot save the UEFI variables in {:?}: {error}", file.path());
        }
    }

    /// Changes the contents from `start` on to `bytes`, as far as the chip goes.
    fn change(&self, state: &mut State, start: usize, bytes: &[u8]) {
        let Some(rest) = state.contents.get_mut(start..) else { return };
        let bytes = &bytes[..bytes.len().min(rest.len())];
        rest[..bytes.len()].copy_from_slice(bytes);
        self.window.store(start, bytes);
        self.write_file(state, start..start + bytes.len());
        state.status |= STATUS_READY;
    }
}

impl BusDevice for Flash {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let state = self.state.lock();
        match state.mode {
            Mode::ReadArray => read_bytes(&state.contents, offset, data),
            _ => data.fill(state.status),
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        let (Ok(offset), Some(&command)) = (usize::try_from(offset), data.first()) else { return };
        let state = &mut *self.state.lock();
        let mode = match (state.mode, command) {
            (Mode::Program, _) => {
                self.change(state, offset, data);
                Mode::ReadStatus
            }
            (Mode::Erase, CMD_ERASE_CONFIRM) => {
                self.change(state, offset / BLOCK_SIZE * BLOCK_SIZE, &[ERASED; BLOCK_SIZE]);
                Mode::ReadStatus
            }
            (_, CMD_PROGRAM | CMD_PROGRAM_ALTERNATE) => Mode::Program,
            (_, CMD_ERASE) => Mode::Erase,
            (_, CMD_READ_STATUS) => Mode::ReadStatus,
            // OVMF takes the chip for flash only if this clears the ready bit too.
            (_, CMD_CLEAR_STATUS) => {
                state.status = 0;
                Mode::ReadArray
            }
            _ => Mode::ReadArray,
        };
        self.set_mode(state, mode);
    }
}

impl Device for Flash {
    fn resume(&self) {
        let state = &mut *self.state.lock();
        if std::mem::take(&mut state.is_file_stale) {
            self.write_file(state, 0..state.contents.len());
        }
    }

    fn save(&self) -> DeviceState {
        let State { contents, mode, status, .. } = &*self.state.lock();
        let blocks = contents.chunks(BLOCK_SIZE).enumerate();
        let blocks = blocks.filter(|(_, block)| **block != [ERASED; BLOCK_SIZE]);
        let blocks = blocks.map(|(index, block)| (index, block.to_vec().into())).collect();
        DeviceState::new(STATE_VERSION, &SavedState { blocks, mode: *mode, status: *status })
    }

    /// The window is guest RAM, which has been restored already.
    fn restore(&self, state: &DeviceState) -> Result<(), StateError> {
        let SavedState { blocks, mode, status } = state.decode(STATE_VERSION)?;
        let state = &mut *self.state.lock();
        state.contents.fill(ERASED);
        for (index, saved) in blocks {
            let block = state.contents.chunks_mut(BLOCK_SIZE).nth(index);
            let block = block.filter(|block| block.len() == saved.len());
            block.ok_or(StateError::invalid("it is of another chip"))?.copy_from_slice(&saved);
        }
        // Another VMM may still have the file, so it is written only when the guest runs here.
        (state.status, state.is_file_stale) = (status, true);
        self.set_mode(state, mode);
        Ok(())
    }
}

/// A window that shows nothing.
#[cfg(any(test, feature = "fuzzing"))]
impl FlashWindow for () {
    fn store(&self, _: usize, _: &[u8]) {}

    fn set_mapped(&self, _: bool) {}
}

#[cfg(test)]
mod tests {
    use disk_path::DiskFormat;

    use super::*;
    use crate::testing::read;

    #[test]
    fn changes_reach_the_file_at_once_and_a_restored_state_only_when_the_guest_runs() {
        let folder = tempfile::tempdir().unwrap();
        let [(flash, path), (other, other_path)] = ["a", "b"].map(|name| {
            let path = folder.path().join(name);
            let file = Disk::create(&path, 8192, DiskFormat::Raw, None).unwrap();
            let flash = Flash::new(8192, Some(file.into()), Box::new(()));
            flash.reset(Some(&[0; 8192]));
            (flash, path)
        });
        for byte in [CMD_ERASE, CMD_ERASE_CONFIRM, CMD_PROGRAM, CMD_ERASE] {
            flash.write(4097, &[byte]);
        }
        assert_eq!(read(&flash, 0), [STATUS_READY]);
        flash.write(0, &[0xff]);
        assert_eq!(read(&flash, 4095), [0, ERASED, CMD_ERASE, ERASED]);
        let written = std::fs::read(path).unwrap();
        assert_eq!(written[4095..4099], [0, ERASED, CMD_ERASE, ERASED]);

        other.restore(&flash.save()).unwrap();
        assert!(std::fs::read(&other_path).unwrap() == [0; 8192]);
        other.resume();
        assert!(std::fs::read(&other_path).unwrap() == written);
    }
}
