//! A schedule: the thread that takes a checkpoint at each interval, and as soon as a packet waits for
//! one.

use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use remote_mem::BrickError;
use vm_types::{ScheduleReport, ScheduleSettings};

use super::create::{Cost, RETRY_DELAY, take, take_with_retries};
use super::{CheckpointError, disk_folder, file};
use crate::machine::Machine;
use crate::shared::Shared;
use crate::{Error, Result, VmConfig};

const MAX_INTERVAL_MS: u32 = 86_400_000;
/// The bounds of the time for which the guest runs undisturbed between two checkpoints. Within them,
/// it is as long as the last checkpoint took.
const MIN_GAP: Duration = Duration::from_millis(1);
const MAX_GAP: Duration = Duration::from_millis(50);
/// The longest pause after an attempt has failed again and again.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

/// A VM's schedule. Its thread ends when it is dropped.
pub(super) struct Schedule {
    pub(super) settings: ScheduleSettings,
    /// Asks for a checkpoint ahead of its time.
    wakeups: SyncSender<()>,
    statistics: Mutex<Statistics>,
}

#[derive(Default)]
struct Statistics {
    count: u64,
    /// When the newest checkpoint was begun, and what it cost.
    last: Option<(Instant, Cost)>,
    error: Option<String>,
}

impl Schedule {
    pub(super) fn report(&self, machine: &Machine) -> ScheduleReport {
        let statistics = self.statistics.lock();
        let milliseconds = |time: Duration| (time.as_secs_f64() * 1e6).round() / 1e3;
        let cost = statistics.last.map(|(_, cost)| cost).unwrap_or_default();
        ScheduleReport {
            settings: self.settings.clone(),
            checkpoints: statistics.count,
            age_ms: statistics.last.map(|(start, _)| milliseconds(start.elapsed())),
            pause_ms: milliseconds(cost.pause),
            duration_ms: milliseconds(cost.total),
            bytes: cost.bytes as u64,
            held_packets: machine.backends.nics().iter().map(|nic| nic.output.held()).sum(),
            error: statistics.error.clone(),
        }
    }

    fn record(&self, result: &Result<Cost>) {
        let mut statistics = self.statistics.lock();
        let error = result.as_ref().err().map(ToString::to_string);
        match (&statistics.error, &error) {
            (None, Some(cause)) => log::warn!("a scheduled checkpoint has failed: {cause}"),
            (Some(_), None) => log::info!("scheduled checkpoints work again"),
            _ => {}
        }
        statistics.error = error;
        if let Ok(cost) = result {
            statistics.count += 1;
            statistics.last =
                Some((Instant::now().checked_sub(cost.total).unwrap_or_else(Instant::now), *cost));
        }
    }

    /// Makes the NICs hold packets for this schedule, or release them if it holds none.
    pub(super) fn apply_hold(&self, machine: &Machine) {
        for nic in machine.backends.nics() {
            let wakeups = self.wakeups.clone();
            match self.settings.hold_output {
                true => nic.output.hold(move || _ = wakeups.try_send(())),
                false => nic.output.stop_holding(),
            }
        }
    }
}

/// Makes `settings` the schedule of `machine`, in the place of any other, and starts its thread.
fn install(
    machine: &Arc<Machine>,
    shared: &Arc<Shared>,
    settings: ScheduleSettings,
) -> Result<Arc<Schedule>> {
    let (wakeups, receiver) = mpsc::sync_channel(1);
    let schedule = Arc::new(Schedule { settings, wakeups, statistics: Mutex::default() });
    let runner = Runner {
        interval: Duration::from_millis(schedule.settings.interval_ms.into()),
        schedule: Arc::downgrade(&schedule),
        machine: Arc::downgrade(machine),
        shared: Arc::downgrade(shared),
        wakeups: receiver,
    };
    crate::spawn("checkpoints", move || runner.run())?;
    schedule.apply_hold(machine);
    let scheduled = (schedule.settings.path.clone(), schedule.wakeups.clone());
    machine.checkpoints.upkeep.set_scheduled(Some(scheduled));
    *machine.checkpoints.schedule.lock() = Some(schedule.clone());
    Ok(schedule)
}

