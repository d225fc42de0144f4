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
    /// Pages in the cache that may differ from their bricks, at the last survey.
    pub dirty: usize,
    /// Pages of which the bricks hold a copy.
    pub stored: usize,
    /// Pages that the source of a migration has yet to deliver.
    pub owed: usize,
    /// Faults served.
    pub faults: u64,
    /// Their mean time, from when the pager saw each until its page was mapped.
    pub fault_mean: Duration,
    /// Their median.
    pub fault_p50: Duration,
    /// Their 99th percentile.
    pub fault_p99: Duration,
    /// The slowest.
    pub fault_max: Duration,
    /// Pages that faults fetched, guesses included.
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

    pub(super) fn set(&self, count: usize) {
        self.0.store(count, Ordering::Relaxed);
    }

    fn get(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

pub(super) struct Counters {
    pub(super) dirty: Counter,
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
        let [dirty, fetched, evicted, written, copied] = Default::default();
        Self { dirty, fetched, evicted, written, copied, faults, trace: None.into() }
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
            dirty: self.dirty.get(),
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
