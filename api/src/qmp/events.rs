//! QMP's asynchronous events. They are translated from the VMM's own, and sent to every client that
//! has negotiated its capabilities.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use serde_json::{Value, json};
use vmm::{Event, ExitReason, MigrationStatus, RunState, Vmm};

use super::guest_size;
use super::objects::PERIPHERALS;
use super::outbox::Outbox;
use crate::qemu::Inventory;

/// The names of all events.
pub(super) const NAMES: [&str; 9] = [
    "STOP",
    "RESUME",
    "RESET",
    "POWERDOWN",
    "SHUTDOWN",
    "MIGRATION",
    "BALLOON_CHANGE",
    "BLOCK_IO_ERROR",
    "DEVICE_DELETED",
];

/// How often the guest's size is checked for a `BALLOON_CHANGE` event.
const BALLOON_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long an exiting VMM waits for queued messages to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Sends events to all clients, and keeps the state that decides which events are due.
#[derive(Default)]
pub(super) struct EventBroadcaster {
    clients: Mutex<Vec<Weak<Outbox>>>,
    /// The migration capability `events`, which enables `MIGRATION` events.
    pub(super) migration_events_enabled: AtomicBool,
    /// Whether the guest has not run since it was set up or reset: QEMU's `prelaunch` state.
    pub(super) is_prelaunch: AtomicBool,
    has_shut_down: AtomicBool,
    inventory: Arc<Mutex<Inventory>>,
    /// The guest's size in bytes at the last poll.
    balloon: Mutex<Option<usize>>,
}

impl EventBroadcaster {
    /// Subscribes to the events of `vmm`. If the VM has a balloon, also starts a thread that polls
    /// it.
    pub(super) fn attach(
        vmm: &Arc<Vmm>,
        inventory: Arc<Mutex<Inventory>>,
        is_prelaunch: bool,
    ) -> io::Result<Arc<Self>> {
        let broadcaster =
            Arc::new(Self { is_prelaunch: is_prelaunch.into(), inventory, ..Self::default() });
        let observer = broadcaster.clone();
        let weak_vmm = Arc::downgrade(vmm);
        vmm.add_observer(move |event| observer.translate(event, &weak_vmm));
        if vmm.config().resizing.effective_balloon().is_some() {
            let watcher = broadcaster.clone();
            let weak_vmm = Arc::downgrade(vmm);
            thread::Builder::new()
                .name("qmp".into())
                .spawn(move || watcher.watch_balloon(&weak_vmm))?;
        }
        Ok(broadcaster)
    }

    /// Sends all later events to `client` too, for as long as its session lasts.
    pub(super) fn subscribe(&self, client: &Arc<Outbox>) {
        let mut clients = self.clients.lock();
        clients.retain(|client| client.strong_count() > 0);
        clients.push(Arc::downgrade(client));
    }

