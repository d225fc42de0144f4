//! Virtio over PCI (section 4.1 of the specification).

use std::io;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::{VIRTIO_ID_BLOCK, VIRTIO_ID_NET};
use virtio_queue::QueueT;

use super::queues::{self, Event, Queues};
use super::{Description, VirtioDevice};
use crate::bus::read_bytes;
use crate::pci::{ConfigSpace, Identity, Msix};
use crate::worker::{Kick, Worker};
use crate::{BusDevice, Chipset, Device, Memory, PciFunction, State, StateError};

const VERSION: u32 = 1;
const NO_VECTOR: u16 = 0xffff;

// The device's range has a page for each of these.
const PAGE: u32 = 0x1000;
pub(super) const COMMON: u32 = 0;
const ISR: u32 = PAGE;
pub(super) const DEVICE: u32 = 2 * PAGE;
pub(super) const NOTIFY: u32 = 3 * PAGE;
pub(super) const MSIX_TABLE: u32 = 4 * PAGE;
const MSIX_PENDING: u32 = 5 * PAGE;

/// The offsets of `virtio_pci_common_cfg`.
pub(super) mod common {
    pub(crate) const DEVICE_FEATURE_SELECT: u64 = 0x00;
    pub(crate) const DRIVER_FEATURE_SELECT: u64 = 0x08;
    pub(crate) const DRIVER_FEATURE: u64 = 0x0c;
    pub(crate) const CONFIG_VECTOR: u64 = 0x10;
    pub(crate) const STATUS: u64 = 0x14;
    pub(crate) const QUEUE_SELECT: u64 = 0x16;
    pub(crate) const QUEUE_SIZE: u64 = 0x18;
    pub(crate) const QUEUE_VECTOR: u64 = 0x1a;
    pub(crate) const QUEUE_ENABLE: u64 = 0x1c;
    pub(crate) const QUEUE_DESCRIPTORS: u64 = 0x20;
    pub(crate) const QUEUE_DRIVER: u64 = 0x28;
    pub(crate) const QUEUE_DEVICE: u64 = 0x30;
    pub(crate) const SIZE: u32 = 0x38;
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Registers {
    device_feature_select: u32,
    driver_feature_select: u32,
    queue_select: u16,
    config_vector: u16,
    queue_vectors: Vec<u16>,
}

impl Registers {
    fn new(queues: usize) -> Self {
        Self { config_vector: NO_VECTOR, queue_vectors: vec![NO_VECTOR; queues], ..Self::default() }
    }
}

/// What the worker shares. `driver` is locked before `msix`, and is held while requests are served.
struct Shared {
    chipset: Arc<dyn Chipset>,
    driver: Mutex<(Queues, Registers)>,
    msix: Mutex<Msix>,
    kick: Kick,
}

impl Shared {
    fn tell(&self, registers: &Registers, event: Event) {
        let vector = match event {
            Event::Used(queue) => registers.queue_vectors[queue],
            Event::Changed => registers.config_vector,
        };
        self.msix.lock().signal(&*self.chipset, vector);
    }

    fn work(&self) {
        let (queues, registers) = &mut *self.driver.lock();
        if queues.serve(|event| self.tell(registers, event)) {
            self.kick.send();
        }
    }

    fn read_common(&self, offset: u64, data: &mut [u8]) {
        let (queues, registers) = &mut *self.driver.lock();
        let generation = queues.generation();
        let half = |bits, select| queues::half(bits, select).to_le_bytes();
        let selected = usize::from(registers.queue_select);
        let ring = queues.rings.get(selected).map(|ring| ring.state()).unwrap_or_default();
        let fields: [&[u8]; _] = [
            &registers.device_feature_select.to_le_bytes(),
            &half(queues.offered, registers.device_feature_select),
            &registers.driver_feature_select.to_le_bytes(),
            &half(queues.accepted(), registers.driver_feature_select),
            &registers.config_vector.to_le_bytes(),
            &queues.rings.len().to_le_bytes()[..2],
            &[queues.status(), generation],
            &registers.queue_select.to_le_bytes(),
            &ring.size.to_le_bytes(),
            &registers.queue_vectors.get(selected).unwrap_or(&NO_VECTOR).to_le_bytes(),
            // All queues are notified at the same address.
            &[ring.ready.into(), 0, 0, 0],
            &ring.desc_table.to_le_bytes(),
            &ring.avail_ring.to_le_bytes(),
            &ring.used_ring.to_le_bytes(),
        ];
        read_bytes(&fields.concat(), offset, data);
    }

