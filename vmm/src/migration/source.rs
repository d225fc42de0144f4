//! The source's phases, from top to bottom.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use remote_mem::{Departure, Epoch, Lease, PAGE_SIZE, Page, PageSet, Runs};

use super::handover::{SourceEvent, SourceState};
use super::outflow::Outflow;
use super::peer::{Peer, SourceLink};
use super::process::Process;
use super::progress::milliseconds;
use super::wire::{MAX_PAGES, Message, Offer, Purpose, Stopped, ToDestination, ToSource};
use super::{MigrationError, MigrationRequest, Mode, Phase, Progress};
use crate::machine::Machine;
use crate::monitor::Turn;
use crate::{Error, Result, VmConfig};

/// So few dirty pages are not worth another round.
const FEW_PAGES: usize = 64;
/// If fewer pages have proved to be hot, the most recent ones make up this number.
const WARM_PAGES: usize = 4096;
const RETRY: Duration = Duration::from_millis(50);

/// Starts to send `machine` in the background.
pub(crate) fn send(
    turn: Turn,
    machine: Arc<Machine>,
    config: VmConfig,
    request: MigrationRequest,
) -> Result<()> {
    let (core, progress) = (turn.0.clone(), Progress::new(turn.0.host.observers.clone()));
    progress.set_limits(request.max_blackout_ms, request.max_bandwidth);
    let (timeout, reported) = (core.host.settings.timeout, progress.clone());
    progress.announce();
    // Locked first, so that the thread's end cannot be overtaken by its start.
    let mut state = core.state.lock();
    crate::spawn("migration", move || {
        let peer = Peer::new(
            request.destination.clone(),
            &turn.0.host.settings,
            machine.ram.region.clone(),
            progress.clone(),
        );
        let source = Source {
            machine: &machine,
            progress: &progress,
            request,
            timeout,
            peer,
            destination: Process::default(),
            state: SourceState::Holding,
            stopped: None,
            page_time: Duration::ZERO,
        };
        let freeze = machine.supply.freeze();
        source.run(&turn, config);
        drop(freeze);
        // Its taps and disks are closed before this VMM can take another.
        drop(machine);
    })?;
    state.migration = Some(reported);
    Ok(())
}

struct Source<'a> {
    machine: &'a Machine,
    progress: &'a Progress,
    request: MigrationRequest,
    timeout: Duration,
    peer: Peer,
    destination: Process,
    state: SourceState,
    /// When the guest was stopped, and whether it had been running.
    stopped: Option<(Instant, bool)>,
    /// What a page took to send in the last round.
    page_time: Duration,
}

