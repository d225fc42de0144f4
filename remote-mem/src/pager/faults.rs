//! The fault thread. It never evicts, allocates only for a new brick, and never waits for one fault
//! while it could serve another. A fault that cannot be served simply stays on its list.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, ppoll};

use super::cache::{Cache, State};
use super::lane::Lane;
use super::prefetch::{MAX_WINDOW, Prefetcher};
use super::table::Phase;
use crate::Page;
use crate::lease::MAX_BRICKS;
use crate::page::ZEROS;
use crate::patience::Patience;

/// Beyond so many, faults wait in the kernel.
const MAX_WAITING: usize = 1024;
const FAULTS_PER_READ: usize = 16;

pub(super) struct FaultHandler<'a> {
    cache: &'a Cache,
    /// Faults whose page is not resident yet, and when each was seen.
    waiting: Vec<(Page, Instant)>,
    lanes: Vec<Lane>,
    prefetcher: Prefetcher,
}

impl<'a> FaultHandler<'a> {
    pub(super) fn new(cache: &'a Cache) -> Self {
        Self {
            cache,
            waiting: Vec::with_capacity(MAX_WAITING + FAULTS_PER_READ),
            lanes: vec![Lane::new(cache.source.clone())],
            prefetcher: Prefetcher::default(),
        }
    }

    pub(super) fn run(mut self) {
        // It reads the host's limits, which the role would hide.
        let mut patience = Patience::new();
        confine::Role::Faults.assume();
        while !self.cache.is_stopping() {
            if self.step() {
                patience.worked();
            } else if !patience.spin() {
                self.block();
            }
        }
    }

    /// Does all that can be done now, and returns whether that was anything.
    pub(super) fn step(&mut self) -> bool {
        let before = self.waiting.len();
        if before < MAX_WAITING {
            self.cache.region.faults(|page| {
                // A thread that is interrupted while it waits faults again.
                if self.waiting.iter().all(|(waiting, _)| *waiting != page) {
                    self.waiting.push((page, Instant::now()));
                }
            });
        }
        let mut worked = self.waiting.len() > before;

        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.retain(|&(page, since)| {
            let served = self.serve(page);
            if served {
                self.cache.counters.fault_served(page, since);
                worked = true;
            }
            !served
        });
        self.waiting = waiting;
        self.lanes.iter_mut().fold(worked, |worked, lane| worked | lane.collect(self.cache))
    }

    /// Starts to fill `page` if it can, and returns whether the page is resident.
    fn serve(&mut self, page: Page) -> bool {
        let cache = self.cache;
        let mut state = cache.state.lock();
        if self.start(&mut state, page, true) {
            if state.settings.prefetch {
                self.guess(&mut state, page);
            }
            parking_lot::MutexGuard::unlocked(&mut state, || {
                self.lanes.iter_mut().for_each(|lane| lane.send(cache));
            });
        }
        let resident = state.table.phase(page) == Some(Phase::Resident);
        state.fault_waits |= !resident;
        if state.table.phase(page).is_none() {
            drop(state);
            self.refresh_links();
        }
        resident
    }

    fn start(&mut self, state: &mut State, page: Page, wanted: bool) -> bool {
        if state.table.phase(page).is_some() {
            return false;
        }
        if let Some((port, address)) = self.cache.locate(&state.table, page) {
            let lane = self.lanes.iter_mut().find(|lane| Arc::ptr_eq(&lane.port, &port));
            return lane
                .is_some_and(|lane| lane.enqueue(state, (page, address), wanted, Instant::now()));
        }
        let started = state.table.begin_fill(page);
        if started {
            self.cache.land(state, page, std::slice::from_ref(&ZEROS), wanted);
        }
        started
    }

    fn guess(&mut self, state: &mut State, missed: Page) {
        let limit = u8::try_from(state.batch()).map_or(MAX_WINDOW, |batch| batch.min(MAX_WINDOW));
        for page in self.prefetcher.miss(missed, limit) {
            if page.index() < self.cache.region.pages() {
                self.start(state, page, false);
            }
        }
    }

    fn refresh_links(&mut self) {
        self.cache.lease.each_port(|port| {
            if !port.is_closed() && !self.lanes.iter().any(|lane| Arc::ptr_eq(&lane.port, port)) {
                self.lanes.push(Lane::new(port.clone()));
            }
        });
        self.lanes.retain_mut(|lane| lane.refresh(self.cache));
    }

    /// Sleeps until there is a fault, a page, a free slot or a new link, or a deadline passes.
    fn block(&mut self) {
        let readable = |signal: BorrowedFd<'a>| PollFd::new(signal, PollFlags::POLLIN);
        let doorbell = self.cache.lease.doorbell();
        let mut signals: [_; MAX_BRICKS + 3] = std::array::from_fn(|_| readable(doorbell.as_fd()));
        let mut count = 1;
        let (now, mut deadline) = (Instant::now(), None::<Instant>);
        let faults = (self.waiting.len() < MAX_WAITING).then(|| self.cache.region.fault_signal());
        let lanes = self.lanes.iter_mut().filter_map(|lane| lane.awaited(self.cache, now));
        let lanes = lanes.filter_map(|(latest, signal)| {
            deadline = Some(deadline.map_or(latest, |earlier| earlier.min(latest)));
            signal
        });
        for signal in lanes.chain(faults) {
            signals[count] = PollFd::new(signal, PollFlags::POLLIN);
            count += 1;
        }
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(now).into());
        let _ = ppoll(&mut signals[..count], timeout, None);
        if signals[0].any() == Some(true) {
            let _ = doorbell.read();
            self.refresh_links();
        }
    }
}
