//! The QEMU Machine Protocol (QMP), as QEMU 7.2 speaks it, translated into a [`Vmm`]'s commands.
//!
//! | Module | Job |
//! |---|---|
//! | `session`, `outbox` | Reads one client's requests; queues its replies and events |
//! | `commands` | The table of commands |
//! | `queries`, `block`, `objects`, `hotplug`, `migration` | Implement the commands |
//! | `introspection` | Tells clients what is supported |
//! | `descriptors` | Receives and names passed descriptors |
//! | `events` | Broadcasts the VMM's events to all clients |
//! | `monitor` | The state that all sessions share |
//! | `arguments`, `error`, `guest_size` | A command's arguments; its error; the size of guest RAM |

mod arguments;
mod block;
mod commands;
mod descriptors;
mod error;
mod events;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzzing;
mod guest_size;
mod hotplug;
mod introspection;
mod migration;
mod monitor;
mod objects;
mod outbox;
mod queries;
#[cfg(test)]
mod random_requests;
mod session;

use std::io;
use std::sync::Arc;

use vmm::{Overrides, Vmm};

use events::EventBroadcaster;
use monitor::Monitor;

use crate::qemu::{Inventory, OpenChardev};

/// Serves QMP on one or more chardevs. Dropping it waits up to a second for queued messages, such
/// as the `SHUTDOWN` event, to be written.
pub struct QmpServer {
    _chardevs: Vec<OpenChardev>,
    events: Arc<EventBroadcaster>,
}

impl QmpServer {
    /// Starts to serve QMP for `vmm` on each of `chardevs`. `deferred` allows `migrate-incoming`,
    /// as `-incoming defer` does, and holds the overrides for the VM that will arrive.
    pub fn start(
        vmm: Arc<Vmm>,
        mut chardevs: Vec<OpenChardev>,
        deferred: Option<Overrides>,
        inventory: Inventory,
    ) -> io::Result<Self> {
        let monitor = Arc::new(Monitor::new(vmm, deferred, inventory)?);
        for chardev in &mut chardevs {
            let monitor = monitor.clone();
            chardev.serve("qmp", move |[input, output]| session::run(&monitor, input, output))?;
        }
        Ok(Self { _chardevs: chardevs, events: monitor.events.clone() })
    }
}

impl Drop for QmpServer {
    fn drop(&mut self) {
        self.events.flush();
    }
}
