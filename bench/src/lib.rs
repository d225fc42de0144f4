//! The benchmarks behind `brickvm bench`.
//!
//! Each figure is reported beside a baseline from the same run: local RAM, QEMU, or a *floor*. A
//! floor is a bare userfaultfd loop that does the least work that any pager must do.
//!
//! | Module | Job |
//! |---|---|
//! | `apps`, `boot`, `cache`, `checkpoint`, `elastic`, `faults`, `idle`, `migrate`, `rack`, `scan`, `shared`, `sizing` | One [`Benchmark`] each, with its options |
//! | `limits` | The ranges of the options, and parsers that enforce them |
//! | `link` | The options that choose a transport or a running brick, and guests that use them |
//! | `floor` | The floors for pages and for extents, and the guests that run on them |
//! | `sys` | The floors' userfaultfd and huge pages: all of the `unsafe` code |
//! | `qemu` | Runs the installed QEMU |
//! | `measure`, `latency` | Clocks, units, medians and percentiles |
//! | `output`, `plot` | The files of `--json` and `--plot` |

mod apps;
mod boot;
mod cache;
mod checkpoint;
mod elastic;
mod faults;
mod floor;
mod idle;
mod latency;
mod limits;
mod link;
mod measure;
mod migrate;
mod output;
mod plot;
mod qemu;
mod rack;
mod scan;
mod shared;
mod sizing;
mod sys;

use anyhow::Result;
use clap::Subcommand;
use clap::error::ErrorKind;

use output::OutputOptions;

/// A subcommand of `brickvm bench`.
#[derive(Subcommand)]
pub enum Benchmark {
    /// Measure how much slower programs run on a brick than on local RAM
    Apps(apps::Arguments),
    /// Measure boot time and the VMM's memory overhead, against QEMU's microvm
    Boot(boot::Arguments),
    /// Measure page fault latency as a guest sees it, against a bare userfaultfd loop
    Faults(faults::Arguments),
    /// Measure prefetch, replacement policies, and the slowdown by cache size and link latency
    Cache(cache::Arguments),
    /// Measure sequential read throughput, against a bare loop that moves huge pages
    Scan(scan::Arguments),
    /// Measure live migration, against QEMU's pre-copy and post-copy
    Migrate(migrate::Arguments),
    /// Measure checkpoints and clones, against QEMU's save and restore
    Checkpoint(checkpoint::Arguments),
    /// Measure scans, locks and functions on shared segments, against paged RAM and the guest itself
    Shared(shared::Arguments),
    /// Measure a halted guest's CPU use and migration blackout, by guest size
    Idle(idle::Arguments),
    /// Simulate how closely an elastic VM follows its demand, and measure discards against fetches
    Elastic(elastic::Arguments),
    /// Measure how a cache with max_stall_percent follows a working set that changes
    Sizing(sizing::Arguments),
    /// Simulate the placement of VMs in a large rack, against fixed servers
    Rack(rack::Arguments),
}

impl Benchmark {
    /// Runs the benchmark, prints its results, and writes the files of `--json` and `--plot`.
    ///
    /// Fails before it measures anything if one of those files cannot be written. If the options
    /// contradict each other, exits the process with status 2, as clap does for any other wrong call.
    pub fn run(self) -> Result<()> {
        if let Err(error) = self.validate() {
            clap::Error::raw(ErrorKind::ArgumentConflict, format!("{error}\n")).exit();
        }
        self.output().check_writable()?;
        match self {
            Self::Apps(arguments) => arguments.run(),
            Self::Boot(arguments) => arguments.run(),
            Self::Faults(arguments) => arguments.run(),
            Self::Cache(arguments) => arguments.run(),
            Self::Scan(arguments) => arguments.run(),
            Self::Migrate(arguments) => arguments.run(),
            Self::Checkpoint(arguments) => arguments.run(),
            Self::Shared(arguments) => arguments.run(),
            Self::Idle(arguments) => arguments.run(),
            Self::Elastic(arguments) => arguments.run(),
            Self::Sizing(arguments) => arguments.run(),
            Self::Rack(arguments) => arguments.run(),
        }
    }

