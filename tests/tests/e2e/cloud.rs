//! User networking, and a cloud image from its first boot to an SSH session. The lab has no link to the
//! outside, so no guest can reach a real metadata service.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};

use harness::{Process, Testbed};
use images::{Console, Lab, LabKernel, SmallGuest};
use tests::{TestResult, in_default_lab, in_lab, sh};
use vmm::Mode;

use crate::firmware::overlay;
use crate::linux::{listen, two_hosts};

/// Gives the lab the default route that `passt` needs, and the address 192.0.2.2.
const UPLINK: &str = "ip link add uplink up type veth peer far; ip link set far up
    ip addr add 192.0.2.2/24 dev uplink; ip addr add 169.254.169.254/32 dev uplink; ip route add default via 192.0.2.1";

#[test]
fn user_networking_forwards_a_port_and_hides_the_host_s_private_addresses() -> TestResult {
    in_default_lab(|testbed| {
        sh(UPLINK)?;
        let (guest, server) = (SmallGuest::get()?, TcpListener::bind("0.0.0.0:7000")?);
        let mut command = testbed.command();
        command.args(
            "qemu -m 128 -nographic -nic user,model=virtio,hostfwd=tcp:127.0.0.1:2222-:22 -kernel"
                .split(' '),
        );
        command
            .arg(guest.vmlinux)
            .arg("-initrd")
            .arg(guest.initrd)
            .args(["-append", "console=ttyS0 quiet pci=nomsi"]);
        let (_process, mut console) = Process::spawn(&testbed, "vmm", &mut command)?;
        console.set_timeout(Duration::from_secs(600));
        console.expect(SmallGuest::PROMPT)?;
        // Without MSI-X, all that follows depends on INTx.
        let lease = console.shell("ip link set eth0 up; udhcpc -nq -t 20 -s /bin/true")?;
        assert!(lease.contains("lease of 10.0.2.15"), "{lease}");
        console.shell("ip addr add 10.0.2.15/24 dev eth0; ip route add default via 10.0.2.2")?;

        // A guest can be told to send even these to its gateway.
        console.shell("echo 1 >/proc/sys/net/ipv4/conf/eth0/route_localnet; ip link set lo down; ip addr flush dev lo")?;
        for address in ["10.0.2.2", "127.0.0.1", "169.254.169.254"] {
            console.shell(&format!("! nc -w 3 {address} 7000 </dev/null"))?;
        }
        console.shell("(echo hello | nc 192.0.2.2 7000 &)")?;
        assert_eq!(server.accept()?.0.local_addr()?.to_string(), "192.0.2.2:7000");

        console.shell(
            "((echo published; sleep 600) | nc -l -p 22 &); until netstat -ltn | grep :22; do sleep 1; done",
        )?;
        let mut answer = String::new();
        // Debian 12's passt completes the guest's handshake only with the client's first bytes.
        let mut client = TcpStream::connect("127.0.0.1:2222")?;
        client.write_all(b"\n")?;
        BufReader::new(client).read_line(&mut answer)?;
        assert_eq!(answer, "published\n");
        Ok(())
    })
}

/// Makes a key, and returns the path of user data that lets it in, and that of the key.
pub(crate) fn user_data(testbed: &Testbed, rest: &str) -> TestResult<[String; 2]> {
    let [data, key] =
        ["user-data", "key"].map(|name| testbed.unique_path(name).display().to_string());
    sh(&format!("ssh-keygen -q -t ed25519 -N '' -f {key}"))?;
    let public = fs::read_to_string(format!("{key}.pub"))?;
    fs::write(
        &data,
        format!(
            "#cloud-config\nssh_authorized_keys:\n  - {public}ssh_genkeytypes: [ed25519]\n{rest}"
        ),
    )?;
    Ok([data, key])
}

/// Opens a shell over SSH, as soon as the guest lets it.
pub(crate) fn log_in(testbed: &Testbed, key: &str, target: &str) -> TestResult<(Process, Console)> {
    let start = Instant::now();
    loop {
        let mut ssh = Command::new("ssh");
        ssh.args("-F /dev/null -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o BatchMode=yes -T -l debian -i".split(' '));
        let (process, mut shell) =
            Process::spawn(testbed, "ssh", ssh.arg(key).args(target.split(' ')))?;
        shell.set_timeout(Duration::from_secs(300));
        match shell.shell("true") {
            Ok(_) => return Ok((process, shell)),
            Err(error) if start.elapsed() > Duration::from_secs(900) => return Err(error.into()),
            Err(_) => std::thread::sleep(Duration::from_secs(5)),
        }
    }
}

#[test]
fn one_command_leads_from_an_image_to_a_shell() -> TestResult {
    let image = images::cloud_image()?;
    let lab = || Ok(Lab::get(LabKernel::Current)?.for_uefi()?);
    in_lab(lab, |testbed| {
        let [data, key] = user_data(&testbed, "")?;
        let (program, image) = (testbed.command().get_program().to_owned(), image.display());
        // The user `nobody` gets what a member of the group `kvm` has, and copies of root's files.
        sh(&format!(
            "{UPLINK}; chmod 666 /dev/kvm /dev/userfaultfd; mkdir -m 777 /run/own; cd /run/own
            cp {} brickvm; cp {data} user-data; touch base; mount --bind {image} base
            qemu-img create -q -f qcow2 -F raw -b base debian.qcow2 5G; chown nobody brickvm user-data debian.qcow2",
            program.display()
        ))?;
        let run = "--reuid 65534 --regid 65534 --clear-groups ./brickvm run --disk debian.qcow2 --cloud-init user-data \
                   --net user --publish 2222:22 --memory 4G --cache 512M --timeout 10min";
        let mut command = Command::new("setpriv");
        command.args(run.split_whitespace()).current_dir("/run/own").env("TMPDIR", "/run/own");
        let (_vmm, mut console) = Process::spawn(&testbed, "vmm", &mut command)?;
        console.set_timeout(Duration::from_secs(1800));
        console.expect("login:")?;
        let (_process, mut shell) = log_in(&testbed, &key, "-p 2222 127.0.0.1")?;
        let root_mib: usize = shell.shell("df -m --output=size / | tail -n 1")?.parse()?;
        assert!(root_mib > 4096, "{root_mib}");
        Ok(())
    })
}

#[test]
fn an_ssh_session_stays_open_through_a_migration() -> TestResult {
    let image = images::cloud_image()?;
    in_default_lab(|testbed| {
        let address =
            "bootcmd: [ip addr add 10.0.0.2/24 dev $(ls /sys/class/net | grep -m 1 ^e)]\n";
        let ([data, key], disk, mut hosts) =
            (user_data(&testbed, address)?, overlay(&testbed, &image)?, two_hosts(&testbed)?);
        let mut run = Command::new("ip");
        run.args(["netns", "exec", "host0"]).arg(testbed.command().get_program());
        run.args(format!("run --firmware bios --cloud-init {data} --net tap0 --memory 512M --timeout 2min --disk").split(' '));
        hosts[0] = testbed.spawn_vmm_with(run.arg(disk))?;
        let (_process, mut shell) = log_in(&testbed, &key, "10.0.0.2")?;
        shell.shell("kept=precious")?;
        hosts[0].migrate(&listen(&hosts, 1)?, Mode::Auto)?;
        assert_eq!(shell.shell("echo $kept")?, "precious");
        Ok(())
    })
}
