//! The virtio-pci transport (section 4.1 of the virtio specification), without the legacy
//! interface.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::{VIRTIO_ID_BLOCK, VIRTIO_ID_NET};
use virtio_queue::QueueT;

use super::core::{Interrupt, SavedCore, VirtioCore};
use super::device::{Description, VirtioDevice};
use super::features::feature_word;
use crate::bus::read_bytes;
use crate::pci::{ConfigSpace, Identity, Msix};
use crate::worker::{Kick, Worker};
use crate::{BusDevice, Chipset, Device, DeviceState, IntxPin, Memory, PciFunction, StateError};

const STATE_VERSION: u32 = 1;

const PCI_VENDOR_ID_VIRTIO: u16 = 0x1af4;
/// A device's PCI device ID is this plus its virtio device ID.
const PCI_DEVICE_ID_BASE: u32 = 0x1040;
/// A revision above 0 marks a device without the legacy interface.
const PCI_REVISION: u8 = 1;
const PCI_CLASS_STORAGE_OTHER: u32 = 0x01_8000;
const PCI_CLASS_NETWORK_ETHERNET: u32 = 0x02_0000;
const PCI_CLASS_OTHERS: u32 = 0xff_0000;

/// The ID of a vendor-specific capability, which is how virtio points to its structures.
const PCI_CAP_ID_VNDR: u8 = 9;
/// The size of `virtio_pci_notify_cap`. The other capabilities are padded to it.
const CAPABILITY_SIZE: u8 = 20;
const VIRTIO_PCI_CAP_COMMON_CFG: u8 = 1;
const VIRTIO_PCI_CAP_NOTIFY_CFG: u8 = 2;
const VIRTIO_PCI_CAP_ISR_CFG: u8 = 3;
const VIRTIO_PCI_CAP_DEVICE_CFG: u8 = 4;

// The bits of the ISR status, which tell the cause of an INTx interrupt.
const ISR_QUEUE: u8 = 1;
const ISR_CONFIG: u8 = 2;

const VIRTIO_MSI_NO_VECTOR: u16 = 0xffff;
/// The distance from the low half of a queue's address to its high half.
const HIGH_HALF: u64 = 4;

// The layout of BAR 0, which has a page for each structure.
const PAGE_SIZE: u32 = 0x1000;
pub(super) const COMMON_CFG: u32 = 0;
pub(super) const ISR_CFG: u32 = PAGE_SIZE;
pub(super) const DEVICE_CFG: u32 = 2 * PAGE_SIZE;
pub(super) const NOTIFY_CFG: u32 = 3 * PAGE_SIZE;
pub(super) const MSIX_TABLE: u32 = 4 * PAGE_SIZE;
const MSIX_PBA: u32 = 5 * PAGE_SIZE;

/// The offsets of the writable fields of `struct virtio_pci_common_cfg`, and its size.
pub(super) mod common {
    pub(crate) const DEVICE_FEATURE_SELECT: u64 = 0x00;
    pub(crate) const DRIVER_FEATURE_SELECT: u64 = 0x08;
    pub(crate) const DRIVER_FEATURE: u64 = 0x0c;
    pub(crate) const CONFIG_MSIX_VECTOR: u64 = 0x10;
    pub(crate) const DEVICE_STATUS: u64 = 0x14;
    pub(crate) const QUEUE_SELECT: u64 = 0x16;
    pub(crate) const QUEUE_SIZE: u64 = 0x18;
    pub(crate) const QUEUE_MSIX_VECTOR: u64 = 0x1a;
    pub(crate) const QUEUE_ENABLE: u64 = 0x1c;
    pub(crate) const QUEUE_DESC: u64 = 0x20;
    pub(crate) const QUEUE_DRIVER: u64 = 0x28;
    pub(crate) const QUEUE_DEVICE: u64 = 0x30;
    pub(crate) const SIZE: u32 = 0x38;
}

/// The fields of the common configuration that the transport keeps itself.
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
        Self {
            config_vector: VIRTIO_MSI_NO_VECTOR,
            queue_vectors: vec![VIRTIO_MSI_NO_VECTOR; queues],
            ..Self::default()
        }
    }
}

/// The state that is under one lock, which the device's thread holds while it serves requests.
struct Transport {
    core: VirtioCore,
    registers: Registers,
}

/// The state of both kinds of interrupt. INTx is used while MSI-X is disabled.
struct Interrupts {
    msix: Msix,
    pin: IntxPin,
    isr: u8,
    is_intx_disabled: bool,
}

