//! Day-to-day operation of a rack. The main suite runs once with the embedded store, and once with
//! etcd.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::thread;
use std::time::Duration;

use harness::Testbed;
use nix::sys::signal::Signal;
use rack::{BrickState, BrickView, VmState};
use serde_json::{Value, json};
use tests::{TestRack, TestResult, assert_refused, eventually, in_sandbox, running_vm_id, sh};

use super::{PROBE, start_rack, start_trays, wait_until_empty};

/// Starts a rack of two trays, whose power command only logs its arguments to the file `switched`.
fn start(testbed: Testbed, has_etcd: bool) -> TestResult<TestRack> {
    let mut rack = TestRack::new(testbed)?;
    let (store, power) =
        (if has_etcd { rack.start_etcd(1)? } else { String::new() }, rack.folder.join("power"));
    fs::write(&power, "#!/bin/sh\necho \"$@\" >>switched\n")?;
    fs::set_permissions(&power, Permissions::from_mode(0o700))?;
    rack.start_controller("127.0.0.1", &format!("{store} --timeout 4s --power-command ./power"))?;
    start_trays(&mut rack, 2, "")?;
    Ok(rack)
}

/// Checks that a VM that cannot be placed or booted is refused with the cause.
fn check_refusals(rack: &TestRack) {
    for (options, cause) in [
        ("--memory 16M --cpus 5", "out of vCPUs: it needs 5, and no compute brick has more than 4"),
        ("--memory 3G --replicas 1", "out of pooled memory: it needs 3072 MiB"),
        ("--memory 1100M", "2 replicas, and --replicas 1 asks for one"),
        ("--memory 16M --replicas 3", "out of trays"),
        ("--memory 1G --cache 2G", "out of host memory"),
        ("--memory 16M --bridge none", "bridges none"),
        ("--memory 16M --max-memory 8M", "max_mib must be at least"),
    ] {
        assert_refused(rack.run(&format!("create x --kernel shared/probe {options}")), &[cause]);
    }
    assert_refused(
        rack.run("create x --kernel shared/gone --memory 16M"),
        &["cannot start", "shared/gone"],
    );
    assert_eq!(rack.run("list --json").as_deref(), Ok("[]\n"), "the name is free again");
}

/// Checks that the VM `a` outlives its controller and its agent, is restarted when its VMM dies,
/// and stays stopped when its guest powers off.
fn check_restarts(rack: &mut TestRack) -> TestResult {
    let before = rack.vm("a")?;
    let (host, vmm_folder) =
        (before.host.as_deref().unwrap_or_default(), rack.vmm_folder(&before)?);
    rack.processes.remove("controller1");
    rack.processes.remove(host);
    assert!(running_vm_id(&vmm_folder).is_some());
    rack.restart("controller1")?;
    rack.restart(host)?;
    eventually("the controller leads again", || Ok(rack.leader().is_ok()))?;
    let after = rack.wait_for_vm("a", |vm| {
        vm.state == VmState::Running && vm.faults_per_s > 0.0 && vm.fault_us > 0.0
    })?;
    assert_eq!((after.vmm, after.restarts), (before.vmm, 0));

    // The new agent must notice the death of a VMM that is not its child.
    sh(&format!("kill -9 $(cat {}/pid)", vmm_folder.display()))?;
    let after = rack.wait_for_vm("a", |vm| vm.state == VmState::Running && vm.restarts == 1)?;
    fs::write(rack.vmm_folder(&after)?.join("input"), "\npoweroff\n")?;
    assert_eq!(
        rack.wait_for_state("a", VmState::Stopped)?.cause.as_deref(),
        Some("it has powered off")
    );
    rack.run("resize a --memory 24M")?;
    rack.run("start a")?;
    Ok(())
}

