//! [`SharedSession`], a process's attachment to a shared segment.

use std::net::Shutdown;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use net::Stream;
use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use super::cache::Cache;
use super::channels::Channels;
use super::link::{QUICK_RELEASE_PAGES, QUICK_SEND_PAGES};
use super::outbox::Outbox;
use super::paging::{self, Fetcher};
use super::{Patch, SharedCommand, SharedOutcome, SharedSegment};
use crate::extent::{EXTENT_PAGES, EXTENT_SIZE};
use crate::identity::random;
use crate::link::{Doorbell, Pacer, receive_file};
use crate::protocol::shared::{Login, MappingId, Member, Membership, Purpose, Request, SessionId};
use crate::sys::Uffd;
use crate::{Error, Health, LeaseSettings, PAGE_SIZE, Region, Result, SHARED_CHANNELS, Shaping};

/// The most pages that [`SharedSession::write`] has on their way at once.
const MAX_WRITE_PAGES: usize = 4 * EXTENT_PAGES;

/// How a session reaches the bytes of its segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SharedAccess {
    /// Through a cache of at most this many bytes, and at least 1 MiB, with release consistency.
    Paged(usize),
    /// Through a mapping of the brick's own memory, which is coherent, and cannot be fenced.
    Direct,
    /// Only through [`SharedSession::write`].
    Unmapped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// The session does not connect, because another process may have it.
    Inactive,
    Active,
    Ended,
}

/// A session on its way to another process. Its fields' names are part of the migration protocol.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedSession {
    login: Login,
    membership: Membership,
    channels: Channels,
}

pub(super) fn new_login(mapping: Option<MappingId>) -> Login {
    Login { session: SessionId(random()), generation: 0, is_resumed: false, mapping }
}

/// What is under a session's lock. Nothing waits for a brick while it holds that.
pub(super) struct State {
    pub(super) segment: SharedSegment,
    pub(super) login: Login,
    pub(super) phase: Phase,
    /// Whether another process may have resumed the session, with the next generation.
    has_handed_over: bool,
    pub(super) link: Option<Arc<Stream>>,
    /// The replica that has last served the session. Pages are read only from there.
    pub(super) primary: Option<Member>,
    pub(super) health: Health,
    pub(super) pacer: Pacer,
    pub(super) channels: Channels,
    pub(super) outbox: Outbox,
    cache: Option<Cache>,
    pub(super) is_sending: bool,
    pub(super) is_releasing: bool,
    /// Asks the sender for a release.
    pub(super) wants_release: bool,
    /// The number of releases that the sender has made.
    pub(super) releases: u64,
    /// The number of pages that have been fetched.
    pub(super) fetched: u64,
}

impl State {
    /// Returns the cache of a paged session.
    pub(super) fn cache(&mut self) -> &mut Cache {
        self.cache.as_mut().expect("the session is paged")
    }

    /// Calls `change` with the cache, if there is one. While the session is fenced, its patches are dropped.
    pub(super) fn with_cache<T>(
        &mut self,
        change: impl FnOnce(&mut Cache, &mut Outbox) -> T,
    ) -> Option<T> {
        let result = change(self.cache.as_mut()?, &mut self.outbox);
        if self.channels.is_fenced() {
            self.outbox.clear();
        }
        Some(result)
    }

    /// Calls `change` with the channels. If that lifts the fence, the writes made behind it are dropped.
    pub(super) fn with_channels(&mut self, change: impl FnOnce(&mut Channels, &mut Outbox)) {
        let was_fenced = self.channels.is_fenced();
        change(&mut self.channels, &mut self.outbox);
        self.channels.start_deferred(self.segment.is_writable, &mut self.outbox);
        if was_fenced && !self.channels.is_fenced() {
            self.with_cache(|cache, _| cache.discard());
        }
    }

    /// Returns whether the sender has anything to do.
    pub(super) fn has_work(&self) -> bool {
        let can_send = self.outbox.has_unsent() && !self.is_sending;
        self.wants_release
            || self.channels.needs_release()
            || self.link.is_some() && (can_send || !self.channels.calls.is_empty())
    }
}

/// What a session's threads share.
pub(super) struct Core {
    pub(super) settings: LeaseSettings,
    pub(super) state: Mutex<State>,
    /// Wakes the sender.
    pub(super) work: Condvar,
    /// Is signalled after each event, and when the connection or the phase changes.
    pub(super) progress: Condvar,
    pub(super) extents_wanted: Condvar,
    completion: Condvar,
    on_completion: OnceLock<Box<dyn Fn(u32) + Send + Sync>>,
    /// Rings when the session ends.
    pub(super) ended: Doorbell,
}

