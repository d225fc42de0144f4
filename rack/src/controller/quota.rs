//! Enforces projects' quotas, and divides what is left of each among the project's elastic VMs.

use std::collections::BTreeMap;

use vm_types::{ElasticState, SEGMENT_MIB};

use super::records::{Goal, Run, Shared, Stage, Vm};
use super::state::Rack;
use crate::Name;

/// One VM's demand on its project's memory quota. Sizes are in MiB.
#[derive(Clone, Copy, Debug)]
struct Demand {
    guaranteed: usize,
    current: usize,
    max: usize,
    /// Whether the VM has a target size, or has grown as far as it is allowed.
    wants_more: bool,
}

/// Divides `quota` among `demands`, and returns the size that each VM is allowed.
///
/// If the VMs exceed the quota, growth is taken back, but never a guarantee. Spare memory is shared
/// evenly, first among the VMs that want more, and then among the others.
fn divide_quota(quota: usize, demands: &[Demand]) -> Vec<usize> {
    let mut sizes = Vec::from_iter(demands.iter().map(|demand| demand.current.min(demand.max)));
    let used: usize = demands.iter().map(|demand| demand.current).sum();
    let (mut excess, mut spare) =
        (sizes.iter().sum::<usize>().saturating_sub(quota), quota.saturating_sub(used));
    for (size, demand) in sizes.iter_mut().zip(demands) {
        let cut = excess.min(size.saturating_sub(demand.guaranteed));
        *size -= cut;
        excess -= cut;
    }
    for wants_more in [true, false] {
        let mut queue = Vec::from_iter(
            (0..demands.len()).filter(|index| demands[*index].wants_more == wants_more),
        );
        queue.sort_by_key(|index| demands[*index].max - sizes[*index]);
        for (served, index) in queue.iter().enumerate() {
            let even = spare.div_ceil(queue.len() - served).next_multiple_of(SEGMENT_MIB);
            let more = even.min(spare).min(demands[*index].max - sizes[*index]);
            sizes[*index] += more;
            spare -= more;
        }
    }
    sizes
}

/// Returns what the protection of `vm` is charged. It is the VM's maximum, so that growing changes nothing.
fn protection_mib(vm: &Vm) -> usize {
    if vm.spec.protect { vm.spec.max_mib() } else { 0 }
}

impl Rack {
    fn demand(&self, vm: &Vm) -> Demand {
        let (size, guaranteed) =
            (self.last_vmm_report(vm).and_then(|report| report.size), vm.spec.guaranteed_mib);
        // The VM may exceed a maximum that has been lowered, because a guest need not give memory
        // back.
        let boot_max = vm.run.as_ref().map_or(guaranteed, |run| run.boot_max_mib);
        let current =
            guaranteed.saturating_add(size.map_or(0, |size| size.plugged_mib)).min(boot_max);
        let current = current.max(vm.spec.mib_of(vm.initial_segments()));
        let max = vm.target_mib.unwrap_or(vm.spec.max_mib());
        let wants_more = vm.target_mib.is_some()
            || size.is_some_and(|size| size.state == ElasticState::AtMaximum);
        Demand { guaranteed, current, max, wants_more }
    }

    /// Returns the VMs that count against their projects' quotas.
    fn charged(&self) -> impl Iterator<Item = &Vm> {
        self.records.vms.values().filter(|vm| vm.goal == Goal::Running || vm.run.is_some())
    }

    /// Returns the MiB of the checkpoints and the shared segments of `project`, not counting the protection of the VM `except`.
    fn stored_usage(&self, project: &Name, except: Option<&Name>) -> usize {
        let checkpoints = self
            .records
            .checkpoints
            .values()
            .map(|checkpoint| (&checkpoint.spec, checkpoint.mib()));
        let protections = self
            .charged()
            .filter(|vm| Some(&vm.spec.name) != except)
            .map(|vm| (&vm.spec, protection_mib(vm)));
        let shared = self.records.shared.values().filter(|shared| shared.project() == *project);
        checkpoints
            .chain(protections)
            .filter(|(spec, mib)| *mib > 0 && spec.project() == *project)
            .map(|(_, mib)| mib)
            .chain(shared.map(Shared::charged_mib))
            .sum()
    }

    /// Returns the vCPUs and the MiB that `project` uses, not counting the VM `except`.
    pub(super) fn usage(&self, project: &Name, except: Option<&Name>) -> [usize; 2] {
        let vms = self
            .charged()
            .filter(|vm| vm.spec.project() == *project && Some(&vm.spec.name) != except);
        vms.fold([0, self.stored_usage(project, except)], |[vcpus, mib], vm| {
            [vcpus + vm.spec.vcpus, mib + self.demand(vm).current.max(vm.target_mib.unwrap_or(0))]
        })
    }

