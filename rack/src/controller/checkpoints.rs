//! Takes and deletes checkpoints, and makes new VMs from them: clones, and restored backups.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use utoipa::ToSchema;
use vm_types::{MemoryState, SEGMENT_MIB};

use super::RequestError;
use super::error::Result;
use super::records::{Checkpoint, CheckpointStage, Member, Run, Vm};
use super::state::{NOT_CREATED, Rack};
use crate::backup::Manifest;
use crate::messages::{Home, Origin, SavedSize, Source, Template, Work};
use crate::placement::{Placement, Position, Shortage};
use crate::spec::check_path;
use crate::{CheckpointState, CheckpointView, Name, Restart, Role, TokenSpec, VmSpec};

/// A new VM that starts from a saved one.
#[derive(Clone, Deserialize, ToSchema)]
pub(crate) struct CopyRequest {
    /// The new VM's name.
    pub(crate) name: Name,
    /// Whether the new VM is protected.
    #[serde(default)]
    pub(crate) protect: bool,
}

impl CopyRequest {
    fn apply(&self, saved: &VmSpec) -> VmSpec {
        let restart = if self.protect { Restart::OnFailure } else { saved.restart };
        VmSpec { protect: self.protect, restart, ..saved.for_copy(self.name.clone()) }
    }
}

impl Checkpoint {
    /// Returns the guest's memory.
    pub(super) fn mib(&self) -> usize {
        self.spec.mib_of(self.size.segments)
    }
}

/// Fails unless `caller` may use `file` as a backup of `project`.
fn check_backup_path(
    caller: &TokenSpec,
    file: &Path,
    is_read_only: bool,
    project: &Name,
) -> Result<()> {
    if !(1..=1024).contains(&file.as_os_str().len()) || disk_path::is_url(file) {
        return Err(RequestError::Invalid(
            "a backup's path must name a file, in up to 1024 bytes".into(),
        ));
    }
    match caller.role {
        Role::Admin => Ok(()),
        _ => check_path(file, is_read_only, project).map_err(RequestError::Forbidden),
    }
}

impl Rack {
    /// Looks up the checkpoint `name`. One that `caller` may not see is reported as not found.
    pub(super) fn checkpoint(&self, caller: &TokenSpec, name: &Name) -> Result<&Checkpoint> {
        let found = self
            .records
            .checkpoints
            .get(name)
            .filter(|found| caller.can_see(found.spec.project.as_ref()));
        found.ok_or_else(|| self.not_found(caller, "checkpoint", name))
    }

    /// Like [`Self::checkpoint`], but fails while it is being taken.
    pub(super) fn complete_checkpoint(
        &self,
        caller: &TokenSpec,
        name: &Name,
    ) -> Result<&Checkpoint> {
        match self.checkpoint(caller, name)? {
            Checkpoint { stage: CheckpointStage::Taking, .. } => {
                Err(RequestError::Conflict(format!("{name} is still being taken")))
            }
            checkpoint => Ok(checkpoint),
        }
    }

    /// Stores `checkpoint` with the next revision, unless it is unchanged.
    pub(super) fn store_checkpoint(&mut self, name: &Name, mut checkpoint: Checkpoint) {
        if self.records.checkpoints.get(name) != Some(&checkpoint) {
            checkpoint.revision = self.records.head.revision + 1;
            self.records.checkpoints.put(name.clone(), checkpoint);
        }
    }

