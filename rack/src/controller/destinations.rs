//! Chooses the host that a VM migrates to, and avoids hosts that keep refusing the VM.

use std::time::Duration;

use super::records::{Run, Vm};
use super::state::{FailedMigrations, Rack};
use crate::Name;
use crate::placement::{Position, Shortage};

/// The number of failed migrations of a VM to one host, after which the controller no longer
/// chooses that host for it.
const MAX_FAILURES: u32 = 3;

impl Rack {
    /// Returns the positions of the memory bricks that `run` uses.
    pub(super) fn memory_positions(&self, run: &Run) -> Vec<Position> {
        run.bricks.iter().filter_map(|brick| self.allocations.position(brick)).collect()
    }

    /// Returns the failed migrations of `vm` to `host`. They are forgotten once that host's agent
    /// restarts, or the VM's own host is activated or drained anew.
    fn failed_migrations(&self, vm: &Vm, run: &Run, host: &Name) -> Option<&FailedMigrations> {
        let failures = self.vm_soft_state.get(&vm.spec.name)?.failed_migrations.get(host)?;
        let mode_changed_at = self
            .brick_soft_state
            .get(&run.vmm.host)
            .map_or(Duration::ZERO, |brick| brick.mode_changed_at);
        let session = &self.records.bricks.get(host)?.registration.session;
        (failures.session == *session && failures.last_time > mode_changed_at).then_some(failures)
    }

    /// Counts a failed migration of `vm` to `host`.
    pub(super) fn record_failed_migration(
        &mut self,
        vm: &Vm,
        run: &Run,
        host: &Name,
        cause: String,
    ) {
        let Some(brick) = self.records.bricks.get(host) else { return };
        let failures = FailedMigrations {
            count: self.failed_migrations(vm, run, host).map_or(0, |failures| failures.count) + 1,
            last_cause: cause,
            last_time: self.now,
            session: brick.registration.session.clone(),
        };
        self.soft_state(vm).failed_migrations.insert(host.clone(), failures);
    }

    fn failure_count(&self, vm: &Vm, run: &Run, host: usize) -> u32 {
        self.failed_migrations(vm, run, &self.allocations.hosts[host])
            .map_or(0, |failures| failures.count)
    }

    /// Returns whether the controller may migrate `vm` to `host` on its own initiative.
    pub(super) fn may_migrate_to(&self, vm: &Vm, host: usize) -> bool {
        vm.run.as_ref().is_some_and(|run| self.failure_count(vm, run, host) < MAX_FAILURES)
    }

    /// Chooses among the `allowed` hosts for `vm`, whose memory is at `positions`. A protected VM avoids
    /// those trays, because it cannot be taken over at once if its host and a brick fail together.
    pub(super) fn choose_host(
        &self,
        vm: &Vm,
        positions: &[Position],
        allowed: impl Fn(usize) -> bool,
    ) -> Result<usize, Shortage> {
        let (inventory, needs) = (&self.allocations.inventory, vm.host_needs());
        let choose = |apart: bool| {
            let is_apart = |host| {
                positions.iter().all(|memory| memory.tray != inventory.hosts.position(host).tray)
            };
            inventory.choose_destination(&needs, positions, self.settings.strategy, |host| {
                allowed(host) && (!apart || is_apart(host))
            })
        };
        choose(vm.spec.protect).or_else(|_| choose(false))
    }

    /// Returns the best other host for `vm`, among those to which its migrations have failed least
    /// often.
    pub(super) fn find_host(&self, vm: &Vm, run: &Run) -> Result<usize, Shortage> {
        self.find_host_among(vm, run, |_| true)
    }

    /// Like [`Self::find_host`], but considers only the hosts that `is_candidate` accepts.
    pub(super) fn find_host_among(
        &self,
        vm: &Vm,
        run: &Run,
        is_candidate: impl Fn(&Name) -> bool,
    ) -> Result<usize, Shortage> {
        let (here, positions) = (self.allocations.index(&run.vmm.host), self.memory_positions(run));
        let with_fewer_failures_than = |limit| {
            let allowed = |host| {
                Some(host) != here
                    && is_candidate(&self.allocations.hosts[host])
                    && self.failure_count(vm, run, host) < limit
            };
            self.choose_host(vm, &positions, allowed)
        };
        if let Some(host) =
            (1..=MAX_FAILURES).find_map(|limit| with_fewer_failures_than(limit).ok())
        {
            return Ok(host);
        }
        let host = &self.allocations.hosts[with_fewer_failures_than(u32::MAX)?];
        let cause =
            self.failed_migrations(vm, run, host).map(|failures| failures.last_cause.clone());
        Err(Shortage::Refused { host: host.clone(), cause: cause.unwrap_or_default() })
    }
}
