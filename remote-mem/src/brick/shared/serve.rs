//! Serves a connection about a shared segment, according to its [`Purpose`].

use std::io::{BufReader, Write};
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use net::{Permission, Stream, WireError};
use nix::poll::{PollFd, PollFlags, ppoll};

use super::clients::Client;
use super::functions;
use super::replica::{Replica, State};
use crate::brick::admin::send_reply;
use crate::brick::ledger::Ledger;
use crate::link::Pacer;
use crate::protocol::shared::{
    Entry, Login, MAX_READ_SIZE, MAX_REPLY_SIZE, MAX_REQUEST_SIZE, MappingId, Membership, Notice,
    Purpose, ReplicaView, Replication, Request, SharedRequest,
};
use crate::protocol::{AdminReply, holder};
use crate::shared::Patch;
use crate::sys::try_send;
use crate::{BrickError, SHARED_IDS};

/// How long a client may leave an event in the way. All other clients wait meanwhile.
const EVENT_TIMEOUT: Duration = Duration::from_millis(100);
/// The largest frame that asks for a read.
const MAX_RANGE_SIZE: usize = 64;

/// Why a connection has ended.
#[derive(Debug, thiserror::Error)]
pub(super) enum Ending {
    /// The request that has opened the connection is refused.
    #[error(transparent)]
    Refused(#[from] BrickError),
    #[error(transparent)]
    Wire(#[from] WireError),
}

impl From<std::io::Error> for Ending {
    fn from(error: std::io::Error) -> Self {
        Self::Wire(error.into())
    }
}

/// Ends a connection whose later request is refused.
fn hang_up(cause: BrickError) -> WireError {
    match cause {
        BrickError::Unavailable(_) => WireError::Closed,
        cause => WireError::Malformed(cause.to_string()),
    }
}

/// One connection, whose key has been checked.
pub(super) struct Connection<'a> {
    pub(super) ledger: &'a Arc<Ledger>,
    pub(super) stream: &'a Arc<Stream>,
    pub(super) replica: Arc<Replica>,
    pub(super) can_write: bool,
}

/// Serves `request`, and all that follows it. `is_local` says that the client can share memory.
pub(in crate::brick) fn serve(
    ledger: &Arc<Ledger>,
    stream: &Arc<Stream>,
    is_local: bool,
    request: SharedRequest,
) -> Result<(), WireError> {
    match Connection::open(ledger, stream, &request)
        .and_then(|connection| connection.run(request.purpose, is_local))
    {
        Ok(()) => Ok(()),
        Err(Ending::Refused(cause)) => send_reply(stream, &AdminReply::Refused(cause), None),
        Err(Ending::Wire(error)) => Err(error),
    }
}

impl<'a> Connection<'a> {
    /// Finds or creates the replica, and checks that the key allows the request.
    fn open(
        ledger: &'a Arc<Ledger>,
        stream: &'a Arc<Stream>,
        request: &SharedRequest,
    ) -> Result<Self, Ending> {
        let SharedRequest { id, key, purpose, .. } = request;
        if matches!(
            purpose,
            Purpose::Create { .. } | Purpose::Delete { .. } | Purpose::Configure(_)
        ) && ledger.needs_grants()
        {
            let cause = "it belongs to a rack, whose shared segments `brickvm rack shared` manages";
            return Err(BrickError::Other(cause.into()).into());
        }
        if let Purpose::Create { name, size, membership } = purpose {
            stream.authorize(Permission::Borrow(holder(name))).map_err(BrickError::Other)?;
            ledger.create_shared(*id, name, *key, *size, membership.clone())?;
        }
        let replica = ledger.find_shared(*id)?;
        let can_write = replica.key.matches(key);
        if !can_write && !replica.key.for_reading().matches(key) {
            return Err(BrickError::WrongKey.into());
        }
        let only_reads = matches!(
            purpose,
            Purpose::Describe
                | Purpose::Read
                | Purpose::Map(_)
                | Purpose::Session(_)
                | Purpose::Compute(_)
        );
        match purpose {
            _ if !can_write && !only_reads => Err(BrickError::ReadOnly.into()),
            Purpose::Configure(members) | Purpose::Replicate(members) if !members.is_valid() => {
                Err(BrickError::Invalid.into())
            }
            _ => Ok(Self { ledger, stream, replica, can_write }),
        }
    }

