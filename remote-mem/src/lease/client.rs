//! Sends admin requests to a brick, each on a connection of its own.

use std::io;
use std::time::Duration;

use net::{Endpoint, Permission, Stream, Tls, WireError};

use crate::protocol::{AdminReply, AdminRequest, MAX_ADMIN_REPLY_SIZE, PROTOCOL};
use crate::{BrickError, BrickStatus, Error, LeaseId, Result};

/// A client for an operator's requests to one brick. It connects anew for each request.
#[derive(Clone, Debug)]
pub struct BrickClient {
    pub(super) url: Endpoint,
    pub(super) timeout: Duration,
    tls: Option<Tls>,
}

impl BrickClient {
    /// Returns a client whose requests fail once the brick at `url` has been silent for `timeout`.
    pub fn new(url: Endpoint, timeout: Duration) -> Self {
        Self { url, timeout, tls: None }
    }

    /// Sets the certificates with which the client connects. With `None`, it does not use TLS.
    #[must_use]
    pub fn with_tls(self, tls: Option<Tls>) -> Self {
        Self { tls, ..self }
    }

    /// Returns the brick's capacity and leases.
    pub fn status(&self) -> Result<BrickStatus> {
        self.request_status(&AdminRequest::Status)
    }

    /// Returns a status in which only the segments that a lease called `name` could get count as
    /// free.
    pub(crate) fn status_for(&self, name: &str) -> Result<BrickStatus> {
        self.request_status(&AdminRequest::FreeSpace { name: name.to_owned() })
    }

    fn request_status(&self, request: &AdminRequest) -> Result<BrickStatus> {
        match self.request(request)? {
            (AdminReply::Status(status), _) => Ok(status),
            _ => Err(self.unexpected_reply()),
        }
    }

    /// Frees the segments of an orphaned `lease`, or of the checkpoint with that id. If the lease's
    /// owner comes back, it finds its memory lost.
    ///
    /// Fails if the brick has no such lease, or if the lease's owner is connected.
    pub fn reclaim(&self, lease: LeaseId) -> Result<()> {
        self.request(&AdminRequest::Reclaim { lease }).map(drop)
    }

    /// Connects to the brick, and checks that the peer is allowed to act as one.
    pub(super) fn connect(&self) -> Result<Stream> {
        let stream = Stream::connect(&self.url, self.tls.as_ref(), self.timeout);
        let stream = stream.map_err(|cause| match cause.kind() {
            io::ErrorKind::InvalidData => self.wire_error(cause),
            _ => Error::Unreachable { url: self.url.clone(), cause },
        })?;
        stream
            .authorize(Permission::Lend)
            .map_err(|cause| self.wire_error(io::Error::other(cause)))?;
        Ok(stream)
    }

    /// Sends `request` on a new connection, and returns the reply together with that connection.
    pub(crate) fn request(&self, request: &AdminRequest) -> Result<(AdminReply, Stream)> {
        let stream = self.connect()?;
        Ok((self.request_on(&stream, request)?, stream))
    }

    /// Sends `request` on a `stream` from [`Self::connect`], and returns the reply. A refusal is
    /// returned as an error.
    pub(super) fn request_on(&self, stream: &Stream, request: &AdminRequest) -> Result<AdminReply> {
        let exchange = || {
            PROTOCOL.greet(stream)?;
            net::send(stream, request)?;
            net::receive(stream, MAX_ADMIN_REPLY_SIZE)
        };
        match exchange().map_err(|cause| self.wire_error(cause))? {
            AdminReply::Refused(cause) => Err(self.refusal(cause)),
            reply => Ok(reply),
        }
    }

    /// Returns the error for a request that the brick has refused.
    pub(crate) fn refusal(&self, cause: BrickError) -> Error {
        match cause {
            BrickError::OtherBrick => Error::Restarted(self.url.clone()),
            BrickError::Restarting => {
                Error::Unavailable(format!("the brick at {}: {cause}", self.url))
            }
            cause => Error::Refused { url: self.url.clone(), cause },
        }
    }

    pub(crate) fn wire_error(&self, cause: impl Into<WireError>) -> Error {
        Error::Wire { url: self.url.clone(), cause: cause.into() }
    }

    /// Returns the error for a reply that does not fit its request.
    pub(crate) fn unexpected_reply(&self) -> Error {
        self.wire_error(WireError::Malformed("an answer to another question".into()))
    }
}
