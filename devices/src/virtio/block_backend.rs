//! The host's side of a block device, which the VMM controls while the guest runs.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, RwLock};

use super::background_call::BackgroundCall;
use super::in_flight::InFlight;
use crate::{BlockCounters, Disk, HostError, Kick, RateLimit, RateLimiter};

/// The replaceable disk behind a [`Block`](crate::Block), with its rate limit and its requests in
/// flight. The device and the VMM share it.
pub struct BlockBackend {
    disk: RwLock<Arc<Disk>>,
    /// The limit on the guest's requests.
    pub limiter: RateLimiter,
    /// The requests that are under way.
    pub in_flight: Arc<InFlight>,
    /// The requests that have succeeded.
    pub counters: Mutex<BlockCounters>,
    /// Whether the disk has been replaced, and the guest has yet to be told.
    pub(super) has_changed: AtomicBool,
    /// Whether an I/O error has been logged as a warning. A guest could cause any number of them.
    pub(super) has_logged_failure: AtomicBool,
    /// Wakes the device's thread.
    pub(super) kick: Kick,
}

impl BlockBackend {
    /// Creates a back end for `disk`. `on_stall` is called when a [stall](InFlight::stall) begins or
    /// ends, and must not block.
    pub fn new(
        disk: Disk,
        limit: RateLimit,
        on_stall: impl Fn() + Send + Sync + 'static,
    ) -> io::Result<Self> {
        Ok(Self {
            disk: Arc::new(disk).into(),
            limiter: RateLimiter::new(limit)?,
            in_flight: InFlight::new(on_stall),
            counters: Mutex::default(),
            has_changed: false.into(),
            has_logged_failure: false.into(),
            kick: Kick::new()?,
        })
    }

    /// Returns the current disk.
    pub fn disk(&self) -> Arc<Disk> {
        self.disk.read().clone()
    }

    /// Starts [`Disk::sync`] on another thread. It counts as a request in flight until it returns.
    pub fn start_sync(&self) -> io::Result<BackgroundCall<Result<(), HostError>>> {
        let disk = self.disk();
        let guard = self.in_flight.begin();
        BackgroundCall::start("disk-flush", move || guard.timed(|| disk.sync()))
    }

    /// Starts [`Disk::close`] on another thread.
    pub fn start_close(&self) -> io::Result<BackgroundCall<()>> {
        let disk = self.disk();
        BackgroundCall::start("disk-close", move || disk.close())
    }

    /// Replaces the disk, and tells the guest the new size. No request may be in flight.
    pub fn replace_disk(&self, disk: Disk) {
        disk.inherit_flush_error(self.disk().has_pending_flush_error());
        *self.disk.write() = Arc::new(disk);
        self.has_changed.store(true, Ordering::SeqCst);
        self.kick.send();
    }
}
