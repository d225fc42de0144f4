//! The kernel's vhost-net back end.
//!
//! The kernel reaches guest RAM through this process's page tables, so its accesses fault as the
//! VMM's do. It always logs its writes, directly into the dirty bitmap that the other devices use.

use std::fs::File;
use std::io;
use std::sync::Arc;

use vhost::net::VhostNet as _;
use vhost::vhost_kern::net::Net;
use vhost::vhost_kern::vhost_binding::VHOST_F_LOG_ALL;
use vhost::{VhostBackend, VhostUserMemoryRegionInfo};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::features::COMMON_FEATURES;
use super::vhost::{Backend, Vhost, Vring};
use crate::{DirtyBitmap, Memory};

/// The receive queue and the transmit queue.
const QUEUES_PER_PAIR: usize = 2;

/// For each pair of queues, an open `/dev/vhost-net` with a thread of its own, and its queue of the
/// tap. The first is dropped first, which ends the kernel's use of guest memory and its dirty bitmap.
pub(super) struct VhostNet(Vec<(Net<Arc<Memory>>, File)>);

impl VhostNet {
    /// Sets vhost-net up for the queues of a `tap`, and for `memory`. Fails if the host has no usable
    /// vhost-net, or if `memory` has no single dirty bitmap to log into.
    pub(super) fn open(tap: &[File], memory: &Memory) -> io::Result<Vhost> {
        let open = |queue: &File| Ok((Self::open_device(memory)?, queue.try_clone()?));
        let pairs = tap.iter().map(open).collect::<io::Result<_>>()?;
        Vhost::new(Self(pairs), memory.clone(), tap.len() * QUEUES_PER_PAIR)
    }

    fn open_device(memory: &Memory) -> io::Result<Net<Arc<Memory>>> {
        let log =
            DirtyBitmap::log_base(memory).ok_or(io::Error::other("its writes cannot be logged"))?;
        let regions = memory.iter().map(|region| VhostUserMemoryRegionInfo {
            guest_phys_addr: region.start_addr().0,
            memory_size: region.len(),
            userspace_addr: region.as_ptr().addr() as u64,
            ..Default::default()
        });
        let open = || {
            let net = Net::new(Arc::new(memory.clone()))?;
            net.set_owner()?;
            net.set_mem_table(&Vec::from_iter(regions))?;
            net.set_log_base(log, None)?;
            vhost::Result::Ok((net.get_features()?, net))
        };
        let (features, net) = open().map_err(io::Error::other)?;
        // The guest must see the same device on a host that has no vhost-net.
        if features & COMMON_FEATURES != COMMON_FEATURES {
            return Err(io::Error::other("it lacks features"));
        }
        Ok(net)
    }
}

impl Backend for VhostNet {
    /// Returns only the features of the queues, because the tap implements the offloads.
    fn features(&self) -> u64 {
        COMMON_FEATURES
    }

    fn start(&mut self, features: u64, queues: &[Vring]) -> vhost::Result<()> {
        self.0.iter().try_for_each(|(net, _)| net.set_features(features | 1 << VHOST_F_LOG_ALL))?;
        for queue in queues {
            let (net, tap) = &self.0[queue.index / QUEUES_PER_PAIR];
            let queue = queue.renumbered(queue.index % QUEUES_PER_PAIR);
            queue.configure(net, queue.guest_addresses(), true)?;
            net.set_backend(queue.index, Some(tap))?;
        }
        Ok(())
    }

    fn stop(&mut self, queue: usize) -> vhost::Result<u32> {
        let (net, _) = &self.0[queue / QUEUES_PER_PAIR];
        net.set_backend(queue % QUEUES_PER_PAIR, None)?;
        net.get_vring_base(queue % QUEUES_PER_PAIR)
    }
}
