//! `brickvm brick`, which runs a memory brick, and its subcommands, which list and reclaim a
//! running brick's leases.

use std::io::{self, Write};
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use net::{Endpoint, Listener, Tls};
use remote_mem::compute::worker::{self, Limits};
use remote_mem::{
    Brick, BrickClient, BrickHandover, BrickSettings, ComputeSettings, LeaseId, Shaping,
};
use serde_json::json;
use text::{table, units};
use vm_types::SEGMENT_MIB;

use crate::brick_lifecycle;
use crate::certificates::TlsOption;
use crate::rack::JoinOptions;
use crate::rdma::RdmaOptions;

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub(crate) struct Arguments {
    /// Where to listen: tcp://HOST:PORT, rdma://HOST:PORT, or unix:PATH for an emulated brick. Each is printed once it listens
    #[arg(long, value_name = "URL", required = true)]
    listen: Vec<Endpoint>,
    /// How much RAM to lend, in whole segments of 128 MiB
    #[arg(long, value_name = "SIZE", required = true, value_parser = parse_capacity)]
    capacity: Option<usize>,
    /// Lend this file or DAX device, such as one on hugetlbfs. What it holds is overwritten
    #[arg(long, value_name = "FILE")]
    memory_file: Option<PathBuf>,
    /// Allow a capacity that this host or its cgroup cannot back. Guests wait while it is out of memory
    #[arg(long)]
    overcommit: bool,
    /// On SIGUSR2, leave the memory with systemd and exit, instead of restarting in this process. The unit needs FileDescriptorStoreMax=
    #[arg(long)]
    systemd_store: bool,
    #[command(flatten)]
    rdma: RdmaOptions,
    /// Answer GET /metrics at this tcp:// or unix: URL, which is printed after the others
    #[arg(long, value_name = "URL")]
    metrics: Option<Endpoint>,
    /// Add this latency to every request for pages, such as 5us
    #[arg(long, value_name = "TIME", value_parser = parse_latency)]
    latency: Option<Duration>,
    /// Limit each connection to this bandwidth, such as 500M (bytes a second) or 10Gbit
    #[arg(long, value_name = "RATE", value_parser = units::parse_rate)]
    bandwidth: Option<NonZeroU64>,
    /// Run functions over shared segments, for whoever has their keys. It needs brickvm-compute, beside this program
    #[arg(long)]
    compute: bool,
    /// The CPU time that one function may use
    #[arg(long, value_name = "TIME", default_value = "10s", requires = "compute", value_parser = units::parse_timeout)]
    compute_time: Duration,
    /// The memory that one WebAssembly module may use
    #[arg(long, value_name = "SIZE", default_value = "64M", requires = "compute", value_parser = units::parse_mib)]
    compute_memory: usize,
    /// Free an orphan's segments after this time. A VM that is only cut off then loses its memory
    #[arg(long, value_name = "TIME", value_parser = units::parse_timeout)]
    reclaim_after: Option<Duration>,
    /// Give up on a silent peer after this time
    #[arg(id = "peer-timeout", long = "timeout", global = true, value_name = "TIME", default_value = "10s", value_parser = units::parse_timeout)]
    timeout: Duration,
    #[command(flatten)]
    tls: TlsOption,
    /// Allow listening beyond loopback with no authentication or encryption: for metrics, and without --tls for VMMs
    #[arg(long)]
    insecure: bool,
    /// The URL at which a rack's VMMs reach this brick [default: the first of --listen]
    #[arg(long, value_name = "URL", requires = "controller")]
    advertise: Option<Endpoint>,
    #[command(flatten)]
    joining: JoinOptions,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// List a brick's leases, checkpoints and shared segments, and show which are orphans
    List {
        #[command(flatten)]
        brick: Target,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Free the segments of orphans. Be sure that their VMMs are dead, and not just cut off
    Reclaim {
        #[command(flatten)]
        brick: Target,
        /// The leases, as `list` names them, or checkpoints and shared segments whose files are lost
        #[arg(required_unless_present = "all")]
        leases: Vec<LeaseId>,
        /// Reclaim every orphan
        #[arg(long, conflicts_with = "leases")]
        all: bool,
    },
}

/// The brick that a subcommand connects to.
#[derive(Args)]
struct Target {
    /// The brick's URL
    url: Endpoint,
    #[command(flatten)]
    tls: TlsOption,
}

impl Target {
    fn client(self, timeout: Duration) -> Result<BrickClient> {
        Ok(BrickClient::new(self.url, timeout).with_tls(self.tls.load()?))
    }
}

/// Parses `--capacity` into MiB. A brick needs at least one segment.
fn parse_capacity(text: &str) -> Result<usize, String> {
    let mib = units::parse_mib(text)?;
    if mib < SEGMENT_MIB {
        return Err("it must be at least 128M".into());
    }
    Ok(mib)
}

fn parse_latency(text: &str) -> Result<Duration, String> {
    let latency = units::parse_duration(text)?;
    if latency > Shaping::MAX_LATENCY {
        return Err("it must be at most 1s".into());
    }
    Ok(latency)
}

impl Arguments {
    pub(crate) fn run(self) -> Result<()> {
        match self.command {
            None => self.serve(),
            Some(Command::List { brick, json }) => list(&brick.client(self.timeout)?, json),
            Some(Command::Reclaim { brick, mut leases, all }) => {
                let brick = brick.client(self.timeout)?;
                let orphans = brick
                    .status()?
                    .leases
                    .into_iter()
                    .filter(|lease| all && lease.orphaned_ms.is_some());
                leases.extend(orphans.map(|lease| lease.id));
                if leases.is_empty() {
                    writeln!(io::stdout(), "there is no orphan to reclaim")?;
                }
                for lease in leases {
                    brick.reclaim(lease)?;
                    writeln!(io::stdout(), "reclaimed {lease}")?;
                }
                Ok(())
            }
        }
    }

    fn settings(&self) -> Result<BrickSettings> {
        let mut settings = BrickSettings::new(self.capacity.unwrap_or_default() << 20);
        settings.timeout = self.timeout;
        settings.memory_file = self.memory_file.clone();
        settings.overcommit = self.overcommit;
        settings.rdma = self.rdma.settings();
        settings.shaping.latency = self.latency.unwrap_or_default();
        settings.shaping.bandwidth = self.bandwidth;
        settings.compute = self
            .compute
            .then(|| compute_settings(self.compute_time, self.compute_memory))
            .transpose()?;
        Ok(settings)
    }

    /// Starts the brick, and returns it with the listener for its metrics and its TLS settings. The
    /// steps that can fail come first, because a `predecessor`'s memory survives a failure only
    /// until the brick has taken it over.
    fn start(
        &self,
        predecessor: Option<&BrickHandover>,
    ) -> Result<(Arc<Brick>, Option<Listener>, Option<Tls>)> {
        let tls = self.tls.load()?;
        let mut settings = self.settings()?;
        let membership = self.joining.membership("memory", tls.as_ref(), self.insecure)?;
        settings.needs_grants = membership.is_some();
        let mut listeners = Vec::new();
        for (index, url) in self.listen.iter().enumerate() {
            // For port 0, reuse the port that the predecessor was given, which its VMs know.
            let chosen = predecessor.and_then(|handover| handover.endpoints().get(index));
            let url = chosen.filter(|_| url.to_string().ends_with(":0")).unwrap_or(url);
            listeners.push(Listener::bind_with_tls(url, tls.as_ref(), self.insecure)?);
        }
        let url = self.advertise.as_ref().unwrap_or(listeners[0].endpoint()).clone();
        let is_wildcard =
            ["//0.0.0.0:", "//[::]:"].iter().any(|host| url.to_string().contains(host));
        ensure!(
            membership.is_none() || !is_wildcard,
            "other hosts cannot reach {url}; pass --advertise URL"
        );
        let metrics = self.metrics.as_ref().map(|url| Listener::bind(url, self.insecure));
        let metrics = metrics.transpose()?;

        let brick = Arc::new(Brick::take_over(settings, listeners, predecessor)?);
        if let Some(membership) = membership {
            rack::lend(&brick, url, membership)?;
        }
        Ok((brick, metrics, tls))
    }

    /// Runs the brick until it is stopped or restarted.
    fn serve(self) -> Result<()> {
        if brick_lifecycle::is_trial()? {
            let tls = self.tls.load()?;
            self.joining.membership("memory", tls.as_ref(), self.insecure)?;
            return Ok(self.settings()?.check_capacity()?);
        }
        let requests = brick_lifecycle::watch_signals()?;
        let (brick, metrics, tls) = match BrickHandover::inherited()? {
            // Exiting would lose the inherited memory. With --systemd-store it would not: systemd
            // keeps the memory, and starts another process with the unit's current options.
            Some(handover) if !self.systemd_store => {
                brick_lifecycle::retry_until_started(&requests, || self.start(Some(&handover)))
            }
            handover => self.start(handover.as_ref()),
        }?;
        if self.systemd_store
            && let Err(error) = brick_lifecycle::clear_systemd_store()
        {
            log::warn!("{error:#}");
        }
        for url in brick.endpoints().chain(metrics.iter().map(Listener::endpoint)) {
            let _ = writeln!(io::stdout(), "{url}");
        }
        // Weak, so that the brick ends with this function, and removes its sockets.
        let weak_brick = Arc::downgrade(&brick);
        let status = move || weak_brick.upgrade().map(|brick| brick.status());
        let _metrics =
            metrics.map(|listener| api::Server::for_brick(listener, tls, status)).transpose()?;
        let restart = |is_stopping: &dyn Fn() -> bool| match self.systemd_store {
            true => brick_lifecycle::store_with_systemd(&brick),
            false => brick_lifecycle::restart_in_place(&brick, is_stopping),
        };
        brick_lifecycle::serve(&brick, &requests, restart, || {
            if let Some(age) = self.reclaim_after {
                brick.reclaim_orphans(age);
            }
            true
        });
        Ok(())
    }
}

/// Returns the settings for `--compute`. Fails if its program is missing.
pub(crate) fn compute_settings(time: Duration, memory_mib: usize) -> Result<ComputeSettings> {
    let program = std::env::current_exe()?.with_file_name(worker::PROGRAM);
    ensure!(
        program.is_file(),
        "--compute needs {program:?}; `cargo build --release` makes it, and the package has it"
    );
    Ok(ComputeSettings::new(program, Limits { time, memory: memory_mib << 20 }))
}

/// Prints the brick's free capacity and its leases.
fn list(brick: &BrickClient, as_json: bool) -> Result<()> {
    let status = brick.status()?;
    let [capacity_mib, free_mib] = [status.capacity_segments, status.free_segments]
        .map(|count| count.saturating_mul(SEGMENT_MIB));
    if as_json {
        let leases = status.leases.iter().map(|lease| {
            let mut fields = json!(lease);
            fields["id"] = lease.id.to_string().into();
            fields
        });
        let checkpoints = status.checkpoints.iter().map(|checkpoint| {
            let mut fields = json!(checkpoint);
            fields["id"] = checkpoint.id.to_string().into();
            fields
        });
        let shared = status.shared.iter().map(|replica| {
            let mut fields = json!(replica);
            fields["id"] = replica.id.to_string().into();
            fields
        });
        let all = json!({ "capacity_mib": capacity_mib, "free_mib": free_mib, "stopping": status.stopping, "leases": leases.collect::<Vec<_>>(), "checkpoints": checkpoints.collect::<Vec<_>>(), "sealed_bytes": status.sealed_bytes, "shared": shared.collect::<Vec<_>>() });
        return Ok(writeln!(io::stdout(), "{all:#}")?);
    }
    writeln!(io::stdout(), "{free_mib} MiB of {capacity_mib} MiB are free")?;
    if status.stopping {
        writeln!(io::stdout(), "it lends no more, and stops once these leases have gone")?;
    }
    let rows = status.leases.iter().map(|lease| {
        let owner = lease.orphaned_ms.map_or("connected".into(), |ms| {
            format!("orphan for {}", humantime::format_duration(Duration::from_secs(ms / 1000)))
        });
        [
            lease.id.to_string(),
            lease.name.clone(),
            lease.segments.to_string(),
            table::format_mib(lease.resident_bytes),
            owner,
        ]
    });
    table::print(&["LEASE", "NAME", "SEGMENTS", "IN USE", "OWNER"], rows)?;
    if status.sealed_bytes > 0 {
        crate::checkpoint::print_list(&status)?;
    }
    let rows = status.shared.iter().map(|replica| {
        let role = if replica.is_primary {
            "primary"
        } else if replica.is_complete {
            "backup"
        } else {
            "incomplete"
        };
        [
            replica.id.to_string(),
            replica.name.clone(),
            units::format_bytes(replica.size),
            role.into(),
            replica.attached.to_string(),
        ]
    });
    if !status.shared.is_empty() {
        table::print(&["SHARED", "NAME", "SIZE", "REPLICA", "ATTACHED"], rows)?;
    }
    Ok(())
}
