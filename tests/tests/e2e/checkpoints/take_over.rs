//! Schedules and take-overs of the probe, with its VMM and its bricks failing in every phase.

use std::thread;
use std::time::Duration;

use harness::Transport;
use nix::sys::signal::Signal;
use tests::{Relay, Trap, assert_intact, assert_refused, size, testbed, wait_for_beats};
use vmm::{MemoryState, Mode};

use super::*;

/// The requests of a checkpoint, in their order.
const PHASES: [&str; 3] = ["Seal", "Publish", "Prune"];

#[test]
fn a_checkpoint_that_is_interrupted_in_any_phase_leaves_a_whole_one() -> TestResult {
    let (testbed, addresses) = (testbed()?, [16 << 20, 130 << 20]);
    let bricks =
        [testbed.spawn_brick(Transport::Tcp, 512)?, testbed.spawn_brick(Transport::Tcp, 512)?];
    let (relay, path) = (Relay::to(&bricks[1].url)?, testbed.unique_path("checkpoint"));
    let mut vm = testbed.spawn_vmm()?;
    // Each brick has one of the two segments.
    vm.api.put(
        "/remote-memory",
        json!({ "bricks": [bricks[0].url, relay.url()], "replicas": 1, "cache_mib": 8 }),
    )?;
    vm.boot_probe(&testbed, 140, &[], 0)?;
    let stamp = |vm: &mut VmmProcess, seed| {
        addresses.iter().try_for_each(|address| vm.probe().stamp(*address, 1024, seed))
    };
    stamp(&mut vm, 1)?;
    create(&vm, &path)?;
    for (phase, seed, expected) in [("Seal", 2, 1), ("Publish", 3, 1), ("Prune", 4, 4)] {
        stamp(&mut vm, seed)?;
        relay.set_trap(Some(Trap::Message(phase)));
        let (api, body) = (rest::Client::new(&vm.socket), json!({ "path": path }));
        let request = thread::spawn(move || api.put("/checkpoint/create", body));
        relay.wait_for_trap()?;
        drop(vm);
        assert!(request.join().is_ok_and(|result| result.is_err()));
        relay.set_cut(true);
        relay.set_trap(None);
        relay.set_cut(false);
        vm = take_over(&testbed, &path)?;
        for address in addresses {
            assert_eq!(
                vm.probe().count_stamped(address, 1024, expected)?,
                1024,
                "interrupted at {phase}"
            );
        }
    }
    end(vm)?;
    tool(&testbed, "delete", &path, "")?;
    wait_until_empty(&bricks)
}

#[test]
fn a_schedule_goes_on_after_a_migration_and_a_take_over_that_cannot_work_fences_nobody()
-> TestResult {
    let testbed = testbed()?;
    let (brick, path) =
        (testbed.spawn_brick(Transport::Unix, 512)?, testbed.unique_path("checkpoint"));
    let (source, destination) = (busy_guest(&testbed, &[&brick.url])?, testbed.spawn_vmm()?);
    put_schedule(&source, &path, 20)?;
    source.migrate(&destination.listen()?, Mode::Auto)?;
    assert_refused(schedule(&source), &["no VM"]);
    wait_for_checkpoint(&destination)?;

    let mut successor = testbed.spawn_vmm()?;
    assert_refused(
        load(&successor, &path, json!({ "take_over": true, "cache_mib": 1 })),
        &["cache"],
    );
    wait_for_checkpoint(&destination)?;
    load(&successor, &path, json!({ "take_over": true }))?;
    wait_until_fenced(destination)?;
    assert_eq!(schedule(&successor)?.settings.interval_ms, 20);
    wait_for_checkpoint(&successor)?;
    successor.api.delete("/checkpoint/schedule")?;
    assert_refused(schedule(&successor), &["no schedule"]);
    assert_intact(&mut successor)
}

