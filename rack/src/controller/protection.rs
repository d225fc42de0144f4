//! Protection: a VM takes checkpoints all the time, and is taken over when its VMM or its host is lost.
//!
//! A take-over continues the same run in a new VMM. That VMM fences the old one at the bricks, and no
//! packet leaves a guest before its checkpoint. So the controller need not prove that the old VMM is
//! dead: a wrong guess costs only a pause.

use super::records::{Protection, Run, Stage, Vm, Vmm};
use super::state::{Observation, Rack};
use crate::Name;
use crate::messages::{MemoryUse, Origin, VmmReport};

/// The number of failed take-overs, each with nothing in its way, after which the VM boots afresh.
const MAX_FAILED_TAKE_OVERS: u32 = 3;

impl Run {
    /// Gives the run a protection, and reserves room for it beside each grant.
    pub(super) fn begin_protection(&mut self) {
        let id = crate::os::random_checkpoint_id();
        let reserved =
            self.grants.iter().map(|(brick, count)| (brick.clone(), count + 1)).collect();
        self.protection = Some(Protection { id, is_complete: false, reserved });
    }

    pub(super) fn can_be_taken_over(&self) -> bool {
        self.migration.is_none()
            && self.protection.as_ref().is_some_and(|protection| protection.is_complete)
    }
}

impl Rack {
    /// Notes whether the first checkpoint stands, and makes its reservations follow the VM's segments.
    pub(super) fn reconcile_protection(
        &self,
        run: &mut Run,
        report: &VmmReport,
        memory: &MemoryUse,
    ) {
        let held = self.held(run, memory);
        let Some(protection) = &mut run.protection else { return };
        protection.is_complete |=
            report.schedule.as_ref().is_some_and(|schedule| schedule.age_ms.is_some());
        let counts = run.grants.iter().map(|(brick, granted)| {
            (brick, held.get(brick).map_or(*granted, |held| *held.max(granted)))
        });
        let used = counts.filter(|(_, count)| *count > 0);
        protection.reserved =
            used.map(|(brick, count)| (brick.clone(), count.saturating_add(1))).collect();
    }

    /// Returns whether `brick` has missed a heartbeat. One is held for up to a tenth of the timeout.
    fn is_overdue(&self, brick: &Name) -> bool {
        self.silence(brick) > self.settings.timeout / 5
    }

    /// Returns whether `run` is protected, and its host has fallen silent both here and at its memory
    /// bricks. An agent that restarts, or a host that is cut off from the controller alone, does not count.
    pub(super) fn has_lost_protected_host(&self, run: &Run) -> bool {
        if !run.can_be_taken_over() || !self.is_overdue(&run.vmm.host) {
            return false;
        }
        let witnesses = run.grants.keys().filter(|brick| !self.is_overdue(brick));
        let silences = witnesses.filter_map(|brick| {
            let leases = &self.report(brick)?.leases;
            Some(leases.get(&run.holder).map_or(u64::MAX, |lease| lease.silent_ms))
        });
        // A VMM sends its bricks four heartbeats a second.
        silences
            .min()
            .is_some_and(|silent_ms| silent_ms > (self.settings.timeout_ms() / 8).max(750))
    }

    /// Starts a new VMM that takes `run` over. Returns what the VM is waiting for.
    pub(super) fn take_over(&mut self, vm: &mut Vm, run: &mut Run, cause: &str) -> Option<String> {
        let is_gone = |vmm: &Vmm| match self.observe(vm, vmm) {
            Observation::Reported(report) => report.state.has_ended(),
            observation => matches!(observation, Observation::Gone),
        };
        let superseded = Vec::from_iter(
            run.superseded.iter().chain([&run.vmm]).filter(|vmm| !is_gone(vmm)).cloned(),
        );
        let host = match self.find_host_among(vm, run, |host| !self.is_overdue(host)) {
            Ok(host) => self.allocations.hosts[host].clone(),
            Err(_) if is_gone(&run.vmm) && self.report(&run.vmm.host).is_some() => {
                run.vmm.host.clone()
            }
            Err(shortage) => {
                return Some(format!(
                    "it {cause}, and cannot be taken over: {}",
                    self.handle_shortage(&shortage)
                ));
            }
        };
        if run.stage == Stage::Running {
            if self.count_loss(vm) {
                return self.handle_loss(vm, run, cause);
            }
            vm.take_overs += 1;
            vm.cause = Some(format!("it {cause}"));
            self.soft_state(vm).failed_take_overs = 0;
            self.record_vm_event(vm, format!("{cause}, and is being taken over on {host}"));
        }
        if let Some(index) = self.allocations.index(&host).filter(|_| host != run.vmm.host) {
            self.allocations.inventory.hosts.take(index, &vm.host_needs());
            self.allocations.add_vm(&host, vm);
        }
        // The fence frees the old lease, whose segments nobody else may take before the new one has them.
        for (brick, granted) in &mut run.grants {
            *granted =
                self.lease(brick, &run.holder).map_or(0, |lease| lease.segments).max(*granted);
        }
        self.follow_checkpoint(run, Some(&Err("its VM was lost meanwhile".into())));
        vm.origin = Origin::TakeOver { force: superseded.is_empty() };
        (run.stage, run.superseded) = (Stage::Booting, superseded);
        run.vmm = Vmm { host, number: self.records.head.next_number() };
        self.soft_state(vm).next_take_over_at = None;
        None
    }

    /// Tries a take-over again after a while, or gives it up. Returns what the VM is waiting for.
    ///
    /// A take-over is refused if the old VMM could be running on bricks that are silent too. That is
    /// not given up, because it succeeds once the old host is known to be off.
    pub(super) fn handle_failed_take_over(
        &mut self,
        vm: &mut Vm,
        run: &mut Run,
        cause: &str,
    ) -> Option<String> {
        let are_bricks_heard = run.grants.keys().all(|brick| self.report(brick).is_some());
        let mut suspects =
            run.superseded.iter().filter(|vmm| !matches!(self.observe(vm, vmm), Observation::Gone));
        let suspect = suspects.next().map(|vmm| vmm.host.clone()).filter(|_| !are_bricks_heard);
        let (now, delay) = (self.now, self.settings.timeout / 2);
        if self.soft_state(vm).next_take_over_at.is_none() {
            let is_obstructed = !are_bricks_heard && vm.origin != Origin::TakeOver { force: true };
            let soft_state = self.soft_state(vm);
            soft_state.next_take_over_at = Some(now + delay);
            soft_state.failed_take_overs += u32::from(!is_obstructed);
            if !is_obstructed {
                self.record_failed_migration(vm, run, &run.vmm.host, cause.into());
                self.record_vm_event(
                    vm,
                    format!("could not be taken over on {}: {cause}", run.vmm.host),
                );
            }
        }
        if self.soft_state(vm).failed_take_overs >= MAX_FAILED_TAKE_OVERS {
            return self.handle_loss(vm, run, &format!("could not be taken over: {cause}"));
        }
        let reason = match suspect {
            Some(host) if self.is_silent(&host) && self.power_off_silent(&host) => {
                format!("{host} is being powered off")
            }
            Some(host) => format!(
                "{host} and a memory brick are both silent; if {host} is off, say so with `brickvm rack declare-dead {host}`"
            ),
            None => cause.to_owned(),
        };
        let is_due = self.soft_state(vm).next_take_over_at <= Some(now);
        let retried = is_due.then(|| self.take_over(vm, run, "was lost")).flatten();
        Some(retried.unwrap_or(format!("it cannot be taken over yet: {reason}")))
    }
}
