//! Changes to the layers of a lease: sealing its segments for a checkpoint, putting them on top of
//! a checkpoint's layers for a clone, and absorbing layers that nobody else needs.
//!
//! All of them hold [`BrickLease::resize_lock`]. Long copies happen outside the lease's own lock.

use std::sync::Arc;

use super::layer::{Layer, MAX_DEPTH, MergeCost, all_extents};
use super::lease::BrickLease;
use super::memory::LeaseMemory;
use super::segment::{Absorbed, Segment, copy_to_layer};
use super::slab::Charge;
use crate::extent::{EXTENT_SIZE, PageMask};
use crate::identity::SegmentId;
use crate::{BrickError, Epoch, SEGMENT_SIZE};

fn segment_mut(memory: &mut LeaseMemory, id: SegmentId) -> Result<&mut Segment, BrickError> {
    memory.segments.get_mut(&id).ok_or(BrickError::Invalid)
}

/// Fails if sealing `segment` would give it too many layers.
fn check_depth(segment: &mut Segment) -> Result<(), BrickError> {
    let top = segment.top.get_mut();
    if !top.pages.is_empty() && top.depth() >= MAX_DEPTH {
        return Err(BrickError::TooDeep(MAX_DEPTH));
    }
    Ok(())
}

impl BrickLease {
    /// Seals the segments `ids`, and returns the layer that has each one's present contents, or
    /// `None` for one that has never been written. `charge` is asked for room for the pages that are
    /// sealed in place, and `charge_for_copy` for the others.
    pub(super) fn seal(
        &self,
        epoch: Epoch,
        ids: &[SegmentId],
        charge: impl Fn(usize) -> Result<Charge, BrickError>,
        charge_for_copy: impl Fn(usize) -> Result<Charge, BrickError>,
    ) -> Result<Vec<Option<Arc<Layer>>>, BrickError> {
        let _resize = self.resize_lock.lock();
        let (mut flat, mut sealed) = (Vec::new(), Vec::new());
        let result = self.with_memory_as_owner(epoch, |memory| {
            let mut pages = 0;
            for &id in ids {
                let segment = segment_mut(memory, id)?;
                if segment.is_flat {
                    flat.push(id);
                } else {
                    check_depth(segment)?;
                    pages += segment.top.get_mut().pages.written_pages();
                }
            }
            let mut charge = charge(pages)?;
            memory.begin_layer_change()?;
            for &id in ids {
                let segment = segment_mut(memory, id)?;
                if !segment.is_flat {
                    let was_bottom = !segment.needs_layers();
                    let layer = segment.seal_in_place(&mut charge).map_err(BrickError::mapping)?;
                    sealed.extend(layer.map(|layer| (layer, was_bottom)));
                }
            }
            Ok::<_, BrickError>(())
        });
        for (layer, was_bottom) in sealed {
            layer.free_stray_pages(was_bottom);
        }
        result??;
        for id in flat {
            self.seal_by_copying(id, &charge_for_copy)?;
        }
        let below = |memory: &mut LeaseMemory, id| {
            segment_mut(memory, id).map(|segment| segment.top.get_mut().below.clone())
        };
        self.with_memory_mut(|memory| ids.iter().map(|id| below(memory, *id)).collect())
    }

    /// Seals a flat segment. A page that the owner writes meanwhile may be torn in the layer, but
    /// is then marked as changed again.
    fn seal_by_copying(
        &self,
        id: SegmentId,
        charge: impl Fn(usize) -> Result<Charge, BrickError>,
    ) -> Result<(), BrickError> {
        let changes = self.with_memory_mut(|memory| {
            memory.begin_layer_change()?;
            let segment = segment_mut(memory, id)?;
            check_depth(segment).map(|()| segment.take_changes())
        });
        let Some(changes) = changes? else { return Ok(()) };
        let layer = copy_to_layer(&changes, charge);
        self.with_memory_mut(|memory| {
            let segment = segment_mut(memory, id)?;
            let layer = layer.inspect_err(|_| segment.restore_changes(&changes.pages))?;
            segment.top.get_mut().below = Some(layer);
            Ok(())
        })
    }

    /// Puts the unused segment `id` on top of `layer`. A flat one gets a copy of the layer's pages.
    pub(super) fn fork(
        &self,
        epoch: Epoch,
        id: SegmentId,
        layer: &Arc<Layer>,
    ) -> Result<(), BrickError> {
        let _resize = self.resize_lock.lock();
        let flat_slab = self.with_memory_as_owner(epoch, |memory| {
            memory.begin_layer_change()?;
            let segment = segment_mut(memory, id)?;
            let top = segment.top.get_mut();
            if top.below.is_some() || !top.pages.is_empty() {
                return Err(BrickError::Invalid);
            }
            if !segment.is_flat {
                // Reads may have allocated pages, which no later layer would be charged for.
                top.slab.free(0..SEGMENT_SIZE);
            }
            top.below = Some(layer.clone());
            Ok(segment.is_flat.then(|| top.slab.clone()))
        })??;
        if let Some(target) = flat_slab {
            for extent in all_extents() {
                let level = layer.level.read();
                level.locate(extent, PageMask::FULL, &mut |slab, mask| {
                    target.copy_from(slab, extent, mask);
                });
            }
        }
        Ok(())
    }

    /// Merges the layers below each segment, and moves the pages of those that only the segment
    /// needs into its top. `has_ram_for` is asked for the bytes that each step takes.
    pub(super) fn merge_layers(&self, has_ram_for: &impl Fn(usize) -> bool) {
        let layered = |memory: &LeaseMemory| {
            let below = |(id, segment): (&SegmentId, &Segment)| {
                Some((*id, segment.top.read().below.clone()?))
            };
            Vec::from_iter(memory.segments.iter().filter_map(below))
        };
        for (id, below) in self.with_memory(layered) {
            below.merge_chain(MergeCost::Any, has_ram_for);
            // The other reference is this function's.
            let is_unshared = Arc::strong_count(&below) == 2;
            drop(below);
            while is_unshared && has_ram_for(EXTENT_SIZE) && self.absorb_step(id) {}
        }
    }

    /// Calls [`Segment::absorb_step`], and returns whether there may be more to do.
    fn absorb_step(&self, id: SegmentId) -> bool {
        let _resize = self.resize_lock.lock();
        match self.with_memory_mut(|memory| segment_mut(memory, id).map(Segment::absorb_step)) {
            Ok(Absorbed::Extent) => {}
            Ok(Absorbed::Layer(layer)) => drop(layer),
            Ok(Absorbed::Nothing) | Err(_) => return false,
        }
        true
    }
}
