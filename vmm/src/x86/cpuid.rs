//! Builds a guest's CPUID table. Nothing here calls KVM, so any host can test it for any processor.
//!
//! Leaves and bits are those of the CPUID instruction in Intel's SDM, volume 2A, and of appendix E of
//! AMD's APM, volume 3. Those from 0x4000_0000 are in Linux's `Documentation/virt/kvm/x86/cpuid.rst`.

#[cfg(test)]
pub(super) mod tests;

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};
use serde::{Deserialize, Serialize};
use vm_types::cpu::{EAX, EBX, ECX, EDX};
use zerocopy::IntoBytes;

/// The leaf, subleaf, register and bit that announce a feature.
#[derive(Clone, Copy, Debug)]
struct Feature(u32, u32, usize, u32);

const TSC_DEADLINE: Feature = Feature(1, 0, ECX, 24);
const HYPERVISOR: Feature = Feature(1, 0, ECX, 31);
const HTT: Feature = Feature(1, 0, EDX, 28);
const ERMS: Feature = Feature(7, 0, EBX, 9);
const FSRM: Feature = Feature(7, 0, EDX, 4);
const FDP_EXCPTN_ONLY: Feature = Feature(7, 0, EBX, 6);
const ZERO_FCS_FDS: Feature = Feature(7, 0, EBX, 13);
const LA57: Feature = Feature(7, 0, ECX, 16);
const MD_CLEAR: Feature = Feature(7, 0, EDX, 10);
const L1D_FLUSH: Feature = Feature(7, 0, EDX, 28);
const ARCH_CAPABILITIES: Feature = Feature(7, 0, EDX, 29);
const CMP_LEGACY: Feature = Feature(0x8000_0001, 0, ECX, 1);
const INVARIANT_TSC: Feature = Feature(0x8000_0007, 0, EDX, 8);

/// KVM's asynchronous page faults, and the two ways to deliver them.
const ASYNC_PAGE_FAULTS: [Feature; 3] = [
    Feature(0x4000_0001, 0, EAX, 4),
    Feature(0x4000_0001, 0, EAX, 10),
    Feature(0x4000_0001, 0, EAX, 14),
];

/// Features whose state is not saved, so that a guest that used them could not migrate.
const UNSAVED_FEATURES: [Feature; 10] = [
    Feature(1, 0, ECX, 5),            // VMX
    Feature(1, 0, ECX, 15),           // PDCM
    Feature(7, 0, EBX, 2),            // SGX
    Feature(7, 0, ECX, 7),            // CET's shadow stacks
    Feature(7, 0, ECX, 30),           // SGX's launch control
    Feature(7, 0, EDX, 20),           // CET's branch tracking
    Feature(0xd, 1, ECX, 11),         // CET's user state
    Feature(0xd, 1, ECX, 12),         // CET's supervisor state
    Feature(0x8000_0001, 0, ECX, 2),  // SVM
    Feature(0x8000_0001, 0, ECX, 23), // PerfCtrExtCore
];
const FEATURES_LEAF: u32 = 1;
const INTEL_CACHE_LEAF: u32 = 4;
const EXTENDED_TOPOLOGY_LEAF: u32 = 0xb;
/// The leaf with the widths of addresses in EAX and, on AMD's processors, the core count in ECX.
pub(super) const ADDRESS_SIZES_LEAF: u32 = 0x8000_0008;
const AMD_CACHE_LEAF: u32 = 0x8000_001d;
const AMD_TOPOLOGY_LEAF: u32 = 0x8000_001e;
/// The leaves that describe performance counters.
const COUNTER_LEAVES: [u32; 2] = [0xa, 0x8000_0022];
/// The leaves that describe the host's topology.
const TOPOLOGY_LEAVES: [u32; 3] = [0xb, 0x1f, 0x8000_0026];
/// The leaves that describe SGX, SVM and SEV, none of which a guest has.
const ISOLATION_LEAVES: [u32; 3] = [0x12, 0x8000_000a, 0x8000_001f];
/// The leaves of the brand string and of AMD's first-level caches, which KVM may leave as zeros.
pub(super) const NATIVE_LEAVES: [u32; 4] = [0x8000_0002, 0x8000_0003, 0x8000_0004, 0x8000_0005];

