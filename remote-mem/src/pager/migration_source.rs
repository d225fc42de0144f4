//! The source's side of handing memory to another process. `migration_destination` is the other side.
//!
//! The memory itself stays on the bricks. The source writes its dirty pages back in rounds, and
//! tells the destination which stored copies have changed, so that the destination can keep a warm
//! cache.

use std::io::{self, BufReader};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{iter, mem, thread};

use net::{Stream, WireError};
use serde::{Deserialize, Serialize};

use super::Pager;
use super::cache::{Cache, Role};
use super::evictor::park_extent;
use super::table::{CacheTable, Phase, Unit};
use crate::extent::{Extent, PageMask, batches, group_by_extent, pages_in};
use crate::lease::TableAccess;
use crate::protocol::{Header, MAX_TRANSFER_PAGES, code, send_pages};
use crate::{Error, PAGE_SIZE, Page, PageRuns, PageSet, Region, Result, SegmentTable};

/// The number of most recently admitted pages that count as hot, whatever else is known of them.
pub(super) const RECENT_PAGES: usize = 1024;
/// A parked extent gets at least this long to show that it is in use.
const HOT_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// Reading one byte of a log's bitmap takes about as long as digesting this many bytes.
const LOG_COST_RATIO: usize = 4;
/// The pause before a write-back that has failed is repeated.
const RETRY_DELAY: Duration = Duration::from_millis(5);

/// A log of the pages that have been written, such as KVM's dirty log. With one, a migration need
/// not digest every cached page to find the dirty ones.
pub trait WriteLog: Send {
    /// Starts to log all writes to the region.
    fn start(&self) -> io::Result<()>;

    /// Stops logging, because the migration has failed and the region stays in use.
    fn stop(&self);

    /// Adds to `written` every page that has been written since it was last reported. A page may be
    /// reported again and again until it is passed to [`Self::rearm`].
    fn collect(&self, written: &mut PageSet) -> io::Result<()>;

    /// Clears the log of the writes to `pages` that came before this call.
    fn rearm(&self, pages: &PageSet) -> io::Result<()>;
}

/// The pages whose stored copies have changed since a migration's destination was last told. Any
/// copies that the destination has cached of them are stale.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct PageChanges {
    /// The changed pages that are now on their bricks.
    pub(super) stored: PageRuns,
    /// The changed pages that are now zeros.
    pub(super) zeroed: PageRuns,
    /// The segment table, if that has changed too.
    pub(super) table: Option<SegmentTable>,
}

impl PageChanges {
    /// Returns the changed pages that are now on their bricks, as opposed to being zeros.
    pub fn stored(&self) -> &PageRuns {
        &self.stored
    }
}

/// A pager's outgoing migration, from [`Pager::begin_migration`].
///
/// The caller runs rounds of [`Self::dirty_pages`], [`Self::write_back`] and [`Self::changes`].
/// Once the memory is no longer written, it calls [`Self::stop_evicting`], runs a last round that ends
/// with [`Self::last_changes`], and calls [`Self::complete`] when the destination owns the lease.
/// If the migration is dropped before that, the pager resumes as the owner.
pub struct MigrationSource<'a> {
    pager: &'a Pager,
    /// The segment table that the destination was last sent.
    sent_table: Option<Arc<SegmentTable>>,
    log: Option<Box<dyn WriteLog + 'a>>,
    /// Whether the log covers every dirty page: it has been running since the last call of
    /// [`Self::dirty_pages`], and all that that call returned is written back.
    is_log_complete: bool,
}

/// Returns the pages that `select` picks from each cached extent, without empty masks. The state
/// lock is released after each extent, so that faults are served meanwhile.
pub(super) fn select_pages(
    cache: &Cache,
    select: impl Fn(&CacheTable, Extent) -> PageMask,
) -> Vec<(Extent, PageMask)> {
    let select_next = |after| {
        let state = cache.state.lock();
        let extent = state.table.cached_extents(after).next()?;
        Some((extent, select(&state.table, extent)))
    };
    iter::successors(select_next(None), |(last, _)| select_next(Some(*last)))
        .filter(|(_, mask)| !mask.is_empty())
        .collect()
}

