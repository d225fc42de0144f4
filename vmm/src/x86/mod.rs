//! The x86-64 platform: the guest's memory map, ACPI tables, boot protocols, CPU model and saved
//! register state.

mod acpi;
mod acpi_pci;
mod boot;
pub(crate) mod bootable;
mod cpu_model;
mod cpuid;
mod entry;
pub(crate) mod firmware;
mod mptable;
mod msrs;
mod numa;
mod smbios;
mod state;
mod table_loader;
pub(crate) mod vmgenid;

use std::ops::Range;

use kvm_bindings::{KVM_PIT_SPEAKER_DUMMY, kvm_pit_config};
use kvm_ioctls::VmFd;

pub use boot::BootError;
pub(crate) use boot::BootImages;
pub(crate) use cpu_model::CpuModel;
pub use cpu_model::{CpuError, host_cpu_features};
pub(crate) use msrs::MsrList;
pub(crate) use state::KvmState;

use crate::{Error, Result, VmConfig};

/// Where the boot structures go in the first MiB of guest-physical memory.
mod low {
    pub(super) const GDT: u64 = 0x500;
    /// Linux's zero page, or PVH's `hvm_start_info`.
    pub(super) const BOOT_INFO: u64 = 0x6000;
    pub(super) const PAGE_TABLES: u64 = 0x9000;
    pub(super) const COMMAND_LINE: u32 = 0x2_0000;
    /// The end of conventional memory, where a PC's extended BIOS data area starts.
    pub(super) const RAM_END: u64 = 0x9_fc00;
    pub(super) const ACPI: u64 = 0xe_0000;
    /// In the reserved range that the ACPI tables start, and well past their end.
    pub(super) const GENERATION_ID: u64 = 0xe_f000;
    /// The start of the range in which guests search for SMBIOS.
    pub(super) const SMBIOS: u64 = 0xf_0000;
    pub(super) const END: u64 = 0x10_0000;
}

/// The addresses of PCI devices' BARs. There is no RAM from the window's start to 4 GiB.
pub(crate) const PCI_WINDOW: Range<u32> = 0xc000_0000..IO_APIC;
/// Where RAM continues above the 32-bit hole.
const HIGH_RAM_START: u64 = 1 << 32;
/// The ISA interrupt lines that no legacy device uses.
const FREE_IRQS: [u32; 8] = [5, 6, 7, 10, 11, 12, 14, 15];
const IO_APIC: u32 = 0xfec0_0000;
const LOCAL_APIC: u32 = 0xfee0_0000;
/// The pages that KVM needs on Intel's processors: an identity page table, and then three for a TSS.
/// They are below the firmware.
const KVM_PAGES: Range<u32> = 0xfeff_c000..0xff00_0000;

/// Returns an address and an interrupt line for each virtio-mmio device. The devices share the free
/// lines of the PIC, which is all that a guest has with `noapic`.
pub(crate) fn virtio_mmio_resources() -> impl Iterator<Item = (u32, u32)> {
    let addresses = (IO_APIC + 0x1_0000..LOCAL_APIC).step_by(devices::VirtioMmio::SIZE as usize);
    addresses.zip(FREE_IRQS.into_iter().cycle())
}

/// Returns the addresses at which the guest may put BARs. Firmware uses all above its RAM and 2 GiB.
pub(crate) fn pci_window(config: &VmConfig) -> Range<u32> {
    let ram_end = u32::try_from(config.memory_size()).unwrap_or(u32::MAX);
    match config.firmware {
        Some(_) => ram_end.clamp(1 << 31, PCI_WINDOW.start)..PCI_WINDOW.end,
        None => PCI_WINDOW,
    }
}

/// Returns the addresses above RAM and its hot-plug area, at which the guest may put 64-bit BARs. They reach
/// at least as far as 39 bits do. Linux leaves out those that its CPU lacks.
pub(crate) fn high_pci_window(config: &VmConfig) -> Range<u64> {
    let start =
        crate::ram::Layout::of(config).last().end().max(HIGH_RAM_START).next_multiple_of(1 << 30);
    start..(2 * start.next_power_of_two()).max(1 << 39)
}

/// Splits `size` bytes of RAM around the 32-bit hole, and returns each part's address and size.
pub(crate) fn ram_ranges(size: usize) -> impl Iterator<Item = (u64, usize)> {
    let low = size.min(PCI_WINDOW.start as usize);
    [(0, low), (HIGH_RAM_START, size - low)].into_iter().filter(|(_, size)| *size > 0)
}

/// Returns the address of the hot-plug area of a guest with `size` bytes of RAM. It is aligned to 2
/// GiB, the largest size of Linux's memory blocks.
pub(crate) fn hotplug_address(size: usize) -> u64 {
    guest_address(size).max(HIGH_RAM_START).next_multiple_of(2 << 30)
}

/// Returns the guest-physical address of the byte at `offset` in the guest's RAM.
pub(crate) fn guest_address(offset: usize) -> u64 {
    offset
        .checked_sub(PCI_WINDOW.start as usize)
        .map_or(offset as u64, |high| HIGH_RAM_START + high as u64)
}

/// Creates the devices that KVM itself emulates: the interrupt controllers and the interval timer.
pub(crate) fn create_irqchip_and_pit(vm: &VmFd) -> Result<()> {
    let pit = kvm_pit_config { flags: KVM_PIT_SPEAKER_DUMMY, ..Default::default() };
    let added = vm
        .set_identity_map_address(KVM_PAGES.start.into())
        .and_then(|()| vm.set_tss_address(KVM_PAGES.start as usize + remote_mem::PAGE_SIZE))
        .and_then(|()| vm.create_irq_chip())
        .and_then(|()| vm.create_pit2(pit));
    added.map_err(Error::system("create the interrupt controllers"))
}
