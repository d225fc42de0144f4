//! The commands for groups: clones of one checkpoint behind one address.

use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand};
use rack::{Client, GroupChange, GroupView, MemberState, Name};
use serde_json::json;
use text::table::{self, variant_name};
use text::units;

use super::client::{ClientCommand, OutputFormat, Progress, WaitOption, or_dash, print_line};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Start clones of a checkpoint behind one address, and wait for the least number to be healthy
    Create(ClientCommand<Create>),
    /// List the groups
    List(ClientCommand<OutputFormat>),
    /// Show a group and its members
    Show(ClientCommand<Show>),
    /// Change a group's bounds or thresholds
    Set(ClientCommand<Set>),
    /// Delete a group and its members at once. Its checkpoint stays
    Delete(ClientCommand<Target>),
}

#[derive(Args)]
pub(super) struct Target {
    /// The group's name
    name: Name,
    #[command(flatten)]
    wait: WaitOption,
}

#[derive(Args)]
struct Scaling {
    /// The least number of members [default at first: 1]
    #[arg(long, value_name = "N")]
    min: Option<usize>,
    /// The greatest number of members [default at first: --min]
    #[arg(long, value_name = "N")]
    max: Option<usize>,
    /// Grow when the members' mean CPU load is above this [default at first: 70, without --connections]
    #[arg(long, value_name = "PERCENT", value_parser = clap::value_parser!(u8).range(1..=100))]
    cpu: Option<u8>,
    /// Grow when the members have more connections than this on average
    #[arg(long, value_name = "N")]
    connections: Option<u32>,
    /// Shrink only once the load has been low for so long [default at first: 60s]
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration)]
    cooldown: Option<Duration>,
}

#[derive(Args)]
pub(super) struct Create {
    #[command(flatten)]
    target: Target,
    /// The checkpoint that the members are clones of
    #[arg(long, value_name = "NAME")]
    checkpoint: Name,
    /// The TCP port of the members, and of the group's address
    #[arg(long)]
    port: u16,
    /// Balance HTTP requests, among the members that answer this path [default: balance connections]
    #[arg(long, value_name = "PATH")]
    health_check: Option<String>,
    #[command(flatten)]
    scaling: Scaling,
}

#[derive(Args)]
pub(super) struct Show {
    /// The group's name
    name: Name,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Args)]
pub(super) struct Set {
    /// The group's name
    name: Name,
    #[command(flatten)]
    scaling: Scaling,
}

fn route(name: &Name) -> String {
    format!("/v1/groups/{name}")
}

fn healthy(group: &GroupView) -> usize {
    group.members.iter().filter(|member| member.state == MemberState::Healthy).count()
}

fn address(group: &GroupView) -> String {
    format!("{}:{}", group.address, group.spec.port)
}

fn size(group: &GroupView) -> String {
    let (healthy, spec) = (healthy(group), &group.spec);
    format!("{healthy} healthy of {} ({} to {})", group.size, spec.min, spec.max)
}

impl Scaling {
    fn change(&self) -> GroupChange {
        let mut change = GroupChange::default();
        (change.min, change.max) = (self.min, self.max);
        (change.cpu_percent, change.connections) = (self.cpu, self.connections);
        change.cooldown_s = self.cooldown.map(|time| time.as_secs().try_into().unwrap_or(u32::MAX));
        change
    }
}

impl Create {
    fn run(self, client: &Client) -> Result<()> {
        let (Target { name, wait }, change) = (self.target, self.scaling.change());
        let mut spec = rack::GroupSpec::new(name.clone(), self.checkpoint, self.port);
        spec.health_check = self.health_check;
        spec.max = change.min.unwrap_or(spec.max);
        spec.apply(&change);
        client.post::<GroupView>("/v1/groups", spec)?;
        wait.until(|| {
            let group: GroupView = client.get(&route(&name))?;
            Ok(if healthy(&group) >= group.spec.min {
                Progress::Done(format!("{name} serves at {}", address(&group)))
            } else {
                Progress::Pending(group.cause)
            })
        })
    }
}

impl Show {
    fn run(self, client: &Client) -> Result<()> {
        let group: GroupView = client.get(&route(&self.name))?;
        if self.format.json {
            return print_line(format_args!("{:#}", json!(group)));
        }
        let rows = [
            ("project", group.project.to_string()),
            ("checkpoint", group.spec.checkpoint.to_string()),
            ("address", format!("{}, on {}", address(&group), or_dash(group.host.as_ref()))),
            ("members", size(&group)),
            ("connections", group.open_connections.to_string()),
            ("cause", or_dash(group.cause.as_ref())),
        ];
        table::print(&[], rows.map(|(name, value)| [name.into(), value]))?;
        let members = group.members.into_iter().map(|member| {
            [member.name.to_string(), variant_name(member.state), member.connections.to_string()]
        });
        table::print(&["MEMBER", "STATE", "CONNECTIONS"], members)
    }
}

fn list(format: OutputFormat, client: &Client) -> Result<()> {
    format.list(
        client,
        "/v1/groups",
        ["NAME", "PROJECT", "ADDRESS", "MEMBERS", "CONNECTIONS", "CAUSE"],
        |group: GroupView| {
            [
                group.spec.name.to_string(),
                group.project.to_string(),
                address(&group),
                size(&group),
                group.open_connections.to_string(),
                group.cause.unwrap_or_default(),
            ]
        },
    )
}

impl Command {
    pub(super) fn run(self) -> Result<()> {
        match self {
            Self::Create(call) => call.run(Create::run),
            Self::List(call) => call.run(list),
            Self::Show(call) => call.run(Show::run),
            Self::Set(call) => call.run(|Set { name, scaling }, client| {
                print_line(size(&client.patch(&route(&name), scaling.change())?))
            }),
            Self::Delete(call) => {
                call.run(|Target { name, wait }, client| wait.delete(client, &route(&name), &name))
            }
        }
    }
}
