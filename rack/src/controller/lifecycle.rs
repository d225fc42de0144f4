//! The state machine of one VM, which takes it through the stages of a run: placement, reservation,
//! boot, running, stopping and fencing.

use std::net::IpAddr;
use std::time::Duration;

use super::records::{Goal, Mode, Run, Shutdown, Stage, Vm, Vmm};
use super::state::{NOT_CREATED, Observation, Rack};
use crate::Name;
use crate::messages::{Origin, Resources, Source, Template, VmmReport, VmmState, Work};
use crate::placement::{Placement, Shortage};

/// How long a guest gets to shut down. Then a request to stop lapses, and a reboot is forced.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(300);
/// The most addresses that are recorded for one NIC.
const MAX_ADDRESSES: usize = 8;

impl Rack {
    /// Takes the next step toward the goal of the VM `name`, and stores the VM if it has changed.
    pub(super) fn reconcile_vm(&mut self, name: &Name) {
        let mut vm = self.records.vms[name].clone();
        let wait_reason = match vm.run.take() {
            None if vm.goal == Goal::Deleted => return self.remove_vm(&vm),
            None if vm.goal == Goal::Running => {
                self.place(&mut vm).err().map(|shortage| match self.power_on_for_pending(&vm) {
                    Some(brick) => format!("{shortage}; {brick} is being powered on"),
                    _ => shortage.to_string(),
                })
            }
            None => None,
            Some(mut run) => {
                let (wait_reason, continues) = self.reconcile_run(&mut vm, &mut run);
                if let Origin::TakeOver { .. } = vm.origin
                    && !continues
                {
                    vm.origin = Origin::Boot;
                }
                vm.run = continues.then_some(run);
                wait_reason
            }
        };
        self.soft_state(&vm).wait_reason = wait_reason;
        self.store_vm(vm);
    }

    /// Removes the record of `vm`, which has no run, and has its folder deleted.
    fn remove_vm(&mut self, vm: &Vm) {
        let name = &vm.spec.name;
        let failure = vm.cause.as_ref().filter(|_| vm.is_new());
        let text =
            failure.map_or("has been deleted".into(), |cause| format!("{NOT_CREATED}: {cause}"));
        self.record_vm_event(vm, text);
        if let Some(home) = &vm.home {
            self.add_job(Work::Remove(home.clone()), vm.spec.project(), Vec::new());
        }
        self.vm_soft_state.remove(name);
        self.forget_console(name);
        self.records.vms.remove(name);
    }

    /// Chooses and allocates bricks for `vm`, and begins a new run in the stage `Reserving`.
    pub(super) fn place(&mut self, vm: &mut Vm) -> Result<(), Shortage> {
        let request = vm.request();
        let placement = match &vm.origin {
            Origin::Copy(Template { source: Source::Checkpoint(home), .. }) => {
                self.place_clone(vm, home)?
            }
            _ => self.allocations.inventory.place(&request, self.settings.strategy)?,
        };
        vm.home.get_or_insert_with(|| self.records.head.new_home(None));
        let allocations = &mut self.allocations;
        allocations.inventory.take(&request.host_needs, &placement);
        let Placement { host, shares } = placement;
        let grants = Vec::from_iter(shares.iter().map(|(index, count)| {
            (allocations.memory_bricks[*index].clone(), vm.spec.lease_part(*count))
        }));
        let vmm =
            Vmm { host: allocations.hosts[host].clone(), number: self.records.head.next_number() };
        for (brick, _) in &grants {
            allocations.add_vm(brick, vm);
        }
        allocations.add_vm(&vmm.host, vm);
        let mut run = Run {
            holder: format!("{}.{}", vm.spec.name, vmm.number),
            stage: Stage::Reserving,
            vmm,
            migration: None,
            bricks: grants.iter().map(|(brick, _)| brick.clone()).collect(),
            grants: grants.into_iter().collect(),
            allowed_mib: vm.spec.mib_of(vm.initial_segments()),
            boot_max_mib: match &vm.origin {
                Origin::Copy(template) => template.size.boot_max_mib,
                _ => vm.spec.max_mib(),
            },
            timeout_ms: self.settings.timeout_ms(),
            is_paused: false,
            shutdown: None,
            protection: None,
            superseded: Vec::new(),
            checkpoint: None,
            addresses: Vec::new(),
        };
        if vm.spec.protect {
            run.begin_protection();
        }
        vm.run = Some(run);
        self.soft_state(vm).failed_migrations.clear();
        Ok(())
    }

    /// Advances `run` by at most one stage. Returns what the run is waiting for, and whether it
    /// continues.
    fn reconcile_run(&mut self, vm: &mut Vm, run: &mut Run) -> (Option<String>, bool) {
        let wait_reason = match run.stage {
            Stage::Reserving => return (None, vm.goal == Goal::Running && self.reserve(vm, run)),
            Stage::Fencing => {
                return self
                    .check_run_ended(vm, run)
                    .map_or_else(|reason| (reason, true), |()| (None, false));
            }
            Stage::Stopping => {
                let is_busy = |vmm| {
                    matches!(self.observe(vm, vmm), Observation::Pending | Observation::Reported(_))
                };
                if !run.vmms().any(is_busy) {
                    run.stage = Stage::Fencing;
                }
                None
            }
            _ if vm.goal != Goal::Running => {
                run.stage = Stage::Stopping;
                None
            }
            _ if run.migration.is_some() => self.reconcile_migration(vm, run),
            _ if self.has_lost_protected_host(run) => {
                self.take_over(vm, run, &format!("was lost with {}", run.vmm.host))
            }
            _ => match self.observe(vm, &run.vmm) {
                Observation::Pending => self.soft_state(vm).wait_reason.clone(),
                Observation::Silent => self.handle_silent_host(vm, run, run.vmm.host.clone()),
                Observation::Gone => {
                    self.recover(vm, run, &format!("was lost with {}", run.vmm.host))
                }
                Observation::Reported(report) => self.handle_report(vm, run, &report),
            },
        };
        (wait_reason, true)
    }

