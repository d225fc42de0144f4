//! A disk on the host: a raw image or block device, a qcow2 image, or an NBD export.
//!
//! [`Disk`] picks a [`Storage`] driver, and adds what all of them need: locking, and the guarantee
//! that a lost write fails the guest's next flush. A new format or protocol implements [`Storage`],
//! and is chosen in [`Disk::open`].

mod backup;
mod export_lock;
mod fail_stop;
#[cfg(test)]
pub(crate) mod fake;
mod image_file;
mod nbd;
mod nbd_protocol;
mod qcow2;
mod storage;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use disk_path::DiskFormat;
use nix::sys::memfd::{MFdFlags, memfd_create};
use parking_lot::Mutex;

use backup::Tracker;
pub use backup::{Backup, Clusters};
use image_file::ImageFile;
use nbd::NbdClient;
#[cfg(any(test, feature = "fuzzing"))]
pub use nbd::fuzzing::nbd_client;
use qcow2::Qcow2Chain;
use storage::Storage;
pub(crate) use storage::{SECTOR_SIZE, is_transient};

use super::error::HostError;

static ZEROS: [u8; 64 << 10] = [0; _];

/// An open disk. Until [`Disk::lock`], it neither modifies the image nor excludes other users.
pub struct Disk {
    storage: Box<dyn Storage>,
    path: PathBuf,
    format: DiskFormat,
    /// Whether probing found the disk to be raw. The guest must then not write a qcow2 header to
    /// it.
    is_probed_raw: bool,
    read_only: bool,
    /// Whether this process holds the lock. Taking it again would block on a file system that
    /// hangs.
    is_locked: AtomicBool,
    /// Whether [`Self::mark_owner`] has been called under that lock. Repeating it could block too.
    is_marked: AtomicBool,
    /// Whether another host may write to the disk until it is locked here.
    is_cache_stale: AtomicBool,
    /// How many writes have returned, which also numbers them. Zeroing and discarding count as
    /// writes.
    write_count: AtomicU64,
    /// The number of the last write that succeeded.
    last_acknowledged: AtomicU64,
    /// The number of the last write that is durable.
    last_flushed: AtomicU64,
    /// Held during a flush, so that no flush succeeds between another's failure and its being
    /// recorded. It is taken before `write_lock`.
    flush_lock: Mutex<()>,
    /// Held during a write, for the same reason. `None` unless the storage defers write errors.
    write_lock: Option<Mutex<()>>,
    /// Whether writes may have been lost, so that the guest's next flush must fail. The host
    /// reports a loss only once, and may have reported it to another call.
    flush_error_pending: AtomicBool,
    /// `None` until the disk's first backup.
    tracker: Mutex<Option<Tracker>>,
}

impl Disk {
    /// Opens the file at `path`, or connects to the export if `path` is an NBD URL. `timeout` is
    /// how long an NBD server may take to reply.
    ///
    /// Without a `format`, the file's first bytes decide. A qcow2 image that is probed in this way
    /// is refused if it has a backing file, because its header could name any file on the host.
    pub fn open(
        path: &Path,
        format: Option<DiskFormat>,
        read_only: bool,
        timeout: Duration,
    ) -> Result<Self, HostError> {
        let is_probed = format.is_none() && !disk_path::is_url(path);
        let open = || -> io::Result<(Box<dyn Storage>, DiskFormat)> {
            let format = if is_probed && qcow2::has_magic(&ImageFile::open(path, true)?) {
                DiskFormat::Qcow2
            } else {
                format.unwrap_or(DiskFormat::Raw)
            };
            let storage: Box<dyn Storage> = match (disk_path::nbd::as_url(path), format) {
                (Some(url), DiskFormat::Raw) => {
                    Box::new(NbdClient::connect(url, read_only, timeout)?)
                }
                (Some(_), _) => {
                    return Err(io::Error::other(
                        "an export must be raw; let its server read the qcow2",
                    ));
                }
                (None, DiskFormat::Raw) => Box::new(ImageFile::open(path, read_only)?),
                (None, DiskFormat::Qcow2) => {
                    Box::new(Qcow2Chain::open(path, read_only, is_probed)?)
                }
            };
            match storage.size() {
                size if size.is_multiple_of(SECTOR_SIZE) => Ok((storage, format)),
                size => Err(io::Error::other(format!(
                    "its {size} bytes are not whole sectors; pad it to a multiple of {SECTOR_SIZE}"
                ))),
            }
        };
        let (storage, format) = open().map_err(HostError::disk(path))?;
        Ok(Self::new(storage, path, format, is_probed, read_only))
    }

