//! Debian's libvirt, with brickvm as the emulator of its QEMU driver. Each test has daemons of its own, which
//! run as an ordinary user.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use harness::{Process, Testbed, Transport};
use images::{Console, Probe};
use nix::sys::signal::Signal;
use tests::{
    TestResult, assert_empty, assert_refused, eventually, in_sandbox_as_user, sh, stdout_of,
};

const QEMU: &str = "/usr/bin/qemu-system-x86_64";

/// A libvirt daemon, as on a host of its own.
struct Host<'a> {
    testbed: &'a Testbed,
    home: PathBuf,
    daemons: Vec<Process>,
}

impl<'a> Host<'a> {
    fn start(testbed: &'a Testbed, number: u8) -> TestResult<Self> {
        // The paths of libvirt's sockets must stay short.
        let mut host = Self { testbed, home: format!("/run/{number}").into(), daemons: Vec::new() };
        fs::create_dir_all(host.home.join(".config/libvirt"))?;
        let uuid = format!("host_uuid = '0000000{number}-1111-2222-3333-444444444444'\n");
        fs::write(host.home.join(".config/libvirt/libvirtd.conf"), uuid)?;
        host.start_daemon("virtlogd", "virtlogd-sock")?;
        host.start_daemon("libvirtd", "libvirt-sock")?;
        Ok(host)
    }

    fn start_daemon(&mut self, name: &str, socket: &str) -> TestResult {
        let socket = self.home.join("libvirt").join(socket);
        let _ = fs::remove_file(&socket);
        let (mut daemon, _) =
            Process::spawn(self.testbed, name, &mut self.command(&format!("/usr/sbin/{name}")))?;
        daemon.wait_until_ready(|| std::os::unix::net::UnixStream::connect(&socket).ok())?;
        self.daemons.push(daemon);
        Ok(())
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", "/usr/bin:/usr/sbin").current_dir(&self.home);
        command.env("HOME", &self.home).env("XDG_RUNTIME_DIR", &self.home);
        command.env("LIBVIRT_DEFAULT_URI", "qemu:///session").env("LIBVIRT_AUTOSTART", "0");
        command
    }

    /// Runs `virsh` with `arguments`, which are split at spaces.
    fn virsh(&self, arguments: &str) -> Result<String, String> {
        let output = self
            .command("timeout")
            .args(["120", "virsh"])
            .args(arguments.split_whitespace())
            .output();
        stdout_of(output.map_err(|error| error.to_string())?).map(|text| text.trim().to_owned())
    }

    fn wait_for_state(&self, state: &str) -> TestResult {
        eventually(state, || Ok(self.virsh("domstate vm")? == state))
    }

    /// Writes `text` to a new file, and returns its path.
    fn file(&self, text: &str) -> TestResult<String> {
        let path = self.testbed.unique_path("file");
        Ok(fs::write(&path, text).map(|()| path.display().to_string())?)
    }

    /// Runs `virsh console`, which needs a terminal.
    fn console(&self) -> TestResult<(Process, Console)> {
        // libvirt has a lock file for as long as it is attached. What is typed before then is lost.
        let is_attached = || TestResult::Ok(fs::read_dir("/run/lock")?.count() > 0);
        eventually("the last console's end", || Ok(!is_attached()?))?;
        let mut script = self.command("script");
        script.args(["-qfc", "virsh console vm", "/dev/null"]);
        let (process, console) = Process::spawn(self.testbed, "console", &mut script)?;
        eventually("the console", is_attached)?;
        Ok((process, console))
    }

    /// Starts the domain, and fills the probe's memory.
    fn boot(&self) -> TestResult<(Process, Console)> {
        self.virsh("start vm --paused")?;
        let (process, mut console) = self.console()?;
        self.virsh("resume vm")?;
        Probe(&mut console).wait_until_ready()?;
        Probe(&mut console).fill()?;
        Ok((process, console))
    }

    fn verify(&self) -> TestResult {
        let (_process, mut console) = self.console()?;
        Ok(Probe(&mut console).verify()?)
    }
}

/// Returns a link to brickvm under QEMU's name.
fn emulator(testbed: &Testbed) -> TestResult<PathBuf> {
    let link = testbed.unique_path("bin").join("qemu-system-x86_64");
    fs::create_dir(link.parent().ok_or("it is in a folder")?)?;
    std::os::unix::fs::symlink(testbed.command().get_program(), &link)?;
    Ok(link)
}

fn interface(number: u8) -> String {
    format!(
        "<interface type='ethernet'><mac address='52:54:00:00:00:0{number}'/>
         <target dev='tap{number}' managed='no'/><model type='virtio'/></interface>"
    )
}

