//! `-netdev` and `-nic`: the host's ends of NICs, which are taps or user networking.

use vmm::{MacAddress, NetworkInterface};

use super::error::Result;
use super::inventory::passed_name;
use super::properties::Properties;
use crate::{PortForward, user_network_name};

/// The last byte of QEMU's default MAC address, 52:54:00:12:34:56. A NIC gets the first unused one from there.
const FIRST_MAC_SUFFIX: u8 = 0x56;

/// A network back end.
#[derive(Clone, Debug, Default)]
pub(crate) struct Netdev {
    /// The NIC that it makes, apart from what the device says.
    pub(crate) nic: NetworkInterface,
    /// The client's names for the descriptors of the tap's queues.
    pub(crate) descriptors: Vec<String>,
    /// Its names for descriptors of `/dev/vhost-net`, which brickvm opens itself if it may.
    pub(crate) spare_descriptors: Vec<String>,
}

/// Takes the descriptors that either of two `keys` lists.
fn take_descriptors(properties: &mut Properties, keys: [&str; 2]) -> Vec<String> {
    let lists = keys.map(|key| properties.take(key));
    lists.iter().flatten().flat_map(|list| list.split(':')).map(str::to_owned).collect()
}

impl Netdev {
    /// Parses the back end `id`. The forwarded ports of a user network are added to `user_networks`,
    /// without which that kind is refused.
    pub(crate) fn parse(
        id: String,
        properties: &mut Properties,
        user_networks: Option<&mut Vec<Vec<PortForward>>>,
    ) -> Result<Self> {
        let mut netdev = Self::default();
        let nic = &mut netdev.nic;
        match (properties.take("type").as_deref().unwrap_or("user"), user_networks) {
            ("tap", _) => {
                properties.expect_one_of("script", &["no", ""])?;
                properties.expect_one_of("downscript", &["no", ""])?;
                nic.vhost = properties.take_bool("vhost")?;
                netdev.descriptors = take_descriptors(properties, ["fd", "fds"]);
                netdev.spare_descriptors = take_descriptors(properties, ["vhostfd", "vhostfds"]);
                nic.vhost = nic.vhost.filter(|_| netdev.spare_descriptors.is_empty());
                (nic.tap, nic.queues) = match netdev.descriptors.len() {
                    0 => (properties.take_required("ifname")?, properties.take_parsed("queues")?),
                    count => (
                        passed_name("netdev", &id).display().to_string(),
                        Some(count.try_into().unwrap_or(u16::MAX)),
                    ),
                };
            }
            ("user", Some(all)) => {
                properties.expect_bools(&["ipv4"], true)?;
                properties.expect_bools(&["ipv6", "restrict"], false)?;
                let rules = properties.take_all("hostfwd");
                let parse = |rule: &String| {
                    PortForward::from_hostfwd(rule).ok_or_else(|| {
                        properties.unsupported("hostfwd", rule, "a rule like tcp::2222-:22")
                    })
                };
                nic.tap = user_network_name(all.len());
                all.push(rules.iter().map(parse).collect::<Result<_>>()?);
            }
            (other, Some(_)) => return Err(properties.unsupported("type", other, "tap or user")),
            (other, None) => {
                return Err(properties.unsupported("type", other, "tap, once the VMM runs"));
            }
        }
        nic.id = id;
        Ok(netdev)
    }

    /// Returns the NIC on this back end that `device` describes, for a VM that has the NICs `others`.
    pub(super) fn into_nic(
        self,
        device: &mut Properties,
        others: &[NetworkInterface],
    ) -> Result<NetworkInterface> {
        let defaults = (FIRST_MAC_SUFFIX..=u8::MAX)
            .filter_map(|suffix| format!("52:54:00:12:34:{suffix:02x}").parse::<MacAddress>().ok());
        let mut unused = defaults.filter(|mac| others.iter().all(|other| other.mac != *mac));
        let mut nic = self.nic;
        nic.mac = device
            .take_parsed("mac")?
            .or_else(|| unused.next())
            .ok_or_else(|| device.error("mac is missing"))?;
        Ok(nic)
    }
}
