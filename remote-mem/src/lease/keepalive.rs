//! The thread that a lease runs for each of its bricks.
//!
//! The thread sends heartbeats, reconnects after a failure, and returns the segments that the table
//! no longer uses. Once the brick has been dropped from the table, the thread releases the lease
//! there.

use std::io;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use net::{Endpoint, Stream};
use parking_lot::{Mutex, MutexGuard};

use super::client::BrickClient;
use super::state::{LeaseState, TableAccess};
use super::table::{BrickEntry, SegmentTable};
use crate::link::{
    BrickConnection, BulkLink, DemandLink, LinkError, LinkSet, PacedDemandLink, Pacer, RdmaBulk,
    RdmaClient, RdmaDemandLink, SharedDemandLink, SharedMemory, SocketDemandLink, Transport,
};
use crate::protocol::{AdminReply, AdminRequest, AttachReply, HEARTBEAT_INTERVAL};
use crate::{BrickError, Channel, Error, Health, Result};

/// The pause after a failed attempt to reconnect.
const RECONNECT_INTERVAL: Duration = Duration::from_millis(50);
/// The pause between attempts to release the lease on a dropped brick that is no longer wanted.
const RELEASE_RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// The most dropped bricks that stay in the table while they do not reply. A brick that has been
/// forgotten, and then comes back, lists the lease as an orphan.
const MAX_DROPPED_BRICKS: usize = 32;

/// Keeps the connection to one brick up.
pub(super) struct Keepalive {
    pub(super) state: Arc<LeaseState>,
    /// The brick's entry when it was added. Only its URL, id and key, which never change, are used.
    pub(super) brick: BrickEntry,
    pub(super) connection: Arc<BrickConnection>,
}

impl Keepalive {
    fn client(&self) -> BrickClient {
        BrickClient::new(self.brick.url.clone(), self.state.link_timeout())
            .with_tls(self.state.settings.tls.clone())
    }

    /// Opens a socket for `channel`, and attaches it to the lease. Returns the socket, the brick's
    /// reply, and a queue pair if the channel carries pages over RDMA.
    fn attach(&self, channel: Channel) -> Result<(Stream, AttachReply, Option<RdmaClient>)> {
        let client = self.client();
        let stream = client.connect()?;
        let rdma = if matches!(client.url, Endpoint::Rdma(_)) && channel != Channel::Control {
            let port = self.state.settings.rdma.resolve_for(stream.socket())?;
            Some(RdmaClient::new(port, client.timeout)?)
        } else {
            None
        };
        let queue = rdma.as_ref().map(|rdma| (rdma.address(), *self.state.epoch.lock()));
        let table = self.state.view().table;
        let request = AdminRequest::Attach {
            brick: self.brick.id,
            lease: table.id,
            lineage: Some(table.lineage),
            key: self.brick.key,
            client: self.state.client_id,
            channel,
            queue,
        };
        let AdminReply::Attached(mut reply) = client.request_on(&stream, &request)? else {
            return Err(client.unexpected_reply());
        };
        let rdma = rdma.map(|rdma| rdma.connect(reply.rdma.take())).transpose()?;
        Ok((stream, reply, rdma))
    }

    fn open_demand_link(&self) -> Result<PacedDemandLink> {
        let (stream, reply, rdma) = self.attach(Channel::Demand)?;
        let wire_error = |error| self.client().wire_error(error);
        let link: Box<dyn DemandLink> = match rdma {
            Some(rdma) => Box::new(RdmaDemandLink::new(rdma, stream)),
            None if self.uses_shared_memory(&reply) => {
                let memory = SharedMemory::receive(stream.socket()).map_err(wire_error)?;
                Box::new(SharedDemandLink::new(memory))
            }
            None => Box::new(SocketDemandLink::new(stream).map_err(wire_error)?),
        };
        Ok(PacedDemandLink { link, pacer: Pacer::new(reply.shaping) })
    }

