//! The ledger's replicas of shared segments, and the capacity that they take.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Ledger;
use crate::brick::admin::MAX_NAME_LEN;
use crate::brick::shared::{Replica, ReplicaMonitor};
use crate::identity::Key;
use crate::protocol::shared::Membership;
use crate::shared::check_size;
use crate::{BrickError, SEGMENT_SIZE, SharedId, SharedSegment};

impl Ledger {
    /// Returns whether a rack's controller decides what the brick holds.
    pub(in crate::brick) fn needs_grants(&self) -> bool {
        self.accounts.lock().grants.is_some()
    }

    /// Returns the replicas that exist at this moment.
    pub(in crate::brick) fn shared(&self) -> Vec<Arc<Replica>> {
        self.accounts.lock().shared.values().cloned().collect()
    }

    pub(in crate::brick) fn find_shared(&self, id: SharedId) -> Result<Arc<Replica>, BrickError> {
        let _change = self.begin_change()?;
        self.accounts.lock().shared.get(&id).cloned().ok_or(BrickError::UnknownShared)
    }

    /// Creates a replica, unless there is one. Only a segment's first replica has a `membership`.
    pub(in crate::brick) fn create_shared(
        self: &Arc<Self>,
        id: SharedId,
        name: &str,
        key: Key,
        size: usize,
        membership: Option<Membership>,
    ) -> Result<(), BrickError> {
        let is_first = |membership: &Membership| {
            membership.is_valid() && membership.position(self.id) == Some(0)
        };
        if check_size(size).is_err()
            || name.len() > MAX_NAME_LEN
            || !membership.iter().all(is_first)
        {
            return Err(BrickError::Invalid);
        }
        if self.memory_file.is_some() {
            let cause = "it lends a --memory-file, which cannot hold shared segments";
            return Err(BrickError::Other(cause.into()));
        }
        let _change = self.begin_change()?;
        let mut accounts = self.accounts.lock();
        if accounts.shared.contains_key(&id) {
            return Ok(());
        }
        // A late request must not bring the segment back as zeros.
        let membership = membership.filter(|_| !accounts.has_ended(id, &key));
        if self.is_stopping.load(Ordering::SeqCst) {
            return Err(BrickError::Stopping);
        }
        if accounts.free_segments() < size.div_ceil(SEGMENT_SIZE) {
            return Err(BrickError::Full);
        }
        let replica = Replica::new(self.id, id, name.into(), key, size, membership);
        let replica = Arc::new(replica.map_err(BrickError::mapping)?);
        let monitor = ReplicaMonitor::new(self, replica.clone());
        monitor
            .start(Arc::downgrade(self))
            .map_err(|error| BrickError::Other(error.to_string()))?;
        accounts.unlent_segments -= replica.segments();
        accounts.shared.insert(id, replica);
        log::info!("{name:?} has a replica here now, shared segment {id}");
        Ok(())
    }

    /// Frees `replica`, unless the brick is restarting.
    pub(in crate::brick) fn delete_shared(&self, replica: &Arc<Replica>) -> Result<(), BrickError> {
        drop(self.begin_change()?);
        self.free_shared(replica, "deleted");
        Ok(())
    }

    /// Ends and frees `replica`, and logs the `reason`. Does nothing if it has been freed or handed over.
    pub(in crate::brick) fn free_shared(&self, replica: &Arc<Replica>, reason: &str) {
        let Ok(_change) = self.begin_change() else { return };
        let mut accounts = self.accounts.lock();
        if accounts.shared.get(&replica.id).is_some_and(|current| Arc::ptr_eq(current, replica)) {
            accounts.shared.remove(&replica.id);
            accounts.unlent_segments += replica.segments();
            accounts.record_ended(replica.id, replica.key);
            log::info!("shared segment {} {reason}", replica.id);
        }
        drop(accounts);
        replica.end();
    }

    /// Makes the brick hold a replica of each of `segments`, by their names, and of no other.
    pub(in crate::brick) fn set_shared(
        self: &Arc<Self>,
        segments: &BTreeMap<String, SharedSegment>,
    ) {
        let by_id = BTreeMap::from_iter(
            segments.iter().map(|(name, segment)| (segment.id, (name, segment))),
        );
        for replica in self.shared().iter().filter(|replica| !by_id.contains_key(&replica.id)) {
            self.free_shared(replica, "revoked");
        }
        for (name, SharedSegment { id, key, size, membership, .. }) in by_id.into_values() {
            let is_first = membership.term == 1 && membership.position(self.id) == Some(0);
            let result = self
                .create_shared(*id, name, *key, *size, is_first.then(|| membership.clone()))
                .and_then(|()| self.find_shared(*id)?.configure(membership));
            if let Err(cause) = result {
                log::warn!("cannot hold shared segment {name:?}: {cause}");
            }
        }
    }
}
