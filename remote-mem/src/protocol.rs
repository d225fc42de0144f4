//! The wire protocol between a client and a brick.
//!
//! After the greeting, the client sends one [`AdminRequest`] as a CBOR frame, and gets one
//! [`AdminReply`]. That ends the connection, unless the request was an `Attach`, a
//! `Checkpoint`, after which the messages of [`checkpoint`] follow, or about a [`shared`] segment.
//!
//! An attached connection carries binary, little-endian *I/O requests*: a [`Header`], its [`Run`]s,
//! and for a write their pages. The brick replies to each in order, with a header and for a read
//! the pages. With RDMA the pages go over a queue pair, and only bids and discards use the
//! connection.
//!
//! The names of the serialised fields and variants are part of the protocol.

pub(crate) mod checkpoint;
pub(crate) mod shared;

use std::collections::BTreeMap;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::num::NonZeroU64;
use std::time::Duration;

use net::{Protocol, WireError};
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::extent::EXTENT_PAGES;
use crate::identity::{BrickId, Key, Lineage, SegmentId};
use crate::page::SEGMENT_PAGES;
use crate::sys::verbs::{QueuePairAddress, RemoteAddress};
use crate::{BrickError, CheckpointId, Epoch, LeaseId, PAGE_SIZE, PageBuf, SharedStatus};

pub(crate) const PROTOCOL: Protocol = Protocol { name: "brick", magic: *b"brickMEM", version: 2 };
/// How often a client repeats its bid as a heartbeat, and so gets a [`HeartbeatStatus`].
pub(crate) const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// The largest [`AdminRequest`], in bytes.
pub(crate) const MAX_ADMIN_REQUEST_SIZE: usize = 4 << 10;
/// The largest [`AdminReply`], in bytes.
pub(crate) const MAX_ADMIN_REPLY_SIZE: usize = 16 << 20;
/// The most pages in one `FETCH`.
pub(crate) const MAX_FETCH_PAGES: usize = 64;
/// The most pages in one `READ` or `WRITE`, and the most runs in any request.
pub(crate) const MAX_TRANSFER_PAGES: usize = EXTENT_PAGES;
/// The most pages in one `DISCARD`. Bids for the lease wait while the brick frees them.
pub(crate) const MAX_DISCARD_PAGES: usize = 4096;
/// What a memfd has in the place of its owner's nonce, which is odd, once its lease has layers. The
/// pages must then be read through a socket.
pub(crate) const LAYERED_OWNER: u64 = 2;

/// The kind of traffic that a connection carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Channel {
    /// Bids and heartbeats. A client makes this connection first, and its others end with it.
    Control,
    /// Fetches of single pages for page faults, which must not queue behind large transfers.
    Demand,
    /// Reads of extents, write-backs and discards.
    Bulk,
}

/// The first message on a connection. A request that names a `brick` is refused by any other.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum AdminRequest {
    /// Asks for the brick's capacity and leases.
    Status,
    /// Asks for a status without the leases, in which only the segments that a lease called `name`
    /// could get count as free.
    #[serde(rename = "Offer")]
    FreeSpace {
        name: String,
    },
    /// Creates a lease, or adds segments to it.
    Lend(LendRequest),
    /// Turns the connection into one for I/O requests. On the control channel, it first closes all
    /// earlier connections of `client`, so that none of their writes can take effect later.
    Attach {
        brick: BrickId,
        lease: LeaseId,
        key: Key,
        /// The random id of the client's process.
        client: u64,
        channel: Channel,
        /// The client's RDMA queue pair. The brick connects to it only if the epoch owns the lease.
        queue: Option<(QueuePairAddress, Epoch)>,
        /// Lets the brick say that the lease has been taken over, once it has forgotten the lease.
        #[serde(default)]
        lineage: Option<Lineage>,
    },
    /// Asks for the file that holds the lease's memory, for direct access.
    Map {
        brick: BrickId,
        lease: LeaseId,
        key: Key,
    },
    /// Ends a lease at its owner's request, and frees its segments.
    Release {
        lease: LeaseId,
        key: Key,
        epoch: Epoch,
    },
    /// Frees `segments`. Those that the lease does not have are ignored.
    Return {
        lease: LeaseId,
        key: Key,
        epoch: Epoch,
        segments: Vec<SegmentId>,
    },
    /// Frees an orphaned lease, a checkpoint or a shared segment's replica, at an operator's request.
    Reclaim {
        lease: LeaseId,
    },
    /// Turns the connection into one for requests about a checkpoint. The brick lists a new one
    /// under `name`.
    Checkpoint {
        brick: BrickId,
        id: CheckpointId,
        key: Key,
        name: String,
    },
    /// Bids for a new term of a lineage. If the bid wins, the leases of all earlier terms end.
    Fence(Lineage),
    Shared(shared::SharedRequest),
}

