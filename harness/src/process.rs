//! A child that is killed when it is dropped.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use images::Console;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use crate::{Error, Result, Site, wait_until};

/// Time enough for every thread that can stop to do so.
const STOP_TIME: Duration = Duration::from_secs(1);

/// A child process. Its standard error goes to a log.
pub struct Process {
    name: String,
    child: Child,
    log: PathBuf,
    shows_log: bool,
}

impl Process {
    /// Returns it, and its standard input and output.
    pub fn spawn(site: &Site, name: &str, command: &mut Command) -> Result<(Self, Console)> {
        let log = site.path(&format!("{name}.log"));
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(&log)?)
            .spawn()?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).expect("they are piped");
        Ok((
            Self { name: name.to_owned(), child, log, shows_log: site.shows_logs },
            Console::new(input, output),
        ))
    }

    /// Its id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// What it has written to standard error.
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// Sends `signal`, unless it has exited. After `SIGSTOP`, it waits for its threads to stop.
    pub fn signal(&mut self, signal: Signal) {
        let pid = Pid::from_raw(self.id().cast_signed());
        if self.check_alive().is_ok() && kill(pid, signal).is_ok() && signal == Signal::SIGSTOP {
            let events = WaitPidFlag::WSTOPPED | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
            // A vCPU that waits in the kernel for a page of its stopped pager never stops itself.
            let (events, start) = (events | WaitPidFlag::WNOHANG, Instant::now());
            while waitid(Id::Pid(pid), events) == Ok(WaitStatus::StillAlive)
                && start.elapsed() < STOP_TIME
            {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }

    /// Fails with its log if it has exited.
    pub fn check_alive(&mut self) -> Result<()> {
        let exited = self.child.try_wait()?;
        exited.map_or(Ok(()), |_| Err(Error::Exited { name: self.name.clone(), log: self.log() }))
    }

    /// Waits until `ready` has an answer, unless the process exits first.
    pub fn wait_until_ready<T>(&mut self, mut ready: impl FnMut() -> Option<T>) -> Result<T> {
        wait_until(&format!("{} is ready", self.name), || self.check_alive().map(|()| ready()))
    }

    /// Waits for it to exit.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        wait_until(&format!("{} exits", self.name), || Ok(self.child.try_wait()?))
    }

    /// Asks it to exit, and waits for that.
    pub fn terminate(&mut self) -> Result<ExitStatus> {
        self.signal(Signal::SIGTERM);
        self.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        if self.shows_log && !self.log().is_empty() {
            eprintln!("--- {}\n{}", self.log.display(), self.log());
        }
    }
}
