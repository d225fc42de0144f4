//! Starts a VM in an idle VMM, from its [`Origin`]: a boot, a checkpoint, a backup or its protection.
//!
//! The agent prepares the VM's files, and then starts the VMM confined to them. A VM that is loaded stays
//! paused until its start is finished.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::PathBuf;
use std::process::Stdio;

use disk_path::DiskFormat;
use net::Endpoint;
use rest::Client;
use serde_json::{Value, json};

use super::home::{HomeFolder, at};
use super::instance::Instance;
use super::jobs::{JobSandbox, SandboxedJob, open_backup};
use super::reconciler::Result;
use super::sandbox::{self, Allowed};
use super::{AgentSettings, attachments, tap};
use crate::messages::{DesiredVmm, Origin, Source, Task, Template};
use crate::{DiskSpec, VmSpec};

const NVRAM_FILE: &str = "nvram";
/// The subfolders of a VM's home for the checkpoints that it is protected by, and cloned from.
const PROTECTION_FOLDER: &str = "protection";
const ORIGIN_FOLDER: &str = "origin";
/// How the names of the files start in which a take-over restores a disk that is not private.
const RESTORED_PREFIX: &str = "restored-";

/// The start of one VMM's VM.
pub(super) struct Startup<'a> {
    desired: &'a DesiredVmm,
    spec: &'a VmSpec,
    number: u64,
    api: Client,
    settings: &'a AgentSettings,
    home: Option<HomeFolder>,
}

impl<'a> Startup<'a> {
    pub(super) fn new(
        desired: &'a DesiredVmm,
        instance: &Instance,
        settings: &'a AgentSettings,
    ) -> Self {
        let home = desired.home.as_ref().map(|home| HomeFolder::new(home, settings));
        Self {
            desired,
            spec: &desired.spec,
            number: instance.number,
            api: instance.api(),
            settings,
            home,
        }
    }

    pub(super) fn home(&self) -> Result<&HomeFolder> {
        Ok(self.home.as_ref().ok_or("it has no folder; reboot it")?)
    }

    pub(super) fn protection(&self) -> Result<HomeFolder> {
        Ok(self.home()?.subfolder(PROTECTION_FOLDER))
    }

    fn disks(&self) -> impl Iterator<Item = (usize, &'a DiskSpec)> {
        self.spec.disks.iter().enumerate()
    }

    fn disk_path(&self, index: usize, disk: &DiskSpec) -> PathBuf {
        match &self.home {
            Some(home) if disk.private => home.disk(index),
            _ => self.settings.resolve_path(&disk.path),
        }
    }

    /// Returns the new file in which a take-over restores a disk that is outside the VM's folder.
    fn restored_path(&self, index: usize, disk: &DiskSpec) -> Result<PathBuf> {
        let extension = DiskFormat::from_extension(&disk.path).map_or("", |_| ".qcow2");
        Ok(self.home()?.path.join(format!("{RESTORED_PREFIX}{}-{index}{extension}", self.number)))
    }

    /// Returns the files of the initial UEFI variables and of the VM's own, if it has any.
    fn variables(&self) -> Option<(PathBuf, PathBuf)> {
        let template = self
            .spec
            .firmware
            .unwrap_or_default()
            .variables()
            .filter(|_| self.spec.kernel.is_none())?;
        Some((template.into(), self.home.as_ref()?.path.join(NVRAM_FILE)))
    }