/// A request to create a lease, or to add segments to it.
///
/// The brick may reply with fewer segments than `total`, and the client then repeats the request.
/// That keeps each request short, however many segments must be pinned for RDMA.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct LendRequest {
    pub(crate) brick: BrickId,
    pub(crate) lease: LeaseId,
    pub(crate) key: Key,
    pub(crate) epoch: Epoch,
    pub(crate) name: String,
    /// The number of segments that the client already uses on the brick. Unless that is 0, the
    /// lease must exist.
    pub(crate) in_use: usize,
    /// The number of segments that the lease should have on the brick afterwards.
    pub(crate) total: usize,
    #[serde(default)]
    pub(crate) lineage: Option<Lineage>,
}

/// A brick's reply to an [`AdminRequest`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum AdminReply {
    Status(BrickStatus),
    /// All of the lease's segments on the brick, old and new.
    Lent(Vec<SegmentId>),
    Attached(AttachReply),
    /// The offset of each segment in a file. One byte follows, which carries the file's descriptor.
    Mapped(BTreeMap<SegmentId, u64>),
    Shared(shared::ReplicaView),
    Done,
    Refused(BrickError),
}

/// What a client needs to use a connection that it has attached.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct AttachReply {
    pub(crate) shaping: Shaping,
    /// Whether one byte follows, which carries a read-only descriptor of the lease's memory.
    pub(crate) shared: bool,
    /// Present if the client has sent a queue pair, and owns the lease.
    #[serde(rename = "window")]
    pub(crate) rdma: Option<RdmaAccess>,
}

/// The brick's queue pair, and the segments that can be accessed through it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct RdmaAccess {
    pub(crate) queue: QueuePairAddress,
    pub(crate) segments: BTreeMap<SegmentId, RemoteAddress>,
}

/// Traffic shaping, with which a brick emulates a slower network.
///
/// The brick announces the shaping and each client applies it, because reads from shared memory
/// bypass the brick. The default adds nothing.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Shaping {
    /// The delay that is added to every request for pages. It is capped at [`Self::MAX_LATENCY`].
    pub latency: Duration,
    /// The limit in bytes per second. It applies separately to a client's faults and its bulk
    /// transfers.
    pub bandwidth: Option<NonZeroU64>,
}

impl Shaping {
    /// The longest latency that can be emulated.
    pub const MAX_LATENCY: Duration = Duration::from_secs(1);
}

/// A brick's capacity and leases.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BrickStatus {
    pub(crate) id: BrickId,
    /// The number of segments that the brick can lend in all.
    pub capacity_segments: usize,
    /// The number of segments that are neither lent, nor needed for `sealed_bytes`.
    pub free_segments: usize,
    /// Whether the brick has stopped lending, and waits for its leases to move to other bricks.
    pub stopping: bool,
    /// The leases that have segments on the brick.
    pub leases: Vec<LeaseStatus>,
    /// The checkpoints that have segments on the brick.
    #[serde(default)]
    pub checkpoints: Vec<CheckpointStatus>,
    /// The RAM that checkpoints take, and that their clones share. Each page counts once.
    #[serde(default)]
    pub sealed_bytes: u64,
    /// The shared segments that have a replica on the brick.
    #[serde(default)]
    pub shared: Vec<SharedStatus>,
}

impl BrickStatus {
    /// Returns whether the brick holds no lease, no checkpoint and no shared segment.
    pub fn is_empty(&self) -> bool {
        self.leases.is_empty() && self.checkpoints.is_empty() && self.shared.is_empty()
    }
}

/// One checkpoint, as one brick sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CheckpointStatus {
    /// The id to pass to [`crate::BrickClient::reclaim`].
    pub id: CheckpointId,
    /// The name of the lease that the checkpoint was first taken of.
    pub name: String,
    /// The number of segments that the checkpoint has on this brick.
    pub segments: usize,
    /// The seconds since the brick got the checkpoint's newest state.
    pub age_s: u64,
    /// The most layers that a read of one page may have to look at.
    pub layers: usize,
}

