//! Finds the smallest cache with which the program stalls no more than it may.
//!
//! Memory that is known to be idle is given back quickly. Beyond that only trying tells what can be
//! spared, so the cache shrinks slowly until stalls appear, and then grows. Stalls beyond the limit
//! are a debt, and it does not try again until that is paid, which keeps their long-run share below it.
//! All sizes are in pages.

use std::time::Duration;

/// The debt is at most the stalls that are allowed in so many seconds.
const HORIZON: f64 = 40.0;
/// The share that is given back each second to see what happens.
const PROBE: f64 = 0.04;

/// What happened in one period.
#[derive(Clone, Copy, Debug)]
pub(super) struct Period {
    pub(super) length: Duration,
    /// The time in which any thread waited for the pager.
    pub(super) stalled: Duration,
    /// The pages that were fetched from bricks.
    pub(super) fetched: usize,
    /// The pages in the cache that may be in use.
    pub(super) in_use: usize,
}

#[derive(Debug)]
pub(super) struct Sizer {
    size: f64,
    /// Seconds of stall beyond what was allowed.
    debt: f64,
}

impl Sizer {
    pub(super) fn new(size: usize) -> Self {
        Self { size: size as f64, debt: 0.0 }
    }

    /// Returns the next size, from `least` to `most`, for stalls of at most the share `limit`.
    pub(super) fn step(&mut self, period: Period, limit: f64, least: usize, most: usize) -> usize {
        let (length, stalled) = (period.length.as_secs_f64(), period.stalled.as_secs_f64());
        // No cache, however large, spares a program the first touch of its pages.
        let stalled = if period.fetched == 0 { 0.0 } else { stalled };
        // A quarter of the limit is kept in hand, for the stalls that a change of phase brings.
        let allowed = 0.75 * limit * length;
        self.debt = (self.debt + stalled - allowed).clamp(0.0, limit * HORIZON);

        if stalled > limit * length {
            let step = 0.5 * length * self.size * (stalled / length).max(0.25);
            self.size += step.max(period.fetched as f64).min(self.size / 2.0);
        } else {
            let unused = (self.size - 1.25 * period.in_use as f64).max(0.0);
            let probe = if self.debt > 0.0 { 0.0 } else { PROBE * self.size };
            let slack = (1.0 - stalled / allowed).max(0.0);
            self.size -= length.min(1.0) * slack * probe.max(unused / 4.0);
        }
        self.size = self.size.clamp(least.min(most) as f64, most as f64);
        #[allow(
            clippy::cast_possible_truncation,
            clippy::cast_sign_loss,
            reason = "it is in range"
        )]
        let size = self.size as usize;
        size
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOST: usize = 1 << 18;
    const LENGTH: Duration = Duration::from_millis(250);

    /// Runs a program that stalls badly whenever its `set` does not fit. Returns the sizes in each
    /// period, and the share of the time that it stalled.
    fn run(sizer: &mut Sizer, set: usize, seconds: u32, knows_idle: bool) -> (Vec<usize>, f64) {
        let (mut size, mut total) = (sizer.step(quiet(MOST), 0.01, 0, MOST), Duration::ZERO);
        let step = |_| {
            let missing = set.saturating_sub(size) as f64 / set as f64;
            let stalled = LENGTH.mul_f64((missing * 20.0).min(0.9));
            let fetched = usize::try_from(stalled.as_micros()).unwrap() / 100;
            total += stalled;
            let in_use = if knows_idle { set.min(size) } else { size };
            size =
                sizer.step(Period { length: LENGTH, stalled, fetched, in_use }, 0.01, 2048, MOST);
            size
        };
        ((0..4 * seconds).map(step).collect(), total.as_secs_f64() / f64::from(seconds))
    }

    fn quiet(in_use: usize) -> Period {
        Period { length: LENGTH, stalled: Duration::ZERO, fetched: 0, in_use }
    }

    #[test]
    fn the_cache_settles_near_the_working_set_within_the_limit_on_stalls() {
        for knows_idle in [true, false] {
            let (sizes, stalled) = run(&mut Sizer::new(MOST), MOST / 8, 600, knows_idle);
            assert!(sizes[4 * 60..].iter().all(|size| *size < MOST / 4), "{knows_idle}");
            assert!(stalled < 0.01, "{stalled}");
        }
    }

    #[test]
    fn the_cache_follows_a_larger_phase_within_seconds_and_a_smaller_one_afterwards() {
        let mut sizer = Sizer::new(MOST / 8);
        let (sizes, _) = run(&mut sizer, MOST / 2, 60, true);
        assert!(sizes[4 * 5] >= MOST / 2 && sizes[4 * 5] < MOST);
        assert!(*run(&mut sizer, MOST / 16, 60, true).0.last().unwrap() < MOST / 8);
    }

    #[test]
    fn idle_memory_is_given_back_even_after_long_stalls() {
        let mut sizer = Sizer::new(MOST);
        sizer.step(Period { stalled: LENGTH, fetched: 1, ..quiet(MOST) }, 0.01, 0, MOST);
        let sizes = (0..40).map(|_| sizer.step(quiet(MOST / 8), 0.01, 0, MOST));
        assert!(sizes.min() < Some(MOST / 4));
    }

    #[test]
    fn first_touches_do_not_grow_the_cache() {
        let first_touch = Period { stalled: LENGTH, ..quiet(1000) };
        assert!(Sizer::new(1000).step(first_touch, 0.01, 0, MOST) <= 1000);
    }
}
