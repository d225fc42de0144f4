//! The specification of a shared segment, and of a VM's use of one.

use remote_mem::{MAX_REPLICAS, MAX_SHARED_SIZE};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::vm::default_replicas;
use super::{Name, require};

/// The specification of a shared segment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct SharedSpec {
    /// The segment's name, which is unique in the rack, and by which guests know it.
    pub name: Name,
    /// The project whose VMs may attach the segment. The default is the token's project, or else `default`.
    pub project: Option<Name>,
    /// The segment's size. Quotas count it in whole multiples of 128 MiB, as bricks do.
    pub size_mib: usize,
    /// The number of replicas, each in a different tray: from 1 to 8. The default is 2.
    #[serde(default = "default_replicas")]
    pub replicas: usize,
}

impl SharedSpec {
    /// Fails with the rule that is broken.
    pub(crate) fn validate(&self) -> Result<(), String> {
        require(
            (1..=MAX_SHARED_SIZE >> 20).contains(&self.size_mib),
            "a shared segment has from 1 MiB to 256 GiB",
        )?;
        require((1..=MAX_REPLICAS).contains(&self.replicas), "replicas must be from 1 to 8")
    }
}

/// A shared segment that a VM has attached.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct AttachmentSpec {
    /// The name of a segment of the VM's project.
    pub name: Name,
    /// Whether the VM gets only the key for reading.
    #[serde(default)]
    pub read_only: bool,
}
