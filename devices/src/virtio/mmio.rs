//! The virtio-mmio transport (section 4.2 of the virtio specification), for guests without PCI.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_mmio::{
    VIRTIO_MMIO_CONFIG, VIRTIO_MMIO_CONFIG_GENERATION, VIRTIO_MMIO_DEVICE_FEATURES,
    VIRTIO_MMIO_DEVICE_FEATURES_SEL, VIRTIO_MMIO_DEVICE_ID, VIRTIO_MMIO_DRIVER_FEATURES,
    VIRTIO_MMIO_DRIVER_FEATURES_SEL, VIRTIO_MMIO_INT_CONFIG, VIRTIO_MMIO_INT_VRING,
    VIRTIO_MMIO_INTERRUPT_ACK, VIRTIO_MMIO_INTERRUPT_STATUS, VIRTIO_MMIO_MAGIC_VALUE,
    VIRTIO_MMIO_QUEUE_AVAIL_LOW, VIRTIO_MMIO_QUEUE_DESC_LOW, VIRTIO_MMIO_QUEUE_NOTIFY,
    VIRTIO_MMIO_QUEUE_NUM, VIRTIO_MMIO_QUEUE_NUM_MAX, VIRTIO_MMIO_QUEUE_READY,
    VIRTIO_MMIO_QUEUE_SEL, VIRTIO_MMIO_QUEUE_USED_LOW, VIRTIO_MMIO_SHM_BASE_HIGH,
    VIRTIO_MMIO_SHM_LEN_LOW, VIRTIO_MMIO_STATUS, VIRTIO_MMIO_VERSION,
};
use virtio_queue::QueueT;

use super::core::{Interrupt, SavedCore, VirtioCore};
use super::device::VirtioDevice;
use super::features::feature_word;
use crate::bus::read_bytes;
use crate::worker::{Kick, Worker};
use crate::{BusDevice, Chipset, Device, DeviceState, Memory, StateError};

const STATE_VERSION: u32 = 1;

const MAGIC_VALUE: u32 = u32::from_le_bytes(*b"virt");
/// The version of the register layout. 1 is the legacy interface.
const MMIO_VERSION: u32 = 2;
/// The distance from the low half of a queue's address to its high half.
const HIGH_HALF: u32 = 4;

/// The registers that select which word of the features, and which queue, the others refer to.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Selectors {
    device_features: u32,
    driver_features: u32,
    queue: u32,
}

/// The state that is under one lock, which the device's thread holds while it serves requests.
struct Transport {
    core: VirtioCore,
    selectors: Selectors,
}

/// The state that vCPUs share with the device's thread.
struct Shared {
    chipset: Arc<dyn Chipset>,
    line: u32,
    transport: Mutex<Transport>,
    /// The interrupt status register. It is outside `transport`, because the guest's interrupt
    /// handler must not wait for that lock.
    interrupts: AtomicU32,
    kick: Kick,
}

impl Shared {
    /// Records the cause of `interrupt` in the status register, and pulses the line.
    fn send_interrupt(&self, interrupt: Interrupt) {
        let cause = match interrupt {
            Interrupt::UsedBuffers(_) => VIRTIO_MMIO_INT_VRING,
            Interrupt::ConfigChanged => VIRTIO_MMIO_INT_CONFIG,
        };
        self.interrupts.fetch_or(cause, Ordering::SeqCst);
        self.chipset.pulse_irq(self.line);
    }

    /// Runs one round on the device's thread, and schedules another if work is left.
    fn run_round(&self) {
        let more = self.transport.lock().core.run_round(|interrupt| self.send_interrupt(interrupt));
        if more {
            self.kick.send();
        }
    }
}

/// A virtio device at a fixed address, with an edge-triggered interrupt line that others may share.
pub struct VirtioMmio {
    shared: Arc<Shared>,
    id: u32,
    worker: Worker,
}

impl VirtioMmio {
    /// The size of the register block, in bytes.
    pub const SIZE: u32 = 0x1000;

    /// Creates the transport for `device`, with registers at `address` and interrupts on `line`,
    /// and starts the device's thread.
    pub fn new(
        device: Box<dyn VirtioDevice>,
        address: u32,
        line: u32,
        memory: Memory,
        chipset: Arc<dyn Chipset>,
    ) -> io::Result<Self> {
        let description = device.describe();
        let core = VirtioCore::new(device, memory);
        let kick = Kick::new()?;
        chipset.set_ioeventfd((address + VIRTIO_MMIO_QUEUE_NOTIFY).into(), kick.eventfd(), true);
        let sources = core.event_sources();
        let transport = Mutex::new(Transport { core, selectors: Selectors::default() });
        let shared =
            Arc::new(Shared { chipset, line, transport, interrupts: 0.into(), kick: kick.clone() });
        let worker_shared = shared.clone();
        let worker = Worker::spawn(description.name, description.role, kick, sources, move || {
            worker_shared.run_round()
        })?;
        Ok(Self { shared, id: description.id, worker })
    }

