//! Changes to the replicas of a lease that is in use: dropping bricks, and adding replicas.
//!
//! The pager's repair thread drives these steps, because only the pager knows which pages are
//! stored, and can hold writes off while they are copied.

use std::ops::Range;
use std::time::Duration;

use net::Endpoint;

use super::Lease;
use super::allocation::query_all_bricks;
use super::placement::place_replicas;
use super::state::TableAccess;
use super::table::{Replica, SegmentTable, validate_replication};
use crate::identity::BrickId;
use crate::page::{self, SEGMENT_PAGES};
use crate::{Error, Page, PageBuf, Result};

/// A replica that gets every write, but may lack the pages that were written before it was added.
pub(crate) struct IncompleteReplica {
    /// The index of the replica's segment in the table.
    index: usize,
    replica: Replica,
}

impl IncompleteReplica {
    /// Returns the region's pages that the replica's segment covers.
    pub(crate) fn pages(&self) -> Range<usize> {
        self.index * SEGMENT_PAGES..(self.index + 1) * SEGMENT_PAGES
    }

    fn matches(&self, replica: &Replica) -> bool {
        replica.brick == self.replica.brick && replica.segment == self.replica.segment
    }
}

impl Lease {
    /// Sets the bricks that the segments should be on. The lease's pager moves the replicas off all
    /// other bricks in the background, while the memory stays in use.
    ///
    /// Fails, and changes nothing, if a newly listed brick is unreachable, if a brick is listed
    /// twice, or if the bricks could not hold all replicas.
    pub fn set_bricks(&self, urls: &[Endpoint]) -> Result<()> {
        self.set_replication(urls, self.replicas())
    }

    /// Like [`Self::set_bricks`], and sets the number of `replicas` too. A replica beyond that number
    /// stays for as long as its brick is listed.
    pub fn set_replication(&self, urls: &[Endpoint], replicas: usize) -> Result<()> {
        let _guard = self.state.table_access.lock();
        let mut table = self.state.clone_table();
        table.replicas = replicas;
        validate_replication(urls, table.replicas)?;
        let previous = std::mem::replace(&mut table.wanted, urls.to_vec());
        // A brick that was listed before may stay on the list although it is down.
        let kept = Vec::from_iter(urls.iter().filter(|url| previous.contains(url)).cloned());
        let replies = self.query_free_space(&kept, |_| false);
        let is_new_or_up =
            |url: &&Endpoint| !kept.contains(url) || replies.iter().any(|(up, _)| up == *url);
        let candidates: Vec<_> = urls.iter().filter(is_new_or_up).cloned().collect();
        let free_space = query_all_bricks(&candidates, self.settings())?;
        for (url, free) in candidates.iter().zip(&free_space) {
            if let Some(known) = table.brick(free.brick).filter(|known| known.url != *url) {
                return Err(Error::SameBrick(known.url.clone(), url.clone()));
            }
        }
        if table.missing_replicas().len() > self.state.clone_table().missing_replicas().len() {
            table.place_all(&table.missing_replicas(), &candidates, &free_space)?;
        }
        self.install_table(table)?;
        self.state.wake_repair();
        Ok(())
    }

    /// Sets which changes to the table are allowed. It waits for any change that is in progress.
    pub(crate) fn set_table_access(&self, access: TableAccess) {
        *self.state.table_access.lock() = access;
        self.state.wake_repair();
    }

    /// Makes the table read-only, for the end of a migration. If the brick that would decide
    /// between bids is down, the first one that is up takes its place.
    pub(crate) fn freeze_table(&self) {
        let mut access = self.state.table_access.lock();
        *access = TableAccess::ReadOnly;
        let view = self.state.view();
        if let Some(first_up @ 1..) =
            view.live_bricks().position(|(_, connection)| connection.is_up())
        {
            let mut table = self.state.clone_table();
            table.bricks.swap(0, first_up);
            self.state.set_table(table);
        }
    }

    /// Wakes the thread that is in [`Self::wait_for_repair_request`].
    pub(crate) fn request_repair(&self) {
        self.state.wake_repair();
    }

