//! Tells how often the cleaner should look at a page or an extent.
//!
//! Cleaning what is written again at once costs traffic and gains nothing, and looking at what never
//! changes costs time. So each time that either happens, the unit is left alone for twice as many of
//! the cleaner's laps.

const MAX_STRIKES: u8 = 5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Seen {
    #[default]
    Unchanged,
    Cleaned,
    Rewritten,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Backoff {
    last: Seen,
    strikes: u8,
    /// The laps that are still to be skipped.
    laps: u8,
}

impl Backoff {
    /// Counts a lap, and returns whether to look in this one.
    pub(super) fn is_due(&mut self) -> bool {
        let is_due = self.laps == 0;
        self.laps = self.laps.saturating_sub(1);
        is_due
    }

    /// Notes what a look has found, and returns whether to write the unit back.
    pub(super) fn should_clean(&mut self, is_dirty: bool, is_too_much_dirty: bool) -> bool {
        let seen = match (is_dirty, self.last) {
            (false, _) => Seen::Unchanged,
            (true, Seen::Cleaned) => Seen::Rewritten,
            (true, _) if is_too_much_dirty => Seen::Cleaned,
            (true, _) => return false,
        };
        if (seen == Seen::Unchanged) != (self.last == Seen::Unchanged) {
            self.strikes = 0;
        }
        if seen != Seen::Cleaned {
            self.strikes = MAX_STRIKES.min(self.strikes + 1);
            self.laps = 1 << self.strikes;
        }
        self.last = seen;
        seen == Seen::Cleaned
    }

    /// Whether the unit was written again soon after it was last cleaned.
    pub(super) fn is_rewritten(self) -> bool {
        self.last != Seen::Unchanged && self.strikes > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The laps in which a unit is cleaned that is written in the laps that `is_written` picks.
    fn cleanings(is_written: impl Fn(usize) -> bool) -> Vec<usize> {
        let (mut backoff, mut is_dirty) = (Backoff::default(), false);
        let cleans = |lap: &usize| {
            is_dirty |= is_written(*lap);
            let cleans = backoff.is_due() && backoff.should_clean(is_dirty, true);
            is_dirty &= !cleans;
            cleans
        };
        (0..120).filter(cleans).collect()
    }

    #[test]
    fn a_unit_that_is_always_dirty_is_cleaned_ever_less_often() {
        assert_eq!(cleanings(|_| true), [0, 4, 10, 20, 38, 72, 106]);
    }

    #[test]
    fn a_unit_that_is_seldom_written_is_cleaned_each_time() {
        assert_eq!(cleanings(|lap| lap % 40 == 0).len(), 3);
    }
}
