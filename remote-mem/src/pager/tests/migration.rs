//! Tests of handing memory from one pager to another.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::net::Shutdown;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;

use super::*;
use crate::{PageRuns, PageSet};

/// A write log that reports the pages that a test inserts.
#[derive(Clone, Default)]
struct FakeLog(Arc<Mutex<BTreeSet<usize>>>);

impl WriteLog for FakeLog {
    fn start(&self) -> io::Result<()> {
        self.0.lock().clear();
        Ok(())
    }

    fn stop(&self) {}

    fn collect(&self, written: &mut PageSet) -> io::Result<()> {
        for page in self.0.lock().iter() {
            written.set(Page::new(*page), true);
        }
        Ok(())
    }

    fn rearm(&self, pages: &PageSet) -> io::Result<()> {
        self.0.lock().retain(|page| !pages.contains(Page::new(*page)));
        Ok(())
    }
}

/// Starts a second pager that joins the lease of `source`.
fn start_target(source: &Pager, size: usize, cache: usize, uffd: Uffd) -> (Arc<Region>, Pager) {
    let region = Arc::new(Region::new(size).unwrap());
    let lease = Lease::join(source.lease().export_table(), LeaseSettings::default()).unwrap();
    (region.clone(), Pager::with_uffd(region, lease, PagerSettings::new(cache), uffd).unwrap())
}

/// Runs one round of write-back.
fn flush(source: &mut MigrationSource, last: bool) {
    let dirty = source.dirty_pages(last).unwrap();
    source.write_back(&dirty).unwrap();
}

#[test]
fn a_destination_drops_or_refreshes_what_it_warmed_if_the_source_changes_it() {
    for (cache, warmed) in [(CACHE, 4), (32 << 20, 512)] {
        let bricks = [Brick::on_loopback(1)];
        let (source_region, pager) = start_pager(&bricks, 8 << 20, Uffd::open().unwrap());
        for page in 0..4 {
            write(&source_region, page, 1);
        }
        let (mut source, stored) = pager.begin_migration();
        flush(&mut source, false);

        let (target_region, target) = start_target(&pager, 8 << 20, cache, Uffd::open().unwrap());
        target.set_stored(stored).unwrap();
        target.apply_changes(&source.changes()).unwrap();
        let hot: PageRuns = (0..warmed).map(Page::new).collect();
        assert!(target.warm(&hot).unwrap() > 4 * PAGE_SIZE);

        write(&source_region, 1, 2);
        write(&source_region, 2, 0);
        pager.discard(3..4).unwrap();
        source.stop_evicting();
        flush(&mut source, true);
        target.apply_changes(&source.changes()).unwrap();
        assert_eq!(target.statistics().resident, if warmed == 512 { 512 } else { 1 });
        assert!(target.lease().acquire(target.lease().epoch().successor()).unwrap());
        assert_eq!([0, 1, 2, 3].map(|page| read(&target_region, page)), [1, 2, 0, 0]);

        write(&source_region, 0, 9);
        assert!(source.write_back(&[Page(0)]).is_err(), "the old owner's write landed");
    }
}

#[test]
fn a_write_back_outlasts_a_link_that_has_broken_unnoticed() {
    let bricks = [Brick::on_loopback(1)];
    let (region, pager) = start_pager(&bricks, 8 << 20, Uffd::open().unwrap());
    let (source, _) = pager.begin_migration();
    for value in 1..10 {
        write(&region, 0, value);
        bricks[0].hang_up();
        assert!(source.write_back(&[Page(0)]).unwrap() > PAGE_SIZE);
    }
}

