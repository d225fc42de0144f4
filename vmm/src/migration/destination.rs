//! The destination's side of a migration. [`Destination::run`] lists the phases, and the methods
//! that follow it are in the same order.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use remote_mem::{Lease, PAGE_SIZE, PageRuns, Pager};
use vm_types::Phase;

use super::MigrationError;
use super::handover::{DestinationEvent, DestinationState};
use super::process::ProcessIdentity;
use super::progress::ResolveRestrictions;
use super::session::{DestinationLink, Session};
use super::wire::{FinalState, MAX_BATCH_PAGES, Message, ToDestination, ToSource, VmOffer};
use crate::checkpoint;
use crate::machine::Machine;
use crate::shared::OperationLock;
use crate::{Error, Overrides, Result, VmConfig};

const RETRY_DELAY: Duration = Duration::from_millis(20);
/// A source sends three lists to warm: its hot extents, its hot pages, and all that it has cached.
const MAX_WARMING_LISTS: usize = 3;

/// The thread that receives one migration.
pub(super) struct Destination<'a> {
    operation: &'a OperationLock,
    session: &'a Session,
    /// What to fetch from the bricks once the guest runs.
    deferred_warming: Vec<PageRuns>,
    warmed_bytes: usize,
    started: Instant,
}

/// The VM that is being received.
struct IncomingVm {
    /// The machine's pager. For RAM that is not paged, a pager that serves only the drain, if the
    /// host has userfaultfd.
    pager: Option<Arc<Pager>>,
    machine: Arc<Machine>,
    config: VmConfig,
    source: ProcessIdentity,
}

impl IncomingVm {
    /// Returns the pager, or a protocol error: the source has sent a message that needs one.
    fn pager(&self) -> Result<&Pager> {
        self.pager.as_deref().ok_or_else(ToDestination::unexpected)
    }
}

impl<'a> Destination<'a> {
    pub(super) fn new(operation: &'a OperationLock, session: &'a Session) -> Self {
        Self {
            operation,
            session,
            deferred_warming: Vec::new(),
            warmed_bytes: 0,
            started: Instant::now(),
        }
    }

    /// Receives the VM and installs it in this VMM. Returns the number of bytes fetched to warm the
    /// cache, or `None` if the migration fails.
    pub(super) fn run(
        mut self,
        mut link: DestinationLink,
        offer: VmOffer,
        overrides: &Overrides,
    ) -> Option<usize> {
        let progress = &self.session.progress;
        progress.interrupt_on_cancel(&link.stream);
        let vm = match self.prepare(&mut link, offer, overrides) {
            Ok(vm) => vm,
            Err(error) => return self.refuse(&link, error),
        };
        let taken_over = self.receive_rounds(&link, &vm).and_then(|mut state| {
            let checkpoints = std::mem::take(&mut state.checkpoints);
            Ok((self.take_over(&link, &vm, *state)?, checkpoints))
        });
        let (was_running, checkpoints) = match taken_over {
            Ok(taken_over) => taken_over,
            // Refuse before the machine is torn down: the guest may be paused at the source.
            Err(error) => return self.refuse(&link, error),
        };
        vm.machine.ram.arm_release();
        self.operation.install(vm.machine.clone(), vm.config.clone());
        let resumed = checkpoints
            .apply(&vm.machine, &self.operation.shared)
            .and_then(|()| vm.machine.acquire_and_run(was_running && !overrides.paused));
        self.session.report_running(link);
        let result = self.drain(&vm).and(resumed);
        progress.finish(&result);
        result.ok().map(|()| self.warmed_bytes)
    }

    /// Concedes the VM, and reports `error` to the user and to the source. Always returns `None`.
    fn refuse(&self, link: &DestinationLink, error: Error) -> Option<usize> {
        let error = self.session.progress.cancelled_or(error);
        let state = self.session.handle_event(DestinationEvent::Failure);
        assert!(!state.may_run(), "nothing fails after the commit");
        let refusal = ToSource::Refused(error.to_string());
        self.session.progress.finish(&Err(error));
        let _ = link.send(&refusal);
        None
    }