/// The leaf whose EAX names the hypervisor's last leaf.
const HYPERVISOR_LEAF: u32 = 0x4000_0000;
/// The leaf in which hypervisors, after VMware, give the TSC's and the APIC timer's rates in kHz.
const TIMING_LEAF: u32 = 0x4000_0010;
/// KVM's APIC timer counts nanoseconds.
const APIC_TIMER_KHZ: u32 = 1_000_000;

const AMX_FEATURES: [Feature; 5] = [
    Feature(7, 0, EDX, 22), // AMX-BF16
    Feature(7, 0, EDX, 24), // AMX-TILE
    Feature(7, 0, EDX, 25), // AMX-INT8
    Feature(7, 1, EAX, 21), // AMX-FP16
    Feature(7, 1, EDX, 8),  // AMX-COMPLEX
];
/// The leaves that describe AMX's tiles and its multiplier.
const AMX_LEAVES: [u32; 2] = [0x1d, 0x1e];
/// The XSAVE components TILECFG and TILEDATA (SDM volume 1, section 13.1).
const AMX_COMPONENTS: [u32; 2] = [17, 18];
/// The leaf that lists the XSAVE components. From 2 up, subleaf N describes component N.
const XSAVE_LEAF: u32 = 0xd;
/// The bytes of an XSAVE area's legacy region and header (SDM volume 1, section 13.4).
const XSAVE_MIN_SIZE: u32 = 512 + 64;

/// The facts about a host from which its guests' CPUID is made.
pub(super) struct HostCpu {
    /// The answer to `KVM_GET_SUPPORTED_CPUID`.
    pub(super) supported: Cpuid,
    /// Whether KVM emulates the TSC deadline timer, which `supported` need not say.
    pub(super) has_deadline_timer: bool,
    /// The processor's own answers for `NATIVE_LEAVES`.
    pub(super) native: Cpuid,
    pub(super) tsc_khz: u32,
}

/// A table of CPUID's answers. A leaf that it lacks reads as zeros.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct Cpuid(pub(super) Vec<kvm_cpuid_entry2>);

/// An entry for a leaf that has no subleaves.
pub(super) fn leaf(function: u32, [eax, ebx, ecx, edx]: [u32; 4]) -> kvm_cpuid_entry2 {
    kvm_cpuid_entry2 { function, eax, ebx, ecx, edx, ..Default::default() }
}

/// An entry for one subleaf.
fn subleaf(function: u32, index: u32, registers: [u32; 4]) -> kvm_cpuid_entry2 {
    kvm_cpuid_entry2 { index, flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX, ..leaf(function, registers) }
}

impl Cpuid {
    /// Returns the table of a new guest on `host`, without a topology.
    pub(super) fn for_guest(host: &HostCpu) -> Self {
        let mut cpuid = host.supported.clone();
        cpuid.remove(&COUNTER_LEAVES);
        cpuid.remove(&TOPOLOGY_LEAVES);
        cpuid.remove(&ISOLATION_LEAVES);
        UNSAVED_FEATURES.into_iter().for_each(|feature| cpuid.set(feature, false));
        cpuid.set(HYPERVISOR, true);
        if host.has_deadline_timer {
            cpuid.set(TSC_DEADLINE, true);
        }
        // Each of these bits says that the x87 unit lacks something. A guest that has been told so
        // can move between processors with and without the lack.
        if cpuid.is_intel() {
            cpuid.set(FDP_EXCPTN_ONLY, true);
            cpuid.set(ZERO_FCS_FDS, true);
        }
        for entry in &mut cpuid.0 {
            if NATIVE_LEAVES.contains(&entry.function) {
                *entry = leaf(entry.function, host.native.get(entry.function, 0));
            }
        }
        // A guest without kvmclock reads its clocks' rates here, and need not measure them.
        if cpuid.has(INVARIANT_TSC) {
            cpuid.edit(HYPERVISOR_LEAF, 0, |entry| entry.eax = entry.eax.max(TIMING_LEAF));
            cpuid.remove(&[TIMING_LEAF]);
            cpuid.0.push(leaf(TIMING_LEAF, [host.tsc_khz, APIC_TIMER_KHZ, 0, 0]));
        }
        cpuid.hide_unusable_features();
        cpuid
    }

