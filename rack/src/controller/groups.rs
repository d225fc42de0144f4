//! Groups: keeps each at the size that its load calls for, with healthy members and a load balancer.

use std::collections::BTreeMap;
use std::time::Duration;

use super::RequestError;
use super::autoscaler::{Autoscaler, GroupLoad};
use super::checkpoints::CopyRequest;
use super::error::Result;
use super::records::{Balancer, Goal, Group, Member, Mode, Vm};
use super::state::Rack;
use crate::messages::{BalancerReport, Health, ServerReport};
use crate::{GroupChange, GroupSpec, GroupView, MemberState, MemberView, Name, TokenSpec};

/// The number of timeouts for which a member may fail its health check before it is replaced.
const UNHEALTHY_TIMEOUTS: u32 = 1;
/// The number of timeouts for which a draining member may keep connections.
const DRAIN_TIMEOUTS: u32 = 30;
/// After each member that has been of no use, the next waits twice as long, up to this many doublings.
const MAX_BACKOFF_DOUBLINGS: u32 = 6;

/// What this leader remembers about a group. Times are on the clock [`Rack::now`].
#[derive(Default)]
pub(super) struct GroupSoftState {
    autoscaler: Autoscaler,
    /// Each member's state, and since when it has had it.
    members: BTreeMap<Name, (MemberState, Duration)>,
    /// The members that have been added since one last became healthy.
    unproven: u32,
    /// When members may next be added or replaced.
    next_change_at: Duration,
    /// Why the last member could not be added.
    failure: Option<String>,
}

impl Group {
    /// Returns the balancer, unless it is being stopped.
    pub(super) fn active_balancer(&self) -> Option<&Balancer> {
        self.balancer.as_ref().filter(|balancer| balancer.stopped_in.is_none())
    }
}

impl Rack {
    fn group(&self, caller: &TokenSpec, name: &Name) -> Result<&Group> {
        let group =
            self.records.groups.get(name).filter(|group| caller.can_see(Some(&group.project)));
        group.ok_or_else(|| RequestError::NotFound(format!("there is no group called {name}")))
    }

    /// Returns the VMs of `group`, including those that are being deleted.
    pub(super) fn members<'a>(&'a self, group: &'a Group) -> impl Iterator<Item = &'a Vm> {
        let named = self
            .records
            .vms
            .range(group.spec.name.clone()..)
            .take_while(|(name, _)| name.starts_with(&*group.spec.name));
        named
            .map(|(_, vm)| vm)
            .filter(|vm| vm.member.as_ref().is_some_and(|member| member.group == group.spec.name))
    }

    fn balancer_report(&self, group: &Group) -> Option<&BalancerReport> {
        let balancer = group.active_balancer()?;
        self.report(&balancer.host)?.balancers.get(&balancer.number)
    }

    fn server_report(&self, group: &Group, vm: &Vm) -> Option<&ServerReport> {
        self.balancer_report(group)?.servers.get(&vm.spec.name)
    }

    fn member_state(&self, group: &Group, vm: &Vm) -> MemberState {
        match self.server_report(group, vm).map(|server| server.health) {
            _ if vm.goal != Goal::Running
                || vm.member.as_ref().is_some_and(|member| member.is_draining) =>
            {
                MemberState::Draining
            }
            Some(Health::Up) => MemberState::Healthy,
            Some(Health::Down) => MemberState::Unhealthy,
            _ => MemberState::Starting,
        }
    }

