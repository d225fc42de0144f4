//! The header of a vsock packet.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(super) const HOST_CID: u64 = 2;
pub(super) const STREAM: u16 = 1;

pub(super) mod op {
    pub(crate) const REQUEST: u16 = 1;
    pub(crate) const RESPONSE: u16 = 2;
    pub(crate) const RESET: u16 = 3;
    pub(crate) const SHUTDOWN: u16 = 4;
    pub(crate) const DATA: u16 = 5;
    pub(crate) const CREDIT_UPDATE: u16 = 6;
    pub(crate) const CREDIT_REQUEST: u16 = 7;
}

/// The flags of a shutdown: its sender receives no more, and sends no more.
pub(super) const NO_RECEIVING: u32 = 1;
pub(super) const NO_SENDING: u32 = 2;

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    pub(super) source_cid: U64,
    pub(super) destination_cid: U64,
    pub(super) source_port: U32,
    pub(super) destination_port: U32,
    pub(super) size: U32,
    pub(super) kind: U16,
    pub(super) op: U16,
    pub(super) flags: U32,
    /// The size of its sender's buffer, and the bytes that have ever left that.
    pub(super) buffer_size: U32,
    pub(super) forwarded: U32,
}

impl Header {
    pub(super) fn new(op: u16) -> Self {
        Self { op: op.into(), ..Self::default() }
    }
}
