//! Tests of checkpoints with real pagers and bricks. The conformance suite runs some of them on every
//! transport.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use net::Tls;

use super::*;
use crate::brick::tests::eventually;
use crate::extent::EXTENT_PAGES;
use crate::pager::tests::{contents, join_pager, read, write};
use crate::protocol::{AdminReply, AdminRequest};
use crate::sys::Uffd;
use crate::{Brick, BrickError, Health, Lease, PAGE_SIZE, Page, Pager, Region, SEGMENT_SIZE};

/// More than the cache holds, in a part of one segment.
const PAGES: usize = 12 * EXTENT_PAGES;
/// Large enough for whole extents.
const CACHE: usize = 18 << 20;

/// Memory in use, with what each of its pages must hold.
struct Memory {
    region: Arc<Region>,
    pager: Pager,
    writer: CheckpointWriter,
    model: Vec<u32>,
}

impl Memory {
    fn on(lease: Lease, model: Vec<u32>, can_move: bool) -> Self {
        let mut uffd = Uffd::open().unwrap();
        // The lab's oldest kernel cannot be asked, and needs no asking.
        uffd.can_lose_protection |= !can_move && !images::Lab::is_inside();
        let uffd = if can_move { uffd } else { uffd.without_move() };
        let (region, pager) = join_pager(lease, PAGES * PAGE_SIZE, CACHE, uffd);
        Self { region, pager, writer: CheckpointWriter::default(), model }
    }

    fn new(bricks: &[Brick], replicas: usize, can_move: bool) -> Self {
        let urls = Vec::from_iter(bricks.iter().map(Brick::url));
        let settings = LeaseSettings { replicas, ..bricks[0].lease_settings() };
        let lease = Lease::reserve(&urls, PAGES * PAGE_SIZE, settings).unwrap();
        let memory = Self::on(lease, vec![0; PAGES], can_move);
        memory.pager.start_evicting();
        memory
    }

    /// Starts new memory from `saved`.
    fn fork(saved: &Saved, term: Option<Term>, can_move: bool) -> Self {
        let Fork { table, stored } = saved.hold().fork(term).unwrap();
        let lease = Lease::join(table, saved.settings.clone()).unwrap();
        let memory = Self::on(lease, saved.model.clone(), can_move);
        memory.pager.set_stored(stored).unwrap();
        memory.pager.start_evicting();
        memory
    }

    fn fill(&mut self, pages: std::ops::Range<usize>, value: u32) {
        for page in pages {
            write(&self.region, page, value);
            self.model[page] = value;
        }
    }

    /// Freezes the memory, and seals and publishes it while another thread runs `meanwhile`.
    fn try_take(
        &mut self,
        checkpoint: &mut Checkpoint,
        meanwhile: impl FnOnce(&Region, &mut [u32]) + Send,
    ) -> Result<()> {
        let Self { region, pager, writer, model } = self;
        writer.connect(checkpoint, pager)?;
        pager.prepare_checkpoint()?;
        let frozen = pager.freeze()?;
        thread::scope(|scope| {
            scope.spawn(|| meanwhile(region, model));
            frozen.seal(writer, checkpoint)
        })?;
        writer.add_bricks(checkpoint, pager.lease());
        writer.publish(checkpoint, pager, b"state".to_vec())?;
        writer.prune(pager.lease());
        Ok(())
    }

    fn take(
        &mut self,
        checkpoint: Option<Checkpoint>,
        meanwhile: impl FnOnce(&Region, &mut [u32]) + Send,
    ) -> Saved {
        let mut checkpoint = checkpoint.unwrap_or_else(|| Checkpoint::new(self.pager.lease()));
        let (model, settings) = (self.model.clone(), self.pager.lease().settings().clone());
        self.try_take(&mut checkpoint, meanwhile).unwrap();
        Saved { checkpoint, model, settings }
    }

    fn save(&mut self) -> Saved {
        self.take(None, |_, _| {})
    }

    #[track_caller]
    fn verify(&self) {
        let wrong = (0..PAGES).find(|page| read(&self.region, *page) != self.model[*page]);
        assert_eq!(wrong, None);
    }

