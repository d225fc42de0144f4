//! [`Patch`]: the bytes that a writer has changed, and no others.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use vm_memory::VolatileSlice;

use crate::{PAGE_SIZE, PageBuf};

/// New contents for some bytes of a segment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Patch {
    offset: usize,
    bytes: ByteBuf,
    /// A bit for each of `bytes`, which is set if that byte is written. Without a mask, all are.
    mask: Option<ByteBuf>,
}

impl Patch {
    /// Returns a patch that writes all of `bytes` at `offset`.
    pub(crate) fn new(offset: usize, bytes: Vec<u8>) -> Self {
        Self { offset, bytes: bytes.into(), mask: None }
    }

    /// Returns the patch that turns `page` from `old` into `new`, unless they are the same.
    pub(crate) fn between(page: usize, old: &PageBuf, new: &PageBuf) -> Option<Self> {
        if old == new {
            return None;
        }
        let words = old.as_chunks::<8>().0.iter().zip(new.as_chunks::<8>().0);
        let mask = Vec::from_iter(words.map(|(old, new)| match old == new {
            true => 0,
            false => (0..8).map(|index| u8::from(old[index] != new[index]) << index).sum(),
        }));
        let is_changed = |bits: &u8| *bits != 0;
        let words = mask.iter().position(is_changed)?..mask.iter().rposition(is_changed)? + 1;
        Some(Self {
            offset: page * PAGE_SIZE + words.start * 8,
            bytes: new[words.start * 8..words.end * 8].to_vec().into(),
            mask: Some(mask[words].to_vec().into()),
        })
    }

    /// Returns the number of bytes from the first that the patch may write to the last.
    pub(crate) fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Returns the pages that the patch may write to.
    pub(crate) fn pages(&self) -> Range<usize> {
        self.offset / PAGE_SIZE..(self.offset + self.size()).div_ceil(PAGE_SIZE)
    }

    /// Returns whether the patch is well formed, and within a segment of `size` bytes.
    pub(crate) fn fits(&self, size: usize) -> bool {
        self.offset.checked_add(self.size()).is_some_and(|end| end <= size)
            && self.mask.as_ref().is_none_or(|mask| mask.len() * 8 == self.size())
    }

    /// Writes the patch to the memory of a `segment` that it [fits](Self::fits). No other byte is
    /// stored to, because a guest may be writing to it.
    pub(crate) fn apply(&self, segment: &VolatileSlice) {
        let write = |run: Range<usize>| {
            let target = segment.subslice(self.offset + run.start, run.len());
            target.expect("the patch fits").copy_from(&self.bytes[run]);
        };
        let Some(mask) = &self.mask else { return write(0..self.size()) };
        let mut start = 0;
        for words in mask.chunk_by(|a, b| a == b && matches!(*a, 0 | u8::MAX)) {
            match words[0] {
                0 => {}
                u8::MAX => write(start..start + words.len() * 8),
                bits => (0..8)
                    .filter(|index| bits >> index & 1 != 0)
                    .for_each(|index| write(start + index..start + index + 1)),
            }
            start += words.len() * 8;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_writes_the_bytes_that_have_changed_and_no_others() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let (old, mut new) = ([1; PAGE_SIZE], [1; PAGE_SIZE]);
            for _ in 0..rng.usize(1..6) {
                let start = rng.usize(..PAGE_SIZE);
                new[start..PAGE_SIZE.min(start + rng.usize(1..40))].fill(2);
            }
            let patch = Patch::between(1, &old, &new).unwrap();
            assert!(patch.fits(2 * PAGE_SIZE) && !patch.fits(PAGE_SIZE) && patch.pages() == (1..2));
            let mut segment = [9; 2 * PAGE_SIZE];
            patch.apply(&segment[..].as_mut().into());
            let expected = [old, new].map(|page| page.map(|byte| if byte == 2 { 2 } else { 9 }));
            assert!(segment == expected.as_flattened());
        }
        assert!(Patch::between(0, &[1; PAGE_SIZE], &[1; PAGE_SIZE]).is_none());
    }
}