    /// Checks the rules between options that clap cannot express.
    fn validate(&self) -> Result<()> {
        match self {
            Self::Apps(arguments) => arguments.validate(),
            Self::Faults(arguments) => arguments.validate(),
            Self::Scan(arguments) => arguments.validate(),
            Self::Migrate(arguments) => arguments.validate(),
            Self::Checkpoint(arguments) => arguments.validate(),
            Self::Shared(arguments) => arguments.validate(),
            Self::Idle(arguments) => arguments.validate(),
            Self::Sizing(arguments) => arguments.validate(),
            Self::Boot(_) | Self::Cache(_) | Self::Elastic(_) | Self::Rack(_) => Ok(()),
        }
    }

    fn output(&self) -> &OutputOptions {
        match self {
            Self::Apps(arguments) => &arguments.output,
            Self::Boot(arguments) => &arguments.output,
            Self::Faults(arguments) => &arguments.output,
            Self::Cache(arguments) => &arguments.output,
            Self::Scan(arguments) => &arguments.output,
            Self::Migrate(arguments) => &arguments.output,
            Self::Checkpoint(arguments) => &arguments.output,
            Self::Shared(arguments) => &arguments.output,
            Self::Idle(arguments) => &arguments.output,
            Self::Elastic(arguments) => &arguments.output,
            Self::Sizing(arguments) => &arguments.output,
            Self::Rack(arguments) => &arguments.output,
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(subcommand)]
        benchmark: Benchmark,
    }

    fn parse(line: &str) -> Result<Benchmark, clap::Error> {
        let words = ["bench"].into_iter().chain(line.split(' '));
        Command::try_parse_from(words).map(|command| command.benchmark)
    }

    #[test]
    fn the_defaults_of_every_benchmark_are_valid() {
        for subcommand in Command::command().get_subcommands() {
            parse(subcommand.get_name()).unwrap().validate().unwrap();
        }
        parse("migrate --large-hot-set").unwrap().validate().unwrap();
    }

    #[test]
    fn values_out_of_range_and_conflicting_options_are_usage_errors() {
        for (line, cause) in [
            ("apps --data 101G", "at most 100G"),
            ("apps --latency 2s", "at most 1s"),
            ("apps --latency 5us --brick tcp://127.0.0.1:1", "cannot be used with"),
            ("apps --tls keys --transport tcp", "cannot be used with"),
            ("boot --sizes 128M,1M", "at least 8M"),
            ("cache --memory 32M", "at least 64M"),
            ("elastic --discard 0M", "at least 1M"),
            ("faults --cache 4M", "at least 8M"),
            ("idle --sizes 5T", "at most 4096G"),
            ("migrate --cache all,4M", "at least 8M"),
            ("scan --cache 256M", "at most 128M"),
            ("sizing --memory 64M", "at least 128M"),
            ("sizing --interval 0s", "above zero"),
            ("sizing --max-stall-percent 101", "from 0 to 100"),
        ] {
            let error = parse(line).err().expect(line);
            assert_eq!(error.exit_code(), 2, "{line}");
            assert!(error.to_string().contains(cause), "{line}: {error}");
        }
    }

    #[test]
    fn values_that_contradict_each_other_fail_validation() {
        for (line, cause) in [
            ("apps --data 16M --share 25", "the smallest cache"),
            ("faults --memory 64M --cache 32M", "a quarter of --memory"),
            ("faults --memory 32M --cache 8M", "pages for 3072 --faults"),
            ("idle --sizes 128M", "twice --cache"),
            ("migrate --sizes 1G,256M", "half of the smallest size"),
            ("sizing --phases 5s,5s,5s", "one time or two"),
            ("sizing --phases 1s --interval 2s", "no longer than a phase"),
        ] {
            let error = parse(line).unwrap().validate().unwrap_err();
            assert!(error.to_string().contains(cause), "{line}: {error}");
        }
    }
}
