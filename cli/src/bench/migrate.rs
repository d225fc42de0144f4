//! `brickvm bench migrate`: the same guest under brickvm and under QEMU, in one run.

use std::env::current_exe;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use harness::Site;
use images::Probe;
use remote_mem::PAGE_SIZE;
use serde::Serialize;
use serde_json::json;
use vmm::Mode;

use super::Output;
use super::contender::{Brickvm, Contender, Figures, Runner};
use super::plot::Chart;
use super::qemu::{self, Copying, Qemu};
use crate::{table, units};

const AUTO: &str = "brickvm auto";
const FLUSH: &str = "brickvm flush";
const HANDOFF: &str = "brickvm handoff";
const UNCLEANED: &str = "brickvm auto, cleaning off";
const PRE_COPY: &str = "QEMU pre-copy";
const POST_COPY: &str = "QEMU post-copy";

#[derive(Args)]
pub(crate) struct Arguments {
    /// The sizes of guest to move. The host needs RAM for the largest, and twice QEMU's largest
    #[arg(long, value_name = "SIZE,...", default_value = "1G,2G,4G,12G", value_delimiter = ',', value_parser = units::mebibytes)]
    sizes: Vec<usize>,
    /// The largest that QEMU moves too. Uniform writes and cleaning are measured at that size
    #[arg(long, value_name = "SIZE", default_value = "4G", value_parser = units::mebibytes)]
    qemu_up_to: usize,
    /// brickvm's cache
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = units::mebibytes)]
    cache: usize,
    /// The memory that gets 15 of 16 writes
    #[arg(long, value_name = "SIZE", default_value = "16M", value_parser = units::mebibytes)]
    hot: usize,
    /// Migrations to take each median of
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Writes {
    Hot,
    Uniform,
}

#[derive(Serialize)]
struct Row {
    memory_mib: usize,
    writes: Writes,
    contender: &'static str,
    /// `None` if it does not converge.
    medians: Option<Figures>,
    runs: Vec<Figures>,
}

#[derive(Serialize)]
struct Cleaning {
    on: bool,
    traffic_mib_per_second: f64,
    work_per_second: f64,
}

#[derive(Default)]
struct Results {
    rows: Vec<Row>,
    cleaning: Vec<Cleaning>,
}

impl Arguments {
    pub(crate) fn run(mut self) -> Result<()> {
        self.sizes.sort_unstable();
        self.sizes.dedup();
        ensure!(
            self.cache <= self.sizes[0] / 2,
            "for it to fill, --cache must be at most half of the smallest size"
        );
        let compared = self.sizes.iter().copied().rfind(|size| *size <= self.qemu_up_to);
        let version = compared.map(|_| qemu::version()).transpose()?;
        let main = compared.unwrap_or(self.sizes[0]);

        let (site, mut results) = (Site::new(current_exe()?)?, Results::default());
        for &size in &self.sizes {
            let workloads =
                if size == main { &[Writes::Hot, Writes::Uniform][..] } else { &[Writes::Hot] };
            self.under_brickvm(&site, size, workloads, &mut results)?;
            if size <= self.qemu_up_to {
                log::info!("filling {size} MiB under QEMU");
                let mut runner = Runner::new(Qemu::boot(&site, size)?)?;
                let ways = [(PRE_COPY, Copying::Before), (POST_COPY, Copying::After)];
                self.measure(&mut runner, size, workloads, &ways, &mut results)?;
                Probe(runner.contender.console()).verify()?;
            }
        }
        results.print(main, &self.sizes)?;
        let Results { rows, cleaning } = &results;
        let all = json!({ "qemu": version, "cache_mib": self.cache, "hot_mib": self.hot, "rows": rows, "cleaning": cleaning });
        self.output.write(&all, &results.charts(&self.sizes))
    }

    fn hot_pages(&self, writes: Writes) -> u64 {
        if writes == Writes::Hot { ((self.hot << 20) / PAGE_SIZE) as u64 } else { 0 }
    }

    fn under_brickvm(
        &self,
        site: &Site,
        size: usize,
        workloads: &[Writes],
        results: &mut Results,
    ) -> Result<()> {
        log::info!("filling {size} MiB under brickvm");
        let mut runner = Runner::new(Brickvm::boot(site, size, self.cache)?)?;
        let ways = [(AUTO, Mode::Auto), (FLUSH, Mode::Flush), (HANDOFF, Mode::Handoff)];
        self.measure(&mut runner, size, workloads, &ways, results)?;
        if workloads.contains(&Writes::Uniform) {
            let usual = runner.contender.set_max_dirty(self.cache)?;
            self.measure(&mut runner, size, &[Writes::Hot], &[(UNCLEANED, Mode::Auto)], results)?;
            for (on, max_dirty) in [(false, self.cache), (true, usual)] {
                runner.contender.set_max_dirty(max_dirty)?;
                let time = Duration::from_secs(2 * u64::from(self.runs.min(5)));
                let (traffic_mib_per_second, work_per_second) =
                    runner.steady_state(self.hot_pages(Writes::Hot), time)?;
                results.cleaning.push(Cleaning { on, traffic_mib_per_second, work_per_second });
            }
        }
        Ok(Probe(runner.contender.console()).verify()?)
    }