    #[track_caller]
    fn verified(self) -> Self {
        self.verify();
        self
    }

    fn end(self) {
        self.pager.lease().release().unwrap();
    }
}

/// A checkpoint, with what each of its pages must hold.
struct Saved {
    checkpoint: Checkpoint,
    model: Vec<u32>,
    settings: LeaseSettings,
}

impl Saved {
    fn hold(&self) -> HeldCheckpoint {
        HeldCheckpoint::open(&self.checkpoint, &self.settings).unwrap()
    }

    #[track_caller]
    fn verify(&self) {
        let (held, mut pages) = (self.hold(), vec![[9; PAGE_SIZE]; PAGES]);
        held.read(Page::new(0), &mut pages).unwrap();
        let wrong = (0..PAGES).find(|page| pages[*page] != contents(self.model[*page]));
        assert_eq!((wrong, held.payload()), (None, &b"state"[..]));
    }

    fn repair(&mut self, bricks: &[Brick]) -> Result<()> {
        let wanted = Vec::from_iter(bricks.iter().map(Brick::url));
        self.hold().repair(&wanted, |repaired| {
            self.checkpoint = repaired.clone();
            Ok(())
        })
    }

    fn delete(self) {
        self.checkpoint.delete(&self.settings).unwrap();
    }
}

/// Checks and rewrites a scan, a burst in one extent, and single pages. Some become zeros.
fn change(region: &Region, model: &mut [u32], rng: &mut fastrand::Rng) {
    let (first, extent) = (rng.usize(..PAGES), rng.usize(..PAGES) / EXTENT_PAGES * EXTENT_PAGES);
    let scan = first..PAGES.min(first + rng.usize(..3 * EXTENT_PAGES));
    let burst = Vec::from_iter((0..40).map(|_| extent + rng.usize(..EXTENT_PAGES)));
    let singles = Vec::from_iter((0..40).map(|_| rng.usize(..PAGES)));
    for page in scan.chain(burst).chain(singles) {
        assert_eq!(read(region, page), model[page], "page {page}");
        if rng.u8(..4) > 0 {
            model[page] = rng.u32(..4);
            write(region, page, model[page]);
        }
    }
}

fn assert_empty(bricks: &[Brick]) {
    eventually("all is freed", || {
        bricks.iter().map(Brick::status).all(|status| {
            status.is_empty()
                && status.sealed_bytes == 0
                && status.free_segments == status.capacity_segments
        })
    });
}

/// Writes, discards, takes checkpoints, forks them and ends all of these at random. Checks that each
/// holds what it should, and that the last one frees everything.
fn check_family_against_model(seed: u64, bricks: &[Brick], can_move: bool, steps: usize) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (mut memories, mut saved) =
        (vec![Memory::new(bricks, bricks.len(), can_move)], Vec::<Saved>::new());
    for _ in 0..steps {
        let index = rng.usize(..memories.len());
        let memory = &mut memories[index];
        change(&memory.region, &mut memory.model, &mut rng);
        let lineage = memory.pager.lease().lineage_id();
        match rng.u8(..10) {
            0..5 => {
                let own = saved.iter().position(|saved| saved.checkpoint.lineage_id() == lineage);
                let replaced =
                    own.filter(|_| rng.bool()).map(|own| saved.swap_remove(own).checkpoint);
                let mut rng = rng.fork();
                saved.push(
                    memory.take(replaced, move |region, model| change(region, model, &mut rng)),
                );
                saved[saved.len() - 1].verify();
                if saved.len() > 3 {
                    saved.remove(0).delete();
                }
            }
            5 => {
                let first = rng.usize(..PAGES - 700);
                memory.pager.discard(first..first + 700).unwrap();
                memory.model[first..first + 700].fill(0);
            }
            6 if !saved.is_empty() => saved.swap_remove(rng.usize(..saved.len())).delete(),
            7.. if !saved.is_empty() => {
                if memories.len() == 2 {
                    let ended = memories.swap_remove(index);
                    ended.verify();
                    ended.end();
                }
                memories.push(Memory::fork(&saved[rng.usize(..saved.len())], None, can_move));
            }
            _ => {}
        }
    }
    for saved in saved {
        saved.verify();
        saved.delete();
    }
    for memory in memories {
        memory.verify();
        memory.end();
    }
    assert_empty(bricks);
}

