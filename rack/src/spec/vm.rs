//! The specification of a VM, and changes to it.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::path::{Component, Path, PathBuf};

use disk_path::DiskFormat;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vm_types::{FirmwareKind, SEGMENT_MIB};

use super::{AttachmentSpec, Name, Project, require};

/// The largest VM: 4 TiB.
const MAX_MIB: usize = 4 << 20;
/// The maximum number of a VM's disks, and also of its NICs.
const MAX_DEVICES: usize = 8;
/// The folder of images that every project may read.
pub(crate) const SHARED_FOLDER: &str = "shared";
/// The most bytes of user data, which is kept in the VM's record.
const MAX_USER_DATA: usize = 16 << 10;
/// The largest private disk: 64 TiB.
const MAX_DISK_MIB: usize = 64 << 20;

/// The restart policy for a VM that is lost with its host, its memory or its VMM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Restart {
    /// Boot the VM again, once it cannot be running anywhere.
    #[default]
    OnFailure,
    /// Leave the VM down.
    Never,
}

/// A disk, which every compute brick must be able to reach.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct DiskSpec {
    /// An NBD URL, or a path that follows the same rules as the VM's `kernel`.
    #[schema(value_type = String)]
    #[serde(default)]
    pub path: PathBuf,
    /// The image format: `raw` or `qcow2`. The default is `qcow2` for a path that ends in `.qcow2`,
    /// and for a qcow2 image that has no backing file. Only an admin may set the format.
    #[schema(value_type = Option<String>)]
    pub format: Option<DiskFormat>,
    /// Whether the disk is read-only for the guest.
    #[serde(default)]
    pub read_only: bool,
    /// Whether the VM gets a copy-on-write disk of its own, which is deleted with it. `path` is then
    /// only read, and is left out for an empty disk.
    #[serde(default)]
    pub private: bool,
    /// The size of a private disk. The default is that of `path`.
    pub size_mib: Option<usize>,
}

/// A network interface (NIC) of a VM.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct NetworkSpec {
    /// The bridge that the NIC's tap joins, on whichever compute brick runs the VM.
    pub bridge: Name,
    /// The guest's MAC address. By default the rack assigns one. Only an admin may set it.
    pub mac: Option<String>,
    /// The guest's address, if the rack manages the bridge's network. The default is a free one.
    #[schema(value_type = Option<String>)]
    pub address: Option<Ipv4Addr>,
}

/// The specification of a VM.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct VmSpec {
    /// The VM's name, which is unique in the rack.
    pub name: Name,
    /// The VM's project. The default is the token's project, or else `default`.
    pub project: Option<Name>,
    /// The number of vCPUs, from 1 to 32.
    #[serde(default = "default_vcpus")]
    pub vcpus: usize,
    /// The memory that the VM boots with, and never shrinks below.
    pub guaranteed_mib: usize,
    /// The memory that the VM may grow to. By default it does not grow.
    pub max_mib: Option<usize>,
    /// The cache in its host's RAM that the VM is guaranteed. The default is a quarter of the maximum.
    pub cache_mib: Option<usize>,
    /// The size that the cache may grow to while the guest stalls, and its host has RAM to spare. The
    /// default is the VM's maximum.
    pub max_cache_mib: Option<usize>,
    /// The number of replicas of each segment, each in a different tray: from 1 to 8. The default
    /// is 2.
    #[serde(default = "default_replicas")]
    pub replicas: usize,
    /// The kernel's path in the agents' images folder, under `shared/` or the project's name. An
    /// admin may give any path. Without a kernel, firmware boots the first disk.
    #[schema(value_type = Option<String>)]
    pub kernel: Option<PathBuf>,
    /// The firmware of a VM that has no kernel. The default is `uefi`.
    pub firmware: Option<FirmwareKind>,
    /// User data for cloud-init, of up to 16 KiB. It is never shown again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_data: Option<String>,
    /// The initial RAM disk's path, which follows the same rules as `kernel`.
    #[schema(value_type = Option<String>)]
    pub initrd: Option<PathBuf>,
    /// The kernel's command line.
    pub cmdline: Option<String>,
    /// Up to 8 disks. The first is the root device.
    #[serde(default)]
    pub disks: Vec<DiskSpec>,
    /// Up to 8 NICs. With none, the VM gets one on the rack's default network, if there is one.
    #[serde(default)]
    pub networks: Vec<NetworkSpec>,
    /// Up to 8 shared segments. A VM with any cannot be protected, or have a checkpoint taken.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shared: Vec<AttachmentSpec>,
    /// Whether the VM boots again if it is lost.
    #[serde(default)]
    pub restart: Restart,
    /// Whether the VM gets no NIC on the default network.
    #[serde(default)]
    pub no_network: bool,
    /// Whether the VM takes checkpoints all the time, and resumes from the newest if its host dies.
    #[serde(default)]
    pub protect: bool,
}

