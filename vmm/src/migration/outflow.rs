//! How dirty pages leave the source: to their bricks, or for local RAM to the destination.

use remote_mem::{MigrationSource, PAGE_SIZE, Page, PageBuf, PageSet, Region, WriteLog, is_zero};

use super::peer::SourceLink;
use super::wire::{MAX_PAGES, ToDestination};
use crate::kvm::DirtyLog;
use crate::machine::Machine;
use crate::{Error, Result};

/// When it is dropped, the machine goes on as before.
pub(super) enum Outflow<'a> {
    Paged(MigrationSource<'a>),
    Local(Copier<'a>),
}

impl<'a> Outflow<'a> {
    /// Returns it, and the bytes that starting it sent.
    pub(super) fn start(machine: &'a Machine, link: &SourceLink) -> Result<(Self, usize)> {
        let Some(pager) = machine.ram.pager() else {
            return Ok((Self::Local(Copier::start(machine)?), 0));
        };
        let (source, stored) = pager.depart();
        Ok((Self::Paged(source), link.send(&ToDestination::Stored(stored))?))
    }

    /// The pages that the destination could not find elsewhere, ascending. Unless this is the
    /// `last` call, each is clean after [`Self::push`] until the guest writes it again.
    pub(super) fn dirty(&mut self, last: bool) -> Result<Vec<Page>> {
        match self {
            Self::Paged(source) => {
                if last {
                    source.freeze();
                }
                Ok(source.dirty(last)?)
            }
            Self::Local(copier) => {
                copier.dirty(last).map_err(Error::system("read the log of writes"))
            }
        }
    }

    /// Sends up to [`MAX_PAGES`] of them, and returns the bytes.
    pub(super) fn push(&mut self, pages: &[Page], link: &SourceLink) -> Result<usize> {
        match self {
            Self::Paged(source) => Ok(source.write_back(pages)?),
            Self::Local(copier) => copier.push(pages, link),
        }
    }

    pub(super) fn paged(&mut self) -> Option<&mut MigrationSource<'a>> {
        match self {
            Self::Paged(source) => Some(source),
            Self::Local(_) => None,
        }
    }
}

/// Local RAM is a cache of everything, all of it dirty. Direct memory is never sent.
pub(super) struct Copier<'a> {
    region: &'a Region,
    log: DirtyLog<'a>,
    dirty: PageSet,
    /// The pages that are not zeros at the destination.
    written: PageSet,
    buffer: Vec<PageBuf>,
}

impl<'a> Copier<'a> {
    fn start(machine: &'a Machine) -> Result<Self> {
        let (region, log) = (&*machine.ram.region, DirtyLog(&machine.vm, &machine.vcpus));
        let [dirty, written] = [(); 2].map(|()| PageSet::new(region.pages()));
        let mut copier =
            Self { region, log, dirty, written, buffer: vec![[0; PAGE_SIZE]; MAX_PAGES] };
        machine.vm.log_writes(region.private_pages() > 0)?;
        // Afterwards, so that a segment that is plugged meanwhile is either listed or logged.
        machine.supply.extents().iter().for_each(|it| copier.dirty.set_range(it.pages(), true));
        Ok(copier)
    }

    fn dirty(&mut self, last: bool) -> std::io::Result<Vec<Page>> {
        let direct = self.region.private_pages()..self.region.pages();
        if direct.start == 0 {
            return Ok(Vec::new());
        }
        self.log.collect(&mut self.dirty)?;
        self.dirty.set_range(direct, false);
        if !last {
            self.log.rearm(&self.dirty)?;
        }
        Ok(self.dirty.iter().collect())
    }

    fn push(&mut self, pages: &[Page], link: &SourceLink) -> Result<usize> {
        let (mut written, mut zeroed) = (Vec::new(), Vec::new());
        for &page in pages {
            let copy = &mut self.buffer[written.len()];
            self.region.read(page, copy);
            let zeros = is_zero(copy);
            if !zeros {
                written.push(page);
            } else if self.written.contains(page) {
                zeroed.push(page);
            }
            self.written.set(page, !zeros);
            self.dirty.set(page, false);
        }
        if written.is_empty() && zeroed.is_empty() {
            return Ok(0);
        }
        let contents = self.buffer[..written.len()].as_flattened();
        let [written, zeroed] = [written, zeroed].map(|pages| pages.into_iter().collect());
        link.send_with(&ToDestination::Pages { written, zeroed }, contents)
    }
}

impl Drop for Copier<'_> {
    fn drop(&mut self) {
        self.log.stop();
    }
}
