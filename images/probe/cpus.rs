//! Runs work on several vCPUs. The first vCPU hands it out, and starts the others when they are
//! first needed. A vCPU that has no work, or waits for the others, halts.

use core::ops::Range;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU64, AtomicUsize};

use crate::spin_lock::SpinLock;
use crate::{acpi, apic};

const MAX_CPUS: usize = 32;
/// The page at which the other vCPUs start, in real mode. No loader leaves anything there.
const TRAMPOLINE: usize = 0x3_0000;
/// The other vCPUs share this RAM evenly for their stacks: each has at least 14 KiB.
const STACKS: Range<usize> = 0x3_1000..0x9_e000;

type Job<'a> = &'a (dyn Fn(usize) + Sync);

static COUNT: AtomicUsize = AtomicUsize::new(1);
static APIC_IDS: [AtomicU8; MAX_CPUS] = [const { AtomicU8::new(0) }; _];
static STARTED: AtomicUsize = AtomicUsize::new(1);
static JOB: AtomicPtr<Job> = AtomicPtr::new(core::ptr::null_mut());
static HAS_WORK: [AtomicBool; MAX_CPUS] = [const { AtomicBool::new(false) }; _];
/// How many of the other vCPUs have yet to finish the job.
static BUSY: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" {
    safe static trampoline: u8;
    safe static trampoline_end: u8;
    /// The top of the stack of the next vCPU to start.
    safe static next_stack: AtomicUsize;
}

/// Finds the vCPUs. ACPI lists the one that boots first.
pub fn discover(rsdp: usize) {
    for (cpu, id) in acpi::apic_ids(rsdp).take(MAX_CPUS).enumerate() {
        APIC_IDS[cpu].store(id, SeqCst);
        COUNT.store(cpu + 1, SeqCst);
    }
}

pub fn count() -> usize {
    COUNT.load(SeqCst)
}

fn wake(cpu: usize) {
    apic::wake(APIC_IDS[cpu].load(SeqCst));
}

fn halt_until(condition: impl Fn() -> bool) {
    while !condition() {
        apic::halt();
    }
}

/// Starts `cpu` and waits for it. vCPUs start one at a time, because they share `next_stack` and a TSS.
fn start(cpu: usize) {
    let code = &raw const trampoline;
    let size = (&raw const trampoline_end).addr() - code.addr();
    // SAFETY: nothing else uses that page, and no vCPU is running the code in it.
    unsafe { code.copy_to_nonoverlapping(TRAMPOLINE as *mut u8, size) };
    next_stack.store(STACKS.start + cpu * (STACKS.len() / (count() - 1) / 64 * 64), SeqCst);
    apic::enable();
    apic::start(APIC_IDS[cpu].load(SeqCst), TRAMPOLINE);
    halt_until(|| STARTED.load(SeqCst) > cpu);
}

#[unsafe(no_mangle)]
extern "C" fn secondary_main() -> ! {
    apic::enable();
    let cpu = STARTED.fetch_add(1, SeqCst);
    wake(0);
    loop {
        halt_until(|| HAS_WORK[cpu].swap(false, SeqCst));
        // SAFETY: `run` keeps the job alive until `BUSY` is 0.
        unsafe { (*JOB.load(SeqCst))(cpu) };
        if BUSY.fetch_sub(1, SeqCst) == 1 {
            wake(0);
        }
    }
}

/// Starts the first so many vCPUs, unless they have been started, so that no timed work has to.
pub fn start_first(cpus: usize) {
    assert!((1..=count()).contains(&cpus), "the guest has {} vCPUs", count());
    (STARTED.load(SeqCst)..cpus).for_each(start);
}

/// Calls `job` on each of the first so many vCPUs with its number, and waits for all of them. A job
/// must not call this itself.
pub fn run(cpus: usize, job: impl Fn(usize) + Sync) {
    start_first(cpus);
    let job: Job = &job;
    JOB.store((&raw const job).cast_mut().cast(), SeqCst);
    BUSY.store(cpus - 1, SeqCst);
    for (cpu, has_work) in HAS_WORK.iter().enumerate().take(cpus).skip(1) {
        has_work.store(true, SeqCst);
        wake(cpu);
    }
    job(0);
    halt_until(|| BUSY.load(SeqCst) == 0);
}

/// Calls `job` for each item, on whichever vCPU is free, and returns the wrapping sum of its results.
pub fn sum<T>(items: impl Iterator<Item = T> + Send, job: impl Fn(T) -> u64 + Sync) -> u64 {
    let (items, total) = (SpinLock::new(items), AtomicU64::new(0));
    run(count(), |_| {
        while let Some(item) = items.with(Iterator::next) {
            total.fetch_add(job(item), SeqCst);
        }
    });
    total.into_inner()
}

/// Calls `job` for each item, on whichever vCPU is free.
pub fn for_each<T>(items: impl Iterator<Item = T> + Send, job: impl Fn(T) + Sync) {
    sum(items, |item| {
        job(item);
        0
    });
}

/// One vCPU's part of so many items.
pub fn part_of(items: usize) -> usize {
    items.div_ceil(count()).max(1)
}

/// Splits `0..items` into one range for each vCPU.
pub fn ranges(items: usize) -> impl Iterator<Item = Range<usize>> {
    let part = part_of(items);
    (0..items).step_by(part).map(move |start| start..items.min(start + part))
}

/// Splits `items` into one slice for each vCPU, and gives the index at which each starts.
pub fn slices<T>(items: &mut [T]) -> impl Iterator<Item = (usize, &mut [T])> {
    let part = part_of(items.len());
    (0..).step_by(part).zip(items.chunks_mut(part))
}
