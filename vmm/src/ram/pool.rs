//! The balloon's pool: it frees the pages that a guest gives up, and finds segments for it to plug.
//!
//! Local and direct memory get a KVM slot for each plugged segment, so the guest cannot reach the
//! others. Paged memory has one slot for the whole area, and its pager stores nothing of a vacant
//! segment. Changing a slot there would wait for every vCPU, and so for any brick that one waits
//! for.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use balloon::{Pool, PoolError};
use parking_lot::Mutex;
use remote_mem::{Region, SEGMENT_SIZE};

use super::guest_ram::Ram;
use super::layout::{Layout, RamRange};
use super::remote::RemoteRam;
use crate::kvm::Vm;
use crate::{Error, Result};

/// The rate limit on plugging: after a burst as large as the hot-plug area, one segment for each
/// interval. A brick never reuses a segment's id, and ids are finite.
const PLUG_INTERVAL: Duration = Duration::from_millis(50);

/// The guest's RAM as the balloon and virtio-mem see it.
pub(crate) struct RamPool {
    layout: Layout,
    region: Arc<Region>,
    remote: Option<RemoteRam>,
    incomplete: Arc<AtomicBool>,
    vm: Arc<Vm>,
    /// Locked for the whole of each plug or unplug.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The segments of the hot-plug area that the guest can use.
    plugged: BTreeSet<usize>,
    /// Whether a migration forbids plugging and unplugging.
    frozen: bool,
    /// When all plug requests so far would have been served, at one for each [`PLUG_INTERVAL`].
    paced_until: Option<Instant>,
}

/// Keeps a lease's segments from being plugged or unplugged, until it is dropped.
pub(crate) struct HotplugGuard<'a>(&'a RamPool);

impl Drop for HotplugGuard<'_> {
    fn drop(&mut self) {
        self.0.state.lock().frozen = false;
    }
}

impl RamPool {
    pub(crate) fn new(ram: &Ram, vm: Arc<Vm>) -> Self {
        let (region, remote, incomplete) =
            (ram.region.clone(), ram.remote.clone(), ram.incomplete.clone());
        Self { layout: ram.layout, region, remote, incomplete, vm, state: Mutex::default() }
    }

    /// Freezes the lease's segments for a migration, whose destination must know them all. Local
    /// RAM can still be resized.
    pub(crate) fn block_hotplug(&self) -> HotplugGuard<'_> {
        self.state.lock().frozen = self.remote.is_some();
        HotplugGuard(self)
    }

    /// The segments of the hot-plug area that the guest can use.
    pub(crate) fn plugged_segments(&self) -> Vec<usize> {
        self.state.lock().plugged.iter().copied().collect()
    }

    /// All RAM that the guest can use.
    pub(crate) fn usable_ranges(&self) -> Vec<RamRange> {
        self.layout.usable_ranges(&self.plugged_segments())
    }

    /// Plugs the `segments` that a saved machine had.
    pub(crate) fn restore(&self, segments: &[usize]) -> Result<()> {
        let mut state = self.state.lock();
        segments.iter().try_for_each(|segment| self.plug(&mut state, *segment))
    }

    /// Backs `segment` with memory and lets the guest use it, unless it is plugged already.
    fn plug(&self, state: &mut State, segment: usize) -> Result<()> {
        if state.plugged.contains(&segment) {
            return Ok(());
        }
        let outside = || Error::restore("plugged memory", "it is outside the hot-plug area");
        let range = self.layout.segment(segment).ok_or_else(outside)?;
        let index = self.layout.index_in_lease(&range);
        match &self.remote {
            Some(RemoteRam::Paged(pager)) => pager.grow(index)?,
            Some(RemoteRam::Direct(lease)) => {
                lease.grow(&self.region, index)?;
                let mapped = self.vm.set_segment(segment, Some(range));
                mapped.inspect_err(|_| drop(lease.shrink(&self.region, index)))?;
            }
            None => self.vm.set_segment(segment, Some(range))?,
        }
        state.plugged.insert(segment);
        Ok(())
    }

    /// Takes a plugged `segment` from the guest, and frees its memory.
    fn unplug(&self, state: &mut State, segment: usize) -> Result<()> {
        let range = self.layout.segment(segment).expect("it is held");
        let index = self.layout.index_in_lease(&range);
        if let Some(RemoteRam::Paged(pager)) = &self.remote {
            pager.shrink(index)?;
        } else {
            self.vm.set_segment(segment, None)?;
            self.free(range);
        }
        state.plugged.remove(&segment);
        match &self.remote {
            Some(RemoteRam::Direct(lease)) => Ok(lease.shrink(&self.region, index)?),
            _ => Ok(()),
        }
    }

    /// Frees memory that has no pager, and marks it dirty so that a migration sees the change.
    fn free(&self, range: RamRange) {
        self.region.discard(range.pages());
        self.vm.mark_dirty(&range);
    }

    /// Fails while a migration or a snapshot has pages left to deliver. Until then, a missing page does
    /// not stand for zeros.
    fn check_complete(&self) -> std::result::Result<(), PoolError> {
        if self.incomplete.load(Ordering::SeqCst) { Err(PoolError::Busy) } else { Ok(()) }
    }

    /// Runs `change` under the lock, unless a migration forbids changes to the segments.
    fn change_segments(
        &self,
        change: impl FnOnce(&mut State) -> Result<()>,
    ) -> std::result::Result<(), PoolError> {
        let mut state = self.state.lock();
        self.check_complete()?;
        if state.frozen {
            return Err(PoolError::Busy);
        }
        change(&mut state).map_err(|error| PoolError::Empty(error.to_string()))
    }
}

impl Pool for RamPool {
    fn discard(&self, addresses: &[Range<u64>]) -> std::result::Result<(), PoolError> {
        self.check_complete()?;
        let (state, area) = (self.state.lock(), self.layout.hotplug_area());
        let mut parts = Vec::new();
        for addresses in addresses {
            let segments = area.intersect(addresses).map_or(0..0, |part| {
                let start = part.offset - area.offset;
                start / SEGMENT_SIZE..(start + part.size).div_ceil(SEGMENT_SIZE)
            });
            let plugged =
                state.plugged.range(segments).filter_map(|index| self.layout.segment(*index));
            parts.extend(
                self.layout
                    .boot_ranges()
                    .chain(plugged)
                    .filter_map(|range| range.intersect(addresses)),
            );
        }
        drop(state);
        let Some(RemoteRam::Paged(pager)) = &self.remote else {
            parts.into_iter().for_each(|part| self.free(part));
            return Ok(());
        };
        pager
            .discard_all(&Vec::from_iter(parts.iter().map(RamRange::pages)))
            .map_err(|_| PoolError::Busy)
    }

    fn reserve_segment(&self, segment: usize) -> std::result::Result<(), PoolError> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        if state.plugged.contains(&segment) {
            return Ok(());
        }
        let until = state.paced_until.map_or(now, |until| until.max(now)) + PLUG_INTERVAL;
        if (until - now).div_duration_f64(PLUG_INTERVAL)
            > (self.layout.hotplug_area().size / SEGMENT_SIZE) as f64
        {
            return Err(PoolError::Busy);
        }
        state.paced_until = Some(until);
        drop(state);
        self.change_segments(|state| self.plug(state, segment))
    }

    fn retain_segments(&self, segments: &[usize]) -> std::result::Result<(), PoolError> {
        self.change_segments(|state| {
            let spare = state.plugged.iter().filter(|held| segments.binary_search(held).is_err());
            Vec::from_iter(spare.copied())
                .into_iter()
                .try_for_each(|spare| self.unplug(state, spare))
        })
    }
}
