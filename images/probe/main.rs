//! The probe guest, which checks every page against what it last wrote, and times its own accesses.
//!
//! It runs the commands on its kernel command line (separated by `;`), and then those that arrive on
//! the serial console. Each reply ends with a line that starts with `ok`. A failed check prints
//! `WRONG` and powers off. `CONTRIBUTING.md` lists the commands.
//!
//! | Module | Job |
//! |---|---|
//! | `boot.s`, `boot_info`, `acpi`, `paging` | The way into ring 3, and finding RAM and vCPUs |
//! | `port`, `serial`, `tsc`, `power`, `apic`, `pci`, `virtio` | Drivers |
//! | `cpus`, `spin_lock` | Runs work on several vCPUs |
//! | `pages` | The pages under test, and what each must hold |
//! | `pattern`, `workloads` | Access patterns, and the timed commands that use the pages |
//! | `stamps` | Writes and checks memory at any address |
//! | `shared` | Uses a shared segment |
//! | `apps` | The benchmark programs |

#![no_std]
#![no_main]

/// Prints a line on the serial console.
macro_rules! println {
    ($($argument:tt)*) => {{
        use core::fmt::Write;
        let _ = writeln!(crate::serial::Writer, $($argument)*);
    }};
}

mod acpi;
mod apic;
mod apps;
mod boot_info;
mod cpus;
mod pages;
mod paging;
mod pattern;
mod pci;
mod port;
mod power;
mod serial;
mod shared;
mod spin_lock;
mod stamps;
mod tsc;
mod virtio;
mod workloads;

use core::str::SplitAsciiWhitespace;
use core::sync::atomic::{AtomicBool, Ordering};

use apps::App;
use boot_info::BootInfo;
use pages::Pages;
use pattern::Pattern;
use shared::Segment;
use workloads::{Churn, Sweep, Totals};

core::arch::global_asm!(include_str!("boot.s"), options(att_syntax));

const MIB: usize = 1 << 20;
/// 2^64 divided by the golden ratio. It is odd, so distinct numbers have distinct products with it.
const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
/// Where `churn` keeps its history: at the start of free memory, above the image, its stack and its
/// page tables. The pages under test come after the history.
const HISTORY_ADDRESS: usize = 2 * MIB;
const HISTORY_BEATS: usize = 1 << 17;

/// The words of a command that have not been read yet. A missing or malformed number reads as 0.
struct Arguments<'a>(SplitAsciiWhitespace<'a>);

impl<'a> Arguments<'a> {
    fn word(&mut self) -> &'a str {
        self.0.next().unwrap_or("")
    }

    fn u64(&mut self) -> u64 {
        self.word().parse().unwrap_or(0)
    }

    fn usize(&mut self) -> usize {
        self.u64() as usize
    }
}

/// The state that lasts from one command to the next.
struct Probe {
    pages: Pages,
    sweep: Sweep,
    churn: Churn,
    app: Option<App>,
}

