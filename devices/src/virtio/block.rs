//! virtio-blk. Requests run on a pool of threads, so several are in flight at once.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use confine::Role;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_MQ, VIRTIO_BLK_F_RO,
    VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX, VIRTIO_BLK_F_WRITE_ZEROES, VIRTIO_BLK_ID_BYTES,
    VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP, VIRTIO_BLK_T_DISCARD,
    VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
    VIRTIO_BLK_T_WRITE_ZEROES, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use super::block_backend::BlockBackend;
use super::core::QUEUE_SIZE;
use super::device::{Description, VirtioDevice};
use super::features::{feature_mask, has_feature};
use super::in_flight::RequestGuard;
use super::io_pool::IoPool;
use super::request::{Completion, Reader, Request, Served, Writer};
use crate::host::SECTOR_SIZE;
use crate::{DeviceState, Disk, StateError};

const STATE_VERSION: u32 = 1;

/// The size of `virtio_blk_outhdr`, which starts each request.
const HEADER_SIZE: usize = 16;
/// The size of the status, which ends each request.
const STATUS_SIZE: usize = 1;
const STATUS_OK: u8 = VIRTIO_BLK_S_OK.to_le_bytes()[0];
const STATUS_IOERR: u8 = VIRTIO_BLK_S_IOERR.to_le_bytes()[0];
const STATUS_UNSUPP: u8 = VIRTIO_BLK_S_UNSUPP.to_le_bytes()[0];

const BOUNCE_BUFFER_SIZE: usize = 128 << 10;
/// The most bytes in one descriptor. It bounds how long a request can take, and so a pause.
const MAX_DESCRIPTOR_SIZE: u32 = 256 << 10;
/// The most sectors in one request to discard or to write zeros: 1 GiB.
const MAX_CLEAR_SECTORS: u32 = 1 << 21;
/// The alignment that the driver should give its discards: 4 KiB.
const DISCARD_ALIGNMENT_SECTORS: u32 = 8;
/// The most bytes that one call to the disk discards or zeroes. A server may have to write them all, and
/// must answer within the timeout. It is a multiple of every qcow2 cluster size.
const CLEAR_CHUNK_SIZE: u64 = 4 << 20;
/// How long a pause or a reset waits for the requests in flight.
const QUIESCE_TIMEOUT: Duration = Duration::from_secs(1);

/// A virtio-blk device.
pub struct Block {
    backend: Arc<BlockBackend>,
    serial: [u8; VIRTIO_BLK_ID_BYTES as usize],
    offers_flush: bool,
    offers_discard: bool,
    /// Whether to flush after each request. A driver that declines `VIRTIO_BLK_F_FLUSH` assumes
    /// that every completed write is durable.
    writes_through: bool,
    queues: u16,
    pool: IoPool,
}

/// The device's saved state: the events that the guest has yet to be told of.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct SavedState {
    /// The disk has been replaced.
    has_changed: bool,
    /// Writes may have been lost, so the next flush must fail.
    owes_flush_error: bool,
}

/// What one request needs in order to run on a thread of the pool.
struct BlockJob {
    backend: Arc<BlockBackend>,
    guard: RequestGuard,
    disk: Arc<Disk>,
    serial: [u8; VIRTIO_BLK_ID_BYTES as usize],
    writes_through: bool,
    offers_discard: bool,
}

