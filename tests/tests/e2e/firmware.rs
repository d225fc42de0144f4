//! Debian's OVMF and SeaBIOS, which boot Linux from a disk in the lab.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use harness::{BrickProcess, Testbed, Transport, VmmProcess};
use images::{Lab, LabKernel, SmallGuest};
use serde_json::json;
use tests::{TestResult, assert_refused, brickvm, in_lab, sh, testbed};
use vmm::Mode;

use crate::linux::assert_log_is_clean;

const VARIABLE: &str = "/sys/firmware/efi/efivars/Kept-12345678-1234-1234-1234-123456789abc";
const MOUNT_VARIABLES: &str = "mount -t efivarfs none /sys/firmware/efi/efivars";

/// Spawns a VMM with `arguments`, which are split at spaces, and with time-outs that suit the lab.
pub(crate) fn spawn(testbed: &Testbed, arguments: &str) -> TestResult<VmmProcess> {
    let mut command = testbed.command();
    let mut vm = testbed
        .spawn_vmm_with(command.args(arguments.split_whitespace()).args(["--timeout", "10min"]))?;
    vm.console.set_timeout(Duration::from_secs(1800));
    Ok(vm)
}

/// Returns a new qcow2 overlay on the raw `image`.
pub(crate) fn overlay(testbed: &Testbed, image: &Path) -> TestResult<PathBuf> {
    let disk = testbed.unique_path("disk.qcow2");
    sh(&format!("qemu-img create -q -f qcow2 -F raw -b {} {}", image.display(), disk.display()))?;
    Ok(disk)
}

/// Creates a shared segment that is too large for the PCI window below 4 GiB, and returns its file.
fn large_segment(testbed: &Testbed, brick: &BrickProcess) -> TestResult<String> {
    let file = testbed.unique_path("shared").display().to_string();
    brickvm(testbed, &format!("shared create {file} --size 1G --brick {}", brick.url))?;
    Ok(file)
}

/// Has the guest add 1 to the last word of that segment, and returns the sum.
fn count(vm: &mut VmmProcess) -> TestResult<String> {
    Ok(vm.console.shell("/brickvm-shared add 0 0x3ffffff8 1")?)
}

fn migrate(testbed: &Testbed, source: &VmmProcess) -> TestResult<VmmProcess> {
    let destination = spawn(testbed, "")?;
    source.migrate(&destination.listen()?, Mode::Auto)?;
    Ok(destination)
}

fn reboot(vm: &mut VmmProcess) -> TestResult {
    vm.console.send("reboot -f")?;
    vm.console.expect("Restarting system")?;
    Ok(vm.console.expect(SmallGuest::PROMPT).map(drop)?)
}

#[test]
fn uefi_boots_a_disk_and_its_variables_last_through_a_migration_and_beyond_the_vmm() -> TestResult {
    let image = SmallGuest::get()?.boot_disk()?;
    in_lab(
        || Ok(Lab::get(LabKernel::Current)?.for_uefi()?),
        |testbed| {
            let (brick, disk) =
                (testbed.spawn_brick(Transport::Unix, 1536)?, overlay(&testbed, &image)?);
            let run = format!(
                "run --disk {} --memory 384M --cache 256M --brick {} --shared {},cache=1M",
                disk.display(),
                brick.url,
                large_segment(&testbed, &brick)?
            );
            let mut vm = spawn(&testbed, &run)?;
            vm.console.expect("BdsDxe: starting")?;
            vm.console.expect(SmallGuest::PROMPT)?;
            assert_eq!(count(&mut vm)?, "1");
            let mut vm = migrate(&testbed, &vm)?;
            // The attributes say that the variable is not volatile.
            vm.console
                .shell(&format!("{MOUNT_VARIABLES}; printf '\\7\\0\\0\\0precious' >{VARIABLE}"))?;
            assert_log_is_clean(&mut vm)?;
            sh(&format!("grep -q precious {}.nvram", disk.display()))?;
            let read = format!("{MOUNT_VARIABLES}; tail -c 8 {VARIABLE}");
            reboot(&mut vm)?;
            assert_eq!(vm.console.shell(&read)?, "precious");
            assert_eq!(count(&mut vm)?, "2");
            vm.console.send("poweroff -f")?;
            assert!(vm.process.wait()?.success());
            vm = spawn(&testbed, &run)?;
            vm.console.expect(SmallGuest::PROMPT)?;
            assert_eq!(vm.console.shell(&read)?, "precious");
            Ok(())
        },
    )
}