#[test]
fn a_take_over_is_refused_while_the_owner_could_go_on_with_a_silent_brick_unless_it_is_forced()
-> TestResult {
    let testbed = testbed()?;
    let mut bricks =
        [testbed.spawn_brick(Transport::Tcp, 512)?, testbed.spawn_brick(Transport::Tcp, 512)?];
    let (vm, path) = (
        busy_guest(&testbed, &[&bricks[0].url, &bricks[1].url])?,
        testbed.unique_path("checkpoint"),
    );
    create(&vm, &path)?;
    drop(vm);
    bricks[0].process.signal(Signal::SIGSTOP);
    let mut successor = testbed.spawn_vmm_with(testbed.command().args(["--timeout", "4s"]))?;
    assert_refused(
        load(&successor, &path, json!({ "take_over": true })),
        &["may still be running", "force"],
    );
    load(&successor, &path, json!({ "take_over": true, "force": true }))?;
    assert_intact(&mut successor)?;

    bricks[0].process.signal(Signal::SIGCONT);
    eventually("the old lease is fenced", || Ok(bricks[0].process.log().contains("taken over")))?;
    end(successor)?;
    tool(&testbed, "delete", &path, "")?;
    wait_until_empty(&bricks)
}

#[test]
fn a_schedule_waits_for_a_file_that_is_moved_and_ends_with_its_checkpoint() -> TestResult {
    let testbed = testbed()?;
    let (brick, folder) = (testbed.spawn_brick(Transport::Tcp, 512)?, new_folder(&testbed)?);
    let (mut vm, [path, moved]) =
        (busy_guest(&testbed, &[&brick.url])?, ["a", "b"].map(|name| folder.join(name)));
    put_schedule(&vm, &path, 1)?;
    eventually("there have been many pauses", || {
        assert_eq!(vm.state()?, "Running");
        Ok(schedule(&vm)?.checkpoints > 50)
    })?;

    fs::rename(&path, &moved)?;
    eventually("the schedule misses its file", || {
        Ok(schedule(&vm)?.error.is_some_and(|error| error.contains("is gone")))
    })?;
    fs::rename(&moved, &path)?;
    wait_for_checkpoint(&vm)?;

    tool(&testbed, "delete", &path, "")?;
    eventually("the schedule ends", || Ok(schedule(&vm).is_err()))?;
    assert!(brick.status()?.checkpoints.is_empty());
    assert_eq!(fs::read_dir(&folder)?.count(), 0);
    assert_intact(&mut vm)
}

