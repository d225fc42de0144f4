//! Keeps a process from taking CPU time that another wants.

use std::io;

/// Gives the calling thread, and those that it starts, the policy `SCHED_IDLE`. Any other thread that
/// wakes then preempts them at once, which no nice value ensures.
#[allow(unsafe_code)]
pub fn use_idle_time_only() -> io::Result<()> {
    let parameters = libc::sched_param { sched_priority: 0 };
    // SAFETY: the call only reads `parameters`.
    match unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &raw const parameters) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
