//! Freezes the contents of the cache for a checkpoint, at a cost that follows what has changed.
//!
//! From the first checkpoint on, the pager write-protects each page that it has written back for
//! one. The table lists all other cached pages as *writable*, and only those can be dirty. A write
//! to a protected page faults, and [`Cache::allow_writes`] makes the page writable again.
//!
//! [`Pager::freeze`] protects the writable pages while the memory's users are stopped. Those pages
//! are then *owed* to the checkpoint, and each is copied before it may change. Until they are on
//! their bricks and sealed, the write-back lock keeps any later contents off the bricks.
//!
//! Write protection finds these pages at the cost of one fault for each extent. KVM's dirty log
//! would cost one for each page, and the guest's huge pages.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::Pager;
use super::cache::{Cache, Role};
use super::exclusive::ExclusiveGuard;
use super::migration_source::{RECENT_PAGES, select_pages};
use super::table::{CacheTable, Phase, Unit};
use super::writeback::write_dirty;
use crate::extent::{EXTENT_PAGES, Extent, PageMask, batches, pages_in};
use crate::{Checkpoint, CheckpointWriter, Error, PAGE_SIZE, Page, PageBuf, PageRuns, Result};

/// A write to a single page makes its aligned group of this many pages writable.
const GROUP_PAGES: usize = 64;
/// Copies of owed pages may take the cache's size divided by this, within the two limits below.
const COPY_SHARE_DIVISOR: usize = 8;
const MIN_COPY_PAGES: usize = EXTENT_PAGES;
const MAX_COPY_PAGES: usize = 32 * EXTENT_PAGES;
/// Single pages are written back ahead of a checkpoint if they are in more extents than this. Each
/// extent takes a system call while the memory's users are stopped.
const MAX_SCATTERED_EXTENTS: usize = 128;
/// The most rounds of writing back ahead of a checkpoint.
const MAX_ROUNDS: usize = 2;
/// How long the buffers of copies are kept for the next checkpoint.
const SPARE_LIFETIME: Duration = Duration::from_secs(5);
/// The most runs in a list of the pages in use.
const MAX_HOT_RUNS: usize = 8192;

/// The contents that some pages of an extent had when they were frozen.
struct PageCopy {
    extent: Extent,
    mask: PageMask,
    pages: Vec<PageBuf>,
}

/// The pages that are owed to the checkpoint in progress. Its lock is held while pages are copied,
/// protected or unprotected, and is taken before the state lock.
#[derive(Default)]
pub(super) struct Owed {
    /// The pages that are still in the region, write-protected.
    in_place: BTreeMap<Extent, PageMask>,
    copies: Vec<PageCopy>,
    /// The pages in `copies`, and in the copies that are being written back.
    copied_pages: usize,
    max_copied_pages: usize,
    /// The whole extents that were owed to the last checkpoint, and are likely to be written again.
    rewritten: BTreeSet<Extent>,
    /// Buffers for whole extents. A new one would cost a page fault for each page.
    spare: Vec<Vec<PageBuf>>,
    last_frozen: Option<Instant>,
    /// Whether a copy may have later contents, because the kernel has lost its write protection.
    is_spoiled: bool,
}

impl Owed {
    /// Adds a copy of the pages in `mask`, each of which `read` fills in.
    fn add_copy(&mut self, extent: Extent, mask: PageMask, read: impl Fn(Page, &mut PageBuf)) {
        let spare = (mask == PageMask::FULL).then(|| self.spare.pop()).flatten();
        let mut pages = spare.unwrap_or_else(|| vec![[0; PAGE_SIZE]; mask.count()]);
        extent.pages_at(mask).zip(&mut pages).for_each(|(page, copy)| read(page, copy));
        self.copied_pages += pages.len();
        self.copies.push(PageCopy { extent, mask, pages });
    }

    /// Adds a copy of the owed pages in `mask`, which are still in the region.
    fn add_copy_from_region(&mut self, cache: &Cache, extent: Extent, mask: PageMask) {
        self.add_copy(extent, mask, |page, copy| cache.region.read(page, copy));
        self.is_spoiled |= mask == PageMask::FULL && cache.frames.has_lost_protection(extent);
    }

    /// Copies the owed pages in `mask` out of the region, so that they may change. Returns false,
    /// and does nothing, if the copies would exceed their limit.
    fn copy_out(&mut self, cache: &Cache, extent: Extent, mask: PageMask) -> bool {
        let all = self.in_place.get(&extent).copied().unwrap_or_default();
        let (owed, rest) = (all & mask, all & !mask);
        if owed.is_empty() {
            return true;
        }
        if self.copied_pages + owed.count() > self.max_copied_pages {
            return false;
        }
        self.add_copy_from_region(cache, extent, owed);
        if rest.is_empty() {
            self.in_place.remove(&extent);
        } else {
            self.in_place.insert(extent, rest);
        }
        true
    }

