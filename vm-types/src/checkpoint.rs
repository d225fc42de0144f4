//! The settings and the statistics of a schedule of checkpoints.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The settings of a schedule of checkpoints.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ScheduleSettings {
    /// The checkpoint's file, which always leads to the newest.
    #[schema(value_type = String)]
    pub path: PathBuf,
    /// The longest time from the start of one checkpoint to that of the next.
    pub interval_ms: u32,
    /// Whether the guest's packets are held until the checkpoint after them is complete. That one is
    /// then taken at once.
    #[serde(default = "default_hold_output")]
    pub hold_output: bool,
    /// The id for a new checkpoint, in hexadecimal. A rack's bricks take only those that its
    /// controller has granted. The default is random.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
}

fn default_hold_output() -> bool {
    true
}

/// The state of a schedule of checkpoints. The times and `bytes` are those of the newest.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ScheduleReport {
    /// The settings.
    #[serde(flatten)]
    pub settings: ScheduleSettings,
    /// The number of checkpoints that this VMM has completed for the schedule.
    pub checkpoints: u64,
    /// The time since the checkpoint was begun: the most that a take-over would lose.
    pub age_ms: Option<f64>,
    /// How long the guest was paused.
    pub pause_ms: f64,
    /// How long the checkpoint took in all.
    pub duration_ms: f64,
    /// The bytes that were sent to the bricks after the pause.
    pub bytes: u64,
    /// The number of packets that wait for the next checkpoint.
    pub held_packets: usize,
    /// Why the last attempt has failed, if it has. Packets stay held until one succeeds.
    pub error: Option<String>,
}
