//! `GET /metrics` of a VMM and of a brick.

use net::Tls;
use prometheus::proto::{Metric, MetricType, Quantile, Summary};
use remote_mem::{BrickStatus, LeaseStatus, SEGMENT_SIZE};
use rest::metrics::{MetricFamilies, Response};
use vmm::{BrickReport, MemoryReport, MemoryState, MigrationStatus, RunState, SharedMemoryReport};

use crate::handler::SharedVmm;

const MIB: f64 = 1_048_576.0;

/// Adds the metrics of a VM's remote memory: its cache, its faults and its bricks.
fn add_memory(families: &mut MetricFamilies, memory: &MemoryReport) {
    use MemoryState::{Degraded, Healthy, Lost, Stalled};
    let states =
        [(Healthy, "healthy"), (Degraded, "degraded"), (Stalled, "stalled"), (Lost, "lost")];
    families.add_states(
        "memory_state",
        "Whether the guest's pages can be had.",
        &memory.state,
        &states,
    );
    for (name, help, mib) in [
        ("cache_bytes", "The size of the cache.", memory.settings.cache_mib),
        ("cache_target_bytes", "The size that the cache has found.", memory.cache_target_mib),
        ("resident_bytes", "Guest RAM in the cache.", memory.resident_mib),
        ("huge_bytes", "Cached RAM that is in huge pages.", memory.huge_mib),
        ("working_set_bytes", "RAM used in the last five seconds.", memory.working_set_mib),
        (
            "dirty_bytes",
            "Cached RAM that differed from the bricks at the last survey.",
            memory.dirty_mib,
        ),
        ("stored_bytes", "Guest RAM on the bricks, not counting copies.", memory.stored_mib),
    ] {
        families.add(name, help, mib as f64 * MIB);
    }
    for (name, help, pages) in [
        ("pages_fetched_total", "Pages fetched for faults, with read-ahead.", memory.pages_fetched),
        ("pages_evicted_total", "Pages that have left the cache.", memory.pages_evicted),
        ("pages_written_total", "Pages sent to bricks.", memory.pages_written),
        ("pages_copied_total", "Pages copied from brick to brick.", memory.pages_copied),
    ] {
        families.add(name, help, pages as f64);
    }
    let help = "The share of the last five seconds in which the guest waited for the pager.";
    families.add("stall_ratio", help, memory.stall_percent / 100.0);
    let help = "The time in which the guest has waited for the pager.";
    families.add("stall_seconds_total", help, memory.stall_seconds);
    // The label is a multiple, so that a cache that sizes itself makes no new series.
    let curve = memory.miss_curve.iter().map(|point| (point.factor, point.misses_per_second));
    families.add_labelled(
        "misses_per_second",
        "Pages a second that a cache of so many times the size would fetch again.",
        curve.map(|(factor, misses)| (vec![("cache_factor", factor.to_string())], misses)),
    );
    let per_brick = |value: fn(&BrickReport) -> f64| {
        memory
            .placement
            .iter()
            .map(move |brick| (vec![("brick", brick.url.to_string())], value(brick)))
    };
    families.add_labelled(
        "segments",
        "Whole copies of segments on a brick.",
        per_brick(|brick| brick.segments as f64),
    );
    families.add_labelled(
        "segments_building",
        "Copies that are being made.",
        per_brick(|brick| brick.building as f64),
    );
    families.add_labelled(
        "brick_up",
        "Whether a brick answers.",
        per_brick(|brick| (brick.state == Healthy).into()),
    );

    let times = &memory.fault_us;
    let mut summary = Summary::default();
    let mut metric = Metric::default();
    let quantiles = [(0.5, times.p50), (0.99, times.p99), (1.0, times.max)].map(|(share, us)| {
        let mut quantile = Quantile::default();
        quantile.set_quantile(share);
        quantile.set_value(us / 1e6);
        quantile
    });
    summary.set_quantile(quantiles.into());
    summary.set_sample_count(memory.faults);
    summary.set_sample_sum(times.mean * memory.faults as f64 / 1e6);
    metric.set_summary(summary);
    families.add_family(
        "fault_seconds",
        "The pager's time for each fault.",
        MetricType::SUMMARY,
        vec![metric],
    );
}

