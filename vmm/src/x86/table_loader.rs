//! The script by which firmware places the ACPI tables in memory of its choice, and corrects their
//! pointers and checksums. The format is that of QEMU's `hw/acpi/bios-linker-loader.c`.

use std::ops::Range;

use super::acpi::{self, TABLE_ALIGNMENT, Tables};
use crate::VmConfig;

const RSDP_FILE: &str = "etc/acpi/rsdp";
const TABLES_FILE: &str = "etc/acpi/tables";

const COMMAND_SIZE: usize = 128;
const FILE_NAME_SIZE: usize = 56;
const COMMAND_ALLOCATE: u32 = 1;
const COMMAND_ADD_POINTER: u32 = 2;
const COMMAND_ADD_CHECKSUM: u32 = 3;
const ZONE_HIGH: u8 = 1;
/// The BIOS's own segment, in which guests search for the RSDP.
const ZONE_FSEG: u8 = 2;

/// The offset of the checksum in a table's header.
const TABLE_CHECKSUM: usize = 9;
const RSDP_ALIGNMENT: usize = 16;
const RSDP_XSDT_ADDRESS: usize = 24;
/// The offset of each of the RSDP's two checksums, and the number of bytes that it covers.
const RSDP_CHECKSUMS: [(usize, usize); 2] = [(8, 20), (32, 36)];

#[derive(Default)]
struct Script(Vec<u8>);

impl Script {
    /// Appends a command, whose operands are `files`, 32-bit `numbers` and a `last` byte.
    fn push(&mut self, command: u32, files: &[&str], numbers: &[usize], last: u8) {
        let end = self.0.len() + COMMAND_SIZE;
        self.0.extend(command.to_le_bytes());
        for name in files {
            self.0.extend(name.bytes().chain([0; FILE_NAME_SIZE]).take(FILE_NAME_SIZE));
        }
        self.0.extend(
            numbers.iter().flat_map(|number| acpi::narrow::<u32>(*number as u64).to_le_bytes()),
        );
        self.0.push(last);
        self.0.resize(end, 0);
    }

    /// Has the checksum at `offset` of `file` computed over `covered`. OVMF needs it to start as 0.
    fn add_checksum(&mut self, file: &str, bytes: &mut [u8], offset: usize, covered: Range<usize>) {
        bytes[offset] = 0;
        self.push(COMMAND_ADD_CHECKSUM, &[file], &[offset, covered.start, covered.len()], 0);
    }
}

/// Returns the files of fw_cfg that hold the tables and the script.
pub(super) fn files(config: &VmConfig) -> [(&'static str, Vec<u8>); 3] {
    let (Tables { mut bytes, linked, mut root }, mut script) =
        (acpi::tables(config, 0), Script::default());
    script.push(COMMAND_ALLOCATE, &[RSDP_FILE], &[RSDP_ALIGNMENT], ZONE_FSEG);
    script.push(COMMAND_ALLOCATE, &[TABLES_FILE], &[TABLE_ALIGNMENT], ZONE_HIGH);
    for (table, pointers) in linked {
        for (offset, size) in pointers {
            script.push(COMMAND_ADD_POINTER, &[TABLES_FILE; 2], &[table.start + offset], size);
        }
        script.add_checksum(TABLES_FILE, &mut bytes, table.start + TABLE_CHECKSUM, table);
    }
    script.push(COMMAND_ADD_POINTER, &[RSDP_FILE, TABLES_FILE], &[RSDP_XSDT_ADDRESS], 8);
    for (offset, size) in RSDP_CHECKSUMS {
        script.add_checksum(RSDP_FILE, &mut root, offset, 0..size);
    }
    [(RSDP_FILE, root), (TABLES_FILE, bytes), ("etc/table-loader", script.0)]
}
