//! The processor that a guest is promised, and whether a host can keep that promise.

use kvm_bindings::{
    CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2,
};
use kvm_ioctls::{Cap, Kvm};
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use crate::kvm::Vcpu;
use crate::{Error, Result};

const EAX: usize = 0;
const EBX: usize = 1;
const ECX: usize = 2;
const EDX: usize = 3;

/// The leaf, subleaf and register of each word whose bits announce features.
const FEATURE_WORDS: [(u32, u32, usize); 14] = [
    (1, 0, ECX),
    (1, 0, EDX),
    (7, 0, EBX),
    (7, 0, ECX),
    (7, 0, EDX),
    (7, 1, EAX),
    (7, 1, EDX),
    (0xd, 0, EAX),
    (0xd, 1, EAX),
    (0xd, 1, ECX),
    (0x4000_0001, 0, EAX),
    (0x8000_0001, 0, ECX),
    (0x8000_0001, 0, EDX),
    (0x8000_0008, 0, EBX),
];
/// The difference between TSC frequencies that KVM itself ignores, in millionths.
const TSC_TOLERANCE: u64 = 250;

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
        "this host lacks CPU features that the guest has ({0}); use a host with the same or a later CPU"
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

/// What CPUID says, apart from the topology, and how fast the TSC runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CpuModel {
    pub(crate) cpuid: Vec<kvm_cpuid_entry2>,
    pub(crate) tsc_khz: u32,
}

