//! `brickvm qemu`: a VMM that takes QEMU's arguments. The binary also behaves this way when its
//! name starts with `qemu-`.

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result};
use api::qemu::{CommandLine, Origin};
use clap::Parser;
use nix::unistd::{dup2_stderr, dup2_stdout, setsid};

use crate::file_allowlist::FileAllowlist;
use crate::launcher::Launcher;
use crate::private_brick;
use crate::remote_memory::RemoteMemoryOptions;
use crate::security::SecurityOptions;

/// The environment variable that marks the background process of `-daemonize`.
const DAEMON_VARIABLE: &str = "BRICKVM_DAEMON";

const HELP: &str = "\
Usage: brickvm qemu [OPTIONS]

Takes these of QEMU's options, and refuses any other by name:

  -m -smp -cpu -enable-kvm -accel -machine -numa -kernel -initrd -append
  -bios -boot -uuid -smbios -rtc -global -no-hpet -overcommit -audiodev none -msg
  -drive -blockdev -cdrom -netdev -nic -device -object -chardev -serial -nographic -display none
  -nodefaults -name -qmp -mon -S -incoming -no-reboot -no-shutdown -add-fd -daemonize -pidfile

And these of its own:

  -object memory-backend-brick,id=ID,brick=URL[,brick=URL][,cache=SIZE][,replicas=N][,access=direct]
  --api-sock PATH
  --insecure
  --tls DIR, --seccomp MODE, --allow PATH, --allow-read PATH, --no-landlock: see `brickvm --help`
";

/// Returns QEMU's arguments, if the process was started as `qemu-*` or as `brickvm qemu`.
pub(crate) fn arguments() -> Option<Vec<OsString>> {
    let mut words = env::args_os();
    let name = PathBuf::from(words.next()?);
    let is_named_qemu = name.file_name()?.to_string_lossy().starts_with("qemu-");
    (is_named_qemu || words.next()? == "qemu").then(|| words.collect())
}

/// A locked file that holds this process's id. Dropping this removes the file, or empties it if the
/// sandbox forbids that.
struct Pidfile {
    path: PathBuf,
    file: File,
}

impl Pidfile {
    fn create(path: &Path) -> io::Result<Self> {
        let mut file = File::options().create(true).append(true).open(path)?;
        file.try_lock().map_err(|_| io::Error::other("another VMM has it"))?;
        file.set_len(0).and_then(|()| writeln!(file, "{}", std::process::id()))?;
        Ok(Self { path: path.to_owned(), file })
    }
}

impl Drop for Pidfile {
    fn drop(&mut self) {
        // A stale id could come to name another process.
        let _ = fs::remove_file(&self.path).or_else(|_| self.file.set_len(0));
    }
}

/// Starts this command again in the background, and returns once that is ready or has failed.
fn daemonize() -> Result<ExitCode> {
    let mut words = env::args_os();
    let mut command = Command::new(env::current_exe()?);
    command.arg0(words.next().unwrap_or_default()).args(words).env(DAEMON_VARIABLE, "1");
    let mut daemon =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().context("cannot daemonize")?;
    if daemon.stdout.take().expect("it is piped").read_exact(&mut [0]).is_ok() {
        return Ok(ExitCode::SUCCESS);
    }
    daemon.wait()?;
    Ok(ExitCode::FAILURE)
}

/// Tells the foreground process that it may exit, and redirects this process's output to
/// `/dev/null`.
fn report_ready() -> io::Result<()> {
    let null = File::options().write(true).open("/dev/null")?;
    dup2_stderr(&null)?;
    writeln!(io::stdout())?;
    Ok(dup2_stdout(&null)?)
}

/// Runs a VMM from QEMU's arguments until it exits. Invalid arguments exit with status 2.
pub(crate) fn run(words: Vec<OsString>) -> Result<ExitCode> {
    let version =
        concat!("QEMU emulator version 7.2.0 (brickvm ", env!("CARGO_PKG_VERSION"), ")\n");
    match words.first().and_then(|word| word.to_str()).map(|word| word.trim_start_matches('-')) {
        Some("version") => {
            return Ok(io::stdout().write_all(version.as_bytes()).map(|()| ExitCode::SUCCESS)?);
        }
        Some("h" | "help") => {
            return Ok(io::stdout().write_all(HELP.as_bytes()).map(|()| ExitCode::SUCCESS)?);
        }
        _ => {}
    }
    let line = CommandLine::parse(words).unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "brickvm: {error}");
        std::process::exit(2)
    });
    let security =
        SecurityOptions::parse_from([String::new()].iter().chain(&line.security_options));
    if line.daemonize {
        if env::var_os(DAEMON_VARIABLE).is_none() {
            return daemonize();
        }
        setsid()?;
    }
    line.claim_resources()?;
    let create = |path: &PathBuf| {
        Pidfile::create(path).with_context(|| format!("cannot use the pidfile {path:?}"))
    };
    let _pidfile = line.pidfile.as_ref().map(create).transpose()?;

    let mut launcher = Launcher::new(line.api_socket.as_deref());
    if let Some(name) = &line.name {
        launcher.settings.id.clone_from(name);
    }
    launcher.settings.insecure = line.insecure;
    launcher.settings.pauses_on_shutdown = line.pauses_on_shutdown;
    launcher.inventory = line.inventory.clone();
    launcher.user_networks = line.user_networks.clone();
    launcher.serial = line.serial.clone();
    launcher.monitors = line.monitors.clone();
    launcher.security = security;
    launcher.files =
        (line.origin == Origin::Boot).then(|| FileAllowlist::from_config(&line.config));
    launcher.deferred = (line.origin == Origin::Deferred).then(|| line.overrides());
    // Without a brick back end, the environment may still put the RAM on bricks.
    let uses_environment = matches!(line.origin, Origin::Boot | Origin::Deferred)
        && line.config.remote_memory.is_none();
    let _brick = uses_environment
        .then(|| {
            RemoteMemoryOptions::default()
                .apply(&mut launcher.settings, private_brick::UNKNOWN_VM_MIB)
        })
        .transpose()?;
    launcher.run(|vmm| {
        vmm.configure(|config| *config = line.config.clone())?;
        match &line.origin {
            Origin::Incoming(url) => vmm.receive_migration(url, line.overrides())?,
            Origin::Boot if line.paused => vmm.start_paused()?,
            Origin::Boot => vmm.start()?,
            _ => {}
        }
        if line.daemonize {
            report_ready()?;
        }
        Ok(())
    })?;
    Ok(ExitCode::SUCCESS)
}
