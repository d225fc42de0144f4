//! The probe guest and its commands.

use std::fs;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::{Accesses, App, Console, ConsoleError};

type Result<T> = std::result::Result<T, ConsoleError>;

/// The accesses of one [`Probe::sweep`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Sweep {
    /// How many accesses (second) took about so many cycles (first).
    pub samples: Vec<(u64, u64)>,
    /// The cycles of the whole sweep.
    pub cycles: u64,
}

/// What a churning probe had done by some beat.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Totals {
    /// Pages checked and rewritten.
    pub accesses: u64,
    /// How many of them were slow.
    pub faults: u64,
    /// The cycles that the slow ones took.
    pub fault_cycles: u64,
}

/// What a driver can ask of virtio-mem.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names are the specification's")]
pub enum MemRequest {
    Plug,
    Unplug,
    UnplugAll,
    State,
}

/// What it is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum MemAnswer {
    /// Also that all blocks are plugged.
    Done,
    Unplugged,
    Mixed,
    NotRequested,
    Busy,
    Invalid,
}

/// Commands a probe guest. A wrong page ends the guest, and with it the command.
pub struct Probe<'a>(pub &'a mut Console);

impl Probe<'_> {
    /// The guest: an ELF with a PVH entry and a 64-bit one.
    pub const ELF: &'static [u8] = include_bytes!(concat!(env!("OUT_DIR"), "/probe.elf"));

    /// Writes the guest into `folder`, and returns its path.
    pub fn install(folder: &Path) -> io::Result<PathBuf> {
        let path = folder.join("probe.elf");
        fs::write(&path, Self::ELF).map(|()| path)
    }

    /// Waits for the guest to boot, and returns how many pages it tests.
    pub fn ready(&mut self) -> Result<u64> {
        self.0.expect("probe ready ")?;
        self.numbers().map(|[pages]| pages)
    }

    fn numbers<const N: usize>(&mut self) -> Result<[u64; N]> {
        let answer = self.0.expect("\n")?;
        parse(&answer).ok_or(ConsoleError::Unexpected { command: "the probe".into(), answer })
    }

    fn ask<const N: usize>(&mut self, command: &str) -> Result<(String, [u64; N])> {
        self.0.send(command)?;
        Ok((self.0.expect("ok ")?, self.numbers()?))
    }

    /// Writes new contents to every page.
    pub fn fill(&mut self) -> Result<()> {
        self.ask::<1>("fill").map(drop)
    }

    /// Checks every page.
    pub fn verify(&mut self) -> Result<()> {
        self.ask::<1>("verify").map(drop)
    }

    /// The guest's time stamp counter.
    pub fn clock(&mut self) -> Result<u64> {
        self.ask("clock").map(|(_, [cycles])| cycles)
    }

    /// Times reads or writes of the next pages in a fixed random order of all pages.
    pub fn sweep(&mut self, accesses: u64, write: bool) -> Result<Sweep> {
        self.sweep_on(0, accesses, write)
    }

    /// Like [`Self::sweep`], but shares the accesses among only so many vCPUs. 0 stands for all.
    pub fn sweep_on(&mut self, cpus: u32, accesses: u64, write: bool) -> Result<Sweep> {
        let verb = if write { "write" } else { "read" };
        let (lines, [cycles]) = self.ask(&format!("{verb} {accesses} {cpus}"))?;
        let samples = lines.lines().filter_map(|line| parse(line.strip_prefix("sample ")?));
        Ok(Sweep { samples: samples.map(<(u64, u64)>::from).collect(), cycles })
    }

    /// Makes the input of a program with so much data, for which the guest needs
    /// [`App::memory_mib`]. Commands that check pages then fail until the next [`Self::fill`].
    /// Returns the address of the data.
    pub fn prepare(&mut self, app: App, data_mib: usize) -> Result<u64> {
        self.ask(&format!("prepare {} {data_mib}", app.name())).map(|(_, [address])| address)
    }

    /// Runs the prepared program on all vCPUs, and returns the cycles that it took.
    pub fn run(&mut self) -> Result<u64> {
        self.ask("run").map(|(_, [cycles])| cycles)
    }

    /// Checks the result of [`Self::run`].
    pub fn check(&mut self) -> Result<()> {
        self.ask::<1>("check").map(drop)
    }

    /// Starts to check the pages of these `steps`. [`Self::visited`] must follow.
    pub fn visit(&mut self, accesses: &Accesses, steps: Range<u64>) -> Result<()> {
        let (pattern, span, base) = (accesses.pattern as u8, accesses.span, accesses.first_page);
        self.0.send(&format!("visit {pattern} {span} {} {} {base}", steps.start, steps.end))
    }

    /// Waits for the end of [`Self::visit`], and returns the cycles that it took.
    pub fn visited(&mut self) -> Result<u64> {
        self.0.expect("ok ")?;
        self.numbers().map(|[cycles]| cycles)
    }

    /// Starts to rewrite random pages, 15 of 16 among the first `hot_pages` unless that is 0. The
    /// guest prints a dot every `beat_cycles`, and counts accesses above `slow_cycles` as faults.
    pub fn churn(&mut self, hot_pages: u64, beat_cycles: u64, slow_cycles: u64) -> Result<()> {
        self.0.send(&format!("churn {hot_pages} {beat_cycles} {slow_cycles}"))
    }

    /// Halts the guest until [`Self::stop`], so that its vCPUs use no time on the host.
    pub fn halt(&mut self) -> Result<()> {
        self.0.send("halt")?;
        self.0.expect("halting\n").map(drop)
    }

    /// Ends [`Self::churn`], [`Self::cycle`] or [`Self::halt`]. Returns the dots that this console
    /// had left, and the dots in all, or after a halt how often the guest was woken.
    pub fn stop(&mut self) -> Result<(usize, u64)> {
        self.ask("").map(|(dots, [beats])| (dots.matches('.').count(), beats))
    }

    /// Makes one request of virtio-mem.
    pub fn mem(&mut self, request: MemRequest, address: u64, blocks: u64) -> Result<MemAnswer> {
        Ok(match self.ask(&format!("mem {} {address} {blocks}", request as u8))?.1 {
            [0, 0] => MemAnswer::Done,
            [0, 1] => MemAnswer::Unplugged,
            [0, _] => MemAnswer::Mixed,
            [1, _] => MemAnswer::NotRequested,
            [2, _] => MemAnswer::Busy,
            _ => MemAnswer::Invalid,
        })
    }

    /// Puts pages in the balloon, which must offer free page reporting.
    pub fn inflate(&mut self, address: u64, pages: u64) -> Result<()> {
        self.ask::<1>(&format!("inflate {address} {pages}")).map(drop)
    }

    /// Reports pages as free.
    pub fn report(&mut self, address: u64, pages: u64) -> Result<()> {
        self.ask::<1>(&format!("report {address} {pages}")).map(drop)
    }

    /// Marks pages, which need not be RAM, with what follows from `seed`. Seed 0 is zeros.
    pub fn stamp(&mut self, address: u64, pages: u64, seed: u64) -> Result<()> {
        self.ask::<1>(&format!("stamp {address} {pages} {seed}")).map(drop)
    }

    /// How many of them have that mark.
    pub fn stamped(&mut self, address: u64, pages: u64, seed: u64) -> Result<u64> {
        self.ask(&format!("stamped {address} {pages} {seed}")).map(|(_, [count])| count)
    }

    /// Reads each cache line of these pages in order. Returns a checksum, and the cycles that it took.
    pub fn scan(&mut self, address: u64, pages: u64) -> Result<(u64, u64)> {
        self.ask::<2>(&format!("scan {address} {pages}")).map(|(_, numbers)| numbers.into())
    }

    /// Sends nonsense to one virtio device after another, so many times.
    pub fn garble(&mut self, seed: u64, rounds: u64) -> Result<()> {
        self.ask::<1>(&format!("garble {seed} {rounds}")).map(drop)
    }

    /// Starts to plug, use, inflate and unplug the block at `address`, with a dot for each round.
    pub fn cycle(&mut self, address: u64) -> Result<()> {
        self.0.send(&format!("cycle {address}"))
    }

    /// The totals at one of the last 131,072 beats.
    pub fn totals(&mut self, beat: usize) -> Result<Totals> {
        let (_, [accesses, faults, fault_cycles]) = self.ask(&format!("totals {beat}"))?;
        Ok(Totals { accesses, faults, fault_cycles })
    }
}

fn parse<const N: usize>(line: &str) -> Option<[u64; N]> {
    let numbers: Option<Vec<u64>> = line.split(' ').map(|word| word.parse().ok()).collect();
    numbers?.try_into().ok()
}
