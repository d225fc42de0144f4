//! A function's 256 bytes of configuration space.

use std::ops::Range;

use crate::bus::read_bytes;

const SIZE: usize = 256;
const COMMAND: usize = 0x04;
const STATUS: usize = 0x06;
const BAR: usize = 0x10;
const SUBSYSTEM: usize = 0x2c;
const FIRST_CAPABILITY: usize = 0x34;

const MEMORY_ENABLED: u8 = 0x02;
const BUS_MASTER: u8 = 0x04;
const HAS_CAPABILITIES: u8 = 0x10;

pub(crate) struct Identity {
    pub(crate) vendor: u16,
    pub(crate) device: u16,
    pub(crate) class: u32,
    pub(crate) revision: u8,
}

pub(crate) struct ConfigSpace {
    bytes: [u8; SIZE],
    /// The bits that the guest can change.
    writable: [u8; SIZE],
    /// Where the pointer to the next capability goes, and where that capability does.
    link: usize,
    end: u8,
}

impl ConfigSpace {
    pub(crate) fn new(identity: &Identity) -> Self {
        let mut space =
            Self { bytes: [0; SIZE], writable: [0; SIZE], link: FIRST_CAPABILITY, end: 0x40 };
        let ids = [identity.vendor, identity.device].map(u16::to_le_bytes);
        space.define(0, ids.as_flattened(), &[]);
        space.define(8, &(identity.class << 8 | u32::from(identity.revision)).to_le_bytes(), &[]);
        space.define(SUBSYSTEM, ids.as_flattened(), &[]);
        space
    }

    fn define(&mut self, offset: usize, value: &[u8], writable: &[u8]) {
        self.bytes[offset..][..value.len()].copy_from_slice(value);
        self.writable[offset..][..writable.len()].copy_from_slice(writable);
    }

    /// Gives the function its one memory range. `size` is a power of two.
    pub(crate) fn add_bar(&mut self, address: u32, size: u32) {
        self.define(BAR, &address.to_le_bytes(), &size.wrapping_neg().to_le_bytes());
        self.define(COMMAND, &[0], &[MEMORY_ENABLED | BUS_MASTER]);
    }

    /// Appends a capability, and returns the offset of its `body`.
    pub(crate) fn add_capability(&mut self, id: u8, body: &[u8], writable: &[u8]) -> u64 {
        let start = self.end;
        self.bytes[STATUS] |= HAS_CAPABILITIES;
        self.bytes[self.link] = start;
        self.bytes[usize::from(start)] = id;
        self.define(usize::from(start) + 2, body, writable);
        self.link = usize::from(start) + 1;
        self.end += u8::try_from((2 + body.len()).next_multiple_of(4)).expect("it is small");
        u64::from(start) + 2
    }

    pub(crate) fn range(&self) -> Option<Range<u64>> {
        let word =
            |bytes: &[u8]| u32::from_le_bytes(std::array::from_fn(|index| bytes[BAR + index]));
        let (start, size) = (u64::from(word(&self.bytes)), word(&self.writable).wrapping_neg());
        (self.bytes[COMMAND] & MEMORY_ENABLED != 0).then_some(start..start + u64::from(size))
    }

    pub(crate) fn read(&self, offset: u64, data: &mut [u8]) {
        read_bytes(&self.bytes, offset, data);
    }

    pub(crate) fn write(&mut self, offset: u64, data: &[u8]) {
        let targets =
            self.bytes.iter_mut().zip(self.writable).skip(offset.try_into().unwrap_or(SIZE));
        for ((byte, writable), new) in targets.zip(data) {
            *byte = *byte & !writable | new & writable;
        }
    }

    /// Writing these back restores it.
    pub(crate) fn bytes(&self) -> Vec<u8> {
        self.bytes.to_vec()
    }
}
