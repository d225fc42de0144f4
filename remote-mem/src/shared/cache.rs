//! The pages of a shared segment that are in local RAM, and their twins.
//!
//! A resident page that the process may write either has a twin, or is write-protected. So comparing
//! the twins finds every write. The oldest pages are evicted first.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use super::Patch;
use super::outbox::Outbox;
use crate::extent::{EXTENT_PAGES, Extent, PageMask};
use crate::protocol::shared::Changes;
use crate::sys::{Frame, FramePool, Uffd, UserfaultSupport};
use crate::{PAGE_SIZE, Page, PageBuf, Region, Result};

/// The smallest cache, in pages. One instruction of each of 32 vCPUs fits, with its twins.
const MIN_CAPACITY: usize = 256;
/// The smallest cache that fetches whole extents, in pages.
const MIN_CAPACITY_FOR_EXTENTS: usize = 8 * EXTENT_PAGES;
/// The most extents that are fetched ahead of a scan.
const MAX_READ_AHEAD: usize = 8;

/// Values for ranges of pages that do not overlap.
struct RangeMap<T> {
    /// The end of each range and its value, by the range's start.
    ranges: BTreeMap<usize, (usize, T)>,
    pages: usize,
}

impl<T> RangeMap<T> {
    fn new() -> Self {
        Self { ranges: BTreeMap::new(), pages: 0 }
    }

    fn insert(&mut self, pages: Range<usize>, value: T) {
        self.pages += pages.len();
        self.ranges.insert(pages.start, (pages.end, value));
    }

    fn remove(&mut self, start: usize) -> Option<T> {
        let (end, value) = self.ranges.remove(&start)?;
        self.pages -= end - start;
        Some(value)
    }

    /// Returns the range that has `page`, and its value.
    fn get(&mut self, page: usize) -> Option<(Range<usize>, &mut T)> {
        let (start, (end, value)) = self.ranges.range_mut(..=page).next_back()?;
        (page < *end).then_some((*start..*end, value))
    }

    /// Returns the ranges that have any of `pages`, from the last to the first.
    fn overlapping(&self, pages: &Range<usize>) -> Vec<Range<usize>> {
        let ranges = self.ranges.range(..pages.end).rev().map(|(start, (end, _))| *start..*end);
        ranges.take_while(|range| range.end > pages.start).collect()
    }
}

/// Resident pages that have arrived together.
#[derive(Clone, Copy)]
struct Run {
    /// Rises with each run that arrives.
    arrival: u64,
    /// How many pages in a row had been fetched by the end of the run.
    streak: usize,
}

/// Pages as the bricks have them, apart from other writers' changes that have yet to be seen.
struct Twin {
    pages: Vec<PageBuf>,
    /// Whether the pages have changed since the last comparison but one.
    is_hot: bool,
}

struct Fetch {
    streak: usize,
    /// Whether the pages have changed since the read has begun.
    is_stale: bool,
}

/// The RAM for one fetch. A scan gets that of the extent which it evicts.
#[derive(Default)]
pub(super) struct Buffers {
    pub(super) frame: Option<Frame>,
    /// The fetched pages, or with a frame a copy of them. It becomes their twin.
    pub(super) pages: Vec<PageBuf>,
}

pub(super) struct Cache {
    region: Arc<Region>,
    pub(super) frames: Arc<FramePool>,
    pub(super) is_writable: bool,
    can_map_extents: bool,
    /// The most pages in RAM, with their twins, the fetches and the outbox.
    capacity: usize,
    runs: RangeMap<Run>,
    /// The arrival and the start of each run.
    arrivals: BTreeSet<(u64, usize)>,
    last_arrival: u64,
    twins: RangeMap<Twin>,
    fetches: RangeMap<Fetch>,
    /// The extents that are to be fetched whole.
    pub(super) wanted: VecDeque<Extent>,
}

/// Puts the changes from `twin` to the pages that `read` gives in `outbox`, and in the twin. Returns
/// whether there are any.
fn compare(
    first: usize,
    twin: &mut Twin,
    outbox: &mut Outbox,
    mut read: impl FnMut(usize, &mut PageBuf),
) -> bool {
    let (mut current, mut has_changed) = ([0; PAGE_SIZE], false);
    for (page, old) in (first..).zip(&mut twin.pages) {
        read(page, &mut current);
        if let Some(patch) = Patch::between(page, old, &current) {
            outbox.add_patch(patch);
            (*old, has_changed) = (current, true);
        }
    }
    has_changed
}

