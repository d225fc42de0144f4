//! Keeps one brick of a lease connected, and the lease on it alive.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::BrickClient;
use super::ticket::Lender;
use crate::link::{BulkLink, Demand, DemandLink, Pacer, Port, SharedLink, StreamLink};
use crate::net::Socket;
use crate::protocol::{Answer, Opening, Refusal};
use crate::{Channel, Epoch, Error, Health, LeaseId, Result, Shaping};

const HEARTBEAT: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_millis(50);

pub(super) struct Keeper {
    pub(super) client: BrickClient,
    pub(super) lender: Lender,
    pub(super) lease: LeaseId,
    /// Tells this process's connections from those of another that holds the same ticket.
    pub(super) process: u64,
    pub(super) epoch: Arc<Mutex<Epoch>>,
    pub(super) port: Arc<Port>,
}

impl Keeper {
    fn attach(&self, channel: Channel) -> Result<(Socket, Shaping, bool)> {
        let Lender { id: brick, key, .. } = self.lender;
        let attach =
            Opening::Attach { brick, lease: self.lease, key, client: self.process, channel };
        match self.client.ask(&attach)? {
            (Answer::Attached { shaping, shared }, socket) => Ok((socket, shaping, shared)),
            _ => Err(self.client.confused()),
        }
    }

    pub(super) fn connect(&self) -> Result<()> {
        let (socket, shaping, shared) = self.attach(Channel::Demand)?;
        let link: Box<dyn DemandLink> = if shared {
            Box::new(SharedLink::new(socket).map_err(|error| self.client.wire(error))?)
        } else {
            Box::new(StreamLink::new(socket).map_err(|error| self.client.wire(error))?)
        };
        self.port.connect(Demand { link, pacer: Pacer::new(shaping) }, || {
            self.attach(Channel::Bulk).map(|(socket, shaping, _)| BulkLink::new(socket, shaping))
        })?;
        self.assert_ownership()
    }

    /// The heartbeat. It also fences the former owner off a brick that missed the hand-over.
    fn assert_ownership(&self) -> Result<()> {
        self.port.request(|link| {
            let epoch = *self.epoch.lock();
            let deposed = link.claim(epoch)? != epoch;
            let cause = || format!("the brick at {}: {}", self.lender.url, Refusal::Stale);
            self.port.set_loss(deposed.then(cause));
            Ok(())
        })
    }

    pub(super) fn run(self) {
        let mut reported = Health::Healthy;
        loop {
            let broken = self.port.await_failure(HEARTBEAT);
            if self.port.is_closed() {
                return;
            }
            match if broken { self.connect() } else { self.assert_ownership() } {
                Ok(()) | Err(Error::Unavailable(_)) => {}
                Err(gone @ (Error::Restarted(_) | Error::Refused { .. })) => {
                    self.port.set_loss(Some(gone.to_string()));
                }
                Err(error) => self.port.set_failure(error.to_string()),
            }
            self.report(&mut reported);
            if broken {
                thread::sleep(RETRY);
            }
        }
    }

    fn report(&self, reported: &mut Health) {
        let health = self.port.health();
        if std::mem::discriminant(&health) != std::mem::discriminant(reported) {
            match &health {
                Health::Healthy => log::info!("the brick at {} is back", self.lender.url),
                Health::Stalled(cause) => log::warn!("stalled: {cause}"),
                Health::Lost(cause) => log::warn!("out of reach for good: {cause}"),
            }
        }
        *reported = health;
    }
}
