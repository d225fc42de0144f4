//! Tells a peer that has died on this host from one that is cut off. Of a peer on another host,
//! nothing can tell that.

use std::{fs, io};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Process {
    /// The kernel's boot id, and the namespace in which `pid` counts.
    place: Option<(String, String)>,
    pid: u32,
    started: String,
}

/// The state and the start time of a process.
fn stat(pid: u32) -> io::Result<(String, String)> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    // The name before these fields may contain anything.
    let mut fields =
        text.rsplit(')').next().unwrap_or_default().split_whitespace().map(str::to_owned);
    fields.next().zip(fields.nth(18)).ok_or(io::ErrorKind::InvalidData.into())
}

impl Process {
    pub(super) fn current() -> Self {
        let identify = || {
            let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
            let namespace = fs::read_link("/proc/self/ns/pid")?.display().to_string();
            let pid = std::process::id();
            io::Result::Ok(Self { place: Some((boot, namespace)), pid, started: stat(pid)?.1 })
        };
        identify().unwrap_or_default()
    }

    pub(super) fn is_local(&self) -> bool {
        self.place.is_some() && self.place == Self::current().place
    }

    pub(super) fn is_known_dead(&self) -> bool {
        // `/proc` may hide other users' processes, so only a signal can show that there is none.
        let pid = nix::unistd::Pid::from_raw(self.pid.cast_signed().max(1));
        let gone = nix::sys::signal::kill(pid, None) == Err(nix::errno::Errno::ESRCH);
        let ended = |(state, started): (String, String)| state == "Z" || started != self.started;
        self.is_local() && (gone || stat(self.pid).is_ok_and(ended))
    }
}
