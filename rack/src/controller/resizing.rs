//! Changes a VM's memory, vCPUs, cache and replicas.

use std::collections::BTreeSet;

use super::RequestError;
use super::admission::check_cache;
use super::error::Result;
use super::records::{Goal, Run, Vm};
use super::state::Rack;
use crate::placement::HostResources;
use crate::{Name, Resize, TokenSpec};

/// Fails if `change`, which has been made to the specification of `vm`, needs another boot.
fn check_possible_while_running(vm: &Vm, run: &Run, change: &Resize) -> Result<()> {
    let (name, max) = (&vm.spec.name, run.boot_max_mib);
    let resizes = change.target_mib.is_some_and(|target| target != max) || vm.spec.max_mib() > max;
    Err(RequestError::Invalid(if change.vcpus.is_some() {
        format!("the vCPUs of {name} are fixed while it runs; stop it first")
    } else if change.guaranteed_mib.is_some() {
        format!("the guaranteed memory of {name} is fixed while it runs; stop it first")
    } else if resizes && max == vm.spec.guaranteed_mib {
        fixed_size(vm, "stop it, and ")
    } else if vm.spec.max_mib() > max {
        format!("while {name} runs, its maximum is at most {max} MiB; stop it first")
    } else {
        return Ok(());
    }))
}

/// Says what to do about a VM that cannot grow, after the `first` step.
fn fixed_size(vm: &Vm, first: &str) -> String {
    format!(
        "{} has a fixed size of {} MiB; {first}resize it with --memory SIZE, or with --max-memory SIZE so that it can grow",
        vm.spec.name, vm.spec.guaranteed_mib
    )
}

/// Returns the size that `vm` is to be held at after `change`.
fn new_target(vm: &Vm, change: &Resize) -> std::result::Result<Option<usize>, String> {
    let (min, max) = (vm.spec.guaranteed_mib, vm.spec.max_mib());
    match (change.automatic, change.target_mib) {
        (Some(true), Some(_)) | (Some(false), None) => {
            Err("give either target_mib, or automatic as true".into())
        }
        (_, Some(target)) if min == max && target != min => Err(fixed_size(vm, "")),
        (_, Some(target)) if !(min..=max).contains(&target) => {
            Err(format!("target_mib must be from {min} to {max}"))
        }
        (None, None) => Ok(vm.target_mib.map(|target| target.clamp(min, max))),
        (_, target) => Ok(target),
    }
}

impl Rack {
    /// Fails unless the hosts of `run` have `more_mib` free for a larger cache. Takes them otherwise.
    fn take_cache(&mut self, run: &Run, more_mib: usize) -> Result<()> {
        let needs = HostResources { cache_mib: more_mib, ..HostResources::default() };
        for host in run.vmms().map(|vmm| &vmm.host).filter(|_| more_mib > 0) {
            let (index, hosts) =
                (self.allocations.index(host), &mut self.allocations.inventory.hosts);
            let free = index.map_or(0, |index| hosts.free(index).cache_mib);
            let Some(index) = index.filter(|_| free >= more_mib) else {
                return Err(RequestError::Conflict(format!(
                    "out of host memory: the cache needs {more_mib} MiB more, and {host} has {free} free; migrate the VM first"
                )));
            };
            hosts.take(index, &needs);
        }
        Ok(())
    }

    /// Fails unless enough trays have room for all replicas of `vm`, counting those that it has.
    fn check_room_for_replicas(&self, vm: &Vm, run: &Run) -> Result<()> {
        let memory = self.last_vmm_report(vm).and_then(|report| report.memory.as_ref());
        let needed = vm.spec.footprint(memory.map_or(vm.spec.segments(), |memory| memory.segments));
        let bricks = self.allocations.memory_bricks.iter();
        let usable = bricks
            .filter(|brick| run.bricks.contains(brick) || self.allocations.free(brick) >= needed);
        let trays = BTreeSet::from_iter(self.allocations.trays(usable)).len();
        if trays < vm.spec.replicas {
            let replicas = vm.spec.replicas;
            return Err(RequestError::Conflict(format!(
                "out of trays: {replicas} replicas need as many with free memory, and there are {trays}"
            )));
        }
        Ok(())
    }

    /// Changes a VM's size, within its project's quota and its host's RAM.
    pub(crate) fn resize(
        &mut self,
        caller: &TokenSpec,
        name: &Name,
        change: &Resize,
    ) -> Result<()> {
        let mut vm = self.vm(caller, name)?.clone();
        let (before, spec) = (vm.spec.clone(), &mut vm.spec);
        spec.max_mib = change.max_mib.or(spec.max_mib);
        spec.guaranteed_mib = change.guaranteed_mib.unwrap_or(spec.guaranteed_mib);
        spec.vcpus = change.vcpus.unwrap_or(spec.vcpus);
        spec.cache_mib = change.cache_mib.or(spec.cache_mib);
        spec.max_cache_mib =
            change.max_cache_mib.or(spec.max_cache_mib.map(|max| max.max(spec.cache_mib())));
        spec.replicas = change.replicas.unwrap_or(spec.replicas);
        spec.validate().map_err(RequestError::Invalid)?;
        change.cache_mib.iter().try_for_each(|_| check_cache(spec))?;
        if vm.is_new() && vm.goal == Goal::Running && vm.run.is_none() {
            return Err(RequestError::Conflict(format!("{name} has not started yet")));
        }
        vm.run.iter().try_for_each(|run| check_possible_while_running(&vm, run, change))?;
        vm.target_mib = new_target(&vm, change).map_err(RequestError::Invalid)?;
        let takes_quota = change.target_mib.or(change.guaranteed_mib).or(change.vcpus).is_some()
            || vm.spec.protect && vm.spec.max_mib() > before.max_mib();
        if vm.goal == Goal::Running && takes_quota {
            self.check_quota(&vm).map_err(RequestError::Conflict)?;
        }
        if let Some(run) = &vm.run {
            if vm.spec.replicas != before.replicas && !vm.is_settled() {
                return Err(RequestError::Conflict(format!(
                    "{name} is starting, stopping or moving; try again"
                )));
            }
            if vm.spec.replicas > before.replicas {
                self.check_room_for_replicas(&vm, run)?;
            }
            self.take_cache(run, vm.spec.cache_mib().saturating_sub(before.cache_mib()))?;
        }
        self.store_vm(vm);
        Ok(())
    }
}
