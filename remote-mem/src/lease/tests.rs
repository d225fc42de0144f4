//! Replication and repair, tested through a pager with bricks in this process.

use std::sync::Arc;
use std::thread;

use net::Listener;

use super::*;
use crate::brick::tests::eventually;
use crate::pager::tests::{OVERFLOW_PAGES, read, write};
use crate::{Brick, BrickSettings, Pager, PagerSettings, Region, SEGMENT_SIZE};

/// Three bricks that can be killed and restarted, and paged memory with two replicas on them.
struct Cluster {
    urls: Vec<Endpoint>,
    bricks: Vec<Option<Brick>>,
    region: Arc<Region>,
    pager: Pager,
    _folder: tempfile::TempDir,
}

/// The distance between the pages that the tests use, which spreads them over all three segments.
const STRIDE: usize = 160;

fn spread_pages() -> impl Iterator<Item = usize> {
    (0..OVERFLOW_PAGES).map(|index| index * STRIDE)
}

impl Cluster {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let brick = |name| Brick::at(&format!("unix:{}/{name}", folder.path().display()), 3);
        let bricks = ["a", "b", "c"].map(brick);
        let urls: Vec<_> = bricks.iter().map(Brick::url).collect();
        let settings = LeaseSettings { replicas: 2, ..LeaseSettings::default() };
        let lease = Lease::reserve(&urls, 3 * SEGMENT_SIZE, settings).unwrap();
        let region = Arc::new(Region::new(3 * SEGMENT_SIZE).unwrap());
        let pager = Pager::start(region.clone(), lease, PagerSettings::new(1 << 20)).unwrap();
        spread_pages().for_each(|page| write(&region, page, 1));
        Self { urls, bricks: bricks.map(Some).into(), region, pager, _folder: folder }
    }

    fn wait_until_healthy_on(&self, bricks: usize) {
        eventually("all replicas are complete", || {
            self.pager.lease().placement().len() == bricks && self.pager.health() == Health::Healthy
        });
    }
}

#[test]
fn no_write_is_lost_while_bricks_die_and_replicas_are_rebuilt() {
    let mut cluster = Cluster::new();
    let region = cluster.region.clone();
    thread::scope(|scope| {
        let killer = scope.spawn(|| {
            for victim in (0..3).cycle().take(9) {
                let url = &cluster.urls[victim];
                cluster.bricks[victim] = None;
                let lease = cluster.pager.lease();
                eventually("the brick is replaced", || {
                    lease.placement().iter().all(|brick| brick.url != *url)
                        && lease.health() == Health::Healthy
                });
                cluster.bricks[victim] = Some(Brick::at(&url.to_string(), 3));
            }
        });
        let mut random = fastrand::Rng::with_seed(9);
        let mut model = [1; OVERFLOW_PAGES];
        while !killer.is_finished() {
            let index = random.usize(..OVERFLOW_PAGES);
            assert_eq!(read(&region, index * STRIDE), model[index]);
            model[index] = random.u32(..3);
            write(&region, index * STRIDE, model[index]);
        }
    });
    assert!(cluster.pager.statistics().copied > OVERFLOW_PAGES);
}

#[test]
fn a_table_that_lists_a_dropped_replica_cannot_take_the_lease() {
    let cluster = Cluster::new();
    let outdated =
        Lease::join(cluster.pager.lease().export_table(), LeaseSettings::default()).unwrap();
    cluster.pager.lease().set_bricks(&cluster.urls[..2]).unwrap();
    cluster.wait_until_healthy_on(2);
    assert!(!outdated.acquire(outdated.epoch().successor()).unwrap());
    let current =
        Lease::join(cluster.pager.lease().export_table(), LeaseSettings::default()).unwrap();
    assert!(current.acquire(current.epoch().successor()).unwrap());
}

#[test]
fn the_last_copy_is_never_dropped() {
    let mut cluster = Cluster::new();
    cluster.bricks[2] = None;
    cluster.wait_until_healthy_on(2);
    cluster.bricks[1] = None;
    let cause_contains =
        |words: &str| cluster.pager.health().cause().is_some_and(|cause| cause.contains(words));
    eventually("the health names the cause", || {
        cause_contains("3 of 3 segments have fewer than 2 copies: no other brick")
    });
    assert!(matches!(cluster.pager.health(), Health::Degraded(_)));
    spread_pages().for_each(|page| assert_eq!(read(&cluster.region, page), 1));
    cluster.bricks[0] = None;
    eventually("the pager stalls", || matches!(cluster.pager.health(), Health::Stalled(_)));
    assert_eq!(cluster.pager.lease().placement()[0].segments, 3);
}

