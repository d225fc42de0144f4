//! Migrates a VM off a host whose guests stall because their caches cannot grow.

use std::cmp::Reverse;

use super::records::Vm;
use super::state::Rack;
use crate::Name;
use crate::messages::{Load, Resources};

/// The share of its time for which a starved guest must stall before anything is moved for it.
const MIN_STALL_PERCENT: f64 = 5.0;
/// The number of timeouts for which that must last. It is also the pause between two moves off one host.
const STARVED_TIMEOUTS: u32 = 3;
/// The number of timeouts for which a VM that has been shed is left where it is.
const REST_TIMEOUTS: u32 = 60;

impl Rack {
    /// Returns the load of `vm` as its VMM last reported it, with at least its guaranteed cache.
    fn cache_load(&self, vm: &Vm) -> Load {
        let load = self.last_vmm_report(vm).map(|report| report.load).unwrap_or_default();
        Load {
            cache_mib: load.cache_mib.clamp(vm.spec.cache_mib(), vm.spec.max_cache_mib()),
            ..load
        }
    }

    /// Returns the RAM of `host` that is in no VM's cache.
    fn spare_mib(&self, host: &Name) -> usize {
        let Resources::Compute { cache_mib, .. } = self.records.bricks[host].registration.resources
        else {
            return 0;
        };
        cache_mib.saturating_sub(self.vms_on(host).map(|vm| self.cache_load(vm).cache_mib).sum())
    }

    /// Returns a VM of `host`, and another host that has room for its whole cache. A starved VM comes
    /// first, and needs room to grow too.
    fn choose_shed(&self, host: &Name) -> Option<(Vm, usize)> {
        let is_rested = |vm: &&Vm| {
            let shed_at =
                self.vm_soft_state.get(&vm.spec.name).and_then(|soft_state| soft_state.shed_at);
            shed_at.is_none_or(|time| self.now - time > self.settings.timeout * REST_TIMEOUTS)
        };
        let movable = self.vms_on(host).filter(|vm| vm.is_settled()).filter(is_rested);
        let mut movable = Vec::from_iter(movable.map(|vm| (vm, self.cache_load(vm))));
        movable.sort_by_key(|(_, load)| Reverse((load.is_starved, load.cache_mib)));
        let spare = Vec::from_iter(
            self.allocations
                .hosts
                .iter()
                .map(|other| if other == host { 0 } else { self.spare_mib(other) }),
        );
        movable.into_iter().find_map(|(vm, load)| {
            let needed = load.cache_mib + if load.is_starved { load.cache_mib / 2 } else { 0 };
            let fits = |other: &usize| {
                spare[*other] >= needed
                    && self.allocations.inventory.hosts.fits(*other, &vm.host_needs())
                    && self.may_migrate_to(vm, *other)
            };
            Some((vm.clone(), (0..spare.len()).filter(fits).max_by_key(|other| spare[*other])?))
        })
    }

    pub(super) fn shed_vms(&mut self) {
        for host in self.allocations.hosts.clone() {
            let is_starved = self.report(&host).is_some_and(|report| {
                report
                    .vmms
                    .values()
                    .any(|vmm| vmm.load.is_starved && vmm.load.stall_percent >= MIN_STALL_PERCENT)
            });
            let (now, patience) = (self.now, self.settings.timeout * STARVED_TIMEOUTS);
            let since = &mut self.brick_soft_state.entry(host.clone()).or_default().starved_since;
            *since = is_starved.then(|| since.unwrap_or(now));
            if since.take_if(|since| now - *since > patience).is_some()
                && let Some((vm, other)) = self.choose_shed(&host)
            {
                self.soft_state(&vm).shed_at = Some(now);
                self.record_vm_event(
                    &vm,
                    format!("leaves {host}, whose guests stall for lack of cache"),
                );
                self.start_migration(vm, other);
            }
        }
    }
}