    /// Reads the 32-bit register at `offset`. Those that need no lock are handled first.
    fn read_register(&self, offset: u32) -> u32 {
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => return MAGIC_VALUE,
            VIRTIO_MMIO_VERSION => return MMIO_VERSION,
            VIRTIO_MMIO_DEVICE_ID => return self.id,
            VIRTIO_MMIO_INTERRUPT_STATUS => return self.shared.interrupts.load(Ordering::SeqCst),
            // A length of all ones says that the selected shared memory region does not exist.
            VIRTIO_MMIO_SHM_LEN_LOW..=VIRTIO_MMIO_SHM_BASE_HIGH => return u32::MAX,
            _ => {}
        }
        let Transport { core, selectors } = &mut *self.shared.transport.lock();
        let queue = core.queues.get(selectors.queue as usize);
        match offset {
            VIRTIO_MMIO_DEVICE_FEATURES => {
                feature_word(core.device_features, selectors.device_features)
            }
            VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |queue| queue.max_size().into()),
            VIRTIO_MMIO_QUEUE_READY => queue.is_some_and(QueueT::ready).into(),
            VIRTIO_MMIO_STATUS => core.status().into(),
            VIRTIO_MMIO_CONFIG_GENERATION => core.generation().into(),
            _ => 0,
        }
    }

    /// Writes the 32-bit register at `offset`. A queue's size and addresses are fixed while it is
    /// ready.
    fn write_register(&self, offset: u32, value: u32) {
        match offset {
            VIRTIO_MMIO_QUEUE_NOTIFY => return self.worker.kick(),
            VIRTIO_MMIO_INTERRUPT_ACK => {
                self.shared.interrupts.fetch_and(!value, Ordering::SeqCst);
                return;
            }
            _ => {}
        }
        let Transport { core, selectors } = &mut *self.shared.transport.lock();
        match offset {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => selectors.device_features = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => selectors.driver_features = value,
            VIRTIO_MMIO_DRIVER_FEATURES => {
                core.set_driver_features(selectors.driver_features, value)
            }
            VIRTIO_MMIO_QUEUE_SEL => selectors.queue = value,
            VIRTIO_MMIO_STATUS => {
                core.set_status(value.to_le_bytes()[0]);
                if core.status() == 0 {
                    self.shared.interrupts.store(0, Ordering::SeqCst);
                }
                self.worker.kick();
            }
            _ => {
                let Some(queue) = core.queues.get_mut(selectors.queue as usize) else { return };
                let (low, high) =
                    if offset & HIGH_HALF == 0 { (Some(value), None) } else { (None, Some(value)) };
                match (offset, offset & !HIGH_HALF) {
                    (VIRTIO_MMIO_QUEUE_READY, _) => queue.set_ready(value == 1),
                    _ if queue.ready() => {}
                    (VIRTIO_MMIO_QUEUE_NUM, _) => queue.set_size(value.try_into().unwrap_or(0)),
                    (_, VIRTIO_MMIO_QUEUE_DESC_LOW) => queue.set_desc_table_address(low, high),
                    (_, VIRTIO_MMIO_QUEUE_AVAIL_LOW) => queue.set_avail_ring_address(low, high),
                    (_, VIRTIO_MMIO_QUEUE_USED_LOW) => queue.set_used_ring_address(low, high),
                    _ => {}
                }
            }
        }
    }
}

impl BusDevice for VirtioMmio {
    fn read(&self, offset: u64, data: &mut [u8]) {
        data.fill(0);
        match u32::try_from(offset) {
            Ok(offset @ ..VIRTIO_MMIO_CONFIG) => {
                read_bytes(&self.read_register(offset).to_le_bytes(), 0, data)
            }
            _ => {
                let offset = offset - u64::from(VIRTIO_MMIO_CONFIG);
                self.shared.transport.lock().core.read_config(offset, data);
            }
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        match (u32::try_from(offset), data.try_into()) {
            (Ok(offset @ ..VIRTIO_MMIO_CONFIG), Ok(value)) => {
                self.write_register(offset, u32::from_le_bytes(value))
            }
            (Ok(..VIRTIO_MMIO_CONFIG), Err(_)) => {}
            _ => {
                let offset = offset - u64::from(VIRTIO_MMIO_CONFIG);
                self.shared.transport.lock().core.write_config(offset, data);
            }
        }
    }
}

#[derive(Serialize, Deserialize)]
struct SavedState {
    selectors: Selectors,
    interrupts: u32,
    queues: SavedCore,
}

impl Device for VirtioMmio {
    fn resume(&self) {
        self.worker.resume();
    }

    fn pause(&self) {
        self.worker.pause();
        let mut transport = self.shared.transport.lock();
        transport.core.quiesce(|interrupt| self.shared.send_interrupt(interrupt));
    }

    fn save(&self) -> DeviceState {
        let Transport { core, selectors } = &*self.shared.transport.lock();
        let interrupts = self.shared.interrupts.load(Ordering::SeqCst);
        DeviceState::new(
            STATE_VERSION,
            &SavedState { selectors: selectors.clone(), interrupts, queues: core.save() },
        )
    }

    fn restore(&self, state: &DeviceState) -> Result<(), StateError> {
        let saved: SavedState = state.decode(STATE_VERSION)?;
        let mut transport = self.shared.transport.lock();
        transport.core.restore(saved.queues)?;
        transport.selectors = saved.selectors;
        self.shared.interrupts.store(saved.interrupts, Ordering::SeqCst);
        Ok(())
    }
}
