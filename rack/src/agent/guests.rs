//! Knows the NICs of a host's guests: serves them DHCP on managed networks, and learns their addresses.
//!
//! The addresses are read from the ARP and neighbour discovery messages that reach the host. Those are
//! mostly broadcasts, so the guests' other traffic pays nothing for it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::libc::{BPF_ABS, BPF_B, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, ETH_P_ARP, ETH_P_IPV6};
use parking_lot::Mutex;
use socket2::{Domain, SockFilter, Socket, Type};
use vm_types::MacAddress;

use super::dhcp::{self, Binding};
use crate::messages::DesiredState;
use crate::{Name, NetworkSpec};

/// An address is forgotten if the guest has used others for this long, and not that one.
const ADDRESS_LIFETIME: Duration = Duration::from_secs(600);
const MAX_ADDRESSES: usize = 8;

// Offsets in an Ethernet frame.
const SOURCE_MAC: usize = 6;
const ETHER_TYPE: usize = 12;
const ARP_SENDER: usize = 28;
const IPV6_NEXT_HEADER: usize = 20;
const IPV6_SOURCE: usize = 22;
const ICMPV6_TYPE: usize = 54;
const ICMPV6_TARGET: usize = 62;
const IPPROTO_ICMPV6: u8 = 58;
const NEIGHBOUR_SOLICITATION: u8 = 135;
const NEIGHBOUR_ADVERTISEMENT: u8 = 136;

type Mac = [u8; 6];

#[derive(Default)]
struct Nic {
    /// What DHCP offers the NIC, and on which bridge.
    binding: Option<(Name, Binding)>,
    /// The addresses that the guest has used, each with the last time, the latest first.
    seen: Vec<(IpAddr, Instant)>,
}

/// The NICs of the VMs that a host runs or is receiving.
#[derive(Default)]
pub(super) struct Guests {
    nics: Arc<Mutex<BTreeMap<Mac, Nic>>>,
    /// The bridges for which a DHCP server has been started.
    served: BTreeSet<Name>,
}

fn mac_of(nic: &NetworkSpec) -> Option<Mac> {
    nic.mac.as_ref()?.parse().ok().map(MacAddress::octets)
}

/// Returns the sender of an Ethernet `frame` and the address that it claims, unless that is only link-local.
pub(crate) fn claimed_address(frame: &[u8]) -> Option<(Mac, IpAddr)> {
    let ipv6_at = |offset| Some(Ipv6Addr::from(*frame.get(offset..)?.first_chunk::<16>()?));
    let address = match i32::from(u16::from_be_bytes(*frame.get(ETHER_TYPE..)?.first_chunk()?)) {
        ETH_P_ARP => Ipv4Addr::from(*frame.get(ARP_SENDER..)?.first_chunk::<4>()?).into(),
        ETH_P_IPV6 if *frame.get(IPV6_NEXT_HEADER)? == IPPROTO_ICMPV6 => {
            let own = match (*frame.get(ICMPV6_TYPE)?, ipv6_at(IPV6_SOURCE)?) {
                // Duplicate address detection asks for an address that its sender is about to use.
                (NEIGHBOUR_SOLICITATION, Ipv6Addr::UNSPECIFIED) | (NEIGHBOUR_ADVERTISEMENT, _) => {
                    ipv6_at(ICMPV6_TARGET)?
                }
                (_, source) => source,
            };
            IpAddr::V6(Some(own).filter(|own| !own.is_unicast_link_local())?)
        }
        _ => return None,
    };
    Some((*frame[SOURCE_MAC..].first_chunk()?, address)).filter(|_| !address.is_unspecified())
}

/// Opens a socket for the frames of `ether_type` on all links. Of IPv6 it gets only ICMPv6.
fn open_packet_socket(ether_type: i32) -> io::Result<Socket> {
    let short = |number: u32| u16::try_from(number).expect("it has 16 bits");
    let protocol = i32::from(short(ether_type.cast_unsigned()).to_be());
    let socket = Socket::new(Domain::PACKET, Type::RAW, Some(protocol.into()))?;
    if ether_type == ETH_P_IPV6 {
        socket.attach_filter(&[
            SockFilter::new(
                short(BPF_LD | BPF_B | BPF_ABS),
                0,
                0,
                IPV6_NEXT_HEADER.try_into().expect("it is small"),
            ),
            SockFilter::new(short(BPF_JMP | BPF_JEQ | BPF_K), 0, 1, IPPROTO_ICMPV6.into()),
            SockFilter::new(short(BPF_RET | BPF_K), 0, 0, u32::MAX),
            SockFilter::new(short(BPF_RET | BPF_K), 0, 0, 0),
        ])?;
    }
    Ok(socket)
}

impl Guests {
    /// Starts the threads that learn addresses. That needs `CAP_NET_RAW`.
    pub(super) fn watch(&self) -> io::Result<()> {
        for ether_type in [ETH_P_ARP, ETH_P_IPV6] {
            let (mut socket, nics, mut frame) =
                (open_packet_socket(ether_type)?, self.nics.clone(), [0; 128]);
            let watch = move || {
                while let Ok(size) = socket.read(&mut frame) {
                    let Some((mac, address)) = claimed_address(&frame[..size]) else { continue };
                    if let Some(Nic { seen, .. }) = nics.lock().get_mut(&mac) {
                        seen.retain(|(old, time)| {
                            *old != address && time.elapsed() < ADDRESS_LIFETIME
                        });
                        seen.insert(0, (address, Instant::now()));
                        seen.truncate(MAX_ADDRESSES);
                    }
                }
            };
            crate::os::spawn("addresses", watch).map_err(io::Error::other)?;
        }
        Ok(())
    }

    /// Makes the NICs those of `desired`, and serves DHCP on the bridges that need it.
    pub(super) fn apply(&mut self, desired: &DesiredState) {
        let mut nics = self.nics.lock();
        let mut known = std::mem::take(&mut *nics);
        for nic in desired.vmms.values().flat_map(|vmm| &vmm.spec.networks) {
            let Some(mac) = mac_of(nic) else { continue };
            let binding = nic.address.zip(desired.networks.get(&nic.bridge));
            nics.entry(mac).or_insert_with(|| known.remove(&mac).unwrap_or_default()).binding =
                binding.map(|(address, network)| {
                    (nic.bridge.clone(), Binding { address, network: *network })
                });
        }
        for bridge in desired.networks.keys().filter(|bridge| self.served.insert((*bridge).clone()))
        {
            let (nics, own) = (self.nics.clone(), bridge.clone());
            let find = move |mac| {
                nics.lock()
                    .get(&mac)?
                    .binding
                    .clone()
                    .filter(|(bridge, _)| *bridge == own)
                    .map(|(_, binding)| binding)
            };
            if let Err(cause) = dhcp::serve(bridge, find) {
                log::warn!("cannot serve DHCP on {bridge}: {cause}");
            }
        }
    }

    /// Returns the addresses that have been seen on each of `nics`, in ascending order.
    pub(super) fn addresses(&self, nics: &[NetworkSpec]) -> Vec<Vec<IpAddr>> {
        let known = self.nics.lock();
        let of = |nic| {
            let seen =
                mac_of(nic).and_then(|mac| known.get(&mac)).into_iter().flat_map(|nic| &nic.seen);
            Vec::from_iter(BTreeSet::from_iter(seen.map(|(address, _)| *address)))
        };
        nics.iter().map(of).collect()
    }
}
