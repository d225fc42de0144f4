//! A brick's leases, and the accounting of the segments that they have.
//!
//! The lock on the accounts is held only briefly. Allocating, pinning and freeing segments take
//! long, and hold their own lease's [`BrickLease::resize_lock`] instead, so they delay no other
//! lease.

mod checkpoints;
mod shared;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use net::{Endpoint, Tls};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::budget::MemoryBudget;
use super::checkpoint::BrickCheckpoint;
use super::handover::{BrickHandover, FileId, SavedLedger};
use super::lease::BrickLease;
use super::memory::LeaseMemory;
use super::memory_file::MemoryFile;
use super::saved_layers::{LayerSaver, RestoredLayers};
use super::settings::BrickSettings;
use super::shared::{Replica, Workers};
use super::slab::SealedPages;
use crate::extent::EXTENT_SIZE;
use crate::identity::{BrickId, Key, SegmentId, random};
use crate::protocol::{LendRequest, holder};
use crate::{
    BrickError, BrickStatus, CheckpointId, Epoch, Error, LeaseId, PAGE_SIZE, SEGMENT_SIZE, SharedId,
};

/// After this time, a request for segments is answered with those that are ready.
const LEND_TIME_SLICE: Duration = Duration::from_millis(50);
/// The most entries in [`Accounts::ended`].
const MAX_ENDED_LEASES: usize = 1024;

/// The state that all of a brick's connections share.
pub(super) struct Ledger {
    pub(super) id: BrickId,
    pub(super) settings: BrickSettings,
    /// `None` if there is a memory file, whose blocks are allocated when they are lent.
    budget: Option<MemoryBudget>,
    memory_file: Option<Arc<MemoryFile>>,
    accounts: Mutex<Accounts>,
    pub(super) is_stopping: AtomicBool,
    pub(super) is_restarting: AtomicBool,
    /// Whether the ledger has been handed to a successor. Every change holds this lock for reading.
    is_handed_over: RwLock<bool>,
    pub(super) memo: Mutex<String>,
    /// The certificate with which the brick connects to the other replicas of its shared segments.
    pub(super) tls: OnceLock<Tls>,
    /// Whether the brick must connect to no other, because its clients are a fuzzer.
    pub(super) is_isolated: bool,
    pub(super) workers: Workers,
}

struct Accounts {
    leases: BTreeMap<LeaseId, Arc<BrickLease>>,
    checkpoints: BTreeMap<CheckpointId, BrickCheckpoint>,
    shared: BTreeMap<SharedId, Arc<Replica>>,
    /// The leases and checkpoints that have ended most recently, so that a late request cannot
    /// create one again.
    ended: VecDeque<(LeaseId, Key)>,
    /// The capacity that no lease and no shared segment has. The `sealed` pages take a part of it.
    unlent_segments: usize,
    sealed: Arc<SealedPages>,
    next_segment_id: u32,
    /// The holders that may have leases, each with the number of segments that are set aside for
    /// it. With `None`, everybody may.
    grants: Option<BTreeMap<String, usize>>,
    /// The checkpoints that may be here if there are `grants`, each with the number of segments that
    /// are set aside for it.
    checkpoint_grants: BTreeMap<CheckpointId, usize>,
}

impl Accounts {
    fn set_aside_for_checkpoints(&self) -> usize {
        self.checkpoint_grants.values().copied().fold(0, usize::saturating_add)
    }

    fn free_segments(&self) -> usize {
        let for_checkpoints = self.sealed.segments_with(0).max(self.set_aside_for_checkpoints());
        self.unlent_segments.saturating_sub(for_checkpoints)
    }

    /// Returns the segments that are set aside for each holder, and that it has not taken yet.
    fn unused_grants(&self) -> BTreeMap<&str, usize> {
        let grants = self.grants.iter().flatten();
        let mut unused = BTreeMap::from_iter(grants.map(|(holder, count)| (&**holder, *count)));
        for lease in self.leases.values() {
            if let Some(segments) = unused.get_mut(holder(&lease.name)) {
                *segments = segments.saturating_sub(lease.reserved.load(Ordering::Relaxed));
            }
        }
        unused
    }

