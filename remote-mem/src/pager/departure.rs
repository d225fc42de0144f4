//! The source's half of handing memory to another process.

use std::cell::Cell;
use std::io::BufReader;
use std::sync::Arc;

use parking_lot::MutexGuard;
use serde::{Deserialize, Serialize};

use super::Pager;
use super::writer::{BATCH, Survey};
use crate::lease::Charge;
use crate::net::{Stream, WireError};
use crate::protocol::{Address, Header, MAX_BATCH, code, send_pages};
use crate::{PAGE_SIZE, Page, PageSet, Region, Result, Runs, Ticket};

/// Pages that are no longer what the destination was last told. It drops its copies of them all.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Changes {
    /// These are on their bricks.
    pub(super) stored: Runs,
    /// These are zeros.
    pub(super) zeroed: Runs,
    /// The segment table, if that has changed too.
    pub(super) table: Option<Ticket>,
}

impl Changes {
    /// Those that are on their bricks.
    pub fn stored(&self) -> &Runs {
        &self.stored
    }
}

/// The pages that the destination will want first.
#[derive(Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HotPages {
    /// Those that are likely to stay as they are, and so can be fetched before the hand-over.
    pub steady: Runs,
    /// Those that are written again and again.
    pub rewritten: Runs,
}

/// A hand-over in progress. When it is dropped, the pager goes on as before.
pub struct Departure<'a> {
    pager: &'a Pager,
    /// The segment table that the destination was last told.
    told: Cell<Option<Arc<Ticket>>>,
}

impl Pager {
    /// Starts a hand-over. Returns it, and the pages that the bricks hold; all others are zeros,
    /// but for what [`Departure::changes`] and [`Departure::dirty`] tell.
    pub fn depart(&self) -> (Departure<'_>, PageSet) {
        self.lease().set_charge(Charge::Shedding);
        let _no_write_in_flight = self.writer.lock();
        let mut state = self.cache.state.lock();
        state.departing = true;
        state.table.swap_changes(Some(PageSet::new(self.cache.region.pages())));
        (Departure { pager: self, told: None.into() }, state.table.stored().clone())
    }
}

impl Departure<'_> {
    /// The resident pages that may differ from their stored copies, ascending. With `rearm`, each
    /// is no longer dirty once [`Self::write_back`] has had it, until it is written again.
    pub fn dirty(&self, rearm: bool) -> Result<Vec<Page>> {
        let mut writer = self.pager.writer.lock();
        let Survey { dirty, gone } = writer.survey()?;
        let dirty: Vec<_> = dirty.into_iter().map(|(page, _)| page).collect();
        if rearm {
            writer.rearm(&dirty, &gone)?;
        }
        Ok(dirty)
    }

    /// Brings the stored copies of `pages` up to date, and returns the bytes sent.
    pub fn write_back(&self, pages: &[Page]) -> Result<usize> {
        let clean = |batch| {
            let mut writer = self.pager.writer.lock();
            let bytes = writer.clean(batch);
            MutexGuard::unlock_fair(writer);
            bytes
        };
        pages.chunks(BATCH).map(clean).sum()
    }

    /// What has changed on the bricks since the last call, or since the start.
    pub fn changes(&self) -> Changes {
        let next = PageSet::new(self.pager.cache.region.pages());
        let _no_write_in_flight = self.pager.writer.lock();
        let table = &mut self.pager.cache.state.lock().table;
        let changed = table.swap_changes(Some(next)).expect("a departure notes changes");
        let (stored, zeroed): (Vec<_>, Vec<_>) =
            changed.iter().partition(|page| table.stored().contains(*page));
        let [stored, zeroed] = [stored, zeroed].map(|pages| pages.into_iter().collect());
        // Taken under the lock, so that it lists no replica that has missed one of these changes.
        let now = self.pager.lease().table();
        let is_known =
            self.told.replace(Some(now.clone())).is_some_and(|told| Arc::ptr_eq(&told, &now));
        Changes { stored, zeroed, table: (!is_known).then(|| (*now).clone()) }
    }

    /// The same, for the last time: from now on the segment table stays as it is.
    pub fn last_changes(&self) -> Changes {
        self.pager.lease().seal();
        self.changes()
    }

    /// The pages that have proved to be in use. If they are fewer than `at_least`, the most
    /// recently fetched ones make up the number.
    pub fn hot(&self, at_least: usize) -> HotPages {
        let empty = || PageSet::new(self.pager.cache.region.pages());
        let (mut steady, mut rewritten, mut count) = (empty(), empty(), 0);
        let table = &self.pager.cache.state.lock().table;
        for (page, is_rewritten) in table.hot() {
            if is_rewritten { &mut rewritten } else { &mut steady }.set(page, true);
            count += 1;
        }
        let recent = table.recent(at_least.saturating_sub(count));
        recent.filter(|page| !rewritten.contains(*page)).for_each(|page| steady.set(page, true));
        HotPages { steady: steady.iter().collect(), rewritten: rewritten.iter().collect() }
    }

    /// Stops eviction. Afterwards only [`Self::write_back`] changes anything on the bricks, and
    /// resident pages stay resident.
    pub fn freeze(&self) -> Result<()> {
        let mut writer = self.pager.writer.lock();
        writer.settle()?;
        self.pager.cache.state.lock().evicting = false;
        Ok(())
    }

    /// Stops the pager for good, because the lease has its new owner. Resident pages stay.
    pub fn complete(&self) {
        self.pager.lease().disconnect();
        self.pager.stop();
    }
}

impl Drop for Departure<'_> {
    fn drop(&mut self) {
        let mut state = self.pager.cache.state.lock();
        state.departing = false;
        state.table.swap_changes(None);
        drop(state);
        // Should the lease have a new owner, the bricks refuse whatever this leads to.
        self.pager.start_evicting();
    }
}

/// Answers a destination's requests for the pages of `region` that it is `owed`, until the
/// connection ends. `sent` is told the size of each answer.
pub fn serve_pages(
    stream: &Stream,
    region: &Region,
    owed: impl Fn(Page) -> bool,
    sent: impl Fn(usize),
) -> WireError {
    let mut input = BufReader::new(stream);
    let mut addresses = [Address(0); MAX_BATCH];
    let mut buffer = vec![[0; PAGE_SIZE]; MAX_BATCH];
    let mut answer = || {
        let request = Header::read(&mut input)?;
        let addresses = request.read_addresses(&mut input, &mut addresses)?;
        let allowed = |&Address(index): &Address| index < region.pages() && owed(Page::new(index));
        if !matches!(request.code, code::FETCH | code::READ) || !addresses.iter().all(allowed) {
            return Err(WireError::Malformed("a request for a page that is not owed".into()));
        }
        let pages = &mut buffer[..addresses.len()];
        addresses.iter().zip(&mut *pages).for_each(|(at, page)| region.read(Page::new(at.0), page));
        sent(send_pages(stream, &request, pages)? + size_of_val(&request) + size_of_val(addresses));
        Ok(())
    };
    loop {
        if let Err(error) = answer() {
            return error;
        }
    }
}
