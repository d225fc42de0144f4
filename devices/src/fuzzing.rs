//! The crate's fuzz targets. Each input is a series of steps by the guest, by the host, and by a VMM
//! that restores saved state.

#![allow(clippy::unwrap_used, reason = "a panic is how a fuzz target fails")]

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use ciborium::Value;
use fuzz_support::Input;
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::Serialize;
use serde::de::DeserializeOwned;
use vm_memory::{Bytes, GuestAddress};
use vmm_sys_util::eventfd::EventFd;

pub use crate::host::nbd_client;
pub use crate::virtio::fuzzing::drive;
use crate::{
    AcpiPm, Block, BlockBackend, BusDevice, Chipset, Console, Device, Disk, Entropy, Flash, FwCfg,
    HostBridge, I8042, IntxLines, Memory, Mmds, MmdsSettings, MmdsStore, Net, NetLink, PciBus,
    PciHotplug, PowerRequest, RateLimit, RateLimiter, Rtc, Serial, VirtioMmio, VirtioPci, Vsock,
    VsockListener,
};

const DISK_SIZE: u64 = 16 * 512;
/// The most connections that the host makes to a vsock device. They all fit in its backlog.
const MAX_VSOCK_CONNECTIONS: usize = 8;

struct NullChipset;

impl Chipset for NullChipset {
    fn set_irq(&self, _: u32, _: bool) {}

    fn send_msi(&self, _: u64, _: u32) {}

    fn set_ioeventfd(&self, _: u64, _: &EventFd, _: bool) {}

    fn request_power(&self, _: PowerRequest) {}
}

/// Returns guest RAM in which any 16-bit length fits at any 16-bit address.
pub(crate) fn guest_memory() -> Memory {
    Memory::from_ranges(&[(GuestAddress(0), 2 << 16)]).unwrap()
}

/// Returns `state` with one of its values replaced. `input` has the value's number, and then its
/// replacement in CBOR. Returns `None` if the result does not decode.
pub(crate) fn edit_state<T: Serialize + DeserializeOwned>(
    state: &T,
    input: &mut Input,
) -> Option<T> {
    let (index, replacement) = (input.u8(), input.chunk());
    let mut root = Value::serialized(state).unwrap();
    let mut stack = vec![&mut root];
    for _ in 0..index {
        match stack.pop()? {
            Value::Array(items) => stack.extend(items),
            Value::Map(fields) => stack.extend(fields.iter_mut().map(|(_, value)| value)),
            _ => {}
        }
    }
    *stack.pop()? = ciborium::de::from_reader_with_recursion_limit(replacement, 32).ok()?;
    root.deserialized().ok()
}

fn no_limit() -> RateLimiter {
    RateLimiter::new(RateLimit::default()).unwrap()
}

/// Drives a block device, whose image must keep its size.
pub fn virtio_block(data: &[u8]) {
    let image = File::from(memfd_create("image", MFdFlags::MFD_CLOEXEC).unwrap());
    image.set_len(DISK_SIZE).unwrap();
    let path = format!("/proc/self/fd/{}", image.as_raw_fd());
    let disk = Disk::open(path.as_ref(), None, false, Duration::MAX).unwrap();
    let backend = BlockBackend::new(disk, RateLimit::default(), || {}).unwrap();
    drive(Block::new(backend.into(), "disk", true, true), data, |_| {});
    assert_eq!(image.metadata().unwrap().len(), DISK_SIZE);
}

/// Drives an entropy device.
pub fn virtio_entropy(data: &[u8]) {
    drive(Entropy(no_limit()), data, |_| {});
}

/// Drives a NIC on a socket pair. A step of the host sends it a frame.
pub fn virtio_net(data: &[u8]) {
    let [(first, host), (second, _other_host)] = [(); 2].map(|()| UnixDatagram::pair().unwrap());
    [&first, &second, &host].into_iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
    let output = crate::PacketBuffer::new(NetLink::fake(vec![first, second]).into()).unwrap();
    let net = Net::new(output.into(), [2; 6], Some(1500), [no_limit(), no_limit()].into());
    drive(net, data, |input| drop(host.send(input.chunk())));
}

