//! The terms in which a placement is requested and refused: strategy, distance and resources.

use serde::Deserialize;

use crate::Name;

/// The policy for choosing among bricks that have room and are equally near.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Strategy {
    /// Prefer the emptiest brick, which leaves every VM the most room.
    #[default]
    Spread,
    /// Prefer the fullest brick, which leaves the most bricks idle.
    Pack,
}

impl Strategy {
    /// Takes bricks in `ascending` order of free resources, and yields the preferred ones first.
    pub(super) fn order<T>(
        self,
        mut ascending: impl DoubleEndedIterator<Item = T>,
    ) -> impl Iterator<Item = T> {
        std::iter::from_fn(move || match self {
            Self::Pack => ascending.next(),
            Self::Spread => ascending.next_back(),
        })
    }
}

/// A brick's rack and tray as numbers. Trays are numbered across all racks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Position {
    pub(super) rack: usize,
    pub(crate) tray: usize,
}

impl Position {
    /// Returns 0 within a tray, 1 within a rack, and 2 between racks.
    pub(super) fn distance(self, other: Self) -> usize {
        usize::from(self.tray != other.tray) + usize::from(self.rack != other.rack)
    }
}

/// The resources that a VM needs of a compute brick, or that a compute brick has free.
#[derive(Clone, Debug, Default)]
pub(crate) struct HostResources {
    pub(crate) vcpus: usize,
    pub(crate) cache_mib: usize,
    pub(crate) bridges: Vec<Name>,
}

/// The reason why a VM cannot be placed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Shortage {
    #[error("there is no compute brick to take it")]
    Hosts,
    #[error("out of vCPUs: it needs {needed}, and no compute brick has more than {max_free} free")]
    Vcpus { needed: usize, max_free: usize },
    #[error(
        "out of host memory: its cache needs {needed_mib} MiB, and no compute brick with enough vCPUs has more than {max_free_mib} free"
    )]
    Cache { needed_mib: usize, max_free_mib: usize },
    #[error("no compute brick that has room is on the bridges {0}")]
    Bridges(String),
    #[error(
        "every compute brick that has room has refused it again and again, as {host} did: {cause}; \
         once that is mended, use `brickvm rack migrate` with `--to`"
    )]
    Refused { host: Name, cause: String },
    #[error(
        "out of pooled memory: it needs {needed_mib} MiB, and the memory bricks have {free_mib} free"
    )]
    Memory { needed_mib: usize, free_mib: usize },
    #[error("out of trays: too few of them have the free memory for its copies to be apart")]
    Trays,
    #[error("a clone needs its checkpoint's bricks, and {0}")]
    Checkpoint(String),
    #[error("the pool's free memory is scattered over too many bricks")]
    Scattered,
}

impl Shortage {
    /// Returns whether another memory brick could help, rather than another compute brick.
    pub(crate) fn is_memory(&self) -> bool {
        matches!(self, Self::Memory { .. } | Self::Trays | Self::Scattered)
    }
}
