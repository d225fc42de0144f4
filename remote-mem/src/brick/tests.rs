//! Tests of a brick through its protocol, and the helpers with which other tests run bricks.

use std::io::Write;
use std::thread;
use std::time::Instant;

use net::{Stream, Tls};
use zerocopy::IntoBytes;

use super::*;
use crate::identity::{Key, random};
use crate::link::{BulkLink, Pacer, RdmaBulk, RdmaClient, Transport};
use crate::protocol::{Address, AdminReply, AdminRequest, Header, LendRequest, Run, code};
use crate::{
    BrickClient, Channel, Epoch, Health, Lease, LeaseId, LeaseSettings, PAGE_SIZE, Page,
    RdmaSettings, SEGMENT_SIZE, Shaping,
};

mod lifecycle;
mod tls;

const TIMEOUT: Duration = Duration::from_secs(10);

impl Brick {
    /// Starts a brick of the given number of `segments`, which listens at `url`.
    pub(crate) fn at(url: &str, segments: usize) -> Self {
        Self::with_tls(url, segments, None)
    }

    pub(crate) fn with_tls(url: &str, segments: usize, tls: Option<&Tls>) -> Self {
        let listener =
            Listener::bind_with_tls(&url.parse().unwrap(), tls, images::Lab::is_inside()).unwrap();
        Self::start(BrickSettings::new(segments * SEGMENT_SIZE), vec![listener]).unwrap()
    }

    pub(crate) fn on_loopback(segments: usize) -> Self {
        Self::at("tcp://127.0.0.1:0", segments)
    }

    pub(crate) fn url(&self) -> Endpoint {
        self.endpoints().next().unwrap().clone()
    }

    /// Has a session of a shared segment time out. Returns whether it has ended on this brick.
    pub(crate) fn expire(&self, session: crate::protocol::shared::SessionId) -> bool {
        self.ledger.shared().iter().all(|replica| replica.expire(session))
    }

    /// Closes every connection, even in the middle of a request.
    pub(crate) fn hang_up(&self) {
        self.ledger.leases().values().for_each(|lease| lease.hang_up());
    }

    /// Runs `work` while the brick's only lease, which `owner` owns, is locked and serves no
    /// request.
    pub(crate) fn while_lease_is_locked(&self, owner: Epoch, work: impl FnOnce()) {
        let (_, lease) = self.ledger.leases().pop_first().unwrap();
        lease.with_memory_as_owner(owner, |_| work()).unwrap();
    }

    /// Returns the settings for a lease on this brick. Their timeout is long, because the lab has
    /// only one CPU.
    pub(crate) fn lease_settings(&self) -> LeaseSettings {
        LeaseSettings {
            timeout: Duration::from_secs(60),
            tls: self.listeners[0].tls().cloned(),
            ..LeaseSettings::default()
        }
    }

    fn client(&self) -> BrickClient {
        BrickClient::new(self.url(), TIMEOUT).with_tls(self.lease_settings().tls)
    }
}

/// Polls until `condition` holds. After a minute it panics, and names `what` did not happen.
pub(crate) fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened that {what}");
        thread::sleep(Duration::from_micros(200));
    }
}

fn reserve(bricks: &[&Brick], segments: usize) -> Result<Lease> {
    let urls: Vec<_> = bricks.iter().map(|brick| brick.url()).collect();
    Lease::reserve(&urls, segments * SEGMENT_SIZE, LeaseSettings::default())
}

/// A lease of one segment, which is used through the bare protocol.
#[derive(Clone, Copy)]
struct RawLease<'a> {
    brick: &'a Brick,
    lease: LeaseId,
    key: Key,
    epoch: Epoch,
    /// A page of the segment.
    page: Address,
}

impl<'a> RawLease<'a> {
    fn new(brick: &'a Brick) -> Self {
        let mut raw = Self {
            brick,
            lease: LeaseId(random()),
            key: Key(random()),
            epoch: Epoch::first(),
            page: Address(0),
        };
        let (AdminReply::Lent(segments), _) =
            brick.client().request(&raw.lend_request(0, 1)).unwrap()
        else {
            panic!()
        };
        raw.page = Address::new(segments[0], 7);
        raw
    }

