//! The one description of a VM, which every front end fills. It travels in migrations and
//! snapshots, so a new field needs a default.

mod overrides;
mod remote_memory;

use std::path::PathBuf;
use std::str::FromStr;

use balloon::{Resizing, SizeError};
use devices::PciBus;
use macaddr::MacAddr6;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use overrides::{DriveOverride, NetworkOverride, Overrides};
pub use remote_memory::{Access, RemoteMemory, RemoteMemoryChange};

const MAX_VCPUS: u32 = 32;
const MIN_MEMORY_MIB: usize = 2;
const MAX_MEMORY_MIB: usize = 4 << 20;
const MAX_ID: usize = 64;
const DEFAULT_COMMAND_LINE: &str = "console=ttyS0 reboot=k panic=1";

/// What is wrong with a configuration.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum ConfigError {
    #[error("a VM cannot have {0} vCPUs; give it from 1 to {MAX_VCPUS}")]
    Vcpus(u32),
    #[error("a VM cannot have {0} MiB of memory; give it from {MIN_MEMORY_MIB} MiB to 4 TiB")]
    Memory(usize),
    #[error("a VM can have {} drives, network interfaces and other devices in all", PciBus::SLOTS)]
    TooManyDevices,
    #[error("{0:?} is no id; use up to {MAX_ID} letters, digits, hyphens and underscores")]
    Id(String),
    #[error("two devices have the {0} {1:?}; each needs its own")]
    Twice(&'static str, String),
    #[error("two drives are the root device; only one can be")]
    TwoRoots,
    #[error("{0:?} is no unicast MAC address; write one like 06:00:00:12:34:56")]
    Mac(String),
    #[error("no kernel has been named; set the boot source first")]
    NoKernel,
    #[error(
        "the kernel's command line says pci=off, and the VM's devices are on PCI; take that out"
    )]
    PciOff,
    #[error("a cache of {0} MiB is too small to run in; give it at least {min} MiB", min = remote_memory::MIN_CACHE_MIB)]
    Cache(usize),
    #[error("no brick has been named; start one with `brickvm brick`, and give its URL")]
    NoBricks,
    #[error(
        "{replicas} replicas cannot be kept on {bricks} bricks; ask for 1 to 8, and name at least as many bricks"
    )]
    Replicas { replicas: usize, bricks: usize },
    #[error("{0}")]
    Direct(&'static str),
    #[error("the VM has no {0} called {1:?} to override")]
    Override(&'static str, String),
    #[error("the VM's RAM is local, so it has no cache to resize")]
    NoCache,
    #[error(transparent)]
    Size(#[from] SizeError),
}

/// A whole VM.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct VmConfig {
    /// What it boots.
    pub boot: Option<BootSource>,
    /// How many vCPUs it has: cores of one socket.
    pub vcpus: u32,
    /// The RAM that the guest boots with.
    pub memory_mib: usize,
    /// How that changes.
    pub resizing: Resizing,
    /// Where that RAM lives, unless it is local.
    pub remote_memory: Option<RemoteMemory>,
    /// Its disks. The root device comes first on the bus, and the others in this order.
    pub drives: Vec<Drive>,
    /// Its network cards.
    pub networks: Vec<NetworkInterface>,
    /// Whether it has virtio-rng.
    pub entropy: bool,
    /// What follows when the guest reboots.
    pub on_reboot: OnReboot,
}

impl Default for VmConfig {
    fn default() -> Self {
        Self {
            boot: None,
            vcpus: 1,
            memory_mib: 128,
            resizing: Resizing::default(),
            remote_memory: None,
            drives: Vec::new(),
            networks: Vec::new(),
            entropy: false,
            on_reboot: OnReboot::Exit,
        }
    }
}

/// What follows when a guest reboots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum OnReboot {
    /// The VMM exits, as Firecracker's clients expect.
    Exit,
    /// The kernel is loaded and started again.
    Restart,
}

/// A kernel, and what it starts with.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BootSource {
    /// A bzImage, or an ELF with or without a PVH entry.
    pub kernel: PathBuf,
    /// Its initial RAM disk.
    pub initrd: Option<PathBuf>,
    /// Its command line, unless the default will do.
    pub command_line: Option<String>,
}

/// A disk.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Drive {
    /// Its name, which the guest sees as its serial number.
    pub id: String,
    /// A raw image or a block device.
    pub path: PathBuf,
    /// Whether the guest's writes fail.
    pub read_only: bool,
    /// Whether the kernel is told to mount it as its root.
    pub root: bool,
    /// The partition to mount, unless it is the whole disk.
    pub partuuid: Option<String>,
    /// Whether the guest is kept from asking for its writes to be made durable.
    pub no_flush: bool,
}

