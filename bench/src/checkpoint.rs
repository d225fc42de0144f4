//! `brickvm bench checkpoint`: what checkpoints cost a busy guest, and how soon a clone runs, beside
//! QEMU saving the same guest to a file and restoring it.

use std::env::current_exe;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use harness::{BrickProcess, Testbed, Transport, VmmProcess};
use images::{Console, Probe};
use serde::Serialize;
use serde_json::json;
use text::{table, units};
use vmm::{Mode, ScheduleReport};

use crate::latency::Latency;
use crate::limits::{CACHE_MIB, GUEST_MIB, parse_interval, size_in};
use crate::measure::{PAGES_PER_MIB, calibrate_tsc, median, median_of, millis};
use crate::output::OutputOptions;
use crate::plot::{Axes, Chart, Line};
use crate::qemu::{self, QemuProcess};

/// The time between two of the guest's dots, in microseconds.
const BEAT_US: f64 = 250.0;
/// The intervals of the schedules, in milliseconds.
const INTERVALS_MS: [u32; 2] = [1000, 100];
/// An interval after which no second checkpoint comes in time.
const ONE_DAY_MS: u32 = 86_400_000;
const GENERATIONS: usize = 8;
/// The guest whose misses are timed has this share of the first size, and a 32nd of that as cache.
const MISS_GUEST_DIVISOR: usize = 4;
const MISSES_PER_SWEEP: u64 = 2000;

#[derive(Args)]
pub struct Arguments {
    /// The sizes of the guests. The pause is measured for each, and all else for the first
    #[arg(long, value_name = "SIZE,...", default_value = "4G,12G", value_delimiter = ',', value_parser = size_in(GUEST_MIB))]
    sizes: Vec<usize>,
    /// The size of each guest's cache
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = size_in(CACHE_MIB))]
    cache: usize,
    /// The size of the hot set, which gets 15 of 16 writes
    #[arg(long, value_name = "SIZE", default_value = "16M", value_parser = units::parse_mib)]
    hot: usize,
    /// The number of idle clones
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = clap::value_parser!(u8).range(1..))]
    clones: u8,
    /// For how long the guest's work is counted in each run
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = parse_interval)]
    time: Duration,
    /// The number of runs of which each figure is the median
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    #[command(flatten)]
    pub(crate) output: OutputOptions,
}

/// One checkpoint of a busy guest, and a clone of it.
#[derive(Clone, Copy, Serialize)]
struct CloneRun {
    /// The pause as the VMM reports it.
    pause_ms: f64,
    /// The longest that the guest printed nothing meanwhile, which includes waiting for pages.
    silence_ms: f64,
    /// From the request for the checkpoint to its response.
    checkpoint_ms: f64,
    /// From the request for the checkpoint to the clone's first output.
    first_output_ms: f64,
}

/// The results for one size of guest.
#[derive(Serialize)]
struct SizeRow {
    memory_mib: usize,
    /// The guest's first checkpoint, for which the whole cache is dirty.
    first: CloneRun,
    /// The medians of later checkpoints, each after `--time` of work.
    later: CloneRun,
    migration_blackout_ms: f64,
}

#[derive(Serialize)]
struct ScheduleRow {
    interval_ms: u32,
    /// The guest's work as a share of that without a schedule, in alternating runs.
    work_ratio: f64,
    checkpoints_per_second: f64,
}

#[derive(Serialize)]
struct MissRow {
    transport: &'static str,
    plain_p50_us: f64,
    clone_p50_us: f64,
}

#[derive(Serialize)]
struct Results {
    qemu: String,
    qemu_save_and_restore_ms: f64,
    sizes: Vec<SizeRow>,
    schedules: Vec<ScheduleRow>,
    /// What each idle clone adds on the brick, in percent of the parent's memory.
    idle_clone_percent: f64,
    misses: Vec<MissRow>,
}