impl Cache {
    /// Starts to watch `region`, which must be unused.
    pub(super) fn new(region: Arc<Region>, uffd: Uffd, is_writable: bool) -> Result<Self> {
        let can_map_extents =
            uffd.support == UserfaultSupport::Move && !(is_writable && uffd.can_lose_protection);
        region.set_uffd(uffd)?;
        if can_map_extents {
            region.prepare_for_paging()
        } else {
            region.use_small_pages()
        }
        region.register_uffd()?;
        region.register_for_write_protection()?;
        Ok(Self {
            frames: FramePool::new(region.clone())?,
            region,
            is_writable,
            can_map_extents,
            capacity: MIN_CAPACITY,
            runs: RangeMap::new(),
            arrivals: BTreeSet::new(),
            last_arrival: 0,
            twins: RangeMap::new(),
            fetches: RangeMap::new(),
            wanted: VecDeque::new(),
        })
    }

    pub(super) fn set_capacity(&mut self, bytes: usize) {
        self.capacity = (bytes / PAGE_SIZE).max(MIN_CAPACITY);
    }

    /// Returns the pages of RAM in use, without those of the outbox.
    pub(super) fn used(&self) -> usize {
        self.runs.pages
            + self.twins.pages
            + self.fetches.pages * (1 + usize::from(self.is_writable))
    }

    pub(super) fn twin_pages(&self) -> usize {
        self.twins.pages
    }

    /// Returns the first page of each twin.
    pub(super) fn twins(&self) -> Vec<usize> {
        self.twins.ranges.keys().copied().collect()
    }

    /// Puts the writes to the twin at `first` in `outbox`. With `may_settle`, the twin is given up unless
    /// it is one page that keeps changing.
    pub(super) fn publish(&mut self, first: usize, may_settle: bool, outbox: &mut Outbox) {
        let Some((pages, twin)) = self.twins.get(first) else { return };
        if may_settle && (pages.len() > 1 || !twin.is_hot) {
            return self.settle(pages, outbox);
        }
        let region = &self.region;
        twin.is_hot =
            compare(pages.start, twin, outbox, |page, buffer| region.read(Page::new(page), buffer));
    }

    /// Write-protects the `pages` of one twin, puts their writes in `outbox`, and frees the twin.
    fn settle(&mut self, pages: Range<usize>, outbox: &mut Outbox) {
        self.region.write_protect(pages.clone());
        let mut twin = self.twins.remove(pages.start).expect("the pages have a twin");
        compare(pages.start, &mut twin, outbox, |page, buffer| {
            self.region.read(Page::new(page), buffer)
        });
    }

    /// Lets threads write to `page`, and wakes them. If it is not resident, they fault again.
    pub(super) fn allow_writes(&mut self, page: usize) {
        if self.is_writable && self.runs.get(page).is_some() && self.twins.get(page).is_none() {
            let mut twin = Twin { pages: vec![[0; PAGE_SIZE]], is_hot: true };
            self.region.read(Page::new(page), &mut twin.pages[0]);
            self.twins.insert(page..page + 1, twin);
        }
        self.region.allow_writes(page..page + 1);
    }

    fn add_run(&mut self, pages: Range<usize>, run: Run) {
        if !pages.is_empty() {
            self.arrivals.insert((run.arrival, pages.start));
            self.runs.insert(pages, run);
        }
    }

    fn remove_run(&mut self, start: usize) -> Run {
        let run = self.runs.remove(start).expect("a run starts there");
        self.arrivals.remove(&(run.arrival, start));
        run
    }

    /// Evicts `pages`, and puts the writes to them in `outbox`.
    fn evict(&mut self, pages: &Range<usize>, outbox: &mut Outbox) {
        self.twins.overlapping(pages).into_iter().for_each(|twin| self.settle(twin, outbox));
        for range in self.runs.overlapping(pages) {
            let run = Run { streak: 0, ..self.remove_run(range.start) };
            let evicted = range.start.max(pages.start)..range.end.min(pages.end);
            if range.len() == EXTENT_PAGES && evicted != range {
                self.region.split_huge_page(Page::new(evicted.start));
            }
            self.add_run(range.start..evicted.start, run);
            self.add_run(evicted.end..range.end, run);
            self.region.drop_pages(evicted);
        }
    }

