//! One replica of a shared segment, and how a primary commits an entry to all of them.
//!
//! The primary applies an entry, and sends it to each backup in turn. Only then does it tell any
//! client, or take the next entry. So no replica is ahead of one before it, or more than one entry
//! behind, and whichever takes over needs only its last entry to bring the others level.

use std::collections::BTreeMap;
use std::io;
use std::net::Shutdown;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use net::{Stream, WireError};
use nix::time::ClockId;
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::clients::{Client, Clients};
use super::coordination::{Coordination, Grant};
use super::memory::SegmentMemory;
use crate::brick::handover::{BrickHandover, FileId};
use crate::extent::Extent;
use crate::identity::{BrickId, Key};
use crate::protocol::HEARTBEAT_INTERVAL;
use crate::protocol::shared::{
    Action, Entry, Membership, Notice, ReplicaView, Replication, SessionId, Submission,
};
use crate::shared::{Patch, check_size};
use crate::{BrickError, PageSet, SEGMENT_SIZE, SharedId, SharedStatus};

/// The state of a replica that outlasts a restart of its brick, without its bytes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Durable {
    pub(super) membership: Membership,
    /// The number of entries that have been applied.
    pub(super) applied: u64,
    pub(super) last_entry: Option<Entry>,
    pub(super) coordination: Coordination,
    pub(super) is_complete: bool,
    /// Whether a writer has mapped the memory. The brick then cannot tell which pages change.
    pub(super) is_mapped: bool,
}

/// The saved form of a replica, for a handover.
#[derive(Serialize, Deserialize)]
pub(in crate::brick) struct SavedReplica {
    name: String,
    key: Key,
    size: usize,
    file: FileId,
    written: PageSet,
    durable: Durable,
    /// [`State::last_contact`], as a reading of [`monotonic_clock`].
    last_contact: Option<Duration>,
}

/// Returns the time by a clock that all processes of the host share.
fn monotonic_clock() -> Duration {
    ClockId::CLOCK_MONOTONIC.now().expect("Linux has this clock").into()
}

/// A primary's connection to one backup.
pub(super) struct Backup {
    pub(super) stream: Stream,
    pub(super) applied: u64,
    /// While the backup is being filled, the extent that is to be sent next.
    pub(super) fill_cursor: Option<Extent>,
}

impl Backup {
    /// Sends `message`, and waits for its confirmation.
    pub(super) fn exchange(&self, message: &Replication) -> Result<(), WireError> {
        net::send(&self.stream, message).and_then(|_| net::receive(&self.stream, 1))
    }
}

/// What is under a replica's lock.
#[derive(Default)]
pub(super) struct State {
    pub(super) durable: Durable,
    /// Whether all backups have accepted this replica as the primary of its membership.
    pub(super) is_primary: bool,
    /// A primary's connections to its first so many backups. It commits only with all of them.
    pub(super) backups: Vec<Backup>,
    /// A backup's connection to its primary.
    pub(super) upstream: Option<Arc<Stream>>,
    pub(super) clients: Clients,
    /// For how long the primary has been serving, and not heard from each session.
    pub(super) silences: BTreeMap<SessionId, Duration>,
    /// When each brick has said that it restarts.
    pub(super) restarting: BTreeMap<BrickId, Instant>,
    /// The last moment at which this replica is known to have belonged to the newest term.
    pub(super) last_contact: Option<Instant>,
    pub(super) trouble: Option<String>,
    pub(super) has_ended: bool,
}

impl State {
    /// Returns whether the last contact is too recent for anybody to have given this replica up since.
    /// That takes a brick's `timeout` of silence.
    pub(super) fn is_in_touch(&self, timeout: Duration) -> bool {
        let limit = (timeout / 2).max(4 * HEARTBEAT_INTERVAL);
        self.durable.membership.members.len() == 1
            || self.last_contact.is_some_and(|contact| contact.elapsed() < limit)
    }

    fn check_can_commit(&self) -> Result<(), BrickError> {
        let cause = || self.trouble.clone().unwrap_or("its replicas are changing".into());
        self.can_commit().then_some(()).ok_or_else(|| BrickError::Unavailable(cause()))
    }

    /// Returns whether this is a primary that can commit.
    pub(super) fn can_commit(&self) -> bool {
        self.is_primary && self.backups.len() + 1 == self.durable.membership.members.len()
    }
}

