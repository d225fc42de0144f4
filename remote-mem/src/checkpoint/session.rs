//! A connection to one brick, for requests about one checkpoint.

use std::time::Duration;

use net::Stream;

use super::{BrickAddress, Checkpoint};
use crate::protocol::checkpoint::{CheckpointReply, CheckpointRequest, MAX_REPLY_SIZE};
use crate::protocol::{AdminReply, AdminRequest};
use crate::{BrickClient, Error, LeaseSettings, Result};

/// The client's end of a connection. After any error but a refusal, it must not be used again.
pub(super) struct Session {
    pub(super) brick: BrickAddress,
    client: BrickClient,
    stream: Stream,
}

impl Session {
    pub(super) fn open(
        checkpoint: &Checkpoint,
        brick: &BrickAddress,
        settings: &LeaseSettings,
    ) -> Result<Self> {
        let client = settings.client(&brick.url);
        let (id, key) = (checkpoint.id, checkpoint.key_for(brick.id));
        let request =
            AdminRequest::Checkpoint { brick: brick.id, id, key, name: settings.name.clone() };
        match client.request(&request).map_err(|error| checkpoint.qualify(&brick.url, error))? {
            (AdminReply::Done, stream) => Ok(Self { brick: brick.clone(), client, stream }),
            _ => Err(client.unexpected_reply()),
        }
    }

    /// Sets how long the brick may be silent from now on.
    pub(super) fn set_timeout(&self, timeout: Duration) -> Result<()> {
        let socket = self.stream.socket();
        let result = socket.set_read_timeout(Some(timeout));
        result
            .and(socket.set_write_timeout(Some(timeout)))
            .map_err(|cause| self.client.wire_error(cause))
    }

    pub(super) fn send(&self, request: &CheckpointRequest) -> Result<()> {
        net::send(&self.stream, request).map(drop).map_err(|cause| self.client.wire_error(cause))
    }

    /// Waits for the reply to the oldest request. A refusal is returned as an error.
    pub(super) fn receive(&self) -> Result<CheckpointReply> {
        match net::receive(&self.stream, MAX_REPLY_SIZE) {
            Ok(CheckpointReply::Refused(cause)) => Err(self.client.refusal(cause)),
            reply => reply.map_err(|cause| self.client.wire_error(cause)),
        }
    }

    /// Like [`Self::receive`], for a request that has no result.
    pub(super) fn receive_done(&self) -> Result<()> {
        match self.receive()? {
            CheckpointReply::Done => Ok(()),
            _ => Err(self.unexpected_reply()),
        }
    }

    pub(super) fn request(&self, request: &CheckpointRequest) -> Result<CheckpointReply> {
        self.send(request).and_then(|()| self.receive())
    }

    /// Like [`Self::request`], for a request that has no result.
    pub(super) fn command(&self, request: &CheckpointRequest) -> Result<()> {
        self.send(request).and_then(|()| self.receive_done())
    }

    pub(super) fn unexpected_reply(&self) -> Error {
        self.client.unexpected_reply()
    }
}
