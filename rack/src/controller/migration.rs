//! Starts and tracks live migrations. The two VMMs decide between them which one owns the VM, and
//! the controller only learns the result from their reports.

use vm_types::MemoryState;

use super::records::{Migration, Mode, Run, Vm, Vmm};
use super::recovery::GIVE_UP_TIMEOUTS;
use super::state::{Observation, Rack};
use crate::Restart;
use crate::messages::{MigrationProgress, VmmState};

/// The maximum number of concurrent migrations that involve a draining host.
const MAX_CONCURRENT_MIGRATIONS: usize = 2;

/// The state of the source or the destination of a migration.
enum SideState {
    /// The VMM has no up-to-date report.
    Unknown,
    /// The VMM no longer runs, for the given reason.
    Gone(String),
    /// The VMM does not have the VM.
    Idle(MigrationProgress),
    /// The VMM has the VM.
    Running(MigrationProgress),
}

impl From<Observation> for SideState {
    fn from(observation: Observation) -> Self {
        let report = match observation {
            Observation::Reported(report) => report,
            Observation::Gone => return Self::Gone("its host is dead".into()),
            Observation::Pending | Observation::Silent => return Self::Unknown,
        };
        match report.state {
            VmmState::Idle => Self::Idle(report.transfer),
            VmmState::Running => Self::Running(report.transfer),
            VmmState::Exited => Self::Gone("its VMM has exited".into()),
            VmmState::Failed(cause) => Self::Gone(cause),
        }
    }
}

impl Rack {
    /// Allocates resources for `vm` on `host`, which must have room, and adds the migration to
    /// `run`.
    pub(super) fn add_migration(&mut self, vm: &Vm, run: &mut Run, host: usize) {
        self.allocations.inventory.hosts.take(host, &vm.host_needs());
        let to = Vmm {
            host: self.allocations.hosts[host].clone(),
            number: self.records.head.next_number(),
        };
        self.allocations.add_vm(&to.host, vm);
        self.record_vm_event(vm, format!("is moving from {} to {}", run.vmm.host, to.host));
        run.migration = Some(Migration { to, url: None, is_orphaned: false });
    }

    /// Starts to migrate `vm` if its host is being drained. Returns the reason if no host can take
    /// it.
    pub(super) fn evacuate(&mut self, vm: &Vm, run: &mut Run) -> Option<String> {
        let (host, now) = (&run.vmm.host, self.now);
        if !matches!(self.mode(host), Mode::Draining | Mode::Retiring)
            || run.checkpoint.is_some()
            || now < self.soft_state(vm).next_migration_at
        {
            return None;
        }
        let runs = self
            .allocations
            .vms(host)
            .iter()
            .filter_map(|name| self.records.vms.get(name)?.run.as_ref());
        if runs.filter(|run| run.migration.is_some()).count() >= MAX_CONCURRENT_MIGRATIONS {
            return None;
        }
        match self.find_host(vm, run) {
            Ok(other) => {
                self.add_migration(vm, run, other);
                None
            }
            Err(shortage) => Some(format!(
                "it cannot leave {}: {}",
                run.vmm.host,
                self.handle_shortage(&shortage)
            )),
        }
    }

