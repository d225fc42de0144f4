//! Taking checkpoints of the probe, and starting clones from them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};

use harness::{Process, Transport};
use images::{MemRequest, MemResponse, Probe};
use tests::{assert_intact, assert_refused, size, testbed};
use vmm::Mode;

use super::*;
use crate::snapshots::SnapshotFiles;

const HOTPLUG_BASE: u64 = 4 << 30;

#[test]
fn a_clone_is_checkpointed_cloned_and_migrated_and_all_can_end_in_any_order() -> TestResult {
    let testbed = testbed()?;
    let bricks =
        [testbed.spawn_brick(Transport::Unix, 1024)?, testbed.spawn_brick(Transport::Tcp, 1024)?];
    for (seed, urls) in [
        (1, vec![&bricks[0].url]),
        (2, vec![&bricks[1].url]),
        (3, vec![&bricks[0].url, &bricks[1].url]),
    ] {
        let paths = ["parent", "child"].map(|name| testbed.unique_path(name));
        let parent = busy_guest(&testbed, &urls)?;
        create(&parent, &paths[0])?;
        assert_eq!(fs::metadata(&paths[0])?.permissions().mode() & 0o777, 0o600);
        let source = spawn_clone(&testbed, &paths[0])?;
        let child = testbed.spawn_vmm()?;
        source.migrate(&child.listen()?, Mode::Handoff)?;
        create(&child, &paths[1])?;
        let mut vms = [parent, child, spawn_clone(&testbed, &paths[1])?].map(Some);

        let mut order = [0, 1, 2, 3, 4];
        fastrand::Rng::with_seed(seed).shuffle(&mut order);
        for index in order {
            if let Some(mut vm) = vms.get_mut(index).and_then(Option::take) {
                assert_intact(&mut vm)?;
                end(vm)?;
            } else {
                let mut clone = spawn_clone(&testbed, &paths[index - 3])?;
                tool(&testbed, "delete", &paths[index - 3], "")?;
                assert_intact(&mut clone)?;
                end(clone)?;
            }
        }
        wait_until_empty(&bricks)?;
        assert!(paths.iter().all(|path| !path.exists()));
    }
    Ok(())
}

#[test]
fn clones_share_unchanged_pages_start_warm_and_see_no_later_write() -> TestResult {
    let (testbed, address, pages) = (testbed()?, 16 << 20, 4096);
    let (brick, path) =
        (testbed.spawn_brick(Transport::Tcp, 1024)?, testbed.unique_path("checkpoint"));
    let mut parent = testbed.spawn_probe_vm(128, &[&brick.url], 64)?;
    parent.probe().stamp(address, pages, 1)?;
    create(&parent, &path)?;
    parent.probe().stamp(address, pages, 2)?;
    let stored = brick.status()?.sealed_bytes;

    let mut clones = [spawn_clone(&testbed, &path)?, spawn_clone(&testbed, &path)?];
    eventually("the clone is warm", || {
        Ok(clones[0].memory_report()?.pages_fetched as u64 >= pages)
    })?;
    clones[1].probe().stamp(address, 10, 3)?;
    create(&clones[1], &testbed.unique_path("checkpoint"))?;
    let status = brick.status()?;
    assert!(status.sealed_bytes < stored + (1 << 20), "{status:?}");
    assert_eq!(clones[0].probe().count_stamped(address, pages, 1)?, pages);
    assert_eq!(clones[1].probe().count_stamped(address, pages, 1)?, pages - 10);
    assert_eq!(parent.probe().count_stamped(address, pages, 2)?, pages);
    Ok(())
}

