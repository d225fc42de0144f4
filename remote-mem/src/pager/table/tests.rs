//! Tests of the table alone, without threads or memory.

use super::*;
use crate::pager::read_ahead::ReadAhead;

const PAGE: Page = Page(3);

/// Returns a distinct digest for each `value`, where 0 stands for zeros.
fn digest(value: u64) -> Option<Digest> {
    (value > 0).then(|| Digest::new([0, value]))
}

fn fifo_table(pages: usize, capacity: usize) -> CacheTable {
    let mut table = CacheTable::new(pages);
    table.configure(Policy::Fifo, Limits { capacity, ..Limits::default() });
    table
}

/// Returns a table in which `PAGE` is resident, and stored with this `value`, where 0 is zeros.
fn table_with_page(value: u64) -> CacheTable {
    let mut table = fifo_table(8, 2);
    let origin = if value > 0 { Origin::Brick } else { Origin::Zeros };
    table.set_origin(Extent(0), PageMask::from_iter([PAGE.subpage()]), origin);
    assert!(table.begin_fill(PAGE));
    table.finish_fill(PAGE, digest(value), true);
    table
}

/// Begins to write `PAGE` back with this `value`, and returns whether it has to be sent.
fn must_write(table: &mut CacheTable, value: u64) -> bool {
    !table.begin_store(Extent(0), &[(PAGE.subpage(), digest(value))]).is_empty()
}

#[test]
fn unchanged_and_zero_pages_need_no_write() {
    assert!(!must_write(&mut table_with_page(1), 1) && !must_write(&mut table_with_page(0), 0));
    assert!(must_write(&mut table_with_page(1), 2) && must_write(&mut table_with_page(1), 0));
}

#[test]
fn after_an_unacknowledged_write_no_value_passes_for_unchanged() {
    for (before, attempted) in [(1, 2), (1, 0), (0, 1)] {
        let mut table = table_with_page(before);
        for value in [attempted, before, attempted] {
            assert!(must_write(&mut table, value));
        }
    }
}

#[test]
fn a_page_that_is_discarded_while_filling_keeps_its_slot_until_the_fetch_ends() {
    let mut table = table_with_page(1);
    assert!(table.begin_fill(Page(4)));
    assert!(table.begin_invalidate(Extent(0), PageMask::from_iter([4]), Origin::Zeros).is_empty());
    assert!(!table.begin_fill(Page(4)) && !table.begin_fill(Page(5)));
    assert_eq!(table.begin_map(Page(4)), None);
    assert!(table.begin_fill(Page(4)));
}

#[test]
fn a_cache_over_its_capacity_admits_pages_while_it_shrinks() {
    let (mut table, mut absent) = (fifo_table(1000, 100), (0..).map(Page));
    let mut fill = |table: &mut CacheTable| {
        let fits = |page: &Page| {
            table.begin_fill(*page).then(|| table.finish_fill(*page, None, true)).is_some()
        };
        absent.by_ref().take_while(fits).count()
    };
    assert_eq!(fill(&mut table), 100);
    table.configure(Policy::Fifo, Limits { capacity: 20, ..Limits::default() });
    for used in [90, 80, 70, 60, 50, 40, 30, 20, 20] {
        for _ in 0..20 {
            let (victim, _) = table.next_victim().unwrap();
            table.finish_eviction(victim);
        }
        assert!(fill(&mut table) >= 10 && table.budget.used() == used);
    }
}

#[test]
fn a_slot_costs_no_more_than_the_cache_is_charged() {
    // A slot also has a node in the policy's queues, and an entry in the list of free slots.
    let (node, free_list) = (12, 4);
    assert!(size_of::<Slot>() + node + free_list <= SLOT_OVERHEAD);
}