    /// Takes about an extent's worth of pages to write back, and nothing once all have been taken.
    /// Copies go first, because faults may be waiting for their space.
    fn take_batch(&mut self, cache: &Cache) -> Vec<PageCopy> {
        while self.copied_pages < EXTENT_PAGES
            && let Some((extent, mask)) = self.in_place.pop_first()
        {
            self.add_copy_from_region(cache, extent, mask);
        }
        let (mut batch, mut pages) = (Vec::new(), 0);
        while pages < EXTENT_PAGES
            && let Some(copy) = self.copies.pop()
        {
            pages += copy.pages.len();
            batch.push(copy);
        }
        batch
    }

    fn recycle(&mut self, copies: Vec<PageCopy>) {
        for PageCopy { pages, .. } in copies {
            self.copied_pages -= pages.len();
            if pages.len() == EXTENT_PAGES {
                self.spare.push(pages);
            }
        }
    }

    /// Frees the spare buffers, unless checkpoints follow one another.
    pub(super) fn free_unused_buffers(&mut self) {
        if self.last_frozen.is_some_and(|time| time.elapsed() > SPARE_LIFETIME) {
            self.spare.clear();
        }
    }
}

/// What has come of a fault on a write-protected page.
pub(super) enum WriteFault {
    Served,
    /// The page is no longer resident.
    Retry,
    /// The page must be copied first, for which there is no room yet.
    Wait,
}

/// Returns the pages of `extent` that a mask from the table's writable ones stands for.
fn widen(table: &CacheTable, extent: Extent, mask: PageMask) -> PageMask {
    if table.is_filled_whole(extent) { PageMask::FULL } else { mask }
}

impl Cache {
    /// Serves a fault on a write-protected `page` that was resident a moment ago. With `Wait`, the
    /// fault thread with `thread_bit` is woken when it can try again.
    pub(super) fn allow_writes(&self, page: Page, thread_bit: u32) -> WriteFault {
        let mut owed = self.owed.lock();
        let (extent, found) = (page.extent(), self.state.lock().table.lookup(page));
        let group = page.subpage() / GROUP_PAGES * GROUP_PAGES;
        let mask = match found {
            Some((Unit::Extent(_), Phase::Resident)) => PageMask::FULL,
            Some((Unit::Page(_), Phase::Resident)) => {
                PageMask::from_range(group..group + GROUP_PAGES)
            }
            _ => return WriteFault::Retry,
        };
        let has_copied = owed.copy_out(self, extent, mask);
        let mut state = self.state.lock();
        if !has_copied {
            state.waiting_fault_threads |= thread_bit;
            return WriteFault::Wait;
        }
        if state.table.lookup(page) != found {
            return WriteFault::Retry;
        }
        state.table.mark_writable(extent, mask);
        // Without `UFFDIO_MOVE`, eviction relies on write protection too. So the lock is kept, and
        // pages that are being unmapped are left alone.
        let busy = state.table.filter_by_phase(extent, mask, |phase| phase != Phase::Resident);
        for run in (mask & !busy).runs() {
            let first = extent.pages().start;
            self.region.allow_writes(first + run.start..first + run.end);
        }
        WriteFault::Served
    }

    /// Makes all of a resident `extent` writable, because Linux collapses no protected pages. The
    /// caller holds the exclusive lock.
    pub(super) fn unprotect(&self, extent: Extent) {
        let mut state = self.state.lock();
        if state.table.is_tracking_writes() {
            state.table.mark_writable(extent, PageMask::FULL);
            self.region.allow_writes(extent.pages());
        }
    }

    /// Lists the extents as writable whose write protection the kernel has lost.
    fn find_lost_protection(&self, table: &mut CacheTable) {
        let is_lost = |extent: &Extent| {
            let mapped =
                table.filter_by_phase(*extent, PageMask::FULL, |phase| phase == Phase::Resident);
            table.phase(Unit::Extent(*extent)) == Some(Phase::Unmapping)
                || (mapped == PageMask::FULL && self.frames.has_lost_protection(*extent))
        };
        for extent in Vec::from_iter(table.cached_extents(None).filter(is_lost)) {
            table.mark_writable(extent, PageMask::FULL);
        }
    }

    /// Write-protects the mapped pages from the first in `mask` to the last.
    fn protect(&self, extent: Extent, mask: PageMask) {
        let first = extent.pages().start;
        if let Some((start, last)) = mask.runs().next().map(|run| run.start).zip(mask.runs().last())
        {
            self.region.write_protect(first + start..first + last.end);
        }
    }
}

