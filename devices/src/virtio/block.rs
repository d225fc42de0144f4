//! virtio-blk. Each request is carried out by one of a few threads, so several are in flight.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::RwLock;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX,
    VIRTIO_BLK_F_SIZE_MAX, VIRTIO_BLK_F_WRITE_ZEROES, VIRTIO_BLK_ID_BYTES, VIRTIO_BLK_T_DISCARD,
    VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
    VIRTIO_BLK_T_WRITE_ZEROES, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use super::crew::Crew;
use super::queues::QUEUE_SIZE;
use super::{Description, Finished, Reader, Request, Role, Served, VirtioDevice, Writer, bits};
use crate::{Disk, Kick, Limiter, RateLimit, State, StateError};

const VERSION: u32 = 1;
const SECTOR: u64 = 512;
const HEADER: usize = 16;
const CHUNK: usize = 128 << 10;
/// Bytes in one descriptor. It bounds what one request can take, and so a pause.
const MAX_SEGMENT: u32 = 256 << 10;
/// The most sectors in one discard, or in one request for zeros: 1 GiB.
const MAX_EXTENT: u32 = 1 << 21;

const OK: u8 = 0;
const IO_ERROR: u8 = 1;
const UNSUPPORTED: u8 = 2;

/// The place of a disk in a [`Block`], where it can be changed while the guest runs.
pub struct Bay {
    disk: RwLock<Arc<Disk>>,
    /// How fast the guest may use it.
    pub limiter: Limiter,
    has_changed: AtomicBool,
    kick: Kick,
}

impl Bay {
    /// A bay with `disk` in it.
    pub fn new(disk: Disk, limit: RateLimit) -> io::Result<Self> {
        Ok(Self {
            disk: Arc::new(disk).into(),
            limiter: Limiter::new(limit)?,
            has_changed: false.into(),
            kick: Kick::new()?,
        })
    }

    /// The disk that is in it.
    pub fn disk(&self) -> Arc<Disk> {
        self.disk.read().clone()
    }

    /// Puts another `disk` in it, and tells the guest its size. No request may be in flight.
    pub fn change(&self, disk: Disk) {
        *self.disk.write() = Arc::new(disk);
        self.has_changed.store(true, Ordering::SeqCst);
        self.kick.send();
    }
}

/// A disk, as the guest sees it.
pub struct Block {
    bay: Arc<Bay>,
    serial: [u8; VIRTIO_BLK_ID_BYTES as usize],
    flushes: bool,
    discards: bool,
    /// A driver that declines flushes takes every write for durable.
    writes_through: bool,
    crew: Crew,
}

/// One request, and all that it needs on another thread.
struct Job {
    disk: Arc<Disk>,
    serial: [u8; VIRTIO_BLK_ID_BYTES as usize],
    writes_through: bool,
    discards: bool,
}

impl Job {
    /// The offset of `sector`, if `size` bytes from there are whole sectors of the disk.
    fn offset(&self, sector: u64, size: u64) -> io::Result<u64> {
        let fits = size.is_multiple_of(SECTOR)
            && sector.saturating_add(size / SECTOR) <= self.disk.size() / SECTOR;
        fits.then(|| sector * SECTOR).ok_or(io::ErrorKind::InvalidInput.into())
    }

