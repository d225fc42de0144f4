//! The DSDT's description of the PCI bus: its windows, its interrupt routing, and hot-plug.

use acpi_tables::aml::{
    self, AddressSpace, AddressSpaceCacheable, And, Arg, EISAName, Equal, Field, FieldAccessType,
    FieldEntry, FieldLockRule, FieldUpdateRule, If, Local, Method, Name, Notify, OpRegion,
    OpRegionSpace, Package, Path, ResourceTemplate, Store, ZERO,
};
use acpi_tables::{Aml, AmlSink};
use devices::{AcpiPm, IntxLines, PciBus, PciHotplug};

use crate::VmConfig;

// The values of notifications (ACPI 6.5, section 5.6.6).
const DEVICE_CHECK: u8 = 1;
const EJECT_REQUEST: u8 = 3;
/// The names of [`PciHotplug`]'s registers, in their order.
const REGISTERS: [&[u8; 4]; 3] = [b"PADD", b"PREQ", b"PEJ_"];

/// AML that has been generated already.
#[derive(Default)]
struct Raw(Vec<u8>);

impl Aml for Raw {
    fn to_aml_bytes(&self, sink: &mut dyn AmlSink) {
        sink.vec(&self.0);
    }
}

impl Raw {
    fn push(&mut self, term: &dyn Aml) {
        term.to_aml_bytes(&mut self.0);
    }
}

/// Describes `slot`, and how the guest gives up its device.
///
/// That is by `_EJ0`, as is usual, if the VM has firmware. But a slot with that method changes the
/// name that systemd gives its NIC, from `enp0s2` to `ens2`. So a kernel that is booted directly only
/// reports its success with `_OST`, which Linux calls after any request to eject.
fn describe_slot(slot: u8, has_firmware: bool, bus: &mut Raw) {
    let (mut body, register, mask) = (Raw::default(), Path::new("PEJ_"), 1_u32 << slot);
    let eject = Store::new(&register, &mask);
    body.push(&Name::new("_ADR".into(), &(u32::from(slot) << 16)));
    if has_firmware {
        body.push(&Name::new("_SUN".into(), &slot));
        body.push(&Method::new("_EJ0".into(), 1, false, vec![&eject]));
    } else {
        let (is_eject, has_succeeded) =
            (Equal::new(&Arg(0), &EJECT_REQUEST), Equal::new(&Arg(1), &ZERO));
        let on_success = If::new(&has_succeeded, vec![&eject]);
        body.push(&Method::new(
            "_OST".into(),
            3,
            false,
            vec![&If::new(&is_eject, vec![&on_success])],
        ));
    }
    bus.push(&aml::Device::new(format!("S{slot:03}").as_str().into(), vec![&body]));
}

/// Describes the method that passes the changes in the hot-plug registers on to the `slots`.
fn describe_event(slots: std::ops::Range<u8>, sink: &mut dyn AmlSink) {
    let mut body = Raw::default();
    for (register, value) in [("PADD", DEVICE_CHECK), ("PREQ", EJECT_REQUEST)] {
        body.push(&Store::new(&Local(0), &Path::new(&format!("\\_SB_.PCI0.{register}"))));
        for slot in slots.clone() {
            let (device, mask) = (Path::new(&format!("\\_SB_.PCI0.S{slot:03}")), 1_u32 << slot);
            let is_set = And::new(&ZERO, &Local(0), &mask);
            body.push(&If::new(&is_set, vec![&Notify::new(&device, &value)]));
        }
    }
    let handler = format!("\\_GPE._E{:02X}", AcpiPm::HOTPLUG_GPE);
    Method::new(handler.as_str().into(), 0, false, vec![&body]).to_aml_bytes(sink);
}

/// Describes the host bridge, with all that is on its bus.
pub(super) fn describe(config: &VmConfig, sink: &mut dyn AmlSink) {
    let (mut bus, window) = (Raw::default(), super::pci_window(config));
    let uncached = AddressSpaceCacheable::NotCacheable;
    let window = AddressSpace::new_memory(uncached, true, window.start, window.end - 1, None);
    let (high, prefetchable) =
        (super::high_pci_window(config), AddressSpaceCacheable::PreFetchable);
    let high = AddressSpace::new_memory(prefetchable, true, high.start, high.end - 1, None);
    let numbers = AddressSpace::new_bus_number(0_u16, 0);
    bus.push(&Name::new("_HID".into(), &EISAName::new("PNP0A03")));
    bus.push(&Name::new("_UID".into(), &ZERO));
    bus.push(&Name::new("_CRS".into(), &ResourceTemplate::new(vec![&numbers, &window, &high])));
    if config.is_mmio() {
        return aml::Device::new("\\_SB_.PCI0".into(), vec![&bus]).to_aml_bytes(sink);
    }

    let slots = config.host_bridge().first_slot()..PciBus::SLOTS;
    let routes = Vec::from_iter(slots.clone().map(|slot| {
        // Any function of the slot, its pin INTA, no link device, and the line.
        let (mut route, functions) = (Raw::default(), u32::from(slot) << 16 | 0xffff);
        route.push(&Package::new(vec![&functions, &ZERO, &ZERO, &IntxLines::line(slot)]));
        route
    }));
    let routes = Package::new(routes.iter().map(|route| route as _).collect());
    bus.push(&Name::new("_PRT".into(), &routes));

    let (start, size) = (PciHotplug::PORTS.start, PciHotplug::PORTS.end - PciHotplug::PORTS.start);
    bus.push(&OpRegion::new("PHPR".into(), OpRegionSpace::SystemIO, &start, &size));
    bus.push(&Field::new(
        "PHPR".into(),
        FieldAccessType::DWord,
        FieldLockRule::NoLock,
        FieldUpdateRule::WriteAsZeroes,
        REGISTERS.map(|name| FieldEntry::Named(*name, 32)).into(),
    ));
    slots.clone().for_each(|slot| describe_slot(slot, config.firmware.is_some(), &mut bus));
    aml::Device::new("\\_SB_.PCI0".into(), vec![&bus]).to_aml_bytes(sink);
    describe_event(slots, sink);
}
