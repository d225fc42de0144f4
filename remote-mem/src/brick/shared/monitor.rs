//! The thread that looks after one replica.
//!
//! A primary connects to its backups, fills new ones, and ends the sessions that have fallen silent. A
//! backup watches the replicas before it, and takes over once all of them are *gone*: their bricks
//! refuse connections, or have restarted empty. A replica that is only silent is waited for, because it
//! may be serving others. Only a new term drops it.
//!
//! A replica that has been out of touch may itself have been given up meanwhile. So it drops no other,
//! not even one that is gone, until it has met them all again or is given a new term.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use net::Stream;
use parking_lot::MutexGuard;

use super::replica::{Backup, Replica, State};
use crate::brick::ledger::Ledger;
use crate::extent::{EXTENT_SIZE, Extent};
use crate::protocol::HEARTBEAT_INTERVAL;
use crate::protocol::shared::{Entry, Member, Membership, Purpose, ReplicaView, Replication};
use crate::{BrickError, Error, LeaseSettings, Result};

/// Looks after one replica.
pub(in crate::brick) struct ReplicaMonitor {
    replica: Arc<Replica>,
    /// The brick's timeout, and its certificate for other bricks.
    settings: LeaseSettings,
    is_isolated: bool,
}

impl ReplicaMonitor {
    pub(in crate::brick) fn new(ledger: &Ledger, replica: Arc<Replica>) -> Self {
        let (timeout, tls) = (ledger.settings.timeout, ledger.tls.get().cloned());
        let settings = LeaseSettings { timeout, tls, ..LeaseSettings::default() };
        Self { replica, settings, is_isolated: ledger.is_isolated }
    }

    /// Starts the thread, which frees the replica in `ledger` if the others go on without it.
    pub(in crate::brick) fn start(self, ledger: Weak<Ledger>) -> Result<()> {
        let run = move || {
            self.run();
            ledger.upgrade().inspect(|ledger| ledger.free_shared(&self.replica, "left"));
        };
        crate::spawn("shared-monitor", run).map(drop)
    }

    /// Tells the other replicas that this brick restarts, so that they wait for it.
    pub(in crate::brick) fn announce_restart(&self) {
        let members = self.replica.view().membership.members;
        for member in members.iter().filter(|member| member.brick != self.replica.brick) {
            let _ = self.ask(member, Purpose::Restarting(self.replica.brick));
        }
    }

    fn ask(&self, member: &Member, purpose: Purpose) -> Result<(ReplicaView, Stream)> {
        if self.is_isolated {
            let cause = std::io::ErrorKind::ConnectionRefused.into();
            return Err(Error::Unreachable { url: member.url.clone(), cause });
        }
        member.request(self.replica.id, self.replica.key, purpose, &self.settings)
    }

    fn run(&self) {
        let mut state = self.replica.state.lock();
        let mut last_round = Instant::now();
        while !state.has_ended {
            let start = Instant::now();
            // Sessions do not age while the primary cannot hear them.
            let elapsed =
                (start - std::mem::replace(&mut last_round, start)).min(HEARTBEAT_INTERVAL);
            let membership = state.durable.membership.clone();
            match membership.position(self.replica.brick) {
                Some(0) if state.durable.is_complete => {
                    _ = self.lead(&mut state, &membership, elapsed)
                }
                Some(position) if state.upstream.is_none() => {
                    self.watch(&mut state, &membership, position)
                }
                _ => {}
            }
            self.replica.update_view(&state);
            if state.durable.membership == membership && !state.has_ended {
                self.replica.monitor_wakeup.wait_until(&mut state, start + HEARTBEAT_INTERVAL);
            }
        }
    }

    /// Sends a request to `member` without the lock. Returns `None` if `membership` has been replaced
    /// meanwhile, or by the reply.
    fn ask_unlocked(
        &self,
        state: &mut MutexGuard<State>,
        membership: &Membership,
        member: &Member,
        purpose: Purpose,
    ) -> Option<Result<(ReplicaView, Stream)>> {
        let reply = MutexGuard::unlocked(state, || self.ask(member, purpose));
        if state.durable.membership != *membership || state.has_ended {
            return None;
        }
        match reply {
            Ok((view, _)) if view.membership.is_newer_than(membership) => {
                self.replica.set_membership(state, view.membership);
                None
            }
            reply => Some(reply),
        }
    }

    /// Returns whether `member`, for which there has been this `error`, may be dropped. If not, records
    /// the trouble.
    fn is_gone(&self, state: &mut State, member: &Member, error: &Error) -> bool {
        let restart = state.restarting.get(&member.brick);
        let is_restarting = restart.is_some_and(|since| since.elapsed() < self.settings.timeout);
        // A brick that is alive and has no replica may have passed that on in a later term.
        let is_gone = error.is_gone() && state.is_in_touch(self.settings.timeout);
        if is_gone && is_restarting {
            state.last_contact = Some(Instant::now());
        }
        if is_gone && !is_restarting {
            return true;
        }
        state.trouble = Some(format!("it waits for another replica, or for a repair: {error}"));
        false
    }