fn add_shared_memory(families: &mut MetricFamilies, segments: &[SharedMemoryReport]) {
    let mut add = |name, help, value: &dyn Fn(&SharedMemoryReport) -> f64| {
        let sample =
            |segment: &SharedMemoryReport| (vec![("segment", segment.id.clone())], value(segment));
        families.add_labelled(name, help, segments.iter().map(sample));
    };
    add("shared_healthy", "Whether a shared segment is healthy.", &|segment| {
        (segment.state == MemoryState::Healthy).into()
    });
    add("shared_locks", "Its locks that the guest holds.", &|segment| segment.locks_held as f64);
    add("shared_cached_bytes", "The RAM that its cache takes.", &|segment| {
        segment.cached_bytes as f64
    });
}

/// Returns metrics on the VM's state, its memory and its last migration, in Prometheus' text
/// format.
#[utoipa::path(get, path = "/metrics", responses((status = 200, body = String, content_type = "text/plain")))]
pub(crate) async fn of_vmm(vmm: SharedVmm) -> Response {
    use MigrationStatus::{Active, Cancelled, Completed, Failed};
    let mut families = MetricFamilies::default();
    let migration = vmm.migration();
    let labels =
        vec![("id", vmm.settings().id.clone()), ("version", env!("CARGO_PKG_VERSION").into())];
    families.add_labelled("info", "The VMM's name and version.", [(labels, 1.0)]);
    families.add_certificate(vmm.settings().tls.as_ref());
    let states =
        [(RunState::Idle, "idle"), (RunState::Running, "running"), (RunState::Paused, "paused")];
    families.add_states(
        "vm_state",
        "Whether there is a VM, and whether it runs.",
        &vmm.state(),
        &states,
    );
    families.add("memory_bytes", "The RAM that the guest sees.", vmm.current_mib() as f64 * MIB);
    if let Ok(memory) = vmm.remote_memory() {
        add_memory(&mut families, &memory);
    }
    add_shared_memory(&mut families, &vmm.shared_memory());
    let states = [
        (Active, "active"),
        (Completed, "completed"),
        (Failed, "failed"),
        (Cancelled, "cancelled"),
    ];
    families.add_states(
        "migration_state",
        "How the last migration stands.",
        &migration.status,
        &states,
    );
    families.add("migration_seconds", "The time that it took.", migration.total_ms / 1e3);
    families.add("migration_blackout_seconds", "Its blackout.", migration.blackout_ms / 1e3);
    families.add(
        "migration_moved_bytes",
        "All that it made anyone send.",
        migration.bytes_moved as f64,
    );
    families.into_response()
}

/// Returns a brick's metrics: its capacity, and the size and traffic of each lease.
pub(crate) fn of_brick(status: &BrickStatus, tls: Option<&Tls>) -> Response {
    let mut families = MetricFamilies::default();
    let bytes = |segments| (segments * SEGMENT_SIZE) as f64;
    families.add(
        "brick_capacity_bytes",
        "What the brick can lend in all.",
        bytes(status.capacity_segments),
    );
    families.add("brick_free_bytes", "What it can still lend.", bytes(status.free_segments));
    families.add(
        "brick_checkpoints",
        "The checkpoints that it has a part of.",
        status.checkpoints.len() as f64,
    );
    families.add(
        "brick_sealed_bytes",
        "The RAM that checkpoints take, and share with clones.",
        status.sealed_bytes as f64,
    );
    families.add_certificate(tls);
    let mut add_per_lease = |name, help, value: &dyn Fn(&LeaseStatus) -> f64| {
        let labels = |lease: &LeaseStatus| {
            vec![("lease", lease.id.to_string()), ("name", lease.name.clone())]
        };
        families.add_labelled(
            name,
            help,
            status.leases.iter().map(|lease| (labels(lease), value(lease))),
        );
    };
    add_per_lease("lease_reserved_bytes", "What a lease has been lent.", &|lease| {
        bytes(lease.segments)
    });
    add_per_lease("lease_resident_bytes", "The RAM that its pages take.", &|lease| {
        lease.resident_bytes as f64
    });
    add_per_lease("lease_orphaned", "Whether no owner is connected.", &|lease| {
        lease.orphaned_ms.is_some().into()
    });
    add_per_lease("lease_epoch", "How many owners it has had.", &|lease| lease.epoch as f64);
    add_per_lease("lease_pages_read_total", "Pages sent over sockets.", &|lease| {
        lease.pages_read as f64
    });
    add_per_lease(
        "lease_pages_written_total",
        "Pages written or discarded over sockets.",
        &|lease| lease.pages_written as f64,
    );
    families.into_response()
}
