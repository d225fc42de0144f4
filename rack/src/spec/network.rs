//! A network whose addresses the rack manages.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::require;

/// The IPv4 addresses that the rack gives to VMs and groups on one bridge. Agents serve them by DHCP.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Network {
    /// The first address that the rack may give out.
    #[schema(value_type = String)]
    pub first: Ipv4Addr,
    /// The last address that the rack may give out.
    #[schema(value_type = String)]
    pub last: Ipv4Addr,
    /// The length of the subnet's prefix, from 8 to 30.
    pub prefix_length: u8,
    /// The guests' default route.
    #[schema(value_type = Option<String>)]
    pub gateway: Option<Ipv4Addr>,
    /// The guests' DNS server.
    #[schema(value_type = Option<String>)]
    pub dns: Option<Ipv4Addr>,
    /// Whether a VM that names no network gets a NIC on this one.
    #[serde(default)]
    pub default: bool,
}

impl Network {
    /// Returns a network with no gateway and no DNS server.
    pub fn new(first: Ipv4Addr, last: Ipv4Addr, prefix_length: u8) -> Self {
        Self { first, last, prefix_length, gateway: None, dns: None, default: false }
    }

    pub(crate) fn mask(&self) -> Ipv4Addr {
        (!u32::MAX.unbounded_shr(self.prefix_length.into())).into()
    }

    /// Returns whether the rack may give `address` out.
    pub(crate) fn offers(&self, address: Ipv4Addr) -> bool {
        (self.first..=self.last).contains(&address)
            && ![self.gateway, self.dns].contains(&Some(address))
    }

    pub(crate) fn validate(&self) -> Result<(), String> {
        require((8..=30).contains(&self.prefix_length), "prefix_length must be from 8 to 30")?;
        let (subnet, broadcast) = (self.first & self.mask(), self.first | !self.mask());
        let is_host = |address| subnet < address && address < broadcast;
        let is_unicast = (1..224).contains(&subnet.octets()[0]) && !subnet.is_loopback();
        require(
            is_unicast && is_host(self.first) && is_host(self.last) && self.first <= self.last,
            "first and last must be addresses of hosts in one subnet, in that order",
        )?;
        require(self.gateway.is_none_or(is_host), "the gateway must be in the subnet")
    }
}
