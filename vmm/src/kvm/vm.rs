//! The VM: its memory slots, its interrupt controllers, and the guest's request to stop.

use std::sync::Arc;

use devices::{Chipset, Memory, PowerRequest, WriteMarks};
use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, kvm_msi, kvm_userspace_memory_region};
use kvm_ioctls::{IoEventAddress, Kvm, NoDatamatch, VmFd};
use parking_lot::Mutex;
use remote_mem::{PAGE_SIZE, Region};
use serde::{Deserialize, Serialize};
use vm_memory::bitmap::NewBitmap;
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion, GuestRegionMmap};
use vmm_sys_util::eventfd::EventFd;

use crate::{Error, Result, x86};

/// Why a guest cannot go on as it is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Stop {
    PowerOff,
    Reset,
    Crash(String),
}

pub(crate) struct Vm {
    pub(crate) fd: VmFd,
    /// Points into the region. Whoever keeps a clone must keep the `Vm` too, as devices do.
    pub(crate) memory: Memory,
    _region: Arc<Region>,
    /// The first one that nobody has acted on.
    pub(crate) stop: Mutex<Option<Stop>>,
    on_stop: Box<dyn Fn() + Send + Sync>,
}

impl Vm {
    /// A VM whose RAM is `region`. `on_stop` is called when [`Self::stop`] has been set.
    pub(crate) fn new(
        kvm: &Kvm,
        region: Arc<Region>,
        log_writes: bool,
        on_stop: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self> {
        let fd = kvm.create_vm().map_err(Error::system("create a VM"))?;
        let memory = Self::view(&region);
        let vm = Self {
            fd,
            memory,
            _region: region,
            stop: Mutex::new(None),
            on_stop: Box::new(on_stop),
        };
        vm.prepare_dirty_log()?;
        // Before the interrupt controllers, after which each change to the slots takes far longer.
        vm.log_writes(log_writes)?;
        x86::add_platform(&vm.fd).map(|()| vm)
    }

    /// The region, cut into the ranges that the guest sees.
    fn view(region: &Region) -> Memory {
        let mut offset = 0;
        let ranges = x86::ram_ranges(region.pages() * PAGE_SIZE).map(|(start, size)| {
            let builder = MmapRegionBuilder::new_with_bitmap(size, WriteMarks::with_len(size));
            // SAFETY: the ranges add up to the region, which outlives the view: see `Self::memory`.
            let builder = unsafe { builder.with_raw_mmap_pointer(region.as_ptr().add(offset)) };
            offset += size;
            let mapping = builder.build().expect("the pointer is aligned");
            GuestRegionMmap::new(mapping, GuestAddress(start)).expect("RAM has a limit")
        });
        Memory::from_regions(ranges.collect()).expect("the ranges ascend")
    }

    /// Gives the guest its RAM, with or without a log of its writes.
    pub(crate) fn log_writes(&self, log: bool) -> Result<()> {
        for (slot, range) in (0..).zip(self.memory.iter()) {
            let slot = kvm_userspace_memory_region {
                slot,
                flags: if log { KVM_MEM_LOG_DIRTY_PAGES } else { 0 },
                guest_phys_addr: range.start_addr().0,
                memory_size: range.len(),
                userspace_addr: range.as_ptr().addr() as u64,
            };
            // SAFETY: the region is only ever copied from and to, and every vCPU keeps it mapped.
            unsafe { self.fd.set_user_memory_region(slot) }
                .map_err(Error::system("give the guest its RAM"))?;
        }
        Ok(())
    }

    pub(crate) fn request_stop(&self, stop: Stop) {
        let mut pending = self.stop.lock();
        if pending.is_none() {
            *pending = Some(stop);
            (self.on_stop)();
        }
    }
}

/// An interrupt fails only if the guest has addressed it to nobody.
impl Chipset for Vm {
    fn set_irq(&self, line: u32, raised: bool) {
        let _ = self.fd.set_irq_line(line, raised);
    }

    fn send_msi(&self, address: u64, data: u32) {
        let [address_lo, address_hi] = zerocopy::transmute!(address);
        let _ = self.fd.signal_msi(kvm_msi { address_lo, address_hi, data, ..kvm_msi::default() });
    }

    fn set_doorbell(&self, address: u64, doorbell: &EventFd, attached: bool) {
        let address = IoEventAddress::Mmio(address);
        let _ = if attached {
            self.fd.register_ioevent(doorbell, &address, NoDatamatch)
        } else {
            self.fd.unregister_ioevent(doorbell, &address, NoDatamatch)
        };
    }

    fn request(&self, request: PowerRequest) {
        self.request_stop(match request {
            PowerRequest::Off => Stop::PowerOff,
            PowerRequest::Reset => Stop::Reset,
        });
    }
}
