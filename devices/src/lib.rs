//! The buses and devices of a guest. They know nothing of KVM or of where guest memory lives.
//!
//! | Module | Job |
//! |---|---|
//! | `lifecycle` | [`Device`]: pausing, resuming, saving and restoring |
//! | `bus` | [`Bus`]: dispatches port and MMIO accesses to devices |
//! | `chipset` | [`Chipset`]: interrupts and power requests, which the VMM implements |
//! | `dirty_bitmap` | Records the guest pages that devices have written |
//! | `worker` | A device's own thread, so that one device's page fault holds up no other |
//! | `legacy` | The serial port, the i8042, the real-time clock, ACPI's registers, fw_cfg and flash |
//! | `pci` | The PCI bus and its bridges, configuration space, interrupts and hot-plug |
//! | `virtio` | Virtqueues, the PCI and MMIO transports, vhost, and each type of virtio device |
//! | `ivshmem` | Shared memory on PCI, with channels for locks and doorbells |
//! | `mmds` | The metadata service that a NIC can answer for |
//! | `rate_limiter` | Token buckets |
//! | `host` | Disks, taps and sockets on the host, with all of the crate's `unsafe` code |
//!
//! # Adding a device
//!
//! A **virtio device** is a file in `virtio/` that implements [`VirtioDevice`]. `virtio/entropy.rs`
//! is the smallest example. The transport, [`VirtioPci`] or [`VirtioMmio`], supplies the thread,
//! the queues and the interrupts, and saves their state. To offer it to guests:
//!
//! 1. Declare and export it in `virtio/mod.rs`, and export it here.
//! 2. Give `VmConfig` (`vmm/src/config/mod.rs`) a field with a default, and count the device in
//!    `VmConfig::virtio_device_count`.
//! 3. Create it in `Backends::virtio_devices` (`vmm/src/backends.rs`). Its name there identifies
//!    its saved state, so it must never change.
//! 4. If it needs a file or a socket on the host, write that in `host/`. `Backends::open` must lock
//!    nothing, because a migration's source may still have it. Take it over in `Backends::acquire`,
//!    and release it in `Backends::close`. If it cannot be saved, refuse in
//!    `VmConfig::check_migratable`.
//! 5. Add it to the front ends: `api/src/routes`, `api/src/qemu/devices.rs` and `cli/src/run.rs`.
//!
//! A **device at fixed ports** is a file in `legacy/` that implements [`BusDevice`] for its
//! registers and [`Device`] for its state. `legacy/acpi_pm.rs` is a small example. Attach it in
//! `vmm/src/board.rs`, and describe it to the guest in `vmm/src/x86/acpi.rs`.
//!
//! Three rules hold for both kinds:
//!
//! - Neither the guest nor saved state is trusted, so no value in them may cause a panic.
//! - Saved state is a stored format. Its serde fields keep their names, and a new one needs a
//!   default.
//! - A device's thread runs under the seccomp filter of its [`Role`], which must allow every system
//!   call that the device makes.

mod bus;
mod chipset;
mod dirty_bitmap;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod host;
mod ivshmem;
mod legacy;
mod lifecycle;
mod mmds;
mod pci;
mod rate_limiter;
#[cfg(test)]
mod testing;
mod virtio;
mod worker;

use vm_memory::GuestMemoryMmap;

pub use bus::{Bus, BusDevice};
pub use chipset::{Chipset, PowerRequest};
pub use dirty_bitmap::DirtyBitmap;
pub use host::{Backup, Clusters, Disk, HostError, NetLink, VsockListener};
pub use ivshmem::{ChannelReply, ChannelRequest, Ivshmem, IvshmemBackend};
pub use legacy::{
    AcpiPm, AcpiTimer, Console, Flash, FlashWindow, FwCfg, I8042, ResetControl, ResetPort, Rtc,
    Serial,
};
pub use lifecycle::{Device, DeviceState, StateError};
pub use mmds::{Mmds, MmdsSettings, MmdsStore};
pub use pci::{HostBridge, IntxLines, IntxPin, PciBus, PciFunction, PciHotplug, PciWindow};
pub use rate_limiter::{RateLimit, RateLimiter, TokenBucket};
pub use virtio::{
    BackgroundCall, Block, BlockBackend, BlockCounters, Description, Entropy, InFlight, Net,
    PacketBuffer, PacketMark, Request, RequestCounters, Role, Served, SharedRange, Stall,
    VhostUser, VirtioDevice, VirtioMmio, VirtioPci, Vsock,
};
pub use worker::Kick;
pub use worker::RunLoop;

/// Guest RAM. Its bitmap records what devices write, which KVM's dirty log does not see.
pub type Memory = GuestMemoryMmap<DirtyBitmap>;
