//! The memory of one lease on a brick.
//!
//! Normally each lease has its own sparse memfd, so its memory starts as zeros and can never hold
//! another lease's bytes. On a brick with a [`MemoryFile`], its segments are parts of that file,
//! which are zeroed when they are lent.

use std::collections::BTreeMap;
use std::fs::{File, Permissions};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use vm_memory::{FileOffset, MmapRegion, VolatileMemory};

use super::memory_file::MemoryFile;
use super::segment::Segment;
use super::slab::{PUNCH_HOLE, Slab};
use crate::identity::SegmentId;
use crate::page::SEGMENT_PAGES;
use crate::protocol::{Address, LAYERED_OWNER, Run};
use crate::sys::verbs::{ProtectionDomain, Registration, RemoteAddress};
use crate::{BrickError, Epoch, PAGE_SIZE, RdmaError, RdmaPort, SEGMENT_SIZE};

/// The unit of `st_blocks`, in bytes. See `stat(2)`.
const STAT_BLOCK_SIZE: u64 = 512;

/// The file that holds a lease's segments. A clone can be used without the lease's lock.
#[derive(Clone)]
pub(super) struct Backing {
    file: Arc<File>,
    /// `None` if `file` is the lease's own memfd.
    memory_file: Option<Arc<MemoryFile>>,
}

/// The segments of one lease.
pub(super) struct LeaseMemory {
    pub(super) backing: Backing,
    /// The first page of the lease's own memfd, or `None` with a memory file. It holds the owner's
    /// nonce, which clients that read the memfd themselves check after each read.
    owner_page: Option<MmapRegion>,
    pub(super) segments: BTreeMap<SegmentId, Segment>,
    /// Each lease has its own domain, so that its queue pairs cannot access another lease's memory.
    domain: Option<Arc<ProtectionDomain>>,
    /// How often segments have been given new layers. Unless this is 0, the lease is *layered*: a
    /// page's address no longer says where it is in the file.
    pub(super) layer_changes: u64,
    /// Whether a client has been given a writable descriptor of the file, for direct access.
    pub(super) is_mapped: bool,
}

fn map_shared(file: &Arc<File>, offset: u64, size: usize) -> io::Result<MmapRegion> {
    let start = FileOffset::from_arc(file.clone(), offset);
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    MmapRegion::build(Some(start), size, protection, libc::MAP_SHARED).map_err(io::Error::other)
}

/// Creates a lease's own memfd, which so far has only the owner's page.
pub(super) fn create_memfd() -> io::Result<Arc<File>> {
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let file = File::from(memfd_create("brickvm-lease", flags)?);
    // Otherwise a client with direct access could truncate the file, and kill the brick with
    // SIGBUS.
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL))?;
    file.set_len(PAGE_SIZE as u64)?;
    // Otherwise a client could reopen its read-only descriptor for writing, through /proc.
    file.set_permissions(Permissions::from_mode(0o400))?;
    Ok(file.into())
}

impl Backing {
    /// Allocates a segment that is all zeros. Its `id` must be higher than any that the lease has
    /// had.
    pub(super) fn allocate(&self, id: SegmentId) -> io::Result<Segment> {
        let Some(memory_file) = &self.memory_file else {
            let offset = Address::new(id, 0).offset_in_file();
            self.file.set_len(self.file.metadata()?.len().max(offset + SEGMENT_SIZE as u64))?;
            return Slab::map(self.file.clone(), offset).map(Segment::new);
        };
        let offset = memory_file.free.lock().pop().ok_or(io::ErrorKind::StorageFull)?;
        let zero = |slab: Arc<Slab>| {
            let fallocate = |mode| slab.fallocate(mode, 0..SEGMENT_SIZE);
            // The blocks are allocated now, or a later write could find the file system full.
            match fallocate(PUNCH_HOLE).and_then(|()| fallocate(FallocateFlags::empty())) {
                Err(Errno::EOPNOTSUPP | Errno::ENODEV) => slab.write_zeros(0..SEGMENT_SIZE),
                result => result?,
            }
            Ok(Segment::new(slab))
        };
        Slab::map(self.file.clone(), offset)
            .and_then(zero)
            .inspect_err(|_| memory_file.free.lock().push(offset))
    }

