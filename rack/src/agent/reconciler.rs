//! Brings one VMM to its desired state through its REST socket, and reports its actual state.
//!
//! Every step is idempotent, so a restarted agent can carry on wherever its predecessor stopped.

use std::error::Error;
use std::net::SocketAddr;
use std::process::Child;
use std::sync::Arc;
use std::time::{Duration, Instant};

use net::Endpoint;
use nix::sys::signal::Signal;
use rest::{Client, ClientError};
use serde::Deserialize;
use serde_json::{Value, json};
use vm_types::{
    ElasticReport, ElasticState, MemoryReport, MemoryState, MigrationReport, MigrationStatus,
};

use super::instance::{FAILURE_FILE, Instance};
use super::{AgentSettings, sandbox, tap};
use crate::VmSpec;
use crate::messages::{
    DesiredVmm, ElasticSize, Load, MemoryUse, MigrationProgress, Task, VmmReport, VmmState,
};

/// The minimum time over which CPU use and fault rates are averaged.
const LOAD_WINDOW: Duration = Duration::from_millis(900);

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A VMM's cumulative counters at one moment.
struct Sample {
    time: Instant,
    cpu_seconds: f64,
    faults: f64,
    /// The total time spent in page faults, in microseconds.
    fault_us: f64,
}

/// The parts of a VMM's answer to `GET /` that say whether its VM runs, and if not why.
#[derive(Deserialize)]
struct InstanceInfo {
    state: String,
    #[serde(default)]
    stalled_drives: Vec<StalledDrive>,
}

#[derive(Deserialize)]
struct StalledDrive {
    drive_id: String,
    cause: String,
}

/// Starts, configures and polls one VMM.
pub(super) struct Reconciler {
    instance: Instance,
    settings: Arc<AgentSettings>,
    api: Client,
    /// The supervisor process, if this agent has started it.
    child: Option<Child>,
    /// The counters at the start of the current window.
    sample: Option<Sample>,
    /// The load in the last complete window.
    load: Load,
}

