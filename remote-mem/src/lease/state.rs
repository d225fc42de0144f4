//! The state that a lease shares with its threads: the current segment table, a connection to each
//! of its bricks, and the epoch.
//!
//! The table is copied on write. A thread that changes it locks [`LeaseState::table_access`], edits
//! a clone, and publishes that with [`LeaseState::set_table`]. Readers take a [`TableView`].

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use net::Endpoint;
use parking_lot::{Condvar, Mutex, RwLock};

use super::settings::LeaseSettings;
use super::table::{BrickEntry, Replica, SegmentTable};
use crate::identity::{BrickId, random};
use crate::link::{BrickConnection, Doorbell};
use crate::protocol::Address;
use crate::workers::WorkerCounts;
use crate::{Epoch, Error, Health, LeaseId, Page, Result};

/// The changes that this process may make to the segment table, ordered from none to all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum TableAccess {
    /// Another process owns the lease, or may have been sent its final table.
    ReadOnly,
    /// The lease is being migrated. Bricks may be dropped and replicas completed, but no segment
    /// may be allocated, because the next owner might not learn of it.
    NoAllocation,
    /// This process owns the lease, and is not migrating it.
    ReadWrite,
}

/// The state that a [`super::Lease`] shares with its keepalive threads.
pub(super) struct LeaseState {
    pub(super) settings: LeaseSettings,
    /// A random id, by which bricks tell this client's connections from those of another that has
    /// joined the lease.
    pub(super) client_id: u64,
    /// The numbers of pager threads for which each connection has links.
    pub(super) workers: WorkerCounts,
    pub(super) doorbell: Arc<Doorbell>,
    /// The current epoch. The one in the published table may be out of date.
    pub(super) epoch: Mutex<Epoch>,
    /// The table lock. It is held throughout each change to the table, including the change's I/O.
    pub(super) table_access: Mutex<TableAccess>,
    /// The published table. Fault threads take this lock, so it is never held across I/O.
    pub(super) view: RwLock<TableView>,
    /// The reason for which the last attempt to add missing replicas left some missing.
    pub(super) repair_error: Mutex<Option<String>>,
    /// The bricks that have been asked for their free space, and have not replied yet.
    pub(super) pending_queries: Mutex<Vec<Endpoint>>,
    /// The bricks that are not dropped when they have been drained.
    pub(super) retained: Mutex<Vec<Endpoint>>,
    pub(super) is_taken_over: AtomicBool,
    pub(super) on_takeover: OnceLock<Box<dyn Fn() + Send + Sync>>,
    /// Whether the repair thread should examine the table again.
    repair_requested: Mutex<bool>,
    repair_wakeup: Condvar,
    is_disconnected: AtomicBool,
}

/// One version of the segment table, with the connections to its bricks.
#[derive(Clone)]
pub(super) struct TableView {
    pub(super) table: Arc<SegmentTable>,
    /// One connection for each of the table's bricks, in the same order.
    pub(super) connections: Vec<Arc<BrickConnection>>,
}

impl LeaseState {
    /// Returns the state of lease `id`, with an empty, read-only table.
    pub(super) fn new(id: LeaseId, epoch: Epoch, settings: LeaseSettings) -> Result<Self> {
        let workers = WorkerCounts::for_threads(settings.threads);
        let doorbell =
            Doorbell::new(workers.fault_threads).map_err(Error::system("make an eventfd"))?;
        let view = TableView { table: Arc::new(SegmentTable::empty(id)), connections: Vec::new() };
        Ok(Self {
            settings,
            client_id: random(),
            workers,
            doorbell: Arc::new(doorbell),
            epoch: Mutex::new(epoch),
            table_access: Mutex::new(TableAccess::ReadOnly),
            view: RwLock::new(view),
            repair_error: Mutex::new(None),
            pending_queries: Mutex::new(Vec::new()),
            retained: Mutex::new(Vec::new()),
            is_taken_over: AtomicBool::new(false),
            on_takeover: OnceLock::new(),
            repair_requested: Mutex::new(false),
            repair_wakeup: Condvar::new(),
            is_disconnected: AtomicBool::new(false),
        })
    }

    /// Returns the current view, which can be used without holding any lock.
    pub(super) fn view(&self) -> TableView {
        self.view.read().clone()
    }

    /// Returns a copy of the table, with the current epoch.
    pub(super) fn clone_table(&self) -> SegmentTable {
        let table = self.view.read().table.clone();
        SegmentTable { epoch: *self.epoch.lock(), ..(*table).clone() }
    }

    /// Publishes `table`, and closes the connections to the bricks that it has dropped.
    ///
    /// Returns the bricks that are new, each with a connection that needs a keepalive thread.
    pub(super) fn set_table(&self, table: SegmentTable) -> Vec<(BrickEntry, Arc<BrickConnection>)> {
        let old = self.view();
        let mut added = Vec::new();
        let connection_to = |brick: &BrickEntry| {
            // The key identifies an entry, because a brick that is dropped and added again keeps
            // its id.
            if let Some((_, known)) = old.bricks().find(|(entry, _)| entry.key.matches(&brick.key))
            {
                return known.clone();
            }
            let name = format!("the brick at {}", brick.url);
            let connection = Arc::new(BrickConnection::new(name, self.doorbell.clone()));
            added.push((brick.clone(), connection.clone()));
            connection
        };
        let connections = table.bricks.iter().map(connection_to).collect();
        let view = TableView { table: Arc::new(table), connections };
        *self.view.write() = view.clone();
        for connection in old.connections.iter().chain(&view.connections) {
            let is_live = view.live_bricks().any(|(_, live)| Arc::ptr_eq(live, connection));
            if !is_live || self.is_disconnected() {
                connection.close();
            }
        }
        self.doorbell.ring_all();
        added
    }

