//! Keeps each shared segment at its number of replicas, on bricks that are up.
//!
//! The bricks go on by themselves without a replica whose process has died, and do all copying. Only the
//! controller gives up one that is silent, and adds new ones. Each such change begins a new term.

use remote_mem::SharedStatus;
use vm_types::SEGMENT_MIB;

use super::error::Result;
use super::records::Shared;
use super::state::Rack;
use crate::placement::Shortage;
use crate::{Name, SharedState, SharedView, TokenSpec};

impl Rack {
    /// Stores `shared` with the next revision, unless it is unchanged.
    pub(super) fn store_shared(&mut self, mut shared: Shared) {
        if self.records.shared.get(&shared.spec.name) != Some(&shared) {
            shared.revision = self.records.head.revision + 1;
            self.records.shared.put(shared.spec.name.clone(), shared);
        }
    }

    /// Returns whether any shared segment may be on `brick`.
    pub(super) fn has_shared(&self, brick: &Name) -> bool {
        self.records.shared.values().any(|shared| shared.grants.contains(brick))
    }

    /// Returns what `brick` says of its replica, unless it is silent or has none.
    fn replica_status(&self, shared: &Shared, brick: &Name) -> Option<&SharedStatus> {
        self.report(brick)?.shared.get(&shared.segment.id())
    }

    /// Returns the status of the replica that is the primary of the present term.
    pub(super) fn primary_status(&self, shared: &Shared) -> Option<&SharedStatus> {
        let mut statuses =
            shared.members.iter().filter_map(|brick| self.replica_status(shared, brick));
        statuses.find(|status| status.is_primary && status.term == shared.segment.term())
    }

    /// Begins a term with these `members`.
    pub(super) fn set_members(&self, shared: &mut Shared, members: Vec<Name>) {
        let describe = |brick| {
            Some((
                &*self.records.bricks.get(brick)?.registration.identity,
                self.url(brick)?.clone(),
            ))
        };
        shared.segment.set_bricks(members.iter().filter_map(describe));
        shared.members = members;
    }

    /// Allocates `count` more replicas, on the emptiest bricks outside the trays of those that are `kept`.
    pub(super) fn choose_replicas(
        &mut self,
        shared: &Shared,
        kept: &[Name],
        count: usize,
    ) -> std::result::Result<Vec<Name>, Shortage> {
        let (segments, mut chosen) = (shared.segment.segments(), Vec::new());
        for _ in 0..count {
            let (allocations, mut used_trays) = (&self.allocations, self.allocations.trays(kept));
            used_trays.extend(allocations.trays(&chosen));
            let others = allocations.memory_bricks.iter().filter(|brick| {
                !shared.grants.contains(brick)
                    && allocations
                        .position(brick)
                        .is_some_and(|position| !used_trays.contains(&position.tray))
            });
            let emptiest = others
                .min_by_key(|brick| std::cmp::Reverse(allocations.free(brick)))
                .ok_or(Shortage::Trays)?;
            let free = allocations.free(emptiest);
            if free < segments {
                return Err(Shortage::Memory {
                    needed_mib: segments * SEGMENT_MIB,
                    free_mib: free * SEGMENT_MIB,
                });
            }
            chosen.push(emptiest.clone());
        }
        chosen.iter().for_each(|brick| self.allocations.take(brick, segments));
        Ok(chosen)
    }

    pub(super) fn reconcile_shared(&mut self) {
        for mut shared in Vec::from_iter(self.records.shared.values().cloned()) {
            if !self.have_applied(&shared.grants, shared.revision) {
                continue;
            }
            let members = self.next_members(&shared);
            if members == shared.members {
                self.update_grants(&mut shared);
            } else {
                if !shared.is_new {
                    let bricks = Vec::from_iter(members.iter().map(Name::to_string)).join(", ");
                    self.record_event(
                        &shared.spec.name,
                        shared.spec.project.clone(),
                        format!("has its replicas on {bricks}"),
                    );
                }
                self.set_members(&mut shared, members);
            }
            self.store_shared(shared);
        }
    }