impl BlockJob {
    /// Returns the byte offset of `sector`. Fails with `InvalidInput` unless the `size` bytes from
    /// there are whole sectors within the disk.
    fn offset(&self, sector: u64, size: u64) -> io::Result<u64> {
        let fits = size.is_multiple_of(SECTOR_SIZE)
            && sector.saturating_add(size / SECTOR_SIZE) <= self.disk.size() / SECTOR_SIZE;
        if !fits {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        Ok(sector * SECTOR_SIZE)
    }

    /// Splits the `size` bytes at `sector` into chunks, and calls `step` with the disk offset of
    /// each and a bounce buffer.
    ///
    /// The disk never accesses guest memory directly, so the kernel never waits for a brick while
    /// it holds a file's lock.
    fn transfer(
        &self,
        sector: u64,
        size: usize,
        mut step: impl FnMut(u64, &mut [u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        if size > usize::from(QUEUE_SIZE) * MAX_DESCRIPTOR_SIZE as usize {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let start = self.offset(sector, size as u64)?;
        let mut buffer = vec![0; BOUNCE_BUFFER_SIZE.min(size)];
        for done in (0..size).step_by(BOUNCE_BUFFER_SIZE) {
            step(start + done as u64, &mut buffer[..BOUNCE_BUFFER_SIZE.min(size - done)])?;
        }
        Ok(())
    }

    /// Carries out a request to discard or to write zeros, and returns its status.
    fn clear(&self, kind: u32, input: &mut Reader) -> io::Result<u8> {
        // `struct virtio_blk_discard_write_zeroes`
        let (sector, [sectors, flags]): (u64, [u32; 2]) =
            self.guard.with_memory(|| Ok((input.read_obj()?, input.read_obj()?)))?;
        let known_flags =
            if kind == VIRTIO_BLK_T_DISCARD { 0 } else { VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP };
        if flags & !known_flags != 0 || input.available_bytes() > 0 || sectors > MAX_CLEAR_SECTORS {
            return Ok(STATUS_UNSUPP);
        }
        let size = u64::from(sectors) * SECTOR_SIZE;
        let mut remaining = self.offset(sector, size).map(|start| start..start + size)?;
        if kind == VIRTIO_BLK_T_DISCARD && !self.offers_discard {
            return Ok(STATUS_OK);
        }
        while !remaining.is_empty() {
            if self.backend.in_flight.is_abandoned() {
                return Err(io::ErrorKind::Interrupted.into());
            }
            let chunk = remaining.start
                ..remaining.end.min((remaining.start + 1).next_multiple_of(CLEAR_CHUNK_SIZE));
            self.guard.retry(false, || match kind {
                VIRTIO_BLK_T_DISCARD => self.disk.discard(chunk.clone()),
                _ => self.disk.write_zeroes(chunk.clone(), flags != 0 && self.offers_discard),
            })?;
            remaining.start = chunk.end;
        }
        Ok(STATUS_OK)
    }

    /// Parses and carries out a request, and returns its status. An error becomes
    /// `VIRTIO_BLK_S_IOERR`.
    fn execute(&self, input: &mut Reader, output: &mut Writer) -> io::Result<u8> {
        let Self { disk, guard, .. } = self;
        // `struct virtio_blk_outhdr`
        let ([kind, _priority], sector): ([u32; 2], u64) =
            guard.with_memory(|| Ok((input.read_obj()?, input.read_obj()?)))?;
        let flush = || guard.retry(false, || disk.flush());
        let start = Instant::now();
        let status = match kind {
            VIRTIO_BLK_T_IN => self
                .transfer(sector, output.available_bytes(), |offset, buffer| {
                    guard.retry(true, || disk.read(offset, buffer))?;
                    guard.with_memory(|| output.write_all(buffer))
                })
                .map(|()| STATUS_OK),
            VIRTIO_BLK_T_OUT => self
                .transfer(sector, input.available_bytes(), |offset, buffer| {
                    guard.with_memory(|| input.read_exact(buffer))?;
                    guard.retry(false, || disk.write(offset, buffer))
                })
                .map(|()| STATUS_OK),
            VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES => self.clear(kind, input),
            VIRTIO_BLK_T_FLUSH => flush().map(|()| STATUS_OK),
            VIRTIO_BLK_T_GET_ID => {
                guard.with_memory(|| output.write_all(&self.serial)).map(|()| STATUS_OK)
            }
            _ => Ok(STATUS_UNSUPP),
        }?;
        let (counters, time) = (&self.backend.counters, start.elapsed());
        match kind {
            VIRTIO_BLK_T_IN => counters.lock().reads.add(output.bytes_written(), time),
            VIRTIO_BLK_T_OUT => counters.lock().writes.add(input.bytes_read() - HEADER_SIZE, time),
            VIRTIO_BLK_T_FLUSH => counters.lock().flushes.add(0, time),
            _ => {}
        }
        if self.writes_through { flush().map(|()| status) } else { Ok(status) }
    }

    /// Logs the disk's first I/O error as a warning, and all others at debug level.
    fn log_failure(&self, error: &io::Error) {
        use io::ErrorKind::{Interrupted, InvalidInput};
        // A request that is abandoned or invalid says nothing about the disk.
        let should_warn = !matches!(error.kind(), Interrupted | InvalidInput)
            && !self.backend.has_logged_failure.swap(true, Ordering::SeqCst);
        let level = if should_warn { log::Level::Warn } else { log::Level::Debug };
        log::log!(level, "the guest gets an I/O error from {:?}: {error}", self.disk.path());
    }

    /// Carries out `request` and writes its status. Returns the number of bytes written to its
    /// buffers.
    fn run(self, request: &Request) -> io::Result<usize> {
        let (mut input, mut output) = (request.reader()?, request.writer()?);
        let data_size = output.available_bytes().saturating_sub(STATUS_SIZE);
        let mut status_writer = output.split_at(data_size).map_err(io::Error::other)?;
        let result = self.execute(&mut input, &mut output);
        let status = result.inspect_err(|error| self.log_failure(error)).unwrap_or(STATUS_IOERR);
        self.guard.with_memory(|| status_writer.write_all(&[status]))?;
        Ok(output.bytes_written() + STATUS_SIZE)
    }
}

impl Block {
    /// Creates a device on `backend`. The guest sees the first 20 bytes of `serial`. `offers_flush`
    /// and `offers_discard` decide whether it can make its writes durable, and whether it can free
    /// blocks.
    pub fn new(
        backend: Arc<BlockBackend>,
        serial: &str,
        offers_flush: bool,
        offers_discard: bool,
    ) -> Self {
        let serial = std::array::from_fn(|index| *serial.as_bytes().get(index).unwrap_or(&0));
        Self {
            pool: IoPool::new("disk", backend.kick.clone()),
            backend,
            serial,
            offers_flush,
            offers_discard,
            writes_through: false,
            queues: 1,
        }
    }

    /// Gives the device this many `queues`, so that vCPUs need not share one and its interrupt.
    #[must_use]
    pub fn with_queues(mut self, queues: u16) -> Self {
        self.queues = queues;
        self
    }
}

impl Drop for Block {
    /// Cuts the requests in flight off from guest memory, which may be released once the device is
    /// gone.
    fn drop(&mut self) {
        self.backend.in_flight.abandon();
    }
}

impl VirtioDevice for Block {
    fn describe(&self) -> Description {
        let mut features = feature_mask(&[VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX]);
        features |= u64::from(self.offers_flush) << VIRTIO_BLK_F_FLUSH;
        features |= u64::from(self.queues > 1) << VIRTIO_BLK_F_MQ;
        if self.backend.disk().is_read_only() {
            features |= 1 << VIRTIO_BLK_F_RO;
        } else {
            features |= 1 << VIRTIO_BLK_F_WRITE_ZEROES;
            features |= u64::from(self.offers_discard) << VIRTIO_BLK_F_DISCARD;
        }
        Description {
            name: "virtio-blk",
            id: VIRTIO_ID_BLOCK,
            features,
            queues: self.queues,
            role: Role::Client,
        }
    }

    /// Returns `struct virtio_blk_config`, up to the fields for writing zeros.
    fn config(&self) -> Vec<u8> {
        let capacity = self.backend.disk().size() / SECTOR_SIZE;
        // A request's header and status take a descriptor each.
        let seg_max = u32::from(QUEUE_SIZE - 2);
        let fields: [&[u8]; _] = [
            &capacity.to_le_bytes(),
            &MAX_DESCRIPTOR_SIZE.to_le_bytes(), // size_max
            &seg_max.to_le_bytes(),
            &[0; 18], // geometry to writeback: not offered
            &self.queues.to_le_bytes(),
            &MAX_CLEAR_SECTORS.to_le_bytes(), // max_discard_sectors
            &1_u32.to_le_bytes(),             // max_discard_seg
            &DISCARD_ALIGNMENT_SECTORS.to_le_bytes(), // discard_sector_alignment
            &MAX_CLEAR_SECTORS.to_le_bytes(), // max_write_zeroes_sectors
            &1_u32.to_le_bytes(),             // max_write_zeroes_seg
            &[1, 0, 0, 0],                    // write_zeroes_may_unmap, and padding
        ];
        fields.concat()
    }

    fn activate(&mut self, features: u64) {
        self.writes_through = self.offers_flush && !has_feature(features, VIRTIO_BLK_F_FLUSH);
    }

    fn deactivate(&mut self) {
        self.backend.in_flight.abandon();
    }

    fn event_sources(&self) -> Vec<RawFd> {
        vec![self.backend.kick.as_raw_fd(), self.backend.limiter.as_raw_fd()]
    }

    fn serve(&mut self, _: usize, request: Request) -> io::Result<Served> {
        // Abandoned requests must end first, or a write from before a reset could overwrite a
        // newer one.
        let has_abandoned = self.backend.in_flight.is_abandoned();
        if self.pool.is_full() || (has_abandoned && !self.pool.is_idle()) {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        if has_abandoned {
            self.backend.in_flight.clear_abandoned();
        }
        self.backend.limiter.admit()?;
        self.backend.limiter.charge(request.size().saturating_sub(HEADER_SIZE + STATUS_SIZE));
        let job = BlockJob {
            backend: self.backend.clone(),
            guard: self.backend.in_flight.begin(),
            disk: self.backend.disk(),
            serial: self.serial,
            writes_through: self.writes_through,
            offers_discard: self.offers_discard,
        };
        self.pool.submit(request, |request| job.run(request))?;
        Ok(Served::Pending)
    }

    fn take_completions(&mut self, wait: bool) -> Vec<Completion> {
        let in_flight = &self.backend.in_flight;
        let completions =
            self.pool.take_completions(wait && in_flight.wait_until_idle(QUIESCE_TIMEOUT));
        if in_flight.is_abandoned() { Vec::new() } else { completions }
    }

    fn end_round(&mut self) -> bool {
        self.backend.has_changed.swap(false, Ordering::SeqCst)
    }

    /// Returns state only if the guest has yet to hear of a replaced disk, or of lost writes.
    fn save(&self) -> Option<DeviceState> {
        let saved = SavedState {
            has_changed: self.backend.has_changed.load(Ordering::SeqCst),
            // A guest that cannot flush has been promised nothing.
            owes_flush_error: self.offers_flush && self.backend.disk().has_pending_flush_error(),
        };
        (saved.has_changed || saved.owes_flush_error)
            .then(|| DeviceState::new(STATE_VERSION, &saved))
    }

    fn restore(&mut self, state: &DeviceState) -> Result<(), StateError> {
        // Earlier releases saved `has_changed` alone.
        let earlier = state
            .decode(STATE_VERSION)
            .map(|has_changed| SavedState { has_changed, ..SavedState::default() });
        let saved = earlier.or_else(|_| state.decode(STATE_VERSION))?;
        self.backend.has_changed.store(saved.has_changed, Ordering::SeqCst);
        self.backend.disk().inherit_flush_error(saved.owes_flush_error);
        Ok(())
    }
}
