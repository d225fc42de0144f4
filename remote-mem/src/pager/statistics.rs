//! What a pager has done.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use parking_lot::Mutex;

use crate::Page;

/// A pager's figures since it started. Sizes are in pages.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Statistics {
    /// Pages in the cache now.
    pub resident: usize,
    /// Of those, the pages that are in huge pages.
    pub huge: usize,
    /// The size of the cache that is in force, which [`crate::PagerSettings::max_stall`] may lower.
    pub cache: usize,
    /// An estimate of the pages that have been used in the last five seconds, cached or not.
    pub working_set: usize,
    /// The share of the last five seconds in which any thread waited for the pager, from 0 to 1.
    pub stall: f64,
    /// All such time.
    pub stalled: Duration,
    /// For the cache in force and for larger ones, in ascending order: its size as a multiple of the
    /// one in force, and the pages a second that it would fetch again after having evicted them. The
    /// last is large enough for the whole region.
    pub miss_curve: Vec<(f64, f64)>,
    /// Pages in the cache that differed from their bricks when the cleaner last looked.
    pub dirty: usize,
    /// Pages of which the bricks hold a copy.
    pub stored: usize,
    /// Pages that the source of a migration has yet to deliver.
    pub pending: usize,
    /// Faults served, but for those on pages that were in local RAM all along.
    pub faults: u64,
    /// Their mean time, from when the pager saw each until its page was mapped.
    pub fault_mean: Duration,
    /// Their median.
    pub fault_p50: Duration,
    /// Their 99th percentile.
    pub fault_p99: Duration,
    /// The slowest.
    pub fault_max: Duration,
    /// Pages fetched from bricks, read-ahead included.
    pub fetched: usize,
    /// Pages evicted.
    pub evicted: usize,
    /// Pages sent to bricks.
    pub written: usize,
    /// Pages copied from brick to brick, to build replicas.
    pub copied: usize,
}

/// One fault that has been served.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Fault {
    /// Counts the pager's faults from 1, so a gap shows that records were left out.
    pub number: u64,
    /// The page that was wanted.
    pub page: Page,
    /// When the pager saw it.
    pub seen: Instant,
    /// From then until the page was mapped.
    pub took: Duration,
}

#[derive(Default)]
pub(super) struct Counter(AtomicUsize);

impl Counter {
    pub(super) fn add(&self, count: usize) {
        self.0.fetch_add(count, Ordering::Relaxed);
    }

    pub(super) fn get(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

/// The sampler's latest figures, as in [`Statistics`].
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Usage {
    pub(super) working_set: usize,
    pub(super) stall: f64,
}

/// Adds up the time in which any fault thread has a fault waiting.
#[derive(Default)]
pub(super) struct StallClock {
    threads: usize,
    since: Option<Instant>,
    ended: Duration,
}

impl StallClock {
    pub(super) fn begin(&mut self, now: Instant) {
        self.threads += 1;
        self.since.get_or_insert(now);
    }

    pub(super) fn end(&mut self, now: Instant) {
        self.threads -= 1;
        if self.threads == 0 {
            (self.ended, self.since) = (self.total(now), None);
        }
    }

    pub(super) fn total(&self, now: Instant) -> Duration {
        self.ended + self.since.map_or(Duration::ZERO, |since| now.saturating_duration_since(since))
    }
}

pub(super) struct Counters {
    pub(super) stall: Mutex<StallClock>,
    pub(super) fetched: Counter,
    pub(super) evicted: Counter,
    pub(super) written: Counter,
    pub(super) copied: Counter,
    /// Nanoseconds. It has its full size from the start, so recording never allocates.
    faults: Mutex<Histogram<u64>>,
    trace: Mutex<Option<SyncSender<Fault>>>,
}

impl Counters {
    pub(super) fn new() -> Self {
        let faults = Histogram::new_with_max(1 << 46, 2).expect("the bounds are valid").into();
        let [fetched, evicted, written, copied] = Default::default();
        Self {
            stall: Mutex::default(),
            fetched,
            evicted,
            written,
            copied,
            faults,
            trace: None.into(),
        }
    }

    pub(super) fn set_trace(&self, trace: Option<SyncSender<Fault>>) {
        *self.trace.lock() = trace;
    }

    pub(super) fn fault_served(&self, page: Page, seen: Instant) {
        let (took, mut faults) = (seen.elapsed(), self.faults.lock());
        faults.saturating_record(took.as_nanos().try_into().unwrap_or(u64::MAX));
        if let Some(trace) = &*self.trace.lock() {
            let _ = trace.try_send(Fault { number: faults.len(), page, seen, took });
        }
    }

    pub(super) fn read(&self) -> Statistics {
        let faults = self.faults.lock().clone();
        Statistics {
            stalled: self.stall.lock().total(Instant::now()),
            fetched: self.fetched.get(),
            evicted: self.evicted.get(),
            written: self.written.get(),
            copied: self.copied.get(),
            faults: faults.len(),
            fault_mean: Duration::from_secs_f64(faults.mean() / 1e9),
            fault_p50: Duration::from_nanos(faults.value_at_quantile(0.5)),
            fault_p99: Duration::from_nanos(faults.value_at_quantile(0.99)),
            fault_max: Duration::from_nanos(faults.max()),
            ..Statistics::default()
        }
    }
}
