//! Guesses which pages follow a miss.
//!
//! Three misses at one stride make a stream. Its window doubles each time the pages fetched for it
//! are used up, and random misses never open one.

use crate::Page;

pub(super) const MAX_WINDOW: u8 = 31;
const MAX_STRIDE: u32 = 16;

#[derive(Clone, Copy, Default)]
struct Stream {
    /// The last page that was missed or guessed.
    last: u32,
    stride: i32,
    window: u8,
}

/// Follows a few streams at once, so that other misses in between do not break one.
#[derive(Default)]
pub(super) struct Prefetcher {
    /// Most recently used first.
    streams: [Stream; 8],
}

impl Prefetcher {
    /// Notes a miss, and returns up to `limit` pages to fetch with it. They may be out of range.
    pub(super) fn miss(
        &mut self,
        Page(page): Page,
        limit: u8,
    ) -> impl Iterator<Item = Page> + use<> {
        let near = |stream: &Stream| (1..=MAX_STRIDE).contains(&stream.last.abs_diff(page));
        let step = |stream: &Stream| page.wrapping_sub(stream.last).cast_signed();
        let continued =
            self.streams.iter().position(|stream| near(stream) && step(stream) == stream.stride);
        let index = continued.or_else(|| self.streams.iter().position(near));
        let stride = index.map_or(0, |index| step(&self.streams[index]));
        let window = continued.map_or(0, |index| (self.streams[index].window * 2 + 3).min(limit));

        self.streams[..=index.unwrap_or(7)].rotate_right(1);
        let ahead = move |steps: u8| page.wrapping_add_signed(stride * i32::from(steps));
        self.streams[0] = Stream { last: ahead(window), stride, window };
        (1..=window).map(move |steps| Page(ahead(steps)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    /// Returns the misses and the guesses.
    fn replay(accesses: impl Iterator<Item = u32>) -> (usize, usize) {
        let (mut prefetcher, mut guessed, mut misses) = (Prefetcher::default(), HashSet::new(), 0);
        for page in accesses.map(Page) {
            if !guessed.contains(&page) {
                misses += 1;
                guessed.extend(prefetcher.miss(page, MAX_WINDOW));
            }
        }
        (misses, guessed.len())
    }

    #[test]
    fn scans_miss_once_a_window() {
        assert!(replay(100..3300).0 < 110);
        assert!(replay((100..12900).step_by(4).rev()).0 < 110);
        assert!(replay((100..3300).flat_map(|page| [page, page + 50_000])).0 < 220);
    }

    #[test]
    fn random_misses_fetch_almost_nothing_more() {
        let mut random = fastrand::Rng::with_seed(7);
        assert!(replay((0..10_000).map(|_| random.u32(..30_000))).1 < 50);
    }
}