    fn lend_request(&self, in_use: usize, total: usize) -> AdminRequest {
        let Self { lease, key, epoch, .. } = *self;
        let brick = self.brick.ledger.id;
        AdminRequest::Lend(LendRequest {
            brick,
            lease,
            key,
            epoch,
            name: "a".into(),
            in_use,
            total,
            lineage: None,
        })
    }

    /// Opens a control connection with `key`, as the client with this id.
    fn attach(&self, key: Key, client: u64) -> Result<Stream> {
        let attach = AdminRequest::Attach {
            brick: self.brick.ledger.id,
            lease: self.lease,
            key,
            client,
            channel: Channel::Control,
            queue: None,
            lineage: None,
        };
        self.brick.client().request(&attach).map(|(_, stream)| stream)
    }

    fn link(&self, client: u64) -> BulkLink {
        BulkLink::plain(self.attach(self.key, client).unwrap())
    }
}

/// Returns the first byte of the page at `address`, or `None` if the read fails.
fn read(link: &mut BulkLink, epoch: Epoch, address: Address) -> Option<u8> {
    let mut pages = [[9; PAGE_SIZE]];
    link.read(epoch, &mut [(address, &mut pages)]).ok().map(|_| pages[0][0])
}

/// Fills the page at `address` with `byte`, and returns whether the brick has acknowledged that.
fn write(link: &mut BulkLink, epoch: Epoch, address: Address, byte: u8) -> bool {
    let started = link.start_write(epoch, &[(address, &[[byte; PAGE_SIZE]])]);
    started.and_then(|_| link.flush()).is_ok()
}

#[test]
fn a_lease_opens_only_with_its_key_and_reaches_only_its_own_segments() {
    let brick = Brick::on_loopback(2);
    let (ours, theirs) = (RawLease::new(&brick), RawLease::new(&brick));
    assert!(write(&mut theirs.link(1), theirs.epoch, theirs.page, 5));
    assert!(theirs.attach(ours.key, 1).err().unwrap().to_string().contains("key is wrong"));
    assert_eq!(read(&mut ours.link(1), ours.epoch, theirs.page), None);
    assert!(!write(&mut ours.link(1), ours.epoch, theirs.page, 6));
    assert_eq!(read(&mut theirs.link(1), theirs.epoch, theirs.page), Some(5));
}

/// Needs an RDMA device, so the conformance suite calls this test in the lab.
pub(crate) fn a_queue_pair_reaches_no_other_lease(brick: &Brick) {
    let open = |raw: &RawLease| {
        let rdma =
            RdmaClient::new(RdmaSettings::default().resolve(None).unwrap(), TIMEOUT).unwrap();
        let RawLease { lease, key, epoch, .. } = *raw;
        let channel = Channel::Control;
        let queue = Some((rdma.address(), epoch));
        let attach = AdminRequest::Attach {
            brick: brick.ledger.id,
            lease,
            key,
            client: 1,
            channel,
            queue,
            lineage: None,
        };
        let (AdminReply::Attached(reply), stream) = brick.client().request(&attach).unwrap() else {
            panic!()
        };
        (rdma, reply.rdma.unwrap(), stream)
    };
    let (ours, theirs) = (RawLease::new(brick), RawLease::new(brick));
    let (rdma, mut access, stream) = open(&ours);
    access.segments.extend(open(&theirs).1.segments);
    let rdma = RdmaBulk::new(rdma.connect(Some(access)).unwrap());
    let pacer = Arc::new(Pacer::new(Shaping::default()).into());
    let mut link = BulkLink::new(stream, Transport::Rdma(rdma.into()), pacer);
    assert_eq!(read(&mut link, ours.epoch, ours.page), Some(0));
    assert_eq!(read(&mut link, ours.epoch, theirs.page), None);
}

