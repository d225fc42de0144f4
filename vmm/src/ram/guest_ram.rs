//! The RAM of one machine, and the ownership of its lease.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use remote_mem::{Health, Lease, PAGE_SIZE, Page, PageBuf, Pager, Region, SegmentTable, is_zero};

use super::layout::Layout;
use super::remote::RemoteRam;
use super::trace::{self, Trace};
use crate::snapshot::LazyLoad;
use crate::{Access, ConfigError, Error, Result, Settings, VmConfig};

const CLEAR_RETRY_DELAY: Duration = Duration::from_millis(100);

/// A machine's RAM. Dropping it releases the lease, if this process owns the VM.
pub(crate) struct Ram {
    pub(crate) region: Arc<Region>,
    pub(crate) layout: Layout,
    /// `None` for local RAM.
    pub(crate) remote: Option<RemoteRam>,
    /// Whether this process is sure that the VM is its own. Only then does it free the segments.
    owned: AtomicBool,
    /// Whether private pages may be missing, because a migration or a snapshot has yet to deliver them.
    pub(crate) incomplete: Arc<AtomicBool>,
    /// The snapshot that fills the RAM while the guest runs.
    pub(crate) lazy_load: OnceLock<LazyLoad>,
    trace: Mutex<Option<Trace>>,
}

impl Ram {
    /// Allocates zeroed RAM for `config`. With a segment `table`, instead attaches to the RAM of a
    /// VM that another process still owns.
    pub(crate) fn new(
        config: &VmConfig,
        table: Option<SegmentTable>,
        settings: &Settings,
    ) -> Result<Self> {
        let layout = Layout::of(config);
        let mut region = Region::new(layout.region_size())?;
        let is_new = table.is_none();
        let ram = |region, remote| Self {
            region,
            remote,
            owned: is_new.into(),
            layout,
            incomplete: Arc::default(),
            lazy_load: OnceLock::new(),
            trace: None.into(),
        };
        let Some(remote_config) = &config.remote_memory else {
            if config.huge_pages {
                region
                    .back_with_hugetlb()
                    .map_err(|_| Error::NoHugePages(config.memory_mib / 2))?;
            } else if config.has_vhost_user() {
                region.back_with_memfd()?;
            }
            region.prefer_huge_pages();
            return Ok(ram(region.into(), None));
        };
        if remote_config.local_mib >= config.memory_mib {
            return Err(ConfigError::Direct("local_mib must be less than the VM's memory").into());
        }
        let local = layout.local;
        let mut settings = settings.lease_settings();
        settings.replicas = remote_config.replicas() as usize;
        settings.threads = config.vcpus as usize;
        let lease = match table {
            Some(table) => Lease::join(table, settings),
            None => {
                let (size, max_size) = (config.memory_size() - local, layout.region_size() - local);
                Lease::reserve_growable(&remote_config.bricks, size, max_size, settings)
            }
        }?;
        if remote_config.access == Access::Direct {
            let mapped = lease.map_into(&mut region, Page::new(local / PAGE_SIZE));
            let mapped = mapped.and_then(|()| {
                if config.has_vhost_user() { region.back_with_memfd() } else { Ok(()) }
            });
            region.prefer_huge_pages();
            // If the mapping has failed, dropping this gives a new lease back.
            let (region, lease) = (Arc::new(region), Arc::new(lease));
            let ram = ram(region.clone(), Some(RemoteRam::Direct(lease.clone())));
            if is_new {
                ram.arm_release();
            }
            return Ok(mapped
                .and_then(|()| lease.start_huge_page_collapse(&region))
                .map(|()| ram)?);
        }
        let region = Arc::new(region);
        let start_pager = if is_new { Pager::start } else { Pager::join };
        let pager = start_pager(
            region.clone(),
            lease,
            config.pager_settings().expect("the RAM is remote"),
        )?;
        Ok(ram(region, Some(RemoteRam::Paged(pager.into()))))
    }

    pub(crate) fn pager(&self) -> Option<&Arc<Pager>> {
        self.remote.as_ref()?.pager()
    }

    pub(crate) fn lease(&self) -> Option<&Lease> {
        self.remote.as_ref().map(RemoteRam::lease)
    }

    /// The lease, if the guest has direct access to it.
    pub(crate) fn direct_lease(&self) -> Option<&Lease> {
        self.lease().filter(|_| self.pager().is_none())
    }

    /// Returns whether this process is sure that the VM is its own.
    pub(crate) fn is_owned(&self) -> bool {
        self.owned.load(Ordering::SeqCst)
    }

