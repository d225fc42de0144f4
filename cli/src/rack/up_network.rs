//! The network of `brickvm rack up`: a bridge on which this machine has an address.
//!
//! A user who may not create a bridge gets a network namespace for the whole rack. Only the API is
//! forwarded into it.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{self as unix, UnixListener};
use std::path::Path;
use std::thread;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use rack::{Client, HostBridge, Name, Network, ProjectView};

const PREFIX_LENGTH: u8 = 24;
/// The file in the state folder that has the network's number, so that VMs keep their addresses.
const NUMBER_FILE: &str = "network";

/// The bridge `brickvmN`, with the subnet 10.77.N.0/24.
pub(super) struct LocalNetwork {
    number: u8,
    is_in_own_namespace: bool,
    _bridge: HostBridge,
    /// An abstract socket, which keeps other racks from the number until this process ends.
    _claim: UnixListener,
}

fn bridge_name(number: u8) -> String {
    format!("brickvm{number}")
}

fn address(number: u8, host: u8) -> Ipv4Addr {
    Ipv4Addr::new(10, 77, number, host)
}

/// Returns whether another of this machine's interfaces is on a subnet that overlaps that of `number`.
fn is_in_use(number: u8) -> io::Result<bool> {
    Ok(nix::ifaddrs::getifaddrs()?.any(|interface| {
        let [own, mask] = [interface.address, interface.netmask]
            .map(|address| Some(address?.as_sockaddr_in()?.ip().to_bits()));
        interface.interface_name != bridge_name(number)
            && own.zip(mask).is_some_and(|(own, mask)| {
                (own ^ address(number, 0).to_bits()) & mask & u32::MAX << (32 - PREFIX_LENGTH) == 0
            })
    }))
}

/// Moves this process, which must have one thread, into new namespaces in which it is root.
fn enter_own_namespace() -> io::Result<()> {
    let own = fs::metadata("/proc/self")?;
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("0 {} 1", own.uid()))?;
    fs::write("/proc/self/gid_map", format!("0 {} 1", own.gid()))?;
    rack::raise_loopback()
}

/// Relays each connection to `outside` to the same address in this process's namespace.
fn forward(outside: TcpListener) -> io::Result<()> {
    let inside = outside.local_addr()?;
    let relay = move |client: TcpStream| {
        let server = TcpStream::connect(inside)?;
        [&client, &server].iter().try_for_each(|stream| stream.set_nodelay(true))?;
        for (mut from, mut to) in [(client.try_clone()?, server.try_clone()?), (server, client)] {
            thread::Builder::new().name("forward".into()).spawn(move || {
                let _ = io::copy(&mut from, &mut to);
                to.shutdown(Shutdown::Both)
            })?;
        }
        io::Result::Ok(())
    };
    let accept = move || outside.incoming().for_each(|client| _ = client.and_then(relay));
    thread::Builder::new().name("forward".into()).spawn(accept).map(drop)
}

impl LocalNetwork {
    /// Creates the network of the rack in `folder`. If that takes a namespace, `listen` is forwarded
    /// into it, and gets its port if it has none. Call it before any thread is started.
    pub(super) fn create(folder: &Path, listen: &mut SocketAddr) -> Result<Self> {
        let file = folder.join(NUMBER_FILE);
        let stored = fs::read_to_string(&file).ok().and_then(|text| text.trim().parse().ok());
        let network = match Self::claim(stored, false) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                let outside = TcpListener::bind(*listen)
                    .with_context(|| format!("cannot listen on {listen}"))?;
                *listen = outside.local_addr()?;
                enter_own_namespace()
                    .and_then(|()| forward(outside))
                    .and_then(|()| Self::claim(stored, true))
            }
            other => other,
        };
        let network =
            network.context("cannot create the VMs' network, which --no-network leaves out")?;
        fs::write(&file, network.number.to_string())
            .with_context(|| format!("cannot write {file:?}"))?;
        Ok(network)
    }

    /// Creates the bridge with the `stored` number, or else with the first that is free.
    fn claim(stored: Option<u8>, is_in_own_namespace: bool) -> io::Result<Self> {
        for number in stored.unwrap_or(0)..=stored.unwrap_or(u8::MAX) {
            let name = bridge_name(number);
            let claim = UnixListener::bind_addr(&unix::SocketAddr::from_abstract_name(&name)?);
            if let (Ok(claim), false) = (claim, is_in_use(number)?) {
                let bridge = HostBridge::create(&name, address(number, 1), PREFIX_LENGTH)?;
                return Ok(Self { number, is_in_own_namespace, _bridge: bridge, _claim: claim });
            }
        }
        Err(io::Error::other(
            "its subnet in 10.77.0.0/16 is in use, perhaps because this rack runs already",
        ))
    }

    pub(super) fn bridge(&self) -> Name {
        bridge_name(self.number).parse().expect("it is a name")
    }

    /// Makes this the rack's default network, and opens it to the default project.
    pub(super) fn register(&self, admin: &Client) -> Result<()> {
        let [gateway, first, last] = [1, 2, 254].map(|host| address(self.number, host));
        let mut network = Network::new(first, last, PREFIX_LENGTH);
        (network.gateway, network.default) = (Some(gateway), true);
        admin.put::<()>(&format!("/v1/networks/{}", self.bridge()), network)?;
        let projects = admin.get::<Vec<ProjectView>>("/v1/projects")?.into_iter();
        for ProjectView { name, mut limits, .. } in projects {
            if name == Name::default() && !limits.bridges.contains(&self.bridge()) {
                limits.bridges.push(self.bridge());
                admin.put::<()>(&format!("/v1/projects/{name}"), limits)?;
            }
        }
        Ok(())
    }

    /// Tells the user how to reach the VMs.
    pub(super) fn describe(&self) -> String {
        let subnet = format!("VMs get addresses in {}/{PREFIX_LENGTH}", address(self.number, 0));
        if !self.is_in_own_namespace {
            return format!("{subnet}, which this machine reaches through {}.", self.bridge());
        }
        format!(
            "{subnet}. To reach them, start a shell with `nsenter -U -n --preserve-credentials -t {}`.",
            std::process::id()
        )
    }
}
