//! The sessions, locks and doorbells of a shared segment, as a state machine without I/O. Every
//! replica runs it on the same entries.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use crate::protocol::shared::{
    Action, Entry, Login, MAX_CLAIMS, MappingId, Notice, SessionId, Submission,
};
use crate::{BrickError, LockMode, SHARED_CHANNELS, SHARED_IDS};

/// The most sessions on one segment.
const MAX_SESSIONS: usize = 256;
/// The last of those are only for writers, so that readers cannot shut them out.
const RESERVED_SESSIONS: usize = 16;

/// A channel of a session, which is what holds a lock.
type Holder = (SessionId, u8);

/// A lock that has been granted, and the session that must be told.
pub(super) type Grant = (SessionId, Notice);

#[derive(Clone, Serialize, Deserialize)]
struct Session {
    generation: u64,
    /// The sequence number of the generation's last submission.
    sequence: u64,
    can_write: bool,
    mapping: Option<MappingId>,
    /// The locks that the session holds or waits for, each after its channel.
    claims: BTreeSet<(u8, u16)>,
}

/// A lock that is granted strictly in the order of the requests.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Lock {
    /// The holders, and then those that wait.
    queue: VecDeque<(Holder, LockMode)>,
    /// Whether an exclusive holder has died, and none has unlocked since.
    is_abandoned: bool,
}

impl Lock {
    /// Returns how many at the front of the queue hold the lock.
    fn holders(&self) -> usize {
        let readers = self.queue.iter().take_while(|(_, mode)| *mode == LockMode::Shared).count();
        readers.max(1).min(self.queue.len())
    }

    fn position(&self, holder: Holder) -> Option<usize> {
        self.queue.iter().position(|(other, _)| *other == holder)
    }

    fn grant(&self, lock: u16, (session, channel): Holder) -> Grant {
        (session, Notice::Granted { channel, lock, was_abandoned: self.is_abandoned })
    }
}

/// All of a segment's replicated state but its bytes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Coordination {
    sessions: BTreeMap<SessionId, Session>,
    locks: BTreeMap<u16, Lock>,
    /// How often each doorbell has rung.
    doorbells: BTreeMap<u16, u64>,
}

impl Coordination {
    pub(super) fn sessions(&self) -> impl Iterator<Item = SessionId> {
        self.sessions.keys().copied()
    }

    /// Returns the sequence number of the last submission of `session`.
    pub(super) fn sequence(&self, session: SessionId) -> u64 {
        self.sessions.get(&session).map_or(0, |session| session.sequence)
    }

    pub(super) fn mapping(&self, session: SessionId) -> Option<MappingId> {
        self.sessions.get(&session)?.mapping
    }

    pub(super) fn rings(&self, doorbell: u16) -> u64 {
        self.doorbells.get(&doorbell).copied().unwrap_or(0)
    }

    /// Fails unless the session of `login` exists, and has not moved on to a later generation.
    pub(super) fn check_login(&self, login: &Login) -> Result<(), BrickError> {
        match self.sessions.get(&login.session) {
            None => Err(BrickError::SessionLost),
            Some(session) if session.generation > login.generation => Err(BrickError::StaleEpoch),
            Some(_) => Ok(()),
        }
    }

    /// Fails unless `entry` may be applied. Its patches are not checked.
    pub(super) fn check(&self, entry: &Entry) -> Result<(), BrickError> {
        match entry {
            Entry::Open { login, can_write } => match self.sessions.get(&login.session) {
                Some(session) if session.can_write != *can_write => Err(BrickError::WrongKey),
                None if !login.is_resumed => {
                    let limit = MAX_SESSIONS - if *can_write { 0 } else { RESERVED_SESSIONS };
                    let has_room = self.sessions.len() < limit;
                    has_room.then_some(()).ok_or(BrickError::TooManySessions(limit))
                }
                _ => self.check_login(login),
            },
            Entry::Submit(id, submission) => Self::check_submission(
                self.sessions.get(id).ok_or(BrickError::SessionLost)?,
                submission,
            ),
            Entry::Close(_) | Entry::Write(_) => Ok(()),
        }
    }

