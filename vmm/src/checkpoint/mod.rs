//! Checkpoints of a running VM, its clones, and its take-over after its host has died.
//!
//! A checkpoint has three parts. The guest's RAM and a [`SavedVm`] are on the bricks, which
//! `remote-mem/src/checkpoint` explains. The contents of writable disks are in a folder of qcow2
//! files. A small file beside that folder names the bricks, and holds the secret.
//!
//! | Module | Job |
//! |---|---|
//! | `file` | The checkpoint's file |
//! | `create` | Takes one checkpoint |
//! | `disks`, `disk_folder` | Copies the disks' changes; the files that hold them |
//! | `schedule` | The thread that takes one after another, and releases the guest's packets |
//! | `upkeep` | The thread that keeps a VM's checkpoints on the VM's bricks |
//! | `load`, `load_disks` | Starts a clone, or takes the VM over |
//! | `tools` | What needs no VM: showing, deleting, repairing and exporting |

mod create;
mod disk_folder;
mod disks;
mod error;
pub(crate) mod file;
mod load;
mod load_disks;
mod schedule;
mod tools;
mod upkeep;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use devices::Clusters;
use parking_lot::Mutex;
use remote_mem::{Checkpoint, CheckpointWriter, HeldCheckpoint, Lease};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use vm_types::ScheduleSettings;

pub(crate) use create::create;
use disks::DiskHistory;
pub use error::CheckpointError;
pub use load::LoadAs;
pub(crate) use load::load;
use schedule::Schedule;
pub(crate) use schedule::{start_schedule, stop_schedule};
pub use tools::{CheckpointFile, CheckpointSummary};
use upkeep::Upkeep;

use crate::machine::{Machine, MachineState, Manifest};
use crate::shared::Shared;
use crate::stored_format::{FrameError, StoredFormat};
use crate::{Result, VmConfig};

const SAVED_VM_FORMAT: StoredFormat = StoredFormat { magic: *b"brickVMS", version: 1 };
/// The most bytes of held frames that a migration carries. The rest is lost, as on any network.
const MAX_MIGRATED_FRAME_BYTES: usize = 1 << 20;

/// What the bricks keep of a VM besides its RAM. Its field names are a stored format.
#[derive(Serialize, Deserialize)]
struct SavedVm {
    manifest: Manifest,
    state: MachineState,
    taken: SystemTime,
    /// For each writable drive's id, the files in the checkpoint's folder, from the base up.
    disks: BTreeMap<String, Vec<String>>,
    /// The inode number of each drive's file.
    #[serde(default)]
    inodes: BTreeMap<String, u64>,
    /// The schedule that took the checkpoint, which a take-over continues.
    schedule: Option<ScheduleSettings>,
    clone_folder: Option<PathBuf>,
}

impl SavedVm {
    fn encode(&self) -> Vec<u8> {
        SAVED_VM_FORMAT.frame(&net::encode(self))
    }

    /// Decodes the payload of `held`. `path` is only for error messages.
    fn decode(held: &HeldCheckpoint, path: &Path) -> std::result::Result<Self, CheckpointError> {
        let body = SAVED_VM_FORMAT.body(held.payload()).map_err(|error| match error {
            FrameError::Version(version) => CheckpointError::Version(version),
            _ => CheckpointError::damaged(path, "its bricks hold no VM for it"),
        })?;
        net::decode(body).map_err(|cause| CheckpointError::damaged(path, cause))
    }
}

/// What one checkpoint of a VM leaves for the next.
#[derive(Default)]
struct History {
    writer: CheckpointWriter,
    disks: BTreeMap<String, DiskHistory>,
    /// The last contents of the schedule's file. If the file vanishes, they name the bricks that
    /// know whether the checkpoint has been deleted.
    scheduled: Option<Checkpoint>,
}

/// All that a machine knows of its checkpoints.
#[derive(Default)]
pub(crate) struct Checkpoints {
    /// Only the holder of the operation lock takes this.
    history: Mutex<History>,
    schedule: Mutex<Option<Arc<Schedule>>>,
    upkeep: Arc<Upkeep>,
    /// The folder that holds a clone's temporary disks, and that ends with the VM.
    clone_folder: Mutex<Option<PathBuf>>,
}

/// A VM's [`Checkpoints`], on their way to the machine that runs it next.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct CheckpointHandover {
    writer: CheckpointWriter,
    /// Each drive's history, and what has changed since.
    disks: BTreeMap<String, (DiskHistory, Clusters)>,
    files: Vec<PathBuf>,
    schedule: Option<ScheduleSettings>,
    clone_folder: Option<PathBuf>,
    /// The frames that each NIC holds.
    held_frames: Vec<Vec<ByteBuf>>,
    /// Whether a take-over has begun the VM's lease, so that earlier ones may be left on some bricks.
    is_taken_over: bool,
}

impl Checkpoints {
    /// Returns the schedule's settings and statistics, if there is a schedule.
    pub(crate) fn schedule_report(&self, machine: &Machine) -> Option<vm_types::ScheduleReport> {
        self.schedule.lock().as_ref().map(|schedule| schedule.report(machine))
    }

    pub(crate) fn schedule_settings(&self) -> Option<ScheduleSettings> {
        self.schedule.lock().as_ref().map(|schedule| schedule.settings.clone())
    }

    /// Returns the file of the schedule, which a migration's destination must be able to use.
    pub(crate) fn scheduled_file(&self) -> Option<PathBuf> {
        self.schedule_settings().map(|settings| settings.path)
    }