    /// Returns how many more segments a lease called `name` could get: the free ones that are not
    /// set aside for other holders, but at least the rest of its own grant. Fails if it lacks a
    /// grant.
    fn available_for(&self, name: &str) -> Result<usize, BrickError> {
        let free = self.free_segments();
        if self.grants.is_none() {
            return Ok(free);
        }
        let mut unused = self.unused_grants();
        let own = unused.remove(holder(name)).ok_or(BrickError::NoGrant)?;
        let others = unused.into_values().fold(0, usize::saturating_add);
        Ok(free.saturating_sub(others).max(own.min(free)))
    }

    /// Reserves one segment for `lease`, and returns its id. Fails unless there is room for all of
    /// the segments that are still `needed`.
    fn reserve(&mut self, lease: &BrickLease, needed: usize) -> Result<SegmentId, BrickError> {
        if self.available_for(&lease.name)? < needed {
            return Err(BrickError::Full);
        }
        let id = self.next_segment_id;
        self.next_segment_id = id.checked_add(1).ok_or(BrickError::Full)?;
        self.unlent_segments -= 1;
        lease.reserved.fetch_add(1, Ordering::Relaxed);
        Ok(SegmentId(id))
    }

    fn unreserve(&mut self, lease: &BrickLease, segments: usize) {
        self.unlent_segments += segments;
        lease.reserved.fetch_sub(segments, Ordering::Relaxed);
    }

    fn record_ended(&mut self, id: LeaseId, key: Key) {
        self.ended.truncate(MAX_ENDED_LEASES - 1);
        self.ended.push_front((id, key));
    }

    fn has_ended(&self, id: LeaseId, key: &Key) -> bool {
        self.ended.iter().any(|(ended_id, ended_key)| *ended_id == id && ended_key.matches(key))
    }
}

impl Ledger {
    /// Returns a ledger with no leases, or with those of a `predecessor`.
    pub(super) fn new(
        settings: BrickSettings,
        budget: MemoryBudget,
        predecessor: Option<&BrickHandover>,
    ) -> Result<Self, Error> {
        let capacity = settings.capacity / SEGMENT_SIZE;
        let inherited =
            predecessor.and_then(|handover| Some(handover.file(handover.ledger.memory_file?)));
        let inherited = inherited.transpose().map_err(Error::Handover)?;
        let open = |path: &PathBuf| {
            let file = MemoryFile::open(path, capacity, inherited);
            file.map(Arc::new).map_err(|cause| Error::MemoryFile { path: path.clone(), cause })
        };
        let mut ledger = Self {
            id: BrickId(random()),
            budget: settings.memory_file.is_none().then_some(budget),
            memory_file: settings.memory_file.as_ref().map(open).transpose()?,
            accounts: Mutex::new(Accounts {
                leases: BTreeMap::new(),
                ended: VecDeque::new(),
                checkpoints: BTreeMap::new(),
                shared: BTreeMap::new(),
                unlent_segments: capacity,
                sealed: Arc::default(),
                next_segment_id: 1,
                grants: settings.needs_grants.then(BTreeMap::new),
                checkpoint_grants: BTreeMap::new(),
            }),
            settings,
            is_stopping: false.into(),
            is_restarting: false.into(),
            is_handed_over: false.into(),
            memo: Mutex::default(),
            tls: OnceLock::new(),
            is_isolated: false,
            workers: Workers::default(),
        };
        if let Some(handover) = predecessor {
            ledger.restore(handover).map_err(Error::Handover)?;
        }
        Ok(ledger)
    }

    fn memory_file_id(&self) -> io::Result<Option<FileId>> {
        self.memory_file.as_ref().map(|memory_file| FileId::of(&memory_file.file)).transpose()
    }

