//! The chipset's own PCI functions, which have a configuration space and nothing else.

use std::collections::BTreeMap;

use super::config::{ConfigSpace, Identity, PCI_COMMAND, PCI_SUBSYSTEM_VENDOR_ID};
use crate::AcpiPm;

const PCI_VENDOR_ID_INTEL: u16 = 0x8086;
const PCI_VENDOR_ID_REDHAT: u16 = 0x1b36;
const PCI_DEVICE_ID_REDHAT_HOST_BRIDGE: u16 = 0x0008;
const PCI_DEVICE_ID_INTEL_82441: u16 = 0x1237;
const PCI_DEVICE_ID_INTEL_82371SB_0: u16 = 0x7000;
const PCI_DEVICE_ID_INTEL_82371AB_3: u16 = 0x7113;
/// The subsystem vendor and device by which firmware knows that it has fw_cfg.
const QEMU_SUBSYSTEM: [u8; 4] = [0xf4, 0x1a, 0x00, 0x11];

const PCI_CLASS_BRIDGE_HOST: u32 = 0x06_0000;
const PCI_CLASS_BRIDGE_ISA: u32 = 0x06_0100;
const PCI_CLASS_BRIDGE_OTHER: u32 = 0x06_8000;

const PCI_HEADER_TYPE: usize = 0x0e;
const PCI_HEADER_TYPE_MULTI_FUNCTION: u8 = 0x80;
/// The command register's bits for I/O, memory and bus mastering.
const DECODE_AND_MASTER: u8 = 7;

/// The i440FX's seven Programmable Attribute Map registers.
const PAM: usize = 0x59;
/// The PIIX3's four PIRQ Route Control registers.
const PIRQRC: usize = 0x60;
// The PIIX4's registers for power management, and a bit of each of the last two.
const PMBA: usize = 0x40;
const DEVACTB: usize = 0x58;
const DEVACTB_APMC_EN: u32 = 1 << 25;
const PMREGMISC: usize = 0x80;
const PMREGMISC_PMIOSE: u8 = 1;

/// The kind of a PCI bus's host bridge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostBridge {
    /// A bridge that needs no driver. Linux uses a bus only if it finds some host bridge on it.
    Generic,
    /// An i440FX, with the PIIX's ISA bridge and power management in slot 1. PC firmware knows these.
    I440fx,
}

impl HostBridge {
    /// Returns the first slot that is free for devices.
    pub fn first_slot(self) -> u8 {
        match self {
            Self::Generic => 1,
            Self::I440fx => 2,
        }
    }

    /// Returns the chipset's functions, by their device and function number.
    pub(super) fn functions(self) -> BTreeMap<u8, ConfigSpace> {
        let new = |vendor, device, class| {
            ConfigSpace::new(&Identity { vendor, device, class, revision: 0 })
        };
        if self == Self::Generic {
            let device = PCI_DEVICE_ID_REDHAT_HOST_BRIDGE;
            return [(0, new(PCI_VENDOR_ID_REDHAT, device, PCI_CLASS_BRIDGE_HOST))].into();
        }
        let [mut host, mut isa, mut power] = [
            (PCI_DEVICE_ID_INTEL_82441, PCI_CLASS_BRIDGE_HOST),
            (PCI_DEVICE_ID_INTEL_82371SB_0, PCI_CLASS_BRIDGE_ISA),
            (PCI_DEVICE_ID_INTEL_82371AB_3, PCI_CLASS_BRIDGE_OTHER),
        ]
        .map(|(device, class)| {
            let mut space = new(PCI_VENDOR_ID_INTEL, device, class);
            space.define(PCI_SUBSYSTEM_VENDOR_ID, &QEMU_SUBSYSTEM, &[]);
            space.define(PCI_COMMAND, &[DECODE_AND_MASTER], &[DECODE_AND_MASTER]);
            space
        });
        // These only remember what is written: the first MiB is always RAM, and the routing is fixed.
        host.define(PAM, &[0; 7], &[0xff; 7]);
        isa.define(PIRQRC, &[10, 10, 11, 11], &[0xff; 4]);
        isa.define(PCI_HEADER_TYPE, &[PCI_HEADER_TYPE_MULTI_FUNCTION], &[]);
        // OVMF leaves the ports where they are if they are enabled. The lowest bit means I/O space.
        power.define(PMBA, &(AcpiPm::PORTS.start | 1).to_le_bytes()[..4], &[]);
        power.define(PMREGMISC, &[PMREGMISC_PMIOSE], &[]);
        // This tells SeaBIOS that SMM has been set up. It would wait for an SMI otherwise.
        power.define(DEVACTB, &DEVACTB_APMC_EN.to_le_bytes(), &[]);
        [(0, host), (1 << 3, isa), (1 << 3 | 3, power)].into()
    }
}
