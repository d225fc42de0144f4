//! The bodies of API replies: the state of a rack's objects, and the entries of logs.
//!
//! A field that is added has a default, so that a client can talk to the older controller during an upgrade.

use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vm_types::MemoryState;

use crate::{GroupSpec, Name, Network, Project, SharedSpec, VmSpec};

/// The lifecycle state of a VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum VmState {
    /// The VM is waiting for free resources.
    Pending,
    /// The VM has been placed, and is about to boot.
    Starting,
    /// The VM is running.
    Running,
    /// The VM keeps its memory, but its guest does not run until it is resumed.
    Paused,
    /// The VM is running, and is being migrated to another host.
    Migrating,
    /// The VM's host sends no heartbeats. The VM may well be running.
    Unreachable,
    /// The rack is making sure that the VM no longer runs.
    Stopping,
    /// The guest has powered off, or has been stopped.
    Stopped,
    /// The VM could not start, or was lost and is not to be restarted.
    Failed,
}

/// The segments that a VM has on one memory brick.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Holding {
    /// The memory brick's name.
    pub brick: Name,
    /// The number of segments of which the brick has a complete replica.
    pub segments: usize,
    /// The number of segments that are being copied to the brick.
    pub building: usize,
    /// Whether the VM cannot reach the brick.
    #[serde(default)]
    pub unreachable: bool,
}

/// A VM's specification and current state.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct VmView {
    /// The specification, with its project and its addresses filled in, and without its user data.
    #[serde(flatten)]
    pub spec: VmSpec,
    /// The lifecycle state.
    pub state: VmState,
    /// Whether the VM has been asked to stop, reboot or go, and has yet to.
    #[serde(default)]
    pub shutting_down: bool,
    /// What is wrong with the VM, or what it is waiting for.
    pub cause: Option<String>,
    /// The compute brick that runs the VM.
    pub host: Option<Name>,
    /// The number of the VMM's folder on the host, which has the console and the log.
    pub vmm: Option<u64>,
    /// The compute brick that the VM is migrating to.
    pub destination: Option<Name>,
    /// The number of times that the VM has been lost and booted again.
    pub restarts: u64,
    /// The size that the VM is held at, unless its size follows its demand.
    pub target_mib: Option<usize>,
    /// The VM's current size.
    pub current_mib: usize,
    /// The size that the project's quota currently lets the VM grow to.
    pub allowed_mib: usize,
    /// The health of the VM's remote memory.
    pub memory: Option<MemoryState>,
    /// The memory bricks that hold the VM's segments.
    pub holdings: Vec<Holding>,
    /// The VMM's recent CPU use, in cores.
    pub busy_cores: f64,
    /// The recent rate of page faults.
    pub faults_per_s: f64,
    /// The mean time that recent page faults have spent in the pager, in microseconds.
    pub fault_us: f64,
    /// The recent share of the time in which the guest has waited for its memory.
    #[serde(default)]
    pub stall_percent: f64,
    /// An estimate of the memory that the guest has used in the last five seconds.
    #[serde(default)]
    pub working_set_mib: usize,
    /// The cache's present size, from `cache_mib` to `max_cache_mib`.
    #[serde(default)]
    pub current_cache_mib: usize,
    /// The addresses that the guest has been seen to use, or else those that the rack has given it.
    #[schema(value_type = Vec<String>)]
    #[serde(default)]
    pub addresses: Vec<IpAddr>,
    /// The shared segments that are plugged in at present, which follow `shared` as fast as the guest lets them.
    #[serde(default)]
    pub attached: Vec<String>,
    /// The version of the VM's VMM. It changes when the VM migrates or boots on an upgraded host.
    pub vmm_version: Option<String>,
    /// The age of a protected VM's newest checkpoint, if it has one.
    pub checkpoint_age_ms: Option<f64>,
    /// The number of times that the VM has been lost, and has resumed from its protection.
    #[serde(default)]
    pub take_overs: u64,
    /// How the VM's last migration has failed, as in "could not move to c2: ...", for ten minutes or until another succeeds.
    pub failed_move: Option<String>,
    /// The group that the VM is a member of.
    pub group: Option<Name>,
}

/// A VM's paging at one moment.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
#[allow(missing_docs, reason = "they are those of `VmView`")]
pub struct Sample {
    /// The seconds since the sample was taken.
    pub age_s: f64,
    pub stall_percent: f64,
    pub working_set_mib: usize,
    pub current_cache_mib: usize,
}

/// A piece of a VM's console output. Positions count all bytes since the VM was created.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct ConsoleText {
    /// The bytes, in Base64.
    pub data: String,
    /// The position after them, from which to ask next.
    pub end: u64,
}

/// The health of a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CheckpointState {
    /// The checkpoint is being taken.
    Taking,
    /// The checkpoint has all of its replicas, on bricks that are up.
    Ready,
    /// The checkpoint is whole, but lacks replicas or must leave a brick.
    Degraded,
    /// A part of the checkpoint is on no brick that answers.
    Unavailable,
}

/// A checkpoint's origin and current state.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct CheckpointView {
    /// The checkpoint's name, which is unique in the rack.
    pub name: Name,
    /// The project whose quota the checkpoint counts against.
    pub project: Name,
    /// The VM that the checkpoint was taken of, which may be gone.
    pub vm: Name,
    /// When the checkpoint was requested, in the format of RFC 3339.
    pub time: String,
    /// The checkpoint's health.
    pub state: CheckpointState,
    /// What is wrong with the checkpoint.
    pub cause: Option<String>,
    /// The guest's memory.
    pub memory_mib: usize,
    /// The memory bricks that hold the checkpoint's segments.
    pub holdings: Vec<Holding>,
}