    fn measure<C: Contender>(
        &self,
        runner: &mut Runner<C>,
        memory_mib: usize,
        workloads: &[Writes],
        ways: &[(&'static str, C::Way)],
        results: &mut Results,
    ) -> Result<()> {
        for &writes in workloads {
            for &(contender, way) in ways {
                log::info!("  {contender}, {} writes", table::word(writes));
                let runs = (0..self.runs)
                    .map_while(|_| runner.measure(way, self.hot_pages(writes)).transpose());
                let runs = runs.collect::<Result<Vec<_>>>()?;
                let medians =
                    Figures::medians(&runs).filter(|_| runs.len() == usize::from(self.runs));
                results.rows.push(Row { memory_mib, writes, contender, medians, runs });
            }
        }
        Ok(())
    }
}

impl Row {
    fn cells(&self) -> Vec<String> {
        let mut cells =
            vec![self.memory_mib.to_string(), table::word(self.writes), self.contender.to_owned()];
        let Some(figures) = self.medians else {
            cells.push(format!("over {}", qemu::PATIENCE.as_millis()));
            return cells;
        };
        cells.extend(
            [figures.total_ms, figures.blackout_ms, figures.moved_mib]
                .map(|value| format!("{value:.1}")),
        );
        cells.extend([figures.work_before, figures.work_after].map(|value| format!("{value:.0}")));
        cells.push(figures.drain_fault_us.map_or("-".into(), |time| format!("{time:.0}")));
        cells
    }
}

impl Results {
    fn figures(&self, size: usize, contender: &str) -> Option<Figures> {
        let wanted = |row: &&Row| {
            (row.memory_mib, row.writes, row.contender) == (size, Writes::Hot, contender)
        };
        self.rows.iter().find(wanted)?.medians
    }

    fn print(&self, main: usize, sizes: &[usize]) -> Result<()> {
        let header = [
            "MiB",
            "writes",
            "contender",
            "total ms",
            "blackout ms",
            "moved MiB",
            "work before",
            "work after",
            "drain fault µs",
        ];
        table::print(&header, self.rows.iter().map(Row::cells))?;
        writeln!(
            io::stdout(),
            "\nWork is pages rewritten in a second. Steady state at {main} MiB:"
        )?;
        let cleaning = self.cleaning.iter().map(|row| {
            let on = if row.on { "on" } else { "off" };
            [
                on.into(),
                format!("{:.1}", row.traffic_mib_per_second),
                format!("{:.0}", row.work_per_second),
            ]
        });
        table::print(&["cleaning", "traffic MiB/s", "work"], cleaning)?;
        writeln!(io::stdout(), "\nRatios, with hot writes:")?;
        let ratios = self.ratios(main, sizes).into_iter();
        table::print(&[], ratios.filter_map(|(name, ratio)| Some([name, format!("{:.3}", ratio?)])))
    }

    fn ratios(&self, main: usize, sizes: &[usize]) -> Vec<(String, Option<f64>)> {
        type Figure = fn(Figures) -> Option<f64>;
        let (total, blackout, moved): (Figure, Figure, Figure) =
            (|it| Some(it.total_ms), |it| Some(it.blackout_ms), |it| Some(it.moved_mib));
        let of = |size, contender, figure: Figure| self.figures(size, contender).and_then(figure);
        let versus = |name: &str, ours, theirs: &[&'static str], figure| {
            let best =
                theirs.iter().filter_map(|theirs| of(main, *theirs, figure)).reduce(f64::min);
            (
                format!("{name}, at {main} MiB"),
                of(main, ours, figure).zip(best).map(|(ours, best)| ours / best),
            )
        };
        let (small, large) = (sizes[0], sizes[sizes.len() - 1]);
        let growth = |name: &str, figure| {
            let both =
                of(large, AUTO, figure).zip(of(small, AUTO, figure)).filter(|_| large > small);
            (
                format!("{name}, {large} MiB against {small} MiB"),
                both.map(|(large, small)| large / small),
            )
        };
        vec![
            versus("total time against QEMU's faster mode", AUTO, &[PRE_COPY, POST_COPY], total),
            versus("bytes moved against QEMU's leaner mode", AUTO, &[PRE_COPY, POST_COPY], moved),
            versus("blackout of flush against pre-copy", FLUSH, &[PRE_COPY], blackout),
            versus("blackout of handoff against post-copy", HANDOFF, &[POST_COPY], blackout),
            versus("drain fault of handoff against post-copy", HANDOFF, &[POST_COPY], |it| {
                it.drain_fault_us
            }),
            growth("total time", total),
            growth("blackout", blackout),
        ]
    }

    fn charts(&self, sizes: &[usize]) -> [Chart; 3] {
        let gib = |size: usize| size as f64 / 1024.0;
        let chart = |title: &str, figure: fn(Figures) -> f64| {
            let line = |contender: &str| {
                let points = sizes
                    .iter()
                    .filter_map(|size| Some((gib(*size), figure(self.figures(*size, contender)?))));
                (contender.to_owned(), points.collect())
            };
            let ticks = sizes.iter().map(|size| (gib(*size), gib(*size).to_string())).collect();
            let lines = [AUTO, FLUSH, HANDOFF, PRE_COPY, POST_COPY].map(line).into();
            Chart { title: title.to_owned(), x_label: "guest RAM (GiB)", ticks, lines }
        };
        [
            chart("Total time (ms)", |it| it.total_ms),
            chart("Blackout (ms)", |it| it.blackout_ms),
            chart("Bytes moved (MiB)", |it| it.moved_mib),
        ]
    }
}
