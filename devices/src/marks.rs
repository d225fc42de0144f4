//! Which pages devices have written.

use std::sync::atomic::{AtomicU64, Ordering};

use vm_memory::bitmap::{Bitmap, NewBitmap, RefSlice, WithBitmapSlice};

const PAGE_SIZE: usize = 4096;

/// One bit for each page of a range of guest memory.
///
/// It is read in a migration's blackout. `vm-memory`'s own bitmap takes an atomic exchange for every
/// word there, even for the empty ones, which are nearly all.
#[derive(Debug, Default)]
pub struct WriteMarks(Box<[AtomicU64]>);

impl WriteMarks {
    /// Clears the marks, and adds them to `words`, in which the first page is the lowest bit.
    pub fn drain_into(&self, words: &mut [u64]) {
        for (marks, word) in self.0.iter().zip(words) {
            // A mark that this misses was set after the call began, and stays for the next.
            if marks.load(Ordering::SeqCst) != 0 {
                *word |= marks.swap(0, Ordering::SeqCst);
            }
        }
    }
}

impl<'a> WithBitmapSlice<'a> for WriteMarks {
    type S = RefSlice<'a, Self>;
}

impl Bitmap for WriteMarks {
    fn mark_dirty(&self, offset: usize, size: usize) {
        let Some(last) = size.checked_sub(1).map(|rest| offset.saturating_add(rest)) else {
            return;
        };
        for page in offset / PAGE_SIZE..=last / PAGE_SIZE {
            let Some(marks) = self.0.get(page / 64) else { return };
            marks.fetch_or(1 << (page % 64), Ordering::SeqCst);
        }
    }

    fn dirty_at(&self, offset: usize) -> bool {
        let page = offset / PAGE_SIZE;
        self.0.get(page / 64).is_some_and(|it| it.load(Ordering::SeqCst) >> (page % 64) & 1 != 0)
    }

    fn slice_at(&self, offset: usize) -> RefSlice<'_, Self> {
        RefSlice::new(self, offset)
    }
}

impl NewBitmap for WriteMarks {
    fn with_len(size: usize) -> Self {
        Self((0..size.div_ceil(64 * PAGE_SIZE)).map(|_| AtomicU64::new(0)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_marks_every_page_that_it_touches_once() {
        let (marks, mut words) = (WriteMarks::with_len(128 * PAGE_SIZE), [1, 0]);
        marks.mark_dirty(64 * PAGE_SIZE - 1, 2);
        marks.mark_dirty(5 * PAGE_SIZE + 1, 0);
        marks.mark_dirty(127 * PAGE_SIZE, usize::MAX);
        marks.drain_into(&mut words);
        assert_eq!(words, [1 | 1 << 63, 1 | 1 << 63]);
        assert!(!marks.dirty_at(64 * PAGE_SIZE));
    }
}