    fn open_bulk_link(&self, pacer: &Arc<Mutex<Pacer>>) -> Result<BulkLink> {
        let (stream, reply, rdma) = self.attach(Channel::Bulk)?;
        let wire_error = |error| self.client().wire_error(error);
        // A write to a silent peer times out twice, because it first returns the bytes that it
        // buffered.
        stream
            .socket()
            .set_write_timeout(Some(self.state.link_timeout() / 2))
            .map_err(wire_error)?;
        let transport = match rdma {
            Some(rdma) => Transport::Rdma(Box::new(RdmaBulk::new(rdma))),
            None if self.uses_shared_memory(&reply) => {
                Transport::Shared(SharedMemory::receive(stream.socket()).map_err(wire_error)?)
            }
            None => Transport::Socket,
        };
        Ok(BulkLink::new(stream, transport, pacer.clone()))
    }

    /// Returns whether a descriptor of the lease's memory follows `reply`.
    fn uses_shared_memory(&self, reply: &AttachReply) -> bool {
        reply.shared && matches!(self.brick.url, Endpoint::Unix(_))
    }

    /// Gives the connection a full set of new links.
    pub(super) fn connect(&self) -> Result<()> {
        self.connection.connect(|| {
            let (stream, reply, _) = self.attach(Channel::Control)?;
            let mut control = BulkLink::plain(stream);
            // The brick must know the current epoch before the other links exist, or it would
            // refuse their requests.
            self.heartbeat(&mut control)
                .map_err(|error| self.client().wire_error(io::Error::other(error)))?;
            let workers = self.state.workers;
            let pacer = Arc::new(Mutex::new(Pacer::new(reply.shaping)));
            Ok(LinkSet {
                control: Some(control),
                demand: (0..workers.fault_threads)
                    .map(|_| self.open_demand_link())
                    .collect::<Result<_>>()?,
                bulk: (0..workers.bulk_links())
                    .map(|_| self.open_bulk_link(&pacer))
                    .collect::<Result<_>>()?,
            })
        })
    }

    /// Bids with the current epoch, and records the brick's status. The connection is lost if
    /// another process owns the lease. On a brick that missed a change of owner, this fences the
    /// former owner.
    fn heartbeat(&self, link: &mut BulkLink) -> std::result::Result<(), LinkError> {
        let epoch = *self.state.epoch.lock();
        let version = self.state.view.read().table.version;
        let (owner, status) = link.heartbeat(epoch, version)?;
        let previous = self.connection.set_heartbeat_status(status, self.state.settings.timeout);
        if status.is_stopping != previous.is_stopping
            || status.is_out_of_memory != previous.is_out_of_memory
        {
            self.state.wake_repair();
        }
        if let Some(cause) = self.connection.write_stall()
            && !previous.is_out_of_memory
        {
            log::warn!("writes wait for {cause}");
        }
        let cause = || format!("the brick at {}: {}", self.brick.url, BrickError::StaleEpoch);
        self.connection.set_loss((owner != epoch).then(cause));
        Ok(())
    }

    /// Starts the thread. It ends when the lease is disconnected, or the brick has left the table.
    pub(super) fn spawn(self) -> Result<()> {
        crate::spawn("brick-keeper", move || {
            self.run_until_closed();
            while !self.state.is_disconnected() && !self.try_release() {
                let is_wanted = self.state.view().table.wanted.contains(&self.brick.url);
                thread::sleep(if is_wanted { HEARTBEAT_INTERVAL } else { RELEASE_RETRY_INTERVAL });
            }
        })
        .map(drop)
    }

    /// Sends heartbeats, and reconnects after failures, until the connection is closed.
    fn run_until_closed(&self) {
        let mut last_health = Health::Healthy;
        loop {
            let has_failed = self.connection.wait_for_failure(HEARTBEAT_INTERVAL);
            if self.connection.is_closed() {
                return;
            }
            if !self.connection.is_up() {
                self.state.wake_repair();
            }
            let result = if has_failed {
                self.connect()
            } else {
                self.connection.control_request(|link| self.heartbeat(link))
            };
            match result {
                Ok(()) | Err(Error::Unavailable(_)) => {}
                Err(Error::Refused { cause: BrickError::Other(cause), .. }) => {
                    self.connection.set_failure(cause)
                }
                Err(Error::Refused { cause: cause @ BrickError::TakenOver, .. }) => {
                    return self.state.give_up(&cause.to_string());
                }
                Err(error @ (Error::Restarted(_) | Error::Refused { .. })) => {
                    self.connection.set_loss(Some(error.to_string()));
                }
                Err(error) => self.connection.set_failure(error.to_string()),
            }
            self.log_health_change(&mut last_health);
            self.find_leaked_segments();
            self.return_segments();
            if has_failed && !self.connection.is_up() {
                thread::sleep(RECONNECT_INTERVAL);
            }
        }
    }

