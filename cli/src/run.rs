//! `brickvm run`, which boots a VM from brickvm's own options or starts one from a checkpoint, with
//! its console on standard input and output.

use std::fs::File;
use std::io::Read;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use disk_path::DiskFormat;
use text::units;
use vm_types::SEGMENT_MIB;
use vmm::{
    BootSource, CpuFeatures, Drive, Elastic, LoadAs, NetworkInterface, OnReboot, SharedMemory,
    VmConfig,
};

use crate::cpu_baseline;
use crate::file_allowlist::FileAllowlist;
use crate::firmware::FirmwareOptions;
use crate::launcher::VmmOptions;
use crate::overrides::OverrideOptions;
use crate::remote_memory::RemoteMemoryOptions;

/// The options that describe a VM, which a checkpoint does by itself.
const FIXED_BY_CHECKPOINT: [&str; 19] = [
    "kernel",
    "initrd",
    "cmdline",
    "disk",
    "shared",
    "cloud_init",
    "cpus",
    "cpu_baseline",
    "memory",
    "max_memory",
    "no_reboot",
    "brick",
    "max_stall",
    "replicas",
    "access",
    "local",
    "policy",
    "no_prefetch",
    "max_dirty",
];
/// What `--net` takes in the place of a tap, for user networking.
const USER_NETWORK: &str = "user";
const OVERRIDES: [&str; 3] = ["override_disk", "override_net", "override_vsock"];

#[derive(Args)]
pub(crate) struct Arguments {
    /// A bzImage, or an ELF with or without a PVH entry. Without one, firmware boots the first disk
    #[arg(long, value_name = "FILE", required_unless_present_any = ["checkpoint", "disk"], conflicts_with_all = OVERRIDES)]
    kernel: Option<PathBuf>,
    /// The kernel's initial RAM disk
    #[arg(long, value_name = "FILE", requires = "kernel")]
    initrd: Option<PathBuf>,
    /// The kernel's command line [default: console=ttyS0 reboot=k panic=1]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, requires = "kernel")]
    cmdline: Option<String>,
    #[command(flatten)]
    firmware: FirmwareOptions,
    /// User data for cloud-init in the guest, which gets it on a small disk
    #[arg(long, value_name = "FILE")]
    cloud_init: Option<PathBuf>,
    /// A raw or qcow2 image, a block device or nbd://HOST:PORT/EXPORT, with ,format=raw|qcow2 ,readonly
    /// ,cache=none or ,queues=N after it if need be. The first is the root device. Their ids are disk0, disk1, ...
    #[arg(long, value_name = "FILE|URL", value_parser = parse_disk, conflicts_with_all = OVERRIDES)]
    disk: Vec<Drive>,
    /// A network card: `user` for networking that needs no privileges, or a tap with ,queues=N after it if need be. Their ids are net0, net1, ...
    #[arg(long, value_name = "user|TAP", value_parser = parse_net)]
    net: Vec<NetworkInterface>,
    /// A shared segment's file, with ,readonly ,id=NAME ,access=paged|direct or ,cache=SIZE after it if need be. Its id is the file's name without the extension
    #[arg(long, value_name = "FILE", value_parser = crate::shared::parse_attachment)]
    shared: Vec<SharedMemory>,
    /// The number of vCPUs
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=32))]
    cpus: u32,
    /// Give the guest only the CPU features in this output of `brickvm cpu-baseline`
    #[arg(long, value_name = "FILE", value_parser = cpu_baseline::parse)]
    cpu_baseline: Option<CpuFeatures>,
    /// The RAM that the guest boots with, and is guaranteed
    #[arg(long, value_name = "SIZE", required_unless_present = "checkpoint", value_parser = units::parse_mib)]
    memory: Option<usize>,
    /// Let the guest's RAM grow up to this size as it needs, and shrink again
    #[arg(long, value_name = "SIZE", value_parser = units::parse_mib)]
    max_memory: Option<usize>,
    /// Exit when the guest reboots
    #[arg(long)]
    no_reboot: bool,
    /// Start a clone of the VM in this checkpoint, on its bricks, instead of booting one
    #[arg(long, value_name = "FILE", conflicts_with_all = FIXED_BY_CHECKPOINT)]
    checkpoint: Option<PathBuf>,
    /// Be the checkpoint's VM itself, and not a clone. Its present VMM is fenced, and its disks go back to the checkpoint
    #[arg(long, requires = "checkpoint", conflicts_with = "kernel")]
    take_over: bool,
    /// Take the VM over even if its VMM cannot be fenced for sure. Be sure that it is dead
    #[arg(long, requires = "take_over", conflicts_with = "kernel")]
    force: bool,
    #[command(flatten)]
    overrides: OverrideOptions,
    #[command(flatten)]
    vmm: VmmOptions,
    #[command(flatten)]
    remote_memory: RemoteMemoryOptions,
}

/// Returns a URL unchanged, or a path made absolute, so that it stays valid in a VMM that the VM
/// migrates to.
pub(crate) fn parse_location(text: &str) -> Result<PathBuf, String> {
    if disk_path::is_url(Path::new(text)) {
        return Ok(text.into());
    }
    path::absolute(text).map_err(|error| error.to_string())
}

