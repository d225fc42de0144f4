//! What a diff snapshot is compared with: a digest of each page of the last memory file.
//!
//! KVM's dirty log would slow the guest down for as long as it runs. Digests cost it nothing, and work
//! with every kind of RAM. Their key is secret, so a guest cannot make two pages collide.

use std::hash::{BuildHasher, RandomState};

use remote_mem::{PageBuf, is_zero};

/// The digests of a memory file's pages. The default is that of a file of zeros, of any size.
#[derive(Clone, Default)]
pub(crate) struct Baseline {
    key: RandomState,
    /// The digests of each chunk. A page of zeros has 0, and such pages at a chunk's end are left out.
    chunks: Vec<Vec<u64>>,
    /// Whether the VM has come from another VMM, which may have made snapshots of it.
    pub(crate) is_unknown: bool,
}

impl Baseline {
    /// Returns whether a diff of a memory file with this many `chunks` can be merged onto the last one.
    pub(super) fn fits(&self, chunks: usize) -> bool {
        !self.is_unknown && [0, chunks].contains(&self.chunks.len())
    }

    /// Prepares for [`Self::replace`] to be called for each of this many `chunks`.
    pub(super) fn resize(&mut self, chunks: usize) {
        self.is_unknown = false;
        self.chunks.resize(chunks, Vec::new());
    }

    /// Records the `pages` of chunk `index`, and returns for each whether it has changed.
    pub(super) fn replace(&mut self, index: usize, pages: &[PageBuf]) -> Vec<bool> {
        let digest = |page| if is_zero(page) { 0 } else { self.key.hash_one(page) };
        let mut new = Vec::from_iter(pages.iter().map(digest));
        let old = self.chunks[index].iter().chain(std::iter::repeat(&0));
        let changes = new.iter().zip(old).map(|(new, old)| new != old).collect();
        new.truncate(new.iter().rposition(|digest| *digest != 0).map_or(0, |last| last + 1));
        new.shrink_to_fit();
        self.chunks[index] = new;
        changes
    }
}
