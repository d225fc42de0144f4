//! Copies a checkpoint to other bricks, after one has failed or so that one can be drained.
//!
//! A copy shares no pages with the VM, its clones or other checkpoints on the new brick.

use std::cmp::Reverse;

use net::Endpoint;

use super::held::{HeldCheckpoint, Holder};
use super::session::Session;
use super::{BrickAddress, Checkpoint, in_parallel};
use crate::extent::{EXTENT_PAGES, Extent, PageMask};
use crate::identity::Lineage;
use crate::page::SEGMENT_PAGES;
use crate::protocol::checkpoint::{CheckpointRequest, Publication};
use crate::{Error, PageSet, Result};

/// A brick that may have the checkpoint's segments.
struct Target {
    brick: BrickAddress,
    free_pages: usize,
    /// The segments that the brick has, and those that it is to get.
    present: Vec<usize>,
    assigned: Vec<usize>,
}

impl Target {
    fn has(&self, index: usize) -> bool {
        self.present.binary_search(&index).is_ok() || self.assigned.last() == Some(&index)
    }
}

/// Returns the extents of the segment at `index` that have any `stored` pages, with those pages.
fn stored_extents(stored: &PageSet, index: usize) -> impl Iterator<Item = (Extent, PageMask)> {
    let extents = Extent::split_range(index * SEGMENT_PAGES..(index + 1) * SEGMENT_PAGES);
    extents.map(|(extent, _)| (extent, stored.mask(extent))).filter(|(_, mask)| !mask.is_empty())
}

impl HeldCheckpoint {
    /// Returns those of the `wanted` bricks that answer, and are not stopping.
    fn find_targets(&self, wanted: &[Endpoint]) -> Vec<Target> {
        let has_failed = |url: &&Endpoint| {
            self.failures.iter().any(|(brick, error)| brick.url == **url && !error.is_gone())
        };
        let urls = Vec::from_iter(wanted.iter().filter(|url| !has_failed(url)));
        let statuses =
            in_parallel(&urls, |url| self.settings.client(url).status_for(&self.settings.name));
        let mut targets = Vec::<Target>::new();
        for (url, status) in urls.into_iter().zip(statuses) {
            let Some(status) = status.ok().filter(|status| !status.stopping) else { continue };
            let holder = self.holders.iter().find(|holder| holder.session.brick.id == status.id);
            let new = BrickAddress { url: url.clone(), id: status.id };
            if targets.iter().all(|known| known.brick.id != status.id) {
                targets.push(Target {
                    brick: holder.map_or(new, |holder| holder.session.brick.clone()),
                    free_pages: status.free_segments.saturating_mul(SEGMENT_PAGES),
                    present: holder.map(|holder| holder.segments.clone()).unwrap_or_default(),
                    assigned: Vec::new(),
                });
            }
        }
        targets
    }

    /// Copies `segments` of the generation to `brick`, and publishes them there.
    fn copy_to(&self, brick: &BrickAddress, segments: &[usize], stored: &PageSet) -> Result<()> {
        let session = Session::open(&self.checkpoint, brick, &self.settings)?;
        for &index in segments {
            let extent = Extent::new(index * SEGMENT_PAGES / EXTENT_PAGES);
            let (mask, pages) = Default::default();
            session.command(&CheckpointRequest::Write { extent, mask, pages })?;
            for (extent, _) in stored_extents(stored, index) {
                let (mask, pages) = self.read_extent(extent)?;
                session.command(&CheckpointRequest::Write { extent, mask, pages })?;
            }
        }
        session.command(&CheckpointRequest::Publish(Publication {
            generation: self.record.generation,
            last_complete: self.record.generation,
            segments: segments.to_vec(),
            lineage: Lineage { term: self.term, ..self.record.lineage },
            record: self.signed_record.clone(),
        }))
    }

    /// Returns whether [`Self::repair`] has anything to do.
    pub fn needs_repair(&self, wanted: &[Endpoint]) -> bool {
        let must_leave =
            |holder: &Holder| holder.is_stopping || !wanted.contains(&holder.session.brick.url);
        self.fewest_replicas() < self.record.replicas
            || self.holders.iter().any(must_leave)
            || self.checkpoint.wanted != wanted
    }

    /// Gives each segment its replicas on the `wanted` bricks, and takes the checkpoint off all
    /// others. `store` is called with each new version of the checkpoint, and must keep it.
    ///
    /// Fails if the wanted bricks that answer cannot hold all replicas. What has been copied by then
    /// stays, and a brick that is stopping or gone is given up if each segment is on another.
    pub fn repair<E: From<Error>>(
        &self,
        wanted: &[Endpoint],
        mut store: impl FnMut(&Checkpoint) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let (mut targets, stored) = (self.find_targets(wanted), self.stored()?);
        let (mut short, mut is_covered) = (0, true);
        for index in self.record.segments() {
            let pages: usize = stored_extents(&stored, index).map(|(_, mask)| mask.count()).sum();
            let mut copies = targets.iter().filter(|target| target.has(index)).count();
            while copies < self.record.replicas
                && let Some(target) = targets
                    .iter_mut()
                    .filter(|target| !target.has(index) && target.free_pages > pages)
                    .min_by_key(|target| Reverse(target.free_pages))
            {
                target.free_pages -= pages;
                target.assigned.push(index);
                copies += 1;
            }
            short += usize::from(copies < self.record.replicas);
            is_covered &= copies > 0;
        }

        let mut checkpoint = self.checkpoint.clone();
        targets.retain(|target| !target.present.is_empty() || !target.assigned.is_empty());
        let mut kept = Vec::from_iter(targets.iter().map(|target| target.brick.clone()));
        checkpoint.add_bricks(&Vec::from_iter(self.holders().cloned()));
        checkpoint.add_bricks(&kept);
        if checkpoint != self.checkpoint {
            store(&checkpoint)?;
        }
        for target in targets.iter().filter(|target| !target.assigned.is_empty()) {
            self.copy_to(&target.brick, &target.assigned, &stored)?;
        }

        if short > 0 {
            // While replicas are missing, every brick that may be of use stays.
            let lasting = self.holders.iter().filter(|holder| !holder.is_stopping || !is_covered);
            kept.extend(lasting.map(|holder| holder.session.brick.clone()));
            let silent = self.failures.iter().filter(|(_, error)| !error.is_gone());
            kept.extend(silent.map(|(brick, _)| brick.clone()));
        }
        let copied = checkpoint.clone();
        let generation = self.record.generation;
        checkpoint.keep_only(&kept, generation, self.later.last().copied().unwrap_or(generation));
        checkpoint.abandoned.clone_from(&self.later);
        if is_covered && wanted.len() >= self.record.replicas {
            checkpoint.set_wanted(wanted.to_vec());
        }
        if checkpoint != copied {
            store(&checkpoint)?;
        }
        if checkpoint.has_former_bricks() {
            checkpoint.free_former_bricks(&self.settings)(&mut checkpoint);
            store(&checkpoint)?;
        }
        if short > 0 {
            let replicas = self.record.replicas;
            let cause = format!(
                "{short} of the checkpoint's segments have fewer than {replicas} replicas on the \
                 bricks that it should be on; name more bricks that answer and have room"
            );
            return Err(Error::Unavailable(cause).into());
        }
        Ok(())
    }
}