    /// Returns the members after one step toward the right ones. A step either drops or adds, so that a brick
    /// that comes back always joins anew.
    fn next_members(&self, shared: &Shared) -> Vec<Name> {
        let select = |keeps: &dyn Fn(&Name) -> bool| {
            Vec::from_iter(shared.members.iter().filter(|brick| keeps(brick)).cloned())
        };
        let is_complete =
            |brick| self.replica_status(shared, brick).is_some_and(|status| status.is_complete);
        // A brick that has come back empty has another identity.
        let heard = select(&|brick| {
            let record = self.records.bricks.get(brick);
            !self.is_silent(brick)
                && record.is_some_and(|record| shared.segment.is_on(&record.registration.identity))
        });
        if heard.len() < shared.members.len() && heard.iter().any(is_complete) {
            return heard;
        }
        let Some(primary) = self.primary_status(shared) else { return shared.members.clone() };
        let living =
            select(&|brick| self.url(brick).is_some_and(|url| primary.bricks.contains(url)));
        let up = select(&|brick| self.is_up(brick));
        if living.len() < shared.members.len() && !living.is_empty() {
            living
        } else if up.len() >= shared.spec.replicas && primary.is_healthy {
            up
        } else {
            let has_room = |brick: &&Name| {
                !shared.members.contains(brick)
                    && self.is_up(brick)
                    && self.replica_status(shared, brick).is_some()
            };
            let joining = shared
                .grants
                .iter()
                .filter(has_room)
                .take(shared.spec.replicas.saturating_sub(up.len()));
            shared.members.iter().chain(joining).cloned().collect()
        }
    }

    /// Once all members are complete, frees the replicas that have left, and finds bricks for those that lack.
    fn update_grants(&mut self, shared: &mut Shared) {
        if !self.primary_status(shared).is_some_and(|status| status.is_healthy) {
            return;
        }
        let is_whole =
            shared.members.iter().filter(|brick| self.is_up(brick)).count() >= shared.spec.replicas;
        shared
            .grants
            .retain(|brick| shared.members.contains(brick) || !is_whole && self.is_up(brick));
        shared.is_new &= !is_whole && shared.grants.len() > shared.members.len();
        let kept = Vec::from_iter(shared.grants.iter().filter(|brick| self.is_up(brick)).cloned());
        self.shared_shortages.remove(&shared.spec.name);
        match self.choose_replicas(
            shared,
            &kept,
            shared.spec.replicas.saturating_sub(kept.len()).min(1),
        ) {
            Ok(bricks) => shared.grants.extend(bricks),
            Err(shortage) => {
                let cause = self.handle_shortage(&shortage);
                self.shared_shortages.insert(shared.spec.name.clone(), cause);
            }
        }
    }

    fn shared_view(&self, shared: &Shared) -> SharedView {
        let (name, primary) = (&shared.spec.name, self.primary_status(shared));
        let up = shared.members.iter().filter(|brick| self.is_up(brick)).count();
        let is_whole = up >= shared.spec.replicas
            && primary.is_some_and(|status| status.is_healthy && status.bricks.len() == up);
        let statuses =
            || shared.members.iter().filter_map(|brick| self.replica_status(shared, brick));
        let state = match statuses().any(|status| status.is_complete) {
            _ if shared.is_new => SharedState::Creating,
            true if is_whole => SharedState::Ready,
            true => SharedState::Degraded,
            false => SharedState::Unavailable,
        };
        let silent = shared
            .members
            .iter()
            .find(|brick| self.is_silent(brick))
            .map(|brick| format!("{brick} is silent"));
        let trouble = silent.or(statuses().find_map(|status| status.trouble.clone()));
        let shortage =
            self.shared_shortages.get(name).map(|cause| format!("it cannot be repaired: {cause}"));
        let cause = match state {
            SharedState::Ready => None,
            SharedState::Unavailable => {
                trouble.or(Some("its bricks have lost it; delete it".into()))
            }
            _ => trouble.or(shortage),
        };
        SharedView {
            spec: shared.spec.clone(),
            state,
            cause,
            bricks: shared.members.clone(),
            vms: self.users_of(name),
        }
    }

    pub(crate) fn describe_shared(&self, caller: &TokenSpec, name: &Name) -> Result<SharedView> {
        self.shared(caller, name).map(|shared| self.shared_view(shared))
    }

    /// Returns the views of all shared segments that `caller` may see.
    pub(crate) fn describe_all_shared(&self, caller: &TokenSpec) -> Vec<SharedView> {
        let visible = self
            .records
            .shared
            .values()
            .filter(|shared| caller.can_see(shared.spec.project.as_ref()));
        visible.map(|shared| self.shared_view(shared)).collect()
    }
}
