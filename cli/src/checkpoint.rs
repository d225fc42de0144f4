//! `brickvm checkpoint`, which takes checkpoints through a VMM's REST API, and works on their files.

use std::io::{self, Write};
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use net::Endpoint;
use remote_mem::LeaseSettings;
use rest::Client;
use serde_json::json;
use text::{table, units};
use vmm::{CheckpointFile, CheckpointSummary, ScheduleReport, Settings};

use crate::certificates::TlsOption;

#[derive(Args)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Take a checkpoint of the VM at --api-sock, which goes on running
    Create {
        /// The file that is to name the checkpoint's bricks, and to hold its secret
        file: PathBuf,
        #[command(flatten)]
        vmm: Socket,
    },
    /// Take one checkpoint after another, so that the VM at --api-sock can be taken over. With no FILE, show the schedule
    Schedule {
        /// The file that always leads to the newest checkpoint
        file: Option<PathBuf>,
        /// The longest time between two checkpoints
        #[arg(long, value_name = "TIME", default_value = "1s", requires = "file", value_parser = parse_interval)]
        every: u32,
        /// Send the guest's packets at once, although a take-over may then lose the state that sent them
        #[arg(long, requires = "file")]
        no_hold: bool,
        /// End the schedule. Its last checkpoint stays
        #[arg(long, conflicts_with = "file")]
        stop: bool,
        #[command(flatten)]
        vmm: Socket,
    },
    /// List the checkpoints that a brick has a part of
    List {
        /// The brick's URL
        url: Endpoint,
        #[command(flatten)]
        connection: Connection,
    },
    /// Show a checkpoint's VM, its age, and its bricks
    Show {
        #[command(flatten)]
        target: Target,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Free a checkpoint, and remove its file and its disks. Its clones run on
    Delete(Target),
    /// Give a checkpoint its replicas again, or move it to other bricks
    Repair {
        #[command(flatten)]
        target: Target,
        /// A brick that the checkpoint should be on. It leaves all others [default: its VM's bricks]
        #[arg(long, value_name = "URL")]
        brick: Vec<Endpoint>,
    },
    /// Write a checkpoint into a new folder, as a snapshot with its disks, which needs no brick
    Export {
        #[command(flatten)]
        target: Target,
        /// The folder to create
        folder: PathBuf,
    },
}

#[derive(Args)]
pub(crate) struct Socket {
    /// The VMM's REST socket
    #[arg(long, value_name = "PATH")]
    pub(crate) api_sock: Option<PathBuf>,
}

/// How to reach bricks.
#[derive(Args)]
pub(crate) struct Connection {
    /// Give up on a silent brick after this time
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = units::parse_timeout)]
    timeout: Duration,
    #[command(flatten)]
    tls: TlsOption,
}

impl Connection {
    pub(crate) fn lease_settings(&self) -> Result<LeaseSettings> {
        let mut settings = LeaseSettings::default();
        (settings.timeout, settings.tls) = (self.timeout, self.tls.load()?);
        Ok(settings)
    }
}

/// A checkpoint's file.
#[derive(Args)]
struct Target {
    /// The checkpoint's file
    file: PathBuf,
    #[command(flatten)]
    connection: Connection,
}

impl Target {
    fn open(&self) -> Result<CheckpointFile> {
        let mut settings = Settings::default();
        settings.id = "repaired".into();
        settings.timeout = self.connection.timeout;
        settings.tls = self.connection.tls.load()?;
        Ok(CheckpointFile::open(&self.file, &settings)?)
    }
}

/// Parses `--every` into milliseconds.
fn parse_interval(text: &str) -> Result<u32, String> {
    let milliseconds = u32::try_from(units::parse_duration(text)?.as_millis()).ok();
    let is_in_range = |milliseconds: &u32| (1..=86_400_000).contains(milliseconds);
    milliseconds.filter(is_in_range).ok_or("it must be from 1ms to 24h".into())
}

/// Returns `file` as the VMM needs it, which may have another working directory.
fn absolute(file: &Path) -> Result<serde_json::Value> {
    serde_json::to_value(path::absolute(file)?).context("cannot send the file's path")
}

fn format_age(age: Duration) -> String {
    humantime::format_duration(Duration::from_secs(age.as_secs())).to_string()
}

