//! The set of links to one peer, and its health.
//!
//! The threads that use the links report failures here, and the thread that reconnects installs new
//! links here. All links fail and are replaced together: a write that has timed out on one of them
//! could still take effect, so no link may carry another write until the brick has closed them all.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::{BulkLink, DemandLink, Doorbell, LinkError, Pacer};
use crate::protocol::HeartbeatStatus;
use crate::{Error, Health, Result};

/// A reply that takes longer than this is reported as a stall, long before the link times out.
const STALL_THRESHOLD: Duration = Duration::from_millis(1500);
/// The time that [`BrickConnection::grant_grace_period`] allows for reconnecting.
const GRACE_PERIOD: Duration = Duration::from_millis(1500);

/// Identifies one [`LinkSet`] of a connection, so that the failure of a replaced link is ignored.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Generation(u64);

/// A demand link, with the pacer by which its fault thread delays the pages.
pub(crate) struct PacedDemandLink {
    pub(crate) link: Box<dyn DemandLink>,
    pub(crate) pacer: Pacer,
}

/// The links that one attempt to connect has made.
pub(crate) struct LinkSet {
    /// The link for bids and heartbeats. The source of a migration takes neither, and has none.
    pub(crate) control: Option<BulkLink>,
    /// One link for each fault thread that uses the connection.
    pub(crate) demand: Vec<PacedDemandLink>,
    /// The links that all other threads share.
    pub(crate) bulk: Vec<BulkLink>,
}

/// All links to one brick, or to the source of a migration, which serves pages as a brick does.
///
/// A connection is *up* unless it has *failed*, so that its links need replacing, or is *lost*, so
/// that new links would not help. It starts as failed.
pub(crate) struct BrickConnection {
    /// The peer's name in messages, such as "the brick at URL".
    name: String,
    /// This lock is held across I/O, so a fault thread never takes it. It is taken before `state`.
    control: Mutex<Option<(Generation, BulkLink)>>,
    state: Mutex<State>,
    /// Signalled when the connection fails or is closed.
    failed: Condvar,
    /// Signalled when a bulk link becomes idle, and when the connection fails.
    bulk_available: Condvar,
    /// Tells the fault threads of new demand links.
    doorbell: Arc<Doorbell>,
}

#[derive(Default)]
struct State {
    generation: Generation,
    /// For each fault thread, the demand link that it has yet to take.
    new_demand: Vec<Option<PacedDemandLink>>,
    idle_bulk: Vec<BulkLink>,
    /// Whether the links read the brick's memory through a descriptor.
    uses_shared_memory: bool,
    /// The cause, if the connection has failed.
    failure: Option<String>,
    /// The cause, if the connection is lost.
    loss: Option<String>,
    /// Set while there is a `failure` or a `loss`. A grace period moves it into the future.
    down_since: Option<Instant>,
    /// Whether there is a control link. If so, only its requests are timed for stalls, because a
    /// heartbeat is always quick, whereas a transfer on a slow network may rightly take long.
    has_heartbeat: bool,
    /// The start of the timed request in progress, on the control link or else the one bulk link.
    request_started: Option<Instant>,
    /// The brick's reply to the latest heartbeat.
    status: HeartbeatStatus,
    out_of_memory_since: Option<Instant>,
    stopping_since: Option<Instant>,
    /// The time until which a failure is expected, because the brick has announced a restart.
    restarting_until: Option<Instant>,
    is_closed: bool,
}

impl State {
    fn update_down_since(&mut self) {
        if self.failure.is_some() || self.loss.is_some() {
            self.down_since.get_or_insert_with(Instant::now);
        } else {
            self.down_since = None;
        }
    }
}

/// Exclusive use of one bulk link. Dropping the guard makes the link idle again, unless it has
/// failed.
pub(crate) struct BulkGuard<'a> {
    connection: &'a BrickConnection,
    generation: Generation,
    /// `None` once the link has failed.
    link: Option<BulkLink>,
    is_timed: bool,
}

impl BulkGuard<'_> {
    /// Runs `request` on the link. Any error but [`LinkError::OutOfMemory`] fails the connection.
    pub(crate) fn request<T>(
        &mut self,
        request: impl FnOnce(&mut BulkLink) -> std::result::Result<T, LinkError>,
    ) -> Result<T> {
        let connection = self.connection;
        let link = self.link.as_mut().ok_or_else(|| connection.unavailable())?;
        let result = if self.is_timed { connection.timed(|| request(link)) } else { request(link) };
        if let Err(error @ LinkError::OutOfMemory) = result {
            return Err(Error::Unavailable(format!("{}: {error}", connection.name)));
        }
        result
            .map_err(|error| connection.fail_request(self.generation, &error))
            .inspect_err(|_| self.link = None)
    }
}

