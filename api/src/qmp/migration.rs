//! QMP's migration commands, translated into brickvm's. QEMU's downtime is brickvm's blackout, and
//! its post-copy is brickvm's handoff.

use std::fs::File;
use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering;

use net::{Endpoint, Socket};
use serde::Deserialize;
use serde_json::{Value, json};
use vmm::{MigrationError, MigrationReport, MigrationRequest, MigrationStatus};

use super::arguments::Arguments;
use super::descriptors;
use super::error::{QmpError, QmpResult};
use super::monitor::{MigrationSettings, Monitor};
use crate::qemu::uri::parse_uri;

const PAGE_SIZE: u64 = 4096;
/// The largest `downtime-limit` that is accepted.
const MAX_DOWNTIME_MS: u32 = 2_000_000;
/// The migration capabilities that a client may turn on.
const CAPABILITIES: [&str; 3] = ["postcopy-ram", "return-path", "events"];

/// The other end of a migration.
enum Peer {
    Vmm(Endpoint),
    /// A file or a pipe.
    Stream(File),
}

/// Takes and parses the argument `uri`. With `fd:`, it names a descriptor of `getfd` or an inherited one.
fn take_peer(monitor: &Monitor, arguments: &mut Arguments) -> Result<Peer, QmpError> {
    let uri: String = arguments.required("uri")?;
    let Some(name) = uri.strip_prefix("fd:") else {
        return parse_uri(&uri).map(Peer::Vmm).map_err(QmpError::generic);
    };
    let socket = Socket::from(match name.parse() {
        Ok(number) => confine::take_inherited(number).map_err(QmpError::generic)?,
        Err(_) => descriptors::take(monitor, name)?,
    });
    // A migration needs several connections, so one that the client has made only tells where to.
    let address = socket.peer_addr().ok().and_then(|peer| {
        let tcp = peer.as_socket().map(|address| Endpoint::Tcp(address.to_string()));
        tcp.or(peer.as_pathname().map(|path| Endpoint::Unix(path.into())))
    });
    Ok(address.map_or_else(|| Peer::Stream(OwnedFd::from(socket).into()), Peer::Vmm))
}

/// Handles `migrate`, which returns as soon as the migration is active.
pub(super) fn send(monitor: &Monitor, mut arguments: Arguments) -> Result<(), QmpError> {
    // QEMU ignores `detach` too.
    arguments.optional::<bool>("detach")?;
    for name in ["blk", "inc", "resume"] {
        if arguments.optional(name)? == Some(true) {
            return Err(QmpError::generic(format!(
                "Parameter '{name}' is not supported by brickvm"
            )));
        }
    }
    if monitor.vmm.migration().status == MigrationStatus::Active {
        return Err(QmpError::generic("There's a migration process in progress"));
    }
    let peer = take_peer(monitor, &mut arguments)?;
    let mut parameters = monitor.parameters.lock();
    let MigrationSettings { downtime_ms, bandwidth, .. } = *parameters;
    parameters.sent_bytes = monitor.vmm.current_mib() << 20;
    drop(parameters);
    monitor.events.emit_migration("setup");
    let was_source = monitor.is_source.swap(true, Ordering::SeqCst);
    let started = match peer {
        Peer::Stream(output) => monitor.vmm.save_stream(output),
        Peer::Vmm(url) => {
            let mut request = MigrationRequest::new(url);
            (request.max_blackout_ms, request.max_bandwidth) = (downtime_ms, bandwidth);
            monitor.vmm.send_migration(request)
        }
    };
    Ok(started.inspect_err(|_| {
        monitor.is_source.store(was_source, Ordering::SeqCst);
        monitor.events.emit_migration(MigrationStatus::Failed);
    })?)
}

/// Handles `migrate-incoming`, which needs `-incoming defer` and can succeed only once.
pub(super) fn receive(monitor: &Monitor, mut arguments: Arguments) -> Result<(), QmpError> {
    let mut deferred = monitor.deferred.lock();
    let not_deferred = || QmpError::generic("this needs `-incoming defer`, and can be done once");
    let overrides = deferred.clone().ok_or_else(not_deferred)?;
    match take_peer(monitor, &mut arguments)? {
        Peer::Vmm(url) => {
            monitor.vmm.receive_migration(&url, overrides)?;
            monitor.events.emit_migration("setup");
        }
        Peer::Stream(input) => {
            monitor.events.emit_migration("setup");
            monitor.vmm.load_stream(input, overrides)?;
        }
    }
    *deferred = None;
    Ok(())
}

/// Handles `migrate-start-postcopy`. As in QEMU, it succeeds if the migration has ended already.
pub(super) fn start_postcopy(monitor: &Monitor) -> Result<(), QmpError> {
    if !monitor.parameters.lock().postcopy_ram {
        return Err(QmpError::generic(
            "this needs the capability postcopy-ram, set before `migrate`",
        ));
    }
    if !monitor.is_source.load(Ordering::SeqCst) {
        return Err(QmpError::generic("this needs a migration that `migrate` has started"));
    }
    monitor.vmm.start_handoff();
    Ok(())
}

/// Handles `migrate_cancel`, which succeeds even if there is nothing to cancel.
pub(super) fn cancel(monitor: &Monitor) -> Result<(), QmpError> {
    if monitor.vmm.migration().status != MigrationStatus::Active {
        return Ok(());
    }
    monitor.events.emit_migration("cancelling");
    match monitor.vmm.cancel_migration() {
        Err(vmm::Error::Migration(MigrationError::NoneActive)) => Ok(()),
        result => Ok(result?),
    }
}

