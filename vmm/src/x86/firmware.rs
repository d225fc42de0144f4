//! Booting through firmware: where its image goes, and what fw_cfg and the CMOS tell it.
//!
//! The image and the UEFI variables end at 4 GiB, where the guest can only read them. Their bytes are
//! in the top of the low RAM, which is hidden from the guest. So they are paged, migrated and saved
//! like all RAM, and a VM keeps the firmware that it has booted with wherever it goes.

use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use devices::{FlashWindow, FwCfg, Rtc, Serial};
use vm_memory::{Bytes, GuestAddress};

use super::acpi::narrow;
use super::boot::{self, BootError, E820_RAM, E820_RESERVED};
use super::{HIGH_RAM_START, KVM_PAGES, PCI_WINDOW, low, smbios, table_loader};
use crate::kvm::{Rom, Vm};
use crate::{Firmware, Result, VmConfig};

/// The most bytes of the image and the variables together.
const MAX_SIZE: u32 = 4 << 20;
/// The CMOS gives sizes of RAM in this unit.
const CMOS_UNIT: u64 = 64 << 10;
/// The hidden RAM has one such unit for the VM generation ID, and then the firmware.
const HIDDEN_SIZE: u64 = CMOS_UNIT + MAX_SIZE as u64;
/// A BIOS expects this much of its end to be just below 1 MiB too.
const BIOS_ALIAS_SIZE: usize = 128 << 10;

const FW_CFG_UUID: u16 = 0x02;
const FW_CFG_NB_CPUS: u16 = 0x05;
const FW_CFG_MAX_CPUS: u16 = 0x0f;
// Where the CMOS has the size of the RAM from 16 MiB to the PCI window, and of that above 4 GiB.
const CMOS_LOW_RAM: usize = 0x34;
const CMOS_HIGH_RAM: usize = 0x5b;

/// Fails, and says why, if `firmware` cannot be used with this much RAM.
pub(crate) fn check(
    firmware: &Firmware,
    memory_mib: usize,
) -> std::result::Result<(), &'static str> {
    let [code, variables] = firmware.sizes;
    if code.saturating_add(variables) > MAX_SIZE || !(code | variables).is_multiple_of(4096) {
        return Err(
            "the firmware and its variables must each be whole 4 KiB, and at most 4 MiB together",
        );
    }
    match memory_mib {
        ..32 => Err("a VM with firmware needs at least 32 MiB of memory"),
        // OVMF would take its RAM to end below 2 GiB, and put BARs over the hidden part.
        2049..=2052 => Err("a VM with firmware cannot have 2049 to 2052 MiB; give it 2048 or 2053"),
        _ => Ok(()),
    }
}

/// Returns the guest addresses of the RAM that a guest with firmware is not told of.
pub(super) fn hidden_ram(config: &VmConfig) -> Range<u64> {
    let end = (config.memory_size() as u64).min(PCI_WINDOW.start.into());
    end - HIDDEN_SIZE..end
}

/// Returns the read-only memory of the image, and that of the variables.
pub(crate) fn roms(config: &VmConfig, firmware: &Firmware) -> [Rom; 2] {
    let [code, variables] = firmware.sizes;
    let rom = |index, distance: u32, size: u32| Rom {
        index,
        address: HIGH_RAM_START - u64::from(distance),
        ram_address: hidden_ram(config).end - u64::from(distance),
        size: size as usize,
    };
    [rom(0, code, code), rom(1, code + variables, variables)]
}

/// The window through which the guest reads its UEFI variables.
pub(crate) struct VariablesWindow(pub(crate) Arc<Vm>, pub(crate) Rom);

impl FlashWindow for VariablesWindow {
    fn store(&self, offset: usize, bytes: &[u8]) {
        let address = GuestAddress(self.1.ram_address + offset as u64);
        self.0.memory.write_slice(bytes, address).expect("it is in RAM");
    }

    fn set_mapped(&self, is_mapped: bool) {
        if let Err(error) = self.0.set_rom(&self.1, is_mapped) {
            self.0.request_stop(crate::kvm::StopReason::Crash(error.to_string()));
        }
    }
}

impl Firmware {
    /// Returns the contents of the image's file.
    pub(crate) fn read_image(&self) -> std::result::Result<Vec<u8>, BootError> {
        let (file, size) = boot::open("firmware", &self.code)?;
        if !(1..=MAX_SIZE.into()).contains(&size) || !size.is_multiple_of(4096) {
            return Err(BootError::NotFirmware(self.code.clone()));
        }
        let mut image = Vec::new();
        let read = file.take(size).read_to_end(&mut image);
        read.map(|_| image).map_err(boot::unreadable("firmware", &self.code))
    }

