//! One segment of a lease: its writable top, and the layers below that.
//!
//! Sealing normally makes the top itself a layer, and copies nothing. That is impossible where a
//! NIC accesses the top. Such a segment is *flat*: its top keeps every page, and sealing copies the
//! changed ones.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use parking_lot::RwLock;
use vm_memory::{MmapRegion, VolatileMemory, VolatileSlice};

use super::layer::{Changes, Layer, Level, PageMap, all_extents};
use super::slab::{Charge, Slab, byte_range};
use crate::extent::{EXTENT_SIZE, Extent, PageMask};
use crate::sys::verbs::Registration;
use crate::{BrickError, PAGE_SIZE, is_zero};

/// The zeros that are sent for pages that no level has. They take no RAM.
static ZERO_EXTENT: LazyLock<MmapRegion> =
    LazyLock::new(|| MmapRegion::new(EXTENT_SIZE).expect("there is address space"));

/// Consecutive bytes of a slab, or with no slab, at most an extent of zeros.
pub(super) struct Piece(Option<Arc<Slab>>, Range<usize>);

impl Piece {
    pub(super) fn slice(&self) -> VolatileSlice<'_> {
        match self {
            Self(Some(slab), bytes) => slab.slice(bytes.clone()),
            Self(None, bytes) => ZERO_EXTENT.get_slice(0, bytes.len()).expect("they are few"),
        }
    }
}

/// One segment of a lease. Methods that take `&self` need the lease's read lock.
pub(super) struct Segment {
    pub(super) top: RwLock<Level>,
    /// Whether the top has every page. Its map then only says what has changed since it was sealed.
    pub(super) is_flat: bool,
    /// One bit for each extent, which is set if a collapse into a huge page has been tried since
    /// the extent's last discard.
    collapsed: AtomicU64,
    /// Whether the segment is registered with an RDMA device, or is being registered.
    pub(super) is_pinned: bool,
    pub(super) registration: Option<Registration>,
}

/// Splits the page-aligned range `bytes` of a segment by extent.
fn masks(bytes: &Range<usize>) -> impl Iterator<Item = (Extent, PageMask)> {
    let extents = Extent::split_range(bytes.start / PAGE_SIZE..bytes.end / PAGE_SIZE);
    extents.map(|(extent, subpages)| (extent, PageMask::from_range(subpages)))
}

impl Segment {
    pub(super) fn new(slab: Arc<Slab>) -> Self {
        Self {
            top: Level::new(slab, None).into(),
            is_flat: false,
            collapsed: 0.into(),
            is_pinned: false,
            registration: None,
        }
    }

    pub(super) fn slab(&self) -> Arc<Slab> {
        self.top.read().slab.clone()
    }

    /// Returns whether some of the segment's pages may be only in its layers.
    pub(super) fn needs_layers(&self) -> bool {
        !self.is_flat && self.top.read().below.is_some()
    }

    /// Returns the place to which `bytes` are written.
    pub(super) fn piece_for_write(&self, bytes: Range<usize>) -> Piece {
        Piece(Some(self.slab()), bytes)
    }

    /// Appends the places from which `bytes` are read to `pieces`, in order.
    pub(super) fn pieces_for_read(&self, bytes: Range<usize>, pieces: &mut Vec<Piece>) {
        if !self.needs_layers() {
            return pieces.push(self.piece_for_write(bytes));
        }
        let first = pieces.len();
        for (extent, mut zeros) in masks(&bytes) {
            let mut add = |slab: Option<&Arc<Slab>>, mask: PageMask| {
                pieces.extend(mask.runs().map(|run| Piece(slab.cloned(), byte_range(extent, run))));
            };
            self.top.read().locate(extent, zeros, &mut |slab, mask| {
                zeros = zeros & !mask;
                add(Some(slab), mask);
            });
            add(None, zeros);
        }
        pieces[first..].sort_unstable_by_key(|Piece(_, bytes)| bytes.start);
    }

    /// Records that `bytes` of the top have been written, or are about to be.
    pub(super) fn mark_written(&self, bytes: &Range<usize>) {
        let mut top = self.top.write();
        for (extent, written) in masks(bytes) {
            top.pages.apply(extent, Changes { written, ..Changes::default() });
        }
    }

    /// Gives `bytes` a huge page, if they are exactly one extent. That takes no more RAM than their
    /// small pages would, and is far cheaper to fill, to read and to free.
    pub(super) fn collapse_if_extent(&self, bytes: &Range<usize>) {
        let is_extent = bytes.len() == EXTENT_SIZE && bytes.start.is_multiple_of(EXTENT_SIZE);
        let bit = 1 << (bytes.start / EXTENT_SIZE);
        if is_extent && self.collapsed.fetch_or(bit, Ordering::Relaxed) & bit == 0 {
            self.slab().collapse(bytes.start);
        }
    }

