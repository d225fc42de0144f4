//! The virtio-balloon device ("Traditional Memory Balloon Device", section 5.5 of virtio 1.2).
//!
//! Pages that the guest puts in the balloon, or reports as free, are discarded from the [`Pool`].
//! The governor drives the device through a [`BalloonHandle`].

use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use devices::{Description, DeviceState, Kick, Request, Role, Served, StateError, VirtioDevice};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;

use crate::wakeup::Wakeup;
use crate::{Balloon, BalloonStatus, PAGES_PER_MIB, Pool, Statistics};

const STATE_VERSION: u32 = 1;

// Feature bits: the specification's `VIRTIO_BALLOON_F_*`.
const F_STATS_VQ: u64 = 1 << 1;
const F_DEFLATE_ON_OOM: u64 = 1 << 2;
const F_PAGE_REPORTING: u64 = 1 << 5;

// Queue numbers. The queue of free page reports comes last.
const INFLATE_QUEUE: usize = 0;
const DEFLATE_QUEUE: usize = 1;
const STATS_QUEUE: usize = 2;

/// The offset of `actual` in `struct virtio_balloon_config`.
const ACTUAL_OFFSET: u64 = 4;
/// Converts the balloon's page frame numbers to addresses (`VIRTIO_BALLOON_PFN_SHIFT`).
const PFN_SHIFT: u32 = 12;
/// The size limit of a request, in bytes. Linux sends a KiB at a time.
const MAX_REQUEST_BYTES: usize = 256 << 10;
/// How long after a free page report the guest may still count the reported pages as in use.
const REPORT_SETTLE_TIME: Duration = Duration::from_millis(100);

/// One set of statistics, for the policy.
pub(crate) struct Sample {
    pub(crate) statistics: Statistics,
    pub(crate) balloon_mib: usize,
    /// Whether the guest was reporting free pages, during which up to 128 MiB of them do not count
    /// as available.
    pub(crate) is_skewed: bool,
}

/// The device's state in snapshots and migrations.
#[derive(Clone, Default, Serialize, Deserialize)]
struct SavedState {
    target_pages: u32,
    actual_pages: u32,
    statistics: Statistics,
}

/// The state of the statistics queue. The device keeps the driver's buffer in the queue, and asks
/// for new statistics by completing it.
#[derive(Clone, Copy, Default, PartialEq)]
enum StatsState {
    /// The driver has yet to send a buffer.
    #[default]
    AwaitingBuffer,
    /// The buffer has been read, and is being kept.
    Read,
    /// The buffer is to be completed in the next round.
    RefreshRequested,
}

/// The state that the device's thread shares with the governor.
#[derive(Default)]
struct Shared {
    saved: SavedState,
    /// The features that the driver has accepted, if there is one.
    driver_features: Option<u64>,
    /// Whether the driver is owed a configuration change interrupt.
    config_changed: bool,
    /// Whether a request has been put off because the pool was busy.
    retry_pending: bool,
    stats_state: StatsState,
    sample: Option<Sample>,
}

/// The governor's handle on the balloon device.
#[derive(Clone)]
pub(crate) struct BalloonHandle {
    shared: Arc<Mutex<Shared>>,
    kick: Kick,
}

impl BalloonHandle {
    pub(crate) fn status(&self) -> BalloonStatus {
        let SavedState { target_pages, actual_pages, statistics } =
            self.shared.lock().saved.clone();
        let [target_mib, actual_mib] = [target_pages, actual_pages].map(pages_to_mib);
        BalloonStatus { target_pages, actual_pages, target_mib, actual_mib, statistics }
    }

    pub(crate) fn has_driver(&self) -> bool {
        self.shared.lock().driver_features.is_some()
    }

