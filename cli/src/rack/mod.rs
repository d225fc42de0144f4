//! `brickvm rack`: the daemons of a rack, and the client commands that control one.
//!
//! | Module | Job |
//! |---|---|
//! | `connection` | The options for reaching a controller, for clients and for bricks |
//! | `daemons`, `up`, `up_network` | Running a controller, an agent, or a whole small rack |
//! | `supervise` | The parent process of each of an agent's VMMs |
//! | `job` | An agent's confined work on disks, checkpoints and backups |
//! | `vms`, `create`, `console`, `checkpoints`, `shared`, `groups`, `bricks`, `networks`, `access` | The client commands |
//! | `client` | What the client commands share |

mod access;
mod bricks;
mod checkpoints;
mod client;
mod connection;
mod console;
mod create;
mod daemons;
mod groups;
mod job;
mod networks;
mod shared;
mod supervise;
mod up;
mod up_network;
mod vms;

use anyhow::Result;
use clap::{Args, Subcommand};

pub(crate) use connection::JoinOptions;

#[derive(Args)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a small rack on this machine, until Ctrl-C
    Up(up::Arguments),
    /// Run a rack's controller
    Controller(daemons::Controller),
    /// Make this host a compute brick. For a memory brick, see `brickvm brick --controller`
    Agent(daemons::Agent),
    #[command(hide = true)]
    Supervise(supervise::Arguments),
    #[command(hide = true)]
    Job(job::Arguments),
    #[command(flatten)]
    Vms(vms::Command),
    #[command(flatten)]
    Console(console::Command),
    #[command(flatten)]
    Checkpoints(checkpoints::Command),
    /// Manage memory that the VMs of a project share
    #[command(subcommand)]
    Shared(shared::Command),
    /// Run clones of a checkpoint behind one address, whose number follows their load
    #[command(subcommand)]
    Group(groups::Command),
    /// Manage the addresses on a bridge
    #[command(subcommand)]
    Network(networks::Command),
    #[command(flatten)]
    Bricks(bricks::Command),
    #[command(flatten)]
    Access(access::Command),
}

impl Arguments {
    pub(crate) fn run(self) -> Result<()> {
        match self.command {
            Command::Up(up) => up.run(),
            Command::Controller(controller) => controller.run(),
            Command::Agent(agent) => agent.run(),
            Command::Supervise(supervisor) => supervisor.run(),
            Command::Job(job) => job.run(),
            Command::Vms(command) => command.run(),
            Command::Console(command) => command.run(),
            Command::Checkpoints(command) => command.run(),
            Command::Shared(command) => command.run(),
            Command::Group(command) => command.run(),
            Command::Network(command) => command.run(),
            Command::Bricks(command) => command.run(),
            Command::Access(command) => command.run(),
        }
    }
}
