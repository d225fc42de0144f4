//! The REST API's handlers, in one module for each group of routes, with their request and response
//! bodies. Doc comments on handlers and bodies appear in the OpenAPI document, and a handler's name
//! is its `operationId`.

mod checkpoint;
mod devices;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzzing;
mod instance;
mod log_and_metrics;
mod machine;
mod memory;
mod migration;
mod mmds;
mod rate_limiter;
mod resizing;
mod shared_memory;
mod snapshot;
mod vm_config;

use std::sync::Arc;

use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;
use vmm::Vmm;

pub use mmds::change_metadata;
pub use vm_config::configure_from_file;

/// Returns every route of a VMM.
pub(crate) fn all() -> OpenApiRouter<Arc<Vmm>> {
    OpenApiRouter::new()
        .routes(routes!(instance::describe))
        .routes(routes!(instance::version))
        .routes(routes!(instance::act))
        .routes(routes!(instance::power_button))
        .routes(routes!(machine::put_cloud_init))
        .routes(routes!(instance::set_state))
        .routes(routes!(vm_config::export_config))
        .routes(routes!(machine::put_boot_source))
        .routes(routes!(machine::get_machine, machine::put_machine, machine::patch_machine))
        .routes(routes!(devices::put_drive, devices::patch_drive, devices::delete_drive))
        .routes(routes!(
            devices::put_network_interface,
            devices::patch_network_interface,
            devices::delete_network_interface
        ))
        .routes(routes!(shared_memory::get_shared_memory))
        .routes(routes!(shared_memory::put_shared_memory, shared_memory::delete_shared_memory))
        .routes(routes!(mmds::put_mmds_config))
        .routes(routes!(mmds::get_mmds, mmds::put_mmds, mmds::patch_mmds))
        .routes(routes!(devices::put_entropy))
        .routes(routes!(devices::put_vsock))
        .routes(routes!(devices::put_serial))
        .routes(routes!(log_and_metrics::put_logger))
        .routes(routes!(memory::get_memory, memory::put_memory, memory::patch_memory))
        .routes(routes!(memory::begin_trace, memory::end_trace))
        .routes(routes!(resizing::get_elastic, resizing::put_elastic, resizing::patch_elastic))
        .routes(routes!(resizing::get_balloon, resizing::put_balloon, resizing::patch_balloon))
        .routes(routes!(resizing::get_statistics, resizing::patch_statistics))
        .routes(routes!(resizing::get_hotplug, resizing::put_hotplug, resizing::patch_hotplug))
        .routes(routes!(crate::metrics::of_vmm, log_and_metrics::put_metrics))
        .routes(routes!(snapshot::create_snapshot))
        .routes(routes!(snapshot::load_snapshot))
        .routes(routes!(checkpoint::create_checkpoint))
        .routes(routes!(checkpoint::load_checkpoint))
        .routes(routes!(
            checkpoint::get_schedule,
            checkpoint::put_schedule,
            checkpoint::delete_schedule
        ))
        .routes(routes!(migration::receive))
        .routes(routes!(migration::send))
        .routes(routes!(migration::resolve))
        .routes(routes!(migration::get_migration, migration::cancel))
}
