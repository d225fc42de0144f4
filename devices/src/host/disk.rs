//! A raw image or a block device.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, PosixFadviseAdvice, fcntl, posix_fadvise};

use super::HostError;

/// An open disk. It is not locked until [`Disk::lock`].
#[derive(Debug)]
pub struct Disk {
    file: File,
    path: PathBuf,
    size: u64,
    read_only: bool,
    /// Writes so far, and how many of them are durable.
    writes: AtomicU64,
    synced: AtomicU64,
}

impl Disk {
    /// Opens the disk at `path`.
    pub fn open(path: &Path, read_only: bool) -> Result<Self, HostError> {
        let open = || {
            // Opening a FIFO would wait for ever without the flag, which disks ignore.
            let mut file = File::options()
                .read(true)
                .write(!read_only)
                .custom_flags(libc::O_NONBLOCK)
                .open(path)?;
            let kind = file.metadata()?.file_type();
            if !kind.is_file() && !kind.is_block_device() {
                return Err(io::Error::other("it is another kind of file"));
            }
            let size = file.seek(SeekFrom::End(0))?;
            Ok(Self {
                file,
                path: path.to_owned(),
                size,
                read_only,
                writes: 0.into(),
                synced: 0.into(),
            })
        };
        open().map_err(|cause| HostError::Disk { path: path.to_owned(), cause })
    }

    /// Its size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub(crate) fn is_read_only(&self) -> bool {
        self.read_only
    }

    /// The kind of lock that QEMU takes too, so that each keeps the other out.
    fn set_lock(&self, kind: i32) -> nix::Result<i32> {
        let l_type = kind.try_into().expect("the kinds are small numbers");
        let whole = libc::flock { l_type, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
        fcntl(&self.file, FcntlArg::F_OFD_SETLK(&whole))
    }

    /// Keeps out other writers, and unless it is read-only, other readers.
    pub fn lock(&self) -> Result<(), HostError> {
        match self.set_lock(if self.read_only { libc::F_RDLCK } else { libc::F_WRLCK }) {
            Ok(_) => Ok(()),
            Err(Errno::EAGAIN | Errno::EACCES) => Err(HostError::Locked(self.path.clone())),
            Err(errno) => Err(self.error(errno.into())),
        }
    }

    /// Lets another process lock it.
    pub fn unlock(&self) {
        let _ = self.set_lock(libc::F_UNLCK);
    }

    /// Makes what has been written visible to other hosts that share the disk.
    pub fn publish(&self) -> Result<(), HostError> {
        self.sync().map_err(|cause| self.error(cause))
    }

    /// Forgets what this host has cached of the disk, which another host may have changed.
    pub fn forget_cached(&self) {
        let _ = posix_fadvise(&self.file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
    }

    fn error(&self, cause: io::Error) -> HostError {
        HostError::Disk { path: self.path.clone(), cause }
    }

    pub(crate) fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }

    pub(crate) fn write(&self, offset: u64, buffer: &[u8]) -> io::Result<()> {
        let result = self.file.write_all_at(buffer, offset);
        self.writes.fetch_add(1, Ordering::SeqCst);
        result
    }

    pub(crate) fn sync(&self) -> io::Result<()> {
        // Counted first: a write that races the call is left for the next.
        let writes = self.writes.load(Ordering::SeqCst);
        if writes > self.synced.load(Ordering::SeqCst) {
            self.file.sync_data()?;
            self.synced.fetch_max(writes, Ordering::SeqCst);
        }
        Ok(())
    }
}
