//! The controller's state: the stored records, the bricks' latest reports, and queries over both.
//!
//! [`Rack`] does no I/O, and its decisions read no clock: time is the sum of what [`Rack::tick`]
//! has been given. *Soft state* is kept only in memory, and a new leader rebuilds it.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, SystemTime};

use super::allocations::Allocations;
use super::consoles::Consoles;
use super::groups::GroupSoftState;
use super::history::History;
use super::records::{Mode, Records, Vm, Vmm};
use super::{ControllerSettings, RequestError};
use crate::messages::{LeaseUsage, Report, VmmReport};
use crate::{Entry, Name, TokenSpec};

/// The number of entries that the event log keeps.
const MAX_EVENTS: u64 = 1000;
/// How the event starts that tells why a new VM or checkpoint has been removed again.
pub(super) const NOT_CREATED: &str = "could not be created";

/// What this leader has learned about a brick. Times are on the clock [`Rack::now`].
#[derive(Default)]
pub(super) struct BrickSoftState {
    pub(super) last_heartbeat: Duration,
    pub(super) report: Option<Report>,
    /// Whether the brick was silent in the last round, so that each change is logged once.
    pub(super) was_silent: bool,
    /// When the brick's mode last changed.
    pub(super) mode_changed_at: Duration,
    /// When the brick's power command may next be run.
    pub(super) power_command_due: Duration,
    /// Since when a guest on this host has been starved of cache.
    pub(super) starved_since: Option<Duration>,
}

/// The failed migrations of one VM to one host.
pub(super) struct FailedMigrations {
    pub(super) count: u32,
    pub(super) last_cause: String,
    pub(super) last_time: Duration,
    /// The session of the host's agent. A restart of the agent may have fixed the cause.
    pub(super) session: String,
}

/// What this leader remembers about a VM. Times are on the clock [`Rack::now`].
#[derive(Default)]
pub(super) struct VmSoftState {
    /// What the VM is waiting for, in words for the user.
    pub(super) wait_reason: Option<String>,
    /// When all of the VM's memory bricks were first known to have fenced it.
    pub(super) fenced_at: Option<Duration>,
    /// When the VM's replicas were last complete or being rebuilt.
    pub(super) last_repair_progress: Duration,
    /// When a drain may next try to migrate the VM.
    pub(super) next_migration_at: Duration,
    /// The VM's failed migrations, by destination.
    pub(super) failed_migrations: BTreeMap<Name, FailedMigrations>,
    /// When the VM has recently been lost.
    pub(super) failures: VecDeque<Duration>,
    /// When and why the VM's last migration has failed.
    pub(super) failed_move: Option<(Duration, String)>,
    /// When it was last worked out which bricks the pending VM needs powered on, and the first of those.
    pub(super) woken: Option<(Duration, Option<Name>)>,
    /// When the VM was last migrated to get more cache.
    pub(super) shed_at: Option<Duration>,
    /// When the guest was asked to shut down.
    pub(super) shutdown_since: Option<Duration>,
    /// The failed attempts at the current take-over that count toward giving it up.
    pub(super) failed_take_overs: u32,
    /// When a take-over that has failed is tried again.
    pub(super) next_take_over_at: Option<Duration>,
    pub(super) history: History,
}

/// What is known about a VMM since its VM's record last changed.
#[derive(Clone, Debug)]
pub(super) enum Observation {
    /// No up-to-date report has arrived yet.
    Pending,
    /// No report can be expected, because the host is silent.
    Silent,
    /// The VMM is known not to run.
    Gone,
    /// The VMM's report reflects the current record.
    Reported(Box<VmmReport>),
}

/// The state machine of the controller.
pub(crate) struct Rack {
    pub(super) settings: ControllerSettings,
    pub(super) records: Records,
    /// The time since this leader took over.
    pub(super) now: Duration,
    pub(super) brick_soft_state: BTreeMap<Name, BrickSoftState>,
    pub(super) vm_soft_state: BTreeMap<Name, VmSoftState>,
    pub(super) allocations: Allocations,
    pub(super) last_rebalance: Duration,
    pub(super) group_soft_state: BTreeMap<Name, GroupSoftState>,
    /// For each checkpoint whose last repair has failed, when and why.
    pub(super) failed_repairs: BTreeMap<Name, (Duration, String)>,
    /// For each shared segment that lacks a replica, why no brick can take one.
    pub(super) shared_shortages: BTreeMap<Name, String>,
    /// When this leader first saw each job that has ended.
    pub(super) jobs_ended_at: BTreeMap<u64, Duration>,
    pub(super) consoles: Consoles,
}

impl Rack {
    pub(super) fn new(settings: ControllerSettings, records: Records) -> Self {
        let (now, brick_soft_state, vm_soft_state, allocations, last_rebalance) =
            Default::default();
        let (group_soft_state, failed_repairs, jobs_ended_at, consoles) = Default::default();
        let mut rack = Self {
            group_soft_state,
            failed_repairs,
            shared_shortages: BTreeMap::new(),
            jobs_ended_at,
            consoles,
            settings,
            records,
            now,
            brick_soft_state,
            vm_soft_state,
            allocations,
            last_rebalance,
        };
        rack.refresh_allocations();
        rack
    }

    /// Recomputes the allocations from the records and the latest reports.
    pub(super) fn refresh_allocations(&mut self) {
        self.allocations =
            Allocations::new(&self.records, |brick| self.report(brick), |brick| self.is_up(brick));
    }

    /// Stores `vm` with the next revision, unless it is unchanged.
    pub(super) fn store_vm(&mut self, mut vm: Vm) {
        if self.records.vms.get(&vm.spec.name) != Some(&vm) {
            vm.revision = self.records.head.revision + 1;
            self.records.vms.put(vm.spec.name.clone(), vm);
        }
    }

