//! Tests of the real state machine against modelled bricks, which are slow, cut off or dead at
//! random.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use serde_json::{from_value, json};

use super::records::{Records, Vm};
use super::*;
use crate::messages::{
    DesiredState, ElasticSize, Heartbeat, LeaseUsage, Load, MemoryUse, MigrationProgress, Origin,
    Report, Task, VmmReport, VmmState,
};
use crate::{Name, Project, Role, TokenSpec, VmState, VmView};

mod limits;
mod protection;
mod recovery;

const STEP: Duration = Duration::from_millis(500);
/// The controller's default timeout, in steps.
const TIMEOUT: u32 = 20;
const HOSTS: usize = 3;
const VMS: usize = 4;

fn name(kind: &str, index: usize) -> Name {
    format!("{kind}{index}").parse().unwrap()
}

fn admin() -> TokenSpec {
    TokenSpec { role: Role::Admin, ..TokenSpec::default() }
}

/// Returns the state with which a new leader would start from `stored`.
fn new_leader(stored: &BTreeMap<String, String>) -> Rack {
    let settings = ControllerSettings::new(PathBuf::new(), ([127, 0, 0, 1], 0).into());
    Rack::new(settings, Records::load(stored).unwrap())
}

/// Returns the report of one segment in `state`, with a replica on each of `bricks`. Each has a URL
/// and a state.
fn memory_use(state: &str, bricks: &[(&str, &str)]) -> MemoryUse {
    let placement = Vec::from_iter(bricks.iter().map(|(url, state)| {
        json!({ "url": url, "state": state, "segments": 1, "building": 0, "draining": false })
    }));
    from_value(json!({ "state": state, "segments": 1, "wanted": [], "placement": placement }))
        .unwrap()
}

/// The model of a VMM.
#[derive(Default)]
struct Vmm {
    host: usize,
    holder: String,
    has_vm: bool,
    has_died: bool,
    memory: Option<MemoryUse>,
    size: Option<ElasticSize>,
    /// The VMM that this one has been told to migrate to.
    sent: Option<u64>,
    transfer: MigrationProgress,
    /// The number of steps for which the VMM has been without its memory.
    stalled: u32,
}

/// A controller, its store and its bricks. The brick with the index `HOSTS` is the memory brick.
struct World {
    rack: Rack,
    stored: BTreeMap<String, String>,
    vmms: BTreeMap<u64, Vmm>,
    /// Each brick's desired state, with its revision.
    desired: [(DesiredState, u64); HOSTS + 1],
    /// Each brick's next heartbeat, which may be old by the time that it arrives.
    reports: [Report; HOSTS + 1],
    is_cut_off: [bool; HOSTS + 1],
}

impl World {
    fn commit(&mut self) {
        let changes = self.rack.records.take_changes();
        self.rack.records.head.revision += u64::from(!changes.is_empty());
        for (key, value) in changes.into_iter().chain([self.rack.records.head.as_change()]) {
            self.stored.remove(&key);
            self.stored.extend(value.map(|value| (key, value)));
        }
    }

    fn is_granted(&self, holder: &str) -> bool {
        self.desired[HOSTS].0.grants.contains_key(holder)
    }

    /// Starts and stops VMMs on `host`, as its agent would.
    fn apply(&mut self, host: usize) {
        let vmms = self.desired[host].0.vmms.clone();
        self.vmms.retain(|number, vmm| vmm.host != host || vmms.contains_key(number));
        for (number, desired) in vmms {
            let (boots, is_granted) =
                (desired.task == Task::Boot, self.is_granted(&desired.holder));
            let takes_over = boots && matches!(desired.origin, Origin::TakeOver { .. });
            if takes_over && is_granted && !self.vmms.contains_key(&number) {
                // The bricks fence all other VMMs of the VM.
                let others = self.vmms.values_mut().filter(|vmm| vmm.holder == desired.holder);
                others.for_each(|vmm| (vmm.has_vm, vmm.has_died) = (false, true));
            }
            let vmm = self.vmms.entry(number).or_insert_with(|| Vmm {
                host,
                holder: desired.holder,
                memory: desired
                    .spec
                    .protect
                    .then(|| memory_use("healthy", &[("tcp://m:1", "healthy")])),
                has_vm: boots && is_granted,
                has_died: boots && !is_granted,
                transfer: if boots {
                    MigrationProgress::None
                } else {
                    MigrationProgress::Listening("tcp://h:1".parse().unwrap())
                },
                ..Vmm::default()
            });
            if let Task::Send { vmm: to, .. } = desired.task
                && vmm.sent != Some(to)
            {
                (vmm.sent, vmm.transfer) = (Some(to), MigrationProgress::Active);
            }
        }
    }

