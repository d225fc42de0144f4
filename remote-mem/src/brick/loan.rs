//! One lease on a brick: who owns it, and which connections may use it.

use std::net::Shutdown;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{RwLock, RwLockReadGuard};

use super::memory::Memory;
use crate::identity::Key;
use crate::net::Socket;
use crate::protocol::Refusal;
use crate::{Channel, Epoch, LeaseId, LeaseStatus};

pub(super) struct Loan {
    name: String,
    pub(super) key: Key,
    pub(super) memory: Memory,
    /// Held for reading across each access to `memory`, and never across network I/O. So once a
    /// change of owner has the lock, no request of the old one is half done.
    state: RwLock<State>,
}

pub(super) struct State {
    /// `None` once the loan has ended.
    epoch: Option<Epoch>,
    connections: Vec<Connection>,
    orphaned: Option<Instant>,
}

struct Connection {
    socket: Arc<Socket>,
    client: u64,
    channel: Channel,
    claimed: Option<Epoch>,
}

impl State {
    fn close(&mut self, which: impl Fn(&Connection) -> bool) {
        for connection in self.connections.extract_if(.., |connection| which(connection)) {
            let _ = connection.socket.shutdown(Shutdown::Both);
        }
        self.note_owner();
    }

    fn note_owner(&mut self) {
        let owned = self.connections.iter().any(|connection| connection.claimed == self.epoch);
        self.orphaned = if owned { None } else { self.orphaned.or(Some(Instant::now())) };
    }
}

impl Loan {
    pub(super) fn new(name: String, key: Key, epoch: Epoch, memory: Memory) -> Self {
        memory.publish_owner(Some(epoch));
        let orphaned = Some(Instant::now());
        let state = RwLock::new(State { epoch: Some(epoch), connections: Vec::new(), orphaned });
        Self { name, key, memory, state }
    }

    pub(super) fn status(&self, id: LeaseId) -> LeaseStatus {
        let state = self.state.read();
        let milliseconds =
            |since: Instant| since.elapsed().as_millis().try_into().unwrap_or(u64::MAX);
        LeaseStatus {
            id,
            name: self.name.clone(),
            segments: self.memory.segments(),
            resident_bytes: self.memory.resident_bytes(),
            epoch: state.epoch.map_or(0, Epoch::counter),
            orphaned_ms: state.orphaned.map(milliseconds),
        }
    }

    /// Admits `socket` in place of the client's earlier connection, whose writes can no longer land.
    pub(super) fn attach(
        &self,
        socket: Arc<Socket>,
        client: u64,
        channel: Channel,
    ) -> Result<(), Refusal> {
        let mut state = self.state.write();
        state.epoch.ok_or(Refusal::UnknownLease)?;
        state.close(|earlier| (earlier.client, earlier.channel) == (client, channel));
        state.connections.push(Connection { socket, client, channel, claimed: None });
        Ok(())
    }

    pub(super) fn detach(&self, socket: &Arc<Socket>) {
        self.state.write().close(|connection| Arc::ptr_eq(&connection.socket, socket));
    }

    /// Takes a bid for the lease, and returns the epoch that holds afterwards.
    pub(super) fn claim(&self, socket: &Arc<Socket>, bid: Epoch) -> Option<Epoch> {
        let state = &mut *self.state.write();
        let mut connections = state.connections.iter_mut();
        let connection = connections.find(|connection| Arc::ptr_eq(&connection.socket, socket))?;
        connection.claimed = Some(bid);
        state.epoch = Some(state.epoch?.after_bid(bid));
        state.note_owner();
        self.memory.publish_owner(state.epoch);
        state.epoch
    }

    /// While the guard lives, `epoch` owns the memory and `socket` may use it.
    pub(super) fn admit(
        &self,
        socket: &Arc<Socket>,
        epoch: Epoch,
    ) -> Option<RwLockReadGuard<'_, State>> {
        let state = self.state.read();
        let attached = state.connections.iter().any(|open| Arc::ptr_eq(&open.socket, socket));
        (attached && state.epoch == Some(epoch)).then_some(state)
    }

    fn end_if(
        &self,
        check: impl FnOnce(&State, Epoch) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let mut state = self.state.write();
        check(&state, state.epoch.ok_or(Refusal::UnknownLease)?)?;
        state.epoch = None;
        self.memory.publish_owner(None);
        state.close(|_| true);
        Ok(())
    }

    pub(super) fn end_for_owner(&self, owner: Epoch) -> Result<(), Refusal> {
        self.end_if(|_, epoch| {
            (epoch.after_bid(owner) == owner).then_some(()).ok_or(Refusal::Stale)
        })
    }

    pub(super) fn end_if_orphaned(&self, age: Duration) -> Result<(), Refusal> {
        let old_enough = |state: &State| state.orphaned.is_some_and(|since| since.elapsed() >= age);
        self.end_if(|state, _| old_enough(state).then_some(()).ok_or(Refusal::InUse))
    }

    #[cfg(test)]
    pub(super) fn hang_up(&self) {
        self.state.write().close(|_| true);
    }

    pub(super) fn end(&self) {
        let _ = self.end_if(|_, _| Ok(()));
    }
}
