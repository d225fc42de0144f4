//! Makes a memory brick a member of a rack: it reports what it holds, and grants what the controller
//! asks.

use std::sync::{Arc, Weak};

use net::Endpoint;
use remote_mem::{Brick, SEGMENT_SIZE};

use crate::heartbeat::{HeartbeatHandler, RevisionGuard};
use crate::messages::{HeartbeatReply, LeaseUsage, Report, Resources};
use crate::{Membership, Result};

/// The heartbeat handler of a memory brick.
struct MemoryBrick {
    brick: Weak<Brick>,
    /// The revision of the desired state that was applied last.
    revision: u64,
    /// The rack's timeout. A lease that has been orphaned for longer is reported as disconnected.
    timeout_ms: u64,
}

impl HeartbeatHandler for MemoryBrick {
    fn report(&mut self) -> Report {
        let mut report = Report { revision: self.revision, stopping: true, ..Report::default() };
        let Some(status) = self.brick.upgrade().map(|brick| brick.status()) else { return report };
        report.stopping = status.stopping;
        report.checkpoints =
            status.checkpoints.iter().map(|held| (held.id, held.segments)).collect();
        let sealed = status.sealed_bytes.div_ceil(SEGMENT_SIZE as u64);
        report.sealed_segments = sealed.try_into().unwrap_or(usize::MAX);
        report.shared = status.shared.into_iter().map(|replica| (replica.id, replica)).collect();
        for lease in status.leases {
            let unused = LeaseUsage { segments: 0, connected: false, silent_ms: u64::MAX };
            let usage = report.leases.entry(lease.holder().into()).or_insert(unused);
            usage.segments += lease.segments;
            usage.connected |= lease.orphaned_ms.is_none_or(|time| time <= self.timeout_ms);
            usage.silent_ms = usage.silent_ms.min(lease.silent_ms);
        }
        report
    }

    fn apply(&mut self, reply: HeartbeatReply, revision_guard: &RevisionGuard) {
        if let Some(brick) = self.brick.upgrade() {
            // The memo survives a restart, after which an older desired state would revoke leases
            // that are in use.
            brick.set_memo(serde_json::to_string(revision_guard).expect("it is plain data"));
            brick.grant(reply.desired.grants);
            brick.grant_checkpoints(reply.desired.checkpoints);
            brick.grant_shared(&reply.desired.shared);
        }
        self.revision = reply.revision;
        self.timeout_ms = reply.timeout_ms;
    }
}

/// Joins `brick`, which VMMs reach at `url`, to a rack. From now on it lends only to the VMs that
/// the controller names, provided that it was started with `needs_grants`.
///
/// Fails if the heartbeat thread cannot be started.
pub fn lend(brick: &Arc<Brick>, url: Endpoint, membership: Membership) -> Result<()> {
    let resources = Resources::Memory { segments: brick.status().capacity_segments, url };
    let handler = MemoryBrick { brick: Arc::downgrade(brick), revision: 0, timeout_ms: u64::MAX };
    let (identity, revision_guard) = (brick.identity(), serde_json::from_str(&brick.memo()));
    crate::os::spawn("heartbeats", || {
        membership.run(resources, None, identity, revision_guard.unwrap_or_default(), handler)
    })
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use net::Listener;
    use remote_mem::{BrickSettings, Lease, LeaseSettings};

    use super::*;

    #[test]
    fn a_lease_counts_as_connected_until_it_has_been_an_orphan_for_the_rack_s_timeout() {
        let listener = Listener::bind(&"tcp://127.0.0.1:0".parse().unwrap(), false).unwrap();
        let urls = [listener.endpoint().clone()];
        let brick =
            Arc::new(Brick::start(BrickSettings::new(SEGMENT_SIZE), vec![listener]).unwrap());
        drop(Lease::reserve(&urls, SEGMENT_SIZE, LeaseSettings::default()).unwrap());
        let start = Instant::now();
        while brick.status().leases[0].orphaned_ms.is_none_or(|time| time == 0) {
            assert!(start.elapsed() < Duration::from_secs(60), "it never became an orphan");
            std::thread::sleep(Duration::from_millis(1));
        }
        for (timeout_ms, connected) in [(3_600_000, true), (0, false)] {
            let mut handler =
                MemoryBrick { brick: Arc::downgrade(&brick), revision: 0, timeout_ms };
            assert_eq!(handler.report().leases.pop_first().unwrap().1.connected, connected);
        }
    }
}
