//! The routes for checkpoints, their clones, and backups.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::controller::{CopyRequest, Leader, RequestError};
use crate::http::request::{ApiResult, Caller, ErrorResponses, OPERATORS, VIEWERS};
use crate::{CheckpointView, JobView, Name, VmView};

/// How long a request to restore waits for an agent to read the start of the file.
const INSPECTION_TIMEOUT: Duration = Duration::from_secs(20);

pub(super) fn routes() -> OpenApiRouter<Arc<Leader>> {
    OpenApiRouter::new()
        .routes(routes!(take_checkpoint))
        .routes(routes!(list_checkpoints))
        .routes(routes!(show_checkpoint, delete_checkpoint))
        .routes(routes!(clone_checkpoint))
        .routes(routes!(back_up))
        .routes(routes!(show_job))
        .routes(routes!(restore))
}

/// A new checkpoint.
#[derive(Deserialize, ToSchema)]
struct NewCheckpoint {
    /// The default is the VM's name and a number.
    name: Option<Name>,
}

/// Starts to take a checkpoint of a running VM. If that fails, it is removed again, and the 404 for it names the cause.
#[utoipa::path(post, path = "/v1/vms/{name}/checkpoint", params(("name" = String, Path)), request_body = NewCheckpoint, responses((status = 202, body = CheckpointView), ErrorResponses))]
async fn take_checkpoint(
    mut caller: Caller,
    body: Body,
) -> ApiResult<(StatusCode, Json<CheckpointView>)> {
    let (NewCheckpoint { name }, vm) = (caller.read_json(body).await?, caller.name()?);
    let view = caller.run(OPERATORS, move |rack, token| {
        rack.take_checkpoint(token, &vm, name)
            .and_then(|name| rack.describe_checkpoint(token, &name))
    });
    Ok((StatusCode::ACCEPTED, Json(view.await?)))
}

/// Lists the checkpoints.
#[utoipa::path(get, path = "/v1/checkpoints", responses((status = 200, body = [CheckpointView]), ErrorResponses))]
async fn list_checkpoints(caller: Caller) -> ApiResult<Json<Vec<CheckpointView>>> {
    caller.run(VIEWERS, |rack, token| Ok(rack.describe_checkpoints(token))).await.map(Json)
}

/// Shows one checkpoint.
#[utoipa::path(get, path = "/v1/checkpoints/{name}", params(("name" = String, Path)), responses((status = 200, body = CheckpointView), ErrorResponses))]
async fn show_checkpoint(caller: Caller) -> ApiResult<Json<CheckpointView>> {
    let name = caller.name();
    caller.run(VIEWERS, |rack, token| rack.describe_checkpoint(token, &name?)).await.map(Json)
}

/// Deletes a checkpoint. Its clones run on.
#[utoipa::path(delete, path = "/v1/checkpoints/{name}", params(("name" = String, Path)), responses((status = 204, description = "Done."), ErrorResponses))]
async fn delete_checkpoint(caller: Caller) -> ApiResult<StatusCode> {
    let name = caller.name();
    caller
        .run(OPERATORS, |rack, token| rack.delete_checkpoint(token, &name?))
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

/// Places a clone of a checkpoint, which then starts.
#[utoipa::path(post, path = "/v1/checkpoints/{name}/clone", params(("name" = String, Path)), request_body = CopyRequest, responses((status = 201, body = VmView), ErrorResponses))]
async fn clone_checkpoint(mut caller: Caller, body: Body) -> ApiResult<(StatusCode, Json<VmView>)> {
    let (clone, name): (CopyRequest, _) = (caller.read_json(body).await?, caller.name()?);
    let view = caller.run(OPERATORS, move |rack, token| {
        rack.clone_checkpoint(token, &name, &clone)
            .and_then(|()| rack.describe_vm(token, &clone.name))
    });
    Ok((StatusCode::CREATED, Json(view.await?)))
}

/// The file of a new backup.
#[derive(Deserialize, ToSchema)]
struct Backup {
    /// A path in the agents' images folder, under the project's name. An admin may give any path.
    #[schema(value_type = String)]
    file: PathBuf,
}

/// Starts to write a checkpoint, with its writable disks, to a new file.
#[utoipa::path(post, path = "/v1/checkpoints/{name}/backup", params(("name" = String, Path)), request_body = Backup, responses((status = 202, body = JobView), ErrorResponses))]
async fn back_up(mut caller: Caller, body: Body) -> ApiResult<(StatusCode, Json<JobView>)> {
    let (Backup { file }, name) = (caller.read_json(body).await?, caller.name()?);
    let view = caller.run(OPERATORS, move |rack, token| {
        rack.back_up(token, &name, file).and_then(|job| rack.describe_job(token, job))
    });
    Ok((StatusCode::ACCEPTED, Json(view.await?)))
}

/// Shows whether a backup has been written.
#[utoipa::path(get, path = "/v1/jobs/{number}", params(("number" = u64, Path)), responses((status = 200, body = JobView), ErrorResponses))]
async fn show_job(caller: Caller) -> ApiResult<Json<JobView>> {
    let number = caller.name().and_then(|name| {
        name.parse().map_err(|_| RequestError::Invalid("a job has a number".into()))
    });
    caller.run(VIEWERS, |rack, token| rack.describe_job(token, number?)).await.map(Json)
}

/// A new VM from a backup.
#[derive(Deserialize, ToSchema)]
struct Restore {
    /// The backup's path, which follows the same rules as a VM's `kernel`.
    #[schema(value_type = String)]
    file: PathBuf,
    name: Name,
    /// The default is the token's project, or else the one that the backup was made in.
    project: Option<Name>,
    #[serde(default)]
    protect: bool,
}

/// Places the VM in a backup, which then resumes. It gets its old addresses if they are free.
#[utoipa::path(post, path = "/v1/restore", request_body = Restore, responses((status = 201, body = VmView), ErrorResponses))]
async fn restore(mut caller: Caller, body: Body) -> ApiResult<(StatusCode, Json<VmView>)> {
    let (Restore { file, name, project, protect }, start) =
        (caller.read_json(body).await?, Instant::now());
    let job =
        caller.unaudited().run(OPERATORS, |rack, token| rack.inspect_backup(token, file)).await;
    while let Ok(job) = job
        && start.elapsed() < INSPECTION_TIMEOUT
        && !caller
            .unaudited()
            .run(OPERATORS, move |rack, token| rack.describe_job(token, job))
            .await?
            .finished
    {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let request = CopyRequest { name, protect };
    let view = caller.run(OPERATORS, move |rack, token| {
        rack.restore(token, job?, &request, project)
            .and_then(|()| rack.describe_vm(token, &request.name))
    });
    Ok((StatusCode::CREATED, Json(view.await?)))
}
