//! A machine: vCPUs, devices and RAM together, and how they boot, pause, reset, save and restore.
//! Whoever changes a machine must hold the monitor's operation lock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use devices::AcpiPm;
use kvm_ioctls::Cap;
use parking_lot::Mutex;
use remote_mem::{SavedSession, SegmentTable};
use serde::{Deserialize, Serialize};

use crate::backends::Backends;
use crate::board::{Board, BoardState};
use crate::checkpoint::Checkpoints;
use crate::event::Observers;
use crate::host::Host;
use crate::kvm::{self, StopReason, Vcpu, VcpuThreads, Vm};
use crate::ram::{Ram, RamPool};
use crate::snapshot::{Baseline, LazyLoad};
use crate::x86::{self, BootImages, CpuModel, KvmState, MsrList, vmgenid};
use crate::{ConfigError, Error, Event, Result, VmConfig};

/// The description from which a machine is built that can take a given [`MachineState`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) config: VmConfig,
    pub(crate) cpu: CpuModel,
    /// The size of each disk in bytes, in bus order.
    disk_sizes: Vec<u64>,
    /// The segments of the hot-plug area that the machine holds.
    #[serde(default)]
    pub(crate) plugged: Vec<usize>,
}

impl Manifest {
    /// Returns the manifest of a machine that can be built while this one's VM runs elsewhere: the
    /// same, but with local RAM, none of it plugged, and only the read-only drives.
    pub(crate) fn for_rehearsal(&self) -> Self {
        let mut config = VmConfig { remote_memory: None, ..self.config.clone() };
        let sizes = config.ordered_drives().zip(&self.disk_sizes);
        let disk_sizes =
            sizes.filter(|(drive, _)| drive.read_only).map(|(_, size)| *size).collect();
        config.drives.retain(|drive| drive.read_only);
        config.detach_variables();
        Self { config, cpu: self.cpu.clone(), disk_sizes, plugged: Vec::new() }
    }
}

/// The saved state of a paused machine, without its RAM.
#[derive(Serialize, Deserialize)]
pub(crate) struct MachineState {
    pub(crate) kvm: KvmState,
    pub(crate) devices: BoardState,
    /// A request to stop that was pending when the machine was saved.
    stop: Option<StopReason>,
    /// The segments that are held, because local RAM may have grown since the manifest was made.
    #[serde(default)]
    plugged: Vec<usize>,
    /// The sessions on shared segments, by their ids. Only a migration has any.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    sessions: BTreeMap<String, SavedSession>,
}

/// One VM with its vCPUs, devices and RAM.
///
/// The order of the fields is their drop order: first all that could use memory, and KVM last.
pub(crate) struct Machine {
    pub(crate) vcpus: VcpuThreads,
    pub(crate) board: Board,
    pub(crate) backends: Backends,
    pub(crate) checkpoints: Checkpoints,
    /// RAM as it was at the last snapshot, if dirty pages are tracked.
    pub(crate) baseline: Arc<Mutex<Baseline>>,
    pub(crate) ram_pool: Arc<RamPool>,
    pub(crate) ram: Ram,
    pub(crate) vm: Arc<Vm>,
    cpu: CpuModel,
    msrs: MsrList,
    running: AtomicBool,
    /// Like `running`, but stays set during [`Self::while_paused`].
    appears_running: AtomicBool,
    /// Held while the machine pauses or resumes.
    run_state_lock: Mutex<()>,
    observers: Observers,
    /// KVM's power-on state, which a reset restores.
    reset_state: KvmState,
    generation_id_address: u64,
}

impl Machine {
    /// Builds a paused machine with its kernel or its firmware loaded.
    pub(crate) fn boot(config: &VmConfig, host: &Host) -> Result<Self> {
        let backends = Backends::open(config, host, false)?;
        let mut variables = None;
        if let Some(firmware) = &config.firmware {
            backends.lock_disks()?;
            if !config.drives.iter().any(|drive| drive.vhost_user) {
                x86::bootable::check(firmware, backends.disks())?;
            }
            variables = firmware.read_variables()?;
        }
        let machine = Self::build(config, None, backends, None, host)?;
        machine.load(config, variables.as_deref()).map(|()| machine)
    }