#[test]
fn a_segment_is_zeros_when_it_is_lent_again() {
    let brick = Brick::on_loopback(1);
    let first = RawLease::new(&brick);
    let RawLease { lease, key, epoch, page, .. } = first;
    assert!(write(&mut first.link(1), epoch, page, 5));
    brick.client().request(&AdminRequest::Release { lease, key, epoch }).unwrap();
    let second = RawLease::new(&brick);
    assert_ne!(second.page, page);
    assert_eq!(read(&mut second.link(1), second.epoch, second.page), Some(0));
}

#[test]
fn of_two_bids_the_first_wins_and_the_old_owner_can_do_nothing() {
    let brick = Brick::on_loopback(1);
    let old = RawLease::new(&brick);
    let (mut source, mut destination) = (old.link(1), old.link(2));
    let (bid, rival) = (old.epoch.successor(), old.epoch.successor());
    assert!(write(&mut source, old.epoch, old.page, 1));
    for _twice in 0..2 {
        assert_eq!(destination.bid(bid, 0).unwrap(), bid);
        assert_eq!(source.bid(rival, 0).unwrap(), bid);
    }
    for stale in [old.epoch, rival] {
        assert!(!write(&mut source, stale, old.page, 2));
        assert_eq!(read(&mut source, stale, old.page), None);
        let release = AdminRequest::Release { lease: old.lease, key: old.key, epoch: stale };
        assert!(brick.client().request(&release).is_err());
    }
    assert_eq!(read(&mut destination, bid, old.page), Some(1));
}

#[test]
fn a_write_in_flight_has_no_effect_after_a_change_of_owner_or_a_reconnection() {
    for owner_changes in [true, false] {
        let brick = Brick::on_loopback(1);
        let owner = RawLease::new(&brick);
        let mut slow = &owner.attach(owner.key, 1).unwrap();
        let header = Header::new(code::WRITE, 1, owner.epoch);
        let run = Run { first: owner.page, pages: 1 };
        slow.write_all(&[header.as_bytes(), run.as_bytes(), &[1; 100]].concat()).unwrap();

        let mut next = owner.link(if owner_changes { 2 } else { 1 });
        let epoch = if owner_changes { owner.epoch.successor() } else { owner.epoch };
        assert_eq!(next.bid(epoch, 0).unwrap(), epoch);
        assert!(write(&mut next, epoch, owner.page, 2));
        let _ = slow.write_all(&[1; PAGE_SIZE - 100]);
        assert!(
            Header::read(&mut slow).is_ok_and(|reply| reply.code == code::STALE_EPOCH)
                == owner_changes
        );
        assert_eq!(read(&mut next, epoch, owner.page), Some(2));
    }
}

#[test]
fn discarded_pages_take_no_room() {
    let brick = Brick::on_loopback(1);
    let lease = reserve(&[&brick], 1).unwrap();
    // A whole extent, which the brick may keep as a huge page, and a part of the next.
    lease.write(&[(Page(512), &vec![[1; PAGE_SIZE]; 612])], &[]).unwrap();
    assert_eq!(brick.status().leases[0].resident_bytes, 612 * PAGE_SIZE as u64);
    assert!(lease.write(&[], &[0..100, 512..1124]).unwrap() < PAGE_SIZE);
    assert_eq!(brick.status().leases[0].resident_bytes, 0);
}

#[test]
fn all_connections_of_a_client_end_with_its_control_connection() {
    for is_replaced in [true, false] {
        let brick = Brick::on_loopback(1);
        let owner = RawLease::new(&brick);
        let RawLease { lease, key, epoch, page, .. } = owner;
        let attach = AdminRequest::Attach {
            brick: brick.ledger.id,
            lease,
            key,
            client: 1,
            channel: Channel::Bulk,
            queue: None,
            lineage: None,
        };
        assert!(brick.client().request(&attach).is_err());
        let control = owner.link(1);
        let mut bulk = BulkLink::plain(brick.client().request(&attach).unwrap().1);
        assert!(write(&mut bulk, epoch, page, 1));
        if is_replaced {
            let _successor = owner.link(1);
            assert!(!write(&mut bulk, epoch, page, 2));
        } else {
            drop(control);
            eventually("the bulk connection has ended", || !write(&mut bulk, epoch, page, 2));
        }
    }
}

