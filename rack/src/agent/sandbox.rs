//! Chooses what a VMM is confined to: an unprivileged user, and the files of its own VM.

use std::fs;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use net::Endpoint;

use super::AgentSettings;
use crate::VmSpec;
use crate::messages::DesiredVmm;
use crate::spec::SHARED_FOLDER;

/// The range of user ids for VMs. systemd's `docs/UIDS-GIDS.md` leaves it unused, above the range
/// for containers.
const UID_RANGE: Range<u32> = 0x7000_0000..0x7800_0000;

/// Returns whether this process is root, in a user namespace that maps all of [`UID_RANGE`].
pub(super) fn can_switch_users() -> bool {
    let covers = |line: &str| {
        let numbers = Vec::from_iter(line.split_whitespace().flat_map(str::parse::<u64>));
        matches!(numbers[..], [first, _, count] if first <= UID_RANGE.start.into() && first + count >= UID_RANGE.end.into())
    };
    // A kernel without user namespaces has no such file.
    fs::metadata("/proc/self").is_ok_and(|own| own.uid() == 0)
        && fs::read_to_string("/proc/self/uid_map").map_or(true, |map| map.lines().any(covers))
}

/// A path that a confined process may use, and whether only for reading.
pub(super) type Allowed = (PathBuf, bool);

/// Returns the user id that goes with a `number` of the rack's, or `None` if all share the agent's user.
pub(super) fn user_for(number: u64, settings: &AgentSettings) -> Option<u32> {
    let offset =
        u32::try_from(number % u64::from(UID_RANGE.end - UID_RANGE.start)).expect("it is smaller");
    (!settings.shares_user).then_some(UID_RANGE.start + offset)
}

/// Returns the user id of a VM, which is the same on all hosts. It derives from the VM's family, or if the
/// VM has none yet from the number of its run.
pub(super) fn user(desired: &DesiredVmm, settings: &AgentSettings) -> Option<u32> {
    let of_run = || desired.holder.rsplit('.').next()?.parse().ok();
    user_for(
        desired.home.as_ref().map(|home| home.family).or_else(of_run).unwrap_or_default(),
        settings,
    )
}

/// Adds the options that confine `command` to `user` and `paths`, as far as this host can.
pub(super) fn confine(command: &mut Command, user: Option<u32>, paths: Vec<Allowed>) {
    command.env_remove("BRICKVM_TOKEN");
    command.args(user.iter().flat_map(|user| ["--user".into(), user.to_string()]));
    if user.is_some() || confine::has_landlock() {
        for (path, is_read_only) in paths {
            command.arg(if is_read_only { "--allow-read" } else { "--allow" }).arg(path);
        }
    }
}

/// Fails unless `backing` is under the folder of the VM's project or the shared one.
///
/// A VMM can rewrite the header of its disk to name any file, so this holds wherever the disk is and
/// whoever has chosen it. No other folder is safe, because it may be a project's or hold another tenant's disk.
fn check_backing(backing: &Path, spec: &VmSpec, images: &Path) -> io::Result<()> {
    let allowed = [images.join(&*spec.project()), images.join(SHARED_FOLDER)];
    let leads_into = |path: &Path, folder: &Path| {
        path.canonicalize().is_ok_and(|real_path| {
            folder.canonicalize().is_ok_and(|top| real_path.starts_with(top))
        })
    };
    // A link in `/proc` can lead to one file now, and to another when the VMM opens it.
    let is_stable = !backing.ancestors().any(|part| leads_into(part, Path::new("/proc")));
    if is_stable && allowed.iter().any(|folder| leads_into(backing, folder)) {
        return Ok(());
    }
    // One message for all causes, so that it tells a tenant nothing of others' files.
    Err(io::Error::other(format!(
        "the backing file {backing:?} is missing, or not under {allowed:?}"
    )))
}

/// Fails if the VM needs a Unix socket of the host, which a VMM with a user of its own cannot reach.
pub(super) fn check_sockets(desired: &DesiredVmm) -> io::Result<()> {
    let bricks = desired.bricks.iter().flatten().filter(|url| matches!(url, Endpoint::Unix(_)));
    let disks = desired.spec.disks.iter().map(|disk| disk.path.display().to_string());
    let exports = disks.filter(|url| url.to_ascii_lowercase().starts_with("nbd+unix:"));
    match bricks.map(Endpoint::to_string).chain(exports).next() {
        Some(url) => Err(io::Error::other(format!(
            "a VM's user cannot reach {url}; serve it over TCP, or give the agent --shared-user"
        ))),
        None => Ok(()),
    }
}

/// Returns the files that a VM needs outside its own folder. Fails if a disk has a backing file that
/// the VM may not use.
pub(super) fn files(spec: &VmSpec, settings: &AgentSettings) -> io::Result<Vec<Allowed>> {
    let boot = spec.kernel.iter().chain(&spec.initrd);
    let mut files = Vec::from_iter(boot.map(|path| (settings.resolve_path(path), true)));
    if spec.kernel.is_none() {
        let code = spec.firmware.unwrap_or_default().code().map_err(io::Error::other)?;
        files.push((code.into(), true));
    }
    for disk in &spec.disks {
        let Some(path) = disk.named().filter(|path| !disk_path::is_url(path)) else { continue };
        let path = settings.resolve_path(path);
        for backing in disk_path::backing_files(&path, disk.format) {
            check_backing(&backing, spec, &settings.images)?;
            files.push((backing, true));
        }
        files.push((path, !disk.writes_to_path()));
    }
    // A missing file is left for the VMM to report, because its error says more.
    files.retain(|(path, _)| path.exists() && !path.is_dir());
    Ok(files)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Returns the header of a version 2 qcow2 image whose backing file is the raw file `backing`.
    fn overlay(backing: &str) -> Vec<u8> {
        let mut header = vec![0; 128];
        header[..8].copy_from_slice(b"QFI\xfb\0\0\0\x02");
        header[8..16].copy_from_slice(&128_u64.to_be_bytes());
        header[16..20].copy_from_slice(&u32::try_from(backing.len()).unwrap().to_be_bytes());
        header[72..83].copy_from_slice(b"\xe2\x79\x2a\xca\0\0\0\x03raw");
        [&header, backing.as_bytes()].concat()
    }

    #[test]
    fn a_disk_in_any_folder_is_backed_only_by_its_project_s_files_and_shared_ones() {
        let folder = tempfile::tempdir().unwrap();
        let settings = AgentSettings::new(folder.path().into(), PathBuf::new(), 0);
        let images = &settings.images;
        let folders = ["red", "shared", "blue", "other", "."];
        for name in folders {
            fs::create_dir_all(images.join(name)).unwrap();
            fs::write(images.join(name).join("base"), "").unwrap();
        }
        for disk in folders.iter().rev().map(|name| format!("{name}/disk.qcow2")) {
            let spec = json!({ "name": "a", "project": "red", "kernel": "k", "guaranteed_mib": 8, "disks": [{ "path": disk }] });
            let spec = serde_json::from_value(spec).unwrap();
            let accepts = |backing: String| {
                fs::write(images.join(&disk), overlay(&backing)).unwrap();
                files(&spec, &settings).is_ok()
            };
            let accepted = folders.map(|name| accepts(format!("{}/{name}/base", images.display())));
            assert_eq!(accepted, [true, true, false, false, false], "{disk}");
            assert!(!accepts(format!("/proc/self/root{}/red/base", images.display())));
        }
    }
}