/// One lease, as one brick sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LeaseStatus {
    /// The id to pass to [`crate::BrickClient::reclaim`].
    pub id: LeaseId,
    /// The [name](crate::LeaseSettings::name) with which the lease was created.
    pub name: String,
    /// The number of segments that the lease has on this brick.
    pub segments: usize,
    /// The RAM that the lease's pages take on this brick, without those that it shares with
    /// checkpoints.
    pub resident_bytes: u64,
    /// The [counter](Epoch::counter) of the lease's current epoch.
    pub epoch: u64,
    /// The milliseconds for which no owner has been connected, or `None` if the owner is connected.
    pub orphaned_ms: Option<u64>,
    /// The milliseconds since the owner's last heartbeat. A host that loses its power closes no
    /// connection, so this shows it sooner than `orphaned_ms`.
    #[serde(default)]
    pub silent_ms: u64,
    /// The number of pages that the brick has sent. Reads by RDMA or from shared memory do not
    /// count.
    pub pages_read: u64,
    /// The number of pages that have been written or discarded. Writes by RDMA do not count.
    pub pages_written: u64,
}

impl LeaseStatus {
    /// Returns the first word of the lease's name, which identifies it to [`crate::Brick::grant`].
    pub fn holder(&self) -> &str {
        holder(&self.name)
    }
}

/// Returns the first word of a lease's `name`, to which grants and permissions apply.
pub(crate) fn holder(name: &str) -> &str {
    name.split(' ').next().unwrap_or_default()
}

/// The number of a page on a brick: `segment id * SEGMENT_PAGES + page in the segment`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(crate) struct Address(pub(crate) usize);

impl Address {
    pub(crate) fn new(segment: SegmentId, page: usize) -> Self {
        Self(segment.0 as usize * SEGMENT_PAGES + page)
    }

    /// Returns the page's segment, or `None` if the address is too large for any segment id.
    pub(crate) fn segment(self) -> Option<SegmentId> {
        u32::try_from(self.0 / SEGMENT_PAGES).ok().map(SegmentId)
    }

    /// Returns the page's byte offset in its segment.
    pub(crate) fn offset_in_segment(self) -> usize {
        self.0 % SEGMENT_PAGES * PAGE_SIZE
    }

    /// Returns the page's byte offset in the lease's memfd. Segment ids start at 1, which leaves
    /// the file's first word for the owner's nonce.
    pub(crate) fn offset_in_file(self) -> u64 {
        (self.0 * PAGE_SIZE) as u64
    }
}

/// Consecutive pages of one segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Run {
    pub(crate) first: Address,
    pub(crate) pages: usize,
}

/// The values of [`Header::code`]: opcodes in requests, and from 0x100 on, statuses in replies.
pub(crate) mod code {
    /// Reads pages. Each is sent behind a header of its own, so that the first can be used at once.
    pub(crate) const FETCH: u32 = 1;
    /// Reads pages. All are sent behind one header.
    pub(crate) const READ: u32 = 2;
    /// Writes the pages that follow the runs.
    pub(crate) const WRITE: u32 = 3;
    /// Bids for the lease with the header's epoch. The reply has the epoch that is current
    /// afterwards. A heartbeat is a bid with the client's own epoch.
    pub(crate) const BID: u32 = 4;
    /// Zeroes pages, and frees their RAM.
    pub(crate) const DISCARD: u32 = 5;
    /// Says that pages have been written by RDMA, so that the next checkpoint includes them.
    pub(crate) const MARK: u32 = 6;

    pub(crate) const OK: u32 = 0x100;
    /// The request's epoch does not own the lease, or the connection has been detached.
    pub(crate) const STALE_EPOCH: u32 = 0x101;
    /// The opcode is unknown, or a run is not within the lease.
    pub(crate) const INVALID: u32 = 0x102;
    /// The write was not performed, because the brick's host is out of memory.
    pub(crate) const OUT_OF_MEMORY: u32 = 0x103;
}

/// The state that a brick reports in its reply to every bid, and so to every heartbeat.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct HeartbeatStatus {
    /// The number of segments that the lease has on the brick.
    pub(crate) segments: usize,
    /// The brick wants to exit, and waits for its leases to move to other bricks.
    pub(crate) is_stopping: bool,
    /// The brick is about to hand its memory to a new process, and will be briefly unreachable.
    pub(crate) is_restarting: bool,
    /// The brick refuses the lease's writes, because its host is out of memory.
    pub(crate) is_out_of_memory: bool,
}

// The flags of a `HeartbeatStatus`, as `Header::version` carries them.
const FLAG_STOPPING: u64 = 1 << 0;
const FLAG_RESTARTING: u64 = 1 << 1;
const FLAG_OUT_OF_MEMORY: u64 = 1 << 2;

