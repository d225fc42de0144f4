//! The agent, which runs the VMMs of one compute brick in the state that the controller desires.
//!
//! | Module | Job |
//! |---|---|
//! | `settings` | The agent's configuration |
//! | `worker` | The thread that looks after one VMM |
//! | `reconciler`, `startup`, `polling` | The REST calls that bring a VMM to its desired state, start its VM, and poll it |
//! | `attachments` | The REST calls that plug and unplug its shared segments |
//! | `instance` | A VMM's folder and process, which outlive the agent |
//! | `supervisor` | The VMM's parent process, which records its exit status |
//! | `sandbox` | The user and the files that a VMM is confined to |
//! | `home` | The folder of a VM's or a checkpoint's files, which the hosts share |
//! | `jobs` | Work on those files that needs no VM |
//! | `cache_sizing` | How the host's RAM is divided among the caches |
//! | `consoles` | The relay of the guests' consoles |
//! | `guests`, `dhcp` | The guests' IP addresses |
//! | `balancer`, `haproxy` | A group's load balancer |
//! | `tap`, `bridge`, `rtnetlink` | The tap devices behind a VM's NICs, and the bridge of a local rack |

mod attachments;
mod balancer;
mod bridge;
mod cache_sizing;
mod consoles;
pub(crate) mod dhcp;
pub(crate) mod guests;
mod haproxy;
mod home;
mod instance;
mod jobs;
mod polling;
mod reconciler;
mod rtnetlink;
mod sandbox;
mod settings;
mod startup;
mod supervisor;
mod tap;
mod worker;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::{self, File};
use std::path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use net::HostRole;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::heartbeat::{HeartbeatHandler, RevisionGuard};
use crate::messages::{HeartbeatReply, Report, Resources};
use crate::{Error, Membership, Result};
use balancer::BalancerWorker;
pub use bridge::{HostBridge, raise_loopback};
use guests::Guests;
use instance::{BALANCERS, Instance, VMMS};
use jobs::Jobs;
pub use jobs::SandboxedJob;
pub use settings::AgentSettings;
pub use supervisor::supervise;
use worker::VmmWorker;

/// How long a heartbeat waits for the workers to apply a new desired state, so that it can report
/// the result at once.
const REPORT_TIMEOUT: Duration = Duration::from_millis(200);

/// The least time between two decisions on the caches' sizes, in which the last one takes effect and shows.
const SIZING_INTERVAL: Duration = Duration::from_millis(1900);

/// The contents of `agent.json`, which survive a restart of the agent.
#[derive(Serialize, Deserialize)]
struct SavedState {
    version: u32,
    identity: String,
    #[serde(rename = "obedience")]
    revision_guard: RevisionGuard,
}

/// The workers of a host's VMMs and balancers, by their numbers.
#[derive(Default)]
struct Processes {
    vmms: BTreeMap<u64, VmmWorker>,
    balancers: BTreeMap<u64, BalancerWorker>,
}

/// `None` once the agent has been stopped.
type Workers = Arc<Mutex<Option<Processes>>>;

/// The agent of a compute brick. Its VMs keep running if it exits.
pub struct Agent {
    workers: Workers,
}

/// The heartbeat handler of a compute brick.
struct ComputeBrick {
    settings: Arc<AgentSettings>,
    saved: SavedState,
    /// The revision of the desired state that was handed to the workers last.
    revision: u64,
    workers: Workers,
    guests: Guests,
    jobs: Jobs,
    caches_sized_at: Instant,
    /// The lock on the agent's folder, which keeps a second agent out.
    _lock: File,
}

impl Agent {
    /// Adopts the VMMs that an earlier agent has left running, and starts to send heartbeats.
    ///
    /// Fails if the settings are insecure or name a missing bridge, or if the folder is unusable or
    /// locked by another agent.
    pub fn start(mut settings: AgentSettings, membership: Membership) -> Result<Self> {
        if !settings.address.is_loopback() && settings.tls.is_none() && !settings.insecure {
            return Err(Error::Invalid(
                "migrations would cross the network without authentication or encryption; pass --tls DIR, or --insecure if it is trusted".into(),
            ));
        }
        if let Some(tls) = &settings.tls {
            tls.certificate().require_role(HostRole::Compute).map_err(Error::Invalid)?;
        }
        if !settings.shares_user && !sandbox::can_switch_users() {
            log::warn!(
                "all VMs share the agent's user; only the host's root can give each its own"
            );
            settings.shares_user = true;
        }
        for path in [&mut settings.folder, &mut settings.images] {
            *path = path::absolute(&path).map_err(Error::file(path))?;
        }
        for bridge in &settings.bridges {
            tap::find_bridge(bridge).map_err(Error::Invalid)?;
        }
        let (folder, path) = (settings.folder.clone(), settings.folder.join("agent.json"));
        let (vmms, balancers) =
            (Instance::find_all(VMMS, &folder)?, Instance::find_all(BALANCERS, &folder)?);
        let lock = File::open(&folder).map_err(Error::file(&folder))?;
        lock.try_lock().map_err(|_| Error::file(&folder)("another agent has it"))?;
        let saved = match fs::read(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => SavedState {
                version: 1,
                identity: crate::os::random_hex::<8>(),
                revision_guard: RevisionGuard::default(),
            },
            bytes => serde_json::from_slice(&bytes.map_err(Error::file(&path))?)
                .map_err(Error::file(&path))?,
        };
        let AgentSettings { cores, vcpus, cache_mib, bridges, cpu, .. } = settings.clone();
        let settings = Arc::new(settings);
        let vmms =
            vmms.into_iter().map(|number| Ok((number, VmmWorker::start(number, &settings)?)));
        let balancers = balancers
            .into_iter()
            .map(|number| Ok((number, BalancerWorker::start(number, &settings)?)));
        let processes = Processes {
            vmms: vmms.collect::<Result<_>>()?,
            balancers: balancers.collect::<Result<_>>()?,
        };
        let (workers, guests) = (Arc::new(Mutex::new(Some(processes))), Guests::default());
        if let Some(Err(cause)) = (!bridges.is_empty()).then(|| guests.watch()) {
            log::warn!("cannot learn the guests' addresses without CAP_NET_RAW: {cause}");
        }
        let relayed = (membership.clone(), settings.clone());
        crate::os::spawn("consoles", move || consoles::relay(&relayed.0, &relayed.1))?;
        let (identity, revision_guard) = (saved.identity.clone(), saved.revision_guard.clone());
        let handler = ComputeBrick {
            settings,
            saved,
            revision: 0,
            workers: workers.clone(),
            guests,
            jobs: Jobs::default(),
            caches_sized_at: Instant::now(),
            _lock: lock,
        };
        handler.save()?;
        let resources = Resources::Compute { cores, vcpus, cache_mib, bridges };
        crate::os::spawn("heartbeats", || {
            membership.run(resources, cpu, identity, revision_guard, handler)
        })?;
        Ok(Self { workers })
    }