/// The part of the conformance suite that is about checkpoints.
pub(crate) fn checkpoints_conform(url: &str, tls: Option<&Tls>) {
    let brick = Brick::with_tls(url, 4, tls);
    let steps = if images::Lab::is_inside() { 8 } else { 60 };
    check_family_against_model(3, std::slice::from_ref(&brick), true, steps);

    let mut parent = Memory::new(std::slice::from_ref(&brick), 1, true);
    parent.fill(0..2000, 4);
    // These pages are evicted after an RDMA brick has begun to seal.
    let checkpoint = Checkpoint::new(parent.pager.lease());
    parent.writer.connect(&checkpoint, &parent.pager).unwrap();
    parent.fill(0..PAGES, 1);
    let saved = parent.take(Some(checkpoint), |_, _| {});
    parent.fill(1000..3000, 2);
    let (later, bricks) = (parent.save(), [brick.restart()]);
    eventually("the parent has reconnected", || {
        bricks[0].status().leases[0].orphaned_ms.is_none()
            && parent.pager.health() == Health::Healthy
    });
    parent.fill(500..1500, 3);
    parent.writer.abort();
    let last = parent.take(Some(later.checkpoint), |_, _| {});
    Memory::fork(&saved, None, true).verified().end();
    parent.verified().end();
    for saved in [saved, last] {
        saved.verify();
        saved.delete();
    }
    assert_empty(&bricks);
}

#[test]
fn a_family_with_replicas_matches_its_model_with_and_without_uffdio_move() {
    for (seed, can_move) in [(1, true), (2, false)] {
        check_family_against_model(
            seed,
            &[Brick::on_loopback(4), Brick::on_loopback(4)],
            can_move,
            120,
        );
    }
}

#[test]
fn a_checkpoint_sends_and_stores_only_what_has_changed_and_layers_do_not_pile_up() {
    let bricks = [Brick::on_loopback(4)];
    let mut memory = Memory::new(&bricks, 1, true);
    memory.fill(0..PAGES, 1);
    let mut saved = memory.save();
    let clone = Memory::fork(&saved, None, true).verified();
    let pages_stored = || {
        let status = bricks[0].status();
        let bytes = status.sealed_bytes
            + status.leases.iter().map(|lease| lease.resident_bytes).sum::<u64>();
        usize::try_from(bytes).unwrap() / PAGE_SIZE
    };
    assert!((PAGES..PAGES + 10).contains(&pages_stored()), "{}", pages_stored());
    clone.end();

    let written = memory.pager.statistics().written;
    for round in 0..500 {
        memory.fill(round * 11..round * 11 + 3, 2);
        saved = memory.take(Some(saved.checkpoint), |_, _| {});
    }
    assert_eq!(memory.pager.statistics().written - written, 1500);
    eventually("the layers are merged", || {
        bricks[0].status().checkpoints[0].layers == 1 && pages_stored() < PAGES + 10
    });
    saved.verify();
    saved.delete();
    eventually("the lease has absorbed its layer", || bricks[0].status().sealed_bytes == 0);
    assert_eq!(pages_stored(), PAGES);
    memory.verify();
}

#[test]
fn the_pages_of_a_checkpoint_that_fails_are_in_the_next() {
    let bricks = [Brick::on_loopback(2)];
    let mut memory = Memory::new(&bricks, 1, true);
    memory.fill(0..100, 1);
    let mut saved = memory.save();
    memory.fill(50..150, 2);
    drop(memory.pager.freeze().unwrap());
    saved.verify();
    saved = memory.take(Some(saved.checkpoint), |_, _| {});
    saved.verify();
}

