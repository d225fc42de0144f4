//! The desired and the actual state of a group's load balancer.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};
use vm_types::MacAddress;

use crate::{Name, Network};

/// A load balancer, which is on its bridge as a host of its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DesiredBalancer {
    pub(crate) bridge: Name,
    pub(crate) network: Network,
    pub(crate) mac: MacAddress,
    pub(crate) address: Ipv4Addr,
    pub(crate) port: u16,
    pub(crate) health_check: Option<String>,
    pub(crate) timeout_ms: u64,
    /// The members, by their names.
    pub(crate) servers: BTreeMap<Name, DesiredServer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DesiredServer {
    pub(crate) address: Ipv4Addr,
    /// Whether the member is to get no new connections.
    pub(crate) is_draining: bool,
}

/// The verdict of a member's health checks.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Health {
    /// The member has neither passed a check nor failed enough of them.
    Unknown,
    Up,
    Down,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ServerReport {
    pub(crate) health: Health,
    pub(crate) is_draining: bool,
    pub(crate) connections: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct BalancerReport {
    /// The clients' open connections.
    pub(crate) connections: u32,
    pub(crate) servers: BTreeMap<Name, ServerReport>,
    /// Why the balancer does not run, if it does not.
    pub(crate) problem: Option<String>,
}
