//! The routes for VMs.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::http::{StatusCode, Uri, header};
use axum::response::IntoResponse;
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::controller::Leader;
use crate::http::charts::{self, Chart};
use crate::http::request::{ApiResult, Caller, ErrorResponses, OPERATORS, VIEWERS, parse_query};
use crate::{Move, Name, Resize, Sample, VmSpec, VmView};

pub(super) fn routes() -> OpenApiRouter<Arc<Leader>> {
    OpenApiRouter::new()
        .routes(routes!(list_vms, create_vm))
        .routes(routes!(show_vm, resize_vm, delete_vm))
        .routes(routes!(start_vm))
        .routes(routes!(stop_vm))
        .routes(routes!(reboot_vm))
        .routes(routes!(pause_vm))
        .routes(routes!(resume_vm))
        .routes(routes!(migrate_vm))
        .routes(routes!(read_history))
        .routes(routes!(draw_chart))
}

/// Lists the VMs.
#[utoipa::path(get, path = "/v1/vms", responses((status = 200, body = [VmView]), ErrorResponses))]
async fn list_vms(caller: Caller) -> ApiResult<Json<Vec<VmView>>> {
    caller.run(VIEWERS, |rack, token| Ok(rack.describe_vms(token))).await.map(Json)
}

/// Places a VM, which then boots. If it cannot, it is removed again, and the 404 for it names the cause.
#[utoipa::path(post, path = "/v1/vms", request_body = VmSpec, responses((status = 201, body = VmView), ErrorResponses))]
async fn create_vm(mut caller: Caller, body: Body) -> ApiResult<(StatusCode, Json<VmView>)> {
    let spec: VmSpec = caller.read_json(body).await?;
    let name = spec.name.clone();
    let view = caller.run(OPERATORS, move |rack, token| {
        rack.create(token, spec).and_then(|()| rack.describe_vm(token, &name))
    });
    Ok((StatusCode::CREATED, Json(view.await?)))
}

/// Shows one VM.
#[utoipa::path(get, path = "/v1/vms/{name}", params(("name" = String, Path)), responses((status = 200, body = VmView), ErrorResponses))]
async fn show_vm(caller: Caller) -> ApiResult<Json<VmView>> {
    let name = caller.name();
    caller.run(VIEWERS, |rack, token| rack.describe_vm(token, &name?)).await.map(Json)
}

/// Changes a VM's size.
#[utoipa::path(patch, path = "/v1/vms/{name}", params(("name" = String, Path)), request_body = Resize, responses((status = 200, body = VmView), ErrorResponses))]
async fn resize_vm(mut caller: Caller, body: Body) -> ApiResult<Json<VmView>> {
    let (change, name) = (caller.read_json(body).await?, caller.name()?);
    caller
        .run(OPERATORS, move |rack, token| {
            rack.resize(token, &name, &change).and_then(|()| rack.describe_vm(token, &name))
        })
        .await
        .map(Json)
}

/// Stops a VM without asking its guest, and deletes it with its private disks. The VM stays listed until it is known to
/// have stopped.
#[utoipa::path(delete, path = "/v1/vms/{name}", params(("name" = String, Path)), responses((status = 202, description = "Begun."), ErrorResponses))]
async fn delete_vm(caller: Caller) -> ApiResult<StatusCode> {
    let name = caller.name();
    caller
        .run(OPERATORS, |rack, token| rack.delete(token, &name?))
        .await
        .map(|()| StatusCode::ACCEPTED)
}

/// Boots a VM that has stopped or failed.
#[utoipa::path(post, path = "/v1/vms/{name}/start", params(("name" = String, Path)), responses((status = 202, description = "Begun."), ErrorResponses))]
async fn start_vm(caller: Caller) -> ApiResult<StatusCode> {
    let name = caller.name();
    caller
        .run(OPERATORS, |rack, token| rack.start(token, &name?))
        .await
        .map(|()| StatusCode::ACCEPTED)
}

/// The destination of a migration.
#[derive(Deserialize, ToSchema)]
struct Destination {
    /// A compute brick. The default is the one with room that is nearest to the VM's memory.
    to: Option<Name>,
}

