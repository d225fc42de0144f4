//! [`SharedSegment`], which is all that a client needs to reach a shared segment.

use std::thread;
use std::time::{Duration, Instant};

use net::{Endpoint, Stream};
use serde::{Deserialize, Serialize};

use crate::identity::{BrickId, Key, random};
use crate::protocol::shared::{Member, Membership, Purpose, ReplicaView, SharedRequest};
use crate::protocol::{AdminReply, AdminRequest};
use crate::{BrickError, Error, LeaseId, LeaseSettings, PAGE_SIZE, Result, SEGMENT_SIZE, SharedId};

/// The size of the largest shared segment, in bytes.
pub const MAX_SHARED_SIZE: usize = 256 << 30;
/// The pause between two searches for the primary.
pub(super) const RETRY_DELAY: Duration = Duration::from_millis(50);

pub(crate) fn check_size(size: usize) -> Result<()> {
    if size == 0 || !size.is_multiple_of(PAGE_SIZE) || size > MAX_SHARED_SIZE {
        return Err(Error::Shared(format!(
            "{size} bytes are no size for a shared segment; it takes whole 4 KiB pages, up to 256 GiB"
        )));
    }
    Ok(())
}

/// The id, the key and the replicas of a shared segment. It is a stored format, and a secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SharedSegment {
    pub(crate) id: SharedId,
    pub(crate) key: Key,
    pub(crate) is_writable: bool,
    pub(crate) size: usize,
    /// The replicas as they were last known. Any of them leads to the present ones.
    pub(crate) membership: Membership,
}

/// One replica of a shared segment, as its brick sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SharedStatus {
    /// The id to pass to [`crate::BrickClient::reclaim`].
    pub id: SharedId,
    /// The name with which the segment was created.
    pub name: String,
    /// The segment's size in bytes.
    pub size: usize,
    /// The number of changes that have been made to the list of replicas, not counting losses.
    pub term: u64,
    /// The number of replicas that have died since then.
    pub lost_replicas: u64,
    /// The bricks with a replica, the primary first.
    pub bricks: Vec<Endpoint>,
    /// Whether this replica has all of the data.
    pub is_complete: bool,
    /// Whether this replica serves the clients.
    pub is_primary: bool,
    /// Whether this is the primary, and all other replicas are complete and answer.
    pub is_healthy: bool,
    /// The number of clients that are attached to this replica.
    pub attached: usize,
    /// What keeps the segment from being changed.
    pub trouble: Option<String>,
}

impl SharedStatus {
    pub(crate) fn new(id: SharedId, view: ReplicaView) -> Self {
        let ReplicaView {
            name,
            size,
            membership,
            is_complete,
            is_primary,
            is_healthy,
            attached,
            trouble,
            ..
        } = view;
        let Membership { term, losses: lost_replicas, members } = membership;
        let bricks = members.into_iter().map(|member| member.url).collect();
        Self {
            id,
            name,
            size,
            term,
            lost_replicas,
            bricks,
            is_complete,
            is_primary,
            is_healthy,
            attached,
            trouble,
        }
    }
}

impl Member {
    /// Opens a connection to this replica of segment `id`. It times out after a quarter of the timeout in
    /// `settings`, which leaves a client the time to reconnect before its session ends.
    pub(crate) fn request(
        &self,
        id: SharedId,
        key: Key,
        purpose: Purpose,
        settings: &LeaseSettings,
    ) -> Result<(ReplicaView, Stream)> {
        let client =
            LeaseSettings { timeout: settings.timeout / 4, ..settings.clone() }.client(&self.url);
        match client.request(&AdminRequest::Shared(SharedRequest {
            brick: self.brick,
            id,
            key,
            purpose,
        }))? {
            (AdminReply::Shared(view), stream)
                if view.membership.is_valid() || !view.is_complete =>
            {
                Ok((view, stream))
            }
            _ => Err(client.unexpected_reply()),
        }
    }
}

/// A connection that a segment's primary has accepted.
pub(super) struct Primary {
    pub(super) member: Member,
    pub(super) view: ReplicaView,
    pub(super) stream: Stream,
}

fn parse_identity(identity: &str) -> BrickId {
    BrickId(u64::from_str_radix(identity, 16).unwrap_or(0))
}

impl SharedSegment {
    /// Returns a new id and key for a segment of `size` bytes, which has no replica yet.
    pub fn new(size: usize) -> Result<Self> {
        check_size(size)?;
        let (id, key) = (LeaseId(random()), Key(random()));
        Ok(Self { id, key, is_writable: true, size, membership: Membership::default() })
    }

