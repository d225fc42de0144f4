//! The record of a VM, and of its current run.

use std::collections::BTreeMap;
use std::net::IpAddr;

use net::Endpoint;
use remote_mem::CheckpointId;
use serde::{Deserialize, Serialize};

use crate::messages::{Home, Origin};
use crate::{Name, VmSpec};

/// The state that the controller is to bring a VM to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(in crate::controller) enum Goal {
    Running,
    Stopped,
    Failed,
    Deleted,
}

/// The stages of a [`Run`], in the order in which they are passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(in crate::controller) enum Stage {
    /// The memory bricks are reserving the VM's guaranteed memory.
    Reserving,
    Booting,
    Running,
    /// The agents are stopping the VM's VMMs.
    Stopping,
    /// The memory bricks are revoking the VM's lease.
    Fencing,
}

/// One VMM process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::controller) struct Vmm {
    pub(in crate::controller) host: Name,
    /// The VMM's number, which is unique in the rack and names its folder on the host.
    pub(in crate::controller) number: u64,
}

/// A migration in progress.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::controller) struct Migration {
    pub(in crate::controller) to: Vmm,
    /// The address at which the destination listens. Once this is set, the source may have sent the
    /// VM.
    pub(in crate::controller) url: Option<Endpoint>,
    /// Whether the source has been seen to be gone.
    pub(in crate::controller) is_orphaned: bool,
}

/// What follows once a guest whose power button is pressed has powered off.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(in crate::controller) enum Shutdown {
    Stop,
    Reboot,
}

/// The checkpoint from which a protected run is taken over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::controller) struct Protection {
    pub(in crate::controller) id: CheckpointId,
    /// Whether the first checkpoint has been taken.
    pub(in crate::controller) is_complete: bool,
    /// The segments that each brick reserves for the checkpoint.
    pub(in crate::controller) reserved: BTreeMap<Name, usize>,
}

/// A VM from one boot to its end. The next run begins only once this one is known to be over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::controller) struct Run {
    /// The name under which memory bricks lend to this run. The name is never reused.
    pub(in crate::controller) holder: String,
    pub(in crate::controller) stage: Stage,
    /// The VMM that has the VM. During a migration, this is the source.
    pub(in crate::controller) vmm: Vmm,
    pub(in crate::controller) migration: Option<Migration>,
    /// The memory bricks that the VMM is to use.
    pub(in crate::controller) bricks: Vec<Name>,
    /// Every brick that may lend to this run, with the segments that it reserves until the VMM has
    /// taken them.
    pub(in crate::controller) grants: BTreeMap<Name, usize>,
    /// The size that the project's quota lets the VM grow to.
    pub(in crate::controller) allowed_mib: usize,
    /// The maximum size that the VM has booted with.
    #[serde(rename = "room_mib")]
    pub(in crate::controller) boot_max_mib: usize,
    /// The timeout that the run's VMMs are started with.
    pub(in crate::controller) timeout_ms: u64,
    #[serde(default)]
    pub(in crate::controller) is_paused: bool,
    pub(in crate::controller) shutdown: Option<Shutdown>,
    pub(in crate::controller) protection: Option<Protection>,
    /// During a take-over, the earlier VMMs that are not known to be gone.
    #[serde(default)]
    pub(in crate::controller) superseded: Vec<Vmm>,
    /// The checkpoint that is being taken.
    pub(in crate::controller) checkpoint: Option<Name>,
    /// The addresses that the guest has last been seen to use, for each NIC.
    #[serde(default)]
    pub(in crate::controller) addresses: Vec<Vec<IpAddr>>,
}

impl Run {
    /// Returns the VMM that has the VM, followed by the destination of any migration.
    pub(in crate::controller) fn vmms(&self) -> impl Iterator<Item = &Vmm> {
        [&self.vmm].into_iter().chain(self.migration.as_ref().map(|migration| &migration.to))
    }
}

/// A VM's place in a group.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::controller) struct Member {
    pub(in crate::controller) group: Name,
    pub(in crate::controller) is_draining: bool,
}

/// The record of a VM.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::controller) struct Vm {
    pub(in crate::controller) spec: VmSpec,
    pub(in crate::controller) goal: Goal,
    pub(in crate::controller) target_mib: Option<usize>,
    pub(in crate::controller) run: Option<Run>,
    /// The reason why the last run has ended.
    pub(in crate::controller) cause: Option<String>,
    pub(in crate::controller) restarts: u64,
    /// The revision in which this record last changed. A report of an earlier revision says nothing
    /// about the record.
    pub(in crate::controller) revision: u64,
    /// A VM from a store of version 1 has none until its next boot.
    pub(in crate::controller) home: Option<Home>,
    /// What the VM starts from, until it has been seen to run.
    #[serde(default)]
    pub(in crate::controller) origin: Origin,
    #[serde(default)]
    pub(in crate::controller) take_overs: u64,
    pub(in crate::controller) member: Option<Member>,
}

impl Vm {
    /// Returns a VM that is to run, and has not been placed yet.
    pub(in crate::controller) fn new(spec: VmSpec, home: Home, origin: Origin) -> Self {
        let (target_mib, run, cause, restarts, revision, take_overs, member) = Default::default();
        let (goal, home) = (Goal::Running, Some(home));
        Self {
            spec,
            goal,
            target_mib,
            run,
            cause,
            restarts,
            revision,
            home,
            origin,
            take_overs,
            member,
        }
    }

    /// Returns whether the VM has yet to run for the first time.
    pub(in crate::controller) fn is_new(&self) -> bool {
        matches!(self.origin, Origin::FirstBoot | Origin::Copy(_))
    }

    /// Returns whether the VM is running, and is neither migrating nor taking a checkpoint.
    pub(in crate::controller) fn is_settled(&self) -> bool {
        self.run.as_ref().is_some_and(|run| {
            run.stage == Stage::Running && run.migration.is_none() && run.checkpoint.is_none()
        })
    }

    /// Returns the number of segments in one replica of the memory that the VM starts with.
    pub(in crate::controller) fn initial_segments(&self) -> usize {
        match &self.origin {
            Origin::Copy(template) => template.size.segments,
            _ => self.spec.segments(),
        }
    }
}
