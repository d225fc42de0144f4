//! Safe wrappers for what the floors do with userfaultfd: filling the pages of a region, and
//! exchanging its extents with a buffer.

#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
use remote_mem::{Error, PAGE_SIZE, Page, PageBuf, Region, UserfaultSupport};
use uffd::Userfaultfd;

/// The pages in an extent, which is one huge page.
pub(crate) const EXTENT_PAGES: usize = 512;
pub(crate) const EXTENT_SIZE: usize = EXTENT_PAGES * PAGE_SIZE;

/// Opens a userfaultfd, and returns it with whether a pager would use `UFFDIO_MOVE` on this host.
fn open_uffd() -> Result<(Userfaultfd, bool)> {
    let uffd = Userfaultfd::open().map_err(Error::NoUserfaultfd)?;
    let can_move = UserfaultSupport::for_kernel(uffd.has_move()) == UserfaultSupport::Move;
    Ok((uffd, can_move))
}

/// A region that is registered with a userfaultfd, so an access to a missing page waits for
/// [`Self::fill`].
pub(crate) struct RegisteredRegion {
    region: Arc<Region>,
    uffd: Userfaultfd,
}

impl RegisteredRegion {
    pub(crate) fn new(region: Arc<Region>) -> Result<Self> {
        let (uffd, can_move) = open_uffd()?;
        let start = region.as_ptr().addr();
        uffd.register(start..start + region.private_pages() * PAGE_SIZE, !can_move)
            .context("cannot watch memory")?;
        Ok(Self { region, uffd })
    }

    /// Reads a batch of pending faults without blocking, and calls `handle` with the page of each.
    pub(crate) fn read_faults(&self, mut handle: impl FnMut(Page)) {
        let start = self.region.as_ptr().addr();
        self.uffd.read_faults(|address, _| handle(Page::new((address - start) / PAGE_SIZE)));
    }

    /// Maps a missing `page` with `contents`, and wakes the threads that wait for it.
    pub(crate) fn fill(&self, page: Page, contents: &PageBuf) {
        assert!(page.index() < self.region.pages(), "outside the region");
        let to = self.region.as_ptr().addr() + page.index() * PAGE_SIZE;
        loop {
            // SAFETY: no reference points into a `Region`.
            match unsafe { self.uffd.copy(to, contents) } {
                Ok(0) => {}
                // The page is mapped, or the region is no longer registered.
                Ok(_) | Err(Errno::EEXIST | Errno::ENOENT | Errno::ESRCH) => return,
                Err(Errno::ENOMEM) => thread::sleep(Duration::from_millis(1)),
                Err(errno) => panic!("UFFDIO_COPY failed: {errno}"),
            }
        }
    }
}

/// The descriptor is readable while faults wait.
impl AsFd for RegisteredRegion {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.uffd.as_fd()
    }
}

/// Aligned memory that has huge pages if the host gives them, and that nothing else can reach.
pub(crate) struct HugeBuffer(Region);

impl HugeBuffer {
    pub(crate) fn new(extents: usize) -> Result<Self> {
        let region = Region::new(extents * EXTENT_SIZE)?;
        region.prefer_huge_pages();
        Ok(Self(region))
    }

    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the region is mapped while `self` lives, and is reached only through `&mut self`.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_ptr(), self.0.pages() * PAGE_SIZE) }
    }
}

/// Fills the missing extents of a region from one buffer. The huge page of each evicted extent becomes
/// the next buffer.
pub(crate) struct ExtentExchange {
    region: Arc<Region>,
    pub(crate) buffer: HugeBuffer,
    uffd: Userfaultfd,
    can_move: bool,
}

impl ExtentExchange {
    /// Registers `extents` of `region`, so that an access to a missing one waits for
    /// [`Self::exchange`].
    pub(crate) fn new(region: Arc<Region>, extents: Range<usize>) -> Result<Self> {
        let (uffd, can_move) = open_uffd()?;
        let mut buffer = HugeBuffer::new(1)?;
        // The buffer gets its page first, because a fault on it would never be served.
        buffer.bytes().fill(1);
        // `UFFDIO_MOVE` needs a registered destination, and each victim is moved to the buffer.
        uffd.register(address_range(&region, extents), !can_move)
            .and_then(|()| uffd.register(address_range(&buffer.0, 0..1), !can_move))
            .context("cannot watch memory")?;
        Ok(Self { region, buffer, uffd, can_move })
    }

    /// Reads a batch of pending faults without blocking, and calls `handle` with the extent of each.
    pub(crate) fn read_faults(&self, mut handle: impl FnMut(usize)) {
        let start = self.region.as_ptr().addr();
        self.uffd.read_faults(|address, _| handle((address - start) / EXTENT_SIZE));
    }

    /// Maps the buffer's contents at the `missing` extent, and takes the resident `victim` out of
    /// the region. A kernel without `UFFDIO_MOVE` copies the buffer, and frees the victim.
    pub(crate) fn exchange(&mut self, missing: usize, victim: usize) -> nix::Result<()> {
        let to = address_range(&self.region, missing..missing + 1).start;
        let from = address_range(&self.region, victim..victim + 1).start;
        if !self.can_move {
            let contents = self.buffer.bytes();
            // SAFETY: no reference points into a `Region`.
            repeat_for_extent(|done| unsafe { self.uffd.copy(to + done, &contents[done..]) })?;
            self.region.drop_pages(victim * EXTENT_PAGES..(victim + 1) * EXTENT_PAGES);
            return Ok(());
        }
        let buffer = self.buffer.0.as_ptr().addr();
        for (to, from) in [(to, buffer), (buffer, from)] {
            // SAFETY: no reference points into a `Region`, and `&mut self` rules out any into the buffer.
            let moved = unsafe { self.uffd.move_pages(to, from..from + EXTENT_SIZE) };
            if moved != EXTENT_PAGES {
                return Err(Errno::EBUSY);
            }
        }
        Ok(())
    }
}

/// The descriptor is readable while faults wait.
impl AsFd for ExtentExchange {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.uffd.as_fd()
    }
}

/// Returns the addresses of `extents` of `region`. Panics if they are not all in the region.
fn address_range(region: &Region, extents: Range<usize>) -> Range<usize> {
    assert!(extents.end * EXTENT_SIZE <= region.pages() * PAGE_SIZE, "outside the region");
    let start = region.as_ptr().addr();
    start + extents.start * EXTENT_SIZE..start + extents.end * EXTENT_SIZE
}

/// Repeats an ioctl, which is given the bytes done so far, until it has done a whole extent.
fn repeat_for_extent(mut ioctl: impl FnMut(usize) -> nix::Result<usize>) -> nix::Result<()> {
    let mut done = 0;
    while done < EXTENT_SIZE {
        done += match ioctl(done) {
            // The destination was empty, so an interrupted call did more than it reported.
            Err(Errno::EEXIST) => PAGE_SIZE,
            bytes => bytes?,
        };
    }
    Ok(())
}
