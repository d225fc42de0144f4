//! Derives the desired state of each brick from the records.

use std::collections::BTreeMap;

use vm_types::CpuFeatures;

use super::records::{Goal, Group, Migration, Run, Stage, Vm};
use super::state::Rack;
use crate::messages::{
    DesiredBalancer, DesiredJob, DesiredServer, DesiredState, DesiredVmm, Origin, Power, Task,
};
use crate::{AttachmentSpec, Name, VmSpec};

/// A brick's desired state, and the last revision in which a VM or a checkpoint on it has changed.
#[derive(Default, PartialEq)]
pub(super) struct BrickPlan {
    pub(super) desired: DesiredState,
    pub(super) revision: u64,
}

type Plans = BTreeMap<Name, BrickPlan>;

/// Returns the desired state of `brick`, which must hear of `revision`.
fn plan_of<'a>(plans: &'a mut Plans, brick: &Name, revision: u64) -> &'a mut DesiredState {
    let plan = plans.entry(brick.clone()).or_default();
    plan.revision = plan.revision.max(revision);
    &mut plan.desired
}

impl Rack {
    /// Returns the CPU features that `host` shares with all other hosts of the same CPU vendor.
    /// Hosts that are drained, off or dead count too, because they may come back.
    fn cpu_baseline(&self, host: &Name) -> Option<CpuFeatures> {
        let own = self.records.bricks.get(host)?.registration.cpu.clone()?;
        let all = self.records.bricks.values().filter_map(|brick| brick.registration.cpu.as_ref());
        Some(all.fold(own, |baseline, other| baseline.intersection(other).unwrap_or(baseline)))
    }

    /// Returns the plan of every brick that is in use.
    pub(super) fn plans(&self) -> Plans {
        let mut plans = Plans::new();
        for vm in self.records.vms.values() {
            let Some(run) = &vm.run else { continue };
            self.plan_memory(&mut plans, vm, run);
            self.plan_vmms(&mut plans, vm, run);
        }
        for checkpoint in self.records.checkpoints.values() {
            for (brick, reserved) in &checkpoint.grants {
                plan_of(&mut plans, brick, checkpoint.revision)
                    .checkpoints
                    .insert(checkpoint.id, *reserved);
            }
        }
        for (name, shared) in self.records.shared.iter() {
            for brick in &shared.grants {
                plan_of(&mut plans, brick, shared.revision)
                    .shared
                    .insert(name.to_string(), shared.segment.clone());
            }
        }
        for (number, job) in self.records.jobs.iter() {
            if let Some(host) = &job.host {
                let desired =
                    DesiredJob { work: job.work.clone(), timeout_ms: self.settings.timeout_ms() };
                plan_of(&mut plans, host, 0).jobs.insert(*number, desired);
            }
        }
        for group in self.records.groups.values() {
            if let Some((balancer, desired)) =
                group.active_balancer().zip(self.desired_balancer(group))
            {
                plan_of(&mut plans, &balancer.host, 0).balancers.insert(balancer.number, desired);
            }
        }
        plans
    }

    fn plan_memory(&self, plans: &mut Plans, vm: &Vm, run: &Run) {
        for (brick, reserved) in &run.grants {
            let desired = plan_of(plans, brick, vm.revision);
            if run.stage < Stage::Fencing {
                desired.grants.insert(run.holder.clone(), *reserved);
                let protection = run.protection.iter();
                desired.checkpoints.extend(protection.map(|protection| {
                    (protection.id, protection.reserved.get(brick).copied().unwrap_or(0))
                }));
            }
        }
    }

    fn plan_vmms(&self, plans: &mut Plans, vm: &Vm, run: &Run) {
        run.vmms()
            .chain(&run.superseded)
            .for_each(|vmm| _ = plan_of(plans, &vmm.host, vm.revision));
        let task = match (run.stage, &run.migration) {
            (Stage::Booting, _) => Task::Boot,
            (Stage::Running, Some(Migration { to, url: Some(url), .. })) => {
                Task::Send { vmm: to.number, url: url.clone() }
            }
            (Stage::Running, _) => Task::Keep,
            _ => return,
        };
        let is_ready = |brick| match (run.stage, &vm.origin) {
            // A brick that has died with the old host must not delay a take-over.
            (Stage::Booting, Origin::TakeOver { .. }) => {
                self.has_applied(brick, vm) || self.silence(brick) > self.settings.timeout / 5
            }
            (Stage::Booting, _) => true,
            _ => self.has_applied(brick, vm) || self.is_silent(brick),
        };
        let bricks: Option<_> = run
            .bricks
            .iter()
            .map(|brick| self.url(brick).filter(|_| is_ready(brick)).cloned())
            .collect();
        let checkpoint =
            run.checkpoint.as_ref().and_then(|name| self.records.checkpoints.get(name));
        let with_key = |AttachmentSpec { name, read_only }: &AttachmentSpec| {
            let shared = self
                .records
                .shared
                .get(name)
                .filter(|shared| shared.project() == vm.spec.project())?;
            Some((name.clone(), shared.key(*read_only)))
        };
        for (vmm, task) in run.vmms().zip([task, Task::Receive]) {
            let is_boot = task == Task::Boot;
            let user_data = vm.spec.user_data.as_ref().filter(|_| is_boot).cloned();
            let desired = DesiredVmm {
                cpu_baseline: is_boot.then(|| self.cpu_baseline(&vmm.host)).flatten(),
                task,
                holder: run.holder.clone(),
                timeout_ms: run.timeout_ms,
                spec: VmSpec { max_mib: Some(run.boot_max_mib), user_data, ..vm.spec.clone() },
                bricks: bricks.clone(),
                allowed_mib: run.allowed_mib,
                target_mib: vm.target_mib.map(|target| target.min(run.allowed_mib)),
                home: vm.home.clone(),
                origin: vm.origin.clone(),
                power: match run.shutdown {
                    Some(_) => Power::ShuttingDown,
                    None if run.is_paused => Power::Paused,
                    None => Power::On,
                },
                protection: run.protection.as_ref().map(|protection| protection.id),
                checkpoint: checkpoint.map(|checkpoint| (checkpoint.id, checkpoint.home.clone())),
                shared: vm.spec.shared.iter().filter_map(with_key).collect(),
            };
            let plan = plan_of(plans, &vmm.host, vm.revision);
            plan.vmms.insert(vmm.number, desired);
            for bridge in vm.spec.networks.iter().map(|nic| &nic.bridge) {
                plan.networks.extend(
                    self.records.networks.get(bridge).map(|network| (bridge.clone(), *network)),
                );
            }
        }
    }

    /// Returns the balancer of `group`, with the members that run.
    fn desired_balancer(&self, group: &Group) -> Option<DesiredBalancer> {
        let server = |vm: &Vm| {
            vm.run
                .as_ref()
                .filter(|run| run.stage == Stage::Running && vm.goal == Goal::Running)?;
            let (address, is_draining) =
                (vm.spec.networks.first()?.address?, vm.member.as_ref()?.is_draining);
            Some((vm.spec.name.clone(), DesiredServer { address, is_draining }))
        };
        Some(DesiredBalancer {
            bridge: group.bridge.clone(),
            network: *self.records.networks.get(&group.bridge)?,
            mac: self.mac_of(&group.bridge, group.address),
            address: group.address,
            port: group.spec.port,
            health_check: group.spec.health_check.clone(),
            timeout_ms: self.settings.timeout_ms(),
            servers: self.members(group).filter_map(server).collect(),
        })
    }
}