#[test]
fn a_bios_guest_reads_its_seed_grows_is_cloned_and_reboots_through_the_firmware() -> TestResult {
    let image = SmallGuest::get()?.boot_disk()?;
    in_lab(
        || Ok(Lab::get(LabKernel::Current)?),
        |testbed| {
            let (brick, disk) =
                (testbed.spawn_brick(Transport::Unix, 3072)?, overlay(&testbed, &image)?);
            let [user_data, checkpoint, extra] =
                ["user-data", "checkpoint", "extra"].map(|name| testbed.unique_path(name));
            fs::write(&user_data, "#!/bin/true")?;
            let mut parent = spawn(
                &testbed,
                &format!(
                    "run --firmware bios --disk {} --cloud-init {} --memory 192M --max-memory 320M --cache 160M --brick {} --shared {},id=data,cache=1M",
                    disk.display(),
                    user_data.display(),
                    brick.url,
                    large_segment(&testbed, &brick)?
                ),
            )?;
            parent.console.expect("Booting from Hard Disk")?;
            parent.console.expect(SmallGuest::PROMPT)?;
            assert_eq!(parent.console.shell("cat /sys/class/dmi/id/sys_vendor")?, "brickvm");
            parent
                .console
                .shell("grep acpi_pm /sys/devices/system/clocksource/*/available_clocksource")?;
            parent
                .console
                .shell("mkdir /seed; mount -o ro LABEL=CIDATA /seed; sh /seed/vendor-data")?;
            assert_eq!(parent.console.shell("cat /seed/user-data")?, "#!/bin/true");
            parent.api.patch("/elastic-memory", json!({ "target_mib": 320 }))?;
            parent.console.shell("until [ $(awk '/MemTotal/ { print $2 }' /proc/meminfo) -gt 250000 ]; do sleep 1; done")?;

            assert_eq!(count(&mut parent)?, "1");
            parent.api.delete("/shared-memory/data")?;

            fs::write(&extra, [b'x'; 4096])?;
            parent.api.put(
                "/drives/e",
                json!({ "drive_id": "e", "path_on_host": extra, "is_root_device": false }),
            )?;
            parent.console.shell("until [ -e /dev/vdc ]; do sleep 1; done; head -c 1 /dev/vdc")?;
            parent.api.put("/checkpoint/create", json!({ "path": checkpoint }))?;
            drop(parent);

            let mut clone = spawn(&testbed, &format!("run --checkpoint {}", checkpoint.display()))?;
            clone.console.shell(
                "until dmesg | grep 'reseeded due to virtual machine fork'; do sleep 1; done",
            )?;
            clone.api.delete("/drives/e")?;
            clone.console.shell("[ ! -e /dev/vdc ]")?;
            assert_log_is_clean(&mut clone)?;
            reboot(&mut clone)
        },
    )
}

#[test]
fn a_vm_that_could_not_boot_is_refused_with_the_cause() -> TestResult {
    let testbed = testbed()?;
    let folder = testbed.unique_path("folder").display().to_string();
    sh(&format!(
        "mkdir {folder}; cd {folder}; echo 'users: []' >user-data
        truncate -s 4M bare uefi bios; mke2fs -q bare
        echo type=uefi | sfdisk -q --label gpt uefi; echo type=linux | sfdisk -q bios
        printf code | dd of=bios conv=notrunc status=none"
    ))?;
    for (arguments, cause) in [
        ("--disk @/bare", "needs `--kernel`"),
        ("--disk @/bios", "use `--firmware bios`"),
        ("--disk @/uefi --firmware bios", "use `--firmware uefi`"),
        ("--disk @/uefi --firmware @/missing", "cannot read the firmware"),
        ("--disk @/uefi --firmware @/user-data", "is not firmware"),
        ("--disk @/uefi --nvram @/user-data", "does not hold this firmware's UEFI variables"),
        ("--disk @/uefi --cloud-init @/user-data", "first line must be #cloud-config"),
        ("--disk @/uefi --net tap0 --publish 2222:22", "needs --net user"),
    ] {
        let arguments = arguments.replace('@', &folder);
        assert_refused(brickvm(&testbed, &format!("run --memory 64M {arguments}")), &[cause]);
    }
    Ok(())
}
