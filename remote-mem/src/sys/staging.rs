//! Unmaps single pages from a region without losing a concurrent write.
//!
//! With `UFFDIO_MOVE`, a page is moved into a staging area atomically. Without it, the page is
//! write-protected, copied, and then dropped.

use std::ops::Range;
use std::sync::Arc;

use nix::errno::Errno;

use super::{Region, UserfaultSupport};
use crate::{Error, PAGE_SIZE, Page, PageBuf, Result};

/// The size of a staging area in pages. Each thread may hold this much RAM beyond the cache.
pub(crate) const STAGING_PAGES: usize = 16;

/// A small area through which one thread unmaps pages from a region.
pub(crate) struct Staging {
    region: Arc<Region>,
    area: Region,
    /// The number of occupied pages in `area`. They are freed together, to save TLB flushes.
    used: usize,
}

impl Staging {
    pub(crate) fn new(region: Arc<Region>) -> Result<Self> {
        let area = Region::new(STAGING_PAGES * PAGE_SIZE)?;
        area.use_small_pages();
        region.register_move_target(&area).map_err(Error::system("watch memory"))?;
        Ok(Self { region, area, used: 0 })
    }

    /// Unmaps the pages of `run`, which must be resident, and calls `visit` for each in ascending
    /// order. `visit` gets the page's final contents, or `None` if the page stays mapped, as one
    /// that the kernel has pinned does.
    pub(crate) fn unmap(&mut self, run: Range<usize>, visit: impl FnMut(Page, Option<&PageBuf>)) {
        match self.region.uffd().support {
            UserfaultSupport::Move => self.unmap_by_moving(run, visit),
            UserfaultSupport::WriteProtect => self.unmap_by_copying(run, visit),
        }
    }

    fn unmap_by_moving(
        &mut self,
        mut run: Range<usize>,
        mut visit: impl FnMut(Page, Option<&PageBuf>),
    ) {
        while !run.is_empty() {
            if self.used == STAGING_PAGES {
                self.used = 0;
                self.area.drop_pages(0..STAGING_PAGES);
            }
            let count = run.len().min(STAGING_PAGES - self.used);
            // SAFETY: no reference points into the region, and none into `area` between calls.
            let moved =
                unsafe { self.region.move_to(run.start..run.start + count, &self.area, self.used) };
            for page in run.by_ref().take(moved).map(Page::new) {
                // SAFETY: this page of `area` is present, and only `&mut self` can change it.
                let contents = unsafe { &*self.area.as_ptr().cast::<PageBuf>().add(self.used) };
                visit(page, Some(contents));
                self.used += 1;
            }
            if moved < count
                && let Some(pinned) = run.next()
            {
                visit(Page::new(pinned), None);
            }
        }
    }

    fn unmap_by_copying(&self, run: Range<usize>, mut visit: impl FnMut(Page, Option<&PageBuf>)) {
        // From here on a writer blocks as if the page were missing, until it is installed again.
        while let Err(errno) =
            self.region.uffd().set_write_protection(self.region.addresses(run.clone()), true)
        {
            if errno != Errno::EAGAIN {
                for page in run {
                    visit(Page::new(page), None);
                }
                return;
            }
        }
        let mut buffer = [0; PAGE_SIZE];
        for first in run.clone().step_by(STAGING_PAGES) {
            let pages = first..run.end.min(first + STAGING_PAGES);
            for page in pages.clone().map(Page::new) {
                self.region.read(page, &mut buffer);
                visit(page, Some(&buffer));
            }
            self.region.drop_pages(pages);
        }
    }
}
