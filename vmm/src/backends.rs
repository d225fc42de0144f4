//! The host's side of a machine's devices: disks, taps, shared segments, the vsock socket and the console.
//!
//! The back ends are opened before anything else is built, because opening them fails most often.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use balloon::NamedDevice;
use devices::{
    Block, BlockBackend, Console, Disk, Entropy, Mmds, Net, NetLink, PacketBuffer, RateLimit,
    RateLimiter, Stall, VhostUser, Vsock, VsockListener,
};
use disk_path::DiskFormat;
use parking_lot::Mutex;
use remote_mem::{SavedSession, SharedSession};

use crate::host::Host;
use crate::kvm::Vm;
use crate::shared_memory::Attachment;
use crate::{
    DeviceId, Drive, Error, Firmware, MacAddress, NetworkInterface, Result, Settings, VmConfig,
};

/// The delay before each announcement of the guest's MAC addresses. A switch may miss the first,
/// for example if its port has only just come up.
const ANNOUNCE_DELAYS: [Duration; 3] =
    [Duration::ZERO, Duration::from_millis(50), Duration::from_millis(250)];

/// The name of the seed's device in saved state, and its serial number.
const SEED: &str = "seed";

/// The link and the rate limiters of one NIC.
#[derive(Clone)]
pub(crate) struct NicBackend {
    pub(crate) id: String,
    link: Arc<NetLink>,
    pub(crate) output: Arc<PacketBuffer>,
    pub(crate) mac: MacAddress,
    /// The limiters for receiving and for sending.
    pub(crate) limiters: Arc<[RateLimiter; 2]>,
}

/// All back ends of one machine.
pub(crate) struct Backends {
    /// Each drive's id and back end, in the order of [`VmConfig::ordered_drives`]. A vhost-user drive has no entry.
    drives: Mutex<Vec<(String, Arc<BlockBackend>)>>,
    /// The NICs' back ends, in the order of the configuration.
    nics: Mutex<Vec<NicBackend>>,
    attachments: Mutex<Vec<Arc<Attachment>>>,
    seed: Option<Arc<BlockBackend>>,
    /// The file that gets the changes to the UEFI variables.
    pub(crate) variables: Option<Arc<Disk>>,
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
            .and_then(|disk| if self.direct { disk.with_direct_io() } else { Ok(disk) })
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

impl Firmware {
    /// Opens the file of UEFI variables, if changes are written to one. A VM that brings its variables
    /// along may find none, and then makes it.
    fn open_variables(&self) -> Result<Option<Arc<Disk>>> {
        let Some(path) = self.variables.as_ref().filter(|_| !self.variables_read_only) else {
            return Ok(None);
        };
        let disk = match Disk::open(path, Some(DiskFormat::Raw), false, Duration::ZERO) {
            Err(_) if !path.exists() => {
                Disk::create(path, self.sizes[1].into(), DiskFormat::Raw, None)
            }
            result => result,
        };
        let disk = disk.map_err(Error::device("the UEFI", "variables"))?;
        if disk.size() != u64::from(self.sizes[1]) {
            return Err(Error::restore("the UEFI variables", format!("{path:?} has another size")));
        }
        Ok(Some(disk.into()))
    }
}

impl NicBackend {
    fn open(config: &NetworkInterface) -> Result<Self> {
        let [receive, send] =
            config.limits.map(|limit| RateLimiter::new(limit).map_err(creation_error));
        let link = NetLink::open(&config.tap, config.queues.unwrap_or(1).into());
        let link = Arc::new(link.map_err(Error::device("network interface", &config.id))?);
        Ok(Self {
            id: config.id.clone(),
            output: PacketBuffer::new(link.clone()).map_err(creation_error)?.into(),
            link,
            mac: config.mac,
            limiters: [receive?, send?].into(),
        })
    }