    /// Creates a group with its first member, so that one which can have none is refused with the cause.
    pub(crate) fn create_group(&mut self, caller: &TokenSpec, spec: GroupSpec) -> Result<()> {
        spec.validate().map_err(RequestError::Invalid)?;
        let checkpoint = self.complete_checkpoint(caller, &spec.checkpoint)?;
        if self.records.groups.contains_key(&spec.name) {
            return Err(RequestError::Conflict(format!(
                "there is a group called {} already",
                spec.name
            )));
        }
        let conflict =
            |cause: &str| RequestError::Conflict(format!("the VM in {} {cause}", spec.checkpoint));
        let bridge =
            checkpoint.spec.networks.first().ok_or_else(|| conflict("has no NIC"))?.bridge.clone();
        let (project, address) =
            (checkpoint.spec.project(), self.free_address(&bridge, None, &[])?);
        checkpoint
            .addresses
            .first()
            .copied()
            .flatten()
            .ok_or_else(|| conflict("had no IPv4 address"))?;
        let group = Group {
            size: spec.min,
            spec,
            project,
            bridge,
            address,
            balancer: None,
            is_deleted: false,
        };
        self.records.groups.put(group.spec.name.clone(), group.clone());
        self.add_member(&group).inspect_err(|_| self.records.groups.remove(&group.spec.name))
    }

    pub(crate) fn change_group(
        &mut self,
        caller: &TokenSpec,
        name: &Name,
        change: &GroupChange,
    ) -> Result<()> {
        let mut group = self.group(caller, name)?.clone();
        let spec = &mut group.spec;
        spec.apply(change);
        spec.validate().map_err(RequestError::Invalid)?;
        group.size = group.size.clamp(spec.min, spec.max);
        self.records.groups.put(name.clone(), group);
        Ok(())
    }

    /// Marks a group for deletion, with its members and without draining them. Its checkpoint stays.
    pub(crate) fn delete_group(&mut self, caller: &TokenSpec, name: &Name) -> Result<()> {
        let group = self.group(caller, name)?.clone();
        self.records.groups.put(name.clone(), Group { is_deleted: true, ..group });
        Ok(())
    }

    fn add_member(&mut self, group: &Group) -> Result<()> {
        let name = format!("{}-{}", group.spec.name, self.records.head.next_number());
        let request =
            CopyRequest { name: name.parse().map_err(RequestError::Invalid)?, protect: false };
        let member = Member { group: group.spec.name.clone(), is_draining: false };
        self.admit_clone(&group.spec.checkpoint, &request, Some(member))
    }

    fn record_group_event(&mut self, group: &Group, text: String) {
        self.record_event(&group.spec.name, Some(group.project.clone()), text);
    }

    pub(super) fn reconcile_groups(&mut self) {
        for (name, before) in (*self.records.groups).clone() {
            let (mut group, mut soft_state) =
                (before.clone(), self.group_soft_state.remove(&name).unwrap_or_default());
            self.reconcile_balancer(&mut group);
            self.follow_members(&group, &mut soft_state);
            if !group.is_deleted {
                self.scale(&mut group, &mut soft_state);
                self.replace_unhealthy(&group, &mut soft_state);
                self.reach_size(&group, &mut soft_state);
            } else if soft_state.members.is_empty() && group.balancer.is_none() {
                self.records.groups.remove(&name);
                self.record_group_event(&group, "has been deleted".into());
                continue;
            }
            self.group_soft_state.insert(name.clone(), soft_state);
            if group != before {
                self.records.groups.put(name, group);
            }
        }
    }

    /// Keeps one balancer running on a host that is up. Two would share an address, so the next starts only
    /// when the last has been stopped, or its host has fallen silent together with its VMs.
    fn reconcile_balancer(&mut self, group: &mut Group) {
        let has_bridge = |host: &&Name| {
            let index = self.allocations.index(host);
            index.is_some_and(|index| {
                self.allocations.inventory.hosts.free(index).bridges.contains(&group.bridge)
            })
        };
        let balancers_on = |host: &&Name| {
            self.records
                .groups
                .values()
                .filter(|other| {
                    other.balancer.as_ref().is_some_and(|balancer| balancer.host == **host)
                })
                .count()
        };
        let mut candidates = self.allocations.hosts.iter().filter(has_bridge);
        let Some(Balancer { host, number, stopped_in }) = &mut group.balancer else {
            if let Some(host) =
                candidates.min_by_key(balancers_on).cloned().filter(|_| !group.is_deleted)
            {
                self.record_group_event(group, format!("has its balancer on {host}"));
                group.balancer = Some(Balancer {
                    host,
                    number: self.records.head.next_number(),
                    stopped_in: None,
                });
            }
            return;
        };
        let is_lost = self.is_dead(host) || self.is_silent(host) && !self.has_connected_vm(host);
        let has_stopped = |revision| {
            self.report(host).is_some_and(|report| {
                report.revision >= revision && !report.balancers.contains_key(number)
            })
        };
        let must_leave = self.mode(host) != Mode::Active && candidates.next().is_some()
            || self.mode(host) == Mode::Retiring;
        if is_lost || stopped_in.is_some_and(has_stopped) {
            group.balancer = None;
        } else if group.is_deleted || must_leave {
            stopped_in.get_or_insert(self.records.head.revision + 1);
        }
    }

