//! A PCI function's configuration space: a type 0 header, and a list of capabilities.

use std::ops::Range;

use crate::bus::read_bytes;

const PCI_CFG_SPACE_SIZE: usize = 256;
const PCI_STD_HEADER_SIZEOF: u8 = 64;
/// The id and the next pointer that start each capability.
const CAPABILITY_HEADER_SIZE: usize = 2;

const PCI_VENDOR_ID: usize = 0x00;
pub(crate) const PCI_COMMAND: usize = 0x04;
const PCI_STATUS: usize = 0x06;
const PCI_CLASS_REVISION: usize = 0x08;
const PCI_BASE_ADDRESS_0: usize = 0x10;
const PCI_BASE_ADDRESS_2: usize = 0x18;
pub(super) const PCI_SUBSYSTEM_VENDOR_ID: usize = 0x2c;
const PCI_CAPABILITY_LIST: usize = 0x34;
const PCI_INTERRUPT_LINE: usize = 0x3c;

const PCI_COMMAND_MEMORY: u8 = 0x02;
const PCI_COMMAND_MASTER: u8 = 0x04;
/// The low bits of a BAR that has 64 bits, and is prefetchable.
const BAR_64_PREFETCH: u64 = 0x0c;
const PCI_STATUS_CAP_LIST: u8 = 0x10;
const PCI_STATUS_INTERRUPT: u8 = 0x08;
/// `PCI_COMMAND_INTX_DISABLE`, in the register's upper byte.
const INTX_DISABLE: u8 = 0x04;
const PIN_INTA: u8 = 1;

/// The registers by which the guest chooses a driver for a function.
pub(crate) struct Identity {
    pub(crate) vendor: u16,
    pub(crate) device: u16,
    /// The base class, the subclass and the programming interface, a byte each.
    pub(crate) class: u32,
    pub(crate) revision: u8,
}

/// The contents of a configuration space, with a write mask.
pub(crate) struct ConfigSpace {
    bytes: [u8; PCI_CFG_SPACE_SIZE],
    /// The bits that the guest can change.
    writable: [u8; PCI_CFG_SPACE_SIZE],
    /// The offset of the pointer that will link the next capability into the list.
    next_pointer: usize,
    /// The offset at which the next capability will go.
    next_capability: u8,
}

impl ConfigSpace {
    pub(crate) fn new(identity: &Identity) -> Self {
        let mut space = Self {
            bytes: [0; PCI_CFG_SPACE_SIZE],
            writable: [0; PCI_CFG_SPACE_SIZE],
            next_pointer: PCI_CAPABILITY_LIST,
            next_capability: PCI_STD_HEADER_SIZEOF,
        };
        let ids = [identity.vendor, identity.device].map(u16::to_le_bytes);
        space.define(PCI_VENDOR_ID, ids.as_flattened(), &[]);
        space.define(
            PCI_CLASS_REVISION,
            &(identity.class << 8 | u32::from(identity.revision)).to_le_bytes(),
            &[],
        );
        space.define(PCI_SUBSYSTEM_VENDOR_ID, ids.as_flattened(), &[]);
        space
    }

    /// Sets the initial `value` of the register at `offset`, and the mask of its `writable` bits.
    pub(super) fn define(&mut self, offset: usize, value: &[u8], writable: &[u8]) {
        self.bytes[offset..][..value.len()].copy_from_slice(value);
        self.writable[offset..][..writable.len()].copy_from_slice(writable);
    }

    /// Adds BAR 0, a 32-bit memory BAR at `address`. `size` must be a power of two.
    pub(crate) fn add_bar(&mut self, address: u32, size: u32) {
        self.define(PCI_BASE_ADDRESS_0, &address.to_le_bytes(), &size.wrapping_neg().to_le_bytes());
        self.define(PCI_COMMAND, &[0], &[PCI_COMMAND_MEMORY | PCI_COMMAND_MASTER]);
    }

