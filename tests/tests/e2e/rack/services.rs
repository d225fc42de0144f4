//! Linux guests that serve clients in a rack, in the lab: a group, a protected VM, and a cloud image.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use harness::Testbed;
use images::{Lab, LabKernel, SmallGuest};
use nix::sys::signal::Signal;
use rack::{GroupView, MemberState};
use tests::{TestRack, TestResult, eventually, in_default_lab, in_lab, sh};

use crate::cloud::{log_in, user_data};

/// Starts two trays on a managed network, in which the lab itself is 10.0.0.1.
fn start(testbed: Testbed, timeout: &str) -> TestResult<TestRack> {
    let mut rack = TestRack::new(testbed)?;
    sh(
        "ip link add guests address 02:00:00:00:00:01 up type bridge; ip addr add 10.0.0.1/24 dev guests",
    )?;
    rack.start_controller("127.0.0.1", &format!("--timeout {timeout}"))?;
    for tray in 1..=2 {
        rack.start_brick(
            &format!("m{tray}"),
            tray,
            "$B brick --listen tcp://127.0.0.1:0 --capacity 2G",
        )?;
        let agent = format!(
            "$B rack agent --state-dir c{tray} --images images --capacity 1G --bridge guests"
        );
        rack.start_brick(&format!("c{tray}"), tray, &agent)?;
    }
    rack.run("network set guests --first 10.0.0.2 --last 10.0.0.99 --gateway 10.0.0.1 --default")?;
    Ok(rack)
}

/// Boots the small guest as the VM `web`, at 10.0.0.2, and runs `script` in it.
fn boot(rack: &TestRack, options: &str, script: &str) -> TestResult {
    let SmallGuest { vmlinux, initrd, .. } = SmallGuest::get()?;
    rack.run(&format!(
        "create web --kernel {} --initrd {} --cmdline 'console=ttyS0 quiet ip=dhcp' --memory 128M --cache 128M --replicas 1 {options}",
        vmlinux.display(),
        initrd.display()
    ))?;
    rack.wait_for_output("web", SmallGuest::PROMPT)?;
    let (_process, mut guest) = rack.console("web")?;
    guest.shell("until ip addr | grep 10.0.0.2/24; do sleep 1; done")?;
    Ok(guest.shell(script).map(drop)?)
}

/// Waits until the group `site` has exactly so many members, all healthy.
fn wait_for_members(rack: &TestRack, count: usize) -> TestResult<GroupView> {
    let view = || TestResult::Ok(rack.admin()?.get::<GroupView>("/v1/groups/site")?);
    let waited = eventually("the group has its size", || {
        let members = view()?.members;
        Ok(members.len() == count
            && members.iter().all(|member| member.state == MemberState::Healthy))
    });
    waited.map_err(|error| format!("{error}: {:?}", view()))?;
    view()
}

