//! [`Loader`], which fills a region of local RAM while the region is already in use.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use crate::extent::{EXTENT_PAGES, Extent, PageMask};
use crate::sys::{FramePool, Uffd};
use crate::{Error, PAGE_SIZE, Page, PageBuf, Region, Result, is_zero};

/// Where a [`Loader`] gets the contents of its region, such as a file.
pub trait PageSource: Send + 'static {
    /// Overwrites `pages`, which are one extent or the end of the region, with the contents from `first`
    /// on. Returning false stops the loader, and every page that is still missing stays so.
    fn read(&mut self, first: Page, pages: &mut [PageBuf]) -> bool;

    /// Called once the whole region has been filled, and is ordinary memory again.
    fn finish(self);
}

/// A thread that fills a region extent by extent: first those that somebody waits for, and in between
/// all others. Nothing may discard pages of the region until it has finished.
///
/// Once this is dropped, pages that are still missing read as zeros.
pub struct Loader {
    region: Arc<Region>,
    should_stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Loader {
    /// Starts to fill `region`, which loses its contents. Fails if this process cannot use
    /// userfaultfd.
    pub fn start(region: Arc<Region>, source: impl PageSource) -> Result<Self> {
        region.set_uffd(Uffd::open()?)?;
        let (frames, should_stop) = (FramePool::new(region.clone())?, Arc::<AtomicBool>::default());
        region.register_uffd()?;
        region.drop_pages(0..region.pages());
        let mut loader =
            Self { region: region.clone(), should_stop: should_stop.clone(), thread: None };
        let work = move || fill(&region, &frames, source, &should_stop);
        let thread = thread::Builder::new().name("loader".into()).spawn(work);
        loader.thread = Some(thread.map_err(Error::system("start a thread"))?);
        Ok(loader)
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        self.should_stop.store(true, Ordering::SeqCst);
        self.thread.take().map(JoinHandle::join);
        self.region.unregister_uffd();
    }
}

fn fill(
    region: &Region,
    frames: &Arc<FramePool>,
    mut source: impl PageSource,
    should_stop: &AtomicBool,
) {
    let count = region.pages().div_ceil(EXTENT_PAGES);
    let (mut is_mapped, mut rest, mut wanted) = (vec![false; count], 0..count, Vec::new());
    let mut buffer = vec![[0; PAGE_SIZE]; EXTENT_PAGES];
    // Where frames cannot be moved, a huge page costs a second copy, which waits until the end.
    let mut to_collapse = Vec::new();
    while !should_stop.load(Ordering::SeqCst) {
        if wanted.is_empty() {
            region.read_faults(|page, _| wanted.push(page.index() / EXTENT_PAGES));
        }
        let is_wanted = !wanted.is_empty();
        let Some(index) = wanted.pop().or_else(|| rest.next()) else {
            region.unregister_uffd();
            source.finish();
            let extents =
                to_collapse.into_iter().take_while(|_| !should_stop.load(Ordering::SeqCst));
            return extents.for_each(|extent| _ = frames.collapse_unpaged(extent));
        };
        if is_mapped[index] {
            continue;
        }
        let extent = Extent::new(index);
        let pages = &mut buffer[..EXTENT_PAGES.min(region.pages() - extent.pages().start)];
        if !source.read(extent.page(0), pages) {
            return;
        } else if !is_wanted && pages.iter().all(is_zero) {
            continue;
        }
        is_mapped[index] = true;
        let is_whole = pages.len() == EXTENT_PAGES;
        if let Some(mut frame) = frames.allocate().filter(|_| is_whole && frames.can_move()) {
            frame.pages_mut().copy_from_slice(pages);
            frame.install(extent, PageMask::EMPTY);
        } else {
            region.install(extent.page(0), pages);
            to_collapse.extend(is_whole.then_some(extent));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, Sender, channel};
    use std::time::Duration;

    use super::*;

    /// Fills each page with its extent's number, which it reports. It waits for a permit each time.
    struct Numbers(Receiver<bool>, Sender<usize>);

    impl PageSource for Numbers {
        fn read(&mut self, first: Page, pages: &mut [PageBuf]) -> bool {
            let number = first.index() / EXTENT_PAGES;
            pages.as_flattened_mut().fill(number.try_into().unwrap());
            self.1.send(number).is_ok() && self.0.recv() == Ok(true)
        }

        fn finish(self) {}
    }

    #[test]
    fn a_page_that_is_needed_comes_out_of_turn_and_one_that_cannot_be_read_never_comes() {
        let region = Arc::new(Region::new((5 * EXTENT_PAGES + 1) * PAGE_SIZE).unwrap());
        let ((permit, permits), (report, reports)) = (channel(), channel());
        let loader = Loader::start(region.clone(), Numbers(permits, report)).unwrap();
        let read = |extent: usize| {
            let (region, (sender, value)) = (region.clone(), channel());
            thread::spawn(move || {
                let mut page = [9; PAGE_SIZE];
                region.read(Page::new(extent * EXTENT_PAGES), &mut page);
                sender.send(page[0])
            });
            value
        };
        assert_eq!(reports.recv(), Ok(0));
        let value = read(5);
        let mut faults = [nix::poll::PollFd::new(region.fault_fd(), nix::poll::PollFlags::POLLIN)];
        nix::poll::poll(&mut faults, nix::poll::PollTimeout::NONE).unwrap();
        [true, true, false].into_iter().for_each(|is_read| permit.send(is_read).unwrap());
        assert_eq!((Vec::from_iter(reports), value.recv()), (vec![5, 1], Ok(5)));
        assert!(read(1).recv_timeout(Duration::from_millis(100)).is_err());
        drop(loader);
    }
}