    fn check_submission(session: &Session, submission: &Submission) -> Result<(), BrickError> {
        let (writes, is_valid) = match submission.action {
            Action::Lock { channel, lock, mode } => {
                let has_room =
                    session.claims.len() < MAX_CLAIMS || session.claims.contains(&(channel, lock));
                (
                    mode == LockMode::Exclusive,
                    channel < SHARED_CHANNELS && lock < SHARED_IDS && has_room,
                )
            }
            Action::Ring { doorbell } => (true, doorbell < SHARED_IDS),
            _ => (false, true),
        };
        if (writes || !submission.patches.is_empty()) && !session.can_write {
            return Err(BrickError::ReadOnly);
        }
        if is_valid { Ok(()) } else { Err(BrickError::Invalid) }
    }

    /// Applies an `entry` that has been [checked](Self::check), and returns the locks that it grants.
    pub(super) fn apply(&mut self, entry: &Entry) -> Vec<Grant> {
        let mut grants = Vec::new();
        match *entry {
            Entry::Open { login: Login { session, generation, mapping, .. }, can_write } => {
                let new = Session {
                    generation,
                    sequence: 0,
                    can_write,
                    mapping,
                    claims: BTreeSet::new(),
                };
                let session = self.sessions.entry(session).or_insert(new);
                session.mapping = mapping;
                if session.generation < generation {
                    (session.generation, session.sequence) = (generation, 0);
                }
            }
            Entry::Close(id) => {
                self.abandon(id, |_| true, &mut grants);
                self.sessions.remove(&id);
            }
            Entry::Submit(id, Submission { sequence, action, .. }) => {
                self.sessions.entry(id).and_modify(|session| session.sequence = sequence);
                self.act(id, action, &mut grants);
            }
            Entry::Write(_) => {}
        }
        grants
    }

    fn act(&mut self, id: SessionId, action: Action, grants: &mut Vec<Grant>) {
        match action {
            Action::None => {}
            Action::Lock { channel, lock: number, mode } => {
                self.sessions
                    .entry(id)
                    .and_modify(|session| _ = session.claims.insert((channel, number)));
                let (lock, holder) = (self.locks.entry(number).or_default(), (id, channel));
                let position = lock.position(holder).unwrap_or_else(|| {
                    lock.queue.push_back((holder, mode));
                    lock.queue.len() - 1
                });
                grants.extend((position < lock.holders()).then(|| lock.grant(number, holder)));
            }
            Action::Unlock { channel, lock } => {
                self.leave((id, channel), lock, Some(false), grants)
            }
            Action::Cancel { channel, lock } => self.leave((id, channel), lock, None, grants),
            Action::Abandon { channel } => self.abandon(id, |other| other == channel, grants),
            Action::Ring { doorbell } => {
                _ = self.doorbells.insert(doorbell, self.rings(doorbell).saturating_add(1))
            }
        }
    }

    /// Takes all locks from the channels of session `id` that are `chosen`.
    fn abandon(&mut self, id: SessionId, chosen: impl Fn(u8) -> bool, grants: &mut Vec<Grant>) {
        let claims =
            self.sessions.get(&id).map(|session| session.claims.clone()).unwrap_or_default();
        let mut claims = Vec::from_iter(claims.into_iter().filter(|(channel, _)| chosen(*channel)));
        // From the back of each queue, so that no lock is passed to a channel that is going too.
        claims.sort_by_key(|(channel, lock)| {
            self.locks.get(lock).and_then(|lock| lock.position((id, *channel)))
        });
        for (channel, lock) in claims.into_iter().rev() {
            self.leave((id, channel), lock, Some(true), grants);
        }
    }

    /// Takes `holder` out of a lock's queue. If it has held the lock exclusively, `is_abandoned` says
    /// what later holders are told, and `None` leaves that as it is.
    fn leave(
        &mut self,
        holder: Holder,
        number: u16,
        is_abandoned: Option<bool>,
        grants: &mut Vec<Grant>,
    ) {
        self.sessions
            .entry(holder.0)
            .and_modify(|session| _ = session.claims.remove(&(holder.1, number)));
        let Some(lock) = self.locks.get_mut(&number) else { return };
        let Some(position) = lock.position(holder) else { return };
        let remaining = lock.holders() - usize::from(position < lock.holders());
        if lock
            .queue
            .remove(position)
            .is_some_and(|(_, mode)| position == 0 && mode == LockMode::Exclusive)
        {
            lock.is_abandoned = is_abandoned.unwrap_or(lock.is_abandoned);
        }
        let new = lock.queue.range(remaining..lock.holders());
        grants.extend(new.map(|(holder, _)| lock.grant(number, *holder)));
    }
}

