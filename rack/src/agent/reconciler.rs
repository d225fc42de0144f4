//! Brings one VMM to its desired state through its REST socket.
//!
//! Every step is idempotent, so a restarted agent can carry on wherever its predecessor stopped.

use std::error::Error;
use std::fs;
use std::net::SocketAddr;
use std::process::Child;
use std::sync::Arc;
use std::time::{Duration, Instant};

use net::Endpoint;
use nix::sys::signal::Signal;
use remote_mem::CheckpointId;
use rest::{Client, ClientError};
use serde_json::{Value, json};
use vm_types::{ElasticReport, MemoryReport, MemoryState, MigrationReport, MigrationStatus};

use super::home::HomeFolder;
use super::instance::{FAILURE_FILE, Instance, STARTED_FILE};
use super::polling::{InstanceInfo, LoadMeter};
use super::startup::Startup;
use super::{AgentSettings, attachments};
use crate::messages::{DesiredVmm, Home, Power, Task, VmmReport, VmmState};

/// The time between two checkpoints of a protected VM that sends no packets.
const PROTECTION_INTERVAL_MS: u32 = 1000;
/// The time between two presses of the power button.
const PRESS_INTERVAL: Duration = Duration::from_secs(3);

pub(super) type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Starts, configures and polls one VMM.
pub(super) struct Reconciler {
    pub(super) instance: Instance,
    settings: Arc<AgentSettings>,
    pub(super) api: Client,
    /// The supervisor process, if this agent has started it.
    child: Option<Child>,
    pub(super) load_meter: LoadMeter,
    /// The size that the host has allotted to the cache, once it has.
    pub(super) cache_mib: Option<usize>,
    pressed_at: Option<Instant>,
}

/// Returns the name of the marker that says that the checkpoint `id` has been tried, and of the folder that
/// the VMM writes it to. The marker is empty, or else has the reason for the failure.
pub(super) fn taken_marker(id: CheckpointId) -> String {
    format!("taken-{id}")
}

impl Reconciler {
    pub(super) fn new(instance: Instance, settings: Arc<AgentSettings>) -> Self {
        let (child, load_meter, cache_mib, pressed_at) = Default::default();
        Self { api: instance.api(), instance, settings, child, load_meter, cache_mib, pressed_at }
    }

    fn startup<'a>(&'a self, desired: &'a DesiredVmm) -> Startup<'a> {
        Startup::new(desired, &self.instance, &self.settings)
    }

