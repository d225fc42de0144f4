//! Stops or restarts a brick's process without losing guest memory. To stop, the brick waits until
//! its VMs have moved their memory off it. To restart, it hands the memory to a successor, across
//! `exec` or through systemd's file descriptor store.

use std::cell::Cell;
use std::env;
use std::io::{self, IoSlice, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::signal::Signal;
use nix::sys::socket::{ControlMessage, MsgFlags, UnixAddr, sendmsg};
use remote_mem::{Brick, BrickHandover, CheckpointStatus, LeaseStatus, SharedStatus};

use crate::signals::StopSignals;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A stop signal this soon after the first is a duplicate, sent to both the process and its group,
/// and does not force the exit.
const DUPLICATE_SIGNAL_WINDOW: Duration = Duration::from_millis(50);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// The environment variable that asks a new binary only to check whether it could take over. It
/// holds the running brick's [`BrickHandover::versions`].
const TRIAL_VARIABLE: &str = "BRICKVM_HANDOVER_TRIAL";

/// The environment variable that tells a successor that its predecessor had been asked to stop.
const STOPPING_VARIABLE: &str = "BRICKVM_HANDOVER_STOPPING";

/// What a signal asks a brick's process to do.
pub(crate) enum Request {
    /// Stop. Holds the time at which the signal arrived.
    Stop(Instant),
    Restart,
}

/// Turns SIGTERM and SIGINT into requests to stop, and SIGUSR2 into requests to restart. Call it
/// before any thread is started, so that all threads inherit the signal mask.
pub(crate) fn watch_signals() -> Result<Receiver<Request>> {
    let (sender, requests) = mpsc::channel();
    if env::var_os(STOPPING_VARIABLE).is_some() {
        let _ = sender.send(Request::Stop(Instant::now()));
    }
    StopSignals::block()?.and(Signal::SIGUSR2)?.handle_each(move |signal| {
        let stop = Request::Stop(Instant::now());
        let _ = sender.send(if signal == Signal::SIGUSR2 { Request::Restart } else { stop });
    })?;
    Ok(requests)
}

/// Names a lease that keeps the brick from stopping, and says what the operator can do about it.
fn describe(lease: &LeaseStatus) -> String {
    let remedy = match lease.orphaned_ms {
        Some(_) => "if its VMM is dead, free it with `brickvm brick reclaim`",
        None => "it moves by itself if its VM has another brick with room, or else stop that VM",
    };
    format!("{:?}, lease {}: {remedy}", lease.name, lease.id)
}

/// Like [`describe`], for a checkpoint.
fn describe_checkpoint(checkpoint: &CheckpointStatus) -> String {
    format!(
        "checkpoint {} of {:?}: unless its VM runs and moves it, use `brickvm checkpoint repair` or `delete`",
        checkpoint.id, checkpoint.name
    )
}

/// Like [`describe`], for a replica of a shared segment.
fn describe_shared(replica: &SharedStatus) -> String {
    let SharedStatus { id, name, .. } = replica;
    format!(
        "{name:?}, shared segment {id}: unless a rack moves it, use `brickvm shared repair` or `delete`"
    )
}

/// Handles `requests` until the process may exit: when a stopping brick holds nothing any more, when a
/// second stop signal forces it, or when `restart` has handed the memory over. `tick` is called
/// several times a second, and ends the loop by returning false. `restart` is given a function that
/// tells whether the brick has been asked to stop by now.
pub(crate) fn serve(
    brick: &Brick,
    requests: &Receiver<Request>,
    restart: impl Fn(&dyn Fn() -> bool) -> Result<()>,
    tick: impl Fn() -> bool,
) {
    let stopping_since = Cell::new(None);
    let stop = |time: Instant| {
        stopping_since.set(stopping_since.get().or(Some(time)));
        brick.begin_stopping();
    };
    let is_forced =
        |time| stopping_since.get().is_some_and(|first| time > first + DUPLICATE_SIGNAL_WINDOW);
    let is_stopping = || {
        for request in requests.try_iter() {
            if let Request::Stop(time) = request {
                stop(time);
            }
        }
        stopping_since.get().is_some()
    };
    let mut reported = Vec::new();
    while tick() {
        match requests.recv_timeout(POLL_INTERVAL) {
            Ok(Request::Stop(time)) if is_forced(time) => break,
            Ok(Request::Stop(time)) => stop(time),
            Ok(Request::Restart) => match restart(&is_stopping) {
                Ok(()) => return,
                Err(error) => log::error!("it does not restart: {error:#}"),
            },
            Err(_) => {}
        }
        if stopping_since.get().is_some() {
            let status = brick.status();
            let checkpoints = status.checkpoints.iter().map(describe_checkpoint);
            let leases = Vec::from_iter(
                status
                    .leases
                    .iter()
                    .map(describe)
                    .chain(checkpoints)
                    .chain(status.shared.iter().map(describe_shared)),
            );
            if leases.is_empty() {
                return;
            }
            if reported.is_empty() {
                log::warn!("it stops once it holds no memory; a second signal forces it to");
            }
            for lease in leases.iter().filter(|lease| !reported.contains(*lease)) {
                log::warn!("it waits for {lease}");
            }
            reported = leases;
        }
    }
    for lease in brick.status().leases {
        log::warn!("the memory of {:?}, lease {}, ends with this brick", lease.name, lease.id);
    }
    for checkpoint in brick.status().checkpoints {
        log::warn!("a part of checkpoint {} ends with this brick", checkpoint.id);
    }
    for replica in brick.status().shared {
        log::warn!("a replica of shared segment {} ends with this brick", replica.id);
    }
}

/// Returns whether this process was started only to check that it could take over from a running
/// brick. Fails if it could not read that brick's handover.
pub(crate) fn is_trial() -> Result<bool> {
    let Some(version) = env::var_os(TRIAL_VARIABLE) else { return Ok(false) };
    ensure!(version == *BrickHandover::versions(), "it cannot take over from that release");
    // The reply shows the running brick that this program is a brickvm.
    io::stdout().write_all(version.as_bytes())?;
    Ok(true)
}

/// Retries `start` until it succeeds, and discards any requests meanwhile. A process that holds
/// inherited memory must not exit, or the memory is lost.
pub(crate) fn retry_until_started<T>(
    requests: &Receiver<Request>,
    start: impl Fn() -> Result<T>,
) -> Result<T> {
    let mut reported = String::new();
    loop {
        let error = match start() {
            Ok(started) => return Ok(started),
            Err(error) => error,
        };
        if reported != format!("{error:#}") {
            reported = format!("{error:#}");
            log::error!("{reported}; it keeps the memory, and tries again until SIGKILL");
        }
        thread::sleep(RETRY_INTERVAL);
        requests.try_iter().for_each(drop);
    }
}

/// Returns the command line that started this process. Its program may be a new binary by now.
fn same_command() -> Command {
    let mut arguments = env::args_os();
    let mut command = Command::new(arguments.next().unwrap_or_default());
    command.args(arguments);
    command
}

/// Execs a successor that inherits the memory of `brick`. Returns only on failure. If the new
/// binary fails its trial run, `brick` keeps serving. If `is_stopping`, the successor is too.
pub(crate) fn restart_in_place(brick: &Brick, is_stopping: &dyn Fn() -> bool) -> Result<()> {
    let trial = same_command().env(TRIAL_VARIABLE, BrickHandover::versions()).output();
    let trial = trial.context("cannot run the new binary")?;
    let stderr = String::from_utf8_lossy(&trial.stderr);
    ensure!(trial.status.success(), "the new binary fails ({}): {}", trial.status, stderr.trim());
    ensure!(trial.stdout == BrickHandover::versions().as_bytes(), "the new binary is no brickvm");
    log::info!("it restarts, and keeps its memory");
    let handover = brick.hand_over()?;
    handover
        .files()
        .try_for_each(|file| fcntl(file, FcntlArg::F_SETFD(FdFlag::empty())).map(drop))?;
    let stopping = is_stopping().then_some((STOPPING_VARIABLE, "1"));
    log::error!("it stays with the old binary: {}", same_command().envs(stopping).exec());
    let error = Command::new("/proc/self/exe").args(env::args_os().skip(1)).envs(stopping).exec();
    Err(error).context("it cannot serve until it is told to restart again")
}

/// Sends `message` and `files` to systemd, as `sd_notify(3)` describes.
fn notify(message: &str, files: &[RawFd]) -> Result<()> {
    let name = env::var_os("NOTIFY_SOCKET").context("systemd has not set NOTIFY_SOCKET")?;
    let address = match name.as_bytes() {
        [b'@', name @ ..] => UnixAddr::new_abstract(name),
        path => UnixAddr::new(path),
    }?;
    let (socket, text) = (UnixDatagram::unbound()?, [IoSlice::new(message.as_bytes())]);
    let rights = Vec::from_iter((!files.is_empty()).then_some(ControlMessage::ScmRights(files)));
    sendmsg(socket.as_raw_fd(), &text, &rights, MsgFlags::empty(), Some(&address))?;
    Ok(())
}

/// Puts the memory of `brick` in systemd's file descriptor store, for the unit's next process.
pub(crate) fn store_with_systemd(brick: &Brick) -> Result<()> {
    clear_systemd_store()?;
    log::info!("it leaves its memory to its successor");
    let handover = brick.hand_over()?;
    let message = "FDSTORE=1\nFDNAME=brick\nFDPOLL=0";
    handover.files().try_for_each(|file| notify(message, &[file.as_raw_fd()]))
}

/// Empties systemd's file descriptor store, so that it does not pin the memory of freed leases.
pub(crate) fn clear_systemd_store() -> Result<()> {
    notify("FDSTOREREMOVE=1\nFDNAME=brick", &[]).context("cannot reach systemd")
}

#[cfg(test)]
mod tests {
    use remote_mem::{BrickSettings, SEGMENT_SIZE};

    use super::*;

    #[test]
    fn a_stop_that_arrives_during_a_restart_is_passed_to_the_successor() {
        let listener = net::Listener::bind(&"tcp://127.0.0.1:0".parse().unwrap(), false).unwrap();
        let brick = Brick::start(BrickSettings::new(SEGMENT_SIZE), vec![listener]).unwrap();
        let (signals, requests) = mpsc::channel();
        signals.send(Request::Restart).unwrap();
        let is_passed = Cell::new(false);
        let restart = |is_stopping: &dyn Fn() -> bool| {
            assert!(!is_stopping());
            signals.send(Request::Stop(Instant::now())).unwrap();
            is_passed.set(is_stopping());
            Ok(())
        };
        serve(&brick, &requests, restart, || true);
        assert!(is_passed.get());
    }
}
