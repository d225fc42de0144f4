//! The ACPI tables, from which the guest learns of its vCPUs, its PCI bus and its power registers.

use std::ops::Range;

use acpi_tables::aml::{self, EISAName, Name, ResourceTemplate};
use acpi_tables::facs::FACS;
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{self, AccessSize, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use acpi_tables::{Aml, AmlSink};
use devices::{AcpiPm, AcpiTimer, I8042, ResetControl, ResetPort, Rtc, Serial, VirtioMmio};

use super::{IO_APIC, LOCAL_APIC, acpi_pci, low, numa, vmgenid};
use crate::VmConfig;

/// The size of the header that every system description table starts with.
const HEADER_SIZE: u32 = 36;
const DSDT_REVISION: u8 = 6;
/// The FACS needs this alignment, and every other table gets it too.
pub(super) const TABLE_ALIGNMENT: usize = 64;
const OEM_ID: [u8; 6] = *b"BRICK ";
const OEM_TABLE_ID: [u8; 8] = *b"BRICKVM ";

pub(super) fn narrow<T: TryFrom<u64>>(value: impl Into<u64>) -> T {
    T::try_from(value.into()).ok().expect("ports, lines and vCPUs are small numbers")
}

/// The offset of a pointer in its table, and its size.
type Pointer = (usize, u8);

/// All of the tables but the RSDP, one after another.
pub(super) struct Tables {
    pub(super) bytes: Vec<u8>,
    /// Where the FADT and the XSDT are in `bytes`, each with its pointers.
    pub(super) linked: [(Range<usize>, Vec<Pointer>); 2],
    /// The RSDP, which points to the XSDT.
    pub(super) root: Vec<u8>,
}

/// Builds the tables, laid out for the address `base`.
pub(super) fn tables(config: &VmConfig, base: u64) -> Tables {
    /// The offsets in the FADT of `FIRMWARE_CTRL` and `DSDT`, and their sizes.
    const FADT_POINTERS: [Pointer; 2] = [(36, 4), (40, 4)];
    let mut bytes = Vec::new();
    let mut append = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(TABLE_ALIGNMENT), 0);
        let start = bytes.len();
        table.to_aml_bytes(&mut bytes);
        start..bytes.len()
    };
    let address = |table: &Range<usize>| base + table.start as u64;
    let [facs, dsdt] =
        [append(&FACS::new()), append(&dsdt(config))].map(|table| narrow(address(&table)));
    let fadt = append(&fadt(config).firmware_ctrl_32(facs).dsdt_32(dsdt).finalize());
    let mut listed = vec![fadt.clone(), append(&madt(config.vcpus))];
    if let Some((srat, slit)) = numa::tables(config, OEM_ID, OEM_TABLE_ID) {
        listed.extend([append(&srat), append(&slit)]);
    }
    let mut xsdt = XSDT::new(OEM_ID, OEM_TABLE_ID, 1);
    listed.iter().for_each(|table| xsdt.add_entry(address(table)));
    let xsdt = append(&xsdt);
    let entries = (HEADER_SIZE as usize..xsdt.len()).step_by(8).map(|offset| (offset, 8)).collect();
    let root = zerocopy::IntoBytes::as_bytes(&Rsdp::new(OEM_ID, address(&xsdt))).to_vec();
    Tables { bytes, linked: [(fadt, FADT_POINTERS.into()), (xsdt, entries)], root }
}

/// Returns the RSDP and then the tables, laid out for the address `low::ACPI`.
pub(super) fn tables_for_kernel(config: &VmConfig) -> Vec<u8> {
    let Tables { bytes, mut root, .. } = tables(config, low::ACPI + TABLE_ALIGNMENT as u64);
    root.resize(TABLE_ALIGNMENT, 0);
    [root, bytes].concat()
}

/// Builds the FADT, which locates the power management and reset registers.
fn fadt(config: &VmConfig) -> FADTBuilder {
    /// "VGA Not Present" in the FADT's `IAPC_BOOT_ARCH`.
    const NO_VGA: u16 = 1 << 2;
    // `SlpButton` says that there is no fixed sleep button. There is a fixed power button.
    let flags = [Flags::Wbinvd, Flags::ProcC1, Flags::SlpButton, Flags::FixRtc, Flags::ResetRegSup];
    let mut fadt =
        flags.into_iter().fold(FADTBuilder::new(OEM_ID, OEM_TABLE_ID, 1), FADTBuilder::flag);
    fadt.sci_int = narrow::<u16>(AcpiPm::IRQ).into();
    (fadt.pm1a_evt_blk, fadt.pm1_evt_len) = (narrow::<u32>(AcpiPm::PORTS.start).into(), 4);
    (fadt.pm1a_cnt_blk, fadt.pm1_cnt_len) = (narrow::<u32>(AcpiPm::PORTS.start + 4).into(), 2);
    (fadt.gpe0_blk, fadt.gpe0_blk_len) = (narrow::<u32>(AcpiPm::GPE_PORTS.start).into(), 2);
    fadt.century = Rtc::CENTURY;
    fadt.iapc_boot_arch = NO_VGA.into();
    let (mut port, mut value) = (ResetPort::PORTS.start, ResetPort::COMMAND);
    // Linux takes time to check the timer, so a kernel that is booted directly is not offered it.
    if config.firmware.is_some() {
        (fadt.pm_tmr_blk, fadt.pm_tmr_len) = (narrow::<u32>(AcpiTimer::PORTS.start).into(), 4);
        (port, value) = (ResetControl::PORTS.start, ResetControl::COMMAND);
    }
    fadt.reset_reg = GAS::new(gas::AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, port);
    fadt.reset_value = value;
    fadt
}

