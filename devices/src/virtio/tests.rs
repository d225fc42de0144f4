//! Tests that play the guest's driver against a block device.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tempfile::NamedTempFile;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP, VIRTIO_BLK_T_DISCARD,
    VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT, VIRTIO_BLK_T_WRITE_ZEROES,
};
use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use virtio_queue::QueueT;
use vm_memory::bitmap::Bitmap;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::core::{DRIVER_OK, FEATURES_OK, NEEDS_RESET, QUEUE_SIZE, VirtioCore};
use super::pci::{DEVICE_CFG, ISR_CFG, MSIX_TABLE, NOTIFY_CFG, common};
use super::*;
use crate::host::Call;
use crate::testing::{FakeChipset, eventually, read};
use crate::{BusDevice, Device, DeviceState, Disk, IntxLines, Memory, PciFunction, RateLimit};

const RAM_SIZE: u32 = 128 << 20;
const BAR: u32 = 0xc000_0000;
// The guest addresses of the queue, and of the parts of its one request.
const DESC_TABLE: u64 = 0x1000;
const AVAIL_RING: u64 = 0x2000;
const USED_RING: u64 = 0x3000;
const RING: [u64; 3] = [DESC_TABLE, AVAIL_RING, USED_RING];
const HEADER: u64 = 0x4000;
const STATUS: u64 = 0x4100;
const DATA: u64 = 0x8000;
/// The offset of `idx` in the available ring and in the used ring.
const RING_IDX: u64 = 2;

/// The data of the queue's MSI.
const MESSAGE: u32 = 0x41;
const PCI_COMMAND: u64 = 4;
const MEMORY_AND_BUS_MASTER: u8 = 0x06;
/// The offset in configuration space of the upper byte of MSI-X's Message Control.
const MSIX_CONTROL: u64 = 0x93;
const MSIX_ENABLE: u8 = 0x80;
const MSIX_MASK_ALL: u8 = 0x40;

fn block(image: &NamedTempFile) -> Block {
    let disk = Disk::open(image.path(), None, false, Duration::MAX).unwrap();
    Block::new(
        BlockBackend::new(disk, RateLimit::default(), || {}).unwrap().into(),
        "disk",
        true,
        true,
    )
}

/// A minimal guest driver for a virtio-blk device on PCI. The image has 16 sectors.
struct Driver {
    device: Arc<VirtioPci>,
    chipset: Arc<FakeChipset>,
    memory: Memory,
    image: NamedTempFile,
    submitted: u16,
}

impl Driver {
    fn plug(block: Block, memory: &Memory, chipset: Arc<FakeChipset>) -> Arc<VirtioPci> {
        Arc::new(
            VirtioPci::new(
                Box::new(block),
                BAR,
                IntxLines::new(chipset.clone()).pin(1),
                memory.clone(),
                chipset,
            )
            .unwrap(),
        )
    }

    fn new() -> Self {
        Self::with_device(block)
    }

    /// Sets up the device that `make` returns, which need not use the image.
    fn with_device(make: impl FnOnce(&NamedTempFile) -> Block) -> Self {
        let (image, chipset) = (NamedTempFile::new().unwrap(), FakeChipset::new());
        image.as_file().set_len(16 * 512).unwrap();
        let memory = Memory::from_ranges(&[(GuestAddress(0), RAM_SIZE as usize)]).unwrap();
        let device = Self::plug(make(&image), &memory, chipset.clone());
        device.write_config(PCI_COMMAND, &[MEMORY_AND_BUS_MASTER]);
        device.write_config(MSIX_CONTROL, &[MSIX_ENABLE]);
        device.write(MSIX_TABLE.into(), [0, 0, MESSAGE, 0].map(u32::to_le_bytes).as_flattened());
        // Accepts only `VIRTIO_F_VERSION_1`, which is bit 32.
        device.write(common::DRIVER_FEATURE_SELECT, &[1]);
        device.write(common::DRIVER_FEATURE, &[1]);
        device.write(common::DEVICE_STATUS, &[FEATURES_OK]);
        device.write(common::QUEUE_DESC, RING.map(u64::to_le_bytes).as_flattened());
        device.write(common::QUEUE_MSIX_VECTOR, &[0]);
        device.write(common::QUEUE_ENABLE, &[1]);
        device.write(common::DEVICE_STATUS, &[FEATURES_OK | DRIVER_OK]);
        device.resume();
        Self { device, chipset, memory, image, submitted: 0 }
    }

