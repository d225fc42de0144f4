//! The brick's side of one lease: which epoch owns it, and which connections may use it.
//!
//! This is where former owners are fenced. Every access to the memory checks its epoch under the
//! read lock, and a bid takes the write lock.

use std::io;
use std::net::Shutdown;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use net::Stream;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::handover::{FileId, SavedLease};
use super::memory::LeaseMemory;
use super::saved_layers::{LayerSaver, RestoredLayers};
use crate::identity::{Key, Lineage};
use crate::sys::verbs::QueuePair;
use crate::{BrickError, Channel, Epoch, LeaseId, LeaseStatus};

/// One lease, as a brick holds it.
pub(super) struct BrickLease {
    pub(super) name: String,
    pub(super) key: Key,
    pub(super) lineage: Option<Lineage>,
    /// Whether a later term of the lineage has begun. The lease is then about to end.
    pub(super) is_taken_over: AtomicBool,
    pub(super) pages_read: AtomicU64,
    pub(super) pages_written: AtomicU64,
    /// The number of segments that the ledger counts for the lease, including any being allocated.
    pub(super) reserved: AtomicUsize,
    /// Whether a write has been refused for lack of RAM, and no heartbeat has found RAM free since.
    pub(super) is_out_of_memory: AtomicBool,
    /// Whether the lease comes from a predecessor, and has yet to be pinned for RDMA again.
    pub(super) needs_repinning: AtomicBool,
    /// Held while segments are allocated, pinned, sealed or freed. I/O requests do not wait for this lock.
    /// It is taken before `state`.
    pub(super) resize_lock: Mutex<()>,
    /// Held for reading across each access to the memory, and never while waiting for a peer. So
    /// once a bid has the write lock, no access of the former owner is in progress.
    state: RwLock<State>,
}

pub(super) struct State {
    /// The owner's epoch, or `None` once the lease has ended.
    epoch: Option<Epoch>,
    /// The highest version of the segment table with which a bid has won.
    table_version: u64,
    connections: Vec<Connection>,
    pub(super) memory: LeaseMemory,
    /// Set while no connection's latest bid is the owner's epoch.
    orphaned_since: Option<Instant>,
    /// When the owner has last bid, as it does in each heartbeat.
    last_heartbeat: Instant,
    /// Whether the lease has been handed to a successor, so that this process may not change it.
    is_handed_over: bool,
}

/// A socket that is attached to the lease.
struct Connection {
    stream: Arc<Stream>,
    /// The id that all connections of one client share.
    client: u64,
    channel: Channel,
    last_bid: Option<Epoch>,
    /// The NIC cannot check epochs, so only the owner has queue pairs, and a new owner's bid
    /// destroys them.
    queue: Option<QueuePair>,
}

impl Connection {
    fn uses(&self, stream: &Arc<Stream>) -> bool {
        Arc::ptr_eq(&self.stream, stream)
    }
}

/// Fails unless `epoch` is the `owner`'s, or would outbid it.
fn check_not_stale(owner: Epoch, epoch: Epoch) -> Result<(), BrickError> {
    if owner.after_bid(epoch) == epoch { Ok(()) } else { Err(BrickError::StaleEpoch) }
}

impl State {
    /// Returns the owner's epoch. Fails if the lease has ended, or has been handed over.
    fn owner(&self) -> Result<Epoch, BrickError> {
        if self.is_handed_over {
            Err(BrickError::Restarting)
        } else {
            self.epoch.ok_or(BrickError::UnknownLease)
        }
    }

    /// Detaches the connections that match `predicate`, shuts their sockets down, and destroys
    /// their queue pairs.
    fn close_connections(&mut self, predicate: impl Fn(&Connection) -> bool) {
        for connection in self.connections.extract_if(.., |connection| predicate(connection)) {
            connection.stream.shutdown(Shutdown::Both);
        }
        self.update_orphaned_since();
    }

    fn update_orphaned_since(&mut self) {
        if self.connections.iter().any(|connection| connection.last_bid == self.epoch) {
            self.orphaned_since = None;
        } else {
            self.orphaned_since.get_or_insert_with(Instant::now);
        }
    }
}

impl BrickLease {
    /// Returns a lease that `epoch` owns. It is an orphan until that owner connects and bids.
    pub(super) fn new(
        name: String,
        key: Key,
        lineage: Option<Lineage>,
        epoch: Epoch,
        memory: LeaseMemory,
    ) -> Self {
        memory.publish_owner(Some(epoch));
        Self {
            name,
            key,
            lineage,
            is_taken_over: false.into(),
            pages_read: 0.into(),
            pages_written: 0.into(),
            reserved: memory.segments.len().into(),
            is_out_of_memory: false.into(),
            needs_repinning: false.into(),
            resize_lock: Mutex::default(),
            state: RwLock::new(State {
                epoch: Some(epoch),
                table_version: 0,
                connections: Vec::new(),
                memory,
                orphaned_since: Some(Instant::now()),
                last_heartbeat: Instant::now(),
                is_handed_over: false,
            }),
        }
    }