    /// Notes each member's state, and deletes those that have ended or have been drained.
    fn follow_members(&mut self, group: &Group, soft_state: &mut GroupSoftState) {
        let mut known = std::mem::take(&mut soft_state.members);
        for vm in Vec::from_iter(self.members(group).cloned()) {
            let (state, before) = (self.member_state(group, &vm), known.remove(&vm.spec.name));
            let since =
                before.filter(|(old, _)| *old == state).map_or(self.now, |(_, since)| since);
            if state == MemberState::Healthy && before.is_some_and(|(old, _)| old != state) {
                (soft_state.unproven, soft_state.next_change_at, soft_state.failure) =
                    (0, Duration::ZERO, None);
            }
            if vm.is_new() && vm.goal == Goal::Deleted && vm.cause.is_some() {
                soft_state.failure.clone_from(&vm.cause);
            }
            soft_state.members.insert(vm.spec.name.clone(), (state, since));
            let is_idle = self.balancer_report(group).is_some_and(|report| {
                report
                    .servers
                    .get(&vm.spec.name)
                    .is_none_or(|server| server.is_draining && server.connections == 0)
            });
            let is_drained = state == MemberState::Draining
                && (is_idle || self.now - since > self.settings.timeout * DRAIN_TIMEOUTS);
            if vm.goal != Goal::Deleted
                && (group.is_deleted || is_drained || vm.goal != Goal::Running)
            {
                self.store_vm(Vm { goal: Goal::Deleted, ..vm });
            }
        }
    }

    /// Sets the group's size from its load. A member that is starting would distort that.
    fn scale(&mut self, group: &mut Group, soft_state: &mut GroupSoftState) {
        let Some(report) = self.balancer_report(group).filter(|report| report.problem.is_none())
        else {
            return;
        };
        let serving =
            self.members(group).filter(|vm| self.member_state(group, vm) != MemberState::Starting);
        let cpu = serving.filter_map(|vm| {
            Some((self.last_vmm_report(vm)?.load.busy_cores / vm.spec.vcpus as f64).min(1.0))
        });
        let load = GroupLoad { cpu: cpu.sum(), connections: report.connections };
        let size = soft_state.autoscaler.step(self.now, &group.spec, group.size, load);
        if size != group.size {
            let verb = if size > group.size { "grows" } else { "shrinks" };
            self.record_group_event(group, format!("{verb} from {} to {size} members", group.size));
            group.size = size;
        }
    }

    fn drain_member(&mut self, name: &Name, soft_state: &mut GroupSoftState) {
        let mut vm = self.records.vms[name].clone();
        vm.member.iter_mut().for_each(|member| member.is_draining = true);
        soft_state.members.insert(name.clone(), (MemberState::Draining, self.now));
        self.store_vm(vm);
    }

