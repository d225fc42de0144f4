//! The part of a virtio device that depends on neither its type nor its transport: the device
//! status, feature negotiation, and the processing of virtqueues.

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_CONFIG_S_NEEDS_RESET,
    VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{Queue, QueueOwnedT, QueueState, QueueT};

use super::device::VirtioDevice;
use super::features::{COMMON_FEATURES, has_feature};
use super::request::{Completion, Request, Served};
use crate::bus::read_bytes;
use crate::{DeviceState, Memory, StateError};

/// The most descriptors that a queue can have.
pub(super) const QUEUE_SIZE: u16 = 256;

// The bits of the device status, which is one byte.
pub(super) const DRIVER_OK: u8 = VIRTIO_CONFIG_S_DRIVER_OK.to_le_bytes()[0];
pub(super) const FEATURES_OK: u8 = VIRTIO_CONFIG_S_FEATURES_OK.to_le_bytes()[0];
pub(super) const NEEDS_RESET: u8 = VIRTIO_CONFIG_S_NEEDS_RESET.to_le_bytes()[0];

/// An error that stops the device until it is reset. A broken driver is the usual cause.
type DeviceError = Box<dyn std::error::Error>;

/// An interrupt for the transport to send to the driver.
pub(super) enum Interrupt {
    /// The queue with this index has new used buffers.
    UsedBuffers(usize),
    /// The configuration or the status has changed.
    ConfigChanged,
}

/// The device-specific configuration space, as the driver last saw it.
#[derive(Clone, Default, Serialize, Deserialize)]
struct DeviceConfig {
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
    /// Changes whenever `bytes` does, so that the driver can detect a torn read.
    generation: u8,
}

/// A [`VirtioDevice`] with its status, features and queues. A transport keeps it under a lock.
pub(super) struct VirtioCore {
    device: Box<dyn VirtioDevice>,
    memory: Arc<Memory>,
    pub(super) device_features: u64,
    driver_features: u64,
    status: u8,
    config: DeviceConfig,
    pub(super) queues: Vec<Queue>,
    /// The queue with which the next round starts, so that a busy one starves no other.
    first_queue: usize,
    /// Whether a failure has been logged. A guest could have any number of them.
    has_logged_failure: bool,
}

/// The stored form of `virtio-queue`'s [`QueueState`].
#[derive(Serialize, Deserialize)]
#[serde(remote = "QueueState")]
struct QueueStateDef {
    max_size: u16,
    next_avail: u16,
    next_used: u16,
    event_idx_enabled: bool,
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
}

#[derive(Serialize, Deserialize)]
struct SavedQueue(#[serde(with = "QueueStateDef")] QueueState);

/// The saved state of a [`VirtioCore`], which each transport embeds in its own.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedCore {
    features: u64,
    status: u8,
    rings: Vec<SavedQueue>,
    #[serde(default)]
    config: DeviceConfig,
    #[serde(default)]
    device: Option<DeviceState>,
}

impl VirtioCore {
    pub(super) fn new(mut device: Box<dyn VirtioDevice>, memory: Memory) -> Self {
        let description = device.describe();
        let common = device
            .active_vhost()
            .map_or(COMMON_FEATURES, |vhost| vhost.features() & COMMON_FEATURES);
        let device_features = description.features | common;
        let queues = (0..description.queues)
            .map(|_| Queue::new(QUEUE_SIZE).expect("the size is a power of two"))
            .collect();
        Self {
            device,
            memory: memory.into(),
            device_features,
            driver_features: 0,
            status: 0,
            config: DeviceConfig::default(),
            queues,
            first_queue: 0,
            has_logged_failure: false,
        }
    }

    pub(super) fn event_sources(&self) -> Vec<RawFd> {
        self.device.event_sources()
    }

    /// Refreshes the copy of the configuration space, and returns its generation.
    pub(super) fn generation(&mut self) -> u8 {
        let bytes = self.device.config();
        if bytes != self.config.bytes {
            self.config =
                DeviceConfig { bytes, generation: self.config.generation.wrapping_add(1) };
        }
        self.config.generation
    }