    /// Returns how long a link may be silent. That is shorter if there are replicas to fail over
    /// to.
    pub(super) fn link_timeout(&self) -> Duration {
        let is_replicated = self.view.read().table.replicas > 1;
        if is_replicated { self.settings.failover_timeout() } else { self.settings.timeout }
    }

    /// Makes the repair thread examine the table again.
    pub(super) fn wake_repair(&self) {
        *self.repair_requested.lock() = true;
        self.repair_wakeup.notify_all();
    }

    /// Waits up to `timeout` for a call of [`Self::wake_repair`], unless there has been one since
    /// the last wait.
    pub(super) fn wait_for_repair_wakeup(&self, timeout: Duration) {
        let mut requested = self.repair_requested.lock();
        self.repair_wakeup.wait_while_for(&mut requested, |requested| !*requested, timeout);
        *requested = false;
    }

    /// Closes all connections, and any that a later table adds.
    pub(super) fn disconnect(&self) {
        self.is_disconnected.store(true, Ordering::SeqCst);
        for connection in &self.view().connections {
            connection.close();
        }
        self.wake_repair();
    }

    /// Gives the lease up on all bricks, because one has said that it has been taken over. The others
    /// may not know, so going on with them alone would give the VM two owners.
    pub(super) fn give_up(&self, cause: &str) {
        self.disconnect();
        for connection in &self.view().connections {
            connection.set_failure(cause.to_owned());
            connection.set_loss(Some(cause.to_owned()));
        }
        if !self.is_taken_over.swap(true, Ordering::SeqCst)
            && let Some(notify) = self.on_takeover.get()
        {
            notify();
        }
    }

    pub(super) fn is_disconnected(&self) -> bool {
        self.is_disconnected.load(Ordering::SeqCst)
    }
}

impl TableView {
    /// Returns every brick in the table, with its connection.
    pub(super) fn bricks(&self) -> impl Iterator<Item = (&BrickEntry, &Arc<BrickConnection>)> {
        self.table.bricks.iter().zip(&self.connections)
    }

    /// Like [`Self::bricks`], but without the bricks that have been dropped.
    pub(super) fn live_bricks(&self) -> impl Iterator<Item = (&BrickEntry, &Arc<BrickConnection>)> {
        self.bricks().filter(|(brick, _)| !brick.dropped)
    }

    /// Returns the position of `brick`, which must be in the table.
    pub(super) fn brick_index(&self, brick: BrickId) -> usize {
        let index = self.table.bricks.iter().position(|entry| entry.id == brick);
        index.expect("every replica's brick is in the table")
    }

    /// Returns the connection to `brick`, which must be in the table.
    pub(super) fn connection(&self, brick: BrickId) -> &Arc<BrickConnection> {
        &self.connections[self.brick_index(brick)]
    }

    /// Returns where to read `page`: from the first complete replica whose connection is up, or if
    /// all are down, from the first complete one. Returns `None` if the page's segment is vacant.
    pub(super) fn locate(&self, page: Page) -> Option<(&Arc<BrickConnection>, Address)> {
        let complete = self.table.replicas_of(page).iter().filter(|replica| replica.is_complete);
        let best = complete.min_by_key(|replica| !self.connection(replica.brick).is_up())?;
        Some((self.connection(best.brick), best.address(page)))
    }

    /// Returns the health of the segment that is worst off. `repair_error` explains missing
    /// replicas.
    pub(super) fn health(&self, repair_error: Option<String>) -> Health {
        let table = &*self.table;
        let by_brick: Vec<_> =
            self.connections.iter().map(|connection| connection.health()).collect();
        let health_of = |replica: &Replica| &by_brick[self.brick_index(replica.brick)];

        // A segment can be read as well as its best complete replica can.
        let by_segment = table.segments.iter().filter_map(|replicas| {
            replicas.iter().filter(|replica| replica.is_complete).map(health_of).min()
        });
        if let Some(worst) = by_segment.max().filter(|worst| **worst != Health::Healthy) {
            return worst.clone();
        }
        // A write needs every replica.
        if let Some(cause) = self.live_bricks().find_map(|(_, connection)| connection.write_stall())
        {
            return Health::Stalled(cause);
        }
        if let Some((brick, _)) = self.live_bricks().find(|(brick, _)| brick.stopping) {
            let state = repair_error.as_deref().unwrap_or("its segments are being moved");
            return Health::Degraded(format!("the brick at {} waits to stop: {state}", brick.url));
        }
        if let Some(cause) =
            table.segments.iter().flatten().find_map(|replica| health_of(replica).cause())
        {
            return Health::Degraded(cause.to_owned());
        }
        let under_replicated = table.reserved().filter(|(_, replicas)| {
            replicas.iter().filter(|replica| replica.is_complete).count() < table.replicas
        });
        match under_replicated.count() {
            0 => Health::Healthy,
            count => Health::Degraded(format!(
                "{count} of {} segments have fewer than {} copies: {}",
                table.reserved().count(),
                table.replicas,
                repair_error.as_deref().unwrap_or("they are being rebuilt"),
            )),
        }
    }
}
