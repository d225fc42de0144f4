//! Hands a device's queues to a vhost back end: the kernel's vhost-net, or a vhost-user process.
//!
//! The device's thread relays kicks to the back end and interrupts from it, so any transport works.
//! The back end has the queues only while the machine runs. Every pause takes them back, so saving
//! a device needs no special case for vhost.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering;

use vhost::vhost_kern::vhost_binding::VHOST_VRING_F_LOG;
use virtio_queue::{Queue, QueueT};
use vmm_sys_util::eventfd::EventFd;

use crate::Memory;

/// A queue that is being handed to a back end.
#[derive(Clone, Copy)]
pub(super) struct Vring<'a> {
    pub(super) index: usize,
    ring: &'a Queue,
    eventfds: &'a VringEventFds,
}

/// The eventfds of one queue, under vhost's names.
struct VringEventFds {
    /// Tells the back end of available buffers.
    kick: EventFd,
    /// Tells the device's thread of used buffers.
    call: EventFd,
}

/// The operations in which vhost-net and vhost-user differ.
pub(super) trait Backend: Send {
    /// Returns the virtio features that the back end supports.
    fn features(&self) -> u64;

    /// Starts serving `queues` with the negotiated `features`.
    fn start(&mut self, features: u64, queues: &[Vring]) -> vhost::Result<()>;

    /// Stops serving `queue`, and returns the index of the first request that was not taken.
    fn stop(&mut self, queue: usize) -> vhost::Result<u32>;
}

/// A vhost back end, with the eventfds that connect it to the device's thread.
pub struct Vhost {
    backend: Box<dyn Backend>,
    memory: Memory,
    eventfds: Vec<VringEventFds>,
    /// The indexes of the queues that the back end has. `None` while it is stopped.
    running: Option<Vec<usize>>,
}

impl Vhost {
    pub(super) fn new(
        backend: impl Backend + 'static,
        memory: Memory,
        queues: usize,
    ) -> io::Result<Self> {
        let new_eventfd = || EventFd::new(libc::EFD_NONBLOCK | libc::EFD_CLOEXEC);
        let eventfds = (0..queues)
            .map(|_| Ok(VringEventFds { kick: new_eventfd()?, call: new_eventfd()? }))
            .collect::<io::Result<_>>()?;
        Ok(Self { backend: Box::new(backend), memory, eventfds, running: None })
    }

    pub(super) fn features(&self) -> u64 {
        self.backend.features()
    }

    /// Returns the number of queues that the back end takes, which are the device's first.
    pub(super) fn queues(&self) -> usize {
        self.eventfds.len()
    }

    /// Returns the call eventfds, for the device's thread to poll.
    pub(super) fn event_sources(&self) -> impl Iterator<Item = RawFd> {
        self.eventfds.iter().map(|eventfds| eventfds.call.as_raw_fd())
    }

    /// Starts the back end if it is stopped, and kicks every queue. Calls `on_used` with each queue
    /// for which the back end has signalled used buffers.
    pub(super) fn relay(
        &mut self,
        features: u64,
        rings: &[Queue],
        mut on_used: impl FnMut(usize),
    ) -> io::Result<()> {
        if self.running.is_none() {
            let mut queues = Vec::new();
            for (index, (ring, eventfds)) in rings.iter().zip(&self.eventfds).enumerate() {
                if ring.ready() {
                    queues.push(Vring { index, ring, eventfds });
                }
            }
            if !queues.iter().all(|queue| queue.ring.is_valid(&self.memory)) {
                return Err(io::Error::other("a queue is not in RAM"));
            }
            // Recorded first, so that a back end that fails half-way is stopped.
            self.running = Some(queues.iter().map(|queue| queue.index).collect());
            self.backend
                .start(features & self.backend.features(), &queues)
                .map_err(io::Error::other)?;
        }
        for (queue, VringEventFds { kick, call }) in self.eventfds.iter().enumerate() {
            // All queues share the guest's doorbell, so any of them may have been notified.
            let _ = kick.write(1);
            if call.read().is_ok() {
                on_used(queue);
            }
        }
        Ok(())
    }

