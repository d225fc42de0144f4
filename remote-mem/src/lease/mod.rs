//! One region's segments, their owner's epoch, and the connections to their bricks.

mod client;
mod keeper;
mod ticket;

use std::sync::Arc;
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;

pub use client::BrickClient;
use keeper::Keeper;
pub(crate) use ticket::MAX_BRICKS;
pub use ticket::Ticket;

use crate::identity::random;
use crate::link::Port;
use crate::net::Endpoint;
use crate::protocol::Address;
use crate::{Epoch, Error, LeaseId, Page, PageBuf, Result};

/// Whether remote pages can be had.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Health {
    /// All of them can.
    Healthy,
    /// Some cannot for now, for this reason. Whoever needs one waits.
    Stalled(String),
    /// Some never will, for this reason. Whoever needs one waits for ever.
    Lost(String),
}

/// How a [`Lease`] treats its bricks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LeaseSettings {
    /// What the bricks list the lease as: at most 128 bytes.
    pub name: String,
    /// A silent brick's connections are replaced after so long.
    pub timeout: Duration,
}

impl Default for LeaseSettings {
    fn default() -> Self {
        Self { name: String::new(), timeout: Duration::from_secs(10) }
    }
}

impl LeaseSettings {
    fn client(&self, url: &Endpoint) -> BrickClient {
        BrickClient::new(url.clone(), self.timeout)
    }
}

/// Segments on bricks. Dropping a lease leaves them there, as orphans: see [`Lease::release`].
pub struct Lease {
    ticket: Ticket,
    pub(crate) settings: LeaseSettings,
    epoch: Arc<Mutex<Epoch>>,
    /// One for each brick.
    pub(crate) ports: Vec<Arc<Port>>,
    /// Wakes the fault thread.
    pub(crate) doorbell: Arc<EventFd>,
}

impl Lease {
    /// Reserves `size` bytes, spread over `bricks`.
    pub fn reserve(bricks: &[Endpoint], size: usize, settings: LeaseSettings) -> Result<Self> {
        let ticket = Ticket::reserve(bricks, size, &settings)?;
        Self::connect(ticket.clone(), settings.clone()).inspect_err(|_| ticket.abandon(&settings))
    }

    /// Connects to the lease of another process, to take it over with [`Self::claim`].
    pub fn join(ticket: Ticket, settings: LeaseSettings) -> Result<Self> {
        ticket.validate()?;
        Self::connect(ticket, settings)
    }

    /// A lease of nothing, for a pager that never evicts.
    pub(crate) fn empty(settings: LeaseSettings) -> Result<Self> {
        let (id, epoch) = (LeaseId(0), Epoch::first());
        Self::connect(Ticket { id, epoch, bricks: Vec::new(), segments: Vec::new() }, settings)
    }

    fn connect(ticket: Ticket, settings: LeaseSettings) -> Result<Self> {
        let doorbell = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC);
        let doorbell = Arc::new(doorbell.map_err(Error::system("make an eventfd"))?);
        let epoch = Arc::new(Mutex::new(ticket.epoch));
        let mut lease = Self { ticket, settings, epoch, ports: Vec::new(), doorbell };
        let process = random();
        for lender in lease.ticket.bricks.clone() {
            let port = Port::new(format!("the brick at {}", lender.url), lease.doorbell.clone());
            let keeper = Keeper {
                client: lease.settings.client(&lender.url),
                lender,
                lease: lease.ticket.id,
                process,
                epoch: lease.epoch.clone(),
                port: Arc::new(port),
            };
            keeper.connect()?;
            lease.ports.push(keeper.port.clone());
            crate::spawn("brick-keeper", || keeper.run())?;
        }
        Ok(lease)
    }

    /// What the bricks list it as.
    pub fn id(&self) -> LeaseId {
        self.ticket.id
    }

    /// The epoch that this process uses.
    pub fn epoch(&self) -> Epoch {
        *self.epoch.lock()
    }

    /// The brick of each segment.
    pub fn segments(&self) -> impl ExactSizeIterator<Item = &Endpoint> {
        self.ticket.segments.iter().map(|segment| &self.ticket.bricks[segment.brick].url)
    }

    /// The worst that can be said of any of its bricks.
    pub fn health(&self) -> Health {
        self.ports.iter().map(|port| port.health()).max().unwrap_or(Health::Healthy)
    }

    /// What another process needs to [`Self::join`].
    pub fn ticket(&self) -> Ticket {
        Ticket { epoch: self.epoch(), ..self.ticket.clone() }
    }

    /// Sends `bid` to the deciding brick, and returns whether it won. If so, the former owner is
    /// fenced off all bricks. After an error, only the same bid again can tell the outcome.
    pub fn claim(&self, bid: Epoch) -> Result<bool> {
        let decider = self.ports.first().ok_or(Error::Invalid("the lease has no brick"))?;
        let won = decider.request(|link| {
            let won = link.claim(bid)? == bid;
            if won {
                *self.epoch.lock() = bid;
                decider.set_loss(None);
            }
            Ok(won)
        })?;
        if won {
            // A brick that fails here takes no request of ours until its keeper has fenced it.
            self.ports[1..].iter().for_each(|port| drop(port.request(|link| link.claim(bid))));
        }
        Ok(won)
    }

    /// Takes the lease without a contest, because the only rival has given up for good. It outbids
    /// anything that the rival may have sent, and does not wait for any brick.
    pub fn take_conceded(&self) {
        let mut epoch = self.epoch.lock();
        *epoch = epoch.takeover();
    }

    /// Gives the segments back. Only their owner may call this, and its pages are gone afterwards.
    pub fn release(&self) -> Result<()> {
        self.disconnect();
        self.ticket.release(self.epoch(), &self.settings)
    }

    /// Stops keeping the bricks connected.
    pub(crate) fn disconnect(&self) {
        self.ports.iter().for_each(|port| port.close());
    }

    /// The index of the port that has `page`, and its address there.
    pub(crate) fn locate(&self, page: Page) -> (usize, Address) {
        self.ticket.locate(page)
    }

    /// Writes pages, or with `None` discards them. Returns the bytes that crossed the links.
    pub(crate) fn write<'a>(
        &self,
        writes: impl IntoIterator<Item = (Page, Option<&'a PageBuf>)>,
    ) -> Result<usize> {
        let mut batches = vec![Vec::new(); self.ports.len()];
        for (page, contents) in writes {
            let (brick, address) = self.locate(page);
            batches[brick].push((address, contents));
        }
        let batches = self.ports.iter().zip(batches).filter(|(_, batch)| !batch.is_empty());
        batches.map(|(port, batch)| port.request(|link| link.write(self.epoch(), &batch))).sum()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.disconnect();
    }
}
