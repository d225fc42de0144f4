//! How full the cache is, and how much must leave it. All sizes are in pages.

use crate::extent::EXTENT_PAGES;

/// The most extents that may wait to be fetched.
const MAX_QUEUED: usize = 64;

#[derive(Clone, Copy, Debug, Default)]
pub(in crate::pager) struct Limits {
    pub(in crate::pager) capacity: usize,
    /// Whether all of the region fits, so that nothing is ever evicted.
    pub(in crate::pager) holds_everything: bool,
    /// Whether new units may be whole extents.
    pub(in crate::pager) has_extents: bool,
}

#[derive(Clone, Debug, Default)]
pub(in crate::pager) struct Room {
    limits: Limits,
    /// The pages that may be in use. After the capacity has been cut, this follows it down at half
    /// the pace of eviction, so that faults are served meanwhile.
    ceiling: usize,
    /// All RAM that the cache holds, spare frames included.
    used: usize,
    /// Of that, what has been chosen for eviction and cannot be chosen again.
    pub(super) leaving: usize,
    /// Frames that evicted extents have left behind, for the next fills to reuse.
    spares: usize,
    /// Extents that are about to want a frame.
    pub(super) queued: usize,
    /// Whether extents have been fetched lately, so that a frame should be ready for the next.
    pub(in crate::pager) expects_extents: bool,
}

impl Room {
    pub(super) fn set_limits(&mut self, limits: Limits) {
        self.limits = limits;
        self.ceiling = limits.capacity.max(self.used);
    }

    pub(in crate::pager) fn capacity(&self) -> usize {
        self.limits.capacity
    }

    pub(in crate::pager) fn used(&self) -> usize {
        self.used
    }

    /// The most slots that can be in use.
    pub(super) fn slots(&self) -> usize {
        self.capacity() + if self.limits.has_extents { MAX_QUEUED } else { 0 }
    }

    /// The pages that eviction keeps free, so that faults do not wait for it.
    pub(in crate::pager) fn reserve(&self) -> usize {
        if self.limits.holds_everything { 0 } else { (self.capacity() / 8).min(EXTENT_PAGES) }
    }

    /// Whether so many more `pages` fit beside those that are queued, with nothing evicted for them.
    pub(in crate::pager) fn has_unused(&self, pages: usize) -> bool {
        self.used + self.reserve() + self.queued * EXTENT_PAGES + pages
            <= self.capacity() + self.spares * EXTENT_PAGES
    }

    /// The pages that the reserve will lack once all that is leaving has left.
    pub(in crate::pager) fn page_shortage(&self) -> usize {
        (self.used + self.reserve()).saturating_sub(self.capacity() + self.leaving)
    }

    /// One frame for each queued extent, and one for the next if that is expected.
    fn frames_wanted(&self) -> usize {
        let Limits { has_extents, holds_everything, .. } = self.limits;
        self.queued + usize::from(self.expects_extents && has_extents && !holds_everything)
    }

    /// Like [`Self::page_shortage`], but with a frame for each extent that is expected.
    pub(in crate::pager) fn extent_shortage(&self) -> usize {
        let frames = self.frames_wanted();
        let lacking = frames.saturating_sub(self.spares) * EXTENT_PAGES;
        if lacking == 0 || self.limits.holds_everything {
            return 0;
        }
        (self.used + self.reserve() + lacking).saturating_sub(self.capacity() + self.leaving)
    }

    /// Whether less than half of the reserve is free at this moment, or an extent waits for room.
    pub(in crate::pager) fn is_tight(&self) -> bool {
        let frame = if self.queued > self.spares { EXTENT_PAGES } else { 0 };
        !self.limits.holds_everything && self.used + frame + self.reserve() / 2 > self.capacity()
    }

    /// Whether waiting for eviction could make room.
    pub(in crate::pager) fn can_evict(&self) -> bool {
        !self.limits.holds_everything
    }

    /// Whether the cache has been cut, and has yet to shrink.
    pub(in crate::pager) fn is_overfull(&self) -> bool {
        self.used > self.capacity()
    }

    pub(super) fn can_queue(&self) -> bool {
        self.limits.has_extents && self.queued < MAX_QUEUED
    }

    pub(super) fn take_page(&mut self) -> bool {
        let fits = self.used < self.ceiling;
        self.used += usize::from(fits);
        fits
    }

    /// Finds room for a queued extent, and returns whether that is a spare frame's.
    pub(super) fn take_frame(&mut self) -> Option<bool> {
        let is_spare = self.spares > 0;
        if is_spare {
            self.spares -= 1;
        } else if self.used + EXTENT_PAGES + self.reserve() / 2 <= self.ceiling {
            self.used += EXTENT_PAGES;
        } else {
            return None;
        }
        self.queued -= 1;
        Some(is_spare)
    }

    /// Keeps the RAM of an extent that has left, as a spare frame.
    pub(super) fn add_spare(&mut self) {
        self.leaving -= EXTENT_PAGES;
        self.spares += 1;
    }

    pub(in crate::pager) fn has_needless_spare(&self) -> bool {
        self.spares > self.frames_wanted()
    }

    /// Chooses a spare frame to be freed. [`Self::finish_leaving`] must follow once it has been.
    pub(in crate::pager) fn drop_spare(&mut self) {
        self.spares -= 1;
        self.leaving += EXTENT_PAGES;
    }

    pub(in crate::pager) fn finish_leaving(&mut self, pages: usize) {
        self.leaving -= pages;
        self.release(pages);
    }

    /// Takes note that so many `pages` of RAM have been freed.
    pub(super) fn release(&mut self, pages: usize) {
        // Single pages lower it every other time.
        let step = (pages + self.used % 2) / 2;
        self.used -= pages;
        let lowered = self.ceiling.saturating_sub(step).min(self.used + 2 * EXTENT_PAGES);
        self.ceiling = self.capacity().max(lowered);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spare_frame_is_kept_by_a_cache_that_has_no_use_for_one() {
        let large = Limits { capacity: 8192, holds_everything: false, has_extents: true };
        let small = Limits { capacity: 252, has_extents: false, ..large };
        for limits in [small, Limits { holds_everything: true, ..large }] {
            let mut room = Room { spares: 1, expects_extents: true, ..Room::default() };
            room.set_limits(large);
            assert!(!room.has_needless_spare());
            room.set_limits(limits);
            assert!(room.has_needless_spare());
        }
    }
}
