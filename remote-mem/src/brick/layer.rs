//! Copy-on-write layers, by which checkpoints and leases share the pages of a segment.
//!
//! A segment of a lease is a writable [`Level`], its *top*, above a chain of sealed [`Layer`]s, and a page
//! comes from the highest one that has it. A checkpoint refers to a layer too, so the layers form a
//! tree, as a qcow2 image's backing files do. A layer is freed with its last reference.
//!
//! What is seen through a layer never changes. A layer that only the one above it refers to is
//! *merged* into that one, which keeps chains short and frees the pages that have been overwritten.
//!
//! No client has a descriptor or an RDMA key through which it could write to a layer, or read one
//! of another lease. Extents are numbered from the start of the segment here.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::slab::{Slab, byte_range};
use crate::PAGE_SIZE;
use crate::extent::{EXTENT_PAGES, Extent, PageMask};
use crate::page::SEGMENT_PAGES;

/// The most layers below a segment. Each checkpoint that is kept adds at most one.
pub(super) const MAX_DEPTH: usize = 256;
pub(super) const SEGMENT_EXTENTS: usize = SEGMENT_PAGES / EXTENT_PAGES;

/// Iterates over the extents of a segment.
pub(super) fn all_extents() -> impl Iterator<Item = Extent> {
    (0..SEGMENT_EXTENTS).map(Extent::new)
}

/// What one level has of an extent. The two masks are disjoint.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Changes {
    /// The pages that are in the level's slab.
    pub(super) written: PageMask,
    /// The pages that have been discarded. They read as zeros, whatever is below.
    pub(super) zeroed: PageMask,
}

impl Changes {
    /// Returns the pages that have changed in either way.
    pub(super) fn all(self) -> PageMask {
        self.written | self.zeroed
    }

    /// Returns those of these changes that `upper` does not hide.
    pub(super) fn visible_under(self, upper: Self) -> Self {
        Self { written: self.written & !upper.all(), zeroed: self.zeroed & !upper.all() }
    }
}

/// The pages in which a level differs from what is below it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct PageMap(BTreeMap<Extent, Changes>);

impl PageMap {
    pub(super) fn get(&self, extent: Extent) -> Changes {
        self.0.get(&extent).copied().unwrap_or_default()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Extent, Changes)> {
        self.0.iter().map(|(extent, changes)| (*extent, *changes))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns whether all extents are within a segment.
    pub(super) fn is_valid(&self) -> bool {
        self.0.keys().all(|extent| extent.index() < SEGMENT_EXTENTS)
    }

    pub(super) fn written_pages(&self) -> usize {
        self.0.values().map(|changes| changes.written.count()).sum()
    }

    /// Records `new` changes, which replace any earlier ones to the same pages.
    pub(super) fn apply(&mut self, extent: Extent, new: Changes) {
        let changes = self.0.entry(extent).or_default();
        let kept = changes.visible_under(new);
        *changes =
            Changes { written: kept.written | new.written, zeroed: kept.zeroed | new.zeroed };
    }
}

/// One level of a segment's contents: a lease's writable top, or a sealed layer.
#[derive(Clone)]
pub(super) struct Level {
    pub(super) slab: Arc<Slab>,
    pub(super) pages: PageMap,
    pub(super) below: Option<Arc<Layer>>,
}

impl Level {
    /// Returns a level that has no pages of its own.
    pub(super) fn new(slab: Arc<Slab>, below: Option<Arc<Layer>>) -> Self {
        Self { slab, pages: PageMap::default(), below }
    }

    /// Calls `visit` with each slab that has some of the `wanted` pages, and with those pages. The
    /// pages that it is not given are zeros.
    pub(super) fn locate(
        &self,
        extent: Extent,
        wanted: PageMask,
        visit: &mut impl FnMut(&Arc<Slab>, PageMask),
    ) {
        let changes = self.pages.get(extent);
        let (here, rest) = (wanted & changes.written, wanted & !changes.all());
        if !here.is_empty() {
            visit(&self.slab, here);
        }
        if let Some(below) = self.below.as_ref().filter(|_| !rest.is_empty()) {
            below.level.read().locate(extent, rest, visit);
        }
    }

    /// Returns the number of layers below the level.
    pub(super) fn depth(&self) -> usize {
        self.below.as_ref().map_or(0, |below| 1 + below.level.read().depth())
    }

    /// Returns the layer below, if nothing else refers to it.
    pub(super) fn unshared_below(&self) -> Option<&Arc<Layer>> {
        self.below.as_ref().filter(|below| Arc::strong_count(below) == 1)
    }
}

/// How much a merge may copy.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum MergeCost {
    /// No more than the upper layer has, for a caller that a client waits for.
    Small,
    Any,
}

