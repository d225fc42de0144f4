//! Direct kernel boot: loads a kernel and its initrd, and writes the boot parameters of Linux's
//! boot protocol (`Documentation/arch/x86/boot.rst`) or of PVH.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use devices::Memory;
use linux_loader::loader::bootparam::{XLF_KERNEL_64, boot_e820_entry, boot_params, setup_header};
use linux_loader::loader::elf::start_info::{
    hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info,
};
use linux_loader::loader::{BzImage, Elf, KernelLoader, PvhBootCapability};
use vm_memory::{ByteValued, Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::entry::EntryPoint;
use super::{acpi, low, mptable, smbios};
use crate::kvm::Vcpu;
use crate::{BootSource, Result, VmConfig};

/// Linux's `COMMAND_LINE_SIZE` on x86, less the final NUL.
const MAX_COMMAND_LINE: usize = 2047;
// Types of ranges in the memory map, which PVH shares with E820.
pub(super) const E820_RAM: u32 = 1;
pub(super) const E820_RESERVED: u32 = 2;
/// The offset of `e_machine` in an ELF header, and its value for x86-64.
const ELF_MACHINE_OFFSET: u64 = 18;
const EM_X86_64: u16 = 62;
/// The offset in a bzImage of the setup header's magic number, `HdrS`.
const SETUP_MAGIC_OFFSET: u64 = 0x202;
/// Version 2.12 of the boot protocol, the first that has `xloadflags`.
const MIN_BOOT_PROTOCOL: u16 = 0x20c;
/// The offset of the 64-bit entry point in a loaded bzImage.
const ENTRY_64_OFFSET: u64 = 0x200;
const XEN_HVM_START_MAGIC_VALUE: u32 = 0x336e_c578;
/// The magic numbers of compressed files, by the tool that unpacks them.
const COMPRESSORS: [(&str, &[u8]); 7] = [
    ("gzip", b"\x1f\x8b"),
    ("xz", b"\xfd7zXZ\0"),
    ("zstd", b"\x28\xb5\x2f\xfd"),
    ("bzip2", b"BZh"),
    ("lz4", b"\x04\x22\x4d\x18"),
    ("lz4", b"\x02\x21\x4c\x18"),
    ("lzma", b"\x5d\0\0"),
];

/// Why a kernel or firmware cannot be started.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum BootError {
    #[error("cannot read the {role} {path:?}: {cause}; check its path and permissions")]
    Unreadable { role: &'static str, path: PathBuf, cause: io::Error },
    #[error(
        "{0:?} is not a kernel for x86-64; give a bzImage (such as /boot/vmlinuz-*) or an \
         uncompressed ELF (vmlinux)"
    )]
    NotAKernel(PathBuf),
    #[error(
        "the kernel {path:?} is compressed with {tool}; unpack it with `{tool} -dc`, or give a bzImage"
    )]
    Compressed { path: PathBuf, tool: &'static str },
    #[error(
        "cannot load the kernel {path:?}: {cause}; either the file is damaged, or it does not fit \
         and the VM needs more memory"
    )]
    Damaged { path: PathBuf, cause: String },
    #[error("the kernel and its initrd need {0} MiB just to be loaded; give the VM more memory")]
    TooLarge(u64),
    #[error(
        "the kernel's command line must be at most {MAX_COMMAND_LINE} bytes, with no NUL in it"
    )]
    CommandLine,
    #[error(
        "{0:?} is not firmware, which has a multiple of 4 KiB up to 4 MiB; Debian's packages ovmf and \
         seabios have some"
    )]
    NotFirmware(PathBuf),
    #[error("the firmware {0:?} has changed its size since the VM was started; start it afresh")]
    FirmwareResized(PathBuf),
    #[error("the firmware would find nothing to boot: {0}")]
    NothingToBoot(&'static str),
}

/// The open files of a [`BootSource`].
pub(crate) struct BootImages<'a> {
    source: &'a BootSource,
    kernel: File,
    is_elf: bool,
    initrd: Option<(File, u64)>,
}

pub(super) fn unreadable(role: &'static str, path: &Path) -> impl Fn(io::Error) -> BootError {
    move |cause| BootError::Unreadable { role, path: path.to_owned(), cause }
}

