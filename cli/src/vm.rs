//! Being a VMM: `brickvm run`, and the idle one of `brickvm --api-sock`.

use std::io;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use remote_mem::net::Endpoint;
use remote_mem::{Policy, RdmaChoice};
use vmm::{
    Access, BootSource, Console, Drive, Elastic, NetworkInterface, OnReboot, Overrides,
    RemoteMemory, SEGMENT_MIB, Settings, Vmm,
};

use crate::signals::StopSignals;
use crate::terminal::RawTerminal;
use crate::{private_brick, units};

/// What every VMM takes.
#[derive(Args, Default, PartialEq)]
struct Common {
    /// The VMM's name, under which bricks list its memory
    #[arg(long, value_name = "NAME", value_parser = id)]
    id: Option<String>,
    /// Give up on a silent brick or VMM after so long [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = units::timeout)]
    timeout: Option<Duration>,
    /// Allow listening for migrations beyond loopback, with no authentication or encryption
    #[arg(long)]
    insecure: bool,
    /// The port for rdma:// bricks, as DEVICE[:PORT[:GID]] [default: the one on the route to each]
    #[arg(long, value_name = "PORT")]
    rdma_device: Option<RdmaChoice>,
}

fn id(text: &str) -> Result<String, &'static str> {
    let fits = (1..=64).contains(&text.len()) && !text.contains(char::is_control);
    fits.then(|| text.to_owned()).ok_or("it must be from 1 to 64 bytes of text")
}

impl Common {
    /// Runs a VMM to its end. `begin` gives it its first commands.
    fn serve(&self, socket: Option<&Path>, begin: impl FnOnce(&Vmm) -> Result<()>) -> Result<()> {
        let signals = StopSignals::block()?;
        let mut settings = Settings::default();
        settings.id = self.id.clone().unwrap_or(settings.id);
        settings.timeout = self.timeout.unwrap_or(settings.timeout);
        (settings.insecure, settings.rdma) =
            (self.insecure, self.rdma_device.clone().unwrap_or_default());
        let terminal = RawTerminal::enter()?;
        let console = match &terminal {
            Some((_, keys)) => Console::new(keys, io::stdout()),
            None => Console::new(io::stdin(), io::stdout()),
        };
        let vmm = Arc::new(Vmm::new(settings, console?));
        // The signal thread's share keeps the VMM from being taken apart, which could wait for a
        // brick, and which the exit does faster.
        let stopped = vmm.clone();
        signals.handle(move || stopped.quit())?;
        let server = socket.map(api::Server::bind).transpose()?;
        begin(&vmm)?;
        let served = server.as_ref().map_or(Ok(()), |server| server.serve(vmm.clone()));
        if served.is_err() {
            vmm.quit();
        }
        vmm.run()?;
        Ok(served?)
    }
}

#[derive(Args, Default, PartialEq)]
pub(crate) struct Idle {
    /// Listen for a migration at once
    #[arg(long, value_name = "URL")]
    incoming: Option<Endpoint>,
    #[command(flatten)]
    common: Common,
}

impl Idle {
    pub(crate) fn has_options(&self) -> bool {
        *self != Self::default()
    }

    pub(crate) fn serve(self, socket: &Path) -> Result<()> {
        self.common.serve(Some(socket), |vmm| {
            Ok(self
                .incoming
                .iter()
                .try_for_each(|url| vmm.receive_migration(url, Overrides::default()))?)
        })
    }
}

