//! Durable key-value storage for the controller's records, with leader election.

mod embedded;
mod etcd;
mod url;

use std::collections::BTreeMap;

use crate::Result;
pub use url::StoreUrl;

/// Keys with their new values. A value of `None` deletes the key.
pub(crate) type Changes = Vec<(String, Option<String>)>;

/// The maximum number of changes in one commit. etcd accepts 128 operations in a transaction.
const MAX_CHANGES: usize = 64;
/// The maximum size of the values in one commit. etcd accepts requests of 1.5 MiB.
const MAX_COMMIT_BYTES: usize = 1 << 20;

/// Splits `changes` into parts that each fit in one commit, in their order.
pub(crate) fn split_into_commits(
    changes: &Changes,
) -> impl Iterator<Item = &[(String, Option<String>)]> {
    let mut rest = &changes[..];
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fitting = rest.iter().take(MAX_CHANGES).take_while(|(_, value)| {
            bytes += value.as_ref().map_or(0, String::len);
            bytes <= MAX_COMMIT_BYTES
        });
        rest.split_off(..fitting.count().max(1))
    })
}

/// The result of a campaign for the leadership.
pub(crate) enum Election {
    /// This controller is now the leader. The map has all records in the store.
    Won(BTreeMap<String, String>),
    /// The controller at this URL is the leader.
    Lost(String),
}

/// A storage backend, to which only the elected leader can write.
pub(crate) trait Store: Send + Sync {
    /// Tries to make the controller at `url` the leader, after resigning any leadership that it
    /// has.
    fn campaign(&self, url: &str) -> Result<Election>;

    /// Extends the leadership, or fails if it has been lost. Frequent calls are cheap.
    fn renew(&self) -> Result<()> {
        Ok(())
    }

    /// Gives up the leadership, so that another controller can take over at once.
    fn resign(&self) {}

    /// Applies `changes` atomically and durably, provided that this controller is still the leader.
    /// After an error, only the next campaign can tell whether they were applied.
    fn commit(&self, changes: &[(String, Option<String>)]) -> Result<()>;
}