    /// Like [`Self::evict`], for a run that may be a whole extent. Its RAM is then left in `spare`.
    fn evict_run(&mut self, pages: Range<usize>, outbox: &mut Outbox, spare: &mut Buffers) {
        let is_whole = pages.len() == EXTENT_PAGES;
        let Some(frame) =
            is_whole.then(|| self.frames.unmap(Page::new(pages.start).extent())).flatten()
        else {
            return self.evict(&pages, outbox);
        };
        self.remove_run(pages.start);
        for range in self.twins.overlapping(&pages) {
            let twin = self.twins.remove(range.start).expect("the pages have a twin");
            for (page, old) in range.clone().zip(&twin.pages) {
                Patch::between(page, old, &frame.pages()[page - pages.start])
                    .into_iter()
                    .for_each(|patch| outbox.add_patch(patch));
            }
            if range == pages {
                spare.pages = twin.pages;
            }
        }
        spare.frame = Some(frame);
    }

    /// Evicts until the cache is within its capacity. Returns `false` if the outbox must drain first.
    pub(super) fn make_room(&mut self, outbox: &mut Outbox, spare: &mut Buffers) -> bool {
        while self.used() + outbox.pages() > self.capacity {
            if outbox.pages() > self.capacity / 4 {
                return false;
            }
            let Some(&(_, start)) = self.arrivals.first() else { break };
            let (pages, _) = self.runs.get(start).expect("a run starts there");
            self.evict_run(pages, outbox, spare);
        }
        true
    }

    fn mark_fetches_stale(&mut self, pages: &Range<usize>) {
        for range in self.fetches.overlapping(pages) {
            self.fetches.get(range.start).into_iter().for_each(|(_, fetch)| fetch.is_stale = true);
        }
    }

    /// Makes sure that the next access to `pages` sees what the bricks have from now on.
    fn invalidate(&mut self, pages: &Range<usize>, outbox: &mut Outbox) {
        self.mark_fetches_stale(pages);
        self.evict(pages, outbox);
    }

    /// Brings a resident `page` up to `contents`, but for the bytes that have been written here.
    fn merge(&mut self, page: usize, contents: &PageBuf) {
        self.allow_writes(page);
        let (mut current, mut merged) = ([0; PAGE_SIZE], *contents);
        self.region.read(Page::new(page), &mut current);
        if let Some((pages, twin)) = self.twins.get(page) {
            let old = &mut twin.pages[page - pages.start];
            if let Some(own) = Patch::between(0, old, &current) {
                own.apply(&merged[..].as_mut().into());
            }
            (*old, twin.is_hot) = (*contents, true);
        }
        if let Some(patch) = Patch::between(0, &current, &merged) {
            patch.apply(&self.region.page_slice(Page::new(page)));
        }
    }

    /// Takes in what others have changed. The `outbox` must be without all that the bricks had then.
    pub(super) fn apply(&mut self, changes: &Changes, outbox: &mut Outbox) {
        match changes {
            Changes::All => self.invalidate(&(0..self.region.pages()), outbox),
            Changes::Ranges(ranges) => {
                ranges
                    .iter()
                    .filter(|pages| !pages.is_empty())
                    .for_each(|pages| self.invalidate(pages, outbox));
            }
            Changes::Pages(pages) => {
                for (page, contents) in pages {
                    let pages = *page..page.saturating_add(1);
                    match contents[..].try_into() {
                        // Contents that lack a write of this process would undo it.
                        Ok(contents)
                            if self.runs.get(*page).is_some() && !outbox.has_patch_for(&pages) =>
                        {
                            self.merge(*page, contents);
                        }
                        _ => self.invalidate(&pages, outbox),
                    }
                }
            }
        }
    }

    /// Evicts all pages, and forgets the writes to them.
    pub(super) fn discard(&mut self) {
        self.mark_fetches_stale(&(0..self.region.pages()));
        (self.runs, self.twins, self.arrivals) =
            (RangeMap::new(), RangeMap::new(), BTreeSet::new());
        self.region.drop_pages(0..self.region.pages());
    }

