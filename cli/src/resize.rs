//! `brickvm resize`, which changes the size of a running VM's RAM or of its cache.

use std::io::{self, Write};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::{ArgGroup, Args};
use rest::Client;
use text::units;
use vmm::{ElasticChange, ElasticReport, MemoryReport, RemoteMemoryChange};

use crate::status;

/// How long to wait for a guest whose size does not change. It is longer than the VMM takes to
/// report a cause.
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a reported obstacle is ignored, because it may predate the request, or be transient.
const OBSTACLE_GRACE_PERIOD: Duration = Duration::from_secs(2);

#[derive(Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub(crate) struct Arguments {
    /// A size to hold the VM at; the command waits until the guest has it
    #[arg(group = "change", value_parser = units::parse_mib)]
    pub(crate) size: Option<usize>,
    /// Let the size follow the guest's demand again
    #[arg(long, group = "change", conflicts_with = "size")]
    pub(crate) automatic: bool,
    /// A new maximum: while the VM runs, at most the one that it started with
    #[arg(long, group = "change", value_name = "SIZE", value_parser = units::parse_mib)]
    pub(crate) max_memory: Option<usize>,
}

/// All options of `brickvm resize`. `brickvm rack` shares only [`Arguments`], because its caches
/// have other rules.
#[derive(Args)]
#[group(skip)]
pub(crate) struct WithCache {
    #[command(flatten)]
    guest: Arguments,
    /// The most guest RAM that the host keeps, for a VM on bricks
    #[arg(long, group = "change", value_name = "SIZE", value_parser = units::parse_mib)]
    cache: Option<usize>,
    /// Let the cache shrink below that for as long as the guest waits for its memory during less
    /// than this share of the time; 0 keeps the whole cache
    #[arg(long, group = "change", value_name = "PERCENT", value_parser = units::parse_percent)]
    max_stall: Option<f64>,
}

impl WithCache {
    pub(crate) fn run(self, vmm: &Client) -> Result<()> {
        let Arguments { size, automatic, max_memory } = self.guest;
        let resizes_guest = size.or(max_memory).is_some() || automatic;
        if self.cache.is_some() || self.max_stall.is_some() {
            if resizes_guest {
                // Fail before the cache is changed if the VM cannot be resized.
                vmm.get::<ElasticReport>("/elastic-memory")?;
            }
            let change = RemoteMemoryChange {
                cache_mib: self.cache,
                max_stall_percent: self.max_stall,
                ..Default::default()
            };
            vmm.patch("/remote-memory", change)?;
            let report: MemoryReport = vmm.get("/remote-memory")?;
            writeln!(io::stdout(), "a cache of {}", status::cache_size(&report))?;
        }
        if resizes_guest { self.guest.run(vmm) } else { Ok(()) }
    }
}

impl Arguments {
    /// Sends the change. With a target size, waits until the guest has reached it, or has stopped
    /// making progress.
    fn run(self, vmm: &Client) -> Result<()> {
        let mut change = ElasticChange::default();
        change.target_mib = self.size;
        change.max_mib = self.max_memory;
        change.automatic = self.automatic.then_some(true);
        vmm.patch("/elastic-memory", change)?;
        let (mut size, mut last_progress) = (0, Instant::now());
        loop {
            let report: ElasticReport = vmm.get("/elastic-memory")?;
            // A whole segment in the balloon can still be unplugged and returned to its brick.
            let is_settled = report.balloon_mib < vm_types::SEGMENT_MIB;
            if self.size.is_none() || report.current_mib == report.target_mib && is_settled {
                return Ok(writeln!(io::stdout(), "{}", status::elastic_size(&report))?);
            }
            if report.current_mib != size {
                size = report.current_mib;
                last_progress = Instant::now();
            }
            match (&report.cause, last_progress.elapsed()) {
                (Some(cause), waited) if waited > OBSTACLE_GRACE_PERIOD => {
                    bail!("the VM is at {size} MiB: {cause}")
                }
                (None, waited) if waited > PROGRESS_TIMEOUT => {
                    bail!("the VM is at {size} MiB, and its guest does not follow; is it paused?")
                }
                _ => thread::sleep(Duration::from_millis(50)),
            }
        }
    }
}