/// Returns the cached extents that satisfy `predicate`, each with a full mask.
fn select_extents(
    cache: &Cache,
    predicate: impl Fn(&CacheTable, Extent) -> bool,
) -> Vec<(Extent, PageMask)> {
    let select = |table: &CacheTable, extent| {
        if predicate(table, extent) { PageMask::FULL } else { PageMask::EMPTY }
    };
    select_pages(cache, select)
}

/// Returns all cached pages that could differ from their stored copies.
fn select_maybe_dirty(cache: &Cache) -> Vec<(Extent, PageMask)> {
    select_pages(cache, |table, extent| table.maybe_dirty(extent, PageMask::FULL))
}

/// Returns whether `extent` is one unit that is mapped, or is being mapped.
fn is_mapped(table: &CacheTable, extent: Extent) -> bool {
    matches!(table.phase(Unit::Extent(extent)), Some(Phase::Resident | Phase::Mapping))
}

impl Pager {
    /// Starts to migrate the memory to another process. Returns the migration, and the set of pages
    /// that the bricks hold now, for the destination's [`Self::set_stored`].
    ///
    /// All other pages are zeros, except for those that [`MigrationSource::changes`] and
    /// [`MigrationSource::dirty_pages`] report later.
    pub fn begin_migration(&self) -> (MigrationSource<'_>, PageSet) {
        self.lease().set_table_access(TableAccess::NoAllocation);
        let _no_write_in_flight = self.cache.lock_exclusive();
        self.set_role(Role::MigrationSource);
        let mut state = self.cache.state.lock();
        state.table.take_changes(true);
        let source =
            MigrationSource { pager: self, sent_table: None, log: None, is_log_complete: false };
        (source, state.table.stored().clone())
    }
}