/// Returns an ordinary domain of the probe, with a new qcow2 disk that has a backing file.
fn domain(testbed: &Testbed, emulator: &Path, bricks: Option<String>) -> TestResult<String> {
    let [base, disk] = ["base", "disk"].map(|name| testbed.unique_path(name).display().to_string());
    sh(&format!("truncate -s 8M {base}; qemu-img create -q -f qcow2 -F raw -b {base} {disk}"))?;
    let bricks = bricks.map(|url| format!("<qemu:env name='BRICKVM_BRICKS' value='{url}'/>"));
    Ok(format!(
        "<domain type='kvm' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
           <name>vm</name><memory unit='MiB'>64</memory><vcpu>2</vcpu>
           <os><type machine='q35'>hvm</type><kernel>{}</kernel></os>
           <features><acpi/><apic/></features><cpu mode='host-passthrough'/>
           <devices>
             <emulator>{}</emulator>
             <disk type='file'><driver type='qcow2' cache='none'/><source file='{disk}'/><target dev='vda'/></disk>
             {}<serial type='pty'/><controller type='usb' model='none'/>
             <controller type='pci' model='pcie-root-port' index='8'/>
             <rng model='virtio'><backend model='random'>/dev/urandom</backend></rng>
           </devices>
           <qemu:commandline><qemu:env name='BRICKVM_SECCOMP' value='kill'/>{}</qemu:commandline>
         </domain>",
        testbed.probe_kernel().display(),
        emulator.display(),
        interface(0),
        bricks.unwrap_or_default()
    ))
}

/// Takes a domain through its life, and returns what `virsh` has said that does not vary.
fn live(host: &mut Host, emulator: &Path) -> TestResult<Vec<String>> {
    host.virsh(&format!("define {}", host.file(&domain(host.testbed, emulator, None)?)?))?;
    drop(host.boot()?);
    let mut said = Vec::new();
    for command in [
        "suspend vm",
        "domstate vm --reason",
        "resume vm",
        "dominfo vm",
        "setmem vm 60M",
        "dommemstat vm --period 1 --live",
        "domstats vm --state --balloon --vcpu --block --interface",
        "domblkinfo vm vda",
    ] {
        let varies = [
            "Id:",
            "UUID:",
            "time",
            "rss",
            "path",
            "vcpu.0.",
            "vcpu.1.",
            "llocation",
            "hysical",
            "net.0.rx",
            "update",
        ];
        let output = host.virsh(command)?;
        said.extend(
            output
                .lines()
                .filter(|line| !varies.iter().any(|word| line.contains(word)))
                .map(str::to_owned),
        );
    }
    let saved = host.testbed.unique_path("saved").display().to_string();
    host.virsh(&format!("save vm {saved}"))?;
    said.push(host.virsh("domstate vm --reason")?);
    host.virsh(&format!("restore {saved}"))?;

    host.daemons.pop().ok_or("libvirtd runs")?.signal(Signal::SIGKILL);
    host.start_daemon("libvirtd", "libvirt-sock")?;
    said.push(host.virsh("domstate vm --reason")?);
    let (_process, mut console) = host.console()?;
    Probe(&mut console).verify()?;

    // Both commands press the power button, after which the probe must be told what to do.
    host.virsh("reboot vm")?;
    console.send("poweroff")?;
    Probe(&mut console).wait_until_ready()?;
    host.virsh("shutdown vm")?;
    console.send("poweroff")?;
    host.wait_for_state("shut off")?;
    for command in
        ["domstate vm --reason", "start vm", "destroy vm", "domstate vm --reason", "undefine vm"]
    {
        said.push(host.virsh(command)?);
    }
    Ok(said)
}

#[test]
fn a_domain_lives_as_it_does_with_qemu() -> TestResult {
    in_sandbox_as_user(|testbed| {
        let mut host = Host::start(&testbed, 1)?;
        assert_eq!(live(&mut host, &emulator(&testbed)?)?, live(&mut host, QEMU.as_ref())?);
        Ok(())
    })
}

