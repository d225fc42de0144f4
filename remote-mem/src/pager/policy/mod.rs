//! Which page or extent leaves the cache next.

mod adaptive;
mod fifo;
mod queues;
mod random;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

pub(super) use queues::Queues;

use crate::Page;

/// A replacement policy.
///
/// The cache is an array of slots, each of which holds a page or a whole extent. A policy is given
/// each slot whose contents become resident, and has it until it is removed or chosen as the victim.
/// It never hears of hits, because a pager does not see them. But an extent that it gives up is kept
/// for a little longer, and comes back as a quick refault if it is touched meanwhile.
///
/// Calls are made under the lock that faults need, so they should take constant time, and only
/// [`Self::resize`] should allocate.
///
/// Pass one to [`crate::Pager::set_replacement`], or to have it in the VMM, name it in [`Policy`].
///
/// ```
/// /// Evicts the page that came in last, which suits a loop that is larger than the cache.
/// #[derive(Default)]
/// struct Newest(Vec<u32>);
///
/// impl remote_mem::Replacement for Newest {
///     fn resize(&mut self, slots: usize) {
///         self.0.reserve(slots);
///     }
///     fn admit(&mut self, slot: u32, _: remote_mem::Admission) {
///         self.0.push(slot);
///     }
///     fn remove(&mut self, slot: u32) {
///         self.0.retain(|other| *other != slot);
///     }
///     fn victim(&mut self) -> Option<u32> {
///         self.0.pop()
///     }
/// }
/// ```
pub trait Replacement: Send {
    /// The cache now has so many slots. Each slot's number is below the most that it has ever had.
    fn resize(&mut self, slots: usize);

    /// The page in `slot` has become resident.
    fn admit(&mut self, slot: u32, admission: Admission);

    /// The page in `slot` has been discarded, or has been taken from the policy for another reason.
    fn remove(&mut self, slot: u32);

    /// Gives up the slot whose page is to leave next. `None` only if it has none.
    fn victim(&mut self) -> Option<u32>;
}

/// What is known of a page that enters the cache.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Admission {
    /// Its number, or that of the first page of an extent.
    pub page: Page,
    /// The pages that the slot holds: 1, or 512 for an extent.
    pub pages: usize,
    /// Whether a thread was waiting for it, as opposed to read-ahead.
    pub wanted: bool,
    /// If it was evicted before, the pages evicted since then: its refault distance.
    pub distance: Option<usize>,
    /// Whether it is an extent that was last evicted without any of it having to be written.
    pub was_read_only: bool,
}

impl Admission {
    pub(super) fn unasked(page: Page, pages: usize) -> Self {
        Self { page, pages, wanted: false, distance: None, was_read_only: false }
    }
}

/// The built-in policies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Policy {
    /// Protects pages that come back soon after their eviction, so that a scan cannot flush them.
    #[default]
    Adaptive,
    /// Evicts the page that came in first.
    Fifo,
    /// Evicts any page.
    Random,
}

impl Policy {
    pub(super) fn replacement(self) -> Box<dyn Replacement> {
        match self {
            Self::Adaptive => Box::<adaptive::Adaptive>::default(),
            Self::Fifo => Box::<fifo::Fifo>::default(),
            Self::Random => Box::<random::Random>::default(),
        }
    }
}
