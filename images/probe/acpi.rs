//! Finds the vCPUs in the ACPI tables. The offsets are those of ACPI 6.5, section 5.2.

use crate::machine::{self, peek};

const HEADER: usize = 36;
const LOCAL_APIC: u8 = 0;
const ENABLED: u32 = 1;

fn end_of(table: usize) -> usize {
    table + peek::<u32>(table + 4) as usize
}

fn find_madt(rsdp: usize) -> Option<usize> {
    let has_xsdt = peek::<u8>(rsdp + 15) >= 2;
    let width = if has_xsdt { 8 } else { 4 };
    let pointer = |at| if has_xsdt { peek(at) } else { peek::<u32>(at) as usize };
    let root = pointer(rsdp + if has_xsdt { 24 } else { 16 });
    machine::map_memory(root + 1);
    let mut tables = (root + HEADER..end_of(root)).step_by(width).map(pointer);
    tables.find(|table| peek::<[u8; 4]>(*table) == *b"APIC")
}

/// The APIC ids of all vCPUs, or none if the loader passed no `rsdp`.
pub fn apic_ids(rsdp: usize) -> impl Iterator<Item = u8> {
    let madt = if rsdp == 0 { None } else { find_madt(rsdp) };
    madt.into_iter().flat_map(|madt| {
        let next = move |entry: &usize| {
            Some(entry + usize::from(peek::<u8>(entry + 1))).filter(|next| *next < end_of(madt))
        };
        core::iter::successors(Some(madt + HEADER + 8), next)
            .filter(|entry| peek::<u8>(*entry) == LOCAL_APIC)
            .filter(|entry| peek::<u32>(entry + 4) & ENABLED != 0)
            .map(|entry| peek(entry + 3))
    })
}