/// Starts the probe's `churn` with a dot at every beat.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "small and positive")]
fn churn(probe: &mut Probe, hot_mib: usize, cycles_per_us: f64) -> Result<()> {
    Ok(probe.churn((hot_mib * PAGES_PER_MIB) as u64, (BEAT_US * cycles_per_us) as u64, u64::MAX)?)
}

/// Waits for a guest's first dot, and returns when that arrived.
fn first_output(console: &mut Console) -> Result<Instant> {
    Ok(harness::wait_until("the guest runs", || Ok(console.unread().1.first().copied()))?)
}

fn put_schedule(vm: &VmmProcess, path: &Path, interval_ms: u32) -> Result<()> {
    Ok(vm.api.put("/checkpoint/schedule", json!({ "path": path, "interval_ms": interval_ms }))?)
}

/// Ends the schedule, and returns its last report.
fn end_schedule(vm: &VmmProcess) -> Result<ScheduleReport> {
    let report = vm.api.get("/checkpoint/schedule")?;
    Ok(vm.api.delete("/checkpoint/schedule").map(|()| report)?)
}

fn load(clone: &VmmProcess, path: &Path, cache_mib: usize) -> Result<()> {
    Ok(clone.api.put(
        "/checkpoint/load",
        json!({ "path": path, "resume_vm": true, "cache_mib": cache_mib }),
    )?)
}

/// A guest that has written all of its memory, on a brick behind loopback TCP.
struct Parent<'a> {
    options: &'a Arguments,
    testbed: &'a Testbed,
    vm: VmmProcess,
    brick: BrickProcess,
    path: PathBuf,
    cycles_per_us: f64,
}

impl<'a> Parent<'a> {
    fn boot(options: &'a Arguments, testbed: &'a Testbed, memory_mib: usize) -> Result<Self> {
        let capacity = memory_mib.next_multiple_of(128) * (usize::from(options.clones) + 4);
        let brick = testbed.spawn_brick(Transport::Tcp, capacity)?;
        let mut vm = testbed.spawn_probe_vm(memory_mib, &[&brick.url], options.cache)?;
        vm.probe().fill()?;
        let cycles_per_us = calibrate_tsc(&mut vm.probe())?;
        let mut parent = Self {
            options,
            testbed,
            vm,
            brick,
            path: testbed.unique_path("checkpoint"),
            cycles_per_us,
        };
        parent.work_per_second()?;
        Ok(parent)
    }

    /// Lets the guest work for `--time`, and leaves it working.
    fn work(&mut self) -> Result<()> {
        churn(&mut self.vm.probe(), self.options.hot, self.cycles_per_us)?;
        thread::sleep(self.options.time);
        Ok(())
    }

    fn work_per_second(&mut self) -> Result<f64> {
        let start = Instant::now();
        self.work()?;
        let (_, beats) = self.vm.probe().stop()?;
        let seconds = start.elapsed().as_secs_f64();
        let last = usize::try_from(beats)?.checked_sub(1).context("--time is too short")?;
        Ok(self.vm.probe().totals(last)?.accesses as f64 / seconds)
    }

    fn checkpoint_and_clone(&mut self) -> Result<CloneRun> {
        let mut clone = self.testbed.spawn_vmm()?;
        self.work()?;
        let start = Instant::now();
        put_schedule(&self.vm, &self.path, ONE_DAY_MS)?;
        let end = Instant::now();
        load(&clone, &self.path, self.options.cache)?;
        let first_output = first_output(&mut clone.console)?;
        let beats = self.vm.console.unread().1.windows(2);
        let gaps =
            beats.filter(|pair| pair[1] > start && pair[0] < end).map(|pair| pair[1] - pair[0]);
        let silence = gaps.max().context("the guest is silent")?;
        self.vm.probe().stop()?;
        clone.probe().stop()?;
        clone.process.terminate()?;
        Ok(CloneRun {
            pause_ms: end_schedule(&self.vm)?.pause_ms,
            silence_ms: millis(silence),
            checkpoint_ms: millis(end - start),
            first_output_ms: millis(first_output - start),
        })
    }

