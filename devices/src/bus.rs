//! Finds the device at a port or address.

use std::ops::Range;
use std::sync::Arc;

/// Registers that a guest reads and writes. Any offset and any size may come.
pub trait BusDevice: Send + Sync {
    /// Fills `data`, which starts as all ones, from `offset` on.
    fn read(&self, offset: u64, data: &mut [u8]);

    /// Takes `data` at `offset`.
    fn write(&self, offset: u64, data: &[u8]);
}

/// One address space. Where there is no device, reads give all ones and writes vanish.
#[derive(Default)]
pub struct Bus(Vec<(Range<u64>, Arc<dyn BusDevice>)>);

impl Bus {
    /// Puts `device` at `range`.
    pub fn attach(&mut self, range: Range<u64>, device: Arc<dyn BusDevice>) {
        self.0.push((range, device));
    }

    fn find(&self, address: u64) -> Option<(u64, &dyn BusDevice)> {
        let (range, device) = self.0.iter().find(|(range, _)| range.contains(&address))?;
        Some((address - range.start, &**device))
    }

    /// A guest's read.
    pub fn read(&self, address: u64, data: &mut [u8]) {
        data.fill(0xff);
        if let Some((offset, device)) = self.find(address) {
            device.read(offset, data);
        }
    }

    /// A guest's write.
    pub fn write(&self, address: u64, data: &[u8]) {
        if let Some((offset, device)) = self.find(address) {
            device.write(offset, data);
        }
    }
}

fn index(offset: u64) -> usize {
    offset.try_into().unwrap_or(usize::MAX)
}

/// Reads from `registers` as far as they go.
pub(crate) fn read_bytes(registers: &[u8], offset: u64, data: &mut [u8]) {
    data.iter_mut().zip(registers.iter().skip(index(offset))).for_each(|(to, from)| *to = *from);
}

/// Writes to `registers` as far as they go.
pub(crate) fn write_bytes(registers: &mut [u8], offset: u64, data: &[u8]) {
    registers.iter_mut().skip(index(offset)).zip(data).for_each(|(to, from)| *to = *from);
}
