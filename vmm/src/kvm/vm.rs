//! The KVM VM: its memory slots, the delivery of its interrupts, and the guest's request to stop.

use std::collections::BTreeMap;
use std::sync::Arc;

use devices::{Chipset, DirtyBitmap, Memory, PciBus, PowerRequest, SharedRange};
use kvm_bindings::{
    KVM_MEM_LOG_DIRTY_PAGES, KVM_MEM_READONLY, kvm_msi, kvm_userspace_memory_region,
};
use kvm_ioctls::{IoEventAddress, Kvm, NoDatamatch, VmFd};
use parking_lot::Mutex;
use remote_mem::{FilePages, PAGE_SIZE, Region};
use serde::{Deserialize, Serialize};
use vm_memory::bitmap::{Bitmap, NewBitmap};
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion, GuestRegionMmap};
use vmm_sys_util::eventfd::EventFd;

use crate::ram::{Layout, RamRange};
use crate::{Error, Result};

/// Why a guest has stopped running by itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum StopReason {
    PowerOff,
    Reset,
    Crash(String),
}

/// Boot RAM and the hot-plug area have the slots before this one.
const FIRST_ROM_SLOT: u32 = 3;
/// Each PCI slot has one, for its device's memory.
const FIRST_DEVICE_SLOT: u32 = FIRST_ROM_SLOT + 2;
const FIRST_SEGMENT_SLOT: u32 = FIRST_DEVICE_SLOT + PciBus::SLOTS as u32;

/// A second, read-only view of some of the low RAM. The guest's writes to it reach the MMIO bus.
#[derive(Clone, Copy)]
pub(crate) struct Rom {
    /// Which of the VM's two this is.
    pub(crate) index: u32,
    pub(crate) address: u64,
    pub(crate) ram_address: u64,
    pub(crate) size: usize,
}

/// A PCI device's memory, which is not a part of the guest's RAM.
pub(crate) struct DeviceMemory {
    pub(crate) address: u64,
    pub(crate) region: Arc<Region>,
    /// If not, the guest's writes reach the MMIO bus, and are dropped there.
    pub(crate) is_writable: bool,
}

/// KVM's memory slots, by number: the RAM that the guest can reach.
pub(super) struct MemorySlots {
    pub(super) ranges: BTreeMap<u32, RamRange>,
    dirty_logging: bool,
}

/// A KVM VM and its RAM.
pub(crate) struct Vm {
    pub(crate) fd: VmFd,
    /// Points into the region, and keeps it mapped for as long as any clone lives.
    pub(crate) memory: Memory,
    region: Arc<Region>,
    pub(super) layout: Layout,
    pub(super) slots: Mutex<MemorySlots>,
    /// The memory of PCI devices that the guest can reach, by their slots.
    device_memory: Mutex<BTreeMap<u8, DeviceMemory>>,
    /// The first request to stop that the monitor has yet to act on.
    pub(crate) stop: Mutex<Option<StopReason>>,
    on_stop: Box<dyn Fn() + Send + Sync>,
    /// Serialises pulses: devices may share a line, and a pulse within another would make no edge.
    pulse_lock: Mutex<()>,
}

