//! The folder and the process of one VMM. A load balancer's are kept in the same way.
//!
//! The VMM and its supervisor both hold a lock on the file `log`, so any later agent can tell
//! whether they still run. The VMM's seccomp filter keeps it from releasing that lock.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use net::Tls;
use nix::libc::O_NONBLOCK;
use nix::sys::signal::{Signal, kill};
use nix::sys::stat::Mode;
use nix::unistd::{Pid, mkfifo};
use parking_lot::RwLock;

use super::sandbox::Allowed;
use super::supervisor::{
    CONSOLE_FILE, INPUT_FILE, PID_FILE, STATUS_CANNOT_RUN, STATUS_FILE, STATUS_NOT_FOUND,
};
use super::{AgentSettings, sandbox, tap};
use crate::messages::{Base64, ConsoleOutput, DesiredVmm, HISTORY_SIZE, VmmState};
use crate::{Error, Result};

/// The size in bytes above which a console or a log is rotated to a file that ends in `.old`.
const MAX_OUTPUT: u64 = 1 << 20;
/// The number of folders of exited VMMs that are kept for their logs.
const MAX_ARCHIVED: usize = 32;
/// The folder for the VM's own key and certificate.
const TLS_FOLDER: &str = "tls";

/// The standard error of the VMM and its supervisor, which both hold the lock on it.
const LOG_FILE: &str = "log";
/// The reason why the agent has aborted the VMM, if it has.
pub(super) const FAILURE_FILE: &str = "failure";
/// Exists once the VMM has started its VM.
pub(super) const STARTED_FILE: &str = "started";
/// The number of bytes that have been rotated out of the console's file.
const ROTATED_FILE: &str = "rotated";
/// The subfolders of the agent's folder that hold the instances of each kind.
pub(super) const VMMS: &str = "vmms";
pub(super) const BALANCERS: &str = "balancers";
/// The length of a clock tick in `/proc`. `USER_HZ` is 100 on x86-64.
const TICK_MS: u64 = 10;

/// Held for writing while a console's file is rotated or moved, and for reading while one is read.
static CONSOLE_LOCK: RwLock<()> = RwLock::new(());

/// The folder `vmms/NUMBER` of one VMM, and the process that runs in it. All state is in the
/// folder, so a restarted agent sees the same.
#[derive(Clone)]
pub(super) struct Instance {
    pub(super) folder: PathBuf,
    /// The folder that the folders of exited VMMs are moved to.
    ended: PathBuf,
    pub(super) number: u64,
}

/// Returns the numbers that name entries of `folder`, in ascending order.
fn list_numbers(folder: &Path) -> io::Result<Vec<u64>> {
    let mut all = Vec::from_iter(
        fs::read_dir(folder)?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()),
    );
    all.sort_unstable();
    Ok(all)
}

fn rotated_bytes(folder: &Path) -> u64 {
    fs::read_to_string(folder.join(ROTATED_FILE))
        .ok()
        .and_then(|text| text.parse().ok())
        .unwrap_or(0)
}

/// Returns the last line of the log at `path`, which is the message with which a program has failed.
pub(super) fn last_line(path: &Path) -> Option<String> {
    let (mut log, mut tail) = (File::open(path).ok()?, Vec::new());
    let _ = log.seek(SeekFrom::End(-500));
    log.read_to_end(&mut tail).ok()?;
    Some(String::from_utf8_lossy(&tail).lines().last()?.trim_start_matches("brickvm: ").to_owned())
}

impl Instance {
    /// Returns the numbers of the instances of one `kind` in the agent's `folder`, whose layout is created
    /// if it is missing.
    pub(super) fn find_all(kind: &str, folder: &Path) -> Result<Vec<u64>> {
        crate::os::create_private_folder(&folder.join(kind))
            .and(crate::os::create_private_folder(&folder.join("ended")))?;
        list_numbers(&folder.join(kind)).map_err(Error::file(folder))
    }

    pub(super) fn new(kind: &str, number: u64, settings: &AgentSettings) -> Self {
        Self {
            folder: settings.folder.join(format!("{kind}/{number}")),
            ended: settings.folder.join("ended"),
            number,
        }
    }

    /// Returns a client of the VMM's REST socket.
    pub(super) fn api(&self) -> rest::Client {
        rest::Client::new(self.folder.join("api"))
    }

    pub(super) fn has_been_started(&self) -> bool {
        self.folder.exists()
    }

