//! A pseudo-terminal for the guest's console, to which a user or libvirt attaches at will.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::thread;

use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, poll};
use nix::pty::{posix_openpt, ptsname_r, unlockpt};
use nix::sys::termios::{SetArg, cfmakeraw, tcgetattr, tcsetattr};
use vmm::Console;

/// How long output waits for a reader that falls behind. After that it is dropped, until there is room.
const READER_TIMEOUT_MS: u16 = 1000;

/// An open pseudo-terminal.
pub(super) struct Pty {
    master: File,
    /// Held so that the terminal does not hang up when a client leaves.
    _terminal: File,
    pub(super) path: PathBuf,
}

impl Pty {
    pub(super) fn open() -> io::Result<Self> {
        let master =
            posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        unlockpt(&master)?;
        let path = PathBuf::from(ptsname_r(&master)?);
        let terminal = File::options()
            .read(true)
            .write(true)
            .custom_flags(OFlag::O_NOCTTY.bits())
            .open(&path)?;
        let mut settings = tcgetattr(&terminal)?;
        cfmakeraw(&mut settings);
        tcsetattr(&terminal, SetArg::TCSANOW, &settings)?;
        Ok(Self { master: OwnedFd::from(master).into(), _terminal: terminal, path })
    }

    /// Connects the terminal to a new guest console.
    pub(super) fn console(&self) -> io::Result<Console> {
        let ((mut from_guest, output), master) = (io::pipe()?, self.master.try_clone()?);
        thread::Builder::new().name("console".into()).spawn(move || {
            let (mut buffer, mut has_reader) = ([0; 4096], true);
            while let Ok(size @ 1..) = from_guest.read(&mut buffer) {
                let mut rest = &buffer[..size];
                while !rest.is_empty() {
                    let timeout = if has_reader { READER_TIMEOUT_MS } else { 0 };
                    let _ = poll(&mut [PollFd::new(master.as_fd(), PollFlags::POLLOUT)], timeout);
                    let written = (&master).write(rest);
                    has_reader = written.is_ok();
                    rest = &rest[written.unwrap_or(rest.len())..];
                }
            }
        })?;
        Console::new(&self.master, output)
    }
}
