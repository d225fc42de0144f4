//! Keeps each checkpoint at its number of replicas, on bricks that are up. An agent copies the pages.

use std::collections::BTreeMap;

use super::error::Result;
use super::records::{Checkpoint, CheckpointStage, Stage};
use super::state::{NOT_CREATED, Rack};
use crate::messages::Work;
use crate::placement::{MemoryRequest, Shortage};
use crate::{CheckpointState, CheckpointView, Holding, Name, TokenSpec};

impl Rack {
    /// Returns the number of the checkpoint's segments on each brick that has any, and is not silent.
    pub(super) fn copies(&self, checkpoint: &Checkpoint) -> BTreeMap<Name, usize> {
        let count = |brick: &Name| {
            Some((brick.clone(), *self.report(brick)?.checkpoints.get(&checkpoint.id)?))
        };
        checkpoint.grants.keys().filter_map(count).collect()
    }

    /// Returns whether any checkpoint may be on `brick`.
    pub(super) fn has_checkpoints(&self, brick: &Name) -> bool {
        self.records.checkpoints.values().any(|checkpoint| checkpoint.grants.contains_key(brick))
    }

    fn checkpoint_state(&self, checkpoint: &Checkpoint) -> CheckpointState {
        let (copies, segments) = (self.copies(checkpoint), checkpoint.size.segments);
        let lasting = copies.iter().filter(|(brick, _)| self.is_up(brick)).map(|(_, count)| count);
        match checkpoint.stage {
            CheckpointStage::Taking => CheckpointState::Taking,
            // The bricks may not have reported it yet.
            CheckpointStage::Counting if copies.len() < checkpoint.spec.replicas => {
                CheckpointState::Taking
            }
            _ if copies.values().sum::<usize>() < segments => CheckpointState::Unavailable,
            CheckpointStage::Moving { .. } => CheckpointState::Degraded,
            _ if lasting.sum::<usize>() < segments * checkpoint.spec.replicas => {
                CheckpointState::Degraded
            }
            _ => CheckpointState::Ready,
        }
    }

    pub(super) fn reconcile_checkpoints(&mut self) {
        for name in Vec::from_iter(self.records.checkpoints.keys().cloned()) {
            let mut checkpoint = self.records.checkpoints[&name].clone();
            // A report from before the last change could lack what has been copied since.
            let is_known = self.have_applied(checkpoint.grants.keys(), checkpoint.revision);
            match checkpoint.stage.clone() {
                CheckpointStage::Taking => {
                    let run =
                        self.records.vms.get(&checkpoint.spec.name).and_then(|vm| vm.run.as_ref());
                    if !run.is_some_and(|run| {
                        run.stage == Stage::Running && run.checkpoint.as_ref() == Some(&name)
                    }) {
                        self.remove_checkpoint(&name, format!("{NOT_CREATED}: its VM has stopped"));
                    }
                    continue;
                }
                CheckpointStage::Counting if is_known => self.count_copies(&mut checkpoint),
                CheckpointStage::Recounting if is_known => self.grant_copies(&mut checkpoint),
                CheckpointStage::Stored if is_known => {
                    self.repair_if_needed(&name, &mut checkpoint)
                }
                CheckpointStage::Moving { job, bricks } => {
                    self.follow_repair(&name, &mut checkpoint, job, &bricks)
                }
                CheckpointStage::Counting
                | CheckpointStage::Recounting
                | CheckpointStage::Stored => {}
            }
            self.store_checkpoint(&name, checkpoint);
        }
    }

    /// Sets the grants and the size to what the bricks have. The VM may have been resized as it was saved.
    fn count_copies(&self, checkpoint: &mut Checkpoint) {
        let copies = self.copies(checkpoint);
        if checkpoint.grants.keys().all(|brick| self.report(brick).is_some()) {
            let mean = copies.values().sum::<usize>() / checkpoint.spec.replicas;
            checkpoint.size.segments =
                copies.values().copied().fold(mean, usize::max).max(checkpoint.spec.segments());
        }
        self.grant_copies(checkpoint);
    }

    /// Sets the grants to what the bricks have. That of a silent brick stays.
    fn grant_copies(&self, checkpoint: &mut Checkpoint) {
        let copies = self.copies(checkpoint);
        checkpoint.grants.retain(|brick, _| self.report(brick).is_none());
        checkpoint.grants.extend(copies);
        checkpoint.stage = CheckpointStage::Stored;
    }

    fn repair_if_needed(&mut self, name: &Name, checkpoint: &mut Checkpoint) {
        match self.checkpoint_state(checkpoint) {
            CheckpointState::Degraded => {}
            CheckpointState::Ready if checkpoint.grants.keys().all(|brick| self.is_up(brick)) => {
                return drop(self.failed_repairs.remove(name));
            }
            CheckpointState::Ready => {}
            _ => return,
        }
        if self
            .failed_repairs
            .get(name)
            .is_some_and(|(time, _)| self.now - *time < self.settings.timeout)
        {
            return;
        }
        match self.choose_bricks(checkpoint) {
            Ok(shares) => {
                let bricks = Vec::from_iter(shares.keys().cloned());
                let urls = bricks.iter().filter_map(|brick| self.url(brick).cloned()).collect();
                let work =
                    Work::Repair { home: checkpoint.home.clone(), id: checkpoint.id, bricks: urls };
                let job = self.add_job(work, checkpoint.spec.project(), bricks.clone());
                checkpoint.grants.extend(shares);
                checkpoint.stage = CheckpointStage::Moving { job, bricks };
            }
            Err(shortage) => {
                let cause = self.handle_shortage(&shortage);
                self.failed_repairs.insert(name.clone(), (self.now, cause));
            }
        }
    }

