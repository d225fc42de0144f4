//! `brickvm status`, and the formatting of a VMM's reports, which other commands share.

use std::io::{self, Write};

use anyhow::Result;
use clap::Args;
use rest::{Client, ClientError};
use serde_json::{Value, json};
use text::table::{self, variant_name};
use vmm::{
    Access, ElasticReport, MemoryReport, MemoryState, MigrationReport, MigrationStatus,
    ScheduleReport, SharedMemoryReport,
};

use crate::checkpoint::describe_schedule;

#[derive(Args)]
pub(crate) struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Arguments {
    pub(crate) fn run(self, vmm: &Client) -> Result<()> {
        let instance: Value = vmm.get("/")?;
        let machine: Value = vmm.get("/machine-config")?;
        let migration: MigrationReport = vmm.get("/migration")?;
        let memory: Option<MemoryReport> = optional(vmm.get("/remote-memory"))?;
        let elastic: Option<ElasticReport> = optional(vmm.get("/elastic-memory"))?;
        let schedule: Option<ScheduleReport> = optional(vmm.get("/checkpoint/schedule"))?;
        let shared: Vec<SharedMemoryReport> =
            optional(vmm.get("/shared-memory"))?.unwrap_or_default();
        if self.json {
            let all = json!({
                "instance": instance, "machine": machine, "remote_memory": memory, "elastic_memory": elastic,
                "migration": migration, "checkpoint_schedule": schedule, "shared_memory": shared,
            });
            return Ok(writeln!(io::stdout(), "{all:#}")?);
        }

        let mut rows = vec![("name", variant_name(&instance["id"])), ("state", state(&instance))];
        rows.extend(instance["warning"].as_str().map(|warning| ("warning", warning.to_owned())));
        if instance["state"] != "Not started" {
            rows.push(("vCPUs", machine["vcpu_count"].to_string()));
            let location = if memory.is_some() { "on bricks" } else { "local" };
            let size =
                elastic.as_ref().map_or(format!("{} MiB", machine["mem_size_mib"]), elastic_size);
            rows.push(("memory", format!("{size}, {location}")));
            rows.extend(elastic.iter().flat_map(elastic_rows));
        }
        rows.extend(memory.iter().flat_map(memory_rows));
        rows.extend(shared.iter().map(shared_row));
        rows.extend(schedule.iter().map(|schedule| ("checkpoints", describe_schedule(schedule))));
        rows.extend(migration.listen.as_ref().map(|url| ("listening", url.to_string())));
        if migration.status != MigrationStatus::None {
            rows.push(("migration", summary(&migration)));
        }
        table::print(&[], rows.into_iter().map(|(name, value)| [name.to_owned(), value]))
    }
}

/// Formats the VM's state, and any stalled drives, from the response to `GET /`.
pub(crate) fn state(instance: &Value) -> String {
    let stalled = instance["stalled_drives"].as_array().into_iter().flatten();
    stalled.fold(variant_name(&instance["state"]).to_lowercase(), |text, drive| {
        format!(
            "{text}; drive {} is stalled: {}",
            variant_name(&drive["drive_id"]),
            variant_name(&drive["cause"])
        )
    })
}

/// Turns a refused request into `None`. A VMM refuses to report on a feature that its VM lacks.
fn optional<T>(report: Result<T, ClientError>) -> Result<Option<T>> {
    match report {
        Err(ClientError::Refused(_)) => Ok(None),
        report => Ok(Some(report?)),
    }
}

/// Formats an elastic VM's current size, its bounds, and whether it is held at a size.
pub(crate) fn elastic_size(report: &ElasticReport) -> String {
    let ElasticReport { current_mib, guaranteed_mib, max_mib, target_mib, .. } = report;
    let mode = if report.automatic { "automatic".into() } else { format!("held at {target_mib}") };
    format!("{current_mib} MiB ({guaranteed_mib} to {max_mib}, {mode})")
}

/// Returns rows for the last resize and for any obstacle to the next.
fn elastic_rows(report: &ElasticReport) -> impl Iterator<Item = (&'static str, String)> {
    let last = report.decisions.iter().rfind(|decision| decision.from_mib != decision.to_mib);
    let last = last.map(|last| {
        ("last resize", format!("{} to {} MiB: {}", last.from_mib, last.to_mib, last.reason))
    });
    last.into_iter().chain(report.cause.clone().map(|cause| ("obstacle", cause)))
}