    /// Advances the migration of `run` from both sides' reports, and returns what the VM is waiting
    /// for.
    ///
    /// When the migration ends, one VMM leaves the record, and its agent stops it. That must never
    /// be the VMM that has the VM.
    pub(super) fn reconcile_migration(&mut self, vm: &mut Vm, run: &mut Run) -> Option<String> {
        use SideState::{Gone, Idle, Running};

        let migration = run.migration.as_mut()?;
        let (source, destination) = (self.observe(vm, &run.vmm), self.observe(vm, &migration.to));
        let is_source_silent = matches!(source, Observation::Silent);
        let is_destination_silent = matches!(destination, Observation::Silent);
        let is_either_silent = is_source_silent || is_destination_silent;
        let [source_memory, destination_memory] =
            [&source, &destination].map(|observation| match observation {
                Observation::Reported(report) => report.memory.as_ref().map(|memory| memory.state),
                _ => None,
            });
        // The first brick decides a hand-over, and one that has lost its leases never will.
        let is_undecidable = matches!(&source, Observation::Reported(report) if report.in_doubt
            && report.memory.as_ref().and_then(|memory| memory.placement.first())
                .is_some_and(|brick| brick.state == MemoryState::Lost));
        let to = migration.to.clone();
        let source = match source.into() {
            // The source has lost its lease to a newer epoch, and waits to hear from the
            // destination.
            Running(MigrationProgress::Active) if source_memory == Some(MemoryState::Lost) => {
                Idle(MigrationProgress::Active)
            }
            Idle(MigrationProgress::Failed(cause)) => Gone(cause),
            other => other,
        };
        // `Ok` keeps the destination and `Err` the source. The third element is whether the source
        // may have been told to send.
        let result = match (source, SideState::from(destination), migration.url.is_some()) {
            (_, Gone(cause), false) | (Gone(cause), _, false) => Err(cause),
            (.., false) if is_either_silent => Err("one of the hosts is silent".into()),
            (_, Idle(MigrationProgress::Listening(url)), false) => {
                migration.url = Some(url);
                return None;
            }
            (_, Running(MigrationProgress::Completed), true)
            | (Idle(MigrationProgress::Completed), _, true) => Ok(()),
            (Running(MigrationProgress::Failed(cause)), _, true) => Err(cause),
            (source, Running(MigrationProgress::Active), true) => {
                let is_given_up = vm.spec.restart == Restart::OnFailure
                    && self.silence(&run.vmm.host) > self.settings.timeout * GIVE_UP_TIMEOUTS;
                if destination_memory == Some(MemoryState::Stalled)
                    && (matches!(source, Gone(_)) || is_given_up)
                {
                    // The source has handed the VM over, and never runs it again.
                    run.vmm = to;
                    run.migration = None;
                    return self.recover(
                        vm,
                        run,
                        "was lost with its old host, which had some of its pages",
                    );
                }
                return None;
            }
            (Idle(MigrationProgress::Active), Gone(_), true) => Ok(()),
            // The destination may have run the VM, so the source's copy must not run.
            (Running(MigrationProgress::Active), Gone(_), true) if is_undecidable => Ok(()),
            (Idle(MigrationProgress::Active), ..) if is_destination_silent => {
                return self.handle_silent_host(vm, run, to.host);
            }
            // Whatever is left of the VM is at the destination.
            (Gone(_), Running(_) | Gone(_), true) => Ok(()),
            // The destination's report may be from before the source went. The next will not be.
            (Gone(_), ..) if !migration.is_orphaned => {
                migration.is_orphaned = true;
                return None;
            }
            (
                Gone(cause),
                Idle(
                    MigrationProgress::Listening(_)
                    | MigrationProgress::None
                    | MigrationProgress::Failed(_),
                ),
                _,
            ) => Err(cause),
            (Gone(_), ..) if is_destination_silent => Ok(()),
            _ if is_source_silent => return self.handle_silent_host(vm, run, run.vmm.host.clone()),
            _ => return None,
        };
        run.migration = None;
        match result {
            Ok(()) => {
                self.record_vm_event(vm, format!("has moved to {}", to.host));
                self.soft_state(vm).failed_migrations.clear();
                self.soft_state(vm).failed_move = None;
                run.vmm = to;
            }
            Err(cause) => {
                let text = format!("could not move to {}: {cause}", to.host);
                self.soft_state(vm).failed_move = Some((self.now, text.clone()));
                self.record_vm_event(vm, text);
                self.soft_state(vm).next_migration_at = self.now + self.settings.timeout;
                // An outage says nothing about whether the host would take the VM.
                let is_outage = is_either_silent
                    || matches!(source_memory, Some(MemoryState::Stalled | MemoryState::Lost));
                if !is_outage {
                    self.record_failed_migration(vm, run, &to.host, cause);
                }
            }
        }
        None
    }
}