    /// Returns whether `extent` can be fetched whole.
    fn is_absent(&self, extent: Extent) -> bool {
        let pages = extent.pages();
        self.can_map_extents
            && self.capacity >= MIN_CAPACITY_FOR_EXTENTS
            && pages.end <= self.region.pages()
            && self.runs.overlapping(&pages).is_empty()
            && self.fetches.overlapping(&pages).is_empty()
    }

    /// Queues the extents after `extent`, which a scan has reached.
    fn read_ahead(&mut self, extent: Extent) {
        let window = (self.capacity / MIN_CAPACITY_FOR_EXTENTS).min(MAX_READ_AHEAD);
        for next in (1..=window).map(|distance| Extent::new(extent.index() + distance)) {
            if self.is_absent(next)
                && !self.wanted.contains(&next)
                && self.wanted.len() < 2 * window
            {
                self.wanted.push_back(next);
            }
        }
    }

    /// Decides what to fetch for a miss on `page`. Returns the pages of a fetch that has begun, or `None` if
    /// the page is on its way, or is left to [`Self::begin_extent_fetch`].
    ///
    /// Each miss that continues a scan fetches as much as the scan has read so far.
    pub(super) fn on_miss(&mut self, page: usize) -> Option<Range<usize>> {
        let extent = Page::new(page).extent();
        if let Some((pages, _)) = self.fetches.get(page) {
            (pages.len() == EXTENT_PAGES).then(|| self.read_ahead(extent));
            return None;
        }
        if self.runs.get(page).is_some() {
            return None;
        }
        let streak = page.checked_sub(1).map_or(0, |before| match self.runs.get(before) {
            Some((_, run)) => run.streak,
            None => self.fetches.get(before).map_or(0, |(_, fetch)| fetch.streak),
        });
        if (streak >= EXTENT_PAGES || self.wanted.contains(&extent)) && self.is_absent(extent) {
            self.wanted.retain(|other| *other != extent);
            self.wanted.push_front(extent);
            self.read_ahead(extent);
            return None;
        }
        let count = streak.clamp(1, (self.capacity / 16).min(EXTENT_PAGES / 2));
        let mut pages = page..(page + count).min(extent.pages().end).min(self.region.pages());
        let others =
            self.runs.overlapping(&pages).into_iter().chain(self.fetches.overlapping(&pages));
        pages.end = others.map(|other| other.start).fold(pages.end, usize::min);
        self.fetches.insert(pages.clone(), Fetch { streak: streak + pages.len(), is_stale: false });
        Some(pages)
    }

    /// Begins the fetch of the next extent that is wanted, and returns its pages.
    pub(super) fn begin_extent_fetch(&mut self) -> Option<Range<usize>> {
        while let Some(extent) = self.wanted.pop_front() {
            if self.is_absent(extent) {
                self.fetches
                    .insert(extent.pages(), Fetch { streak: EXTENT_PAGES, is_stale: false });
                return Some(extent.pages());
            }
            self.region.wake(extent.pages());
        }
        None
    }

    /// Records that the read for the fetch of `pages` starts now, and so sees all changes so far.
    pub(super) fn begin_read(&mut self, pages: &Range<usize>) {
        self.fetches.get(pages.start).into_iter().for_each(|(_, fetch)| fetch.is_stale = false);
    }

    /// Ends the fetch of `pages`. They are mapped, unless they have changed since they were read. Either
    /// way, the threads that wait for them are woken.
    pub(super) fn finish_fetch(&mut self, pages: Range<usize>, buffers: Buffers) {
        let fetch = self.fetches.remove(pages.start).expect("the fetch has begun");
        if fetch.is_stale {
            // A smaller fetch is less likely to be overtaken again.
            self.runs
                .get(pages.start.saturating_sub(1))
                .into_iter()
                .for_each(|(_, run)| run.streak = 0);
            return self.region.wake(pages);
        }
        match buffers.frame {
            Some(frame) => {
                // An empty page table would split the huge page.
                self.region.drop_pages(pages.clone());
                frame.install(Page::new(pages.start).extent(), PageMask::EMPTY);
            }
            None => self.region.install(Page::new(pages.start), &buffers.pages),
        }
        self.last_arrival += 1;
        self.add_run(pages.clone(), Run { arrival: self.last_arrival, streak: fetch.streak });
        // KVM asks for write access even to read a missing page, so protecting it now would gain nothing.
        if self.is_writable {
            self.twins.insert(pages, Twin { pages: buffers.pages, is_hot: true });
        }
    }
}
