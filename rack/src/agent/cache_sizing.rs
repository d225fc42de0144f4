//! Divides a host's RAM among its VMs' caches, by how long their guests stall. It does no I/O.
//!
//! Each cache has its floor. The rest goes to the guests that stall, the worst first. A cache shrinks
//! only when its RAM is needed: for another's floor, or by a guest that stalls far more.

/// A guest that waits for its memory for less than this share of the time is content.
const CONTENT_STALL_PERCENT: f64 = 1.0;
/// A cache gives RAM up to one whose guest stalls this many times as long. The gap keeps two caches
/// from passing the same RAM back and forth.
const STALL_RATIO: f64 = 4.0;

/// One VM's cache. Sizes are in MiB.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cache {
    pub(super) floor: usize,
    pub(super) ceiling: usize,
    pub(super) current: usize,
    pub(super) resident: usize,
    pub(super) stall_percent: f64,
}

/// The next size of one cache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Allotment {
    pub(super) mib: usize,
    /// Whether the cache should have grown, but there was no RAM for it.
    pub(super) is_starved: bool,
}

impl Cache {
    /// Returns by how much the cache would like to grow. One that is not full stalls for other reasons.
    fn wish(&self) -> usize {
        let is_short =
            self.stall_percent >= CONTENT_STALL_PERCENT && 4 * self.resident >= 3 * self.current;
        if is_short { self.ceiling.saturating_sub(self.current).min(self.current / 2) } else { 0 }
    }
}

/// Returns the next size of each of `caches`, on a host with `capacity`. RAM that one gives up goes to
/// another only in a later call, once it is free.
pub(super) fn size_caches(capacity: usize, caches: &[Cache]) -> Vec<Allotment> {
    let mut sizes =
        Vec::from_iter(caches.iter().map(|cache| cache.current.clamp(cache.floor, cache.ceiling)));
    let mut by_stall = Vec::from_iter(0..caches.len());
    by_stall.sort_by(|a, b| caches[*a].stall_percent.total_cmp(&caches[*b].stall_percent));

    let mut excess = sizes.iter().sum::<usize>().saturating_sub(capacity);
    for &index in &by_stall {
        let cut = excess.min(sizes[index] - caches[index].floor);
        sizes[index] -= cut;
        excess -= cut;
    }

    let mut spare =
        capacity.saturating_sub(caches.iter().map(|cache| cache.current.max(cache.floor)).sum());
    let mut is_starved = vec![false; caches.len()];
    for &index in by_stall.iter().rev() {
        let cache = &caches[index];
        let wish = if sizes[index] < cache.current { 0 } else { cache.wish() };
        let granted = wish.min(spare).min(cache.ceiling - sizes[index]);
        sizes[index] += granted;
        spare -= granted;
        let mut missing = wish - granted;
        for &other in by_stall
            .iter()
            .take_while(|other| STALL_RATIO * caches[**other].stall_percent < cache.stall_percent)
        {
            // A cache shrinks by an eighth at a time, so that its guest's stall shows before it is large.
            let least = (caches[other].current - caches[other].current.div_ceil(8))
                .max(caches[other].floor);
            let cut = missing.min(sizes[other].saturating_sub(least));
            sizes[other] -= cut;
            missing -= cut;
        }
        is_starved[index] = wish > 0 && missing == wish;
    }
    sizes
        .into_iter()
        .zip(is_starved)
        .map(|(mib, is_starved)| Allotment { mib, is_starved })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a host of 1,000 MiB for 100 rounds. Each guest stalls as far as its working set exceeds its cache.
    fn settle(caches: &mut [Cache], working_sets: &[usize]) -> Vec<Allotment> {
        let mut allotments = Vec::new();
        for _ in 0..100 {
            for (cache, working_set) in caches.iter_mut().zip(working_sets) {
                cache.resident = cache.current.min(*working_set);
                cache.stall_percent =
                    100.0 * (working_set - cache.resident) as f64 / *working_set as f64;
            }
            allotments = size_caches(1000, caches);
            let before: usize = caches.iter().map(|cache| cache.current).sum();
            let during: usize = caches
                .iter()
                .zip(&allotments)
                .map(|(cache, next)| cache.current.max(next.mib))
                .sum();
            assert!(during <= before.max(1000), "{caches:?}");
            for (cache, next) in caches.iter_mut().zip(&allotments) {
                cache.current = next.mib;
                assert!((cache.floor..=cache.ceiling).contains(&next.mib));
            }
        }
        allotments
    }

    fn cache(floor: usize) -> Cache {
        Cache { floor, ceiling: 2000, current: floor, resident: 0, stall_percent: 0.0 }
    }

    #[test]
    fn ram_follows_the_working_sets_and_no_floor_is_touched() {
        let mut caches = [cache(100), cache(100), cache(100)];
        settle(&mut caches, &[700, 50, 50]);
        assert!(caches[0].current >= 700 && caches[1].current == 100, "{caches:?}");
        let allotments = settle(&mut caches, &[50, 700, 50]);
        assert!(caches[1].current >= 693 && caches[2].current == 100, "{caches:?}");
        assert!(allotments.iter().all(|allotment| !allotment.is_starved));
    }

    #[test]
    fn guests_that_cannot_all_be_served_are_starved_and_their_sizes_come_to_rest() {
        let mut caches = [cache(100), cache(100)];
        let allotments = settle(&mut caches, &[900, 900]);
        assert!(allotments.iter().all(|allotment| allotment.is_starved));
        assert_eq!(size_caches(1000, &caches), allotments);
    }

    #[test]
    fn a_new_vm_s_floor_is_taken_from_the_guest_that_stalls_least() {
        let grown =
            |stall_percent| Cache { current: 500, resident: 500, stall_percent, ..cache(100) };
        let sizes = size_caches(1000, &[grown(30.0), grown(20.0), cache(300)]);
        assert_eq!(Vec::from_iter(sizes.iter().map(|size| size.mib)), [500, 200, 300]);
    }
}
