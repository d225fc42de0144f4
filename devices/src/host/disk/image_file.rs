//! A raw image file or block device, locked in the same way as QEMU locks it
//! (`block/file-posix.c`).
//!
//! A process announces each permission that it uses with a shared OFD lock on byte 100 plus the
//! permission's number, and each that it denies to others with one on byte 200 plus that number.
//! Then it checks that no other process holds a conflicting lock.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::Path;

use imago::StorageExt;
use nix::errno::Errno;
use nix::fcntl::{
    FallocateFlags, FcntlArg, OFlag, PosixFadviseAdvice, fallocate, fcntl, posix_fadvise,
};
use nix::sys::statfs::{NFS_SUPER_MAGIC, fstatfs};
use nix::unistd::{Whence, lseek};
use parking_lot::RwLock;

use super::storage::{SECTOR_SIZE, Storage, lost_writes};

const LOCK_USED_BASE: i64 = 100;
const LOCK_DENIED_BASE: i64 = 200;
/// brickvm's own addition: a lock on this byte plus a number says for whom the file is in use.
const LOCK_OWNER_BASE: i64 = 1 << 40;

// The bit numbers of QEMU's `BLK_PERM_CONSISTENT_READ`, `BLK_PERM_WRITE` and `BLK_PERM_RESIZE`.
const PERM_READ: i64 = 0;
const PERM_WRITE: i64 = 1;
const PERM_RESIZE: i64 = 3;

/// A raw disk, or one of the files of a qcow2 chain.
pub(super) struct ImageFile {
    pub(super) file: File,
    pub(super) inode: u64,
    /// The file's length when it was opened.
    length: u64,
    read_only: bool,
    is_on_nfs: bool,
    /// Whether the file has `O_DIRECT` while it is locked. It must not before, because `imago` then finds
    /// the alignment by rewriting the first blocks, which would undo a write of the lock's holder.
    bypasses_cache: bool,
    /// With `O_DIRECT`, the same file behind `imago`'s code that aligns requests and buffers.
    direct: RwLock<Option<imago::file::File>>,
}

/// Describes a lock of type `kind` on `l_len` bytes from `l_start`. A length of 0 has no end.
fn byte_lock(kind: i32, l_start: i64, l_len: i64) -> libc::flock {
    let l_type = kind.try_into().expect("the kinds are small numbers");
    libc::flock { l_type, l_whence: 0, l_start, l_len, l_pid: 0 }
}

impl ImageFile {
    pub(super) fn open(path: &Path, read_only: bool) -> io::Result<Self> {
        Self::new(confine::open(path, !read_only)?, read_only)
    }

    pub(super) fn new(mut file: File, read_only: bool) -> io::Result<Self> {
        let (kind, inode) = file.metadata().map(|found| (found.file_type(), found.ino()))?;
        if !kind.is_file() && !kind.is_block_device() {
            return Err(io::Error::other("it is neither a file nor a block device"));
        }
        let is_on_nfs = kind.is_file() && fstatfs(&file)?.filesystem_type() == NFS_SUPER_MAGIC;
        Ok(Self {
            length: file.seek(SeekFrom::End(0))?,
            file,
            inode,
            read_only,
            is_on_nfs,
            bypasses_cache: false,
            direct: None.into(),
        })
    }

    /// Takes this process's locks, and then checks for conflicting ones. After a failure, the
    /// caller must unlock.
    fn try_lock(&self) -> nix::Result<()> {
        let used =
            if self.read_only { &[PERM_READ][..] } else { &[PERM_READ, PERM_WRITE, PERM_RESIZE] };
        let lock_bytes = used
            .iter()
            .map(|permission| (LOCK_USED_BASE + permission, LOCK_DENIED_BASE + permission));
        let lock_bytes =
            lock_bytes
                .chain([PERM_WRITE, PERM_RESIZE].map(|permission| {
                    (LOCK_DENIED_BASE + permission, LOCK_USED_BASE + permission)
                }));
        for (ours, _) in lock_bytes.clone() {
            fcntl(&self.file, FcntlArg::F_OFD_SETLK(&byte_lock(libc::F_RDLCK, ours, 1)))?;
        }
        for (_, theirs) in lock_bytes {
            let mut found = byte_lock(libc::F_WRLCK, theirs, 1);
            fcntl(&self.file, FcntlArg::F_OFD_GETLK(&mut found))?;
            if i32::from(found.l_type) != libc::F_UNLCK {
                return Err(Errno::EAGAIN);
            }
        }
        Ok(())
    }

    /// Sets or clears `O_DIRECT`, and returns whether it was set.
    fn set_direct_flag(&self, is_set: bool) -> io::Result<bool> {
        let old = OFlag::from_bits_retain(fcntl(&self.file, FcntlArg::F_GETFL)?);
        let new = if is_set { old | OFlag::O_DIRECT } else { old - OFlag::O_DIRECT };
        fcntl(&self.file, FcntlArg::F_SETFL(new)).map_err(|_| {
            io::Error::other("its file system has no direct I/O, which cache=none needs")
        })?;
        Ok(old.contains(OFlag::O_DIRECT))
    }

