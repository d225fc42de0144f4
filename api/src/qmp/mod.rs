//! QEMU's machine protocol, which only translates into the commands of a [`Vmm`].
//!
//! | Module | Job |
//! |---|---|
//! | `session` | One client: its requests, and the queue of what it is sent |
//! | `commands`, `queries`, `migration` | What each command does |
//! | `events` | What all clients are told |

mod commands;
mod events;
#[cfg(test)]
mod fuzzing;
mod migration;
mod queries;
mod session;

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use serde::Serialize;
use vmm::{Overrides, RunState, Vmm};

use events::Audience;

use crate::qemu::Port;

/// Why a command fails.
#[derive(Debug, Serialize)]
struct Failure {
    class: &'static str,
    desc: String,
}

impl Failure {
    fn new(class: &'static str, cause: impl ToString) -> Self {
        Self { class, desc: cause.to_string() }
    }

    fn generic(cause: impl ToString) -> Self {
        Self::new("GenericError", cause)
    }
}

impl From<vmm::Error> for Failure {
    fn from(error: vmm::Error) -> Self {
        Self::generic(error)
    }
}

type Reply = Result<serde_json::Value, Failure>;

/// What all clients of a VMM share.
struct Monitor {
    vmm: Arc<Vmm>,
    audience: Arc<Audience>,
    /// What to change of a VM that arrives, until `migrate-incoming` has been given.
    deferred: Mutex<Option<Overrides>>,
    parameters: Mutex<migration::Parameters>,
    /// Whether the last migration was sent from here.
    has_sent: AtomicBool,
}

impl Monitor {
    fn new(vmm: Arc<Vmm>, deferred: Option<Overrides>) -> io::Result<Self> {
        Ok(Self {
            audience: Audience::of(&vmm, vmm.state() != RunState::Running)?,
            vmm,
            deferred: deferred.into(),
            parameters: Mutex::default(),
            has_sent: false.into(),
        })
    }
}

/// QMP on some ports. Dropping it gives the last events a moment to be sent.
pub struct QmpServer {
    _ports: Vec<Port>,
    audience: Arc<Audience>,
}

impl QmpServer {
    /// Starts to answer for `vmm`. With `deferred`, that waits for `migrate-incoming`.
    pub fn start(
        vmm: Arc<Vmm>,
        mut ports: Vec<Port>,
        deferred: Option<Overrides>,
    ) -> io::Result<Self> {
        let monitor = Arc::new(Monitor::new(vmm, deferred)?);
        for port in &mut ports {
            let monitor = monitor.clone();
            port.serve("qmp", move |[input, output]| session::run(&monitor, input, output))?;
        }
        Ok(Self { _ports: ports, audience: monitor.audience.clone() })
    }
}

impl Drop for QmpServer {
    fn drop(&mut self) {
        self.audience.await_delivery();
    }
}
