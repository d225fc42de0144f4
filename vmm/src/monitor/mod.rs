//! The monitor: [`Vmm`], with the commands that every front end calls, and the main loop.
//!
//! A command that changes the VM holds the operation lock (see `crate::shared`), and a query does
//! not. The commands for devices are in `devices` and `hotplug`, those for the VM's size in `resizing`, and those
//! that save it in `snapshots` and `checkpoints`.

mod checkpoints;
mod devices;
mod hotplug;
mod resizing;
mod snapshots;
mod stalls;
mod stock_kernel;

use std::num::NonZeroU64;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use ::devices::{Console, MmdsStore};
use net::Endpoint;
use parking_lot::Mutex;
use remote_mem::{Pager, Region};

use crate::host::Host;

use crate::config::remote_memory;
use crate::host::{Settings, Wakeup};
use crate::kvm::StopReason;
use crate::machine::Machine;
use crate::migration::{self, MigrationError};
use crate::shared::Shared;
use crate::x86::BootImages;
use crate::{
    Error, Event, ExitReason, Firmware, MemoryReport, MemoryState, MigrationReport,
    MigrationRequest, MigrationStatus, OnReboot, Overrides, Phase, RemoteMemoryChange, Result,
    SharedMemory, VmConfig, ram,
};

/// Keeps a guest that crashes at once from keeping the host busy, and from filling its log.
const REBOOT_DELAY: Duration = Duration::from_millis(250);

/// Whether there is a VM, and whether it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RunState {
    /// No VM has started, or the VM has migrated away.
    Idle,
    /// The VM is running.
    Running,
    /// The VM is paused.
    Paused,
}

/// The monitor of one VM. Any thread may call its methods, and queries never wait for commands.
pub struct Vmm {
    shared: Arc<Shared>,
    wakeups: Mutex<Receiver<Wakeup>>,
}

impl Vmm {
    /// Creates a monitor with no VM. Some thread must call [`Self::run`].
    pub fn new(settings: Settings, console: Console) -> Self {
        let (host, wakeups) = Host::new(settings, console);
        Self { shared: Shared::new(host), wakeups: wakeups.into() }
    }

    /// The settings that the monitor was created with.
    pub fn settings(&self) -> &Settings {
        &self.shared.host.settings
    }

    /// The VM's configuration.
    pub fn config(&self) -> VmConfig {
        self.shared.state.lock().config.clone()
    }

    /// Whether there is a VM, and whether it runs.
    pub fn state(&self) -> RunState {
        match self.shared.machine().map(|machine| machine.appears_running()) {
            Err(_) => RunState::Idle,
            Ok(true) => RunState::Running,
            Ok(false) => RunState::Paused,
        }
    }

    /// Whether the guest is paused because it has shut down: see [`Settings::pauses_on_shutdown`].
    pub fn has_shut_down(&self) -> bool {
        let has_stopped =
            |machine: Arc<Machine>| !machine.is_running() && machine.vm.stop.lock().is_some();
        self.settings().pauses_on_shutdown && self.shared.machine().is_ok_and(has_stopped)
    }

