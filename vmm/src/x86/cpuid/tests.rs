//! The tables here are written after the manuals and KVM's source. They are not dumps of real hosts.
//! The tests spell their bits out, so that a wrong constant in the code fails them.

use super::*;

fn words<const N: usize>(text: &str) -> [u32; N] {
    let mut words = [0; N];
    words.as_mut_bytes()[..text.len()].copy_from_slice(text.as_bytes());
    words
}

fn bit(cpuid: &Cpuid, function: u32, index: u32, register: usize, bit: u32) -> bool {
    cpuid.get(function, index)[register] >> bit & 1 != 0
}

/// A host whose KVM offers `leaves`, and those that are alike for all the processors here.
fn host(vendor: &str, last_leaf: u32, leaves: &[kvm_cpuid_entry2]) -> HostCpu {
    let ([ebx, edx, ecx], [k, v, m]) = (words(vendor), words("KVMKVMKVM"));
    let mut supported = vec![
        leaf(0, [last_leaf, ebx, ecx, edx]),
        subleaf(0xb, 0, [0, 0, 0, 0x2a]),
        subleaf(0xd, 2, [0x100, 0x240, 0, 0]),
        leaf(0x4000_0000, [0x4000_0001, k, v, m]),
        leaf(0x4000_0001, [0x0100_7efb, 0, 0, 0]),
        leaf(0x8000_0007, [0, 0, 0, 0x100]),
    ];
    supported.extend((0x8000_0002..=0x8000_0005).map(|function| leaf(function, [0; 4])));
    supported.extend(leaves);
    HostCpu {
        supported: Cpuid(supported),
        has_deadline_timer: true,
        native: Cpuid(Vec::new()),
        tsc_khz: 2_600_000,
    }
}

pub(in crate::x86) fn ice_lake() -> HostCpu {
    let leaves = [
        leaf(1, [0x606a6, 0x2a40_0800, 0x76fa_b223, 0x0f8b_fbff]),
        subleaf(4, 0, [0x7c00_4121, 0x02c0_003f, 0x3f, 0]),
        subleaf(4, 1, [0x7c00_4122, 0x01c0_003f, 0x3f, 0]),
        subleaf(4, 2, [0x7c00_4143, 0x04c0_003f, 0x3ff, 0]),
        subleaf(4, 3, [0x7c0f_c163, 0x02c0_003f, 0xffff, 4]),
        subleaf(4, 4, [0; 4]),
        subleaf(7, 0, [2, 0xf1bf_27ef, 0x4041_5f4e, 0xac00_0410]),
        subleaf(7, 1, [0; 4]),
        leaf(0xa, [0x0830_0802, 0, 0, 0x8603]),
        subleaf(0xd, 0, [0x2e7, 0xa88, 0xa88, 0]),
        subleaf(0xd, 1, [0xf, 0x988, 0, 0]),
        subleaf(0xd, 5, [0x40, 0x440, 0, 0]),
        subleaf(0xd, 6, [0x200, 0x480, 0, 0]),
        subleaf(0xd, 7, [0x400, 0x680, 0, 0]),
        subleaf(0xd, 9, [8, 0xa80, 0, 0]),
        subleaf(0x12, 0, [3, 1, 0, 0x381f]),
        leaf(0x8000_0001, [0, 0, 0x121, 0x2c10_0800]),
        leaf(0x8000_0008, [0x392e, 0x0100_d200, 0, 0]),
    ];
    host("GenuineIntel", 0x1b, &leaves)
}

