//! `brickvm lab`, which runs a command on an emulated host that has hardware virtualisation.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use images::{Lab, LabInput, LabKernel};

use crate::signals::StopSignals;
use crate::terminal::{ForegroundStdin, RawTerminal};

#[derive(Args)]
pub(crate) struct Arguments {
    /// Give the lab Linux 6.1, the oldest that brickvm supports, in place of 6.12
    #[arg(long)]
    oldest_kernel: bool,
    /// Give the lab a soft-RoCE device, with the address 10.99.0.1
    #[arg(long)]
    rdma: bool,
    /// Make the lab fit for a guest with UEFI firmware. The first time, that builds QEMU, which takes minutes
    #[arg(long)]
    uefi: bool,
    /// The command. It runs as root, sees this host's files read-only, and can write under the current folder and $TMPDIR
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Arguments {
    /// Runs the command in the lab, and returns its exit code.
    pub(crate) fn run(self) -> Result<ExitCode> {
        let lab =
            Lab::get(if self.oldest_kernel { LabKernel::Oldest } else { LabKernel::Current })?;
        let lab = if self.rdma { lab.with_rdma() } else { lab };
        let lab = if self.uefi { lab.for_uefi()? } else { lab };
        let lab = lab.with_writable_folder();
        let signals = StopSignals::block()?;
        // Unbuffered, or a prompt would not show until its line ends.
        let screen = Box::new(File::from(io::stdout().as_fd().try_clone_to_owned()?));
        // A terminal in the lab turns LF into CRLF, which would damage output for a file or a pipe.
        let raw = if screen.is_terminal() { RawTerminal::enter()? } else { None };
        let (terminal, input) = match raw {
            Some((terminal, keys)) => (Some(terminal), LabInput::Terminal(Box::new(keys), screen)),
            None => (None, LabInput::Stream(Box::new(ForegroundStdin))),
        };
        let shared = terminal.clone();
        // The lab is killed when this process exits.
        signals.handle(move || {
            if let Some(terminal) = &shared {
                terminal.restore();
            }
            std::process::exit(1);
        })?;
        Ok(lab.run_with_input(&self.command, input, &mut io::stdout())?.into())
    }
}
