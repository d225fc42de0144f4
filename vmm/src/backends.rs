//! The host's side of a machine's devices: disks, taps, the vsock socket and the console.
//!
//! The back ends are opened before anything else is built, because opening them fails most often.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use balloon::NamedDevice;
use devices::{
    Block, BlockBackend, Console, Disk, Entropy, Net, PacketBuffer, RateLimiter, Stall, Tap,
    VhostUser, Vsock, VsockListener,
};
use disk_path::DiskFormat;

use crate::host::Host;
use crate::kvm::Vm;
use crate::{Drive, Error, MacAddress, NetworkInterface, Result, VmConfig};

/// The delay before each announcement of the guest's MAC addresses. A switch may miss the first,
/// for example if its port has only just come up.
const ANNOUNCE_DELAYS: [Duration; 3] =
    [Duration::ZERO, Duration::from_millis(50), Duration::from_millis(250)];

/// The tap and the rate limiters of one NIC.
pub(crate) struct NicBackend {
    pub(crate) tap: Arc<Tap>,
    pub(crate) output: Arc<PacketBuffer>,
    pub(crate) mac: MacAddress,
    /// The limiters for receiving and for sending.
    pub(crate) limiters: Arc<[RateLimiter; 2]>,
}

/// All back ends of one machine.
pub(crate) struct Backends {
    /// Each drive's id and back end, in bus order. A vhost-user drive has no entry.
    pub(crate) drives: Vec<(String, Arc<BlockBackend>)>,
    /// The NICs' back ends, in bus order.
    pub(crate) nics: Vec<NicBackend>,
    vsock: Option<Arc<VsockListener>>,
    pub(crate) console: Console,
    /// Whether the VM is paused only for a stalled drive, and must resume when the drive recovers.
    pub(crate) resume_after_stall: AtomicBool,
    timeout: Duration,
}

fn creation_error(cause: std::io::Error) -> Error {
    Error::system("create a device")(cause)
}

/// The error for a drive whose requests are stalled or hang.
fn busy_error(id: &str, backend: &BlockBackend) -> Error {
    let cause = backend.in_flight.stall().map(|stall| stall.cause);
    let cause = cause.unwrap_or("its file system or server does not answer".into());
    Error::DriveBusy { id: id.into(), cause }
}

impl Drive {
    /// Opens the drive's disk, without locking it.
    pub(crate) fn open(&self, timeout: Duration) -> Result<Disk> {
        Disk::open(&self.path, self.format, self.read_only, timeout)
            .map_err(Error::device("drive", &self.id))
    }

    /// Sets the drive's format if its extension names one, and checks that its disk can be opened.
    pub(crate) fn probe(&mut self, timeout: Duration) -> Result<()> {
        if !self.vhost_user {
            self.format = self.format.or(DiskFormat::from_extension(&self.path));
            self.open(timeout)?;
        }
        Ok(())
    }
}

impl NicBackend {
    fn open(config: &NetworkInterface) -> Result<Self> {
        let [receive, send] =
            config.limits.map(|limit| RateLimiter::new(limit).map_err(creation_error));
        let tap = Arc::new(
            Tap::open(&config.tap).map_err(Error::device("network interface", &config.id))?,
        );
        Ok(Self {
            output: PacketBuffer::new(tap.clone()).map_err(creation_error)?.into(),
            tap,
            mac: config.mac,
            limiters: [receive?, send?].into(),
        })
    }

    /// Creates the virtio-net device. It uses vhost-net if it can, unless `config` says otherwise.
    fn virtio_device(&self, config: &NetworkInterface, vm: &Vm) -> Result<Net> {
        let mut net =
            Net::new(self.output.clone(), self.mac.octets(), config.mtu, self.limiters.clone());
        if config.vhost != Some(false)
            && let Err(cause) = net.use_vhost(&vm.memory)
        {
            if config.vhost == Some(true) {
                return Err(Error::system("use /dev/vhost-net")(cause));
            }
            log::debug!("{} goes without vhost-net: {cause}", config.id);
        }
        Ok(net)
    }
}

impl Backends {
    /// Opens the back ends of `config`, without locking them. If they are inherited in a migration,
    /// the source may still be using them.
    pub(crate) fn open(config: &VmConfig, host: &Host, is_inherited: bool) -> Result<Self> {
        let timeout = host.settings.timeout;
        let open_drive = |drive: &Drive| {
            Ok((
                drive.id.clone(),
                BlockBackend::new(drive.open(timeout)?, drive.limit, host.on_stall())
                    .map_err(creation_error)?
                    .into(),
            ))
        };
        let listen =
            |vsock: &crate::Vsock| VsockListener::bind(&vsock.path, is_inherited).map(Arc::new);
        Ok(Self {
            drives: config
                .ordered_drives()
                .filter(|drive| !drive.vhost_user)
                .map(open_drive)
                .collect::<Result<_>>()?,
            nics: config.networks.iter().map(NicBackend::open).collect::<Result<_>>()?,
            vsock: config.vsock.as_ref().map(listen).transpose()?,
            console: host.console.lock().clone(),
            resume_after_stall: false.into(),
            timeout,
        })
    }

    pub(crate) fn drive(&self, id: &str) -> Option<&Arc<BlockBackend>> {
        self.drives.iter().find(|(name, _)| name == id).map(|(_, backend)| backend)
    }

    pub(crate) fn disks(&self) -> impl Iterator<Item = Arc<Disk>> {
        self.drives.iter().map(|(_, backend)| backend.disk())
    }

