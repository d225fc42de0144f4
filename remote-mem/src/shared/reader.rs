//! Reads a shared segment from its primary, and has functions run there.

use std::io::Read;
use std::time::Instant;

use compute::worker::MAX_FRAME_SIZE;
use compute::{Call, Output};
use net::{Stream, WireError};

use super::segment::{Primary, SharedSegment};
use crate::protocol::shared::{ComputeReply, Login, MAX_READ_SIZE, Purpose};
use crate::{Error, LeaseSettings, Result};

/// Fills `bytes` from `offset` on, through a connection for [`Purpose::Read`].
pub(super) fn read_from(
    mut stream: &Stream,
    offset: usize,
    bytes: &mut [u8],
) -> std::result::Result<(), WireError> {
    net::send(stream, &(offset..offset + bytes.len()))?;
    Ok(stream.read_exact(bytes)?)
}

/// Reads a shared segment without a session. It takes no lock, so it may see half of a change.
pub struct SharedReader {
    segment: SharedSegment,
    settings: LeaseSettings,
    primary: Primary,
}

impl SharedReader {
    /// Connects to the primary of `segment`.
    pub fn new(mut segment: SharedSegment, settings: LeaseSettings) -> Result<Self> {
        let primary = segment.primary(&Purpose::Read, &settings)?;
        Ok(Self { segment, settings, primary })
    }

    /// Fills `bytes` from `offset` on. If the primary fails, the read goes on at its successor.
    pub fn read(&mut self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        compute::Error::check_range(offset, bytes.len(), self.segment.size, "segment")?;
        for (offset, part) in (offset..).step_by(MAX_READ_SIZE).zip(bytes.chunks_mut(MAX_READ_SIZE))
        {
            let start = Instant::now();
            while let Err(cause) = read_from(&self.primary.stream, offset, part) {
                if start.elapsed() > self.settings.timeout {
                    return Err(Error::Wire { url: self.primary.member.url.clone(), cause });
                }
                self.primary = self.segment.primary(&Purpose::Read, &self.settings)?;
            }
        }
        Ok(())
    }
}

impl SharedSegment {
    /// Has the primary run `call`, and returns the result. A function that fails may have made some of
    /// its writes.
    pub fn compute(&mut self, call: &Call, settings: &LeaseSettings) -> Result<Output> {
        self.compute_as(None, call, settings)
    }

    /// Like [`Self::compute`], but the function can write only while the session of `login` lasts.
    pub(super) fn compute_as(
        &mut self,
        login: Option<Login>,
        call: &Call,
        settings: &LeaseSettings,
    ) -> Result<Output> {
        call.validate(self.size)?;
        let Primary { member, stream, .. } = self.primary(&Purpose::Compute(login), settings)?;
        let wire_error = |cause| Error::Wire { url: member.url.clone(), cause };
        net::send(&stream, call).map_err(wire_error)?;
        loop {
            if let ComputeReply::Done(result) =
                net::receive(&stream, MAX_FRAME_SIZE).map_err(wire_error)?
            {
                return Ok(result?);
            }
        }
    }
}