impl Core {
    /// Wakes whoever has to act on a change of `state`.
    pub(super) fn after_change(&self, state: &mut State) {
        state.outbox.submit_patches();
        if state.has_work() {
            self.work.notify_one();
        }
        let completed = std::mem::take(&mut state.channels.completed);
        if completed != 0 {
            self.completion.notify_all();
            self.on_completion.get().inspect(|callback| callback(completed));
        }
    }

    /// Waits until `is_done`. Fails once the outbox has not shrunk for the length of the timeout.
    fn wait_until(
        &self,
        state: &mut MutexGuard<State>,
        is_done: impl Fn(&State) -> bool,
    ) -> Result<()> {
        let (mut deadline, mut pages) =
            (Instant::now() + self.settings.timeout, state.outbox.pages());
        while !is_done(state) {
            if self.progress.wait_until(state, deadline).timed_out() || Instant::now() > deadline {
                let cause =
                    state.health.cause().unwrap_or("the shared segment's brick does not answer");
                return Err(Error::Unavailable(cause.into()));
            }
            if state.outbox.pages() < std::mem::replace(&mut pages, state.outbox.pages()) {
                deadline = Instant::now() + self.settings.timeout;
            }
        }
        Ok(())
    }

    /// Publishes all writes so far, and waits until the bricks have them, and every command is settled.
    fn flush(&self, state: &mut MutexGuard<State>) -> Result<()> {
        // A release that has begun already may have missed a write.
        let wanted = state.releases + 1 + u64::from(state.is_releasing);
        state.wants_release = true;
        self.work.notify_one();
        self.wait_until(state, |state| {
            state.releases >= wanted && state.outbox.is_empty() && state.channels.is_settled()
        })
    }
}

/// A process's attachment to a shared segment: its view of the memory, and its locks.
///
/// The brick ends a session that has been silent for its timeout, and passes its locks on. Dropping the
/// session only makes it silent, and turns the pages that are not cached into zeros.
pub struct SharedSession {
    core: Arc<Core>,
    region: Option<Arc<Region>>,
}

impl SharedSession {
    /// Attaches to `segment`. Commands and page faults wait until [`Self::activate`].
    ///
    /// Fails if the segment cannot be reached, or does not allow the `access`.
    pub fn attach(
        segment: SharedSegment,
        access: SharedAccess,
        settings: LeaseSettings,
    ) -> Result<Self> {
        Self::attach_with(segment, access, settings, Uffd::open)
    }

    pub(super) fn attach_with(
        mut segment: SharedSegment,
        access: SharedAccess,
        settings: LeaseSettings,
        open_uffd: impl FnOnce() -> Result<Uffd>,
    ) -> Result<Self> {
        segment.validate()?;
        let mapping = (access == SharedAccess::Direct).then(|| MappingId(random()));
        let primary =
            segment.primary(&mapping.map_or(Purpose::Describe, Purpose::Map), &settings)?;
        let region = (access != SharedAccess::Unmapped)
            .then(|| Region::new(segment.size))
            .transpose()?
            .map(Arc::new);
        let mut cache = None;
        match (&region, access) {
            (Some(region), SharedAccess::Paged(size)) => {
                cache
                    .insert(Cache::new(region.clone(), open_uffd()?, segment.is_writable)?)
                    .set_capacity(size);
            }
            (Some(region), _) if primary.stream.is_plaintext() => {
                let file = receive_file(primary.stream.into_socket());
                region.map_file(
                    &file.map_err(Error::system("map a brick's memory"))?,
                    segment.is_writable,
                )?;
            }
            (Some(_), _) => return Err(Error::Invalid("direct access needs a unix: brick")),
            (None, _) => {}
        }
        let state = State {
            segment,
            login: new_login(mapping),
            phase: Phase::Inactive,
            has_handed_over: false,
            link: None,
            primary: None,
            health: Health::Healthy,
            pacer: Pacer::new(Shaping::default()),
            channels: Channels::default(),
            outbox: Outbox::default(),
            cache,
            is_sending: false,
            is_releasing: false,
            wants_release: false,
            releases: 0,
            fetched: 0,
        };
        let ended = Doorbell::new(paging::THREADS).map_err(Error::system("create an eventfd"))?;
        let (work, progress, extents_wanted, completion, on_completion) = Default::default();
        let core = Core {
            settings,
            state: state.into(),
            work,
            progress,
            extents_wanted,
            completion,
            on_completion,
            ended,
        };
        let session = Self { core: core.into(), region };
        let (sender, receiver) = (session.core.clone(), session.core.clone());
        crate::spawn("shared-sender", move || sender.run_sender())?;
        crate::spawn("shared-receiver", move || receiver.run_receiver())?;
        if let (Some(region), SharedAccess::Paged(_)) = (&session.region, access) {
            Fetcher::start(&session.core, region)?;
        }
        Ok(session)
    }

