//! `brickvm pause`, `resume`, `snapshot` and `restore`, which are thin clients of a VMM's REST API.

use std::io::{self, Write};
use std::path::{self, PathBuf};

use anyhow::Result;
use clap::Args;
use rest::Client;
use serde_json::{Value, json};

use crate::overrides::OverrideOptions;
use crate::status;

fn set_state(vmm: &Client, state: &str) -> Result<()> {
    Ok(vmm.patch("/vm", json!({ "state": state }))?)
}

fn print_state(vmm: &Client) -> Result<()> {
    Ok(writeln!(io::stdout(), "the VM is {}", status::state(&vmm.get("/")?))?)
}

pub(crate) fn pause(vmm: &Client) -> Result<()> {
    set_state(vmm, "Paused").and_then(|()| print_state(vmm))
}

pub(crate) fn resume(vmm: &Client) -> Result<()> {
    set_state(vmm, "Resumed").and_then(|()| print_state(vmm))
}

#[derive(Args)]
struct SnapshotFiles {
    /// The file for the VM's configuration, vCPUs and devices
    state: PathBuf,
    /// The file for its RAM
    memory: PathBuf,
}

impl SnapshotFiles {
    /// Returns a snapshot request that names the two files. The paths are made absolute, because
    /// the VMM may have another working directory.
    fn body(&self) -> Result<Value> {
        let (state, memory) = (path::absolute(&self.state)?, path::absolute(&self.memory)?);
        let (state, memory) = (serde_json::to_value(state)?, serde_json::to_value(memory)?);
        Ok(json!({ "snapshot_path": state, "mem_file_path": memory }))
    }
}

#[derive(Args)]
pub(crate) struct Snapshot {
    #[command(flatten)]
    files: SnapshotFiles,
    /// Resume the VM afterwards. Once it writes to a disk, the snapshot no longer matches that disk
    #[arg(long)]
    resume: bool,
}

impl Snapshot {
    pub(crate) fn run(self, vmm: &Client) -> Result<()> {
        let body = self.files.body()?;
        let was_running = vmm.get::<Value>("/")?["state"] == "Running";
        if was_running {
            set_state(vmm, "Paused")?;
        }
        let saved = vmm.put("/snapshot/create", body);
        // A failure leaves the VM as it was.
        let should_resume = if saved.is_ok() { self.resume } else { was_running };
        let resumed = if should_resume { set_state(vmm, "Resumed") } else { Ok(()) };
        saved?;
        resumed.and_then(|()| print_state(vmm))
    }
}

#[derive(Args)]
pub(crate) struct Restore {
    #[command(flatten)]
    files: SnapshotFiles,
    /// Leave the VM paused
    #[arg(long)]
    paused: bool,
    #[command(flatten)]
    overrides: OverrideOptions,
}

impl Restore {
    pub(crate) fn run(self, vmm: &Client) -> Result<()> {
        let mut body = self.files.body()?;
        let overrides = self.overrides.overrides();
        body["resume_vm"] = json!(!self.paused);
        body["drive_overrides"] = json!(overrides.drives);
        body["network_overrides"] = json!(overrides.networks);
        body["vsock_override"] = json!(overrides.vsock.map(|path| json!({ "uds_path": path })));
        body["nvram_override"] = json!(overrides.variables);
        vmm.put("/snapshot/load", body)?;
        print_state(vmm)
    }
}