/// As Linux 6.1 offers it to a process that has not asked for AMX: with TILECFG but not TILEDATA.
pub(in crate::x86) fn sapphire_rapids() -> HostCpu {
    let mut host = ice_lake();
    let cpuid = &mut host.supported;
    cpuid.edit(0, 0, |entry| entry.eax = 0x1f);
    cpuid.edit(1, 0, |entry| entry.eax = 0x806f8);
    cpuid.edit(7, 0, |entry| (entry.ecx, entry.edx) = (0x5b41_5f6e, 0xafc1_4410));
    cpuid.edit(7, 1, |entry| entry.eax = 0x30);
    cpuid.edit(0xd, 0, |entry| *entry = subleaf(0xd, 0, [0x2_02e7, 0xb00, 0xb00, 0]));
    cpuid.edit(0xd, 1, |entry| (entry.eax, entry.ebx) = (0x1f, 0xa00));
    cpuid.0.extend([
        subleaf(0xd, 17, [0x40, 0xac0, 2, 0]),
        subleaf(0x1d, 0, [1, 0, 0, 0]),
        subleaf(0x1d, 1, [0x0400_2000, 0x0008_0040, 0x10, 0]),
        subleaf(0x1e, 0, [0, 0x4010, 0, 0]),
        subleaf(0x1f, 0, [0, 0, 0, 0x2a]),
    ]);
    host
}

/// As a later Linux offers it: with CET, and with AMX's feature bits but neither of its components.
pub(in crate::x86) fn granite_rapids() -> HostCpu {
    let mut host = sapphire_rapids();
    let cpuid = &mut host.supported;
    cpuid.edit(1, 0, |entry| entry.eax = 0xa06d1);
    cpuid.edit(7, 0, |entry| (entry.ecx, entry.edx) = (entry.ecx | 1 << 7, entry.edx | 1 << 20));
    cpuid.edit(7, 1, |entry| (entry.eax, entry.edx) = (0x20_1c30, 0x8_4100));
    cpuid.edit(0xd, 0, |entry| *entry = subleaf(0xd, 0, [0x2e7, 0xa88, 0xa88, 0]));
    cpuid.edit(0xd, 1, |entry| entry.ecx = 0x1800);
    cpuid.0.retain(|entry| (entry.function, entry.index) != (0xd, 17));
    cpuid.0.extend([subleaf(0xd, 11, [0x10, 0, 1, 0]), subleaf(0xd, 12, [0x18, 0, 1, 0])]);
    host
}

/// AMD's EPYC 7003.
pub(in crate::x86) fn milan() -> HostCpu {
    let leaves = [
        leaf(1, [0xa0_0f11, 0x2a80_0800, 0x76fa_3203, 0x078b_fbff]),
        subleaf(7, 0, [0, 0x219c_07ab, 0x0040_060c, 0xac00_0010]),
        subleaf(0xd, 0, [0x207, 0x988, 0x988, 0]),
        subleaf(0xd, 1, [0xf, 0x348, 0, 0]),
        subleaf(0xd, 9, [8, 0x980, 0, 0]),
        leaf(0x8000_0001, [0xa0_0f11, 0x4000_0000, 0x00c0_03f7, 0x2fd3_fbff]),
        leaf(0x8000_0008, [0x3030, 0x1302_d205, 0x707f, 0]),
        leaf(0x8000_000a, [1, 8, 0, 0x1001_943b]),
        subleaf(0x8000_001d, 0, [0x4121, 0x01c0_003f, 0x3f, 0]),
        subleaf(0x8000_001d, 1, [0x4122, 0x01c0_003f, 0x3f, 0]),
        subleaf(0x8000_001d, 2, [0x4143, 0x01c0_003f, 0x3ff, 2]),
        subleaf(0x8000_001d, 3, [0x3_c163, 0x03c0_003f, 0x7fff, 1]),
        subleaf(0x8000_001d, 4, [0; 4]),
        leaf(0x8000_001e, [0; 4]),
        leaf(0x8000_001f, [0x40a, 0x33, 0x1fd, 1]),
    ];
    host("AuthenticAMD", 0x10, &leaves)
}

fn guests() -> [Cpuid; 4] {
    [ice_lake(), sapphire_rapids(), granite_rapids(), milan()].map(|host| Cpuid::for_guest(&host))
}

