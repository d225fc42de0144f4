//! A guest's CPU model (its CPUID, `IA32_ARCH_CAPABILITIES` and TSC frequency), and the check that
//! a host can run a guest of that model.

use kvm_bindings::{CpuId, KVM_MAX_CPUID_ENTRIES};
use kvm_ioctls::{Cap, Kvm};
use serde::{Deserialize, Serialize};
use vm_types::CpuFeatures;
use vm_types::cpu::{EAX, FB_CLEAR, FeatureWord, MDS_NO, VULNERABILITY_BITS};

use super::cpuid::{ADDRESS_SIZES_LEAF, Cpuid, HostCpu, NATIVE_LEAVES, leaf};
use super::msrs;
use crate::kvm::{Vcpu, native_cpuid};
use crate::{Error, Result};

/// The difference between TSC frequencies that KVM itself ignores, in millionths.
const TSC_TOLERANCE_PPM: u64 = 250;

/// Why this host cannot run a guest.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum CpuError {
    #[error(
        "the guest's CPU is made by {guest:?}, and this host's by {host:?}; use a host of the same make"
    )]
    Vendor { guest: String, host: String },
    #[error(
        "this host lacks CPU features that the guest has ({0}); use a host with the same or a later \
         CPU, microcode and kernel, or boot the guest with a CPU baseline that covers this host"
    )]
    Features(String),
    #[error(
        "the guest needs {needed} address bits, and this host's CPU has {host}; give it less memory"
    )]
    AddressBits { needed: u32, host: u32 },
    #[error(
        "the guest's TSC runs at {guest} kHz and this host's at {host} kHz, which its CPU cannot \
         scale; use a host with the same frequency or with TSC scaling"
    )]
    TscFrequency { guest: u32, host: u32 },
}

/// The processor that a guest sees, apart from its topology. It is part of the snapshot format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CpuModel {
    cpuid: Cpuid,
    /// The MSR that tells which flaws the processor is free of, if CPUID announces it. Early snapshots
    /// have it only among their vCPUs' registers, where it is not checked.
    #[serde(default)]
    arch_capabilities: Option<u64>,
    pub(crate) tsc_khz: u32,
}

/// Returns the features that this host gives to a new guest that has no baseline.
pub fn host_cpu_features() -> Result<CpuFeatures> {
    // The TSC's frequency is not a feature, and it would take a vCPU to learn it.
    let host = CpuModel::with_frequency(&crate::kvm::open()?, 0)?;
    Ok(host.for_new_guest(None)?.features())
}

fn vendor_mismatch(guest: &CpuFeatures, host: &CpuFeatures) -> CpuError {
    CpuError::Vendor { guest: guest.vendor().into(), host: host.vendor().into() }
}

/// Hides all but `features` in `cpuid`.
fn restrict_to(features: &CpuFeatures, cpuid: &mut Cpuid) {
    for ((function, index, register), bits) in features.words() {
        cpuid.keep_only(function, index, register, bits);
    }
    cpuid.hide_unusable_features();
    cpuid.hide_unused_leaves();
}

/// Checks that `host` can run a guest that has the features `guest`.
fn check_features(guest: &CpuFeatures, host: &CpuFeatures) -> std::result::Result<(), CpuError> {
    if guest.vendor() != host.vendor() {
        return Err(vendor_mismatch(guest, host));
    }
    let missing = guest.missing_from(host);
    if missing.is_empty() { Ok(()) } else { Err(CpuError::Features(missing.join(", "))) }
}

impl CpuModel {
    /// Returns all that this host offers, except features whose state is not saved. `vcpu` must be
    /// new.
    pub(crate) fn of_host(kvm: &Kvm, vcpu: &Vcpu) -> Result<Self> {
        let tsc_khz = vcpu.fd.get_tsc_khz().map_err(Error::system("read the TSC's frequency"))?;
        Self::with_frequency(kvm, tsc_khz)
    }