#[test]
fn memory_that_is_in_use_arrives_intact_with_and_without_a_log() {
    const SIZE: usize = 48 << 20;
    const PAGES: usize = SIZE / PAGE_SIZE;
    for (has_log, cache) in [(true, 24 << 20), (false, 24 << 20), (true, SIZE)] {
        for (source_uffd, target_uffd) in
            uffds_with_and_without_move().into_iter().zip(uffds_with_and_without_move())
        {
            let bricks = [Brick::on_loopback(1)];
            let (source_region, pager) =
                start_pager_on(reserve_lease(&bricks, SIZE, 1), SIZE, cache, source_uffd);
            for page in 0..PAGES {
                write(&source_region, page, 1);
            }
            let (log, stopped) = (FakeLog::default(), AtomicBool::new(false));
            let guest = || {
                let (mut rng, mut model) = (fastrand::Rng::with_seed(4), vec![1; PAGES]);
                while !stopped.load(Ordering::Relaxed) {
                    let span = rng.choice([1024, 1024, PAGES]).unwrap();
                    let first = rng.usize(..span);
                    let length = if rng.u8(..) == 0 { 1500 } else { 1 };
                    for (page, value) in model.iter_mut().enumerate().skip(first).take(length) {
                        *value = rng.u32(..3);
                        write(&source_region, page, *value);
                        log.0.lock().insert(page);
                    }
                }
                model
            };
            let (target_region, target) = start_target(&pager, SIZE, cache, target_uffd);
            let (mut source, stored) = pager.begin_migration();
            let model = thread::scope(|scope| {
                let guest = scope.spawn(guest);
                target.set_stored(stored).unwrap();
                source.park_extents();
                source.write_back(&source.cleanable_extents()).unwrap();
                target.apply_changes(&source.changes()).unwrap();
                for pages in [source.hot_extents(), source.hot_pages(), source.active_pages()] {
                    target.warm(&pages).unwrap();
                }
                if has_log {
                    source.start_log(Box::new(log.clone())).unwrap();
                }
                for _ in 0..4 {
                    flush(&mut source, false);
                    target.apply_changes(&source.changes()).unwrap();
                }
                stopped.store(true, Ordering::Relaxed);
                guest.join().unwrap()
            });
            source.stop_evicting();
            flush(&mut source, true);
            target.apply_changes(&source.last_changes()).unwrap();
            assert!(target.lease().acquire(target.lease().epoch().successor()).unwrap());
            source.complete();
            target.start_evicting();
            for _twice in 0..2 {
                for (page, value) in model.iter().enumerate() {
                    assert_eq!(read(&target_region, page), *value, "page {page}");
                }
            }
        }
    }
}

#[test]
fn only_extents_are_written_before_the_log_starts_and_only_those_in_use_are_hot() {
    const SIZE: usize = 32 << 20;
    let (bricks, pages) = ([Brick::on_loopback(1)], 3 * crate::extent::EXTENT_PAGES);
    let (region, pager) =
        start_pager_on(reserve_lease(&bricks, SIZE, 1), SIZE, SIZE, Uffd::open().unwrap());
    // Without cleaning and read-ahead, the last page is cached by itself and all stay dirty.
    let settings = PagerSettings { max_dirty: usize::MAX, ..pager.settings() };
    pager.configure(settings).unwrap();
    for page in (0..pages).rev().skip(1).step_by(512) {
        write(&region, page, 1);
    }
    wait_until_filled(&pager, 0..3);
    pager.configure(PagerSettings { prefetch: false, ..settings }).unwrap();
    write(&region, 5000, 1);

    let (source, _) = pager.begin_migration();
    source.park_extents();
    assert!(source.cleanable_extents().into_iter().eq((0..pages).map(Page::new)));
    assert_eq!(read(&region, 1022), 1);
    assert!(source.hot_extents().pages().eq((512..1024).map(Page::new)));
    assert!(source.hot_pages().pages().eq([Page(5000)]));
}

/// Starts a pager whose first extent is cached whole, and has ones in its first two pages, which
/// are dirty. Nothing is cleaned in the background.
fn with_dirty_extent(bricks: &[Brick]) -> (Arc<Region>, Pager) {
    let lease = reserve_lease(bricks, 32 << 20, 1);
    let (region, pager) = start_pager_on(lease, 32 << 20, 32 << 20, Uffd::open().unwrap());
    pager.configure(PagerSettings { max_dirty: usize::MAX, ..pager.settings() }).unwrap();
    (0..2).for_each(|page| write(&region, page, 1));
    wait_until_filled(&pager, 0..1);
    (region, pager)
}

/// Waits until the table has `extents` as resident, which is a moment after they can be used.
fn wait_until_filled(pager: &Pager, extents: Range<u32>) {
    eventually("the extents are filled", || {
        let table = &pager.cache.state.lock().table;
        extents.clone().all(|index| table.is_filled_whole(Extent(index)))
    });
}

