//! Decides when the guest can be stopped, and how much it must be slowed to get there.
//!
//! Each round sends what the guest has written during the one before. The blackout is one more such
//! round, so it takes no longer than the last did, as long as rounds keep getting shorter.

use std::time::Duration;

/// A round that is so short is not worth another.
const NEGLIGIBLE: Duration = Duration::from_millis(1);
/// A round should send at most this share of what the one before it sent.
const SHRINKING: f64 = 0.5;
/// A guest that is too fast for that is slowed until a round would send this share.
const THROTTLED: f64 = 0.2;
/// The least share of its time that a guest keeps.
const MIN_SPEED: f64 = 0.01;

#[derive(Clone, Copy, Debug)]
pub(super) struct Round {
    pub(super) bytes: usize,
    /// How long it took, not counting the waits for `max_bandwidth`.
    pub(super) time: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Next {
    Stop,
    /// Another round, in which the guest runs for this share of the time.
    Round(f64),
}

#[derive(Debug)]
pub(super) struct Convergence {
    may_throttle: bool,
    speed: f64,
    /// The speed of the round before, during which the guest wrote what the present one sends.
    earlier_speed: f64,
    /// The bytes of the last round.
    before: Option<usize>,
}

impl Convergence {
    pub(super) fn new(may_throttle: bool) -> Self {
        Self { may_throttle, speed: 1.0, earlier_speed: 1.0, before: None }
    }

    /// Decides what follows `round`, for a blackout of at most `limit`.
    ///
    /// It aims at a tenth of the limit. A slowed guest loses about as much work in the extra rounds
    /// as it would in the longer blackout, and it still answers meanwhile.
    pub(super) fn after(&mut self, round: Round, limit: Duration) -> Next {
        let ratio =
            self.before.replace(round.bytes).map(|before| round.bytes as f64 / before as f64);
        let was_slowest = std::mem::replace(&mut self.earlier_speed, self.speed) <= MIN_SPEED;
        if round.bytes == 0 || round.time <= NEGLIGIBLE {
            return Next::Stop;
        }
        let Some(ratio) = ratio.filter(|ratio| *ratio > SHRINKING) else {
            return Next::Round(self.speed);
        };
        if round.time <= limit / 10 || !self.may_throttle || was_slowest {
            // Rounds that shrink slowly are still worth it while the blackout would be too long.
            let goes_on = round.time > limit / 10 && ratio <= 0.75;
            return if goes_on { Next::Round(self.speed) } else { Next::Stop };
        }
        self.speed = (self.speed * THROTTLED / ratio.min(1.0)).max(MIN_SPEED);
        Next::Round(self.speed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Duration = Duration::from_millis(50);
    const MIB: f64 = (1 << 20) as f64;

    /// Migrates a guest that writes a `hot` set at `rate`, over a link of 1,000 MiB a second, all in
    /// MiB. Returns its lowest speed, and the seconds that the blackout takes.
    #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "they are small")]
    fn migrate(may_throttle: bool, hot: f64, rate: f64) -> (f64, f64) {
        let (mut convergence, mut dirty, mut speed) = (Convergence::new(may_throttle), hot, 1.0);
        for _ in 0..30 {
            let time = Duration::from_secs_f64(dirty / 1000.0);
            let round = Round { bytes: (dirty * MIB) as usize, time };
            dirty = hot.min(rate * speed * time.as_secs_f64());
            match convergence.after(round, LIMIT) {
                Next::Round(next) => speed = next,
                Next::Stop => return (speed, dirty / 1000.0),
            }
        }
        panic!("the rounds never end");
    }

    #[test]
    fn a_guest_that_converges_is_not_slowed() {
        let (speed, blackout) = migrate(true, 500.0, 300.0);
        assert!(speed >= 1.0 && blackout < 0.001);
    }

    #[test]
    fn a_guest_that_writes_faster_than_the_link_is_slowed_until_the_blackout_is_short() {
        for rate in [700.0, 2000.0, 20_000.0] {
            let (speed, blackout) = migrate(true, 500.0, rate);
            assert!(speed < 0.5 && blackout <= 0.005, "{rate}: {speed}, {blackout}");
        }
    }

    #[test]
    fn the_rounds_end_even_if_the_guest_may_not_be_slowed_or_that_does_not_help() {
        assert_eq!(migrate(false, 500.0, 2000.0), (1.0, 0.5));
        assert_eq!(migrate(true, 500.0, 1e6), (MIN_SPEED, 0.5));
    }
}
