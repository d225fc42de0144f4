//! Frames: 2 MiB buffers whose memory can move into a region and out of it as one huge page.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use nix::errno::Errno;
use nix::request_code_readwrite;
use parking_lot::Mutex;

use super::{Region, UserfaultSupport};
use crate::extent::{EXTENT_PAGES, EXTENT_SIZE, Extent, ExtentBuf, Mask};
use crate::page::MAX_PAGES;
use crate::{Error, PAGE_SIZE, Page, Result};

/// From `linux/fs.h`, since Linux 6.7. Its argument is a `pm_scan_arg`, which is 12 words.
const PAGEMAP_SCAN: libc::Ioctl = request_code_readwrite!(b'f', 16, 96);
const PAGE_IS_HUGE: usize = 1 << 6;
/// Frames beyond one for each extent, for those that are empty and about to be dropped.
const SLACK: usize = 64;

/// Address space for the frames of one region. A frame takes RAM only while it holds something.
pub(crate) struct FramePool {
    region: Arc<Region>,
    area: Region,
    /// The frames that have been dropped, and the first that has never been used.
    vacant: Mutex<(Vec<Extent>, Extent)>,
    pagemap: Option<File>,
    /// Whether the host's operator allows huge pages. `MADV_COLLAPSE` would not ask.
    allows_huge_pages: bool,
    /// Without `UFFDIO_MOVE`, an extent is in RAM twice while it is copied. The cache sets room
    /// aside for one such copy.
    copy_permit: Mutex<()>,
}

impl FramePool {
    pub(crate) fn new(region: Arc<Region>) -> Result<Arc<Self>> {
        let pages = region.pages().next_multiple_of(EXTENT_PAGES) + SLACK * EXTENT_PAGES;
        let area = Region::new(pages.min(MAX_PAGES) * PAGE_SIZE)?;
        area.prefer_huge_pages();
        area.forbid_merging();
        region.accept_moves_to(&area).map_err(Error::system("watch memory"))?;
        let setting = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
        Ok(Arc::new(Self {
            region,
            area,
            vacant: Mutex::new((Vec::new(), Extent(0))),
            pagemap: File::open("/proc/self/pagemap").ok(),
            allows_huge_pages: setting.is_ok_and(|setting| !setting.contains("[never]")),
            copy_permit: Mutex::default(),
        }))
    }

    /// Whether extents come and go without being copied.
    pub(crate) fn moves(&self) -> bool {
        self.region.uffd().support == UserfaultSupport::Move
    }

    /// A frame that takes no RAM yet.
    pub(crate) fn empty(self: &Arc<Self>) -> Option<Frame> {
        let (dropped, unused) = &mut *self.vacant.lock();
        let place = dropped.pop().or_else(|| {
            let fits = unused.pages().end <= self.area.pages();
            fits.then(|| std::mem::replace(unused, Extent(unused.0 + 1)))
        })?;
        Some(Frame { pool: self.clone(), place, is_empty: true })
    }

    /// Whether `extent` of `region` is one huge page, if the kernel tells.
    fn probe(&self, region: &Region, extent: Extent) -> Option<bool> {
        let (start, mut found) = (region.addresses(extent.pages()).start, [0_usize; 3]);
        let (end, results) = (start + EXTENT_SIZE, found.as_mut_ptr().expose_provenance());
        let mut scan = [96, 0, start, end, 0, results, 1, 0, 0, PAGE_IS_HUGE, 0, PAGE_IS_HUGE];
        let pagemap = self.pagemap.as_ref()?.as_raw_fd();
        // SAFETY: the kernel writes to `scan`, and one `page_region` of three words to `found`.
        let ranges = unsafe { libc::ioctl(pagemap, PAGEMAP_SCAN, scan.as_mut_ptr()) };
        Errno::result(ranges).ok().map(|ranges| ranges > 0)
    }

    /// Whether `extent` of the region is known to be one huge page.
    pub(crate) fn is_huge(&self, extent: Extent) -> bool {
        self.probe(&self.region, extent) == Some(true)
    }

