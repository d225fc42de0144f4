//! Allocates segments on bricks for a table, and returns them.
//!
//! Any reply may be lost, so every request is idempotent: a client asks for a total number of
//! segments, and the brick replies with all that the lease has.

use std::collections::BTreeSet;

use net::Endpoint;

use super::placement::{FreeSpace, count_placed, place_replicas};
use super::settings::LeaseSettings;
use super::table::{BrickEntry, MAX_BRICKS, Replica, SegmentTable, validate_replication};
use crate::identity::{BrickId, Key, SegmentId, random};
use crate::protocol::{AdminReply, AdminRequest, LendRequest};
use crate::{Error, LeaseId, Result, SEGMENT_SIZE};

/// The most segments that one request returns, so that it does not delay a heartbeat for long.
const MAX_RETURN_BATCH: usize = 4;

/// Returns the free space of each of `urls`. Fails unless all reply, and are different bricks.
pub(super) fn query_all_bricks(
    urls: &[Endpoint],
    settings: &LeaseSettings,
) -> Result<Vec<FreeSpace>> {
    if urls.iter().any(|url| matches!(url, Endpoint::Rdma(_))) {
        // A host that cannot use RDMA should fail before anything is reserved.
        settings.rdma.resolve(None)?;
    }
    let mut free_space = Vec::<FreeSpace>::new();
    for url in urls {
        let status = settings.client(url).status_for(&settings.name)?;
        if let Some(earlier) = free_space.iter().position(|free| free.brick == status.id) {
            return Err(Error::SameBrick(urls[earlier].clone(), url.clone()));
        }
        free_space.push(FreeSpace { brick: status.id, segments: status.free_segments });
    }
    Ok(free_space)
}

impl SegmentTable {
    /// Creates a lease for `max_size` bytes on the bricks at `urls`, and reserves the segments of
    /// its first `size` bytes. If that fails, it releases what it has reserved.
    pub(super) fn reserve(
        urls: &[Endpoint],
        size: usize,
        max_size: usize,
        settings: &LeaseSettings,
    ) -> Result<Self> {
        validate_replication(urls, settings.replicas)?;
        let reserved = size.div_ceil(SEGMENT_SIZE);
        let total = max_size.max(size).div_ceil(SEGMENT_SIZE);
        let mut table = Self::new(LeaseId(random()), urls, settings.replicas, total);
        table.vacant.extend(reserved..total);
        let free_space = query_all_bricks(urls, settings)?;
        let placement = table.place_all(&table.missing_replicas(), urls, &free_space)?;
        for ((url, free), indices) in urls.iter().zip(free_space).zip(placement) {
            table
                .allocate_replicas(url, free.brick, &indices, settings)
                .inspect_err(|_| table.release_best_effort(settings))?;
        }
        for index in 0..reserved {
            table.init_segment(index);
        }
        Ok(table)
    }

    /// Like [`place_replicas`], but fails with [`Error::Full`] unless all `missing` replicas fit.
    /// `urls` name the bricks of `free_space`, for the error's message.
    pub(super) fn place_all(
        &self,
        missing: &[usize],
        urls: &[Endpoint],
        free_space: &[FreeSpace],
    ) -> Result<Vec<Vec<usize>>> {
        let placement = place_replicas(self, missing, free_space);
        if count_placed(&placement) == missing.len() {
            return Ok(placement);
        }
        let mib = |segments: usize| segments.saturating_mul(SEGMENT_SIZE >> 20);
        let reachable = urls
            .iter()
            .zip(free_space)
            .map(|(url, free)| format!("{url} has {} MiB free", mib(free.segments)));
        let unreachable = self.wanted.iter().filter(|url| !urls.contains(url));
        let unreachable = unreachable.map(|url| format!("{url} is out of reach"));
        let free = reachable.chain(unreachable).collect::<Vec<_>>().join(", ");
        Err(Error::Full { needed_mib: mib(missing.len()), replicas: self.replicas, free })
    }