/// A sealed level.
pub(super) struct Layer {
    /// Only a merge changes this. It is locked before the layers below it.
    pub(super) level: RwLock<Level>,
    /// Held for both layers throughout a merge.
    merge_lock: Mutex<()>,
}

impl Layer {
    /// Seals `level`, whose slab must have been charged for its pages.
    pub(super) fn new(level: Level) -> Arc<Self> {
        Arc::new(Self { level: level.into(), merge_lock: Mutex::default() })
    }

    /// Frees the pages that the layer's slab has allocated, but that are not recorded as written and
    /// so are not charged for. A write that raced a discard leaves such a page. So does any read, if
    /// the layer `was_bottom`, which is when it had no layer below it.
    pub(super) fn free_stray_pages(&self, was_bottom: bool) {
        let _no_merge = self.merge_lock.lock();
        let level = self.level.read();
        for extent in all_extents() {
            let Changes { written, zeroed } = level.pages.get(extent);
            for run in if was_bottom { !written } else { zeroed }.runs() {
                level.slab.free(byte_range(extent, run));
            }
        }
    }

    /// Returns the pages of `extent` that are not zeros.
    pub(super) fn stored(&self, extent: Extent) -> PageMask {
        let mut stored = PageMask::EMPTY;
        self.level.read().locate(extent, PageMask::FULL, &mut |_, mask| stored = stored | mask);
        stored
    }

    /// Returns the pages of `extent` that are not zeros, and their contents.
    pub(super) fn read(&self, extent: Extent) -> (PageMask, Vec<u8>) {
        let (mut stored, mut runs) = (PageMask::EMPTY, Vec::new());
        self.level.read().locate(extent, PageMask::FULL, &mut |slab, mask| {
            stored = stored | mask;
            runs.extend(mask.runs().map(|run| (run, slab.clone())));
        });
        runs.sort_by_key(|(run, _)| run.start);
        let (mut bytes, mut filled) = (vec![0; stored.count() * PAGE_SIZE], 0);
        for (run, slab) in runs {
            filled += slab.slice(byte_range(extent, run)).copy_to(&mut bytes[filled..]);
        }
        (stored, bytes)
    }

    /// Merges all that can be merged in the chain from this layer down. `has_ram_for` is asked for
    /// the bytes that a merge needs while it runs.
    pub(super) fn merge_chain(
        self: &Arc<Self>,
        cost: MergeCost,
        has_ram_for: &impl Fn(usize) -> bool,
    ) {
        let mut next = Some(self.clone());
        while let Some(layer) = next {
            while layer.merge_below(cost, has_ram_for) {}
            next = layer.level.read().below.clone();
        }
    }

    /// Merges the layer below into this one, if it is unshared. Returns whether it has done so.
    ///
    /// Pages are copied only to places that no reader looks at, so reads go on meanwhile.
    fn merge_below(&self, cost: MergeCost, has_ram_for: &impl Fn(usize) -> bool) -> bool {
        let Some(_upper_guard) = self.merge_lock.try_lock() else { return false };
        let Some(below) = self.level.read().unshared_below().cloned() else { return false };
        let Some(_lower_guard) = below.merge_lock.try_lock() else { return false };
        let (upper, mut merged) = (self.level.read().clone(), below.level.read().clone());

        let visible = |(extent, changes): (Extent, Changes)| {
            (extent, changes.visible_under(upper.pages.get(extent)).written)
        };
        let inherited = Vec::from_iter(merged.pages.iter().map(visible));
        let inherited_pages: usize = inherited.iter().map(|(_, mask)| mask.count()).sum();
        let own_pages = upper.pages.written_pages();
        // Pages never move down into another lease's file. Its owner may have a descriptor of that
        // file, and could read this lease's writes.
        let moves_down =
            own_pages < inherited_pages && Arc::ptr_eq(&upper.slab.file, &merged.slab.file);
        let copied = if moves_down { own_pages } else { inherited_pages };
        if (cost == MergeCost::Small && copied > own_pages) || !has_ram_for(copied * PAGE_SIZE) {
            return false;
        }
        if moves_down {
            for (extent, changes) in upper.pages.iter() {
                merged.slab.copy_from(&upper.slab, extent, changes.written);
                for run in (changes.zeroed & merged.pages.get(extent).written).runs() {
                    merged.slab.free(byte_range(extent, run));
                }
            }
        } else {
            for (extent, mask) in inherited {
                upper.slab.copy_from(&merged.slab, extent, mask);
            }
            merged.slab = upper.slab.clone();
        }
        for (extent, changes) in upper.pages.iter() {
            merged.pages.apply(extent, changes);
        }
        merged.slab.set_charge(merged.pages.written_pages());
        // The slab that is left over is freed with `upper` or `below`, outside the lock.
        *self.level.write() = merged;
        true
    }
}
