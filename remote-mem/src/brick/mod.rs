//! The brick: the server that lends its host's RAM. It runs one thread for each connection.
//!
//! | Module | Job |
//! |---|---|
//! | `admin` | Serves the first request on a connection |
//! | `session` | Serves the I/O requests on a connection that is attached to a lease |
//! | `ledger` | All leases, and the accounting of segments |
//! | `lease` | One lease: its owner, its connections, and fencing |
//! | `memory`, `memory_file` | The memory of one lease, and a file that may back all of them |
//! | `segment`, `slab` | One segment of a lease; the mapping of a segment or a layer |
//! | `layer`, `sealing` | The copy-on-write layers that checkpoints and leases share, and making them |
//! | `checkpoint`, `checkpoint_session` | One checkpoint, and the requests about it |
//! | `shared` | Shared segments: their replicas, locks and doorbells, and functions over them |
//! | `settings`, `budget` | What to lend, and how much of the host's RAM may be used |
//! | `handover`, `saved_layers` | Passing everything to a new process, for a restart |

mod admin;
mod budget;
mod checkpoint;
mod checkpoint_session;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzzing;
mod handover;
mod layer;
mod lease;
mod ledger;
mod memory;
mod memory_file;
mod saved_layers;
mod sealing;
mod segment;
mod session;
mod settings;
mod shared;
mod slab;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use net::{Endpoint, Listener};

pub use handover::BrickHandover;
use ledger::Ledger;
pub use settings::BrickSettings;
pub use shared::ComputeSettings;
use shared::ReplicaMonitor;

use crate::host::HostMemory;
use crate::protocol::HEARTBEAT_INTERVAL;
use crate::{BrickStatus, CheckpointId, Error, Result, SharedSegment};

/// How often a brick looks for layers that are no longer shared.
const MERGE_INTERVAL: Duration = Duration::from_millis(500);

/// A server that lends its host's RAM to [leases](crate::Lease), in segments.
///
/// The brick serves on background threads until it is dropped. Dropping it ends all of its leases,
/// and their memory is lost, unless [`Brick::hand_over`] came first.
pub struct Brick {
    ledger: Arc<Ledger>,
    listeners: Vec<Listener>,
}

impl Brick {
    /// Starts a brick that serves on `listeners`.
    ///
    /// Fails if the host has too little RAM for the capacity, if the memory file is unusable, or if
    /// a listener needs RDMA and the host has no suitable port.
    pub fn start(settings: BrickSettings, listeners: Vec<Listener>) -> Result<Self> {
        Self::take_over(settings, listeners, None)
    }

    /// Like [`Self::start`], but with the identity and the leases of a `predecessor`, if one is
    /// given.
    ///
    /// Also fails if `settings` do not fit those leases. The call can then be repeated with others.
    pub fn take_over(
        settings: BrickSettings,
        listeners: Vec<Listener>,
        predecessor: Option<&BrickHandover>,
    ) -> Result<Self> {
        Self::start_on(HostMemory::new(), settings, listeners, predecessor)
    }

    /// Like [`Self::take_over`], on a `host` that tests can fake.
    fn start_on(
        host: HostMemory,
        settings: BrickSettings,
        listeners: Vec<Listener>,
        predecessor: Option<&BrickHandover>,
    ) -> Result<Self> {
        if listeners.iter().any(|listener| matches!(listener.endpoint(), Endpoint::Rdma(_))) {
            settings.rdma.resolve(None)?;
        }
        let budget = settings.memory_budget(host)?;
        let ledger = Arc::new(Ledger::new(settings, budget, predecessor)?);
        if let Some(handover) = predecessor {
            handover.invalidate().map_err(Error::Handover)?;
        }
        ledger.start_freeing_layers();
        if let Some(tls) = listeners.iter().find_map(Listener::tls) {
            ledger.tls.get_or_init(|| tls.clone());
        }
        for replica in ledger.shared() {
            ReplicaMonitor::new(&ledger, replica).start(Arc::downgrade(&ledger))?;
        }
        let weak_ledger = Arc::downgrade(&ledger);
        crate::spawn("merger", move || {
            let wait = || {
                std::thread::sleep(MERGE_INTERVAL);
                weak_ledger.upgrade()
            };
            std::iter::from_fn(wait).for_each(|ledger| ledger.merge_all());
        })?;
        for listener in &listeners {
            let url = listener.endpoint().clone();
            let timeout = ledger.settings.timeout;
            let ledger = ledger.clone();
            let serve = move |stream| admin::serve(&ledger, stream, &url);
            listener.serve("brick", timeout, serve).map_err(Error::system("start a thread"))?;
        }
        Ok(Self { ledger, listeners })
    }

