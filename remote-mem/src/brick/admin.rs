//! Serves the admin request with which a client's connection starts.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use net::{Endpoint, Permission, Stream, WireError};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use super::checkpoint_session::CheckpointSession;
use super::lease::BrickLease;
use super::ledger::Ledger;
use super::memory::LeaseMemory;
use super::session::Session;
use super::shared;
use crate::protocol::shared::SharedRequest;
use crate::protocol::{
    AdminReply, AdminRequest, AttachReply, LendRequest, MAX_ADMIN_REQUEST_SIZE, PROTOCOL,
    RdmaAccess, holder,
};
use crate::sys::verbs::{ProtectionDomain, QueuePair, QueuePairAddress};
use crate::{BrickError, Channel, Epoch, RdmaError, SEGMENT_SIZE};

/// The longest name of a lease, a checkpoint or a shared segment, in bytes.
pub(super) const MAX_NAME_LEN: usize = 128;

/// Serves one connection until it ends. `url` is that of the listener that has accepted it.
pub(super) fn serve(ledger: &Arc<Ledger>, stream: Stream, url: &Endpoint) {
    match (AdminHandler { ledger, stream: &Arc::new(stream), url }).run() {
        Ok(()) | Err(WireError::Closed) => {}
        Err(error @ WireError::Io(_)) => log::debug!("dropped a client: {error}"),
        Err(error) => log::warn!("dropped a client: {error}"),
    }
}

impl From<RdmaError> for BrickError {
    fn from(error: RdmaError) -> Self {
        Self::Other(error.to_string())
    }
}

/// Returns the permission that a peer needs for `request`, if it needs any.
fn required_permission(request: &AdminRequest) -> Option<Permission<'_>> {
    match request {
        // Whoever has a shared segment's key may use it, and that includes the other bricks.
        AdminRequest::Status | AdminRequest::Shared(_) => None,
        AdminRequest::FreeSpace { name } | AdminRequest::Lend(LendRequest { name, .. }) => {
            Some(Permission::Borrow(holder(name)))
        }
        AdminRequest::Reclaim { .. } => Some(Permission::Reclaim),
        AdminRequest::Release { .. }
        | AdminRequest::Return { .. }
        | AdminRequest::Map { .. }
        | AdminRequest::Checkpoint { .. }
        | AdminRequest::Fence(_)
        | AdminRequest::Attach { .. } => Some(Permission::UseLease),
    }
}

/// Sends `reply`, and then the descriptor of `file`, if one is given.
pub(super) fn send_reply(
    stream: &Stream,
    reply: &AdminReply,
    file: Option<&File>,
) -> Result<(), WireError> {
    net::send(stream, reply)?;
    if let Some(file) = file {
        let socket = UnixStream::from(OwnedFd::from(stream.socket().try_clone()?));
        socket.send_with_fd(&[0_u8][..], file.as_raw_fd()).map_err(io::Error::from)?;
    }
    Ok(())
}

/// The server's end of one connection.
struct AdminHandler<'a> {
    ledger: &'a Arc<Ledger>,
    stream: &'a Arc<Stream>,
    /// The URL of the listener, which determines the transport.
    url: &'a Endpoint,
}

