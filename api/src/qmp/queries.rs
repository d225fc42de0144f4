//! The `query-*` commands, apart from those on migration and on disks. Replies have the shapes that QEMU 7.2
//! gives them.

use std::sync::atomic::Ordering;

use serde_json::{Value, json};
use vmm::{MigrationStatus, Phase, RunState, Settings};

use super::error::{QmpError, QmpResult};
use super::guest_size::{actual_bytes, plugged_bytes};
use super::monitor::Monitor;

/// Returns the version of QEMU whose protocol brickvm speaks, by which clients choose their
/// commands.
pub(super) fn version() -> Value {
    json!({ "qemu": { "major": 7, "minor": 2, "micro": 0 }, "package": concat!("brickvm ", env!("CARGO_PKG_VERSION")) })
}

/// Handles `query-status`, by mapping the VM's state to one of QEMU's `RunState` names.
pub(super) fn status(Monitor { vmm, events, is_source, .. }: &Monitor) -> QmpResult {
    let migration = vmm.migration();
    let is_source = is_source.load(Ordering::SeqCst);
    let is_leaving = is_source
        && migration.status == MigrationStatus::Active
        && migration.phase >= Some(Phase::Blackout);
    let status = match vmm.state() {
        RunState::Running => "running",
        _ if is_leaving => "finish-migrate",
        RunState::Paused if is_source && migration.status == MigrationStatus::Completed => {
            "postmigrate"
        }
        RunState::Paused if vmm.has_shut_down() => "shutdown",
        RunState::Paused if events.is_prelaunch.load(Ordering::SeqCst) => "prelaunch",
        RunState::Paused if !vmm.stalled_drives().is_empty() => "io-error",
        RunState::Paused => "paused",
        _ if is_source => "postmigrate",
        _ => "inmigrate",
    };
    Ok(json!({ "status": status, "running": status == "running", "singlestep": false }))
}

/// Handles `query-name`. The reply is empty if the VMM has the default id.
pub(super) fn name(Monitor { vmm, .. }: &Monitor) -> QmpResult {
    let name = &vmm.settings().id;
    Ok(if *name == Settings::default().id { json!({}) } else { json!({ "name": name }) })
}

/// Handles `query-cpus-fast`.
pub(super) fn cpus(Monitor { vmm, .. }: &Monitor) -> QmpResult {
    let threads = if vmm.config().smt { 2 } else { 1 };
    let cpus = vmm.vcpu_threads().into_iter().enumerate().map(|(index, thread)| {
        json!({
            "cpu-index": index,
            "thread-id": thread,
            "qom-path": format!("/machine/unattached/device[{index}]"),
            "props": { "socket-id": 0, "core-id": index / threads, "thread-id": index % threads },
            "target": "x86_64",
        })
    });
    Ok(cpus.collect())
}

/// Handles `query-chardev`, for the one that clients look for: a console on a pty.
pub(super) fn chardevs(Monitor { inventory, .. }: &Monitor) -> QmpResult {
    let inventory = inventory.lock();
    let label = inventory.console_id.as_deref().unwrap_or("serial0");
    let describe = |path: &std::path::PathBuf| json!({ "label": label, "filename": format!("pty:{}", path.display()), "frontend-open": true });
    Ok(inventory.console_pty.iter().map(describe).collect())
}

/// Handles `query-balloon`. Fails with `DeviceNotActive` if the VM has no balloon.
pub(super) fn balloon(Monitor { vmm, .. }: &Monitor) -> QmpResult {
    if vmm.config().resizing.effective_balloon().is_none() {
        return Err(QmpError::new("DeviceNotActive", "No balloon device has been activated"));
    }
    Ok(json!({ "actual": actual_bytes(vmm) }))
}

/// Handles `query-memory-size-summary`.
pub(super) fn memory_size(Monitor { vmm, .. }: &Monitor) -> QmpResult {
    Ok(
        json!({ "base-memory": vmm.config().memory_mib << 20, "plugged-memory": plugged_bytes(vmm) }),
    )
}
