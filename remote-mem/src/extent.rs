//! Extents: the aligned 2 MiB ranges of a region, each of which can be mapped as one huge page.
//!
//! A page's index within its extent, from 0 to 511, is its *subpage* index. A [`PageMask`] is a set
//! of those, and a list of `(Extent, PageMask)` pairs is how the pager passes many pages around.

use std::ops::{BitAnd, BitOr, Not, Range};

use serde::{Deserialize, Serialize};

use crate::{PAGE_SIZE, Page, PageBuf};

pub(crate) const EXTENT_PAGES: usize = 512;
pub(crate) const EXTENT_SIZE: usize = EXTENT_PAGES * PAGE_SIZE;
/// The number of 64-bit words in a [`PageMask`].
pub(crate) const MASK_WORDS: usize = EXTENT_PAGES / 64;

/// The contents of an extent.
pub(crate) type ExtentBuf = [PageBuf; EXTENT_PAGES];

/// The number of an extent in a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Extent(pub(crate) u32);

impl Extent {
    pub(crate) fn new(index: usize) -> Self {
        Self(Page::new(index).0)
    }

    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }

    /// Returns the numbers of the extent's pages.
    pub(crate) fn pages(self) -> Range<usize> {
        self.index() * EXTENT_PAGES..(self.index() + 1) * EXTENT_PAGES
    }

    /// Returns the extent's page with the index `subpage`, which must be below [`EXTENT_PAGES`].
    pub(crate) fn page(self, subpage: usize) -> Page {
        Page::new(self.pages().start + subpage)
    }

    /// Iterates over the extent's pages that are in `mask`, in ascending order.
    pub(crate) fn pages_at(self, mask: PageMask) -> impl Iterator<Item = Page> {
        mask.iter().map(move |subpage| self.page(subpage))
    }

    /// Splits a range of `pages` at extent boundaries. Yields each extent that the range overlaps,
    /// with the subpages that it covers there.
    pub(crate) fn split_range(pages: Range<usize>) -> impl Iterator<Item = (Self, Range<usize>)> {
        let end = if pages.is_empty() { 0 } else { pages.end.div_ceil(EXTENT_PAGES) };
        (pages.start / EXTENT_PAGES..end).map(Self::new).map(move |extent| {
            let first = extent.pages().start;
            (extent, pages.start.saturating_sub(first)..EXTENT_PAGES.min(pages.end - first))
        })
    }
}

impl Page {
    /// Returns the extent that contains the page.
    pub(crate) fn extent(self) -> Extent {
        Extent::new(self.index() / EXTENT_PAGES)
    }

    /// Returns the page's index within its extent.
    pub(crate) fn subpage(self) -> usize {
        self.index() % EXTENT_PAGES
    }
}

/// A set of pages within one extent, with one bit for each subpage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct PageMask(pub(crate) [u64; MASK_WORDS]);

impl PageMask {
    pub(crate) const EMPTY: Self = Self([0; MASK_WORDS]);
    pub(crate) const FULL: Self = Self([u64::MAX; MASK_WORDS]);

    /// Returns the mask of consecutive `subpages`.
    pub(crate) fn from_range(subpages: Range<usize>) -> Self {
        // The bits of the word at `index` that stand for subpages below `end`.
        let below = |end: usize, index: usize| match end.saturating_sub(index * 64) {
            bits @ ..64 => (1 << bits) - 1,
            _ => u64::MAX,
        };
        Self(std::array::from_fn(|index| {
            below(subpages.end, index) & !below(subpages.start, index)
        }))
    }

    pub(crate) fn contains(&self, subpage: usize) -> bool {
        self.0[subpage / 64] >> (subpage % 64) & 1 != 0
    }

    pub(crate) fn insert(&mut self, subpage: usize) {
        self.0[subpage / 64] |= 1 << (subpage % 64);
    }

    pub(crate) fn remove(&mut self, subpage: usize) {
        self.0[subpage / 64] &= !(1 << (subpage % 64));
    }

