//! The interrupt controllers. The probe uses interrupts only to start and wake vCPUs.

use core::sync::atomic::{Ordering, fence};

use crate::machine;

const IO_APIC_SELECT: usize = 0xfec0_0000;
const IO_APIC_WINDOW: usize = 0xfec0_0010;
const REDIRECTION_TABLE: u32 = 0x10;

// The local APIC's registers, from table 11-1 of Intel's SDM, volume 3.
const END_OF_INTERRUPT: usize = 0xfee0_00b0;
const SPURIOUS_VECTOR: usize = 0xfee0_00f0;
const COMMAND_LOW: usize = 0xfee0_0300;
const COMMAND_HIGH: usize = 0xfee0_0310;
const LINT0: usize = 0xfee0_0350;

const SOFTWARE_ENABLE: u32 = 1 << 8;
const ASSERT: u32 = 1 << 14;
const INIT: u32 = 5 << 8;
const START_UP: u32 = 6 << 8;
const MASKED: u32 = 1 << 16;
/// The only interrupt that has a gate in `boot.s`.
const WAKE_VECTOR: u32 = 32;

fn write(register: usize, value: u32) {
    // SAFETY: `enable` has mapped the registers, and they are no RAM.
    unsafe { (register as *mut u32).write_volatile(value) }
}

/// Lets the calling vCPU be woken. The legacy PIC, whose timer firmware may have started, is cut off.
pub fn enable() {
    machine::map_memory(4 << 30);
    write(SPURIOUS_VECTOR, SOFTWARE_ENABLE | WAKE_VECTOR);
    write(LINT0, MASKED);
}

/// Makes each rising edge of `irq` wake the first vCPU.
pub fn route_to_first_cpu(irq: u32) {
    for (half, value) in [(1, 0), (0, WAKE_VECTOR)] {
        write(IO_APIC_SELECT, REDIRECTION_TABLE + 2 * irq + half);
        write(IO_APIC_WINDOW, value);
    }
}

fn send(apic_id: u8, command: u32) {
    // The receiver must see all that was written before.
    fence(Ordering::SeqCst);
    write(COMMAND_HIGH, u32::from(apic_id) << 24);
    write(COMMAND_LOW, ASSERT | command);
}

/// Starts a vCPU in real mode at `page`, an address below 1 MiB. A virtual one needs no delays.
pub fn start(apic_id: u8, page: usize) {
    send(apic_id, INIT);
    send(apic_id, START_UP | (page >> 12) as u32);
}

/// Ends a vCPU's [`halt`], or its next one.
pub fn wake(apic_id: u8) {
    send(apic_id, WAKE_VECTOR);
}

/// Halts the calling vCPU until an interrupt arrives, unless one has arrived since the last call.
pub fn halt() {
    unsafe extern "C" {
        safe fn wait_for_interrupt();
    }
    wait_for_interrupt();
    write(END_OF_INTERRUPT, 0);
}