    fn measure_size(&mut self, memory_mib: usize) -> Result<SizeRow> {
        let first = self.checkpoint_and_clone()?;
        let runs = (0..self.options.runs)
            .map(|_| self.checkpoint_and_clone())
            .collect::<Result<Vec<_>>>()?;
        let later = CloneRun {
            pause_ms: median_of(&runs, |run| run.pause_ms),
            silence_ms: median_of(&runs, |run| run.silence_ms),
            checkpoint_ms: median_of(&runs, |run| run.checkpoint_ms),
            first_output_ms: median_of(&runs, |run| run.first_output_ms),
        };
        let destination = self.testbed.spawn_vmm()?;
        self.work()?;
        let migration_blackout_ms =
            self.vm.migrate(&destination.listen()?, Mode::Auto)?.blackout_ms;
        self.vm = destination;
        self.vm.probe().stop()?;
        Ok(SizeRow { memory_mib, first, later, migration_blackout_ms })
    }

    fn measure_schedule(&mut self, interval_ms: u32) -> Result<ScheduleRow> {
        let (mut ratios, mut rates) = (Vec::new(), Vec::new());
        for _ in 0..self.options.runs {
            let without = self.work_per_second()?;
            put_schedule(&self.vm, &self.path, interval_ms)?;
            let start = Instant::now();
            ratios.push(self.work_per_second()? / without);
            rates.push(
                (end_schedule(&self.vm)?.checkpoints - 1) as f64 / start.elapsed().as_secs_f64(),
            );
        }
        let [work_ratio, checkpoints_per_second] =
            [ratios, rates].map(|runs| median(runs).unwrap_or_default());
        Ok(ScheduleRow { interval_ms, work_ratio, checkpoints_per_second })
    }

    /// Returns what each halted clone adds on the brick, in percent of the parent's memory. Each one
    /// takes a checkpoint, so that none of its changes stays in its cache.
    fn measure_idle_clones(&mut self, memory_mib: usize) -> Result<f64> {
        let bytes_on_brick = || -> Result<u64> {
            let status = self.brick.status()?;
            Ok(status.sealed_bytes
                + status.leases.iter().map(|lease| lease.resident_bytes).sum::<u64>())
        };
        self.vm.probe().halt()?;
        self.vm.api.put("/checkpoint/create", json!({ "path": self.path }))?;
        // The brick merges the last two generations meanwhile.
        thread::sleep(Duration::from_secs(1));
        let (before, mut clones) = (bytes_on_brick()?, Vec::new());
        for _ in 0..self.options.clones {
            let mut clone = self.testbed.spawn_vmm()?;
            load(&clone, &self.path, *CACHE_MIB.start())?;
            clone.probe().stop()?;
            clone.probe().halt()?;
            clone
                .api
                .put("/checkpoint/create", json!({ "path": self.testbed.unique_path("clone") }))?;
            clones.push(clone);
        }
        let added = bytes_on_brick()?.saturating_sub(before) as f64 / clones.len() as f64;
        Ok(100.0 * added / (memory_mib << 20) as f64)
    }
}

impl Arguments {
    /// Fails if the options contradict each other.
    pub(crate) fn validate(&self) -> Result<()> {
        let smallest = self.sizes.iter().copied().min().unwrap_or_default();
        ensure!(smallest >= 256, "each size must be at least 256M");
        ensure!(
            (1..=smallest / 2).contains(&self.hot),
            "--hot must be from 1M to half of the smallest size"
        );
        Ok(())
    }

