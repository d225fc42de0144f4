//! The routes that attach shared segments, and detach them.

use std::path::PathBuf;

use axum::Json;
use axum::http::Uri;
use rest::Fault;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vmm::{Access, DeviceId, RunState, SharedMemoryReport, SharedSegment, Vmm};

use super::devices::{check_same_id, upsert};
use crate::handler::{CommandResponses, CommandResult, JsonBody, PathId, SharedVmm, run_command};

#[derive(Serialize, Deserialize, ToSchema)]
pub(super) struct SharedMemory {
    /// The id in the route's path. Only `--config-file` needs it here.
    pub(super) id: Option<String>,
    /// The file from `brickvm shared create`.
    #[schema(value_type = Option<String>)]
    path: Option<PathBuf>,
    /// In the place of `path`, what a rack's `POST /v1/shared/{name}/key` returns.
    #[schema(value_type = Option<Object>)]
    #[serde(skip_serializing)]
    segment: Option<SharedSegment>,
    /// Whether the guest only reads, even with the key for writing.
    #[serde(default)]
    read_only: bool,
    /// The default is `direct` if the VM's RAM is, and the segment has one replica on a `unix:` brick.
    access: Option<Access>,
    /// The part of the VM's cache that `paged` access gets. By default all segments share a quarter.
    cache_mib: Option<usize>,
}

impl From<vmm::SharedMemory> for SharedMemory {
    fn from(
        vmm::SharedMemory { id, path, read_only, access, cache_mib, .. }: vmm::SharedMemory,
    ) -> Self {
        let path = Some(path).filter(|path| !path.as_os_str().is_empty());
        Self { id: Some(id), path, segment: None, read_only, access, cache_mib }
    }
}

/// Attaches a shared segment, before the VM starts or while it runs. For one that is attached already, it
/// only takes the list of bricks.
#[utoipa::path(put, path = "/shared-memory/{id}", params(("id" = String, Path)), request_body = SharedMemory, responses(CommandResponses))]
pub(super) async fn put_shared_memory(
    vmm: SharedVmm,
    PathId(id): PathId,
    JsonBody(body): JsonBody<SharedMemory>,
) -> CommandResult {
    body.id.iter().try_for_each(|in_body| check_same_id(&id, in_body))?;
    let mut memory = vmm::SharedMemory::default();
    match (body.path, body.segment) {
        (Some(path), None) => memory.path = path,
        (None, segment @ Some(_)) => memory.segment = segment,
        _ => return Err(Fault::new("give one of `path` and `segment`")),
    }
    (memory.id, memory.read_only) = (id, body.read_only);
    (memory.access, memory.cache_mib) = (body.access, body.cache_mib);
    run_command(vmm, |vmm| match vmm.state() {
        RunState::Idle => {
            vmm.configure(|config| upsert(&mut config.shared_memory, memory, |a, b| a.id == b.id))
        }
        _ => vmm.plug_shared_memory(memory),
    })
    .await
}

/// Detaches a shared segment, and waits until the guest has given it up, unless the query is `wait=false`.
#[utoipa::path(delete, path = "/shared-memory/{id}", params(("id" = String, Path), ("wait" = Option<bool>, Query)), responses(CommandResponses))]
pub(super) async fn delete_shared_memory(
    vmm: SharedVmm,
    PathId(id): PathId,
    uri: Uri,
) -> CommandResult {
    let unplug = if uri.query() == Some("wait=false") { Vmm::request_unplug } else { Vmm::unplug };
    run_command(vmm, move |vmm| unplug(vmm, &DeviceId::SharedMemory(id))).await
}

/// Lists the shared segments of a VM that has started.
#[utoipa::path(get, path = "/shared-memory", responses((status = 200, body = [SharedMemoryReport])))]
pub(super) async fn get_shared_memory(vmm: SharedVmm) -> Json<Vec<SharedMemoryReport>> {
    Json(vmm.shared_memory())
}
