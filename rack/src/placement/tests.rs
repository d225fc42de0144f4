//! Tests of placement, on small inventories and on random ones.

use std::collections::BTreeSet;

use super::*;

fn location(rack: usize, tray: usize) -> Location {
    Location { rack: rack.to_string().parse().unwrap(), tray: tray.to_string().parse().unwrap() }
}

/// Builds an inventory from hosts as `[rack, tray, vCPUs]`, and memory bricks as `[rack, tray,
/// segments]`.
fn inventory(hosts: &[[usize; 3]], bricks: &[[usize; 3]]) -> Inventory {
    let mut inventory = Inventory::default();
    for &[rack, tray, vcpus] in hosts {
        let position = inventory.position(&location(rack, tray));
        inventory.hosts.add(position, HostResources { vcpus, cache_mib: 100, bridges: Vec::new() });
    }
    for &[rack, tray, segments] in bricks {
        let position = inventory.position(&location(rack, tray));
        inventory.pool.add(position, segments, segments);
    }
    inventory
}

fn request(vcpus: usize, segments: usize, replicas: usize) -> PlacementRequest {
    PlacementRequest {
        host_needs: HostResources { vcpus, cache_mib: 10, bridges: Vec::new() },
        segments,
        replicas,
        prefers_apart: false,
    }
}

#[test]
fn memory_comes_from_the_tray_then_from_the_rack_then_from_anywhere() {
    let rack = inventory(&[[0, 0, 8]], &[[1, 0, 99], [0, 1, 4], [0, 0, 2]]);
    let shares = |segments| rack.place(&request(1, segments, 1), Strategy::Spread).unwrap().shares;
    assert_eq!(shares(2), [(2, 2)]);
    assert_eq!(shares(5), [(2, 2), (1, 3)]);
    assert_eq!(shares(9), [(2, 2), (1, 4), (0, 3)]);
}

#[test]
fn a_host_near_free_memory_is_preferred_to_the_choice_of_the_strategy() {
    let rack = inventory(&[[0, 0, 2], [0, 1, 4], [0, 2, 8]], &[[0, 0, 1], [0, 1, 9], [0, 2, 1]]);
    let host = |segments, strategy| rack.place(&request(1, segments, 1), strategy).unwrap().host;
    assert_eq!([host(1, Strategy::Pack), host(1, Strategy::Spread)], [0, 2]);
    assert_eq!([host(2, Strategy::Pack), host(2, Strategy::Spread)], [1, 1]);
    let (host_needs, memory) = (request(1, 1, 1).host_needs, [rack.pool.position(1)]);
    assert_eq!(rack.choose_destination(&host_needs, &memory, Strategy::Spread, |_| true), Ok(1));
    assert_eq!(
        rack.choose_destination(&host_needs, &memory, Strategy::Spread, |host| host != 1),
        Ok(2)
    );
}

#[test]
fn a_refusal_names_what_has_run_out() {
    let rack = inventory(&[[0, 0, 4]], &[[0, 0, 6], [0, 0, 6], [0, 1, 1]]);
    let shortage = |request: PlacementRequest| rack.place(&request, Strategy::Pack).unwrap_err();
    let with = |host_needs| PlacementRequest { host_needs, ..request(1, 1, 1) };
    assert_eq!(shortage(request(5, 1, 1)), Shortage::Vcpus { needed: 5, max_free: 4 });
    assert_eq!(shortage(request(1, 14, 1)), Shortage::Memory { needed_mib: 1792, free_mib: 1664 });
    assert_eq!(shortage(request(1, 2, 2)), Shortage::Trays);
    let cache = with(HostResources { vcpus: 1, cache_mib: 101, bridges: Vec::new() });
    assert_eq!(shortage(cache), Shortage::Cache { needed_mib: 101, max_free_mib: 100 });
    let bridged = with(HostResources { vcpus: 1, cache_mib: 1, bridges: vec![Name::default()] });
    assert_eq!(shortage(bridged), Shortage::Bridges("default".into()));
    assert_eq!(Inventory::default().place(&request(1, 1, 1), Strategy::Pack), Err(Shortage::Hosts));
}

#[test]
fn nothing_is_overcommitted_replicas_are_in_separate_trays_and_whatever_fits_is_placed() {
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut brick = |limit| [rng.usize(..2), rng.usize(..3), rng.usize(..limit)];
        let mut hosts = Vec::from_iter((0..4).map(|_| brick(12)));
        let mut bricks = Vec::from_iter((0..8).map(|_| brick(20)));
        let mut rack = inventory(&hosts, &bricks);
        for _ in 0..10 {
            let request = request(rng.usize(1..4), rng.usize(1..12), rng.usize(1..4));
            let PlacementRequest { segments, replicas, .. } = request;
            let largest_in = |tray: &[usize]| {
                let peers = bricks.iter().filter(|brick| brick[..2] == *tray);
                peers.map(|brick| brick[2].min(segments)).max().unwrap()
            };
            let trays = BTreeSet::from_iter(bricks.iter().map(|brick| &brick[..2]));
            let room: usize = match replicas {
                1 => bricks.iter().map(|brick| brick[2]).sum(),
                _ => trays.into_iter().map(largest_in).sum(),
            };
            let fits = room >= segments * replicas
                && hosts.iter().any(|host| host[2] >= request.host_needs.vcpus);
            let placed = rack.place(&request, [Strategy::Pack, Strategy::Spread][rng.usize(..2)]);
            assert_eq!(placed.is_ok(), fits, "seed {seed}");
            let Ok(placement) = placed else { continue };
            rack.take(&request.host_needs, &placement);
            let Placement { host, shares } = placement;
            let trays = BTreeSet::from_iter(shares.iter().map(|(brick, _)| &bricks[*brick][..2]));
            assert!(replicas == 1 || trays.len() == shares.len());
            assert_eq!(shares.iter().map(|(_, count)| count).sum::<usize>(), segments * replicas);
            hosts[host][2] = hosts[host][2].checked_sub(request.host_needs.vcpus).unwrap();
            for (brick, count) in shares {
                assert!(count <= segments);
                bricks[brick][2] = bricks[brick][2].checked_sub(count).unwrap();
            }
        }
    }
}

#[test]
fn packing_fills_a_brick_of_the_same_rack_before_it_starts_on_an_idle_one() {
    let mut rack = inventory(&[[0, 0, 8]], &[[0, 0, 9], [0, 1, 9], [1, 0, 9]]);
    rack.pool.take(&vec![(1, 6), (2, 1)]);
    let shares = |segments| rack.place(&request(1, segments, 1), Strategy::Pack).unwrap().shares;
    assert_eq!([shares(3), shares(4)], [[(1, 3)], [(0, 4)]]);
}

#[test]
fn memory_that_must_outlive_its_host_is_in_other_trays_if_it_can_be() {
    let rack = inventory(&[[0, 0, 8]], &[[0, 0, 9], [0, 1, 8], [0, 2, 7]]);
    let shares = |replicas| {
        let request = PlacementRequest { prefers_apart: true, ..request(1, 1, replicas) };
        rack.place(&request, Strategy::Spread).unwrap().shares
    };
    assert_eq!(shares(2), [(1, 1), (2, 1)]);
    assert_eq!(shares(3).len(), 3);
}