    /// Returns the file that has the memory of lease `id`.
    #[cfg(test)]
    pub(crate) fn lease_file(&self, id: crate::LeaseId) -> Arc<std::fs::File> {
        self.ledger.leases()[&id].with_memory(|memory| memory.file().clone())
    }

    /// Returns the URLs at which the brick listens.
    pub fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.listeners.iter().map(Listener::endpoint)
    }

    /// Returns the brick's capacity and leases.
    pub fn status(&self) -> BrickStatus {
        self.ledger.status()
    }

    /// Restricts lending to the [holders](crate::LeaseStatus::holder) in `grants`, and sets the
    /// given number of segments aside for each. The remaining segments go to whichever of them asks
    /// first.
    ///
    /// The leases of all other holders end, even if their owners are connected.
    pub fn grant(&self, grants: BTreeMap<String, usize>) {
        self.ledger.set_grants(grants);
    }

    /// Like [`Self::grant`], for checkpoints. All others are freed, and their clones keep their pages.
    pub fn grant_checkpoints(&self, grants: BTreeMap<CheckpointId, usize>) {
        self.ledger.set_checkpoint_grants(grants);
    }

    /// Makes the brick hold a replica of each of `segments`, by their names, and frees all others. The
    /// segments must have their keys for writing.
    pub fn grant_shared(&self, segments: &BTreeMap<String, SharedSegment>) {
        self.ledger.set_shared(segments);
    }

    /// Returns the brick's unique id, in hexadecimal. A successor has the same one.
    pub fn identity(&self) -> String {
        format!("{:016x}", self.ledger.id.0)
    }

    /// Returns the text that was last given to [`Self::set_memo`], in this process or a
    /// predecessor.
    pub fn memo(&self) -> String {
        self.ledger.memo.lock().clone()
    }

    /// Stores a text that survives a handover. A brick in a rack keeps the revision of its grants
    /// there.
    pub fn set_memo(&self, memo: String) {
        *self.ledger.memo.lock() = memo;
    }

    /// Stops lending, and asks the owners of the leases to move their segments to other bricks.
    /// Once its [status](BrickStatus::is_empty) is empty, the brick can be dropped without loss.
    pub fn begin_stopping(&self) {
        self.ledger.is_stopping.store(true, Ordering::SeqCst);
    }

    /// Stops serving, and returns the leases and their memory, for [`Self::take_over`] in another
    /// process. Dropping the brick afterwards ends no lease.
    ///
    /// The call first waits for two heartbeats, whose replies tell the leases' owners not to treat
    /// the restart as a failure.
    pub fn hand_over(&self) -> Result<BrickHandover> {
        self.ledger.is_restarting.store(true, Ordering::SeqCst);
        if !self.ledger.leases().is_empty() {
            std::thread::sleep(2 * HEARTBEAT_INTERVAL);
        }
        for replica in self.ledger.shared() {
            ReplicaMonitor::new(&self.ledger, replica).announce_restart();
        }
        let endpoints = self.endpoints().cloned().collect();
        self.ledger.hand_over(endpoints).map_err(Error::system("hand the memory over"))
    }

    /// Frees the leases that have been orphans for at least `age`.
    ///
    /// The brick never does this by itself, because a timer cannot tell a dead owner from a network
    /// partition.
    pub fn reclaim_orphans(&self, age: Duration) {
        for lease in self.status().leases {
            let _ = self.ledger.reclaim(lease.id, age);
        }
    }
}

impl Drop for Brick {
    fn drop(&mut self) {
        self.listeners.clear();
        for lease in self.ledger.leases().values() {
            lease.end();
        }
        self.ledger.shared().iter().for_each(|replica| replica.end());
    }
}
