//! Tests of a whole pager, with real faults and bricks. Other modules' tests share its fixtures.

mod extents;
mod migration;

use std::sync::atomic::AtomicUsize;
use std::sync::mpsc::{self, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

pub(crate) use extents::check_extents_against_model;

use super::table::{Limits, Phase};
use super::*;
use crate::brick::tests::eventually;
use crate::extent::{Extent, PageMask};
use crate::{Brick, LeaseSettings, SEGMENT_SIZE};

const CACHE: usize = 1 << 20;
/// A number of pages that is more than the cache holds.
pub(crate) const OVERFLOW_PAGES: usize = 600;

/// Returns a page that is filled with `value`.
pub(crate) fn contents(value: u32) -> PageBuf {
    std::array::from_fn(|index| value.to_le_bytes()[index % 4])
}

pub(crate) fn write(region: &Region, page: usize, value: u32) {
    region.write(Page::new(page), &contents(value));
}

/// Returns the value that `page` is filled with, and panics if it is not uniform.
pub(crate) fn read(region: &Region, page: usize) -> u32 {
    let mut buffer = [0; PAGE_SIZE];
    region.read(Page::new(page), &mut buffer);
    let value = u32::from_le_bytes(*buffer.first_chunk().unwrap());
    assert!(buffer == contents(value), "page {page} is torn");
    value
}

fn reserve_lease(bricks: &[Brick], size: usize, threads: usize) -> Lease {
    let urls: Vec<_> = bricks.iter().map(Brick::url).collect();
    Lease::reserve(&urls, size, LeaseSettings { threads, ..bricks[0].lease_settings() }).unwrap()
}

/// Starts a pager with the smallest cache, for a new region of `size` bytes.
pub(crate) fn start_pager(bricks: &[Brick], size: usize, uffd: Uffd) -> (Arc<Region>, Pager) {
    start_pager_on(reserve_lease(bricks, size, 1), size, CACHE, uffd)
}

/// Starts a pager that does not evict yet.
pub(crate) fn join_pager(
    lease: Lease,
    size: usize,
    cache: usize,
    uffd: Uffd,
) -> (Arc<Region>, Pager) {
    let region = Arc::new(Region::new(size).unwrap());
    (region.clone(), Pager::with_uffd(region, lease, PagerSettings::new(cache), uffd).unwrap())
}

fn start_pager_on(lease: Lease, size: usize, cache: usize, uffd: Uffd) -> (Arc<Region>, Pager) {
    let (region, pager) = join_pager(lease, size, cache, uffd);
    pager.start_evicting();
    (region, pager)
}

/// Returns a userfaultfd as this kernel has it, and one that lacks `UFFDIO_MOVE`, as on Linux 6.1.
fn uffds_with_and_without_move() -> [Uffd; 2] {
    [Uffd::open().unwrap(), Uffd::open().unwrap().without_move()]
}

/// Returns the phase of the unit that holds `page`, or `None` if the page is absent.
fn phase(pager: &Pager, page: usize) -> Option<Phase> {
    pager.cache.state.lock().table.lookup(Page::new(page)).map(|(_, phase)| phase)
}

/// A pager without threads, whose steps the test takes by itself.
struct ManualPager {
    brick: Brick,
    region: Arc<Region>,
    pager: Pager,
}

impl ManualPager {
    fn new() -> Self {
        let (brick, region) = ([Brick::on_loopback(1)], Arc::new(Region::new(4 << 20).unwrap()));
        region.set_uffd(Uffd::open().unwrap()).unwrap();
        region.register_uffd().unwrap();
        let (lease, settings) = (reserve_lease(&brick, 4 << 20, 1), PagerSettings::new(CACHE));
        let pager = Pager::without_threads(region.clone(), lease, settings).unwrap();
        pager.start_evicting();
        let [brick] = brick;
        Self { brick, region, pager }
    }

    fn phase(&self, page: usize) -> Option<Phase> {
        phase(&self.pager, page)
    }

    fn handler(&self) -> FaultHandler<'_> {
        FaultHandler::new(&self.pager.cache, 0, self.pager.new_staging().unwrap())
    }

    /// Runs `access` on another thread, and returns its result. Meanwhile it calls `first` with the
    /// `handler`, and then serves faults until the access has ended.
    fn serve_during<T: Send>(
        &self,
        handler: &mut FaultHandler,
        access: impl FnOnce(&Region) -> T + Send,
        first: impl FnOnce(&mut FaultHandler),
    ) -> T {
        thread::scope(|scope| {
            let access = scope.spawn(|| access(&self.region));
            first(handler);
            eventually("the access ends", || !handler.step() && access.is_finished());
            access.join().unwrap()
        })
    }

    /// Evicts until the cache is empty, or a write-back fails.
    fn evict_all(&self) -> Result<()> {
        let set_capacity = |capacity| {
            self.pager
                .cache
                .state
                .lock()
                .table
                .configure(Policy::Fifo, Limits { capacity, ..Limits::default() });
        };
        set_capacity(0);
        let mut evictor = Evictor::new(&self.pager.cache, self.pager.new_staging().unwrap());
        let mut result = Ok(true);
        while result.is_ok() && self.pager.statistics().resident > 0 {
            result = evictor.step();
        }
        set_capacity(100);
        result.map(drop)
    }
}