    /// Builds a paused machine from `offer`, and replies `Ready`.
    fn prepare(
        &self,
        link: &mut DestinationLink,
        offer: VmOffer,
        overrides: &Overrides,
    ) -> Result<IncomingVm> {
        let VmOffer { mut manifest, table, process: source, scheduled_file } = offer;
        let host = &self.operation.shared.host;
        // Single pages arrive and are dropped, which reserved huge pages do not allow.
        manifest.config.huge_pages = false;
        overrides.apply(&mut manifest.config)?;
        if table.is_some() != manifest.config.remote_memory.is_some() {
            return Err(ToDestination::malformed("remote memory and its segment table apart"));
        }
        let machine = Arc::new(Machine::rebuild(&manifest, table, true, host)?);
        if let Some((path, lease)) = scheduled_file.zip(machine.ram.lease()) {
            checkpoint::file::check_shared(&path, lease)?;
        }
        if !source.is_local() {
            machine.backends.disks().for_each(|disk| disk.invalidate_cache());
        }
        let drain_pager = || {
            Pager::local(machine.ram.region.clone(), host.settings.lease_settings())
                .ok()
                .map(Arc::new)
        };
        let pager = machine.ram.pager().cloned().or_else(drain_pager);
        self.session.set_pager(pager.clone());
        link.allow_page_lists(machine.ram.region.pages());
        link.send(&ToSource::Ready {
            process: ProcessIdentity::current(),
            takes_handoff: pager.is_some(),
        })?;
        Ok(IncomingVm { pager, machine, config: manifest.config, source })
    }

    /// Applies the source's changes to memory until it stops the guest, and returns the final
    /// state.
    fn receive_rounds(
        &mut self,
        link: &DestinationLink,
        vm: &IncomingVm,
    ) -> Result<Box<FinalState>> {
        let (region, progress) = (&vm.machine.ram.region, &self.session.progress);
        let mut buffer = vec![[0; PAGE_SIZE]; MAX_BATCH_PAGES];
        loop {
            progress.enter_phase(Phase::Warm)?;
            match link.receive()? {
                ToDestination::Stored(stored) => vm.pager()?.set_stored(stored)?,
                ToDestination::Update { changes, warm } => {
                    self.warmed_bytes += vm.pager()?.apply_changes(&changes)?;
                    self.warmed_bytes += vm.pager()?.warm(&warm.now)?;
                    // `now` is fetched again later, because some of it will change and be dropped.
                    self.defer_warming([warm.now, warm.later])?;
                    link.send(&ToSource::Updated)?;
                }
                ToDestination::Pages { written, zeroed } => {
                    let fit =
                        [&written, &zeroed].iter().all(|runs| runs.fits(region.private_pages()));
                    let pages = buffer
                        .get_mut(..written.count())
                        .filter(|_| fit && vm.machine.ram.pager().is_none());
                    let pages =
                        pages.ok_or_else(|| ToDestination::malformed("pages that do not fit"))?;
                    link.receive_payload(pages.as_flattened_mut())?;
                    for (page, contents) in written.pages().zip(&*pages) {
                        region.write(page, contents);
                    }
                    zeroed.ranges().for_each(|run| region.drop_pages(run));
                    progress.count_moved(size_of_val(pages));
                }
                ToDestination::Stopped(final_state) => return Ok(final_state),
                ToDestination::Cancel => return Err(MigrationError::Cancelled.into()),
                _ => return Err(ToDestination::unexpected()),
            }
        }
    }

    /// Remembers `lists` of pages, to fetch them once the guest runs.
    fn defer_warming(&mut self, lists: [PageRuns; 2]) -> Result<()> {
        self.deferred_warming.extend(lists.into_iter().filter(|pages| pages.count() > 0));
        if self.deferred_warming.len() > MAX_WARMING_LISTS {
            return Err(ToDestination::malformed("too many lists of pages to warm"));
        }
        Ok(())
    }

