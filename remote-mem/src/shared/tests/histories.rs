//! Checks release consistency, with random histories of several sessions against a model.
//!
//! Each byte belongs to one lock, and neighbours to different ones, so every page has several writers at
//! once. The model is one array, which a thread changes whenever it writes under a lock. Every read under a
//! lock must match it. Meanwhile sessions reconnect, migrate and are cut off, and bricks die and are replaced.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use fastrand::Rng;
use parking_lot::{Mutex, RwLock};

use super::*;

const SESSIONS: u64 = 3;
const LOCKS: u16 = 3;
/// No session writes this under a lock that it has.
const POISON: u8 = u8::MAX;

#[derive(Clone, Copy, Default)]
struct LockModel {
    readers: usize,
    has_writer: bool,
    is_abandoned: bool,
}

struct World {
    segment: Mutex<SharedSegment>,
    bricks: RwLock<Vec<Brick>>,
    cache: usize,
    bytes: Mutex<Vec<u8>>,
    locks: Mutex<[LockModel; LOCKS as usize]>,
}

/// One thread with its session.
struct Client<'a> {
    world: &'a World,
    session: SharedSession,
    rng: Rng,
}

impl Client<'_> {
    /// Returns a byte of `lock`, mostly in one of a few pages, or of a few dozen.
    fn choose_byte(&mut self, lock: u16) -> usize {
        let sizes = [2 * PAGE_SIZE, 2 * PAGE_SIZE, 40 * PAGE_SIZE, self.world.bytes.lock().len()];
        let size = sizes[self.rng.usize(..sizes.len())];
        self.rng.usize(..size / usize::from(LOCKS)) * usize::from(LOCKS) + usize::from(lock)
    }

    fn access(&mut self, offset: usize, may_write: bool) {
        assert_eq!(self.session.load(offset), self.world.bytes.lock()[offset], "byte {offset}");
        if may_write && self.rng.bool() {
            // Few values, so that a byte often returns to one that it has had.
            let value = self.rng.u8(..3);
            self.session.store(offset, value);
            self.world.bytes.lock()[offset] = value;
        }
    }

    fn migrate(&mut self) {
        let saved = self.session.hand_over().unwrap();
        let next = SharedSession::attach(
            self.session.segment(),
            SharedAccess::Paged(self.world.cache),
            settings(1),
        )
        .unwrap();
        next.restore(&saved);
        next.activate();
        self.session = next;
    }

    /// Loses `lock`, and goes on writing as if it had not.
    fn lose(&mut self, lock: u16) {
        self.session.must(SharedCommand::Sync);
        self.world.locks.lock()[usize::from(lock)] =
            LockModel { is_abandoned: true, ..LockModel::default() };
        self.session.be_cut_off(|id| {
            self.world.bricks.read().iter().filter(|brick| !brick.expire(id)).count() == 0
        });
        self.session.update_segment(&self.world.segment.lock());
        self.session.activate();
        for _ in 0..300 {
            let offset = self.choose_byte(lock);
            self.session.store(offset, POISON);
        }
        assert_eq!(self.session.run(SharedCommand::Unlock(lock)), SharedOutcome::Lost);
    }

    fn critical_section(&mut self) {
        let (lock, is_writer) = (self.rng.u16(..LOCKS), self.rng.u8(..4) > 0);
        let outcome = self.session.run(SharedCommand::Lock(
            lock,
            if is_writer { LockMode::Exclusive } else { LockMode::Shared },
        ));
        {
            let model = &mut self.world.locks.lock()[usize::from(lock)];
            assert!(!model.has_writer && (!is_writer || model.readers == 0), "two holders");
            assert_eq!(
                outcome,
                if model.is_abandoned {
                    SharedOutcome::OwnerDied
                } else {
                    SharedOutcome::default()
                }
            );
            (model.has_writer, model.readers) =
                (is_writer, model.readers + usize::from(!is_writer));
        }
        for _ in 0..self.rng.usize(..20) {
            let offset = self.choose_byte(lock);
            match self.rng.u16(..1000) {
                0..2 => self.migrate(),
                2..4 => _ = self.session.hang_up(false),
                4 if is_writer => return self.lose(lock),
                5..10 => {
                    let end = self.world.bytes.lock().len().min(offset + self.rng.usize(..6 * MIB));
                    (offset..end)
                        .step_by(PAGE_SIZE - 1)
                        .for_each(|offset| self.access(offset, is_writer));
                }
                // These are too many pages for an event to carry, and are not next to each other.
                10..20 => (offset % usize::from(LOCKS)..40 * PAGE_SIZE)
                    .step_by(2 * (PAGE_SIZE - 1))
                    .for_each(|offset| self.access(offset, is_writer)),
                20..50 => self.session.must(SharedCommand::Sync),
                _ => self.access(offset, is_writer),
            }
        }
        {
            let model = &mut self.world.locks.lock()[usize::from(lock)];
            (model.has_writer, model.readers) = (false, model.readers - usize::from(!is_writer));
            model.is_abandoned &= !is_writer;
        }
        self.session.must(SharedCommand::Unlock(lock));
    }
}

