//! Writes and checks pages at any address, which need not be RAM.

use crate::machine::{self, Console};
use crate::pages::PAGE;
use crate::pattern::mix;
use crate::virtio;

/// The first and the last word of each page, with what `seed` makes of them. Seed 0 makes zeros.
fn words(address: usize, pages: usize, seed: u64) -> impl Iterator<Item = [(*mut u64, u64); 2]> {
    machine::map_memory(address + pages * PAGE);
    let word = move |at: usize| (at as *mut u64, mix(at as u64).wrapping_mul(seed));
    (address..).step_by(PAGE).take(pages).map(move |page| [word(page), word(page + PAGE - 8)])
}

pub fn stamp(address: usize, pages: usize, seed: u64) {
    // SAFETY: it is mapped, and whoever gives the command keeps off the probe's own memory.
    words(address, pages, seed)
        .flatten()
        .for_each(|(word, value)| unsafe { word.write_volatile(value) });
}

/// How many of the pages have this stamp.
pub fn count(address: usize, pages: usize, seed: u64) -> usize {
    // SAFETY: it is mapped.
    let holds = |(word, value): &(*mut u64, u64)| unsafe { word.read_volatile() } == *value;
    words(address, pages, seed).filter(|page| page.iter().all(holds)).count()
}

/// Reads the first word of each cache line of the pages, and returns a checksum of those words.
pub fn scan(address: usize, pages: usize) -> u64 {
    machine::map_memory(address + pages * PAGE);
    // SAFETY: it is mapped.
    let read = |line: usize| unsafe { (line as *const u64).read_volatile() };
    let words = (address..address + pages * PAGE).step_by(64).map(read);
    words.fold(0, |sum: u64, word| sum.rotate_left(1).wrapping_add(word))
}

/// Plugs a block of 2 MiB, gives half of it up and unplugs it, again and again until input arrives.
/// Prints a dot for each round, and returns their number.
pub fn cycle(address: usize) -> u64 {
    const HALF: usize = 256;
    let (second, mut rounds) = (address + HALF * PAGE, 0);
    while !Console::has_input() {
        assert_eq!(virtio::mem(0, address as u64, 1)[0], 0, "it cannot plug");
        rounds += 1;
        assert_eq!(count(address, 2 * HALF, 0), 2 * HALF, "plugged memory is not zeros");
        stamp(address, 2 * HALF, rounds);
        virtio::inflate(second, HALF);
        assert_eq!((count(address, HALF, rounds), count(second, HALF, 0)), (HALF, HALF));
        assert_eq!(virtio::mem(1, address as u64, 1)[0], 0, "it cannot unplug");
        Console::put(b'.');
    }
    Console::read_line(&mut [0; 80]);
    rounds
}