    /// Registers the segment at `offset` with an RDMA device, which pins all of its pages.
    pub(super) fn pin(
        &self,
        domain: &Arc<ProtectionDomain>,
        offset: u64,
    ) -> Result<Registration, RdmaError> {
        let mapping = map_shared(&self.file, offset, SEGMENT_SIZE);
        domain.register(mapping.map_err(RdmaError::verbs("map a segment"))?.into(), true)
    }
}

impl LeaseMemory {
    /// Returns memory that has no segments yet. They will be in `memory_file`, or else in a new
    /// memfd.
    pub(super) fn new(memory_file: Option<Arc<MemoryFile>>) -> io::Result<Self> {
        let file = match &memory_file {
            Some(memory_file) => memory_file.file.clone(),
            None => create_memfd()?,
        };
        Self::from_file(file, memory_file, &BTreeMap::new())
    }

    /// Maps the segments that are at `offsets` in `file`, and takes them off the free list of
    /// `memory_file`, if there is one.
    pub(super) fn from_file(
        file: Arc<File>,
        memory_file: Option<Arc<MemoryFile>>,
        offsets: &BTreeMap<SegmentId, u64>,
    ) -> io::Result<Self> {
        let owner_page =
            memory_file.is_none().then(|| map_shared(&file, 0, PAGE_SIZE)).transpose()?;
        let mut segments = BTreeMap::new();
        for (&id, &offset) in offsets {
            if let Some(memory_file) = &memory_file {
                let mut free = memory_file.free.lock();
                let index = free.iter().rposition(|free| *free == offset);
                free.remove(index.ok_or(io::Error::other("--capacity must not shrink"))?);
            }
            segments.insert(id, Segment::new(Slab::map(file.clone(), offset)?));
        }
        let backing = Backing { file, memory_file };
        Ok(Self { backing, owner_page, segments, domain: None, layer_changes: 0, is_mapped: false })
    }

    pub(super) fn file(&self) -> &Arc<File> {
        &self.backing.file
    }

    pub(super) fn is_layered(&self) -> bool {
        self.layer_changes > 0
    }

    /// Returns each segment's byte offset in [`Self::file`].
    pub(super) fn offsets(&self) -> BTreeMap<SegmentId, u64> {
        self.segments.iter().map(|(id, segment)| (*id, segment.slab().offset)).collect()
    }

    /// Returns the RAM that the pages take, without those in layers. The segments of a memory file
    /// count in full.
    pub(super) fn resident_bytes(&self) -> u64 {
        let Some(owner_page) = &self.owner_page else {
            return (self.segments.len() * SEGMENT_SIZE) as u64;
        };
        if self.is_layered() {
            let pages = |segment: &Segment| match segment.is_flat {
                true => SEGMENT_PAGES,
                false => segment.top.read().pages.written_pages(),
            };
            return (self.segments.values().map(pages).sum::<usize>() * PAGE_SIZE) as u64;
        }
        let bytes =
            self.file().metadata().map_or(0, |metadata| metadata.blocks() * STAT_BLOCK_SIZE);
        bytes.saturating_sub(owner_page.size() as u64)
    }

    /// Opens a read-only descriptor of the lease's memfd, for a local client. Returns `None` with a
    /// memory file, which holds other leases' memory too, and for a layered lease.
    pub(super) fn open_read_only(&self) -> io::Result<Option<File>> {
        if self.owner_page.is_none() || self.is_layered() {
            return Ok(None);
        }
        File::open(format!("/proc/self/fd/{}", self.file().as_raw_fd())).map(Some)
    }

    /// Returns the writable file and the segments' offsets in it, for direct access. Fails for a
    /// layered lease, whose file has sealed pages.
    pub(super) fn share_for_mapping(
        &mut self,
    ) -> Result<(Arc<File>, BTreeMap<SegmentId, u64>), BrickError> {
        if self.is_layered() {
            return Err(BrickError::Other("memory that has a checkpoint cannot be mapped".into()));
        }
        self.is_mapped = true;
        Ok((self.file().clone(), self.offsets()))
    }

    /// Announces that segments are about to get new layers. That fails the writes in progress, and
    /// all reads that clients make from the memfd.
    pub(super) fn begin_layer_change(&mut self) -> Result<(), BrickError> {
        if self.is_mapped {
            return Err(BrickError::Other("memory that has been mapped cannot be sealed".into()));
        }
        self.layer_changes += 1;
        self.publish_owner(None);
        Ok(())
    }

