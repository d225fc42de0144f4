//! An MC146818 real-time clock, with its alarm and update interrupts but no periodic interrupt.
//! Registers and bits are named as in its data sheet.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use nix::sys::time::TimeSpec;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use time::{Date, Month, UtcDateTime};

use crate::worker::{Kick, Worker};
use crate::{BusDevice, Chipset, Device, DeviceState, StateError};

const STATE_VERSION: u32 = 1;

const INDEX_PORT: u64 = 0;
const DATA_PORT: u64 = 1;

/// The bytes of CMOS RAM, which starts with the clock's registers.
const CMOS_SIZE: usize = 128;
/// The registers of the second, minute, hour, day, month, year and century. Each of the first three
/// is followed by its alarm register.
const TIME_REGISTERS: [usize; 7] = [0, 2, 4, 7, 8, 9, Rtc::CENTURY as usize];
const REG_WEEKDAY: usize = 6;
const REG_A: usize = 10;
const REG_B: usize = 11;
const REG_C: usize = 12;
const REG_D: usize = 13;

/// Update in progress.
const REG_A_UIP: u8 = 0x80;
/// A time base of 32.768 kHz, and a periodic rate of 1024 Hz.
const REG_A_DEFAULT: u8 = 0x26;
/// Stops the clock while the guest sets it.
const REG_B_SET: u8 = 0x80;
/// Data mode: binary if set, and BCD otherwise.
const REG_B_DM: u8 = 0x04;
const REG_B_24H: u8 = 0x02;
/// An enabled event is pending.
const REG_C_IRQF: u8 = 0x80;
/// Valid RAM and time.
const REG_D_VRT: u8 = 0x80;

// Each event has the same bit in register B, which enables it, and in register C, which reports it.
const EVENT_ALARM: u8 = 0x20;
const EVENT_UPDATE: u8 = 0x10;

/// An alarm register with this value or a higher one matches any time.
const ALARM_DONT_CARE: u8 = 0xc0;
/// How far back the clock looks for the alarms that it missed during a pause.
const MAX_MISSED_SECONDS: i64 = 24 * 3600;

/// The chip's saved state. Its methods take the host's Unix time as `now`, and read no clock.
#[derive(Serialize, Deserialize)]
struct Clock {
    /// The CMOS RAM. Its time registers are current only while the guest is setting the clock.
    #[serde(with = "serde_bytes")]
    registers: [u8; CMOS_SIZE],
    /// The last value written to the index port. Its top bit masks NMIs on a PC, and is ignored.
    selected: u8,
    /// Seconds that the guest's clock is ahead of the host's.
    ahead: i64,
}

impl Clock {
    fn new() -> Self {
        let mut registers = [0; CMOS_SIZE];
        registers[REG_A..=REG_D].copy_from_slice(&[REG_A_DEFAULT, REG_B_24H, 0, REG_D_VRT]);
        Self { registers, selected: 0, ahead: 0 }
    }

    /// Returns the weight of a register's tens digit: 16 in BCD mode, and 10 in binary mode.
    fn radix(&self) -> u8 {
        if self.registers[REG_B] & REG_B_DM == 0 { 16 } else { 10 }
    }

    /// Returns the registers as the guest sees them at the host's time `now`.
    fn registers_at(&self, now: i64) -> [u8; CMOS_SIZE] {
        let mut registers = self.registers;
        let time = UtcDateTime::from_unix_timestamp(now.saturating_add(self.ahead));
        if let (Ok(time), 0) = (time, registers[REG_B] & REG_B_SET) {
            let [year, century] =
                [time.year() % 100, time.year() / 100].map(|part| part.try_into().unwrap_or(0));
            let values = [
                time.second(),
                time.minute(),
                time.hour(),
                time.day(),
                time.month().into(),
                year,
                century,
            ];
            for (index, value) in TIME_REGISTERS.into_iter().zip(values) {
                registers[index] = value / 10 * self.radix() + value % 10;
            }
            registers[REG_WEEKDAY] = time.weekday().number_from_sunday();
        }
        registers
    }

    /// Returns the Unix time that `registers` hold, or `None` if they hold no valid date.
    fn decode_time(&self, registers: &[u8; CMOS_SIZE]) -> Option<i64> {
        let decode =
            |index: usize| registers[index] / self.radix() * 10 + registers[index] % self.radix();
        let [second, minute, hour, day, month, year, century] = TIME_REGISTERS.map(decode);
        let year = i32::from(century) * 100 + i32::from(year);
        let date = Date::from_calendar_date(year, Month::try_from(month).ok()?, day).ok()?;
        Some(date.with_hms(hour, minute, second).ok()?.as_utc().unix_timestamp())
    }

    /// Reads the selected register. Reading register C clears it.
    fn read(&mut self, now: i64) -> u8 {
        let index = usize::from(self.selected) % CMOS_SIZE;
        if index == REG_C {
            std::mem::take(&mut self.registers[REG_C])
        } else {
            self.registers_at(now)[index]
        }
    }

    /// Writes the selected register, and moves the clock if the guest has finished setting it.
    fn write(&mut self, now: i64, value: u8) {
        let (index, mut registers) =
            (usize::from(self.selected) % CMOS_SIZE, self.registers_at(now));
        let was_setting = registers[REG_B] & REG_B_SET != 0;
        match index {
            REG_A => registers[REG_A] = value & !REG_A_UIP,
            REG_B => registers[REG_B] = value | REG_B_24H,
            REG_C | REG_D => {}
            _ => registers[index] = value,
        }
        self.registers = registers;
        if registers[REG_B] & REG_B_SET == 0 && (was_setting || TIME_REGISTERS.contains(&index)) {
            self.ahead = self.decode_time(&registers).map_or(self.ahead, |shown| shown - now);
        }
    }