    /// Builds a paused machine that awaits [`Self::restore`]. With a `segment_table`, its RAM is that
    /// lease's. `inherits_backends` says that another VMM may still be using its back ends.
    pub(crate) fn rebuild(
        manifest: &Manifest,
        segment_table: Option<SegmentTable>,
        inherits_backends: bool,
        host: &Host,
    ) -> Result<Self> {
        let Manifest { config, cpu, disk_sizes, plugged } = manifest;
        let backends = Backends::open(config, host, inherits_backends)?;
        for ((drive, disk), size) in config.ordered_drives().zip(backends.disks()).zip(disk_sizes) {
            // Earlier releases saved the size of a raw image without its padding.
            if disk.size().div_ceil(512) != size.div_ceil(512) {
                let cause = format!(
                    "the guest's disk has {size} bytes, and {:?} has {}",
                    drive.path,
                    disk.size()
                );
                return Err(Error::restore(&format!("drive {}", drive.id), cause));
            }
        }
        let machine = Self::build(config, Some(cpu), backends, segment_table, host)?;
        machine.baseline.lock().is_unknown = true;
        machine.ram_pool.restore(plugged).map(|()| machine)
    }

    /// Builds a paused machine with the saved model `cpu`, or else with this host's.
    fn build(
        config: &VmConfig,
        cpu: Option<&CpuModel>,
        backends: Backends,
        segment_table: Option<SegmentTable>,
        host: &Host,
    ) -> Result<Self> {
        let kvm = kvm::open()?;
        let ram = Ram::new(config, segment_table, &host.settings)?;
        if let Some(lease) = ram.lease() {
            lease.on_takeover(host.on_stop());
        }
        let vm = Arc::new(Vm::new(
            &kvm,
            ram.region.clone(),
            ram.layout,
            ram.pager().is_some(),
            host.on_stop(),
        )?);
        x86::create_irqchip_and_pit(&vm.fd)?;

        let vcpus =
            (0..config.vcpus).map(|id| Vcpu::new(vm.clone(), id)).collect::<Result<Vec<_>>>()?;
        let host_cpu = CpuModel::of_host(&kvm, &vcpus[0])?;
        let cpu = match cpu {
            Some(saved) => saved.without_unusable_features(),
            None => host_cpu.for_new_guest(config.cpu_baseline.as_ref())?,
        };
        cpu.check(&host_cpu, kvm.check_extension(Cap::TscControl), ram.layout.last().end())?;
        for (id, vcpu) in (0..).zip(&vcpus) {
            cpu.apply(vcpu, id, config).and_then(|()| MsrList::initialise(vcpu))?;
        }
        let msrs = MsrList::probe(&kvm, &vcpus[0])?;

        let ram_pool = Arc::new(RamPool::new(&ram, vm.clone()));
        let (board, buses) = Board::new(config, &backends, &vm, ram_pool.clone(), host)?;
        let mut reset_state = KvmState::save(&vm.fd, &Vec::from_iter(&vcpus), &msrs)?;
        reset_state.remove_feature_msrs(&kvm)?;
        let (vcpus, running) = (VcpuThreads::spawn(vcpus, buses)?, false.into());
        Ok(Self {
            vcpus,
            board,
            backends,
            checkpoints: Checkpoints::default(),
            baseline: Arc::default(),
            ram_pool,
            ram,
            vm,
            cpu,
            msrs,
            running,
            appears_running: false.into(),
            run_state_lock: Mutex::default(),
            observers: host.observers.clone(),
            reset_state,
            generation_id_address: vmgenid::address(config),
        })
    }

    /// Loads the kernel or the firmware, and gives the guest a new VM generation ID. The firmware gets
    /// new UEFI `variables`, or keeps those that it has.
    fn load(&self, config: &VmConfig, variables: Option<&[u8]>) -> Result<()> {
        if let Some(firmware) = &config.firmware {
            firmware.load(config, &self.vm)?;
            self.board.prepare_firmware(config, variables);
        } else {
            let images = BootImages::open(config.boot.as_ref().ok_or(ConfigError::NoKernel)?)?;
            images.load(&self.vm.memory, config, &self.vcpus.lock()[0])?;
        }
        vmgenid::renew(&self.vm.memory, self.generation_id_address)
    }

    /// Tells the guest that it may be one of several copies, by a new VM generation ID.
    pub(crate) fn begin_generation(&self) -> Result<()> {
        vmgenid::renew(&self.vm.memory, self.generation_id_address)?;
        self.board.power.signal_event(AcpiPm::GENERATION_GPE);
        Ok(())
    }

