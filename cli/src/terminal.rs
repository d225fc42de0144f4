//! A terminal as the guest's console: every key goes to the guest, but for Ctrl-A x, which quits.

use std::io::{self, PipeReader, Read, Write};
use std::thread;

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use nix::unistd::{Pid, getpgrp, tcgetpgrp};

const CTRL_A: u8 = 1;

/// The terminal is put back as it was when this is dropped.
pub(crate) struct RawTerminal(Termios);

impl RawTerminal {
    /// If standard input is a terminal that we are in the foreground of, returns the guest's keys.
    pub(crate) fn enter() -> Result<Option<(Self, PipeReader)>> {
        if tcgetpgrp(io::stdin()) != Ok(getpgrp()) {
            return Ok(None);
        }
        log::info!("this terminal is the guest's console; Ctrl-A x quits");
        let before = tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        cfmakeraw(&mut raw);
        // Logs still need their newlines translated.
        raw.output_flags = before.output_flags;
        tcsetattr(io::stdin(), SetArg::TCSANOW, &raw)?;

        let (terminal, (keys, mut guest)) = (Self(before), io::pipe()?);
        thread::Builder::new().name("keyboard".into()).spawn(move || {
            let mut typed = io::stdin().lock().bytes().map_while(Result::ok);
            while let Some(key) = typed.next() {
                match if key == CTRL_A { typed.next() } else { None } {
                    Some(b'x') => drop(kill(Pid::this(), Signal::SIGTERM)),
                    None | Some(CTRL_A) => drop(guest.write_all(&[key])),
                    Some(next) => drop(guest.write_all(&[key, next])),
                }
            }
        })?;
        Ok(Some((terminal, keys)))
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, &self.0);
    }
}