    /// Submits a request of type `kind` whose data is the `size` bytes at the guest address `data`.
    fn submit(&mut self, kind: u32, sector: u64, data: u64, size: u64) {
        let put = |words: [u64; 2], at| self.memory.write_obj(words, GuestAddress(at)).unwrap();
        let descriptor = |index: u64, address: u64, size: u64, flags: u32, next: u64| {
            put([address, size | u64::from(flags) << 32 | next << 48], DESC_TABLE + 16 * index);
        };
        let direction = if kind == VIRTIO_BLK_T_IN { VRING_DESC_F_WRITE } else { 0 };
        put([kind.into(), sector], HEADER);
        descriptor(0, HEADER, 16, VRING_DESC_F_NEXT, 1);
        descriptor(1, data, size, VRING_DESC_F_NEXT | direction, 2);
        descriptor(2, STATUS, 1, VRING_DESC_F_WRITE, 0);
        self.submitted += 1;
        self.memory.write_obj(self.submitted, GuestAddress(AVAIL_RING + RING_IDX)).unwrap();
        self.device.write(NOTIFY_CFG.into(), &[0, 0]);
    }

    /// Waits for the last request to complete, and returns its status.
    fn wait_for_status(&self) -> u32 {
        eventually(|| {
            self.memory.read_obj::<u16>(GuestAddress(USED_RING + RING_IDX)).unwrap()
                == self.submitted
        });
        // The interrupt has been sent by the time that the device can be paused.
        self.device.pause();
        self.device.resume();
        self.memory.read_obj::<u8>(GuestAddress(STATUS)).unwrap().into()
    }
}

#[test]
fn without_msi_x_the_pin_is_asserted_until_the_cause_is_read_also_after_a_restore() {
    let (mut driver, chipset) = (Driver::new(), FakeChipset::new());
    driver.device.write_config(MSIX_CONTROL, &[0]);
    driver.submit(VIRTIO_BLK_T_IN, 0, DATA, 512);
    driver.wait_for_status();
    driver.device.pause();
    let restored =
        Driver::plug(block(&NamedTempFile::new().unwrap()), &driver.memory, chipset.clone());
    restored.restore(&driver.device.save()).unwrap();
    // The command register's bit that disables INTx.
    [4, 0].into_iter().for_each(|byte| restored.write_config(PCI_COMMAND + 1, &[byte]));
    assert_eq!([(); 2].map(|()| read(&*restored, ISR_CFG.into())), [[1], [0]]);
    assert_eq!(*chipset.irqs.lock(), [true, false, true, false].map(|level| (10, level)));
    assert!(driver.chipset.messages.lock().is_empty());
}

#[test]
fn a_disk_reads_what_was_written_and_dirties_the_pages_that_it_fills() {
    let mut driver = Driver::new();
    assert_eq!(read(&*driver.device, DEVICE_CFG.into()), 16_u64.to_le_bytes());
    driver.memory.write_slice(&[7; 1024], GuestAddress(DATA)).unwrap();
    driver.submit(VIRTIO_BLK_T_OUT, 14, DATA, 1024);
    assert_eq!(driver.wait_for_status(), VIRTIO_BLK_S_OK);
    driver.submit(VIRTIO_BLK_T_IN, 15, DATA + 0x1000, 512);
    assert_eq!(driver.wait_for_status(), VIRTIO_BLK_S_OK);
    assert_eq!(driver.memory.read_obj::<u8>(GuestAddress(DATA + 0x11ff)).unwrap(), 7);
    assert!(driver.memory.iter().next().unwrap().bitmap().dirty_at(0x9000));
    assert_eq!(*driver.chipset.messages.lock(), [MESSAGE; 2]);
}

#[test]
fn requests_beyond_the_disk_fail_and_leave_it_as_it_is() {
    let mut driver = Driver::new();
    for (sector, size) in [(16, 512), (15, 1024), (u64::MAX, 512), (0, 100)] {
        driver.submit(VIRTIO_BLK_T_OUT, sector, DATA, size);
        assert_eq!(driver.wait_for_status(), VIRTIO_BLK_S_IOERR);
    }
    driver.submit(99, 0, DATA, 512);
    assert_eq!(driver.wait_for_status(), VIRTIO_BLK_S_UNSUPP);
    assert_eq!(std::fs::read(driver.image.path()).unwrap(), [0; 16 * 512]);
}

