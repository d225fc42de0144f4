//! The `brickvm` binary, which parses the command line, calls the other crates, and prints.
//!
//! | Module | Job |
//! |---|---|
//! | `run`, `firecracker`, `qemu` | Start a VMM from brickvm's, Firecracker's or QEMU's arguments |
//! | `launcher` | The start-up sequence that those three share |
//! | `remote_memory`, `rdma`, `security`, `overrides` | Groups of options that commands share |
//! | `firmware`, `passt` | Find the firmware that boots a disk; start user networking |
//! | `file_allowlist` | Works out which files a sandboxed VMM needs |
//! | `terminal`, `stall_watchdog` | The console on a terminal; `--pause-when-stalled` |
//! | `brick`, `private_brick` | Run a brick, or list and reclaim its leases |
//! | `brick_lifecycle` | Stops or restarts a brick without losing memory |
//! | `status`, `top`, `migrate`, `resize`, `control` | Clients of a VMM's REST API |
//! | `checkpoint` | Takes checkpoints, and works on their files |
//! | `shared` | Creates shared segments, and works on their files |
//! | `rack` | A rack's daemons, and the clients of its API |
//! | `certificates` | Manages a rack's certificates, and defines `--tls` |
//! | `doctor`, `demo`, `image`, `lab`, `cpu_baseline`, `manual` | The commands of those names |
//! | `choices`, `signals` | Parse enum-valued options; handle SIGTERM and SIGINT |

#![forbid(unsafe_code)]

mod brick;
mod brick_lifecycle;
mod certificates;
mod checkpoint;
mod choices;
mod control;
mod cpu_baseline;
mod demo;
mod doctor;
mod file_allowlist;
mod firecracker;
mod firmware;
mod image;
mod lab;
mod launcher;
mod manual;
mod migrate;
mod overrides;
mod passt;
mod private_brick;
mod qemu;
mod rack;
mod rdma;
mod remote_memory;
mod resize;
mod run;
mod security;
mod shared;
mod signals;
mod stall_watchdog;
mod status;
mod terminal;
mod top;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{Args, CommandFactory, Parser, Subcommand};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// A KVM virtual machine monitor for racks that pool their memory.
///
/// With --api-sock and no command, it is an idle VMM that is set up over REST.
#[derive(Parser)]
#[command(version, arg_required_else_help = true)]
struct Arguments {
    /// The VMM's REST socket
    #[arg(long, value_name = "PATH")]
    api_sock: Option<PathBuf>,
    #[command(flatten)]
    firecracker: firecracker::FirecrackerOptions,
    #[command(subcommand)]
    command: Option<Command>,
}

/// Adds `--api-sock` to the options of a command that serves or calls a VMM's REST API.
#[derive(Args)]
#[group(skip)]
struct WithSocket<T: Args> {
    /// The VMM's REST socket
    #[arg(long, value_name = "PATH")]
    api_sock: Option<PathBuf>,
    #[command(flatten)]
    options: T,
}

#[derive(Args)]
struct NoOptions {}

#[derive(Subcommand)]
enum Command {
    /// Lend this host's RAM to VMs
    Brick(Box<brick::Arguments>),
    /// Boot a VM or start one from a checkpoint, with its console on standard input and output
    Run(Box<WithSocket<run::Arguments>>),
    /// Boot a VM from QEMU's arguments, as the binary also does under the name qemu-system-x86_64
    Qemu,
    /// Show the VM at --api-sock, its memory and its last migration
    Status(WithSocket<status::Arguments>),
    /// Watch the faults, the cache and the bricks of the VM at --api-sock
    Top(WithSocket<top::Arguments>),
    /// Pause the VM at --api-sock
    Pause(WithSocket<NoOptions>),
    /// Resume the paused VM at --api-sock
    Resume(WithSocket<NoOptions>),
    /// Pause the VM at --api-sock, and save it in two files
    Snapshot(WithSocket<control::Snapshot>),
    /// Load a snapshot into the idle VMM at --api-sock, and run it
    Restore(WithSocket<control::Restore>),
    /// Freeze a running VM on its bricks, to clone it or to take it over later
    Checkpoint(checkpoint::Arguments),
    /// Create memory that VMs share, read and write it, and compute beside it
    Shared(shared::Arguments),
    /// Move the VM at --api-sock to another VMM
    Migrate(WithSocket<migrate::Arguments>),
    /// Decide which side runs the VM, when the migration at --api-sock is in doubt
    Resolve(WithSocket<migrate::Resolve>),
    /// Change the size of the VM at --api-sock or of its cache, or let either follow its demand
    Resize(WithSocket<resize::WithCache>),
    /// Run a rack of bricks, and its VMs
    Rack(rack::Arguments),
    /// Make, renew and revoke the certificates with which the hosts of a rack know each other
    Certificates(certificates::Arguments),
    /// Print the CPU features of this host, or those that several hosts have in common
    CpuBaseline(cpu_baseline::Arguments),
    /// Check what this host supports, and show how to fix what is missing
    Doctor(certificates::TlsOption),
    /// Boot Debian's kernel on a brick, fill its memory, move it, and check it
    Demo,
    /// Measure boots, faults, the cache, migrations, checkpoints, shared memory, elastic sizing and placement
    #[command(subcommand)]
    Bench(bench::Benchmark),
    /// Put a guest's kernel, initrd and disk in a folder
    Image(image::Arguments),
    /// Run a command on an emulated host with hardware virtualisation
    Lab(lab::Arguments),
    /// Write the man pages, and completions for bash, zsh and fish
    Manual(manual::Arguments),
    #[command(hide = true)]
    PrivateBrick(private_brick::Arguments),
}

