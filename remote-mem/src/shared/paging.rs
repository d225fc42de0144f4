//! The threads that serve a shared segment's page faults.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use net::Stream;
use nix::poll::{PollFd, PollFlags, ppoll};
use parking_lot::MutexGuard;

use super::cache::Buffers;
use super::reader::read_from;
use super::segment::RETRY_DELAY;
use super::session::{Core, Phase, State};
use crate::extent::{EXTENT_PAGES, PageMask};
use crate::link::Pacer;
use crate::protocol::shared::{Member, Purpose};
use crate::{PAGE_SIZE, Region, Result};

/// The number of threads that fetch what is missed, and also of those that fetch whole extents.
pub(super) const THREADS: usize = 2;

/// One thread that fetches pages, with its own connection.
pub(super) struct Fetcher {
    core: Arc<Core>,
    link: Option<(Member, Stream)>,
}

impl Fetcher {
    /// Starts all threads for the `region` of `core`.
    pub(super) fn start(core: &Arc<Core>, region: &Arc<Region>) -> Result<()> {
        for index in 0..THREADS {
            let [faults, extents] = [(); 2].map(|()| Self { core: core.clone(), link: None });
            let region = region.clone();
            crate::spawn("shared-faults", move || faults.serve_faults(&region, index))?;
            crate::spawn("shared-fetcher", move || extents.fetch_extents())?;
        }
        Ok(())
    }

    fn serve_faults(mut self, region: &Region, index: usize) {
        let core = self.core.clone();
        loop {
            let mut fds = [region.fault_fd(), core.ended.poll_fd(index)]
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let _ = ppoll(&mut fds, None, None);
            if fds[1].any() == Some(true) {
                return;
            }
            region.read_faults(|page, is_protected| {
                let mut state = core.state.lock();
                if is_protected {
                    self.wait_for_room(&mut state, &mut Buffers::default());
                    return state.cache().allow_writes(page.index());
                }
                let pages = state.cache().on_miss(page.index());
                if !state.cache().wanted.is_empty() {
                    core.extents_wanted.notify_all();
                }
                pages.into_iter().for_each(|pages| self.fetch(&mut state, pages));
            });
        }
    }

    fn fetch_extents(mut self) {
        let core = self.core.clone();
        let mut state = core.state.lock();
        while state.phase != Phase::Ended {
            match state.cache().begin_extent_fetch() {
                Some(pages) => self.fetch(&mut state, pages),
                None => core.extents_wanted.wait(&mut state),
            }
        }
    }

    /// Evicts until the cache is within its capacity, or the session has ended.
    fn wait_for_room(&self, state: &mut MutexGuard<State>, spare: &mut Buffers) {
        loop {
            let has_room = state.with_cache(|cache, outbox| cache.make_room(outbox, spare));
            self.core.after_change(state);
            if has_room != Some(false) || state.phase == Phase::Ended {
                return;
            }
            self.core.progress.wait(state);
        }
    }

    /// Carries out the fetch of `pages`, however long their brick takes.
    fn fetch(&mut self, state: &mut MutexGuard<State>, pages: Range<usize>) {
        let (core, mut buffers) = (self.core.clone(), Buffers::default());
        self.wait_for_room(state, &mut buffers);
        let (frames, is_writable) = (state.cache().frames.clone(), state.cache().is_writable);
        if pages.len() < EXTENT_PAGES {
            buffers = Buffers::default();
        } else if buffers.frame.is_none() {
            buffers.frame = frames.allocate();
        }
        while state.phase != Phase::Ended {
            // The bricks must have this process's own writes to the pages before those are read back.
            let Some(primary) =
                state.primary.clone().filter(|_| !state.outbox.has_patch_for(&pages))
            else {
                core.progress.wait(state);
                continue;
            };
            state.cache().begin_read(&pages);
            let arrival = state.pacer.schedule(Instant::now(), pages.len() * PAGE_SIZE);
            match MutexGuard::unlocked(state, || {
                self.read(primary, &pages, &mut buffers, is_writable)
                    .map(|()| Pacer::wait_until(arrival))
            }) {
                Some(()) => {
                    state.fetched += pages.len() as u64;
                    return state.cache().finish_fetch(pages, buffers);
                }
                None => _ = core.progress.wait_for(state, RETRY_DELAY),
            }
        }
    }

    /// Reads `pages` from `primary` into `buffers`. The session's own connection reports any failure.
    fn read(
        &mut self,
        primary: Member,
        pages: &Range<usize>,
        buffers: &mut Buffers,
        needs_twin: bool,
    ) -> Option<()> {
        let link = match self.link.take().filter(|(member, _)| *member == primary) {
            Some(link) => link,
            None => {
                let segment = self.core.state.lock().segment.clone();
                let (view, stream) =
                    segment.request(&primary, Purpose::Read, &self.core.settings).ok()?;
                view.is_primary.then_some((primary, stream))?
            }
        };
        let target = match &mut buffers.frame {
            Some(frame) => {
                frame.prepare(PageMask::EMPTY);
                &mut frame.pages_mut()[..]
            }
            None => {
                buffers.pages.resize(pages.len(), [0; PAGE_SIZE]);
                &mut buffers.pages
            }
        };
        read_from(&link.1, pages.start * PAGE_SIZE, target.as_flattened_mut()).ok()?;
        if let Some(frame) = buffers.frame.as_ref().filter(|_| needs_twin) {
            buffers.pages.clear();
            buffers.pages.extend_from_slice(frame.pages());
        }
        self.link = Some(link);
        Some(())
    }
}
