//! What exact LRU makes of the probe's accesses: the baseline for a pager, which sees no hits.

use std::ops::Range;

use crate::Accesses;

/// A cache that evicts the page that was used least recently.
pub(crate) struct Lru {
    /// For each cached page, its older and its newer neighbour in a ring. The last entry is no page:
    /// it comes after the newest and before the oldest.
    links: Vec<Option<(usize, usize)>>,
    free: usize,
}

impl Lru {
    /// An empty cache with room for `capacity` of so many `pages`.
    pub(crate) fn new(pages: usize, capacity: usize) -> Self {
        let mut links = vec![None; pages];
        links.push(Some((pages, pages)));
        Self { links, free: capacity }
    }

    fn neighbours(&mut self, page: usize) -> &mut (usize, usize) {
        self.links[page].as_mut().expect("the page is in the ring")
    }

    /// Takes `page` out of the ring, and tells whether it was in it.
    fn remove(&mut self, page: usize) -> bool {
        let Some((older, newer)) = self.links[page].take() else { return false };
        self.neighbours(older).1 = newer;
        self.neighbours(newer).0 = older;
        true
    }

    /// Uses `page`, and tells whether that was a miss.
    pub(crate) fn misses(&mut self, page: usize) -> bool {
        let (head, missed) = (self.links.len() - 1, !self.remove(page));
        let newest = std::mem::replace(&mut self.neighbours(head).0, page);
        self.neighbours(newest).1 = page;
        self.links[page] = Some((newest, head));
        if missed && self.free > 0 {
            self.free -= 1;
        } else if missed {
            let oldest = self.neighbours(head).1;
            self.remove(oldest);
        }
        missed
    }
}

impl Accesses {
    /// The misses among the `counted` accesses, in a cache of so many `pages` that has seen all
    /// accesses from the first on.
    #[allow(clippy::cast_possible_truncation, reason = "the span was a `usize`")]
    pub fn lru_misses(&self, pages: usize, counted: Range<u64>) -> usize {
        let mut cache = Lru::new(self.span as usize, pages);
        let missed = (0..counted.end).filter(|step| cache.misses(self.page(*step)));
        missed.filter(|step| counted.contains(step)).count()
    }
}

#[cfg(test)]
mod tests {
    use super::Lru;
    use crate::Pattern;

    #[test]
    fn a_hit_saves_a_page_from_being_the_next_victim() {
        let mut cache = Lru::new(3, 2);
        let missed = [0, 1, 0, 2, 0, 1].map(|page| cache.misses(page));
        assert_eq!(missed, [true, true, false, true, false, true]);
    }

    #[test]
    fn a_loop_always_hits_if_it_fits_and_never_otherwise() {
        let accesses = Pattern::Sequential.over(100);
        assert_eq!([100, 99].map(|pages| accesses.lru_misses(pages, 100..400)), [0, 300]);
    }

    #[test]
    fn zipf_s_pages_are_as_popular_as_the_law_says() {
        let (accesses, mut counts) = (Pattern::Zipf.over(1000), [0.0; 1000]);
        (0..1_000_000).for_each(|step| counts[accesses.page(step)] += 1e-6);
        counts.sort_by(|a, b| f64::total_cmp(b, a));
        let weight = |ranks: i32| (1..=ranks).map(|rank| f64::from(rank).powf(-0.99)).sum::<f64>();
        for ranks in [1_u16, 10, 250, 500] {
            let share: f64 = counts[..ranks.into()].iter().sum();
            assert!(
                (share - weight(ranks.into()) / weight(1000)).abs() < 0.015,
                "{ranks}: {share}"
            );
        }
    }
}