    pub(crate) fn count(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::EMPTY
    }

    /// Returns the first member at or after `subpage`, or [`EXTENT_PAGES`] if there is none.
    fn next_set(&self, mut subpage: usize) -> usize {
        while subpage < EXTENT_PAGES {
            match self.0[subpage / 64] >> (subpage % 64) {
                0 => subpage = (subpage + 1).next_multiple_of(64),
                bits => return subpage + bits.trailing_zeros() as usize,
            }
        }
        EXTENT_PAGES
    }

    /// Iterates over the runs of consecutive subpages, in ascending order.
    pub(crate) fn runs(self) -> impl Iterator<Item = Range<usize>> + Clone {
        let gaps = !self;
        let mut end = 0;
        std::iter::from_fn(move || {
            let start = self.next_set(end);
            end = gaps.next_set(start);
            (start < end).then_some(start..end)
        })
    }

    /// Iterates over the subpages in ascending order.
    pub(crate) fn iter(self) -> impl Iterator<Item = usize> + Clone {
        self.runs().flatten()
    }
}

impl FromIterator<usize> for PageMask {
    fn from_iter<I: IntoIterator<Item = usize>>(subpages: I) -> Self {
        let mut mask = Self::EMPTY;
        for subpage in subpages {
            mask.insert(subpage);
        }
        mask
    }
}

impl Not for PageMask {
    type Output = Self;

    fn not(self) -> Self {
        Self(self.0.map(|word| !word))
    }
}

impl BitAnd for PageMask {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] & other.0[index]))
    }
}

impl BitOr for PageMask {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] | other.0[index]))
    }
}

/// Groups ascending `pages` by extent.
pub(crate) fn group_by_extent(pages: impl IntoIterator<Item = Page>) -> Vec<(Extent, PageMask)> {
    let mut masks = Vec::<(Extent, PageMask)>::new();
    for page in pages {
        match masks.last_mut() {
            Some((extent, mask)) if *extent == page.extent() => mask.insert(page.subpage()),
            _ => masks.push((page.extent(), PageMask::from_iter([page.subpage()]))),
        }
    }
    masks
}

/// Iterates over the pages that `masks` select. This is the inverse of [`group_by_extent`].
pub(crate) fn pages_in(
    masks: impl IntoIterator<Item = (Extent, PageMask)>,
) -> impl Iterator<Item = Page> {
    masks.into_iter().flat_map(|(extent, mask)| extent.pages_at(mask))
}

/// Splits `masks` into batches that select at most [`EXTENT_PAGES`] pages each.
pub(crate) fn batches(masks: &[(Extent, PageMask)]) -> impl Iterator<Item = &[(Extent, PageMask)]> {
    let mut rest = masks;
    std::iter::from_fn(move || {
        let mut pages = 0;
        let fits = |(_, mask): &&(Extent, PageMask)| {
            pages += mask.count();
            pages <= EXTENT_PAGES
        };
        let len = rest.iter().take_while(fits).count();
        rest.split_off(..len).filter(|batch| !batch.is_empty())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_yields_the_runs_that_it_was_built_from() {
        let runs = [0..1, 5..64, 65..200, 448..512];
        let mask = PageMask::from_iter(runs.iter().cloned().flatten());
        assert!(mask.runs().eq(runs) && mask.count() == 259);
        assert_eq!(PageMask::from_range(65..200), PageMask::from_iter(65..200));
        assert!((!mask).runs().eq([1..5, 64..65, 200..448]));
        assert_eq!((PageMask::FULL.runs().count(), PageMask::EMPTY.runs().count()), (1, 0));
    }

    #[test]
    fn ranges_are_split_at_extent_boundaries() {
        let expected = [(Extent(0), 500..512), (Extent(1), 0..512), (Extent(2), 0..6)];
        assert!(Extent::split_range(500..1030).eq(expected));
        assert_eq!(Extent::split_range(700..700).count(), 0);
    }
}
