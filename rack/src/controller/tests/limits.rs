//! Tests of what the controller refuses, and of what it charges to a quota.

use vm_types::ElasticState;

use super::*;
use crate::Resize;

#[test]
fn figures_that_would_overflow_a_sum_are_refused() {
    let mut world = World::running();
    world.vmm_of(1).memory = Some(MemoryUse { segments: usize::MAX, ..memory_use("healthy", &[]) });
    let host = world.vmm_of(1).host;
    let heartbeat = Heartbeat { report: world.report(host), ..world.pending_heartbeat(host) };
    let project = Project { memory_mib: Some(usize::MAX), ..Project::default() };
    let results = [
        world.rack.handle_heartbeat(heartbeat, None),
        world.rack.put_project(Name::default(), project),
    ];
    assert!(
        matches!(results, [Err(RequestError::Invalid(_)), Err(RequestError::Invalid(_))]),
        "{results:?}"
    );
}

#[test]
fn a_small_vm_cannot_take_a_host_s_ram_as_its_cache() {
    let mut rack = World::running().rack;
    for (cache_mib, is_allowed) in [(33, false), (32, true)] {
        let spec = json!({ "name": "small", "kernel": "k", "guaranteed_mib": 16, "cache_mib": cache_mib, "replicas": 1 });
        assert_eq!(rack.create(&admin(), from_value(spec).unwrap()).is_ok(), is_allowed);
    }
}

#[test]
fn a_brick_that_is_in_use_cannot_change_its_kind() {
    let mut world = World::running();
    let heartbeat = Heartbeat { name: name("brick", HOSTS), ..world.pending_heartbeat(0) };
    assert!(matches!(world.rack.handle_heartbeat(heartbeat, None), Err(RequestError::Conflict(_))));
}

#[test]
fn a_vm_is_charged_for_what_it_keeps_above_a_lowered_maximum() {
    let (mut world, vm) = (World::running(), name("vm", VMS));
    let spec =
        json!({ "name": vm, "kernel": "k", "guaranteed_mib": 128, "max_mib": 1024, "replicas": 1 });
    world.rack.create(&admin(), from_value(spec).unwrap()).unwrap();
    world.run(TIMEOUT);
    let state = ElasticState::AtMaximum;
    world.vmm_of(VMS).size =
        Some(ElasticSize { current_mib: 1024, plugged_mib: 896, max_mib: 1024, state });
    world.rack.resize(&admin(), &vm, &Resize { max_mib: Some(256), ..Resize::default() }).unwrap();
    world.run(TIMEOUT);
    let [_, mib] = world.rack.usage(&Name::default(), None);
    assert_eq!(mib, VMS * 16 + 1024);
}