    /// Stops this process from freeing the segments. Returns whether it owned them, which is true
    /// for only one of several concurrent callers.
    pub(crate) fn disarm_release(&self) -> bool {
        self.owned.swap(false, Ordering::SeqCst)
    }

    /// Makes this process responsible for freeing the segments.
    pub(crate) fn arm_release(&self) {
        self.owned.store(true, Ordering::SeqCst);
        if let Some(lease) = self.direct_lease() {
            lease.enable_resizing();
        }
    }

    /// Stops any trace, and frees the segments if this process owns them. A paged guest that still
    /// runs blocks at its next miss; one with direct access must have been stopped.
    pub(crate) fn release(&self) {
        if let Err(error) = self.stop_trace() {
            log::warn!("{error}");
        }
        if self.disarm_release()
            && let Some(lease) = self.lease()
            && let Err(error) = lease.release()
            && !lease.is_taken_over()
        {
            log::warn!("lease {} may be left as an orphan: {error}", lease.id());
        }
    }

    /// Waits until any snapshot that the VM is from has been read in full.
    pub(crate) fn wait_until_loaded(&self) -> Result<()> {
        self.lazy_load.get().map_or(Ok(()), LazyLoad::wait)
    }

    /// Fails if [`Self::clear`] could never finish.
    pub(crate) fn check_clearable(&self) -> Result<()> {
        self.wait_until_loaded()?;
        match self.remote.as_ref().map(|remote| (remote, remote.lease().health())) {
            _ if self.incomplete.load(Ordering::SeqCst) => {
                Err(Error::CannotRestart("its migration has not delivered all of its RAM".into()))
            }
            Some((_, Health::Lost(cause)) | (RemoteRam::Direct(_), Health::Stalled(cause))) => {
                Err(Error::CannotRestart(cause))
            }
            _ => Ok(()),
        }
    }

    /// Zeroes all RAM. Retries while a brick is unreachable, until `should_abort` returns true.
    pub(crate) fn clear(&self, should_abort: impl Fn() -> bool) -> Result<()> {
        let private = 0..self.region.private_pages();
        let clear = || match self.pager() {
            Some(pager) => pager.discard(private.clone()),
            None => {
                self.region.discard(private.clone());
                self.direct_lease().map_or(Ok(()), Lease::wipe)
            }
        };
        while let Err(error) = clear() {
            self.check_clearable()?;
            if should_abort() {
                return Err(error.into());
            }
            std::thread::sleep(CLEAR_RETRY_DELAY);
        }
        Ok(())
    }

    /// Copies RAM into `pages`, from page number `first` on, without disturbing the cache.
    pub(crate) fn read(&self, first: usize, pages: &mut [PageBuf]) -> Result<()> {
        match self.pager() {
            Some(pager) => pager.read(Page::new(first), pages)?,
            None => (first..)
                .zip(pages)
                .for_each(|(index, page)| self.region.read(Page::new(index), page)),
        }
        Ok(())
    }

    /// Copies `pages` into RAM, from page number `first` on. That RAM must never have been used.
    pub(crate) fn preload(&self, first: usize, pages: &[PageBuf]) -> Result<()> {
        match self.pager() {
            Some(pager) => pager.preload(Page::new(first), pages)?,
            None => {
                let pages = (first..).zip(pages).filter(|(_, page)| !is_zero(page));
                pages.for_each(|(index, page)| self.region.write(Page::new(index), page));
            }
        }
        Ok(())
    }

    /// Starts to record the faults of `pager` in a new file at `path`, in place of any earlier
    /// trace. Also fails if the earlier trace could not be written, but the new one is running
    /// then.
    pub(crate) fn start_trace(&self, pager: &Pager, path: &Path) -> Result<()> {
        let file = trace::create_file(path)?;
        let earlier = self.stop_trace();
        let (trace, sender) = Trace::start(file, path)?;
        *self.trace.lock() = Some(trace);
        pager.set_trace(Some(sender));
        earlier
    }

    /// Stops the trace, if there is one. Fails if any of it could not be written.
    pub(crate) fn stop_trace(&self) -> Result<()> {
        let Some(trace) = self.trace.lock().take() else { return Ok(()) };
        if let Some(pager) = self.pager() {
            pager.set_trace(None);
        }
        trace.finish()
    }
}

impl Drop for Ram {
    fn drop(&mut self) {
        // KVM cannot be torn down while its workers wait for pages. The vCPUs have ended by now.
        if let Some(pager) = self.pager() {
            pager.detach();
        }
        self.release();
    }
}
