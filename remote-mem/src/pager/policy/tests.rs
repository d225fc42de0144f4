use std::collections::BTreeSet;

use images::Pattern;

use super::*;
use crate::pager::table::{Limits, Table};

const SPAN: usize = 16_384;
const ACCESSES: u64 = 400_000;

/// The misses in the second half of the accesses, against those of exact LRU.
fn against_lru(policy: Policy, pattern: Pattern, slots: usize) -> f64 {
    let (mut table, mut misses) = (Table::new(SPAN), 0);
    let limits = Limits { capacity: slots, ..Limits::default() };
    table.configure(policy, limits);
    let accesses = pattern.over(SPAN);
    for step in 0..2 * ACCESSES {
        let page = Page::new(accesses.page(step));
        if table.holder(page).is_none() {
            if table.room.used() == slots {
                let (victim, _) = table.next_victim().unwrap();
                table.finish_eviction(victim);
            }
            assert!(table.begin_fill(page));
            table.finish_fill(page, None, true);
            misses += u32::from(step >= ACCESSES);
        }
    }
    f64::from(misses) / accesses.lru_misses(slots, ACCESSES..2 * ACCESSES) as f64
}

#[test]
fn the_adaptive_policy_is_close_to_lru_on_zipf_and_beats_it_among_scans() {
    for (pattern, slots, bound) in [
        (Pattern::Zipf, SPAN / 4, 1.05),
        (Pattern::Zipf, SPAN / 2, 1.05),
        (Pattern::HotAndScans, SPAN / 4, 0.9),
    ] {
        let [adaptive, fifo] =
            [Policy::Adaptive, Policy::Fifo].map(|policy| against_lru(policy, pattern, slots));
        assert!(adaptive <= bound && adaptive < fifo, "{pattern:?} in {slots}: {adaptive}, {fifo}");
    }
}

#[test]
fn every_policy_gives_up_exactly_the_slots_that_it_has() {
    for policy in [Policy::Adaptive, Policy::Fifo, Policy::Random] {
        let (mut replacement, mut held, mut random) =
            (policy.replacement(), BTreeSet::new(), fastrand::Rng::with_seed(5));
        replacement.resize(50);
        for _ in 0..20_000 {
            let (slot, distance) = (random.u32(..50), random.bool().then(|| random.usize(..80)));
            match random.u8(..8) {
                0 => replacement.resize(random.usize(1..=50)),
                1..3 => {
                    assert!(replacement.victim().map_or(held.is_empty(), |slot| held.remove(&slot)))
                }
                3 if held.remove(&slot) => replacement.remove(slot),
                _ if held.insert(slot) => {
                    let (page, pages) = (Page(0), if random.bool() { 1 } else { 512 });
                    let (wanted, was_read_only) = (random.bool(), random.bool());
                    replacement
                        .admit(slot, Admission { page, pages, wanted, distance, was_read_only })
                }
                _ => {}
            }
        }
        assert_eq!(std::iter::from_fn(|| replacement.victim()).collect::<BTreeSet<_>>(), held);
    }
}
