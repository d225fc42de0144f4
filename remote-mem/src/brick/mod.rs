//! The server that lends its host's RAM.

mod connection;
mod ledger;
mod loan;
mod memory;
#[cfg(test)]
pub(crate) mod tests;

use std::sync::Arc;
use std::time::Duration;

use crate::net::{Endpoint, Listener};
use crate::{BrickStatus, Error, Result, Shaping};
use ledger::Ledger;

/// How a [`Brick`] behaves.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BrickSettings {
    /// Bytes to lend, rounded down to whole segments.
    pub capacity: usize,
    /// The link to emulate.
    pub shaping: Shaping,
    /// A silent owner's connection is closed after so long, and its lease is an orphan.
    pub timeout: Duration,
}

impl BrickSettings {
    /// A brick of `capacity` bytes, on the link as it is.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, shaping: Shaping::default(), timeout: Duration::from_secs(10) }
    }
}

/// A memory brick. It serves until it is dropped, which ends all of its leases.
pub struct Brick {
    ledger: Arc<Ledger>,
    listeners: Vec<Listener>,
}

impl Brick {
    /// Starts to serve on `listeners`.
    pub fn start(settings: BrickSettings, listeners: Vec<Listener>) -> Result<Self> {
        let ledger = Arc::new(Ledger::new(settings));
        for listener in &listeners {
            let local = matches!(listener.endpoint(), Endpoint::Unix(_));
            let (timeout, ledger) = (ledger.settings.timeout, ledger.clone());
            let serve = move |socket| connection::serve(&ledger, socket, local);
            listener.serve("brick", timeout, serve).map_err(Error::system("start a thread"))?;
        }
        Ok(Self { ledger, listeners })
    }

    /// Where it listens.
    pub fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.listeners.iter().map(Listener::endpoint)
    }

    /// What it has lent.
    pub fn status(&self) -> BrickStatus {
        self.ledger.status()
    }

    /// Frees the leases that have been orphans for `age` or longer.
    ///
    /// Nothing else frees a lease unasked: a timer cannot tell a dead owner from a partition.
    pub fn reclaim_orphans(&self, age: Duration) {
        for lease in self.status().leases {
            let _ = self.ledger.reclaim(lease.id, age);
        }
    }
}

impl Drop for Brick {
    fn drop(&mut self) {
        self.listeners.clear();
        self.ledger.each_loan(loan::Loan::end);
    }
}
