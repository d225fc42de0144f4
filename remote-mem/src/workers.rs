//! How many threads of each kind a pager has.

use std::num::NonZeroUsize;
use std::thread;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Workers {
    /// These read faults, and fetch single pages.
    pub(crate) faults: usize,
    /// These fetch extents.
    pub(crate) fetchers: usize,
    pub(crate) evictors: usize,
}

impl Workers {
    /// The workers for memory that so many `threads` use at once, on this host.
    pub(crate) fn for_threads(threads: usize) -> Self {
        #[cfg(test)]
        if threads > 1 {
            return Self::for_host(threads, threads);
        }
        Self::for_host(threads, thread::available_parallelism().map_or(1, NonZeroUsize::get))
    }

    /// A fault thread spins, so there is one for every four cores at most. There are two of the
    /// others at least, so that one works while the other waits for a brick. Each has a staging
    /// area, and together those must stay within 1 MiB.
    fn for_host(threads: usize, cores: usize) -> Self {
        let busy = threads.min(cores);
        Self {
            faults: (busy / 4).clamp(1, 4),
            fetchers: (busy / 2).clamp(2, 6),
            evictors: (busy / 2).clamp(2, 5),
        }
    }

    /// The bulk links to each brick. With more than there are evictors, a fetch always finds one.
    pub(crate) fn links(self) -> usize {
        self.fetchers.max(self.evictors) + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::PAGE_SIZE;
    use crate::sys::STAGING_PAGES;

    #[test]
    fn workers_grow_with_threads_as_far_as_there_are_cores() {
        assert_eq!(Workers::for_host(32, 2), Workers::for_host(1, 64));
        assert_eq!(Workers::for_host(8, 64), Workers { faults: 2, fetchers: 4, evictors: 4 });
    }

    #[test]
    fn the_staging_areas_of_all_workers_and_the_sampler_fit_in_one_mib() {
        let Workers { faults, fetchers, evictors } = Workers::for_host(1024, 1024);
        assert!((faults + fetchers + evictors + 1) * STAGING_PAGES * PAGE_SIZE <= 1 << 20);
    }
}