/// A network card.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NetworkInterface {
    /// Its name.
    pub id: String,
    /// The host's tap that it is wired to.
    pub tap: String,
    /// Its address.
    pub mac: MacAddress,
}

/// A unicast Ethernet address. The default is a random, locally administered one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MacAddress(pub(crate) [u8; 6]);

impl Default for MacAddress {
    fn default() -> Self {
        let mut bytes = [6; 6];
        getrandom::fill(&mut bytes[1..]).expect("the kernel has a random source");
        Self(bytes)
    }
}

impl FromStr for MacAddress {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let mac =
            text.trim().parse::<MacAddr6>().ok().filter(|mac| mac.is_unicast() && !mac.is_nil());
        mac.map(|mac| Self(mac.into_array())).ok_or_else(|| ConfigError::Mac(text.to_owned()))
    }
}

impl std::fmt::Display for MacAddress {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&MacAddr6::from(self.0).to_string().to_lowercase())
    }
}

fn check(holds: bool, error: ConfigError) -> Result<(), ConfigError> {
    if holds { Ok(()) } else { Err(error) }
}

fn distinct(
    what: &'static str,
    values: impl Iterator<Item = impl ToString>,
) -> Result<(), ConfigError> {
    let mut seen = std::collections::HashSet::new();
    let twice = values.map(|value| value.to_string()).find(|value| !seen.insert(value.clone()));
    twice.map_or(Ok(()), |value| Err(ConfigError::Twice(what, value)))
}

impl VmConfig {
    fn devices(&self) -> usize {
        let (balloon, area) =
            (self.resizing.any_balloon(), self.resizing.any_hotplug(self.memory_mib));
        let others = [self.entropy, balloon.is_some(), area.is_some()].map(usize::from);
        self.drives.len() + self.networks.len() + others.iter().sum::<usize>()
    }

    /// Checks all that can be checked without the host.
    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        check((1..=MAX_VCPUS).contains(&self.vcpus), ConfigError::Vcpus(self.vcpus))?;
        let sizes = MIN_MEMORY_MIB..=MAX_MEMORY_MIB;
        check(sizes.contains(&self.memory_mib), ConfigError::Memory(self.memory_mib))?;
        self.resizing.validate(self.memory_mib)?;
        check(self.devices() <= PciBus::SLOTS, ConfigError::TooManyDevices)?;
        check(self.drives.iter().filter(|drive| drive.root).count() < 2, ConfigError::TwoRoots)?;

        let drives = self.drives.iter().map(|drive| &drive.id);
        let networks = self.networks.iter().map(|network| &network.id);
        let partitions = self.drives.iter().filter_map(|drive| drive.partuuid.as_ref());
        for id in drives.clone().chain(networks.clone()).chain(partitions) {
            let plain = id.chars().all(|letter| letter.is_alphanumeric() || "-_".contains(letter));
            check(plain && (1..=MAX_ID).contains(&id.len()), ConfigError::Id(id.clone()))?;
        }
        distinct("id", drives).and(distinct("id", networks))?;
        distinct("tap", self.networks.iter().map(|network| &network.tap))?;
        distinct("MAC address", self.networks.iter().map(|network| network.mac))?;
        self.remote_memory.as_ref().map_or(Ok(()), RemoteMemory::validate)
    }

    pub(crate) fn memory_size(&self) -> usize {
        self.memory_mib << 20
    }

    /// The drives in the order in which the guest finds them.
    pub(crate) fn ordered_drives(&self) -> impl Iterator<Item = &Drive> {
        let those = |root| self.drives.iter().filter(move |drive| drive.root == root);
        those(true).chain(those(false))
    }

    /// The kernel's command line. What we add comes first, so that the user's words win.
    pub(crate) fn command_line(&self) -> Result<String, ConfigError> {
        let boot = self.boot.as_ref().ok_or(ConfigError::NoKernel)?;
        let given = boot.command_line.as_deref().unwrap_or(DEFAULT_COMMAND_LINE).trim();
        let pci_off = given.split_whitespace().any(|word| word == "pci=off");
        check(!pci_off || self.devices() == 0, ConfigError::PciOff)?;
        let root = self.drives.iter().find(|drive| drive.root).map(|root| {
            let device =
                root.partuuid.as_ref().map_or("/dev/vda".into(), |id| format!("PARTUUID={id}"));
            format!("root={device} {}", if root.read_only { "ro" } else { "rw" })
        });
        let parts = [root.as_deref(), self.resizing.kernel_arguments(), Some(given)];
        Ok(Vec::from_iter(parts.into_iter().flatten()).join(" "))
    }
}
