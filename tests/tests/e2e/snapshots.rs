//! Saving a VM to files, and loading it.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use harness::{Testbed, Transport, VmmProcess};
use nix::unistd::{Whence, lseek};
use serde::Deserialize;
use serde_json::json;
use tests::{TestResult, assert_empty, assert_refused, churn, process_status, testbed};
use vmm::Mode;

/// The paths of a snapshot's two files.
pub(crate) struct SnapshotFiles {
    pub(crate) state: PathBuf,
    pub(crate) memory: PathBuf,
}

impl SnapshotFiles {
    /// Pauses `vm`, and saves it to new files. The VM stays paused.
    pub(crate) fn save(testbed: &Testbed, vm: &VmmProcess) -> TestResult<Self> {
        let files =
            Self { state: testbed.unique_path("state"), memory: testbed.unique_path("memory") };
        vm.set_paused(true)?;
        files.create(vm)?;
        Ok(files)
    }

    /// Saves `vm` to these files, without pausing it first.
    fn create(&self, vm: &VmmProcess) -> TestResult {
        Ok(vm.api.put(
            "/snapshot/create",
            json!({ "snapshot_path": self.state, "mem_file_path": self.memory }),
        )?)
    }

    /// Returns the guest's kvmclock at the time of the snapshot.
    pub(crate) fn kvmclock(&self) -> TestResult<Duration> {
        #[derive(Deserialize)]
        struct Snapshot {
            state: Machine,
        }
        #[derive(Deserialize)]
        struct Machine {
            kvm: Kvm,
        }
        #[derive(Deserialize)]
        struct Kvm {
            clock: u64,
        }
        // The CBOR lies between the magic and version, and the checksum.
        let bytes = fs::read(&self.state)?;
        let snapshot: Snapshot = net::decode(&bytes[12..bytes.len() - 4])?;
        Ok(Duration::from_nanos(snapshot.state.kvm.clock))
    }

    /// Loads the snapshot into the idle `vm`, and resumes the guest.
    pub(crate) fn load(&self, vm: &VmmProcess) -> TestResult {
        self.load_with(vm, None)
    }

    /// Like [`Self::load`], with a value for the request's `clock_realtime`.
    pub(crate) fn load_with(&self, vm: &VmmProcess, clock_realtime: Option<bool>) -> TestResult {
        let backend = json!({ "backend_type": "File", "backend_path": self.memory });
        Ok(vm.api.put(
            "/snapshot/load",
            json!({ "snapshot_path": self.state, "mem_backend": backend, "resume_vm": true, "clock_realtime": clock_realtime }),
        )?)
    }
}

#[test]
fn a_vm_with_most_of_its_ram_remote_is_saved_and_loaded_within_its_cache() -> TestResult {
    let testbed = testbed()?;
    let brick = testbed.spawn_brick(Transport::Tcp, 512)?;
    let mut original = testbed.spawn_probe_vm(256, &[&brick.url], 16)?;
    original.probe().fill()?;
    churn(&mut original)?;
    let files = SnapshotFiles::save(&testbed, &original)?;

    let (mut local, mut paged) = (testbed.spawn_vmm()?, testbed.spawn_vmm()?);
    paged.use_bricks(&[&brick.url], 8)?;
    files.load(&paged)?;
    files.load_with(&local, Some(true))?;
    for vm in [&original, &paged] {
        assert!(process_status(vm, "VmHWM")? < 40 << 10);
    }
    original.set_paused(false)?;
    for vm in [&mut original, &mut local, &mut paged] {
        vm.probe().stop()?;
        vm.probe().verify()?;
    }
    Ok(())
}

#[test]
fn ram_above_the_hole_survives_paging_migration_and_snapshots() -> TestResult {
    let testbed = testbed()?;
    let brick = testbed.spawn_brick(Transport::Unix, 3328)?;
    let mut vm = testbed.spawn_probe_vm(3328, &[&brick.url], 16)?;
    for (index, mode) in
        [Mode::Flush, Mode::Handoff, Mode::Flush, Mode::Handoff].into_iter().enumerate()
    {
        if index == 2 {
            let files = SnapshotFiles::save(&testbed, &vm)?;
            assert!(
                fs::metadata(&files.memory)?.blocks() * 512 < 256 << 20,
                "the file is not sparse"
            );
            vm = testbed.spawn_vmm()?;
            files.load(&vm)?;
        }
        // The pages are random, so one in thirteen is above the hole.
        vm.console.send("write 4000")?;
        let mut next = testbed.spawn_vmm()?;
        vm.console.expect("ok ").and_then(|_| vm.console.expect("\n"))?;
        vm.migrate(&next.listen()?, mode)?;
        std::mem::swap(&mut vm, &mut next);
    }
    Ok(vm.probe().verify()?)
}

