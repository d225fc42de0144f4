//! virtio-blk.

use std::io::{self, Read, Write};
use std::sync::Arc;

use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_ID_BYTES,
    VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use super::queues::QUEUE_SIZE;
use super::{Description, Reader, Request, VirtioDevice, Writer, bits};
use crate::{Disk, State};

const SECTOR: u64 = 512;
const CHUNK: usize = 128 << 10;

const OK: u8 = 0;
const IO_ERROR: u8 = 1;
const UNSUPPORTED: u8 = 2;

/// A disk, as the guest sees it.
pub struct Block {
    disk: Arc<Disk>,
    serial: [u8; VIRTIO_BLK_ID_BYTES as usize],
    flushes: bool,
    /// Data passes through here, so that the kernel never waits for a brick while it holds a file.
    buffer: Vec<u8>,
}

impl Block {
    /// The guest sees the first 20 bytes of `serial`. Without `flushes`, it cannot ask for its
    /// writes to be made durable.
    pub fn new(disk: Arc<Disk>, serial: &str, flushes: bool) -> Self {
        let serial = std::array::from_fn(|index| *serial.as_bytes().get(index).unwrap_or(&0));
        Self { disk, serial, flushes, buffer: vec![0; CHUNK] }
    }

    /// Calls `step` with the offset and a buffer for each piece of `size` bytes from `sector` on.
    fn transfer(
        &mut self,
        sector: u64,
        size: usize,
        mut step: impl FnMut(&Disk, u64, &mut [u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let sectors = size as u64 / SECTOR;
        if sectors * SECTOR != size as u64
            || sector.saturating_add(sectors) > self.disk.size() / SECTOR
        {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        (0..size).step_by(CHUNK).try_for_each(|done| {
            step(
                &self.disk,
                sector * SECTOR + done as u64,
                &mut self.buffer[..CHUNK.min(size - done)],
            )
        })
    }

    fn execute(&mut self, input: &mut Reader, output: &mut Writer) -> io::Result<u8> {
        let ([kind, _], sector): ([u32; 2], u64) = (input.read_obj()?, input.read_obj()?);
        match kind {
            VIRTIO_BLK_T_IN => {
                self.transfer(sector, output.available_bytes(), |disk, offset, buffer| {
                    disk.read(offset, buffer).and_then(|()| output.write_all(buffer))
                })
            }
            VIRTIO_BLK_T_OUT => {
                self.transfer(sector, input.available_bytes(), |disk, offset, buffer| {
                    input.read_exact(buffer).and_then(|()| disk.write(offset, buffer))
                })
            }
            VIRTIO_BLK_T_FLUSH => self.disk.sync(),
            VIRTIO_BLK_T_GET_ID => output.write_all(&self.serial),
            _ => return Ok(UNSUPPORTED),
        }
        .map(|()| OK)
    }
}

impl VirtioDevice for Block {
    fn describe(&self) -> Description {
        let optional = u64::from(self.flushes) << VIRTIO_BLK_F_FLUSH
            | u64::from(self.disk.is_read_only()) << VIRTIO_BLK_F_RO;
        let features = optional | bits(&[VIRTIO_BLK_F_SEG_MAX]);
        Description { name: "virtio-blk", id: VIRTIO_ID_BLOCK, features, queues: 1 }
    }

    fn config(&self) -> Vec<u8> {
        // A request's header and status take a descriptor each.
        let segments = u32::from(QUEUE_SIZE - 2).to_le_bytes();
        [&(self.disk.size() / SECTOR).to_le_bytes()[..], &[0; 4], &segments].concat()
    }

    fn save(&self) -> Option<State> {
        None
    }

    fn serve(
        &mut self,
        _: usize,
        Request { mut input, mut output, .. }: Request,
    ) -> io::Result<usize> {
        let data = output.available_bytes().saturating_sub(1);
        let mut status = output.split_at(data).map_err(io::Error::other)?;
        status.write_all(&[self.execute(&mut input, &mut output).unwrap_or(IO_ERROR)])?;
        Ok(output.bytes_written() + 1)
    }
}
