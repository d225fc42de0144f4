//! The conformance suite, which runs the same tests over shared memory, TCP, TLS and RDMA.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Duration;

use images::{Lab, LabKernel};
use net::Tls;
use net::testing::hosts;

use crate::brick::tests::eventually;
use crate::pager::tests::{
    OVERFLOW_PAGES, check_extents_against_model, check_pages_against_model, contents, read,
    start_pager, write,
};
use crate::sys::Uffd;
use crate::{
    Brick, Health, Lease, LeaseSettings, PAGE_SIZE, Page, Pager, PagerSettings, Region,
    SEGMENT_SIZE, page,
};

fn reserve(brick: &Brick) -> Lease {
    Lease::reserve(&[brick.url()], SEGMENT_SIZE, brick.lease_settings()).unwrap()
}

/// Returns single pages and runs, more than fit in one request.
fn test_pages() -> Vec<Page> {
    (0..40).chain((100..400).step_by(3)).chain(500..1600).chain(32_760..32_768).map(Page).collect()
}

fn discard_all(lease: &Lease) -> crate::Result<usize> {
    lease.write(&[], &Vec::from_iter(page::runs(&test_pages())))
}

fn write_all(lease: &Lease, value: u32) -> crate::Result<usize> {
    let mut buffer = vec![contents(value); test_pages().len()];
    let pieces = page::split_by_runs(&test_pages(), &mut buffer);
    lease.write(&Vec::from_iter(pieces.iter().map(|(first, pages)| (*first, &**pages))), &[])
}

fn read_all(lease: &Lease) -> crate::Result<Vec<u8>> {
    let mut buffer = vec![[9; PAGE_SIZE]; test_pages().len()];
    lease
        .read(&mut page::split_by_runs(&test_pages(), &mut buffer))
        .map(|_| buffer.into_flattened())
}

/// Returns whether every test page has the contents for `value`.
fn holds(lease: &Lease, value: u32) -> bool {
    read_all(lease).unwrap() == contents(value).repeat(test_pages().len())
}

fn pages_are_zeros_until_written_and_after_a_discard(brick: &Brick) {
    for value in [7, 8] {
        let lease = reserve(brick);
        assert!(holds(&lease, 0));
        write_all(&lease, value).unwrap();
        assert!(holds(&lease, value));
        discard_all(&lease).unwrap();
        assert!(holds(&lease, 0));
        write_all(&lease, value).unwrap();
        assert!(holds(&lease, value));
        lease.release().unwrap();
        assert!(read_all(&lease).is_err());
    }
}

fn no_write_of_the_old_owner_takes_effect_after_a_change_of_owner(brick: &Brick) {
    let mut old = reserve(brick);
    for _ in 0..3 {
        let new = Lease::join(old.export_table(), brick.lease_settings()).unwrap();
        let written = AtomicU32::new(0);
        let at_takeover = thread::scope(|scope| {
            scope
                .spawn(|| while write_all(&old, written.fetch_add(1, Ordering::SeqCst)).is_ok() {});
            eventually("writes are in flight", || written.load(Ordering::SeqCst) > 2);
            assert!(new.acquire(new.epoch().successor()).unwrap());
            read_all(&new).unwrap()
        });
        // Reconnecting does not help the old owner.
        eventually("the old owner knows", || matches!(old.health(), Health::Lost(_)));
        assert!(write_all(&old, u32::MAX).is_err() && read_all(&old).is_err());
        assert!(read_all(&new).unwrap() == at_takeover);
        old = new;
    }
    old.release().unwrap();
}

fn an_owner_that_takes_a_conceded_lease_back_can_use_it(brick: &Brick) {
    let owner = reserve(brick);
    let rival = Lease::join(owner.export_table(), brick.lease_settings()).unwrap();
    assert!(rival.acquire(rival.epoch().successor()).unwrap());
    owner.acquire_uncontested();
    eventually("a write succeeds", || write_all(&owner, 3).is_ok());
    assert!(write_all(&rival, 4).is_err() && holds(&owner, 3));
    owner.release().unwrap();
}

fn a_brick_is_drained_to_one_that_has_lent_already(bricks: &[Brick; 2]) {
    let (region, pager) = start_pager(bricks, 2 * SEGMENT_SIZE, Uffd::open().unwrap());
    let pages = || (0..OVERFLOW_PAGES).map(|index| index * 100);
    pages().for_each(|page| write(&region, page, 5));
    pager.lease().set_bricks(&[bricks[1].url()]).unwrap();
    eventually("the first brick is empty", || bricks[0].status().leases.is_empty());
    pages().for_each(|page| assert_eq!(read(&region, page), 5));
    pager.lease().release().unwrap();
}

