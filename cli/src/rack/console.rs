//! `brickvm rack console` and `brickvm rack logs`, which read a guest's console through the controller.

use std::io::{self, IsTerminal, Read, Write};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand};
use rack::{Client, Name, VmState, VmView};

use super::client::ClientCommand;
use crate::signals::StopSignals;
use crate::terminal::RawTerminal;

/// How long one request waits for output. Once piped input has ended, so long a silence ends the console.
const POLL_TIME: Duration = Duration::from_secs(2);
/// How much of the history a console starts with, so that it shows the prompt.
const CONTEXT_LINES: usize = 10;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Attach this terminal to a VM's console. Ctrl-A x leaves it, and the VM runs on
    Console(ClientCommand<Console>),
    /// Print the last 128 KiB of a VM's console, from all of its boots and hosts
    Logs(ClientCommand<Logs>),
}

#[derive(Args)]
pub(super) struct Console {
    /// The VM's name
    name: Name,
}

#[derive(Args)]
pub(super) struct Logs {
    /// The VM's name
    name: Name,
    /// Go on printing what the guest writes, until Ctrl-C
    #[arg(long, short)]
    follow: bool,
}

/// What the threads of a console report.
enum Event {
    Output(Vec<u8>),
    /// The guest has written nothing for [`POLL_TIME`].
    Silence,
    EndOfInput,
    End(Result<()>),
}

/// Returns the last lines of `history` as plain text. Replayed escape sequences would make the terminal
/// answer questions that the guest has asked long ago.
fn context(history: &[u8]) -> Vec<u8> {
    let text = anstream::adapter::strip_bytes(history).into_vec();
    let line_ends = text.iter().enumerate().filter(|(_, byte)| **byte == b'\n');
    text[line_ends.rev().nth(CONTEXT_LINES).map_or(0, |(end, _)| end + 1)..].into()
}

fn relay_keys(client: &Client, name: &Name, mut keys: impl Read) -> Result<()> {
    let mut buffer = [0; 4096];
    loop {
        match keys.read(&mut buffer)? {
            0 => return Ok(()),
            length => client.type_on_console(name, &buffer[..length])?,
        }
    }
}

fn relay_output(client: &Client, name: &Name, mut from: u64, events: &Sender<Event>) -> Result<()> {
    let mut is_paused = false;
    loop {
        let output;
        (output, from) = client.read_console(name, from, POLL_TIME)?;
        if !output.is_empty() {
            events.send(Event::Output(output))?;
            continue;
        }
        let state = client.get::<VmView>(&format!("/v1/vms/{name}"))?.state;
        let was_paused = std::mem::replace(&mut is_paused, state == VmState::Paused);
        match state {
            VmState::Stopped | VmState::Failed => {
                log::info!("{name} has stopped");
                return Ok(());
            }
            VmState::Paused if !was_paused => {
                log::info!("{name} is paused, and gets its input when it resumes")
            }
            _ => {}
        }
        events.send(Event::Silence)?;
    }
}

impl Console {
    fn run(self, client: &Client) -> Result<()> {
        // This fails early if the token may not type, or the VM does not run.
        client.type_on_console(&self.name, &[])?;
        let (history, from) = client.read_console(&self.name, 0, Duration::ZERO)?;
        let (sender, events) = mpsc::channel();
        let stop = sender.clone();
        StopSignals::block()?.handle(move || _ = stop.send(Event::End(Ok(()))))?;
        let (terminal, keys): (_, Box<dyn Read + Send>) = match RawTerminal::enter()? {
            Some((terminal, keys)) => (Some(terminal), Box::new(keys)),
            None => (None, Box::new(io::stdin())),
        };
        if terminal.is_some() {
            sender.send(Event::Output(context(&history)))?;
        }
        let (name, own_client, report) = (self.name.clone(), client.clone(), sender.clone());
        thread::Builder::new().name("keys".into()).spawn(move || {
            let result = relay_keys(&own_client, &name, keys);
            report.send(if result.is_ok() { Event::EndOfInput } else { Event::End(result) })
        })?;
        let client = client.clone();
        thread::Builder::new().name("output".into()).spawn(move || {
            sender.send(Event::End(relay_output(&client, &self.name, from, &sender)))
        })?;
        let (mut out, mut has_input_ended) = (io::stdout(), false);
        loop {
            match events.recv()? {
                Event::Output(bytes) => out.write_all(&bytes).and_then(|()| out.flush())?,
                Event::EndOfInput => has_input_ended = true,
                Event::Silence if has_input_ended => return Ok(()),
                Event::Silence => {}
                Event::End(result) => return result,
            }
        }
    }
}

impl Logs {
    fn run(self, client: &Client) -> Result<()> {
        // A guest's escape sequences must not control the terminal of someone who only reads its log.
        let mut out: Box<dyn Write> = match io::stdout() {
            out if out.is_terminal() => Box::new(anstream::StripStream::new(out)),
            out => Box::new(out),
        };
        let (mut from, mut wait) = (0, Duration::ZERO);
        loop {
            let output;
            (output, from) = client.read_console(&self.name, from, wait)?;
            out.write_all(&output).and_then(|()| out.flush())?;
            // An agent sends the output of a console that nobody reads only now and then, so ask twice.
            wait = match (self.follow, wait.is_zero()) {
                (true, _) => POLL_TIME,
                (false, true) => Duration::from_millis(200),
                (false, false) => return Ok(()),
            };
        }
    }
}

impl Command {
    pub(super) fn run(self) -> Result<()> {
        match self {
            Self::Console(call) => call.run(Console::run),
            Self::Logs(call) => call.run(Logs::run),
        }
    }
}
