//! The source's side of a migration. [`Source::migrate`] lists the phases, and the methods that
//! follow it are in the same order.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use remote_mem::{Epoch, Lease, MigrationSource, PAGE_SIZE, Page, PageRuns, PageSet};
use vm_types::{MigrationRequest, Mode, Phase};

use super::connector::{Connector, SourceLink};
use super::convergence::{Convergence, Decision, Round};
use super::handover::{SourceEvent, SourceState};
use super::process::ProcessIdentity;
use super::progress::{ResolveRestrictions, milliseconds};
use super::ram_sender::RamSender;
use super::wire::{
    FinalState, MAX_BATCH_PAGES, Message, Purpose, ToDestination, ToSource, VmOffer, WarmLists,
};
use super::{MigrationError, Progress};
use crate::kvm::{DirtyLog, Throttle};
use crate::machine::Machine;
use crate::shared::OperationLock;
use crate::{Error, Result, VmConfig};

/// A round without the dirty log is repeated if it took longer than this, because the guest may
/// have written much meanwhile.
const LONG_ROUND: Duration = Duration::from_millis(300);
const MAX_UNLOGGED_ROUNDS: usize = 2;
const RETRY_DELAY: Duration = Duration::from_millis(50);

/// Starts a thread that migrates `machine`, and holds `operation` until it has finished.
pub(crate) fn send(
    operation: OperationLock,
    machine: Arc<Machine>,
    config: VmConfig,
    request: MigrationRequest,
) -> Result<()> {
    let shared = operation.shared.clone();
    let progress = Progress::new(shared.host.observers.clone());
    progress.set_limits(request.max_blackout_ms, request.max_bandwidth);
    let (timeout, published) = (shared.host.settings.timeout, progress.clone());
    progress.notify_started();
    // Locked before the thread starts, so that the migration is recorded before it can end.
    let mut state = shared.state.lock();
    crate::spawn("migration", move || {
        let connector = Connector::new(
            request.destination.clone(),
            &operation.shared.host.settings,
            machine.ram.region.clone(),
            progress.clone(),
        );
        let source = Source {
            machine: &machine,
            progress: &progress,
            request,
            timeout,
            connector,
            destination: ProcessIdentity::default(),
            takes_handoff: false,
            state: SourceState::BeforeGo,
            stopped: None,
        };
        let hotplug_guard = machine.ram_pool.block_hotplug();
        source.run(&operation, config);
        drop(hotplug_guard);
        // Close the VM's taps and disks before the operation lock lets this VMM take another VM.
        drop(machine);
    })?;
    state.migration = Some(published);
    Ok(())
}

/// One outgoing migration.
struct Source<'a> {
    machine: &'a Machine,
    progress: &'a Progress,
    request: MigrationRequest,
    timeout: Duration,
    connector: Connector,
    destination: ProcessIdentity,
    /// Whether the destination can do post-copy.
    takes_handoff: bool,
    state: SourceState,
    /// When the guest was stopped, and whether it had been running.
    stopped: Option<(Instant, bool)>,
}

impl<'a> Source<'a> {
    /// Migrates the VM. Afterwards removes it from this VMM, or, if the source keeps it, undoes the
    /// blackout. Reports the result to the user and to the destination.
    fn run(mut self, operation: &OperationLock, config: VmConfig) {
        let mut link = None;
        let mut result =
            self.migrate(&mut link, config).map_err(|error| self.progress.cancelled_or(error));
        if !self.state.may_run() {
            operation.remove_machine();
        } else if let Some((_, was_running)) = self.stopped {
            result = self.machine.acquire_and_run(was_running).and(result);
            self.end_blackout();
        }
        self.progress.finish(&result);
        let _ = match (link, result) {
            (Some(link), Ok(())) => link.send(&ToDestination::Bye(self.progress.report())),
            (Some(link), Err(Error::Migration(MigrationError::Cancelled))) => {
                link.send(&ToDestination::Cancel)
            }
            _ => Ok(0),
        };
    }