    fn write_common(&self, offset: u64, data: &[u8]) {
        let (queues, registers) = &mut *self.driver.lock();
        let mut bytes = [0; 4];
        read_bytes(data, 0, &mut bytes);
        let (word, short) = (u32::from_le_bytes(bytes), u16::from_le_bytes([bytes[0], bytes[1]]));
        let vector = if usize::from(short) <= queues.rings.len() { short } else { NO_VECTOR };
        match offset {
            common::DEVICE_FEATURE_SELECT => registers.device_feature_select = word,
            common::DRIVER_FEATURE_SELECT => registers.driver_feature_select = word,
            common::DRIVER_FEATURE => queues.accept(registers.driver_feature_select, word),
            common::CONFIG_VECTOR => registers.config_vector = vector,
            common::STATUS => {
                if bytes[0] == 0 {
                    *registers = Registers::new(queues.rings.len());
                }
                queues.set_status(bytes[0]);
                self.kick.send();
            }
            common::QUEUE_SELECT => registers.queue_select = short,
            _ => {
                let selected = usize::from(registers.queue_select);
                let Some(ring) = queues.rings.get_mut(selected) else { return };
                let (low, high) =
                    if offset & 4 == 0 { (Some(word), None) } else { (None, Some(word)) };
                match (offset, offset & !4) {
                    (common::QUEUE_VECTOR, _) => registers.queue_vectors[selected] = vector,
                    _ if ring.ready() => {}
                    (common::QUEUE_SIZE, _) => ring.set_size(short),
                    (common::QUEUE_ENABLE, _) => ring.set_ready(short == 1),
                    (_, common::QUEUE_DESCRIPTORS) => ring.set_desc_table_address(low, high),
                    (_, common::QUEUE_DRIVER) => ring.set_avail_ring_address(low, high),
                    (_, common::QUEUE_DEVICE) => ring.set_used_ring_address(low, high),
                    _ => {}
                }
            }
        }
    }
}

/// A virtio device in a PCI slot.
pub struct VirtioPci {
    shared: Arc<Shared>,
    config: Mutex<ConfigSpace>,
    /// The offset in `config` of MSI-X's control byte.
    msix_control: u64,
    worker: Worker,
}

impl VirtioPci {
    /// Bytes of address space that its registers take.
    pub const SIZE: u32 = 8 * PAGE;

    /// Puts the registers of `device` at `address`, until the guest moves them.
    pub fn new(
        device: Box<dyn VirtioDevice>,
        address: u32,
        memory: Memory,
        chipset: Arc<dyn Chipset>,
    ) -> io::Result<Self> {
        let (description, sources, kick) = (device.describe(), device.sources(), Kick::new()?);
        let mut config = Self::config_space(&description, address);
        let vectors = description.queues + 1;
        let msix_control = Msix::announce(&mut config, vectors, MSIX_TABLE, MSIX_PENDING);
        let driver =
            (Queues::new(device, memory), Registers::new(description.queues.into())).into();
        let shared = Arc::new(Shared {
            chipset,
            driver,
            msix: Msix::new(vectors).into(),
            kick: kick.clone(),
        });
        let working = shared.clone();
        let worker = Worker::spawn(description.name, description.role, kick, sources, move || {
            working.work()
        })?;
        Ok(Self { shared, config: config.into(), msix_control, worker })
    }