/// Starts a live migration of a VM.
#[utoipa::path(post, path = "/v1/vms/{name}/migrate", params(("name" = String, Path)), request_body = Destination, responses((status = 202, body = Move), ErrorResponses))]
async fn migrate_vm(mut caller: Caller, body: Body) -> ApiResult<(StatusCode, Json<Move>)> {
    let (Destination { to }, name) = (caller.read_json(body).await?, caller.name()?);
    let started = caller.run(OPERATORS, move |rack, token| rack.migrate(token, &name, to.as_ref()));
    Ok((StatusCode::ACCEPTED, Json(started.await?)))
}

/// How a VM is shut down.
#[derive(Deserialize, ToSchema)]
struct Shutdown {
    /// Whether the VM is ended at once, as by a power cut, and not by its power button.
    #[serde(default)]
    force: bool,
}

/// Stops a VM. If its guest ignores the power button for five minutes, it keeps running.
#[utoipa::path(post, path = "/v1/vms/{name}/stop", params(("name" = String, Path)), request_body = Shutdown, responses((status = 202, description = "Begun."), ErrorResponses))]
async fn stop_vm(mut caller: Caller, body: Body) -> ApiResult<StatusCode> {
    let (Shutdown { force }, name) = (caller.read_json(body).await?, caller.name()?);
    caller
        .run(OPERATORS, move |rack, token| rack.stop(token, &name, force))
        .await
        .map(|()| StatusCode::ACCEPTED)
}

/// Stops a VM, and boots it again. If its guest ignores the power button, that is forced.
#[utoipa::path(post, path = "/v1/vms/{name}/reboot", params(("name" = String, Path)), request_body = Shutdown, responses((status = 202, description = "Begun."), ErrorResponses))]
async fn reboot_vm(mut caller: Caller, body: Body) -> ApiResult<StatusCode> {
    let (Shutdown { force }, name) = (caller.read_json(body).await?, caller.name()?);
    caller
        .run(OPERATORS, move |rack, token| rack.reboot(token, &name, force))
        .await
        .map(|()| StatusCode::ACCEPTED)
}

/// Pauses a VM's guest.
#[utoipa::path(post, path = "/v1/vms/{name}/pause", params(("name" = String, Path)), responses((status = 202, description = "Begun."), ErrorResponses))]
async fn pause_vm(caller: Caller) -> ApiResult<StatusCode> {
    let name = caller.name();
    caller
        .run(OPERATORS, |rack, token| rack.set_paused(token, &name?, true))
        .await
        .map(|()| StatusCode::ACCEPTED)
}

/// Resumes a VM's guest.
#[utoipa::path(post, path = "/v1/vms/{name}/resume", params(("name" = String, Path)), responses((status = 202, description = "Begun."), ErrorResponses))]
async fn resume_vm(caller: Caller) -> ApiResult<StatusCode> {
    let name = caller.name();
    caller
        .run(OPERATORS, |rack, token| rack.set_paused(token, &name?, false))
        .await
        .map(|()| StatusCode::ACCEPTED)
}

/// Lists a VM's stall time, working set and cache over the last 15 minutes, oldest first.
#[utoipa::path(get, path = "/v1/vms/{name}/history", params(("name" = String, Path)), responses((status = 200, body = [Sample]), ErrorResponses))]
async fn read_history(caller: Caller) -> ApiResult<Json<Vec<Sample>>> {
    let name = caller.name();
    caller.run(VIEWERS, |rack, token| rack.history(token, &name?)).await.map(Json)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ChartQuery {
    #[param(inline)]
    of: Chart,
    /// The image's width in pixels.
    width: Option<u32>,
}

/// Draws a part of a VM's history.
#[utoipa::path(get, path = "/v1/vms/{name}/chart", params(("name" = String, Path), ChartQuery), responses((status = 200, body = String, content_type = "image/svg+xml"), ErrorResponses))]
async fn draw_chart(caller: Caller, uri: Uri) -> ApiResult<impl IntoResponse> {
    let Json(samples) = read_history(caller).await?;
    let ChartQuery { of, width } = parse_query(&uri)?;
    Ok(([(header::CONTENT_TYPE, "image/svg+xml")], charts::draw(of, &samples, width)))
}
