//! The shared-memory transport: reads straight from the memfd of a `unix:` brick on this host.

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use net::Socket;
use vm_memory::{FileOffset, MmapRegion, VolatileMemory};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use super::{DemandLink, LinkError};
use crate::protocol::{Address, LAYERED_OWNER};
use crate::{Epoch, PAGE_SIZE, PageBuf};

/// Read-only access to a lease's memory on a brick of this host.
pub(crate) struct SharedMemory {
    /// Pages are read with `pread`. A mapping would cost page tables, and count as this process's
    /// memory.
    file: Arc<File>,
    /// The file's first page, in which the brick publishes the nonce of the owner's epoch.
    owner_page: MmapRegion,
}

/// A demand link that copies each page out of shared memory at the moment when it is received.
pub(crate) struct SharedDemandLink {
    memory: SharedMemory,
    page: Box<PageBuf>,
}

/// Receives the descriptor that a brick sends on `socket`. Fails if none comes, or if it is that of
/// an empty file, which could not be mapped.
pub(crate) fn receive_file(socket: Socket) -> io::Result<File> {
    let (_, file) = UnixStream::from(OwnedFd::from(socket)).recv_with_fd(&mut [0])?;
    let can_be_mapped = |file: &File| {
        file.metadata().is_ok_and(|metadata| metadata.len() > 0 || !metadata.is_file())
    };
    Ok(file.filter(can_be_mapped).ok_or(io::ErrorKind::InvalidData)?)
}

impl SharedMemory {
    /// Receives the descriptor of the lease's memory on `socket`.
    pub(crate) fn receive(socket: &Socket) -> io::Result<Self> {
        let file = Arc::new(receive_file(socket.try_clone()?)?);
        let start = Some(FileOffset::from_arc(file.clone(), 0));
        let page = MmapRegion::build(start, PAGE_SIZE, libc::PROT_READ, libc::MAP_SHARED);
        Ok(Self { file, owner_page: page.map_err(io::Error::other)? })
    }

    /// Fills `pages` from the address `first` on. Fails if `epoch` does not own the lease
    /// afterwards.
    pub(super) fn read(
        &self,
        epoch: Epoch,
        first: Address,
        pages: &mut [PageBuf],
    ) -> Result<(), LinkError> {
        self.file.read_exact_at(pages.as_flattened_mut(), first.offset_in_file())?;
        // The brick publishes a new owner before any page is overwritten or freed on its behalf.
        // So if `epoch` is still the owner after the copy, the copy is valid.
        fence(Ordering::Acquire);
        let owner = self.owner_page.get_atomic_ref::<AtomicU64>(0).expect("a page is aligned");
        match owner.load(Ordering::Relaxed) {
            nonce if nonce == epoch.nonce => Ok(()),
            LAYERED_OWNER => Err(LinkError::Layered),
            _ => Err(LinkError::StaleEpoch),
        }
    }
}

impl SharedDemandLink {
    pub(crate) fn new(memory: SharedMemory) -> Self {
        Self { memory, page: Box::new([0; PAGE_SIZE]) }
    }
}

impl DemandLink for SharedDemandLink {
    fn request(&mut self, _: Epoch, _: &[Address]) -> Result<(), LinkError> {
        Ok(())
    }

    fn receive(&mut self, epoch: Epoch, address: Address) -> Result<Option<&PageBuf>, LinkError> {
        self.memory.read(epoch, address, std::slice::from_mut(&mut self.page))?;
        Ok(Some(&self.page))
    }

    fn poll_fd(&mut self) -> Option<BorrowedFd<'_>> {
        None
    }
}
