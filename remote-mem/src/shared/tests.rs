//! Tests of sessions, on real bricks in this process.

mod histories;

use std::time::Duration;

use net::{Endpoint, Listener};
use vm_memory::Bytes;

use super::*;
use crate::brick::tests::eventually;
use crate::sys::Uffd;
use crate::{Brick, BrickSettings, Health, LeaseSettings, LockMode, PAGE_SIZE, Page, SEGMENT_SIZE};

const MIB: usize = 1 << 20;
const LOCK: SharedCommand = SharedCommand::Lock(0, LockMode::Exclusive);
const UNLOCK: SharedCommand = SharedCommand::Unlock(0);

fn settings(replicas: usize) -> LeaseSettings {
    LeaseSettings { replicas, timeout: Duration::from_secs(60), ..LeaseSettings::default() }
}

/// Starts a brick that ends a session only when a test says so.
fn start_brick(url: &str) -> Brick {
    let listener = Listener::bind(&url.parse().unwrap(), false).unwrap();
    Brick::start(brick_settings(), vec![listener]).unwrap()
}

fn brick_settings() -> BrickSettings {
    BrickSettings { timeout: Duration::from_secs(600), ..BrickSettings::new(SEGMENT_SIZE) }
}

fn bricks(count: usize) -> Vec<Brick> {
    (0..count).map(|_| start_brick("tcp://127.0.0.1:0")).collect()
}

fn urls(bricks: &[Brick]) -> Vec<Endpoint> {
    bricks.iter().map(Brick::url).collect()
}

fn create(bricks: &[Brick], size: usize) -> SharedSegment {
    SharedSegment::create(&urls(bricks), size, &settings(bricks.len())).unwrap()
}

fn attach(segment: &SharedSegment, access: SharedAccess) -> SharedSession {
    let session = SharedSession::attach(segment.clone(), access, settings(1)).unwrap();
    session.activate();
    session
}

fn paged(segment: &SharedSegment) -> SharedSession {
    attach(segment, SharedAccess::Paged(MIB))
}

impl SharedSession {
    fn finish(&self, channel: u8) -> SharedOutcome {
        self.outcome(channel, Duration::from_secs(120)).expect("the command ends")
    }

    fn run(&self, command: SharedCommand) -> SharedOutcome {
        self.start(0, command);
        self.finish(0)
    }

    #[track_caller]
    fn must(&self, command: SharedCommand) {
        assert_eq!(self.run(command), SharedOutcome::default());
    }

    fn load(&self, offset: usize) -> u8 {
        self.region()
            .unwrap()
            .page_slice(Page::new(offset / PAGE_SIZE))
            .read_obj(offset % PAGE_SIZE)
            .unwrap()
    }

    fn store(&self, offset: usize, value: u8) {
        self.region()
            .unwrap()
            .page_slice(Page::new(offset / PAGE_SIZE))
            .write_obj(value, offset % PAGE_SIZE)
            .unwrap();
    }

    /// Keeps the session away until the bricks that `expire` reaches have ended it.
    fn be_cut_off(&self, expire: impl Fn(crate::protocol::shared::SessionId) -> bool) {
        let id = self.hang_up(true);
        eventually("the session has ended", || expire(id));
    }
}

fn read_all(segment: &SharedSegment) -> Vec<u8> {
    let mut bytes = vec![0; segment.size()];
    SharedReader::new(segment.clone(), settings(1)).unwrap().read(0, &mut bytes).unwrap();
    bytes
}

#[test]
fn writers_of_different_bytes_of_one_word_all_keep_their_writes_with_no_command() {
    let bricks = bricks(1);
    let segment = create(&bricks, PAGE_SIZE);
    let sessions = [paged(&segment), paged(&segment)];
    sessions.iter().for_each(|session| assert_eq!(session.load(0), 0));
    for offset in 0..8 {
        sessions[offset % 2].store(offset, 1);
    }
    eventually("each sees both", || {
        sessions.iter().all(|session| (0..8).all(|offset| session.load(offset) == 1))
    });
}