/// Checks that `rebalance` spreads load, and that `consolidate` powers bricks off until a VM needs
/// them.
fn check_rebalance_and_consolidate(rack: &mut TestRack) -> TestResult {
    // Two guests that keep a core busy each, in their caches.
    for name in ["busy1", "busy2"] {
        rack.run(&format!(
            "create {name} --kernel shared/probe --memory 8M --cache 16M --replicas 1"
        ))?;
    }
    for name in ["a", "busy1", "busy2"] {
        if rack.vm(name)?.host.as_deref() != Some("c1") {
            assert_eq!(
                rack.run(&format!("migrate {name} --to c1"))?,
                format!("{name} runs on c1\n")
            );
        }
    }
    eventually("the load is seen", || Ok(rack.run("rebalance")?.contains("moves from c1 to c2")))?;
    eventually("the VMs have moved", || {
        Ok(rack.vms()?.iter().all(|vm| vm.state == VmState::Running))
    })?;
    assert!(rack.vms()?.iter().any(|vm| vm.host.as_deref() == Some("c2")));
    rack.run("delete busy1")?;
    rack.run("delete busy2")?;

    let powered_off = rack.run("consolidate")?;
    let powered_off = Vec::from_iter(powered_off.lines().map(|line| &line[..2]));
    assert!(matches!(powered_off[..], ["c1" | "c2", "m1" | "m2"]), "{powered_off:?}");
    for name in &powered_off {
        rack.wait_for_brick(name, BrickState::Off)?;
        rack.processes.remove(*name);
    }
    assert_refused(rack.run(&format!("create huge {PROBE} --memory 3G")), &["out of"]);
    assert!(!rack.run("bricks")?.contains("powering_on"), "a VM that can never fit wakes no brick");
    // This VM needs both of the bricks that are off.
    rack.run(&format!("create large {PROBE} --memory 1G --cpus 4 --replicas 1 --no-wait"))?;
    for name in &powered_off {
        eventually("the brick is powered on", || {
            Ok(fs::read_to_string(rack.folder.join("switched"))?.contains(&format!("on {name}")))
        })?;
        assert_eq!(rack.vm("large")?.state, VmState::Pending);
        rack.restart(name)?;
    }
    assert_eq!(
        rack.wait_for_state("large", VmState::Running)?
            .holdings
            .iter()
            .map(|holding| holding.segments)
            .sum::<usize>(),
        8
    );
    rack.run("delete large")?;
    rack.verify("a")
}

/// Checks that a VM with a disk is restarted only once its silent host, which could still write to
/// the disk, has been powered off.
fn check_failover_with_a_disk(rack: &mut TestRack) -> TestResult {
    fs::write(rack.folder.join("images/disk"), [0; 4096])?;
    let host = if rack.vm("a")?.host.as_deref() == Some("c1") { "c2" } else { "c1" };
    let mut pids = Vec::new();
    for (name, options) in [("writer", "--disk disk"), ("once", "--restart never")] {
        rack.run(&format!("create {name} {PROBE} --memory 16M {options}"))?;
        if rack.vm(name)?.host.as_deref() != Some(host) {
            rack.run(&format!("migrate {name} --to {host}"))?;
        }
        pids.push(
            fs::read_to_string(rack.vmm_folder(&rack.vm(name)?)?.join("pid"))?.trim().to_owned(),
        );
    }
    fs::remove_file(rack.folder.join("switched"))?;
    rack.processes.remove(host);
    sh(&format!("kill -9 {}", pids.join(" ")))?;
    rack.wait_for_vm("writer", |vm| vm.state == VmState::Running && vm.restarts == 1)?;
    assert_eq!(fs::read_to_string(rack.folder.join("switched"))?, format!("off {host}\n"));
    assert_eq!(
        rack.wait_for_state("once", VmState::Failed)?.cause,
        Some(format!("it was lost with {host}"))
    );
    rack.run(&format!("power-on {host} --no-wait"))?;
    rack.restart(host)?;
    rack.wait_for_brick(host, BrickState::Up)?;
    Ok(rack.run("delete writer").and(rack.run("delete once")).map(drop)?)
}

