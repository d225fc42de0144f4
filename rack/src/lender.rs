//! A memory brick as a member of a rack.

use std::sync::{Arc, Weak};

use remote_mem::Brick;
use remote_mem::net::Endpoint;

use crate::member::{Member, Obedience};
use crate::messages::{Loan, Offer, Orders, Report};
use crate::{Membership, Result};

struct Lender {
    brick: Weak<Brick>,
    revision: u64,
    timeout_ms: u64,
}

impl Member for Lender {
    fn report(&mut self) -> Report {
        let mut report = Report { revision: self.revision, ..Report::default() };
        for lease in self.brick.upgrade().map(|brick| brick.status().leases).unwrap_or_default() {
            let Loan { segments, connected } =
                report.loans.entry(lease.holder().into()).or_default();
            *segments += lease.segments;
            *connected |= lease.orphaned_ms.is_none_or(|time| time <= self.timeout_ms);
        }
        report
    }

    fn obey(&mut self, orders: Orders, _: &Obedience) {
        self.brick
            .upgrade()
            .into_iter()
            .for_each(|brick| brick.grant(orders.duties.grants.clone()));
        (self.revision, self.timeout_ms) = (orders.revision, orders.timeout_ms);
    }
}

/// Lends `brick`, which VMMs reach at `url`, as a rack's controller says from now on. The brick should
/// have been started with `needs_grants`.
pub fn lend(brick: &Arc<Brick>, url: Endpoint, membership: Membership) -> Result<()> {
    let offer = Offer::Memory { segments: brick.status().capacity_segments, url };
    let lender = Lender { brick: Arc::downgrade(brick), revision: 0, timeout_ms: u64::MAX };
    crate::spawn("heartbeats", || {
        membership.run(offer, crate::random::<8>(), Obedience::default(), lender)
    })
}
