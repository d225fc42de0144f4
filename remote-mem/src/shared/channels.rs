//! The commands that a session's channels are running, and the locks that they hold. This is a state
//! machine without I/O, which puts its requests in the [`Outbox`].

use std::collections::{BTreeMap, BTreeSet};

use compute::{Call, Output};
use serde::{Deserialize, Serialize};

use super::outbox::Outbox;
use crate::protocol::shared::{Action, MAX_CLAIMS, Notice};
use crate::{LockMode, SHARED_CHANNELS, SHARED_IDS};

/// The most functions that a session runs at once. Each takes a thread, and RAM for its module.
const MAX_CALLS: usize = 4;

/// What a channel can do. A *release* publishes the writes that the process has made so far. An
/// *acquire* makes it see all that others have published.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SharedCommand {
    /// Releases, and then acquires.
    Sync,
    /// Waits for the lock with this number, and then acquires.
    Lock(u16, LockMode),
    /// Releases, and then gives the lock up.
    Unlock(u16),
    /// Releases, and then rings the doorbell with this number.
    Ring(u16),
    /// Waits until the doorbell has rung more often than the count, and then acquires. The output is
    /// how often it has.
    Wait(u16, u64),
    /// Releases, has the brick run a function, and then acquires.
    Compute(Call),
    /// Ends a `Lock` or a `Wait` that is waiting. Any other command goes on.
    Cancel,
    /// Ends any command, releases, and gives up all of the channel's locks as one that has died.
    Abandon,
}

/// How a [`SharedCommand`] has ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SharedOutcome {
    /// The command has succeeded.
    Done(Output),
    /// The lock is held. An exclusive holder has died, so what it guards may be half changed.
    OwnerDied,
    /// The command has been cancelled.
    Cancelled,
    /// The session has been silent for too long, and has lost its locks and its unpublished writes.
    /// Until each of those locks has been unlocked, all commands end like this, and no write is
    /// published. Each other channel's next command then ends like this too.
    Lost,
    /// The command needs the key for writing.
    ReadOnly,
    /// The command is invalid, for this reason.
    Invalid(String),
    /// The function has failed, for this reason.
    Failed(String),
}

impl Default for SharedOutcome {
    fn default() -> Self {
        Self::Done(Output::default())
    }
}

/// Where one channel's command stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Slot {
    /// The command waits for its release to begin.
    Queued(SharedCommand),
    /// The release for the command is being made.
    Releasing(SharedCommand),
    /// The command waits for the submission with this sequence number to be acknowledged.
    Submitted(SharedCommand, u64),
    /// The command waits for a lock or a doorbell.
    Waiting(SharedCommand),
    /// The brick runs the function. Its channel keeps its locks meanwhile, even if it is abandoned.
    Computing {
        call: Call,
        is_abandoned: bool,
    },
    /// The function has ended, and its acquire waits for this submission.
    Acquiring(SharedOutcome, u64),
    Done(SharedOutcome),
}

impl Slot {
    fn is_abandoning(&self) -> bool {
        match self {
            Self::Queued(command) | Self::Releasing(command) | Self::Submitted(command, _) => {
                *command == SharedCommand::Abandon
            }
            other => matches!(other, Self::Computing { is_abandoned: true, .. }),
        }
    }

    /// Returns the sequence number of the submission that the command waits for.
    fn sequence(&self) -> Option<u64> {
        match self {
            Self::Submitted(_, sequence) | Self::Acquiring(_, sequence) => Some(*sequence),
            _ => None,
        }
    }

    fn has_call(&self) -> bool {
        match self {
            Self::Queued(command) | Self::Releasing(command) | Self::Submitted(command, _) => {
                matches!(command, SharedCommand::Compute(_))
            }
            other => matches!(other, Self::Computing { .. }),
        }
    }
}