#[test]
fn a_group_follows_a_load_that_rises_and_falls_and_fails_no_request() -> TestResult {
    SmallGuest::get()?;
    in_default_lab(|testbed| {
        let rack = start(testbed, "2min")?;
        let server = r#"mkdir -p /www/cgi-bin; cd /www; echo ok >health; printf '#!/bin/sh\nsleep 3; printf "\\r\\nserved"' >cgi-bin/slow; chmod +x cgi-bin/slow; httpd"#;
        boot(&rack, "", server)?;
        rack.run("checkpoint create web ready").and(rack.run("delete web"))?;
        rack.run("group create site --checkpoint ready --port 80 --health-check /health --max 3 --connections 3 --cooldown 15s")?;
        let url = format!("http://{}/cgi-bin/slow", wait_for_members(&rack, 1)?.address);
        let (clients, served) = (AtomicUsize::new(1), AtomicUsize::new(0));
        let client = |index: usize| {
            let agent = ureq::Agent::from(ureq::Agent::config_builder().proxy(None).build());
            while clients.load(Relaxed) > 0 {
                if index < clients.load(Relaxed) {
                    let reply = agent.get(&url).header("Connection", "close").call();
                    assert_eq!(reply.unwrap().body_mut().read_to_string().unwrap(), "served");
                    served.fetch_add(1, Relaxed);
                } else {
                    thread::sleep(Duration::from_millis(500));
                }
            }
        };
        thread::scope(|scope| {
            (0..8).for_each(|index| _ = scope.spawn(move || client(index)));
            let phases = [(8, 3), (1, 1)].into_iter().try_for_each(|(load, members)| {
                clients.store(load, Relaxed);
                wait_for_members(&rack, members).map(drop)
            });
            clients.store(0, Relaxed);
            phases
        })?;
        let events = rack.run("events")?;
        println!("{} requests\n{events}", served.load(Relaxed));
        let boots =
            events.lines().filter(|line| line.contains(" site-") && line.contains(" runs on "));
        assert_eq!(boots.count(), 3, "the group has flapped");

        let sick = wait_for_members(&rack, 1)?.members[0].name.clone();
        let (_process, mut guest) = rack.console(&sick)?;
        guest.shell("rm /www/health")?;
        eventually("the member is replaced", || Ok(rack.vm(&sick).is_err()))?;
        wait_for_members(&rack, 1)?;
        assert_eq!(rack.curl(&url)?, "served");
        rack.run("group delete site")?;
        eventually("no link is left", || Ok(sh("ip link show master guests")?.is_empty()))
    })
}

#[test]
fn a_protected_vm_keeps_its_connection_when_its_host_dies() -> TestResult {
    SmallGuest::get()?;
    in_default_lab(|testbed| {
        let mut rack = start(testbed, "1min")?;
        let counter = "(nc -l -p 7 -e sh -c 'while read line; do echo $((n += 1)); done' &); until netstat -ltn | grep :7; do sleep 1; done";
        boot(&rack, "--protect", counter)?;
        let mut client = BufReader::new(TcpStream::connect("10.0.0.2:7")?);
        client.get_ref().set_read_timeout(Some(Duration::from_secs(300)))?;
        for count in 1..=15 {
            client.get_mut().write_all(b"\n")?;
            if count % 5 == 3 {
                let host = rack.vm("web")?.host.ok_or("it has no host")?;
                rack.signal_host(&host, Signal::SIGKILL)?;
                rack.wait_for_vm("web", |vm| vm.host.as_ref() != Some(&host))?;
                rack.restart(&host)?;
            }
            let mut answer = String::new();
            client.read_line(&mut answer)?;
            assert_eq!(answer, format!("{count}\n"));
        }
        let vm = rack.vm("web")?;
        assert_eq!((vm.take_overs, vm.restarts), (3, 0));
        Ok(())
    })
}

#[test]
fn a_cloud_image_boots_with_its_user_data_on_a_disk_of_its_own() -> TestResult {
    let image = images::cloud_image()?;
    let lab = || Ok(Lab::get(LabKernel::Current)?.for_uefi()?);
    in_lab(lab, |testbed| {
        let ([data, key], rack) = (user_data(&testbed, "")?, start(testbed, "10min")?);
        let base = rack.folder.join("images/shared/debian.img");
        sh(&format!("touch {0}; mount --bind {1} {0}", base.display(), image.display()))?;
        rack.run(&format!("create web --image shared/debian.img --disk-size 5G --cloud-init {data} --memory 1G --cache 512M --replicas 1"))?;
        let (_process, mut shell) = log_in(&rack.testbed, &key, "10.0.0.2")?;
        assert_eq!(shell.shell("hostname")?, "web");
        let root_mib: usize = shell.shell("df -m --output=size / | tail -n 1")?.parse()?;
        assert!(root_mib > 4096, "{root_mib}");
        rack.run("migrate web")?;
        shell.shell("true")?;
        assert_eq!(rack.run("stop web")?, "web has stopped\n");
        sh(&format!("umount {}", base.display())).map(drop)
    })
}
