//! The state that the monitor's commands and the migration threads share, and its two locks.
//!
//! The [`OperationLock`] serializes the operations that change the machine. It may be held for as
//! long as a migration takes, or as a brick is unreachable. The mutex around [`State`] is only ever
//! held for a moment, so queries are always answered.

use std::sync::Arc;
use std::time::Duration;

use net::Listener;
use parking_lot::{Condvar, Mutex};

use crate::host::Host;
use crate::machine::Machine;
use crate::migration::{MigrationError, Progress, Sessions};
use crate::{Error, Result, VmConfig};

/// How long a command waits for another operation to end.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// What all threads of one VMM share.
pub(crate) struct Shared {
    pub(crate) host: Host,
    pub(crate) state: Mutex<State>,
    operation_ended: Condvar,
}

/// The mutable part of [`Shared`].
#[derive(Default)]
pub(crate) struct State {
    pub(crate) config: VmConfig,
    machine: Option<Arc<Machine>>,
    /// The latest migration, in either direction.
    pub(crate) migration: Option<Arc<Progress>>,
    /// The listener for incoming migrations.
    pub(crate) listener: Option<Arc<Listener>>,
    pub(crate) sessions: Sessions,
    /// Why the guest that was booted here is unlikely to work.
    pub(crate) boot_warning: Option<&'static str>,
    /// Whether the VM is from a snapshot.
    pub(crate) was_loaded: bool,
    /// The name of the operation that holds the [`OperationLock`], for error messages.
    current_operation: Option<&'static str>,
    /// The number of threads that wait for that lock, apart from a schedule's.
    waiting_commands: usize,
    quitting: bool,
}

/// The exclusive right to change, install or remove the machine. Dropping it releases the lock.
pub(crate) struct OperationLock {
    pub(crate) shared: Arc<Shared>,
}

impl Shared {
    pub(crate) fn new(host: Host) -> Arc<Self> {
        Arc::new(Self { host, state: Mutex::default(), operation_ended: Condvar::new() })
    }

    /// Returns the machine, or fails if there is none.
    pub(crate) fn machine(&self) -> Result<Arc<Machine>> {
        self.state.lock().machine.clone().ok_or(Error::NotStarted)
    }

    /// Waits until `condition` holds, which an operation must bring about. Returns false after `timeout`.
    pub(crate) fn wait_for(&self, timeout: Duration, condition: impl Fn(&State) -> bool) -> bool {
        let mut state = self.state.lock();
        self.operation_ended.wait_while_for(&mut state, |state| !condition(state), timeout);
        condition(&state)
    }

    /// Takes the operation lock for the operation called `name`. Fails if the lock is still held
    /// after `timeout`, or when `should_abort` returns true.
    fn acquire(
        self: &Arc<Self>,
        name: &'static str,
        timeout: Duration,
        should_abort: fn(&State) -> bool,
    ) -> Result<OperationLock> {
        let mut state = self.state.lock();
        state.waiting_commands += 1;
        self.operation_ended.wait_while_for(
            &mut state,
            |state| state.current_operation.is_some() && !should_abort(state),
            timeout,
        );
        state.waiting_commands -= 1;
        match state.current_operation {
            Some(_) if state.migration.as_ref().is_some_and(|progress| progress.is_in_doubt()) => {
                Err(MigrationError::InDoubt.into())
            }
            Some(other) => Err(Error::Busy(other)),
            None => {
                state.current_operation = Some(name);
                Ok(OperationLock { shared: self.clone() })
            }
        }
    }

    /// Takes the operation lock for a command. Waits for a brief operation, but not for a
    /// migration, and fails once the VMM is quitting.
    pub(crate) fn lock_operation(self: &Arc<Self>, name: &'static str) -> Result<OperationLock> {
        let migrating =
            |state: &State| state.migration.as_ref().is_some_and(|progress| progress.is_active());
        let operation = self.acquire(name, LOCK_TIMEOUT, migrating)?;
        if self.is_quitting() { Err(Error::Busy("the VMM's exit")) } else { Ok(operation) }
    }

    /// Like [`Self::lock_operation`], but also fails if there is a VM.
    pub(crate) fn lock_idle(self: &Arc<Self>, name: &'static str) -> Result<OperationLock> {
        let operation = self.lock_operation(name)?;
        if self.machine().is_ok() { Err(Error::Started) } else { Ok(operation) }
    }

    /// Waits for the operation lock without a timeout. Gives up the wait when the VMM is to quit, or
    /// its VM has lost its RAM, because the lock's holder may then wait for a page for ever.
    pub(crate) fn lock_unless_ending(self: &Arc<Self>) -> Option<OperationLock> {
        let is_ending: fn(&State) -> bool = |state| {
            state.quitting
                || state.machine.as_ref().is_some_and(|machine| machine.check_has_ram().is_err())
        };
        loop {
            let operation = self.acquire("a reboot", LOCK_TIMEOUT, is_ending).ok();
            if operation.is_some() || is_ending(&self.state.lock()) {
                return operation;
            }
        }
    }

    /// Waits for the operation lock until no command wants it, so that work that is always due starves
    /// none. Returns `None` when the VMM is to quit.
    pub(crate) fn lock_after_commands(
        self: &Arc<Self>,
        name: &'static str,
    ) -> Option<OperationLock> {
        let mut state = self.state.lock();
        self.operation_ended.wait_while(&mut state, |state| {
            (state.current_operation.is_some() || state.waiting_commands > 0) && !state.quitting
        });
        (!state.quitting).then(|| {
            state.current_operation = Some(name);
            OperationLock { shared: self.clone() }
        })
    }

    pub(crate) fn is_quitting(&self) -> bool {
        self.state.lock().quitting
    }

    pub(crate) fn begin_quitting(&self) {
        self.state.lock().quitting = true;
        self.operation_ended.notify_all();
    }

    /// Refuses all further commands, and waits up to the VMM's timeout for the operation lock.
    pub(crate) fn lock_for_exit(self: &Arc<Self>) -> Option<OperationLock> {
        self.begin_quitting();
        self.acquire("the VMM's exit", self.host.settings.timeout, |_| false).ok()
    }
}

impl OperationLock {
    /// Makes `machine` the VMM's VM.
    pub(crate) fn install(&self, machine: Arc<Machine>, config: VmConfig) {
        let mut state = self.shared.state.lock();
        state.machine = Some(machine);
        state.config = config;
    }

    /// Makes the VMM idle again. The caller holds the machine, and so decides when it is dropped.
    pub(crate) fn remove_machine(&self) {
        let mut state = self.shared.state.lock();
        state.machine = None;
        state.config = VmConfig::default();
        state.boot_warning = None;
        state.was_loaded = false;
    }
}

impl Drop for OperationLock {
    fn drop(&mut self) {
        self.shared.state.lock().current_operation = None;
        self.shared.operation_ended.notify_all();
    }
}
