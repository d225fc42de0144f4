//! The rack: its controller, its agents and its memory bricks.

mod access;
mod balance;
mod browser;
mod certificates;
mod daily;
mod dashboard;
mod linux;
mod monitoring;
mod operations;
mod ordeal;
mod services;
mod shared;
mod survival;
mod tenants;

use harness::Testbed;
use rack::BrickView;
use tests::{TestRack, TestResult, eventually};

/// The arguments of `rack create` for a probe that fills its RAM and then churns.
const PROBE: &str =
    "--kernel shared/probe --cache 8M --max-cache 8M --cmdline 'fill;churn 256 100000000 0;'";
/// The arguments for a probe that waits for commands, without using a core.
const IDLE_PROBE: &str = "--kernel shared/probe --memory 16M --cmdline ';fill;halt;'";

/// Has the idle probe in the VM `name` run `command`, and returns the numbers of its answer.
fn ask(rack: &TestRack, name: &str, command: &str) -> TestResult<String> {
    let (_process, mut console) = rack.console(name)?;
    // The first line wakes it, and the second is answered with an error that marks the place.
    let mark = format!("mark{}", fastrand::u32(..));
    console.send(&format!("\n{mark}\n{command}\nhalt"))?;
    console.expect(&mark)?;
    console.expect("ok ")?;
    Ok(console.expect("\n")?.trim().into())
}

/// Starts a rack of so many `trays` on loopback, with a timeout of 4 s.
fn start_rack(testbed: Testbed, trays: usize, agent_options: &str) -> TestResult<TestRack> {
    let mut rack = TestRack::new(testbed)?;
    rack.start_controller("127.0.0.1", "--timeout 4s")?;
    start_trays(&mut rack, trays, agent_options).map(|()| rack)
}

/// Waits until no brick has anything of any VM or checkpoint.
fn wait_until_empty(rack: &TestRack) -> TestResult {
    eventually("nothing is left", || {
        let bricks: Vec<BrickView> = rack.admin()?.get("/v1/bricks")?;
        Ok(bricks.iter().all(|brick| brick.used_mib + brick.lent_mib.unwrap_or(0) + brick.vms == 0))
    })
}

/// Starts a memory brick `mN` and a compute brick `cN` on loopback, for each tray N from 1 to
/// `trays`.
fn start_trays(rack: &mut TestRack, trays: usize, agent_options: &str) -> TestResult {
    (1..=trays).try_for_each(|tray| {
        rack.start_brick(
            &format!("m{tray}"),
            tray,
            &format!("$B brick --listen tcp://127.0.0.1:700{tray} --capacity 1G --latency 2ms"),
        )?;
        rack.start_brick(
            &format!("c{tray}"),
            tray,
            &format!(
                "$B rack agent --state-dir c{tray} --images images --capacity 1G --vcpus 4 {agent_options}"
            ),
        )
    })
}
