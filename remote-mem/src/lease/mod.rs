//! The client's side of a lease: which segments back a region, who owns them, and the connections
//! to their bricks.
//!
//! | Module | Job |
//! |---|---|
//! | `table`, `placement` | The segment table, and the choice of bricks for replicas. Neither does I/O |
//! | `client` | Single admin requests to a brick |
//! | `free_space`, `allocation` | Asking bricks how much room they have; allocating and returning segments |
//! | `settings`, `state` | What a lease shares with its threads: above all, the table and its connections |
//! | `keepalive` | The thread for each brick that sends heartbeats, and reconnects |
//! | `transfer`, `direct` | Reading and writing the segments, or mapping them |
//! | `repair`, `resize` | Changing the table while it is in use |
//! | `lineage` | What checkpoints and take-overs need of a lease |

mod allocation;
mod client;
mod direct;
mod free_space;
mod keepalive;
mod lineage;
mod placement;
mod repair;
mod resize;
mod settings;
mod state;
mod table;
#[cfg(test)]
mod tests;
mod transfer;

use std::sync::Arc;
use std::time::Duration;

use net::Endpoint;

pub use client::BrickClient;
use keepalive::Keepalive;
pub(crate) use repair::IncompleteReplica;
pub use settings::LeaseSettings;
use state::LeaseState;
pub(crate) use state::TableAccess;
pub(crate) use table::MAX_BRICKS;
pub use table::{MAX_REPLICAS, SegmentTable};

use crate::link::{BrickConnection, Doorbell};
use crate::workers::WorkerCounts;
use crate::{Epoch, Error, Health, LeaseId, Result};

/// The replicas that a lease has on one brick.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BrickPlacement {
    /// The brick's URL.
    pub url: Endpoint,
    /// The number of complete replicas on the brick.
    pub segments: usize,
    /// The number of replicas on the brick that are still being copied.
    pub building: usize,
    /// Whether the replicas are being moved off the brick.
    pub draining: bool,
    /// The health of the connection to the brick.
    pub health: Health,
}

/// Segments that are reserved on bricks, and the connections to those bricks.
///
/// A lease backs one [`crate::Region`], through a [`crate::Pager`] or through [`Lease::map_into`].
/// It has a thread for each brick, which sends heartbeats and reconnects.
///
/// Dropping a lease does not free its segments: they stay on the bricks as an orphan, for another
/// process to take over or for an operator to reclaim. [`Lease::release`] frees them.
pub struct Lease {
    state: Arc<LeaseState>,
}

impl Lease {
    /// Reserves `size` bytes, rounded up to whole segments and spread over `bricks`.
    ///
    /// Fails, and releases what it has reserved, if a brick is unreachable or the bricks lack room.
    pub fn reserve(bricks: &[Endpoint], size: usize, settings: LeaseSettings) -> Result<Self> {
        Self::reserve_growable(bricks, size, size, settings)
    }

    /// Like [`Self::reserve`], for a lease that can grow to `max_size` bytes. The segments beyond
    /// `size` are vacant until [`crate::Pager::grow`] or [`Self::grow`] reserves them.
    pub fn reserve_growable(
        bricks: &[Endpoint],
        size: usize,
        max_size: usize,
        settings: LeaseSettings,
    ) -> Result<Self> {
        let table = SegmentTable::reserve(bricks, size, max_size, &settings)?;
        Self::connect(table.clone(), settings.clone())
            .inspect_err(|_| table.release_best_effort(&settings))
    }

    /// Connects to a lease that another process owns, and whose [`Self::export_table`] gave
    /// `table`. [`Self::acquire`] then takes the lease over.
    ///
    /// Fails if the table is invalid, or if a brick that holds a replica is unreachable.
    pub fn join(table: SegmentTable, settings: LeaseSettings) -> Result<Self> {
        table.validate()?;
        Self::connect(table, settings)
    }

    /// Returns a lease with no segments, for a pager that never evicts.
    pub(crate) fn empty(settings: LeaseSettings) -> Result<Self> {
        Self::connect(SegmentTable::empty(LeaseId(0)), settings)
    }

    /// Starts a keepalive thread for each brick of `table`. Bricks that hold replicas are connected
    /// before this returns.
    fn connect(table: SegmentTable, settings: LeaseSettings) -> Result<Self> {
        let lease = Self { state: Arc::new(LeaseState::new(table.id, table.epoch, settings)?) };
        for (brick, connection) in lease.state.set_table(table.clone()) {
            let has_replicas = table.has_replicas_on(brick.id);
            let keepalive = Keepalive { state: lease.state.clone(), brick, connection };
            if has_replicas {
                keepalive.connect()?;
            }
            keepalive.spawn()?;
        }
        Ok(lease)
    }

    /// Makes `table` the current one, and connects to its new bricks in the background.
    fn install_table(&self, table: SegmentTable) -> Result<()> {
        for (brick, connection) in self.state.set_table(table) {
            connection.grant_grace_period();
            Keepalive { state: self.state.clone(), brick, connection }.spawn()?;
        }
        Ok(())
    }

    /// Adopts a newer table from the lease's owner. Fails if this process may change the table
    /// itself, or if `table` is invalid or belongs to another lease.
    pub(crate) fn update_table(&self, table: SegmentTable) -> Result<()> {
        table.validate()?;
        let access = self.state.table_access.lock();
        let current = self.state.view().table;
        if *access != TableAccess::ReadOnly
            || table.id != current.id
            || table.segments.len() != current.segments.len()
        {
            return Err(Error::Invalid("a segment table of another lease"));
        }
        self.install_table(table)
    }