#[test]
fn a_policy_that_takes_over_a_shrinking_cache_has_room_for_the_pages_of_split_extents() {
    let (mut table, extents) = (CacheTable::new(8 * EXTENT_PAGES), (0..4).map(Extent));
    let limits =
        Limits { capacity: 8 * EXTENT_PAGES, holds_everything: false, allows_extents: true };
    table.configure(Policy::Fifo, limits);
    for extent in extents.clone() {
        assert!(table.queue_fill_for_caller(extent));
        let FillStart::Ready(fill) = table.begin_extent_fill(extent) else { panic!() };
        table.finish_extent_fill(extent, &fill, Box::new([None; EXTENT_PAGES]), Phase::Resident);
    }
    table.configure(Policy::Random, Limits { capacity: 256, ..Limits::default() });
    for extent in extents {
        table.begin_invalidate(extent, PageMask::from_iter([0]), Origin::Zeros);
    }
    assert_eq!(std::iter::from_fn(|| table.next_victim()).count(), 4 * (EXTENT_PAGES - 1));
}

fn table_of_extents() -> CacheTable {
    let mut table = CacheTable::new(64 * EXTENT_PAGES);
    let limits =
        Limits { capacity: 8 * EXTENT_PAGES, holds_everything: false, allows_extents: true };
    table.configure(Policy::Fifo, limits);
    table
}

#[test]
fn an_extent_is_not_fetched_from_its_bricks_while_a_source_has_one_of_its_pages() {
    let mut table = table_of_extents();
    table.set_origin(Extent(0), PageMask::from_iter([PAGE.subpage()]), Origin::Source);
    assert!(!table.queue_fill(Extent(0), true, None));
    assert!(table.begin_fill(PAGE));
    table.finish_fill(PAGE, None, true);
    assert!(table.queue_fill(Extent(0), true, None));
}

#[test]
fn a_parked_extent_is_not_evicted_while_a_fault_waits_for_it() {
    let (mut table, extent) = (table_of_extents(), Extent(0));
    assert!(table.queue_fill_for_caller(extent));
    let FillStart::Ready(fill) = table.begin_extent_fill(extent) else { panic!() };
    table.finish_extent_fill(extent, &fill, Box::new([None; EXTENT_PAGES]), Phase::Parked);
    assert_eq!(table.next_victim(), Some((Unit::Extent(extent), false)));
    assert_eq!(table.eviction_candidate(true), Some(extent));
    table.mark_awaited(extent);
    assert_eq!(table.eviction_candidate(true), None);
}

#[test]
fn the_first_pages_of_a_few_extents_can_all_be_resident_at_once() {
    let (mut table, mut read_ahead) = (CacheTable::new(64 * EXTENT_PAGES), ReadAhead::default());
    let limits =
        Limits { capacity: 8 * EXTENT_PAGES, holds_everything: false, allows_extents: true };
    table.configure(Policy::Adaptive, limits);
    // One instruction needs them all, and their extents would not fit. Each looks like a new
    // stream.
    let needed = [0, 6, 12, 18, 24, 30, 36, 42].map(|extent| Extent(extent).page(0));
    for _ in 0..100 {
        let is_missing = |page: &&Page| !matches!(table.lookup(**page), Some((_, Phase::Resident)));
        let Some(&page) = needed.iter().find(is_missing) else { return };
        read_ahead.on_miss(&mut table, page);
        while table.budget.page_shortage().max(table.budget.extent_shortage()) > 0 {
            let (victim, _) = table.next_victim().unwrap();
            if let Unit::Extent(extent) = victim {
                table.finish_unmap(victim);
                table.begin_eviction(extent);
            }
            table.finish_eviction(victim);
            while table.budget.has_excess_spare() {
                table.budget.begin_reclaim_spare();
                table.budget.finish_reclaim(EXTENT_PAGES);
            }
        }
        if table.begin_fill(page) {
            table.finish_fill(page, None, true);
        }
        while let Some(extent) = table.pop_queued_fill() {
            let FillStart::Ready(fill) = table.begin_extent_fill(extent) else { panic!() };
            table.finish_extent_fill(
                extent,
                &fill,
                Box::new([None; EXTENT_PAGES]),
                Phase::Resident,
            );
        }
    }
    panic!("each page keeps evicting another");
}