    /// Flags the events of the second `now` in register C, and returns whether any of them is
    /// enabled.
    fn tick(&mut self, now: i64) -> bool {
        let registers = self.registers_at(now);
        let matches = |&index: &usize| {
            registers[index + 1] >= ALARM_DONT_CARE || registers[index + 1] == registers[index]
        };
        let events = if TIME_REGISTERS[..3].iter().all(matches) {
            EVENT_UPDATE | EVENT_ALARM
        } else {
            EVENT_UPDATE
        };
        let interrupts = events & registers[REG_B] != 0;
        self.registers[REG_C] |= if interrupts { events | REG_C_IRQF } else { events };
        interrupts
    }
}

fn host_time() -> i64 {
    UtcDateTime::now().unix_timestamp()
}

/// The real-time clock. It runs at a fixed offset from the host's clock, even while the VM is
/// paused.
pub struct Rtc {
    clock: Arc<Mutex<Clock>>,
    worker: Worker,
}

impl Rtc {
    /// The index port and the data port.
    pub const PORTS: Range<u64> = 0x70..0x72;
    /// The clock's interrupt line.
    pub const IRQ: u32 = 8;
    /// The register that holds the century.
    pub const CENTURY: u8 = 0x32;

    /// Creates a clock that shows UTC, and starts its thread.
    pub fn new(chipset: Arc<dyn Chipset>) -> io::Result<Self> {
        let timer = TimerFd::new(ClockId::CLOCK_REALTIME, TimerFlags::TFD_CLOEXEC)?;
        let source = timer.as_fd().as_raw_fd();
        let clock = Arc::new(Mutex::new(Clock::new()));
        let worker_clock = clock.clone();
        let mut last_tick: Option<i64> = None;
        // The timer runs only while the guest wants interrupts, so that an idle VM sleeps.
        let tick = move || {
            let mut clock = worker_clock.lock();
            let now = host_time();
            let first =
                last_tick.map_or(now, |last_tick| last_tick.max(now - MAX_MISSED_SECONDS)) + 1;
            let mut interrupts = false;
            for second in first..=now {
                interrupts |= clock.tick(second);
            }
            if interrupts {
                chipset.pulse_irq(Self::IRQ);
            }
            last_tick = (clock.registers[REG_B] & (EVENT_ALARM | EVENT_UPDATE) != 0).then_some(now);
            if last_tick.is_some() {
                let next = Expiration::OneShot(TimeSpec::new(now + 1, 0));
                timer.set(next, TimerSetTimeFlags::TFD_TIMER_ABSTIME).expect("the time is valid");
            }
        };
        Ok(Self {
            clock,
            worker: Worker::spawn("rtc", confine::Role::Device, Kick::new()?, vec![source], tick)?,
        })
    }

    /// Stores `bytes` in the CMOS RAM from `index` on, for firmware to read.
    pub fn set_cmos(&self, index: usize, bytes: &[u8]) {
        self.clock.lock().registers[index..][..bytes.len()].copy_from_slice(bytes);
    }
}

impl BusDevice for Rtc {
    fn read(&self, offset: u64, data: &mut [u8]) {
        if let (DATA_PORT, [byte]) = (offset, data) {
            *byte = self.clock.lock().read(host_time());
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        match (offset, data) {
            (INDEX_PORT, &[index]) => self.clock.lock().selected = index,
            (DATA_PORT, &[value]) => {
                self.clock.lock().write(host_time(), value);
                self.worker.kick();
            }
            _ => {}
        }
    }
}

impl Device for Rtc {
    fn resume(&self) {
        self.worker.resume();
    }

    fn pause(&self) {
        self.worker.pause();
    }

    fn save(&self) -> DeviceState {
        DeviceState::new(STATE_VERSION, &*self.clock.lock())
    }

    fn restore(&self, state: &DeviceState) -> Result<(), StateError> {
        *self.clock.lock() = state.decode(STATE_VERSION)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sunday, 9 September 2001, 01:46:40.
    const BILLION: i64 = 1_000_000_000;

    fn write(clock: &mut Clock, writes: &[(u8, u8)]) {
        for &(index, value) in writes {
            clock.selected = index;
            clock.write(BILLION, value);
        }
    }

    #[test]
    fn the_clock_shows_utc_and_runs_on_from_the_time_that_is_set() {
        let shown = |clock: &Clock, now| TIME_REGISTERS.map(|index| clock.registers_at(now)[index]);
        let mut clock = Clock::new();
        assert_eq!(shown(&clock, BILLION), [0x40, 0x46, 0x01, 0x09, 0x09, 0x01, 0x20]);
        // The 31st of September is no date, until the month follows.
        write(&mut clock, &[(11, REG_B_SET), (7, 0x31), (8, 0x12), (4, 0x23), (2, 0x59), (11, 0)]);
        assert_eq!(shown(&clock, BILLION + 21), [0x01, 0, 0, 0x01, 0x01, 0x02, 0x20]);
    }

    #[test]
    fn the_alarm_interrupts_at_its_second() {
        let mut clock = Clock::new();
        write(&mut clock, &[(1, 0x42), (3, 0x46), (5, ALARM_DONT_CARE), (11, EVENT_ALARM)]);
        assert_eq!([1, 2, 3].map(|later| clock.tick(BILLION + later)), [false, true, false]);
        clock.selected = 12;
        assert_eq!([clock.read(0), clock.read(0)], [REG_C_IRQF | EVENT_ALARM | EVENT_UPDATE, 0]);
    }
}
