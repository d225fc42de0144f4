//! Replays a seeded trace of VMs through the real placement code, on pooled bricks or fixed
//! servers.
//!
//! A tray has 4 compute and 4 memory bricks, and a rack has 16 trays. A fixed server is one brick
//! of each kind, and its VMs cannot use another server's memory. VMs arrive one by one, and after
//! every third arrival a random VM leaves. A VM's cache is an eighth of its memory.

use std::time::Instant;

use serde::Serialize;
use vm_types::SEGMENT_MIB;

use crate::messages::Location;
use crate::placement::{HostResources, Inventory, Placement, PlacementRequest, Strategy};

/// The vCPUs of each compute brick.
const VCPUS: usize = 64;
/// The RAM that each compute brick has for caches.
const CACHE_MIB: usize = 48 << 10;
/// The RAM that each memory brick lends.
const LENT_MIB: usize = 384 << 10;
const PAIRS_IN_TRAY: usize = 4;
const TRAYS_IN_RACK: usize = 16;

/// The state at the end of a trace, on one kind of hardware. Shares are from 0 to 1.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The number of VMs that were placed.
    pub placed: usize,
    /// The number of VMs for which there was no room.
    pub refused: usize,
    /// The time that all placement decisions took together.
    pub seconds: f64,
    /// The share of all memory that is free, but unusable because no vCPU is free to go with it.
    pub stranded_memory: f64,
    /// The share of the compute bricks, or of the servers, that have no VM.
    pub idle_compute: f64,
    /// The share of the memory bricks, or of the servers, that hold no VM's memory.
    pub idle_memory: f64,
    /// What `idle_compute` would be if the VMs were consolidated without any gap.
    pub ideal_idle_compute: f64,
    /// The same for `idle_memory`.
    pub ideal_idle_memory: f64,
    /// The share of the VMs' memory that is in the tray of their host.
    pub memory_in_tray: f64,
}

/// The shapes of a trace's VMs.
#[derive(Clone, Copy, Debug)]
pub enum Mix {
    /// 2 to 16 GiB for each vCPU, and 5.4 on average, which is close to what the hardware has.
    Balanced,
    /// Half of that memory.
    ComputeHeavy,
}

/// Returns a random VM in one of a cloud's usual shapes.
fn random_request(rng: &mut fastrand::Rng, mix: Mix) -> PlacementRequest {
    let vcpus = [1, 1, 1, 2, 2, 2, 2, 4, 4, 8][rng.usize(..10)];
    let unit_mib = match mix {
        Mix::Balanced => 1024,
        Mix::ComputeHeavy => 512,
    };
    let mib = vcpus * [2, 2, 2, 4, 4, 4, 4, 8, 8, 16][rng.usize(..10)] * unit_mib;
    let host_needs = HostResources { vcpus, cache_mib: mib / 8, bridges: Vec::new() };
    PlacementRequest { host_needs, segments: mib / SEGMENT_MIB, replicas: 1, prefers_apart: false }
}

/// Returns an empty rack with `pairs` compute bricks and as many memory bricks.
fn inventory(pairs: usize, host_mib: usize, lent_mib: usize) -> Inventory {
    let mut inventory = Inventory::default();
    for tray in (0..pairs).map(|pair| pair / PAIRS_IN_TRAY) {
        let name = |number: usize| number.to_string().parse().expect("digits are a name");
        let position =
            inventory.position(&Location { rack: name(tray / TRAYS_IN_RACK), tray: name(tray) });
        inventory.hosts.add(
            position,
            HostResources { vcpus: VCPUS, cache_mib: host_mib, bridges: Vec::new() },
        );
        inventory.pool.add(position, lent_mib / SEGMENT_MIB, lent_mib / SEGMENT_MIB);
    }
    inventory
}

/// Simulates the arrival of `vms` VMs on `bricks` bricks. Unless `is_pooled`, the bricks are paired
/// into fixed servers of the same total size.
pub fn run(bricks: usize, vms: usize, seed: u64, mix: Mix, is_pooled: bool) -> Summary {
    let (pairs, mut rng) = (bricks / 2, fastrand::Rng::with_seed(seed));
    let (host_mib, lent_mib) =
        if is_pooled { (CACHE_MIB, LENT_MIB) } else { (CACHE_MIB + LENT_MIB, 0) };
    let (mut rack, mut alive) = (inventory(pairs, host_mib, lent_mib), Vec::new());
    let (mut placed, start) = (0, Instant::now());
    for arrival in 0..vms {
        let (mut request, departure) = (random_request(&mut rng, mix), rng.usize(..));
        if !is_pooled {
            request.host_needs.cache_mib = std::mem::take(&mut request.segments) * SEGMENT_MIB;
        }
        if let Ok(placement) = rack.place(&request, Strategy::Pack) {
            rack.take(&request.host_needs, &placement);
            alive.push((request.host_needs, placement));
            placed += 1;
        }
        if arrival % 3 == 2 && !alive.is_empty() {
            let (host_needs, Placement { host, shares }) =
                alive.swap_remove(departure % alive.len());
            rack.hosts.release(host, &host_needs);
            for (brick, count) in shares {
                rack.pool.set(brick, rack.pool.free(brick) + count);
            }
        }
    }
    let seconds = start.elapsed().as_secs_f64();

    let share = |part: usize, whole: usize| part as f64 / whole.max(1) as f64;
    let free_resources = || (0..pairs).map(|host| rack.hosts.free(host));
    let idle_compute = share(free_resources().filter(|free| free.vcpus == VCPUS).count(), pairs);
    let idle_memory_bricks =
        (0..pairs).filter(|brick| rack.pool.free(*brick) * SEGMENT_MIB == lent_mib).count();
    let is_full = free_resources().all(|free| free.vcpus == 0);
    let on_hosts: usize =
        free_resources().filter(|free| free.vcpus == 0).map(|free| free.cache_mib).sum();
    let in_pool: usize =
        (0..pairs).filter(|_| is_full).map(|brick| rack.pool.free(brick) * SEGMENT_MIB).sum();
    let (mut held, mut outside_tray) = (0, 0);
    for (_, Placement { host, shares }) in &alive {
        for (brick, count) in shares {
            held += count;
            outside_tray +=
                count * usize::from(rack.pool.position(*brick) != rack.hosts.position(*host));
        }
    }
    let free_vcpus = share(free_resources().map(|free| free.vcpus).sum(), pairs * VCPUS);
    let free_on_hosts = share(free_resources().map(|free| free.cache_mib).sum(), pairs * host_mib);
    let ideal_idle_compute = free_vcpus.min(free_on_hosts);
    let free_in_pool = 1.0 - share(held * SEGMENT_MIB, pairs * lent_mib);
    Summary {
        ideal_idle_compute,
        ideal_idle_memory: if is_pooled { free_in_pool } else { ideal_idle_compute },
        placed,
        refused: vms - placed,
        seconds,
        stranded_memory: share(on_hosts + in_pool, pairs * (CACHE_MIB + LENT_MIB)),
        idle_compute,
        idle_memory: if is_pooled { share(idle_memory_bricks, pairs) } else { idle_compute },
        memory_in_tray: 1.0 - share(outside_tray, held),
    }
}
