//! The interface that each disk format and protocol implements, and the meaning of its errors.

use std::io;
use std::ops::Range;

use super::image_file::ImageFile;

/// The unit in which a guest addresses a disk.
pub(crate) const SECTOR_SIZE: u64 = 512;

/// The driver behind a disk. Any number of threads may use it at once, between `lock` and `unlock`.
pub(super) trait Storage: Send + Sync {
    /// Returns the size that the guest sees, in bytes.
    fn size(&self) -> u64;

    /// Returns the number of backing files.
    fn backing_depth(&self) -> usize {
        0
    }

    /// Returns whether a failed write-back may be reported to a later write, and then not to the next
    /// flush. Linux's NFS client does that with `ENOSPC`, `EDQUOT` and `EFBIG`.
    fn defers_write_errors(&self) -> bool {
        false
    }

    /// Returns the file that is written to, if the storage has one.
    fn file(&self) -> Option<&ImageFile> {
        None
    }

    /// Returns an offset from `offset` on, before which there are only zeros from `offset` on.
    fn next_data(&self, offset: u64) -> u64 {
        offset
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;

    fn write(&self, offset: u64, buffer: &[u8]) -> io::Result<()>;

    /// Makes `bytes` read as zeros, and with `unmap` may deallocate them. Fails with `Unsupported` if
    /// there is no faster way than writing zeros.
    fn write_zeroes(&self, bytes: Range<u64>, unmap: bool) -> io::Result<()>;

    /// Deallocates as much of `bytes` as is cheap. Their contents are undefined afterwards.
    fn discard(&self, bytes: Range<u64>) -> io::Result<()>;

    /// Makes all completed writes durable, and visible to other hosts.
    fn flush(&self) -> io::Result<()>;

    /// Locks out conflicting users. Fails with `WouldBlock` if there is one already.
    fn lock(&self) -> io::Result<()> {
        Ok(())
    }

    fn unlock(&self) {}

    /// Writes out the metadata that only this process holds. Later requests may fail.
    fn close(&self) {}

    /// Makes all later I/O bypass the host's page cache. Called before the first `lock`.
    fn bypass_cache(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// Drops the storage's pages from the host's page cache.
    fn invalidate_cache(&self) {}
}

/// Returns whether a request that failed with `error` should be retried, because it will succeed once
/// the host has space again or the server is back.
pub(crate) fn is_transient(error: &io::Error) -> bool {
    use io::ErrorKind::{HostUnreachable, QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded | HostUnreachable)
}

/// Wraps the error of a failed `fsync` so that it is never [transient](is_transient). Linux has dropped
/// the pages that it could not write, so a retry would succeed although they are lost.
pub(super) fn lost_writes(cause: io::Error) -> io::Error {
    io::Error::other(format!("writes may have been lost: {cause}"))
}