    /// Stops all of the agent's VMs and balancers, and waits for them to exit. The agent starts no more
    /// afterwards.
    pub fn stop_all(self) {
        let Processes { vmms, balancers } = self.workers.lock().take().unwrap_or_default();
        // Unlike `any`, `count` asks every worker in each pass, so the VMMs stop in parallel.
        while vmms.values().filter(|worker| !worker.request_stop()).count()
            + balancers.values().filter(|worker| !worker.request_stop()).count()
            > 0
        {
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

impl ComputeBrick {
    fn save(&self) -> Result<()> {
        crate::os::write_atomically(
            &self.settings.folder.join("agent.json"),
            &serde_json::to_string(&self.saved)?,
        )
    }
}

/// Returns the worker `number`, which is started if there is none.
fn worker_of<W>(
    workers: &mut BTreeMap<u64, W>,
    number: u64,
    start: impl FnOnce() -> Result<W>,
) -> Result<&mut W> {
    Ok(match workers.entry(number) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => entry.insert(start()?),
    })
}

impl Processes {
    /// Hands each worker its part of `reply`, and has all other workers stop.
    fn apply(&mut self, reply: &HeartbeatReply, settings: &Arc<AgentSettings>) -> Result<()> {
        let desired = &reply.desired;
        self.vmms
            .retain(|number, worker| desired.vmms.contains_key(number) || !worker.request_stop());
        self.balancers.retain(|number, worker| {
            desired.balancers.contains_key(number) || !worker.request_stop()
        });
        for (&number, vmm) in &desired.vmms {
            worker_of(&mut self.vmms, number, || VmmWorker::start(number, settings))?
                .set_desired(vmm.clone(), reply.revision);
        }
        for (&number, balancer) in &desired.balancers {
            worker_of(&mut self.balancers, number, || BalancerWorker::start(number, settings))?
                .set_desired(balancer.clone());
        }
        Ok(())
    }

    fn size_caches(&self, capacity_mib: usize) {
        let (workers, caches): (Vec<_>, Vec<_>) =
            self.vmms.values().filter_map(|worker| Some((worker, worker.cache()?))).unzip();
        for (worker, allotment) in
            workers.into_iter().zip(cache_sizing::size_caches(capacity_mib, &caches))
        {
            worker.allot(allotment);
        }
    }
}

impl HeartbeatHandler for ComputeBrick {
    fn report(&mut self) -> Report {
        let mut report =
            Report { revision: self.revision, jobs: self.jobs.results(), ..Report::default() };
        let Some(processes) = &*self.workers.lock() else { return report };
        let deadline = Instant::now() + REPORT_TIMEOUT;
        report.vmms.extend(processes.vmms.iter().filter_map(|(number, worker)| {
            Some((*number, worker.report(deadline, &self.guests)?))
        }));
        report.balancers.extend(
            processes
                .balancers
                .iter()
                .filter_map(|(number, worker)| Some((*number, worker.report()?))),
        );
        if self.caches_sized_at.elapsed() > SIZING_INTERVAL {
            self.caches_sized_at = Instant::now();
            processes.size_caches(self.settings.cache_mib);
        }
        report
    }

    fn apply(&mut self, reply: HeartbeatReply, revision_guard: &RevisionGuard) {
        if self.saved.revision_guard != *revision_guard {
            self.saved.revision_guard = revision_guard.clone();
            if let Err(error) = self.save() {
                log::warn!("{error}");
            }
        }
        let Some(processes) = &mut *self.workers.lock() else { return };
        self.guests.apply(&reply.desired);
        match processes.apply(&reply, &self.settings) {
            Ok(()) => self.revision = reply.revision,
            // The revision must not advance, or the controller would take a missing VMM for one that
            // has exited.
            Err(error) => log::warn!("{error}"),
        }
        self.jobs.apply(reply.desired.jobs, &self.settings);
    }
}