#[test]
fn a_checkpoint_has_the_segments_that_were_plugged_and_is_exported_with_them() -> TestResult {
    let testbed = testbed()?;
    let (brick, path) =
        (testbed.spawn_brick(Transport::Tcp, 1024)?, testbed.unique_path("checkpoint"));
    let mut vm = testbed.spawn_vmm()?;
    vm.api.put("/hotplug/memory", json!({ "total_size_mib": 512 }))?;
    vm.boot_probe(&testbed, 33, &[&brick.url], 8)?;
    vm.probe().mem(MemRequest::State, HOTPLUG_BASE, 1)?;
    vm.api.patch("/hotplug/memory", json!({ "requested_size_mib": 512 }))?;
    vm.probe().fill()?;
    let [first, third] = [0, 2].map(|segment| HOTPLUG_BASE + segment * (128 << 20));
    assert_eq!(vm.probe().mem(MemRequest::Plug, third, 2)?, MemResponse::Ack);
    vm.probe().stamp(third, 1024, 5)?;
    create(&vm, &path)?;
    assert_eq!(vm.probe().mem(MemRequest::Unplug, third, 2)?, MemResponse::Ack);

    let (folder, restored) = (testbed.unique_path("backup"), testbed.spawn_vmm()?);
    tool(&testbed, "export", &path, &folder.display().to_string())?;
    SnapshotFiles { state: folder.join("state"), memory: folder.join("memory") }.load(&restored)?;
    for mut copy in [spawn_clone(&testbed, &path)?, restored] {
        assert_eq!(copy.probe().count_stamped(third, 1024, 5)?, 1024);
        assert_eq!(copy.probe().mem(MemRequest::Plug, first, 1)?, MemResponse::Ack);
        assert_eq!(copy.probe().count_stamped(first, 512, 0)?, 512);
        copy.probe().verify()?;
    }
    Ok(())
}

#[test]
fn the_command_line_takes_lists_shows_runs_and_deletes_a_checkpoint_of_a_private_brick()
-> TestResult {
    let testbed = testbed()?;
    let (mut run, path) = (testbed.command(), testbed.unique_path("checkpoint"));
    run.args([
        "run",
        "--id",
        "web",
        "--memory",
        "32M",
        "--cache",
        "8M",
        "--cmdline",
        "",
        "--kernel",
    ]);
    let mut vm = testbed.spawn_vmm_with(run.arg(testbed.probe_kernel()))?;
    vm.probe().wait_until_ready()?;
    vm.probe().fill()?;
    let (socket, url) = (
        format!("--api-sock {}", vm.socket.display()),
        vm.memory_report()?.settings.bricks.remove(0),
    );
    tool(&testbed, "create", &path, &socket)?;
    assert!(
        tool(&testbed, "schedule", &path, &format!("--every 50ms {socket}"))?
            .contains("every 50ms")
    );
    brickvm(&testbed, &format!("checkpoint schedule --stop {socket}"))?;
    end(vm)?;

    let shown: Value = serde_json::from_str(&tool(&testbed, "show", &path, "--json")?)?;
    assert!(
        shown["memory_mib"] == 32 && shown["stored_bytes"].as_u64() > Some(20 << 20),
        "{shown}"
    );
    let (id, listed) = (
        shown["id"].as_str().ok_or("no id")?,
        brickvm(&testbed, &format!("checkpoint list {url}"))?,
    );
    assert!(listed.contains(id) && listed.contains("web"), "{listed}");
    assert!(tool(&testbed, "show", &path, "")?.contains(id));
    let (mut clone, mut console) = Process::spawn(
        &testbed,
        "clone",
        testbed.command().args(["run", "--checkpoint"]).arg(&path),
    )?;
    Probe(&mut console).verify()?;
    tool(&testbed, "delete", &path, "")?;
    assert!(clone.terminate()?.success());
    eventually("the private brick exits", || {
        Ok(brickvm(&testbed, &format!("brick list {url}")).is_err())
    })
}

