//! Each benchmark runs at a small size, and reports all of its figures. No test asserts a speed.

use std::fs;

use serde_json::Value;
use tests::{TestResult, brickvm, testbed};

/// Runs `brickvm bench`, checks that it draws a plot, and returns its table and its JSON results.
pub(crate) fn bench(arguments: &str) -> TestResult<(String, Value)> {
    let testbed = testbed()?;
    let (json, plot) = (testbed.unique_path("results.json"), testbed.unique_path("plot.svg"));
    let table = brickvm(
        &testbed,
        &format!("bench {arguments} --json {} --plot {}", json.display(), plot.display()),
    )?;
    assert!(fs::read_to_string(plot)?.contains("<polyline"));
    Ok((table, serde_json::from_slice(&fs::read(json)?)?))
}

#[test]
fn faults_are_timed_for_each_transport_and_access_beside_the_floor() -> TestResult {
    let (table, results) = bench("faults --memory 64M --cache 8M --faults 1000")?;
    assert_eq!(table.lines().count(), (1 + 12) + 1 + (1 + 6), "{table}");
    for (row, pager) in (0..6).flat_map(|row| [(row, "brickvm"), (row, "floor")]) {
        let [p50, p99] =
            ["p50_us", "p99_us"].map(|figure| results["rows"][row][pager][figure].as_f64());
        assert!(Some(0.0) < p50 && p50 <= p99, "{results}");
    }
    Ok(())
}

#[test]
fn migrations_are_timed_beside_qemu_s() -> TestResult {
    let (table, results) =
        bench("migrate --sizes 64M --cache 16M --hot 1M --writes hot --runs 1 --max-recovery 2s")?;
    assert!(table.contains("blackout of handoff against post-copy"), "{table}");
    let rows = results["rows"].as_array().ok_or("no rows")?;
    assert_eq!(rows.len(), 5);
    assert!(rows.iter().all(|row| row["medians"]["total_ms"].as_f64() > Some(0.0)), "{results}");
    Ok(())
}

#[test]
fn checkpoints_and_clones_are_timed_beside_qemu_s_save_and_restore() -> TestResult {
    let (table, results) =
        bench("checkpoint --sizes 256M --cache 16M --hot 2M --clones 2 --time 300ms --runs 1")?;
    assert_eq!(table.lines().count(), (1 + 2) + 1 + (1 + 7), "{table}");
    let later = &results["sizes"][0]["later"];
    let [pause, total, to_clone] =
        ["pause_ms", "checkpoint_ms", "first_output_ms"].map(|name| later[name].as_f64());
    assert!(Some(0.0) < pause && pause < total && total < to_clone, "{results}");
    assert!(
        results["idle_clone_percent"].as_f64().is_some_and(|percent| percent < 2.0),
        "{results}"
    );
    Ok(())
}

#[test]
fn shared_segments_are_timed_beside_paged_ram_and_are_stored_once() -> TestResult {
    let (table, results) =
        bench("shared --data 32M --cache 8M --vms 2 --large 16M --operations 1000 --runs 1")?;
    assert_eq!(table.lines().count(), (1 + 11) + 2, "{table}");
    assert_eq!(results["rows"][0]["runs"], serde_json::json!([[32.0, 32.0]]));
    Ok(())
}

#[test]
fn the_work_lost_to_a_migration_is_reported_for_each_cache() -> TestResult {
    let (_, results) = bench(
        "migrate --large-hot-set --sizes 64M --cache 16M,all --hot 4M --modes auto --runs 1 --max-recovery 2s",
    )?;
    let rows = results["rows"].as_array().ok_or("no rows")?;
    assert!(rows.len() == 2 && rows[0]["cache_mib"] == 16 && rows[1]["cache_mib"] == "all");
    for row in rows {
        let [lost, recovery] =
            ["work_lost_s", "recovery_s"].map(|figure| row["medians"][figure].as_f64());
        assert!(Some(0.0) <= lost && lost <= recovery, "{row}");
    }
    Ok(())
}

