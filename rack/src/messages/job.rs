//! Jobs: work on files and checkpoints that needs no VM, and that any one agent can do.

use std::path::PathBuf;

use net::Endpoint;
use remote_mem::CheckpointId;
use serde::{Deserialize, Serialize};

use super::Home;
use crate::backup::Manifest;

/// What a job does. Paths are in the images folder. A job may be run again after a crash.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Work {
    /// Delete a folder with all that it holds.
    Remove(Home),
    /// Give a checkpoint its replicas on `bricks`, and take it off all others.
    Repair { home: Home, id: CheckpointId, bricks: Vec<Endpoint> },
    /// Write a checkpoint to a new backup file.
    Export { home: Home, id: CheckpointId, file: PathBuf, manifest: Box<Manifest> },
    /// Return the manifest of a backup file, as JSON.
    Inspect(PathBuf),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DesiredJob {
    pub(crate) work: Work,
    pub(crate) timeout_ms: u64,
}