    fn report(&self, brick: usize) -> Report {
        let (desired, revision) = (&self.desired[brick].0, self.desired[brick].1);
        let mut report = Report { revision, ..Report::default() };
        for (number, vmm) in self.vmms.iter().filter(|(_, vmm)| vmm.host == brick) {
            let state = match (vmm.has_died, vmm.has_vm) {
                (true, _) => VmmState::Failed("it has died".into()),
                (_, true) => VmmState::Running,
                _ => VmmState::Idle,
            };
            let transfer = if desired.vmms[number].task == Task::Keep {
                MigrationProgress::None
            } else {
                vmm.transfer.clone()
            };
            let load = Load { busy_cores: f64::from(vmm.has_vm), ..Load::default() };
            let (memory, size) = (vmm.memory.clone(), vmm.size);
            let schedule = desired.vmms[number].protection.filter(|_| vmm.has_vm).map(|_| {
                let figures = json!({ "path": "p", "interval_ms": 1, "checkpoints": 1, "age_ms": 0, "pause_ms": 0, "duration_ms": 0, "bytes": 0, "held_packets": 0 });
                from_value(figures).unwrap()
            });
            report.vmms.insert(
                *number,
                VmmReport {
                    revision,
                    state,
                    transfer,
                    memory,
                    size,
                    load,
                    schedule,
                    ..VmmReport::default()
                },
            );
        }
        for holder in desired.grants.keys() {
            let owners = self.vmms.values().filter(|vmm| vmm.holder == *holder && vmm.has_vm);
            report.leases.insert(
                holder.clone(),
                LeaseUsage {
                    segments: 1,
                    connected: owners.clone().any(|vmm| vmm.stalled == 0),
                    silent_ms: owners
                        .map(|vmm| u64::from(vmm.stalled) * 500)
                        .min()
                        .unwrap_or(u64::MAX),
                },
            );
        }
        report
    }

    fn pending_heartbeat(&self, brick: usize) -> Heartbeat {
        let resources = match brick {
            HOSTS => json!({ "memory": { "segments": 99, "url": "tcp://m:1" } }),
            _ => {
                json!({ "compute": { "cores": 1, "vcpus": 99, "cache_mib": 9999, "bridges": [] } })
            }
        };
        let registration = json!({ "place": { "rack": "1", "tray": "1" }, "offer": resources, "identity": "i", "session": "s", "version": "1" });
        Heartbeat {
            name: name("brick", brick),
            registration: from_value(registration).unwrap(),
            rack_id: None,
            report: self.reports[brick].clone(),
        }
    }

    /// Delivers the pending heartbeat of `brick`, applies the reply, and prepares the next
    /// heartbeat.
    fn heartbeat(&mut self, brick: usize) {
        let name = name("brick", brick);
        self.rack.handle_heartbeat(self.pending_heartbeat(brick), None).unwrap();
        self.commit();
        self.desired[brick] = (
            self.rack.plans().remove(&name).unwrap_or_default().desired,
            self.rack.records.head.revision,
        );
        self.apply(brick);
        self.reports[brick] = self.report(brick);
    }