/// Prints a usage error in clap's style, and exits with status 2.
fn usage_error(kind: ErrorKind, message: &str) -> ! {
    Arguments::command().error(kind, message).exit()
}

/// Runs the command that `Arguments` names, or with no command, an idle VMM.
fn dispatch(Arguments { api_sock, firecracker, command }: Arguments) -> Result<ExitCode> {
    let missing = || {
        usage_error(
            ErrorKind::MissingRequiredArgument,
            "name the VMM's socket with --api-sock PATH",
        )
    };
    // The socket may be named before the command, or after it.
    let client = |after_command: Option<PathBuf>| {
        rest::Client::new(after_command.or(api_sock.clone()).unwrap_or_else(missing))
    };
    if command.is_some() && firecracker.has_options() {
        usage_error(ErrorKind::ArgumentConflict, "a command's options go after its name");
    }
    match command {
        None => firecracker.serve(api_sock.as_deref())?,
        Some(Command::Run(run)) => run.options.serve(run.api_sock.or(api_sock).as_deref())?,
        Some(Command::Status(status)) => status.options.run(&client(status.api_sock))?,
        Some(Command::Top(top)) => top.options.run(&client(top.api_sock))?,
        Some(Command::Pause(pause)) => control::pause(&client(pause.api_sock))?,
        Some(Command::Resume(resume)) => control::resume(&client(resume.api_sock))?,
        Some(Command::Snapshot(snapshot)) => snapshot.options.run(&client(snapshot.api_sock))?,
        Some(Command::Restore(restore)) => restore.options.run(&client(restore.api_sock))?,
        Some(Command::Checkpoint(checkpoint)) => checkpoint.run(client)?,
        Some(Command::Shared(shared)) => shared.run(client)?,
        Some(Command::Migrate(migrate)) => migrate.options.run(client(migrate.api_sock))?,
        Some(Command::Resolve(resolve)) => resolve.options.run(&client(resolve.api_sock))?,
        Some(Command::Resize(resize)) => resize.options.run(&client(resize.api_sock))?,
        Some(_) if api_sock.is_some() => {
            usage_error(ErrorKind::ArgumentConflict, "this command takes no --api-sock")
        }
        Some(Command::Brick(brick)) => brick.run()?,
        Some(Command::PrivateBrick(brick)) => brick.serve()?,
        Some(Command::Qemu) => {
            usage_error(ErrorKind::ArgumentConflict, "`qemu` must be the first word")
        }
        Some(Command::Rack(rack)) => rack.run()?,
        Some(Command::Certificates(certificates)) => certificates.run()?,
        Some(Command::Manual(manual)) => manual.run(Arguments::command())?,
        Some(Command::CpuBaseline(baseline)) => baseline.run()?,
        Some(Command::Doctor(tls)) => doctor::run(&tls)?,
        Some(Command::Demo) => demo::run()?,
        Some(Command::Bench(benchmark)) => benchmark.run()?,
        Some(Command::Image(image)) => image.run()?,
        Some(Command::Lab(lab)) => return lab.run(),
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    api::Logger::install();
    // Any panic aborts the process.
    // A VMM without one of its threads would hang its guest, and a brick could serve half a write.
    let default_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        default_hook(panic);
        std::process::abort();
    }));
    // Raise the limit on open files. A brick has a few descriptors for each VM, and a VMM for each brick.
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard_limit)| setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit));

    let result = match qemu::arguments() {
        None if firecracker::is_asked_for_version() => firecracker::print_version(),
        Some(arguments) => qemu::run(arguments),
        None => dispatch(Arguments::parse()),
    };
    result.unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "brickvm: {error:#}");
        ExitCode::FAILURE
    })
}
