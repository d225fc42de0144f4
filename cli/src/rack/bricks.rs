//! The commands for a rack's bricks.

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use rack::{BrickKind, BrickState, BrickView, Client, Move, Name, VmView};
use text::table::variant_name;

use super::client::{ClientCommand, OutputFormat, Progress, WaitOption, or_dash, print_line};

#[derive(Subcommand)]
pub(super) enum Command {
    /// List the bricks
    Bricks(ClientCommand<OutputFormat>),
    /// Move everything off a brick of either kind
    Drain(ClientCommand<Target>),
    /// Put a brick back in use
    Activate(ClientCommand<Target>),
    /// Drain a brick, and power it off
    PowerOff(ClientCommand<Target>),
    /// Power a brick on
    PowerOn(ClientCommand<Target>),
    /// Confirm that a silent brick is off. If it is not, its VMs can run twice and corrupt their
    /// disks
    DeclareDead(ClientCommand<Target>),
    /// Remove a brick that has been drained and stopped
    Remove(ClientCommand<Target>),
    /// Start the migrations that even out the compute bricks' load
    Rebalance(ClientCommand),
    /// Start to empty and power off as many bricks as possible. They are powered on again when
    /// needed
    Consolidate(ClientCommand),
}

#[derive(Args)]
pub(super) struct Target {
    /// The brick's name
    name: Name,
    #[command(flatten)]
    wait: WaitOption,
}

impl Target {
    /// Requests `action`, and waits for the brick to reach one of the states in `done`.
    fn act(self, client: &Client, action: &str, done: &[BrickState]) -> Result<()> {
        let (name, route) = (&self.name, format!("/v1/bricks/{}", self.name));
        client.post::<()>(&format!("{route}/{action}"), ())?;
        self.wait.until(|| match client.get::<BrickView>(&route)?.state {
            state if done.contains(&state) => {
                Ok(Progress::Done(format!("{name} is {}", variant_name(state))))
            }
            state @ (BrickState::Up | BrickState::Dead) => {
                bail!("{name} is {} instead", variant_name(state))
            }
            BrickState::Silent => Ok(Progress::Pending(Some(format!("{name} is silent")))),
            _ => {
                let uses_brick = |vm: &VmView| {
                    vm.host.as_ref() == Some(name)
                        || vm.holdings.iter().any(|holding| holding.brick == *name)
                };
                let mut vms = client.get::<Vec<VmView>>("/v1/vms")?.into_iter().filter(uses_brick);
                Ok(Progress::Pending(
                    vms.find_map(|vm| Some(format!("{}: {}", vm.spec.name, vm.cause?))),
                ))
            }
        })
    }
}

fn list(format: OutputFormat, client: &Client) -> Result<()> {
    format.list(
        client,
        "/v1/bricks",
        ["NAME", "KIND", "RACK", "TRAY", "STATE", "VMS", "MEMORY", "VCPUS", "LOAD", "VERSION"],
        |brick: BrickView| {
            let compute_only =
                |text: String| if brick.kind == BrickKind::Compute { text } else { "-".into() };
            let (vcpus, load) = (
                compute_only(format!("{} of {}", brick.used_vcpus, brick.vcpus)),
                compute_only(format!("{:.0}%", 100.0 * brick.load)),
            );
            let memory = format!("{} of {} MiB", brick.used_mib, brick.capacity_mib);
            [
                brick.name.to_string(),
                variant_name(brick.kind),
                brick.rack.to_string(),
                brick.tray.to_string(),
                variant_name(brick.state),
                brick.vms.to_string(),
                memory,
                vcpus,
                load,
                or_dash(brick.version),
            ]
        },
    )
}

/// Prints `lines`, or `otherwise` if there are none.
fn print_lines(lines: Vec<String>, otherwise: &str) -> Result<()> {
    print_line(if lines.is_empty() { otherwise.into() } else { lines.join("\n") })
}

impl Command {
    pub(super) fn run(self) -> Result<()> {
        use BrickState::{Dead, Drained, Off, Up};

        match self {
            Self::Bricks(call) => call.run(list),
            Self::Drain(call) => call.run(|brick, client| brick.act(client, "drain", &[Drained])),
            Self::Activate(call) => call.run(|brick, client| brick.act(client, "activate", &[Up])),
            Self::PowerOff(call) => {
                call.run(|brick, client| brick.act(client, "power-off", &[Off]))
            }
            Self::PowerOn(call) => call.run(|brick, client| brick.act(client, "power-on", &[Up])),
            Self::DeclareDead(call) => {
                call.run(|brick, client| brick.act(client, "declare-dead", &[Dead]))
            }
            Self::Remove(call) => {
                call.run(|brick, client| Ok(client.delete(&format!("/v1/bricks/{}", brick.name))?))
            }
            Self::Rebalance(call) => call.run(|_, client| {
                let moves = client.post::<Vec<Move>>("/v1/rebalance", ())?.into_iter();
                print_lines(
                    moves
                        .map(|started| {
                            format!("{} moves from {} to {}", started.vm, started.from, started.to)
                        })
                        .collect(),
                    "no move would help",
                )
            }),
            Self::Consolidate(call) => call.run(|_, client| {
                let bricks = client.post::<Vec<Name>>("/v1/consolidate", ())?.into_iter();
                print_lines(
                    bricks
                        .map(|brick| format!("{brick} is being emptied and powered off"))
                        .collect(),
                    "no brick can be spared",
                )
            }),
        }
    }
}
