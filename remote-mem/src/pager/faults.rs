//! The fault threads, which read faults from the userfaultfd and fetch single pages.
//!
//! Each is an event loop that never waits for one fault while it could serve another. A fault that
//! cannot be served yet stays on the thread's list, and is tried again at every step.

use std::sync::Arc;
use std::time::Instant;
use std::{mem, slice};

use nix::poll::{PollFd, PollFlags, ppoll};
use parking_lot::MutexGuard;
use uffd::SpinWait;

use super::cache::{Cache, State, Unparked};
use super::evictor::Evictor;
use super::fetch_queue::FetchQueue;
use super::freeze::WriteFault;
use super::read_ahead::{self, ReadAheadPlan};
use super::table::{Phase, Unit};
use crate::Page;
use crate::page::ZEROS;
use crate::sys::Staging;

/// A thread with this many unserved faults reads no more, and leaves them queued in the kernel.
const MAX_WAITING_FAULTS: usize = 1024;
/// The most faults that one read from the userfaultfd returns.
const FAULTS_PER_READ: usize = 16;

/// A fault whose page is not resident yet.
struct WaitingFault {
    page: Page,
    started_at: Instant,
    /// Whether this is the first attempt to serve the fault. Read-ahead hears only of that one.
    is_new: bool,
    /// Whether the page was in local RAM all along. Such a fault is left out of the statistics.
    is_minor: bool,
    /// Whether a thread has faulted because the page is write-protected.
    is_protected: bool,
}

/// The state of one fault thread.
pub(super) struct FaultHandler<'a> {
    cache: &'a Cache,
    /// The thread's number among the pager's fault threads.
    thread_index: usize,
    waiting: Vec<WaitingFault>,
    /// One queue for each brick, and one for the source of a migration.
    queues: Vec<FetchQueue>,
    evictor: Evictor<'a>,
    /// The number of victims that this thread should unmap: one for each fill that it has started.
    unmaps_due: usize,
    /// Whether another fault is likely within moments, as it is after a single page.
    expects_faults: bool,
    /// Whether a fault must be tried again at once. A fill that this step has started may have ended
    /// already, for example, with its fault still unserved.
    must_not_block: bool,
}

impl<'a> FaultHandler<'a> {
    pub(super) fn new(cache: &'a Cache, thread_index: usize, staging: Staging) -> Self {
        Self {
            cache,
            thread_index,
            waiting: Vec::with_capacity(MAX_WAITING_FAULTS + FAULTS_PER_READ),
            queues: vec![FetchQueue::new(cache.source.clone(), thread_index)],
            evictor: Evictor::new(cache, staging),
            unmaps_due: 0,
            expects_faults: false,
            must_not_block: false,
        }
    }

    /// Serves faults until the pager stops.
    pub(super) fn run(mut self) {
        // This reads the host's limits, which the confinement below would hide.
        let mut spin_wait = SpinWait::new();
        confine::Role::FaultHandler.assume();
        while !self.cache.is_stopping() {
            let made_progress = self.step();
            if mem::take(&mut self.expects_faults) {
                spin_wait.reset();
            }
            if !made_progress && !spin_wait.spin() {
                self.block();
            }
        }
    }

    /// Returns this thread's bit in [`State::waiting_fault_threads`].
    fn thread_bit(&self) -> u32 {
        1 << self.thread_index
    }

    /// Returns whether this thread takes new faults. While pages are pending only the first thread
    /// does, because only that one has a link to the source of the migration.
    fn accepts_faults(&self) -> bool {
        self.waiting.len() < MAX_WAITING_FAULTS
            && (self.thread_index == 0 || !self.watch_pending_pages())
    }

    /// Returns whether any page is pending, and if so asks to be woken when that may have changed.
    fn watch_pending_pages(&self) -> bool {
        let mut state = self.cache.state.lock();
        let has_pending = state.table.counts().pending > 0;
        if has_pending {
            state.waiting_fault_threads |= self.thread_bit();
        }
        has_pending
    }

