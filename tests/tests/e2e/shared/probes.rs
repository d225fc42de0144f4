//! Probes that attach shared segments, on this host's KVM.

use std::fs;
use std::os::unix::fs::FileExt;

use harness::Process;
use images::Probe;

use super::*;

const OWNER_DIED: u64 = 2;
const LOST: u64 = 4;
const READ_ONLY: u64 = 5;

fn status(vm: &mut VmmProcess, code: SharedCode) -> TestResult<u64> {
    Ok(vm.probe().shared_command(code, 0)?)
}

#[test]
fn two_vms_count_under_a_lock_while_one_migrates_and_the_primary_dies() -> TestResult {
    const TIMES: u64 = 5000;
    let testbed = testbed()?;
    let (mut primary, backup) =
        (testbed.spawn_brick(Transport::Tcp, 128)?, testbed.spawn_brick(Transport::Tcp, 128)?);
    let file = create(&testbed, &[&primary, &backup], "1M")?;
    let [mut moving, mut staying] = [
        boot_probe(&testbed, json!({ "path": file }))?,
        boot_probe(&testbed, json!({ "path": file }))?,
    ];
    // While the other VM has the lock, this one cannot finish before it has moved.
    assert_eq!(status(&mut staying, SharedCode::LockExclusive)?, 0);
    moving.probe().begin_count(TIMES)?;
    moving = migrate(&testbed, &moving)?;
    assert_eq!(status(&mut staying, SharedCode::Unlock)?, 0);
    staying.probe().begin_count(TIMES)?;
    for round in 0..4 {
        moving = migrate(&testbed, &moving)?;
        if round == 1 {
            primary.process.signal(Signal::SIGKILL);
        }
    }
    staying.probe().wait_for_count()?;
    eventually("both have finished", || {
        Ok(counter(&testbed, &file)? >= 2 * TIMES && report(&moving)?["locks_held"] == 0)
    })?;
    assert_eq!(
        (counter(&testbed, &file)?, &report(&moving)?["bricks"]),
        (2 * TIMES, &json!([backup.url]))
    );
    Ok(())
}

#[test]
fn a_holder_that_is_frozen_loses_its_lock_and_its_writes_and_one_that_reboots_its_lock()
-> TestResult {
    let testbed = testbed()?;
    let brick = testbed.spawn_brick(Transport::Tcp, 128)?;
    let file = create(&testbed, &[&brick], "64M")?;
    let [mut frozen, mut next] = [
        boot_probe(&testbed, json!({ "path": file }))?,
        boot_probe(&testbed, json!({ "path": file }))?,
    ];
    let (address, size) = frozen.probe().shared_memory()?;
    assert_eq!(status(&mut frozen, SharedCode::LockExclusive)?, 0);
    frozen.probe().stamp(address, 1, 1)?;
    frozen.process.signal(Signal::SIGSTOP);
    assert_eq!(status(&mut next, SharedCode::LockExclusive)?, OWNER_DIED);
    frozen.process.signal(Signal::SIGCONT);
    // This is far more than its cache holds.
    frozen.probe().stamp(address, size / 4096, 2)?;
    let text = brickvm(&testbed, &format!("status --api-sock {}", frozen.socket.display()))?;
    assert!(text.contains("degraded: the VM has lost its locks"), "{text}");
    assert_eq!(status(&mut frozen, SharedCode::Unlock)?, LOST);
    assert_eq!(status(&mut frozen, SharedCode::Sync)?, 0);
    assert!(read(&testbed, &file, 0, 64 << 20)?.iter().all(|byte| *byte == 0));

    next.api.put("/actions", json!({ "action_type": "Reset" }))?;
    assert_eq!(status(&mut frozen, SharedCode::LockExclusive)?, OWNER_DIED);
    next.probe().wait_until_ready()?;
    assert!(frozen.process.terminate()?.success());
    assert_eq!(status(&mut next, SharedCode::LockShared)?, OWNER_DIED);
    Ok(())
}

