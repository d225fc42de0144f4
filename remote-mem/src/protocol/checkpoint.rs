//! The messages on a connection that [`super::AdminRequest::Checkpoint`] has opened. Each is a CBOR
//! frame, and each request gets one reply.
//!
//! A *segment index* is a segment's position in the region, as in the segment table. The extents in
//! these messages are numbered from the start of the region too.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::extent::{Extent, PageMask};
use crate::identity::{Generation, Key, Lineage, SegmentId};
use crate::{BrickError, Epoch, LeaseId};

/// The largest record of a generation, in bytes.
pub(crate) const MAX_RECORD_SIZE: usize = 4 << 20;
/// The most generations that a brick keeps of one checkpoint. Normally there are one or two.
pub(crate) const MAX_GENERATIONS: usize = 15;
/// The largest [`CheckpointRequest`], in bytes.
pub(crate) const MAX_REQUEST_SIZE: usize = MAX_RECORD_SIZE + (1 << 20);
/// The largest [`CheckpointReply`], in bytes.
pub(crate) const MAX_REPLY_SIZE: usize = MAX_GENERATIONS * MAX_REQUEST_SIZE;
/// The most segments in one [`CheckpointRequest::Stored`].
pub(crate) const MAX_STORED_SEGMENTS: usize = 256;

/// Some of a lease's segments on one brick, with the proof that the sender owns the lease.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct OwnedSegments {
    pub(crate) lease: LeaseId,
    pub(crate) key: Key,
    pub(crate) epoch: Epoch,
    /// Each segment's index, and its id on the brick.
    pub(crate) segments: Vec<(usize, SegmentId)>,
}

/// A request about the checkpoint that the connection was opened for.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum CheckpointRequest {
    /// Adds the present contents of a lease's segments to the connection's *draft*. Later writes to
    /// the lease do not change the draft.
    Seal(OwnedSegments),
    /// Adds pages to the draft, to copy a generation from another brick. With an empty mask it only
    /// adds the extent's segment.
    Write { extent: Extent, mask: PageMask, pages: ByteBuf },
    /// Turns the draft into a generation, or adds it to one that exists.
    Publish(Publication),
    /// Frees the generations before this one. A checkpoint that is left with none is forgotten.
    Prune { before: Generation },
    /// Frees all generations, and refuses new ones.
    Delete,
    /// Lists the generations, and keeps them readable until the connection ends.
    Hold,
    /// Asks which pages of a held generation's `segments` are not zeros.
    Stored { generation: Generation, segments: Vec<usize> },
    /// Asks for the pages of one extent of a held generation that are not zeros.
    Read { generation: Generation, extent: Extent },
    /// Gives the unused segments of a lease the contents of a held generation.
    Fork { generation: Generation, target: OwnedSegments },
}

/// What a brick is told of a new generation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Publication {
    pub(crate) generation: Generation,
    /// The generations between `last_complete` and `generation` are failed attempts, and are freed.
    pub(crate) last_complete: Generation,
    pub(crate) lineage: Lineage,
    /// The indices of the draft's segments that belong to the generation, in ascending order.
    pub(crate) segments: Vec<usize>,
    /// The generation's description, which means nothing to the brick.
    pub(crate) record: ByteBuf,
}

/// A brick's reply to a [`CheckpointRequest`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum CheckpointReply {
    Done,
    Held(Holding),
    Stored(Vec<(Extent, PageMask)>),
    Pages { mask: PageMask, pages: ByteBuf },
    Refused(BrickError),
}

/// What one brick has of a checkpoint.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Holding {
    pub(crate) generations: Vec<HeldGeneration>,
    /// The latest term that the brick knows of the checkpoint's lineage.
    pub(crate) term: Option<Epoch>,
    /// Whether the brick wants to exit, and lends no more.
    pub(crate) is_stopping: bool,
    /// Whether the checkpoint has been deleted, as far as the brick remembers.
    pub(crate) is_deleted: bool,
}

/// What one brick has of a generation.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct HeldGeneration {
    pub(crate) generation: Generation,
    pub(crate) record: ByteBuf,
    /// The indices of the segments, in ascending order.
    pub(crate) segments: Vec<usize>,
}