    /// Sets the balloon's target size, and retries any request that the pool has put off.
    pub(crate) fn set_target(&self, mib: usize) {
        let pages = u32::try_from(mib * PAGES_PER_MIB).unwrap_or(u32::MAX);
        let shared = &mut *self.shared.lock();
        shared.config_changed |= std::mem::replace(&mut shared.saved.target_pages, pages) != pages;
        if shared.config_changed && shared.driver_features.is_some()
            || std::mem::take(&mut shared.retry_pending)
        {
            self.kick.send();
        }
    }

    /// Asks the guest for new statistics, unless it has yet to answer the last request.
    pub(crate) fn request_stats(&self) {
        let stats_state = &mut self.shared.lock().stats_state;
        if *stats_state == StatsState::Read {
            *stats_state = StatsState::RefreshRequested;
            self.kick.send();
        }
    }

    /// Returns the statistics that have arrived since the last call, if any.
    pub(crate) fn take_sample(&self) -> Option<Sample> {
        self.shared.lock().sample.take()
    }
}

fn pages_to_mib(pages: u32) -> usize {
    pages as usize / PAGES_PER_MIB
}

/// The guest's side of the balloon, which a virtio transport serves.
pub(crate) struct BalloonDevice {
    handle: BalloonHandle,
    pool: Arc<dyn Pool>,
    wakeup: Wakeup,
    features: u64,
    /// Whether statistics have arrived in the current round.
    has_new_stats: bool,
    /// When statistics were last requested.
    stats_requested_at: Instant,
    /// When the guest last reported free pages.
    last_report_at: Option<Instant>,
}

impl BalloonDevice {
    pub(crate) fn new(
        settings: &Balloon,
        pool: Arc<dyn Pool>,
        wakeup: Wakeup,
    ) -> io::Result<(Self, BalloonHandle)> {
        let features = [
            (F_STATS_VQ, settings.statistics_interval_s > 0),
            (F_DEFLATE_ON_OOM, settings.deflate_on_oom),
            (F_PAGE_REPORTING, settings.free_page_reporting),
        ];
        let features = features.iter().filter(|(_, wanted)| *wanted).map(|(bit, _)| bit).sum();
        let (handle, stats_requested_at) =
            (BalloonHandle { shared: Arc::default(), kick: Kick::new()? }, Instant::now());
        let device = Self {
            handle: handle.clone(),
            pool,
            wakeup,
            features,
            has_new_stats: false,
            stats_requested_at,
            last_report_at: None,
        };
        Ok((device, handle))
    }

    /// Discards pages, or fails with `WouldBlock` so that the request stays in its queue.
    fn discard(&self, addresses: &[Range<u64>]) -> io::Result<()> {
        self.pool.discard(addresses).map_err(|_| {
            self.handle.shared.lock().retry_pending = true;
            io::ErrorKind::WouldBlock.into()
        })
    }

    /// Discards the pages that an inflate request lists, merged into contiguous ranges.
    fn inflate(&self, request: Request) -> io::Result<()> {
        let bytes = read_request(request)?;
        let pages = bytes.as_chunks().0.iter().map(|page| u64::from(u32::from_le_bytes(*page)));
        let mut pages: Vec<_> = pages.collect();
        pages.sort_unstable();
        let runs = pages.chunk_by(|a, b| b - a <= 1);
        self.discard(&Vec::from_iter(
            runs.map(|run| run[0] << PFN_SHIFT..(run[run.len() - 1] + 1) << PFN_SHIFT),
        ))
    }

    /// Serves the statistics queue. `WouldBlock` keeps the buffer in the queue.
    fn serve_stats(&mut self, request: Request) -> io::Result<()> {
        let stats_state = self.handle.shared.lock().stats_state;
        match stats_state {
            StatsState::AwaitingBuffer => {
                // Reading may fault, so it is done without the lock.
                let statistics = Statistics::parse(&read_request(request)?);
                let mut shared = self.handle.shared.lock();
                shared.saved.statistics = statistics;
                shared.stats_state = StatsState::Read;
                self.has_new_stats = true;
            }
            StatsState::Read => {}
            StatsState::RefreshRequested => {
                self.handle.shared.lock().stats_state = StatsState::AwaitingBuffer;
                self.stats_requested_at = Instant::now();
                return Ok(());
            }
        }
        Err(io::ErrorKind::WouldBlock.into())
    }
}

