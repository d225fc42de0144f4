//! Talks to a guest over its serial console, across migrations.

use std::io::{self, Read, Write};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

/// Why a guest did not answer as expected.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum ConsoleError {
    #[error("the guest did not print {wanted:?} in time; its last output:\n{tail}")]
    Timeout { wanted: String, tail: String },
    #[error("the console closed before the guest printed {wanted:?}; its last output:\n{tail}")]
    Closed { wanted: String, tail: String },
    #[error("the guest answered {answer:?} to {command:?}")]
    Unexpected { command: String, answer: String },
    #[error("cannot type on the guest's console: {0}")]
    Input(#[from] io::Error),
}

type Result<T> = std::result::Result<T, ConsoleError>;

/// One VMM's end of a guest's console.
pub struct Console {
    input: Box<dyn Write + Send>,
    output: Receiver<(Instant, Vec<u8>)>,
    unread: Vec<u8>,
    /// When each byte of `unread` arrived.
    arrivals: Vec<Instant>,
    patience: Duration,
}

impl Console {
    /// Starts to collect `output`.
    pub fn new(input: impl Write + Send + 'static, mut output: impl Read + Send + 'static) -> Self {
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = output.read(&mut buffer) {
                // Drained even when nobody listens, so that the guest never blocks.
                let _ = sender.send((Instant::now(), buffer[..length].to_vec()));
            }
        });
        Self {
            input: Box::new(input),
            output: receiver,
            unread: Vec::new(),
            arrivals: Vec::new(),
            patience: Duration::from_secs(300),
        }
    }

    /// Sets how long [`Self::expect`] waits: five minutes at first.
    pub fn set_patience(&mut self, patience: Duration) {
        self.patience = patience;
    }

    /// Types `line` and Enter.
    pub fn send(&mut self, line: &str) -> Result<()> {
        Ok(self.input.write_all(format!("{line}\n").as_bytes())?)
    }

    fn append(&mut self, (time, bytes): (Instant, Vec<u8>)) {
        self.unread.extend(bytes);
        self.arrivals.resize(self.unread.len(), time);
    }

    /// The output that no call has consumed yet, with the time at which each byte arrived.
    pub fn unread(&mut self) -> (&[u8], &[Instant]) {
        while let Ok(chunk) = self.output.try_recv() {
            self.append(chunk);
        }
        (&self.unread, &self.arrivals)
    }

    /// Waits for `wanted`, consumes it, and returns what came before it.
    pub fn expect(&mut self, wanted: &str) -> Result<String> {
        let deadline = Instant::now() + self.patience;
        let mut searched = 0;
        loop {
            let mut windows = self.unread[searched..].windows(wanted.len());
            if let Some(offset) = windows.position(|window| window == wanted.as_bytes()) {
                let end = searched + offset;
                let before = String::from_utf8_lossy(&self.unread[..end]).replace('\r', "");
                self.unread.drain(..end + wanted.len());
                self.arrivals.drain(..end + wanted.len());
                return Ok(before);
            }
            searched = self.unread.len().saturating_sub(wanted.len());
            match self.output.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(chunk) => self.append(chunk),
                Err(error) => return Err(self.gave_up(wanted.to_owned(), error)),
            }
        }
    }

    fn gave_up(&self, wanted: String, error: RecvTimeoutError) -> ConsoleError {
        let tail = &self.unread[self.unread.len().saturating_sub(3000)..];
        let tail = String::from_utf8_lossy(tail).into_owned();
        match error {
            RecvTimeoutError::Timeout => ConsoleError::Timeout { wanted, tail },
            RecvTimeoutError::Disconnected => ConsoleError::Closed { wanted, tail },
        }
    }

    /// Runs `command` in the guest's shell, and returns its output if it succeeds.
    pub fn shell(&mut self, command: &str) -> Result<String> {
        // The quotes keep the terminal's echo from matching.
        self.send(&format!("echo '<'out'>'; {command}; echo '<'status'>'$?"))?;
        self.expect("<out>")?;
        let answer = self.expect("<status>")?.trim().to_owned();
        match self.expect("\n")?.as_str() {
            "0" => Ok(answer),
            _ => Err(ConsoleError::Unexpected { command: command.to_owned(), answer }),
        }
    }
}
