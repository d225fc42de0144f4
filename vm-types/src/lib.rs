//! The plain data that a VMM, its REST API and a rack share. Whatever needs KVM or a pager, or
//! checks a whole VM's settings, is in `vmm` and `balloon`.
//!
//! | Module | Job |
//! |---|---|
//! | `remote_memory`, `memory_report` | The settings and the statistics of remote memory |
//! | `elastic` | The size of a VM that grows and shrinks |
//! | `migration` | The parameters and the status of a live migration |
//! | `checkpoint` | The settings and the statistics of a schedule of checkpoints |
//! | `shared_memory` | The state of a VM's shared segments |
//! | [`cpu`] | Sets of CPU features |
//! | `firmware` | The firmware that is known by name |
//! | `mac_address` | A NIC's MAC address |

#![forbid(unsafe_code)]

mod checkpoint;
pub mod cpu;
mod elastic;
mod firmware;
mod mac_address;
mod memory_report;
mod migration;
mod remote_memory;
mod shared_memory;

pub use checkpoint::{ScheduleReport, ScheduleSettings};
pub use cpu::CpuFeatures;
pub use elastic::{Decision, ElasticReport, ElasticState};
pub use firmware::FirmwareKind;
pub use mac_address::{MacAddress, MacAddressError};
pub use memory_report::{BrickReport, FaultTimes, MemoryReport, MemoryState, MissRate};
pub use migration::{MigrationReport, MigrationRequest, MigrationStatus, Mode, Phase};
pub use remote_memory::{Access, RemoteMemory, RemoteMemoryChange};
pub use shared_memory::SharedMemoryReport;

/// The size of a segment in MiB. A segment is the unit that a brick lends, and by which a VM grows.
pub const SEGMENT_MIB: usize = remote_mem::SEGMENT_SIZE >> 20;
