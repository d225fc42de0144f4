//! The ledger's checkpoints, the capacity that they take, and the fencing of a take-over.
//!
//! Freeing a generation takes long, so each is dropped after the lock on the accounts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use super::{Accounts, Ledger};
use crate::brick::checkpoint::{BrickCheckpoint, BrickGeneration, Generations, SegmentLayers};
use crate::brick::layer::MergeCost;
use crate::brick::lease::BrickLease;
use crate::brick::slab::Charge;
use crate::identity::{Generation, Key, Lineage};
use crate::protocol::checkpoint::{MAX_GENERATIONS, Publication};
use crate::protocol::holder;
use crate::{BrickError, CheckpointId, PAGE_SIZE};

impl Accounts {
    /// Returns whether a later term than that of `lineage` has begun, or a rival one.
    pub(super) fn is_superseded(&self, lineage: &Lineage) -> bool {
        let of_leases = self.leases.values().filter_map(|lease| lease.lineage.as_ref());
        let of_checkpoints = self.checkpoints.values().map(|checkpoint| &checkpoint.lineage);
        of_leases.chain(of_checkpoints).any(|other| other.supersedes(lineage))
    }

    /// Fails if the brick needs grants, and checkpoint `id` has none.
    fn check_granted(&self, id: CheckpointId) -> Result<(), BrickError> {
        if self.grants.is_some() && !self.checkpoint_grants.contains_key(&id) {
            let cause = "it belongs to a rack, whose controller has not granted this checkpoint";
            return Err(BrickError::Other(cause.into()));
        }
        Ok(())
    }

    /// Returns the segments that a client called `name` may copy here, if that name is the id of a
    /// granted checkpoint. One more than the grant leaves room for the checkpoint's record.
    pub(super) fn room_for_copy(&self, name: &str) -> Option<usize> {
        Some(self.checkpoint_grants.get(&holder(name).parse().ok()?)?.saturating_add(1))
    }

    /// Returns the most segments that all checkpoints may take: what no lease has or has been
    /// promised, but at least their own grants.
    fn room_for_checkpoints(&self) -> usize {
        let promised = self.unused_grants().into_values().fold(0, usize::saturating_add);
        let granted = self.set_aside_for_checkpoints().min(self.unlent_segments);
        self.unlent_segments.saturating_sub(promised).max(granted)
    }

    /// Returns checkpoint `id`, if there is one. Fails if `key` is not its key.
    fn checkpoint(
        &mut self,
        id: CheckpointId,
        key: &Key,
    ) -> Result<Option<&mut BrickCheckpoint>, BrickError> {
        match self.checkpoints.get_mut(&id) {
            Some(checkpoint) if !checkpoint.key.matches(key) => Err(BrickError::WrongKey),
            found => Ok(found),
        }
    }
}

impl Ledger {
    /// Fails, and says why, if the brick cannot hold checkpoint `id`.
    pub(in crate::brick) fn check_takes_checkpoint(
        &self,
        id: CheckpointId,
    ) -> Result<(), BrickError> {
        if self.memory_file.is_some() {
            let cause = "it lends a --memory-file, which cannot hold checkpoints";
            return Err(BrickError::Other(cause.into()));
        }
        self.accounts.lock().check_granted(id)
    }

    /// Replaces the checkpoints' grants, and frees the checkpoints that have none any more. Those may
    /// come back with a later grant.
    pub(in crate::brick) fn set_checkpoint_grants(&self, grants: BTreeMap<CheckpointId, usize>) {
        let Ok(_change) = self.begin_change() else { return };
        let mut accounts = self.accounts.lock();
        let (kept, revoked) = std::mem::take(&mut accounts.checkpoints)
            .into_iter()
            .partition(|(id, _)| grants.contains_key(id));
        (accounts.checkpoints, accounts.checkpoint_grants) = (kept, grants);
        drop(accounts);
        revoked.keys().for_each(|id| log::info!("checkpoint {id} revoked"));
    }