    /// Fills the VM's folder, and returns all paths that its VMM may use.
    pub(super) fn prepare_files(&self) -> Result<Vec<Allowed>> {
        let mut paths = sandbox::files(self.spec, self.settings)?;
        let Some(home) = &self.home else { return Ok(paths) };
        let has_private_disks = self.spec.disks.iter().any(|disk| disk.private);
        let needs_home = has_private_disks || self.spec.protect || self.variables().is_some();
        match &self.desired.origin {
            _ if self.desired.task == Task::Receive && needs_home => home.require()?,
            Origin::Copy(template) => self.copy(home, &template.source)?,
            Origin::TakeOver { .. } => home
                .require()
                .map(|()| home.remove_entries(|name| name.starts_with(RESTORED_PREFIX)))?,
            Origin::Boot if has_private_disks => home.require()?,
            // Other VMs can do with an images folder that is read-only, until they take a checkpoint.
            _ if home.create().is_err() && !needs_home => return Ok(paths),
            _ => {}
        }
        home.create()?;
        if self.desired.task == Task::Boot
            && !matches!(self.desired.origin, Origin::TakeOver { .. })
        {
            home.remove_entries(|name| name == PROTECTION_FOLDER || name.starts_with("taken-"));
            self.create_private_files(home, &paths)?;
            self.desired.protection.iter().try_for_each(|_| self.prepare_protection(home))?;
        }
        paths.push((home.path.clone(), false));
        Ok(paths)
    }

    fn run_job(
        &self,
        home: &HomeFolder,
        files: &[Allowed],
        job: &SandboxedJob,
        input: Stdio,
    ) -> Result<()> {
        let files = files.iter().filter(|(_, is_read_only)| *is_read_only).cloned().collect();
        Ok(JobSandbox { settings: self.settings, home, files, checkpoint: None }.run(
            job,
            input,
            Stdio::null(),
        )?)
    }

    /// Makes `home` hold only what a copy of the VM in `source` starts from.
    fn copy(&self, home: &HomeFolder, source: &Source) -> Result<()> {
        home.remove().and_then(|()| home.create())?;
        let file = match source {
            Source::Checkpoint(checkpoint) => {
                return Ok(home
                    .subfolder(ORIGIN_FOLDER)
                    .link_checkpoint(&HomeFolder::new(checkpoint, self.settings))?);
            }
            Source::Backup(file) => self.settings.resolve_path(file),
        };
        let job = SandboxedJob::Unpack { folder: home.path.clone() };
        self.run_job(home, &[], &job, open_backup(&file).map_err(at(&file))?.into())?;
        if self
            .disks()
            .any(|(index, _)| disk_path::backing_files(&home.disk(index), None).next().is_some())
        {
            return Err("a disk in the backup names a backing file".into());
        }
        Ok(())
    }

    /// Creates the UEFI variables that are missing, and for a first boot the private disks.
    fn create_private_files(&self, home: &HomeFolder, files: &[Allowed]) -> Result<()> {
        if let Some((template, _)) = self.variables().filter(|(_, own)| !own.exists()) {
            home.copy_in(&template, NVRAM_FILE)?;
        }
        let missing =
            self.disks().filter(|(index, disk)| disk.private && !home.disk(*index).exists());
        for (index, disk) in missing.filter(|_| self.desired.origin == Origin::FirstBoot) {
            let base = disk.named().map(|path| {
                (self.settings.resolve_path(path), disk.format.or(DiskFormat::from_extension(path)))
            });
            let job =
                SandboxedJob::CreateDisk { path: home.disk(index), base, size_mib: disk.size_mib };
            self.run_job(home, files, &job, Stdio::null())?;
        }
        Ok(())
    }

    /// Fails unless a take-over could put a new file in the place of each disk that the VM writes to.
    fn prepare_protection(&self, home: &HomeFolder) -> Result<()> {
        let device = home.path.metadata()?.dev();
        for (index, disk) in self.disks().filter(|(_, disk)| disk.writes_to_path()) {
            let path = self.disk_path(index, disk);
            if path.metadata().is_ok_and(|file| !file.is_file() || file.dev() != device) {
                return Err(format!("a protected VM can write only to files on the file system of the images folder, and not to {path:?}").into());
            }
        }
        Ok(self.protection()?.create()?)
    }

    pub(super) fn create_taps(&self) -> Result<()> {
        Ok(tap::create(
            self.number,
            &self.spec.networks,
            sandbox::user(self.desired, self.settings),
        )?)
    }

