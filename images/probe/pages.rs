//! The pages under test, and the record of what each must hold.

use core::arch::asm;
use core::ops::Range;

use crate::machine::cycles;
use crate::pattern::mix;

pub const PAGE: usize = 4096;
type Words = [u64; PAGE / 8];

/// A page's contents follow from its number and version. Version 0 is all zeros.
fn contents(page: usize, version: u8) -> impl Iterator<Item = u64> {
    let step = if version == 0 { 0 } else { mix((page as u64) << 8 | u64::from(version)) | 1 };
    (1..).map(move |word: u64| word.wrapping_mul(step))
}

pub struct Pages {
    /// Below and above the 32-bit hole.
    ranges: [Range<usize>; 2],
    versions: &'static mut [u8],
    /// Exposes a stale page of `versions`, which could otherwise vouch for stale data.
    version_sum: u64,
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
        let versions = unsafe { core::slice::from_raw_parts_mut(floor as *mut u8, count) };
        versions.fill(0);
        Self { ranges, versions, version_sum: 0 }
    }

    pub fn count(&self) -> usize {
        self.versions.len()
    }

    fn words(&mut self, page: usize) -> &mut Words {
        let [low, high] = &self.ranges;
        let address = match (page * PAGE).checked_sub(low.len()) {
            None => low.start + page * PAGE,
            Some(offset) => high.start + offset,
        };
        // SAFETY: an aligned page of `ranges`, which only `self` uses.
        unsafe { &mut *(address as *mut Words) }
    }

    /// Cycles taken by one access that changes nothing.
    pub fn touch(&mut self, page: usize, write: bool) -> u64 {
        let address = self.words(page).as_mut_ptr();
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

    pub fn check(&mut self, page: usize) {
        let version = self.versions[page];
        let words = self.words(page);
        let pairs = || words.iter().zip(contents(page, version));
        if pairs().fold(0, |wrong, (found, expected)| wrong | found ^ expected) != 0 {
            let first = pairs().enumerate().find(|(_, (found, expected))| *found != expected);
            panic!("page {page} at version {version}: (word, (found, expected)) = {first:x?}");
        }
    }

    pub fn check_all(&mut self) {
        (0..self.count()).for_each(|page| self.check(page));
        let sum: u64 = self.versions.iter().copied().map(u64::from).sum();
        assert_eq!(sum, self.version_sum, "the table of versions is stale");
    }

    fn write(&mut self, page: usize, version: u8) {
        let old = core::mem::replace(&mut self.versions[page], version);
        self.version_sum = self.version_sum + u64::from(version) - u64::from(old);
        let words = self.words(page).iter_mut();
        words.zip(contents(page, version)).for_each(|(word, value)| *word = value);
    }

    /// Writes new contents that are not zeros.
    pub fn advance(&mut self, page: usize) {
        self.write(page, self.versions[page] % u8::MAX + 1);
    }

    /// Writes new contents, or what tempts a pager to skip a write: zeros, or the previous value.
    pub fn scribble(&mut self, page: usize, dice: u64) {
        match dice % 32 {
            0 => self.write(page, 0),
            1..8 if self.versions[page] > 1 => self.write(page, self.versions[page] - 1),
            _ => self.advance(page),
        }
    }
}
