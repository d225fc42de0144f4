//! Edge-centric PageRank. Each iteration streams a list of edges that is sorted by source, and adds
//! to the rank of each edge's target, which is any vertex. Ranks are fixed-point numbers, so their
//! sums are exact in any order.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use super::{Arena, wrapping_sum};
use crate::cpus;
use crate::pattern::mix;

/// Edges from each vertex.
const DEGREE: usize = 16;
const ITERATIONS: usize = 6;
/// The mean rank.
const ONE: u64 = 1 << 24;
const DAMPING_PERCENT: u64 = 85;

/// A source and a target.
type Edge = [u32; 2];

fn make_edge(index: usize, vertices: usize) -> Edge {
    [(index / DEGREE) as u32, (((mix(index as u64) >> 32) * vertices as u64) >> 32) as u32]
}

pub struct PageRank {
    edges: &'static [Edge],
    /// What each vertex sends along each of its edges in this iteration.
    shares: &'static mut [u64],
    /// What each vertex has been sent.
    received: &'static [AtomicU64],
    /// The sum of all that the last iteration sent.
    sent: u64,
    /// Whether an iteration received other than what the one before it sent.
    leaked: bool,
}

impl PageRank {
    pub(super) fn new(mut arena: Arena) -> Self {
        let vertices = arena.room_for(DEGREE * size_of::<Edge>() + 2 * size_of::<u64>());
        let (shares, received) = (arena.allocate(vertices), arena.allocate(vertices));
        shares.fill(0);
        received.fill_with(|| AtomicU64::new(ONE));
        let edges = arena.allocate(vertices * DEGREE);
        cpus::for_each(cpus::slices(edges), |(first, edges)| {
            edges.iter_mut().zip(first..).for_each(|(edge, at)| *edge = make_edge(at, vertices));
        });
        Self { edges, shares, received, sent: ONE * vertices as u64, leaked: false }
    }

    pub(super) fn run(&mut self) {
        for _ in 0..ITERATIONS {
            self.update_ranks();
            // A single vCPU needs no locked instructions.
            if cpus::count() == 1 {
                self.scatter(|sum, share| sum.store(sum.load(Relaxed) + share, Relaxed));
            } else {
                self.scatter(|sum, share| _ = sum.fetch_add(share, Relaxed));
            }
        }
    }

    fn update_ranks(&mut self) {
        let sent = AtomicU64::new(0);
        let received = cpus::sum(cpus::slices(self.shares), |(first, shares)| {
            let (mut all_received, mut all_shares) = (0, 0);
            for (share, received) in shares.iter_mut().zip(&self.received[first..]) {
                let sum = received.load(Relaxed);
                received.store(0, Relaxed);
                let rank = (ONE * (100 - DAMPING_PERCENT) + sum * DAMPING_PERCENT) / 100;
                *share = rank / DEGREE as u64;
                (all_received, all_shares) = (all_received + sum, all_shares + *share);
            }
            sent.fetch_add(all_shares * DEGREE as u64, Relaxed);
            all_received
        });
        self.leaked |= received != self.sent;
        self.sent = sent.into_inner();
    }

    fn scatter(&self, add: impl Fn(&AtomicU64, u64) + Sync) {
        cpus::for_each(cpus::ranges(self.edges.len()), |range| {
            let (shares, received) = (&*self.shares, self.received);
            for &[source, target] in &self.edges[range] {
                add(&received[target as usize], shares[source as usize]);
            }
        });
    }

    /// Compares a weighted sum of the last iteration's result with what the edges, made anew, give.
    pub(super) fn check(&self) {
        assert!(!self.leaked, "graph: an iteration lost or gained rank");
        let weighted = |vertex: usize, rank: u64| rank.wrapping_mul(mix(vertex as u64) | 1);
        let vertices = self.shares.len();
        let expected = cpus::sum(cpus::ranges(self.edges.len()), |range| {
            let edges = range.map(|index| make_edge(index, vertices));
            wrapping_sum(edges.map(|[from, to]| weighted(to as usize, self.shares[from as usize])))
        });
        let found = (0..vertices).map(|it| weighted(it, self.received[it].load(Relaxed)));
        assert!(wrapping_sum(found) == expected, "graph: the ranks are wrong");
    }
}
