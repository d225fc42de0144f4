//! Handing memory from one pager to another.

use std::collections::BTreeSet;
use std::io;

use parking_lot::Mutex;

use super::*;
use crate::{PageSet, Runs};

/// Reports the pages that a test says were written.
#[derive(Clone, Default)]
struct Marks(Arc<Mutex<BTreeSet<usize>>>);

impl WriteLog for Marks {
    fn start(&self) -> io::Result<()> {
        self.0.lock().clear();
        Ok(())
    }

    fn stop(&self) {}

    fn collect(&self, written: &mut PageSet) -> io::Result<()> {
        self.0.lock().iter().for_each(|page| written.set(Page::new(*page), true));
        Ok(())
    }

    fn rearm(&self, pages: &PageSet) -> io::Result<()> {
        self.0.lock().retain(|page| !pages.contains(Page::new(*page)));
        Ok(())
    }
}

fn destination(source: &Pager, size: usize, cache: usize, uffd: Uffd) -> (Arc<Region>, Pager) {
    let region = Arc::new(Region::new(size).unwrap());
    let lease = Lease::join(source.lease().ticket(), LeaseSettings::default()).unwrap();
    (region.clone(), Pager::over_bricks(region, lease, PagerSettings::new(cache), uffd).unwrap())
}

fn flush(source: &mut MigrationSource, last: bool) {
    let dirty = source.dirty(last).unwrap();
    source.write_back(&dirty).unwrap();
}

#[test]
fn a_destination_drops_or_renews_what_it_warmed_if_the_source_changes_it() {
    for (cache, warmed) in [(CACHE, 4), (32 << 20, 512)] {
        let bricks = [Brick::on_loopback(1)];
        let (old, pager) = running(&bricks, 8 << 20, Uffd::open().unwrap());
        (0..4).for_each(|page| write(&old, page, 1));
        let (mut source, stored) = pager.depart();
        flush(&mut source, false);

        let (new, target) = destination(&pager, 8 << 20, cache, Uffd::open().unwrap());
        target.set_stored(stored).unwrap();
        target.apply(&source.changes()).unwrap();
        assert!(target.warm(&Runs::all(warmed)).unwrap() > 4 * PAGE_SIZE);

        write(&old, 1, 2);
        write(&old, 2, 0);
        pager.discard(3..4).unwrap();
        source.freeze();
        flush(&mut source, true);
        target.apply(&source.changes()).unwrap();
        assert_eq!(target.statistics().resident, if warmed == 512 { 512 } else { 1 });
        assert!(target.lease().claim(target.lease().epoch().successor()).unwrap());
        assert_eq!([0, 1, 2, 3].map(|page| read(&new, page)), [1, 2, 0, 0]);

        write(&old, 0, 9);
        assert!(source.write_back(&[Page(0)]).is_err(), "the old owner's write landed");
    }
}

#[test]
fn a_write_back_outlasts_a_link_that_has_broken_unnoticed() {
    let bricks = [Brick::on_loopback(1)];
    let (region, pager) = running(&bricks, 8 << 20, Uffd::open().unwrap());
    let (source, _) = pager.depart();
    for value in 1..10 {
        write(&region, 0, value);
        bricks[0].hang_up();
        assert!(source.write_back(&[Page(0)]).unwrap() > PAGE_SIZE);
    }
}

#[test]
fn memory_that_is_in_use_arrives_whole_with_and_without_a_log() {
    const SIZE: usize = 48 << 20;
    const PAGES: usize = SIZE / PAGE_SIZE;
    for (has_log, cache) in [(true, 24 << 20), (false, 24 << 20), (true, SIZE)] {
        for (ours, theirs) in both_kinds_of_uffd().into_iter().zip(both_kinds_of_uffd()) {
            let bricks = [Brick::on_loopback(1)];
            let (old, pager) = running_on(lease(&bricks, SIZE, 1), SIZE, cache, ours);
            (0..PAGES).for_each(|page| write(&old, page, 1));
            let (marks, stopped) = (Marks::default(), AtomicBool::new(false));
            let guest = || {
                let (mut random, mut model) = (fastrand::Rng::with_seed(4), vec![1; PAGES]);
                while !stopped.load(Ordering::Relaxed) {
                    let span = random.choice([1024, 1024, PAGES]).unwrap();
                    let first = random.usize(..span);
                    let length = if random.u8(..) == 0 { 1500 } else { 1 };
                    for (page, value) in model.iter_mut().enumerate().skip(first).take(length) {
                        *value = random.u32(..3);
                        write(&old, page, *value);
                        marks.0.lock().insert(page);
                    }
                }
                model
            };
            let (new, target) = destination(&pager, SIZE, cache, theirs);
            let (mut source, stored) = pager.depart();
            let model = thread::scope(|scope| {
                let guest = scope.spawn(guest);
                target.set_stored(stored).unwrap();
                source.park_extents();
                source.write_back(&source.steady_pages()).unwrap();
                target.apply(&source.changes()).unwrap();
                let hot = source.hot();
                [hot.first, hot.later].iter().for_each(|pages| _ = target.warm(pages).unwrap());
                if has_log {
                    source.start_log(Box::new(marks.clone())).unwrap();
                }
                for _ in 0..4 {
                    flush(&mut source, false);
                    target.apply(&source.changes()).unwrap();
                }
                stopped.store(true, Ordering::Relaxed);
                guest.join().unwrap()
            });
            source.freeze();
            flush(&mut source, true);
            target.apply(&source.last_changes()).unwrap();
            assert!(target.lease().claim(target.lease().epoch().successor()).unwrap());
            source.complete();
            target.start_evicting();
            for _twice in 0..2 {
                (0..PAGES)
                    .for_each(|page| assert_eq!(read(&new, page), model[page], "page {page}"));
            }
        }
    }
}