#[test]
fn a_damaged_snapshot_is_refused_and_leaks_nothing() -> TestResult {
    let testbed = testbed()?;
    let (brick, mut original) =
        (testbed.spawn_brick(Transport::Unix, 16)?, testbed.spawn_probe_vm(16, &[], 0)?);
    original.probe().fill()?;
    let (files, mut vm) = (SnapshotFiles::save(&testbed, &original)?, testbed.spawn_vmm()?);
    vm.use_bricks(&[&brick.url], 8)?;
    let mut random = fastrand::Rng::with_seed(9);
    for path in [&files.state, &files.memory] {
        let (intact, file) = (fs::read(path)?, File::options().write(true).open(path)?);
        for offset in [8, 12, intact.len() - 1]
            .into_iter()
            .chain(std::iter::repeat_with(|| random.usize(8..intact.len())).take(8))
        {
            file.write_all_at(&[intact[offset] ^ 4], offset as u64)?;
            assert_refused(files.load(&vm), &["damaged or truncated"]);
            file.set_len(offset as u64)?;
            assert_refused(files.load(&vm), &["damaged or truncated"]);
            file.write_all_at(&intact, 0)?;
            assert_empty(&brick);
        }
    }
    assert_refused(
        SnapshotFiles { state: files.memory.clone(), memory: files.state.clone() }.load(&vm),
        &["not the state file"],
    );
    files.load(&vm)?;
    Ok(vm.probe().verify()?)
}

#[test]
fn a_snapshot_replaces_neither_its_vm_s_kernel_nor_any_disk_in_use() -> TestResult {
    let testbed = testbed()?;
    let [kernel, own_disk, other_disk, free] =
        ["kernel", "own", "other", "free"].map(|name| testbed.unique_path(name));
    fs::copy(testbed.probe_kernel(), &kernel)?;
    let start = |disk: &PathBuf| -> TestResult<VmmProcess> {
        fs::write(disk, [7; 512])?;
        let vm = testbed.spawn_vmm()?;
        vm.api.put("/boot-source", json!({ "kernel_image_path": kernel, "boot_args": "" }))?;
        let drive = json!({ "drive_id": "a", "path_on_host": disk, "is_root_device": false });
        vm.api.put("/drives/a", drive)?;
        vm.put_action("InstanceStart")?;
        vm.set_paused(true)?;
        Ok(vm)
    };
    let (vm, _other) = (start(&own_disk)?, start(&other_disk)?);
    for (path, cause) in [(&kernel, "kernel"), (&own_disk, "disk"), (&other_disk, "disk")] {
        let before = fs::read(path)?;
        for (state, memory) in [(path, &free), (&free, path)] {
            let files = SnapshotFiles { state: state.clone(), memory: memory.clone() };
            assert_refused(files.create(&vm), &["cannot write", cause]);
        }
        assert!(fs::read(path)? == before);
    }
    Ok(())
}

#[test]
fn a_snapshot_that_fails_leaves_the_earlier_one_intact() -> TestResult {
    let testbed = testbed()?;
    let brick = testbed.spawn_brick(Transport::Tcp, 64)?;
    let mut original = testbed.spawn_probe_vm(64, &[&brick.url], 8)?;
    original.probe().fill()?;
    let files = SnapshotFiles::save(&testbed, &original)?;
    original.set_paused(false)?;
    original.probe().fill()?;
    assert_refused(files.create(&original), &["pause it first"]);
    original.set_paused(true)?;
    assert_refused(
        SnapshotFiles { state: files.memory.clone(), memory: files.memory.clone() }
            .create(&original),
        &["a file each"],
    );
    drop(brick);
    assert_refused(files.create(&original), &["the brick at"]);

    let mut vm = testbed.spawn_vmm()?;
    files.load(&vm)?;
    Ok(vm.probe().verify()?)
}

