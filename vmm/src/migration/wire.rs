//! The migration protocol.
//!
//! The source makes every connection, and after the greeting states its purpose in a [`Hello`].
//! Page connections then use the brick protocol. Control connections carry CBOR frames both ways,
//! and an empty frame is a keepalive. The serialized names of fields and variants are part of the
//! protocol.

use std::io::{Read, Write};
use std::marker::PhantomData;
use std::net::Shutdown;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use net::{Protocol, Stream, WireError};
use parking_lot::Mutex;
use remote_mem::{Channel, PageChanges, PageRuns, PageSet, SegmentTable};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use vm_types::MigrationReport;

use super::MigrationError;
use super::process::ProcessIdentity;
use crate::checkpoint::CheckpointHandover;
use crate::machine::{MachineState, Manifest};
use crate::{Error, Result};

pub(super) const PROTOCOL: Protocol =
    Protocol { name: "migration", magic: *b"brickMIG", version: 2 };
/// The most pages in one [`ToDestination::Pages`].
pub(super) const MAX_BATCH_PAGES: usize = 512;
/// The largest frame, apart from its lists of pages.
const MAX_FRAME: usize = 4 << 20;
/// What a frame's lists may add to its size, for each page of the VM.
const MAX_LIST_BYTES_PER_PAGE: usize = 16;
const PING_PERIOD: Duration = Duration::from_millis(200);

/// A random secret that only the two sides know. It admits a migration's later connections.
pub(super) type MigrationId = [u8; 16];

/// The first frame of every connection.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) migration: MigrationId,
    pub(super) purpose: Purpose,
}

/// What a connection is for.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Purpose {
    /// Starts a new migration. `Go` counts only on this connection.
    Offer,
    /// Serves pages in `handoff`. The destination replies with one byte, and may then request the
    /// pending pages.
    Pages(Channel),
    /// Asks how the hand-over ended. A destination that does not run the VM yet never will.
    #[serde(rename = "Rejoin")]
    Query,
}

/// What the destination needs to build the machine.
#[derive(Serialize, Deserialize)]
pub(super) struct VmOffer {
    pub(super) manifest: Manifest,
    /// The lease's segment table, or `None` for local RAM.
    #[serde(rename = "ticket")]
    pub(super) table: Option<SegmentTable>,
    pub(super) process: ProcessIdentity,
    /// The file of the VM's schedule of checkpoints, if it has one.
    #[serde(default)]
    pub(super) scheduled_file: Option<PathBuf>,
}

/// The state of the stopped guest, sent in the blackout. It has no bitmap of all RAM, only lists of
/// dirty pages and plugged segments, and the segment table if that has changed.
#[derive(Serialize, Deserialize)]
pub(super) struct FinalState {
    pub(super) machine: MachineState,
    pub(super) was_running: bool,
    /// What has changed on the bricks since the last `Update`, or `None` for local RAM.
    pub(super) changes: Option<PageChanges>,
    /// The pages that only the source has.
    pub(super) pending: PageRuns,
    #[serde(default)]
    pub(super) checkpoints: CheckpointHandover,
}

/// Pages that the destination should fetch from the bricks ahead of need.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct WarmLists {
    /// The pages to fetch before replying.
    pub(super) now: PageRuns,
    /// The pages to fetch in the background, once the guest runs at the destination.
    pub(super) later: PageRuns,
}

/// A message from the source.
#[derive(Serialize, Deserialize)]
pub(super) enum ToDestination {
    /// Proposes the migration. Answered by `Ready`.
    Offer(Box<VmOffer>),
    /// The pages that the bricks hold.
    Stored(PageSet),
    /// Ends a round. Answered by `Updated`, once the destination has applied `changes` and fetched
    /// `warm.now`.
    Update { changes: PageChanges, warm: WarmLists },
    /// Carries local RAM. The contents of the `written` pages follow the frame.
    Pages { written: PageRuns, zeroed: PageRuns },
    /// Carries the stopped guest's state. Answered by `Restored`.
    Stopped(Box<FinalState>),
    /// Tells the destination to take the VM. Answered by `Running`, and later by `Done`.
    Go,
    /// Ends the migration before `Go`.
    Cancel,
    /// The source's figures, so that both sides report the same.
    Bye(MigrationReport),
}

/// A message from the destination.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum ToSource {
    /// The machine is built. `takes_handoff` says whether the destination can do post-copy.
    Ready { process: ProcessIdentity, takes_handoff: bool },
    /// The destination has applied an `Update`.
    Updated,
    /// The machine has the final state, and waits for `Go`.
    Restored,
    /// The destination has taken the VM for good.
    Running,
    /// The destination no longer needs the source. It fetched `bytes` to warm its cache.
    Done { bytes: usize },
    /// The destination has not run the VM, and never will. Valid at any time before `Running`.
    Refused(String),
    /// The destination has no record of the migration, which does not prove that the VM never ran.
    Unknown,
}