impl Drop for BulkGuard<'_> {
    fn drop(&mut self) {
        let mut state = self.connection.state.lock();
        if state.generation == self.generation {
            state.idle_bulk.extend(self.link.take());
            self.connection.bulk_available.notify_one();
        }
    }
}

impl BrickConnection {
    /// Returns a connection that has no links yet, to the peer that messages call `name`.
    pub(crate) fn new(name: String, doorbell: Arc<Doorbell>) -> Self {
        let mut state =
            State { failure: Some(format!("{name} is not connected")), ..State::default() };
        state.update_down_since();
        Self {
            name,
            control: Mutex::new(None),
            state: Mutex::new(state),
            failed: Condvar::new(),
            bulk_available: Condvar::new(),
            doorbell,
        }
    }

    /// Returns `Lost` if the connection is lost, and `Stalled` if it has failed or a reply is late.
    pub(crate) fn health(&self) -> Health {
        let state = self.state.lock();
        if let Some(cause) = &state.loss {
            return Health::Lost(cause.clone());
        }
        if let Some(cause) = &state.failure {
            return Health::Stalled(cause.clone());
        }
        match state.request_started.map(|start| start.elapsed()) {
            Some(wait) if wait > STALL_THRESHOLD => {
                Health::Stalled(format!("{} has not answered for {wait:.0?}", self.name))
            }
            _ => Health::Healthy,
        }
    }

    /// Returns whether the connection has neither failed nor been lost.
    pub(crate) fn is_up(&self) -> bool {
        self.state.lock().down_since.is_none()
    }

    /// Returns whether the connection has been down for at least `time`. It returns `false` during
    /// a restart that the brick has announced.
    pub(crate) fn has_been_down_for(&self, time: Duration) -> bool {
        let state = self.state.lock();
        let is_restarting = state.loss.is_none() && state.restarting_until > Some(Instant::now());
        !is_restarting && state.down_since.is_some_and(|since| since.elapsed() >= time)
    }

    /// Returns the brick's reply to the latest heartbeat.
    pub(crate) fn heartbeat_status(&self) -> HeartbeatStatus {
        self.state.lock().status
    }

    /// Records the brick's reply to a heartbeat, and returns the previous one. A brick that
    /// announces a restart is allowed `restart_timeout` for it.
    pub(crate) fn set_heartbeat_status(
        &self,
        status: HeartbeatStatus,
        restart_timeout: Duration,
    ) -> HeartbeatStatus {
        let mut state = self.state.lock();
        let now = Instant::now();
        state.stopping_since = status.is_stopping.then(|| state.stopping_since.unwrap_or(now));
        if status.is_restarting {
            state.restarting_until = Some(now + restart_timeout);
        }
        state.out_of_memory_since =
            status.is_out_of_memory.then(|| state.out_of_memory_since.unwrap_or(now));
        std::mem::replace(&mut state.status, status)
    }

    pub(crate) fn has_been_stopping_for(&self, time: Duration) -> bool {
        self.state.lock().stopping_since.is_some_and(|since| since.elapsed() >= time)
    }

    pub(crate) fn has_been_out_of_memory_for(&self, time: Duration) -> bool {
        self.state.lock().out_of_memory_since.is_some_and(|since| since.elapsed() >= time)
    }

    /// Returns the cause, if the connection is up but the brick refuses writes.
    pub(crate) fn write_stall(&self) -> Option<String> {
        let state = self.state.lock();
        let is_stalled = state.status.is_out_of_memory && state.down_since.is_none();
        is_stalled.then(|| format!("{}: {}", self.name, LinkError::OutOfMemory))
    }

    /// If the connection is down, counts its downtime only from [`GRACE_PERIOD`] from now. This
    /// keeps a brick in the table when the failure is not the brick's fault.
    pub(crate) fn grant_grace_period(&self) {
        if let Some(since) = &mut self.state.lock().down_since {
            *since = Instant::now() + GRACE_PERIOD;
        }
    }

    /// Runs `request`, and lets [`Self::health`] see how long it has been waiting.
    fn timed<T>(&self, request: impl FnOnce() -> T) -> T {
        self.state.lock().request_started = Some(Instant::now());
        let result = request();
        self.state.lock().request_started = None;
        result
    }

    /// Calls [`Self::fail`], and returns the error for the caller of the failed request.
    fn fail_request(&self, generation: Generation, error: &LinkError) -> Error {
        self.fail(generation, error);
        self.unavailable()
    }

    /// Runs `request` on the control link. Fails at once if there is no such link. An error of the
    /// request fails the connection.
    pub(crate) fn control_request<T>(
        &self,
        request: impl FnOnce(&mut BulkLink) -> std::result::Result<T, LinkError>,
    ) -> Result<T> {
        let mut control = self.control.lock();
        let Some((generation, link)) = control.as_mut() else { return Err(self.unavailable()) };
        let result =
            self.timed(|| request(link)).map_err(|error| self.fail_request(*generation, &error));
        result.inspect_err(|_| *control = None)
    }