    /// Allocates an incomplete replica on `brick` for each of the segments at `indices`.
    ///
    /// The brick is added to the table if it is new, and stays there even after an error.
    pub(super) fn allocate_replicas(
        &mut self,
        url: &Endpoint,
        brick: BrickId,
        indices: &[usize],
        settings: &LeaseSettings,
    ) -> Result<()> {
        if indices.is_empty() {
            return Ok(());
        }
        if self.brick(brick).is_none() {
            if self.bricks.len() >= MAX_BRICKS {
                return Err(Error::Invalid("it takes at most 256 bricks"));
            }
            // The entry comes before the request, because the brick may lend even if its reply is
            // lost.
            self.bricks.push(BrickEntry {
                url: url.clone(),
                id: brick,
                key: Key(random()),
                dropped: false,
                stopping: false,
                returning: BTreeSet::new(),
            });
        }
        // Segments that are queued for return must go first, or they would be taken for new ones.
        while !self.return_segments(brick, settings)?.is_empty() {}
        let mut unused = self.request_unused_segments(brick, indices.len(), settings)?.into_iter();
        for (index, segment) in indices.iter().zip(&mut unused) {
            self.segments[*index].push(Replica { brick, segment, is_complete: false });
        }
        // Any that are left over are from an earlier request, whose reply was lost.
        self.brick_mut(brick).expect("the brick is in the table").returning.extend(unused);
        Ok(())
    }

    /// Grows the lease on `brick` until `at_least` of its segments there hold no replica, and
    /// returns all such segments. The brick must be in the table.
    pub(super) fn request_unused_segments(
        &self,
        brick: BrickId,
        at_least: usize,
        settings: &LeaseSettings,
    ) -> Result<Vec<SegmentId>> {
        let entry = self.brick(brick).expect("the brick is in the table");
        let in_use: BTreeSet<_> = self.replicas_on(brick).map(|replica| replica.segment).collect();
        let client = settings.client(&entry.url);
        let total = in_use.len() + at_least;
        let request = AdminRequest::Lend(LendRequest {
            brick,
            lease: self.id,
            key: entry.key,
            epoch: self.epoch,
            name: settings.name.clone(),
            in_use: in_use.len(),
            total,
            lineage: Some(self.lineage),
        });
        let mut previous_count = 0;
        loop {
            let (AdminReply::Lent(lent), _) = client.request(&request)? else {
                return Err(client.unexpected_reply());
            };
            let lent = BTreeSet::from_iter(lent);
            // The brick may lend in several steps, but each must keep all segments and add one.
            if !lent.is_superset(&in_use) || lent.len() <= previous_count {
                return Err(client.unexpected_reply());
            }
            if lent.len() >= total {
                return Ok(lent.difference(&in_use).copied().collect());
            }
            previous_count = lent.len();
        }
    }

    /// Frees a batch of the segments that are queued for return to `brick`, and removes them from
    /// the queue. The result lists them, and is empty only if the queue was.
    pub(super) fn return_segments(
        &mut self,
        brick: BrickId,
        settings: &LeaseSettings,
    ) -> Result<Vec<SegmentId>> {
        let (lease, epoch) = (self.id, self.epoch);
        let Some(entry) = self.brick_mut(brick).filter(|entry| !entry.returning.is_empty()) else {
            return Ok(Vec::new());
        };
        let segments: Vec<_> = entry.returning.iter().copied().take(MAX_RETURN_BATCH).collect();
        let request =
            AdminRequest::Return { lease, key: entry.key, epoch, segments: segments.clone() };
        settings.client(&entry.url).request(&request)?;
        entry.returning.retain(|segment| !segments.contains(segment));
        Ok(segments)
    }

    /// Ends the lease on one `brick`. A dropped brick is probably dead, and gets a short timeout.
    pub(super) fn release_on(&self, brick: &BrickEntry, settings: &LeaseSettings) -> Result<()> {
        let mut client = settings.client(&brick.url);
        if brick.dropped {
            client.timeout = settings.failover_timeout();
        }
        let request = AdminRequest::Release { lease: self.id, key: brick.key, epoch: self.epoch };
        client.request(&request).map(drop)
    }

    /// Ends the lease on all bricks, in parallel so that a silent one delays no other. Returns the
    /// first error of a brick that has not been dropped.
    pub(super) fn release(&self, settings: &LeaseSettings) -> Result<()> {
        std::thread::scope(|scope| {
            let release = |brick: &BrickEntry| {
                let result = self.release_on(brick, settings);
                if brick.dropped { Ok(()) } else { result }
            };
            let threads =
                Vec::from_iter(self.bricks.iter().map(|brick| scope.spawn(move || release(brick))));
            threads.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
        })
    }

    /// Ends the lease on all bricks, and ignores errors. It cleans up a lease that could not be put
    /// to use. A brick that misses the request lists the lease as an orphan.
    pub fn release_best_effort(&self, settings: &LeaseSettings) {
        let _ = self.release(settings);
    }
}
