//! The emulated link. The brick announces it and each client applies it, since a client that reads
//! shared memory never passes the brick.

use std::num::NonZeroU64;
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// What a brick adds to its real link.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Shaping {
    /// Added to the round trip of every request for pages. At most [`Self::MAX_LATENCY`] counts.
    pub latency: Duration,
    /// Bytes a second for each client's faults, and as many for its bulk transfers, if limited.
    pub bandwidth: Option<NonZeroU64>,
}

impl Shaping {
    /// The longest latency that can be emulated.
    pub const MAX_LATENCY: Duration = Duration::from_secs(1);
}

/// Tells when transfers end on one shaped connection.
pub(crate) struct Pacer {
    shaping: Shaping,
    busy_until: Instant,
}

impl Pacer {
    pub(crate) fn new(shaping: Shaping) -> Self {
        Self { shaping, busy_until: Instant::now() }
    }

    /// When a transfer of `bytes` that is asked for at `now` ends.
    pub(crate) fn schedule(&mut self, now: Instant, bytes: usize) -> Instant {
        let nanoseconds =
            self.shaping.bandwidth.map_or(0, |rate| bytes as u64 * 1_000_000_000 / rate);
        self.busy_until = self.busy_until.max(now) + Duration::from_nanos(nanoseconds);
        self.busy_until + self.shaping.latency.min(Shaping::MAX_LATENCY)
    }

    pub(crate) fn wait_until(end: Instant) {
        thread::sleep(end.saturating_duration_since(Instant::now()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transfers_share_the_bandwidth_and_overlap_their_latencies() {
        let ms = Duration::from_millis;
        let mut pacer = Pacer::new(Shaping { latency: ms(10), bandwidth: NonZeroU64::new(1000) });
        let now = Instant::now();
        assert_eq!(pacer.schedule(now, 2), now + ms(12));
        assert_eq!(pacer.schedule(now, 3), now + ms(15));
        assert_eq!(pacer.schedule(now + ms(100), 1), now + ms(111));
    }
}
