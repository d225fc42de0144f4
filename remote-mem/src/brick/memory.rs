//! The RAM of one lease.
//!
//! Normally that is a sparse file of its own, so that it starts as zeros and no other lease's bytes
//! can ever be in it. On a brick with a [`Store`], it is pieces of that, which are wiped.

use std::collections::BTreeMap;
use std::fs::{File, Permissions};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use vm_memory::{FileOffset, MmapRegion, VolatileMemory, VolatileSlice};

use super::store::Store;
use crate::extent::EXTENT_SIZE;
use crate::identity::SegmentId;
use crate::page::ZEROS;
use crate::protocol::{Address, Run};
use crate::sys::SharedMapping;
use crate::sys::verbs::{Domain, Registration, Remote};
use crate::{Epoch, PAGE_SIZE, RdmaError, RdmaPort, SEGMENT_SIZE};

const PUNCH: FallocateFlags =
    FallocateFlags::FALLOC_FL_PUNCH_HOLE.union(FallocateFlags::FALLOC_FL_KEEP_SIZE);

enum Backing {
    /// Those who read the file by themselves check in `owner` that they still own it.
    Own {
        owner: MmapRegion,
    },
    Store(Arc<Store>),
}

struct Segment {
    offset: u64,
    mapping: SharedMapping,
    /// One bit for each extent that has been offered a huge page since its last hole was made.
    collapsed: AtomicU64,
    registration: Option<Registration>,
}

pub(super) struct Memory {
    pub(super) file: Arc<File>,
    backing: Backing,
    segments: BTreeMap<SegmentId, Segment>,
    /// Its own, so that the lease's queue pairs reach no other lease's memory.
    domain: Option<Arc<Domain>>,
}

fn map(file: &Arc<File>, offset: u64, size: usize) -> io::Result<MmapRegion> {
    let (start, protection) =
        (FileOffset::from_arc(file.clone(), offset), libc::PROT_READ | libc::PROT_WRITE);
    MmapRegion::build(Some(start), size, protection, libc::MAP_SHARED).map_err(io::Error::other)
}

fn allocate(file: &File, mode: FallocateFlags, offset: u64, size: usize) -> nix::Result<()> {
    fallocate(file, mode, offset.cast_signed(), (size as u64).cast_signed())
}

impl Segment {
    fn zero(&self, bytes: Range<usize>) {
        for offset in bytes.step_by(PAGE_SIZE) {
            let page = self.mapping.slice(offset..offset + PAGE_SIZE);
            page.expect("it is in the segment").copy_from(&ZEROS);
        }
    }
}