/// All channels of a session. Its fields' names are part of the migration protocol.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Channels {
    slots: [Slot; SHARED_CHANNELS as usize],
    /// The locks that are held, each after its channel.
    held: BTreeSet<(u8, u16)>,
    /// The locks that the brick has taken back, and that their channels have yet to give up.
    lost: BTreeSet<(u8, u16)>,
    /// A bit for each channel that has yet to be told that writes have been dropped.
    uninformed: u32,
    /// The last command, or its refusal, that each channel was given while it was being abandoned.
    deferred: BTreeMap<u8, Result<SharedCommand, SharedOutcome>>,
    /// A bit for each channel whose command has ended, and that nobody has been told of.
    #[serde(skip)]
    pub(super) completed: u32,
    /// The functions that are ready to be run, each after its channel.
    #[serde(skip)]
    pub(super) calls: Vec<(u8, Call)>,
}

impl Default for Channels {
    fn default() -> Self {
        let slots = std::array::from_fn(|_| Slot::Done(SharedOutcome::default()));
        Self {
            slots,
            held: BTreeSet::new(),
            lost: BTreeSet::new(),
            uninformed: 0,
            deferred: BTreeMap::new(),
            completed: 0,
            calls: Vec::new(),
        }
    }
}

impl Channels {
    fn slot(&mut self, channel: u8) -> &mut Slot {
        &mut self.slots[usize::from(channel)]
    }

    fn finish(&mut self, channel: u8, outcome: SharedOutcome) {
        if outcome == SharedOutcome::Lost {
            self.uninformed &= !(1 << channel);
        }
        *self.slot(channel) = Slot::Done(outcome);
        self.completed |= 1 << channel;
    }

    /// Makes `outcome` that of a command which cannot be started, unless the channel is busy.
    pub(super) fn refuse(&mut self, channel: u8, outcome: SharedOutcome) {
        if self.slot(channel).is_abandoning() {
            self.deferred.insert(channel, Err(outcome));
        } else if self.outcome(channel).is_some() {
            self.finish(channel, outcome);
        }
    }

    /// Returns how the channel's last command has ended, or `None` while it runs.
    pub(super) fn outcome(&self, channel: u8) -> Option<&SharedOutcome> {
        if let Slot::Done(outcome) = &self.slots[usize::from(channel)] {
            Some(outcome)
        } else {
            None
        }
    }

    pub(super) fn locks_held(&self) -> usize {
        self.held.len()
    }

    /// Returns whether a channel believes that it holds a lock which it has lost.
    pub(super) fn is_fenced(&self) -> bool {
        !self.lost.is_empty()
    }

    /// Returns whether writes have been dropped, and no channel has been told.
    pub(super) fn has_unreported_loss(&self) -> bool {
        self.uninformed == u32::MAX
    }

    pub(super) fn needs_release(&self) -> bool {
        self.slots.iter().any(|slot| matches!(slot, Slot::Queued(_)))
    }

    /// Returns whether every command that still runs can be moved to another process.
    pub(super) fn is_settled(&self) -> bool {
        self.slots
            .iter()
            .all(|slot| matches!(slot, Slot::Waiting(_) | Slot::Computing { .. } | Slot::Done(_)))
    }

    /// Returns why `channel` cannot run `command`, if there is a reason.
    fn refusal(
        &self,
        channel: u8,
        command: &SharedCommand,
        can_write: bool,
    ) -> Option<SharedOutcome> {
        let invalid = |cause: &str| Some(SharedOutcome::Invalid(cause.into()));
        match *command {
            SharedCommand::Lock(id, _) | SharedCommand::Ring(id) | SharedCommand::Wait(id, _)
                if id >= SHARED_IDS =>
            {
                invalid("locks and doorbells are numbered from 0 to 1023")
            }
            SharedCommand::Lock(_, LockMode::Exclusive) | SharedCommand::Ring(_) if !can_write => {
                Some(SharedOutcome::ReadOnly)
            }
            SharedCommand::Lock(lock, _) if self.held.contains(&(channel, lock)) => {
                invalid("the lock is held already")
            }
            // Each of the other channels may be waiting for one more.
            SharedCommand::Lock(..) if self.held.len() >= MAX_CLAIMS - self.slots.len() => {
                invalid("too many locks are held")
            }
            SharedCommand::Unlock(lock) if !self.held.contains(&(channel, lock)) => {
                invalid("the lock is not held")
            }
            SharedCommand::Compute(_)
                if self.slots.iter().filter(|slot| slot.has_call()).count() >= MAX_CALLS =>
            {
                invalid("too many functions are running")
            }
            _ => None,
        }
    }

