//! `brickvm bench shared`: scans, locks, releases and functions on shared segments.
//!
//! Each figure stands beside its baseline from the same run. All bricks are on loopback TCP, with one
//! replica. A probe is paused while another is timed, because an idle one spins.

use std::env::current_exe;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use harness::{BrickProcess, Testbed, Transport, VmmProcess};
use images::SHARED_TOOLS;
use remote_mem::compute::{Builtin, Call, Function};
use remote_mem::{LeaseSettings, PAGE_SIZE, SharedAccess, SharedSegment, SharedSession};
use serde::Serialize;
use serde_json::json;
use text::table;

use crate::latency::Latency;
use crate::limits::size_in;
use crate::measure::{PAGES_PER_MIB, PROBE_RESERVED_MIB, calibrate_tsc, median, millis};
use crate::output::OutputOptions;
use crate::plot::{Axes, Chart, Line};

const MIB: usize = 1 << 20;
/// What a search looks for. It is the last word of the data.
const NEEDLE: &str = "a-needle";
const SMALL_SEGMENT_MIB: usize = 4;
/// The bandwidth of the link on which functions are timed.
const LINK: &str = "10Gbit";

#[derive(Args)]
pub struct Arguments {
    /// The size of the data that is scanned, summed and searched, from 32M to 2G
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = size_in(32..=2048))]
    data: usize,
    /// The cache of the segment, and of the RAM that it is compared with
    #[arg(long, value_name = "SIZE", default_value = "64M", value_parser = size_in(8..=512))]
    cache: usize,
    /// The number of VMs that read the data
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u8).range(1..=64))]
    vms: u8,
    /// The size of the segment whose releases are compared with those of a segment of 4M
    #[arg(long, value_name = "SIZE", default_value = "4G", value_parser = size_in(4..=32 << 10))]
    large: usize,
    /// The number of locks, releases and faults in each run
    #[arg(long, value_name = "N", default_value_t = 5000, value_parser = clap::value_parser!(u32).range(100..))]
    operations: u32,
    /// The number of runs of which each figure is the median
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    #[command(flatten)]
    pub(crate) output: OutputOptions,
}

/// One figure and its baseline, in each run.
#[derive(Serialize)]
struct Row {
    figure: String,
    baseline: &'static str,
    unit: &'static str,
    runs: Vec<[f64; 2]>,
}

impl Row {
    fn new(
        figure: impl Into<String>,
        baseline: &'static str,
        unit: &'static str,
        runs: Vec<[f64; 2]>,
    ) -> Self {
        Self { figure: figure.into(), baseline, unit, runs }
    }

    fn ratios(&self) -> impl Iterator<Item = f64> {
        self.runs.iter().map(|[value, baseline]| value / baseline)
    }

    fn cells(&self) -> [String; 5] {
        let [value, baseline] =
            [0, 1].map(|side| median(self.runs.iter().map(|run| run[side])).unwrap_or(0.0));
        let ratio = median(self.ratios()).unwrap_or(0.0);
        let ratio =
            if ratio < 0.01 { format!("1/{:.0}", 1.0 / ratio) } else { format!("{ratio:.2}") };
        [
            self.figure.clone(),
            format!("{value:.0} {}", self.unit),
            self.baseline.into(),
            format!("{baseline:.0} {}", self.unit),
            ratio,
        ]
    }
}

/// Returns a row for each of the figures that `run` gives, with their baselines, in `runs` calls.
fn repeat<const N: usize>(
    runs: u8,
    mut run: impl FnMut() -> Result<[[f64; 2]; N]>,
) -> Result<[Vec<[f64; 2]>; N]> {
    let all = (0..runs).map(|_| run()).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|index| all.iter().map(|run| run[index]).collect()))
}

/// Runs `work` on a paused probe, and pauses it again.
fn resumed<T>(vm: &mut VmmProcess, work: impl FnOnce(&mut VmmProcess) -> Result<T>) -> Result<T> {
    vm.set_paused(false)?;
    let result = work(vm)?;
    vm.set_paused(true)?;
    Ok(result)
}

