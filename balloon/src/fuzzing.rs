//! The crate's fuzz targets. A step of the host plays the governor, and sets how the pool answers.

#![allow(clippy::unwrap_used, reason = "a panic is how a fuzz target fails")]

use std::ops::Range;
use std::sync::Arc;

use devices::fuzzing::drive;
use parking_lot::Mutex;
use vm_types::SEGMENT_MIB;

use crate::virtio_balloon::BalloonDevice;
use crate::virtio_mem::MemDevice;
use crate::wakeup::Wakeup;
use crate::{Balloon, Hotplug, Pool, PoolError};

const AREA_ADDRESS: u64 = 1 << 32;
const AREA_SEGMENTS: usize = 4;
const BLOCK_MIB: usize = 2;

/// A pool without memory, which checks its arguments. It fails while it holds an error.
#[derive(Default)]
struct FakePool(Mutex<Option<PoolError>>);

impl FakePool {
    fn set_answer(&self, letter: u8) {
        *self.0.lock() = match letter {
            b'b' => Some(PoolError::Busy),
            b'e' => Some(PoolError::Empty("it is empty".into())),
            _ => None,
        };
    }

    fn answer(&self) -> Result<(), PoolError> {
        self.0.lock().clone().map_or(Ok(()), Err)
    }
}

impl Pool for FakePool {
    fn discard(&self, addresses: &[Range<u64>]) -> Result<(), PoolError> {
        assert!(addresses.iter().all(|range| range.start <= range.end));
        self.answer()
    }

    fn reserve_segment(&self, segment: usize) -> Result<(), PoolError> {
        assert!(segment < AREA_SEGMENTS);
        self.answer()
    }

    fn retain_segments(&self, segments: &[usize]) -> Result<(), PoolError> {
        assert!(segments.is_sorted() && segments.iter().all(|segment| *segment < AREA_SEGMENTS));
        self.answer()
    }
}

/// Drives a balloon that has every feature.
pub fn virtio_balloon(data: &[u8]) {
    let settings = Balloon {
        amount_mib: 0,
        deflate_on_oom: true,
        statistics_interval_s: 1,
        free_page_reporting: true,
    };
    let pool = Arc::new(FakePool::default());
    let (device, handle) = BalloonDevice::new(&settings, pool.clone(), Wakeup::default()).unwrap();
    drive(device, data, |input| {
        pool.set_answer(input.u8());
        handle.set_target(input.u16().into());
        handle.request_stats();
        let _ = (handle.take_sample(), handle.status());
    });
}

/// Drives a virtio-mem device, which must never take a segment beyond its hot-plug area.
pub fn virtio_mem(data: &[u8]) {
    let settings = Hotplug::new(AREA_SEGMENTS * SEGMENT_MIB, BLOCK_MIB);
    let pool = Arc::new(FakePool::default());
    let (device, handle) = MemDevice::new(&settings, AREA_ADDRESS, pool.clone()).unwrap();
    drive(device, data, |input| {
        pool.set_answer(input.u8());
        handle.set_requested(usize::from(input.u16()).min(settings.total_mib));
        handle.release_unused_segments();
    });
    assert!(handle.status().plugged_size_mib <= settings.total_mib);
}

#[cfg(test)]
fuzz_support::replay!(virtio_balloon, virtio_mem);