    /// Ends one migration, as two VMMs would: with one owner.
    fn hand_over(&mut self, succeeds: bool) {
        let is_sending =
            |(_, vmm): &(&u64, &Vmm)| vmm.transfer == MigrationProgress::Active && !vmm.has_died;
        let Some((&from, source)) = self.vmms.iter().find(is_sending) else { return };
        let can_move = source.has_vm && source.stalled == 0 && succeeds;
        let destination = self
            .vmms
            .get_mut(&source.sent.unwrap())
            .filter(|vmm| can_move && !vmm.has_died && !self.is_cut_off[vmm.host]);
        let has_moved = destination
            .map(|vmm| (vmm.has_vm, vmm.transfer) = (true, MigrationProgress::Completed))
            .is_some();
        let source = self.vmms.get_mut(&from).unwrap();
        source.has_vm &= !has_moved;
        source.transfer = if has_moved {
            MigrationProgress::Completed
        } else {
            MigrationProgress::Failed("no".into())
        };
    }

    /// Runs one round with random heartbeats and hand-overs, and asserts that no VM runs twice.
    fn step(&mut self, rng: &mut fastrand::Rng) {
        for brick in 0..=HOSTS {
            if !self.is_cut_off[brick] && rng.bool() {
                self.heartbeat(brick);
            }
        }
        if rng.bool() {
            self.hand_over(rng.u8(..4) > 0);
        }
        let granted = BTreeSet::from_iter(self.desired[HOSTS].0.grants.keys());
        for vmm in self.vmms.values_mut() {
            vmm.stalled = if self.is_cut_off[vmm.host] || !granted.contains(&vmm.holder) {
                vmm.stalled + 1
            } else {
                0
            };
        }
        self.rack.tick(STEP);
        self.commit();
        // `vm0` has a disk, which even a paused guest may yet write to.
        let mut running = BTreeSet::new();
        for vmm in self
            .vmms
            .values()
            .filter(|vmm| vmm.has_vm && (vmm.stalled <= TIMEOUT || vmm.holder.starts_with("vm0")))
        {
            assert!(running.insert(&vmm.holder[..3]), "{} runs twice", vmm.holder);
        }
    }

    /// Runs rounds in which every brick that is not cut off sends a heartbeat, and no migration
    /// ends.
    fn run(&mut self, rounds: u32) {
        let is_cut_off = self.is_cut_off;
        for _ in 0..rounds {
            (0..=HOSTS).filter(|brick| !is_cut_off[*brick]).for_each(|brick| self.heartbeat(brick));
            self.rack.tick(STEP);
        }
    }

    fn vm(&self, index: usize) -> VmView {
        self.rack.describe_vm(&admin(), &name("vm", index)).unwrap()
    }

    /// Returns the VMM that has the VM `index`.
    fn vmm_of(&mut self, index: usize) -> &mut Vmm {
        self.vmms.get_mut(&self.vm(index).vmm.unwrap()).unwrap()
    }

    /// Returns a world whose VMs all run.
    fn running() -> Self {
        let mut world = Self::new(&mut fastrand::Rng::with_seed(0));
        world.run(TIMEOUT);
        world
    }

    fn new(rng: &mut fastrand::Rng) -> Self {
        Self::with_protection(rng, false)
    }

    fn with_protection(rng: &mut fastrand::Rng, protect: bool) -> Self {
        let (stored, vmms, desired, reports, is_cut_off) = Default::default();
        let mut world =
            Self { rack: new_leader(&stored), stored, vmms, desired, reports, is_cut_off };
        world.rack.put_project(Name::default(), Project::default()).unwrap();
        (0..=HOSTS).for_each(|brick| world.heartbeat(brick));
        world.step(rng);
        for index in 0..VMS {
            let disks = if index == 0 { json!([{ "path": "d" }]) } else { json!([]) };
            let spec = json!({ "name": name("vm", index), "kernel": "k", "guaranteed_mib": 16, "disks": disks, "replicas": 1, "protect": protect });
            world.rack.create(&admin(), from_value(spec).unwrap()).unwrap();
        }
        world.commit();
        world
    }
}

/// What has happened to the VMs of a scenario.
struct Outcome {
    moves: usize,
    restarts: u64,
    take_overs: u64,
}