#[test]
fn plugged_devices_migrate_with_a_domain_on_bricks_and_can_be_detached_there() -> TestResult {
    in_sandbox_as_user(|testbed| {
        let (source, target) = (Host::start(&testbed, 1)?, Host::start(&testbed, 2)?);
        let brick = testbed.spawn_brick(Transport::Unix, 256)?;
        let xml = domain(&testbed, &emulator(&testbed)?, Some(brick.url.to_string()))?;
        source.virsh(&format!("define {}", source.file(&xml)?))?;
        drop(source.boot()?);
        let disk = source.file(&"x".repeat(4096))?;
        source.virsh(&format!("attach-disk vm {disk} vdb"))?;
        source.virsh(&format!("attach-device vm {}", source.file(&interface(1))?))?;
        assert_refused(source.virsh(&format!("attach-disk vm {disk} vdc")), &["in use"]);

        // The two daemons share a network, so the taps need other names.
        let moved = source
            .virsh("dumpxml vm --migratable")?
            .replace("tap0", "tap2")
            .replace("tap1", "tap3");
        source.virsh(&format!(
            "migrate vm --live --unsafe qemu+unix:///session?socket=/run/2/libvirt/libvirt-sock \
             --migrateuri tcp://127.0.0.1 --listen-address 127.0.0.1 --xml {}",
            source.file(&moved)?
        ))?;
        let job = source.virsh("domjobinfo vm --completed --rawstats")?;
        let sent = job.lines().find_map(|line| line.strip_prefix("memory_processed: "));
        assert!(sent.ok_or(job.clone())?.parse::<usize>()? < 32 << 20, "{job}");
        assert_eq!(
            [source.virsh("domstate vm")?, target.virsh("domstate vm")?],
            ["shut off", "running"]
        );
        target.verify()?;

        let (_process, mut console) = target.console()?;
        for command in
            ["detach-disk vm vdb", "detach-interface vm ethernet --mac 52:54:00:00:00:01"]
        {
            let before = Probe(&mut console).pci_slots()?.count_ones();
            std::thread::scope(|scope| {
                let detaching = scope.spawn(|| target.virsh(command));
                eventually("the request", || Ok(Probe(&mut console).eject()? != 0))?;
                TestResult::Ok(detaching.join().map_err(|_| "it panicked")??)
            })?;
            eventually("the removal", || {
                Ok(Probe(&mut console).pci_slots()?.count_ones() == before - 1)
            })?;
        }
        eventually("libvirt's notice", || Ok(!target.virsh("dumpxml vm")?.contains("tap3")))?;
        target.virsh(&format!("attach-disk vm {disk} vdb"))?;
        target.virsh(&format!("attach-device vm {}", target.file(&interface(3))?))?;

        let saved = testbed.unique_path("saved").display().to_string();
        target.virsh(&format!("save vm {saved}"))?;
        assert_empty(&brick);
        target.virsh(&format!("restore {saved}"))?;
        assert_eq!(brick.status()?.leases.len(), 1);
        target.verify()?;
        target.virsh("destroy vm")?;
        assert_empty(&brick);
        Ok(())
    })
}

#[test]
fn virt_install_imports_a_disk_and_libvirt_refuses_what_is_missing() -> TestResult {
    in_sandbox_as_user(|testbed| {
        let (host, emulator) = (Host::start(&testbed, 1)?, emulator(&testbed)?);
        let (disk, user_data) =
            (testbed.unique_path("disk").display().to_string(), host.file("#cloud-config\n")?);
        sh(&format!(
            "truncate -s 8M {disk}; echo type=linux | sfdisk -q {disk}; printf '\\353\\376' | dd of={disk} conv=notrunc status=none"
        ))?;
        let options = format!(
            "--name vm --memory 128 --osinfo debian11 --import --disk {disk} --cloud-init user-data={user_data} \
             --boot emulator={} --graphics none --controller usb,model=none --channel none --network none --noautoconsole",
            emulator.display()
        );
        stdout_of(host.command("virt-install").args(options.split_whitespace()).output()?)?;
        let blocks = host.virsh("qemu-monitor-command vm query-block")?;
        assert!(blocks.contains("cloudinit.iso") && blocks.contains(r#""ro":true"#), "{blocks}");
        host.virsh("destroy vm")?;
        host.virsh("start vm")?;
        host.virsh("destroy vm")?;
        host.virsh("undefine vm")?;

        let xml = domain(&testbed, &emulator, None)?;
        for (device, cause) in [
            ("<video><model type='vga'/></video>", "video model 'vga'"),
            ("<controller type='scsi' model='virtio-scsi'/>", "virtio scsi"),
        ] {
            let file = host.file(&xml.replace("<devices>", &format!("<devices>{device}")))?;
            assert_refused(host.virsh(&format!("define {file}")), &[cause]);
        }
        host.virsh(&format!(
            "define {}",
            host.file(&xml.replace("host-passthrough", "host-model"))?
        ))?;
        assert_refused(host.virsh("start vm"), &["CPU"]);
        host.virsh("undefine vm")?;
        Ok(())
    })
}
