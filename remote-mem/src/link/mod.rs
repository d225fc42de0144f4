//! The client's end of the transports.
//!
//! A *link* is one socket or queue pair to a peer that holds pages: a brick, or the source of a
//! migration. A [`DemandLink`] fetches single pages for a fault thread, and never blocks. A
//! [`BulkLink`] does everything else, and blocks. A [`BrickConnection`] holds all links to one
//! peer.
//!
//! | Module | Job |
//! |---|---|
//! | `connection` | The set of links to one peer, and its health |
//! | `bulk` | Bulk links, over any transport |
//! | `socket`, `shared`, `rdma` | Each transport's demand link, and its part in bulk transfers |
//! | `pacer` | Emulating latency and bandwidth |
//! | `doorbell` | Waking the fault threads |

mod bulk;
mod connection;
mod doorbell;
mod pacer;
mod rdma;
mod shared;
mod socket;

use std::io;
use std::os::fd::BorrowedFd;

use net::WireError;

pub(crate) use bulk::{BulkLink, Transport};
pub(crate) use connection::{BrickConnection, Generation, LinkSet, PacedDemandLink};
pub(crate) use doorbell::Doorbell;
pub(crate) use pacer::Pacer;
pub(crate) use rdma::{RdmaBulk, RdmaClient, RdmaDemandLink};
pub(crate) use shared::{SharedDemandLink, SharedMemory, receive_file};
pub(crate) use socket::SocketDemandLink;

use crate::protocol::{Address, Header, code};
use crate::{Epoch, PageBuf};

/// The most pages that may have been requested on a demand link and not yet received. The limit
/// keeps the requests within any socket's buffer.
pub(crate) const MAX_IN_FLIGHT: usize = 128;

/// The failure of a request on a link. After any but [`Self::OutOfMemory`], the link is unusable.
#[derive(Debug, thiserror::Error)]
pub(crate) enum LinkError {
    #[error("another process owns the memory now")]
    StaleEpoch,
    #[error("it refused a request as invalid")]
    Invalid,
    /// The segment was lent after this RDMA link was set up, so the link has no key for it.
    #[error("the connection is older than a segment")]
    UnknownSegment,
    /// The lease has got layers since this link was set up, so its pages must come by the socket.
    #[error("the connection is older than a checkpoint")]
    Layered,
    #[error("its host is out of memory; free some there, or move the VM to other bricks")]
    OutOfMemory,
    #[error(transparent)]
    Wire(#[from] WireError),
}

impl From<io::Error> for LinkError {
    fn from(error: io::Error) -> Self {
        Self::Wire(error.into())
    }
}

/// Returns `reply` if its status is `OK`, and otherwise the error that it reports.
fn check_reply(reply: Header) -> Result<Header, LinkError> {
    match reply.code {
        code::OK => Ok(reply),
        code::STALE_EPOCH => Err(LinkError::StaleEpoch),
        code::OUT_OF_MEMORY => Err(LinkError::OutOfMemory),
        _ => Err(LinkError::Invalid),
    }
}

/// A link on which a fault thread fetches single pages. No method blocks, and pages arrive in the
/// order in which they were requested.
pub(crate) trait DemandLink: Send {
    /// Requests the pages at `addresses`. RDMA limits one call to
    /// [`crate::sys::verbs::QueuePair::MAX_POST`] pages, and the caller must stay within that.
    fn request(&mut self, epoch: Epoch, addresses: &[Address]) -> Result<(), LinkError>;

    /// Returns the oldest outstanding page, which must be the one at `address`, or `None` if it has
    /// not arrived yet.
    fn receive(&mut self, epoch: Epoch, address: Address) -> Result<Option<&PageBuf>, LinkError>;

    /// Returns a descriptor that becomes readable when [`Self::receive`] may have a result, or
    /// `None` if the caller must not wait, because there may be a result already.
    fn poll_fd(&mut self) -> Option<BorrowedFd<'_>>;
}