/// Reads the device-readable part of `request`. Fails if that exceeds [`MAX_REQUEST_BYTES`].
fn read_request(request: Request) -> io::Result<Vec<u8>> {
    let mut input = request.reader()?;
    if input.available_bytes() > MAX_REQUEST_BYTES {
        return Err(io::Error::other(format!("a request of more than {MAX_REQUEST_BYTES} bytes")));
    }
    let mut bytes = vec![0; input.available_bytes()];
    input.read_exact(&mut bytes).map(|()| bytes)
}

impl VirtioDevice for BalloonDevice {
    fn describe(&self) -> Description {
        let optional =
            [F_STATS_VQ, F_PAGE_REPORTING].map(|bit| u16::from(self.features & bit != 0));
        let queues = 2 + optional[0] + optional[1];
        Description {
            name: "virtio-balloon",
            // The device's thread talks to bricks, and maps RAM.
            role: Role::Monitor,
            id: VIRTIO_ID_BALLOON,
            features: self.features,
            queues,
        }
    }

    fn config(&self) -> Vec<u8> {
        let saved = &self.handle.shared.lock().saved;
        [saved.target_pages, saved.actual_pages].map(u32::to_le_bytes).concat()
    }

    fn write_config(&mut self, offset: u64, data: &[u8]) {
        if let (ACTUAL_OFFSET, Ok(pages)) = (offset, data.try_into()) {
            self.handle.shared.lock().saved.actual_pages = u32::from_le_bytes(pages);
        }
    }

    fn activate(&mut self, features: u64) {
        let mut shared = self.handle.shared.lock();
        shared.driver_features = Some(features);
        shared.stats_state = StatsState::AwaitingBuffer;
    }

    fn deactivate(&mut self) {
        let mut shared = self.handle.shared.lock();
        let saved = SavedState { target_pages: shared.saved.target_pages, ..SavedState::default() };
        *shared = Shared { saved, ..Shared::default() };
    }

    fn event_sources(&self) -> Vec<RawFd> {
        vec![self.handle.kick.as_raw_fd()]
    }

    fn serve(&mut self, queue: usize, request: Request) -> io::Result<Served> {
        // A queue whose feature the driver has declined takes no number.
        let has_stats_queue = self
            .handle
            .shared
            .lock()
            .driver_features
            .is_some_and(|features| features & F_STATS_VQ != 0);
        match queue {
            INFLATE_QUEUE => self.inflate(request),
            DEFLATE_QUEUE => Ok(()),
            STATS_QUEUE if has_stats_queue => self.serve_stats(request),
            _ => {
                let result = self.discard(&Vec::from_iter(request.addresses()));
                self.last_report_at = Some(Instant::now());
                result
            }
        }
        .map(|()| Served::Complete(0))
    }

    fn end_round(&mut self) -> bool {
        let shared = &mut *self.handle.shared.lock();
        if std::mem::take(&mut self.has_new_stats) {
            shared.sample = Some(Sample {
                statistics: shared.saved.statistics.clone(),
                balloon_mib: pages_to_mib(shared.saved.actual_pages),
                is_skewed: self
                    .last_report_at
                    .is_some_and(|time| time + REPORT_SETTLE_TIME > self.stats_requested_at),
            });
            self.wakeup.notify();
        }
        std::mem::take(&mut shared.config_changed)
    }

    fn save(&self) -> Option<DeviceState> {
        Some(DeviceState::new(STATE_VERSION, &self.handle.shared.lock().saved))
    }

    fn restore(&mut self, state: &DeviceState) -> Result<(), StateError> {
        let mut shared = self.handle.shared.lock();
        shared.saved = state.decode(STATE_VERSION)?;
        // The guest may not have heard of the last change.
        shared.config_changed = true;
        Ok(())
    }
}
