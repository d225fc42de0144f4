//! The worker thread of one VMM. Each VMM has its own, so that a VMM that hangs delays neither the
//! other VMMs nor the heartbeats.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::cache_sizing::{Allotment, Cache};
use super::guests::Guests;
use super::instance::{Instance, VMMS};
use super::reconciler::Reconciler;
use super::{AgentSettings, tap};
use crate::Result;
use crate::messages::{DesiredVmm, VmmReport};

/// The maximum time between two polls of the VMM.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The time from the request to stop until the VMM gets `SIGKILL`.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// The state that a worker shares with the heartbeat thread.
#[derive(Default)]
struct Mailbox {
    /// The latest desired state, with its revision.
    desired: Option<(DesiredVmm, u64)>,
    /// Whether `report` has yet to reflect the latest desired state or request to stop.
    is_report_stale: bool,
    /// When the VMM was first asked to stop.
    stop_requested_at: Option<Instant>,
    allotment: Option<Allotment>,
    report: VmmReport,
    /// Whether the VMM has exited and been cleaned up.
    has_finished: bool,
}

/// A handle to the worker thread of one VMM.
#[derive(Clone)]
pub(super) struct VmmWorker {
    instance: Instance,
    shared: Arc<(Mutex<Mailbox>, Condvar)>,
}

impl VmmWorker {
    /// Starts the worker for the VMM `number`, which may be running already.
    pub(super) fn start(number: u64, settings: &Arc<AgentSettings>) -> Result<Self> {
        let worker =
            Self { instance: Instance::new(VMMS, number, settings), shared: Arc::default() };
        let reconciler = Reconciler::new(worker.instance.clone(), settings.clone());
        let handle = worker.clone();
        crate::os::spawn("keeper", move || worker.run(reconciler))?;
        Ok(handle)
    }

    /// Applies `change` to the mailbox, and wakes all waiters.
    fn update(&self, change: impl FnOnce(&mut Mailbox)) {
        change(&mut self.shared.0.lock());
        self.shared.1.notify_all();
    }

    /// Hands the worker the VMM's desired state as of `revision`.
    pub(super) fn set_desired(&self, desired: DesiredVmm, revision: u64) {
        self.update(|mailbox| {
            mailbox.desired = Some((desired, revision));
            mailbox.is_report_stale = true;
        });
    }

    /// Asks the worker to stop the VMM and clean up, and returns whether that is done. Call this
    /// until it returns `true`: a call after [`KILL_TIMEOUT`] kills the VMM.
    pub(super) fn request_stop(&self) -> bool {
        self.update(|mailbox| {
            mailbox.is_report_stale = true;
            if mailbox.stop_requested_at.get_or_insert_with(Instant::now).elapsed() > KILL_TIMEOUT {
                self.instance.signal(Signal::SIGKILL);
            }
        });
        self.shared.0.lock().has_finished
    }

    /// Returns the latest report, after waiting until `deadline` for a stale one to be refreshed.
    /// Returns `None` once the VMM has been cleaned up.
    pub(super) fn report(&self, deadline: Instant, guests: &Guests) -> Option<VmmReport> {
        let mut mailbox = self.shared.0.lock();
        self.shared.1.wait_while_until(
            &mut mailbox,
            |mailbox| mailbox.is_report_stale && !mailbox.has_finished,
            deadline,
        );
        let mut report = (!mailbox.has_finished).then(|| mailbox.report.clone())?;
        report.load.is_starved = mailbox.allotment.is_some_and(|allotment| allotment.is_starved);
        report.addresses = mailbox
            .desired
            .iter()
            .flat_map(|(desired, _)| guests.addresses(&desired.spec.networks))
            .collect();
        Some(report)
    }

    /// Returns the VM's cache as it was last polled. A VM that has yet to arrive has its floor.
    pub(super) fn cache(&self) -> Option<Cache> {
        let mailbox = self.shared.0.lock();
        let ((DesiredVmm { spec, .. }, _), load) = (mailbox.desired.as_ref()?, mailbox.report.load);
        let (floor, ceiling) = (spec.cache_mib(), spec.max_cache_mib());
        // The VMM's figures are not trusted.
        let current = load.cache_mib.clamp(floor, ceiling);
        Some(Cache {
            floor,
            ceiling,
            current,
            resident: load.resident_mib.min(current),
            stall_percent: load.stall_percent,
        })
    }

    /// Has the cache resized at the next poll.
    pub(super) fn allot(&self, allotment: Allotment) {
        self.shared.0.lock().allotment = Some(allotment);
    }

    /// Waits until the next poll is due, and returns the locked mailbox.
    fn wait_for_poll(&self) -> MutexGuard<'_, Mailbox> {
        let mut mailbox = self.shared.0.lock();
        self.shared.1.wait_while_for(
            &mut mailbox,
            |mailbox| !mailbox.is_report_stale,
            POLL_INTERVAL,
        );
        mailbox
    }

    /// Reconciles the VMM until it is to stop. Then terminates it, and removes its taps and folder.
    fn run(&self, mut reconciler: Reconciler) {
        loop {
            let desired = match &*self.wait_for_poll() {
                Mailbox { stop_requested_at: Some(_), .. } => break,
                mailbox => {
                    reconciler.cache_mib = mailbox.allotment.map(|allotment| allotment.mib);
                    mailbox.desired.clone()
                }
            };
            let _ = self.instance.rotate_output();
            let Some((desired, revision)) = desired else { continue };
            let report =
                reconciler.reconcile(&desired).map(|report| VmmReport { revision, ..report });
            self.update(|mailbox| {
                mailbox.is_report_stale =
                    mailbox.desired.as_ref().is_some_and(|(_, latest)| *latest != revision);
                match report {
                    Ok(report) => mailbox.report = report,
                    Err(problem) => mailbox.report.problem = Some(problem),
                }
            });
        }
        while self.instance.is_alive() {
            self.instance.signal(Signal::SIGTERM);
            thread::sleep(Duration::from_millis(20));
        }
        reconciler.reap();
        let cleared = tap::remove(self.instance.number)
            .and(self.instance.archive().map_err(|error| error.to_string()));
        if let Err(cause) = cleared {
            log::warn!("cannot clear VMM {} away: {cause}", self.instance.number);
        }
        self.update(|mailbox| mailbox.has_finished = true);
    }
}