#[test]
fn a_guest_has_no_nested_virtualisation_counters_sgx_or_cet() {
    for guest in guests() {
        assert_eq!(guest.get(1, 0)[ECX], 0xf7fa_3203);
        assert_eq!(guest.get(0x8000_0001, 0)[ECX] & (1 << 2 | 1 << 23), 0);
        assert_eq!(guest.get(0xa, 0), [0; 4]);
        let [_, ebx, ecx, edx] = guest.get(7, 0);
        assert_eq!([ebx & 1 << 2, ecx & (1 << 7 | 1 << 30), edx & 1 << 20], [0; 3]);
        assert_eq!(guest.get(0xd, 1)[ECX], 0);
    }
}

#[test]
fn the_deadline_timer_is_offered_only_if_kvm_has_it() {
    let guest = Cpuid::for_guest(&HostCpu { has_deadline_timer: false, ..milan() });
    assert!(!bit(&guest, 1, 0, ECX, 24));
}

#[test]
fn each_vcpu_is_a_core_of_one_socket_that_shares_only_the_last_cache() {
    for guest in guests() {
        let (vcpu, only) = (guest.for_vcpu(4, 6, false), guest.for_vcpu(0, 1, false));
        assert_eq!([vcpu.get(1, 0)[EBX], only.get(1, 0)[EBX]], [0x0406_0800, 0x0001_0800]);
        assert!(bit(&vcpu, 1, 0, EDX, 28) && !bit(&only, 1, 0, EDX, 28));
        let levels = [0, 1, 2].map(|index| vcpu.get(0xb, index));
        assert_eq!(levels, [[0, 1, 0x100, 4], [3, 6, 0x201, 4], [0, 0, 2, 4]]);
        assert_eq!(vcpu.get(0x1f, 0), [0; 4]);
    }
    let [intel, amd] =
        [ice_lake(), milan()].map(|host| Cpuid::for_guest(&host).for_vcpu(4, 6, false));
    let caches = |vcpu: &Cpuid, function| [0, 2, 3, 4].map(|index| vcpu.get(function, index)[EAX]);
    assert_eq!(caches(&intel, 4), [0x1400_0121, 0x1400_0143, 0x1401_4163, 0]);
    assert_eq!(caches(&amd, 0x8000_001d), [0x121, 0x143, 0x1_4163, 0]);
    assert_eq!(amd.get(0x8000_0008, 0)[ECX], 0x3005);
    assert_eq!(amd.get(0x8000_001e, 0), [4, 4, 0, 0]);
}

#[test]
fn fsrm_is_offered_only_with_erms() {
    for mut host in [ice_lake(), milan()] {
        assert!(bit(&Cpuid::for_guest(&host), 7, 0, EDX, 4));
        host.supported.edit(7, 0, |entry| entry.ebx &= !(1 << 9));
        assert!(!bit(&Cpuid::for_guest(&host), 7, 0, EDX, 4));
    }
}

#[test]
fn a_guest_can_enable_every_xsave_component_that_it_is_offered() {
    for guest in guests() {
        // XSETBV faults unless each of these groups is whole or absent (SDM volume 1, section 13.3).
        let xcr0 = guest.get(0xd, 0)[EAX];
        for group in [0b11 << 3, 0b111 << 5, 0b11 << 17] {
            assert!([0, group].contains(&(xcr0 & group)), "XCR0 would be {xcr0:#x}");
        }
    }
}

#[test]
fn amx_is_hidden_and_its_neighbours_are_not() {
    let [sapphire, granite] =
        [sapphire_rapids(), granite_rapids()].map(|host| Cpuid::for_guest(&host));
    for guest in [&sapphire, &granite] {
        // Bit 23, among AMX's, is AVX512-FP16.
        assert_eq!(guest.get(7, 0)[EDX], 0xac81_4410);
        assert_eq!(guest.get(0xd, 0), [0x2e7, 0xa88, 0xa88, 0]);
        for (function, index) in [(0xd, 17), (0x1d, 0), (0x1d, 1), (0x1e, 0)] {
            assert_eq!(guest.get(function, index), [0; 4]);
        }
        // A saved guest may be using XFD, which needs no permission.
        assert_eq!(guest.get(0xd, 1)[EAX], 0x1f);
    }
    assert_eq!(granite.get(7, 1), [0x1c30, 0, 0, 0x8_4000]);
}