    fn run(&self, purpose: Purpose, is_local: bool) -> Result<(), Ending> {
        let Self { ledger, replica, .. } = self;
        let view = replica.view();
        match purpose {
            Purpose::Describe | Purpose::Create { .. } => {}
            Purpose::Delete { force } => match view.attached {
                attached @ 1.. if !force => return Err(BrickError::Attached(attached).into()),
                _ => ledger.delete_shared(replica)?,
            },
            Purpose::Configure(wanted) => replica.configure(&wanted)?,
            Purpose::Restarting(brick) => {
                let state = &mut *replica.state.lock();
                if state.durable.membership.position(brick).is_some() {
                    state.restarting.insert(brick, Instant::now());
                }
            }
            Purpose::Replicate(membership) => return self.serve_primary(membership),
            _ if !view.is_primary => return self.send_view(view),
            Purpose::Read => return self.serve_reads(),
            Purpose::Map(mapping) => return self.send_file(mapping, is_local),
            Purpose::Session(login) => return self.serve_session(login),
            Purpose::Compute(login) => return functions::serve(self, login),
        }
        self.send_view(replica.view())
    }

    pub(super) fn send_view(&self, view: ReplicaView) -> Result<(), Ending> {
        let view = ReplicaView { shaping: self.ledger.settings.shaping, ..view };
        Ok(send_reply(self.stream, &AdminReply::Shared(view), None)?)
    }

    pub(super) fn commit(&self, state: &mut State, entry: Entry) -> Result<(), BrickError> {
        self.replica.commit(state, entry, |bytes| self.ledger.has_ram_for(bytes))
    }

    fn send_file(&self, mapping: MappingId, is_local: bool) -> Result<(), Ending> {
        let mut state = self.replica.state.lock();
        if !is_local || state.durable.membership.members.len() > 1 || state.has_ended {
            let cause = "direct access needs a segment with one replica, on a unix: brick";
            return Err(BrickError::Other(cause.into()).into());
        }
        let file = self.replica.memory.open_for_mapping(mapping, self.can_write);
        let file = file.map_err(BrickError::mapping)?;
        state.durable.is_mapped |= self.can_write;
        drop(state);
        Ok(send_reply(self.stream, &AdminReply::Shared(self.replica.view()), Some(&file))?)
    }

    fn serve_reads(&self) -> Result<(), Ending> {
        let view = self.replica.add_reader(self.stream)?;
        let memory = &self.replica.memory;
        self.send_view(view)?;
        self.stream.socket().set_read_timeout(None)?;
        let mut input = BufReader::new(&**self.stream);
        loop {
            let bytes: Range<usize> = net::receive(&mut input, MAX_RANGE_SIZE)?;
            if bytes.is_empty() || bytes.end > memory.size || bytes.len() > MAX_READ_SIZE {
                return Err(hang_up(BrickError::Invalid).into());
            }
            match memory.slice_if_written(bytes.clone()).filter(|_| self.stream.is_plaintext()) {
                Some(slice) => self.send_from_mapping(slice)?,
                None => (&**self.stream).write_all(&memory.read(bytes))?,
            }
        }
    }