    /// Creates a file for its owner alone, which must not exist yet, and opens and locks it. The disk
    /// is all zeros, unless it is a qcow2 image with a `backing` file of the given format.
    pub fn create(
        path: &Path,
        size: u64,
        format: DiskFormat,
        backing: Option<(&str, DiskFormat)>,
    ) -> Result<Self, HostError> {
        let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(path);
        let file = file.map_err(HostError::disk(path))?;
        let formatted = match format {
            DiskFormat::Raw => file.set_len(size),
            DiskFormat::Qcow2 => qcow2::create(&file, size, backing),
        };
        formatted
            .and_then(|()| file.sync_data())
            .map_err(HostError::disk(path))
            .and_then(|()| Self::open(path, Some(format), false, Duration::ZERO))
            .and_then(|disk| disk.lock().map(|()| disk))
            .inspect_err(|_| _ = fs::remove_file(path))
    }

    fn new(
        storage: Box<dyn Storage>,
        path: &Path,
        format: DiskFormat,
        is_probed: bool,
        read_only: bool,
    ) -> Self {
        Self {
            write_lock: storage.defers_write_errors().then(Mutex::default),
            storage,
            path: path.to_owned(),
            format,
            is_probed_raw: is_probed && format == DiskFormat::Raw,
            read_only,
            is_locked: false.into(),
            is_marked: false.into(),
            is_cache_stale: false.into(),
            write_count: 0.into(),
            last_acknowledged: 0.into(),
            last_flushed: 0.into(),
            flush_lock: Mutex::default(),
            flush_error_pending: false.into(),
            tracker: Mutex::default(),
        }
    }

    /// Makes the disk bypass the host's page cache, as with QEMU's `cache=none`. Data still passes
    /// through buffers of the VMM's own, so the kernel never pins guest RAM.
    pub fn with_direct_io(mut self) -> Result<Self, HostError> {
        self.storage.bypass_cache().map_err(HostError::disk(&self.path))?;
        Ok(self)
    }

    /// Returns a read-only disk with these `contents`, which are whole sectors. `name` stands
    /// for its path in messages.
    pub fn in_memory(name: &str, contents: &[u8]) -> Result<Self, HostError> {
        let create = || {
            let mut file = File::from(memfd_create(name, MFdFlags::MFD_CLOEXEC)?);
            file.write_all(contents)?;
            ImageFile::new(file, true)
        };
        let file = create().map_err(HostError::disk(name.as_ref()))?;
        Ok(Self::new(Box::new(file), name.as_ref(), DiskFormat::Raw, false, true))
    }

    /// Returns the `size` bytes at `offset` of a disk that is locked, and has that many.
    pub fn read_to_vec(&self, offset: u64, size: usize) -> Result<Vec<u8>, HostError> {
        let mut bytes = vec![0; size];
        self.read(offset, &mut bytes).map(|()| bytes).map_err(HostError::disk(&self.path))
    }

    /// Returns the disk's format, whether that was given or probed.
    pub fn format(&self) -> DiskFormat {
        self.format
    }

    /// Returns the disk's size in bytes, which is a whole number of sectors.
    pub fn size(&self) -> u64 {
        self.storage.size()
    }