/// A brick's replica of one shared segment.
pub(in crate::brick) struct Replica {
    pub(in crate::brick) id: SharedId,
    pub(in crate::brick) name: String,
    /// The key for writing.
    pub(in crate::brick) key: Key,
    pub(super) brick: BrickId,
    pub(super) memory: SegmentMemory,
    /// A primary holds this lock while it waits for its backups.
    pub(super) state: Mutex<State>,
    pub(super) monitor_wakeup: Condvar,
    /// A summary of `state`, which can be read without waiting for any backup.
    view: Mutex<ReplicaView>,
    /// The connections for reads and functions, which end when this stops being the primary.
    readers: Mutex<Vec<Weak<Stream>>>,
}

fn patches(entry: &Entry) -> &[Patch] {
    match entry {
        Entry::Submit(_, submission) => &submission.patches,
        Entry::Write(patch) => std::slice::from_ref(patch),
        Entry::Open { .. } | Entry::Close(_) => &[],
    }
}

impl Replica {
    fn with(
        brick: BrickId,
        id: SharedId,
        name: String,
        key: Key,
        memory: SegmentMemory,
        state: State,
    ) -> Self {
        let view = ReplicaView { name: name.clone(), size: memory.size, ..ReplicaView::default() };
        let (state, view, monitor_wakeup, readers) =
            (state.into(), view.into(), Condvar::new(), Mutex::default());
        let replica = Self { id, name, key, brick, memory, state, monitor_wakeup, view, readers };
        replica.update_view(&replica.state.lock());
        replica
    }

    /// Creates a replica of zeros on `brick`. With a `membership` it is complete, and otherwise it waits
    /// to be filled.
    pub(in crate::brick) fn new(
        brick: BrickId,
        id: SharedId,
        name: String,
        key: Key,
        size: usize,
        membership: Option<Membership>,
    ) -> io::Result<Self> {
        let (is_complete, membership) = (membership.is_some(), membership.unwrap_or_default());
        let durable = Durable { is_complete, membership, ..Durable::default() };
        let state = State { durable, last_contact: Some(Instant::now()), ..State::default() };
        Ok(Self::with(brick, id, name, key, SegmentMemory::new(size)?, state))
    }

    /// Takes a replica over from the brick's last process.
    pub(in crate::brick) fn restore(
        id: SharedId,
        saved: &SavedReplica,
        handover: &BrickHandover,
    ) -> io::Result<Self> {
        check_size(saved.size).map_err(io::Error::other)?;
        let memory = SegmentMemory::from_file(
            handover.file(saved.file)?,
            saved.size,
            saved.written.clone(),
        )?;
        let age = saved.last_contact.and_then(|contact| monotonic_clock().checked_sub(contact));
        let last_contact = age.and_then(|age| Instant::now().checked_sub(age));
        let state = State { durable: saved.durable.clone(), last_contact, ..State::default() };
        Ok(Self::with(handover.ledger.id, id, saved.name.clone(), saved.key, memory, state))
    }

    /// Ends the replica in this process, and returns it with its file, for the next.
    pub(in crate::brick) fn hand_over(&self) -> io::Result<(SavedReplica, Arc<std::fs::File>)> {
        self.end();
        let state = self.state.lock();
        let saved = SavedReplica {
            name: self.name.clone(),
            key: self.key,
            size: self.memory.size,
            file: FileId::of(&self.memory.file)?,
            durable: state.durable.clone(),
            last_contact: state
                .last_contact
                .and_then(|contact| monotonic_clock().checked_sub(contact.elapsed())),
            written: self.memory.written.lock().clone(),
        };
        Ok((saved, self.memory.file.clone()))
    }

    /// Returns the capacity that the replica takes, in the segments that a brick lends.
    pub(in crate::brick) fn segments(&self) -> usize {
        self.memory.size.div_ceil(SEGMENT_SIZE)
    }

    pub(in crate::brick) fn view(&self) -> ReplicaView {
        self.view.lock().clone()
    }

    pub(in crate::brick) fn status(&self) -> SharedStatus {
        SharedStatus::new(self.id, self.view())
    }

    pub(super) fn update_view(&self, state: &State) {
        let view = &mut *self.view.lock();
        view.membership.clone_from(&state.durable.membership);
        (view.applied, view.is_complete) = (state.durable.applied, state.durable.is_complete);
        (view.is_primary, view.attached) = (state.is_primary, state.clients.len());
        view.is_healthy =
            state.can_commit() && state.backups.iter().all(|backup| backup.fill_cursor.is_none());
        view.trouble.clone_from(&state.trouble);
    }

