//! Creates and deletes the persistent tap devices behind a VMM's NICs.

use std::io;

use nix::net::if_::if_nametoindex;
use parking_lot::Mutex;
use tappers::Interface;
use tappers::linux::Tap;

use super::rtnetlink;
use crate::{Name, NetworkSpec};

/// The MAC address of every port that the agent adds to a bridge. A bridge takes the lowest address of its ports, and the host's
/// own must not change, so this is the highest unicast address.
pub(super) const PORT_ADDRESS: [u8; 6] = [0xfe, 0xff, 0xff, 0xff, 0xff, 0xff];

/// Held while a tap is open, and while a process is spawned. A child has copies of all of the
/// agent's descriptors until its `exec`, and a copy of a tap's would make a VMM get `EBUSY`.
pub(super) static SPAWN_LOCK: Mutex<()> = Mutex::new(());

/// Returns the name of the tap for the NIC with the index `nic`. The name includes the VMM's
/// number, so that both ends of a migration can be on one host.
pub(super) fn name(vmm: u64, nic: usize) -> String {
    format!("bvm{vmm:x}-{nic}")
}

/// Returns the interface index of `bridge`, or fails if the host has no link of that name.
pub(super) fn find_bridge(bridge: &Name) -> Result<u32, String> {
    if_nametoindex(&**bridge).map_err(|_| format!("this host has no bridge called {bridge}"))
}

/// Ensures that `vmm` has a tap for each of `networks`, which is up and a port of its bridge.
/// Only `owner` can attach to a new tap, or any user if there is no owner.
pub(super) fn create(vmm: u64, networks: &[NetworkSpec], owner: Option<u32>) -> Result<(), String> {
    for (nic, NetworkSpec { bridge, .. }) in networks.iter().enumerate() {
        let tap = name(vmm, nic);
        let index = if_nametoindex(&*tap)
            .or_else(|_| create_persistent(&tap, owner))
            .map_err(|cause| format!("cannot create the tap {tap} with /dev/net/tun: {cause}"))?;
        rtnetlink::join_bridge(index, PORT_ADDRESS, find_bridge(bridge)?)
            .map_err(|cause| format!("cannot add the tap {tap} to the bridge {bridge}: {cause}"))?;
    }
    Ok(())
}

/// Creates a tap that outlives its descriptor, and returns its interface index.
fn create_persistent(name: &str, owner: Option<u32>) -> io::Result<u32> {
    let _guard = SPAWN_LOCK.lock();
    let tap = Tap::create_named(Interface::new(name)?)?;
    if let Some(owner) = owner {
        tap.set_owner(owner)?;
    }
    // This comes last, so that a failure leaves no tap without its owner behind.
    tap.set_persistent(true)?;
    Ok(if_nametoindex(name)?)
}

/// Deletes all taps of `vmm`, if it has any.
pub(super) fn remove(vmm: u64) -> Result<(), String> {
    for tap in (0..).map(|nic| name(vmm, nic)) {
        let Ok(index) = if_nametoindex(&*tap) else { break };
        rtnetlink::delete_link(index)
            .map_err(|cause| format!("cannot delete the tap {tap}: {cause}"))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::{env, thread};

    use serde_json::Value;

    use super::*;

    /// Runs `test` as root of new user and network namespaces, in a second run of this binary.
    fn in_network_namespace(test: fn()) {
        const MARKER: &str = "BRICKVM_TEST_IN_NETNS";
        if env::var_os(MARKER).is_some() {
            return test();
        }
        let mut rerun = Command::new("unshare");
        rerun.arg("-rn").arg(env::current_exe().unwrap()).env(MARKER, "1");
        let output = rerun.args(["--exact", thread::current().name().unwrap()]).output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && report.contains("1 passed"), "{report}");
    }

    fn ip(arguments: &str) -> Vec<u8> {
        let output = Command::new("ip").args(arguments.split(' ')).output().unwrap();
        assert!(output.status.success(), "ip {arguments}: {output:?}");
        output.stdout
    }

    /// Returns the details of all taps, without their indexes and what the kernel updates lazily.
    fn taps() -> Vec<Value> {
        let mut links: Vec<Value> = serde_json::from_slice(&ip("-json -details link")).unwrap();
        links.retain(|link| link["linkinfo"]["info_kind"] == "tun");
        for link in &mut links {
            link["ifindex"].take();
            link["operstate"].take();
            link["flags"].as_array_mut().unwrap().retain(|flag| flag != "NO-CARRIER");
            link["linkinfo"]["info_slave_data"].take();
        }
        links
    }

    fn network(bridge: &str) -> NetworkSpec {
        NetworkSpec { bridge: bridge.parse().unwrap(), ..NetworkSpec::default() }
    }

    #[test]
    fn taps_are_what_iproute2_would_make_and_both_steps_can_be_repeated() {
        in_network_namespace(|| {
            ip("link add red up type bridge");
            ip("link add blue up type bridge");
            for (owner, option) in [(None, ""), (Some(0), " user 0")] {
                for (tap, bridge) in [("bvm1f-0", "red"), ("bvm1f-1", "blue")] {
                    ip(&format!("tuntap add dev {tap} mode tap{option}"));
                    ip(&format!("link set dev {tap} address fe:ff:ff:ff:ff:ff master {bridge} up"));
                }
                let expected = taps();
                assert_eq!(expected.len(), 2);
                remove(0x1f).unwrap();
                assert!(taps().is_empty());

                for _ in 0..2 {
                    create(0x1f, &[network("red"), network("blue")], owner).unwrap();
                    assert_eq!(taps(), expected);
                }
                for _ in 0..2 {
                    remove(0x1f).unwrap();
                    assert!(taps().is_empty());
                }
            }
        });
    }

    #[test]
    fn errors_name_the_step_and_its_cause() {
        in_network_namespace(|| {
            let error = |bridge, owner| create(1, &[network(bridge)], owner).unwrap_err();
            // The namespace maps no user but root.
            let unmapped = error("lo", Some(1));
            assert!(unmapped.starts_with("cannot create the tap bvm1-0"), "{unmapped}");
            assert!(unmapped.contains("Invalid argument") && taps().is_empty(), "{unmapped}");

            assert_eq!(error("absent", None), "this host has no bridge called absent");
            let no_bridge = error("lo", None);
            assert!(no_bridge.contains("to the bridge lo: Operation not supported"), "{no_bridge}");
        });
    }
}
