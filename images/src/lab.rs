//! The lab: a QEMU (TCG) machine whose emulated CPU has AMD-V, so that KVM guests can run in it on
//! a host without `/dev/kvm`. It runs one command as root, in the host's file system, shared over
//! 9p.
//!
//! The lab needs no privileges and has no NIC, so its taps and bridges reach nothing outside. It
//! shows correctness only: its timings mean nothing.

use std::fs;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use crate::debian::Kernel;
use crate::tool::{host_command, run};
use crate::{Error, Result, cache, initramfs};

/// The environment variable that is set for every command in the lab.
const IN_LAB_VARIABLE: &str = "BRICKVM_IN_LAB";
const EMULATOR: &str = "qemu-system-x86_64";
/// The flow control character that resumes a terminal's output.
const XON: u8 = 0x11;
/// The kernel modules that the lab's initramfs loads.
const MODULES: [&str; 13] = [
    "virtio_pci",
    "virtio_blk",
    "virtio_console",
    "9pnet_virtio",
    "9p",
    "kvm_amd",
    "tun",
    "vhost_net",
    "veth",
    "bridge",
    "crc32_generic",
    "ib_uverbs",
    "rdma_rxe",
];

/// The standard input of a command in the lab.
pub enum LabInput {
    /// A byte stream, which the command reads unchanged up to its end.
    Stream(Box<dyn Read + Send>),
    /// The keys and the screen of a raw terminal. The command gets a terminal of its own, to which it
    /// also writes.
    Terminal(Box<dyn Read + Send>, Box<dyn Write + Send>),
}

/// The kernel that plays the host in the lab.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub enum LabKernel {
    /// Linux 6.12, which has `UFFDIO_MOVE`.
    #[default]
    Current,
    /// Linux 6.1, the oldest that brickvm supports.
    Oldest,
}

/// A lab that is ready to be started.
#[derive(Debug)]
pub struct Lab {
    kernel: PathBuf,
    initrd: PathBuf,
    disks: Vec<PathBuf>,
    rdma: bool,
    emulator: PathBuf,
    has_writable_folder: bool,
}

