//! Checkpoints: frozen states of a lease's memory that stay on its bricks, and from which new leases
//! start without a copy.
//!
//! A checkpoint has *generations*: each time that it is taken again, a new one replaces the last.
//! A brick seals its own segments for a generation (`brick/layer.rs`), so a pager reads and writes
//! the same addresses before and after.
//!
//! # Taking one
//!
//! 1. [`crate::Pager::prepare_checkpoint`] writes dirty pages back while the memory is in use.
//! 2. With the memory's users stopped, [`crate::Pager::freeze`] write-protects the rest. They can
//!    go on at once, because a page is copied before it changes (`pager/freeze.rs`).
//! 3. [`crate::Frozen::seal`] writes those pages back, and has every brick seal its segments.
//! 4. [`CheckpointWriter::publish`] gives every brick the generation's record. Once all have it, the
//!    generation is *complete*.
//! 5. [`CheckpointWriter::prune`] frees the generations before it.
//!
//! So the bricks always have one complete generation, which `choice.rs` finds.
//!
//! # Using one
//!
//! [`HeldCheckpoint::open`] keeps that generation from being freed. It can then be read, forked
//! into a new lease, or copied to other bricks. A *take-over* first fences the leases of the same
//! lineage, with [`HeldCheckpoint::fence`].
//!
//! | Module | Job |
//! |---|---|
//! | `record` | What each generation says about itself |
//! | `session` | A connection to one brick |
//! | `writer` | Sealing, publishing and pruning |
//! | `choice` | Which generation to use, and whether a take-over is safe. It does no I/O |
//! | `held`, `repair` | Reading, forking and fencing; copying to other bricks |
//! | `model_check` | A test of every interleaving of checkpoints, failures and take-overs |

mod choice;
mod held;
#[cfg(test)]
mod model_check;
mod record;
mod repair;
mod session;
#[cfg(test)]
pub(crate) mod tests;
mod writer;

use std::thread;

use net::Endpoint;
use ring::hmac;
use serde::{Deserialize, Serialize};

pub use held::{CheckpointPlacement, Fork, HeldCheckpoint, Term};
pub(crate) use record::Part;
use session::Session;
pub use writer::CheckpointWriter;

use crate::identity::{BrickId, Generation, Key, random};
use crate::lease::MAX_BRICKS;
use crate::protocol::checkpoint::{CheckpointReply, CheckpointRequest};
use crate::{CheckpointId, Error, LeaseId, LeaseSettings, Result};

/// The most bricks that a checkpoint remembers to clean up. One that is forgotten, and then comes
/// back, lists the checkpoint until an operator reclaims it.
const MAX_FORMER_BRICKS: usize = 32;

/// A brick's address, and the id that tells whether it is still the same brick.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct BrickAddress {
    pub(crate) url: Endpoint,
    pub(crate) id: BrickId,
}

/// A brick that is no longer needed, but may still have generations `before` this one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct FormerBrick {
    brick: BrickAddress,
    before: Generation,
}

/// All that is needed to find a checkpoint and to use it, so it must be kept secret. It is small,
/// and changes only when the checkpoint's bricks do.
///
/// Its serialised form is a stored format.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    id: CheckpointId,
    /// The secret from which each brick's key is derived, and with which records are signed.
    #[serde(with = "serde_bytes")]
    secret: [u8; 32],
    /// Identifies the lineage that the checkpoint is of.
    lineage: u32,
    bricks: Vec<BrickAddress>,
    /// The bricks that the checkpoint and its clones should be on.
    wanted: Vec<Endpoint>,
    former: Vec<FormerBrick>,
    /// A generation that has been complete, so that no earlier one may be used.
    oldest: Generation,
    /// The unfinished generations that the last repair saw. The bricks whose answers showed them
    /// to be unfinished may have left since.
    abandoned: Vec<Generation>,
    /// The name of the host to which `unix:` and loopback addresses refer.
    host: String,
}

fn this_host() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into()
}

/// Calls `visit` for all `items` at once, so that a silent brick delays no other.
fn in_parallel<T: Sync, R: Send>(items: &[T], visit: impl Fn(&T) -> R + Sync) -> Vec<R> {
    if let [only] = items {
        return vec![visit(only)];
    }
    thread::scope(|scope| {
        let threads = Vec::from_iter(items.iter().map(|item| scope.spawn(|| visit(item))));
        threads.into_iter().map(|thread| thread.join().expect("it does not panic")).collect()
    })
}

impl Checkpoint {
    /// Returns a new checkpoint of `lease`, which no brick has yet.
    pub fn new(lease: &crate::Lease) -> Self {
        Self {
            id: LeaseId(random()),
            secret: random(),
            lineage: lease.lineage_id(),
            bricks: Vec::new(),
            wanted: Vec::new(),
            former: Vec::new(),
            oldest: Generation::default(),
            abandoned: Vec::new(),
            host: this_host(),
        }
    }

    /// Like [`Self::new`], with an `id` that bricks have been [told to expect](crate::Brick::grant_checkpoints).
    pub fn with_id(lease: &crate::Lease, id: CheckpointId) -> Self {
        Self { id, ..Self::new(lease) }
    }

    /// Returns the id under which bricks list the checkpoint.
    pub fn id(&self) -> CheckpointId {
        self.id
    }