#[test]
fn writing_back_a_part_of_a_parked_extent_leaves_the_rest_dirty() {
    let bricks = [Brick::on_loopback(1)];
    let (_region, pager) = with_dirty_extent(&bricks);
    let (mut source, _) = pager.begin_migration();
    source.park_extents();
    source.write_back(&[Page(0)]).unwrap();
    assert_eq!(source.dirty_pages(true).unwrap(), [Page(1)]);
}

#[test]
fn the_pages_of_an_abandoned_round_are_in_the_next_although_the_log_has_lost_them() {
    let bricks = [Brick::on_loopback(1)];
    let (_region, pager) = with_dirty_extent(&bricks);
    let (mut source, _) = pager.begin_migration();
    source.start_log(Box::new(FakeLog::default())).unwrap();
    assert!(source.dirty_pages(false).unwrap().contains(&Page(1)));
    source.abandon_round();
    assert!(source.dirty_pages(true).unwrap().contains(&Page(1)));
}

#[test]
fn a_parked_page_that_is_to_be_handed_off_is_mapped_before_its_pager_stops() {
    let bricks = [Brick::on_loopback(1)];
    let (region, pager) = with_dirty_extent(&bricks);
    let (source, _) = pager.begin_migration();
    source.park_extents();
    source.stop_evicting();
    source.keep_mapped(&[Page(1)]);
    source.complete();
    // The read would block for ever otherwise.
    assert_eq!(phase(&pager, 1), Some(Phase::Resident));
    assert_eq!(read(&region, 1), 1);
}

#[test]
fn a_refreshed_page_that_returns_to_the_value_that_was_warmed_is_dirty() {
    let bricks = [Brick::on_loopback(1)];
    let (source_region, pager) = with_dirty_extent(&bricks);
    let (mut source, stored) = pager.begin_migration();
    let (region, target) = start_target(&pager, 32 << 20, 32 << 20, Uffd::open().unwrap());
    target.set_stored(stored).unwrap();
    flush(&mut source, false);
    target.apply_changes(&source.changes()).unwrap();
    target.warm(&(0..512).map(Page::new).collect()).unwrap();
    write(&source_region, 1, 2);
    flush(&mut source, true);
    target.apply_changes(&source.last_changes()).unwrap();
    write(&region, 1, 1);
    let dirty = target.cache.lock_exclusive().find_dirty(Extent(0), PageMask::FULL);
    assert_eq!(dirty, PageMask::from_iter([1]));
}

#[test]
fn a_pager_that_owns_its_lease_takes_no_changes_from_a_source() {
    let bricks = [Brick::on_loopback(1)];
    let (region, pager) = with_dirty_extent(&bricks);
    let changes = PageChanges { zeroed: PageRuns::from_iter([Page(1)]), ..PageChanges::default() };
    assert!(pager.apply_changes(&changes).is_err());
    assert_eq!(read(&region, 1), 1);
}

#[test]
fn a_region_is_not_left_to_fault_after_its_hand_over_has_been_given_up() {
    let region = Arc::new(Region::new(1 << 20).unwrap());
    let pager = Pager::local(region, LeaseSettings::default()).unwrap();
    pager.detach();
    assert!(pager.set_pending(&PageRuns::from_iter([Page(1)])).is_err());
}

#[test]
fn links_to_a_source_are_not_used_unless_they_have_been_confirmed_to_it() {
    let region = Arc::new(Region::new(1 << 20).unwrap());
    let pager = Pager::local(region, LeaseSettings::default()).unwrap();
    for can_confirm in [false, true] {
        let [(demand, _source_demand), (bulk, mut source_bulk)] =
            [(); 2].map(|()| UnixStream::pair().unwrap());
        if !can_confirm {
            bulk.shutdown(Shutdown::Write).unwrap();
        }
        let [demand, bulk] = [demand, bulk].map(|socket| net::Socket::from(socket).into());
        assert_eq!(pager.connect_source(demand, bulk).is_ok(), can_confirm);
        assert_eq!(pager.cache.source.is_up(), can_confirm);
        assert_eq!(source_bulk.read(&mut [9; 2]).unwrap(), usize::from(can_confirm));
    }
}