    /// Returns the machine to the state in which [`Self::boot`] leaves it, and resumes it if it was
    /// running. Clearing remote RAM waits for bricks until `give_up` returns true. After a failure,
    /// the machine may be left paused.
    pub(crate) fn reset(&self, config: &VmConfig, give_up: impl Fn() -> bool) -> Result<()> {
        self.ram.check_clearable()?;
        let was_running = self.pause_silently();
        self.ram_pool.restore(&[])?;
        self.reset_state.restore(&self.vm.fd, &self.vcpus.lock(), &self.msrs, Duration::ZERO)?;
        self.board.reset()?;
        self.backends.for_each_session(|_, session| session.abandon_all());
        *self.vm.stop.lock() = None;
        self.ram.clear(give_up)?;
        self.load(config, None)?;
        self.acquire_and_run_silently(was_running).map(drop)
    }

    /// Calls `change` with the machine paused, without notifying the observers of the pause.
    pub(crate) fn while_paused<T>(&self, change: impl FnOnce() -> Result<T>) -> Result<T> {
        let was_running = self.stop();
        let result = change();
        let resumed = self.acquire_and_run_silently(was_running);
        self.appears_running.store(self.is_running(), Ordering::SeqCst);
        resumed.and(result)
    }

    /// Gives the RAM and each shared segment its part of the cache in `config`.
    pub(crate) fn divide_cache(&self, config: &VmConfig) -> Result<()> {
        self.backends.for_each_session(|id, session| {
            let memory = config.shared_memory.iter().find(|memory| memory.id == id);
            memory
                .into_iter()
                .for_each(|memory| session.set_cache_size(config.shared_cache_size(memory)));
        });
        let pager = self.ram.pager().zip(config.pager_settings());
        Ok(pager.map_or(Ok(()), |(pager, settings)| pager.configure(settings))?)
    }

    pub(crate) fn manifest(&self, mut config: VmConfig) -> Manifest {
        // The segments may have moved since they were attached.
        self.backends.for_each_session(|id, session| {
            let memory = config.shared_memory.iter_mut().find(|memory| memory.id == id);
            memory.into_iter().for_each(|memory| memory.segment = Some(session.segment()));
        });
        let disk_sizes = self.backends.disks().map(|disk| disk.size()).collect();
        Manifest {
            config,
            cpu: self.cpu.clone(),
            disk_sizes,
            plugged: self.ram_pool.plugged_segments(),
        }
    }

    pub(crate) fn is_running(&self) -> bool {
        self.running.load(Ordering::SeqCst)
    }

    /// Returns whether the machine runs, or is paused only for a moment.
    pub(crate) fn appears_running(&self) -> bool {
        self.appears_running.load(Ordering::SeqCst)
    }

    /// Takes over the back ends, which locks the disks. If `run` is set, it also resumes the machine.
    pub(crate) fn acquire_and_run(&self, run: bool) -> Result<()> {
        if self.acquire_and_run_silently(run)? {
            self.observers.notify(Event::Resumed);
        }
        Ok(())
    }

    /// Like [`Self::acquire_and_run`], but does not notify the observers. Returns whether the machine
    /// resumed.
    fn acquire_and_run_silently(&self, run: bool) -> Result<bool> {
        let _guard = self.run_state_lock.lock();
        self.backends.acquire()?;
        self.checkpoints.mark_disks(self);
        let resumes = run && !self.running.swap(true, Ordering::SeqCst);
        if resumes {
            self.appears_running.store(true, Ordering::SeqCst);
            // Keeps the guest from taking the pause for a lock-up. It fails if there is no kvmclock.
            self.vcpus.lock().iter().for_each(|vcpu| _ = vcpu.fd.kvmclock_ctrl());
            self.board.resume();
            self.vcpus.start();
        }
        Ok(resumes)
    }

    pub(crate) fn resume(&self) -> Result<()> {
        self.acquire_and_run(true)
    }

    /// Pauses the machine and notifies the observers. Returns whether it was running.
    pub(crate) fn pause(&self) -> bool {
        let was_running = self.pause_silently();
        if was_running {
            self.observers.notify(Event::Paused);
        }
        was_running
    }

    /// Like [`Self::pause`], but does not notify the observers.
    fn pause_silently(&self) -> bool {
        let was_running = self.stop();
        self.appears_running.store(false, Ordering::SeqCst);
        was_running
    }

    /// Stops the vCPUs and the devices. Returns whether they were running.
    fn stop(&self) -> bool {
        let _guard = self.run_state_lock.lock();
        let was_running = self.is_running();
        if was_running {
            self.vcpus.stop();
            self.board.pause();
            self.running.store(false, Ordering::SeqCst);
        }
        was_running
    }

    /// Gives the machine's segments back and closes its disks. It cannot run afterwards.
    pub(crate) fn release(&self) {
        if self.ram.is_owned() && !self.is_taken_over() {
            self.checkpoints.remove_clone_folder(self);
        }
        self.backends.close(|| self.release_ram());
    }

