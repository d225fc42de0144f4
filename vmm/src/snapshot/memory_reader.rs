//! Reads a snapshot's memory file into RAM: all at once, or while the guest already runs.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Condvar, Mutex};
use remote_mem::{Loader, PAGE_SIZE, Page, PageBuf, PageSource};

use super::baseline::Baseline;
use super::error::{SnapshotError, damaged, read_error};
use super::memory_writer::{CHUNK_PAGES, ChunkChecksums, chunks};
use crate::pending_file::require_regular_file;
use crate::ram::{Ram, RamRange};
use crate::{Error, Result};

const WRONG_CHECKSUM: &str = "its checksum is not the one in the state file";

/// The place of a chunk in the memory file.
#[derive(Clone, Copy)]
struct Chunk {
    index: usize,
    offset: u64,
    pages: usize,
}

/// An open memory file.
pub(super) struct MemoryReader {
    file: File,
    path: PathBuf,
    /// The chunks, by their first pages in the region.
    chunks: BTreeMap<usize, Chunk>,
    /// Released snapshots have none, and can only be checked as a whole.
    checksums: Option<ChunkChecksums>,
    /// Gets the digests of all that is read.
    baseline: Option<Arc<Mutex<Baseline>>>,
}

impl MemoryReader {
    /// Opens the file at `path`, which must hold the `ranges` of RAM.
    pub(super) fn open(
        path: &Path,
        ranges: &[RamRange],
        checksums: Option<ChunkChecksums>,
        baseline: Option<Arc<Mutex<Baseline>>>,
    ) -> std::result::Result<Self, SnapshotError> {
        let file = require_regular_file(path).and_then(File::open).map_err(read_error(path))?;
        let mut size = 0;
        let chunks = BTreeMap::from_iter(chunks(ranges).enumerate().map(|(index, pages)| {
            let chunk = Chunk { index, offset: size, pages: pages.len() };
            size += (pages.len() * PAGE_SIZE) as u64;
            (pages.start, chunk)
        }));
        let found = file.metadata().map_err(read_error(path))?.len();
        if found != size {
            return Err(damaged(path, format!("it has {found} bytes, and the guest has {size}")));
        }
        baseline.iter().for_each(|baseline| baseline.lock().resize(chunks.len()));
        let inherited = checksums.as_ref().and_then(|checksums| checksums.inherited);
        let reader = Self { file, path: path.to_owned(), chunks, checksums, baseline };
        if let Some(&chunk) = reader.chunks.values().find(|chunk| Some(chunk.index) == inherited) {
            let result = reader.read(chunk, &mut vec![[0; PAGE_SIZE]; chunk.pages]);
            result.map_err(|_| SnapshotError::Unmerged(path.to_owned()))?;
        }
        Ok(reader)
    }

    /// Reads `chunk` into `pages`, and checks it if it has a checksum of its own.
    fn read(&self, chunk: Chunk, pages: &mut [PageBuf]) -> std::result::Result<(), SnapshotError> {
        self.file
            .read_exact_at(pages.as_flattened_mut(), chunk.offset)
            .map_err(read_error(&self.path))?;
        let is_right = |all: &ChunkChecksums| {
            all.crc32.get(chunk.index) == Some(&crc32fast::hash(pages.as_flattened()))
        };
        if !self.checksums.as_ref().is_none_or(is_right) {
            return Err(damaged(&self.path, WRONG_CHECKSUM));
        }
        self.baseline.iter().for_each(|baseline| _ = baseline.lock().replace(chunk.index, pages));
        Ok(())
    }

    /// Reads the whole file into `ram`, and fails unless it has the checksum `crc32`.
    pub(super) fn read_all(&self, ram: &Ram, crc32: u32) -> Result<()> {
        let (mut total, mut buffer) = (crc32fast::Hasher::new(), vec![[0; PAGE_SIZE]; CHUNK_PAGES]);
        for (&first, &chunk) in &self.chunks {
            let pages = &mut buffer[..chunk.pages];
            self.read(chunk, pages)?;
            total.update(pages.as_flattened());
            ram.preload(first, pages)?;
        }
        if total.finalize() == crc32 {
            Ok(())
        } else {
            Err(damaged(&self.path, WRONG_CHECKSUM).into())
        }
    }

    /// Starts to read the file into `ram`, which is local. `on_failure` is called if a chunk is bad.
    pub(super) fn read_lazily(
        self,
        ram: &Ram,
        on_failure: impl Fn() + Send + 'static,
    ) -> Result<LazyLoad> {
        let progress = Arc::new(Progress::default());
        ram.incomplete.store(true, Ordering::SeqCst);
        let source = LazySource {
            reader: self,
            progress: progress.clone(),
            incomplete: ram.incomplete.clone(),
            on_failure: Box::new(on_failure),
        };
        Ok(LazyLoad { _loader: Loader::start(ram.region.clone(), source)?, progress })
    }
}

#[derive(Default)]
struct Progress {
    state: Mutex<State>,
    ended: Condvar,
}

#[derive(Default)]
struct State {
    /// Whether the guest may run, and so must never find a bad chunk mapped.
    is_in_use: bool,
    has_finished: bool,
    failure: Option<String>,
}

struct LazySource {
    reader: MemoryReader,
    progress: Arc<Progress>,
    incomplete: Arc<AtomicBool>,
    on_failure: Box<dyn Fn() + Send>,
}

impl PageSource for LazySource {
    fn read(&mut self, first: Page, pages: &mut [PageBuf]) -> bool {
        let chunk = self.reader.chunks.get(&first.index()).copied();
        let (stored, vacant) = pages.split_at_mut(chunk.map_or(0, |chunk| chunk.pages));
        vacant.as_flattened_mut().fill(0);
        let Some(Err(error)) = chunk.map(|chunk| self.reader.read(chunk, stored)) else {
            return true;
        };
        let mut state = self.progress.state.lock();
        state.failure.get_or_insert(error.to_string());
        self.progress.ended.notify_all();
        (self.on_failure)();
        // The thread that restores the machine may wait for this chunk. It then throws the machine away.
        !state.is_in_use
    }

    fn finish(self) {
        self.incomplete.store(false, Ordering::SeqCst);
        self.progress.state.lock().has_finished = true;
        self.progress.ended.notify_all();
    }
}

/// A memory file that is being read into RAM. It must outlive all that uses the RAM.
pub(crate) struct LazyLoad {
    _loader: Loader,
    progress: Arc<Progress>,
}

impl LazyLoad {
    /// Fails if a chunk has been bad.
    pub(crate) fn check(&self) -> Result<()> {
        self.progress.state.lock().failure.clone().map_or(Ok(()), |cause| Err(Error::Load(cause)))
    }

    /// Like [`Self::check`], but also sees to it that no later bad chunk is mapped.
    pub(super) fn begin_use(&self) -> Result<()> {
        self.progress.state.lock().is_in_use = true;
        self.check()
    }

    /// Waits until the whole file has been read.
    pub(crate) fn wait(&self) -> Result<()> {
        let is_reading = |state: &mut State| !state.has_finished && state.failure.is_none();
        self.progress.ended.wait_while(&mut self.progress.state.lock(), is_reading);
        self.check()
    }
}