/// Handles `migrate-set-parameters`. The new limits also apply to a migration that is active.
pub(super) fn set_parameters(monitor: &Monitor, mut arguments: Arguments) -> Result<(), QmpError> {
    let downtime = arguments.optional("downtime-limit")?;
    let bandwidth = arguments.optional("max-bandwidth")?;
    if downtime > Some(MAX_DOWNTIME_MS) {
        return Err(QmpError::generic(format!(
            "Parameter 'downtime-limit' expects up to {MAX_DOWNTIME_MS} ms"
        )));
    }
    let mut parameters = monitor.parameters.lock();
    parameters.downtime_ms = downtime.unwrap_or(parameters.downtime_ms);
    parameters.bandwidth = bandwidth.map_or(parameters.bandwidth, NonZeroU64::new);
    monitor.vmm.set_migration_limits(parameters.downtime_ms, parameters.bandwidth);
    Ok(())
}

/// Handles `query-migrate-parameters`.
pub(super) fn query_parameters(monitor: &Monitor) -> QmpResult {
    let MigrationSettings { downtime_ms, bandwidth, .. } = *monitor.parameters.lock();
    Ok(
        json!({ "downtime-limit": downtime_ms, "max-bandwidth": bandwidth.map_or(0, NonZeroU64::get) }),
    )
}

/// Handles `migrate-set-capabilities`. Fails, and changes nothing, if an unsupported capability is
/// turned on.
pub(super) fn set_capabilities(
    monitor: &Monitor,
    mut arguments: Arguments,
) -> Result<(), QmpError> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Setting {
        capability: String,
        state: bool,
    }
    let settings: Vec<Setting> = arguments.required("capabilities")?;
    let is_unsupported =
        |setting: &&Setting| setting.state && !CAPABILITIES.contains(&setting.capability.as_str());
    if let Some(other) = settings.iter().find(is_unsupported) {
        return Err(QmpError::generic(format!(
            "the capability '{}' is not supported by brickvm",
            other.capability
        )));
    }
    for Setting { capability, state } in settings {
        match capability.as_str() {
            "postcopy-ram" => monitor.parameters.lock().postcopy_ram = state,
            "return-path" => monitor.parameters.lock().return_path = state,
            "events" => monitor.events.migration_events_enabled.store(state, Ordering::SeqCst),
            _ => {}
        }
    }
    Ok(())
}

/// Handles `query-migrate-capabilities`.
pub(super) fn query_capabilities(monitor: &Monitor) -> QmpResult {
    let events = monitor.events.migration_events_enabled.load(Ordering::SeqCst);
    let MigrationSettings { postcopy_ram, return_path, .. } = *monitor.parameters.lock();
    let all = CAPABILITIES.into_iter().zip([postcopy_ram, return_path, events]);
    Ok(all.map(|(capability, state)| json!({ "capability": capability, "state": state })).collect())
}

/// Converts `url` to QEMU's `SocketAddress`.
fn socket_address(url: &Endpoint) -> Value {
    match url {
        Endpoint::Unix(path) => json!({ "type": "unix", "path": path.to_string_lossy() }),
        other => {
            let text = other.to_string();
            let (host, port) =
                text.trim_start_matches("tcp://").rsplit_once(':').unwrap_or_default();
            let family = if host.starts_with('[') { "ipv6" } else { "ipv4" };
            json!({ "type": "inet", "host": host.trim_matches(['[', ']']), "port": port, family: true })
        }
    }
}

/// Converts `report` to QEMU's `MigrationStats`. Counters that brickvm does not keep are 0, because
/// QEMU's clients require them all.
fn ram_stats(report: &MigrationReport, total: usize) -> Value {
    let moved = report.bytes_moved;
    let pages = moved / PAGE_SIZE;
    let ms = ceil_ms(report.total_ms).max(1);
    json!({
        "total": total, "transferred": moved, "remaining": report.bytes_remaining, "page-size": PAGE_SIZE,
        "normal": pages, "normal-bytes": pages * PAGE_SIZE, "precopy-bytes": moved,
        "mbps": moved as f64 * 8e-3 / ms as f64, "pages-per-second": pages * 1000 / ms,
        "duplicate": 0, "skipped": 0, "dirty-pages-rate": 0, "dirty-sync-count": 0, "postcopy-requests": 0,
        "multifd-bytes": 0, "downtime-bytes": 0, "postcopy-bytes": 0, "dirty-sync-missed-zero-copy": 0,
    })
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
fn ceil_ms(time: f64) -> u64 {
    time.ceil() as u64
}

/// Handles `query-migrate`. Times and counters are reported only on the source.
pub(super) fn query(monitor: &Monitor) -> QmpResult {
    let report = monitor.vmm.migration();
    let mut reply = json!({});
    match (report.status, &report.listen) {
        (MigrationStatus::None, None) => {}
        (MigrationStatus::None, Some(url)) => {
            reply["socket-address"] = json!([socket_address(url)])
        }
        (status, _) => reply["status"] = json!(status),
    }
    let MigrationSettings { downtime_ms, sent_bytes, .. } = *monitor.parameters.lock();
    let (key, time) = match report.status {
        MigrationStatus::Failed => {
            return Ok(json!({ "status": "failed", "error-desc": report.error }));
        }
        _ if !monitor.is_source.load(Ordering::SeqCst) => return Ok(reply),
        MigrationStatus::Active => ("expected-downtime", downtime_ms.into()),
        MigrationStatus::Completed => ("downtime", ceil_ms(report.blackout_ms)),
        _ => return Ok(reply),
    };
    reply[key] = time.into();
    reply["total-time"] = ceil_ms(report.total_ms).into();
    reply["setup-time"] = 0.into();
    reply["ram"] = ram_stats(&report, sent_bytes);
    Ok(reply)
}