/// Gives each chunk of `data` to the metadata service: as a frame, and as an HTTP request.
pub fn mmds(data: &[u8]) {
    let (address, store) = ([169, 254, 169, 254].into(), Arc::new(MmdsStore::default()));
    *store.document.lock() = serde_json::json!({ "a": { "b": "c" }, "d": [1] });
    let settings =
        MmdsSettings { interfaces: Vec::new(), address, needs_token: false, imds_compat: false };
    let (mut service, mut input) = (Mmds::new(settings.clone(), store.clone()), Input(data));
    while !input.is_empty() {
        let chunk = input.chunk();
        service.intercept(chunk);
        crate::mmds::respond(chunk, &store, &settings);
    }
}

/// Accesses the devices that firmware needs, and the hot-plug registers.
pub fn firmware_devices(data: &[u8]) {
    let (fw_cfg, flash) = (FwCfg::default(), Flash::new(8192, None, Box::new(())));
    fw_cfg.set_items(vec![(5, vec![1, 0])], vec![("etc/a", vec![7; 20])]);
    let hotplug = PciHotplug::new(AcpiPm::new(Arc::new(NullChipset)).into(), || {});
    hotplug.request_eject(3);
    let bus = PciBus::new(HostBridge::I440fx);
    access_registers(
        &[(&fw_cfg, 2), (&flash, 9000), (&hotplug, 12), (&bus, 8)],
        &guest_memory(),
        data,
    );
}

/// Drives the vsock device of guest 3, whose sockets are in a temporary folder. The host listens at
/// port 1. Its steps connect, accept, and write to, read from or close its newest connection.
pub fn virtio_vsock(data: &[u8]) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("vsock");
    let vsock = Vsock::new(3, VsockListener::bind(&path, false).unwrap().into()).unwrap();
    let port = UnixListener::bind(folder.path().join("vsock_1")).unwrap();
    port.set_nonblocking(true).unwrap();
    let (mut streams, mut connections) = (Vec::<UnixStream>::new(), 0..MAX_VSOCK_CONNECTIONS);
    drive(vsock, data, |input| {
        match (input.u8(), streams.last()) {
            (b'c', _) => {
                streams.extend(connections.next().map(|_| UnixStream::connect(&path).unwrap()))
            }
            (b'a', _) => streams.extend(port.accept().map(|(stream, _)| stream)),
            (b'w', Some(mut stream)) => drop(stream.write(input.chunk())),
            (b'r', Some(mut stream)) => drop(stream.read(&mut [0; 4096])),
            _ => drop(streams.pop()),
        }
        streams.last().inspect(|stream| stream.set_nonblocking(true).unwrap());
    });
}

/// Accesses the PCI bus, and the registers of an entropy device on it.
pub fn virtio_pci(data: &[u8]) {
    let (memory, entropy) = (guest_memory(), Box::new(Entropy(no_limit())));
    let device = VirtioPci::new(
        entropy,
        0xc000_0000,
        IntxLines::new(Arc::new(NullChipset)).pin(1),
        memory.clone(),
        Arc::new(NullChipset),
    );
    let device = Arc::new(device.unwrap());
    let bus = PciBus::new(HostBridge::Generic);
    bus.insert(1, device.clone());
    access_registers(&[(&*device, VirtioPci::SIZE), (&bus, 8)], &memory, data);
}

/// Accesses the registers of an entropy device on virtio-mmio.
pub fn virtio_mmio(data: &[u8]) {
    let (memory, entropy) = (guest_memory(), Box::new(Entropy(no_limit())));
    let device = VirtioMmio::new(entropy, 0, 5, memory.clone(), Arc::new(NullChipset)).unwrap();
    access_registers(&[(&device, VirtioMmio::SIZE)], &memory, data);
}

