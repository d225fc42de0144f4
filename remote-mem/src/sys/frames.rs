//! Frames: 2 MiB buffers whose memory moves into and out of a region as one huge page.
//!
//! A fetcher receives an extent into a frame, and installs the frame in the region. Parking an
//! extent moves it back out into a frame. Without `UFFDIO_MOVE`, both steps copy instead.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use nix::errno::Errno;
use nix::request_code_readwrite;
use parking_lot::Mutex;

use super::{Region, UserfaultSupport};
use crate::extent::{EXTENT_PAGES, EXTENT_SIZE, Extent, ExtentBuf, PageMask};
use crate::page::MAX_PAGES;
use crate::{Error, PAGE_SIZE, Page, Result};

/// The frames that a pool has beyond one for each extent of its region. They cover frames that are
/// empty and about to be dropped.
const EXTRA_FRAMES: usize = 64;

/// The ioctl of `/proc/self/pagemap` that finds pages by category. From `linux/fs.h`, since
/// Linux 6.7, as are the definitions below.
const PAGEMAP_SCAN: libc::Ioctl = request_code_readwrite!(b'f', 16, size_of::<PmScanArg>());
/// The category of pages that are not write-protected by a userfaultfd.
const PAGE_IS_WRITTEN: u64 = 1 << 1;
const PAGE_IS_HUGE: u64 = 1 << 6;

/// `struct pm_scan_arg`, the argument of [`PAGEMAP_SCAN`].
#[derive(Default)]
#[repr(C)]
struct PmScanArg {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    vec: u64,
    vec_len: u64,
    max_pages: u64,
    category_inverted: u64,
    category_mask: u64,
    category_anyof_mask: u64,
    return_mask: u64,
}

/// `struct page_region`, one result of [`PAGEMAP_SCAN`].
#[derive(Default)]
#[repr(C)]
struct PageRegion {
    start: u64,
    end: u64,
    categories: u64,
}

/// The address space for the frames of one region. A frame takes RAM only while it holds data.
pub(crate) struct FramePool {
    region: Arc<Region>,
    /// The mapping in which each frame is one extent.
    area: Region,
    free: Mutex<FreeFrames>,
    pagemap: Option<File>,
    /// Whether the host's settings allow transparent huge pages. `MADV_COLLAPSE` ignores them.
    allows_huge_pages: bool,
    /// Without `UFFDIO_MOVE`, an extent is in RAM twice while it is copied. The cache sets space
    /// aside for one such copy, so this lock allows only one at a time.
    copy_lock: Mutex<()>,
}

/// The extents of a pool's area that no [`Frame`] owns.
struct FreeFrames {
    released: Vec<Extent>,
    /// The first extent that has never been allocated.
    next_unused: Extent,
}

impl FramePool {
    pub(crate) fn new(region: Arc<Region>) -> Result<Arc<Self>> {
        let pages = region.pages().next_multiple_of(EXTENT_PAGES) + EXTRA_FRAMES * EXTENT_PAGES;
        let area = Region::new(pages.min(MAX_PAGES) * PAGE_SIZE)?;
        area.prefer_huge_pages();
        area.disable_ksm();
        region.register_move_target(&area).map_err(Error::system("watch memory"))?;
        let setting = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
        Ok(Arc::new(Self {
            region,
            area,
            free: Mutex::new(FreeFrames { released: Vec::new(), next_unused: Extent(0) }),
            pagemap: File::open("/proc/self/pagemap").ok(),
            allows_huge_pages: setting.is_ok_and(|setting| !setting.contains("[never]")),
            copy_lock: Mutex::default(),
        }))
    }

    /// Returns whether pages are mapped and unmapped with `UFFDIO_MOVE`, and so without a copy.
    pub(crate) fn can_move(&self) -> bool {
        self.region.uffd().support == UserfaultSupport::Move
    }

    /// Allocates a frame that takes no RAM yet. Returns `None` if the pool is exhausted.
    pub(crate) fn allocate(self: &Arc<Self>) -> Option<Frame> {
        let mut free = self.free.lock();
        let location = match free.released.pop() {
            Some(released) => released,
            None if free.next_unused.pages().end <= self.area.pages() => {
                let unused = free.next_unused;
                free.next_unused = Extent(unused.0 + 1);
                unused
            }
            None => return None,
        };
        Some(Frame { pool: self.clone(), location, is_empty: true })
    }

    /// Asks the kernel whether any page in `extent` of `region` is of `category`. Returns `None` if
    /// the kernel cannot tell.
    fn query(&self, region: &Region, extent: Extent, category: u64) -> Option<bool> {
        let start = region.addresses(extent.pages()).start;
        let mut found = PageRegion::default();
        let mut scan = PmScanArg {
            size: size_of::<PmScanArg>() as u64,
            start: start as u64,
            end: (start + EXTENT_SIZE) as u64,
            vec: (&raw mut found).expose_provenance() as u64,
            vec_len: 1,
            category_mask: category,
            return_mask: category,
            ..PmScanArg::default()
        };
        let pagemap = self.pagemap.as_ref()?.as_raw_fd();
        // SAFETY: the kernel writes only to `scan`, and at most one `page_region` to `found`.
        let matches = unsafe { libc::ioctl(pagemap, PAGEMAP_SCAN, &raw mut scan) };
        Errno::result(matches).ok().map(|matches| matches > 0)
    }

    /// Returns whether `extent` of the region is known to be mapped as one huge page.
    pub(crate) fn is_huge(&self, extent: Extent) -> bool {
        self.query(&self.region, extent, PAGE_IS_HUGE) == Some(true)
    }

