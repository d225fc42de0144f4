//! The thread that keeps a VM's checkpoints on the VM's bricks, at their number of replicas. When a
//! brick fails or is drained, the checkpoints follow the VM's own segments.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use net::Endpoint;
use parking_lot::Mutex;
use remote_mem::{Checkpoint, Health, HeldCheckpoint, Lease, Pager};

use super::{CheckpointError, file};
use crate::{Error, Result};

/// How often the thread looks for changes to the VM's bricks.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How often the checkpoints are examined without such a change. After trouble, the next look comes
/// sooner.
const MAX_EXAMINATION_INTERVAL: Duration = Duration::from_secs(5);

/// The bricks that the VM should be on, and those that have its checkpoints but are not well.
#[derive(Clone, Default, PartialEq)]
struct Situation {
    wanted: Vec<Endpoint>,
    unwell: Vec<Endpoint>,
}

#[derive(Default)]
struct Watched {
    /// Held while the checkpoint is taken or repaired.
    lock: Arc<Mutex<()>>,
    bricks: Vec<Endpoint>,
}

#[derive(Default)]
struct State {
    files: BTreeMap<PathBuf, Watched>,
    /// The schedule's file, which is mended by asking for another checkpoint.
    scheduled: Option<(PathBuf, SyncSender<()>)>,
    /// The bricks that may still have the lease of an owner before a take-over.
    unfenced: Vec<Endpoint>,
    /// The situation at the start of the last examination, or `None` before the thread has started.
    examined: Option<Situation>,
    trouble: Option<String>,
}

impl State {
    fn bricks(&self) -> Vec<Endpoint> {
        self.files.values().flat_map(|watched| &watched.bricks).cloned().collect()
    }

    fn situation(&self, lease: &Lease) -> Situation {
        let placement = lease.placement();
        let mut unwell = self.bricks();
        unwell.retain(|url| {
            !placement.iter().any(|brick| {
                brick.url == *url && !brick.draining && brick.health == Health::Healthy
            })
        });
        Situation { wanted: lease.wanted_bricks(), unwell }
    }
}

/// The checkpoints that a VM looks after.
#[derive(Default)]
pub(super) struct Upkeep(Mutex<State>);

impl Upkeep {
    pub(super) fn files(&self) -> Vec<PathBuf> {
        self.0.lock().files.keys().cloned().collect()
    }

    /// Returns the lock that keeps repairs away from the checkpoint at `path`.
    pub(super) fn file_lock(&self, path: &Path) -> Arc<Mutex<()>> {
        self.0.lock().files.get(path).map(|watched| watched.lock.clone()).unwrap_or_default()
    }

    pub(super) fn set_scheduled(&self, scheduled: Option<(PathBuf, SyncSender<()>)>) {
        self.0.lock().scheduled = scheduled;
    }

    /// Has the fence of a take-over repeated at each of the lease's bricks, until it has answered.
    pub(super) fn fence_again(&self, lease: &Lease) {
        self.0.lock().unfenced = lease.wanted_bricks();
    }

    pub(super) fn has_unfenced_bricks(&self) -> bool {
        !self.0.lock().unfenced.is_empty()
    }

    /// Returns why the checkpoints may lack replicas, or be on bricks that they should leave.
    pub(super) fn trouble(&self, lease: &Lease) -> Option<String> {
        let state = self.0.lock();
        let situation = state.situation(lease);
        let is_unexamined =
            !situation.unwell.is_empty() && state.examined.as_ref() != Some(&situation);
        state.trouble.clone().or(is_unexamined.then(|| "its checkpoints are being examined".into()))
    }

    /// Looks after the checkpoint at `path` from now on.
    pub(super) fn watch(self: &Arc<Self>, path: &Path, pager: &Arc<Pager>) -> Result<()> {
        let mut state = self.0.lock();
        state.files.entry(path.to_owned()).or_default();
        if state.examined.is_none() {
            let (upkeep, pager) = (Arc::downgrade(self), Arc::downgrade(pager));
            crate::spawn("checkpoint-care", move || run(&upkeep, &pager))?;
            state.examined = Some(Situation::default());
        }
        Ok(())
    }

    /// Like [`Self::watch`], for a `checkpoint` that has just been stored at `path`.
    pub(super) fn record(
        self: &Arc<Self>,
        path: &Path,
        checkpoint: &Checkpoint,
        pager: &Arc<Pager>,
    ) -> Result<()> {
        self.watch(path, pager)?;
        self.note_bricks(path, Some(checkpoint), pager.lease());
        Ok(())
    }