    /// Creates the virtio-net device. It uses vhost-net if it can, unless `config` says otherwise.
    fn virtio_device(
        &self,
        config: &NetworkInterface,
        mmds: Option<Mmds>,
        vm: &Vm,
    ) -> Result<NamedDevice> {
        let mut net =
            Net::new(self.output.clone(), self.mac.octets(), config.mtu, self.limiters.clone());
        if let Some(nat) = config.nat {
            net.translate_address(nat.guest, nat.network);
        }
        if let Some(mmds) = mmds {
            net.serve_metadata(mmds);
        } else if config.vhost != Some(false)
            && let Err(cause) = net.use_vhost(&vm.memory)
        {
            if config.vhost == Some(true) {
                return Err(Error::system("use /dev/vhost-net")(cause));
            }
            log::debug!("{} goes without vhost-net: {cause}", config.id);
        }
        Ok((DeviceId::Network(config.id.clone()).name(), Box::new(net)))
    }
}

fn block_backend(disk: Disk, limit: RateLimit, host: &Host) -> Result<Arc<BlockBackend>> {
    Ok(BlockBackend::new(disk, limit, host.on_stall()).map_err(creation_error)?.into())
}

/// Creates the virtio-blk device of `drive`.
fn block_device(drive: &Drive, backend: Arc<BlockBackend>) -> NamedDevice {
    let serial = drive.serial.as_ref().unwrap_or(&drive.id);
    let block = Block::new(backend, serial, !drive.no_flush, !drive.no_discard);
    (
        DeviceId::Drive(drive.id.clone()).name(),
        Box::new(block.with_queues(drive.queues.unwrap_or(1))),
    )
}

impl Backends {
    /// Opens the back ends of `config`, without locking them. If they are inherited in a migration,
    /// the source may still be using them.
    pub(crate) fn open(config: &VmConfig, host: &Host, is_inherited: bool) -> Result<Self> {
        let timeout = host.settings.timeout;
        let open_drive = |drive: &Drive| {
            Ok((drive.id.clone(), block_backend(drive.open(timeout)?, drive.limit, host)?))
        };
        let drives = config.ordered_drives().filter(|drive| !drive.vhost_user).map(open_drive);
        let open_seed = |image: &serde_bytes::ByteBuf| {
            block_backend(Disk::in_memory(SEED, image)?, RateLimit::default(), host)
        };
        let listen =
            |vsock: &crate::Vsock| VsockListener::bind(&vsock.path, is_inherited).map(Arc::new);
        let attach = |memory| Attachment::open(memory, config, &host.settings);
        Ok(Self {
            drives: drives.collect::<Result<Vec<_>>>()?.into(),
            nics: config.networks.iter().map(NicBackend::open).collect::<Result<Vec<_>>>()?.into(),
            attachments: config
                .shared_memory
                .iter()
                .map(attach)
                .collect::<Result<Vec<_>>>()?
                .into(),
            seed: config.seed.as_ref().map(open_seed).transpose()?,
            variables: config.firmware.as_ref().map_or(Ok(None), Firmware::open_variables)?,
            vsock: config.vsock.as_ref().map(listen).transpose()?,
            console: host.console.lock().clone(),
            resume_after_stall: false.into(),
            timeout,
        })
    }

    /// Opens and locks the disk of a `drive` that is being plugged, and returns its device.
    pub(crate) fn add_drive(&self, drive: &Drive, host: &Host) -> Result<NamedDevice> {
        let disk = drive.open(self.timeout)?;
        disk.lock().map_err(Error::device("drive", &drive.id))?;
        let backend = block_backend(disk, drive.limit, host)?;
        self.drives.lock().push((drive.id.clone(), backend.clone()));
        Ok(block_device(drive, backend))
    }

    /// Opens the link of a NIC that is being plugged, and returns its device.
    pub(crate) fn add_nic(&self, config: &NetworkInterface, vm: &Vm) -> Result<NamedDevice> {
        let nic = NicBackend::open(config)?;
        nic.virtio_device(config, None, vm).inspect(|_| self.nics.lock().push(nic))
    }