    /// Tries to make a resident `extent` of the region one huge page, while nobody evicts it.
    /// Returns whether it is one.
    pub(crate) fn collapse(&self, extent: Extent) -> bool {
        self.allows_huge_pages && self.region.collapse_paged(extent.pages()).is_ok()
    }

    /// Unmaps a resident `extent`, losing no write to it. Returns `None`, and leaves it mapped, if
    /// the kernel has pinned any of its pages.
    pub(crate) fn take(self: &Arc<Self>, extent: Extent) -> Option<Frame> {
        let mut frame = self.empty()?;
        frame.is_empty = false;
        if self.moves() {
            let to = frame.place.pages().start;
            // SAFETY: no reference points into the region, or into a frame that is new.
            let moved = unsafe { self.region.move_to(extent.pages(), &self.area, to) };
            if moved < EXTENT_PAGES {
                frame.install(extent, (moved..EXTENT_PAGES).collect());
                return None;
            }
        } else {
            let _permit = self.copy_permit.lock();
            // A writer now waits as for a missing page, and the extent's next fill wakes it.
            while let Err(errno) = self.region.uffd().protect(self.region.addresses(extent.pages()))
            {
                (errno == Errno::EAGAIN).then_some(())?;
            }
            let pages = extent.pages().map(Page::new).zip(frame.pages_mut());
            pages.for_each(|(page, copy)| self.region.read(page, copy));
            self.region.drop_pages(extent.pages());
        }
        Some(frame)
    }
}

/// The only way to one frame of a pool. Dropping it frees its RAM.
pub(crate) struct Frame {
    pool: Arc<FramePool>,
    place: Extent,
    /// Whether it is known to take no RAM, and so to read as zeros.
    is_empty: bool,
}

impl Frame {
    fn as_ptr(&self) -> *mut ExtentBuf {
        self.pool.area.as_ptr().cast::<ExtentBuf>().wrapping_add(self.place.index())
    }

    pub(crate) fn pages(&self) -> &ExtentBuf {
        // SAFETY: the frame is mapped while its pool lives, and only `&mut self` changes it.
        unsafe { &*self.as_ptr() }
    }

    pub(crate) fn pages_mut(&mut self) -> &mut ExtentBuf {
        self.is_empty = false;
        // SAFETY: as in `pages`, and no other `Frame` has this place.
        unsafe { &mut *self.as_ptr() }
    }

    /// Gives the frame RAM, as one huge page if it can, and makes its pages at `zeros` zeros.
    pub(crate) fn prepare(&mut self, zeros: Mask) {
        let (pool, pages) = (&self.pool, self.place.pages());
        if std::mem::take(&mut self.is_empty) {
            return pool.area.populate(pages);
        }
        // Small pages would leave a page table in every extent that they pass through, and that
        // would split the next huge page there.
        if pool.allows_huge_pages && pool.probe(&pool.area, self.place) == Some(false) {
            let _ = pool.area.collapse(pages);
        }
        zeros.runs().for_each(|run| self.pages_mut()[run].as_flattened_mut().fill(0));
    }

    /// Maps the frame's pages as those of `extent`, and wakes who waits for them. The pages at
    /// `present` are mapped already, and stay as they are.
    pub(crate) fn install(mut self, extent: Extent, present: Mask) {
        let pool = self.pool.clone();
        let _permit = (!pool.moves()).then(|| pool.copy_permit.lock());
        for run in (!present).runs() {
            let (first, mut moved) = (self.place.page(run.start).index(), 0);
            if pool.moves() {
                let to = extent.page(run.start).index();
                // SAFETY: `self` is not borrowed, so no reference points into the frame.
                moved = unsafe { pool.region.move_from(&pool.area, first..first + run.len(), to) };
                self.is_empty = moved == EXTENT_PAGES;
            }
            if moved < run.len() {
                pool.region.fill(extent.page(run.start + moved), &self.pages()[run][moved..]);
            }
        }
        // While the permit is held.
        drop(self);
    }
}

impl Drop for Frame {
    fn drop(&mut self) {
        if !self.is_empty {
            self.pool.area.drop_pages(self.place.pages());
        }
        self.pool.vacant.lock().0.push(self.place);
    }
}