    /// Returns the contents of the file of UEFI variables, if there is one.
    pub(crate) fn read_variables(&self) -> std::result::Result<Option<Vec<u8>>, BootError> {
        let Some(path) = &self.variables else { return Ok(None) };
        let ((file, _), mut contents) = (boot::open("UEFI variables", path)?, Vec::new());
        let read = file.take(MAX_SIZE.into()).read_to_end(&mut contents);
        read.map(|_| Some(contents)).map_err(boot::unreadable("UEFI variables", path))
    }

    /// Records the sizes of the files, which the VM keeps from then on.
    pub(crate) fn measure(&mut self) -> std::result::Result<(), BootError> {
        let contents = [self.read_image()?, self.read_variables()?.unwrap_or_default()];
        self.sizes = contents.map(|bytes| narrow(bytes.len() as u64));
        Ok(())
    }

    /// Puts the image in place. A vCPU that has been reset starts at its end.
    pub(crate) fn load(&self, config: &VmConfig, vm: &Vm) -> Result<()> {
        let (image, [rom, _]) = (self.read_image()?, roms(config, self));
        if image.len() != rom.size {
            return Err(BootError::FirmwareResized(self.code.clone()).into());
        }
        let alias = &image[image.len().saturating_sub(BIOS_ALIAS_SIZE)..];
        for (bytes, address) in
            [(&image[..], rom.ram_address), (alias, low::END - alias.len() as u64)]
        {
            vm.memory.write_slice(bytes, GuestAddress(address)).expect("it is in RAM");
        }
        Ok(())
    }
}

/// Tells firmware of the machine. `boot_slots` are the PCI slots of the disks to try, in their order,
/// or none to leave the order to the firmware.
pub(crate) fn describe(config: &VmConfig, boot_slots: &[u8], fw_cfg: &FwCfg, rtc: &Rtc) {
    let hidden = hidden_ram(config);
    let high_size = (config.memory_size() as u64).saturating_sub(hidden.end);
    rtc.set_cmos(CMOS_LOW_RAM, &((hidden.start - (16 << 20)) / CMOS_UNIT).to_le_bytes()[..2]);
    rtc.set_cmos(CMOS_HIGH_RAM, &(high_size / CMOS_UNIT).min(0xff_ffff).to_le_bytes()[..3]);

    let e820 = [
        (0..hidden.start, E820_RAM),
        (hidden, E820_RESERVED),
        (KVM_PAGES.start.into()..KVM_PAGES.end.into(), E820_RESERVED),
        (HIGH_RAM_START..HIGH_RAM_START + high_size, E820_RAM),
    ];
    let e820 = e820.into_iter().filter(|(range, _)| !range.is_empty()).flat_map(|(range, kind)| {
        [
            &range.start.to_le_bytes()[..],
            &(range.end - range.start).to_le_bytes(),
            &kind.to_le_bytes(),
        ]
        .concat()
    });
    let [anchor, tables] = smbios::tables(config, 0);
    let mut files = vec![
        ("etc/e820", e820.collect()),
        // Both firmwares put 64-bit BARs above this, and so not in the hot-plug area.
        ("etc/reserved-memory-end", super::high_pci_window(config).start.to_le_bytes().into()),
        // SeaBIOS prints its messages there.
        ("etc/sercon-port", narrow::<u16>(Serial::PORTS.start).to_le_bytes().into()),
        ("etc/smbios/smbios-anchor", anchor),
        ("etc/smbios/smbios-tables", tables),
    ];
    files.extend(table_loader::files(config));
    if !boot_slots.is_empty() {
        let paths = boot_slots.iter().map(|slot| format!("/pci@i0cf8/scsi@{slot:x}/disk@0,0"));
        files.push(("bootorder", (Vec::from_iter(paths).join("\n") + "\0").into()));
    }
    let uuid = config.system.as_ref().and_then(|system| system.uuid).unwrap_or_default();
    let vcpus = narrow::<u16>(config.vcpus).to_le_bytes().to_vec();
    let numbered =
        vec![(FW_CFG_UUID, uuid.into()), (FW_CFG_NB_CPUS, vcpus.clone()), (FW_CFG_MAX_CPUS, vcpus)];
    fw_cfg.set_items(numbered, files);
}
