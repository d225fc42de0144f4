//! Shared segments: memory on bricks that many processes use at once, with locks and doorbells.
//!
//! A lease has one owner, which writes to all replicas itself. A shared segment has many writers, so one
//! of its replicas, the *primary*, puts their changes in order, and passes them on to the others. The
//! brick's side is in `brick/shared`.
//!
//! # The life of a write
//!
//! 1. A thread touches a page that is not cached. `paging.rs` fetches it from the primary, and the
//!    [`cache::Cache`] maps it, and keeps a *twin*: a copy of the page as it has arrived.
//! 2. The thread unlocks a lock. The cache compares each twin with its page, and the bytes that differ
//!    become a [`Patch`]. A page that has stopped changing is write-protected and loses its twin, so a
//!    release costs what has been touched lately, whatever the segment's size.
//! 3. The patches and the unlock go into the [`outbox::Outbox`] as one *submission*, and stay there
//!    until all replicas have them.
//! 4. The primary grants the lock to the next session. Its event says which pages others have changed.
//!    That session drops them, or merges them if the event carries them, before its thread goes on.
//!
//! | Module | Job |
//! |---|---|
//! | `segment` | [`SharedSegment`], which names a segment and finds its primary |
//! | `admin` | Creates, repairs and deletes a segment |
//! | `reader` | Reads a segment, and runs functions over it |
//! | `session`, `link` | [`SharedSession`]; the threads that keep it connected |
//! | `channels` | The commands in progress, and the locks that are held |
//! | `outbox`, `patch` | Changes on their way to the bricks |
//! | `cache`, `paging` | The cached pages and their twins; the threads that fetch them |

mod admin;
mod cache;
mod channels;
mod link;
mod outbox;
mod paging;
mod patch;
mod reader;
mod segment;
mod session;
#[cfg(test)]
mod tests;

pub use channels::{SharedCommand, SharedOutcome};
pub(crate) use patch::Patch;
pub use reader::SharedReader;
pub(crate) use segment::check_size;
pub use segment::{MAX_SHARED_SIZE, SharedSegment, SharedStatus};
pub use session::{SavedSession, SharedAccess, SharedSession};