fn default_vcpus() -> usize {
    1
}

pub(super) fn default_replicas() -> usize {
    2
}

/// Fails unless an operator of `project` may use the file at `path`.
pub(crate) fn check_path(path: &Path, is_read_only: bool, project: &Name) -> Result<(), String> {
    let stays_inside = !disk_path::is_url(path)
        && path.components().all(|part| matches!(part, Component::Normal(_)));
    let is_allowed =
        if path.starts_with(SHARED_FOLDER) { is_read_only } else { path.starts_with(&**project) };
    if !stays_inside || !is_allowed {
        return Err(format!(
            "only an admin may use {path:?}; name a file under {project}/, or one that is only read under {SHARED_FOLDER}/"
        ));
    }
    Ok(())
}

impl DiskSpec {
    /// Returns the file or the URL that the specification names, if it names one.
    pub(crate) fn named(&self) -> Option<&Path> {
        Some(&*self.path).filter(|path| !self.private || !path.as_os_str().is_empty())
    }

    /// Returns whether the guest's writes go to `path` itself.
    pub(crate) fn writes_to_path(&self) -> bool {
        !self.read_only && !self.private
    }

    fn validate(&self) -> Result<(), String> {
        let is_file = !disk_path::is_url(&self.path);
        require(
            !self.private || is_file && !self.read_only,
            "a private disk is writable, and over a file",
        )?;
        require(self.private || self.size_mib.is_none(), "only a private disk has a size_mib")?;
        let is_in_range = self.size_mib.is_none_or(|mib| (1..=MAX_DISK_MIB).contains(&mib));
        require(is_in_range, "a disk's size_mib must be from 1 to 64 TiB")
    }
}

impl VmSpec {
    pub(crate) fn project(&self) -> Name {
        self.project.clone().unwrap_or_default()
    }

    pub(crate) fn max_mib(&self) -> usize {
        self.max_mib.unwrap_or(self.guaranteed_mib)
    }

    pub(crate) fn cache_mib(&self) -> usize {
        self.cache_mib.unwrap_or((self.max_mib() / 4).max(8))
    }

    pub(crate) fn max_cache_mib(&self) -> usize {
        self.max_cache_mib.unwrap_or(self.max_mib()).max(self.cache_mib())
    }

    /// Returns the room that a replica of so many `segments` needs. Protection adds as much again for
    /// its checkpoint, and a segment for the changes between two.
    pub(crate) fn footprint(&self, segments: usize) -> usize {
        if self.protect && segments > 0 { 2 * segments + 1 } else { segments }
    }

    /// Returns the part of a `footprint` that is for the VM's lease.
    pub(crate) fn lease_part(&self, footprint: usize) -> usize {
        if self.protect { footprint / 2 } else { footprint }
    }

    /// Returns the specification of a copy of the VM that is called `name`. Its writable disks are its
    /// own, and it is not protected.
    pub(crate) fn for_copy(&self, name: Name) -> Self {
        let mut copy = Self { name, protect: false, ..self.clone() };
        for disk in copy.disks.iter_mut().filter(|disk| !disk.read_only) {
            *disk = DiskSpec { private: true, ..DiskSpec::default() };
        }
        copy
    }

    /// Returns the guest's memory when it has so many `segments`.
    pub(crate) fn mib_of(&self, segments: usize) -> usize {
        self.guaranteed_mib + segments.saturating_sub(self.segments()) * SEGMENT_MIB
    }

    /// Returns the number of segments in one replica of the guaranteed memory.
    pub(crate) fn segments(&self) -> usize {
        self.guaranteed_mib.div_ceil(SEGMENT_MIB)
    }

    pub(crate) fn writes_to_disks(&self) -> bool {
        self.disks.iter().any(|disk| !disk.read_only)
    }

    /// Returns the image under one of the VM's private disks, if `writer` has that file as a writable disk.
    pub(crate) fn image_written_by(&self, writer: &Self) -> Option<&Path> {
        let mut images = self.disks.iter().filter(|disk| disk.private).filter_map(DiskSpec::named);
        images.find(|image| {
            writer.disks.iter().any(|disk| disk.writes_to_path() && disk.path == *image)
        })
    }

    /// Returns the canonical names of the NBD exports that the VM writes to.
    pub(crate) fn written_exports(&self) -> impl Iterator<Item = String> {
        let written = self.disks.iter().filter(|disk| disk.writes_to_path());
        written.filter_map(|disk| disk_path::canonical_export_name(&disk.path))
    }

