//! `brickvm bench faults`.
//!
//! The probe visits its pages in a random order that always misses, and times each first access.
//! The product and the floor take turns, so that both meet the same weather.

use std::env::current_exe;
use std::io;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::Args;
use harness::{Site, Transport, VmmProcess};
use hdrhistogram::Histogram;
use images::{Console, Probe, Sweep};
use remote_mem::{Floor, PAGE_SIZE};
use serde::Serialize;
use serde_json::json;
use vmm::{BootSource, Settings, Vmm};

use super::plot::Chart;
use super::{Output, cycles_per_us};
use crate::{table, units};

const TURNS: u64 = 10;
const PLOTTED: [f64; 6] = [50.0, 75.0, 90.0, 97.0, 99.0, 99.9];

#[derive(Args)]
pub(crate) struct Arguments {
    /// The guest's RAM
    #[arg(long, value_name = "SIZE", default_value = "512M", value_parser = units::mebibytes)]
    memory: usize,
    /// Its cache
    #[arg(long, value_name = "SIZE", default_value = "64M", value_parser = units::mebibytes)]
    cache: usize,
    /// Faults to time for each row
    #[arg(long, value_name = "N", default_value_t = 50_000, value_parser = clap::value_parser!(u64).range(TURNS..1 << 32))]
    faults: u64,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Row {
    transport: &'static str,
    access: &'static str,
    brickvm: Latency,
    floor: Latency,
}

#[derive(Serialize)]
struct Latency {
    p50_us: f64,
    p99_us: f64,
    p999_us: f64,
    mean_us: f64,
    faults_per_second: f64,
    #[serde(skip)]
    curve: Vec<(f64, f64)>,
}

impl Latency {
    fn of(sweeps: &[Sweep], cycles_per_us: f64) -> Result<Self> {
        let mut cycles = Histogram::<u64>::new(3)?;
        sweeps
            .iter()
            .flat_map(|sweep| &sweep.samples)
            .try_for_each(|(took, count)| cycles.record_n(*took, *count))?;
        let at = |percentile| cycles.value_at_percentile(percentile) as f64 / cycles_per_us;
        let seconds =
            sweeps.iter().map(|sweep| sweep.cycles).sum::<u64>() as f64 / cycles_per_us / 1e6;
        Ok(Self {
            p50_us: at(50.0),
            p99_us: at(99.0),
            p999_us: at(99.9),
            mean_us: cycles.mean() / cycles_per_us,
            faults_per_second: cycles.len() as f64 / seconds,
            curve: PLOTTED.map(|percentile| (rarity(percentile), at(percentile))).into(),
        })
    }
}

/// One access in so many is slower than `percentile`.
fn rarity(percentile: f64) -> f64 {
    100.0 / (100.0 - percentile)
}

/// The probe in this process, on RAM that a [`Floor`] serves. It is paused between turns.
struct FloorGuest {
    vmm: Vmm,
    console: Console,
    _floor: Floor,
}

impl FloorGuest {
    fn new(site: &Site, memory_mib: usize, transport: Transport) -> Result<Self> {
        let ((input, typed), (shown, output)) = (io::pipe()?, io::pipe()?);
        let (vmm, mut console) = (
            Vmm::new(Settings::default(), vmm::Console::new(input, output)?),
            Console::new(typed, shown),
        );
        let mut boot = BootSource::default();
        (boot.kernel, boot.command_line) = (site.probe().to_owned(), Some(String::new()));
        vmm.configure(|config| (config.boot, config.memory_mib) = (Some(boot), memory_mib))?;
        vmm.start()?;
        Probe(&mut console).ready()?;
        Probe(&mut console).fill()?;
        vmm.pause()?;
        let ram: Arc<_> = vmm.local_ram().context("its RAM is local")?;
        Ok(Self { _floor: Floor::start(ram, transport == Transport::Tcp)?, vmm, console })
    }