/// Opens a regular file, and returns it with its size.
pub(super) fn open(role: &'static str, path: &Path) -> std::result::Result<(File, u64), BootError> {
    let with_size = |file: File| match file.metadata()? {
        metadata if metadata.is_file() => Ok((file, metadata.len())),
        _ => Err(io::Error::other("it is not a file")),
    };
    confine::open(path, false).and_then(with_size).map_err(unreadable(role, path))
}

/// A kernel in guest memory.
struct LoadedKernel {
    entry: EntryPoint,
    header: setup_header,
    /// The end of the memory that the kernel takes once it has unpacked itself.
    end: u64,
}

impl<'a> BootImages<'a> {
    /// Opens the kernel and the initrd. Fails unless the kernel is a bzImage or an x86-64 ELF.
    pub(crate) fn open(source: &'a BootSource) -> Result<Self> {
        let (kernel, _) = open("kernel", &source.kernel)?;
        let has_bytes = |offset, expected: &[u8]| {
            let mut found = vec![0; expected.len()];
            kernel.read_exact_at(&mut found, offset).is_ok() && found == expected
        };
        // The class is 64 bits, and the machine x86-64.
        let is_elf =
            has_bytes(0, b"\x7fELF\x02") && has_bytes(ELF_MACHINE_OFFSET, &EM_X86_64.to_le_bytes());
        if !is_elf && !has_bytes(SETUP_MAGIC_OFFSET, b"HdrS") {
            let path = source.kernel.clone();
            return Err(match COMPRESSORS.into_iter().find(|(_, magic)| has_bytes(0, magic)) {
                Some((tool, _)) => BootError::Compressed { path, tool },
                None => BootError::NotAKernel(path),
            }
            .into());
        }
        let initrd = source.initrd.as_ref().map(|path| open("initrd", path)).transpose()?;
        Ok(Self { source, kernel, is_elf, initrd })
    }

    /// Writes the images and the boot structures to `memory`, and sets `boot_vcpu` to enter the kernel.
    pub(crate) fn load(
        mut self,
        memory: &Memory,
        config: &VmConfig,
        boot_vcpu: &Vcpu,
    ) -> Result<()> {
        let command_line = config.command_line();
        if command_line.len() > MAX_COMMAND_LINE || command_line.contains('\0') {
            return Err(BootError::CommandLine.into());
        }
        let kernel = self.load_kernel(memory)?;
        let initrd = self.load_initrd(memory, &kernel)?;
        let info = match kernel.entry {
            EntryPoint::Pvh(_) => start_info(memory_map(config), initrd),
            EntryPoint::Linux(_) => zero_page(memory_map(config), initrd, kernel.header),
        };
        let mut structures = vec![
            (low::BOOT_INFO, info),
            (low::COMMAND_LINE.into(), [command_line.as_bytes(), &[0]].concat()),
            (low::ACPI, acpi::tables_for_kernel(config)),
        ];
        if config.system.is_some() {
            let tables = smbios::tables(config, low::SMBIOS + u64::from(smbios::ANCHOR_SIZE));
            structures.push((low::SMBIOS, tables.concat()));
        }
        if config.has_kernel_argument("acpi=off") {
            structures.push((low::RAM_END, mptable::table(config.vcpus, low::RAM_END)));
        }
        for (address, bytes) in structures.into_iter().chain(kernel.entry.tables()) {
            memory.write_slice(&bytes, GuestAddress(address)).expect("every VM has its first MiB");
        }
        kernel.entry.set_registers(boot_vcpu)
    }

    fn load_kernel(&mut self, memory: &Memory) -> std::result::Result<LoadedKernel, BootError> {
        let path = &self.source.kernel;
        let damaged = |cause: String| BootError::Damaged { path: path.clone(), cause };
        let loader = if self.is_elf { Elf::load } else { BzImage::load };
        let loaded = loader(memory, None, &mut self.kernel, Some(GuestAddress(low::END)));
        let loaded = loaded.map_err(|error| damaged(error.to_string()))?;
        let start = loaded.kernel_load.0;
        let Some(header) = loaded.setup_header else {
            let entry = match loaded.pvh_boot_cap {
                PvhBootCapability::PvhEntryPresent(address) => EntryPoint::Pvh(address.0),
                _ => EntryPoint::Linux(start),
            };
            let header = setup_header { initrd_addr_max: u32::MAX, ..setup_header::default() };
            return Ok(LoadedKernel { entry, header, end: loaded.kernel_end });
        };
        if header.version < MIN_BOOT_PROTOCOL || header.xloadflags & XLF_KERNEL_64 == 0 {
            return Err(BootError::NotAKernel(path.clone()));
        }
        // `syssize` counts units of 16 bytes.
        if (loaded.kernel_end - start).div_ceil(16) < header.syssize.into() {
            return Err(damaged("it is shorter than its header says".into()));
        }
        let unpacked = start.max(header.pref_address).saturating_add(header.init_size.into());
        Ok(LoadedKernel {
            entry: EntryPoint::Linux(start + ENTRY_64_OFFSET),
            header,
            end: loaded.kernel_end.max(unpacked),
        })
    }

