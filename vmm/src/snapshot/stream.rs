//! A snapshot as one stream, which can go through a pipe. It is what `virsh save` stores.
//!
//! The stream starts with a [`Header`] in CBOR, in the frame of `stored_format.rs`, after that frame's
//! size in 4 bytes. Each chunk of RAM follows, in the order of a memory file: 64 bytes with a bit for
//! each page that is not zeros, those pages, and the CRC-32 of all chunks so far.

use std::io::{Read, Write};
use std::path::Path;

use net::{decode, encode};
use remote_mem::{PAGE_SIZE, PageBuf, is_zero};
use serde::{Deserialize, Serialize};

use super::MAX_STATE_BYTES;
use super::error::{SnapshotError, damaged, frame_error, read_error, write_error};
use super::memory_writer::{CHUNK_PAGES, chunks};
use crate::Result;
use crate::machine::{MachineState, Manifest};
use crate::ram::{Layout, RamRange};
use crate::stored_format::StoredFormat;

const FORMAT: StoredFormat = StoredFormat { magic: *b"brickSAV", version: 1 };
/// What error messages call a stream.
const NAME: &str = "(stream)";

/// All of a stream but RAM.
#[derive(Serialize, Deserialize)]
pub(crate) struct Header {
    pub(crate) manifest: Manifest,
    pub(crate) state: MachineState,
}

fn read_exact(mut input: impl Read, buffer: &mut [u8]) -> std::result::Result<(), SnapshotError> {
    input.read_exact(buffer).map_err(|cause| match cause.kind() {
        std::io::ErrorKind::UnexpectedEof => damaged(NAME.as_ref(), "it ends early"),
        _ => read_error(NAME.as_ref())(cause),
    })
}

impl Header {
    /// Writes the whole stream, with the `ranges` of RAM. `read` copies RAM from a page number on, and `on_chunk` is told of the
    /// bytes that were written for each chunk, and of the bytes of RAM that they stand for.
    pub(crate) fn write(
        &self,
        mut output: impl Write,
        ranges: &[RamRange],
        read: impl Fn(usize, &mut [PageBuf]) -> Result<()>,
        on_chunk: impl Fn(usize, usize),
    ) -> Result<()> {
        let mut write = |bytes: &[u8]| output.write_all(bytes).map_err(write_error(NAME.as_ref()));
        let frame = FORMAT.frame(&encode(self));
        write(&u32::try_from(frame.len()).expect("a machine's state is small").to_le_bytes())?;
        write(&frame)?;
        let (mut checksum, mut buffer) =
            (crc32fast::Hasher::new(), vec![[0; PAGE_SIZE]; CHUNK_PAGES]);
        let mut record = Vec::new();
        for chunk in chunks(ranges) {
            let pages = &mut buffer[..chunk.len()];
            read(chunk.start, pages)?;
            record.clear();
            record.resize(CHUNK_PAGES / 8, 0);
            for (index, page) in pages.iter().enumerate().filter(|(_, page)| !is_zero(page)) {
                record[index / 8] |= 1 << (index % 8);
                record.extend_from_slice(page);
            }
            checksum.update(&record);
            record.extend(checksum.clone().finalize().to_le_bytes());
            write(&record)?;
            on_chunk(record.len(), size_of_val(pages));
        }
        Ok(())
    }

    /// Reads the start of a stream.
    pub(crate) fn read(mut input: impl Read) -> std::result::Result<Self, SnapshotError> {
        let (name, mut size, mut frame) = (Path::new(NAME), [0; 4], Vec::new());
        read_exact(&mut input, &mut size)?;
        let size = MAX_STATE_BYTES.min(u32::from_le_bytes(size).into());
        input.take(size).read_to_end(&mut frame).map_err(read_error(name))?;
        decode(FORMAT.body(&frame).map_err(frame_error(name))?)
            .map_err(|cause| damaged(name, cause))
    }

    /// Reads the rest of a stream whose configuration is valid. `store` gets each chunk after its check,
    /// with the number of its first page.
    pub(crate) fn read_ram(
        &self,
        mut input: impl Read,
        mut store: impl FnMut(usize, &[PageBuf]) -> Result<()>,
    ) -> Result<()> {
        let (mut checksum, mut buffer) =
            (crc32fast::Hasher::new(), vec![[0; PAGE_SIZE]; CHUNK_PAGES]);
        for chunk in
            chunks(&Layout::of(&self.manifest.config).usable_ranges(&self.manifest.plugged))
        {
            let (pages, mut bits, mut expected) =
                (&mut buffer[..chunk.len()], [0; CHUNK_PAGES / 8], [0; 4]);
            read_exact(&mut input, &mut bits)?;
            checksum.update(&bits);
            for (index, page) in pages.iter_mut().enumerate() {
                if bits[index / 8] & 1 << (index % 8) == 0 {
                    page.fill(0);
                } else {
                    read_exact(&mut input, page)?;
                    checksum.update(page);
                }
            }
            read_exact(&mut input, &mut expected)?;
            if checksum.clone().finalize().to_le_bytes() != expected {
                return Err(damaged(NAME.as_ref(), "its checksum is wrong").into());
            }
            store(chunk.start, pages)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// Returns the CRC-32 of the RAM in `stream`.
    fn ram_checksum(mut stream: &[u8]) -> Result<u32> {
        let (header, mut checksum) = (Header::read(&mut stream)?, crc32fast::Hasher::new());
        assert_eq!((header.manifest.config.memory_mib, header.state.kvm.vcpus.len()), (8, 2));
        header.read_ram(stream, |_, pages| {
            checksum.update(pages.as_flattened());
            Ok(())
        })?;
        Ok(checksum.finalize())
    }

    /// The fixture holds the same VM as that of the snapshot. It never changes.
    #[test]
    fn a_stream_of_format_1_is_read_whole_unless_it_is_damaged() {
        let [stream, memory] = ["stream", "memory"].map(|name| {
            Command::new("xz")
                .args(["-dc", &format!("fixtures/v1.{name}.xz")])
                .output()
                .unwrap()
                .stdout
        });
        assert_eq!(ram_checksum(&stream).unwrap(), crc32fast::hash(&memory));
        for place in (0..stream.len()).step_by(stream.len() / 20).chain([stream.len() - 1]) {
            let mut changed = stream.clone();
            changed[place] ^= 4;
            assert!(
                ram_checksum(&changed).is_err() && ram_checksum(&stream[..place]).is_err(),
                "{place}"
            );
        }
    }
}
