//! Accounts for what VMs use of each brick, and builds the inventory of what is free.

use std::collections::BTreeMap;

use super::records::{Records, Stage, Vm};
use crate::Name;
use crate::messages::{Report, Resources};
use crate::placement::{HostResources, Inventory, PlacementRequest, Position};

/// The resources that are allocated on one brick.
#[derive(Clone, Default)]
pub(super) struct BrickAllocation {
    pub(super) vms: Vec<Name>,
    pub(super) vcpus: usize,
    pub(super) cache_mib: usize,
    /// The segments that a memory brick has lent, or is to reserve, with `checkpoint_segments`.
    pub(super) segments: usize,
    /// The segments that checkpoints fill or have reserved, whichever is more.
    pub(super) checkpoint_segments: usize,
    pub(super) position: Option<Position>,
    /// The brick's index in the inventory, if it accepts VMs.
    pub(super) index: Option<usize>,
}

/// The allocations on all bricks. They are recomputed in each round, and placements in between are
/// deducted from the inventory.
#[derive(Clone, Default)]
pub(super) struct Allocations {
    pub(super) by_brick: BTreeMap<Name, BrickAllocation>,
    pub(super) inventory: Inventory,
    /// The names of the compute bricks, by their indexes in the inventory.
    pub(super) hosts: Vec<Name>,
    /// The names of the memory bricks, by their indexes in the inventory.
    pub(super) memory_bricks: Vec<Name>,
}

impl Vm {
    pub(super) fn host_needs(&self) -> HostResources {
        let bridges = self.spec.networks.iter().map(|network| network.bridge.clone()).collect();
        HostResources { vcpus: self.spec.vcpus, cache_mib: self.spec.cache_mib(), bridges }
    }

    pub(super) fn request(&self) -> PlacementRequest {
        PlacementRequest {
            host_needs: self.host_needs(),
            segments: self.spec.footprint(self.initial_segments()),
            replicas: self.spec.replicas,
            prefers_apart: self.spec.protect,
        }
    }
}

impl Allocations {
    /// Adds up the allocations in `records` and in the reports of the bricks that are not silent. A
    /// brick enters the inventory only if it `is_usable`.
    pub(super) fn new<'a>(
        records: &Records,
        report_of: impl Fn(&Name) -> Option<&'a Report>,
        is_usable: impl Fn(&Name) -> bool,
    ) -> Self {
        let mut allocations = Self::default();
        for (name, vm) in records.vms.iter() {
            let Some(run) = &vm.run else { continue };
            for vmm in run.vmms() {
                let allocation = allocations.by_brick.entry(vmm.host.clone()).or_default();
                allocation.vms.push(name.clone());
                allocation.vcpus += vm.spec.vcpus;
                allocation.cache_mib += vm.spec.cache_mib();
            }
            for (brick, reserved) in &run.grants {
                let allocation = allocations.by_brick.entry(brick.clone()).or_default();
                let taken = report_of(brick)
                    .and_then(|report| report.leases.get(&run.holder))
                    .map_or(0, |lease| lease.segments);
                allocation.vms.push(name.clone());
                allocation.segments +=
                    reserved.saturating_sub(taken) * usize::from(run.stage < Stage::Fencing);
            }
        }
        for shared in records.shared.values() {
            for brick in &shared.grants {
                allocations.by_brick.entry(brick.clone()).or_default().segments +=
                    shared.segment.segments();
            }
        }
        let runs = records.vms.values().filter_map(|vm| vm.run.as_ref());
        let protections = runs.filter_map(|run| Some(&run.protection.as_ref()?.reserved));
        let checkpoints = records.checkpoints.values().map(|checkpoint| &checkpoint.grants);
        for (brick, reserved) in protections.chain(checkpoints).flatten() {
            let sum =
                &mut allocations.by_brick.entry(brick.clone()).or_default().checkpoint_segments;
            *sum = sum.saturating_add(*reserved);
        }
        for (name, brick) in records.bricks.iter() {
            let (allocation, report) =
                (allocations.by_brick.entry(name.clone()).or_default(), report_of(name));
            let leases = report.iter().flat_map(|report| report.leases.values());
            let sealed = report.map_or(0, |report| report.sealed_segments);
            allocation.checkpoint_segments = allocation.checkpoint_segments.max(sealed);
            let reserved = allocation.segments.saturating_add(allocation.checkpoint_segments);
            allocation.segments =
                leases.fold(reserved, |sum, lease| sum.saturating_add(lease.segments));
            let position = *allocation
                .position
                .insert(allocations.inventory.position(&brick.registration.location));
            // An agent from before versions would take a private disk's image for the disk itself.
            let is_too_old = brick.registration.version.is_none()
                && brick.registration.kind() == crate::BrickKind::Compute;
            if !is_usable(name) || is_too_old {
                continue;
            }
            allocation.index = Some(match &brick.registration.resources {
                Resources::Compute { vcpus, cache_mib, bridges, .. } => {
                    let (vcpus, bridges) =
                        (vcpus.saturating_sub(allocation.vcpus), bridges.clone());
                    let cache_mib = cache_mib.saturating_sub(allocation.cache_mib);
                    allocations.hosts.push(name.clone());
                    allocations
                        .inventory
                        .hosts
                        .add(position, HostResources { vcpus, cache_mib, bridges })
                }
                Resources::Memory { segments, .. } => {
                    allocations.memory_bricks.push(name.clone());
                    allocations.inventory.pool.add(
                        position,
                        segments.saturating_sub(allocation.segments),
                        *segments,
                    )
                }
            });
        }
        allocations
    }

    pub(super) fn index(&self, brick: &Name) -> Option<usize> {
        self.by_brick.get(brick)?.index
    }

    pub(super) fn position(&self, brick: &Name) -> Option<Position> {
        self.by_brick.get(brick)?.position
    }

    /// Returns the names of the VMs that use `brick`.
    pub(super) fn vms(&self, brick: &Name) -> &[Name] {
        self.by_brick.get(brick).map_or(&[], |allocation| &allocation.vms)
    }

    /// Returns the free segments of a memory brick, or 0 if it accepts no VMs.
    pub(super) fn free(&self, brick: &Name) -> usize {
        self.index(brick).map_or(0, |index| self.inventory.pool.free(index))
    }

    /// Takes `segments` from what is free on a memory brick, until the next round counts them itself.
    pub(super) fn take(&mut self, brick: &Name, segments: usize) {
        if let Some(index) = self.index(brick) {
            self.inventory.pool.take(&vec![(index, segments)]);
        }
    }

    /// Returns the trays of `bricks`.
    pub(super) fn trays<'a>(&self, bricks: impl IntoIterator<Item = &'a Name>) -> Vec<usize> {
        bricks.into_iter().filter_map(|brick| Some(self.position(brick)?.tray)).collect()
    }

    /// Records that `vm` uses `brick` from now on.
    pub(super) fn add_vm(&mut self, brick: &Name, vm: &Vm) {
        self.by_brick.entry(brick.clone()).or_default().vms.push(vm.spec.name.clone());
    }
}