    /// Begins `command` on `channel`. While that is busy, only `Cancel` and `Abandon` have an effect. While
    /// it is being abandoned, its next user cannot know that, so the command waits for its turn.
    pub(super) fn start(
        &mut self,
        channel: u8,
        command: SharedCommand,
        can_write: bool,
        outbox: &mut Outbox,
    ) {
        if self.slot(channel).is_abandoning() {
            if command != SharedCommand::Cancel {
                self.deferred.insert(channel, Ok(command));
            } else if let Some(Ok(SharedCommand::Lock(..) | SharedCommand::Wait(..))) =
                self.deferred.get(&channel)
            {
                self.refuse(channel, SharedOutcome::Cancelled);
            }
            return;
        }
        let (is_fenced, bit) = (self.is_fenced(), 1 << channel);
        if is_fenced {
            // Whatever the others have written since they were told is dropped too.
            self.uninformed = u32::MAX;
        }
        if command == SharedCommand::Abandon {
            self.uninformed &= !bit;
        }
        let is_uninformed = self.uninformed & bit != 0;
        match (&command, self.slot(channel)) {
            (SharedCommand::Abandon, Slot::Computing { is_abandoned, .. }) => *is_abandoned = true,
            (SharedCommand::Abandon, _) if is_fenced => {
                self.lost.retain(|(other, _)| *other != channel);
                self.finish(channel, SharedOutcome::default());
            }
            (SharedCommand::Abandon, slot) => *slot = Slot::Queued(command),
            (SharedCommand::Cancel, slot) => match *slot {
                Slot::Waiting(SharedCommand::Lock(lock, _)) => {
                    *slot =
                        Slot::Submitted(command, outbox.submit(Action::Cancel { channel, lock }));
                }
                Slot::Waiting(_) => self.finish(channel, SharedOutcome::Cancelled),
                _ => {}
            },
            (_, Slot::Done(_)) if is_uninformed => {
                if let SharedCommand::Unlock(lock) = command {
                    self.lost.remove(&(channel, lock));
                }
                self.finish(channel, SharedOutcome::Lost);
            }
            (_, Slot::Done(_)) => match (self.refusal(channel, &command, can_write), &command) {
                (Some(outcome), _) => self.finish(channel, outcome),
                (None, SharedCommand::Lock(..) | SharedCommand::Wait(..)) => {
                    self.ask(channel, command, outbox)
                }
                (None, _) => *self.slot(channel) = Slot::Queued(command),
            },
            _ => {}
        }
    }

    /// Starts the commands whose channels are no longer being abandoned.
    pub(super) fn start_deferred(&mut self, can_write: bool, outbox: &mut Outbox) {
        for (channel, command) in std::mem::take(&mut self.deferred) {
            match command {
                Ok(command) => self.start(channel, command, can_write, outbox),
                Err(outcome) => self.refuse(channel, outcome),
            }
        }
    }

    /// Sends the request of a `command` that waits. Asking twice does no harm.
    fn ask(&mut self, channel: u8, command: SharedCommand, outbox: &mut Outbox) {
        match command {
            SharedCommand::Lock(lock, mode) => {
                _ = outbox.submit(Action::Lock { channel, lock, mode })
            }
            SharedCommand::Wait(doorbell, seen) => outbox.watch(doorbell, seen),
            _ => {}
        }
        *self.slot(channel) = Slot::Waiting(command);
    }