#[cfg(test)]
mod tests {
    use LockMode::{Exclusive, Shared};

    use super::*;

    /// Has sessions 1 to 5, of which the last can only read.
    fn coordination() -> Coordination {
        let mut state = Coordination::default();
        for id in 1..=5 {
            let login =
                Login { session: SessionId(id), generation: 0, is_resumed: false, mapping: None };
            state.apply(&Entry::Open { login, can_write: id < 5 });
        }
        state
    }

    fn submit(id: u64, action: Action) -> Entry {
        Entry::Submit(SessionId(id), Submission { sequence: 1, patches: Vec::new(), action })
    }

    fn lock(id: u64, mode: LockMode) -> Entry {
        submit(id, Action::Lock { channel: 0, lock: 7, mode })
    }

    fn unlock(id: u64) -> Entry {
        submit(id, Action::Unlock { channel: 0, lock: 7 })
    }

    /// Applies each entry, and checks who gets the lock by it, and whether they are told of a death.
    fn play(steps: &[(Entry, &[(u64, bool)])]) {
        let mut state = coordination();
        for (entry, expected) in steps {
            state.check(entry).unwrap();
            let grants = state.apply(entry).into_iter();
            let grants = grants.map(|(id, notice)| {
                (id.0, matches!(notice, Notice::Granted { was_abandoned: true, .. }))
            });
            assert_eq!(Vec::from_iter(grants), *expected, "{entry:?}");
        }
    }

    #[test]
    fn locks_are_granted_in_order_so_that_readers_cannot_starve_a_writer() {
        play(&[
            (lock(1, Shared), &[(1, false)]),
            (lock(2, Exclusive), &[]),
            (lock(3, Shared), &[]),
            (lock(5, Shared), &[]),
            (lock(4, Exclusive), &[]),
            (lock(1, Shared), &[(1, false)]),
            (unlock(1), &[(2, false)]),
            (unlock(2), &[(3, false), (5, false)]),
            (lock(1, Shared), &[]),
            (unlock(5), &[]),
            (submit(4, Action::Cancel { channel: 0, lock: 7 }), &[(1, false)]),
        ]);
    }

    #[test]
    fn a_death_is_reported_until_an_exclusive_holder_has_unlocked() {
        play(&[
            (lock(1, Exclusive), &[(1, false)]),
            (lock(2, Shared), &[]),
            (lock(3, Exclusive), &[]),
            (lock(4, Shared), &[]),
            (Entry::Close(SessionId(1)), &[(2, true)]),
            (unlock(2), &[(3, true)]),
            (unlock(3), &[(4, false)]),
            (lock(2, Exclusive), &[]),
            (submit(4, Action::Abandon { channel: 0 }), &[(2, false)]),
        ]);
    }

    #[test]
    fn readers_cannot_take_the_last_sessions_from_the_writers() {
        let mut state = Coordination::default();
        let mut open = |id, can_write| {
            let login =
                Login { session: SessionId(id), generation: 0, is_resumed: false, mapping: None };
            let entry = Entry::Open { login, can_write };
            state.check(&entry).map(|()| state.apply(&entry)).is_ok()
        };
        assert_eq!((0..300).filter(|id| open(*id, false)).count(), 240);
        assert_eq!((300..600).filter(|id| open(*id, true)).count(), 16);
    }

    #[test]
    fn a_reader_can_neither_write_nor_become_a_writer_s_session() {
        let state = coordination();
        let patches = vec![crate::shared::Patch::new(0, vec![1])];
        let write =
            Entry::Submit(SessionId(5), Submission { sequence: 1, patches, action: Action::None });
        for entry in [write, lock(5, Exclusive), submit(5, Action::Ring { doorbell: 0 })] {
            assert_eq!(state.check(&entry), Err(BrickError::ReadOnly));
        }
        let login = Login { session: SessionId(1), generation: 9, is_resumed: true, mapping: None };
        assert_eq!(
            state.check(&Entry::Open { login, can_write: false }),
            Err(BrickError::WrongKey)
        );
    }
}