    /// Runs the five phases. The control link is left in `link`, for the last message.
    fn migrate(&mut self, link: &mut Option<SourceLink>, config: VmConfig) -> Result<()> {
        self.machine.ram.wait_until_loaded()?;
        let control = link.insert(self.connector.control_link(Purpose::Offer, self.timeout)?);
        self.progress.interrupt_on_cancel(&control.stream);
        self.prepare(control, config)?;

        self.progress.enter_phase(Phase::Warm)?;
        let (mut sender, bytes) = RamSender::start(self.machine, control)?;
        self.progress.count_moved(bytes);
        self.warm(control, &mut sender)?;
        thread::scope(|scope| {
            let throttle = Throttle::start(scope, &self.machine.vcpus)?;
            self.converge(control, &mut sender, &throttle)?;
            if self.progress.is_handoff_requested()
                && self.takes_handoff
                && self.request.mode != Mode::Handoff
            {
                self.request.mode = Mode::Handoff;
                self.connector.start_page_servers(self.timeout)?;
            }
            self.progress.enter_phase(Phase::Blackout)?;
            self.stopped = Some((Instant::now(), self.machine.pause()));
            Result::Ok(())
        })?;
        self.blackout(control, &mut sender)?;

        self.progress.enter_phase(Phase::Commit)?;
        let committed = self.commit(link).inspect(|()| self.end_blackout());
        if !self.state.may_run() {
            // Also after a failure, or the pager would change the table of a VM that is not ours.
            if let Some(source) = sender.as_paged() {
                source.complete();
            }
        }
        committed?;

        self.progress.enter_phase(Phase::Drain)?;
        self.drain(link)
    }

    fn lease(&self) -> Option<&Lease> {
        self.machine.ram.lease()
    }

    /// How long to wait, while the guest is stopped, for a reply that takes the destination no
    /// work.
    fn reply_timeout(&self) -> Duration {
        self.timeout / 4
    }

    /// Sends `message` and returns the reply. A `Refused` reply becomes an error.
    fn exchange(&self, link: &SourceLink, message: &ToDestination) -> Result<ToSource> {
        // If the link has been closed, a refusal may say why.
        let sent = link.send(message).map(|bytes| self.progress.count_moved(bytes));
        let is_urgent = self.stopped.is_some() || sent.is_err();
        let reply = if is_urgent { link.receive_within(self.timeout) } else { link.receive() };
        match reply {
            Ok(ToSource::Refused(cause)) => Err(MigrationError::Refused(cause).into()),
            reply => sent.and(reply),
        }
    }

    /// Offers the VM, and waits until the destination has built its machine.
    fn prepare(&mut self, link: &SourceLink, config: VmConfig) -> Result<()> {
        let (manifest, table) =
            (self.machine.manifest(config), self.lease().map(Lease::export_table));
        let offer = ToDestination::Offer(Box::new(VmOffer {
            manifest,
            table,
            process: ProcessIdentity::current(),
            scheduled_file: self.machine.checkpoints.scheduled_file(),
        }));
        let ToSource::Ready { process, takes_handoff } = self.exchange(link, &offer)? else {
            return Err(ToSource::unexpected());
        };
        self.destination = process;
        self.takes_handoff = takes_handoff;
        match (self.request.mode, takes_handoff) {
            (Mode::Handoff, false) => Err(MigrationError::NoHandoff.into()),
            (Mode::Handoff, true) => self.connector.start_page_servers(self.timeout),
            _ => Ok(()),
        }
    }

    /// Whether the rounds must end at once, because the user has asked to switch to `handoff`.
    fn should_hand_off_now(&self) -> bool {
        self.takes_handoff && self.stopped.is_none() && self.progress.is_handoff_requested()
    }