impl World {
    /// Kills a brick, and gives the segment a replica on a new one.
    fn replace_brick(&self, rng: &mut Rng) {
        let mut all = self.bricks.write();
        let index = rng.usize(..all.len());
        drop(all.remove(index));
        all.extend(bricks(1));
        let urls = urls(&all);
        drop(all);
        let mut segment = self.segment.lock().clone();
        segment.repair(&urls, &settings(1)).unwrap();
        *self.segment.lock() = segment;
    }
}

/// Runs one history, on a segment of `size` bytes.
fn check(seed: u64, replicas: usize, size: usize, cache: usize) {
    // The scan's step keeps it on the bytes of one lock.
    assert!((PAGE_SIZE - 1).is_multiple_of(LOCKS.into()));
    let bricks = bricks(replicas);
    let segment = create(&bricks, size);
    let world = &World {
        segment: segment.clone().into(),
        bricks: bricks.into(),
        cache,
        bytes: vec![0; size].into(),
        locks: Mutex::default(),
    };
    let is_progress = &AtomicBool::new(false);
    thread::scope(|scope| {
        let clients = Vec::from_iter((0..SESSIONS).map(|index| {
            let (session, rng) = (
                attach(&segment, SharedAccess::Paged(cache)),
                Rng::with_seed(seed * SESSIONS + index),
            );
            scope.spawn(move || {
                let mut client = Client { world, session, rng };
                for round in 0..300 {
                    client.critical_section();
                    is_progress.fetch_or(index == 0 && round % 100 == 50, Ordering::SeqCst);
                    client.session.update_segment(&world.segment.lock());
                }
                client.session.close().unwrap();
            })
        }));
        let mut rng = Rng::with_seed(seed);
        while !clients.iter().all(thread::ScopedJoinHandle::is_finished) {
            match is_progress.swap(false, Ordering::SeqCst) && replicas > 1 {
                true => world.replace_brick(&mut rng),
                false => thread::sleep(Duration::from_millis(1)),
            }
        }
    });
    // Each replica in turn becomes the primary.
    while !world.bricks.read().is_empty() {
        assert!(read_all(&world.segment.lock()) == *world.bytes.lock(), "seed {seed}");
        world.bricks.write().remove(0);
    }
}

#[test]
fn every_read_under_a_lock_matches_the_model() {
    for seed in 0..if std::env::var_os("BRICKVM_FULL_SIZE").is_some() { 60 } else { 3 } {
        match seed % 3 {
            0 => check(seed, 1, 4 * MIB, MIB),
            1 => check(seed, 3, 4 * MIB, MIB),
            _ => check(seed, 2, 24 * MIB, 16 * MIB),
        }
    }
}