/// Returns up to one byte more than `limit` of the file at `path`.
pub(crate) fn read_at_most(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn parse_queues(text: &str) -> Result<u16, String> {
    text.parse().map_err(|_| "write a number of queues, like queues=4".into())
}

/// Reads `TAP[,queues=N]`.
fn parse_net(text: &str) -> Result<NetworkInterface, String> {
    let mut nic = NetworkInterface::default();
    let parts = text.split_once(",queues=");
    nic.tap = parts.map_or(text, |(tap, _)| tap).to_owned();
    nic.queues = parts.map(|(_, count)| parse_queues(count)).transpose()?;
    if nic.tap == USER_NETWORK && nic.queues.is_some() {
        return Err("user networking has only one queue".into());
    }
    Ok(nic)
}

/// Reads a path with its options from the end, so that a path may have commas of its own.
fn parse_disk(mut text: &str) -> Result<Drive, String> {
    let mut drive = Drive::default();
    while let Some((rest, option)) = text.rsplit_once(',') {
        match option.split_once('=').unwrap_or((option, "on")) {
            ("format", "raw") => drive.format = Some(DiskFormat::Raw),
            ("format", "qcow2") => drive.format = Some(DiskFormat::Qcow2),
            ("format", _) => return Err("write format=raw or format=qcow2".into()),
            ("readonly" | "read-only", value @ ("on" | "off")) => drive.read_only = value == "on",
            ("readonly" | "read-only", _) => return Err("write readonly, with no value".into()),
            ("cache", mode @ ("none" | "writeback")) => drive.direct = mode == "none",
            ("cache", _) => return Err("write cache=none or cache=writeback".into()),
            ("queues", count) => drive.queues = Some(parse_queues(count)?),
            _ => break,
        }
        text = rest;
    }
    drive.path = parse_location(text)?;
    let has_other_option = text.contains('=') || text.ends_with(",ro");
    if has_other_option && !disk_path::is_url(&drive.path) && !drive.path.exists() {
        return Err(format!(
            "{text:?} is no file; write PATH[,format=raw|qcow2][,readonly][,cache=none][,queues=N]"
        ));
    }
    Ok(drive)
}

impl Arguments {
    /// Boots the VM, and runs the VMM until it exits. With a `socket`, the VMM also serves the REST
    /// API.
    pub(crate) fn serve(self, socket: Option<&Path>) -> Result<()> {
        let user_networks = self.net.iter().filter(|nic| nic.tap == USER_NETWORK).count();
        let mut launcher = self.vmm.launcher(socket, user_networks)?;
        if let Some(path) = &self.checkpoint {
            ensure!(
                user_networks == self.net.len(),
                "with --checkpoint, name a tap with --override-net ID=TAP"
            );
            let role =
                if self.take_over { LoadAs::TakeOver { force: self.force } } else { LoadAs::Clone };
            let mut overrides = self.overrides.overrides();
            overrides.cache_mib = self.remote_memory.cache;
            return launcher.run(|vmm| Ok(vmm.load_checkpoint(path, role, &overrides, true)?));
        }
        // A private brick waits for its first lease for as long as its handle lives.
        let private = self.remote_memory.apply(&mut launcher.settings, self.max_lease_mib())?;
        let config = self.config()?;
        launcher.files = Some(FileAllowlist::from_config(&config));
        launcher.run(|vmm| {
            vmm.configure(|default| *default = config)?;
            vmm.start()?;
            drop(private);
            Ok(())
        })
    }

    /// Returns the most RAM, in MiB, that the VM can lease. The hot-plug area is leased in whole
    /// segments.
    fn max_lease_mib(&self) -> usize {
        let memory = self.memory.unwrap_or_default();
        let extra = self.max_memory.map_or(0, |max| max.saturating_sub(memory));
        memory.saturating_add(extra.next_multiple_of(SEGMENT_MIB))
    }

    /// Builds the VM's configuration, with absolute paths that stay valid after a migration.
    fn config(&self) -> Result<VmConfig> {
        let mut config = VmConfig::default();
        if let Some(path) = &self.cloud_init {
            let seed = || {
                anyhow::Ok(vmm::cloud_init_seed(
                    &read_at_most(path, vmm::MAX_USER_DATA_SIZE)?,
                    None,
                )?)
            };
            config.seed =
                Some(seed().with_context(|| format!("cannot use the user data in {path:?}"))?);
        }
        if let Some(kernel) = &self.kernel {
            let boot: &mut BootSource = config.boot.insert(BootSource::default());
            boot.kernel = path::absolute(kernel)?;
            boot.command_line = self.cmdline.clone();
            boot.initrd = self.initrd.as_ref().map(path::absolute).transpose()?;
        } else {
            config.firmware = Some(self.firmware.prepare(self.disk.first())?);
        }
        config.vcpus = self.cpus;
        config.memory_mib = self.memory.unwrap_or_default();
        config.entropy = true;
        config.shared_memory.clone_from(&self.shared);
        config.resizing.elastic = self.max_memory.map(Elastic::new);
        config.cpu_baseline = self.cpu_baseline.clone();
        config.on_reboot = if self.no_reboot { OnReboot::Exit } else { OnReboot::Restart };
        for (index, mut drive) in self.disk.iter().cloned().enumerate() {
            drive.id = format!("disk{index}");
            drive.root = index == 0;
            config.drives.push(drive);
        }
        let mut user_networks = (0..).map(api::user_network_name);
        for (index, mut nic) in self.net.iter().cloned().enumerate() {
            nic.id = format!("net{index}");
            if nic.tap == USER_NETWORK {
                nic.tap = user_networks.next().unwrap_or_default();
            }
            config.networks.push(nic);
        }
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_follow_the_path_which_may_have_commas() {
        let drive = parse_disk("/a,b.img,format=qcow2,readonly").unwrap();
        assert_eq!(
            (drive.path.to_str(), drive.format, drive.read_only),
            (Some("/a,b.img"), Some(DiskFormat::Qcow2), true)
        );
        assert!(parse_disk("a,format=vmdk").unwrap_err().contains("raw or format=qcow2"));
        for qemu_syntax in ["file=a,format=raw", "a,ro", "a,if=virtio"] {
            assert!(parse_disk(qemu_syntax).unwrap_err().contains("write PATH"));
        }
    }
}