    /// Returns the number of backing files below the image.
    pub fn backing_depth(&self) -> usize {
        self.storage.backing_depth()
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn is_read_only(&self) -> bool {
        self.read_only
    }

    /// Locks out other writers, and other readers too unless the disk is read-only. For an NBD
    /// export, only other writers on this host are locked out.
    ///
    /// Fails with [`HostError::Locked`] if another user conflicts. Returns at once if this process
    /// holds the lock already.
    pub fn lock(&self) -> Result<(), HostError> {
        if self.is_locked.load(Ordering::SeqCst) {
            return Ok(());
        }
        if self.is_cache_stale.swap(false, Ordering::SeqCst) {
            self.storage.invalidate_cache();
        }
        self.storage.lock().map_err(|cause| match cause.kind() {
            io::ErrorKind::WouldBlock => HostError::Locked(self.path.clone()),
            _ => HostError::disk(&self.path)(cause),
        })?;
        self.is_locked.store(true, Ordering::SeqCst);
        Ok(())
    }

    /// Shows other processes that this one uses the disk for `owner`, until it is unlocked. That is
    /// possible for a file or a block device.
    pub fn mark_owner(&self, owner: u32) {
        if let Some(file) = self.storage.file()
            && !self.is_marked.swap(true, Ordering::SeqCst)
        {
            file.mark_owner(owner);
        }
    }

    /// Returns the inode number of the disk's file, if it has one.
    pub fn inode(&self) -> Option<u64> {
        self.storage.file().map(|file| file.inode)
    }

    /// Returns whether another process has called [`Self::mark_owner`] with `owner`.
    pub fn is_marked_by(&self, owner: u32) -> bool {
        self.storage.file().is_some_and(|file| file.is_marked_by(owner))
    }

    /// Releases the lock, so that another process can take it.
    pub fn unlock(&self) {
        self.is_locked.store(false, Ordering::SeqCst);
        self.is_marked.store(false, Ordering::SeqCst);
        self.storage.unlock();
    }

    /// Writes out the metadata that only this process holds, before it exits. Later requests may
    /// fail.
    pub fn close(&self) {
        self.is_locked.store(false, Ordering::SeqCst);
        self.storage.close();
    }

    /// Flushes the disk on the VMM's behalf, so that other hosts that share it see all writes.
    ///
    /// If this flush finds that writes were lost, it fails, and so does the guest's next flush. A
    /// loss that was found earlier does not fail it.
    pub fn sync(&self) -> Result<(), HostError> {
        let _flush_guard = self.flush_lock.lock();
        let result = self.flush_up_to(self.write_count.load(Ordering::SeqCst));
        if let Err(error) = &result
            && !is_transient(error)
        {
            self.record_loss(error);
        }
        result.map_err(HostError::disk(&self.path))
    }

    /// Returns whether the guest's next flush will fail, because writes may have been lost.
    pub(crate) fn has_pending_flush_error(&self) -> bool {
        self.flush_error_pending.load(Ordering::SeqCst)
    }

    /// Makes the guest's next flush fail if `is_pending`. This carries an error over from the disk
    /// that the guest had before a migration or a replacement.
    pub(crate) fn inherit_flush_error(&self, is_pending: bool) {
        self.flush_error_pending.fetch_or(is_pending, Ordering::SeqCst);
    }

    /// Drops the host's cached pages of a disk that another host is still writing to. Most go now,
    /// and those that are cached meanwhile go at the next [`Self::lock`].
    pub fn invalidate_cache(&self) {
        self.is_cache_stale.store(true, Ordering::SeqCst);
        self.storage.invalidate_cache();
    }

    pub(crate) fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        // A read of qcow2 may write a table back, and so find no space.
        self.storage.read(offset, buffer).inspect_err(|error| {
            if is_transient(error) {
                self.check_deferred_error(error);
            }
        })
    }

    /// Makes the guest's next flush fail, and logs `cause` unless an error was pending already.
    fn record_loss(&self, cause: &io::Error) {
        if !self.flush_error_pending.swap(true, Ordering::SeqCst) {
            log::warn!("unflushed writes to {:?} may have been lost: {cause}", self.path);
        }
    }