    /// Runs the blackout and the commit: restores the machine, waits for `Go`, wins the lease and
    /// locks the disks. Returns whether the guest was running at the source.
    fn take_over(
        &mut self,
        link: &DestinationLink,
        vm: &IncomingVm,
        final_state: FinalState,
    ) -> Result<bool> {
        let (session, ram) = (self.session, &vm.machine.ram);
        session.progress.enter_phase(Phase::Blackout)?;
        if let Some(changes) = final_state.changes {
            self.warmed_bytes += vm.pager()?.apply_changes(&changes)?;
            self.deferred_warming.insert(0, changes.stored().clone());
        }
        if final_state.pending.count() > 0 {
            ram.incomplete.store(ram.pager().is_none(), Ordering::SeqCst);
            vm.pager()?.set_pending(&final_state.pending)?;
        }
        // However wrong either host's date is, the state is no older than this migration.
        vm.machine.restore(&final_state.machine, self.started.elapsed())?;
        link.send(&ToSource::Restored)?;
        match link.receive()? {
            ToDestination::Go => session.progress.enter_phase(Phase::Commit)?,
            ToDestination::Cancel => return Err(MigrationError::Cancelled.into()),
            _ => return Err(ToDestination::unexpected()),
        }

        session.handle_event(DestinationEvent::Go { has_bricks: ram.lease().is_some() });
        if let Some(lease) = ram.lease() {
            // No brick can keep a rival from memory that it has mapped.
            let cannot_run = ram.direct_lease().map(|_| "the source may have changed its memory");
            self.bid(lease, ResolveRestrictions { cannot_run, ..ResolveRestrictions::default() });
        }
        self.lock_disks(&vm.machine)?;
        if !session.state().may_run() {
            return Err(MigrationError::Conceded.into());
        }
        if let Some(pager) = ram.pager() {
            pager.start_evicting();
        }
        Ok(final_state.was_running)
    }

    /// Bids at the deciding brick until it replies, the source asks for the result, or the operator
    /// decides.
    fn bid(&self, lease: &Lease, restrictions: ResolveRestrictions) {
        let bid = lease.epoch().successor();
        while self.session.state().may_bid() {
            match lease.acquire(bid) {
                Ok(true) => _ = self.session.handle_event(DestinationEvent::BidWon),
                Ok(false) => _ = self.session.handle_event(DestinationEvent::BidLost),
                Err(error) => {
                    let cause = format!("the VM stays paused until its owner is known: {error}");
                    let Some(run_here) =
                        self.session.progress.poll_resolution(&cause, restrictions)
                    else {
                        thread::sleep(RETRY_DELAY);
                        continue;
                    };
                    if self.session.handle_event(DestinationEvent::Resolved { run_here })
                        == DestinationState::Starting
                    {
                        lease.assume_won(bid);
                    }
                }
            }
        }
        self.session.progress.clear_doubt();
    }

    /// Locks the disks, after which the VM counts as running here. Retries after a failure, because
    /// this may be the only copy of the VM. A source that asks meanwhile gets the VM back.
    fn lock_disks(&self, machine: &Machine) -> Result<()> {
        let session = self.session;
        let mut result = Ok(());
        loop {
            let start_guard = session.start_lock.lock();
            if session.state() != DestinationState::Starting {
                session.progress.clear_doubt();
                return result;
            }
            result = machine.acquire_and_run(false);
            let Err(error) = &result else {
                session.handle_event(DestinationEvent::Started);
                continue;
            };
            machine.backends.unlock_disks();
            let cannot_run = Some("it starts by itself once its disks can be locked");
            let restrictions = ResolveRestrictions { cannot_run, ..ResolveRestrictions::default() };
            let resolution = session
                .progress
                .poll_resolution(&format!("the VM cannot start: {error}"), restrictions);
            if let Some(run_here) = resolution {
                session.handle_event(DestinationEvent::Resolved { run_here });
            }
            drop(start_guard);
            thread::sleep(RETRY_DELAY);
        }
    }

    /// Fetches the pending pages from the source, and then starts to warm the cache in the
    /// background. Fails if the source dies first.
    fn drain(&mut self, vm: &IncomingVm) -> Result<()> {
        self.session.progress.enter_phase(Phase::Drain)?;
        vm.machine.backends.announce();
        let Some(pager) = &vm.pager else { return Ok(()) };
        while let Err(error) = pager.drain() {
            if vm.source.is_known_dead() {
                let lost =
                    MigrationError::Lost("the source exited before it had handed all pages over");
                pager.mark_source_lost(lost.to_string());
                return Err(lost.into());
            }
            self.session.progress.report_waiting(format!("pages are still pending: {error}"));
            self.session.disconnect_source();
            thread::sleep(RETRY_DELAY);
        }
        if vm.machine.ram.pager().is_none() {
            // The pages that are still missing are zeros.
            pager.detach();
            vm.machine.ram.incomplete.store(false, Ordering::SeqCst);
            return Ok(());
        }
        // A page that cannot be fetched now is fetched when the guest faults on it.
        for pages in &self.deferred_warming {
            let _ = pager.warm_in_background(pages);
        }
        Ok(())
    }
}