    /// Sends `pages` in batches. Stops early if the user asks to switch to `handoff`.
    fn send_round(
        &self,
        link: &SourceLink,
        sender: &mut RamSender,
        pages: &[Page],
    ) -> Result<Round> {
        self.progress.update(|report| report.bytes_remaining = (pages.len() * PAGE_SIZE) as u64);
        let mut round = Round { bytes: 0, time: Duration::ZERO };
        let phase = if self.stopped.is_some() { Phase::Blackout } else { Phase::Warm };
        let mut rest = pages;
        while !rest.is_empty() {
            self.progress.enter_phase(phase)?;
            if self.should_hand_off_now() {
                if let Some(source) = sender.as_paged() {
                    source.abandon_round();
                }
                break;
            }
            // A batch ends at the edge of an extent, so that a whole one travels as one request.
            let boundary = rest
                .get(MAX_BATCH_PAGES)
                .map(|next| next.index() / MAX_BATCH_PAGES * MAX_BATCH_PAGES);
            let size = boundary.map_or(rest.len(), |boundary| {
                rest.partition_point(|page| page.index() < boundary)
            });
            let batch = rest.split_off(..size).expect("the batch is a part of the rest");
            let (start, bytes) = (Instant::now(), sender.send_pages(batch, link)?);
            round.bytes += bytes;
            round.time += start.elapsed();
            self.progress.count_delivered(bytes, batch.len() * PAGE_SIZE);
            if phase == Phase::Warm {
                self.progress.limit_bandwidth(start, bytes);
            }
        }
        Ok(round)
    }

    /// Writes paged RAM's extents back, has the destination fetch those in use, and then starts the
    /// dirty log. Until the log starts, the guest keeps its huge pages and its full speed.
    fn warm(&mut self, link: &SourceLink, sender: &mut RamSender<'a>) -> Result<()> {
        self.machine.sync_disks()?;
        let Some(source) = sender.as_paged() else { return Ok(()) };
        source.park_extents();
        let mut previous_bytes = usize::MAX;
        for round in 0..MAX_UNLOGGED_ROUNDS {
            let (start, source) = (Instant::now(), sender.as_paged().expect("it is paged"));
            let pages = source.cleanable_extents();
            let bytes = self.send_round(link, sender, &pages)?.bytes;
            let source = sender.as_paged().expect("it is paged");
            let now = if round == 0 { source.hot_extents() } else { PageRuns::default() };
            self.send_update(link, source, WarmLists { now, ..WarmLists::default() })?;
            if start.elapsed() < LONG_ROUND
                || bytes > std::mem::replace(&mut previous_bytes, bytes) / 2
            {
                break;
            }
        }
        let log = Box::new(DirtyLog(&self.machine.vm, &self.machine.vcpus));
        Ok(sender.as_paged().expect("it is paged").start_log(log)?)
    }

    /// Sends dirty pages in rounds while the guest runs, until [`Convergence`] says to stop it.
    fn converge(
        &self,
        link: &SourceLink,
        sender: &mut RamSender,
        throttle: &Throttle,
    ) -> Result<()> {
        let mut convergence = Convergence::new(self.request.mode == Mode::Auto);
        let mut is_first = true;
        loop {
            let dirty = sender.dirty_pages(false)?;
            let mut round = self.send_round(link, sender, &dirty)?;
            if let Some(source) = sender.as_paged() {
                let start = Instant::now();
                // Single pages are on their bricks only after the first round.
                let warm = std::mem::take(&mut is_first)
                    .then(|| WarmLists { now: source.hot_pages(), later: source.active_pages() });
                self.send_update(link, source, warm.unwrap_or_default())?;
                round.time += start.elapsed();
            }
            let limit = Duration::from_millis(self.progress.max_blackout_ms().into());
            match convergence.decide(round, limit) {
                _ if self.should_hand_off_now() => return self.machine.sync_disks(),
                Decision::Stop => return self.machine.sync_disks(),
                Decision::Continue(speed) if speed < 1.0 => {
                    throttle.set_speed(speed);
                    let percent = (100.0 * (1.0 - speed)).round();
                    self.progress.update(|report| report.throttle_percent = percent);
                }
                Decision::Continue(_) => {}
            }
        }
    }

