//! A probe guest that can be moved again and again, and how one move is measured from outside.

use std::fs;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use harness::{BrickProcess, Site, Transport, VmmProcess, wait_until};
use images::{Console, Probe};
use serde::Serialize;
use serde_json::json;
use vmm::Mode;

use super::{cycles_per_us, median};

/// The probe prints a dot so often, which limits how finely a blackout is timed.
const BEAT_US: f64 = 250.0;
/// A slower access has waited for a page. The first access to a resident page takes less, even on
/// a software KVM.
const FAULT_US: f64 = 25.0;
const SECOND: Duration = Duration::from_secs(1);

pub(super) trait Contender {
    /// The ways in which it can migrate.
    type Way: Copy;

    /// The console of the VMM that has the guest.
    fn console(&mut self) -> &mut Console;

    /// Starts a destination, and waits until the busy guest is in its steady state.
    fn prepare(&mut self, way: Self::Way) -> Result<()>;

    /// Returns whether the guest has moved, once the source is no longer needed.
    fn migrate(&mut self, way: Self::Way) -> Result<bool>;

    /// Makes the destination the VMM that has the guest, and returns the source's console.
    fn switch(&mut self) -> Result<&mut Console>;
}

/// The figures of one migration, or the medians of several.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Figures {
    pub(super) total_ms: f64,
    /// The silence on the console.
    pub(super) blackout_ms: f64,
    /// All traffic on the loopback interface meanwhile, the guest's ordinary paging included.
    pub(super) moved_mib: f64,
    /// Pages that the guest rewrote in the second before the migration, and in the one after it moved.
    pub(super) work_before: f64,
    pub(super) work_after: f64,
    /// From the guest's arrival until the source was no longer needed, if it faulted then.
    pub(super) drain_fault_us: Option<f64>,
}

impl Figures {
    pub(super) fn medians(runs: &[Self]) -> Option<Self> {
        let of = |figure: fn(&Self) -> f64| median(runs.iter().map(figure));
        Some(Self {
            total_ms: of(|run| run.total_ms)?,
            blackout_ms: of(|run| run.blackout_ms)?,
            moved_mib: of(|run| run.moved_mib)?,
            work_before: of(|run| run.work_before)?,
            work_after: of(|run| run.work_after)?,
            drain_fault_us: median(runs.iter().filter_map(|run| run.drain_fault_us)),
        })
    }
}

fn loopback_mib() -> Result<f64> {
    let interfaces = fs::read_to_string("/proc/net/dev")?;
    let counters = interfaces.lines().find_map(|line| line.trim().strip_prefix("lo:"));
    let received = counters.and_then(|counters| counters.split_whitespace().next());
    Ok(received.context("there is no loopback interface")?.parse::<f64>()? / f64::from(1 << 20))
}

/// A contender whose guest has written all of its memory.
pub(super) struct Runner<C> {
    pub(super) contender: C,
    cycles_per_us: f64,
}

