//! The state that all QMP sessions of one VMM share.

use std::collections::BTreeMap;
use std::io;
use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use net::Endpoint;
use parking_lot::Mutex;
use vmm::{MigrationRequest, Overrides, RunState, Vmm};

use super::events::EventBroadcaster;
use crate::qemu::Inventory;

/// The VMM, and the QMP state that outlives a session.
pub(super) struct Monitor {
    pub(super) vmm: Arc<Vmm>,
    pub(super) events: Arc<EventBroadcaster>,
    pub(super) inventory: Arc<Mutex<Inventory>>,
    /// The descriptors that `getfd` has named, until a command takes them.
    pub(super) descriptors: Mutex<BTreeMap<String, OwnedFd>>,
    /// With `-incoming defer`, the overrides for the incoming VM. `migrate-incoming` takes them.
    pub(super) deferred: Mutex<Option<Overrides>>,
    pub(super) parameters: Mutex<MigrationSettings>,
    /// Whether `migrate` has started a migration from this VMM.
    pub(super) is_source: AtomicBool,
}

impl Monitor {
    pub(super) fn new(
        vmm: Arc<Vmm>,
        deferred: Option<Overrides>,
        inventory: Inventory,
    ) -> io::Result<Self> {
        let inventory = Arc::new(Mutex::new(inventory));
        Ok(Self {
            events: EventBroadcaster::attach(
                &vmm,
                inventory.clone(),
                vmm.state() != RunState::Running,
            )?,
            inventory,
            descriptors: Mutex::default(),
            vmm,
            deferred: deferred.into(),
            parameters: Mutex::default(),
            is_source: false.into(),
        })
    }
}

/// The migration parameters and capabilities that clients have set.
pub(super) struct MigrationSettings {
    /// The parameter `downtime-limit`.
    pub(super) downtime_ms: u32,
    /// The parameter `max-bandwidth`, in bytes a second.
    pub(super) bandwidth: Option<NonZeroU64>,
    /// The capability `postcopy-ram`, which allows `migrate-start-postcopy`.
    pub(super) postcopy_ram: bool,
    /// The capability `return-path`. It is only reported back: brickvm always has a return path.
    pub(super) return_path: bool,
    /// The RAM size of the VM that was last sent, which the VMM forgets once the VM has left.
    pub(super) sent_bytes: usize,
}

impl Default for MigrationSettings {
    fn default() -> Self {
        let downtime_ms = MigrationRequest::new(Endpoint::Tcp(String::new())).max_blackout_ms;
        Self {
            downtime_ms,
            bandwidth: None,
            postcopy_ram: false,
            return_path: false,
            sent_bytes: 0,
        }
    }
}
