//! Powers bricks off to fence them or to save energy, and on when they are needed.

use super::RequestError;
use super::allocations::Allocations;
use super::records::{Brick, Mode, Vm};
use super::state::Rack;
use crate::placement::{Placement, Shortage, Strategy};
use crate::{BrickKind, Name};

/// The number of timeouts after which a power command that has had no effect is run again.
const POWER_RETRY_TIMEOUTS: u32 = 12;

impl Rack {
    /// Returns whether any VM on `host` is still connected to a memory brick, which shows the host to be alive.
    pub(super) fn has_connected_vm(&self, host: &Name) -> bool {
        self.vms_on(host).filter_map(|vm| vm.run.as_ref()).any(|run| {
            let is_connected =
                |brick| self.lease(brick, &run.holder).is_some_and(|lease| lease.connected);
            run.vmm.host == *host && run.grants.keys().any(is_connected)
        })
    }

    /// Fences the silent `host` by powering it off, unless one of its VMs is still connected to a
    /// memory brick or there is no power command. Returns whether the host is being powered off.
    pub(super) fn power_off_silent(&mut self, host: &Name) -> bool {
        if !self.has_connected_vm(host) && self.settings.power_command.is_some() {
            self.set_mode(
                host,
                Mode::Fencing,
                "is being powered off, so that its VMs can be restarted",
            );
        }
        self.mode(host) == Mode::Fencing
    }

    /// Fails if the controller has no power command.
    pub(super) fn check_power_command(&self) -> Result<(), RequestError> {
        match self.settings.power_command {
            Some(_) => Ok(()),
            None => Err(RequestError::Conflict("the controller has no --power-command".into())),
        }
    }

    /// Powers on the bricks that `vm` needs besides those that are up, and returns their names. Returns
    /// `None`, and wakes nothing, if the VM would not fit even with all of them.
    pub(super) fn power_on_for_vm(&mut self, vm: &Vm) -> Option<Vec<Name>> {
        let is_off = |brick: &Name| matches!(self.mode(brick), Mode::Asleep | Mode::Waking);
        self.settings.power_command.as_ref().filter(|_| self.records.bricks.keys().any(is_off))?;
        let place_with = |kinds: &[BrickKind]| {
            let wakes = |brick: &Name| {
                is_off(brick) && self.kind(brick).is_ok_and(|kind| kinds.contains(&kind))
            };
            let all = Allocations::new(
                &self.records,
                |brick| self.report(brick),
                |brick| self.is_up(brick) || wakes(brick),
            );
            let Placement { host, shares } =
                all.inventory.place(&vm.request(), Strategy::Pack).ok()?;
            let memory = shares.iter().map(|(index, _)| &all.memory_bricks[*index]);
            Some(Vec::from_iter(
                memory.chain([&all.hosts[host]]).filter(|brick| is_off(brick)).cloned(),
            ))
        };
        let [compute, memory] = [BrickKind::Compute, BrickKind::Memory];
        let needed = place_with(&[compute])
            .or_else(|| place_with(&[memory]))
            .or_else(|| place_with(&[compute, memory]))?;
        for brick in &needed {
            self.set_mode(brick, Mode::Waking, "is needed, and is being powered on");
        }
        Some(needed)
    }

    /// Like [`Self::power_on_for_vm`], but returns one brick, and does that costly work only once in a timeout.
    pub(super) fn power_on_for_pending(&mut self, vm: &Vm) -> Option<Name> {
        let (now, timeout) = (self.now, self.settings.timeout);
        if self.soft_state(vm).woken.as_ref().is_none_or(|(time, _)| now - *time > timeout) {
            let first = self.power_on_for_vm(vm).and_then(|bricks| bricks.into_iter().next());
            self.soft_state(vm).woken = Some((now, first));
        }
        self.soft_state(vm).woken.clone()?.1
    }

    /// Powers on a brick that could end `shortage`, unless one is being powered on already. Returns
    /// that brick's name, if there is one.
    fn power_on_for(&mut self, shortage: &Shortage) -> Option<Name> {
        let kind = if shortage.is_memory() { BrickKind::Memory } else { BrickKind::Compute };
        let find = |mode| {
            self.records
                .bricks
                .iter()
                .find(|(_, brick)| brick.mode == mode && brick.registration.kind() == kind)
        };
        self.settings.power_command.as_ref()?;
        let (name, _) = find(Mode::Waking).or_else(|| find(Mode::Asleep))?;
        let name = name.clone();
        self.set_mode(&name, Mode::Waking, "is needed, and is being powered on");
        Some(name)
    }

    /// Powers on a brick if that could end `shortage`, and returns a description for the user.
    pub(super) fn handle_shortage(&mut self, shortage: &Shortage) -> String {
        match self.power_on_for(shortage) {
            Some(brick) => format!("{shortage}; {brick} is being powered on"),
            None => shortage.to_string(),
        }
    }

    /// Returns the bricks whose power commands are due, each with its mode. Each job records an
    /// event, whose commit confirms this controller's leadership before any power is switched.
    pub(super) fn take_power_jobs(&mut self) -> Vec<(Name, Mode)> {
        let is_due = |(name, brick): &(&Name, &Brick)| {
            matches!(brick.mode, Mode::Suspending | Mode::Waking | Mode::Fencing)
                && self
                    .brick_soft_state
                    .get(*name)
                    .is_none_or(|soft_state| soft_state.power_command_due <= self.now)
        };
        let jobs = Vec::from_iter(
            self.records
                .bricks
                .iter()
                .filter(is_due)
                .map(|(name, brick)| (name.clone(), brick.mode)),
        );
        for (name, _) in &jobs {
            self.brick_soft_state.entry(name.clone()).or_default().power_command_due =
                self.now + self.settings.timeout * POWER_RETRY_TIMEOUTS;
            self.record_event(name, None, "gets its power command".into());
        }
        jobs
    }

    /// Handles the `result` of the power command that was started for the brick `name` in `mode`.
    pub(super) fn finish_power_job(&mut self, name: &Name, mode: Mode, result: Result<(), String>) {
        match (result, Some(mode).filter(|mode| *mode == self.mode(name))) {
            (Err(cause), _) => {
                self.record_event(name, None, format!("has failed its power command: {cause}"))
            }
            (Ok(()), Some(Mode::Suspending)) => self.set_mode(name, Mode::Asleep, "is off"),
            (Ok(()), Some(Mode::Fencing)) => self.set_mode(name, Mode::Dead, "is off"),
            _ => {}
        }
    }
}
