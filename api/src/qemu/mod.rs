//! QEMU's command line. An option or property that brickvm does not
//! support is rejected by name, never ignored.
//!
//! | Module | Job |
//! |---|---|
//! | `options` | Splits the command line into options and their values |
//! | `properties` | Parses an option's `key=value` list |
//! | `machine`, `firmware`, `storage`, `network`, `devices`, `pluggable` | Translate options into a VM's configuration |
//! | `drivers` | The table of devices and their properties |
//! | `inventory` | The client's names for devices and back ends, which QMP goes on using |
//! | `chardev`, `pty` | Parses and opens the host's end of the console and of QMP |
//! | `uri`, `error` | QEMU's socket addresses; the error type |

mod chardev;
mod devices;
mod drivers;
mod error;
mod firmware;
mod inventory;
mod machine;
mod network;
mod options;
mod pluggable;
mod properties;
mod pty;
mod storage;
#[cfg(test)]
mod tests;
pub(crate) mod uri;

use std::ffi::OsString;
use std::os::fd::RawFd;
use std::path::PathBuf;

use net::Endpoint;
use vmm::{Overrides, VmConfig};

pub use chardev::{Chardev, OpenChardev};
pub(crate) use devices::{MEMORY_BACKENDS, MEMORY_FILE, STATISTICS_OFF};
pub(crate) use drivers::Driver;
pub use error::ArgumentError;
use error::Result;
pub use inventory::Inventory;
pub(crate) use inventory::{MAX_BACKENDS, Peripheral, device_user, passed_name};
pub(crate) use machine::{GLOBALS, MACHINES};
pub(crate) use network::Netdev;
use options::Options;
pub(crate) use options::WITH_VALUES as OPTIONS_WITH_VALUES;
pub(crate) use pluggable::Pluggable;
pub(crate) use properties::Properties;
use uri::parse_uri;

use crate::PortForward;

/// How a VMM gets its VM.
#[derive(Debug, PartialEq)]
#[non_exhaustive]
pub enum Origin {
    /// The VMM boots the VM from `-kernel`, or with firmware.
    Boot,
    /// The VMM has no VM, and only answers questions (`-machine none`).
    None,
    /// The VMM listens at this address for an incoming migration.
    Incoming(Endpoint),
    /// The VMM waits for QMP's `migrate-incoming` (`-incoming defer`).
    Deferred,
}

/// A parsed QEMU command line.
#[derive(Debug)]
#[non_exhaustive]
pub struct CommandLine {
    /// The VM's configuration.
    pub config: VmConfig,
    /// Whether the VM is booted, or arrives by migration.
    pub origin: Origin,
    /// Whether the VM starts paused, and waits for QMP's `cont` (`-S`).
    pub paused: bool,
    /// Whether a guest that shuts down is only paused (`-no-shutdown`).
    pub pauses_on_shutdown: bool,
    /// The names of the VM's devices and back ends.
    pub inventory: Inventory,
    /// The forwarded ports of each user network.
    pub user_networks: Vec<Vec<PortForward>>,
    /// The inherited descriptors of `-add-fd`, each with the number of its set.
    descriptors: Vec<(RawFd, u32)>,
    /// The VM's name (`-name`).
    pub name: Option<String>,
    /// The host's end of the serial console.
    pub serial: Chardev,
    /// The chardevs on which QMP is served.
    pub monitors: Vec<Chardev>,
    /// Whether the process goes into the background once it is ready.
    pub daemonize: bool,
    /// The file to write the process id to (`-pidfile`).
    pub pidfile: Option<PathBuf>,
    /// brickvm's own `--api-sock`.
    pub api_socket: Option<PathBuf>,
    /// brickvm's own `--insecure`.
    pub insecure: bool,
    /// brickvm's own options for TLS and the sandbox, unparsed, each as `--NAME` or `--NAME=VALUE`.
    pub security_options: Vec<String>,
}

/// Parses an `-add-fd`, and returns its descriptor and its set.
fn parse_add_fd(mut properties: Properties) -> Result<(RawFd, u32)> {
    let given = properties.take_parsed("fd")?.zip(properties.take_parsed("set")?);
    let given = given.ok_or_else(|| properties.error("write fd=N,set=N"))?;
    properties.take("opaque");
    properties.finish().map(|()| given)
}

