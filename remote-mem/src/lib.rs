//! Memory that lives on other hosts, of which this process keeps only a cache.
//!
//! A program uses the memory through ordinary loads and stores. An access to a page that is not
//! cached is caught with userfaultfd, and waits while the page is fetched. The program always reads
//! what it last wrote: if a page cannot be fetched, the access blocks, and [`Pager::health`] says
//! why. The crate needs Linux and access to `/dev/userfaultfd`, but not KVM.
//!
//! # Getting started
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use remote_mem::net::Listener;
//! use remote_mem::{Brick, BrickSettings, Lease, LeaseSettings, Pager, PagerSettings};
//! use remote_mem::{PAGE_SIZE, Page, Region};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! const SIZE: usize = 256 << 20;
//!
//! // A memory server. Normally this is `brickvm brick`, on another host.
//! let listener = Listener::bind(&"tcp://127.0.0.1:0".parse()?, false)?;
//! let url = listener.endpoint().clone();
//! let _brick = Brick::start(BrickSettings::new(SIZE), vec![listener])?;
//!
//! // 256 MiB of memory, of which at most 16 MiB are in local RAM.
//! let region = Arc::new(Region::new(SIZE)?);
//! let lease = Lease::reserve(&[url], SIZE, LeaseSettings::default())?;
//! let pager = Pager::start(region.clone(), lease, PagerSettings::new(16 << 20))?;
//!
//! let mut page = [0; PAGE_SIZE];
//! region.write(Page::new(7), &[42; PAGE_SIZE]);
//! region.read(Page::new(7), &mut page);
//! assert_eq!(page, [42; PAGE_SIZE]);
//!
//! // Dropping a lease does not free its memory on the bricks.
//! pager.lease().release()?;
//! # Ok(())
//! # }
//! ```
//!
//! `examples/outgrow.rs` is a complete program, which uses the memory as a slice through
//! [`Region::as_ptr`].
//!
//! # Terms
//!
//! | Term | Meaning |
//! |---|---|
//! | [`Brick`] | A server that lends its host's RAM, at a `tcp://`, `rdma://` or `unix:` URL |
//! | Segment | The unit that a brick lends: [`SEGMENT_SIZE`] bytes, which start as zeros |
//! | Replica | One copy of a segment, on one brick |
//! | [`Lease`] | The segments that back one region, and the connections to their bricks |
//! | [`Epoch`] | The fencing token of the one process that owns a lease |
//! | Orphan | A lease whose owner is not connected. Its memory stays reserved |
//! | [`Region`] | The address range that the program uses |
//! | [`Pager`] | The threads that serve a region's page faults, and keep its cache within bounds |
//! | Extent | An aligned 2 MiB of a region, which the pager may cache as one huge page |
//!
//! # Going further
//!
//! | Task | See |
//! |---|---|
//! | Survive the loss of a brick | [`LeaseSettings::replicas`] |
//! | Move memory to other bricks while it is in use | [`Lease::set_bricks`] |
//! | Grow and shrink | [`Lease::reserve_growable`], [`Pager::grow`], [`Pager::shrink`] |
//! | Tune and observe the cache | [`PagerSettings`], [`Statistics`], [`Replacement`] |
//! | Migrate memory to another process | [`MigrationSource`], [`Lease::join`], [`Lease::acquire`] |
//! | Freeze memory on its bricks, and start copies of it | [`Pager::freeze`], [`CheckpointWriter`], [`HeldCheckpoint`] |
//! | Map a local brick's memory, with no cache | [`Lease::map_into`] |
//! | Share memory with other processes, and compute beside it | [`SharedSegment`], [`SharedSession`] |
//! | Encrypt and authenticate | [`LeaseSettings::tls`], and the re-exported crate [`net`] |
//! | List a brick's leases, and free orphans | [`BrickClient`] |
//! | Restart a brick without losing its memory | [`Brick::hand_over`] |
//!
//! # Source layout
//!
//! | Module | Job |
//! |---|---|
//! | `brick` | The server |
//! | `pager` | Page faults, eviction, write-back and migration |
//! | `loader` | Filling local RAM from a file while it is in use |
//! | `lease` | The segment table, ownership, replication, and reconnecting to bricks |
//! | `checkpoint` | Taking checkpoints, and forking, fencing and repairing them |
//! | `shared` | Shared segments, from the client's side |
//! | `link` | The client's end of each transport: sockets, shared memory and RDMA |
//! | `protocol`, `identity` | The messages between clients and bricks, and the ids and keys in them |
//! | `page`, `extent`, `page_set` | Page numbers, and sets of them |
//! | `rdma` | Choosing an RDMA port |
//! | `host`, `workers` | How much RAM the host allows, and how many threads a pager gets |
//! | `sys` | userfaultfd, mappings and verbs: all of the `unsafe` code |

mod brick;
mod checkpoint;
#[cfg(test)]
mod conformance;
mod error;
mod extent;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod health;
mod host;
mod identity;
mod lease;
mod link;
mod loader;
mod page;
mod page_set;
mod pager;
mod protocol;
mod rdma;
mod shared;
mod sys;
mod workers;

pub use brick::{Brick, BrickHandover, BrickSettings, ComputeSettings};
pub use checkpoint::{
    Checkpoint, CheckpointPlacement, CheckpointWriter, Fork, HeldCheckpoint, Term,
};
pub use error::{BrickError, Error};
pub use health::Health;
pub use identity::{CheckpointId, Epoch, LeaseId, SharedId};
pub use lease::{BrickClient, BrickPlacement, Lease, LeaseSettings, MAX_REPLICAS, SegmentTable};
pub use loader::{Loader, PageSource};
pub use page::{PAGE_SIZE, Page, PageBuf, SEGMENT_SIZE, is_zero};
pub use page_set::{PageRuns, PageSet};
pub use pager::{
    Admission, FaultRecord, Frozen, MigrationSource, PageChanges, Pager, PagerSettings, Policy,
    Replacement, Statistics, WriteLog, serve_pages,
};
pub use protocol::shared::{LockMode, SHARED_CHANNELS, SHARED_IDS};
pub use protocol::{BrickStatus, Channel, CheckpointStatus, LeaseStatus, Shaping};
pub use rdma::RdmaSettings;
pub use shared::{
    MAX_SHARED_SIZE, SavedSession, SharedAccess, SharedCommand, SharedOutcome, SharedReader,
    SharedSegment, SharedSession, SharedStatus,
};
pub use sys::verbs::{RdmaError, RdmaPort, RdmaPriority};
pub use sys::{FilePages, Region, UserfaultSupport};
pub use {compute, net};

type Result<T> = std::result::Result<T, Error>;

/// Starts a thread called `name`.
fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<std::thread::JoinHandle<()>> {
    let builder = std::thread::Builder::new().name(name.to_owned());
    builder.spawn(work).map_err(Error::system("start a thread"))
}
