//! Lloyd's k-means. Each iteration reads all points in order, and writes each one's label.
//!
//! The points lie around centres that are far apart, so the right clusters are known. Coordinates
//! are whole numbers, so their sums are exact in any order.

use core::array::from_fn;

use super::Arena;
use crate::cpus;
use crate::pattern::mix;
use crate::spin_lock::SpinLock;

const DIMENSIONS: usize = 16;
const CLUSTERS: usize = 16;
const ITERATIONS: usize = 6;

type Point = [f32; DIMENSIONS];
/// By dimension and then by cluster, so that the distances to several are computed at once.
type Centroids = [[f32; CLUSTERS]; DIMENSIONS];

/// The sum and the number of each cluster's points.
#[derive(Default, PartialEq)]
struct Totals {
    sums: [[f64; DIMENSIONS]; CLUSTERS],
    counts: [u64; CLUSTERS],
}

impl Totals {
    fn add(&mut self, cluster: usize, sum: [f64; DIMENSIONS], count: u64) {
        self.sums[cluster].iter_mut().zip(sum).for_each(|(total, term)| *total += term);
        self.counts[cluster] += count;
    }

    /// Sets the label of each point to what `assign` returns for it and its index, and adds up the
    /// clusters.
    fn of(
        points: &mut [Point],
        labels: &mut [u32],
        assign: impl Fn(usize, &mut Point) -> usize + Sync,
    ) -> Self {
        let all = SpinLock::new(Self::default());
        let parts = cpus::slices(points).zip(cpus::slices(labels));
        cpus::for_each(parts, |((first, points), (_, labels))| {
            let mut own = Self::default();
            for ((point, label), index) in points.iter_mut().zip(labels).zip(first..) {
                let cluster = assign(index, point);
                *label = cluster as u32;
                own.add(cluster, point.map(f64::from), 1);
            }
            all.with(|all| (0..CLUSTERS).for_each(|it| all.add(it, own.sums[it], own.counts[it])));
        });
        all.into_inner()
    }

    fn means(&self) -> Centroids {
        from_fn(|axis| from_fn(|it| (self.sums[it][axis] / self.counts[it] as f64) as f32))
    }
}

/// The cluster that a point is made in. The first points, which are the first centroids, are one of each.
fn true_cluster(index: usize) -> usize {
    if index < CLUSTERS { index } else { mix(index as u64) as usize % CLUSTERS }
}

/// A point less than 256 in each dimension from its cluster's corner, which is anywhere below 4096.
fn make_point(index: usize, corners: &[Point; CLUSTERS]) -> Point {
    let noise = [0, 1].map(|half| mix(!(2 * index as u64 + half)).to_le_bytes());
    let corner = &corners[true_cluster(index)];
    from_fn(|axis| corner[axis] + f32::from(noise.as_flattened()[axis]))
}

fn nearest(point: &Point, centroids: &Centroids) -> usize {
    let mut distances = [0.0_f32; CLUSTERS];
    for (coordinate, row) in point.iter().zip(centroids) {
        for (distance, centre) in distances.iter_mut().zip(row) {
            *distance += (coordinate - centre) * (coordinate - centre);
        }
    }
    // Floats that are not negative order as their bits do, which compare without branches.
    let ranked = distances.iter().zip(0..).map(|(it, cluster)| (it.to_bits(), cluster));
    ranked.min_by_key(|(bits, _)| *bits).map_or(0, |(_, cluster)| cluster)
}

pub struct KMeans {
    points: &'static mut [Point],
    labels: &'static mut [u32],
    expected: Totals,
    /// How many iterations found the clusters that the points were made in.
    right_iterations: usize,
}

impl KMeans {
    pub(super) fn new(mut arena: Arena) -> Self {
        let count = arena.room_for(size_of::<Point>() + size_of::<u32>());
        let (points, labels) = (arena.allocate(count), arena.allocate(count));
        let corners = from_fn(|it| from_fn(|axis| (mix((it << 8 | axis) as u64) % 4096) as f32));
        let expected = Totals::of(points, labels, |index, point| {
            *point = make_point(index, &corners);
            true_cluster(index)
        });
        labels.fill(u32::MAX);
        Self { points, labels, expected, right_iterations: 0 }
    }

    pub(super) fn run(&mut self) {
        let mut centroids: Centroids = from_fn(|axis| from_fn(|it| self.points[it][axis]));
        self.right_iterations = 0;
        for _ in 0..ITERATIONS {
            let totals = Totals::of(self.points, self.labels, |_, it| nearest(it, &centroids));
            centroids = totals.means();
            self.right_iterations += usize::from(totals == self.expected);
        }
    }

    pub(super) fn check(&self) {
        assert!(self.right_iterations == ITERATIONS, "k-means: the centroids are wrong");
        let is_right = |(label, index): (&u32, _)| *label as usize == true_cluster(index);
        assert!(self.labels.iter().zip(0..).all(is_right), "k-means: a label is wrong");
    }
}