    /// Returns this host's taps and disk paths, for a VM that arrives with those of another.
    pub(super) fn overrides(&self) -> Value {
        let nic = |index| json!({ "iface_id": format!("net{index}"), "host_dev_name": tap::name(self.number, index) });
        let drive = |(index, disk)| json!({ "drive_id": format!("disk{index}"), "path_on_host": self.disk_path(index, disk) });
        json!({
            "network_overrides": Vec::from_iter((0..self.spec.networks.len()).map(nic)),
            "drive_overrides": Vec::from_iter(self.disks().map(drive)),
        })
    }

    /// Boots the VM, or loads it paused, with its memory on `bricks`.
    pub(super) fn begin(&self, bricks: &[Endpoint]) -> Result<()> {
        self.create_taps()?;
        let memory = json!({ "bricks": bricks, "cache_mib": self.spec.cache_mib(), "replicas": self.spec.replicas });
        let (route, mut request) = match &self.desired.origin {
            Origin::Boot | Origin::FirstBoot => return self.boot(&memory),
            Origin::TakeOver { force } => ("/checkpoint/load", self.take_over_request(*force)?),
            Origin::Copy(template @ Template { source: Source::Checkpoint(_), .. }) => {
                let mut request = self.copy_request(template);
                request["path"] = json!(self.home()?.subfolder(ORIGIN_FOLDER).checkpoint());
                ("/checkpoint/load", request)
            }
            Origin::Copy(template) => {
                let (mut request, folder) = (self.copy_request(template), &self.home()?.path);
                request["snapshot_path"] = json!(folder.join("state"));
                request["mem_file_path"] = json!(folder.join("memory"));
                // A tenant may have edited the backup, and the controller has checked only its manifest.
                request["strict_overrides"] = true.into();
                self.api.put("/remote-memory", memory)?;
                return Ok(self.api.put("/snapshot/load", request)?);
            }
        };
        request["cache_mib"] = self.spec.cache_mib().into();
        Ok(self.api.put(route, request)?)
    }

    /// Returns the overrides that give a copy its own files and addresses.
    fn copy_request(&self, template: &Template) -> Value {
        let mut request = self.overrides();
        request["nvram_override"] = json!(self.variables().map(|(_, own)| own));
        for (index, nic) in self.spec.networks.iter().enumerate() {
            let (saved, changes) = (
                template.addresses.get(index).copied().flatten(),
                &mut request["network_overrides"][index],
            );
            changes["guest_mac"] = json!(nic.mac);
            changes["nat"] = json!(
                saved
                    .zip(nic.address)
                    .map(|(guest, network)| json!({ "guest": guest, "network": network }))
            );
        }
        request
    }

    fn take_over_request(&self, force: bool) -> Result<Value> {
        let mut request = self.overrides();
        // The VMM can replace only the files in its own folder, so any other is restored there first.
        let shared = self.disks().filter(|(_, disk)| disk.writes_to_path());
        let drives = shared.map(|(index, disk)| Ok(json!({ "drive_id": format!("disk{index}"), "path_on_host": self.restored_path(index, disk)? })));
        request["drive_overrides"] = drives.collect::<Result<_>>()?;
        request["path"] = json!(self.protection()?.checkpoint());
        (request["take_over"], request["force"]) = (true.into(), force.into());
        Ok(request)
    }