    /// Loads the initrd as high as the kernel allows, and returns its addresses, or `0..0` without
    /// one.
    fn load_initrd(
        &mut self,
        memory: &Memory,
        kernel: &LoadedKernel,
    ) -> std::result::Result<Range<u64>, BootError> {
        let low_ram = memory.iter().next().map_or(0, GuestMemoryRegion::len);
        let top = low_ram.min(u64::from(kernel.header.initrd_addr_max) + 1);
        let size = self.initrd.as_ref().map_or(0, |(_, size)| *size);
        let start =
            top.checked_sub(size).map(|start| start & !0xfff).filter(|start| *start >= kernel.end);
        let start =
            start.ok_or(BootError::TooLarge(kernel.end.saturating_add(size).div_ceil(1 << 20)))?;
        let (Some((file, _)), Some(path)) = (&mut self.initrd, &self.source.initrd) else {
            return Ok(0..0);
        };
        let read =
            memory.read_exact_volatile_from(GuestAddress(start), file, to_u32(size) as usize);
        read.map_err(io::Error::other).map_err(unreadable("initrd", path))?;
        Ok(start..start + size)
    }
}

fn to_u32(value: u64) -> u32 {
    value.try_into().expect("it is below the 32-bit hole")
}

/// The address, size and type of each range of memory.
type MemoryMap = Vec<(u64, u64, u32)>;

fn memory_map(config: &VmConfig) -> MemoryMap {
    let ram = super::ram_ranges(config.memory_size()).map(|(address, size)| {
        let start = address.max(low::END);
        (start, address + size as u64 - start, E820_RAM)
    });
    [(0, low::RAM_END, E820_RAM), (low::ACPI, low::END - low::ACPI, E820_RESERVED)]
        .into_iter()
        .chain(ram)
        .collect()
}

/// Returns the bytes of Linux's `struct boot_params`.
fn zero_page(map: MemoryMap, initrd: Range<u64>, mut hdr: setup_header) -> Vec<u8> {
    const UNKNOWN_LOADER: u8 = 0xff;
    hdr.type_of_loader = UNKNOWN_LOADER;
    hdr.cmd_line_ptr = low::COMMAND_LINE;
    hdr.ramdisk_image = to_u32(initrd.start);
    hdr.ramdisk_size = to_u32(initrd.end - initrd.start);
    let mut params = boot_params { hdr, acpi_rsdp_addr: low::ACPI, ..boot_params::default() };
    for (addr, size, r#type) in map {
        params.e820_table[usize::from(params.e820_entries)] =
            boot_e820_entry { addr, size, r#type };
        params.e820_entries += 1;
    }
    params.as_slice().to_vec()
}

/// Returns the bytes of PVH's `hvm_start_info`, followed by its one module and its memory map.
fn start_info(map: MemoryMap, initrd: Range<u64>) -> Vec<u8> {
    let module = hvm_modlist_entry {
        paddr: initrd.start,
        size: initrd.end - initrd.start,
        ..Default::default()
    };
    let modlist_paddr = low::BOOT_INFO + size_of::<hvm_start_info>() as u64;
    let info = hvm_start_info {
        magic: XEN_HVM_START_MAGIC_VALUE,
        version: 1,
        nr_modules: (!initrd.is_empty()).into(),
        modlist_paddr,
        cmdline_paddr: low::COMMAND_LINE.into(),
        rsdp_paddr: low::ACPI,
        memmap_paddr: modlist_paddr + size_of_val(&module) as u64,
        memmap_entries: to_u32(map.len() as u64),
        ..Default::default()
    };
    let mut bytes = [info.as_slice(), module.as_slice()].concat();
    for (addr, size, type_) in map {
        bytes.extend(hvm_memmap_table_entry { addr, size, type_, reserved: 0 }.as_slice());
    }
    bytes
}