#[test]
fn what_cannot_be_done_is_refused_with_its_cause_and_changes_nothing() -> TestResult {
    let testbed = testbed()?;
    let (brick, folder) = (testbed.spawn_brick(Transport::Unix, 384)?, new_folder(&testbed)?);
    let path = folder.join("checkpoint");
    assert_refused(create(&testbed.spawn_probe_vm(16, &[], 0)?, &path), &["paged", "local"]);
    let mut direct = testbed.spawn_vmm()?;
    direct.api.put("/remote-memory", json!({ "bricks": [brick.url], "access": "direct" }))?;
    direct.boot_probe(&testbed, 16, &[], 0)?;
    assert_refused(create(&direct, &path), &["mapped directly"]);
    end(direct)?;
    let small = testbed.spawn_brick(Transport::Tcp, 128)?;
    let mut cramped = busy_guest(&testbed, &[&small.url])?;
    assert_refused(create(&cramped, &path), &["no room for the checkpoint"]);
    assert_intact(&mut cramped)?;
    assert_eq!(fs::read_dir(&folder)?.count(), 0);

    let (vm, idle) = (testbed.spawn_probe_vm(16, &[&brick.url], 8)?, testbed.spawn_vmm()?);
    assert_refused(create(&vm, &folder.join("missing/checkpoint")), &["No such file"]);
    assert_refused(create(&vm, testbed.probe_kernel()), &["not the file of a brickvm checkpoint"]);
    let (not_text, link) = (folder.join(OsStr::from_bytes(b"\xff")), testbed.unique_path("link"));
    fs::create_dir(&not_text).and_then(|()| symlink(&not_text, &link))?;
    assert_refused(create(&vm, &link.join("checkpoint")), &["not UTF-8"]);
    assert_refused(put_schedule(&vm, &path, 0), &["interval_ms"]);
    assert_refused(schedule(&vm), &["no schedule"]);
    create(&vm, &path)?;
    let clone = spawn_clone(&testbed, &path)?;
    assert_refused(create(&clone, &path), &["another VM"]);
    assert_refused(load(&idle, &path, json!({})), &["full"]);
    assert_refused(load(&idle, &path, json!({ "force": true })), &["needs `take_over`"]);
    assert_refused(load(&vm, &path, json!({})), &["after the VM has started"]);
    let copy = folder.join("copy");
    fs::copy(&path, &copy)?;
    tool(&testbed, "delete", &path, "")?;
    assert_refused(load(&idle, &copy, json!({})), &["has been deleted"]);
    fs::write(&copy, &fs::read(&copy)?[..40])?;
    assert_refused(load(&idle, &copy, json!({})), &["damaged or truncated"]);
    assert_eq!((idle.state()?.as_str(), brick.status()?.leases.len()), ("Not started", 2));
    Ok(())
}

#[test]
fn after_many_checkpoints_the_brick_holds_what_it_held_after_ten() -> TestResult {
    let testbed = testbed()?;
    let (brick, path) =
        (testbed.spawn_brick(Transport::Tcp, 512)?, testbed.unique_path("checkpoint"));
    let mut vm = busy_guest(&testbed, &[&brick.url])?;
    put_schedule(&vm, &path, 1)?;
    let mut sizes = Vec::new();
    for count in [10, size(300, 10_000)] {
        while schedule(&vm)?.checkpoints < count {
            wait_for_checkpoint(&vm)?;
        }
        eventually("the layers are merged", || Ok(brick.status()?.checkpoints[0].layers == 1))?;
        let mappings =
            fs::read_to_string(format!("/proc/{}/maps", brick.process.id()))?.lines().count();
        sizes.push((brick.status()?.sealed_bytes, mappings, tests::process_status(&vm, "VmRSS")?));
    }
    println!("sealed bytes, the brick's mappings and the VMM's KiB: {sizes:?}");
    let [(_, early_mappings, early_kib), (bytes, mappings, kib)] = sizes[..] else {
        unreachable!()
    };
    assert!(
        bytes < 60 << 20 && mappings < early_mappings + 50 && kib < early_kib + (8 << 10),
        "{sizes:?}"
    );
    assert_intact(&mut spawn_clone(&testbed, &path)?)?;
    assert_intact(&mut vm)
}