#[test]
fn a_read_in_flight_ends_at_a_change_of_owner_and_shows_nothing_of_the_new_owner() {
    let brick = Brick::on_loopback(1);
    let old = RawLease::new(&brick);
    let mut slow = &old.attach(old.key, 1).unwrap();
    let mut next = old.link(2);
    // The replies far exceed the sockets' buffers, so the brick blocks in the middle of one.
    let requests = 32;
    let run = Run { first: old.page, pages: 512 };
    let request = [Header::new(code::READ, 1, old.epoch).as_bytes(), run.as_bytes()].concat();
    slow.write_all(&request.repeat(requests)).unwrap();
    assert_eq!(Header::read(&mut slow).unwrap().code, code::OK);

    let epoch = next.bid(old.epoch.successor(), 0).unwrap();
    next.start_write(epoch, &[(old.page, &vec![[0xee; PAGE_SIZE]; 512])]).unwrap();
    next.flush().unwrap();
    slow.shutdown(std::net::Shutdown::Write);
    let mut received = Vec::new();
    let _ = std::io::Read::read_to_end(&mut slow, &mut received);
    assert!(received.len() < requests * 512 * PAGE_SIZE);
    assert!(!received.windows(32).any(|bytes| bytes == [0xee; 32]));
}

#[test]
fn only_an_orphan_can_be_reclaimed() {
    let brick = Brick::on_loopback(2);
    let lease = reserve(&[&brick], 2).unwrap();
    let id = lease.id();
    brick.reclaim_orphans(Duration::ZERO);
    assert!(brick.client().reclaim(id).unwrap_err().to_string().contains("owner is connected"));
    drop(lease);
    eventually("the lease is an orphan", || brick.status().leases[0].orphaned_ms.is_some());
    brick.reclaim_orphans(Duration::from_secs(3600));
    assert_eq!(brick.status().free_segments, 0);
    brick.client().reclaim(id).unwrap();
    assert_eq!(brick.status().free_segments, 2);
}

#[test]
fn a_reservation_that_fails_takes_nothing() {
    let (a, b) = (Brick::on_loopback(1), Brick::on_loopback(2));
    let error = reserve(&[&a, &b], 4).err().unwrap().to_string();
    assert!(error.contains("512 MiB are needed") && error.contains("256 MiB free"), "{error}");
    assert!(matches!(reserve(&[&a, &a], 1), Err(Error::SameBrick(..))));
    assert_eq!((a.status().free_segments, b.status().free_segments), (1, 2));
}

#[test]
fn a_lease_is_lost_when_its_brick_restarts_without_a_handover() {
    let folder = tempfile::tempdir().unwrap();
    let url = format!("unix:{}/brick", folder.path().display());
    let brick = Brick::at(&url, 1);
    let lease = reserve(&[&brick], 1).unwrap();
    drop(brick);
    eventually("the lease stalls", || matches!(lease.health(), Health::Stalled(_)));
    let _successor = Brick::at(&url, 1);
    let lost = || matches!(lease.health(), Health::Lost(cause) if cause.contains("restarted"));
    eventually("the lease is lost", lost);
}

#[test]
fn a_client_with_direct_access_cannot_truncate_the_memfd() {
    let folder = tempfile::tempdir().unwrap();
    let brick = Brick::at(&format!("unix:{}/brick", folder.path().display()), 1);
    let RawLease { lease, key, .. } = RawLease::new(&brick);
    let (_, stream) =
        brick.client().request(&AdminRequest::Map { brick: brick.ledger.id, lease, key }).unwrap();
    assert!(crate::link::receive_file(stream.into_socket()).unwrap().set_len(0).is_err());
}