    pub(super) fn read_config(&mut self, offset: u64, data: &mut [u8]) {
        self.generation();
        read_bytes(&self.config.bytes, offset, data);
    }

    pub(super) fn write_config(&mut self, offset: u64, data: &[u8]) {
        self.device.write_config(offset, data);
    }

    /// Returns whether the driver has finished setting the device up, and the device has not
    /// failed.
    fn is_running(&self) -> bool {
        self.status & (FEATURES_OK | DRIVER_OK | NEEDS_RESET) == FEATURES_OK | DRIVER_OK
    }

    pub(super) fn status(&self) -> u8 {
        self.status
    }

    pub(super) fn driver_features(&self) -> u64 {
        self.driver_features
    }

    /// Stores the word of the driver's features that `select` picks. Ignored after `FEATURES_OK`.
    pub(super) fn set_driver_features(&mut self, select: u32, features: u32) {
        if self.status & FEATURES_OK == 0 && select < 2 {
            let shift = 32 * select;
            self.driver_features =
                self.driver_features & !(0xffff_ffff << shift) | u64::from(features) << shift;
        }
    }

    /// Handles a write to the device status. 0 resets the device, and any other value only adds
    /// bits. `FEATURES_OK` is refused unless the driver has accepted `VIRTIO_F_VERSION_1`, and only
    /// features that were offered.
    pub(super) fn set_status(&mut self, mut status: u8) {
        if status == 0 {
            self.quiesce(drop);
            self.status = 0;
            self.driver_features = 0;
            self.queues.iter_mut().for_each(Queue::reset);
            self.device.deactivate();
            return;
        }
        if self.driver_features & !self.device_features != 0
            || !has_feature(self.driver_features, VIRTIO_F_VERSION_1)
        {
            status &= !FEATURES_OK;
        }
        if status & !self.status & FEATURES_OK != 0 {
            let event_index = has_feature(self.driver_features, VIRTIO_RING_F_EVENT_IDX);
            for ring in &mut self.queues {
                ring.set_event_idx(event_index);
            }
            self.device.activate(self.driver_features);
        }
        self.status |= status;
    }

    /// If `result` is an error, logs it, sets `NEEDS_RESET` and interrupts the driver.
    fn stop_on_error(
        &mut self,
        result: Result<(), DeviceError>,
        interrupt: &mut impl FnMut(Interrupt),
    ) {
        if let Err(error) = result {
            let level = if self.has_logged_failure { log::Level::Debug } else { log::Level::Warn };
            self.has_logged_failure = true;
            log::log!(
                level,
                "{} stops until the guest resets it: {error}",
                self.device.describe().name
            );
            self.status |= NEEDS_RESET;
            interrupt(Interrupt::ConfigChanged);
        }
    }

    /// Runs one round, which serves at most [`QUEUE_SIZE`] requests of each queue. Returns whether
    /// another round should follow at once.
    pub(super) fn run_round(&mut self, mut interrupt: impl FnMut(Interrupt)) -> bool {
        let is_running = self.is_running();
        // The device itself serves the queues from this one on.
        let mut own = 0;
        if let Some(vhost) = self.device.active_vhost()
            && is_running
        {
            own = vhost.queues();
            let result = vhost.relay(self.driver_features, &self.queues, |queue| {
                interrupt(Interrupt::UsedBuffers(queue))
            });
            self.stop_on_error(result.map_err(DeviceError::from), &mut interrupt);
        } else {
            // A back end that is no longer wanted gives the queues back.
            self.stop_vhost(&mut interrupt);
        }
        self.complete_pending(false, &mut interrupt);
        let (mut more, first) = (false, self.first_queue);
        self.first_queue = (first + 1) % self.queues.len();
        for index in (first..self.queues.len()).chain(0..first).filter(|index| *index >= own) {
            if self.is_running() && self.queues[index].ready() {
                let result =
                    self.serve_queue(index, &mut interrupt).map(|unfinished| more |= unfinished);
                self.stop_on_error(result, &mut interrupt);
            }
        }
        if self.is_running() && self.device.end_round() {
            interrupt(Interrupt::ConfigChanged);
        }
        more || (self.is_running() && self.device.has_more())
    }

