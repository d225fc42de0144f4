//! Ends a VM's run, decides whether the VM restarts, and proves that the old run is over first.

use std::time::Duration;

use super::records::{Goal, Run, Shutdown, Stage, Vm, Vmm};
use super::state::{Observation, Rack};
use crate::{Name, Restart};

/// A VM that is lost more often than this within [`FAILURE_WINDOW`] is not restarted.
const MAX_RESTARTS: usize = 5;
const FAILURE_WINDOW: Duration = Duration::from_secs(600);
/// The number of timeouts for which a host must have been silent before its VMs are given up.
pub(super) const GIVE_UP_TIMEOUTS: u32 = 2;

impl Rack {
    /// Starts to stop `run`, sets the VM's `goal`, and records the `cause`. Always returns `None`,
    /// as a step does that waits for nothing.
    pub(super) fn end_run(
        &mut self,
        vm: &mut Vm,
        run: &mut Run,
        goal: Goal,
        cause: &str,
    ) -> Option<String> {
        run.stage = Stage::Stopping;
        vm.goal = goal;
        vm.cause = Some(format!("it {cause}"));
        self.record_vm_event(vm, cause.to_owned());
        None
    }

    /// Counts a loss of `vm`, and returns whether it has been lost too often to be brought back.
    pub(super) fn count_loss(&mut self, vm: &Vm) -> bool {
        let now = self.now;
        let failures = &mut self.soft_state(vm).failures;
        failures.retain(|time| now - *time < FAILURE_WINDOW);
        failures.push_back(now);
        failures.len() > MAX_RESTARTS
    }

    /// Takes a run whose VMM has been lost over if it is protected, and otherwise ends it.
    pub(super) fn recover(&mut self, vm: &mut Vm, run: &mut Run, cause: &str) -> Option<String> {
        if run.can_be_taken_over() {
            self.take_over(vm, run, cause)
        } else {
            self.handle_loss(vm, run, cause)
        }
    }

    /// Ends a run that has been lost. The VM restarts if its policy allows that, it has not failed
    /// too often, and it was not about to stop.
    pub(super) fn handle_loss(
        &mut self,
        vm: &mut Vm,
        run: &mut Run,
        cause: &str,
    ) -> Option<String> {
        if run.shutdown == Some(Shutdown::Stop) {
            return self.end_run(vm, run, Goal::Stopped, cause);
        }
        let restarts = !self.count_loss(vm) && vm.spec.restart == Restart::OnFailure;
        vm.restarts += u64::from(restarts);
        self.end_run(vm, run, if restarts { Goal::Running } else { Goal::Failed }, cause)
    }

    /// Decides what to do about a VM whose `host` is silent, and returns what the VM is waiting
    /// for.
    ///
    /// The host may still be running the VM. So the run is given up only if the VM can be
    /// restarted, and only once its memory bricks have lost their connections to it too.
    pub(super) fn handle_silent_host(
        &mut self,
        vm: &mut Vm,
        run: &mut Run,
        host: Name,
    ) -> Option<String> {
        let wait = |rest: &str| Some(format!("{host} is silent{rest}"));
        let leases =
            Vec::from_iter(run.grants.keys().filter_map(|brick| self.lease(brick, &run.holder)));
        if leases.iter().any(|lease| lease.connected) {
            return wait(", but the VM is still in touch with its memory");
        }
        if self.silence(&host) <= self.settings.timeout * GIVE_UP_TIMEOUTS {
            return wait("");
        }
        let can_fence = |brick| self.report(brick).is_some() || self.is_dead(brick);
        if vm.spec.restart == Restart::OnFailure {
            if !vm.spec.writes_to_disks() && run.grants.keys().all(can_fence) {
                return self.handle_loss(vm, run, &format!("has been given up with {host}"));
            }
            // Unless a memory brick confirms the loss, it may be this controller that is cut off.
            if !leases.is_empty() && self.power_off_silent(&host) {
                return wait(", and is being powered off");
            }
        }
        wait(&format!("; if it is off, say so with `brickvm rack declare-dead {host}`"))
    }

    /// Succeeds once `run` cannot be running anywhere, and its memory has been taken back. Until
    /// then, fails with the reason to show to the user, if there is one.
    pub(super) fn check_run_ended(&mut self, vm: &Vm, run: &Run) -> Result<(), Option<String>> {
        let unfenced = |brick: &&Name| !self.has_applied(brick, vm) && !self.is_dead(brick);
        let Some(Vmm { host, .. }) = run
            .vmms()
            .chain(&run.superseded)
            .find(|vmm| !matches!(self.observe(vm, vmm), Observation::Gone))
        else {
            let is_awaited = run.grants.keys().filter(unfenced).any(|brick| !self.is_silent(brick));
            self.soft_state(vm).fenced_at = None;
            return if is_awaited { Err(None) } else { Ok(()) };
        };
        let is_silent = self.is_silent(host);
        let unconfirmed = |detail: &str| {
            Err(is_silent
                .then(|| format!("{host} has not said that it has stopped the VM, and {detail}")))
        };
        if vm.spec.writes_to_disks() {
            return unconfirmed("may write to its disks; if it is off, declare it dead");
        }
        if let Some(brick) = run.grants.keys().find(unfenced) {
            return unconfirmed(&format!("{brick} has not fenced it"));
        }
        // A VMM that cannot reach its memory finds that out within its timeout, and pauses its guest.
        let now = self.now;
        if now - *self.soft_state(vm).fenced_at.get_or_insert(now)
            < Duration::from_millis(2 * run.timeout_ms + 1000)
        {
            return unconfirmed("gets the time to notice that it is fenced");
        }
        self.soft_state(vm).fenced_at = None;
        Ok(())
    }
}
