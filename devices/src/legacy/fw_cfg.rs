//! QEMU's firmware configuration device, from which firmware reads the machine's description. See
//! `docs/specs/fw_cfg.rst` in QEMU. There is no DMA interface, because no item is large.

use std::collections::BTreeMap;
use std::ops::Range;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::bus::read_bytes;
use crate::{BusDevice, Device, DeviceState, StateError};

const STATE_VERSION: u32 = 1;

const SELECTOR_PORT: u64 = 0;
const DATA_PORT: u64 = 1;

const FW_CFG_SIGNATURE: u16 = 0x00;
const FW_CFG_ID: u16 = 0x01;
const FW_CFG_FILE_DIR: u16 = 0x19;
const FW_CFG_FILE_FIRST: u16 = 0x20;
/// The feature bit of the port interface.
const FW_CFG_VERSION: u32 = 1;
const FW_CFG_MAX_FILE_PATH: usize = 56;

/// The saved state. It has the items, so that firmware which is half way through reading them finds
/// the same ones in another release.
#[derive(Default, Serialize, Deserialize)]
struct State {
    items: BTreeMap<u16, ByteBuf>,
    selector: u16,
    offset: u64,
}

/// The fw_cfg device. It has no items until they are set.
#[derive(Default)]
pub struct FwCfg(Mutex<State>);

impl FwCfg {
    /// The selector port and the data port.
    pub const PORTS: Range<u64> = 0x510..0x512;

    /// Replaces all items with the `numbered` ones, which have fixed selectors, and the named `files`.
    pub fn set_items(&self, numbered: Vec<(u16, Vec<u8>)>, files: Vec<(&str, Vec<u8>)>) {
        let size = |count: usize| u32::try_from(count).expect("items are small").to_be_bytes();
        let (mut items, mut directory) = (numbered, size(files.len()).to_vec());
        for (selector, (name, contents)) in (FW_CFG_FILE_FIRST..).zip(files) {
            // `struct FWCfgFile`
            directory
                .extend([&size(contents.len())[..], &selector.to_be_bytes(), &[0; 2]].concat());
            directory
                .extend(name.bytes().chain([0; FW_CFG_MAX_FILE_PATH]).take(FW_CFG_MAX_FILE_PATH));
            items.push((selector, contents));
        }
        items.extend([
            (FW_CFG_SIGNATURE, b"QEMU".to_vec()),
            (FW_CFG_ID, FW_CFG_VERSION.to_le_bytes().to_vec()),
            (FW_CFG_FILE_DIR, directory),
        ]);
        self.0.lock().items = items.into_iter().map(|(key, bytes)| (key, bytes.into())).collect();
    }
}

impl BusDevice for FwCfg {
    /// A string instruction arrives as one long read. Beyond an item's end, there are zeros.
    fn read(&self, port: u64, data: &mut [u8]) {
        data.fill(0);
        if port == DATA_PORT {
            let State { items, selector, offset } = &mut *self.0.lock();
            read_bytes(items.get(selector).map_or(&[], |item| item), *offset, data);
            *offset = offset.saturating_add(data.len() as u64);
        }
    }

    fn write(&self, port: u64, data: &[u8]) {
        if let (SELECTOR_PORT, Ok(selector)) = (port, data.try_into()) {
            let mut state = self.0.lock();
            (state.selector, state.offset) = (u16::from_le_bytes(selector), 0);
        }
    }
}

impl Device for FwCfg {
    fn save(&self) -> DeviceState {
        DeviceState::new(STATE_VERSION, &*self.0.lock())
    }

    fn restore(&self, state: &DeviceState) -> Result<(), StateError> {
        *self.0.lock() = state.decode(STATE_VERSION)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::read;

    #[test]
    fn a_file_is_found_in_the_directory_and_read_on_after_a_restore() {
        let (device, restored) = (FwCfg::default(), FwCfg::default());
        device.set_items(Vec::new(), vec![("a", vec![]), ("etc/b", vec![1, 2, 3])]);
        device.write(SELECTOR_PORT, &FW_CFG_FILE_DIR.to_le_bytes());
        let directory: [u8; 4 + 2 * 64] = read(&device, DATA_PORT);
        assert!(directory[68..].starts_with(b"\0\0\0\x03\0\x21\0\0etc/b\0"));
        device.write(SELECTOR_PORT, &[0x21, 0]);
        assert_eq!(read(&device, DATA_PORT), [1]);
        restored.restore(&device.save()).unwrap();
        assert_eq!(read(&restored, DATA_PORT), [2, 3, 0]);
    }
}