    /// Waits for an idle bulk link, and takes it. Fails as soon as the connection has failed.
    pub(crate) fn take_bulk_link(&self) -> Result<BulkGuard<'_>> {
        let mut state = self.state.lock();
        self.bulk_available
            .wait_while(&mut state, |state| state.failure.is_none() && state.idle_bulk.is_empty());
        let generation = state.generation;
        let link = state.idle_bulk.pop();
        let is_timed = !state.has_heartbeat;
        drop(state);
        let link = link.ok_or_else(|| self.unavailable())?;
        Ok(BulkGuard { connection: self, generation, link: Some(link), is_timed })
    }

    /// Returns the error that says why the connection is down.
    fn unavailable(&self) -> Error {
        let state = self.state.lock();
        let cause = state.loss.clone().or(state.failure.clone());
        Error::Unavailable(cause.unwrap_or_else(|| format!("{} is not connected", self.name)))
    }

    /// Fails the connection because of an `error` on one of its links. Does nothing if that link's
    /// `generation` is no longer current.
    pub(crate) fn fail(&self, generation: Generation, error: &LinkError) {
        if self.drop_links(Some(generation), format!("{}: {error}", self.name))
            && matches!(error, LinkError::UnknownSegment | LinkError::Layered)
        {
            self.grant_grace_period();
        }
    }

    /// Fails the connection if it is up and its links use shared memory, and returns whether it has.
    pub(crate) fn replace_shared_links(&self) -> bool {
        let state = self.state.lock();
        let (generation, must_fail) =
            (state.generation, state.uses_shared_memory && state.down_since.is_none());
        drop(state);
        if must_fail {
            self.fail(generation, &LinkError::Layered);
        }
        must_fail
    }

    /// Fails the connection, whichever generation is current.
    pub(crate) fn set_failure(&self, cause: String) {
        self.drop_links(None, cause);
    }

    /// Records a failure, ends the current generation, and closes the links that are not in use.
    /// Does nothing, and returns `false`, if a `generation` is given and is not the current one.
    fn drop_links(&self, generation: Option<Generation>, cause: String) -> bool {
        let mut state = self.state.lock();
        if generation.is_some_and(|generation| generation != state.generation) {
            return false;
        }
        state.generation.0 += 1;
        state.failure = Some(cause);
        state.update_down_since();
        let bulk = std::mem::take(&mut state.idle_bulk);
        let demand = std::mem::take(&mut state.new_demand);
        // Closing a link can take long, so it happens outside the lock.
        drop(state);
        drop(bulk);
        drop(demand);
        self.failed.notify_all();
        self.bulk_available.notify_all();
        true
    }

    /// Marks the connection as lost because of `cause`, or with `None`, as not lost.
    pub(crate) fn set_loss(&self, cause: Option<String>) {
        let mut state = self.state.lock();
        state.loss = cause;
        state.update_down_since();
    }

    /// Waits up to `timeout` for the connection to fail or be closed. Returns whether it has
    /// failed.
    pub(crate) fn wait_for_failure(&self, timeout: Duration) -> bool {
        let mut state = self.state.lock();
        self.failed.wait_while_for(
            &mut state,
            |state| state.failure.is_none() && !state.is_closed,
            timeout,
        );
        state.failure.is_some()
    }

    /// Replaces the links with those that `attach` makes, and clears the failure. Control requests
    /// wait meanwhile.
    pub(crate) fn connect(&self, attach: impl FnOnce() -> Result<LinkSet>) -> Result<()> {
        let mut control = self.control.lock();
        *control = None;
        let links = attach()?;
        let mut state = self.state.lock();
        state.generation.0 += 1;
        state.has_heartbeat = links.control.is_some();
        *control = links.control.map(|link| (state.generation, link));
        state.new_demand = links.demand.into_iter().map(Some).collect();
        state.uses_shared_memory = links.bulk.iter().any(BulkLink::uses_shared_memory);
        state.idle_bulk = links.bulk;
        state.failure = None;
        // A restart ends only here: the successor answers a heartbeat long before all links are
        // made.
        if !state.status.is_restarting {
            state.restarting_until = None;
        }
        state.update_down_since();
        drop(state);
        self.bulk_available.notify_all();
        self.doorbell.ring_all();
        Ok(())
    }

    /// Returns the new demand link for a fault `thread`, if there is one that it has not taken yet.
    pub(crate) fn take_demand_link(&self, thread: usize) -> Option<(Generation, PacedDemandLink)> {
        let mut state = self.state.lock();
        Some((state.generation, state.new_demand.get_mut(thread)?.take()?))
    }

    /// Tells the keepalive thread to stop reconnecting, and the fault threads to drop their links.
    pub(crate) fn close(&self) {
        self.state.lock().is_closed = true;
        self.failed.notify_all();
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.state.lock().is_closed
    }
}
