//! The thread that relays the consoles of a host's VMMs to the controller, and back.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use ureq::http::Method;

use super::AgentSettings;
use super::instance::{Instance, VMMS};
use crate::Membership;
use crate::messages::{ConsoleReply, ConsoleReport};

/// The most output in one request. The rest follows in the next.
const MAX_BYTES: usize = 2 << 20;
const TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(250);

/// Relays for ever. The controller sets the pace, by how long it holds each reply.
pub(super) fn relay(membership: &Membership, settings: &AgentSettings) {
    let (mut wanted, vmm) = (BTreeMap::new(), |number| Instance::new(VMMS, number, settings));
    loop {
        let mut bytes = 0;
        let output =
            wanted.iter().map(|(number, from)| (*number, vmm(*number).read_console(*from)));
        let output = output.take_while(|(_, output)| {
            bytes += output.data.0.len();
            bytes <= MAX_BYTES
        });
        let report = ConsoleReport { name: membership.name.clone(), output: output.collect() };
        match membership.client.call::<ConsoleReply>(&Method::POST, "/v1/consoles", report, TIMEOUT)
        {
            Ok(reply) => {
                reply.input.iter().for_each(|(number, keys)| vmm(*number).type_on_console(&keys.0));
                wanted = reply.wanted;
            }
            Err(_) => {
                // The next leader may want earlier output.
                wanted.clear();
                thread::sleep(RETRY_DELAY);
            }
        }
    }
}