    fn sweep(&mut self, faults: u64, write: bool) -> Result<Sweep> {
        self.vmm.resume()?;
        let sweep = Probe(&mut self.console).sweep(faults, write)?;
        Ok(self.vmm.pause().map(|()| sweep)?)
    }
}

fn sweep(vm: &mut VmmProcess, faults: u64, write: bool) -> Result<Sweep> {
    vm.set_paused(false)?;
    let sweep = vm.probe().sweep(faults, write)?;
    Ok(vm.set_paused(true).map(|()| sweep)?)
}

impl Arguments {
    pub(crate) fn run(self) -> Result<()> {
        let pages = |mib: usize| (mib * ((1 << 20) / PAGE_SIZE)) as u64;
        ensure!(
            self.cache <= self.memory / 4,
            "for every access to miss, --cache must be at most a quarter of --memory"
        );
        // The floor serves each page once, and the probe keeps a few MiB for itself.
        let room = pages(self.memory.saturating_sub(8)) / 2;
        ensure!(
            self.faults <= room,
            "this guest has pages for {room} --faults; give it more --memory"
        );

        let (mut site, mut rows) = (Site::new(current_exe()?)?, Vec::new());
        for (transport, name) in
            [(Transport::Unix, "unix"), (Transport::Tcp, "tcp"), (Transport::Tcp, "tls")]
        {
            // Its floor has none.
            if name == "tls" {
                site.use_tls()?;
            }
            log::info!("timing faults over {name}");
            let mut floor = FloorGuest::new(&site, self.memory, transport)?;
            let brick = site.brick(transport, self.memory)?;
            let mut vm = site.probe_vm(self.memory, &[&brick.url], self.cache)?;
            vm.probe().fill()?;
            let rate = cycles_per_us(&mut vm.probe())?;
            for (write, access) in [(false, "read"), (true, "write")] {
                // Fills the cache with what this row will evict: clean pages, or dirty ones.
                sweep(&mut vm, pages(self.cache), write)?;
                let (mut ours, mut bare) = (Vec::new(), Vec::new());
                for _ in 0..TURNS {
                    ours.push(sweep(&mut vm, self.faults / TURNS, write)?);
                    bare.push(floor.sweep(self.faults / TURNS, write)?);
                }
                rows.push(Row {
                    transport: name,
                    access,
                    brickvm: Latency::of(&ours, rate)?,
                    floor: Latency::of(&bare, rate)?,
                });
            }
        }
        print(&rows)?;
        let results = json!({ "memory_mib": self.memory, "cache_mib": self.cache, "faults": self.faults, "rows": rows });
        self.output.write(&results, &rows.chunks(2).map(chart).collect::<Vec<_>>())
    }
}

fn print(rows: &[Row]) -> Result<()> {
    let lines = rows.iter().flat_map(|row| {
        [("brickvm", &row.brickvm), ("floor", &row.floor)].map(|(pager, latency)| {
            let times = [latency.p50_us, latency.p99_us, latency.p999_us, latency.mean_us]
                .map(|time| format!("{time:.1}"));
            let rest = [
                format!("{:.0}", latency.faults_per_second),
                format!("{:.2}", latency.p50_us / row.floor.p50_us),
            ];
            [row.transport, row.access, pager]
                .map(str::to_owned)
                .into_iter()
                .chain(times)
                .chain(rest)
        })
    });
    table::print(
        &[
            "transport",
            "access",
            "pager",
            "p50 µs",
            "p99 µs",
            "p99.9 µs",
            "mean µs",
            "faults/s",
            "p50 / floor",
        ],
        lines,
    )
}

fn chart(rows: &[Row]) -> Chart {
    let lines = |pager, latency: fn(&Row) -> &Latency| {
        rows.iter()
            .map(move |row| (format!("{pager}, {}s", row.access), latency(row).curve.clone()))
    };
    Chart {
        title: format!("Fault latency over {} (µs)", rows[0].transport),
        x_label: "percentile",
        ticks: [50.0, 90.0, 99.0, 99.9]
            .map(|percentile| (rarity(percentile), percentile.to_string()))
            .into(),
        lines: lines("brickvm", |row| &row.brickvm)
            .chain(lines("floor", |row| &row.floor))
            .collect(),
    }
}