    /// Attaches the last shared memory of `config`, which is being plugged.
    pub(crate) fn attach_last(
        &self,
        config: &VmConfig,
        settings: &Settings,
    ) -> Result<Arc<Attachment>> {
        let memory = config.shared_memory.last().expect("it has been added");
        let attachment = Attachment::open(memory, config, settings)?;
        attachment.session.iter().for_each(SharedSession::activate);
        self.attachments.lock().push(attachment.clone());
        Ok(attachment)
    }

    pub(crate) fn attachments(&self) -> Vec<Arc<Attachment>> {
        self.attachments.lock().clone()
    }

    /// Calls `visit` with the id and the session of each shared segment.
    pub(crate) fn for_each_session(&self, mut visit: impl FnMut(&str, &SharedSession)) {
        for attachment in self.attachments() {
            attachment.session.iter().for_each(|session| visit(&attachment.id, session));
        }
    }

    /// Publishes the guest's writes to its shared segments, and returns their sessions by their ids. The
    /// guest must be paused, and [`Self::acquire`] takes the sessions back.
    pub(crate) fn hand_over_sessions(&self) -> Result<BTreeMap<String, SavedSession>> {
        let attachments = self.attachments();
        let sessions = attachments
            .iter()
            .filter_map(|attachment| Some((&attachment.id, attachment.session.as_ref()?)));
        let hand_over = |(id, session): (&String, &SharedSession)| match session.hand_over() {
            Ok(saved) => Ok((id.clone(), saved)),
            Err(cause) => Err(Error::SharedMemory { id: id.clone(), cause: cause.to_string() }),
        };
        sessions.map(hand_over).collect()
    }

    /// Closes the back end of a `device` that has been unplugged.
    pub(crate) fn remove(&self, device: &DeviceId) {
        match device {
            DeviceId::Network(id) => self.nics.lock().retain(|nic| nic.id != *id),
            DeviceId::SharedMemory(id) => {
                let removed =
                    Vec::from_iter(self.attachments.lock().extract_if(.., |other| other.id == *id));
                removed.iter().for_each(|attachment| attachment.close());
            }
            DeviceId::Drive(id) => {
                let removed =
                    Vec::from_iter(self.drives.lock().extract_if(.., |(other, _)| other == id));
                self.close_drives(&removed, || {});
            }
        }
    }

    /// Returns each drive's id and back end.
    pub(crate) fn drives(&self) -> Vec<(String, Arc<BlockBackend>)> {
        self.drives.lock().clone()
    }

    pub(crate) fn nics(&self) -> Vec<NicBackend> {
        self.nics.lock().clone()
    }

    /// Like [`Self::drives`], but with the seed too.
    fn block_backends(&self) -> impl Iterator<Item = (String, Arc<BlockBackend>)> {
        self.drives().into_iter().chain(self.seed.clone().map(|seed| (SEED.into(), seed)))
    }

    pub(crate) fn drive(&self, id: &str) -> Option<Arc<BlockBackend>> {
        self.drives.lock().iter().find(|(name, _)| name == id).map(|(_, backend)| backend.clone())
    }

    /// Returns the drives' disks.
    pub(crate) fn disks(&self) -> impl Iterator<Item = Arc<Disk>> + use<> {
        self.drives().into_iter().map(|(_, backend)| backend.disk())
    }

    /// The ids of the drives whose requests are being retried, each with the reason.
    pub(crate) fn stalled_drives(&self) -> impl Iterator<Item = (String, Stall)> + use<> {
        self.drives().into_iter().filter_map(|(id, backend)| Some((id, backend.in_flight.stall()?)))
    }

    /// Fails at once if a disk has left a call unanswered for half of the timeout.
    pub(crate) fn check_for_hangs(&self) -> Result<()> {
        let limit = self.timeout / 2;
        let hung =
            self.block_backends().find(|(_, backend)| backend.in_flight.has_call_older_than(limit));
        hung.map_or(Ok(()), |(id, backend)| Err(busy_error(&id, &backend)))
    }

