//! One client's QMP session: the greeting, the negotiation of capabilities, and then its requests.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::arguments::Arguments;
use super::descriptors::{self, Input};
use super::error::{QmpError, QmpResult};
use super::monitor::Monitor;
use super::outbox::Outbox;
use super::{commands, queries};

/// The maximum size of a request, in bytes. A longer one ends the session.
const MAX_REQUEST_BYTES: u64 = 64 << 10;

/// Splits a request, whose `id` has been removed, into the command's name and its arguments.
fn parse_command(mut request: Map<String, Value>) -> Result<(String, Arguments), QmpError> {
    let invalid = |cause: &str| Err(QmpError::generic(format!("QMP input {cause}")));
    match (
        request.remove("execute"),
        request.remove("arguments").unwrap_or(json!({})),
        request.keys().next(),
    ) {
        (_, _, Some(member)) => invalid(&format!("member '{member}' is unexpected")),
        (None, ..) => invalid("lacks member 'execute'"),
        (Some(Value::String(name)), Value::Object(arguments), _) => {
            Ok((name, Arguments(arguments)))
        }
        (Some(Value::String(_)), ..) => invalid("member 'arguments' must be an object"),
        (Some(_), ..) => invalid("member 'execute' must be a string"),
    }
}

/// Handles `qmp_capabilities`. Fails if the client enables any, because brickvm offers none.
fn negotiate(mut arguments: Arguments) -> QmpResult {
    let requested: Vec<String> = arguments.optional("enable")?.unwrap_or_default();
    arguments.finish()?;
    match requested.first() {
        Some(name) => Err(QmpError::generic(format!("Capability {name} not available"))),
        None => Ok(json!({})),
    }
}

/// Reads the next request, and replies with an error to any malformed JSON before it. Returns
/// `None` once the input has ended or failed, or a request is too long.
fn read_request(input: &mut BufReader<Input>, outbox: &Outbox) -> Option<Value> {
    loop {
        let mut limited = input.by_ref().take(MAX_REQUEST_BYTES);
        match Value::deserialize(&mut serde_json::Deserializer::from_reader(&mut limited)) {
            Ok(request) => return Some(request),
            Err(_) if limited.limit() == 0 => {
                outbox.reply(
                    None,
                    Err(QmpError::generic(format!("a request may have {MAX_REQUEST_BYTES} bytes"))),
                );
                return None;
            }
            Err(error) if error.is_io() || error.is_eof() => return None,
            Err(error) => {
                outbox.reply(None, Err(QmpError::generic(format!("JSON parse error, {error}"))));
                // Discard as much of the rest of the line as has arrived.
                let rest = input.buffer();
                input.consume(
                    rest.iter().position(|byte| *byte == b'\n').map_or(rest.len(), |end| end + 1),
                );
            }
        }
    }
}

/// Serves one client until its input ends.
pub(super) fn run(monitor: &Monitor, input: File, output: File) {
    let Some(outbox) = Outbox::new(output) else { return };
    let mut input = BufReader::new(Input::new(input));
    outbox.send(json!({ "QMP": { "version": queries::version(), "capabilities": [] } }));
    let mut has_negotiated = false;
    let not_found = |cause: &str| Err(QmpError::new("CommandNotFound", cause));
    while let Some(request) = read_request(&mut input, &outbox) {
        let Value::Object(mut request) = request else {
            outbox.reply(None, Err(QmpError::generic("QMP input must be a JSON object")));
            continue;
        };
        let id = request.remove("id");
        let mut should_quit = false;
        let reply = parse_command(request).and_then(|(name, arguments)| {
            match (name.as_str(), has_negotiated) {
                ("qmp_capabilities", false) => negotiate(arguments),
                ("qmp_capabilities", true) => {
                    not_found("Capabilities negotiation is already complete, command ignored")
                }
                (_, false) => {
                    not_found("Expecting capabilities negotiation with 'qmp_capabilities'")
                }
                ("getfd", true) => {
                    descriptors::name(monitor, arguments, input.get_mut().received.take())
                        .map(|()| json!({}))
                }
                (name, true) => commands::execute(monitor, name, arguments)
                    .inspect(|_| should_quit = name == "quit"),
            }
        });
        let completes_negotiation = !has_negotiated && reply.is_ok();
        outbox.reply(id, reply);
        if completes_negotiation {
            has_negotiated = true;
            monitor.events.subscribe(&outbox);
        }
        if should_quit {
            // The reply is queued by now, so the exit waits for it to be written.
            monitor.vmm.quit();
        }
    }
}
