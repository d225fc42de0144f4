//! The driver of the ivshmem device, and the commands that use a shared segment. It polls, where
//! `guest/brickvm-shared.c` sleeps.

use crate::{paging, pci, tsc};

const VENDOR_AND_DEVICE: (u16, u16) = (0x1af4, 0x1110);

// Offsets in BAR 0. The probe uses only the first channel.
const SIZE: usize = 0x108;
const COMMAND: usize = 0x1000;
const VALUE: usize = 0x1010;
const DATA: usize = 0x1018;

const SYNC: u64 = 1;
const LOCK_EXCLUSIVE: u64 = 3;
const UNLOCK: u64 = 4;
const RUN_BUILTIN: u64 = 9;

const DONE: u64 = 0;
const RUNNING: u64 = 1;

/// The first ivshmem device.
pub struct Segment {
    registers: usize,
    pub address: usize,
}

fn load(address: usize) -> u64 {
    // SAFETY: `find` has mapped the registers and the memory, and whoever gives the command stays within them.
    unsafe { (address as *const u64).read_volatile() }
}

fn store(address: usize, value: u64) {
    // SAFETY: as in `load`.
    unsafe { (address as *mut u64).write_volatile(value) }
}

impl Segment {
    /// Enables the device, and maps it. Panics if there is none.
    pub fn find() -> Self {
        let slot = (1..pci::SLOTS)
            .find(|slot| (pci::vendor_id(*slot), pci::device_id(*slot)) == VENDOR_AND_DEVICE);
        let slot = slot.expect("there is no shared memory");
        pci::enable(slot);
        paging::map_mmio();
        let segment = Self { registers: pci::bar0(slot), address: pci::bar2(slot) };
        paging::map_up_to(segment.address + segment.size());
        segment
    }

    pub fn size(&self) -> usize {
        load(self.registers + SIZE) as usize
    }

    fn run(&self, code: u64, id: u64) -> u64 {
        store(self.registers + COMMAND, code | id << 16);
        loop {
            match load(self.registers + COMMAND) {
                RUNNING => {}
                status => return status,
            }
        }
    }

    /// Runs one command, and returns its status and its value.
    pub fn command(&self, code: u64, id: u64, operand: u64) -> (u64, u64) {
        store(self.registers + VALUE, operand);
        (self.run(code, id), load(self.registers + VALUE))
    }

    /// Has the brick run a built-in function over the whole segment, and returns its status and its value.
    pub fn call(&self, name: &str, argument: &str) -> (u64, u64) {
        let header = [0, self.size(), name.len(), argument.len()].map(|word| word as u64);
        let words = [name, argument].into_iter().flat_map(|text| text.as_bytes().chunks(8));
        let words =
            words.map(|bytes| bytes.iter().rfold(0, |word, byte| word << 8 | u64::from(*byte)));
        header.into_iter().chain(words).for_each(|word| store(self.registers + DATA, word));
        self.command(RUN_BUILTIN, 0, 0)
    }

    /// Adds 1 to the first word under lock 0, so many `times`. Returns how often another VM had the lock in
    /// between, and the cycles from the first such time to the last.
    pub fn count(&self, times: u64) -> (u64, u64) {
        let (mut expected, mut turns, mut first, mut last) = (None, 0, None, 0);
        for _ in 0..times {
            assert_eq!(self.run(LOCK_EXCLUSIVE, 0), DONE, "it cannot lock");
            let value = load(self.address);
            if expected.replace(value + 1).is_some_and(|expected| expected != value) {
                (turns, last) = (turns + 1, tsc::now());
                first.get_or_insert(last);
            }
            store(self.address, value + 1);
            assert_eq!(self.run(UNLOCK, 0), DONE, "it cannot unlock");
        }
        (turns, last - first.unwrap_or(0))
    }

    /// Changes one word and publishes it, so many `times`, each time in the next of the first `pages`. Returns
    /// the cycles of the releases alone.
    pub fn release(&self, times: usize, pages: usize) -> u64 {
        let release = |index| {
            let word = self.address + index % pages * paging::PAGE_SIZE;
            store(word, load(word) + 1);
            let start = tsc::now();
            assert_eq!(self.run(SYNC, 0), DONE, "it cannot publish");
            tsc::now() - start
        };
        (0..times).map(release).sum()
    }

    fn words(&self) -> &[u64] {
        // SAFETY: the memory is mapped, and whoever gives the command keeps all writers off it.
        unsafe { core::slice::from_raw_parts(self.address as *const u64, self.size() / 8) }
    }

    /// Adds the segment's words, as the built-in `sum` does.
    pub fn sum(&self) -> u64 {
        self.words().iter().fold(0, |sum, word| sum.wrapping_add(*word))
    }

    /// Returns the offset of the first word that is `needle`. That is less work than the built-in `search`
    /// has, which finds bytes at any offset.
    pub fn search(&self, needle: &str) -> u64 {
        let needle = u64::from_le_bytes(needle.as_bytes().try_into().expect("it needs 8 bytes"));
        self.words()
            .iter()
            .position(|word| *word == needle)
            .map_or(u64::MAX, |index| index as u64 * 8)
    }
}
