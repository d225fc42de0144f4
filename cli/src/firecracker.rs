//! `brickvm` with no command: a VMM that takes Firecracker's arguments. It is idle until REST, a
//! configuration file or a migration gives it a VM.

use std::env;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use api::Logger;
use clap::Args;
use net::Endpoint;
use nix::time::{ClockId, clock_gettime};

use crate::file_allowlist::FileAllowlist;
use crate::launcher::VmmOptions;
use crate::overrides::OverrideOptions;
use crate::private_brick;
use crate::remote_memory::RemoteMemoryOptions;
use crate::security::Seccomp;

/// Firecracker's default socket path, which its jailer relies on.
const DEFAULT_SOCKET: &str = "/run/firecracker.socket";
/// The release of Firecracker whose API brickvm serves.
const FIRECRACKER_VERSION: &str = "1.14.0";
/// The metadata is part of a migration's state, which must stay small.
const MAX_METADATA_SIZE: usize = 1 << 20;

/// Returns whether the process was started as `firecracker* --version`.
pub(crate) fn is_asked_for_version() -> bool {
    let [name, option] = &Vec::from_iter(env::args_os().map(PathBuf::from))[..] else {
        return false;
    };
    option == Path::new("--version")
        && name.file_name().is_some_and(|name| name.to_string_lossy().starts_with("firecracker"))
}

/// Prints a first line from which Kata Containers can tell that the API is recent enough.
pub(crate) fn print_version() -> Result<ExitCode> {
    writeln!(
        io::stdout(),
        "Firecracker v{FIRECRACKER_VERSION}\nbrickvm {}",
        env!("CARGO_PKG_VERSION")
    )?;
    Ok(ExitCode::SUCCESS)
}

fn read_metadata(path: &Path) -> Result<serde_json::Value> {
    let read = || {
        rest::parse_json(&crate::run::read_at_most(path, MAX_METADATA_SIZE)?)
            .map_err(|cause| anyhow!(cause))
    };
    read().with_context(|| format!("cannot use the metadata in {path:?}"))
}

#[derive(Args, Default, PartialEq)]
pub(crate) struct FirecrackerOptions {
    /// Listen for a migration at once
    #[arg(long, value_name = "URL", conflicts_with = "config_file")]
    incoming: Option<Endpoint>,
    #[command(flatten)]
    overrides: OverrideOptions,
    /// Start user networking, for a VM that has it and is migrated or loaded into this VMM
    #[arg(long, value_parser = ["user"])]
    net: Vec<String>,
    /// Start the VM that this JSON file describes, as GET /vm/config would
    #[arg(long, value_name = "FILE")]
    config_file: Option<PathBuf>,
    /// Do not serve the REST API
    #[arg(long, requires = "config_file")]
    no_api: bool,
    /// Put virtio devices on PCI, as they are unless the kernel's command line says pci=off
    #[arg(long)]
    enable_pci: bool,
    /// Put virtio devices on MMIO, for kernels that lack PCI [variable: BRICKVM_MMIO=1]
    #[arg(long, conflicts_with = "enable_pci")]
    mmio: bool,
    #[command(flatten)]
    vmm: VmmOptions,
    #[command(flatten)]
    remote_memory: RemoteMemoryOptions,
    #[command(flatten)]
    compatibility: CompatibilityOptions,
    #[command(flatten)]
    _unsupported: UnsupportedOptions,
}

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Firecracker's other options")]
struct CompatibilityOptions {
    /// Log to this file or named pipe
    #[arg(long, value_name = "FILE")]
    log_path: Option<PathBuf>,
    /// The log level: Off, Error, Warning, Info, Debug or Trace
    #[arg(long)]
    level: Option<String>,
    /// Log only modules whose paths start with this
    #[arg(long, value_name = "PATH")]
    module: Option<String>,
    /// Show the level in each line of the log
    #[arg(long)]
    show_level: bool,
    /// Show the source file and line in each line of the log
    #[arg(long)]
    show_log_origin: bool,
    /// Write metrics to this file or named pipe
    #[arg(long, value_name = "FILE")]
    metrics_path: Option<PathBuf>,
    /// The largest body of a request [default: 51200]
    #[arg(long, value_name = "BYTES")]
    http_api_max_payload_size: Option<usize>,
    /// A JSON file with the first contents of the metadata service
    #[arg(long, value_name = "FILE")]
    metadata: Option<PathBuf>,
    /// The largest contents of the metadata service, up to 1048576 [default: the largest body]
    #[arg(long, value_name = "BYTES")]
    mmds_size_limit: Option<usize>,
    /// The same as --seccomp off
    #[arg(long, conflicts_with = "seccomp")]
    no_seccomp: bool,
    /// When the jailer started, on the monotonic clock
    #[arg(long, value_name = "US")]
    start_time_us: Option<u64>,
    /// This process's CPU time when the jailer started
    #[arg(long, value_name = "US")]
    start_time_cpu_us: Option<u64>,
    /// The CPU time that the jailer's parent process used
    #[arg(long, value_name = "US")]
    parent_cpu_time_us: Option<u64>,
}