    /// Waits until the table may need repair, or until `timeout` has passed.
    pub(crate) fn wait_for_repair_request(&self, timeout: Duration) {
        self.state.wait_for_repair_wakeup(timeout);
    }

    /// Drops the bricks that have failed, are drained or are stopping, as far as other bricks have
    /// copies of their segments. Returns whether a call in the near future may drop more.
    pub(crate) fn prune_bricks(&self) -> bool {
        let access = self.state.table_access.lock();
        let view = self.state.view();
        if *access == TableAccess::ReadOnly {
            return false;
        }
        self.update_stopping_bricks();
        let failover = self.settings().failover_timeout();
        let mut should_retry = false;
        for (brick, connection) in view.live_bricks() {
            // An earlier iteration may have changed the table.
            let table = self.state.view().table;
            let is_unusable = !connection.is_up() || connection.write_stall().is_some();
            let can_fail_over = is_unusable && table.is_redundant(brick.id, 1, |_| true);
            // A brick that is alive accepts a new connection in far less than this time.
            let has_failed = can_fail_over
                && (connection.has_been_down_for(failover / 4)
                    || (connection.is_up() && connection.has_been_out_of_memory_for(failover)));
            let is_retained = self.state.retained.lock().contains(&brick.url)
                && connection.is_up()
                && !table.wanted.contains(&brick.url);
            let is_drained = table.is_drained(brick.id) && !is_retained;
            // A stopping brick is dropped without a replacement, if none has been found in time.
            let stops_unreplaced = connection.has_been_stopping_for(self.settings().timeout / 2)
                && table.incomplete_replicas().next().is_none()
                && table.is_redundant(brick.id, 1, |other| table.is_wanted(other));
            let copies = if has_failed || stops_unreplaced { 1 } else { table.replicas };
            if (has_failed || is_drained || stops_unreplaced)
                && self.try_drop_brick(brick.id, copies)
            {
                let cause =
                    connection.health().cause().map(str::to_owned).or(connection.write_stall());
                match cause.filter(|_| has_failed) {
                    Some(cause) => log::warn!("dropped the replicas on {}: {cause}", brick.url),
                    None => log::info!("the brick at {} holds nothing any more", brick.url),
                }
            } else {
                should_retry |= can_fail_over || is_drained;
            }
        }
        should_retry
    }

    /// Records in the table which bricks report that they are stopping. The caller holds the table
    /// lock.
    fn update_stopping_bricks(&self) {
        let view = self.state.view();
        let mut table = self.state.clone_table();
        let mut has_changed = false;
        for (brick, connection) in table.bricks.iter_mut().zip(&view.connections) {
            let stopping = connection.heartbeat_status().is_stopping && !brick.dropped;
            if stopping && !brick.stopping {
                log::warn!("the brick at {} wants to stop, so its segments move off", brick.url);
            }
            has_changed |= brick.stopping != stopping;
            brick.stopping = stopping;
        }
        if has_changed {
            self.state.set_table(table);
        }
    }

    /// Drops `brick` from the table, and returns whether it has done so. The caller holds the table
    /// lock.
    ///
    /// The other bricks are first sent a higher version of the table, after which they refuse any
    /// bid whose table still lists `brick`. The brick is dropped only if each of its segments has
    /// `copies` complete replicas on bricks that have confirmed the new version.
    fn try_drop_brick(&self, brick: BrickId, copies: usize) -> bool {
        let view = self.state.view();
        let mut table = self.state.clone_table();
        if !table.is_redundant(brick, copies, |other| view.connection(other).is_up()) {
            return false;
        }
        table.version = table.version.saturating_add(1);
        let mut confirmed = Vec::new();
        for (other, connection) in view.live_bricks() {
            if other.id != brick && connection.is_up() {
                let owner = connection.control_request(|link| link.bid(table.epoch, table.version));
                if owner.is_ok_and(|owner| owner == table.epoch) {
                    confirmed.push(other.id);
                }
            }
        }
        let can_drop = table.is_redundant(brick, copies, |other| confirmed.contains(&other));
        if can_drop {
            table.drop_brick(brick);
        }
        self.state.set_table(table);
        can_drop
    }