    /// Waits for the supervisor to exit, if it is this agent's child.
    pub(super) fn reap(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.wait();
        }
    }

    /// Takes the next step toward `desired`, and returns the VMM's actual state. Fails if the VMM
    /// is alive but cannot be polled.
    pub(super) fn reconcile(
        &mut self,
        desired: &DesiredVmm,
    ) -> std::result::Result<VmmReport, String> {
        let is_new =
            matches!(desired.task, Task::Boot | Task::Receive) && !self.instance.has_been_started();
        if is_new && let Err(cause) = self.launch(desired) {
            self.abort(&cause.to_string());
            if !self.instance.has_been_started() {
                return Ok(VmmReport {
                    state: VmmState::Failed(cause.to_string()),
                    ..VmmReport::default()
                });
            }
        }
        let certificate_error = self
            .instance
            .update_certificate(desired, &self.settings)
            .err()
            .map(|error| error.to_string());
        let result = self
            .apply(desired)
            .and_then(|problem| self.poll(desired, problem.or(certificate_error)));
        if result.is_err() && !self.instance.is_alive() {
            self.reap();
            let state = self.instance.exit_state();
            let has_run = state == VmmState::Exited || self.instance.read(STARTED_FILE).is_some();
            return Ok(VmmReport { state, has_run, ..VmmReport::default() });
        }
        result.map_err(|cause| cause.to_string())
    }

    /// Records `cause` as the reason for the VMM's failure, and terminates the VMM.
    fn abort(&self, cause: &str) {
        let _ = self.instance.write(FAILURE_FILE, cause);
        self.instance.signal(Signal::SIGTERM);
    }

    /// Starts the VMM, and waits until its socket answers, it exits, or the timeout passes.
    fn launch(&mut self, desired: &DesiredVmm) -> Result<()> {
        let paths = self.startup(desired).prepare_files()?;
        self.child = Some(self.instance.start_vmm(desired, paths, &self.settings)?);
        let start = Instant::now();
        while self.api.get::<Value>("/").is_err() && self.instance.is_alive() {
            if start.elapsed() > Duration::from_millis(desired.timeout_ms) {
                break;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    pub(super) fn has_vm(&self) -> Result<bool> {
        Ok(self.api.get::<Value>("/")?["state"] != "Not started")
    }

    /// Makes an idle VMM listen for a migration, with this host's taps and disk paths.
    fn receive(&self, desired: &DesiredVmm) -> Result<()> {
        let startup = self.startup(desired);
        startup.create_taps()?;
        let mut request = startup.overrides();
        request["listen"] = format!("tcp://{}", SocketAddr::new(self.settings.address, 0)).into();
        request["cache_mib"] = desired.spec.cache_mib().into();
        Ok(self.api.put("/migration/receive", request)?)
    }

    /// Starts a migration to `url`, unless one `is_under_way`, and records that in `marker_file`.
    ///
    /// The marker `sent-N` says that the VMM's last migration is to the VMM `N`. It is empty, or
    /// else has the reason why the VMM refused to start that migration.
    fn send(&self, marker_file: &str, url: &Endpoint, is_under_way: bool) -> Result<()> {
        let reply = if is_under_way {
            Ok(())
        } else {
            self.api.put("/migration/send", json!({ "destination": url }))
        };
        let refusal = match reply {
            Ok(()) => String::new(),
            Err(ClientError::Refused(cause)) => cause,
            Err(other) => return Err(other.into()),
        };
        Ok(self.instance.write(marker_file, &refusal)?)
    }

    /// Brings the maximum and the target size of an elastic VM in line with `desired`.
    fn resize(&self, desired: &DesiredVmm) -> Result<()> {
        let (size, route) = (self.api.get::<ElasticReport>("/elastic-memory")?, "/elastic-memory");
        // The maximum gets its own request, because a target is refused while the guest has no
        // driver.
        if size.max_mib != desired.allowed_mib {
            self.api.patch(route, json!({ "max_mib": desired.allowed_mib }))?;
        }
        if Some(size.target_mib).filter(|_| !size.automatic) != desired.target_mib {
            self.api.patch(
                route,
                json!({ "target_mib": desired.target_mib, "automatic": desired.target_mib.is_none() }),
            )?;
        }
        Ok(())
    }

    /// Brings the cache, the bricks and the number of replicas in line with `desired`.
    fn update_memory(
        &self,
        desired: &DesiredVmm,
        MemoryReport { settings, .. }: &MemoryReport,
    ) -> Result<()> {
        let spec = &desired.spec;
        let cache_mib = self
            .cache_mib
            .unwrap_or(settings.cache_mib)
            .clamp(spec.cache_mib(), spec.max_cache_mib());
        if cache_mib != settings.cache_mib {
            self.api.patch("/remote-memory", json!({ "cache_mib": cache_mib }))?;
        }
        let Some(bricks) = &desired.bricks else { return Ok(()) };
        let replicas = Some(spec.replicas).filter(|replicas| {
            *replicas != settings.replicas() as usize && *replicas <= bricks.len()
        });
        if replicas.is_some() {
            self.api.patch("/remote-memory", json!({ "bricks": bricks, "replicas": replicas }))?;
        } else if *bricks != settings.bricks {
            self.api.patch("/remote-memory", json!({ "bricks": bricks }))?;
        }
        Ok(())
    }

    /// Pauses the guest, resumes it if it is paused without cause, or presses its power button.
    fn update_power(&mut self, power: Power, memory: &MemoryReport) -> Result<()> {
        // The VM may have paused itself in a stall, and been migrated before it could resume.
        let has_memory = matches!(memory.state, MemoryState::Healthy | MemoryState::Degraded);
        let info: InstanceInfo = self.api.get("/")?;
        // A VM that is paused for a stalled drive resumes by itself.
        if power != Power::Paused
            && info.is_paused()
            && has_memory
            && info.stalled_drives.is_empty()
        {
            self.api.patch("/vm", json!({ "state": "Resumed" }))?;
        } else if power == Power::Paused && !info.is_paused() {
            self.api.patch("/vm", json!({ "state": "Paused" }))?;
        }
        if power == Power::ShuttingDown
            && self.pressed_at.is_none_or(|time| time.elapsed() > PRESS_INTERVAL)
        {
            self.pressed_at = Some(Instant::now());
            self.api.put("/actions", json!({ "action_type": "PressPowerButton" }))?;
        }
        Ok(())
    }

    /// Starts the schedule of a protected VM, unless it has one.
    fn protect(&self, desired: &DesiredVmm) -> Result<()> {
        let Some(id) = desired.protection.filter(|_| desired.bricks.is_some()) else {
            return Ok(());
        };
        if let Err(ClientError::Refused(_)) = self.api.get::<Value>("/checkpoint/schedule") {
            let path = self.startup(desired).protection()?.checkpoint();
            let settings = json!({ "path": path, "interval_ms": PROTECTION_INTERVAL_MS, "id": id.to_string() });
            self.api
                .put("/checkpoint/schedule", settings)
                .map_err(|cause| format!("it is not protected: {cause}"))?;
        }
        Ok(())
    }

    /// Takes the checkpoint `id` once, and moves it to `target`.
    fn take_checkpoint(&self, desired: &DesiredVmm, id: CheckpointId, target: &Home) -> Result<()> {
        let marker = taken_marker(id);
        if desired.bricks.is_none() || self.instance.read(&marker).is_some() {
            return Ok(());
        }
        let startup = self.startup(desired);
        let (home, folder) = startup.home().map(|home| (home, home.subfolder(&marker)))?;
        let take = || -> Result<()> {
            folder.create()?;
            self.api.put(
                "/checkpoint/create",
                json!({ "path": folder.checkpoint(), "id": id.to_string() }),
            )?;
            Ok(HomeFolder::new(target, &self.settings).link_checkpoint(&folder)?)
        };
        self.instance
            .write(&marker, &take().err().map(|cause| cause.to_string()).unwrap_or_default())?;
        // Without its file, the VMM leaves the checkpoint's upkeep to the controller.
        let _ = fs::remove_file(folder.checkpoint());
        home.remove_entries(|name| name.starts_with("taken-") && name != marker);
        Ok(())
    }

    /// Brings a running VM in line with `desired`. Every step is tried, and the first failure is returned.
    fn update_running_vm(&mut self, desired: &DesiredVmm) -> Result<()> {
        let memory: MemoryReport = self.api.get("/remote-memory")?;
        let is_elastic = desired.spec.max_mib() > desired.spec.guaranteed_mib;
        let results = [
            self.update_power(desired.power, &memory),
            if is_elastic { self.resize(desired) } else { Ok(()) },
            self.update_memory(desired, &memory),
            attachments::update(&self.api, desired),
            self.protect(desired),
            desired
                .checkpoint
                .iter()
                .try_for_each(|(id, target)| self.take_checkpoint(desired, *id, target)),
        ];
        results.into_iter().collect()
    }

    /// Makes the calls that the task in `desired` still needs. Returns the problem, if any, that
    /// keeps a running VM from its desired state for now.
    fn apply(&mut self, desired: &DesiredVmm) -> Result<Option<String>> {
        // Polling in this order cannot miss a migration that ends between the two calls.
        let (migration, has_vm) = (self.api.get::<MigrationReport>("/migration")?, self.has_vm()?);
        let is_migrating = migration.status == MigrationStatus::Active;
        let set_up = match (&desired.task, &desired.bricks) {
            _ if self.instance.read(FAILURE_FILE).is_some() => Err("it has been given up".into()),
            (Task::Boot, Some(bricks)) if !has_vm => self.startup(desired).begin(bricks),
            (Task::Receive, _)
                if migration.status == MigrationStatus::None && migration.listen.is_none() =>
            {
                self.receive(desired)
            }
            (Task::Send { vmm, url }, _)
                if self.instance.read(&format!("sent-{vmm}")).is_none() =>
            {
                return self
                    .send(&format!("sent-{vmm}"), url, is_migrating || !has_vm)
                    .map(|()| None);
            }
            _ => Ok(()),
        };
        // A guest that powers off at once has not failed.
        if let Err(cause) = &set_up
            && !self.has_vm()?
        {
            self.abort(&self.instance.read(FAILURE_FILE).unwrap_or(cause.to_string()));
        }
        set_up?;
        if !matches!(desired.task, Task::Boot | Task::Keep) || is_migrating || !self.has_vm()? {
            return Ok(None);
        }
        if desired.task == Task::Boot && self.instance.read(STARTED_FILE).is_none() {
            self.startup(desired).finish().inspect_err(|cause| self.abort(&cause.to_string()))?;
            self.instance.write(STARTED_FILE, "")?;
        }
        Ok(self.update_running_vm(desired).err().map(|error| error.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::path::PathBuf;
    use std::sync::mpsc;

    use net::Listener;
    use serde_json::from_value;

    use super::*;

    /// The numeric fields of a [`MemoryReport`].
    const FIGURES: &str = "segments resident_mib huge_mib dirty_mib cache_target_mib \
        working_set_mib stall_percent stall_seconds stored_mib faults pages_fetched pages_evicted \
        pages_written pages_copied";

    /// Returns whether an agent resumes a paused VM with this `memory_state` and `stalled_drives`.
    fn resumes(memory_state: &str, stalled_drives: &Value) -> bool {
        let info = json!({ "state": "Paused", "stalled_drives": stalled_drives });
        let times = json!({ "mean": 0, "p50": 0, "p99": 0, "max": 0 });
        let mut memory = json!({ "state": memory_state, "bricks": [], "cache_mib": 8, "placement": [], "miss_curve": [], "fault_us": times });
        FIGURES.split(' ').for_each(|figure| memory[figure] = 0.into());

        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("api");
        let vmm = Listener::bind(&Endpoint::Unix(socket.clone()), false).unwrap();
        let (sender, requests) = mpsc::channel();
        vmm.serve("vmm", Duration::from_secs(60), move |stream| {
            let mut lines = BufReader::new(&stream).lines();
            let request = lines.next().unwrap().unwrap();
            let body = if request.starts_with("GET / ") { &info } else { &memory }.to_string();
            sender.send(request).unwrap();
            write!(&stream, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len())
                .unwrap();
            lines.map_while(|line| line.ok()).for_each(drop);
        })
        .unwrap();

        let settings = Arc::new(AgentSettings::new(folder.path().into(), PathBuf::new(), 0));
        let api = Client::new(socket);
        let mut reconciler =
            Reconciler { api, ..Reconciler::new(Instance::new("vmms", 1, &settings), settings) };
        let spec = json!({ "name": "vm", "kernel": "k", "guaranteed_mib": 16, "cache_mib": 8 });
        let desired = json!({ "task": "keep", "holder": "vm.1", "timeout_ms": 1, "spec": spec, "allowed_mib": 16 });
        reconciler.update_running_vm(&from_value(desired).unwrap()).unwrap();
        requests.try_iter().any(|request| request.starts_with("PATCH /vm "))
    }

    #[test]
    fn a_vm_that_has_arrived_paused_is_resumed_unless_its_memory_or_a_drive_is_stalled() {
        let (no_drives, full_drive) = (json!([]), json!([{ "drive_id": "d", "cause": "full" }]));
        assert!(resumes("healthy", &no_drives) && resumes("degraded", &no_drives));
        assert!(!resumes("stalled", &no_drives) && !resumes("healthy", &full_drive));
    }
}