#[test]
fn a_brick_without_room_for_a_checkpoint_refuses_it_and_the_memory_is_unharmed() {
    let bricks = [Brick::on_loopback(1)];
    let mut memory = Memory::new(&bricks, 1, true);
    memory.fill(0..PAGES, 1);
    let result = memory.try_take(&mut Checkpoint::new(memory.pager.lease()), |_, _| {});
    assert!(matches!(result, Err(Error::Refused { cause: BrickError::NoRoomForCheckpoint, .. })));
    memory.fill(0..10, 2);
    memory.verified().end();
    assert_empty(&bricks);
}

#[test]
fn a_checkpoint_is_repaired_and_moved_with_no_lease_and_an_old_copy_of_its_file_fails_cleanly() {
    let mut bricks = Vec::from_iter((0..4).map(|_| Brick::on_loopback(3)));
    let mut memory = Memory::new(&bricks[..2], 2, true);
    memory.fill(100..3000, 7);
    let mut saved = memory.save();
    let old_copy = saved.checkpoint.clone();
    memory.end();

    drop(bricks.remove(0));
    assert_eq!(saved.hold().fewest_replicas(), 1);
    assert!(saved.repair(&bricks[..1]).unwrap_err().to_string().contains("fewer than 2 replicas"));
    saved.repair(&bricks[1..]).unwrap();
    assert_empty(&bricks[..1]);
    let error = HeldCheckpoint::open(&old_copy, &saved.settings).err().unwrap();
    assert!(error.to_string().contains("no brick that answers"), "{error}");
    drop(bricks.remove(1));
    Memory::fork(&saved, None, true).verified().end();
    saved.delete();
    assert_empty(&bricks);
}

#[test]
fn a_take_over_ends_the_owner_s_lease_and_of_two_at_once_one_wins() {
    let bricks = [Brick::on_loopback(5), Brick::on_loopback(5)];
    let mut owner = Memory::new(&bricks, 2, true);
    let was_told = Arc::new(AtomicBool::new(false));
    let flag = was_told.clone();
    owner.pager.lease().on_takeover(move || flag.store(true, Ordering::SeqCst));
    owner.fill(0..100, 1);
    let (other, mut saved) = (owner.save(), owner.save());
    let clone = Memory::fork(&saved, None, true);

    let (first, second) = (saved.hold(), saved.hold());
    let term = first.fence().unwrap();
    assert!(matches!(second.fence(), Err(Error::Refused { cause: BrickError::TakenOver, .. })));
    eventually("the owner is told", || was_told.load(Ordering::SeqCst));
    assert!(owner.try_take(&mut saved.checkpoint, |_, _| {}).is_err());
    let successor = Memory::fork(&saved, Some(term.clone()), true).verified();

    // Any checkpoint of the lineage fences the present owner, and none fences a clone.
    other.hold().fence().unwrap();
    eventually("the successor is told", || successor.pager.lease().is_taken_over());
    assert!(saved.hold().fork(Some(term)).is_err());
    clone.verify();
    assert!(bricks.iter().all(|brick| brick.status().leases.len() == 1));
}