impl CpuModel {
    /// All that this host offers, but for features whose state is not saved. `vcpu` must be new.
    pub(crate) fn of_host(kvm: &Kvm, vcpu: &Vcpu) -> Result<Self> {
        let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES);
        let mut cpuid = supported.map_err(Error::system("read CPUID"))?.as_slice().to_vec();
        // Performance counters, and the descriptions of the host's topology.
        cpuid.retain(|leaf| ![0xa, 0xb, 0x1f, 0x8000_0022, 0x8000_0026].contains(&leaf.function));
        let deadline_timer = u32::from(kvm.check_extension(Cap::TscDeadlineTimer)) << 24;
        for leaf in &mut cpuid {
            match (leaf.function, leaf.index) {
                // Without VMX and PDCM; with the hypervisor bit.
                (1, _) => leaf.ecx = leaf.ecx & !(1 << 5 | 1 << 15) | deadline_timer | 1 << 31,
                // Without SGX and control-flow enforcement.
                (7, 0) => {
                    leaf.ebx &= !(1 << 2);
                    leaf.ecx &= !(1 << 7 | 1 << 30);
                    leaf.edx &= !(1 << 20);
                }
                (0xd, 1) => leaf.ecx &= !(1 << 11 | 1 << 12),
                // Without SVM and AMD's performance counters.
                (0x8000_0001, _) => leaf.ecx &= !(1 << 2 | 1 << 23),
                _ => {}
            }
        }
        Ok(Self {
            cpuid,
            tsc_khz: vcpu.fd.get_tsc_khz().map_err(Error::system("read the TSC's frequency"))?,
        })
    }

    fn leaf(&self, function: u32, index: u32) -> [u32; 4] {
        let leaf = self.cpuid.iter().find(|leaf| (leaf.function, leaf.index) == (function, index));
        leaf.map_or([0; 4], |leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx])
    }

    fn vendor(&self) -> String {
        let words = [EBX, EDX, ECX].map(|register| self.leaf(0, 0)[register]);
        String::from_utf8_lossy(words.as_bytes()).into_owned()
    }

    /// Checks that `host` can run a guest of this model whose RAM ends at `end`.
    pub(crate) fn check(
        &self,
        host: &Self,
        scales_tsc: bool,
        end: u64,
    ) -> std::result::Result<(), CpuError> {
        if self.vendor() != host.vendor() {
            return Err(CpuError::Vendor { guest: self.vendor(), host: host.vendor() });
        }
        let mut missing = Vec::new();
        for (function, index, register) in FEATURE_WORDS {
            let bits = self.leaf(function, index)[register] & !host.leaf(function, index)[register];
            let name = ["EAX", "EBX", "ECX", "EDX"][register];
            let bits = (0..32).filter(|bit| bits >> bit & 1 != 0);
            missing.extend(bits.map(|bit| format!("CPUID {function:#x}.{index} {name} bit {bit}")));
        }
        if !missing.is_empty() {
            return Err(CpuError::Features(missing.join(", ")));
        }
        let (needed, bits) = ((end - 1).ilog2() + 1, host.leaf(0x8000_0008, 0)[EAX] & 0xff);
        if needed > bits {
            return Err(CpuError::AddressBits { needed, host: bits });
        }
        let difference = u64::from(self.tsc_khz.abs_diff(host.tsc_khz));
        if !scales_tsc && difference * 1_000_000 > u64::from(host.tsc_khz) * TSC_TOLERANCE {
            return Err(CpuError::TscFrequency { guest: self.tsc_khz, host: host.tsc_khz });
        }
        Ok(())
    }

    /// Makes `vcpu` core `id` of one socket with `count` cores.
    pub(crate) fn apply(&self, vcpu: &Vcpu, id: u32, count: u32) -> Result<()> {
        let core_bits = count.next_power_of_two().ilog2();
        let mut cpuid = self.cpuid.clone();
        for leaf in &mut cpuid {
            // Only the third level of cache is shared.
            let sharing = if leaf.eax >> 5 & 7 == 3 { count - 1 } else { 0 } << 14;
            match leaf.function {
                1 => {
                    leaf.ebx = leaf.ebx & 0xffff | id << 24 | count << 16;
                    leaf.edx = leaf.edx & !(1 << 28) | u32::from(count > 1) << 28;
                }
                4 if leaf.eax != 0 => leaf.eax = leaf.eax & 0x3fff | sharing | (count - 1) << 26,
                0x8000_0008 => leaf.ecx = core_bits << 12 | (count - 1),
                0x8000_001d => leaf.eax = leaf.eax & 0x3fff | sharing,
                0x8000_001e => (leaf.eax, leaf.ebx, leaf.ecx) = (id, id, 0),
                _ => {}
            }
        }
        // Threads, cores, and the end of the list.
        for (index, eax, ebx, kind) in [(0, 0, 1, 1), (1, core_bits, count, 2), (2, 0, 0, 0)] {
            let (flags, ecx) = (KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kind << 8 | index);
            cpuid.push(kvm_cpuid_entry2 {
                function: 0xb,
                index,
                flags,
                eax,
                ebx,
                ecx,
                edx: id,
                ..Default::default()
            });
        }
        let cpuid = CpuId::from_entries(&cpuid).map_err(|error| Error::restore("CPUID", error))?;
        vcpu.fd.set_tsc_khz(self.tsc_khz).map_err(Error::system("set the TSC's frequency"))?;
        vcpu.fd.set_cpuid2(&cpuid).map_err(Error::system("set CPUID"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn model(vendor: u32, features: u32, tsc_khz: u32) -> CpuModel {
        let leaf =
            |function, eax, ebx| kvm_cpuid_entry2 { function, eax, ebx, ..Default::default() };
        CpuModel {
            cpuid: vec![leaf(0, 0, vendor), leaf(7, 0, features), leaf(0x8000_0008, 36, 0)],
            tsc_khz,
        }
    }

    #[test]
    fn a_host_must_offer_all_that_the_guest_has() {
        let host = model(1, 0b0110, 2_000_000);
        let refusal = |guest: CpuModel, scales, memory| {
            guest.check(&host, scales, memory).err().map(|e| e.to_string())
        };
        assert_eq!(refusal(model(1, 0b0010, 2_000_400), false, 63 << 30), None);
        assert_eq!(refusal(model(1, 0b0110, 3_000_000), true, 1 << 30), None);
        for (guest, memory, cause) in [
            (model(2, 0, 2_000_000), 1 << 30, "same make"),
            (model(1, 0b1010, 2_000_000), 1 << 30, "(CPUID 0x7.0 EBX bit 3)"),
            (model(1, 0, 2_000_600), 1 << 30, "2000600 kHz"),
            (model(1, 0, 2_000_000), 65 << 30, "37 address bits"),
        ] {
            assert!(refusal(guest, false, memory).unwrap().contains(cause), "{cause}");
        }
    }
}
