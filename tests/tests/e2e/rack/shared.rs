//! Shared segments in a rack whose VMs have users of their own.

use std::fs;

use nix::sys::signal::Signal;
use rack::{BrickState, SharedState, SharedView};
use tests::{TestRack, TestResult, assert_refused, brickvm, eventually, in_sandbox_as_root};

use super::{IDLE_PROBE, ask, start_rack, wait_until_empty};

/// Waits until the segment `data` is whole on two bricks other than `avoided`, and returns its primary.
fn wait_for_replicas(rack: &TestRack, avoided: &str) -> TestResult<String> {
    let view = || TestResult::Ok(rack.admin()?.get::<SharedView>("/v1/shared/data")?);
    let waited = eventually("the segment has its replicas", || {
        let SharedView { state, bricks, .. } = view()?;
        Ok(state == SharedState::Ready
            && bricks.iter().filter(|brick| &***brick != avoided).count() == 2)
    });
    waited.map_err(|error| format!("{error}: {:?}", view()))?;
    Ok(view()?.bricks[0].to_string())
}

#[test]
fn a_segment_belongs_to_its_project_and_outlasts_drains_silent_bricks_and_its_vms() -> TestResult {
    in_sandbox_as_root(|testbed| {
        let mut rack = start_rack(testbed, 3, "")?;
        for project in ["red", "blue"] {
            rack.run(&format!("project set {project} --memory 200M"))?;
            let token =
                rack.run(&format!("token create {project} --role operator --project {project}"))?;
            fs::write(rack.folder.join(format!("{project}.token")), token)?;
        }
        rack.run_as("red", "shared create data --size 4M")?;
        assert_refused(
            rack.run_as("red", "shared create more --size 1M"),
            &["needs 128 MiB", "has 72 left"],
        );
        for command in [
            &*format!("create c {IDLE_PROBE} --shared data"),
            "shared export data stolen",
            "shared delete data",
        ] {
            assert_refused(rack.run_as("blue", command), &["no shared segment called data"]);
        }
        rack.run_as("blue", &format!("create c {IDLE_PROBE}"))?;
        assert_refused(
            rack.run("shared attach c data"),
            &["the project blue has no shared segment called data"],
        );
        rack.run("delete c")?;

        rack.run_as("red", &format!("create a {IDLE_PROBE} --shared data"))?;
        rack.run_as("red", &format!("create b {IDLE_PROBE}"))?;
        rack.run_as("red", "shared attach b data,readonly")?;
        assert_refused(rack.run("checkpoint create a"), &["has the shared segment data attached"]);
        assert_refused(rack.run("shared delete data"), &["a has data attached"]);
        assert_refused(
            rack.run_as("red", &format!("create p {IDLE_PROBE} --shared data --protect")),
            &["shared segment"],
        );
        // Command 3 takes an exclusive lock, and status 5 refuses that to a reader.
        assert_eq!(ask(&rack, "b", "shared command 3")?, "5 0");
        let mut total = 0;
        let mut assert_counts = |rack: &TestRack| {
            total += 5;
            ask(rack, "a", "shared count 5").and(ask(rack, "b", "shared command 1"))?;
            assert_eq!(ask(rack, "b", "shared sum")?, format!("0 {total}"));
            TestResult::Ok(())
        };
        assert_counts(&rack)?;

        let drained = wait_for_replicas(&rack, "")?;
        rack.run(&format!("drain {drained}")).and(rack.run("migrate a"))?;
        let frozen = wait_for_replicas(&rack, &drained)?;
        rack.run(&format!("activate {drained}"))?;
        assert_counts(&rack)?;
        rack.signal(&frozen, Signal::SIGSTOP)?;
        wait_for_replicas(&rack, &frozen)?;
        assert_counts(&rack)?;
        rack.signal(&frozen, Signal::SIGCONT)?;
        rack.wait_for_brick(&frozen, BrickState::Up)?;

        rack.run("shared detach b data --no-wait")?;
        eventually("the guest is asked", || Ok(ask(&rack, "b", "eject")? != "0"))?;
        rack.wait_for_vm("b", |vm| vm.attached.is_empty())?;
        rack.run("delete a").and(rack.run("delete b"))?;
        rack.run_as("red", "shared export data data.shared --read-only")?;
        assert_eq!(
            brickvm(
                &rack.testbed,
                &format!("shared read {0}/data.shared --length 1 --tls {0}", rack.folder.display())
            )?,
            "\x0f"
        );
        eventually("the segment is deleted", || Ok(rack.run("shared delete data").is_ok()))?;
        wait_until_empty(&rack)
    })
}
