//! Checkpoints whose bricks fail, are drained, stop and restart, with their VM running and without.

use harness::Transport;
use nix::sys::signal::Signal;
use tests::{assert_intact, assert_refused, testbed};
use vmm::MemoryState;

use super::*;

fn spawn_bricks<const N: usize>(testbed: &Testbed) -> TestResult<[BrickProcess; N]> {
    let bricks =
        (0..N).map(|_| testbed.spawn_brick(Transport::Tcp, 1024)).collect::<Result<Vec<_>, _>>()?;
    Ok(bricks.try_into().map_err(|_| "there are N")?)
}

/// Waits until `vm` and its checkpoints have all of their replicas, and none is on `brick`.
fn wait_until_off(vm: &VmmProcess, brick: &BrickProcess) -> TestResult {
    eventually("the VM has left the brick", || {
        let report = vm.memory_report()?;
        Ok(report.state == MemoryState::Healthy
            && report.placement.iter().all(|other| other.url != brick.url))
    })
}

#[test]
fn a_running_vm_s_checkpoints_follow_it_through_a_drain_and_the_loss_of_a_brick() -> TestResult {
    let testbed = testbed()?;
    let mut bricks: [_; 4] = spawn_bricks(&testbed)?;
    let [kept, scheduled] = ["kept", "scheduled"].map(|name| testbed.unique_path(name));
    let vm = busy_guest(&testbed, &[&bricks[0].url, &bricks[1].url])?;
    create(&vm, &kept)?;
    put_schedule(&vm, &scheduled, 3_600_000)?;

    vm.api.patch("/remote-memory", json!({ "bricks": [bricks[1].url, bricks[2].url] }))?;
    wait_until_off(&vm, &bricks[0])?;
    wait_until_empty(&bricks[..1])?;
    vm.api.patch(
        "/remote-memory",
        json!({ "bricks": [bricks[1].url, bricks[2].url, bricks[3].url] }),
    )?;
    bricks[1].process.signal(Signal::SIGKILL);
    wait_until_off(&vm, &bricks[1])?;
    drop(vm);
    bricks[2].process.signal(Signal::SIGKILL);
    bricks[2].process.wait()?;

    for (path, mut vm) in
        [(&kept, spawn_clone(&testbed, &kept)?), (&scheduled, take_over(&testbed, &scheduled)?)]
    {
        assert_intact(&mut vm)?;
        end(vm)?;
        tool(&testbed, "delete", path, "")?;
    }
    wait_until_empty(&bricks[3..])
}

#[test]
fn a_checkpoint_without_a_vm_survives_a_restart_keeps_its_brick_from_stopping_and_is_moved()
-> TestResult {
    let testbed = testbed()?;
    let ([mut first, second], path) = (spawn_bricks(&testbed)?, testbed.unique_path("checkpoint"));
    let vm = busy_guest(&testbed, &[&first.url])?;
    create(&vm, &path)?;
    let mut clone = spawn_clone(&testbed, &path)?;
    end(vm)?;
    // A new process counts the pages that it has sent from 0 again.
    eventually("the clone has read pages", || Ok(first.status()?.leases[0].pages_read > 5000))?;
    clone.set_paused(true)?;
    first.process.signal(Signal::SIGUSR2);
    eventually("the brick has restarted", || {
        Ok(first.status().is_ok_and(|status| status.leases[0].pages_read < 5000))
    })?;
    clone.set_paused(false)?;
    assert_intact(&mut clone)?;
    end(clone)?;

    first.process.signal(Signal::SIGTERM);
    eventually("the brick waits", || {
        Ok(first.process.log().contains("brickvm checkpoint repair"))
    })?;
    assert_refused(tool(&testbed, "repair", &path, ""), &["fewer than 1 replicas"]);
    tool(&testbed, "repair", &path, &format!("--brick {}", second.url))?;
    assert!(first.process.wait()?.success());
    assert_intact(&mut spawn_clone(&testbed, &path)?)
}

#[test]
fn an_operator_frees_a_checkpoint_whose_file_is_lost_but_never_by_accident() -> TestResult {
    let testbed = testbed()?;
    let ([brick], path) = (spawn_bricks(&testbed)?, testbed.unique_path("checkpoint"));
    let vm = testbed.spawn_probe_vm(16, &[&brick.url], 8)?;
    create(&vm, &path)?;
    drop(vm);
    eventually("the orphan is reclaimed", || {
        brickvm(&testbed, &format!("brick reclaim {} --all", brick.url))?;
        Ok(brick.status()?.leases.is_empty())
    })?;
    let id = brick.status()?.checkpoints[0].id;
    assert!(brickvm(&testbed, &format!("brick list {}", brick.url))?.contains(&id.to_string()));
    brickvm(&testbed, &format!("brick reclaim {} {id}", brick.url))?;
    wait_until_empty([&brick])
}
