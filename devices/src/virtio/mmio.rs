//! Virtio over memory-mapped registers (section 4.2 of the specification), for guests without PCI.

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

use super::VirtioDevice;
use super::queues::{self, Event, Queues};
use crate::bus::read_bytes;
use crate::worker::{Kick, Worker};
use crate::{BusDevice, Chipset, Device, Memory, State, StateError};

const VERSION: u32 = 1;

#[derive(Clone, Default, Serialize, Deserialize)]
struct Selectors {
    device_features: u32,
    driver_features: u32,
    queue: u32,
}

/// What the worker shares. `driver` is held while requests are served.
struct Shared {
    chipset: Arc<dyn Chipset>,
    line: u32,
    driver: Mutex<(Queues, Selectors)>,
    /// Apart from `driver`, because the guest's interrupt handler must not wait.
    interrupts: AtomicU32,
    kick: Kick,
}

impl Shared {
    fn tell(&self, event: Event) {
        let cause = match event {
            Event::Used(_) => VIRTIO_MMIO_INT_VRING,
            Event::Changed => VIRTIO_MMIO_INT_CONFIG,
        };
        self.interrupts.fetch_or(cause, Ordering::SeqCst);
        self.chipset.pulse_irq(self.line);
    }
}

/// A virtio device at a fixed address, with an edge-triggered interrupt line that others may share.
pub struct VirtioMmio {
    shared: Arc<Shared>,
    id: u32,
    worker: Worker,
}

impl VirtioMmio {
    /// Bytes of address space that its registers take.
    pub const SIZE: u32 = 0x1000;

    /// Puts the registers of `device` at `address`.
    pub fn new(
        device: Box<dyn VirtioDevice>,
        address: u32,
        line: u32,
        memory: Memory,
        chipset: Arc<dyn Chipset>,
    ) -> io::Result<Self> {
        let (description, queues, kick) =
            (device.describe(), Queues::new(device, memory), Kick::new()?);
        chipset.set_doorbell((address + VIRTIO_MMIO_QUEUE_NOTIFY).into(), kick.eventfd(), true);
        let (sources, driver) = (queues.sources(), (queues, Selectors::default()).into());
        let shared =
            Arc::new(Shared { chipset, line, driver, interrupts: 0.into(), kick: kick.clone() });
        let working = shared.clone();
        let worker = Worker::spawn(description.name, description.role, kick, sources, move || {
            if working.driver.lock().0.serve(|event| working.tell(event)) {
                working.kick.send();
            }
        })?;
        Ok(Self { shared, id: description.id, worker })
    }

