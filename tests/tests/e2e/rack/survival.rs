//! Checkpoints, clones, backups and protection in a rack whose VMs have users of their own.

use std::fs;
use std::time::Instant;

use nix::sys::signal::Signal;
use rack::{BrickState, CheckpointState, CheckpointView, GroupView, VmState};
use tests::{
    TestRack, TestResult, assert_refused, eventually, in_sandbox_as_root, running_vm_id, sh, size,
};

use super::{IDLE_PROBE, ask, start_rack, start_trays, wait_until_empty};

/// An address in the probe's RAM that `verify` does not check, for marks that a boot would lose.
const MARKED: u64 = 0x9_0000;

/// Leaves `value` in the RAM and on the disk of the VM `name`.
fn mark(rack: &TestRack, name: &str, value: u64) -> TestResult {
    ask(rack, name, &format!("stamp {MARKED} 1 {value}"))?;
    ask(rack, name, &format!("disk 1 {value}")).map(drop)
}

/// Asserts that the VM `name` has the [`mark`] of `value`, and no wrong page.
fn assert_marked(rack: &TestRack, name: &str, value: u64) -> TestResult {
    assert_eq!(ask(rack, name, &format!("stamped {MARKED} 1 {value}"))?, "1", "{name}");
    assert_eq!(ask(rack, name, "disk 1 0")?, format!("0 {value}"), "{name}");
    ask(rack, name, "verify").map(drop)
}

/// Waits until the checkpoint `saved` is whole on two bricks other than `avoided`, and returns one.
fn wait_for_replicas(rack: &TestRack, avoided: &str) -> TestResult<String> {
    let view = || TestResult::Ok(rack.admin()?.get::<CheckpointView>("/v1/checkpoints/saved")?);
    let waited = eventually("the checkpoint has its replicas", || {
        let CheckpointView { state, holdings, .. } = view()?;
        let others = holdings.iter().filter(|holding| &*holding.brick != avoided);
        Ok(state == CheckpointState::Ready && others.count() == 2)
    });
    waited.map_err(|error| format!("{error}: {:?}", view()))?;
    Ok(view()?.holdings[0].brick.to_string())
}

#[test]
fn clones_and_restored_backups_have_the_checkpoint_s_memory_and_disk_and_then_their_own()
-> TestResult {
    in_sandbox_as_root(|testbed| {
        sh("ip link add guests up type bridge")?;
        let rack = start_rack(testbed, 2, "--bridge guests")?;
        rack.run("network set guests --first 10.0.0.2 --last 10.0.0.9 --default")?;
        fs::write(rack.folder.join("images/shared/base"), [1; 1 << 20])?;
        rack.run(&format!("create a {IDLE_PROBE} --image shared/base"))?;
        mark(&rack, "a", 1)?;
        rack.run("checkpoint create a saved")?;
        mark(&rack, "a", 2)?;
        assert!(rack.run("clone saved b")?.ends_with("at 10.0.0.3\n"));
        assert_marked(&rack, "b", 1)?;
        mark(&rack, "b", 3)?;
        rack.run("migrate a").and(rack.run("migrate b"))?;
        assert_marked(&rack, "a", 2)?;

        rack.run("backup saved default/backup")?;
        assert_refused(rack.run("backup saved default/backup"), &["exists already"]);
        rack.run("delete a").and(rack.run("checkpoint delete saved"))?;
        assert_marked(&rack, "b", 3)?;
        rack.run("checkpoint create b second").and(rack.run("clone second c"))?;
        rack.run("delete b").and(rack.run("checkpoint delete second"))?;
        assert_marked(&rack, "c", 3)?;
        rack.run("reboot --force c")?;
        assert_eq!(ask(&rack, "c", "disk 1 0")?, "0 3");
        rack.run("delete c")?;
        wait_until_empty(&rack)?;

        // The project's operators could have written any of this.
        assert_refused(rack.run("restore default/backup a"), &["may not use the bridge guests"]);
        rack.run("project set default --bridge guests")?;
        let backup = fs::read(rack.folder.join("images/default/backup"))?;
        fs::write(rack.folder.join("images/default/cut"), &backup[..backup.len() / 2])?;
        assert_refused(rack.run("restore default/cut a"), &["cut short"]);
        assert_refused(rack.run("restore shared/probe a"), &["not a backup"]);
        sh(&format!(
            r#"cd {}; mkdir parts; tar -xf images/default/backup -C parts; cd parts
            sed -i 's/"disks":\[[^]]*]/"disks":[]/' backup.json; sha256sum backup.json state disk0.qcow2 >SHA256SUMS
            tar -cf ../images/default/edited backup.json state memory disk0.qcow2 SHA256SUMS"#,
            rack.folder.display()
        ))?;
        assert_refused(
            rack.run("restore default/edited a"),
            &["\"disk0\", which no override names"],
        );
        assert!(rack.run("restore default/backup a")?.ends_with("at 10.0.0.2\n"));
        assert_marked(&rack, "a", 1)?;
        rack.run("delete a")?;
        let find = format!("find {}/images/.rack -type f", rack.folder.display());
        eventually("no file is left", || Ok(sh(&find)?.is_empty()))
    })
}

