//! Migrations without failures, which `failures` covers: modes, cancelling, refusals and soaks.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use harness::{Transport, VmmProcess};
use serde_json::json;
use tests::{
    Relay, TestResult, Trap, assert_empty, assert_refused, brickvm, churn, eventually,
    process_status, size, testbed, wait_for_beats,
};
use vmm::{MigrationStatus, Mode, Phase};

use crate::snapshots::SnapshotFiles;

const MODES: [Mode; 3] = [Mode::Auto, Mode::Flush, Mode::Handoff];

/// Returns the numbers of the VMM's threads and of its open file descriptors.
fn threads_and_fds(vm: &VmmProcess) -> TestResult<(usize, usize)> {
    Ok((
        process_status(vm, "Threads")?,
        fs::read_dir(format!("/proc/{}/fd", vm.process.id()))?.count(),
    ))
}

/// Migrates a busy guest back and forth between two VMMs. Checks that no page is wrong, no output
/// is lost or repeated, and no thread, descriptor or segment is leaked.
fn soak(bricks: &[Transport], migrations: usize) -> TestResult {
    let testbed = testbed()?;
    let bricks =
        bricks.iter().map(|kind| testbed.spawn_brick(*kind, 128)).collect::<Result<Vec<_>, _>>()?;
    let urls: Vec<_> = bricks.iter().map(|brick| &brick.url).collect();
    let (mut source, mut destination) = (testbed.spawn_vmm()?, testbed.spawn_vmm()?);
    if !urls.is_empty() {
        // With one replica, each brick has a segment that no other has.
        source
            .api
            .put("/remote-memory", json!({ "bricks": urls, "cache_mib": 16, "replicas": 1 }))?;
    }
    source.boot_probe(&testbed, if urls.is_empty() { 64 } else { 160 }, &[], 0)?;
    let idle = threads_and_fds(&destination)?;
    source.probe().fill()?;
    churn(&mut source)?;
    for mode in MODES.into_iter().cycle().take(migrations) {
        let report = source.migrate(&destination.listen()?, mode)?;
        assert!(mode == Mode::Auto || report.mode == Some(mode), "{report:?}");
        assert_eq!([source.state()?, destination.state()?], ["Not started", "Running"]);
        std::mem::swap(&mut source, &mut destination);
        wait_for_beats(&mut source)?;
    }
    let (last_dots, beats) = source.probe().stop()?;
    let dots = last_dots + destination.console.unread().0.len();
    assert_eq!(dots as u64, beats);
    source.probe().verify()?;
    eventually("the source holds no more than an idle VMM", || {
        Ok(threads_and_fds(&destination)? <= idle)
    })?;
    assert!(destination.process.terminate()?.success() && source.process.terminate()?.success());
    bricks.iter().for_each(assert_empty);
    Ok(())
}

#[test]
fn a_guest_on_bricks_survives_many_migrations() -> TestResult {
    soak(&[Transport::Tcp, Transport::Unix], size(30, 500))
}

#[test]
fn a_guest_on_local_ram_survives_many_migrations() -> TestResult {
    soak(&[], size(12, 200))
}

#[test]
fn pages_on_bricks_do_not_move() -> TestResult {
    let testbed = testbed()?;
    let brick = testbed.spawn_brick(Transport::Tcp, 512)?;
    let (mut source, mut destination) =
        (testbed.spawn_probe_vm(512, &[&brick.url], 16)?, testbed.spawn_vmm()?);
    source.probe().fill()?;
    let clock = source.probe().clock()?;
    let to = destination.listen_with(json!({ "cache_mib": 8 }))?;
    let output = brickvm(
        &testbed,
        &format!("migrate --api-sock {} --to {to} --mode flush", source.socket.display()),
    )?;
    assert!(output.starts_with("completed by flush"), "{output}");
    let report = source.migration_report()?;
    assert!(
        report.bytes_moved < 40 << 20
            && report.blackout_ms > 0.0
            && report.total_ms > report.blackout_ms
    );
    eventually("both sides report the same bytes", || {
        Ok(destination.migration_report()?.bytes_moved == report.bytes_moved)
    })?;
    // Some of the warming goes on in the background. The guest is idle, and causes no fault.
    eventually("the cache is warmed", || Ok(destination.memory_report()?.resident_mib >= 3))?;
    assert_eq!(brick.status()?.leases[0].epoch, 2);

    assert!(source.process.terminate()?.success());
    assert!(destination.probe().clock()? > clock);
    destination.probe().verify()?;
    assert!(destination.memory_report()?.resident_mib <= 8);
    Ok(())
}