/// A segment on a brick of its own.
struct Segment {
    segment: SharedSegment,
    brick: BrickProcess,
}

impl Segment {
    /// Creates a segment of random data that ends with [`NEEDLE`], on a brick with these `options`.
    fn new(testbed: &Testbed, mib: usize, options: &[&str]) -> Result<Self> {
        let brick = testbed.spawn_brick_with(&testbed.listen_url(Transport::Tcp), mib, options)?;
        let segment = SharedSegment::create(
            std::slice::from_ref(&brick.url),
            mib * MIB,
            &LeaseSettings::default(),
        )?;
        let session = SharedSession::attach(
            segment.clone(),
            SharedAccess::Unmapped,
            LeaseSettings::default(),
        )?;
        session.activate();
        let (mut rng, mut chunk) = (fastrand::Rng::with_seed(1), vec![0; MIB]);
        for offset in (0..segment.size()).step_by(MIB) {
            rng.fill(&mut chunk);
            session.write(offset, &chunk)?;
        }
        session.write(segment.size() - NEEDLE.len(), NEEDLE.as_bytes())?;
        session.close()?;
        Ok(Self { segment, brick })
    }

    /// Boots a probe with local RAM that has the segment, and leaves it paused. Returns the segment's address too.
    fn attach(
        &self,
        testbed: &Testbed,
        cache_mib: usize,
        read_only: bool,
    ) -> Result<(VmmProcess, u64)> {
        let mut vm = testbed.spawn_vmm()?;
        vm.api.put(
            "/shared-memory/data",
            json!({ "segment": self.segment, "cache_mib": cache_mib, "read_only": read_only }),
        )?;
        vm.boot_probe(testbed, 2 * PROBE_RESERVED_MIB, &[], 0)?;
        let (address, _) = vm.probe().shared_memory()?;
        vm.set_paused(true)?;
        Ok((vm, address))
    }

    /// Returns the RAM that the brick has taken for memory that it lends, in MiB.
    fn stored_mib(&self) -> Result<f64> {
        let files = std::fs::read_dir(format!("/proc/{}/fd", self.brick.process.id()))?.flatten();
        let memfds = files.filter(|file| {
            file.path().read_link().is_ok_and(|link| link.to_string_lossy().starts_with("/memfd:"))
        });
        let blocks: u64 =
            memfds.filter_map(|file| Some(file.path().metadata().ok()?.blocks())).sum();
        Ok(blocks as f64 * 512.0 / MIB as f64)
    }
}

/// Returns the bytes that have passed over loopback, in both directions and with their headers.
fn loopback_bytes() -> Result<f64> {
    let table = std::fs::read_to_string("/proc/net/dev")?;
    let row = table.lines().find_map(|line| line.trim().strip_prefix("lo:")).unwrap_or_default();
    Ok(row.split_whitespace().next().unwrap_or_default().parse()?)
}

/// One run of the benchmark.
struct Bench<'a> {
    options: &'a Arguments,
    testbed: Testbed,
    /// A probe whose own RAM is paged, and its brick.
    baseline: (VmmProcess, BrickProcess),
    cycles_per_us: f64,
}

impl<'a> Bench<'a> {
    fn new(options: &'a Arguments) -> Result<Self> {
        let (testbed, memory_mib) =
            (Testbed::new(current_exe()?)?, PROBE_RESERVED_MIB + options.data);
        let brick = testbed.spawn_brick(Transport::Tcp, memory_mib)?;
        let mut vm = testbed.spawn_probe_vm(memory_mib, &[&brick.url], options.cache)?;
        vm.probe().fill()?;
        let cycles_per_us = calibrate_tsc(&mut vm.probe())?;
        vm.set_paused(true)?;
        Ok(Self { options, testbed, baseline: (vm, brick), cycles_per_us })
    }

