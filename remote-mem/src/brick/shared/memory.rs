//! The bytes of a shared segment, in a memfd.
//!
//! A client that maps the memory gets the file opened anew, with a lock on one byte. The kernel keeps
//! that lock for exactly as long as the mapping, even across a restart of the brick.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use nix::fcntl::{FcntlArg, fallocate, fcntl};
use nix::unistd::{Whence, lseek};
use parking_lot::Mutex;
use vm_memory::VolatileSlice;

use crate::brick::memory::create_memfd;
use crate::brick::slab::PUNCH_HOLE;
use crate::extent::{EXTENT_SIZE, Extent, PageMask};
use crate::protocol::shared::MappingId;
use crate::shared::Patch;
use crate::sys::SharedMapping;
use crate::{PAGE_SIZE, PageSet};

/// The locks of readers' mappings are below this offset, and those of writers' below twice that.
const WRITERS: i64 = 1 << 60;

/// Returns the offset of the byte that `mapping` has locked.
fn lock_offset(mapping: MappingId, is_writable: bool) -> i64 {
    mapping.0.cast_signed().rem_euclid(WRITERS) + if is_writable { WRITERS } else { 0 }
}

#[allow(clippy::cast_possible_truncation, reason = "the constants are small")]
fn byte_lock(kind: libc::c_int, l_start: i64, l_len: i64) -> libc::flock {
    libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start, l_len, l_pid: 0 }
}

/// A replica's memory. Pages that have never been written take no RAM.
pub(super) struct SegmentMemory {
    pub(super) file: Arc<File>,
    pub(super) size: usize,
    mapping: SharedMapping,
    /// The pages that patches have written to.
    pub(super) written: Mutex<PageSet>,
}

impl SegmentMemory {
    pub(super) fn new(size: usize) -> io::Result<Self> {
        let file = create_memfd()?;
        file.set_len(size.next_multiple_of(EXTENT_SIZE) as u64)?;
        Self::from_file(file, size, PageSet::new(size / PAGE_SIZE))
    }

    pub(super) fn from_file(file: Arc<File>, size: usize, written: PageSet) -> io::Result<Self> {
        if file.metadata()?.len() < size as u64
            || written.words().len() != (size / PAGE_SIZE).div_ceil(64)
        {
            return Err(io::Error::other("the file of a shared segment has the wrong size"));
        }
        let mapping = SharedMapping::new(&file, 0, size.next_multiple_of(EXTENT_SIZE))?;
        Ok(Self { file, size, mapping, written: written.into() })
    }

    /// Opens the file again, with only the access that is asked for.
    pub(super) fn reopen(&self, is_writable: bool) -> io::Result<File> {
        let path = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        File::options().read(true).write(is_writable).open(path)
    }

    /// Returns the file for a client's `mapping`.
    pub(super) fn open_for_mapping(
        &self,
        mapping: MappingId,
        is_writable: bool,
    ) -> io::Result<File> {
        let file = self.reopen(is_writable)?;
        let lock = byte_lock(libc::F_RDLCK, lock_offset(mapping, is_writable), 1);
        fcntl(&file, FcntlArg::F_OFD_SETLK(&lock))?;
        Ok(file)
    }

    /// Returns whether any of `length` bytes from `start` on may be locked.
    fn is_locked(&self, start: i64, length: i64) -> bool {
        let mut lock = byte_lock(libc::F_WRLCK, start, length);
        fcntl(&self.file, FcntlArg::F_OFD_GETLK(&mut lock)).is_err()
            || libc::c_int::from(lock.l_type) != libc::F_UNLCK
    }

    pub(super) fn has_mapping(&self, mapping: MappingId) -> bool {
        [false, true]
            .into_iter()
            .any(|is_writable| self.is_locked(lock_offset(mapping, is_writable), 1))
    }

    pub(super) fn has_writable_mapping(&self) -> bool {
        self.is_locked(WRITERS, WRITERS)
    }

    pub(super) fn has_any_mapping(&self) -> bool {
        self.is_locked(0, 2 * WRITERS)
    }

    /// Counts every page that has RAM as written, because a mapping may have written it.
    pub(super) fn find_written(&self) {
        let (mut written, mut end) = (self.written.lock(), 0);
        let page = |offset: i64| {
            usize::try_from(offset).map_or(0, |offset| offset.min(self.size) / PAGE_SIZE)
        };
        // The search fails after the last data.
        while let Ok(start) = lseek(&self.file, end, Whence::SeekData)
            && let Ok(hole) = lseek(&self.file, start, Whence::SeekHole)
        {
            written.set_range(page(start)..page(hole), true);
            end = hole;
        }
    }

    /// Returns the bytes of RAM that `patches` would newly take.
    pub(super) fn growth(&self, patches: &[Patch]) -> usize {
        let written = self.written.lock();
        let parts = patches.iter().flat_map(|patch| Extent::split_range(patch.pages()));
        let new = parts.map(|(extent, pages)| PageMask::from_range(pages) & !written.mask(extent));
        new.map(|mask| mask.count() * PAGE_SIZE).sum()
    }

    /// Applies a `patch` that fits. An extent becomes a huge page once all of it has been written.
    pub(super) fn apply(&self, patch: &Patch) {
        for (extent, pages) in Extent::split_range(patch.pages()) {
            let before = self.written.lock().mask(extent);
            let after = before | PageMask::from_range(pages);
            self.written.lock().set_mask(extent, after);
            if after == PageMask::FULL && before != after {
                self.mapping.collapse(extent.index() * EXTENT_SIZE);
            }
        }
        patch.apply(&self.mapping.slice(0..self.size).expect("the segment is mapped"));
    }

    /// Returns the mapping of `bytes`, unless reading it would allocate pages.
    pub(super) fn slice_if_written(&self, bytes: Range<usize>) -> Option<VolatileSlice<'_>> {
        let written = self.written.lock();
        let mut parts = Extent::split_range(bytes.start / PAGE_SIZE..bytes.end.div_ceil(PAGE_SIZE));
        let is_written =
            |(extent, pages)| (PageMask::from_range(pages) & !written.mask(extent)).is_empty();
        parts.all(is_written).then(|| self.mapping.slice(bytes))?
    }

    /// Returns a copy of `bytes`, which must be within the segment.
    pub(super) fn read(&self, bytes: Range<usize>) -> Vec<u8> {
        let mut copy = vec![0; bytes.len()];
        self.file.read_exact_at(&mut copy, bytes.start as u64).expect("a memfd can be read");
        copy
    }

    /// Returns the patches that make `extent` of an empty replica the same as here.
    pub(super) fn export(&self, extent: Extent) -> Vec<Patch> {
        let (mask, first) = (self.written.lock().mask(extent), extent.pages().start);
        let runs =
            mask.runs().map(|run| (first + run.start) * PAGE_SIZE..(first + run.end) * PAGE_SIZE);
        runs.map(|bytes| Patch::new(bytes.start, self.read(bytes))).collect()
    }

    /// Turns all of the segment into zeros.
    pub(super) fn clear(&self) -> io::Result<()> {
        *self.written.lock() = PageSet::new(self.size / PAGE_SIZE);
        Ok(fallocate(&self.file, PUNCH_HOLE, 0, (self.size as u64).cast_signed())?)
    }
}
