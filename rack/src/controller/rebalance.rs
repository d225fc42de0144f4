//! Migrates running VMs to even out the hosts' load, or to empty bricks so that they can be powered
//! off.

use std::collections::BTreeSet;

use super::RequestError;
use super::records::{Mode, Vm};
use super::state::Rack;
use crate::messages::Resources;
use crate::placement::{Inventory, MemoryRequest, Strategy};
use crate::{Move, Name};

/// The share of its cores by which a migration must lower the busier host's load.
const MIN_GAIN: f64 = 0.05;
/// The maximum number of migrations that one rebalancing starts.
const MAX_MOVES: usize = 32;
/// The number of timeouts between two automatic rebalancings.
const REBALANCE_TIMEOUTS: u32 = 6;

/// A migration that rebalancing could start.
struct Candidate {
    vm: Vm,
    to: usize,
    /// The loads of the source and the destination after the migration.
    loads_after: [f64; 2],
    /// The higher of `loads_after`.
    peak: f64,
}

impl Rack {
    fn busy_cores(&self, vm: &Vm) -> f64 {
        self.last_vmm_report(vm).map_or(0.0, |report| report.load.busy_cores)
    }

    fn cores(&self, host: &Name) -> f64 {
        match self.records.bricks[host].registration.resources {
            Resources::Compute { cores, .. } => cores.max(1) as f64,
            Resources::Memory { .. } => 1.0,
        }
    }

    /// Returns the share of the cores of `host` that its VMs keep busy. A migrating VM counts at
    /// its destination.
    pub(super) fn load(&self, host: &Name) -> f64 {
        let stays = |vm: &&Vm| {
            vm.run.as_ref().and_then(|run| run.vmms().last()).is_some_and(|vmm| vmm.host == *host)
        };
        self.vms_on(host).filter(stays).fold(0.0, |sum, vm| sum + self.busy_cores(vm))
            / self.cores(host)
    }

    /// Starts to migrate `vm`, which must be settled, to `host`, which must have room, and stores
    /// the VM.
    pub(super) fn start_migration(&mut self, mut vm: Vm, host: usize) -> Option<Move> {
        let mut run = vm.run.take()?;
        self.add_migration(&vm, &mut run, host);
        let started = Move {
            vm: vm.spec.name.clone(),
            from: run.vmm.host.clone(),
            to: self.allocations.hosts[host].clone(),
        };
        self.store_vm(Vm { run: Some(run), ..vm });
        Some(started)
    }

    /// Migrates VMs off the hosts whose load is above `threshold`, the busiest first, for as long
    /// as that evens out the load. Returns the migrations that it has started.
    pub(crate) fn rebalance(&mut self, threshold: f64) -> Vec<Move> {
        let hosts = self.allocations.hosts.clone();
        let mut loads = Vec::from_iter(hosts.iter().map(|host| self.load(host)));
        let (mut moves, mut order) = (Vec::new(), Vec::from_iter(0..hosts.len()));
        while moves.len() < MAX_MOVES {
            order.sort_by(|a, b| loads[*a].total_cmp(&loads[*b]));
            let Some(&from) = order.last().filter(|from| loads[**from] > threshold) else { break };
            let candidate = |vm: &Vm| {
                let (busy, host_needs) = (self.busy_cores(vm), vm.host_needs());
                let hosts_with_room = order
                    .iter()
                    .filter(|to| self.allocations.inventory.hosts.fits(**to, &host_needs));
                let to = hosts_with_room.copied().find(|to| self.may_migrate_to(vm, *to))?;
                let after = [
                    loads[from] - busy / self.cores(&hosts[from]),
                    loads[to] + busy / self.cores(&hosts[to]),
                ];
                let peak = after[0].max(after[1]);
                (peak <= loads[from] - MIN_GAIN).then(|| Candidate {
                    vm: vm.clone(),
                    to,
                    loads_after: after,
                    peak,
                })
            };
            let candidates =
                self.vms_on(&hosts[from]).filter(|vm| vm.is_settled()).filter_map(candidate);
            match candidates.min_by(|a, b| a.peak.total_cmp(&b.peak)) {
                Some(Candidate { vm, to, loads_after, .. }) => {
                    [loads[from], loads[to]] = loads_after;
                    moves.extend(self.start_migration(vm, to));
                }
                None => drop(order.pop()),
            }
        }
        moves
    }

    /// Rebalances periodically, if the settings ask for that.
    pub(super) fn rebalance_if_due(&mut self) {
        let is_due = self.now - self.last_rebalance > self.settings.timeout * REBALANCE_TIMEOUTS;
        if let Some(threshold) = self.settings.rebalance_above.filter(|_| is_due) {
            self.last_rebalance = self.now;
            self.rebalance(threshold);
        }
    }