    fn start_direct_io(&self) -> io::Result<()> {
        let mut direct = self.direct.write();
        if self.bypasses_cache && direct.is_none() {
            self.set_direct_flag(true)?;
            *direct = Some(self.file.try_clone()?.try_into()?);
        }
        Ok(())
    }

    pub(super) fn mark_owner(&self, owner: u32) {
        let lock = byte_lock(libc::F_RDLCK, LOCK_OWNER_BASE + i64::from(owner), 1);
        let _ = fcntl(&self.file, FcntlArg::F_OFD_SETLK(&lock));
    }

    pub(super) fn is_marked_by(&self, owner: u32) -> bool {
        let mut found = byte_lock(libc::F_WRLCK, LOCK_OWNER_BASE + i64::from(owner), 1);
        fcntl(&self.file, FcntlArg::F_OFD_GETLK(&mut found)).is_ok()
            && i32::from(found.l_type) != libc::F_UNLCK
    }

    /// Calls `fallocate` on `bytes` without changing the file's size. Fails with `Unsupported` if
    /// the file cannot do `mode` there.
    fn fallocate(&self, mode: FallocateFlags, bytes: Range<u64>) -> io::Result<()> {
        let [offset, size] = [bytes.start, bytes.end - bytes.start].map(u64::cast_signed);
        match fallocate(&self.file, mode | FallocateFlags::FALLOC_FL_KEEP_SIZE, offset, size) {
            // A block device takes only its own blocks, which may be larger than sectors.
            Err(Errno::EOPNOTSUPP | Errno::EINVAL) => Err(io::ErrorKind::Unsupported.into()),
            result => Ok(result?),
        }
    }
}

impl Storage for ImageFile {
    /// As in QEMU, a last sector that is incomplete is padded with zeros, and a write completes it.
    fn size(&self) -> u64 {
        self.length.next_multiple_of(SECTOR_SIZE)
    }

    fn defers_write_errors(&self) -> bool {
        self.is_on_nfs
    }

    fn file(&self) -> Option<&Self> {
        Some(self)
    }

    fn next_data(&self, offset: u64) -> u64 {
        match lseek(&self.file, offset.cast_signed(), Whence::SeekData) {
            Ok(found) => found.cast_unsigned(),
            Err(Errno::ENXIO) => self.size(),
            Err(_) => offset,
        }
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        if let Some(direct) = &*self.direct.read() {
            return direct.read(buffer, offset);
        }
        let stored = usize::try_from(self.length.saturating_sub(offset)).unwrap_or(usize::MAX);
        let (head, padding) = buffer.split_at_mut(stored.min(buffer.len()));
        self.file.read_exact_at(head, offset)?;
        if !padding.is_empty() {
            padding.fill(0);
            self.file.read_at(padding, offset + head.len() as u64)?;
        }
        Ok(())
    }

    fn write(&self, offset: u64, buffer: &[u8]) -> io::Result<()> {
        match &*self.direct.read() {
            Some(direct) => direct.write(buffer, offset),
            None => self.file.write_all_at(buffer, offset),
        }
    }

    fn write_zeroes(&self, bytes: Range<u64>, unmap: bool) -> io::Result<()> {
        if unmap {
            self.discard(bytes)
        } else {
            self.fallocate(FallocateFlags::FALLOC_FL_ZERO_RANGE, bytes)
        }
    }

    fn discard(&self, bytes: Range<u64>) -> io::Result<()> {
        self.fallocate(FallocateFlags::FALLOC_FL_PUNCH_HOLE, bytes)
    }

    fn flush(&self) -> io::Result<()> {
        self.file.sync_data().map_err(lost_writes)
    }

    fn lock(&self) -> io::Result<()> {
        let locked = self.try_lock().map_err(|errno| match errno {
            Errno::EACCES => io::ErrorKind::WouldBlock.into(),
            errno => errno.into(),
        });
        locked.and_then(|()| self.start_direct_io()).inspect_err(|_| self.unlock())
    }

    fn unlock(&self) {
        let mut direct = self.direct.write();
        if direct.take().is_some() {
            let _ = self.set_direct_flag(false);
        }
        let _ = fcntl(&self.file, FcntlArg::F_OFD_SETLK(&byte_lock(libc::F_UNLCK, 0, 0)));
    }

    /// Unlocks the file, whose descriptor may have duplicates that live on.
    fn close(&self) {
        self.unlock();
    }

    fn bypass_cache(&mut self) -> io::Result<()> {
        self.bypasses_cache = true;
        self.set_direct_flag(true).and_then(|was_set| self.set_direct_flag(was_set)).map(drop)
    }

    fn invalidate_cache(&self) {
        let _ = posix_fadvise(&self.file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn direct_io_writes_nothing_before_the_lock_is_held() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&[7; 8192], 0)
            .and_then(|()| file.set_modified(SystemTime::UNIX_EPOCH))
            .unwrap();
        let mut image = ImageFile::new(file, false).unwrap();
        image.bypass_cache().unwrap();
        assert_eq!(image.file.metadata().unwrap().mtime(), 0);

        let mut bytes = [0; 3];
        image
            .lock()
            .and_then(|()| image.write(513, &[1]))
            .and_then(|()| image.read(512, &mut bytes))
            .unwrap();
        assert!(bytes == [7, 1, 7] && image.set_direct_flag(true).unwrap());
    }
}