/// Types XON on the lab's console, which a terminal swallows, until the lab ends. QEMU's AMD-V now
/// and then loses the wake-up of a timer interrupt, after which the lab would sleep until any other
/// interrupt arrives.
fn keep_awake(mut console: impl Write) {
    while console.write_all(&[XON]).is_ok() {
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
}

impl Lab {
    /// The lab's IP address on the interface that [`Self::with_rdma`] adds.
    pub const RDMA_ADDRESS: &str = "10.99.0.1";

    /// Fetches the lab's kernel and builds its initramfs, unless they are in the cache.
    pub fn get(kernel: LabKernel) -> Result<Self> {
        let kernel = Kernel::fetch(match kernel {
            LabKernel::Current => "linux-image-6.12-amd64",
            LabKernel::Oldest => "linux-image-amd64",
        })?;
        let initrd = initramfs::build("lab", &kernel, &MODULES, &[], include_str!("lab-init.sh"))?;
        Ok(Self {
            kernel: kernel.bzimage(),
            initrd,
            disks: Vec::new(),
            rdma: false,
            emulator: EMULATOR.into(),
            has_writable_folder: false,
        })
    }

    /// Whether this process runs in a lab.
    pub fn is_inside() -> bool {
        std::env::var_os(IN_LAB_VARIABLE).is_some()
    }

    /// Adds a raw image as the next of `/dev/vda`, `/dev/vdb`, ... Writes to it are thrown away.
    #[must_use]
    pub fn with_disk(mut self, image: &Path) -> Self {
        self.disks.push(image.to_owned());
        self
    }

    /// Gives the lab a soft-RoCE device, `rxe0`.
    #[must_use]
    pub fn with_rdma(self) -> Self {
        Self { rdma: true, ..self }
    }

    /// Makes the lab fit for guests with UEFI, whose writes to CR8 abort Debian 12's QEMU. So this builds one
    /// with that bug fixed, unless it is in the cache. That takes minutes.
    pub fn for_uefi(self) -> Result<Self> {
        let script = include_str!("lab-qemu.sh");
        let folder = cache::get_or_build("lab-qemu", script, |folder| {
            run(host_command("sh").args(["-c", script]).current_dir(folder)).map(drop)
        })?;
        Ok(Self { emulator: folder.join(EMULATOR), ..self })
    }

    /// Lets commands write under the current folder, unless that is the root. They cannot follow the
    /// host's symbolic links there, and on the host only this user can read what they create.
    #[must_use]
    pub fn with_writable_folder(self) -> Self {
        let is_root = std::env::current_dir().is_ok_and(|folder| folder.parent().is_none());
        Self { has_writable_folder: !is_root, ..self }
    }

    /// Runs the calling test again in the lab, with these `NAME=VALUE` environment variables, and
    /// prints its output. Fails unless the test passes there.
    pub fn rerun_current_test(&self, variables: &[&str]) -> Result<()> {
        let (program, thread) = (std::env::current_exe()?, std::thread::current());
        let (program, name) = (program.to_string_lossy(), thread.name().unwrap_or_default());
        let command = [&["env"], variables, &[&program, "--exact", name, "--nocapture"]].concat();
        let mut output = Vec::new();
        let status =
            self.run(&command.into_iter().map(str::to_owned).collect::<Vec<_>>(), &mut output);
        let output = String::from_utf8_lossy(&output);
        println!("{output}");
        if status? != 0 || !output.contains(" 1 passed") {
            return Err(Error::FailedInLab);
        }
        Ok(())
    }

    /// Runs `command` as root in the lab, copies its output to `output`, and returns its exit
    /// status. The command sees the host's files read-only, and can write under `$TMPDIR`.
    pub fn run(&self, command: &[String], output: &mut dyn Write) -> Result<u8> {
        self.run_qemu(command, None, output)
    }

    /// Like [`Self::run`], but the command reads `input`.
    pub fn run_with_input(
        &self,
        command: &[String],
        input: LabInput,
        output: &mut dyn Write,
    ) -> Result<u8> {
        self.run_qemu(command, Some(input), output)
    }

    /// Boots the lab to run `command`, and waits for it to power off. Fails with the kernel's log
    /// if the lab left no exit status.
    fn run_qemu(
        &self,
        command: &[String],
        input: Option<LabInput>,
        output: &mut dyn Write,
    ) -> Result<u8> {
        let job = tempfile::tempdir()?;
        fs::write(job.path().join("command"), self.script(command, input.as_ref())?)?;
        let log = job.path().join("kernel.log");

        let mut qemu = host_command("setpriv");
        qemu.args(["--pdeathsig", "KILL"]).arg(&self.emulator);
        // With two CPUs, QEMU's AMD-V crashes or hangs.
        qemu.args("-accel tcg,thread=single -M q35 -cpu max -smp 1 -m 6G".split(' '));
        qemu.args("-nodefaults -display none -no-reboot -chardev stdio,id=out".split(' '));
        qemu.args("-device virtio-serial -device virtconsole,chardev=out".split(' '));
        qemu.arg("-serial").arg(format!("file:{}", log.display()));
        qemu.arg("-kernel").arg(&self.kernel).arg("-initrd").arg(&self.initrd);
        // On a busy host the emulated timer is late, and Linux would take it for broken and panic.
        qemu.args(["-append", "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check"]);
        let share = "local,security_model=none,multidevs=remap";
        qemu.args(["-virtfs", &format!("{share},mount_tag=host,readonly=on,path=/")]);
        qemu.args([
            "-virtfs",
            &format!("{share},mount_tag=job,path={}", escape_option(job.path())),
        ]);
        if self.has_writable_folder {
            // Only with mapped attributes does QEMU let the lab make a socket there. On the host, every
            // new file then has one mode whatever the lab asks for, so that must suit keys too.
            let share =
                "local,id=folder,security_model=mapped-xattr,fmode=0600,dmode=0700,multidevs=remap";
            qemu.args([
                "-fsdev",
                &format!("{share},path={}", escape_option(&std::env::current_dir()?)),
            ]);
            qemu.args(["-device", "virtio-9p-pci,fsdev=folder,mount_tag=folder"]);
        }
        let mut relay_thread = None;
        if let Some(input) = input {
            let socket = job.path().join("input");
            qemu.args(["-chardev", &format!("socket,id=in,path={}", escape_option(&socket))]);
            let (device, source, screen) = match input {
                LabInput::Stream(source) => ("virtserialport", source, Box::new(io::sink()) as _),
                LabInput::Terminal(keys, screen) => ("virtconsole", keys, screen),
            };
            qemu.args(["-device", &format!("{device},chardev=in,nr=1")]);
            let listener = UnixListener::bind(socket)?;
            relay_thread = Some(std::thread::spawn(move || relay(&listener, source, screen)));
        }
        for disk in &self.disks {
            qemu.args([
                "-drive",
                &format!("if=virtio,format=raw,snapshot=on,file={}", escape_option(disk)),
            ]);
        }
        let mut qemu = qemu
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .map_err(|cause| Error::MissingTool { program: "setpriv".into(), cause })?;
        let console = qemu.stdin.take().expect("it is piped");
        std::thread::spawn(move || keep_awake(console));
        io::copy(&mut qemu.stdout.take().expect("it is piped"), output)?;
        qemu.wait()?;

        let status = fs::read_to_string(job.path().join("status")).unwrap_or_default();
        let crashed = |_| Error::LabCrashed(fs::read_to_string(log).unwrap_or_default());
        let status = status.trim().parse().map_err(crashed)?;
        // The command's last output may still be on its way to the screen.
        if let Some(thread) = relay_thread {
            let _ = thread.join();
        }
        Ok(status)
    }

    /// Returns the shell script that `lab-init.sh` runs. It sets the lab up, runs `command`, and
    /// records its exit status.
    fn script(&self, command: &[String], input: Option<&LabInput>) -> Result<String> {
        let quoted = |path: PathBuf| shell_words::quote(&path.to_string_lossy()).into_owned();
        let (folder, command) = (quoted(std::env::current_dir()?), shell_words::join(command));
        let mut steps = Vec::new();
        if self.has_writable_folder {
            let options = "trans=virtio,version=9p2000.L,msize=512000";
            steps.push(format!("mkdir -p {folder}"));
            steps.push(format!("/run/busybox mount -t 9p -o {options} folder {folder}"));
        }
        steps.push(format!("cd {folder}"));
        if self.rdma {
            steps.push(format!(
                "ip link add roce0 up mtu 4200 type veth peer roce1 && ip link set roce1 up && \
                 ip addr add {}/24 dev roce0 && rdma link add rxe0 type rxe netdev roce0",
                Self::RDMA_ADDRESS
            ));
        }
        steps.push(match input {
            None => command,
            Some(LabInput::Stream(_)) => format!("{command} <$(echo /dev/vport*p1)"),
            Some(LabInput::Terminal(..)) => {
                format!("setsid --wait --ctty {command} <>/dev/hvc1 >&0 2>&0")
            }
        });
        Ok(format!(
            "export PATH=/usr/sbin:/usr/bin:/sbin:/bin:{} TMPDIR=/run/tmp {IN_LAB_VARIABLE}=1 {}={}\n\
             stty -opost <&1\n\
             {}\n\
             echo $? >/run/job/status\n",
            quoted(std::env::var_os("PATH").unwrap_or("/usr/local/bin".into()).into()),
            cache::ROOT_ENV,
            quoted(cache::root()?),
            steps.join(" && "),
        ))
    }
}

/// Accepts QEMU's connection on `listener`, and copies `source` to it and its output to `screen`,
/// until QEMU closes it.
fn relay(
    listener: &UnixListener,
    mut source: Box<dyn Read + Send>,
    mut screen: impl Write,
) -> io::Result<()> {
    let (mut lab, _) = listener.accept()?;
    let mut input = lab.try_clone()?;
    std::thread::spawn(move || {
        // Input that cannot be read has ended too.
        let _ = io::copy(&mut source, &mut input);
        // QEMU drops what it has not passed on once the socket is closed, so shut down one direction.
        input.shutdown(Shutdown::Write)
    });
    io::copy(&mut lab, &mut screen).map(drop)
}

/// Escapes `path` for a QEMU option, in which a literal comma is doubled.
fn escape_option(path: &Path) -> String {
    path.to_string_lossy().replace(',', ",,")
}
