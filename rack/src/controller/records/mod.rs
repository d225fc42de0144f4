//! The records that the store keeps. Each is JSON, under the key `TABLE/NAME`.
//!
//! The serialized names are a stable format, and `fixtures` has a store of each version as a test.

mod table;
mod vm;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use remote_mem::{CheckpointId, SharedSegment};
use serde::{Deserialize, Serialize};

use crate::messages::{Base64, Home, Registration, SavedSize, Work};
use crate::store::Changes;
use crate::{
    Entry, Error, GroupSpec, Name, Network, Project, Result, SharedSpec, TokenSpec, VmSpec,
};
use table::{Table, to_json};
pub(super) use vm::{Goal, Member, Migration, Protection, Run, Shutdown, Stage, Vm, Vmm};

/// The version of the store's format. Version 1 is the same without the fields that have defaults. Its
/// program must not lead once there are checkpoints or shared segments, because it would free them.
const VERSION: u32 = 2;
/// The key of the [`Head`] record.
const HEAD: &str = "head";

/// The store's header, which is rewritten in every commit.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Head {
    version: u32,
    pub(super) rack_id: String,
    /// The number of commits so far.
    pub(super) revision: u64,
    /// The last number that has been given to a run, a VMM, a NIC, a folder, a job or a balancer.
    number: u64,
}

impl Head {
    /// Returns a number that the rack has never used.
    pub(super) fn next_number(&mut self) -> u64 {
        self.number += 1;
        self.number
    }

    pub(super) fn has_used(&self, number: u64) -> bool {
        number <= self.number
    }

    /// Returns a new folder for a member of `family`, or for the first of a new one.
    pub(super) fn new_home(&mut self, family: Option<u64>) -> Home {
        let number = self.next_number();
        let folder = format!("{:.16}-{number}", self.rack_id).parse();
        Home {
            folder: folder.expect("a rack's id is hexadecimal"),
            family: family.unwrap_or(number),
        }
    }

    pub(super) fn as_change(&self) -> (String, Option<String>) {
        (HEAD.into(), Some(to_json(self)))
    }
}

/// The administrative state of a brick.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Mode {
    Active,
    Draining,
    /// The brick is draining, and will then be powered off.
    Retiring,
    /// The brick is empty, and is being powered off.
    Suspending,
    /// The brick is off, and can be powered on when it is needed.
    Asleep,
    /// The brick is being powered on.
    Waking,
    /// The brick is silent, and is being powered off so that its VMs can restart elsewhere.
    Fencing,
    /// The brick is known to run nothing, and stays out of use until an admin acts.
    Dead,
}

/// The record of a brick.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Brick {
    pub(super) registration: Registration,
    pub(super) mode: Mode,
    /// The first name in the certificate with which the brick has joined. No other host can send
    /// its heartbeats.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) host: Option<String>,
    /// Whether this memory brick has joined, and has yet to get its share of the segments.
    #[serde(default)]
    pub(super) is_filling: bool,
}

/// The record of a checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Checkpoint {
    pub(super) id: CheckpointId,
    pub(super) home: Home,
    pub(super) time: String,
    /// The specification of the VM that the checkpoint was taken of.
    pub(super) spec: VmSpec,
    pub(super) size: SavedSize,
    /// For each NIC, the IPv4 address under which the network knew the guest.
    pub(super) addresses: Vec<Option<Ipv4Addr>>,
    pub(super) stage: CheckpointStage,
    /// Every brick that may hold the checkpoint, with the segments that it reserves for it.
    pub(super) grants: BTreeMap<Name, usize>,
    /// The revision in which this record last changed.
    pub(super) revision: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum CheckpointStage {
    Taking,
    /// The checkpoint has been taken or moved, and its bricks have yet to report what they have of it.
    Counting,
    /// A repair has failed, and its bricks have yet to report whether they have got anything.
    Recounting,
    Stored,
    /// The job with this number is giving the checkpoint its replicas on these bricks.
    Moving {
        job: u64,
        bricks: Vec<Name>,
    },
}

/// The record of a shared segment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Shared {
    pub(super) spec: SharedSpec,
    /// The key for writing, and the present term with its `members`.
    pub(super) segment: SharedSegment,
    pub(super) members: Vec<Name>,
    /// Every brick that may hold a replica: the members, those that are to join, and those that have just left.
    pub(super) grants: Vec<Name>,
    /// Whether the segment has yet to get its replicas.
    pub(super) is_new: bool,
    /// The revision in which this record last changed.
    pub(super) revision: u64,
}