    /// Takes the queues back if the back end has them, and updates their indexes in `rings`. Every
    /// queue is tried, and the first error is returned.
    pub(super) fn stop(
        &mut self,
        rings: &mut [Queue],
        mut on_used: impl FnMut(usize),
    ) -> io::Result<()> {
        let mut stop = |queue: usize| {
            let next = self.backend.stop(queue).map_err(io::Error::other)?;
            let ring = &mut rings[queue];
            ring.set_next_avail(next.try_into().map_err(io::Error::other)?);
            let completed =
                ring.used_idx(&self.memory, Ordering::Acquire).map_err(io::Error::other)?;
            ring.set_next_used(completed.0);
            // The back end's last call may not have been relayed. A spurious interrupt is harmless.
            on_used(queue);
            Ok(())
        };
        let queues = self.running.take().unwrap_or_default();
        queues.into_iter().map(&mut stop).fold(Ok(()), io::Result::and)
    }
}

impl Vring<'_> {
    /// Returns the guest addresses of the descriptor table, the available ring and the used ring.
    pub(super) fn guest_addresses(&self) -> [u64; 3] {
        [self.ring.desc_table(), self.ring.avail_ring(), self.ring.used_ring()]
    }

    /// Returns the same queue under another `index`, for a back end that has only some of the queues.
    pub(super) fn renumbered(self, index: usize) -> Self {
        Self { index, ..self }
    }

    /// Tells `backend` the queue's size, position and eventfds. `addresses` are
    /// [`Self::guest_addresses`] in the form that the back end takes. With `log_used`, it logs its
    /// writes to the used ring.
    pub(super) fn configure(
        &self,
        backend: &impl vhost::VhostBackend,
        addresses: [u64; 3],
        log_used: bool,
    ) -> vhost::Result<()> {
        let Self { index, ring, eventfds } = *self;
        let [desc_table_addr, avail_ring_addr, used_ring_addr] = addresses;
        let config = vhost::VringConfigData {
            queue_max_size: ring.max_size(),
            queue_size: ring.size(),
            flags: u32::from(log_used) << VHOST_VRING_F_LOG,
            desc_table_addr,
            used_ring_addr,
            avail_ring_addr,
            log_addr: log_used.then(|| ring.used_ring()),
        };
        backend.set_vring_num(index, ring.size())?;
        backend.set_vring_base(index, ring.next_avail())?;
        backend.set_vring_addr(index, &config)?;
        backend.set_vring_call(index, &eventfds.call)?;
        backend.set_vring_kick(index, &eventfds.kick)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{self, Receiver, Sender};

    use vm_memory::{Bytes, GuestAddress};

    use super::*;

    const USED_RING: u32 = 0x800;

    /// A back end that fails to start and to stop queue 0, and has taken 5 requests from any other.
    /// It reports each queue that it is told to stop.
    struct Failing(Sender<usize>);

    impl Backend for Failing {
        fn features(&self) -> u64 {
            0
        }

        fn start(&mut self, _: u64, _: &[Vring]) -> vhost::Result<()> {
            Err(vhost::Error::InvalidOperation)
        }

        fn stop(&mut self, queue: usize) -> vhost::Result<u32> {
            self.0.send(queue).unwrap();
            if queue == 0 { Err(vhost::Error::InvalidOperation) } else { Ok(5) }
        }
    }

    fn with_two_queues() -> (Vhost, [Queue; 2], Receiver<usize>) {
        let memory = Memory::from_ranges(&[(GuestAddress(0), 4096)]).unwrap();
        let rings = [(); 2].map(|()| {
            let mut ring = Queue::new(16).unwrap();
            ring.set_used_ring_address(Some(USED_RING), None);
            ring.set_ready(true);
            ring
        });
        let (sender, stopped) = mpsc::channel();
        (Vhost::new(Failing(sender), memory, 2).unwrap(), rings, stopped)
    }

    #[test]
    fn every_queue_is_taken_back_from_a_back_end_that_fails_half_way() {
        let (mut vhost, mut rings, stopped) = with_two_queues();
        assert!(vhost.relay(0, &rings, drop).is_err());
        vhost.memory.write_obj(4_u16, GuestAddress((USED_RING + 2).into())).unwrap();
        let mut interrupts = Vec::new();
        assert!(vhost.stop(&mut rings, |queue| interrupts.push(queue)).is_err());
        assert_eq!(Vec::from_iter(stopped.try_iter()), [0, 1]);
        assert_eq!((rings[1].next_avail(), rings[1].next_used(), interrupts), (5, 4, vec![1]));
    }

    #[test]
    fn a_back_end_gets_no_queue_if_one_is_outside_ram() {
        let (mut vhost, mut rings, _) = with_two_queues();
        rings[1].set_used_ring_address(Some(4092), None);
        assert!(vhost.relay(0, &rings, drop).unwrap_err().to_string().contains("not in RAM"));
    }
}