impl Source<'_> {
    fn run(mut self, turn: &Turn, config: VmConfig) {
        let mut link = None;
        let mut outcome =
            self.migrate(&mut link, config).map_err(|error| self.progress.explain(error));
        if !self.state.may_run() {
            turn.vacate();
        } else if let Some((_, was_running)) = self.stopped {
            outcome = self.machine.claim(was_running).and(outcome);
            self.end_blackout();
        }
        self.progress.finish(&outcome);
        let _ = match (link, outcome) {
            (Some(link), Ok(())) => link.send(&ToDestination::Bye(self.progress.report())),
            (Some(link), Err(Error::Migration(MigrationError::Cancelled))) => {
                link.send(&ToDestination::Cancel)
            }
            _ => Ok(0),
        };
    }

    fn migrate(&mut self, link: &mut Option<SourceLink>, config: VmConfig) -> Result<()> {
        let first = link.insert(self.peer.link(Purpose::Offer, self.timeout)?);
        self.progress.interrupt_on_cancel(&first.stream);
        self.prepare(first, config)?;

        self.progress.proceed(Phase::Warm)?;
        let (mut outflow, bytes) = Outflow::start(self.machine, first)?;
        self.progress.moved(bytes);
        self.warm(first, &mut outflow)?;

        self.progress.proceed(Phase::Blackout)?;
        self.blackout(first, &mut outflow)?;

        self.progress.proceed(Phase::Commit)?;
        self.commit(link)?;
        self.end_blackout();
        outflow.departure().into_iter().for_each(Departure::complete);

        self.progress.proceed(Phase::Drain)?;
        self.drain(link)
    }

    fn lease(&self) -> Option<&Lease> {
        self.machine.ram.lease()
    }

    /// How long to wait for an answer that takes no work, while the guest is stopped.
    fn patience(&self) -> Duration {
        self.timeout / 4
    }

    /// Sends `message`, and returns the answer unless that is a refusal.
    fn ask(&self, link: &SourceLink, message: &ToDestination) -> Result<ToSource> {
        // If the link has been closed, a refusal may say why.
        let sent = link.send(message).map(|bytes| self.progress.moved(bytes));
        let stopped = self.stopped.is_some() || sent.is_err();
        match if stopped { link.receive_within(self.timeout) } else { link.receive() } {
            Ok(ToSource::Refused(cause)) => Err(MigrationError::Refused(cause).into()),
            answer => sent.and(answer),
        }
    }

    fn prepare(&mut self, link: &SourceLink, config: VmConfig) -> Result<()> {
        let (manifest, ticket) = (self.machine.manifest(config), self.lease().map(Lease::ticket));
        let offer =
            ToDestination::Offer(Box::new(Offer { manifest, ticket, process: Process::current() }));
        let ToSource::Ready { process, takes_handoff } = self.ask(link, &offer)? else {
            return Err(ToSource::out_of_turn());
        };
        self.destination = process;
        match (self.request.mode, takes_handoff) {
            (Mode::Handoff, false) => return Err(MigrationError::NoHandoff.into()),
            (Mode::Flush, _) | (_, false) => self.request.mode = Mode::Flush,
            _ => self.peer.serve_pages(self.timeout)?,
        }
        Ok(())
    }

    /// Sends `pages` until `deadline`, and returns those that are left.
    fn push<'p>(
        &self,
        link: &SourceLink,
        outflow: &mut Outflow,
        mut pages: &'p [Page],
        deadline: Option<Instant>,
    ) -> Result<&'p [Page]> {
        self.progress.update(|report| report.bytes_remaining = (pages.len() * PAGE_SIZE) as u64);
        while !pages.is_empty() && deadline.is_none_or(|deadline| Instant::now() < deadline) {
            self.progress.proceed(if self.stopped.is_some() {
                Phase::Blackout
            } else {
                Phase::Warm
            })?;
            let batch;
            (batch, pages) = pages.split_at(pages.len().min(MAX_PAGES));
            let (start, bytes) = (Instant::now(), outflow.push(batch, link)?);
            self.progress.delivered(bytes, batch.len() * PAGE_SIZE);
            if self.stopped.is_none() {
                self.progress.pace(start, bytes);
            }
        }
        Ok(pages)
    }

    /// Sends dirty pages while the guest runs, for as long as that leaves markedly fewer.
    fn converge(&mut self, link: &SourceLink, outflow: &mut Outflow) -> Result<()> {
        let mut before = usize::MAX;
        loop {
            let (dirty, start) = (outflow.dirty(false)?, Instant::now());
            self.push(link, outflow, &dirty, None)?;
            if dirty.len() <= FEW_PAGES {
                return Ok(());
            }
            self.page_time = start.elapsed().div_f64(dirty.len() as f64);
            if dirty.len() > before / 4 * 3 {
                return Ok(());
            }
            before = dirty.len();
        }
    }

    fn warm(&mut self, link: &SourceLink, outflow: &mut Outflow) -> Result<()> {
        self.converge(link, outflow)?;
        self.machine.publish_disks()?;
        let Some(departure) = outflow.departure() else { return Ok(()) };
        let hot = departure.hot(WARM_PAGES);
        self.update(link, departure, hot.steady, Runs::default())?;

        self.converge(link, outflow)?;
        let departure = outflow.departure().expect("it had one before");
        self.update(link, departure, Runs::default(), departure.hot(0).rewritten)
    }

    fn update(
        &self,
        link: &SourceLink,
        departure: &Departure,
        warm_now: Runs,
        warm_later: Runs,
    ) -> Result<()> {
        match self.ask(
            link,
            &ToDestination::Update { changes: departure.changes(), warm_now, warm_later },
        )? {
            ToSource::Updated => Ok(()),
            _ => Err(ToSource::out_of_turn()),
        }
    }

    fn blackout(&mut self, link: &SourceLink, outflow: &mut Outflow) -> Result<()> {
        let mut owed = PageSet::new(self.machine.ram.region.pages());
        let start = Instant::now();
        let was_running = self.machine.pause();
        self.stopped = Some((start, was_running));
        self.machine.publish_disks()?;
        let machine = self.machine.save()?;
        let dirty = outflow.dirty(true)?;

        // A quarter of the time is kept for the restore and the commit.
        let deadline =
            start + Duration::from_millis(self.progress.max_blackout_ms().into()) / 4 * 3;
        let fits = Instant::now() + self.page_time.mul_f64(dirty.len() as f64) < deadline;
        let deadline = match self.request.mode {
            Mode::Flush => None,
            Mode::Auto if !was_running => None,
            Mode::Auto if fits => Some(deadline),
            Mode::Auto | Mode::Handoff => Some(start),
        };
        let left = self.push(link, outflow, &dirty, deadline)?;
        let handoff = !left.is_empty() || self.request.mode == Mode::Handoff;
        self.progress
            .update(|report| report.mode = Some(if handoff { Mode::Handoff } else { Mode::Flush }));
        if !left.is_empty() {
            left.iter().for_each(|page| owed.set(*page, true));
            self.peer.owed.get_or_init(|| owed);
        }

        let stopped = Stopped {
            machine,
            was_running,
            changes: outflow.departure().map(Departure::last_changes),
            owed: left.iter().copied().collect(),
        };
        match self.ask(link, &ToDestination::Stopped(Box::new(stopped)))? {
            ToSource::Restored => Ok(()),
            _ => Err(ToSource::out_of_turn()),
        }
    }

    fn end_blackout(&self) {
        if let Some((start, true)) = self.stopped {
            self.progress.update(|report| report.blackout_ms = milliseconds(start.elapsed()));
        }
    }

    /// Returns once it is settled who has the VM, however long that takes.
    fn commit(&mut self, link: &mut Option<SourceLink>) -> Result<()> {
        if !self.machine.ram.disown() {
            // The VMM is exiting, and has given the segments back.
            return Err(MigrationError::Cancelled.into());
        }
        self.machine.backends.disks().for_each(|disk| disk.unlock());
        self.state = self.state.after(SourceEvent::Go);
        let _ = link.as_ref().map(|link| link.send(&ToDestination::Go));

        let bid = self.lease().map(|lease| lease.epoch().successor());
        let mut refusal = self.hear_verdict(link);
        while !self.state.is_settled() {
            *link = self.rejoin().ok();
            refusal = self.hear_verdict(link);
            self.contest(bid);
        }
        if self.state == SourceState::Spared {
            self.lease().into_iter().for_each(Lease::take_conceded);
        }
        if self.state.may_run() {
            self.machine.ram.own();
        }
        Err(match (self.state, refusal) {
            (SourceState::Succeeded, _) => return Ok(()),
            (SourceState::Bereft, _) => {
                MigrationError::Lost("the destination exited after it was told to take it")
            }
            (_, Some(cause)) => MigrationError::Refused(cause),
            (_, None) => MigrationError::TakenBack,
        }
        .into())
    }

    /// Returns the cause, if the verdict is a refusal.
    fn hear_verdict(&mut self, link: &mut Option<SourceLink>) -> Option<String> {
        match link.as_ref()?.receive_within(self.patience()) {
            Ok(ToSource::Running) => self.state = self.state.after(SourceEvent::HeardRunning),
            Ok(ToSource::Refused(cause)) => {
                self.state = self.state.after(SourceEvent::HeardRefusal);
                return Some(cause);
            }
            _ => *link = None,
        }
        None
    }

    /// With no word from the destination, asks the deciding brick.
    fn contest(&mut self, bid: Option<Epoch>) {
        // Known first: a destination that is alive may still bid.
        let dead = self.destination.is_known_dead();
        let mut brick_may_answer = false;
        if let (Some(lease), Some(bid), true) = (self.lease(), bid, self.state.may_bid()) {
            match lease.claim(bid) {
                Ok(won) => {
                    self.state = self.state.after(if won {
                        SourceEvent::BidWon
                    } else {
                        SourceEvent::BidLost
                    })
                }
                Err(_) => brick_may_answer = !lease.is_undecidable(),
            }
        }
        if dead && !brick_may_answer {
            self.state = self.state.after(SourceEvent::NobodyLeftToAsk);
        }
        if !self.state.is_settled() {
            self.progress.waiting(match self.state {
                SourceState::Outbid => "the destination owns the VM, and cannot be reached to confirm that it runs it",
                _ => "the VM stays paused until the destination or its deciding brick tells who owns it",
            }.into());
            thread::sleep(RETRY);
        }
    }

    fn rejoin(&mut self) -> Result<SourceLink> {
        if self.peer.owed.get().is_some() {
            // A destination that needs no pages any more takes no connections for them.
            let _ = self.peer.serve_pages(self.patience());
        }
        self.peer.link(Purpose::Rejoin, self.patience())
    }

    fn drain(&mut self, link: &mut Option<SourceLink>) -> Result<()> {
        loop {
            match link.as_ref().map(SourceLink::receive) {
                Some(Ok(ToSource::Running)) => self.progress.update(|report| report.error = None),
                Some(Ok(ToSource::Done { bytes })) => {
                    self.progress.moved(bytes);
                    return Ok(());
                }
                _ if self.peer.owed.get().is_none() => return Ok(()),
                _ if self.destination.is_known_dead() => {
                    return Err(
                        MigrationError::Lost("the destination exited while it ran the VM").into()
                    );
                }
                _ => {
                    self.progress
                        .waiting("the destination still needs pages, and cannot be reached".into());
                    *link = None;
                    thread::sleep(RETRY);
                    *link = self.rejoin().ok();
                }
            }
        }
    }
}
