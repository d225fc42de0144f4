//! Works out which files a VMM needs. A VMM with no REST or QMP socket can never be asked to open
//! others, so Landlock confines it to these by default.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{self, Path};

use api::qemu::Chardev;
use confine::AllowedPaths;
use disk_path::DiskFormat;
use serde_json::Value;
use vmm::VmConfig;

/// A bound on how much is read, in bytes. It exceeds the size of any configuration file that is
/// accepted.
const MAX_CONFIG_FILE: u64 = 2 << 20;

/// The paths that a VMM must be able to read, write, or bind sockets in.
#[derive(Default)]
pub(crate) struct FileAllowlist(AllowedPaths);

impl FileAllowlist {
    /// Lists the kernel or the firmware, the disks, the shared memory and the vsock of `config`.
    pub(crate) fn from_config(config: &VmConfig) -> Self {
        let mut files = Self::default();
        files.0.readable.extend(config.boot_files().cloned());
        if let Some(firmware) = &config.firmware {
            let paths = if firmware.variables_read_only {
                &mut files.0.readable
            } else {
                &mut files.0.writable
            };
            paths.extend(firmware.variables.clone());
        }
        for drive in config.drives.iter().filter(|drive| !drive.vhost_user) {
            files.add_disk(&drive.path, drive.format, drive.read_only);
        }
        for memory in &config.shared_memory {
            match memory.size_mib {
                // QEMU's arguments may name a plain file, which is mapped, and is made if it is missing.
                Some(_) if !memory.read_only && vmm::SharedFile::read(&memory.path).is_err() => {
                    let _ =
                        File::options().write(true).create_new(true).mode(0o600).open(&memory.path);
                    files.0.writable.push(memory.path.clone());
                }
                _ => files.0.readable.push(memory.path.clone()),
            }
        }
        if let Some(vsock) = &config.vsock {
            files.add_vsock(&vsock.path);
        }
        files
    }

    /// Lists the files that a `--config-file` names, and that file itself. Returns `None` if it
    /// cannot be parsed, or is not a regular file: reading a pipe here would consume it.
    pub(crate) fn from_config_file(path: &Path) -> Option<Self> {
        path.metadata().ok().filter(|file| file.is_file() && file.len() <= MAX_CONFIG_FILE)?;
        let config: Value = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
        let path_at = |part: &str, field: &str| config[part][field].as_str().map(Path::new);
        let mut files = Self::default();
        let boot = ["kernel_image_path", "initrd_path", "firmware_path"]
            .map(|field| path_at("boot-source", field));
        files.0.readable.extend(boot.into_iter().flatten().chain([path]).map(Path::to_owned));
        files.0.writable.extend(path_at("boot-source", "nvram_path").map(Path::to_owned));
        for drive in config["drives"].as_array().into_iter().flatten() {
            let Some(path) = drive["path_on_host"].as_str() else { continue };
            let format = serde_json::from_value(drive["format"].clone()).ok();
            files.add_disk(Path::new(path), format, drive["is_read_only"] == true);
        }
        let shared = config["shared-memory"].as_array().into_iter().flatten();
        files.0.readable.extend(shared.filter_map(|memory| Some(memory["path"].as_str()?.into())));
        let outputs = [
            path_at("logger", "log_path"),
            path_at("metrics", "metrics_path"),
            path_at("serial-config", "serial_out_path"),
        ];
        for path in outputs.into_iter().flatten() {
            files.add_output(path);
        }
        if let Some(path) = path_at("vsock", "uds_path") {
            files.add_vsock(path);
        }
        Some(files)
    }

    /// Adds a disk image, and its backing files for reading.
    fn add_disk(&mut self, path: &Path, format: Option<DiskFormat>, read_only: bool) {
        self.0.readable.extend(disk_path::backing_files(path, format));
        let paths = if read_only { &mut self.0.readable } else { &mut self.0.writable };
        paths.push(path.to_owned());
    }

    /// Adds a file that the VMM writes. It is made now, so that its folder can stay out of reach.
    pub(crate) fn add_output(&mut self, path: &Path) {
        let _ = File::create_new(path);
        self.0.writable.push(path.to_owned());
    }

    /// Adds the folder of a vsock's socket. A stale socket is removed now, because the confined VMM
    /// can only make one.
    fn add_vsock(&mut self, path: &Path) {
        vmm::VsockListener::remove_stale(path);
        let folder = path::absolute(path).ok().and_then(|path| Some(path.parent()?.to_owned()));
        self.0.socket_folders.extend(folder);
    }

    /// Adds the console's output file, if it has one.
    pub(crate) fn add_console(&mut self, console: &Chardev) {
        if let Chardev::File { path, .. } = console
            && !path.starts_with("/dev/fdset")
        {
            self.add_output(path);
        }
    }

    /// Returns the paths for Landlock. Missing files are left out, because the VMM reports them
    /// better. So are paths such as `/dev/stdout` that lead to a pipe, which Landlock neither
    /// accepts nor restricts.
    pub(crate) fn into_reach(mut self) -> AllowedPaths {
        for paths in [&mut self.0.readable, &mut self.0.writable, &mut self.0.socket_folders] {
            paths.retain(|path| path.canonicalize().is_ok());
        }
        self.0
    }
}
