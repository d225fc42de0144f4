//! The events of a VM's life, and the observers that receive them. QMP's events are made from
//! these.

use std::sync::Arc;

use parking_lot::RwLock;

use crate::MigrationStatus;

/// Something that has just happened to the VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The guest has been stopped, by a command, for a stalled drive or for a migration's blackout.
    Paused,
    /// A drive has [stalled](crate::Vmm::stalled_drives), and the guest is about to be paused.
    DriveStalled,
    /// The guest has started or resumed running.
    Resumed,
    /// The VM's power button has been pressed.
    PowerButton,
    /// The VM has been reset.
    Reset {
        /// Whether the guest asked for the reset.
        by_guest: bool,
    },
    /// The guest has shut down, and is about to be [paused](crate::Settings::pauses_on_shutdown).
    Shutdown {
        /// Whether it has asked for a reboot, which the VM is configured not to do.
        by_reset: bool,
    },
    /// A device has been unplugged, and is no longer in the configuration.
    Unplugged,
    /// A migration has begun or ended, in either direction.
    Migration(MigrationStatus),
    /// The VMM is about to exit.
    Exit(ExitReason),
}

/// Why a VMM exits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExitReason {
    /// The VMM has been told to quit.
    Quit,
    /// The guest has powered off.
    PowerOff,
    /// The guest has asked for a reboot, and the VM is configured to exit instead.
    Reboot,
    /// The guest has crashed, or could not be restarted.
    Failure,
}

type Observer = Box<dyn Fn(Event) + Send + Sync>;

/// The callbacks that receive events. Clones share one list.
#[derive(Clone, Default)]
pub(crate) struct Observers(Arc<RwLock<Vec<Observer>>>);

impl Observers {
    pub(crate) fn add(&self, observer: Observer) {
        self.0.write().push(observer);
    }

    /// Calls every observer with `event`, on the caller's thread.
    pub(crate) fn notify(&self, event: Event) {
        self.0.read().iter().for_each(|observer| observer(event));
    }
}
