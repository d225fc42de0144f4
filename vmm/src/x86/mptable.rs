//! The table of Intel's MultiProcessor Specification 1.4, in which a kernel that is booted with
//! `acpi=off` finds its vCPUs and the I/O APIC.

use super::acpi::narrow;
use super::smbios::checksum;
use super::{IO_APIC, LOCAL_APIC};

const REVISION: u8 = 4;
const FLOATING_POINTER_SIZE: u64 = 16;
const HEADER_SIZE: u64 = 44;

// The types of entries.
const MP_PROCESSOR: u8 = 0;
const MP_BUS: u8 = 1;
const MP_IOAPIC: u8 = 2;
const MP_INTSRC: u8 = 3;
const MP_LINTSRC: u8 = 4;

const ENABLED: u8 = 1;
const CPU_BOOTPROCESSOR: u8 = 2;
const APIC_VERSION: u8 = 0x14;
// The types of interrupts.
const MP_INT: u8 = 0;
const MP_NMI: u8 = 1;
const MP_EXTINT: u8 = 3;
const ALL_APICS: u8 = 0xff;
/// The id of the ISA bus. PCI has the bus number 0.
const ISA_BUS: u8 = 1;

/// Returns the floating pointer and then the table, laid out for `address`.
pub(super) fn table(vcpus: u32, address: u64) -> Vec<u8> {
    let io_apic_id: u8 = narrow(vcpus);
    let mut entries = Vec::from_iter((0..io_apic_id).map(|id| {
        let flags = if id == 0 { ENABLED | CPU_BOOTPROCESSOR } else { ENABLED };
        [&[MP_PROCESSOR, id, APIC_VERSION, flags][..], &[0; 16]].concat()
    }));
    entries.push([&[MP_BUS, 0][..], b"PCI   "].concat());
    entries.push([&[MP_BUS, ISA_BUS][..], b"ISA   "].concat());
    entries.push([[MP_IOAPIC, io_apic_id, APIC_VERSION, ENABLED], IO_APIC.to_le_bytes()].concat());
    // KVM wires each ISA line to the pin of the same number.
    entries
        .extend((0..16).map(|line| vec![MP_INTSRC, MP_INT, 0, 0, ISA_BUS, line, io_apic_id, line]));
    entries.push(vec![MP_LINTSRC, MP_EXTINT, 0, 0, ISA_BUS, 0, 0, 0]);
    entries.push(vec![MP_LINTSRC, MP_NMI, 0, 0, ISA_BUS, 0, ALL_APICS, 1]);

    let (count, entries) = (narrow::<u16>(entries.len() as u64), entries.concat());
    let header: [&[u8]; _] = [
        b"PCMP",
        &narrow::<u16>(HEADER_SIZE + entries.len() as u64).to_le_bytes(),
        &[REVISION, 0],
        b"BRICK   BRICKVM     ",
        &[0; 6], // no table of the OEM's
        &count.to_le_bytes(),
        &LOCAL_APIC.to_le_bytes(),
        &[0; 4], // no extended entries
    ];
    let mut table = [header.concat(), entries].concat();
    table[7] = checksum(&table);
    let table_address = narrow::<u32>(address + FLOATING_POINTER_SIZE).to_le_bytes();
    let mut pointer = [&b"_MP_"[..], &table_address, &[1, REVISION], &[0; 6]].concat();
    pointer[10] = checksum(&pointer);
    [pointer, table].concat()
}
