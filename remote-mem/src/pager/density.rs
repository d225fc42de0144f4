//! Decides whether random misses should bring in their whole extent.
//!
//! An extent costs as much as about eight single misses, and saves up to 511. That pays only if it
//! can stay, so it depends on whether all the extents in use would fit in the cache. Two signs tell
//! that they would not, which is called *crowded*: too many different extents keep missing, or the
//! extents that are parked to make room keep being touched.

use crate::extent::EXTENT_PAGES;

/// So many misses in one epoch bring in an extent, unless the cache is crowded.
const MISSES: u8 = 8;
/// In a crowded cache, an extent must take so many misses at `HOT` times the mean rate.
const BURST: u8 = 32;
const HOT: usize = 16;
/// An epoch ends after so many misses for each extent that fits, or once the cache has turned over.
const EPOCH: usize = 16;

/// How one extent has been used.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct History {
    epoch: u16,
    misses: u8,
    burst: u8,
    /// [`Density::misses`] at the start of the burst.
    burst_start: u32,
    is_sparse: bool,
    is_proved_dense: bool,
}

impl History {
    /// Whether it has been used in single pages since it was last whole.
    pub(super) fn is_sparse(self) -> bool {
        self.is_sparse
    }

    /// Whether it has earned its place as a whole even in a crowded cache.
    pub(super) fn is_proved_dense(self) -> bool {
        self.is_proved_dense
    }

    /// Notes that it is one unit now. `was_complete` says that every page had come in by itself.
    pub(super) fn merged(&mut self, was_complete: bool) {
        self.is_sparse = false;
        self.is_proved_dense |= was_complete;
    }

    pub(super) fn split(&mut self) {
        (self.is_sparse, self.is_proved_dense) = (true, false);
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Density {
    /// The extents that fit in the cache.
    capacity: usize,
    epoch: u16,
    /// All misses so far, and the misses and the pages admitted in this epoch.
    misses: u32,
    epoch_misses: usize,
    epoch_pages: usize,
    /// The extents that have missed twice or more, in this epoch and in the one before.
    active: [usize; 2],
    /// Grows with each victim that is touched while parked, and falls with each that is not.
    rescues: usize,
    pages_since_rescue: usize,
}

impl Density {
    pub(super) fn resize(&mut self, pages: usize) {
        self.capacity = pages / EXTENT_PAGES;
        self.rescues = self.rescues.min(self.capacity);
    }

    fn active(&self) -> usize {
        self.active[0].max(self.active[1])
    }

    pub(super) fn is_crowded(&self) -> bool {
        self.active().max(self.rescues) > self.capacity - self.capacity / 8 - self.capacity.min(1)
    }

    fn next_epoch(&mut self) {
        self.epoch = self.epoch.wrapping_add(1);
        (self.active, self.epoch_misses, self.epoch_pages) = ([0, self.active[0]], 0, 0);
    }

    /// Notes a miss in the extent with this `history`. Returns whether to fetch all of it.
    pub(super) fn miss(&mut self, history: &mut History) -> bool {
        self.misses = self.misses.wrapping_add(1);
        self.epoch_misses += 1;
        if self.epoch_misses > EPOCH * self.capacity {
            self.next_epoch();
        }
        if std::mem::replace(&mut history.epoch, self.epoch) != self.epoch {
            history.misses = 0;
        }
        history.misses = history.misses.saturating_add(1);
        history.is_sparse = true;
        self.active[0] += usize::from(history.misses == 2);

        if history.burst == 0 {
            history.burst_start = self.misses;
        }
        history.burst = (history.burst + 1) % BURST;
        if history.burst == 0 {
            let all_misses = self.misses.wrapping_sub(history.burst_start) as usize;
            history.is_proved_dense = all_misses * HOT <= usize::from(BURST) * self.active();
        }
        history.misses >= MISSES && (!self.is_crowded() || history.is_proved_dense)
    }

    /// Notes that so many `pages` have entered the cache.
    pub(super) fn admit(&mut self, pages: usize) {
        let turnover = self.capacity * EXTENT_PAGES;
        self.epoch_pages += pages;
        if self.epoch_pages > turnover {
            self.next_epoch();
        }
        self.pages_since_rescue += pages;
        if self.pages_since_rescue > turnover {
            self.rescues = 0;
        }
    }

    /// Notes that an extent that was parked to make room has been touched at random.
    pub(super) fn rescue(&mut self) {
        (self.rescues, self.pages_since_rescue) = (self.capacity.min(self.rescues + 1), 0);
    }

    /// Notes that an extent has been evicted after nobody touched it while it was parked.
    pub(super) fn unused_victim(&mut self) {
        self.rescues = self.rescues.saturating_sub(self.capacity / 8 + 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAPACITY: usize = 64;

    /// The promotions during misses in the extents that `choose` picks, none of which stays whole.
    fn promotions(
        misses: usize,
        mut choose: impl FnMut(&mut fastrand::Rng) -> usize,
    ) -> Vec<usize> {
        let (mut density, mut random) = (Density::default(), fastrand::Rng::with_seed(3));
        density.resize(CAPACITY * EXTENT_PAGES);
        let mut histories = vec![History::default(); 64 * CAPACITY];
        let extents = (0..misses).map(|_| choose(&mut random));
        extents.filter(|extent| density.miss(&mut histories[*extent])).collect()
    }

    #[test]
    fn random_misses_over_more_than_the_cache_bring_in_no_extent() {
        for times in [2, 4, 8, 16, 64] {
            let promoted = promotions(200_000, |random| random.usize(..times * CAPACITY));
            assert!(promoted.len() <= 2, "{times} times the cache: {}", promoted.len());
        }
    }

    #[test]
    fn a_set_that_fits_comes_in_whole_after_a_few_misses_each() {
        let mut promoted = promotions(16 * 32, |random| random.usize(..32));
        promoted.sort_unstable();
        promoted.dedup();
        assert!(promoted.len() >= 31);
    }

    #[test]
    fn a_crowded_cache_brings_in_only_the_extents_that_miss_far_more_than_others() {
        let choose = |random: &mut fastrand::Rng| {
            let span = if random.bool() { 4 } else { 4 * CAPACITY };
            random.usize(..span)
        };
        let promoted = promotions(20_000, choose);
        assert!(promoted.iter().all(|extent| *extent < 4) && promoted.len() > 1000);
    }

    #[test]
    fn victims_that_keep_being_touched_make_the_cache_crowded_until_one_is_not() {
        let mut density = Density::default();
        density.resize(CAPACITY * EXTENT_PAGES);
        (0..CAPACITY).for_each(|_| density.rescue());
        assert!(density.is_crowded());
        density.unused_victim();
        assert!(!density.is_crowded());
    }
}
