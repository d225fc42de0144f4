//! The disks of checkpoints, of their clones, and of a VM that is taken over.

use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use harness::Transport;
use nix::sys::signal::Signal;
use tests::{assert_refused, sh, testbed};
use vmm::Mode;

use super::*;
use crate::disks::access_sector;
use crate::snapshots::SnapshotFiles;

/// Two sectors in different clusters.
const SECTORS: [u64; 2] = [1, 9000];

fn put_drive(vm: &VmmProcess, id: &str, path: &Path, is_read_only: bool) -> TestResult {
    let body = json!({ "drive_id": id, "path_on_host": path, "is_root_device": false, "is_read_only": is_read_only });
    Ok(vm.api.put(&format!("/drives/{id}"), body)?)
}

/// Creates an image of `format`, and boots a probe with it on `brick`.
fn boot(
    testbed: &Testbed,
    brick: &BrickProcess,
    format: &str,
) -> TestResult<(VmmProcess, PathBuf)> {
    let (mut vm, disk) = (testbed.spawn_vmm()?, testbed.unique_path(&format!("disk.{format}")));
    sh(&format!("qemu-img create -q -f {format} {} 64M", disk.display()))?;
    put_drive(&vm, "d", &disk, false)?;
    vm.boot_probe(testbed, 16, &[&brick.url], 8)?;
    Ok((vm, disk))
}

fn write(vm: &mut VmmProcess, index: usize, word: u64) -> TestResult {
    access_sector(vm, SECTORS[index], word).map(drop)
}

fn words(vm: &mut VmmProcess) -> TestResult<[u64; 2]> {
    Ok([access_sector(vm, SECTORS[0], 0)?, access_sector(vm, SECTORS[1], 0)?])
}

/// Returns the words that QEMU finds in an image that is not in use.
fn words_in(testbed: &Testbed, image: &Path) -> TestResult<[u64; 2]> {
    let raw = testbed.unique_path("raw");
    sh(&format!("qemu-img convert -O raw {} {}", image.display(), raw.display()))?;
    let (file, mut words) = (fs::File::open(raw)?, [[0; 8]; 2]);
    for (word, sector) in words.iter_mut().zip(SECTORS) {
        file.read_exact_at(word, sector * 512)?;
    }
    Ok(words.map(u64::from_le_bytes))
}

#[test]
fn each_clone_has_the_disk_as_it_was_and_the_user_s_file_stays_the_parent_s() -> TestResult {
    let testbed = testbed()?;
    let brick = testbed.spawn_brick(Transport::Tcp, 1024)?;
    for format in ["raw", "qcow2"] {
        let ((mut parent, disk), folder) = (boot(&testbed, &brick, format)?, new_folder(&testbed)?);
        let paths = ["first", "second", "of-clone"].map(|name| folder.join(name));
        write(&mut parent, 0, 1)?;
        create(&parent, &paths[0])?;
        write(&mut parent, 1, 2)?;
        create(&parent, &paths[1])?;
        write(&mut parent, 0, 3)?;

        let (mut temporary, mut lasting, own) = (
            spawn_clone(&testbed, &paths[0])?,
            testbed.spawn_vmm()?,
            testbed.unique_path("own.qcow2"),
        );
        let with_disk =
            |path: &Path| json!({ "drive_overrides": [{ "drive_id": "d", "path_on_host": path }] });
        assert_refused(load(&lasting, &paths[1], with_disk(&disk)), &["drive d", "a new file"]);
        load(&lasting, &paths[1], with_disk(&own))?;
        let backup = testbed.unique_path("backup");
        tool(&testbed, "export", &paths[1], &format!("{}.first", backup.display()))?;
        sh(&format!("mv {0}.first {0}", backup.display()))?;
        paths[..2].iter().try_for_each(|path| tool(&testbed, "delete", path, "").map(drop))?;
        assert_eq!([words(&mut temporary)?, words(&mut lasting)?], [[1, 0], [1, 2]]);
        write(&mut temporary, 1, 4)?;
        write(&mut lasting, 1, 5)?;

        let mut moved = testbed.spawn_vmm()?;
        temporary.migrate(&moved.listen()?, Mode::Auto)?;
        end(temporary)?;
        create(&moved, &paths[2])?;
        write(&mut moved, 0, 6)?;
        let (mut grandchild, mut restored) =
            (spawn_clone(&testbed, &paths[2])?, testbed.spawn_vmm()?);
        SnapshotFiles { state: backup.join("state"), memory: backup.join("memory") }
            .load(&restored)?;
        assert_eq!(
            [words(&mut moved)?, words(&mut grandchild)?, words(&mut restored)?],
            [[6, 4], [1, 4], [1, 2]]
        );

        [parent, moved, grandchild, lasting].into_iter().try_for_each(end)?;
        // The clone's temporary disk has gone with it.
        let mut revived = take_over(&testbed, &paths[2])?;
        assert_eq!(words(&mut revived)?, [1, 4]);
        end(revived)?;
        tool(&testbed, "delete", &paths[2], "")?;
        assert_eq!([words_in(&testbed, &disk)?, words_in(&testbed, &own)?], [[3, 2], [1, 5]]);
        sh(&format!("qemu-img check {}", own.display()))?;
        assert_eq!(fs::read_dir(&folder)?.count(), 0);
    }
    wait_until_empty([&brick])
}