    /// Fills a new ledger with a predecessor's identity and leases. Fails if the memory file is a
    /// different one, or the capacity is too small.
    fn restore(&mut self, handover: &BrickHandover) -> io::Result<()> {
        let saved = &handover.ledger;
        if saved.memory_file != self.memory_file_id()? {
            return Err(io::Error::other("--memory-file must stay as it was"));
        }
        let accounts = self.accounts.get_mut();
        let layers = RestoredLayers::new(handover, accounts.sealed.clone())?;
        for (id, checkpoint) in &saved.checkpoints {
            accounts.checkpoints.insert(*id, layers.restore_checkpoint(checkpoint)?);
        }
        for (id, replica) in &saved.shared {
            accounts.shared.insert(*id, Replica::restore(*id, replica, handover)?.into());
        }
        let shared = accounts.shared.values().map(|replica| replica.segments());
        let lent: usize =
            saved.leases.values().map(|lease| lease.segments.len()).chain(shared).sum();
        let used = lent + accounts.sealed.segments_with(0);
        if used > accounts.unlent_segments {
            let mib = used * (SEGMENT_SIZE >> 20);
            return Err(io::Error::other(format!(
                "--capacity must cover the {mib} MiB that are lent"
            )));
        }
        accounts.unlent_segments -= lent;
        for (id, lease) in &saved.leases {
            let file = handover.file(lease.file)?;
            let memory = LeaseMemory::from_file(file, self.memory_file.clone(), &lease.segments)?;
            accounts.leases.insert(*id, Arc::new(BrickLease::restore(lease, memory, &layers)?));
        }
        self.id = saved.id;
        accounts.next_segment_id = saved.next_segment;
        // The predecessor's grants apply only if this process is to need grants too.
        if accounts.grants.is_some() && saved.grants.is_some() {
            accounts.grants.clone_from(&saved.grants);
            accounts.checkpoint_grants.clone_from(&saved.checkpoint_grants);
        }
        self.memo.get_mut().clone_from(&saved.memo);
        Ok(())
    }

    /// Frees each layer's RAM with the layer from now on. Call this once no predecessor can need it.
    pub(super) fn start_freeing_layers(&self) {
        self.accounts.lock().sealed.frees_dropped_layers.store(true, Ordering::SeqCst);
    }

    /// Waits for the changes in progress, forbids all later ones, and returns the leases with their
    /// memory. `endpoints` tell the successor where to listen.
    pub(super) fn hand_over(&self, endpoints: Vec<Endpoint>) -> io::Result<BrickHandover> {
        *self.is_handed_over.write() = true;
        self.accounts.lock().sealed.frees_dropped_layers.store(false, Ordering::SeqCst);
        let mut layers = LayerSaver::default();
        let mut checkpoints = BTreeMap::new();
        for (id, checkpoint) in self.checkpoints() {
            checkpoints.insert(id, layers.save_checkpoint(&checkpoint)?);
        }
        let mut leases = BTreeMap::new();
        let mut files = Vec::new();
        for (id, lease) in self.leases() {
            if let Some(saved) = lease.hand_over(&mut layers)? {
                leases.insert(id, saved);
            }
            files.push(lease.with_memory(|memory| memory.file().clone()));
        }
        let mut shared = BTreeMap::new();
        for replica in self.shared() {
            let (saved, file) = replica.hand_over()?;
            shared.insert(replica.id, saved);
            files.push(file);
        }
        if let Some(memory_file) = &self.memory_file {
            files.push(memory_file.file.clone());
        }
        let accounts = self.accounts.lock();
        let ledger = SavedLedger {
            id: self.id,
            next_segment: accounts.next_segment_id,
            grants: accounts.grants.clone(),
            checkpoint_grants: accounts.checkpoint_grants.clone(),
            memo: self.memo.lock().clone(),
            endpoints,
            memory_file: self.memory_file_id()?,
            leases,
            layers: layers.layers,
            checkpoints,
            shared,
        };
        files.extend(layers.files);
        BrickHandover::new(ledger, files)
    }

