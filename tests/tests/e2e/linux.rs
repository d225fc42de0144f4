//! Debian's kernel with busybox as the guest, in the lab: devices, snapshots and migrations.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, SystemTime};

use harness::{Testbed, Transport, VmmProcess};
use images::{Lab, LabKernel, SmallGuest};
use net::Endpoint;
use serde_json::json;
use tests::{TestResult, assert_empty, assert_refused, in_default_lab, in_lab, sh, size};
use vmm::Mode;

use crate::snapshots::SnapshotFiles;

/// A pattern for `grep -E` that matches nothing in the log of a healthy kernel.
pub(crate) const KERNEL_ERRORS: &str =
    "soft lockup| stall|BUG|Oops|hung|I/O error|ACPI (BIOS )?(Error|Warning)|unchecked MSR";

/// Starts a VMM on each of two hosts, 10.0.0.10 and 10.0.0.11. Each host is a network namespace
/// with a `tap0`, and is bridged with the lab itself, which is 10.0.0.1.
pub(crate) fn two_hosts(testbed: &Testbed) -> TestResult<[VmmProcess; 2]> {
    sh("ip link add rack type bridge; ip addr add 10.0.0.1/24 dev rack; ip link set rack up
        for n in 0 1; do
          ip netns add host$n
          ip link add to$n up master rack type veth peer uplink netns host$n
          printf '%s\n' 'link add switch up type bridge' \"addr add 10.0.0.1$n/24 dev switch\" \
            'link set uplink up master switch' 'tuntap add tap0 mode tap' \
            'link set tap0 up master switch' | ip -n host$n -batch -
        done")?;
    let host = |name| {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", name]).arg(testbed.command().get_program());
        // The lab's one CPU can keep a peer waiting for long.
        testbed.spawn_vmm_with(command.args(["--insecure", "--timeout", "2min"]))
    };
    Ok([host("host0")?, host("host1")?])
}

/// Makes one of [`two_hosts`] listen for a migration, and returns its URL.
pub(crate) fn listen(hosts: &[VmmProcess; 2], host: usize) -> TestResult<Endpoint> {
    Ok(hosts[host].listen_with(json!({ "listen": format!("tcp://10.0.0.1{host}:7000") }))?)
}

/// Asserts that the guest's kernel has logged none of [`KERNEL_ERRORS`].
pub(crate) fn assert_log_is_clean(vm: &mut VmmProcess) -> TestResult {
    let errors =
        vm.console.shell(&format!("dmesg | grep -B 5 -A 50 -E '{KERNEL_ERRORS}' || true"))?;
    assert!(errors.is_empty(), "{errors}");
    Ok(())
}

#[test]
fn every_device_works_on_the_oldest_host_kernel() -> TestResult {
    in_lab(
        || Ok(Lab::get(LabKernel::Oldest)?),
        |testbed| {
            let (guest, disk) = (SmallGuest::get()?, testbed.unique_path("disk"));
            sh(&format!("head -c 8M /dev/urandom >{}", disk.display()))?;
            // As on a host that has no vhost-net.
            fs::remove_file("/dev/vhost-net")?;
            sh(
                "ip tuntap add tap0 mode tap; ip addr add 10.0.0.1/24 dev tap0; ip link set tap0 up",
            )?;
            let mut run = testbed.command();
            run.args(
                "run --memory 128M --cache 32M --net tap0 --timeout 2min --cmdline".split(' '),
            )
            .arg("console=ttyS0 quiet");
            let mut vm = testbed.spawn_vmm_with(
                run.arg("--kernel")
                    .arg(guest.vmlinux)
                    .arg("--initrd")
                    .arg(guest.initrd)
                    .arg("--disk")
                    .arg(&disk),
            )?;
            vm.console.expect(SmallGuest::PROMPT)?;

            // While the disk is open, its pages stay in the guest's cache. Only the device wrote them.
            let checksum = sh(&format!("md5sum <{}", disk.display()))?;
            vm.console.shell("exec 3</dev/vda; cat /dev/vda >/dev/null")?;
            fs::File::options()
                .write(true)
                .open(&disk)?
                .write_all(b"changed behind the guest's back")?;
            vm.console.shell("dd if=/dev/zero of=/tmp/flood bs=1M count=32; rm /tmp/flood")?;
            assert_eq!(vm.console.shell("md5sum </dev/vda")?, checksum.trim());
            vm.console.shell("echo written | dd of=/dev/vda conv=fsync")?;
            assert!(fs::read(&disk)?.starts_with(b"written\n"));

            assert_eq!(vm.console.shell("head -c 5000 /dev/hwrng | wc -c")?, "5000");
            vm.console.shell("ip addr add 10.0.0.2/24 dev eth0; ip link set eth0 up; ping -c 1 -W 60 -s 4000 10.0.0.1")?;
            let now = || SystemTime::UNIX_EPOCH.elapsed().map(|time| time.as_secs());
            let (before, clock) =
                (now()?, vm.console.shell("cat /sys/class/rtc/rtc0/since_epoch")?.parse()?);
            assert!((before..=now()?).contains(&clock));
            let alarm = "echo +2 >/sys/class/rtc/rtc0/wakealarm; until grep -qE '[1-9] +IO-APIC.*rtc0' /proc/interrupts; do sleep 1; done";
            vm.console.shell(alarm)?;

            // Longer than the kernel lets a CPU be stuck.
            vm.console.shell("echo 2 >/proc/sys/kernel/watchdog_thresh")?;
            vm.set_paused(true)?;
            thread::sleep(Duration::from_secs(size(6, 60)));
            vm.set_paused(false)?;
            assert_log_is_clean(&mut vm)?;

            vm.console.send("touch /tmp/old; reboot -f")?;
            vm.console.expect("Restarting system")?;
            vm.console.expect(SmallGuest::PROMPT)?;
            assert_eq!(vm.console.shell("test ! -e /tmp/old && head -c 7 /dev/vda")?, "written");
            vm.put_action("PressPowerButton")?;
            vm.console.expect("Power down")?;
            assert!(vm.process.wait()?.success());
            Ok(())
        },
    )
}

#[test]
fn copies_of_a_snapshot_have_the_right_date_and_their_own_random_numbers() -> TestResult {
    in_default_lab(|testbed| {
        let (guest, mut original) = (SmallGuest::get()?, testbed.spawn_vmm()?);
        let boot = json!({ "kernel_image_path": guest.vmlinux, "initrd_path": guest.initrd, "boot_args": "console=ttyS0 quiet" });
        original.api.put("/boot-source", boot)?;
        original.put_action("InstanceStart")?;
        original.console.expect(SmallGuest::PROMPT)?;
        let uuid = "cat /proc/sys/kernel/random/uuid";
        original.console.shell(&format!("head -c 1 /dev/random >/dev/null; {uuid}"))?;
        let files = SnapshotFiles::save(&testbed, &original)?;
        drop(original);
        // More than the error that is allowed below.
        thread::sleep(Duration::from_secs(3));

        let now = || SystemTime::UNIX_EPOCH.elapsed().map(|time| time.as_secs());
        let load_copy = |clock_realtime: Option<bool>| -> TestResult<String> {
            let mut copy = testbed.spawn_vmm()?;
            files.load_with(&copy, clock_realtime)?;
            let (before, date) = (now()?, copy.console.shell("date +%s")?.parse()?);
            let is_right = (before - 1..=now()? + 1).contains(&date);
            assert_eq!(is_right, clock_realtime != Some(false), "{date} at {before}");
            copy.console.shell("until dmesg | grep -q 'machine fork'; do sleep 1; done")?;
            assert_log_is_clean(&mut copy)?;
            Ok(copy.console.shell(uuid)?)
        };
        assert_ne!(load_copy(None)?, load_copy(Some(false))?);
        Ok(())
    })
}

/// Sends numbers to the guest and checks their echo. Reports each on `echoed`, and returns once its
/// receiver is gone.
fn echo_stream(listener: &TcpListener, echoed: &mpsc::SyncSender<()>) -> TestResult {
    let (mut stream, _) = listener.accept()?;
    for number in 0_u32.. {
        let (sent, mut echo) = (number.to_le_bytes().repeat(1000), [0; 4000]);
        stream.write_all(&sent).and_then(|()| stream.read_exact(&mut echo))?;
        assert!(echo[..] == sent[..], "the stream is corrupt");
        if echoed.try_send(()) == Err(mpsc::TrySendError::Disconnected(())) {
            break;
        }
        thread::sleep(Duration::from_millis(200));
    }
    Ok(())
}

/// The bodies of shell loops that check the guest's disk, each vCPU's timer, and that its clock is
/// monotonic. Each loop creates a file after every round, and ends at its first failure.
const LOOPS: [&str; 4] = [
    "head -c 65536 /dev/urandom >/tmp/block && dd if=/tmp/block of=/dev/vda bs=65536 oflag=direct status=none \
     && dd if=/dev/vda bs=65536 count=1 iflag=direct status=none | cmp - /tmp/block",
    "taskset 1 usleep 300000",
    "taskset 2 usleep 300000",
    "read now _ </proc/uptime && [ ${now/./} -ge ${last:-0} ] && last=${now/./} && usleep 300000",
];

#[test]
fn a_busy_guest_migrates_again_and_again_between_hosts() -> TestResult {
    in_default_lab(|testbed| {
        let (guest, disk) = (SmallGuest::get()?, testbed.unique_path("disk"));
        sh(&format!("head -c 8M /dev/urandom >{}", disk.display()))?;
        // Slow, so that faults are outstanding whenever the guest is stopped.
        let brick = testbed.spawn_brick_with(
            &testbed.listen_url(Transport::Unix),
            192,
            &["--latency", "1ms"],
        )?;
        let mut hosts = two_hosts(&testbed)?;
        let boot = json!({ "kernel_image_path": guest.vmlinux, "initrd_path": guest.initrd, "boot_args": "console=ttyS0" });
        hosts[0].api.put("/boot-source", boot)?;
        hosts[0].api.put("/machine-config", json!({ "vcpu_count": 2, "mem_size_mib": 192 }))?;
        hosts[0].api.put(
            "/drives/d",
            json!({ "drive_id": "d", "path_on_host": disk, "is_root_device": false }),
        )?;
        hosts[0]
            .api
            .put("/network-interfaces/e", json!({ "iface_id": "e", "host_dev_name": "tap0" }))?;
        hosts[0].use_bricks(&[&brick.url], 48)?;
        hosts[0].put_action("InstanceStart")?;
        sh(&format!("ls -l /proc/{}/fd | grep -q vhost-net", hosts[0].process.id()))?;

        let missing_tap = json!({ "listen": "tcp://10.0.0.11:7000", "network_overrides": [{ "iface_id": "e", "host_dev_name": "tap9" }] });
        assert_refused(
            hosts[0].migrate(&hosts[1].listen_with(missing_tap)?, Mode::Auto),
            &["no tap called \"tap9\""],
        );
        hosts[0].console.expect("Bringing up secondary CPUs")?;
        hosts[0].migrate(&listen(&hosts, 1)?, Mode::Handoff)?;
        let (mut here, vm) = (1, &mut hosts[1]);
        vm.console.expect(SmallGuest::PROMPT)?;
        vm.console.shell("ip addr add 10.0.0.2/24 dev eth0; ip link set eth0 up")?;

        // Pages that only the device has written, and that stay in the guest's cache.
        let cached = "dd if=/dev/vda bs=1M skip=1 status=none | md5sum";
        let checksum = sh(&cached.replace("/dev/vda", &disk.to_string_lossy()))?;
        vm.console.shell("exec 3</dev/vda; cat /dev/vda >/dev/null")?;
        let (listener, (echoed, echoes)) =
            (TcpListener::bind("10.0.0.1:7")?, mpsc::sync_channel(0));
        let stream = thread::spawn(move || echo_stream(&listener, &echoed));
        vm.console.shell("(nc 10.0.0.1 7 -e /bin/cat &)")?;
        for (index, body) in LOOPS.iter().enumerate() {
            vm.console.shell(&format!("(while {body}; do : >/tmp/round{index}; done &)"))?;
        }

        let mut random = fastrand::Rng::with_seed(4);
        for mode in [Mode::Flush, Mode::Handoff, Mode::Auto].into_iter().cycle().take(size(3, 10)) {
            thread::sleep(Duration::from_millis(random.u64(..1500)));
            let report = hosts[here].migrate(&listen(&hosts, 1 - here)?, mode)?;
            println!("{report:?}");
            here = 1 - here;
            echoes.recv_timeout(Duration::from_secs(300))?;
            let wait_for_every_loop = "rm -f /tmp/round?; for n in 0 1 2 3; do until [ -e /tmp/round$n ]; do usleep 300000; done; done";
            hosts[here].console.shell(wait_for_every_loop)?;
        }
        drop(echoes);
        stream.join().expect("the echo is correct")?;
        let vm = &mut hosts[here];
        vm.console.shell("ping -c 1 -W 60 10.0.0.1")?;
        assert_eq!(vm.console.shell(cached)?, checksum.trim());
        assert_log_is_clean(vm)?;
        assert!(vm.process.terminate()?.success());
        assert_empty(&brick);
        Ok(())
    })
}