#[derive(Args)]
pub(crate) struct Run {
    /// A bzImage, or an ELF with or without a PVH entry
    #[arg(long, value_name = "FILE")]
    kernel: PathBuf,
    /// Its initial RAM disk
    #[arg(long, value_name = "FILE")]
    initrd: Option<PathBuf>,
    /// Its command line [default: console=ttyS0 reboot=k panic=1]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    cmdline: Option<String>,
    /// A raw image or a block device; the first is the root device
    #[arg(long, value_name = "FILE")]
    disk: Vec<PathBuf>,
    /// A tap to wire a network card to
    #[arg(long, value_name = "TAP")]
    net: Vec<String>,
    /// vCPUs
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=32))]
    cpus: u32,
    /// The RAM that the guest boots with, and is guaranteed
    #[arg(long, value_name = "SIZE", value_parser = units::mebibytes)]
    memory: usize,
    /// Let it grow up to this as it needs, and shrink again
    #[arg(long, value_name = "SIZE", value_parser = units::mebibytes)]
    max_memory: Option<usize>,
    /// How much of it this host keeps; without --brick, the rest is on a private emulated brick
    /// [default with --brick: a quarter of the most that it can have]
    #[arg(long, value_name = "SIZE", value_parser = units::mebibytes)]
    cache: Option<usize>,
    /// A brick to keep the RAM on: tcp://HOST:PORT, rdma://HOST:PORT or unix:PATH
    #[arg(long, value_name = "URL")]
    brick: Vec<Endpoint>,
    /// Copies of each segment, each on another brick [default: 1]
    #[arg(long, value_name = "N", requires = "brick")]
    replicas: Option<u32>,
    /// Whether the guest reaches its bricks through a cache, or maps their memory [default: paged]
    #[arg(long, requires = "brick", value_parser = units::word::<Access>(&["paged", "direct"]))]
    access: Option<Access>,
    /// With direct access, the RAM that is local; the guest sees the rest as another NUMA node
    #[arg(long, value_name = "SIZE", requires = "access", value_parser = units::mebibytes)]
    local: Option<usize>,
    /// What to evict from the cache [default: adaptive]
    #[arg(long, value_parser = units::word::<Policy>(&["adaptive", "fifo", "random"]))]
    policy: Option<Policy>,
    /// Do not fetch ahead of scans
    #[arg(long)]
    no_prefetch: bool,
    /// Write changed pages back in the background once there are more than this [default: 32M]
    #[arg(long, value_name = "SIZE", value_parser = units::mebibytes)]
    max_dirty: Option<usize>,
    /// Exit when the guest reboots
    #[arg(long)]
    no_reboot: bool,
    #[command(flatten)]
    common: Common,
}

impl Run {
    pub(crate) fn serve(self, socket: Option<&Path>) -> Result<()> {
        self.common.serve(socket, |vmm| {
            self.configure(vmm)?;
            let private = self
                .cache
                .filter(|_| self.brick.is_empty())
                .map(|_| private_brick::start(self.most_lent()));
            // A private brick waits for its first lease for as long as this lives.
            let private = private.transpose()?;
            let bricks =
                private.as_ref().map_or(self.brick.clone(), |brick| vec![brick.url.clone()]);
            vmm.configure(|config| config.remote_memory = self.remote_memory(bricks))?;
            Ok(vmm.start()?)
        })
    }

    /// The boot RAM and the hot-plug area are each lent in whole segments.
    fn most_lent(&self) -> usize {
        let extra = self.max_memory.map_or(0, |max| max.saturating_sub(self.memory));
        self.memory + extra.next_multiple_of(SEGMENT_MIB)
    }

    fn remote_memory(&self, bricks: Vec<Endpoint>) -> Option<RemoteMemory> {
        let mut remote = RemoteMemory::new(
            bricks,
            self.cache.unwrap_or((self.max_memory.unwrap_or(self.memory) / 4).max(8)),
        );
        remote.replicas = self.replicas.unwrap_or(remote.replicas);
        (remote.access, remote.local_mib) =
            (self.access.unwrap_or_default(), self.local.unwrap_or(0));
        (remote.policy, remote.prefetch) = (self.policy.unwrap_or_default(), !self.no_prefetch);
        remote.max_dirty_mib = self.max_dirty.unwrap_or(remote.max_dirty_mib);
        Some(remote).filter(|remote| !remote.bricks.is_empty())
    }

    /// The paths are made absolute, so that they hold in a VMM that the VM moves to.
    fn configure(&self, vmm: &Vmm) -> Result<()> {
        let mut boot = BootSource::default();
        (boot.kernel, boot.command_line) = (path::absolute(&self.kernel)?, self.cmdline.clone());
        boot.initrd = self.initrd.as_ref().map(path::absolute).transpose()?;
        let disks = self.disk.iter().map(path::absolute).collect::<io::Result<Vec<_>>>()?;
        Ok(vmm.configure(|config| {
            (config.boot, config.vcpus, config.memory_mib) = (Some(boot), self.cpus, self.memory);
            (config.entropy, config.resizing.elastic) = (true, self.max_memory.map(Elastic::new));
            config.on_reboot = if self.no_reboot { OnReboot::Exit } else { OnReboot::Restart };
            for (index, path) in disks.into_iter().enumerate() {
                let mut drive = Drive::default();
                (drive.id, drive.path, drive.root) = (format!("disk{index}"), path, index == 0);
                config.drives.push(drive);
            }
            for (index, tap) in self.net.iter().enumerate() {
                let mut card = NetworkInterface::default();
                (card.id, card.tap) = (format!("net{index}"), tap.clone());
                config.networks.push(card);
            }
        })?)
    }
}