/// Firecracker's options for features that brickvm lacks. They exist only to be rejected by name.
#[derive(Args, Default, PartialEq)]
struct UnsupportedOptions {
    #[arg(long = "seccomp-filter", hide = true, value_parser = reject)]
    _seccomp_filter: Option<String>,
    #[arg(long = "describe-snapshot", hide = true, value_parser = reject)]
    _describe_snapshot: Option<String>,
    #[arg(long = "boot-timer", hide = true, num_args = 0, default_missing_value = "on", value_parser = reject)]
    _boot_timer: Option<String>,
    #[arg(long = "snapshot-version", hide = true, num_args = 0, default_missing_value = "on", value_parser = reject)]
    _snapshot_version: Option<String>,
}

fn reject(_: &str) -> Result<String, &'static str> {
    Err("this option is not supported by brickvm")
}

impl CompatibilityOptions {
    fn logger(&self) -> Logger {
        let mut logger = Logger::default();
        logger.log_path = self.log_path.clone();
        logger.level = self.level.clone();
        logger.module = self.module.clone();
        logger.show_level = self.show_level.then_some(true);
        logger.show_log_origin = self.show_log_origin.then_some(true);
        logger
    }

    /// Records, for the metrics, how long start-up has taken since the times that the jailer
    /// passed.
    fn record_startup(&self) {
        let since = |clock, start: Option<u64>| {
            let now = u64::try_from(Duration::from(clock_gettime(clock).ok()?).as_micros()).ok()?;
            Some(now.saturating_sub(start?))
        };
        let on_cpu = since(ClockId::CLOCK_PROCESS_CPUTIME_ID, self.start_time_cpu_us);
        let on_cpu = on_cpu.map(|own| own.saturating_add(self.parent_cpu_time_us.unwrap_or(0)));
        api::record_startup_us(since(ClockId::CLOCK_MONOTONIC, self.start_time_us), on_cpu);
    }
}

impl FirecrackerOptions {
    /// Returns whether any of these options was given.
    pub(crate) fn has_options(&self) -> bool {
        *self != Self::default()
    }

    /// Runs a VMM until it exits, with its REST API at `socket` or at Firecracker's default path.
    pub(crate) fn serve(self, socket: Option<&Path>) -> Result<()> {
        ensure!(
            self.incoming.is_some() || self.overrides == OverrideOptions::default(),
            "--override-disk, --override-net and --override-vsock need --incoming"
        );
        let socket = socket.unwrap_or(Path::new(DEFAULT_SOCKET));
        let mut launcher = self.vmm.launcher((!self.no_api).then_some(socket), self.net.len())?;
        let CompatibilityOptions { mmds_size_limit, http_api_max_payload_size, .. } =
            self.compatibility;
        if let Some(limit) = mmds_size_limit.or(http_api_max_payload_size) {
            launcher.settings.max_metadata_size = limit.min(MAX_METADATA_SIZE);
        }
        let metadata = self.compatibility.metadata.as_deref().map(read_metadata).transpose()?;
        let logger = self.compatibility.logger();
        if logger != Logger::default() {
            logger.apply(&launcher.settings.id)?;
        }
        if self.compatibility.no_seccomp {
            launcher.security.seccomp = Some(Seccomp::Off);
        }
        if let Some(file) = self.config_file.as_ref().filter(|_| self.no_api) {
            launcher.files = FileAllowlist::from_config_file(file);
            if let (Some(files), Some(path)) =
                (&mut launcher.files, &self.compatibility.metrics_path)
            {
                files.add_output(path);
            }
        }
        launcher.max_body = self.compatibility.http_api_max_payload_size;
        launcher.deferred = self.incoming.is_none().then(Default::default);
        let _brick =
            self.remote_memory.apply(&mut launcher.settings, private_brick::UNKNOWN_VM_MIB)?;
        let is_mmio = self.mmio
            || !self.enable_pci && env::var_os("BRICKVM_MMIO").is_some_and(|value| value == "1");
        launcher.run(|vmm| {
            vmm.configure(|config| {
                config.keyboard = true;
                config.mmio = is_mmio;
            })?;
            if let Some(path) = &self.compatibility.metrics_path {
                api::write_metrics_to(vmm, path)?;
            }
            if let Some(metadata) = metadata {
                let set = api::change_metadata(vmm, |document| *document = metadata);
                set.map_err(|fault| anyhow!(fault.fault_message))?;
            }
            self.compatibility.record_startup();
            if let Some(path) = &self.config_file {
                api::configure_from_file(vmm, path)?;
                vmm.start()?;
            }
            if let Some(url) = &self.incoming {
                vmm.receive_migration(url, self.overrides.overrides())?;
            }
            Ok(())
        })
    }
}
