//! Serves the requests on a connection that has been opened for a checkpoint.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use net::{Permission, Stream, WireError};

use super::checkpoint::{Generations, SegmentLayers};
use super::layer::{Changes, Layer, Level, MergeCost, SEGMENT_EXTENTS, all_extents};
use super::lease::BrickLease;
use super::ledger::Ledger;
use super::memory::create_memfd;
use super::slab::{Slab, byte_range};
use crate::extent::{Extent, PageMask};
use crate::identity::{Generation, Key};
use crate::page::{MAX_PAGES, SEGMENT_PAGES};
use crate::protocol::checkpoint::{
    CheckpointReply, CheckpointRequest, HeldGeneration, Holding, MAX_RECORD_SIZE, MAX_REQUEST_SIZE,
    MAX_STORED_SEGMENTS, OwnedSegments, Publication,
};
use crate::protocol::holder;
use crate::{BrickError, CheckpointId, PAGE_SIZE};

/// How long a client may be silent. It may be busy with other bricks, or with a disk.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// The number of segments in the largest region.
const MAX_SEGMENTS: usize = MAX_PAGES / SEGMENT_PAGES;

type Reply = Result<CheckpointReply, BrickError>;

/// Splits the number of an extent in a region into a segment index and an extent of that segment.
fn split(extent: Extent) -> (usize, Extent) {
    (extent.index() / SEGMENT_EXTENTS, Extent::new(extent.index() % SEGMENT_EXTENTS))
}

/// What a connection has collected for its next generation. It is freed if the connection ends.
#[derive(Default)]
struct Draft {
    sealed: SegmentLayers,
    /// The lease that `sealed` is of.
    source: Option<Arc<BrickLease>>,
    /// The segments that the client has sent page by page.
    written: BTreeMap<usize, Level>,
    /// The file that holds `written`.
    file: Option<Arc<File>>,
}

/// A connection for one checkpoint, which need not exist yet.
pub(super) struct CheckpointSession<'a> {
    ledger: &'a Ledger,
    stream: &'a Stream,
    id: CheckpointId,
    key: Key,
    name: String,
    draft: Draft,
    held: Generations,
}

impl<'a> CheckpointSession<'a> {
    pub(super) fn new(
        ledger: &'a Ledger,
        stream: &'a Stream,
        id: CheckpointId,
        key: Key,
        name: String,
    ) -> Self {
        Self { ledger, stream, id, key, name, draft: Draft::default(), held: Generations::new() }
    }

    /// Serves requests until the connection ends, and returns the error that has ended it.
    pub(super) fn run(mut self) -> Result<(), WireError> {
        self.stream.socket().set_read_timeout(Some(IDLE_TIMEOUT))?;
        loop {
            let mut pruned = Generations::new();
            let reply = match net::receive(self.stream, MAX_REQUEST_SIZE)? {
                CheckpointRequest::Seal(source) => self.seal(&source),
                CheckpointRequest::Write { extent, mask, pages } => {
                    self.write(extent, mask, &pages)
                }
                CheckpointRequest::Publish(publication) => self.publish(publication),
                CheckpointRequest::Prune { before } => {
                    let result = self.ledger.prune(self.id, &self.key, before);
                    result.map(|generations| pruned = generations).map(|()| CheckpointReply::Done)
                }
                CheckpointRequest::Delete => self
                    .ledger
                    .delete_checkpoint(self.id, &self.key)
                    .map(|()| CheckpointReply::Done),
                CheckpointRequest::Hold => self.hold(),
                CheckpointRequest::Stored { generation, segments } => {
                    self.stored(generation, &segments)
                }
                CheckpointRequest::Read { generation, extent } => self.read(generation, extent),
                CheckpointRequest::Fork { generation, target } => self.fork(generation, &target),
            };
            net::send(self.stream, &reply.unwrap_or_else(CheckpointReply::Refused))?;
            if !pruned.is_empty() {
                // The client's next generation waits for this, so layers never pile up.
                drop(pruned);
                let checkpoint = self.ledger.open_checkpoint(self.id, &self.key).ok().flatten();
                let generations = checkpoint.iter().flat_map(|found| found.generations.values());
                self.ledger.merge_generations(generations, MergeCost::Small);
            }
        }
    }

    /// Fails unless the client may take the brick's capacity.
    fn check_may_store(&self) -> Result<(), BrickError> {
        self.ledger.check_takes_checkpoint(self.id)?;
        self.stream.authorize(Permission::Borrow(holder(&self.name))).map_err(BrickError::Other)
    }

    fn seal(&mut self, source: &OwnedSegments) -> Reply {
        let (indices, ids): (Vec<_>, Vec<_>) = source.segments.iter().copied().unzip();
        if indices.iter().any(|index| *index >= MAX_SEGMENTS) {
            return Err(BrickError::Invalid);
        }
        self.check_may_store()?;
        let _change = self.ledger.begin_change()?;
        let lease = self.ledger.open(source.lease, &source.key)?;
        let layers = lease.seal(
            source.epoch,
            &ids,
            |pages| self.ledger.charge(pages),
            |pages| self.ledger.charge_for_copy(pages),
        )?;
        self.draft.sealed.extend(indices.into_iter().zip(layers));
        self.draft.source = Some(lease);
        Ok(CheckpointReply::Done)
    }

