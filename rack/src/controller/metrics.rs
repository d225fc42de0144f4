//! The controller's metrics for Prometheus. They are derived from the same views as the API's replies.

use rest::metrics::{Labels, MetricFamilies};
use text::table::variant_name;

use super::state::Rack;
use crate::{BrickKind, BrickView, GroupView, MemberState, ProjectView, TokenSpec, VmView};

const MIB: f64 = 1_048_576.0;

/// The name and the help text of a metric, and its value for an object that has one.
type Gauge<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

const BRICK_GAUGES: [Gauge<BrickView>; 5] = [
    ("rack_brick_capacity_bytes", "The RAM that a brick has for segments or caches.", |brick| {
        Some(brick.capacity_mib as f64 * MIB)
    }),
    ("rack_brick_used_bytes", "The part of that which is allocated.", |brick| {
        Some(brick.used_mib as f64 * MIB)
    }),
    ("rack_brick_vcpus", "The vCPUs that a host accepts.", |brick| {
        (brick.kind == BrickKind::Compute).then_some(brick.vcpus as f64)
    }),
    ("rack_brick_used_vcpus", "The vCPUs that are allocated.", |brick| {
        (brick.kind == BrickKind::Compute).then_some(brick.used_vcpus as f64)
    }),
    ("rack_brick_load_ratio", "The share of a host's cores that is busy.", |brick| {
        (brick.kind == BrickKind::Compute).then_some(brick.load)
    }),
];

const VM_GAUGES: [Gauge<VmView>; 10] = [
    ("rack_vm_memory_bytes", "The RAM that a guest sees.", |vm| Some(vm.current_mib as f64 * MIB)),
    ("rack_vm_cache_bytes", "The size of a VM's cache.", |vm| {
        Some(vm.current_cache_mib as f64 * MIB)
    }),
    ("rack_vm_working_set_bytes", "RAM used in the last five seconds.", |vm| {
        Some(vm.working_set_mib as f64 * MIB)
    }),
    ("rack_vm_stall_ratio", "The share of the time in which a guest waits for its memory.", |vm| {
        Some(vm.stall_percent / 100.0)
    }),
    ("rack_vm_busy_cores", "A VMM's CPU use.", |vm| Some(vm.busy_cores)),
    ("rack_vm_restarts_total", "The times that a VM has been lost and booted again.", |vm| {
        Some(vm.restarts as f64)
    }),
    ("rack_vm_take_overs_total", "The times that a VM has been lost and taken over.", |vm| {
        Some(vm.take_overs as f64)
    }),
    ("rack_vm_move_failed", "Whether a VM's last migration has failed.", |vm| {
        Some(vm.failed_move.is_some().into())
    }),
    ("rack_vm_protected", "Whether a VM that is to be protected has a checkpoint.", |vm| {
        (vm.spec.protect && vm.memory.is_some()).then(|| vm.checkpoint_age_ms.is_some().into())
    }),
    ("rack_vm_checkpoint_age_seconds", "The age of a protected VM's newest checkpoint.", |vm| {
        Some(vm.checkpoint_age_ms? / 1e3)
    }),
];

const GROUP_GAUGES: [Gauge<GroupView>; 4] = [
    ("rack_group_min_members", "The least size of a group.", |group| Some(group.spec.min as f64)),
    ("rack_group_size", "The size that a group's load calls for.", |group| Some(group.size as f64)),
    ("rack_group_healthy_members", "The members that get connections.", |group| {
        Some(group.members.iter().filter(|member| member.state == MemberState::Healthy).count()
            as f64)
    }),
    ("rack_group_connections", "The clients' open connections.", |group| {
        Some(group.open_connections.into())
    }),
];

const PROJECT_GAUGES: [Gauge<ProjectView>; 4] = [
    ("rack_project_used_bytes", "The memory that counts against a quota.", |project| {
        Some(project.used_mib as f64 * MIB)
    }),
    ("rack_project_quota_bytes", "A project's quota of memory.", |project| {
        Some(project.limits.memory_mib? as f64 * MIB)
    }),
    ("rack_project_used_vcpus", "The vCPUs that count against a quota.", |project| {
        Some(project.used_vcpus as f64)
    }),
    ("rack_project_quota_vcpus", "A project's quota of vCPUs.", |project| {
        Some(project.limits.vcpus? as f64)
    }),
];

/// The objects of one kind, and the labels that identify each.
struct Objects<T>(Vec<T>, fn(&T) -> Labels);

impl<T> Objects<T> {
    fn add_gauges(&self, families: &mut MetricFamilies, gauges: &[Gauge<T>]) {
        for (name, help, value) in gauges {
            families.add_labelled(
                name,
                help,
                self.0.iter().filter_map(|object| Some((self.1(object), value(object)?))),
            );
        }
    }

    /// Adds a sample of 1 for each object that has a `text`, with that as its `label`.
    fn add_info(
        &self,
        families: &mut MetricFamilies,
        [name, label, help]: [&'static str; 3],
        text: fn(&T) -> Option<String>,
    ) {
        let sample = |object| Some(([self.1(object), vec![(label, text(object)?)]].concat(), 1.0));
        families.add_labelled(name, help, self.0.iter().filter_map(sample));
    }
}

impl Rack {
    /// Returns the metrics of all that `caller` may see.
    pub(crate) fn metrics(&self, caller: &TokenSpec) -> MetricFamilies {
        let mut families = MetricFamilies::default();
        let bricks = Objects(self.describe_bricks(), |brick| {
            vec![("brick", brick.name.to_string()), ("kind", variant_name(brick.kind))]
        });
        bricks.add_info(
            &mut families,
            ["rack_brick_state", "state", "A brick's availability."],
            |brick| Some(variant_name(brick.state)),
        );
        bricks.add_info(
            &mut families,
            ["rack_brick_info", "version", "A brick's version."],
            |brick| Some(brick.version.clone().unwrap_or("unknown".into())),
        );
        bricks.add_gauges(&mut families, &BRICK_GAUGES);

        let vms = Objects(self.describe_vms(caller), |vm| {
            vec![("vm", vm.spec.name.to_string()), ("project", vm.spec.project().to_string())]
        });
        vms.add_info(&mut families, ["rack_vm_state", "state", "A VM's state."], |vm| {
            Some(variant_name(vm.state))
        });
        vms.add_info(
            &mut families,
            ["rack_vm_memory_state", "state", "The health of a VM's memory."],
            |vm| vm.memory.map(variant_name),
        );
        vms.add_gauges(&mut families, &VM_GAUGES);

        let checkpoints = Objects(self.describe_checkpoints(caller), |checkpoint| {
            vec![
                ("checkpoint", checkpoint.name.to_string()),
                ("project", checkpoint.project.to_string()),
            ]
        });
        checkpoints.add_info(
            &mut families,
            ["rack_checkpoint_state", "state", "A checkpoint's health."],
            |checkpoint| Some(variant_name(checkpoint.state)),
        );

        let groups = Objects(self.describe_groups(caller), |group| {
            vec![("group", group.spec.name.to_string()), ("project", group.project.to_string())]
        });
        groups.add_gauges(&mut families, &GROUP_GAUGES);
        let projects = Objects(self.describe_projects(caller), |project| {
            vec![("project", project.name.to_string())]
        });
        projects.add_gauges(&mut families, &PROJECT_GAUGES);
        families
    }
}