impl ExclusiveGuard<'_> {
    /// Write-protects the writable pages of the extents in `batch`, and then writes them back. They
    /// may be at most an extent's worth.
    fn protect_and_clean(&mut self, cache: &Cache, batch: &[(Extent, PageMask)]) -> Result<()> {
        let mut taken = Vec::new();
        let mut room = EXTENT_PAGES;
        for &(extent, _) in batch {
            let _owed = cache.owed.lock();
            let mut state = cache.state.lock();
            let table = &mut state.table;
            let writable = table.take_writable(extent);
            let writable = widen(table, extent, writable);
            let mut mask = table.filter_by_phase(extent, writable, |phase| {
                matches!(phase, Phase::Resident | Phase::Parked)
            });
            if mask.count() > room {
                mask = PageMask::EMPTY;
            }
            room -= mask.count();
            // A page that is being mapped could not be protected yet.
            let left = table.filter_by_phase(extent, writable & !mask, |_| true);
            table.mark_writable(extent, left);
            let dirty = table.maybe_dirty(extent, mask);
            drop(state);
            cache.protect(extent, mask);
            taken.push((extent, dirty));
        }
        taken.retain(|(_, mask)| !mask.is_empty());
        self.clean(&taken).map(drop).inspect_err(|_| {
            let mut state = cache.state.lock();
            taken.iter().for_each(|&(extent, mask)| state.table.mark_writable(extent, mask));
        })
    }
}

/// The contents that a pager's region had at the moment of [`Pager::freeze`]. Nothing is evicted
/// while this lives.
pub struct Frozen<'a> {
    pager: &'a Pager,
    exclusive: ExclusiveGuard<'a>,
    /// The segments that were reserved.
    segments: BTreeSet<usize>,
    /// All pages that were owed, until they have been written back.
    unwritten: Vec<(Extent, PageMask)>,
}

impl Pager {
    fn max_copied_pages(&self) -> usize {
        let cache_pages = self.cache.state.lock().size / PAGE_SIZE;
        (cache_pages / COPY_SHARE_DIVISOR).clamp(MIN_COPY_PAGES, MAX_COPY_PAGES)
    }

    /// Starts to list the writable pages, if this is the pager's first checkpoint.
    pub(crate) fn track_writes(&self) -> Result<()> {
        let cache = &*self.cache;
        let state = cache.state.lock();
        if state.role != Role::Owner || state.table.counts().pending > 0 {
            return Err(Error::Unavailable("the memory's migration has not ended".into()));
        }
        if state.table.is_tracking_writes() {
            return Ok(());
        }
        drop(state);
        let _no_write_in_flight = self.lock_for_checkpoint()?;
        cache.lease.start_marking_rdma_writes()?;
        cache.region.register_for_write_protection()?;
        cache.state.lock().table.track_writes();
        Ok(())
    }