#[test]
fn auto_slows_a_guest_that_does_not_fit_the_blackout_and_never_hands_off() -> TestResult {
    let testbed = testbed()?;
    let brick = testbed.spawn_brick(Transport::Unix, 64)?;
    let mut vm = testbed.spawn_probe_vm(64, &[&brick.url], 16)?;
    vm.probe().fill()?;
    churn(&mut vm)?;
    for (max_blackout_ms, is_throttled) in [(0, true), (6_000_000, false)] {
        let next = testbed.spawn_vmm()?;
        let link = Relay::to(&next.listen()?)?;
        link.set_trap(Some(Trap::Message("Updated")));
        vm.api.put(
            "/migration/send",
            json!({ "destination": link.url(), "max_blackout_ms": max_blackout_ms }),
        )?;
        crate::failures::dirty_until_trap(&mut vm, &link, Trap::Message("Stopped"))?;
        link.set_trap(None);
        let report = vm.wait_for_migration()?;
        assert_eq!((report.mode, report.throttle_percent > 0.0), (Some(Mode::Flush), is_throttled));
        vm = next;
    }
    vm.probe().stop()?;
    Ok(vm.probe().verify()?)
}

/// The test reads kvmclock, because a software KVM may show the probe the host's TSC, which never
/// stops.
#[test]
fn a_guest_s_clock_advances_by_the_blackout() -> TestResult {
    const BLACKOUT: Duration = Duration::from_secs(3);
    let testbed = testbed()?;
    let vmm = || testbed.spawn_vmm_with(testbed.command().args(["--timeout", "2min"]));
    let (mut source, destination) = (vmm()?, vmm()?);
    source.boot_probe(&testbed, 8, &[], 0)?;
    let link = Relay::to(&destination.listen()?)?;
    link.set_trap(Some(Trap::Message("Stopped")));
    let (before, start) = (SnapshotFiles::save(&testbed, &source)?.kvmclock()?, Instant::now());
    source.set_paused(false)?;

    source.start_migration(link.url(), Mode::Auto)?;
    link.wait_for_trap()?;
    sleep(BLACKOUT);
    link.set_trap(None);
    assert_eq!(source.wait_for_migration()?.status, MigrationStatus::Completed);
    assert_eq!(destination.wait_for_migration()?.status, MigrationStatus::Completed);
    let passed = start.elapsed();
    let advance = SnapshotFiles::save(&testbed, &destination)?.kvmclock()?.saturating_sub(before);
    // On a busy host, the time for which the guest ran could by itself exceed the blackout.
    let min_advance = BLACKOUT.max(passed.saturating_sub(BLACKOUT / 3));
    assert!(advance >= min_advance, "the clock advanced by {advance:?} in {passed:?}");
    Ok(())
}

#[test]
fn a_paused_vm_arrives_paused() -> TestResult {
    let testbed = testbed()?;
    let brick = testbed.spawn_brick(Transport::Unix, 64)?;
    for bricks in [&[&brick.url][..], &[]] {
        let (mut source, mut destination) =
            (testbed.spawn_probe_vm(64, bricks, 8)?, testbed.spawn_vmm()?);
        source.probe().fill()?;
        source.set_paused(true)?;
        source.migrate(
            &destination.listen_with(json!({ "listen": testbed.listen_url(Transport::Unix) }))?,
            Mode::Auto,
        )?;
        assert_eq!(destination.state()?, "Paused");
        destination.set_paused(false)?;
        destination.probe().verify()?;
    }
    Ok(())
}

#[test]
fn either_side_can_cancel_until_the_commit() -> TestResult {
    let testbed = testbed()?;
    let brick = testbed.spawn_brick(Transport::Unix, 64)?;
    let (mut source, mut destination) =
        (testbed.spawn_probe_vm(64, &[&brick.url], 8)?, testbed.spawn_vmm()?);
    source.probe().fill()?;
    churn(&mut source)?;
    let link = Relay::to(&destination.listen()?)?;
    for (message, phase) in
        [("Ready", Phase::Prepare), ("Updated", Phase::Warm), ("Restored", Phase::Blackout)]
    {
        for at_source in [true, false] {
            link.set_trap(Some(Trap::Message(message)));
            source.start_migration(link.url(), Mode::Auto)?;
            link.wait_for_trap()?;
            assert_eq!(
                (source.migration_report()?.status, source.migration_report()?.phase),
                (MigrationStatus::Active, Some(phase))
            );
            assert_refused(source.set_paused(true), &["a migration is in progress"]);
            let canceller = if at_source { &source } else { &destination };
            canceller.api.delete("/migration")?;
            assert_eq!(canceller.wait_for_migration()?.status, MigrationStatus::Cancelled);
            link.set_trap(None);
            assert_ne!(source.wait_for_migration()?.status, MigrationStatus::Completed);
            assert_ne!(destination.wait_for_migration()?.status, MigrationStatus::Completed);
            wait_for_beats(&mut source)?;
        }
    }
    link.set_trap(Some(Trap::Message("Running")));
    source.start_migration(link.url(), Mode::Flush)?;
    link.wait_for_trap()?;
    assert!(source.api.delete("/migration").is_err());
    link.set_trap(None);
    assert_eq!(source.wait_for_migration()?.status, MigrationStatus::Completed);
    destination.probe().stop()?;
    Ok(destination.probe().verify()?)
}

