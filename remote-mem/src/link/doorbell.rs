//! Wakes a pager's fault threads.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::eventfd::{EfdFlags, EventFd};

/// An eventfd for each fault thread, so that none can swallow another's wake-up.
pub(crate) struct Doorbell(Vec<EventFd>);

impl Doorbell {
    pub(crate) fn new(threads: usize) -> io::Result<Self> {
        let open = |_| EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC);
        Ok(Self((0..threads).map(open).collect::<Result<_, _>>()?))
    }

    /// Wakes the threads whose bits are set in `threads`.
    pub(crate) fn ring(&self, threads: u32) {
        let chosen = self.0.iter().enumerate().filter(|(index, _)| threads >> index & 1 != 0);
        chosen.for_each(|(_, bell)| _ = bell.write(1));
    }

    pub(crate) fn ring_all(&self) {
        self.ring(u32::MAX);
    }

    /// Readable from when `thread` is rung for until it calls [`Self::answer`].
    pub(crate) fn signal(&self, thread: usize) -> BorrowedFd<'_> {
        self.0[thread].as_fd()
    }

    pub(crate) fn answer(&self, thread: usize) {
        let _ = self.0[thread].read();
    }
}
