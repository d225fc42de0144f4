//! The pages under test, and the record of what each must hold.

use core::arch::asm;
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU8, AtomicU64};

use crate::cpus;
use crate::machine::cycles;
use crate::pattern::mix;

pub const PAGE: usize = 4096;
type Words = [u64; PAGE / 8];

/// A page's contents follow from its number and version. Version 0 is all zeros.
fn contents(page: usize, version: u8) -> impl Iterator<Item = u64> {
    let step = if version == 0 { 0 } else { mix((page as u64) << 8 | u64::from(version)) | 1 };
    (1..).map(move |word: u64| word.wrapping_mul(step))
}

/// Several vCPUs may use this at once, but no two of them the same page.
pub struct Pages {
    /// Below and above the 32-bit hole.
    ranges: [Range<usize>; 2],
    versions: &'static [AtomicU8],
    /// Exposes a stale page of `versions`, which could otherwise vouch for stale data.
    version_sum: AtomicU64,
}

impl Pages {
    /// Takes all of `ram` from `floor` up.
    pub fn new(ram: impl Iterator<Item = Range<usize>>, floor: usize) -> Self {
        let mut ram = ram.filter(|range| range.end > floor);
        let low = ram.next().expect("no RAM beyond the probe itself");
        let high = ram.next().unwrap_or(0..0);
        let start = (floor + (low.len() + high.len()) / PAGE).next_multiple_of(PAGE);
        let ranges = [start..low.end / PAGE * PAGE, high];
        let count = (ranges[0].len() + ranges[1].len()) / PAGE;
        // SAFETY: this is RAM between `floor` and `start`, which nothing else uses.
        let versions = unsafe { core::slice::from_raw_parts_mut(floor as *mut AtomicU8, count) };
        versions.fill_with(AtomicU8::default);
        Self { ranges, versions, version_sum: AtomicU64::new(0) }
    }

    pub fn count(&self) -> usize {
        self.versions.len()
    }

    /// So many bytes of the pages in one piece, aligned as a huge page is. What is written there
    /// makes those pages wrong until they are written anew.
    pub fn contiguous(&self, size: usize) -> Option<*mut [u8]> {
        self.ranges.iter().find_map(|range| {
            let start = range.start.next_multiple_of(2 << 20);
            let bytes = core::ptr::slice_from_raw_parts_mut(start as *mut u8, size);
            (size <= range.end.saturating_sub(start)).then_some(bytes)
        })
    }

    fn version(&self, page: usize) -> u8 {
        self.versions[page].load(Relaxed)
    }

    fn words(&self, page: usize) -> *mut Words {
        let [low, high] = &self.ranges;
        let address = match (page * PAGE).checked_sub(low.len()) {
            None => low.start + page * PAGE,
            Some(offset) => high.start + offset,
        };
        address as *mut Words
    }

    /// Cycles taken by one access that changes nothing.
    pub fn touch(&self, page: usize, write: bool) -> u64 {
        let address = self.words(page).cast::<u64>();
        let start = cycles();
        // SAFETY: the address is valid, and keeps its value.
        unsafe {
            if write {
                asm!("lock or qword ptr [{}], 0", in(reg) address, options(nostack));
            } else {
                address.read_volatile();
            }
        }
        cycles() - start
    }

    pub fn check(&self, page: usize) {
        let version = self.version(page);
        // SAFETY: an aligned page of `ranges`, which no other vCPU is using.
        let words = unsafe { &*self.words(page) };
        let pairs = || words.iter().zip(contents(page, version));
        if pairs().fold(0, |wrong, (found, expected)| wrong | found ^ expected) != 0 {
            let first = pairs().enumerate().find(|(_, (found, expected))| *found != expected);
            panic!("page {page} at version {version}: (word, (found, expected)) = {first:x?}");
        }
    }

    pub fn check_all(&self) {
        cpus::for_each(cpus::ranges(self.count()), |pages| pages.for_each(|it| self.check(it)));
        let sum: u64 = (0..self.count()).map(|page| u64::from(self.version(page))).sum();
        assert_eq!(sum, self.version_sum.load(Relaxed), "the table of versions is stale");
    }

    fn write(&self, page: usize, version: u8) {
        let old = self.versions[page].swap(version, Relaxed);
        self.version_sum.fetch_add(u64::from(version).wrapping_sub(old.into()), Relaxed);
        // SAFETY: an aligned page of `ranges`, which no other vCPU is using.
        let words = unsafe { &mut *self.words(page) }.iter_mut();
        words.zip(contents(page, version)).for_each(|(word, value)| *word = value);
    }

    /// Writes new contents that are not zeros.
    pub fn advance(&self, page: usize) {
        self.write(page, self.version(page) % u8::MAX + 1);
    }

    pub fn advance_all(&self) {
        cpus::for_each(cpus::ranges(self.count()), |pages| pages.for_each(|it| self.advance(it)));
    }

    /// Writes new contents, or what tempts a pager to skip a write: zeros, or the previous value.
    pub fn scribble(&self, page: usize, dice: u64) {
        match dice % 32 {
            0 => self.write(page, 0),
            1..8 if self.version(page) > 1 => self.write(page, self.version(page) - 1),
            _ => self.advance(page),
        }
    }
}