/// The messages of one direction, with constructors for errors that blame their sender.
pub(super) trait Message: Serialize + DeserializeOwned {
    /// The sender's name in error messages.
    const SENDER: &str;

    fn wire_error(cause: impl Into<WireError>) -> Error {
        MigrationError::Wire { peer: Self::SENDER, cause: cause.into() }.into()
    }

    fn malformed(what: &str) -> Error {
        Self::wire_error(WireError::Malformed(what.into()))
    }

    /// The error for a message that is not valid in the current phase.
    fn unexpected() -> Error {
        Self::malformed("a message out of its turn")
    }
}

impl Message for ToDestination {
    const SENDER: &str = "source";
}

impl Message for ToSource {
    const SENDER: &str = "destination";
}

/// A control connection that sends `Out` and receives `In`. A thread pings the peer while the link
/// is idle. Dropping the link shuts the socket down.
pub(super) struct ControlLink<Out, In> {
    pub(super) stream: Arc<Stream>,
    /// Keeps pings from being interleaved with a frame and its payload.
    send_lock: Arc<Mutex<()>>,
    max_frame: usize,
    /// Dropping this sender ends the ping thread.
    _stop_pings: Sender<()>,
    directions: PhantomData<fn(Out) -> In>,
}

impl<Out: Message, In: Message> ControlLink<Out, In> {
    /// Wraps `stream`, and starts the ping thread, which calls `on_broken` if a ping cannot be
    /// sent.
    pub(super) fn new(stream: Stream, on_broken: impl FnOnce() + Send + 'static) -> Result<Self> {
        let (stream, send_lock, (stop, stopped)) =
            (Arc::new(stream), Arc::new(Mutex::new(())), mpsc::channel());
        let (ping_stream, ping_lock) = (stream.clone(), send_lock.clone());
        crate::spawn("migration-ping", move || {
            while stopped.recv_timeout(PING_PERIOD) == Err(RecvTimeoutError::Timeout) {
                if ping_lock
                    .try_lock()
                    .is_some_and(|_guard| net::send(&*ping_stream, &None::<()>).is_err())
                {
                    ping_stream.shutdown(Shutdown::Write);
                    return on_broken();
                }
            }
        })?;
        Ok(Self {
            stream,
            send_lock,
            max_frame: MAX_FRAME,
            _stop_pings: stop,
            directions: PhantomData,
        })
    }

    /// Raises the limit on received frames, so that they can list the pages of a VM of `pages`
    /// pages.
    pub(super) fn allow_page_lists(&mut self, pages: usize) {
        self.max_frame = MAX_FRAME + MAX_LIST_BYTES_PER_PAGE * pages;
    }

    /// Sends `message`, and returns the number of bytes sent.
    pub(super) fn send(&self, message: &Out) -> Result<usize> {
        self.send_with_payload(message, &[])
    }

    /// Like [`Self::send`], but follows the frame with the raw `payload`.
    pub(super) fn send_with_payload(&self, message: &Out, payload: &[u8]) -> Result<usize> {
        let _guard = self.send_lock.lock();
        let sent = net::send(&*self.stream, message).and_then(|size| {
            (&*self.stream).write_all(payload)?;
            Ok(size + payload.len())
        });
        // Nothing may follow half a frame.
        sent.inspect_err(|_| self.stream.shutdown(Shutdown::Write)).map_err(In::wire_error)
    }

    /// Waits for the next message, for as long as the peer's pings keep arriving.
    pub(super) fn receive(&self) -> Result<In> {
        self.receive_until(None)
    }

    /// Waits about `timeout` for the next message. After a timeout the link must not be used again.
    pub(super) fn receive_within(&self, timeout: Duration) -> Result<In> {
        let previous_timeout = self.stream.socket().read_timeout().map_err(In::wire_error)?;
        self.stream.socket().set_read_timeout(Some(timeout)).map_err(In::wire_error)?;
        let message = self.receive_until(Some(Instant::now() + timeout));
        let _ = self.stream.socket().set_read_timeout(previous_timeout);
        message
    }

    fn receive_until(&self, deadline: Option<Instant>) -> Result<In> {
        while deadline.is_none_or(|deadline| Instant::now() < deadline) {
            if let Some(message) =
                net::receive(&*self.stream, self.max_frame).map_err(In::wire_error)?
            {
                return Ok(message);
            }
        }
        Err(In::wire_error(WireError::TimedOut))
    }

    /// Reads the raw bytes that follow the message just received.
    pub(super) fn receive_payload(&self, payload: &mut [u8]) -> Result<()> {
        (&*self.stream).read_exact(payload).map_err(In::wire_error)
    }
}

impl<Out, In> Drop for ControlLink<Out, In> {
    fn drop(&mut self) {
        self.stream.shutdown(Shutdown::Both);
    }
}
