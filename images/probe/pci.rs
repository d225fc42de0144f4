//! The configuration space of function 0 of each device on PCI bus 0, through configuration
//! mechanism #1 of the PCI Local Bus Specification.

use crate::port;

/// The number of slots on a bus. Slot 0 holds the host bridge.
pub const SLOTS: u32 = 32;

const CONFIG_ADDRESS: u16 = 0xcf8;
const CONFIG_DATA: u16 = 0xcfc;
const CONFIG_ENABLE: u32 = 1 << 31;
const SLOT_SHIFT: u32 = 11;

// The offsets of registers in a type 0 header.
const VENDOR_AND_DEVICE_ID: u32 = 0x00;
const COMMAND: u32 = 0x04;
const BAR0: u32 = 0x10;
const BAR2: u32 = 0x18;

const COMMAND_MEMORY: u32 = 1 << 1;
const COMMAND_BUS_MASTER: u32 = 1 << 2;
/// The low bits of a memory BAR, which are flags and not part of the address.
const BAR_FLAGS: u32 = 0xf;

fn select(slot: u32, offset: u32) {
    port::outl(CONFIG_ADDRESS, CONFIG_ENABLE | slot << SLOT_SHIFT | offset);
}

fn read(slot: u32, offset: u32) -> u32 {
    select(slot, offset);
    port::inl(CONFIG_DATA)
}

fn write(slot: u32, offset: u32, value: u32) {
    select(slot, offset);
    port::outl(CONFIG_DATA, value);
}

pub fn vendor_id(slot: u32) -> u16 {
    read(slot, VENDOR_AND_DEVICE_ID) as u16
}

pub fn device_id(slot: u32) -> u16 {
    (read(slot, VENDOR_AND_DEVICE_ID) >> 16) as u16
}

/// Returns the address that the VMM has assigned to the device's first BAR, which is below 4 GiB.
pub fn bar0(slot: u32) -> usize {
    (read(slot, BAR0) & !BAR_FLAGS) as usize
}

/// Returns the address of the device's third BAR, which has 64 bits.
pub fn bar2(slot: u32) -> usize {
    (read(slot, BAR2 + 4) as usize) << 32 | (read(slot, BAR2) & !BAR_FLAGS) as usize
}

/// Lets the device respond to accesses to its BARs, and access RAM.
pub fn enable(slot: u32) {
    write(slot, COMMAND, COMMAND_MEMORY | COMMAND_BUS_MASTER);
}

/// Returns one bit for each slot that has a device.
pub fn occupied_slots() -> u32 {
    (1..SLOTS).filter(|slot| vendor_id(*slot) != u16::MAX).map(|slot| 1 << slot).sum()
}

/// Gives up the devices that the VMM wants to unplug, as a guest's ACPI method would. Returns one bit
/// for each of their slots.
pub fn eject_requested() -> u32 {
    const REQUESTED: u16 = 0xae04;
    const EJECT: u16 = 0xae08;
    let slots = port::inl(REQUESTED);
    port::outl(EJECT, slots);
    slots
}
