//! Where each piece of RAM is: in the guest's addresses, and in the one region that holds them all.
//!
//! ```text
//! region:  | boot RAM, without the 32-bit hole | up to a segment's end | hot-plug area |
//! ```

use std::ops::Range;

use remote_mem::{PAGE_SIZE, SEGMENT_SIZE};

use crate::{VmConfig, x86};

/// RAM that is in one piece for the guest. It is whole MiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) address: u64,
    /// In the region.
    pub(crate) offset: usize,
    pub(crate) size: usize,
}

impl Extent {
    pub(crate) fn pages(&self) -> Range<usize> {
        self.offset / PAGE_SIZE..(self.offset + self.size) / PAGE_SIZE
    }

    /// Its words in a bitmap of the region's pages.
    pub(crate) fn words(&self) -> Range<usize> {
        self.pages().start / 64..self.pages().end / 64
    }

    pub(crate) fn end(&self) -> u64 {
        self.address + self.size as u64
    }

    /// Its whole pages within `addresses`, if there are any.
    pub(crate) fn within(&self, addresses: &Range<u64>) -> Option<Self> {
        let [start, end] = [addresses.start, addresses.end]
            .map(|address| usize::try_from(address.clamp(self.address, self.end()) - self.address));
        let start = start.ok()?.next_multiple_of(PAGE_SIZE);
        let size =
            (end.ok()? / PAGE_SIZE * PAGE_SIZE).checked_sub(start).filter(|size| *size > 0)?;
        Some(Self { address: self.address + start as u64, offset: self.offset + start, size })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Layout {
    boot: usize,
    /// The bytes before the lease's first segment.
    pub(crate) local: usize,
    area: usize,
}

impl Layout {
    pub(crate) fn of(config: &VmConfig) -> Self {
        let local_mib = config.remote_memory.as_ref().map_or(0, |remote| remote.local_mib);
        Self {
            boot: config.memory_size(),
            local: local_mib.min(config.memory_mib) << 20,
            area: config.resizing.area_mib(config.memory_mib) << 20,
        }
    }

    pub(crate) fn boot(&self) -> impl Iterator<Item = Extent> + use<> {
        x86::ram_ranges(self.boot).scan(0, |offset, (address, size)| {
            *offset += size;
            Some(Extent { address, offset: *offset - size, size })
        })
    }

    /// The hot-plug area, which may be empty.
    pub(crate) fn area(&self) -> Extent {
        let offset = self.local + (self.boot - self.local).next_multiple_of(SEGMENT_SIZE);
        Extent { address: x86::hotplug_address(self.boot), offset, size: self.area }
    }

    /// A segment of that area.
    pub(crate) fn segment(&self, index: usize) -> Option<Extent> {
        let (area, start) = (self.area(), index.checked_mul(SEGMENT_SIZE)?);
        let extent = || Extent {
            address: area.address + start as u64,
            offset: area.offset + start,
            size: SEGMENT_SIZE,
        };
        (start < area.size).then(extent)
    }

    /// What the lease calls the segment that `extent` starts in.
    pub(crate) fn index_in_lease(&self, extent: &Extent) -> usize {
        (extent.offset - self.local) / SEGMENT_SIZE
    }

    /// All that is RAM, or can be, in ascending order.
    pub(crate) fn extents(&self) -> impl Iterator<Item = Extent> + use<> {
        self.boot().chain(Some(self.area()).filter(|area| area.size > 0))
    }

    pub(crate) fn last(&self) -> Extent {
        self.extents().last().expect("every VM has RAM")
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
        let layout = Layout { boot: 3200 * MIB, local: 6 * MIB, area: 256 * MIB };
        let found = layout.extents().map(|it| (it.address >> 20, it.offset / MIB, it.size / MIB));
        assert_eq!(Vec::from_iter(found), [(0, 0, 3072), (4096, 3072, 128), (6144, 3206, 256)]);
        assert_eq!(layout.index_in_lease(&layout.segment(1).unwrap()), 26);
        assert_eq!((layout.segment(2), layout.segment(usize::MAX)), (None, None));
    }

    #[test]
    fn only_whole_pages_of_an_extent_are_within_a_range() {
        let extent = Extent { address: 0x10_0000, offset: 0x1000, size: MIB };
        let pages = |addresses| extent.within(&addresses).map(|part| part.pages());
        assert_eq!(pages(0..u64::MAX), Some(1..257));
        assert_eq!(pages(0x10_0001..0x10_3fff), Some(2..4));
        assert_eq!(pages(0x10_0001..0x10_0002).or(pages(0x20_0000..u64::MAX)), None);
    }
}
