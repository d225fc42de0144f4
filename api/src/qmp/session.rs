//! One client: its requests, and the queue of what it is sent.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::thread;

use nix::sys::socket::{Shutdown, shutdown};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::commands::{self, Arguments};
use super::{Failure, Monitor, Reply, queries};

const MAX_REQUEST: u64 = 64 << 10;
/// A client that is so many messages behind is hung up on.
const MAX_BACKLOG: usize = 1024;

/// The way to a client. A thread of its own writes, so that a slow one holds up nobody.
pub(super) struct Outbox {
    queue: SyncSender<String>,
    unsent: Arc<AtomicUsize>,
    connection: OwnedFd,
}

impl Outbox {
    fn new(mut output: File) -> Option<Arc<Self>> {
        let ((queue, messages), unsent) =
            (mpsc::sync_channel::<String>(MAX_BACKLOG), Arc::new(AtomicUsize::new(0)));
        let outbox =
            Self { queue, unsent: unsent.clone(), connection: output.try_clone().ok()?.into() };
        let write = move || {
            for message in messages {
                if output.write_all(format!("{message}\r\n").as_bytes()).is_err() {
                    let _ = shutdown(output.as_raw_fd(), Shutdown::Both);
                }
                unsent.fetch_sub(1, Ordering::SeqCst);
            }
        };
        thread::Builder::new().name("qmp".into()).spawn(write).ok().map(|_| outbox.into())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.unsent.load(Ordering::SeqCst) == 0
    }

    /// It never waits.
    pub(super) fn send_event(&self, event: Value) {
        self.unsent.fetch_add(1, Ordering::SeqCst);
        if self.queue.try_send(event.to_string()).is_err() {
            self.unsent.fetch_sub(1, Ordering::SeqCst);
            let _ = shutdown(self.connection.as_raw_fd(), Shutdown::Both);
        }
    }

    fn send(&self, message: Value) {
        self.unsent.fetch_add(1, Ordering::SeqCst);
        let _ = self.queue.send(message.to_string());
    }

    fn reply(&self, id: Option<Value>, reply: Reply) {
        let mut message =
            reply.map_or_else(|error| json!({ "error": error }), |it| json!({ "return": it }));
        id.into_iter().for_each(|id| message["id"] = id);
        self.send(message);
    }
}

fn command_of(mut request: Map<String, Value>) -> Result<(String, Arguments), Failure> {
    let wrong = |cause: &str| Err(Failure::generic(format!("QMP input {cause}")));
    match (
        request.remove("execute"),
        request.remove("arguments").unwrap_or(json!({})),
        request.keys().next(),
    ) {
        (_, _, Some(member)) => wrong(&format!("member '{member}' is unexpected")),
        (None, ..) => wrong("lacks member 'execute'"),
        (Some(Value::String(name)), Value::Object(arguments), _) => {
            Ok((name, Arguments(arguments)))
        }
        (Some(Value::String(_)), ..) => wrong("member 'arguments' must be an object"),
        (Some(_), ..) => wrong("member 'execute' must be a string"),
    }
}

fn negotiate(mut arguments: Arguments) -> Reply {
    let wanted: Vec<String> = arguments.optional("enable")?.unwrap_or_default();
    arguments.finish()?;
    wanted.first().map_or(Ok(json!({})), |name| {
        Err(Failure::generic(format!("Capability {name} not available")))
    })
}

/// The next request, or `None` if no more can come.
fn receive(input: &mut BufReader<File>, outbox: &Outbox) -> Option<Value> {
    loop {
        let mut limited = input.by_ref().take(MAX_REQUEST);
        match Value::deserialize(&mut serde_json::Deserializer::from_reader(&mut limited)) {
            Ok(request) => return Some(request),
            Err(_) if limited.limit() == 0 => {
                outbox.reply(
                    None,
                    Err(Failure::generic(format!("a request may have {MAX_REQUEST} bytes"))),
                );
                return None;
            }
            Err(error) if error.is_io() || error.is_eof() => return None,
            Err(error) => {
                outbox.reply(None, Err(Failure::generic(format!("JSON parse error, {error}"))));
                // The rest of the line goes with it, as far as that has arrived.
                let rest = input.buffer();
                input.consume(
                    rest.iter().position(|byte| *byte == b'\n').map_or(rest.len(), |end| end + 1),
                );
            }
        }
    }
}

pub(super) fn run(monitor: &Monitor, input: File, output: File) {
    let (Some(outbox), mut input) = (Outbox::new(output), BufReader::new(input)) else { return };
    outbox.send(json!({ "QMP": { "version": queries::version(), "capabilities": [] } }));
    let (mut has_negotiated, unknown) =
        (false, |cause: &str| Err(Failure::new("CommandNotFound", cause)));
    while let Some(request) = receive(&mut input, &outbox) {
        let Value::Object(mut request) = request else {
            outbox.reply(None, Err(Failure::generic("QMP input must be a JSON object")));
            continue;
        };
        let (id, mut quits) = (request.remove("id"), false);
        let reply = command_of(request).and_then(|(name, arguments)| {
            match (name.as_str(), has_negotiated) {
                ("qmp_capabilities", false) => negotiate(arguments),
                ("qmp_capabilities", true) => {
                    unknown("Capabilities negotiation is already complete, command ignored")
                }
                (_, false) => unknown("Expecting capabilities negotiation with 'qmp_capabilities'"),
                (name, true) => {
                    commands::execute(monitor, name, arguments).inspect(|_| quits = name == "quit")
                }
            }
        });
        let joins = !has_negotiated && reply.is_ok();
        outbox.reply(id, reply);
        if joins {
            has_negotiated = true;
            monitor.audience.join(&outbox);
        }
        if quits {
            // Only now, so that the exit waits for the reply.
            monitor.vmm.quit();
        }
    }
}