fn with_cause(text: String, cause: Option<&String>) -> String {
    cause.map_or(text.clone(), |cause| format!("{text}: {cause}"))
}

fn shared_row(shared: &SharedMemoryReport) -> (&'static str, String) {
    let SharedMemoryReport { id, access, locks_held, state, cause, .. } = shared;
    let (access, state) = (variant_name(access), variant_name(state));
    (
        "shared",
        with_cause(format!("{id}, {access}, locks held: {locks_held}, {state}"), cause.as_ref()),
    )
}

/// Formats the state of remote memory, with the cause of any problem.
pub(crate) fn health(memory: &MemoryReport) -> String {
    with_cause(variant_name(memory.state), memory.cause.as_ref())
}

/// Returns a row for each brick that holds segments of the VM.
pub(crate) fn brick_rows(memory: &MemoryReport) -> impl Iterator<Item = (&'static str, String)> {
    memory.placement.iter().map(|brick| {
        let notes = [
            (brick.state != MemoryState::Healthy)
                .then(|| format!(", {}", variant_name(brick.state))),
            (brick.building > 0).then(|| format!(", {} being copied to it", brick.building)),
            brick.draining.then(|| ", draining".into()),
        ];
        let notes: String = notes.into_iter().flatten().collect();
        (
            "brick",
            format!("{}: {} of {} segments{notes}", brick.url, brick.segments, memory.segments),
        )
    })
}

/// Formats the cache's current size, with its limits if it sizes itself.
pub(crate) fn cache_size(memory: &MemoryReport) -> String {
    let (size, max) = (memory.cache_target_mib, memory.settings.cache_mib);
    match memory.settings.max_stall_percent {
        stall if stall > 0.0 => {
            format!("{size} MiB (at most {max}, to stall under {stall}% of the time)")
        }
        _ => format!("{max} MiB"),
    }
}

/// Returns the rows that show how much cache the guest needs: its working set, its stall time and
/// its miss curve.
pub(crate) fn demand_rows(memory: &MemoryReport) -> [(&'static str, String); 3] {
    let points = &memory.miss_curve;
    let mut curve = Vec::new();
    // A point that misses as much as the one before it tells nothing new.
    for plateau in points.chunk_by(|a, b| a.misses_per_second <= b.misses_per_second) {
        curve.push(format!("{}/s at {} MiB", plateau[0].misses_per_second, plateau[0].cache_mib));
    }
    [
        ("working set", format!("{} MiB", memory.working_set_mib)),
        ("stalled", format!("{:.2}% of the time", memory.stall_percent)),
        ("misses", curve.join(", ")),
    ]
}

fn memory_rows(memory: &MemoryReport) -> Vec<(&'static str, String)> {
    let mut rows = vec![("health", health(memory))];
    let times = &memory.fault_us;
    rows.extend(brick_rows(memory));
    if memory.settings.access == Access::Paged {
        let MemoryReport { resident_mib, huge_mib, stored_mib, faults, .. } = memory;
        let size = cache_size(memory);
        rows.push((
            "cache",
            format!("{resident_mib} of {size}; {huge_mib} MiB are in huge pages, and {stored_mib} MiB on the bricks"),
        ));
        rows.extend(demand_rows(memory));
        rows.push((
            "faults",
            format!("{faults}, served in {:.1} µs (p50) and {:.1} µs (p99)", times.p50, times.p99),
        ));
    }
    rows
}

/// Summarises a migration in a phrase that can follow the words "the migration".
pub(crate) fn summary(report: &MigrationReport) -> String {
    let (status, moved) = (variant_name(report.status), table::format_mib(report.bytes_moved));
    let slowed = match report.throttle_percent {
        percent if percent > 0.0 => format!("; the guest was slowed by up to {percent}%"),
        _ => String::new(),
    };
    let text = match report.status {
        MigrationStatus::Completed => format!(
            "{status} by {} in {:.1} ms, with a blackout of {:.1} ms; {moved} moved{slowed}",
            variant_name(report.mode),
            report.total_ms,
            report.blackout_ms,
        ),
        _ => format!("{status} in phase {}; {moved} moved", variant_name(report.phase)),
    };
    with_cause(text, report.error.as_ref())
}
