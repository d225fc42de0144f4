//! Tells which dirty pages are worth cleaning.
//!
//! Cleaning a page that is written again at once costs traffic and a write fault, and gains nothing.
//! So each time that happens, the page is left alone for twice as long.

/// Time in survey periods, of which there are ten a second.
pub(super) type Tick = u32;

/// Written again within so long counts as at once.
const SOON: Tick = 10;
const MAX_STRIKES: u8 = 5;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Wear {
    cleaned: Tick,
    clean: bool,
    strikes: u8,
}

impl Wear {
    pub(super) fn cleaned(&mut self, now: Tick) {
        (self.cleaned, self.clean) = (now, true);
    }

    pub(super) fn found_dirty(&mut self, now: Tick) {
        if std::mem::take(&mut self.clean) {
            let soon = now.wrapping_sub(self.cleaned) <= SOON;
            self.strikes = if soon { MAX_STRIKES.min(self.strikes + 1) } else { 0 };
        }
    }

    pub(super) fn is_rewritten(self) -> bool {
        self.strikes > 0
    }

    pub(super) fn is_due(self, now: Tick) -> bool {
        self.strikes == 0 || now.wrapping_sub(self.cleaned) >= 4 << self.strikes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ticks at which a page that is written every `period` ticks is cleaned.
    fn cleanings(period: Tick, end: Tick) -> Vec<Tick> {
        let mut wear = Wear::default();
        let ticks = (0..end).step_by(period as usize).filter(|&now| {
            wear.found_dirty(now);
            wear.is_due(now).then(|| wear.cleaned(now)).is_some()
        });
        ticks.collect()
    }

    #[test]
    fn a_page_that_is_always_dirty_is_cleaned_ever_less_often() {
        assert_eq!(cleanings(1, 400), [0, 8, 24, 56, 120, 248, 376]);
    }

    #[test]
    fn a_page_that_is_seldom_written_is_cleaned_each_time() {
        assert_eq!(cleanings(20, 80), [0, 20, 40, 60]);
    }
}
