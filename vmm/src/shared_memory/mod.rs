//! The host's side of a VM's ivshmem devices: its sessions on shared segments.
//!
//! A session belongs to the VM, not to its VMM. A migration's source publishes the guest's writes and
//! hands the session over, and the destination resumes it, with its locks and the commands that wait.
//!
//! | Module | Job |
//! |---|---|
//! | `file` | The file that names a segment, and holds its key |
//! | `commands` | The encoding of a guest's commands, and of their replies |

mod commands;
pub(crate) mod file;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use devices::{ChannelReply, ChannelRequest, IvshmemBackend};
use remote_mem::{Health, PAGE_SIZE, Region, SharedAccess, SharedOutcome, SharedSession};
use vm_types::{Access, MemoryState, SharedMemoryReport};

#[cfg(any(test, feature = "fuzzing"))]
pub(crate) use commands::decode;
pub use file::{SharedFile, SharedFileError};

use crate::kvm::{DeviceMemory, Vm};
use crate::{Error, Result, Settings, SharedMemory, VmConfig, x86};

// The flags that a guest is shown.
const FLAG_READ_ONLY: u64 = 1 << 0;
const FLAG_COHERENT: u64 = 1 << 1;

/// The memory behind one ivshmem device.
pub(crate) struct Attachment {
    pub(crate) id: String,
    region: Arc<Region>,
    /// `None` for a plain file of the host, which has no locks.
    pub(crate) session: Option<SharedSession>,
    is_writable: bool,
    access: Access,
}

/// Maps the plain file at `path`, which is created if need be, as QEMU's `memory-backend-file` does.
fn map_host_file(path: &Path, size: usize, is_writable: bool) -> io::Result<Region> {
    let file =
        File::options().read(true).write(is_writable).create(is_writable).mode(0o600).open(path)?;
    match file.metadata()?.len() {
        0 => {
            log::info!("{path:?} is no shared segment, so it becomes a plain file of zeros");
            file.set_len(size as u64)?;
        }
        found if found < size as u64 => {
            return Err(io::Error::other(format!("it has only {found} bytes")));
        }
        _ => {}
    }
    let region = Region::new(size).map_err(io::Error::other)?;
    region.map_file(&file, is_writable).map_err(io::Error::other)?;
    Ok(region)
}

impl Attachment {
    /// Attaches to `memory`, which is one of those in `config`. The session stays inactive.
    pub(crate) fn open(
        memory: &SharedMemory,
        config: &VmConfig,
        settings: &Settings,
    ) -> Result<Arc<Self>> {
        let failed = |cause: String| Error::SharedMemory { id: memory.id.clone(), cause };
        let (id, access) = (memory.id.clone(), memory.access.unwrap_or_default());
        let Some(segment) = &memory.segment else {
            let (size, is_writable) = (memory.size_mib.unwrap_or(0) << 20, !memory.read_only);
            let region = map_host_file(&memory.path, size, is_writable);
            let region = region
                .map_err(|cause| failed(format!("cannot map {:?}: {cause}", memory.path)))?
                .into();
            return Ok(Self { id, region, session: None, is_writable, access }.into());
        };
        let how = match access {
            Access::Paged => SharedAccess::Paged(config.shared_cache_size(memory)),
            Access::Direct => SharedAccess::Direct,
        };
        let session = SharedSession::attach(segment.clone(), how, settings.lease_settings());
        let session = session.map_err(|cause| failed(cause.to_string()))?;
        let region = session.region().expect("the access is paged or direct").clone();
        Ok(Self { id, region, session: Some(session), is_writable: segment.is_writable(), access }
            .into())
    }

    /// Returns the size of the memory, in bytes.
    pub(crate) fn size(&self) -> u64 {
        (self.region.pages() * PAGE_SIZE) as u64
    }

    /// Ends the session, so that its locks are passed on at once.
    pub(crate) fn close(&self) {
        if let Some(Err(cause)) = self.session.as_ref().map(SharedSession::close) {
            log::warn!("shared memory {} may lack the guest's last writes: {cause}", self.id);
        }
    }

    pub(crate) fn report(&self) -> SharedMemoryReport {
        let session = self.session.as_ref();
        let health = session.map_or(Health::Healthy, SharedSession::health);
        let (cached_bytes, fetched_bytes) =
            session.map(SharedSession::cache_usage).unwrap_or_default();
        SharedMemoryReport {
            id: self.id.clone(),
            size_bytes: self.size(),
            read_only: !self.is_writable,
            access: self.access,
            state: MemoryState::from_health(&health),
            cause: health.cause().map(str::to_owned),
            bricks: session
                .map_or(Vec::new(), |session| session.segment().bricks().cloned().collect()),
            locks_held: session.map_or(0, SharedSession::locks_held),
            cached_bytes,
            fetched_bytes,
        }
    }
}

/// Connects an [`Attachment`] to its device.
pub(crate) struct DeviceBackend {
    attachment: Arc<Attachment>,
    vm: Arc<Vm>,
    pci_slot: u8,
    /// The addresses at which the guest may put the memory.
    windows: [Range<u64>; 2],
}

impl DeviceBackend {
    pub(crate) fn new(
        attachment: Arc<Attachment>,
        vm: Arc<Vm>,
        pci_slot: u8,
        config: &VmConfig,
    ) -> Self {
        let low = x86::pci_window(config);
        let windows = [low.start.into()..low.end.into(), x86::high_pci_window(config)];
        Self { attachment, vm, pci_slot, windows }
    }
}

impl IvshmemBackend for DeviceBackend {
    fn describe(&self) -> (u64, u64) {
        let Attachment { is_writable, access, .. } = &*self.attachment;
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        (
            self.attachment.size(),
            flag(!is_writable, FLAG_READ_ONLY) | flag(*access == Access::Direct, FLAG_COHERENT),
        )
    }

    fn map(&self, address: Option<u64>) {
        let Attachment { id, region, is_writable, .. } = &*self.attachment;
        let fits = |start: &u64| {
            let end = start.saturating_add(self.attachment.size());
            self.windows.iter().any(|window| window.start <= *start && end <= window.end)
        };
        let memory = address.filter(fits).map(|address| DeviceMemory {
            address,
            region: region.clone(),
            is_writable: *is_writable,
        });
        // This fails if the guest has put it over another device's.
        if let Err(error) = self.vm.set_device_memory(self.pci_slot, memory) {
            log::debug!("shared memory {id}: {error}");
        }
    }

    fn start(&self, channel: u8, request: ChannelRequest) {
        let Some(session) = &self.attachment.session else { return };
        match commands::decode(request) {
            Ok(command) => session.start(channel, command),
            Err(cause) => session.refuse(channel, cause),
        }
    }

    fn reply(&self, channel: u8, timeout: Duration) -> Option<ChannelReply> {
        let outcome = match &self.attachment.session {
            Some(session) => session.outcome(channel, timeout)?,
            None => SharedOutcome::Invalid(
                "the memory is a plain file, with no locks or doorbells".into(),
            ),
        };
        Some(commands::encode(outcome))
    }
}
