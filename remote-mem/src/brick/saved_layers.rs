//! The saved form of a brick's layers and checkpoints, for a handover. The layers are one list, in
//! which each comes after the one below it, and everything refers to them by their index.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::checkpoint::{BrickCheckpoint, BrickGeneration};
use super::handover::{BrickHandover, FileId};
use super::layer::{Layer, Level, MAX_DEPTH, PageMap};
use super::segment::Segment;
use super::slab::{SealedPages, Slab};
use crate::identity::{Generation, Key, Lineage};

#[derive(Serialize, Deserialize)]
pub(super) struct SavedLayer {
    file: FileId,
    offset: u64,
    pages: PageMap,
    below: Option<usize>,
}

/// What a segment of a lease has besides its place in the lease's file.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedTop {
    pages: PageMap,
    below: Option<usize>,
    is_flat: bool,
}

#[derive(Serialize, Deserialize)]
struct SavedGeneration {
    generation: Generation,
    record: ByteBuf,
    segments: BTreeMap<usize, Option<usize>>,
    created: SystemTime,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedCheckpoint {
    name: String,
    key: Key,
    lineage: Lineage,
    generations: Vec<SavedGeneration>,
}

/// Collects the layers that the saved segments and checkpoints refer to. No merge may be running.
#[derive(Default)]
pub(super) struct LayerSaver {
    pub(super) layers: Vec<SavedLayer>,
    pub(super) files: Vec<Arc<File>>,
    indices: HashMap<*const Layer, usize>,
}

impl LayerSaver {
    fn index_of(&mut self, layer: Option<&Arc<Layer>>) -> io::Result<Option<usize>> {
        let Some(layer) = layer else { return Ok(None) };
        if !self.indices.contains_key(&Arc::as_ptr(layer)) {
            let Level { slab, pages, below } = layer.level.read().clone();
            let (file, below) = (FileId::of(&slab.file)?, self.index_of(below.as_ref())?);
            self.indices.insert(Arc::as_ptr(layer), self.layers.len());
            self.layers.push(SavedLayer { file, offset: slab.offset, pages, below });
            self.files.push(slab.file.clone());
        }
        Ok(Some(self.indices[&Arc::as_ptr(layer)]))
    }

    pub(super) fn save_top(&mut self, segment: &Segment) -> io::Result<SavedTop> {
        let top = segment.top.read();
        let below = self.index_of(top.below.as_ref())?;
        Ok(SavedTop { pages: top.pages.clone(), below, is_flat: segment.is_flat })
    }

    pub(super) fn save_checkpoint(
        &mut self,
        live: &BrickCheckpoint,
    ) -> io::Result<SavedCheckpoint> {
        let mut generations = Vec::new();
        for (&generation, held) in &live.generations {
            let mut segments = BTreeMap::new();
            for (index, layer) in &held.segments {
                segments.insert(*index, self.index_of(layer.as_ref())?);
            }
            let (record, created) = (held.record.clone().into(), held.created);
            generations.push(SavedGeneration { generation, record, segments, created });
        }
        let BrickCheckpoint { name, key, lineage, .. } = live;
        Ok(SavedCheckpoint { name: name.clone(), key: *key, lineage: *lineage, generations })
    }
}

/// The layers of a handover, mapped into this process.
pub(super) struct RestoredLayers {
    layers: Vec<Arc<Layer>>,
    sealed: Arc<SealedPages>,
}

fn damaged() -> io::Error {
    io::Error::other("its list of layers is damaged")
}

impl RestoredLayers {
    /// Maps the layers, and counts their pages in `sealed`.
    pub(super) fn new(handover: &BrickHandover, sealed: Arc<SealedPages>) -> io::Result<Self> {
        let mut restored = Self { layers: Vec::new(), sealed };
        for SavedLayer { file, offset, pages, below } in &handover.ledger.layers {
            let slab = Slab::map(handover.file(*file)?, *offset)?;
            slab.add_charge(restored.sealed.charge(pages.written_pages()));
            let level = Level { slab, pages: pages.clone(), below: restored.get(*below)? };
            if !pages.is_valid() || level.depth() > MAX_DEPTH {
                return Err(damaged());
            }
            restored.layers.push(Layer::new(level));
        }
        Ok(restored)
    }

    fn get(&self, index: Option<usize>) -> io::Result<Option<Arc<Layer>>> {
        index.map(|index| self.layers.get(index).cloned().ok_or_else(damaged)).transpose()
    }

    pub(super) fn restore_top(&self, segment: &mut Segment, saved: &SavedTop) -> io::Result<()> {
        let top = segment.top.get_mut();
        top.pages = Some(saved.pages.clone()).filter(PageMap::is_valid).ok_or_else(damaged)?;
        top.below = self.get(saved.below)?;
        segment.is_flat = saved.is_flat;
        Ok(())
    }

    pub(super) fn restore_checkpoint(
        &self,
        saved: &SavedCheckpoint,
    ) -> io::Result<BrickCheckpoint> {
        let mut generations = BTreeMap::new();
        for SavedGeneration { generation, record, segments, created } in &saved.generations {
            let layers = segments.iter().map(|(index, layer)| Ok((*index, self.get(*layer)?)));
            let restored = BrickGeneration {
                record: record.to_vec(),
                segments: layers.collect::<io::Result<_>>()?,
                created: *created,
                _charge: self.sealed.charge(BrickGeneration::overhead(record, segments.len())),
            };
            generations.insert(*generation, Arc::new(restored));
        }
        let SavedCheckpoint { name, key, lineage, .. } = saved;
        Ok(BrickCheckpoint { name: name.clone(), key: *key, lineage: *lineage, generations })
    }
}