    /// Returns the trimmed contents of the file `name` in the VMM's folder, if it can be read.
    pub(super) fn read(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.folder.join(name)).ok().map(|text| text.trim().to_owned())
    }

    pub(super) fn write(&self, name: &str, text: &str) -> io::Result<()> {
        fs::write(self.folder.join(name), text)
    }

    /// Issues the VM's own certificate, or updates it after the host's has changed. Does nothing
    /// without TLS.
    pub(super) fn update_certificate(
        &self,
        desired: &DesiredVmm,
        settings: &AgentSettings,
    ) -> io::Result<()> {
        let (folder, user) = (self.folder.join(TLS_FOLDER), sandbox::user(desired, settings));
        let Some(host) = settings.tls.as_ref().filter(|_| self.has_been_started()) else {
            return Ok(());
        };
        // A VMM keeps its user, even if the agent is restarted with other options.
        let group = folder.join(Tls::KEY).metadata().map_or(user, |key| Some(key.gid()));
        host.delegate(&desired.holder, &folder, group)
            .map_err(|cause| io::Error::other(format!("cannot make the VM's certificate: {cause}")))
    }

    /// Creates the folder, and starts an idle VMM in it, which can reach only `paths`. Returns the
    /// supervisor's process.
    pub(super) fn start_vmm(
        &self,
        desired: &DesiredVmm,
        mut paths: Vec<Allowed>,
        settings: &AgentSettings,
    ) -> io::Result<Child> {
        let user = sandbox::user(desired, settings);
        if user.is_some() {
            sandbox::check_sockets(desired)?;
        } else {
            // A VMM with its own user gets no write access to its folder, whose files the agent trusts.
            paths.push((self.folder.clone(), false));
        }
        fs::create_dir(&self.folder)?;
        self.update_certificate(desired, settings)?;
        self.start(settings, |command| {
            command.arg(&settings.program).arg("--api-sock").arg(self.folder.join("api"));
            command.args(["--id", &desired.holder, "--pause-when-stalled", "--timeout"]);
            command
                .arg(format!("{}ms", desired.timeout_ms))
                .args(settings.insecure.then_some("--insecure"));
            let certificates = settings.tls.as_ref().map(|_| self.folder.join(TLS_FOLDER));
            command.env("BRICKVM_TLS", certificates.unwrap_or_default());
            sandbox::confine(command, user, paths);
        })
    }

    /// Starts a supervisor in the folder, which must exist, with the program that `complete` adds to its command.
    pub(super) fn start(
        &self,
        settings: &AgentSettings,
        complete: impl FnOnce(&mut Command),
    ) -> io::Result<Child> {
        mkfifo(&self.folder.join(INPUT_FILE), Mode::S_IRUSR | Mode::S_IWUSR)?;
        let log = File::options().create(true).append(true).open(self.folder.join(LOG_FILE))?;
        log.lock()?;
        let mut command = Command::new(&settings.program);
        complete(command.args(["rack", "supervise", "--"]));
        // A separate process group keeps a Ctrl-C that is meant for the agent from the VMM.
        command
            .current_dir(&self.folder)
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log);
        let _guard = tap::SPAWN_LOCK.lock();
        command.spawn().map_err(|cause| {
            io::Error::other(format!("cannot run {}: {cause}", settings.program.display()))
        })
    }

    /// Returns whether the VMM or its supervisor still holds the lock on the log. Returns `true` if
    /// that cannot be determined.
    pub(super) fn is_alive(&self) -> bool {
        match File::open(self.folder.join(LOG_FILE)) {
            Ok(log) => log.try_lock_shared().is_err(),
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        }
    }

    /// Returns the VMM's process id, but only while the VMM is alive, since ids are reused.
    fn pid(&self) -> Option<i32> {
        self.read(PID_FILE)?.parse().ok().filter(|pid| *pid > 1 && self.is_alive())
    }

    /// Sends `signal` to the VMM, if it is alive.
    pub(super) fn signal(&self, signal: Signal) {
        if let Some(pid) = self.pid() {
            let _ = kill(Pid::from_raw(pid), signal);
        }
    }

    /// Returns the CPU time that the VMM has used, in user and kernel mode together.
    pub(super) fn cpu_time(&self) -> Option<Duration> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.pid()?)).ok()?;
        // `utime` and `stime` are fields 14 and 15 in proc(5). Field 3 follows the name's `)`.
        let fields = stat.rsplit(')').next()?.split_whitespace().skip(11).take(2);
        Some(Duration::from_millis(
            TICK_MS * fields.map(|ticks| ticks.parse::<u64>().ok()).sum::<Option<u64>>()?,
        ))
    }

    /// Returns the final state of a VMM that is no longer alive.
    pub(super) fn exit_state(&self) -> VmmState {
        let last_log_line = || last_line(&self.folder.join(LOG_FILE));
        let status = self.read(STATUS_FILE).and_then(|text| text.parse::<i32>().ok());
        VmmState::Failed(match (self.read(FAILURE_FILE), status) {
            (Some(cause), _) => cause,
            (None, Some(0)) => return VmmState::Exited,
            // The VMM exits with 1 after an error, and with 2 if its arguments are wrong.
            (None, Some(1 | 2 | STATUS_CANNOT_RUN | STATUS_NOT_FOUND)) => {
                last_log_line().unwrap_or("it has failed".into())
            }
            (None, Some(status)) => format!("it has ended with the status {status}"),
            // The supervisor has failed before it could start the VMM.
            (None, None) if self.read(PID_FILE).is_none() => {
                last_log_line().unwrap_or("it has not started".into())
            }
            (None, None) => "it has been killed, or its host has restarted".into(),
        })
    }

    /// Rotates the console and the log when they get large, so that a guest cannot fill the host's
    /// disk.
    pub(super) fn rotate_output(&self) -> io::Result<()> {
        for name in [CONSOLE_FILE, LOG_FILE] {
            let path = self.folder.join(name);
            if fs::metadata(&path).is_ok_and(|file| file.len() > MAX_OUTPUT) {
                let _guard = CONSOLE_LOCK.write();
                let copied = fs::copy(&path, path.with_extension("old"));
                let size = File::options().write(true).open(path)?.set_len(0).and(copied)?;
                if name == CONSOLE_FILE {
                    self.write(ROTATED_FILE, &(rotated_bytes(&self.folder) + size).to_string())?;
                }
            }
        }
        Ok(())
    }

    /// Returns what the VMM has written to its console from the offset `from` on, even if it has been
    /// archived. What is more than the controller would keep is skipped.
    pub(super) fn read_console(&self, from: u64) -> ConsoleOutput {
        let _guard = CONSOLE_LOCK.read();
        let (is_finished, archived) = (!self.is_alive(), self.ended.join(self.number.to_string()));
        let folder = if self.has_been_started() { &self.folder } else { &archived };
        let (rotated, current) = (rotated_bytes(folder), folder.join(CONSOLE_FILE));
        let size = |path: &Path| fs::metadata(path).map_or(0, |file| file.len());
        let (old, end) = (current.with_extension("old"), rotated + size(&current));
        let (old_start, mut data) = (rotated.saturating_sub(size(&old)), Vec::new());
        let offset = from.max(end.saturating_sub(HISTORY_SIZE as u64)).max(old_start);
        for (path, file_start, file_end) in [(old, old_start, rotated), (current, rotated, end)] {
            let start = offset.max(file_start);
            let mut part =
                vec![
                    0;
                    file_end.saturating_sub(start).try_into().expect("it is at most the history")
                ];
            if !part.is_empty()
                && File::open(path)
                    .and_then(|file| file.read_exact_at(&mut part, start - file_start))
                    .is_err()
            {
                break;
            }
            data.extend(part);
        }
        ConsoleOutput { offset, data: Base64(data), is_finished }
    }

    /// Sends `keys` to the guest. They are dropped if the VMM is gone, or has left much earlier input unread.
    pub(super) fn type_on_console(&self, keys: &[u8]) {
        let input =
            File::options().write(true).custom_flags(O_NONBLOCK).open(self.folder.join(INPUT_FILE));
        let _ = input.and_then(|mut input| input.write_all(keys));
    }

    /// Deletes the key of an exited VMM, moves its folder to `ended`, and prunes the oldest there.
    pub(super) fn archive(&self) -> io::Result<()> {
        let _ = fs::remove_dir_all(self.folder.join(TLS_FOLDER));
        if self.has_been_started() {
            let _guard = CONSOLE_LOCK.write();
            fs::rename(&self.folder, self.ended.join(self.number.to_string()))
                .or_else(|_| fs::remove_dir_all(&self.folder))?;
        }
        let mut old = list_numbers(&self.ended)?.into_iter().rev().skip(MAX_ARCHIVED);
        old.try_for_each(|number| fs::remove_dir_all(self.ended.join(number.to_string())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offsets_in_a_console_s_output_outlast_its_rotation_and_its_archiving() {
        let folder = tempfile::tempdir().unwrap();
        let settings = AgentSettings::new(folder.path().into(), PathBuf::new(), 0);
        Instance::find_all(VMMS, folder.path()).unwrap();
        let instance = Instance::new(VMMS, 1, &settings);
        fs::create_dir(&instance.folder).unwrap();
        instance.write(CONSOLE_FILE, &(" ".repeat(1 << 20) + "before, ")).unwrap();
        instance.rotate_output().unwrap();
        instance.write(CONSOLE_FILE, "after").unwrap();
        instance.archive().unwrap();
        let read = |from| {
            let ConsoleOutput { offset, data, .. } = instance.read_console(from);
            (offset + data.0.len() as u64, String::from_utf8(data.0).unwrap())
        };
        assert_eq!(read(MAX_OUTPUT), (MAX_OUTPUT + 13, "before, after".into()));
        assert_eq!(read(MAX_OUTPUT + 10), (MAX_OUTPUT + 13, "ter".into()));
        assert_eq!((read(0).0, read(0).1.len()), (MAX_OUTPUT + 13, HISTORY_SIZE));
    }
}