    /// Returns the lease that a predecessor has `saved`.
    pub(super) fn restore(
        saved: &SavedLease,
        mut memory: LeaseMemory,
        layers: &RestoredLayers,
    ) -> io::Result<Self> {
        for (id, segment) in &mut memory.segments {
            saved.tops.get(id).map(|top| layers.restore_top(segment, top)).transpose()?;
        }
        memory.layer_changes = saved.is_layered.into();
        memory.is_mapped = saved.is_mapped;
        let mut lease =
            Self::new(saved.name.clone(), saved.key, saved.lineage, saved.epoch, memory);
        lease.needs_repinning = true.into();
        let state = lease.state.get_mut();
        state.table_version = saved.version;
        state.orphaned_since =
            Instant::now().checked_sub(saved.orphaned_for).or(state.orphaned_since);
        Ok(lease)
    }

    /// Closes all connections, and refuses every later request. Returns the state that a successor
    /// needs, or `None` if the lease has ended.
    pub(super) fn hand_over(&self, layers: &mut LayerSaver) -> io::Result<Option<SavedLease>> {
        let mut state = self.state.write();
        state.is_handed_over = true;
        state.close_connections(|_| true);
        let file = FileId::of(state.memory.file())?;
        let tops = state.memory.segments.iter();
        let tops = tops.map(|(id, segment)| Ok((*id, layers.save_top(segment)?)));
        let tops = tops.collect::<io::Result<_>>()?;
        Ok(state.epoch.map(|epoch| SavedLease {
            name: self.name.clone(),
            key: self.key,
            epoch,
            version: state.table_version,
            orphaned_for: state.orphaned_since.map_or(Duration::ZERO, |since| since.elapsed()),
            file,
            segments: state.memory.offsets(),
            tops,
            lineage: self.lineage,
            is_layered: state.memory.is_layered(),
            is_mapped: state.memory.is_mapped,
        }))
    }

    /// Like [`Self::with_memory_mut`], but fails unless `epoch` owns the lease or would outbid its
    /// owner.
    pub(super) fn with_memory_as_owner<T>(
        &self,
        epoch: Epoch,
        change: impl FnOnce(&mut LeaseMemory) -> T,
    ) -> Result<T, BrickError> {
        let mut state = self.state.write();
        check_not_stale(state.owner()?, epoch)?;
        Ok(change(&mut state.memory))
    }

    /// Runs `read` under the read lock.
    pub(super) fn with_memory<T>(&self, read: impl FnOnce(&LeaseMemory) -> T) -> T {
        read(&self.state.read().memory)
    }

    /// Runs `change` under the write lock, which delays all of the lease's I/O.
    pub(super) fn with_memory_mut<T>(&self, change: impl FnOnce(&mut LeaseMemory) -> T) -> T {
        change(&mut self.state.write().memory)
    }

    pub(super) fn status(&self, id: LeaseId) -> LeaseStatus {
        let state = self.state.read();
        let elapsed_ms =
            |since: Instant| since.elapsed().as_millis().try_into().unwrap_or(u64::MAX);
        LeaseStatus {
            id,
            name: self.name.clone(),
            segments: state.memory.segments.len(),
            resident_bytes: state.memory.resident_bytes(),
            epoch: state.epoch.map_or(0, Epoch::counter),
            orphaned_ms: state.orphaned_since.map(elapsed_ms),
            silent_ms: elapsed_ms(state.last_heartbeat),
            pages_read: self.pages_read.load(Ordering::Relaxed),
            pages_written: self.pages_written.load(Ordering::Relaxed),
        }
    }

    /// Attaches `stream` to the lease.
    ///
    /// A control connection first closes all earlier connections of its `client`, so that none of
    /// their writes can take effect later. Any other fails unless the client has a control
    /// connection.
    pub(super) fn attach(
        &self,
        stream: Arc<Stream>,
        client: u64,
        channel: Channel,
    ) -> Result<(), BrickError> {
        let mut state = self.state.write();
        state.owner()?;
        let is_control =
            |other: &Connection| other.client == client && other.channel == Channel::Control;
        if channel == Channel::Control {
            state.close_connections(|earlier| earlier.client == client);
        } else if !state.connections.iter().any(is_control) {
            // Nothing would close this connection if its client fell silent.
            return Err(BrickError::Other("the client's control connection has ended".into()));
        }
        state.connections.push(Connection { stream, client, channel, last_bid: None, queue: None });
        Ok(())
    }

