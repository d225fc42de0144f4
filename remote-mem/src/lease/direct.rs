//! Direct access: a lease's segments as part of a region, with no pager between.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;

use super::Lease;
use crate::link::receive_file;
use crate::page::SEGMENT_PAGES;
use crate::protocol::{Answer, Opening};
use crate::{Error, Page, Region, Result};

impl Lease {
    /// Maps the segments over the pages of `region` from `first` on, which must be a multiple of
    /// 2 MiB. The bricks must be on this host.
    ///
    /// No brick can fence a mapping: stop using it before another process takes the lease over.
    pub fn map_into(&self, region: &mut Region, first: Page) -> Result<()> {
        let ticket = self.ticket();
        let pages = first.index()..region.pages();
        if ticket.segments.len() != pages.len().div_ceil(SEGMENT_PAGES)
            || ticket.segments.iter().any(|all| all.len() != 1)
        {
            return Err(Error::Invalid(
                "direct access takes one replica of each page of the region",
            ));
        }
        for lender in &ticket.bricks {
            let client = self.settings().client(&lender.url);
            let map = Opening::Map { brick: lender.id, lease: ticket.id, key: lender.key };
            let (Answer::Mapped(offsets), socket) = client.ask(&map)? else {
                return Err(client.confused());
            };
            let file = receive_file(socket).map_err(|error| client.wire(error))?;
            let starts = ticket.segments.iter().flatten().zip(pages.clone().step_by(SEGMENT_PAGES));
            for (replica, start) in starts.filter(|(replica, _)| replica.brick == lender.id) {
                let offset = offsets.get(&replica.segment).ok_or_else(|| client.confused())?;
                region.share(start..pages.end.min(start + SEGMENT_PAGES), &file, *offset)?;
            }
        }
        Ok(())
    }

    /// Turns the mapped memory of `region` into huge pages as it comes into use, in the background.
    /// Linux does that by itself for private memory, but as it is usually set up, not for shared.
    pub fn gather_huge_pages(&self, region: &Arc<Region>) -> Result<()> {
        let mut left: Vec<_> = region.shared_pieces().collect();
        let (region, roster) = (Arc::downgrade(region), self.roster.clone());
        let gather = move || {
            let mut pause = Duration::ZERO;
            while !left.is_empty() && !roster.is_disconnected() {
                thread::sleep(pause);
                let (start, mut collapsing) = (Instant::now(), Duration::ZERO);
                left.retain(|piece| {
                    let Some(region) = region.upgrade().filter(|_| !roster.is_disconnected())
                    else {
                        return false;
                    };
                    if !region.is_in_use(piece.clone()) {
                        return true;
                    }
                    let start = Instant::now();
                    let outcome = region.collapse(piece.clone());
                    collapsing += start.elapsed();
                    outcome == Err(Errno::EAGAIN)
                });
                // Looking takes a hundredth of a core at most.
                pause = Duration::from_millis(500).max((start.elapsed() - collapsing) * 100);
            }
        };
        crate::spawn("huge-pages", gather).map(drop)
    }

    /// Makes every page zeros. It is for a lease that is mapped; a pager has its own `discard`.
    pub fn wipe(&self) -> Result<()> {
        (0..self.segments()).try_for_each(|index| {
            let pages = (index * SEGMENT_PAGES..(index + 1) * SEGMENT_PAGES).map(Page::new);
            self.write(pages.map(|page| (page, None))).map(drop)
        })
    }
}
