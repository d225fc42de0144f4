//! The two threads that connect a session to its primary: one receives and reconnects, and the other
//! releases, sends, and keeps the session alive.

use std::io::{BufReader, Write};
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::MutexGuard;

use super::SharedOutcome;
use super::cache::Buffers;
use super::channels::Channels;
use super::segment::{Primary, RETRY_DELAY};
use super::session::{Core, Phase, State, new_login};
use crate::link::Pacer;
use crate::protocol::HEARTBEAT_INTERVAL;
use crate::protocol::shared::{Changes, Event, MAX_REPLY_SIZE, Purpose, Request};
use crate::{BrickError, Error, Health};

/// A release that compares at most this many pages is quick enough for a vCPU to make, and gives no twin
/// up. That needs none of the system calls which a vCPU's thread may not make.
pub(super) const QUICK_RELEASE_PAGES: usize = 32;
/// While the outbox has at most this many pages, they fit in a socket's buffer, so sending cannot block.
pub(super) const QUICK_SEND_PAGES: usize = 3;
/// The number of twins after which a long release lets other threads in.
const TWINS_PER_TURN: usize = 32;

impl Core {
    /// Sends what is in the outbox, while it has at most `max_pages`, unless another thread is at it.
    pub(super) fn send(&self, state: &mut MutexGuard<State>, max_pages: usize) {
        while !state.is_sending
            && state.outbox.pages() <= max_pages
            && let Some(link) = state.link.clone()
            && let Some(frame) = state.outbox.next_unsent()
        {
            state.is_sending = true;
            if MutexGuard::unlocked(state, || (&*link).write_all(&frame)).is_err() {
                link.shutdown(Shutdown::Both);
            }
            state.is_sending = false;
        }
    }

    /// Publishes all writes so far, and submits the commands that have waited for that. Only one thread
    /// may make a release that is not quick.
    pub(super) fn release(&self, state: &mut MutexGuard<State>, may_settle: bool) {
        state.channels.begin_release();
        state.is_releasing = true;
        let twins = state.with_cache(|cache, _| cache.twins()).unwrap_or_default();
        for (index, first) in twins.into_iter().enumerate() {
            if may_settle && (index + 1).is_multiple_of(TWINS_PER_TURN) {
                self.send(state, usize::MAX);
                MutexGuard::bump(state);
            }
            state.with_cache(|cache, outbox| cache.publish(first, may_settle, outbox));
        }
        state.is_releasing = false;
        let State { channels, outbox, .. } = &mut **state;
        channels.end_release(outbox);
    }

    /// The body of the thread that releases and sends.
    pub(super) fn run_sender(self: &Arc<Self>) {
        let (mut state, mut next_heartbeat) = (self.state.lock(), Instant::now());
        while state.phase != Phase::Ended {
            let is_due = Instant::now() >= next_heartbeat;
            if is_due {
                next_heartbeat = Instant::now() + HEARTBEAT_INTERVAL;
                state.with_cache(|cache, outbox| cache.make_room(outbox, &mut Buffers::default()));
                if state.link.is_some() {
                    state.outbox.send_once(&Request::Heartbeat);
                }
            }
            // A program that takes no locks is heard from too, in time.
            let is_idle = is_due && state.channels.locks_held() == 0 && state.outbox.is_empty();
            if std::mem::take(&mut state.wants_release) || is_idle || state.channels.needs_release()
            {
                self.release(&mut state, true);
                state.outbox.submit_patches();
                state.releases += 1;
                self.progress.notify_all();
            }
            state.outbox.submit_patches();
            self.send(&mut state, usize::MAX);
            self.start_calls(&mut state);
            if !state.has_work() {
                self.work.wait_until(&mut state, next_heartbeat);
            }
        }
    }

    /// Starts a thread for each function that is ready to be run.
    fn start_calls(self: &Arc<Self>, state: &mut State) {
        while state.link.is_some()
            && let Some((channel, call)) = state.channels.calls.pop()
        {
            let (core, mut segment, login) = (self.clone(), state.segment.clone(), state.login);
            let run = move || {
                let outcome = match segment.compute_as(Some(login), &call, &core.settings) {
                    Ok(output) => SharedOutcome::Done(output),
                    Err(Error::Compute(compute::Error::ReadOnly)) => SharedOutcome::ReadOnly,
                    Err(error) if call.validate(segment.size).is_err() => {
                        SharedOutcome::Invalid(error.to_string())
                    }
                    Err(error) => SharedOutcome::Failed(error.to_string()),
                };
                core.finish_call(&mut core.state.lock(), channel, outcome);
            };
            if let Err(error) = crate::spawn("shared-compute", run) {
                self.finish_call(state, channel, SharedOutcome::Failed(error.to_string()));
            }
        }
    }

