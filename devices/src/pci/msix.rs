//! A function's table of message-signalled interrupts.

use serde::{Deserialize, Serialize};

use super::ConfigSpace;
use crate::Chipset;
use crate::bus::{read_bytes, write_bytes};

const CAPABILITY: u8 = 0x11;
const ENABLED: u8 = 0x80;
const ALL_MASKED: u8 = 0x40;

/// Four words: the address's halves, the data, and 1 if it is masked.
type Entry = [[u8; 4]; 4];

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Msix {
    entries: Vec<Entry>,
    /// One bit for each vector that fired while it was masked.
    pending: u64,
    /// The upper byte of the capability's control word.
    control: u8,
}

impl Msix {
    /// Adds the capability for up to 64 `vectors`, whose table and pending bits are at these
    /// offsets of the function's range. Returns the offset of what [`Self::set_control`] takes.
    pub(crate) fn announce(
        config: &mut ConfigSpace,
        vectors: u16,
        table: u32,
        pending: u32,
    ) -> u64 {
        let body = [&(vectors - 1).to_le_bytes()[..], &table.to_le_bytes(), &pending.to_le_bytes()];
        config.add_capability(CAPABILITY, &body.concat(), &[0, ENABLED | ALL_MASKED]) + 1
    }

    pub(crate) fn new(vectors: u16) -> Self {
        let masked = [0, 0, 0, 1].map(u32::to_le_bytes);
        Self { entries: vec![masked; vectors.into()], pending: 0, control: 0 }
    }

    pub(crate) fn vectors(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn signal(&mut self, chipset: &dyn Chipset, vector: u16) {
        if usize::from(vector) < self.entries.len() && self.control & ENABLED != 0 {
            self.pending |= 1 << vector;
            self.deliver(chipset);
        }
    }

    fn deliver(&mut self, chipset: &dyn Chipset) {
        for (vector, entry) in self.entries.iter().enumerate() {
            let [low, high, data, masked] = entry.map(u32::from_le_bytes);
            let open = self.control & (ENABLED | ALL_MASKED) == ENABLED && masked & 1 == 0;
            if open && self.pending >> vector & 1 != 0 {
                self.pending &= !(1 << vector);
                chipset.send_msi(u64::from(high) << 32 | u64::from(low), data);
            }
        }
    }

    pub(crate) fn set_control(&mut self, chipset: &dyn Chipset, control: u8) {
        self.control = control;
        self.deliver(chipset);
    }

    pub(crate) fn read_table(&self, offset: u64, data: &mut [u8]) {
        read_bytes(self.entries.as_flattened().as_flattened(), offset, data);
    }

    pub(crate) fn write_table(&mut self, chipset: &dyn Chipset, offset: u64, data: &[u8]) {
        write_bytes(self.entries.as_flattened_mut().as_flattened_mut(), offset, data);
        self.deliver(chipset);
    }

    pub(crate) fn read_pending(&self, offset: u64, data: &mut [u8]) {
        read_bytes(&self.pending.to_le_bytes(), offset, data);
    }
}