    /// Logs the connection's health if it is of another kind than `last_health`, and updates that.
    fn log_health_change(&self, last_health: &mut Health) {
        let health = self.connection.health();
        if std::mem::discriminant(&health) != std::mem::discriminant(last_health)
            && !self.connection.is_closed()
        {
            match &health {
                Health::Healthy => log::info!("the brick at {} is back", self.brick.url),
                Health::Degraded(cause) | Health::Stalled(cause) => {
                    log::warn!("out of reach: {cause}")
                }
                Health::Lost(cause) => log::warn!("out of reach for good: {cause}"),
            }
        }
        *last_health = health;
    }

    /// Takes the table lock, if it is free and allows every change. Heartbeats must not wait for
    /// the lock, because its holder may be waiting for this very brick.
    fn try_lock_table(&self) -> Option<MutexGuard<'_, TableAccess>> {
        self.state.table_access.try_lock().filter(|access| **access == TableAccess::ReadWrite)
    }

    /// Queues for return the segments that the brick has lent but the table does not list. Such a
    /// leak happens when the reply to a request for segments is lost.
    fn find_leaked_segments(&self) {
        let brick = self.brick.id;
        let lent = self.connection.heartbeat_status().segments;
        let has_leaks = |table: &SegmentTable| {
            let in_use = table.replicas_on(brick).count();
            let has_nothing_to_return =
                table.brick(brick).is_some_and(|entry| entry.returning.is_empty());
            in_use > 0 && lent > in_use && has_nothing_to_return
        };
        if !self.connection.is_up() || !has_leaks(&self.state.view().table) {
            return;
        }
        // The lock is held throughout, or a segment that is being allocated would look like a leak.
        let guard = self.try_lock_table();
        let mut table = self.state.clone_table();
        if guard.is_some()
            && has_leaks(&table)
            && let Ok(leaked) =
                table.request_unused_segments(brick, 0, &self.state.settings.with_short_timeout())
        {
            table.brick_mut(brick).expect("the brick is in the table").returning.extend(leaked);
            self.state.set_table(table);
        }
    }

    /// Returns some of the segments that are queued for return to the brick. The table is not
    /// locked during the request. If it cannot be updated afterwards, a later call repeats the
    /// request.
    fn return_segments(&self) {
        let brick = self.brick.id;
        let table = self.state.view().table;
        let has_any = table.brick(brick).is_some_and(|entry| !entry.returning.is_empty());
        if !has_any || !self.connection.is_up() || self.try_lock_table().is_none() {
            return;
        }
        let result = self.state.clone_table().return_segments(brick, &self.state.settings);
        if let (Ok(returned), Some(_guard)) = (result, self.try_lock_table()) {
            let mut table = self.state.clone_table();
            if let Some(entry) = table.brick_mut(brick) {
                entry.returning.retain(|segment| !returned.contains(segment));
            }
            self.state.set_table(table);
        }
    }

    /// Tries to release the lease on the dropped brick, and to remove the brick from the table.
    /// Returns whether the brick has left the table.
    fn try_release(&self) -> bool {
        let is_this_brick = |entry: &BrickEntry| entry.key.matches(&self.brick.key);
        let table = self.state.clone_table();
        let Some(brick) = table.bricks.iter().find(|entry| is_this_brick(entry)) else {
            return true;
        };
        if *self.state.table_access.lock() != TableAccess::ReadWrite {
            return false;
        }
        let has_replied = matches!(
            table.release_on(brick, &self.state.settings),
            Ok(()) | Err(Error::Refused { .. })
        );
        let access = self.state.table_access.lock();
        let mut table = self.state.clone_table();
        // A brick that is only frozen or partitioned still has the lease, and must be told in the
        // end.
        let dropped = table.bricks.iter().filter(|entry| entry.dropped).count();
        let may_forget = dropped > MAX_DROPPED_BRICKS && !table.wanted.contains(&brick.url);
        let is_done = *access == TableAccess::ReadWrite && (has_replied || may_forget);
        if is_done {
            table.bricks.retain(|entry| !is_this_brick(entry));
            self.state.set_table(table);
            self.state.wake_repair();
        }
        is_done
    }
}
