//! A virtual machine on KVM, behind one typed interface: [`Vmm`].
//!
//! | Module | Job |
//! |---|---|
//! | `monitor` | [`Vmm`]: the commands, and the main loop |
//! | `shared` | The state that commands and migrations share, and the lock that serializes them |
//! | `host` | The process's settings, console and observers, which outlast any one VM |
//! | `config` | The one description of a VM, which every front end fills |
//! | `cloud_init` | Makes the disk from which cloud-init takes a guest's user data |
//! | `machine` | vCPUs, board and RAM together: boot, pause, save and restore |
//! | `event` | The events of a VM's life, and their observers |
//! | `board` | Which devices the guest has, and at which addresses |
//! | `backends` | The host's side of those devices: disks, taps and sockets |
//! | `ram` | Guest RAM, which is local, paged or direct; its layout, hot-plug, report and traces |
//! | `shared_memory` | The shared segments that a VM has attached, and their files |
//! | `migration` | Live migration to another process |
//! | `snapshot` | Saving a machine to files, and loading it |
//! | `checkpoint` | Freezing a running machine on its bricks; clones and take-overs |
//! | `stored_format`, `pending_file` | The frame of what is stored; files that appear only when complete |
//! | `kvm` | The VM, its dirty log and its vCPU threads: all the `unsafe` code |
//! | `x86` | The memory map, ACPI, SMBIOS, boot protocols, firmware, CPUID and register state |

mod backends;
mod board;
mod checkpoint;
mod cloud_init;
mod config;
mod error;
mod event;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod host;
mod kvm;
mod machine;
mod migration;
mod monitor;
mod pending_file;
mod ram;
mod shared;
mod shared_memory;
mod snapshot;
mod stored_format;
#[cfg(test)]
mod testing;
mod x86;

pub use balloon::{
    Balloon, BalloonStatus, Elastic, ElasticChange, Hotplug, HotplugStatus, Resizing, SizeError,
    Statistics,
};
pub use checkpoint::{CheckpointError, CheckpointFile, CheckpointSummary, LoadAs};
pub use cloud_init::{MAX_USER_DATA_SIZE, SeedError, cloud_init_seed};
pub use config::{
    BootSource, ConfigError, DeviceId, Drive, DriveOverride, FileSystem, Firmware, MAX_VCPUS, Nat,
    NetworkInterface, NetworkOverride, OnReboot, Overrides, SharedMemory, SystemInfo, VmConfig,
    Vsock,
};
pub use devices::{
    BlockCounters, Console, Disk, MmdsSettings, MmdsStore, RateLimit, Stall, TokenBucket,
    VsockListener,
};
pub use error::Error;
pub use event::{Event, ExitReason};
pub use host::Settings;
pub use kvm::{check_hardware_virtualisation, check_kvm};
pub use migration::MigrationError;
pub use monitor::{RunState, Vmm};
pub use remote_mem::SharedSegment;
pub use shared_memory::{SharedFile, SharedFileError};
pub use snapshot::SnapshotError;
pub use vm_types::{
    Access, BrickReport, CpuFeatures, Decision, ElasticReport, ElasticState, FaultTimes,
    MacAddress, MemoryReport, MemoryState, MigrationReport, MigrationRequest, MigrationStatus,
    MissRate, Mode, Phase, RemoteMemory, RemoteMemoryChange, ScheduleReport, ScheduleSettings,
    SharedMemoryReport,
};
pub use x86::{BootError, CpuError, host_cpu_features};

type Result<T> = std::result::Result<T, Error>;

/// Starts a thread called `name`.
fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<std::thread::JoinHandle<()>> {
    let builder = std::thread::Builder::new().name(name.to_owned());
    builder.spawn(work).map_err(Error::system("start a thread"))
}
