//! The commands for a rack's shared segments.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};
use rack::{AttachmentSpec, Client, Name, SharedState, SharedView, VmState, VmView};
use serde_json::json;
use text::table::variant_name;
use text::units;
use vmm::SharedFile;

use super::client::{ClientCommand, OutputFormat, Progress, WaitOption, or_dash, print_line};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Create a segment of zeros, which counts against its project's quota
    Create(ClientCommand<Create>),
    /// List the segments
    List(ClientCommand<OutputFormat>),
    /// Attach a segment to a VM of its project
    Attach(ClientCommand<Attach>),
    /// Detach a segment from a VM, once its guest has given it up
    Detach(ClientCommand<Detach>),
    /// Write a segment's file, with which `brickvm shared` reads, writes and computes
    Export(ClientCommand<Export>),
    /// Delete a segment that no VM has attached
    Delete(ClientCommand<Target>),
}

#[derive(Args)]
pub(super) struct Target {
    /// The segment's name
    name: Name,
}

#[derive(Args)]
pub(super) struct Create {
    #[command(flatten)]
    target: Target,
    /// The segment's size
    #[arg(long, value_parser = units::parse_mib)]
    size: usize,
    /// The number of replicas, each in a different tray
    #[arg(long, value_name = "N", default_value_t = 2)]
    replicas: usize,
    /// The segment's project [default: the token's, or `default`]
    #[arg(long, value_name = "NAME")]
    project: Option<Name>,
    #[command(flatten)]
    wait: WaitOption,
}

#[derive(Args)]
pub(super) struct Attach {
    /// The VM's name
    vm: Name,
    /// The segment's name
    #[arg(value_name = "NAME[,readonly]", value_parser = parse_attachment)]
    attachment: AttachmentSpec,
    #[command(flatten)]
    wait: WaitOption,
}

#[derive(Args)]
pub(super) struct Detach {
    /// The VM's name
    vm: Name,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    wait: WaitOption,
}

#[derive(Args)]
pub(super) struct Export {
    #[command(flatten)]
    target: Target,
    /// The file to create
    file: PathBuf,
    /// Give the file only the key for reading
    #[arg(long)]
    read_only: bool,
}

/// Reads `NAME[,readonly]`.
pub(super) fn parse_attachment(text: &str) -> Result<AttachmentSpec, String> {
    let mut attachment = AttachmentSpec::default();
    let name = text.strip_suffix(",readonly").or(text.strip_suffix(",read-only"));
    (attachment.name, attachment.read_only) = (name.unwrap_or(text).parse()?, name.is_some());
    Ok(attachment)
}

fn names(names: &[Name]) -> String {
    or_dash(names.iter().map(Name::to_string).reduce(|all, next| format!("{all}, {next}")))
}

/// Waits until the guest of `vm` has the segment `name` or lacks it, as `is_wanted` says.
fn wait_for_guest(
    wait: &WaitOption,
    client: &Client,
    vm: &Name,
    name: &Name,
    is_wanted: bool,
) -> Result<()> {
    wait.until(|| {
        let view: VmView = client.get(&format!("/v1/vms/{vm}"))?;
        let is_down = matches!(view.state, VmState::Stopped | VmState::Failed);
        Ok(match is_down || view.attached.iter().any(|id| *id == **name) == is_wanted {
            true => Progress::Done(format!(
                "{name} has been {} {vm}",
                if is_wanted { "attached to" } else { "detached from" }
            )),
            false => Progress::Pending(view.cause),
        })
    })
}

impl Target {
    fn route(&self) -> String {
        format!("/v1/shared/{}", self.name)
    }
}

impl Create {
    fn run(self, client: &Client) -> Result<()> {
        let spec = json!({ "name": self.target.name, "project": self.project, "size_mib": self.size, "replicas": self.replicas });
        client.post::<SharedView>("/v1/shared", spec)?;
        self.wait.until(|| {
            let view: SharedView = client.get(&self.target.route())?;
            Ok(match view.state {
                SharedState::Creating => Progress::Pending(view.cause),
                _ => Progress::Done(format!("{} is on {}", view.spec.name, names(&view.bricks))),
            })
        })
    }
}

fn row(view: SharedView) -> [String; 7] {
    let (spec, size) = (&view.spec, units::format_bytes(view.spec.size_mib << 20));
    [
        spec.name.to_string(),
        or_dash(spec.project.as_ref()),
        size,
        variant_name(view.state),
        names(&view.bricks),
        names(&view.vms),
        or_dash(view.cause),
    ]
}

impl Command {
    pub(super) fn run(self) -> Result<()> {
        match self {
            Self::Create(command) => command.run(Create::run),
            Self::List(command) => command.run(|format, client| {
                format.list(
                    client,
                    "/v1/shared",
                    ["NAME", "PROJECT", "SIZE", "STATE", "BRICKS", "VMS", "CAUSE"],
                    row,
                )
            }),
            Self::Attach(command) => command.run(|Attach { vm, attachment, wait }, client| {
                client.post::<VmView>(&format!("/v1/vms/{vm}/attach"), &attachment)?;
                wait_for_guest(&wait, client, &vm, &attachment.name, true)
            }),
            Self::Detach(command) => command.run(|Detach { vm, target, wait }, client| {
                client.post::<VmView>(
                    &format!("/v1/vms/{vm}/detach"),
                    json!({ "name": target.name }),
                )?;
                wait_for_guest(&wait, client, &vm, &target.name, false)
            }),
            Self::Export(command) => command.run(|Export { target, file, read_only }, client| {
                let file = SharedFile::create(&file)?;
                Ok(file.write(&client.post(
                    &format!("{}/key", target.route()),
                    json!({ "read_only": read_only }),
                )?)?)
            }),
            Self::Delete(command) => command.run(|target, client| {
                client.delete(&target.route())?;
                print_line(format_args!("{} has been deleted", target.name))
            }),
        }
    }
}
