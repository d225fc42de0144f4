//! The routes for shared segments.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use remote_mem::SharedSegment;
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::controller::Leader;
use crate::http::request::{ApiResult, Caller, ErrorResponses, OPERATORS, VIEWERS};
use crate::{AttachmentSpec, Name, SharedSpec, SharedView, VmView};

pub(super) fn routes() -> OpenApiRouter<Arc<Leader>> {
    OpenApiRouter::new()
        .routes(routes!(list_shared, create_shared))
        .routes(routes!(show_shared, delete_shared))
        .routes(routes!(export_key))
        .routes(routes!(attach))
        .routes(routes!(detach))
}

/// Lists the shared segments.
#[utoipa::path(get, path = "/v1/shared", responses((status = 200, body = [SharedView]), ErrorResponses))]
async fn list_shared(caller: Caller) -> ApiResult<Json<Vec<SharedView>>> {
    caller.run(VIEWERS, |rack, token| Ok(rack.describe_all_shared(token))).await.map(Json)
}

/// Shows one shared segment.
#[utoipa::path(get, path = "/v1/shared/{name}", params(("name" = String, Path)), responses((status = 200, body = SharedView), ErrorResponses))]
async fn show_shared(caller: Caller) -> ApiResult<Json<SharedView>> {
    let name = caller.name();
    caller.run(VIEWERS, |rack, token| rack.describe_shared(token, &name?)).await.map(Json)
}

/// Creates a shared segment of zeros. VMs can attach it once it is no longer `creating`.
#[utoipa::path(post, path = "/v1/shared", request_body = SharedSpec, responses((status = 201, body = SharedView), ErrorResponses))]
async fn create_shared(
    mut caller: Caller,
    body: Body,
) -> ApiResult<(StatusCode, Json<SharedView>)> {
    let spec: SharedSpec = caller.read_json(body).await?;
    let name = spec.name.clone();
    let view = caller.run(OPERATORS, move |rack, token| {
        rack.create_shared(token, spec).and_then(|()| rack.describe_shared(token, &name))
    });
    Ok((StatusCode::CREATED, Json(view.await?)))
}

/// Deletes a shared segment that no VM has attached.
#[utoipa::path(delete, path = "/v1/shared/{name}", params(("name" = String, Path)), responses((status = 204, description = "Done."), ErrorResponses))]
async fn delete_shared(caller: Caller) -> ApiResult<StatusCode> {
    let name = caller.name();
    caller
        .run(OPERATORS, |rack, token| rack.delete_shared(token, &name?))
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
struct KeyRequest {
    /// Whether the key is only to read.
    #[serde(default)]
    read_only: bool,
}

/// Returns a shared segment's bricks and its key, which is valid until the segment is deleted.
#[utoipa::path(post, path = "/v1/shared/{name}/key", params(("name" = String, Path)), request_body = KeyRequest, responses((status = 200, body = Object), ErrorResponses))]
async fn export_key(mut caller: Caller, body: Body) -> ApiResult<Json<SharedSegment>> {
    let (KeyRequest { read_only }, name) = (caller.read_json(body).await?, caller.name()?);
    caller
        .run(OPERATORS, move |rack, token| rack.shared_key(token, &name, read_only))
        .await
        .map(Json)
}

/// Attaches a shared segment of its project to a VM.
#[utoipa::path(post, path = "/v1/vms/{name}/attach", params(("name" = String, Path)), request_body = AttachmentSpec, responses((status = 202, body = VmView), ErrorResponses))]
async fn attach(mut caller: Caller, body: Body) -> ApiResult<(StatusCode, Json<VmView>)> {
    let (attachment, name) = (caller.read_json(body).await?, caller.name()?);
    let view = caller.run(OPERATORS, move |rack, token| {
        rack.attach_shared(token, &name, attachment).and_then(|()| rack.describe_vm(token, &name))
    });
    Ok((StatusCode::ACCEPTED, Json(view.await?)))
}

#[derive(Deserialize, ToSchema)]
struct Detachment {
    /// The shared segment's name.
    name: Name,
}

/// Detaches a shared segment from a VM, once its guest has given it up.
#[utoipa::path(post, path = "/v1/vms/{name}/detach", params(("name" = String, Path)), request_body = Detachment, responses((status = 202, body = VmView), ErrorResponses))]
async fn detach(mut caller: Caller, body: Body) -> ApiResult<(StatusCode, Json<VmView>)> {
    let (Detachment { name: segment }, name) = (caller.read_json(body).await?, caller.name()?);
    let view = caller.run(OPERATORS, move |rack, token| {
        rack.detach_shared(token, &name, &segment).and_then(|()| rack.describe_vm(token, &name))
    });
    Ok((StatusCode::ACCEPTED, Json(view.await?)))
}
