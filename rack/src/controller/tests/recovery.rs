//! Tests of single failures after which a VM or a brick must not wait for ever.

use super::*;
use crate::controller::records::Mode;

#[test]
fn a_vm_is_restarted_if_its_destination_dies_after_outbidding_the_source() {
    let (mut world, [source, destination]) = in_migration(&mut fastrand::Rng::with_seed(1));
    world.vmms.get_mut(&source).unwrap().memory = Some(memory_use("lost", &[]));
    world.vmms.get_mut(&destination).unwrap().has_died = true;
    world.run(200);
    assert_eq!((world.vm(1).state, world.vm(1).restarts), (VmState::Running, 1));
}

#[test]
fn a_stalled_vm_with_replicas_is_lost_with_a_dead_brick_unless_another_may_come_back() {
    for (other_brick, restarts) in [("healthy", 1), ("stalled", 0)] {
        let mut world = World::running();
        let mut vm = world.rack.records.vms[&name("vm", 1)].clone();
        vm.spec.replicas = 2;
        world.rack.store_vm(vm);
        let bricks = [("tcp://m:1", "stalled"), ("tcp://n:1", other_brick)];
        world.vmm_of(1).memory = Some(memory_use("stalled", &bricks));
        world.is_cut_off[HOSTS] = true;
        world.run(2 * TIMEOUT);
        assert_eq!(world.vm(1).restarts, 0);
        world.rack.act_on_brick(&name("brick", HOSTS), BrickAction::DeclareDead).unwrap();
        world.run(TIMEOUT);
        assert_eq!(world.vm(1).restarts, restarts, "{other_brick}");
    }
}

#[test]
fn a_vm_leaves_a_draining_host_even_if_its_memory_has_nowhere_to_go() {
    let mut world = World::running();
    world.vmm_of(1).memory = Some(memory_use("healthy", &[("tcp://m:1", "healthy")]));
    world.rack.act_on_brick(&name("brick", HOSTS), BrickAction::Drain).unwrap();
    world.run(2 * TIMEOUT);
    world.rack.act_on_brick(&world.vm(1).host.unwrap(), BrickAction::Drain).unwrap();
    world.run(TIMEOUT);
    assert_eq!(world.vm(1).state, VmState::Migrating);
}

#[test]
fn a_brick_that_was_never_off_wakes_at_its_second_heartbeat_as_the_first_may_be_late() {
    let (mut world, brick) = (World::running(), name("brick", 0));
    world.rack.set_mode(&brick, Mode::Waking, "is being powered on");
    for mode in [Mode::Waking, Mode::Active] {
        world.rack.tick(STEP);
        world.heartbeat(0);
        assert_eq!(world.rack.mode(&brick), mode);
    }
}

#[test]
fn a_host_that_is_back_after_its_fencing_has_failed_is_not_powered_off_again() {
    let (mut world, host) = (World::running(), name("brick", 0));
    world.rack.set_mode(&host, Mode::Fencing, "is being powered off");
    assert_eq!(world.rack.take_power_jobs(), [(host.clone(), Mode::Fencing)]);
    world.run(TIMEOUT);
    assert_eq!(world.rack.mode(&host), Mode::Fencing, "the command may still take effect");
    world.rack.finish_power_job(&host, Mode::Fencing, Err("no".into()));
    world.run(20 * TIMEOUT);
    assert_eq!(world.rack.take_power_jobs(), []);
    assert_eq!(world.rack.mode(&host), Mode::Active);
}