    fn finish_call(&self, state: &mut State, channel: u8, outcome: SharedOutcome) {
        state.with_channels(|channels, outbox| channels.on_computed(channel, outcome, outbox));
        self.after_change(state);
    }

    /// The body of the thread that connects and receives.
    pub(super) fn run_receiver(&self) {
        let mut state = self.state.lock();
        while state.phase != Phase::Ended {
            if state.phase != Phase::Active {
                self.progress.wait(&mut state);
                continue;
            }
            let (mut segment, login) = (state.segment.clone(), state.login);
            let result = MutexGuard::unlocked(&mut state, || {
                segment.try_primary(&Purpose::Session(login), &self.settings)
            });
            state.segment.learn(&segment.membership);
            match result {
                _ if state.login != login || state.phase != Phase::Active => {}
                Ok(primary) => self.receive(&mut state, primary),
                Err(Error::Refused { cause: BrickError::SessionLost, .. }) => {
                    self.on_session_lost(&mut state)
                }
                Err(Error::Refused { cause: BrickError::StaleEpoch, .. }) => {
                    state.phase = Phase::Inactive
                }
                Err(error) => {
                    let health = if matches!(error, Error::Shared(_)) {
                        Health::Lost
                    } else {
                        Health::Stalled
                    };
                    if state.health == Health::Healthy {
                        log::warn!(
                            "shared segment {} keeps its client waiting: {error}",
                            segment.id
                        );
                    }
                    state.health = health(error.to_string());
                    self.progress.notify_all();
                    MutexGuard::unlocked(&mut state, || std::thread::sleep(RETRY_DELAY));
                }
            }
        }
    }

    fn on_session_lost(&self, state: &mut State) {
        state.login = new_login(state.login.mapping);
        // The writes may belong to a lock or a doorbell that others have gone past, or may have landed and
        // been overwritten. Otherwise nothing is lost, and the new session goes on unnoticed.
        if state.channels.guards_writes() || state.outbox.may_have_landed() {
            log::warn!(
                "shared segment {} has taken this client's locks back, because it was silent",
                state.segment.id
            );
            state.outbox.clear();
            state.with_cache(|cache, _| cache.discard());
            state.with_channels(Channels::on_session_lost);
        }
        self.after_change(state);
        self.progress.notify_all();
    }

    /// Handles the events from `primary`, until the connection ends.
    fn receive(&self, state: &mut MutexGuard<State>, primary: Primary) {
        let link = Arc::new(primary.stream);
        state.login.is_resumed = true;
        if state.health != Health::Healthy {
            log::info!("shared segment {} is back", state.segment.id);
        }
        (state.link, state.primary) = (Some(link.clone()), Some(primary.member));
        (state.health, state.pacer) = (Health::Healthy, Pacer::new(primary.view.shaping));
        state.outbox.rewind();
        state.with_channels(|channels, outbox| channels.ask_again(outbox));
        // Nobody has kept track of the changes while there was no connection.
        let mut event =
            Event { acknowledged: 0, changes: Changes::All, notice: None, membership: None };
        let mut input = BufReader::with_capacity(64 << 10, &*link);
        let start = Instant::now();
        loop {
            self.handle(state, &event);
            match MutexGuard::unlocked(state, || net::receive(&mut input, MAX_REPLY_SIZE)) {
                Ok(next) if state.link.is_some() => event = next,
                _ => break,
            }
        }
        link.shutdown(Shutdown::Both);
        state.link = None;
        self.progress.notify_all();
        // A brick that is out of memory hangs up at once, again and again.
        MutexGuard::unlocked(state, || Pacer::wait_until(start + RETRY_DELAY));
    }

    fn handle(&self, state: &mut State, event: &Event) {
        event.membership.iter().for_each(|membership| state.segment.learn(membership));
        state.outbox.acknowledge(event.acknowledged);
        // The cache comes before the commands, which may be acquires.
        state.with_cache(|cache, outbox| cache.apply(&event.changes, outbox));
        state.with_channels(|channels, outbox| {
            channels.on_acknowledged(event.acknowledged);
            event.notice.into_iter().for_each(|notice| channels.on_notice(notice, outbox));
        });
        self.after_change(state);
        self.progress.notify_all();
    }
}