impl Arguments {
    /// Runs the command. `client` connects to the VMM at the socket that the command names, if any.
    pub(crate) fn run(self, client: impl Fn(Option<PathBuf>) -> Client) -> Result<()> {
        let mut out = io::stdout();
        match self.command {
            Command::Create { file, vmm } => {
                client(vmm.api_sock)
                    .put("/checkpoint/create", json!({ "path": absolute(&file)? }))?;
                writeln!(out, "the checkpoint is complete: {}", file.display())?;
            }
            Command::Schedule { stop: true, vmm, .. } => {
                client(vmm.api_sock).delete("/checkpoint/schedule")?;
                writeln!(out, "the schedule has ended, and its last checkpoint stays")?;
            }
            Command::Schedule { file, every, no_hold, vmm, .. } => {
                let vmm = client(vmm.api_sock);
                if let Some(file) = file {
                    let body = json!({ "path": absolute(&file)?, "interval_ms": every, "hold_output": !no_hold });
                    vmm.put("/checkpoint/schedule", body)?;
                }
                writeln!(out, "{}", describe_schedule(&vmm.get("/checkpoint/schedule")?))?;
            }
            Command::List { url, connection: Connection { timeout, tls } } => {
                print_list(
                    &remote_mem::BrickClient::new(url, timeout).with_tls(tls.load()?).status()?,
                )?;
            }
            Command::Show { target, json: true } => {
                writeln!(out, "{:#}", to_json(&target.open()?.summary()?))?
            }
            Command::Show { target, json: false } => print_summary(&target.open()?.summary()?)?,
            Command::Delete(target) => {
                target
                    .open()?
                    .delete()
                    .context("the checkpoint is not all deleted yet, so repeat this")?;
                writeln!(out, "deleted {}", target.file.display())?;
            }
            Command::Repair { target, brick } => {
                target.open()?.repair(&brick)?;
                print_summary(&target.open()?.summary()?)?;
            }
            Command::Export { target, folder } => {
                target.open()?.export(&folder)?;
                let [state, memory] = ["state", "memory"].map(|name| folder.join(name));
                writeln!(
                    out,
                    "load it with `brickvm restore --api-sock SOCKET {} {}`",
                    state.display(),
                    memory.display()
                )?;
            }
        }
        Ok(())
    }
}

/// Describes a schedule in one line.
pub(crate) fn describe_schedule(report: &ScheduleReport) -> String {
    let ScheduleReport { settings, checkpoints, pause_ms, duration_ms, .. } = report;
    let interval = humantime::format_duration(Duration::from_millis(settings.interval_ms.into()));
    let packets = if settings.hold_output { "held" } else { "not held" };
    let state = match &report.error {
        Some(cause) => format!("the last has failed: {cause}"),
        None => format!(
            "{checkpoints} so far, the last in {duration_ms:.1} ms with a pause of {pause_ms:.1} ms"
        ),
    };
    format!("to {} every {interval}, with packets {packets}; {state}", settings.path.display())
}

/// Prints the checkpoints in a brick's `status`.
pub(crate) fn print_list(status: &remote_mem::BrickStatus) -> Result<()> {
    writeln!(
        io::stdout(),
        "checkpoints and their clones share {}",
        table::format_mib(status.sealed_bytes)
    )?;
    let rows = status.checkpoints.iter().map(|checkpoint| {
        let age = format_age(Duration::from_secs(checkpoint.age_s));
        [checkpoint.id.to_string(), checkpoint.name.clone(), checkpoint.segments.to_string(), age]
    });
    table::print(&["CHECKPOINT", "OF", "SEGMENTS", "AGE"], rows)
}

fn to_json(summary: &CheckpointSummary) -> serde_json::Value {
    let bricks = summary.placement.iter();
    let bricks = bricks
        .map(|brick| json!({ "url": brick.url, "segments": brick.segments, "error": brick.error }));
    let disks = summary
        .disks
        .iter()
        .map(|(id, path)| json!({ "drive_id": id, "path": path.to_string_lossy() }));
    json!({
        "id": summary.id.to_string(),
        "taken": humantime::format_rfc3339_millis(summary.taken).to_string(),
        "vcpus": summary.config.vcpus,
        "memory_mib": summary.memory_mib,
        "stored_bytes": summary.stored_bytes,
        "replicas": summary.replicas,
        "fewest_replicas": summary.fewest_replicas,
        "bricks": Vec::from_iter(bricks),
        "disks": Vec::from_iter(disks),
        "schedule": summary.schedule,
    })
}

fn print_summary(summary: &CheckpointSummary) -> Result<()> {
    let CheckpointSummary { id, taken, config, memory_mib, replicas, fewest_replicas, .. } =
        summary;
    let mut out = io::stdout();
    let age = format_age(taken.elapsed().unwrap_or_default());
    writeln!(out, "checkpoint  {id}")?;
    writeln!(out, "taken       {}, {age} ago", humantime::format_rfc3339_seconds(*taken))?;
    writeln!(out, "vCPUs       {}", config.vcpus)?;
    writeln!(
        out,
        "memory      {memory_mib} MiB, of which {} are stored",
        table::format_mib(summary.stored_bytes)
    )?;
    let advice = if fewest_replicas < replicas {
        "; its VM rebuilds them while it runs, or else run `brickvm checkpoint repair`"
    } else {
        ""
    };
    writeln!(out, "replicas    {fewest_replicas} of {replicas}{advice}")?;
    for (id, path) in &summary.disks {
        let has_folder = path.parent().is_some_and(Path::exists);
        let trouble = if has_folder { "" } else { ", whose folder is missing" };
        writeln!(out, "drive       {id}: {}{trouble}", path.display())?;
    }
    let rows = summary.placement.iter().map(|brick| {
        [
            brick.url.to_string(),
            brick.segments.to_string(),
            brick.error.clone().unwrap_or("healthy".into()),
        ]
    });
    table::print(&["BRICK", "SEGMENTS", "STATE"], rows)
}