    /// Begins a new term, in which the segment is to be on `bricks`. Each is given by its
    /// [identity](crate::Brick::identity) and its URL. The bricks learn of it through
    /// [`crate::Brick::grant_shared`].
    pub fn set_bricks<'a>(&mut self, bricks: impl IntoIterator<Item = (&'a str, Endpoint)>) {
        let term = self.membership.term.saturating_add(1);
        let member = |(identity, url)| {
            let brick = parse_identity(identity);
            let old = self.membership.position(brick).map(|index| &self.membership.members[index]);
            Member { brick, url, since: old.map_or(term, |old| old.since) }
        };
        let members = bricks.into_iter().map(member).collect();
        self.membership = Membership { term, losses: 0, members };
    }

    /// Fails unless the segment is one that [`Self::create`] could have made.
    pub fn validate(&self) -> Result<()> {
        check_size(self.size)?;
        if self.membership.is_valid() {
            Ok(())
        } else {
            Err(Error::Invalid("a shared segment's list of replicas"))
        }
    }

    /// Returns the id under which bricks list the segment.
    pub fn id(&self) -> SharedId {
        self.id
    }

    /// Returns the size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Returns the capacity that each replica takes, in the segments that a brick lends.
    pub fn segments(&self) -> usize {
        self.size.div_ceil(SEGMENT_SIZE)
    }

    /// Returns the [term](SharedStatus::term) of [`Self::bricks`].
    pub fn term(&self) -> u64 {
        self.membership.term
    }

    /// Returns the bricks that were last known to have a replica.
    pub fn bricks(&self) -> impl Iterator<Item = &Endpoint> {
        self.membership.members.iter().map(|member| &member.url)
    }

    /// Returns whether the brick with this [identity](crate::Brick::identity) is among [`Self::bricks`].
    pub fn is_on(&self, identity: &str) -> bool {
        self.membership.position(parse_identity(identity)).is_some()
    }

    /// Returns whether the key allows writing.
    pub fn is_writable(&self) -> bool {
        self.is_writable
    }

    /// Returns whether the segment can be attached with [`crate::SharedAccess::Direct`].
    pub fn can_be_mapped(&self) -> bool {
        matches!(Vec::from_iter(self.bricks())[..], [Endpoint::Unix(_)])
    }

    /// Returns the same segment, with the key that only reads.
    #[must_use]
    pub fn for_reading(&self) -> Self {
        let key = if self.is_writable { self.key.for_reading() } else { self.key };
        Self { key, is_writable: false, ..self.clone() }
    }

    /// Takes the replicas of `membership`, if that is newer than what is known.
    pub(super) fn learn(&mut self, membership: &Membership) {
        if membership.is_newer_than(&self.membership) && membership.is_valid() {
            self.membership = membership.clone();
        }
    }

    pub(super) fn request(
        &self,
        member: &Member,
        purpose: Purpose,
        settings: &LeaseSettings,
    ) -> Result<(ReplicaView, Stream)> {
        member.request(self.id, self.key, purpose, settings)
    }

    /// Asks each replica once, and returns the connection that the primary has accepted for `purpose`.
    ///
    /// Fails with [`Error::Unavailable`] if it is worth trying again.
    pub(super) fn try_primary(
        &mut self,
        purpose: &Purpose,
        settings: &LeaseSettings,
    ) -> Result<Primary> {
        let (mut asked, mut gone, mut trouble) = (Vec::new(), Vec::new(), None);
        while let Some(member) =
            self.membership.members.iter().find(|member| !asked.contains(&member.brick)).cloned()
            && asked.len() < 4 * crate::MAX_REPLICAS
        {
            asked.push(member.brick);
            match self.request(&member, purpose.clone(), settings) {
                // A replica of an earlier term has been left behind, and may lack any later write.
                Ok((view, stream))
                    if view.is_primary && view.membership.term >= self.membership.term =>
                {
                    if view.size != self.size {
                        return Err(Error::Invalid("the shared segment has another size"));
                    }
                    self.membership = view.membership.clone();
                    return Ok(Primary { member, view, stream });
                }
                Ok((view, _)) => {
                    self.learn(&view.membership);
                    trouble = view.trouble.or(trouble).or(Some("its replicas are changing".into()));
                }
                Err(error) if error.is_replica_gone() => gone.push(error.to_string()),
                Err(Error::Refused { cause: BrickError::Unavailable(cause), .. }) => {
                    trouble = Some(cause)
                }
                Err(error @ Error::Refused { .. }) => return Err(error),
                Err(error) => trouble = trouble.or(Some(error.to_string())),
            }
        }
        Err(match trouble {
            Some(cause) => {
                Error::Unavailable(format!("the shared segment is unavailable: {cause}"))
            }
            None => Error::Shared(format!(
                "no replica of the shared segment is left on the bricks that it was last seen on: {}",
                gone.join("; ")
            )),
        })
    }

    /// Like [`Self::try_primary`], but waits up to the timeout for a replica to take over.
    pub(super) fn primary(
        &mut self,
        purpose: &Purpose,
        settings: &LeaseSettings,
    ) -> Result<Primary> {
        let start = Instant::now();
        loop {
            match self.try_primary(purpose, settings) {
                Err(Error::Unavailable(_)) if start.elapsed() < settings.timeout => {
                    thread::sleep(RETRY_DELAY)
                }
                result => return result,
            }
        }
    }

    /// Returns the primary's status, and takes its list of replicas.
    pub fn status(&mut self, settings: &LeaseSettings) -> Result<SharedStatus> {
        Ok(SharedStatus::new(self.id, self.primary(&Purpose::Describe, settings)?.view))
    }
}
