//! Admits new VMs, and stopped ones that are to boot again.

use super::RequestError;
use super::error::Result;
use super::records::{Goal, Vm};
use super::state::Rack;
use crate::messages::{Origin, Source, Template};
use crate::{Name, NetworkSpec, Role, TokenSpec, VmSpec};

/// The default command line of a kernel whose first NIC is on a managed network.
const CMDLINE_WITH_DHCP: &str = "console=ttyS0 reboot=k panic=1 ip=dhcp";

impl Rack {
    /// Fills in the project of `spec`, and fails unless `caller` may create such a VM under its name.
    pub(super) fn check_new(&self, caller: &TokenSpec, spec: &mut VmSpec) -> Result<()> {
        spec.validate().map_err(RequestError::Invalid)?;
        let name =
            spec.project.get_or_insert_with(|| caller.project.clone().unwrap_or_default()).clone();
        if !caller.can_see(Some(&name)) {
            return Err(RequestError::Forbidden(format!(
                "this token is not for the project {name}"
            )));
        }
        let project = self.project(&name)?;
        if caller.role != Role::Admin {
            spec.check_confinement(project).map_err(RequestError::Forbidden)?;
        }
        self.check_attachments(spec)?;
        // The default is fixed now, so that a later change of the maximum leaves the cache as it is.
        spec.cache_mib = Some(spec.cache_mib());
        check_cache(spec).and_then(|()| self.check_name_is_free(&spec.name))
    }

    pub(super) fn check_name_is_free(&self, name: &Name) -> Result<()> {
        if self.records.vms.contains_key(name) {
            return Err(RequestError::Conflict(format!("there is a VM called {name} already")));
        }
        Ok(())
    }

    /// Validates `spec`, fills in its project, cache size and addresses, and admits the new VM.
    pub(crate) fn create(&mut self, caller: &TokenSpec, mut spec: VmSpec) -> Result<()> {
        self.check_new(caller, &mut spec)?;
        if spec.disks.iter().any(|disk| disk.named().is_none() && disk.size_mib.is_none()) {
            return Err(RequestError::Invalid("a private disk needs a path or a size_mib".into()));
        }
        if caller.role != Role::Admin && spec.networks.iter().any(|nic| nic.mac.is_some()) {
            return Err(RequestError::Forbidden("only an admin may choose a MAC address".into()));
        }
        self.check_images(&spec)?;
        let bridges = &self.project(&spec.project())?.bridges;
        let default = self.records.networks.iter().find(|(_, network)| network.default);
        if let Some((bridge, _)) = default.filter(|_| spec.networks.is_empty() && !spec.no_network)
            && (caller.role == Role::Admin || bridges.contains(bridge))
        {
            spec.networks.push(NetworkSpec { bridge: bridge.clone(), ..NetworkSpec::default() });
        }
        self.assign_addresses(&mut spec.networks)?;
        if spec.kernel.is_some() && spec.networks.first().is_some_and(|nic| nic.address.is_some()) {
            spec.cmdline.get_or_insert(CMDLINE_WITH_DHCP.into());
        }
        let home = self.records.head.new_home(None);
        self.admit(Vm::new(spec, home, Origin::FirstBoot))
    }

    /// Refuses a file that would be both one VM's writable disk and the image under another's own. A file
    /// lock keeps those apart only while both run.
    fn check_images(&self, spec: &VmSpec) -> Result<()> {
        for other in self.records.vms.values().map(|vm| &vm.spec).chain([spec]) {
            let Some(path) = spec.image_written_by(other).or(other.image_written_by(spec)) else {
                continue;
            };
            let name = if other.project == spec.project { &other.name } else { "another VM" };
            return Err(RequestError::Conflict(format!(
                "{path:?} cannot be both written to and an image, and {name} has it as the other; copy it"
            )));
        }
        Ok(())
    }

    /// Refuses a second writer of an NBD export, which has no lock that other hosts would see.
    fn check_exports(&self, spec: &VmSpec) -> Result<()> {
        let may_write = |vm: &&Vm| vm.run.is_some() || vm.goal == Goal::Running;
        for export in spec.written_exports() {
            let mut writers = self.records.vms.values().filter(may_write).map(|vm| &vm.spec);
            if let Some(writer) =
                writers.find(|other| other.written_exports().any(|written| written == export))
            {
                // An operator can start a VM that an admin has made, but sees no other project.
                let name = if writer.project == spec.project { &writer.name } else { "another VM" };
                return Err(RequestError::Conflict(format!(
                    "{name} writes to the NBD export {export} already; stop that first"
                )));
            }
        }
        Ok(())
    }

    /// Checks the quota, places `vm` and stores it. A VM that does not fit is stored as pending if it
    /// would with bricks that are off, and refused otherwise.
    pub(super) fn admit(&mut self, mut vm: Vm) -> Result<()> {
        self.check_exports(&vm.spec)?;
        self.check_quota(&vm).map_err(RequestError::Conflict)?;
        let is_clone =
            matches!(vm.origin, Origin::Copy(Template { source: Source::Checkpoint(_), .. }));
        if let Err(shortage) = self.place(&mut vm)
            && (is_clone || self.power_on_for_vm(&vm).is_none())
        {
            let mut cause = shortage.to_string();
            if shortage.is_memory() && vm.spec.replicas > 1 {
                cause += &format!(
                    ". Each segment has {} replicas, and --replicas 1 asks for one",
                    vm.spec.replicas
                );
            }
            if shortage.is_memory() && vm.spec.protect {
                cause += ". Protection needs room for a checkpoint too";
            }
            return Err(RequestError::Conflict(cause));
        }
        self.store_vm(vm);
        Ok(())
    }

    /// Admits a VM that has stopped or failed, so that it boots again.
    pub(crate) fn start(&mut self, caller: &TokenSpec, name: &Name) -> Result<()> {
        match self.vm(caller, name)?.clone() {
            vm @ Vm { run: None, goal: Goal::Stopped | Goal::Failed, .. } => {
                self.soft_state(&vm).failures.clear();
                self.admit(Vm { goal: Goal::Running, cause: None, ..vm })
            }
            _ => Err(RequestError::Conflict(format!("{name} has neither stopped nor failed"))),
        }
    }
}

/// Fails if the guaranteed cache of `spec` is out of proportion to its memory.
pub(super) fn check_cache(spec: &VmSpec) -> Result<()> {
    if spec.cache_mib() > (2 * spec.max_mib()).max(8) {
        return Err(RequestError::Invalid("cache_mib can be at most twice the maximum".into()));
    }
    Ok(())
}
