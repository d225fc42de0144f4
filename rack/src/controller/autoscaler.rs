//! Decides how many members a group needs. It reads no clock, and knows nothing of the rack.
//!
//! A group grows as soon as its load over a short window calls for that. It shrinks only when a smaller
//! size would have had room to spare throughout its cool-down. So a load that wavers changes nothing.

use std::collections::VecDeque;
use std::time::Duration;

use crate::GroupSpec;

/// The time over which the load is averaged.
const WINDOW: Duration = Duration::from_secs(5);
/// After shrinking, the members' load is at most this share of the threshold.
const SHRINK_MARGIN: f64 = 0.8;
const DEFAULT_CPU_PERCENT: u8 = 70;

/// The load of a whole group at one moment.
#[derive(Clone, Copy)]
pub(super) struct GroupLoad {
    /// The sum of the members' CPU use, each as a share of its vCPUs.
    pub(super) cpu: f64,
    pub(super) connections: u32,
}

impl GroupLoad {
    /// Returns the number of members that would be exactly at a threshold of `spec` with this load.
    fn demand(self, spec: &GroupSpec) -> f64 {
        let cpu_percent =
            spec.cpu_percent.or(spec.connections.is_none().then_some(DEFAULT_CPU_PERCENT));
        let by_cpu = cpu_percent.map_or(0.0, |percent| 100.0 * self.cpu / f64::from(percent));
        by_cpu.max(
            spec.connections.map_or(0.0, |limit| f64::from(self.connections) / f64::from(limit)),
        )
    }
}

/// The recent load of one group.
#[derive(Default)]
pub(super) struct Autoscaler {
    /// The demand at each moment of the last window.
    samples: VecDeque<(Duration, f64)>,
    /// When the size last changed, or the first sample was taken.
    settled_at: Option<Duration>,
    /// Since when a smaller size would have done, and the highest demand since then.
    low_since: Option<(Duration, f64)>,
}

impl Autoscaler {
    /// Takes the `load` at the time `now`, and returns the size that a group of this `size` should have.
    pub(super) fn step(
        &mut self,
        now: Duration,
        spec: &GroupSpec,
        size: usize,
        load: GroupLoad,
    ) -> usize {
        self.samples.retain(|(time, _)| now - *time < WINDOW);
        self.samples.push_back((now, load.demand(spec)));
        if now - *self.settled_at.get_or_insert(now) < WINDOW {
            return size.clamp(spec.min, spec.max);
        }
        let demand =
            self.samples.iter().map(|(_, demand)| demand).sum::<f64>() / self.samples.len() as f64;
        let enough_for = |demand: f64| {
            (spec.min..spec.max).find(|size| *size as f64 >= demand).unwrap_or(spec.max)
        };
        let low = (enough_for(demand / SHRINK_MARGIN) < size)
            .then(|| self.low_since.unwrap_or((now, 0.0)));
        self.low_since = low.map(|(since, peak)| (since, peak.max(demand)));
        let next = match self.low_since {
            Some((since, peak)) if now - since >= Duration::from_secs(spec.cooldown_s.into()) => {
                enough_for(peak / SHRINK_MARGIN)
            }
            _ => enough_for(demand).max(size).min(spec.max),
        };
        if next != size {
            *self = Self::default();
        }
        next
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns each size that a group of 1 to 8 members has, when second `n` has the CPU load `load(n)`.
    fn sizes(seconds: u64, mut load: impl FnMut(u64) -> f64) -> Vec<(u64, usize)> {
        let spec = GroupSpec {
            min: 1,
            max: 8,
            cpu_percent: Some(50),
            cooldown_s: 60,
            ..GroupSpec::default()
        };
        let (mut scaler, mut sizes) = (Autoscaler::default(), vec![(0, 1)]);
        for second in 0..seconds {
            let size = sizes[sizes.len() - 1].1;
            let load = GroupLoad { cpu: load(second).min(size as f64), connections: 1000 };
            let next = scaler.step(Duration::from_secs(second), &spec, size, load);
            sizes.extend((next != size).then_some((second, next)));
        }
        sizes
    }

    #[test]
    fn a_saturated_group_doubles_up_to_its_need_and_shrinks_only_after_the_cool_down() {
        let sizes = sizes(400, |second| if second < 100 { 2.9 } else { 0.1 });
        assert_eq!(sizes, [(0, 1), (5, 2), (11, 4), (17, 6), (161, 5), (227, 1)]);
    }

    #[test]
    fn a_load_that_wavers_around_a_threshold_changes_the_size_once() {
        let mut rng = fastrand::Rng::with_seed(1);
        let noisy = sizes(10_000, |_| 0.35 + 0.3 * rng.f64());
        let bursts = sizes(10_000, |second| if second % 50 < 10 { 0.9 } else { 0.0 });
        assert_eq!([noisy.len(), bursts.len()], [2, 2], "{noisy:?}, {bursts:?}");
    }

    #[test]
    fn the_threshold_that_needs_more_members_decides_and_cpu_load_is_only_the_default() {
        let load = GroupLoad { cpu: 2.1, connections: 20 };
        let demand = |cpu_percent, connections| {
            load.demand(&GroupSpec { cpu_percent, connections, ..GroupSpec::default() })
        };
        let demands = [demand(None, None), demand(None, Some(10)), demand(Some(70), Some(4))];
        assert_eq!(demands.map(f64::round), [3.0, 2.0, 5.0]);
    }
}