    /// The ids of the drives whose requests are being retried, each with the reason.
    pub(crate) fn stalled_drives(&self) -> impl Iterator<Item = (String, Stall)> {
        self.drives
            .iter()
            .filter_map(|(id, backend)| Some((id.clone(), backend.in_flight.stall()?)))
    }

    /// Fails at once if a disk has left a call unanswered for half of the timeout.
    pub(crate) fn check_for_hangs(&self) -> Result<()> {
        let limit = self.timeout / 2;
        let hung =
            self.drives.iter().find(|(_, backend)| backend.in_flight.has_call_older_than(limit));
        hung.map_or(Ok(()), |(id, backend)| Err(busy_error(id, backend)))
    }

    /// Waits for the disk requests that a pause has left in flight. Fails if a drive's requests
    /// take longer than the timeout.
    pub(crate) fn wait_for_requests(&self) -> Result<()> {
        self.check_for_hangs()?;
        let busy = self
            .drives
            .iter()
            .find(|(_, backend)| !backend.in_flight.wait_until_idle(self.timeout));
        busy.map_or(Ok(()), |(id, backend)| Err(busy_error(id, backend)))
    }

    /// Makes what has been written to drive `id` visible to other hosts. Fails after the timeout.
    pub(crate) fn sync_drive(&self, id: &str, backend: &BlockBackend) -> Result<()> {
        let call = backend.start_sync().map_err(Error::system("start a thread"))?;
        Ok(call.wait(self.timeout).ok_or_else(|| busy_error(id, backend))??)
    }

    /// Cuts the disk requests that are still in flight off from guest memory.
    pub(crate) fn abandon_requests(&self) {
        self.drives.iter().for_each(|(_, backend)| backend.in_flight.abandon());
    }

    pub(crate) fn lock_disks(&self) -> Result<()> {
        self.drives
            .iter()
            .try_for_each(|(id, backend)| backend.disk().lock().map_err(Error::device("drive", id)))
    }

    /// Locks the disks, and takes over the path of the vsock socket. Fails if another process has a
    /// disk locked.
    pub(crate) fn acquire(&self) -> Result<()> {
        self.lock_disks()?;
        if let Some(vsock) = &self.vsock {
            vsock.take_path()?;
        }
        Ok(())
    }

    /// Announces the guest's MAC addresses in the background, so that switches learn its new port.
    pub(crate) fn announce(&self) {
        let taps = Vec::from_iter(self.nics.iter().map(|nic| (Arc::downgrade(&nic.tap), nic.mac)));
        if !taps.is_empty() {
            let _ = crate::spawn("announce", move || {
                for delay in ANNOUNCE_DELAYS {
                    std::thread::sleep(delay);
                    for (tap, mac) in &taps {
                        if let Some(tap) = tap.upgrade() {
                            tap.announce(mac.octets());
                        }
                    }
                }
            });
        }
    }

    /// Closes the disks and unlinks the vsock socket, for a process that exits without dropping its
    /// machine.
    ///
    /// A disk may hang, so the disks close on other threads while `meanwhile` runs, and are then
    /// waited for only until the timeout.
    pub(crate) fn close(&self, meanwhile: impl FnOnce()) {
        let closing = Vec::from_iter(
            self.drives.iter().map(|(id, backend)| (id, backend, backend.start_close())),
        );
        let start = Instant::now();
        if let Some(vsock) = &self.vsock {
            vsock.unlink();
        }
        meanwhile();
        for (id, backend, call) in closing {
            let remaining = self.timeout.saturating_sub(start.elapsed());
            match call.map(|call| call.wait(remaining)) {
                Ok(Some(())) => {}
                Ok(None) => log::warn!("drive {id} hangs, so its unflushed writes may be lost"),
                // No thread could be started.
                Err(_) => backend.disk().close(),
            }
        }
    }

    /// Creates the virtio devices of `config` in bus order, each with its name in saved state. The
    /// balloon and virtio-mem are not among them.
    pub(crate) fn virtio_devices(&self, config: &VmConfig, vm: &Vm) -> Result<Vec<NamedDevice>> {
        let mut devices = Vec::<NamedDevice>::new();
        let connect = |path, tag| {
            VhostUser::connect(path, tag, &vm.memory, &vm.shared_ranges(), self.timeout)
        };
        for drive in config.ordered_drives() {
            let name = format!("drive {}", drive.id);
            let serial = drive.serial.as_ref().unwrap_or(&drive.id);
            devices.push(match self.drive(&drive.id) {
                Some(backend) => (
                    name,
                    Box::new(Block::new(
                        backend.clone(),
                        serial,
                        !drive.no_flush,
                        !drive.no_discard,
                    )),
                ),
                None => (name, Box::new(connect(&drive.path, None)?)),
            });
        }
        for (settings, nic) in config.networks.iter().zip(&self.nics) {
            devices.push((
                format!("network {}", settings.id),
                Box::new(nic.virtio_device(settings, vm)?),
            ));
        }
        if config.entropy {
            devices.push((
                "entropy".into(),
                Box::new(Entropy(RateLimiter::new(config.entropy_limit).map_err(creation_error)?)),
            ));
        }
        if let Some((vsock, listener)) = config.vsock.as_ref().zip(self.vsock.clone()) {
            devices.push((
                "vsock".into(),
                Box::new(Vsock::new(vsock.cid, listener).map_err(creation_error)?),
            ));
        }
        for file_system in &config.file_systems {
            devices.push((
                format!("file system {}", file_system.tag),
                Box::new(connect(&file_system.socket, Some(&file_system.tag))?),
            ));
        }
        Ok(devices)
    }
}
