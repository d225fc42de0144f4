//! Disks that fill up, hang or have a second writer, and the detection of image formats.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use harness::{Process, Testbed, Transport, VmmProcess};
use images::{Lab, LabKernel};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tests::{TestResult, assert_refused, brickvm, eventually, in_lab, in_sandbox, sh, testbed};
use vmm::Mode;

/// Returns the arguments of a `brickvm run` that boots the probe with `options`.
fn run_arguments(testbed: &Testbed, options: &str) -> String {
    format!("run --kernel {} --memory 16M --cmdline= {options}", testbed.probe_kernel().display())
}

/// Boots the probe with `options`, and waits until it takes commands.
fn boot(testbed: &Testbed, options: &str) -> TestResult<VmmProcess> {
    let mut vm = testbed
        .spawn_vmm_with(testbed.command().args(run_arguments(testbed, options).split(' ')))?;
    vm.probe().wait_until_ready()?;
    Ok(vm)
}

/// Waits until the probe's last `disk` command has succeeded, and returns the sector's first word.
fn wait_for_disk_reply(vm: &mut VmmProcess) -> TestResult<u64> {
    vm.console.expect("ok ")?;
    let reply = vm.console.expect("\n")?;
    Ok(reply.strip_prefix("0 ").ok_or("the guest got an I/O error")?.parse()?)
}

/// Fills `sector` with `word`, or reads it if `word` is 0. Returns the sector's first word.
pub(crate) fn access_sector(vm: &mut VmmProcess, sector: u64, word: u64) -> TestResult<u64> {
    vm.console.send(&format!("disk {sector} {word}"))?;
    wait_for_disk_reply(vm)
}

fn wait_for_state(vm: &VmmProcess, state: &str) -> TestResult {
    eventually(state, || Ok(vm.state()? == state))
}

/// Waits until the guest's first disk request has begun, which starts the first I/O thread.
fn wait_for_disk_request(vm: &VmmProcess) -> TestResult {
    let threads = format!("cat /proc/{}/task/*/comm", vm.process.id());
    eventually("the request runs", || {
        Ok(sh(&threads).is_ok_and(|names| names.lines().any(|name| name == "disk")))
    })
}

/// Returns the output of `brickvm status`.
fn status(testbed: &Testbed, vm: &VmmProcess) -> TestResult<String> {
    Ok(brickvm(testbed, &format!("status --api-sock {}", vm.socket.display()))?)
}

/// Returns a body for `PUT /snapshot/create`, with new paths.
fn snapshot_request(testbed: &Testbed) -> Value {
    json!({ "snapshot_path": testbed.unique_path("state"), "mem_file_path": testbed.unique_path("memory") })
}

/// Serves the raw `image` with `qemu-nbd` and `options`, and waits until the server listens.
fn serve_nbd(testbed: &Testbed, image: &Path, options: &str) -> TestResult<Process> {
    let (pid_file, mut command) = (testbed.unique_path("pid"), Command::new("qemu-nbd"));
    command
        .args(format!("-t -e 0 -f raw {options} --pid-file").split(' '))
        .args([&pid_file, image]);
    let (mut server, _) = Process::spawn(testbed, "server", &mut command)?;
    server.wait_until_ready(|| pid_file.exists().then_some(()))?;
    Ok(server)
}

