//! Everything that changes a page's stored copy, or unmaps a page.
//!
//! There is one writer, behind a lock. So a page has one write in flight at most, and whoever holds
//! the lock can read resident pages without faulting.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::WriteLog;
use super::cache::Cache;
use super::table::{Origin, Phase};
use super::wear::{Tick, Wear};
use crate::protocol::MAX_BATCH;
use crate::sys::Staging;
use crate::{Error, PAGE_SIZE, Page, PageBuf, PageSet, Result, page};

/// Pages written back at a time, and the size of the staging area.
pub(super) const BATCH: usize = 256;
pub(super) const SURVEY_PERIOD: Duration = Duration::from_millis(100);

pub(super) struct Writer {
    cache: Arc<Cache>,
    /// Not empty between calls only if a brick has failed.
    staging: Staging,
    buffer: Vec<PageBuf>,
    pub(super) log: Option<Box<dyn WriteLog>>,
    /// With what the log holds, this covers every resident page that differs from its stored copy.
    pub(super) dirty: PageSet,
    born: Instant,
}

pub(super) struct Survey {
    /// The resident pages that may differ from their stored copies, ascending.
    pub(super) dirty: Vec<(Page, Wear)>,
    /// Dirty marks that have outlived their pages.
    pub(super) gone: Vec<Page>,
}

/// Sends those of `pages` that differ from their stored copies, unless their segment is vacant. Returns
/// the bytes sent.
pub(super) fn store(cache: &Cache, pages: &[Page], contents: &[PageBuf]) -> Result<usize> {
    let digests = contents.iter().map(|contents| (contents, cache.digest(contents)));
    let mut writes: Vec<_> = pages.iter().copied().zip(digests).collect();
    writes.retain(|(page, _)| cache.lease.backs(*page));
    let mut state = cache.state.lock();
    writes.retain(|&(page, (_, digest))| state.table.begin_write(page, digest));
    drop(state);

    let sent = writes.iter().map(|&(page, (contents, digest))| (page, digest.and(Some(contents))));
    let bytes = cache.lease.write(sent.clone())?;
    cache.counters.written.add(sent.filter(|(_, contents)| contents.is_some()).count());
    let mut state = cache.state.lock();
    writes.iter().for_each(|&(page, (_, digest))| state.table.finish_write(page, digest));
    Ok(bytes)
}

impl Writer {
    pub(super) fn new(cache: Arc<Cache>) -> Result<Self> {
        Ok(Self {
            staging: Staging::new(cache.region.clone(), BATCH)?,
            buffer: vec![[0; PAGE_SIZE]; BATCH],
            log: None,
            dirty: PageSet::new(cache.region.pages()),
            born: Instant::now(),
            cache,
        })
    }

    pub(super) fn now(&self) -> Tick {
        let ticks = self.born.elapsed().as_millis() / SURVEY_PERIOD.as_millis();
        Tick::try_from(ticks % u128::from(Tick::MAX)).expect("it is in range")
    }

    pub(super) fn has_staged(&self) -> bool {
        !self.staging.contents().0.is_empty()
    }

    /// Ends the eviction of staged pages. They stay staged until their bricks acknowledge them.
    pub(super) fn settle(&mut self) -> Result<()> {
        if !self.has_staged() {
            return Ok(());
        }
        let (pages, contents) = self.staging.contents();
        store(&self.cache, pages, contents)?;
        self.cache.counters.evicted.add(pages.len());
        let mut state = self.cache.state.lock();
        pages.iter().for_each(|page| state.table.finish_eviction(*page));
        self.cache.announce(&mut state);
        drop(state);
        self.staging.clear();
        Ok(())
    }

    /// Evicts one batch if the cache is short of room. Returns whether any page left.
    pub(super) fn evict(&mut self) -> Result<bool> {
        self.settle()?;
        let mut victims = Vec::with_capacity(BATCH);
        let mut state = self.cache.state.lock();
        if state.wants_eviction() {
            victims.extend((0..state.batch()).map_while(|_| state.table.next_victim()));
        }
        drop(state);
        victims.sort_unstable();
        for run in page::runs(&victims) {
            self.staging.take(run, |pinned| {
                let mut state = self.cache.state.lock();
                state.table.abort_eviction(pinned);
                self.cache.announce(&mut state);
            });
        }
        let any = self.has_staged();
        self.settle().map(|()| any)
    }