#[test]
fn a_clone_with_its_own_keys_reaches_neither_a_sealed_page_nor_another_lease() {
    let folder = tempfile::tempdir().unwrap();
    let bricks = [Brick::at(&format!("unix:{}/brick", folder.path().display()), 4)];
    let mut parent = Memory::new(&bricks, 1, true);
    parent.fill(0..PAGES, 1);
    let saved = parent.save();
    parent.fill(0..PAGES, 2);
    let mut clone = Memory::fork(&saved, None, true);

    let own = |memory: &Memory| {
        let lease = memory.pager.lease();
        lease.complete_replicas(&lease.reserved_segments()).remove(0)
    };
    let ((brick, ours), (_, parent_s)) = (own(&clone), own(&parent));
    let client = saved.settings.client(&brick.url);
    let map = AdminRequest::Map { brick: brick.id, lease: ours.lease, key: ours.key };
    assert!(client.request(&map).err().unwrap().to_string().contains("cannot be mapped"));
    let attach = |channel| {
        let (brick, lease, key) = (brick.id, ours.lease, ours.key);
        client.request(&AdminRequest::Attach {
            brick,
            lease,
            key,
            client: 7,
            channel,
            queue: None,
            lineage: None,
        })
    };
    let _control = attach(crate::Channel::Control).unwrap();
    let (reply, stream) = attach(crate::Channel::Bulk).unwrap();
    assert!(matches!(reply, AdminReply::Attached(reply) if !reply.shared));
    let address = crate::protocol::Address::new(parent_s.segments[0].1, 0);
    let mut link = crate::link::BulkLink::plain(stream);
    assert!(link.read(ours.epoch, &mut [(address, &mut [[0; PAGE_SIZE]])]).is_err());
    let session =
        Session::open(&Checkpoint::new(clone.pager.lease()), &brick, &saved.settings).unwrap();
    let stolen = crate::protocol::checkpoint::OwnedSegments { key: ours.key, ..parent_s };
    assert!(session.command(&CheckpointRequest::Seal(stolen)).is_err());
    let guessed = Checkpoint { secret: [0; 32], ..saved.checkpoint.clone() };
    assert!(HeldCheckpoint::open(&guessed, &saved.settings).is_err());

    clone.fill(0..PAGES, 3);
    clone.pager.lease().write(&[], std::slice::from_ref(&(0..SEGMENT_SIZE / PAGE_SIZE))).unwrap();
    saved.verify();
    parent.verify();
}

#[test]
fn a_write_that_the_kernel_does_not_report_is_in_the_next_checkpoint_or_fails_this_one() {
    let bricks = [Brick::on_loopback(2)];
    let mut memory = Memory::new(&bricks, 1, false);
    memory.fill(0..EXTENT_PAGES, 1);
    let mut checkpoint = memory.save().checkpoint;
    memory.region.allow_writes(7..8);
    memory.fill(7..8, 2);
    memory.take(Some(checkpoint.clone()), |_, _| {}).verify();
    memory.region.allow_writes(7..8);
    memory.fill(7..8, 5);
    memory.pager.park(crate::extent::Extent::new(0));
    let saved = memory.take(Some(checkpoint.clone()), |_, _| {});
    saved.verify();

    memory.fill(0..EXTENT_PAGES, 3);
    let frozen = memory.pager.freeze().unwrap();
    memory.region.allow_writes(7..8);
    write(&memory.region, 7, 4);
    memory.model[7] = 4;
    assert!(frozen.seal(&mut memory.writer, &checkpoint).is_err());
    checkpoint = saved.checkpoint;
    memory.take(Some(checkpoint), |_, _| {}).verify();
}

#[test]
fn pages_that_a_read_has_allocated_are_not_kept_by_a_layer() {
    let folder = tempfile::tempdir().unwrap();
    let bricks = [Brick::at(&format!("unix:{}/brick", folder.path().display()), 2)];
    let mut memory = Memory::new(&bricks, 1, true);
    memory.fill(0..1, 1);
    let file = bricks[0].lease_file(memory.pager.lease().id());
    let offset = i64::try_from(SEGMENT_SIZE + (64 << 20)).unwrap();
    nix::fcntl::fallocate(&file, nix::fcntl::FallocateFlags::empty(), offset, 8 << 20).unwrap();
    memory.save().verify();
    assert!(std::os::unix::fs::MetadataExt::blocks(&file.metadata().unwrap()) < 100);
}