#[test]
fn a_scan_stays_within_the_cache_and_loses_no_write_with_and_without_move() {
    let bricks = bricks(1);
    for (value, uffd) in [(1, Uffd::open().unwrap()), (2, Uffd::open().unwrap().without_move())] {
        let mut segment = create(&bricks, 41 * MIB);
        let session = SharedSession::attach_with(
            segment.clone(),
            SharedAccess::Paged(16 * MIB),
            settings(1),
            || Ok(uffd),
        )
        .unwrap();
        session.activate();
        for offset in (0..segment.size()).step_by(PAGE_SIZE + 1) {
            session.store(offset, value);
            // Each of the fetching threads has reserved its pages before it evicts.
            assert!(session.cache_usage().0 <= 16 * MIB + 2 * 4 * MIB);
        }
        session.close().unwrap();
        let bytes = read_all(&segment).into_iter().enumerate();
        assert!(
            bytes
                .into_iter()
                .all(|(offset, byte)| byte == value * u8::from(offset % (PAGE_SIZE + 1) == 0))
        );
        segment.delete(false, &settings(1)).unwrap();
    }
}

#[test]
fn a_doorbell_wakes_those_that_wait_with_the_ringer_s_writes_and_no_ring_is_missed() {
    let bricks = bricks(2);
    let segment = create(&bricks, MIB);
    let (ringer, waiter) = (paged(&segment), paged(&segment.for_reading()));
    assert_eq!(waiter.load(5), 0);
    waiter.start(0, SharedCommand::Wait(3, 0));
    waiter.start(1, SharedCommand::Wait(3, 1));
    ringer.store(5, 7);
    ringer.must(SharedCommand::Ring(3));
    assert_eq!((waiter.finish(0), waiter.load(5)), (SharedOutcome::Done(1.into()), 7));
    assert_eq!(waiter.outcome(1, Duration::ZERO), None);
    waiter.hang_up(false);
    ringer.must(SharedCommand::Ring(3));
    assert_eq!(waiter.finish(1), SharedOutcome::Done(2.into()));
    assert_eq!(waiter.run(SharedCommand::Wait(3, 0)), SharedOutcome::Done(2.into()));
    waiter.start(0, SharedCommand::Wait(3, 2));
    assert_eq!(waiter.run(SharedCommand::Cancel), SharedOutcome::Cancelled);
}

#[test]
fn the_brick_refuses_a_reader_s_writes_whatever_its_client_believes() {
    let folder = tempfile::tempdir().unwrap();
    let bricks = [start_brick(&format!("unix:{}/brick", folder.path().display()))];
    let segment = create(&bricks, MIB);
    let mut forged = SharedSegment { is_writable: true, ..segment.for_reading() };
    let short = LeaseSettings { timeout: Duration::from_secs(1), ..settings(1) };
    let session =
        SharedSession::attach(forged.clone(), SharedAccess::Unmapped, settings(1)).unwrap();
    session.activate();
    session.must(SharedCommand::Sync);
    session.write(0, &[1]).unwrap();
    session.start(0, SharedCommand::Sync);
    assert_eq!(session.outcome(0, short.timeout), None);

    let mapped = SharedSession::attach(forged.clone(), SharedAccess::Direct, settings(1));
    assert!(mapped.is_err_and(|error| error.to_string().contains("Permission denied")));
    assert!(
        forged.delete(true, &settings(1)).unwrap_err().to_string().contains("only for reading")
    );
    let mut stranger =
        SharedSegment { key: segment.for_reading().key.for_reading(), ..segment.clone() };
    assert!(stranger.status(&settings(1)).unwrap_err().to_string().contains("key is wrong"));
    assert!(read_all(&segment).iter().all(|byte| *byte == 0));
}

#[test]
fn a_paged_session_sees_at_its_next_lock_what_a_direct_one_has_written() {
    let folder = tempfile::tempdir().unwrap();
    let bricks = [start_brick(&format!("unix:{}/brick", folder.path().display()))];
    let segment = create(&bricks, MIB);
    let (cached, direct) = (paged(&segment), attach(&segment, SharedAccess::Direct));
    let reader = attach(&segment.for_reading(), SharedAccess::Direct);
    for round in 1..9 {
        [(&direct, &cached), (&cached, &direct)].into_iter().for_each(|(writer, other)| {
            writer.must(LOCK);
            writer.store(0, writer.load(0) + 1);
            writer.must(UNLOCK);
            other.must(SharedCommand::Sync);
        });
        assert_eq!(reader.load(0), 2 * round);
    }
}