    /// Takes capacity for `pages` of a checkpoint that are in RAM already. Fails if too little is
    /// free.
    pub(in crate::brick) fn charge(&self, pages: usize) -> Result<Charge, BrickError> {
        let accounts = self.accounts.lock();
        if accounts.sealed.segments_with(pages) > accounts.room_for_checkpoints() {
            return Err(BrickError::NoRoomForCheckpoint);
        }
        if accounts.sealed.has_most_layers() {
            let cause = "it has as many layers as vm.max_map_count allows; delete checkpoints";
            return Err(BrickError::Other(cause.into()));
        }
        Ok(accounts.sealed.charge(pages))
    }

    /// Returns whether the checkpoint `id` has been deleted lately.
    pub(in crate::brick) fn has_deleted(&self, id: CheckpointId, key: &Key) -> bool {
        self.accounts.lock().has_ended(id, key)
    }

    /// Like [`Self::charge`], for pages that are about to be allocated.
    pub(in crate::brick) fn charge_for_copy(&self, pages: usize) -> Result<Charge, BrickError> {
        if !self.has_ram_for(pages * PAGE_SIZE) {
            return Err(BrickError::Other("its host is out of memory".into()));
        }
        self.charge(pages)
    }

    /// Returns the checkpoints that exist at this moment.
    pub(in crate::brick) fn checkpoints(&self) -> BTreeMap<CheckpointId, BrickCheckpoint> {
        self.accounts.lock().checkpoints.clone()
    }

    /// Returns checkpoint `id` as it is now, if there is one. Fails if `key` is not its key.
    pub(in crate::brick) fn open_checkpoint(
        &self,
        id: CheckpointId,
        key: &Key,
    ) -> Result<Option<BrickCheckpoint>, BrickError> {
        Ok(self.accounts.lock().checkpoint(id, key)?.cloned())
    }

    /// Adds `segments` to a generation of checkpoint `id`, and creates either if it is new. Fails if
    /// they were sealed from a `source` that has been taken over since.
    pub(in crate::brick) fn publish(
        &self,
        id: CheckpointId,
        key: &Key,
        name: &str,
        publication: Publication,
        segments: &SegmentLayers,
        source: Option<&BrickLease>,
    ) -> Result<(), BrickError> {
        let Publication { generation, last_complete, lineage, record, .. } = publication;
        let _change = self.begin_change()?;
        let earlier = self
            .open_checkpoint(id, key)?
            .and_then(|mut found| found.generations.remove(&generation));
        let most_segments = segments.len() + earlier.map_or(0, |earlier| earlier.segments.len());
        let charge = self.charge_for_copy(BrickGeneration::overhead(&record, most_segments))?;
        let mut freed = Vec::new();
        let mut accounts = self.accounts.lock();
        if source.is_some_and(|lease| {
            lease.is_taken_over.load(Ordering::SeqCst) || accounts.is_superseded(&lineage)
        }) {
            return Err(BrickError::TakenOver);
        }
        accounts.check_granted(id)?;
        if accounts.checkpoint(id, key)?.is_none() && accounts.has_ended(id, key) {
            return Err(BrickError::Deleted);
        }
        let new = || BrickCheckpoint {
            name: name.into(),
            key: *key,
            lineage,
            generations: Generations::new(),
        };
        let checkpoint = accounts.checkpoints.entry(id).or_insert_with(new);
        if lineage.supersedes(&checkpoint.lineage) {
            checkpoint.lineage = lineage;
        }
        let generations = &mut checkpoint.generations;
        let failed =
            generations.keys().filter(|other| last_complete < **other && **other < generation);
        for other in Vec::from_iter(failed.copied()) {
            freed.extend(generations.remove(&other));
        }
        if generations.len() >= MAX_GENERATIONS && !generations.contains_key(&generation) {
            return Err(BrickError::Other("the checkpoint has too many generations".into()));
        }
        let mut all =
            generations.get(&generation).map(|old| old.segments.clone()).unwrap_or_default();
        for (index, layer) in segments {
            all.entry(*index).or_insert_with(|| layer.clone());
        }
        if all.len() > most_segments {
            return Err(BrickError::Other("another client is adding to the generation".into()));
        }
        let (record, created) = (record.into_vec(), SystemTime::now());
        let published = BrickGeneration { record, segments: all, created, _charge: charge };
        freed.extend(generations.insert(generation, published.into()));
        Ok(())
    }

