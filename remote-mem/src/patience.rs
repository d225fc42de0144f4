//! How a fault handler waits: by spinning for a moment after its last work, and then by blocking.
//!
//! Faults come in bursts, and waking a sleeping core costs about as much as the fault itself.

use std::thread;
use std::time::{Duration, Instant};

/// As long as KVM polls before it lets a halted vCPU sleep.
const SPIN: Duration = Duration::from_micros(200);

pub(crate) struct Patience {
    spin: Duration,
    last_work: Instant,
}

impl Patience {
    pub(crate) fn new() -> Self {
        // On one core, whatever is waited for cannot happen during the spin.
        let alone = thread::available_parallelism().is_ok_and(|cores| cores.get() == 1);
        Self { spin: if alone { Duration::ZERO } else { SPIN }, last_work: Instant::now() }
    }

    pub(crate) fn worked(&mut self) {
        self.last_work = Instant::now();
    }

    /// Spins once and returns true, or returns false when it is time to block.
    pub(crate) fn spin(&self) -> bool {
        let spinning = self.last_work.elapsed() < self.spin;
        if spinning {
            // The thread that we wait for may be queued on this very core.
            thread::yield_now();
        }
        spinning
    }
}
