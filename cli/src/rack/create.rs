//! `brickvm rack create`, whose options make a VM's specification.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{ArgGroup, Args};
use rack::{AttachmentSpec, Client, DiskSpec, Name, NetworkSpec, Restart, VmSpec, VmView};
use text::units;
use vm_types::FirmwareKind;

use super::vms::Target;
use crate::choices;

#[derive(Args)]
#[command(group = ArgGroup::new("boot").required(true).multiple(true))]
pub(super) struct Create {
    #[command(flatten)]
    target: Target,
    /// A disk image in the agents' images folder, under shared/ or the project's name; an admin may give
    /// any path. It is only read: the VM's first disk is its own, over this one
    #[arg(long, group = "boot", value_name = "FILE")]
    image: Option<PathBuf>,
    /// The size of the VM's own disk, which is empty without --image [default: the image's]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_mib)]
    disk_size: Option<usize>,
    /// A file on this machine with user data for cloud-init
    #[arg(long, value_name = "FILE")]
    cloud_init: Option<PathBuf>,
    /// What boots the first disk if there is no --kernel [default: uefi]
    #[arg(long, conflicts_with = "kernel", value_parser = choices::enum_parser::<FirmwareKind>(&["uefi", "bios"]))]
    firmware: Option<FirmwareKind>,
    /// A kernel, whose path has the same rules as --image
    #[arg(long, group = "boot", value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// The initial RAM disk, with the same rules
    #[arg(long, value_name = "FILE", requires = "kernel")]
    initrd: Option<PathBuf>,
    /// The kernel's command line [default: console=ttyS0 reboot=k panic=1, with ip=dhcp on a managed network]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, requires = "kernel")]
    cmdline: Option<String>,
    /// A disk that every compute brick can reach, and that the guest writes to. The first of all disks is the root device
    #[arg(long, group = "boot", value_name = "FILE|URL")]
    disk: Vec<PathBuf>,
    /// A read-only disk. Read-only disks come after the writable ones
    #[arg(long, group = "boot", value_name = "FILE|URL")]
    read_only_disk: Vec<PathBuf>,
    /// Add a NIC on this bridge [default: one on the rack's default network, if it has one]
    #[arg(long, value_name = "NAME")]
    bridge: Vec<Name>,
    /// Attach this shared segment of the VM's project
    #[arg(long, value_name = "NAME[,readonly]", value_parser = super::shared::parse_attachment)]
    shared: Vec<AttachmentSpec>,
    /// Give the VM no NIC
    #[arg(long, conflicts_with = "bridge")]
    no_network: bool,
    /// The number of vCPUs
    #[arg(long, value_name = "N", default_value_t = 1)]
    cpus: usize,
    /// The RAM that the guest boots with, and is guaranteed
    #[arg(long, value_name = "SIZE", value_parser = units::parse_mib)]
    memory: usize,
    /// Let the VM grow up to this size on demand, and shrink again
    #[arg(long, value_name = "SIZE", value_parser = units::parse_mib)]
    max_memory: Option<usize>,
    /// The cache in its host's RAM that the VM is guaranteed [default: a quarter of its maximum]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_mib)]
    cache: Option<usize>,
    /// The size that the cache may grow to while the guest stalls and its host has RAM to spare [default: the VM's maximum]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_mib)]
    max_cache: Option<usize>,
    /// The number of replicas of each segment, each in a different tray
    #[arg(long, value_name = "N", default_value_t = 2)]
    replicas: usize,
    /// Whether the VM boots again if it is lost
    #[arg(long, default_value = "on_failure", value_parser = choices::enum_parser::<Restart>(&["on_failure", "never"]))]
    restart: Restart,
    /// Take checkpoints all the time, so that the VM resumes on another host if its own dies. It takes twice the memory
    #[arg(long)]
    protect: bool,
    /// The VM's project [default: the token's, or `default`]
    #[arg(long, value_name = "NAME")]
    project: Option<Name>,
}

/// Reads user data, and checks it here, where the message can name its file.
fn read_user_data(path: &PathBuf) -> Result<String> {
    let read = || {
        let bytes = crate::run::read_at_most(path, vmm::MAX_USER_DATA_SIZE)?;
        vmm::cloud_init_seed(&bytes, None)?;
        String::from_utf8(bytes).ok().context("a rack takes it only as text, not compressed")
    };
    read().with_context(|| format!("cannot use the user data in {path:?}"))
}

impl Create {
    pub(super) fn run(self, client: &Client) -> Result<()> {
        let mut spec = VmSpec::default();
        spec.name = self.target.name.clone();
        spec.project = self.project;
        spec.restart = self.restart;
        spec.protect = self.protect;
        spec.kernel = self.kernel;
        spec.firmware = self.firmware;
        spec.initrd = self.initrd;
        spec.cmdline = self.cmdline;
        spec.user_data = self.cloud_init.as_ref().map(read_user_data).transpose()?;
        spec.vcpus = self.cpus;
        spec.guaranteed_mib = self.memory;
        spec.max_mib = self.max_memory;
        spec.cache_mib = self.cache;
        spec.max_cache_mib = self.max_cache;
        spec.replicas = self.replicas;
        spec.shared = self.shared;
        spec.no_network = self.no_network;
        if self.image.is_some() || self.disk_size.is_some() {
            let mut disk = DiskSpec::default();
            disk.path = self.image.unwrap_or_default();
            disk.private = true;
            disk.size_mib = self.disk_size;
            spec.disks.push(disk);
        }
        for (paths, read_only) in [(self.disk, false), (self.read_only_disk, true)] {
            for path in paths {
                let mut disk = DiskSpec::default();
                disk.path = path;
                disk.read_only = read_only;
                spec.disks.push(disk);
            }
        }
        for bridge in self.bridge {
            let mut network = NetworkSpec::default();
            network.bridge = bridge;
            spec.networks.push(network);
        }
        client.post::<VmView>("/v1/vms", spec)?;
        self.target.wait_for_boot(client, None)
    }
}