    /// Returns the [lineage](crate::Lease::lineage_id) that the checkpoint is of.
    pub fn lineage_id(&self) -> u32 {
        self.lineage
    }

    /// Returns the URLs of the bricks that have the checkpoint.
    pub fn bricks(&self) -> impl Iterator<Item = &Endpoint> {
        self.bricks.iter().map(|brick| &brick.url)
    }

    /// Returns the URLs of the bricks that the checkpoint should be on, including any spares.
    pub fn wanted(&self) -> &[Endpoint] {
        &self.wanted
    }

    /// Returns whether the lists of a checkpoint that came from elsewhere are within their limits.
    pub fn is_valid(&self) -> bool {
        self.bricks.len() <= 2 * MAX_BRICKS
            && self.wanted.len() <= MAX_BRICKS
            && self.former.len() <= MAX_FORMER_BRICKS
    }

    fn signing_key(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, &self.secret)
    }

    /// Returns the checkpoint's key on `brick`, from which that of no other brick follows.
    fn key_for(&self, brick: BrickId) -> Key {
        let tag = hmac::sign(&self.signing_key(), &brick.0.to_le_bytes());
        Key(*tag.as_ref().first_chunk().expect("a tag has 32 bytes"))
    }

    /// Sets the bricks that the checkpoint should be on, as this host reaches them.
    fn set_wanted(&mut self, wanted: Vec<Endpoint>) {
        // `host` is updated only with the list, so that a migration alone does not change the file.
        if wanted != self.wanted {
            (self.wanted, self.host) = (wanted, this_host());
        }
    }

    /// Returns the `error` of connecting to `url`. A refused connection shows a brick to be gone,
    /// except at another host's `unix:` or loopback address, where it counts as silence instead.
    fn qualify(&self, url: &Endpoint, error: Error) -> Error {
        if error.is_gone() && url.is_host_local() && self.host != this_host() {
            return Error::Unavailable(format!(
                "{url} can be reached only on the host {}",
                self.host
            ));
        }
        error
    }

    /// Returns whether any brick says that the checkpoint has been deleted, and not just moved.
    pub fn is_deleted(&self, settings: &LeaseSettings) -> bool {
        let says_so = |brick: &BrickAddress| {
            let reply = Session::open(self, brick, settings)
                .and_then(|session| session.request(&CheckpointRequest::Hold));
            matches!(reply, Ok(CheckpointReply::Held(holding)) if holding.is_deleted)
        };
        in_parallel(&self.bricks, says_so).contains(&true)
    }

    /// Adds `bricks`, which are about to be given a generation.
    fn add_bricks(&mut self, bricks: &[BrickAddress]) {
        self.former.retain(|former| !bricks.contains(&former.brick));
        let new = Vec::from_iter(bricks.iter().filter(|new| !self.bricks.contains(new)).cloned());
        self.bricks.extend(new);
    }

    /// Records that `generation` is complete on `bricks`, so that no other brick is needed. The
    /// others may have generations up to the `newest`.
    fn keep_only(&mut self, bricks: &[BrickAddress], generation: Generation, newest: Generation) {
        let count = self.former.len();
        let unneeded = self.bricks.extract_if(.., |brick| !bricks.contains(brick));
        self.former.extend(unneeded.map(|brick| FormerBrick { brick, before: newest.next() }));
        if self.former.len() > count {
            self.oldest = generation;
            self.former.drain(..self.former.len().saturating_sub(MAX_FORMER_BRICKS));
        }
    }

    /// Returns whether bricks that are no longer needed may still have a part of the checkpoint.
    pub fn has_former_bricks(&self) -> bool {
        !self.former.is_empty()
    }

    /// Frees what the checkpoint has on the bricks that it no longer needs, as far as they answer.
    /// Returns a function that removes those that have answered from this or a later version of it.
    pub fn free_former_bricks(&self, settings: &LeaseSettings) -> impl FnOnce(&mut Self) + use<> {
        let results = in_parallel(&self.former, |FormerBrick { brick, before }| {
            let prune = CheckpointRequest::Prune { before: *before };
            Session::open(self, brick, &settings.with_short_timeout())?.command(&prune)
        });
        let freed = self.former.iter().zip(results);
        let freed = freed.filter(|(_, result)| result.as_ref().err().is_none_or(Error::is_gone));
        let freed = Vec::from_iter(freed.map(|(former, _)| former.clone()));
        move |checkpoint| checkpoint.former.retain(|former| !freed.contains(former))
    }

    /// Frees the checkpoint on all of its bricks. The leases that were forked from it keep their
    /// pages. Fails if a brick that has it is silent, and can then be called again.
    pub fn delete(&self, settings: &LeaseSettings) -> Result<()> {
        // A copy of this value may be older than the checkpoint's last move.
        let mut bricks = self.bricks.clone();
        if let Ok(held) = HeldCheckpoint::open(self, settings) {
            bricks.extend(held.holders().filter(|brick| !self.bricks.contains(brick)).cloned());
        }
        drop(self.free_former_bricks(settings));
        let delete = |brick: &BrickAddress| {
            Session::open(self, brick, settings)?.command(&CheckpointRequest::Delete)
        };
        let errors = in_parallel(&bricks, delete).into_iter().filter_map(Result::err);
        errors.into_iter().find(|error| !error.is_gone()).map_or(Ok(()), Err)
    }
}
