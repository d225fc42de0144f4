//! Polls a VMM, and builds the report of its actual state.

use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::Value;
use vm_types::{
    ElasticReport, ElasticState, MemoryReport, MigrationReport, MigrationStatus, ScheduleReport,
};

use super::reconciler::{Reconciler, Result, taken_marker};
use crate::messages::{
    DesiredVmm, ElasticSize, Load, MemoryUse, MigrationProgress, Power, Task, VmmReport, VmmState,
};

/// The minimum time over which CPU use, stalls and fault rates are averaged.
const LOAD_WINDOW: Duration = Duration::from_millis(900);

/// The parts of a VMM's answer to `GET /` that say whether its VM runs, and if not why.
#[derive(Deserialize)]
pub(super) struct InstanceInfo {
    state: String,
    vmm_version: Option<String>,
    #[serde(default)]
    pub(super) stalled_drives: Vec<StalledDrive>,
}

#[derive(Deserialize)]
pub(super) struct StalledDrive {
    drive_id: String,
    cause: String,
}

impl InstanceInfo {
    pub(super) fn is_paused(&self) -> bool {
        self.state == "Paused"
    }
}

/// A VMM's cumulative counters at one moment.
struct Sample {
    time: Instant,
    cpu_seconds: f64,
    stall_seconds: f64,
    faults: f64,
    /// The total time spent in page faults, in microseconds.
    fault_us: f64,
}

/// Turns a VMM's counters into rates.
#[derive(Default)]
pub(super) struct LoadMeter {
    /// The counters at the start of the current window.
    sample: Option<Sample>,
    /// The rates in the last complete window.
    rates: Load,
}

impl LoadMeter {
    /// Samples the counters, and returns the load.
    fn measure(&mut self, cpu_time: Duration, memory: &MemoryReport) -> Load {
        let faults = memory.faults as f64;
        let now = Sample {
            time: Instant::now(),
            cpu_seconds: cpu_time.as_secs_f64(),
            stall_seconds: memory.stall_seconds,
            faults,
            fault_us: faults * memory.fault_us.mean,
        };
        if let Some(before) = self.sample.take_if(|before| now.time - before.time >= LOAD_WINDOW) {
            let seconds = (now.time - before.time).as_secs_f64();
            let new_faults = (now.faults - before.faults).max(0.0);
            self.rates = Load {
                busy_cores: (now.cpu_seconds - before.cpu_seconds).max(0.0) / seconds,
                faults_per_s: new_faults / seconds,
                fault_us: (now.fault_us - before.fault_us).max(0.0) / new_faults.max(1.0),
                stall_percent: 100.0
                    * ((now.stall_seconds - before.stall_seconds) / seconds).clamp(0.0, 1.0),
                ..Load::default()
            };
        }
        self.sample.get_or_insert(now);
        let MemoryReport { working_set_mib, resident_mib, .. } = *memory;
        Load { working_set_mib, resident_mib, cache_mib: memory.settings.cache_mib, ..self.rates }
    }
}

impl Reconciler {
    /// Returns the progress of the migration that `task` asks for. The VMM's `migration` is ignored
    /// if it is an earlier one.
    fn migration_progress(&self, task: &Task, migration: MigrationReport) -> MigrationProgress {
        let refusal = match task {
            Task::Send { vmm, .. } => self.instance.read(&format!("sent-{vmm}")),
            Task::Receive => Some(String::new()),
            Task::Boot | Task::Keep => None,
        };
        match (refusal, migration.status) {
            (None, _) => MigrationProgress::None,
            (Some(cause), _) if !cause.is_empty() => MigrationProgress::Failed(cause),
            (_, MigrationStatus::None) => {
                migration.listen.map_or(MigrationProgress::None, MigrationProgress::Listening)
            }
            (_, MigrationStatus::Active) => MigrationProgress::Active,
            (_, MigrationStatus::Completed) => MigrationProgress::Completed,
            _ => MigrationProgress::Failed(migration.error.unwrap_or("it was cancelled".into())),
        }
    }

    /// Polls the VMM, and builds its report. The report mentions `problem` unless the VM's memory
    /// or migration has a more urgent one.
    pub(super) fn poll(
        &mut self,
        desired: &DesiredVmm,
        problem: Option<String>,
    ) -> Result<VmmReport> {
        // The migration is polled first, so that if it has ended, the state below reflects that.
        let migration: MigrationReport = self.api.get("/migration")?;
        let migration_problem =
            migration.error.clone().filter(|_| migration.status == MigrationStatus::Active);
        let (in_doubt, transfer) =
            (migration.in_doubt, self.migration_progress(&desired.task, migration));
        let mut report = VmmReport { transfer, in_doubt, ..VmmReport::default() };
        if !self.has_vm()? {
            return Ok(report);
        }
        let memory: MemoryReport = self.api.get("/remote-memory")?;
        let is_elastic = desired.spec.max_mib() > desired.spec.guaranteed_mib;
        let size: Option<ElasticReport> =
            is_elastic.then(|| self.api.get("/elastic-memory")).transpose()?;
        report.load =
            self.load_meter.measure(self.instance.cpu_time().ok_or("it has exited")?, &memory);
        let MemoryReport { state, segments, placement, settings, cause, .. } = memory;
        report.state = VmmState::Running;
        let replicas = Some(settings.replicas() as usize);
        report.memory =
            Some(MemoryUse { state, segments, replicas, wanted: settings.bricks, placement });
        report.size = size.as_ref().map(|size| ElasticSize {
            current_mib: size.current_mib,
            plugged_mib: size.plugged_mib,
            max_mib: size.max_mib,
            state: size.state,
        });
        let is_limited_by_quota = |size: &ElasticReport| {
            size.state == ElasticState::AtMaximum && desired.allowed_mib < desired.spec.max_mib()
        };
        let size_problem = size.and_then(|size| {
            if is_limited_by_quota(&size) {
                Some("the guest could use more than it is allowed".into())
            } else {
                size.cause
            }
        });
        if desired.power == Power::ShuttingDown {
            report.ignores_power_button = self
                .api
                .get::<Value>("/power-button")
                .is_ok_and(|button| button["enabled"] == false);
        }
        report.schedule = desired
            .protection
            .and_then(|_| self.api.get::<ScheduleReport>("/checkpoint/schedule").ok());
        let schedule_problem =
            report.schedule.as_ref().and_then(|schedule| schedule.error.as_ref());
        let schedule_problem = schedule_problem
            .map(|cause| format!("its packets are held, because its checkpoints fail: {cause}"));
        let marker =
            desired.checkpoint.as_ref().and_then(|(id, _)| self.instance.read(&taken_marker(*id)));
        report.taken = marker.map(|cause| if cause.is_empty() { Ok(()) } else { Err(cause) });
        let info: InstanceInfo = self.api.get("/")?;
        (report.is_paused, report.version) = (info.is_paused(), info.vmm_version);
        let drives = info.stalled_drives.into_iter();
        let drives =
            drives.map(|drive| format!("drive {} is stalled: {}", drive.drive_id, drive.cause));
        let attached = super::attachments::attached(&self.api);
        report.attached = attached.iter().map(|shared| shared.id.clone()).collect();
        let shared = attached
            .into_iter()
            .filter_map(|shared| Some(format!("shared segment {}: {}", shared.id, shared.cause?)));
        let problems = drives
            .chain(shared)
            .chain(cause.or(migration_problem).or(schedule_problem).or(problem).or(size_problem));
        report.problem = problems.reduce(|all, next| format!("{all}; {next}"));
        Ok(report)
    }
}