    /// Reserves room for a checkpoint of the VM `vm_name`, and has it taken. Returns its name.
    pub(crate) fn take_checkpoint(
        &mut self,
        caller: &TokenSpec,
        vm_name: &Name,
        name: Option<Name>,
    ) -> Result<Name> {
        let (vm, run) = self.running_vm(caller, vm_name)?;
        let conflict = |cause: &str| RequestError::Conflict(format!("{vm_name} {cause}"));
        if let Some(shared) = vm.spec.shared.first() {
            return Err(conflict(&format!(
                "has the shared segment {} attached, which a checkpoint cannot include; detach it first",
                shared.name
            )));
        }
        let family = vm
            .home
            .as_ref()
            .ok_or_else(|| conflict("was booted before the rack had checkpoints; reboot it"))?
            .family;
        let memory = self.last_vmm_report(&vm).and_then(|report| report.memory.as_ref());
        let memory = memory
            .filter(|_| vm.is_settled())
            .ok_or_else(|| conflict("is being moved, or is taking a checkpoint already"))?;
        let (held, segments) = (self.held(&run, memory), memory.segments);
        let copies = held.values().copied().fold(0, usize::saturating_add);
        let is_building = memory.placement.iter().any(|brick| brick.building > 0);
        if memory.state != MemoryState::Healthy
            || is_building
            || copies != segments * vm.spec.replicas
        {
            return Err(conflict(
                "lacks replicas, or is moving them; try again when it is healthy",
            ));
        }
        let is_free = |name: &Name| !self.records.checkpoints.contains_key(name);
        let name = match name {
            Some(name) if !is_free(&name) => {
                return Err(RequestError::Conflict(format!(
                    "there is a checkpoint called {name} already"
                )));
            }
            Some(name) => name,
            None => (1_u64..)
                .flat_map(|number| format!("{vm_name:.30}-{number}").parse())
                .find(is_free)
                .expect("names do not run out"),
        };
        self.check_room_in_quota(&vm.spec.project(), [0, vm.spec.mib_of(segments)], None)
            .map_err(RequestError::Conflict)?;
        if let Some((brick, count)) =
            held.iter().find(|(brick, count)| self.allocations.free(brick) < **count)
        {
            let [needed, free] =
                [*count, self.allocations.free(brick)].map(|count| count * SEGMENT_MIB);
            return Err(RequestError::Conflict(format!(
                "out of pooled memory: the checkpoint needs {needed} MiB on {brick}, beside the VM, and that has {free} free"
            )));
        }
        held.iter().for_each(|(brick, count)| self.allocations.take(brick, *count));
        let addresses = vm.spec.networks.iter().enumerate().map(|(index, nic)| {
            let seen = run.addresses.get(index).into_iter().flatten();
            let seen = Vec::from_iter(seen.filter_map(|address| match address {
                IpAddr::V4(address) => Some(*address),
                IpAddr::V6(_) => None,
            }));
            nic.address.filter(|own| seen.contains(own)).or(seen.first().copied()).or(nic.address)
        });
        let checkpoint = Checkpoint {
            id: crate::os::random_checkpoint_id(),
            home: self.records.head.new_home(Some(family)),
            time: Self::entry(&name, None, String::new()).time,
            spec: vm.spec.clone(),
            size: SavedSize { segments, boot_max_mib: run.boot_max_mib },
            addresses: addresses.collect(),
            stage: CheckpointStage::Taking,
            grants: held,
            revision: 0,
        };
        self.store_checkpoint(&name, checkpoint);
        self.store_vm(Vm { run: Some(Run { checkpoint: Some(name.clone()), ..run }), ..vm });
        Ok(name)
    }

    /// Handles the `result` of the checkpoint that `run` is taking, once there is one.
    pub(super) fn follow_checkpoint(
        &mut self,
        run: &mut Run,
        result: Option<&std::result::Result<(), String>>,
    ) {
        let Some(name) = run.checkpoint.clone() else { return };
        let Some(mut checkpoint) = self.records.checkpoints.get(&name).cloned() else {
            return run.checkpoint = None;
        };
        // The VM may have begun to use other bricks since.
        run.grants.keys().for_each(|brick| _ = checkpoint.grants.entry(brick.clone()).or_default());
        match result {
            None => return self.store_checkpoint(&name, checkpoint),
            Some(Ok(())) => {
                let text = format!("has been saved in the checkpoint {name}");
                self.record_event(&checkpoint.spec.name, checkpoint.spec.project.clone(), text);
                self.store_checkpoint(
                    &name,
                    Checkpoint { stage: CheckpointStage::Counting, ..checkpoint },
                );
            }
            Some(Err(cause)) => self.remove_checkpoint(&name, format!("{NOT_CREATED}: {cause}")),
        }
        run.checkpoint = None;
    }

    /// Removes a checkpoint's record, which makes its bricks free it, and has its folder deleted.
    pub(super) fn remove_checkpoint(&mut self, name: &Name, event: String) {
        let Checkpoint { home, spec, .. } = self.records.checkpoints[name].clone();
        self.records.checkpoints.remove(name);
        self.failed_repairs.remove(name);
        self.add_job(Work::Remove(home), spec.project(), Vec::new());
        self.record_event(name, spec.project, event);
    }

