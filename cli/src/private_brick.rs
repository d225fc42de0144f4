//! The emulated brick that a VMM starts for itself when it has `--cache` and no `--brick`.
//!
//! The brick is a separate process, so that the VM can migrate to another VMM on this host and
//! outlive the first. It exits once its VMM has let go of it and it holds no lease and no checkpoint.

use std::io::{self, BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Args;
use net::{Endpoint, Listener};
use remote_mem::{Brick, BrickSettings, SEGMENT_SIZE};
use vm_types::SEGMENT_MIB;

use crate::brick_lifecycle;

/// How long an orphaned lease is kept. On a Unix socket, a lease is orphaned only when its owner
/// has died, or for a moment during a migration.
const ORPHAN_AGE: Duration = Duration::from_secs(5);

/// The capacity, in MiB, for a VM whose size is not known yet. Only pages that are written use RAM.
pub(crate) const UNKNOWN_VM_MIB: usize = (4 << 20) + SEGMENT_MIB;

/// The brick has room for this many times its VM's RAM, which is for checkpoints and clones.
const MAX_COPIES: usize = 1024;

/// A handle to a running private brick.
pub(crate) struct PrivateBrick {
    pub(crate) url: Endpoint,
    /// Holds the brick's standard input open. The brick does not exit before that is closed.
    _process: Child,
}

/// Spawns a private brick for `memory_mib` of guest RAM, and waits until it listens.
pub(crate) fn start(memory_mib: usize) -> Result<PrivateBrick> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["private-brick", &memory_mib.to_string()]);
    // A process group of its own shields the brick from a Ctrl-C that is meant for the VMM.
    command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().context("cannot start a private brick")?;
    let mut line = String::new();
    BufReader::new(child.stdout.take().expect("it is piped")).read_line(&mut line)?;
    // The brick prints either its URL, or why it cannot listen.
    let url = line.parse().ok().with_context(|| match line.trim() {
        "" => "cannot start a private brick; check that $TMPDIR can be written".into(),
        cause => format!("cannot start a private brick under $TMPDIR: {cause}"),
    })?;
    Ok(PrivateBrick { url, _process: child })
}

#[derive(Args)]
pub(crate) struct Arguments {
    memory_mib: usize,
}

impl Arguments {
    /// Runs the brick, as the hidden command `brickvm private-brick`.
    pub(crate) fn serve(self) -> Result<()> {
        let folder = tempfile::Builder::new().prefix("brickvm-").tempdir()?;
        let requests = brick_lifecycle::watch_signals()?;
        let url = Endpoint::Unix(folder.path().join("brick"));
        let capacity = (self.memory_mib << 20).next_multiple_of(SEGMENT_SIZE);
        let mut settings = BrickSettings::new(capacity.saturating_mul(MAX_COPIES));
        // The brick stands in for local RAM, which is overcommitted too.
        settings.overcommit = true;
        let listener = Listener::bind(&url, false).inspect_err(|error| println!("{error}"))?;
        let brick = Brick::start(settings, vec![listener])?;
        println!("{url}");
        io::copy(&mut io::stdin(), &mut io::sink())?;
        let restart = |_: &dyn Fn() -> bool| bail!("a private brick cannot restart");
        brick_lifecycle::serve(&brick, &requests, restart, || {
            brick.reclaim_orphans(ORPHAN_AGE);
            !brick.status().is_empty()
        });
        Ok(())
    }
}