#[test]
fn a_request_outside_memory_stops_the_device_until_it_is_reset() {
    let mut driver = Driver::new();
    driver.submit(VIRTIO_BLK_T_IN, 0, 1 << 40, 512);
    eventually(|| read::<1>(&*driver.device, common::DEVICE_STATUS)[0] & NEEDS_RESET != 0);
    driver.device.write(common::DEVICE_STATUS, &[0]);
    assert_eq!(read(&*driver.device, common::DEVICE_STATUS), [0]);
}

#[test]
fn neither_a_kick_nor_a_masked_interrupt_is_lost_in_a_restore() {
    let mut driver = Driver::new();
    driver.device.write_config(MSIX_CONTROL, &[MSIX_ENABLE | MSIX_MASK_ALL]);
    driver.submit(VIRTIO_BLK_T_IN, 0, DATA, 512);
    assert_eq!(driver.wait_for_status(), VIRTIO_BLK_S_OK);
    driver.device.pause();
    driver.submit(VIRTIO_BLK_T_IN, 1, DATA, 512);

    let (saved, chipset) = (driver.device.save(), FakeChipset::new());
    driver.device = Driver::plug(block(&driver.image), &driver.memory, chipset.clone());
    driver.device.restore(&saved).unwrap();
    assert_eq!(driver.device.save(), saved);
    assert_eq!(*chipset.doorbells.lock(), [((BAR + NOTIFY_CFG).into(), true)]);
    driver.device.write_config(MSIX_CONTROL, &[MSIX_ENABLE]);
    assert_eq!(*chipset.messages.lock(), [MESSAGE]);
    driver.device.resume();
    assert_eq!(driver.wait_for_status(), VIRTIO_BLK_S_OK);
    assert_eq!(*chipset.messages.lock(), [MESSAGE; 2]);
}

const SHORT_TIMEOUT: Duration = Duration::from_millis(20);

fn backend(disk: Disk) -> Arc<BlockBackend> {
    BlockBackend::new(disk, RateLimit::default(), || {}).unwrap().into()
}

/// Returns a back end on which `call` hangs until the sender is dropped, or for 20 s.
fn hanging_on(call: Call) -> (Arc<BlockBackend>, mpsc::Sender<()>) {
    let (sender, released) = mpsc::channel();
    let released = parking_lot::Mutex::new(released);
    let disk = Disk::fake(move |made| {
        if made == call {
            let _ = released.lock().recv_timeout(Duration::from_secs(20));
        }
        Ok(())
    });
    (backend(disk), sender)
}

#[test]
fn waiting_for_a_hung_close_times_out() {
    let (backend, hang) = hanging_on(Call::Close);
    let closing = backend.start_close().unwrap();
    assert_eq!(closing.wait(SHORT_TIMEOUT), None);
    drop(hang);
    assert_eq!(closing.wait(Duration::MAX), Some(()));
}

#[test]
fn a_large_discard_or_write_of_zeros_is_split_into_chunks_that_are_retried_singly() {
    const MIB: u64 = 1 << 20;
    for kind in [VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_WRITE_ZEROES] {
        let (sender, chunks) = mpsc::channel();
        let has_failed = std::sync::Once::new();
        let disk = Disk::fake(move |call| {
            let mut result = Ok(());
            if let Call::Clear(bytes) = call {
                if bytes.contains(&(5 * MIB)) {
                    has_failed.call_once(|| result = Err(io::ErrorKind::HostUnreachable.into()));
                }
                sender.send((bytes.start / MIB, bytes.end / MIB)).unwrap();
            }
            result
        });
        let mut driver = Driver::with_device(|_| Block::new(backend(disk), "disk", true, true));
        driver.memory.write_obj([MIB / 512, 9 * MIB / 512], GuestAddress(DATA)).unwrap();
        driver.submit(kind, 0, DATA, 16);
        assert_eq!(driver.wait_for_status(), VIRTIO_BLK_S_OK);
        assert_eq!(Vec::from_iter(chunks.try_iter()), [(1, 4), (4, 8), (4, 8), (8, 10)]);
    }
}

#[test]
fn a_hung_sync_times_out_and_counts_as_in_flight_until_it_ends() {
    let (backend, hang) = hanging_on(Call::Flush);
    backend.disk().write(0, &[1; 512]).unwrap();
    assert!(backend.start_sync().unwrap().wait(SHORT_TIMEOUT).is_none());
    assert!(!backend.in_flight.wait_until_idle(SHORT_TIMEOUT));
    drop(hang);
    assert!(backend.in_flight.wait_until_idle(Duration::from_secs(60)));
}

