//! The RAM of one lease: a sparse file of its own, so that it starts as zeros and no other lease's
//! bytes can ever be in it.

use std::collections::BTreeMap;
use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::memfd::{MFdFlags, memfd_create};
use vm_memory::{FileOffset, MmapRegion, VolatileMemory, VolatileSlice};

use crate::identity::SegmentId;
use crate::protocol::Address;
use crate::{Epoch, PAGE_SIZE, SEGMENT_SIZE};

pub(super) struct Memory {
    file: Arc<File>,
    /// Where those who read the file by themselves check that they still own it.
    owner: MmapRegion,
    segments: BTreeMap<SegmentId, MmapRegion>,
}

impl Memory {
    pub(super) fn new(segments: &[SegmentId]) -> io::Result<Self> {
        let file = Arc::new(File::from(memfd_create("brickvm-lease", MFdFlags::MFD_CLOEXEC)?));
        let start = |segment: &SegmentId| Address::new(*segment, 0).offset_in_file();
        file.set_len(segments.iter().map(start).max().unwrap_or(0) + SEGMENT_SIZE as u64)?;
        // Otherwise a reader could open its descriptor again for writing.
        file.set_permissions(Permissions::from_mode(0o400))?;
        let map = |offset, size| {
            MmapRegion::from_file(FileOffset::from_arc(file.clone(), offset), size)
                .map_err(io::Error::other)
        };
        let mapped = segments.iter().map(|id| Ok((*id, map(start(id), SEGMENT_SIZE)?)));
        Ok(Self { owner: map(0, PAGE_SIZE)?, segments: mapped.collect::<io::Result<_>>()?, file })
    }

    pub(super) fn segments(&self) -> usize {
        self.segments.len()
    }

    pub(super) fn resident_bytes(&self) -> u64 {
        let bytes = self.file.metadata().map_or(0, |metadata| metadata.blocks() * 512);
        bytes.saturating_sub(self.owner.size() as u64)
    }

    pub(super) fn read_only_file(&self) -> io::Result<File> {
        File::open(format!("/proc/self/fd/{}", self.file.as_raw_fd()))
    }

    pub(super) fn publish_owner(&self, epoch: Option<Epoch>) {
        let word = self.owner.get_atomic_ref::<AtomicU64>(0).expect("a page is aligned");
        word.store(epoch.map_or(0, |epoch| epoch.nonce), Ordering::SeqCst);
    }

    /// The page at `address`, if it is in this lease.
    pub(super) fn page(&self, address: Address) -> Option<VolatileSlice<'_>> {
        let segment = self.segments.get(&address.segment()?)?;
        segment.get_slice(address.offset_in_segment(), PAGE_SIZE).ok()
    }

    /// Gives `count` pages from `first` on back to the host. They read as zeros.
    pub(super) fn discard(&self, first: Address, count: usize) {
        let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let (offset, size) = (first.offset_in_file(), count * PAGE_SIZE);
        fallocate(&self.file, mode, offset.cast_signed(), (size as u64).cast_signed())
            .expect("a memfd without seals can have holes");
    }

    /// Frees all pages, even if a former owner keeps the file open.
    pub(super) fn free(&self) {
        for segment in self.segments.keys() {
            self.discard(Address::new(*segment, 0), SEGMENT_SIZE / PAGE_SIZE);
        }
    }
}
