//! The timed access patterns.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicU64};

use crate::cpus;
use crate::machine::{Console, cycles};
use crate::pages::Pages;
use crate::pattern::{Accesses, mix};

/// Visits all pages in one fixed random order, so that a cache smaller than RAM always misses.
#[derive(Clone, Default)]
pub struct Sweep {
    position: u64,
}

impl Sweep {
    fn next_page(&mut self, count: usize) -> usize {
        let bits = count.next_power_of_two().trailing_zeros();
        let mask = (1 << bits) - 1;
        // Each step is a bijection on numbers of `bits` bits.
        let shuffle = |x: u64| (x ^ x >> (bits / 2)).wrapping_mul(0x9e37_79b9_7f4a_7c15) & mask;
        loop {
            self.position = (self.position + 1) & mask;
            let page = shuffle(shuffle(shuffle(self.position))) as usize;
            if page < count {
                return page;
            }
        }
    }

    /// Shares the accesses among so many vCPUs. Prints a histogram of the accesses' cycles, and
    /// returns the cycles of the whole run.
    pub fn run(&mut self, pages: &Pages, accesses: usize, write: bool, vcpus: usize) -> u64 {
        // Buckets are tiny floating-point numbers: a shift, and the seven bits that remain.
        let buckets = [const { AtomicU32::new(0) }; 48 << 7];
        let access = |page| {
            let took = pages.touch(page, write);
            let shift = (took | 64).ilog2() - 6;
            buckets[(shift as usize) << 7 | (took >> shift) as usize].fetch_add(1, Relaxed);
            pages.check(page);
            if write {
                pages.advance(page);
            }
        };
        cpus::start_first(vcpus);
        let start = cycles();
        // No page comes twice in a lap, so no two vCPUs meet on one.
        for done in (0..accesses).step_by(pages.count()) {
            let end = AtomicU64::new(0);
            cpus::run(vcpus, |cpu| {
                let mut order = self.clone();
                for step in 0..pages.count().min(accesses - done) {
                    let page = order.next_page(pages.count());
                    if step % vcpus == cpu {
                        access(page);
                    }
                }
                end.store(order.position, Relaxed);
            });
            self.position = end.into_inner();
        }
        let elapsed = cycles() - start;
        let counts = buckets.iter().map(|count| count.load(Relaxed));
        for (index, count) in counts.enumerate().filter(|(_, count)| *count > 0) {
            say!("sample {} {count}", ((index & 127) * 2 + 1) << (index >> 7) >> 1);
        }
        elapsed
    }
}

/// Checks the page of each of these `steps`, and returns the cycles that all of them took.
pub fn visit(pages: &Pages, accesses: Accesses, steps: core::ops::Range<u64>) -> u64 {
    let start = cycles();
    steps.for_each(|step| pages.check(accesses.page(step)));
    cycles() - start
}

/// Running totals, noted at every beat.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub accesses: u64,
    pub faults: u64,
    pub fault_cycles: u64,
}

/// Rewrites random pages until input arrives, and prints one dot a beat to show that it runs.
pub struct Churn {
    pub history: &'static mut [Totals],
    pub dice: u64,
}

impl Churn {
    /// Of 16 writes, 15 go to the first `hot` pages, if any. An access of more than `slow` cycles
    /// counts as a fault. Returns the number of beats.
    pub fn run(&mut self, pages: &Pages, hot: usize, beat: u64, slow: u64) -> usize {
        let mut totals = Totals::default();
        let (mut beats, mut last_beat) = (0, cycles());
        loop {
            self.dice += 1;
            let dice = mix(self.dice);
            let span = if hot > 0 && dice & 15 != 0 { hot } else { pages.count() };
            let page = (dice >> 16) as usize % span.min(pages.count());
            let took = pages.touch(page, true);
            pages.check(page);
            pages.scribble(page, dice >> 4);
            totals.accesses += 1;
            if took > slow {
                totals.faults += 1;
                totals.fault_cycles += took;
            }

            let now = cycles();
            assert!(now >= last_beat, "the time stamp counter went back");
            if now - last_beat >= beat {
                self.history[beats % self.history.len()] = totals;
                Console::put(b'.');
                (beats, last_beat) = (beats + 1, cycles());
                if beats % 16 == 0 && Console::has_input() {
                    return beats;
                }
            }
        }
    }

    pub fn totals_at(&self, beat: usize) -> Totals {
        self.history[beat % self.history.len()]
    }
}
