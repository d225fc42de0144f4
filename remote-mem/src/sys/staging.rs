//! Takes single pages out of a region.

use std::ops::Range;
use std::sync::Arc;

use nix::errno::Errno;

use super::{Region, UserfaultSupport};
use crate::{Error, PAGE_SIZE, Page, PageBuf, Result};

/// The pages that one thread may hold beyond the cache.
pub(crate) const STAGING_PAGES: usize = 16;

/// A small area through which one thread takes pages out of a region.
pub(crate) struct Staging {
    from: Arc<Region>,
    area: Region,
    /// The pages of `area` that hold something. They are freed together, which saves TLB flushes.
    used: usize,
}

impl Staging {
    pub(crate) fn new(from: Arc<Region>) -> Result<Self> {
        let area = Region::new(STAGING_PAGES * PAGE_SIZE)?;
        area.keep_pages_apart();
        from.accept_moves_to(&area).map_err(Error::system("watch memory"))?;
        Ok(Self { from, area, used: 0 })
    }

    /// Unmaps the resident pages of `run`, each at one instant, so that no write to it is lost.
    /// `taken` gets each page with its contents, or with `None` if the kernel has pinned it and it
    /// stays mapped.
    pub(crate) fn take(&mut self, run: Range<usize>, taken: impl FnMut(Page, Option<&PageBuf>)) {
        match self.from.uffd().support {
            UserfaultSupport::Move => self.take_by_moving(run, taken),
            UserfaultSupport::WriteProtect => self.take_by_copying(run, taken),
        }
    }

    fn take_by_moving(
        &mut self,
        mut run: Range<usize>,
        mut taken: impl FnMut(Page, Option<&PageBuf>),
    ) {
        while !run.is_empty() {
            if self.used == STAGING_PAGES {
                self.area.drop_pages(0..std::mem::take(&mut self.used));
            }
            let count = run.len().min(STAGING_PAGES - self.used);
            // SAFETY: no reference points into the region, and none into `area` between calls.
            let moved =
                unsafe { self.from.move_to(run.start..run.start + count, &self.area, self.used) };
            for page in run.by_ref().take(moved).map(Page::new) {
                // SAFETY: this page of `area` is present, and only `&mut self` can change it.
                taken(page, Some(unsafe { &*self.area.as_ptr().cast::<PageBuf>().add(self.used) }));
                self.used += 1;
            }
            if moved < count {
                run.next().into_iter().for_each(|pinned| taken(Page::new(pinned), None));
            }
        }
    }

    fn take_by_copying(&self, run: Range<usize>, mut taken: impl FnMut(Page, Option<&PageBuf>)) {
        // A writer now waits as for a missing page, and the page's next fill wakes it.
        while let Err(errno) = self.from.uffd().protect(self.from.addresses(run.clone())) {
            if errno != Errno::EAGAIN {
                return run.for_each(|page| taken(Page::new(page), None));
            }
        }
        let mut buffer = [0; PAGE_SIZE];
        for first in run.clone().step_by(STAGING_PAGES) {
            let pages = first..run.end.min(first + STAGING_PAGES);
            for page in pages.clone().map(Page::new) {
                self.from.read(page, &mut buffer);
                taken(page, Some(&buffer));
            }
            self.from.drop_pages(pages);
        }
    }
}
