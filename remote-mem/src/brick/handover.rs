//! The state that a restarting brick passes to its successor: its ledger, and its leases' files.
//!
//! The ledger is CBOR in a memfd of its own, and names the other files by their inodes. So the
//! successor needs nothing but the open files, in any order, and a service manager can carry them.
//! The names of the serialised fields are the ledger's format.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::time::Duration;

use net::Endpoint;
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use super::saved_layers::{SavedCheckpoint, SavedLayer, SavedTop};
use super::shared::SavedReplica;
use crate::identity::{BrickId, Key, Lineage, SegmentId};
use crate::protocol::PROTOCOL;
use crate::{CheckpointId, Epoch, Error, LeaseId, Result, SharedId, sys};

/// The version of the ledger's format. A field that has a default can be added within one.
const LEDGER_VERSION: u32 = 2;
/// The name of the ledger's memfd, by which the successor finds it.
const LEDGER_NAME: &str = "brickvm-ledger";

/// A file's device and inode numbers, which identify it in any process.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct FileId(u64, u64);

impl FileId {
    pub(super) fn of(file: &File) -> io::Result<Self> {
        file.metadata().map(|metadata| Self(metadata.dev(), metadata.ino()))
    }
}

/// The saved form of a brick's ledger.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedLedger {
    pub(super) id: BrickId,
    /// The id that the next new segment gets.
    pub(super) next_segment: u32,
    pub(super) grants: Option<BTreeMap<String, usize>>,
    #[serde(default)]
    pub(super) checkpoint_grants: BTreeMap<CheckpointId, usize>,
    pub(super) memo: String,
    pub(super) endpoints: Vec<Endpoint>,
    pub(super) memory_file: Option<FileId>,
    pub(super) leases: BTreeMap<LeaseId, SavedLease>,
    pub(super) layers: Vec<SavedLayer>,
    pub(super) checkpoints: BTreeMap<CheckpointId, SavedCheckpoint>,
    #[serde(default)]
    pub(super) shared: BTreeMap<SharedId, SavedReplica>,
}

/// The saved form of one lease.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedLease {
    pub(super) name: String,
    pub(super) key: Key,
    pub(super) epoch: Epoch,
    /// The highest version of the segment table with which a bid has won.
    pub(super) version: u64,
    pub(super) orphaned_for: Duration,
    pub(super) file: FileId,
    /// Each segment's byte offset in `file`.
    pub(super) segments: BTreeMap<SegmentId, u64>,
    pub(super) tops: BTreeMap<SegmentId, SavedTop>,
    pub(super) lineage: Option<Lineage>,
    pub(super) is_layered: bool,
    pub(super) is_mapped: bool,
}

/// A brick's leases and their memory, on their way from one process to the next.
///
/// The old process calls [`crate::Brick::hand_over`], and starts its successor with [`Self::files`]
/// open. The successor passes [`Self::inherited`] to [`crate::Brick::take_over`]. The memory exists
/// for as long as any process has the files open.
pub struct BrickHandover {
    pub(super) ledger: SavedLedger,
    ledger_file: Arc<File>,
    files: BTreeMap<FileId, Arc<File>>,
}

fn index_by_id(
    files: impl IntoIterator<Item = Arc<File>>,
) -> io::Result<BTreeMap<FileId, Arc<File>>> {
    files.into_iter().map(|file| Ok((FileId::of(&file)?, file))).collect()
}

/// Returns whether `file` is a ledger's memfd that has not been invalidated.
fn is_valid_ledger(file: &File) -> bool {
    let link = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()));
    link.is_ok_and(|link| link.to_string_lossy().starts_with(&format!("/memfd:{LEDGER_NAME} ")))
        && file.metadata().is_ok_and(|metadata| metadata.len() > 0)
}

impl BrickHandover {
    /// Returns a line with the versions of the ledger's format and of the brick protocol. A process
    /// can take over only if its line is the same as its predecessor's.
    pub fn versions() -> String {
        format!("ledger {LEDGER_VERSION}, protocol {}\n", PROTOCOL.version)
    }

    /// Writes `ledger` to a new memfd. `files` are those that it names.
    pub(super) fn new(ledger: SavedLedger, files: Vec<Arc<File>>) -> io::Result<Self> {
        let mut ledger_file = File::from(memfd_create(LEDGER_NAME, MFdFlags::MFD_CLOEXEC)?);
        ledger_file.write_all(&[Self::versions().as_bytes(), &net::encode(&ledger)].concat())?;
        Ok(Self { ledger, ledger_file: ledger_file.into(), files: index_by_id(files)? })
    }

    /// Returns the handover among the files that this process was started with, if there is one.
    ///
    /// The call takes ownership of all inherited descriptors but the standard streams. It fails if
    /// the ledger is damaged, or has other [`Self::versions`].
    pub fn inherited() -> Result<Option<Self>> {
        sys::take_inherited_files().and_then(Self::from_files).map_err(Error::Handover)
    }

    /// Like [`Self::inherited`], but looks among `files`.
    pub(super) fn from_files(mut files: Vec<File>) -> io::Result<Option<Self>> {
        let Some(index) = files.iter().position(is_valid_ledger) else { return Ok(None) };
        let ledger_file = files.swap_remove(index);
        let size = ledger_file.metadata()?.len().try_into().map_err(io::Error::other)?;
        let mut bytes = vec![0; size];
        ledger_file.read_exact_at(&mut bytes, 0)?;
        let ledger = bytes.strip_prefix(Self::versions().as_bytes());
        let ledger = ledger.ok_or(io::Error::other("it is of another release; run that one"))?;
        let files = index_by_id(files.into_iter().map(Arc::new))?;
        let ledger = net::decode(ledger).map_err(io::Error::other)?;
        Ok(Some(Self { ledger, ledger_file: ledger_file.into(), files }))
    }

    /// Returns the files that the successor must be started with.
    pub fn files(&self) -> impl Iterator<Item = &File> {
        self.files.values().chain([&self.ledger_file]).map(|file| &**file)
    }

    /// Returns the URLs at which the predecessor listened, including any ports that the kernel
    /// chose.
    pub fn endpoints(&self) -> &[Endpoint] {
        &self.ledger.endpoints
    }

    pub(super) fn file(&self, id: FileId) -> io::Result<Arc<File>> {
        self.files.get(&id).cloned().ok_or(io::Error::other("the file of a lease is missing"))
    }

    /// Empties the ledger's file, because its contents are about to become stale. A service manager
    /// may still have the file, and could give it to a later process.
    pub(super) fn invalidate(&self) -> io::Result<()> {
        self.ledger_file.set_len(0)
    }
}
