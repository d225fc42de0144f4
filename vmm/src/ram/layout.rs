//! Maps guest-physical addresses to offsets in the region, the one host mapping that holds all RAM.
//!
//! ```text
//! region:  | boot RAM, without the 32-bit hole | up to a segment's end | hot-plug area |
//! ```

use std::ops::Range;

use remote_mem::{PAGE_SIZE, SEGMENT_SIZE};

use crate::{VmConfig, x86};

/// A range of RAM that is contiguous both for the guest and in the region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RamRange {
    /// The guest-physical address.
    pub(crate) address: u64,
    /// The offset in the region, in bytes.
    pub(crate) offset: usize,
    pub(crate) size: usize,
}

impl RamRange {
    /// The range's page numbers in the region.
    pub(crate) fn pages(&self) -> Range<usize> {
        self.offset / PAGE_SIZE..(self.offset + self.size) / PAGE_SIZE
    }

    /// The range's 64-bit words in a bitmap of the region's pages. The layout's ranges are whole
    /// MiB, so no two of them share a word.
    pub(crate) fn bitmap_words(&self) -> Range<usize> {
        self.pages().start / 64..self.pages().end / 64
    }

    /// The guest-physical address just past the range.
    pub(crate) fn end(&self) -> u64 {
        self.address + self.size as u64
    }

    /// Returns the whole pages of this range that lie within `addresses`, if there are any.
    pub(crate) fn intersect(&self, addresses: &Range<u64>) -> Option<Self> {
        let [start, end] = [addresses.start, addresses.end]
            .map(|address| usize::try_from(address.clamp(self.address, self.end()) - self.address));
        let start = start.ok()?.next_multiple_of(PAGE_SIZE);
        let size =
            (end.ok()? / PAGE_SIZE * PAGE_SIZE).checked_sub(start).filter(|size| *size > 0)?;
        Some(Self { address: self.address + start as u64, offset: self.offset + start, size })
    }
}

/// The sizes, in bytes, from which the position of every range of RAM follows.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    boot_size: usize,
    /// The bytes before the lease's first segment.
    pub(crate) local: usize,
    hotplug_size: usize,
}

impl Layout {
    /// All RAM that a guest can use, with these segments of the hot-plug area `plugged`.
    pub(crate) fn usable_ranges(&self, plugged: &[usize]) -> Vec<RamRange> {
        self.boot_ranges()
            .chain(plugged.iter().filter_map(|segment| self.segment(*segment)))
            .collect()
    }

    pub(crate) fn of(config: &VmConfig) -> Self {
        let local_mib = config.remote_memory.as_ref().map_or(0, |remote| remote.local_mib);
        Self {
            boot_size: config.memory_size(),
            local: local_mib.min(config.memory_mib) << 20,
            hotplug_size: config.resizing.area_mib(config.memory_mib) << 20,
        }
    }

    /// The RAM that the guest boots with, below and above the 32-bit hole.
    pub(crate) fn boot_ranges(&self) -> impl Iterator<Item = RamRange> + use<> {
        x86::ram_ranges(self.boot_size).scan(0, |offset, (address, size)| {
            *offset += size;
            Some(RamRange { address, offset: *offset - size, size })
        })
    }

    /// The hot-plug area, which may be empty.
    pub(crate) fn hotplug_area(&self) -> RamRange {
        let offset = self.local + (self.boot_size - self.local).next_multiple_of(SEGMENT_SIZE);
        RamRange { address: x86::hotplug_address(self.boot_size), offset, size: self.hotplug_size }
    }

    /// Segment `index` of the hot-plug area, or `None` if the area has no such segment.
    pub(crate) fn segment(&self, index: usize) -> Option<RamRange> {
        let (area, start) = (self.hotplug_area(), index.checked_mul(SEGMENT_SIZE)?);
        let range = || RamRange {
            address: area.address + start as u64,
            offset: area.offset + start,
            size: SEGMENT_SIZE,
        };
        (start < area.size).then(range)
    }

    /// The lease's index of the segment in which `range` starts.
    pub(crate) fn index_in_lease(&self, range: &RamRange) -> usize {
        (range.offset - self.local) / SEGMENT_SIZE
    }

    /// All ranges that are RAM or can be plugged, in ascending order.
    pub(crate) fn ranges(&self) -> impl Iterator<Item = RamRange> + use<> {
        self.boot_ranges().chain(Some(self.hotplug_area()).filter(|area| area.size > 0))
    }

    /// The range with the highest addresses.
    pub(crate) fn last(&self) -> RamRange {
        self.ranges().last().expect("every VM has RAM")
    }

    pub(crate) fn region_size(&self) -> usize {
        self.last().offset + self.last().size
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn the_hot_plug_area_starts_a_segment_whatever_the_boot_size() {
        let layout = Layout { boot_size: 3200 * MIB, local: 6 * MIB, hotplug_size: 256 * MIB };
        let found = layout
            .ranges()
            .map(|range| (range.address >> 20, range.offset / MIB, range.size / MIB));
        assert_eq!(Vec::from_iter(found), [(0, 0, 3072), (4096, 3072, 128), (6144, 3206, 256)]);
        assert_eq!(layout.index_in_lease(&layout.segment(1).unwrap()), 26);
        assert_eq!((layout.segment(2), layout.segment(usize::MAX)), (None, None));
    }

    #[test]
    fn only_whole_pages_of_a_range_are_in_an_intersection() {
        let range = RamRange { address: 0x10_0000, offset: 0x1000, size: MIB };
        let pages = |addresses| range.intersect(&addresses).map(|part| part.pages());
        assert_eq!(pages(0..u64::MAX), Some(1..257));
        assert_eq!(pages(0x10_0001..0x10_3fff), Some(2..4));
        assert_eq!(pages(0x10_0001..0x10_0002).or(pages(0x20_0000..u64::MAX)), None);
    }
}
