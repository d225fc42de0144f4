//! The destination's half of handing memory to another process.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use super::table::Origin;
use super::{Changes, Pager, PagerSettings};
use crate::link::{BulkLink, Demand, Pacer, StreamLink};
use crate::net::Stream;
use crate::protocol::MAX_BATCH;
use crate::sys::Uffd;
use crate::{
    Error, Health, Lease, LeaseSettings, PAGE_SIZE, Page, PageSet, Region, Result, Runs, Shaping,
};

/// For fetches while the memory is in use. Small, because a fault on a page of the batch waits for
/// all of it: with 64, the mean fault is half as long again.
const DRAIN_BATCH: usize = 16;

impl Pager {
    /// A pager for a lease that another process still owns. It only reads, until
    /// [`Self::start_evicting`].
    pub fn join(region: Arc<Region>, lease: Lease, settings: PagerSettings) -> Result<Self> {
        Self::over_bricks(region, lease, settings, Uffd::open()?)
    }

    /// A pager with no bricks, for memory that is local but for what [`Self::owe`] is told. It
    /// leaves `region` alone until then.
    pub fn local(region: Arc<Region>, settings: LeaseSettings) -> Result<Self> {
        region.adopt(Uffd::open()?)?;
        let everything = PagerSettings { prefetch: false, ..PagerSettings::new(usize::MAX) };
        Self::launch(region, Lease::empty(settings)?, everything)
    }

    fn has_bricks(&self) -> bool {
        self.cache.lease.span() > 0
    }

    /// Takes the set that [`Self::depart`] returned, before any page is used.
    pub fn set_stored(&self, stored: PageSet) -> Result<()> {
        let table = &mut self.cache.state.lock().table;
        if stored.words().len() != table.stored().words().len()
            || table.used() > 0
            || !self.has_bricks()
        {
            return Err(Error::Invalid("the map of stored pages does not fit"));
        }
        table.set_stored(stored);
        Ok(())
    }

    fn redirect(&self, pages: &Runs, origin: Origin) -> Result<()> {
        let mut state = self.cache.state.lock();
        if !pages.fits(self.cache.region.private_pages()) || state.evicting {
            return Err(Error::Invalid("a change to pages that cannot change"));
        }
        pages.ranges().for_each(|run| self.cache.redirect(&mut state, run, origin));
        Ok(())
    }

    /// Takes note of the source's changes.
    pub fn apply(&self, changes: &Changes) -> Result<()> {
        if !self.has_bricks() {
            return Err(Error::Invalid("changes to bricks that there are not"));
        }
        changes.table.iter().try_for_each(|table| self.cache.lease.follow(table.clone()))?;
        self.redirect(&changes.stored, Origin::Brick)?;
        self.redirect(&changes.zeroed, Origin::Zeros)
    }

    /// Takes note that only the source has the current contents of `pages`.
    pub fn owe(&self, pages: &Runs) -> Result<()> {
        self.redirect(pages, Origin::Source)?;
        if self.has_bricks() {
            let dirty = &mut self.writer.lock().dirty;
            pages.ranges().for_each(|run| dirty.set_range(run, true));
        } else {
            // In this order, or the kernel could fill the holes to make a huge page.
            let no_let_go_meanwhile = self.cache.state.lock();
            if self.cache.is_stopping() {
                return Err(Error::Unavailable("the hand-over has been given up".into()));
            }
            self.cache.region.watch()?;
            drop(no_let_go_meanwhile);
            pages.ranges().for_each(|run| self.cache.region.drop_pages(run));
        }
        Ok(())
    }

    /// Gives the pager new connections on which the source runs [`super::serve_pages`]. It confirms
    /// that with one byte on `bulk`, ahead of any request.
    pub fn connect_source(&self, demand: Stream, bulk: Stream) -> Result<()> {
        let link = Box::new(StreamLink::new(demand).map_err(Error::system("use a socket"))?);
        let demand = Demand { link, pacer: Pacer::new(Shaping::default()) };
        self.cache.source.connect(demand, || {
            (&bulk).write_all(&[0]).map_err(Error::system("answer the source"))?;
            Ok(BulkLink::new(bulk, Shaping::default()))
        })
    }

    /// Takes note that the source will never deliver what it owes.
    pub fn lose_source(&self, cause: String) {
        self.cache.source.set_loss(Some(cause));
    }

    /// Fetches `pages` ahead of need, as far as they fit in half of the cache. Returns the bytes
    /// that came from bricks. Pages that are owed are left to [`Self::drain`].
    pub fn warm(&self, pages: &Runs) -> Result<usize> {
        if !pages.fits(self.cache.region.pages()) {
            return Err(Error::Invalid("hot pages beyond the end of memory"));
        }
        let (mut pages, mut bytes) = (pages.pages().peekable(), 0);
        let mut buffer = vec![[0; PAGE_SIZE]; MAX_BATCH];
        while pages.peek().is_some() {
            let state = self.cache.state.lock();
            if state.table.is_short_of(state.table.capacity() / 2) {
                break;
            }
            let stored = |page: &Page| state.table.origin(*page) == Origin::Brick;
            let size = if state.evicting { DRAIN_BATCH } else { MAX_BATCH };
            let batch: Vec<_> = pages.by_ref().take(size).filter(stored).collect();
            drop(state);
            bytes += self.cache.fetch(&batch, &mut buffer)?;
        }
        Ok(bytes)
    }

    /// Fetches all that the source owes. After an error it can be called again.
    pub fn drain(&self) -> Result<()> {
        let mut buffer = vec![[0; PAGE_SIZE]; DRAIN_BATCH];
        let mut first_pass = true;
        loop {
            let owed = self.cache.state.lock().table.owed().clone();
            let mut owed = owed.iter().peekable();
            if owed.peek().is_none() {
                return Ok(());
            }
            if !std::mem::take(&mut first_pass) {
                // What is left is in the fault thread's hands, or found no slot.
                self.cache
                    .relief
                    .wait_for(&mut self.cache.state.lock(), Duration::from_micros(200));
                if let Some(cause) = self.source_health().cause() {
                    return Err(Error::Unavailable(cause.to_owned()));
                }
            }
            while owed.peek().is_some() {
                let batch: Vec<_> = owed.by_ref().take(DRAIN_BATCH).collect();
                self.await_room(2 * DRAIN_BATCH);
                self.cache.fetch(&batch, &mut buffer)?;
            }
        }
    }

    /// Waits a little for the evictor, so that the drain leaves slots for faults.
    fn await_room(&self, slots: usize) {
        let mut state = self.cache.state.lock();
        let slots = slots.min(state.batch());
        self.cache.relief.wait_while_for(
            &mut state,
            |state| state.table.is_short_of(slots),
            Duration::from_millis(50),
        );
    }

    pub(super) fn source_health(&self) -> Health {
        let health = self.cache.source.health();
        let owed = || self.cache.state.lock().table.owed().iter().next().is_some();
        if health != Health::Healthy && owed() { health } else { Health::Healthy }
    }
}