#[test]
fn a_destination_that_lacks_something_refuses_before_the_guest_is_touched() -> TestResult {
    let testbed = testbed()?;
    let (brick, disk, other) = (
        testbed.spawn_brick(Transport::Tcp, 64)?,
        testbed.unique_path("disk"),
        testbed.unique_path("other"),
    );
    fs::write(&disk, [0; 1024]).and(fs::write(&other, [0; 512]))?;
    let (to_brick, mut source, destination) =
        (Relay::to(&brick.url)?, testbed.spawn_vmm()?, testbed.spawn_vmm()?);
    let drive = json!({ "drive_id": "d", "path_on_host": disk, "is_root_device": false });
    source.api.put("/drives/d", &drive)?;
    source.boot_probe(&testbed, 64, &[to_brick.url()], 8)?;

    let moved = |path| json!({ "drive_overrides": [{ "drive_id": "d", "path_on_host": path }] });
    for (overrides, brick_is_cut, cause) in [
        (moved(testbed.unique_path("missing")), false, "No such file"),
        (moved(other), false, "has 1024 bytes"),
        (
            json!({ "network_overrides": [{ "iface_id": "e", "host_dev_name": "t" }] }),
            false,
            "no network interface",
        ),
        (json!({ "cache_mib": 1 }), false, "too small"),
        (json!({}), true, "the brick at"),
    ] {
        to_brick.set_cut(brick_is_cut);
        assert_refused(
            source.migrate(&destination.listen_with(overrides)?, Mode::Auto),
            &["destination refused", cause],
        );
        let report = source.migration_report()?;
        assert_eq!((report.phase, report.blackout_ms), (Some(Phase::Prepare), 0.0));
    }
    to_brick.set_cut(false);
    assert_refused(
        source.migrate(&testbed.listen_url(Transport::Unix), Mode::Auto),
        &["cannot reach the destination"],
    );
    source.probe().verify()?;

    let run_second_writer = || {
        let run = format!(
            "run --kernel {} --memory 8M --cmdline ;poweroff --disk {}",
            testbed.probe_kernel().display(),
            disk.display()
        );
        brickvm(&testbed, &run)
    };
    assert_refused(run_second_writer(), &["in use"]);
    source.migrate(&destination.listen()?, Mode::Auto)?;
    drop(source);
    assert_refused(run_second_writer(), &["in use"]);
    drop(destination);
    Ok(run_second_writer().map(drop)?)
}

#[test]
fn by_default_a_busy_guest_on_slow_bricks_has_two_replicas_and_outlives_its_source() -> TestResult {
    let testbed = testbed()?;
    let slow = || {
        testbed.spawn_brick_with(
            &testbed.listen_url(Transport::Tcp),
            128,
            &["--bandwidth", "1Gbit"],
        )
    };
    let bricks = [slow()?, slow()?];
    let (mut source, mut destination) =
        (testbed.spawn_probe_vm(128, &[&bricks[0].url, &bricks[1].url], 96)?, testbed.spawn_vmm()?);
    assert!(source.memory_report()?.placement.iter().map(|brick| brick.segments).eq([1, 1]));
    source.probe().fill()?;
    source.probe().churn(8192, 2_000_000, u64::MAX)?;
    let link = Relay::to(&destination.listen()?)?;
    link.set_trap(Some(Trap::Message("Running")));
    source.api.put("/migration/send", json!({ "destination": link.url() }))?;
    link.wait_for_trap()?;
    let report = source.migration_report()?;
    drop((source, link));
    assert!(report.mode == Some(Mode::Flush) && report.throttle_percent > 0.0, "{report:?}");
    tests::assert_intact(&mut destination)
}