impl Vm {
    /// Creates a VM whose RAM is `region`, as yet without interrupt controllers. With `is_paged`,
    /// the whole hot-plug area gets a slot at once. `on_stop` is called whenever [`Self::stop`] is
    /// set.
    pub(crate) fn new(
        kvm: &Kvm,
        region: Arc<Region>,
        layout: Layout,
        is_paged: bool,
        on_stop: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self> {
        let fd = kvm.create_vm().map_err(Error::system("create a VM"))?;
        let ranges = (0..)
            .zip(layout.ranges().filter(|range| is_paged || *range != layout.hotplug_area()))
            .collect();
        let (memory, slots) = (
            Self::guest_memory(&region, layout),
            MemorySlots { ranges, dirty_logging: false }.into(),
        );
        let vm = Self {
            fd,
            memory,
            region,
            layout,
            slots,
            device_memory: Mutex::default(),
            stop: Mutex::new(None),
            on_stop: Box::new(on_stop),
            pulse_lock: Mutex::default(),
        };
        vm.enable_manual_dirty_log_protect()?;
        // Before the interrupt controllers, after which each change to the slots takes far longer.
        vm.set_dirty_logging(false)?;
        Ok(vm)
    }

    /// Returns `region` as the devices' guest memory, cut into the ranges of `layout`.
    fn guest_memory(region: &Arc<Region>, layout: Layout) -> Memory {
        let bitmap =
            DirtyBitmap::with_len(layout.last().end().try_into().expect("RAM has a limit"));
        let bitmap = bitmap.with_owner(region.clone());
        let regions = layout.ranges().map(|range @ RamRange { address, offset, size }| {
            assert!(range.pages().end <= region.pages());
            let builder =
                MmapRegionBuilder::new_with_bitmap(size, bitmap.for_region(address, size));
            // SAFETY: the range is in the region, which the range's own bitmap keeps mapped.
            let builder = unsafe { builder.with_raw_mmap_pointer(region.as_ptr().add(offset)) };
            let mapping = builder.build().expect("the pointer is aligned");
            GuestRegionMmap::new(mapping, GuestAddress(address)).expect("RAM has a limit")
        });
        Memory::from_regions(regions.collect()).expect("the ranges ascend")
    }

    /// Creates or changes a memory slot, or deletes it if `range` is empty.
    fn set_slot(&self, slot: u32, range: &RamRange, dirty_logging: bool) -> Result<()> {
        self.set_slot_with(slot, range, if dirty_logging { KVM_MEM_LOG_DIRTY_PAGES } else { 0 })
    }

    /// Maps or unmaps `rom`.
    pub(crate) fn set_rom(&self, rom: &Rom, is_mapped: bool) -> Result<()> {
        let offset = rom.ram_address.try_into().expect("it is low RAM");
        let range =
            RamRange { address: rom.address, offset, size: if is_mapped { rom.size } else { 0 } };
        self.set_slot_with(FIRST_ROM_SLOT + rom.index, &range, KVM_MEM_READONLY)
    }

    fn set_slot_with(&self, slot: u32, range: &RamRange, flags: u32) -> Result<()> {
        assert!(range.pages().end <= self.region.pages());
        let slot = kvm_userspace_memory_region {
            slot,
            flags,
            guest_phys_addr: range.address,
            memory_size: range.size as u64,
            userspace_addr: (self.region.as_ptr().addr() + range.offset) as u64,
        };
        // SAFETY: the region is only ever copied from and to, and every vCPU keeps it mapped.
        unsafe { self.fd.set_user_memory_region(slot) }
            .map_err(Error::system("give the guest its RAM"))
    }

    /// Replaces the `memory` that the device in `pci_slot` shows to the guest.
    pub(crate) fn set_device_memory(
        &self,
        pci_slot: u8,
        memory: Option<DeviceMemory>,
    ) -> Result<()> {
        let (mut mapped, slot) =
            (self.device_memory.lock(), FIRST_DEVICE_SLOT + u32::from(pci_slot));
        let set = |region| {
            // SAFETY: a region is only ever copied from and to, and `device_memory` keeps it mapped for as
            // long as the slot exists.
            unsafe { self.fd.set_user_memory_region(region) }
                .map_err(Error::system("map a device's memory"))
        };
        if mapped.contains_key(&pci_slot) {
            set(kvm_userspace_memory_region { slot, ..Default::default() })?;
            mapped.remove(&pci_slot);
        }
        let Some(memory) = memory else { return Ok(()) };
        set(kvm_userspace_memory_region {
            slot,
            flags: if memory.is_writable { 0 } else { KVM_MEM_READONLY },
            guest_phys_addr: memory.address,
            memory_size: (memory.region.pages() * PAGE_SIZE) as u64,
            userspace_addr: memory.region.as_ptr().addr() as u64,
        })?;
        mapped.insert(pci_slot, memory);
        Ok(())
    }

    /// Registers all memory slots, with or without dirty logging. While it logs, KVM maps no huge
    /// pages.
    pub(crate) fn set_dirty_logging(&self, log: bool) -> Result<()> {
        let mut slots = self.slots.lock();
        slots.dirty_logging = log;
        slots.ranges.iter().try_for_each(|(slot, range)| self.set_slot(*slot, range, log))
    }

    /// Maps a segment of the hot-plug area into the guest at `range`, or unmaps it if that is
    /// `None`.
    pub(crate) fn set_segment(&self, segment: usize, range: Option<RamRange>) -> Result<()> {
        let slot = FIRST_SEGMENT_SLOT + u32::try_from(segment).expect("RAM has a limit");
        let mut slots = self.slots.lock();
        if let Some(range) = range {
            self.set_slot(slot, &range, slots.dirty_logging)?;
            slots.ranges.insert(slot, range);
        } else if let Some(old) = slots.ranges.get(&slot) {
            self.set_slot(slot, &RamRange { size: 0, ..*old }, false)?;
            slots.ranges.remove(&slot);
        }
        Ok(())
    }

    /// Returns the ranges of RAM that are backed by files, which a vhost-user server can map.
    pub(crate) fn shared_ranges(&self) -> Vec<SharedRange> {
        let files = self.region.file_ranges();
        let pairs =
            self.layout.ranges().flat_map(|range| files.iter().map(move |piece| (range, piece)));
        let ranges = pairs.filter_map(|(range, FilePages { pages, file, offset, .. })| {
            let first = pages.start.max(range.pages().start);
            let count =
                pages.end.min(range.pages().end).checked_sub(first).filter(|count| *count > 0)?;
            let [address, size, skipped] =
                [first - range.pages().start, count, first - pages.start]
                    .map(|pages| (pages * PAGE_SIZE) as u64);
            Some(SharedRange {
                address: range.address + address,
                size,
                file: file.clone(),
                offset: offset + skipped,
            })
        });
        ranges.collect()
    }

    /// Marks all pages of `range` as dirty.
    pub(crate) fn mark_dirty(&self, range: &RamRange) {
        let (region, start) =
            self.memory.to_region_addr(GuestAddress(range.address)).expect("it is RAM");
        region.bitmap().mark_dirty(start.0.try_into().expect("RAM has a limit"), range.size);
    }

    /// Records why the guest has stopped and tells the monitor, unless an earlier request is
    /// pending.
    pub(crate) fn request_stop(&self, stop: StopReason) {
        let mut pending = self.stop.lock();
        if pending.is_none() {
            *pending = Some(stop);
            (self.on_stop)();
        }
    }
}

/// Errors are ignored: an interrupt fails only if the guest has addressed it to no vCPU.
impl Chipset for Vm {
    fn set_irq(&self, line: u32, raised: bool) {
        let _ = self.fd.set_irq_line(line, raised);
    }

