//! Writes a snapshot's memory file, whole or as a diff.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::unistd::{Whence, lseek};
use remote_mem::{PAGE_SIZE, PageBuf, is_zero};
use serde::{Deserialize, Serialize};

use super::baseline::Baseline;
use super::error::{SnapshotError, write_error};
use crate::Result;
use crate::pending_file::PendingFile;
use crate::ram::RamRange;

/// RAM is copied and checked up to 2 MiB at a time.
pub(super) const CHUNK_PAGES: usize = 512;

/// The checksums that let each chunk of a memory file be checked by itself.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct ChunkChecksums {
    /// The CRC-32 of each chunk. Those of a diff are of the file that merging it gives.
    pub(super) crc32: Vec<u32>,
    /// For a diff, a chunk that is right only after merging.
    pub(super) inherited: Option<usize>,
}

/// Returns the pages of each chunk of `ranges`, in the order of the memory file.
pub(super) fn chunks(ranges: &[RamRange]) -> impl Iterator<Item = Range<usize>> {
    ranges.iter().map(RamRange::pages).flat_map(|pages| {
        pages
            .clone()
            .step_by(CHUNK_PAGES)
            .map(move |first| first..pages.end.min(first + CHUNK_PAGES))
    })
}

/// Copies all but the holes of `from` to `to`.
fn copy_data(from: &File, to: &File) -> io::Result<()> {
    let (mut buffer, mut end) = (vec![0; CHUNK_PAGES * PAGE_SIZE], 0);
    loop {
        let start = match lseek(from, end, Whence::SeekData) {
            Err(Errno::ENXIO) => return Ok(()),
            result => result?,
        };
        end = lseek(from, start, Whence::SeekHole)?;
        for offset in (start..end).step_by(buffer.len()) {
            let size = buffer.len().min((end - offset).try_into().unwrap_or(usize::MAX));
            from.read_exact_at(&mut buffer[..size], offset.cast_unsigned())?;
            to.write_all_at(&buffer[..size], offset.cast_unsigned())?;
        }
    }
}

/// Writes the `ranges` of RAM to `output`, and returns their CRC-32 in all and by chunk. `read` copies
/// RAM from a page number on. Any `baseline` is brought up to date.
///
/// Pages of zeros become holes. With `is_diff`, it is those that are as in the baseline; and as in
/// Firecracker, the others are laid over the file that is being replaced, if that has the same size.
pub(super) fn write_memory(
    ranges: &[RamRange],
    read: impl Fn(usize, &mut [PageBuf]) -> Result<()>,
    output: &PendingFile,
    mut baseline: Option<&mut Baseline>,
    is_diff: bool,
) -> Result<(u32, ChunkChecksums)> {
    let (file, failed) = (&output.file, write_error(&output.target));
    let (count, size) =
        (chunks(ranges).count(), ranges.iter().map(|range| range.size as u64).sum());
    file.set_len(size).map_err(&failed)?;
    if is_diff {
        let baseline =
            baseline.as_ref().ok_or(SnapshotError::NoDiff("it needs track_dirty_pages"))?;
        if !baseline.fits(count) {
            return Err(SnapshotError::NoDiff(
                "the VM has been resized or moved since its last snapshot",
            )
            .into());
        }
        if output.target.metadata().is_ok_and(|earlier| earlier.len() == size) {
            File::open(&output.target)
                .and_then(|earlier| copy_data(&earlier, file))
                .map_err(&failed)?;
        }
    }
    baseline.iter_mut().for_each(|baseline| baseline.resize(count));
    let (mut total, mut checksums) = (crc32fast::Hasher::new(), ChunkChecksums::default());
    let (mut buffer, mut offset) = (vec![[0; PAGE_SIZE]; CHUNK_PAGES], 0);
    let mut stored = vec![[0; PAGE_SIZE]; if is_diff { CHUNK_PAGES } else { 0 }];
    for (index, chunk) in chunks(ranges).enumerate() {
        let mut pages = &mut buffer[..chunk.len()];
        read(chunk.start, pages)?;
        let mut checksum = crc32fast::Hasher::new();
        checksum.update(pages.as_flattened());
        total.combine(&checksum);
        checksums.crc32.push(checksum.finalize());
        let changes = baseline.as_mut().map(|baseline| baseline.replace(index, pages));
        let is_written: Vec<bool> = match changes.filter(|_| is_diff) {
            None => pages.iter().map(|page| !is_zero(page)).collect(),
            Some(mut changes) => {
                let stored = &mut stored[..pages.len()];
                file.read_exact_at(stored.as_flattened_mut(), offset).map_err(&failed)?;
                for (is_written, (page, stored)) in
                    changes.iter_mut().zip(pages.iter().zip(&*stored))
                {
                    // The file that is being replaced may be of another run of the VM.
                    *is_written |= page != stored && !is_zero(stored);
                    if !*is_written && page != stored {
                        checksums.inherited.get_or_insert(index);
                    }
                }
                changes
            }
        };
        for run in is_written.chunk_by(PartialEq::eq) {
            let contents = pages.split_off_mut(..run.len()).expect("there is a flag for each page");
            if run[0] {
                file.write_all_at(contents.as_flattened(), offset).map_err(&failed)?;
            }
            offset += size_of_val(contents) as u64;
        }
    }
    file.sync_all().map_err(failed)?;
    Ok((total.finalize(), checksums))
}