    /// Keeps a new guest from asking to be told when a page that it has missed is ready.
    ///
    /// KVM fetches a page no second time until the guest has taken that notice. A guest that loses
    /// the page again before then, and needs it in order to take interrupts, would wait for ever.
    pub(super) fn hide_async_page_faults(&mut self) {
        ASYNC_PAGE_FAULTS.into_iter().for_each(|feature| self.set(feature, false));
    }

    /// Hides the features that would crash a guest that relied on them. No running guest can miss
    /// them, so this may be applied to a saved table too.
    pub(super) fn hide_unusable_features(&mut self) {
        // Linux 6.1's `memmove` takes ERMS for granted if it has FSRM, and overruns without it.
        if !self.has(ERMS) {
            self.set(FSRM, false);
        }
        self.hide_amx();
    }

    /// Hides AMX, whose tiles do not fit the 4 KiB of XSAVE state that is saved.
    ///
    /// KVM withholds TILEDATA from a process that has not asked for it, but still offers the feature
    /// bits, and in Linux 6.1 TILECFG too. A guest that enables TILECFG alone faults on XSETBV.
    fn hide_amx(&mut self) {
        AMX_FEATURES.into_iter().for_each(|feature| self.set(feature, false));
        self.remove(&AMX_LEAVES);
        for component in AMX_COMPONENTS {
            self.set(Feature(XSAVE_LEAF, 0, EAX, component), false);
        }
        self.remove_xsave_components(|component| AMX_COMPONENTS.contains(&component));
    }

    /// Clears every bit of one register of a subleaf that is not in `bits`.
    pub(super) fn keep_only(&mut self, function: u32, index: u32, register: usize, bits: u32) {
        for bit in (0..32).filter(|bit| bits >> bit & 1 == 0) {
            self.set(Feature(function, index, register, bit), false);
        }
    }

    /// Removes or adjusts the leaves that describe features which have been hidden.
    pub(super) fn hide_unused_leaves(&mut self) {
        if !self.has(INVARIANT_TSC) {
            self.remove(&[TIMING_LEAF]);
        }
        if !self.has(LA57) {
            // Bits 8 to 15 are the width of linear addresses.
            self.edit(ADDRESS_SIZES_LEAF, 0, |entry| entry.eax = entry.eax & !0xff00 | 48 << 8);
        }
        // Subleaf 0 lists the user components, and subleaf 1 the supervisor's.
        let ([user_low, _, _, user_high], [_, _, low, high]) =
            (self.get(XSAVE_LEAF, 0), self.get(XSAVE_LEAF, 1));
        let listed = u64::from(user_high | high) << 32 | u64::from(user_low | low);
        self.remove_xsave_components(|component| {
            listed.checked_shr(component).is_none_or(|bits| bits & 1 == 0)
        });
    }

    /// Removes the subleaves of the components that are `unwanted`, and shrinks the area to the rest.
    fn remove_xsave_components(&mut self, unwanted: impl Fn(u32) -> bool) {
        self.0.retain(|entry| {
            entry.function != XSAVE_LEAF || entry.index < 2 || !unwanted(entry.index)
        });
        // A component's subleaf has its size in EAX and its offset in EBX. Bit 0 of ECX marks
        // supervisor state, which has no place in the standard format.
        let components =
            self.0.iter().filter(|entry| entry.function == XSAVE_LEAF && entry.index >= 2);
        let ends = components
            .filter(|entry| entry.ecx & 1 == 0)
            .map(|entry| entry.ebx.saturating_add(entry.eax));
        let size = ends.fold(XSAVE_MIN_SIZE, u32::max);
        self.edit(XSAVE_LEAF, 0, |entry| {
            (entry.ebx, entry.ecx) = (entry.ebx.min(size), entry.ecx.min(size));
        });
    }