/// The progress of a backup.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct JobView {
    /// The number under which the job is shown, until ten minutes after its end.
    pub number: u64,
    /// Whether the job has ended.
    pub finished: bool,
    /// Why the job has failed.
    pub error: Option<String>,
}

/// The part that a VM plays in its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MemberState {
    /// The member has yet to pass a health check.
    Starting,
    /// The member gets connections.
    Healthy,
    /// The member fails its health check, and will be replaced.
    Unhealthy,
    /// The member gets no new connections, and is deleted once its last has ended.
    Draining,
}

/// One member of a group.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct MemberView {
    /// The VM's name.
    pub name: Name,
    /// The member's part in the group.
    pub state: MemberState,
    /// The balancer's open connections to the member.
    pub connections: u32,
}

/// A group's specification and current state.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct GroupView {
    /// The specification.
    #[serde(flatten)]
    pub spec: GroupSpec,
    /// The project of the group's checkpoint, and of its members.
    pub project: Name,
    /// The address that clients connect to.
    #[schema(value_type = String)]
    pub address: Ipv4Addr,
    /// The compute brick that runs the balancer.
    pub host: Option<Name>,
    /// The number of members that the load calls for.
    pub size: usize,
    /// The members.
    pub members: Vec<MemberView>,
    /// The clients' open connections.
    pub open_connections: u32,
    /// What is wrong with the group.
    pub cause: Option<String>,
}

/// A managed network, and how much of it is in use.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct NetworkView {
    /// The network's bridge.
    pub bridge: Name,
    /// The network's addresses.
    #[serde(flatten)]
    pub network: Network,
    /// The number of addresses that VMs and groups have.
    pub used: usize,
}

/// The kind of resource that a brick provides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BrickKind {
    /// The brick runs VMs.
    Compute,
    /// The brick lends its RAM.
    Memory,
}

/// The availability of a brick.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BrickState {
    /// The brick accepts VMs.
    Up,
    /// The brick sends no heartbeats. It may be dead, or only cut off.
    Silent,
    /// VMs or segments are being moved off the brick.
    Draining,
    /// The brick is empty, and can be stopped.
    Drained,
    /// The brick is being powered off.
    PoweringOff,
    /// The brick is powered off until it is needed.
    Off,
    /// The brick is being powered on.
    PoweringOn,
    /// The brick is known to run nothing, and stays out of use until it is activated.
    Dead,
}

/// A brick's capacity and current use.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct BrickView {
    /// The brick's name.
    pub name: Name,
    /// Whether this is a compute brick or a memory brick.
    pub kind: BrickKind,
    /// The rack that the brick is in.
    pub rack: Name,
    /// The brick's tray within its rack.
    pub tray: Name,
    /// The brick's availability.
    pub state: BrickState,
    /// Whether the brick sends heartbeats. One that is `dead` and does so can be activated.
    #[serde(default)]
    pub heard: bool,
    /// The version of the brick's program, as of its last heartbeat.
    pub version: Option<String>,
    /// The RAM that a memory brick can lend, or that a compute brick has for caches.
    pub capacity_mib: usize,
    /// The part of the capacity that the controller has allocated to VMs and checkpoints.
    pub used_mib: usize,
    /// The RAM that a memory brick itself reports as lent.
    pub lent_mib: Option<usize>,
    /// The size of a segment, the unit in which memory bricks lend.
    #[serde(default)]
    pub segment_mib: usize,
    /// The number of vCPUs that a compute brick can run.
    pub vcpus: usize,
    /// The number of vCPUs that are allocated to VMs.
    pub used_vcpus: usize,
    /// The share of a compute brick's cores that its VMs keep busy, from 0 to 1.
    pub load: f64,
    /// The number of VMs that use the brick.
    pub vms: usize,
}

/// A project's quotas and current use.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct ProjectView {
    /// The project's name.
    pub name: Name,
    /// The project's quotas.
    #[serde(flatten)]
    pub limits: Project,
    /// The vCPUs of the project's VMs that are running or waiting to run.
    pub used_vcpus: usize,
    /// The memory of the project's VMs that are running or waiting to run, and of its checkpoints.
    pub used_mib: usize,
}

/// A migration that the controller has started.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Move {
    /// The VM's name.
    pub vm: Name,
    /// The source compute brick.
    pub from: Name,
    /// The destination compute brick.
    pub to: Name,
}

/// An entry of the event log or of the audit log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Entry {
    /// The time of the entry, in the format of RFC 3339.
    pub time: String,
    /// The VM or the brick that an event is about, or the token that made a request.
    pub subject: Name,
    /// The subject's project, if it has one.
    pub project: Option<Name>,
    /// What happened.
    pub text: String,
}

/// The state of a shared segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SharedState {
    /// The bricks are making the replicas.
    Creating,
    /// All replicas are complete, on bricks that are up.
    Ready,
    /// The data is there, but a replica is missing, silent or being moved.
    Degraded,
    /// No brick that has the data answers.
    Unavailable,
}

/// A shared segment.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct SharedView {
    /// The segment's specification.
    pub spec: SharedSpec,
    /// The segment's state.
    pub state: SharedState,
    /// Why the state is not `ready`, if that is known.
    pub cause: Option<String>,
    /// The bricks with a replica, the primary first.
    pub bricks: Vec<Name>,
    /// The VMs that attach the segment.
    pub vms: Vec<Name>,
}
