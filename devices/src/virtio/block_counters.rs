//! Counts the requests that a block device has carried out.

use std::time::Duration;

/// The requests of one kind that have succeeded.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it")]
pub struct RequestCounters {
    pub operations: u64,
    pub bytes: u64,
    pub time: Duration,
}

impl RequestCounters {
    pub(super) fn add(&mut self, bytes: usize, time: Duration) {
        self.operations += 1;
        self.bytes += bytes as u64;
        self.time += time;
    }
}

/// What a block device has done since this VMM has had it.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it")]
pub struct BlockCounters {
    pub reads: RequestCounters,
    pub writes: RequestCounters,
    pub flushes: RequestCounters,
}
