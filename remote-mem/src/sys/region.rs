//! [`Region`], the mapping that holds a guest's RAM.
//!
//! A region starts as private, anonymous memory, which a pager registers with a userfaultfd.
//! Without a pager, its pages can be replaced with shared file mappings: a brick's memory for
//! direct access, or a memfd that a vhost-user back end can map.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use parking_lot::Mutex;
use uffd::Userfaultfd;
use vm_memory::{MmapRegion, VolatileMemory, VolatileSlice};

use super::{Uffd, UserfaultSupport};
use crate::extent::{EXTENT_PAGES, EXTENT_SIZE};
use crate::page::MAX_PAGES;
use crate::{Error, PAGE_SIZE, Page, PageBuf, PageRuns, PageSet, Result};

/// From `asm-generic/mman-common.h`, since Linux 6.1. The `libc` crate defines it only for glibc.
pub(super) const MADV_COLLAPSE: i32 = 25;

/// A range of a [`Region`] that is backed by a file, so that another process could map it too.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FilePages {
    /// The page numbers in the region.
    pub pages: Range<usize>,
    /// The file that backs the pages.
    pub file: Arc<File>,
    /// The offset of the first page in the file, in bytes.
    pub offset: u64,
}

/// A memory mapping that starts as zeros, and is aligned for huge pages.
///
/// A guest or the kernel may change the memory at any time, so it is accessed by copying or through
/// raw pointers, never by reference.
#[derive(Debug)]
pub struct Region {
    /// The region, padded at both ends to whole, aligned huge pages.
    mapping: MmapRegion,
    /// The offset of page 0 in `mapping`, in bytes.
    start: usize,
    pages: usize,
    private_pages: usize,
    /// The file-backed pages that may be freed by punching holes in their file.
    punchable: Mutex<PageSet>,
    /// The file-backed ranges, keyed by their first page.
    files: Mutex<BTreeMap<usize, FilePages>>,
    /// Whether [`Self::write_protect`] may have been used.
    has_write_protection: AtomicBool,
    /// Must be dropped after `mapping`: once it is closed, missing pages read as zeros.
    uffd: OnceLock<Uffd>,
}

impl Region {
    /// Maps `size` bytes, which take no RAM until they are used.
    ///
    /// Fails unless `size` is a whole number of pages, from one page to 4 TiB.
    pub fn new(size: usize) -> Result<Self> {
        if size == 0 || !size.is_multiple_of(PAGE_SIZE) || size / PAGE_SIZE > MAX_PAGES {
            return Err(Error::BadSize(size));
        }
        let mapping = MmapRegion::new(size.next_multiple_of(EXTENT_SIZE) + EXTENT_SIZE);
        let mapping = mapping.map_err(io::Error::other).map_err(Error::system("map memory"))?;
        // The distance to the next huge page boundary.
        let start = mapping.as_ptr().addr().wrapping_neg() % EXTENT_SIZE;
        let pages = size / PAGE_SIZE;
        let punchable = PageSet::new(pages).into();
        let region = Self {
            mapping,
            start,
            pages,
            private_pages: pages,
            punchable,
            files: Mutex::default(),
            has_write_protection: false.into(),
            uffd: OnceLock::new(),
        };
        // `UFFDIO_MOVE` cannot move a page that is shared with a child process.
        region
            .madvise(0..region.pages(), libc::MADV_DONTFORK)
            .map_err(Error::system("map memory"))?;
        // A core dump would hold the guest's secrets, and be as large as its RAM.
        let _ = region.madvise(0..region.pages(), libc::MADV_DONTDUMP);
        Ok(region)
    }

    /// Returns the region's size in pages.
    pub fn pages(&self) -> usize {
        self.pages
    }

    /// Returns the number of pages before the first one that [`crate::Lease::map_into`] has mapped.
    /// Without direct access, that is all of them.
    pub fn private_pages(&self) -> usize {
        self.private_pages
    }

    /// Ends the private pages at `first`, and sets the rest aside for [`Self::remap`]. Fails unless
    /// `first` is within the region and on an extent boundary.
    pub(crate) fn set_private_end(&mut self, first: Page) -> Result<()> {
        if !first.index().is_multiple_of(EXTENT_PAGES) || first.index() > self.pages {
            return Err(Error::Invalid("direct memory must start at a multiple of 2 MiB"));
        }
        self.private_pages = first.index();
        Ok(())
    }

