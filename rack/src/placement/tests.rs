use std::collections::BTreeSet;

use super::*;

fn place(rack: usize, tray: usize) -> Place {
    Place { rack: rack.to_string().parse().unwrap(), tray: tray.to_string().parse().unwrap() }
}

/// Hosts are a rack, a tray and vCPUs, and memory bricks a rack, a tray and segments.
fn inventory(hosts: &[[usize; 3]], bricks: &[[usize; 3]]) -> Inventory {
    let mut inventory = Inventory::default();
    for &[rack, tray, vcpus] in hosts {
        let spot = inventory.spot(&place(rack, tray));
        inventory.hosts.add(spot, Seat { vcpus, cache_mib: 100, bridges: Vec::new() });
    }
    for &[rack, tray, segments] in bricks {
        let spot = inventory.spot(&place(rack, tray));
        inventory.pool.add(spot, segments);
    }
    inventory
}

fn request(vcpus: usize, segments: usize, replicas: usize) -> Request {
    Request { seat: Seat { vcpus, cache_mib: 10, bridges: Vec::new() }, segments, replicas }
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
fn a_host_that_has_memory_beside_it_beats_the_one_that_the_strategy_likes() {
    let rack = inventory(&[[0, 0, 2], [0, 1, 4], [0, 2, 8]], &[[0, 0, 1], [0, 1, 9], [0, 2, 1]]);
    let host = |segments, strategy| rack.place(&request(1, segments, 1), strategy).unwrap().host;
    assert_eq!([host(1, Strategy::Pack), host(1, Strategy::Spread)], [0, 2]);
    assert_eq!([host(2, Strategy::Pack), host(2, Strategy::Spread)], [1, 1]);
    let (seat, memory) = (request(1, 1, 1).seat, [rack.pool.spot(1)]);
    assert_eq!(rack.rehost(&seat, &memory, Strategy::Spread, |_| true), Ok(1));
    assert_eq!(rack.rehost(&seat, &memory, Strategy::Spread, |host| host != 1), Ok(2));
}

#[test]
fn a_refusal_names_what_has_run_out() {
    let rack = inventory(&[[0, 0, 4]], &[[0, 0, 6], [0, 0, 6], [0, 1, 1]]);
    let refusal = |request: Request| rack.place(&request, Strategy::Pack).unwrap_err();
    let with = |seat| Request { seat, ..request(1, 1, 1) };
    assert_eq!(refusal(request(5, 1, 1)), Shortage::Vcpus { needed: 5, most: 4 });
    assert_eq!(refusal(request(1, 14, 1)), Shortage::Memory { needed_mib: 1792, free_mib: 1664 });
    assert_eq!(refusal(request(1, 2, 2)), Shortage::Trays);
    let cache = with(Seat { vcpus: 1, cache_mib: 101, bridges: Vec::new() });
    assert_eq!(refusal(cache), Shortage::Cache { needed_mib: 101, most_mib: 100 });
    let bridged = with(Seat { vcpus: 1, cache_mib: 1, bridges: vec![Name::default()] });
    assert_eq!(refusal(bridged), Shortage::Bridges("default".into()));
    assert_eq!(Inventory::default().place(&request(1, 1, 1), Strategy::Pack), Err(Shortage::Hosts));
}

#[test]
fn nothing_is_oversold_copies_are_apart_and_only_what_cannot_fit_is_refused() {
    for seed in 0..300 {
        let mut dice = fastrand::Rng::with_seed(seed);
        let mut brick = |most| [dice.usize(..2), dice.usize(..3), dice.usize(..most)];
        let mut hosts = Vec::from_iter((0..4).map(|_| brick(12)));
        let mut bricks = Vec::from_iter((0..8).map(|_| brick(20)));
        let mut rack = inventory(&hosts, &bricks);
        for _ in 0..10 {
            let request = request(dice.usize(1..4), dice.usize(1..12), dice.usize(1..4));
            let Request { segments, replicas, .. } = request;
            let largest_in = |tray: &[usize]| {
                let peers = bricks.iter().filter(|brick| brick[..2] == *tray);
                peers.map(|brick| brick[2].min(segments)).max().unwrap()
            };
            let trays = BTreeSet::from_iter(bricks.iter().map(|brick| &brick[..2]));
            let room: usize = match replicas {
                1 => bricks.iter().map(|brick| brick[2]).sum(),
                _ => trays.into_iter().map(largest_in).sum(),
            };
            let fits =
                room >= segments * replicas && hosts.iter().any(|it| it[2] >= request.seat.vcpus);
            let placed = rack.place(&request, [Strategy::Pack, Strategy::Spread][dice.usize(..2)]);
            assert_eq!(placed.is_ok(), fits, "seed {seed}");
            let Ok(placement) = placed else { continue };
            rack.take(&request.seat, &placement);
            let Placement { host, shares } = placement;
            let trays = BTreeSet::from_iter(shares.iter().map(|(it, _)| &bricks[*it][..2]));
            assert!(replicas == 1 || trays.len() == shares.len());
            assert_eq!(shares.iter().map(|(_, count)| count).sum::<usize>(), segments * replicas);
            hosts[host][2] = hosts[host][2].checked_sub(request.seat.vcpus).unwrap();
            for (brick, count) in shares {
                assert!(count <= segments);
                bricks[brick][2] = bricks[brick][2].checked_sub(count).unwrap();
            }
        }
    }
}