#[test]
fn a_segment_is_plugged_within_the_cache_and_keeps_the_vm_from_being_saved_until_it_is_unplugged()
-> TestResult {
    let testbed = testbed()?;
    let brick = testbed.spawn_brick(Transport::Tcp, 512)?;
    let file = create(&testbed, &[&brick], "48M")?;
    let mut vm = testbed.spawn_probe_vm(64, &[&brick.url], 16)?;
    let attach = |options: &str| {
        brickvm(
            &testbed,
            &format!(
                "shared attach {},id=data{options} --api-sock {}",
                file.display(),
                vm.socket.display()
            ),
        )
    };
    assert_refused(attach(",cache=13M"), &["13 MiB of the VM's cache of 16 MiB"]);
    assert_refused(attach(",access=direct"), &["one replica, on a unix: brick"]);
    attach("")?;
    let (address, size) = vm.probe().shared_memory()?;
    vm.probe().stamp(address, size / 4096, 5)?;
    vm.probe().fill()?;
    assert_eq!(vm.probe().count_stamped(address, size / 4096, 5)?, size / 4096);
    assert!(report(&vm)?["cached_bytes"].as_u64() <= Some(4 << 20));
    assert!(vm.memory_report()?.resident_mib <= 12);

    let path = testbed.unique_path("saved");
    vm.set_paused(true)?;
    let snapshot = json!({ "snapshot_path": path, "mem_file_path": testbed.unique_path("memory") });
    assert_refused(
        vm.api.put("/snapshot/create", &snapshot),
        &["shared memory \"data\"", "detach"],
    );
    assert_refused(
        vm.api.put("/checkpoint/create", json!({ "path": path })),
        &["shared memory \"data\""],
    );
    assert_refused(shared(&testbed, "delete", &file, ""), &["in use by 1"]);
    vm.set_paused(false)?;
    vm.probe().stamp(address, 1, 6)?;
    std::thread::scope(|scope| {
        let (api, console) = (&vm.api, &mut vm.console);
        let detach = scope.spawn(|| api.delete("/shared-memory/data"));
        eventually("the guest is asked", || Ok(Probe(console).eject()? != 0))?;
        TestResult::Ok(detach.join().map_err(|_| "it has panicked")??)
    })?;
    vm.api.put("/checkpoint/schedule", json!({ "path": path, "interval_ms": 60_000 }))?;
    assert_refused(
        vm.api.put("/shared-memory/data", json!({ "path": file })),
        &["cannot have a snapshot or a checkpoint"],
    );

    let mut reader = boot_probe(&testbed, json!({ "path": file, "read_only": true }))?;
    let (address, _) = reader.probe().shared_memory()?;
    reader.probe().stamp(address, 1, 7)?;
    assert_eq!(status(&mut reader, SharedCode::LockExclusive)?, READ_ONLY);
    assert_eq!(reader.probe().count_stamped(address, 1, 6)?, 1);
    Ok(())
}

#[test]
fn direct_access_is_coherent_and_so_is_ivshmem_plain_on_a_segment_or_on_a_plain_file() -> TestResult
{
    let testbed = testbed()?;
    let brick = testbed.spawn_brick(Transport::Unix, 128)?;
    let (file, plain) = (create(&testbed, &[&brick], "3M")?, testbed.unique_path("plain"));
    let spawn_as_qemu = |path: &Path| {
        let object =
            format!("memory-backend-file,id=m,size=3M,share=on,mem-path={}", path.display());
        let mut command = testbed.command();
        command.args([
            "qemu",
            "-nographic",
            "-m",
            "32",
            "-object",
            &object,
            "-device",
            "ivshmem-plain,memdev=m",
            "-kernel",
        ]);
        let (process, mut console) =
            Process::spawn(&testbed, "qemu", command.arg(testbed.probe_kernel()))?;
        Probe(&mut console).wait_until_ready()?;
        TestResult::Ok((process, console))
    };
    let (_process, mut console) = spawn_as_qemu(&file)?;
    let (mut qemu, mut other) =
        (Probe(&mut console), boot_probe(&testbed, json!({ "path": file, "access": "direct" }))?);
    let mut reader =
        boot_probe(&testbed, json!({ "path": reader_of(&testbed, &file)?, "access": "direct" }))?;
    let (address, _) = qemu.shared_memory()?;
    assert_eq!(
        [other.probe().shared_memory()?, reader.probe().shared_memory()?],
        [(address, 3 << 20); 2]
    );
    // No write is published while a lock is held, so only coherence can show these.
    assert_eq!(status(&mut other, SharedCode::LockExclusive)?, 0);
    for seed in 1..3 {
        other.probe().stamp(address, 768, seed)?;
        reader.probe().stamp(address, 1, 9)?;
        assert_eq!(
            [
                qemu.count_stamped(address, 768, seed)?,
                reader.probe().count_stamped(address, 768, seed)?
            ],
            [768; 2]
        );
        other = migrate(&testbed, &other)?;
    }
    assert_eq!(status(&mut other, SharedCode::Unlock)?, 0);

    let (_process, mut console) = spawn_as_qemu(&plain)?;
    let mut guest = Probe(&mut console);
    fs::File::options()
        .write(true)
        .open(&plain)?
        .write_all_at(&7_u64.to_le_bytes(), (3 << 20) - 8)?;
    assert_eq!(guest.sum_shared()?, 7);
    Ok(())
}
