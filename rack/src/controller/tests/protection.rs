//! Tests of protected VMs, which are taken over instead of being booted again.

use super::*;

/// Returns a world in which all VMs run, each with a checkpoint.
fn protected_world() -> World {
    let mut world = World::with_protection(&mut fastrand::Rng::with_seed(0), true);
    world.run(TIMEOUT);
    world
}

#[test]
fn a_vm_is_taken_over_within_five_seconds_of_its_host_s_silence_even_with_a_disk() {
    let (mut world, mut rng) = (protected_world(), fastrand::Rng::with_seed(0));
    let host = world.vmm_of(0).host;
    world.is_cut_off[host] = true;
    for _ in 0..10 {
        (0..=HOSTS).filter(|brick| *brick != host).for_each(|brick| world.heartbeat(brick));
        world.step(&mut rng);
    }
    let vm = world.vm(0);
    assert_eq!((vm.state, vm.take_overs, vm.restarts), (VmState::Running, 1, 0));
    assert_ne!(world.vmm_of(0).host, host);
}

#[test]
fn a_vm_is_not_taken_over_on_a_host_that_has_died_with_its_own() {
    for survivor in 0..HOSTS {
        let (mut world, mut rng) = (protected_world(), fastrand::Rng::with_seed(0));
        (0..HOSTS).for_each(|host| world.is_cut_off[host] = host != survivor);
        for _ in 0..10 {
            [survivor, HOSTS].into_iter().for_each(|brick| world.heartbeat(brick));
            world.step(&mut rng);
        }
        assert!((0..VMS).all(|vm| world.vm(vm).host == Some(name("brick", survivor))));
    }
}

#[test]
fn a_vmm_cannot_reserve_more_than_its_vm_s_size_by_lying() {
    let mut world = protected_world();
    world.vmm_of(0).memory.as_mut().unwrap().placement[0].segments = usize::MAX;
    world.run(TIMEOUT);
    let used_mib = world.rack.describe_brick(&name("brick", HOSTS)).unwrap().used_mib;
    assert!(used_mib <= 128 * (3 * VMS + 2), "{used_mib}");
}

#[test]
fn a_host_that_its_memory_bricks_still_hear_keeps_its_vms() {
    let mut world = protected_world();
    world.is_cut_off[world.vmm_of(0).host] = true;
    world.run(10 * TIMEOUT);
    assert_eq!((world.vm(0).state, world.vm(0).take_overs), (VmState::Unreachable, 0));
}

#[test]
fn through_partitions_and_crashes_no_protected_vm_runs_twice_and_all_come_back() {
    assert!(
        (0..100).map(|seed| run_random_scenario(seed, true, true).take_overs).sum::<u64>() > 100
    );
}
