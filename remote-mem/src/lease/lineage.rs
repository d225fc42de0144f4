//! What checkpoints need of a lease: its lineage, the replicas to seal, and a new lease on given
//! bricks.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use net::Endpoint;
use ring::digest::{SHA256, digest};

use super::Lease;
use super::settings::LeaseSettings;
use super::state::TableAccess;
use super::table::{SegmentTable, validate_replication};
use crate::checkpoint::{BrickAddress, Part};
use crate::identity::{Lineage, random};
use crate::protocol::AdminRequest;
use crate::protocol::checkpoint::OwnedSegments;
use crate::{Error, LeaseId, Result};

/// The pause between two looks at a connection that is being replaced.
const RECONNECT_POLL_INTERVAL: Duration = Duration::from_micros(200);

impl SegmentTable {
    /// Creates a lease of `max_segments`, with a replica wherever one of `parts` says. The other
    /// segments are vacant. If that fails, it releases what it has reserved.
    pub(crate) fn reserve_at(
        parts: &[Part],
        max_segments: usize,
        wanted: &[Endpoint],
        replicas: usize,
        lineage: Lineage,
        settings: &LeaseSettings,
    ) -> Result<Self> {
        validate_replication(wanted, replicas)?;
        let reserved = BTreeSet::from_iter(parts.iter().flat_map(|part| &part.segments).copied());
        if reserved.last().is_none_or(|last| *last >= max_segments) {
            return Err(Error::Invalid("a segment beyond the end"));
        }
        let mut table = Self::new(LeaseId(random()), wanted, replicas, max_segments);
        table.lineage = lineage;
        table.marks_rdma_writes = true;
        table.vacant.extend((0..max_segments).filter(|index| !reserved.contains(index)));
        for Part { brick, segments } in parts {
            table
                .allocate_replicas(&brick.url, brick.id, segments, settings)
                .inspect_err(|_| table.release_best_effort(settings))?;
        }
        for index in reserved {
            table.init_segment(index);
        }
        Ok(table)
    }

    /// Returns each brick that has complete replicas of any of `segments`, with those replicas.
    pub(crate) fn complete_replicas(
        &self,
        segments: &BTreeSet<usize>,
    ) -> Vec<(BrickAddress, OwnedSegments)> {
        let by_brick = self.bricks.iter().map(|entry| {
            let on_brick = |index: &usize| {
                let mut replicas = self.segments[*index].iter();
                let replica =
                    replicas.find(|replica| replica.brick == entry.id && replica.is_complete)?;
                Some((*index, replica.segment))
            };
            let segments = segments.iter().filter_map(on_brick).collect();
            let owned =
                OwnedSegments { lease: self.id, key: entry.key, epoch: self.epoch, segments };
            (BrickAddress { url: entry.url.clone(), id: entry.id }, owned)
        });
        by_brick.filter(|(_, owned)| !owned.segments.is_empty()).collect()
    }
}

impl Lease {
    /// Returns a number that identifies the lease's *lineage*: itself, and the leases that take its
    /// place after a take-over. The number is not secret.
    pub fn lineage_id(&self) -> u32 {
        let hash = digest(&SHA256, &self.lineage().token.0);
        u32::from_le_bytes(*hash.as_ref().first_chunk().expect("a hash has 32 bytes"))
    }

    pub(crate) fn lineage(&self) -> Lineage {
        self.table().lineage
    }

    /// Sets the function that is called, once, when a brick says that another process has taken the
    /// lineage over. The lease is lost then. The function must not block.
    pub fn on_takeover(&self, notify: impl Fn() + Send + Sync + 'static) {
        let notify = self.state.on_takeover.get_or_init(|| Box::new(notify));
        if self.is_taken_over() {
            notify();
        }
    }

    /// Returns whether a brick has said that another process has taken the lineage over.
    pub fn is_taken_over(&self) -> bool {
        self.state.is_taken_over.load(Ordering::SeqCst)
    }

    /// Ends the leases that the brick at `url` has of the lineage's earlier owners. Returns false if
    /// the brick is silent.
    pub fn fence_earlier_owners(&self, url: &Endpoint) -> bool {
        let client = self.settings().with_short_timeout().client(url);
        match client.request(&AdminRequest::Fence(self.lineage())) {
            Ok(_) | Err(Error::Refused { .. }) => true,
            Err(error) => error.is_gone(),
        }
    }

    /// Returns whether every brick that has a replica answers, and knows of no take-over.
    pub fn is_confirmed_owner(&self) -> bool {
        let (settings, fence) =
            (self.settings().with_short_timeout(), AdminRequest::Fence(self.lineage()));
        let replicas = self.complete_replicas(&self.reserved_segments());
        replicas.iter().all(|(brick, _)| settings.client(&brick.url).request(&fence).is_ok())
    }

    pub(crate) fn replicas(&self) -> usize {
        self.table().replicas
    }

    /// Returns the bricks that the segments should be on.
    pub fn wanted_bricks(&self) -> Vec<Endpoint> {
        self.table().wanted.clone()
    }

    /// Keeps `bricks` in the [placement](Self::placement) even when they have been drained, because
    /// checkpoints have yet to leave them.
    pub fn retain_bricks(&self, bricks: Vec<Endpoint>) {
        *self.state.retained.lock() = bricks;
        self.state.wake_repair();
    }

    /// Returns the indices of the segments that are not vacant.
    pub(crate) fn reserved_segments(&self) -> BTreeSet<usize> {
        self.table().reserved().map(|(index, _)| index).collect()
    }

    /// Like [`SegmentTable::complete_replicas`], for the current table and epoch. Bricks that have
    /// been drained are left out.
    pub(crate) fn complete_replicas(
        &self,
        segments: &BTreeSet<usize>,
    ) -> Vec<(BrickAddress, OwnedSegments)> {
        let table = self.export_table();
        let mut replicas = table.complete_replicas(segments);
        replicas.retain(|(brick, _)| !table.is_drained(brick.id));
        replicas
    }

    /// Makes every later RDMA write known to its brick. No write may be in flight.
    pub(crate) fn start_marking_rdma_writes(&self) -> Result<()> {
        let access = self.state.table_access.lock();
        if *access != TableAccess::ReadWrite {
            return Err(Error::Unavailable("the memory is being handed over".into()));
        }
        if !self.table().marks_rdma_writes {
            self.state
                .set_table(SegmentTable { marks_rdma_writes: true, ..self.state.clone_table() });
        }
        Ok(())
    }

    /// Replaces the links that read a brick's memory themselves, which no longer works once the brick
    /// has sealed. Each would be replaced when it fails, but then a transfer would fail with it.
    pub(crate) fn stop_reading_shared_memory(&self) {
        let deadline = Instant::now() + self.settings().failover_timeout();
        let view = self.state.view();
        for (_, connection) in view.live_bricks() {
            if connection.replace_shared_links() {
                while !connection.is_up() && Instant::now() < deadline {
                    thread::sleep(RECONNECT_POLL_INTERVAL);
                }
            }
        }
    }
}
