//! Moves a root process into a private mount namespace and a minimal chroot, and drops to an
//! unprivileged user, much as Firecracker's jailer does.
//!
//! The user needs no rights on the host, not even an entry in `/etc/passwd`. It gets its own device
//! nodes, and the files of its VM are opened beforehand, so no file of the host changes its owner.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, chown, chroot, symlink};
use std::path::{self, Path, PathBuf};
use std::{env, io, ptr};

use libc::{MS_BIND, MS_NOEXEC, MS_NOSUID, MS_REC, MS_SLAVE, c_int, c_ulong};

use crate::filesystem::{CONFIG_FILES, DEVICES, SYSTEM_FOLDERS};
use crate::{AllowedPaths, Error, preopened};

/// The mount point at which the new root is assembled. Every host has this folder, and the jail
/// needs nothing from it.
const NEW_ROOT: &str = "/proc";

fn check_errno(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

fn mount(
    source: &Path,
    target: &Path,
    fs_type: &str,
    flags: c_ulong,
    data: &str,
) -> io::Result<()> {
    let (source, target) = (c_path(source)?, c_path(target)?);
    let (fs_type, data) = (CString::new(fs_type)?, CString::new(data)?);
    // SAFETY: `mount` only reads these four strings, which outlive the call.
    check_errno(unsafe {
        libc::mount(source.as_ptr(), target.as_ptr(), fs_type.as_ptr(), flags, data.as_ptr().cast())
    })
}

/// Returns where the absolute `path` is in the new root, and creates its parent folders there.
fn prepare_jail_path(path: &Path) -> io::Result<PathBuf> {
    let jail_path = Path::new(NEW_ROOT).join(path.strip_prefix("/").map_err(io::Error::other)?);
    if let Some(parent) = jail_path.parent() {
        fs::create_dir_all(parent)?;
    }
    Ok(jail_path)
}

/// Bind-mounts a file or a folder of the host into the new root, if the host has it.
fn bind_into_jail(path: &Path) -> io::Result<()> {
    let Ok(target) = path.canonicalize() else { return Ok(()) };
    let jail_path = prepare_jail_path(path)?;
    // A link into a shared folder follows its target when that is replaced, as `resolv.conf` is.
    if path.is_symlink() && SYSTEM_FOLDERS.iter().any(|folder| target.starts_with(folder)) {
        return symlink(target, jail_path);
    }
    if target.is_dir() {
        fs::create_dir_all(&jail_path)?;
    } else {
        File::create(&jail_path)?;
    }
    mount(&target, &jail_path, "", MS_BIND | MS_REC, "")
}

/// Creates a node in the new root, owned by `user`, for the device at `path` or for each device in
/// that folder. Does nothing if the host lacks `path`.
fn copy_device(path: &Path, user: u32) -> io::Result<()> {
    let Ok(device) = path.metadata() else { return Ok(()) };
    if device.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| copy_device(&entry?.path(), user));
    }
    let jail_path = prepare_jail_path(path)?;
    let (name, mode) = (c_path(&jail_path)?, device.mode() & libc::S_IFMT | 0o600);
    // SAFETY: `mknod` only reads `name`, which outlives the call.
    check_errno(unsafe { libc::mknod(name.as_ptr(), mode, device.rdev()) })?;
    chown(jail_path, Some(user), Some(user))
}

/// Assembles the new root on a tmpfs in a new mount namespace, and enters it.
fn change_root(user: u32, folders: &[PathBuf]) -> io::Result<()> {
    let (root, none) = (Path::new(NEW_ROOT), Path::new("none"));
    // SAFETY: both calls take integers, and touch no memory.
    check_errno(unsafe {
        libc::umask(0o022);
        libc::unshare(libc::CLONE_NEWNS)
    })?;
    // The host's unmounts still arrive here, and nothing that is mounted here reaches the host.
    mount(none, Path::new("/"), "", MS_SLAVE | MS_REC, "")?;
    mount(none, root, "tmpfs", MS_NOSUID | MS_NOEXEC, "mode=755,size=1m")?;
    let shared =
        SYSTEM_FOLDERS.iter().chain(CONFIG_FILES).map(Path::new).filter(|path| *path != root);
    shared.chain(folders.iter().map(PathBuf::as_path)).try_for_each(bind_into_jail)?;
    DEVICES.iter().try_for_each(|device| copy_device(Path::new(device), user))?;
    let procfs = prepare_jail_path(Path::new("/proc"))?;
    fs::create_dir(&procfs)?;
    mount(none, &procfs, "proc", MS_NOSUID | MS_NOEXEC, "hidepid=invisible")?;
    chroot(root).and_then(|()| env::set_current_dir("/"))
}

/// Sets all user and group ids to `user`, and drops the supplementary groups.
fn change_user(user: u32) -> io::Result<()> {
    // SAFETY: an empty list is not read, and the other calls take integers.
    unsafe {
        check_errno(libc::setgroups(0, ptr::null()))?;
        check_errno(libc::setresgid(user, user, user))?;
        // Linux takes all capabilities away with the last id of root.
        check_errno(libc::setresuid(user, user, user))?;
        // Otherwise `/proc/self/pagemap` would stay root's.
        check_errno(libc::prctl(libc::PR_SET_DUMPABLE, c_ulong::from(true)))
    }
}

/// Makes this process run as `user`, and as the group of the same number, in a root folder of its
/// own.
///
/// The new root has the system files that [`crate::restrict_files`] allows every VMM, `folder`, and
/// the writable folders in `allowed`, as far as the user has rights to them. Only [`crate::open`] finds
/// the files in `allowed`. Call this as root, before any thread is started.
pub fn jail(user: u32, allowed: &AllowedPaths, folder: Option<&Path>) -> Result<(), Error> {
    let (folders, files): (Vec<_>, Vec<_>) =
        allowed.writable.iter().map(PathBuf::as_path).partition(|path| path.is_dir());
    allowed.readable.iter().try_for_each(|path| preopened::preopen(path, false))?;
    files.iter().try_for_each(|path| preopened::preopen(path, true))?;
    let enter = || {
        let folders = folders.into_iter().chain(folder).map(path::absolute);
        change_root(user, &folders.collect::<io::Result<Vec<_>>>()?)
            .and_then(|()| change_user(user))
    };
    enter().map_err(|cause| Error::Jail { user, cause })
}
