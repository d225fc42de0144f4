//! Disks and NICs that come and go while Linux runs, with several queues; the metadata service; and what
//! Kata Containers asks of a VMM. All of it runs in the lab.

use std::fs;

use images::SmallGuest;
use serde_json::json;
use tests::{TestResult, assert_refused, in_default_lab, sh};
use vmm::Mode;

use crate::linux::{assert_log_is_clean, listen, two_hosts};

const ADDRESS: &str = "until [ -e /sys/class/net/eth0 ]; do sleep 1; done; ip addr add 10.0.0.2/24 dev eth0; ip link set eth0 up";

#[test]
fn devices_are_plugged_on_one_host_and_unplugged_on_the_next() -> TestResult {
    in_default_lab(|testbed| {
        let (guest, disk, mut hosts) =
            (SmallGuest::get()?, testbed.unique_path("disk"), two_hosts(&testbed)?);
        sh("for n in 0 1; do
              printf '%s\n' 'tuntap add tap1 mode tap multi_queue' 'link set tap1 up master switch' | ip -n host$n -batch -
            done")?;
        fs::write(&disk, [b'x'; 1 << 20])?;
        let vm = &mut hosts[0];
        let boot = json!({ "kernel_image_path": guest.vmlinux, "initrd_path": guest.initrd, "boot_args": "console=ttyS0 quiet" });
        vm.api.put("/boot-source", boot)?;
        vm.api
            .put("/machine-config", json!({ "vcpu_count": 2, "mem_size_mib": 128, "smt": true }))?;
        vm.put_action("InstanceStart")?;
        vm.console.expect(SmallGuest::PROMPT)?;
        assert_eq!(
            vm.console.shell("cat /sys/devices/system/cpu/cpu0/topology/thread_siblings_list")?,
            "0-1"
        );

        let drive = json!({ "drive_id": "d", "path_on_host": disk, "is_root_device": false, "direct": true, "num_queues": 2 });
        vm.api.put("/drives/d", &drive)?;
        assert_refused(vm.api.put("/drives/d", &drive), &["\"d\""]);
        vm.api.put(
            "/network-interfaces/n",
            json!({ "iface_id": "n", "host_dev_name": "tap1", "num_queues": 2 }),
        )?;
        vm.console.shell(&format!("{ADDRESS}; until [ -e /dev/vda ]; do sleep 1; done"))?;
        assert_eq!(
            vm.console
                .shell("echo $(ls /sys/block/vda/mq /sys/class/net/eth0/queues | grep -v /)")?,
            "0 1 rx-0 rx-1 tx-0 tx-1"
        );

        hosts[0].migrate(&listen(&hosts, 1)?, Mode::Auto)?;
        let vm = &mut hosts[1];
        for cpu in [1, 2] {
            vm.console.shell(&format!("taskset {cpu} sh -ec 'ping -c 1 -W 60 10.0.0.1; printf {cpu} | dd of=/dev/vda bs=1 seek={cpu} conv=fsync'"))?;
        }
        assert!(fs::read(&disk)?.starts_with(b"x12x"));
        vm.api.delete("/drives/d")?;
        vm.api.delete("/network-interfaces/n")?;
        vm.console.shell("[ ! -e /dev/vda ] && [ ! -e /sys/class/net/eth0 ]")?;
        vm.api.put("/drives/d", &drive)?;
        assert_eq!(
            vm.console.shell("until [ -e /dev/vda ]; do sleep 1; done; head -c 4 /dev/vda")?,
            "x12x"
        );
        assert_log_is_clean(vm)
    })
}

#[test]
fn a_guest_without_acpi_has_all_its_vcpus_on_huge_pages_and_reads_its_metadata() -> TestResult {
    let guest = SmallGuest::with_generic_kernel()?;
    in_default_lab(|testbed| {
        let mut vm = testbed.spawn_vmm()?;
        sh("ip tuntap add tap0 mode tap; ip link set tap0 up")?;
        let arguments = "console=ttyS0 quiet acpi=off";
        vm.api.put("/boot-source", json!({ "kernel_image_path": guest.vmlinux, "initrd_path": guest.initrd, "boot_args": arguments }))?;
        vm.api.put(
            "/machine-config",
            json!({ "vcpu_count": 2, "mem_size_mib": 192, "huge_pages": "2M" }),
        )?;
        vm.api.put("/network-interfaces/n", json!({ "iface_id": "n", "host_dev_name": "tap0" }))?;
        vm.api.put("/mmds/config", json!({ "network_interfaces": ["n"], "version": "V2" }))?;
        vm.api
            .put("/mmds", json!({ "latest": { "name": "first", "large": "x".repeat(20_000) } }))?;
        assert_refused(vm.put_action("InstanceStart"), &["nr_hugepages"]);
        // This is the lab's kernel.
        fs::write("/proc/sys/vm/nr_hugepages", "96")?;
        vm.put_action("InstanceStart")?;
        vm.console.expect(SmallGuest::PROMPT)?;
        assert_eq!(vm.console.shell("nproc")?, "2");
        assert_ne!(
            fs::read_to_string("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages")?,
            "96\n"
        );

        vm.console.shell(&format!("{ADDRESS}; ip route add 169.254.169.254 dev eth0"))?;
        let ask = r"printf 'PUT /latest/api/token HTTP/1.1\r\nX-metadata-token-ttl-seconds: 600\r\n\r\n' | nc 169.254.169.254 80";
        let token = vm.console.shell(&format!("{ask} | tail -n 1"))?;
        let get = |path| {
            format!("wget -qO - --header 'X-metadata-token: {token}' 169.254.169.254/latest/{path}")
        };
        assert_eq!(vm.console.shell(&get("name"))?, "first");
        vm.api.patch("/mmds", json!({ "latest": { "name": "second" } }))?;
        assert_eq!(vm.console.shell(&get("name"))?, "second");
        assert_eq!(vm.console.shell(&format!("{} | wc -c", get("large")))?, "20000");
        assert!(vm.console.shell("! wget -qO - 169.254.169.254/latest/name")?.contains("401"));
        Ok(())
    })
}