    /// Returns a guard that holds off a handover. Fails if the ledger has been handed over already.
    pub(super) fn begin_change(&self) -> Result<RwLockReadGuard<'_, bool>, BrickError> {
        let is_handed_over = self.is_handed_over.read();
        if *is_handed_over { Err(BrickError::Restarting) } else { Ok(is_handed_over) }
    }

    /// Returns whether `bytes` more of the host's RAM may be used, and if so counts them as used.
    pub(super) fn has_ram_for(&self, bytes: usize) -> bool {
        self.budget.as_ref().is_none_or(|budget| budget.try_take(bytes))
    }

    /// Returns the leases that exist at this moment.
    pub(super) fn leases(&self) -> BTreeMap<LeaseId, Arc<BrickLease>> {
        self.accounts.lock().leases.clone()
    }

    pub(super) fn status(&self) -> BrickStatus {
        let accounts = self.accounts.lock();
        let free_segments = accounts.free_segments();
        let sealed_bytes = (accounts.sealed.count() * PAGE_SIZE) as u64;
        let (leases, checkpoints) = (accounts.leases.clone(), accounts.checkpoints.clone());
        drop(accounts);
        BrickStatus {
            id: self.id,
            capacity_segments: self.settings.capacity / SEGMENT_SIZE,
            free_segments,
            stopping: self.is_stopping.load(Ordering::Relaxed),
            leases: leases.iter().map(|(id, lease)| lease.status(*id)).collect(),
            checkpoints: checkpoints
                .iter()
                .map(|(id, checkpoint)| checkpoint.status(*id))
                .collect(),
            sealed_bytes,
            shared: self.shared().iter().map(|replica| replica.status()).collect(),
        }
    }

    /// Returns a status without the leases, in which only the segments that a lease called `name`
    /// could get count as free. None do while the brick is stopping, or its host is out of memory.
    pub(super) fn status_for(&self, name: &str) -> BrickStatus {
        let stopping = self.is_stopping.load(Ordering::Relaxed);
        let accounts = self.accounts.lock();
        let available =
            accounts.room_for_copy(name).map_or_else(|| accounts.available_for(name), Ok);
        drop(accounts);
        let free_segments = match available {
            Ok(segments) if !stopping && self.has_ram_for(EXTENT_SIZE) => segments,
            _ => 0,
        };
        BrickStatus {
            id: self.id,
            capacity_segments: self.settings.capacity / SEGMENT_SIZE,
            free_segments,
            stopping,
            leases: Vec::new(),
            checkpoints: Vec::new(),
            sealed_bytes: 0,
            shared: Vec::new(),
        }
    }

    /// Replaces the grants, and ends the leases whose holders have none any more.
    pub(super) fn set_grants(&self, grants: BTreeMap<String, usize>) {
        let Ok(_change) = self.begin_change() else { return };
        let mut accounts = self.accounts.lock();
        let mut revoked = accounts.leases.clone();
        revoked.retain(|_, lease| !grants.contains_key(holder(&lease.name)));
        accounts.grants = Some(grants);
        drop(accounts);
        // All are fenced before any is freed, because freeing takes long.
        revoked.retain(|_, lease| lease.end());
        for (id, lease) in &revoked {
            self.free_lease(*id, lease, "revoked");
        }
    }

    /// Returns the lease that `request` names. If there is none, it is created, unless it has ended
    /// or the client believes that it has segments here.
    fn find_or_create(&self, request: &LendRequest) -> Result<Arc<BrickLease>, BrickError> {
        let mut accounts = self.accounts.lock();
        if let Some(lease) = accounts.leases.get(&request.lease) {
            if !lease.key.matches(&request.key) {
                return Err(BrickError::WrongKey);
            }
            return Ok(lease.clone());
        }
        if request.lineage.is_some_and(|lineage| accounts.is_superseded(&lineage)) {
            return Err(BrickError::TakenOver);
        }
        if request.in_use > 0 || accounts.has_ended(request.lease, &request.key) {
            return Err(BrickError::UnknownLease);
        }
        if self.is_stopping.load(Ordering::SeqCst) {
            return Err(BrickError::Stopping);
        }
        if accounts.available_for(&request.name)? < request.total {
            return Err(BrickError::Full);
        }
        let memory = LeaseMemory::new(self.memory_file.clone()).map_err(BrickError::mapping)?;
        let LendRequest { name, key, lineage, epoch, .. } = request;
        let lease = Arc::new(BrickLease::new(name.clone(), *key, *lineage, *epoch, memory));
        accounts.leases.insert(request.lease, lease.clone());
        Ok(lease)
    }

    /// Creates a lease or adds segments to it, and returns all of its segments. They are fewer than
    /// requested if [`LEND_TIME_SLICE`] has run out.
    ///
    /// `prepare` is called after each new segment is added. If it fails, that segment is freed
    /// again.
    pub(super) fn lend(
        &self,
        request: &LendRequest,
        prepare: impl Fn(&BrickLease) -> Result<(), BrickError>,
    ) -> Result<Vec<SegmentId>, BrickError> {
        if request.total == 0 || request.epoch.nonce == 0 {
            return Err(BrickError::Invalid);
        }
        let _change = self.begin_change()?;
        let lease = self.find_or_create(request)?;
        let _resize = lease.resize_lock.lock();
        let start = Instant::now();
        let (backing, old_count) = lease.with_memory_as_owner(request.epoch, |memory| {
            (memory.backing.clone(), memory.segments.len())
        })?;
        for count in old_count..request.total {
            if self.is_stopping.load(Ordering::SeqCst) {
                return Err(BrickError::Stopping);
            }
            let id = self.accounts.lock().reserve(&lease, request.total - count)?;
            let segment = backing.allocate(id).map_err(BrickError::mapping);
            let segment = segment.inspect_err(|_| self.accounts.lock().unreserve(&lease, 1))?;
            lease.with_memory_mut(|memory| memory.segments.insert(id, segment));
            if let Err(error) = prepare(&lease) {
                // Otherwise the next request would be given a segment that is not ready.
                let freed = lease.with_memory_mut(|memory| memory.remove(&[id])).free();
                self.accounts.lock().unreserve(&lease, freed);
                return Err(error);
            }
            if start.elapsed() > LEND_TIME_SLICE {
                break;
            }
        }
        let segments = Vec::from_iter(lease.with_memory(LeaseMemory::offsets).into_keys());
        if old_count < request.total && segments.len() == request.total {
            let count = segments.len();
            let noun = if count == 1 { "segment" } else { "segments" };
            log::info!("{:?} has {count} {noun} now, lease {}", lease.name, request.lease);
        }
        Ok(segments)
    }

    fn find(&self, id: LeaseId) -> Result<Arc<BrickLease>, BrickError> {
        self.accounts.lock().leases.get(&id).cloned().ok_or(BrickError::UnknownLease)
    }

    /// Returns the lease with this `id`. Fails if there is none, or `key` is not its key.
    pub(super) fn open(&self, id: LeaseId, key: &Key) -> Result<Arc<BrickLease>, BrickError> {
        let lease = self.find(id)?;
        if lease.key.matches(key) { Ok(lease) } else { Err(BrickError::WrongKey) }
    }

    /// Ends a lease at its owner's request, and frees its segments.
    pub(super) fn release(&self, id: LeaseId, key: &Key, epoch: Epoch) -> Result<(), BrickError> {
        let _change = self.begin_change()?;
        // This comes first, because the request that creates the lease may still be in flight.
        self.accounts.lock().record_ended(id, *key);
        let lease = self.open(id, key)?;
        lease.end_as_owner(epoch)?;
        self.free_lease(id, &lease, "released");
        Ok(())
    }

    /// Frees `segments` at the request of their lease's owner. Those that it does not have are
    /// ignored.
    pub(super) fn return_segments(
        &self,
        id: LeaseId,
        key: &Key,
        epoch: Epoch,
        segments: &[SegmentId],
    ) -> Result<(), BrickError> {
        let _change = self.begin_change()?;
        let lease = self.open(id, key)?;
        let _resize = lease.resize_lock.lock();
        // The segments are freed outside the lease's write lock, for which its page faults wait.
        let freed = lease.with_memory_as_owner(epoch, |memory| memory.remove(segments))?.free();
        self.accounts.lock().unreserve(&lease, freed);
        log::info!("{:?} has returned {freed} segments, lease {id}", lease.name);
        Ok(())
    }

    /// Ends a lease, and frees its segments. Fails unless it has been an orphan for at least `age`.
    pub(super) fn reclaim(&self, id: LeaseId, age: Duration) -> Result<(), BrickError> {
        let _change = self.begin_change()?;
        let lease = self.find(id)?;
        lease.end_if_orphaned(age)?;
        self.free_lease(id, &lease, "reclaimed");
        Ok(())
    }

    /// Frees the shared segment's replica or the checkpoint `id` or, if there is none, the orphaned lease.
    pub(super) fn reclaim_for_operator(&self, id: LeaseId) -> Result<(), BrickError> {
        if let Ok(replica) = self.find_shared(id) {
            return match replica.view().attached {
                0 => self.delete_shared(&replica),
                _ => Err(BrickError::InUse),
            };
        }
        let key = self.accounts.lock().checkpoints.get(&id).map(|checkpoint| checkpoint.key);
        match key {
            Some(key) => self.delete_checkpoint(id, &key),
            None => self.reclaim(id, Duration::ZERO),
        }
    }

    /// Frees a lease that has ended, and logs the `reason`. Its RAM is freed before its segments
    /// can be lent again, so that the brick never holds more than its capacity.
    fn free_lease(&self, id: LeaseId, lease: &BrickLease, reason: &str) {
        let _resize = lease.resize_lock.lock();
        let freed = lease.with_memory_mut(LeaseMemory::remove_all).free();
        let mut accounts = self.accounts.lock();
        accounts.leases.remove(&id);
        accounts.unreserve(lease, freed);
        accounts.record_ended(id, lease.key);
        drop(accounts);
        log::info!("lease {id} {reason}");
    }
}