    /// Checks the limits that apply to every caller, and fails with the rule that is broken.
    pub(crate) fn validate(&self) -> Result<(), String> {
        require((1..=32).contains(&self.vcpus), "vcpus must be from 1 to 32")?;
        require((1..=8).contains(&self.replicas), "replicas must be from 1 to 8")?;
        require(self.guaranteed_mib >= 2, "guaranteed_mib must be at least 2")?;
        require(self.max_mib() >= self.guaranteed_mib, "max_mib must be at least guaranteed_mib")?;
        require(self.max_mib() <= MAX_MIB, "a VM can have at most 4 TiB")?;
        require((8..=MAX_MIB).contains(&self.cache_mib()), "cache_mib must be from 8 to 4 TiB")?;
        let can_grow =
            self.max_cache_mib.is_none_or(|mib| (self.cache_mib()..=MAX_MIB).contains(&mib));
        require(can_grow, "max_cache_mib must be from cache_mib to 4 TiB")?;
        self.validate_boot_source()?;
        self.disks.iter().try_for_each(DiskSpec::validate)?;
        let is_restarted = self.restart == Restart::OnFailure;
        require(!self.protect || is_restarted, "a protected VM cannot have restart set to never")?;
        require(
            !self.protect || self.written_exports().next().is_none(),
            "a protected VM cannot write to an NBD export, from which its old host cannot be fenced",
        )?;
        let devices = self.disks.len().max(self.networks.len());
        require(devices <= MAX_DEVICES, "a VM can have at most 8 disks and 8 networks")?;
        require(self.shared.len() <= MAX_DEVICES, "a VM can have at most 8 shared segments")?;
        let names = BTreeSet::from_iter(self.shared.iter().map(|attachment| &attachment.name));
        require(names.len() == self.shared.len(), "a VM can attach a shared segment only once")?;
        require(
            !self.protect || names.is_empty(),
            "a protected VM cannot have a shared segment, which would not go back in time with it",
        )?;
        let length = self.cmdline.as_ref().map_or(0, String::len);
        require(length <= 1800, "cmdline can have at most 1800 bytes")?;
        let is_path = |(path, _): (&Path, _)| (1..=1024).contains(&path.as_os_str().len());
        require(self.files().all(is_path), "a path must have from 1 to 1024 bytes")?;
        let mut macs = self.networks.iter().filter_map(|network| network.mac.as_ref());
        macs.try_for_each(|mac| mac.parse::<vm_types::MacAddress>().map(drop))
            .map_err(|error| error.to_string())
    }

    fn validate_boot_source(&self) -> Result<(), String> {
        if self.kernel.is_some() {
            require(self.firmware.is_none(), "give either a kernel or firmware")?;
        } else {
            require(!self.disks.is_empty(), "a VM needs a kernel, or a disk to boot")?;
            let has_kernel_options = self.initrd.is_some() || self.cmdline.is_some();
            require(!has_kernel_options, "initrd and cmdline need a kernel")?;
        }
        let length = self.user_data.as_ref().map_or(0, String::len);
        require(
            length <= MAX_USER_DATA,
            "user_data can have at most 16 KiB; fetch the rest with #include",
        )
    }

    /// Returns the paths of the kernel, the initrd and the disks, each with whether it is
    /// only read.
    fn files(&self) -> impl Iterator<Item = (&Path, bool)> {
        let boot = self.kernel.iter().chain(&self.initrd).map(|path| (&**path, true));
        boot.chain(
            self.disks.iter().filter_map(|disk| Some((disk.named()?, !disk.writes_to_path()))),
        )
    }

    /// Fails if the VM would use a file or a bridge that is not open to its `project`.
    pub(crate) fn check_confinement(&self, project: &Project) -> Result<(), String> {
        let name = self.project();
        self.files().try_for_each(|(path, is_read_only)| check_path(path, is_read_only, &name))?;
        // A guest could write a qcow2 header to a raw disk, with any file of the host as its backing.
        require(
            self.disks.iter().all(|disk| disk.format.is_none()),
            "only an admin may name a disk's format",
        )?;
        match self.networks.iter().find(|network| !project.bridges.contains(&network.bridge)) {
            Some(network) => {
                Err(format!("the project {name} may not use the bridge {}", network.bridge))
            }
            None => Ok(()),
        }
    }
}

/// A change of a VM's size.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Resize {
    /// A size to hold the VM at.
    pub target_mib: Option<usize>,
    /// `true` lets the VM's size follow its demand again.
    pub automatic: Option<bool>,
    /// A new maximum size. While the VM runs, this cannot exceed the maximum that it booted with.
    pub max_mib: Option<usize>,
    /// A new guaranteed size, which is accepted only while the VM is not running.
    pub guaranteed_mib: Option<usize>,
    /// A new number of vCPUs, which is accepted only while the VM is not running.
    pub vcpus: Option<usize>,
    /// A new guaranteed size of the cache.
    pub cache_mib: Option<usize>,
    /// A new size that the cache may grow to.
    pub max_cache_mib: Option<usize>,
    /// A new number of replicas. Those of a running VM are built or dropped in the background.
    pub replicas: Option<usize>,
}