    /// Gives the connection of `stream` the queue pair that `open` creates, and returns the other
    /// half of `open`'s result. Returns `None` unless `stream` is attached and `epoch` owns the
    /// lease.
    pub(super) fn add_queue_pair<T>(
        &self,
        stream: &Arc<Stream>,
        epoch: Epoch,
        open: impl FnOnce(&mut LeaseMemory) -> Result<(QueuePair, T), BrickError>,
    ) -> Result<Option<T>, BrickError> {
        let state = &mut *self.state.write();
        let connection = state.connections.iter_mut().find(|connection| connection.uses(stream));
        let Some(connection) = connection.filter(|_| state.epoch == Some(epoch)) else {
            return Ok(None);
        };
        let (queue, result) = open(&mut state.memory)?;
        connection.queue = Some(queue);
        Ok(Some(result))
    }

    /// Closes the connection of `stream`. With a control connection, all others of its client close
    /// too.
    pub(super) fn detach(&self, stream: &Arc<Stream>) {
        let mut state = self.state.write();
        let control = state
            .connections
            .iter()
            .find(|connection| connection.uses(stream) && connection.channel == Channel::Control);
        let client = control.map(|control| control.client);
        state.close_connections(|connection| {
            connection.uses(stream) || Some(connection.client) == client
        });
    }

    /// Processes a `bid` from `stream`, and returns the epoch that owns the lease afterwards.
    /// Returns `None` if the stream is not attached, or the lease has ended.
    ///
    /// A bid wins if it repeats or outbids the owner's epoch, and its `table_version` is not older
    /// than the lease's. By the time this returns, a former owner is fenced on every transport.
    pub(super) fn bid(
        &self,
        stream: &Arc<Stream>,
        bid: Epoch,
        table_version: u64,
    ) -> Option<Epoch> {
        let state = &mut *self.state.write();
        let bidder = state.connections.iter_mut().find(|connection| connection.uses(stream))?;
        bidder.last_bid = Some(bid);
        let client = bidder.client;
        let owner = state.epoch?;
        if table_version >= state.table_version && owner.after_bid(bid) == bid {
            state.epoch = Some(bid);
            state.table_version = table_version;
            state.last_heartbeat = Instant::now();
            if bid != owner {
                for other in state.connections.iter_mut().filter(|other| other.client != client) {
                    other.queue = None;
                }
            }
        }
        state.update_orphaned_since();
        state.memory.publish_owner(state.epoch);
        state.epoch
    }

    /// Takes the read lock for an access to the memory. Returns `None` unless `epoch` owns the
    /// lease and `stream` is attached, both of which then stay true for as long as the guard lives.
    pub(super) fn lock_for_io(
        &self,
        stream: &Arc<Stream>,
        epoch: Epoch,
    ) -> Option<RwLockReadGuard<'_, State>> {
        let state = self.state.read();
        let is_attached = state.connections.iter().any(|connection| connection.uses(stream));
        (is_attached && state.epoch == Some(epoch)).then_some(state)
    }

    /// Ends the lease, unless `check` fails on its state and its owner's epoch. That fences
    /// everybody, but leaves the segments for the ledger to free.
    fn end_if(
        &self,
        check: impl FnOnce(&State, Epoch) -> Result<(), BrickError>,
    ) -> Result<(), BrickError> {
        let mut state = self.state.write();
        check(&state, state.owner()?)?;
        state.epoch = None;
        state.memory.publish_owner(None);
        state.close_connections(|_| true);
        Ok(())
    }

    /// Ends the lease. Fails unless `epoch` owns it or would outbid its owner.
    pub(super) fn end_as_owner(&self, epoch: Epoch) -> Result<(), BrickError> {
        self.end_if(|_, owner| check_not_stale(owner, epoch))
    }

    /// Ends the lease. Fails unless it has been an orphan for at least `age`.
    pub(super) fn end_if_orphaned(&self, age: Duration) -> Result<(), BrickError> {
        self.end_if(|state, _| match state.orphaned_since {
            Some(since) if since.elapsed() >= age => Ok(()),
            _ => Err(BrickError::InUse),
        })
    }

    /// Ends the lease, whoever owns it. Returns `false` if it had already ended or been handed
    /// over.
    pub(super) fn end(&self) -> bool {
        self.end_if(|_, _| Ok(())).is_ok()
    }

    /// Closes all connections, as a network failure would.
    #[cfg(test)]
    pub(super) fn hang_up(&self) {
        self.state.write().close_connections(|_| true);
    }
}