    /// Replaces `pages` with a shared mapping of `file` from the given offset on, or with anonymous
    /// zeros if `file` is `None`.
    ///
    /// # Panics
    /// If `pages` do not start on an extent boundary, or a pager manages any of them.
    pub(crate) fn remap(&self, pages: Range<usize>, file: Option<(&Arc<File>, u64)>) -> Result<()> {
        let range = self.addresses(pages.clone());
        let mut punchable = self.punchable.lock();
        assert!(self.uffd.get().is_none() || pages.start >= self.private_pages);
        assert!(range.start.is_multiple_of(EXTENT_SIZE));
        let start = self.as_ptr().with_addr(range.start).cast();
        let size = range.len().next_multiple_of(EXTENT_SIZE);
        let (flags, fd, offset) = match file {
            Some((file, offset)) => (libc::MAP_SHARED, file.as_raw_fd(), offset.cast_signed()),
            None => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE, -1, 0),
        };
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the call atomically replaces a part of our own mapping, into which no reference
        // points.
        let mapped =
            unsafe { libc::mmap(start, size, protection, flags | libc::MAP_FIXED, fd, offset) };
        Errno::result(mapped).map_err(Error::system("map a brick's memory"))?;
        let _ = self.madvise(pages.clone(), libc::MADV_DONTDUMP);
        if let Some((file, offset)) = file {
            let backing = FilePages { pages: pages.clone(), file: file.clone(), offset };
            self.files.lock().insert(pages.start, backing);
        } else {
            self.files.lock().remove(&pages.start);
        }
        // The seal tells a memfd from a brick's `--memory-file`, in which no holes may be punched.
        let seals = file.and_then(|(file, _)| fcntl(file, FcntlArg::F_GET_SEALS).ok());
        punchable.set_range(pages, seals.is_some_and(|seals| seals & libc::F_SEAL_SHRINK != 0));
        Ok(())
    }

    /// Replaces all of an unused region with a shared mapping of `file`, which must be as large.
    pub fn map_file(&self, file: &File, is_writable: bool) -> Result<()> {
        assert!(self.uffd.get().is_none());
        let protection = libc::PROT_READ | if is_writable { libc::PROT_WRITE } else { 0 };
        let (size, flags) = (self.pages * PAGE_SIZE, libc::MAP_SHARED | libc::MAP_FIXED);
        // SAFETY: the call atomically replaces our own mapping, into which no reference points.
        let mapped = unsafe {
            libc::mmap(self.as_ptr().cast(), size, protection, flags, file.as_raw_fd(), 0)
        };
        Errno::result(mapped).map_err(Error::system("map shared memory"))?;
        let _ = self.madvise(0..self.pages, libc::MADV_DONTDUMP);
        Ok(())
    }

    /// Backs the private pages, which must be unused, with a new memfd. They cannot be paged
    /// afterwards.
    pub fn back_with_memfd(&mut self) -> Result<()> {
        self.back_with(MFdFlags::empty())
    }

    /// Like [`Self::back_with_memfd`], from the host's reserved pool of 2 MiB pages. Only whole extents
    /// can be discarded afterwards.
    pub fn back_with_hugetlb(&mut self) -> Result<()> {
        self.back_with(MFdFlags::MFD_HUGETLB | MFdFlags::MFD_HUGE_2MB)
    }

    fn back_with(&mut self, flags: MFdFlags) -> Result<()> {
        let create = || {
            let file = File::from(memfd_create(
                "brickvm-ram",
                flags | MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING,
            )?);
            file.set_len((self.private_pages * PAGE_SIZE).next_multiple_of(EXTENT_SIZE) as u64)?;
            // Otherwise a process that is given the file could truncate it, and cause SIGBUS here.
            fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL))?;
            io::Result::Ok(Arc::new(file))
        };
        if self.private_pages == 0 {
            return Ok(());
        }
        let file = create().map_err(Error::system("map memory"))?;
        self.remap(0..self.private_pages, Some((&file, 0)))
    }

    /// Returns the file-backed ranges in ascending order, with adjacent ones coalesced.
    pub fn file_ranges(&self) -> Vec<FilePages> {
        let ranges = Vec::from_iter(self.files.lock().values().cloned());
        let runs = ranges.chunk_by(|a, b| {
            Arc::ptr_eq(&a.file, &b.file)
                && a.pages.end == b.pages.start
                && a.offset + (a.pages.len() * PAGE_SIZE) as u64 == b.offset
        });
        runs.map(|run| FilePages {
            pages: run[0].pages.start..run[run.len() - 1].pages.end,
            ..run[0].clone()
        })
        .collect()
    }

    /// Frees `pages` of a region that has no pager, so that they read as zeros again. Pages on a
    /// brick's `--memory-file` keep their contents, because their space must stay reserved.
    ///
    /// This goes through the region's own mapping. A request to the brick could take effect late,
    /// after the pages are in use again.
    pub fn discard(&self, pages: Range<usize>) {
        self.drop_pages(pages.start..self.private_pages.clamp(pages.start, pages.end));
        let punchable = self.punchable.lock();
        let shared = pages.map(Page::new).filter(|page| punchable.contains(*page));
        for run in shared.collect::<PageRuns>().ranges() {
            // This fails only if the brick has sealed the file against writes.
            let _ = self.madvise(run, libc::MADV_REMOVE);
        }
    }

    /// Returns a pointer to the first byte, which is valid as long as the region lives.
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.as_ptr().wrapping_add(self.start)
    }

    pub(crate) fn page_slice(&self, page: Page) -> VolatileSlice<'_> {
        assert!(page.index() < self.pages, "a page outside the region");
        self.mapping
            .get_slice(self.start + page.offset(), PAGE_SIZE)
            .expect("the page is in the region")
    }

    /// Copies `page` into `buffer`, and faults the page in if it is missing.
    pub fn read(&self, page: Page, buffer: &mut PageBuf) {
        self.page_slice(page).copy_to(buffer);
    }

    /// Overwrites `page` with `contents`, and faults the page in if it is missing.
    pub fn write(&self, page: Page, contents: &PageBuf) {
        self.page_slice(page).copy_from(contents);
    }

    /// Asks for transparent huge pages. This has no effect on a kernel without them.
    pub fn prefer_huge_pages(&self) {
        let _ = self.madvise(0..self.pages(), libc::MADV_HUGEPAGE);
    }

    /// Iterates over the page ranges of the whole extents that follow the private pages.
    pub(crate) fn shared_extents(&self) -> impl Iterator<Item = Range<usize>> {
        let starts = (self.private_pages..self.pages).step_by(EXTENT_PAGES);
        starts.map(|start| start..start + EXTENT_PAGES).filter(|pages| pages.end <= self.pages)
    }

    /// Returns whether the first of `pages` is in RAM, whichever process has touched it.
    pub(crate) fn is_populated(&self, pages: Range<usize>) -> bool {
        let start = self.as_ptr().with_addr(self.addresses(pages).start).cast();
        let mut status = 0;
        // SAFETY: `mincore` writes one byte for each page, and is asked about one page.
        unsafe { libc::mincore(start, PAGE_SIZE, &raw mut status) == 0 && status & 1 != 0 }
    }

    /// Collapses the `pages` of one extent into a huge page with the same contents.
    pub(crate) fn collapse(&self, pages: Range<usize>) -> nix::Result<()> {
        self.madvise(pages, MADV_COLLAPSE)
    }

    /// Frees private `pages`. Afterwards they read as zeros, or fault if the region has a pager.
    pub fn drop_pages(&self, pages: Range<usize>) {
        self.madvise(pages, libc::MADV_DONTNEED).expect("mapped pages can be dropped");
    }

    /// Returns the virtual addresses of `pages`, and panics if they are outside the region.
    pub(super) fn addresses(&self, pages: Range<usize>) -> Range<usize> {
        assert!(pages.start <= pages.end && pages.end <= self.pages(), "pages outside the region");
        let start = self.as_ptr().addr();
        start + pages.start * PAGE_SIZE..start + pages.end * PAGE_SIZE
    }

    fn madvise(&self, pages: Range<usize>, advice: i32) -> nix::Result<()> {
        let range = self.addresses(pages);
        let start = self.as_ptr().with_addr(range.start).cast();
        // SAFETY: the range is in our mapping, into which no reference points.
        Errno::result(unsafe { libc::madvise(start, range.len(), advice) }).map(drop)
    }

    /// Disables transparent huge pages and KSM, so that every page is mapped and freed by itself.
    pub fn use_small_pages(&self) {
        // This fails only on kernels without huge pages, where it is not needed.
        let _ = self.madvise(0..self.pages(), libc::MADV_NOHUGEPAGE);
        self.disable_ksm();
    }

    /// Splits the huge page that contains `page`, if there is one. Dropping a part of a huge page
    /// would otherwise free nothing until the host runs short of memory.
    pub(crate) fn split_huge_page(&self, page: Page) {
        // The kernel splits a huge page that this advice covers only in part.
        let _ = self.madvise(page.index()..page.index() + 1, libc::MADV_COLD);
    }

    /// Sets the huge page and KSM advice for a region that has a pager.
    ///
    /// Huge pages are safe with `UFFDIO_MOVE`, because the kernel never collapses a registered
    /// range that has holes. But early releases of Linux 6.1 lose the write protection of pages
    /// that they are collapsing. So where eviction relies on write protection, only
    /// [`Self::collapse_paged`] may collapse.
    pub(crate) fn prepare_for_paging(&self) {
        match self.uffd().support {
            UserfaultSupport::Move => self.prefer_huge_pages(),
            UserfaultSupport::WriteProtect => self.use_small_pages(),
        }
        self.disable_ksm();
    }

    /// Like [`Self::collapse`], for a region that has a pager. No thread may be evicting any of
    /// `pages`.
    pub(super) fn collapse_paged(&self, pages: Range<usize>) -> nix::Result<()> {
        if self.uffd().support == UserfaultSupport::Move {
            return self.collapse(pages);
        }
        self.madvise(pages.clone(), libc::MADV_HUGEPAGE)?;
        let result = self.collapse(pages.clone());
        self.madvise(pages, libc::MADV_NOHUGEPAGE).and(result)
    }

    /// Disables kernel samepage merging, because `UFFDIO_MOVE` cannot move a page that KSM shares.
    pub(super) fn disable_ksm(&self) {
        let _ = self.madvise(0..self.pages(), libc::MADV_UNMERGEABLE);
    }

    /// Allocates RAM for `pages` now. If that fails, they are allocated at their first access.
    pub(super) fn populate(&self, pages: Range<usize>) {
        let _ = self.madvise(pages, libc::MADV_POPULATE_WRITE);
    }

    /// Lets [`Self::move_to`] move pages into `area`, which otherwise stays ordinary memory.
    pub(super) fn register_move_target(&self, area: &Self) -> nix::Result<()> {
        match self.uffd().support {
            UserfaultSupport::Move => {
                self.uffd().register_move_target(area.addresses(0..area.pages))
            }
            UserfaultSupport::WriteProtect => Ok(()),
        }
    }

    /// Moves `pages` to the missing pages of `area` from `first` on. Stops at the first page that
    /// cannot be moved, and returns the number of pages moved.
    ///
    /// # Safety
    /// No reference may point into the affected pages of `area`.
    pub(super) unsafe fn move_to(&self, pages: Range<usize>, area: &Self, first: usize) -> usize {
        let dst = area.addresses(first..first + pages.len()).start;
        // SAFETY: no reference points into a region that has a userfaultfd.
        unsafe { self.uffd().move_pages(dst, self.addresses(pages)) }
    }

    /// Like [`Self::move_to`], but moves `pages` of `area` into this region from `first` on, and
    /// wakes the threads that are blocked there.
    ///
    /// # Safety
    /// No reference may point into the affected pages of `area`.
    pub(super) unsafe fn move_from(&self, area: &Self, pages: Range<usize>, first: usize) -> usize {
        let dst = self.addresses(first..first + pages.len()).start;
        // SAFETY: the caller vouches for `area`.
        unsafe { self.uffd().move_pages(dst, area.addresses(pages)) }
    }

    /// Gives the region the userfaultfd for [`Self::register_uffd`]. Fails if it already has one.
    pub(crate) fn set_uffd(&self, uffd: Uffd) -> Result<()> {
        self.uffd.set(uffd).map_err(|_| Error::Invalid("the region has a pager already"))
    }

    pub(super) fn uffd(&self) -> &Uffd {
        self.uffd.get().expect("the region has a userfaultfd")
    }

    /// Registers the private pages with the userfaultfd. From now on, an access to a missing page
    /// blocks until the page is installed.
    pub(crate) fn register_uffd(&self) -> Result<()> {
        self.uffd()
            .register(self.addresses(0..self.private_pages))
            .map_err(Error::system("watch memory"))
    }

    /// Lets [`Self::write_protect`] be used on a region that is registered already.
    pub(crate) fn register_for_write_protection(&self) -> Result<()> {
        self.has_write_protection.store(true, Ordering::SeqCst);
        Userfaultfd::register(self.uffd(), self.addresses(0..self.private_pages), true)
            .map_err(Error::system("watch memory"))
    }

    /// Makes writes to those of `pages` that are mapped fault, until [`Self::allow_writes`].
    pub(crate) fn write_protect(&self, pages: Range<usize>) {
        self.set_write_protection(self, pages, true);
    }

    /// Undoes [`Self::write_protect`], and wakes the threads that are blocked on `pages`.
    pub(crate) fn allow_writes(&self, pages: Range<usize>) {
        self.set_write_protection(self, pages, false);
    }

    /// Wakes the threads that are blocked on `pages`, so that they try again.
    pub(crate) fn wake(&self, pages: Range<usize>) {
        self.uffd().wake(self.addresses(pages));
    }

    /// Makes the `pages` that have been moved to `area` writable. Linux moves a page that is in swap
    /// together with its write protection.
    pub(super) fn unprotect_moved(&self, area: &Self, pages: Range<usize>) {
        if self.has_write_protection.load(Ordering::SeqCst) {
            self.set_write_protection(area, pages, false);
        }
    }

    /// Changes the protection of `pages` in `target`, which is this region or its move target.
    fn set_write_protection(&self, target: &Self, pages: Range<usize>, on: bool) {
        let range = target.addresses(pages.start..pages.end.min(target.pages));
        loop {
            match self.uffd().set_write_protection(range.clone(), on) {
                // `ENOENT` says that the region is no longer registered.
                Ok(()) | Err(Errno::ENOENT) => return,
                Err(Errno::EAGAIN) => {}
                Err(errno) => panic!("UFFDIO_WRITEPROTECT failed: {errno}"),
            }
        }
    }

    /// Undoes [`Self::register_uffd`]. From now on missing pages read as zeros, also for threads
    /// that are already blocked on them.
    pub(crate) fn unregister_uffd(&self) {
        // This fails only if there are no private pages, and so nothing was registered.
        let _ = self.uffd().unregister(self.addresses(0..self.private_pages));
    }

    /// Returns a descriptor that is readable while faults are queued.
    pub(crate) fn fault_fd(&self) -> BorrowedFd<'_> {
        self.uffd().as_fd()
    }

    /// Reads up to 16 queued faults without blocking, and calls `on_fault` with each page, and with
    /// whether that is write-protected.
    pub(crate) fn read_faults(&self, mut on_fault: impl FnMut(Page, bool)) {
        let start = self.as_ptr().addr();
        self.uffd().read_faults(|address, is_protected| {
            on_fault(Page::new((address - start) / PAGE_SIZE), is_protected)
        });
    }

    /// Maps copies of `contents` at the missing pages from `first` on, with `UFFDIO_COPY`, and
    /// wakes the threads that are blocked on them. A page that is already mapped is left as it is.
    /// If the host is out of memory, this retries until it succeeds.
    pub(crate) fn install(&self, first: Page, contents: &[PageBuf]) {
        let mut dst = self.addresses(first.index()..first.index() + contents.len()).start;
        let mut rest = contents.as_flattened();
        while !rest.is_empty() {
            // An extent that is being collapsed is a VMA of its own, and no copy may span two.
            let size = rest.len().min(EXTENT_SIZE - dst % EXTENT_SIZE);
            // SAFETY: no reference points into a region that has a userfaultfd.
            let copied = match unsafe { self.uffd().copy(dst, &rest[..size]) } {
                Ok(copied) => copied,
                // The page is already mapped, so no thread is blocked on it.
                Err(Errno::EEXIST) => PAGE_SIZE,
                // The region is no longer registered.
                Err(Errno::ENOENT | Errno::ESRCH) => return,
                Err(Errno::ENOMEM) => {
                    std::thread::sleep(std::time::Duration::from_millis(1));
                    0
                }
                Err(errno) => panic!("UFFDIO_COPY failed: {errno}"),
            };
            dst += copied;
            rest = &rest[copied..];
        }
    }
}
