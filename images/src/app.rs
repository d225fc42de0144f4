//! The whole programs that the probe can run.

use crate::key_value_index::{Layout, RECORD_SIZE, Slot, find_slot};
use crate::lru::Lru;

const PAGE_SIZE: usize = 4096;

/// A program of the probe. `probe/apps` describes how each uses memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum App {
    /// Writes memory that nothing has touched.
    FirstTouch,
    /// Quicksort, in place.
    Sort,
    /// Lloyd's k-means.
    KMeans,
    /// PageRank over a streamed list of edges.
    Graph,
    /// A hash table of records, whose popularity follows Zipf's law.
    KeyValue,
}

impl App {
    /// Every program.
    pub const ALL: [Self; 5] =
        [Self::FirstTouch, Self::Sort, Self::KMeans, Self::Graph, Self::KeyValue];

    /// What the probe and its users call the program.
    pub fn name(self) -> &'static str {
        match self {
            Self::FirstTouch => "first-touch",
            Self::Sort => "sort",
            Self::KMeans => "k-means",
            Self::Graph => "graph",
            Self::KeyValue => "key-value",
        }
    }

    /// The RAM that the probe needs for a program with so much data. The data is in one piece, so
    /// what does not fit below the 32-bit hole goes wholly above it.
    pub fn memory_mib(data_mib: usize) -> usize {
        const BELOW_HOLE_MIB: usize = 3072;
        match data_mib + 8 {
            small @ ..=BELOW_HOLE_MIB => small,
            _ => BELOW_HOLE_MIB + data_mib,
        }
    }
}

/// The misses of exact LRU on 4 KiB pages during a run of [`App::KeyValue`] on one vCPU. The cache
/// starts with what loading the store has left in it.
#[allow(clippy::cast_possible_truncation, reason = "a record's number was a `usize`")]
pub fn key_value_lru_misses(data_mib: usize, cache_mib: usize) -> usize {
    let layout = Layout::within(data_mib << 20);
    let mut slots = vec![[0; 2]; layout.slots];
    layout.build_index(&mut slots);
    let index_pages = size_of_val(&slots[..]).div_ceil(PAGE_SIZE);
    let page_of = |record: usize| index_pages + record * RECORD_SIZE / PAGE_SIZE;

    let pages = page_of(layout.records - 1) + 1;
    let mut cache = Lru::new(pages, (cache_mib << 20) / PAGE_SIZE);
    (0..pages).for_each(|page| _ = cache.misses(page));
    let mut misses = 0;
    let mut touch = |page| misses += usize::from(cache.misses(page));
    for key in layout.requests() {
        let slot = find_slot(&slots, key, |slot| touch(slot * size_of::<Slot>() / PAGE_SIZE));
        touch(page_of(slots[slot][1] as usize));
    }
    misses
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_store_misses_less_in_a_larger_cache_and_never_in_one_that_holds_it() {
        let [quarter, half, all] = [4, 8, 16].map(|cache_mib| key_value_lru_misses(16, cache_mib));
        assert!(quarter > half && half > 0 && all == 0, "{quarter} {half} {all}");
    }
}