impl<C: Contender> Runner<C> {
    pub(super) fn new(mut contender: C) -> Result<Self> {
        let mut probe = Probe(contender.console());
        probe.fill()?;
        Ok(Self { cycles_per_us: cycles_per_us(&mut probe)?, contender })
    }

    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "small and positive"
    )]
    fn churn(&mut self, hot_pages: u64) -> Result<()> {
        let [beat, slow] = [BEAT_US, FAULT_US].map(|time| (time * self.cycles_per_us) as u64);
        Ok(Probe(self.contender.console()).churn(hot_pages, beat, slow)?)
    }

    /// The MiB on the loopback interface, and the pages rewritten, in a second without migration.
    pub(super) fn steady_state(&mut self, hot_pages: u64, time: Duration) -> Result<(f64, f64)> {
        self.churn(hot_pages)?;
        thread::sleep(time);
        let (first, bytes, start) =
            (self.contender.console().unread().0.len(), loopback_mib()?, Instant::now());
        thread::sleep(time);
        let (last, bytes, took) =
            (self.contender.console().unread().0.len(), loopback_mib()? - bytes, start.elapsed());
        let mut probe = Probe(self.contender.console());
        probe.stop()?;
        let work = probe.totals(last - 1)?.accesses - probe.totals(first - 1)?.accesses;
        Ok((bytes / took.as_secs_f64(), work as f64 / took.as_secs_f64()))
    }

    /// `None` if the migration does not converge.
    pub(super) fn measure(&mut self, way: C::Way, hot_pages: u64) -> Result<Option<Figures>> {
        self.churn(hot_pages)?;
        self.contender.prepare(way)?;
        thread::sleep(2 * SECOND);
        let (bytes, start) = (loopback_mib()?, Instant::now());
        if !self.contender.migrate(way)? {
            return Ok(Probe(self.contender.console()).stop().map(|_| None)?);
        }
        let (end, moved_mib) = (Instant::now(), loopback_mib()? - bytes);
        thread::sleep(SECOND + SECOND / 10);

        // When each beat was heard, from the first of the churn.
        let mut beats = self.contender.switch()?.unread().1.to_vec();
        let arrival = beats.len();
        beats.extend(self.contender.console().unread().1);
        let (stopped, resumed) =
            (beats[arrival - 1], *beats.get(arrival).context("the guest is silent")?);
        let mut probe = Probe(self.contender.console());
        probe.stop()?;
        let mut at = |time: Instant| {
            probe.totals(beats.partition_point(|beat| *beat <= time).saturating_sub(1))
        };
        let (arrived, drained) = (at(resumed)?, at(end.max(resumed))?);
        let faults = (drained.faults - arrived.faults) as f64;
        Ok(Some(Figures {
            total_ms: (end - start).as_secs_f64() * 1e3,
            blackout_ms: (resumed - stopped).as_secs_f64() * 1e3,
            moved_mib,
            work_before: (at(start)?.accesses - at(start - SECOND)?.accesses) as f64,
            work_after: (at(resumed + SECOND)?.accesses - arrived.accesses) as f64,
            drain_fault_us: (faults > 0.0).then(|| {
                (drained.fault_cycles - arrived.fault_cycles) as f64 / faults / self.cycles_per_us
            }),
        }))
    }
}

/// The probe under brickvm, with its RAM on a brick behind loopback TCP.
pub(super) struct Brickvm<'a> {
    site: &'a Site,
    vm: VmmProcess,
    other: VmmProcess,
    _brick: BrickProcess,
}

impl<'a> Brickvm<'a> {
    pub(super) fn boot(site: &'a Site, memory_mib: usize, cache_mib: usize) -> Result<Self> {
        let brick = site.brick(Transport::Tcp, memory_mib)?;
        Ok(Self {
            site,
            vm: site.probe_vm(memory_mib, &[&brick.url], cache_mib)?,
            other: site.vmm()?,
            _brick: brick,
        })
    }

    /// Sets the bound on dirty cache, and returns the one before.
    pub(super) fn set_max_dirty(&self, mib: usize) -> Result<usize> {
        let before = self.vm.memory()?.settings.max_dirty_mib;
        Ok(self.vm.api.patch("/remote-memory", json!({ "max_dirty_mib": mib })).map(|()| before)?)
    }
}

impl Contender for Brickvm<'_> {
    type Way = Mode;

    fn console(&mut self) -> &mut Console {
        &mut self.vm.console
    }

    fn prepare(&mut self, _: Mode) -> Result<()> {
        self.other = self.site.vmm()?;
        self.other.listen()?;
        Ok(wait_until("the cache is full", || {
            Ok((self.vm.memory()?.pages_evicted > 0).then_some(()))
        })?)
    }

    fn migrate(&mut self, mode: Mode) -> Result<bool> {
        let url = self.other.migration()?.listen.context("the destination does not listen")?;
        Ok(self.vm.migrate(&url, mode).map(|_| true)?)
    }

    fn switch(&mut self) -> Result<&mut Console> {
        std::mem::swap(&mut self.vm, &mut self.other);
        Ok(&mut self.other.console)
    }
}