    /// Fails unless this is still the primary. Then has `stream` closed once that no longer holds, and returns the view.
    pub(super) fn add_reader(&self, stream: &Arc<Stream>) -> Result<ReplicaView, BrickError> {
        let state = &mut *self.state.lock();
        self.confirm_primary(state)?;
        let mut readers = self.readers.lock();
        readers.retain(|reader| reader.strong_count() > 0);
        readers.push(Arc::downgrade(stream));
        Ok(self.view())
    }

    /// Makes `session` seem to have been silent for a day. Returns whether it has ended.
    #[cfg(test)]
    pub(in crate::brick) fn expire(&self, session: SessionId) -> bool {
        let mut state = self.state.lock();
        state.silences.insert(session, Duration::from_secs(86_400));
        self.monitor_wakeup.notify_one();
        state.durable.coordination.sessions().all(|other| other != session)
    }

    /// Stops serving as the primary.
    fn step_down(&self, state: &mut State) {
        state.is_primary = false;
        state.clients.clear();
        state.silences.clear();
        self.update_view(state);
        let readers = std::mem::take(&mut *self.readers.lock());
        readers.iter().filter_map(Weak::upgrade).for_each(|stream| stream.shutdown(Shutdown::Both));
    }

    /// Closes all connections, and refuses all later ones.
    pub(in crate::brick) fn end(&self) {
        self.end_locked(&mut self.state.lock());
    }

    fn end_locked(&self, state: &mut State) {
        state.has_ended = true;
        self.drop_links(state);
        self.step_down(state);
    }

    /// Closes the connections to the other replicas, and has the monitor make new ones.
    pub(super) fn drop_links(&self, state: &mut State) {
        state.backups.clear();
        state.upstream.take().inspect(|stream| stream.shutdown(Shutdown::Both));
        self.monitor_wakeup.notify_one();
    }

    /// Makes `membership` the replica's own. If that leaves the replica out, it ends.
    pub(super) fn set_membership(&self, state: &mut State, membership: Membership) {
        let since = |membership: &Membership| {
            Some(membership.members[membership.position(self.brick)?].since)
        };
        state.durable.is_complete &= since(&membership) == since(&state.durable.membership);
        state.durable.membership = membership.clone();
        state.trouble = None;
        self.drop_links(state);
        for session in Vec::from_iter(state.clients.keys().copied()) {
            state
                .clients
                .entry(session)
                .and_modify(|client| client.new_membership = Some(membership.clone()));
            self.notify(state, session, None);
        }
        match membership.position(self.brick) {
            Some(0) if state.durable.is_complete => self.update_view(state),
            Some(_) => self.step_down(state),
            None => self.end_locked(state),
        }
    }

    /// Begins the term of `wanted`, if this is the first replica that stays. The replicas that stay keep
    /// their order, and the new ones follow.
    pub(in crate::brick) fn configure(&self, wanted: &Membership) -> Result<(), BrickError> {
        if wanted.term <= self.view.lock().membership.term {
            return Ok(());
        }
        let state = &mut *self.state.lock();
        self.notice_unmapping(state);
        let current = &state.durable.membership;
        let mut members = current.members.clone();
        // A brick that has left and joins again has nothing of worth, and so does not stay.
        members.retain(|old| {
            wanted.members.iter().any(|new| (new.brick, new.since) == (old.brick, old.since))
        });
        let is_first = members.first().is_some_and(|member| member.brick == self.brick);
        if !is_first || !state.durable.is_complete || state.has_ended || wanted.term <= current.term
        {
            return Ok(());
        }
        if (state.durable.is_mapped || self.memory.has_any_mapping()) && wanted.members.len() > 1 {
            let cause = "a VM has direct access to the segment, so it cannot have other replicas";
            return Err(BrickError::Other(cause.into()));
        }
        // Any other that is wanted has been found dead since it joined.
        members.extend(wanted.members.iter().filter(|member| member.since > current.term).cloned());
        state.last_contact = Some(Instant::now());
        self.set_membership(state, Membership { term: wanted.term, losses: 0, members });
        Ok(())
    }

    /// If the last writer's mapping has gone, catches up with what was written through it.
    pub(super) fn notice_unmapping(&self, state: &mut State) {
        if state.durable.is_mapped && !self.memory.has_writable_mapping() {
            self.memory.find_written();
            state.clients.values_mut().for_each(Client::mark_all_stale);
            state.durable.is_mapped = false;
        }
    }