    /// Finds the dirty pages.
    pub(super) fn survey(&mut self) -> Result<Survey> {
        self.settle()?;
        match &self.log {
            Some(log) => {
                log.collect(&mut self.dirty).map_err(Error::system("read the log of writes"))?
            }
            None => {
                self.cache.state.lock().table.resident().for_each(|page| self.dirty.set(page, true))
            }
        }
        let (marked, now): (Vec<_>, _) = (self.dirty.iter().collect(), self.now());
        let (mut resident, mut gone) = (Vec::new(), Vec::new());
        for chunk in marked.chunks(BATCH) {
            let mut state = self.cache.state.lock();
            for &page in chunk {
                match state.table.wear(page) {
                    Some(wear) => {
                        wear.found_dirty(now);
                        resident.push((page, *wear));
                    }
                    None => gone.push(page),
                }
            }
        }
        self.cache.counters.dirty.set(resident.len());
        Ok(Survey { dirty: resident, gone })
    }

    /// Has the log report the next write to each of `resident`, and clears the marks of `gone`.
    /// Both must come from a survey under this same lock.
    pub(super) fn rearm(&mut self, resident: &[Page], gone: &[Page]) -> Result<()> {
        if let Some(log) = self.log.as_ref().filter(|_| resident.len() + gone.len() > 0) {
            let mut pages = PageSet::new(self.cache.region.pages());
            resident.iter().chain(gone).for_each(|page| pages.set(*page, true));
            log.rearm(&pages).map_err(Error::system("reset the log of writes"))?;
        }
        for chunk in gone.chunks(BATCH) {
            let table = &self.cache.state.lock().table;
            // One that has come back since the survey may have been written before the reset. One
            // that is owed will differ from its stored copy without any write.
            let absent = |page: &&Page| {
                table.phase(**page).is_none() && table.origin(**page) != Origin::Source
            };
            chunk.iter().filter(absent).for_each(|page| self.dirty.set(*page, false));
        }
        Ok(())
    }

    /// Writes up to [`BATCH`] pages back, leaving them in the cache. Returns the bytes sent.
    ///
    /// A write that races the copy is in the log, so the page stays dirty.
    pub(super) fn clean(&mut self, pages: &[Page]) -> Result<usize> {
        self.settle()?;
        let state = self.cache.state.lock();
        let resident = |page: &Page| state.table.phase(*page) == Some(Phase::Resident);
        let pages: Vec<_> = pages.iter().copied().filter(resident).collect();
        drop(state);
        let copies = &mut self.buffer[..pages.len()];
        pages.iter().zip(&mut *copies).for_each(|(page, copy)| self.cache.region.read(*page, copy));
        let bytes = store(&self.cache, &pages, copies)?;

        let (now, mut state) = (self.now(), self.cache.state.lock());
        for page in pages {
            self.dirty.set(page, false);
            state.table.note_cleaned(page, now);
        }
        Ok(bytes)
    }

    /// Makes the pages of `ranges` zeros without telling any brick. Returns those that were stored.
    pub(super) fn forget(&mut self, ranges: &[Range<usize>]) -> Result<Vec<Page>> {
        self.settle()?;
        let mut stored = Vec::new();
        for pages in ranges {
            for start in pages.clone().step_by(BATCH) {
                let chunk = start..pages.end.min(start + BATCH);
                let mut state = self.cache.state.lock();
                let all = chunk.clone().map(Page::new);
                stored.extend(all.filter(|page| state.table.stored().contains(*page)));
                self.cache.redirect(&mut state, chunk, Origin::Zeros);
            }
        }
        Ok(stored)
    }

    /// Makes them zeros. If a brick fails, they are zeros all the same, but may take room there.
    pub(super) fn discard(&mut self, ranges: &[Range<usize>]) -> Result<()> {
        let stored = self.forget(ranges)?;
        // In parts, so that a brick that is busy with them is not taken for a late one.
        let mut parts = stored.chunks(page::SEGMENT_PAGES);
        parts.try_for_each(|part| self.cache.lease.discard(&Vec::from_iter(page::runs(part))))
    }

    /// Copies the pages from `first` on, wherever they are, and leaves the cache as it is.
    pub(super) fn read(&mut self, first: Page, contents: &mut [PageBuf]) -> Result<()> {
        self.settle()?;
        let (cache, end) = (&self.cache, first.index() + contents.len());
        let state = cache.state.lock();
        let absent = |page| state.table.phase(page) != Some(Phase::Resident);
        let places = (first.index()..end).map(Page::new);
        let places: Vec<_> =
            places.map(|page| (page, absent(page).then(|| state.table.origin(page)))).collect();
        drop(state);

        for group in places.chunk_by(|a, b| a.1 == b.1).flat_map(|run| run.chunks(MAX_BATCH)) {
            let pages: Vec<_> = group.iter().map(|(page, _)| *page).collect();
            let buffers = &mut contents[pages[0].index() - first.index()..][..pages.len()];
            match group[0].1 {
                Some(origin) => _ = cache.read(origin, &pages, buffers)?,
                None => pages
                    .iter()
                    .zip(buffers)
                    .for_each(|(page, copy)| cache.region.read(*page, copy)),
            }
        }
        Ok(())
    }
}
