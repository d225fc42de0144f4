//! The control plane: stores the desired state, and reconciles the rack toward it. No guest's page
//! ever passes through the controller.
//!
//! [`Rack`] is a state machine without I/O, whose methods are spread over these modules by topic.
//!
//! | Module | Job |
//! |---|---|
//! | `settings`, `error` | The configuration, and the errors of requests |
//! | `records` | What the store keeps |
//! | `state` | The records together with the bricks' latest reports |
//! | `allocations` | What VMs use of each brick, and what is free |
//! | `reconcile` | One round of the control loop |
//! | `lifecycle`, `migration`, `memory` | The next step for one VM |
//! | `recovery`, `protection` | Ending, fencing and restarting a VM; taking it over instead |
//! | `checkpoints`, `checkpoint_repair` | Taking, cloning and backing up checkpoints; keeping their replicas |
//! | `shared`, `shared_repair` | Creating and attaching shared segments; keeping their replicas |
//! | `groups`, `autoscaler` | A group's members and its balancer; how many members it needs |
//! | `jobs` | Work on files and checkpoints, which any one agent does |
//! | `networks` | The addresses of managed networks |
//! | `consoles`, `history` | Guests' output and input; samples of their paging |
//! | `destinations` | Choosing the host that a VM migrates to |
//! | `bricks`, `power` | Heartbeats and draining; power control |
//! | `quota` | Projects' quotas |
//! | `rebalance` | Load balancing and consolidation |
//! | `shedding`, `filling` | Moving a VM off a host that lacks RAM; moving segments to a new brick |
//! | `admission`, `operations`, `resizing`, `access`, `queries`, `metrics` | What the API's routes do |
//! | `desired_state` | What each brick is told |
//! | `leader` | All I/O: elections, commits, the clock and the power command |

mod access;
mod admission;
mod allocations;
mod autoscaler;
mod bricks;
mod checkpoint_repair;
mod checkpoints;
mod consoles;
mod desired_state;
mod destinations;
mod error;
mod filling;
mod groups;
mod history;
mod jobs;
mod leader;
mod lifecycle;
mod memory;
mod metrics;
mod migration;
#[cfg(test)]
mod mixed_hosts;
mod networks;
mod operations;
mod power;
mod protection;
mod queries;
mod quota;
mod rebalance;
mod reconcile;
mod records;
mod recovery;
mod resizing;
mod settings;
mod shared;
mod shared_repair;
mod shedding;
mod state;
#[cfg(test)]
mod tests;

pub(crate) use bricks::BrickAction;
pub(crate) use checkpoints::CopyRequest;
pub(crate) use consoles::ConsoleSlice;
pub(crate) use error::RequestError;
pub(crate) use leader::Leader;
pub use settings::ControllerSettings;
pub(crate) use state::Rack;