    pub(crate) fn run(self) -> Result<()> {
        let (testbed, memory_mib) = (Testbed::new(current_exe()?)?, self.sizes[0]);
        let (qemu, qemu_save_and_restore_ms) =
            (qemu::version()?, self.measure_qemu(&testbed, memory_mib)?);
        log::info!("a guest of {memory_mib} MiB");
        let mut parent = Parent::boot(&self, &testbed, memory_mib)?;
        let mut sizes = vec![parent.measure_size(memory_mib)?];
        let schedules = INTERVALS_MS.into_iter().map(|interval| parent.measure_schedule(interval));
        let schedules = schedules.collect::<Result<_>>()?;
        let idle_clone_percent = parent.measure_idle_clones(memory_mib)?;
        drop(parent);
        for &memory_mib in &self.sizes[1..] {
            log::info!("a guest of {memory_mib} MiB");
            sizes.push(Parent::boot(&self, &testbed, memory_mib)?.measure_size(memory_mib)?);
        }
        let misses = [(Transport::Tcp, "tcp"), (Transport::Unix, "unix")];
        let misses = misses
            .into_iter()
            .map(|(transport, name)| self.measure_misses(&testbed, transport, name));
        let misses = misses.collect::<Result<_>>()?;
        let results = Results {
            qemu,
            qemu_save_and_restore_ms,
            sizes,
            schedules,
            idle_clone_percent,
            misses,
        };
        results.print(self.clones)?;
        self.output.write(&results, &[results.chart()])
    }

    /// Returns the time from the request to save a busy guest under QEMU to its copy's first output.
    /// The file stays in the host's page cache.
    fn measure_qemu(&self, testbed: &Testbed, memory_mib: usize) -> Result<f64> {
        log::info!("QEMU with {memory_mib} MiB");
        let mut original = QemuProcess::spawn(testbed, memory_mib, &[])?;
        let mut probe = Probe(&mut original.console);
        probe.wait_until_ready()?;
        probe.fill()?;
        let cycles_per_us = calibrate_tsc(&mut probe)?;
        churn(&mut probe, self.hot, cycles_per_us)?;
        original.lift_bandwidth_limit()?;
        let mut copy = QemuProcess::spawn(testbed, memory_mib, &["-incoming", "defer"])?;
        let path = testbed.unique_path("qemu-state");
        let file = shell_words::quote(path.to_str().context("$TMPDIR is not UTF-8")?);

        let start = Instant::now();
        original.execute("stop", json!({}))?;
        original.execute("migrate", json!({ "uri": format!("exec:cat >{file}") }))?;
        original.wait_for_migration()?;
        copy.execute("migrate-incoming", json!({ "uri": format!("exec:cat {file}") }))?;
        copy.wait_for_migration()?;
        copy.execute("cont", json!({}))?;
        let elapsed = first_output(&mut copy.console)? - start;
        Ok(std::fs::remove_file(path).map(|()| millis(elapsed))?)
    }

