//! The lifecycle of bricks: joining, heartbeats, draining and leaving.

use net::{Certificate, HostRole};
use serde::Deserialize;
use utoipa::ToSchema;

use super::RequestError;
use super::records::{Brick, Mode};
use super::state::Rack;
use crate::messages::{Heartbeat, Registration, Resources};
use crate::{BrickKind, Name};

/// The upper bound on any one resource of a brick or a project, which keeps all sums from
/// overflowing.
pub(super) const MAX_AMOUNT: usize = 1 << 32;

/// An administrative action on a brick.
#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum BrickAction {
    /// Move all VMs or segments off the brick.
    Drain,
    /// Put the brick back in use after a drain, or after it was declared dead.
    Activate,
    /// Drain the brick, and then power it off.
    PowerOff,
    /// Power the brick on.
    PowerOn,
    /// Confirm that the brick runs nothing. If that is wrong, its VMs can run twice and corrupt
    /// their disks.
    DeclareDead,
}

impl Registration {
    pub(super) fn kind(&self) -> BrickKind {
        match self.resources {
            Resources::Compute { .. } => BrickKind::Compute,
            Resources::Memory { .. } => BrickKind::Memory,
        }
    }
}

impl Rack {
    /// Checks that `certificate` may speak for the brick `name`. Returns the host that the brick is bound to.
    pub(super) fn bind_to_host(
        &self,
        name: &Name,
        kind: BrickKind,
        certificate: Option<&Certificate>,
    ) -> Result<Option<String>, RequestError> {
        let bound = self.records.bricks.get(name).and_then(|brick| brick.host.clone());
        let Some(certificate) = certificate else { return Ok(bound) };
        let role = if kind == BrickKind::Compute { HostRole::Compute } else { HostRole::Memory };
        certificate.require_role(role).map_err(RequestError::Forbidden)?;
        let host = bound.unwrap_or_else(|| certificate.host().into());
        if host != certificate.host() && !certificate.names.contains(&host) {
            return Err(RequestError::Forbidden(format!(
                "{name} belongs to the host {host}, and not to {}; to move the name, remove that brick first",
                certificate.host()
            )));
        }
        Ok(Some(host))
    }

    /// Registers or updates the brick that has sent a heartbeat, and keeps its report. There is a
    /// `certificate` whenever the controller has TLS.
    ///
    /// Fails if the brick belongs to another rack, or if its name belongs to another brick or host.
    pub(super) fn handle_heartbeat(
        &mut self,
        Heartbeat { name, registration, rack_id, report }: Heartbeat,
        certificate: Option<&Certificate>,
    ) -> Result<(), RequestError> {
        let host = self.bind_to_host(&name, registration.kind(), certificate)?;
        if rack_id.is_some_and(|id| id != self.records.head.rack_id) {
            return Err(RequestError::Conflict(
                "it belongs to another rack, or this one's store has been replaced".into(),
            ));
        }
        let largest = match registration.resources {
            Resources::Compute { cores, vcpus, cache_mib, .. } => cores.max(vcpus).max(cache_mib),
            Resources::Memory { segments, .. } => segments,
        };
        let held = report.vmms.values().filter_map(|vmm| Some(vmm.memory.as_ref()?.segments));
        let sealed = report.checkpoints.values().copied().chain([report.sealed_segments]);
        let is_version_long =
            registration.version.as_ref().is_some_and(|version| version.len() > 64);
        if held.chain(sealed).fold(largest, usize::max) > MAX_AMOUNT || is_version_long {
            return Err(RequestError::Invalid("its figures cannot be true".into()));
        }
        let known = self.records.bricks.get(&name);
        let is_other = |known: &&Brick| {
            known.registration.identity != registration.identity
                || known.registration.kind() != registration.kind()
        };
        if let Some(known) = known.filter(is_other) {
            // A memory brick that restarts has lost its leases. A host may still run its VMs.
            let is_replaceable = match (known.registration.kind(), registration.kind()) {
                (BrickKind::Memory, BrickKind::Memory) => true,
                _ => self.allocations.vms(&name).is_empty(),
            };
            if !is_replaceable || self.report(&name).is_some() && !self.is_dead(&name) {
                return Err(RequestError::Conflict(format!(
                    "another brick is called {name}; if that one is off, declare it dead"
                )));
            }
        }
        let is_new_session =
            known.is_none_or(|known| known.registration.session != registration.session);
        let mode = match known.map_or(Mode::Active, |known| known.mode) {
            // Only a new session counts, because a heartbeat from before the power-off may arrive
            // late.
            Mode::Asleep if is_new_session => Mode::Active,
            Mode::Waking if is_new_session || self.has_reported_since_mode_change(&name) => {
                Mode::Active
            }
            mode => mode,
        };
        let is_empty =
            known.is_none_or(|known| is_other(&known)) && registration.kind() == BrickKind::Memory;
        let is_filling = is_empty || known.is_some_and(|known| known.is_filling);
        let brick = Brick { registration, mode, host, is_filling };
        if known != Some(&brick) {
            self.records.bricks.put(name.clone(), brick);
            self.record_event(&name, None, "has joined".into());
        }
        let soft_state = self.brick_soft_state.entry(name).or_default();
        // A heartbeat that timed out at its sender may arrive after its successor.
        if is_new_session
            || soft_state.report.as_ref().is_none_or(|last| last.revision <= report.revision)
        {
            soft_state.last_heartbeat = self.now;
            soft_state.report = Some(report);
        }
        Ok(())
    }