    /// Returns why the VM's checkpoints lack replicas or are on the wrong bricks, if they do.
    pub(crate) fn trouble(&self, machine: &Machine) -> Option<String> {
        self.upkeep.trouble(machine.ram.lease()?)
    }

    /// Returns what the next machine needs. `machine` must be paused, with no request in flight.
    pub(crate) fn hand_over(&self, machine: &Machine) -> CheckpointHandover {
        let history = self.history.lock();
        let with_changes = |(id, disk): (&String, &DiskHistory)| {
            Some((id.clone(), (disk.clone(), machine.backends.drive(id)?.disk().changes()?)))
        };
        let nics = machine.backends.nics();
        let frames =
            nics.iter().map(|nic| nic.output.oldest_frames(MAX_MIGRATED_FRAME_BYTES / nics.len()));
        CheckpointHandover {
            held_frames: frames
                .map(|frames| frames.into_iter().map(ByteBuf::from).collect())
                .collect(),
            writer: history.writer.successor(),
            disks: history.disks.iter().filter_map(with_changes).collect(),
            files: self.upkeep.files(),
            schedule: self.schedule_settings(),
            clone_folder: self.clone_folder.lock().clone(),
            is_taken_over: self.upkeep.has_unfenced_bricks(),
        }
    }

    /// Makes the schedule, if there is one, hold the packets of a NIC that has just been plugged.
    pub(crate) fn hold_packets(&self, machine: &Machine) {
        self.schedule.lock().iter().for_each(|schedule| schedule.apply_hold(machine));
    }

    /// Lets a take-over tell that this process has the disks, which it has just locked.
    pub(crate) fn mark_disks(&self, machine: &Machine) {
        if let Some(lease) = machine.ram.lease().filter(|_| !self.upkeep.files().is_empty()) {
            disks::mark_owner(machine, lease);
        }
    }

    /// Returns whether another VMM may have taken the VM over, without this one knowing yet.
    fn may_have_successor(&self, machine: &Machine) -> bool {
        !self.upkeep.files().is_empty()
            && !machine.ram.lease().is_some_and(Lease::is_confirmed_owner)
    }

    /// Sends the packets that are held for a guest that has shut down.
    pub(crate) fn send_last_packets(&self, machine: &Machine) {
        if self.schedule.lock().is_some() && !self.may_have_successor(machine) {
            machine.backends.nics().iter().for_each(|nic| nic.output.stop_holding());
        }
    }

    /// Deletes the temporary disks of a clone that ends here.
    pub(crate) fn remove_clone_folder(&self, machine: &Machine) {
        if let Some(folder) = self.clone_folder.lock().take()
            && (self.may_have_successor(machine) || disk_folder::remove(&folder).is_err())
        {
            log::warn!("the clone's disks are left in {folder:?}");
        }
    }
}

impl CheckpointHandover {
    /// Makes this the state of `machine`, which has locked its disks but not run yet.
    pub(crate) fn apply(self, machine: &Arc<Machine>, shared: &Arc<Shared>) -> Result<()> {
        let Some(pager) = machine.ram.pager() else { return Ok(()) };
        let checkpoints = &machine.checkpoints;
        let mut history = checkpoints.history.lock();
        history.writer = self.writer;
        for (id, (earlier, changes)) in self.disks {
            if let Some(backend) = machine.backends.drive(&id) {
                backend.disk().track_changes(changes);
                history.disks.insert(id, earlier);
            }
        }
        history.scheduled =
            self.schedule.as_ref().and_then(|schedule| file::read(&schedule.path).ok());
        drop(history);
        *checkpoints.clone_folder.lock() =
            self.clone_folder.filter(|folder| disk_folder::is_of_clone(folder));
        if self.is_taken_over {
            checkpoints.upkeep.fence_again(pager.lease());
        }
        if let Some(settings) = self.schedule {
            schedule::resume_schedule(machine, shared, settings)?;
        }
        for (nic, frames) in machine.backends.nics().iter().zip(self.held_frames) {
            frames.iter().for_each(|frame| nic.output.send(frame));
        }
        self.files.iter().try_for_each(|path| checkpoints.upkeep.watch(path, pager))
    }
}

/// Returns `config` with paths of files that mean the same in any working directory.
fn with_absolute_paths(mut config: VmConfig) -> std::result::Result<VmConfig, CheckpointError> {
    let drives = config.drives.iter_mut().map(|drive| &mut drive.path);
    let boot =
        config.boot.iter_mut().flat_map(|boot| boot.initrd.iter_mut().chain([&mut boot.kernel]));
    let firmware = config.firmware.iter_mut();
    let firmware =
        firmware.flat_map(|firmware| firmware.variables.iter_mut().chain([&mut firmware.code]));
    for path in drives.chain(boot).chain(firmware).filter(|path| !disk_path::is_url(path)) {
        *path = file::require_text(std::path::absolute(&*path).unwrap_or(path.clone()))?;
    }
    Ok(config)
}

/// Fails, and says why, if a VM with this `config` cannot have checkpoints.
fn check_supported(config: &VmConfig) -> std::result::Result<(), CheckpointError> {
    if let Some(drive) = config.drives.iter().find(|drive| drive.vhost_user) {
        return Err(CheckpointError::Unfreezable(format!("drive {}", drive.id)));
    }
    if let Some(file_system) = config.file_systems.first() {
        return Err(CheckpointError::Unfreezable(format!("file system {}", file_system.tag)));
    }
    match config.remote_memory.as_ref().map(|remote| remote.access) {
        Some(crate::Access::Paged) => Ok(()),
        Some(_) => Err(CheckpointError::NotPaged("mapped directly")),
        None => Err(CheckpointError::NotPaged("local")),
    }
}
