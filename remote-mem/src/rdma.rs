//! Which of the host's RDMA ports to use, and why none can be.

use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;
use std::str::FromStr;
use std::{fmt, fs, io};

use crate::net::Socket;
use crate::sys::verbs;

/// Why RDMA cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum RdmaError {
    #[error("RDMA needs libibverbs: {0}; install libibverbs1 and ibverbs-providers, or use tcp://")]
    NoLibrary(String),
    #[error(
        "this host has no active RDMA port; bring one up, make a software one with `rdma link add \
         rxe0 type rxe netdev INTERFACE`, or use tcp://"
    )]
    NoPort,
    #[error("no active RDMA port is the one asked for; this host has {0}")]
    NoSuchPort(String),
    #[error(
        "libibverbs cannot drive the RDMA device {0}; install ibverbs-providers, and load ib_uverbs"
    )]
    NoDriver(String),
    #[error("cannot pin memory for RDMA: {0}; raise the limit on locked memory (ulimit -l)")]
    Pin(io::Error),
    #[error("RDMA: cannot {action}: {cause}")]
    Verbs { action: &'static str, cause: io::Error },
}

impl RdmaError {
    pub(crate) fn of(action: &'static str) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Verbs { action, cause }
    }
}

/// One GID of one active port. It is shown as `DEVICE:PORT:GID`.
#[derive(Clone, Debug)]
pub struct RdmaPort {
    pub(crate) device: String,
    pub(crate) number: u8,
    pub(crate) gid_index: u8,
    pub(crate) gid: Ipv6Addr,
    /// RoCE v1, which no router passes on.
    unroutable: bool,
}

impl fmt::Display for RdmaPort {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}:{}:{}", self.device, self.number, self.gid_index)
    }
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

fn active_ports() -> Vec<RdmaPort> {
    let (root, mut found) = (Path::new("/sys/class/infiniband"), Vec::new());
    for device in names(root) {
        let ports = root.join(&device).join("ports");
        for number in names(&ports) {
            let read = |name: &str| fs::read_to_string(ports.join(&number).join(name)).ok();
            let gid = |index: String| {
                Some(RdmaPort {
                    device: device.clone(),
                    number: number.parse().ok()?,
                    gid_index: index.parse().ok()?,
                    gid: read(&format!("gids/{index}"))?.trim().parse().ok()?,
                    unroutable: read(&format!("gid_attrs/types/{index}"))?.contains("v1")
                        && read("link_layer")?.contains("Ethernet"),
                })
            };
            if read("state").is_some_and(|state| state.contains("ACTIVE")) {
                let gids = names(&ports.join(&number).join("gids")).into_iter().filter_map(gid);
                // An entry that is not in use has zeros in its lower half.
                found.extend(gids.filter(|port| port.gid.to_bits() << 64 != 0));
            }
        }
    }
    found
}

/// Narrows the choice of an RDMA port: `DEVICE`, `DEVICE:PORT` or `DEVICE:PORT:GID`.
///
/// Among those that are left, the best has the address that the set-up connection comes from.
/// RoCE v2 goes before v1, and a routable address before a link-local one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RdmaChoice {
    device: Option<String>,
    numbers: Vec<u8>,
}

impl FromStr for RdmaChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut parts = text.trim().split(':');
        let device = parts.next().filter(|device| !device.is_empty()).map(str::to_owned);
        match parts.map(str::parse).collect::<Result<Vec<_>, _>>() {
            Ok(numbers) if device.is_some() && numbers.len() <= 2 => Ok(Self { device, numbers }),
            _ => Err("write DEVICE, DEVICE:PORT or DEVICE:PORT:GID, such as mlx5_0:1:3"),
        }
    }
}

impl RdmaChoice {
    /// The port that it stands for, for a connection from `local`, if that is known.
    pub fn resolve(&self, local: Option<IpAddr>) -> Result<RdmaPort, RdmaError> {
        verbs::check()?;
        self.among(&active_ports(), local)
    }

    pub(crate) fn resolve_for(&self, socket: &Socket) -> Result<RdmaPort, RdmaError> {
        self.resolve(socket.local_addr().ok().and_then(|local| Some(local.as_socket()?.ip())))
    }

    fn among(&self, ports: &[RdmaPort], local: Option<IpAddr>) -> Result<RdmaPort, RdmaError> {
        let allowed = ports.iter().filter(|port| {
            self.device.as_ref().is_none_or(|device| *device == port.device)
                && [port.number, port.gid_index].starts_with(&self.numbers)
        });
        let best = allowed.min_by_key(|port| {
            let elsewhere =
                Some(port.gid.to_canonical()) != local.map(|local| local.to_canonical());
            let flaws = (elsewhere, port.unroutable, port.gid.is_unicast_link_local());
            (flaws, &port.device, port.number, port.gid_index)
        });
        best.cloned().ok_or_else(|| match ports {
            [] => RdmaError::NoPort,
            _ => RdmaError::NoSuchPort(
                ports.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "),
            ),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_port_with_the_connection_s_address_is_chosen_unless_another_is_named() {
        let gids = [
            ("a", 0, "fe80::1", true),
            ("a", 1, "fe80::1", false),
            ("a", 2, "::ffff:10.0.0.1", true),
            ("a", 3, "::ffff:10.0.0.1", false),
            ("b", 3, "::ffff:10.0.1.1", false),
        ];
        let ports = gids.map(|(device, gid_index, gid, unroutable)| RdmaPort {
            device: device.into(),
            number: 1,
            gid_index,
            gid: gid.parse().unwrap(),
            unroutable,
        });
        let choose = |choice: &str, local: &str| {
            let chosen =
                choice.parse::<RdmaChoice>().unwrap_or_default().among(&ports, local.parse().ok());
            chosen.map_or_else(|error| error.to_string(), |port| port.to_string())
        };
        assert_eq!(choose("", "10.0.1.1"), "b:1:3");
        assert_eq!(choose("", "127.0.0.1"), "a:1:3");
        assert_eq!(choose("a", "10.0.1.1"), "a:1:3");
        assert_eq!(choose("a:1:0", "10.0.0.1"), "a:1:0");
        assert!(choose("a:2", "").contains("this host has a:1:0, a:1:1"));
        assert!([":1", "a:x", "a:1:2:3"].iter().all(|text| text.parse::<RdmaChoice>().is_err()));
    }
}