/// Starts a schedule, and returns once its first checkpoint is complete. After an error, the earlier
/// schedule goes on, if there is one. The caller holds the operation lock.
pub(crate) fn start_schedule(
    machine: &Arc<Machine>,
    config: &VmConfig,
    shared: &Arc<Shared>,
    mut settings: ScheduleSettings,
) -> Result<()> {
    if !(1..=MAX_INTERVAL_MS).contains(&settings.interval_ms) {
        return Err(CheckpointError::Interval.into());
    }
    settings.path = file::resolve(&settings.path)?;
    let (path, id) = (settings.path.clone(), settings.id.clone());
    let take = |schedule| {
        take_with_retries(machine, config, &shared.host.settings, &path, schedule, id.as_deref())
    };
    if !settings.hold_output || machine.backends.nics().is_empty() {
        let first = Ok(take(Some(&settings))?);
        return install(machine, shared, settings).map(|schedule| schedule.record(&first));
    }
    // A first checkpoint may take long, so packets are held only from the second on.
    let earlier = machine.checkpoints.schedule_settings();
    if earlier.as_ref().is_none_or(|earlier| earlier.path != path) {
        take(None)?;
    }
    let schedule = install(machine, shared, settings.clone())?;
    let result = take(Some(&settings));
    schedule.record(&result);
    match earlier {
        _ if result.is_ok() => {}
        Some(earlier) => resume_schedule(machine, shared, earlier)?,
        None => stop_schedule(machine)?,
    }
    result.map(drop)
}

/// Continues the schedule that the VM had on another machine, with a checkpoint as soon as possible.
pub(super) fn resume_schedule(
    machine: &Arc<Machine>,
    shared: &Arc<Shared>,
    mut settings: ScheduleSettings,
) -> Result<()> {
    settings.interval_ms = settings.interval_ms.clamp(1, MAX_INTERVAL_MS);
    install(machine, shared, settings).map(|schedule| _ = schedule.wakeups.try_send(()))
}

/// Ends the schedule, and sends the packets that it holds. Its last checkpoint stays.
pub(crate) fn stop_schedule(machine: &Machine) -> Result<()> {
    machine.checkpoints.schedule.lock().take().ok_or(CheckpointError::NoSchedule)?;
    machine.checkpoints.upkeep.set_scheduled(None);
    machine.backends.nics().iter().for_each(|nic| nic.output.stop_holding());
    Ok(())
}

/// Ends the schedule if `error` comes of the deletion of its checkpoint at `path`, and returns whether
/// it has. A file that has only been moved could still be used for a take-over.
fn end_if_deleted(machine: &Machine, path: &Path, error: &Error) -> bool {
    let last = machine.checkpoints.history.lock().scheduled.clone();
    let Some((last, lease)) = last.zip(machine.ram.lease()) else { return false };
    let is_deleted = match error {
        Error::Memory(remote_mem::Error::Refused { cause: BrickError::Deleted, .. }) => true,
        Error::Checkpoint(CheckpointError::Removed(_)) => last.is_deleted(lease.settings()),
        _ => false,
    };
    if is_deleted {
        log::warn!("the checkpoint {path:?} has been deleted, so its schedule ends");
        // The attempt that has just failed may have made new files.
        let _ = disk_folder::remove(&disk_folder::of_checkpoint(path, &last));
        let _ = stop_schedule(machine);
    }
    is_deleted
}

/// The state of a schedule's thread.
struct Runner {
    interval: Duration,
    schedule: Weak<Schedule>,
    machine: Weak<Machine>,
    shared: Weak<Shared>,
    wakeups: Receiver<()>,
}

impl Runner {
    fn run(self) {
        let (mut due, mut retry_delay) = (Instant::now() + self.interval, RETRY_DELAY);
        while self.wakeups.recv_timeout(due.saturating_duration_since(Instant::now()))
            != Err(RecvTimeoutError::Disconnected)
        {
            let Some((start, result)) = self.take_one() else { return };
            match result {
                Ok(cost) => {
                    retry_delay = RETRY_DELAY;
                    due = start + self.interval;
                    thread::sleep(cost.total.clamp(MIN_GAP, MAX_GAP));
                }
                Err(_) => {
                    thread::sleep(retry_delay);
                    retry_delay = MAX_RETRY_DELAY.min(2 * retry_delay);
                    due = Instant::now();
                }
            }
        }
    }

    /// Waits for the operation lock, and takes a checkpoint. Returns when it began and its result, or
    /// `None` if the schedule has ended.
    fn take_one(&self) -> Option<(Instant, Result<Cost>)> {
        let shared = self.shared.upgrade()?;
        let _operation = shared.lock_after_commands("a checkpoint")?;
        // A machine that has migrated away may not have been dropped yet.
        let machine = shared
            .machine()
            .ok()
            .filter(|machine| Arc::as_ptr(machine) == self.machine.as_ptr())?;
        let schedule = self.schedule.upgrade()?;
        let (start, config) = (Instant::now(), shared.state.lock().config.clone());
        let path = &schedule.settings.path;
        let result = take(&machine, &config, path, Some(&schedule.settings), None);
        if result.as_ref().is_err_and(|error| end_if_deleted(&machine, path, error)) {
            return None;
        }
        schedule.record(&result);
        Some((start, result))
    }
}