    /// Places the VMs of `host` on other hosts in `inventory`. Returns each VM with its
    /// destination, or `None` if one cannot be moved.
    fn plan_host_drain(&self, inventory: &mut Inventory, host: usize) -> Option<Vec<(Vm, usize)>> {
        inventory.hosts.close(host);
        let mut vms = Vec::from_iter(self.vms_on(&self.allocations.hosts[host]));
        vms.sort_by_key(|vm| std::cmp::Reverse(vm.spec.vcpus));
        let relocate = |vm: &Vm| {
            let positions = self.memory_positions(vm.run.as_ref().filter(|_| vm.is_settled())?);
            // An idle host is no destination, because it could be powered off instead.
            let is_in_use =
                |other: usize| !self.allocations.vms(&self.allocations.hosts[other]).is_empty();
            let allowed = |other| is_in_use(other) && self.may_migrate_to(vm, other);
            let other = inventory
                .choose_destination(&vm.host_needs(), &positions, Strategy::Pack, allowed)
                .ok()?;
            inventory.hosts.take(other, &vm.host_needs());
            Some((vm.clone(), other))
        };
        vms.into_iter().map(relocate).collect()
    }

    /// Places the segments of `memory_brick` on other bricks in `inventory`. Returns those bricks,
    /// or `None` if some segments cannot be moved.
    fn plan_memory_drain(
        &self,
        inventory: &mut Inventory,
        memory_brick: usize,
    ) -> Option<Vec<usize>> {
        inventory.pool.set(memory_brick, 0);
        let (name, mut receivers) = (&self.allocations.memory_bricks[memory_brick], Vec::new());
        for vm in self.vms_on(name) {
            let run = vm.run.as_ref().filter(|_| vm.is_settled())?;
            let (separate_trays, others) =
                (vm.spec.replicas > 1, run.bricks.iter().filter(|brick| *brick != name));
            // Only one brick of a VM is drained at a time, or two replicas could be planned for one
            // tray.
            if separate_trays && others.clone().any(|other| self.mode(other) != Mode::Active) {
                return None;
            }
            let trays = Vec::from_iter(
                others
                    .filter(|_| separate_trays)
                    .filter_map(|brick| Some(self.allocations.position(brick)?.tray)),
            );
            let segments = self.lease(name, &run.holder).map_or(0, |lease| lease.segments);
            let request = MemoryRequest {
                segments,
                max_per_brick: segments,
                separate_trays,
                excluded_trays: &trays,
                ..MemoryRequest::at(self.allocations.position(&run.vmm.host)?)
            };
            let shares = inventory.pool.find(&request, Strategy::Pack).ok()?;
            inventory.pool.take(&shares);
            receivers.extend(shares.into_iter().map(|(receiver, _)| receiver));
        }
        Some(receivers)
    }

    /// Starts to drain the least used bricks into the others, to power them off. Returns their
    /// names.
    pub(crate) fn consolidate(&mut self) -> Result<Vec<Name>, RequestError> {
        self.check_power_command()?;
        let mut retired = Vec::new();
        for is_host in [true, false] {
            let names = if is_host {
                self.allocations.hosts.clone()
            } else {
                self.allocations.memory_bricks.clone()
            };
            let mut order = Vec::from_iter(
                (0..names.len()).filter(|index| self.allocations.index(&names[*index]).is_some()),
            );
            order.sort_by_key(|index| {
                self.allocations
                    .by_brick
                    .get(&names[*index])
                    .map(|allocation| allocation.vcpus + allocation.segments)
            });
            // The fullest brick of each kind stays on, and so does any that receives another's VMs.
            order.pop();
            let mut receivers = BTreeSet::new();
            for index in order {
                let mut inventory = self.allocations.inventory.clone();
                if receivers.contains(&index) {
                    continue;
                } else if is_host {
                    let Some(moves) = self.plan_host_drain(&mut inventory, index) else { continue };
                    for (vm, host) in moves {
                        receivers.insert(host);
                        self.start_migration(vm, host);
                    }
                } else {
                    let more = self.plan_memory_drain(&mut inventory, index);
                    let Some(more) = more.filter(|_| {
                        !self.has_checkpoints(&names[index]) && !self.has_shared(&names[index])
                    }) else {
                        continue;
                    };
                    receivers.extend(more);
                    self.allocations.inventory = inventory;
                }
                self.set_mode(&names[index], Mode::Retiring, "is being emptied, to be powered off");
                retired.push(names[index].clone());
            }
        }
        Ok(retired)
    }
}
