//! Pages and segments.

use std::ops::Range;

/// Bytes in a page, the unit of caching.
pub const PAGE_SIZE: usize = 4096;
/// Bytes in a segment, the unit that a brick lends. It is Linux's hot-plug block on x86.
pub const SEGMENT_SIZE: usize = 128 << 20;

pub(crate) const SEGMENT_PAGES: usize = SEGMENT_SIZE / PAGE_SIZE;
/// Keeps page numbers, and counts of pages, within 31 bits.
pub(crate) const MAX_PAGES: usize = 1 << 30;
pub(crate) static ZEROS: PageBuf = [0; PAGE_SIZE];

/// The contents of a page.
pub type PageBuf = [u8; PAGE_SIZE];

/// Whether every byte of `page` is zero.
pub fn is_zero(page: &PageBuf) -> bool {
    *page == ZEROS
}

/// The number of a page in a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Page(pub(crate) u32);

impl Page {
    /// # Panics
    /// If `index` is beyond what any region can hold.
    pub fn new(index: usize) -> Self {
        Self(u32::try_from(index).expect("regions have fewer pages"))
    }

    /// Its number.
    pub fn index(self) -> usize {
        self.0 as usize
    }

    pub(crate) fn offset(self) -> usize {
        self.index() * PAGE_SIZE
    }
}

/// Splits `pages` where they stop being consecutive.
pub(crate) fn runs(pages: &[Page]) -> impl Iterator<Item = Range<usize>> {
    pages.chunk_by(|a, b| a.0 + 1 == b.0).map(|run| run[0].index()..run[0].index() + run.len())
}

/// Pairs each run of `pages` with its part of `buffer`, which has a place for each of them in turn.
pub(crate) fn pieces<'a>(
    pages: &[Page],
    mut buffer: &'a mut [PageBuf],
) -> Vec<(Page, &'a mut [PageBuf])> {
    let piece = |run: Range<usize>| {
        (Page::new(run.start), buffer.split_off_mut(..run.len()).expect("a place for each page"))
    };
    runs(pages).map(piece).collect()
}