impl Interrupts {
    fn update_pin(&self) {
        self.pin.set(self.isr != 0 && !self.is_intx_disabled && !self.msix.is_enabled());
    }

    /// Returns the ISR status and clears it, which ends the interrupt.
    fn acknowledge(&mut self) -> u8 {
        let isr = std::mem::take(&mut self.isr);
        self.update_pin();
        isr
    }
}

/// The state that vCPUs share with the device's thread. `transport` is locked before `interrupts`.
struct Shared {
    chipset: Arc<dyn Chipset>,
    transport: Mutex<Transport>,
    interrupts: Mutex<Interrupts>,
    kick: Kick,
}

impl Shared {
    /// Raises the MSI-X vector that the driver has assigned to `interrupt`, or else asserts the pin.
    fn send_interrupt(&self, registers: &Registers, interrupt: Interrupt) {
        let (vector, cause) = match interrupt {
            Interrupt::UsedBuffers(queue) => (registers.queue_vectors[queue], ISR_QUEUE),
            Interrupt::ConfigChanged => (registers.config_vector, ISR_CONFIG),
        };
        let mut interrupts = self.interrupts.lock();
        if interrupts.msix.is_enabled() {
            return interrupts.msix.signal(&*self.chipset, vector);
        }
        interrupts.isr |= cause;
        interrupts.update_pin();
    }

    /// Runs one round on the device's thread, and schedules another if work is left.
    fn run_round(&self) {
        let Transport { core, registers } = &mut *self.transport.lock();
        if core.run_round(|interrupt| self.send_interrupt(registers, interrupt)) {
            self.kick.send();
        }
    }

    /// Handles a read of `struct virtio_pci_common_cfg`.
    fn read_common(&self, offset: u64, data: &mut [u8]) {
        let Transport { core, registers } = &mut *self.transport.lock();
        let generation = core.generation();
        let word = |features, select| feature_word(features, select).to_le_bytes();
        let selected = usize::from(registers.queue_select);
        let queue = core.queues.get(selected).map(|queue| queue.state()).unwrap_or_default();
        let fields: [&[u8]; _] = [
            &registers.device_feature_select.to_le_bytes(),
            &word(core.device_features, registers.device_feature_select),
            &registers.driver_feature_select.to_le_bytes(),
            &word(core.driver_features(), registers.driver_feature_select),
            &registers.config_vector.to_le_bytes(),
            &core.queues.len().to_le_bytes()[..2],
            &[core.status(), generation],
            &registers.queue_select.to_le_bytes(),
            &queue.size.to_le_bytes(),
            &registers.queue_vectors.get(selected).unwrap_or(&VIRTIO_MSI_NO_VECTOR).to_le_bytes(),
            // `queue_enable`, and a `queue_notify_off` of 0: all queues share one notify address.
            &[queue.ready.into(), 0, 0, 0],
            &queue.desc_table.to_le_bytes(),
            &queue.avail_ring.to_le_bytes(),
            &queue.used_ring.to_le_bytes(),
        ];
        read_bytes(&fields.concat(), offset, data);
    }

