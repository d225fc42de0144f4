//! The VM generation ID: 16 random bytes in guest RAM, which change when a snapshot is loaded.
//!
//! A guest that is told of the change reseeds its random number generator, so that copies of one
//! snapshot diverge. The interface is Microsoft's, and Linux's driver is `drivers/virt/vmgenid.c`.

use acpi_tables::aml::{self, Method, Name, Notify, Package, Path};
use acpi_tables::{Aml, AmlSink};
use devices::{AcpiPm, Memory};
use vm_memory::{Bytes, GuestAddress};

use super::{firmware, low};
use crate::{Error, Result, VmConfig};

const DEVICE: &str = "\\_SB_.VGEN";
/// The value of the notification that says that the ID has changed.
const ID_CHANGED: u8 = 0x80;

/// Returns the guest address of the ID.
pub(crate) fn address(config: &VmConfig) -> u64 {
    if config.firmware.is_some() { firmware::hidden_ram(config).start } else { low::GENERATION_ID }
}

/// Writes a new random ID at its [`address`]. [`AcpiPm::GENERATION_GPE`] notifies the guest of it.
pub(crate) fn renew(memory: &Memory, address: u64) -> Result<()> {
    let mut id = [0; 16];
    getrandom::fill(&mut id)
        .map_err(|cause| std::io::Error::other(cause.to_string()))
        .map_err(Error::system("make a VM generation ID"))?;
    memory.write_slice(&id, GuestAddress(address)).expect("it is in RAM");
    Ok(())
}

/// Describes the device, and the handler of the event that announces a new ID, for the DSDT.
pub(super) fn describe(config: &VmConfig, sink: &mut dyn AmlSink) {
    let id = Name::new("_HID".into(), &"VMGENCTR");
    let compatible = Name::new("_CID".into(), &"VM_Gen_Counter");
    let display_name = Name::new("_DDN".into(), &"VM_Gen_Counter");
    // The low half of the address, and the high half.
    let address = Name::new("ADDR".into(), &Package::new(vec![&address(config), &aml::ZERO]));
    aml::Device::new(DEVICE.into(), vec![&id, &compatible, &display_name, &address])
        .to_aml_bytes(sink);

    // `_Exx` handles general-purpose event xx (ACPI 6.5, section 5.6.4.1).
    let (handler, device) = (format!("\\_GPE._E{:02X}", AcpiPm::GENERATION_GPE), Path::new(DEVICE));
    Method::new(handler.as_str().into(), 0, false, vec![&Notify::new(&device, &ID_CHANGED)])
        .to_aml_bytes(sink);
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use devices::BusDevice;

    use super::*;
    use crate::machine::Machine;
    use crate::snapshot::Snapshot;
    use crate::testing::Rig;

    #[test]
    fn each_boot_and_each_copy_of_a_snapshot_has_its_own_id_and_a_copy_is_told_so() {
        let (rig, folder) = (Rig::new(), tempfile::tempdir().unwrap());
        let [state, memory] = ["state", "memory"].map(|name| folder.path().join(name));
        let mut seen = BTreeSet::from([[0; 16]]);
        let mut assert_new = |machine: &Machine, is_notified: bool| {
            let id: [u8; 16] =
                machine.vm.memory.read_obj(GuestAddress(low::GENERATION_ID)).unwrap();
            let mut events = [0];
            machine.board.power.read(AcpiPm::GPE_PORTS.start - AcpiPm::PORTS.start, &mut events);
            assert!(seen.insert(id));
            assert_eq!(events != [0], is_notified);
        };
        let original = Machine::boot(&rig.config, &rig.host).unwrap();
        assert_new(&original, false);
        Snapshot::create(&original, rig.config.clone(), &state, &memory, false).unwrap();
        for _ in 0..2 {
            let snapshot = Snapshot::open(&state, &memory).unwrap();
            let copy = snapshot.restore(&memory, false, &rig.host).unwrap();
            assert_new(&copy, true);
            copy.reset(&rig.config, || false).unwrap();
            assert_new(&copy, false);
        }
    }
}