    /// Why the guest that has been booted is unlikely to work on this host, if there is a reason.
    pub fn boot_warning(&self) -> Option<&'static str> {
        self.shared.state.lock().boot_warning
    }

    /// Applies `change` to the configuration of a VM that has not started. Fails, and changes
    /// nothing, if the result is invalid or its kernel or a new disk cannot be opened.
    pub fn configure(&self, change: impl FnOnce(&mut VmConfig)) -> Result<()> {
        let _operation = self.shared.lock_idle("a change of configuration")?;
        let mut config = self.config();
        change(&mut config);
        config.validate()?;
        config.shared_memory.iter_mut().try_for_each(SharedMemory::load)?;
        check_boot_images(&config)?;
        let old_drives = self.config().drives;
        let is_new = |drive: &crate::Drive| {
            !old_drives.iter().any(|old| {
                (&old.path, old.format, old.read_only)
                    == (&drive.path, drive.format, drive.read_only)
            })
        };
        config
            .drives
            .iter_mut()
            .filter(|drive| is_new(drive))
            .try_for_each(|drive| drive.probe(self.settings().timeout))?;
        self.shared.state.lock().config = config;
        Ok(())
    }

    /// The document of the metadata service, which may be changed at any time.
    pub fn metadata(&self) -> &MmdsStore {
        &self.shared.host.metadata
    }

    /// Sends the console's output to `file`, for a VM that has not started.
    pub fn set_console_output(&self, file: std::fs::File) -> Result<()> {
        let _operation = self.shared.lock_idle("a change of console")?;
        self.shared.host.console.lock().set_output(file);
        Ok(())
    }

    /// Calls `observer` for every event from now on. The observer must not block or give commands.
    pub fn add_observer(&self, observer: impl Fn(Event) + Send + Sync + 'static) {
        self.shared.host.observers.add(Box::new(observer));
    }

    /// The ids of the vCPUs' threads.
    pub fn vcpu_threads(&self) -> Vec<i32> {
        self.shared.machine().map(|machine| machine.vcpus.thread_ids()).unwrap_or_default()
    }

    /// Boots the VM. If that fails, nothing is left of the attempt. A VM from a snapshot is only
    /// resumed, because some of Firecracker's clients start it after loading it.
    pub fn start(&self) -> Result<()> {
        let was_loaded = self.shared.state.lock().was_loaded;
        if was_loaded { self.resume() } else { self.boot(true) }
    }

    /// Like [`Self::start`], but leaves the guest paused before its first instruction.
    pub fn start_paused(&self) -> Result<()> {
        self.boot(false)
    }

    fn boot(&self, run: bool) -> Result<()> {
        let operation = self.shared.lock_idle("the start of the VM")?;
        let mut config = self.config();
        self.settings().apply_defaults(&mut config);
        config.firmware.iter_mut().try_for_each(Firmware::measure)?;
        config.choose_shared_access();
        config.validate()?;
        let machine = Machine::boot(&config, &self.shared.host)?;
        machine.acquire_and_run(run)?;
        let warning = match &config.boot {
            Some(boot) => stock_kernel::boot_warning(&boot.kernel),
            None => crate::check_hardware_virtualisation().err(),
        };
        if let Some(warning) = warning {
            log::warn!("{warning}");
        }
        operation.install(machine.into(), config);
        let mut state = self.shared.state.lock();
        state.listener = None;
        state.boot_warning = warning;
        Ok(())
    }

    /// Stops the vCPUs and devices. The guest's clocks keep running.
    pub fn pause(&self) -> Result<()> {
        // A drain leaves the vCPUs alone, and lasts for as long as its source is cut off.
        let MigrationReport { status, phase, .. } = self.migration();
        let is_draining = (status, phase) == (MigrationStatus::Active, Some(Phase::Drain));
        let _operation =
            if is_draining { None } else { Some(self.shared.lock_operation("a pause")?) };
        stalls::pause(&*self.shared.machine()?);
        Ok(())
    }

    /// Resumes a paused VM: at once, or as soon as no drive is [stalled](Self::stalled_drives).
    pub fn resume(&self) -> Result<()> {
        let _operation = self.shared.lock_operation("a resumption")?;
        if self.has_shut_down() {
            return Err(Error::ShutDown);
        }
        stalls::resume(&*self.shared.machine()?)
    }

    /// Presses the ACPI power button, which asks the guest to shut down.
    pub fn press_power_button(&self) -> Result<()> {
        let _operation = self.shared.lock_operation("a press of the power button")?;
        self.shared.machine()?.board.power.press_button();
        self.shared.host.observers.notify(Event::PowerButton);
        Ok(())
    }

    /// Returns whether the guest would notice a press of the power button.
    pub fn is_power_button_enabled(&self) -> Result<bool> {
        Ok(self.shared.machine()?.board.power.is_button_enabled())
    }

    /// Presses Ctrl-Alt-Del, or the power button if the guest uses no keyboard.
    pub fn send_ctrl_alt_del(&self) -> Result<()> {
        let operation = self.shared.lock_operation("a press of keys")?;
        let machine = self.shared.machine()?;
        let is_delivered =
            machine.board.keyboard.as_ref().is_some_and(|keyboard| keyboard.send_ctrl_alt_del());
        drop(machine);
        drop(operation);
        if is_delivered { Ok(()) } else { self.press_power_button() }
    }

    /// Restarts the VM without asking the guest. Its RAM is cleared.
    pub fn reset(&self) -> Result<()> {
        let _operation = self.shared.lock_operation("a reset")?;
        self.restart(&*self.shared.machine()?, false)
    }

    /// Resets `machine` and tells the observers. The caller holds the operation lock.
    fn restart(&self, machine: &Machine, by_guest: bool) -> Result<()> {
        check_boot_images(&self.config())?;
        machine.board.hotplug.eject_requested();
        self.remove_ejected(machine);
        let config = self.config();
        machine.reset(&config, || self.shared.is_quitting())?;
        self.shared.host.observers.notify(Event::Reset { by_guest });
        Ok(())
    }

    /// Reports the settings and statistics of the VM's remote memory. Fails if its RAM is local.
    pub fn remote_memory(&self) -> Result<MemoryReport> {
        let machine = self.shared.machine().ok();
        let remote = machine.as_ref().and_then(|machine| machine.ram.remote.clone());
        let trouble = machine.and_then(|machine| machine.checkpoints.trouble(&machine));
        let mut report = ram::memory_report(
            self.config().remote_memory.ok_or(Error::LocalRam)?,
            remote.as_ref(),
        );
        if report.state == MemoryState::Healthy && trouble.is_some() {
            (report.state, report.cause) = (MemoryState::Degraded, trouble);
        }
        Ok(report)
    }

    /// The health of the VM's memory, which is far cheaper to get than [`Self::remote_memory`].
    /// Local RAM is always healthy.
    pub fn memory_state(&self) -> MemoryState {
        let remote = self.shared.machine().ok().and_then(|machine| machine.ram.remote.clone());
        remote.map_or(MemoryState::Healthy, |remote| MemoryState::from_health(&remote.health()))
    }

    /// Returns the pager of `machine`, or an error that says why it has none.
    fn pager(machine: &Machine) -> Result<&Arc<Pager>> {
        machine
            .ram
            .pager()
            .ok_or(machine.ram.direct_lease().map_or(Error::LocalRam, |_| Error::NotPaged))
    }

    /// Changes how a running VM's memory is cached, or which bricks it is on.
    pub fn change_remote_memory(&self, change: RemoteMemoryChange) -> Result<()> {
        let _operation = self.shared.lock_operation("a change to remote memory")?;
        let machine = self.shared.machine()?;
        let pager = Self::pager(&machine)?;
        let changes_bricks = change.bricks.is_some();
        let replicas = change.replicas;
        let remote = self.config().remote_memory.ok_or(Error::LocalRam)?;
        let remote = remote_memory::with_change(&remote, change)?;
        let config = VmConfig { remote_memory: Some(remote.clone()), ..self.config() };
        config.validate()?;
        if let Some(replicas) = replicas {
            pager.lease().set_replication(&remote.bricks, replicas as usize)?;
        } else if changes_bricks {
            pager.lease().set_bricks(&remote.bricks)?;
        }
        machine.divide_cache(&config)?;
        self.shared.state.lock().config.remote_memory = Some(remote);
        Ok(())
    }

    /// Starts to record the VM's page faults in a new CSV file at `path`, or with `None` stops. A
    /// trace also stops when the VM exits or migrates.
    pub fn trace_faults(&self, path: Option<&Path>) -> Result<()> {
        let _operation = self.shared.lock_operation("a change of trace")?;
        let machine = self.shared.machine()?;
        let pager = Self::pager(&machine)?;
        match path {
            Some(path) => machine.ram.start_trace(pager, path),
            None => machine.ram.stop_trace(),
        }
    }

    /// The guest's RAM if it is local, for experiments that page it by other means.
    pub fn local_ram(&self) -> Option<Arc<Region>> {
        let machine = self.shared.machine().ok()?;
        machine.ram.remote.is_none().then(|| machine.ram.region.clone())
    }

    /// Starts to listen at `url` for an incoming migration, until a VM has arrived.
    pub fn receive_migration(&self, url: &Endpoint, overrides: Overrides) -> Result<()> {
        migration::check_url(url)?;
        let _operation = self.shared.lock_idle("preparation for a migration")?;
        // Close the old listener first, because the new one may want its port.
        self.shared.state.lock().listener = None;
        let listener = migration::listen(&self.shared, url, overrides)?;
        let mut state = self.shared.state.lock();
        state.listener = Some(listener);
        state.migration = None;
        Ok(())
    }

    /// Starts to migrate the VM in the background. [`Self::migration`] reports the progress.
    pub fn send_migration(&self, request: MigrationRequest) -> Result<()> {
        migration::check_url(&request.destination)?;
        self.config().check_migratable()?;
        let operation = self.shared.lock_operation("a migration")?;
        let machine = self.shared.machine()?;
        stalls::check_before_migration(&machine, &self.shared.host.observers)?;
        migration::send(operation, machine, self.config(), request)
    }

    /// Changes the limits on blackout and bandwidth of the outgoing migration.
    pub fn set_migration_limits(&self, max_blackout_ms: u32, max_bandwidth: Option<NonZeroU64>) {
        if let Some(progress) = &self.shared.state.lock().migration {
            progress.set_limits(max_blackout_ms, max_bandwidth);
        }
    }

    /// Reports the latest migration, in either direction.
    pub fn migration(&self) -> MigrationReport {
        let state = self.shared.state.lock();
        let report = state.migration.as_ref().map(|progress| progress.report()).unwrap_or_default();
        MigrationReport {
            listen: state.listener.as_ref().map(|listener| listener.endpoint().clone()),
            ..report
        }
    }

    /// Cancels the active migration, or else stops listening for one. Fails if there is neither, or
    /// if the migration has reached its commit.
    pub fn cancel_migration(&self) -> Result<()> {
        let mut state = self.shared.state.lock();
        match state.migration.clone().filter(|progress| progress.is_active()) {
            Some(progress) => progress.cancel(),
            None => state.listener.take().map(drop).ok_or(MigrationError::NoneActive),
        }
        .map_err(Error::from)
    }

    /// Ends a migration that is [in doubt](MigrationReport::in_doubt): the VM is to `run_here`, or
    /// is given up. The caller must know what the other side does, or the VM may run twice.
    pub fn resolve_migration(&self, run_here: bool) -> Result<()> {
        let progress = self.shared.state.lock().migration.clone();
        Ok(progress.ok_or(MigrationError::NotInDoubt)?.resolve(run_here)?)
    }

    /// Switches the outgoing migration to [`crate::Mode::Handoff`] (post-copy) at once.
    pub fn start_handoff(&self) {
        if let Some(progress) = &self.shared.state.lock().migration {
            progress.request_handoff();
        }
    }

    /// Cancels any migration that can be cancelled, and makes [`Self::run`] return.
    pub fn quit(&self) {
        let _ = self.cancel_migration();
        self.shared.begin_quitting();
        self.shared.host.wake(Wakeup::Quit);
    }

    /// Runs the main loop, which reboots the guest when it asks, and pauses it while a drive is
    /// stalled.
    ///
    /// Returns when the guest has powered off, crashed or been taken over, or after [`Self::quit`]. The VM's
    /// segments have been released by then.
    pub fn run(&self) -> Result<()> {
        let wakeups = self.wakeups.lock();
        let result = loop {
            let Ok(Wakeup::Stop | Wakeup::Stall) = wakeups.recv() else {
                break Ok(ExitReason::Quit);
            };
            // During a migration the request travels with the VM.
            let (operation, machine) = (self.shared.lock_unless_ending(), self.shared.machine());
            if let Ok(Err(error)) = machine.as_ref().map(|machine| machine.check_has_ram()) {
                break Err(error);
            }
            let (Some(_operation), Ok(machine)) = (operation, machine) else { continue };
            let stop = machine.vm.stop.lock().clone();
            match (stop, self.config().on_reboot) {
                (None, _) => {
                    self.remove_ejected(&machine);
                    stalls::reconcile(&machine, &self.shared.host.observers);
                }
                (Some(StopReason::Reset), OnReboot::Restart) => {
                    log::info!("the guest reboots");
                    std::thread::sleep(REBOOT_DELAY);
                    if let Err(error) = self.restart(&machine, true) {
                        break Err(error);
                    }
                }
                (Some(StopReason::Crash(cause)), _) => break Err(Error::Crashed(cause)),
                (Some(stop), _) if self.settings().pauses_on_shutdown => {
                    if machine.is_running() {
                        let by_reset = matches!(stop, StopReason::Reset);
                        self.shared.host.observers.notify(Event::Shutdown { by_reset });
                        stalls::pause(&machine);
                    }
                }
                (Some(StopReason::Reset), _) => break Ok(ExitReason::Reboot),
                (Some(StopReason::PowerOff), _) => break Ok(ExitReason::PowerOff),
            }
        };
        self.shared
            .host
            .observers
            .notify(Event::Exit(*result.as_ref().unwrap_or(&ExitReason::Failure)));
        // A source that is still handing pages over gets the time to finish.
        let _operation = self.shared.lock_for_exit();
        self.shared.state.lock().listener = None;
        if let Ok(machine) = self.shared.machine() {
            if matches!(result, Ok(ExitReason::PowerOff | ExitReason::Reboot)) {
                machine.checkpoints.send_last_packets(&machine);
            }
            machine.release();
        }
        result.map(drop)
    }
}

/// Checks that the kernel and the initrd of `config`, or its firmware, can be opened.
fn check_boot_images(config: &VmConfig) -> Result<()> {
    config.firmware.iter().try_for_each(|firmware| firmware.read_image().map(drop))?;
    if let Some(boot) = &config.boot {
        BootImages::open(boot)?;
    }
    Ok(())
}