/// Makes random accesses and discards and breaks links, and checks that every read returns what was
/// last written.
pub(crate) fn check_pages_against_model(seed: u64, bricks: &[Brick], uffd: Uffd) {
    let (region, pager) = start_pager(bricks, 2 * SEGMENT_SIZE, uffd);
    // Each thread has pages of its own: at the start, across the two segments, and at the end.
    let starts = [0, SEGMENT_PAGES - OVERFLOW_PAGES / 2, 2 * SEGMENT_PAGES - OVERFLOW_PAGES];
    let run_thread = |start: usize| {
        let mut rng = fastrand::Rng::with_seed(seed + start as u64);
        let mut model = [0; OVERFLOW_PAGES];
        for _ in 0..2500 {
            let index = rng.usize(..OVERFLOW_PAGES);
            let run = index..OVERFLOW_PAGES.min(index + rng.usize(1..40));
            match rng.u32(..500) {
                0 => bricks[rng.usize(..bricks.len())].hang_up(),
                1..10 => {
                    let pages = start + run.start..start + run.end;
                    eventually("the pages are discarded", || pager.discard(pages.clone()).is_ok());
                    model[run].fill(0);
                }
                10..30 => {
                    for index in run {
                        assert_eq!(read(&region, start + index), model[index]);
                    }
                }
                30..40 => {
                    let mut copy = [[0; PAGE_SIZE]];
                    eventually("the page is read", || {
                        pager.read(Page::new(start + index), &mut copy).is_ok()
                    });
                    assert!(copy[0] == contents(model[index]));
                }
                // Few values, so that pages often return to an earlier one, or to zeros.
                40..300 => {
                    model[index] = rng.u32(..3);
                    write(&region, start + index, model[index]);
                }
                _ => assert_eq!(read(&region, start + index), model[index], "seed {seed}"),
            }
            assert!(pager.statistics().resident * PAGE_SIZE <= CACHE);
        }
        for (index, value) in model.into_iter().enumerate() {
            assert_eq!(read(&region, start + index), value);
        }
    };
    thread::scope(|scope| {
        for start in starts {
            scope.spawn(move || run_thread(start));
        }
    });
    assert!(pager.statistics().evicted > 1000);
}

#[test]
fn reads_return_the_last_write_over_both_transports_with_and_without_move() {
    let folder = tempfile::tempdir().unwrap();
    for seed in 0..6 {
        let local = Brick::at(&format!("unix:{}/brick", folder.path().display()), 1);
        let uffd = Uffd::open().unwrap();
        let uffd = if seed % 2 == 0 { uffd } else { uffd.without_move() };
        check_pages_against_model(seed, &[local, Brick::on_loopback(1)], uffd);
    }
}

/// The FIFO policy, with a count of how often page 0 has been mapped.
struct CountingFifo {
    fifo: Box<dyn Replacement>,
    mappings: Arc<AtomicUsize>,
}

impl Replacement for CountingFifo {
    fn resize(&mut self, slots: usize) {
        self.fifo.resize(slots);
    }

    fn admit(&mut self, slot: u32, admission: Admission) {
        if admission.page == Page(0) {
            self.mappings.fetch_add(1, Ordering::Relaxed);
        }
        self.fifo.admit(slot, admission);
    }

    fn remove(&mut self, slot: u32) {
        self.fifo.remove(slot);
    }

    fn victim(&mut self) -> Option<u32> {
        self.fifo.victim()
    }
}