    /// Returns whether another VMM has taken the VM over from one of its checkpoints.
    pub(crate) fn is_taken_over(&self) -> bool {
        self.ram.lease().is_some_and(remote_mem::Lease::is_taken_over)
    }

    /// Fails if the VM has lost its RAM: to another VMM, or because its snapshot is damaged.
    pub(crate) fn check_has_ram(&self) -> Result<()> {
        if self.is_taken_over() {
            return Err(Error::TakenOver);
        }
        self.ram.lazy_load.get().map_or(Ok(()), LazyLoad::check)
    }

    fn release_ram(&self) {
        // A guest must not run on mapped memory that has been freed, and a vCPU that waits for a
        // page cannot be stopped.
        if self.ram.direct_lease().is_some() {
            if self.ram.incomplete.load(Ordering::SeqCst) {
                return log::warn!(
                    "the VM's lease is left as an orphan, because its guest cannot be stopped"
                );
            }
            self.pause_silently();
            self.backends.abandon_requests();
        }
        self.ram.release();
    }

    /// Makes what the guest has written to its disks visible to other hosts.
    pub(crate) fn sync_disks(&self) -> Result<()> {
        self.backends.check_for_hangs()?;
        self.backends
            .drives()
            .iter()
            .try_for_each(|(id, backend)| self.backends.sync_drive(id, backend))
    }

    /// Saves the machine, which must be paused. KVM may write to RAM meanwhile, so copy RAM
    /// afterwards.
    pub(crate) fn save(&self) -> Result<MachineState> {
        // The first pause may have left disk requests in flight. Wait for them, and pause the board
        // again to put their completions in the used rings.
        self.backends.wait_for_requests()?;
        self.board.pause();
        let devices = self.board.save();
        let kvm = KvmState::save(&self.vm.fd, &self.vcpus.lock(), &self.msrs)?;
        Ok(MachineState {
            kvm,
            devices,
            stop: self.vm.stop.lock().clone(),
            plugged: self.ram_pool.plugged_segments(),
            sessions: self.backends.hand_over_sessions()?,
        })
    }

    /// Restores `state` to the machine, which must be paused. KVM uses RAM meanwhile, so RAM must
    /// be in place. The guest's clocks advance by the time since `state` was saved, up to
    /// `max_advance`.
    pub(crate) fn restore(&self, state: &MachineState, max_advance: Duration) -> Result<()> {
        self.ram_pool.restore(&state.plugged)?;
        state.kvm.restore(&self.vm.fd, &self.vcpus.lock(), &self.msrs, max_advance)?;
        self.board.restore(&state.devices)?;
        self.backends.for_each_session(|id, session| {
            state.sessions.get(id).into_iter().for_each(|saved| session.restore(saved))
        });
        *self.vm.stop.lock() = None;
        if let Some(stop) = &state.stop {
            self.vm.request_stop(stop.clone());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use images::Probe;
    use net::encode;

    use super::*;
    use crate::testing::Rig;

    #[test]
    fn a_restored_machine_saves_the_state_that_it_was_given() {
        let mut rig = Rig::new();
        rig.config.vcpus = 3;
        let mut machine = Machine::boot(&rig.config, &rig.host).unwrap();
        machine.resume().unwrap();
        Probe(&mut rig.console).wait_until_ready().unwrap();
        machine.pause();
        let encode_without_clocks = |machine: &Machine| {
            let mut state = machine.save().unwrap();
            state.kvm.clear_clocks();
            encode(&state)
        };
        let first = encode_without_clocks(&machine);
        for _ in 0..2 {
            let next =
                Machine::rebuild(&machine.manifest(rig.config.clone()), None, false, &rig.host)
                    .unwrap();
            next.restore(&machine.save().unwrap(), Duration::MAX).unwrap();
            machine = next;
            assert!(encode_without_clocks(&machine) == first);
        }
    }

    #[test]
    fn an_msr_that_kvm_refuses_fails_the_restore() {
        let rig = Rig::new();
        let machine = Machine::boot(&rig.config, &rig.host).unwrap();
        let mut state = machine.save().unwrap();
        // An MTRR, with a memory type that does not exist.
        state.kvm.vcpus[0].msrs.insert(5, (0x2ff, 0xff));
        assert!(
            machine
                .restore(&state, Duration::MAX)
                .unwrap_err()
                .to_string()
                .contains("KVM refuses 0x2ff")
        );
    }
}
