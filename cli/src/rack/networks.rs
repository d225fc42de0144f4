//! The commands for the networks whose addresses a rack manages.

use std::net::Ipv4Addr;

use anyhow::Result;
use clap::{Args, Subcommand};
use rack::{Client, Name, Network, NetworkView};

use super::client::{ClientCommand, OutputFormat, or_dash};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Have the rack give out addresses on a bridge, by DHCP
    Set(ClientCommand<Set>),
    /// List the managed networks
    List(ClientCommand<OutputFormat>),
    /// Stop managing a network in which no address is in use
    Delete(ClientCommand<Bridge>),
}

#[derive(Args)]
pub(super) struct Bridge {
    /// The bridge, as the agents' --bridge names it
    bridge: Name,
}

#[derive(Args)]
pub(super) struct Set {
    #[command(flatten)]
    target: Bridge,
    /// The first address to give out
    #[arg(long, value_name = "IP")]
    first: Ipv4Addr,
    /// The last address to give out
    #[arg(long, value_name = "IP")]
    last: Ipv4Addr,
    /// The length of the subnet's prefix
    #[arg(long, value_name = "BITS", default_value_t = 24)]
    prefix_length: u8,
    /// The guests' default route
    #[arg(long, value_name = "IP")]
    gateway: Option<Ipv4Addr>,
    /// The guests' DNS server
    #[arg(long, value_name = "IP")]
    dns: Option<Ipv4Addr>,
    /// Give VMs that name no bridge a NIC on this one
    #[arg(long)]
    default: bool,
}

impl Bridge {
    fn route(&self) -> String {
        format!("/v1/networks/{}", self.bridge)
    }
}

impl Set {
    fn run(self, client: &Client) -> Result<()> {
        let mut network = Network::new(self.first, self.last, self.prefix_length);
        (network.gateway, network.dns, network.default) = (self.gateway, self.dns, self.default);
        Ok(client.put(&self.target.route(), network)?)
    }
}

fn list(format: OutputFormat, client: &Client) -> Result<()> {
    format.list(
        client,
        "/v1/networks",
        ["BRIDGE", "ADDRESSES", "USED", "GATEWAY", "DNS", "DEFAULT"],
        |NetworkView { bridge, network, used, .. }| {
            [
                bridge.to_string(),
                format!("{} to {}/{}", network.first, network.last, network.prefix_length),
                used.to_string(),
                or_dash(network.gateway),
                or_dash(network.dns),
                if network.default { "yes" } else { "no" }.into(),
            ]
        },
    )
}

impl Command {
    pub(super) fn run(self) -> Result<()> {
        match self {
            Self::Set(call) => call.run(Set::run),
            Self::List(call) => call.run(list),
            Self::Delete(call) => call.run(|bridge, client| Ok(client.delete(&bridge.route())?)),
        }
    }
}
