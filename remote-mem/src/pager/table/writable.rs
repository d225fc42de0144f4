//! The table's list of the pages that may have been written since they were last write-protected for
//! a checkpoint. Every page that is mapped joins it, because a new mapping is writable.

use super::{CacheTable, Unit};
use crate::extent::{Extent, PageMask};

impl CacheTable {
    /// Starts the list, with all that is cached.
    pub(in crate::pager) fn track_writes(&mut self) {
        self.writable = Some(self.cached.iter().map(|extent| (*extent, PageMask::FULL)).collect());
    }

    pub(in crate::pager) fn is_tracking_writes(&self) -> bool {
        self.writable.is_some()
    }

    /// Adds the pages in `mask` to the list, if there is one.
    pub(in crate::pager) fn mark_writable(&mut self, extent: Extent, mask: PageMask) {
        if let Some(writable) = self.writable.as_mut().filter(|_| !mask.is_empty()) {
            let listed = writable.entry(extent).or_default();
            *listed = *listed | mask;
        }
    }

    /// Like [`Self::mark_writable`], for all pages of `unit`.
    pub(super) fn mark_unit_writable(&mut self, unit: Unit) {
        if self.is_tracking_writes() {
            let first = unit.first_page();
            let subpages = first.subpage()..first.subpage() + unit.page_count();
            self.mark_writable(first.extent(), PageMask::from_range(subpages));
        }
    }

    /// Iterates over the list. It may have pages that have been evicted since.
    pub(in crate::pager) fn writable(&self) -> impl Iterator<Item = (Extent, PageMask)> {
        self.writable.iter().flatten().map(|(extent, mask)| (*extent, *mask))
    }

    /// Takes the pages of `extent` off the list, and returns them.
    pub(in crate::pager) fn take_writable(&mut self, extent: Extent) -> PageMask {
        self.writable.as_mut().and_then(|writable| writable.remove(&extent)).unwrap_or_default()
    }
}
