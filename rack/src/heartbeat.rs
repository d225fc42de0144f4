//! The heartbeat loop that every brick of a rack runs: report the actual state, then apply the
//! desired state from the reply.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use ureq::http::Method;
use vm_types::CpuFeatures;

use crate::messages::{Heartbeat, HeartbeatReply, Location, Registration, Report, Resources};
use crate::{Client, Name};

/// The minimum time between heartbeats. The usual time is longer, because the controller holds each
/// reply until the desired state changes (a long poll).
const MIN_INTERVAL: Duration = Duration::from_millis(50);
/// The delay after a heartbeat that has failed, or whose reply was stale.
const RETRY_DELAY: Duration = Duration::from_millis(250);

/// A brick's name and location in a rack, and its client for the controllers.
#[derive(Clone)]
pub struct Membership {
    pub(crate) client: Client,
    pub(crate) name: Name,
    location: Location,
}

/// The rack and the revision of the newest desired state that a brick has accepted. It is saved
/// across restarts, and fences off deposed leaders.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct RevisionGuard {
    rack_id: Option<String>,
    revision: u64,
}

impl RevisionGuard {
    /// Accepts `reply`, unless it comes from another rack or has an older revision, as a deposed
    /// leader's would. Returns whether the reply is to be applied.
    fn accept(&mut self, reply: &HeartbeatReply) -> bool {
        let rack_id = self.rack_id.get_or_insert_with(|| reply.rack_id.clone());
        if *rack_id != reply.rack_id || reply.revision < self.revision {
            return false;
        }
        self.revision = reply.revision;
        true
    }
}

/// The part of the heartbeat loop that differs between compute bricks and memory bricks.
pub(crate) trait HeartbeatHandler {
    /// Returns the brick's actual state, for the next heartbeat.
    fn report(&mut self) -> Report;

    /// Applies the desired state in `reply`, and saves `revision_guard`, which has just accepted
    /// it.
    fn apply(&mut self, reply: HeartbeatReply, revision_guard: &RevisionGuard);
}

impl Membership {
    /// Describes the brick `name`, which is in `tray` of `rack`. The token of `client` must have
    /// the role `brick`.
    pub fn new(client: Client, name: Name, rack: Name, tray: Name) -> Self {
        Self { client, name, location: Location { rack, tray } }
    }

    /// Sends heartbeats for ever. While no controller answers, `handler` keeps its last desired
    /// state.
    pub(crate) fn run(
        self,
        resources: Resources,
        cpu: Option<CpuFeatures>,
        identity: String,
        mut revision_guard: RevisionGuard,
        mut handler: impl HeartbeatHandler,
    ) {
        let registration = Registration {
            location: self.location,
            resources,
            cpu,
            identity,
            session: crate::os::random_hex::<8>(),
            version: Some(crate::VERSION.into()),
        };
        let (mut timeout, mut last_status) = (Duration::from_secs(10), String::new());
        loop {
            let heartbeat = Heartbeat {
                name: self.name.clone(),
                registration: registration.clone(),
                rack_id: revision_guard.rack_id.clone(),
                report: handler.report(),
            };
            let start = Instant::now();
            let result = self.client.call(&Method::POST, "/v1/heartbeats", heartbeat, timeout / 2);
            let status = match &result {
                Ok(_) => "is in the rack".into(),
                Err(error) => format!("goes on by itself: {error}"),
            };
            if status != last_status {
                log::info!("{} {status}", self.name);
                last_status = status;
            }
            match result.ok().filter(|reply| revision_guard.accept(reply)) {
                Some(reply) => {
                    timeout = Duration::from_millis(reply.timeout_ms.clamp(1000, 1 << 32));
                    handler.apply(reply, &revision_guard);
                    std::thread::sleep(MIN_INTERVAL.saturating_sub(start.elapsed()));
                }
                None => std::thread::sleep(RETRY_DELAY),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replies_from_a_deposed_leader_or_another_rack_are_rejected() {
        let mut revision_guard = RevisionGuard::default();
        let replies = [("a", 5), ("a", 5), ("a", 9), ("a", 8), ("b", 20), ("a", 9)];
        let accepted = replies.map(|(id, revision)| {
            revision_guard.accept(&HeartbeatReply {
                rack_id: id.into(),
                revision,
                ..HeartbeatReply::default()
            })
        });
        assert_eq!(accepted, [true, true, true, false, false, true]);
    }
}