    fn send_from_mapping(&self, mut rest: vm_memory::VolatileSlice) -> Result<(), WireError> {
        let socket = self.stream.socket().as_fd();
        while !rest.is_empty() {
            match try_send(socket, &[], &[rest]) {
                Ok(sent) => rest = rest.offset(sent).expect("no more is sent than there is"),
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
                    let mut fds = [PollFd::new(socket, PollFlags::POLLOUT)];
                    if ppoll(&mut fds, Some(self.ledger.settings.timeout.into()), None) == Ok(0) {
                        return Err(WireError::TimedOut);
                    }
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn serve_session(&self, login: Login) -> Result<(), Ending> {
        let (replica, session) = (&self.replica, login.session);
        self.stream.socket().set_read_timeout(None)?;
        self.stream.socket().set_write_timeout(Some(EVENT_TIMEOUT))?;
        let mut state = replica.state.lock();
        self.commit(&mut state, Entry::Open { login, can_write: self.can_write })?;
        state.silences.remove(&session);
        // This closes the session's earlier connection.
        state.clients.insert(session, Client::new(self.stream.clone(), login.mapping.is_some()));
        replica.update_view(&state);
        let welcomed = self.send_view(replica.view());
        drop(state);

        let result = welcomed.and_then(|()| Ok(self.serve_requests(login)?));
        let mut state = replica.state.lock();
        if self.is_current(&state, &login) {
            state.clients.remove(&session);
        }
        replica.update_view(&state);
        result
    }

    /// Returns whether this is the connection that the session of `login` uses.
    fn is_current(&self, state: &State, login: &Login) -> bool {
        state
            .clients
            .get(&login.session)
            .is_some_and(|client| Arc::ptr_eq(&client.stream, self.stream))
    }

    fn serve_requests(&self, login: Login) -> Result<(), WireError> {
        let (replica, session) = (&self.replica, login.session);
        let (mut input, mut pacer) =
            (BufReader::new(&**self.stream), Pacer::new(self.ledger.settings.shaping));
        loop {
            let request = net::receive(&mut input, MAX_REQUEST_SIZE)?;
            if let Request::Submit(submission) = &request {
                let size = submission.patches.iter().map(Patch::size).sum();
                Pacer::wait_until(pacer.schedule(Instant::now(), size));
            }
            let state = &mut *replica.state.lock();
            if !self.is_current(state, &login) || !state.can_commit() {
                return Ok(());
            }
            state.silences.remove(&session);
            let mut notice = None;
            match request {
                Request::Submit(submission)
                    if submission.sequence > state.durable.coordination.sequence(session) =>
                {
                    self.commit(state, Entry::Submit(session, submission)).map_err(hang_up)?;
                }
                Request::Submit(_) | Request::Heartbeat => {}
                Request::Watch { doorbell, seen } if doorbell < SHARED_IDS => {
                    let count = state.durable.coordination.rings(doorbell);
                    if count <= seen {
                        state
                            .clients
                            .entry(session)
                            .and_modify(|client| _ = client.watched.insert(doorbell));
                        continue;
                    }
                    notice = Some(Notice::Rung { doorbell, count });
                }
                Request::Watch { .. } => return Err(hang_up(BrickError::Invalid)),
                Request::Close => {
                    return self.commit(state, Entry::Close(session)).map_err(hang_up);
                }
            }
            replica.notify(state, session, notice);
        }
    }

    /// Serves the primary of `membership`, unless this replica knows a newer one.
    fn serve_primary(&self, membership: Membership) -> Result<(), Ending> {
        let replica = &self.replica;
        let mut state = replica.state.lock();
        if state.has_ended {
            return Err(BrickError::Restarting.into());
        }
        if state.durable.membership.is_newer_than(&membership) {
            return self.send_view(replica.view());
        }
        if membership.position(replica.brick).is_none_or(|position| position == 0) {
            return Err(BrickError::Invalid.into());
        }
        replica.set_membership(&mut state, membership);
        state.upstream = Some(self.stream.clone());
        let welcomed_at = Instant::now();
        let welcomed = self.send_view(replica.view());
        drop(state);

        let result = welcomed.and_then(|()| Ok(self.serve_replication(welcomed_at)?));
        let mut state = replica.state.lock();
        if self.is_upstream(&state) {
            replica.drop_links(&mut state);
        }
        result
    }

    fn is_upstream(&self, state: &State) -> bool {
        state.upstream.as_ref().is_some_and(|stream| Arc::ptr_eq(stream, self.stream))
    }

    fn serve_replication(&self, mut replied_at: Instant) -> Result<(), WireError> {
        let (replica, has_ram_for) = (&self.replica, |bytes| self.ledger.has_ram_for(bytes));
        let mut input = BufReader::new(&**self.stream);
        loop {
            let message = net::receive(&mut input, MAX_REPLY_SIZE)?;
            let mut state = replica.state.lock();
            match message {
                _ if !self.is_upstream(&state) => return Ok(()),
                Replication::Heartbeat => {}
                Replication::Apply(entry) => {
                    _ = replica.apply(&mut state, entry, has_ram_for).map_err(hang_up)?
                }
                _ if state.durable.is_complete => return Err(hang_up(BrickError::Invalid)),
                Replication::BeginFill { applied, coordination } => {
                    replica.memory.clear()?;
                    state.durable.coordination = net::decode(&coordination)?;
                    (state.durable.applied, state.durable.last_entry) = (applied, None);
                }
                Replication::Fill(patches) => {
                    replica.check_patches(&patches, has_ram_for).map_err(hang_up)?;
                    patches.iter().for_each(|patch| replica.memory.apply(patch));
                }
                Replication::EndFill => {
                    state.durable.is_complete = true;
                    replica.update_view(&state);
                }
            }
            // The message may have waited in the socket, but it is younger than the reply before it.
            state.last_contact = Some(std::mem::replace(&mut replied_at, Instant::now()));
            drop(state);
            net::send(&**self.stream, &())?;
        }
    }
}