    /// Drains one member that has been unhealthy for long enough.
    fn replace_unhealthy(&mut self, group: &Group, soft_state: &mut GroupSoftState) {
        let is_overdue = |(_, (state, since)): &(&Name, &(MemberState, Duration))| {
            *state == MemberState::Unhealthy
                && self.now - *since > self.settings.timeout * UNHEALTHY_TIMEOUTS
        };
        let unhealthy = soft_state.members.iter().find(is_overdue).map(|(name, _)| name.clone());
        if let Some(name) = unhealthy.filter(|_| self.now >= soft_state.next_change_at) {
            self.record_group_event(
                group,
                format!("replaces {name}, which fails its health check"),
            );
            self.drain_member(&name, soft_state);
        }
    }

    /// Adds or drains members until the group has its size. The least healthy go first, and then the newest.
    fn reach_size(&mut self, group: &Group, soft_state: &mut GroupSoftState) {
        let mut active = Vec::from_iter(
            soft_state
                .members
                .clone()
                .into_iter()
                .filter(|(_, (state, _))| *state != MemberState::Draining),
        );
        active.sort_by_key(|(_, (state, since))| (*state != MemberState::Healthy, *since));
        for (name, _) in active.iter().skip(group.size) {
            self.drain_member(name, soft_state);
        }
        if active.len() >= group.size || self.now < soft_state.next_change_at {
            return;
        }
        if let Err(error) = (active.len()..group.size).try_for_each(|_| self.add_member(group)) {
            soft_state.failure = Some(error.to_string());
        }
        let backoff =
            self.settings.timeout / 2 * (1 << soft_state.unproven.min(MAX_BACKOFF_DOUBLINGS));
        (soft_state.unproven, soft_state.next_change_at) =
            (soft_state.unproven.saturating_add(1), self.now + backoff);
    }

    fn group_view(&self, group: &Group) -> GroupView {
        let member = |vm: &Vm| MemberView {
            name: vm.spec.name.clone(),
            state: self.member_state(group, vm),
            connections: self.server_report(group, vm).map_or(0, |server| server.connections),
        };
        let (members, report) =
            (Vec::from_iter(self.members(group).map(member)), self.balancer_report(group));
        let count = |state| members.iter().filter(|member| member.state == state).count();
        let failure = self
            .group_soft_state
            .get(&group.spec.name)
            .and_then(|soft_state| soft_state.failure.as_ref());
        let cause = match (&group.balancer, report) {
            _ if group.is_deleted => Some("it is being deleted".into()),
            (None, _) => {
                Some(format!("no compute brick on {} is up to run its balancer", group.bridge))
            }
            (Some(Balancer { host, .. }), _) if self.is_silent(host) => {
                Some(format!("{host}, which runs its balancer, is silent"))
            }
            (Some(Balancer { host, .. }), Some(BalancerReport { problem: Some(cause), .. })) => {
                Some(format!("its balancer does not run on {host}: {cause}"))
            }
            _ if count(MemberState::Unhealthy) > 0 => Some(format!(
                "{} of its members fail their health check, {} port {}, and are being replaced",
                count(MemberState::Unhealthy),
                group
                    .spec
                    .health_check
                    .as_ref()
                    .map_or("a connection to".into(), |path| format!("GET {path} on")),
                group.spec.port
            )),
            _ => failure
                .filter(|_| count(MemberState::Healthy) < group.size)
                .map(|cause| format!("it cannot add a member: {cause}")),
        };
        GroupView {
            spec: group.spec.clone(),
            project: group.project.clone(),
            address: group.address,
            host: group.active_balancer().map(|balancer| balancer.host.clone()),
            size: group.size,
            open_connections: report.map_or(0, |report| report.connections),
            members,
            cause,
        }
    }

    pub(crate) fn describe_group(&self, caller: &TokenSpec, name: &Name) -> Result<GroupView> {
        self.group(caller, name).map(|group| self.group_view(group))
    }

    /// Returns the views of all groups that `caller` may see.
    pub(crate) fn describe_groups(&self, caller: &TokenSpec) -> Vec<GroupView> {
        let groups =
            self.records.groups.values().filter(|group| caller.can_see(Some(&group.project)));
        groups.map(|group| self.group_view(group)).collect()
    }
}