    /// Tells the destination what has changed on the bricks and what to fetch, and waits for it.
    fn send_update(
        &self,
        link: &SourceLink,
        source: &mut MigrationSource,
        warm: WarmLists,
    ) -> Result<()> {
        match self.exchange(link, &ToDestination::Update { changes: source.changes(), warm })? {
            ToSource::Updated => Ok(()),
            _ => Err(ToSource::unexpected()),
        }
    }

    /// Sends the stopped guest's state and last dirty pages, and waits until the destination has
    /// restored the machine. In `handoff` the pages are only listed.
    fn blackout(&mut self, link: &SourceLink, sender: &mut RamSender) -> Result<()> {
        let (_, was_running) = self.stopped.expect("the guest has been stopped");
        // Saving waits for the last disk requests, which write to guest RAM, so it comes before the
        // last dirty pages are collected.
        let machine = self.machine.save()?;
        self.machine.sync_disks()?;
        let mut dirty = sender.dirty_pages(true)?;

        let mode = if self.request.mode == Mode::Handoff { Mode::Handoff } else { Mode::Flush };
        self.progress.update(|report| report.mode = Some(mode));
        if mode == Mode::Flush {
            self.send_round(link, sender, &std::mem::take(&mut dirty))?;
        } else if !dirty.is_empty() {
            if let Some(source) = sender.as_paged() {
                source.keep_mapped(&dirty);
            }
            let mut pending = PageSet::new(self.machine.ram.region.pages());
            dirty.iter().for_each(|page| pending.set(*page, true));
            self.connector.pending.get_or_init(|| pending);
            self.progress
                .update(|report| report.bytes_remaining = (dirty.len() * PAGE_SIZE) as u64);
        }

        let final_state = FinalState {
            machine,
            was_running,
            changes: sender.as_paged().map(MigrationSource::last_changes),
            pending: dirty.into_iter().collect(),
            checkpoints: self.machine.checkpoints.hand_over(self.machine),
        };
        match self.exchange(link, &ToDestination::Stopped(Box::new(final_state)))? {
            ToSource::Restored => Ok(()),
            _ => Err(ToSource::unexpected()),
        }
    }

    /// Reports the blackout's length, if the guest was running before it.
    fn end_blackout(&self) {
        if let Some((start, true)) = self.stopped {
            self.progress.update(|report| report.blackout_ms = milliseconds(start.elapsed()));
        }
    }

    /// Sends `Go`, and returns once it is settled which side has the VM, however long that takes.
    /// Succeeds only if the destination runs it.
    fn commit(&mut self, link: &mut Option<SourceLink>) -> Result<()> {
        if !self.machine.ram.disarm_release() {
            // The VMM is exiting, and has given the segments back.
            return Err(MigrationError::Cancelled.into());
        }
        self.machine.backends.unlock_disks();
        self.state = self.state.next(SourceEvent::Go);
        if let Some(link) = link {
            // A send that fails may still have arrived, so it is treated like a missing reply.
            let _ = link.send(&ToDestination::Go);
        }

        let bid = self.lease().map(|lease| lease.epoch().successor());
        let mut refusal = self.receive_verdict(link);
        while !self.state.is_settled() {
            *link = self.rejoin().ok();
            refusal = self.receive_verdict(link);
            self.settle_without_reply(bid);
        }
        self.progress.clear_doubt();
        match (self.state, self.lease().zip(bid)) {
            (SourceState::Aborted, Some((lease, _))) => lease.acquire_uncontested(),
            (SourceState::ResolvedToRun, Some((lease, bid))) => lease.assume_won(bid),
            _ => {}
        }
        if self.state.may_run() {
            self.machine.ram.arm_release();
        }
        Err(match (self.state, refusal) {
            (SourceState::Succeeded, _) => return Ok(()),
            (SourceState::Lost, _) => {
                MigrationError::Lost("the destination exited after it was told to take it")
            }
            (SourceState::ResolvedToRun, _) => MigrationError::ResolvedToRun,
            (SourceState::ResolvedToGiveUp, _) => MigrationError::ResolvedToGiveUp,
            (_, Some(cause)) => MigrationError::Refused(cause),
            (_, None) => MigrationError::TakenBack,
        }
        .into())
    }

