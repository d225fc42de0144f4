//! Restricts a VMM's access to files with Landlock. The jail exposes the same system paths.

use std::path::PathBuf;

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetStatus, Scope, make_bitflags, path_beneath_rules,
};

use crate::{Error, preopened};

/// The Landlock ABI of Linux 6.12. An older kernel enforces as much of it as it supports.
const LANDLOCK_ABI: ABI = ABI::V6;

/// Folders that every VMM may read: to resolve names, load the RDMA verbs libraries, and tell
/// whether a peer is alive. They are whole folders because a rule for a file ends when the file is
/// replaced, as `resolv.conf` often is.
#[rustfmt::skip]
pub(crate) const SYSTEM_FOLDERS: &[&str] = &[
    "/proc", "/sys", "/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/libibverbs.d", "/run/systemd/resolve",
    "/run/NetworkManager", "/run/resolvconf",
];
/// The files in `/etc` that every VMM may read. The rest of `/etc` has secrets.
#[rustfmt::skip]
pub(crate) const CONFIG_FILES: &[&str] = &[
    "/etc/ld.so.cache", "/etc/hosts", "/etc/host.conf", "/etc/gai.conf", "/etc/nsswitch.conf", "/etc/resolv.conf",
];
/// The device nodes, and folders of them, that every VMM may read and write.
pub(crate) const DEVICES: &[&str] = &[
    "/dev/null",
    "/dev/kvm",
    "/dev/userfaultfd",
    "/dev/net/tun",
    "/dev/vhost-net",
    "/dev/infiniband",
];

/// The files and folders that a VMM may access. A folder includes all that is under it. If all
/// lists are empty, the VMM may access every path that its user can.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AllowedPaths {
    /// Paths that may be read.
    pub readable: Vec<PathBuf>,
    /// Paths that may be read and written.
    pub writable: Vec<PathBuf>,
    /// Folders in which sockets can be made, but no file read, written or removed.
    pub socket_folders: Vec<PathBuf>,
}

/// Whether this kernel supports Landlock, which [`restrict_files`] needs.
pub fn has_landlock() -> bool {
    let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    strict.handle_access(AccessFs::ReadFile).and_then(Ruleset::create).is_ok()
}

/// Restricts this thread, and all threads that it starts, to the `allowed` paths and the system
/// files that every VMM needs. Even there it can execute nothing, and create only regular files,
/// folders and sockets. It can make hard links only to files that it may write.
///
/// Fails if a readable or writable path does not exist, or if `allowed` names any path and the
/// kernel has no Landlock.
pub fn restrict_files(allowed: &AllowedPaths) -> Result<(), Error> {
    for path in allowed.readable.iter().chain(&allowed.writable) {
        path.metadata().map_err(|cause| Error::Path { path: path.clone(), cause })?;
    }
    // A rule ends when its file is replaced, and a guest that reboots needs its kernel all the same.
    for path in &allowed.readable {
        let _ = preopened::preopen(path, false);
    }
    // On 9p, as in the lab, a rule lasts only while its file is open.
    for path in &allowed.writable {
        let _ = preopened::preopen(path, true);
    }
    let read = make_bitflags!(AccessFs::{ReadFile | ReadDir});
    let write = read
        | make_bitflags!(AccessFs::{WriteFile | Truncate | MakeReg | MakeSock | RemoveFile | IoctlDev})
        | make_bitflags!(AccessFs::{MakeDir | RemoveDir | Refer});
    let sockets = make_bitflags!(AccessFs::{MakeSock});
    let allows_all_paths = *allowed == AllowedPaths::default();
    let (system, devices) = if allows_all_paths {
        (Vec::new(), &["/"][..])
    } else {
        ([SYSTEM_FOLDERS, CONFIG_FILES].concat(), DEVICES)
    };
    let status = Ruleset::default()
        .handle_access(AccessFs::from_all(LANDLOCK_ABI))?
        .scope(Scope::from_all(LANDLOCK_ABI))?
        .create()?
        .add_rules(path_beneath_rules(system, read))?
        .add_rules(path_beneath_rules(devices, write))?
        .add_rules(path_beneath_rules(&allowed.readable, read))?
        .add_rules(path_beneath_rules(&allowed.writable, write))?
        .add_rules(path_beneath_rules(&allowed.socket_folders, sockets))?
        .restrict_self()?;
    if !allows_all_paths && status.ruleset == RulesetStatus::NotEnforced {
        return Err(Error::NoLandlock);
    }
    Ok(())
}
