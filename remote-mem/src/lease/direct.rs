//! Direct access: a lease's segments as part of a region, with no pager between.

use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;

use super::Lease;
use crate::link::receive_file;
use crate::page::SEGMENT_PAGES;
use crate::protocol::{Answer, Opening};
use crate::{Error, Page, Region, Result};

fn pages_of(region: &Region, index: usize) -> Range<usize> {
    let start = region.private_pages() + index * SEGMENT_PAGES;
    start..region.pages().min(start + SEGMENT_PAGES)
}

impl Lease {
    /// Maps the segments over the pages of `region` from `first` on, which must be a multiple of
    /// 2 MiB. The bricks must be on this host.
    ///
    /// No brick can fence a mapping: stop using it before another process takes the lease over.
    pub fn map_into(&self, region: &mut Region, first: Page) -> Result<()> {
        if self.span() != region.pages().saturating_sub(first.index()).div_ceil(SEGMENT_PAGES) {
            return Err(Error::Invalid("the lease is not the size of the region"));
        }
        region.end_private_pages(first)?;
        self.map(region, 0..self.span())
    }

    /// Reserves and maps a segment of a lease that has been mapped into `region`.
    pub fn grow(&self, region: &Region, index: usize) -> Result<()> {
        if self.has(index) {
            return Ok(());
        }
        self.occupy(index)?;
        self.map(region, index..index + 1).inspect_err(|_| drop(self.vacate(index)))
    }

    /// Gives such a segment back. Private memory, all zeros, takes its place.
    pub fn shrink(&self, region: &Region, index: usize) -> Result<()> {
        region.share(pages_of(region, index), None)?;
        self.vacate(index)
    }

    fn map(&self, region: &Region, indices: Range<usize>) -> Result<()> {
        let ticket = self.table();
        let segments = || ticket.reserved().filter(|(index, _)| indices.contains(index));
        if segments().any(|(_, replicas)| replicas.len() != 1) {
            return Err(Error::Invalid("direct access takes one replica of each segment"));
        }
        for lender in &ticket.bricks {
            let lent: Vec<_> = segments().filter(|(_, it)| it[0].brick == lender.id).collect();
            if lent.is_empty() {
                continue;
            }
            let client = self.settings().client(&lender.url);
            let map = Opening::Map { brick: lender.id, lease: ticket.id, key: lender.key };
            let (Answer::Mapped(offsets), stream) = client.ask(&map)? else {
                return Err(client.confused());
            };
            let file =
                Arc::new(receive_file(stream.into_socket()).map_err(|error| client.wire(error))?);
            for (index, replicas) in lent {
                let offset = offsets.get(&replicas[0].segment).ok_or_else(|| client.confused())?;
                region.share(pages_of(region, index), Some((&file, *offset)))?;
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
        let pages = |(index, _)| index * SEGMENT_PAGES..(index + 1) * SEGMENT_PAGES;
        self.table().reserved().map(pages).try_for_each(|pages| self.write(&[], &[pages]).map(drop))
    }
}