impl Probe {
    /// Runs the command in `line`, and prints its reply. A blank line has no reply.
    fn execute(&mut self, line: &str) {
        let Self { pages, sweep, churn, app } = self;
        let mut args = Arguments(line.split_ascii_whitespace());
        let command = args.word();
        match command {
            "" => {}
            "fill" => {
                *app = None;
                pages.rewrite_all();
                println!("ok {}", pages.count());
            }
            "verify" => {
                pages.check_all();
                println!("ok {}", pages.count());
            }
            "read" | "write" => {
                let accesses = args.usize();
                let vcpus = match args.usize() {
                    0 => cpus::count(),
                    vcpus => vcpus,
                };
                println!("ok {}", sweep.run(pages, accesses, command == "write", vcpus));
            }
            "prepare" => {
                let (name, mib) = (args.word(), args.usize());
                *app = None;
                let memory = pages.contiguous(mib.max(1).saturating_mul(MIB));
                let memory = memory.expect("the guest has too little RAM in one piece");
                cpus::ensure_started(cpus::count());
                // SAFETY: the previous program has been dropped, and nothing else uses the pages
                // while one of this program's commands runs.
                *app = Some(App::prepare(name, unsafe { &mut *memory }));
                println!("ok {}", memory.addr());
            }
            "run" => {
                let start = tsc::now();
                app.as_mut().expect("no program is prepared").run();
                println!("ok {}", tsc::now() - start);
            }
            "check" => {
                app.as_ref().expect("no program is prepared").check();
                println!("ok 0");
            }
            "churn" => {
                let (hot_pages, beat_cycles, slow_cycles) = (args.usize(), args.u64(), args.u64());
                println!("\nok {}", churn.run(pages, hot_pages, beat_cycles, slow_cycles));
            }
            "visit" => {
                let (pattern, span) = (Pattern::ALL[args.usize()], args.usize());
                let steps = args.u64()..args.u64();
                let accesses = pattern.over(span).starting_at(args.usize());
                println!("ok {}", workloads::visit(pages, accesses, steps));
            }
            "totals" => {
                let Totals { accesses, faults, fault_cycles } = churn.totals_at(args.usize());
                println!("ok {accesses} {faults} {fault_cycles}");
            }
            "mem" => {
                let (kind, address, blocks) = (args.u64(), args.u64(), args.u64());
                let response = virtio::mem_request(kind, address, blocks);
                println!("ok {} {}", response.kind, response.state);
            }
            "disk" => {
                let (sector, word) = (args.u64(), args.u64());
                let (status, first_word) = virtio::disk_request(sector, word);
                println!("ok {status} {first_word}");
            }
            "inflate" | "report" | "stamp" => {
                let (address, count) = (args.usize(), args.usize());
                match command {
                    "inflate" => virtio::inflate(address, count),
                    "report" => virtio::report_free(address, count),
                    _ => stamps::write(address, count, args.u64()),
                }
                println!("ok {count}");
            }
            "stamped" => {
                let (address, count, seed) = (args.usize(), args.usize(), args.u64());
                println!("ok {}", stamps::count(address, count, seed));
            }
            "scan" => {
                let (address, count) = (args.usize(), args.usize());
                let start = tsc::now();
                let checksum = stamps::scan(address, count);
                println!("ok {checksum} {}", tsc::now() - start);
            }
            "garble" => {
                let (seed, rounds) = (args.u64(), args.u64());
                virtio::garble(seed, rounds);
                println!("ok 0");
            }
            "shared" => {
                let (first, second) = execute_shared(&Segment::find(), args);
                println!("ok {first} {second}");
            }
            "cycle" => println!("\nok {}", stamps::cycle(args.usize())),
            "halt" => {
                println!("halting");
                println!("ok {}", serial::halt_until_input());
            }
            "pci" => println!("ok {}", pci::occupied_slots()),
            "eject" => println!("ok {}", pci::eject_requested()),
            "clock" => println!("ok {}", tsc::now()),
            "poweroff" => power::off(),
            "reboot" => power::reboot(),
            _ => println!("unknown command: {command}"),
        }
    }
}

/// Runs the command that follows `shared`, and returns the two numbers of its reply.
fn execute_shared(segment: &Segment, mut args: Arguments) -> (u64, u64) {
    match args.word() {
        "command" => segment.command(args.u64(), args.u64(), args.u64()),
        "count" => segment.count(args.u64()),
        "release" => (0, segment.release(args.usize(), args.usize())),
        "call" => segment.call(args.word(), args.word()),
        "sum" => (0, segment.sum()),
        "search" => (0, segment.search(args.word())),
        _ => (segment.address as u64, segment.size() as u64),
    }
}

/// The first vCPU's entry point from `boot.s`, in ring 3.
#[unsafe(no_mangle)]
extern "C" fn probe_main(boot_info: usize) -> ! {
    let boot_info = BootInfo(boot_info);
    paging::map_up_to(boot_info.ram().map(|range| range.end).max().unwrap_or(0));
    cpus::discover(boot_info.rsdp());
    // SAFETY: nothing else uses this RAM, and any bytes are valid `Totals`.
    let history =
        unsafe { core::slice::from_raw_parts_mut(HISTORY_ADDRESS as *mut Totals, HISTORY_BEATS) };
    let mut probe = Probe {
        pages: Pages::new(boot_info.ram(), HISTORY_ADDRESS + size_of_val(history)),
        sweep: Sweep::default(),
        churn: Churn::new(history),
        app: None,
    };
    println!("probe ready {}", probe.pages.count());
    for command in boot_info.command_line().split(';') {
        probe.execute(command);
    }
    loop {
        probe.execute(serial::read_line(&mut [0; serial::MAX_LINE]));
    }
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    // Only one vCPU may report, or their messages would be interleaved.
    static REPORTING: AtomicBool = AtomicBool::new(false);
    while REPORTING.swap(true, Ordering::Relaxed) {
        core::hint::spin_loop();
    }
    println!("\nWRONG {}", info.message());
    power::off()
}