    /// Handles a write of up to 4 bytes to `struct virtio_pci_common_cfg`. A queue's size and
    /// addresses are fixed while it is enabled.
    fn write_common(&self, offset: u64, data: &[u8]) {
        let Transport { core, registers } = &mut *self.transport.lock();
        let mut bytes = [0; 4];
        read_bytes(data, 0, &mut bytes);
        let (word, short) = (u32::from_le_bytes(bytes), u16::from_le_bytes([bytes[0], bytes[1]]));
        // There is a vector for each queue, and one for configuration changes.
        let vector =
            if usize::from(short) <= core.queues.len() { short } else { VIRTIO_MSI_NO_VECTOR };
        match offset {
            common::DEVICE_FEATURE_SELECT => registers.device_feature_select = word,
            common::DRIVER_FEATURE_SELECT => registers.driver_feature_select = word,
            common::DRIVER_FEATURE => {
                core.set_driver_features(registers.driver_feature_select, word)
            }
            common::CONFIG_MSIX_VECTOR => registers.config_vector = vector,
            common::DEVICE_STATUS => {
                if bytes[0] == 0 {
                    *registers = Registers::new(core.queues.len());
                    self.interrupts.lock().acknowledge();
                }
                core.set_status(bytes[0]);
                self.kick.send();
            }
            common::QUEUE_SELECT => registers.queue_select = short,
            _ => {
                let selected = usize::from(registers.queue_select);
                let Some(queue) = core.queues.get_mut(selected) else { return };
                let (low, high) =
                    if offset & HIGH_HALF == 0 { (Some(word), None) } else { (None, Some(word)) };
                match (offset, offset & !HIGH_HALF) {
                    (common::QUEUE_MSIX_VECTOR, _) => registers.queue_vectors[selected] = vector,
                    _ if queue.ready() => {}
                    (common::QUEUE_SIZE, _) => queue.set_size(short),
                    (common::QUEUE_ENABLE, _) => queue.set_ready(short == 1),
                    (_, common::QUEUE_DESC) => queue.set_desc_table_address(low, high),
                    (_, common::QUEUE_DRIVER) => queue.set_avail_ring_address(low, high),
                    (_, common::QUEUE_DEVICE) => queue.set_used_ring_address(low, high),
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
    /// The offset in `config` of the upper byte of MSI-X's Message Control register.
    msix_control: u64,
    worker: Worker,
}

impl VirtioPci {
    /// The size of the device's BAR, in bytes.
    pub const SIZE: u32 = 8 * PAGE_SIZE;

    /// Creates the transport for `device`, with its BAR at `address` until the guest moves it, and
    /// starts the device's thread.
    pub fn new(
        device: Box<dyn VirtioDevice>,
        address: u32,
        pin: IntxPin,
        memory: Memory,
        chipset: Arc<dyn Chipset>,
    ) -> io::Result<Self> {
        let description = device.describe();
        let sources = device.event_sources();
        let kick = Kick::new()?;
        let mut config = Self::config_space(&description, address);
        config.add_interrupt_pin(pin.line());
        let vectors = description.queues + 1;
        let msix_control = Msix::add_capability(&mut config, vectors, MSIX_TABLE, MSIX_PBA);
        let transport = Mutex::new(Transport {
            core: VirtioCore::new(device, memory),
            registers: Registers::new(description.queues.into()),
        });
        let shared = Arc::new(Shared {
            chipset,
            transport,
            interrupts: Interrupts {
                msix: Msix::new(vectors),
                pin,
                isr: 0,
                is_intx_disabled: false,
            }
            .into(),
            kick: kick.clone(),
        });
        let worker_shared = shared.clone();
        let worker = Worker::spawn(description.name, description.role, kick, sources, move || {
            worker_shared.run_round()
        })?;
        Ok(Self { shared, config: config.into(), msix_control, worker })
    }

    /// Builds the configuration space, with a capability for each of virtio's structures.
    fn config_space(description: &Description, address: u32) -> ConfigSpace {
        let device =
            u16::try_from(PCI_DEVICE_ID_BASE + description.id).expect("virtio's ids are small");
        let class = match description.id {
            VIRTIO_ID_BLOCK => PCI_CLASS_STORAGE_OTHER,
            VIRTIO_ID_NET => PCI_CLASS_NETWORK_ETHERNET,
            _ => PCI_CLASS_OTHERS,
        };
        let mut config = ConfigSpace::new(&Identity {
            vendor: PCI_VENDOR_ID_VIRTIO,
            device,
            class,
            revision: PCI_REVISION,
        });
        config.add_bar(address, Self::SIZE);
        for (cfg_type, offset, length) in [
            (VIRTIO_PCI_CAP_COMMON_CFG, COMMON_CFG, common::SIZE),
            (VIRTIO_PCI_CAP_NOTIFY_CFG, NOTIFY_CFG, 4),
            (VIRTIO_PCI_CAP_ISR_CFG, ISR_CFG, 1),
            (VIRTIO_PCI_CAP_DEVICE_CFG, DEVICE_CFG, PAGE_SIZE),
        ] {
            // `struct virtio_pci_cap`, from `cap_len` on.
            let body: [&[u8]; _] = [
                &[CAPABILITY_SIZE, cfg_type],
                &[0; 4], // bar, id and padding
                &offset.to_le_bytes(),
                &length.to_le_bytes(),
                &[0; 4], // notify_off_multiplier, or padding
            ];
            config.add_capability(PCI_CAP_ID_VNDR, &body.concat(), &[]);
        }
        config
    }
}

/// Splits an offset into the BAR into the start of its page, and the offset within that page.
fn split_offset(offset: u64) -> (u32, u64) {
    let within = offset % u64::from(PAGE_SIZE);
    ((offset - within).try_into().unwrap_or(u32::MAX), within)
}

impl BusDevice for VirtioPci {
    fn read(&self, offset: u64, data: &mut [u8]) {
        data.fill(0);
        match split_offset(offset) {
            (COMMON_CFG, offset) => self.shared.read_common(offset, data),
            (DEVICE_CFG, offset) => self.shared.transport.lock().core.read_config(offset, data),
            (ISR_CFG, offset @ 0) => {
                read_bytes(&[self.shared.interrupts.lock().acknowledge()], offset, data)
            }
            (MSIX_TABLE, offset) => self.shared.interrupts.lock().msix.read_table(offset, data),
            (MSIX_PBA, offset) => self.shared.interrupts.lock().msix.read_pba(offset, data),
            _ => {}
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        match split_offset(offset) {
            // A 64-bit field may be written whole.
            (COMMON_CFG, offset) => {
                for (offset, word) in (offset..).step_by(4).zip(data.chunks(4)) {
                    self.shared.write_common(offset, word);
                }
            }
            (DEVICE_CFG, offset) => self.shared.transport.lock().core.write_config(offset, data),
            (NOTIFY_CFG, _) => self.worker.kick(),
            (MSIX_TABLE, offset) => {
                self.shared.interrupts.lock().msix.write_table(&*self.shared.chipset, offset, data)
            }
            _ => {}
        }
    }
}

impl PciFunction for VirtioPci {
    fn read_config(&self, offset: u64, data: &mut [u8]) {
        let mut config = self.config.lock();
        config.set_interrupt_status(self.shared.interrupts.lock().isr != 0);
        config.read(offset, data);
    }

    fn write_config(&self, offset: u64, data: &[u8]) {
        let Shared { chipset, interrupts, kick, .. } = &*self.shared;
        let mut config = self.config.lock();
        let before = config.bar_range();
        config.write(offset, data);
        let after = config.bar_range();
        if before != after {
            // The doorbell follows the BAR.
            for (bar, attached) in [(before, false), (after, true)] {
                if let Some(bar) = bar {
                    chipset.set_ioeventfd(
                        bar.start + u64::from(NOTIFY_CFG),
                        kick.eventfd(),
                        attached,
                    );
                }
            }
        }
        let mut control = [0];
        config.read(self.msix_control, &mut control);
        let mut interrupts = interrupts.lock();
        interrupts.msix.set_control(&**chipset, control[0]);
        interrupts.is_intx_disabled = config.is_intx_disabled();
        interrupts.update_pin();
    }

    fn bar_range(&self) -> Option<Range<u64>> {
        self.config.lock().bar_range()
    }
}

#[derive(Serialize, Deserialize)]
struct SavedState {
    #[serde(with = "serde_bytes")]
    config: Vec<u8>,
    msix: Msix,
    #[serde(default)]
    isr: u8,
    registers: Registers,
    queues: SavedCore,
}

impl Device for VirtioPci {
    fn resume(&self) {
        self.worker.resume();
    }

    fn pause(&self) {
        self.worker.pause();
        let Transport { core, registers } = &mut *self.shared.transport.lock();
        core.quiesce(|interrupt| self.shared.send_interrupt(registers, interrupt));
    }

    fn save(&self) -> DeviceState {
        let config = self.config.lock().bytes();
        let Transport { core, registers } = &*self.shared.transport.lock();
        let Interrupts { msix, isr, .. } = &*self.shared.interrupts.lock();
        let (msix, isr) = (msix.clone(), *isr);
        DeviceState::new(
            STATE_VERSION,
            &SavedState { config, msix, isr, registers: registers.clone(), queues: core.save() },
        )
    }

    fn restore(&self, state: &DeviceState) -> Result<(), StateError> {
        let saved: SavedState = state.decode(STATE_VERSION)?;
        let mut transport = self.shared.transport.lock();
        let num_queues = transport.core.queues.len();
        if saved.registers.queue_vectors.len() != num_queues
            || saved.msix.vectors() != num_queues + 1
        {
            return Err(StateError::invalid("it is of a device with other interrupts"));
        }
        transport.core.restore(saved.queues)?;
        transport.registers = saved.registers;
        drop(transport);
        let mut interrupts = self.shared.interrupts.lock();
        (interrupts.msix, interrupts.isr) = (saved.msix, saved.isr);
        drop(interrupts);
        self.write_config(0, &saved.config);
        Ok(())
    }
}
