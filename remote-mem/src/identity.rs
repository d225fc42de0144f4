//! The ids of bricks, leases, segments and generations, the keys of leases, and the epochs and terms
//! of their owners.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Returns a value filled from the kernel's random number generator.
pub(crate) fn random<T: FromBytes + IntoBytes>() -> T {
    let mut value = T::new_zeroed();
    getrandom::fill(value.as_mut_bytes()).expect("the kernel has a random source");
    value
}

/// The fencing token of the one process that owns a lease.
///
/// Every read and write carries an epoch, and a brick serves only the lease's current one. To take
/// a lease over, a process sends a *bid*: a new epoch with a higher counter. The brick accepts the
/// first such bid, which fences the former owner off.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, FromBytes, IntoBytes, Immutable,
)]
#[repr(C)]
pub struct Epoch {
    /// Increases with every change of owner.
    pub(crate) counter: u64,
    /// Distinguishes competing bids with the same counter. It is never 0, which marks a lease that
    /// has ended.
    pub(crate) nonce: u64,
}

impl Epoch {
    /// Returns an epoch for a new lease.
    pub fn first() -> Self {
        Self { counter: 0, nonce: 0 }.successor()
    }

    /// Returns a bid for the next epoch. Each call returns a different one.
    #[must_use]
    pub fn successor(self) -> Self {
        Self { counter: self.counter.saturating_add(1), nonce: random::<u64>() | 1 }
    }

    /// Returns an epoch that outbids every [`Self::successor`] of this one.
    #[must_use]
    pub fn takeover(self) -> Self {
        self.successor().successor()
    }

    /// Returns the epoch that is current after a brick at this epoch has received `bid`.
    #[must_use]
    pub fn after_bid(self, bid: Self) -> Self {
        if bid.counter > self.counter { bid } else { self }
    }

    /// Returns the counter, which starts at 1 and increases with every change of owner.
    pub fn counter(self) -> u64 {
        self.counter
    }
}

/// The id of a lease, which is the same on all of its bricks. It is not secret, and is written as
/// 16 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LeaseId(pub(crate) u64);

impl fmt::Display for LeaseId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

impl FromStr for LeaseId {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        u64::from_str_radix(text, 16).map(Self)
    }
}

/// The id of a checkpoint. It has the form of a lease's, and a brick frees either by its id.
pub type CheckpointId = LeaseId;

/// The id of a shared segment. It has the form of a lease's too.
pub type SharedId = LeaseId;

/// Identifies a VM across take-overs, each of which gives it a new lease. A clone starts a lineage
/// of its own.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Lineage {
    /// Whoever knows this secret can end the lineage's leases, but cannot read them.
    pub(crate) token: Key,
    /// Advances with each take-over, by a bid, as a lease's epoch does with each migration.
    pub(crate) term: Epoch,
}

impl Lineage {
    pub(crate) fn new() -> Self {
        Self { token: Key(random()), term: Epoch::first() }
    }

    /// Returns whether `other` is of the same lineage, and its term could not outbid this one.
    pub(crate) fn supersedes(&self, other: &Self) -> bool {
        self.token.matches(&other.token) && self.term.after_bid(other.term) != other.term
    }
}

/// One of the states that a checkpoint has had. Later ones compare as greater.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub(crate) struct Generation {
    /// The counter of the [`Lineage::term`] in which the generation was made.
    pub(crate) term: u64,
    /// Counts the attempts within a term, whichever checkpoint they were for.
    pub(crate) sequence: u64,
}

impl Generation {
    pub(crate) fn next(self) -> Self {
        Self { sequence: self.sequence.saturating_add(1), ..self }
    }
}

/// The random id of a brick. A brick that restarts without a handover gets a new one, from which
/// clients learn that their memory is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct BrickId(pub(crate) u64);

/// The id of a segment on one brick. A brick counts them from 1, and never reuses one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct SegmentId(pub(crate) u32);

/// The secret that gives access to one lease on one brick, or to a shared segment.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Key(pub(crate) [u8; 16]);

impl Key {
    /// Compares two keys in constant time.
    pub(crate) fn matches(&self, other: &Self) -> bool {
        constant_time_eq::constant_time_eq_16(&self.0, &other.0)
    }

    /// Returns the key that only reads the shared segment which this key writes. It does not reveal this
    /// key, and is part of the format of a segment's file.
    pub(crate) fn for_reading(&self) -> Self {
        let key = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, &self.0);
        Self(*ring::hmac::sign(&key, b"read").as_ref().first_chunk().expect("it has 32 bytes"))
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.matches(other)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Key(..)")
    }
}
