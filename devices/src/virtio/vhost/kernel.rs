//! vhost-net. The kernel reaches guest RAM through this process's page tables, so its accesses fault
//! like ours. It always logs its writes, straight into the marks that our devices use.

use std::io;
use std::sync::Arc;

use vhost::net::VhostNet;
use vhost::vhost_kern::net::Net;
use vhost::vhost_kern::vhost_binding::VHOST_F_LOG_ALL;
use vhost::{VhostBackend, VhostUserMemoryRegionInfo};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::super::queues::COMMON_FEATURES;
use super::{Backend, Handover, Vhost, hand_over};
use crate::{Memory, Tap, WriteMarks};

pub(in super::super) struct KernelNet {
    /// Closed first, which ends the kernel's use of the memory and its marks.
    net: Net<Arc<Memory>>,
    tap: Arc<Tap>,
}

impl KernelNet {
    pub(in super::super) fn open(tap: Arc<Tap>, memory: &Memory) -> io::Result<Vhost> {
        let log = WriteMarks::address_of_all(memory)
            .ok_or(io::Error::other("its writes cannot be logged"))?;
        let ranges = memory.iter().map(|range| VhostUserMemoryRegionInfo {
            guest_phys_addr: range.start_addr().0,
            memory_size: range.len(),
            userspace_addr: range.as_ptr().addr() as u64,
            ..Default::default()
        });
        let open = || {
            let net = Net::new(Arc::new(memory.clone()))?;
            net.set_owner()?;
            net.set_mem_table(&Vec::from_iter(ranges))?;
            net.set_log_base(log, None)?;
            vhost::Result::Ok((net.get_features()?, net))
        };
        let (features, net) = open().map_err(io::Error::other)?;
        // The guest must see the same device on a host that has no vhost-net.
        if features & COMMON_FEATURES != COMMON_FEATURES {
            return Err(io::Error::other("it lacks features"));
        }
        Vhost::new(Self { net, tap }, memory.clone(), 2)
    }
}

impl Backend for KernelNet {
    /// The offloads are the tap's business.
    fn features(&self) -> u64 {
        COMMON_FEATURES
    }

    fn start(&mut self, features: u64, queues: &[Handover]) -> vhost::Result<()> {
        self.net.set_features(features | 1 << VHOST_F_LOG_ALL)?;
        queues.iter().try_for_each(|queue| {
            hand_over(&self.net, queue, queue.addresses(), true)?;
            self.net.set_backend(queue.index, Some(self.tap.file()))
        })
    }

    fn stop(&mut self, queue: usize) -> vhost::Result<u32> {
        self.net.set_backend(queue, None)?;
        self.net.get_vring_base(queue)
    }
}
