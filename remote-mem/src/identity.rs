//! The names and secrets of bricks, leases and owners.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) fn random<T: FromBytes + IntoBytes>() -> T {
    let mut value = T::new_zeroed();
    getrandom::fill(value.as_mut_bytes()).expect("the kernel has a random source");
    value
}

/// Names the one process that may use a lease. Every request to a brick carries it.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, FromBytes, IntoBytes, Immutable,
)]
#[repr(C)]
pub struct Epoch {
    /// Grows with every hand-over.
    pub(crate) counter: u64,
    /// Tells rivals for one counter apart. Never 0, which marks a lease that has ended.
    pub(crate) nonce: u64,
}

impl Epoch {
    /// The epoch of a new lease.
    pub fn first() -> Self {
        Self { counter: 0, nonce: 0 }.successor()
    }

    /// A new bid for the next epoch. Of several bids, a brick accepts the first.
    #[must_use]
    pub fn successor(self) -> Self {
        Self { counter: self.counter.saturating_add(1), nonce: random::<u64>() | 1 }
    }

    /// An epoch that beats every bid for the next one.
    #[must_use]
    pub fn takeover(self) -> Self {
        self.successor().successor()
    }

    /// The epoch that a brick holds after it has been sent `bid`.
    #[must_use]
    pub fn after_bid(self, bid: Self) -> Self {
        if bid.counter > self.counter { bid } else { self }
    }

    /// How many owners the lease has had.
    pub fn counter(self) -> u64 {
        self.counter
    }
}

/// The public name of one VM's segments, the same on all of its bricks.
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

/// One run of one brick process. A brick that restarts has another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct BrickId(pub(crate) u64);

/// A segment on one brick, never reused there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct SegmentId(pub(crate) u32);

/// The secret that opens one lease on one brick.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Key(pub(crate) [u8; 16]);

impl Key {
    pub(crate) fn matches(&self, other: &Self) -> bool {
        constant_time_eq::constant_time_eq_16(&self.0, &other.0)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Key(..)")
    }
}