    fn boot(&self, memory: &Value) -> Result<()> {
        let (api, spec, resolve) =
            (&self.api, self.spec, |path: &PathBuf| self.settings.resolve_path(path));
        let source = match &spec.kernel {
            Some(kernel) => {
                json!({ "kernel_image_path": resolve(kernel), "initrd_path": spec.initrd.as_ref().map(resolve), "boot_args": spec.cmdline })
            }
            None => {
                json!({ "firmware_path": spec.firmware.unwrap_or_default().code()?, "nvram_path": self.variables().map(|(_, own)| own) })
            }
        };
        api.put("/boot-source", source)?;
        api.put("/machine-config", json!({ "vcpu_count": spec.vcpus, "mem_size_mib": spec.guaranteed_mib, "cpu_baseline": self.desired.cpu_baseline, "on_reboot": "restart" }))?;
        api.put("/remote-memory", memory)?;
        api.put("/entropy", json!({}))?;
        if spec.max_mib() > spec.guaranteed_mib {
            api.put("/elastic-memory", json!({ "max_mib": spec.max_mib() }))?;
        }
        // A cloud image sets its network up only if it finds a seed.
        if let Some(user_data) =
            spec.user_data.as_deref().or(spec.kernel.is_none().then_some("#cloud-config\n{}\n"))
        {
            api.put(
                "/cloud-init",
                json!({ "user_data": user_data, "hostname": spec.name.replace('_', "-") }),
            )?;
        }
        for (index, disk) in self.disks() {
            let (id, format) = (
                format!("disk{index}"),
                if disk.private { Some(DiskFormat::Qcow2) } else { disk.format },
            );
            let drive = json!({ "drive_id": id, "path_on_host": self.disk_path(index, disk), "format": format, "is_root_device": index == 0, "is_read_only": disk.read_only });
            api.put(&format!("/drives/{id}"), drive)?;
        }
        for (index, nic) in spec.networks.iter().enumerate() {
            let body = json!({ "iface_id": format!("net{index}"), "host_dev_name": tap::name(self.number, index), "guest_mac": nic.mac });
            api.put(&format!("/network-interfaces/net{index}"), body)?;
        }
        attachments::update(api, self.desired)?;
        Ok(api.put("/actions", json!({ "action_type": "InstanceStart" }))?)
    }

    /// Does what must come between loading the VM and resuming it. This can be repeated.
    pub(super) fn finish(&self) -> Result<()> {
        match &self.desired.origin {
            Origin::Boot | Origin::FirstBoot => Ok(()),
            Origin::TakeOver { .. } => self
                .disks()
                .filter(|(_, disk)| disk.writes_to_path())
                .try_for_each(|(index, disk)| self.replace_disk(index, disk)),
            Origin::Copy(template) => {
                self.home()?
                    .remove_entries(|name| [ORIGIN_FOLDER, "state", "memory"].contains(&name));
                self.check_size(template)
            }
        }
    }

    /// Gives the restored copy of a disk the name, the owner and the mode of the old file, which the VM's old
    /// host may still write to.
    fn replace_disk(&self, index: usize, disk: &DiskSpec) -> Result<()> {
        let (restored, path) = (self.restored_path(index, disk)?, self.disk_path(index, disk));
        let replace = || {
            let (target, old) = (path.canonicalize()?, path.metadata()?);
            lchown(&restored, Some(old.uid()), Some(old.gid()))?;
            fs::set_permissions(&restored, old.permissions())
                .and_then(|()| fs::rename(&restored, &target))?;
            File::open(target.parent().unwrap_or(&target))?.sync_all()
        };
        if restored.exists() { Ok(replace().map_err(at(&path))?) } else { Ok(()) }
    }

    /// Fails if the loaded VM is larger than the one that the controller has admitted.
    fn check_size(&self, template: &Template) -> Result<()> {
        let (config, memory) =
            (self.api.get::<Value>("/vm/config")?, self.api.get::<Value>("/remote-memory")?);
        let (machine, spec) = (&config["machine-config"], self.spec);
        let can_grow = spec.max_mib() > spec.guaranteed_mib;
        let is_as_admitted = machine["vcpu_count"] == spec.vcpus
            && machine["mem_size_mib"] == spec.guaranteed_mib
            && config["elastic-memory"].is_null() != can_grow
            && memory["segments"].as_u64() <= Some(template.size.segments as u64);
        if is_as_admitted {
            Ok(())
        } else {
            Err("the saved VM is not of the size that is recorded for it".into())
        }
    }
}