#[test]
fn no_write_is_lost_to_an_eviction_that_races_it() {
    const ROUNDS: usize = 12;
    for uffd in uffds_with_and_without_move() {
        let bricks = [Brick::on_loopback(1)];
        let (region, pager) = start_pager(&bricks, 8 << 20, uffd);
        let mappings = Arc::new(AtomicUsize::new(0));
        let fifo = Policy::Fifo.replacement();
        pager.set_replacement(Box::new(CountingFifo { fifo, mappings: mappings.clone() }));
        let mut value = 1;
        write(&region, 0, value);

        // This thread keeps the cache turning over until `stop` is dropped. It is not scoped,
        // because it would block for ever if nothing were evicted.
        let (stop, stopped) = mpsc::channel::<()>();
        let other_region = region.clone();
        let churn = thread::spawn(move || {
            for page in (1..=OVERFLOW_PAGES).cycle() {
                if stopped.try_recv() == Err(TryRecvError::Disconnected) {
                    break;
                }
                write(&other_region, page, 1);
            }
        });

        for _ in 0..ROUNDS {
            // The first mapping may end the last round's eviction. The other two each follow an
            // unmapping that happened under the writer.
            let goal = mappings.load(Ordering::Relaxed) + 3;
            let deadline = Instant::now() + Duration::from_secs(60);
            while mappings.load(Ordering::Relaxed) < goal {
                assert!(Instant::now() < deadline, "page 0 was never unmapped under its writer");
                assert_eq!(read(&region, 0), value);
                value += 1;
                write(&region, 0, value);
            }
            // A page in constant use is mapped again before it is written back, so it must rest to
            // be evicted. The next read then comes from the brick.
            eventually("page 0 is evicted", || phase(&pager, 0).is_none());
        }
        assert_eq!(read(&region, 0), value);
        drop(stop);
        churn.join().unwrap();
    }
}

#[test]
fn zero_and_unchanged_pages_are_not_sent() {
    let bricks = [Brick::on_loopback(1)];
    let (region, pager) = start_pager(&bricks, 8 << 20, Uffd::open().unwrap());
    for page in 0..OVERFLOW_PAGES {
        write(&region, page, 0);
    }
    assert_eq!(pager.statistics().written, 0);
    for _ in 0..4 {
        for page in 0..OVERFLOW_PAGES {
            write(&region, page, 7);
        }
    }
    let statistics = pager.statistics();
    assert!(
        statistics.evicted > 3 * OVERFLOW_PAGES && statistics.written <= OVERFLOW_PAGES,
        "{statistics:?}"
    );
}

#[test]
fn the_neighbours_of_a_filled_page_still_fault() {
    let bricks = [Brick::on_loopback(1)];
    let region = Arc::new(Region::new(8 << 20).unwrap());
    let settings = PagerSettings { prefetch: false, ..PagerSettings::new(8 << 20) };
    let pager = Pager::start(region.clone(), reserve_lease(&bricks, 8 << 20, 1), settings).unwrap();
    pager.preload(Page(0), &vec![contents(5); 2048]).unwrap();
    for page in 512..1536 {
        assert_eq!(read(&region, page), 5);
    }
    eventually("each page has faulted", || pager.statistics().faults == 1024);
}

#[test]
fn prefetch_steps_over_resident_pages_and_stops_at_the_edges() {
    let bricks = [Brick::on_loopback(1)];
    let (region, pager) = start_pager(&bricks, 200 * PAGE_SIZE, Uffd::open().unwrap());
    pager.preload(Page(0), &vec![contents(5); 200]).unwrap();
    for page in [20, 130, 198] {
        write(&region, page, 6);
    }
    let expected = |page| if [20, 130, 198].contains(&page) { 6 } else { 5 };
    for page in (100..200).chain((0..100).rev()) {
        assert_eq!(read(&region, page), expected(page));
    }
    assert!(pager.statistics().fetched <= 200);
}

#[test]
fn a_discard_wins_over_a_fetch_at_every_step_of_the_fetch() {
    for steps_before_the_discard in 0..3 {
        let manual = ManualPager::new();
        let mut handler = manual.handler();
        manual.pager.preload(Page(0), &vec![contents(5); 64]).unwrap();
        // These open a stream, so that page 2 is demanded and page 3 is read ahead.
        manual.serve_during(&mut handler, |region| [read(region, 0), read(region, 1)], |_| ());
        let discard = |handler: &mut FaultHandler| {
            let goals = [(2, Phase::Filling), (2, Phase::Resident)];
            for (page, phase) in goals.into_iter().take(steps_before_the_discard) {
                eventually("the fetch advances", || {
                    handler.step();
                    [Some(phase), Some(Phase::Resident)].contains(&manual.phase(page))
                });
            }
            manual.pager.discard(2..4).unwrap();
        };
        manual.serve_during(&mut handler, |region| read(region, 2), discard);
        let after = |region: &Region| [2, 3, 4].map(|page| read(region, page));
        assert_eq!(manual.serve_during(&mut handler, after, |_| ()), [0, 0, 5]);
    }
}

