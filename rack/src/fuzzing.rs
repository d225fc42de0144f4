//! The crate's fuzz targets.

use crate::agent::{dhcp, guests};
use crate::backup::Manifest;
use crate::http::terminal::Screen;
use crate::messages::{ConsoleReport, Heartbeat, HeartbeatReply};
use crate::{GroupSpec, Network, Project, StoreUrl, VmSpec};

/// Parses `data` as each message of a brick or a user, as a store's URL, and as a backup. A VM's
/// specification is then checked as a tenant's would be.
pub fn rack_message(data: &[u8]) {
    let _ = serde_json::from_slice::<Heartbeat>(data);
    let _ = serde_json::from_slice::<HeartbeatReply>(data);
    let _ = serde_json::from_slice::<ConsoleReport>(data);
    let _ = str::from_utf8(data).map(str::parse::<StoreUrl>);
    let _ = rest::parse_json::<GroupSpec>(data).map(|spec| spec.validate());
    let _ = rest::parse_json::<Network>(data).map(|network| network.validate());
    let _ = Manifest::read(data);
    if let Ok(spec) = rest::parse_json::<VmSpec>(data)
        && spec.validate().is_ok()
    {
        let _ = spec.check_confinement(&Project::default());
        let _ = (spec.footprint(spec.segments()), spec.written_exports().count());
    }
}

/// Takes `data` for all that a guest can send to a rack's daemons: console output, a frame, and DHCP.
pub fn rack_guest(data: &[u8]) {
    let address = [10, 0, 0, 2].into();
    Screen::replay(data, 0);
    guests::claimed_address(data);
    dhcp::reply(data, |_| {
        Some(dhcp::Binding { address, network: Network::new(address, address, 24) })
    });
}

#[cfg(test)]
fuzz_support::replay!(rack_message, rack_guest);
