//! The balloon's pool: it frees the pages that a guest gives up, and finds segments for it to plug.
//!
//! Local and direct memory get a KVM slot for each plugged segment, so the guest cannot reach the
//! others. Paged memory has one slot for the whole area, and its pager stores nothing of a vacant
//! segment. Changing a slot there would wait for every vCPU, and so for any brick that one waits for.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use balloon::{Pool, Refusal};
use parking_lot::Mutex;
use remote_mem::{Region, SEGMENT_SIZE};

use super::{Extent, Layout, Ram, Remote};
use crate::kvm::Vm;
use crate::{Error, Result};

/// Once a guest has taken as many segments as its area has, it gets one in so long at most. A brick
/// never reuses a segment's id, and has only so many.
const PACE: Duration = Duration::from_millis(50);

pub(crate) struct Supply {
    layout: Layout,
    region: Arc<Region>,
    remote: Option<Remote>,
    incomplete: Arc<AtomicBool>,
    vm: Arc<Vm>,
    /// Locked throughout each change.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    held: BTreeSet<usize>,
    frozen: bool,
    /// When the segments that the guest has asked for would all have come at [`PACE`].
    paced_until: Option<Instant>,
}

/// While it lives, a lease keeps the segments that it has.
pub(crate) struct Freeze<'a>(&'a Supply);

impl Drop for Freeze<'_> {
    fn drop(&mut self) {
        self.0.state.lock().frozen = false;
    }
}

impl Supply {
    pub(crate) fn new(ram: &Ram, vm: Arc<Vm>) -> Self {
        let (region, remote, incomplete) =
            (ram.region.clone(), ram.remote.clone(), ram.incomplete.clone());
        Self { layout: ram.layout, region, remote, incomplete, vm, state: Mutex::default() }
    }

    /// For a migration, whose destination must know of every segment.
    pub(crate) fn freeze(&self) -> Freeze<'_> {
        self.state.lock().frozen = self.remote.is_some();
        Freeze(self)
    }

    /// The segments of the hot-plug area that the guest can use.
    pub(crate) fn held(&self) -> Vec<usize> {
        self.state.lock().held.iter().copied().collect()
    }

    /// All RAM that the guest can use.
    pub(crate) fn extents(&self) -> Vec<Extent> {
        let plugged = self.held().into_iter().filter_map(|segment| self.layout.segment(segment));
        self.layout.boot().chain(plugged).collect()
    }

    /// Takes the `segments` that a saved machine had.
    pub(crate) fn restore(&self, segments: &[usize]) -> Result<()> {
        let mut state = self.state.lock();
        segments.iter().try_for_each(|segment| self.add(&mut state, *segment))
    }

    fn add(&self, state: &mut State, segment: usize) -> Result<()> {
        if state.held.contains(&segment) {
            return Ok(());
        }
        let outside = || Error::restore("plugged memory", "it is outside the hot-plug area");
        let extent = self.layout.segment(segment).ok_or_else(outside)?;
        let index = self.layout.index_in_lease(&extent);
        match &self.remote {
            Some(Remote::Paged(pager)) => pager.grow(index)?,
            Some(Remote::Direct(lease)) => {
                lease.grow(&self.region, index)?;
                let shown = self.vm.set_segment(segment, Some(extent));
                shown.inspect_err(|_| drop(lease.shrink(&self.region, index)))?;
            }
            None => self.vm.set_segment(segment, Some(extent))?,
        }
        state.held.insert(segment);
        Ok(())
    }

    fn remove(&self, state: &mut State, segment: usize) -> Result<()> {
        let extent = self.layout.segment(segment).expect("it is held");
        let index = self.layout.index_in_lease(&extent);
        if let Some(Remote::Paged(pager)) = &self.remote {
            pager.shrink(index)?;
        } else {
            self.vm.set_segment(segment, None)?;
            self.free(extent);
        }
        state.held.remove(&segment);
        match &self.remote {
            Some(Remote::Direct(lease)) => Ok(lease.shrink(&self.region, index)?),
            _ => Ok(()),
        }
    }

    /// Frees memory that has no pager. A migration must hear that it has changed.
    fn free(&self, extent: Extent) {
        self.region.discard(extent.pages());
        self.vm.mark_written(&extent);
    }

    /// Until the source of a migration has delivered them, missing pages are not zeros.
    fn check_complete(&self) -> std::result::Result<(), Refusal> {
        if self.incomplete.load(Ordering::SeqCst) { Err(Refusal::Busy) } else { Ok(()) }
    }

    fn change(
        &self,
        change: impl FnOnce(&mut State) -> Result<()>,
    ) -> std::result::Result<(), Refusal> {
        let mut state = self.state.lock();
        self.check_complete()?;
        if state.frozen {
            return Err(Refusal::Busy);
        }
        change(&mut state).map_err(|error| Refusal::Empty(error.to_string()))
    }
}

impl Pool for Supply {
    fn discard(&self, addresses: &[Range<u64>]) -> std::result::Result<(), Refusal> {
        self.check_complete()?;
        let (state, area) = (self.state.lock(), self.layout.area());
        let mut parts = Vec::new();
        for addresses in addresses {
            let segments = area.within(addresses).map_or(0..0, |part| {
                let start = part.offset - area.offset;
                start / SEGMENT_SIZE..(start + part.size).div_ceil(SEGMENT_SIZE)
            });
            let plugged = state.held.range(segments).filter_map(|it| self.layout.segment(*it));
            parts.extend(self.layout.boot().chain(plugged).filter_map(|it| it.within(addresses)));
        }
        drop(state);
        let Some(Remote::Paged(pager)) = &self.remote else {
            parts.into_iter().for_each(|part| self.free(part));
            return Ok(());
        };
        pager
            .discard_all(&Vec::from_iter(parts.iter().map(Extent::pages)))
            .map_err(|_| Refusal::Busy)
    }

    fn take(&self, segment: usize) -> std::result::Result<(), Refusal> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        if state.held.contains(&segment) {
            return Ok(());
        }
        let until = state.paced_until.map_or(now, |until| until.max(now)) + PACE;
        if (until - now).div_duration_f64(PACE) > (self.layout.area().size / SEGMENT_SIZE) as f64 {
            return Err(Refusal::Busy);
        }
        state.paced_until = Some(until);
        drop(state);
        self.change(|state| self.add(state, segment))
    }

    fn keep_only(&self, segments: &[usize]) -> std::result::Result<(), Refusal> {
        self.change(|state| {
            let spare = state.held.iter().filter(|held| segments.binary_search(held).is_err());
            Vec::from_iter(spare.copied())
                .into_iter()
                .try_for_each(|spare| self.remove(state, spare))
        })
    }
}