/// Runs random migrations and changes of leader, and with `has_failures` also partitions and
/// crashes. Asserts that all VMs recover.
fn run_random_scenario(seed: u64, has_failures: bool, protect: bool) -> Outcome {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut world = World::with_protection(&mut rng, protect);
    for _ in 0..500 {
        let (brick, vm) = (rng.usize(..=HOSTS), name("vm", rng.usize(..VMS)));
        match rng.u8(..200) {
            0..30 => drop(world.rack.migrate(&admin(), &vm, None)),
            30..32 => world.rack = new_leader(&world.stored),
            32..36 if has_failures => world.is_cut_off[brick] ^= true,
            36 if has_failures => {
                world
                    .vmms
                    .values_mut()
                    .filter(|vmm| vmm.host == brick)
                    .for_each(|vmm| (vmm.has_vm, vmm.has_died) = (false, true));
            }
            _ => {}
        }
        world.step(&mut rng);
    }
    world.is_cut_off = Default::default();
    for index in 0..200 {
        let _ = world.rack.start(&admin(), &name("vm", index % VMS));
        world.step(&mut rng);
    }
    let vms = world.rack.describe_vms(&admin());
    assert!(
        vms.iter().all(|vm| vm.state == VmState::Running && world.vmms[&vm.vmm.unwrap()].has_vm),
        "seed {seed}: {vms:#?}"
    );
    assert_eq!((world.vmms.len(), world.desired[HOSTS].0.grants.len()), (VMS, VMS), "seed {seed}");
    let moves = world
        .rack
        .events(&admin(), None, None)
        .iter()
        .filter(|event| event.text.starts_with("has moved"))
        .count();
    let total = |count: fn(&VmView) -> u64| vms.iter().map(count).sum();
    Outcome { moves, restarts: total(|vm| vm.restarts), take_overs: total(|vm| vm.take_overs) }
}

#[test]
fn late_reports_new_leaders_and_failed_migrations_cost_no_vm() {
    for seed in 0..40 {
        let Outcome { moves, restarts, .. } = run_random_scenario(seed, false, seed % 2 == 0);
        assert!(moves > 0 && restarts == 0, "seed {seed}");
    }
}

#[test]
fn through_partitions_and_crashes_no_vm_runs_twice_and_all_come_back() {
    assert!(
        (0..200).map(|seed| run_random_scenario(seed, true, false).restarts).sum::<u64>() > 200
    );
}

/// Returns a world in which `vm1` is migrating, and the numbers of the source and destination VMMs.
fn in_migration(rng: &mut fastrand::Rng) -> (World, [u64; 2]) {
    let mut world = World::new(rng);
    while world.rack.migrate(&admin(), &name("vm", 1), None).is_err() {
        world.step(rng);
    }
    loop {
        (0..=HOSTS).for_each(|brick| world.heartbeat(brick));
        world.rack.tick(STEP);
        if let Some((from, to)) = world.vmms.iter().find_map(|(from, vmm)| Some((*from, vmm.sent?)))
        {
            return (world, [from, to]);
        }
    }
}

#[test]
fn a_vm_is_restarted_if_either_side_fails_during_post_copy() {
    for (side, is_cut_off) in [(0, false), (0, true), (1, false), (1, true)] {
        let (mut world, numbers) = in_migration(&mut fastrand::Rng::with_seed(1));
        for (number, has_vm) in numbers.into_iter().zip([false, true]) {
            let vmm = world.vmms.get_mut(&number).unwrap();
            (vmm.has_vm, vmm.transfer) = (has_vm, MigrationProgress::Active);
            vmm.memory = has_vm.then(|| memory_use("stalled", &[]));
        }
        let victim = world.vmms.get_mut(&numbers[side]).unwrap();
        (victim.has_vm, victim.has_died, world.is_cut_off[victim.host]) = (false, true, is_cut_off);
        world.run(200);
        let vm = world.vm(1);
        assert_eq!((vm.state, vm.restarts), (VmState::Running, 1), "side {side}: {vm:?}");
    }
}

