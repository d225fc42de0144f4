//! What users are told of a VM's size.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Elastic, SEGMENT_MIB, Statistics};

/// The balloon's size, and the guest's latest statistics.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it")]
pub struct BalloonStatus {
    pub target_pages: u32,
    pub actual_pages: u32,
    pub target_mib: usize,
    pub actual_mib: usize,
    #[serde(flatten)]
    pub statistics: Statistics,
}

/// How much of the hot-plug area is plugged.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it")]
pub struct HotplugStatus {
    pub total_size_mib: usize,
    pub slot_size_mib: usize,
    pub block_size_mib: usize,
    pub plugged_size_mib: usize,
    pub requested_size_mib: usize,
}

/// What keeps a VM from the size that it should have, if anything does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ElasticState {
    /// Nothing.
    #[default]
    Ok,
    /// The guest has not loaded a driver.
    NoDriver,
    /// It has not brought plugged memory online.
    Offline,
    /// The pool has no more to give.
    PoolEmpty,
    /// The guest could use more than its maximum.
    AtMaximum,
    /// It cannot clear a segment to give back.
    Stuck,
}

/// A change of size, or the reason for none.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Decision {
    /// When, in RFC 3339's format.
    pub time: String,
    /// The size that the VM was aiming at.
    pub from_mib: usize,
    /// The size that it aims at from then on.
    pub to_mib: usize,
    /// Why.
    pub reason: String,
}

/// An elastic VM's settings and size.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct ElasticReport {
    /// The size that it boots with, and never falls below.
    pub guaranteed_mib: usize,
    /// The most that it may have.
    pub max_mib: usize,
    /// Whether its size follows the guest's demand.
    pub automatic: bool,
    /// What the guest is to have available even while its demand is steady.
    pub headroom_mib: usize,
    /// The size that it aims at.
    pub target_mib: usize,
    /// The size that it has: the guaranteed one, plus what is plugged, less the balloon.
    pub current_mib: usize,
    /// What it has from the pool beyond the guaranteed size.
    pub plugged_mib: usize,
    /// What the guest has given up of that.
    pub balloon_mib: usize,
    /// What keeps it from the size that it should have.
    pub state: ElasticState,
    /// Why, and what to change.
    pub cause: Option<String>,
    /// The latest ones, oldest first.
    pub decisions: Vec<Decision>,
}

impl HotplugStatus {
    /// That of an area of which nothing has been plugged yet.
    pub fn unused(settings: &crate::Hotplug) -> Self {
        let (total_size_mib, block_size_mib) = (settings.total_mib, settings.block_mib);
        Self { total_size_mib, slot_size_mib: SEGMENT_MIB, block_size_mib, ..Self::default() }
    }
}

impl ElasticReport {
    /// That of a VM that has not started.
    pub fn new(guaranteed_mib: usize, settings: &Elastic) -> Self {
        Self {
            guaranteed_mib,
            max_mib: settings.max_mib,
            automatic: settings.target_mib.is_none(),
            headroom_mib: settings.headroom_mib,
            target_mib: settings.target_mib.unwrap_or(guaranteed_mib),
            current_mib: guaranteed_mib,
            plugged_mib: 0,
            balloon_mib: 0,
            state: ElasticState::Ok,
            cause: None,
            decisions: Vec::new(),
        }
    }
}
