//! Tests of a rack whose hosts differ. Its bricks apply their desired state at once, and none
//! fails.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, from_value, json};

use super::records::Records;
use super::*;
use crate::messages::{MigrationProgress, Report, Task, VmmReport, VmmState};
use crate::{Name, Project, Role, TokenSpec, VmView};

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

fn admin() -> TokenSpec {
    TokenSpec { role: Role::Admin, ..TokenSpec::default() }
}

struct MixedRack {
    rack: Rack,
    /// The hosts that refuse every incoming migration.
    refusing: BTreeSet<Name>,
    /// The destination of each migration, by the number of its VMM.
    attempts: BTreeMap<u64, Name>,
}

impl MixedRack {
    fn new() -> Self {
        let settings = ControllerSettings::new(PathBuf::new(), ([127, 0, 0, 1], 0).into());
        let mut rack = Rack::new(settings, Records::load(&BTreeMap::new()).unwrap());
        rack.put_project(Name::default(), Project::default()).unwrap();
        let mut mixed = Self { rack, refusing: BTreeSet::new(), attempts: BTreeMap::new() };
        mixed.join(
            "memory",
            "1",
            &json!({ "memory": { "segments": 99, "url": "tcp://m:1" } }),
            &Value::Null,
        );
        mixed
    }

    fn join(&mut self, brick: &str, session: &str, resources: &Value, cpu: &Value) {
        let registration = json!({ "place": { "rack": "1", "tray": "1" }, "offer": resources, "cpu": cpu, "identity": "i", "version": "1", "session": session });
        let record = json!({ "registration": registration, "mode": "active" });
        self.rack.records.bricks.put(name(brick), from_value(record).unwrap());
        self.run(1);
    }

    /// Adds or restarts a compute brick. Placement prefers the host with the most `vcpus`.
    fn add_host(&mut self, host: &str, session: &str, vcpus: usize) {
        let resources = json!({ "cores": 1, "vcpus": vcpus, "cache_mib": 9999, "bridges": [] });
        self.join(host, session, &json!({ "compute": resources }), &Value::Null);
    }

    fn create_vm(&mut self) {
        let spec = json!({ "name": "vm", "kernel": "k", "guaranteed_mib": 16, "replicas": 1 });
        self.rack.create(&admin(), from_value(spec).unwrap()).unwrap();
    }

    fn vm(&self) -> VmView {
        self.rack.describe_vm(&admin(), &name("vm")).unwrap()
    }

    /// Returns what the VMM `number` on `host` would report after carrying out `task`.
    fn report_on(&mut self, host: &Name, number: u64, task: &Task) -> VmmReport {
        let (state, transfer) = match task {
            Task::Boot | Task::Keep => (VmmState::Running, MigrationProgress::None),
            Task::Receive => {
                self.attempts.insert(number, host.clone());
                (VmmState::Idle, MigrationProgress::Listening("tcp://h:1".parse().unwrap()))
            }
            Task::Send { vmm, .. } if self.refusing.contains(&self.attempts[vmm]) => (
                VmmState::Running,
                MigrationProgress::Failed("this host lacks CPU features".into()),
            ),
            Task::Send { .. } => (VmmState::Idle, MigrationProgress::Completed),
        };
        let memory =
            json!({ "state": "healthy", "segments": 1, "wanted": ["tcp://m:1"], "placement": [] });
        let memory = from_value(memory).unwrap();
        VmmReport { revision: u64::MAX, state, transfer, memory, ..VmmReport::default() }
    }

    /// Simulates `seconds` rounds, with a heartbeat from every brick in each.
    fn run(&mut self, seconds: usize) {
        for _ in 0..seconds {
            let mut plans = self.rack.plans();
            for brick in Vec::from_iter(self.rack.records.bricks.keys().cloned()) {
                let mut report = Report { revision: u64::MAX, ..Report::default() };
                for (number, desired) in plans.remove(&brick).unwrap_or_default().desired.vmms {
                    report.vmms.insert(number, self.report_on(&brick, number, &desired.task));
                }
                let soft_state = self.rack.brick_soft_state.entry(brick).or_default();
                soft_state.last_heartbeat = self.rack.now;
                soft_state.report = Some(report);
            }
            self.rack.tick(Duration::from_secs(1));
        }
    }

    /// Drains host `a`, which has the VM, while the hosts in `refusing` refuse the VM.
    fn drain(refusing: &[&str]) -> Self {
        let mut mixed = Self::new();
        for (host, vcpus) in [("a", 30), ("b", 20), ("c", 10)] {
            mixed.add_host(host, "1", vcpus);
        }
        mixed.refusing = refusing.iter().copied().map(name).collect();
        mixed.create_vm();
        mixed.run(10);
        mixed.rack.act_on_brick(&name("a"), BrickAction::Drain).unwrap();
        mixed.run(600);
        mixed
    }

    fn destinations(&self) -> String {
        self.attempts.values().map(|host| &**host).collect()
    }
}

#[test]
fn a_drain_tries_another_host_when_the_best_one_refuses() {
    let mixed = MixedRack::drain(&["b"]);
    assert_eq!((mixed.destinations(), mixed.vm().host), ("bc".into(), Some(name("c"))));
}

#[test]
fn a_drain_that_every_host_refuses_stops_trying_and_says_why_until_something_changes() {
    let mut mixed = MixedRack::drain(&["b", "c"]);
    assert_eq!(mixed.destinations(), "bcbcbc");
    assert!(mixed.vm().cause.unwrap().contains("as b did: this host lacks CPU features"));

    for action in [BrickAction::Activate, BrickAction::Drain] {
        mixed.rack.act_on_brick(&name("a"), action).unwrap();
    }
    mixed.run(600);
    assert_eq!(mixed.attempts.len(), 12);

    mixed.refusing.clear();
    mixed.add_host("c", "2", 10);
    mixed.run(60);
    assert_eq!(mixed.vm().host, Some(name("c")));
}

#[test]
fn a_vm_boots_with_the_cpu_features_common_to_all_hosts_of_the_same_vendor() {
    let cpu = |vendor: &str, ebx: &str| json!({ "vendor": vendor, "cpuid.0x7.0.ebx": ebx, "cpuid.0x1.0.edx": "0x078bfbff", "cpuid.0x80000001.0.edx": "0x20000000" });
    let mut mixed = MixedRack::new();
    for (host, vcpus, cpu) in [
        ("chosen", 30, cpu("GenuineIntel", "0x0000000f")),
        ("older", 10, cpu("GenuineIntel", "0x00000017")),
        ("drained", 10, cpu("GenuineIntel", "0x0000000e")),
        ("other-make", 10, cpu("AuthenticAMD", "0x00000001")),
        ("unknown", 10, Value::Null),
    ] {
        let resources = json!({ "cores": 1, "vcpus": vcpus, "cache_mib": 9999, "bridges": [] });
        mixed.join(host, "1", &json!({ "compute": resources }), &cpu);
    }
    mixed.rack.act_on_brick(&name("drained"), BrickAction::Drain).unwrap();
    mixed.create_vm();
    mixed.run(1);
    let vmms = mixed.rack.plans().remove(&name("chosen")).unwrap().desired.vmms;
    let baselines = Vec::from_iter(vmms.values().map(|desired| json!(desired.cpu_baseline)));
    assert_eq!(baselines, [cpu("GenuineIntel", "0x00000006")]);
}
