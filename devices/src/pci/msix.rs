//! MSI-X: a function's capability, its table of vectors, and its pending bit array (PBA).

use serde::{Deserialize, Serialize};

use super::config::ConfigSpace;
use crate::Chipset;
use crate::bus::{read_bytes, write_bytes};

const PCI_CAP_ID_MSIX: u8 = 0x11;
// Bits in the upper byte of the capability's Message Control register.
const CONTROL_ENABLE: u8 = 0x80;
const CONTROL_MASK_ALL: u8 = 0x40;
/// The mask bit of an entry's Vector Control word.
const PCI_MSIX_ENTRY_CTRL_MASKBIT: u32 = 1;

/// A table entry, as little-endian words: Message Address, Message Upper Address, Message Data and
/// Vector Control.
type Entry = [[u8; 4]; 4];

/// The MSI-X state of one function. It is saved as it is, so its fields' names are a stored format.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Msix {
    entries: Vec<Entry>,
    /// One bit for each vector that fired while it was masked.
    pending: u64,
    /// The upper byte of Message Control.
    control: u8,
}

impl Msix {
    /// Adds an MSI-X capability to `config`, for at most 64 `vectors`. The table and the PBA are at
    /// the offsets `table` and `pending` in BAR 0.
    ///
    /// Returns the offset in `config` of the byte to pass to [`Self::set_control`].
    pub(crate) fn add_capability(
        config: &mut ConfigSpace,
        vectors: u16,
        table: u32,
        pending: u32,
    ) -> u64 {
        let body = [&(vectors - 1).to_le_bytes()[..], &table.to_le_bytes(), &pending.to_le_bytes()];
        config.add_capability(
            PCI_CAP_ID_MSIX,
            &body.concat(),
            &[0, CONTROL_ENABLE | CONTROL_MASK_ALL],
        ) + 1
    }

    /// Creates a table whose vectors are all masked, with MSI-X disabled.
    pub(crate) fn new(vectors: u16) -> Self {
        let masked = [0, 0, 0, PCI_MSIX_ENTRY_CTRL_MASKBIT].map(u32::to_le_bytes);
        Self { entries: vec![masked; vectors.into()], pending: 0, control: 0 }
    }

    pub(crate) fn vectors(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn is_enabled(&self) -> bool {
        self.control & CONTROL_ENABLE != 0
    }

    /// Raises `vector`, or leaves it pending if it is masked. Does nothing if there is no such
    /// vector, or if MSI-X is disabled.
    pub(crate) fn signal(&mut self, chipset: &dyn Chipset, vector: u16) {
        if usize::from(vector) < self.entries.len() && self.is_enabled() {
            self.pending |= 1 << vector;
            self.deliver_pending(chipset);
        }
    }

    /// Sends the message of each pending vector that is not masked.
    fn deliver_pending(&mut self, chipset: &dyn Chipset) {
        for (vector, entry) in self.entries.iter().enumerate() {
            let [low, high, data, vector_control] = entry.map(u32::from_le_bytes);
            let is_unmasked = self.control & (CONTROL_ENABLE | CONTROL_MASK_ALL) == CONTROL_ENABLE
                && vector_control & PCI_MSIX_ENTRY_CTRL_MASKBIT == 0;
            if is_unmasked && self.pending >> vector & 1 != 0 {
                self.pending &= !(1 << vector);
                chipset.send_msi(u64::from(high) << 32 | u64::from(low), data);
            }
        }
    }

    /// Stores the upper byte of Message Control, and delivers the vectors that it unmasks.
    pub(crate) fn set_control(&mut self, chipset: &dyn Chipset, control: u8) {
        self.control = control;
        self.deliver_pending(chipset);
    }

    pub(crate) fn read_table(&self, offset: u64, data: &mut [u8]) {
        read_bytes(self.entries.as_flattened().as_flattened(), offset, data);
    }

    /// Handles a write to the table, and delivers the vectors that it unmasks.
    pub(crate) fn write_table(&mut self, chipset: &dyn Chipset, offset: u64, data: &[u8]) {
        write_bytes(self.entries.as_flattened_mut().as_flattened_mut(), offset, data);
        self.deliver_pending(chipset);
    }

    pub(crate) fn read_pba(&self, offset: u64, data: &mut [u8]) {
        read_bytes(&self.pending.to_le_bytes(), offset, data);
    }
}