#[test]
fn an_overloaded_host_is_rebalanced_automatically_and_the_result_is_stable() {
    let mut rng = fastrand::Rng::with_seed(2);
    let mut world = World::new(&mut rng);
    let hosts = |world: &World| {
        Vec::from_iter(world.rack.describe_vms(&admin()).into_iter().map(|vm| vm.host))
    };
    while hosts(&world) != vec![Some(name("brick", 0)); VMS] {
        (0..VMS).for_each(|vm| {
            _ = world.rack.migrate(&admin(), &name("vm", vm), Some(&name("brick", 0)))
        });
        world.step(&mut rng);
    }
    world.rack.settings.rebalance_above = Some(0.8);
    let [balanced, later] = [(); 2].map(|()| {
        (0..600).for_each(|_| world.step(&mut rng));
        hosts(&world)
    });
    assert!(
        BTreeSet::from_iter(&balanced).len() == HOSTS && later == balanced,
        "{balanced:?}, {later:?}"
    );
}

#[test]
fn an_nbd_export_has_one_writer_in_the_rack_however_its_url_is_spelled() {
    let mut rack = World::new(&mut fastrand::Rng::with_seed(0)).rack;
    let mut create = |name: &str, path: &str, read_only: bool| {
        let disks = json!([{ "path": path, "read_only": read_only }]);
        let spec = json!({ "name": name, "kernel": "k", "guaranteed_mib": 16, "disks": disks, "replicas": 1 });
        rack.create(&admin(), from_value(spec).unwrap())
    };
    create("first", "nbd://store/a", false).unwrap();
    let result = create("second", "nbd://STORE:10809/%61", false);
    assert!(
        matches!(result, Err(RequestError::Conflict(cause)) if cause.contains("first writes to"))
    );
    create("reader", "nbd://store/a", true).unwrap();
    create("other", "nbd://store/b", false).unwrap();
}

fn load_fixture(json: &str) -> BTreeMap<String, String> {
    let fixture: BTreeMap<String, serde_json::Value> = serde_json::from_str(json).unwrap();
    fixture.into_iter().map(|(key, value)| (key, value.to_string())).collect()
}

#[test]
fn a_version_2_store_loads_completely() {
    let (mut rack, web) =
        (new_leader(&load_fixture(include_str!("../../fixtures/v2.json"))), "web".parse().unwrap());
    let Vm { spec, run: Some(run), home: Some(_), .. } = &rack.records.vms[&web] else {
        panic!("it runs")
    };
    assert!(run.is_paused && run.can_be_taken_over() && spec.disks[0].private);
    assert_eq!(spec.user_data.as_deref(), Some("#cloud-config\nhostname: x\n"));
    let [group] = &rack.describe_groups(&admin())[..] else { panic!("there is one group") };
    assert_eq!(
        (group.members.len(), group.spec.connections, group.host.as_deref()),
        (1, Some(5), Some("c1"))
    );
    assert_eq!((rack.describe_networks()[0].used, rack.records.jobs.len()), (3, 1));
    assert_eq!(rack.describe_checkpoints(&admin())[0].holdings[0].segments, 1);
    assert!(rack.read_console(&admin(), &web, 0).unwrap().bytes.starts_with(b"probe ready"));
}

#[test]
fn a_version_1_store_loads_completely_and_a_later_version_is_refused() {
    let mut stored = load_fixture(include_str!("../../fixtures/v1.json"));
    let rack = new_leader(&stored);
    let caller = rack.authenticate("secret").unwrap();
    let [vm] = &rack.describe_vms(&caller)[..] else { panic!("there is one VM") };
    assert_eq!(
        (vm.state, vm.destination.as_deref(), vm.spec.disks.len()),
        (VmState::Migrating, Some("c2"), 1)
    );
    assert_eq!(rack.plans()[&name("m", 1)].desired.grants, BTreeMap::from([("web.2".into(), 0)]));
    assert_eq!(
        [
            rack.describe_bricks().len(),
            rack.events(&caller, None, None).len(),
            rack.audit_log().len()
        ],
        [3, 1, 1]
    );
    assert_eq!(rack.describe_projects(&caller)[0].limits.memory_mib, Some(4096));

    stored.insert("head".into(), r#"{"version":3}"#.into());
    assert!(Records::load(&stored).err().unwrap().to_string().contains("version 3"));
}