    fn register(&self, offset: u32) -> u32 {
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => return u32::from_le_bytes(*b"virt"),
            VIRTIO_MMIO_VERSION => return 2,
            VIRTIO_MMIO_DEVICE_ID => return self.id,
            VIRTIO_MMIO_INTERRUPT_STATUS => return self.shared.interrupts.load(Ordering::SeqCst),
            // No region of shared memory has any number.
            VIRTIO_MMIO_SHM_LEN_LOW..=VIRTIO_MMIO_SHM_BASE_HIGH => return u32::MAX,
            _ => {}
        }
        let (queues, selectors) = &mut *self.shared.driver.lock();
        let ring = queues.rings.get(selectors.queue as usize);
        match offset {
            VIRTIO_MMIO_DEVICE_FEATURES => queues::half(queues.offered, selectors.device_features),
            VIRTIO_MMIO_QUEUE_NUM_MAX => ring.map_or(0, |ring| ring.max_size().into()),
            VIRTIO_MMIO_QUEUE_READY => ring.is_some_and(QueueT::ready).into(),
            VIRTIO_MMIO_STATUS => queues.status().into(),
            VIRTIO_MMIO_CONFIG_GENERATION => queues.generation().into(),
            _ => 0,
        }
    }

    fn set_register(&self, offset: u32, value: u32) {
        match offset {
            VIRTIO_MMIO_QUEUE_NOTIFY => return self.worker.kick(),
            VIRTIO_MMIO_INTERRUPT_ACK => {
                self.shared.interrupts.fetch_and(!value, Ordering::SeqCst);
                return;
            }
            _ => {}
        }
        let (queues, selectors) = &mut *self.shared.driver.lock();
        let (low, high) = if offset & 4 == 0 { (Some(value), None) } else { (None, Some(value)) };
        match (offset, queues.rings.get_mut(selectors.queue as usize).filter(|ring| !ring.ready()))
        {
            (VIRTIO_MMIO_DEVICE_FEATURES_SEL, _) => selectors.device_features = value,
            (VIRTIO_MMIO_DRIVER_FEATURES_SEL, _) => selectors.driver_features = value,
            (VIRTIO_MMIO_DRIVER_FEATURES, _) => queues.accept(selectors.driver_features, value),
            (VIRTIO_MMIO_QUEUE_SEL, _) => selectors.queue = value,
            (VIRTIO_MMIO_STATUS, _) => {
                queues.set_status(value.to_le_bytes()[0]);
                if queues.status() == 0 {
                    self.shared.interrupts.store(0, Ordering::SeqCst);
                }
                self.worker.kick();
            }
            (VIRTIO_MMIO_QUEUE_READY, _) => {
                queues
                    .rings
                    .get_mut(selectors.queue as usize)
                    .into_iter()
                    .for_each(|ring| ring.set_ready(value == 1));
            }
            (VIRTIO_MMIO_QUEUE_NUM, Some(ring)) => ring.set_size(value.try_into().unwrap_or(0)),
            (_, Some(ring)) => match offset & !4 {
                VIRTIO_MMIO_QUEUE_DESC_LOW => ring.set_desc_table_address(low, high),
                VIRTIO_MMIO_QUEUE_AVAIL_LOW => ring.set_avail_ring_address(low, high),
                VIRTIO_MMIO_QUEUE_USED_LOW => ring.set_used_ring_address(low, high),
                _ => {}
            },
            _ => {}
        }
    }
}

impl BusDevice for VirtioMmio {
    fn read(&self, offset: u64, data: &mut [u8]) {
        data.fill(0);
        match u32::try_from(offset) {
            Ok(offset @ ..VIRTIO_MMIO_CONFIG) => {
                read_bytes(&self.register(offset).to_le_bytes(), 0, data)
            }
            _ => self
                .shared
                .driver
                .lock()
                .0
                .read_config(offset - u64::from(VIRTIO_MMIO_CONFIG), data),
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        match (u32::try_from(offset), data.try_into()) {
            (Ok(offset @ ..VIRTIO_MMIO_CONFIG), Ok(value)) => {
                self.set_register(offset, u32::from_le_bytes(value))
            }
            (Ok(..VIRTIO_MMIO_CONFIG), Err(_)) => {}
            _ => self
                .shared
                .driver
                .lock()
                .0
                .write_config(offset - u64::from(VIRTIO_MMIO_CONFIG), data),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Saved {
    selectors: Selectors,
    interrupts: u32,
    queues: queues::Saved,
}

impl Device for VirtioMmio {
    fn resume(&self) {
        self.worker.resume();
    }

    fn pause(&self) {
        self.worker.pause();
        self.shared.driver.lock().0.settle(|event| self.shared.tell(event));
    }

    fn save(&self) -> State {
        let ((queues, selectors), interrupts) =
            (&*self.shared.driver.lock(), self.shared.interrupts.load(Ordering::SeqCst));
        State::new(
            VERSION,
            &Saved { selectors: selectors.clone(), interrupts, queues: queues.save() },
        )
    }

    fn restore(&self, state: &State) -> Result<(), StateError> {
        let (saved, mut driver) = (state.open::<Saved>(VERSION)?, self.shared.driver.lock());
        driver.0.restore(saved.queues)?;
        driver.1 = saved.selectors;
        self.shared.interrupts.store(saved.interrupts, Ordering::SeqCst);
        Ok(())
    }
}
