//! `brickvm resize`.

use std::io::{self, Write};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use api::Client;
use clap::{ArgGroup, Args};
use vmm::{ElasticChange, ElasticReport};

use crate::{status, units};

/// A guest that gets no nearer to its target for so long is given up on. It is longer than the VMM
/// takes to name a cause.
const PATIENCE: Duration = Duration::from_secs(30);
/// An obstacle may be from before the change, or may pass.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub(crate) struct Arguments {
    /// A size to hold the VM at; the command waits until the guest has it
    #[arg(group = "change", value_parser = units::mebibytes)]
    pub(crate) size: Option<usize>,
    /// Let the size follow the guest's demand again
    #[arg(long, group = "change", conflicts_with = "size")]
    pub(crate) automatic: bool,
    /// A new maximum: while the VM runs, at most the one that it started with
    #[arg(long, group = "change", value_name = "SIZE", value_parser = units::mebibytes)]
    pub(crate) max_memory: Option<usize>,
}

impl Arguments {
    pub(crate) fn run(self, vmm: &Client) -> Result<()> {
        let mut change = ElasticChange::default();
        (change.target_mib, change.max_mib) = (self.size, self.max_memory);
        change.automatic = self.automatic.then_some(true);
        vmm.patch("/elastic-memory", change)?;
        let (mut size, mut since) = (0, Instant::now());
        loop {
            let report: ElasticReport = vmm.get("/elastic-memory")?;
            let is_tidy = report.balloon_mib < vmm::SEGMENT_MIB;
            if self.size.is_none() || report.current_mib == report.target_mib && is_tidy {
                return Ok(writeln!(io::stdout(), "{}", status::size(&report))?);
            }
            if std::mem::replace(&mut size, report.current_mib) != size {
                since = Instant::now();
            }
            match (&report.cause, since.elapsed()) {
                (Some(cause), waited) if waited > GRACE => {
                    bail!("the VM is at {size} MiB: {cause}")
                }
                (None, waited) if waited > PATIENCE => {
                    bail!("the VM is at {size} MiB, and its guest does not follow; is it paused?")
                }
                _ => thread::sleep(Duration::from_millis(50)),
            }
        }
    }
}