#[test]
fn a_session_that_is_lost_with_no_lock_held_goes_on_unnoticed() {
    let bricks = bricks(1);
    let segment = create(&bricks, MIB);
    let session = paged(&segment);
    session.store(0, 1);
    session.must(SharedCommand::Sync);
    session.be_cut_off(|id| bricks[0].expire(id));
    session.store(1, 2);
    session.activate();
    session.must(SharedCommand::Sync);
    assert_eq!(read_all(&segment)[..2], [1, 2]);
}

#[test]
fn a_lost_lock_fences_the_session_until_every_channel_has_given_its_own_up() {
    let bricks = bricks(1);
    let segment = create(&bricks, 4 * MIB);
    let session = paged(&segment);
    session.must(LOCK);
    session.start(1, SharedCommand::Lock(1, LockMode::Exclusive));
    session.finish(1);
    session.be_cut_off(|id| bricks[0].expire(id));
    session.activate();
    assert_eq!(session.run(UNLOCK), SharedOutcome::Lost);
    // The other channel is still at work, and overflows the cache.
    (0..segment.size()).step_by(PAGE_SIZE).for_each(|offset| session.store(offset, 1));
    assert!(
        session.run(LOCK) == SharedOutcome::Lost && matches!(session.health(), Health::Degraded(_))
    );
    session.start(1, SharedCommand::Abandon);
    // This channel has held no lock, and must not announce writes that have been dropped.
    for expected in [SharedOutcome::Lost, SharedOutcome::default()] {
        session.start(2, SharedCommand::Ring(0));
        assert_eq!(session.finish(2), expected);
    }
    assert_eq!(session.run(LOCK), SharedOutcome::Lost);
    assert_eq!(session.run(LOCK), SharedOutcome::OwnerDied);
    session.must(UNLOCK);
    assert!(
        session.load(segment.size() - PAGE_SIZE) == 0
            && read_all(&segment).iter().all(|byte| *byte == 0)
    );
}

#[test]
fn writes_that_may_have_landed_are_not_repeated_in_a_new_session() {
    let bricks = bricks(1);
    let segment = create(&bricks, MIB);
    let (session, other) = (attach(&segment, SharedAccess::Unmapped), paged(&segment));
    session.be_cut_off(|id| bricks[0].expire(id));
    session.write(0, &[1]).unwrap();
    session.pretend_to_send();
    other.store(0, 2);
    other.must(SharedCommand::Sync);
    session.activate();
    assert!(session.close().unwrap_err().to_string().contains("lacks some of its writes"));
    assert_eq!(read_all(&segment)[0], 2);
}

#[test]
fn commands_take_bounded_room_while_the_brick_is_away_and_wait_behind_an_abandon() {
    let bricks = bricks(1);
    let segment = create(&bricks, MIB);
    let session = paged(&segment);
    session.store(0, 1);
    session.hang_up(true);
    for round in 0..10_000_u32 {
        session.store(0, round.to_le_bytes()[0]);
        session.start(0, SharedCommand::Abandon);
    }
    assert!(session.cache_usage().0 < MIB / 4);
    session.start(0, LOCK);
    session.activate();
    assert_eq!((session.finish(0), session.locks_held()), (SharedOutcome::default(), 1));

    session.store(1, 7);
    session.close().unwrap();
    assert_eq!(read_all(&segment)[1], 7);
}

#[test]
fn a_mapping_keeps_its_session_and_its_brick_for_as_long_as_it_lasts() {
    let folder = tempfile::tempdir().unwrap();
    let bricks =
        ["a", "b"].map(|name| start_brick(&format!("unix:{}/{name}", folder.path().display())));
    let mut segment = create(&bricks[..1], MIB);
    let (writer, reader) = (
        attach(&segment, SharedAccess::Direct),
        attach(&segment.for_reading(), SharedAccess::Direct),
    );
    let other = paged(&segment);
    writer.must(LOCK);
    writer.store(MIB - 1, 7);
    let id = writer.hang_up(true);
    bricks[0].expire(id);
    other.start(0, LOCK);
    assert_eq!(other.outcome(0, Duration::from_millis(600)), None);
    drop(writer);
    eventually("the session ends", || bricks[0].expire(id));
    assert_eq!(other.finish(0), SharedOutcome::OwnerDied);

    let mut repair = || segment.repair(&urls(&bricks[1..]), &settings(1));
    assert!(repair().unwrap_err().to_string().contains("direct access"));
    drop(reader);
    eventually("it moves", || repair().is_ok());
    assert_eq!(read_all(&segment)[MIB - 1], 7);
}

