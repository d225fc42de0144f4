//! The routes under `/v1`, each with the roles that may use it.

mod access;
mod bricks;
mod checkpoints;
mod consoles;
mod groups;
mod shared;
mod vms;

use std::sync::Arc;

use utoipa_axum::router::OpenApiRouter;

use crate::controller::Leader;

/// Returns every route under `/v1`. All but those for bricks' daemons appear in the OpenAPI document.
pub(super) fn all() -> OpenApiRouter<Arc<Leader>> {
    let parts = [
        vms::routes,
        consoles::routes,
        checkpoints::routes,
        shared::routes,
        groups::routes,
        bricks::routes,
        access::routes,
    ];
    parts.into_iter().fold(OpenApiRouter::new(), |all, part| all.merge(part()))
}