    /// Records where the checkpoint at `path` is now, or with `None` forgets it. The lease goes on
    /// listing a brick that is being drained until no checkpoint is left on it.
    fn note_bricks(&self, path: &Path, checkpoint: Option<&Checkpoint>, lease: &Lease) {
        let mut state = self.0.lock();
        let before = state.bricks();
        match (checkpoint, state.files.get_mut(path)) {
            (Some(checkpoint), Some(watched)) => {
                watched.bricks = checkpoint.bricks().cloned().collect()
            }
            _ => drop(state.files.remove(path)),
        }
        if state.bricks() != before {
            lease.retain_bricks(state.bricks());
        }
    }

    /// Reads the checkpoint at `path`, and forgets it if it has been deleted or replaced. The caller
    /// holds its lock.
    fn reread(&self, path: &Path, lease: &Lease) -> Result<Option<Checkpoint>> {
        let checkpoint = match file::read_own(path, lease) {
            Err(CheckpointError::OtherVm(_) | CheckpointError::Foreign(_)) => None,
            result => result?,
        };
        self.note_bricks(path, checkpoint.as_ref(), lease);
        Ok(checkpoint)
    }

    /// Repairs or moves the checkpoint at `path` if it needs that, and frees what it has left behind.
    fn examine(&self, path: &Path, lease: &Lease) -> Result<()> {
        let (lock, settings) = (self.file_lock(path), lease.settings());
        let reread = || {
            let guard = lock.lock();
            self.reread(path, lease)
                .map(|checkpoint| checkpoint.map(|checkpoint| (checkpoint, guard)))
        };
        // No new generation waits for a silent brick here, because the lock is released meanwhile.
        let Some((seen, _)) = reread()? else { return Ok(()) };
        let forget_freed = seen.has_former_bricks().then(|| seen.free_former_bricks(settings));
        let wanted = lease.wanted_bricks();
        let needs_repair =
            HeldCheckpoint::open(&seen, settings).map(|held| held.needs_repair(&wanted));

        let Some((mut checkpoint, _guard)) = reread()? else { return Ok(()) };
        if let Some(forget_freed) = forget_freed {
            let before = checkpoint.clone();
            forget_freed(&mut checkpoint);
            if checkpoint != before {
                file::write(path, &checkpoint)?;
            }
        }
        let scheduled = self.0.lock().scheduled.clone().filter(|(scheduled, _)| scheduled == path);
        match (needs_repair, scheduled) {
            (Ok(false), _) => Ok(()),
            (_, Some((_, wakeups))) => {
                let _ = wakeups.try_send(());
                Err(remote_mem::Error::Unavailable("it lacks replicas, or is being moved".into())
                    .into())
            }
            (Err(error), None) => Err(error.into()),
            (Ok(true), None) => {
                HeldCheckpoint::open_patiently(&checkpoint, settings)?.repair(&wanted, |repaired| {
                    file::write(path, repaired)?;
                    self.note_bricks(path, Some(repaired), lease);
                    Ok::<_, Error>(())
                })
            }
        }
    }

    /// Examines all checkpoints, and returns whether nothing is left to do.
    fn examine_all(&self, lease: &Lease, situation: Situation) -> bool {
        let mut unfenced = self.0.lock().unfenced.clone();
        unfenced.retain(|url| !lease.fence_earlier_owners(url));
        let describe = |path: &PathBuf| {
            Some(format!("the checkpoint {path:?}: {}", self.examine(path, lease).err()?))
        };
        let trouble = Vec::from_iter(self.files().iter().filter_map(describe)).pop();
        let mut state = self.0.lock();
        state.unfenced = unfenced;
        state.examined = Some(situation);
        state.trouble = trouble;
        state.trouble.is_none() && state.unfenced.is_empty()
    }
}

/// The body of the thread, which ends with the machine.
fn run(upkeep: &Weak<Upkeep>, pager: &Weak<Pager>) {
    let (mut due, mut interval) = (Instant::now(), POLL_INTERVAL);
    loop {
        thread::sleep(POLL_INTERVAL);
        let Some((upkeep, pager)) = upkeep.upgrade().zip(pager.upgrade()) else { return };
        let lease = pager.lease();
        if lease.is_disconnected() {
            return;
        }
        let state = upkeep.0.lock();
        let situation = state.situation(lease);
        let has_changed = state.examined.as_ref() != Some(&situation);
        drop(state);
        if has_changed || Instant::now() >= due {
            interval = match upkeep.examine_all(lease, situation) {
                true => MAX_EXAMINATION_INTERVAL,
                false if has_changed => POLL_INTERVAL,
                false => MAX_EXAMINATION_INTERVAL.min(interval * 3 / 2),
            };
            due = Instant::now() + interval;
        }
    }
}