#[test]
fn a_generation_that_reached_only_one_brick_does_not_hide_the_last_after_a_repair() {
    let mut bricks = Vec::from_iter((0..3).map(|_| Brick::on_loopback(4)));
    let urls = [bricks[0].url(), bricks[1].url()];
    let lease = Lease::reserve(
        &urls,
        2 * SEGMENT_SIZE,
        LeaseSettings { replicas: 1, ..bricks[0].lease_settings() },
    );
    let (region, pager) =
        join_pager(lease.unwrap(), 2 * SEGMENT_SIZE, CACHE, Uffd::open().unwrap());
    pager.start_evicting();
    let mut memory =
        Memory { region, pager, writer: CheckpointWriter::default(), model: vec![0; PAGES] };
    memory.fill(0..10, 1);
    let mut saved = memory.save();

    let held = saved.hold();
    let record =
        record::Record { generation: held.record.generation.next(), ..held.record.clone() };
    let first = &held.holders[0];
    let (mask, pages) = Default::default();
    let extent =
        crate::extent::Extent::new(first.segments[0] * SEGMENT_SIZE / PAGE_SIZE / EXTENT_PAGES);
    first.session.command(&CheckpointRequest::Write { extent, mask, pages }).unwrap();
    let publication = crate::protocol::checkpoint::Publication {
        generation: record.generation,
        last_complete: held.record.generation,
        lineage: record.lineage,
        segments: first.segments.clone(),
        record: record.sign(&saved.checkpoint),
    };
    first.session.command(&CheckpointRequest::Publish(publication)).unwrap();
    let leaving = bricks.iter().position(|brick| brick.url() == held.holders[1].session.brick.url);
    let leaving = bricks.remove(leaving.unwrap());
    saved.repair(&bricks).unwrap();
    drop((held, leaving));
    saved.verify();
    saved.repair(&bricks[1..]).unwrap();
    assert!(bricks[0].status().checkpoints.is_empty());
}

#[test]
fn a_take_over_is_refused_if_a_repair_or_another_host_hides_where_the_owner_is() {
    let mut bricks = Vec::from_iter((0..3).map(|_| Brick::on_loopback(3)));
    let mut memory = Memory::new(&bricks[..2], 2, true);
    memory.fill(0..10, 1);
    let mut saved = memory.save();
    drop(bricks.remove(0));
    saved.repair(&bricks).unwrap();
    saved.hold().check_fenceable().unwrap();

    // Seen from another host, a loopback address that refuses says nothing of the brick.
    drop(bricks.remove(1));
    saved.hold().check_fenceable().unwrap();
    saved.checkpoint.host = "elsewhere".into();
    let error = saved.hold().check_fenceable().unwrap_err().to_string();
    assert!(error.contains("only on the host elsewhere"), "{error}");
}

#[test]
fn a_brick_that_was_silent_to_a_fence_is_fenced_before_its_answer_counts() {
    let bricks = [Brick::on_loopback(3), Brick::on_loopback(3)];
    let mut owner = Memory::new(&bricks, 2, true);
    let saved = owner.save();
    let mut first = saved.hold();
    first.answering.pop_last();
    let mut term = first.fence().unwrap();
    let leases = || bricks.iter().map(|brick| brick.status().leases.len()).sum::<usize>();
    assert!(saved.hold().extend_fence(&mut term).unwrap());
    assert!(!saved.hold().extend_fence(&mut term).unwrap() && leases() == 0);
}

#[test]
fn a_silent_spare_keeps_a_vm_from_being_taken_over_once_one_of_its_bricks_has_died() {
    let mut bricks = vec![Brick::on_loopback(3), Brick::on_loopback(3)];
    let mut saved = Memory::new(&bricks, 2, true).save();
    let spare = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    saved.checkpoint.wanted.push(Endpoint::Tcp(spare.local_addr().unwrap().to_string()));
    saved.hold().check_fenceable().unwrap();
    drop(bricks.remove(0));
    let mut held = saved.hold();
    held.settings.timeout = std::time::Duration::from_millis(50);
    assert!(held.check_fenceable().unwrap_err().to_string().contains("may still be running"));
    drop(spare);
    saved.hold().check_fenceable().unwrap();
}

#[test]
fn a_checkpoint_that_has_left_its_bricks_does_not_count_as_deleted() {
    let bricks = [Brick::on_loopback(3), Brick::on_loopback(3)];
    let mut saved = Memory::new(&bricks[..1], 1, true).save();
    let before_move = saved.checkpoint.clone();
    saved.repair(&bricks[1..]).unwrap();
    assert!(!before_move.is_deleted(&saved.settings));
    saved.checkpoint.delete(&saved.settings).unwrap();
    assert!(saved.checkpoint.is_deleted(&saved.settings));
}
