//! Runs VMs across a rack of compute and memory bricks.
//!
//! A [`Controller`] stores the desired state of the rack. Every brick sends it heartbeats, and each
//! reply carries that brick's part of the desired state: the VMMs that an [`Agent`] is to run, or
//! the VMs that a memory brick is to lend to.
//!
//! | Module | Job |
//! |---|---|
//! | `spec`, `views` | The bodies of the API's requests and replies |
//! | `messages` | Heartbeats, and the replies to them |
//! | [`backup`] | The format of a backup file |
//! | `placement` | Chooses bricks for a VM, as a pure function |
//! | [`simulation`] | Replays a trace of VMs through placement |
//! | `store` | Storage and leader election, in an embedded database or in etcd |
//! | `controller` | The stored records, and the control loop that reconciles the rack with them |
//! | `http` | The REST API and the dashboard |
//! | `service` | Starts the control loop and the HTTP server together |
//! | `client`, `tls` | The client of the REST API |
//! | `heartbeat` | The heartbeat loop that every brick runs |
//! | `agent`, `memory_brick` | How each kind of brick applies its desired state |
//! | `error`, `os` | The error type; threads, secrets and private files |

#![forbid(unsafe_code)]

mod agent;
pub mod backup;
mod client;
mod controller;
mod error;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod heartbeat;
mod http;
mod memory_brick;
mod messages;
mod os;
mod placement;
mod service;
pub mod simulation;
mod spec;
mod store;
mod tls;
mod views;

pub use agent::{Agent, AgentSettings, HostBridge, SandboxedJob, raise_loopback, supervise};
pub use client::Client;
pub use controller::ControllerSettings;
pub use error::Error;
use error::Result;
pub use heartbeat::Membership;
pub use memory_brick::lend;
pub use placement::Strategy;
pub use service::Controller;
pub use spec::{
    AttachmentSpec, DiskSpec, GroupChange, GroupSpec, Name, Network, NetworkSpec, Project, Resize,
    Restart, Role, SharedSpec, TokenSpec, VmSpec,
};
pub use store::StoreUrl;
pub use tls::{ClientIdentity, ClientTls};
pub use views::{
    BrickKind, BrickState, BrickView, CheckpointState, CheckpointView, ConsoleText, Entry,
    GroupView, Holding, JobView, MemberState, MemberView, Move, NetworkView, ProjectView, Sample,
    SharedState, SharedView, VmState, VmView,
};

/// The version that this program reports for its bricks and its controller.
const VERSION: &str = env!("CARGO_PKG_VERSION");