    /// Returns the bricks that `checkpoint` should be on, with their segments, and allocates the new ones.
    fn choose_bricks(
        &mut self,
        checkpoint: &Checkpoint,
    ) -> std::result::Result<BTreeMap<Name, usize>, Shortage> {
        let (mut shares, segments, replicas) =
            (self.copies(checkpoint), checkpoint.size.segments, checkpoint.spec.replicas);
        let near = shares
            .keys()
            .find_map(|brick| self.allocations.position(brick))
            .ok_or(Shortage::Trays)?;
        shares.retain(|brick, _| self.is_up(brick));
        let request = MemoryRequest {
            segments: (segments * replicas).saturating_sub(shares.values().sum()),
            max_per_brick: segments,
            separate_trays: replicas > 1,
            excluded_trays: &self.allocations.trays(shares.keys().filter(|_| replicas > 1)),
            ..MemoryRequest::at(near)
        };
        for (index, count) in
            self.allocations.inventory.pool.find(&request, self.settings.strategy)?
        {
            let brick = self.allocations.memory_bricks[index].clone();
            self.allocations.take(&brick, count);
            *shares.entry(brick).or_default() += count;
        }
        Ok(shares)
    }

    /// Takes the checkpoint off all but `bricks` once `job` has succeeded.
    fn follow_repair(
        &mut self,
        name: &Name,
        checkpoint: &mut Checkpoint,
        job: u64,
        bricks: &[Name],
    ) {
        let forgotten = Some(Err("its job has been lost".into()));
        let Some(result) = self.records.jobs.get(&job).map_or(forgotten, |job| job.result.clone())
        else {
            return;
        };
        self.records.jobs.remove(&job);
        match result {
            Ok(_) => {
                checkpoint.grants.retain(|brick, _| bricks.contains(brick));
                checkpoint.stage = CheckpointStage::Counting;
                self.failed_repairs.remove(name);
                let bricks = Vec::from_iter(bricks.iter().map(Name::to_string)).join(", ");
                self.record_event(
                    name,
                    checkpoint.spec.project.clone(),
                    format!("has its replicas on {bricks}"),
                );
            }
            Err(cause) => {
                checkpoint.stage = CheckpointStage::Recounting;
                self.failed_repairs.insert(name.clone(), (self.now, cause));
            }
        }
    }

    fn checkpoint_view(&self, name: &Name, checkpoint: &Checkpoint) -> CheckpointView {
        let (state, copies) = (self.checkpoint_state(checkpoint), self.copies(checkpoint));
        let holding = |(brick, granted): (&Name, &usize)| {
            let (unreachable, held) =
                (self.report(brick).is_none(), copies.get(brick).copied().unwrap_or(0));
            let (segments, building) =
                if unreachable { (*granted, 0) } else { (held, granted.saturating_sub(held)) };
            Holding { brick: brick.clone(), segments, building, unreachable }
        };
        let holdings = Vec::from_iter(
            checkpoint
                .grants
                .iter()
                .map(holding)
                .filter(|holding| holding.segments + holding.building > 0),
        );
        let silent = holdings
            .iter()
            .find(|holding| holding.unreachable)
            .map(|holding| format!("{} is silent", holding.brick));
        let cause = match state {
            CheckpointState::Unavailable => {
                silent.or(Some("its bricks have lost it; delete it".into()))
            }
            CheckpointState::Degraded => self
                .failed_repairs
                .get(name)
                .map(|(_, cause)| format!("it cannot be repaired: {cause}"))
                .or(silent),
            _ => None,
        };
        let (project, vm, time) =
            (checkpoint.spec.project(), checkpoint.spec.name.clone(), checkpoint.time.clone());
        CheckpointView {
            name: name.clone(),
            project,
            vm,
            time,
            state,
            cause,
            memory_mib: checkpoint.mib(),
            holdings,
        }
    }

    pub(crate) fn describe_checkpoint(
        &self,
        caller: &TokenSpec,
        name: &Name,
    ) -> Result<CheckpointView> {
        self.checkpoint(caller, name).map(|checkpoint| self.checkpoint_view(name, checkpoint))
    }

    /// Returns the views of all checkpoints that `caller` may see.
    pub(crate) fn describe_checkpoints(&self, caller: &TokenSpec) -> Vec<CheckpointView> {
        let visible = self
            .records
            .checkpoints
            .iter()
            .filter(|(_, found)| caller.can_see(found.spec.project.as_ref()));
        visible.map(|(name, checkpoint)| self.checkpoint_view(name, checkpoint)).collect()
    }
}
