//! The brick's side of one checkpoint: the generations that it has, and their layers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use super::layer::Layer;
use super::slab::Charge;
use crate::identity::{Generation, Key, Lineage};
use crate::{CheckpointId, CheckpointStatus, PAGE_SIZE};

/// The layers that have a generation's segments, by segment index. `None` is a segment of zeros.
pub(super) type SegmentLayers = BTreeMap<usize, Option<Arc<Layer>>>;

/// The bookkeeping for one segment of a generation is charged as this many bytes.
const SEGMENT_OVERHEAD: usize = 64;

/// One generation of a checkpoint, as a brick holds it. It never changes.
pub(super) struct BrickGeneration {
    pub(super) record: Vec<u8>,
    pub(super) segments: SegmentLayers,
    pub(super) created: SystemTime,
    /// The capacity that the record and the bookkeeping take.
    pub(super) _charge: Charge,
}

impl BrickGeneration {
    /// Returns the number of pages to charge for a generation, apart from those of its layers.
    pub(super) fn overhead(record: &[u8], segments: usize) -> usize {
        1 + (record.len() + segments * SEGMENT_OVERHEAD) / PAGE_SIZE
    }

    pub(super) fn layers(&self) -> impl Iterator<Item = &Arc<Layer>> {
        self.segments.values().flatten()
    }
}

pub(super) type Generations = BTreeMap<Generation, Arc<BrickGeneration>>;

/// One checkpoint, as a brick holds it. It has at least one generation.
#[derive(Clone)]
pub(super) struct BrickCheckpoint {
    pub(super) name: String,
    pub(super) key: Key,
    /// The lineage that the checkpoint is of, with the latest term that the brick knows.
    pub(super) lineage: Lineage,
    pub(super) generations: Generations,
}

impl BrickCheckpoint {
    pub(super) fn status(&self, id: CheckpointId) -> CheckpointStatus {
        let newest = self.generations.values().next_back();
        CheckpointStatus {
            id,
            name: self.name.clone(),
            segments: newest.map_or(0, |newest| newest.segments.len()),
            age_s: newest
                .map_or(0, |newest| newest.created.elapsed().map_or(0, |age| age.as_secs())),
            layers: newest
                .and_then(|newest| {
                    newest.layers().map(|layer| layer.level.read().depth() + 1).max()
                })
                .unwrap_or(0),
        }
    }
}