    /// Repeats the requests of all commands that wait, for a new connection.
    pub(super) fn ask_again(&mut self, outbox: &mut Outbox) {
        for channel in 0..SHARED_CHANNELS {
            if let Slot::Waiting(command) = self.slot(channel).clone() {
                self.ask(channel, command, outbox);
            }
        }
    }

    /// Begins a release. It does not cover the commands that come later.
    pub(super) fn begin_release(&mut self) {
        for slot in &mut self.slots {
            if let Slot::Queued(command) = slot {
                *slot = Slot::Releasing(command.clone());
            }
        }
    }

    /// Submits the commands of the release that has just put its patches in `outbox`.
    pub(super) fn end_release(&mut self, outbox: &mut Outbox) {
        for (channel, slot) in (0..).zip(&mut self.slots) {
            let Slot::Releasing(command) = slot else { continue };
            let sequence = outbox.submit(match *command {
                SharedCommand::Unlock(lock) => Action::Unlock { channel, lock },
                SharedCommand::Ring(doorbell) => Action::Ring { doorbell },
                SharedCommand::Abandon => Action::Abandon { channel },
                _ => Action::None,
            });
            *slot = Slot::Submitted(command.clone(), sequence);
        }
    }

    /// Advances the commands whose submissions, up to `acknowledged`, have taken effect.
    pub(super) fn on_acknowledged(&mut self, acknowledged: u64) {
        for channel in 0..SHARED_CHANNELS {
            if self.slot(channel).sequence().is_none_or(|sequence| sequence > acknowledged) {
                continue;
            }
            let mut outcome = SharedOutcome::default();
            match self.slot(channel).clone() {
                Slot::Submitted(SharedCommand::Compute(call), _) => {
                    *self.slot(channel) =
                        Slot::Computing { call: call.clone(), is_abandoned: false };
                    self.calls.push((channel, call));
                    continue;
                }
                Slot::Submitted(SharedCommand::Unlock(lock), _) => {
                    _ = self.held.remove(&(channel, lock))
                }
                Slot::Submitted(SharedCommand::Abandon, _) => {
                    self.held.retain(|(other, _)| *other != channel)
                }
                Slot::Submitted(SharedCommand::Cancel, _) => outcome = SharedOutcome::Cancelled,
                Slot::Acquiring(result, _) => outcome = result,
                _ => {}
            }
            self.finish(channel, outcome);
        }
    }

    /// Ends the commands that wait for `notice`.
    pub(super) fn on_notice(&mut self, notice: Notice, outbox: &mut Outbox) {
        for channel in 0..SHARED_CHANNELS {
            let Slot::Waiting(command) = self.slot(channel) else { continue };
            match (command.clone(), notice) {
                (
                    SharedCommand::Lock(wanted, _),
                    Notice::Granted { channel: holder, lock, was_abandoned },
                ) if (holder, lock) == (channel, wanted) => {
                    self.held.insert((channel, lock));
                    self.finish(
                        channel,
                        if was_abandoned {
                            SharedOutcome::OwnerDied
                        } else {
                            SharedOutcome::default()
                        },
                    );
                }
                (command @ SharedCommand::Wait(wanted, seen), Notice::Rung { doorbell, count })
                    if doorbell == wanted =>
                {
                    match count > seen {
                        true => self.finish(channel, SharedOutcome::Done(count.into())),
                        false => self.ask(channel, command, outbox),
                    }
                }
                _ => {}
            }
        }
    }