    fn scans(&mut self) -> Result<[Row; 3]> {
        let Arguments { data, cache, vms, runs, .. } = *self.options;
        let segment = Segment::new(&self.testbed, data, &[])?;
        let attach = |index| segment.attach(&self.testbed, cache, index > 0);
        // The first may write, which costs it a twin of each page.
        let mut guests = (0..=vms).map(attach).collect::<Result<Vec<_>>>()?;
        let (pages, cycles_per_us) = ((data * PAGES_PER_MIB) as u64, self.cycles_per_us);
        let scan = |vm: &mut VmmProcess, address| {
            let (checksum, cycles) = resumed(vm, |vm| Ok(vm.probe().scan(address, pages)?))?;
            anyhow::Ok((checksum, data as f64 * 1e6 * cycles_per_us / cycles as f64))
        };
        let (own, own_address) = (&mut self.baseline.0, (PROBE_RESERVED_MIB * MIB) as u64);
        // This writes back what the fill has left in the cache.
        scan(own, own_address)?;
        let [readers, writer] = repeat(runs, || {
            let baseline = scan(own, own_address)?.1;
            let results = guests
                .iter_mut()
                .map(|(vm, address)| scan(vm, *address))
                .collect::<Result<Vec<_>>>()?;
            ensure!(
                results.iter().all(|(checksum, _)| *checksum == results[0].0),
                "the guests have read different bytes"
            );
            let reader = median(results[1..].iter().map(|(_, speed)| *speed)).unwrap_or(0.0);
            Ok([[reader, baseline], [results[0].1, baseline]])
        })?;
        Ok([
            Row::new(
                format!("brick RAM for {vms} readers"),
                "the data",
                "MiB",
                vec![[segment.stored_mib()?, data as f64]],
            ),
            Row::new("a reader's scan", "of paged RAM", "MiB/s", readers),
            Row::new("a writer's scan", "of paged RAM", "MiB/s", writer),
        ])
    }

    fn lock_passes(&mut self) -> Result<Row> {
        let (segment, times) =
            (Segment::new(&self.testbed, 1, &[])?, self.options.operations.into());
        let mut vms = [
            segment.attach(&self.testbed, 1, false)?.0,
            segment.attach(&self.testbed, 1, false)?.0,
        ];
        let [runs] = repeat(self.options.runs, || {
            let sweep = resumed(&mut self.baseline.0, |vm| Ok(vm.probe().sweep(times, false)?))?;
            let fault = Latency::new(&[sweep], self.cycles_per_us, Duration::ZERO)?.p50_us;
            vms.iter_mut().try_for_each(|vm| anyhow::Ok(vm.probe().begin_count(times)?))?;
            vms.iter().try_for_each(|vm| vm.set_paused(false))?;
            let [first, _] = [vms[0].probe().wait_for_count()?, vms[1].probe().wait_for_count()?];
            vms.iter().try_for_each(|vm| vm.set_paused(true))?;
            // Between two of its turns, the lock has gone to the other VM and come back.
            let (turns, cycles) = first;
            ensure!(turns > 1, "the VMs have not taken turns; ask for more --operations");
            Ok([[cycles as f64 / self.cycles_per_us / (2 * (turns - 1)) as f64, fault]])
        })?;
        Ok(Row::new("a lock passed with one page", "a remote fault", "µs", runs))
    }

    fn releases(&self) -> Result<Row> {
        let Arguments { large, cache, operations, runs, .. } = *self.options;
        let mut sides = Vec::new();
        for mib in [large, SMALL_SEGMENT_MIB] {
            let segment = Segment::new(&self.testbed, mib, &[])?;
            let (mut vm, address) = segment.attach(&self.testbed, cache, false)?;
            // The scan fills the cache.
            resumed(&mut vm, |vm| Ok(vm.probe().scan(address, (mib * PAGES_PER_MIB) as u64)?))?;
            sides.push((vm, segment));
        }
        let [runs] = repeat(runs, || {
            let mut times = [0.0; 2];
            for (time, (vm, _)) in times.iter_mut().zip(&mut sides) {
                let pages = (SMALL_SEGMENT_MIB * MIB / PAGE_SIZE) as u64;
                let cycles = resumed(vm, |vm| Ok(vm.probe().release(operations.into(), pages)?))?;
                *time = cycles as f64 / self.cycles_per_us / f64::from(operations);
            }
            Ok([times])
        })?;
        Ok(Row::new(format!("a release of one page in {large} MiB"), "in 4 MiB", "µs", runs))
    }

