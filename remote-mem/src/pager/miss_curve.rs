//! The curve of misses against the size of the cache, from refault distances.
//!
//! A page that is fetched again after so many others have been evicted would still have been in a
//! cache that was larger by that many. All sizes are in pages.

use std::time::Duration;

/// Distances are rounded up to one of so many steps in each power of two.
const STEPS: u32 = 8;
const BUCKETS: usize = 32 * STEPS as usize;

#[derive(Clone, Debug)]
pub(super) struct MissCurve {
    /// Pages fetched again, by their distances. The older a fetch is, the less it weighs.
    buckets: [f64; BUCKETS],
    /// The seconds that they cover, weighted in the same way.
    seconds: f64,
}

impl Default for MissCurve {
    fn default() -> Self {
        Self { buckets: [0.0; BUCKETS], seconds: 0.0 }
    }
}

fn bucket(distance: usize) -> usize {
    let shift = distance.max(STEPS as usize).ilog2() - STEPS.ilog2();
    (shift * STEPS) as usize + (distance >> shift)
}

/// The least distance that is beyond `bucket`.
fn end(bucket: usize) -> usize {
    let shift = (bucket / STEPS as usize).saturating_sub(1);
    (bucket - shift * STEPS as usize + 1) << shift
}

impl MissCurve {
    pub(super) fn record(&mut self, distance: usize, pages: usize) {
        self.buckets[bucket(distance)] += pages as f64;
    }

    /// Takes note that `elapsed` has passed. The curve mostly reflects the last `window`.
    pub(super) fn age(&mut self, elapsed: Duration, window: Duration) {
        let weight = (-2.0 * elapsed.div_duration_f64(window)).exp();
        self.buckets.iter_mut().for_each(|pages| *pages *= weight);
        self.seconds = (self.seconds + elapsed.as_secs_f64()) * weight;
    }

    /// The pages a second that would be fetched again if the cache had so many `more`.
    fn rate(&self, more: usize) -> f64 {
        let beyond = (0..).zip(self.buckets).filter(|(bucket, _)| end(*bucket) > more);
        beyond.fold(0.0, |sum, (_, pages)| sum + pages) / self.seconds.max(0.25)
    }

    /// Multiples of a `cache`, up to the first that holds a whole `region`, each with its rate.
    pub(super) fn points(&self, cache: usize, region: usize) -> Vec<(f64, f64)> {
        let mut points = Vec::new();
        for quarters in [4, 5, 6, 8, 12].into_iter().chain((4..32).map(|power| 1 << power)) {
            let size = cache.saturating_mul(quarters) / 4;
            let rate = if size >= region { 0.0 } else { self.rate(size - cache) };
            points.push((quarters as f64 / 4.0, rate));
            if size >= region {
                break;
            }
        }
        points
    }

    /// The pages beyond the cache that are in use during a `window`: as many as would end nine in
    /// ten misses, but no more than are fetched in that time.
    pub(super) fn overflow(&self, window: Duration) -> usize {
        let (all, mut covered) = (self.buckets.iter().sum::<f64>(), 0.0);
        let enough = self.buckets.iter().position(|pages| {
            covered += pages;
            covered >= 0.9 * all
        });
        #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "an estimate")]
        let fetched = (self.rate(0) * window.as_secs_f64()) as usize;
        enough.map_or(0, end).min(fetched)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: Duration = Duration::from_secs(10);

    #[test]
    fn a_distance_is_in_the_first_bucket_that_ends_beyond_it() {
        for distance in (0..5000).chain([(1 << 31) - 1]) {
            let bucket = bucket(distance);
            assert!(distance < end(bucket) && (bucket == 0 || distance >= end(bucket - 1)));
            assert!(bucket < BUCKETS && end(bucket) <= distance + distance / 8 + 1);
        }
    }

    #[test]
    fn a_loop_stops_missing_once_the_cache_holds_it_and_is_forgotten_once_it_ends() {
        let mut curve = MissCurve::default();
        for _ in 0..40 {
            curve.record(1000, 500);
            curve.age(Duration::from_millis(250), WINDOW);
        }
        let rates = [0, 900, 1100].map(|more| curve.rate(more).round());
        assert_eq!((rates, curve.overflow(WINDOW)), ([2000.0, 2000.0, 0.0], 1024));
        (0..240).for_each(|_| curve.age(Duration::from_millis(250), WINDOW));
        assert_eq!(curve.overflow(WINDOW), 0);
    }
}
