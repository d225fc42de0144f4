//! The bridge of a rack that runs on one machine.

use std::io;
use std::net::Ipv4Addr;

use nix::net::if_::if_nametoindex;

use super::rtnetlink;

/// A bridge on which this host has an address. It is deleted when this is dropped.
pub struct HostBridge(u32);

impl HostBridge {
    /// Creates the bridge `name`, or takes over one that a killed process has left. That needs `CAP_NET_ADMIN`.
    pub fn create(name: &str, address: Ipv4Addr, prefix_length: u8) -> io::Result<Self> {
        let unless_present = |result: io::Result<()>| {
            result.or_else(|error| {
                if error.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(error) }
            })
        };
        let [a, b, c, d] = address.octets();
        unless_present(rtnetlink::create_bridge(name, [0x02, 0, a, b, c, d]))?;
        let bridge = Self(if_nametoindex(name)?);
        unless_present(rtnetlink::add_address(bridge.0, address, prefix_length)).map(|()| bridge)
    }
}

impl Drop for HostBridge {
    fn drop(&mut self) {
        let _ = rtnetlink::delete_link(self.0);
    }
}

/// Brings the loopback link up, which a new network namespace needs.
pub fn raise_loopback() -> io::Result<()> {
    rtnetlink::bring_up(if_nametoindex("lo")?)
}