    /// Goes on without the members at `positions`.
    fn drop_members(&self, state: &mut State, positions: std::ops::Range<usize>) {
        let mut membership = state.durable.membership.clone();
        for member in membership.members.drain(positions) {
            log::warn!("shared segment {} has lost its replica at {}", self.replica.id, member.url);
            membership.losses = membership.losses.saturating_add(1);
        }
        self.replica.set_membership(state, membership);
    }

    /// Takes over if the replicas before `position` are gone.
    fn watch(&self, state: &mut MutexGuard<State>, membership: &Membership, position: usize) {
        let mut are_all_gone = true;
        for member in &membership.members[..position] {
            match self.ask_unlocked(state, membership, member, Purpose::Describe) {
                Some(Err(error)) if state.upstream.is_none() => {
                    are_all_gone &= self.is_gone(state, member, &error)
                }
                _ => return,
            }
        }
        if are_all_gone && position > 0 && state.durable.is_complete {
            return self.drop_members(state, 0..position);
        }
        // Those behind may know of a later term, in which this replica has left.
        let mut later = membership.members[position + 1..].iter();
        later.all(|member| {
            self.ask_unlocked(state, membership, member, Purpose::Describe).is_some()
        });
    }

    /// Does one round of a primary's work. Returns `None` if it has to be cut short.
    fn lead(
        &self,
        state: &mut MutexGuard<State>,
        membership: &Membership,
        elapsed: Duration,
    ) -> Option<()> {
        while let Some(member) = membership.members.get(state.backups.len() + 1) {
            let position = state.backups.len() + 1;
            match self.ask_unlocked(
                state,
                membership,
                member,
                Purpose::Replicate(membership.clone()),
            )? {
                Ok((view, stream)) => self.add_backup(state, &view, stream).ok()?,
                Err(error) => {
                    if self.is_gone(state, member, &error) {
                        self.drop_members(state, position..position + 1);
                    }
                    return None;
                }
            }
        }
        state.is_primary = true;
        state.trouble = None;
        self.replica.update_view(state);
        self.replica.confirm_primary(state).ok()?;
        self.replica.notice_unmapping(state);
        self.end_silent_sessions(state, elapsed).ok()?;
        let deadline = Instant::now() + HEARTBEAT_INTERVAL;
        while Instant::now() < deadline && self.fill_some(state).ok()? {
            MutexGuard::bump(state);
        }
        Some(())
    }

    /// Adds the next backup, whose replica has this `view`, and brings it level.
    fn add_backup(
        &self,
        state: &mut State,
        view: &ReplicaView,
        stream: Stream,
    ) -> std::result::Result<(), BrickError> {
        let (index, applied) = (state.backups.len(), state.durable.applied);
        if !view.is_complete {
            let coordination = net::encode(&state.durable.coordination).into();
            state.backups.push(Backup { stream, applied, fill_cursor: Some(Extent(0)) });
            return self.replica.send_to_backup(
                state,
                index,
                &Replication::BeginFill { applied, coordination },
            );
        }
        if applied.wrapping_sub(view.applied) > u64::from(state.durable.last_entry.is_some()) {
            state.trouble = Some("its replicas have different histories".into());
            return Err(BrickError::Invalid);
        }
        state.backups.push(Backup { stream, applied: view.applied, fill_cursor: None });
        self.replica.level_backups(state)
    }

    /// Sends one extent to the first backup that is being filled. Returns `false` if there is none.
    fn fill_some(&self, state: &mut State) -> std::result::Result<bool, BrickError> {
        let mut cursors = state.backups.iter().enumerate();
        let Some((index, cursor)) =
            cursors.find_map(|(index, backup)| Some((index, backup.fill_cursor?)))
        else {
            return Ok(false);
        };
        let memory = &self.replica.memory;
        let extents = (cursor.index()..memory.size.div_ceil(EXTENT_SIZE)).map(Extent::new);
        let next = extents
            .map(|extent| (extent, memory.export(extent)))
            .find(|(_, patches)| !patches.is_empty());
        state.backups[index].fill_cursor = next.as_ref().map(|(extent, _)| Extent(extent.0 + 1));
        let message = next.map_or(Replication::EndFill, |(_, patches)| Replication::Fill(patches));
        self.replica.send_to_backup(state, index, &message).map(|()| true)
    }

    /// Ages the sessions by `elapsed`, and ends those that have been silent for the timeout.
    fn end_silent_sessions(
        &self,
        state: &mut State,
        elapsed: Duration,
    ) -> std::result::Result<(), BrickError> {
        for session in Vec::from_iter(state.durable.coordination.sessions()) {
            // A mapping cannot be fenced, so its session lasts for as long as it does.
            let mapping = state.durable.coordination.mapping(session);
            if mapping.is_some_and(|mapping| self.replica.memory.has_mapping(mapping)) {
                continue;
            }
            let silence = state.silences.entry(session).or_default();
            *silence += elapsed;
            if *silence > self.settings.timeout {
                log::info!(
                    "a silent client of shared segment {} has lost its session",
                    self.replica.id
                );
                state.silences.remove(&session);
                state.clients.remove(&session);
                self.replica.commit(state, Entry::Close(session), |_| true)?;
            }
        }
        Ok(())
    }
}