impl<'a> MigrationSource<'a> {
    fn cache(&self) -> &'a Cache {
        &self.pager.cache
    }

    /// Parks every whole extent. Those that come back are the ones in use, and the others need to
    /// be written only once and not examined again. Does nothing without `UFFDIO_MOVE`, where
    /// parking is expensive.
    pub fn park_extents(&self) {
        let cache = self.cache();
        if !cache.frames.can_move() {
            return;
        }
        for (extent, _) in select_extents(cache, is_mapped) {
            let _shared = cache.writeback_lock.read();
            if cache.state.lock().table.begin_park(Unit::Extent(extent)) {
                park_extent(cache, extent);
            }
        }
    }

    /// Returns, in ascending order, the pages of the whole extents that are worth writing back
    /// before a log is started.
    ///
    /// Single pages are left to the logged rounds: logging costs them no huge page, and cleaning
    /// them now would digest them twice.
    pub fn cleanable_extents(&self) -> Vec<Page> {
        pages_in(select_extents(self.cache(), CacheTable::is_worth_cleaning)).collect()
    }

    /// Starts `log`, for [`Self::dirty_pages`] to use. The log is dropped unused if so little is
    /// cached that digesting all of it is quicker than reading the log of a large region.
    pub fn start_log(&mut self, log: Box<dyn WriteLog + 'a>) -> Result<()> {
        let cache = self.cache();
        let maybe_dirty = select_maybe_dirty(cache);
        let pages: usize = maybe_dirty.iter().map(|(_, mask)| mask.count()).sum();
        // The log's bitmap has a byte for every 8 pages.
        let log_cost = LOG_COST_RATIO * cache.region.pages() / 8;
        if self.log.is_none() && pages * PAGE_SIZE > log_cost {
            log.start().map_err(Error::system("start the log of writes"))?;
            self.log = Some(log);
        }
        Ok(())
    }

    /// Returns the cached pages that may differ from their stored copies, in ascending order. Fails
    /// if the log does, or in the `last` call a brick.
    ///
    /// Unless this is the `last` call, the caller must pass all of them to [`Self::write_back`]
    /// before the next one, or else call [`Self::abandon_round`].
    pub fn dirty_pages(&mut self, last: bool) -> Result<Vec<Page>> {
        let cache = self.cache();
        // The destination does not inherit the list of failed discards, so they must succeed now.
        let retried = cache.lock_exclusive().retry_failed_discards();
        if last {
            retried?;
        }
        let Some(log) = &self.log else {
            let compare =
                |(extent, mask)| (extent, cache.lock_exclusive().find_dirty(extent, mask));
            return Ok(pages_in(select_maybe_dirty(cache).into_iter().map(compare)).collect());
        };
        let mut written = PageSet::new(cache.region.pages());
        log.collect(&mut written).map_err(Error::system("read the log of writes"))?;
        if !last {
            log.rearm(&written).map_err(Error::system("reset the log of writes"))?;
        }
        let was_log_complete = mem::replace(&mut self.is_log_complete, true);
        if !was_log_complete {
            return Ok(pages_in(select_maybe_dirty(cache)).collect());
        }
        // A page that has left the cache since it was written has been written back.
        let still_cached =
            |(extent, mask)| (extent, cache.state.lock().table.maybe_dirty(extent, mask));
        Ok(pages_in(group_by_extent(written.iter()).into_iter().map(still_cached)).collect())
    }

    /// Records that some of the pages that [`Self::dirty_pages`] last returned will not be written
    /// back, so that its next call does not rely on the log.
    pub fn abandon_round(&mut self) {
        self.is_log_complete = false;
    }

    /// Brings the stored copies of ascending `pages` up to date, and returns the number of bytes
    /// sent. Fails if a brick keeps failing for longer than a fail-over takes.
    pub fn write_back(&self, pages: &[Page]) -> Result<usize> {
        let mut bytes = 0;
        for batch in batches(&group_by_extent(pages.iter().copied())) {
            bytes += self.write_back_batch(batch)?;
        }
        Ok(bytes)
    }

    /// Writes one `batch` back, with retries: a link that broke long ago fails only now, and its
    /// keepalive thread replaces it within moments.
    fn write_back_batch(&self, batch: &[(Extent, PageMask)]) -> Result<usize> {
        let deadline = Instant::now() + self.pager.lease().settings().failover_timeout();
        loop {
            let mut exclusive = self.cache().lock_exclusive();
            let result = exclusive.clean(batch);
            exclusive.unlock_fair();
            if result.is_ok() || Instant::now() > deadline {
                return result;
            }
            thread::sleep(RETRY_DELAY);
        }
    }

    /// Returns what has changed on the bricks since the last call, or since the migration began.
    /// The destination passes the result to [`Pager::apply_changes`].
    pub fn changes(&mut self) -> PageChanges {
        let _no_write_in_flight = self.cache().lock_exclusive();
        let mut state = self.cache().state.lock();
        let changed = state.table.take_changes(true).into_iter();
        let changed = Vec::from_iter(
            changed.map(|(extent, mask)| (extent, mask, state.table.stored().mask(extent))),
        );
        drop(state);
        let stored = changed.iter().map(|&(extent, mask, stored)| (extent, mask & stored));
        let zeroed = changed.iter().map(|&(extent, mask, stored)| (extent, mask & !stored));
        let stored = pages_in(stored).collect();
        let zeroed = pages_in(zeroed).collect();
        // Taken with no write in flight, so that it lists no replica that has missed one of these.
        let table = self.pager.lease().table();
        let previous = self.sent_table.replace(table.clone());
        let is_already_sent = previous.is_some_and(|previous| Arc::ptr_eq(&previous, &table));
        PageChanges { stored, zeroed, table: (!is_already_sent).then(|| (*table).clone()) }
    }

    /// Like [`Self::changes`], for the last time: from now on the segment table stays as it is.
    pub fn last_changes(&mut self) -> PageChanges {
        self.pager.lease().freeze_table();
        self.changes()
    }

    /// Returns the pages of the extents that have been touched since [`Self::park_extents`]. It
    /// blocks for some milliseconds, until few more extents come back.
    ///
    /// If more extents are in use than the cache can hold, random accesses touch every one in time.
    /// Then only those count that are touched again within moments.
    pub fn hot_extents(&self) -> PageRuns {
        if self.cache().state.lock().table.is_oversubscribed() {
            self.park_extents();
        }
        let mut previous_count = 0;
        loop {
            thread::sleep(HOT_POLL_INTERVAL);
            let hot = select_extents(self.cache(), is_mapped);
            // Each comes back by a fault of its own, so a large hot set takes several intervals.
            if hot.len() <= previous_count + previous_count / 8 {
                return pages_in(hot).collect();
            }
            previous_count = hot.len();
        }
    }

    /// Returns the pages that are cached singly, and are known to be in use.
    pub fn hot_pages(&self) -> PageRuns {
        let hot = select_pages(self.cache(), |table, extent| table.hot_pages(extent, RECENT_PAGES));
        pages_in(hot).collect()
    }

    /// Returns all cached pages, except those that are known to be idle.
    pub fn active_pages(&self) -> PageRuns {
        pages_in(select_pages(self.cache(), CacheTable::active_pages)).collect()
    }

    /// Stops eviction. Afterwards only [`Self::write_back`] changes anything on the bricks, and
    /// mapped pages stay mapped.
    pub fn stop_evicting(&self) {
        let _no_write_in_flight = self.cache().lock_exclusive();
        self.pager.set_role(Role::Reader);
    }

    /// Maps those of ascending `pages` that are parked, so that [`serve_pages`] can read them once
    /// the pager has stopped. Call this after [`Self::stop_evicting`].
    pub fn keep_mapped(&self, pages: &[Page]) {
        let cache = self.cache();
        let _no_write_in_flight = cache.lock_exclusive();
        for (extent, mask) in group_by_extent(pages.iter().copied()) {
            let mut state = cache.state.lock();
            cache.unpark_pages(&mut state, extent, mask);
            cache.wait_for_mapping(&mut state, extent, mask);
            if state.table.phase(Unit::Extent(extent)) == Some(Phase::Parked) {
                let unparked = state.unpark(Unit::Extent(extent), None);
                drop(state);
                cache.map_parked(unparked);
            }
        }
    }

    /// Stops the pager for good, because the lease has its new owner. Mapped pages stay readable.
    pub fn complete(&self) {
        self.pager.lease().disconnect();
        self.pager.stop();
    }
}

