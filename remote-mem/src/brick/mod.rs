//! The server that lends its host's RAM.

mod connection;
mod ledger;
mod loan;
mod memory;
mod session;
mod store;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::net::{Endpoint, Listener};
use crate::{BrickStatus, Error, RdmaChoice, Result, Shaping};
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
    /// A file or DAX device to lend, in place of ordinary RAM. What it holds is overwritten.
    pub memory: Option<PathBuf>,
    /// The port for `rdma://` listeners.
    pub rdma: RdmaChoice,
    /// Whether it lends nothing before the first [`Brick::grant`].
    pub needs_grants: bool,
}

impl BrickSettings {
    /// A brick of `capacity` bytes, on the link as it is.
    pub fn new(capacity: usize) -> Self {
        let (shaping, rdma) = Default::default();
        Self {
            capacity,
            shaping,
            timeout: Duration::from_secs(10),
            memory: None,
            rdma,
            needs_grants: false,
        }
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
        let ledger = Arc::new(Ledger::new(settings)?);
        for listener in &listeners {
            let url = listener.endpoint().clone();
            if matches!(url, Endpoint::Rdma(_)) {
                ledger.settings.rdma.resolve(None)?;
            }
            let (timeout, ledger) = (ledger.settings.timeout, ledger.clone());
            let serve = move |stream| connection::serve(&ledger, stream, &url);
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

    /// Lends only to these [holders](crate::LeaseStatus::holder) from now on, and sets so many segments
    /// aside for each. What is not set aside goes to whichever of them asks first. The leases of all
    /// other holders end, whether or not their owners are connected.
    pub fn grant(&self, grants: BTreeMap<String, usize>) {
        self.ledger.grant(grants);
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
