//! Atomic replacement of a file: the new one takes its name only once it is complete and durable.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{self, Path, PathBuf};

use nix::fcntl::FcntlArg::F_OFD_GETLK;
use nix::fcntl::{AT_FDCWD, AtFlags, fcntl};
use nix::unistd::linkat;

/// A file without a name can only be given one through this folder.
const PROC_SELF_FD: &str = "/proc/self/fd";

/// A file that is being written, and that only its owner can read.
///
/// It has no name (`O_TMPFILE`), so a process that is killed leaves nothing behind. Where that is not
/// possible, as on NFS, it has its staging name, and the next file for the same target replaces it.
pub(crate) struct PendingFile {
    pub(crate) file: File,
    /// The path that the file is to take, with no symbolic link in it.
    pub(crate) target: PathBuf,
    /// The temporary name from which the file is renamed to the target.
    staging: PathBuf,
    is_staged: bool,
}

/// Returns `path`, or fails if it is missing or is not a regular file.
pub(crate) fn require_regular_file(path: &Path) -> io::Result<&Path> {
    if fs::metadata(path)?.is_file() {
        Ok(path)
    } else {
        Err(io::Error::other("it is not a regular file"))
    }
}

/// Returns whether any process holds a lock on `path`, as brickvm and QEMU do on a disk in use.
fn is_locked(path: &Path) -> bool {
    let l_type = libc::F_WRLCK.try_into().expect("it is a small number");
    let mut lock = libc::flock { l_type, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    let was_asked = File::open(path).is_ok_and(|file| fcntl(&file, F_OFD_GETLK(&mut lock)).is_ok());
    was_asked && i32::from(lock.l_type) != libc::F_UNLCK
}

impl PendingFile {
    /// Creates an empty file that is to become `path`. Files that are pending for one path at the
    /// same time need different `serial` numbers.
    ///
    /// Fails if `path` is a disk that is in use, whose VM would go on writing to a deleted file.
    pub(crate) fn new(path: &Path, serial: u8) -> io::Result<Self> {
        let target = if path.exists() {
            require_regular_file(path)?.canonicalize()?
        } else {
            path::absolute(path)?
        };
        if is_locked(&target) {
            return Err(io::Error::other("it is locked, as a VM's disk is; name another file"));
        }
        let (Some(folder), Some(name)) = (target.parent(), target.file_name()) else {
            return Err(io::ErrorKind::InvalidFilename.into());
        };
        let folder = folder.canonicalize()?;
        // A digest stands for the name, which may be as long as a name can be.
        let digest = crc32fast::hash(name.as_encoded_bytes());
        let staging = folder.join(format!("brickvm-{digest:08x}-{serial}.partial"));
        if staging.symlink_metadata().is_ok() {
            fs::remove_file(&staging)?;
        }
        let mut options = File::options();
        options.read(true).write(true).mode(0o600);
        let unnamed = options.clone().custom_flags(libc::O_TMPFILE).open(&folder).ok();
        let unnamed = unnamed.filter(|_| Path::new(PROC_SELF_FD).exists());
        let is_staged = unnamed.is_none();
        let file = unnamed.map_or_else(|| options.create_new(true).open(&staging), Ok)?;
        Ok(Self { file, target: folder.join(name), staging, is_staged })
    }

    /// Makes the file durable, and puts it in the target's place in one step.
    pub(crate) fn publish(mut self) -> io::Result<()> {
        self.file.sync_all()?;
        if !self.is_staged {
            let source = Path::new(PROC_SELF_FD).join(self.file.as_raw_fd().to_string());
            linkat(AT_FDCWD, &source, AT_FDCWD, &self.staging, AtFlags::AT_SYMLINK_FOLLOW)?;
            self.is_staged = true;
        }
        fs::rename(&self.staging, &self.target)?;
        self.is_staged = false;
        self.target.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
    }
}

impl Drop for PendingFile {
    fn drop(&mut self) {
        if self.is_staged {
            let _ = fs::remove_file(&self.staging);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_killed_writer_has_staged_is_removed_by_the_next() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("n".repeat(255));
        let staging = PendingFile::new(&path, 0).unwrap().staging.clone();
        fs::write(staging, "left behind").unwrap();
        PendingFile::new(&path, 0).unwrap().publish().unwrap();
        let names = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
        assert_eq!(Vec::from_iter(names), [path]);
    }
}
