//! The host's side of the probe guest: its embedded image, and a method for each of its commands.
//!
//! The probe is a small freestanding program that knows what each of its pages must hold. Its source
//! is in `probe/`, and `CONTRIBUTING.md` lists its console commands.

use std::fs;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::{AccessSequence, App, Console, ConsoleError};

type Result<T> = std::result::Result<T, ConsoleError>;

// The types of response and the states of blocks, from `linux/virtio_mem.h`.
const VIRTIO_MEM_RESP_ACK: u64 = 0;
const VIRTIO_MEM_RESP_NACK: u64 = 1;
const VIRTIO_MEM_RESP_BUSY: u64 = 2;
const VIRTIO_MEM_STATE_PLUGGED: u64 = 0;
const VIRTIO_MEM_STATE_UNPLUGGED: u64 = 1;

/// The timings of one [`Probe::sweep`], in cycles of the guest's time stamp counter.
#[derive(Debug)]
#[non_exhaustive]
pub struct Sweep {
    /// The latencies of the accesses. Each bucket is its midpoint in cycles, and its count.
    pub histogram: Vec<(u64, u64)>,
    /// The duration of the whole sweep.
    pub cycles: u64,
}

/// The counters of [`Probe::churn`], from its start up to one of its beats.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Totals {
    /// The pages that were checked and rewritten.
    pub accesses: u64,
    /// The accesses that were slow enough to count as page faults.
    pub faults: u64,
    /// The cycles that those faults took in all.
    pub fault_cycles: u64,
}

/// The type of a virtio-mem request. Each discriminant is the value of `VIRTIO_MEM_REQ_*`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names are the specification's")]
pub enum MemRequest {
    Plug = 0,
    Unplug = 1,
    UnplugAll = 2,
    State = 3,
}

/// A virtio-mem device's response to a [`MemRequest`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemResponse {
    /// The request succeeded. For [`MemRequest::State`], all of the blocks are plugged.
    Ack,
    /// All of the blocks in a [`MemRequest::State`] are unplugged.
    Unplugged,
    /// Only some of the blocks in a [`MemRequest::State`] are plugged.
    Mixed,
    /// The device declined the request, such as one to plug more than the requested size.
    Nack,
    /// The device cannot serve the request now, and the driver may retry.
    Busy,
    /// The request was invalid.
    Error,
}

/// A command for a shared segment's device. Each discriminant is its code.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the guest library's header describes them")]
pub enum SharedCode {
    Sync = 1,
    LockShared,
    LockExclusive,
    Unlock,
}

/// Sends commands to a probe guest over its console.
///
/// A probe that finds a corrupt page prints `WRONG` and powers off, so the command fails with a
/// [`ConsoleError`] that quotes the message. Addresses are guest-physical, and times are in cycles
/// of the guest's time stamp counter.
pub struct Probe<'a>(pub &'a mut Console);