fn replicas_survive_resizing_and_the_death_of_a_brick(url: [&str; 2], tls: Option<&Tls>) {
    let [first, second] = url.map(|url| Brick::with_tls(url, 3, tls));
    let urls = [first.url(), second.url()];
    let max_size = 3 * SEGMENT_SIZE;
    // A brick is dropped if reconnecting takes an 80th of the timeout, and the lab is slow.
    let timeout = Duration::from_secs(if Lab::is_inside() { 900 } else { 60 });
    let settings = LeaseSettings { replicas: 2, timeout, ..first.lease_settings() };
    let lease = Lease::reserve_growable(&urls, SEGMENT_SIZE, max_size, settings).unwrap();
    let region = Arc::new(Region::new(max_size).unwrap());
    let pager = Pager::start(region.clone(), lease, PagerSettings::new(1 << 20)).unwrap();
    let pages =
        |segment| (0..OVERFLOW_PAGES).map(move |index| segment * page::SEGMENT_PAGES + index * 50);
    for segment in 0..3 {
        eventually("the lease grows", || pager.grow(segment).is_ok());
        pages(segment).for_each(|page| write(&region, page, 5));
    }
    pager.shrink(1).unwrap();
    eventually("both bricks have the segment back", || {
        [&first, &second].iter().all(|brick| brick.status().free_segments == 1)
    });

    // Replace the first brick and then kill the second, so that only the copied replicas are left.
    drop(first);
    eventually("the first brick is dropped", || pager.lease().placement().len() == 1);
    let third = Brick::with_tls(url[0], 2, tls);
    eventually("the third brick is listed", || {
        pager.lease().set_bricks(&[third.url(), second.url()]).is_ok()
    });
    eventually("all replicas are complete", || {
        let placement = pager.lease().placement();
        placement.len() == 2
            && placement.iter().any(|brick| brick.url == third.url() && brick.segments == 2)
            && third.status().free_segments == 0
            && pager.health() == Health::Healthy
    });
    drop(second);
    pages(0).chain(pages(2)).for_each(|page| assert_eq!(read(&region, page), 5));
}

fn pages_survive_a_restart_of_the_brick(brick: Brick) -> Brick {
    let lease = reserve(&brick);
    write_all(&lease, 7).unwrap();
    let successor = brick.restart();
    eventually("the owner has reconnected", || successor.status().leases[0].orphaned_ms.is_none());
    eventually("a read succeeds", || lease.health() == Health::Healthy && read_all(&lease).is_ok());
    assert!(holds(&lease, 7));
    eventually("a write succeeds", || write_all(&lease, 8).is_ok());
    assert!(holds(&lease, 8));
    lease.release().unwrap();
    successor
}

/// Runs the whole suite with bricks that listen at `urls`.
fn conforms(urls: [&str; 2], tls: Option<&Tls>) {
    crate::checkpoint::tests::checkpoints_conform(urls[0], tls);
    replicas_survive_resizing_and_the_death_of_a_brick(urls, tls);
    let [first, second] = urls.map(|url| Brick::with_tls(url, 2, tls));
    let bricks = [pages_survive_a_restart_of_the_brick(first), second];
    pages_are_zeros_until_written_and_after_a_discard(&bricks[0]);
    no_write_of_the_old_owner_takes_effect_after_a_change_of_owner(&bricks[0]);
    an_owner_that_takes_a_conceded_lease_back_can_use_it(&bricks[0]);
    a_brick_is_drained_to_one_that_has_lent_already(&bricks);
    check_pages_against_model(7, &bricks, Uffd::open().unwrap());
    check_extents_against_model(7, &bricks, Uffd::open().unwrap());
}

#[test]
fn shared_memory_conforms() {
    let folder = tempfile::tempdir().unwrap();
    let urls = ["a", "b"].map(|name| format!("unix:{}/{name}", folder.path().display()));
    conforms(urls.each_ref().map(String::as_str), None);
}

#[test]
fn tcp_conforms() {
    conforms(["tcp://127.0.0.1:0"; 2], None);
}

#[test]
fn tls_conforms() {
    let (_folder, [host]) = hosts(["127.0.0.1"]);
    conforms(["tcp://127.0.0.1:0"; 2], Some(&host));
}

#[test]
fn rdma_conforms() {
    if !Lab::is_inside() {
        return Lab::get(LabKernel::Current).unwrap().with_rdma().rerun_current_test(&[]).unwrap();
    }
    let url = format!("rdma://{}:0", Lab::RDMA_ADDRESS);
    crate::brick::tests::a_queue_pair_reaches_no_other_lease(&Brick::at(&url, 2));
    let (_folder, [host]) = hosts([Lab::RDMA_ADDRESS]);
    conforms([&url; 2].map(String::as_str), Some(&host));
}
