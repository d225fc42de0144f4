//! Where evicted pages wait until their bricks have them.

use std::ops::Range;
use std::sync::Arc;

use nix::errno::Errno;

use super::{Region, UserfaultSupport};
use crate::{Error, PAGE_SIZE, Page, PageBuf, Result};

/// A fixed number of pages that have been taken out of a region, and that nobody else can reach.
pub(crate) struct Staging {
    from: Arc<Region>,
    area: Region,
    pages: Vec<Page>,
}

impl Staging {
    pub(crate) fn new(from: Arc<Region>, capacity: usize) -> Result<Self> {
        let area = Region::new(capacity * PAGE_SIZE)?;
        area.keep_pages_apart();
        if from.uffd().support == UserfaultSupport::Move {
            // UFFDIO_MOVE wants its target registered.
            let addresses = area.addresses(0..capacity);
            from.uffd().register(addresses).map_err(Error::system("watch memory"))?;
        }
        Ok(Self { from, area, pages: Vec::with_capacity(capacity) })
    }

    /// Takes the resident pages of `run`, each at one instant: no write to it is lost. A page that
    /// the kernel has pinned stays, and is passed to `refused`.
    pub(crate) fn take(&mut self, run: Range<usize>, refused: impl FnMut(Page)) {
        match self.from.uffd().support {
            UserfaultSupport::Move => self.take_by_moving(run, refused),
            UserfaultSupport::WriteProtect => self.take_by_copying(run, refused),
        }
    }

    fn take_by_moving(&mut self, mut run: Range<usize>, mut refused: impl FnMut(Page)) {
        while !run.is_empty() {
            let to = self.area.addresses(self.pages.len()..self.pages.len() + run.len()).start;
            // SAFETY: no reference points into a `Region`.
            let result =
                unsafe { self.from.uffd().move_pages(to, self.from.addresses(run.clone())) };
            let moved = match result {
                Ok(bytes) => bytes / PAGE_SIZE,
                // The target was empty, so an interrupted call moved more than it reported.
                Err(Errno::EEXIST) => 1,
                Err(_) => {
                    refused(Page::new(run.start));
                    run.start += 1;
                    0
                }
            };
            self.pages.extend(run.by_ref().take(moved).map(Page::new));
        }
    }

    fn take_by_copying(&mut self, run: Range<usize>, refused: impl FnMut(Page)) {
        // A writer now waits as for a missing page, and the page's next fill wakes it.
        while let Err(errno) = self.from.uffd().protect(self.from.addresses(run.clone())) {
            if errno != Errno::EAGAIN {
                return run.map(Page::new).for_each(refused);
            }
        }
        let mut buffer = [0; PAGE_SIZE];
        for page in run.clone().map(Page::new) {
            self.from.read(page, &mut buffer);
            self.area.write(Page::new(self.pages.len()), &buffer);
            self.pages.push(page);
        }
        self.from.drop_pages(run);
    }

    /// The pages that have been taken, and their contents.
    pub(crate) fn contents(&self) -> (&[Page], &[PageBuf]) {
        // SAFETY: so many pages of `area` are present. Only `&mut self` changes them.
        let contents =
            unsafe { std::slice::from_raw_parts(self.area.as_ptr().cast(), self.pages.len()) };
        (&self.pages, contents)
    }

    pub(crate) fn clear(&mut self) {
        self.area.drop_pages(0..self.pages.len());
        self.pages.clear();
    }
}