#[test]
fn a_hand_over_moves_locks_and_waiters_and_can_be_taken_back() {
    let bricks = bricks(1);
    let segment = create(&bricks, MIB);
    let (source, other) = (paged(&segment), paged(&segment));
    source.must(LOCK);
    source.store(0, 1);
    source.start(1, LOCK);
    let take_up = |saved: &SavedSession| {
        let session =
            SharedSession::attach(segment.clone(), SharedAccess::Paged(MIB), settings(1)).unwrap();
        session.restore(&net::decode(&net::encode(saved)).unwrap());
        session.activate();
        session
    };
    let conceded = take_up(&source.hand_over().unwrap());
    conceded.must(SharedCommand::Sync);
    source.activate();
    source.store(1, 2);
    let destination = take_up(&source.hand_over().unwrap());
    source.close().unwrap();
    other.start(0, LOCK);
    conceded.start(0, UNLOCK);
    destination.must(UNLOCK);
    assert_eq!(destination.finish(1), SharedOutcome::default());
    assert_eq!(
        (destination.load(0), destination.load(1), other.outcome(0, Duration::ZERO)),
        (1, 2, None)
    );
}

#[test]
fn a_restart_of_either_brick_keeps_the_data_the_locks_and_both_replicas() {
    let mut bricks = bricks(2);
    let mut segment = create(&bricks, MIB);
    let (holder, other) = (paged(&segment), paged(&segment));
    holder.must(LOCK);
    other.start(0, LOCK);
    for index in 0..2 {
        let (url, handover) = (bricks[index].url(), bricks[index].hand_over().unwrap());
        drop(bricks.remove(index));
        holder.start(0, SharedCommand::Sync);
        // The other brick finds the port closed, and must wait.
        assert_eq!(holder.outcome(0, Duration::from_millis(600)), None);
        let listener = listen_again(&url);
        bricks.insert(
            index,
            Brick::take_over(brick_settings(), vec![listener], Some(&handover)).unwrap(),
        );
        holder.finish(0);
        holder.store(index, 9);
        holder.must(SharedCommand::Sync);
    }
    assert_eq!(
        (segment.status(&settings(1)).unwrap().bricks.len(), other.outcome(0, Duration::ZERO)),
        (2, None)
    );
    holder.must(UNLOCK);
    drop(bricks.remove(0));
    assert_eq!((other.finish(0), other.load(0), other.load(1)), (SharedOutcome::default(), 9, 9));
}

#[test]
fn a_segment_that_moves_to_another_brick_leaves_both_of_its_own() {
    let bricks = bricks(3);
    let mut segment = create(&bricks[..2], MIB);
    segment.repair(&urls(&bricks[2..]), &settings(1)).unwrap();
    eventually("both are free", || bricks[..2].iter().all(|brick| brick.status().is_empty()));
}

#[test]
fn a_replica_takes_over_from_a_primary_that_has_died_during_its_restart() {
    let mut bricks = bricks(2);
    let segment = create(&bricks, MIB);
    let (url, handover) = (bricks[1].url(), bricks[1].hand_over().unwrap());
    bricks.clear();
    let _backup =
        Brick::take_over(brick_settings(), vec![listen_again(&url)], Some(&handover)).unwrap();
    paged(&segment).must(LOCK);
}

/// Listens at `url` again, once its last listener's thread has let go of it.
fn listen_again(url: &Endpoint) -> Listener {
    let mut listener = None;
    eventually("the port is free", || {
        listener = Listener::bind(url, false).ok();
        listener.is_some()
    });
    listener.unwrap()
}

#[test]
fn a_segment_takes_capacity_until_it_is_deleted_and_a_failed_creation_takes_none() {
    let bricks = bricks(2);
    let mut segment = create(&bricks[..1], PAGE_SIZE);
    let error = SharedSegment::create(&urls(&bricks), PAGE_SIZE, &settings(2)).unwrap_err();
    assert!(error.to_string().contains("it is full"), "{error}");
    assert_eq!(Vec::from_iter(bricks.iter().map(|brick| brick.status().free_segments)), [0, 1]);

    let session = paged(&segment);
    session.must(SharedCommand::Sync);
    assert!(segment.delete(false, &settings(1)).unwrap_err().to_string().contains("in use by 1"));
    segment.delete(true, &settings(1)).unwrap();
    assert!(bricks[0].status().is_empty() && bricks[0].status().free_segments == 1);
    eventually("the session knows", || matches!(session.health(), Health::Lost(_)));
}
