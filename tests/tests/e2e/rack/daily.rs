//! An operator's daily work on one VM, through the command line.

use std::fs;
use std::process::Command;

use harness::Process;
use rack::VmState;
use tests::{TestResult, assert_refused, eventually, in_sandbox, in_sandbox_as_user, sh};

use super::{IDLE_PROBE, ask, start_rack};

#[test]
fn a_console_and_its_history_follow_a_vm_through_migrations_reboots_and_leaders() -> TestResult {
    in_sandbox(|testbed| {
        let mut rack = start_rack(testbed, 2, "")?;
        rack.run(&format!("create a {IDLE_PROBE}"))?;
        let (mut process, mut console) = rack.console("a")?;
        let marks = ["first", "second", "third", "fourth"];
        for (mark, command) in
            marks.into_iter().zip(["migrate", "reboot --force", "migrate", "show"])
        {
            console.send(&format!("\n{mark}\nhalt"))?;
            console.expect(mark)?;
            rack.run(&format!("{command} a"))?;
        }
        let log = rack.run("logs a")?;
        assert_eq!(marks.map(|mark| log.matches(mark).count()), [1; 4], "{log}");
        assert!(marks.map(|mark| log.find(mark)).is_sorted(), "{log}");

        rack.run("stop --force a")?;
        assert!(process.wait()?.success() && process.log().contains("a has stopped"));
        assert_refused(rack.run("console a </dev/null"), &["a is not running"]);
        rack.restart("controller1")?;
        eventually("the log is back", || {
            Ok(rack.run("logs a").is_ok_and(|now| now.starts_with(&log)))
        })
    })
}

#[test]
fn a_vm_is_paused_stopped_and_resized_and_keeps_its_own_disk() -> TestResult {
    in_sandbox(|testbed| {
        let rack = start_rack(testbed, 3, "")?;
        let base = rack.folder.join("images/shared/base");
        fs::write(&base, [1; 1 << 20])?;
        rack.run(&format!("create a {IDLE_PROBE} --image shared/base --disk-size 2M"))?;
        rack.run(&format!("create b {IDLE_PROBE} --image shared/base"))?;
        ask(&rack, "a", "disk 1 7")?;
        ask(&rack, "a", "disk 4000 8")?;
        assert_eq!(ask(&rack, "b", "disk 1 0")?, format!("0 {}", u64::from_le_bytes([1; 8])));

        assert_eq!(rack.run("pause a")?, "a is paused\n");
        rack.run("migrate a")?;
        assert_eq!(
            tests::running_vm_id(&rack.vmm_folder(&rack.wait_for_state("a", VmState::Paused)?)?),
            None
        );
        rack.run("resume a")?;
        ask(&rack, "a", "verify")?;

        assert_refused(rack.run("resize a 64M"), &["fixed size", "stop it", "--max-memory"]);
        assert_refused(rack.run("resize a --cpus 2"), &["stop it first"]);
        for replicas in [3, 1] {
            rack.run(&format!(
                "resize a --replicas {replicas} --cache {0}M --max-cache {0}M",
                10 + replicas
            ))?;
            rack.wait_for_vm("a", |vm| {
                let held: usize = vm.holdings.iter().map(|holding| holding.segments).sum();
                (held, vm.current_cache_mib) == (replicas, 10 + replicas)
            })?;
        }
        ask(&rack, "a", "verify")?;

        // The probe has no driver for the power button.
        rack.run("stop a --no-wait")?;
        rack.wait_for_vm("a", |vm| {
            vm.cause.as_ref().is_some_and(|cause| cause.contains("--force"))
        })?;
        assert_eq!(rack.run("stop --force a")?, "a has stopped\n");
        assert_refused(
            rack.run(&format!("create c {IDLE_PROBE} --disk shared/base")),
            &["an image", "copy it"],
        );
        rack.run("resize a --cpus 2")?;
        rack.run("start a")?;
        let vmm = rest::Client::new(rack.vmm_folder(&rack.vm("a")?)?.join("api"));
        assert_eq!(vmm.get::<serde_json::Value>("/machine-config")?["vcpu_count"], 2);
        assert_eq!([ask(&rack, "a", "disk 1 0")?, ask(&rack, "a", "disk 4000 0")?], ["0 7", "0 8"]);

        rack.run("delete a").and(rack.run("delete b"))?;
        let find = format!("find {}/images -name '*.qcow2'", rack.folder.display());
        eventually("their disks are gone", || Ok(sh(&find)?.is_empty()))?;
        assert_eq!(fs::read(base)?, [1; 1 << 20]);
        Ok(())
    })
}

#[test]
fn a_viewer_only_reads_and_another_project_s_operator_sees_nothing() -> TestResult {
    in_sandbox(|testbed| {
        let rack = start_rack(testbed, 2, "")?;
        rack.run("project set red").and(rack.run("project set blue"))?;
        rack.run("token create viewer --role viewer --project red >viewer.token")?;
        rack.run("token create blue --role operator --project blue >blue.token")?;
        rack.run(&format!("create a {IDLE_PROBE} --project red"))?;
        rack.run("checkpoint create a saved")?;
        rack.run("backup saved red/backup")?;
        rack.run_as("viewer", "logs a")?;
        assert_refused(rack.run_as("blue", "logs a"), &["no VM"]);
        for command in [
            "stop --force a",
            "reboot --force a",
            "pause a",
            "resume a",
            "console a </dev/null",
            "checkpoint create a",
            "checkpoint delete saved",
            "clone saved b",
            "backup saved blue/stolen",
            "group create g --checkpoint saved --port 80",
        ] {
            assert_refused(rack.run_as("viewer", command), &["viewer"]);
            assert_refused(rack.run_as("blue", command), &["there is no"]);
        }
        assert_refused(rack.run_as("blue", "restore red/backup b"), &["only an admin"]);
        Ok(())
    })
}

#[test]
fn rack_up_gives_an_ordinary_user_a_network_and_says_how_to_reach_it() -> TestResult {
    in_sandbox_as_user(|testbed| {
        let folder = testbed.unique_path("rack");
        let mut command = testbed.command();
        command.args(["rack", "up", "--state-dir"]).arg(&folder);
        let (mut up, mut output) = Process::spawn(&testbed, "up", &mut command)?;
        output.expect("start a shell with `")?;
        let enter = output.expect("`")?;
        let mut create = Command::new(testbed.command().get_program());
        create
            .args("rack create a --kernel shared/probe.elf --cmdline halt --memory 16M".split(' '));
        let created = tests::stdout_of(
            create.env("BRICKVM_TOKEN_FILE", folder.join("admin.token")).output()?,
        )?;
        assert!(created.ends_with("at 10.77.0.2\n"), "{created}");
        assert!(sh(&format!("{enter} ip route get 10.77.0.2"))?.contains("dev brickvm0"));
        assert!(sh(&format!("{enter} ip link show master brickvm0"))?.contains("bvm"));
        assert!(up.terminate()?.success());
        Ok(())
    })
}