    /// Sends the event `name`, with a timestamp, to every client.
    fn emit(&self, name: &str, data: Option<Value>) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut event = json!({ "timestamp": { "seconds": now.as_secs(), "microseconds": now.subsec_micros() }, "event": name });
        if let Some(data) = data {
            event["data"] = data;
        }
        for client in self.clients.lock().iter().filter_map(Weak::upgrade) {
            client.send_event(event.clone());
        }
    }

    /// Emits `MIGRATION`, if the capability `events` is on.
    pub(super) fn emit_migration(&self, status: impl serde::Serialize) {
        if self.migration_events_enabled.load(Ordering::SeqCst) {
            self.emit("MIGRATION", Some(json!({ "status": status })));
        }
    }

    /// Emits `SHUTDOWN`, unless it has been emitted already. `reason` is one of QEMU's
    /// `ShutdownCause` names.
    pub(super) fn emit_shutdown(&self, reason: &str) {
        if !self.has_shut_down.swap(true, Ordering::SeqCst) {
            self.emit(
                "SHUTDOWN",
                Some(json!({ "guest": reason.starts_with("guest"), "reason": reason })),
            );
        }
    }

    /// Emits the QMP event, if there is one, that corresponds to an event of the VMM.
    fn translate(&self, event: Event, vmm: &Weak<Vmm>) {
        match event {
            Event::Paused => self.emit("STOP", None),
            Event::DriveStalled => {
                for (id, stall) in vmm.upgrade().iter().flat_map(|vmm| vmm.stalled_drives()) {
                    let data = json!({
                        "device": id, "node-name": id, "action": "stop", "nospace": stall.no_space,
                        "operation": if stall.is_read { "read" } else { "write" }, "reason": stall.cause,
                    });
                    self.emit("BLOCK_IO_ERROR", Some(data));
                }
            }
            Event::Resumed => {
                self.is_prelaunch.store(false, Ordering::SeqCst);
                self.emit("RESUME", None);
            }
            Event::PowerButton => self.emit("POWERDOWN", None),
            Event::Reset { by_guest } => {
                let is_paused = vmm.upgrade().is_some_and(|vmm| vmm.state() == RunState::Paused);
                self.is_prelaunch.store(is_paused, Ordering::SeqCst);
                let reason = if by_guest { "guest-reset" } else { "host-qmp-system-reset" };
                self.emit("RESET", Some(json!({ "guest": by_guest, "reason": reason })));
            }
            Event::Migration(status) => {
                self.is_prelaunch.fetch_and(status != MigrationStatus::Completed, Ordering::SeqCst);
                self.emit_migration(status);
            }
            Event::Shutdown { by_reset } => {
                let reason = if by_reset { "guest-reset" } else { "guest-shutdown" };
                self.emit("SHUTDOWN", Some(json!({ "guest": true, "reason": reason })));
            }
            Event::Unplugged => {
                vmm.upgrade().into_iter().for_each(|vmm| self.forget_unplugged(&vmm))
            }
            Event::Exit(ExitReason::PowerOff) => self.emit_shutdown("guest-shutdown"),
            Event::Exit(ExitReason::Reboot) => self.emit_shutdown("guest-reset"),
            Event::Exit(ExitReason::Quit) => self.emit_shutdown("host-signal"),
            // libvirt tells a crash by an exit without this event.
            Event::Exit(_)
                if vmm.upgrade().is_some_and(|vmm| vmm.settings().pauses_on_shutdown) => {}
            Event::Exit(_) => self.emit_shutdown("host-error"),
            _ => {}
        }
    }

    /// Removes the devices that the VM no longer has from the inventory, and emits `DEVICE_DELETED`.
    fn forget_unplugged(&self, vmm: &Vmm) {
        let mut inventory = self.inventory.lock();
        let present = Vec::from_iter(vmm.config().pluggable_devices());
        for (id, peripheral) in inventory.peripherals.clone() {
            if peripheral.device.is_some_and(|device| !present.contains(&device)) {
                inventory.remove_peripheral(&id);
                self.emit(
                    "DEVICE_DELETED",
                    Some(json!({ "device": id, "path": format!("{PERIPHERALS}/{id}") })),
                );
            }
        }
    }

    /// Emits `BALLOON_CHANGE` if the guest's size has changed since the last call.
    pub(super) fn poll_balloon(&self, vmm: &Vmm) {
        let mut last = self.balloon.lock();
        let now = vmm.balloon().ok().map(|_| guest_size::actual_bytes(vmm));
        let before = std::mem::replace(&mut *last, now);
        if let (Some(before), Some(now)) = (before, now)
            && before != now
        {
            self.emit("BALLOON_CHANGE", Some(json!({ "actual": now })));
        }
    }

    /// Polls the balloon until the VMM is dropped.
    fn watch_balloon(&self, vmm: &Weak<Vmm>) {
        while vmm.upgrade().map(|vmm| self.poll_balloon(&vmm)).is_some() {
            thread::sleep(BALLOON_POLL_INTERVAL);
        }
    }

    /// Waits until every client's queue is empty, for at most [`FLUSH_TIMEOUT`].
    pub(super) fn flush(&self) {
        let start = Instant::now();
        let clients = self.clients.lock().clone();
        while start.elapsed() < FLUSH_TIMEOUT
            && !clients.iter().filter_map(Weak::upgrade).all(|client| client.is_empty())
        {
            thread::sleep(Duration::from_millis(1));
        }
    }
}