/// The bytes of an Interrupt Source Override structure of the MADT.
#[derive(Clone, zerocopy::IntoBytes, zerocopy::Immutable)]
#[repr(transparent)]
struct InterruptOverride([u8; 10]);

impl Aml for InterruptOverride {
    fn to_aml_bytes(&self, sink: &mut dyn AmlSink) {
        sink.vec(&self.0);
    }
}

/// Builds the MADT, which lists a local APIC for each vCPU, and the I/O APIC.
fn madt(vcpus: u32) -> MADT {
    let mut madt =
        MADT::new(OEM_ID, OEM_TABLE_ID, 1, LocalInterruptController::Address(LOCAL_APIC));
    for id in 0..narrow(vcpus) {
        madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }
    madt.add_structure(IoApic::new(0, IO_APIC, 0));
    let line = narrow(AcpiPm::IRQ);
    // Type 2 and length 10; the ISA bus and its line; the same line as a 32-bit GSI; and flags which
    // say that the SCI is level-triggered and active high.
    madt.add_structure(InterruptOverride([2, 10, 0, line, line, 0, 0, 0, 0b1101, 0]));
    madt
}

/// Builds the DSDT, which describes the PCI host bridge, the legacy and virtio-mmio devices, the VM
/// generation ID, and the soft-off state S5.
fn dsdt(config: &VmConfig) -> Sdt {
    let mut body = Vec::new();
    acpi_pci::describe(config, &mut body);
    let mut device = |path: &str, id, resources: Vec<&dyn Aml>| {
        let id = Name::new("_HID".into(), &EISAName::new(id));
        let resources = Name::new("_CRS".into(), &ResourceTemplate::new(resources));
        let unit = Name::new("_UID".into(), &aml::ZERO);
        aml::Device::new(path.into(), vec![&id, &unit, &resources]).to_aml_bytes(&mut body);
    };
    for (path, id, ports, line) in [
        ("\\_SB_.COM1", "PNP0501", Serial::PORTS, Serial::IRQ),
        ("\\_SB_.RTC_", "PNP0B00", Rtc::PORTS, Rtc::IRQ),
    ] {
        let ports = aml::IO::new(
            narrow(ports.start),
            narrow(ports.start),
            1,
            narrow(ports.end - ports.start),
        );
        device(path, id, vec![&ports, &aml::Interrupt::new(true, true, false, false, line)]);
    }
    if config.keyboard {
        let [data, command] = [I8042::PORTS.start, I8042::PORTS.end - 1]
            .map(|port| aml::IO::new(narrow(port), narrow(port), 1, 1));
        device(
            "\\_SB_.PS2K",
            "PNP0303",
            vec![&data, &command, &aml::Interrupt::new(true, true, false, false, I8042::IRQ)],
        );
    }
    for (unit, (address, line)) in (0_u32..).zip(config.mmio_slots()) {
        let (registers, interrupt) = (
            aml::Memory32Fixed::new(true, address, VirtioMmio::SIZE),
            aml::Interrupt::new(true, true, false, true, line),
        );
        let resources =
            Name::new("_CRS".into(), &ResourceTemplate::new(vec![&registers, &interrupt]));
        let (id, path) = (Name::new("_HID".into(), &"LNRO0005"), format!("\\_SB_.V{unit:03}"));
        aml::Device::new(
            path.as_str().into(),
            vec![&id, &Name::new("_UID".into(), &unit), &resources],
        )
        .to_aml_bytes(&mut body);
    }
    vmgenid::describe(config, &mut body);
    Name::new("_S5_".into(), &aml::Package::new(vec![&aml::ZERO, &aml::ZERO]))
        .to_aml_bytes(&mut body);

    let mut dsdt = Sdt::new(*b"DSDT", HEADER_SIZE, DSDT_REVISION, OEM_ID, OEM_TABLE_ID, 1);
    dsdt.append_slice(&body);
    dsdt
}