    /// Moves `run` on to `Booting` once all of its memory bricks have applied their grants. Returns
    /// whether the placement is still valid, since a brick may have left or filled up meanwhile.
    fn reserve(&self, vm: &Vm, run: &mut Run) -> bool {
        let is_usable = |brick| self.mode(brick) == Mode::Active && !self.is_silent(brick);
        if !run.grants.keys().chain([&run.vmm.host]).all(is_usable) {
            return false;
        }
        if !run.grants.keys().all(|brick| self.has_applied(brick, vm)) {
            return true;
        }
        run.stage = Stage::Booting;
        run.grants.keys().all(|brick| match self.records.bricks[brick].registration.resources {
            Resources::Memory { segments, .. } => {
                self.allocations.by_brick[brick].segments <= segments
            }
            Resources::Compute { .. } => false,
        })
    }

    /// Acts on an up-to-date `report` of the VMM, outside a migration. Returns what the VM is
    /// waiting for.
    fn handle_report(&mut self, vm: &mut Vm, run: &mut Run, report: &VmmReport) -> Option<String> {
        let problem = report.problem.as_deref().unwrap_or("for no known reason");
        if run.stage == Stage::Booting && (report.has_run || report.state == VmmState::Running) {
            self.handle_start(vm, run);
        }
        match (&report.state, run.stage) {
            (VmmState::Exited, _) if run.shutdown == Some(Shutdown::Reboot) => {
                self.end_run(vm, run, Goal::Running, "has powered off, to be rebooted")
            }
            (VmmState::Exited, _) => self.end_run(vm, run, Goal::Stopped, "has powered off"),
            (VmmState::Failed(cause), Stage::Booting) => match vm.origin {
                Origin::TakeOver { .. } => self.handle_failed_take_over(vm, run, cause),
                Origin::Boot => {
                    self.end_run(vm, run, Goal::Failed, &format!("cannot start: {cause}"))
                }
                // A VM that has never run does not keep its name.
                _ => self.end_run(vm, run, Goal::Deleted, &format!("cannot start: {cause}")),
            },
            (VmmState::Failed(cause), _) => {
                self.recover(vm, run, &format!("was lost with its VMM: {cause}"))
            }
            (VmmState::Idle, Stage::Booting) => report.problem.clone(),
            (VmmState::Idle, _) => self.recover(vm, run, "was lost in a migration"),
            (VmmState::Running, _) => {
                note_addresses(
                    run,
                    &report.addresses[..report.addresses.len().min(vm.spec.networks.len())],
                );
                let shutdown = self.follow_shutdown(vm, run, report);
                if run.stage != Stage::Running {
                    return None;
                }
                let memory = report.memory.as_ref()?;
                if self.is_lost(run, memory) {
                    return self.handle_loss(
                        vm,
                        run,
                        &format!("was lost with its memory: {problem}"),
                    );
                }
                let shortage = self.reconcile_memory(vm, run, memory, report.size);
                self.reconcile_protection(run, report, memory);
                self.follow_checkpoint(run, report.taken.as_ref());
                self.evacuate(vm, run).or(shortage).or(shutdown)
            }
        }
    }

    /// Records that the VMM of `run` has started its guest.
    fn handle_start(&mut self, vm: &mut Vm, run: &mut Run) {
        let (origin, host) = (std::mem::take(&mut vm.origin), &run.vmm.host);
        let text = match origin {
            Origin::TakeOver { .. } => format!("has resumed from its checkpoint on {host}"),
            _ => format!("runs on {host}"),
        };
        self.record_vm_event(vm, text);
        (run.stage, vm.cause) = (Stage::Running, None);
        run.superseded.clear();
    }

    /// Gives up on a guest that does not shut down. Returns what the VM is waiting for.
    fn follow_shutdown(
        &mut self,
        vm: &mut Vm,
        run: &mut Run,
        report: &VmmReport,
    ) -> Option<String> {
        let (then, now) = (run.shutdown?, self.now);
        let is_overdue =
            now - *self.soft_state(vm).shutdown_since.get_or_insert(now) > SHUTDOWN_TIMEOUT;
        match then {
            Shutdown::Reboot if is_overdue || report.ignores_power_button => self.end_run(
                vm,
                run,
                Goal::Running,
                "ignores its power button, and is being rebooted by force",
            ),
            Shutdown::Stop if is_overdue => {
                run.shutdown = None;
                self.record_vm_event(vm, "has ignored its power button, and keeps running".into());
                None
            }
            _ if report.ignores_power_button => Some(
                "its guest has not enabled the power button; if it never does, use --force".into(),
            ),
            _ => {
                Some("its power button has been pressed, and its guest has yet to power off".into())
            }
        }
    }
}

/// Records the addresses that have been `seen` on each NIC. A new host has seen none yet, so those of an
/// IP version stay until others are known.
fn note_addresses(run: &mut Run, seen: &[Vec<IpAddr>]) {
    run.addresses.resize(seen.len().max(run.addresses.len()), Vec::new());
    for (known, seen) in run.addresses.iter_mut().zip(seen) {
        known.retain(|old| seen.iter().all(|new| new.is_ipv4() != old.is_ipv4()));
        known.extend(seen);
        known.sort_by_key(IpAddr::is_ipv6);
        known.truncate(MAX_ADDRESSES);
    }
}
