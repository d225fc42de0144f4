//! Takes one checkpoint of a running VM. The guest is paused only while its vCPUs and devices are
//! saved, and its RAM and disks are frozen.

use std::cell::LazyCell;
use std::fs;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use remote_mem::{Checkpoint, Health};
use vm_types::ScheduleSettings;

use super::disks::{self, DiskCopy};
use super::{
    CheckpointError, CheckpointFile, History, SavedVm, check_supported, disk_folder, file,
    with_absolute_paths,
};
use crate::machine::Machine;
use crate::{Error, Result, Settings, VmConfig};

/// The pause before another attempt, after a brick has failed.
pub(super) const RETRY_DELAY: Duration = Duration::from_millis(50);

/// What taking a checkpoint has cost.
#[derive(Clone, Copy, Default)]
pub(super) struct Cost {
    pub(super) pause: Duration,
    pub(super) total: Duration,
    /// The bytes that were sent to the bricks after the pause.
    pub(super) bytes: usize,
}

/// Takes a checkpoint to `path`. The caller holds the operation lock.
pub(crate) fn create(
    machine: &Machine,
    config: &VmConfig,
    settings: &Settings,
    path: &Path,
    id: Option<&str>,
) -> Result<()> {
    let path = file::resolve(path)?;
    let schedule = machine.checkpoints.schedule_settings().filter(|schedule| schedule.path == path);
    take_with_retries(machine, config, settings, &path, schedule.as_ref(), id).map(drop)
}

/// Like [`take`], but tries again for as long as a brick may take to fail over or to restart. If the
/// checkpoint is new and cannot be completed, nothing is left of it.
pub(super) fn take_with_retries(
    machine: &Machine,
    config: &VmConfig,
    settings: &Settings,
    path: &Path,
    schedule: Option<&ScheduleSettings>,
    id: Option<&str>,
) -> Result<Cost> {
    use remote_mem::Error::{Restarted, Unavailable, Unreachable, Wire};

    check_supported(config)?;
    let lease = machine.ram.lease().expect("the RAM is paged");
    let is_new = file::read_own(path, lease)?.is_none();
    let new = match id {
        Some(id) => Checkpoint::with_id(lease, id.parse().map_err(|_| CheckpointError::Id)?),
        None => Checkpoint::new(lease),
    };
    // A disk may take long to copy, so the time counts from the first failure.
    let deadline = LazyCell::new(|| Instant::now() + settings.timeout);
    loop {
        match take(machine, config, path, schedule, Some(&new)) {
            Err(Error::Memory(
                Unreachable { .. } | Wire { .. } | Restarted(_) | Unavailable(_),
            )) if Instant::now() < *deadline && !matches!(lease.health(), Health::Lost(_)) => {
                thread::sleep(RETRY_DELAY);
            }
            Err(error) if is_new => {
                let _ = CheckpointFile::open(path, settings).and_then(CheckpointFile::delete);
                return Err(error);
            }
            result => return result,
        }
    }
}

/// Makes one attempt at a checkpoint to the resolved `path`, and then releases the packets that were
/// held before it. After an error, the file leads to this state or to the last. If there
/// is no file, it is created from `new`, without which the attempt fails.
pub(super) fn take(
    machine: &Machine,
    config: &VmConfig,
    path: &Path,
    schedule: Option<&ScheduleSettings>,
    new: Option<&Checkpoint>,
) -> Result<Cost> {
    let mut history = machine.checkpoints.history.lock();
    let file_lock = machine.checkpoints.upkeep.file_lock(path);
    let _file_guard = file_lock.lock();
    let mut attempt = Attempt { machine, config, path, schedule, history: &mut history };
    attempt.run(new).inspect_err(|_| history.writer.abort())
}

struct Attempt<'a> {
    machine: &'a Machine,
    config: &'a VmConfig,
    path: &'a Path,
    schedule: Option<&'a ScheduleSettings>,
    history: &'a mut History,
}

impl Attempt<'_> {
    fn run(&mut self, new: Option<&Checkpoint>) -> Result<Cost> {
        let Self { machine, config, path, schedule, .. } = *self;
        let History { writer, disks: histories, scheduled } = &mut *self.history;
        let (start, pager) = (Instant::now(), machine.ram.pager().expect("the RAM is paged"));
        let lease = pager.lease();
        let config = &with_absolute_paths(config.clone())?;
        let mut stored = file::read_own(path, lease)?;
        let known = stored.as_ref().or(new).cloned();
        let mut checkpoint = known.ok_or_else(|| CheckpointError::Removed(path.to_owned()))?;
        let mut store = |checkpoint: &Checkpoint| -> Result<()> {
            if stored.as_ref() != Some(checkpoint) {
                file::write(path, checkpoint)?;
                stored = Some(checkpoint.clone());
            }
            Ok(())
        };

        // The file comes before all that it names, so that an interrupted checkpoint can be deleted.
        writer.connect(&checkpoint, pager)?;
        writer.add_bricks(&mut checkpoint, lease);
        store(&checkpoint)?;
        let folder = disk_folder::of_checkpoint(path, &checkpoint);
        disks::mark_owner(machine, lease);
        let mut copies = DiskCopy::prepare_all(machine, config, histories, &folder)?;
        pager.prepare_checkpoint()?;

        let (pause_start, taken) = (Instant::now(), SystemTime::now());
        let (manifest, state, packets, frozen) = machine.while_paused(|| {
            let state = machine.save()?;
            copies.iter_mut().for_each(DiskCopy::freeze);
            let packets =
                Vec::from_iter(machine.backends.nics().iter().map(|nic| nic.output.mark()));
            Ok((machine.manifest(config.clone()), state, packets, pager.freeze()?))
        })?;
        let pause = pause_start.elapsed();

        let bytes = frozen.seal(writer, &checkpoint)?;
        let disks = DiskCopy::finish_all(copies, histories)?;
        // Listed now: if the bricks accept the generation, no later owner has added any of these.
        let mut unused_layers = disk_folder::list(&folder);
        unused_layers.retain(|name| !disks.values().any(|names| names.contains(name)));
        let clone_folder = machine.checkpoints.clone_folder.lock().clone();
        let drives = machine.backends.drives().into_iter();
        let inodes = drives.filter_map(|(id, drive)| Some((id, drive.disk().inode()?))).collect();
        let saved = SavedVm {
            manifest,
            state,
            taken,
            disks,
            inodes,
            schedule: schedule.cloned(),
            clone_folder,
        };
        writer.add_bricks(&mut checkpoint, lease);
        store(&checkpoint)?;
        writer.publish(&mut checkpoint, pager, saved.encode())?;
        store(&checkpoint)?;

        // A take-over uses the schedule's file, so no other checkpoint may release packets.
        if schedule.is_some() {
            *scheduled = Some(checkpoint.clone());
            machine
                .backends
                .nics()
                .iter()
                .zip(packets)
                .for_each(|(nic, mark)| nic.output.release(mark));
        }
        writer.prune(lease);
        for name in unused_layers {
            let _ = fs::remove_file(folder.join(name));
        }
        machine.checkpoints.upkeep.record(path, &checkpoint, pager)?;
        Ok(Cost { pause, total: start.elapsed(), bytes })
    }
}
