//! Answers the API's read-only requests, by combining the records with the bricks' reports.

use std::net::IpAddr;
use std::time::Duration;

use vm_types::{MemoryState, SEGMENT_MIB};

use super::RequestError;
use super::records::{Brick, Goal, Mode, Run, Stage, Vm};
use super::state::Rack;
use crate::messages::Resources;
use crate::{
    BrickState, BrickView, Entry, Holding, Name, ProjectView, TokenSpec, VmSpec, VmState, VmView,
};

/// How long a failed migration is shown with its VM.
const FAILED_MOVE_LIFETIME: Duration = Duration::from_secs(600);

impl Rack {
    /// Derives the state that users see from a VM's goal and the stage of its run.
    fn vm_state(&self, vm: &Vm) -> VmState {
        match (&vm.run, vm.goal) {
            (None, Goal::Running) => VmState::Pending,
            (None, Goal::Stopped) => VmState::Stopped,
            (None, Goal::Failed) => VmState::Failed,
            (Some(run), Goal::Running) if run.stage < Stage::Stopping => match run {
                _ if self.is_silent(&run.vmm.host) => VmState::Unreachable,
                Run { migration: Some(_), .. } => VmState::Migrating,
                Run { is_paused: true, .. }
                    if self.last_vmm_report(vm).is_some_and(|report| report.is_paused) =>
                {
                    VmState::Paused
                }
                Run { stage: Stage::Running, .. } => VmState::Running,
                _ => VmState::Starting,
            },
            _ => VmState::Stopping,
        }
    }

    /// Returns the segments of `vm` on each memory brick, as its VMM last reported them.
    fn holdings(&self, vm: &Vm) -> Option<Vec<Holding>> {
        let (run, memory) = (vm.run.as_ref()?, self.last_vmm_report(vm)?.memory.as_ref()?);
        let holdings = memory.placement.iter().filter_map(|placed| {
            Some(Holding {
                brick: self.memory_brick_at(run, &placed.url)?.clone(),
                segments: placed.segments.min(run.max_segments()),
                building: placed.building.min(run.max_segments()),
                unreachable: matches!(placed.state, MemoryState::Stalled | MemoryState::Lost),
            })
        });
        Some(holdings.collect())
    }

    /// Returns `text` with the names of the memory bricks of `run` in the place of their URLs.
    fn with_brick_names(&self, run: &Run, text: &str) -> String {
        let mut bricks = Vec::from_iter(
            run.grants.keys().filter_map(|brick| Some((self.url(brick)?.to_string(), brick))),
        );
        // One URL may be the start of another.
        bricks.sort_by(|a, b| b.0.cmp(&a.0));
        bricks.iter().fold(text.to_owned(), |text, (url, brick)| {
            text.replace(&format!("the brick at {url}"), brick).replace(url, brick)
        })
    }

    fn vm_view(&self, vm: &Vm) -> VmView {
        let (run, state) = (vm.run.as_ref(), self.vm_state(vm));
        let report = self
            .last_vmm_report(vm)
            .filter(|_| matches!(state, VmState::Running | VmState::Paused | VmState::Migrating));
        let soft_state = self.vm_soft_state.get(&vm.spec.name);
        let wait_reason = soft_state.and_then(|soft_state| soft_state.wait_reason.clone());
        let problem = run
            .zip(report)
            .and_then(|(run, report)| Some(self.with_brick_names(run, report.problem.as_ref()?)));
        let failed_move = soft_state.and_then(|soft_state| soft_state.failed_move.clone());
        let addresses = vm.spec.networks.iter().enumerate().flat_map(|(index, nic)| {
            let seen = run.and_then(|run| run.addresses.get(index)).cloned().unwrap_or_default();
            let given = nic.address.map(IpAddr::from).filter(|_| !seen.iter().any(IpAddr::is_ipv4));
            given.into_iter().chain(seen)
        });
        let load = report.map(|report| report.load).unwrap_or_default();
        let booted_mib = run.map_or(0, |_| vm.spec.guaranteed_mib);
        VmView {
            spec: VmSpec { user_data: None, ..vm.spec.clone() },
            state,
            shutting_down: run
                .is_some_and(|run| state == VmState::Stopping || run.shutdown.is_some()),
            cause: problem
                .into_iter()
                .chain(wait_reason)
                .reduce(
                    |first, second| {
                        if first == second { first } else { format!("{first}; {second}") }
                    },
                )
                .or_else(|| vm.cause.clone()),
            host: run.map(|run| run.vmm.host.clone()),
            vmm: run.map(|run| run.vmm.number),
            destination: run.and_then(|run| Some(run.migration.as_ref()?.to.host.clone())),
            restarts: vm.restarts,
            target_mib: vm.target_mib,
            current_mib: report
                .and_then(|report| report.size)
                .map_or(booted_mib, |size| size.current_mib),
            allowed_mib: run.map_or(0, |run| run.allowed_mib),
            memory: report.and_then(|report| Some(report.memory.as_ref()?.state)),
            holdings: self.holdings(vm).unwrap_or_default(),
            busy_cores: load.busy_cores,
            faults_per_s: load.faults_per_s,
            fault_us: load.fault_us,
            stall_percent: load.stall_percent,
            working_set_mib: load.working_set_mib,
            current_cache_mib: load.cache_mib,
            addresses: addresses.collect(),
            attached: report.map(|report| report.attached.clone()).unwrap_or_default(),
            vmm_version: report.and_then(|report| report.version.clone()),
            checkpoint_age_ms: report.and_then(|report| report.schedule.as_ref()?.age_ms),
            take_overs: vm.take_overs,
            failed_move: failed_move
                .filter(|(time, _)| self.now - *time < FAILED_MOVE_LIFETIME)
                .map(|(_, cause)| cause),
            group: vm.member.as_ref().map(|member| member.group.clone()),
        }
    }