#[test]
fn a_full_host_disk_pauses_the_vm_until_there_is_room_and_the_guest_sees_no_error() -> TestResult {
    in_sandbox(|testbed| {
        sh("mkdir /run/small; mount -t tmpfs -o size=2M tmpfs /run/small")?;
        for format in ["raw", "qcow2"] {
            sh(&format!(
                "cd /run/small; qemu-img create -q -f {format} disk 8M; ! cat /dev/zero >filler"
            ))?;
            let monitor = testbed.unique_path("qmp");
            let mut vm = boot(
                &testbed,
                &format!("--disk /run/small/disk --qmp unix:{}", monitor.display()),
            )?;
            let mut qmp = UnixStream::connect(monitor)?;
            let mut lines = BufReader::new(qmp.try_clone()?).lines().map_while(Result::ok);
            let mut next = |word: &str| lines.find(|line| line.contains(word)).unwrap_or_default();
            writeln!(qmp, r#"{{"execute": "qmp_capabilities"}}"#)?;
            next("return");

            vm.console.send("disk 4000 7")?;
            let event: Value = serde_json::from_str(&next("event"))?;
            assert_eq!(
                (&event["event"], &event["data"]["nospace"]),
                (&json!("BLOCK_IO_ERROR"), &json!(true))
            );
            wait_for_state(&vm, "Paused")?;
            writeln!(qmp, r#"{{"execute": "query-status"}}"#)?;
            assert!(next("return").contains("io-error"));
            assert!(status(&testbed, &vm)?.contains("drive disk0 is stalled: No space left"));
            assert!(
                vm.process.log().contains("paused until drive disk0 works again: No space left")
            );
            assert_refused(
                vm.start_migration(&testbed.listen_url(Transport::Tcp), Mode::Auto),
                &["drive disk0", "No space"],
            );
            assert_refused(
                vm.api.put("/snapshot/create", snapshot_request(&testbed)),
                &["disk0", "No space"],
            );
            vm.set_paused(false)?;
            assert_eq!(vm.state()?, "Paused");

            fs::remove_file("/run/small/filler")?;
            wait_for_disk_reply(&mut vm)?;
            assert_eq!(access_sector(&mut vm, 4000, 0)?, 7);
            assert!(vm.process.terminate()?.success());
        }
        sh("qemu-img check /run/small/disk").map(drop)
    })
}

#[test]
fn a_qcow2_image_loses_no_write_if_the_host_s_disk_fills_up_at_an_l1_entry() -> TestResult {
    in_sandbox(|testbed| {
        // The L1 table is a hole of two pages, and this sector's entry is in the second.
        let far_sector = (300 << 30) / 512;
        sh("mkdir /run/small; mount -t tmpfs -o size=2M tmpfs /run/small; cd /run/small
            qemu-img create -q -f qcow2 disk 512G; fallocate -p -o 192k -l 8k disk")?;
        let mut vm = boot(&testbed, "--disk /run/small/disk")?;
        access_sector(&mut vm, 1, 6)?;
        // That leaves room for the new L2 table alone.
        sh("cd /run/small; head -c 64k /dev/zero >spare; ! cat /dev/zero >filler; rm spare")?;
        vm.console.send(&format!("disk {far_sector} 7"))?;
        wait_for_state(&vm, "Paused")?;
        fs::remove_file("/run/small/filler")?;
        wait_for_disk_reply(&mut vm)?;
        assert!(vm.process.terminate()?.success());

        let mut vm = boot(&testbed, "--disk /run/small/disk")?;
        assert_eq!([access_sector(&mut vm, 1, 0)?, access_sector(&mut vm, far_sector, 0)?], [6, 7]);
        vm.process.terminate()?;
        // Status 3 means leaked clusters, and no corruption.
        sh("qemu-img check /run/small/disk || [ $? = 3 ]").map(drop)
    })
}

#[test]
fn an_nbd_outage_pauses_the_vm_and_a_pause_by_the_user_outlasts_it() -> TestResult {
    let testbed = testbed()?;
    let (image, socket) = (testbed.unique_path("image"), testbed.unique_path("nbd"));
    fs::write(&image, [0; 4096])?;
    let serve = || serve_nbd(&testbed, &image, &format!("-k {}", socket.display()));
    let mut server = serve()?;
    let mut vm =
        boot(&testbed, &format!("--timeout 1s --disk nbd+unix:///?socket={}", socket.display()))?;
    for (word, is_paused_by_user) in [(1, false), (2, true)] {
        server.terminate()?;
        vm.console.send(&format!("disk 1 {word}"))?;
        wait_for_state(&vm, "Paused")?;
        assert!(status(&testbed, &vm)?.contains("the NBD server is out of reach"));
        vm.set_paused(is_paused_by_user)?;
        server = serve()?;
        if is_paused_by_user {
            eventually("the drive works", || Ok(!status(&testbed, &vm)?.contains("stalled")))?;
            vm.api.put("/snapshot/create", snapshot_request(&testbed))?;
            vm.set_paused(false)?;
        }
        wait_for_disk_reply(&mut vm)?;
        assert_eq!(access_sector(&mut vm, 1, 0)?, word);
    }
    Ok(())
}

#[test]
fn a_disk_that_hangs_holds_up_no_pause_and_no_reset() -> TestResult {
    let testbed = testbed()?;
    let (image, socket) = (testbed.unique_path("image"), testbed.unique_path("nbd"));
    fs::write(&image, [7; 4096])?;
    let mut server = serve_nbd(&testbed, &image, &format!("-k {}", socket.display()))?;
    // With this time-out, a frozen server is like a file system that hangs.
    let mut vm =
        boot(&testbed, &format!("--timeout 1h --disk nbd+unix:///?socket={}", socket.display()))?;
    server.signal(Signal::SIGSTOP);
    vm.console.send("disk 1 5")?;
    wait_for_disk_request(&vm)?;
    vm.set_paused(true)?;
    vm.set_paused(false)?;
    vm.put_action("Reset")?;
    vm.probe().wait_until_ready()?;

    // The write from before the reset neither completes this one nor lands on top of it.
    vm.console.send("disk 1 6")?;
    server.signal(Signal::SIGCONT);
    wait_for_disk_reply(&mut vm)?;
    assert_eq!(access_sector(&mut vm, 1, 0)?, 6);
    Ok(())
}

#[test]
fn a_migration_is_refused_at_once_while_a_request_hangs() -> TestResult {
    let testbed = testbed()?;
    let (image, socket) = (testbed.unique_path("image"), testbed.unique_path("nbd"));
    fs::write(&image, [7; 4096])?;
    let mut server = serve_nbd(&testbed, &image, &format!("-k {}", socket.display()))?;
    let mut vm =
        boot(&testbed, &format!("--timeout 8s --disk nbd+unix:///?socket={}", socket.display()))?;
    server.signal(Signal::SIGSTOP);
    vm.console.send("disk 1 5")?;
    wait_for_disk_request(&vm)?;
    // More than half of the time-out, but too soon for the drive to count as stalled.
    std::thread::sleep(std::time::Duration::from_secs(5));
    let request = json!({ "destination": testbed.listen_url(Transport::Tcp) });
    assert_refused(vm.api.put("/migration/send", request), &["drive disk0", "cannot finish"]);
    server.signal(Signal::SIGCONT);
    wait_for_disk_reply(&mut vm).map(drop)
}

#[test]
fn a_frozen_file_system_holds_up_no_resume_no_reset_and_no_release_of_the_lease() -> TestResult {
    // Only in the lab may a test mount a FUSE file system.
    let lab = || Ok(Lab::get(LabKernel::Current)?);
    in_lab(lab, |testbed| {
        let paths = ["image", "disk", "pid"].map(|name| testbed.unique_path(name));
        let [image, disk, pid_file] = paths.each_ref().map(|path| path.display());
        sh(&format!("qemu-img create -q -f qcow2 {image} 8M; : >{disk}"))?;
        let arguments = format!(
            "--blockdev file,node-name=d,filename={image} --pidfile {pid_file} \
             --export fuse,id=e,node-name=d,writable=on,growable=on,mountpoint={disk}"
        );
        let mut command = Command::new("qemu-storage-daemon");
        let (mut server, _) =
            Process::spawn(&testbed, "server", command.args(arguments.split(' ')))?;
        server.wait_until_ready(|| paths[2].exists().then_some(()))?;
        let brick = testbed.spawn_brick(Transport::Tcp, 64)?;
        let options = format!("--timeout 1h --cache 8M --brick {} --disk {disk}", brick.url);
        let mut vm = boot(&testbed, &options)?;
        server.signal(Signal::SIGSTOP);
        let mut while_frozen = || -> TestResult {
            vm.console.send("disk 1 5")?;
            wait_for_disk_request(&vm)?;
            vm.set_paused(true)?;
            vm.set_paused(false)?;
            vm.put_action("Reset")?;
            vm.probe().wait_until_ready()?;
            vm.process.signal(Signal::SIGTERM);
            eventually("the lease is released", || Ok(brick.status()?.leases.is_empty()))
        };
        // A process cannot exit while it has a file of a frozen file system, so thaw it in any case.
        let result = while_frozen();
        server.signal(Signal::SIGCONT);
        result?;
        assert!(vm.process.wait()?.success());
        Ok(())
    })
}

#[test]
fn a_second_writer_of_an_export_is_refused_and_a_migration_passes_the_lock_on() -> TestResult {
    in_sandbox(|testbed| {
        let image = testbed.unique_path("image");
        fs::write(&image, [0; 4096])?;
        let _server = serve_nbd(&testbed, &image, "-b 127.0.0.1 -x vm")?;
        let (first, mut next) =
            (boot(&testbed, "--disk nbd://127.0.0.1/vm")?, testbed.spawn_vmm()?);
        let second = |options: &str| {
            let arguments =
                run_arguments(&testbed, &format!("--disk nbd://localhost:10809/%76m{options}"));
            brickvm(&testbed, &arguments.replace("--cmdline=", "--cmdline=;poweroff"))
        };
        assert_refused(second(""), &["drive disk0", "in use"]);
        second(",readonly")?;
        first.migrate(&next.listen()?, Mode::Auto)?;
        assert_refused(second(""), &["in use"]);
        assert_eq!(access_sector(&mut next, 1, 3)?, 3);
        next.process.terminate()?;
        Ok(second("").map(drop)?)
    })
}

#[test]
fn a_qcow2_image_of_any_name_boots_but_its_backing_file_is_followed_only_if_asked() -> TestResult {
    let testbed = testbed()?;
    let [cloud, overlay] =
        ["cloud.img", "overlay.img"].map(|name| testbed.unique_path(name).display().to_string());
    sh(&format!(
        "qemu-img create -q -f qcow2 {cloud} 8M; qemu-img create -q -f qcow2 -F qcow2 -b {cloud} {overlay}"
    ))?;
    let mut vm = boot(&testbed, &format!("--disk {cloud}"))?;
    access_sector(&mut vm, 9000, 5)?;
    vm.process.terminate()?;
    assert_refused(
        brickvm(&testbed, &run_arguments(&testbed, &format!("--disk {overlay}"))),
        &["backing file", "format=qcow2"],
    );
    let mut vm = boot(&testbed, &format!("--disk {overlay},format=qcow2,readonly"))?;
    assert_eq!(access_sector(&mut vm, 9000, 0)?, 5);
    assert_refused(access_sector(&mut vm, 9000, 6), &["I/O error"]);
    Ok(())
}

#[test]
fn a_qcow2_image_on_a_block_device_works_under_seccomp() -> TestResult {
    let outside = testbed()?;
    let image = outside.unique_path("image");
    let lab = || {
        sh(&format!("qemu-img create -q -f qcow2 {0} 8M; truncate -s 4M {0}", image.display()))?;
        Ok(Lab::get(LabKernel::Current)?.with_disk(&image))
    };
    in_lab(lab, |testbed| {
        let mut vm = boot(&testbed, "--disk /dev/vda,format=qcow2")?;
        access_sector(&mut vm, 16000, 5)?;
        assert_eq!(access_sector(&mut vm, 16000, 0)?, 5);
        Ok(())
    })
}