#[test]
fn the_faults_of_several_threads_are_in_flight_at_once() {
    let (manual, pages) = (ManualPager::new(), [0, 100, 300, 700]);
    let mut handler = manual.handler();
    manual.pager.preload(Page(0), &vec![contents(5); 1024]).unwrap();
    let read_all = |region: &Region| {
        thread::scope(|scope| {
            pages
                .map(|page| scope.spawn(move || read(region, page)))
                .map(|reader| reader.join().unwrap())
        })
    };
    let ask_for_all = |handler: &mut FaultHandler| {
        manual.brick.while_lease_is_locked(manual.pager.lease().epoch(), || {
            eventually("all pages are requested", || {
                !handler.step()
                    && pages.iter().all(|page| manual.phase(*page) == Some(Phase::Filling))
            });
        });
    };
    assert_eq!(manual.serve_during(&mut handler, read_all, ask_for_all), [5; 4]);
}

#[test]
fn a_custom_policy_takes_over_the_resident_pages() {
    struct Newest(Vec<u32>);
    impl Replacement for Newest {
        fn resize(&mut self, _: usize) {}
        fn admit(&mut self, slot: u32, _: Admission) {
            self.0.push(slot);
        }
        fn remove(&mut self, slot: u32) {
            self.0.retain(|other| *other != slot);
        }
        fn victim(&mut self) -> Option<u32> {
            self.0.pop()
        }
    }
    let manual = ManualPager::new();
    let mut handler = manual.handler();
    manual.serve_during(
        &mut handler,
        |region| [50, 900, 400].map(|page| read(region, page)),
        |_| (),
    );
    manual.pager.set_replacement(Box::new(Newest(Vec::new())));
    let table = &mut manual.pager.cache.state.lock().table;
    let victims = std::iter::from_fn(|| table.next_victim()).map(|(unit, _)| unit);
    assert!(victims.eq([400, 900, 50].map(Page).map(table::Unit::Page)));
}

#[test]
fn a_page_whose_write_back_failed_is_kept_and_sent_again() {
    let manual = ManualPager::new();
    let mut handler = manual.handler();
    // The link is replaced within moments, so it may take a few tries to catch it broken.
    for value in 2.. {
        manual.serve_during(&mut handler, |region| write(region, 9, value), |_| ());
        manual.brick.hang_up();
        let failed = manual.evict_all().is_err();
        assert_eq!(manual.phase(9), failed.then_some(Phase::Parked));
        eventually("the page is evicted", || manual.evict_all().is_ok());
        assert_eq!(manual.serve_during(&mut handler, |region| read(region, 9), |_| ()), value);
        if failed {
            break;
        }
    }
}

#[test]
fn a_discard_that_is_retried_spares_a_page_that_has_been_stored_since() {
    let manual = ManualPager::new();
    let cache = &manual.pager.cache;
    manual.pager.preload(Page(0), &[contents(5); 2]).unwrap();
    // This is what a discard of both pages leaves behind if it cannot reach the brick.
    cache.lock_exclusive().discard_locally(&Vec::from_iter(std::iter::once(0..2)));
    cache.state.lock().failed_discards.insert(Extent(0), PageMask::from_iter(0..2));
    manual.serve_during(&mut manual.handler(), |region| write(region, 1, 6), |_| ());
    manual.evict_all().unwrap();
    cache.lock_exclusive().retry_failed_discards().unwrap();
    let mut stored = [[9; PAGE_SIZE]; 2];
    cache.lease.read(&mut [(Page(0), &mut stored)]).unwrap();
    assert!(stored == [0, 6].map(contents));
}

#[test]
fn cleaning_keeps_the_dirty_pages_within_max_dirty() {
    for cache in [8 << 20, 32 << 20] {
        let bricks = [Brick::on_loopback(1)];
        let (region, pager) = start_pager_on(
            reserve_lease(&bricks, 8 << 20, 1),
            8 << 20,
            cache,
            Uffd::open().unwrap(),
        );
        pager.configure(PagerSettings { max_dirty: 40 * PAGE_SIZE, ..pager.settings() }).unwrap();
        for page in 0..OVERFLOW_PAGES {
            write(&region, page, 3);
        }
        eventually("the pages are clean", || pager.statistics().written >= OVERFLOW_PAGES - 40);
        assert_eq!(pager.statistics().evicted, 0);
    }
}