    /// Takes the generations `before` this one out of checkpoint `id`, for the caller to drop.
    pub(in crate::brick) fn prune(
        &self,
        id: CheckpointId,
        key: &Key,
        before: Generation,
    ) -> Result<Generations, BrickError> {
        let _change = self.begin_change()?;
        let mut accounts = self.accounts.lock();
        let Some(checkpoint) = accounts.checkpoint(id, key)? else { return Ok(Generations::new()) };
        let kept = checkpoint.generations.split_off(&before);
        let pruned = std::mem::replace(&mut checkpoint.generations, kept);
        if checkpoint.generations.is_empty() {
            accounts.checkpoints.remove(&id);
        }
        Ok(pruned)
    }

    /// Frees checkpoint `id` if there is one, and refuses later generations of it.
    pub(in crate::brick) fn delete_checkpoint(
        &self,
        id: CheckpointId,
        key: &Key,
    ) -> Result<(), BrickError> {
        let _change = self.begin_change()?;
        let mut accounts = self.accounts.lock();
        accounts.checkpoint(id, key)?;
        accounts.record_ended(id, *key);
        let deleted = accounts.checkpoints.remove(&id);
        drop(accounts);
        if let Some(checkpoint) = deleted {
            log::info!("checkpoint {id} of {:?} deleted", checkpoint.name);
        }
        Ok(())
    }

    /// Begins the term of `lineage`, and ends the leases of all earlier ones. Fails if a later or a
    /// rival term has begun.
    pub(in crate::brick) fn fence(&self, lineage: &Lineage) -> Result<(), BrickError> {
        let _change = self.begin_change()?;
        let mut accounts = self.accounts.lock();
        if accounts.is_superseded(lineage) {
            return Err(BrickError::TakenOver);
        }
        for checkpoint in accounts.checkpoints.values_mut() {
            if lineage.supersedes(&checkpoint.lineage) {
                checkpoint.lineage = *lineage;
            }
        }
        let mut fenced = accounts.leases.clone();
        fenced.retain(|_, lease| lease.lineage.is_some_and(|old| lineage.supersedes(&old)));
        fenced.values().for_each(|lease| lease.is_taken_over.store(true, Ordering::SeqCst));
        drop(accounts);
        fenced.retain(|_, lease| lease.end());
        for (id, lease) in &fenced {
            self.free_lease(*id, lease, "taken over");
        }
        Ok(())
    }

    /// Returns whether a later term than that of `lineage` has begun on this brick.
    pub(in crate::brick) fn is_superseded(&self, lineage: &Lineage) -> bool {
        self.accounts.lock().is_superseded(lineage)
    }

    /// Merges the layers of `generations`, as far as they are unshared.
    pub(in crate::brick) fn merge_generations<'a>(
        &self,
        generations: impl Iterator<Item = &'a Arc<BrickGeneration>>,
        cost: MergeCost,
    ) {
        for layer in generations.flat_map(|generation| generation.layers()) {
            let Ok(_change) = self.begin_change() else { return };
            layer.merge_chain(cost, &|bytes| self.has_ram_for(bytes));
        }
    }

    /// Merges all layers on the brick, as far as they are unshared.
    pub(in crate::brick) fn merge_all(&self) {
        if self.accounts.lock().sealed.count() == 0 {
            return;
        }
        let ids = Vec::from_iter(self.accounts.lock().checkpoints.keys().copied());
        for id in ids {
            let checkpoint = self.accounts.lock().checkpoints.get(&id).cloned();
            self.merge_generations(
                checkpoint.iter().flat_map(|found| found.generations.values()),
                MergeCost::Any,
            );
        }
        // A handover waits for the lease at hand, so no step is allowed once one is announced.
        let may_go_on =
            |bytes| !self.is_restarting.load(Ordering::SeqCst) && self.has_ram_for(bytes);
        for lease in self.leases().values() {
            let Ok(_change) = self.begin_change() else { return };
            lease.merge_layers(&may_go_on);
        }
    }
}
