//! The little hardware that the probe uses: ports, the serial console, the clock, the memory map.

use core::arch::asm;
use core::ffi::CStr;
use core::fmt;
use core::ops::Range;
use core::sync::atomic::{AtomicUsize, Ordering};

use crate::apic;

const SERIAL: u16 = 0x3f8;
const INTERRUPT_ENABLE: u16 = SERIAL + 1;
const LINE_STATUS: u16 = SERIAL + 5;
const SERIAL_IRQ: u32 = 4;
const PVH_MAGIC: u32 = 0x336e_c578;
const USABLE: u32 = 1;
/// The probe has page tables for addresses up to here, and leaves any RAM beyond alone.
const MAPPABLE: usize = 128 << 30;

fn port_in(port: u16) -> u8 {
    let value;
    // SAFETY: the TSS opens all ports, and no port touches memory.
    unsafe { asm!("in al, dx", in("dx") port, out("al") value, options(nomem, nostack)) };
    value
}

fn port_out(port: u16, value: u8) {
    // SAFETY: as in `port_in`.
    unsafe { asm!("out dx, al", in("dx") port, in("al") value, options(nomem, nostack)) };
}

pub mod pci {
    use core::arch::asm;

    fn select(slot: u32, offset: u32) {
        let address = 1 << 31 | slot << 11 | offset;
        // SAFETY: as in `port_in`.
        unsafe { asm!("out dx, eax", in("dx") 0xcf8_u16, in("eax") address, options(nostack)) };
    }

    pub fn read(slot: u32, offset: u32) -> u32 {
        select(slot, offset);
        let value;
        // SAFETY: as in `port_in`.
        unsafe { asm!("in eax, dx", in("dx") 0xcfc_u16, out("eax") value, options(nostack)) };
        value
    }

    pub fn write(slot: u32, offset: u32, value: u32) {
        select(slot, offset);
        // SAFETY: as in `port_in`.
        unsafe { asm!("out dx, eax", in("dx") 0xcfc_u16, in("eax") value, options(nostack)) };
    }
}

pub fn power_off() -> ! {
    loop {
        // SAFETY: as in `port_in`.
        unsafe { asm!("out dx, ax", in("dx") 0x604_u16, in("ax") 0x2000_u16, options(nostack)) };
    }
}

pub fn reboot() -> ! {
    loop {
        port_out(0x64, 0xfe);
    }
}

/// The time stamp counter, read after all earlier instructions and before all later ones.
pub fn cycles() -> u64 {
    let (low, high): (u32, u32);
    // SAFETY: reads a counter.
    unsafe { asm!("lfence; rdtsc; lfence", out("eax") low, out("edx") high, options(nostack)) };
    u64::from(high) << 32 | u64::from(low)
}

/// Maps memory one to one up to `end`, in 2 MiB pages: not every KVM has larger ones.
pub fn map_memory(end: usize) {
    type Table = [usize; 512];
    unsafe extern "C" {
        static mut pdpt: Table;
        static mut directories: [Table; 128];
    }
    assert!(end <= MAPPABLE, "the probe maps at most 128 GiB");
    static MAPPED: AtomicUsize = AtomicUsize::new(1);
    let wanted = end.div_ceil(1 << 30);
    for gib in MAPPED.fetch_max(wanted, Ordering::Relaxed)..wanted {
        // SAFETY: the linker script sets `directories` aside, and these entries were not present.
        unsafe {
            let directory = &raw mut directories[gib];
            directory.write_volatile(core::array::from_fn(|page| gib << 30 | page << 21 | 0xe7));
            (&raw mut pdpt[gib]).write_volatile(directory.addr() | 0x27);
        }
    }
}

pub struct Console;

impl Console {
    pub fn put(byte: u8) {
        port_out(SERIAL, byte);
    }

    pub fn has_input() -> bool {
        port_in(LINE_STATUS) & 1 != 0
    }

    /// Halts until there is input, which stays unread. Returns how often the vCPU was woken.
    pub fn halt_until_input() -> u64 {
        apic::enable();
        apic::route_to_first_cpu(SERIAL_IRQ);
        port_out(INTERRUPT_ENABLE, 1);
        let mut wakeups = 0;
        while !Self::has_input() {
            apic::halt();
            wakeups += 1;
        }
        port_out(INTERRUPT_ENABLE, 0);
        wakeups
    }

    pub fn read_line(buffer: &mut [u8]) -> &str {
        let mut length = 0;
        while length < buffer.len() {
            while !Self::has_input() {
                (0..1000).for_each(|_| core::hint::spin_loop());
            }
            match port_in(SERIAL) {
                b'\n' | b'\r' => break,
                byte => buffer[length] = byte,
            }
            length += 1;
        }
        str::from_utf8(&buffer[..length]).unwrap_or("?")
    }
}

impl fmt::Write for Console {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().for_each(Self::put);
        Ok(())
    }
}

/// What the loader passed: PVH's `hvm_start_info`, or Linux's `boot_params`.
pub struct BootInfo(pub usize);

pub fn peek<T>(address: usize) -> T {
    // SAFETY: all memory is mapped, and callers follow the layouts of the boot protocols and ACPI.
    unsafe { (address as *const T).read_unaligned() }
}

impl BootInfo {
    fn is_pvh(&self) -> bool {
        peek::<u32>(self.0) == PVH_MAGIC
    }

    pub fn command_line(&self) -> &'static str {
        let address = peek::<u32>(self.0 + if self.is_pvh() { 24 } else { 0x228 });
        // SAFETY: both protocols pass a C string, below the memory that the probe writes.
        unsafe { CStr::from_ptr(address as usize as *const _) }.to_str().unwrap_or("")
    }

    /// The address of ACPI's root pointer, or 0.
    pub fn rsdp(&self) -> usize {
        peek(self.0 + if self.is_pvh() { 32 } else { 0x70 })
    }

    pub fn ram(&self) -> impl Iterator<Item = Range<usize>> {
        let (table, entries, stride) = if self.is_pvh() {
            (peek(self.0 + 40), peek::<u32>(self.0 + 48) as usize, 24)
        } else {
            (self.0 + 0x2d0, peek::<u8>(self.0 + 0x1e8).into(), 20)
        };
        (0..entries)
            .map(move |index| table + index * stride)
            .filter(|entry| peek::<u32>(entry + 16) == USABLE)
            .map(|entry| peek(entry)..peek::<usize>(entry) + peek::<usize>(entry + 8))
            .map(|range| range.start.min(MAPPABLE)..range.end.min(MAPPABLE))
    }
}