    /// Records the `outcome` of the function that `channel` has called.
    pub(super) fn on_computed(&mut self, channel: u8, outcome: SharedOutcome, outbox: &mut Outbox) {
        let Slot::Computing { is_abandoned, .. } = *self.slot(channel) else { return };
        if is_abandoned {
            *self.slot(channel) = Slot::Done(outcome);
            self.start(channel, SharedCommand::Abandon, true, outbox);
        } else if self.is_fenced() || self.uninformed & (1 << channel) != 0 {
            self.finish(channel, SharedOutcome::Lost);
        } else {
            *self.slot(channel) = Slot::Acquiring(outcome, outbox.submit(Action::None));
        }
    }

    /// Returns whether the unpublished writes may be guarded by a lock, or by a ring that has landed.
    pub(super) fn guards_writes(&self) -> bool {
        let is_ringing = |slot| matches!(slot, &Slot::Submitted(SharedCommand::Ring(_), _));
        !self.held.is_empty() || self.slots.iter().any(is_ringing)
    }

    /// Handles the end of a session whose unpublished writes have been dropped.
    pub(super) fn on_session_lost(&mut self, outbox: &mut Outbox) {
        self.uninformed = u32::MAX;
        self.lost.append(&mut self.held);
        for channel in 0..SHARED_CHANNELS {
            match self.slot(channel).clone() {
                Slot::Done(_) | Slot::Computing { .. } => {}
                Slot::Queued(command) | Slot::Releasing(command) | Slot::Submitted(command, _) => {
                    let is_abandoned = command == SharedCommand::Abandon;
                    if !self.deferred.contains_key(&channel) {
                        self.uninformed &= !(1 << channel);
                    }
                    self.lost.retain(|(other, lock)| {
                        *other != channel
                            || !(is_abandoned || command == SharedCommand::Unlock(*lock))
                    });
                    self.finish(
                        channel,
                        if is_abandoned { SharedOutcome::default() } else { SharedOutcome::Lost },
                    );
                }
                Slot::Waiting(_) | Slot::Acquiring(..) => self.finish(channel, SharedOutcome::Lost),
            }
        }
        // These would write with the next session's login.
        for (channel, _) in std::mem::take(&mut self.calls) {
            self.on_computed(channel, SharedOutcome::Lost, outbox);
        }
    }

    /// Takes up the channels of another process. A function that was running there is called again if
    /// that is safe.
    pub(super) fn resume(&mut self, outbox: &mut Outbox) {
        for channel in 0..SHARED_CHANNELS {
            match self.slot(channel) {
                Slot::Computing { call, is_abandoned: false } if call.is_pure() => {
                    let call = call.clone();
                    self.calls.push((channel, call));
                }
                _ => {
                    let cause = "a migration has interrupted the function".into();
                    self.on_computed(channel, SharedOutcome::Failed(cause), outbox);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use compute::{Builtin, Function};

    use super::*;

    #[test]
    fn a_function_that_has_yet_to_start_is_dropped_with_its_caller_s_locks() {
        let (mut channels, outbox) = (Channels::default(), &mut Outbox::default());
        let call =
            Call { function: Function::Builtin(Builtin::Fill), range: 0..8, argument: Vec::new() };
        channels.held.insert((0, 0));
        channels.start(0, SharedCommand::Compute(call), true, outbox);
        channels.begin_release();
        channels.end_release(outbox);
        channels.on_acknowledged(1);
        assert_eq!(channels.calls.len(), 1);
        channels.on_session_lost(outbox);
        assert_eq!((channels.calls.len(), channels.outcome(0)), (0, Some(&SharedOutcome::Lost)));
    }

    #[test]
    fn a_ring_that_waits_behind_an_abandon_is_told_of_dropped_writes() {
        let (mut channels, outbox) = (Channels::default(), &mut Outbox::default());
        channels.start(0, SharedCommand::Abandon, true, outbox);
        channels.start(0, SharedCommand::Ring(0), true, outbox);
        channels.on_session_lost(outbox);
        channels.start_deferred(true, outbox);
        assert_eq!(channels.outcome(0), Some(&SharedOutcome::Lost));
    }
}