    fn lock_for_checkpoint(&self) -> Result<ExclusiveGuard<'_>> {
        let exclusive = self.cache.try_lock_exclusive_for(self.lease().link_timeout());
        exclusive.ok_or_else(|| Error::Unavailable("a brick is slow to take pages".into()))
    }

    /// Returns the pages that are better written back before the memory's users are stopped.
    fn pages_to_prepare(&self) -> Vec<(Extent, PageMask)> {
        let limit = self.max_copied_pages();
        let owed = self.cache.owed.lock();
        let state = self.cache.state.lock();
        let table = &state.table;
        let dirty =
            |(extent, mask)| (extent, table.maybe_dirty(extent, widen(table, extent, mask)));
        let mut masks =
            Vec::from_iter(table.writable().map(dirty).filter(|(_, mask)| !mask.is_empty()));
        let is_small = masks.iter().map(|(_, mask)| mask.count()).sum::<usize>() <= limit;
        // An extent that will be written again at once would be sent twice.
        masks.retain(|(extent, _)| match table.phase(Unit::Extent(*extent)) {
            Some(Phase::Resident) => !is_small && !owed.rewritten.contains(extent),
            _ => true,
        });
        if is_small && masks.len() <= MAX_SCATTERED_EXTENTS {
            masks.clear();
        }
        masks
    }

    /// Writes most dirty pages back while the memory is in use, so that [`Self::freeze`] has little
    /// to do. Fails if a brick does, or if a migration is in progress.
    pub fn prepare_checkpoint(&self) -> Result<()> {
        self.track_writes()?;
        for _ in 0..MAX_ROUNDS {
            for batch in batches(&self.pages_to_prepare()) {
                let mut exclusive = self.lock_for_checkpoint()?;
                exclusive.protect_and_clean(&self.cache, batch)?;
                exclusive.unlock_fair();
            }
        }
        Ok(())
    }

    /// Freezes the region's contents. Nothing may write to the region during the call, but anything
    /// may once it has returned. Call [`Self::prepare_checkpoint`] first.
    ///
    /// Until the result is sealed or dropped, an access to the region may wait for the calling
    /// thread, which therefore must make none.
    pub fn freeze(&self) -> Result<Frozen<'_>> {
        self.track_writes()?;
        let (cache, limit) = (&*self.cache, self.max_copied_pages());
        let exclusive = self.lock_for_checkpoint()?;
        let segments = self.lease().reserved_segments();
        let mut frozen = Frozen { pager: self, exclusive, segments, unwritten: Vec::new() };
        let mut state = cache.state.lock();
        state.is_frozen = true;
        if cache.frames.can_lose_protection() {
            cache.find_lost_protection(&mut state.table);
        }
        let extents = Vec::from_iter(state.table.writable().map(|(extent, _)| extent));
        drop(state);

        let mut owed = cache.owed.lock();
        owed.max_copied_pages = limit;
        owed.last_frozen = Some(Instant::now());
        owed.rewritten.clear();
        owed.is_spoiled = false;
        for extent in extents {
            let mut state = cache.state.lock();
            cache.wait_for_mapping(&mut state, extent, PageMask::FULL);
            let writable = state.table.take_writable(extent);
            let dirty = state.table.maybe_dirty(extent, widen(&state.table, extent, writable));
            let parked = state.table.filter_by_phase(extent, dirty, |phase| phase == Phase::Parked);
            if !parked.is_empty() {
                owed.add_copy(extent, parked, |page, copy| {
                    *copy = match state.parked_extents.get(&extent) {
                        Some(frame) => frame.pages()[page.subpage()],
                        None => *state.parked_pages[&page],
                    };
                });
            } else if dirty == PageMask::FULL {
                owed.rewritten.insert(extent);
            }
            drop(state);
            let mapped = dirty & !parked;
            if !mapped.is_empty() {
                cache.protect(extent, mapped);
                owed.in_place.insert(extent, mapped);
            }
            frozen.unwritten.push((extent, dirty));
        }
        Ok(frozen)
    }

    /// Returns the cached pages that are known to be in use.
    pub(crate) fn pages_in_use(&self) -> PageRuns {
        let mut room = MAX_HOT_RUNS;
        let mut masks =
            select_pages(&self.cache, |table, extent| match table.is_filled_whole(extent) {
                true => table.active_pages(extent),
                false => table.hot_pages(extent, RECENT_PAGES),
            });
        masks.retain(|(_, mask)| {
            room = room.saturating_sub(mask.runs().count());
            room > 0 || *mask == PageMask::FULL
        });
        pages_in(masks).collect()
    }

    /// Parks a resident `extent`, as the sampler may at any time.
    #[cfg(test)]
    pub(crate) fn park(&self, extent: Extent) {
        let _shared = self.cache.writeback_lock.read();
        if self.cache.state.lock().table.begin_park(Unit::Extent(extent)) {
            super::evictor::park_extent(&self.cache, extent);
        }
    }

    pub(crate) fn region_pages(&self) -> usize {
        self.cache.region.pages()
    }
}

impl Frozen<'_> {
    /// Writes the frozen contents back, and has the bricks seal them for the next generation of
    /// `checkpoint`. Returns the number of bytes sent.
    pub fn seal(mut self, writer: &mut CheckpointWriter, checkpoint: &Checkpoint) -> Result<usize> {
        let cache = &*self.pager.cache;
        // Otherwise the checkpoint would have the old contents of pages that are zeros.
        self.exclusive.retry_failed_discards()?;
        let mut bytes = 0;
        loop {
            let batch = cache.owed.lock().take_batch(cache);
            if batch.is_empty() {
                break;
            }
            let mut chunks = Vec::new();
            for PageCopy { extent, mask, pages } in &batch {
                let mut rest = &pages[..];
                for run in mask.runs() {
                    let contents = rest.split_off(..run.len()).expect("the copy has every page");
                    chunks.push((extent.page(run.start), contents));
                }
            }
            chunks.sort_unstable_by_key(|(first, _)| *first);
            let result = write_dirty(cache, &chunks);
            cache.owed.lock().recycle(batch);
            cache.unlock_and_notify(cache.state.lock());
            bytes += result?;
        }
        if cache.owed.lock().is_spoiled {
            return Err(Error::Unavailable("the kernel has split a frozen huge page".into()));
        }
        self.unwritten.clear();
        writer.seal(checkpoint, &cache.lease, &self.segments).map(|()| bytes)
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        let cache = &*self.pager.cache;
        let mut owed = cache.owed.lock();
        owed.in_place.clear();
        let copies = std::mem::take(&mut owed.copies);
        owed.recycle(copies);
        let mut state = cache.state.lock();
        state.is_frozen = false;
        for &(extent, mask) in &self.unwritten {
            state.table.mark_writable(extent, mask);
        }
        cache.unlock_and_notify(state);
    }
}
