//! The segment table, and how it is first drawn up.

use serde::{Deserialize, Serialize};

use super::{BrickClient, LeaseSettings};
use crate::identity::{BrickId, Key, SegmentId, random};
use crate::net::Endpoint;
use crate::page::SEGMENT_PAGES;
use crate::protocol::{Address, Answer, Opening};
use crate::{BrickStatus, Epoch, Error, LeaseId, Page, Result, SEGMENT_SIZE};

pub(crate) const MAX_BRICKS: usize = 256;

/// All that a process needs to use a lease, its secret keys included.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ticket {
    pub(super) id: LeaseId,
    pub(super) epoch: Epoch,
    /// The first one decides hand-overs.
    pub(super) bricks: Vec<Lender>,
    /// In the order of the region's pages.
    pub(super) segments: Vec<Placement>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Lender {
    pub(super) url: Endpoint,
    pub(super) id: BrickId,
    pub(super) key: Key,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Placement {
    /// An index into `Ticket::bricks`.
    pub(super) brick: usize,
    segment: SegmentId,
}

impl Ticket {
    /// Reserves segments for `size` bytes. If it fails, it leaves none reserved.
    pub(super) fn reserve(
        urls: &[Endpoint],
        size: usize,
        settings: &LeaseSettings,
    ) -> Result<Self> {
        if !(1..=MAX_BRICKS).contains(&urls.len()) {
            return Err(Error::Invalid("it takes from 1 to 256 bricks"));
        }
        let clients: Vec<_> = urls.iter().map(|url| settings.client(url)).collect();
        let bricks = survey(&clients)?;
        let free: Vec<_> = bricks.iter().map(|brick| brick.free_segments).collect();
        let count = size.div_ceil(SEGMENT_SIZE);
        let choices = spread(count, &free).ok_or_else(|| full(count, urls, &free))?;

        let mut ticket = Self {
            id: LeaseId(random()),
            epoch: Epoch::first(),
            bricks: Vec::new(),
            segments: vec![Placement { brick: 0, segment: SegmentId(0) }; count],
        };
        for (index, (client, brick)) in clients.iter().zip(&bricks).enumerate() {
            let places: Vec<_> = (0..count).filter(|place| choices[*place] == index).collect();
            if !places.is_empty() {
                let borrowed = ticket.borrow(client, brick.id, &places, &settings.name);
                borrowed.inspect_err(|_| ticket.abandon(settings))?;
            }
        }
        Ok(ticket)
    }

    fn borrow(
        &mut self,
        client: &BrickClient,
        id: BrickId,
        places: &[usize],
        name: &str,
    ) -> Result<()> {
        let (brick, key) = (self.bricks.len(), Key(random()));
        // Noted first: the brick may lend even if its answer is lost.
        self.bricks.push(Lender { url: client.url.clone(), id, key });
        let (lease, epoch, name) = (self.id, self.epoch, name.to_owned());
        match client.ask(&Opening::Lend { lease, key, epoch, name, segments: places.len() })? {
            (Answer::Lent(segments), _) if segments.len() == places.len() => {
                for (place, segment) in places.iter().zip(segments) {
                    self.segments[*place] = Placement { brick, segment };
                }
                Ok(())
            }
            _ => Err(client.confused()),
        }
    }

    /// Gives all segments back, on all bricks at once so that a silent one delays no other.
    pub(super) fn release(&self, epoch: Epoch, settings: &LeaseSettings) -> Result<()> {
        let release = |Lender { url, key, .. }: &Lender| {
            settings
                .client(url)
                .ask(&Opening::Release { lease: self.id, key: *key, epoch })
                .map(drop)
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                self.bricks.iter().map(|brick| scope.spawn(move || release(brick))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
        })
    }

    /// Releases a lease that could not be put to use. What a brick keeps, it lists as an orphan.
    pub(crate) fn abandon(&self, settings: &LeaseSettings) {
        let _ = self.release(self.epoch, settings);
    }

    /// Checks a ticket that came from another process.
    pub(super) fn validate(&self) -> Result<()> {
        let placed = self.segments.iter().all(|segment| segment.brick < self.bricks.len());
        let valid = placed && (1..=MAX_BRICKS).contains(&self.bricks.len());
        valid.then_some(()).ok_or(Error::Invalid("the segment table does not match its bricks"))
    }

    /// The brick that holds `page`, and where.
    pub(super) fn locate(&self, page: Page) -> (usize, Address) {
        let Placement { brick, segment } = self.segments[page.index() / SEGMENT_PAGES];
        (brick, Address::new(segment, page.index() % SEGMENT_PAGES))
    }
}

fn survey(clients: &[BrickClient]) -> Result<Vec<BrickStatus>> {
    let mut bricks = Vec::<BrickStatus>::new();
    for client in clients {
        let brick = client.status()?;
        if let Some(twin) = bricks.iter().position(|earlier| earlier.id == brick.id) {
            return Err(Error::SameBrick(clients[twin].url.clone(), client.url.clone()));
        }
        bricks.push(brick);
    }
    Ok(bricks)
}

/// Chooses a brick for each of `count` segments: in turn, among those that have room.
fn spread(count: usize, free: &[usize]) -> Option<Vec<usize>> {
    let rounds = 0..count.min(*free.iter().max()?);
    let turns = rounds.flat_map(|round| (0..free.len()).filter(move |brick| free[*brick] > round));
    Some(turns.take(count).collect::<Vec<_>>()).filter(|choices| choices.len() == count)
}

fn full(count: usize, urls: &[Endpoint], free: &[usize]) -> Error {
    let mib = |segments: usize| segments.saturating_mul(SEGMENT_SIZE >> 20);
    let each =
        urls.iter().zip(free).map(|(url, free)| format!("{url} has {} MiB free", mib(*free)));
    Error::Full { needed_mib: mib(count), free: each.collect::<Vec<_>>().join(", ") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn segments_go_to_the_bricks_in_turn_while_they_have_room() {
        assert_eq!(spread(6, &[9, 1, 0, 9]), Some(vec![0, 1, 3, 0, 3, 0]));
        assert_eq!(spread(3, &[1, 2]), Some(vec![0, 1, 1]));
        assert_eq!(spread(4, &[1, 2]), None);
    }
}
