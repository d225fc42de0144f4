//! Moves segments to a memory brick that has joined, until it is about as full as the others.
//!
//! One move takes all that one VM has on one brick, because a VMM drops a brick for all of its segments.

use vm_types::MemoryState;

use super::records::{Brick, Vm};
use super::state::Rack;
use crate::{Name, Strategy};

/// The segments that `vm` has on the brick `from`.
struct Share {
    vm: Vm,
    from: Name,
    segments: usize,
}

impl Rack {
    /// Returns the share of the memory brick `index` that would be allocated with `more` segments.
    fn fullness(&self, index: usize, more: f64) -> f64 {
        let pool = &self.allocations.inventory.pool;
        ((pool.capacity(index) - pool.free(index)) as f64 + more)
            / pool.capacity(index).max(1) as f64
    }

    /// Returns what `vm` has on `from`, if it could be moved to `to`. A clone's would no longer be shared.
    fn movable_share(&self, vm: &Vm, from: &Name, to: &Name) -> Option<Share> {
        let (run, memory) = (vm.run.as_ref()?, self.last_vmm_report(vm)?.memory.as_ref()?);
        let held = self.held(run, memory);
        let others = run
            .bricks
            .iter()
            .filter(|brick| *brick != from && *brick != to && vm.spec.replicas > 1);
        let mut avoided = self.allocations.trays(others);
        avoided.extend(
            self.allocations.trays([&run.vmm.host].into_iter().filter(|_| vm.spec.protect)),
        );
        let is_movable = vm.is_settled()
            && memory.state == MemoryState::Healthy
            && !vm.home.as_ref().is_some_and(|home| home.is_of_clone())
            && !held.contains_key(to)
            && held.keys().all(|brick| run.bricks.contains(brick))
            && (run.bricks.len() > vm.spec.replicas || !run.bricks.contains(to))
            && !avoided.contains(&self.allocations.position(to)?.tray);
        let segments = *held.get(from).filter(|_| is_movable)?;
        Some(Share { vm: vm.clone(), from: from.clone(), segments })
    }

    /// Returns the largest share of the fullest brick that leaves `to` no fuller than that brick.
    fn choose_share(&self, to: &Name, to_index: usize) -> Option<Share> {
        let mut donors = Vec::from_iter(self.allocations.memory_bricks.iter().enumerate());
        donors.sort_by(|(a, _), (b, _)| self.fullness(*b, 0.0).total_cmp(&self.fullness(*a, 0.0)));
        donors.into_iter().filter(|(_, from)| *from != to).find_map(|(index, from)| {
            let evens_out = |share: &Share| {
                let size = share.vm.spec.footprint(share.segments);
                size <= self.allocations.free(to)
                    && self.fullness(to_index, size as f64) <= self.fullness(index, -(size as f64))
            };
            let shares = self.vms_on(from).filter_map(|vm| self.movable_share(vm, from, to));
            shares.filter(evens_out).max_by_key(|share| share.segments)
        })
    }

    /// Returns whether any VM is still moving or rebuilding segments onto `brick`.
    fn is_receiving(&self, brick: &Name) -> bool {
        self.vms_on(brick)
            .filter_map(|vm| vm.run.as_ref())
            .any(|run| run.grants.get(brick) > Some(&0))
    }

    /// Starts the next move to each new brick, one at a time, or notes that it has had its share.
    pub(super) fn fill_new_bricks(&mut self) {
        let filling = self.records.bricks.iter().filter(|(_, brick)| brick.is_filling);
        for (to, brick) in
            Vec::from_iter(filling.map(|(name, brick)| (name.clone(), brick.clone())))
        {
            // A new leader must have heard from the other bricks before it can tell what they hold.
            let is_known = self
                .records
                .bricks
                .keys()
                .all(|other| self.last_report(other).is_some() || self.is_silent(other));
            let Some(index) =
                self.allocations.index(&to).filter(|_| is_known && !self.is_receiving(&to))
            else {
                continue;
            };
            let share = self
                .choose_share(&to, index)
                .filter(|_| self.settings.strategy == Strategy::Spread);
            let Some(Share { mut vm, from, segments }) = share else {
                self.records.bricks.put(to, Brick { is_filling: false, ..brick });
                continue;
            };
            if let Some(run) = &mut vm.run {
                run.bricks.retain(|brick| *brick != from && *brick != to);
                run.bricks.push(to.clone());
                run.grants.insert(to.clone(), segments);
            }
            self.allocations.take(&to, vm.spec.footprint(segments));
            self.allocations.add_vm(&to, &vm);
            self.soft_state(&vm).last_repair_progress = self.now;
            self.record_vm_event(
                &vm,
                format!("moves its segments from {from} to {to}, which has joined"),
            );
            self.store_vm(vm);
        }
    }
}
