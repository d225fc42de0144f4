//! The virtio-mem device ("Memory Device", section 5.15 of virtio 1.2), which hot-plugs memory.
//!
//! The guest plugs and unplugs blocks. A segment is held from the [`Pool`] while any of its blocks
//! is plugged. The governor drives the device through a [`MemHandle`].

use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use devices::{Description, DeviceState, Kick, Request, Role, Served, StateError, VirtioDevice};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_MEM;
use vm_types::SEGMENT_MIB;

use crate::block_bitmap::BlockBitmap;
use crate::{Hotplug, HotplugStatus, Pool, PoolError};

const STATE_VERSION: u32 = 1;
/// `VIRTIO_MEM_F_UNPLUGGED_INACCESSIBLE`: the driver must not touch unplugged blocks.
const F_UNPLUGGED_INACCESSIBLE: u64 = 1 << 1;
/// How often the guest is prompted to retry a failed plug. By itself, Linux would wait 50 s.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// Request types: the specification's `VIRTIO_MEM_REQ_*`.
mod request {
    pub(super) const PLUG: u16 = 0;
    pub(super) const UNPLUG: u16 = 1;
    pub(super) const UNPLUG_ALL: u16 = 2;
    pub(super) const STATE: u16 = 3;
}

/// Response types: the specification's `VIRTIO_MEM_RESP_*`.
mod response {
    pub(super) const ACK: u16 = 0;
    pub(super) const NACK: u16 = 1;
    pub(super) const BUSY: u16 = 2;
    pub(super) const ERROR: u16 = 3;
}

/// The states of a range of blocks: the specification's `VIRTIO_MEM_STATE_*`.
mod range_state {
    pub(super) const PLUGGED: u16 = 0;
    pub(super) const UNPLUGGED: u16 = 1;
    pub(super) const MIXED: u16 = 2;
}

/// The device's response to a request. The last three acknowledge a state request.
enum Response {
    Ack,
    /// Linux retries at once after a NACK, so it is only for a plug beyond the requested size.
    Nack,
    Busy,
    Error,
    Plugged,
    Unplugged,
    Mixed,
}

impl Response {
    /// Encodes the response as a `struct virtio_mem_resp`: a type, padding, and a state.
    fn to_bytes(&self) -> Vec<u8> {
        let (kind, state) = match self {
            Self::Ack => (response::ACK, 0),
            Self::Nack => (response::NACK, 0),
            Self::Busy => (response::BUSY, 0),
            Self::Error => (response::ERROR, 0),
            Self::Plugged => (response::ACK, range_state::PLUGGED),
            Self::Unplugged => (response::ACK, range_state::UNPLUGGED),
            Self::Mixed => (response::ACK, range_state::MIXED),
        };
        [kind, 0, 0, 0, state].map(u16::to_le_bytes).concat()
    }
}

/// The device's state in snapshots and migrations.
#[derive(Clone, Serialize, Deserialize)]
struct SavedState {
    blocks: BlockBitmap,
    requested_mib: usize,
}

/// The state that the device's thread shares with the governor.
struct Shared {
    saved: SavedState,
    has_driver: bool,
    /// Whether the driver is owed a configuration change interrupt.
    config_changed: bool,
    /// Whether a request has been put off because the pool was busy.
    retry_pending: bool,
    /// Whether a segment may be held that has no plugged block.
    may_have_unused_segments: bool,
    /// Why the last plug failed, and when the guest was last told to try.
    pool_error: Option<(String, Instant)>,
}

/// The governor's handle on the virtio-mem device.
#[derive(Clone)]
pub(crate) struct MemHandle {
    shared: Arc<Mutex<Shared>>,
    /// Locked throughout each change of the blocks, and before `shared`.
    pool: Arc<Mutex<Arc<dyn Pool>>>,
    kick: Kick,
}

impl MemHandle {
    pub(crate) fn status(&self) -> HotplugStatus {
        let SavedState { blocks, requested_mib } = &self.shared.lock().saved;
        HotplugStatus {
            total_size_mib: blocks.count() * blocks.block_mib,
            slot_size_mib: SEGMENT_MIB,
            block_size_mib: blocks.block_mib,
            plugged_size_mib: blocks.plugged_mib(),
            requested_size_mib: *requested_mib,
        }
    }

    pub(crate) fn has_driver(&self) -> bool {
        self.shared.lock().has_driver
    }