    fn with_frequency(kvm: &Kvm, tsc_khz: u32) -> Result<Self> {
        let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES);
        let supported = supported.map_err(Error::system("read CPUID"))?;
        let cpuid = Cpuid::for_guest(&HostCpu {
            supported: Cpuid(supported.as_slice().to_vec()),
            has_deadline_timer: kvm.check_extension(Cap::TscDeadlineTimer),
            native: Cpuid(
                NATIVE_LEAVES.map(|function| leaf(function, native_cpuid(function))).into(),
            ),
            tsc_khz,
        });
        let read = || msrs::read_supported(kvm, msrs::ARCH_CAPABILITIES);
        let arch_capabilities = cpuid.has_arch_capabilities().then(read).transpose()?;
        Ok(Self::from_supported(cpuid, arch_capabilities, tsc_khz))
    }

    /// Returns the model of a host whose KVM supports the given values.
    fn from_supported(cpuid: Cpuid, arch_capabilities: Option<u64>, tsc_khz: u32) -> Self {
        // A processor that has MDS implies FB_CLEAR by its CPUID. The guest needs the bit itself,
        // because on a later processor KVM turns the clearing off for a guest that lacks it.
        let implied = |bits| bits & MDS_NO == 0 && cpuid.has_md_clear_and_l1d_flush();
        let arch_capabilities =
            arch_capabilities.map(|bits| if implied(bits) { bits | FB_CLEAR } else { bits });
        Self { cpuid, arch_capabilities, tsc_khz }
    }

    fn features(&self) -> CpuFeatures {
        let read =
            |(function, index, register): FeatureWord| self.cpuid.get(function, index)[register];
        CpuFeatures::new(self.cpuid.vendor(), read, self.arch_capabilities)
    }

    /// This model without the features that no guest can use, which a saved model may still announce.
    pub(crate) fn without_unusable_features(&self) -> Self {
        let mut model = self.clone();
        model.cpuid.hide_unusable_features();
        model
    }

    /// Returns the part of this host's model that a new guest gets: with a `baseline`, only the
    /// features that both have. Fails if the baseline is of another vendor.
    pub(crate) fn for_new_guest(&self, baseline: Option<&CpuFeatures>) -> Result<Self> {
        let mut model = self.clone();
        model.cpuid.hide_async_page_faults();
        if let Some(baseline) = baseline {
            let host = model.features();
            let common =
                baseline.intersection(&host).ok_or_else(|| vendor_mismatch(baseline, &host))?;
            restrict_to(&common, &mut model.cpuid);
            // Left unset, the MSR would read as this host's.
            let has_msr = model.cpuid.has_arch_capabilities();
            let weaknesses = self.arch_capabilities.unwrap_or(0) & VULNERABILITY_BITS;
            model.arch_capabilities =
                has_msr.then_some(common.arch_capabilities.unwrap_or(weaknesses));
        }
        Ok(model)
    }

    /// Checks that `host` can run a guest of this model whose RAM ends at `end`.
    pub(crate) fn check(
        &self,
        host: &Self,
        scales_tsc: bool,
        end: u64,
    ) -> std::result::Result<(), CpuError> {
        check_features(&self.features(), &host.features())?;
        let needed = (end - 1).ilog2() + 1;
        // The low byte is the width of physical addresses.
        let bits = host.cpuid.get(ADDRESS_SIZES_LEAF, 0)[EAX] & 0xff;
        if needed > bits {
            return Err(CpuError::AddressBits { needed, host: bits });
        }
        let difference = u64::from(self.tsc_khz.abs_diff(host.tsc_khz));
        if !scales_tsc && difference * 1_000_000 > u64::from(host.tsc_khz) * TSC_TOLERANCE_PPM {
            return Err(CpuError::TscFrequency { guest: self.tsc_khz, host: host.tsc_khz });
        }
        Ok(())
    }

    /// Gives `vcpu` this model, as vCPU `id` of the VM with this `config`.
    pub(crate) fn apply(&self, vcpu: &Vcpu, id: u32, config: &crate::VmConfig) -> Result<()> {
        let cpuid = CpuId::from_entries(&self.cpuid.for_vcpu(id, config.vcpus, config.smt).0)
            .map_err(|error| Error::restore("CPUID", error))?;
        vcpu.fd.set_tsc_khz(self.tsc_khz).map_err(Error::system("set the TSC's frequency"))?;
        vcpu.fd.set_cpuid2(&cpuid).map_err(Error::system("set CPUID"))?;
        // After CPUID, without whose bit KVM may refuse it.
        let msr = self.arch_capabilities.map(|bits| (msrs::ARCH_CAPABILITIES, bits));
        msrs::write(vcpu, msr.as_slice())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::time::Duration;

    use super::*;
    use crate::machine::Machine;
    use crate::testing::Rig;
    use crate::x86::cpuid::tests::{granite_rapids, ice_lake, milan, sapphire_rapids};

    fn model(vendor: u32, features: u32, tsc_khz: u32) -> CpuModel {
        let leaves = [(0, 0, vendor), (7, 0, features), (0x8000_0008, 36, 0)];
        let leaves = leaves.map(|(function, eax, ebx)| leaf(function, [eax, ebx, 0, 0]));
        CpuModel { cpuid: Cpuid(leaves.into()), arch_capabilities: None, tsc_khz }
    }

    #[test]
    fn a_host_must_offer_all_that_the_guest_has() {
        let host = model(1, 0b0110, 2_000_000);
        let check_error = |guest: CpuModel, scales, memory| {
            guest.check(&host, scales, memory).err().map(|e| e.to_string())
        };
        assert_eq!(check_error(model(1, 0b0010, 2_000_400), false, 63 << 30), None);
        assert_eq!(check_error(model(1, 0b0110, 3_000_000), true, 1 << 30), None);
        for (guest, memory, cause) in [
            (model(2, 0, 2_000_000), 1 << 30, "same make"),
            (model(1, 0b1010, 2_000_000), 1 << 30, "(cpuid.0x7.0.ebx bit 3)"),
            (model(1, 0, 2_000_600), 1 << 30, "2000600 kHz"),
            (model(1, 0, 2_000_000), 65 << 30, "37 address bits"),
        ] {
            assert!(check_error(guest, false, memory).unwrap().contains(cause), "{cause}");
        }
    }

    #[test]
    fn a_host_must_offer_the_guest_s_mitigations_and_invariant_tsc() {
        let plain = model(1, 0, 2_000_000);
        let check_error = |guest: &CpuModel, host: &CpuModel| {
            guest.check(host, false, 1 << 30).err().map(|error| error.to_string())
        };
        for (function, index, words, name) in [
            (7, 2, [0, 0, 0, 1 << 4], "(cpuid.0x7.2.edx bit 4)"),
            (0x8000_0007, 0, [0, 0, 0, 1 << 8], "(cpuid.0x80000007.0.edx bit 8)"),
            (0x8000_0021, 0, [1 << 8, 0, 0, 0], "(cpuid.0x80000021.0.eax bit 8)"),
            (0x8000_0021, 0, [0, 0, 1 << 1, 0], "(cpuid.0x80000021.0.ecx bit 1)"),
        ] {
            let mut better = plain.clone();
            better.cpuid.0.push(kvm_bindings::kvm_cpuid_entry2 { index, ..leaf(function, words) });
            assert!(check_error(&better, &plain).unwrap().contains(name), "{name}");
            assert_eq!(check_error(&plain, &better), None);
        }
        // Bit 5 is MDS_NO. Bits 2 and 19 are RSBA and RRSBA, which a better processor lacks.
        let with = |bits| CpuModel { arch_capabilities: Some(bits), ..plain.clone() };
        for (better, worse, bit) in [(1 << 5, 0, 5), (0, 1 << 2, 2), (0, 1 << 19, 19)] {
            let name = format!("(arch_capabilities bit {bit})");
            assert!(check_error(&with(better), &with(worse)).unwrap().contains(&name), "{name}");
            assert_eq!(check_error(&with(worse), &with(better)), None);
        }
    }

    #[test]
    fn a_guest_with_a_baseline_runs_on_every_host_that_it_was_made_from() {
        let capabilities = [0x0000_016b, 0x0008_e1eb, 0x0c00_e1e9];
        let hosts = [ice_lake(), sapphire_rapids(), granite_rapids()].into_iter().zip(capabilities);
        let mut hosts = Vec::from_iter(hosts.map(|(host, bits)| CpuModel {
            cpuid: Cpuid::for_guest(&host),
            arch_capabilities: Some(bits),
            tsc_khz: host.tsc_khz,
        }));
        // One more has neither AVX-512's state nor an invariant TSC.
        let mut oldest = hosts[0].clone();
        oldest.cpuid.keep_only(0xd, 0, EAX, 0x7);
        oldest.cpuid.0.retain(|entry| entry.function != 0x8000_0007);
        hosts.push(oldest);
        let runs_everywhere =
            |guest: &CpuModel| hosts.iter().all(|host| guest.check(host, false, 1 << 30).is_ok());
        let all = hosts.iter().map(CpuModel::features);
        let baseline = all.reduce(|a, b| a.intersection(&b).unwrap()).unwrap();
        for host in &hosts {
            assert!(!runs_everywhere(&host.for_new_guest(None).unwrap()));
            let guest = host.for_new_guest(Some(&baseline)).unwrap();
            assert!(runs_everywhere(&guest));
            assert_eq!(guest.arch_capabilities, Some(0x0008_0169));
            assert_eq!(guest.cpuid.get(0xd, 0), [0x7, 0x340, 0x340, 0]);
            assert_eq!([guest.cpuid.get(0xd, 5), guest.cpuid.get(0x4000_0010, 0)], [[0; 4]; 2]);
        }
        let amd = CpuModel { cpuid: Cpuid::for_guest(&milan()), ..hosts[0].clone() };
        assert!(amd.for_new_guest(Some(&baseline)).unwrap_err().to_string().contains("same make"));
    }

    #[test]
    fn a_guest_keeps_clearing_buffers_among_affected_and_immune_hosts() {
        let host =
            |bits| CpuModel::from_supported(Cpuid::for_guest(&ice_lake()), Some(bits), 2_000_000);
        let runs = |guest: &CpuModel, host: &CpuModel| guest.check(host, false, 1 << 30).is_ok();
        // Bit 5 is MDS_NO, 13 to 15 deny MMIO Stale Data, and 17 is FB_CLEAR. Bit 27 is RFDS_NO, and
        // 28 RFDS_CLEAR.
        let (mds_no, mmio_no) = (1 << 5, 0b111 << 13);
        for (clear, immunity) in [(1 << 17, mmio_no), (1 << 28, 1 << 27)] {
            let [affected, immune] = [clear, immunity].map(|bits| host(mds_no | bits));
            assert!(runs(&affected, &immune) && !runs(&immune, &affected));
            for (a, b) in [(&affected, &immune), (&immune, &affected)] {
                let guest =
                    a.for_new_guest(a.features().intersection(&b.features()).as_ref()).unwrap();
                assert_eq!(guest.arch_capabilities, Some(mds_no | clear));
                assert!(runs(&guest, a) && runs(&guest, b));
            }
            assert_eq!(immune.features().intersection(&immune.features()), Some(immune.features()));
            // This host is not wholly immune, and lacks the microcode that clears the buffers.
            let unmitigated = host(mds_no | immunity & (immunity - 1));
            assert!(!runs(&affected, &unmitigated));
            let common = affected.features().intersection(&unmitigated.features()).unwrap();
            assert_eq!(common.arch_capabilities, Some(mds_no));
        }
    }

    #[test]
    fn a_host_with_mds_offers_the_fb_clear_that_its_cpuid_implies() {
        // Bit 10 is MD_CLEAR, and 28 L1D_FLUSH.
        let both = 1 << 10 | 1 << 28;
        for (edx, supported, offered) in
            [(both, 0, 1 << 17), (both, 1 << 5, 1 << 5), (1 << 10, 0, 0), (1 << 28, 0, 0)]
        {
            let host =
                CpuModel::from_supported(Cpuid(vec![leaf(7, [0, 0, 0, edx])]), Some(supported), 0);
            assert_eq!(host.arch_capabilities, Some(offered));
        }
    }

    /// In the lab, because a software KVM may show the host's CPUID whatever it is told.
    #[test]
    fn a_baseline_limits_what_kvm_tells_a_guest_also_after_a_move_and_a_reset() {
        Rig::in_lab(|mut rig| {
            let mut fields = BTreeMap::from(host_cpu_features().unwrap());
            // This word has RDRAND, in bit 30.
            let word = fields.get_mut("cpuid.0x1.0.ecx").unwrap();
            *word = format!("{:#x}", u32::from_str_radix(&word[2..], 16).unwrap() & !(1 << 30));
            fields.insert("arch_capabilities".into(), "0x4".into());
            rig.config.cpu_baseline = Some(fields.try_into().unwrap());

            let booted = Machine::boot(&rig.config, &rig.host).unwrap();
            let manifest = booted.manifest(rig.config.clone());
            let moved = Machine::rebuild(&manifest, None, false, &rig.host).unwrap();
            moved.restore(&booted.save().unwrap(), Duration::MAX).unwrap();
            moved.reset(&rig.config, || false).unwrap();
            for machine in [booted, moved] {
                let vcpus = machine.vcpus.lock();
                let guest_cpuid = vcpus[0].fd.get_cpuid2(KVM_MAX_CPUID_ENTRIES).unwrap();
                let guest_cpuid = Cpuid(guest_cpuid.as_slice().to_vec());
                assert_eq!(guest_cpuid.get(1, 0)[2] >> 30, 0b10);
                if guest_cpuid.has_arch_capabilities() {
                    let [(_, bits)] = msrs::read(&vcpus[0], &[0x10a]).unwrap()[..] else {
                        panic!()
                    };
                    assert_eq!(bits & !(1 << 19), 0x4);
                }
            }
        });
    }

    #[test]
    fn a_guest_whose_model_lacks_its_feature_msrs_reboots_on_another_host_and_keeps_them() {
        const MICROCODE_REVISION: u32 = 0x8b;
        let mut rig = Rig::new();
        let source = Machine::boot(&rig.config, &rig.host).unwrap();
        let mut manifest = source.manifest(rig.config.clone());
        // As in an early snapshot, from a host whose values differ from this one's.
        let has_capabilities = manifest.cpu.arch_capabilities.take().is_some();
        let mut indices = vec![MICROCODE_REVISION];
        indices.extend(has_capabilities.then_some(msrs::ARCH_CAPABILITIES));
        let mut features = msrs::read(&source.vcpus.lock()[0], &indices).unwrap();
        features.iter_mut().for_each(|(_, value)| *value ^= 1 << 2);
        msrs::write(&source.vcpus.lock()[0], &features).unwrap();

        let machine = Machine::rebuild(&manifest, None, false, &rig.host).unwrap();
        machine.restore(&source.save().unwrap(), Duration::MAX).unwrap();
        let mut pages = vec![[0; remote_mem::PAGE_SIZE]; source.ram.region.pages()];
        source.ram.read(0, &mut pages).unwrap();
        machine.ram.preload(0, &pages).unwrap();
        machine.resume().unwrap();
        images::Probe(&mut rig.console).wait_until_ready().unwrap();
        machine.reset(&rig.config, || false).unwrap();
        images::Probe(&mut rig.console).wait_until_ready().unwrap();
        machine.pause();
        assert_eq!(msrs::read(&machine.vcpus.lock()[0], &indices).unwrap(), features);
    }

    #[test]
    fn a_guest_that_was_saved_with_amx_s_bits_is_restored_without_them() {
        let mut rig = Rig::new();
        let machine = Machine::boot(&rig.config, &rig.host).unwrap();
        let mut manifest = machine.manifest(rig.config.clone());
        let original = manifest.cpu.cpuid.clone();
        for entry in &mut manifest.cpu.cpuid.0 {
            match (entry.function, entry.index) {
                (7, 0) => entry.edx |= 1 << 22 | 1 << 24 | 1 << 25,
                (0xd, 0) => entry.eax |= 1 << 17,
                _ => {}
            }
        }
        let next = Machine::rebuild(&manifest, None, false, &rig.host).unwrap();
        assert_eq!(next.manifest(rig.config.clone()).cpu.cpuid, original);
        next.restore(&machine.save().unwrap(), Duration::MAX).unwrap();
        next.reset(&rig.config, || false).unwrap();
        next.resume().unwrap();
        images::Probe(&mut rig.console).wait_until_ready().unwrap();
    }

    #[test]
    fn a_guest_s_cpu_has_the_name_that_the_host_s_kernel_shows() {
        let rig = Rig::new();
        let cpu = Machine::boot(&rig.config, &rig.host).unwrap().manifest(rig.config.clone()).cpu;
        let words = [2, 3, 4].map(|function| cpu.cpuid.get(0x8000_0000 + function, 0));
        let name = String::from_utf8_lossy(zerocopy::IntoBytes::as_bytes(&words));
        let line = format!("model name\t: {}\n", name.trim_matches(['\0', ' ']));
        assert!(std::fs::read_to_string("/proc/cpuinfo").unwrap().contains(&line), "{line}");
    }
}
