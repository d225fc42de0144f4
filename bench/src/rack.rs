//! `brickvm bench rack`: replays a trace of arriving VMs through the real placement code.
//!
//! It reports what a placement costs in a large rack, and how much memory is stranded there, against
//! fixed servers of the same total size.

use std::io::{self, Write};

use anyhow::Result;
use clap::Args;
use rack::simulation::{self, Mix, Summary};
use serde_json::json;
use text::table;

use crate::measure::median;
use crate::output::OutputOptions;
use crate::plot::{Axes, Chart, Line};

/// The lengths of the trace at which the two kinds of hardware are compared, in percent of `--vms`.
const LOAD_PERCENTS: [usize; 6] = [25, 50, 75, 100, 125, 150];
const TIMED_RUNS: usize = 5;

#[derive(Args)]
pub struct Arguments {
    /// The number of bricks, of which half are compute bricks
    #[arg(long, value_name = "N", default_value_t = 9216, value_parser = clap::value_parser!(u32).range(20..=1_000_000))]
    bricks: u32,
    /// The number of VMs that arrive
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(100..=10_000_000))]
    vms: u32,
    /// Give the VMs half of the memory for each vCPU, so that they no longer match the hardware
    #[arg(long)]
    compute_heavy: bool,
    /// The seed of the random trace
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[command(flatten)]
    pub(crate) output: OutputOptions,
}

/// The median time that it takes to place `vms` on `bricks`.
struct Timing {
    bricks: usize,
    vms: usize,
    seconds: f64,
}

impl Timing {
    fn measure(bricks: usize, vms: usize, seed: u64, mix: Mix) -> Self {
        let runs = (0..TIMED_RUNS).map(|_| simulation::run(bricks, vms, seed, mix, true).seconds);
        Self { bricks, vms, seconds: median(runs).unwrap_or_default() }
    }

    fn us_per_vm(&self) -> f64 {
        1e6 * self.seconds / self.vms as f64
    }

    fn cells(&self) -> [String; 4] {
        [
            self.bricks.to_string(),
            self.vms.to_string(),
            format!("{:.3}", self.seconds),
            format!("{:.1}", self.us_per_vm()),
        ]
    }
}

/// One kind of hardware, and the result of the simulation on it at each load.
struct Series {
    hardware: &'static str,
    results: [Summary; LOAD_PERCENTS.len()],
}

impl Arguments {
    pub(crate) fn run(self) -> Result<()> {
        let (bricks, vms) = (self.bricks as usize, self.vms as usize);
        let mix = if self.compute_heavy { Mix::ComputeHeavy } else { Mix::Balanced };
        let mut out = io::stdout();
        writeln!(
            out,
            "This is a simulation: a seeded trace of VMs, through the real placement code.\n"
        )?;
        let full = Timing::measure(bricks, vms, self.seed, mix);
        let tenth = Timing::measure(bricks / 10, vms / 10, self.seed, mix);
        table::print(&["Bricks", "VMs", "Seconds", "µs for each"], [full.cells(), tenth.cells()])?;
        let ratio = full.us_per_vm() / tenth.us_per_vm();
        writeln!(
            out,
            "\nA placement costs {ratio:.2} times as much as with a tenth of the bricks.\n"
        )?;

        let loads = LOAD_PERCENTS.map(|percent| vms * percent / 100);
        let simulate = |hardware, is_pooled| Series {
            hardware,
            results: loads.map(|vms| simulation::run(bricks, vms, self.seed, mix, is_pooled)),
        };
        let series = [simulate("pooled bricks", true), simulate("fixed servers", false)];
        print(&loads, &series)?;

        let [pooled, fixed] = &series;
        let results = json!({
            "simulation": true,
            "seconds": full.seconds,
            "cost_against_a_tenth": ratio,
            "pooled": pooled.results,
            "fixed": fixed.results,
        });
        self.output.write(&results, &charts(&loads, &series))
    }
}

fn print(loads: &[usize], series: &[Series]) -> Result<()> {
    let header = [
        "VMs",
        "Hardware",
        "Refused",
        "Memory stranded",
        "Compute off (ideal)",
        "Memory off (ideal)",
        "Memory in the tray",
    ];
    let percent = |share: f64| format!("{:.1}%", 100.0 * share);
    let mut rows = Vec::new();
    for (index, vms) in loads.iter().enumerate() {
        for Series { hardware, results } in series {
            let result = &results[index];
            rows.push([
                vms.to_string(),
                (*hardware).into(),
                result.refused.to_string(),
                percent(result.stranded_memory),
                format!(
                    "{} ({})",
                    percent(result.idle_compute),
                    percent(result.ideal_idle_compute)
                ),
                format!("{} ({})", percent(result.idle_memory), percent(result.ideal_idle_memory)),
                percent(result.memory_in_tray),
            ]);
        }
    }
    table::print(&header, rows)
}

fn charts(loads: &[usize], series: &[Series]) -> [Chart; 3] {
    let chart = |title: &str, share: fn(&Summary) -> f64| {
        let line = |series: &Series| {
            let thousands = loads.iter().map(|vms| *vms as f64 / 1e3);
            let percents = series.results.iter().map(|result| 100.0 * share(result));
            Line::new(series.hardware, thousands.zip(percents))
        };
        Chart {
            title: format!("{title}, % (simulated)"),
            x_label: "Thousands of VMs that have arrived",
            axes: Axes::Linear,
            lines: series.iter().map(line).collect(),
        }
    };
    [
        chart("Stranded memory", |result| result.stranded_memory),
        chart("Memory that could be off", |result| result.idle_memory),
        chart("Compute that could be off", |result| result.idle_compute),
    ]
}
