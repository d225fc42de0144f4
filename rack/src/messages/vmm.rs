//! The desired and the actual state of one VMM.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use net::Endpoint;
use remote_mem::{CheckpointId, SharedSegment};
use serde::{Deserialize, Serialize};
use vm_types::{BrickReport, CpuFeatures, ElasticState, MemoryState, ScheduleReport};

use super::Home;
use crate::{Name, VmSpec};

/// The state of a VMM process, as its agent sees it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum VmmState {
    /// The VMM has no VM: not yet, or no longer.
    #[default]
    Idle,
    /// The VMM has the VM.
    Running,
    /// The guest has powered off.
    Exited,
    /// The VMM has died or could not start, for the given reason.
    Failed(String),
}

impl VmmState {
    /// Returns whether the process has exited.
    pub(crate) fn has_ended(&self) -> bool {
        matches!(self, Self::Exited | Self::Failed(_))
    }
}

/// The progress of the migration that a [`Task::Send`] or a [`Task::Receive`] asks for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum MigrationProgress {
    #[default]
    None,
    Listening(Endpoint),
    Active,
    Completed,
    Failed(String),
}

/// The state and the placement of a VM's remote memory, as its VMM reports them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct MemoryUse {
    pub(crate) state: MemoryState,
    pub(crate) segments: usize,
    /// The number of replicas that the VMM has been told to keep.
    #[serde(default)]
    pub(crate) replicas: Option<usize>,
    /// The bricks that the VMM has been told to use.
    pub(crate) wanted: Vec<Endpoint>,
    pub(crate) placement: Vec<BrickReport>,
}

/// The size of an elastic VM.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ElasticSize {
    pub(crate) current_mib: usize,
    pub(crate) plugged_mib: usize,
    pub(crate) max_mib: usize,
    pub(crate) state: ElasticState,
}

/// A VMM's recent CPU use and paging.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Load {
    pub(crate) busy_cores: f64,
    pub(crate) faults_per_s: f64,
    pub(crate) fault_us: f64,
    pub(crate) stall_percent: f64,
    pub(crate) working_set_mib: usize,
    /// The cache's present size, and the part of that which is in use.
    pub(crate) cache_mib: usize,
    pub(crate) resident_mib: usize,
    /// Whether the guest stalls for lack of a larger cache, for which its host has no RAM.
    pub(crate) is_starved: bool,
}

/// The actual state of one VMM.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct VmmReport {
    /// The revision of the desired state that the agent had tried to apply before it polled the
    /// VMM.
    pub(crate) revision: u64,
    pub(crate) state: VmmState,
    /// Whether the VMM has started its VM, even if it has failed since.
    pub(crate) has_run: bool,
    pub(crate) is_paused: bool,
    pub(crate) version: Option<String>,
    /// Whether the guest has been asked to shut down, but has not enabled its power button.
    pub(crate) ignores_power_button: bool,
    /// The addresses that the guest has been seen to use, for each NIC.
    pub(crate) addresses: Vec<Vec<IpAddr>>,
    /// The names of the shared segments that the guest has.
    pub(crate) attached: Vec<String>,
    /// The schedule that protects the VM.
    pub(crate) schedule: Option<ScheduleReport>,
    /// The result of taking the desired checkpoint.
    pub(crate) taken: Option<Result<(), String>>,
    pub(crate) transfer: MigrationProgress,
    /// Whether the VMM's migration is waiting to learn which side owns the VM.
    pub(crate) in_doubt: bool,
    pub(crate) memory: Option<MemoryUse>,
    pub(crate) size: Option<ElasticSize>,
    pub(crate) load: Load,
    /// What is wrong with the VM, or keeps the VMM from reaching its desired state.
    #[serde(rename = "trouble")]
    pub(crate) problem: Option<String>,
}

/// What an agent is to do with one VMM.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Task {
    /// Start the VMM once, and start the VM from its [`Origin`].
    Boot,
    /// Start the VMM once, and have it listen for an incoming migration.
    Receive,
    /// Keep a VMM that has been started already.
    Keep,
    /// Migrate the VM, once, to the VMM with the number `vmm`, which listens at `url`.
    Send { vmm: u64, url: Endpoint },
}

/// The memory of a saved VM.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SavedSize {
    /// The number of segments in one replica.
    pub(crate) segments: usize,
    /// The maximum size that the VM has booted with.
    pub(crate) boot_max_mib: usize,
}

/// What a new VM is a copy of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Template {
    pub(crate) source: Source,
    pub(crate) size: SavedSize,
    /// For each NIC, the IPv4 address under which the network knew the saved guest.
    pub(crate) addresses: Vec<Option<Ipv4Addr>>,
}

/// Where a saved VM is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Source {
    Checkpoint(Home),
    /// A path in the images folder.
    Backup(PathBuf),
}

/// The state that a [`Task::Boot`] starts from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Origin {
    /// The guest boots. Its private disks are created only for its first boot, so that one which has
    /// gone missing is noticed.
    #[default]
    Boot,
    FirstBoot,
    Copy(Template),
    /// The guest resumes from its protection. `force` says that its earlier VMMs are known to be gone.
    TakeOver {
        force: bool,
    },
}

/// Whether a guest is to run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Power {
    #[default]
    On,
    Paused,
    /// The power button is pressed again and again, because a guest that is booting would miss it.
    ShuttingDown,
}

/// The desired state of one VMM.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DesiredVmm {
    pub(crate) task: Task,
    /// The name under which memory bricks lend to the VM.
    pub(crate) holder: String,
    pub(crate) timeout_ms: u64,
    /// The specification that the VM boots with.
    pub(crate) spec: VmSpec,
    /// The CPU features that the VM may boot with. Only [`Task::Boot`] has them.
    #[serde(default)]
    pub(crate) cpu_baseline: Option<CpuFeatures>,
    /// The memory bricks to use, or `None` while some of them have yet to apply their grants.
    pub(crate) bricks: Option<Vec<Endpoint>>,
    /// The size that the project's quota lets the VM grow to.
    pub(crate) allowed_mib: usize,
    /// The size to hold the VM at, or `None` if its size follows its demand.
    pub(crate) target_mib: Option<usize>,
    pub(crate) home: Option<Home>,
    #[serde(default)]
    pub(crate) origin: Origin,
    #[serde(default)]
    pub(crate) power: Power,
    /// The checkpoint that a schedule is to keep up to date.
    pub(crate) protection: Option<CheckpointId>,
    /// A checkpoint to take once, and the folder that is to keep it.
    pub(crate) checkpoint: Option<(CheckpointId, Home)>,
    /// The shared segments to attach, each with the key that the VM gets.
    #[serde(default)]
    pub(crate) shared: BTreeMap<Name, SharedSegment>,
}