    /// Takes the queues back from vhost, and completes the requests in flight, except those of a
    /// disk that hangs.
    pub(super) fn quiesce(&mut self, mut interrupt: impl FnMut(Interrupt)) {
        self.stop_vhost(&mut interrupt);
        self.complete_pending(true, &mut interrupt);
    }

    /// Takes the queues back from the vhost back end, if it has them.
    fn stop_vhost(&mut self, interrupt: &mut impl FnMut(Interrupt)) {
        if let Some(vhost) = self.device.vhost() {
            let result =
                vhost.stop(&mut self.queues, |queue| interrupt(Interrupt::UsedBuffers(queue)));
            self.stop_on_error(result.map_err(DeviceError::from), interrupt);
        }
    }

    /// Puts the device's completed requests on their used rings. With `wait`, first waits for them.
    fn complete_pending(&mut self, wait: bool, interrupt: &mut impl FnMut(Interrupt)) {
        for Completion { queue, head, written } in self.device.take_completions(wait) {
            let result = written
                .map_err(DeviceError::from)
                .and_then(|written| self.complete(queue, head, written, interrupt));
            self.stop_on_error(result, interrupt);
        }
    }

    /// Puts the request that starts at descriptor `head` on the used ring, and interrupts if the
    /// driver wants that.
    fn complete(
        &mut self,
        queue: usize,
        head: u16,
        written: usize,
        interrupt: &mut impl FnMut(Interrupt),
    ) -> Result<(), DeviceError> {
        let (ring, memory) = (&mut self.queues[queue], &*self.memory);
        ring.add_used(memory, head, written.try_into()?)?;
        if ring.needs_notification(memory)? {
            interrupt(Interrupt::UsedBuffers(queue));
        }
        Ok(())
    }

    /// Serves the available requests of `queue`. Returns `true` if it stopped at the limit for one
    /// round.
    fn serve_queue(
        &mut self,
        queue: usize,
        interrupt: &mut impl FnMut(Interrupt),
    ) -> Result<bool, DeviceError> {
        let memory = self.memory.clone();
        // Set when the available index shows a request. If none can then be popped, the ring is
        // not readable.
        let mut expects_request = false;
        for _ in 0..QUEUE_SIZE {
            let ring = &mut self.queues[queue];
            let Some(chain) = ring.iter(memory.clone())?.next() else {
                if expects_request {
                    return Err("a queue is not in RAM".into());
                }
                expects_request = ring.enable_notification(&*memory)?;
                if expects_request {
                    continue;
                }
                return Ok(false);
            };
            expects_request = false;
            let head = chain.head_index();
            let served = match self.device.serve(queue, Request { queue, chain }) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    ring.go_to_previous_position();
                    return Ok(false);
                }
                result => result?,
            };
            ring.disable_notification(&*memory)?;
            if let Served::Complete(written) = served {
                self.complete(queue, head, written, interrupt)?;
            }
        }
        Ok(true)
    }

    pub(super) fn save(&self) -> SavedCore {
        let rings = self.queues.iter().map(|ring| SavedQueue(ring.state())).collect();
        let (config, device) = (self.config.clone(), self.device.save());
        SavedCore { features: self.driver_features, status: self.status, rings, config, device }
    }

    /// Loads `saved`. Fails if it has another number of queues, invalid queues, or features that
    /// this device does not offer.
    pub(super) fn restore(&mut self, saved: SavedCore) -> Result<(), StateError> {
        let negotiated = saved.status & FEATURES_OK != 0;
        if saved.rings.len() != self.queues.len()
            || (negotiated && saved.features & !self.device_features != 0)
        {
            return Err(StateError::invalid("it is of a device with other queues or features"));
        }
        let rings = saved.rings.into_iter().map(|SavedQueue(state)| Queue::try_from(state));
        self.queues = rings.collect::<Result<_, _>>().map_err(StateError::invalid)?;
        self.driver_features = saved.features;
        self.status = saved.status;
        self.config = saved.config;
        if negotiated {
            self.device.activate(self.driver_features);
        } else {
            self.device.deactivate();
        }
        saved.device.map_or(Ok(()), |state| self.device.restore(&state))
    }
}