    /// Returns whether `brick` has already sent a heartbeat since its mode last changed.
    fn has_reported_since_mode_change(&self, brick: &Name) -> bool {
        self.brick_soft_state
            .get(brick)
            .is_some_and(|soft_state| soft_state.last_heartbeat > soft_state.mode_changed_at)
    }

    /// Changes a brick's mode, and records the event `text`. Nothing more is placed on the brick
    /// until the next round. Does nothing if the brick has that mode already.
    pub(super) fn set_mode(&mut self, name: &Name, mode: Mode, text: &str) {
        let Some(brick) = self.records.bricks.get(name).filter(|brick| brick.mode != mode) else {
            return;
        };
        self.records.bricks.put(name.clone(), Brick { mode, ..brick.clone() });
        let soft_state = self.brick_soft_state.entry(name.clone()).or_default();
        soft_state.power_command_due = self.now;
        soft_state.mode_changed_at = self.now;
        if let Some(index) =
            self.allocations.by_brick.get_mut(name).and_then(|allocation| allocation.index.take())
        {
            match self.records.bricks[name].registration.kind() {
                BrickKind::Compute => self.allocations.inventory.hosts.close(index),
                BrickKind::Memory => self.allocations.inventory.pool.set(index, 0),
            }
        }
        self.record_event(name, None, text.into());
    }

    /// Returns whether nothing uses `brick`, according to both the records and the brick's own
    /// report.
    pub(super) fn is_empty(&self, brick: &Name) -> bool {
        self.allocations.vms(brick).is_empty()
            && self.report(brick).is_some_and(|report| {
                report.vmms.len()
                    + report.leases.len()
                    + report.balancers.len()
                    + report.checkpoints.len()
                    + report.shared.len()
                    == 0
            })
            && !self.has_checkpoints(brick)
            && !self.has_shared(brick)
    }

    /// Records which bricks have fallen silent or come back, and advances those that are to be
    /// powered off.
    pub(super) fn reconcile_bricks(&mut self) {
        for name in Vec::from_iter(self.records.bricks.keys().cloned()) {
            let (mode, is_silent) = (self.mode(&name), self.is_silent(&name));
            let was_silent = &mut self.brick_soft_state.entry(name.clone()).or_default().was_silent;
            let is_expected = matches!(mode, Mode::Active | Mode::Draining | Mode::Retiring);
            if std::mem::replace(was_silent, is_silent) != is_silent && is_expected {
                self.record_event(
                    &name,
                    None,
                    if is_silent { "is silent" } else { "is heard from" }.into(),
                );
            }
            let is_due = self.brick_soft_state[&name].power_command_due <= self.now;
            if mode == Mode::Fencing && is_due && self.report(&name).is_some() {
                self.set_mode(&name, Mode::Active, "is back, and stays on");
            }
            if mode == Mode::Retiring && self.is_empty(&name) {
                self.set_mode(&name, Mode::Suspending, "is empty, and is being powered off");
            }
        }
    }

    /// Returns the kind of `brick`, or fails if there is no such brick.
    pub(super) fn kind(&self, brick: &Name) -> Result<BrickKind, RequestError> {
        let known = self.records.bricks.get(brick).map(|record| record.registration.kind());
        known.ok_or_else(|| RequestError::NotFound(format!("there is no brick called {brick}")))
    }

    /// Changes a brick's mode as `action` asks. Fails if its current mode does not allow that.
    pub(crate) fn act_on_brick(
        &mut self,
        name: &Name,
        action: BrickAction,
    ) -> Result<(), RequestError> {
        use Mode::{Active, Asleep, Dead, Draining, Fencing, Retiring, Suspending, Waking};

        self.kind(name)?;
        let conflict = |why: &str| Err(RequestError::Conflict(format!("{name} {why}")));
        let (mode, text) = match (action, self.mode(name)) {
            (BrickAction::DeclareDead, _) if !self.is_silent(name) => {
                return conflict("is sending heartbeats");
            }
            (BrickAction::DeclareDead, _) => (Dead, "has been declared dead"),
            (BrickAction::Drain, Active | Draining | Retiring) => (Draining, "is being drained"),
            (BrickAction::PowerOff, Active | Draining | Retiring) => self
                .check_power_command()
                .map(|()| (Retiring, "is being emptied, to be powered off"))?,
            (BrickAction::PowerOn, Asleep | Waking | Dead) => {
                self.check_power_command().map(|()| (Waking, "is being powered on"))?
            }
            (BrickAction::PowerOn, _) => return conflict("is not off"),
            (BrickAction::Activate, Active | Draining | Retiring | Dead) => (Active, "is in use"),
            // The brick still sends heartbeats, so its power command has failed.
            (BrickAction::Activate, Suspending | Fencing) if self.report(name).is_some() => {
                (Active, "is in use")
            }
            _ => return conflict("is off, or its power is being switched"),
        };
        self.set_mode(name, mode, text);
        Ok(())
    }

    /// Removes a brick from the records. Fails unless it is silent and no VM uses it.
    pub(crate) fn remove_brick(&mut self, name: &Name) -> Result<(), RequestError> {
        self.kind(name)?;
        if !self.allocations.vms(name).is_empty() || !self.is_silent(name) {
            return Err(RequestError::Conflict(format!(
                "{name} still runs or has VMs; drain it and stop it first"
            )));
        }
        self.records.bricks.remove(name);
        self.brick_soft_state.remove(name);
        self.record_event(name, None, "has left".into());
        Ok(())
    }
}
