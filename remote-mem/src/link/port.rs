//! The two links to one place that holds pages, and how they are faring.
//!
//! Whoever uses a link reports its failure here. Whoever can make connections puts new ones here.

use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::eventfd::EventFd;
use parking_lot::{Condvar, Mutex};

use super::{BulkLink, DemandLink, LinkError, Pacer};
use crate::{Error, Health, Result};

/// An answer that is so late counts as a stall, long before the link is given up.
const LATE: Duration = Duration::from_millis(1500);

/// A demand link, and the shaping that its user applies.
pub(crate) struct Demand {
    pub(crate) link: Box<dyn DemandLink>,
    pub(crate) pacer: Pacer,
}

pub(crate) struct Port {
    /// How messages call the place.
    name: String,
    /// Held across I/O, so never taken by the fault thread.
    bulk: Mutex<Option<BulkLink>>,
    state: Mutex<State>,
    broken: Condvar,
    /// Tells the fault thread of a new demand link.
    doorbell: Arc<EventFd>,
}

#[derive(Default)]
struct State {
    new_demand: Option<Demand>,
    /// Why the links need replacing, if they do.
    failure: Option<String>,
    /// Why new links would not help.
    loss: Option<String>,
    /// Since when there has been either.
    unsound_since: Option<Instant>,
    waiting_since: Option<Instant>,
    closed: bool,
}

impl State {
    fn note_soundness(&mut self) {
        let unsound = self.failure.is_some() || self.loss.is_some();
        self.unsound_since = unsound.then(|| self.unsound_since.unwrap_or_else(Instant::now));
    }
}

impl Port {
    pub(crate) fn new(name: String, doorbell: Arc<EventFd>) -> Self {
        let mut state =
            State { failure: Some(format!("{name} is not connected")), ..State::default() };
        state.note_soundness();
        Self { name, bulk: Mutex::new(None), state: state.into(), broken: Condvar::new(), doorbell }
    }

    pub(crate) fn health(&self) -> Health {
        let state = self.state.lock();
        let late = state.waiting_since.map(|since| since.elapsed()).filter(|wait| *wait > LATE);
        let late = late.map(|wait| format!("{} has not answered for {wait:.0?}", self.name));
        match (state.loss.clone(), state.failure.clone().or(late)) {
            (Some(cause), _) => Health::Lost(cause),
            (None, Some(cause)) => Health::Stalled(cause),
            (None, None) => Health::Healthy,
        }
    }

    pub(crate) fn is_sound(&self) -> bool {
        self.state.lock().unsound_since.is_none()
    }

    pub(crate) fn is_out_of_reach_for(&self, time: Duration) -> bool {
        self.state.lock().unsound_since.is_some_and(|since| since.elapsed() >= time)
    }

    /// Says that it is unsound through no fault of its own, if it is. It gets time to be mended.
    pub(crate) fn excuse(&self) {
        self.state.lock().unsound_since.iter_mut().for_each(|since| *since = Instant::now() + LATE);
    }

    /// Runs `request` on the bulk link. It fails at once while there is none.
    pub(crate) fn request<T>(
        &self,
        request: impl FnOnce(&mut BulkLink) -> std::result::Result<T, LinkError>,
    ) -> Result<T> {
        let mut bulk = self.bulk.lock();
        let Some(link) = bulk.as_mut() else { return Err(self.unavailable()) };
        self.state.lock().waiting_since = Some(Instant::now());
        let result = request(link);
        self.state.lock().waiting_since = None;
        result.map_err(|error| {
            *bulk = None;
            self.fail(&error);
            self.unavailable()
        })
    }

    fn unavailable(&self) -> Error {
        let state = self.state.lock();
        let cause = state.loss.clone().or(state.failure.clone());
        Error::Unavailable(cause.unwrap_or_else(|| format!("{} is not connected", self.name)))
    }

    pub(crate) fn fail(&self, error: &LinkError) {
        self.set_failure(format!("{}: {error}", self.name));
        if matches!(error, LinkError::Outdated) {
            self.excuse();
        }
        self.broken.notify_all();
    }

    pub(crate) fn set_failure(&self, cause: String) {
        let mut state = self.state.lock();
        state.failure = Some(cause);
        state.note_soundness();
    }

    pub(crate) fn set_loss(&self, cause: Option<String>) {
        let mut state = self.state.lock();
        state.loss = cause;
        state.note_soundness();
    }

    /// Returns whether the links need replacing, and if not, waits up to `timeout` for that.
    pub(crate) fn await_failure(&self, timeout: Duration) -> bool {
        let mut state = self.state.lock();
        self.broken.wait_while_for(
            &mut state,
            |state| state.failure.is_none() && !state.closed,
            timeout,
        );
        state.failure.is_some()
    }

    /// Replaces the links. `attach` makes the bulk one while no request can be sent, because the
    /// brick then ends the old one.
    pub(crate) fn connect(
        &self,
        demand: Demand,
        attach: impl FnOnce() -> Result<BulkLink>,
    ) -> Result<()> {
        let mut bulk = self.bulk.lock();
        *bulk = None;
        *bulk = Some(attach()?);
        let mut state = self.state.lock();
        (state.new_demand, state.failure) = (Some(demand), None);
        state.note_soundness();
        let _ = self.doorbell.write(1);
        Ok(())
    }

    /// Hands the fault thread the newest demand link, once.
    pub(crate) fn take_demand(&self) -> Option<Demand> {
        self.state.lock().new_demand.take()
    }

    /// Tells whoever keeps the port connected to stop.
    pub(crate) fn close(&self) {
        self.state.lock().closed = true;
        self.broken.notify_all();
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.state.lock().closed
    }
}
