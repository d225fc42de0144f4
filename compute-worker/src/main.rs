//! `brickvm-compute`, the process in which a brick runs one function. [`compute::worker`] describes
//! how the two talk.
//!
//! The process is separate so that a function can be killed, gets only idle CPU time, and cannot
//! reach the memory of any lease. It also keeps the WebAssembly runtime out of `brickvm` itself.

#![forbid(unsafe_code)]

mod wasm;

use std::error::Error;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use compute::worker::{Job, Limits, MAX_FRAME_SIZE, MAX_WRITE_SIZE, Report};
use compute::{BuiltinEngine, Data, Engine};
use confine::{Role, ViolationAction};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigEvent, SigSet, SigevNotify, Signal};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

use crate::wasm::WasmEngine;

/// The bytes that the process may allocate besides a module's memory, most of them to compile it.
const OWN_MEMORY: usize = 256 << 20;

/// The range of a call, which is read from the segment's file, and written through the brick.
struct SegmentRange {
    file: File,
    range: Range<usize>,
    brick: UnixStream,
}

impl Data for SegmentRange {
    fn read(&mut self, offset: usize, bytes: &mut [u8]) -> Result<(), compute::Error> {
        compute::Error::check_range(offset, bytes.len(), self.range.len(), "range")?;
        let read = self.file.read_exact_at(bytes, (self.range.start + offset) as u64);
        read.map_err(|cause| compute::Error::Other(cause.to_string()))
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<(), compute::Error> {
        compute::Error::check_range(offset, bytes.len(), self.range.len(), "range")?;
        for (offset, part) in (offset..).step_by(MAX_WRITE_SIZE).zip(bytes.chunks(MAX_WRITE_SIZE)) {
            net::send(&self.brick, &Report::Write(offset, part.into()))
                .and_then(|_| net::receive::<()>(&self.brick, MAX_FRAME_SIZE))
                .map_err(|cause| compute::Error::Other(cause.to_string()))?;
        }
        Ok(())
    }
}

/// Applies `limits` to this process, and takes all from it that a function does not need. The result
/// is the timer that ends the process with `SIGXCPU`.
fn confine(limits: Limits) -> Result<Timer, Box<dyn Error>> {
    // If the host runs out of memory, this process must go before its brick.
    fs::write("/proc/self/oom_score_adj", "1000")?;
    let memory = limits.memory.saturating_add(OWN_MEMORY) as u64;
    setrlimit(Resource::RLIMIT_DATA, memory, memory)?;
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    SigSet::all().thread_unblock()?;
    let signal = SigEvent::new(SigevNotify::SigevSignal { signal: Signal::SIGXCPU, si_value: 0 });
    let mut timer = Timer::new(ClockId::CLOCK_PROCESS_CPUTIME_ID, signal)?;
    timer.set(Expiration::OneShot(limits.time.into()), TimerSetTimeFlags::empty())?;
    confine::use_idle_time_only()?;
    confine::restrict_syscalls(ViolationAction::Refuse)?;
    Role::Function.assume();
    Ok(timer)
}

fn run() -> Result<(), Box<dyn Error>> {
    let file = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let brick = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    let Job { call, limits } = net::receive(&brick, MAX_FRAME_SIZE)
        .map_err(|_| "this program is started by `brickvm brick --compute`, and not by hand")?;
    let data = SegmentRange { file, range: call.range.clone(), brick: brick.try_clone()? };
    // The timer must run until the process ends.
    std::mem::forget(confine(limits)?);

    let engines: [&dyn Engine; _] = [&BuiltinEngine, &WasmEngine { max_memory: limits.memory }];
    let engine = engines.into_iter().find(|engine| engine.accepts(&call));
    let result = engine.ok_or("no engine accepts the function")?.run(&call, Box::new(data));
    net::send(&brick, &Report::Done(result))?;
    Ok(())
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("brickvm-compute: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