/// Lays the pages of the sparse `diff` over `base`, as the docs tell users to.
fn merge(diff: &Path, base: &Path) -> TestResult {
    let (diff, base, mut end) = (File::open(diff)?, File::options().write(true).open(base)?, 0);
    while let Ok(start) = lseek(&diff, end, Whence::SeekData) {
        end = lseek(&diff, start, Whence::SeekHole)?;
        let mut data = vec![0; usize::try_from(end - start)?];
        diff.read_exact_at(&mut data, start.cast_unsigned())?;
        base.write_all_at(&data, start.cast_unsigned())?;
    }
    Ok(())
}

#[test]
fn a_diff_holds_only_what_has_changed_and_loads_once_it_is_merged() -> TestResult {
    let testbed = testbed()?;
    let brick = testbed.spawn_brick(Transport::Unix, 128)?;
    for bricks in [&[][..], &[&brick.url]] {
        let mut original = testbed.spawn_probe_vm(33, &[], 0)?;
        original.probe().fill()?;
        let base = SnapshotFiles::save(&testbed, &original)?;
        let diff = SnapshotFiles {
            state: testbed.unique_path("state"),
            memory: testbed.unique_path("diff"),
        };
        let create_diff = |vm: &VmmProcess, files: &SnapshotFiles| {
            let request = json!({ "snapshot_path": files.state, "mem_file_path": files.memory, "snapshot_type": "Diff" });
            vm.api.put("/snapshot/create", request)
        };
        assert_refused(create_diff(&original, &diff), &["needs track_dirty_pages"]);

        let mut vm = testbed.spawn_vmm()?;
        if !bricks.is_empty() {
            vm.use_bricks(bricks, 8)?;
        }
        let request = json!({ "snapshot_path": base.state, "mem_file_path": base.memory, "enable_diff_snapshots": true });
        vm.api.put("/snapshot/load", request)?;
        // The second diff is laid over the first.
        for _ in 0..2 {
            vm.set_paused(false)?;
            vm.probe().sweep(100, true)?;
            vm.set_paused(true)?;
            create_diff(&vm, &diff)?;
        }
        let stored = diff.memory.metadata()?.blocks() * 512;
        assert!((100 << 12..2 << 20).contains(&stored), "{stored}");

        let mut merged = testbed.spawn_vmm()?;
        assert_refused(diff.load(&merged), &["merge them first"]);
        merge(&diff.memory, &base.memory)?;
        SnapshotFiles { state: diff.state, memory: base.memory }.load(&merged)?;
        merged.probe().verify()?;
    }
    Ok(())
}

#[test]
fn a_guest_never_sees_the_damage_in_a_snapshot_that_is_read_as_it_runs() -> TestResult {
    let testbed = testbed()?;
    let mut original = testbed.spawn_probe_vm(256, &[], 0)?;
    original.probe().fill()?;
    let files = SnapshotFiles::save(&testbed, &original)?;
    File::options().write(true).open(&files.memory)?.write_all_at(b"damage", 255 << 20)?;
    let mut vm = testbed.spawn_vmm()?;
    // The damage is found either before the guest starts, or after.
    match files.load(&vm) {
        Err(error) if error.to_string().contains("damaged") => {}
        _ => {
            let error = vm.probe().verify().expect_err("the guest has stopped");
            assert!(!matches!(error, images::ConsoleError::Unexpected { .. }), "{error}");
            assert!(!vm.process.wait()?.success());
            assert!(vm.process.log().contains("is damaged or truncated"));
        }
    }
    Ok(())
}

#[test]
fn a_diff_over_the_file_of_another_run_gives_a_whole_snapshot() -> TestResult {
    let testbed = testbed()?;
    let (mut earlier, mut vm) = (testbed.spawn_probe_vm(16, &[], 0)?, testbed.spawn_vmm()?);
    earlier.probe().fill()?;
    let files = SnapshotFiles::save(&testbed, &earlier)?;
    vm.api.put(
        "/boot-source",
        json!({ "kernel_image_path": testbed.probe_kernel(), "boot_args": "" }),
    )?;
    vm.api.put(
        "/machine-config",
        json!({ "vcpu_count": 1, "mem_size_mib": 16, "track_dirty_pages": true }),
    )?;
    vm.put_action("InstanceStart")?;
    vm.probe().wait_until_ready()?;
    vm.set_paused(true)?;
    vm.api.put("/snapshot/create", json!({ "snapshot_path": files.state, "mem_file_path": files.memory, "snapshot_type": "Diff" }))?;
    assert!(fs::read(&files.memory)? == fs::read(SnapshotFiles::save(&testbed, &vm)?.memory)?);
    Ok(())
}