    /// Records a loss if `error` may be the deferred error of an earlier write, which a retry of
    /// the current request would not repeat.
    fn check_deferred_error(&self, error: &io::Error) {
        if self.write_lock.is_some()
            && self.last_acknowledged.load(Ordering::SeqCst)
                > self.last_flushed.load(Ordering::SeqCst)
        {
            self.record_loss(error);
        }
    }

    /// Runs `operation`, which modifies `bytes` of the storage, and counts it as a write. Fails if
    /// the disk is read-only.
    fn modify(
        &self,
        bytes: &Range<u64>,
        operation: impl FnOnce(&dyn Storage) -> io::Result<()>,
    ) -> io::Result<()> {
        if self.read_only {
            return Err(io::ErrorKind::ReadOnlyFilesystem.into());
        }
        self.before_change(bytes);
        let _write_guard = self.write_lock.as_ref().map(Mutex::lock);
        let result = operation(&*self.storage);
        let number = self.write_count.fetch_add(1, Ordering::SeqCst) + 1;
        match &result {
            Ok(()) => _ = self.last_acknowledged.fetch_max(number, Ordering::SeqCst),
            Err(error) => self.check_deferred_error(error),
        }
        result
    }

    pub(crate) fn write(&self, offset: u64, buffer: &[u8]) -> io::Result<()> {
        if self.is_probed_raw && offset == 0 && buffer.starts_with(&qcow2::MAGIC) {
            return Err(io::Error::new(
                io::ErrorKind::PermissionDenied,
                "the disk would look like a qcow2 image; to allow that, name its format as raw",
            ));
        }
        self.modify(&(offset..offset + buffer.len() as u64), |storage| {
            storage.write(offset, buffer)
        })
    }

    /// Zeroes `bytes`, with plain writes if the storage has no faster way. With `unmap`, they may
    /// be deallocated.
    pub(crate) fn write_zeroes(&self, bytes: Range<u64>, unmap: bool) -> io::Result<()> {
        self.modify(&bytes, |storage| match storage.write_zeroes(bytes.clone(), unmap) {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                bytes.clone().step_by(ZEROS.len()).try_for_each(|offset| {
                    let left = usize::try_from(bytes.end - offset).unwrap_or(usize::MAX);
                    storage.write(offset, &ZEROS[..left.min(ZEROS.len())])
                })
            }
            result => result,
        })
    }

    /// Deallocates `bytes`, or does nothing if the storage cannot.
    pub(crate) fn discard(&self, bytes: Range<u64>) -> io::Result<()> {
        self.modify(&bytes, |storage| match storage.discard(bytes.clone()) {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => Ok(()),
            result => result,
        })
    }

    /// Carries out the guest's flush. It fails once if writes may have been lost since the last
    /// flush.
    pub(crate) fn flush(&self) -> io::Result<()> {
        // Counted first: a write that races this flush is left for the next.
        let write_count = self.write_count.load(Ordering::SeqCst);
        let _flush_guard = self.flush_lock.lock();
        self.take_flush_error()?;
        self.flush_up_to(write_count)?;
        self.take_flush_error()
    }

    /// Returns the pending flush error, if there is one, and clears it.
    fn take_flush_error(&self) -> io::Result<()> {
        if self.flush_error_pending.swap(false, Ordering::SeqCst) {
            return Err(io::Error::other("writes may have been lost since the last flush"));
        }
        Ok(())
    }

    /// Makes the writes up to number `write_count` durable. The caller holds `flush_lock`.
    fn flush_up_to(&self, write_count: u64) -> io::Result<()> {
        if write_count <= self.last_flushed.load(Ordering::SeqCst) {
            return Ok(());
        }
        let result = self.storage.flush();
        // A write that is under way may have taken the error that this flush would have met.
        let _write_guard = self.write_lock.as_ref().map(Mutex::lock);
        match &result {
            Ok(()) => self.last_flushed.store(write_count, Ordering::SeqCst),
            Err(error) if is_transient(error) => self.check_deferred_error(error),
            Err(_) => {}
        }
        result
    }
}