    /// Waits for `Running` or `Refused`, and updates the state. Returns the cause of a refusal.
    /// Closes `link` if neither message arrives.
    fn receive_verdict(&mut self, link: &mut Option<SourceLink>) -> Option<String> {
        match link.as_ref()?.receive_within(self.reply_timeout()) {
            Ok(ToSource::Running) => self.state = self.state.next(SourceEvent::ReceivedRunning),
            Ok(ToSource::Refused(cause)) => {
                self.state = self.state.next(SourceEvent::ReceivedRefused);
                return Some(cause);
            }
            _ => *link = None,
        }
        None
    }

    /// Makes one attempt to settle the hand-over without the destination: bids at the deciding
    /// brick, and then looks for a decision by the operator. Does nothing if it is settled already.
    fn settle_without_reply(&mut self, bid: Option<Epoch>) {
        // Checked before the bid, because a destination that is alive may still concede.
        let is_dead = self.destination.is_known_dead();
        if let (Some(lease), Some(bid)) = (self.lease(), bid)
            && self.state.may_bid()
            && let Ok(won) = lease.acquire(bid)
        {
            let event = if won { SourceEvent::BidWon } else { SourceEvent::BidLost };
            self.state = self.state.next(event);
        }
        if is_dead {
            self.state = self.state.next(SourceEvent::DestinationDied);
        }
        // With direct access, bricks cannot fence the destination, so it may have written to the RAM.
        let may_be_modified =
            self.state == SourceState::Outbid || self.machine.ram.direct_lease().is_some();
        let restrictions = ResolveRestrictions {
            cannot_run: may_be_modified.then_some("the destination has its memory, and may have changed it"),
            cannot_give_up: self.connector.pending.get().filter(|_| !is_dead).map(|_| {
                "only this side has some of its pages; mend the link, or end this VMM to lose the VM"
            }),
        };
        let cause = match self.state {
            SourceState::Outbid => {
                "the destination owns the VM, and cannot be reached to confirm that it runs it"
            }
            SourceState::InDoubt if is_dead => {
                "the VM stays paused, because the destination has exited and may have run it first"
            }
            SourceState::InDoubt => {
                "the VM stays paused until the destination or its deciding brick tells who owns it"
            }
            _ => return,
        };
        match self.progress.poll_resolution(cause, restrictions) {
            Some(run_here) => self.state = self.state.next(SourceEvent::Resolved { run_here }),
            None => thread::sleep(RETRY_DELAY),
        }
    }

    /// Reconnects to the destination, with new page connections if pages are pending.
    fn rejoin(&mut self) -> Result<SourceLink> {
        if self.connector.pending.get().is_some() {
            // A destination that needs no pages any more takes no connections for them.
            let _ = self.connector.start_page_servers(self.reply_timeout());
        }
        self.connector.control_link(Purpose::Query, self.reply_timeout())
    }

    /// Waits for `Done`, while the page servers deliver the pending pages. If any pages were left
    /// pending, reconnects for as long as the destination may be alive.
    fn drain(&mut self, link: &mut Option<SourceLink>) -> Result<()> {
        loop {
            match link.as_ref().map(SourceLink::receive) {
                Some(Ok(ToSource::Running)) => self.progress.update(|report| report.error = None),
                Some(Ok(ToSource::Done { bytes })) => {
                    self.progress.count_moved(bytes);
                    return Ok(());
                }
                _ if self.connector.pending.get().is_none() => return Ok(()),
                _ if self.destination.is_known_dead() => {
                    return Err(
                        MigrationError::Lost("the destination exited while it ran the VM").into()
                    );
                }
                _ => {
                    self.progress.report_waiting(
                        "the destination still needs pages, and cannot be reached".into(),
                    );
                    *link = None;
                    thread::sleep(RETRY_DELAY);
                    *link = self.rejoin().ok();
                }
            }
        }
    }
}