    /// Returns the memory, unless the access is [`SharedAccess::Unmapped`]. Without the key for writing,
    /// it must not be written.
    pub fn region(&self) -> Option<&Arc<Region>> {
        self.region.as_ref()
    }

    /// Has `callback` called with a bit for each channel whose command has ended. It must not block, or
    /// use the session. Only the first callback is kept.
    pub fn on_completion(&self, callback: impl Fn(u32) + Send + Sync + 'static) {
        self.core.on_completion.get_or_init(|| Box::new(callback));
    }

    /// Connects the session in the background. After [`Self::hand_over`], this takes it back.
    pub fn activate(&self) {
        let mut state = self.core.state.lock();
        if std::mem::take(&mut state.has_handed_over) {
            state.login.generation = state.login.generation.saturating_add(2);
            state.link.take().inspect(|link| link.shutdown(Shutdown::Both));
        }
        if state.phase == Phase::Inactive {
            state.phase = Phase::Active;
            self.core.progress.notify_all();
        }
    }

    /// Begins `command` on `channel`, which is below [`SHARED_CHANNELS`]. It never waits for a brick.
    pub fn start(&self, channel: u8, command: SharedCommand) {
        let (core, mut state) = (&self.core, self.core.state.lock());
        let can_write = state.segment.is_writable;
        state.with_channels(|channels, outbox| channels.start(channel, command, can_write, outbox));
        // Waking another thread for this would take longer than doing it.
        let is_quick =
            state.cache.as_ref().is_none_or(|cache| cache.twin_pages() <= QUICK_RELEASE_PAGES);
        if is_quick && !state.is_releasing && state.channels.needs_release() {
            core.release(&mut state, false);
        }
        core.send(&mut state, QUICK_SEND_PAGES);
        core.after_change(&mut state);
    }

    /// Makes [`SharedOutcome::Invalid`] the outcome of `channel`, unless that is busy.
    pub fn refuse(&self, channel: u8, cause: String) {
        self.core.state.lock().channels.refuse(channel, SharedOutcome::Invalid(cause));
    }

    /// Returns how the last command on `channel` has ended, or `None` if it still runs after `timeout`.
    pub fn outcome(&self, channel: u8, timeout: Duration) -> Option<SharedOutcome> {
        let mut state = self.core.state.lock();
        self.core.completion.wait_while_for(
            &mut state,
            |state| state.channels.outcome(channel).is_none(),
            timeout,
        );
        state.channels.outcome(channel).cloned()
    }

    /// Gives up all locks as a holder that has died, for a guest that reboots.
    pub fn abandon_all(&self) {
        (0..SHARED_CHANNELS).for_each(|channel| self.start(channel, SharedCommand::Abandon));
    }