#[test]
fn a_take_over_puts_the_disk_back_and_keeps_a_frozen_owner_away_from_it() -> TestResult {
    let testbed = testbed()?;
    let brick = testbed.spawn_brick(Transport::Tcp, 1024)?;
    for format in ["raw", "qcow2"] {
        let ((mut vm, disk), path) =
            (boot(&testbed, &brick, format)?, testbed.unique_path("checkpoint"));
        write(&mut vm, 0, 1)?;
        create(&vm, &path)?;
        write(&mut vm, 1, 2)?;
        let inode = fs::metadata(&disk)?.ino();
        drop(vm);

        // Another VM has the disk for a while, and must not lose it.
        let mut stranger = testbed.spawn_vmm()?;
        put_drive(&stranger, "d", &disk, false)?;
        stranger.boot_probe(&testbed, 16, &[], 0)?;
        assert_refused(
            take_over(&testbed, &path).map(drop),
            &["drive d", "in use by another process"],
        );
        end(stranger)?;

        let mut frozen = take_over(&testbed, &path)?;
        assert_eq!((words(&mut frozen)?, fs::metadata(&disk)?.ino()), ([1, 0], inode));
        write(&mut frozen, 0, 3)?;
        frozen.process.signal(Signal::SIGSTOP);
        frozen.console.send(&format!("disk {} 4", SECTORS[1]))?;
        let mut successor = take_over(&testbed, &path)?;
        assert_ne!(fs::metadata(&disk)?.ino(), inode);
        frozen.process.signal(Signal::SIGCONT);
        wait_until_fenced(frozen)?;
        assert_eq!(words(&mut successor)?, [1, 0]);
        write(&mut successor, 0, 5)?;
        end(successor)?;
        assert_eq!(words_in(&testbed, &disk)?, [5, 0]);
    }
    Ok(())
}

#[test]
fn a_schedule_keeps_a_disk_in_few_files_also_across_a_migration() -> TestResult {
    let testbed = testbed()?;
    let (brick, folder) = (testbed.spawn_brick(Transport::Tcp, 1024)?, new_folder(&testbed)?);
    let ((mut vm, _), path) = (boot(&testbed, &brick, "raw")?, folder.join("checkpoint"));
    put_schedule(&vm, &path, 1)?;
    let sector = |round: u64| round * 128;
    for round in 1..=100 {
        access_sector(&mut vm, sector(round), round)?;
        wait_for_checkpoint(&vm)?;
        if round == 50 {
            let destination = testbed.spawn_vmm()?;
            vm.migrate(&destination.listen()?, Mode::Auto)?;
            vm = destination;
        }
    }
    drop(vm);
    let files: usize = sh(&format!("ls {}/*.disks | wc -l", folder.display()))?.trim().parse()?;
    assert!(files <= 8, "{files} files");
    let mut clone = spawn_clone(&testbed, &path)?;
    for round in 1..=100 {
        assert_eq!(access_sector(&mut clone, sector(round), 0)?, round);
    }
    Ok(())
}

#[test]
fn relative_paths_mean_the_same_files_to_a_vmm_in_another_folder() -> TestResult {
    let testbed = testbed()?;
    let brick = testbed.spawn_brick(Transport::Tcp, 1024)?;
    let [home, elsewhere] = [new_folder(&testbed)?, new_folder(&testbed)?];
    let spawn_in = |folder| testbed.spawn_vmm_with(testbed.command().current_dir(folder));
    let (mut vm, path) = (spawn_in(&home)?, home.join("checkpoint"));
    fs::File::create(home.join("disk"))?.set_len(64 << 20)?;
    put_drive(&vm, "d", Path::new("disk"), false)?;
    vm.boot_probe(&testbed, 16, &[&brick.url], 8)?;
    write(&mut vm, 0, 1)?;
    create(&vm, Path::new("checkpoint"))?;
    drop(vm);

    let [mut clone, mut successor] = [spawn_in(&elsewhere)?, spawn_in(&elsewhere)?];
    load(
        &clone,
        &path,
        json!({ "drive_overrides": [{ "drive_id": "d", "path_on_host": "own" }] }),
    )?;
    load(&successor, &path, json!({ "take_over": true }))?;
    write(&mut clone, 1, 2)?;
    write(&mut successor, 1, 3)?;
    [clone, successor].into_iter().try_for_each(end)?;
    assert_eq!(words_in(&testbed, &elsewhere.join("own"))?, [1, 2]);
    assert_eq!(words_in(&testbed, &home.join("disk"))?, [1, 3]);
    Ok(())
}

#[test]
fn a_take_over_that_could_not_have_its_disks_is_refused_before_it_fences() -> TestResult {
    let testbed = testbed()?;
    let (brick, folder) = (testbed.spawn_brick(Transport::Tcp, 1024)?, new_folder(&testbed)?);
    let (mut vm, path) = (testbed.spawn_vmm()?, folder.join("checkpoint"));
    for (id, is_read_only) in [("d", false), ("fixed", true)] {
        fs::File::create(folder.join(id))?.set_len(1 << 20)?;
        put_drive(&vm, id, &folder.join(id), is_read_only)?;
    }
    vm.boot_probe(&testbed, 16, &[&brick.url], 8)?;
    put_schedule(&vm, &path, 10)?;
    let (other_size, successor) = (folder.join("small"), testbed.spawn_vmm()?);
    fs::File::create(&other_size)?.set_len(4096)?;
    for (id, disk, cause) in [
        ("d", folder.join("missing/disk"), "cannot create"),
        ("d", "/dev/missing".into(), "is missing"),
        ("d", "/dev/null".into(), "is not a file"),
        ("d", folder.join("fixed"), "would be overwritten"),
        ("fixed", other_size, "4096"),
    ] {
        let overrides = json!([{ "drive_id": id, "path_on_host": disk }]);
        let body = json!({ "take_over": true, "drive_overrides": overrides });
        assert_refused(load(&successor, &path, body), &[&format!("drive {id}"), cause]);
        wait_for_checkpoint(&vm)?;
    }
    Ok(())
}
