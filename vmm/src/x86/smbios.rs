//! The SMBIOS tables (DMTF DSP0134, version 3.0), from which a guest learns what machine it is on.

use super::acpi::narrow;
use crate::VmConfig;

const TYPE_SYSTEM: u8 = 1;
const TYPE_ENCLOSURE: u8 = 3;
const TYPE_MEMORY_ARRAY: u8 = 16;
const TYPE_MEMORY_DEVICE: u8 = 17;
const TYPE_END: u8 = 127;

// Values that many enumerated fields share.
const OTHER: u8 = 1;
const UNKNOWN: u8 = 2;
/// The handle that says that there is no error information.
const NO_ERRORS: [u8; 2] = [0xfe, 0xff];

const VENDOR: &str = "brickvm";
/// The size of the 64-bit entry point.
pub(super) const ANCHOR_SIZE: u8 = 24;

/// Returns the byte that makes the sum of `bytes` and itself zero.
pub(super) fn checksum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum: u8, byte| sum.wrapping_sub(*byte))
}

/// Returns a structure with these `fields` after its header. Its handle is its type, times 256.
fn structure(kind: u8, fields: &[&[u8]], strings: &[&str]) -> Vec<u8> {
    let fields = fields.concat();
    let header = [kind, narrow(4 + fields.len() as u64), 0, kind];
    [&header[..], &fields, strings.join("\0").as_bytes(), &[0, 0]].concat()
}

fn system(config: &VmConfig) -> Vec<u8> {
    const WOKEN_BY_POWER_SWITCH: u8 = 6;
    let info = config.system.clone().unwrap_or_default();
    let mut given = info.strings();
    // systemd recognises a KVM guest by this product name.
    given[..2].copy_from_slice(&[
        info.manufacturer.as_deref().or(Some(VENDOR)),
        info.product.as_deref().or(Some("KVM")),
    ]);
    // A field holds the number of its string, from 1 on, or 0 if it has none.
    let mut next = 1..;
    let numbers = given.map(|text| text.and_then(|_| next.next()).unwrap_or(0));
    let uuid = info.uuid.unwrap_or_default().to_bytes_le();
    let fields = [&numbers[..4], &uuid, &[WOKEN_BY_POWER_SWITCH], &numbers[4..]];
    structure(TYPE_SYSTEM, &fields, &Vec::from_iter(given.into_iter().flatten()))
}

/// Describes the RAM that the guest boots with, as one array with one module.
fn memory(config: &VmConfig) -> [Vec<u8>; 2] {
    const SYSTEM_MEMORY: u8 = 3;
    const DIMM: u8 = 9;
    const RAM: u8 = 7;
    let (bytes, mib) = (config.memory_size() as u64, narrow::<u32>(config.memory_mib as u64));
    // Each of the two sizes has a short field, which here says that the extended one counts.
    let array: [&[u8]; _] = [
        &[OTHER, SYSTEM_MEMORY, UNKNOWN],
        &[0, 0, 0, 0x80],
        &NO_ERRORS,
        &[1, 0],
        &bytes.to_le_bytes(),
    ];
    let device: [&[u8]; _] = [
        &[0, TYPE_MEMORY_ARRAY],
        &NO_ERRORS,
        &[0xff; 4],                        // total and data width: unknown
        &[0xff, 0x7f],                     // size
        &[DIMM, 0, 1, 0, RAM, 1 << OTHER], // form factor, set, locator, bank, type and its detail
        &[0; 8],                           // speed, strings and attributes: unknown
        &mib.to_le_bytes(),
        &[0; 2], // configured speed: unknown
    ];
    [structure(TYPE_MEMORY_ARRAY, &array, &[]), structure(TYPE_MEMORY_DEVICE, &device, &["DIMM 0"])]
}

/// Returns the entry point, and the tables that it says are at `address`. Firmware adds a structure of
/// its own, and moves both.
pub(super) fn tables(config: &VmConfig, address: u64) -> [Vec<u8>; 2] {
    const SAFE: u8 = 3;
    let enclosure: [&[u8]; _] = [&[1, OTHER, 0, 0, 0], &[SAFE; 3], &[UNKNOWN], &[0; 9]];
    let tables = [
        system(config),
        structure(TYPE_ENCLOSURE, &enclosure, &[VENDOR]),
        memory(config).concat(),
        structure(TYPE_END, &[], &[]),
    ]
    .concat();
    // The checksum, the length, the version 3.0.0, and the entry point's revision.
    let header = [0, ANCHOR_SIZE, 3, 0, 0, 1, 0];
    let size = narrow::<u32>(tables.len() as u64).to_le_bytes();
    let mut anchor = [&b"_SM3_"[..], &header, &size, &address.to_le_bytes()].concat();
    anchor[5] = checksum(&anchor);
    [anchor, tables]
}