    fn pulse_irq(&self, line: u32) {
        let _guard = self.pulse_lock.lock();
        self.set_irq(line, true);
        self.set_irq(line, false);
    }

    fn send_msi(&self, address: u64, data: u32) {
        let [address_lo, address_hi] = zerocopy::transmute!(address);
        let _ = self.fd.signal_msi(kvm_msi { address_lo, address_hi, data, ..kvm_msi::default() });
    }

    fn set_ioeventfd(&self, address: u64, doorbell: &EventFd, attached: bool) {
        let address = IoEventAddress::Mmio(address);
        let _ = if attached {
            self.fd.register_ioevent(doorbell, &address, NoDatamatch)
        } else {
            self.fd.unregister_ioevent(doorbell, &address, NoDatamatch)
        };
    }

    fn request_power(&self, request: PowerRequest) {
        self.request_stop(match request {
            PowerRequest::Off => StopReason::PowerOff,
            PowerRequest::Reset => StopReason::Reset,
        });
    }
}

#[cfg(test)]
mod tests {
    use vm_memory::Bytes;

    use super::*;
    use crate::VmConfig;

    #[test]
    fn a_view_of_guest_memory_keeps_it_mapped() {
        let layout = Layout::of(&VmConfig::default());
        let region = Arc::new(Region::new(layout.region_size()).unwrap());
        let (guest_memory, watched) = (Vm::guest_memory(&region, layout), Arc::downgrade(&region));
        drop(region);
        assert!(watched.upgrade().is_some());
        guest_memory.write_obj(7_u8, GuestAddress(0)).unwrap();
        drop(guest_memory);
        assert!(watched.upgrade().is_none());
    }
}
