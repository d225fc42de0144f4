//! Digests, by which the pager tells whether a page differs from its stored copy.

use std::num::NonZeroU64;

use highway::{HighwayHash, HighwayHasher};

use crate::extent::EXTENT_PAGES;
use crate::identity::random;
use crate::{PageBuf, page};

/// A keyed hash of a page. The key never leaves the process, so collisions cannot be sought.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Digest(NonZeroU64, u64);

pub(super) type ExtentDigests = [Option<Digest>; EXTENT_PAGES];

impl Digest {
    /// Gives up one bit, so that an `Option` of a digest takes no more room.
    pub(super) fn new([high, low]: [u64; 2]) -> Self {
        Self(NonZeroU64::MIN | high, low)
    }
}

pub(super) struct Digester {
    key: highway::Key,
}

impl Digester {
    pub(super) fn new() -> Self {
        Self { key: highway::Key(random()) }
    }

    /// Returns `None` for a page of zeros.
    pub(super) fn digest(&self, contents: &PageBuf) -> Option<Digest> {
        let hash = || Digest::new(HighwayHasher::new(self.key).hash128(contents));
        (!page::is_zero(contents)).then(hash)
    }
}
