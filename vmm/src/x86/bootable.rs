//! Finds out before a VM starts that its firmware would find nothing to boot. The firmware itself
//! would only wait, at a prompt or in silence.

use std::sync::Arc;

use devices::Disk;

use super::BootError;
use crate::{Firmware, Result};

const SECTOR_SIZE: usize = 512;
/// As far as a disk is examined. It covers a GPT, and the first descriptor of ISO 9660.
const HEAD_SIZE: usize = 17 * 2048;

const BOOT_CODE_SIZE: usize = 440;
const MBR_PARTITIONS: usize = 446;
const BOOT_SIGNATURE: [u8; 2] = [0x55, 0xaa];
/// The MBR types of partitions that UEFI can read: its own, and those of FAT.
const FAT_TYPES: [u8; 7] = [0xef, 0x01, 0x04, 0x06, 0x0b, 0x0c, 0x0e];
const GPT_ENTRY_SIZE: usize = 128;
/// The GPT types of the EFI system partition, and of basic data, which may be FAT too.
const FAT_GUIDS: [uuid::Uuid; 2] = [
    uuid::uuid!("c12a7328-f81f-11d2-ba4b-00a0c93ec93b"),
    uuid::uuid!("ebd0a0a2-b9e5-4433-87c0-68b6b72699c7"),
];

/// Returns whether a disk that starts with `head` could be booted by UEFI, and whether by a BIOS.
fn bootable_by(head: &[u8; HEAD_SIZE]) -> [bool; 2] {
    let has = |offset: usize, bytes: &[u8]| head[offset..].starts_with(bytes);
    let has_signature = has(SECTOR_SIZE - 2, &BOOT_SIGNATURE);
    let types = head[MBR_PARTITIONS + 4..SECTOR_SIZE].iter().step_by(16);
    let has_fat = types.into_iter().any(|kind| FAT_TYPES.contains(kind))
        // A file system without partitions, which is FAT16 or FAT32.
        || has(0x36, b"FAT")
        || has(0x52, b"FAT");
    let mut entries = head[2 * SECTOR_SIZE..].chunks(GPT_ENTRY_SIZE);
    let has_gpt_fat = has(SECTOR_SIZE, b"EFI PART")
        && entries.any(|entry| FAT_GUIDS.iter().any(|guid| entry.starts_with(&guid.to_bytes_le())));
    let is_iso = has(HEAD_SIZE - 2048, b"\x01CD001");
    [
        is_iso || has_gpt_fat || (has_signature && has_fat),
        has_signature && !has(0, &[0; BOOT_CODE_SIZE]),
    ]
}

/// Fails if `firmware` is OVMF or SeaBIOS, and none of the `disks`, which are locked, is for it.
pub(crate) fn check(firmware: &Firmware, disks: impl Iterator<Item = Arc<Disk>>) -> Result<()> {
    let image = firmware.read_image()?;
    let contains = |mark: &[u8]| image.windows(mark.len()).any(|bytes| bytes == mark);
    // The signature of a UEFI firmware volume.
    let is_uefi = contains(b"_FVH");
    if !is_uefi && !contains(b"SeaBIOS") {
        return Ok(());
    }
    let (mut by_uefi, mut by_bios) = (false, false);
    for disk in disks {
        let mut head =
            disk.read_to_vec(0, HEAD_SIZE.min(disk.size().try_into().unwrap_or(HEAD_SIZE)))?;
        head.resize(HEAD_SIZE, 0);
        let [uefi, bios] = bootable_by(head.first_chunk().expect("it has that size"));
        (by_uefi, by_bios) = (by_uefi || uefi, by_bios || bios);
    }
    let cause = match (by_uefi, by_bios) {
        _ if (is_uefi && by_uefi) || (!is_uefi && by_bios) => return Ok(()),
        (true, _) => {
            "no disk has a boot sector, but UEFI may boot one; use `--firmware uefi`, or OVMF in QEMU's arguments"
        }
        (_, true) => {
            "no disk has an EFI system partition, but one is for a BIOS; use `--firmware bios`, which is SeaBIOS"
        }
        _ => {
            "no disk has an EFI system partition or a boot sector; a bare root file system needs `--kernel`"
        }
    };
    Err(BootError::NothingToBoot(cause).into())
}
