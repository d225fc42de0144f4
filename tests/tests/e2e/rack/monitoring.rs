//! Metrics and alerts under a real Prometheus, and the rolling upgrade.

use std::fs;

use nix::sys::signal::Signal;
use rack::{BrickState, BrickView};
use serde_json::Value;
use tests::{TestResult, assert_refused, eventually, in_sandbox, sh};

use super::{IDLE_PROBE, PROBE, start_rack};

const ALERTS: &str = include_str!("../../../../dist/alerts.yml");

#[test]
fn prometheus_scrapes_the_controller_and_the_package_s_rules_name_a_lost_brick() -> TestResult {
    in_sandbox(|testbed| {
        let mut rack = start_rack(testbed, 2, "")?;
        rack.run(&format!("create a {IDLE_PROBE} --replicas 1"))?;
        rack.run("token create prometheus --role viewer >prometheus.token")?;
        let scrape = format!("--fail {}/metrics", rack.urls[0]);
        assert_refused(rack.curl(&scrape), &["401"]);
        rack.curl(&format!("{scrape} --oauth2-bearer $(cat prometheus.token) >metrics"))?;
        sh(&format!("promtool check metrics <{}/metrics", rack.folder.display()))?;

        fs::write(rack.folder.join("alerts.yml"), ALERTS)?;
        let configuration = "global: { scrape_interval: 1s, evaluation_interval: 1s }\nrule_files: [alerts.yml]\n\
            scrape_configs: [{ job_name: brickvm, scheme: https, tls_config: { ca_file: ca.pem }, \
            authorization: { credentials_file: prometheus.token }, static_configs: [{ targets: ['127.0.0.1:7601'] }] }]";
        fs::write(rack.folder.join("prometheus.yml"), configuration)?;
        rack.start("prometheus", "prometheus --config.file prometheus.yml --storage.tsdb.path data --web.listen-address 127.0.0.1:9090")?;
        let query = |rack: &tests::TestRack, route: &str| {
            let reply = rack.curl(&format!("--fail 'http://127.0.0.1:9090/api/v1/{route}'"));
            reply
                .ok()
                .and_then(|text| serde_json::from_str::<Value>(&text).ok())
                .unwrap_or_default()
        };
        eventually("the rack is scraped, and healthy", || {
            let is_scraped =
                query(&rack, "query?query=brickvm_rack_vm_state")["data"]["result"][0].is_object();
            Ok(is_scraped
                && query(&rack, "alerts")["data"]["alerts"].as_array().is_some_and(Vec::is_empty))
        })?;
        let brick = rack.vm("a")?.holdings[0].brick.to_string();
        rack.signal(&brick, Signal::SIGSTOP)?;
        eventually("the alerts are raised", || {
            let alerts = query(&rack, "alerts").to_string();
            Ok(alerts.contains(&format!("The memory brick {brick} is silent"))
                && alerts.contains("a cannot reach its memory"))
        })?;
        rack.processes.remove("controller1");
        eventually("the leader is missed", || {
            Ok(query(&rack, "alerts").to_string().contains("BrickvmNoLeader"))
        })
    })
}

/// This follows `docs/rack.md`. `BRICKVM_OLD` may name the binary of an earlier release to start from.
#[test]
fn a_rolling_upgrade_loses_no_vm() -> TestResult {
    in_sandbox(|testbed| {
        let (new, mut rack) =
            (testbed.command().get_program().to_owned(), tests::TestRack::new(testbed)?);
        let program = rack.folder.join("brickvm");
        let install =
            |from| sh(&format!("install {} {}", std::path::Path::display(from), program.display()));
        let old = std::env::var_os("BRICKVM_OLD").unwrap_or(new.clone());
        install(old.as_ref())?;
        rack.program = program.clone();
        rack.start_controller("127.0.0.1", "--timeout 4s")?;
        super::start_trays(&mut rack, 2, "")?;
        let probe = PROBE.replace(" --max-cache 8M", "");
        rack.run(&format!("create a {probe} --memory 16M --replicas 1"))?;
        rack.run(&format!("create b {probe} --memory 16M"))?;
        rack.run("project set red --cpus 3")?;

        install(new.as_ref())?;
        rack.restart("controller1")?;
        eventually("the controller leads", || Ok(rack.leader().is_ok()))?;
        for brick in ["m1", "m2"] {
            rack.signal(brick, Signal::SIGUSR2)?;
            eventually("the new process has joined", || {
                Ok(rack.processes[brick].log().matches("is in the rack").count() > 1)
            })?;
        }
        for host in ["c1", "c2"] {
            rack.restart(host)?;
        }
        let before = rack.vms()?;
        for host in ["c1", "c2"] {
            rack.run(&format!("drain {host}")).and(rack.run(&format!("activate {host}")))?;
        }
        let bricks: Vec<BrickView> = rack.admin()?.get("/v1/bricks")?;
        let version = Some(env!("CARGO_PKG_VERSION"));
        assert!(
            bricks
                .iter()
                .all(|brick| brick.state == BrickState::Up && brick.version.as_deref() == version)
        );
        for old in before {
            let vm = rack.wait_for_vm(&old.spec.name, |vm| vm.vmm_version.as_deref() == version)?;
            assert!(vm.restarts == 0 && vm.vmm != old.vmm);
            rack.verify(&vm.spec.name)?;
        }
        assert!(rack.run("project list")?.contains("of 3"));
        Ok(())
    })
}
