//! Maintains a running VM's list of memory bricks, so that there is room for its replicas and its
//! growth. The VMM itself moves the pages.

use std::collections::{BTreeMap, BTreeSet};

use net::Endpoint;
use vm_types::{MemoryState, SEGMENT_MIB};

use super::records::{Mode, Run, Vm};
use super::state::Rack;
use crate::Name;
use crate::messages::{ElasticSize, MemoryUse, Resources};
use crate::placement::{MemoryRequest, Shortage};

/// The number of free segments that an elastic VM should have on its bricks.
const HEADROOM_SEGMENTS: usize = 8;
/// The number of timeouts after which a brick that the VMM has not used for a repair is replaced.
const REPAIR_TIMEOUTS: u32 = 2;
/// The maximum length of a VM's brick list. A lease can use 256, including those that it is
/// leaving.
const MAX_BRICKS: usize = 128;

/// The number of a VM's segments on each brick.
type SegmentsByBrick = BTreeMap<Name, usize>;

impl Run {
    /// Returns the most segments that the VM can have on one brick, whatever its VMM claims. Its boot RAM
    /// and its plugged RAM are each rounded up.
    pub(super) fn max_segments(&self) -> usize {
        self.boot_max_mib.div_ceil(vm_types::SEGMENT_MIB) + 1
    }
}

impl Rack {
    /// Returns the endpoint of `brick`, if it is a memory brick.
    pub(super) fn url(&self, brick: &Name) -> Option<&Endpoint> {
        match &self.records.bricks.get(brick)?.registration.resources {
            Resources::Memory { url, .. } => Some(url),
            Resources::Compute { .. } => None,
        }
    }