    /// Returns whether the kernel is one that can lose the write protection of a huge page.
    pub(crate) fn can_lose_protection(&self) -> bool {
        self.region.uffd().can_lose_protection
    }

    /// Returns whether a mapped `extent` that has been write-protected may no longer be so.
    pub(crate) fn has_lost_protection(&self, extent: Extent) -> bool {
        self.can_lose_protection()
            && self.query(&self.region, extent, PAGE_IS_WRITTEN) != Some(false)
    }

    /// Tries to collapse a resident `extent` of the region into one huge page, and returns whether
    /// that succeeded. No thread may be evicting the extent.
    pub(crate) fn collapse(&self, extent: Extent) -> bool {
        self.allows_huge_pages && self.region.collapse_paged(extent.pages()).is_ok()
    }

    /// Like [`Self::collapse`], for a region that is no longer registered.
    pub(crate) fn collapse_unpaged(&self, extent: Extent) -> bool {
        self.allows_huge_pages && self.region.collapse(extent.pages()).is_ok()
    }

    /// Unmaps a resident `extent` into a new frame, without losing a concurrent write.
    ///
    /// Returns `None`, and leaves the extent mapped, if the kernel has pinned any of its pages or
    /// the pool is exhausted.
    pub(crate) fn unmap(self: &Arc<Self>, extent: Extent) -> Option<Frame> {
        let mut frame = self.allocate()?;
        frame.is_empty = false;
        if self.can_move() {
            let first = frame.location.pages().start;
            // SAFETY: no reference points into the region, or into a frame that is new.
            let moved = unsafe { self.region.move_to(extent.pages(), &self.area, first) };
            self.region.unprotect_moved(&self.area, frame.location.pages());
            if moved < EXTENT_PAGES {
                // Put back the pages that did move.
                frame.install(extent, (moved..EXTENT_PAGES).collect());
                return None;
            }
        } else {
            let _copy_guard = self.copy_lock.lock();
            // From here on a writer blocks as if the extent were missing, until it is installed
            // again.
            let addresses = self.region.addresses(extent.pages());
            while let Err(errno) = self.region.uffd().set_write_protection(addresses.clone(), true)
            {
                if errno != Errno::EAGAIN {
                    return None;
                }
            }
            for (page, copy) in extent.pages().map(Page::new).zip(frame.pages_mut()) {
                self.region.read(page, copy);
            }
            self.region.drop_pages(extent.pages());
        }
        Some(frame)
    }
}

/// An owned 2 MiB buffer from a [`FramePool`]. Dropping the frame frees its RAM.
pub(crate) struct Frame {
    pool: Arc<FramePool>,
    /// The extent of the pool's area that the frame owns.
    location: Extent,
    /// Whether the frame is known to take no RAM, and so to read as zeros.
    is_empty: bool,
}

impl Frame {
    fn as_ptr(&self) -> *mut ExtentBuf {
        self.pool.area.as_ptr().cast::<ExtentBuf>().wrapping_add(self.location.index())
    }

    pub(crate) fn pages(&self) -> &ExtentBuf {
        // SAFETY: the frame is mapped while its pool lives, and only `&mut self` changes it.
        unsafe { &*self.as_ptr() }
    }

    pub(crate) fn pages_mut(&mut self) -> &mut ExtentBuf {
        self.is_empty = false;
        // SAFETY: the frame is mapped while its pool lives, and no other `Frame` has this location.
        unsafe { &mut *self.as_ptr() }
    }

    /// Prepares the frame for a fill: backs it with RAM, as one huge page if possible, and makes
    /// sure that the pages in `zeros` are zero.
    pub(crate) fn prepare(&mut self, zeros: PageMask) {
        let pool = &self.pool;
        let pages = self.location.pages();
        if self.is_empty {
            self.is_empty = false;
            pool.area.populate(pages);
            return;
        }
        // Small pages would leave a page table in every extent that they pass through, and that
        // would split the next huge page there.
        if pool.allows_huge_pages
            && pool.query(&pool.area, self.location, PAGE_IS_HUGE) == Some(false)
        {
            let _ = pool.area.collapse(pages);
        }
        for run in zeros.runs() {
            self.pages_mut()[run].as_flattened_mut().fill(0);
        }
    }

    /// Maps the frame's contents at `extent` of the region, and wakes the threads that are blocked
    /// there. The pages in `mapped` are in the region already, and stay as they are.
    pub(crate) fn install(mut self, extent: Extent, mapped: PageMask) {
        let pool = self.pool.clone();
        let _copy_guard = (!pool.can_move()).then(|| pool.copy_lock.lock());
        for run in (!mapped).runs() {
            let mut moved = 0;
            if pool.can_move() {
                let src = self.location.page(run.start).index();
                let dst = extent.page(run.start).index();
                // SAFETY: `self` is not borrowed, so no reference points into the frame.
                moved = unsafe { pool.region.move_from(&pool.area, src..src + run.len(), dst) };
                self.is_empty = moved == EXTENT_PAGES;
            }
            if moved < run.len() {
                pool.region.install(extent.page(run.start + moved), &self.pages()[run][moved..]);
            }
        }
        // The frame's RAM must be freed while the copy lock is still held.
        drop(self);
    }
}

impl Drop for Frame {
    fn drop(&mut self) {
        if !self.is_empty {
            self.pool.area.drop_pages(self.location.pages());
        }
        self.pool.free.lock().released.push(self.location);
    }
}
