//! Guest RAM, local or paged, and who owns its segments.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use remote_mem::{Health, Lease, PAGE_SIZE, Page, PageBuf, Pager, Region, Ticket, is_zero};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{RemoteMemory, Result, Settings, VmConfig};

pub(crate) struct Ram {
    pub(crate) region: Arc<Region>,
    /// `None` for local RAM.
    pub(crate) pager: Option<Arc<Pager>>,
    /// Whether this process is sure that the VM is its own. Only then does it free the segments.
    owned: AtomicBool,
}

impl Ram {
    /// RAM that is all zeros, or with a `ticket` the RAM of a VM that another process owns.
    pub(crate) fn new(
        config: &VmConfig,
        ticket: Option<Ticket>,
        settings: &Settings,
    ) -> Result<Self> {
        let (region, owned) =
            (Arc::new(Region::new(config.memory_size())?), ticket.is_none().into());
        let Some(remote) = &config.remote_memory else {
            region.prefer_huge_pages();
            return Ok(Self { region, pager: None, owned });
        };
        let (lease, paging) = (settings.for_lease(), remote.pager_settings());
        let pager = match ticket {
            Some(ticket) => Pager::join(region.clone(), Lease::join(ticket, lease)?, paging),
            None => Pager::start(
                region.clone(),
                Lease::reserve(&remote.bricks, config.memory_size(), lease)?,
                paging,
            ),
        };
        Ok(Self { region, pager: Some(pager?.into()), owned })
    }

    /// Returns whether it was owned, to one caller only.
    pub(crate) fn disown(&self) -> bool {
        self.owned.swap(false, Ordering::SeqCst)
    }

    pub(crate) fn own(&self) {
        self.owned.store(true, Ordering::SeqCst);
    }

    /// Gives the segments back, if they are ours. A guest that still runs waits at its next miss.
    pub(crate) fn release(&self) {
        if let (true, Some(pager)) = (self.disown(), &self.pager)
            && let Err(error) = pager.lease().release()
        {
            log::warn!("lease {} may be left as an orphan: {error}", pager.lease().id());
        }
    }

    /// Makes it all zeros, waiting for a brick that is out of reach as a guest would.
    pub(crate) fn clear(&self) {
        let all = 0..self.region.pages();
        let Some(pager) = &self.pager else { return self.region.drop_pages(all) };
        while pager.discard(all.clone()).is_err() {
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    /// Copies the pages from `first` on, without disturbing the cache.
    pub(crate) fn read(&self, first: usize, pages: &mut [PageBuf]) -> Result<()> {
        match &self.pager {
            Some(pager) => pager.read(Page::new(first), pages)?,
            None => (first..)
                .zip(pages)
                .for_each(|(index, page)| self.region.read(Page::new(index), page)),
        }
        Ok(())
    }

    /// Sets the pages from `first` on, which have not been used.
    pub(crate) fn preload(&self, first: usize, pages: &[PageBuf]) -> Result<()> {
        match &self.pager {
            Some(pager) => pager.preload(Page::new(first), pages)?,
            None => {
                let pages = (first..).zip(pages).filter(|(_, page)| !is_zero(page));
                pages.for_each(|(index, page)| self.region.write(Page::new(index), page));
            }
        }
        Ok(())
    }
}

impl Drop for Ram {
    fn drop(&mut self) {
        // KVM cannot be torn down while its workers wait for pages. The vCPUs have ended by now.
        self.pager.iter().for_each(|pager| pager.let_go());
        self.release();
    }
}

/// Whether a guest's pages can be had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MemoryState {
    /// All of them can.
    Healthy,
    /// Some cannot for now. The guest waits for them, and goes on when it can.
    Stalled,
    /// Some never will.
    Lost,
}

/// The pager's share of each fault, in microseconds: from seeing it until the page is mapped.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it")]
pub struct FaultTimes {
    pub mean: f64,
    pub p50: f64,
    pub p99: f64,
    pub max: f64,
}

/// How a VM's remote memory is faring. The counts start when the VM comes to this VMM.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct MemoryReport {
    /// Its settings.
    #[serde(flatten)]
    pub settings: RemoteMemory,
    /// Whether its pages can be had.
    pub state: MemoryState,
    /// If not, why.
    pub cause: Option<String>,
    /// What its bricks list it as.
    pub lease: Option<String>,
    /// Segments of 128 MiB that it holds.
    pub segments: usize,
    /// Guest RAM in this host's cache.
    pub resident_mib: usize,
    /// Of that, what differed from the bricks when background cleaning last looked.
    pub dirty_mib: usize,
    /// Guest RAM on the bricks.
    pub stored_mib: usize,
    /// Faults served.
    pub faults: u64,
    /// How long they took.
    pub fault_us: FaultTimes,
    /// Pages fetched for faults, prefetched ones included.
    pub pages_fetched: usize,
    /// Pages that have left the cache.
    pub pages_evicted: usize,
    /// Pages sent to bricks.
    pub pages_written: usize,
}

impl MemoryReport {
    /// Without a `pager`, the report of a VM that has not started.
    pub(crate) fn new(settings: RemoteMemory, pager: Option<&Pager>) -> Self {
        let (state, cause) = match pager.map(Pager::health) {
            Some(Health::Stalled(cause)) => (MemoryState::Stalled, Some(cause)),
            Some(Health::Lost(cause)) => (MemoryState::Lost, Some(cause)),
            _ => (MemoryState::Healthy, None),
        };
        let counted = pager.map(Pager::statistics).unwrap_or_default();
        let mib = |pages: usize| (pages * PAGE_SIZE).div_ceil(1 << 20);
        let times = [counted.fault_mean, counted.fault_p50, counted.fault_p99, counted.fault_max];
        let [mean, p50, p99, max] = times.map(|time| time.as_nanos() as f64 / 1e3);
        Self {
            settings,
            state,
            cause,
            lease: pager.map(|pager| pager.lease().id().to_string()),
            segments: pager.map_or(0, |pager| pager.lease().segments().len()),
            resident_mib: mib(counted.resident),
            dirty_mib: mib(counted.dirty),
            stored_mib: mib(counted.stored),
            faults: counted.faults,
            fault_us: FaultTimes { mean, p50, p99, max },
            pages_fetched: counted.fetched,
            pages_evicted: counted.evicted,
            pages_written: counted.written,
        }
    }
}