    /// Writes `bytes` at `offset`, past any cache. The bricks have them after [`Self::close`].
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let mut state = self.core.state.lock();
        compute::Error::check_range(offset, bytes.len(), state.segment.size, "segment")?;
        if !state.segment.is_writable {
            return Err(Error::Shared("the key is only for reading".into()));
        }
        for (offset, part) in (offset..).step_by(EXTENT_SIZE).zip(bytes.chunks(EXTENT_SIZE)) {
            self.core.wait_until(&mut state, |state| state.outbox.pages() < MAX_WRITE_PAGES)?;
            state.outbox.add_patch(Patch::new(offset, part.to_vec()));
            self.core.after_change(&mut state);
        }
        Ok(())
    }

    /// Changes the size of the cache. One that is now too large shrinks in the background.
    pub fn set_cache_size(&self, size: usize) {
        self.core.state.lock().with_cache(|cache, _| cache.set_capacity(size));
    }

    /// Returns the segment, with its replicas as they were last known.
    pub fn segment(&self) -> SharedSegment {
        self.core.state.lock().segment.clone()
    }

    /// Tells the session of the replicas in `newer`, in case that it has missed their change.
    pub fn update_segment(&self, newer: &SharedSegment) {
        self.core.state.lock().segment.learn(&newer.membership);
    }

    /// Returns whether the segment can be reached, and the session's writes are published.
    pub fn health(&self) -> Health {
        let state = self.core.state.lock();
        let cause = match state.segment.membership.losses {
            _ if state.channels.is_fenced() => {
                "the VM has lost its locks, and its writes are dropped until it has unlocked them"
            }
            0 => return state.health.clone(),
            _ => "the segment has lost a replica",
        };
        state.health.clone().max(Health::Degraded(cause.into()))
    }

    /// Returns the number of locks that the session holds.
    pub fn locks_held(&self) -> usize {
        self.core.state.lock().channels.locks_held()
    }

    /// Returns the bytes of local RAM that the cache takes, and the bytes that it has fetched.
    pub fn cache_usage(&self) -> (usize, u64) {
        let state = self.core.state.lock();
        let pages = state.cache.as_ref().map_or(0, Cache::used) + state.outbox.pages();
        (pages * PAGE_SIZE, state.fetched * PAGE_SIZE as u64)
    }

    /// Publishes all writes, and returns the session for [`Self::restore`] in another process. Nothing may
    /// use the memory or start a command afterwards, unless [`Self::activate`] takes the session back.
    pub fn hand_over(&self) -> Result<SavedSession> {
        let mut state = self.core.state.lock();
        self.core.flush(&mut state)?;
        state.has_handed_over = true;
        let State { login, segment, channels, .. } = &*state;
        Ok(SavedSession {
            login: *login,
            membership: segment.membership.clone(),
            channels: channels.clone(),
        })
    }

    /// Takes up the login, the locks and the commands in `saved`. Call it before [`Self::activate`].
    pub fn restore(&self, saved: &SavedSession) {
        let state = &mut *self.core.state.lock();
        let generation = saved.login.generation.saturating_add(1);
        state.login = Login { generation, mapping: state.login.mapping, ..saved.login };
        state.segment.learn(&saved.membership);
        state.channels = saved.channels.clone();
        state.with_channels(Channels::resume);
    }

    /// Publishes all writes, and ends the session. With a lock held, it counts as a holder that has died.
    ///
    /// Fails if the bricks cannot be told, or if writes have been dropped and no command has said so.
    pub fn close(&self) -> Result<()> {
        let (core, mut state) = (&self.core, self.core.state.lock());
        if state.phase != Phase::Active || state.has_handed_over {
            return Ok(());
        }
        let mut result = core.flush(&mut state);
        if state.channels.has_unreported_loss() {
            let cause =
                "this process was cut off from the shared segment, which lacks some of its writes";
            result = Err(Error::Shared(cause.into()));
        }
        state.phase = Phase::Inactive;
        state.outbox.send_once(&Request::Close);
        core.after_change(&mut state);
        // The brick replies by closing the connection.
        result.and_then(|()| core.wait_until(&mut state, |state| state.link.is_none()))
    }

    /// Sends the outbox nowhere, as if the acknowledgements had been lost.
    #[cfg(test)]
    pub(super) fn pretend_to_send(&self) {
        while self.core.state.lock().outbox.next_unsent().is_some() {}
    }

    /// Closes the connection, as a failure of the network would, and returns the session's id.
    #[cfg(test)]
    pub(super) fn hang_up(&self, stays_away: bool) -> SessionId {
        let mut state = self.core.state.lock();
        self.core.progress.wait_while(&mut state, |state| state.link.is_none());
        state.phase = if stays_away { Phase::Inactive } else { state.phase };
        state.link.as_ref().inspect(|link| link.shutdown(Shutdown::Both));
        self.core.progress.wait_while(&mut state, |state| stays_away && state.link.is_some());
        state.login.session
    }
}

impl Drop for SharedSession {
    fn drop(&mut self) {
        let (core, mut state) = (&self.core, self.core.state.lock());
        state.phase = Phase::Ended;
        state.link.take().inspect(|link| link.shutdown(Shutdown::Both));
        [&core.work, &core.progress, &core.extents_wanted]
            .into_iter()
            .for_each(|condvar| _ = condvar.notify_all());
        core.ended.ring_all();
        // KVM cannot be torn down while its workers wait for pages.
        if let (Some(region), Some(cache)) = (&self.region, &mut state.cache) {
            cache.discard();
            region.unregister_uffd();
        }
    }
}