    /// Times the misses of a plain guest, and of a clone of a clone, and so on, in turn. Each
    /// ancestor has written some pages, and its checkpoint is kept, so no layers can be merged.
    fn measure_misses(
        &self,
        testbed: &Testbed,
        transport: Transport,
        name: &'static str,
    ) -> Result<MissRow> {
        log::info!("misses over {name}");
        let memory_mib = self.sizes[0] / MISS_GUEST_DIVISOR;
        let cache_mib = (memory_mib / 32).max(*CACHE_MIB.start());
        let brick = testbed.spawn_brick(transport, 8 * memory_mib.next_multiple_of(128))?;
        let [plain, clone] =
            [(); 2].map(|()| testbed.spawn_probe_vm(memory_mib, &[&brick.url], cache_mib));
        let mut guests = [plain?, clone?];
        let cycles_per_us = calibrate_tsc(&mut guests[0].probe())?;
        for guest in &mut guests {
            guest.probe().fill()?;
            guest.probe().halt()?;
        }
        for _ in 0..GENERATIONS {
            let (path, mut child) = (testbed.unique_path("ancestor"), testbed.spawn_vmm()?);
            guests[1].api.put("/checkpoint/create", json!({ "path": path }))?;
            guests[1].process.terminate()?;
            load(&child, &path, cache_mib)?;
            child.probe().stop()?;
            child.probe().sweep(MISSES_PER_SWEEP, true)?;
            child.probe().halt()?;
            guests[1] = child;
        }
        let mut sweeps = [Vec::new(), Vec::new()];
        // The first two rounds fill the caches, and are left out.
        for round in 0..2 + self.runs as usize {
            for (guest, sweeps) in guests.iter_mut().zip(&mut sweeps) {
                guest.probe().stop()?;
                let accesses =
                    if round < 2 { (cache_mib * PAGES_PER_MIB) as u64 } else { MISSES_PER_SWEEP };
                sweeps.extend(Some(guest.probe().sweep(accesses, false)?).filter(|_| round >= 2));
                guest.probe().halt()?;
            }
        }
        let [plain, clone] =
            sweeps.map(|sweeps| Latency::new(&sweeps, cycles_per_us, Duration::ZERO));
        Ok(MissRow { transport: name, plain_p50_us: plain?.p50_us, clone_p50_us: clone?.p50_us })
    }
}

impl Results {
    fn print(&self, clones: u8) -> Result<()> {
        let header = [
            "MiB",
            "checkpoint",
            "pause ms",
            "silence ms",
            "blackout ms",
            "total ms",
            "to a clone ms",
        ];
        let rows = self.sizes.iter().flat_map(|row| {
            [("first", row.first), ("later", row.later)].map(|(name, run)| {
                let times = [
                    run.pause_ms,
                    run.silence_ms,
                    row.migration_blackout_ms,
                    run.checkpoint_ms,
                    run.first_output_ms,
                ];
                [row.memory_mib.to_string(), name.into()]
                    .into_iter()
                    .chain(times.map(|time| format!("{time:.1}")))
            })
        });
        table::print(&header, rows)?;
        println!();
        let (SizeRow { first, later, .. }, qemu_ms) =
            (&self.sizes[0], self.qemu_save_and_restore_ms);
        let to_clone = [("first", first), ("later", later)].map(|(name, run)| {
            (
                format!("{name} checkpoint and clone / QEMU's {qemu_ms:.0} ms"),
                run.first_output_ms / qemu_ms,
            )
        });
        let schedules = self.schedules.iter().map(|ScheduleRow { interval_ms, work_ratio, checkpoints_per_second }| {
            (format!("work with a checkpoint every {interval_ms} ms ({checkpoints_per_second:.1} a second) / none"), *work_ratio)
        });
        let idle = (
            format!("each of {clones} idle clones / the parent's memory"),
            self.idle_clone_percent / 100.0,
        );
        let misses = self.misses.iter().map(|MissRow { transport, plain_p50_us, clone_p50_us }| {
            (
                format!("{transport} miss after {GENERATIONS} generations / {plain_p50_us:.1} us"),
                clone_p50_us / plain_p50_us,
            )
        });
        let ratios = to_clone.into_iter().chain(schedules).chain([idle]).chain(misses);
        table::print(
            &["figure", "ratio"],
            ratios.map(|(name, ratio)| [name, format!("{ratio:.4}")]),
        )
    }

    fn chart(&self) -> Chart {
        let gib = |row: &SizeRow| row.memory_mib as f64 / 1024.0;
        let line = |name, figure: fn(&SizeRow) -> f64| {
            Line::new(name, self.sizes.iter().map(|row| (gib(row), figure(row))))
        };
        Chart {
            title: "The guest's pause (ms)".into(),
            x_label: "guest RAM (GiB)",
            axes: Axes::Linear,
            lines: vec![
                line("checkpoint", |row| row.later.pause_ms),
                line("migration", |row| row.migration_blackout_ms),
            ],
        }
    }
}
