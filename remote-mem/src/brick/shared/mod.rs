//! A brick's replicas of shared segments. [`crate::shared`] has the tour.
//!
//! | Module | Job |
//! |---|---|
//! | `replica` | One replica, and how its primary commits a change |
//! | `memory` | The segment's bytes |
//! | `coordination` | Its sessions, locks and doorbells |
//! | `clients` | The primary's connected clients, and the changes that each has yet to hear of |
//! | `monitor` | The thread that connects replicas, takes over, and ends silent sessions |
//! | `serve` | Serves each kind of connection |
//! | `functions` | Runs a function in a worker process |

mod clients;
mod coordination;
mod functions;
mod memory;
mod monitor;
mod replica;
mod serve;

pub use functions::ComputeSettings;
pub(super) use functions::Workers;
pub(super) use monitor::ReplicaMonitor;
pub(super) use replica::{Replica, SavedReplica};
pub(super) use serve::serve;
