//! The trait that each type of virtio device implements.

use std::io;
use std::os::fd::RawFd;

use confine::Role;

use super::request::{Completion, Request, Served};
use super::vhost::Vhost;
use crate::{DeviceState, StateError};

/// The part of a virtio device that is particular to its type.
///
/// The device's thread works in *rounds*. After each notification from the guest, or event on one
/// of [`Self::event_sources`], it collects completions, calls [`Self::serve`] for the available requests
/// of every queue, and then calls [`Self::end_round`].
pub trait VirtioDevice: Send + 'static {
    /// Returns the device's fixed properties.
    fn describe(&self) -> Description;

    /// Returns the current contents of the device-specific configuration space.
    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Handles the driver's write to the device-specific configuration space.
    fn write_config(&mut self, _offset: u64, _data: &[u8]) {}

    /// Applies the features that the driver has accepted. Called when the driver sets
    /// `FEATURES_OK`, and again after a restore.
    fn activate(&mut self, _features: u64) {}

    /// Drops what belongs to the current driver. Called when the device is reset.
    fn deactivate(&mut self) {}

    /// Returns the descriptors that start a round when they become readable, such as a tap or a
    /// rate limiter's timer. They are polled edge-triggered.
    fn event_sources(&self) -> Vec<RawFd> {
        Vec::new()
    }

    /// Returns the device's vhost back end, if it has one.
    fn vhost(&mut self) -> Option<&mut Vhost> {
        None
    }

    /// Returns the vhost back end if it should serve the queues now, in the place of
    /// [`Self::serve`].
    fn active_vhost(&mut self) -> Option<&mut Vhost> {
        self.vhost()
    }

    /// Serves one request from `queue`.
    ///
    /// `WouldBlock` leaves the request in the queue for a later round. Any other error means that
    /// the driver is broken, and stops the device until it is reset.
    fn serve(&mut self, queue: usize, request: Request) -> io::Result<Served>;

    /// Returns the [pending](Served::Pending) requests that have completed. With `wait`, first
    /// waits for all of them, except those of a disk that hangs.
    fn take_completions(&mut self, _wait: bool) -> Vec<Completion> {
        Vec::new()
    }

    /// Returns whether another round should follow this one at once.
    fn has_more(&mut self) -> bool {
        false
    }

    /// Finishes a round. Returns whether to send the driver a configuration change interrupt.
    fn end_round(&mut self) -> bool {
        false
    }

    /// Returns the device's own state, or `None` if [`Self::activate`] restores all that it has.
    fn save(&self) -> Option<DeviceState>;

    /// Loads the state that [`Self::save`] returned. Called after [`Self::activate`] or
    /// [`Self::deactivate`].
    fn restore(&mut self, _state: &DeviceState) -> Result<(), StateError> {
        Ok(())
    }
}

/// The fixed properties of a [`VirtioDevice`].
pub struct Description {
    /// The name of the device's thread, which the log uses too.
    pub name: &'static str,
    /// The virtio device ID, one of `VIRTIO_ID_*`.
    pub id: u32,
    /// The mask of the device-specific features that are offered.
    pub features: u64,
    /// The number of virtqueues.
    pub queues: u16,
    /// The seccomp role of the device's thread.
    pub role: Role,
}
