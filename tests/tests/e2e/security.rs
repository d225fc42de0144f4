//! Who gets in, and what a VMM can reach.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use harness::{Transport, VmmProcess};
use serde_json::json;
use tests::{
    Outcome, Relay, Trap, assert_empty, assert_refused, await_beats, brickvm, churn, site,
};
use vmm::Mode;

#[test]
fn with_tls_a_vm_pages_and_migrates_among_the_hosts_of_its_rack_and_no_others() -> Outcome {
    let (mut ours, mut theirs, plain) = (site()?, site()?, site()?);
    ours.use_tls().and(theirs.use_tls())?;
    let brick = ours.brick(Transport::Tcp, 128)?;
    let list = format!("brick list {}", brick.url);
    assert!(brickvm(&ours, &list)?.contains("128 MiB are free"));
    for (stranger, cause) in [(&theirs, "certificate"), (&plain, "give --tls to both sides")] {
        assert_refused(brickvm(stranger, &list), &[cause]);
        assert_refused(stranger.probe_vm(32, &[&brick.url], 8).map(drop), &[cause]);
        let destination = ours.vmm()?;
        assert_refused(
            stranger.probe_vm(16, &[], 0)?.migrate(&destination.listen()?, Mode::Auto),
            &[cause],
        );
        assert_eq!(destination.state()?, "Not started");
        assert_refused(
            ours.probe_vm(16, &[], 0)?.migrate(&stranger.vmm()?.listen()?, Mode::Auto),
            &[cause],
        );
    }
    assert_empty(&brick);

    for bricks in [&[&brick.url][..], &[]] {
        let mut vm = ours.probe_vm(32, bricks, 8)?;
        vm.probe().fill()?;
        churn(&mut vm)?;
        for mode in [Mode::Flush, Mode::Handoff].repeat(tests::size(2, 50)) {
            let next = ours.vmm()?;
            vm.migrate(&next.listen()?, mode)?;
            vm = next;
            await_beats(&mut vm)?;
        }
        vm.probe().stop()?;
        vm.probe().verify()?;
    }
    Ok(())
}

#[test]
fn a_guest_outlives_a_cut_in_its_tls_links() -> Outcome {
    let mut site = site()?;
    site.use_tls()?;
    let brick = site.brick(Transport::Tcp, 128)?;
    let relay = Relay::to(&brick.url)?;
    let mut vm = site.probe_vm(32, &[relay.url()], 8)?;
    vm.probe().fill()?;
    churn(&mut vm)?;
    relay.set_trap(Some(Trap::Everything));
    relay.await_trap()?;
    [true, false].into_iter().for_each(|cut| relay.set_cut(cut));
    relay.set_trap(None);
    vm.probe().stop()?;
    Ok(vm.probe().verify()?)
}

/// The seccomp filters of each of its threads, beyond those that it has from this process.
fn filters(vm: &VmmProcess) -> Outcome<BTreeMap<String, usize>> {
    let read = |status: String| {
        let field = |name| status.lines().find_map(|line| Some(line.strip_prefix(name)?.trim()));
        Some((field("Name:")?.to_owned(), field("Seccomp_filters:")?.parse::<usize>().ok()?))
    };
    let (_, inherited) =
        read(fs::read_to_string("/proc/self/status")?).ok_or("there is no seccomp")?;
    let threads = fs::read_dir(format!("/proc/{}/task", vm.process.id()))?.flatten();
    let threads =
        threads.filter_map(|thread| read(fs::read_to_string(thread.path().join("status")).ok()?));
    Ok(threads.map(|(name, count)| (name, count - inherited)).collect())
}

#[test]
fn every_thread_has_a_filter_and_those_that_serve_the_guest_a_narrower_one() -> Outcome {
    let mut site = site()?;
    site.variables.retain(|(name, _)| *name != "BRICKVM_SECCOMP");
    for (options, broad, narrow) in
        [(&[][..], 1, 2), (&["--seccomp", "off"], 0, 0), (&["--no-seccomp"], 0, 0)]
    {
        let mut vm = site.vmm_with(site.command().args(["--cache", "8M"]).args(options))?;
        vm.api.put("/entropy", json!({}))?;
        vm.boot_probe(&site, 16, &[], 0)?;
        let found = filters(&vm)?;
        assert!(
            found.values().all(|count| *count >= broad) && found["brickvm"] == broad,
            "{found:?}"
        );
        assert!(
            ["vcpu0", "faults", "virtio-rng", "serial"]
                .iter()
                .all(|name| found.get(*name) == Some(&narrow)),
            "{found:?}"
        );
    }
    Ok(())
}

#[test]
fn a_vmm_reaches_only_the_files_that_it_is_allowed_and_keeps_its_own_private() -> Outcome {
    let (site, outside) = (site()?, tempfile::NamedTempFile::new()?);
    let (folder, qmp, vsock) =
        (site.probe().parent().ok_or("it is in a folder")?, site.path("qmp"), site.path("vsock"));
    let mut command = site.command();
    let mut vm = site.vmm_with(
        command.arg("--allow").arg(folder).arg(format!("--qmp=unix:{}", qmp.display())),
    )?;
    let log = json!({ "log_path": outside.path() });
    assert_refused(vm.api.put("/logger", log), &["Permission denied"]);
    vm.api.put("/vsock", json!({ "guest_cid": 3, "uds_path": vsock }))?;
    vm.boot_probe(&site, 16, &[], 0)?;
    vm.set_paused(true)?;
    let (state, memory) = (site.path("state"), site.path("memory"));
    let snapshot = |memory| {
        vm.api.put("/snapshot/create", json!({ "snapshot_path": state, "mem_file_path": memory }))
    };
    assert_refused(snapshot(outside.path()), &["Permission denied"]);
    snapshot(&memory)?;
    for path in [&vm.socket, &qmp, &vsock, &state, &memory] {
        assert_eq!(path.metadata()?.permissions().mode() & 0o077, 0, "{path:?}");
    }

    let qemu =
        format!("qemu -m 16 -append poweroff -kernel {} --allow-read", site.probe().display());
    brickvm(&site, &format!("{qemu} {}", site.probe().display()))?;
    assert_refused(
        brickvm(&site, &format!("{qemu} {}", outside.path().display())),
        &["Permission denied"],
    );
    Ok(())
}