    /// Reads new faults, tries to serve all waiting ones, and maps pages that have arrived. If none
    /// of that makes progress, it unmaps a victim. Returns whether anything made progress.
    pub(super) fn step(&mut self) -> bool {
        let cache = self.cache;
        let already_waiting = self.waiting.len();
        if self.accepts_faults() {
            self.read_faults();
        }
        let mut made_progress = self.waiting.len() > already_waiting;
        if already_waiting == 0
            && let Some(first) = self.waiting.first()
        {
            cache.counters.stall.lock().begin(first.started_at);
        }

        let was_stalled = !self.waiting.is_empty();
        let mut waiting = mem::take(&mut self.waiting);
        waiting.retain_mut(|fault| {
            let is_served = self.try_serve(fault);
            if is_served && !fault.is_minor {
                cache.counters.record_fault(fault.page, fault.started_at);
            }
            made_progress |= is_served;
            !is_served
        });
        self.waiting = waiting;
        if was_stalled && self.waiting.is_empty() {
            cache.counters.stall.lock().end(Instant::now());
        }

        for queue in &mut self.queues {
            if queue.poll(cache) {
                self.expects_faults = true;
                made_progress = true;
            }
        }
        mem::take(&mut self.must_not_block) || made_progress || self.unmap_while_idle()
    }

    /// Adds the faults that the kernel has queued to the waiting ones.
    fn read_faults(&mut self) {
        self.cache.region.read_faults(|page, is_protected| {
            // A thread that is interrupted while it waits faults again.
            match self.waiting.iter_mut().find(|fault| fault.page == page) {
                Some(fault) => fault.is_protected |= is_protected,
                None => self.waiting.push(WaitingFault {
                    page,
                    started_at: Instant::now(),
                    is_new: true,
                    is_minor: false,
                    is_protected,
                }),
            }
        });
    }

    /// Unmaps one victim if any is due, and returns whether it did. If it cannot, the remaining
    /// ones are left to the evictors.
    fn unmap_while_idle(&mut self) -> bool {
        let has_unmapped = self.unmaps_due > 0 && self.evictor.try_unmap_one();
        self.unmaps_due = if has_unmapped { self.unmaps_due - 1 } else { 0 };
        has_unmapped
    }

    /// Does what can be done for `fault` without blocking, and returns whether its page is
    /// resident.
    fn try_serve(&mut self, fault: &mut WaitingFault) -> bool {
        let cache = self.cache;
        let page = fault.page;
        let mut state = cache.state.lock();
        let is_new = mem::take(&mut fault.is_new);
        let Some((unit, phase)) = state.table.lookup(page) else {
            return self.handle_miss(state, page, is_new);
        };
        fault.is_minor |= is_new && !matches!(phase, Phase::Queued | Phase::Filling);
        if phase == Phase::Resident {
            let needs_unprotecting = fault.is_protected && state.table.is_tracking_writes();
            drop(state);
            return !needs_unprotecting || self.allow_writes(page);
        }
        if let Unit::Extent(_) = unit {
            read_ahead::on_extent_fault(&mut state.table, page);
        }
        if phase == Phase::Parked {
            match state.unpark(unit, Some(page)) {
                Unparked::Extent(extent, frame) if !cache.frames.can_move() => {
                    state.map_queue.push_back((extent, frame));
                }
                unparked => {
                    drop(state);
                    // This wakes the faulting thread first, and then the fetchers, for any
                    // read-ahead that the fault has queued.
                    cache.map_parked(unparked);
                    return true;
                }
            }
        }
        state.waiting_fault_threads |= self.thread_bit();
        if is_new || phase == Phase::Parked {
            cache.unlock_and_wake_workers(state);
        }
        false
    }

    /// Lets a resident `page` that a checkpoint has protected be written, and returns whether it
    /// could.
    fn allow_writes(&mut self, page: Page) -> bool {
        let result = self.cache.allow_writes(page, self.thread_bit());
        self.must_not_block |= matches!(result, WriteFault::Retry);
        matches!(result, WriteFault::Served)
    }

