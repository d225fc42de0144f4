//! Creates, repairs and deletes a shared segment that no rack manages.

use std::thread;
use std::time::{Duration, Instant};

use net::Endpoint;

use super::segment::{RETRY_DELAY, SharedSegment};
use crate::protocol::shared::{Member, Membership, Purpose, ReplicaView};
use crate::{Error, LeaseSettings, MAX_REPLICAS, Result};

/// Asks each brick for its id, and returns it as a member with its number of free segments.
fn find_bricks(urls: &[Endpoint], settings: &LeaseSettings) -> Result<Vec<(Member, usize)>> {
    let mut found = Vec::<(Member, usize)>::new();
    for url in urls {
        let status = settings.client(url).status()?;
        if let Some((other, _)) = found.iter().find(|(other, _)| other.brick == status.id) {
            return Err(Error::SameBrick(other.url.clone(), url.clone()));
        }
        let free = if status.stopping { 0 } else { status.free_segments };
        found.push((Member { brick: status.id, url: url.clone(), since: 1 }, free));
    }
    Ok(found)
}

fn check_replicas(replicas: usize) -> Result<()> {
    match replicas {
        1..=MAX_REPLICAS => Ok(()),
        _ => Err(Error::Shared(format!("a shared segment has from 1 to {MAX_REPLICAS} replicas"))),
    }
}

impl SharedSegment {
    /// Creates a segment of `size` zeros, with the name and the number of replicas in `settings`, on the
    /// first of `bricks` that have room. If that fails, nothing is left on them.
    pub fn create(bricks: &[Endpoint], size: usize, settings: &LeaseSettings) -> Result<Self> {
        let (mut segment, replicas) = (Self::new(size)?, settings.replicas);
        check_replicas(replicas)?;
        if replicas > bricks.len() {
            return Err(Error::TooFewBricks { replicas, bricks: bricks.len() });
        }
        let mut found = find_bricks(bricks, settings)?;
        // The sort is stable. A brick without room is still asked, and its refusal names the cause.
        found.sort_by_key(|(_, free)| *free < segment.segments());
        let members = Vec::from_iter(found.into_iter().take(replicas).map(|(member, _)| member));
        let membership = Membership { term: 1, losses: 0, members };
        segment.membership = membership.clone();
        // The primary comes last, because it would take a replica that is not there yet for lost.
        let created =
            membership.members.iter().enumerate().rev().try_for_each(|(index, member)| {
                let membership = (index == 0).then(|| membership.clone());
                let purpose = Purpose::Create { name: settings.name.clone(), size, membership };
                segment.request(member, purpose, settings).map(drop)
            });
        if let Err(error) = created.and_then(|()| segment.wait_until_healthy(settings)) {
            let _ = Self { membership, ..segment }.delete(true, settings);
            return Err(error);
        }
        Ok(segment)
    }

    /// Waits until all of the present replicas are complete. Fails if one is lost meanwhile, or if there
    /// has been trouble for the length of the timeout.
    fn wait_until_healthy(&mut self, settings: &LeaseSettings) -> Result<()> {
        let (wanted, mut last_progress) = (self.membership.clone(), Instant::now());
        loop {
            let status = self.status(settings)?;
            if let Some(lost) = wanted
                .members
                .iter()
                .find(|member| self.membership.position(member.brick).is_none())
            {
                return Err(Error::Shared(format!(
                    "the brick at {} cannot reach the replica at {}",
                    status.bricks[0], lost.url
                )));
            }
            match status.trouble {
                None if status.is_healthy => return Ok(()),
                None => last_progress = Instant::now(),
                Some(cause) if last_progress.elapsed() > settings.timeout => {
                    return Err(Error::Shared(cause));
                }
                Some(_) => {}
            }
            thread::sleep(RETRY_DELAY / 5);
        }
    }