    pub(super) fn soft_state(&mut self, vm: &Vm) -> &mut VmSoftState {
        self.vm_soft_state.entry(vm.spec.name.clone()).or_default()
    }

    /// Creates a log entry with the current wall-clock time.
    pub(super) fn entry(subject: &Name, project: Option<Name>, text: String) -> Entry {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        Entry { time, subject: subject.clone(), project, text }
    }

    /// Appends an event about `subject` to the event log, and to the process's log.
    pub(super) fn record_event(&mut self, subject: &Name, project: Option<Name>, text: String) {
        log::info!("{subject} {}", text.replace(char::is_control, " "));
        self.records.events.append(Self::entry(subject, project, text), MAX_EVENTS);
    }

    pub(super) fn record_vm_event(&mut self, vm: &Vm, text: String) {
        self.record_event(&vm.spec.name, vm.spec.project.clone(), text);
    }

    /// Returns the error for a `kind` of object that does not exist, with the cause if its creation
    /// is the last that was heard of it.
    pub(super) fn not_found(&self, caller: &TokenSpec, kind: &str, name: &Name) -> RequestError {
        let mut events = self.records.events.values().rev();
        let last =
            events.find(|event| event.subject == *name && caller.can_see(event.project.as_ref()));
        let cause = last.filter(|event| event.text.starts_with(NOT_CREATED));
        let cause = cause.map(|event| format!(": it {}", event.text)).unwrap_or_default();
        RequestError::NotFound(format!("there is no {kind} called {name}{cause}"))
    }

    /// Returns the effective mode of `brick`. A brick that has been removed counts as dead.
    pub(super) fn mode(&self, brick: &Name) -> Mode {
        match self.records.bricks.get(brick).map_or(Mode::Dead, |brick| brick.mode) {
            // This drain is not stored, so that the brick is back in use as soon as it restarts.
            Mode::Active if self.report(brick).is_some_and(|report| report.stopping) => {
                Mode::Draining
            }
            mode => mode,
        }
    }

    /// Returns whether `brick` is known to run nothing.
    pub(super) fn is_dead(&self, brick: &Name) -> bool {
        matches!(self.mode(brick), Mode::Dead | Mode::Asleep)
    }

    /// Returns the time since the last heartbeat of `brick`, or since this leader took over.
    pub(super) fn silence(&self, brick: &Name) -> Duration {
        self.now
            - self
                .brick_soft_state
                .get(brick)
                .map_or(Duration::ZERO, |soft_state| soft_state.last_heartbeat)
    }

    pub(super) fn is_silent(&self, brick: &Name) -> bool {
        self.silence(brick) > self.settings.timeout
    }

    /// Returns the last report of `brick`, however old it is.
    pub(super) fn last_report(&self, brick: &Name) -> Option<&Report> {
        self.brick_soft_state.get(brick)?.report.as_ref()
    }

    /// Returns the last report of `brick`, unless the brick is silent.
    pub(super) fn report(&self, brick: &Name) -> Option<&Report> {
        self.last_report(brick).filter(|_| !self.is_silent(brick))
    }

    /// Returns whether `brick` has applied a desired state that includes the current record of
    /// `vm`.
    pub(super) fn has_applied(&self, brick: &Name, vm: &Vm) -> bool {
        self.last_report(brick).is_some_and(|report| report.revision >= vm.revision)
    }

    /// Returns whether all `bricks` have applied `revision`, apart from those that are silent.
    pub(super) fn have_applied<'a>(
        &self,
        bricks: impl IntoIterator<Item = &'a Name>,
        revision: u64,
    ) -> bool {
        bricks.into_iter().all(|brick| {
            self.is_silent(brick)
                || self.last_report(brick).is_some_and(|report| report.revision >= revision)
        })
    }

    /// Returns whether `brick` sends heartbeats, and accepts VMs.
    pub(super) fn is_up(&self, brick: &Name) -> bool {
        self.mode(brick) == Mode::Active && self.report(brick).is_some()
    }

    /// Returns the VMs that run on `brick`, are migrating to it, or may have segments there.
    pub(super) fn vms_on(&self, brick: &Name) -> impl Iterator<Item = &Vm> + use<'_> {
        self.allocations.vms(brick).iter().filter_map(|name| self.records.vms.get(name))
    }

    /// Returns what `holder` has leased from `brick`, unless the brick is silent.
    pub(super) fn lease(&self, brick: &Name, holder: &str) -> Option<LeaseUsage> {
        self.report(brick)?.leases.get(holder).copied()
    }

    /// Returns the last report of the VMM that has `vm`, however old it is.
    pub(super) fn last_vmm_report(&self, vm: &Vm) -> Option<&VmmReport> {
        let vmm = &vm.run.as_ref()?.vmm;
        self.last_report(&vmm.host)?.vmms.get(&vmm.number)
    }

    /// Returns what is known about `vmm`. Reports that predate the record of `vm` do not count.
    pub(super) fn observe(&self, vm: &Vm, vmm: &Vmm) -> Observation {
        let report = self.last_report(&vmm.host).map(|report| report.vmms.get(&vmm.number));
        match report {
            _ if self.is_dead(&vmm.host) => Observation::Gone,
            Some(None) if self.has_applied(&vmm.host, vm) => Observation::Gone,
            _ if self.is_silent(&vmm.host) => Observation::Silent,
            Some(Some(report)) if report.revision >= vm.revision => {
                Observation::Reported(report.clone().into())
            }
            _ => Observation::Pending,
        }
    }
}
