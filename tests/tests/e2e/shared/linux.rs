//! Linux guests in the lab, which use the guest library. The quick size has Debian's kernel with busybox, and
//! the full size all of Debian.

use std::fs;
use std::process::Command;
use std::time::Duration;

use images::{DebianGuest, Lab, LabKernel, SHARED_TOOLS, SmallGuest};
use tests::{in_lab, sh, size};

use super::*;
use crate::linux::assert_log_is_clean;

/// These two services cannot start on a read-only root. Two guests keep the lab's one CPU from each other.
const BOOT_ARGS: &str = "console=ttyS0 quiet watchdog_thresh=60 systemd.mask=systemd-logind.service systemd.mask=redis-server.service";

/// Spawns a VMM in a PID namespace of its own, as on another host.
fn spawn_vmm(testbed: &Testbed) -> TestResult<VmmProcess> {
    let mut command = Command::new("unshare");
    command
        .args(["-pf", "--mount-proc", "--kill-child"])
        .arg(testbed.command().get_program())
        .args(["--timeout", "2min"]);
    let mut vm = testbed.spawn_vmm_with(command.envs(testbed.env.clone()))?;
    vm.console.set_timeout(Duration::from_secs(1800));
    Ok(vm)
}

/// Starts a guest that has the tools in its root, and attaches the segment in `file`, if one is given.
fn start(testbed: &Testbed, file: Option<&Path>) -> TestResult<VmmProcess> {
    let vm = spawn_vmm(testbed)?;
    let (kernel, initrd, memory_mib) = if size(false, true) {
        let (folder, disk) = (testbed.unique_path("tools"), testbed.unique_path("disk"));
        brickvm(testbed, &format!("image shared-tools {}", folder.display()))?;
        assert_eq!(fs::read_dir(&folder)?.count(), SHARED_TOOLS.len());
        sh(&format!("mke2fs -q -t ext4 -d {} {} 8M", folder.display(), disk.display()))?;
        for (id, path, is_root) in [("root", Path::new("/dev/vda"), true), ("tools", &disk, false)]
        {
            vm.api.put(&format!("/drives/{id}"), json!({ "drive_id": id, "path_on_host": path, "is_root_device": is_root, "is_read_only": true }))?;
        }
        DebianGuest::get().map(|guest| (guest.bzimage, guest.initrd, 320))?
    } else {
        SmallGuest::get().map(|guest| (guest.vmlinux, guest.initrd, 128))?
    };
    vm.api.put(
        "/boot-source",
        json!({ "kernel_image_path": kernel, "initrd_path": initrd, "boot_args": BOOT_ARGS }),
    )?;
    vm.api.put("/machine-config", json!({ "vcpu_count": 1, "mem_size_mib": memory_mib }))?;
    file.iter().try_for_each(|file| vm.api.put("/shared-memory/data", json!({ "path": file })))?;
    vm.put_action("InstanceStart")?;
    Ok(vm)
}

fn log_in(vm: &mut VmmProcess) -> TestResult {
    vm.console.expect(size(SmallGuest::PROMPT, DebianGuest::PROMPT))?;
    vm.console
        .shell(size("PATH=$PATH:/; mkdir /run", "mount -r /dev/vdb /mnt; PATH=$PATH:/mnt"))?;
    Ok(())
}

#[test]
fn guests_count_to_the_right_total_through_a_migration_and_deaths_and_pass_lines_through_a_queue()
-> TestResult {
    let debian = size(false, true).then(DebianGuest::get).transpose()?;
    let lab = || {
        Ok(debian
            .iter()
            .fold(Lab::get(LabKernel::Current)?, |lab, guest| lab.with_disk(&guest.disk)))
    };
    in_lab(lab, |testbed| {
        let times = size(200, 5000);
        let spawn_brick = || {
            testbed.spawn_brick_with(
                &testbed.listen_url(Transport::Tcp),
                128,
                &["--compute", "--compute-time", "1min"],
            )
        };
        let (mut primary, backup) = (spawn_brick()?, spawn_brick()?);
        let file = create(&testbed, &[&primary, &backup], "3M")?;
        let mut first = start(&testbed, Some(&file))?;
        log_in(&mut first)?;
        let mut second = start(&testbed, None)?;
        log_in(&mut second)?;
        second.api.put("/shared-memory/data", json!({ "path": file }))?;
        second.console.shell(
            "until brickvm-shared list | grep -x 'data 3145728 writable paged'; do sleep 1; done",
        )?;

        // The counter is beyond the queue.
        let add =
            format!("(brickvm-shared add 1 8192 {times} >/run/out 2>&1; brickvm-shared ring 9) &");
        let total =
            || TestResult::Ok(u64::from_le_bytes(read(&testbed, &file, 8192, 8)?[..].try_into()?));
        for vm in [&mut first, &mut second] {
            vm.console.shell(&format!("({add})"))?;
        }
        let mut moved = spawn_vmm(&testbed)?;
        eventually("the count has begun", || Ok(total()? > 0))?;
        primary.process.signal(Signal::SIGKILL);
        println!("the total is {} when the brick has died", total()?);
        first.migrate(&moved.listen()?, Mode::Auto)?;
        println!("the total is {} when the guest has moved", total()?);
        assert_eq!(moved.console.shell("brickvm-shared wait 9 1")?, "2");
        assert_eq!(total()?, 2 * times);
        assert_eq!(
            moved.console.shell("brickvm-shared compute sum 8K 4K")?,
            (2 * times).to_string()
        );

        // The receiver sleeps on the device's interrupt, so it is not scheduled while nothing is sent.
        moved.console.shell("(queue receive 40 >/run/lines & echo $! >/run/pid)")?;
        let switches = "grep ctxt /proc/$(cat /run/pid)/status";
        moved.console.shell(&format!(
            "until a=$({switches}); sleep 2; [ \"$a\" = \"$({switches})\" ]; do :; done"
        ))?;
        second.console.shell("seq 40 | queue send")?;
        moved.console.shell("until seq 40 | cmp -s - /run/lines; do sleep 1; done")?;

        // A process dies with a lock, and then a whole VM.
        let hold = "(brickvm-shared lock 2 sh -c 'echo $PPID >/run/pid; brickvm-shared ring 8; exec sleep 9999' &)";
        let take = "brickvm-shared lock 2 sh -c 'echo died=$BRICKVM_OWNER_DIED'";
        second.console.shell(&format!("{hold}; brickvm-shared wait 8"))?;
        assert_refused(
            moved.console.shell("brickvm-shared -t 100 lock 2 true"),
            &["the time has passed"],
        );
        second.console.shell("kill -9 $(cat /run/pid)")?;
        assert!(moved.console.shell(take)?.ends_with("died=1"));
        assert_eq!(moved.console.shell(take)?, "died=0");
        second.console.shell(&format!("{hold}; brickvm-shared wait 8 1"))?;
        second.process.signal(Signal::SIGKILL);
        assert!(moved.console.shell(take)?.ends_with("died=1"));

        moved.api.delete("/shared-memory/data")?;
        assert_eq!(moved.console.shell("brickvm-shared list")?, "");
        assert_log_is_clean(&mut moved)
    })
}
