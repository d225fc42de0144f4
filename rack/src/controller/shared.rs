//! Creates and deletes shared segments, and attaches them to VMs.

use remote_mem::SharedSegment;

use super::RequestError;
use super::error::Result;
use super::records::Shared;
use super::state::Rack;
use crate::{AttachmentSpec, Name, SharedSpec, TokenSpec, VmSpec};

impl Shared {
    pub(super) fn project(&self) -> Name {
        self.spec.project.clone().unwrap_or_default()
    }

    /// Returns what the segment counts against its project's quota.
    pub(super) fn charged_mib(&self) -> usize {
        self.segment.segments() * vm_types::SEGMENT_MIB
    }

    pub(super) fn key(&self, read_only: bool) -> SharedSegment {
        if read_only { self.segment.for_reading() } else { self.segment.clone() }
    }
}

impl Rack {
    pub(super) fn shared(&self, caller: &TokenSpec, name: &Name) -> Result<&Shared> {
        let shared = self
            .records
            .shared
            .get(name)
            .filter(|shared| caller.can_see(shared.spec.project.as_ref()));
        shared.ok_or_else(|| self.not_found(caller, "shared segment", name))
    }

    /// Checks `spec` and the quota, and places the new segment.
    pub(crate) fn create_shared(&mut self, caller: &TokenSpec, mut spec: SharedSpec) -> Result<()> {
        spec.validate().map_err(RequestError::Invalid)?;
        let project =
            spec.project.get_or_insert_with(|| caller.project.clone().unwrap_or_default()).clone();
        if !caller.can_see(Some(&project)) {
            return Err(RequestError::Forbidden(format!(
                "this token is not for the project {project}"
            )));
        }
        self.project(&project)?;
        if self.records.shared.contains_key(&spec.name) {
            return Err(RequestError::Conflict(format!(
                "there is a shared segment called {} already",
                spec.name
            )));
        }
        let segment = SharedSegment::new(spec.size_mib << 20)
            .map_err(|error| RequestError::Invalid(error.to_string()))?;
        let mut shared = Shared {
            spec,
            segment,
            members: Vec::new(),
            grants: Vec::new(),
            is_new: true,
            revision: 0,
        };
        self.check_room_in_quota(&project, [0, shared.charged_mib()], None)
            .map_err(RequestError::Conflict)?;
        shared.grants = self.choose_replicas(&shared, &[], shared.spec.replicas)?;
        // The others join once their bricks have made room, as they would after a failure.
        let first = shared.grants[..1].to_vec();
        self.set_members(&mut shared, first);
        self.record_event(&shared.spec.name, Some(project), "has been created".into());
        self.store_shared(shared);
        Ok(())
    }

    /// Returns the VMs whose specifications have the shared segment `name`.
    pub(super) fn users_of(&self, name: &Name) -> Vec<Name> {
        let specs = self.records.vms.values().map(|vm| &vm.spec);
        specs
            .filter(|spec| spec.shared.iter().any(|used| used.name == *name))
            .map(|spec| spec.name.clone())
            .collect()
    }

    /// Frees a segment that nothing has attached.
    pub(crate) fn delete_shared(&mut self, caller: &TokenSpec, name: &Name) -> Result<()> {
        let shared = self.shared(caller, name)?;
        if let Some(vm) = self.users_of(name).first() {
            return Err(RequestError::Conflict(format!(
                "{vm} has {name} attached; detach it first"
            )));
        }
        if self.primary_status(shared).is_some_and(|status| status.attached > 0) {
            return Err(RequestError::Conflict(format!(
                "{name} is still in use; try again once its guests have given it up"
            )));
        }
        let project = shared.spec.project.clone();
        self.records.shared.remove(name);
        self.shared_shortages.remove(name);
        self.record_event(name, project, "has been deleted".into());
        Ok(())
    }

    /// Returns all that is needed to use the segment `name` from outside the rack's VMs.
    pub(crate) fn shared_key(
        &self,
        caller: &TokenSpec,
        name: &Name,
        read_only: bool,
    ) -> Result<SharedSegment> {
        Ok(self.shared(caller, name)?.key(read_only))
    }

    /// Fails unless every segment that `spec` attaches is of its project. That holds for an admin too.
    pub(super) fn check_attachments(&self, spec: &VmSpec) -> Result<()> {
        for AttachmentSpec { name, .. } in &spec.shared {
            let project = spec.project();
            match self.records.shared.get(name).filter(|shared| shared.project() == project) {
                None => {
                    return Err(RequestError::NotFound(format!(
                        "the project {project} has no shared segment called {name}"
                    )));
                }
                Some(shared) if shared.is_new => {
                    return Err(RequestError::Conflict(format!("{name} is still being created")));
                }
                Some(_) => {}
            }
        }
        Ok(())
    }

    /// Adds a segment to the VM `name`, which gets it at once if it runs.
    pub(crate) fn attach_shared(
        &mut self,
        caller: &TokenSpec,
        name: &Name,
        attachment: AttachmentSpec,
    ) -> Result<()> {
        let mut vm = self.vm(caller, name)?.clone();
        if vm.run.as_ref().is_some_and(|run| run.checkpoint.is_some())
            || vm.is_new() && vm.run.is_some()
            || vm.member.is_some()
        {
            return Err(RequestError::Conflict(format!(
                "{name} is starting, is taking a checkpoint, or belongs to a group"
            )));
        }
        vm.spec.shared.push(attachment);
        vm.spec.validate().map_err(RequestError::Invalid)?;
        self.check_attachments(&vm.spec)?;
        self.store_vm(vm);
        Ok(())
    }

    /// Takes `segment` from the VM `name`. A guest that runs is asked to give it up.
    pub(crate) fn detach_shared(
        &mut self,
        caller: &TokenSpec,
        name: &Name,
        segment: &Name,
    ) -> Result<()> {
        let mut vm = self.vm(caller, name)?.clone();
        let index = vm.spec.shared.iter().position(|attachment| attachment.name == *segment);
        vm.spec.shared.remove(
            index.ok_or_else(|| {
                RequestError::NotFound(format!("{name} has not attached {segment}"))
            })?,
        );
        self.store_vm(vm);
        Ok(())
    }
}