    /// Calls [`SegmentTable::allocate_replicas`] on `table`, which the caller is about to install.
    pub(super) fn allocate_replicas(
        &self,
        table: &mut SegmentTable,
        url: &Endpoint,
        brick: BrickId,
        indices: &[usize],
    ) -> Result<()> {
        let result = table.allocate_replicas(url, brick, indices, self.settings());
        // A brick that prepares many segments is late with its other replies, but has not failed.
        for (entry, connection) in self.state.view().live_bricks() {
            if entry.id == brick && !indices.is_empty() {
                connection.grant_grace_period();
            }
        }
        result
    }

    /// Allocates the replicas that the table lacks, as incomplete ones. Returns whether the caller
    /// should try again later, because some could not be allocated.
    pub(crate) fn add_missing_replicas(&self) -> bool {
        let access = self.state.table_access.lock();
        let mut table = self.state.clone_table();
        let missing = table.missing_replicas();
        if *access != TableAccess::ReadWrite || missing.is_empty() {
            return false;
        }
        let (urls, free_space) = self.find_candidates(&table, &missing);
        let placement = place_replicas(&table, &missing, &free_space);
        let mut cause = "no other brick that answers has room; mend one, or add one".to_owned();
        for ((url, free), indices) in urls.iter().zip(&free_space).zip(placement) {
            if let Err(error) = self.allocate_replicas(&mut table, url, free.brick, &indices) {
                cause = error.to_string();
            }
        }
        table.sort_dropped_bricks_last();
        let are_some_missing = !table.missing_replicas().is_empty();
        *self.state.repair_error.lock() = are_some_missing.then_some(cause);
        self.install_table(table).is_err() || are_some_missing
    }

    /// Returns a replica to copy pages to, preferably one whose brick is up. Returns `None` if all
    /// replicas are complete, or if the table is read-only.
    pub(crate) fn next_incomplete_replica(&self) -> Option<IncompleteReplica> {
        let (access, view) = {
            let access = self.state.table_access.lock();
            (*access, self.state.view())
        };
        if access == TableAccess::ReadOnly {
            return None;
        }
        let incomplete = view.table.incomplete_replicas();
        let next = incomplete.min_by_key(|(_, replica)| !view.connection(replica.brick).is_up());
        next.map(|(index, replica)| IncompleteReplica { index, replica })
    }

    /// Copies `pages` from a complete replica to `target`, through `buffer`.
    ///
    /// The pages must fit in one request, and no write to them may be in progress. Fails if a brick
    /// does, or if `target` has been dropped.
    pub(crate) fn copy_to_replica(
        &self,
        target: &IncompleteReplica,
        pages: &[Page],
        buffer: &mut [PageBuf],
    ) -> Result<()> {
        let view = self.state.view();
        if !view.table.segments[target.index].iter().any(|replica| target.matches(replica)) {
            return Err(Error::Unavailable("the replica has been dropped".into()));
        }
        let mut buffers = page::split_by_runs(pages, buffer);
        self.read_once(&mut buffers)?;
        let writes =
            buffers.iter().map(|(first, pages)| (target.replica.address(*first), &**pages));
        view.connection(target.replica.brick).take_bulk_link()?.request(|link| {
            link.start_write(self.epoch(), &Vec::from_iter(writes))?;
            link.flush()
        })
    }

    /// Marks `target` as complete, so that it may be read. Every stored page of its segment must
    /// have been copied to it. Does nothing if the table is read-only.
    pub(crate) fn mark_complete(&self, target: &IncompleteReplica) {
        let access = self.state.table_access.lock();
        if *access != TableAccess::ReadOnly {
            let mut table = self.state.clone_table();
            for replica in &mut table.segments[target.index] {
                replica.is_complete |= target.matches(replica);
            }
            self.state.set_table(table);
        }
    }
}
