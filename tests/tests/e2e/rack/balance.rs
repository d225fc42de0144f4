//! Memory goes where it is needed: to the caches of guests that stall, and to bricks that join.

use tests::{TestResult, eventually, in_sandbox};

use super::{IDLE_PROBE, ask, start_rack};

#[test]
fn caches_grow_with_stall_time_and_a_host_that_has_run_out_sheds_a_vm() -> TestResult {
    in_sandbox(|testbed| {
        let mut rack = start_rack(testbed, 0, "")?;
        rack.start_brick(
            "m1",
            1,
            "$B brick --listen tcp://127.0.0.1:0 --capacity 1G --latency 200us",
        )?;
        let agent = |name, capacity| {
            format!("$B rack agent --state-dir {name} --images images --capacity {capacity}")
        };
        rack.start_brick("c1", 1, &agent("c1", "32M"))?;
        rack.run(&format!("create idle {IDLE_PROBE} --cache 8M --max-cache 8M --replicas 1"))?;
        rack.run("create busy --kernel shared/probe --cmdline 'fill;churn 12000 100000000 0;' --memory 64M --cache 8M --replicas 1")?;
        rack.wait_for_vm("busy", |vm| vm.current_cache_mib == 24 && vm.stall_percent > 5.0)?;
        assert_eq!(rack.vm("idle")?.current_cache_mib, 8);

        rack.start_brick("c2", 2, &agent("c2", "1G"))?;
        rack.wait_for_vm("busy", |vm| {
            vm.host.as_deref() == Some("c2") && vm.current_cache_mib > 48
        })?;
        assert_eq!(rack.vm("idle")?.host.as_deref(), Some("c1"));
        rack.verify("busy")
    })
}

#[test]
fn a_memory_brick_that_joins_takes_a_share_of_the_segments() -> TestResult {
    in_sandbox(|testbed| {
        let (mut rack, names) = (start_rack(testbed, 1, "")?, ["a", "b", "c", "d"]);
        for name in names {
            rack.run(&format!("create {name} {IDLE_PROBE} --replicas 1"))?;
        }
        rack.start_brick("m2", 2, "$B brick --listen tcp://127.0.0.1:0 --capacity 1G")?;
        eventually("each brick has half", || {
            let bricks: Vec<rack::BrickView> = rack.admin()?.get("/v1/bricks")?;
            Ok(bricks.iter().filter(|brick| brick.lent_mib == Some(256)).count() == 2)
        })?;
        names.iter().try_for_each(|name| ask(&rack, name, "verify").map(drop))
    })
}