/// Accesses the ports of the serial port, the real-time clock, the i8042 and ACPI's power registers.
pub fn legacy_devices(data: &[u8]) {
    let chipset = Arc::new(NullChipset);
    let null = File::options().read(true).write(true).open("/dev/null").unwrap();
    let serial = Serial::new(chipset.clone(), Console::new(&null, &null).unwrap()).unwrap();
    let rtc = Rtc::new(chipset.clone()).unwrap();
    let (keyboard, power) = (I8042::new(chipset.clone()), AcpiPm::new(chipset));
    access_registers(
        &[(&serial, 8), (&rtc, 2), (&keyboard, 8), (&power, 32)],
        &guest_memory(),
        data,
    );
}

/// A back end whose reply to each command is that command's input.
#[derive(Default)]
struct Echo(parking_lot::Mutex<Option<crate::ChannelReply>>);

impl crate::IvshmemBackend for Echo {
    fn describe(&self) -> (u64, u64) {
        (1 << 20, 0)
    }

    fn map(&self, _: Option<u64>) {}

    fn start(&self, _: u8, crate::ChannelRequest { code, id, input, .. }: crate::ChannelRequest) {
        *self.0.lock() =
            (code > 0).then(|| crate::ChannelReply { status: 0, value: id, output: input.into() });
    }

    fn reply(&self, _: u8, _: std::time::Duration) -> Option<crate::ChannelReply> {
        self.0.lock().clone()
    }
}

/// Accesses the PCI bus, and the registers of an ivshmem device on it.
pub fn ivshmem(data: &[u8]) {
    let pin = IntxLines::new(Arc::new(NullChipset)).pin(1);
    let device =
        Arc::new(crate::Ivshmem::new("a", Arc::new(Echo::default()), 0xc000_0000, 1 << 32, pin));
    let bus = PciBus::new(HostBridge::Generic);
    bus.insert(1, device.clone());
    access_registers(&[(&*device, crate::Ivshmem::SIZE), (&bus, 8)], &guest_memory(), data);
}

trait Registers: BusDevice + Device {}

impl<T: BusDevice + Device> Registers for T {}

/// Takes the steps in `data`. Each is a letter, the number of one of `devices`, and then its operands.
/// Each device is listed with the size of its registers.
fn access_registers(devices: &[(&dyn Registers, u32)], memory: &Memory, data: &[u8]) {
    devices.iter().for_each(|(device, _)| device.resume());
    let mut input = Input(data);
    while !input.is_empty() {
        let (step, (device, size)) = (input.u8(), devices[usize::from(input.u8()) % devices.len()]);
        match step {
            b'r' | b'w' => {
                let offset = u64::from(u32::from(input.u16()) % size);
                let (width, mut bytes) = (1 << (input.u8() % 4), input.u64().to_le_bytes());
                if step == b'r' {
                    device.read(offset, &mut bytes[..width]);
                } else {
                    device.write(offset, &bytes[..width]);
                }
            }
            b'm' => {
                let address = GuestAddress(input.u16().into());
                memory.write_slice(input.chunk(), address).unwrap();
            }
            b's' => {
                device.pause();
                let saved = device.save();
                device.restore(&saved).unwrap();
                assert_eq!(device.save(), saved);
                device.resume();
            }
            b'e' => {
                device.pause();
                let state = edit_state(&device.save(), &mut input);
                // A VMM discards a device that it has failed to restore.
                if state.is_some_and(|state| device.restore(&state).is_err()) {
                    return;
                }
                device.resume();
            }
            _ => {}
        }
    }
}

#[cfg(test)]
fuzz_support::replay!(
    firmware_devices,
    ivshmem,
    legacy_devices,
    mmds,
    nbd_client,
    virtio_block,
    virtio_entropy,
    virtio_mmio,
    virtio_net,
    virtio_pci,
    virtio_vsock
);