    /// Returns why the pool refused the last plug, while the guest has less than is requested.
    pub(crate) fn pool_error(&self) -> Option<String> {
        self.shared.lock().pool_error.as_ref().map(|(cause, _)| cause.clone())
    }

    /// Sets the size that the guest is asked to plug, and retries whatever the pool has put off.
    pub(crate) fn set_requested(&self, mib: usize) {
        let shared = &mut *self.shared.lock();
        shared.config_changed |= std::mem::replace(&mut shared.saved.requested_mib, mib) != mib;
        shared.pool_error.take_if(|_| mib <= shared.saved.blocks.plugged_mib());
        if let Some((_, prompted_at)) = shared
            .pool_error
            .as_mut()
            .filter(|(_, prompted_at)| prompted_at.elapsed() > RETRY_INTERVAL)
        {
            shared.config_changed = true;
            *prompted_at = Instant::now();
        }
        if shared.config_changed && shared.has_driver || std::mem::take(&mut shared.retry_pending) {
            self.kick.send();
        }
    }

    /// Releases the segments that have no plugged block. If the pool is busy, a later call does so.
    pub(crate) fn release_unused_segments(&self) {
        let Some(pool) = self.pool.try_lock() else { return };
        let mut shared = self.shared.lock();
        if std::mem::take(&mut shared.may_have_unused_segments) {
            let in_use = shared.saved.blocks.segments_in_use();
            drop(shared);
            let failed = pool.retain_segments(&in_use).is_err();
            self.shared.lock().may_have_unused_segments |= failed;
        }
    }
}

/// The guest's side of virtio-mem, which a virtio transport serves.
pub(crate) struct MemDevice {
    handle: MemHandle,
    /// The guest-physical address of the hot-plug area.
    address: u64,
    block_size: u64,
}

impl MemDevice {
    pub(crate) fn new(
        settings: &Hotplug,
        address: u64,
        pool: Arc<dyn Pool>,
    ) -> io::Result<(Self, MemHandle)> {
        let saved = SavedState {
            blocks: BlockBitmap::new(settings.total_mib, settings.block_mib),
            requested_mib: 0,
        };
        let shared = Shared {
            saved,
            has_driver: false,
            config_changed: false,
            retry_pending: false,
            may_have_unused_segments: false,
            pool_error: None,
        };
        let handle = MemHandle {
            shared: Arc::new(shared.into()),
            pool: Arc::new(pool.into()),
            kick: Kick::new()?,
        };
        let block_size = (settings.block_mib as u64) << 20;
        Ok((Self { handle: handle.clone(), address, block_size }, handle))
    }

    /// Returns the `count` blocks from `address`, or `None` if the range is empty, misaligned, or
    /// outside the hot-plug area.
    fn blocks(&self, address: u64, count: u16) -> Option<Range<usize>> {
        let offset =
            address.checked_sub(self.address).filter(|offset| offset % self.block_size == 0)?;
        let first = usize::try_from(offset / self.block_size).ok()?;
        let block_count = self.handle.shared.lock().saved.blocks.count();
        Some(first..first + usize::from(count))
            .filter(|blocks| count > 0 && blocks.end <= block_count)
    }

    /// Reserves the segments that `blocks` lie in, and marks the blocks as plugged.
    fn plug(&self, pool: &dyn Pool, blocks: Range<usize>) -> Result<Response, PoolError> {
        let mut shared = self.handle.shared.lock();
        let SavedState { blocks: bitmap, requested_mib } = &shared.saved;
        if bitmap.plugged_mib() + blocks.len() * bitmap.block_mib > *requested_mib {
            return Ok(Response::Nack);
        }
        let mut segments = bitmap.segments_of(&blocks);
        shared.may_have_unused_segments = true;
        drop(shared);
        segments.try_for_each(|segment| pool.reserve_segment(segment))?;
        let mut shared = self.handle.shared.lock();
        shared.saved.blocks.set(blocks, true);
        shared.pool_error = None;
        Ok(Response::Ack)
    }

    /// Discards the contents of `blocks`, and marks them as unplugged.
    fn unplug(&self, pool: &dyn Pool, blocks: Range<usize>) -> Result<Response, PoolError> {
        let address = |block: usize| self.address + block as u64 * self.block_size;
        pool.discard(std::slice::from_ref(&(address(blocks.start)..address(blocks.end))))?;
        let mut shared = self.handle.shared.lock();
        shared.saved.blocks.set(blocks, false);
        shared.may_have_unused_segments = true;
        Ok(Response::Ack)
    }

