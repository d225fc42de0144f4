//! The lab: a QEMU machine whose emulated CPU has AMD-V, so that Debian's `kvm_amd` runs in it.
//!
//! It needs no privileges and has no network card, so its taps and bridges reach nothing outside.
//! It shows correctness only: its timings mean nothing.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use crate::debian::Kernel;
use crate::tool::tool;
use crate::{Error, Result, cache, initramfs};

const MARKER: &str = "BRICKVM_IN_LAB";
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

/// Whether this host's KVM is the real thing, on which stock Linux boots.
pub fn has_hardware_virtualisation() -> bool {
    let loaded = |module| Path::new("/sys/module").join(module).exists();
    Path::new("/dev/kvm").exists() && (loaded("kvm_intel") || loaded("kvm_amd"))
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
}

/// QEMU's AMD-V now and then loses the wake-up of a timer's interrupt, after which the lab would sleep for
/// ever. Any other interrupt mends that, so this types XON, which a terminal swallows, until the lab ends.
fn keep_awake(mut console: impl Write) {
    while console.write_all(b"\x11").is_ok() {
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
}

impl Lab {
    /// Its address on the port that [`Self::with_rdma`] gives it.
    pub const RDMA_ADDRESS: &str = "10.99.0.1";

    /// Makes the lab, or finds it in the cache.
    pub fn get(kernel: LabKernel) -> Result<Self> {
        let kernel = Kernel::fetch(match kernel {
            LabKernel::Current => "linux-image-6.12-amd64",
            LabKernel::Oldest => "linux-image-amd64",
        })?;
        let initrd = initramfs::build("lab", &kernel, &MODULES, &[], include_str!("lab-init.sh"))?;
        Ok(Self { kernel: kernel.bzimage(), initrd, disks: Vec::new(), rdma: false })
    }

    /// Whether this process runs in a lab.
    pub fn is_inside() -> bool {
        std::env::var_os(MARKER).is_some()
    }

    /// Adds a raw image as the next of `/dev/vda`, `/dev/vdb`, ... Writes to it are thrown away.
    #[must_use]
    pub fn with_disk(mut self, image: &Path) -> Self {
        self.disks.push(image.to_owned());
        self
    }

    /// Gives it a soft-RoCE device, `rxe0`.
    #[must_use]
    pub fn with_rdma(self) -> Self {
        Self { rdma: true, ..self }
    }

    /// Runs the calling test again in the lab, with these `NAME=VALUE` variables, and prints its
    /// output. It fails unless the test passes there.
    pub fn pass_this_test(&self, variables: &[&str]) -> Result<()> {
        let (program, thread) = (std::env::current_exe()?, std::thread::current());
        let (program, name) = (program.to_string_lossy(), thread.name().unwrap_or_default());
        let command = [&["env"], variables, &[&program, "--exact", name, "--nocapture"]].concat();
        let mut output = Vec::new();
        let status =
            self.run(&command.into_iter().map(str::to_owned).collect::<Vec<_>>(), &mut output);
        let output = String::from_utf8_lossy(&output);
        println!("{output}");
        (status? == 0 && output.contains(" 1 passed")).then_some(()).ok_or(Error::FailedInLab)
    }

    /// Runs `command` as root in the lab, copies its output to `output`, and returns its exit
    /// status. It sees the host's files read-only, and can write under `$TMPDIR`.
    pub fn run(&self, command: &[String], output: &mut dyn Write) -> Result<u8> {
        let job = tempfile::tempdir()?;
        fs::write(job.path().join("command"), script(command, self.rdma)?)?;
        let log = job.path().join("kernel.log");

        let mut qemu = tool("setpriv");
        qemu.args(["--pdeathsig", "KILL", "qemu-system-x86_64"]);
        // With two CPUs, QEMU's AMD-V crashes or hangs.
        qemu.args("-accel tcg,thread=single -M q35 -cpu max -smp 1 -m 6G".split(' '));
        qemu.args("-nodefaults -display none -no-reboot -chardev stdio,id=out".split(' '));
        qemu.args("-device virtio-serial -device virtconsole,chardev=out".split(' '));
        qemu.arg("-serial").arg(format!("file:{}", log.display()));
        qemu.arg("-kernel").arg(&self.kernel).arg("-initrd").arg(&self.initrd);
        qemu.args(["-append", "console=ttyS0 quiet panic=-1 mitigations=off"]);
        let share = "local,security_model=none,multidevs=remap";
        qemu.args(["-virtfs", &format!("{share},mount_tag=host,readonly=on,path=/")]);
        qemu.args(["-virtfs", &format!("{share},mount_tag=job,path={}", option(job.path()))]);
        for disk in &self.disks {
            qemu.args([
                "-drive",
                &format!("if=virtio,format=raw,snapshot=on,file={}", option(disk)),
            ]);
        }
        let mut qemu = qemu
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .map_err(|cause| Error::MissingTool { program: "setpriv".into(), cause })?;
        let input = qemu.stdin.take().expect("it is piped");
        std::thread::spawn(move || keep_awake(input));
        io::copy(&mut qemu.stdout.take().expect("it is piped"), output)?;
        qemu.wait()?;

        let status = fs::read_to_string(job.path().join("status")).unwrap_or_default();
        let crashed = |_| Error::LabCrashed(fs::read_to_string(log).unwrap_or_default());
        status.trim().parse().map_err(crashed)
    }
}

fn script(command: &[String], rdma: bool) -> Result<String> {
    let quoted = |path: PathBuf| shell_words::quote(&path.to_string_lossy()).into_owned();
    let soft_roce = format!(
        "ip link add roce0 up mtu 4200 type veth peer roce1 && ip link set roce1 up && \
         ip addr add {}/24 dev roce0 && rdma link add rxe0 type rxe netdev roce0",
        Lab::RDMA_ADDRESS
    );
    Ok(format!(
        "export PATH=/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/run/tmp {MARKER}=1 {}={}\n\
         stty -opost <&1\n\
         cd {} && {} && {}\n\
         echo $? >/run/job/status\n",
        cache::VARIABLE,
        quoted(cache::root()?),
        quoted(std::env::current_dir()?),
        if rdma { &soft_roce } else { "true" },
        shell_words::join(command),
    ))
}

/// QEMU's options take a doubled comma for a literal one.
fn option(path: &Path) -> String {
    path.to_string_lossy().replace(',', ",,")
}