    /// Deletes a checkpoint, unless something is about to read it. Its clones run on.
    pub(crate) fn delete_checkpoint(&mut self, caller: &TokenSpec, name: &Name) -> Result<()> {
        let home = &self.complete_checkpoint(caller, name)?.home;
        let group = self
            .records
            .groups
            .values()
            .find(|group| group.spec.checkpoint == *name && !group.is_deleted);
        let is_cloned = |vm: &Vm| matches!(&vm.origin, Origin::Copy(Template { source: Source::Checkpoint(source), .. }) if source == home);
        let mut open_jobs = self.records.jobs.values().filter(|job| job.result.is_none());
        let cause = if let Some(group) = group {
            format!("the group {} needs it", group.spec.name)
        } else if self.records.vms.values().any(is_cloned) {
            "a clone is starting from it".into()
        } else if open_jobs.any(|job| matches!(&job.work, Work::Export { home: read, .. } | Work::Repair { home: read, .. } if read == home)) {
            "it is being backed up or moved".into()
        } else {
            self.remove_checkpoint(name, "has been deleted".into());
            return Ok(());
        };
        Err(RequestError::Conflict(format!("{name} cannot be deleted now: {cause}")))
    }

    /// Admits a clone of the checkpoint `name`, which may be a `member` of a group. It has the files and
    /// bridges of its parent, whoever asks.
    pub(super) fn admit_clone(
        &mut self,
        name: &Name,
        request: &CopyRequest,
        member: Option<Member>,
    ) -> Result<()> {
        let Checkpoint { spec, home, size, addresses, .. } = self.records.checkpoints[name].clone();
        let mut spec = request.apply(&spec);
        spec.restart = if member.is_some() { Restart::Never } else { spec.restart };
        self.check_name_is_free(&spec.name)?;
        spec.networks.iter_mut().for_each(|nic| (nic.mac, nic.address) = (None, None));
        self.assign_addresses(&mut spec.networks)?;
        let own_home = self.records.head.new_home(Some(home.family));
        let template = Template { source: Source::Checkpoint(home), size, addresses };
        self.admit(Vm { member, ..Vm::new(spec, own_home, Origin::Copy(template)) })
    }

    pub(crate) fn clone_checkpoint(
        &mut self,
        caller: &TokenSpec,
        name: &Name,
        request: &CopyRequest,
    ) -> Result<()> {
        self.complete_checkpoint(caller, name)?;
        self.admit_clone(name, request, None)
    }

    /// Chooses a host for `vm`, a clone whose memory must start on the bricks of the checkpoint in `home`.
    pub(super) fn place_clone(
        &self,
        vm: &Vm,
        home: &Home,
    ) -> std::result::Result<Placement, Shortage> {
        let checkpoint =
            self.records.checkpoints.values().find(|checkpoint| checkpoint.home == *home);
        let checkpoint = checkpoint.ok_or(Shortage::Checkpoint("that is gone".into()))?;
        let (held, mut shares) = (self.copies(checkpoint), Vec::new());
        if held.values().sum::<usize>() < checkpoint.size.segments {
            let are_heard = checkpoint.grants.keys().all(|brick| self.report(brick).is_some());
            let cause = if are_heard { "those have lost it" } else { "too few of those answer" };
            return Err(Shortage::Checkpoint(cause.into()));
        }
        for (brick, count) in &held {
            let index = self
                .allocations
                .index(brick)
                .filter(|_| !matches!(checkpoint.stage, CheckpointStage::Moving { .. }));
            let index = index.ok_or(Shortage::Checkpoint("it is being moved to others".into()))?;
            let (needed, free) = (vm.spec.footprint(*count), self.allocations.free(brick));
            if free < needed {
                let [needed, free] = [needed, free].map(|count| count * SEGMENT_MIB);
                return Err(Shortage::Checkpoint(format!(
                    "{brick} has {free} MiB free of the {needed} that it needs there"
                )));
            }
            shares.push((index, needed));
        }
        let positions =
            Vec::from_iter(held.keys().filter_map(|brick| self.allocations.position(brick)));
        Ok(Placement { host: self.choose_host_apart(vm, &positions)?, shares })
    }

