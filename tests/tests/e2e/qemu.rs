//! Compatibility with QEMU: its command line, and QMP.

use std::fs;
use std::io::{BufRead, BufReader, IoSlice, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use harness::{Testbed, Transport};
use images::{Console, Probe, SmallGuest};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde_json::{Map, Value, json};
use tests::{
    TestResult, assert_empty, assert_refused, brickvm, eventually, in_default_lab, stdout_of,
    testbed,
};

/// Creates a link to the binary under QEMU's name, and returns its path.
fn qemu_symlink(testbed: &Testbed) -> TestResult<PathBuf> {
    let folder = testbed.unique_path("bin");
    fs::create_dir(&folder)?;
    let path = folder.join("qemu-system-x86_64");
    symlink(testbed.command().get_program(), &path)?;
    Ok(path)
}

/// A minimal QMP client.
struct Qmp(BufReader<UnixStream>);

impl Qmp {
    /// Connects and negotiates capabilities. Asserts that no other command works before that.
    fn connect(path: &Path) -> TestResult<Self> {
        let mut qmp = Self(BufReader::new(UnixStream::connect(path)?));
        assert!(qmp.receive()?["QMP"].is_object());
        assert_eq!(
            qmp.request(r#"{"execute":"query-status"}"#)?["error"]["class"],
            "CommandNotFound"
        );
        qmp.execute("qmp_capabilities", json!({}))?;
        Ok(qmp)
    }

    fn receive(&mut self) -> TestResult<Value> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }

    /// Sends `text` as it is, and returns the next message that is not an event.
    fn request(&mut self, text: &str) -> TestResult<Value> {
        self.0.get_mut().write_all(text.as_bytes())?;
        loop {
            let message = self.receive()?;
            if message["event"].is_null() {
                return Ok(message);
            }
        }
    }

    /// Runs `command`, and returns its result. Fails with the whole reply if that is an error.
    fn execute(&mut self, command: &str, arguments: Value) -> TestResult<Value> {
        let mut reply =
            self.request(&json!({ "execute": command, "arguments": arguments }).to_string())?;
        if reply["error"].is_null() {
            Ok(reply["return"].take())
        } else {
            Err(reply.to_string().into())
        }
    }

    /// Waits until `query-migrate` reports `status`, and returns its result.
    fn wait_for_migration(&mut self, status: &str) -> TestResult<Value> {
        eventually("the migration ends", || {
            Ok(self.execute("query-migrate", json!({}))?["status"] == status)
        })?;
        self.execute("query-migrate", json!({}))
    }
}

#[test]
fn daemons_on_brick_memory_are_driven_through_sockets_and_hand_a_guest_over() -> TestResult {
    let testbed = testbed()?;
    let (brick, program) = (testbed.spawn_brick(Transport::Tcp, 128)?, qemu_symlink(&testbed)?);
    let start = |more: &str| -> TestResult<_> {
        let [qmp, serial, pidfile] = ["qmp", "serial", "pid"].map(|name| testbed.unique_path(name));
        let arguments = format!(
            "-M pc -m 64 -kernel {} -display none -daemonize -pidfile {} -qmp unix:{},server,nowait \
             -serial unix:{},server=on,wait=off -object memory-backend-brick,id=ram,brick={},cache=8M {more}",
            testbed.probe_kernel().display(),
            pidfile.display(),
            qmp.display(),
            serial.display(),
            brick.url,
        );
        stdout_of(Command::new(&program).args(arguments.split(' ')).output()?)?;
        let console = UnixStream::connect(serial)?;
        Ok((Qmp::connect(&qmp)?, Console::new(console.try_clone()?, console), pidfile))
    };
    let (mut source, mut console, pidfile) = start("-name first")?;
    let process = PathBuf::from(format!("/proc/{}", fs::read_to_string(&pidfile)?.trim()));
    let thread = source.execute("query-cpus-fast", json!({}))?[0]["thread-id"].take();
    assert_eq!(fs::read_to_string(process.join(format!("task/{thread}/comm")))?, "vcpu0\n");
    assert!(brick.status()?.leases[0].name.starts_with("first"));
    Probe(&mut console).fill()?;

    for (text, class) in [
        ("nonsense\n", "GenericError"),
        ("[]", "GenericError"),
        (&"[".repeat(500), "GenericError"),
        (r#"{"execute":"query-balloon"}"#, "DeviceNotActive"),
    ] {
        assert_eq!(source.request(text)?["error"]["class"], class, "{text}");
    }
    assert_eq!(
        source.request("{\n\"execute\": \"cont\", \"id\": [1, \"a\"]}")?,
        json!({ "return": {}, "id": [1, "a"] })
    );
    let capability = json!({ "capabilities": [{ "capability": "xbzrle", "state": true }] });
    assert_refused(
        source.execute("migrate-set-capabilities", capability),
        &["xbzrle", "not supported"],
    );

    let to = format!("unix:{}", testbed.unique_path("incoming").display());
    let (mut other, ..) = start(&format!("-smp 2 -incoming {to}"))?;
    source.execute("migrate", json!({ "uri": to }))?;
    assert!(
        source.wait_for_migration("failed")?["error-desc"].to_string().contains("same arguments")
    );
    other.execute("quit", json!({}))?;

    let to = format!("unix:{}", testbed.unique_path("incoming").display());
    let (mut destination, mut console, last_pidfile) = start(&format!("-S -incoming {to}"))?;
    source.execute("migrate-set-parameters", json!({ "max-bandwidth": 100_000 }))?;
    source.execute("migrate", json!({ "uri": to }))?;
    source.execute("migrate_cancel", json!({}))?;
    source.wait_for_migration("cancelled")?;
    source.execute("migrate-set-parameters", json!({ "max-bandwidth": 0 }))?;
    eventually("the destination accepts another migration", || {
        source.execute("migrate", json!({ "uri": to }))?;
        eventually("the attempt ends", || {
            Ok(source.execute("query-migrate", json!({}))?["status"] != "active")
        })?;
        Ok(source.execute("query-migrate", json!({}))?["status"] == "completed")
    })?;
    assert_eq!(destination.execute("query-status", json!({}))?["status"], "paused");
    destination.execute("cont", json!({}))?;
    Probe(&mut console).verify()?;
    for (mut qmp, pidfile) in [(source, pidfile), (destination, last_pidfile)] {
        qmp.execute("quit", json!({}))?;
        eventually("the VMM has exited", || Ok(!pidfile.exists()))?;
    }
    assert_empty(&brick);
    Ok(())
}

#[test]
fn a_wrong_call_exits_with_2_and_a_daemon_that_cannot_start_says_why() -> TestResult {
    let testbed = testbed()?;
    assert_refused(
        brickvm(&testbed, "qemu -kernel k -vnc :1"),
        &["exit status: 2", "-vnc", "not supported"],
    );
    assert_refused(
        brickvm(&testbed, "qemu -kernel /nowhere -daemonize"),
        &["exit status: 1", "cannot read the kernel"],
    );
    assert!(brickvm(&testbed, "qemu --version")?.starts_with("QEMU emulator version"));
    Ok(())
}

#[test]
fn one_script_sees_the_same_of_qemu_and_of_brickvm() -> TestResult {
    in_default_lab(|testbed| {
        let (guest, disk, crate_folder) = (
            SmallGuest::get()?,
            testbed.unique_path("disk"),
            Path::new(env!("CARGO_MANIFEST_DIR")),
        );
        fs::write(&disk, vec![0; 1 << 20])?;
        let arguments = format!(
            "-enable-kvm -cpu host -M q35 -m 192 -nodefaults -display none -name twin -kernel {} -initrd {} \
             -drive file={},format=raw,if=none,id=d -device virtio-blk-pci,drive=d -device virtio-balloon-pci",
            guest.vmlinux.display(),
            guest.initrd.display(),
            disk.display(),
        );
        let run_scenario = |program: &Path| -> TestResult<Map<String, Value>> {
            let (folder, mut script) = (
                testbed.unique_path("run"),
                Command::new(crate_folder.join("../target/venv/bin/python")),
            );
            fs::create_dir(&folder)?;
            script
                .arg(crate_folder.join("qmp_scenario.py"))
                .arg(folder)
                .arg(program)
                .args(arguments.split(' '));
            Ok(serde_json::from_str(&stdout_of(
                script
                    .args(["-append", "console=ttyS0 quiet"])
                    .stderr(Stdio::inherit())
                    .output()?,
            )?)?)
        };
        let (ours, theirs) = (
            run_scenario(&qemu_symlink(&testbed)?)?,
            run_scenario(Path::new("qemu-system-x86_64"))?,
        );
        let differences = theirs.iter().filter(|(what, seen)| ours.get(*what) != Some(seen));
        let differences = Vec::from_iter(differences.map(|(what, seen)| {
            format!("{what}:\n{seen}\n{:?}", ours.get(what).map(Value::to_string))
        }));
        assert!(differences.is_empty() && theirs.len() > 40, "{}", differences.join("\n"));
        Ok(())
    })
}

#[test]
fn a_migration_hands_off_only_when_post_copy_is_started() -> TestResult {
    let (testbed, no_arguments) = (testbed()?, json!({}));
    let brick = testbed.spawn_brick(Transport::Tcp, 64)?;
    for bricks in [&[&brick.url][..], &[]] {
        let (path, mut destination) = (testbed.unique_path("qmp"), testbed.spawn_vmm()?);
        let mut source = testbed
            .spawn_vmm_with(testbed.command().arg(format!("--qmp=unix:{}", path.display())))?;
        source.boot_probe(&testbed, 64, bricks, 32)?;
        source.probe().fill()?;
        tests::churn(&mut source)?;
        let mut qmp = Qmp::connect(&path)?;
        assert_refused(
            qmp.execute("migrate-start-postcopy", no_arguments.clone()),
            &["postcopy-ram"],
        );
        let post_copy = json!([{ "capability": "postcopy-ram", "state": true }]);
        qmp.execute("migrate-set-capabilities", json!({ "capabilities": post_copy }))?;
        // So slow that it could not end by itself.
        qmp.execute("migrate-set-parameters", json!({ "max-bandwidth": 100_000 }))?;
        let uri = destination.listen()?.to_string().replace("//", "");
        qmp.execute("migrate", json!({ "uri": uri }))?;
        eventually("the source has sent pages", || {
            Ok(source.migration_report()?.bytes_moved > 100_000)
        })?;
        qmp.execute("migrate-start-postcopy", no_arguments.clone())?;
        qmp.wait_for_migration("completed")?;
        assert_eq!(source.migration_report()?.mode, Some(vmm::Mode::Handoff));
        tests::assert_intact(&mut destination)?;
        destination.process.terminate()?;
    }
    Ok(())
}

#[test]
fn a_save_to_a_pipe_that_nobody_reads_can_be_cancelled() -> TestResult {
    let testbed = testbed()?;
    let path = testbed.unique_path("qmp");
    let mut vm =
        testbed.spawn_vmm_with(testbed.command().arg(format!("--qmp=unix:{}", path.display())))?;
    vm.boot_probe(&testbed, 16, &[], 0)?;
    vm.probe().fill()?;
    let (mut qmp, (mut reader, writer)) = (Qmp::connect(&path)?, std::io::pipe()?);
    assert_refused(qmp.execute("getfd", json!({ "fdname": "pipe" })), &["SCM_RIGHTS"]);
    let rights = [ControlMessage::ScmRights(&[writer.as_raw_fd()])];
    sendmsg::<()>(
        qmp.0.get_ref().as_raw_fd(),
        &[IoSlice::new(b" ")],
        &rights,
        MsgFlags::empty(),
        None,
    )?;
    qmp.execute("getfd", json!({ "fdname": "pipe" }))?;
    qmp.execute("migrate", json!({ "uri": "fd:pipe" }))?;
    reader.read_exact(&mut [0; 1 << 18])?;
    qmp.execute("migrate_cancel", json!({}))?;
    qmp.wait_for_migration("cancelled")?;
    Ok(vm.probe().verify()?)
}

#[test]
fn ivshmem_is_plugged_and_unplugged_over_qmp() -> TestResult {
    let testbed = testbed()?;
    let [socket, file] = ["qmp", "memory"].map(|name| testbed.unique_path(name));
    let mut command = testbed.command();
    command.args(["qemu", "-nographic", "-m", "32", "-kernel"]).arg(testbed.probe_kernel());
    command.args(["-qmp", &format!("unix:{},server,nowait", socket.display())]);
    let (_process, mut console) = harness::Process::spawn(&testbed, "qemu", &mut command)?;
    let mut probe = Probe(&mut console);
    probe.wait_until_ready()?;
    let mut qmp = Qmp::connect(&socket)?;

    fs::write(&file, [1; 1 << 20])?;
    let object = json!({ "qom-type": "memory-backend-file", "id": "m", "mem-path": file, "size": 1 << 20, "share": true });
    qmp.execute("object-add", object)?;
    qmp.execute("device_add", json!({ "driver": "ivshmem-plain", "id": "d", "memdev": "m" }))?;
    assert_eq!(probe.sum_shared()?, 0x0101_0101_0101_0101 << 17);
    assert_refused(qmp.execute("object-del", json!({ "id": "m" })), &["in use"]);
    qmp.execute("device_del", json!({ "id": "d" }))?;
    eventually("the guest is asked", || Ok(probe.eject()? != 0))?;
    assert_eq!(qmp.receive()?["event"], "DEVICE_DELETED");
    qmp.execute("object-del", json!({ "id": "m" })).map(drop)
}