    /// Fails if the quota of its project has no room for `vm`.
    pub(super) fn check_quota(&self, vm: &Vm) -> Result<(), String> {
        let mib =
            vm.target_mib.unwrap_or(vm.spec.mib_of(vm.initial_segments())) + protection_mib(vm);
        self.check_room_in_quota(&vm.spec.project(), [vm.spec.vcpus, mib], Some(&vm.spec.name))
    }

    /// Fails unless the project `name` has the vCPUs and the MiB in `needs` left, not counting the VM `except`.
    pub(super) fn check_room_in_quota(
        &self,
        name: &Name,
        needs: [usize; 2],
        except: Option<&Name>,
    ) -> Result<(), String> {
        let limits = self
            .records
            .projects
            .get(name)
            .map_or([None; 2], |project| [project.vcpus, project.memory_mib]);
        if limits == [None; 2] {
            return Ok(());
        }
        let used = self.usage(name, except);
        for (index, unit) in ["vCPUs", "MiB of memory"].into_iter().enumerate() {
            let (need, left) =
                (needs[index], limits[index].map(|limit| limit.saturating_sub(used[index])));
            if let Some(left) = left.filter(|left| *left < need) {
                return Err(format!(
                    "out of quota: it needs {need} {unit}, and the project {name} has {left} left"
                ));
            }
        }
        Ok(())
    }

    /// Recomputes the size that each running VM is allowed to grow to.
    pub(super) fn share_quotas(&mut self) {
        let mut projects = BTreeMap::<_, Vec<_>>::new();
        for vm in self.charged() {
            projects.entry(vm.spec.project()).or_default().push(vm);
        }
        let mut changes = Vec::new();
        for (project, vms) in projects {
            let quota = self.records.projects.get(&project).and_then(|limits| limits.memory_mib);
            let quota = quota.map(|quota| quota.saturating_sub(self.stored_usage(&project, None)));
            let sizes = match quota {
                Some(quota) => {
                    divide_quota(quota, &Vec::from_iter(vms.iter().map(|vm| self.demand(vm))))
                }
                None => vms.iter().map(|vm| vm.spec.max_mib()).collect(),
            };
            // Memory that is taken from one VM goes to another only once the first has applied its
            // new limit.
            let upper_bound = |vm: &Vm| {
                let allowed = vm.run.as_ref().map_or(vm.spec.guaranteed_mib, |run| run.allowed_mib);
                let known = self
                    .last_vmm_report(vm)
                    .and_then(|report| report.size)
                    .map_or(0, |size| size.max_mib);
                allowed.max(known.min(vm.spec.max_mib())).max(self.demand(vm).current)
            };
            let taken = vms.iter().map(|vm| upper_bound(vm)).sum();
            let mut free = quota.map_or(usize::MAX, |quota| quota.saturating_sub(taken));
            for (vm, size) in vms.into_iter().zip(sizes) {
                let Some(run) = vm.run.as_ref().filter(|run| run.stage < Stage::Stopping) else {
                    continue;
                };
                let more = size.saturating_sub(upper_bound(vm)).min(free);
                let size = size.min(upper_bound(vm) + more);
                free -= more;
                // A running VM without a report may have more than its guarantee, so its limit
                // stays.
                let is_known = run.stage < Stage::Running || self.last_vmm_report(vm).is_some();
                if size != run.allowed_mib && is_known {
                    let run = Some(Run { allowed_mib: size, ..run.clone() });
                    changes.push(Vm { run, ..vm.clone() });
                }
            }
        }
        for vm in changes {
            self.store_vm(vm);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spare_quota_goes_first_to_vms_that_want_more_and_guarantees_are_never_cut() {
        let demand =
            |current, max, wants_more| Demand { guaranteed: 128, current, max, wants_more };
        let content = [demand(128, 4096, false), demand(256, 4096, false), demand(128, 256, false)];
        assert_eq!(divide_quota(1664, &content), [640, 768, 256]);
        assert_eq!(
            divide_quota(1664, &[content[0], demand(256, 1024, true), content[2]]),
            [384, 1024, 256]
        );
        assert_eq!(divide_quota(448, &content), [128, 192, 128]);
        assert_eq!(divide_quota(0, &content), [128; 3]);
    }

    #[test]
    fn memory_that_a_vm_keeps_above_its_maximum_is_not_spare() {
        let demand = |current, max| Demand { guaranteed: 128, current, max, wants_more: true };
        assert_eq!(divide_quota(1024, &[demand(768, 256), demand(128, 4096)]), [256, 256]);
    }
}