#[test]
fn a_processor_without_amx_keeps_its_xsave_layout() {
    for host in [ice_lake(), milan()] {
        let guest = Cpuid::for_guest(&host);
        (0..64).for_each(|index| assert_eq!(guest.get(0xd, index), host.supported.get(0xd, index)));
    }
}

#[test]
fn a_guest_sees_the_brand_string_and_first_level_caches_of_its_host() {
    let brand: [u32; 12] = words("AMD EPYC 7763 64-Core Processor");
    let caches = [0xff40_ff40, 0xff40_ff40, 0x2008_0140, 0x2008_0140];
    let registers = Vec::from_iter(brand.as_chunks().0.iter().copied().chain([caches]));
    let native =
        (0x8000_0002..).zip(&registers).map(|(function, values)| leaf(function, *values)).collect();
    let guest = Cpuid::for_guest(&HostCpu { native: Cpuid(native), ..milan() });
    assert_eq!(registers, [2, 3, 4, 5].map(|function| guest.get(0x8000_0000 + function, 0)));
}

#[test]
fn the_clocks_rates_are_given_only_if_the_tsc_is_invariant() {
    let timing = |guest: Cpuid| (guest.get(0x4000_0000, 0)[EAX], guest.get(0x4000_0010, 0));
    for guest in guests() {
        assert_eq!(timing(guest), (0x4000_0010, [2_600_000, 1_000_000, 0, 0]));
    }
    let mut host = ice_lake();
    host.supported.remove(&[0x8000_0007]);
    assert_eq!(timing(Cpuid::for_guest(&host)), (0x4000_0001, [0; 4]));
}

#[test]
fn sgx_svm_and_sev_are_not_described() {
    for guest in guests() {
        assert_eq!(
            [0x12, 0x8000_000a, 0x8000_001f].map(|function| guest.get(function, 0)),
            [[0; 4]; 3]
        );
    }
}

#[test]
fn only_intel_s_guests_are_told_not_to_rely_on_the_x87_s_pointers() {
    const BITS: u32 = 1 << 6 | 1 << 13;
    for (mut host, expected) in [(ice_lake(), BITS), (milan(), 0)] {
        host.supported.edit(7, 0, |entry| entry.ebx &= !BITS);
        assert_eq!(Cpuid::for_guest(&host).get(7, 0)[EBX] & BITS, expected);
    }
}

#[test]
fn cmp_legacy_follows_the_number_of_vcpus_on_amd_alone() {
    let is_set = |host: &HostCpu, count| {
        bit(&Cpuid::for_guest(host).for_vcpu(0, count, false), 0x8000_0001, 0, ECX, 1)
    };
    let mut amd = milan();
    assert!(!is_set(&amd, 1));
    amd.supported.edit(0x8000_0001, 0, |entry| entry.ecx &= !2);
    assert!(is_set(&amd, 2) && !is_set(&ice_lake(), 2));
}

#[test]
fn asynchronous_page_faults_are_hidden_and_kvm_s_other_features_are_not() {
    let mut cpuid = Cpuid::for_guest(&milan());
    // A host must go on offering them to the guests that were saved with them.
    assert_eq!(cpuid.get(0x4000_0001, 0)[EAX], 0x0100_7efb);
    cpuid.hide_async_page_faults();
    assert_eq!(cpuid.get(0x4000_0001, 0)[EAX], 0x0100_3aeb);
}

#[test]
fn with_smt_two_vcpus_share_a_core_and_its_first_caches() {
    let [intel, amd] =
        [ice_lake(), milan()].map(|host| Cpuid::for_guest(&host).for_vcpu(5, 6, true));
    assert_eq!([intel.get(0xb, 0), intel.get(0xb, 1)], [[1, 2, 0x100, 5], [3, 6, 0x201, 5]]);
    // Three cores, and one other vCPU that shares the first-level cache.
    assert_eq!(intel.get(4, 0)[EAX] >> 14, 2 << 12 | 1);
    assert_eq!(amd.get(0x8000_001e, 0), [5, 0x102, 0, 0]);
}
