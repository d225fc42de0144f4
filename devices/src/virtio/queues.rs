//! A device's status, features and queues, whatever the transport.

use std::io;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::{Queue, QueueOwnedT, QueueState, QueueT};

use super::{Request, VirtioDevice, bits};
use crate::bus::read_bytes;
use crate::{Memory, State, StateError};

pub(super) const QUEUE_SIZE: u16 = 256;

pub(super) const DRIVER_OK: u8 = 4;
pub(super) const FEATURES_OK: u8 = 8;
pub(super) const NEEDS_RESET: u8 = 0x40;

/// What the driver must be told.
pub(super) enum Event {
    Used(usize),
    /// The configuration or the status has changed.
    Changed,
}

/// The configuration space as the driver has last seen it.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Config {
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
    /// Changes with it, so that the driver can tell a torn read.
    generation: u8,
}

pub(super) struct Queues {
    device: Box<dyn VirtioDevice>,
    memory: Memory,
    pub(super) offered: u64,
    accepted: u64,
    status: u8,
    config: Config,
    pub(super) rings: Vec<Queue>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "QueueState")]
struct Ring {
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
struct SavedRing(#[serde(with = "Ring")] QueueState);

#[derive(Serialize, Deserialize)]
pub(super) struct Saved {
    features: u64,
    status: u8,
    rings: Vec<SavedRing>,
    #[serde(default)]
    config: Config,
    #[serde(default)]
    device: Option<State>,
}

impl Queues {
    pub(super) fn new(device: Box<dyn VirtioDevice>, memory: Memory) -> Self {
        let description = device.describe();
        let common =
            bits(&[VIRTIO_F_VERSION_1, VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC]);
        let ring = |_| Queue::new(QUEUE_SIZE).expect("the size is a power of two");
        let (offered, rings) =
            (description.features | common, (0..description.queues).map(ring).collect());
        Self { device, memory, offered, accepted: 0, status: 0, config: Config::default(), rings }
    }

    /// The generation of the configuration space as it is now.
    pub(super) fn generation(&mut self) -> u8 {
        let bytes = self.device.config();
        if bytes != self.config.bytes {
            self.config = Config { bytes, generation: self.config.generation.wrapping_add(1) };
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

    fn is_running(&self) -> bool {
        self.status & (FEATURES_OK | DRIVER_OK | NEEDS_RESET) == FEATURES_OK | DRIVER_OK
    }

    pub(super) fn status(&self) -> u8 {
        self.status
    }

    pub(super) fn accepted(&self) -> u64 {
        self.accepted
    }

    pub(super) fn accept(&mut self, features: u64) {
        if self.status & FEATURES_OK == 0 {
            self.accepted = features;
        }
    }

    /// Status 0 resets the device.
    pub(super) fn set_status(&mut self, mut status: u8) {
        if status == 0 {
            (self.status, self.accepted) = (0, 0);
            self.rings.iter_mut().for_each(Queue::reset);
            return self.device.deactivate();
        }
        if self.accepted & !self.offered != 0 || self.accepted & bits(&[VIRTIO_F_VERSION_1]) == 0 {
            status &= !FEATURES_OK;
        }
        if status & !self.status & FEATURES_OK != 0 {
            let event_index = self.accepted & bits(&[VIRTIO_RING_F_EVENT_IDX]) != 0;
            self.rings.iter_mut().for_each(|ring| ring.set_event_idx(event_index));
            self.device.activate(self.accepted);
        }
        self.status |= status;
    }

    /// Serves up to a ringful of each queue, and returns whether there may be more.
    pub(super) fn serve(&mut self, mut tell: impl FnMut(Event)) -> bool {
        let mut more = false;
        for index in 0..self.rings.len() {
            if !self.is_running() || !self.rings[index].ready() {
                continue;
            }
            match self.serve_ring(index, || tell(Event::Used(index))) {
                Ok(unfinished) => more |= unfinished,
                Err(error) => {
                    log::warn!(
                        "{} stops until the guest resets it: {error}",
                        self.device.describe().name
                    );
                    self.status |= NEEDS_RESET;
                    tell(Event::Changed);
                }
            }
        }
        if self.is_running() && self.device.end_round() {
            tell(Event::Changed);
        }
        more
    }

    fn serve_ring(
        &mut self,
        index: usize,
        mut used: impl FnMut(),
    ) -> Result<bool, Box<dyn std::error::Error>> {
        let (ring, memory) = (&mut self.rings[index], &self.memory);
        for _ in 0..QUEUE_SIZE {
            let Some(chain) = ring.iter(memory)?.next() else {
                if ring.enable_notification(memory)? {
                    continue;
                }
                return Ok(false);
            };
            let head = chain.head_index();
            let written = match self.device.serve(index, Request::new(memory, chain)?) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    ring.go_to_previous_position();
                    return Ok(false);
                }
                result => result?,
            };
            ring.disable_notification(memory)?;
            ring.add_used(memory, head, written.try_into()?)?;
            if ring.needs_notification(memory)? {
                used();
            }
        }
        Ok(true)
    }

    pub(super) fn save(&self) -> Saved {
        let rings = self.rings.iter().map(|ring| SavedRing(ring.state())).collect();
        let (config, device) = (self.config.clone(), self.device.save());
        Saved { features: self.accepted, status: self.status, rings, config, device }
    }

    pub(super) fn restore(&mut self, saved: Saved) -> Result<(), StateError> {
        let negotiated = saved.status & FEATURES_OK != 0;
        if saved.rings.len() != self.rings.len()
            || negotiated && saved.features & !self.offered != 0
        {
            return Err(StateError::invalid("it is of a device with other queues or features"));
        }
        let rings = saved.rings.into_iter().map(|SavedRing(state)| Queue::try_from(state));
        self.rings = rings.collect::<Result<_, _>>().map_err(StateError::invalid)?;
        (self.accepted, self.status, self.config) = (saved.features, saved.status, saved.config);
        if negotiated {
            self.device.activate(self.accepted);
        } else {
            self.device.deactivate();
        }
        saved.device.map_or(Ok(()), |state| self.device.restore(&state))
    }
}