/// Returns a back end whose disk has lost a write, which only the VMM's own flush has seen.
fn with_a_lost_write() -> Arc<BlockBackend> {
    let has_failed = std::sync::Once::new();
    let disk = Disk::fake(move |call| {
        let mut result = Ok(());
        if call == Call::Flush {
            has_failed.call_once(|| result = Err(io::Error::other("lost")));
        }
        result
    });
    disk.write(0, &[1; 512]).unwrap();
    disk.sync().unwrap_err();
    backend(disk)
}

#[test]
fn a_pending_flush_error_migrates_unless_the_guest_cannot_flush() {
    for flushes in [true, false] {
        let (source, destination) = (with_a_lost_write(), backend(Disk::fake(|_| Ok(()))));
        source.disk().sync().unwrap();
        let mut block = Block::new(destination.clone(), "disk", flushes, true);
        let saved = Block::new(source, "disk", flushes, true).save();
        if let Some(state) = saved {
            block.restore(&state).unwrap();
        }
        assert_eq!(destination.disk().flush().is_err(), flushes);
        destination.disk().flush().unwrap();
    }
}

#[test]
fn a_pending_flush_error_survives_replacing_the_disk() {
    let backend = with_a_lost_write();
    backend.replace_disk(Disk::fake(|_| Ok(())));
    assert!(backend.disk().flush().is_err() && backend.disk().flush().is_ok());
}

#[test]
fn a_disk_restores_the_state_that_earlier_releases_saved() {
    let mut block = Block::new(backend(Disk::fake(|_| Ok(()))), "disk", true, true);
    block.restore(&DeviceState::new(1, &true)).unwrap();
    assert!(block.end_round());
}

#[test]
fn a_guest_hears_of_a_replaced_disk_even_after_a_restore() {
    let fake = || Disk::fake(|_| Ok(()));
    let source = backend(fake());
    source.replace_disk(fake());
    let mut block = Block::new(backend(fake()), "disk", true, true);
    block.restore(&Block::new(source, "disk", true, true).save().unwrap()).unwrap();
    assert!(block.end_round() && !block.end_round());
}

#[test]
fn a_request_that_is_larger_than_the_driver_was_allowed_fails() {
    let disk = Disk::fake(|_| Ok(()));
    let mut driver = Driver::with_device(|_| Block::new(backend(disk), "disk", true, true));
    let size_max = u32::from_le_bytes(read(&*driver.device, u64::from(DEVICE_CFG) + 8));
    driver.submit(VIRTIO_BLK_T_OUT, 0, DATA, u64::from(size_max) * u64::from(QUEUE_SIZE) + 512);
    assert_eq!(driver.wait_for_status(), VIRTIO_BLK_S_IOERR);
}

/// Returns a running block device without a transport, whose available ring is at `avail_ring` and
/// shows this many `requests`.
fn core_with_requests(avail_ring: u64, requests: u16) -> VirtioCore {
    let memory = Memory::from_ranges(&[(GuestAddress(0), RAM_SIZE as usize)]).unwrap();
    memory.write_obj(requests, GuestAddress(avail_ring + RING_IDX)).unwrap();
    let block = Block::new(backend(Disk::fake(|_| Ok(()))), "disk", true, true);
    let mut core = VirtioCore::new(Box::new(block), memory);
    core.set_driver_features(1, 1);
    let queue = &mut core.queues[0];
    queue.try_set_desc_table_address(GuestAddress(DESC_TABLE)).unwrap();
    queue.try_set_avail_ring_address(GuestAddress(avail_ring)).unwrap();
    queue.try_set_used_ring_address(GuestAddress(USED_RING)).unwrap();
    queue.set_ready(true);
    core.set_status(FEATURES_OK | DRIVER_OK);
    core
}

#[test]
fn requests_that_find_no_thread_stay_in_the_queue_where_no_pause_waits_for_them() {
    let mut core = core_with_requests(AVAIL_RING, 100);
    core.run_round(drop);
    assert_eq!(core.queues[0].next_avail(), 8);
}

#[test]
fn a_ring_that_runs_off_the_end_of_ram_stops_the_device_and_is_not_polled_for_ever() {
    // Only the ring's flags and index are in RAM.
    let mut core = core_with_requests((RAM_SIZE - 4).into(), 1);
    assert!(!core.run_round(drop) && core.status() & NEEDS_RESET != 0);
}