impl CommandLine {
    /// Parses the arguments after the program's name. Fails on anything that is invalid,
    /// unsupported, or declared and never used.
    pub fn parse(words: impl IntoIterator<Item = OsString>) -> Result<Self> {
        let mut options = Options::parse(words)?;
        let mut chardevs = chardev::parse_chardevs(&mut options)?;
        let (mut config, machine) = machine::configure(&mut options)?;
        let devices::Devices { inventory, serial, user_networks } =
            devices::add(&mut options, &mut chardevs, &mut config, &machine)?;
        let origin = match options.take_last("incoming").as_deref() {
            _ if machine.is_none => Origin::None,
            None => firmware::apply_default(&mut config).map(|()| Origin::Boot)?,
            Some("defer") => Origin::Deferred,
            Some(uri) => Origin::Incoming(
                parse_uri(uri).map_err(|cause| ArgumentError(format!("-incoming {cause}")))?,
            ),
        };
        let line = Self {
            config,
            origin,
            paused: options.take_flag("S"),
            pauses_on_shutdown: options.take_flag("no-shutdown"),
            inventory,
            user_networks,
            descriptors: options
                .take_lists("add-fd", "")?
                .into_iter()
                .map(parse_add_fd)
                .collect::<Result<_>>()?,
            name: machine::name(&mut options)?,
            serial: chardev::serial(&mut options, &mut chardevs, serial)?,
            monitors: chardev::monitors(&mut options, &mut chardevs)?,
            daemonize: options.take_flag("daemonize"),
            pidfile: options.take_last("pidfile").map(PathBuf::from),
            api_socket: options.take_last("api-sock").map(PathBuf::from),
            insecure: options.take_flag("insecure"),
            security_options: Vec::from_iter(
                options
                    .take(&["tls", "seccomp", "allow", "allow-read"])
                    .into_iter()
                    .map(|(option, value)| format!("--{option}={value}"))
                    .chain(options.take_flag("no-landlock").then(|| "--no-landlock".into())),
            ),
        };
        let unused = line.inventory.nodes.first_unused().or(line.inventory.netdevs.first_unused());
        let unused = unused.or(line.inventory.memory_files.first_unused());
        if let Some(id) = unused.filter(|_| line.monitors.is_empty()) {
            return Err(ArgumentError(format!(
                "{id:?} is not used by any device, and without QMP none can be plugged"
            )));
        }
        let on_stdio = line
            .monitors
            .iter()
            .chain([&line.serial])
            .filter(|chardev| **chardev == Chardev::Stdio);
        match (on_stdio.count(), chardevs.into_keys().next()) {
            (2.., _) => {
                Err(ArgumentError("stdio can serve only one of the console and QMP".into()))
            }
            (1, _) if line.daemonize => {
                Err(ArgumentError("-daemonize cannot be used with stdio or -nographic".into()))
            }
            (_, Some(id)) => Err(ArgumentError(format!("-chardev {id:?} is not used by anything"))),
            _ => Ok(line),
        }
    }

    /// Takes over the inherited descriptors that the command line names, and checks its disks' backing
    /// files. Call it once, before any other program is started.
    pub fn claim_resources(&self) -> Result<()> {
        let take = |number: RawFd| {
            confine::take_inherited(number).map_err(|cause| ArgumentError(cause.to_string()))
        };
        let take_named = |name: &String| {
            take(
                name.parse()
                    .map_err(|_| ArgumentError(format!("-netdev: {name:?} is no descriptor")))?,
            )
        };
        for &(number, set) in &self.descriptors {
            confine::register_passed(&inventory::fdset_name(set), take(number)?);
        }
        for netdev in self.inventory.netdevs.values() {
            netdev.spare_descriptors.iter().try_for_each(|name| take_named(name).map(drop))?;
            for name in &netdev.descriptors {
                confine::register_passed(netdev.nic.tap.as_ref(), take_named(name)?);
            }
        }
        self.inventory.nodes.values().try_for_each(storage::Node::check_backing_files)
    }

    /// Returns what this command line changes in an incoming VM, such as its disks' paths and its
    /// taps, and the vCPUs and RAM that the VM must have.
    pub fn overrides(&self) -> Overrides {
        let config = &self.config;
        let drives = config.drives.iter().map(|drive| vmm::DriveOverride {
            drive_id: drive.id.clone(),
            path_on_host: drive.path.clone(),
        });
        let nics = config.networks.iter().map(|nic| vmm::NetworkOverride {
            iface_id: nic.id.clone(),
            host_dev_name: nic.tap.clone(),
        });
        let mut overrides = Overrides::default();
        overrides.drives = drives.collect();
        overrides.networks = nics.collect();
        overrides.cache_mib = config.remote_memory.as_ref().map(|remote| remote.cache_mib);
        overrides.variables =
            config.firmware.as_ref().and_then(|firmware| firmware.variables.clone());
        overrides.paused = self.paused;
        overrides.expected = Some((config.vcpus, config.memory_mib));
        overrides
    }
}