    /// Writes the nonce of `epoch`, or 0 for `None`, to the owner's page. That fences the reads
    /// that any other epoch makes from the memfd.
    pub(super) fn publish_owner(&self, epoch: Option<Epoch>) {
        if let Some(owner_page) = &self.owner_page {
            let nonce = epoch.map_or(0, |epoch| epoch.nonce);
            let word = owner_page.get_atomic_ref::<AtomicU64>(0).expect("a page is aligned");
            word.store(if self.is_layered() { LAYERED_OWNER } else { nonce }, Ordering::SeqCst);
        }
    }

    /// Returns the lease's protection domain. The first call opens it, on the result of `port`.
    pub(super) fn domain(
        &mut self,
        port: impl FnOnce() -> Result<RdmaPort, RdmaError>,
    ) -> Result<Arc<ProtectionDomain>, RdmaError> {
        if let Some(domain) = &self.domain {
            return Ok(domain.clone());
        }
        let domain = ProtectionDomain::open(port()?)?;
        self.domain = Some(domain.clone());
        Ok(domain)
    }

    /// Chooses a segment that is not pinned, if there is one, and returns its id and its offset.
    /// None of its pages is freed or replaced from now on. [`Self::finish_pinning`] must follow.
    ///
    /// A segment that has pages in layers is never chosen, because a NIC would not find those.
    pub(super) fn begin_pinning(&mut self) -> Option<(SegmentId, u64)> {
        let mut segments = self.segments.iter_mut();
        let (id, segment) =
            segments.rfind(|(_, segment)| !segment.is_pinned && !segment.needs_layers())?;
        segment.is_pinned = true;
        segment.is_flat = true;
        Some((*id, segment.slab().offset))
    }

    /// Records the result of pinning a segment. `registration` is `None` if the pinning has failed.
    pub(super) fn finish_pinning(&mut self, id: SegmentId, registration: Option<Registration>) {
        let segment = self.segments.get_mut(&id).expect("no segment leaves while one is pinned");
        segment.is_pinned = registration.is_some();
        segment.registration = registration;
    }

    /// Returns the address at which RDMA peers find each pinned segment.
    pub(super) fn remote_addresses(&self) -> BTreeMap<SegmentId, RemoteAddress> {
        self.segments
            .iter()
            .filter_map(|(id, segment)| {
                Some((*id, segment.registration.as_ref()?.remote_address()))
            })
            .collect()
    }

    /// Returns the segment of `run`, and the run's range of bytes in it. Returns `None` if the run
    /// is empty, or is not within one of the lease's segments.
    pub(super) fn locate(&self, run: Run) -> Option<(&Segment, Range<usize>)> {
        let segment = self.segments.get(&run.first.segment()?)?;
        let start = run.first.offset_in_segment();
        let end = run.pages.checked_mul(PAGE_SIZE)?.checked_add(start)?;
        (start < end && end <= SEGMENT_SIZE).then_some((segment, start..end))
    }

    /// Returns whether the pages of `segment` may be freed or replaced. Those of a memory file must
    /// stay allocated, and a NIC would keep using the old pages of a pinned segment.
    pub(super) fn can_remap(&self, segment: &Segment) -> bool {
        self.owner_page.is_some() && !segment.is_pinned
    }

    /// Removes those of the segments `ids` that the lease has, for the caller to free.
    pub(super) fn remove(&mut self, ids: &[SegmentId]) -> RemovedSegments {
        let segments = ids.iter().filter_map(|id| self.segments.remove(id)).collect();
        RemovedSegments { memory_file: self.backing.memory_file.clone(), segments }
    }

    /// Removes all segments, for the caller to free, and drops the protection domain.
    pub(super) fn remove_all(&mut self) -> RemovedSegments {
        self.domain = None;
        self.remove(&Vec::from_iter(self.segments.keys().copied()))
    }
}

/// Segments that no request can reach any more, and that can be freed without the lease's lock.
#[must_use]
pub(super) struct RemovedSegments {
    memory_file: Option<Arc<MemoryFile>>,
    segments: Vec<Segment>,
}

impl RemovedSegments {
    /// Frees the segments and their unshared layers, and returns their number. Punching holes frees
    /// their RAM even if a former owner keeps the file open.
    pub(super) fn free(self) -> usize {
        let count = self.segments.len();
        for mut segment in self.segments {
            segment.registration = None;
            let slab = segment.slab();
            slab.free(0..SEGMENT_SIZE);
            if let Some(memory_file) = &self.memory_file {
                memory_file.free.lock().push(slab.offset);
            }
        }
        count
    }
}