/// The start of every I/O request and reply.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Header {
    pub(crate) code: u32,
    /// In a request, the number of runs that follow. In the reply to a `BID`,
    /// [`HeartbeatStatus::segments`].
    count: u32,
    /// In a `BID`, the version of the bidder's segment table. In its reply, the flags of the
    /// [`HeartbeatStatus`].
    pub(crate) version: u64,
    pub(crate) epoch: Epoch,
}

impl Header {
    /// Returns a header that `count` runs will follow.
    pub(crate) fn new(code: u32, count: usize, epoch: Epoch) -> Self {
        Self { code, count: u32::try_from(count).expect("a request is small"), version: 0, epoch }
    }

    /// Returns a `BID` for `epoch`, from a client whose segment table has this `version`.
    pub(crate) fn bid(epoch: Epoch, version: u64) -> Self {
        Self { version, ..Self::new(code::BID, 0, epoch) }
    }

    /// Encodes `status` in the reply to a `BID`.
    pub(crate) fn set_heartbeat_status(&mut self, status: HeartbeatStatus) {
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        self.count = status.segments.try_into().expect("segments have 32-bit ids");
        self.version = flag(status.is_stopping, FLAG_STOPPING)
            | flag(status.is_restarting, FLAG_RESTARTING)
            | flag(status.is_out_of_memory, FLAG_OUT_OF_MEMORY);
    }

    /// Decodes the status from the reply to a `BID`.
    pub(crate) fn heartbeat_status(&self) -> HeartbeatStatus {
        HeartbeatStatus {
            segments: self.count as usize,
            is_stopping: self.version & FLAG_STOPPING != 0,
            is_restarting: self.version & FLAG_RESTARTING != 0,
            is_out_of_memory: self.version & FLAG_OUT_OF_MEMORY != 0,
        }
    }

    pub(crate) fn read(stream: &mut impl Read) -> io::Result<Self> {
        let mut header = Self::new_zeroed();
        stream.read_exact(header.as_mut_bytes())?;
        Ok(header)
    }

    /// Reads the runs that follow this request's header into `runs`, and returns their total pages.
    ///
    /// Fails if there are more runs or pages than the opcode allows.
    pub(crate) fn read_runs(
        &self,
        stream: &mut impl Read,
        runs: &mut Vec<Run>,
    ) -> Result<usize, WireError> {
        if self.count as usize > MAX_TRANSFER_PAGES {
            return Err(WireError::Malformed(format!("a request with {} runs", self.count)));
        }
        runs.resize(self.count as usize, Run::new_zeroed());
        stream.read_exact(runs.as_mut_bytes())?;
        let pages = runs.iter().map(|run| run.pages).fold(0, usize::saturating_add);
        let limit = match self.code {
            code::FETCH => MAX_FETCH_PAGES,
            code::DISCARD => MAX_DISCARD_PAGES,
            _ => MAX_TRANSFER_PAGES,
        };
        if pages > limit {
            return Err(WireError::Malformed(format!("a request for {pages} pages")));
        }
        Ok(pages)
    }
}

/// Writes all of `parts` with vectored writes, and returns their total size.
pub(crate) fn write_all_vectored<'a>(
    mut stream: impl Write,
    parts: impl IntoIterator<Item = &'a [u8]>,
) -> io::Result<usize> {
    let parts = parts.into_iter().filter(|part| !part.is_empty());
    let mut slices = Vec::from_iter(parts.map(IoSlice::new));
    let size = slices.iter().map(|slice| slice.len()).sum();
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        match stream.write_vectored(rest) {
            Ok(written) => IoSlice::advance_slices(&mut rest, written),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(size)
}

/// Fills all of `parts` with vectored reads. No part may be empty.
pub(crate) fn read_exact_vectored<'a>(
    mut stream: impl Read,
    parts: impl IntoIterator<Item = &'a mut [u8]>,
) -> io::Result<()> {
    let mut slices = Vec::from_iter(parts.into_iter().map(IoSliceMut::new));
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        match stream.read_vectored(rest) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(size) => IoSliceMut::advance_slices(&mut rest, size),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Sends `pages` as the reply to a `FETCH` or a `READ`, and returns the number of bytes sent.
pub(crate) fn send_pages(
    stream: impl Write,
    request: &Header,
    pages: &[PageBuf],
) -> io::Result<usize> {
    let header = Header::new(code::OK, 0, request.epoch);
    if request.code == code::FETCH {
        write_all_vectored(stream, pages.iter().flat_map(|page| [header.as_bytes(), page]))
    } else {
        write_all_vectored(stream, [header.as_bytes(), pages.as_flattened()])
    }
}
