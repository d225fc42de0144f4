//! Rate limits, as Firecracker's token buckets describe them.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use vmm_sys_util::timerfd::TimerFd;

/// A timer is set no further ahead, so that any debt can be expressed.
const LONGEST_WAIT: f64 = 3600.0;

/// Holds `size` tokens, and refills in `refill_ms`. If either is 0, it limits nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the type's own text says it")]
pub struct TokenBucket {
    pub size: u64,
    pub refill_ms: u64,
    /// Tokens that are used first, and never come back.
    pub burst: u64,
}

/// How fast a device may work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RateLimit {
    /// Its tokens are bytes.
    pub bandwidth: TokenBucket,
    /// Its tokens are requests.
    pub operations: TokenBucket,
}

/// A request is served whenever there is no debt, and may leave any.
struct Account {
    bucket: TokenBucket,
    burst: f64,
    tokens: f64,
    counted: Instant,
}

impl Account {
    fn new(bucket: TokenBucket, now: Instant) -> Self {
        Self { bucket, burst: bucket.burst as f64, tokens: bucket.size as f64, counted: now }
    }

    fn per_second(&self) -> Option<f64> {
        let TokenBucket { size, refill_ms, .. } = self.bucket;
        (size > 0 && refill_ms > 0).then(|| size as f64 * 1e3 / refill_ms as f64)
    }

    /// How long it will be until there is a token.
    fn wait(&mut self, now: Instant) -> Option<Duration> {
        let (rate, elapsed) = (self.per_second()?, now - std::mem::replace(&mut self.counted, now));
        self.tokens = (self.tokens + rate * elapsed.as_secs_f64()).min(self.bucket.size as f64);
        let lack = 1.0 - self.tokens - self.burst;
        (lack > 0.0).then(|| Duration::from_secs_f64((lack / rate).clamp(1e-3, LONGEST_WAIT)))
    }

    fn charge(&mut self, tokens: f64) {
        let from_burst = tokens.min(self.burst);
        self.burst -= from_burst;
        self.tokens -= tokens - from_burst;
    }
}

/// Holds a device to a [`RateLimit`]. Its descriptor becomes readable when the device may go on.
pub struct Limiter(Mutex<([Account; 2], TimerFd)>);

impl Limiter {
    /// Its buckets start out full.
    pub fn new(limit: RateLimit) -> io::Result<Self> {
        Ok(Self((Self::accounts(limit), TimerFd::new()?).into()))
    }

    fn accounts(limit: RateLimit) -> [Account; 2] {
        [limit.bandwidth, limit.operations].map(|bucket| Account::new(bucket, Instant::now()))
    }

    /// Replaces those of its buckets that differ.
    pub fn set(&self, limit: RateLimit) {
        let (accounts, timer) = &mut *self.0.lock();
        let pairs = accounts.iter_mut().zip(Self::accounts(limit));
        pairs.filter(|(old, new)| old.bucket != new.bucket).for_each(|(old, new)| *old = new);
        let _ = timer.reset(Duration::from_nanos(1), None);
    }

    /// Whether it limits anything.
    pub(crate) fn is_active(&self) -> bool {
        self.0.lock().0.iter().any(|account| account.per_second().is_some())
    }

    /// `WouldBlock`, unless a request may be served now.
    pub(crate) fn admit(&self) -> io::Result<()> {
        let ((accounts, timer), now) = (&mut *self.0.lock(), Instant::now());
        let Some(wait) = accounts.iter_mut().filter_map(|account| account.wait(now)).max() else {
            return Ok(());
        };
        timer.reset(wait, None)?;
        Err(io::ErrorKind::WouldBlock.into())
    }

    /// Counts a request of so many `bytes`.
    pub(crate) fn charge(&self, bytes: usize) {
        let [bandwidth, operations] = &mut self.0.lock().0;
        bandwidth.charge(bytes as f64);
        operations.charge(1.0);
    }
}

impl AsRawFd for Limiter {
    fn as_raw_fd(&self) -> RawFd {
        self.0.lock().1.as_raw_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_gives_its_burst_once_and_then_its_rate_whatever_the_requests() {
        for request in [1, 100, 5000] {
            let start = Instant::now();
            let mut account =
                Account::new(TokenBucket { size: 1000, refill_ms: 500, burst: 3000 }, start);
            let (mut now, mut served) = (start, 0);
            while now < start + Duration::from_secs(100) {
                if let Some(wait) = account.wait(now) {
                    now += wait;
                } else {
                    account.charge(request.into());
                    served += request;
                }
            }
            assert!((204_000 - 2..=204_000 + request).contains(&served), "{served}");
        }
    }

    #[test]
    fn no_bucket_however_odd_overflows_or_limits_with_a_zero() {
        for (size, refill_ms, limits) in [(0, 5, false), (5, 0, false), (1, u64::MAX, true)] {
            let mut account =
                Account::new(TokenBucket { size, refill_ms, burst: 0 }, Instant::now());
            account.charge(1e18);
            assert_eq!(account.wait(Instant::now()).is_some(), limits);
        }
    }
}
