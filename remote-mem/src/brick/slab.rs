//! [`Slab`], the memory of one segment or one layer, and the accounting of the layers' pages.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use nix::fcntl::{FallocateFlags, fallocate};
use parking_lot::Mutex;
use vm_memory::VolatileSlice;

use crate::extent::{Extent, PageMask};
use crate::page::{SEGMENT_PAGES, ZEROS};
use crate::sys::SharedMapping;
use crate::{PAGE_SIZE, SEGMENT_SIZE};

pub(super) const PUNCH_HOLE: FallocateFlags =
    FallocateFlags::FALLOC_FL_PUNCH_HOLE.union(FallocateFlags::FALLOC_FL_KEEP_SIZE);
/// The offset at which [`Slab::append`] starts. A segment that has just been lent is at its 32-bit
/// id times its size, and so below this.
const FIRST_APPENDED_OFFSET: u64 = (SEGMENT_SIZE as u64) << u32::BITS;

/// The most layers on a brick. Each is a mapping, and half of Linux's limit on those is left for
/// segments, threads and the heap.
static MAX_LAYERS: LazyLock<usize> = LazyLock::new(|| {
    let limit = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
    limit.trim().parse().unwrap_or(usize::from(u16::MAX)) / 2
});

/// Counts the pages that a brick holds for checkpoints. They take capacity like lent segments.
#[derive(Default)]
pub(super) struct SealedPages {
    pages: AtomicUsize,
    layers: AtomicUsize,
    /// Whether a layer's RAM is freed with the layer. That is not so while another process of the
    /// brick may need it, before and after a handover.
    pub(super) frees_dropped_layers: AtomicBool,
}

impl SealedPages {
    pub(super) fn count(&self) -> usize {
        self.pages.load(Ordering::SeqCst)
    }

    /// Returns the number of segments that the pages would take, with `more` of them.
    pub(super) fn segments_with(&self, more: usize) -> usize {
        self.count().saturating_add(more).div_ceil(SEGMENT_PAGES)
    }

    pub(super) fn has_most_layers(&self) -> bool {
        self.layers.load(Ordering::SeqCst) >= *MAX_LAYERS
    }

    /// Counts `pages` more, until the result is dropped.
    pub(super) fn charge(self: &Arc<Self>, pages: usize) -> Charge {
        self.pages.fetch_add(pages, Ordering::SeqCst);
        Charge { account: self.clone(), pages }
    }
}

/// A share of [`SealedPages`], which is given back when it is dropped.
pub(super) struct Charge {
    account: Arc<SealedPages>,
    pages: usize,
}

impl Charge {
    /// Moves `pages` of this share to a new one.
    pub(super) fn split_off(&mut self, pages: usize) -> Self {
        self.pages -= pages;
        Self { account: self.account.clone(), pages }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.pages.fetch_sub(self.pages, Ordering::SeqCst);
    }
}

/// A segment's worth of a sparse file, mapped into the brick's process.
pub(super) struct Slab {
    pub(super) file: Arc<File>,
    /// The slab's byte offset in the file.
    pub(super) offset: u64,
    mapping: SharedMapping,
    /// Set once the slab belongs to a layer. Its RAM is then freed when it is dropped.
    charge: Mutex<Option<Charge>>,
}

/// Returns the bytes that the `subpages` of `extent` take in a slab.
pub(super) fn byte_range(extent: Extent, subpages: Range<usize>) -> Range<usize> {
    let first = extent.pages().start;
    (first + subpages.start) * PAGE_SIZE..(first + subpages.end) * PAGE_SIZE
}

impl Slab {
    /// Maps the slab at `offset` in `file`.
    pub(super) fn map(file: Arc<File>, offset: u64) -> io::Result<Arc<Self>> {
        let mapping = SharedMapping::new(&file, offset, SEGMENT_SIZE)?;
        Ok(Arc::new(Self { file, offset, mapping, charge: None.into() }))
    }

    /// Extends `file` by a slab of zeros. No other thread may be changing the file's length.
    pub(super) fn append(file: &Arc<File>) -> io::Result<Arc<Self>> {
        let offset = file.metadata()?.len().max(FIRST_APPENDED_OFFSET);
        file.set_len(offset + SEGMENT_SIZE as u64)?;
        Self::map(file.clone(), offset)
    }

    /// Returns the memory of `bytes`, which must be within the slab.
    pub(super) fn slice(&self, bytes: Range<usize>) -> VolatileSlice<'_> {
        self.mapping.slice(bytes).expect("the bytes are in the slab")
    }

    /// Makes the extent that starts at the byte `offset` one huge page, if the kernel can.
    pub(super) fn collapse(&self, offset: usize) {
        self.mapping.collapse(offset);
    }

    pub(super) fn fallocate(&self, mode: FallocateFlags, bytes: Range<usize>) -> nix::Result<()> {
        let [offset, size] = [self.offset + bytes.start as u64, bytes.len() as u64];
        fallocate(&self.file, mode, offset.cast_signed(), size.cast_signed())
    }

    /// Writes zeros to the page-aligned range `bytes`, for where no hole may be punched.
    pub(super) fn write_zeros(&self, bytes: Range<usize>) {
        for offset in bytes.step_by(PAGE_SIZE) {
            self.slice(offset..offset + PAGE_SIZE).copy_from(&ZEROS);
        }
    }

    /// Zeroes the page-aligned range `bytes`, and frees its RAM if the file can have holes.
    pub(super) fn free(&self, bytes: Range<usize>) {
        if self.fallocate(PUNCH_HOLE, bytes.clone()).is_err() {
            self.write_zeros(bytes);
        }
    }

    /// Copies the pages in `mask` from the same place in `source`.
    pub(super) fn copy_from(&self, source: &Self, extent: Extent, mask: PageMask) {
        for bytes in mask.runs().map(|run| byte_range(extent, run)) {
            source.slice(bytes.clone()).copy_to_volatile_slice(self.slice(bytes));
        }
    }

    /// Makes the slab a layer's, and adds `more` to the pages that it is charged for.
    pub(super) fn add_charge(&self, mut more: Charge) {
        let mut charge = self.charge.lock();
        match &mut *charge {
            Some(old) => more.pages += std::mem::take(&mut old.pages),
            None => _ = more.account.layers.fetch_add(1, Ordering::SeqCst),
        }
        *charge = Some(more);
    }

    /// Changes the number of pages that a layer's slab is charged for.
    pub(super) fn set_charge(&self, pages: usize) {
        if let Some(charge) = &mut *self.charge.lock() {
            *charge = charge.account.charge(pages);
        }
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        // The RAM is freed first, so that the brick never holds more than its capacity.
        let Some(charge) = self.charge.get_mut().take() else { return };
        if charge.account.frees_dropped_layers.load(Ordering::SeqCst) {
            self.free(0..SEGMENT_SIZE);
        }
        charge.account.layers.fetch_sub(1, Ordering::SeqCst);
    }
}