    /// Returns the members that answer and have all of the data, in order, after following them to the
    /// newest membership. A silent one is asked again for the length of `patience`.
    fn complete_members(
        &mut self,
        settings: &LeaseSettings,
        patience: Duration,
    ) -> Result<Vec<(Member, ReplicaView)>> {
        loop {
            let (known, mut complete, mut failure) = (self.membership.clone(), Vec::new(), None);
            for member in &known.members {
                let (start, ask) =
                    (Instant::now(), || self.request(member, Purpose::Describe, settings));
                let mut reply = ask();
                while reply.as_ref().is_err_and(|error| !error.is_replica_gone())
                    && start.elapsed() < patience
                {
                    thread::sleep(RETRY_DELAY);
                    reply = ask();
                }
                match reply {
                    Ok((view, _)) => {
                        self.learn(&view.membership);
                        let is_current = view.is_complete && view.membership.term >= known.term;
                        complete.extend(is_current.then(|| (member.clone(), view)));
                    }
                    Err(error) => failure = Some(error),
                }
            }
            match failure {
                _ if self.membership != known => {}
                _ if !complete.is_empty() => return Ok(complete),
                Some(cause) => {
                    return Err(Error::Shared(format!(
                        "no replica of the shared segment answers: {cause}"
                    )));
                }
                None => {
                    return Err(Error::Shared("no replica has all of the shared segment".into()));
                }
            }
        }
    }

    /// Begins a term with `members`, of which the first has all of the data, and waits for the others.
    fn configure(&mut self, members: Vec<Member>, settings: &LeaseSettings) -> Result<()> {
        let wanted = Membership { term: self.term().saturating_add(1), losses: 0, members };
        let (view, _) =
            self.request(&wanted.members[0], Purpose::Configure(wanted.clone()), settings)?;
        if view.membership.term != wanted.term {
            return Err(Error::Shared("its replicas have changed meanwhile; try again".into()));
        }
        self.membership = wanted;
        self.wait_until_healthy(settings)
    }

    /// Gives the segment a replica on each of `bricks`, and on no other. Clients stay attached.
    ///
    /// A replica that does not answer for the timeout is given up, and can no longer serve any write. Even if the call
    /// fails, the segment may have other replicas afterwards.
    pub fn repair(&mut self, bricks: &[Endpoint], settings: &LeaseSettings) -> Result<()> {
        check_replicas(bricks.len())?;
        let wanted =
            Vec::from_iter(find_bricks(bricks, settings)?.into_iter().map(|(member, _)| member));
        let is_wanted = |member: &Member| wanted.iter().any(|other| other.brick == member.brick);
        let (mut members, views): (Vec<_>, Vec<_>) =
            self.complete_members(settings, settings.timeout)?.into_iter().unzip();
        let kept = members.len();
        let since = self.term().saturating_add(1);
        let new = wanted.iter().filter(|new| members.iter().all(|old| old.brick != new.brick));
        members.extend(Vec::from_iter(new.map(|member| Member { since, ..member.clone() })));

        let create =
            Purpose::Create { name: views[0].name.clone(), size: self.size, membership: None };
        let added = members[kept..]
            .iter()
            .try_for_each(|member| self.request(member, create.clone(), settings).map(drop));
        if let Err(error) = added.and_then(|()| self.configure(members.clone(), settings)) {
            for member in members[kept..]
                .iter()
                .filter(|member| self.membership.position(member.brick).is_none())
            {
                let _ = self.request(member, Purpose::Delete { force: true }, settings);
            }
            return Err(error);
        }
        // The replicas that leave free themselves when they hear of the new term.
        if !members.iter().all(is_wanted) {
            self.configure(
                self.membership
                    .members
                    .iter()
                    .filter(|member| is_wanted(member))
                    .cloned()
                    .collect(),
                settings,
            )?;
        }
        Ok(())
    }

    /// Frees all replicas. Without `force`, it fails if a client is attached, a brick is silent, or no
    /// replica is found.
    pub fn delete(&mut self, force: bool, settings: &LeaseSettings) -> Result<()> {
        let mut members = self.membership.members.clone();
        let _ = self.complete_members(settings, Duration::ZERO);
        members.retain(|member| self.membership.position(member.brick).is_none());
        let mut has_freed = false;
        for member in self.membership.members.iter().chain(&members) {
            let is_present = self.membership.position(member.brick).is_some();
            match self.request(member, Purpose::Delete { force }, settings) {
                Err(error) if error.is_replica_gone() || !is_present => {}
                Err(error @ Error::Refused { .. }) => return Err(error),
                Err(error) if force => log::warn!("a replica may be left behind: {error}"),
                result => has_freed = result.map(|_| true)?,
            }
        }
        if !has_freed && !force {
            let cause = "nothing has been freed: the segment is lost, or has moved to bricks that this file lacks; \
                         --force removes the file";
            return Err(Error::Shared(cause.into()));
        }
        Ok(())
    }
}
