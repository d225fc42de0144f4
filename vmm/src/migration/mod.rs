//! Live migration: moves a running VM to another VMM process.
//!
//! Guest RAM that is on bricks stays there. The source writes its dirty pages back, and only the
//! ownership of the lease moves. Local RAM is copied to the destination, as in QEMU's pre-copy.
//!
//! # The life of one migration
//!
//! The destination calls [`listen`] (`listener.rs`), and the source calls [`send`] (`source.rs`).
//! The source's `Connector` (`connector.rs`) makes every connection. For the first, the listener
//! creates a `Session` (`session.rs`) and runs a `Destination` (`destination.rs`). `Source` and
//! `Destination` each hold their VMM's operation lock, and go through five phases in step. They
//! exchange `ToDestination` and `ToSource` messages on a `ControlLink` (`wire.rs`).
//!
//! 1. **Prepare.** The source sends `Offer`, with the configuration and the segment table. The
//!    destination builds a paused machine, and replies `Ready`.
//! 2. **Warm.** The guest still runs. `Source::warm` writes extents back by their digests, and then
//!    starts KVM's `DirtyLog` (`kvm/dirty_log.rs`). `Source::converge` runs rounds, after each of
//!    which `Convergence` (`convergence.rs`) decides whether to do another, to throttle the vCPUs,
//!    or to stop the guest. `RamSender` (`ram_sender.rs`) writes paged RAM to the bricks, and ends
//!    each round with `Update`, on which the destination refreshes its cache. Local RAM goes to the
//!    destination itself. The pager's two halves are `migration_source.rs` and
//!    `migration_destination.rs` in `remote-mem/src/pager`.
//! 3. **Blackout.** The source pauses the guest, sends the last dirty pages (in `handoff`, only a
//!    list of them), and then the vCPU and device state in `Stopped`. The destination replies
//!    `Restored`. After any failure up to here, the source just resumes the guest.
//! 4. **Commit.** The source sends `Go`. The destination bids for the lease's next epoch, locks the
//!    disks, resumes the guest and replies `Running`. A source that gets no reply reconnects to
//!    ask, and bids too. `SourceState` and `DestinationState` (`handover.rs`) ensure that at most
//!    one side runs the VM. `ProcessIdentity` (`process.rs`) tells a dead peer from an unreachable
//!    one.
//! 5. **Drain.** In `handoff`, which is post-copy, the destination fetches the listed pages from
//!    the source's page servers (`connector.rs`). In every mode it then sends `Done`, and the
//!    source replies `Bye`.
//!
//! On each side, [`Progress`] (`progress.rs`) holds the report that users see, and passes their
//! requests (cancel, change limits, hand off, resolve) to the migration's thread. `streaming.rs` uses
//! the same report for saving a VM to a pipe.

mod connector;
mod convergence;
#[cfg(test)]
mod corruption;
mod destination;
mod error;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzzing;
mod handover;
mod listener;
mod process;
mod progress;
mod ram_sender;
mod session;
mod source;
pub(crate) mod streaming;
mod wire;

use net::Endpoint;

pub use error::MigrationError;
pub(crate) use listener::listen;
pub(crate) use progress::Progress;
pub(crate) use session::Sessions;
pub(crate) use source::send;

/// Fails if `url` names a transport that migrations cannot use.
pub(crate) fn check_url(url: &Endpoint) -> Result<(), MigrationError> {
    if matches!(url, Endpoint::Rdma(_)) { Err(MigrationError::NotOverRdma) } else { Ok(()) }
}
