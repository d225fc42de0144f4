//! Managed networks, and the addresses of NICs.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use vm_types::MacAddress;

use super::RequestError;
use super::error::Result;
use super::state::Rack;
use crate::{Name, Network, NetworkSpec, NetworkView};

impl Rack {
    fn nics(&self) -> impl Iterator<Item = &NetworkSpec> {
        self.records.vms.values().flat_map(|vm| &vm.spec.networks)
    }

    /// Returns the addresses that VMs and groups have on `bridge`.
    fn used_addresses(&self, bridge: &Name) -> BTreeSet<Ipv4Addr> {
        let of_vms = self.nics().filter(|nic| nic.bridge == *bridge).filter_map(|nic| nic.address);
        let groups = self.records.groups.values().filter(|group| group.bridge == *bridge);
        of_vms.chain(groups.map(|group| group.address)).collect()
    }

    /// Returns `wanted`, or else the lowest address of the network on `bridge`, that is neither in use nor `taken`.
    pub(super) fn free_address(
        &self,
        bridge: &Name,
        wanted: Option<Ipv4Addr>,
        taken: &[NetworkSpec],
    ) -> Result<Ipv4Addr> {
        let network = self.records.networks.get(bridge).ok_or_else(|| {
            RequestError::Conflict(format!("the rack has no addresses on {bridge}; give it some with `brickvm rack network set`"))
        })?;
        let mut used = self.used_addresses(bridge);
        used.extend(taken.iter().filter(|nic| nic.bridge == *bridge).filter_map(|nic| nic.address));
        let is_free = |address: &Ipv4Addr| network.offers(*address) && !used.contains(address);
        let found = match wanted {
            Some(address) => Some(address)
                .filter(is_free)
                .ok_or(format!("{address} is in use, or is not one of the addresses on {bridge}")),
            None => (network.first..=network.last)
                .find(is_free)
                .ok_or(format!("out of addresses on {bridge}")),
        };
        found.map_err(RequestError::Conflict)
    }

    /// Returns the MAC address that goes with `address` on `bridge`. So no neighbour's ARP cache is stale
    /// when the address is given to another VM, or a balancer moves.
    pub(super) fn mac_of(&self, bridge: &Name, address: Ipv4Addr) -> MacAddress {
        let salt = bridge
            .bytes()
            .chain(self.records.head.rack_id.bytes())
            .fold(0, |hash: u8, byte| hash.rotate_left(1) ^ byte);
        let [a, b, c, d] = address.octets();
        // The first octet marks a locally administered unicast address.
        format!("0a:{salt:02x}:{a:02x}:{b:02x}:{c:02x}:{d:02x}").parse().expect("it is unicast")
    }

    /// Returns how the MAC addresses start that the rack gives to NICs on other bridges.
    fn mac_prefix(&self) -> String {
        format!("06:{:0>2.2}:", self.records.head.rack_id)
    }

    /// Gives each of `nics` the addresses that it lacks. Fails if one that it has is not free.
    pub(super) fn assign_addresses(&mut self, nics: &mut [NetworkSpec]) -> Result<()> {
        for index in 0..nics.len() {
            let (earlier, [nic, ..]) = nics.split_at_mut(index) else { break };
            if nic.address.is_some() || self.records.networks.contains_key(&nic.bridge) {
                let address =
                    *nic.address.insert(self.free_address(&nic.bridge, nic.address, earlier)?);
                nic.mac.get_or_insert(self.mac_of(&nic.bridge, address).to_string());
            } else if nic.mac.is_none() {
                let [.., a, b, c, d] = self.records.head.next_number().to_be_bytes();
                nic.mac = Some(format!("{}{a:02x}:{b:02x}:{c:02x}:{d:02x}", self.mac_prefix()));
            }
        }
        Ok(())
    }

    /// Clears those addresses of a restored VM's `nics` that it cannot have back. The file may be anyone's,
    /// so a MAC address stays only if this rack may have given it out.
    pub(super) fn clear_taken_addresses(&self, nics: &mut [NetworkSpec]) {
        for nic in nics {
            nic.address
                .take_if(|address| self.free_address(&nic.bridge, Some(*address), &[]).is_err());
            let is_managed = self.records.networks.contains_key(&nic.bridge);
            nic.mac.take_if(|mac| {
                let is_used = self.nics().any(|other| {
                    other.mac.as_ref().is_some_and(|other| other.eq_ignore_ascii_case(mac))
                });
                let number = mac
                    .strip_prefix(&self.mac_prefix())
                    .and_then(|rest| u64::from_str_radix(&rest.replace(':', ""), 16).ok());
                is_managed
                    || is_used
                    || number.is_none_or(|number| !self.records.head.has_used(number))
            });
        }
    }

    /// Makes the rack manage the addresses of `network` on `bridge`. Fails if one that is in use would be outside them.
    pub(crate) fn put_network(&mut self, bridge: Name, network: Network) -> Result<()> {
        network.validate().map_err(RequestError::Invalid)?;
        if let Some(address) =
            self.used_addresses(&bridge).into_iter().find(|used| !network.offers(*used))
        {
            return Err(RequestError::Conflict(format!(
                "{address} is in use, so it must stay among the addresses"
            )));
        }
        let is_other_default = |(other, known): &(&Name, &Network)| {
            known.default && network.default && **other != bridge
        };
        if let Some((other, _)) = self.records.networks.iter().find(is_other_default) {
            return Err(RequestError::Conflict(format!(
                "the network on {other} is the default already"
            )));
        }
        self.records.networks.put(bridge, network);
        Ok(())
    }

    pub(crate) fn remove_network(&mut self, bridge: &Name) -> Result<()> {
        if !self.records.networks.contains_key(bridge) {
            return Err(RequestError::NotFound(format!("there is no network on {bridge}")));
        }
        if !self.used_addresses(bridge).is_empty() {
            return Err(RequestError::Conflict(format!(
                "VMs or groups still have addresses on {bridge}"
            )));
        }
        self.records.networks.remove(bridge);
        Ok(())
    }

    pub(crate) fn describe_networks(&self) -> Vec<NetworkView> {
        let view = |(bridge, network): (&Name, &Network)| NetworkView {
            bridge: bridge.clone(),
            network: *network,
            used: self.used_addresses(bridge).len(),
        };
        self.records.networks.iter().map(view).collect()
    }
}