    fn functions(&self) -> Result<Vec<Row>> {
        let Arguments { data, cache, runs, .. } = *self.options;
        let mut segment = Segment::new(
            &self.testbed,
            data,
            &["--compute", "--compute-time", "1min", "--bandwidth", LINK],
        )?;
        let (mut vm, _) = segment.attach(&self.testbed, cache, true)?;
        let mut rows = Vec::new();
        for (name, builtin, argument) in
            [("sum", Builtin::Sum, ""), ("search", Builtin::Search, NEEDLE)]
        {
            let module =
                SHARED_TOOLS.iter().find(|(file, _)| file.strip_suffix(".wat") == Some(name));
            let module = Function::Module(module.expect("each has an example").1.into());
            let [time, traffic, wasm] = repeat(runs, || {
                let measure = |work: &mut dyn FnMut() -> Result<u64>| {
                    let (start, bytes) = (Instant::now(), loopback_bytes()?);
                    anyhow::Ok((
                        work()?,
                        millis(start.elapsed()),
                        (loopback_bytes()? - bytes) / 1024.0,
                    ))
                };
                let beside =
                    resumed(&mut vm, |vm| measure(&mut || Ok(vm.probe().call(name, argument)?)))?;
                let in_guest = resumed(&mut vm, |vm| {
                    measure(&mut || {
                        Ok(if argument.is_empty() {
                            vm.probe().sum_shared()?
                        } else {
                            vm.probe().search_shared(argument)?
                        })
                    })
                })?;
                let mut from_host = |function| {
                    let call = Call { function, range: 0..data * MIB, argument: argument.into() };
                    measure(&mut || {
                        Ok(segment.segment.compute(&call, &LeaseSettings::default())?.value)
                    })
                };
                let (native, wasm) =
                    (from_host(Function::Builtin(builtin))?, from_host(module.clone())?);
                ensure!(
                    [in_guest.0, native.0, wasm.0] == [beside.0; 3],
                    "the results of {name} differ"
                );
                Ok([[beside.1, in_guest.1], [beside.2, in_guest.2], [wasm.1, native.1]])
            })?;
            rows.push(Row::new(format!("{name} beside the data"), "in the guest", "ms", time));
            rows.push(Row::new(
                format!("the traffic of that {name}"),
                "in the guest",
                "KiB",
                traffic,
            ));
            rows.push(Row::new(format!("{name} in WebAssembly"), "built in", "ms", wasm));
        }
        Ok(rows)
    }
}

impl Arguments {
    /// Fails if the options contradict each other.
    pub(crate) fn validate(&self) -> Result<()> {
        ensure!(
            self.cache <= self.data / 4,
            "for every access to miss, --cache must be at most a quarter of --data"
        );
        Ok(())
    }

    pub(crate) fn run(self) -> Result<()> {
        let mut bench = Bench::new(&self)?;
        log::info!("scanning");
        let mut rows = Vec::from(bench.scans()?);
        log::info!("timing locks and releases");
        rows.extend([bench.lock_passes()?, bench.releases()?]);
        log::info!("timing functions");
        rows.extend(bench.functions()?);

        table::print(
            &["figure", "measured", "baseline", "measured", "ratio"],
            rows.iter().map(Row::cells),
        )?;
        writeln!(
            io::stdout(),
            "\nFunctions are timed on an emulated link of {LINK}/s. Their traffic is all that loopback has carried meanwhile."
        )?;
        let line = |row: &Row| Line::new(&row.figure, (1..).map(f64::from).zip(row.ratios()));
        let chart = Chart {
            title: "Each figure against its baseline".into(),
            x_label: "run",
            axes: Axes::Linear,
            lines: rows.iter().map(line).collect(),
        };
        self.output.write(
            &json!({ "data_mib": self.data, "cache_mib": self.cache, "rows": rows }),
            &[chart],
        )
    }
}