#[test]
fn bricks_that_could_not_hold_all_replicas_are_refused() {
    let cluster = Cluster::new();
    let small = Brick::on_loopback(1);
    let error_for =
        |urls: &[Endpoint]| cluster.pager.lease().set_bricks(urls).unwrap_err().to_string();
    assert!(error_for(&cluster.urls[..1]).contains("2 replicas need as many bricks"));
    assert!(
        error_for(&[cluster.urls[0].clone(), small.url()]).contains("--replicas 1 asks for one")
    );
    assert!(
        error_for(&[cluster.urls[0].clone(), cluster.urls[0].clone()]).contains("the same brick")
    );
    assert!(
        cluster
            .pager
            .lease()
            .placement()
            .iter()
            .all(|brick| !brick.draining && brick.segments == 2)
    );
}

#[test]
fn a_brick_that_restarts_keeps_its_replicas() {
    let mut cluster = Cluster::new();
    let brick = cluster.bricks[0].take().unwrap();
    let version = cluster.pager.lease().export_table().version;
    let handover = brick.hand_over().unwrap();
    drop(brick);
    // A brick that had failed would be dropped long before this.
    thread::sleep(2 * cluster.pager.lease().settings().failover_timeout());
    let settings = BrickSettings::new(3 * SEGMENT_SIZE);
    let listener = Listener::bind(&cluster.urls[0], false).unwrap();
    let _successor = Brick::take_over(settings, vec![listener], Some(&handover)).unwrap();
    cluster.wait_until_healthy_on(3);
    assert_eq!(cluster.pager.lease().export_table().version, version);
}

#[test]
fn of_two_bricks_that_stop_one_after_the_other_the_last_keeps_its_copies() {
    let mut cluster = Cluster::new();
    cluster.bricks[2] = None;
    cluster.wait_until_healthy_on(2);
    let [first, last] = [0, 1].map(|index| cluster.bricks[index].as_ref().unwrap());
    first.begin_stopping();
    eventually("the first brick is empty", || first.status().leases.is_empty());
    last.begin_stopping();
    let waits =
        || cluster.pager.health().cause().is_some_and(|cause| cause.contains("waits to stop"));
    eventually("the health names the last brick", waits);
    spread_pages().for_each(|page| assert_eq!(read(&cluster.region, page), 1));
    assert_eq!(last.status().leases[0].segments, 3);
}

#[test]
fn a_spare_brick_that_is_silent_does_not_hold_up_growth() {
    let brick = Brick::on_loopback(3);
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let settings = LeaseSettings { timeout: Duration::from_secs(3600), ..LeaseSettings::default() };
    let lease =
        Lease::reserve_growable(&[brick.url()], SEGMENT_SIZE, 3 * SEGMENT_SIZE, settings).unwrap();
    let mut table = lease.export_table();
    table.wanted.insert(0, Endpoint::Tcp(silent.local_addr().unwrap().to_string()));
    lease.install_table(table).unwrap();
    lease.enable_resizing();
    let growth =
        thread::spawn(move || lease.reserve_segment(1).and_then(|()| lease.reserve_segment(2)));
    eventually("the lease has grown", || growth.is_finished());
    assert!(growth.join().unwrap().is_ok() && brick.status().free_segments == 0);
}

#[test]
fn no_link_to_a_brick_that_missed_a_change_of_owner_is_used_before_the_brick_is_told() {
    let brick = Brick::on_loopback(1);
    let table = Lease::reserve(&[brick.url()], SEGMENT_SIZE, brick.lease_settings())
        .unwrap()
        .export_table();
    // This state has no thread, whose heartbeat would tell the brick too.
    let epoch = table.epoch.successor();
    let state = Arc::new(LeaseState::new(table.id, epoch, brick.lease_settings()).unwrap());
    let (entry, connection) = state.set_table(table).into_iter().next().unwrap();
    let keepalive =
        Keepalive { state: state.clone(), brick: entry, connection: connection.clone() };
    thread::scope(|scope| {
        // The bid waits for this lock. A connection that did not wait for it would be up long
        // before the lock is released.
        let _epoch = state.epoch.lock();
        scope.spawn(|| keepalive.connect().unwrap());
        thread::sleep(Duration::from_millis(200));
        assert!(!connection.is_up());
    });
    assert!(
        Lease { state }.read_once(&mut [(crate::Page(0), &mut [[0; crate::PAGE_SIZE]])]).is_ok()
    );
}
