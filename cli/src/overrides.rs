//! The `--override-*` options, which give a migrated or restored VM this host's disks, taps,
//! vsock path and UEFI variables.

use std::path::PathBuf;

use clap::Args;
use vmm::{DriveOverride, NetworkOverride, Overrides};

use crate::run::parse_location;

#[derive(Args, Default, PartialEq)]
pub(crate) struct OverrideOptions {
    /// The path that a disk of the arriving VM has here, as in disk0=/mnt/root.img
    #[arg(long, value_name = "ID=FILE|URL", value_parser = parse_disk)]
    override_disk: Vec<(String, PathBuf)>,
    /// The tap that a network card of the arriving VM uses here, as in net0=tap1
    #[arg(long, value_name = "ID=TAP", value_parser = parse_assignment)]
    override_net: Vec<(String, String)>,
    /// Where the arriving VM's vsock listens here
    #[arg(long, value_name = "PATH", value_parser = parse_location)]
    override_vsock: Option<PathBuf>,
    /// The file that keeps the arriving VM's UEFI variables here. It is made if it is missing
    #[arg(long, value_name = "FILE", value_parser = parse_location)]
    override_nvram: Option<PathBuf>,
}

/// Parses `ID=VALUE`, in which neither part may be empty.
fn parse_assignment(text: &str) -> Result<(String, String), String> {
    let parts = text.split_once('=').filter(|(id, value)| !id.is_empty() && !value.is_empty());
    parts.map(|(id, value)| (id.into(), value.into())).ok_or_else(|| {
        "write ID=VALUE; `brickvm run` gives the ids disk0, disk1, ... and net0, net1, ...".into()
    })
}

/// Parses `ID=FILE` or `ID=URL`.
fn parse_disk(text: &str) -> Result<(String, PathBuf), String> {
    parse_assignment(text).and_then(|(id, path)| Ok((id, parse_location(&path)?)))
}

impl OverrideOptions {
    pub(crate) fn overrides(&self) -> Overrides {
        let drive = |(drive_id, path_on_host)| DriveOverride { drive_id, path_on_host };
        let nic = |(iface_id, host_dev_name)| NetworkOverride { iface_id, host_dev_name };
        let mut overrides = Overrides::default();
        overrides.drives = self.override_disk.iter().cloned().map(drive).collect();
        overrides.networks = self.override_net.iter().cloned().map(nic).collect();
        overrides.vsock.clone_from(&self.override_vsock);
        overrides.variables.clone_from(&self.override_nvram);
        overrides
    }
}