/// Checks that the VMs of a project share its quota of memory and vCPUs.
fn check_quota(rack: &TestRack) -> TestResult {
    rack.run("project set small --memory 1G --cpus 2")?;
    let create = |name, memory| {
        rack.run(&format!(
            "create {name} {PROBE} --project small --memory {memory} --max-memory 2G --replicas 1"
        ))
    };
    create("one", "16M")?;
    rack.wait_for_vm("one", |vm| vm.allowed_mib == 1024)?;
    assert_refused(create("two", "1G"), &["out of quota: it needs 1024 MiB", "1008 left"]);
    create("two", "16M")?;
    assert_refused(create("three", "16M"), &["out of quota: it needs 1 vCPUs"]);
    assert_refused(rack.run("resize two 2G"), &["out of quota"]);
    rack.run("resize two 900M --no-wait")?;
    for (name, max) in [("one", 124), ("two", 900)] {
        let vmm = rest::Client::new(rack.vmm_folder(&rack.vm(name)?)?.join("api"));
        eventually("the VMM has its share of the quota", || {
            Ok(vmm.get::<Value>("/elastic-memory")?["max_mib"] == max)
        })?;
    }
    Ok(rack.run("delete one").and(rack.run("delete two")).map(drop)?)
}

/// Runs all of the checks above on one rack, and then removes a brick.
fn suite(testbed: Testbed, has_etcd: bool) -> TestResult {
    let mut rack = start(testbed, has_etcd)?;
    check_refusals(&rack);
    rack.run(&format!("create a {PROBE} --memory 16M --replicas 1"))?;
    let vm = rack.wait_for_vm("a", |vm| !vm.holdings.is_empty())?;
    assert_eq!(
        vm.host.as_ref().map(|host| &host[1..]),
        Some(&vm.holdings[0].brick[1..]),
        "they share a tray"
    );
    assert!(rack.run("list")?.contains("running") && rack.run("show a")?.contains("1 on m"));

    // A brick of a rack lends to nobody else.
    let mut testbed = tests::testbed()?;
    testbed.env.push(("BRICKVM_TLS", rack.folder.clone().into()));
    let stranger = testbed.spawn_probe_vm(16, &[&"tcp://127.0.0.1:7001".parse()?], 8);
    assert_refused(stranger.map(drop), &["0 MiB free"]);
    check_restarts(&mut rack)?;
    check_rebalance_and_consolidate(&mut rack)?;
    check_failover_with_a_disk(&mut rack)?;
    check_quota(&rack)?;

    assert_eq!(rack.run("drain m1")?, "m1 is drained\n");
    assert_refused(rack.run("remove m1"), &["still runs"]);
    rack.processes.remove("m1");
    rack.wait_for_brick("m1", BrickState::Silent)?;
    rack.run("declare-dead m1")?;
    rack.run("remove m1")?;
    rack.verify("a")?;
    rack.run("delete a")?;
    assert_eq!(rack.admin()?.get::<Vec<BrickView>>("/v1/bricks")?.len(), 3);
    wait_until_empty(&rack)
}

#[test]
fn the_suite_passes_with_the_embedded_store() -> TestResult {
    in_sandbox(|testbed| suite(testbed, false))
}

#[test]
fn the_suite_passes_with_etcd() -> TestResult {
    in_sandbox(|testbed| suite(testbed, true))
}