impl Probe<'_> {
    /// The probe's kernel image, an ELF file with both a PVH and a 64-bit Linux entry point.
    pub const ELF: &'static [u8] = include_bytes!(concat!(env!("OUT_DIR"), "/probe.elf"));

    /// Writes the kernel image into `folder`, and returns its path.
    pub fn install(folder: &Path) -> io::Result<PathBuf> {
        let path = folder.join("probe.elf");
        fs::write(&path, Self::ELF)?;
        Ok(path)
    }

    /// Waits for the guest to boot, and returns how many pages it tests.
    pub fn wait_until_ready(&mut self) -> Result<u64> {
        self.0.expect("probe ready ")?;
        self.read_numbers().map(|[pages]| pages)
    }

    /// Returns a bit for each PCI slot that has a device.
    pub fn pci_slots(&mut self) -> Result<u64> {
        self.execute("pci").map(|[slots]| slots)
    }

    /// Gives up the devices that the VMM wants to unplug, and returns a bit for each of their slots.
    pub fn eject(&mut self) -> Result<u64> {
        self.execute("eject").map(|[slots]| slots)
    }

    /// Reads the rest of the current line, which must be `N` numbers.
    fn read_numbers<const N: usize>(&mut self) -> Result<[u64; N]> {
        let answer = self.0.expect("\n")?;
        parse_numbers(&answer)
            .ok_or(ConsoleError::Unexpected { command: "the probe".into(), answer })
    }

    /// Waits for the `ok` line that ends a command. Returns the output before that line, and the
    /// numbers on it.
    fn read_reply<const N: usize>(&mut self) -> Result<(String, [u64; N])> {
        let output = self.0.expect("ok ")?;
        Ok((output, self.read_numbers()?))
    }

    /// Runs `command`, and returns the numbers on its `ok` line.
    fn execute<const N: usize>(&mut self, command: &str) -> Result<[u64; N]> {
        self.0.send(command)?;
        self.read_reply().map(|(_, numbers)| numbers)
    }

    /// Writes new contents to every page.
    pub fn fill(&mut self) -> Result<()> {
        self.execute::<1>("fill").map(drop)
    }

    /// Checks that every page holds what the guest last wrote to it.
    pub fn verify(&mut self) -> Result<()> {
        self.execute::<1>("verify").map(drop)
    }

    /// Reads the guest's time stamp counter.
    pub fn clock(&mut self) -> Result<u64> {
        self.execute("clock").map(|[cycles]| cycles)
    }

    /// Times `accesses` reads or writes, which all vCPUs share.
    ///
    /// Each sweep continues one fixed random permutation of all pages, so nearly every access misses
    /// a cache that is much smaller than the guest's RAM.
    pub fn sweep(&mut self, accesses: u64, write: bool) -> Result<Sweep> {
        self.sweep_on(0, accesses, write)
    }

    /// Like [`Self::sweep`], but uses only the first `cpus` vCPUs, or all of them if `cpus` is 0.
    pub fn sweep_on(&mut self, cpus: u32, accesses: u64, write: bool) -> Result<Sweep> {
        let command = if write { "write" } else { "read" };
        self.0.send(&format!("{command} {accesses} {cpus}"))?;
        let (output, [cycles]) = self.read_reply()?;
        let buckets =
            output.lines().filter_map(|line| parse_numbers(line.strip_prefix("sample ")?));
        Ok(Sweep { histogram: buckets.map(|[cycles, count]| (cycles, count)).collect(), cycles })
    }

    /// Generates `data_mib` of input for `app`, and returns the address of the data.
    ///
    /// The guest needs [`App::memory_mib`] of RAM. The data overwrites pages under test, so commands
    /// that check pages fail until the next [`Self::fill`].
    pub fn prepare(&mut self, app: App, data_mib: usize) -> Result<u64> {
        self.execute(&format!("prepare {} {data_mib}", app.name())).map(|[address]| address)
    }

    /// Runs the prepared program on all vCPUs, and returns the cycles that it took.
    pub fn run(&mut self) -> Result<u64> {
        self.execute("run").map(|[cycles]| cycles)
    }

    /// Checks the result of [`Self::run`].
    pub fn check(&mut self) -> Result<()> {
        self.execute::<1>("check").map(drop)
    }

    /// Starts to read and check the pages at these `steps` of `accesses`, and returns at once.
    /// Call [`Self::wait_for_visit`] before the next command.
    pub fn visit(&mut self, accesses: &AccessSequence, steps: Range<u64>) -> Result<()> {
        let AccessSequence { pattern, span, first_page, .. } = *accesses;
        let Range { start, end } = steps;
        self.0.send(&format!("visit {} {span} {start} {end} {first_page}", pattern as u8))
    }

    /// Waits for the end of [`Self::visit`], and returns the cycles that it took.
    pub fn wait_for_visit(&mut self) -> Result<u64> {
        self.read_reply().map(|(_, [cycles])| cycles)
    }

    /// Starts to check and rewrite random pages, until [`Self::stop`].
    ///
    /// Unless `hot_pages` is 0, 15 of 16 writes go to the first `hot_pages` pages. Every
    /// `beat_cycles` is a *beat*, at which the guest prints a dot and records its [`Totals`]. An
    /// access that takes more than `slow_cycles` counts as a fault.
    pub fn churn(&mut self, hot_pages: u64, beat_cycles: u64, slow_cycles: u64) -> Result<()> {
        self.0.send(&format!("churn {hot_pages} {beat_cycles} {slow_cycles}"))
    }

    /// Returns the counters of the last [`Self::churn`] at `beat`, which counts from 0. The guest
    /// keeps only the last 131,072 beats.
    pub fn totals(&mut self, beat: usize) -> Result<Totals> {
        let [accesses, faults, fault_cycles] = self.execute(&format!("totals {beat}"))?;
        Ok(Totals { accesses, faults, fault_cycles })
    }

    /// Halts the guest until [`Self::stop`], so that its vCPUs use no time on the host.
    pub fn halt(&mut self) -> Result<()> {
        self.0.send("halt")?;
        self.0.expect("halting\n").map(drop)
    }

    /// Ends [`Self::churn`], [`Self::cycle`] or [`Self::halt`].
    ///
    /// Returns the number of dots that were unread on this console, and the number that the guest
    /// has printed in all. After a halt, the second number is how often the guest was woken.
    pub fn stop(&mut self) -> Result<(usize, u64)> {
        self.0.send("")?;
        let (output, [beats]) = self.read_reply()?;
        Ok((output.matches('.').count(), beats))
    }

    /// Sends the virtio-mem device one request for `blocks` blocks at `address`.
    pub fn mem(&mut self, request: MemRequest, address: u64, blocks: u64) -> Result<MemResponse> {
        Ok(match self.execute(&format!("mem {} {address} {blocks}", request as u8))? {
            [VIRTIO_MEM_RESP_ACK, VIRTIO_MEM_STATE_PLUGGED] => MemResponse::Ack,
            [VIRTIO_MEM_RESP_ACK, VIRTIO_MEM_STATE_UNPLUGGED] => MemResponse::Unplugged,
            [VIRTIO_MEM_RESP_ACK, _] => MemResponse::Mixed,
            [VIRTIO_MEM_RESP_NACK, _] => MemResponse::Nack,
            [VIRTIO_MEM_RESP_BUSY, _] => MemResponse::Busy,
            _ => MemResponse::Error,
        })
    }

    /// Puts `pages` pages at `address` in the balloon, which must offer free page reporting.
    pub fn inflate(&mut self, address: u64, pages: u64) -> Result<()> {
        self.execute::<1>(&format!("inflate {address} {pages}")).map(drop)
    }

    /// Reports `pages` pages at `address` to the balloon as free.
    pub fn report_free(&mut self, address: u64, pages: u64) -> Result<()> {
        self.execute::<1>(&format!("report {address} {pages}")).map(drop)
    }

    /// Writes a stamp that is derived from `seed` to the first and the last word of `pages` pages at
    /// `address`. Seed 0 writes zeros. The pages need not be boot RAM, so they may be hot-plugged.
    pub fn stamp(&mut self, address: u64, pages: u64, seed: u64) -> Result<()> {
        self.execute::<1>(&format!("stamp {address} {pages} {seed}")).map(drop)
    }

    /// Counts how many of `pages` pages at `address` hold the [`Self::stamp`] for `seed`.
    pub fn count_stamped(&mut self, address: u64, pages: u64, seed: u64) -> Result<u64> {
        self.execute(&format!("stamped {address} {pages} {seed}")).map(|[count]| count)
    }

    /// Reads each cache line of `pages` pages at `address`, in order. Returns a checksum, and the
    /// cycles that the scan took.
    pub fn scan(&mut self, address: u64, pages: u64) -> Result<(u64, u64)> {
        let [checksum, cycles] = self.execute(&format!("scan {address} {pages}"))?;
        Ok((checksum, cycles))
    }

    /// Maps the first shared segment, and returns its address and its size.
    pub fn shared_memory(&mut self) -> Result<(u64, u64)> {
        self.execute("shared").map(Into::into)
    }

    /// Runs one command on the shared segment, for the lock with this `id`. Returns its status.
    pub fn shared_command(&mut self, code: SharedCode, id: u16) -> Result<u64> {
        self.execute(&format!("shared command {} {id}", code as u8)).map(|[status, _]| status)
    }

    /// Starts to add 1 to the shared segment's first word under a lock, so many `times`.
    pub fn begin_count(&mut self, times: u64) -> Result<()> {
        self.0.send(&format!("shared count {times}"))
    }

    /// Waits for [`Self::begin_count`]. Returns how often another VM had the lock in between, and the cycles
    /// from the first such time to the last.
    pub fn wait_for_count(&mut self) -> Result<(u64, u64)> {
        self.read_reply().map(|(_, numbers)| numbers.into())
    }

    /// Changes one of the shared segment's first `pages` and publishes it, so many `times`. Returns the cycles
    /// of the releases.
    pub fn release(&mut self, times: u64, pages: u64) -> Result<u64> {
        self.execute(&format!("shared release {times} {pages}")).map(|[_, cycles]| cycles)
    }

    /// Has the brick run a built-in function over the shared segment, and returns its value.
    pub fn call(&mut self, function: &str, argument: &str) -> Result<u64> {
        let command = format!("shared call {function} {argument}");
        match self.execute(&command)? {
            [0, value] => Ok(value),
            [status, _] => {
                Err(ConsoleError::Unexpected { command, answer: format!("status {status}") })
            }
        }
    }

    /// Adds the shared segment's words in the guest.
    pub fn sum_shared(&mut self) -> Result<u64> {
        self.execute("shared sum").map(|[_, sum]| sum)
    }

    /// Returns the offset of the shared segment's first word that is the 8 bytes of `needle`.
    pub fn search_shared(&mut self, needle: &str) -> Result<u64> {
        self.execute(&format!("shared search {needle}")).map(|[_, offset]| offset)
    }

    /// Fuzzes the virtio devices with random requests and register writes, one device in each of
    /// `rounds` rounds.
    pub fn garble(&mut self, seed: u64, rounds: u64) -> Result<()> {
        self.execute::<1>(&format!("garble {seed} {rounds}")).map(drop)
    }

    /// Starts to plug, write, inflate and unplug the virtio-mem block at `address`, over and over
    /// until [`Self::stop`]. The guest prints a dot for each round.
    pub fn cycle(&mut self, address: u64) -> Result<()> {
        self.0.send(&format!("cycle {address}"))
    }
}

/// Parses a line of exactly `N` numbers with single spaces between them.
fn parse_numbers<const N: usize>(line: &str) -> Option<[u64; N]> {
    let numbers: Option<Vec<u64>> = line.split(' ').map(|word| word.parse().ok()).collect();
    numbers?.try_into().ok()
}