impl Reconciler {
    pub(super) fn new(instance: Instance, settings: Arc<AgentSettings>) -> Self {
        Self {
            api: instance.api(),
            instance,
            settings,
            child: None,
            sample: None,
            load: Load::default(),
        }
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
            return Ok(VmmReport { state: self.instance.exit_state(), ..VmmReport::default() });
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
        self.child = Some(self.instance.start(desired, &self.settings)?);
        let start = Instant::now();
        while self.api.get::<Value>("/").is_err() && self.instance.is_alive() {
            if start.elapsed() > Duration::from_millis(desired.timeout_ms) {
                break;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    fn has_vm(&self) -> Result<bool> {
        Ok(self.api.get::<Value>("/")?["state"] != "Not started")
    }

    fn create_taps(&self, desired: &DesiredVmm) -> Result<()> {
        let user = sandbox::user(&desired.holder, &self.settings);
        Ok(tap::create(self.instance.number, &desired.spec.networks, user)?)
    }

    /// Configures the VM in an idle VMM, with its memory on `bricks`, and starts the guest.
    fn boot(&self, desired: &DesiredVmm, bricks: &[Endpoint]) -> Result<()> {
        let spec = &desired.spec;
        let (api, initrd) =
            (&self.api, spec.initrd.as_deref().map(|path| self.settings.resolve_path(path)));
        api.put("/boot-source", json!({ "kernel_image_path": self.settings.resolve_path(&spec.kernel), "initrd_path": initrd, "boot_args": spec.cmdline }))?;
        api.put("/machine-config", json!({ "vcpu_count": spec.vcpus, "mem_size_mib": spec.guaranteed_mib, "cpu_baseline": desired.cpu_baseline, "on_reboot": "restart" }))?;
        api.put(
            "/remote-memory",
            json!({ "bricks": bricks, "cache_mib": spec.cache_mib(), "replicas": spec.replicas }),
        )?;
        api.put("/entropy", json!({}))?;
        if spec.max_mib() > spec.guaranteed_mib {
            api.put("/elastic-memory", json!({ "max_mib": spec.max_mib() }))?;
        }
        for (index, disk) in spec.disks.iter().enumerate() {
            let (id, path) = (format!("disk{index}"), self.settings.resolve_path(&disk.path));
            let drive = json!({ "drive_id": id, "path_on_host": path, "format": disk.format, "is_root_device": index == 0, "is_read_only": disk.read_only });
            api.put(&format!("/drives/{id}"), drive)?;
        }
        for (network, mut nic) in spec.networks.iter().zip(self.nics(spec)) {
            nic["guest_mac"] = json!(network.mac);
            api.put(
                &format!("/network-interfaces/{}", nic["iface_id"].as_str().unwrap_or_default()),
                nic,
            )?;
        }
        Ok(api.put("/actions", json!({ "action_type": "InstanceStart" }))?)
    }

    /// Returns the id and the tap of each NIC, in the JSON of the VMM's API.
    fn nics(&self, spec: &VmSpec) -> Vec<Value> {
        let nic = |index| json!({ "iface_id": format!("net{index}"), "host_dev_name": tap::name(self.instance.number, index) });
        (0..spec.networks.len()).map(nic).collect()
    }

    /// Makes an idle VMM listen for a migration, with this host's taps and disk paths.
    fn receive(&self, spec: &VmSpec) -> Result<()> {
        let listen = format!("tcp://{}", SocketAddr::new(self.settings.address, 0));
        let drives = spec.disks.iter().enumerate();
        let drives = drives.map(|(index, disk)| json!({ "drive_id": format!("disk{index}"), "path_on_host": self.settings.resolve_path(&disk.path) }));
        let request = json!({ "listen": listen, "network_overrides": self.nics(spec), "drive_overrides": Vec::from_iter(drives) });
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

    /// Updates the size and the brick list of a running VM, and resumes the VM if it is paused
    /// without cause.
    fn update_running_vm(&self, desired: &DesiredVmm) -> Result<()> {
        let resized = if desired.spec.max_mib() > desired.spec.guaranteed_mib {
            self.resize(desired)
        } else {
            Ok(())
        };
        let memory: MemoryReport = self.api.get("/remote-memory")?;
        // The VM may have paused itself in a stall, and been migrated before it could resume.
        let has_memory = matches!(memory.state, MemoryState::Healthy | MemoryState::Degraded);
        // A VM that is paused for a stalled drive resumes by itself.
        let info: InstanceInfo = self.api.get("/")?;
        if has_memory && info.state == "Paused" && info.stalled_drives.is_empty() {
            self.api.patch("/vm", json!({ "state": "Resumed" }))?;
        }
        if let Some(bricks) =
            desired.bricks.as_ref().filter(|bricks| **bricks != memory.settings.bricks)
        {
            self.api.patch("/remote-memory", json!({ "bricks": bricks }))?;
        }
        resized
    }

    /// Makes the calls that the task in `desired` still needs. Returns the problem, if any, that
    /// keeps a running VM from its desired state for now.
    fn apply(&self, desired: &DesiredVmm) -> Result<Option<String>> {
        // Polling in this order cannot miss a migration that ends between the two calls.
        let (migration, has_vm) = (self.api.get::<MigrationReport>("/migration")?, self.has_vm()?);
        let is_migrating = migration.status == MigrationStatus::Active;
        let set_up = match (&desired.task, &desired.bricks) {
            _ if self.instance.read(FAILURE_FILE).is_some() => Err("it has been given up".into()),
            (Task::Boot, Some(bricks)) if !has_vm => {
                let booted = self.create_taps(desired).and_then(|()| self.boot(desired, bricks));
                booted.map(|()| drop(self.update_running_vm(desired)))
            }
            (Task::Receive, _)
                if migration.status == MigrationStatus::None && migration.listen.is_none() =>
            {
                self.create_taps(desired).and_then(|()| self.receive(&desired.spec))
            }
            (Task::Send { vmm, url }, _)
                if self.instance.read(&format!("sent-{vmm}")).is_none() =>
            {
                return self
                    .send(&format!("sent-{vmm}"), url, is_migrating || !has_vm)
                    .map(|()| None);
            }
            (Task::Boot | Task::Keep, _) if has_vm && !is_migrating => {
                return Ok(self.update_running_vm(desired).err().map(|error| error.to_string()));
            }
            _ => Ok(()),
        };
        // A guest that powers off at once has not failed.
        if let Err(cause) = &set_up
            && !self.has_vm()?
        {
            self.abort(&self.instance.read(FAILURE_FILE).unwrap_or(cause.to_string()));
        }
        set_up.map(|()| None)
    }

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

    /// Samples the VMM's counters, and updates `self.load` if a window has ended.
    fn update_load(&mut self, memory: &MemoryReport) {
        let Some(cpu_time) = self.instance.cpu_time() else { return };
        let faults = memory.faults as f64;
        let now = Sample {
            time: Instant::now(),
            cpu_seconds: cpu_time.as_secs_f64(),
            faults,
            fault_us: faults * memory.fault_us.mean,
        };
        if let Some(before) = self.sample.take_if(|before| now.time - before.time >= LOAD_WINDOW) {
            let seconds = (now.time - before.time).as_secs_f64();
            let new_faults = (now.faults - before.faults).max(0.0);
            self.load = Load {
                busy_cores: (now.cpu_seconds - before.cpu_seconds).max(0.0) / seconds,
                faults_per_s: new_faults / seconds,
                fault_us: (now.fault_us - before.fault_us).max(0.0) / new_faults.max(1.0),
            };
        }
        self.sample.get_or_insert(now);
    }

    /// Polls the VMM, and builds its report. The report mentions `problem` unless the VM's memory
    /// or migration has a more urgent one.
    fn poll(&mut self, desired: &DesiredVmm, problem: Option<String>) -> Result<VmmReport> {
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
        self.update_load(&memory);
        let MemoryReport { state, segments, placement, settings, cause, .. } = memory;
        report.state = VmmState::Running;
        report.load = self.load;
        report.memory = Some(MemoryUse { state, segments, wanted: settings.bricks, placement });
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
        let drives = self.api.get::<InstanceInfo>("/")?.stalled_drives.into_iter();
        let drives =
            drives.map(|drive| format!("drive {} is stalled: {}", drive.drive_id, drive.cause));
        let problems = drives.chain(cause.or(migration_problem).or(problem).or(size_problem));
        report.problem = problems.reduce(|all, next| format!("{all}; {next}"));
        Ok(report)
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
        let mut memory = json!({ "state": memory_state, "bricks": [], "placement": [], "miss_curve": [], "fault_us": times });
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
        let reconciler =
            Reconciler { api, ..Reconciler::new(Instance::new(1, &settings), settings) };
        let spec = json!({ "name": "vm", "kernel": "k", "guaranteed_mib": 16 });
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
