//! Queues that a back end serves by itself: the kernel's vhost-net, or a vhost-user process.
//!
//! The device's thread relays kicks one way and interrupts the other, so any transport will do. The
//! back end has the queues only while the machine runs. They come back with every pause.

mod kernel;
mod user;

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering;

use virtio_queue::{Queue, QueueT};
use vmm_sys_util::eventfd::EventFd;

pub(super) use kernel::KernelNet;
pub use user::{SharedRange, VhostUser};

use crate::Memory;

/// A queue, as a back end is given it.
struct Handover<'a> {
    index: usize,
    ring: &'a Queue,
    kick: &'a EventFd,
    call: &'a EventFd,
}

trait Backend: Send {
    fn features(&self) -> u64;

    fn start(&mut self, features: u64, queues: &[Handover]) -> vhost::Result<()>;

    /// Returns the index of the first request of `queue` that it has not taken.
    fn stop(&mut self, queue: usize) -> vhost::Result<u32>;
}

/// A back end, and the signals to and from it.
pub struct Vhost {
    backend: Box<dyn Backend>,
    memory: Memory,
    /// A kick and a call for each queue.
    signals: Vec<[EventFd; 2]>,
    /// The queues that it has.
    running: Option<Vec<usize>>,
}

impl Vhost {
    fn new(backend: impl Backend + 'static, memory: Memory, queues: usize) -> io::Result<Self> {
        let signal = || EventFd::new(libc::EFD_NONBLOCK | libc::EFD_CLOEXEC);
        let signals = (0..queues).map(|_| Ok([signal()?, signal()?])).collect::<io::Result<_>>()?;
        Ok(Self { backend: Box::new(backend), memory, signals, running: None })
    }

    pub(super) fn features(&self) -> u64 {
        self.backend.features()
    }

    pub(super) fn sources(&self) -> impl Iterator<Item = RawFd> {
        self.signals.iter().map(|[_, call]| call.as_raw_fd())
    }

    /// Hands the queues over unless that has been done, and passes on what has happened.
    pub(super) fn relay(
        &mut self,
        features: u64,
        rings: &[Queue],
        mut used: impl FnMut(usize),
    ) -> io::Result<()> {
        if self.running.is_none() {
            let all =
                rings.iter().zip(&self.signals).enumerate().filter(|(_, (ring, _))| ring.ready());
            let queues = Vec::from_iter(all.map(|(index, (ring, [kick, call]))| Handover {
                index,
                ring,
                kick,
                call,
            }));
            if !queues.iter().all(|queue| queue.ring.is_valid(&self.memory)) {
                return Err(io::Error::other("a queue is not in RAM"));
            }
            // Noted first, so that a back end that fails half-way is stopped.
            self.running = Some(queues.iter().map(|queue| queue.index).collect());
            self.backend
                .start(features & self.backend.features(), &queues)
                .map_err(io::Error::other)?;
        }
        for (queue, [kick, call]) in self.signals.iter().enumerate() {
            // All queues share the guest's doorbell, so which was meant is not known.
            let _ = kick.write(1);
            if call.read().is_ok() {
                used(queue);
            }
        }
        Ok(())
    }

    /// Takes the queues back, if it has them.
    pub(super) fn stop(
        &mut self,
        rings: &mut [Queue],
        mut used: impl FnMut(usize),
    ) -> io::Result<()> {
        let mut stop = |queue: usize| {
            let (next, ring) =
                (self.backend.stop(queue).map_err(io::Error::other)?, &mut rings[queue]);
            ring.set_next_avail(next.try_into().map_err(io::Error::other)?);
            let completed =
                ring.used_idx(&self.memory, Ordering::Acquire).map_err(io::Error::other)?;
            ring.set_next_used(completed.0);
            // Its last call may be on its way. One too many does no harm.
            used(queue);
            Ok(())
        };
        let queues = self.running.take().unwrap_or_default();
        queues.into_iter().map(&mut stop).fold(Ok(()), io::Result::and)
    }
}

/// Gives `backend` a queue whose three parts it knows by these `addresses`.
fn hand_over(
    backend: &impl vhost::VhostBackend,
    queue: &Handover,
    addresses: [u64; 3],
    logs: bool,
) -> vhost::Result<()> {
    let (Handover { index, ring, kick, call }, [desc_table_addr, avail_ring_addr, used_ring_addr]) =
        (queue, addresses);
    let layout = vhost::VringConfigData {
        queue_max_size: ring.max_size(),
        queue_size: ring.size(),
        flags: logs.into(),
        desc_table_addr,
        used_ring_addr,
        avail_ring_addr,
        log_addr: logs.then(|| ring.used_ring()),
    };
    backend.set_vring_num(*index, ring.size())?;
    backend.set_vring_base(*index, ring.next_avail())?;
    backend.set_vring_addr(*index, &layout)?;
    backend.set_vring_call(*index, call)?;
    backend.set_vring_kick(*index, kick)
}

impl Handover<'_> {
    fn addresses(&self) -> [u64; 3] {
        [self.ring.desc_table(), self.ring.avail_ring(), self.ring.used_ring()]
    }
}