impl AdminHandler<'_> {
    /// Returns whether the client is on this host, and so can share memory with the brick.
    fn is_local(&self) -> bool {
        matches!(self.url, Endpoint::Unix(_))
    }

    fn is_rdma(&self) -> bool {
        matches!(self.url, Endpoint::Rdma(_))
    }

    /// Exchanges greetings, and serves the request. After an `Attach` or a `Checkpoint`, it serves
    /// the requests that follow too.
    fn run(&self) -> Result<(), WireError> {
        let Self { ledger, stream, .. } = *self;
        PROTOCOL.greet(&**stream)?;
        let request = net::receive(&**stream, MAX_ADMIN_REQUEST_SIZE)?;
        if let Some(permission) = required_permission(&request)
            && let Err(cause) = stream.authorize(permission)
        {
            return send_reply(self.stream, &AdminReply::Refused(BrickError::Other(cause)), None);
        }
        let result = match request {
            AdminRequest::Status => Ok(AdminReply::Status(ledger.status())),
            AdminRequest::FreeSpace { name } => Ok(AdminReply::Status(ledger.status_for(&name))),
            AdminRequest::Lend(LendRequest { brick, .. })
            | AdminRequest::Attach { brick, .. }
            | AdminRequest::Map { brick, .. }
            | AdminRequest::Checkpoint { brick, .. }
            | AdminRequest::Shared(SharedRequest { brick, .. })
                if brick != ledger.id =>
            {
                Err(BrickError::OtherBrick)
            }
            AdminRequest::Lend(request) if request.name.len() > MAX_NAME_LEN => {
                Err(BrickError::Invalid)
            }
            AdminRequest::Lend(_) if self.is_rdma() && !ledger.has_ram_for(SEGMENT_SIZE) => {
                Err(BrickError::Other("its host is out of memory".into()))
            }
            AdminRequest::Lend(request) => {
                ledger.lend(&request, |lease| self.pin_segments(lease)).map(AdminReply::Lent)
            }
            AdminRequest::Release { lease, key, epoch } => {
                ledger.release(lease, &key, epoch).map(|()| AdminReply::Done)
            }
            AdminRequest::Return { lease, key, epoch, segments } => {
                ledger.return_segments(lease, &key, epoch, &segments).map(|()| AdminReply::Done)
            }
            AdminRequest::Reclaim { lease } => {
                ledger.reclaim_for_operator(lease).map(|()| AdminReply::Done)
            }
            AdminRequest::Checkpoint { name, .. } if name.len() > MAX_NAME_LEN => {
                Err(BrickError::Invalid)
            }
            AdminRequest::Checkpoint { id, key, name, .. } => {
                send_reply(self.stream, &AdminReply::Done, None)?;
                return CheckpointSession::new(ledger, stream, id, key, name).run();
            }
            AdminRequest::Shared(request) => {
                return shared::serve(ledger, stream, self.is_local(), request);
            }
            AdminRequest::Fence(lineage) => ledger.fence(&lineage).map(|()| AdminReply::Done),
            AdminRequest::Map { .. } if !self.is_local() => {
                Err(BrickError::Other("direct access needs a unix: brick".into()))
            }
            AdminRequest::Map { lease, key, .. } => {
                let share = |lease: Arc<BrickLease>| {
                    let _change = ledger.begin_change()?;
                    lease.with_memory_mut(LeaseMemory::share_for_mapping)
                };
                match ledger.open(lease, &key).and_then(share) {
                    Ok((file, offsets)) => {
                        return send_reply(self.stream, &AdminReply::Mapped(offsets), Some(&file));
                    }
                    Err(error) => Err(error),
                }
            }
            AdminRequest::Attach { queue: Some(_), .. } if !self.is_rdma() => {
                Err(BrickError::Other(
                    "it offers no RDMA at this port; use tcp://, or make it listen at rdma://"
                        .into(),
                ))
            }
            AdminRequest::Attach { lease, key, client, channel, queue, lineage, .. } => {
                let attach = |lease: Arc<BrickLease>| {
                    lease.attach(stream.clone(), client, channel).map(|()| lease)
                };
                match ledger.open(lease, &key).and_then(attach) {
                    Ok(lease) => {
                        let result = self.serve_attached(&lease, channel, queue);
                        lease.detach(stream);
                        return result;
                    }
                    Err(_) if lineage.is_some_and(|lineage| ledger.is_superseded(&lineage)) => {
                        Err(BrickError::TakenOver)
                    }
                    Err(error) => Err(error),
                }
            }
        };
        send_reply(self.stream, &result.unwrap_or_else(AdminReply::Refused), None)
    }

    /// Returns the lease's protection domain. A new one is opened on the best port for this
    /// connection.
    fn domain(&self, memory: &mut LeaseMemory) -> Result<Arc<ProtectionDomain>, RdmaError> {
        memory.domain(|| self.ledger.settings.rdma.resolve_for(self.stream.socket()))
    }

    /// On an RDMA connection, pins and registers the lease's segments that are not pinned yet, so
    /// that no write to them can fail for lack of RAM. The caller holds
    /// [`BrickLease::resize_lock`].
    fn pin_segments(&self, lease: &BrickLease) -> Result<(), BrickError> {
        if !self.is_rdma() {
            return Ok(());
        }
        let (domain, backing) =
            lease.with_memory_mut(|memory| (self.domain(memory), memory.backing.clone()));
        let domain = domain?;
        // Pinning takes long, so it happens outside the lease's write lock.
        while let Some((id, offset)) = lease.with_memory_mut(LeaseMemory::begin_pinning) {
            match backing.pin(&domain, offset) {
                Ok(registration) => {
                    lease.with_memory_mut(|memory| memory.finish_pinning(id, Some(registration)))
                }
                Err(error) => {
                    lease.with_memory_mut(|memory| memory.finish_pinning(id, None));
                    return Err(error.into());
                }
            }
        }
        Ok(())
    }

    /// Creates a queue pair in the lease's protection domain, and connects it to the client's
    /// `peer`.
    fn open_queue_pair(
        &self,
        memory: &mut LeaseMemory,
        peer: &QueuePairAddress,
    ) -> Result<(QueuePair, RdmaAccess), BrickError> {
        let domain = self.domain(memory)?;
        let queue =
            QueuePair::new(&domain, 1, true).map_err(RdmaError::verbs("make a queue pair"))?;
        queue
            .connect(peer, self.ledger.settings.timeout)
            .map_err(RdmaError::verbs("connect to the client"))?;
        let access = RdmaAccess { queue: queue.address, segments: memory.remote_addresses() };
        Ok((queue, access))
    }

    /// Gives the client's queue pair `peer` access to the lease. Returns `None` unless `epoch` owns
    /// it.
    fn set_up_rdma(
        &self,
        lease: &BrickLease,
        peer: &QueuePairAddress,
        epoch: Epoch,
    ) -> Result<Option<RdmaAccess>, BrickError> {
        if lease.needs_repinning.load(Ordering::SeqCst) {
            // After a handover, the first connection pins all segments. That takes longer than the
            // client waits, so it reconnects, and is refused until all are pinned.
            let _resize = lease.resize_lock.try_lock().ok_or(BrickError::Restarting)?;
            self.pin_segments(lease)?;
            lease.needs_repinning.store(false, Ordering::SeqCst);
        } else if let Some(_resize) = lease.resize_lock.try_lock() {
            // The lease may have been created through a tcp:// listener, which pins nothing.
            self.pin_segments(lease)?;
        }
        lease.add_queue_pair(self.stream, epoch, |memory| self.open_queue_pair(memory, peer))
    }

    /// Sets up the transport of a connection that has been attached, replies, and serves I/O
    /// requests until the connection ends.
    fn serve_attached(
        &self,
        lease: &BrickLease,
        channel: Channel,
        queue: Option<(QueuePairAddress, Epoch)>,
    ) -> Result<(), WireError> {
        let rdma =
            match queue.map_or(Ok(None), |(peer, epoch)| self.set_up_rdma(lease, &peer, epoch)) {
                Ok(rdma) => rdma,
                Err(error) => return send_reply(self.stream, &AdminReply::Refused(error), None),
            };
        // Only a remote control connection may time out: the other channels have no heartbeat, and
        // a local client's death closes its sockets.
        if self.is_local() || channel != Channel::Control {
            self.stream.socket().set_read_timeout(None)?;
        }
        let shares_memory = self.is_local() && channel != Channel::Control;
        let file =
            if shares_memory { lease.with_memory(LeaseMemory::open_read_only)? } else { None };
        let reply =
            AttachReply { shaping: self.ledger.settings.shaping, shared: file.is_some(), rdma };
        send_reply(self.stream, &AdminReply::Attached(reply), file.as_ref())?;
        drop(file);
        Session::new(self.ledger, lease, self.stream).run()
    }
}
