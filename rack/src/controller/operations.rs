//! The API's daily operations on a VM. Each either succeeds or changes nothing.

use super::RequestError;
use super::error::Result;
use super::records::{Goal, Run, Shutdown, Stage, Vm};
use super::state::Rack;
use crate::{BrickKind, Move, Name, TokenSpec};

impl Rack {
    /// Looks up the VM `name`. A VM that `caller` may not see is reported as not found.
    pub(super) fn vm(&self, caller: &TokenSpec, name: &Name) -> Result<&Vm> {
        let vm = self.records.vms.get(name).filter(|vm| caller.can_see(vm.spec.project.as_ref()));
        vm.ok_or_else(|| self.not_found(caller, "VM", name))
    }

    /// Like [`Self::vm`], but returns a copy with its run, and fails unless the VM is running.
    pub(super) fn running_vm(&self, caller: &TokenSpec, name: &Name) -> Result<(Vm, Run)> {
        let vm = self.vm(caller, name)?.clone();
        let run =
            vm.run.clone().filter(|run| run.stage == Stage::Running && vm.goal == Goal::Running);
        Ok((vm, run.ok_or_else(|| RequestError::Conflict(format!("{name} is not running")))?))
    }

    /// Marks a VM for deletion. Its record is removed once its run has ended.
    pub(crate) fn delete(&mut self, caller: &TokenSpec, name: &Name) -> Result<()> {
        let vm = self.vm(caller, name)?.clone();
        self.store_vm(Vm { goal: Goal::Deleted, ..vm });
        Ok(())
    }

    /// Has the guest's power button pressed, with `then` to follow.
    fn shut_down(&mut self, caller: &TokenSpec, name: &Name, then: Shutdown) -> Result<()> {
        let (vm, run) = self.running_vm(caller, name)?;
        if run.is_paused {
            return Err(RequestError::Conflict(format!(
                "{name} is paused, so it cannot shut down; resume it, or use --force"
            )));
        }
        self.soft_state(&vm).shutdown_since = Some(self.now);
        self.store_vm(Vm { run: Some(Run { shutdown: Some(then), ..run }), ..vm });
        Ok(())
    }

    /// Stops a VM by its power button, or with `force` at once. Does nothing if it has stopped.
    pub(crate) fn stop(&mut self, caller: &TokenSpec, name: &Name, force: bool) -> Result<()> {
        let mut vm = self.vm(caller, name)?.clone();
        let has_guest = vm
            .run
            .as_ref()
            .is_some_and(|run| (Stage::Booting..Stage::Stopping).contains(&run.stage));
        match vm.goal {
            Goal::Running if has_guest && !force => {
                return self.shut_down(caller, name, Shutdown::Stop);
            }
            Goal::Running if vm.is_new() => {
                return Err(RequestError::Conflict(format!(
                    "{name} has not started yet; delete it instead"
                )));
            }
            Goal::Running => {}
            _ => return Ok(()),
        }
        (vm.goal, vm.cause) = (Goal::Stopped, Some("it has been stopped by force".into()));
        self.record_vm_event(&vm, "has been stopped by force".into());
        self.store_vm(vm);
        Ok(())
    }

    /// Shuts a VM down by its power button, or with `force` ends it at once, and boots it again.
    pub(crate) fn reboot(&mut self, caller: &TokenSpec, name: &Name, force: bool) -> Result<()> {
        if !force {
            return self.shut_down(caller, name, Shutdown::Reboot);
        }
        let (mut vm, mut run) = self.running_vm(caller, name)?;
        self.end_run(&mut vm, &mut run, Goal::Running, "is being rebooted by force");
        self.store_vm(Vm { run: Some(run), ..vm });
        Ok(())
    }

    /// Pauses or resumes a VM. A pause withdraws a request to shut down.
    pub(crate) fn set_paused(
        &mut self,
        caller: &TokenSpec,
        name: &Name,
        is_paused: bool,
    ) -> Result<()> {
        let (vm, run) = self.running_vm(caller, name)?;
        if run.is_paused != is_paused {
            self.record_vm_event(
                &vm,
                if is_paused { "is being paused" } else { "is being resumed" }.into(),
            );
            self.store_vm(Vm { run: Some(Run { is_paused, shutdown: None, ..run }), ..vm });
        }
        Ok(())
    }

    /// Starts to migrate a running VM to the host `to`, or else to the best other host.
    pub(crate) fn migrate(
        &mut self,
        caller: &TokenSpec,
        name: &Name,
        to: Option<&Name>,
    ) -> Result<Move> {
        let (vm, conflict) = (self.vm(caller, name)?.clone(), RequestError::Conflict);
        let unsettled = || {
            conflict(format!(
                "{name} is not running, is taking a checkpoint, or is being moved already"
            ))
        };
        let run = vm
            .run
            .as_ref()
            .filter(|_| vm.is_settled() && vm.goal == Goal::Running)
            .ok_or_else(unsettled)?;
        let host = match to {
            None => self.find_host(&vm, run)?,
            Some(to) if *to == run.vmm.host => {
                return Err(conflict(format!("{name} is on {to} already")));
            }
            Some(to) => {
                let index = self
                    .allocations
                    .index(to)
                    .filter(|_| self.kind(to).is_ok_and(|kind| kind == BrickKind::Compute));
                let index = index
                    .ok_or_else(|| conflict(format!("{to} is not a compute brick that is up")))?;
                let (host_needs, free) =
                    (vm.host_needs(), self.allocations.inventory.hosts.free(index));
                if !self.allocations.inventory.hosts.fits(index, &host_needs) {
                    return Err(conflict(format!(
                        "{to} has {} vCPUs and {} MiB free, and {name} needs {} and {} and its bridges",
                        free.vcpus, free.cache_mib, host_needs.vcpus, host_needs.cache_mib
                    )));
                }
                index
            }
        };
        self.start_migration(vm.clone(), host).ok_or_else(unsettled)
    }
}
