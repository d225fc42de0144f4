//! `brickvm shared`, with no VM.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::*;

#[test]
fn a_segment_is_filled_read_moved_and_deleted_through_the_death_of_its_bricks() -> TestResult {
    let testbed = testbed()?;
    let [mut first, mut second, third] =
        [(); 3].map(|()| testbed.spawn_brick(Transport::Tcp, 128).expect("a brick starts"));
    let file = create(&testbed, &[&first, &second], "9M")?;
    assert_eq!(file.metadata()?.permissions().mode() & 0o777, 0o600);
    let mut bytes = vec![0; 7_000_001];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    write(&testbed, &file, 3, &bytes)??;
    let reader = reader_of(&testbed, &file)?;
    assert!(brickvm(&testbed, &format!("brick list {}", second.url))?.contains("9 MiB  backup"));

    first.process.signal(Signal::SIGKILL);
    assert!(read(&testbed, &reader, 3, bytes.len())? == bytes);
    assert!(shared(&testbed, "show", &file, "")?.contains("has lost 1 of its replicas"));
    let outdated = testbed.unique_path("outdated");
    fs::copy(&file, &outdated)?;
    shared(&testbed, "repair", &file, &format!("--brick {} --brick {}", second.url, third.url))?;
    // The reader's file knows only the first two bricks.
    assert!(shared(&testbed, "show", &reader, "")?.contains(&third.url.to_string()));
    second.process.signal(Signal::SIGTERM);
    eventually("it waits", || Ok(second.process.log().contains("it waits for \"")))?;
    shared(&testbed, "repair", &file, &format!("--brick {}", third.url))?;
    assert!(second.process.wait()?.success());
    assert!(read(&testbed, &file, 0, bytes.len() + 5)? == [&[0; 3], &bytes[..], &[0; 2]].concat());

    assert_refused(shared(&testbed, "delete", &outdated, ""), &["nothing has been freed"]);
    shared(&testbed, "delete", &file, "")?;
    assert_empty(&third);
    assert!(!file.exists());
    assert_refused(
        shared(&testbed, "read", &reader, ""),
        &["no replica of the shared segment is left"],
    );
    Ok(())
}

#[test]
fn a_silent_primary_stalls_writes_until_it_is_given_up_and_then_serves_none() -> TestResult {
    let testbed = testbed()?;
    let (mut primary, backup) =
        (testbed.spawn_brick(Transport::Tcp, 128)?, testbed.spawn_brick(Transport::Tcp, 128)?);
    let (file, old_file) =
        (create(&testbed, &[&primary, &backup], "4K")?, testbed.unique_path("old"));
    fs::copy(&file, &old_file)?;
    primary.process.signal(Signal::SIGSTOP);
    assert_refused(
        shared(&testbed, "write", &file, "--timeout 1s"),
        &["unavailable", &primary.url.to_string()],
    );
    shared(&testbed, "repair", &file, &format!("--brick {} --timeout 6s", backup.url))?;
    write(&testbed, &file, 0, b"new")??;

    primary.process.signal(Signal::SIGCONT);
    write(&testbed, &old_file, 3, b"er")??;
    eventually("the old primary frees its replica", || Ok(primary.status()?.is_empty()))?;
    assert_eq!(read(&testbed, &old_file, 0, 5)?, b"newer");
    Ok(())
}

#[test]
fn bad_requests_are_refused_with_their_cause_and_change_nothing() -> TestResult {
    let testbed = testbed()?;
    let brick = testbed.spawn_brick(Transport::Unix, 128)?;
    let (file, new) = (create(&testbed, &[&brick], "8K")?, testbed.unique_path("new"));
    let (reader, on_brick) =
        (reader_of(&testbed, &file)?, |rest: &str| format!("--brick {} {rest}", brick.url));
    for (command, file, options, cause) in [
        ("create", &*file, on_brick("--size 4K"), "it exists"),
        ("create", &new, on_brick("--size 100"), "whole 4 KiB pages"),
        ("create", &new, on_brick("--size 4K"), "it is full"),
        ("create", &new, on_brick("--size 4K --replicas 2"), "2 replicas need as many bricks"),
        ("create", &new.join("deeper"), on_brick("--size 4K"), "No such file"),
        ("read", &file, "--offset 8K --length 1".into(), "not within the 8192 bytes"),
        ("read", testbed.probe_kernel(), String::new(), "is not the file of a shared segment"),
        ("write", &reader, String::new(), "only for reading"),
        ("delete", &reader, String::new(), "only for reading"),
        ("compute", &file, "--function sum".into(), "start it with --compute"),
        ("compute", &file, "--function summ".into(), "is none of sum, search"),
    ] {
        assert_refused(shared(&testbed, command, file, &options), &[cause]);
    }
    assert_refused(
        write(&testbed, &file, 8190, b"abc")?,
        &["goes beyond the segment's 8192 bytes"],
    );
    assert!(!new.exists() && read(&testbed, &file, 0, 8192)? == [0; 8192]);
    Ok(())
}

#[test]
fn replicas_meet_under_tls_and_outlast_an_upgrade_of_their_brick() -> TestResult {
    let mut testbed = testbed()?;
    testbed.enable_tls()?;
    let (mut first, mut second) =
        (testbed.spawn_brick(Transport::Tcp, 128)?, testbed.spawn_brick(Transport::Tcp, 128)?);
    let file = create(&testbed, &[&first, &second], "1M")?;
    let mut vm = boot_probe(&testbed, json!({ "path": file }))?;
    vm.probe().begin_count(3000)?;
    second.process.signal(Signal::SIGUSR2);
    eventually("the brick has restarted", || Ok(second.process.log().contains("restart")))?;
    vm.probe().wait_for_count()?;
    // This needs the new process.
    write(&testbed, &file, 8, b"x")??;
    assert_eq!(first.status()?.shared[0].bricks.len(), 2);
    first.process.signal(Signal::SIGKILL);
    assert_eq!(counter(&testbed, &file)?, 3000);
    Ok(())
}

#[test]
fn a_replica_that_was_given_up_serves_nothing_even_if_the_others_have_left_or_died() -> TestResult {
    let testbed = testbed()?;
    let spawn =
        || testbed.spawn_brick_with(&testbed.listen_url(Transport::Tcp), 128, &["--timeout", "2s"]);
    for (frozen, does_other_die) in [(0, false), (0, true), (1, true)] {
        let (mut bricks, new) = ([spawn()?, spawn()?], spawn()?);
        let (file, old_file) =
            (create(&testbed, &[&bricks[0], &bricks[1]], "4K")?, testbed.unique_path("old"));
        fs::copy(&file, &old_file)?;
        bricks[frozen].process.signal(Signal::SIGSTOP);
        // A primary takes no new term while it waits for its backup.
        eventually("it is repaired", || {
            Ok(shared(&testbed, "repair", &file, &format!("--brick {} --timeout 3s", new.url))
                .is_ok())
        })?;
        write(&testbed, &file, 0, b"new")??;
        if does_other_die {
            bricks[1 - frozen].process.signal(Signal::SIGKILL);
        }
        bricks[frozen].process.signal(Signal::SIGCONT);
        // It may be led to the new brick by the one that is leaving.
        match shared(&testbed, "read", &old_file, "--length 3 --timeout 1s") {
            Ok(bytes) => assert_eq!(bytes, "new"),
            Err(error) => {
                assert!(error.contains("unavailable") || error.contains("is left"), "{error}")
            }
        }
        assert_eq!(read(&testbed, &file, 0, 3)?, b"new");
    }
    Ok(())
}