    /// Waits for the disk requests that a pause has left in flight. Fails if a drive's requests
    /// take longer than the timeout.
    pub(crate) fn wait_for_requests(&self) -> Result<()> {
        self.check_for_hangs()?;
        let busy = self
            .block_backends()
            .find(|(_, backend)| !backend.in_flight.wait_until_idle(self.timeout));
        busy.map_or(Ok(()), |(id, backend)| Err(busy_error(&id, &backend)))
    }

    /// Makes what has been written to drive `id` visible to other hosts. Fails after the timeout.
    pub(crate) fn sync_drive(&self, id: &str, backend: &BlockBackend) -> Result<()> {
        let call = backend.start_sync().map_err(Error::system("start a thread"))?;
        Ok(call.wait(self.timeout).ok_or_else(|| busy_error(id, backend))??)
    }

    /// Cuts the disk requests that are still in flight off from guest memory.
    pub(crate) fn abandon_requests(&self) {
        self.block_backends().for_each(|(_, backend)| backend.in_flight.abandon());
    }

    /// Locks the disks, and the file of UEFI variables.
    pub(crate) fn lock_disks(&self) -> Result<()> {
        for (id, backend) in self.drives() {
            backend.disk().lock().map_err(Error::device("drive", &id))?;
        }
        self.variables
            .iter()
            .try_for_each(|file| file.lock().map_err(Error::device("the UEFI", "variables")))
    }

    /// Undoes [`Self::lock_disks`].
    pub(crate) fn unlock_disks(&self) {
        self.disks().chain(self.variables.clone()).for_each(|disk| disk.unlock());
    }

    /// Locks the disks, and takes over the sessions and the path of the vsock socket. Fails if another process has a
    /// disk locked.
    pub(crate) fn acquire(&self) -> Result<()> {
        self.lock_disks()?;
        if let Some(vsock) = &self.vsock {
            vsock.take_path()?;
        }
        self.for_each_session(|_, session| session.activate());
        Ok(())
    }

    /// Announces the guest's MAC addresses in the background, so that switches learn its new port.
    pub(crate) fn announce(&self) {
        let taps =
            Vec::from_iter(self.nics().iter().map(|nic| (Arc::downgrade(&nic.link), nic.mac)));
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

    /// Closes the disks and the sessions, and unlinks the vsock socket, for a process that exits without dropping its
    /// machine.
    ///
    /// A disk may hang, so the disks close on other threads while `meanwhile` runs, and are then
    /// waited for only until the timeout.
    pub(crate) fn close(&self, meanwhile: impl FnOnce()) {
        if let Some(vsock) = &self.vsock {
            vsock.unlink();
        }
        self.attachments().iter().for_each(|attachment| attachment.close());
        self.close_drives(&self.drives(), meanwhile);
    }

    fn close_drives(&self, drives: &[(String, Arc<BlockBackend>)], meanwhile: impl FnOnce()) {
        let closing =
            Vec::from_iter(drives.iter().map(|(id, backend)| (id, backend, backend.start_close())));
        let start = Instant::now();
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
    pub(crate) fn virtio_devices(
        &self,
        config: &VmConfig,
        vm: &Vm,
        host: &Host,
    ) -> Result<Vec<NamedDevice>> {
        let mut devices = Vec::<NamedDevice>::new();
        let connect = |path, tag| {
            VhostUser::connect(path, tag, &vm.memory, &vm.shared_ranges(), self.timeout)
        };
        for drive in config.ordered_drives() {
            devices.push(match self.drive(&drive.id) {
                Some(backend) => block_device(drive, backend),
                None => (
                    DeviceId::Drive(drive.id.clone()).name(),
                    Box::new(connect(&drive.path, None)?),
                ),
            });
        }
        for (settings, nic) in config.networks.iter().zip(self.nics()) {
            let mmds = config.mmds.clone().filter(|mmds| mmds.interfaces.contains(&nic.id));
            let mmds = mmds.map(|settings| Mmds::new(settings, host.metadata.clone()));
            devices.push(nic.virtio_device(settings, mmds, vm)?);
        }
        if let Some(seed) = self.seed.clone() {
            devices.push((SEED.into(), Box::new(Block::new(seed, SEED, false, false))));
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
