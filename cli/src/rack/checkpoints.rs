//! The commands for a rack's checkpoints, their clones, and backups.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use rack::{CheckpointState, CheckpointView, Client, JobView, Name, VmView};
use serde_json::json;
use text::table::variant_name;

use super::client::{ClientCommand, OutputFormat, Progress, WaitOption, print_line};
use super::vms::{Target, holdings};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Take, list and delete checkpoints of running VMs
    #[command(subcommand)]
    Checkpoint(CheckpointCommand),
    /// Start a new VM from a checkpoint
    Clone(ClientCommand<CloneCheckpoint>),
    /// Write a checkpoint, with its disks, to a file that needs no brick
    Backup(ClientCommand<Backup>),
    /// Start a new VM from a backup
    Restore(ClientCommand<Restore>),
}

#[derive(Subcommand)]
pub(super) enum CheckpointCommand {
    /// Take a checkpoint of a VM, which goes on running
    Create(ClientCommand<Take>),
    /// List the checkpoints
    List(ClientCommand<OutputFormat>),
    /// Delete a checkpoint. Its clones run on
    Delete(ClientCommand<Checkpoint>),
}

#[derive(Args)]
pub(super) struct Take {
    /// The VM's name
    vm: Name,
    /// The checkpoint's name [default: the VM's, with a number]
    name: Option<Name>,
    #[command(flatten)]
    wait: WaitOption,
}

#[derive(Args)]
pub(super) struct Checkpoint {
    /// The checkpoint's name
    checkpoint: Name,
}

/// The options of a VM that starts as a copy.
#[derive(Args)]
struct NewVm {
    #[command(flatten)]
    target: Target,
    /// Protect the new VM, as `create --protect` does
    #[arg(long)]
    protect: bool,
}

#[derive(Args)]
pub(super) struct CloneCheckpoint {
    #[command(flatten)]
    source: Checkpoint,
    #[command(flatten)]
    vm: NewVm,
}

#[derive(Args)]
pub(super) struct Backup {
    #[command(flatten)]
    source: Checkpoint,
    /// A new file in the agents' images folder, under the project's name; an admin may give any path
    file: PathBuf,
    #[command(flatten)]
    wait: WaitOption,
}

#[derive(Args)]
pub(super) struct Restore {
    /// The backup's path in the agents' images folder
    file: PathBuf,
    #[command(flatten)]
    vm: NewVm,
    /// The VM's project [default: the token's, or the backup's]
    #[arg(long, value_name = "NAME")]
    project: Option<Name>,
}

impl Checkpoint {
    fn route(&self) -> String {
        format!("/v1/checkpoints/{}", self.checkpoint)
    }

    fn delete(self, client: &Client) -> Result<()> {
        client.delete(&self.route())?;
        print_line(format_args!("{} has been deleted", self.checkpoint))
    }
}

impl Take {
    fn run(self, client: &Client) -> Result<()> {
        let route = format!("/v1/vms/{}/checkpoint", self.vm);
        let CheckpointView { name, .. } = client.post(&route, json!({ "name": self.name }))?;
        self.wait.until(|| {
            let view: CheckpointView = client.get(&format!("/v1/checkpoints/{name}"))?;
            Ok(match view.state {
                CheckpointState::Taking => Progress::Pending(view.cause),
                _ => Progress::Done(format!("the checkpoint {name} has been taken")),
            })
        })
    }
}

impl CloneCheckpoint {
    fn run(self, client: &Client) -> Result<()> {
        let body = json!({ "name": self.vm.target.name, "protect": self.vm.protect });
        client.post::<VmView>(&format!("{}/clone", self.source.route()), body)?;
        self.vm.target.wait_for_boot(client, None)
    }
}

impl Backup {
    fn run(self, client: &Client) -> Result<()> {
        let (route, file) = (format!("{}/backup", self.source.route()), self.file.display());
        let JobView { number, .. } = client.post(&route, json!({ "file": file.to_string() }))?;
        self.wait.until(|| match client.get(&format!("/v1/jobs/{number}"))? {
            JobView { error: Some(cause), .. } => {
                bail!("cannot write {file}: {}", cause.replace(char::is_control, " "))
            }
            JobView { finished: true, .. } => {
                Ok(Progress::Done(format!("{file} has been written")))
            }
            _ => Ok(Progress::Pending(None)),
        })
    }
}

impl Restore {
    fn run(self, client: &Client) -> Result<()> {
        let NewVm { target, protect } = self.vm;
        let file = self.file.to_string_lossy();
        let body = json!({ "file": file, "name": target.name, "project": self.project, "protect": protect });
        client.post::<VmView>("/v1/restore", body)?;
        target.wait_for_boot(client, None)
    }
}

fn list(format: OutputFormat, client: &Client) -> Result<()> {
    format.list(
        client,
        "/v1/checkpoints",
        ["NAME", "PROJECT", "OF", "TAKEN", "STATE", "MEMORY", "SEGMENTS", "CAUSE"],
        |checkpoint: CheckpointView| {
            [
                checkpoint.name.to_string(),
                checkpoint.project.to_string(),
                checkpoint.vm.to_string(),
                checkpoint.time,
                variant_name(checkpoint.state),
                format!("{} MiB", checkpoint.memory_mib),
                holdings(&checkpoint.holdings),
                checkpoint.cause.unwrap_or_default(),
            ]
        },
    )
}

impl Command {
    pub(super) fn run(self) -> Result<()> {
        match self {
            Self::Checkpoint(CheckpointCommand::Create(call)) => call.run(Take::run),
            Self::Checkpoint(CheckpointCommand::List(call)) => call.run(list),
            Self::Checkpoint(CheckpointCommand::Delete(call)) => call.run(Checkpoint::delete),
            Self::Clone(call) => call.run(CloneCheckpoint::run),
            Self::Backup(call) => call.run(Backup::run),
            Self::Restore(call) => call.run(Restore::run),
        }
    }
}