    /// Returns the id under which the bricks list the lease.
    pub fn id(&self) -> LeaseId {
        self.state.view.read().table.id
    }

    /// Returns the epoch that this process sends with its requests.
    pub fn epoch(&self) -> Epoch {
        *self.state.epoch.lock()
    }

    /// Returns the number of reserved segments. A segment counts once, however many replicas it
    /// has.
    pub fn segments(&self) -> usize {
        self.state.view.read().table.reserved().count()
    }

    /// Returns the number of segments, including the vacant ones.
    pub(crate) fn max_segments(&self) -> usize {
        self.state.view.read().table.segments.len()
    }

    /// Returns what the lease has on each of its bricks.
    pub fn placement(&self) -> Vec<BrickPlacement> {
        let view = self.state.view();
        let placement = view.live_bricks().map(|(brick, connection)| {
            let replicas = || view.table.replicas_on(brick.id);
            BrickPlacement {
                url: brick.url.clone(),
                segments: replicas().filter(|replica| replica.is_complete).count(),
                building: replicas().filter(|replica| !replica.is_complete).count(),
                draining: !view.table.is_wanted(brick.id),
                health: connection.health(),
            }
        });
        placement.collect()
    }

    /// Returns the health of the segment that is worst off.
    pub fn health(&self) -> Health {
        let repair_error = self.state.repair_error.lock().clone();
        self.state.view().health(repair_error)
    }

    /// Returns a copy of the segment table with the current epoch, which another process needs to
    /// [`Self::join`]. The table includes the lease's secret keys.
    pub fn export_table(&self) -> SegmentTable {
        self.state.clone_table()
    }

    /// Returns the current table, whose epoch may be out of date. The result points to the same
    /// allocation until the table changes.
    pub(crate) fn table(&self) -> Arc<SegmentTable> {
        self.state.view.read().table.clone()
    }

    /// Tries to take the lease over with `bid`, a [successor](Epoch::successor) of the current
    /// epoch, and returns whether the bid has won.
    ///
    /// The table's first brick decides. If the bid wins there, the other bricks are sent it too,
    /// which fences the former owner off all of them. After an error the result is unknown, and
    /// only another call with the same bid can find it out.
    pub fn acquire(&self, bid: Epoch) -> Result<bool> {
        let view = self.state.view();
        let version = view.table.version;
        let mut connections = view.live_bricks().map(|(_, connection)| connection);
        let decider = connections.next().ok_or(Error::Invalid("the lease has no brick"))?;
        let won = decider.control_request(|link| {
            let won = link.bid(bid, version)? == bid;
            if won {
                *self.state.epoch.lock() = bid;
                decider.set_loss(None);
            }
            Ok(won)
        })?;
        if won {
            for connection in connections {
                // A brick that misses the bid gets no other request from this process until its
                // keepalive thread has reconnected, and repeated the bid.
                let _ = connection.control_request(|link| link.bid(bid, version));
            }
        }
        Ok(won)
    }

    /// Takes the lease over after the only rival has given up for good.
    ///
    /// The new epoch outbids anything that the rival may have sent. The call waits for no brick:
    /// each learns the epoch from its next heartbeat.
    pub fn acquire_uncontested(&self) {
        let mut epoch = self.state.epoch.lock();
        *epoch = epoch.takeover();
        drop(epoch);
        self.for_each_connection(|connection| connection.grant_grace_period());
    }

    /// Proceeds as if `bid` had won, because an operator has asserted that no rival's bid has.
    ///
    /// If the operator is wrong, a brick that has accepted the rival's bid still refuses this
    /// process, which therefore never reads what the rival wrote.
    pub fn assume_won(&self, bid: Epoch) {
        *self.state.epoch.lock() = bid;
        self.for_each_connection(|connection| connection.grant_grace_period());
    }

    /// Ends the lease, and frees its segments on all bricks. Their contents are lost.
    ///
    /// Only the owner may call this. Fails if a brick refuses or is unreachable, in which case that
    /// brick keeps its segments.
    pub fn release(&self) -> Result<()> {
        self.disconnect();
        self.set_table_access(TableAccess::ReadOnly);
        self.export_table().release(self.settings())
    }

    /// Closes all connections, which stops the keepalive and repair threads.
    pub(crate) fn disconnect(&self) {
        self.state.disconnect();
    }

    /// Returns whether the lease has been released, migrated away or taken over.
    pub fn is_disconnected(&self) -> bool {
        self.state.is_disconnected()
    }

    /// Returns the settings with which the lease reaches its bricks.
    pub fn settings(&self) -> &LeaseSettings {
        &self.state.settings
    }

    /// Returns how long a link may be silent before it counts as failed.
    pub(crate) fn link_timeout(&self) -> Duration {
        self.state.link_timeout()
    }

    /// Returns the numbers of pager threads for which each connection has links.
    pub(crate) fn workers(&self) -> WorkerCounts {
        self.state.workers
    }

    pub(crate) fn doorbell(&self) -> &Arc<Doorbell> {
        &self.state.doorbell
    }

    /// Returns whether the connection to every brick that has not been dropped is up.
    pub(crate) fn are_all_bricks_up(&self) -> bool {
        self.state.view().live_bricks().all(|(_, connection)| connection.is_up())
    }

    /// Calls `visit` with the connection to each brick that has not been dropped. The view's read
    /// lock is held meanwhile, so `visit` must not block.
    pub(crate) fn for_each_connection(&self, visit: impl FnMut(&Arc<BrickConnection>)) {
        self.state.view.read().live_bricks().map(|(_, connection)| connection).for_each(visit);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.disconnect();
    }
}