    /// Returns the name of the memory brick of `run` that listens at `url`.
    pub(super) fn memory_brick_at<'a>(&self, run: &'a Run, url: &Endpoint) -> Option<&'a Name> {
        run.grants.keys().find(|brick| self.url(brick) == Some(url))
    }

    /// Returns the bricks that hold any of the VM's segments, according to its VMM.
    pub(super) fn held(&self, run: &Run, memory: &MemoryUse) -> SegmentsByBrick {
        let named = memory.placement.iter().filter_map(|brick| {
            Some((
                self.memory_brick_at(run, &brick.url)?.clone(),
                brick.segments.saturating_add(brick.building).min(run.max_segments()),
            ))
        });
        named.filter(|(_, count)| *count > 0).collect()
    }

    /// Returns whether some of the VM's pages are gone for good. The controller has to decide that,
    /// because a VMM cannot tell a dead brick from a silent one.
    pub(super) fn is_lost(&self, run: &Run, memory: &MemoryUse) -> bool {
        let is_dead = |url| self.memory_brick_at(run, url).is_some_and(|brick| self.is_dead(brick));
        let (dead, others): (Vec<_>, Vec<_>) =
            memory.placement.iter().partition(|brick| is_dead(&brick.url));
        // A VM stalls only if no replica of some segment answers.
        let is_final = dead.iter().any(|brick| brick.segments > 0)
            && others.iter().all(|brick| brick.state == MemoryState::Healthy);
        memory.state == MemoryState::Lost || memory.state == MemoryState::Stalled && is_final
    }

    /// Updates the brick list and the grants of `run`: for a repair if the VM lacks replicas or
    /// must leave a brick, and otherwise for growth. Returns a description of any shortage.
    pub(super) fn reconcile_memory(
        &mut self,
        vm: &Vm,
        run: &mut Run,
        memory: &MemoryUse,
        size: Option<ElasticSize>,
    ) -> Option<String> {
        let (held, before) = (self.held(run, memory), run.bricks.clone());
        // A silent brick that holds segments stays listed, because the VMM may still reach it.
        run.bricks.retain(|brick| {
            self.mode(brick) == Mode::Active && (held.contains_key(brick) || !self.is_silent(brick))
        });
        self.drop_surplus_bricks(vm, run, memory, &held);
        let is_complete = memory.state == MemoryState::Healthy
            && memory.replicas.is_none_or(|replicas| replicas >= vm.spec.replicas)
            && held.keys().all(|brick| run.bricks.contains(brick));
        let result = if is_complete {
            self.soft_state(vm).last_repair_progress = self.now;
            for reserved in run.grants.values_mut() {
                *reserved = 0;
            }
            self.make_room_to_grow(vm, run, &held, size).map_err(|shortage| ("grow", shortage))
        } else {
            self.make_room_to_repair(vm, run, memory, &held)
                .map_err(|shortage| ("move or rebuild its copies", shortage))
        };
        if run.bricks.len() < vm.spec.replicas {
            // The VMM would refuse the list.
            run.bricks = before;
        }
        let is_in_use = |brick: &Name| {
            let is_listed = self.url(brick).is_some_and(|url| memory.wanted.contains(url));
            is_listed || held.contains_key(brick)
        };
        run.grants.retain(|brick, _| run.bricks.contains(brick) || is_in_use(brick));
        result.err().map(|(purpose, shortage)| {
            format!("it cannot {purpose}: {}", self.handle_shortage(&shortage))
        })
    }

    /// Takes the bricks off the list that a change of the number of replicas has left over: a second
    /// one in a tray if there are to be more, and one that holds a spare replica if fewer.
    fn drop_surplus_bricks(
        &self,
        vm: &Vm,
        run: &mut Run,
        memory: &MemoryUse,
        held: &SegmentsByBrick,
    ) {
        let replicas = vm.spec.replicas;
        if memory.replicas.is_some_and(|known| known < replicas) {
            let mut trays = BTreeSet::new();
            run.bricks.retain(|brick| trays.insert(self.allocations.trays([brick])));
        }
        let is_at_rest = memory.state == MemoryState::Healthy
            && memory.replicas == Some(replicas)
            && memory.placement.iter().all(|brick| brick.building == 0 && !brick.draining)
            && held.keys().all(|brick| run.bricks.contains(brick));
        let copies = held.values().copied().fold(0, usize::saturating_add);
        if is_at_rest && held.len() > replicas && copies > memory.segments.saturating_mul(replicas)
        {
            let smallest = run
                .bricks
                .iter()
                .rev()
                .filter(|brick| held.contains_key(brick))
                .min_by_key(|brick| held[brick])
                .cloned();
            run.bricks.retain(|brick| Some(brick) != smallest.as_ref());
        }
    }

    /// Adds bricks to `run` that have `segments` free in all, with at most `max_per_brick` counted
    /// on each, and none of them `excluded`. If `reserves` is set, the bricks reserve those
    /// segments.
    fn add_bricks(
        &mut self,
        vm: &Vm,
        run: &mut Run,
        [segments, max_per_brick]: [usize; 2],
        excluded: &[Name],
        reserves: bool,
    ) -> Result<(), Shortage> {
        let (allocations, separate_trays) = (&mut self.allocations, vm.spec.replicas > 1);
        let near = allocations.position(&run.vmm.host).ok_or(Shortage::Hosts)?;
        let trays = allocations.trays(run.bricks.iter().filter(|_| separate_trays));
        let excluded = Vec::from_iter(excluded.iter().filter_map(|brick| allocations.index(brick)));
        let request = MemoryRequest {
            segments: if reserves { vm.spec.footprint(segments) } else { segments },
            max_per_brick: if reserves { vm.spec.footprint(max_per_brick) } else { max_per_brick },
            separate_trays,
            near,
            prefers_apart: vm.spec.protect,
            excluded_trays: &trays,
            excluded_bricks: &excluded,
        };
        let mut shares = allocations.inventory.pool.find(&request, self.settings.strategy)?;
        if run.bricks.len() + shares.len() > MAX_BRICKS {
            return Err(Shortage::Scattered);
        }
        if !reserves {
            for (_, count) in &mut shares {
                *count = 0;
            }
        }
        allocations.inventory.pool.take(&shares);
        for (index, count) in shares {
            let brick = allocations.memory_bricks[index].clone();
            *run.grants.entry(brick.clone()).or_default() += vm.spec.lease_part(count);
            if !run.bricks.contains(&brick) {
                allocations.add_vm(&brick, vm);
                run.bricks.push(brick);
            }
        }
        Ok(())
    }

    /// Reserves enough segments for the VMM to rebuild all replicas on the listed bricks.
    fn make_room_to_repair(
        &mut self,
        vm: &Vm,
        run: &mut Run,
        memory: &MemoryUse,
        held: &SegmentsByBrick,
    ) -> Result<(), Shortage> {
        let (now, held_on) = (self.now, |brick: &Name| held.get(brick).copied().unwrap_or(0));
        let allocated = |run: &Run| {
            run.bricks
                .iter()
                .map(|brick| held_on(brick).max(run.grants[brick]))
                .fold(0, usize::saturating_add)
        };
        let needed = memory.segments.saturating_mul(vm.spec.replicas);
        // A brick that has been offered for a while and is not used may be out of this host's reach.
        let is_idle = memory.placement.iter().all(|brick| brick.building == 0);
        let is_overdue = is_idle
            && now - self.soft_state(vm).last_repair_progress
                > self.settings.timeout * REPAIR_TIMEOUTS;
        let unused = Vec::from_iter(
            run.bricks.iter().filter(|brick| is_overdue && held_on(brick) == 0).cloned(),
        );
        if !is_idle || is_overdue {
            self.soft_state(vm).last_repair_progress = now;
        }
        if allocated(run) >= needed && unused.is_empty() {
            return Ok(());
        }
        let mut next = run.clone();
        next.bricks
            .retain(|brick| held_on(brick) > 0 || run.grants[brick] > 0 && !unused.contains(brick));
        for (brick, reserved) in &mut next.grants {
            *reserved = if next.bricks.contains(brick) { held_on(brick).max(*reserved) } else { 0 };
        }
        let missing = needed.saturating_sub(allocated(&next));
        self.add_bricks(vm, &mut next, [missing, memory.segments], &unused, true)?;
        self.soft_state(vm).last_repair_progress = now;
        *run = next;
        Ok(())
    }

    /// Ensures that the VM's bricks have free segments for it to grow into.
    ///
    /// Growth is not reserved. A brick gives whatever no guarantee needs to whoever asks first, so
    /// a guest never waits for the controller.
    fn make_room_to_grow(
        &mut self,
        vm: &Vm,
        run: &mut Run,
        held: &SegmentsByBrick,
        size: Option<ElasticSize>,
    ) -> Result<(), Shortage> {
        let current_mib =
            vm.spec.guaranteed_mib.saturating_add(size.map_or(0, |size| size.plugged_mib));
        let wanted = run
            .allowed_mib
            .saturating_sub(current_mib)
            .div_ceil(SEGMENT_MIB)
            .min(HEADROOM_SEGMENTS);
        let count_with_free = |rack: &Self, run: &Run, min_free| {
            run.bricks.iter().filter(|brick| rack.allocations.free(brick) >= min_free).count()
        };
        let mut result = Ok(());
        for min_free in [wanted, wanted.min(1)] {
            let missing = vm.spec.replicas.saturating_sub(count_with_free(self, run, min_free));
            if missing == 0 {
                return Ok(());
            }
            let mut next = run.clone();
            next.bricks.retain(|brick| {
                held.contains_key(brick) || self.allocations.free(brick) >= min_free
            });
            let listed = next.bricks.clone();
            result = self.add_bricks(vm, &mut next, [min_free * missing, min_free], &listed, false);
            if result.is_ok() && count_with_free(self, &next, min_free) >= vm.spec.replicas {
                *run = next;
                return Ok(());
            }
        }
        result
    }
}