#[test]
fn scans_are_timed_for_each_transport_beside_the_floor() -> TestResult {
    let (table, results) = bench("scan --cache 8M --runs 1 --floor-read-ahead 0,2")?;
    for (row, transport) in ["unix", "tcp", "tls"].into_iter().enumerate() {
        let row = &results["rows"][row];
        assert!(row["transport"] == transport && table.contains(transport), "{table}");
        let [ratio, fetched] = ["ratio", "fetched"].map(|figure| row["medians"][figure].as_f64());
        assert!(ratio > Some(0.0) && fetched > Some(0.9), "{row}");
    }
    Ok(())
}

#[test]
fn a_halted_guest_is_measured_and_moved_at_each_size() -> TestResult {
    let (_, results) = bench("idle --sizes 256M,160G --cache 8M --time 100ms --runs 1")?;
    for row in 0..2 {
        let [cpu, blackout] = ["vmm_cpu_percent", "blackout_ms"]
            .map(|figure| results["rows"][row]["medians"][figure].as_f64());
        assert!(cpu >= Some(0.0) && blackout > Some(0.0), "{results}");
    }
    Ok(())
}

#[test]
fn a_cache_that_sizes_itself_is_sampled_in_two_phases() -> TestResult {
    let (_, results) = bench("sizing --memory 128M --phases 1s,1s --interval 500ms")?;
    for (phase, used_mib) in [(0, 16), (1, 32)] {
        let phase = &results["phases"][phase];
        let target = phase["samples"][1]["cache_target_mib"].as_f64();
        assert!(phase["used_mib"] == used_mib && Some(0.0) < target && target <= Some(128.0));
    }
    Ok(())
}

#[test]
fn the_cache_is_measured_against_its_baselines() -> TestResult {
    let (_, results) = bench("cache --memory 64M --runs 1")?;
    for (list, figure, count) in [("ratios", "ratio", 17), ("slowdowns", "slowdown", 20)] {
        let rows = results[list].as_array().ok_or("no rows")?;
        assert!(
            rows.len() == count && rows.iter().all(|row| row[figure].as_f64() > Some(0.0)),
            "{results}"
        );
    }
    Ok(())
}

#[test]
fn the_policy_holds_little_more_than_demand_in_a_simulation_that_says_what_it_is() -> TestResult {
    let (table, results) = bench("elastic --discard 16M")?;
    assert!(
        table.starts_with("A simulation")
            && results["discards"][1]["discard_ms"].as_f64() > Some(0.0)
    );
    for row in &results["simulation"].as_array().ok_or("no rows")?[..2] {
        let [peak, demand, held, short] =
            ["peak_mib", "mean_demand_mib", "mean_held_mib", "short_seconds"]
                .map(|figure| row[figure].as_f64().unwrap_or(f64::NAN));
        assert!(
            (peak / demand - 4.0).abs() < 0.01 && held <= 1.3 * demand && short == 0.0,
            "{row}"
        );
    }
    Ok(())
}

#[test]
fn boot_time_and_memory_overhead_are_measured_beside_qemu_s() -> TestResult {
    let (_, results) = bench("boot --runs 1")?;
    for (contender, figure) in ["brickvm", "qemu"]
        .into_iter()
        .flat_map(|contender| [(contender, "first_output_ms"), (contender, "resident_mib")])
    {
        assert!(results["rows"][1][contender][figure].as_f64() > Some(0.0), "{results}");
    }
    Ok(())
}

#[test]
fn a_pool_strands_less_than_fixed_servers_in_a_simulation_that_says_what_it_is() -> TestResult {
    let (text, results) = bench("rack --bricks 460 --vms 5000")?;
    assert!(
        text.contains("This is a simulation")
            && results["cost_against_a_tenth"].as_f64() > Some(0.0)
    );
    let [pooled, fixed] = ["pooled", "fixed"].map(|hardware| &results[hardware][3]);
    assert!(
        pooled["placed"] == 5000
            && pooled["stranded_memory"].as_f64() < fixed["stranded_memory"].as_f64(),
        "{results}"
    );
    Ok(())
}