    /// Zeroes `bytes`, and frees their RAM in the top if it `may_free` any.
    pub(super) fn discard(&self, bytes: Range<usize>, may_free: bool) {
        if may_free {
            let bits = masks(&bytes).fold(0_u64, |bits, (extent, _)| bits | 1 << extent.index());
            self.collapsed.fetch_and(!bits, Ordering::Relaxed);
            self.slab().free(bytes.clone());
        } else {
            self.slab().write_zeros(bytes.clone());
        }
        let mut top = self.top.write();
        for (extent, zeroed) in masks(&bytes) {
            top.pages.apply(extent, Changes { zeroed, ..Changes::default() });
        }
    }

    /// Makes the top of a segment that is not flat a layer, and starts a new one. The layer's pages
    /// are taken from `charge`. Returns the layer, or `None` if the top has no changes.
    pub(super) fn seal_in_place(&mut self, charge: &mut Charge) -> io::Result<Option<Arc<Layer>>> {
        let top = self.top.get_mut();
        if top.pages.is_empty() {
            return Ok(None);
        }
        let fresh = Level::new(Slab::append(&top.slab.file)?, None);
        let sealed = std::mem::replace(top, fresh);
        sealed.slab.add_charge(charge.split_off(sealed.pages.written_pages()));
        self.collapsed = 0.into();
        Ok(Some(top.below.insert(Layer::new(sealed)).clone()))
    }

    /// Returns what must be copied to seal a flat segment, and forgets those changes. Returns `None`
    /// if there is nothing.
    pub(super) fn take_changes(&mut self) -> Option<Level> {
        let top = self.top.get_mut();
        let mut pages = std::mem::take(&mut top.pages);
        if top.below.is_none() {
            // A client starts to send `MARK` for its RDMA writes only just before its first seal.
            // Which pages it wrote before that is unknown, so all are copied.
            let everything = Changes { written: PageMask::FULL, ..Changes::default() };
            all_extents().for_each(|extent| pages.apply(extent, everything));
        }
        (!pages.is_empty()).then(|| Level { pages, ..top.clone() })
    }

    /// Undoes [`Self::take_changes`].
    pub(super) fn restore_changes(&mut self, pages: &PageMap) {
        for (extent, changes) in pages.iter() {
            self.top.get_mut().pages.apply(extent, changes);
        }
    }

    /// Takes one step towards doing without the layer below, if that is unshared: moves the pages
    /// of one extent from it to the top.
    pub(super) fn absorb_step(&mut self) -> Absorbed {
        let top = self.top.get_mut();
        let Some(below) = top.unshared_below().cloned() else { return Absorbed::Nothing };
        let lower = below.level.read();
        let visible = |(extent, changes): (Extent, Changes)| {
            Some((extent, changes.visible_under(top.pages.get(extent))))
                .filter(|(_, changes)| !changes.all().is_empty())
        };
        let Some((extent, changes)) = lower.pages.iter().find_map(visible) else {
            top.below.clone_from(&lower.below);
            drop(lower);
            return Absorbed::Layer(below);
        };
        if !self.is_flat {
            if changes.written == PageMask::FULL {
                top.slab.collapse(byte_range(extent, 0..0).start);
            }
            top.slab.copy_from(&lower.slab, extent, changes.written);
        }
        top.pages.apply(extent, changes);
        Absorbed::Extent
    }
}

/// The result of [`Segment::absorb_step`].
pub(super) enum Absorbed {
    Nothing,
    Extent,
    /// The layer is no longer needed. Dropping it takes long, and is left to the caller.
    Layer(Arc<Layer>),
}

/// Copies the `changes` of a flat segment to a new layer. `charge` is asked for room for each
/// extent's pages.
pub(super) fn copy_to_layer(
    changes: &Level,
    charge: impl Fn(usize) -> Result<Charge, BrickError>,
) -> Result<Arc<Layer>, BrickError> {
    let slab = Slab::append(&changes.slab.file).map_err(BrickError::mapping)?;
    slab.add_charge(charge(0)?);
    let mut level = Level::new(slab, changes.below.clone());
    let mut page = [0; PAGE_SIZE];
    for (extent, changed) in changes.pages.iter() {
        let has_data = |subpage: &usize| {
            changes.slab.slice(byte_range(extent, *subpage..subpage + 1)).copy_to(&mut page);
            !is_zero(&page)
        };
        let written: PageMask = changed.all().iter().filter(has_data).collect();
        level.slab.add_charge(charge(written.count())?);
        level.slab.copy_from(&changes.slab, extent, written);
        level.pages.apply(extent, Changes { written, zeroed: changed.all() & !written });
    }
    Ok(Layer::new(level))
}
