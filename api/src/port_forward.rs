//! A port of the host that user networking forwards to the guest.

use std::net::Ipv4Addr;
use std::num::NonZeroU16;

/// One forwarded port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortForward {
    /// Whether the port is UDP's, and not TCP's.
    pub is_udp: bool,
    /// The host's address to listen on.
    pub address: Ipv4Addr,
    /// The host's port.
    pub host_port: NonZeroU16,
    /// The guest's port.
    pub guest_port: NonZeroU16,
}

impl PortForward {
    /// The address that user networking gives the guest, as in QEMU.
    pub const GUEST_ADDRESS: &str = "10.0.2.15";

    fn from_parts(protocol: &str, address: &str, host: &str, guest: &str) -> Option<Self> {
        Some(Self {
            is_udp: ["tcp", "udp"].iter().position(|name| protocol.eq_ignore_ascii_case(name))?
                == 1,
            address: address.parse().ok()?,
            host_port: host.parse().ok()?,
            guest_port: guest.parse().ok()?,
        })
    }

    /// Parses `[ADDRESS:]HOST:GUEST[/udp]`. The address is loopback if it is left out.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let (ports, protocol) = text.trim().split_once('/').unwrap_or((text.trim(), "tcp"));
        let parsed = match ports.split(':').collect::<Vec<_>>()[..] {
            [host, guest] => Self::from_parts(protocol, "127.0.0.1", host, guest),
            [address, host, guest] => Self::from_parts(protocol, address, host, guest),
            _ => None,
        };
        parsed.ok_or(
            "write two ports after any IPv4 address, like 2222:22, 0.0.0.0:8080:80 or 5353:53/udp",
        )
    }

    /// Parses QEMU's `hostfwd`: `[tcp|udp]:[ADDRESS]:HOST-[ADDRESS]:GUEST`. As in QEMU, the host listens
    /// on all of its addresses if that is left out.
    pub(crate) fn from_hostfwd(text: &str) -> Option<Self> {
        let [protocol, address, host, "" | Self::GUEST_ADDRESS, guest] =
            text.split([':', '-']).collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let protocol = if protocol.is_empty() { "tcp" } else { protocol };
        Self::from_parts(
            protocol,
            if address.is_empty() { "0.0.0.0" } else { address },
            host,
            guest,
        )
    }
}

/// Returns the name under which the socket of a VMM's user network number `index` is passed to its VM.
pub fn user_network_name(index: usize) -> String {
    format!("/dev/user-net/{index}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_spellings_give_the_same_forward_and_only_qemu_s_is_public_by_default() {
        for (own, qemu) in
            [("2222:22", "tcp:127.0.0.1:2222-:22"), ("0.0.0.0:53:5/UDP", "udp::53-10.0.2.15:5")]
        {
            assert_eq!(Some(PortForward::parse(own).unwrap()), PortForward::from_hostfwd(qemu));
        }
        for text in ["22", "0:22", "1:70000", "a:1:2", "1:2/sctp"] {
            assert!(PortForward::parse(text).is_err(), "{text}");
        }
    }
}