/// The record of a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Job {
    pub(super) work: Work,
    /// The project whose tokens may see the job.
    pub(super) project: Name,
    /// The memory bricks that must have applied `revision` before the job starts.
    pub(super) awaits: Vec<Name>,
    pub(super) revision: u64,
    /// The compute brick that runs the job.
    pub(super) host: Option<Name>,
    pub(super) result: Option<std::result::Result<String, String>>,
}

/// The record of a group.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Group {
    pub(super) spec: GroupSpec,
    pub(super) project: Name,
    pub(super) bridge: Name,
    pub(super) address: Ipv4Addr,
    /// The number of members that the load calls for.
    pub(super) size: usize,
    pub(super) balancer: Option<Balancer>,
    /// Whether the group is being deleted. Its record stays until its members' have gone.
    pub(super) is_deleted: bool,
}

/// One process of a group's load balancer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Balancer {
    pub(super) host: Name,
    /// The balancer's number, which is unique in the rack and names its folder on the host.
    pub(super) number: u64,
    /// The revision from which on its host is to stop it. The next starts only after that.
    pub(super) stopped_in: Option<u64>,
}

/// The console output of a VM's earlier VMMs. That of the current one is in a file on its host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct ConsoleHistory {
    pub(super) bytes: Base64,
    /// The position after `bytes` in all of the VM's output.
    pub(super) end: u64,
    /// The number of the last VMM whose output is included.
    pub(super) vmm: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Token {
    pub(super) spec: TokenSpec,
}

/// The whole contents of the store.
pub(super) struct Records {
    pub(super) head: Head,
    pub(super) vms: Table<Name, Vm>,
    pub(super) bricks: Table<Name, Brick>,
    pub(super) projects: Table<Name, Project>,
    /// The managed networks, by their bridges.
    pub(super) networks: Table<Name, Network>,
    pub(super) checkpoints: Table<Name, Checkpoint>,
    pub(super) shared: Table<Name, Shared>,
    pub(super) groups: Table<Name, Group>,
    pub(super) jobs: Table<u64, Job>,
    pub(super) consoles: Table<Name, ConsoleHistory>,
    /// The tokens, by the SHA-256 of their secrets. Secrets are long and random, so they need no
    /// salt.
    pub(super) tokens: Table<String, Token>,
    pub(super) events: Table<u64, Entry>,
    pub(super) audit: Table<u64, Entry>,
}

impl Records {
    /// Parses `stored`, or creates a new rack if that is empty. Fails if a record is damaged, or
    /// the format is of a later version.
    pub(super) fn load(stored: &BTreeMap<String, String>) -> Result<Self> {
        let head = match stored.get(HEAD) {
            Some(text) => {
                let head: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
                if !(1..=VERSION).any(|known| head["version"] == known) {
                    return Err(Error::Store(format!(
                        "its format is version {}, and this brickvm reads {VERSION}; upgrade it",
                        head["version"]
                    )));
                }
                let head =
                    serde_json::from_value(head).map_err(|error| Error::Store(error.to_string()));
                Head { version: VERSION, ..head? }
            }
            None => Head {
                version: VERSION,
                rack_id: crate::os::random_hex::<8>(),
                revision: 0,
                number: 0,
            },
        };
        Ok(Self {
            head,
            vms: Table::load("vms", stored)?,
            bricks: Table::load("bricks", stored)?,
            projects: Table::load("projects", stored)?,
            networks: Table::load("networks", stored)?,
            checkpoints: Table::load("checkpoints", stored)?,
            shared: Table::load("shared", stored)?,
            groups: Table::load("groups", stored)?,
            jobs: Table::load("jobs", stored)?,
            consoles: Table::load("consoles", stored)?,
            tokens: Table::load("tokens", stored)?,
            events: Table::load("events", stored)?,
            audit: Table::load("audit", stored)?,
        })
    }

    /// Returns the uncommitted changes, in an order in which any prefix of them is safe to commit.
    pub(super) fn take_changes(&mut self) -> Changes {
        [
            self.audit.take_changes(),
            self.projects.take_changes(),
            self.tokens.take_changes(),
            self.bricks.take_changes(),
            self.networks.take_changes(),
            self.checkpoints.take_changes(),
            self.shared.take_changes(),
            self.groups.take_changes(),
            self.consoles.take_changes(),
            self.vms.take_changes(),
            self.jobs.take_changes(),
            self.events.take_changes(),
        ]
        .concat()
    }
}