    fn config_space(description: &Description, address: u32) -> ConfigSpace {
        const VENDOR_CAPABILITY: u8 = 9;
        let device = u16::try_from(0x1040 + description.id).expect("virtio's ids are small");
        let class = match description.id {
            VIRTIO_ID_BLOCK => 0x01_8000,
            VIRTIO_ID_NET => 0x02_0000,
            _ => 0xff_0000,
        };
        let mut config = ConfigSpace::new(&Identity { vendor: 0x1af4, device, class, revision: 1 });
        config.add_bar(address, Self::SIZE);
        // The last word is the distance between queues' notify addresses, and padding elsewhere.
        for (kind, offset, size) in
            [(1, COMMON, common::SIZE), (2, NOTIFY, 4), (3, ISR, 1), (4, DEVICE, PAGE)]
        {
            let words = [0, offset, size, 0].map(u32::to_le_bytes);
            config.add_capability(
                VENDOR_CAPABILITY,
                &[&[20, kind], words.as_flattened()].concat(),
                &[],
            );
        }
        config
    }
}

/// The page of the range that `offset` is in, and the offset in that page.
fn split(offset: u64) -> (u32, u64) {
    let within = offset % u64::from(PAGE);
    ((offset - within).try_into().unwrap_or(u32::MAX), within)
}

impl BusDevice for VirtioPci {
    fn read(&self, offset: u64, data: &mut [u8]) {
        data.fill(0);
        match split(offset) {
            (COMMON, offset) => self.shared.read_common(offset, data),
            (DEVICE, offset) => self.shared.driver.lock().0.read_config(offset, data),
            (MSIX_TABLE, offset) => self.shared.msix.lock().read_table(offset, data),
            (MSIX_PENDING, offset) => self.shared.msix.lock().read_pending(offset, data),
            _ => {}
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        match split(offset) {
            // A 64-bit field may be written whole.
            (COMMON, offset) => {
                let words = (offset..).step_by(4).zip(data.chunks(4));
                words.for_each(|(offset, word)| self.shared.write_common(offset, word));
            }
            (DEVICE, offset) => self.shared.driver.lock().0.write_config(offset, data),
            (NOTIFY, _) => self.worker.kick(),
            (MSIX_TABLE, offset) => {
                self.shared.msix.lock().write_table(&*self.shared.chipset, offset, data)
            }
            _ => {}
        }
    }
}

impl PciFunction for VirtioPci {
    fn read_config(&self, offset: u64, data: &mut [u8]) {
        self.config.lock().read(offset, data);
    }

    fn write_config(&self, offset: u64, data: &[u8]) {
        let Shared { chipset, msix, kick, .. } = &*self.shared;
        let mut config = self.config.lock();
        let before = config.range();
        config.write(offset, data);
        if before != config.range() {
            for (range, attached) in [(before, false), (config.range(), true)] {
                let doorbell = range.map(|range| range.start + u64::from(NOTIFY));
                doorbell
                    .inspect(|address| chipset.set_doorbell(*address, kick.eventfd(), attached));
            }
        }
        let mut control = [0];
        config.read(self.msix_control, &mut control);
        msix.lock().set_control(&**chipset, control[0]);
    }

    fn range(&self) -> Option<Range<u64>> {
        self.config.lock().range()
    }
}

#[derive(Serialize, Deserialize)]
struct Saved {
    #[serde(with = "serde_bytes")]
    config: Vec<u8>,
    msix: Msix,
    registers: Registers,
    queues: queues::Saved,
}

impl Device for VirtioPci {
    fn resume(&self) {
        self.worker.resume();
    }

    fn pause(&self) {
        self.worker.pause();
        let (queues, registers) = &mut *self.shared.driver.lock();
        queues.settle(|event| self.shared.tell(registers, event));
    }

    fn save(&self) -> State {
        let config = self.config.lock().bytes();
        let (queues, registers) = &*self.shared.driver.lock();
        let msix = self.shared.msix.lock().clone();
        State::new(
            VERSION,
            &Saved { config, msix, registers: registers.clone(), queues: queues.save() },
        )
    }

    fn restore(&self, state: &State) -> Result<(), StateError> {
        let saved: Saved = state.open(VERSION)?;
        let mut driver = self.shared.driver.lock();
        let queues = driver.0.rings.len();
        if (saved.registers.queue_vectors.len(), saved.msix.vectors()) != (queues, queues + 1) {
            return Err(StateError::invalid("it is of a device with other interrupts"));
        }
        driver.0.restore(saved.queues)?;
        driver.1 = saved.registers;
        drop(driver);
        *self.shared.msix.lock() = saved.msix;
        self.write_config(0, &saved.config);
        Ok(())
    }
}