    /// Adds BAR 2, for memory that is like RAM, at `address`. `size` must be a power of two.
    pub(crate) fn add_memory_bar(&mut self, address: u64, size: u64) {
        self.define(
            PCI_BASE_ADDRESS_2,
            &(address | BAR_64_PREFETCH).to_le_bytes(),
            &size.wrapping_neg().to_le_bytes(),
        );
    }

    /// Returns the guest address of BAR 2, or `None` while memory decoding is disabled.
    pub(crate) fn memory_bar(&self) -> Option<u64> {
        let bar =
            u64::from_le_bytes(std::array::from_fn(|index| self.bytes[PCI_BASE_ADDRESS_2 + index]));
        (self.bytes[PCI_COMMAND] & PCI_COMMAND_MEMORY != 0).then_some(bar & !BAR_64_PREFETCH)
    }

    /// Gives the function the pin INTA, which is wired to the interrupt `line`.
    pub(crate) fn add_interrupt_pin(&mut self, line: u8) {
        self.define(PCI_INTERRUPT_LINE, &[line, PIN_INTA], &[0xff]);
        self.define(PCI_COMMAND + 1, &[0], &[INTX_DISABLE]);
    }

    /// Returns whether the guest has forbidden the function to assert its pin.
    pub(crate) fn is_intx_disabled(&self) -> bool {
        self.bytes[PCI_COMMAND + 1] & INTX_DISABLE != 0
    }

    /// Shows in the status register whether the function has an interrupt pending for its pin.
    pub(crate) fn set_interrupt_status(&mut self, is_pending: bool) {
        self.bytes[PCI_STATUS] &= !PCI_STATUS_INTERRUPT;
        self.bytes[PCI_STATUS] |= if is_pending { PCI_STATUS_INTERRUPT } else { 0 };
    }

    /// Appends a capability, and returns the offset of its `body`. `writable` is the body's write
    /// mask.
    pub(crate) fn add_capability(&mut self, id: u8, body: &[u8], writable: &[u8]) -> u64 {
        let start = self.next_capability;
        self.bytes[PCI_STATUS] |= PCI_STATUS_CAP_LIST;
        self.bytes[self.next_pointer] = start;
        self.bytes[usize::from(start)] = id;
        self.define(usize::from(start) + CAPABILITY_HEADER_SIZE, body, writable);
        self.next_pointer = usize::from(start) + 1;
        self.next_capability +=
            u8::try_from((CAPABILITY_HEADER_SIZE + body.len()).next_multiple_of(4))
                .expect("it is small");
        u64::from(start) + CAPABILITY_HEADER_SIZE as u64
    }

    /// Returns the guest addresses of BAR 0, or `None` while memory decoding is disabled.
    pub(crate) fn bar_range(&self) -> Option<Range<u64>> {
        let bar_register = |bytes: &[u8]| {
            u32::from_le_bytes(std::array::from_fn(|index| bytes[PCI_BASE_ADDRESS_0 + index]))
        };
        let (start, size) =
            (u64::from(bar_register(&self.bytes)), bar_register(&self.writable).wrapping_neg());
        (self.bytes[PCI_COMMAND] & PCI_COMMAND_MEMORY != 0)
            .then_some(start..start + u64::from(size))
    }

    pub(crate) fn read(&self, offset: u64, data: &mut [u8]) {
        read_bytes(&self.bytes, offset, data);
    }

    pub(crate) fn write(&mut self, offset: u64, data: &[u8]) {
        let targets = self
            .bytes
            .iter_mut()
            .zip(self.writable)
            .skip(offset.try_into().unwrap_or(PCI_CFG_SPACE_SIZE));
        for ((byte, writable), new) in targets.zip(data) {
            *byte = *byte & !writable | new & writable;
        }
    }

    /// Returns the whole space. Passing it to [`Self::write`] restores it.
    pub(crate) fn bytes(&self) -> Vec<u8> {
        self.bytes.to_vec()
    }
}