    /// Carries out a request of type `kind`. `blocks` is `None` if the request's range is invalid.
    fn execute(&self, kind: u16, blocks: Option<Range<usize>>) -> Result<Response, PoolError> {
        let pool = self.handle.pool.lock();
        let shared = self.handle.shared.lock();
        let all_blocks = 0..shared.saved.blocks.count();
        let range =
            blocks.map(|blocks| (shared.saved.blocks.count_plugged(blocks.clone()), blocks));
        drop(shared);
        match (kind, range) {
            (request::PLUG, Some((0, blocks))) => self.plug(&**pool, blocks),
            (request::UNPLUG, Some((plugged, blocks))) if plugged == blocks.len() => {
                self.unplug(&**pool, blocks)
            }
            (request::UNPLUG_ALL, _) => self.unplug(&**pool, all_blocks),
            (request::STATE, Some((0, _))) => Ok(Response::Unplugged),
            (request::STATE, Some((plugged, blocks))) if plugged == blocks.len() => {
                Ok(Response::Plugged)
            }
            (request::STATE, Some(_)) => Ok(Response::Mixed),
            _ => Ok(Response::Error),
        }
    }
}

impl VirtioDevice for MemDevice {
    fn describe(&self) -> Description {
        Description {
            name: "virtio-mem",
            // The device's thread talks to bricks, and maps RAM.
            role: Role::Monitor,
            id: VIRTIO_ID_MEM,
            features: F_UNPLUGGED_INACCESSIBLE,
            queues: 1,
        }
    }

    fn config(&self) -> Vec<u8> {
        let status = self.handle.status();
        let sizes = [status.total_size_mib, status.plugged_size_mib, status.requested_size_mib];
        let [total, plugged, requested] = sizes.map(|mib| (mib as u64) << 20);
        // `struct virtio_mem_config`: block_size, node_id (left to the guest) with its padding, addr,
        // region_size, usable_region_size, plugged_size and requested_size.
        [self.block_size, 0, self.address, total, total, plugged, requested]
            .map(u64::to_le_bytes)
            .concat()
    }

    fn activate(&mut self, _: u64) {
        self.handle.shared.lock().has_driver = true;
    }

    /// Leaves memory plugged, because the guest may still be using it.
    fn deactivate(&mut self) {
        self.handle.shared.lock().has_driver = false;
    }

    fn event_sources(&self) -> Vec<RawFd> {
        vec![self.handle.kick.as_raw_fd()]
    }

    fn serve(&mut self, _: usize, request: Request) -> io::Result<Served> {
        let (mut input, mut output) = (request.reader()?, request.writer()?);
        // `struct virtio_mem_req`: a type, an address and a count of blocks, padded to 8 bytes each.
        let ([kind, ..], address, [count, ..]): ([u16; 4], u64, [u16; 4]) =
            (input.read_obj()?, input.read_obj()?, input.read_obj()?);
        let response = match self.execute(kind, self.blocks(address, count)) {
            Ok(response) => response,
            Err(PoolError::Empty(cause)) => {
                self.handle.shared.lock().pool_error = Some((cause, Instant::now()));
                Response::Busy
            }
            Err(PoolError::Busy) => {
                self.handle.shared.lock().retry_pending = true;
                return Err(io::ErrorKind::WouldBlock.into());
            }
        };
        self.handle.release_unused_segments();
        output.write_all(&response.to_bytes()).map(|()| Served::Complete(output.bytes_written()))
    }

    fn end_round(&mut self) -> bool {
        std::mem::take(&mut self.handle.shared.lock().config_changed)
    }

    fn save(&self) -> Option<DeviceState> {
        Some(DeviceState::new(STATE_VERSION, &self.handle.shared.lock().saved))
    }

    fn restore(&mut self, state: &DeviceState) -> Result<(), StateError> {
        let (saved, mut shared) =
            (state.decode::<SavedState>(STATE_VERSION)?, self.handle.shared.lock());
        let BlockBitmap { block_mib, .. } = shared.saved.blocks;
        if !shared.saved.blocks.is_compatible(&saved.blocks)
            || saved.requested_mib > saved.blocks.count() * block_mib
        {
            return Err(StateError::invalid("it is of another hot-plug area"));
        }
        shared.saved = saved;
        // The guest may not have heard of the last change, or may be waiting for the pool.
        shared.config_changed = true;
        shared.may_have_unused_segments = true;
        Ok(())
    }
}