    /// Starts to bring in the absent `page`, with whatever read-ahead adds to it. Returns whether
    /// the page is resident already, as a page of zeros can be.
    fn handle_miss(&mut self, mut state: MutexGuard<State>, page: Page, is_new: bool) -> bool {
        let cache = self.cache;
        let State { table, read_ahead, settings, .. } = &mut *state;
        let plan = if is_new && settings.prefetch {
            read_ahead.on_miss(table, page)
        } else {
            ReadAheadPlan::default()
        };
        let mut zero_pages = Vec::new();
        let is_started = self.start_fill(&mut state, page, true, &mut zero_pages);
        if is_started {
            for ahead in plan.pages.into_iter().filter(|page| page.index() < cache.region.pages()) {
                self.start_fill(&mut state, ahead, false, &mut zero_pages);
            }
            if plan.fill_extent {
                state.table.queue_fill(page.extent(), true, None);
            }
        } else {
            state.waiting_fault_threads |= self.thread_bit();
        }
        // Neither a fill nor a queued extent covers the page: it lacks either space or a link.
        let is_still_absent = state.table.lookup(page).is_none();
        drop(state);

        for queue in &mut self.queues {
            queue.send(cache);
        }
        for &zero_page in &zero_pages {
            let mut state =
                cache.map_fetched(zero_page, slice::from_ref(&ZEROS), zero_page == page);
            // This thread tries its faults again anyway, so it need not wake itself.
            state.waiting_fault_threads &= !self.thread_bit();
            cache.unlock_and_notify(state);
        }
        cache.unlock_and_wake_workers(cache.state.lock());
        if is_still_absent {
            self.refresh_links();
        }
        self.expects_faults |= is_started;
        self.must_not_block |= is_started;
        // Even a page of zeros may not be resident, because a discard may have cancelled its fill.
        zero_pages.first() == Some(&page)
            && matches!(cache.state.lock().table.lookup(page), Some((_, Phase::Resident)))
    }

    /// Starts to fill a single `page`, and returns whether it could: the page must be absent, and
    /// both the cache and the link must have space. A page of zeros is added to `zero_pages`, for
    /// the caller to map once it has unlocked the state.
    fn start_fill(
        &mut self,
        state: &mut State,
        page: Page,
        on_demand: bool,
        zero_pages: &mut Vec<Page>,
    ) -> bool {
        let is_started = match self.cache.locate(&state.table, page) {
            Some((connection, address)) => self
                .queues
                .iter_mut()
                .find(|queue| Arc::ptr_eq(&queue.connection, &connection))
                .is_some_and(|queue| queue.enqueue(&mut state.table, page, address, on_demand)),
            None => {
                let is_started = state.table.begin_fill(page);
                if is_started {
                    zero_pages.push(page);
                }
                is_started
            }
        };
        if is_started && self.cache.frames.can_move() {
            self.unmaps_due += 1;
        }
        is_started
    }

    /// Adds a queue for each new brick, picks up replaced links, and drops the queues of closed
    /// connections.
    fn refresh_links(&mut self) {
        self.cache.lease.for_each_connection(|connection| {
            let is_its_queue = |queue: &FetchQueue| Arc::ptr_eq(&queue.connection, connection);
            if !connection.is_closed() && !self.queues.iter().any(is_its_queue) {
                self.queues.push(FetchQueue::new(connection.clone(), self.thread_index));
            }
        });
        self.queues.retain_mut(|queue| queue.refresh_link(self.cache));
    }

    /// Blocks until there is a fault or a reply, the doorbell rings, or a fetch's deadline passes.
    /// The doorbell rings for another thread's progress, for a new link, and when the pager stops.
    fn block(&mut self) {
        let cache = self.cache;
        let now = Instant::now();
        let doorbell = cache.lease.doorbell();
        let fault_fd = self.accepts_faults().then(|| cache.region.fault_fd());
        let mut deadline = None::<Instant>;
        let link_fds = self.queues.iter_mut().filter_map(|queue| {
            let (queue_deadline, fd) = queue.next_event(cache, now)?;
            deadline = Some(deadline.map_or(queue_deadline, |other| other.min(queue_deadline)));
            fd
        });
        let fds = [doorbell.poll_fd(self.thread_index)].into_iter().chain(fault_fd).chain(link_fds);
        let mut poll_fds = Vec::from_iter(fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(now).into());
        let _ = ppoll(&mut poll_fds, timeout, None);
        let has_doorbell_rung = poll_fds[0].any() == Some(true);
        if has_doorbell_rung {
            doorbell.clear(self.thread_index);
            self.refresh_links();
        }
    }
}