#[test]
fn a_take_over_that_needs_a_stopping_brick_is_refused_before_it_fences() -> TestResult {
    let testbed = testbed()?;
    let (mut brick, path) =
        (testbed.spawn_brick(Transport::Tcp, 512)?, testbed.unique_path("checkpoint"));
    let mut vm = busy_guest(&testbed, &[&brick.url])?;
    create(&vm, &path)?;
    brick.process.signal(Signal::SIGTERM);
    eventually("the brick waits", || Ok(brick.process.log().contains("checkpoint repair")))?;
    assert_refused(take_over(&testbed, &path).map(drop), &["is stopping"]);
    assert_intact(&mut vm)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Failure {
    Kill,
    Freeze,
    Cut,
}

/// A VM with two replicas on three bricks, each of which is behind a relay.
struct Soak {
    testbed: Testbed,
    path: std::path::PathBuf,
    vm: VmmProcess,
    relays: Vec<Relay>,
    bricks: Vec<BrickProcess>,
}

impl Soak {
    fn new() -> TestResult<Self> {
        let testbed = testbed()?;
        let bricks = (0..3)
            .map(|_| testbed.spawn_brick(Transport::Tcp, 512))
            .collect::<Result<Vec<_>, _>>()?;
        let relays =
            bricks.iter().map(|brick| Relay::to(&brick.url)).collect::<TestResult<Vec<_>>>()?;
        let mut vm =
            testbed.spawn_probe_vm(16, &Vec::from_iter(relays.iter().map(Relay::url)), 8)?;
        vm.probe().fill()?;
        churn(&mut vm)?;
        let path = testbed.unique_path("checkpoint");
        put_schedule(&vm, &path, 5)?;
        Ok(Self { testbed, path, vm, relays, bricks })
    }

    /// Waits until the VM and its checkpoint have all replicas, and returns one of their bricks.
    fn settle(&self, rng: &mut fastrand::Rng) -> TestResult<usize> {
        let mut placement = Vec::new();
        eventually("the VM is healthy", || {
            let report = self.vm.memory_report()?;
            placement = report.placement;
            Ok(report.state == MemoryState::Healthy)
        })?;
        wait_for_checkpoint(&self.vm)?;
        let url = &rng.choice(&placement).ok_or("the VM has no brick")?.url;
        Ok(self.relays.iter().position(|relay| relay.url() == url).ok_or("an unknown brick")?)
    }

    fn fail_vmm(&mut self, failure: Failure) {
        match failure {
            Failure::Kill => self.vm.process.signal(Signal::SIGKILL),
            Failure::Freeze => self.vm.process.signal(Signal::SIGSTOP),
            Failure::Cut => self.relays.iter().for_each(|relay| relay.set_cut(true)),
        }
        for relay in &self.relays {
            relay.set_cut(false);
            relay.set_trap(None);
        }
    }

    /// Fails a brick until the VM has gone on without it, and then brings it or a new one back.
    fn fail_brick(&mut self, index: usize, failure: Failure) -> TestResult {
        let (brick, relay) = (&mut self.bricks[index], &self.relays[index]);
        match failure {
            Failure::Kill => brick.process.signal(Signal::SIGKILL),
            Failure::Freeze => brick.process.signal(Signal::SIGSTOP),
            Failure::Cut => relay.set_cut(true),
        }
        relay.set_trap(None);
        wait_for_checkpoint(&self.vm)?;
        brick.process.signal(Signal::SIGCONT);
        relay.set_cut(false);
        if failure == Failure::Kill {
            brick.process.wait()?;
            *brick = self.testbed.spawn_brick_with(&brick.url, 512, &[])?;
        }
        Ok(())
    }

    /// Takes the VM over, and checks that its last owner stops and that no page is wrong.
    fn take_over(&mut self, was_killed: bool) -> TestResult {
        let mut old = std::mem::replace(&mut self.vm, take_over(&self.testbed, &self.path)?);
        if !was_killed {
            old.process.signal(Signal::SIGCONT);
            wait_until_fenced(old)?;
        }
        assert_intact(&mut self.vm)?;
        churn(&mut self.vm)
    }
}

#[test]
fn a_vm_outlives_the_failure_of_its_vmm_or_a_brick_in_every_phase() -> TestResult {
    let (mut soak, mut rng) = (Soak::new()?, fastrand::Rng::with_seed(1));
    for round in 0..size(24, 1000) {
        let (index, failure) =
            (soak.settle(&mut rng)?, [Failure::Kill, Failure::Freeze, Failure::Cut][round % 3]);
        // The first 24 rounds have every combination. Later, most failures are of the VMM.
        let (phase, of_brick) =
            (PHASES.get(round / 3 % 4), if round < 24 { round >= 12 } else { rng.u8(..4) == 0 });
        println!("round {round}: {failure:?} at {phase:?}, of brick {index}: {of_brick}");
        if let Some(phase) = phase {
            soak.relays[index].set_trap(Some(Trap::Message(phase)));
            soak.relays[index].wait_for_trap()?;
        } else {
            thread::sleep(Duration::from_micros(rng.u64(..20_000)));
        }
        if of_brick {
            soak.fail_brick(index, failure)?;
            wait_for_beats(&mut soak.vm)?;
        } else {
            soak.fail_vmm(failure);
        }
        soak.take_over(failure == Failure::Kill && !of_brick)?;
    }
    soak.settle(&mut rng)?;
    end(soak.vm)?;
    tool(&soak.testbed, "delete", &soak.path, "")?;
    wait_until_empty(&soak.bricks)
}