    /// Returns the table of vCPU `id` in one socket of `count`. With `smt`, each core has two of them.
    pub(super) fn for_vcpu(&self, id: u32, count: u32, smt: bool) -> Self {
        let (core_bits, thread_bits) =
            (count.next_power_of_two().ilog2(), u32::from(smt && count > 1));
        let threads = 1 << thread_bits;
        let mut cpuid = self.clone();
        cpuid.set(HTT, count > 1);
        // On AMD's processors, this bit says that leaf 1 counts cores and not threads.
        if !self.is_intel() {
            cpuid.set(CMP_LEGACY, count > 1);
        }
        for entry in &mut cpuid.0 {
            // A cache's EAX has its level from bit 5, and from bit 14 how many other processors share
            // it. Only the third level is shared between cores.
            let sharing = if entry.eax >> 5 & 7 == 3 { count - 1 } else { threads - 1 } << 14;
            match entry.function {
                // EBX has the APIC id from bit 24, and the number of processors from bit 16.
                FEATURES_LEAF => entry.ebx = entry.ebx & 0xffff | id << 24 | count << 16,
                // EAX has the number of cores, less one, from bit 26.
                INTEL_CACHE_LEAF if entry.eax != 0 => {
                    entry.eax = entry.eax & 0x3fff | sharing | (count / threads - 1) << 26
                }
                ADDRESS_SIZES_LEAF => entry.ecx = core_bits << 12 | (count - 1),
                AMD_CACHE_LEAF => entry.eax = entry.eax & 0x3fff | sharing,
                // EBX has the core's id, and from bit 8 its number of threads, less one.
                AMD_TOPOLOGY_LEAF => {
                    (entry.eax, entry.ebx, entry.ecx) =
                        (id, id >> thread_bits | (threads - 1) << 8, 0)
                }
                _ => {}
            }
        }
        // Leaf 0xb lists the level of threads, the level of cores, and an end.
        for (index, shift, members, kind) in
            [(0, thread_bits, threads, 1), (1, core_bits, count, 2), (2, 0, 0, 0)]
        {
            cpuid.0.push(subleaf(
                EXTENDED_TOPOLOGY_LEAF,
                index,
                [shift, members, kind << 8 | index, id],
            ));
        }
        cpuid
    }

    /// Returns EAX, EBX, ECX and EDX of a subleaf, or zeros if the table lacks it.
    pub(super) fn get(&self, function: u32, index: u32) -> [u32; 4] {
        let entry = self.0.iter().find(|entry| (entry.function, entry.index) == (function, index));
        entry.map_or([0; 4], |entry| [entry.eax, entry.ebx, entry.ecx, entry.edx])
    }

    /// Returns the vendor string, such as `GenuineIntel`.
    pub(super) fn vendor(&self) -> String {
        let words = [EBX, EDX, ECX].map(|register| self.get(0, 0)[register]);
        String::from_utf8_lossy(words.as_bytes()).into_owned()
    }

    /// Whether there is an MSR `IA32_ARCH_CAPABILITIES`.
    pub(super) fn has_arch_capabilities(&self) -> bool {
        self.has(ARCH_CAPABILITIES)
    }

    /// Whether VERW clears the buffers that MDS leaks, and the L1 data cache can be flushed.
    pub(super) fn has_md_clear_and_l1d_flush(&self) -> bool {
        self.has(MD_CLEAR) && self.has(L1D_FLUSH)
    }

    fn is_intel(&self) -> bool {
        self.vendor() == "GenuineIntel"
    }

    fn has(&self, Feature(function, index, register, bit): Feature) -> bool {
        self.get(function, index)[register] >> bit & 1 != 0
    }

    fn set(&mut self, Feature(function, index, register, bit): Feature, value: bool) {
        self.edit(function, index, |entry| {
            let words = [&mut entry.eax, &mut entry.ebx, &mut entry.ecx, &mut entry.edx];
            *words[register] = *words[register] & !(1 << bit) | u32::from(value) << bit;
        });
    }

    /// Changes a subleaf, if the table has it.
    fn edit(&mut self, function: u32, index: u32, change: impl FnMut(&mut kvm_cpuid_entry2)) {
        self.0
            .iter_mut()
            .filter(|entry| (entry.function, entry.index) == (function, index))
            .for_each(change);
    }

    /// Removes the leaves `functions`, with all their subleaves.
    fn remove(&mut self, functions: &[u32]) {
        self.0.retain(|entry| !functions.contains(&entry.function));
    }
}
