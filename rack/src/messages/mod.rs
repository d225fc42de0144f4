//! The JSON of `POST /v1/heartbeats`: a brick's actual state, and its desired state in reply.
//!
//! A desired state is complete, never a delta, and is derived only from what the store has
//! committed. It carries the store's *revision*. A brick ignores a desired state that is older than
//! its last, and each of its reports names the revision that it reflects.
//!
//! The serialized names are a stable format, and the store keeps some of these types too.

mod balancer;
mod console;
mod job;
mod vmm;

use std::collections::BTreeMap;

use net::Endpoint;
use remote_mem::{CheckpointId, SharedId, SharedSegment, SharedStatus};
use serde::{Deserialize, Serialize};
use vm_types::CpuFeatures;

use crate::{Name, Network};
pub(crate) use balancer::{BalancerReport, DesiredBalancer, DesiredServer, Health, ServerReport};
pub(crate) use console::{Base64, ConsoleOutput, ConsoleReply, ConsoleReport, HISTORY_SIZE};
pub(crate) use job::{DesiredJob, Work};
pub(crate) use vmm::{
    DesiredVmm, ElasticSize, Load, MemoryUse, MigrationProgress, Origin, Power, SavedSize, Source,
    Task, Template, VmmReport, VmmState,
};

/// The folder of a VM or a checkpoint, on the storage that the hosts share.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Home {
    /// The folder's name, which is never reused.
    pub(crate) folder: Name,
    /// The number from which the user that owns the files derives. A VM shares it with its checkpoints
    /// and their clones, because they have hard links to the same files.
    pub(crate) family: u64,
}

impl Home {
    /// Returns whether this is the folder of a VM that is not the first of its family.
    pub(crate) fn is_of_clone(&self) -> bool {
        !self.folder.ends_with(&format!("-{}", self.family))
    }
}

/// The physical location of a brick.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Location {
    pub(crate) rack: Name,
    pub(crate) tray: Name,
}

/// The resources that a brick contributes to the rack.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Resources {
    Compute { cores: usize, vcpus: usize, cache_mib: usize, bridges: Vec<Name> },
    Memory { segments: usize, url: Endpoint },
}

/// A brick's description of itself, which it repeats in every heartbeat.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Registration {
    #[serde(rename = "place")]
    pub(crate) location: Location,
    #[serde(rename = "offer")]
    pub(crate) resources: Resources,
    /// The CPU features that a compute brick can give to its guests.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) cpu: Option<CpuFeatures>,
    /// A random id that tells two bricks of one name apart. It lasts as long as the brick's VMs or
    /// leases can.
    pub(crate) identity: String,
    /// A random id that changes whenever the brick's process restarts.
    pub(crate) session: String,
    /// The version of the brick's program.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) version: Option<String>,
}

/// The request that a brick sends to the controller.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Heartbeat {
    pub(crate) name: Name,
    pub(crate) registration: Registration,
    /// The id of the rack whose desired state the brick has accepted, if it has accepted any.
    pub(crate) rack_id: Option<String>,
    pub(crate) report: Report,
}

/// The actual state of a brick.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Report {
    /// The revision of the desired state that the brick has applied.
    pub(crate) revision: u64,
    /// A compute brick's VMMs by number: all that are desired, and any other that is not gone yet.
    pub(crate) vmms: BTreeMap<u64, VmmReport>,
    /// A memory brick's leases, by holder.
    #[serde(rename = "loans")]
    pub(crate) leases: BTreeMap<String, LeaseUsage>,
    pub(crate) balancers: BTreeMap<u64, BalancerReport>,
    /// The results of the desired jobs that have finished.
    pub(crate) jobs: BTreeMap<u64, Result<String, String>>,
    /// The number of segments that each checkpoint has on a memory brick.
    pub(crate) checkpoints: BTreeMap<CheckpointId, usize>,
    /// The segments that the pages of all checkpoints fill, including those that only clones still need.
    pub(crate) sealed_segments: usize,
    /// A memory brick's replicas of shared segments.
    pub(crate) shared: BTreeMap<SharedId, SharedStatus>,
    /// Whether a memory brick wants to exit. The brick is drained for as long as this is set.
    pub(crate) stopping: bool,
}

/// What one holder has leased from one memory brick.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct LeaseUsage {
    pub(crate) segments: usize,
    /// Whether the holder's VMM has been connected to the brick within the timeout.
    pub(crate) connected: bool,
    /// The time since the brick has last heard from that VMM.
    #[serde(default)]
    pub(crate) silent_ms: u64,
}

/// Everything that one brick should be doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct DesiredState {
    /// The VMMs to run, by number. Any other VMM is to be stopped.
    pub(crate) vmms: BTreeMap<u64, DesiredVmm>,
    /// The segments to reserve for each holder. Any other holder is to be fenced, and its segments
    /// freed.
    pub(crate) grants: BTreeMap<String, usize>,
    /// The segments to reserve for each checkpoint. Any other checkpoint is to be freed.
    pub(crate) checkpoints: BTreeMap<CheckpointId, usize>,
    /// The shared segments to hold a replica of, by name. Any other replica is to be freed.
    pub(crate) shared: BTreeMap<String, SharedSegment>,
    /// The load balancers to run, by number. Any other is to be stopped.
    pub(crate) balancers: BTreeMap<u64, DesiredBalancer>,
    pub(crate) jobs: BTreeMap<u64, DesiredJob>,
    /// The managed networks that the VMMs are on, by their bridges.
    pub(crate) networks: BTreeMap<Name, Network>,
}

/// The controller's reply to a heartbeat.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct HeartbeatReply {
    /// A random id, which is generated when the store is created.
    pub(crate) rack_id: String,
    pub(crate) revision: u64,
    /// The time without a heartbeat after which a brick counts as silent.
    pub(crate) timeout_ms: u64,
    #[serde(rename = "duties")]
    pub(crate) desired: DesiredState,
}