impl Memory {
    /// Memory with no segments yet.
    pub(super) fn new(store: Option<Arc<Store>>) -> io::Result<Self> {
        let (file, backing) = if let Some(store) = store {
            (store.file.clone(), Backing::Store(store))
        } else {
            let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
            let file = Arc::new(File::from(memfd_create("brickvm-lease", flags)?));
            // Otherwise a client with direct access could cut it, and our next access would be fatal.
            fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL))?;
            file.set_len(PAGE_SIZE as u64)?;
            // Otherwise a reader could open its descriptor again for writing.
            file.set_permissions(Permissions::from_mode(0o400))?;
            (file.clone(), Backing::Own { owner: map(&file, 0, PAGE_SIZE)? })
        };
        Ok(Self { file, backing, segments: BTreeMap::new(), domain: None })
    }

    /// Adds a segment of zeros, whose id is higher than all others.
    pub(super) fn add(&mut self, id: SegmentId) -> io::Result<()> {
        let segment = |offset| {
            io::Result::Ok(Segment {
                offset,
                mapping: SharedMapping::new(&self.file, offset, SEGMENT_SIZE)?,
                collapsed: 0.into(),
                registration: None,
            })
        };
        let segment = match &self.backing {
            Backing::Own { .. } => {
                let offset = Address::new(id, 0).offset_in_file();
                self.file.set_len(offset + SEGMENT_SIZE as u64)?;
                segment(offset)?
            }
            Backing::Store(store) => {
                let mut free = store.free.lock();
                let segment = segment(*free.last().ok_or(io::ErrorKind::StorageFull)?)?;
                // Allocated now, or a write could find the file system full.
                let renew = |mode| allocate(&self.file, mode, segment.offset, SEGMENT_SIZE);
                match renew(PUNCH).and_then(|()| renew(FallocateFlags::empty())) {
                    Err(Errno::EOPNOTSUPP | Errno::ENODEV) => segment.zero(0..SEGMENT_SIZE),
                    outcome => outcome?,
                }
                free.pop();
                segment
            }
        };
        self.segments.insert(id, segment);
        Ok(())
    }

    /// Where each segment is in the file.
    pub(super) fn offsets(&self) -> BTreeMap<SegmentId, u64> {
        self.segments.iter().map(|(id, segment)| (*id, segment.offset)).collect()
    }

    pub(super) fn segments(&self) -> usize {
        self.segments.len()
    }

    pub(super) fn resident_bytes(&self) -> u64 {
        match &self.backing {
            Backing::Own { owner } => {
                let bytes = self.file.metadata().map_or(0, |metadata| metadata.blocks() * 512);
                bytes.saturating_sub(owner.size() as u64)
            }
            Backing::Store(_) => (self.segments() * SEGMENT_SIZE) as u64,
        }
    }

    /// `None` if the file holds other leases' memory too.
    pub(super) fn read_only_file(&self) -> io::Result<Option<File>> {
        let open = || File::open(format!("/proc/self/fd/{}", self.file.as_raw_fd()));
        matches!(self.backing, Backing::Own { .. }).then(open).transpose()
    }

    pub(super) fn publish_owner(&self, epoch: Option<Epoch>) {
        if let Backing::Own { owner } = &self.backing {
            let word = owner.get_atomic_ref::<AtomicU64>(0).expect("a page is aligned");
            word.store(epoch.map_or(0, |epoch| epoch.nonce), Ordering::SeqCst);
        }
    }

    /// Registers every segment with an RDMA device, which pins all of its pages.
    pub(super) fn expose(
        &mut self,
        port: impl FnOnce() -> Result<RdmaPort, RdmaError>,
    ) -> Result<(Arc<Domain>, BTreeMap<SegmentId, Remote>), RdmaError> {
        let domain = self.domain.clone().map_or_else(|| Domain::open(port()?), Ok)?;
        self.domain = Some(domain.clone());
        let remotes = self.segments.iter_mut().map(|(id, segment)| {
            let register = || {
                let pinned = map(&self.file, segment.offset, SEGMENT_SIZE);
                domain.register(pinned.map_err(RdmaError::of("map a segment"))?.into(), true)
            };
            let registered = segment.registration.take().map_or_else(register, Ok);
            Ok((*id, segment.registration.insert(registered?).remote()))
        });
        Ok((domain.clone(), remotes.collect::<Result<_, _>>()?))
    }

    /// The segment of `run` and its bytes in there, if all of it is in this lease.
    fn locate(&self, run: Run) -> Option<(&Segment, Range<usize>)> {
        let (segment, start) =
            (self.segments.get(&run.first.segment()?)?, run.first.offset_in_segment());
        let end = run.pages.checked_mul(PAGE_SIZE)?.checked_add(start)?;
        (start < end && end <= SEGMENT_SIZE).then_some((segment, start..end))
    }

    /// The pages of `run`, if they are all in this lease.
    pub(super) fn pages(&self, run: Run) -> Option<VolatileSlice<'_>> {
        self.locate(run).and_then(|(segment, bytes)| segment.mapping.slice(bytes))
    }

    /// Whether the pages of `segment` may be freed or replaced. A NIC would go on using the old ones.
    fn can_remap(&self, segment: &Segment) -> bool {
        matches!(self.backing, Backing::Own { .. }) && segment.registration.is_none()
    }

    /// Gives `run` a huge page if it is one whole extent, and is about to be written. That takes no
    /// more RAM than its small pages would, and is far cheaper to fill, to read and to free.
    pub(super) fn prepare_for_write(&self, run: Run) {
        let Some((segment, bytes)) = self.locate(run) else { return };
        let is_extent = bytes.len() == EXTENT_SIZE && bytes.start.is_multiple_of(EXTENT_SIZE);
        let bit = 1 << (bytes.start / EXTENT_SIZE);
        if is_extent
            && self.can_remap(segment)
            && segment.collapsed.fetch_or(bit, Ordering::Relaxed) & bit == 0
        {
            segment.mapping.collapse(bytes.start);
        }
    }

    /// Makes the pages of `run` zeros, and if it can, gives them back to the host.
    pub(super) fn discard(&self, run: Run) {
        let Some((segment, bytes)) = self.locate(run) else { return };
        if !self.can_remap(segment) {
            return segment.zero(bytes);
        }
        let extents = bytes.start / EXTENT_SIZE..bytes.end.div_ceil(EXTENT_SIZE);
        let bits = extents.fold(0_u64, |bits, extent| bits | 1 << extent);
        segment.collapsed.fetch_and(!bits, Ordering::Relaxed);
        allocate(&self.file, PUNCH, segment.offset + bytes.start as u64, bytes.len())
            .expect("a memfd that can be written can have holes");
    }

    /// Takes out those of `ids` that it has.
    pub(super) fn remove(&mut self, ids: &[SegmentId]) -> Removed {
        let store = match &self.backing {
            Backing::Own { .. } => None,
            Backing::Store(store) => Some(store.clone()),
        };
        let segments = ids.iter().filter_map(|id| self.segments.remove(id)).collect();
        Removed { file: self.file.clone(), store, segments }
    }

    /// Frees all segments, and returns their number.
    pub(super) fn free(&mut self) -> usize {
        let count = self.remove(&Vec::from_iter(self.segments.keys().copied())).free();
        self.domain = None;
        count
    }
}

/// Segments that no request can reach any more.
#[must_use]
pub(super) struct Removed {
    file: Arc<File>,
    store: Option<Arc<Store>>,
    segments: Vec<Segment>,
}

impl Removed {
    /// Frees them, even if a former owner keeps the file open. Returns their number.
    pub(super) fn free(self) -> usize {
        let count = self.segments.len();
        for mut segment in self.segments {
            segment.registration = None;
            if allocate(&self.file, PUNCH, segment.offset, SEGMENT_SIZE).is_err() {
                segment.zero(0..SEGMENT_SIZE);
            }
            self.store.iter().for_each(|store| store.free.lock().push(segment.offset));
        }
        count
    }
}