impl Drop for MigrationSource<'_> {
    fn drop(&mut self) {
        self.cache().state.lock().table.take_changes(false);
        // Should the lease have a new owner, the bricks refuse whatever this leads to.
        self.pager.start_evicting();
        // This comes second, because it may wait for a thread that waits for an eviction.
        if let Some(log) = &self.log
            && !self.cache().is_stopping()
        {
            log.stop();
        }
    }
}

/// Serves a destination's requests on `stream` for the pages of `region` that satisfy `is_pending`.
/// `on_sent` is called with the bytes of each request and its reply.
///
/// Returns the error that ends the connection. A request for any other page is one.
pub fn serve_pages(
    stream: &Stream,
    region: &Region,
    is_pending: impl Fn(Page) -> bool,
    on_sent: impl Fn(usize),
) -> WireError {
    let mut input = BufReader::new(stream);
    let mut runs = Vec::new();
    let mut buffer = vec![[0; PAGE_SIZE]; MAX_TRANSFER_PAGES];
    let mut serve_request = || {
        let request = Header::read(&mut input)?;
        let count = request.read_runs(&mut input, &mut runs)?;
        let pages: Vec<_> = runs
            .iter()
            .flat_map(|run| run.first.0..run.first.0.saturating_add(run.pages))
            .take_while(|&index| index < region.pages() && is_pending(Page::new(index)))
            .map(Page::new)
            .collect();
        if !matches!(request.code, code::FETCH | code::READ) || pages.len() < count {
            return Err(WireError::Malformed("a request for a page that is not pending".into()));
        }
        for (page, copy) in pages.iter().zip(&mut buffer) {
            region.read(*page, copy);
        }
        let reply_size = send_pages(stream, &request, &buffer[..count])?;
        on_sent(reply_size + size_of_val(&request) + size_of_val(&runs[..]));
        Ok(())
    };
    loop {
        if let Err(error) = serve_request() {
            return error;
        }
    }
}