    fn write(&mut self, extent: Extent, mask: PageMask, mut pages: &[u8]) -> Reply {
        let (index, extent) = split(extent);
        if index >= MAX_SEGMENTS || pages.len() != mask.count() * PAGE_SIZE {
            return Err(BrickError::Invalid);
        }
        self.check_may_store()?;
        if self.ledger.is_stopping.load(Ordering::SeqCst) {
            return Err(BrickError::Stopping);
        }
        let Draft { sealed, written, file, .. } = &mut self.draft;
        if mask.is_empty() {
            sealed.entry(index).or_default();
            return Ok(CheckpointReply::Done);
        }
        let known = written.get(&index).map(|level| level.pages.get(extent).written);
        let added = mask & !known.unwrap_or_default();
        let charge = self.ledger.charge_for_copy(added.count())?;
        let level = match written.entry(index) {
            Entry::Occupied(level) => level.into_mut(),
            Entry::Vacant(entry) => {
                let memfd =
                    file.clone().map_or_else(create_memfd, Ok).map_err(BrickError::mapping)?;
                let slab = Slab::append(file.insert(memfd)).map_err(BrickError::mapping)?;
                entry.insert(Level::new(slab, None))
            }
        };
        level.slab.add_charge(charge);
        level.pages.apply(extent, Changes { written: mask, ..Changes::default() });
        for bytes in mask.runs().map(|run| byte_range(extent, run)) {
            if added == PageMask::FULL {
                level.slab.collapse(bytes.start);
            }
            let part = pages.split_off(..bytes.len()).expect("the size has been checked");
            level.slab.slice(bytes).copy_from(part);
        }
        Ok(CheckpointReply::Done)
    }

    fn publish(&mut self, publication: Publication) -> Reply {
        let Draft { mut sealed, source, written, .. } = std::mem::take(&mut self.draft);
        sealed.extend(written.into_iter().map(|(index, level)| (index, Some(Layer::new(level)))));
        // A segment may have left the brick since it was first sealed.
        sealed.retain(|index, _| publication.segments.binary_search(index).is_ok());
        if sealed.is_empty() || publication.record.len() > MAX_RECORD_SIZE {
            return Err(BrickError::Invalid);
        }
        self.ledger.publish(
            self.id,
            &self.key,
            &self.name,
            publication,
            &sealed,
            source.as_deref(),
        )?;
        Ok(CheckpointReply::Done)
    }

    fn hold(&mut self) -> Reply {
        // A brick that is restarting refuses, so that the client asks its successor.
        drop(self.ledger.begin_change()?);
        let checkpoint = self.ledger.open_checkpoint(self.id, &self.key)?;
        let term = checkpoint.as_ref().map(|checkpoint| checkpoint.lineage.term);
        self.held = checkpoint.map(|checkpoint| checkpoint.generations).unwrap_or_default();
        let generations = self.held.iter().map(|(generation, held)| HeldGeneration {
            generation: *generation,
            record: held.record.clone().into(),
            segments: held.segments.keys().copied().collect(),
        });
        let is_stopping = self.ledger.is_stopping.load(Ordering::SeqCst);
        let is_deleted = term.is_none() && self.ledger.has_deleted(self.id, &self.key);
        Ok(CheckpointReply::Held(Holding {
            generations: generations.collect(),
            term,
            is_stopping,
            is_deleted,
        }))
    }

    /// Returns the layer of a held segment, or `None` for a segment of zeros.
    fn layer(
        &self,
        generation: Generation,
        index: usize,
    ) -> Result<Option<&Arc<Layer>>, BrickError> {
        let layer = self.held.get(&generation).and_then(|held| held.segments.get(&index));
        layer.map(Option::as_ref).ok_or(BrickError::Invalid)
    }

    fn stored(&self, generation: Generation, segments: &[usize]) -> Reply {
        if segments.len() > MAX_STORED_SEGMENTS {
            return Err(BrickError::Invalid);
        }
        let mut stored = Vec::new();
        for &index in segments {
            let Some(layer) = self.layer(generation, index)? else { continue };
            let masks = all_extents().map(|extent| {
                (Extent::new(index * SEGMENT_EXTENTS + extent.index()), layer.stored(extent))
            });
            stored.extend(masks.filter(|(_, mask)| !mask.is_empty()));
        }
        Ok(CheckpointReply::Stored(stored))
    }

    fn read(&self, generation: Generation, extent: Extent) -> Reply {
        let (index, extent) = split(extent);
        // After a handover, the successor may be freeing the layers.
        let _change = self.ledger.begin_change()?;
        let layer = self.layer(generation, index)?;
        let (mask, pages) = layer.map(|layer| layer.read(extent)).unwrap_or_default();
        Ok(CheckpointReply::Pages { mask, pages: pages.into() })
    }

    fn fork(&self, generation: Generation, target: &OwnedSegments) -> Reply {
        let _change = self.ledger.begin_change()?;
        let lease = self.ledger.open(target.lease, &target.key)?;
        for &(index, id) in &target.segments {
            if let Some(layer) = self.layer(generation, index)? {
                lease.fork(target.epoch, id, layer)?;
            }
        }
        Ok(CheckpointReply::Done)
    }
}
