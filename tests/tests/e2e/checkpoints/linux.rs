//! Linux guests in the lab that are taken over under a client's connection, and cloned. The quick
//! size has busybox and a counter in its shell, and the full size Debian and Redis.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, SystemTime};

use harness::Transport;
use images::{DebianGuest, Lab, LabKernel, SmallGuest};
use tests::{in_lab, sh, size};

use super::*;
use crate::linux::assert_log_is_clean;

/// These two services cannot start on a read-only root, and a login would wait for the first. A
/// checkpoint can keep the lab's one CPU from the guest for longer than its watchdog allows by default.
const BOOT_ARGS: &str = "console=ttyS0 quiet watchdog_thresh=60 systemd.mask=systemd-logind.service systemd.mask=redis-server.service";
/// Answers each line as Redis answers `INCR`.
const SHELL_COUNTER: &str =
    "nc -l -p 6379 -e sh -c 'n=0; while read line; do n=$((n+1)); echo :$n; done' &";
const REDIS: &str = "redis-server --protected-mode no --save '' --daemonize yes --pidfile /run/redis.pid; \
    until redis-cli ping; do sleep 1; done";
/// Writes, syncs and removes files until `/run/stop` exists.
const WRITER: &str = "(mkdir -p /run /mnt; rm -f /run/stop /run/stopped; mount -t ext4 $data /mnt; (n=0; until [ -e /run/stop ]; \
    do n=$(((n+1)%8)); head -c 30000 /dev/urandom >/mnt/$n; sync; sleep 1; done; umount /mnt; touch /run/stopped) >/dev/null 2>&1 &)";

fn spawn_vmm(testbed: &Testbed) -> TestResult<VmmProcess> {
    // The lab's one CPU can keep a peer waiting for long.
    let mut vm = testbed.spawn_vmm_with(testbed.command().args(["--timeout", "2min"]))?;
    vm.console.set_timeout(Duration::from_secs(900));
    Ok(vm)
}

fn on_tap(tap: usize) -> Value {
    json!({ "network_overrides": [{ "iface_id": "e", "host_dev_name": format!("tap{tap}") }] })
}

/// Boots the guest on `tap0` as 10.0.0.2, with `data` as a disk, and starts its counter.
fn boot(testbed: &Testbed, brick: &BrickProcess, data: &Path) -> TestResult<VmmProcess> {
    let mut vm = spawn_vmm(testbed)?;
    let (kernel, initrd, prompt, memory_mib) = if size(false, true) {
        let root = json!({ "drive_id": "root", "path_on_host": "/dev/vda", "is_root_device": true, "is_read_only": true });
        vm.api.put("/drives/root", root)?;
        DebianGuest::get().map(|guest| (guest.bzimage, guest.initrd, DebianGuest::PROMPT, 384))?
    } else {
        SmallGuest::get().map(|guest| (guest.vmlinux, guest.initrd, SmallGuest::PROMPT, 128))?
    };
    vm.api.put(
        "/boot-source",
        json!({ "kernel_image_path": kernel, "initrd_path": initrd, "boot_args": BOOT_ARGS }),
    )?;
    vm.api.put("/machine-config", json!({ "vcpu_count": 1, "mem_size_mib": memory_mib }))?;
    vm.api.put(
        "/drives/data",
        json!({ "drive_id": "data", "path_on_host": data, "is_root_device": false }),
    )?;
    vm.api.put("/network-interfaces/e", json!({ "iface_id": "e", "host_dev_name": "tap0" }))?;
    vm.use_bricks(&[&brick.url], memory_mib / 2)?;
    vm.put_action("InstanceStart")?;
    vm.console.expect(prompt)?;
    vm.console
        .shell(&format!("data=/dev/{}; card=$(basename /sys/class/net/e*)", size("vda", "vdb")))?;
    vm.console.shell(
        "ip addr add 10.0.0.2/24 dev $card; ip link set $card up; head -c 1 /dev/random >/dev/null",
    )?;
    vm.console.shell(&format!("({})", size(SHELL_COUNTER, REDIS)))?;
    Ok(vm)
}