    /// Calls `step` with the offset and a buffer for each piece of `size` bytes from `sector` on. Data
    /// passes through that, so that the kernel never waits for a brick while it holds a file.
    fn transfer(
        &self,
        sector: u64,
        size: usize,
        mut step: impl FnMut(u64, &mut [u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        if size > usize::from(QUEUE_SIZE) * MAX_SEGMENT as usize {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let (start, mut buffer) = (self.offset(sector, size as u64)?, vec![0; CHUNK.min(size)]);
        (0..size)
            .step_by(CHUNK)
            .try_for_each(|done| step(start + done as u64, &mut buffer[..CHUNK.min(size - done)]))
    }

    fn clear(&self, kind: u32, input: &mut Reader) -> io::Result<u8> {
        let (sector, [sectors, flags]): (u64, [u32; 2]) = (input.read_obj()?, input.read_obj()?);
        let known =
            if kind == VIRTIO_BLK_T_DISCARD { 0 } else { VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP };
        if flags & !known != 0 || input.available_bytes() > 0 || sectors > MAX_EXTENT {
            return Ok(UNSUPPORTED);
        }
        let size = u64::from(sectors) * SECTOR;
        let bytes = self.offset(sector, size).map(|start| start..start + size)?;
        match kind {
            _ if bytes.is_empty() || kind == VIRTIO_BLK_T_DISCARD && !self.discards => Ok(()),
            VIRTIO_BLK_T_DISCARD => self.disk.discard(bytes),
            _ => self.disk.zero(bytes, flags != 0 && self.discards),
        }
        .map(|()| OK)
    }

    fn execute(&self, input: &mut Reader, output: &mut Writer) -> io::Result<u8> {
        let (disk, [kind, _], sector): (_, [u32; 2], u64) =
            (&self.disk, input.read_obj()?, input.read_obj()?);
        let status = match kind {
            VIRTIO_BLK_T_IN => self
                .transfer(sector, output.available_bytes(), |offset, buffer| {
                    disk.read(offset, buffer).and_then(|()| output.write_all(buffer))
                })
                .map(|()| OK),
            VIRTIO_BLK_T_OUT => self
                .transfer(sector, input.available_bytes(), |offset, buffer| {
                    input.read_exact(buffer).and_then(|()| disk.write(offset, buffer))
                })
                .map(|()| OK),
            VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES => self.clear(kind, input),
            VIRTIO_BLK_T_FLUSH => disk.flush().map(|()| OK),
            VIRTIO_BLK_T_GET_ID => output.write_all(&self.serial).map(|()| OK),
            _ => Ok(UNSUPPORTED),
        }?;
        if self.writes_through { disk.flush().map(|()| status) } else { Ok(status) }
    }

    fn run(self, request: &Request) -> io::Result<usize> {
        let (mut input, mut output) = (request.input()?, request.output()?);
        let data = output.available_bytes().saturating_sub(1);
        let mut status = output.split_at(data).map_err(io::Error::other)?;
        let outcome = self.execute(&mut input, &mut output);
        status.write_all(&[outcome
            .inspect_err(|error| log::debug!("a disk request failed: {error}"))
            .unwrap_or(IO_ERROR)])?;
        Ok(output.bytes_written() + 1)
    }
}

impl Block {
    /// The guest sees the first 20 bytes of `serial`. Without `flushes`, it cannot have its writes
    /// made durable, and without `discards` it cannot free blocks.
    pub fn new(bay: Arc<Bay>, serial: &str, flushes: bool, discards: bool) -> Self {
        let serial = std::array::from_fn(|index| *serial.as_bytes().get(index).unwrap_or(&0));
        Self {
            crew: Crew::new("disk", bay.kick.clone()),
            bay,
            serial,
            flushes,
            discards,
            writes_through: false,
        }
    }
}

impl VirtioDevice for Block {
    fn describe(&self) -> Description {
        let access = match self.bay.disk().is_read_only() {
            true => bits(&[VIRTIO_BLK_F_RO]),
            false => {
                u64::from(self.discards) << VIRTIO_BLK_F_DISCARD
                    | bits(&[VIRTIO_BLK_F_WRITE_ZEROES])
            }
        };
        let features = access
            | u64::from(self.flushes) << VIRTIO_BLK_F_FLUSH
            | bits(&[VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX]);
        Description {
            name: "virtio-blk",
            id: VIRTIO_ID_BLOCK,
            features,
            queues: 1,
            role: Role::Client,
        }
    }

    fn config(&self) -> Vec<u8> {
        // A request's header and status take a descriptor each.
        let segments = u32::from(QUEUE_SIZE - 2).to_le_bytes();
        // For discards: the size, the number at a time, and the alignment. For zeros: the size, the
        // number, and that they may be unmapped.
        let clearing = [MAX_EXTENT, 1, 8, MAX_EXTENT, 1, 1].map(u32::to_le_bytes);
        let sectors = (self.bay.disk().size() / SECTOR).to_le_bytes();
        [&sectors[..], &MAX_SEGMENT.to_le_bytes(), &segments, &[0; 20], clearing.as_flattened()]
            .concat()
    }

    fn activate(&mut self, features: u64) {
        self.writes_through = self.flushes && features & bits(&[VIRTIO_BLK_F_FLUSH]) == 0;
    }

    fn sources(&self) -> Vec<RawFd> {
        vec![self.bay.kick.as_raw_fd(), self.bay.limiter.as_raw_fd()]
    }

    fn serve(&mut self, _: usize, request: Request) -> io::Result<Served> {
        if self.crew.is_busy() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        self.bay.limiter.admit()?;
        self.bay.limiter.charge(request.size().saturating_sub(HEADER + 1));
        let job = Job {
            disk: self.bay.disk(),
            serial: self.serial,
            writes_through: self.writes_through,
            discards: self.discards,
        };
        self.crew.submit(request, |request| job.run(request)).map(|()| Served::Later)
    }

    fn finished(&mut self, wait: bool) -> Vec<Finished> {
        self.crew.collect(wait)
    }

    fn end_round(&mut self) -> bool {
        self.bay.has_changed.swap(false, Ordering::SeqCst)
    }

    /// There is any only if the guest has yet to hear of another disk.
    fn save(&self) -> Option<State> {
        self.bay.has_changed.load(Ordering::SeqCst).then(|| State::new(VERSION, &true))
    }

    fn restore(&mut self, state: &State) -> Result<(), StateError> {
        state
            .open(VERSION)
            .map(|has_changed| self.bay.has_changed.store(has_changed, Ordering::SeqCst))
    }
}