    /// Chooses a clone's host. That of a group's member has as few others as can be, so that the group
    /// outlives a host.
    fn choose_host_apart(
        &self,
        vm: &Vm,
        positions: &[Position],
    ) -> std::result::Result<usize, Shortage> {
        let group = vm.member.as_ref().and_then(|member| self.records.groups.get(&member.group));
        let runs = group
            .into_iter()
            .flat_map(|group| self.members(group))
            .filter_map(|other| other.run.as_ref());
        let mut members = vec![0; self.allocations.hosts.len()];
        runs.filter_map(|run| self.allocations.index(&run.vmm.host))
            .for_each(|host| members[host] += 1);
        let most = members.iter().copied().max().unwrap_or(0);
        let with_at_most = |limit| self.choose_host(vm, positions, |host| members[host] <= limit);
        (0..most).find_map(|limit| with_at_most(limit).ok()).map_or_else(|| with_at_most(most), Ok)
    }

    /// Starts a job that writes the checkpoint `name` to a new `file`. Returns the job's number.
    pub(crate) fn back_up(
        &mut self,
        caller: &TokenSpec,
        name: &Name,
        file: PathBuf,
    ) -> Result<u64> {
        let Checkpoint { id, home, spec, size, addresses, .. } =
            self.complete_checkpoint(caller, name)?.clone();
        check_backup_path(caller, &file, false, &spec.project())?;
        if let CheckpointView { state: CheckpointState::Unavailable, cause, .. } =
            self.describe_checkpoint(caller, name)?
        {
            return Err(RequestError::Conflict(format!(
                "{name} is unavailable: {}",
                cause.unwrap_or_default()
            )));
        }
        let manifest = Manifest::new(spec.for_copy(spec.name.clone()), size, addresses).into();
        self.request_job(Work::Export { home, id, file, manifest }, spec.project())
    }

    /// Starts a job that reads the manifest of the backup `file`, for [`Self::restore`].
    pub(crate) fn inspect_backup(&mut self, caller: &TokenSpec, file: PathBuf) -> Result<u64> {
        let project = caller.project.clone().unwrap_or_default();
        check_backup_path(caller, &file, true, &project)?;
        self.request_job(Work::Inspect(file), project)
    }

    /// Admits the VM in the backup that the finished `job` has inspected, as if `caller` had specified it.
    pub(crate) fn restore(
        &mut self,
        caller: &TokenSpec,
        job: u64,
        request: &CopyRequest,
        project: Option<Name>,
    ) -> Result<()> {
        let inspection = self.job(caller, job)?.clone();
        self.records.jobs.remove(&job);
        self.jobs_ended_at.remove(&job);
        let (Work::Inspect(file), Some(result)) = (inspection.work, inspection.result) else {
            return Err(RequestError::Conflict(
                "no compute brick has read the file in time".into(),
            ));
        };
        let invalid =
            |cause: String| RequestError::Invalid(format!("cannot restore {file:?}: {cause}"));
        let manifest =
            result.and_then(|json| serde_json::from_str(&json).map_err(|error| error.to_string()));
        let Manifest { spec, size, addresses, .. } = manifest.map_err(invalid)?;
        // Whoever asks, a file in a project's folder has only the rights of that project's operators.
        let mut folders =
            file.parent().into_iter().flatten().filter_map(|part| part.to_str()?.parse().ok());
        let owner = folders.find(|name| self.records.projects.contains_key(name));
        if let Some(owner) = &owner {
            let owned = VmSpec { project: Some(owner.clone()), ..request.apply(&spec) };
            owned.check_confinement(self.project(owner)?).map_err(|cause| {
                invalid(format!("{cause}. The operators of {owner} can write to the file; an admin who trusts it can move it out of their folder"))
            })?;
        }
        let project = project.or(caller.project.clone()).or(owner).or(spec.project.clone());
        let mut spec = VmSpec { project, ..request.apply(&spec) };
        self.check_new(caller, &mut spec)?;
        let booted = VmSpec { max_mib: Some(size.boot_max_mib), ..spec.clone() };
        booted.validate().map_err(invalid)?;
        let most_segments =
            spec.segments() + (size.boot_max_mib - spec.guaranteed_mib).div_ceil(SEGMENT_MIB);
        if spec.max_mib() > size.boot_max_mib
            || !(spec.segments()..=most_segments).contains(&size.segments)
        {
            return Err(invalid("the sizes in its manifest contradict each other".into()));
        }
        self.clear_taken_addresses(&mut spec.networks);
        self.assign_addresses(&mut spec.networks)?;
        let (home, template) = (
            self.records.head.new_home(None),
            Template { source: Source::Backup(file), size, addresses },
        );
        self.admit(Vm::new(spec, home, Origin::Copy(template)))
    }
}