/// Increments the counter over one connection, and checks that each reply is one more than the last.
/// Reports each on `replies`, and returns once its receiver is gone.
fn count(replies: &mpsc::Sender<()>) -> TestResult {
    let stream =
        harness::wait_until("the guest listens", || Ok(TcpStream::connect("10.0.0.2:6379").ok()))?;
    let mut lines = BufReader::new(&stream).lines();
    for expected in 1.. {
        (&stream).write_all(b"INCR n\r\n")?;
        assert_eq!(lines.next().ok_or("the connection has ended")??, format!(":{expected}"));
        if replies.send(()).is_err() {
            break;
        }
    }
    Ok(())
}

#[test]
fn a_connection_and_a_file_system_outlive_their_vmm_and_clones_answer_on_the_network() -> TestResult
{
    let debian = size(false, true).then(DebianGuest::get).transpose()?;
    let lab = || {
        Ok(debian
            .iter()
            .fold(Lab::get(LabKernel::Current)?, |lab, guest| lab.with_disk(&guest.disk)))
    };
    in_lab(lab, |testbed| {
        let (brick, data, path) = (
            testbed.spawn_brick(Transport::Tcp, 2048)?,
            testbed.unique_path("data"),
            testbed.unique_path("checkpoint"),
        );
        sh(&format!(
            "mke2fs -q -t ext4 {} 16M
            ip link add rack up type bridge; ip addr add 10.0.0.1/24 dev rack
            for n in 0 1 2 3; do ip tuntap add tap$n mode tap; ip link set tap$n up master rack; done",
            data.display()
        ))?;
        let mut vm = boot(&testbed, &brick, &data)?;
        // Only the guest's packets cause checkpoints.
        put_schedule(&vm, &path, 3_600_000)?;
        let ((sender, replies), mut rng) = (mpsc::channel(), fastrand::Rng::with_seed(1));
        let client = thread::spawn(move || count(&sender));
        let wait_for_replies = || -> TestResult {
            replies.try_iter().for_each(drop);
            (0..3).try_for_each(|_| Ok(replies.recv_timeout(Duration::from_secs(600))?))
        };
        for round in 1..=size(2, 5) {
            vm.console.shell(WRITER)?;
            wait_for_replies()?;
            thread::sleep(Duration::from_millis(rng.u64(..2000)));
            println!("killed after {:?}", schedule(&vm)?);
            drop(vm);
            vm = spawn_vmm(&testbed)?;
            let mut body = on_tap(round % 2);
            body["take_over"] = true.into();
            load(&vm, &path, body)?;
            wait_for_replies()?;
            vm.console.shell("touch /run/stop; until [ -e /run/stopped ]; do sleep 1; done")?;
            sh(&format!("e2fsck -fn {}", data.display()))?;
        }
        drop(replies);
        client.join().map_err(|_| "an increment is lost or repeated")??;
        assert_log_is_clean(&mut vm)?;
        // The clones start at a prompt.
        create(&vm, &path)?;
        end(vm)?;

        let (mut clones, mut seen) = (Vec::new(), BTreeSet::new());
        let now = || SystemTime::UNIX_EPOCH.elapsed().map(|time| time.as_secs());
        for tap in 1..=size(2, 3) {
            let mut clone = spawn_vmm(&testbed)?;
            load(&clone, &path, on_tap(tap))?;
            let (before, date) = (now()?, clone.console.shell("date +%s")?.parse()?);
            assert!((before - 2..=now()? + 1).contains(&date), "{date} at {before}");
            clone.console.shell(&format!(
                "ip addr flush dev $card; ip addr add 10.0.0.2{tap}/24 dev $card"
            ))?;
            assert!(seen.insert(clone.console.shell("cat /proc/sys/kernel/random/uuid")?));
            clones.push((tap, clone));
        }
        for (tap, clone) in clones {
            // Nothing listens at this port, so a refusal is the clone's answer.
            let answer = TcpStream::connect(format!("10.0.0.2{tap}:9"))
                .map(drop)
                .map_err(|error| error.kind());
            assert_eq!(answer, Err(std::io::ErrorKind::ConnectionRefused));
            let config: Value = clone.api.get("/vm/config")?;
            let mac =
                config["network-interfaces"][0]["guest_mac"].as_str().ok_or("no MAC address")?;
            assert!(
                sh(&format!("ip neigh show 10.0.0.2{tap}"))?.contains(mac)
                    && seen.insert(mac.to_owned())
            );
            end(clone)?;
        }
        tool(&testbed, "delete", &path, "")?;
        wait_until_empty([&brick])
    })
}
