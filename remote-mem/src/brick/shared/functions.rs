//! Runs a function over a range of a shared segment, in a worker process. [`compute::worker`] has the
//! messages.
//!
//! The worker can only read the segment. Its writes come back here, and are checked and committed
//! like any others.

use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use compute::worker::{Job, Limits, MAX_FRAME_SIZE, Report};
use compute::{Call, Output};
use net::WireError;
use nix::poll::{PollFd, PollFlags, ppoll};
use parking_lot::{Condvar, Mutex};

use super::serve::{Connection, Ending};
use crate::BrickError;
use crate::protocol::HEARTBEAT_INTERVAL;
use crate::protocol::shared::{ComputeReply, Entry, Login};
use crate::shared::Patch;

/// The pause before a write is tried again, while the replicas are changing.
const RETRY_DELAY: Duration = Duration::from_millis(10);

/// How a brick runs functions.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ComputeSettings {
    /// The path of `brickvm-compute`.
    pub program: PathBuf,
    /// What each call may use.
    pub limits: Limits,
}

impl ComputeSettings {
    /// Returns the settings for `program`, whose calls get these `limits`.
    pub fn new(program: PathBuf, limits: Limits) -> Self {
        Self { program, limits }
    }
}

/// Keeps a brick to one worker for each of its cores.
pub(in crate::brick) struct Workers {
    idle: Mutex<usize>,
    freed: Condvar,
}

impl Default for Workers {
    fn default() -> Self {
        let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
        Self { idle: cores.into(), freed: Condvar::new() }
    }
}

impl Workers {
    /// Returns the right to run a worker, or `None` if all are still busy after `timeout`.
    fn take(&self, timeout: Duration) -> Option<Permit<'_>> {
        let mut idle = self.idle.lock();
        self.freed.wait_while_for(&mut idle, |idle| *idle == 0, timeout);
        *idle = idle.checked_sub(1)?;
        Some(Permit(self))
    }
}

struct Permit<'a>(&'a Workers);

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        *self.0.idle.lock() += 1;
        self.0.freed.notify_one();
    }
}

/// A worker process, which is killed when this is dropped.
struct Worker {
    child: Child,
    socket: UnixStream,
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// Why a call has no output: it has failed, or else its client has gone.
enum Failure {
    Call(compute::Error),
    Client(WireError),
}

impl From<compute::Error> for Failure {
    fn from(error: compute::Error) -> Self {
        Self::Call(error)
    }
}

fn other(cause: impl ToString) -> compute::Error {
    compute::Error::Other(cause.to_string())
}

/// One call, on its client's connection.
struct Run<'a> {
    connection: &'a Connection<'a>,
    settings: &'a ComputeSettings,
    login: Option<Login>,
    call: Call,
    last_heartbeat: Instant,
}

/// Receives a call on `connection`, runs it, and sends the result.
pub(super) fn serve(connection: &Connection, login: Option<Login>) -> Result<(), Ending> {
    let cause = "it runs no functions; start it with --compute";
    let settings =
        connection.ledger.settings.compute.as_ref().ok_or(BrickError::Other(cause.into()))?;
    let stream = &**connection.stream;
    connection.send_view(connection.replica.add_reader(connection.stream)?)?;
    let call = net::receive(stream, MAX_FRAME_SIZE)?;
    let result =
        match (Run { connection, settings, login, call, last_heartbeat: Instant::now() }).run() {
            Ok(output) => Ok(output),
            Err(Failure::Call(error)) => Err(error),
            Err(Failure::Client(error)) => return Err(error.into()),
        };
    Ok(net::send(stream, &ComputeReply::Done(result)).map(drop)?)
}

impl Run<'_> {
    /// Tells the client now and then that the call goes on. Fails if the client has gone.
    fn keep_alive(&mut self) -> Result<(), Failure> {
        if self.last_heartbeat.elapsed() >= HEARTBEAT_INTERVAL {
            self.last_heartbeat = Instant::now();
            net::send(&**self.connection.stream, &ComputeReply::Running)
                .map_err(Failure::Client)?;
        }
        Ok(())
    }

    fn start_worker(&self) -> io::Result<Worker> {
        let (socket, theirs) = UnixStream::pair()?;
        let child = Command::new(&self.settings.program)
            .env_clear()
            .stdin(self.connection.replica.memory.reopen(false)?)
            .stdout(OwnedFd::from(theirs))
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Worker { child, socket })
    }

    fn run(mut self) -> Result<Output, Failure> {
        self.call.validate(self.connection.replica.memory.size)?;
        let _permit = loop {
            match self.connection.ledger.workers.take(HEARTBEAT_INTERVAL) {
                Some(permit) => break permit,
                None => self.keep_alive()?,
            }
        };
        let mut worker = self
            .start_worker()
            .map_err(|cause| other(format!("cannot start a worker: {cause}")))?;
        let job = Job { call: self.call.clone(), limits: self.settings.limits };
        let mut sent = net::send(&worker.socket, &job);
        while sent.is_ok() {
            self.keep_alive()?;
            let mut fds = [PollFd::new(worker.socket.as_fd(), PollFlags::POLLIN)];
            if ppoll(&mut fds, Some(HEARTBEAT_INTERVAL.into()), None) != Ok(1) {
                continue;
            }
            match net::receive(&worker.socket, MAX_FRAME_SIZE) {
                Ok(Report::Done(result)) => return Ok(result?),
                Ok(Report::Write(offset, bytes)) => {
                    self.write(offset, bytes)?;
                    sent = net::send(&worker.socket, &());
                }
                Err(_) => break,
            }
        }
        Err(self.explain_death(&mut worker).into())
    }

    /// Returns why `worker` has given no result.
    fn explain_death(&self, worker: &mut Worker) -> compute::Error {
        let Limits { time, memory } = self.settings.limits;
        match worker.child.kill().and_then(|()| worker.child.wait()) {
            Ok(status) if status.signal() == Some(libc::SIGXCPU) => {
                compute::Error::Limit(format!("{time:?} of CPU time"))
            }
            // Rust aborts when an allocation fails.
            Ok(status) if status.signal() == Some(libc::SIGABRT) => {
                compute::Error::Limit(format!("{} MiB of memory", memory >> 20))
            }
            Ok(status) => other(format!("the worker has ended with {status}")),
            Err(cause) => other(cause),
        }
    }

    /// Commits a write of the function, unless the session that has called it has ended.
    fn write(&mut self, offset: usize, bytes: Vec<u8>) -> Result<(), Failure> {
        if !self.connection.can_write {
            return Err(compute::Error::ReadOnly.into());
        }
        compute::Error::check_range(offset, bytes.len(), self.call.range.len(), "range")?;
        let patch = Patch::new(self.call.target() + offset, bytes);
        loop {
            let mut state = self.connection.replica.state.lock();
            self.login
                .iter()
                .try_for_each(|login| state.durable.coordination.check_login(login))
                .map_err(other)?;
            if state.can_commit() {
                return Ok(self
                    .connection
                    .commit(&mut state, Entry::Write(patch))
                    .map_err(other)?);
            }
            if let Some(trouble) = &state.trouble {
                return Err(other(trouble).into());
            }
            drop(state);
            self.keep_alive()?;
            thread::sleep(RETRY_DELAY);
        }
    }
}
