//! The record of a generation: where its segments are, and what its writer has stored with it.
//!
//! Every brick of the generation keeps the same bytes: an HMAC-SHA256 under the checkpoint's secret,
//! and then the [`Record`] in CBOR. So a brick cannot forge one. Records outlive the program that
//! wrote them, so their fields keep their names, and a new one needs a default.

use std::collections::BTreeSet;

use ring::hmac;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{BrickAddress, Checkpoint};
use crate::PageRuns;
use crate::identity::{Generation, Lineage};

const TAG_SIZE: usize = 32;

/// The segments that one brick has sealed for a generation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Part {
    pub(crate) brick: BrickAddress,
    /// The segments' indices, in ascending order.
    pub(crate) segments: Vec<usize>,
}

/// The description of one generation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) generation: Generation,
    pub(crate) lineage: Lineage,
    /// The name of the lease.
    pub(crate) name: String,
    pub(crate) replicas: usize,
    pub(crate) region_pages: usize,
    /// Where the generation was published. A repair may have moved it since.
    pub(crate) parts: Vec<Part>,
    /// The pages that were in use.
    pub(crate) hot: PageRuns,
    pub(crate) payload: ByteBuf,
}

impl Record {
    /// Returns the indices of the generation's segments. The others were vacant.
    pub(crate) fn segments(&self) -> BTreeSet<usize> {
        self.parts.iter().flat_map(|part| &part.segments).copied().collect()
    }

    pub(super) fn sign(&self, checkpoint: &Checkpoint) -> ByteBuf {
        let body = net::encode(self);
        [hmac::sign(&checkpoint.signing_key(), &body).as_ref(), &body].concat().into()
    }

    /// Decodes the result of [`Self::sign`]. Returns `None` if it is not that.
    pub(super) fn verify(bytes: &[u8], checkpoint: &Checkpoint) -> Option<Self> {
        let (tag, body) = bytes.split_at_checked(TAG_SIZE)?;
        hmac::verify(&checkpoint.signing_key(), body, tag).ok()?;
        net::decode(body).ok()
    }
}