#[test]
fn a_checkpoint_counts_against_its_quota_and_is_drained_and_repaired() -> TestResult {
    in_sandbox_as_root(|testbed| {
        let mut rack = start_rack(testbed, 3, "")?;
        rack.run("project set default --memory 40M")?;
        rack.run(&format!("create a {IDLE_PROBE} --disk-size 1M"))?;
        mark(&rack, "a", 1)?;
        rack.run("checkpoint create a saved")?;
        assert_refused(rack.run("checkpoint create a"), &["out of quota"]);
        assert_refused(rack.run("clone saved b"), &["out of quota"]);
        rack.run("delete a")?;

        let drained = wait_for_replicas(&rack, "")?;
        rack.run(&format!("drain {drained}"))?;
        let victim = wait_for_replicas(&rack, &drained)?;
        rack.run(&format!("activate {drained}"))?;
        rack.processes.remove(&victim);
        rack.wait_for_brick(&victim, BrickState::Silent)?;
        wait_for_replicas(&rack, &victim)?;
        rack.run("clone saved b")?;
        assert_marked(&rack, "b", 1)
    })
}

/// The probe has no network stack, so `rack::services` shows a group that serves.
#[test]
fn a_group_spreads_its_members_replaces_those_that_do_not_answer_and_outlives_its_balancer_s_host()
-> TestResult {
    in_sandbox_as_root(|testbed| {
        sh("ip link add guests up type bridge; ip addr add 10.0.0.1/24 dev guests")?;
        let mut rack = start_rack(testbed, 2, "--bridge guests")?;
        rack.run("network set guests --first 10.0.0.2 --last 10.0.0.99 --default")?;
        rack.run(&format!("create a {IDLE_PROBE} --replicas 1"))?;
        rack.run("checkpoint create a saved").and(rack.run("delete a"))?;
        rack.run(
            "group create site --checkpoint saved --port 80 --health-check /ok --min 2 --no-wait",
        )?;
        assert_refused(rack.run("checkpoint delete saved"), &["site"]);
        eventually("each host has a member", || {
            let hosts = Vec::from_iter(rack.vms()?.into_iter().filter_map(|vm| vm.host));
            Ok(matches!(&hosts[..], [first, second] if first != second))
        })?;
        let first = rack.vms()?[0].spec.name.clone();
        eventually("the cause is shown", || {
            Ok(rack.run("group show site")?.contains("GET /ok on port 80"))
        })?;
        eventually("a member is replaced", || Ok(rack.vm(&first).is_err()))?;

        let answers = |rack: &TestRack| {
            rack.curl("--max-time 2 http://10.0.0.2/").is_ok_and(|page| page.contains("503"))
        };
        assert!(answers(&rack));
        let host =
            rack.admin()?.get::<GroupView>("/v1/groups/site")?.host.ok_or("it has no balancer")?;
        rack.signal_host(&host, Signal::SIGKILL)?;
        eventually("another host has the address", || Ok(answers(&rack)))?;
        rack.restart(&host)?;
        rack.run("group delete site").and(rack.run("checkpoint delete saved"))?;
        wait_until_empty(&rack)?;
        eventually("no link is left", || Ok(sh("ip link show master guests")?.is_empty()))
    })
}

/// Waits until the protected VM `name` has a checkpoint that was begun after this call.
fn wait_for_checkpoint(rack: &TestRack, name: &str) -> TestResult {
    let vmm = rest::Client::new(rack.vmm_folder(&rack.vm(name)?)?.join("api"));
    let taken = || {
        vmm.get::<vmm::ScheduleReport>("/checkpoint/schedule")
            .map_or(0, |report| report.checkpoints)
    };
    let before = taken();
    eventually("a checkpoint has been taken", || Ok(taken() > before + 1))?;
    rack.wait_for_vm(name, |vm| vm.checkpoint_age_ms.is_some()).map(drop)
}

#[test]
fn a_protected_vm_resumes_on_another_host_when_its_own_dies_or_freezes() -> TestResult {
    in_sandbox_as_root(|testbed| {
        let mut rack = TestRack::new(testbed)?;
        rack.start_controller("127.0.0.1", "")?;
        start_trays(&mut rack, 3, "")?;
        // The time of a take-over is printed, which grows with the data on the disk.
        let disk_mib = std::env::var("BRICKVM_DISK_MIB").map_or(Ok(1), |text| text.parse())?;
        fs::write(rack.folder.join("images/disk"), vec![1; disk_mib << 20])?;
        rack.run(&format!("create a {IDLE_PROBE} --disk disk --protect"))?;
        for round in 1..=size(2, 5) {
            mark(&rack, "a", round)?;
            if round % 4 == 2 {
                rack.run("migrate a")?;
            }
            wait_for_checkpoint(&rack, "a")?;
            let (before, is_frozen) = (rack.vm("a")?, round % 2 == 0);
            let (host, start) = (before.host.as_deref().unwrap_or_default(), Instant::now());
            rack.signal_host(host, if is_frozen { Signal::SIGSTOP } else { Signal::SIGKILL })?;
            let after =
                rack.wait_for_vm("a", |vm| vm.state == VmState::Running && vm.host != before.host)?;
            println!("taken over after {:.1?}", start.elapsed());
            assert_eq!((after.take_overs, after.restarts), (round, 0));
            if is_frozen {
                rack.signal_host(host, Signal::SIGCONT)?;
            } else {
                rack.restart(host)?;
            }
            let old = rack.vmm_folder(&before)?;
            eventually("the old VMM is gone", || {
                Ok(running_vm_id(&old).is_none() && !old.exists())
            })?;
            assert_marked(&rack, "a", round)?;
        }
        mark(&rack, "a", 99)?;
        rack.run("delete a")?;
        assert_eq!(fs::read(rack.folder.join("images/disk"))?[512], 99);
        wait_until_empty(&rack)
    })
}