#[test]
fn a_memory_brick_restarts_with_its_copies_and_stops_once_they_have_moved() -> TestResult {
    in_sandbox(|testbed| {
        let mut rack = start_rack(testbed, 3, "")?;
        rack.run(&format!("create a {PROBE} --memory 16M --replicas 1"))?;
        rack.run(&format!("create b {PROBE} --memory 16M"))?;
        rack.wait_for_vm("b", |vm| vm.holdings.len() == 2)?;
        let name =
            rack.wait_for_vm("a", |vm| !vm.holdings.is_empty())?.holdings[0].brick.to_string();

        let brick = rack.processes.get_mut(&name).ok_or("there is no such process")?;
        brick.signal(Signal::SIGUSR2);
        eventually("the new process has joined", || {
            Ok(brick.log().matches("is in the rack").count() > 1)
        })?;
        assert!(brick.terminate()?.success() && !brick.log().contains("ends with this brick"));
        for vm in ["a", "b"] {
            rack.verify(vm)?;
            assert_eq!(rack.vm(vm)?.restarts, 0);
        }
        rack.wait_for_brick(&name, BrickState::Silent)?;
        rack.restart(&name)?;
        rack.wait_for_brick(&name, BrickState::Up)
    })
}

#[test]
fn a_vm_that_is_paused_for_a_full_disk_is_shown_with_the_drive_and_the_cause() -> TestResult {
    in_sandbox(|testbed| {
        let mut rack = TestRack::new(testbed)?;
        sh("mkdir /run/small; mount -t tmpfs -o size=1M tmpfs /run/small; cd /run/small
            truncate -s 8M disk; ! cat /dev/zero >filler")?;
        rack.start_controller("127.0.0.1", "--timeout 4s")?;
        start_trays(&mut rack, 1, "")?;
        let probe = "--kernel shared/probe --cmdline ';disk 1 7;halt;' --memory 16M --replicas 1";
        rack.run(&format!("create a {probe} --disk /run/small/disk"))?;
        eventually("the cause is shown", || {
            Ok(rack.run("show a")?.contains("drive disk0 is stalled: No space left"))
        })?;
        fs::remove_file("/run/small/filler")?;
        rack.wait_for_vm("a", |vm| vm.cause.is_none() && vm.restarts == 0).map(drop)
    })
}

#[test]
fn a_vm_boots_with_the_baseline_of_the_rack_s_hosts() -> TestResult {
    in_sandbox(|testbed| {
        let rack = start_rack(testbed, 1, "")?;
        rack.run("create a --kernel shared/probe --cmdline halt --memory 16M --replicas 1")?;
        let vm = rack.wait_for_state("a", VmState::Running)?;
        let machine: Value =
            rest::Client::new(rack.vmm_folder(&vm)?.join("api")).get("/machine-config")?;
        assert_eq!(machine["cpu_baseline"], json!(vmm::host_cpu_features()?));
        Ok(())
    })
}

#[test]
fn a_leader_that_wakes_up_deposed_changes_nothing() -> TestResult {
    in_sandbox(|testbed| {
        let mut rack = TestRack::new(testbed)?;
        let options = rack.start_etcd(1)? + " --timeout 4s";
        rack.start_controller("127.0.0.1", &options)?;
        rack.start_controller("127.0.0.1", &options)?;
        let projects =
            |rack: &TestRack| rack.run("project list").map(|text| text.lines().count() - 1);
        for round in 1..=tests::size(2, 20) {
            let old = rack.leader()?;
            let url = &rack.urls[usize::from(old == "controller2")];
            // The connection is opened now, so that the request is the first thing that the old
            // leader sees when it wakes up.
            let mut client = rack.client(std::slice::from_ref(url), "admin.token")?;
            client.get::<Value>("/v1/token")?;
            client.set_timeout(Duration::from_secs(2));
            rack.signal(&old, Signal::SIGSTOP)?;
            eventually("the other leads", || Ok(rack.leader().is_ok()))?;
            let late = thread::spawn(move || client.put::<()>("/v1/projects/late", json!({})));
            thread::sleep(Duration::from_millis(200));
            rack.signal(&old, Signal::SIGCONT)?;
            rack.run(&format!("project set p{round}"))?;
            assert_refused(
                late.join().expect("the thread does not panic"),
                &["no controller answers"],
            );
            assert_eq!(projects(&rack)?, 1 + round);
        }
        // Only a new leader reads the store again.
        rack.restart(&rack.leader()?)?;
        assert!(!rack.run("project list")?.contains("late"));
        Ok(())
    })
}