    pub(crate) fn describe_vm(
        &self,
        caller: &TokenSpec,
        name: &Name,
    ) -> Result<VmView, RequestError> {
        self.vm(caller, name).map(|vm| self.vm_view(vm))
    }

    /// Returns the views of all VMs that `caller` may see.
    pub(crate) fn describe_vms(&self, caller: &TokenSpec) -> Vec<VmView> {
        let vms = self.records.vms.values().filter(|vm| caller.can_see(vm.spec.project.as_ref()));
        vms.map(|vm| self.vm_view(vm)).collect()
    }

    /// Returns the segments that are allocated on `brick`. Each VM counts with what its VMM reports
    /// there or what is reserved for it, whichever is more.
    fn allocated_segments(&self, brick: &Name) -> usize {
        let segments = |vm: &Vm| {
            let mut holdings = self.holdings(vm).unwrap_or_default().into_iter();
            let held = holdings
                .find(|holding| holding.brick == *brick)
                .map(|holding| holding.segments.saturating_add(holding.building));
            held.max(vm.run.as_ref()?.grants.get(brick).copied())
        };
        let checkpoints = self
            .allocations
            .by_brick
            .get(brick)
            .map_or(0, |allocation| allocation.checkpoint_segments);
        self.vms_on(brick).filter_map(segments).fold(checkpoints, usize::saturating_add)
    }

    fn brick_view(&self, name: &Name, Brick { registration, mode, .. }: &Brick) -> BrickView {
        let state = match mode {
            Mode::Suspending | Mode::Fencing => BrickState::PoweringOff,
            Mode::Asleep => BrickState::Off,
            Mode::Waking => BrickState::PoweringOn,
            Mode::Dead => BrickState::Dead,
            _ if self.report(name).is_none() => BrickState::Silent,
            // A brick that has just come up is not in the inventory until the next round.
            Mode::Active if self.allocations.index(name).is_none() => BrickState::Silent,
            Mode::Active => BrickState::Up,
            _ if self.is_empty(name) => BrickState::Drained,
            _ => BrickState::Draining,
        };
        let (allocation, mib) = (self.allocations.by_brick.get(name), |segments: usize| {
            segments.saturating_mul(SEGMENT_MIB)
        });
        let (capacity_mib, used_mib, lent_mib, vcpus) = match registration.resources {
            Resources::Compute { vcpus, cache_mib, .. } => {
                (cache_mib, allocation.map_or(0, |allocation| allocation.cache_mib), None, vcpus)
            }
            Resources::Memory { segments, .. } => {
                let leases = self
                    .report(name)
                    .map(|report| report.leases.values().map(|lease| lease.segments));
                let lent = leases.map(|leases| mib(leases.fold(0, usize::saturating_add)));
                (mib(segments), mib(self.allocated_segments(name)), lent, 0)
            }
        };
        BrickView {
            name: name.clone(),
            kind: registration.kind(),
            rack: registration.location.rack.clone(),
            tray: registration.location.tray.clone(),
            state,
            heard: self.report(name).is_some(),
            version: registration.version.clone(),
            capacity_mib,
            used_mib,
            lent_mib,
            segment_mib: SEGMENT_MIB,
            vcpus,
            used_vcpus: allocation.map_or(0, |allocation| allocation.vcpus),
            load: if self.report(name).is_some() { self.load(name) } else { 0.0 },
            vms: self.allocations.vms(name).len(),
        }
    }

    pub(crate) fn describe_brick(&self, name: &Name) -> Result<BrickView, RequestError> {
        self.kind(name).map(|_| self.brick_view(name, &self.records.bricks[name]))
    }

    pub(crate) fn describe_bricks(&self) -> Vec<BrickView> {
        self.records.bricks.iter().map(|(name, brick)| self.brick_view(name, brick)).collect()
    }

    /// Returns the views of all projects that `caller` may see.
    pub(crate) fn describe_projects(&self, caller: &TokenSpec) -> Vec<ProjectView> {
        let projects = self.records.projects.iter().filter(|(name, _)| caller.can_see(Some(name)));
        let view = |(name, limits): (&Name, &crate::Project)| {
            let [used_vcpus, used_mib] = self.usage(name, None);
            ProjectView { name: name.clone(), limits: limits.clone(), used_vcpus, used_mib }
        };
        projects.map(view).collect()
    }

    /// Returns the last `limit` events that `caller` may see, of all or about one `subject`. Events about
    /// bricks are visible to every caller.
    pub(crate) fn events(
        &self,
        caller: &TokenSpec,
        subject: Option<&Name>,
        limit: Option<usize>,
    ) -> Vec<Entry> {
        let is_visible =
            |event: &&Entry| event.project.is_none() || caller.can_see(event.project.as_ref());
        let events = self.records.events.values().rev().filter(is_visible);
        let events = events.filter(|event| subject.is_none_or(|subject| event.subject == *subject));
        let mut events = Vec::from_iter(events.take(limit.unwrap_or(usize::MAX)).cloned());
        events.reverse();
        events
    }

    pub(crate) fn audit_log(&self) -> Vec<Entry> {
        self.records.audit.values().cloned().collect()
    }
}
