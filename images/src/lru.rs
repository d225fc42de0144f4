//! What exact LRU makes of the probe's accesses: the baseline for a pager, which sees no hits.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::Accesses;

impl Accesses {
    /// The misses among the `counted` accesses, in a cache of so many `pages` that has seen all
    /// accesses from the first on.
    pub fn lru_misses(&self, pages: usize, counted: Range<u64>) -> usize {
        let (mut last_use, mut by_age) = (BTreeMap::new(), BTreeMap::new());
        let misses = (0..counted.end).filter(|&step| {
            let page = self.page(step);
            let hit =
                last_use.insert(page, step).and_then(|earlier| by_age.remove(&earlier)).is_some();
            by_age.insert(step, page);
            if by_age.len() > pages {
                by_age.pop_first();
            }
            !hit && counted.contains(&step)
        });
        misses.count()
    }
}

#[cfg(test)]
mod tests {
    use crate::Pattern;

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
