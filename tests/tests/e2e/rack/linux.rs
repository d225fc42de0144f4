//! Debian's kernel in a rack, in the lab.

use std::time::Duration;

use images::SmallGuest;
use tests::{TestRack, TestResult, in_default_lab, sh, size};

#[test]
fn debian_s_kernel_is_created_reached_grown_migrated_and_stopped_through_the_controller()
-> TestResult {
    in_default_lab(|testbed| {
        let (guest, mut rack) = (SmallGuest::get()?, TestRack::new(testbed)?);
        sh("ip link add guests up type bridge; ip addr add 10.0.0.1/24 dev guests")?;
        rack.start_controller("127.0.0.1", "--timeout 2min")?;
        for number in 1..=2 {
            // The guarantee fills the first brick.
            rack.start_brick(
                &format!("m{number}"),
                number,
                &format!(
                    "$B brick --listen tcp://127.0.0.1:0 --capacity {}",
                    ["256M", "1G"][number - 1]
                ),
            )?;
            rack.start_brick(
                &format!("c{number}"),
                1,
                &format!("$B rack agent --state-dir c{number} --capacity 1G --bridge guests"),
            )?;
        }
        rack.run("network set guests --first 10.0.0.2 --last 10.0.0.9 --default")?;
        let (kernel, initrd) = (guest.vmlinux.display(), guest.initrd.display());
        rack.run(&format!(
            "create web --kernel {kernel} --initrd {initrd} --cmdline 'console=ttyS0 quiet ip=dhcp' --cpus 2 --replicas 1 \
             --memory 256M --max-memory 1G --cache {}",
            size("512M", "256M"),
        ))?;
        rack.wait_for_output("web", SmallGuest::PROMPT)?;
        let (_process, mut guest) = rack.console("web")?;
        assert!(rack.run("list")?.contains(" 10.0.0.2"));
        guest.shell("until ip addr | grep 10.0.0.2/24; do sleep 1; done")?;
        let mac = guest.shell("cat /sys/class/net/eth0/address")?;
        assert_eq!(rack.vm("web")?.spec.networks[0].mac, Some(mac));
        guest.shell("head -c 2000000 /dev/urandom >/tmp/kept; md5sum /tmp/kept >/tmp/sum; ping -c 1 -W 60 10.0.0.1")?;

        if size(false, true) {
            // Paging this much through the cache takes the lab many minutes.
            guest.set_timeout(Duration::from_secs(1800));
            assert_eq!(guest.shell("/hog 600")?, "verified");
        }
        assert!(rack.run("resize web 512M")?.starts_with("512 of 1024 MiB"));
        let before = rack.wait_for_vm("web", |vm| vm.holdings.len() == 2)?;
        rack.run("migrate web")?;
        assert_ne!(rack.vm("web")?.host, before.host);

        let total = guest.shell("md5sum -c /tmp/sum >/dev/null && ping -c 1 -W 60 10.0.0.1 >/dev/null && awk '/MemTotal/ { print $2 }' /proc/meminfo")?;
        assert!(total.parse::<usize>()? > 440 << 10, "{total}");
        assert_eq!(rack.run("stop web")?, "web has stopped\n");
        guest.expect("Power down")?;
        assert!(!sh("ip link")?.contains("bvm"));
        Ok(())
    })
}
