//! An MC146818 real-time clock, with its alarm and update interrupts.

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
use crate::{BusDevice, Chipset, Device, State, StateError};

const VERSION: u32 = 1;

/// Second, minute, hour, day, month, year and century. Each of the first three has its alarm next.
const TIME: [usize; 7] = [0, 2, 4, 7, 8, 9, Rtc::CENTURY as usize];
const WEEKDAY: usize = 6;
const A: usize = 10;
const B: usize = 11;
const C: usize = 12;
const D: usize = 13;

const UPDATING: u8 = 0x80;
const SETTING: u8 = 0x80;
const INTERRUPT: u8 = 0x80;
const ALARM: u8 = 0x20;
const UPDATE: u8 = 0x10;
const BINARY: u8 = 0x04;
const HOURS_24: u8 = 0x02;
const ANY_VALUE: u8 = 0xc0;

#[derive(Serialize, Deserialize)]
struct Clock {
    /// The time registers count only while the guest is setting them.
    #[serde(with = "serde_bytes")]
    registers: [u8; 128],
    selected: u8,
    /// Seconds that the guest's clock is ahead of the host's.
    ahead: i64,
}

impl Clock {
    fn new() -> Self {
        let mut registers = [0; 128];
        registers[A..=D].copy_from_slice(&[0x26, HOURS_24, 0, 0x80]);
        Self { registers, selected: 0, ahead: 0 }
    }

    /// What a digit pair is multiplied by: binary, or binary-coded decimal.
    fn radix(&self) -> u8 {
        if self.registers[B] & BINARY == 0 { 16 } else { 10 }
    }

    /// The registers as the guest sees them when the host's clock says `now`.
    fn at(&self, now: i64) -> [u8; 128] {
        let mut registers = self.registers;
        let time = UtcDateTime::from_unix_timestamp(now.saturating_add(self.ahead));
        if let (Ok(time), 0) = (time, registers[B] & SETTING) {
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
            for (index, value) in TIME.into_iter().zip(values) {
                registers[index] = value / 10 * self.radix() + value % 10;
            }
            registers[WEEKDAY] = time.weekday().number_from_sunday();
        }
        registers
    }

    /// The time that `registers` show, if there is such a time.
    fn shown(&self, registers: &[u8; 128]) -> Option<i64> {
        let decode =
            |index: usize| registers[index] / self.radix() * 10 + registers[index] % self.radix();
        let [second, minute, hour, day, month, year, century] = TIME.map(decode);
        let year = i32::from(century) * 100 + i32::from(year);
        let date = Date::from_calendar_date(year, Month::try_from(month).ok()?, day).ok()?;
        Some(date.with_hms(hour, minute, second).ok()?.as_utc().unix_timestamp())
    }

    fn read(&mut self, now: i64) -> u8 {
        let index = usize::from(self.selected % 128);
        if index == C { std::mem::take(&mut self.registers[C]) } else { self.at(now)[index] }
    }

    fn write(&mut self, now: i64, value: u8) {
        let (index, mut registers) = (usize::from(self.selected % 128), self.at(now));
        let was_setting = registers[B] & SETTING != 0;
        match index {
            A => registers[A] = value & !UPDATING,
            B => registers[B] = value | HOURS_24,
            C | D => {}
            _ => registers[index] = value,
        }
        self.registers = registers;
        if registers[B] & SETTING == 0 && (was_setting || TIME.contains(&index)) {
            self.ahead = self.shown(&registers).map_or(self.ahead, |shown| shown - now);
        }
    }

    /// Notes that second `now` has begun, and returns whether that interrupts.
    fn tick(&mut self, now: i64) -> bool {
        let registers = self.at(now);
        let matches = |&index: &usize| {
            registers[index + 1] >= ANY_VALUE || registers[index + 1] == registers[index]
        };
        let events = if TIME[..3].iter().all(matches) { UPDATE | ALARM } else { UPDATE };
        let interrupts = events & registers[B] != 0;
        self.registers[C] |= if interrupts { events | INTERRUPT } else { events };
        interrupts
    }
}

fn now() -> i64 {
    UtcDateTime::now().unix_timestamp()
}

/// The real-time clock. It follows the host's, also while the guest is paused.
pub struct Rtc {
    clock: Arc<Mutex<Clock>>,
    worker: Worker,
}

impl Rtc {
    /// Its ports: index and data.
    pub const PORTS: Range<u64> = 0x70..0x72;
    /// Its interrupt line.
    pub const IRQ: u32 = 8;
    /// The register that holds the century.
    pub const CENTURY: u8 = 0x32;

    /// A clock that shows UTC.
    pub fn new(chipset: Arc<dyn Chipset>) -> io::Result<Self> {
        let timer = TimerFd::new(ClockId::CLOCK_REALTIME, TimerFlags::TFD_CLOEXEC)?;
        let (clock, source) = (Arc::new(Mutex::new(Clock::new())), timer.as_fd().as_raw_fd());
        let (ticking, mut last) = (clock.clone(), None);
        // It ticks only while the guest wants interrupts, so that an idle VM sleeps.
        let tick = move || {
            let (mut clock, now) = (ticking.lock(), now());
            let missed = last.map_or(now, |last: i64| last.max(now - 24 * 3600)) + 1..=now;
            if missed.fold(false, |any, second| any | clock.tick(second)) {
                chipset.pulse_irq(Self::IRQ);
            }
            last = (clock.registers[B] & (ALARM | UPDATE) != 0).then_some(now);
            if last.is_some() {
                let next = Expiration::OneShot(TimeSpec::new(now + 1, 0));
                timer.set(next, TimerSetTimeFlags::TFD_TIMER_ABSTIME).expect("the time is valid");
            }
        };
        Ok(Self {
            clock,
            worker: Worker::spawn("rtc", confine::Role::Device, Kick::new()?, vec![source], tick)?,
        })
    }
}

impl BusDevice for Rtc {
    fn read(&self, offset: u64, data: &mut [u8]) {
        if let (1, [byte]) = (offset, data) {
            *byte = self.clock.lock().read(now());
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        match (offset, data) {
            (0, &[index]) => self.clock.lock().selected = index,
            (1, &[value]) => {
                self.clock.lock().write(now(), value);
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

    fn save(&self) -> State {
        State::new(VERSION, &*self.clock.lock())
    }

    fn restore(&self, state: &State) -> Result<(), StateError> {
        state.open(VERSION).map(|clock| *self.clock.lock() = clock)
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
    fn it_shows_utc_and_runs_on_from_where_it_is_set() {
        let shown = |clock: &Clock, now| TIME.map(|index| clock.at(now)[index]);
        let mut clock = Clock::new();
        assert_eq!(shown(&clock, BILLION), [0x40, 0x46, 0x01, 0x09, 0x09, 0x01, 0x20]);
        // The 31st of September is no date, until the month follows.
        write(&mut clock, &[(11, SETTING), (7, 0x31), (8, 0x12), (4, 0x23), (2, 0x59), (11, 0)]);
        assert_eq!(shown(&clock, BILLION + 21), [0x01, 0, 0, 0x01, 0x01, 0x02, 0x20]);
    }

    #[test]
    fn the_alarm_interrupts_at_its_second() {
        let mut clock = Clock::new();
        write(&mut clock, &[(1, 0x42), (3, 0x46), (5, ANY_VALUE), (11, ALARM)]);
        assert_eq!([1, 2, 3].map(|later| clock.tick(BILLION + later)), [false, true, false]);
        clock.selected = 12;
        assert_eq!([clock.read(0), clock.read(0)], [INTERRUPT | ALARM | UPDATE, 0]);
    }
}