    /// Fails unless `patches` are within the segment, and `has_ram_for` what they add.
    pub(super) fn check_patches(
        &self,
        patches: &[Patch],
        has_ram_for: impl Fn(usize) -> bool,
    ) -> Result<(), BrickError> {
        if !patches.iter().all(|patch| patch.fits(self.memory.size)) {
            return Err(BrickError::Invalid);
        }
        if !has_ram_for(self.memory.growth(patches)) {
            return Err(BrickError::Other("its host is out of memory".into()));
        }
        Ok(())
    }

    /// Checks `entry`, and applies it to this replica alone. Returns the locks that it grants.
    pub(super) fn apply(
        &self,
        state: &mut State,
        entry: Entry,
        has_ram_for: impl Fn(usize) -> bool,
    ) -> Result<Vec<Grant>, BrickError> {
        state.durable.coordination.check(&entry)?;
        self.check_patches(patches(&entry), has_ram_for)?;
        let author = if let Entry::Submit(session, _) = entry { Some(session) } else { None };
        for patch in patches(&entry) {
            self.memory.apply(patch);
            let others = state.clients.iter_mut().filter(|(session, _)| Some(**session) != author);
            others.for_each(|(_, client)| client.mark_stale(patch.pages()));
        }
        let grants = state.durable.coordination.apply(&entry);
        state.durable.applied = state.durable.applied.wrapping_add(1);
        state.durable.last_entry = Some(entry);
        Ok(grants)
    }

    /// Sends `message` to the backup at `index`. If that fails, it is dropped with all after it, and so
    /// are the clients, which may have missed a notice. They ask again when they reconnect.
    pub(super) fn send_to_backup(
        &self,
        state: &mut State,
        index: usize,
        message: &Replication,
    ) -> Result<(), BrickError> {
        let Err(cause) = state.backups[index].exchange(message) else { return Ok(()) };
        let cause =
            format!("the replica at {}: {cause}", state.durable.membership.members[index + 1].url);
        state.backups.truncate(index);
        state.clients.clear();
        state.trouble = Some(cause.clone());
        self.update_view(state);
        self.monitor_wakeup.notify_one();
        Err(BrickError::Unavailable(cause))
    }

    /// Sends each backup a heartbeat. If they all answer, no later term has begun.
    pub(super) fn confirm_primary(&self, state: &mut State) -> Result<(), BrickError> {
        state.check_can_commit()?;
        let asked_at = Instant::now();
        for index in 0..state.backups.len() {
            self.send_to_backup(state, index, &Replication::Heartbeat)?;
        }
        state.last_contact = Some(asked_at);
        Ok(())
    }

    /// Sends the last entry to each connected backup that lacks it.
    pub(super) fn level_backups(&self, state: &mut State) -> Result<(), BrickError> {
        for index in 0..state.backups.len() {
            if state.backups[index].applied != state.durable.applied
                && let Some(entry) = state.durable.last_entry.clone()
            {
                self.send_to_backup(state, index, &Replication::Apply(entry))?;
                state.backups[index].applied = state.durable.applied;
            }
        }
        Ok(())
    }

    /// Applies `entry` on all replicas, and then tells the clients whose locks or doorbells it concerns.
    pub(super) fn commit(
        &self,
        state: &mut State,
        entry: Entry,
        has_ram_for: impl Fn(usize) -> bool,
    ) -> Result<(), BrickError> {
        state.check_can_commit()?;
        let rung = match entry {
            Entry::Submit(_, Submission { action: Action::Ring { doorbell }, .. }) => {
                Some(doorbell)
            }
            _ => None,
        };
        let mut notices = self.apply(state, entry, has_ram_for)?;
        self.level_backups(state)?;
        if let Some(doorbell) = rung {
            let notice =
                Notice::Rung { doorbell, count: state.durable.coordination.rings(doorbell) };
            for (session, client) in &mut state.clients {
                notices.extend(client.watched.remove(&doorbell).then_some((*session, notice)));
            }
        }
        notices.into_iter().for_each(|(session, notice)| self.notify(state, session, Some(notice)));
        Ok(())
    }

    /// Sends an event to `session`, if it is connected. No client is while an entry has yet to reach a
    /// backup.
    pub(super) fn notify(&self, state: &mut State, session: SessionId, notice: Option<Notice>) {
        let Some(client) = state.clients.get_mut(&session) else { return };
        if state.durable.is_mapped {
            client.mark_all_stale();
        }
        client.send(state.durable.coordination.sequence(session), notice, &self.memory);
    }
}
